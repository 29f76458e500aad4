/* Sharded gradients: separate shards, end_bucket, and await after ready. */
#include "harness/layers.h"
#include "harness/suite.h"

/* The copies are only queued, so on a GPU nothing but await keeps a layer from overwriting another.
 */
static void backward_in_turns(stack grads, int step) {
    model net = grads.net;
    tensor *values = scratch(net.count, sizeof *values);
    for (size_t id = 0; id < net.count; id++) {
        values[id] = new_tensor(net.tensors[id].dtype, net.tensors[id].count);
        generate(values[id], whole_value, key_of(me.rank, step, id));
    }
    for (size_t layer = 0; layer < grads.layers; layer++) {
        if (layer >= 2)
            OK(await_layer(grads, layer - 2));
        for (size_t id = layer * PER_LAYER; id < (layer + 1) * PER_LAYER; id++)
            copy_tensor(net.tensors[id], values[id], me.stream);
        OK(ready_layer(grads, layer));
    }
}

static void check_shards(stack grads, int first_step, int last_step) {
    for (size_t id = 0; id < grads.net.count; id++) {
        size_t offset = 0, count = shard_of(grads.net, id, &offset).count;
        double *means = scratch(count, sizeof *means);
        for (int step = first_step; step <= last_step; step++) {
            const double *sums = reduced_values(grads.net, id, step, 1);
            for (size_t i = 0; i < count; i++)
                means[i] += sums[offset + i];
        }
        for (size_t i = 0; i < count; i++)
            means[i] = divided(grads.shards[id].dtype, means[i], me.size);
        CHECK_VALUES(grads.shards[id], means, 0);
    }
}

RANK_TEST(separate_shards, layers_take_turns_in_two_buffers, .ranks = {1, 3}, .variants = 2,
          .joins_itself = true) {
    if (me.variant)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    OK(join());
    for (size_t in_place_bytes = 0; in_place_bytes <= 1024; in_place_bytes += 1024) {
        stack grads = new_stack(CONFIG(.separate_shards = true, .in_place_bytes = in_place_bytes),
                                5, 1260, GRADSYNC_F32);
        CHECK_EQ(stats_of(grads.net).num_buckets, 5);
        for (int step = 1; step <= 2; step++) {
            backward_in_turns(grads, step);
            CHECK(finish_step(grads.net).apply);
            check_shards(grads, step, step);
        }
    }
}

RANK_TEST(separate_shards, hold_updates_reduces_every_step_and_holds_only_the_shard,
          .ranks = {1, 4}) {
    gradsync_reducer_config config = CONFIG(.separate_shards = true, .hold_updates = true,
                                            .sync_every = 3, .in_place_bytes = 1024);
    stack grads = new_stack(config, 4, 2520, GRADSYNC_BF16);
    saved_state empty = save(grads.net);
    for (int step = 1; step <= 3; step++) {
        backward_in_turns(grads, step);
        CHECK_EQ(finish_step(grads.net).exchanged, step == 3);
        if (step != 2)
            continue;
        saved_state saved = save(grads.net);
        CHECK_AT_MOST(saved.size, 4.0 * 2534 * sizeof(float) / me.size + 300);
        grads = new_stack(config, 4, 2520, GRADSYNC_BF16);
        OK(gradsync_reducer_load(grads.net.reducer, saved.bytes, saved.size));
    }
    check_shards(grads, 1, 3);
    CHECK_EQ(stats_of(grads.net).exchanges, 1);
    CHECK_EQ(stats_of(grads.net).payload_bytes,
             me.size > 1 || me.config.no_passthrough ? 3 * 4 * 2534 * 2 : 0);

    config.separate_shards = false;
    stack plain = new_stack(config, 4, 2520, GRADSYNC_BF16);
    BAD_ARGUMENT(gradsync_reducer_load(plain.net.reducer, empty.bytes, empty.size),
                 "with separate_shards");
}

RANK_TEST(separate_shards, a_state_that_holds_nothing_loads_on_any_number_of_ranks, .ranks = {2}) {
    gradsync_reducer_config config =
        CONFIG(.separate_shards = true, .hold_updates = true, .sync_every = 2);
    stack grads = new_stack(config, 1, 10, GRADSYNC_F32);
    saved_state saved[2];
    for (int step = 0; step < 2; step++) {
        backward_in_turns(grads, step);
        finish_step(grads.net);
        saved[step] = save(grads.net);
    }
    gradsync_group *world = me.group;
    OK(gradsync_group_local(&me.config, &me.group));
    model alone = new_stack(config, 1, 10, GRADSYNC_F32).net;
    BAD_ARGUMENT(gradsync_reducer_load(alone.reducer, saved[0].bytes, saved[0].size), "of 2",
                 "pending");
    OK(gradsync_reducer_load(alone.reducer, saved[1].bytes, saved[1].size));
    CHECK_EQ(state_of(alone).current_step, 2);
    release_all();
    gradsync_group_destroy(me.group);
    me.group = world;
}

