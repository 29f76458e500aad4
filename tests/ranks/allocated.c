/* gradsync_allocate: the same bits as in the caller's own memory, and its rules. */
#include "harness/option_table.h"
#include "harness/suite.h"
#include "harness/trainer.h"

#include <unistd.h>

static tensor allocated(gradsync_dtype dtype, size_t count) {
    tensor made = {NULL, count, dtype};
    OK(gradsync_allocate(me.group, bytes_of(made), &made.data));
    return made;
}

static model model_of(gradsync_reducer_config config, const tensor *tensors, size_t count) {
    model net = {new_reducer(config), scratch(count, sizeof(tensor)), count};
    for (size_t id = 0; id < count; id++)
        add_layer(net.reducer, id, net.tensors[id] = tensors[id]);
    return net;
}

/* Values whose sums round, so that their order shows. */
static double rough(uint64_t key, size_t index) {
    return sin((double)(key * 7919 + index)) / 3;
}

/* From NCCL 2.28, a group that can recover registers nothing. */
static int if_nccl_registers(int calls) {
    const char *set = getenv("GPUSIM_NCCL_VERSION");
    long version = set ? strtol(set, NULL, 10) : 22800;
    return version >= 22800 && me.config.min_workers ? 0 : calls;
}

static void check_same_bits(tensor actual, tensor expected) {
    CHECK(!memcmp(get_bytes(actual), get_bytes(expected), bytes_of(expected)));
}

RANK_TEST(allocated, memory_is_zeroed_aligned_and_each_ranks_own, .ranks = {1, 2}) {
    for (int turn = 0; turn < 2; turn++) {
        tensor bytes = allocated(GRADSYNC_U8, 5001);
        CHECK_EQ((uintptr_t)bytes.data % 256, 0);
        CHECK_ALL(bytes, 0);
        fill(bytes, me.rank + 1);
        meet();
        CHECK_ALL(bytes, me.rank + 1);
        gradsync_free(me.group, bytes.data);
    }
    CHECK(!allocated(GRADSYNC_U8, 0).data);
    gradsync_free(me.group, NULL);
    gradsync_free(NULL, NULL);
}

/* ---- Every option ---------------------------------------------------------------------------- */

enum {
    TWIN_TENSORS = 8,
    TWIN_STEPS = 3
};

/* Without `pool`, all tensors are the caller's own. With it, tensors 1 and 5 still are. */
static model twin(gradsync_reducer_config config, const tensor *pool) {
    const shape shapes[TWIN_TENSORS] = {F32(on_host() ? 20001 : 1100),
                                        F32(37),
                                        MATRIX(20, 30),
                                        F32(0),
                                        BF16(1031),
                                        BF16(5),
                                        F16(70),
                                        F64(33)};
    tensor tensors[TWIN_TENSORS];
    for (size_t id = 0, used = 0; id < TWIN_TENSORS; id++) {
        bool only_f32 = config.wire == GRADSYNC_WIRE_LOW_RANK;
        bool refuses_f16 = shapes[id].dtype == GRADSYNC_F16 && config.defer_scale;
        tensors[id] =
            new_tensor(only_f32 || refuses_f16 ? GRADSYNC_F32 : shapes[id].dtype, shapes[id].count);
        if (!pool || id == 1 || id == 5)
            continue;
        tensors[id].data = (char *)pool->data + used;
        used += (bytes_of(tensors[id]) + 15) / 8 * 8;
    }
    config.bucket_bytes = on_host() ? 81000 : 8192;
    config.in_place_bytes = 2000;
    model net = model_of(config, tensors, TWIN_TENSORS);
    OK(gradsync_reducer_set_rows(net.reducer, 2, 20));
    for (size_t id = 0; config.separate_shards && id < TWIN_TENSORS; id++)
        OK(gradsync_reducer_bind_shard(net.reducer, id,
                                       new_filled(tensors[id].dtype, tensors[id].count, 0).data));
    if (config.measure_norm && config.wire != GRADSYNC_WIRE_LOW_RANK)
        OK(gradsync_reducer_exclude_from_norm(net.reducer, 4));
    committed(net);
    fill_model(net, 0);
    if (config.wire != GRADSYNC_WIRE_INT8)
        OK(gradsync_reducer_broadcast(net.reducer, 0, me.stream));
    return net;
}

