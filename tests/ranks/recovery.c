/* gradsync_group_recover() among the ranks that are left. */
#include "harness/suite.h"
#include "harness/trainer.h"

#include <pthread.h>
#include <stdatomic.h>

static void recover_after_losing(int victim, const gradsync_tensor *state, size_t count) {
    meet();
    if (me.rank == victim)
        lose_rank(SIGKILL, 0);
    CHECK_EQ(await_failure(), GRADSYNC_ERR_PEER);
    OK(gradsync_group_recover(me.group, state, count, me.stream, NULL));
}

RANK_TEST(recovery, any_rank_may_die, .ranks = {3}, .variants = 4, .joins_itself = true) {
    int victim = me.variant % 2;
    trainer own = start_trainer(2, me.variant / 2);
    int device = gradsync_device(me.group);
    const gradsync_verdict *verdict = gradsync_reducer_verdict(own.net.reducer);
    OK(recover_trainer(&own));
    CHECK_EQ(own.recovery.generation + own.recovery.lost + own.recovery.joined, 0);
    train_until(&own, 3);
    meet();
    if (me.rank == victim)
        lose_rank(SIGKILL, 0);
    train_until(&own, 12);
    CHECK_EQ(gradsync_rank(me.group), me.rank - (me.rank > victim));
    CHECK_EQ(gradsync_num_workers(me.group), 2);
    CHECK_EQ(gradsync_local_rank(me.group), me.rank);
    CHECK_EQ(gradsync_device(me.group), device);
    CHECK(gradsync_reducer_verdict(own.net.reducer) == verdict);
    CHECK(own.recovery.generation == 1 && own.recovery.lost == 1 && own.recovery.joined == 0);
    CHECK_EQ(stats_of(own.net).exchanges, 12);
    CHECK_EQ(count_lost_steps(&own), 0);
    check_replicas_agree(&own);
}

RANK_TEST(recovery, the_last_rank_goes_on_alone, .ranks = {3}, .joins_itself = true) {
    trainer own = start_trainer(1, true);
    OK(recover_trainer(&own));
    train_until(&own, 2);
    meet();
    if (me.rank < 2)
        lose_rank(SIGKILL, 0);
    train_until(&own, 5);
    CHECK(!gradsync_is_distributed(me.group));
    CHECK_EQ(own.recovery.lost, 2);
    CHECK_EQ(count_lost_steps(&own), 0);
}

RANK_TEST(recovery, without_min_workers_it_broadcasts_and_a_failure_stays, .ranks = {1, 2}) {
    static const char *const names[] = {"f32", "f16", "bf16", "f64", "i32", "i64", "u8"};
    tensor views[COUNT_OF(names)];
    gradsync_tensor state[COUNT_OF(names) + 2];
    int64_t position = 5 + me.rank;
    for (gradsync_dtype dtype = 0; dtype < COUNT_OF(names); dtype++) {
        views[dtype] = new_view(dtype, 4099, (size_t)me.rank + 1);
        fill(views[dtype], 3);
        fill(slice(views[dtype], 4098, 1), 3 + me.rank);
        state[dtype] = state_tensor(names[dtype], views[dtype]);
    }
    state[COUNT_OF(names)] = state_tensor("empty", new_tensor(GRADSYNC_F32, 0));
    state[COUNT_OF(names) + 1] = state_tensor("position", (tensor){&position, 1, GRADSYNC_I64});
    state[COUNT_OF(names) + 1].on_host = true;
    OK(gradsync_group_recover(me.group, state, COUNT_OF(state), me.stream, NULL));
    CHECK_EQ(position, 5);
    for (size_t i = 0; i < COUNT_OF(views); i++) {
        CHECK_ALL(views[i], 3);
        CHECK_NEIGHBOURS(views[i]);
    }
    meet();
    if (me.rank == 1)
        lose_rank(SIGKILL, 0);
    if (me.size == 1)
        return;
    await_failure();
    FAILS(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL), GRADSYNC_ERR_PEER, "rank 1");
}

