/* One rank of a host group, its plain collectives, and the backend's table. */
#include "backend/host/exchanger.h"
#include "backend/host/host.h"
#include "backend/host/kernels/kernels.h"
#include "base/checksum.h"
#include "base/dtype.h"

#include <stdlib.h>

/* ---- The group ------------------------------------------------------------------------------- */

enum {
    /* Going direct takes two waits, where the ring takes a small array in one. */
    MAX_RING_BYTES = 16 * 1024
};

/* These implement the operations of gs_backend_ops that have the same names. */
static gradsync_status host_open(const gs_backend_request *request, gs_backend **backend) {
    gs_host_group *group = malloc(sizeof *group);
    if (!group)
        return gs_out_of_memory("the host backend");
    const gs_rank_info *place = gs_control_rank_info(request->control);
    *group = (gs_host_group){
        .base = {.ops = request->ops, .control = request->control, .device = -1},
        .kernels = gs_fastest_kernels(),
        .channel = {.control = request->control, .rank = place->rank, .ranks = place->size}};
    *backend = &group->base;
    if (!request->communicates)
        return GRADSYNC_OK;
    gs_worker_attach(&group->worker, request->control);
    return gs_channel_open(&group->channel);
}

static void host_close(gs_backend *backend) {
    gs_host_group *group = (gs_host_group *)backend;
    gs_worker_stop(&group->worker);
    gs_channel_close(&group->channel);
    free(group->scratch);
    free(group);
}

gs_conversion gs_plain_conversion(const gs_host_group *group, gradsync_op op,
                                  gradsync_dtype dtype) {
    gs_scale one = gs_multiplying_by(1);
    return gs_conversion_of(group->kernels, op, dtype, dtype, one, one);
}

static gs_span only_span(const void *span, size_t index) {
    (void)index;
    return *(const gs_span *)span;
}

static gradsync_status transfer_array(gs_host_group *group, const gs_logged_call *entry,
                                      gs_pattern pattern, gradsync_op op, gs_span array,
                                      gradsync_dtype dtype) {
    bool averages = op == GRADSYNC_AVERAGE && pattern != GS_ALL_GATHER && pattern != GS_BROADCAST;
    gs_host_transfer transfer = {
        .entry = entry,
        .pattern = pattern,
        .root = entry->call.root,
        .conversion = gs_plain_conversion(group, averages ? GRADSYNC_SUM : op, dtype),
        .span = only_span,
        .list = &array,
        .num_spans = 1,
        .elements = array.count,
        .has_windows = array.window != NULL};
    if (averages)
        transfer.conversion.receive.scale = gs_dividing_by(group->channel.ranks);
    unsigned mode = gs_float_mode_enter();
    gradsync_status status = gs_host_transfer_run(&group->channel, &transfer);
    gs_float_mode_leave(mode);
    return status;
}

gradsync_status gs_host_agree(gs_host_group *group, const gs_logged_call *entry, gradsync_op op,
                              void *data, size_t count, gradsync_dtype dtype) {
    return transfer_array(group, entry, GS_ALL_REDUCE, op, (gs_span){.data = data, .count = count},
                          dtype);
}

static gradsync_status host_collective(gs_backend *backend, const gs_logged_call *entry, void *data,
                                       void *result, gradsync_stream stream) {
    (void)stream;
    static const gs_pattern patterns[GS_CALL_KINDS] = {[GS_CALL_ALL_REDUCE] = GS_ALL_REDUCE,
                                                       [GS_CALL_BROADCAST] = GS_BROADCAST,
                                                       [GS_CALL_REDUCE_SCATTER] = GS_REDUCE_SCATTER,
                                                       [GS_CALL_ALL_GATHER] = GS_ALL_GATHER};
    gs_host_group *group = (gs_host_group *)backend;
    const gs_call *call = &entry->call;
    gs_pattern pattern = patterns[call->kind];
    size_t parts = gs_goes_by_shard(pattern) ? (size_t)group->channel.ranks : 1;
    gs_span array = {.data = data, .count = call->count * parts, .shard = result};
    if (array.count * gs_dtype_size(call->dtype) > MAX_RING_BYTES)
        array.window = (struct gs_window *)entry->allocation;
    return transfer_array(group, entry, pattern, call->op, array, call->dtype);
}

