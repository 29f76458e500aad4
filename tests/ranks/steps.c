/* Plain steps: ready orders, addresses, streams, overlap and awkward values. */
#include "harness/suite.h"

RANK_TEST(steps, f16_neither_overflows_nor_underflows, .ranks = {4}) {
    const double values[] = {60000, 0x1p-24};
    for (int route = 0; route < 2; route++) {
        model net = MODEL(CONFIG(.in_place_bytes = route ? 1 : SIZE_MAX), F16(2));
        put(net.tensors[0], values);
        finish_step(net);
        CHECK_VALUES(net.tensors[0], values, 0);
    }
}

static void check_constant_survives(size_t count, double value) {
    for (int route = 0; route < 2; route++) {
        model net = MODEL(CONFIG(.in_place_bytes = route ? 1 : SIZE_MAX), BF16(count));
        tensor layer = net.tensors[0];
        fill(layer, value);
        finish_step(net);
        OK(gradsync_all_reduce(me.group, layer.data, count, GRADSYNC_BF16, GRADSYNC_AVERAGE,
                               me.stream));
        CHECK_ALL(layer, value);
        release_all();
    }
}

RANK_TEST(steps, one_rank_keeps_its_last_elements, .ranks = {1}) {
    check_constant_survives(4097, 1);
    check_constant_survives(1048577, 1);
}

RANK_TEST(steps, a_bf16_average_has_no_bias, .ranks = {3, 7}) {
    check_constant_survives(4097, 7);
}

RANK_TEST(steps, ranks_may_report_in_opposite_orders, .ranks = {2}) {
    for (size_t buckets = 1; buckets <= 2; buckets++) {
        model net = MODEL(CONFIG(.bucket_bytes = 80 / buckets), F32(10), F32(10));
        CHECK_EQ(stats_of(net).num_buckets, buckets);
        fill(net.tensors[0], me.rank ? 3 : 1);
        fill(net.tensors[1], me.rank ? 30 : 10);
        OK(gradsync_reducer_ready(net.reducer, me.rank, 1, me.stream));
        OK(gradsync_reducer_ready(net.reducer, 1 - me.rank, 1, me.stream));
        finish_step(net);
        CHECK_ALL(net.tensors[0], 2);
        CHECK_ALL(net.tensors[1], 20);
    }
}

static void check_views(gradsync_dtype dtype, size_t in_place_bytes) {
    static const size_t counts[] = {0, 1, 2, 7, 8, 9, 0, 31, 64, 1025};
    tensor views[COUNT_OF(counts)];
    model net = {new_reducer(CONFIG(.in_place_bytes = in_place_bytes)), views, COUNT_OF(views)};
    for (size_t id = 0; id < net.count; id++) {
        views[id] = new_view(dtype, counts[id], (id + 3 * (size_t)me.rank) % 8);
        add_layer(net.reducer, id, views[id]);
    }
    GOOD_STEP(committed(net), 1);
    for (size_t id = 0; id < net.count; id++)
        CHECK_NEIGHBOURS(views[id]);
}

RANK_TEST(steps, views_at_any_offset_leave_their_neighbours_intact, .ranks = {3}) {
    for (gradsync_dtype dtype = GRADSYNC_F32; dtype <= GRADSYNC_F64; dtype++) {
        check_views(dtype, 1);
        check_views(dtype, SIZE_MAX);
    }
}

RANK_TEST(steps, reducers_may_be_empty, .ranks = {1, 2}) {
    model nothing = committed((model){new_reducer(CONFIG(.clip_norm = 1)), NULL, 0});
    OK(try_step(nothing));
    CHECK(result_of(nothing).apply && result_of(nothing).norm == 0);
    GOOD_STEP(MODEL(CONFIG(.measure_norm = true), F32(0), F16(0)), 1);
}

RANK_TEST(steps, commit_leaves_the_tensors_as_they_are, .ranks = {1, 2}) {
    model net = DRAFT(CONFIG(.in_place_bytes = 1000, .clip_norm = 1), F32(1000), BF16(10));
    backward(net, 1);
    CHECK_HOLDS(committed(net), me.rank, 1);
}

