/* `gradsync status`, on jobs of the memory that TEST_MEMORY names. It shows all of the user's jobs,
 * so each test knows its own by an argument of its ranks. */
#include "shell.h"

#include "base/system.h"
#include "net/net.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char command[32];

static void enter(void) {
    char port[16];
    shell_enter();
    snprintf(port, sizeof port, "%d", gs_free_port(true));
    snprintf(command, sizeof command, "survivor %d.", getpid());
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    setenv("MASTER_PORT", port, 1);
    setenv("GRADSYNC_TOKEN", command, 1);
    setenv("GRADSYNC_TIMEOUT", "60", 1);
    setenv("STEPS", "1", 1);
}

TestSuite(status, .init = enter, .fini = shell_leave, .timeout = 90);

/* The rank dies with the test. */
static pid_t start_rank(int rank, int size, const char *before) {
    return shell_start("%s RANK=%d LOCAL_RANK=%d WORLD_SIZE=%d exec %s >/dev/null 2>&1", before,
                       rank, rank, size, command);
}

static void start_ranks(pid_t *ranks, int size) {
    for (int rank = 0; rank < size; rank++)
        ranks[rank] = start_rank(rank, size, "");
}

/* Runs of spaces become one, and the text starts at this test's job and ends with it. */
static const char *ask(const char *options) {
    static char text[1 << 16];
    outcome result = shell("gradsync status %s | tr -s ' '", options);
    const char *start = strstr(result.out, command);
    snprintf(text, sizeof text, "%s", start ? start : "");
    char *end = strstr(text, strstr(options, "json") ? "]}" : "\n\nsurvivor ");
    if (end)
        *end = '\0';
    return text;
}

static const char *await_status(const char *options, const char *part) {
    for (double deadline = gs_now() + PATIENCE_S;; gs_sleep(0.1)) {
        const char *text = ask(options);
        if (strstr(text, part))
            return text;
        cr_assert(gs_now() < deadline, "no '%s' in:\n%s", part, text);
    }
}

