#include "shell.h"

#include "base/system.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

TestSuite(run, .init = shell_enter, .fini = shell_leave);

/* Two ranks, each with a grandchild that has detached itself and ignores SIGTERM. */
static pid_t start_family(const char *options, const char *then) {
    write_file("daemon.sh", "trap '' TERM; echo $$ >daemon$RANK; exec sleep 100");
    pid_t launcher = shell_start("exec gradsync run -n 2 %s -- sh -c 'echo $PPID >parent$RANK; "
                                 "(setsid sh daemon.sh &); echo $$ >rank$RANK; %s'",
                                 options, then);
    for (int rank = 0; rank < 2; rank++)
        cr_assert(recorded_pid("daemon", rank) > 1 && recorded_pid("rank", rank) > 1);
    return launcher;
}

static void assert_family_ends(void) {
    double deadline = gs_now() + PATIENCE_S;
    for (int i = 0; i < 4; i++) {
        pid_t pid = recorded_pid(i < 2 ? "rank" : "daemon", i % 2);
        for (; kill(pid, 0) == 0; gs_sleep(0.01))
            cr_assert(gs_now() < deadline, "process %d is left", pid);
    }
}

Test(run, each_rank_learns_its_place) {
    outcome result = shell("gradsync run -n 3 -- sh -c 'echo $RANK $WORLD_SIZE $LOCAL_RANK "
                           "$LOCAL_WORLD_SIZE $MASTER_ADDR' | sort");
    cr_assert_str_eq(result.out, "0 3 0 3 127.0.0.1\n1 3 1 3 127.0.0.1\n2 3 2 3 127.0.0.1\n");
}

Test(run, ranks_share_a_port_and_a_fresh_secret) {
    const char *job = "gradsync run -n 2 sh -c 'echo $MASTER_PORT $GRADSYNC_TOKEN'";
    outcome result = shell("(%s; %s) | grep -E '^[0-9]+ [0-9a-f]{32}$' | cut -d' ' -f2 | uniq -c | "
                           "awk '{print $1}'",
                           job, job);
    cr_assert_str_eq(result.out, "2\n2\n");
}

Test(run, nccl_stays_on_loopback_only_by_default_and_on_one_machine) {
    outcome result =
        shell("unset NCCL_SOCKET_IFNAME; show='printenv NCCL_SOCKET_IFNAME'; "
              "gradsync run -n 1 $show; NCCL_SOCKET_IFNAME=ib gradsync run -n 1 $show; "
              "GRADSYNC_TOKEN=s gradsync run -n 1 --nodes 2 --node-rank 0 --address a "
              "$show");
    cr_assert_str_eq(result.out, "lo\nib\n");
}

Test(run, a_later_machine_continues_the_numbering) {
    const char *addresses[][2] = {{"node0", "node0 29500"},
                                  {"node0:7", "node0 7"},
                                  {"::1", "::1 29500"},
                                  {"[::1]:81", "::1 81"}};
    for (size_t i = 0; i < 4; i++) {
        outcome result =
            shell("GRADSYNC_TOKEN=s gradsync run -n2 --nodes=3 --node-rank 2 --address "
                  "'%s' sh -c 'echo $RANK/$WORLD_SIZE $LOCAL_RANK $GRADSYNC_TOKEN "
                  "$MASTER_ADDR $MASTER_PORT'",
                  addresses[i][0]);
        assert_contains(result.out, "4/6 0 s ");
        assert_contains(result.out, "5/6 1 s ");
        assert_contains(result.out, addresses[i][1]);
        cr_assert_eq(strstr(result.err, "no other machine can join at ::1") != NULL, i >= 2);
    }
}

Test(run, mistakes_are_explained) {
    assert_refused("gradsync run -n 2", 2, "no program");
    assert_refused("gradsync run -n 0 true", 2, "-n needs a whole number from 1 to 32768, not '0'");
    assert_refused("gradsync run -n", 2, "-n needs a value");
    assert_refused("gradsync run --rank 2 true", 2, "unknown option '--rank'");
    assert_refused("CUDA_VISIBLE_DEVICES= gradsync run true", 2, "give their number with -n");
    assert_refused("gradsync run -n 1 --nodes 2 true", 2, "needs --node-rank");
    assert_refused("gradsync run -n 1 --nodes 2 --node-rank 2 true", 2, "less than --nodes");
    assert_refused("gradsync run -n 1 --nodes 2 --node-rank 0 true", 2, "needs --address");
    assert_refused("gradsync run -n 1 --nodes 2 --node-rank 0 --address a true", 2,
                   "set GRADSYNC_TOKEN");
    assert_refused("gradsync run -n 1 --address a:99999 true", 2, "not 'a:99999'");
    assert_refused("gradsync run -n 2 ./absent", 127, "cannot start './absent'");
    assert_refused("touch plain; gradsync run -n 2 ./plain", 126, "Permission denied");
    assert_refused("gradsync walk", 2, "unknown command 'walk'");
}

