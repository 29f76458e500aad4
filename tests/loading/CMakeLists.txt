if(NOT GRADSYNC_HAS_CUDA)
  return()
endif()

# Runs the rank tests that match `filter` on gpusim, which plays the oldest NCCL that gradsync takes.
function(add_oldest_nccl_test name filter labels)
  set(version ${GRADSYNC_OLDEST_NCCL})
  set(environment GRADSYNC_TEST_MEMORY=cuda ${GRADSYNC_GPUSIM_ENVIRONMENT}
                  GPUSIM_NCCL_VERSION=${GRADSYNC_OLDEST_NCCL_CODE})
  add_test(NAME nccl.${version}.${name} COMMAND test_ranks --jobs 3 --filter ${filter})
  set_tests_properties(nccl.${version}.${name} PROPERTIES
    ENVIRONMENT "${environment}" LABELS "gpusim;${labels}" TIMEOUT 3600)
endfunction()

set(quick groups/with_a_thread* groups/two_at_once* compare/* graphs/replays_and_plain*
          failures/a_dead_rank_is_named* failures/abort_from_another* failures/the_survivors*)
list(JOIN quick | quick)
add_oldest_nccl_test(quick "@(${quick})" "")
add_oldest_nccl_test(all "!(slow_*|host_*)" "large;nccl")

# A sanitizer's run-time library must be the first that is loaded, and replaces dlopen().
if(GRADSYNC_SANITIZE)
  return()
endif()

add_executable(program program.c)
target_link_libraries(program PRIVATE gradsync ${CMAKE_DL_LIBS})
set_target_properties(program PROPERTIES ENABLE_EXPORTS ON)
if(TARGET CUDA::cudart_static)
  add_executable(program_with_static_cudart program.c)
  target_link_libraries(program_with_static_cudart PRIVATE gradsync CUDA::cudart_static)
  target_link_options(program_with_static_cudart PRIVATE LINKER:--undefined=cudaMalloc)
  set_target_properties(program_with_static_cudart PROPERTIES ENABLE_EXPORTS ON)
endif()

add_executable(open_nccl open_nccl.c ${PROJECT_SOURCE_DIR}/src/backend/cuda/runtime/nccl_table.c)
target_include_directories(open_nccl PRIVATE ${PROJECT_SOURCE_DIR}/cuda)
target_link_libraries(open_nccl PRIVATE gradsync_private gradsync_nvidia_headers)

add_executable(captures_register captures_register.c)
target_link_libraries(captures_register PRIVATE gradsync_private)

add_library(hide_libraries MODULE hide_libraries.c)

cmake_path(GET CUDA_cudart_LIBRARY PARENT_PATH cudart_directory)
cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_directory)
set(environment SOURCE=${PROJECT_SOURCE_DIR} BUILD=${PROJECT_BINARY_DIR}
    CC=${CMAKE_C_COMPILER} CUDA_ROOT=${GRADSYNC_CUDA_ROOT} NCCL_INCLUDE_DIR=${NCCL_INCLUDE_DIR}
    CUDA_MAJOR=${CUDAToolkit_VERSION_MAJOR} CUDART_DIRECTORY=${cudart_directory}
    NCCL_DIRECTORY=${nccl_directory} CUBLAS_LIBRARY=${CUBLAS_LIBRARY}
    CUBLAS_INCLUDE_DIR=${CUBLAS_INCLUDE_DIR})

# Every test_ function of the script is a test. Those from its line about wheels on download them.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS loading.sh)
file(STRINGS loading.sh lines REGEX "^(test_.*\\(\\) {|# -+ With NVIDIA's wheels)")
set(properties LABELS gpusim TIMEOUT 120)
foreach(line IN LISTS lines)
  if(line MATCHES "^test_(.*)\\(")
    add_test(NAME loading.${CMAKE_MATCH_1}
             COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/loading.sh ${CMAKE_MATCH_1})
    set_tests_properties(loading.${CMAKE_MATCH_1} PROPERTIES
      ENVIRONMENT "${environment}" SKIP_RETURN_CODE 77 ${properties})
  else()
    set(properties LABELS "large\;nccl" TIMEOUT 1200 RESOURCE_LOCK wheels)
  endif()
endforeach()
