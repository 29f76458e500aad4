/* Ranks that die, stall, leave or abort. Ranks join with a timeout far above PROMPT_S. */
#include "harness/suite.h"

#include <pthread.h>
#include <unistd.h>

static const char *name_of(int rank) {
    static char name[24];
    snprintf(name, sizeof name, "rank %d", rank);
    return name;
}

static model two_buckets(void) {
    return MODEL(CONFIG(.bucket_bytes = 400, .measure_norm = true), F32(100), F32(100));
}

static void die_within_a_step(model net, int survivors) {
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    await_announcements(survivors);
    sleep_for(0.1);
    lose_rank(SIGKILL, 0);
}

RANK_TEST(failures, a_dead_rank_is_named_and_the_weights_survive, .ranks = {2, 3}, .variants = 2) {
    int victim = me.variant ? 0 : me.size - 1;
    model net = two_buckets();
    tensor weights = new_filled(GRADSYNC_F32, 100, 10);
    fill_model(net, 1);
    finish_step(net);
    update(weights, net, 0);
    fill_model(net, 1);
    if (me.rank == victim)
        die_within_a_step(net, me.size - 1);

    double start = now();
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    announce();
    gradsync_status status = gradsync_reducer_finish(net.reducer, me.stream);
    if (status == GRADSYNC_OK)
        update(weights, net, 0);
    /* No call of the library is there to notice the failure. */
    me.memory->synchronize(me.stream);
    CHECK_AT_MOST(now() - start, PROMPT_S);

    gradsync_result result = {.struct_size = sizeof result};
    FAILS(gradsync_reducer_result(net.reducer, &result), GRADSYNC_ERR_PEER, name_of(victim));
    SAME_ERROR_ON_ALL_RANKS();
    CHECK(!result.apply);
    CHECK_ALL(weights, 9);
    if (status == GRADSYNC_OK)
        CHECK_EQ(verdict_of(net).apply, 0);
}

RANK_TEST(failures, a_death_is_noticed_between_calls_and_then_repeated, .ranks = {3}) {
    model net = two_buckets();
    GOOD_STEP(net, 1);
    meet();
    if (me.rank == 1)
        lose_rank(SIGKILL, 0);
    FAILS(await_failure(), GRADSYNC_ERR_PEER, "rank 1");
    char first[2048];
    snprintf(first, sizeof first, "%s", gradsync_last_error());

    gradsync_group_abort(me.group, "too late to be the first failure");
    const gradsync_status statuses[] = {
        gradsync_sync_gradients(me.group, net.tensors[0].data, 100, me.stream),
        gradsync_all_reduce_scalars(me.group, &(double){1}, 1, GRADSYNC_SUM),
        gradsync_barrier(me.group),
        gradsync_wait(me.group),
        gradsync_reducer_ready(net.reducer, 0, 1, me.stream),
        gradsync_reducer_finish(net.reducer, me.stream),
        gradsync_reducer_broadcast(net.reducer, 0, me.stream),
        gradsync_reducer_replan(net.reducer),
        gradsync_reducer_create(me.group, NULL, &(gradsync_reducer *){NULL}),
    };
    for (size_t i = 0; i < COUNT_OF(statuses); i++)
        CHECK_THAT(statuses[i] == GRADSYNC_ERR_PEER, "call %zu gave %d", i, statuses[i]);
    CHECK(!strcmp(gradsync_last_error(), first));
    CHECK(gradsync_rank(me.group) == me.rank && gradsync_num_workers(me.group) == 3);
    CHECK(state_of(net).current_step == 1 && stats_of(net).num_buckets == 2);
}

RANK_TEST(failures, a_dead_ranks_children_do_not_hide_its_death, .ranks = {2}, .variants = 2) {
    GOOD_STEP(two_buckets(), 1);
    meet();
    if (me.rank != me.variant) {
        FAILS(await_failure(), GRADSYNC_ERR_PEER, name_of(me.variant));
        announce();
        return;
    }
    if (fork() == 0) {
        alarm(2 * (unsigned)PROMPT_S);
        await_announcements(1);
        _exit(0);
    }
    lose_rank(SIGKILL, 0);
}

RANK_TEST(failures, a_child_that_exits_is_no_failure, .ranks = {2}) {
    model net = two_buckets();
    if (fork() == 0)
        _exit(0);
    sleep_for(0.2);
    GOOD_STEP(net, 1);
}

RANK_TEST(failures, a_rank_that_left_is_named_with_its_last_step, .ranks = {2}, .variants = 2) {
    model net = two_buckets();
    for (int step = 1; step <= 3; step++)
        GOOD_STEP(net, step);
    if (me.rank == me.variant)
        return;
    double start = now();
    FAILS(try_step(net), GRADSYNC_ERR_PEER, name_of(me.variant), "left", "step 3");
    CHECK_AT_MOST(now() - start, PROMPT_S);
}

