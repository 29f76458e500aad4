add_executable(test_unit
  fixture.c test_arithmetic.c test_backends.c test_calls.c test_crc32.c test_dataflow.c
  test_extents.c test_layout.c test_norm.c test_options.c test_plan.c test_safetensors.c
  test_sized.c test_staging.c test_text.c test_waits.c)
target_link_libraries(test_unit PRIVATE gradsync_internal Criterion::criterion)
set_target_properties(test_unit PROPERTIES LINKER_LANGUAGE C)
add_test(NAME unit COMMAND test_unit --jobs 1)
set_tests_properties(unit PROPERTIES TIMEOUT 120)
