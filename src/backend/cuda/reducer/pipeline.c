/* A transfer's way through the three streams: flatten, NCCL, unflatten. */
#include "backend/cuda/reducer/exchanger.h"
#include "base/trace.h"

#include <stdlib.h>

/* ---- Tickets --------------------------------------------------------------------------------- */

enum {
    /* With more transfers than this under way, await waits for more than it must. */
    MAX_EVENTS = 1024
};

gradsync_status gs_tickets_create(gs_tickets *tickets, size_t num_tensors, size_t num_transfers) {
    size_t count = gs_min(gs_max(num_transfers, 1), MAX_EVENTS);
    tickets->of_tensor = calloc(num_tensors + 1, sizeof *tickets->of_tensor);
    tickets->ring = calloc(count, sizeof *tickets->ring);
    if (!tickets->of_tensor || !tickets->ring)
        return gs_out_of_memory("the events that await uses");
    for (; tickets->num_events < count; tickets->num_events++)
        GS_CUDA(cudaEventCreateWithFlags(&tickets->ring[tickets->num_events].event,
                                         cudaEventDisableTiming));
    return GRADSYNC_OK;
}

void gs_tickets_destroy(gs_tickets *tickets) {
    for (size_t i = 0; i < tickets->num_events; i++)
        (void)cudaEventDestroy(tickets->ring[i].event);
    free(tickets->ring);
    free(tickets->of_tensor);
}

/* Places the ticket behind what is on the unflatten stream now. */
static gradsync_status record_ticket(gs_tickets *tickets, uint64_t ticket, gs_streams *streams) {
    gs_ticket_event *slot = &tickets->ring[ticket % tickets->num_events];
    slot->capture_id = streams->captured ? streams->capture_id : GS_NO_CAPTURE;
    return GS_CUDA_STATUS(cudaEventRecord(slot->event, streams->unflatten));
}

/* ---- Transfers ------------------------------------------------------------------------------- */

static char *slot_of(const gs_cuda_exchanger *self, const gs_transfer *transfer) {
    char *slots = gs_device_buffer(self, GS_BUFFER_SLOTS);
    return slots && transfer->num_staged ? slots + transfer->slot * self->staging.slot_bytes : NULL;
}

static bool stages_from_bucket(const gs_cuda_exchanger *self, const gs_transfer *transfer,
                               size_t bucket) {
    const gs_segment *segments = self->staging.segments + transfer->first_segment;
    for (size_t i = 0; i < transfer->num_staged; i++)
        if (self->work.plan->bucket_of[segments[i].tensor] == bucket)
            return true;
    return false;
}

const void *gs_cuda_staging_of(const gs_exchanger *exchanger, size_t bucket) {
    const gs_cuda_exchanger *self = (const gs_cuda_exchanger *)exchanger;
    if (!exchanger->blocks[GS_BLOCK_UNTIL_REPLAN]) /* a replan has failed, or nothing is sent */
        return NULL;
    /* The first transfer that leaves with or after a bucket is the one that holds it. */
    const gs_transfer *transfer =
        gs_transfers_of_bucket(&self->staging, GS_TRANSFER_REDUCE, bucket).begin;
    bool is_staged = transfer < gs_all_transfers(&self->staging, GS_TRANSFER_REDUCE).end &&
                     stages_from_bucket(self, transfer, bucket);
    return is_staged ? slot_of(self, transfer) : NULL;
}

/* If the result is a shard, nothing is sent back, so unflatten adds the ranks' records itself. */
static void set_records(const gs_cuda_exchanger *self, gs_transfer_op *op) {
    const gs_layout *layout = self->work.layout;
    gs_shares shares = gs_transfer_shares(op->transfer, layout->ranks);
    op->flatten.records = op->unflatten.records =
        (gs_records){.shares = shares,
                     .rank = layout->rank,
                     .terms = op->call == GS_CALL_REDUCE_SCATTER ? layout->ranks : 0,
                     .others = op->flatten.staging + shares.bytes * (size_t)layout->ranks,
                     .graph_steps = gs_device_buffer(self, GS_BUFFER_GRAPH_STEPS)};
}

