/* Processes that start while the job is running. */
#include "harness/suite.h"
#include "harness/trainer.h"

static bool replace_when_told(int rank, int announcements) {
    if (!await_announced(announcements))
        return false;
    restart_rank(rank);
    return true;
}

static bool replace_rank_0(void) {
    return replace_when_told(0, 2);
}

/* In the second variant the two that are left are too few, and wait. */
RANK_TEST(newcomers, rank_0_is_replaced, .ranks = {3}, .variants = 2, .joins_itself = true,
          .supervise = replace_rank_0) {
    bool waits = me.variant == 1;
    trainer own = start_trainer(2 + waits, false);
    CHECK_EQ(gradsync_num_workers(me.group), me.restarts ? 1 : 3);
    if (!me.restarts) {
        OK(recover_trainer(&own));
        train_until(&own, 3);
        meet();
        if (me.rank == 0)
            lose_rank(SIGKILL, 0);
        if (waits)
            await_failure();
        else
            train_until(&own, 5);
        announce();
        if (!waits)
            FAILS(train_until_failure(&own), GRADSYNC_ERR_JOINED, "rank 0", "waiting to join");
    }
    OK(recover_trainer(&own));
    CHECK_EQ(own.recovery.generation, 2 - waits);
    CHECK(own.recovery.lost == waits && own.recovery.joined == 1);
    CHECK_EQ(gradsync_rank(me.group), me.rank);
    CHECK_EQ(gradsync_local_rank(me.group), me.rank);
    CHECK_EQ(gradsync_device(me.group), on_host() ? -1 : me.rank % gradsync_device_count());
    train_until(&own, state_of(own.net).current_step + 2);
    CHECK_EQ(count_lost_steps(&own), 0);
    check_replicas_agree(&own);
}

RANK_TEST(newcomers, too_few_ranks_wait_until_the_timeout, .ranks = {3}, .joins_itself = true) {
    trainer own = start_trainer(3, true);
    OK(recover_trainer(&own));
    meet();
    OK(gradsync_set_timeout(me.group, 2));
    meet();
    if (me.rank == 1)
        lose_rank(SIGKILL, 0);
    await_failure();
    FAILS(recover_trainer(&own), GRADSYNC_ERR_TIMEOUT, "newcomers|majority");
}

static bool replace_rank_1(void) {
    return replace_when_told(1, 1);
}

static void step_to_same_bits(model net, int step) {
    backward(net, step);
    finish_step(net);
}

RANK_TEST(newcomers, get_the_warm_start_and_the_outer_weights, .ranks = {2}, .joins_itself = true,
          .supervise = replace_rank_1) {
    me.config.min_workers = 2;
    OK(join());
    model low_rank = MODEL(CONFIG(.wire = GRADSYNC_WIRE_LOW_RANK, .low_rank = 1), MATRIX(24, 16));
    model outer = MODEL(CONFIG(.outer_rate = 0.5, .outer_momentum = 0.5), F32(50));
    gradsync_tensor weights = state_tensor("weights", outer.tensors[0]);
    fill_model(outer, 10 + me.rank);
    OK(gradsync_group_recover(me.group, &weights, 1, me.stream, NULL));
    if (!me.restarts) {
        step_to_same_bits(low_rank, 1);
        fill_model(outer, 6);
        finish_step(outer);
        CHECK_ALL(outer.tensors[0], 7);
        meet();
        if (me.rank == 1)
            lose_rank(SIGKILL, 0);
        await_failure();
        announce();
        OK(gradsync_group_recover(me.group, &weights, 1, me.stream, NULL));
    }
    /* With nothing left that is particular to a rank, the saved states are alike. */
    end_records();
    model nets[] = {low_rank, outer};
    for (size_t i = 0; i < COUNT_OF(nets); i++) {
        saved_state state = save(nets[i]);
        double sums[2] = {0};
        for (size_t at = state.size / 2; at < state.size - sizeof(uint32_t); at++)
            sums[0] += state.bytes[at];
        sums[1] = -sums[0];
        OK(gradsync_all_reduce_scalars(me.group, sums, 2, GRADSYNC_MAX));
        CHECK(sums[0] > 0 && sums[0] == -sums[1]);
    }
    fill_model(outer, 5);
    OK(try_step(outer));
    CHECK_ALL(outer.tensors[0], 5);
    backward(low_rank, 2);
    OK(try_step(low_rank));
    bool equal;
    OK(gradsync_reducer_compare(low_rank.reducer, &equal, me.stream));
    CHECK(equal);
}

/* A newcomer commits in a group of one, whose wire for F16 is F16. Several ranks sum it in F32. */
RANK_TEST(newcomers, count_the_bytes_of_the_jobs_wire, .ranks = {2}, .joins_itself = true,
          .supervise = replace_rank_1) {
    me.config.min_workers = 2;
    OK(join());
    model net = MODEL(DEFAULTS, F16(100));
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    if (!me.restarts) {
        meet();
        if (me.rank == 1)
            lose_rank(SIGKILL, 0);
        await_failure();
        announce();
        OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    }
    GOOD_STEP(net, 1);
    CHECK_EQ(stats_of(net).payload_bytes, 100 * sizeof(float));
}

/* A newcomer prepares its reducer last, after the tensors have arrived. The first newcomer counts
 * the allocations from then on, and each later one has another of the last few fail. */
enum {
    LAST_NEWCOMER = 4
};

static _Thread_local struct {
    int32_t has_arrived; /* the job's only tensor */
    uint64_t allocations, doomed;
} arrival;

static bool is_doomed_allocation(void) {
    return arrival.has_arrived && ++arrival.allocations == arrival.doomed;
}

