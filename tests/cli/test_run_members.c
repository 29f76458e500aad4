/* Jobs that lose ranks, launchers and machines, and jobs that meet another job's processes. The
 * machines are host names on loopback. */
#include "shell.h"

#include "base/system.h"
#include "net/net.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void enter(void) {
    char port[16];
    shell_enter();
    snprintf(port, sizeof port, "%d", gs_free_port(true));
    setenv("PORT", port, 1);
    setenv("GRADSYNC_TOKEN", "shared", 1);
    setenv("GRADSYNC_TIMEOUT", "20", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
}

TestSuite(one_machine, .init = enter, .fini = shell_leave, .timeout = 90);
TestSuite(machines, .init = enter, .fini = shell_leave, .timeout = 90);

/* Ranks join far sooner than this, and a silent one is noticed after it. */
static void use_short_timeout(void) {
    setenv("GRADSYNC_TIMEOUT", "3", 1);
}

/* Returns the process that is the rank once the job has this size, and forgets it. */
static pid_t await_member(int rank, int size) {
    char kind[32], path[48];
    snprintf(kind, sizeof kind, "of%d-", size);
    snprintf(path, sizeof path, "%s%d", kind, rank);
    pid_t pid = recorded_pid(kind, rank);
    unlink(path);
    return pid;
}

/* Returns the log, once the process has ended with this status. */
static const char *await_end(pid_t pid, const char *log, int status) {
    int found = shell_wait(pid).status;
    const char *text = shell("cat %s", log).out;
    cr_assert_eq(found, status, "status %d:\n%s", found, text);
    return text;
}

static const char *finish(pid_t pid, const char *log) {
    write_file("stop", "");
    return await_end(pid, log, 0);
}

/* Unlike the macro, this evaluates its arguments once. */
static void assert_logged(const char *log, const char *part) {
    assert_contains(log, part);
}

static pid_t parent_of(pid_t pid) {
    pid_t parent;
    gs_process_state(pid, &parent);
    cr_assert_gt(parent, 1);
    return parent;
}

/* ---- One machine ----------------------------------------------------------------------------- */

static pid_t run_alone(const char *options) {
    return shell_start("exec gradsync run %s survivor >log 2>&1", options);
}

Test(one_machine, a_frozen_rank_is_killed_and_the_launcher_ends) {
    use_short_timeout();
    pid_t launcher = run_alone("-n 3 --min-ranks 2");
    await_member(0, 3);
    await_member(1, 3);
    kill(await_member(2, 3), SIGSTOP);
    await_member(0, 2);
    assert_logged(finish(launcher, "log"), "killing rank 2");
}

/* The job needs every rank, so it cannot leave this one out by itself. */
Test(one_machine, a_frozen_rank_that_the_job_waits_for_is_replaced) {
    setenv("GRADSYNC_TIMEOUT", "6", 1);
    pid_t launcher = run_alone("-n 2 --restarts 1");
    await_member(1, 2);
    pid_t frozen = await_member(0, 2);
    kill(frozen, SIGSTOP);
    cr_assert_neq(await_member(0, 2), frozen);
    assert_logged(finish(launcher, "log"), "rank 0 ends as 0 of 2");
}

Test(one_machine, a_replacement_may_be_slow_to_recover) {
    pid_t launcher = run_alone("-n 2 --min-ranks 1 --restarts 1");
    await_member(1, 2);
    pid_t victim = await_member(0, 2);
    write_file("hold-recover", "");
    unlink("made0");
    kill(victim, SIGKILL);
    recorded_pid("made", 0);
    await_member(1, 1);
    unlink("hold-recover");
    await_member(0, 2);
    assert_logged(finish(launcher, "log"), "rank 0 ends as 0 of 2");
}

Test(one_machine, a_rank_that_leaves_a_running_job_is_replaced) {
    pid_t launcher = run_alone("-n 2 --restarts 1");
    await_member(0, 2);
    kill(await_member(1, 2), SIGUSR1);
    await_member(1, 2);
    assert_logged(finish(launcher, "log"), "rank 1 has left the job");
}