static gradsync_status host_scalars(gs_backend *backend, const gs_logged_call *entry,
                                    void *values) {
    const gs_call *call = &entry->call;
    return transfer_array((gs_host_group *)backend, entry,
                          call->kind == GS_CALL_SCALARS ? GS_ALL_REDUCE : GS_BROADCAST, call->op,
                          (gs_span){.data = values, .count = call->count}, call->dtype);
}

gradsync_status gs_host_barrier(gs_backend *backend, const gs_logged_call *entry) {
    return gs_host_agree((gs_host_group *)backend, entry, GRADSYNC_MAX, NULL, 0, GRADSYNC_U8);
}

/* ---- All-to-all ------------------------------------------------------------------------------ */

/* A slot is cut into one piece for each rank. A round moves the next piece of every run. */

static gradsync_status run_round(gs_channel *channel, const gs_logged_call *entry,
                                 const gs_all_to_all *runs, size_t done, size_t piece) {
    size_t size = gs_dtype_size(entry->call.dtype);
    uint64_t round = channel->next_round++;
    GS_TRY(gs_control_status(channel->control));
    GS_TRY(gs_channel_claim(channel, round));
    size_t at = 0;
    for (int peer = 0; peer < channel->ranks; at += runs->send_counts[peer++] * size) {
        size_t bytes = runs->send_counts[peer] * size;
        if (peer != channel->rank && bytes > done)
            memcpy(gs_channel_slot(channel, channel->rank, round) + (size_t)peer * piece,
                   runs->send + at + done, gs_min(bytes - done, piece));
    }
    gs_channel_post(channel, round, entry);
    GS_TRY(gs_channel_await_posts(channel, round, round, entry));
    at = 0;
    for (int peer = 0; peer < channel->ranks; at += runs->receive_counts[peer++] * size) {
        size_t bytes = runs->receive_counts[peer] * size;
        if (peer != channel->rank && bytes > done)
            memcpy(runs->receive + at + done,
                   gs_channel_slot(channel, peer, round) + (size_t)channel->rank * piece,
                   gs_min(bytes - done, piece));
    }
    gs_channel_release(channel, round);
    return GRADSYNC_OK;
}

static gradsync_status host_all_to_all(gs_backend *backend, const gs_logged_call *entry,
                                       const gs_all_to_all *runs, gradsync_stream stream) {
    (void)stream;
    gs_host_group *group = (gs_host_group *)backend;
    gs_channel *channel = &group->channel;
    size_t size = gs_dtype_size(entry->call.dtype), from = 0, to = 0;
    uint64_t longest = 0;
    for (int peer = 0; peer < channel->ranks; peer++) {
        size_t bytes = runs->send_counts[peer] * size;
        if (peer != channel->rank)
            longest = gs_max(longest, bytes);
        else if (bytes > 0)
            memcpy(runs->receive + to, runs->send + from, bytes);
        from += bytes;
        to += runs->receive_counts[peer] * size;
    }
    if (channel->ranks == 1)
        return GRADSYNC_OK;
    GS_TRY(gs_host_agree(group, entry, GRADSYNC_MAX, &longest, 1, GRADSYNC_I64));
    size_t piece = channel->slot_bytes / (size_t)channel->ranks;
    for (size_t done = 0; done < longest; done += piece)
        GS_TRY(run_round(channel, entry, runs, done, piece));
    return GRADSYNC_OK;
}

/* ---- The table ------------------------------------------------------------------------------- */

static gradsync_status attach(gs_backend *backend, gs_allocation *allocation, bool is_new) {
    return gs_window_attach((gs_window *)allocation, &((gs_host_group *)backend)->channel, is_new);
}

static gradsync_status wait_for_work(gs_backend *backend, gradsync_stream stream) {
    (void)stream;
    return gs_host_complete_queued(backend);
}

/* Exchanges and prefetches join the worker's queue, which keeps their order. */
static gradsync_status order_call(gs_backend *backend, const gs_call *next, gs_exchanger *open) {
    (void)open;
    bool is_queued = next->kind == GS_CALL_EXCHANGE || next->kind == GS_CALL_PREFETCH;
    return is_queued ? GRADSYNC_OK : gs_host_complete_queued(backend);
}