gs_transfer_op gs_transfer_op_of(const gs_cuda_exchanger *self, const gs_transfer *transfer,
                                 gs_call_kind call) {
    const gs_layout *layout = self->work.layout;
    gs_move move = {.tiles = gs_exchanger_tiles(self, transfer),
                    .wire = transfer->wire.type,
                    .staging = slot_of(self, transfer),
                    .part_bytes = transfer->part_bytes,
                    .factor = 1};
    move.tiles.count = transfer->staged_tiles;
    gs_transfer_op op = {.transfer = transfer, .call = call, .flatten = move, .unflatten = move};
    const gs_dataflow *flow = &self->staging.flow;
    op.in_rank_order = flow->route == GS_ROUTE_RANK_ORDER && call == gs_reducing_call(flow);
    if (transfer->wire.block)
        set_records(self, &op);
    /* Unflatten can keep a failed transfer's garbage out of the tensors only if all are staged:
     * NCCL overwrites the others regardless. */
    if (gs_layout_stages_all(layout) && layout->communicates)
        op.unflatten.failed = gs_device_buffer(self, GS_BUFFER_FAILED);
    return op;
}

/* ---- The NCCL stage -------------------------------------------------------------------------- */

static gradsync_status sum_elements(gs_cuda_exchanger *self, const gs_transfer_op *op,
                                    size_t share) {
    const gs_comm *comm = &self->group->comm;
    gs_sum sum = {.data = op->flatten.staging + share * (size_t)comm->rank,
                  .others = op->flatten.staging + share * (size_t)comm->ranks,
                  .count = share / op->transfer->wire.bytes,
                  .terms = comm->ranks,
                  .own = comm->rank,
                  .dtype = op->transfer->wire.type,
                  .by_scaling = op->scale_sum_by != NULL,
                  .divisor = 1};
    if (sum.by_scaling)
        sum.scaling = *op->scale_sum_by;
    return GS_CUDA_STATUS(gs_launch_sum(&sum, self->group->streams.nccl));
}

static gradsync_status sum_records(gs_cuda_exchanger *self, const gs_transfer_op *op) {
    if (op->unflatten.records.terms)
        return GRADSYNC_OK;
    gs_move sum = op->flatten;
    size_t run = sum.records.shares.run_bytes, start = run * (size_t)sum.records.rank;
    sum.tiles.first = gs_records_before(&self->staging, op->transfer, start);
    sum.tiles.count =
        gs_records_before(&self->staging, op->transfer, start + run) - sum.tiles.first;
    sum.records.terms = self->work.layout->ranks;
    if (sum.tiles.count > 0)
        GS_CUDA(gs_launch_sum_records(&sum, self->group->streams.nccl));
    return GRADSYNC_OK;
}

/* Each rank is sent all copies of its share of the slot, and adds them itself. */
static gradsync_status reduce_in_rank_order(gs_cuda_exchanger *self, const gs_transfer_op *op) {
    gs_comm *comm = &self->group->comm;
    const gs_transfer *transfer = op->transfer;
    size_t share = gs_transfer_shares(transfer, comm->ranks).bytes;
    char *outgoing = op->flatten.staging, *incoming = outgoing + share * (size_t)comm->ranks;
    gs_batch batch = gs_batch_open(comm);
    for (int peer = 0; peer < comm->ranks; peer++)
        if (peer != comm->rank)
            gs_batch_swap(&batch, peer, outgoing + share * (size_t)peer,
                          incoming + share * (size_t)peer, share);
    GS_TRY(gs_batch_launch(&batch));
    GS_TRY(transfer->wire.block ? sum_records(self, op) : sum_elements(self, op, share));
    if (op->call == GS_CALL_REDUCE_SCATTER)
        return GRADSYNC_OK;
    return gs_comm_run(comm, (gs_collective){.kind = GS_CALL_ALL_GATHER,
                                             .data = outgoing,
                                             .count = share,
                                             .dtype = GRADSYNC_U8});
}