/* One of the two exits before the others fail, and one after. */
Test(one_machine, ranks_that_the_job_went_on_without_have_not_finished_it) {
    write_file("hold-exit3", "");
    pid_t launcher = run_alone("-n 4 --min-ranks 2");
    await_member(0, 4);
    await_member(1, 4);
    pid_t leaving[] = {await_member(2, 4), await_member(3, 4)};
    kill(leaving[0], SIGUSR1);
    await_member(3, 3);
    kill(leaving[1], SIGUSR1);
    pid_t staying[] = {await_member(0, 2), await_member(1, 2)};
    kill(staying[0], SIGKILL);
    kill(staying[1], SIGKILL);
    unlink("hold-exit3");
    await_end(launcher, "log", 128 + SIGKILL);
}

/* Ranks 1 and 2 freeze with and without their group, while rank 0 is only slow. */
Test(one_machine, a_rank_that_freezes_at_the_end_is_killed_and_a_slow_one_is_not) {
    use_short_timeout();
    write_file("hold-end0", "");
    write_file("hold-end1", "");
    write_file("hold-exit2", "");
    write_file("stop", "");
    pid_t launcher = run_alone("-n 4 --min-ranks 2");
    pid_t frozen[] = {recorded_pid("ended", 1), recorded_pid("closed", 2)};
    kill(frozen[0], SIGSTOP);
    kill(frozen[1], SIGSTOP);
    for (double deadline = gs_now() + PATIENCE_S; !kill(frozen[0], 0) || !kill(frozen[1], 0);) {
        cr_assert(gs_now() < deadline, "a frozen rank is still there");
        gs_sleep(0.01);
    }
    unlink("hold-end0");
    const char *log = await_end(launcher, "log", 0);
    assert_contains(log, "killing rank 1");
    assert_contains(log, "killing rank 2");
    cr_assert_null(strstr(log, "killing rank 0"), "%s", log);
}

Test(one_machine, sigterm_to_the_supervisor_stops_the_job) {
    pid_t launcher = run_alone("-n 2 --restarts 1");
    await_member(1, 2);
    kill(parent_of(await_member(0, 2)), SIGTERM);
    cr_assert_null(strstr(await_end(launcher, "log", 128 + SIGTERM), "replacing"));
}

/* ---- Restarts -------------------------------------------------------------------------------- */

#define REFUSED_RESTART "every rank that had the training state is lost"

static void lose_all(int size, const char *options) {
    pid_t launcher = run_alone(options), ranks[2];
    for (int rank = 0; rank < size; rank++)
        ranks[rank] = await_member(rank, size);
    for (int rank = 0; rank < size; rank++)
        kill(ranks[rank], SIGKILL);
    write_file("stop", "");
    assert_logged(await_end(launcher, "log", 128 + SIGKILL), REFUSED_RESTART);
}

Test(one_machine, replacements_of_all_ranks_do_not_start_anew) {
    lose_all(2, "-n 2 --restarts 2");
}

Test(one_machine, nor_does_that_of_a_single_rank) {
    lose_all(1, "-n 1 --restarts 1");
}

Test(one_machine, a_rank_that_dies_before_the_job_has_formed_makes_no_restart) {
    write_file("hold-start", "");
    pid_t launcher = run_alone("-n 2 --restarts 1");
    pid_t early = recorded_pid("rank", 1);
    unlink("rank1");
    kill(early, SIGKILL);
    recorded_pid("rank", 1);
    unlink("hold-start");
    assert_logged(finish(launcher, "log"), "rank 1 ends as 1 of 2");
}

Test(one_machine, the_restarts_of_other_launchers_count) {
    write_file("stop", "");
    const char *counts[] = {"TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"};
    for (int i = 0; i < 2; i++) {
        const char *command = "gradsync run -n 2 --min-ranks 2 survivor";
        assert_logged(shell("%s=1 %s", counts[i], command).out, REFUSED_RESTART);
        outcome anew = shell("%s=1 GRADSYNC_REPLACEMENT=0 %s", counts[i], command);
        assert_status(anew, 0);
    }
}

/* The first replacement has found the job before it was lost, and tells the second of it. */
Test(one_machine, replacements_do_not_keep_a_lost_job_alive) {
    use_short_timeout();
    setenv("RESTORES", "1", 1);
    pid_t launcher = run_alone("-n 2 --min-ranks 1 --restarts 3");
    pid_t ranks[] = {await_member(0, 2), await_member(1, 2)};
    write_file("hold-recover", "");
    unlink("made1");
    unlink("rank0");
    kill(ranks[1], SIGKILL);
    recorded_pid("made", 1);
    kill(ranks[0], SIGKILL);
    recorded_pid("rank", 0);
    unlink("hold-recover");
    await_member(0, 2);
    assert_logged(finish(launcher, "log"), "rank 0 ends as 0 of 2");
}