RANK_TEST(failures, leaving_in_good_order_fails_nothing, .ranks = {3}, .variants = 2) {
    model net = two_buckets();
    backward(net, 1);
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    if (me.rank == me.variant)
        return;
    sleep_for(0.4);
    CHECK(result_of(net).apply);
    CHECK_AVERAGED(net, 1);
    OK(gradsync_wait(me.group));
    OK(gradsync_group_status(me.group));
}

RANK_TEST(failures, a_rank_may_be_late_by_less_than_the_timeout, .ranks = {2}, .variants = 2) {
    model net = two_buckets();
    if (me.variant) {
        OK(gradsync_set_timeout(me.group, 0.2));
        OK(gradsync_set_timeout(me.group, INFINITY));
    }
    sleep_for(0.6 * me.rank);
    GOOD_STEP(net, 1);
}

RANK_TEST(failures, idle_ranks_do_not_time_out, .ranks = {2}) {
    model net = two_buckets();
    GOOD_STEP(net, 1);
    OK(gradsync_set_timeout(me.group, 0.2));
    sleep_for(0.8);
    OK(gradsync_set_timeout(me.group, 60));
    GOOD_STEP(net, 2);
}

RANK_TEST(failures, a_stopped_rank_is_named_at_the_timeout, .ranks = {2, 3}, .variants = 2) {
    const double timeout_s = 1.5;
    int victim = me.variant ? 0 : 1;
    model net = two_buckets();
    GOOD_STEP(net, 1);
    OK(gradsync_set_timeout(me.group, timeout_s));
    meet();
    if (me.rank == victim)
        lose_rank(SIGSTOP, 0);
    double start = now();
    gradsync_status status = gradsync_reducer_finish(net.reducer, me.stream);
    me.memory->synchronize(me.stream);
    FAILS(status ? status : gradsync_wait(me.group), GRADSYNC_ERR_TIMEOUT, name_of(victim),
          "step 1");
    CHECK(now() - start > timeout_s / 2 && now() - start < timeout_s + PROMPT_S);
    CHECK_EQ(verdict_of(net).apply, 0);
}

RANK_TEST(failures, a_rank_that_never_calls_is_named_and_told, .ranks = {3}) {
    OK(gradsync_set_timeout(me.group, 1));
    meet();
    FAILS(me.rank == 2 ? await_failure() : gradsync_barrier(me.group), GRADSYNC_ERR_TIMEOUT,
          "rank 2");
    SAME_ERROR_ON_ALL_RANKS();
}

RANK_TEST(failures, the_timeout_can_come_from_the_environment, .ranks = {2}, .joins_itself = true) {
    prepare_device();
    meet();
    me.config.timeout_s = 0;
    set_number("GRADSYNC_TIMEOUT", me.rank ? 600 : (long long)plus_connecting(3));
    OK(join());
    if (me.rank == 0) {
        FAILS(gradsync_barrier(me.group), GRADSYNC_ERR_TIMEOUT, "rank 1");
        announce();
        return;
    }
    await_announcements(1);
    FAILS(await_failure(), GRADSYNC_ERR_TIMEOUT, "rank 1");
}

enum {
    PEER_EXITED,
    PEER_SLEEPS,
    PEER_STOPPED,
    PEER_IN_COLLECTIVE,
    PEER_SLEEPS_THROUGH_COLLECTIVE,
    PEER_STATES
};

static void keep_peer_busy(tensor data) {
    if (me.variant == PEER_EXITED)
        _exit(0);
    if (me.variant == PEER_STOPPED)
        lose_rank(SIGSTOP, 0);
    if (me.variant == PEER_IN_COLLECTIVE) {
        gradsync_status status = gradsync_sync_gradients(me.group, data.data, 10, me.stream);
        FAILS(status ? status : gradsync_wait(me.group), GRADSYNC_ERR_PEER, "rank 0");
    }
    await_announcements(1);
}

RANK_TEST(failures, destroy_returns_whatever_the_other_rank_does, .ranks = {2},
          .variants = PEER_STATES) {
    tensor data = new_filled(GRADSYNC_F32, 10, 1);
    GOOD_STEP(two_buckets(), 1);
    OK(gradsync_set_timeout(me.group, me.rank ? 60 : 1));
    meet();
    if (me.rank == 1) {
        keep_peer_busy(data);
        return;
    }
    sleep_for(0.1);
    double start = now();
    if (me.variant == PEER_SLEEPS_THROUGH_COLLECTIVE)
        (void)gradsync_sync_gradients(me.group, data.data, 10, me.stream);
    leave();
    CHECK_AT_MOST(now() - start, PROMPT_S);
    announce();
}

