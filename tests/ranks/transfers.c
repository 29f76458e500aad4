/* How buckets are grouped into transfers, and how transfers share the GPU with backward. */
#include "harness/layers.h"
#include "harness/option_table.h"
#include "harness/suite.h"

/* Buckets 0 and 1 share a transfer, and so do 2 and 3. Bucket 4 leaves alone. */
static model small_and_large_buckets(gradsync_reducer_config config) {
    config.bucket_bytes = 4096;
    if (!config.in_place_bytes)
        config.in_place_bytes = 4096;
    return MODEL(config, F32(10), F32(2000), F32(20), F32(30), F32(3000), F32(1500));
}

RANK_TEST(transfers, are_grouped_alike_whatever_each_rank_reports, .ranks = {3}) {
    model net = small_and_large_buckets(DEFAULTS);
    CHECK_EQ(stats_of(net).num_buckets, 5);
    for (int step = 1; step <= 3; step++) {
        backward(net, step);
        usage before = available_usage();
        /* One rank reports in order, one backwards, and one not at all. */
        int habit = (me.rank + step) % 3;
        for (size_t i = 0; i < net.count && habit < 2; i++)
            OK(gradsync_reducer_ready(net.reducer, habit ? net.count - 1 - i : i, 1, me.stream));
        CHECK(finish_step(net).apply);
        CHECK_AVERAGED(net, step);
        if (!on_host() && gpu_is_counted())
            CHECK_EQ(usage_since(before).gpu.nccl_launches, 3 + 1); /* and the summary */
    }
}

RANK_TEST(transfers, take_new_addresses_and_absent_tensors_from_a_bucket_that_waits, .ranks = {2}) {
    model net = small_and_large_buckets(DEFAULTS);
    net.tensors[0].data = allocate(bytes_of(net.tensors[0]));
    OK(gradsync_reducer_bind(net.reducer, 0, net.tensors[0].data));
    fill_model(net, 2 + 2 * me.rank);
    OK(gradsync_reducer_ready(net.reducer, 0, 2, me.stream));
    OK(me.rank ? gradsync_reducer_absent(net.reducer, 2, me.stream)
               : gradsync_reducer_ready(net.reducer, 2, 1, me.stream));
    OK(gradsync_reducer_ready(net.reducer, 3, 3, me.stream));
    CHECK(finish_step(net).apply);
    CHECK_ALL(net.tensors[0], 3);
    CHECK_ALL(net.tensors[2], 1);
    CHECK_ALL(net.tensors[3], 3);
}

static gpusim_counts cost_of_step(model net) {
    backward(net, 1);
    OK(gradsync_barrier(me.group));
    usage before = usage_now();
    CHECK(finish_step(net).apply);
    CHECK_AVERAGED(net, 1);
    return usage_since(before).gpu;
}

RANK_TEST(gpusim_transfers, read_host_memory_only_to_decide_the_step, .ranks = {2}) {
    const size_t limits[] = {0, SIZE_MAX};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        model net = MODEL(CONFIG(.in_place_bytes = limits[i]), F32(50000), F32(50000));
        /* One thread reads whether the group has failed, and whether the ranks disagree. */
        CHECK_EQ(cost_of_step(net).kernel_host_reads, 2);
    }
}

RANK_TEST(gpusim_transfers, yield_to_nccl_but_not_to_backward, .ranks = {2}) {
    gpusim_counts cost = cost_of_step(small_and_large_buckets(DEFAULTS));
    size_t highest = COUNT_OF(cost.nccl_launches_by_priority) - 1;
    CHECK(cost.kernel_launches > 0 && cost.nccl_launches > 0);
    CHECK_EQ(cost.nccl_launches_by_priority[highest], cost.nccl_launches);
    CHECK_EQ(cost.kernel_launches_by_priority[highest - 1], cost.kernel_launches);
}

static void join_with_one_hardware_queue(void) {
    set_number("CUDA_DEVICE_MAX_CONNECTIONS", 1);
    OK(join());
}

/* Rank 1 starts only once rank 0's backward has got past a transfer that waits for rank 1. */
RANK_TEST(gpusim_transfers, overlap_backward_in_one_hardware_queue, .ranks = {2},
          .joins_itself = true) {
    join_with_one_hardware_queue();
    model net = small_and_large_buckets(CONFIG(.clip_norm = 1e9));
    char *activations = allocate(512);
    backward(net, 1);
    OK(gradsync_barrier(me.group));
    if (me.rank == 0) {
        OK(gradsync_reducer_ready(net.reducer, 0, 2, me.stream));
        me.memory->copy(activations, activations + 256, 256, me.stream);
        me.memory->synchronize(me.stream);
        announce();
    }
    await_announcements(1);
    CHECK(finish_step(net).apply);
    CHECK_AVERAGED(net, 1);
}

RANK_TEST(gpusim_transfers, are_right_with_every_option_in_one_hardware_queue, .ranks = {2},
          .joins_itself = true) {
    join_with_one_hardware_queue();
    option_list options = accepted_options();
    for (size_t i = 0; i < options.count; i += 7) {
        describe_case("%s", options.at[i].name);
        gradsync_reducer_config config = options.at[i].config;
        config.in_place_bytes = i % 2 ? SIZE_MAX : 0;
        config.clip_norm = 0;
        model net = small_and_large_buckets(config);
        fill_model(net, 1 + me.rank);
        if (config.separate_shards)
            bind_new_shards(net);
        for (size_t id = 0; id < net.count; id++)
            OK(gradsync_reducer_ready(net.reducer, id, 1, me.stream));
        CHECK(finish_step(net).apply);
        if (config.sharded)
            OK(gradsync_reducer_gather(net.reducer, me.stream));
        double expected = config.defer_scale || config.op == GRADSYNC_SUM ? 3 : 1.5;
        for (size_t id = 0; id < net.count; id++)
            CHECK_ALL_NEAR(net.tensors[id], expected,
                           config.wire == GRADSYNC_WIRE_INT8 ? expected / 62 : 0);
        release_all();
    }
}

RANK_TEST(gpusim_transfers, are_timed_while_their_unflatten_is_held_back, .ranks = {2},
          .joins_itself = true) {
    join_with_one_hardware_queue();
    model net = small_and_large_buckets(DEFAULTS);
    OK(gradsync_barrier(me.group));
    if (me.rank == 0) {
        OK(gradsync_set_timeout(me.group, 0.5));
        OK(gradsync_reducer_ready(net.reducer, 0, 2, me.stream));
    }
    CHECK_EQ(await_failure(), GRADSYNC_ERR_TIMEOUT);
}