/* ---- Another job ----------------------------------------------------------------------------- */

static pid_t start_by_hand(int rank, const char *command, const char *log) {
    return shell_start("exec env RANK=%d WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=$PORT "
                       "GRADSYNC_MIN_WORKERS=2 %s >>%s 2>&1",
                       rank, command, log);
}

/* Returns rank 0 of a job that has lost rank 2. */
static pid_t start_job_with_a_free_seat(void) {
    pid_t first = start_by_hand(0, "survivor", "log");
    start_by_hand(1, "survivor", "log");
    start_by_hand(2, "survivor", "log");
    await_member(0, 3);
    await_member(1, 3);
    kill(await_member(2, 3), SIGKILL);
    await_member(0, 2);
    return first;
}

static void assert_turned_away(pid_t pid, const char *log, const char *cause) {
    const char *text = await_end(pid, log, 1);
    assert_contains(text, "GRADSYNC_ERR_MISMATCH");
    assert_contains(text, cause);
}

Test(one_machine, a_process_that_was_started_otherwise_is_turned_away) {
    pid_t first = start_job_with_a_free_seat();
    assert_turned_away(start_by_hand(2, "GRADIENT=1000 survivor", "a"), "a", "other variables");
    assert_turned_away(start_by_hand(2, "survivor --rate 3", "b"), "b", "another command line");
    assert_logged(finish(first, "log"), "rank 0 ends as 0 of 2 with 1\n");
}

Test(one_machine, a_second_start_of_the_same_job_is_turned_away) {
    pid_t first = start_job_with_a_free_seat();
    assert_turned_away(start_by_hand(1, "survivor", "a"), "a", "two processes claim rank 1");
    assert_turned_away(start_by_hand(2, "survivor", "b"), "b", "a second job");
    assert_logged(finish(first, "log"), "rank 0 ends as 0 of 2");
}

Test(one_machine, a_replacement_by_hand_is_alike_or_says_what_it_is) {
    pid_t first = start_job_with_a_free_seat();
    start_by_hand(2, "survivor", "log");
    await_member(0, 3);
    await_member(1, 3);
    kill(await_member(2, 3), SIGKILL);
    await_member(0, 2);
    start_by_hand(2, "GRADSYNC_REPLACEMENT=1 GRADIENT=7 survivor --again", "log");
    await_member(2, 3);
    assert_logged(finish(first, "log"), "rank 0 ends as 0 of 3 with 7\n");
}

Test(one_machine, two_jobs_that_start_together_do_not_mix) {
    pid_t first = start_by_hand(0, "survivor", "log");
    pid_t others[] = {start_by_hand(1, "survivor", "a"), start_by_hand(1, "survivor", "b")};
    assert_turned_away(first, "log", "two processes claim rank 1");
    kill(others[0], SIGKILL);
    kill(others[1], SIGKILL);
}

Test(one_machine, a_second_launcher_is_turned_away_with_all_its_replacements) {
    const char *options = "-n 3 --min-ranks 2 --address localhost:$PORT";
    pid_t launcher = run_alone(options);
    await_member(0, 3);
    await_member(1, 3);
    kill(await_member(2, 3), SIGKILL);
    await_member(0, 2);
    pid_t second = shell_start("exec gradsync run --restarts 3 %s survivor >b 2>&1", options);
    assert_turned_away(second, "b", "a second job");
    assert_logged(finish(launcher, "log"), "rank 0 ends as 0 of 2");
}

/* ---- Several machines ------------------------------------------------------------------------ */

/* The library takes this address for a host's name, and so for one that other machines can use. */
#define FIRST_HOST "127.1"

/* The log is named after the machine. */
static pid_t run_on(const char *machine, int node_rank, const char *options) {
    return shell_start("MACHINE=%s exec gradsync run --node-rank %d --address " FIRST_HOST
                       ":$PORT %s survivor >%s 2>&1",
                       machine, node_rank, options, machine);
}

/* No launcher speaks for such a rank. */
static pid_t start_on(const char *machine, int rank, int size) {
    return shell_start("MACHINE=%s RANK=%d WORLD_SIZE=%d MASTER_ADDR=" FIRST_HOST
                       " MASTER_PORT=$PORT GRADSYNC_MIN_WORKERS=1 exec survivor >>%s 2>&1",
                       machine, rank, size, machine);
}

