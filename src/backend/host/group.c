/* One rank of a host group, its plain collectives, and the backend's table. */
#include "backend/host/exchanger.h"
#include "backend/host/host.h"
#include "backend/host/kernels/kernels.h"
#include "base/dtype.h"

#include <stdlib.h>

/* ---- The group ------------------------------------------------------------------------------- */

enum {
    /* Going direct takes two waits, where the ring takes a small array in one. */
    MAX_RING_BYTES = 16 * 1024
};

gradsync_status gs_host_open(const gs_backend_request *request, gs_backend **backend) {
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

void gs_host_close(gs_backend *backend) {
    gs_host_group *group = (gs_host_group *)backend;
    gs_worker_stop(&group->worker);
    gs_channel_close(&group->channel);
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

gradsync_status gs_host_collective(gs_backend *backend, const gs_logged_call *entry, void *data,
                                   gradsync_stream stream) {
    (void)stream;
    static const gs_pattern patterns[GS_CALL_KINDS] = {[GS_CALL_ALL_REDUCE] = GS_ALL_REDUCE,
                                                       [GS_CALL_BROADCAST] = GS_BROADCAST,
                                                       [GS_CALL_REDUCE_SCATTER] = GS_REDUCE_SCATTER,
                                                       [GS_CALL_ALL_GATHER] = GS_ALL_GATHER};
    gs_host_group *group = (gs_host_group *)backend;
    const gs_call *call = &entry->call;
    gs_pattern pattern = patterns[call->kind];
    size_t parts = gs_goes_by_shard(pattern) ? (size_t)group->channel.ranks : 1;
    gs_span array = {.data = data, .count = call->count * parts};
    if (array.count * gs_dtype_size(call->dtype) > MAX_RING_BYTES)
        array.window = (struct gs_window *)entry->allocation;
    return transfer_array(group, entry, pattern, call->op, array, call->dtype);
}

gradsync_status gs_host_scalars(gs_backend *backend, const gs_logged_call *entry, void *values) {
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

gradsync_status gs_host_all_to_all(gs_backend *backend, const gs_logged_call *entry,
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

const gs_backend_ops gs_host_backend = {
    .open = gs_host_open,
    .close = gs_host_close,
    .allocate = gs_host_allocate,
    .attach = attach,
    .deallocate = gs_host_deallocate,
    .collective = gs_host_collective,
    .scalars = gs_host_scalars,
    .all_to_all = gs_host_all_to_all,
    .barrier = gs_host_barrier,
    .prepare = gs_host_prepare,
    .replan = gs_host_replan,
    .release = gs_host_release,
    .begin = gs_host_begin,
    .send = gs_host_send,
    .run_stage = gs_host_run_stage,
    .wait = gs_host_complete_queued,
    .complete_queued = gs_host_complete_queued,
    .await = gs_host_await,
    .drain = gs_host_drain,
    .hold = gs_host_hold,
    .clear_verdict = gs_host_clear_verdict,
    .outcome = gs_host_outcome,
    .timeline = gs_host_timeline,
    .distribute = gs_host_distribute,
    .pack = gs_host_pack,
    .checksums = gs_host_checksums,
    .copy_buffer = gs_host_copy_buffer,
    .move = gs_host_move,
    .restart = gs_host_restart,
};
