/* A step on the host. The worker thread exchanges the buckets that are sent while backward runs,
 * and the calling thread exchanges the rest when it has to wait. Both make the same transfers, so
 * ranks need not agree on which thread does what. */
#include "backend/host/exchanger.h"
#include "base/trace.h"

/* ---- DiLoCo ---------------------------------------------------------------------------------- */

/* Each loop is written once for F32 and F64, as a macro over the type of the sums. */
#define FIND_CHANGES(Sum, changes, weights, count, factor)                                         \
    for (size_t i = 0; i < (count); i++)                                                           \
    ((Sum *)(changes))[i] =                                                                        \
        GS_OUTER_CHANGE(((Sum *)(changes))[i], ((const Sum *)(weights))[i]) * (Sum)(factor)

#define TAKE_STEP(Sum, part, count, params)                                                        \
    for (size_t i = 0; i < (count); i++) {                                                         \
        Sum change = ((Sum *)(part).changes)[i], momentum = (Sum)(params)->outer_momentum;         \
        Sum velocity = GS_OUTER_VELOCITY(((Sum *)(part).velocities)[i], change, momentum);         \
        ((Sum *)(part).velocities)[i] = velocity;                                                  \
        ((Sum *)(part).outer_weights)[i] -=                                                        \
            GS_OUTER_UPDATE(velocity, change, momentum, (Sum)(params)->outer_rate);                \
    }

/* A tile of one tensor, which stays in the cache from one loop to the next. */
typedef struct tile {
    char *weights, *outer_weights, *velocities, *changes;
    size_t count;
    gradsync_dtype dtype, sum_type;
} tile;

static tile tile_at(const gs_host_exchanger *self, size_t id, size_t first) {
    const gs_tensor *tensor = &self->work.layout->tensors[id];
    gradsync_dtype sum_type = gs_dtype_for_sums(tensor->dtype);
    size_t at = tensor->accumulator_at + first * gs_dtype_size(sum_type);
    char *block = self->base.blocks[GS_BLOCK_UNTIL_DESTROY];
    const gs_buffer *buffers = self->base.buffers.of;
    return (tile){(char *)self->work.sources[id].data + first * gs_dtype_size(tensor->dtype),
                  block + buffers[GS_BUFFER_OUTER_WEIGHTS].at + at,
                  block + buffers[GS_BUFFER_OUTER_VELOCITIES].at + at,
                  block + buffers[GS_BUFFER_ACCUMULATOR].at + at,
                  gs_min(GS_TILE, tensor->count - first),
                  tensor->dtype,
                  sum_type};
}

static void convert(const gs_host_exchanger *self, gradsync_dtype to_type, void *to,
                    gradsync_dtype from_type, const void *from, size_t count) {
    gs_cast cast = {.from = from_type, .to = to_type, .scale = gs_multiplying_by(1)};
    self->group->kernels->convert(&cast, to, from, NULL, count);
}

/* Stores this rank's weighted changes of a tensor in the accumulator, to be reduced there. */
static void find_changes(const gs_host_exchanger *self, size_t id) {
    double factor = self->step->weighted ? self->step->weight : 1;
    for (size_t first = 0; first < self->work.layout->tensors[id].count; first += GS_TILE) {
        tile part = tile_at(self, id, first);
        union {
            double f64[GS_TILE];
            float f32[GS_TILE];
        } scratch;
        /* The outer weights are rounded as they were when they were stored in the tensor. */
        convert(self, part.dtype, &scratch, part.sum_type, part.outer_weights, part.count);
        convert(self, part.sum_type, part.changes, part.dtype, &scratch, part.count);
        convert(self, part.sum_type, &scratch, part.dtype, part.weights, part.count);
        if (part.dtype == GRADSYNC_F64)
            FIND_CHANGES(double, part.changes, scratch.f64, part.count, factor);
        else
            FIND_CHANGES(float, part.changes, scratch.f32, part.count, factor);
    }
}

static void step_tile(const gs_host_exchanger *self, tile part) {
    gs_cast clip = {.from = part.sum_type, .to = part.sum_type, .scale = self->outcome.clip};
    self->group->kernels->convert(&clip, part.changes, part.changes, NULL, part.count);
    if (part.dtype == GRADSYNC_F64)
        TAKE_STEP(double, part, part.count, &self->step->params)
    else
        TAKE_STEP(float, part, part.count, &self->step->params)
}