/* The second step is too small to be clipped, so that clipping both follows and defies the step
 * before. The last comes after a step without an exchange, and lacks a gradient on one rank. */
static gradsync_result twin_step(model net, int step) {
    for (size_t id = 0; id < net.count; id++) {
        if (step == 1)
            fill(net.tensors[id], 0x1p-12 * (me.rank + 1));
        else
            generate(net.tensors[id], rough, (uint64_t)(me.rank + 10 * step) + 100 * id);
    }
    if (step == TWIN_STEPS - 1) {
        OK(gradsync_reducer_set_exchange(net.reducer, false));
        if (me.rank == 1)
            OK(gradsync_reducer_absent(net.reducer, 4, me.stream));
        OK(gradsync_reducer_finish(net.reducer, me.stream));
        if (me.rank == 1)
            OK(gradsync_reducer_absent(net.reducer, 4, me.stream));
    }
    if (step > 0 && me.rank == 0)
        OK(gradsync_reducer_ready(net.reducer, 0, 4, me.stream));
    return finish_step(net);
}

static void compare_twins(gradsync_reducer_config config, tensor pool) {
    model own = twin(config, NULL), shared = twin(config, &pool);
    for (int step = 0; step < TWIN_STEPS; step++) {
        gradsync_result expected = twin_step(own, step), actual = twin_step(shared, step);
        CHECK(actual.apply && actual.norm == expected.norm && actual.scale == expected.scale);
        if (config.sharded || config.separate_shards) {
            OK(gradsync_reducer_gather(own.reducer, me.stream));
            OK(gradsync_reducer_gather(shared.reducer, me.stream));
        }
        for (size_t id = 0; id < own.count; id++)
            check_same_bits(shared.tensors[id], own.tensors[id]);
    }
    release_all();
}

/* On GPUs the route does not depend on the memory, so a sample of the options is enough. */
static void compare_every_option(void) {
    option_list options = accepted_options();
    tensor pool = allocated(GRADSYNC_U8, 100000);
    for (size_t i = 0; i < options.count; i += !on_host() ? 37 : me.size > 2 ? 5 : 1) {
        describe_case("%s", options.at[i].name);
        compare_twins(options.at[i].config, pool);
    }
    const gradsync_reducer_config others[] = {
        CONFIG(.separate_shards = true, .clip_norm = 0.75),
        CONFIG(.separate_shards = true, .hold_updates = true),
        CONFIG(.outer_rate = 0.7, .outer_momentum = 0.9, .clip_norm = 0.75)};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        describe_case("other configuration %zu", i);
        compare_twins(others[i], pool);
    }
}

/* With more than two ranks, NCCL's order of adding is its own. */
Test(allocated, every_option_gives_the_same_bits) {
    pass_job((job){.run = compare_every_option,
                   .ranks = {2, memory_under_test() == host_memory ? 3 : 0}});
}

RANK_TEST(allocated, plain_collectives_give_the_same_bits, .ranks = {1, 2, 3}) {
    const gradsync_dtype dtypes[] = {GRADSYNC_F32, GRADSYNC_BF16, GRADSYNC_F64, GRADSYNC_I32};
    const size_t part = on_host() ? 9001 : 301, count = part * (size_t)me.size;
    tensor pool = allocated(GRADSYNC_F64, count + 1);
    for (size_t type = 0; type < COUNT_OF(dtypes); type++) {
        gradsync_dtype dtype = dtypes[type];
        tensor both[] = {new_tensor(dtype, count), {(double *)pool.data + 1, count, dtype}};
        for (int call = dtype == GRADSYNC_I32; call < 7; call++) {
            describe_case("dtype %d, call %d", dtype, call);
            for (tensor *each = both; each < both + 2; each++) {
                double *values = scratch(count, sizeof *values);
                for (size_t i = 0; i < count; i++)
                    values[i] = round(60 * rough((uint64_t)me.rank, i));
                put(*each, values);
                void *data = each->data;
                if (call <= GRADSYNC_MAX)
                    OK(gradsync_all_reduce(me.group, data, count, dtype, (gradsync_op)call,
                                           me.stream));
                if (call == 4)
                    OK(gradsync_broadcast(me.group, data, count, dtype, me.size - 1, me.stream));
                if (call == 5)
                    OK(gradsync_reduce_scatter(me.group, data, part, dtype, GRADSYNC_SUM,
                                               me.stream));
                if (call >= 5)
                    OK(gradsync_all_gather(me.group, data, part, dtype, me.stream));
            }
            check_same_bits(both[1], both[0]);
        }
    }
    CHECK_ALL(slice(pool, 0, 1), 0);
}

