add_library(control_test_job OBJECT job.c mocks.c)
target_link_libraries(control_test_job PUBLIC gradsync_internal test_processes Criterion::criterion)
foreach(mocked malloc calloc mmap pthread_create gethostname getifaddrs getaddrinfo freeaddrinfo
               connect)
  target_link_options(control_test_job INTERFACE LINKER:--wrap=${mocked})
endforeach()

add_executable(test_control fuzz.c test_calls.c test_decoders.c test_failure.c test_joining.c
                            test_leaving.c test_network.c test_variables.c)
target_link_libraries(test_control PRIVATE control_test_job)
# These mostly wait for other processes, so several at once cost little.
add_test(NAME control.channel COMMAND test_control --jobs 3)

add_executable(test_control_threads threads.c)
target_link_libraries(test_control_threads PRIVATE gradsync_internal)
add_test(NAME control.threads COMMAND test_control_threads)
set_tests_properties(control.threads PROPERTIES LABELS threads)
set_tests_properties(control.channel control.threads PROPERTIES TIMEOUT 300)

# Needs clang. It compiles the decoders itself, to instrument them.
set(decoders base/checksum.c net/address.c bootstrap/hostlist.c bootstrap/handshake.c control/protocol.c)
list(TRANSFORM decoders PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_executable(fuzz-control EXCLUDE_FROM_ALL fuzz.c ${decoders})
target_link_libraries(fuzz-control PRIVATE gradsync_internal)
target_compile_options(fuzz-control PRIVATE -fsanitize=fuzzer,address,undefined)
target_link_options(fuzz-control PRIVATE -fsanitize=fuzzer,address,undefined)

add_executable(test_control_public public.c test_safety.c test_starting.c)
target_link_libraries(test_control_public PRIVATE control_test_job)
set(backends host)
if(GRADSYNC_HAS_CUDA)
  list(APPEND backends cuda)
endif()
foreach(backend IN LISTS backends)
  add_test(NAME control.public.${backend} COMMAND test_control_public --jobs 3)
  set_tests_properties(control.public.${backend} PROPERTIES
    TIMEOUT 300 ENVIRONMENT "TEST_MEMORY=${backend};${GRADSYNC_GPUSIM_ENVIRONMENT}")
endforeach()

add_executable(launched launchers/launched.c)
target_link_libraries(launched PRIVATE gradsync_cli_parts)
add_dependencies(launched survivor)
set(launchers torchrun mpi slurm)
if(GRADSYNC_HAS_CUDA)
  set_tests_properties(control.public.cuda PROPERTIES LABELS gpusim)
  list(APPEND launchers cluster)
endif()
foreach(launcher IN LISTS launchers)
  add_test(NAME launchers.${launcher} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/launchers/${launcher}.sh
           $<TARGET_FILE:gradsync_cli> $<TARGET_FILE:launched> ${backends})
  set_tests_properties(launchers.${launcher} PROPERTIES LABELS "large;launchers" TIMEOUT 600
    SKIP_RETURN_CODE 77 ENVIRONMENT "${GRADSYNC_GPUSIM_ENVIRONMENT}")
endforeach()

add_executable(bench_scale bench_scale.c)
target_link_libraries(bench_scale PRIVATE gradsync)
add_custom_target(bench-scale COMMAND bench_scale USES_TERMINAL)

set_target_properties(test_control test_control_threads test_control_public fuzz-control launched
                      PROPERTIES LINKER_LANGUAGE C)