gradsync_status gs_pipeline_communicate(gs_cuda_exchanger *self, const gs_transfer_op *op,
                                        const gs_dummy_buffer *dummy) {
    const gs_transfer *transfer = op->transfer;
    if (!self->work.layout->communicates)
        return GRADSYNC_OK;
    if (op->in_rank_order)
        return reduce_in_rank_order(self, op);

    size_t size = transfer->wire.bytes, dummy_used = 0;
    gs_index_range ids = {op->flatten.tiles.first_id, op->flatten.tiles.end_id};
    char *staged = op->flatten.staging ? op->flatten.staging + op->staged_from : NULL;
    gs_collective collective =
        gs_summing(staged, op->flatten.part_bytes / size, transfer->wire.type);
    collective.kind = op->call;
    collective.root = op->root;
    gs_batch batch = gs_batch_open(&self->group->comm);
    gs_batch_add(&batch, collective);
    const gs_segment *segments = self->staging.segments + transfer->first_segment;
    for (size_t i = transfer->num_staged; i < transfer->num_segments; i++) {
        if (!gs_range_contains(ids, segments[i].tensor))
            continue;
        collective.data =
            dummy ? dummy->memory + dummy_used : self->work.sources[segments[i].tensor].data;
        collective.count = segments[i].count / (dummy ? dummy->shrink : 1);
        dummy_used += collective.count * size * (size_t)transfer->parts;
        gs_batch_add(&batch, collective);
    }
    return gs_batch_launch(&batch);
}

/* ---- The three stages ------------------------------------------------------------------------ */

static gradsync_status flatten(gs_cuda_exchanger *self, const gs_transfer_op *op) {
    gs_streams *streams = &self->group->streams;
    size_t slot = op->transfer->slot;
    if (op->flatten.staging && self->pipeline.slot_is_used[slot])
        GS_CUDA(cudaStreamWaitEvent(streams->flatten, self->slot_is_free[slot], 0));
    if (op->flatten.tiles.count > 0)
        GS_CUDA(gs_launch_flatten(&op->flatten, streams->flatten));
    return gs_stream_wait(streams, streams->flatten, streams->nccl);
}

static gradsync_status communicate(gs_cuda_exchanger *self, const gs_transfer_op *op) {
    GS_TRY(gs_timers_note(&self->timers, GS_MOMENT_SENT, op->transfer->first_bucket,
                          op->transfer->last_bucket, self->group->streams.nccl));
    return gs_pipeline_communicate(self, op, NULL);
}

static gradsync_status unflatten(gs_cuda_exchanger *self, const gs_transfer_op *op) {
    gs_streams *streams = &self->group->streams;
    const gs_transfer *transfer = op->transfer;
    GS_TRY(gs_stream_wait(streams, streams->nccl, streams->unflatten));
    /* The failure flag is copied once, so that no block of the kernel reads host memory. */
    if (op->unflatten.failed && op->unflatten.tiles.count > 0)
        GS_CUDA(cudaMemcpyAsync((void *)op->unflatten.failed, (void *)&streams->signals->failed,
                                sizeof(uint64_t), cudaMemcpyHostToDevice, streams->unflatten));
    if (op->unflatten.tiles.count > 0)
        GS_CUDA(gs_launch_unflatten(&op->unflatten, streams->unflatten));
    else
        GS_TRY(gs_streams_launch_mark(op->unflatten.mark, streams->unflatten));
    if (op->unflatten.staging && streams->communicates) {
        self->pipeline.slot_is_used[transfer->slot] = true;
        GS_CUDA(cudaEventRecord(self->slot_is_free[transfer->slot], streams->unflatten));
    }
    if (op->ticket)
        GS_TRY(record_ticket(&self->tickets, op->ticket, streams));
    return gs_timers_note(&self->timers, GS_MOMENT_DONE, transfer->first_bucket,
                          transfer->last_bucket, streams->unflatten);
}

static gradsync_status run_in_range(gs_cuda_exchanger *self, const gs_transfer_op *op,
                                    gs_trace_label range) {
    static gradsync_status (*const stages[GS_TRACE_LABELS])(
        gs_cuda_exchanger *, const gs_transfer_op *) = {[GS_TRACE_FLATTEN] = flatten,
                                                        [GS_TRACE_REDUCE] = communicate,
                                                        [GS_TRACE_UNFLATTEN] = unflatten};
    size_t bytes = 0;
    for (size_t bucket = op->transfer->first_bucket; bucket <= op->transfer->last_bucket; bucket++)
        bytes += self->work.plan->buckets[bucket].bytes;
    gs_trace_push(range, op->transfer->last_bucket, bytes);
    gradsync_status status = stages[range](self, op);
    gs_trace_pop();
    return status;
}

