/* Sharded weights: gathering some tensors while the program computes. */
#include "harness/layers.h"
#include "harness/suite.h"

RANK_TEST(prefetch, gathers_any_run_of_tensors_and_no_other, .ranks = {1, 3}, .variants = 2) {
    model net =
        DRAFT(CONFIG(.separate_shards = me.variant, .bucket_bytes = 4096, .in_place_bytes = 1024),
              F32(100), F32(1), BF16(77), F32(300), F32(19), F32(0), F32(70001), F64(33), F32(7));
    size_t offset = 0;
    stack weights = {net, me.variant ? bind_new_shards(net) : scratch(net.count, sizeof(tensor)),
                     0};
    committed(net);
    for (size_t id = 0; id < net.count && !me.variant; id++)
        weights.shards[id] = shard_of(net, id, &offset);
    static const size_t runs[][2] = {{0, 9}, {1, 1}, {1, 3}, {3, 1}, {4, 3},
                                     {5, 1}, {8, 1}, {9, 0}, {1, 4}, {3, 2}};
    for (size_t run = 0; run < COUNT_OF(runs); run++) {
        size_t first = runs[run][0], count = runs[run][1];
        describe_case("%zu from %zu", count, first);
        if (run == 8) {
            static const size_t order[] = {4, 0, 8, 3, 1};
            for (size_t i = 0; i < COUNT_OF(order); i++)
                OK(gradsync_reducer_ready(net.reducer, order[i], 1, me.stream));
            OK(gradsync_reducer_finish(net.reducer, me.stream));
            OK(gradsync_reducer_replan(net.reducer));
        }
        fill_model(net, 5);
        write_shards(weights, (int)run);
        OK(gradsync_reducer_prefetch(net.reducer, first, count, me.stream));
        OK(gradsync_reducer_await(net.reducer, first, count, me.stream));
        for (size_t id = 0; id < net.count; id++) {
            size_t own = shard_of(net, id, &offset).count;
            if (id - first < count) {
                CHECK_GATHERED(weights, id, (int)run);
            } else {
                CHECK_ALL(slice(net.tensors[id], 0, offset), 5);
                CHECK_ALL(
                    slice(net.tensors[id], offset + own, net.tensors[id].count - offset - own), 5);
            }
        }
    }
}

/* The buckets are {0}, {2} and {1, 3}, so the two that are gathered have the same slot. */
RANK_TEST(prefetch, may_leave_a_transfer_out_with_one_hardware_queue, .ranks = {2},
          .joins_itself = true) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    OK(join());
    model net = DRAFT(CONFIG(.separate_shards = true, .bucket_bytes = 4096), F32(1001), BF16(77),
                      F32(1001), BF16(77));
    stack weights = {net, bind_new_shards(net), 0};
    committed(net);
    write_shards(weights, 1);
    OK(gradsync_reducer_prefetch(net.reducer, 0, 2, me.stream));
    OK(gradsync_reducer_await(net.reducer, 0, 2, me.stream));
    CHECK_GATHERED(weights, 0, 1);
    CHECK_GATHERED(weights, 1, 1);
}

RANK_TEST(prefetch, gather_reads_separate_shards, .ranks = {1, 3}) {
    model net = mixed_model(CONFIG(.separate_shards = true));
    stack weights = {net, bind_new_shards(net), 0};
    write_shards(weights, 1);
    OK(gradsync_reducer_gather(net.reducer, me.stream));
    for (size_t id = 0; id < net.count; id++)
        CHECK_GATHERED(weights, id, 1);
}

/* A step of a fully sharded model. Forward copies each layer's matrix to `seen`, and backward takes
 * the weights for the gradients, so that their mean is the weights again. */
