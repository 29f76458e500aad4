/* A recovery that returns OK has a whole state, and has lost no update. */
#include "checkpoint_fixture.h"
#include "harness/trainer.h"

#include <sys/mman.h>

TestSuite(whole_state, .init = enter_directory, .fini = remove_directory);

static bool is_about_to_wait;

static bool announce_once(void *unused) {
    (void)unused;
    if (is_about_to_wait)
        announce();
    is_about_to_wait = false;
    return false;
}

static void join_recoverably(void) {
    me.config.min_workers = 2;
    me.config.interrupted = announce_once;
    OK(join());
}

static gradsync_status recover(tensor weights) {
    gradsync_tensor state = state_tensor("w", weights);
    return gradsync_group_recover(me.group, &state, 1, me.stream, NULL);
}

/* The victim dies once the other two are in their next call, or have queued it. */
static void lose_during_next_call(int victim) {
    meet();
    if (me.rank == victim) {
        await_announcements(2);
        lose_rank(SIGKILL, 0);
    }
    is_about_to_wait = true;
}

static void await_loss(void) {
    announce_once(NULL);
    CHECK_EQ(await_failure(), GRADSYNC_ERR_PEER);
}

RANK_TEST(whole_state, only_rank_0_has_it_before_the_first_recovery, .ranks = {3}, .variants = 2,
          .joins_itself = true) {
    join_recoverably();
    tensor weights = new_filled(GRADSYNC_F32, 4, me.rank == 0 ? 7 : 0);
    lose_during_next_call(me.variant);
    if (me.variant == 0) {
        FAILS(recover(weights), GRADSYNC_ERR_PEER, "rank 0 was lost before", "checkpoint");
        return;
    }
    OK(recover(weights));
    CHECK_ALL(weights, 7);
}

/* ---- Calls that were writing ----------------------------------------------------------------- */

typedef enum writer {
    BROADCAST,
    ALL_REDUCE,
    ALL_GATHER,
    REDUCER_BROADCAST,
    GATHER,
    PREFETCH,
    SUMMING_EXCHANGE,
    IN_A_PART,
    OF_A_DESTROYED_REDUCER,
    WRITERS
} writer;

static const char *const writer_names[WRITERS] = {"broadcast", "all_reduce", "all_gather",
                                                  "broadcast", "gather",     "prefetch|gather",
                                                  "exchange",  "broadcast",  "broadcast"};

static gradsync_status write_with(writer kind, gradsync_reducer *reducer, gradsync_group *part,
                                  tensor to) {
    switch (kind) {
    case ALL_REDUCE:
        return gradsync_all_reduce(me.group, to.data, to.count, to.dtype, GRADSYNC_MAX, me.stream);
    case ALL_GATHER:
        return gradsync_all_gather(me.group, to.data, to.count / 3, to.dtype, me.stream);
    case REDUCER_BROADCAST:
    case OF_A_DESTROYED_REDUCER:
        return gradsync_reducer_broadcast(reducer, 0, me.stream);
    case GATHER:
        return gradsync_reducer_gather(reducer, me.stream);
    case PREFETCH:
        return gradsync_reducer_prefetch(reducer, 0, 1, me.stream);
    case SUMMING_EXCHANGE:
        return gradsync_reducer_finish(reducer, me.stream);
    default:
        return gradsync_broadcast(part ? part : me.group, to.data, to.count, to.dtype, 0,
                                  me.stream);
    }
}

typedef enum write_case {
    CUT_SHORT,
    COMPLETED,
    OF_OTHER_MEMORY
} write_case;

