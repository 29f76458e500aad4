/* Comparing calls, confirming them, and the set-up collectives. */
#include "job.h"

#include "control/hub/hub.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static gradsync_status make_many_calls(gs_control *control, int rank) {
    gs_sleep(0.05 * rank);
    enter_steps(control, 1, 300000);
    GS_TRY(gs_control_confirm(control));
    return gs_control_barrier(control);
}

Test(calls, equal_calls_pass_however_fast_and_uneven) {
    job_run((job){.size = 3, .body = make_many_calls});
    expect_success();
    cr_expect_str_empty(outcome_of(0)->log);
}

static gradsync_status differ_while_rank_0_sleeps(gs_control *control, int rank) {
    if (rank > 0)
        gs_control_enter(control, &(gs_call){.kind = GS_CALL_ALL_REDUCE, .count = 7 + rank});
    return watch_status(control, 10);
}

Test(calls, a_difference_is_found_though_nobody_waits_and_rank_0_has_not_come_so_far) {
    job_run((job){.size = 3, .body = differ_while_rank_0_sleeps});
    expect_shared_failure(-1, GRADSYNC_ERR_MISMATCH, 2,
                          "rank 1 is in all_reduce of 8 F32|rank 2 is in all_reduce of 9 F32");
}

static int leader;

static gradsync_status differ_far_behind(gs_control *control, int rank) {
    if (rank != leader)
        gs_sleep(0.15);
    enter_steps(control, 1, 4999);
    enter_steps(control, 5000 + (rank != leader), 4 * GS_HISTORY_CALLS);
    return gs_control_confirm(control);
}

Test(calls, both_calls_are_named_when_one_rank_is_far_ahead) {
    job_run((job){.size = 2, .body = differ_far_behind});
    expect_shared_failure(-1, GRADSYNC_ERR_MISMATCH, 3,
                          "rank 0 is in step 5000 |rank 1 is in step 5001 ");
    leader = 1;
    job_run((job){.size = 2, .body = differ_far_behind});
    expect_shared_failure(-1, GRADSYNC_ERR_MISMATCH, 3,
                          "rank 0 is in step 5001 |rank 1 is in step 5000 ");
}

static gradsync_status enter_late(gs_control *control, int rank) {
    if (rank == 2) {
        gs_sleep(0.2);
        reach_stage(1);
    }
    enter_steps(control, 1, 1);
    if (rank == 1) {
        GS_TRY(gs_control_confirm(control));
        REQUIRE(the_job.shared->stage == 1);
    } else {
        await_end_of(1);
    }
    return gs_control_status(control);
}

Test(calls, confirming_waits_for_the_last_rank_but_needs_no_call_from_it) {
    job_run((job){.size = 3, .body = enter_late});
    expect_success();
}

static gradsync_status reach_barrier_after_extra_step(gs_control *control, int rank) {
    enter_steps(control, 1, 3 + (rank == 1));
    return gs_control_barrier(control);
}

Test(calls, a_barrier_needs_the_same_calls_behind_it) {
    job_run((job){.size = 3, .body = reach_barrier_after_extra_step});
    expect_shared_failure(-1, GRADSYNC_ERR_MISMATCH, 2, "rank 0 is in step 3|rank 1 is in step 4");
}

static gradsync_status report_mismatch(gs_control *control, int rank) {
    gs_call own = step_call(2), other = step_call(1);
    return rank == 1 ? gs_control_fail_mismatch(control, 1, &own, 0, &other)
                     : wait_in_vain(control);
}

Test(calls, a_backend_can_report_a_difference) {
    job_run((job){.size = 2, .body = report_mismatch});
    expect_shared_failure(-1, GRADSYNC_ERR_MISMATCH, 2,
                          "rank 0 is in step 1 of reducer 0, but rank 1 is in step 2");
}

static gradsync_status broadcast_pattern(gs_control *control, int rank, size_t size) {
    static unsigned char data[5000002];
    for (size_t i = 0; i <= size; i++)
        data[i] = rank == 0 && i < size ? (unsigned char)(i % 251) : 255;
    GS_TRY(gs_control_broadcast(control, data, size));
    for (size_t i = 0; i <= size; i++)
        REQUIRE(data[i] == (i < size ? i % 251 : 255));
    return GRADSYNC_OK;
}

