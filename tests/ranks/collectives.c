/* The plain collectives. */
#include "harness/suite.h"

static const size_t counts[] = {0, 1, 7, 1001};

static bool is_valid(gradsync_dtype dtype, gradsync_op op) {
    return op != GRADSYNC_AVERAGE || dtype <= GRADSYNC_F64;
}

static double combined(gradsync_op op, size_t index) {
    double sum = 0, least = INFINITY, most = -INFINITY;
    for (int rank = 0; rank < me.size; rank++) {
        double value = whole_value(key_of(rank, 0, 0), index);
        sum += value;
        least = fmin(least, value);
        most = fmax(most, value);
    }
    const double results[] = {[GRADSYNC_AVERAGE] = sum / me.size,
                              [GRADSYNC_SUM] = sum,
                              [GRADSYNC_MIN] = least,
                              [GRADSYNC_MAX] = most};
    return results[op];
}

static void check_combined(tensor data, gradsync_op op, size_t first, size_t count) {
    double *expected = scratch(count, sizeof *expected);
    for (size_t i = 0; i < count; i++) {
        double value = combined(op, first + i);
        expected[i] = op == GRADSYNC_AVERAGE ? round_to(data.dtype, value) : value;
    }
    CHECK_VALUES(slice(data, first, count), expected, 0);
    CHECK_NEIGHBOURS(data);
}

/* At an offset that differs by rank. */
static tensor own_values(gradsync_dtype dtype, size_t count) {
    tensor data = new_view(dtype, count, (size_t)me.rank);
    generate(data, whole_value, key_of(me.rank, 0, 0));
    return data;
}

static void for_each_reduction(void (*check)(gradsync_dtype, gradsync_op, size_t count)) {
    for (gradsync_dtype dtype = GRADSYNC_F32; dtype <= GRADSYNC_I64; dtype++) {
        for (gradsync_op op = GRADSYNC_AVERAGE; op <= GRADSYNC_MAX; op++) {
            for (size_t i = 0; i < COUNT_OF(counts) && is_valid(dtype, op); i++) {
                describe_case("dtype %d, op %d, count %zu", dtype, op, counts[i]);
                check(dtype, op, counts[i]);
            }
            release_all();
        }
    }
}

static void check_all_reduce(gradsync_dtype dtype, gradsync_op op, size_t count) {
    tensor data = own_values(dtype, count);
    OK(gradsync_all_reduce(me.group, data.data, count, dtype, op, me.stream));
    check_combined(data, op, 0, count);
}

RANK_TEST(collectives, all_reduce_of_every_type_and_op, .ranks = {1, 3}) {
    for_each_reduction(check_all_reduce);
}

static void check_reduce_scatter(gradsync_dtype dtype, gradsync_op op, size_t count) {
    tensor data = own_values(dtype, count * me.size);
    OK(gradsync_reduce_scatter(me.group, data.data, count, dtype, op, me.stream));
    check_combined(data, op, count * me.rank, count);
}

RANK_TEST(collectives, reduce_scatter_of_every_type_and_op, .ranks = {1, 3}) {
    for_each_reduction(check_reduce_scatter);
}

static void check_reduce_scatter_to(gradsync_dtype dtype, gradsync_op op, size_t count) {
    tensor data = own_values(dtype, count * me.size), parts = own_values(dtype, count * me.size);
    char *part = (char *)parts.data + count * me.rank * size_of(dtype);
    OK(gradsync_reduce_scatter_to(me.group, data.data, part, count, dtype, op, me.stream));
    check_combined(parts, op, count * me.rank, count);
    CHECK_GENERATED(data, whole_value, key_of(me.rank, 0, 0));
}

RANK_TEST(collectives, reduce_scatter_to_leaves_its_input, .ranks = {1, 3}) {
    for_each_reduction(check_reduce_scatter_to);
    tensor ones = new_filled(GRADSYNC_F32, 2 * (size_t)me.size, 1),
           part = new_filled(GRADSYNC_F32, 2, 7);
    OK(gradsync_reduce_scatter_to(me.group, ones.data, part.data, 2, GRADSYNC_F32, GRADSYNC_SUM,
                                  me.stream));
    CHECK_ALL(part, me.size);
}