/* Rank 0 completes the exchange, but hears of the failure before it has updated. */
RANK_TEST(recovery, equal_counts_do_not_hide_a_missed_update, .ranks = {3}, .joins_itself = true) {
    setenv("GRADSYNC_LOG", "info", true);
    trainer own = start_trainer(2, true);
    OK(recover_trainer(&own));
    train_until(&own, 2);
    if (me.rank == 0) {
        for (size_t id = 0; id < TRAINED_TENSORS; id++)
            fill(own.net.tensors[id], id == COUNTS);
        fill(slice(own.net.tensors[MARKS], 2, 1), 1);
        OK(gradsync_reducer_finish(own.net.reducer, me.stream));
        OK(gradsync_wait(me.group));
    } else {
        OK(train_step(&own));
    }
    gradsync_tensor state[] = {own.state[0], own.state[1], own.state[2],
                               state_tensor("frozen", new_filled(GRADSYNC_F32, 999, 1))};
    recover_after_losing(2, state, COUNT_OF(state));
    CHECK_EQ(state_of(own.net).current_step, 3);
    CHECK_EQ(count_lost_steps(&own), 0);
    check_replicas_agree(&own);
    CHECK_WORDS(own_log(), "rank 1 had got furthest, and sent 14204 bytes");
}

RANK_TEST(recovery, reducers_keep_their_settings_and_drop_pending_updates, .ranks = {3},
          .joins_itself = true) {
    me.config.min_workers = 2;
    OK(join());
    model held = MODEL(CONFIG(.hold_updates = true, .sync_every = 2, .ordered = true), F32(100));
    model sharded = MODEL(CONFIG(.sharded = true), F32(101));
    model mixed = mixed_model(DEFAULTS);
    model draft = DRAFT(DEFAULTS, F32(10));
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    OK(gradsync_reducer_set_loss_scale(held.reducer, 4));
    for (int step = 0; step < 3; step++) {
        fill_model(held, 8);
        finish_step(held);
    }
    for (size_t id = mixed.count; id-- > 0;)
        OK(gradsync_reducer_ready(mixed.reducer, id, 1, me.stream));
    finish_step(mixed);
    OK(gradsync_reducer_replan(mixed.reducer));
    size_t first = bucket_of(mixed, 0).tensors[0], buckets = stats_of(mixed).num_buckets;
    OK(gradsync_reducer_ready(mixed.reducer, first, 1, me.stream));

    recover_after_losing(2, NULL, 0);
    me.size = 2;
    CHECK(state_of(held).current_step == 2 && state_of(held).pending_updates[0] == 0);
    for (int step = 0; step < 2; step++) {
        fill_model(held, 12);
        finish_step(held);
    }
    CHECK_ALL(held.tensors[0], 6);
    CHECK(bucket_of(mixed, 0).tensors[0] == first && stats_of(mixed).num_buckets == buckets);
    GOOD_STEP(mixed, 2);
    size_t offset;
    fill_model(sharded, me.rank);
    finish_step(sharded);
    CHECK_ALL(shard_of(sharded, 0, &offset), 0.5);
    CHECK_EQ(offset, 51 * me.rank);
    GOOD_STEP(committed(draft), 1);
}

static bool announces_wait;

static bool announce_once_waiting(void *unused) {
    (void)unused;
    if (announces_wait)
        announce();
    announces_wait = false;
    return false;
}

/* Rank 2 dies only once the others wait for it, so their step fails with its buckets unsent. */
RANK_TEST(recovery, an_await_does_not_take_up_the_failed_step, .ranks = {3}, .joins_itself = true) {
    me.config.min_workers = 2;
    me.config.interrupted = announce_once_waiting;
    OK(join());
    model net = MODEL(CONFIG(.bucket_bytes = 400), F32(100), F32(100));
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    backward(net, 1);
    if (me.rank == 2) {
        await_announcements(2);
        lose_rank(SIGKILL, 0);
    }
    announces_wait = true;
    FAILS(try_step(net), GRADSYNC_ERR_PEER, "rank 2");
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    me.size = 2;
    backward(net, 2);
    OK(gradsync_reducer_await(net.reducer, 0, net.count, me.stream));
    CHECK_HOLDS(net, me.rank, 2);
    GOOD_STEP(net, 3);
}

RANK_TEST(recovery, a_commit_that_failed_can_be_made_again, .ranks = {3}, .joins_itself = true) {
    me.config.min_workers = 2;
    OK(join());
    model draft = DRAFT(DEFAULTS, F32(10));
    meet();
    if (me.rank == 2)
        lose_rank(SIGKILL, 0);
    BREAKS(gradsync_reducer_commit(draft.reducer), "rank 2");
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    me.size = 2;
    GOOD_STEP(committed(draft), 1);
}

/* ---- A second failure ------------------------------------------------------------------------ */

