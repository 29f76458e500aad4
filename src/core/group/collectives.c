/* The collectives on plain buffers. */
#include "base/dtype.h"
#include "core/group/group.h"

#include <inttypes.h>

/* ---- Equal counts ---------------------------------------------------------------------------- */

static gradsync_status check_op(gradsync_dtype dtype, gradsync_op op) {
    if ((unsigned)op > GRADSYNC_MAX)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "op is %d, which is no gradsync_op", (int)op);
    if (op == GRADSYNC_AVERAGE && !gs_dtype_is_float(dtype))
        return gs_error(GRADSYNC_ERR_ARGUMENT, "dtype %s cannot take op AVERAGE; use SUM",
                        gs_dtype_name(dtype));
    return GRADSYNC_OK;
}

static gradsync_status check_count(size_t count, size_t bytes_each) {
    if (count > PTRDIFF_MAX / bytes_each)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "count is %zu, which is more than memory can hold",
                        count);
    return GRADSYNC_OK;
}

static bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes &&
           (uintptr_t)b < (uintptr_t)a + a_bytes;
}

typedef struct request {
    const char *name;
    gs_call_kind kind;
    void *data;
    size_t count;
    gradsync_dtype dtype;
    gradsync_op op;
    int root;
    void *result; /* of a call that is not in place */
} request;

static gradsync_status check_request(const gradsync_group *group, const request *r,
                                     gs_allocation **allocation) {
    bool in_parts = r->kind == GS_CALL_REDUCE_SCATTER || r->kind == GS_CALL_ALL_GATHER;
    size_t size = gs_dtype_size(r->dtype);
    GS_TRY(gs_group_check(group));
    if (size == 0)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "dtype is %d, which is no gradsync_dtype",
                        (int)r->dtype);
    if (r->kind == GS_CALL_ALL_REDUCE || r->kind == GS_CALL_REDUCE_SCATTER)
        GS_TRY(check_op(r->dtype, r->op));
    GS_TRY(gs_group_check_root(group, r->root));
    size_t bytes_each = in_parts ? size * (size_t)gs_rank_info_of(group)->size : size;
    GS_TRY(check_count(r->count, bytes_each));
    gradsync_status status =
        r->count ? gs_group_check_buffer(group, r->data, r->dtype) : GRADSYNC_OK;
    if (status == GRADSYNC_OK)
        status = gs_allocation_find(group, r->data, r->count * bytes_each, allocation);
    return status == GRADSYNC_OK ? status : gs_prefix_error(status, "%s: data", r->name);
}

static bool sums_floats(const request *r) {
    return (r->kind == GS_CALL_ALL_REDUCE || r->kind == GS_CALL_REDUCE_SCATTER) &&
           r->op <= GRADSYNC_SUM && gs_dtype_is_float(r->dtype);
}

static gs_write write_of(const gradsync_group *group, const request *r) {
    const gs_rank_info *rank_info = gs_rank_info_of(group);
    gs_write write = {.call = r->name,
                      .data = r->result ? r->result : r->data,
                      .bytes = r->count * gs_dtype_size(r->dtype),
                      .is_sum = sums_floats(r)};
    /* To NCCL the root's buffer is an output too, which an abort leaves undefined. */
    if (r->kind == GS_CALL_BROADCAST && r->root == rank_info->rank &&
        !gs_backend_of(group)->ops->has_streams)
        write.bytes = 0;
    if (r->kind == GS_CALL_ALL_GATHER || (r->kind == GS_CALL_REDUCE_SCATTER && !r->result))
        write.bytes *= (size_t)rank_info->size;
    return write;
}