RANK_TEST(steps, a_bucket_waits_for_every_stream_that_wrote_it, .ranks = {1, 2}) {
    enum {
        STEPS = 20,
        COUNT = 100
    };
    model net = MODEL(DEFAULTS, F32(COUNT), F32(COUNT));
    gradsync_stream writers[] = {new_stream(), new_stream()};
    tensor sources[STEPS], results[STEPS][2];
    for (int step = 0; step < STEPS; step++) {
        sources[step] = new_filled(GRADSYNC_F32, COUNT, step + 2 * me.rank);
        results[step][0] = new_tensor(GRADSYNC_F32, COUNT);
        results[step][1] = new_tensor(GRADSYNC_F32, COUNT);
    }
    for (int step = 0; step < STEPS; step++) {
        me.memory->delay(writers[0]);
        for (size_t id = 0; id < 2; id++) {
            me.memory->order(me.stream, writers[id]);
            copy_tensor(net.tensors[id], sources[step], writers[id]);
            OK(gradsync_reducer_ready(net.reducer, id, 1, writers[id]));
        }
        OK(gradsync_reducer_finish(net.reducer, me.stream));
        for (size_t id = 0; id < 2; id++)
            copy_tensor(results[step][id], net.tensors[id], me.stream);
    }
    for (int step = 0; step < STEPS; step++) {
        CHECK_ALL(results[step][0], step + me.size - 1);
        CHECK_ALL(results[step][1], step + me.size - 1);
    }
}

RANK_TEST(steps, the_host_may_run_far_ahead_of_the_results, .ranks = {2}) {
    model net = MODEL(CONFIG(.op = GRADSYNC_SUM, .bucket_bytes = 80, .measure_norm = true), F64(10),
                      F64(4));
    fill_model(net, 1);
    for (int step = 1; step <= 100; step++) {
        if (step == 50)
            OK(gradsync_reducer_absent(net.reducer, 1, me.stream));
        OK(gradsync_reducer_finish(net.reducer, me.stream));
    }
    CHECK_NEAR(result_of(net).norm / 0x1p100, sqrt(10), 1e-6);
    CHECK_ALL(net.tensors[0], 0x1p100);
    CHECK_ALL(net.tensors[1], 0);
}

static model eight_buckets(void) {
    shape shapes[8];
    for (size_t id = 0; id < 8; id++)
        shapes[id] = F32(256);
    model net = committed(draft_model(CONFIG(.bucket_bytes = 1024), shapes, 8));
    CHECK_EQ(stats_of(net).num_buckets, 8);
    return net;
}

RANK_TEST(steps, backward_does_not_wait_for_a_late_rank, .ranks = {2}) {
    model net = eight_buckets();
    tensor source = new_filled(GRADSYNC_F32, 256, me.rank);
    await_announcements(me.rank);
    for (size_t id = 0; id < 8; id++) {
        copy_tensor(net.tensors[id], source, me.stream);
        OK(gradsync_reducer_ready(net.reducer, id, 1, me.stream));
    }
    me.memory->synchronize(me.stream);
    announce();
    finish_step(net);
    for (size_t id = 0; id < 8; id++)
        CHECK_ALL(net.tensors[id], 0.5);
}

/* A program must not look before finish, but on the host that is how to see a bucket arrive. */
static bool first_bucket_has_left(model net, usage before) {
    if (on_host())
        return *(volatile float *)net.tensors[0].data == 0.5F;
    return usage_since(before).gpu.nccl_launches > 0;
}

RANK_TEST(steps, buckets_leave_before_finish, .ranks = {2}) {
    if (!on_host() && !gpu_is_counted())
        skip_job();
    model net = eight_buckets();
    fill_model(net, me.rank);
    usage before = usage_now();
    OK(gradsync_reducer_ready(net.reducer, 0, 4, me.stream));
    for (double start = now(); !first_bucket_has_left(net, before); sleep_for(0.001))
        CHECK_AT_MOST(now() - start, PROMPT_S);
    finish_step(net);
    CHECK_ALL(net.tensors[7], 0.5);
}

