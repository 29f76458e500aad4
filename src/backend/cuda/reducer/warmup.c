#include "backend/cuda/reducer/warmup.h"

#include "backend/cuda/reducer/low_rank.h"
#include "backend/cuda/reducer/pipeline.h"
#include "backend/cuda/reducer/summary.h"

/* The dummy buffer is no larger than this, since memory may be short. NCCL can change its algorithm
 * even at 1 GB, so the first step may still connect for a transfer that is larger. */
static const size_t max_dummy_bytes = (size_t)128 << 20;

typedef struct warmup {
    gs_cuda_exchanger *exchanger;
    gs_key_set seen; /* shapes */
} warmup;

static size_t in_place_bytes(const gs_staging_plan *staging, const gs_transfer *transfer) {
    size_t count = 0;
    for (size_t i = transfer->num_staged; i < transfer->num_segments; i++)
        count += staging->segments[transfer->first_segment + i].count;
    return count * (size_t)transfer->parts * gs_dtype_size(transfer->wire);
}

static uint64_t shape_of(const warmup *r, const gs_transfer *transfer, gs_call_kind call) {
    const gs_segment *segments = r->exchanger->staging.segments + transfer->first_segment;
    uint64_t shape = gs_mix(gs_mix(call, transfer->wire), transfer->part_bytes);
    for (size_t i = transfer->num_staged; i < transfer->num_segments; i++)
        shape = gs_mix(shape, segments[i].count);
    return shape;
}

/* The transfers of steps, with or without low rank, and then those of gathers, if any are likely.
 */
static gs_transfers expected_transfers(const gs_cuda_exchanger *self) {
    _Static_assert(GS_TRANSFER_VECTORS == GS_TRANSFER_REDUCE + 1 &&
                       GS_TRANSFER_GATHER == GS_TRANSFER_VECTORS + 1,
                   "their transfers lie side by side");
    gs_transfer_kind last =
        gs_layout_expects_gathers(self->work.layout) ? GS_TRANSFER_GATHER : GS_TRANSFER_VECTORS;
    return (gs_transfers){gs_all_transfers(&self->staging, GS_TRANSFER_REDUCE).begin,
                          gs_all_transfers(&self->staging, last).end};
}

static gradsync_status allocate(warmup *r) {
    const gs_staging_plan *staging = &r->exchanger->staging;
    gs_transfers transfers = expected_transfers(r->exchanger);
    size_t bytes = 0;
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++)
        bytes = gs_max(bytes, gs_min(in_place_bytes(staging, transfer), max_dummy_bytes));
    if (bytes > 0)
        GS_TRY(gs_device_allocate(&r->exchanger->dummy_buffer, bytes, "letting NCCL connect"));
    /* Loading and allocating may wait for the process's other GPUs, so until every rank has done
     * both, no GPU may be waiting for another. */
    return gs_control_barrier(r->exchanger->group->base.control);
}

static gradsync_status run_transfers(warmup *r) {
    gs_cuda_exchanger *self = r->exchanger;
    gs_transfers transfers = expected_transfers(self);
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++) {
        bool gathers = transfer >= gs_all_transfers(&self->staging, GS_TRANSFER_GATHER).begin;
        gs_call_kind call = gathers ? GS_CALL_ALL_GATHER : gs_reducing_call(self->work.layout);
        bool is_new;
        GS_TRY(gs_key_set_add(&r->seen, shape_of(r, transfer, call), &is_new));
        if (!is_new)
            continue;
        gs_transfer_op op = gs_transfer_op_of(self, transfer, call);
        size_t bytes = in_place_bytes(&self->staging, transfer);
        gs_dummy_buffer dummy = {r->exchanger->dummy_buffer, gs_divide_up(bytes, max_dummy_bytes)};
        GS_TRY(gs_pipeline_communicate(self, &op, &dummy));
    }
    if (self->work.layout->q_count > 0)
        GS_TRY(gs_cuda_low_rank_warm_up_transfers(self));
    GS_TRY(gs_exchange_weights(self));
    return gs_exchange_summary(self);
}

static gradsync_status run(warmup *r) {
    gs_cuda_exchanger *self = r->exchanger;
    gs_streams *streams = &self->group->streams;
    gs_stream_operation operation;
    GS_TRY(gs_streams_open(streams, streams->nccl, false, true, &operation));
    if (self->work.layout->q_count > 0)
        GS_TRY(gs_cuda_low_rank_warm_up_products(self));
    if (streams->communicates) {
        GS_TRY(allocate(r));
        GS_TRY(run_transfers(r));
    }
    GS_TRY(gs_streams_mark_and_close(&operation, streams->nccl, streams->nccl));
    return gs_streams_await(streams);
}

gradsync_status gs_warm_up(gs_cuda_exchanger *self) {
    if (!self->work.layout->communicates && self->work.layout->q_count == 0)
        return GRADSYNC_OK;
    warmup r = {.exchanger = self};
    gradsync_status status = run(&r);
    gs_key_set_destroy(&r.seen);
    /* After a failure, freeing could wait for a stuck transfer; release knows when it is safe. */
    GS_TRY(status);
    void *dummy = self->dummy_buffer;
    self->dummy_buffer = NULL;
    return dummy ? GS_CUDA_STATUS(cudaFree(dummy)) : GRADSYNC_OK;
}

gradsync_status gs_warm_up_model_group(gs_cuda_exchanger *self) {
    gs_cuda_group *model = gs_group_of(self->work.model);
    /* As above, every rank must have allocated before any GPU waits for another. */
    GS_TRY(gs_control_barrier(model->base.control));
    GS_TRY(gs_exchange_model_summary(self, self->group->streams.unflatten));
    return gs_streams_await(&model->streams);
}