gradsync_status gs_pipeline_open(gs_cuda_exchanger *self, bool captured, gs_watch watch) {
    gs_streams *streams = &self->group->streams;
    /* The last operation's slots are free by now, and a capture may not wait for their events. */
    memset(self->pipeline.slot_is_used, 0, sizeof self->pipeline.slot_is_used);
    self->pipeline.in_flight.transfer = NULL;
    return gs_streams_open(streams, streams->flatten, captured, watch, &self->pipeline.operation);
}

gradsync_status gs_pipeline_flush(gs_cuda_exchanger *self) {
    gs_transfer_op *op = &self->pipeline.in_flight;
    if (op->transfer)
        GS_TRY(run_in_range(self, op, GS_TRACE_UNFLATTEN));
    op->transfer = NULL;
    return GRADSYNC_OK;
}

gradsync_status gs_pipeline_run(gs_cuda_exchanger *self, const gs_transfer_op *op) {
    gs_streams *streams = &self->group->streams;
    gs_pipeline *pipeline = &self->pipeline;
    /* A prefetch leaves transfers out, so the one that is held back may have this one's slot. */
    if (pipeline->in_flight.transfer && op->flatten.staging &&
        op->flatten.staging == pipeline->in_flight.unflatten.staging)
        GS_TRY(gs_pipeline_flush(self));
    GS_TRY(run_in_range(self, op, GS_TRACE_FLATTEN));
    GS_TRY(gs_pipeline_flush(self));
    GS_TRY(run_in_range(self, op, GS_TRACE_REDUCE));
    pipeline->in_flight = *op;
    if (op->unflatten.tiles.count > 0 || !op->is_followed)
        pipeline->in_flight.unflatten.mark =
            gs_streams_mark(&pipeline->operation, streams->unflatten, false);
    /* In a single hardware queue, an unflatten that waits for NCCL would hold up backward. So it
     * goes just before the next transfer, which has to wait for this one anyway. */
    return streams->share_one_queue && streams->communicates ? GRADSYNC_OK
                                                             : gs_pipeline_flush(self);
}

/* ---- Awaiting tensors ------------------------------------------------------------------------ */

gradsync_status gs_pipeline_issue_ticket(gs_cuda_exchanger *self, const gs_transfer *transfer,
                                         gs_index_range ids) {
    gs_tickets *tickets = &self->tickets;
    const gs_segment *segments = self->staging.segments + transfer->first_segment;
    uint64_t ticket = ++tickets->issued;
    for (size_t i = 0; i < transfer->num_segments; i++)
        if (gs_range_contains(ids, segments[i].tensor))
            tickets->of_tensor[segments[i].tensor] = ticket;
    if (!self->pipeline.in_flight.transfer)
        return record_ticket(tickets, ticket, &self->group->streams);
    self->pipeline.in_flight.ticket = ticket;
    return GRADSYNC_OK;
}

gradsync_status gs_cuda_await(gs_cuda_exchanger *self, gs_index_range ids, cudaStream_t stream) {
    const gs_tickets *tickets = &self->tickets;
    uint64_t ticket = 0;
    for (size_t id = ids.begin; id < ids.end; id++)
        ticket = gs_max(ticket, tickets->of_tensor[id]);
    const gs_transfer_op *held = &self->pipeline.in_flight;
    if (ticket && held->transfer && ticket == held->ticket) {
        /* After a failure the shards may have been freed, so only earlier transfers are awaited. */
        if (self->group->streams.signals->failed)
            ticket--;
        else
            GS_TRY(gs_pipeline_flush(self));
    }
    const gs_ticket_event *slot = &tickets->ring[ticket % tickets->num_events];
    return ticket ? gs_streams_wait_for_event(&self->group->streams, slot->event, slot->capture_id,
                                              stream)
                  : GRADSYNC_OK;
}