RANK_TEST(separate_shards, memory_is_reused_only_after_await, .ranks = {1, 2}) {
    stack grads = new_stack(CONFIG(.separate_shards = true), 3, 10, GRADSYNC_F32);
    gradsync_reducer *reducer = grads.net.reducer;
    fill_model(grads.net, 1);
    BAD_ARGUMENT(gradsync_reducer_finish(reducer, me.stream), "overlaps");
    OK(ready_layer(grads, 1));
    BAD_ORDER(await_layer(grads, 1), "layer3", "layer0");
    OK(gradsync_reducer_ready(reducer, 0, 2, me.stream));
    BAD_ORDER(gradsync_reducer_await(reducer, 0, 1, me.stream), "layer0", "layer2", "end_bucket");
    OK(gradsync_reducer_ready(reducer, 2, 1, me.stream));
    BAD_ARGUMENT(ready_layer(grads, 2), "layer6", "overlaps", "layer0", "await");
    BAD_ORDER(gradsync_reducer_bind_shard(reducer, 0, NULL), "bind_shard", "reported");
    OK(await_layer(grads, 0));
    fill(grads.net.tensors[6], 2);
    CHECK(finish_step(grads.net).apply);
    CHECK_ALL(grads.shards[0], 1);
    CHECK_ALL(grads.shards[6], 2);

    /* The gradients of a step without an exchange stay in the tensors, so await frees nothing. */
    OK(gradsync_reducer_set_exchange(reducer, false));
    OK(ready_layer(grads, 0));
    OK(await_layer(grads, 0));
    BAD_ARGUMENT(ready_layer(grads, 2), "overlaps", "hold_updates");
}

RANK_TEST(separate_shards, shards_must_be_bound_and_apart, .ranks = {1}) {
    model net = MODEL(CONFIG(.separate_shards = true), F32(4), F32(4));
    tensor shards = new_tensor(GRADSYNC_F32, 8);
    fill_model(net, 1);
    BAD_ORDER(gradsync_reducer_finish(net.reducer, me.stream), "shard of", "layer0", "bind_shard");
    BAD_ORDER(gradsync_reducer_gather(net.reducer, me.stream), "shard of", "layer0", "bind_shard");
    BAD_ARGUMENT(gradsync_reducer_bind_shard(net.reducer, 0, (char *)shards.data + 1), "aligned");
    BAD_ARGUMENT(gradsync_reducer_bind_shard(net.reducer, 2, shards.data), "id 2");
    OK(gradsync_reducer_bind_shard(net.reducer, 0, shards.data));
    OK(gradsync_reducer_bind_shard(net.reducer, 1, slice(shards, 3, 4).data));
    BAD_ARGUMENT(gradsync_reducer_finish(net.reducer, me.stream), "shard of tensor \"layer1\"",
                 "shard of \"layer0\"");
    OK(gradsync_reducer_bind_shard(net.reducer, 1, net.tensors[0].data));
    BAD_ARGUMENT(gradsync_reducer_finish(net.reducer, me.stream), "shard of tensor \"layer1\"",
                 "that of \"layer0\"");
    OK(gradsync_reducer_bind_shard(net.reducer, 1, slice(shards, 4, 4).data));
    CHECK(finish_step(net).apply);
    CHECK_ALL(shards, 1);

    model plain = MODEL(CONFIG(.sharded = true), F32(4));
    UNSUPPORTED(gradsync_reducer_bind_shard(plain.reducer, 0, shards.data), "separate_shards");
    BAD_ORDER(gradsync_reducer_end_bucket(plain.reducer), "before gradsync_reducer_commit");
    OK(gradsync_reducer_ready(plain.reducer, 0, 1, me.stream));
    BAD_ORDER(gradsync_reducer_await(plain.reducer, 0, 1, me.stream), "finish", "separate_shards");
}

RANK_TEST(separate_shards, end_bucket_parts_buckets_and_transfers_through_a_replan, .ranks = {2}) {
    model net = DRAFT(DEFAULTS, F32(5), BF16(5));
    OK(gradsync_reducer_end_bucket(net.reducer));
    OK(gradsync_reducer_end_bucket(net.reducer));
    tensor all[] = {net.tensors[0], net.tensors[1], new_tensor(GRADSYNC_BF16, 5),
                    new_tensor(GRADSYNC_F32, 5)};
    add_layer(net.reducer, 2, all[2]);
    add_layer(net.reducer, 3, all[3]);
    net = committed((model){net.reducer, all, 4});
    for (int step = 1; step <= 2; step++) {
        CHECK_EQ(stats_of(net).num_buckets, 4);
        backward(net, step);
        uint64_t before = available_usage().gpu.nccl_launches;
        for (size_t id = net.count; id-- > 0;)
            OK(gradsync_reducer_ready(net.reducer, id, 1, me.stream));
        if (!on_host() && gpu_is_counted())
            CHECK_EQ(usage_now().gpu.nccl_launches - before, 4);
        finish_step(net);
        CHECK_AVERAGED(net, step);
        OK(gradsync_reducer_replan(net.reducer));
    }
}

RANK_TEST(separate_shards, ranks_must_agree_on_end_bucket_and_on_holding, .ranks = {2},
          .variants = 2) {
    model net = DRAFT(CONFIG(.separate_shards = true, .hold_updates = true), F32(6));
    bind_new_shards(net);
    fill_model(net, 1);
    if (me.variant == 0) {
        if (me.rank == 1)
            OK(gradsync_reducer_end_bucket(net.reducer));
        FAILS(gradsync_reducer_commit(net.reducer), GRADSYNC_ERR_MISMATCH, "layer0", "end_bucket");
        return;
    }
    OK(gradsync_reducer_set_exchange(committed(net).reducer, me.rank == 0));
    FAILS(try_step(net), GRADSYNC_ERR_MISMATCH, "without an exchange");
}