Test(run, help_and_version_go_to_standard_output) {
    assert_contains(shell("gradsync --help").out, "run ");
    assert_contains(shell("gradsync run --help").out, "--node-rank I");
    assert_contains(shell("gradsync --version").out, gradsync_version());
}

Test(run, only_rank_0_reads_the_input) {
    outcome result = shell("echo hello | gradsync run -n 2 sh -c 'sleep 0.$((1-RANK)); "
                           "echo $RANK:$(cat)' | sort");
    cr_assert_str_eq(result.out, "0:hello\n1:\n");
}

Test(run, tagged_lines_stay_whole_and_on_their_stream) {
    outcome result = shell("gradsync run -n 2 --tag sh -c 'printf a; sleep 0.1; printf \"b\\nc\"; "
                           "echo d >&2' 2>errors | sort; sort errors >&2");
    cr_assert_str_eq(result.out, "[0] ab\n[0] c\n[1] ab\n[1] c\n");
    cr_assert_str_eq(result.err, "[0] d\n[1] d\n");
}

Test(run, tagging_loses_nothing_and_ends_with_its_reader) {
    outcome result =
        shell("gradsync run -n 2 -t seq 20000 | (sleep 0.5; grep -c '^.[01]. [0-9]*$');"
              "gradsync run -n 1 -t head -c 200000 /dev/zero | tr -dc '\\0' | wc -c;"
              "gradsync run -n 1 -t yes | head -1");
    cr_assert_str_eq(result.out, "40000\n200000\n[0] y\n");
}

Test(run, tagged_output_that_is_lost_fails_the_job) {
    assert_refused("gradsync run -n 2 --tag -- echo result >/dev/full", 1,
                   "cannot write the ranks' standard output: No space left on device");
    outcome result = shell("gradsync run -n 2 --tag sh -c 'echo error >&2' 2>/dev/full");
    assert_status(result, 1);
    result = shell("(ulimit -f 0; gradsync run -n 1 -t echo a >out; echo status $?) 2>&1 | cat");
    assert_contains(result.out, "File too large");
    assert_contains(result.out, "\nstatus 1\n");
    result = shell("gradsync run -n 1 --tag sh -c 'seq 100000; echo saved >&2; exit 5' >/dev/full");
    assert_status(result, 5);
    assert_contains(result.err, "[0] saved");
}

Test(run, closed_standard_streams_are_replaced) {
    for (int tag = 0; tag < 2; tag++) {
        outcome result = shell("gradsync run -n 2 %s sh -ec 'cat; echo a; echo b >&2' <&- >&- 2>&-",
                               tag ? "--tag" : "");
        assert_status(result, 0);
    }
}

Test(run, a_script_that_was_saved_wrongly_is_explained) {
    write_file("direct", "#!/bin/sh\r\necho a\r\n");
    write_file("by-env", "#!/usr/bin/env sh\r\necho a\r\n");
    write_file("bare", "true\r\n");
    write_file("marked", "\xef\xbb\xbf#!/bin/sh\nexit 3\n");
    write_file("orphan", "#! /no/python -u\n");
    assert_refused("chmod +x *; gradsync run -n 2 ./direct", 127, "'./direct' has Windows (CRLF)");
    assert_refused("PATH=$PATH:$PWD gradsync run -n 2 direct", 127, "/direct' has Windows (CRLF)");
    assert_refused("gradsync run -n 2 ./by-env", 127, "'./by-env' has Windows (CRLF)");
    assert_refused("gradsync run -n 2 sh -e bare", 127, "'bare' has Windows (CRLF)");
    assert_refused("gradsync run -n 2 ./marked", 3, "'./marked' starts with a byte-order mark");
    assert_refused("gradsync run -n 2 ./orphan", 127, "the interpreter '/no/python'");
    cr_assert_not(strstr(shell("gradsync run -n 1 grep -q b direct").err, "CRLF"));
}

