/* Going back to a snapshot after ranks were lost, left out or replaced. */
#include "machines.h"
#include "snapshot_fixture.h"

TestSuite(snapshot_recovery, .init = enter_directory, .fini = remove_directory);

static void recover(void) {
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
}

static void start(void) {
    me.config.min_workers = 1;
    OK(join());
    recover();
}

static void take_whole(size_t large, uint64_t key) {
    take_key(large, key);
    OK(gradsync_snapshot_wait(me.group));
}

/* Every rank that is left has announced `arrivals` times in all when the victims die. */
static void lose(unsigned victims, int arrivals, int survivors) {
    announce();
    await_announcements(arrivals);
    if (victims >> me.rank & 1)
        lose_rank(SIGKILL, 0);
    while (gradsync_num_workers(me.group) != survivors) {
        await_failure();
        recover();
    }
}

RANK_TEST(snapshot_recovery, ranks_are_lost_one_after_another, .ranks = {4}, .variants = 2,
          .joins_itself = true) {
    size_t large = me.variant ? 5 : LARGE;
    start();
    take_key(large, 1);
    take_whole(large, 2);
    lose(1 << 0, 4, 3);
    CHECK_RESTORES(large, 2);
    /* Rank 1 had the only copy of rank 0's shards, until the restore. */
    lose(1 << 1, 7, 2);
    CHECK_RESTORES(large, 2);
    take_whole(large, 3);
    lose(1 << 3, 9, 1);
    CHECK_RESTORES(large, 3);
}

RANK_TEST(snapshot_recovery, a_shard_without_a_copy_is_refused, .ranks = {4},
          .joins_itself = true) {
    bool found;
    start();
    OK(save_state(mixed_state(100, 1), PATH));
    take_whole(100, 2);
    lose(1 << 1 | 1 << 2, 4, 2);
    training_state state = present_state(100, 3);
    for (int repeat = 0; repeat < 2; repeat++)
        BAD_ORDER(restore_state(state, &found), "shard 1 of 4", "lost", "checkpoint");
    BAD_ORDER(gradsync_snapshot_save(me.group, PATH), "lost");
    CHECK_PRESENT(state, 3);
    OK(load_state(state, PATH));
    OK(take_state(state));
    CHECK_RESTORES(100, 1);
}

RANK_TEST(snapshot_recovery, unsharded_tensors_need_only_one_rank, .ranks = {3},
          .joins_itself = true) {
    bool found;
    start();
    tensor weights = new_filled(GRADSYNC_F32, 9, 4);
    training_state state = {&TENSOR("w", weights.data, 9, GRADSYNC_F32), 1};
    OK(take_state(state));
    OK(gradsync_snapshot_wait(me.group));
    fill(weights, 0);
    lose(1 << 0 | 1 << 1, 3, 1);
    OK(restore_state(state, &found));
    CHECK_ALL(weights, 4);
}

/* ---- Failures in the middle ------------------------------------------------------------------ */

static faulty_network *network;

static void await_fault(void) {
    while (network->faults == 0)
        sleep_for(0.002);
}

RANK_TEST(snapshot_recovery, a_take_that_was_cut_short_leaves_the_one_before, .ranks = {3},
          .variants = 2, .joins_itself = true) {
    bool has_earlier = me.variant, found;
    start();
    network = use_faulty_network();
    if (has_earlier)
        take_whole(LARGE, 1);
    network->is_broken = me.rank == 1;
    take_key(LARGE, 2);
    if (me.rank == 1)
        await_fault();
    lose(1 << 1, 3, 2);
    if (has_earlier) {
        CHECK_RESTORES(LARGE, 1);
        return;
    }
    OK(restore_state(present_state(LARGE, 3), &found));
    CHECK(!found);
}

static bool dies_at_fault(void *unused) {
    (void)unused;
    if (network && network->faults > 0)
        lose_rank(SIGKILL, 0);
    return false;
}

RANK_TEST(snapshot_recovery, a_restore_that_fails_changes_nothing_and_can_be_repeated, .ranks = {4},
          .joins_itself = true) {
    bool found;
    me.config.interrupted = dies_at_fault;
    start();
    take_whole(LARGE, 1);
    lose(1 << 0, 4, 3);
    network = use_faulty_network();
    network->is_broken = me.rank == 2;
    training_state state = present_state(LARGE, 2);
    BREAKS(restore_state(state, &found), "rank");
    CHECK_PRESENT(state, 2);
    recover();
    CHECK_RESTORES(LARGE, 1);
}

/* On a GPU the take is queued behind a sum that an abort ends, with garbage, on every rank. */
RANK_TEST(snapshot_recovery, a_take_behind_a_failed_sum_does_not_count, .ranks = {3},
          .joins_itself = true) {
    bool found;
    start();
    tensor weights = new_filled(GRADSYNC_F32, 300, 1), gate = new_filled(GRADSYNC_F32, 1, 0);
    training_state state = {&TENSOR("w", weights.data, 300, GRADSYNC_F32), 1};
    OK(take_state(state));
    OK(gradsync_all_reduce(me.group, gate.data, 1, gate.dtype, GRADSYNC_SUM, me.stream));
    OK(gradsync_snapshot_wait(me.group));
    meet();
    if (me.rank == 0)
        lose_rank(SIGKILL, 0.1);
    else if (gradsync_sync_gradients(me.group, weights.data, 300, me.stream) == GRADSYNC_OK)
        (void)take_state(state);
    await_failure();
    recover();
    OK(restore_state(state, &found));
    CHECK_ALL(weights, 1);
}

