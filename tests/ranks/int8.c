/* The 8-bit wire. The scenarios in property.c also run it with every other option. */
#include "harness/suite.h"
#include "harness/trainer.h"

#define INT8(...) CONFIG(.wire = GRADSYNC_WIRE_INT8, __VA_ARGS__)
#define PLAIN_INT8 INT8(.op = GRADSYNC_AVERAGE)

enum {
    BLOCK = 128
};

/* Neighbouring blocks differ in size by a factor of 16 or more. */
static double size_of_block(size_t index) {
    return ldexp(1, 4 - 4 * (int)(index / BLOCK % 3));
}

static double varied_value(uint64_t key, size_t index) {
    return real_value(key, index) * size_of_block(index);
}

static void varied_backward(model net) {
    for (size_t id = 0; id < net.count; id++)
        generate(net.tensors[id], varied_value, key_of(me.rank, 1, id));
}

static uint64_t bits_of(tensor of) {
    return hash_bytes(get_bytes(of), bytes_of(of));
}

RANK_TEST(int8, the_error_is_within_two_steps_of_each_block, .ranks = {2, 5}) {
    model net =
        MODEL(PLAIN_INT8, F32(1), F32(5000), F32(0), F32(17), BF16(1500), F16(1025), F64(9));
    varied_backward(net);
    finish_step(net);
    for (size_t id = 0; id < net.count; id++) {
        tensor layer = net.tensors[id];
        double allowed = (layer.dtype == GRADSYNC_F64 ? 0 : 2.0 / 125) + 8 * roundoff(layer.dtype);
        const double *actual = get(layer);
        for (size_t i = 0; i < layer.count; i++) {
            double mean = 0;
            for (int rank = 0; rank < me.size; rank++)
                mean += varied_value(key_of(rank, 1, id), i) / me.size;
            CHECK_NEAR(actual[i], mean, allowed * size_of_block(i));
        }
        SAME_TENSOR_ON_ALL_RANKS(layer);
    }
}

RANK_TEST(int8, no_tensor_shares_a_scale_and_zeros_stay_zeros, .ranks = {3}) {
    static const double values[] = {1e30, 1e-30, 0, -3};
    model net = MODEL(PLAIN_INT8, F32(5), F32(5), F32(300), F32(3), F32(300));
    for (size_t id = 0; id < COUNT_OF(values); id++)
        fill(net.tensors[id], values[id]);
    fill(net.tensors[4], 0);
    fill(slice(net.tensors[4], 0, 1), 7);
    finish_step(net);
    for (size_t id = 0; id < COUNT_OF(values); id++)
        CHECK_ALL_NEAR(net.tensors[id], values[id], fabs(values[id]) / 62);
    CHECK_ALL(slice(net.tensors[4], 1, 299), 0);
}

RANK_TEST(int8, a_nan_or_an_infinity_reaches_the_verdict, .ranks = {2}, .variants = 2) {
    static const double spoilers[] = {NAN, INFINITY, -INFINITY};
    model net =
        MODEL(INT8(.measure_norm = true, .sharded = me.variant), F32(1100), BF16(9), F16(9));
    for (size_t i = 0; i < net.count * COUNT_OF(spoilers); i++) {
        tensor layer = net.tensors[i % net.count];
        fill_model(net, 1);
        if (me.rank == (int)i % 2)
            fill(slice(layer, layer.count - 1, 1), spoilers[i / net.count]);
        gradsync_result result = finish_step(net);
        CHECK(result.non_finite && !result.apply);
    }
    fill_model(net, 1);
    CHECK(finish_step(net).apply);
}