static gradsync_status gather_pattern(gs_control *control, int rank, size_t size) {
    static char mine[4096], all[MAX_PROCESSES * 4096];
    memset(mine, rank + 1, size);
    GS_TRY(gs_control_gather(control, mine, size, rank == 0 ? all : NULL));
    for (size_t i = 0; rank == 0 && i < size * (size_t)the_job.size; i++)
        REQUIRE(all[i] == (char)(i / size + 1));
    return GRADSYNC_OK;
}

static gradsync_status exchange_everything(gs_control *control, int rank) {
    static const size_t sizes[] = {0, 1, 4095, 4096, 4097, 5000001};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        GS_TRY(broadcast_pattern(control, rank, sizes[i]));
        REQUIRE(gather_pattern(control, rank, gs_min(sizes[i], 4096)) == GRADSYNC_OK);
    }
    for (char round = 1; round < 4; round++) {
        int file = rank == 0 ? memfd_create("shared", MFD_CLOEXEC) : -1;
        REQUIRE(rank != 0 || write(file, &round, 1) == 1);
        GS_TRY(gs_control_share_descriptor(control, &file));
        char seen;
        REQUIRE(pread(file, &seen, 1, 0) == 1 && seen == round);
        REQUIRE(fcntl(file, F_GETFD) == FD_CLOEXEC && close(file) == 0);
    }
    return gs_control_confirm(control);
}

Test(setup, data_and_descriptors_reach_every_rank) {
    for (int size = 1; size <= 5; size += 2) {
        job_run((job){.size = size, .body = exchange_everything});
        expect_success();
    }
}

static gradsync_status broadcast_own_size(gs_control *control, int rank) {
    return broadcast_pattern(control, rank, 100 - (size_t)rank);
}

Test(setup, unequal_sizes_are_a_mismatch_not_an_overrun) {
    job_run((job){.size = 2, .body = broadcast_own_size});
    expect_shared_failure(-1, GRADSYNC_ERR_MISMATCH, 2, "100 bytes|99 bytes");
}

/* ---- Long runs ------------------------------------------------------------------------------- */

static uint64_t far_on;

/* The hub goes first. What is still in flight is older, and is replaced by the next messages. */
static void move_counters_on(gs_control *control, int rank) {
    if (rank > 0)
        await_stage(1);
    pthread_mutex_lock(&control->lock);
    control->calls.history->count = control->calls.agreed = control->calls.progress = far_on;
    control->setup.serial = far_on;
    if (control->hub) {
        control->calls.reference->count = far_on;
        control->hub->open_setup = control->hub->status.status_poll = far_on;
        for (int peer = 0; peer < the_job.size; peer++)
            control->hub->peers[peer].agreed = control->hub->peers[peer].released = far_on;
    }
    pthread_mutex_unlock(&control->lock);
    if (rank == 0)
        reach_stage(1);
}

static gradsync_status fall_behind_after_a_long_run(gs_control *control, int rank) {
    move_counters_on(control, rank);
    for (int round = 1; round <= 4; round++) {
        int value = rank ? 0 : round;
        enter_steps(control, 1, GS_HISTORY_CALLS / 2 + 1);
        GS_TRY(gs_control_confirm(control));
        GS_TRY(gs_control_broadcast(control, &value, sizeof value));
        REQUIRE(value == round);
    }
    gs_control_add_progress(control, rank == 1 ? 1 : 3);
    if (rank == 0)
        await_stage(2);
    else
        reach_stage(2);
    gs_control_set_timeout(control, rank ? 20 : 0.2);
    return wait_in_vain(control);
}

Test(calls, no_count_of_calls_setups_transfers_or_polls_wraps) {
    static const int bits[] = {31, 32, 62};
    for (size_t i = 0; i < sizeof bits / sizeof *bits; i++) {
        far_on = (UINT64_C(1) << bits[i]) - 2;
        job_run((job){.size = 2, .body = fall_behind_after_a_long_run});
        expect_shared_failure(-1, GRADSYNC_ERR_TIMEOUT, 5, "waiting for rank 1|running but behind");
    }
}