enum {
    BULK_BYTES = 24 << 20
};

static volatile unsigned char *bulk; /* rank 1's, which the parent watches */

static bool kill_source_once_it_sends(void) {
    for (double start = now(); bulk[0] != 1 && now() - start < 4 * PROMPT_S;)
        sleep_for(1e-4);
    kill_rank(0);
    return true;
}

static void outlive_the_source(void) {
    unsigned char *data = me.rank == 1 ? (unsigned char *)bulk : scratch(BULK_BYTES, 1);
    gradsync_tensor state = state_tensor("bulk", (tensor){data, BULK_BYTES, GRADSYNC_U8});
    state.on_host = true;
    me.config.min_workers = 1;
    OK(join());
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    memset(data, me.rank == 0 ? 1 : 2, BULK_BYTES);
    do
        OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    while (gradsync_num_workers(me.group) == 2 && await_failure());
    CHECK(memcmp(data, data + 1, BULK_BYTES - 1) == 0);
}

Test(recovery, a_half_overwritten_rank_gets_its_own_state_back) {
    bulk = shared_memory(BULK_BYTES);
    pass_job((job){.run = outlive_the_source,
                   .ranks = {2},
                   .joins_itself = true,
                   .supervise = kill_source_once_it_sends});
}

RANK_TEST(recovery, the_coordinator_dies_while_it_waits, .ranks = {4}, .joins_itself = true) {
    trainer own = start_trainer(2, true);
    OK(recover_trainer(&own));
    train_until(&own, 2);
    meet();
    if (me.rank == 3)
        lose_rank(SIGKILL, 0);
    await_failure();
    if (me.rank == 0)
        lose_rank(SIGKILL, 0.1);
    if (me.rank == 2)
        sleep_for(0.4);
    train_until(&own, 4);
    CHECK_EQ(gradsync_num_workers(me.group), 2);
    CHECK_EQ(count_lost_steps(&own), 0);
}

/* ---- Ranks that are stopped ------------------------------------------------------------------ */

static bool wake_rank_0_when_told(void) {
    if (!await_announced(2))
        return false;
    continue_rank(0);
    return true;
}

/* In the second variant the job has ended by then, and min_workers alone would let it go on. */
RANK_TEST(recovery, a_stopped_rank_comes_back_only_as_a_newcomer, .ranks = {3}, .variants = 2,
          .joins_itself = true, .supervise = wake_rank_0_when_told) {
    trainer own = start_trainer(1, true);
    OK(recover_trainer(&own));
    train_until(&own, 2);
    meet();
    if (me.rank == 0) {
        lose_rank(SIGSTOP, 0);
        fill(own.weights[COUNTS], 99);
        await_failure();
    } else {
        /* A failed group keeps its timeout, so the recovery has to connect within this one. */
        OK(gradsync_set_timeout(me.group, plus_connecting(0.5)));
        FAILS(train_step(&own), GRADSYNC_ERR_TIMEOUT, "rank 0");
        while (recover_trainer(&own) != GRADSYNC_OK || gradsync_num_workers(me.group) != 2 ||
               gradsync_set_timeout(me.group, 60) != GRADSYNC_OK)
            continue;
        train_until(&own, 4);
        if (me.variant == 1)
            leave();
        announce();
    }
    if (me.variant == 1) {
        if (me.rank == 0)
            FAILS(recover_trainer(&own), GRADSYNC_ERR_PEER, "went on without", "has ended");
        return;
    }
    if (me.rank != 0)
        CHECK_EQ(await_failure(), GRADSYNC_ERR_JOINED);
    OK(recover_trainer(&own));
    CHECK_EQ(gradsync_rank(me.group), me.rank);
    CHECK_EQ(state_of(own.net).current_step, 4);
    CHECK_EQ(count_lost_steps(&own), 0);
    check_replicas_agree(&own);
}

RANK_TEST(recovery, a_minority_does_not_go_on, .ranks = {3}, .joins_itself = true) {
    trainer own = start_trainer(1, true);
    OK(recover_trainer(&own));
    meet();
    if (me.rank != 0)
        lose_rank(SIGSTOP, 0);
    OK(gradsync_set_timeout(me.group, 0.3));
    BREAKS(train_step(&own), "rank 1");
    FAILS(recover_trainer(&own), GRADSYNC_ERR_TIMEOUT, "majority", "1 of the group's 3");
    BREAKS(train_step(&own), "rank 1");
}