static gradsync_status recover_after_write(writer kind, write_case how) {
    gradsync_reducer *reducer = NULL;
    gradsync_group *part = NULL;
    join_recoverably();
    tensor both = new_filled(GRADSYNC_F32, 600, 0), weights = slice(both, 0, 300);
    tensor written = slice(both, how == OF_OTHER_MEMORY ? 300 : 0, 300);
    OK(gradsync_reducer_create(me.group, &CONFIG(.op = GRADSYNC_SUM), &reducer));
    add_layer(reducer, 0, written);
    OK(gradsync_reducer_commit(reducer));
    OK(recover(weights));
    OK(gradsync_wait(me.group));
    if (kind == IN_A_PART)
        OK(gradsync_group_split(me.group, 0, 0, NULL, &part));
    if (how == COMPLETED) {
        OK(write_with(kind, reducer, part, written));
        if (kind == PREFETCH)
            OK(gradsync_reducer_await(reducer, 0, 1, me.stream));
        me.memory->synchronize(me.stream);
    }
    lose_during_next_call(0);
    if (how != COMPLETED)
        (void)write_with(kind, reducer, part, written);
    await_loss();
    gradsync_group_destroy(part);
    if (kind == OF_A_DESTROYED_REDUCER)
        gradsync_reducer_destroy(reducer);
    else
        own_reducer(reducer);
    gradsync_status status = recover(weights);
    if (status == GRADSYNC_OK)
        CHECK_ALL(weights, 0);
    return status;
}

RANK_TEST(whole_state, a_write_that_was_cut_short_spoils_it, .ranks = {3}, .variants = WRITERS,
          .joins_itself = true) {
    FAILS(recover_after_write(me.variant, CUT_SHORT), GRADSYNC_ERR_PEER, "whole training state",
          writer_names[me.variant], "\"w\"");
}

RANK_TEST(whole_state, a_write_that_completed_does_not, .ranks = {3}, .variants = WRITERS,
          .joins_itself = true) {
    OK(recover_after_write(me.variant, COMPLETED));
}

RANK_TEST(whole_state, nor_does_a_write_next_to_it, .ranks = {3}, .variants = 4,
          .joins_itself = true) {
    static const writer kinds[] = {BROADCAST, ALL_GATHER, GATHER, OF_A_DESTROYED_REDUCER};
    OK(recover_after_write(kinds[me.variant], OF_OTHER_MEMORY));
}

/* NCCL leaves the outputs of an aborted call undefined, and in place the root's buffer is one. */
RANK_TEST(whole_state, the_root_of_a_failed_broadcast_has_it_only_on_the_host, .ranks = {3},
          .joins_itself = true) {
    join_recoverably();
    tensor weights = new_filled(GRADSYNC_F32, 300, 0);
    OK(recover(weights));
    fill(weights, me.rank);
    lose_during_next_call(2);
    (void)gradsync_broadcast(me.group, weights.data, weights.count, weights.dtype, 1, me.stream);
    await_loss();
    if (!on_host()) {
        FAILS(recover(weights), GRADSYNC_ERR_PEER, "broadcast");
        return;
    }
    OK(recover(weights));
    CHECK_ALL(weights, 1);
}

static void stall_and_die(int signal_number) {
    (void)signal_number;
    lose_rank(SIGKILL, 0.3); // NOLINT(bugprone-signal-handler): the process never goes on
    raise(SIGSTOP);
}

/* The receiver may not write its first tensor, so it stalls just before the others are sent. */
RANK_TEST(whole_state, a_receivers_death_leaves_the_source_as_it_was, .ranks = {2},
          .joins_itself = true) {
    int64_t *first = shared_memory(sizeof *first);
    static const char *const names[] = {"first", "a", "b", "c", "d", "e", "f", "g", "h"};
    gradsync_tensor state[COUNT_OF(names)] = {
        TENSOR(.name = *names, .data = first, .count = 1, .dtype = GRADSYNC_I64, .on_host = true)};
    tensor weights[COUNT_OF(names)];
    me.config.min_workers = 1;
    OK(join());
    for (size_t i = 1; i < COUNT_OF(names); i++)
        state[i] = state_tensor(names[i], weights[i] = new_filled(GRADSYNC_F32, 1 << 12, me.rank));
    *first = me.rank;
    if (me.rank == 1)
        CHECK(signal(SIGSEGV, stall_and_die) != SIG_ERR &&
              mprotect(first, sizeof *first, PROT_READ) == 0);
    do
        OK(gradsync_group_recover(me.group, state, COUNT_OF(state), me.stream, NULL));
    while (gradsync_num_workers(me.group) == 2 && await_failure());
    for (size_t i = 1; i < COUNT_OF(names); i++)
        CHECK_ALL(weights[i], 0);
}

