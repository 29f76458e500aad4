/* DiLoCo: Douillard and others, "DiLoCo: Distributed Low-Communication Training of Language
 * Models", 2023. */
#include "harness/option_table.h"
#include "harness/suite.h"

#define DILOCO(...) CONFIG(.outer_rate = 0.7, .outer_momentum = 0.9, __VA_ARGS__)

enum {
    MAX_TENSORS = 4
};

static model started(model net) {
    for (size_t id = 0; id < net.count; id++)
        generate(net.tensors[id], real_value, key_of(me.rank, 0, id));
    OK(gradsync_reducer_broadcast(net.reducer, 0, me.stream));
    return net;
}

static model all_types(gradsync_reducer_config config) {
    config.bucket_bytes = 4096;
    return started(MODEL(config, F32(1100), BF16(300), F64(70), F16(33)));
}

/* Where a rank's inner steps take a weight. */
static double trained(gradsync_dtype dtype, double weight, int rank, int round, size_t id,
                      size_t i) {
    return round_to(dtype, weight + real_value(key_of(rank, round, id), i) / 4);
}

static void train_locally(model net, int round) {
    for (size_t id = 0; id < net.count; id++) {
        double *weights = get(net.tensors[id]);
        for (size_t i = 0; i < net.tensors[id].count; i++)
            weights[i] = trained(net.tensors[id].dtype, weights[i], me.rank, round, id, i);
        put(net.tensors[id], weights);
    }
}

/* The paper's rule in F64: Nesterov's method, with the mean change as the gradient. */
typedef struct outer_optimiser {
    double *weights[MAX_TENSORS], *velocities[MAX_TENSORS];
} outer_optimiser;

static double samples_of(int rank, bool weighted) {
    return weighted ? 3 * rank : 1;
}

/* Returns the norm of the mean change. The tensors must hold the last round's result. */
static double follow_paper(outer_optimiser *outer, model net, int round, bool weighted,
                           double clip_norm) {
    double *changes[MAX_TENSORS], samples = 0, norm = 0;
    for (int rank = 0; rank < me.size; rank++)
        samples += samples_of(rank, weighted);
    for (size_t id = 0; id < net.count; id++) {
        const double *start = get(net.tensors[id]);
        changes[id] = scratch(net.tensors[id].count, sizeof(double));
        for (size_t i = 0; i < net.tensors[id].count; i++) {
            for (int rank = 0; rank < me.size; rank++)
                changes[id][i] +=
                    samples_of(rank, weighted) / samples *
                    (start[i] - trained(net.tensors[id].dtype, start[i], rank, round, id, i));
            norm = hypot(norm, changes[id][i]);
        }
    }
    for (size_t id = 0; id < net.count; id++)
        for (size_t i = 0; i < net.tensors[id].count; i++) {
            double change = changes[id][i] * (clip_norm > 0 ? fmin(1, clip_norm / norm) : 1);
            outer->velocities[id][i] = 0.9 * outer->velocities[id][i] + change;
            outer->weights[id][i] -= 0.7 * (change + 0.9 * outer->velocities[id][i]);
        }
    return norm;
}

static double tolerance_of(gradsync_reducer_config config, gradsync_dtype dtype) {
    gradsync_dtype wire = config.wire == GRADSYNC_WIRE_F16 ? GRADSYNC_F16 : GRADSYNC_F32;
    if (config.wire == GRADSYNC_WIRE_BF16 || (!config.wire && dtype == GRADSYNC_BF16))
        wire = GRADSYNC_BF16;
    /* Clipping spreads every tensor's rounding to the others, through the norm. */
    if (dtype == GRADSYNC_F64)
        return config.clip_norm > 0 ? 1e-4 : 1e-14;
    /* Two roundings of changes up to 1/4, which three rounds of momentum multiply by 5.4. */
    double sending = config.wire == GRADSYNC_WIRE_INT8 ? 5.4 * 2 / 4 / 126 : 4 * roundoff(wire);
    return sending + 2 * roundoff(dtype) + (config.clip_norm > 0 ? 1e-4 : 0);
}

static void check_against_paper(gradsync_reducer_config config, bool weighted) {
    model net = all_types(config);
    outer_optimiser outer;
    for (size_t id = 0; id < net.count; id++) {
        outer.weights[id] = get(net.tensors[id]);
        outer.velocities[id] = scratch(net.tensors[id].count, sizeof(double));
    }
    for (int round = 1; round <= 3; round++) {
        double norm = follow_paper(&outer, net, round, weighted, config.clip_norm);
        train_locally(net, round);
        if (weighted)
            OK(gradsync_reducer_add_weight(net.reducer, samples_of(me.rank, true)));
        gradsync_result result = finish_step(net);
        CHECK(result.apply);
        CHECK_NEAR(result.norm, norm, norm / 100);
        for (size_t id = 0; id < net.count; id++) {
            CHECK_VALUES(net.tensors[id], outer.weights[id],
                         tolerance_of(config, net.tensors[id].dtype));
            SAME_TENSOR_ON_ALL_RANKS(net.tensors[id]);
        }
    }
}