static void await_job(int size) {
    for (int rank = 0; rank < size; rank++)
        await_member(rank, size);
}

static void lose_launcher(int signal) {
    const char *options = "-n 2 --nodes 2 --min-ranks 2";
    pid_t first = run_on("a", 0, options), second = run_on("b", 1, options);
    await_job(4);
    kill(first, signal);
    await_member(2, 2);
    assert_logged(finish(second, "b"), "rank 2 ends as 0 of 2");
}

Test(machines, a_launcher_that_is_killed_brings_word_of_its_ranks) {
    lose_launcher(SIGKILL);
}

Test(machines, a_launcher_that_is_told_to_stop_brings_word_of_its_ranks) {
    lose_launcher(SIGTERM);
}

static void lose_supervisor(bool with_launcher) {
    const char *options = "-n 1 --nodes 2 --min-ranks 1";
    pid_t first = run_on("a", 0, options), second = run_on("b", 1, options);
    await_member(1, 2);
    pid_t supervisor = parent_of(await_member(0, 2));
    gs_sleep(0.5); /* the supervisor reads the rank's view meanwhile */
    kill(supervisor, SIGSTOP);
    if (with_launcher)
        kill(first, SIGKILL);
    kill(supervisor, SIGKILL);
    await_member(1, 1);
    assert_logged(finish(second, "b"), "rank 1 ends as 0 of 1");
}

Test(machines, word_comes_when_the_supervisor_is_killed) {
    lose_supervisor(false);
}

Test(machines, word_comes_when_the_launcher_and_the_supervisor_are_killed) {
    lose_supervisor(true);
}

Test(machines, a_launcher_ends_with_the_job_though_its_only_rank_has_frozen) {
    use_short_timeout();
    write_file("hold-end0", "");
    write_file("hold-end1", "");
    write_file("stop", "");
    const char *options = "-n 1 --nodes 2 --min-ranks 1";
    pid_t first = run_on("a", 0, options), second = run_on("b", 1, options);
    kill(recorded_pid("ended", 1), SIGSTOP);
    unlink("hold-end0");
    await_end(first, "a", 0);
    assert_logged(await_end(second, "b", 0), "killing rank 1");
}

Test(machines, a_frozen_half_is_killed_and_replaced) {
    setenv("GRADSYNC_TIMEOUT", "6", 1);
    const char *options = "-n 1 --nodes 2 --min-ranks 1 --restarts 1";
    pid_t first = run_on("a", 0, options), second = run_on("b", 1, options);
    await_member(1, 2);
    kill(await_member(0, 2), SIGSTOP);
    await_member(0, 2);
    assert_logged(finish(first, "a"), "rank 0 ends as 0 of 2");
    await_end(second, "b", 0);
}

Test(machines, a_launcher_ends_with_the_job_while_its_replacement_starts) {
    const char *options = "-n 1 --nodes 2 --min-ranks 1 --restarts 1";
    pid_t first = run_on("a", 0, options), second = run_on("b", 1, options);
    await_member(0, 2);
    pid_t victim = await_member(1, 2);
    write_file("hold-start", "");
    kill(victim, SIGKILL);
    await_member(0, 1);
    finish(first, "a");
    assert_logged(await_end(second, "b", 0), "finished without the replacement for rank 1");
}

Test(machines, one_replacement_among_fresh_ranks_makes_a_restart) {
    const char *options = "-n 1 --nodes 2 --min-ranks 2";
    pid_t first = run_on("a", 0, options);
    run_on("b", 1, "--restarts 1 -n 1 --nodes 2 --min-ranks 2");
    pid_t ranks[] = {await_member(0, 2), await_member(1, 2)};
    kill(ranks[0], SIGKILL);
    kill(ranks[1], SIGKILL);
    await_end(first, "a", 128 + SIGKILL);
    write_file("stop", "");
    assert_logged(await_end(run_on("c", 0, options), "c", 1), REFUSED_RESTART);
}

Test(machines, a_rank_that_leaves_brings_word_itself) {
    pid_t first = start_on("a", 0, 2), second = start_on("b", 1, 2);
    await_job(2);
    kill(first, SIGUSR1);
    await_member(1, 1);
    assert_logged(finish(second, "b"), "rank 1 ends as 0 of 1");
}