/* In the first variant the program has updated its shard. In the second it wants the file's. */
RANK_TEST(whole_state, a_gather_or_load_that_never_began_leaves_it_incomplete, .ranks = {3},
          .variants = 2, .joins_itself = true) {
    join_recoverably();
    model weights = MODEL(DEFAULTS, F32(300));
    gradsync_tensor state = state_tensor("w", weights.tensors[0]);
    fill_model(weights, 0);
    OK(recover(weights.tensors[0]));
    OK(gradsync_checkpoint_save(me.group, PATH, &state, 1, me.stream));
    lose_during_next_call(2);
    await_loss();
    BREAKS(me.variant ? gradsync_checkpoint_load(me.group, PATH, &state, 1, me.stream)
                      : gradsync_reducer_gather(weights.reducer, me.stream),
           "rank 2");
    FAILS(recover(weights.tensors[0]), GRADSYNC_ERR_PEER, me.variant ? "load" : "gather");
}

/* The variants: no gather follows; one does; the step is skipped; only a counter is named. */
RANK_TEST(whole_state, so_does_a_sharded_exchange_without_its_gather, .ranks = {3}, .variants = 4,
          .joins_itself = true) {
    join_recoverably();
    model gradients = MODEL(CONFIG(.sharded = true), F32(300)), weights = MODEL(DEFAULTS, F32(300));
    tensor named = me.variant == 3 ? new_filled(GRADSYNC_F32, 1, 0) : weights.tensors[0];
    fill_model(gradients, 1);
    fill_model(weights, 0);
    OK(recover(named));
    if (me.variant == 2)
        OK(gradsync_reducer_skip(gradients.reducer));
    OK(try_step(gradients));
    if (me.variant == 1)
        OK(gradsync_reducer_gather(weights.reducer, me.stream));
    OK(gradsync_wait(me.group));
    lose_during_next_call(2);
    await_loss();
    if (me.variant == 0)
        FAILS(recover(named), GRADSYNC_ERR_PEER, "no gather has followed");
    else
        OK(recover(named));
}

/* The tensors are large enough to go in place, or lie in allocated memory. */
RANK_TEST(whole_state, local_sgd_survives_without_an_option, .ranks = {3}, .variants = 2,
          .joins_itself = true) {
    join_recoverably();
    tensor weights = new_tensor(GRADSYNC_F32, 4096);
    if (me.variant == 1)
        OK(gradsync_allocate(me.group, bytes_of(weights), &weights.data));
    fill(weights, 1);
    gradsync_reducer *reducer = new_reducer(CONFIG(.in_place_bytes = 1024));
    add_layer(reducer, 0, weights);
    OK(gradsync_reducer_commit(reducer));
    OK(recover(weights));
    lose_during_next_call(0);
    (void)gradsync_reducer_finish(reducer, me.stream);
    await_loss();
    OK(recover(weights));
    CHECK_ALL(weights, 1);
}

/* The rank is lost before the sixth step's finish, or in the exchange of the eighth. */
RANK_TEST(whole_state, inner_steps_that_stay_in_the_weights_are_counted, .ranks = {3},
          .variants = 4, .joins_itself = true) {
    int steps = me.variant % 2 ? 8 : 6;
    join_recoverably();
    model weights = MODEL(CONFIG(.sync_every = 4, .outer_rate = me.variant >= 2), F32(10));
    fill_model(weights, 0);
    OK(recover(weights.tensors[0]));
    for (int step = 1; step <= steps; step++) {
        fill_model(weights, step);
        if (step == steps)
            lose_during_next_call(0);
        if (step == 6 && steps == 6)
            await_loss();
        (void)gradsync_reducer_finish(weights.reducer, me.stream);
    }
    await_loss();
    OK(recover(weights.tensors[0]));
    CHECK_ALL(weights.tensors[0], steps);
    CHECK_EQ(state_of(weights).current_step, steps);
    CHECK_EQ(state_of(weights).last_sync_step, steps - steps % 4);
}

