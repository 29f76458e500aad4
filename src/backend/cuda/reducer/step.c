/* A step on the GPU. */
#include "backend/cuda/reducer/exchanger.h"

/* ---- Weights and the summary ----------------------------------------------------------------- */

gradsync_status gs_exchange_weights(gs_cuda_exchanger *self) {
    gs_collective collective =
        gs_summing(gs_device_buffer(self, GS_BUFFER_WEIGHTS), 1, GRADSYNC_F64);
    if (self->staging.flow.route == GS_ROUTE_RANK_ORDER)
        collective.kind = GS_CALL_ALL_GATHER;
    return gs_comm_run(&self->group->comm, collective);
}

/* The summary holds the squares only if each rank measures just its own shards. */
static bool sums_squares(const gs_cuda_exchanger *self) {
    return gs_ends_in_shard(&self->staging.flow) && gs_layout_measures(self->work.layout);
}

gradsync_status gs_exchange_summary(gs_cuda_exchanger *self) {
    char *summary = gs_device_buffer(self, GS_BUFFER_SUMMARY);
    size_t start = gs_summary_start(sums_squares(self));
    size_t words = (self->base.buffers.of[GS_BUFFER_SUMMARY].bytes - start) / sizeof(uint64_t);
    return gs_comm_run(&self->group->comm, gs_summing(summary + start, words, GRADSYNC_I64));
}

gradsync_status gs_exchange_model_summary(gs_cuda_exchanger *self, cudaStream_t stream) {
    gs_logged_call sum = {.call = {.kind = GS_CALL_ALL_REDUCE,
                                   .dtype = GRADSYNC_I64,
                                   .op = GRADSYNC_SUM,
                                   .count = sizeof(gs_model_summary) / sizeof(uint64_t)}};
    return gs_cuda_collective(gs_group_of(self->work.model), &sum,
                              gs_device_buffer(self, GS_BUFFER_MODEL_SUMMARY), NULL, stream);
}

/* ---- Sending buckets ------------------------------------------------------------------------- */

gradsync_status gs_cuda_begin(gs_cuda_exchanger *self, const gs_step_args *step) {
    gs_streams *streams = &self->group->streams;
    self->step = step;
    self->scaling = (gs_scaling){.params = step->params,
                                 .known = step->weighted ? step->weight : step->params.ranks};
    self->awaits_weights =
        step->weighted && step->flow.scaling != GS_UNSCALED && streams->communicates;
    self->updated_buckets = 0;
    if (step->captured && !streams->stepping_reducer)
        streams->stepping_reducer = self;
    GS_TRY(gs_pipeline_open(self, step->captured,
                            streams->stepping_reducer == self ? GS_WATCHED_STEP : GS_WATCHED));
    return step->captured ? GRADSYNC_OK : gs_timers_start(&self->timers, streams->flatten);
}

static gradsync_status exchange_weights_once(gs_cuda_exchanger *self) {
    if (!self->awaits_weights)
        return GRADSYNC_OK;
    const gs_layout *layout = self->work.layout;
    const gs_dataflow *flow = &self->step->flow;
    gs_streams *streams = &self->group->streams;
    void *weights = gs_device_buffer(self, GS_BUFFER_WEIGHTS);
    uint32_t own = flow->route == GS_ROUTE_RANK_ORDER ? (uint32_t)layout->rank : 0;
    gs_patch patch = {{gs_double_bits(self->step->weight)}, {own}, 1};
    self->awaits_weights = false;
    self->scaling.known = 0;
    self->scaling.weights = weights;
    self->scaling.num_weights = (int32_t)gs_num_weights(flow, layout->ranks);
    GS_CUDA(gs_launch_patch(weights, &patch, streams->flatten));
    GS_TRY(gs_stream_wait(streams, streams->flatten, streams->nccl));
    GS_TRY(gs_exchange_weights(self));
    bool scales_before_sending = flow->scaling == GS_SCALED_BEFORE_AND_AFTER || flow->low_rank;
    return scales_before_sending ? gs_stream_wait(streams, streams->nccl, streams->flatten)
                                 : GRADSYNC_OK;
}

static bool has_stale_in_place(const gs_cuda_exchanger *self, const gs_transfer *transfer) {
    const gs_segment *segments = self->staging.segments + transfer->first_segment;
    unsigned flags = self->step->all_flags;
    for (size_t i = transfer->num_staged; i < transfer->num_segments; i++)
        flags |= self->work.sources[segments[i].tensor].flags;
    return flags & GS_SOURCE_STALE;
}

static bool leaves_plain_sums(const gs_scaling *scaling, gradsync_dtype wire) {
    if (scaling->num_weights > 0 && !scaling->params.defer_scale)
        return false;
    return gs_scale_is_identity(gs_scale_after(&scaling->params, scaling->known, wire));
}

