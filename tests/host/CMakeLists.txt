add_executable(test_host_kernels reference.c test_conversions.c test_int8.c test_matrix.c
                                 test_squares.c test_sums.c)
target_link_libraries(test_host_kernels PRIVATE gradsync_internal Criterion::criterion)
set_target_properties(test_host_kernels PROPERTIES LINKER_LANGUAGE C)
add_test(NAME host.kernels COMMAND test_host_kernels --jobs 1)
set_tests_properties(host.kernels PROPERTIES TIMEOUT 120)

add_executable(test_host_base test_log.c test_numbers.c)
target_link_libraries(test_host_base PRIVATE gradsync_internal Criterion::criterion)
set_target_properties(test_host_base PROPERTIES LINKER_LANGUAGE C)
add_test(NAME host.base COMMAND test_host_base --jobs 2)
set_tests_properties(host.base PROPERTIES TIMEOUT 120)

add_executable(test_host_transfers transfers.c)
target_link_libraries(test_host_transfers PRIVATE gradsync_internal)
set_target_properties(test_host_transfers PROPERTIES LINKER_LANGUAGE C)
add_test(NAME host.transfers COMMAND test_host_transfers)
set_tests_properties(host.transfers PROPERTIES TIMEOUT 300 LABELS threads
                                               ENVIRONMENT GRADSYNC_LOG=off)
