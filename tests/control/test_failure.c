/* Ranks that fail, die, stop or are late. */
#include "job.h"

#include "control/internal.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int victim;
static void (*misfortune)(void);

static void die(void) {
    raise(SIGKILL);
}

static void exit_with_error(void) {
    exit(1);
}

static void stop(void) {
    raise(SIGSTOP);
}

static void outlast_the_others(void) {
    await_end_of(victim == 0);
}

static void linger_if_child(long pid) {
    if (pid != 0)
        die();
    for (int i = 0; i < 1000 && !outcome_of(victim == 0)->has_ended; i++)
        gs_sleep(0.01);
    _exit(0);
}

static void die_after_fork(void) {
    linger_if_child(fork());
}

static void die_after_raw_clone(void) {
    linger_if_child(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
}

static gradsync_status meet_misfortune_after_step_6(gs_control *control, int rank) {
    gs_control_set_timeout(control, 20);
    GS_TRY(gs_control_barrier(control));
    enter_steps(control, 1, 6);
    if (rank == victim) {
        mark_time();
        reach_stage(1);
        misfortune();
        return gs_control_status(control);
    }
    await_stage(1);
    gs_control_set_timeout(control,
                           misfortune == stop || misfortune == outlast_the_others ? 0.4 : INFINITY);
    enter_steps(control, 7, 7);
    return wait_in_vain(control);
}

static void run_with(int unlucky, void (*event)(void)) {
    victim = unlucky;
    misfortune = event;
    job_run((job){.size = 3, .body = meet_misfortune_after_step_6});
}

static void expect_death_is_named(void (*death)(void)) {
    run_with(2, death);
    expect_shared_failure(2, GRADSYNC_ERR_PEER, 3,
                          "rank 2 (process |on node0) died; its last call was step 6 ");
    run_with(0, death);
    expect_shared_failure(0, GRADSYNC_ERR_PEER, 3,
                          "rank 0 (process |died; its last call was step 6 ");
}

Test(death, is_named_with_the_last_call_whatever_the_timeout) {
    expect_death_is_named(die);
}

Test(death, includes_exiting_with_an_error) {
    expect_death_is_named(exit_with_error);
}

Test(death, is_named_though_a_forked_child_lives) {
    expect_death_is_named(die_after_fork);
}

Test(death, is_named_though_a_raw_clone_holds_the_sockets) {
    expect_death_is_named(die_after_raw_clone);
}

static gradsync_status fail_just_before_the_death_shows(gs_control *control, int rank) {
    GS_TRY(gs_control_barrier(control));
    if (rank == 2)
        stop();
    if (rank == 0)
        return wait_in_vain(control);
    await_stage(1);
    return gs_control_fail(control, GRADSYNC_ERR_NCCL, "rank 1: remote process exited");
}

Test(death, overtakes_the_errors_that_it_causes) {
    job_start((job){.size = 3, .body = fail_just_before_the_death_shows});
    cr_assert(process_await_stop(&the_job.processes, 2));
    reach_stage(1);
    gs_sleep(0.05);
    process_kill(&the_job.processes, 2);
    job_finish();
    expect_shared_failure(2, GRADSYNC_ERR_PEER, 3, "rank 2 |died");
}

static gradsync_status fork_and_carry_on(gs_control *control, int rank) {
    pid_t child = fork();
    if (child == 0) {
        REQUIRE(gs_control_barrier(control) == GRADSYNC_ERR_SYSTEM);
        if (rank == 0)
            gs_control_destroy(control);
        _exit(0);
    }
    int how;
    REQUIRE(waitpid(child, &how, 0) == child && how == 0);
    return gs_control_barrier(control);
}

Test(death, of_a_forked_child_harms_nobody) {
    job_run((job){.size = 2, .body = fork_and_carry_on});
    expect_success();
}

Test(timeout, names_a_stopped_rank_and_its_last_call) {
    run_with(1, stop);
    expect_shared_failure(1, GRADSYNC_ERR_TIMEOUT, 2.4,
                          "after 0.4 s waiting for rank 1 |stopped or cut off; its last call was "
                          "step 6 |reached step 7");
    cr_expect_null(strstr(outcome_of(0)->text, "rank 2"));
    cr_expect_leq(outcome_of(0)->destroy_s, 2 + SLACK_S);
}

Test(timeout, names_rank_0_when_it_is_the_stopped_one) {
    run_with(0, stop);
    expect_shared_failure(0, GRADSYNC_ERR_TIMEOUT, 2.4,
                          "waiting for rank 0 |stopped or cut off; its last call was step 6 ");
    cr_expect_leq(outcome_of(1)->destroy_s, 2 + SLACK_S);
}

Test(timeout, names_a_running_rank_that_is_behind_after_one_warning) {
    run_with(1, outlast_the_others);
    expect_shared_failure(-1, GRADSYNC_ERR_TIMEOUT, 2.4,
                          "waiting for rank 1 |running but behind; its last call was step 6 ");
    cr_expect_eq(count_in(outcome_of(2)->log, "warn: still waiting for rank 1 "), 1, "%s",
                 outcome_of(2)->log);
    cr_expect_eq(count_in(outcome_of(1)->log, "warn: "), 0);
}

static gradsync_status stall_within_a_call(gs_control *control, int rank) {
    enter_steps(control, 1, 1);
    gs_control_add_progress(control, rank == victim ? 4 : 5);
    GS_TRY(gs_control_barrier(control));
    gs_control_set_timeout(control, 0.2);
    return wait_in_vain(control);
}

Test(timeout, tells_ranks_in_one_call_apart_by_their_progress) {
    victim = 2;
    job_run((job){.size = 3, .body = stall_within_a_call});
    expect_shared_failure(-1, GRADSYNC_ERR_TIMEOUT, 3, "waiting for rank 2 |behind");
    victim = -1;
    job_run((job){.size = 3, .body = stall_within_a_call});
    expect_shared_failure(-1, GRADSYNC_ERR_TIMEOUT, 3, "the transfer itself|step 1");
}

static gradsync_status idle_while_one_is_stopped(gs_control *control, int rank) {
    gs_control_set_timeout(control, 0.1);
    if (rank == victim)
        stop();
    await_stage(1);
    gs_control_set_timeout(control, 20);
    return gs_control_barrier(control);
}

Test(timeout, fails_nobody_who_is_not_waiting) {
    for (victim = 0; victim < 2; victim++) {
        job_start((job){.size = 2, .body = idle_while_one_is_stopped});
        cr_assert(process_await_stop(&the_job.processes, victim));
        gs_sleep(0.4);
        process_continue(&the_job.processes, victim);
        reach_stage(1);
        job_finish();
        expect_success();
    }
}

static gradsync_status abort_at_once(gs_control *control, int rank) {
    return gs_control_fail(control, GRADSYNC_ERR_ABORTED, "rank %d aborted: \033[2J\nbad", rank);
}

Test(failure, rival_proposals_end_in_the_same_plain_message) {
    job_run((job){.size = 6, .body = abort_at_once});
    expect_shared_failure(-1, GRADSYNC_ERR_ABORTED, 2, "aborted: ?[2J?bad");
    cr_expect_null(strchr(outcome_of(3)->log, '\033'));
}

static void count_notice(void *control) {
    (void)control;
    gs_sleep(0.02);
    the_job.shared->stage++;
}

static gradsync_status run_out_of_memory(gs_control *control, int rank) {
    gs_control_on_failure(control, count_notice, control);
    GS_TRY(gs_control_barrier(control));
    if (rank == 1)
        gs_control_fail(control, GRADSYNC_ERR_MEMORY, "rank 1: out of memory");
    else
        wait_in_vain(control);
    gs_control_await_notified(control);
    REQUIRE(the_job.shared->stage == the_job.size);
    return gs_control_fail(control, GRADSYNC_ERR_CUDA, "a later failure");
}

Test(failure, of_one_rank_is_a_failed_peer_to_the_others_and_all_are_notified_once) {
    job_run((job){.size = 4, .body = run_out_of_memory});
    expect_shared_failure(1, GRADSYNC_ERR_PEER, 3, "rank 1: out of memory");
    expect_failure(1, GRADSYNC_ERR_MEMORY, 3, "rank 1: out of memory");
}

static void notify_slowly(void *has_begun) {
    *(atomic_bool *)has_begun = true;
    gs_sleep(0.1);
}

static gradsync_status ask_during_notify(gs_control *control, int rank) {
    static atomic_bool has_begun;
    gs_control_on_failure(control, notify_slowly, &has_begun);
    if (rank == 1) {
        await_stage(1);
        return gs_control_fail(control, GRADSYNC_ERR_ABORTED, "rank 1 gave up");
    }
    reach_stage(1);
    while (!has_begun)
        gs_sleep(0.001);
    return gs_control_status(control);
}

Test(failure, no_status_is_ok_once_the_backend_has_been_notified) {
    job_run((job){.size = 2, .body = ask_during_notify});
    expect_shared_failure(-1, GRADSYNC_ERR_ABORTED, 1, "rank 1 gave up");
}

Test(failure, a_rank_alone_fails_and_times_out_too) {
    job_run((job){.size = 1, .timeout_s = 0.05, .body = abort_at_once});
    expect_shared_failure(-1, GRADSYNC_ERR_ABORTED, 1, "rank 0 aborted");
    job_run((job){.size = 1, .body = stall_within_a_call});
    expect_shared_failure(-1, GRADSYNC_ERR_TIMEOUT, 2, "rank 0's own work");
}

static gradsync_status fail_while_the_hubs_log_is_full(gs_control *control, int rank) {
    int ends[2];
    REQUIRE(pipe2(ends, O_NONBLOCK) == 0);
    while (write(ends[1], (char[4096]){0}, 4096) > 0)
        continue;
    REQUIRE(rank > 0 || dup2(ends[1], STDERR_FILENO) >= 0);
    GS_TRY(gs_control_barrier(control));
    if (rank > 0) {
        await_stage(1);
        return gs_control_fail(control, GRADSYNC_ERR_ABORTED, "rank 1 gave up");
    }
    reach_stage(1);
    while (control->failure.status == GRADSYNC_OK)
        gs_sleep(0.001);
    gs_control_await_notified(control);
    REQUIRE(gs_log_is_pending(control->failure.log_line));
    return gs_control_status(control);
}

Test(failure, the_hub_goes_on_serving_while_its_log_line_is_blocked) {
    job_run((job){.size = 2, .body = fail_while_the_hubs_log_is_full});
    expect_failure(1, GRADSYNC_ERR_ABORTED, 1, "rank 1 gave up");
    cr_expect_eq(outcome_of(0)->status, GRADSYNC_ERR_ABORTED);
}

/* ---- Heartbeats ------------------------------------------------------------------------------ */

static const double silence_s = 2;

/* No rank waits for another. Each is first idle for longer than the limit, which is no failure. */
static gradsync_status idle_and_then_stop(gs_control *control, int rank) {
    gs_control_outlive_ranks(control, silence_s);
    GS_TRY(watch_status(control, 1.5 * silence_s));
    GS_TRY(gs_control_barrier(control));
    if (rank == victim) {
        mark_time();
        stop();
    }
    return watch_status(control, 20);
}

Test(heartbeat, a_silent_rank_fails_a_group_that_can_recover) {
    victim = 2;
    job_run((job){.size = 3, .body = idle_and_then_stop});
    expect_shared_failure(victim, GRADSYNC_ERR_TIMEOUT, silence_s, "rank 2|silent for 2 s");
}

Test(heartbeat, so_does_a_silent_rank_0) {
    victim = 0;
    job_run((job){.size = 3, .body = idle_and_then_stop});
    expect_shared_failure(victim, GRADSYNC_ERR_TIMEOUT, silence_s, "rank 0|silent for 2 s");
}