/* The timeout is ten minutes, so only the heartbeat can end the wait. */
RANK_TEST(slow_recovery, a_frozen_rank_costs_half_a_minute_at_most, .ranks = {3}, .variants = 2,
          .joins_itself = true) {
    me.config.timeout_s = 0;
    trainer own = start_trainer(2, true);
    OK(recover_trainer(&own));
    train_until(&own, 2);
    meet();
    if (me.rank == me.variant)
        lose_rank(SIGSTOP, 0);
    double start = now();
    FAILS(train_step(&own), GRADSYNC_ERR_TIMEOUT, me.variant ? "rank 1" : "rank 0", "silent");
    train_until(&own, 3);
    CHECK_AT_MOST(now() - start, 30);
    CHECK_EQ(count_lost_steps(&own), 0);
}

/* ---- Ranks that are slow, or told to stop ---------------------------------------------------- */

RANK_TEST(recovery, a_failure_that_keeps_coming_back_ends_the_job, .ranks = {2},
          .joins_itself = true) {
    trainer own = start_trainer(1, true);
    OK(recover_trainer(&own));
    /* A step after each of the first six starts the count anew. */
    for (int failures = 1; failures <= 9; failures++) {
        if (failures <= 6)
            train_until(&own, (uint64_t)failures);
        meet();
        if (me.rank == 0)
            await_failure();
        else
            OK(gradsync_set_timeout(me.group, 0.05));
        if (me.rank == 1)
            FAILS(gradsync_barrier(me.group), GRADSYNC_ERR_TIMEOUT, "rank 0", "behind");
        (void)gradsync_set_timeout(me.group, 60);
        if (failures < 9)
            OK(recover_trainer(&own));
    }
    BREAKS(recover_trainer(&own), "4 times without a step", "rank 0", "behind");
    FAILS(recover_trainer(&own), GRADSYNC_ERR_ABORTED, "4 times");
}

static bool is_set(void *flag) {
    return *(bool *)flag;
}

/* It is interrupted in a wait, or destroys its reducer in the middle of a step. It then lingers. */
RANK_TEST(recovery, a_rank_that_is_told_to_stop_leaves_the_others_to_go_on, .ranks = {3},
          .variants = 2, .joins_itself = true) {
    static bool is_interrupted;
    me.config.interrupted = is_set;
    me.config.interrupt_context = &is_interrupted;
    trainer own = start_trainer(2, true);
    OK(recover_trainer(&own));
    train_until(&own, 2);
    meet();
    if (me.rank == 1) {
        is_interrupted = me.variant == 0;
        if (is_interrupted) {
            FAILS(train_step(&own), GRADSYNC_ERR_ABORTED, "rank 1", "interrupted");
        } else {
            OK(gradsync_reducer_ready(own.net.reducer, 0, 1, me.stream));
            leave();
        }
        await_announcements(2);
        return;
    }
    FAILS(await_failure(), GRADSYNC_ERR_PEER, "rank 1 leaves");
    train_until(&own, 4);
    CHECK_EQ(gradsync_num_workers(me.group), 2);
    CHECK_EQ(count_lost_steps(&own), 0);
    announce();
}

/* ---- What stays, and what is refused --------------------------------------------------------- */

static atomic_bool is_done;

static void *watch_status(void *group) {
    while (!is_done) {
        (void)gradsync_group_status(group);
        sleep_for(1e-4);
    }
    return NULL;
}

static void *abort_soon(void *group) {
    sleep_for(0.2);
    gradsync_group_abort(group, "enough");
    return NULL;
}

RANK_TEST(recovery, other_threads_may_ask_and_abort_meanwhile, .ranks = {3}, .joins_itself = true) {
    pthread_t thread;
    me.config.min_workers = 2;
    OK(join());
    CHECK(pthread_create(&thread, NULL, watch_status, me.group) == 0);
    recover_after_losing(2, NULL, 0);
    is_done = true;
    pthread_join(thread, NULL);
    OK(gradsync_barrier(me.group));
    if (me.rank == 0)
        lose_rank(SIGKILL, 0.1);
    await_failure();
    CHECK(pthread_create(&thread, NULL, abort_soon, me.group) == 0);
    FAILS(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL), GRADSYNC_ERR_ABORTED,
          "enough");
    pthread_join(thread, NULL);
}