static void set_source(const gs_cuda_exchanger *self, const gs_step_args *step, gs_move *flatten) {
    flatten->tiles.all_flags = step->all_flags;
    switch (step->flow.source) {
    case GS_FROM_TENSOR:
        flatten->source = GS_READ_CONTRIBUTION;
        break;
    case GS_FROM_TENSOR_PLUS_HELD:
        flatten->source = GS_READ_PLUS_HELD;
        flatten->operand = gs_device_buffer(self, GS_BUFFER_ACCUMULATOR);
        break;
    case GS_FROM_OUTER_CHANGE:
        flatten->source = GS_READ_OUTER_CHANGE;
        flatten->operand = gs_device_buffer(self, GS_BUFFER_OUTER_WEIGHTS);
        flatten->factor = step->weighted ? step->weight : 1;
        break;
    }
}

static void set_destination(const gs_cuda_exchanger *self, const gs_dataflow *flow, gs_move *move) {
    if (flow->adds_held_shard) {
        move->source = GS_READ_PLUS_HELD;
        move->operand = gs_device_buffer(self, GS_BUFFER_ACCUMULATOR);
    }
    if (gs_ends_in_buffer(flow)) {
        move->destination = GS_WRITE_SUMS;
        move->sums = gs_device_buffer(self, gs_destination_buffer(flow));
    }
}

static void set_scaling(const gs_cuda_exchanger *self, const gs_dataflow *flow,
                        gs_transfer_op *op) {
    if (flow->scaling == GS_UNSCALED)
        return;
    op->flatten.scaling = op->unflatten.scaling = self->scaling;
    op->flatten.scale = GS_BY_SCALING;
    if (op->in_rank_order && flow->of[op->transfer->dtype].sum_is_result)
        op->scale_sum_by = &self->scaling;
    else
        op->unflatten.scale = GS_BY_SCALING;
}

static gradsync_status reduce_transfer(gs_cuda_exchanger *self, const gs_transfer *transfer,
                                       bool is_followed) {
    const gs_dataflow *flow = &self->step->flow;
    gs_step_summary *summary = gs_device_buffer(self, GS_BUFFER_SUMMARY);
    gs_transfer_op op = gs_transfer_op_of(self, transfer, gs_reducing_call(flow));
    op.is_followed = is_followed;
    op.flatten.records.step = self->step->number;
    set_source(self, self->step, &op.flatten);
    set_destination(self, flow, &op.unflatten);
    set_scaling(self, flow, &op);
    op.unflatten.squares = self->step->params.measure ? &summary->squares : NULL;
    gs_exchanger_keep_shards(self, &op.unflatten.tiles);

    /* The kernels pass over the tensors that go in place only if those need work. */
    if (has_stale_in_place(self, transfer))
        op.flatten.tiles.count = transfer->tiles;
    if (op.unflatten.squares || gs_ends_in_separate_shard(flow) ||
        !leaves_plain_sums(&self->scaling, transfer->wire.type))
        op.unflatten.tiles.count = transfer->tiles;
    GS_TRY(gs_pipeline_run(self, &op));
    gs_index_range all = {0, self->work.layout->num_tensors};
    return gs_ends_in_separate_shard(flow) ? gs_pipeline_issue_ticket(self, transfer, all)
                                           : GRADSYNC_OK;
}

gradsync_status gs_cuda_send(gs_cuda_exchanger *self, size_t bucket, bool finishing) {
    gs_streams *streams = &self->group->streams;
    bool low_rank = self->step->flow.low_rank;
    GS_TRY(gs_timers_note(&self->timers, GS_MOMENT_READY, bucket, bucket, streams->flatten));
    GS_TRY(exchange_weights_once(self));
    gs_transfers transfers = gs_transfers_of_bucket(
        &self->staging, low_rank ? GS_TRANSFER_VECTORS : GS_TRANSFER_REDUCE, bucket);
    bool launches = transfers.begin < transfers.end || low_rank || finishing;
    if (launches && bucket >= self->updated_buckets) {
        size_t first = self->updated_buckets;
        self->updated_buckets = finishing ? self->work.plan->num_buckets : bucket + 1;
        GS_TRY(gs_exchanger_update_sources(self, first, self->updated_buckets, streams->flatten));
    }
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++)
        GS_TRY(reduce_transfer(self, transfer, finishing));
    if (!low_rank)
        return GRADSYNC_OK;
    GS_TRY(gs_pipeline_flush(self));
    return gs_cuda_low_rank_reduce(self, bucket, finishing);
}

/* ---- The stages of finish -------------------------------------------------------------------- */