Test(run, being_one_of_several_launchers_is_refused_or_if_in_doubt_pointed_out) {
    const char *const settings[] = {
        "RANK=1 WORLD_SIZE=2 MASTER_ADDR=pod0 MASTER_PORT=23456",
        "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0 SLURM_STEP_NODELIST='node[0-1]'",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
        "PET_NNODES=2 PET_NODE_RANK=0",
        "JOB_COMPLETION_INDEX=1",
        "MASTER_ADDR=pod0 MASTER_PORT=23456"};
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        outcome result = shell("%s gradsync run -n 1 printenv WORLD_SIZE", settings[i]);
        bool is_certain = i < 4;
        assert_status(result, is_certain ? 2 : 0);
        cr_assert_str_eq(result.out, is_certain ? "" : "1\n");
        assert_contains(result.err, "pass --nodes, --node-rank and --address");
        cr_assert_str_empty(shell("%s gradsync run -n 1 --nodes 1 true", settings[i]).err);
    }
    cr_assert_str_empty(shell("RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=23456 "
                              "PET_NNODES=1 gradsync run -n 2 true")
                            .err);
}

Test(run, a_failed_rank_is_named_and_ends_the_job) {
    pid_t launcher =
        start_family("--grace 0.2", "until [ -s daemon0 -a -s daemon1 ]; do sleep 0.1; "
                                    "done; [ $RANK = 1 ] && exit 7; sleep 100");
    outcome result = shell_wait(launcher);
    assert_status(result, 7);
    assert_contains(result.err, "rank 1 exited with status 7");
    assert_family_ends();
}

Test(run, survivors_have_time_to_report) {
    outcome result = shell("gradsync run -n 2 sh -c '[ $RANK = 1 ] && kill -9 $$; sleep 1; "
                           "echo noticed; exit 1'");
    assert_status(result, 137);
    assert_contains(result.err, "rank 1 was killed by signal 9");
    assert_contains(result.out, "noticed");
}

Test(run, a_job_that_succeeds_leaves_nothing_either) {
    pid_t launcher = start_family("--grace 0.2", "until [ -s daemon$RANK ]; do sleep 0.1; done");
    outcome result = shell_wait(launcher);
    assert_status(result, 0);
    assert_family_ends();
}

static void assert_signal_ends_family(int number, bool whole_group) {
    pid_t launcher = start_family("--grace 0.2 --tag", "sleep 100");
    kill(whole_group ? -launcher : launcher, number);
    outcome result = shell_wait(launcher);
    assert_status(result, 128 + number);
    assert_family_ends();
}

Test(run, sigint_leaves_no_process) {
    assert_signal_ends_family(SIGINT, false);
}

Test(run, sigterm_leaves_no_process) {
    assert_signal_ends_family(SIGTERM, false);
}

Test(run, sigkill_leaves_no_process) {
    assert_signal_ends_family(SIGKILL, false);
}

Test(run, sigkill_to_the_process_group_leaves_no_process) {
    assert_signal_ends_family(SIGKILL, true);
}

Test(run, sigkill_to_the_supervisor_leaves_no_process) {
    pid_t launcher = start_family("", "sleep 100");
    kill(recorded_pid("parent", 0), SIGKILL);
    assert_contains(shell_wait(launcher).err, "supervisor was killed");
    assert_family_ends();
}

Test(run, ranks_can_handle_signals) {
    pid_t launcher = shell_start("exec gradsync run -n 1 --grace 30 sh -c '"
                                 "trap \"echo $$ >user0\" USR1; trap \"echo saved; exit\" TERM; "
                                 "echo $$ >rank0; while :; do sleep 0.05; done'");
    recorded_pid("rank", 0);
    kill(launcher, SIGUSR1);
    recorded_pid("user", 0);
    kill(launcher, SIGTERM);
    cr_assert_str_eq(shell_wait(launcher).out, "saved\n");
}

Test(run, nsys_wraps_each_rank) {
    write_file("nsys", "#!/bin/sh\necho \"$@\"\n");
    outcome result = shell("chmod +x nsys; PATH=.:$PATH gradsync run -n 2 --nsys a/b -- train -x");
    assert_contains(result.out, "--output=a/b/rank0 train -x\n");
    assert_contains(result.out, "--output=a/b/rank1 train -x\n");
    cr_assert_eq(access("a/b", W_OK), 0);
    assert_refused("g=$(command -v gradsync); PATH=/none $g run -n 1 --nsys a true", 127,
                   "needs Nsight Systems");
}