RANK_TEST(diloco, follows_the_paper_or_refuses_with_every_option, .ranks = {1, 3}) {
    option_list options = accepted_options();
    int checked = 0;
    for (size_t i = 0; i < options.count; i++) {
        describe_case("%s", options.at[i].name);
        gradsync_reducer_config config = options.at[i].config;
        config.outer_rate = 0.7;
        config.outer_momentum = 0.9;
        gradsync_reducer *refused = NULL;
        if (config.op == GRADSYNC_SUM || config.sharded || config.defer_scale ||
            config.hold_updates || config.wire == GRADSYNC_WIRE_LOW_RANK)
            UNSUPPORTED(gradsync_reducer_create(me.group, &config, &refused), "outer_rate",
                        "SUM|shard|defer_scale|hold_updates|LOW_RANK");
        else if (!config.measure_norm)
            check_against_paper(config, me.size > 1 && checked++ % 3 == 0);
        release_all();
    }
}

static void take_ordered_rounds(void) {
    for (gradsync_wire wire = GRADSYNC_WIRE_AUTO; wire <= GRADSYNC_WIRE_INT8; wire++) {
        if (wire == GRADSYNC_WIRE_LOW_RANK)
            continue;
        model net = all_types(DILOCO(.ordered = true, .wire = wire, .clip_norm = 2));
        for (int round = 1; round <= 2; round++) {
            train_locally(net, round);
            OK(gradsync_reducer_add_weight(net.reducer, 0.3 + me.rank));
            CHECK(finish_step(net).apply);
        }
        for (size_t id = 0; id < net.count; id++)
            SAME_TENSOR_ON_ALL_RANKS(net.tensors[id]);
    }
}

Test(cuda_diloco, with_ordered_gives_the_bits_of_the_host) {
    job on_gpus = {.run = take_ordered_rounds, .ranks = {3}}, on_the_host = on_gpus;
    on_the_host.memory = host_memory;
    cr_assert_eq(pass_job(on_gpus), pass_job(on_the_host));
}

static double special_value(uint64_t key, size_t index) {
    return index == 0 ? -0.0 : index == 1 ? -INFINITY : real_value(key, index);
}

RANK_TEST(diloco, weights_that_no_rank_changed_keep_their_bits, .ranks = {3}, .variants = 2) {
    model net = MODEL(DILOCO(.wire = me.variant ? GRADSYNC_WIRE_F16 : GRADSYNC_WIRE_BF16), F32(200),
                      BF16(200), F64(200), F16(200));
    void *frozen[MAX_TENSORS];
    for (size_t id = 0; id < net.count; id++) {
        generate(net.tensors[id], special_value, id);
        frozen[id] = get_bytes(net.tensors[id]);
    }
    OK(gradsync_reducer_broadcast(net.reducer, 0, me.stream));
    for (int round = 1; round <= 3; round++) {
        for (size_t id = 0; id < net.count; id++)
            generate(slice(net.tensors[id], 100, 100), real_value, key_of(me.rank, round, id));
        CHECK(finish_step(net).apply);
    }
    for (size_t id = 0; id < net.count; id++)
        CHECK(!memcmp(get_bytes(net.tensors[id]), frozen[id], bytes_of(net.tensors[id]) / 2));
}

/* Each outer step is a quarter of the last place of the BF16 weight, so rounding would lose it. */
RANK_TEST(diloco, keeps_updates_that_are_too_small_for_the_weights_type, .ranks = {2}) {
    model net = MODEL(CONFIG(.outer_rate = 0.25), BF16(8));
    fill_model(net, 1);
    OK(gradsync_reducer_broadcast(net.reducer, 0, me.stream));
    for (int round = 1; round <= 3; round++) {
        CHECK_ALL(net.tensors[0], 1);
        fill_model(net, 1 + 0x1p-7);
        CHECK(finish_step(net).apply);
    }
    CHECK_ALL(net.tensors[0], 1 + 0x1p-7);
}

static void check_same_weights(model net, model other) {
    for (size_t id = 0; id < net.count; id++)
        CHECK_VALUES(net.tensors[id], get(other.tensors[id]), 0);
}

RANK_TEST(diloco, an_exchange_that_is_not_applied_returns_to_the_outer_weights, .ranks = {2},
          .variants = 3) {
    model plain = all_types(DILOCO()), net = all_types(DILOCO());
    for (int round = 1; round <= 2; round++) {
        train_locally(net, 99);
        if (me.variant == 0 && me.rank == 1)
            fill(slice(net.tensors[1], 7, 1), NAN);
        if (me.variant == 1 && me.rank == 1)
            OK(gradsync_reducer_skip(net.reducer));
        if (me.variant == 2)
            OK(gradsync_reducer_add_weight(net.reducer, 0));
        CHECK(!finish_step(net).apply);
        check_same_weights(net, plain);
        train_locally(plain, round);
        train_locally(net, round);
        CHECK(finish_step(plain).apply && finish_step(net).apply);
        check_same_weights(net, plain);
    }
}