/* ---- Updates --------------------------------------------------------------------------------- */

/* The variants are a plain sum, a reducer, and a reducer whose result is read only at first. */
RANK_TEST(cuda_whole_state, an_unguarded_update_spoils_it, .ranks = {3}, .variants = 3,
          .joins_itself = true) {
    join_recoverably();
    tensor weights = new_filled(GRADSYNC_F32, 300, 0), sums = new_filled(GRADSYNC_F32, 300, 1);
    model net = me.variant ? MODEL(DEFAULTS, F32(300)) : (model){.tensors = &sums};
    OK(recover(weights));
    if (me.variant == 2)
        GOOD_STEP(net, 1);
    lose_during_next_call(2);
    is_about_to_wait = false;
    for (int step = 0; step < 2; step++) {
        OK(me.variant ? gradsync_reducer_finish(net.reducer, me.stream)
                      : gradsync_sync_gradients(me.group, sums.data, sums.count, me.stream));
        copy_tensor(weights, net.tensors[0], me.stream);
    }
    is_about_to_wait = true;
    await_loss();
    FAILS(recover(weights), GRADSYNC_ERR_PEER, "an update has used");
}

RANK_TEST(whole_state, a_step_that_completed_still_gives_its_result, .ranks = {3},
          .joins_itself = true) {
    join_recoverably();
    model net = MODEL(DEFAULTS, F32(300));
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    backward(net, 1);
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    me.memory->synchronize(me.stream);
    lose_during_next_call(2);
    await_loss();
    CHECK(result_of(net).apply);
    CHECK_AVERAGED(net, 1);
    gradsync_result again = {.struct_size = sizeof again};
    FAILS(gradsync_reducer_result(net.reducer, &again), GRADSYNC_ERR_PEER, "rank 2");
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    CHECK_EQ(state_of(net).current_step, 1);
}

RANK_TEST(whole_state, a_step_that_failed_does_not_give_the_result_before, .ranks = {3},
          .joins_itself = true) {
    join_recoverably();
    model net = MODEL(DEFAULTS, F32(300));
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    backward(net, 1);
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    me.memory->synchronize(me.stream);
    lose_during_next_call(2);
    await_loss();
    gradsync_result result = {.struct_size = sizeof result};
    BREAKS(gradsync_reducer_finish(net.reducer, me.stream), "rank 2");
    BREAKS(gradsync_reducer_result(net.reducer, &result), "rank 2");
}

/* ---- Newcomers ------------------------------------------------------------------------------- */

static bool replace_rank_2(void) {
    if (!await_announced(2))
        return false;
    restart_rank(2);
    return true;
}

/* Returns on a survivor once the replacement has had ample time to apply. */
static void await_application(void) {
    announce();
    await_announcements(3);
    sleep_for(0.5);
}

static void lose_rank_2_and_go_on(const gradsync_tensor *state) {
    OK(gradsync_group_recover(me.group, state, 1, me.stream, NULL));
    meet();
    if (me.rank == 2)
        lose_rank(SIGKILL, 0);
    await_failure();
    OK(gradsync_group_recover(me.group, state, 1, me.stream, NULL));
}

/* The newcomer applies between the two exchanges of one update. */
RANK_TEST(whole_state, letting_a_rank_in_loses_no_update, .ranks = {3}, .joins_itself = true,
          .supervise = replace_rank_2) {
    int64_t updates = 0;
    gradsync_tensor state = TENSOR(.name = "updates", .data = &updates, .count = 1,
                                   .dtype = GRADSYNC_I64, .on_host = true);
    join_recoverably();
    model first = MODEL(DEFAULTS, F32(10)), second = MODEL(DEFAULTS, F32(10));
    fill_model(first, 0);
    fill_model(second, 0);
    if (me.restarts)
        announce();
    else
        lose_rank_2_and_go_on(&state);
    for (gradsync_status status = GRADSYNC_OK; !me.restarts && status == GRADSYNC_OK;) {
        double loss = 0;
        status = try_step(first);
        if (updates == 1)
            await_application();
        if (status == GRADSYNC_OK)
            status = try_step(second);
        if (status == GRADSYNC_OK)
            status = gradsync_all_reduce_scalars(me.group, &loss, 1, GRADSYNC_SUM);
        updates += status == GRADSYNC_OK;
    }
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    CHECK(gradsync_num_workers(me.group) == 3 && updates >= 2);
    CHECK_EQ(state_of(first).current_step, updates);
    CHECK_EQ(state_of(second).current_step, updates);
}