static void train_fully_sharded(stack weights, stack grads, const tensor *seen) {
    size_t last = weights.layers - 1;
    OK(prefetch_layer(weights, 0));
    for (size_t layer = 0; layer <= last; layer++) {
        if (layer < last)
            OK(prefetch_layer(weights, layer + 1));
        OK(await_layer(weights, layer));
        if (seen)
            copy_tensor(seen[layer], weights.net.tensors[layer * PER_LAYER], me.stream);
    }
    for (size_t turn = 0, layer = last; turn <= last; turn++, layer--) {
        if (turn > 0 && layer > 0)
            OK(prefetch_layer(weights, layer - 1));
        OK(await_layer(weights, layer));
        if (turn >= 2)
            OK(await_layer(grads, turn - 2));
        for (size_t i = 0; i < PER_LAYER; i++)
            copy_tensor(grads.net.tensors[turn * PER_LAYER + i],
                        weights.net.tensors[layer * PER_LAYER + i], me.stream);
        OK(ready_layer(grads, turn));
    }
    OK(gradsync_reducer_finish(grads.net.reducer, me.stream));
}

RANK_TEST(prefetch, comes_in_forward_and_in_the_middle_of_backward, .ranks = {1, 2, 4},
          .variants = 2, .joins_itself = true) {
    if (me.variant)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    OK(join());
    gradsync_reducer_config config =
        CONFIG(.separate_shards = true, .ordered = true, .in_place_bytes = 1024);
    stack weights = new_stack(config, 5, 1260, GRADSYNC_BF16),
          grads = new_stack(config, 5, 1260, GRADSYNC_BF16);
    tensor seen[5];
    for (size_t layer = 0; layer < 5; layer++)
        seen[layer] = new_tensor(GRADSYNC_BF16, 1260);
    for (int step = 1; step <= 2; step++) {
        write_shards(weights, step);
        usage before = available_usage();
        train_fully_sharded(weights, grads, seen);
        usage after = available_usage();
        CHECK_EQ(after.heap_allocations, before.heap_allocations);
        CHECK_EQ(after.gpu.allocations, before.gpu.allocations);
        CHECK_EQ(after.gpu.host_waits, before.gpu.host_waits);
        CHECK_EQ(after.gpu.host_polls, before.gpu.host_polls);
        CHECK(result_of(grads.net).apply);
        for (size_t id = 0; id < grads.net.count; id++) {
            size_t layer = id / PER_LAYER;
            CHECK_GENERATED(seen[layer], real_value, key_of(0, step, layer * PER_LAYER));
            CHECK_VALUES(grads.shards[(4 - layer) * PER_LAYER + id % PER_LAYER],
                         get(weights.shards[id]), 0);
        }
    }
}

/* The late rank prefetches the second layer only once the other has computed with the first. So
 * this ends only if neither that prefetch, nor the first layer's await, holds up the computation.
 */
RANK_TEST(prefetch, overlaps_compute_while_a_rank_is_late, .ranks = {2}, .variants = 2) {
    stack weights = new_stack(CONFIG(.separate_shards = me.variant), 2, 1260, GRADSYNC_F32);
    tensor computed = new_tensor(GRADSYNC_F32, 1260);
    write_shards(weights, 1);
    OK(prefetch_layer(weights, 0));
    if (me.rank == 1)
        await_announcements(1);
    OK(prefetch_layer(weights, 1));
    OK(await_layer(weights, 0));
    copy_tensor(computed, weights.net.tensors[0], me.stream);
    CHECK_GENERATED(computed, real_value, key_of(0, 1, 0));
    if (me.rank == 0)
        announce();
    OK(await_layer(weights, 1));
    CHECK_GATHERED(weights, PER_LAYER, 1);
}

RANK_TEST(prefetch, goes_before_later_collectives_and_may_be_awaited_on_any_stream,
          .ranks = {1, 2}) {
    stack weights = new_stack(DEFAULTS, 300, 4, GRADSYNC_F32);
    tensor number = new_filled(GRADSYNC_F32, 1, 1), copy = new_tensor(GRADSYNC_F32, 4);
    write_shards(weights, 1);
    for (size_t layer = 0; layer < weights.layers; layer++)
        OK(prefetch_layer(weights, layer));
    gradsync_stream other = new_stream();
    OK(gradsync_reducer_await(weights.net.reducer, 3, 1, other));
    copy_tensor(copy, weights.net.tensors[3], other);
    me.memory->synchronize(other);
    CHECK_GENERATED(copy, real_value, key_of(0, 1, 3));
    OK(gradsync_all_reduce(me.group, number.data, 1, GRADSYNC_F32, GRADSYNC_SUM, me.stream));
    CHECK_ALL(number, me.size);
    OK(await_layer(weights, 299));
    CHECK_GATHERED(weights, 299 * (size_t)PER_LAYER, 1);
}