RANK_TEST(diloco, an_exchange_that_fails_leaves_the_weights_as_they_were, .ranks = {2}) {
    model net = all_types(DILOCO());
    train_locally(net, 1);
    const double *before = get(net.tensors[0]);
    OK(gradsync_barrier(me.group));
    meet();
    if (me.rank == 1) {
        OK(gradsync_reducer_ready(net.reducer, 0, 2, me.stream));
        sleep_for(0.1);
        lose_rank(SIGKILL, 0);
    }
    FAILS(try_step(net), GRADSYNC_ERR_PEER, "rank 1");
    CHECK_VALUES(net.tensors[0], before, 0);
}

RANK_TEST(diloco, an_absent_tensor_counts_as_unchanged_until_the_next_broadcast, .ranks = {2}) {
    model net = MODEL(CONFIG(.outer_rate = 1, .sync_every = 2), F32(10));
    for (int round = 1; round <= 2; round++) {
        fill_model(net, round);
        OK(gradsync_reducer_broadcast(net.reducer, 1, me.stream));
        for (int step = 1; step <= 2; step++) {
            fill_model(net, me.rank ? NAN : round + 4.0);
            if (me.rank == 1)
                OK(gradsync_reducer_absent(net.reducer, 0, me.stream));
            CHECK_EQ(finish_step(net).exchanged, step == 2);
        }
        CHECK_ALL(net.tensors[0], round + 2);
    }
}

RANK_TEST(diloco, refuses_what_it_cannot_do_and_carries_on, .ranks = {1}) {
    gradsync_reducer *refused = NULL;
    gradsync_reducer_config bad[] = {CONFIG(.outer_rate = -1), CONFIG(.outer_rate = NAN),
                                     CONFIG(.outer_rate = 1, .outer_momentum = 1),
                                     CONFIG(.outer_momentum = 0.9)};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        BAD_ARGUMENT(gradsync_reducer_create(me.group, &bad[i], &refused), "outer_");
    model net = MODEL(DILOCO(), F32(10));
    BAD_ORDER(gradsync_reducer_finish(net.reducer, me.stream), "broadcast");
    UNSUPPORTED(gradsync_reducer_set_loss_scale(net.reducer, 2), "outer_rate");
    CHECK(finish_step(started(net)).apply);
}

/* ---- Saved states ---------------------------------------------------------------------------- */

/* Every rank makes the same change, and two of them average it exactly, as one does. */
static void take_common_round(model net, int round) {
    for (size_t id = 0; id < net.count; id++) {
        double *weights = get(net.tensors[id]);
        for (size_t i = 0; i < net.tensors[id].count; i++)
            weights[i] = trained(net.tensors[id].dtype, weights[i], 0, round, id, i);
        put(net.tensors[id], weights);
    }
    CHECK(finish_step(net).apply);
}

static model small_types(void) {
    return MODEL(DILOCO(.wire = GRADSYNC_WIRE_F32), F32(5), BF16(3), F64(2));
}

/* The file holds the state of rank 1 of 2 after two rounds. Never replace it. */
RANK_TEST(diloco, a_saved_state_resumes_without_a_broadcast_on_any_ranks, .ranks = {1, 2},
          .variants = 2) {
    model uninterrupted = started(small_types()), resumed = small_types();
    for (int round = 1; round <= 2; round++)
        take_common_round(uninterrupted, round);
    saved_state saved = save(uninterrupted);
    if (me.variant == 1) {
        FILE *file = fopen(DATA_DIRECTORY "/diloco-v2.state", "rb");
        CHECK(file && fread(saved.bytes, saved.size, 1, file) == 1 && fclose(file) == 0);
    }
    OK(gradsync_reducer_load(resumed.reducer, saved.bytes, saved.size));
    for (size_t id = 0; id < resumed.count; id++)
        copy_tensor(resumed.tensors[id], uninterrupted.tensors[id], me.stream);
    for (int round = 3; round <= 4; round++) {
        take_common_round(uninterrupted, round);
        take_common_round(resumed, round);
    }
    check_same_weights(resumed, uninterrupted);
}

RANK_TEST(diloco, a_saved_state_needs_the_same_kind_of_reducer, .ranks = {1}) {
    model outer = MODEL(DILOCO(), F32(10)), plain = MODEL(DEFAULTS, F32(10));
    saved_state with = save(outer), without = save(plain);
    BAD_ARGUMENT(gradsync_reducer_load(plain.reducer, with.bytes, with.size), "with outer_rate");
    BAD_ARGUMENT(gradsync_reducer_load(outer.reducer, without.bytes, without.size),
                 "without outer_rate");
    OK(gradsync_reducer_load(started(outer).reducer, with.bytes, with.size));
    BAD_ORDER(gradsync_reducer_finish(outer.reducer, me.stream), "broadcast");
}

RANK_TEST(diloco, starts_from_a_recovery_only_if_that_made_the_weights_equal, .ranks = {2}) {
    model net = MODEL(DILOCO(), F32(10));
    fill_model(net, me.rank);
    FAILS(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL), GRADSYNC_ERR_MISMATCH,
          "layer0", "outer_rate");
}