static bool replace_rank_1_repeatedly(void) {
    for (int newcomer = 1; newcomer <= LAST_NEWCOMER; newcomer++)
        if (!replace_when_told(1, 2 * newcomer))
            return false;
    return true;
}

static void recover_and_step(model net, int step) {
    gradsync_tensor state = state_tensor("flag", (tensor){&arrival.has_arrived, 1, GRADSYNC_I32});
    state.on_host = true;
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    CHECK_EQ(gradsync_num_workers(me.group), 2);
    backward(net, step);
    OK(try_step(net));
    CHECK_AVERAGED(net, step);
    OK(gradsync_barrier(me.group));
}

static void join_short_of_memory(void) {
    uint64_t *usual_allocations = (uint64_t *)me.input;
    me.config.min_workers = 2;
    OK(join());
    model net = MODEL(DEFAULTS, F32(100), F32(7));
    if (me.rank == 0) {
        arrival.has_arrived = true;
        for (int turn = 0; turn < LAST_NEWCOMER; turn++) {
            recover_and_step(net, turn);
            announce();
            CHECK_EQ(await_failure(), GRADSYNC_ERR_PEER);
            announce();
        }
        recover_and_step(net, LAST_NEWCOMER);
        return;
    }
    if (me.restarts > 1)
        arrival.doomed = *usual_allocations - (uint64_t)(me.restarts - 2);
    fail_heap_allocations_if(is_doomed_allocation);
    recover_and_step(net, me.restarts);
    if (me.restarts == 1)
        *usual_allocations = arrival.allocations;
    if (me.restarts > 1)
        CHECK_WORDS(own_log(), "rank 1: out of host memory");
    if (me.restarts < LAST_NEWCOMER) {
        await_announcements(2 * me.restarts + 1);
        lose_rank(SIGKILL, 0);
    }
}

Test(newcomers, try_again_when_their_reducer_finds_no_memory) {
    pass_job((job){.run = join_short_of_memory,
                   .ranks = {2},
                   .input = shared_memory(sizeof(uint64_t)),
                   .joins_itself = true,
                   .supervise = replace_rank_1_repeatedly});
}

/* ---- Wrong newcomers ------------------------------------------------------------------------- */

enum {
    OTHER_TENSORS = 1,
    OTHER_OPTION,
    OTHER_SECRET,
    OTHER_SIZE,
    SEAT_TAKEN,
    WRONG_NEWCOMERS = SEAT_TAKEN
};

static bool start_wrong_newcomers(void) {
    for (int wrong = 1; wrong <= WRONG_NEWCOMERS; wrong++)
        if (!replace_when_told(1, wrong))
            return false;
    return true;
}

static void be_turned_away(void) {
    me.config.min_workers = 1;
    if (me.restarts == OTHER_SECRET) {
        setenv("GRADSYNC_TOKEN", "a guess", true);
        me.config.timeout_s = 0.3;
        FAILS(join(), GRADSYNC_ERR_TIMEOUT, "GRADSYNC_TOKEN");
        return;
    }
    if (me.restarts == OTHER_SIZE) {
        set_number("WORLD_SIZE", 3);
        set_number("LOCAL_WORLD_SIZE", 3);
        FAILS(join(), GRADSYNC_ERR_MISMATCH, "size", "has 2", "has 3");
        return;
    }
    if (me.restarts == SEAT_TAKEN)
        set_number("RANK", 0);
    OK(join());
    trainer own = new_trainer(CONFIG(.ordered = me.restarts == OTHER_OPTION), true);
    own.state[COUNTS].count -= me.restarts == OTHER_TENSORS;
    const char *words = me.restarts == OTHER_TENSORS  ? "\"counts\" of 1499"
                        : me.restarts == OTHER_OPTION ? "ordered = true in reducer 0"
                                                      : "two processes claim rank 0";
    FAILS(recover_trainer(&own), GRADSYNC_ERR_MISMATCH, words);
    FAILS(train_step(&own), GRADSYNC_ERR_MISMATCH, words);
}

RANK_TEST(newcomers, wrong_ones_leave_the_job_unharmed, .ranks = {2}, .joins_itself = true,
          .supervise = start_wrong_newcomers) {
    if (me.restarts) {
        be_turned_away();
        announce();
        return;
    }
    trainer own = start_trainer(1, true);
    OK(recover_trainer(&own));
    meet();
    if (me.rank == 1)
        lose_rank(SIGKILL, 0);
    train_until(&own, 2);
    announce();
    await_announcements(1 + WRONG_NEWCOMERS);
    OK(train_step(&own));
    CHECK_EQ(count_lost_steps(&own), 0);
}

static bool stop_the_newcomer_for_one_recovery(void) {
    if (!replace_when_told(1, 1) || !await_announced(2))
        return false;
    stop_rank(1);
    announce_to_ranks();
    if (!await_announced(4))
        return false;
    continue_rank(1);
    return true;
}

RANK_TEST(newcomers, one_that_misses_its_recovery_is_announced_again, .ranks = {2},
          .joins_itself = true, .supervise = stop_the_newcomer_for_one_recovery) {
    me.config.min_workers = 1;
    OK(join());
    if (!me.restarts) {
        OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
        meet();
        if (me.rank == 1)
            lose_rank(SIGKILL, 0);
        await_failure();
        OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
        announce();
        CHECK_EQ(await_failure(), GRADSYNC_ERR_JOINED);
        announce();
        await_announcements(3);
        OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
        CHECK_EQ(gradsync_num_workers(me.group), 1);
        announce();
        CHECK_EQ(await_failure(), GRADSYNC_ERR_JOINED);
    }
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    CHECK_EQ(gradsync_num_workers(me.group), 2);
}
