# What several test directories share. Neither library needs Criterion or links gradsync.
add_library(test_processes STATIC processes.c)
add_library(test_option_table STATIC option_table.c)
foreach(library test_processes test_option_table)
  target_include_directories(${library} PUBLIC .. ${PROJECT_SOURCE_DIR}/include)
endforeach()

# Tests that link gradsync_internal get the CUDA backend linked in.
if(GRADSYNC_HAS_CUDA)
  add_library(test_linked_cuda STATIC EXCLUDE_FROM_ALL linked_cuda.c)
  target_link_libraries(test_linked_cuda PRIVATE gradsync_cuda_objects gradsync_internal)
  target_link_libraries(gradsync_internal INTERFACE test_linked_cuda)
endif()