/* Rank 1 starts only once rank 0's backward has ended. */
RANK_TEST(int8, transfers_leave_during_backward_and_do_not_hold_it_up, .ranks = {2}) {
    model net = MODEL(INT8(.bucket_bytes = 1024), F32(256), F32(256), F32(256), F32(256), F32(256));
    tensor source = new_filled(GRADSYNC_F32, 256, me.rank);
    await_announcements(me.rank);
    usage before = available_usage();
    for (size_t id = 0; id < net.count; id++) {
        copy_tensor(net.tensors[id], source, me.stream);
        OK(gradsync_reducer_ready(net.reducer, id, 1, me.stream));
    }
    usage used = usage_since(before);
    CHECK_EQ(used.heap_allocations + used.gpu.allocations + used.gpu.host_waits, 0);
    if (!on_host() && gpu_is_counted())
        CHECK_EQ(used.gpu.nccl_launches, 2 * net.count);
    me.memory->synchronize(me.stream);
    announce();
    finish_step(net);
    CHECK_ALL_NEAR(net.tensors[4], 0.5, 0.01);
}

/* ---- Stochastic rounding --------------------------------------------------------------------- */

/* Each block starts with 126.99, which makes its scale 1. Rounding to nearest would lose the rest.
 */
static double below_one_step(uint64_t key, size_t index) {
    (void)key;
    return index % BLOCK ? 0.25 : 126.99;
}

/* The mean and the variance of the small elements, over the steps and then over the elements. */
typedef struct moments {
    double mean, variance;
} moments;

static moments moments_of(model net, int steps) {
    size_t offset = 0;
    tensor mine = net.tensors[0];
    double *means = scratch(mine.count, sizeof *means);
    for (int step = 0; step < steps; step++) {
        generate(net.tensors[0], below_one_step, 0);
        finish_step(net);
        mine = shard_of(net, 0, &offset);
        const double *values = get(mine);
        for (size_t i = 0; i < mine.count; i++)
            means[i] += values[i] / steps;
    }
    moments found = {0, 0};
    double count = (double)mine.count * (BLOCK - 1) / BLOCK;
    for (size_t i = 0; i < mine.count; i++) {
        found.mean += i % BLOCK ? means[i] / count : 0;
        found.variance += i % BLOCK ? pow(means[i] - 0.25, 2) / count : 0;
    }
    return found;
}

/* One rounding of 1/4 has a variance of 3/16. Independent roundings divide that by their number. */
RANK_TEST(int8, has_no_bias_and_ranks_and_steps_round_independently, .ranks = {4}) {
    for (int steps = 1; steps <= 4; steps += 3) {
        moments found = moments_of(MODEL(INT8(.sharded = true), F32(4 * 4096)), steps);
        double variance = 3.0 / 16 / me.size / steps;
        CHECK_NEAR(found.mean, 0.25, 4 * sqrt(variance / 4096));
        CHECK_NEAR(found.variance, variance, variance / 10);
    }
}

/* The sum's scale is about 2, so the mean is rounded to 0 or 1. A second rounding that used a
 * rank's own random bits would go up whenever that rank's had, and so give 0.28 or more. */
RANK_TEST(int8, the_second_rounding_has_no_bias_either, .ranks = {2}) {
    model net = MODEL(PLAIN_INT8, F32(2 * 16384));
    moments found = moments_of(net, 2);
    CHECK_NEAR(found.mean, 0.25, 0.01);
    CHECK_NEAR(found.variance, 3.0 / 16 / 2, 0.01);
}

static void exchange_large_tensors(void) {
    const gradsync_reducer_config *config = me.input;
    size_t offset = 0;
    model net = MODEL(*config, F32(7), F32(270001), BF16(2049), F32(1024));
    varied_backward(net);
    CHECK(finish_step(net).norm > config->clip_norm);
    for (size_t id = 0; id < net.count; id++) {
        tensor result = config->sharded ? shard_of(net, id, &offset) : net.tensors[id];
        record(get_bytes(result), bytes_of(result));
    }
}

Test(int8, bits_depend_on_no_backend_and_on_no_cut_of_a_tensor) {
    for (int sharded = 0; sharded < 2; sharded++) {
        gradsync_reducer_config config = INT8(.clip_norm = 1, .sharded = sharded);
        job plan = {exchange_large_tensors, {3}, .input = &config, .memory = host_memory};
        uint64_t expected = pass_job(plan);
        config.bucket_bytes = 1000;
        plan.memory = NULL;
        cr_assert(pass_job(plan) == expected);
    }
}

