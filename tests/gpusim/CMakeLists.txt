add_subdirectory(ptx)

# A library with the vendor's soname in build/gpusim/. NVIDIA versions symbols by soname, but for
# NCCL's.
function(add_stand_in name major version_node exports)
  set(target gpusim_${name})
  add_library(${target} SHARED ${ARGN})
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "${version_node} { global: ${exports}; local: *; };\n")
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} SOVERSION ${major} LINK_DEPENDS ${script}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/gpusim BUILD_RPATH_USE_ORIGIN ON)
  target_include_directories(${target} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(${target} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
                                                      ${NCCL_INCLUDE_DIR} ${CUBLAS_INCLUDE_DIR})
  # Its threads never end, so it must not be unloaded.
  target_link_options(${target} PRIVATE LINKER:--version-script=${script} LINKER:-z,nodelete)
  target_link_libraries(${target} PRIVATE Threads::Threads m)
  add_dependencies(gpusim ${target})
endfunction()

add_custom_target(gpusim)
set(major ${CUDAToolkit_VERSION_MAJOR})
add_stand_in(cudart ${major} libcudart.so.${major} "cuda*; __cuda*; gpusim_*; sim_*"
  core/access.c core/command.c core/memory.c core/order.c core/process.c
  cudart/allocate.c cudart/call.c cudart/capture.c cudart/context.c cudart/copy.c cudart/device.c
  cudart/event.c cudart/graph.c cudart/launch.c cudart/operator.c cudart/per_thread.c
  cudart/stream.c)
add_stand_in(nccl 2 "" "nccl*"
  nccl/calls.c nccl/collective.c nccl/comm.c nccl/group.c nccl/kernel.c nccl/launch.c nccl/mesh.c
  nccl/operators.c nccl/reduce.c nccl/register.c nccl/socket.c nccl/transfer.c)
add_stand_in(cublas ${major} libcublas.so.${major} "cublas*; gpusim_*" cublas/cublas.c cublas/product.c)
add_stand_in(cublasLt ${major} libcublasLt.so.${major} "cublasLt*" cublas/lt.c)
target_sources(gpusim_nccl PRIVATE nccl/split.c)
# Only PyTorch gets a driver, so this one is not beside the others.
add_stand_in(cuda 1 "" "cu*; gpusim_*" torch/driver.c)
set_target_properties(gpusim_cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/gpusim/torch)
target_link_libraries(gpusim_cuda PRIVATE gpusim_cudart)
target_link_libraries(gpusim_cudart PRIVATE gpusim_ptx ${CMAKE_DL_LIBS})
target_link_libraries(gpusim_nccl PRIVATE gpusim_cudart)
target_link_libraries(gpusim_cublas PRIVATE gpusim_cudart)
target_link_libraries(gpusim_cublasLt PRIVATE gpusim_cudart)
set_source_files_properties(nccl/reduce.c cublas/product.c PROPERTIES COMPILE_OPTIONS -O3)

add_subdirectory(checks)