/* ---- Rules ----------------------------------------------------------------------------------- */

RANK_TEST(allocated, ranks_must_agree_on_sizes_and_places, .ranks = {2}, .variants = 4) {
    tensor first = allocated(GRADSYNC_F32, 100), second = allocated(GRADSYNC_F32, 100);
    if (me.variant == 3) {
        void *data = &data;
        FAILS(gradsync_allocate(me.group, 64 + (size_t)me.rank, &data), GRADSYNC_ERR_MISMATCH,
              "allocate of 64 bytes", "allocate of 65 bytes");
        CHECK(!data);
        return;
    }
    const tensor others[] = {slice(first, 1, 10), slice(second, 0, 10),
                             new_tensor(GRADSYNC_F32, 10)};
    const char *const texts[] = {"byte 4 of allocation 1", "byte 0 of allocation 2", "10 F32"};
    tensor mine = me.rank ? others[me.variant] : slice(first, 0, 10);
    FAILS(gradsync_reducer_commit(model_of(DEFAULTS, &mine, 1).reducer), GRADSYNC_ERR_MISMATCH,
          "layer0", "byte 0 of allocation 1", texts[me.variant]);
}

RANK_TEST(allocated, bad_calls_are_refused, .ranks = {2}) {
    tensor pool = allocated(GRADSYNC_F32, 100);
    tensor tensors[] = {slice(pool, 0, 10), new_tensor(GRADSYNC_F32, 10)};
    model net = model_of(DEFAULTS, tensors, 2);
    void *last = slice(pool, 99, 1).data, *data;
    BAD_ARGUMENT(gradsync_reducer_add(net.reducer, "long", last, 2, GRADSYNC_F32), "long",
                 "partly");
    committed(net);
    BAD_ARGUMENT(gradsync_sync_gradients(me.group, last, 2, me.stream), "partly");
    BAD_ARGUMENT(gradsync_reducer_bind(net.reducer, 0, new_tensor(GRADSYNC_F32, 10).data), "layer0",
                 "bound anew");
    BAD_ARGUMENT(gradsync_reducer_bind(net.reducer, 0, NULL), "layer0", "bound anew");
    BAD_ARGUMENT(gradsync_reducer_bind(net.reducer, 1, slice(pool, 50, 10).data), "layer1",
                 "gradsync_allocate");
    OK(gradsync_reducer_bind(net.reducer, 0, pool.data));
    BAD_ARGUMENT(gradsync_allocate(NULL, 1, &data), "group is NULL");
    BAD_ARGUMENT(gradsync_allocate(me.group, 1, NULL), "receives the data is NULL");
    BAD_ARGUMENT(gradsync_allocate(me.group, SIZE_MAX, &data), "more than memory");
    gradsync_free(me.group, last);
    CHECK_WORDS(own_log(), "gradsync_free ignores");
    backward(net, 1);
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    BAD_ORDER(gradsync_allocate(me.group, 1, &data), "middle of a step");
    finish_step(net);
    CHECK_AVERAGED(net, 1);
}

RANK_TEST(allocated, no_room_is_an_error, .ranks = {1, 2}) {
    void *data;
    BREAKS(gradsync_allocate(me.group, (size_t)1 << 45, &data), "35184372088832 bytes", "memory");
    CHECK(me.size > 1 || gradsync_group_status(me.group) == GRADSYNC_ERR_MEMORY);
    CHECK(!data);
}

