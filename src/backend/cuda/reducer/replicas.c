#include "backend/cuda/reducer/exchanger.h"

/* Leaves the tensors outside `ids` out of the op. False if none is left. */
static bool keep_tensors(const gs_cuda_exchanger *self, gs_transfer_op *op, gs_index_range ids) {
    const gs_transfer *transfer = op->transfer;
    const gs_segment *segments = self->staging.segments + transfer->first_segment;
    gs_index_range staged = {transfer->part_bytes, 0};
    bool has_tensors = false;
    for (size_t i = 0; i < transfer->num_segments; i++) {
        if (!gs_range_contains(ids, segments[i].tensor))
            continue;
        has_tensors = true;
        if (i >= transfer->num_staged)
            break;
        staged.begin = gs_min(staged.begin, segments[i].staged_at);
        staged.end =
            i + 1 < transfer->num_staged ? segments[i + 1].staged_at : transfer->part_bytes;
    }
    op->staged_from = gs_min(staged.begin, staged.end);
    op->flatten.part_bytes = op->unflatten.part_bytes = staged.end - op->staged_from;
    op->flatten.tiles.first_id = op->unflatten.tiles.first_id = (uint32_t)ids.begin;
    op->flatten.tiles.end_id = op->unflatten.tiles.end_id = (uint32_t)ids.end;
    if (staged.end == 0)
        op->flatten.tiles.count = op->unflatten.tiles.count = 0;
    return has_tensors;
}

/* Says what this rank copies into the staging, and out of it. */
static void choose_copies(const gs_cuda_exchanger *self, const gs_call *call, gs_transfer_op *op) {
    op->is_followed = true;
    if (op->call == GS_CALL_ALL_GATHER) {
        gs_exchanger_keep_shards(self, &op->flatten.tiles);
        if (op->flatten.tiles.shards)
            op->flatten.tiles.count = op->transfer->tiles;
        return;
    }
    op->root = call->root;
    if (self->work.layout->rank == call->root)
        op->unflatten.tiles.count = 0;
    else
        op->flatten.tiles.count = 0;
}

gradsync_status gs_cuda_distribute(gs_cuda_exchanger *self, const gs_call *call,
                                   cudaStream_t stream) {
    gs_streams *streams = &self->group->streams;
    bool prefetches = call->kind == GS_CALL_PREFETCH;
    gs_transfer_kind kind =
        call->kind == GS_CALL_REDUCER_BROADCAST ? GS_TRANSFER_BROADCAST : GS_TRANSFER_GATHER;
    gs_index_range ids = gs_tensors_of_call(self->work.layout, call);
    gs_index_range buckets = gs_plan_buckets_of(self->work.plan, ids);
    self->group->unverified |= streams->communicates;
    GS_TRY(gs_stream_wait(streams, stream, streams->flatten));
    GS_TRY(gs_pipeline_open(self, call->flags & GS_CALL_CAPTURED, GS_WATCHED));
    GS_TRY(gs_exchanger_update_sources(self, buckets.begin, buckets.end, streams->flatten));
    const gs_transfer *last = NULL;
    gs_transfers transfers = gs_transfers_holding(&self->staging, kind, buckets);
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++) {
        gs_transfer_op op = gs_transfer_op_of(
            self, transfer, kind == GS_TRANSFER_GATHER ? GS_CALL_ALL_GATHER : GS_CALL_BROADCAST);
        if (!keep_tensors(self, &op, ids))
            continue;
        choose_copies(self, call, &op);
        if (last && prefetches)
            GS_TRY(gs_pipeline_issue_ticket(self, last, ids));
        GS_TRY(gs_pipeline_run(self, &op));
        last = transfer;
    }
    GS_TRY(gs_pipeline_flush(self));
    /* Without any transfer, nothing else would join these two streams. */
    GS_TRY(gs_stream_wait(streams, streams->flatten, streams->unflatten));
    /* The last ticket follows the whole operation, so that awaiting it ends a capture's fork.
     * Without a ticket, the caller has to wait now. */
    bool has_ticket = last && prefetches;
    GS_TRY(gs_streams_mark_and_close(&self->pipeline.operation, streams->unflatten,
                                     has_ticket ? streams->unflatten : stream));
    return has_ticket ? gs_pipeline_issue_ticket(self, last, ids) : GRADSYNC_OK;
}

gradsync_status gs_cuda_pack(gs_cuda_exchanger *self, size_t bucket, void *flat, bool to_flat,
                             double factor, cudaStream_t stream) {
    gs_streams *streams = &self->group->streams;
    const gs_transfer *transfer =
        gs_transfers_of_bucket(&self->staging, GS_TRANSFER_PACKED, bucket).begin;
    gs_move move = {.tiles = gs_exchanger_tiles(self, transfer),
                    .wire = transfer->dtype,
                    .staging = flat,
                    .factor = factor};
    gs_stream_operation operation;
    GS_TRY(gs_streams_open_behind(streams, stream, stream, GS_UNWATCHED, &operation));
    GS_TRY(gs_exchanger_update_sources(self, bucket, bucket + 1, stream));
    if (to_flat)
        GS_CUDA(gs_launch_flatten(&move, stream));
    else
        GS_CUDA(gs_launch_unflatten(&move, stream));
    return gs_streams_close(&operation, stream, stream);
}

gradsync_status gs_cuda_checksums(gs_cuda_exchanger *self, uint64_t *checksums,
                                  cudaStream_t stream) {
    gs_streams *streams = &self->group->streams;
    size_t bytes = self->work.layout->num_tensors * sizeof *checksums;
    uint64_t *on_device = gs_device_buffer(self, GS_BUFFER_CHECKSUMS);
    gs_stream_operation operation;
    GS_TRY(gs_streams_open_behind(streams, stream, stream, GS_UNWATCHED, &operation));
    GS_TRY(gs_exchanger_update_sources(self, 0, self->work.plan->num_buckets, stream));
    if (bytes > 0)
        GS_CUDA(cudaMemsetAsync(on_device, 0, bytes, stream));
    gs_transfers transfers = gs_all_transfers(&self->staging, GS_TRANSFER_ALL);
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++) {
        gs_tiles tiles = gs_exchanger_tiles(self, transfer);
        GS_CUDA(gs_launch_checksums(&tiles, on_device, stream));
    }
    GS_TRY(gs_streams_close(&operation, stream, stream));
    GS_TRY(gs_streams_await(streams));
    return gs_exchanger_copy(self, checksums, on_device, bytes, cudaMemcpyDeviceToHost);
}