static gradsync_status issue(gradsync_group *group, request r, gradsync_stream stream) {
    bool captured;
    gs_allocation *allocation;
    GS_TRY(check_request(group, &r, &allocation));
    if (sums_floats(&r))
        GS_TRY(gs_group_check_has_state(group, r.name));
    if (!gs_communicates(group) && !gs_whole_job_of(group))
        return GRADSYNC_OK;
    GS_TRY(gs_group_is_capturing(group, stream, &captured));
    GS_TRY(gs_operation_check_capture(group, r.name, captured));
    gs_write write = write_of(group, &r);
    /* A gather that is refused leaves each rank with only its own part. */
    if (r.kind != GS_CALL_ALL_GATHER)
        GS_TRY(gs_admit_newcomer_before_call(group, write.is_sum ? &write : NULL, captured));
    if (r.kind == GS_CALL_ALL_GATHER || r.kind == GS_CALL_BROADCAST)
        gs_group_note_gather(
            group, r.kind == GS_CALL_BROADCAST ? r.count : write.bytes / gs_dtype_size(r.dtype));
    if (!gs_communicates(group))
        return gs_admit_newcomer_after_sum(group, &write);
    gs_call call = {.kind = (uint8_t)r.kind,
                    .dtype = (uint8_t)r.dtype,
                    .op = (uint8_t)r.op,
                    .flags = captured ? GS_CALL_CAPTURED : 0,
                    .root = r.root,
                    .count = r.count};
    if (allocation) {
        call.allocation = allocation->number;
        call.offset = (uint64_t)((char *)r.data - allocation->data);
    }
    gs_logged_call logged;
    GS_TRY(gs_operation_issue(group, call, &logged));
    logged.allocation = allocation;
    gs_backend *backend = gs_backend_of(group);
    gs_write_begin(group, write);
    GS_TRY(gs_write_end(group, NULL,
                        backend->ops->collective(backend, &logged, r.data, r.result, stream)));
    return gs_admit_newcomer_after_sum(group, &write);
}

static gradsync_status run(gradsync_group *group, request r, gradsync_stream stream) {
    gradsync_status status = issue(group, r, stream);
    if (r.kind == GS_CALL_ALL_GATHER && gs_is_failure(status))
        gs_write_abandon(group, write_of(group, &r));
    return gs_group_return(group, status, stream);
}

gradsync_status gradsync_sync_gradients(gradsync_group *group, float *gradients, size_t count,
                                        gradsync_stream stream) {
    return gradsync_all_reduce(group, gradients, count, GRADSYNC_F32, GRADSYNC_AVERAGE, stream);
}

gradsync_status gradsync_all_reduce(gradsync_group *group, void *data, size_t count,
                                    gradsync_dtype dtype, gradsync_op op, gradsync_stream stream) {
    return run(group, (request){"all_reduce", GS_CALL_ALL_REDUCE, data, count, dtype, op, 0, NULL},
               stream);
}

gradsync_status gradsync_broadcast(gradsync_group *group, void *data, size_t count,
                                   gradsync_dtype dtype, int root, gradsync_stream stream) {
    return run(group, (request){"broadcast", GS_CALL_BROADCAST, data, count, dtype, 0, root, NULL},
               stream);
}

gradsync_status gs_broadcast_as_root(gradsync_group *group, const void *data, size_t bytes,
                                     gradsync_stream stream) {
    request r = {"broadcast", GS_CALL_BROADCAST, (void *)data,
                 bytes,       GRADSYNC_U8,       .root = gs_rank_info_of(group)->rank};
    if (gs_backend_of(group)->ops->has_streams)
        GS_TRY(gs_backend_of(group)->ops->scratch(gs_backend_of(group), &r.result));
    return run(group, r, stream);
}

gradsync_status gradsync_reduce_scatter(gradsync_group *group, void *data, size_t part_count,
                                        gradsync_dtype dtype, gradsync_op op,
                                        gradsync_stream stream) {
    return run(
        group,
        (request){"reduce_scatter", GS_CALL_REDUCE_SCATTER, data, part_count, dtype, op, 0, NULL},
        stream);
}

static gradsync_status check_apart(const gradsync_group *group, const request *r) {
    gs_allocation *of_data, *of_part = NULL;
    GS_TRY(check_request(group, r, &of_data));
    size_t bytes = r->count * gs_dtype_size(r->dtype);
    gradsync_status status =
        bytes ? gs_group_check_buffer(group, r->result, r->dtype) : GRADSYNC_OK;
    if (status == GRADSYNC_OK)
        status = gs_allocation_find(group, r->result, bytes, &of_part);
    if (status != GRADSYNC_OK)
        return gs_prefix_error(status, "%s: part", r->name);
    if (of_data || of_part)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "%s cannot take memory from gradsync_allocate; use reduce_scatter",
                        r->name);
    if (overlap(r->data, bytes * (size_t)gs_rank_info_of(group)->size, r->result, bytes))
        return gs_error(GRADSYNC_ERR_ARGUMENT, "%s: data and part overlap; use reduce_scatter",
                        r->name);
    return GRADSYNC_OK;
}