RANK_TEST(collectives, reduce_scatter_to_refuses_buffers_that_it_cannot_keep_apart,
          .ranks = {1, 2}) {
    float *data = new_tensor(GRADSYNC_F32, 8).data;
    void *allocated;
    OK(gradsync_allocate(me.group, 64, &allocated));
    float *parts[] = {data + 1, NULL, allocated};
    static const char *const causes[] = {"overlap", "part is NULL", "gradsync_allocate"};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        FAILS(gradsync_reduce_scatter_to(me.group, data, parts[i], 2, GRADSYNC_F32, GRADSYNC_SUM,
                                         me.stream),
              i < 2 ? GRADSYNC_ERR_ARGUMENT : GRADSYNC_ERR_UNSUPPORTED, causes[i]);
    OK(gradsync_barrier(me.group));
}

static void for_each_move(void (*check)(gradsync_dtype, size_t count)) {
    for (gradsync_dtype dtype = GRADSYNC_F32; dtype <= GRADSYNC_U8; dtype++) {
        for (size_t i = 0; i < COUNT_OF(counts); i++) {
            describe_case("dtype %d, count %zu", dtype, counts[i]);
            check(dtype, counts[i]);
        }
    }
}

static void check_broadcast(gradsync_dtype dtype, size_t count) {
    int root = (int)dtype % me.size;
    tensor data = own_values(dtype, count);
    OK(gradsync_broadcast(me.group, data.data, count, dtype, root, me.stream));
    CHECK_GENERATED(data, whole_value, key_of(root, 0, 0));
    CHECK_NEIGHBOURS(data);
}

RANK_TEST(collectives, broadcast_of_every_type_from_any_root, .ranks = {1, 3}) {
    for_each_move(check_broadcast);
}

static void check_all_gather(gradsync_dtype dtype, size_t count) {
    tensor data = new_view(dtype, count * me.size, (size_t)me.rank);
    generate(slice(data, count * me.rank, count), whole_value, key_of(me.rank, 0, 0));
    OK(gradsync_all_gather(me.group, data.data, count, dtype, me.stream));
    for (int rank = 0; rank < me.size; rank++)
        CHECK_GENERATED(slice(data, count * rank, count), whole_value, key_of(rank, 0, 0));
    CHECK_NEIGHBOURS(data);
}

RANK_TEST(collectives, all_gather_of_every_type, .ranks = {1, 3}) {
    for_each_move(check_all_gather);
}

RANK_TEST(collectives, arrays_larger_than_any_internal_buffer, .ranks = {2}) {
    check_all_reduce(GRADSYNC_F64, GRADSYNC_AVERAGE, 300001);
    check_reduce_scatter(GRADSYNC_F64, GRADSYNC_SUM, 150001);
    check_broadcast(GRADSYNC_I64, 300001);
    check_all_gather(GRADSYNC_F64, 150001);
}

RANK_TEST(collectives, sync_gradients_averages, .ranks = {1, 2, 7}) {
    tensor data = own_values(GRADSYNC_F32, 4097);
    OK(gradsync_sync_gradients(me.group, data.data, data.count, me.stream));
    check_combined(data, GRADSYNC_AVERAGE, 0, data.count);
}

RANK_TEST(collectives, inexact_sums_have_the_same_bits_on_all_ranks, .ranks = {3}) {
    for (gradsync_dtype dtype = GRADSYNC_F32; dtype <= GRADSYNC_F64; dtype++) {
        tensor data = new_view(dtype, 999, (size_t)me.rank);
        generate(data, real_value, key_of(me.rank, 0, 0));
        OK(gradsync_all_reduce(me.group, data.data, 999, dtype, GRADSYNC_AVERAGE, me.stream));
        SAME_TENSOR_ON_ALL_RANKS(data);
    }
}