RANK_TEST(steps, tensors_may_move_at_every_step_with_no_wait, .ranks = {1, 2}) {
    enum {
        STEPS = 12
    };
    model net = {new_reducer(CONFIG(.in_place_bytes = 1000)), NULL, 2}, homes[STEPS];
    add_layer(net.reducer, 0, (tensor){NULL, 30, GRADSYNC_BF16});
    add_layer(net.reducer, 1, (tensor){NULL, 500, GRADSYNC_F32});
    committed(net);
    for (int step = 0; step < STEPS; step++) {
        homes[step] = (model){net.reducer, scratch(2, sizeof(tensor)), 2};
        homes[step].tensors[0] = new_view(GRADSYNC_BF16, 30, (size_t)step);
        homes[step].tensors[1] = new_view(GRADSYNC_F32, 500, (size_t)step + me.rank);
        backward(homes[step], step);
    }
    me.memory->delay(me.stream);
    for (int step = 0; step < STEPS; step++) {
        for (size_t id = 0; id < 2; id++) {
            OK(gradsync_reducer_bind(net.reducer, id, homes[step].tensors[id].data));
            OK(gradsync_reducer_ready(net.reducer, id, 1, me.stream));
        }
        OK(gradsync_reducer_finish(net.reducer, me.stream));
    }
    for (int step = 0; step < STEPS; step++)
        CHECK_AVERAGED(homes[step], step);
}

RANK_TEST(steps, tensors_may_swap_addresses, .ranks = {2}) {
    model net = MODEL(DEFAULTS, F32(40), F32(40));
    for (int step = 1; step <= 3; step++) {
        tensor first = net.tensors[0];
        net.tensors[0] = net.tensors[1];
        net.tensors[1] = first;
        backward(net, step);
        for (size_t id = 0; id < 2; id++) {
            OK(gradsync_reducer_bind(net.reducer, id, net.tensors[id].data));
            OK(gradsync_reducer_ready(net.reducer, id, 1, me.stream));
        }
        finish_step(net);
        CHECK_AVERAGED(net, step);
    }
}

RANK_TEST(steps, ten_thousand_small_tensors_share_a_bucket, .ranks = {2}) {
    const size_t tensors = 10000;
    tensor all = new_tensor(GRADSYNC_F32, 33 * tensors);
    model net = {new_reducer(DEFAULTS), &all, 1};
    size_t used = 0;
    for (size_t id = 0; id < tensors; id++) {
        add_layer(net.reducer, id, slice(all, used, 1 + id % 64));
        used += 1 + id % 64;
    }
    all.count = used;
    CHECK_EQ(stats_of(committed(net)).num_buckets, 1);
    backward(net, 1);
    usage before = usage_now();
    for (size_t id = 0; id < tensors; id++)
        OK(gradsync_reducer_ready(net.reducer, id, 1, me.stream));
    finish_step(net);
    usage used_by_step = usage_since(before);
    CHECK_AT_MOST(used_by_step.gpu.kernel_launches + used_by_step.gpu.nccl_launches, 8);
    CHECK_AVERAGED(net, 1);
}

RANK_TEST(steps, reducers_and_collectives_take_turns, .ranks = {3}) {
    model first = mixed_model(DEFAULTS), second = MODEL(DEFAULTS, F16(300), F32(10));
    tensor plain = new_tensor(GRADSYNC_F32, 10);
    for (int step = 1; step <= 3; step++) {
        backward(first, step);
        backward(second, step + 10);
        fill(plain, me.rank);
        OK(gradsync_reducer_finish(first.reducer, me.stream));
        OK(gradsync_sync_gradients(me.group, plain.data, plain.count, me.stream));
        OK(gradsync_reducer_finish(second.reducer, me.stream));
        CHECK_AVERAGED(first, step);
        CHECK_AVERAGED(second, step + 10);
        CHECK_ALL(plain, 1);
    }
}