RANK_TEST(snapshot_recovery, damaged_bytes_are_fetched_again, .ranks = {2}, .joins_itself = true) {
    start();
    network = use_faulty_network();
    network->to_damage = 2;
    take_whole(LARGE, 1);
    CHECK_EQ(network->faults, 2);
    lose(1 << 0, 2, 1);
    CHECK_RESTORES(LARGE, 1);
}

RANK_TEST(snapshot_recovery, copies_that_never_arrive_time_out, .ranks = {2},
          .joins_itself = true) {
    start();
    use_faulty_network()->is_broken = me.rank == 1;
    take_key(LARGE, 1);
    OK(gradsync_set_timeout(me.group, 0.5));
    FAILS(gradsync_snapshot_wait(me.group), GRADSYNC_ERR_TIMEOUT, "snapshot's bytes from rank 1");
}

/* The job has no reducer, so only its snapshots show that it gets further between the failures. */
RANK_TEST(snapshot_recovery, snapshots_count_as_progress, .ranks = {2}, .joins_itself = true) {
    start();
    network = use_faulty_network();
    for (uint64_t key = 1; key <= 5; key++) {
        take_whole(LARGE, key);
        network->is_broken = true;
        take_key(LARGE, 9);
        OK(gradsync_set_timeout(me.group, 0.1));
        BREAKS(gradsync_snapshot_wait(me.group), "timed out");
        OK(gradsync_set_timeout(me.group, 30));
        recover();
        network->is_broken = false;
        CHECK_RESTORES(LARGE, key);
        release_all();
    }
}

/* ---- Newcomers ------------------------------------------------------------------------------- */

static void await_size(int size) {
    while (gradsync_num_workers(me.group) != size) {
        await_failure();
        recover();
    }
}

static bool replace_rank_0(void) {
    if (!await_announced(3 + 2))
        return false;
    restart_rank(0);
    return true;
}

RANK_TEST(snapshot_recovery, a_newcomer_gets_its_shards, .ranks = {3}, .joins_itself = true,
          .supervise = replace_rank_0) {
    me.config.min_workers = 1;
    OK(join());
    if (me.restarts)
        BAD_ORDER(take_state(present_state(LARGE, 9)), "recover first");
    recover();
    if (!me.restarts) {
        take_whole(LARGE, 1);
        lose(1 << 0, 3, 2);
        take_whole(LARGE, 2);
        announce();
    }
    await_size(3);
    CHECK_RESTORES(LARGE, 2);
}

static bool replace_both_in_turn(void) {
    for (int rank = 0; rank < 2; rank++) {
        if (!await_announced(2 * rank + 2))
            return false;
        restart_rank(rank);
    }
    return true;
}

RANK_TEST(snapshot_recovery, newcomers_alone_know_that_there_was_one, .ranks = {2},
          .joins_itself = true, .supervise = replace_both_in_turn) {
    gradsync_recovery recovery = {.struct_size = sizeof recovery};
    bool found;
    start();
    if (!me.restarts) {
        take_whole(100, 1);
        announce();
    }
    if (me.rank == 1 && !me.restarts)
        for (int joined = 0; !joined; joined = recovery.joined) {
            await_failure();
            OK(gradsync_group_recover(me.group, NULL, 0, me.stream, &recovery));
        }
    if (me.rank + me.restarts == 1)
        announce();
    for (recovery.joined = me.rank && me.restarts; !recovery.joined;) {
        await_failure();
        OK(gradsync_group_recover(me.group, NULL, 0, me.stream, &recovery));
    }
    BAD_ORDER(restore_state(present_state(100, 2), &found), "lost", "checkpoint");
}

static bool stop_ranks_1_and_2(void) {
    if (!await_announced(5))
        return false;
    stop_rank(1);
    stop_rank(2);
    announce_to_ranks();
    if (!await_announced(6 + 3))
        return false;
    continue_rank(1);
    continue_rank(2);
    return true;
}

/* The others have gone on from a checkpoint, so the old snapshot is no longer the job's. */
RANK_TEST(snapshot_recovery, ranks_that_were_left_out_bring_nothing_back, .ranks = {5},
          .joins_itself = true, .supervise = stop_ranks_1_and_2) {
    bool found;
    start();
    take_whole(100, 1);
    OK(gradsync_set_timeout(me.group, 1));
    announce();
    await_announcements(6);
    /* The ranks that wake may find that all others have arrived. */
    (void)gradsync_barrier(me.group);
    CHECK(gradsync_is_failure(await_failure()));
    OK(gradsync_set_timeout(me.group, me.rank == 1 || me.rank == 2 ? 30 : 2));
    recover();
    OK(gradsync_set_timeout(me.group, 30));
    if (me.rank != 1 && me.rank != 2)
        announce();
    await_size(5);
    BAD_ORDER(restore_state(present_state(100, 2), &found), "lost");
}

/* ---- Machines -------------------------------------------------------------------------------- */

/* Neighbouring ranks share a machine, so the next rank is no place for a copy. */
static void lose_a_machine(void) {
    static const int machines[] = {0, 0, 1, 1, 2};
    move_to_machine(machines[me.rank]);
    start();
    take_whole(LARGE, 1);
    lose(3U << 2 * me.variant, 5, 3);
    CHECK_RESTORES(LARGE, 1);
}

Test(gpusim_snapshot_machines, any_one_may_be_lost) {
    pass_on_machines((job){.run = lose_a_machine, .ranks = {5}, .variants = 2});
}

static void lose_most_ranks(void) {
    move_to_machine(me.rank == 3);
    start();
    take_whole(LARGE, 1);
    lose(1 << 0 | 1 << 1, 4, 2);
    CHECK_RESTORES(LARGE, 1);
}

Test(gpusim_snapshot_machines, a_small_one_keeps_several_copies) {
    pass_on_machines((job){.run = lose_most_ranks, .ranks = {4}});
}
