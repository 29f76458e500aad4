file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/trace_[a-z]+\\.c$")
target_sources(gradsync_internal PRIVATE ${sources})
set_source_files_properties(library.c TARGET_DIRECTORY gradsync_internal PROPERTIES
                            COMPILE_DEFINITIONS GRADSYNC_IN_PYTHON=$<BOOL:${SKBUILD}>)

if(GRADSYNC_HAS_CUDA)
  find_path(NVTX_INCLUDE_DIR nvtx3/nvToolsExtCudaRt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(GRADSYNC_HAS_CUDA AND NVTX_INCLUDE_DIR)
  target_sources(gradsync_internal PRIVATE trace_nvtx.c)
  target_include_directories(gradsync_internal SYSTEM PRIVATE ${NVTX_INCLUDE_DIR}
                                                              ${CUDAToolkit_INCLUDE_DIRS})
else()
  target_sources(gradsync_internal PRIVATE trace_none.c)
endif()