RANK_TEST(prefetch, keeps_the_address_that_it_was_given, .ranks = {2}) {
    stack weights = new_stack(CONFIG(.separate_shards = true), 2, 1260, GRADSYNC_F32);
    tensor elsewhere = new_filled(GRADSYNC_F32, 1260, 5);
    write_shards(weights, 1);
    OK(prefetch_layer(weights, 0));
    OK(prefetch_layer(weights, 1));
    OK(gradsync_reducer_bind(weights.net.reducer, PER_LAYER, elsewhere.data));
    OK(await_layer(weights, 1));
    CHECK_GATHERED(weights, PER_LAYER, 1);
    CHECK_ALL(elsewhere, 5);
}

RANK_TEST(prefetch, bad_calls_are_refused, .ranks = {1}) {
    BAD_ARGUMENT(gradsync_reducer_prefetch(NULL, 0, 1, me.stream), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_await(NULL, 0, 1, me.stream), "reducer is NULL");
    BAD_ORDER(gradsync_reducer_prefetch(DRAFT(DEFAULTS, F32(1)).reducer, 0, 1, me.stream),
              "commit");
    stack weights = new_stack(CONFIG(.separate_shards = true), 3, 4, GRADSYNC_F32);
    gradsync_reducer *reducer = weights.net.reducer;
    BAD_ARGUMENT(gradsync_reducer_prefetch(reducer, 8, 2, me.stream), "count is 2");
    BAD_ARGUMENT(gradsync_reducer_await(reducer, 10, 0, me.stream), "id 10");
    BAD_ARGUMENT(gradsync_reducer_prefetch(reducer, 0, 9, me.stream), "overlaps");
    OK(ready_layer(weights, 0));
    BAD_ORDER(prefetch_layer(weights, 1), "its own reducer's step");
}

RANK_TEST(prefetch, of_different_tensors_is_a_mismatch, .ranks = {2}) {
    stack weights = new_stack(DEFAULTS, 2, 4, GRADSYNC_F32);
    fill_model(weights.net, 1);
    gradsync_status status = prefetch_layer(weights, (size_t)me.rank);
    FAILS(status ? status : gradsync_wait(me.group), GRADSYNC_ERR_MISMATCH,
          "prefetch of 3 tensor(s) from id 0", "from id 3");
    BREAKS(await_layer(weights, (size_t)me.rank), "prefetch");
}

RANK_TEST(prefetch, the_memory_is_the_callers_again_once_await_has_failed, .ranks = {2}) {
    stack weights = new_stack(CONFIG(.separate_shards = true), 2, 1260, GRADSYNC_F32);
    write_shards(weights, 1);
    if (me.rank == 0)
        OK(prefetch_layer(weights, 0));
    meet();
    if (me.rank == 1)
        gradsync_group_abort(me.group, "enough");
    await_failure();
    BREAKS(await_layer(weights, 0), "enough");
    fill_model(weights.net, 3);
    CHECK_ALL(weights.net.tensors[0], 3);
}

/* With one hardware queue, the last transfer's unflatten is held back until a call needs it. */
RANK_TEST(prefetch, an_await_after_a_failure_writes_nothing, .ranks = {2}, .variants = 2,
          .joins_itself = true) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    OK(join());
    stack layers = new_stack(CONFIG(.separate_shards = true), 2, 1260, GRADSYNC_F32);
    fill_model(layers.net, 1);
    write_shards(layers, 1);
    OK(me.variant ? prefetch_layer(layers, 0) : ready_layer(layers, 0));
    meet();
    gradsync_group_abort(me.group, "enough");
    await_failure();
    fill_model(layers.net, 3);
    for (size_t id = 0; id < PER_LAYER; id++)
        fill(layers.shards[id], 3);
    FAILS(await_layer(layers, 0), GRADSYNC_ERR_ABORTED, "enough");
    for (size_t id = 0; id < PER_LAYER; id++) {
        CHECK_ALL(layers.net.tensors[id], 3);
        CHECK_ALL(layers.shards[id], 3);
    }
}

