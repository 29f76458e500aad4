add_subdirectory(host)
if(NOT GRADSYNC_HAS_CUDA)
  target_sources(gradsync_internal PRIVATE host_only.c)
  return()
endif()

add_subdirectory(cuda)
target_sources(gradsync_internal PRIVATE graph_registration.c)
set_source_files_properties(graph_registration.c TARGET_DIRECTORY gradsync_internal PROPERTIES
  COMPILE_DEFINITIONS $<TARGET_PROPERTY:gradsync_nvidia_headers,INTERFACE_COMPILE_DEFINITIONS>)
target_sources(gradsync PRIVATE with_cuda.c)
target_link_libraries(gradsync PRIVATE gradsync_nvidia_headers)
target_compile_definitions(gradsync PRIVATE GRADSYNC_PORTABLE=$<BOOL:${GRADSYNC_PORTABLE}>)
