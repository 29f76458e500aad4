/* `gradsync bench` and `gradsync check`, on the memory that TEST_MEMORY names. */
#include "shell.h"

#include <stdio.h>

static void enter_with_model(void) {
    shell_enter();
    write_file("model.csv", "name,shape,dtype\nw,96x65,f32\nb,65,f32\nnone,0,f32\n"
                            "h,9001,bf16\nd,33,f64\ns,(),f16\n");
}

TestSuite(job, .init = enter_with_model, .fini = shell_leave);

static outcome bench(int ranks, const char *arguments) {
    outcome result = shell("gradsync run -n %d -- gradsync bench --memory %s %s", ranks,
                           test_memory(), arguments);
    assert_status(result, 0);
    return result;
}

static int data_rows(const char *text) {
    int rows = 0;
    for (; *text; text = strchr(text, '\n') + 1)
        rows += *text != '#';
    return rows;
}

static void assert_all_right(outcome result, int rows) {
    cr_assert_eq(data_rows(result.out), rows, "%s", result.out);
    assert_contains(result.out, "# Wrong elements    : 0 OK");
}

Test(job, the_sweep_takes_the_flags_of_nccl_tests) {
    outcome result = bench(2, "-b 8 -e 32K -f 8 -n 2 -w 1 -d bfloat16 -o avg -g 1 -c 1");
    assert_all_right(result, 5);
    assert_contains(result.out, "32768        16384 bfloat16    avg    -1");
}

Test(job, every_collective_can_be_swept) {
    assert_all_right(bench(3, "-b 1 -e 3K -i 1K -n 2 --collective reduce_scatter -o max"), 3);
    assert_all_right(bench(3, "-b 1K -e 1K -n 2 --collective all_gather -d half"), 1);
    assert_all_right(bench(2, "-b 32K -e 32K -n 2 --allocated"), 1);
    assert_all_right(bench(3, "-b 1K -e 1K -n 2 --collective broadcast -r 2 -d double"), 1);
}

Test(job, every_case_gives_right_results) {
    assert_all_right(bench(3, "model.csv -n 1 -w 1"), 7);
    assert_all_right(bench(1, "model.csv -n 1 -w 0"), 5);
    assert_all_right(bench(2, "model.csv -n 1 -w 1 --cases allocated-clip,allocated-all-reduce"),
                     2);
    assert_all_right(bench(2, "model.csv -n 1 -w 0 --cases ready,in-place=1K,bucket=4K,"
                              "all-reduce,flatten,unflatten,copy-each,copy"),
                     8);
    assert_all_right(bench(2, "model.csv -d bf16 -n 1 -w 0 --cases defer-scale,int8-shards"), 2);
}

Test(job, reducer_options_are_checked_too) {
    const char *options[] = {"--wire bf16", "--sharded", "--ordered --defer-scale", "--low-rank 2",
                             "--wire int8"};
    for (size_t i = 0; i < sizeof options / sizeof *options; i++) {
        char arguments[128];
        snprintf(arguments, sizeof arguments, "model.csv -d f32 -n 1 -w 1 --cases step,clip %s",
                 options[i]);
        assert_all_right(bench(2, arguments), 2);
    }
}

Test(job, json_holds_the_same_results) {
    outcome result = bench(1, "--tensors 100 --no-passthrough -n 1 --cases ready --json -");
    cr_assert(result.out[0] == '{' && !strchr(result.out, '#'));
    assert_contains(result.out, "\"tensors\": 100,\n");
    assert_contains(result.out, "\"results\": [\n    {\"case\": \"ready\", ");
    assert_contains(result.out, "\"wrong\": 0}\n  ],\n  \"wrong\": 0\n}\n");
    bool counted = strstr(result.out, "gpusim counts");
    cr_assert_eq(strstr(result.out, "median_ms") != NULL, !counted);
    cr_assert_eq(strstr(result.out, "\"launches\"") != NULL, counted);
}

Test(job, mistakes_are_explained) {
    assert_refused("gradsync bench resnet50 -b 8", 2, "do not go with a layout");
    assert_refused("gradsync bench - <model.csv", 2, "only rank 0 gets the standard input");
    assert_refused("gradsync bench --wire f16", 2, "need a layout");
    assert_refused("gradsync bench resnet50 --cases step,walk", 2, "unknown case 'walk'");
    assert_refused("gradsync bench -b 2K -e 1K", 2, "-b must not be above -e");
    assert_refused("gradsync bench -e 1,5G", 2, "-e needs a size");
    assert_refused("gradsync bench -e 8 --json absent/out", 1, "cannot write absent/out");
    assert_refused("gradsync bench --memory host -e 1000T", 1, "this machine has");
}

Test(job, check_lists_the_ranks_and_passes) {
    outcome result = shell("gradsync run -n 2 -- gradsync check --memory %s", test_memory());
    assert_status(result, 0);
    assert_contains(result.out, "rank  host");
    assert_contains(result.out, "\n   1  ");
    assert_contains(result.out, "/libgradsync.so.");
    assert_contains(result.out, "All-reduce: every element is right");
    assert_contains(result.out, "OK: 2 ranks");
}

Test(job, check_says_what_to_change) {
    outcome result = shell("gradsync run -n 2 -- sh -c '[ $RANK = 1 ] || exec gradsync check "
                           "--memory %s --timeout 0.5'",
                           test_memory());
    assert_status(result, 1);
    assert_contains(result.err, "rank 1");
    assert_contains(result.err, "what to change: see that every rank was started");
    assert_refused("RANK=zero WORLD_SIZE=2 gradsync check", 1, "correct the setting");
}

/* A network namespace keeps rank 0's port to itself, and a host name each makes two machines. */
Test(job, two_launchers_make_one_job) {
    if (shell("unshare -rnu ip link set lo up").status != 0)
        cr_skip_test("needs unshare, ip and user namespaces");
    write_file("machine.sh", "hostname machine$1\n"
                             "export CUDA_VISIBLE_DEVICES=$((2 * $1)),$((2 * $1 + 1))\n"
                             "exec gradsync run -n 2 --nodes 2 --node-rank $1 --address 10.0.0.1 "
                             "-- gradsync check --timeout 30 --memory $2\n");
    outcome result = shell(
        "GRADSYNC_TOKEN=ours unshare -rn sh -c 'ip link set lo up; ip address add 10.0.0.1 dev lo; "
        "unshare -u sh machine.sh 1 %s & unshare -u sh machine.sh 0 %s; "
        "first=$?; wait $! && exit $first'",
        test_memory(), test_memory());
    assert_status(result, tests_cuda() ? 0 : 1);
    if (!tests_cuda()) {
        assert_contains(result.err, "one machine");
        return;
    }
    assert_contains(result.out, "\n   1  machine0  1: ");
    assert_contains(result.out, "\n   2  machine1  0: ");
    assert_contains(result.out, "OK: 4 ranks, CUDA memory");
}

Test(job, a_profiled_job_ends_with_one_timeline) {
    outcome result = shell("GRADSYNC_PROFILE=1 gradsync run -n 2 --tag -- gradsync bench model.csv "
                           "--memory %s --cases overlap -w 0 -n 3",
                           test_memory());
    assert_status(result, 0);
    assert_contains(result.err, "[0] gradsync profile: reducer 0 on rank 0, mean of 3 exchanges");
    assert_contains(result.err, "\n[0]        3     0.0"); /* a bucket for each of four types */
    assert_contains(result.err, "not hidden by backward: ");
    assert_contains(result.err, "last to arrive: rank ");
    cr_assert(!strstr(result.err, "[1] "), "%s", result.err);
}