static void take_outer_step(const gs_host_exchanger *self) {
    const gs_layout *layout = self->work.layout;
    for (size_t id = 0; id < layout->num_tensors; id++)
        for (size_t first = 0; first < layout->tensors[id].count; first += GS_TILE) {
            tile part = tile_at(self, id, first);
            if (self->outcome.apply)
                step_tile(self, part);
            convert(self, part.dtype, part.weights, part.sum_type, part.outer_weights, part.count);
        }
}

/* ---- Spans and conversions ------------------------------------------------------------------- */

/* A tensor's part of a buffer that is laid out as the accumulator is. */
static char *part_of(const gs_host_exchanger *self, gs_buffer_id buffer, size_t id) {
    char *start = gs_buffer_address(&self->base, buffer);
    return start ? start + self->work.layout->tensors[id].accumulator_at : NULL;
}

static gs_span contribution(const gs_host_exchanger *self, const gs_step_args *step, size_t id) {
    const gs_tensor *tensor = &self->work.layout->tensors[id];
    unsigned flags = gs_flags_of(self, step, id);
    gs_span span = {.data = self->work.sources[id].data,
                    .count = step->flow.low_rank && gs_is_low_rank(tensor) ? 0 : tensor->count,
                    .no_values = flags & GS_SOURCE_STALE,
                    .excluded_from_norm = tensor->excluded_from_norm,
                    .tensor = (uint32_t)id};
    switch (step->flow.source) {
    case GS_FROM_TENSOR:
        break;
    case GS_FROM_TENSOR_PLUS_HELD:
        span.held = flags & GS_SOURCE_UNUSED ? NULL : part_of(self, GS_BUFFER_ACCUMULATOR, id);
        break;
    case GS_FROM_OUTER_CHANGE: /* find_changes() puts it there, and the result replaces it */
        span.data = part_of(self, GS_BUFFER_ACCUMULATOR, id);
        break;
    }
    return span;
}

static gs_span member_span(const void *list, size_t index) {
    const gs_members *members = list;
    const gs_host_exchanger *self = members->exchanger;
    const gs_dataflow *flow = &self->step->flow;
    size_t id = members->ids[index];
    gs_span span = contribution(self, self->step, id);
    if (flow->adds_held_shard)
        span.held_shard = part_of(self, GS_BUFFER_ACCUMULATOR, id);
    if (flow->destination == GS_TO_TENSOR || flow->destination == GS_TO_SHARD_IN_TENSOR)
        span.window = gs_window_of(self, id);
    else if (flow->destination == GS_TO_SEPARATE_SHARD)
        span.shard = self->work.sources[id].shard;
    else if (flow->destination == GS_TO_HELD_SHARD)
        span.shard = part_of(self, GS_BUFFER_ACCUMULATOR, id);
    return span;
}

static gs_conversion conversion_for(const gs_host_exchanger *self, const gs_step_args *step,
                                    gradsync_dtype dtype) {
    const gs_flow_types *types = &step->flow.of[dtype];
    gs_scale before = gs_multiplying_by(1), after = before;
    if (step->flow.scaling != GS_UNSCALED) {
        before = gs_scale_before(&step->params, self->weight, types->wire.type);
        after = gs_scale_after(&step->params, self->weight, types->wire.type);
    }
    gradsync_dtype from = step->flow.source == GS_FROM_OUTER_CHANGE ? types->wire.sum_type : dtype;
    gs_conversion conversion =
        gs_conversion_of(self->group->kernels, GRADSYNC_SUM, from, types->wire.type, before, after);
    conversion.receive.to = types->result;
    conversion.result_size = gs_dtype_size(types->result);
    conversion.sum_is_result = types->sum_is_result;
    conversion.wire = types->wire;
    if (types->wire.block) {
        conversion.sends_as_is = false;
        conversion.quantises_sum = !gs_ends_in_shard(&step->flow);
        conversion.own_seed = gs_rounding_seed(step->number, self->work.layout->rank);
        conversion.sum_seed = gs_rounding_seed(step->number, GS_INT8_SUM);
    }
    return conversion;
}

/* ---- Exchanging buckets ---------------------------------------------------------------------- */

static double elapsed(const gs_host_exchanger *self) {
    return gs_now() - self->began;
}

