set(kernels ${PROJECT_SOURCE_DIR}/cuda)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${kernels}/*.cu)
add_library(gradsync_cuda_objects OBJECT ${kernel_sources})
add_source_directories(gradsync_cuda_objects . comm reducer runtime)
target_include_directories(gradsync_cuda_objects PRIVATE ${kernels})
target_compile_options(gradsync_cuda_objects PRIVATE ${inlining})
target_link_libraries(gradsync_cuda_objects PUBLIC gradsync_private_headers gradsync_nvidia_headers
                                                   CUDA::cudart)

# The module that with_cuda.c loads. It names the library by its file, because the library's target
# makes its users depend on the module.
add_library(gradsync_cuda MODULE)
add_dependencies(gradsync_cuda gradsync)
target_link_libraries(gradsync_cuda PRIVATE gradsync_cuda_objects $<TARGET_FILE:gradsync>)
set(script ${CMAKE_CURRENT_BINARY_DIR}/module.map)
file(CONFIGURE OUTPUT ${script} CONTENT "{ global: gradsync_cuda_module; local: *; };\n")
target_link_options(gradsync_cuda PRIVATE LINKER:--version-script=${script} @${imports})
if(NOT GRADSYNC_SANITIZE) # clang leaves a sanitizer's symbols undefined
  target_link_options(gradsync_cuda PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(gradsync_cuda PROPERTIES
  LINKER_LANGUAGE C LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(GRADSYNC_PORTABLE)
  set_target_properties(gradsync_cuda PROPERTIES
    OUTPUT_NAME gradsync_cuda${CUDAToolkit_VERSION_MAJOR} INSTALL_RPATH $ORIGIN)
endif()

add_library(gradsync_needs_module INTERFACE)
add_dependencies(gradsync_needs_module gradsync_cuda)
target_link_libraries(gradsync INTERFACE $<BUILD_INTERFACE:gradsync_needs_module>)