static bool has_unused(const gs_cuda_exchanger *self) {
    unsigned flags = self->step->all_flags;
    for (size_t id = 0; id < self->work.layout->num_tensors; id++)
        flags |= self->work.sources[id].flags;
    return flags & GS_SOURCE_UNUSED;
}

static gs_model_args model_args_of(const gs_cuda_exchanger *self) {
    if (!self->work.model)
        return (gs_model_args){0};
    const gs_cuda_group *model = gs_group_of(self->work.model);
    return (gs_model_args){.summary = gs_device_buffer(self, GS_BUFFER_MODEL_SUMMARY),
                           .hash = self->step->model_entry.hash,
                           .ranks = model->comm.ranks,
                           .failed = (const uint64_t *)&model->streams.signals->failed,
                           .disagreed = (uint64_t *)&model->streams.signals->disagreed};
}

static gs_finish_args finish_args_of(const gs_cuda_exchanger *self) {
    gs_signals *signals = self->group->streams.signals;
    return (gs_finish_args){.summary = gs_device_buffer(self, GS_BUFFER_SUMMARY),
                            .sources = gs_device_buffer(self, GS_BUFFER_SOURCES),
                            .num_tensors = (uint32_t)self->work.layout->num_tensors,
                            .all_flags = self->step->all_flags,
                            .hash = self->step->entry.hash,
                            .skip = self->step->skip,
                            .captured = self->step->captured,
                            .before = self->step->before,
                            .graph_steps = gs_device_buffer(self, GS_BUFFER_GRAPH_STEPS),
                            .host_steps = self->step->follows_capture ? self->step->number + 1 : 0,
                            .scaling = self->scaling,
                            .failed = (const uint64_t *)&signals->failed,
                            .disagreed = (uint64_t *)&signals->disagreed,
                            .outcome = gs_device_buffer(self, GS_BUFFER_OUTCOME),
                            .verdict = self->base.verdict,
                            .report = self->report,
                            .model = model_args_of(self)};
}

static gradsync_status sum_summary(gs_cuda_exchanger *self) {
    gs_streams *streams = &self->group->streams;
    /* Buckets of empty tensors launch nothing, but their flags enter the summary. */
    GS_TRY(gs_exchanger_update_sources(self, self->updated_buckets, self->work.plan->num_buckets,
                                       streams->flatten));
    GS_TRY(exchange_weights_once(self));
    gs_finish_args args = finish_args_of(self);
    args.has_unused = has_unused(self);
    GS_CUDA(gs_launch_summarise(&args, streams->flatten));
    GS_TRY(gs_stream_wait(streams, streams->flatten, streams->nccl));
    /* A summary without squares is sent while the last transfer is still being unflattened. */
    if (sums_squares(self))
        GS_TRY(gs_stream_wait(streams, streams->unflatten, streams->nccl));
    return streams->communicates ? gs_exchange_summary(self) : GRADSYNC_OK;
}

/* The step's last mark is set here, so that only the model_group's watchdog times that group. */
static gradsync_status sum_model(gs_cuda_exchanger *self) {
    gs_streams *streams = &self->group->streams;
    gs_finish_args args = finish_args_of(self);
    GS_TRY(gs_stream_wait(streams, streams->nccl, streams->unflatten));
    args.mark = gs_streams_mark(&self->pipeline.operation, streams->unflatten, true);
    GS_CUDA(gs_launch_summarise_part(&args, streams->unflatten));
    return gs_exchange_model_summary(self, streams->unflatten);
}

static gradsync_status decide(gs_cuda_exchanger *self) {
    gs_streams *streams = &self->group->streams;
    gs_finish_args args = finish_args_of(self);
    if (!self->work.model) {
        GS_TRY(gs_stream_wait(streams, streams->nccl, streams->unflatten));
        args.mark = gs_streams_mark(&self->pipeline.operation, streams->unflatten, true);
    }
    return GS_CUDA_STATUS(gs_launch_decide(&args, streams->unflatten));
}

static gradsync_status take_outer_step(const gs_cuda_exchanger *self) {
    gs_transfers transfers = gs_all_transfers(&self->staging, GS_TRANSFER_ALL);
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++) {
        gs_outer_step step = {.tiles = gs_exchanger_tiles(self, transfer),
                              .rate = self->step->params.outer_rate,
                              .momentum = self->step->params.outer_momentum,
                              .changes = gs_device_buffer(self, GS_BUFFER_ACCUMULATOR),
                              .velocities = gs_device_buffer(self, GS_BUFFER_OUTER_VELOCITIES),
                              .outer_weights = gs_device_buffer(self, GS_BUFFER_OUTER_WEIGHTS),
                              .outcome = gs_device_buffer(self, GS_BUFFER_OUTCOME)};
        GS_CUDA(gs_launch_outer_step(&step, self->group->streams.unflatten));
    }
    return GRADSYNC_OK;
}