static void expect_text(const char *text, const char *format, ...) GS_PRINTF(2);
static void expect_text(const char *text, const char *format, ...) {
    char part[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(part, sizeof part, format, arguments);
    va_end(arguments);
    cr_expect(strstr(text, part), "no '%s' in:\n%s", part, text);
}

static const char *gpu_of(int rank) {
    static const char *const numbers[] = {"0", "1", "2"};
    return tests_cuda() ? numbers[rank] : "-";
}

static void expect_good_end(const pid_t *ranks, int size) {
    write_file("stop", "");
    for (int rank = 0; rank < size; rank++)
        cr_expect_eq(shell_wait(ranks[rank]).status, 0);
}

Test(status, shows_a_rank_that_is_behind) {
    pid_t ranks[3];
    setenv("MACHINE", "node", 1);
    write_file("hold-step1", "");
    start_ranks(ranks, 3);
    const char *text = await_status("", "running but behind; its last call was all_reduce_scalars");
    expect_text(text, "3 ranks, 0 steps/s, 0 recoveries, most awaited: rank 1\n");
    expect_text(text, "\n 1 node %d %s running 5 - all_reduce_scalars of 2 F64 with MAX\n",
                ranks[1], gpu_of(1));
    expect_text(text, "\n 2 node %d %s waiting 6 ", ranks[2], gpu_of(2));
    expect_text(text, " s for rank 1 (process %d on node), which is running but behind", ranks[1]);
    expect_text(text, "The others have reached step 6 of reducer 0.");
    expect_text(ask("--json"),
                "{\"rank\": 0, \"host\": \"node\", \"pid\": %d, \"gpu\": %s, \"state\": "
                "\"waiting\", \"step\": 6, \"last_call\": \"step 6 of reducer 0\", ",
                ranks[0], tests_cuda() ? "0" : "null");

    unlink("hold-step1");
    text = await_status("--json", "\"problem\": null");
    cr_expect_gt(strtod(strstr(text, "steps_per_s") + strlen("steps_per_s\":"), NULL), 0);
    expect_good_end(ranks, 3);
    cr_expect_str_empty(ask(""));
}

Test(status, names_the_rank_that_is_slow) {
    pid_t ranks[] = {start_rank(0, 3, ""), start_rank(1, 3, ""), start_rank(2, 3, "SLOW=1")};
    const char *text = await_status("", "of their time waiting for rank 2 (process");
    expect_text(text, "most awaited: rank 2\n");
    expect_good_end(ranks, 3);
}

Test(status, answers_whichever_ranks_are_stopped) {
    pid_t ranks[3];
    setenv("MACHINE", "node", 1);
    write_file("hold-step0", "");
    start_ranks(ranks, 3);
    await_status("", "The others have reached step 6");
    kill(ranks[2], SIGSTOP);
    const char *text = await_status("", "stopped or cut off");
    expect_text(text, "\n 2 node %d %s silent 6 - step 6 of reducer 0\n", ranks[2], gpu_of(2));
    expect_text(text, "for rank 2 (process %d on node), which is stopped or cut off", ranks[2]);

    kill(ranks[0], SIGSTOP);
    text = await_status("", "for rank 0 (process");
    expect_text(text, "\n 0 node %d %s silent 5 ", ranks[0], gpu_of(0));
    expect_text(text, "\n 1 node %d %s waiting 6 ", ranks[1], gpu_of(1));

    kill(ranks[1], SIGSTOP);
    await_status("", "Every rank is stopped.");
    for (int rank = 0; rank < 3; rank++)
        kill(ranks[rank], SIGCONT);
    unlink("hold-step0");
    expect_good_end(ranks, 3);
}

/* A rank that cannot share its page is seen only as one on another machine is. */
Test(status, learns_of_other_machines_from_rank_0) {
    const char *remote = tests_cuda() ? "HIDES=1 MACHINE=far" : "HIDES=1";
    setenv("MACHINE", "near", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("MASTER_ADDR", "127.1", 1); /* a literal would confine the job to one machine */
    write_file("hold-step1", "");
    pid_t ranks[] = {start_rank(0, 3, remote), start_rank(1, 3, remote), start_rank(2, 3, "")};
    const char *host = tests_cuda() ? "far" : "near";
    const char *text = await_status("", "The others have reached step 6");
    expect_text(text, "\n 0 %s %d %s waiting 6 ", host, ranks[0], gpu_of(0));
    expect_text(text, "\n 1 %s %d %s running 5 ", host, ranks[1], gpu_of(1));

    kill(ranks[0], SIGSTOP);
    text = await_status("", "stopped or cut off");
    expect_text(text, "\n 0 %s %d - silent 6 - step 6 of reducer 0\n", host, ranks[0]);
    expect_text(text, "Not seen from here: rank(s) 1.");
}

Test(status, shows_a_job_that_is_still_joining) {
    pid_t ranks[] = {0, start_rank(1, 3, ""), 0};
    await_status("", " s for rank 0");
    ranks[0] = start_rank(0, 3, "");
    const char *text = await_status("", "for rank 2, which has not joined.");
    expect_text(text, "\n 2 - - - silent - - (has not joined)\n");
    ranks[2] = start_rank(2, 3, "");
    expect_good_end(ranks, 3);
}

Test(status, names_the_missing_rank_of_a_job_that_can_recover) {
    setenv("GRADSYNC_MIN_WORKERS", "2", 1);
    start_rank(0, 3, "");
    start_rank(1, 3, "");
    await_status("", " s for rank 2 to start");
}

/* Ranks 0 and 1 form one pair, and ranks 2 and 3 the other. */
Test(status, blames_no_rank_that_waits_in_another_group) {
    pid_t ranks[4];
    setenv("PAIRS", "1", 1);
    write_file("hold-step2", "");
    start_ranks(ranks, 4);
    const char *text = await_status("", "The others have reached barrier.");
    expect_text(text, "most awaited: rank 2\n");
    expect_text(text, " s barrier in group \"pair\"\n");
    cr_expect_null(strstr(text, "for rank 3"), "%s", text);
}

Test(status, finds_ranks_that_wait_for_each_other) {
    setenv("PAIRS", "1", 1);
    start_rank(0, 2, "");
    start_rank(1, 2, "OMITS_BARRIER=1");
    const char *text = await_status("", "for each other in different groups");
    expect_text(text, ") is in barrier");
    expect_text(text, ") is in step 1 of reducer 0");
}

Test(status, follows_a_job_through_a_recovery) {
    pid_t ranks[3];
    setenv("GRADSYNC_MIN_WORKERS", "2", 1);
    setenv("MACHINE", "node", 1);
    write_file("hold-step0", "");
    start_ranks(ranks, 3);
    await_status("", "The others have reached step 6");
    kill(ranks[1], SIGKILL);
    const char *text = await_status("", ", and waits for rank 0");
    expect_text(text, "The failure: rank 1 (process %d on node) died", ranks[1]);
    expect_text(text, "\n 1 node %d %s lost 6 ", ranks[1], gpu_of(1));
    expect_text(text, "step 6 of reducer 0 (recovering)\n");

    unlink("hold-step0");
    text = await_status("", "The job has lost 1 of its 3 ranks, started as rank 1.");
    expect_text(text, "\n 1 (was 2) node %d ", ranks[2]);
    expect_text(text, " 2 ranks, ");
    expect_text(text, ", 1 recovery");
    ranks[1] = start_rank(1, 3, "GRADSYNC_REPLACEMENT=1");
    await_status("--json", "\"recoveries\": 2");
    expect_good_end(ranks, 3);
}

Test(status, shows_a_single_rank_and_keeps_names_plain) {
    setenv("MACHINE", "a\033[2J\"\n%s", 1);
    write_file("hold-step0", "");
    pid_t rank = start_rank(0, 1, "");
    expect_text(await_status("", "running 5"), "\n 0 a?[2J\"?%%s %d ", rank);
    expect_text(ask("--json"), "\"host\": \"a?[2J\\\"?%%s\"");
}

Test(status, a_large_job_takes_a_few_lines) {
    pid_t ranks[40];
    if (tests_cuda())
        cr_skip_test("gpusim has fewer GPUs");
    write_file("hold-step7", "");
    start_ranks(ranks, 40);
    const char *text = await_status("", " 39 waiting 6 ");
    expect_text(text, "\n 0-6,8-39 ");
    expect_text(text, " %d - running 5 ", ranks[7]);
    cr_expect_null(strstr(text, "\n 39 "));
    expect_text(ask("--all"), "\n 39 ");
    expect_text(ask("--json"), "{\"rank\": 39, ");
}

Test(status, watching_ends_with_its_reader_and_a_stalled_one_holds_up_nobody) {
    pid_t ranks[2];
    start_ranks(ranks, 2);
    await_status("", "steps/s");
    outcome result = shell("gradsync status --watch --json | head -n 2 | grep -c '%s'", command);
    cr_expect_str_eq(result.out, "2\n");
    pid_t reader = shell_start("exec gradsync status --watch >watched");
    while (shell("test -s watched").status != 0)
        gs_sleep(0.01);
    kill(reader, SIGSTOP);
    expect_good_end(ranks, 2);
}

Test(status, another_user_sees_nothing) {
    if (geteuid() != 0)
        cr_skip_test("only root can become another user");
    start_rank(0, 1, "");
    await_status("", "steps/s");
    /* The other user may be unable to reach the build directory. */
    outcome result = shell("d=$(dirname $(command -v gradsync)); chmod 755 .; "
                           "cp $d/gradsync $d/libgradsync.so.0 .; LD_LIBRARY_PATH=. "
                           "setpriv --reuid 65534 ./gradsync status --json");
    assert_status(result, 0);
    cr_expect_str_eq(result.out, "{\"jobs\": []}\n");
}