RANK_TEST(allocated, memory_outlives_a_dead_rank, .ranks = {3}) {
    tensor pool = allocated(GRADSYNC_F32, 9000), gradient = slice(pool, 0, 8000);
    model net = committed(model_of(CONFIG(.in_place_bytes = 1000), &gradient, 1));
    fill(pool, me.rank);
    GOOD_STEP(net, 1);
    meet();
    if (me.rank == 0)
        lose_rank(SIGKILL, 0);
    FAILS(try_step(net), GRADSYNC_ERR_PEER, "rank 0");
    CHECK_ALL(slice(pool, 8000, 1000), me.rank);
    fill(pool, 5);
    CHECK_ALL(pool, 5);
    release_all();
    gradsync_free(me.group, pool.data);
}

RANK_TEST(allocated, threads_free_in_any_order, .ranks = {2}, .threads = true) {
    tensor gradient = allocated(GRADSYNC_F32, 5000), spare = allocated(GRADSYNC_F32, 10);
    model net = committed(model_of(CONFIG(.in_place_bytes = 1000), &gradient, 1));
    for (int step = 0; step < 2; step++) {
        if (step == me.rank)
            gradsync_free(me.group, spare.data);
        GOOD_STEP(net, step);
    }
    release_all();
    gradsync_free(me.group, gradient.data);
}

/* ---- Checkpoints and recovery ---------------------------------------------------------------- */

RANK_TEST(allocated, shards_in_it_are_saved_and_loaded, .ranks = {2}) {
    /* A shard that is too large to share a batch is sent from where it lies, or would be. */
    tensor shard = allocated(GRADSYNC_F64, 140000);
    gradsync_tensor state = state_tensor("shard", shard);
    state.count *= 2;
    state.sharded = true;
    char path[] = "/tmp/gradsync-allocated-XXXXXX";
    CHECK(me.rank != 0 || close(mkstemp(path)) == 0);
    fill(shard, me.rank + 1);
    OK(gradsync_checkpoint_save(me.group, path, &state, 1, me.stream));
    fill(shard, 0);
    OK(gradsync_checkpoint_load(me.group, path, &state, 1, me.stream));
    CHECK(me.rank != 0 || unlink(path) == 0);
    CHECK_ALL(shard, me.rank + 1);
}

static bool replace_rank_0(void) {
    if (!await_announced(2))
        return false;
    restart_rank(0);
    return true;
}

/* The mean is 2 in every step, and is clipped to half of that. */
static gradsync_status clipped_step(model net) {
    fill_model(net, 2 + gradsync_rank(me.group) - (gradsync_num_workers(me.group) - 1) / 2.0);
    gradsync_status status = try_step(net);
    for (size_t id = 0; status == GRADSYNC_OK && id < net.count; id++)
        CHECK_ALL(net.tensors[id], 1);
    return status;
}

RANK_TEST(allocated, memory_keeps_its_contents_through_recoveries, .ranks = {3}, .variants = 2,
          .joins_itself = true, .supervise = replace_rank_0) {
    set_number("GPUSIM_NCCL_VERSION", me.variant ? 22703 : 22809);
    me.config.min_workers = 2;
    OK(join());
    if (!me.restarts) /* so that the newcomer counts its allocations differently */
        gradsync_free(me.group, allocated(GRADSYNC_F32, 1).data);
    tensor pool = allocated(GRADSYNC_F32, 2000), weights = allocated(GRADSYNC_F32, 5000);
    tensor gradients[] = {slice(pool, 0, 1580), slice(pool, 1580, 10), slice(pool, 1590, 10)};
    tensor kept = slice(pool, 1600, 400);
    model net = committed(model_of(CONFIG(.clip_norm = 40, .in_place_bytes = 1000), gradients, 3));
    gradsync_tensor state = state_tensor("weights", weights);
    fill(kept, me.rank + 1);
    fill(weights, me.restarts || me.rank == 2 ? 0 : 7);
    if (!me.restarts) {
        OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
        OK(clipped_step(net));
        meet();
        if (me.rank == 0)
            lose_rank(SIGKILL, 0);
        FAILS(clipped_step(net), GRADSYNC_ERR_PEER, "rank 0");
        OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
        OK(clipped_step(net));
        OK(gradsync_barrier(me.group));
        announce();
        CHECK_EQ(await_failure(), GRADSYNC_ERR_JOINED);
    }
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    CHECK_EQ(gradsync_num_workers(me.group), 3);
    usage before = available_usage();
    OK(clipped_step(net));
    if (!on_host() && gpu_is_counted())
        CHECK_EQ(usage_since(before).gpu.nccl_registered_calls, if_nccl_registers(2));
    CHECK_ALL(weights, 7);
    CHECK_ALL(kept, me.rank + 1);
    OK(gradsync_sync_gradients(me.group, weights.data, weights.count, me.stream));
    CHECK_ALL(weights, 7);
}