/* Rank r adds r to its weights in each inner step. The newcomer applies in the second of four. */
RANK_TEST(whole_state, nor_a_ranks_inner_steps, .ranks = {3}, .joins_itself = true,
          .supervise = replace_rank_2) {
    join_recoverably();
    model weights = MODEL(CONFIG(.sync_every = 4), F32(10));
    gradsync_tensor state = state_tensor("w", weights.tensors[0]);
    fill_model(weights, 0);
    if (me.restarts)
        announce();
    else
        lose_rank_2_and_go_on(&state);
    for (gradsync_status status = GRADSYNC_OK; !me.restarts && status == GRADSYNC_OK;) {
        if (state_of(weights).current_step == 1)
            await_application();
        fill_model(weights, get(weights.tensors[0])[0] + me.rank);
        status = gradsync_reducer_finish(weights.reducer, me.stream);
    }
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    CHECK(state_of(weights).current_step >= 4);
    CHECK_ALL(weights.tensors[0], 0.5 * (double)state_of(weights).current_step);
}

/* Each half of the weights is updated after its own sum. In the second variant, a sum that is never
 * repeated comes first. */
RANK_TEST(whole_state, nor_does_it_cut_between_the_sums_of_a_step, .ranks = {3}, .variants = 2,
          .joins_itself = true, .supervise = replace_rank_2) {
    int64_t updates[2] = {0};
    gradsync_tensor state = TENSOR(.name = "updates", .data = updates, .count = 2,
                                   .dtype = GRADSYNC_I64, .on_host = true);
    join_recoverably();
    tensor gradients = new_filled(GRADSYNC_F32, 12, 0);
    if (me.restarts)
        announce();
    else
        lose_rank_2_and_go_on(&state);
    if (me.variant && !me.restarts)
        OK(gradsync_sync_gradients(me.group, gradients.data, 12, me.stream));
    gradsync_status status = GRADSYNC_OK;
    for (size_t half = 0; !me.restarts && status == GRADSYNC_OK; half ^= 1) {
        if (half == 1 && updates[1] == 1)
            await_application();
        status =
            gradsync_sync_gradients(me.group, slice(gradients, 6 * half, 6).data, 6, me.stream);
        if (status == GRADSYNC_OK)
            status = gradsync_wait(me.group);
        updates[half] += status == GRADSYNC_OK;
    }
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    CHECK(gradsync_num_workers(me.group) == 3 && updates[1] >= 2);
    CHECK_EQ(updates[0], updates[1]);
}

/* Rank r adds 2r to its weights, and then averages them in two halves. */
RANK_TEST(whole_state, nor_take_the_place_of_an_average_of_weights, .ranks = {3},
          .joins_itself = true, .supervise = replace_rank_2) {
    join_recoverably();
    tensor weights = new_filled(GRADSYNC_F32, 12, 0);
    gradsync_tensor state = state_tensor("w", weights);
    int periods = 0;
    if (me.restarts)
        announce();
    else
        lose_rank_2_and_go_on(&state);
    for (gradsync_status status = GRADSYNC_OK; !me.restarts && status == GRADSYNC_OK; periods++) {
        if (periods == 1)
            await_application();
        fill(weights, periods + 2 * me.rank);
        for (size_t half = 0; half < 2 && status == GRADSYNC_OK; half++)
            status =
                gradsync_sync_gradients(me.group, slice(weights, 6 * half, 6).data, 6, me.stream);
    }
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    if (me.rank == 0)
        CHECK_ALL(weights, periods);
}

enum {
    SCALARS,
    HOST_BROADCASTS,
    MAXIMA,
    SUMS_BESIDE_A_REDUCER,
    STEPS_OF_A_PART,
    LOOPS
};