RANK_TEST(recovery, an_interrupt_ends_the_wait_for_newcomers, .ranks = {2}, .joins_itself = true) {
    static bool is_interrupted;
    me.config.interrupted = is_set;
    me.config.interrupt_context = &is_interrupted;
    trainer own = start_trainer(2, false);
    OK(recover_trainer(&own));
    meet();
    if (me.rank == 1)
        lose_rank(SIGKILL, 0);
    FAILS(await_failure(), GRADSYNC_ERR_PEER, "rank 1");
    is_interrupted = true;
    FAILS(recover_trainer(&own), GRADSYNC_ERR_ABORTED, "rank 0", "interrupted");
}

RANK_TEST(recovery, mismatch_and_abort_stay, .ranks = {2}, .variants = 2, .joins_itself = true) {
    me.config.min_workers = 1;
    OK(join());
    gradsync_tensor state = state_tensor("w", new_filled(GRADSYNC_F32, 4 + (size_t)me.rank, 0));
    if (me.variant == 0) {
        for (int call = 0; call < 2; call++)
            FAILS(gradsync_group_recover(me.group, &state, 1, me.stream, NULL),
                  GRADSYNC_ERR_MISMATCH, "\"w\" of 4", "\"w\" of 5");
        return;
    }
    meet();
    if (me.rank == 1)
        gradsync_group_abort(me.group, "on purpose");
    await_failure();
    FAILS(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL), GRADSYNC_ERR_ABORTED,
          "on purpose");
}

RANK_TEST(recovery, bad_calls_are_refused, .ranks = {2}, .joins_itself = true) {
    gradsync_group *threads[2];
    me.config.min_workers = -1;
    BAD_ARGUMENT(join(), "min_workers is -1");
    me.config.min_workers = 3;
    BAD_ARGUMENT(join(), "min_workers is 3", "2 rank");
    UNSUPPORTED(gradsync_group_for_threads(2, &me.config, threads), "min_workers");
    me.config.min_workers = 0;
    setenv("GRADSYNC_MIN_WORKERS", "half", true);
    BAD_ARGUMENT(join(), "GRADSYNC_MIN_WORKERS", "half");
    setenv("GRADSYNC_MIN_WORKERS", " 1\n", true);
    for (int groups = 0; groups < 3; groups++) {
        leave();
        OK(join());
        CHECK_EQ(gradsync_num_workers(me.group), 2);
    }
    model net = MODEL(DEFAULTS, F32(4), F32(4));
    gradsync_tensor state = state_tensor("moments", net.tensors[0]);
    state.sharded = true;
    BAD_ARGUMENT(gradsync_group_recover(NULL, NULL, 0, me.stream, NULL), "group is NULL");
    BAD_ARGUMENT(gradsync_group_recover(me.group, NULL, 1, me.stream, NULL), "tensors");
    BAD_ARGUMENT(gradsync_group_recover(me.group, NULL, 0, me.stream, &(gradsync_recovery){0}),
                 "struct_size");
    UNSUPPORTED(gradsync_group_recover(me.group, &state, 1, me.stream, NULL), "sharded", "moments");
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    BAD_ORDER(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL), "middle of a step");
    finish_step(net);
    recover_after_losing(0, NULL, 0);
}

RANK_TEST(recovery, the_program_splits_again_afterwards, .ranks = {3}, .variants = 2,
          .joins_itself = true) {
    me.config.min_workers = 2;
    OK(join());
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    gradsync_group *old = NULL, *part = NULL;
    OK(gradsync_group_split(me.group, 0, 0, "before", &old));
    meet();
    if (me.rank == 0)
        lose_rank(SIGKILL, 0);
    BREAKS(gradsync_barrier(old), "rank 0");
    CHECK_EQ(await_failure(), GRADSYNC_ERR_PEER);
    /* An old part must not fail the new generation, whenever it is destroyed. */
    if (me.variant == 0)
        gradsync_group_destroy(old);
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    OK(gradsync_group_split(me.group, 0, 0, "after", &part));
    if (me.variant == 1)
        gradsync_group_destroy(old);
    tensor ones = new_filled(GRADSYNC_F32, 10, 1);
    OK(gradsync_all_reduce(part, ones.data, ones.count, GRADSYNC_F32, GRADSYNC_SUM, me.stream));
    CHECK_ALL(ones, 2);
    OK(gradsync_barrier(part));
    gradsync_group_destroy(part);
    OK(gradsync_barrier(me.group));
}