static gradsync_status sum_weights(gs_host_exchanger *self) {
    self->weight = self->step->weighted ? self->step->weight : self->work.layout->ranks;
    if (!self->step->weighted || self->step->flow.scaling == GS_UNSCALED)
        return GRADSYNC_OK;
    return gs_host_agree(self->group, &self->step->entry, GRADSYNC_SUM, &self->weight, 1,
                         GRADSYNC_F64);
}

static gs_host_transfer reducing_transfer(const gs_host_exchanger *self, size_t bucket,
                                          gs_members *members) {
    gs_host_transfer transfer =
        gs_host_bucket_transfer(self, bucket, &self->step->entry, member_span, members);
    transfer.pattern = gs_ends_in_shard(&self->step->flow) ? GS_REDUCE_SCATTER : GS_ALL_REDUCE;
    transfer.conversion = conversion_for(self, self->step, self->work.plan->buckets[bucket].dtype);
    return transfer;
}

static gradsync_status reduce_bucket(gs_host_exchanger *self, size_t bucket) {
    const gs_bucket *planned = &self->work.plan->buckets[bucket];
    const gs_dataflow *flow = &self->step->flow;
    for (size_t i = 0; flow->source == GS_FROM_OUTER_CHANGE && i < planned->num_tensors; i++)
        if (!(gs_flags_of(self, self->step, planned->tensors[i]) & GS_SOURCE_STALE))
            find_changes(self, planned->tensors[i]);
    gs_members members;
    gs_host_transfer transfer = reducing_transfer(self, bucket, &members);
    transfer.squares = self->step->params.measure ? &self->summary.squares : NULL;
    transfer.pass = self->measures_first ? GS_PASS_MEASURE : GS_PASS_ONLY;
    GS_TRY(gs_host_transfer_run(&self->group->channel, &transfer));
    return flow->low_rank ? gs_low_rank_reduce(self, bucket) : GRADSYNC_OK;
}

static gradsync_status exchange_bucket(void *exchanger, const gs_logged_call *entry,
                                       size_t bucket) {
    (void)entry;
    gs_host_exchanger *self = exchanger;
    if (self->work.profile)
        self->timeline.buckets[bucket].sent = elapsed(self);
    gs_trace_push(GS_TRACE_REDUCE, bucket, self->work.plan->buckets[bucket].bytes);
    gradsync_status status = bucket == 0 ? sum_weights(self) : GRADSYNC_OK;
    if (status == GRADSYNC_OK)
        status = reduce_bucket(self, bucket);
    gs_trace_pop();
    if (self->work.profile)
        self->timeline.buckets[bucket].done = elapsed(self);
    return status;
}

gradsync_status gs_host_begin(gs_exchanger *exchanger, const gs_step_args *step) {
    gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    self->step = step;
    self->sent_buckets = self->issued_buckets = 0;
    self->summary = (gs_step_summary){0};
    /* Measuring first pays only if the step is clipped, as the last one was. The bits are the same
     * either way. */
    self->measures_first =
        self->has_windows && step->flow.destination == GS_TO_TENSOR && !step->flow.low_rank &&
        gs_stage_is_needed(GS_STAGE_CLIP, &step->params, false) && self->expects_clipping;
    if (self->work.profile)
        self->began = gs_now();
    return GRADSYNC_OK;
}

gradsync_status gs_host_send(gs_exchanger *exchanger, size_t bucket, bool finishing) {
    gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    if (self->work.profile)
        self->timeline.buckets[bucket].ready = elapsed(self);
    self->sent_buckets = bucket + 1;
    if (finishing || !self->work.layout->communicates)
        return GRADSYNC_OK;
    gs_work_item item = {
        exchange_bucket, self, self->step->entry, {self->issued_buckets, bucket + 1}};
    self->last_ticket = gs_worker_submit(&self->group->worker, &item);
    self->issued_buckets = bucket + 1;
    const gs_bucket *planned = &self->work.plan->buckets[bucket];
    for (size_t i = 0; gs_ends_in_separate_shard(&self->step->flow) && i < planned->num_tensors;
         i++)
        self->tickets[planned->tensors[i]] = self->last_ticket;
    return GRADSYNC_OK;
}

/* A transfer fails only with its group, so the group's status is that of the worker's items. */
gradsync_status gs_host_complete_queued(gs_backend *backend) {
    gs_worker *worker = &((gs_host_group *)backend)->worker;
    gs_worker_complete(worker, worker->submitted);
    return gs_control_status(backend->control);
}

