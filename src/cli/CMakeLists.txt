include(EmbedLayouts.cmake)
file(GLOB layouts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/bench/layouts/*.tsv)
embed_layouts(${CMAKE_CURRENT_BINARY_DIR}/shipped_layouts.c ${layouts})

# What the command shares with its tests and with the comparison against peers.
add_library(gradsync_cli_parts STATIC ${CMAKE_CURRENT_BINARY_DIR}/shipped_layouts.c plan/plan.c
  measure/case.c measure/measure.c measure/methods.c measure/pattern.c)
add_source_directories(gradsync_cli_parts common layout)
target_link_libraries(gradsync_cli_parts PUBLIC gradsync_private)
if(GRADSYNC_HAS_CUDA)
  target_sources(gradsync_cli_parts PRIVATE measure/gpu_cuda.c)
  target_link_libraries(gradsync_cli_parts PUBLIC gradsync_nvidia_headers)
else()
  target_sources(gradsync_cli_parts PRIVATE measure/gpu_absent.c)
endif()

add_executable(gradsync_cli main.c plan/command.c)
add_source_directories(gradsync_cli bench check run status)
target_link_libraries(gradsync_cli PRIVATE gradsync_cli_parts util)
set_target_properties(gradsync_cli PROPERTIES
  OUTPUT_NAME gradsync RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} LINKER_LANGUAGE C)