static void *abort_soon(void *group) {
    sleep_for(0.2);
    gradsync_group_abort(group, "the disk is full");
    return NULL;
}

RANK_TEST(failures, abort_from_another_thread_releases_every_rank, .ranks = {3}) {
    model net = two_buckets();
    backward(net, 1);
    pthread_t thread;
    bool aborts = me.rank == 1;
    meet();
    if (aborts)
        CHECK(pthread_create(&thread, NULL, abort_soon, me.group) == 0);
    double start = now();
    FAILS(me.rank == 2 ? await_failure() : try_step(net), GRADSYNC_ERR_ABORTED, "the disk is full",
          "rank 1");
    CHECK_AT_MOST(now() - start, PROMPT_S);
    SAME_ERROR_ON_ALL_RANKS();
    if (aborts)
        pthread_join(thread, NULL);
}

/* The first tensor's transfer is queued when the second's, of a new size, waits to connect. */
RANK_TEST(failures, the_tensors_are_the_callers_again_when_a_broadcast_fails, .ranks = {2}) {
    model net = MODEL(CONFIG(.bucket_bytes = 40, .in_place_bytes = 1000), F32(10), F32(100000));
    tensor small = new_filled(GRADSYNC_F32, 10, 1);
    OK(gradsync_broadcast(me.group, small.data, 10, GRADSYNC_F32, 0, me.stream));
    OK(gradsync_barrier(me.group));
    if (me.rank == 0) {
        abort_soon(me.group);
        return;
    }
    gradsync_status status = gradsync_reducer_broadcast(net.reducer, 0, me.stream);
    fill_model(net, 7);
    FAILS(status ? status : await_failure(), GRADSYNC_ERR_ABORTED, "disk");
    CHECK_ALL(net.tensors[0], 7);
    CHECK_ALL(net.tensors[1], 7);
}

RANK_TEST(failures, abort_works_on_one_rank_and_without_a_reason, .ranks = {1}) {
    model net = two_buckets();
    gradsync_group_abort(me.group, NULL);
    FAILS(gradsync_group_status(me.group), GRADSYNC_ERR_ABORTED, "abort");
    FAILS(try_step(net), GRADSYNC_ERR_ABORTED, "abort");
}

RANK_TEST(failures, ranks_that_abort_at_once_report_one_reason, .ranks = {4}) {
    meet();
    gradsync_group_abort(me.group, name_of(me.rank));
    FAILS(await_failure(), GRADSYNC_ERR_ABORTED, "aborted the group");
    SAME_ERROR_ON_ALL_RANKS();
}

RANK_TEST(failures, the_survivors_can_make_a_new_group, .ranks = {3}) {
    model net = two_buckets();
    GOOD_STEP(net, 1);
    meet();
    if (me.rank == 2)
        lose_rank(SIGKILL, 0);
    FAILS(try_step(net), GRADSYNC_ERR_PEER, "rank 2");
    leave();

    me.size = 2;
    set_number("WORLD_SIZE", 2);
    set_number("LOCAL_WORLD_SIZE", 2);
    OK(join());
    GOOD_STEP(two_buckets(), 2);
}

RANK_TEST(failures, destroying_a_reducer_within_a_step_releases_the_others, .ranks = {2}) {
    tensor layers[] = {new_filled(GRADSYNC_F32, 100, 1), new_filled(GRADSYNC_F32, 100, 1)};
    model net = {NULL, layers, 2};
    OK(gradsync_reducer_create(me.group, &CONFIG(.bucket_bytes = 400), &net.reducer));
    add_layer(net.reducer, 0, layers[0]);
    add_layer(net.reducer, 1, layers[1]);
    OK(gradsync_reducer_ready(committed(net).reducer, 0, 1, me.stream));
    meet();
    double start = now();
    if (me.rank == 0)
        FAILS(try_step(net), GRADSYNC_ERR_ABORTED, "rank 1", "middle of a step");
    gradsync_reducer_destroy(net.reducer);
    FAILS(gradsync_group_status(me.group), GRADSYNC_ERR_ABORTED, "rank 1");
    CHECK_AT_MOST(now() - start, PROMPT_S);
}

RANK_TEST(failures, a_finish_that_fails_does_not_leave_the_last_verdict, .ranks = {1, 2}) {
    model net = two_buckets();
    GOOD_STEP(net, 1);
    CHECK(verdict_of(net).apply);
    meet();
    gradsync_group_abort(me.group, "stop");
    FAILS(gradsync_reducer_finish(net.reducer, me.stream), GRADSYNC_ERR_ABORTED, "stop");
    CHECK(!verdict_of(net).apply);
}
