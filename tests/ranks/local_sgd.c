/* A reducer over the weights, which exchanges every few steps. */
#include "harness/suite.h"

RANK_TEST(local_sgd, steps_between_exchanges_touch_no_gpu_and_no_rank, .ranks = {2}) {
    model weights = mixed_model(CONFIG(.sync_every = 16));
    backward(weights, 1);
    await_announcements(me.rank);
    usage before = usage_now();
    for (int step = 1; step < 16; step++) {
        OK(gradsync_reducer_ready(weights.reducer, 0, 3, me.stream));
        OK(gradsync_reducer_finish(weights.reducer, me.stream));
    }
    usage used = usage_since(before);
    announce();
    CHECK_EQ(used.gpu.queued_commands + used.heap_allocations, 0);
    CHECK_EQ(used.gpu.host_waits + used.gpu.host_polls, 0);
    CHECK_EQ(stats_of(weights).payload_bytes, 0);
    CHECK_HOLDS(weights, me.rank, 1);

    CHECK(finish_step(weights).apply);
    CHECK_AVERAGED(weights, 1);
}

RANK_TEST(local_sgd, an_exchange_can_be_forced_before_a_checkpoint, .ranks = {3}) {
    model weights = mixed_model(CONFIG(.sync_every = 16));
    backward(weights, 1);
    for (int step = 1; step <= 5; step++)
        CHECK(!finish_step(weights).exchanged);
    OK(gradsync_reducer_set_exchange(weights.reducer, true));
    CHECK(finish_step(weights).apply);
    CHECK_AVERAGED(weights, 1);
    CHECK_EQ(state_of(weights).last_sync_step, 6);
}

static void check_old_or_averaged(model weights, int step) {
    for (size_t id = 0; id < weights.count; id++) {
        const double *actual = get(weights.tensors[id]);
        const double *averaged = reduced_values(weights, id, step, me.size);
        for (size_t i = 0; i < weights.tensors[id].count; i++) {
            CHECK_THAT(actual[i] == averaged[i] ||
                           actual[i] == whole_value(key_of(me.rank, step, id), i),
                       "element %zu of tensor %zu is %g", i, id, actual[i]);
        }
    }
}

/* The first variants end the rank between two buckets, and the others at some moment. */
RANK_TEST(local_sgd, a_lost_rank_leaves_each_weight_old_or_fully_averaged, .ranks = {3},
          .variants = 6) {
    model weights =
        MODEL(CONFIG(.bucket_bytes = 4096, .in_place_bytes = SIZE_MAX, .ordered = me.variant % 2),
              F32(1024), F32(1024), BF16(2048), F32(30000), F32(7));
    bool is_victim = me.rank == me.variant % 3;
    int step = 1;
    backward(weights, step);
    meet();
    if (is_victim && me.variant < 2) {
        OK(gradsync_reducer_ready(weights.reducer, 0, 2, me.stream));
        sleep_for(0.1);
        lose_rank(SIGKILL, 0);
    }
    if (is_victim)
        lose_rank(SIGKILL, 0.0001 * pow(4, me.variant));
    gradsync_status status = try_step(weights);
    while (status == GRADSYNC_OK) {
        backward(weights, ++step);
        status = try_step(weights);
    }
    static const char *const names[] = {"rank 0", "rank 1", "rank 2"};
    FAILS(status, GRADSYNC_ERR_PEER, names[me.variant % 3]);
    check_old_or_averaged(weights, step);
}

/* The manual's recipe. On a BF16 wire, NCCL would round the sum after each addition. */
RANK_TEST(local_sgd, keeps_16_bit_weights_that_are_the_same_everywhere, .ranks = {8}) {
    model weights =
        MODEL(CONFIG(.wire = GRADSYNC_WIRE_F32, .in_place_bytes = SIZE_MAX), BF16(128), F16(128));
    for (size_t id = 0; id < weights.count; id++)
        generate(weights.tensors[id], real_value, id);
    CHECK(finish_step(weights).apply);
    for (size_t id = 0; id < weights.count; id++)
        CHECK_GENERATED(weights.tensors[id], real_value, id);
}
