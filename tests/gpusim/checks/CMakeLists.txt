# Linked against NVIDIA's libraries, like any other program.
add_library(gpusim_harness STATIC harness.c kernels.cu ranks.c)
target_include_directories(gpusim_harness PUBLIC ..)
target_link_libraries(gpusim_harness PUBLIC CUDA::cudart NCCL::nccl Threads::Threads m
                                            ${CMAKE_DL_LIBS})

function(add_check name labels environment)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE gpusim_harness CUDA::cublas)
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE C)
  add_dependencies(${name} gpusim)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS "${labels}" ENVIRONMENT "${environment}"
                                          TIMEOUT 240)
endfunction()

add_check(gpusim_faults gpusim "${GRADSYNC_GPUSIM_ENVIRONMENT}" faults.c faults_nccl.c)
add_check(gpusim_behaviour "gpusim;threads" "${GRADSYNC_GPUSIM_ENVIRONMENT}"
  behaviour.c behaviour_nccl.c behaviour_split.c)
add_check(gpusim_conformance cuda "${GRADSYNC_GPU_TEST_ENVIRONMENT}"
  conformance.c conform_capture.c conform_cublas.c conform_nccl.c conform_runtime.c)
# It holds a call that gpusim lacks, which must not stop it from starting.
target_link_options(gpusim_faults PRIVATE LINKER:-z,lazy)

add_executable(gpusim_loading loading.c)
target_compile_definitions(gpusim_loading PRIVATE MAJOR="${CUDAToolkit_VERSION_MAJOR}")
target_include_directories(gpusim_loading SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                                                         ${NCCL_INCLUDE_DIR})
target_link_libraries(gpusim_loading PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(gpusim_loading gpusim)
add_test(NAME gpusim_loading COMMAND gpusim_loading)
set_tests_properties(gpusim_loading PROPERTIES LABELS gpusim TIMEOUT 60
                                               ENVIRONMENT "${GRADSYNC_GPUSIM_ENVIRONMENT}")