static gradsync_status iterate(tensor data, model net) {
    double value = 0;
    if (me.variant == SCALARS)
        return gradsync_all_reduce_scalars(me.group, &value, 1, GRADSYNC_MAX);
    if (me.variant == HOST_BROADCASTS)
        return gradsync_broadcast_host(me.group, &value, sizeof value, 0);
    if (me.variant == STEPS_OF_A_PART)
        return try_step(net);
    return gradsync_all_reduce(me.group, data.data, data.count, data.dtype,
                               me.variant == MAXIMA ? GRADSYNC_MAX : GRADSYNC_SUM, me.stream);
}

RANK_TEST(whole_state, a_loop_of_other_calls_lets_a_rank_in, .ranks = {3}, .variants = LOOPS,
          .joins_itself = true, .supervise = replace_rank_2) {
    join_recoverably();
    model net = {0};
    if (me.variant == SUMS_BESIDE_A_REDUCER)
        net = MODEL(DEFAULTS, F32(10));
    tensor data = new_filled(GRADSYNC_F32, 10, 0);
    gradsync_tensor state = state_tensor("w", new_filled(GRADSYNC_F32, 10, 0));
    if (!me.restarts) {
        lose_rank_2_and_go_on(&state);
        gradsync_group *whole = me.group;
        if (me.variant == STEPS_OF_A_PART) {
            OK(gradsync_group_split(whole, 0, 0, "part", &me.group));
            net = MODEL(DEFAULTS, F32(10));
            fill_model(net, 0);
        }
        announce();
        gradsync_status status;
        for (double end = now() + 20; (status = iterate(data, net)) == GRADSYNC_OK;)
            CHECK_AT_MOST(now(), end);
        CHECK_EQ(status, GRADSYNC_ERR_JOINED);
        if (me.variant == STEPS_OF_A_PART)
            gradsync_group_destroy(me.group);
        me.group = whole;
    }
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    CHECK_EQ(gradsync_num_workers(me.group), 3);
}

RANK_TEST(whole_state, a_newcomer_cuts_no_load_short, .ranks = {3}, .joins_itself = true,
          .supervise = replace_rank_2) {
    join_recoverably();
    gradsync_tensor state = state_tensor("w", new_filled(GRADSYNC_F32, 10, 0));
    if (me.restarts) {
        announce();
    } else {
        lose_rank_2_and_go_on(&state);
        OK(gradsync_checkpoint_save(me.group, PATH, &state, 1, me.stream));
        await_application();
        OK(gradsync_checkpoint_load(me.group, PATH, &state, 1, me.stream));
        CHECK_EQ(await_failure(), GRADSYNC_ERR_JOINED);
    }
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
}

RANK_TEST(whole_state, a_newcomer_outwaits_a_period_that_is_longer_than_its_timeout, .ranks = {3},
          .joins_itself = true, .supervise = replace_rank_2) {
    join_recoverably();
    model weights = MODEL(CONFIG(.sync_every = 2), F32(10));
    gradsync_tensor state = state_tensor("w", weights.tensors[0]);
    fill_model(weights, 0);
    if (me.restarts) {
        OK(gradsync_set_timeout(me.group, 2));
        announce();
    } else {
        lose_rank_2_and_go_on(&state);
        OK(gradsync_reducer_finish(weights.reducer, me.stream));
        await_application();
        sleep_for(2);
        while (gradsync_reducer_finish(weights.reducer, me.stream) == GRADSYNC_OK)
            continue;
    }
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    CHECK_EQ(gradsync_num_workers(me.group), 3);
}

