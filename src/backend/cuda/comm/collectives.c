/* The plain collectives on a GPU, and the waits that check that the ranks' calls matched. */
#include "backend/cuda/comm/comm.h"

#include "base/dtype.h"

static gradsync_status divide(gs_cuda_group *group, const gs_call *call, char *data,
                              gs_progress_mark mark) {
    gs_sum sum = {.data = data,
                  .count = call->count,
                  .terms = 1,
                  .dtype = call->dtype,
                  .divisor = group->comm.ranks,
                  .mark = mark};
    return GS_CUDA_STATUS(gs_launch_sum(&sum, group->streams.nccl));
}

gradsync_status gs_cuda_collective(gs_cuda_group *group, const gs_logged_call *entry, void *data,
                                   void *result, cudaStream_t stream) {
    const gs_call *call = &entry->call;
    gs_streams *streams = &group->streams;
    group->unverified = true;
    if (call->count == 0)
        return GRADSYNC_OK;
    gs_stream_operation operation;
    GS_TRY(gs_streams_open_behind(streams, stream, streams->nccl, GS_WATCHED, &operation));
    GS_TRY(gs_comm_run(&group->comm,
                       (gs_collective){call->kind, result ? result : data, call->count, call->dtype,
                                       call->op, call->root, result ? data : NULL}));
    bool reduces = call->kind == GS_CALL_ALL_REDUCE || call->kind == GS_CALL_REDUCE_SCATTER;
    if (!reduces || call->op != GRADSYNC_AVERAGE || group->comm.ranks == 1)
        return gs_streams_mark_and_close(&operation, streams->nccl, stream);
    size_t own_part = call->kind == GS_CALL_REDUCE_SCATTER
                          ? (size_t)group->comm.rank * call->count * gs_dtype_size(call->dtype)
                          : 0;
    GS_TRY(divide(group, call, result ? result : (char *)data + own_part,
                  gs_streams_mark(&operation, streams->nccl, true)));
    return gs_streams_close(&operation, streams->nccl, stream);
}

static gradsync_status swap_runs(gs_comm *comm, const gs_all_to_all *runs, size_t size) {
    size_t from = 0, to = 0;
    gs_batch batch = gs_batch_open(comm);
    for (int peer = 0; peer < comm->ranks; peer++) {
        size_t outgoing = runs->send_counts[peer] * size,
               incoming = runs->receive_counts[peer] * size;
        if (peer != comm->rank && outgoing > 0)
            gs_batch_send(&batch, peer, runs->send + from, outgoing);
        if (peer != comm->rank && incoming > 0)
            gs_batch_receive(&batch, peer, runs->receive + to, incoming);
        from += outgoing;
        to += incoming;
    }
    return gs_batch_launch(&batch);
}

gradsync_status gs_cuda_all_to_all(gs_cuda_group *group, const gs_logged_call *entry,
                                   const gs_all_to_all *runs, cudaStream_t stream) {
    gs_streams *streams = &group->streams;
    const gs_rank_info *rank_info = gs_control_rank_info(streams->control);
    size_t size = gs_dtype_size(entry->call.dtype), from = 0, to = 0;
    for (int peer = 0; peer < rank_info->rank; peer++) {
        from += runs->send_counts[peer] * size;
        to += runs->receive_counts[peer] * size;
    }
    size_t own_bytes = runs->send_counts[rank_info->rank] * size;
    gs_stream_operation operation;
    GS_TRY(gs_streams_open_behind(streams, stream, streams->nccl, GS_WATCHED, &operation));
    if (own_bytes > 0)
        GS_CUDA(cudaMemcpyAsync(runs->receive + to, runs->send + from, own_bytes, cudaMemcpyDefault,
                                streams->nccl));
    if (rank_info->size > 1)
        GS_TRY(swap_runs(&group->comm, runs, size));
    return gs_streams_mark_and_close(&operation, streams->nccl, stream);
}

/* The control channel knows which calls differ, unless they were replayed. */
static gradsync_status explain_disagreement(gs_control *control) {
    GS_TRY(gs_control_confirm(control));
    return gs_error(GRADSYNC_ERR_MISMATCH,
                    "the ranks made the same calls, but their transfers did not pair up; all must "
                    "replay the same graphs in the same order");
}

static gradsync_status await_agreed_work(gs_cuda_group *group) {
    GS_TRY(gs_streams_await(&group->streams));
    return group->streams.signals->disagreed ? explain_disagreement(group->base.control)
                                             : GRADSYNC_OK;
}

gradsync_status gs_cuda_wait(gs_cuda_group *group, cudaStream_t stream) {
    if (stream != GS_NO_STREAM)
        GS_TRY(gs_streams_await_behind(&group->streams, stream));
    GS_TRY(await_agreed_work(group));
    if (group->unverified)
        GS_TRY(gs_control_confirm(group->base.control));
    group->unverified = false;
    return GRADSYNC_OK;
}

gradsync_status gs_cuda_barrier(gs_cuda_group *group) {
    GS_TRY(await_agreed_work(group));
    group->unverified = false;
    return gs_control_barrier(group->base.control);
}

static gradsync_status exchange_host_scalars(gs_cuda_group *group, const gs_call *call,
                                             size_t count) {
    gs_streams *streams = &group->streams;
    gs_scalars *host = group->host_scalars, *device = group->device_scalars;
    size_t bytes = offsetof(gs_scalars, values) + count * gs_dtype_size(call->dtype);
    gs_stream_operation operation;
    GS_TRY(gs_streams_open(streams, streams->nccl, false, GS_WATCHED, &operation));
    GS_CUDA(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, streams->nccl));
    gs_call_kind kind = call->kind == GS_CALL_SCALARS ? GS_CALL_ALL_REDUCE : GS_CALL_BROADCAST;
    gs_batch batch = gs_batch_open(&group->comm);
    gs_batch_add(&batch, gs_summing(&device->hash, 1, GRADSYNC_I64));
    gs_batch_add(&batch, (gs_collective){kind, device->values, count, call->dtype, call->op,
                                         call->root, NULL});
    GS_TRY(gs_batch_launch(&batch));
    GS_CUDA(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, streams->nccl));
    GS_TRY(gs_streams_mark_and_close(&operation, streams->nccl, streams->nccl));
    return await_agreed_work(group);
}

gradsync_status gs_cuda_scalars(gs_cuda_group *group, const gs_logged_call *entry, void *values) {
    const gs_call *call = &entry->call;
    gs_scalars *host = group->host_scalars;
    bool reduces = call->kind == GS_CALL_SCALARS;
    size_t size = gs_dtype_size(call->dtype), first = 0;
    do {
        size_t count = gs_min(call->count - first, sizeof host->values / size);
        host->hash = entry->hash;
        if (count > 0 && (reduces || call->root == group->comm.rank))
            memcpy(host->values, (char *)values + first * size, count * size);
        GS_TRY(exchange_host_scalars(group, call, count));
        if (!gs_calls_match(host->hash, entry->hash, group->comm.ranks))
            return explain_disagreement(group->base.control);
        for (size_t i = 0; reduces && call->op == GRADSYNC_AVERAGE && i < count; i++)
            host->values[i] /= group->comm.ranks;
        if (count > 0 && (reduces || call->root != group->comm.rank))
            memcpy((char *)values + first * size, host->values, count * size);
        first += count;
    } while (first < call->count);
    group->unverified = false;
    return GRADSYNC_OK;
}