RANK_TEST(int8, a_loaded_state_goes_on_with_the_same_bits, .ranks = {2}) {
    model net = MODEL(PLAIN_INT8, F32(1500)), resumed = MODEL(PLAIN_INT8, F32(1500));
    varied_backward(net);
    finish_step(net);
    uint64_t first = bits_of(net.tensors[0]);
    saved_state saved = save(net);
    OK(gradsync_reducer_load(resumed.reducer, saved.bytes, saved.size));
    varied_backward(net);
    finish_step(net);
    varied_backward(resumed);
    finish_step(resumed);
    CHECK(bits_of(resumed.tensors[0]) == bits_of(net.tensors[0]));
    CHECK(bits_of(net.tensors[0]) != first);
}

RANK_TEST(int8, ranks_agree_after_a_recovery_and_the_last_sends_nothing, .ranks = {3},
          .joins_itself = true) {
    me.config.min_workers = 1;
    OK(join());
    model net = MODEL(PLAIN_INT8, F32(3000), BF16(100));
    for (int ranks = 3; ranks > 1; ranks--) {
        OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
        CHECK_EQ(gradsync_num_workers(me.group), ranks);
        fill_model(net, me.rank);
        OK(try_step(net));
        CHECK_ALL_NEAR(net.tensors[0], 2 - (ranks - 1) / 2.0, 0.03);
        bool equal = false;
        OK(gradsync_reducer_compare(net.reducer, &equal, me.stream));
        CHECK(equal);
        announce();
        await_announcements(ranks == 3 ? 3 : 5);
        if (gradsync_rank(me.group) == 0)
            lose_rank(SIGKILL, 0);
        await_failure();
    }
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    backward(net, 1);
    OK(try_step(net));
    CHECK_HOLDS(net, me.rank, 1);
}

/* ---- Weights --------------------------------------------------------------------------------- */

RANK_TEST(int8, refuses_tensors_that_are_shown_to_be_weights, .ranks = {1, 2}, .variants = 2) {
    model net = MODEL(INT8(.sync_every = me.variant ? 16 : 1), F32(300));
    backward(net, 1);
    UNSUPPORTED(gradsync_reducer_broadcast(net.reducer, 0, me.stream), "WIRE_INT8", "broadcast",
                "weights", "outer_rate");
    gradsync_tensor state = state_tensor("weights", net.tensors[0]);
    UNSUPPORTED(gradsync_group_recover(me.group, &state, 1, me.stream, NULL), "WIRE_INT8",
                "recovering", "weights");
    CHECK_HOLDS(net, me.rank, 1);
    OK(gradsync_barrier(me.group));
}

RANK_TEST(int8, diloco_rounds_only_the_changes_and_a_gather_nothing, .ranks = {2}) {
    model outer = MODEL(INT8(.outer_rate = 1), F32(300));
    generate(outer.tensors[0], real_value, 1);
    OK(gradsync_reducer_broadcast(outer.reducer, 0, me.stream));
    double *expected = get(outer.tensors[0]), *trained = get(outer.tensors[0]);
    for (size_t i = 0; i < 100; i++) {
        trained[i] += 0x1p-9 * me.rank;
        expected[i] += 0x1p-10;
    }
    put(outer.tensors[0], trained);
    CHECK(finish_step(outer).apply);
    CHECK_VALUES(outer.tensors[0], expected, 0x1p-10 / 60);
    CHECK_VALUES(slice(outer.tensors[0], 100, 200), expected + 100, 0);

    model sharded = MODEL(INT8(.sharded = true), F32(301));
    generate(sharded.tensors[0], real_value, 1);
    OK(gradsync_reducer_gather(sharded.reducer, me.stream));
    CHECK_GENERATED(sharded.tensors[0], real_value, 1);
}
