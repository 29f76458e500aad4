/* The harness itself: what makes a job fail or skip, and what a supervisor can do to a rank. */
#include "harness/suite.h"

#include <criterion/redirect.h>

/* The harness prints the logs of the jobs that fail here on purpose. */
TestSuite(host_harness, .init = cr_redirect_stderr);

static job_end end_of(void (*run)(void), int variants) {
    return run_job((job){.run = run, .ranks = {2}, .variants = variants, .joins_itself = true}).end;
}

static void skip_beside_a_failure(void) {
    if (me.rank == 0)
        skip_job();
    CHECK(false);
}

static void skip_then_fail_in_the_next_variant(void) {
    CHECK(me.variant == 0);
    skip_job();
}

static void skip_a_check(void) {
    if (me.rank == 1)
        skip_check("on purpose");
}

Test(host_harness, a_skip_hides_no_failure_and_is_no_pass) {
    cr_expect_eq(end_of(skip_beside_a_failure, 1), JOB_FAILED);
    cr_expect_eq(end_of(skip_then_fail_in_the_next_variant, 2), JOB_FAILED);
    cr_expect_eq(end_of(skip_then_fail_in_the_next_variant, 1), JOB_SKIPPED);
    cr_expect_eq(end_of(skip_a_check, 1), JOB_SKIPPED);
}

static void record_own_rank(void) {
    SAME_ON_ALL_RANKS(&me.rank, sizeof me.rank);
}

static void record_more_on_rank_1(void) {
    for (int i = 0; i <= me.rank; i++)
        SAME_ON_ALL_RANKS(&i, sizeof i);
}

static void record_more_and_say_so(void) {
    record_more_on_rank_1();
    if (me.rank == 0)
        end_records();
}

Test(host_harness, records_are_compared_whole) {
    cr_expect_eq(end_of(record_own_rank, 1), JOB_FAILED);
    cr_expect_eq(end_of(record_more_on_rank_1, 1), JOB_FAILED);
    cr_expect_eq(end_of(record_more_and_say_so, 1), JOB_PASSED);
}

static void compare_nans(void) {
    CHECK_EQ(NAN, NAN);
}

static void find_the_start_of_a_number(void) {
    CHECK_WORDS("rank 12", "rank 1");
}

static void find_the_end_of_a_number(void) {
    CHECK_WORDS("rank 12", "2");
}

static void find_a_later_number(void) {
    CHECK_WORDS("rank 12 and rank 1", "rank 1");
}

Test(host_harness, a_nan_equals_nothing_and_numbers_match_whole) {
    cr_expect_eq(end_of(compare_nans, 1), JOB_FAILED);
    cr_expect_eq(end_of(find_the_start_of_a_number, 1), JOB_FAILED);
    cr_expect_eq(end_of(find_the_end_of_a_number, 1), JOB_FAILED);
    cr_expect_eq(end_of(find_a_later_number, 1), JOB_PASSED);
}

RANK_TEST(supervised, a_stopped_rank_learns_of_the_timeout_when_it_continues, .ranks = {2},
          .supervise = suspend_rank_1) {
    announce();
    await_announcements(3);
    if (me.rank == 1) {
        BREAKS(await_failure(), "timed out", "rank 1");
        return;
    }
    OK(gradsync_set_timeout(me.group, 0.5));
    FAILS(gradsync_barrier(me.group), GRADSYNC_ERR_TIMEOUT, "rank 1");
    announce();
}

static bool replace_rank_1(void) {
    if (!await_announced(2))
        return false;
    kill_rank(1);
    if (!await_announced(3))
        return false;
    restart_rank(1);
    return true;
}

RANK_TEST(supervised, a_restarted_rank_joins_the_survivors_new_group, .ranks = {2},
          .supervise = replace_rank_1) {
    if (!me.restarts) {
        announce();
        FAILS(await_failure(), GRADSYNC_ERR_PEER, "rank 1");
        leave();
        announce();
        OK(join());
    }
    CHECK_EQ(me.restarts, me.rank);
    GOOD_STEP(mixed_model(DEFAULTS), 1);
}