gradsync_status gradsync_reduce_scatter_to(gradsync_group *group, const void *data, void *part,
                                           size_t part_count, gradsync_dtype dtype, gradsync_op op,
                                           gradsync_stream stream) {
    request r = {"reduce_scatter_to", GS_CALL_REDUCE_SCATTER, (void *)data, part_count, dtype, op,
                 .result = part};
    gradsync_status status = check_apart(group, &r);
    if (status != GRADSYNC_OK)
        return gs_group_return(group, status, stream);
    /* A passthrough only copies. */
    return gs_communicates(group)
               ? run(group, r, stream)
               : gradsync_all_to_all(group, data, &part_count, part, &part_count, dtype, stream);
}

gradsync_status gradsync_all_gather(gradsync_group *group, void *data, size_t part_count,
                                    gradsync_dtype dtype, gradsync_stream stream) {
    return run(group,
               (request){"all_gather", GS_CALL_ALL_GATHER, data, part_count, dtype, 0, 0, NULL},
               stream);
}

static gradsync_status check_blocking_call(const gradsync_group *group, const char *name) {
    GS_TRY(gs_group_check(group));
    return gs_operation_check_capture(group, name, false);
}

static gradsync_status run_on_host(gradsync_group *group, gs_call call, void *values) {
    GS_TRY(gs_admit_newcomer_before_call(group, NULL, false));
    if (!gs_communicates(group))
        return GRADSYNC_OK;
    gs_backend *backend = gs_backend_of(group);
    gs_logged_call logged;
    GS_TRY(gs_operation_issue(group, call, &logged));
    bool only_sends = call.kind == GS_CALL_BROADCAST_HOST && call.root == gradsync_rank(group);
    gs_write_begin(
        group,
        (gs_write){.call = call.kind == GS_CALL_SCALARS ? "all_reduce_scalars" : "broadcast_host",
                   .data = values,
                   .bytes = only_sends ? 0 : call.count * gs_dtype_size(call.dtype)});
    return gs_write_end(group, NULL, backend->ops->scalars(backend, &logged, values));
}

gradsync_status gradsync_all_reduce_scalars(gradsync_group *group, double *values, size_t count,
                                            gradsync_op op) {
    GS_TRY(check_blocking_call(group, "all_reduce_scalars"));
    GS_TRY(check_op(GRADSYNC_F64, op));
    GS_TRY(check_count(count, sizeof *values));
    if (count && !values)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "all_reduce_scalars: values is NULL");
    gs_call call = {
        .kind = GS_CALL_SCALARS, .dtype = GRADSYNC_F64, .op = (uint8_t)op, .count = count};
    GS_TRY(gs_group_return(group, run_on_host(group, call, values), GS_NO_STREAM));
    gs_admit_newcomer_between_replays(group);
    return GRADSYNC_OK;
}

gradsync_status gradsync_broadcast_host(gradsync_group *group, void *data, size_t bytes, int root) {
    GS_TRY(check_blocking_call(group, "broadcast_host"));
    GS_TRY(gs_group_check_root(group, root));
    GS_TRY(check_count(bytes, 1));
    if (bytes && !data)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "broadcast_host: data is NULL");
    gs_call call = {
        .kind = GS_CALL_BROADCAST_HOST, .dtype = GRADSYNC_U8, .root = root, .count = bytes};
    return gs_group_return(group, run_on_host(group, call, data), GS_NO_STREAM);
}

static gradsync_status barrier(gradsync_group *group) {
    GS_TRY(check_blocking_call(group, "barrier"));
    gs_group_note_wait(group);
    GS_TRY(gs_admit_newcomer_if_polling(group));
    if (!gs_communicates(group))
        return gs_group_wait(group);
    gs_backend *backend = gs_backend_of(group);
    gs_logged_call logged;
    GS_TRY(gs_operation_issue(group, (gs_call){.kind = GS_CALL_BARRIER}, &logged));
    return backend->ops->barrier(backend, &logged);
}

gradsync_status gradsync_barrier(gradsync_group *group) {
    return gs_group_return(group, barrier(group), GS_NO_STREAM);
}