RANK_TEST(whole_state, a_replacement_neither_steps_nor_saves_alone, .ranks = {3},
          .joins_itself = true, .supervise = replace_rank_2) {
    join_recoverably();
    model net = MODEL(DEFAULTS, F32(10));
    tensor weights = new_filled(GRADSYNC_F32, 10, me.restarts);
    gradsync_tensor state = state_tensor("w", weights);
    gradsync_group *part = NULL;
    if (me.restarts) {
        OK(gradsync_group_mark_restored(me.group));
        OK(gradsync_checkpoint_load(me.group, PATH, &state, 1, me.stream));
        OK(gradsync_group_split(me.group, 0, 0, NULL, &part));
        BAD_ORDER(gradsync_reducer_finish(net.reducer, me.stream), "replaces", "recover");
        BAD_ORDER(gradsync_reducer_ready(net.reducer, 0, 1, me.stream), "replaces", "recover");
        BAD_ORDER(gradsync_sync_gradients(me.group, weights.data, 10, me.stream), "replaces");
        BAD_ORDER(gradsync_checkpoint_save(me.group, PATH, &state, 1, me.stream), "replaces");
        BAD_ORDER(gradsync_checkpoint_save(part, PATH, &state, 1, me.stream), "replaces");
    } else {
        lose_rank_2_and_go_on(&state);
        OK(gradsync_checkpoint_save(me.group, PATH, &state, 1, me.stream));
        announce();
        CHECK_EQ(await_failure(), GRADSYNC_ERR_JOINED);
    }
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    if (part)
        BREAKS(gradsync_checkpoint_save(part, PATH, &state, 1, me.stream), "split");
    gradsync_group_destroy(part);
    GOOD_STEP(net, 1);
    OK(gradsync_checkpoint_save(me.group, PATH, &state, 1, me.stream));
}

static bool replace_all_ranks(void) {
    if (!await_announced(2))
        return false;
    kill_rank(0);
    kill_rank(1);
    restart_rank(0);
    restart_rank(1);
    return true;
}

/* The replacements load nothing, load the checkpoint, or say that they have restored the state. */
RANK_TEST(whole_state, replacements_of_all_ranks_must_load_first, .ranks = {2}, .variants = 3,
          .joins_itself = true, .supervise = replace_all_ranks) {
    join_recoverably();
    model net = MODEL(DEFAULTS, F32(10));
    tensor weights = new_filled(GRADSYNC_F32, 10, me.restarts ? 0 : 50);
    gradsync_tensor state = state_tensor("w", weights);
    if (!me.restarts) {
        OK(recover(weights));
        OK(gradsync_checkpoint_save(me.group, PATH, &state, 1, me.stream));
        announce();
        await_announcements(3);
    }
    FAILS(gradsync_checkpoint_load(me.group, "absent", &state, 1, me.stream), GRADSYNC_ERR_FILE,
          "absent");
    BAD_ORDER(gradsync_reducer_finish(net.reducer, me.stream), "is lost", "load a checkpoint");
    BAD_ORDER(gradsync_checkpoint_save(me.group, PATH, &state, 1, me.stream), "is lost");
    meet();
    if (me.variant == 0) {
        bool found;
        FAILS(recover(weights), GRADSYNC_ERR_PEER, "is lost", "load a checkpoint");
        /* A job that relies on snapshots names nothing, and loads after the call. */
        OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
        BAD_ORDER(gradsync_reducer_finish(net.reducer, me.stream), "is lost");
        BAD_ORDER(gradsync_snapshot_restore(me.group, &state, 1, me.stream, &found), "is lost");
        OK(gradsync_checkpoint_load(me.group, PATH, &state, 1, me.stream));
        GOOD_STEP(net, 1);
        return;
    }
    /* The file that loads may be a pretrained model, and the one that does not the job's own. */
    OK(gradsync_checkpoint_load(me.group, PATH, &state, 1, me.stream));
    FAILS(gradsync_checkpoint_load(me.group, "absent", &state, 1, me.stream), GRADSYNC_ERR_FILE,
          "absent");
    BAD_ORDER(gradsync_reducer_finish(net.reducer, me.stream), "is lost");
    fill(weights, 0);
    OK(me.variant == 1 ? gradsync_checkpoint_load(me.group, PATH, &state, 1, me.stream)
                       : gradsync_group_mark_restored(me.group));
    OK(recover(weights));
    CHECK_ALL(weights, me.variant == 1 ? 50 : 0);
    FAILS(gradsync_checkpoint_load(me.group, "absent", &state, 1, me.stream), GRADSYNC_ERR_FILE,
          "absent");
    GOOD_STEP(net, 1);
}