static gradsync_status clip(const gs_cuda_exchanger *self) {
    gs_tiles tiles[GS_FLOAT_DTYPES];
    int count = 0;
    gs_transfers transfers = gs_all_transfers(&self->staging, GS_TRANSFER_ALL);
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++) {
        tiles[count] = gs_exchanger_tiles(self, transfer);
        gs_exchanger_keep_shards(self, &tiles[count++]);
    }
    return GS_CUDA_STATUS(gs_launch_clip(tiles, count, gs_device_buffer(self, GS_BUFFER_OUTCOME),
                                         self->group->streams.unflatten));
}

static gradsync_status end(gs_cuda_exchanger *self, cudaStream_t caller) {
    gs_streams *streams = &self->group->streams;
    GS_TRY(gs_timers_stop(&self->timers, caller, streams->unflatten));
    /* The summary's hash compares all calls up to this step, unless that was only captured. An
     * operation in the middle of the step comes after it. */
    if (!self->step->captured &&
        self->pipeline.operation.closed_before == streams->closed_operations)
        self->group->unverified = false;
    if (self->step->flow.destination == GS_TO_HELD_SHARD) {
        /* Such a step has no summary, to compare the calls or to join these streams. */
        self->group->unverified |= streams->communicates;
        GS_TRY(gs_stream_wait(streams, streams->flatten, streams->unflatten));
    }
    return gs_streams_close(&self->pipeline.operation, streams->unflatten, caller);
}

gradsync_status gs_cuda_run_stage(gs_cuda_exchanger *self, gs_stage stage, cudaStream_t stream) {
    switch (stage) {
    case GS_STAGE_FLUSH:
        return gs_pipeline_flush(self);
    case GS_STAGE_SUM_SUMMARY:
        return sum_summary(self);
    case GS_STAGE_MEASURE_LOW_RANK:
        return gs_cuda_low_rank_measure(self);
    case GS_STAGE_SUM_MODEL:
        return sum_model(self);
    case GS_STAGE_DECIDE:
        return decide(self);
    case GS_STAGE_APPLY_LOW_RANK:
        return gs_cuda_low_rank_apply(self);
    case GS_STAGE_OUTER_STEP:
        return take_outer_step(self);
    case GS_STAGE_CLIP:
        return clip(self);
    case GS_STAGE_END:
        return end(self, stream);
    }
    return GRADSYNC_OK;
}

/* ---- Holding, and queries -------------------------------------------------------------------- */

gradsync_status gs_cuda_hold(gs_cuda_exchanger *self, const gs_step_args *step,
                             cudaStream_t stream) {
    gs_streams *streams = &self->group->streams;
    gs_stream_operation operation;
    GS_TRY(gs_streams_open(streams, streams->flatten, false, GS_UNWATCHED, &operation));
    GS_TRY(gs_exchanger_update_sources(self, 0, self->work.plan->num_buckets, streams->flatten));
    gs_transfers transfers = gs_all_transfers(&self->staging, GS_TRANSFER_ALL);
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++) {
        gs_move move = {.tiles = gs_exchanger_tiles(self, transfer),
                        .wire = step->flow.of[transfer->dtype].wire.type,
                        .factor = 1};
        set_source(self, step, &move);
        set_destination(self, &step->flow, &move);
        GS_CUDA(gs_launch_flatten(&move, streams->flatten));
    }
    return gs_streams_close(&operation, streams->flatten, stream);
}

gradsync_status gs_cuda_clear_verdict(gs_cuda_exchanger *self, cudaStream_t stream) {
    gs_stream_operation operation;
    if (!self->base.verdict)
        return GRADSYNC_OK;
    GS_TRY(gs_streams_open_behind(&self->group->streams, stream, stream, GS_UNWATCHED, &operation));
    GS_CUDA(cudaMemsetAsync(self->base.verdict, 0, sizeof *self->base.verdict, stream));
    return gs_streams_close(&operation, stream, stream);
}

void gs_cuda_outcome(const gs_exchanger *exchanger, gs_outcome *outcome, bool *used) {
    const gs_cuda_exchanger *self = (const gs_cuda_exchanger *)exchanger;
    const gs_layout *layout = self->work.layout;
    const uint16_t *unused_by = (const uint16_t *)(self->report + 1);
    *outcome = self->report->outcome;
    for (size_t id = 0; id < layout->num_tensors; id++)
        used[id] = self->report->all_used || unused_by[id] < layout->ranks;
}

uint64_t gs_cuda_replays(const gs_exchanger *exchanger) {
    return *(const volatile uint64_t *)&((const gs_cuda_exchanger *)exchanger)->report->replays;
}