/* The first prefetch stays queued for longer than a failing call waits. gpusim reports a write that
 * is not ordered after the library's. */
RANK_TEST(gpusim_prefetch, one_that_fails_makes_its_stream_wait_for_the_earlier_ones, .ranks = {1},
          .joins_itself = true) {
    OK(join());
    stack weights = new_stack(CONFIG(.separate_shards = true), 2, 1260, GRADSYNC_F32);
    write_shards(weights, 1);
    gradsync_stream slow = new_stream();
    for (int naps = 0; naps < 900; naps++)
        me.memory->delay(slow);
    OK(gradsync_reducer_prefetch(weights.net.reducer, 0, PER_LAYER, slow));
    gradsync_group_abort(me.group, "enough");
    FAILS(prefetch_layer(weights, 1), GRADSYNC_ERR_ABORTED, "enough");
    fill_model(weights.net, 3);
    me.memory->synchronize(slow);
    CHECK_ALL(weights.net.tensors[0], 3);
}

RANK_TEST(prefetch, a_tensor_is_described_at_its_present_address, .ranks = {1}) {
    model net = MODEL(DEFAULTS, F32(3), BF16(7));
    tensor moved = new_tensor(GRADSYNC_BF16, 7);
    OK(gradsync_reducer_bind(net.reducer, 1, moved.data));
    gradsync_tensor found = {.struct_size = sizeof found, .sharded = true};
    OK(gradsync_reducer_tensor(net.reducer, 1, &found));
    CHECK(!strcmp(found.name, "layer1") && found.data == moved.data && found.count == 7);
    CHECK(found.dtype == GRADSYNC_BF16 && !found.sharded && !found.on_host && !found.shape);
    BAD_ARGUMENT(gradsync_reducer_tensor(net.reducer, 2, &found), "id 2");
    BAD_ARGUMENT(gradsync_reducer_tensor(net.reducer, 0, NULL), "gradsync_tensor to fill is NULL");
}

/* The variants differ in depth. Weights, gradients and all of the library's memory count. */
RANK_TEST(gpusim_prefetch, full_sharding_takes_a_share_of_the_memory_and_few_more_bytes,
          .ranks = {4}, .variants = 2) {
    const size_t layers = me.variant ? 16 : 4, matrix = 16384,
                 layer_bytes = (matrix + 14) * sizeof(float);
    usage start = usage_now();
    gradsync_reducer_config config = CONFIG(.separate_shards = true);
    stack weights = new_stack(config, layers, matrix, GRADSYNC_F32),
          grads = new_stack(config, layers, matrix, GRADSYNC_F32);
    usage before = usage_now();
    train_fully_sharded(weights, grads, NULL);
    OK(gradsync_wait(me.group));
    uint64_t peak = usage_now().gpu.peak_device_bytes - start.gpu.live_device_bytes;
    /* Four buffers and four slots of staging, and a little for the tables. */
    CHECK_AT_MOST(peak, (2.0 * (double)layers / 4 + 9) * (double)layer_bytes);

    /* gpusim counts each collective's larger buffer. In a ring, an all-reduce sends that twice. */
    uint64_t sharded_bytes = usage_since(before).gpu.nccl_bytes;
    stack plain = new_stack(DEFAULTS, layers, matrix, GRADSYNC_F32);
    before = usage_now();
    OK(try_step(plain.net));
    CHECK_AT_MOST(sharded_bytes, 1.5 * 2 * (double)usage_since(before).gpu.nccl_bytes);
    CHECK(sharded_bytes > 2 * layers * layer_bytes);
}