static gradsync_status copy(gs_backend *backend, void *data, void *host, size_t bytes, bool to_host,
                            gradsync_stream stream) {
    if (stream != GS_NO_STREAM)
        GS_TRY(gs_host_complete_queued(backend));
    memcpy(to_host ? host : data, to_host ? data : host, bytes);
    return GRADSYNC_OK;
}

static gradsync_status scratch(gs_backend *backend, void **memory) {
    gs_host_group *group = (gs_host_group *)backend;
    if (!group->scratch && !(group->scratch = malloc(GS_SCRATCH_BYTES)))
        return gs_out_of_memory("passing tensors");
    *memory = group->scratch;
    return GRADSYNC_OK;
}

static gradsync_status array_checksums(gs_backend *backend, const gs_array *arrays, size_t count,
                                       uint64_t *checksums) {
    (void)backend;
    for (size_t i = 0; i < count; i++)
        checksums[i] = gs_quick_checksum(arrays[i].data, arrays[i].count * arrays[i].element_bytes);
    return GRADSYNC_OK;
}

/* The host has no devices, streams, graphs or staging, and no work that outlasts `drain`. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)

static gradsync_status choose_device(int local_rank, int *device) {
    *device = -1;
    return GRADSYNC_OK;
}

static void start_closing(gs_backend *backend) {}

static gradsync_status check_memory(gs_backend *backend, const void *data) {
    return GRADSYNC_OK;
}

static gradsync_status is_capturing(gs_backend *backend, gradsync_stream stream, bool *capturing) {
    *capturing = false;
    return GRADSYNC_OK;
}

static gradsync_status check_not_captured(gs_backend *backend) {
    return GRADSYNC_OK;
}

static gradsync_status order_streams(gs_backend *backend, gradsync_stream stream) {
    return GRADSYNC_OK;
}

static const void *staging_of(const gs_exchanger *exchanger, size_t bucket) {
    return NULL;
}

static uint64_t replays(const gs_exchanger *exchanger) {
    return 0;
}

static gradsync_status await_idle(gs_backend *backend, gs_wait wait, gradsync_stream stream) {
    return GRADSYNC_OK;
}

static void take_failed_steps(gs_exchanger *exchanger, gs_failed_steps *failed) {
    *failed = (gs_failed_steps){0};
}

// NOLINTEND(misc-unused-parameters)

/* Only the worker's items are still under way when their call returns. */
static gs_transfer_counts count_transfers(const gs_backend *backend) {
    const gs_worker *worker = &((const gs_host_group *)backend)->worker;
    return (gs_transfer_counts){worker->submitted, worker->succeeded};
}

const gs_backend_ops gs_host_backend = {
    .has_streams = false,
    .choose_device = choose_device,
    .open = host_open,
    .start_closing = start_closing,
    .close = host_close,
    .check_memory = check_memory,
    .is_capturing = is_capturing,
    .check_not_captured = check_not_captured,
    .wait = wait_for_work,
    .order_call = order_call,
    .copy = copy,
    .scratch = scratch,
    .allocate = gs_host_allocate,
    .attach = attach,
    .deallocate = gs_host_deallocate,
    .allocate_pinned = gs_host_allocate_pinned,
    .free_pinned = gs_host_free_pinned,
    .copy_to_pinned = gs_host_copy_to_pinned,
    .collective = host_collective,
    .scalars = host_scalars,
    .all_to_all = host_all_to_all,
    .barrier = gs_host_barrier,
    .prepare = gs_host_prepare,
    .replan = gs_host_replan,
    .release = gs_host_release,
    .staging_of = staging_of,
    .follow = order_streams,
    .rejoin = order_streams,
    .begin = gs_host_begin,
    .submit_bucket = gs_host_send,
    .run_stage = gs_host_run_stage,
    .await = gs_host_await,
    .drain = gs_host_drain,
    .hold = gs_host_hold,
    .clear_verdict = gs_host_clear_verdict,
    .outcome = gs_host_outcome,
    .replays = replays,
    .timeline = gs_host_timeline,
    .distribute = gs_host_distribute,
    .pack = gs_host_pack,
    .checksums = gs_host_checksums,
    .count_transfers = count_transfers,
    .await_idle = await_idle,
    .array_checksums = array_checksums,
    .take_failed_steps = take_failed_steps,
    .move = gs_host_move,
    .restart = gs_host_restart,
};