static gradsync_status wait_for_work(const gradsync_group *group) {
    if (group)
        gs_group_note_wait(group);
    GS_TRY(gs_group_check(group));
    GS_TRY(gs_group_check_not_captured(group));
    GS_TRY(gs_group_wait(group));
    gs_admit_newcomer_between_replays(group);
    (void)gs_admit_newcomer_if_polling(group);
    return GRADSYNC_OK;
}

gradsync_status gradsync_wait(gradsync_group *group) {
    return gs_group_return(group, wait_for_work(group), GS_NO_STREAM);
}

/* ---- All-to-all ------------------------------------------------------------------------------ */

/* gradsync_all_to_all(). NCCL compares no sizes, and a sender may write straight into its
 * receiver's buffer. So the hosts compare the counts before anything is sent. */

typedef struct rank_range {
    int first, end;
} rank_range;

static bool holds(rank_range range, int rank) {
    return range.first <= rank && rank < range.end;
}

static uint64_t hash_run(int sender, int receiver, size_t count) {
    return gs_mix(gs_mix(gs_mix(1, (uint64_t)sender), (uint64_t)receiver), count);
}

/* The sender adds a run's hash and the receiver subtracts it, so runs that agree cancel. */
static gradsync_status counts_differ(gs_control *control, const gs_all_to_all *runs,
                                     const rank_range ends[2], bool *differ) {
    const gs_rank_info *rank_info = gs_control_rank_info(control);
    int rank = rank_info->rank;
    uint64_t balance = 0;
    for (int peer = 0; peer < rank_info->size; peer++) {
        if (holds(ends[0], rank) && holds(ends[1], peer))
            balance += hash_run(rank, peer, runs->send_counts[peer]);
        if (holds(ends[0], peer) && holds(ends[1], rank))
            balance -= hash_run(peer, rank, runs->receive_counts[peer]);
    }
    GS_TRY(gs_control_sum(control, &balance));
    *differ = balance != 0;
    return GRADSYNC_OK;
}

/* Halves the ranges of senders and of receivers until one pair that disagrees is left. */
static gradsync_status report_pair(gs_control *control, const gs_all_to_all *runs,
                                   rank_range ends[2]) {
    for (int side = 0; side < 2; side++) {
        while (ends[side].end - ends[side].first > 1) {
            int end = ends[side].end;
            bool differ;
            ends[side].end = (ends[side].first + end) / 2;
            GS_TRY(counts_differ(control, runs, ends, &differ));
            if (!differ)
                ends[side] = (rank_range){ends[side].end, end};
        }
    }
    const gs_rank_info *rank_info = gs_control_rank_info(control);
    int sender = ends[0].first, receiver = ends[1].first;
    uint64_t sent = rank_info->rank == sender ? runs->send_counts[receiver] : 0;
    uint64_t expected = rank_info->rank == receiver ? runs->receive_counts[sender] : 0;
    GS_TRY(gs_control_sum(control, &sent));
    GS_TRY(gs_control_sum(control, &expected));
    return gs_control_fail(control, GRADSYNC_ERR_MISMATCH,
                           "the counts of all_to_all differ: rank %d sends %" PRIu64
                           " elements to rank %d, which expects %" PRIu64,
                           gs_job_rank(rank_info, sender), sent, gs_job_rank(rank_info, receiver),
                           expected);
}

static gradsync_status compare_counts(gs_control *control, const gs_all_to_all *runs) {
    int size = gs_control_rank_info(control)->size;
    rank_range ends[2] = {{0, size}, {0, size}};
    bool differ;
    GS_TRY(counts_differ(control, runs, ends, &differ));
    return differ ? report_pair(control, runs, ends) : GRADSYNC_OK;
}

/* NCCL's result is undefined if only some ranks pass registered memory [NCCL User Guide, User
 * Buffer Registration]. One sum counts the ranks with each kind of memory on each side. */
