# One suite over the public API. GRADSYNC_TEST_MEMORY says which backend it runs on.
add_library(ranks_harness STATIC
  harness/check.c harness/job.c harness/layers.c harness/memory_host.c harness/model.c
  harness/numbers.c harness/rank.c harness/scenario.c harness/state_file.c harness/tensor.c
  harness/trainer.c harness/usage.c)
target_link_libraries(ranks_harness PUBLIC gradsync::gradsync test_processes test_option_table
                                           Threads::Threads m ${CMAKE_DL_LIBS})
set(backends host)
if(GRADSYNC_HAS_CUDA)
  list(APPEND backends cuda)
  target_sources(ranks_harness PRIVATE harness/memory_cuda.c harness/optimiser.cu)
  target_link_libraries(ranks_harness PUBLIC CUDA::cudart)
  add_dependencies(ranks_harness gpusim)
else()
  target_sources(ranks_harness PRIVATE harness/memory_no_cuda.c)
endif()

# Every C file here holds Criterion suites. Those that include harness/gpu.h need CUDA to compile.
add_executable(test_ranks harness/main.c)
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS sources)
  file(STRINGS ${source} calls_cuda REGEX "^#include \"harness/gpu.h\"")
  if(GRADSYNC_HAS_CUDA OR NOT calls_cuda)
    target_sources(test_ranks PRIVATE ${source})
  endif()
endforeach()
target_link_libraries(test_ranks PRIVATE ranks_harness Criterion::criterion)
if(GRADSYNC_HAS_CUDA)
  target_link_libraries(test_ranks PRIVATE gradsync_nvidia_headers)
endif()
add_dependencies(test_ranks gradsync_cli)
target_compile_definitions(test_ranks PRIVATE COMMAND="$<TARGET_FILE:gradsync_cli>"
                           DATA_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/data"
  LAYOUT_DIRECTORY="${PROJECT_SOURCE_DIR}/bench/layouts")

# These run without Criterion, under tools that it does not work with.
add_executable(test_ranks_threads programs/threads.c)
target_link_libraries(test_ranks_threads PRIVATE ranks_harness)
set_target_properties(test_ranks test_ranks_threads PROPERTIES LINKER_LANGUAGE C)
if(GRADSYNC_HAS_CUDA)
  add_executable(test_kernels programs/kernels.c)
  target_link_libraries(test_kernels PRIVATE ranks_harness)
  set_target_properties(test_kernels PROPERTIES LINKER_LANGUAGE C)
endif()

# CTest reads this file each time it starts, and so finds the suites that were built.
configure_file(Discover.cmake.in Discover.cmake @ONLY)
set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/Discover.cmake)

add_test(NAME ranks.empty_selection_fails COMMAND test_ranks --filter no_such_suite/*)
set_tests_properties(ranks.empty_selection_fails PROPERTIES WILL_FAIL ON)