/* ---- On GPUs --------------------------------------------------------------------------------- */

static uint64_t registered_calls_of_a_step(model net) {
    usage before = usage_now();
    backward(net, 1);
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    OK(gradsync_wait(me.group));
    usage used = usage_since(before);
    CHECK(used.gpu.allocations == 0 && used.heap_allocations == 0);
    CHECK_AVERAGED(net, 1);
    return used.gpu.nccl_registered_calls;
}

RANK_TEST(gpusim_allocated, nothing_is_registered_until_a_program_asks, .ranks = {2}) {
    gradsync_reducer_config config = CONFIG(.in_place_bytes = 1000);
    model early = MODEL(config, F32(500), F32(10), F32(10));
    CHECK_EQ(registered_calls_of_a_step(early), 0);
    tensor tensors[] = {allocated(GRADSYNC_F32, 500), early.tensors[1], early.tensors[2]};
    CHECK_EQ(registered_calls_of_a_step(early), 0);
    CHECK_EQ(registered_calls_of_a_step(committed(model_of(config, tensors, 3))), 2);
    for (int turn = 0; turn < 2; turn++) {
        OK(gradsync_reducer_replan(early.reducer));
        CHECK_EQ(registered_calls_of_a_step(early), 1);
    }
}

RANK_TEST(gpusim_allocated, freeing_outlasts_a_stopped_rank, .ranks = {2},
          .supervise = suspend_rank_1) {
    tensor values = allocated(GRADSYNC_F32, 10);
    OK(gradsync_sync_gradients(me.group, values.data, values.count, me.stream));
    OK(gradsync_barrier(me.group));
    announce();
    await_announcements(me.rank == 1 ? 4 : 3);
    if (me.rank == 1)
        return;
    OK(gradsync_set_timeout(me.group, 0.3));
    gradsync_free(me.group, values.data);
    FAILS(gradsync_group_status(me.group), GRADSYNC_ERR_TIMEOUT, "rank 1", "stopped");
    leave();
    announce();
}

RANK_TEST(gpusim_allocated, freeing_waits_for_the_work_of_a_failed_group, .ranks = {1}) {
    tensor from = new_filled(GRADSYNC_F32, 10, 1), to = allocated(GRADSYNC_F32, 10);
    me.memory->delay(me.stream);
    OK(gradsync_all_to_all(me.group, from.data, &from.count, to.data, &to.count, GRADSYNC_F32,
                           me.stream));
    gradsync_group_abort(me.group, "on purpose");
    gradsync_free(me.group, to.data);
    me.memory->synchronize(me.stream);
    CHECK(!strstr(own_log(), "gradsync_free ignores"));
}

/* NCCL drops the registrations of all of a process's ranks in the last one's abort. */
RANK_TEST(gpusim_allocated, memory_stays_until_all_threads_have_aborted, .ranks = {3},
          .variants = 4, .threads = true) {
    tensor values = allocated(GRADSYNC_F32, 10);
    OK(gradsync_sync_gradients(me.group, values.data, values.count, me.stream));
    OK(gradsync_barrier(me.group));
    meet();
    if (me.rank == 0)
        gradsync_group_abort(me.group, "on purpose");
    FAILS(await_failure(), GRADSYNC_ERR_ABORTED, "on purpose");
    gradsync_free(me.group, values.data);
}