static gradsync_status exchange_unissued(gs_host_exchanger *self) {
    for (; self->issued_buckets < self->sent_buckets; self->issued_buckets++)
        GS_TRY(exchange_bucket(self, &self->step->entry, self->issued_buckets));
    return GRADSYNC_OK;
}

gradsync_status gs_host_await(gs_exchanger *exchanger, gs_index_range ids, gradsync_stream stream) {
    (void)stream;
    gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    for (size_t id = ids.begin; id < ids.end; id++)
        gs_worker_complete(&self->group->worker, self->tickets[id]);
    GS_TRY(gs_control_status(exchanger->backend->control));
    /* A rank that does not communicate has no worker. */
    unsigned mode = gs_float_mode_enter();
    gradsync_status status = exchange_unissued(self);
    gs_float_mode_leave(mode);
    return status;
}

/* ---- The stages of finish -------------------------------------------------------------------- */

static gradsync_status flush(gs_host_exchanger *self) {
    if (self->work.profile)
        self->timeline.backward_ended = elapsed(self);
    GS_TRY(gs_host_complete_queued(self->base.backend));
    return exchange_unissued(self);
}

/* Each rank has measured only the slices that it reduced, so the squares are always summed. */
static gradsync_status sum_summary(gs_host_exchanger *self) {
    const gs_layout *layout = self->work.layout;
    if (self->work.plan->num_buckets == 0)
        GS_TRY(sum_weights(self));
    bool has_unused = false;
    for (size_t id = 0; id < layout->num_tensors; id++) {
        self->used[id] = !(gs_flags_of(self, self->step, id) & GS_SOURCE_UNUSED);
        has_unused |= !self->used[id];
    }
    self->summary.skips = self->step->skip;
    self->summary.ranks_with_unused = has_unused;
    size_t start = gs_summary_start(self->step->params.measure);
    GS_TRY(gs_host_agree(self->group, &self->step->entry, GRADSYNC_SUM,
                         (char *)&self->summary + start,
                         (sizeof self->summary - start) / sizeof(uint64_t), GRADSYNC_I64));
    if (!gs_all_are_used(&self->summary, layout->ranks))
        return gs_host_agree(self->group, &self->step->entry, GRADSYNC_MAX, self->used,
                             layout->num_tensors, GRADSYNC_U8);
    memset(self->used, true, layout->num_tensors);
    return GRADSYNC_OK;
}

static gradsync_status sum_model(gs_host_exchanger *self) {
    gs_summarise_part(&self->model_summary, &self->summary, &self->step->params, self->weight,
                      true);
    return gs_host_agree((gs_host_group *)self->work.model, &self->step->model_entry, GRADSYNC_SUM,
                         &self->model_summary, sizeof self->model_summary / sizeof(uint64_t),
                         GRADSYNC_I64);
}

/* The channel has compared the ranks' calls in every round, so the summaries need no hash. */
static void decide(gs_host_exchanger *self) {
    const gs_model_summary *model = self->work.model ? &self->model_summary : NULL;
    self->outcome = gs_decide(&self->step->params, self->weight,
                              model ? &model->squares : &self->summary.squares,
                              (model ? model->skips : self->summary.skips) > 0, true);
    self->verdict = gs_verdict_of(&self->outcome);
    self->expects_clipping = !gs_scale_is_identity(self->outcome.clip);
}

/* Writes the tensors that have only been measured. */
static gradsync_status write_measured(const gs_host_exchanger *self) {
    for (size_t bucket = self->work.plan->num_buckets; self->measures_first && bucket-- > 0;) {
        gs_members members;
        gs_host_transfer transfer = reducing_transfer(self, bucket, &members);
        transfer.pass = GS_PASS_WRITE;
        transfer.clip = gs_scale_is_identity(self->outcome.clip) ? NULL : &self->outcome.clip;
        GS_TRY(gs_host_transfer_run(&self->group->channel, &transfer));
    }
    return GRADSYNC_OK;
}