RANK_TEST(steps, run_on_the_default_stream, .ranks = {2}) {
    model net = mixed_model(DEFAULTS);
    backward(net, 1);
    OK(gradsync_reducer_ready(net.reducer, 0, 4, NULL));
    OK(gradsync_reducer_finish(net.reducer, NULL));
    me.memory->synchronize(NULL);
    CHECK_AVERAGED(net, 1);
}

RANK_TEST(steps, a_reducer_may_be_destroyed_with_work_queued, .ranks = {2}) {
    tensor layer = new_filled(GRADSYNC_F32, 100, me.rank);
    gradsync_reducer *reducer = NULL;
    OK(gradsync_reducer_create(me.group, NULL, &reducer));
    add_layer(reducer, 0, layer);
    OK(gradsync_reducer_commit(reducer));
    sleep_for(0.1 * me.rank);
    OK(gradsync_reducer_finish(reducer, me.stream));
    gradsync_reducer_destroy(reducer);
    CHECK_ALL(layer, 0.5);
    OK(gradsync_barrier(me.group));
}

RANK_TEST(steps, broadcast_copies_the_roots_bits_whatever_the_wire, .ranks = {1, 3}) {
    for (gradsync_wire wire = GRADSYNC_WIRE_AUTO; wire <= GRADSYNC_WIRE_F16; wire++) {
        model net = mixed_model(CONFIG(.wire = wire, .sharded = wire == GRADSYNC_WIRE_F32));
        int root = (int)wire % me.size;
        for (size_t id = 0; id < net.count; id++)
            generate(net.tensors[id], real_value, key_of(me.rank, 0, id));
        OK(gradsync_reducer_broadcast(net.reducer, root, me.stream));
        for (size_t id = 0; id < net.count; id++)
            CHECK_GENERATED(net.tensors[id], real_value, key_of(root, 0, id));
        CHECK_EQ(state_of(net).current_step, 0);
    }
}

RANK_TEST(steps, never_allocate_or_wait_for_the_gpu, .ranks = {2}) {
    const gradsync_reducer_config configs[] = {
        DEFAULTS,
        CONFIG(.clip_norm = 1, .sharded = true),
        CONFIG(.clip_norm = 1, .defer_scale = true, .wire = GRADSYNC_WIRE_BF16),
        CONFIG(.ordered = true, .hold_updates = true, .sync_every = 2),
        CONFIG(.wire = GRADSYNC_WIRE_LOW_RANK, .low_rank_from = 1),
    };
    for (size_t i = 0; i < COUNT_OF(configs); i++) {
        describe_case("config %zu", i);
        gradsync_reducer_config config = configs[i];
        config.bucket_bytes = config.in_place_bytes = 2048;
        model net = MODEL(config, F32(10), MATRIX(32, 32), F32(300), F32(301));
        tensor other = new_filled(GRADSYNC_F32, 10, 1);
        backward(net, 1);
        usage before = usage_now();
        for (int step = 1; step <= 12; step++) {
            OK(gradsync_reducer_add_weight(net.reducer, step));
            OK(gradsync_reducer_bind(net.reducer, 0, step % 2 ? other.data : net.tensors[0].data));
            OK(gradsync_reducer_ready(net.reducer, 0, 2, me.stream));
            if (step % 3 == me.rank)
                OK(gradsync_reducer_absent(net.reducer, 2, me.stream));
            OK(gradsync_reducer_finish(net.reducer, me.stream));
        }
        usage used = usage_since(before);
        CHECK_EQ(used.heap_allocations, 0);
        CHECK_EQ(used.gpu.allocations, 0);
        CHECK_EQ(used.gpu.host_waits + used.gpu.host_polls, 0);
        CHECK(result_of(net).apply);
        CHECK_EQ(usage_since(before).gpu.lazy_loads, 0);
    }
}