Test(machines, a_second_jobs_launcher_is_no_word_of_a_death) {
    use_short_timeout();
    pid_t first = start_on("a", 0, 2), second = start_on("b", 1, 2);
    await_job(2);
    kill(second, SIGKILL);
    pid_t other =
        shell_start("MACHINE=b exec gradsync run -n 1 --nodes 2 --node-rank 1 --min-ranks 1 "
                    "--address " FIRST_HOST ":$PORT survivor --other >other 2>&1");
    assert_logged(await_end(first, "a", 1), "waiting for a majority");
    assert_turned_away(other, "other", "another command line");
}

/* ---- The witness ----------------------------------------------------------------------------- */

#define ADVICE "GRADSYNC_WITNESS"

Test(machines, a_job_that_cannot_outlive_a_machine_says_so) {
    write_file("stop", "");
    pid_t first = start_on("a", 0, 2), second = start_on("b", 1, 2);
    assert_logged(await_end(first, "a", 0), ADVICE);
    await_end(second, "b", 0);
    first = start_on("c", 0, 3);
    start_on("d", 1, 3);
    start_on("e", 2, 3);
    cr_assert_null(strstr(await_end(first, "c", 0), ADVICE));
}

/* The second job also finds the first one's files. */
Test(machines, with_a_witness_the_larger_or_the_smaller_machine_may_be_lost) {
    setenv("GRADSYNC_WITNESS", "witness", 1);
    for (int loses_larger = 0; loses_larger < 2; loses_larger++) {
        pid_t ranks[] = {start_on("a", 0, 3), start_on("a", 1, 3), start_on("b", 2, 3)};
        await_job(3);
        int survivor = loses_larger ? 2 : 0;
        for (int rank = 0; rank < 3; rank++)
            if ((rank < 2) == loses_larger)
                kill(ranks[rank], SIGKILL);
        await_member(survivor, 2 - loses_larger);
        cr_assert_null(strstr(finish(ranks[survivor], loses_larger ? "b" : "a"), ADVICE));
        if (!loses_larger)
            await_end(ranks[1], "a", 0);
        unlink("stop");
    }
}

/* The side that wakes finds the other gone, as it would find it silent across a partition. */
Test(machines, the_witness_lets_only_one_side_go_on) {
    use_short_timeout();
    setenv("GRADSYNC_WITNESS", "witness", 1);
    pid_t first = start_on("a", 0, 2), second = start_on("b", 1, 2);
    await_job(2);
    kill(first, SIGSTOP);
    await_member(1, 1);
    finish(second, "b");
    kill(first, SIGCONT);
    assert_logged(await_end(first, "a", 1), "the witness has chosen");
}

/* Nothing is left at the first host, and the stopped rank keeps the port at which the job calls. */
Test(machines, a_replacement_finds_the_job_through_the_witness) {
    use_short_timeout();
    setenv("GRADSYNC_WITNESS", "witness", 1);
    pid_t ranks[] = {start_on("a", 0, 3), start_on("b", 1, 3), start_on("c", 2, 3)};
    await_job(3);
    kill(ranks[0], SIGKILL);
    await_member(1, 2);
    await_member(2, 2);
    kill(ranks[1], SIGSTOP);
    await_member(2, 1);
    pid_t replacement = start_on("d", 1, 3);
    await_member(1, 2);
    assert_logged(finish(replacement, "d"), "rank 1 ends as 0 of 2");
}

Test(machines, a_witness_that_hangs_is_named_at_the_timeout) {
    use_short_timeout();
    setenv("GRADSYNC_WITNESS", "witness", 1);
    pid_t first = start_on("a", 0, 2), second = start_on("b", 1, 2);
    await_job(2);
    write_file("hold-storage", "");
    kill(second, SIGKILL);
    const char *log = await_end(first, "a", 1);
    assert_contains(log, "GRADSYNC_ERR_TIMEOUT");
    assert_contains(log, "witness\", which does not answer");
}

Test(machines, a_witness_that_is_not_shared_is_refused) {
    use_short_timeout();
    run_on("a", 0, "-n 1 --nodes 2 --min-ranks 1 --witness here");
    pid_t second = run_on("b", 1, "-n 1 --nodes 2 --min-ranks 1 --witness there");
    assert_logged(await_end(second, "b", 1), "all machines share");
}

Test(machines, all_ranks_or_none_need_a_witness) {
    pid_t first = run_on("a", 0, "-n 1 --nodes 2 --min-ranks 1 --witness here");
    assert_turned_away(start_on("b", 1, 2), "b", "rank 0 has GRADSYNC_WITNESS");
    kill(first, SIGKILL);
}
