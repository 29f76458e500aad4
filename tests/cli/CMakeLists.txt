add_library(cli_test_shell STATIC shell.c)
target_link_libraries(cli_test_shell PUBLIC gradsync_cli_parts Criterion::criterion)
target_compile_definitions(cli_test_shell PRIVATE COMMAND_DIRECTORY="${PROJECT_BINARY_DIR}"
                                                  TRAINER_DIRECTORY="${CMAKE_CURRENT_BINARY_DIR}")

foreach(rank_program trainer survivor)
  add_executable(${rank_program} ${rank_program}.c)
  target_link_libraries(${rank_program} PRIVATE gradsync_cli_parts)
  set_target_properties(${rank_program} PROPERTIES LINKER_LANGUAGE C)
endforeach()

function(add_cli_program name)
  add_executable(test_cli_${name} test_${name}.c)
  target_link_libraries(test_cli_${name} PRIVATE cli_test_shell)
  set_target_properties(test_cli_${name} PROPERTIES LINKER_LANGUAGE C)
  add_dependencies(test_cli_${name} gradsync_cli trainer survivor)
endfunction()

function(add_cli_test name program)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "FILTER" "LABELS;ENVIRONMENT")
  if(NOT test_FILTER)
    set(test_FILTER "*")
  endif()
  # These mostly wait for other processes, so several at once cost little.
  add_test(NAME cli.${name} COMMAND test_cli_${program} --jobs 4 --filter ${test_FILTER})
  set_tests_properties(cli.${name} PROPERTIES
    TIMEOUT 300 LABELS "${test_LABELS}" ENVIRONMENT "${test_ENVIRONMENT}")
endfunction()

foreach(name run run_survivors signals layout plan pattern job process)
  add_cli_program(${name})
  add_cli_test(${name} ${name})
endforeach()
add_cli_program(run_members)
add_cli_test(run_members run_members FILTER one_machine/*)
# The command asks every job that it finds, so no other test's jobs may be running.
add_cli_program(status)
add_cli_test(status status)
set_tests_properties(cli.status PROPERTIES RUN_SERIAL ON)

if(NOT GRADSYNC_HAS_CUDA)
  return()
endif()

set(on_gpusim ENVIRONMENT ${GRADSYNC_GPUSIM_ENVIRONMENT} TEST_MEMORY=cuda)
add_cli_test(job_gpusim job LABELS gpusim ${on_gpusim})
add_cli_test(run_members_gpusim run_members LABELS gpusim ${on_gpusim})
add_cli_test(status_gpusim status LABELS gpusim ${on_gpusim})
set_tests_properties(cli.status_gpusim PROPERTIES RUN_SERIAL ON)
add_cli_test(process_gpusim process LABELS gpusim ${on_gpusim})
add_cli_program(plan_memory)
target_link_libraries(test_cli_plan_memory PRIVATE test_option_table)
add_cli_test(plan_memory plan_memory LABELS gpusim ${on_gpusim})
add_cli_program(launches)
add_cli_test(launches launches FILTER launches/* LABELS gpusim ${on_gpusim})
# Llama's 30 GiB are counted only in miniature.
foreach(layout mobilenetv3_large resnet50 densenet201 bert_base gpt2_124m)
  add_cli_test(launches_${layout} launches FILTER full_size/* LABELS gpusim slow
               ${on_gpusim} TEST_LAYOUT=${layout})
  set_tests_properties(cli.launches_${layout} PROPERTIES TIMEOUT 1800)
endforeach()

if(NVTX_INCLUDE_DIR)
  add_library(nvtx_recorder MODULE nvtx_recorder.c)
  target_include_directories(nvtx_recorder SYSTEM PRIVATE
    ${NVTX_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  set_target_properties(nvtx_recorder PROPERTIES C_VISIBILITY_PRESET default)
  add_cli_program(nvtx)
  add_dependencies(test_cli_nvtx nvtx_recorder)
  target_compile_definitions(test_cli_nvtx PRIVATE NVTX_RECORDER="$<TARGET_FILE:nvtx_recorder>")
  add_cli_test(nvtx nvtx FILTER */ranges*)
  add_cli_test(nvtx_gpusim nvtx FILTER */ranges* LABELS gpusim ${on_gpusim})
  add_cli_test(nsys nvtx FILTER */the_real_nsys* LABELS large)
endif()