/* Clipping goes backwards, since the last tensors to be reduced may still be in the cache. */
static void clip(const gs_host_exchanger *self) {
    const gs_layout *layout = self->work.layout;
    const gs_dataflow *flow = &self->step->flow;
    if (gs_scale_is_identity(self->outcome.clip))
        return;
    for (size_t position = layout->num_tensors; position-- > 0;) {
        size_t id = self->work.plan->members[position], offset = 0;
        size_t count = layout->tensors[id].count;
        if (gs_ends_in_shard(flow))
            gs_shard_range(count, layout->rank, layout->ranks, &offset, &count);
        gradsync_dtype dtype = layout->tensors[id].dtype;
        gs_wire wire = flow->of[dtype].wire;
        bool goes_direct = gs_window_of(self, id) && wire.type == dtype && !wire.block;
        if (count == 0 || (self->measures_first && goes_direct))
            continue;
        gs_cast cast = {dtype, dtype, self->outcome.clip, .will_write_source = true};
        const gs_source *source = &self->work.sources[id];
        char *data =
            source->shard ? source->shard : (char *)source->data + offset * gs_dtype_size(dtype);
        self->group->kernels->convert(&cast, data, data, NULL, count);
    }
}

static gradsync_status run_stage(gs_host_exchanger *self, gs_stage stage) {
    switch (stage) {
    case GS_STAGE_FLUSH:
        return flush(self);
    case GS_STAGE_SUM_SUMMARY:
        return sum_summary(self);
    case GS_STAGE_MEASURE_LOW_RANK:
        return gs_low_rank_measure(self);
    case GS_STAGE_SUM_MODEL:
        return sum_model(self);
    case GS_STAGE_DECIDE:
        decide(self);
        break;
    case GS_STAGE_APPLY_LOW_RANK:
        if (self->outcome.apply)
            gs_low_rank_apply(self);
        break;
    case GS_STAGE_OUTER_STEP:
        take_outer_step(self);
        break;
    case GS_STAGE_CLIP:
        clip(self);
        return write_measured(self);
    case GS_STAGE_END:
        if (self->work.profile)
            self->timeline.complete = elapsed(self);
        break;
    }
    return GRADSYNC_OK;
}

gradsync_status gs_host_run_stage(gs_exchanger *exchanger, gs_stage stage, gradsync_stream stream) {
    (void)stream;
    unsigned mode = gs_float_mode_enter();
    gradsync_status status = run_stage((gs_host_exchanger *)exchanger, stage);
    gs_float_mode_leave(mode);
    return status;
}

void gs_host_drain(gs_backend *backend, gradsync_stream stream) {
    (void)stream;
    gs_worker *worker = &((gs_host_group *)backend)->worker;
    gs_worker_complete(worker, worker->submitted);
}

/* ---- Holding, and queries -------------------------------------------------------------------- */

gradsync_status gs_host_hold(gs_exchanger *exchanger, const gs_step_args *step,
                             gradsync_stream stream) {
    (void)stream;
    const gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    gs_buffer_id buffer = gs_destination_buffer(&step->flow);
    gs_conversion conversions[GS_FLOAT_DTYPES];
    for (gradsync_dtype dtype = GRADSYNC_F32; gs_dtype_is_float(dtype); dtype++)
        conversions[dtype] = conversion_for(self, step, dtype);
    unsigned mode = gs_float_mode_enter();
    for (size_t id = 0; id < self->work.layout->num_tensors; id++) {
        const gs_tensor *tensor = &self->work.layout->tensors[id];
        gs_span span = contribution(self, step, id);
        if (span.count)
            gs_span_send(&conversions[tensor->dtype], &span, part_of(self, buffer, id));
    }
    gs_float_mode_leave(mode);
    return GRADSYNC_OK;
}

gradsync_status gs_host_clear_verdict(gs_exchanger *exchanger, gradsync_stream stream) {
    (void)stream;
    ((gs_host_exchanger *)exchanger)->verdict = (gradsync_verdict){0};
    return GRADSYNC_OK;
}

void gs_host_outcome(const gs_exchanger *exchanger, gs_outcome *outcome, bool *used) {
    const gs_host_exchanger *self = (const gs_host_exchanger *)exchanger;
    *outcome = self->outcome;
    for (size_t id = 0; id < self->work.layout->num_tensors; id++)
        used[id] = self->used[id];
}

gradsync_status gs_host_timeline(gs_exchanger *exchanger, gs_timeline *timeline) {
    const gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    for (size_t bucket = 0; bucket < self->work.plan->num_buckets; bucket++)
        timeline->buckets[bucket] = self->timeline.buckets[bucket];
    timeline->backward_ended = self->timeline.backward_ended;
    timeline->complete = self->timeline.complete;
    return GRADSYNC_OK;
}