RANK_TEST(collectives, large_integers_stay_exact, .ranks = {2}) {
    tensor data = new_tensor(GRADSYNC_I64, 1);
    int64_t value = (INT64_C(1) << 60) + 1;
    me.memory->upload(data.data, &value, sizeof value, me.stream);
    OK(gradsync_all_reduce(me.group, data.data, 1, GRADSYNC_I64, GRADSYNC_SUM, me.stream));
    CHECK(*(int64_t *)get_bytes(data) == 2 * value);
}

RANK_TEST(collectives, empty_buffers_need_no_address, .ranks = {1, 2}) {
    OK(gradsync_sync_gradients(me.group, NULL, 0, me.stream));
    OK(gradsync_all_reduce(me.group, NULL, 0, GRADSYNC_F16, GRADSYNC_MAX, me.stream));
    OK(gradsync_broadcast(me.group, NULL, 0, GRADSYNC_U8, 0, me.stream));
    OK(gradsync_reduce_scatter(me.group, NULL, 0, GRADSYNC_F32, GRADSYNC_AVERAGE, me.stream));
    OK(gradsync_all_gather(me.group, NULL, 0, GRADSYNC_I64, me.stream));
    OK(gradsync_all_reduce_scalars(me.group, NULL, 0, GRADSYNC_SUM));
    OK(gradsync_barrier(me.group));
}

RANK_TEST(collectives, scalars_live_on_the_host, .ranks = {1, 3}) {
    static const size_t lengths[] = {1, 3, 20001};
    for (gradsync_op op = GRADSYNC_AVERAGE; op <= GRADSYNC_MAX; op++) {
        for (size_t n = 0; n < COUNT_OF(lengths); n++) {
            double *values = scratch(lengths[n], sizeof *values);
            for (size_t i = 0; i < lengths[n]; i++)
                values[i] = whole_value(key_of(me.rank, 0, 0), i);
            OK(gradsync_all_reduce_scalars(me.group, values, lengths[n], op));
            for (size_t i = 0; i < lengths[n]; i++)
                CHECK_EQ(values[i], combined(op, i));
        }
    }
}

RANK_TEST(collectives, barrier_waits_for_the_last_rank, .ranks = {3}) {
    double before = now(), arrived = before;
    if (me.rank == 2) {
        sleep_for(0.2);
        arrived = now();
    }
    OK(gradsync_barrier(me.group));
    double passed = now();
    OK(gradsync_all_reduce_scalars(me.group, &arrived, 1, GRADSYNC_MAX));
    CHECK_AT_MOST(arrived, passed);
}

RANK_TEST(collectives, wait_and_barrier_complete_the_queued_work, .ranks = {2}, .variants = 2) {
    tensor data = new_filled(GRADSYNC_F32, 100, me.rank);
    gradsync_stream other = new_stream();
    me.memory->delay(other);
    OK(gradsync_sync_gradients(me.group, data.data, data.count, other));
    OK(me.variant ? gradsync_barrier(me.group) : gradsync_wait(me.group));
    CHECK_ALL(data, 0.5);
}

RANK_TEST(collectives, wait_is_not_collective, .ranks = {2}) {
    if (me.rank == 1) {
        OK(gradsync_wait(me.group));
        announce();
    }
    await_announcements(1);
    OK(gradsync_barrier(me.group));
}

RANK_TEST(collectives, run_on_the_default_stream, .ranks = {2}) {
    tensor data = new_filled(GRADSYNC_F32, 100, me.rank);
    OK(gradsync_sync_gradients(me.group, data.data, data.count, NULL));
    me.memory->synchronize(NULL);
    CHECK_ALL(data, 0.5);
}

RANK_TEST(collectives, many_can_be_queued_without_a_wait, .ranks = {2}) {
    tensor data = new_filled(GRADSYNC_F64, 10, 1);
    for (int i = 0; i < 300; i++)
        OK(gradsync_all_reduce(me.group, data.data, 10, GRADSYNC_F64, GRADSYNC_SUM, me.stream));
    CHECK_ALL(data, 0x1p300);
}