static gradsync_status compare_memory(const gradsync_group *group, const gs_all_to_all *runs,
                                      const size_t bytes[2]) {
    enum {
        BITS = 16
    };
    _Static_assert(GRADSYNC_MAX_RANKS < 1 << BITS, "a count of ranks fits its field");
    if (group->config.memory == GRADSYNC_MEMORY_HOST || group->last_allocation == 0)
        return GRADSYNC_OK;
    const void *data[] = {runs->send, runs->receive};
    uint64_t counts = 0;
    for (int side = 0; side < 2; side++)
        if (bytes[side] > 0)
            counts +=
                UINT64_C(1) << BITS * (2 * side + (gs_allocation_at(group, data[side]) != NULL));
    GS_TRY(gs_control_sum(gs_control_of(group), &counts));
    for (int side = 0; side < 2; side++, counts >>= 2 * BITS) {
        int own = (uint16_t)counts, allocated = (uint16_t)(counts >> BITS);
        if (own > 0 && allocated > 0)
            return gs_control_fail(gs_control_of(group), GRADSYNC_ERR_MISMATCH,
                                   "all_to_all: %s is memory from gradsync_allocate on %d of %d "
                                   "ranks; on GPUs it must be so on all or on none",
                                   side ? "receive" : "send", allocated, own + allocated);
    }
    return GRADSYNC_OK;
}

static gradsync_status check_buffer(const gradsync_group *group, const char *name, const void *data,
                                    const size_t *counts, gradsync_dtype dtype, size_t *bytes) {
    if (!counts)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "all_to_all: %s_counts is NULL", name);
    *bytes = 0;
    for (int rank = 0; rank < gs_rank_info_of(group)->size; rank++) {
        if (counts[rank] > (PTRDIFF_MAX - *bytes) / gs_dtype_size(dtype))
            return gs_error(GRADSYNC_ERR_ARGUMENT,
                            "all_to_all: %s_counts[%d] is %zu, which is more than memory can hold",
                            name, rank, counts[rank]);
        *bytes += counts[rank] * gs_dtype_size(dtype);
    }
    gradsync_status status = *bytes ? gs_group_check_buffer(group, data, dtype) : GRADSYNC_OK;
    return status == GRADSYNC_OK ? status : gs_prefix_error(status, "all_to_all: %s", name);
}

static gradsync_status check_runs(const gradsync_group *group, const gs_all_to_all *runs,
                                  gradsync_dtype dtype, size_t bytes[2]) {
    GS_TRY(gs_group_check(group));
    if (gs_dtype_size(dtype) == 0)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "dtype is %d, which is no gradsync_dtype",
                        (int)dtype);
    GS_TRY(check_buffer(group, "send", runs->send, runs->send_counts, dtype, &bytes[0]));
    GS_TRY(check_buffer(group, "receive", runs->receive, runs->receive_counts, dtype, &bytes[1]));
    if (overlap(runs->send, bytes[0], runs->receive, bytes[1]))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "all_to_all: send and receive overlap; it cannot work in place");
    return GRADSYNC_OK;
}

static gradsync_status all_to_all(const gradsync_group *group, const gs_all_to_all *runs,
                                  gradsync_dtype dtype, gradsync_stream stream) {
    bool captured;
    size_t bytes[2]; /* sent and received */
    GS_TRY(check_runs(group, runs, dtype, bytes));
    GS_TRY(gs_group_is_capturing(group, stream, &captured));
    GS_TRY(gs_operation_check_capture(group, "all_to_all", captured));
    GS_TRY(gs_admit_newcomer_before_call(group, NULL, captured));
    gs_call call = {.kind = GS_CALL_ALL_TO_ALL,
                    .dtype = (uint8_t)dtype,
                    .flags = captured ? GS_CALL_CAPTURED : 0};
    gs_logged_call logged;
    GS_TRY(gs_operation_issue(group, call, &logged));
    GS_TRY(compare_counts(gs_control_of(group), runs));
    GS_TRY(compare_memory(group, runs, bytes));
    gs_backend *backend = gs_backend_of(group);
    gs_write_begin(group,
                   (gs_write){.call = "all_to_all", .data = runs->receive, .bytes = bytes[1]});
    return gs_write_end(group, NULL, backend->ops->all_to_all(backend, &logged, runs, stream));
}

gradsync_status gradsync_all_to_all(gradsync_group *group, const void *send,
                                    const size_t *send_counts, void *receive,
                                    const size_t *receive_counts, gradsync_dtype dtype,
                                    gradsync_stream stream) {
    gs_all_to_all runs = {send, send_counts, receive, receive_counts};
    return gs_group_return(group, all_to_all(group, &runs, dtype, stream), stream);
}
