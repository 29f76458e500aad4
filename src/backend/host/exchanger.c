/* A reducer's memory, and what it does between steps. */
#include "backend/host/exchanger.h"

#include <stdlib.h>

static gradsync_status allocate(gs_host_exchanger *self) {
    gs_exchanger *base = &self->base;
    self->used = calloc(self->work.layout->num_tensors + 1, sizeof *self->used);
    self->tickets = calloc(self->work.layout->num_tensors + 1, sizeof *self->tickets);
    if (!self->used || !self->tickets)
        return gs_out_of_memory("a reducer's lists");
    base->buffers = gs_buffers_of(self->work.layout, NULL);
    size_t bytes = base->buffers.block_bytes[GS_BLOCK_UNTIL_DESTROY];
    if (bytes > 0 && !(base->blocks[GS_BLOCK_UNTIL_DESTROY] = calloc(bytes, 1)))
        return gs_out_of_memory(gs_block_purpose(&base->buffers, GS_BLOCK_UNTIL_DESTROY));
    return GRADSYNC_OK;
}

gradsync_status gs_host_prepare(gs_backend *backend, const gs_workload *workload,
                                gs_exchanger **exchanger) {
    gs_host_exchanger *self = malloc(sizeof *self);
    if (!self)
        return gs_out_of_memory("a reducer");
    *self = (gs_host_exchanger){
        .base = {.backend = backend}, .group = (gs_host_group *)backend, .work = *workload};
    *exchanger = &self->base;
    if (gs_layout_has_verdict(workload->layout))
        self->base.verdict = &self->verdict;
    GS_TRY(allocate(self));
    GS_TRY(gs_host_replan(&self->base));
    return workload->layout->communicates ? gs_worker_start(&self->group->worker) : GRADSYNC_OK;
}

gradsync_status gs_host_replan(gs_exchanger *exchanger) {
    gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    self->expects_clipping = true;
    self->has_windows = false;
    for (size_t id = 0; id < self->work.layout->num_tensors; id++)
        self->has_windows |= gs_window_of(self, id) != NULL;
    if (!self->work.profile)
        return GRADSYNC_OK;
    free(self->timeline.buckets);
    self->timeline.buckets = calloc(self->work.plan->num_buckets + 1, sizeof(gs_bucket_times));
    return self->timeline.buckets ? GRADSYNC_OK : gs_out_of_memory("the profile");
}

void gs_host_move(gs_exchanger *exchanger, gs_backend *backend) {
    gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    exchanger->backend = backend;
    self->group = (gs_host_group *)backend;
    /* The new worker counts its items from the start. */
    memset(self->tickets, 0, self->work.layout->num_tensors * sizeof *self->tickets);
    self->last_ticket = 0;
}

gradsync_status gs_host_restart(gs_exchanger *exchanger, bool after_failure) {
    gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    self->verdict = (gradsync_verdict){0};
    /* An await would otherwise exchange the buckets that a failed finish has left. */
    self->sent_buckets = self->issued_buckets = 0;
    for (gs_buffer_id id = 0; id < GS_BUFFERS; id++)
        if (gs_buffer_is_reset(&exchanger->buffers.of[id], after_failure))
            memset(gs_buffer_address(exchanger, id), 0, exchanger->buffers.of[id].bytes);
    GS_TRY(gs_host_replan(exchanger));
    return self->work.layout->communicates ? gs_worker_start(&self->group->worker) : GRADSYNC_OK;
}

void gs_host_release(gs_exchanger *exchanger) {
    gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    gs_worker_complete(&self->group->worker, self->last_ticket);
    free(self->timeline.buckets);
    free(exchanger->blocks[GS_BLOCK_UNTIL_DESTROY]);
    free(self->used);
    free(self->tickets);
    free(self);
}

gs_host_transfer gs_host_bucket_transfer(const gs_host_exchanger *exchanger, size_t bucket,
                                         const gs_logged_call *entry,
                                         gs_span (*span)(const void *, size_t),
                                         gs_members *members) {
    const gs_bucket *planned = &exchanger->work.plan->buckets[bucket];
    *members = (gs_members){exchanger, planned->tensors, &entry->call};
    return (gs_host_transfer){
        .entry = entry,
        .pattern = GS_ALL_REDUCE,
        .conversion = gs_plain_conversion(exchanger->group, GRADSYNC_SUM, planned->dtype),
        .span = span,
        .list = members,
        .num_spans = planned->num_tensors,
        .has_windows = exchanger->has_windows,
        .elements = planned->bytes / gs_dtype_size(planned->dtype)};
}

static gs_span whole_tensor(const void *list, size_t index) {
    const gs_members *members = list;
    const gs_workload *work = &members->exchanger->work;
    size_t id = members->ids[index];
    return (gs_span){.data = work->sources[id].data,
                     .count = work->layout->tensors[id].count,
                     .window = gs_window_of(members->exchanger, id)};
}

static void queue(gs_host_exchanger *self, gs_work_item item, gs_index_range ids) {
    self->last_ticket = gs_worker_submit(&self->group->worker, &item);
    for (size_t id = ids.begin; id < ids.end; id++)
        self->tickets[id] =
            self->last_ticket - (item.buckets.end - 1 - self->work.plan->bucket_of[id]);
}

static gs_span distributed_tensor(const void *list, size_t index) {
    const gs_members *members = list;
    gs_index_range ids = gs_tensors_of_call(members->exchanger->work.layout, members->call);
    return gs_range_contains(ids, members->ids[index]) ? whole_tensor(list, index) : (gs_span){0};
}

static void copy_shard_in(const gs_workload *work, size_t id) {
    if (!work->sources[id].shard)
        return;
    const gs_tensor *tensor = &work->layout->tensors[id];
    size_t size = gs_dtype_size(tensor->dtype), offset, count;
    gs_shard_range(tensor->count, work->layout->rank, work->layout->ranks, &offset, &count);
    if (count > 0)
        memcpy((char *)work->sources[id].data + offset * size, work->sources[id].shard,
               count * size);
}

static gradsync_status distribute_bucket(void *exchanger, const gs_logged_call *entry,
                                         size_t bucket) {
    gs_host_exchanger *self = exchanger;
    gs_index_range ids = gs_tensors_of_call(self->work.layout, &entry->call);
    bool gathers = entry->call.kind != GS_CALL_REDUCER_BROADCAST;
    gs_members members;
    gs_host_transfer transfer =
        gs_host_bucket_transfer(self, bucket, entry, distributed_tensor, &members);
    transfer.pattern = gathers ? GS_ALL_GATHER : GS_BROADCAST;
    transfer.root = entry->call.root;
    for (size_t i = 0; gathers && i < transfer.num_spans; i++)
        if (gs_range_contains(ids, members.ids[i]))
            copy_shard_in(&self->work, members.ids[i]);
    return gs_host_transfer_run(&self->group->channel, &transfer);
}

gradsync_status gs_host_distribute(gs_exchanger *exchanger, const gs_logged_call *entry,
                                   gradsync_stream stream) {
    (void)stream;
    gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    gs_index_range ids = gs_tensors_of_call(self->work.layout, &entry->call);
    gs_index_range buckets = gs_plan_buckets_of(self->work.plan, ids);
    if (self->work.plan->num_buckets == 0)
        return gs_host_barrier(exchanger->backend, entry);
    if (entry->call.kind == GS_CALL_PREFETCH && self->work.layout->communicates) {
        queue(self, (gs_work_item){distribute_bucket, self, *entry, buckets}, ids);
        return GRADSYNC_OK;
    }
    for (size_t bucket = buckets.begin; bucket < buckets.end; bucket++)
        GS_TRY(distribute_bucket(self, entry, bucket));
    return GRADSYNC_OK;
}

gradsync_status gs_host_pack(gs_exchanger *exchanger, size_t bucket, void *flat, bool to_flat,
                             double factor, gradsync_stream stream) {
    (void)stream;
    const gs_host_exchanger *self = (gs_host_exchanger *)exchanger;
    const gs_bucket *planned = &self->work.plan->buckets[bucket];
    gs_conversion conversion =
        gs_conversion_of(self->group->kernels, GRADSYNC_SUM, planned->dtype, planned->dtype,
                         gs_multiplying_by(factor), gs_multiplying_by(1));
    gs_members members = {.exchanger = self, .ids = planned->tensors};
    unsigned mode = gs_float_mode_enter();
    for (size_t index = 0, at = 0; index < planned->num_tensors; index++) {
        gs_span tensor = whole_tensor(&members, index);
        if (tensor.count == 0)
            continue;
        gs_span packed = {.data = (char *)flat + at, .count = tensor.count};
        gs_span_send(&conversion, to_flat ? &tensor : &packed, to_flat ? packed.data : tensor.data);
        at += tensor.count * conversion.size;
    }
    gs_float_mode_leave(mode);
    return GRADSYNC_OK;
}

gradsync_status gs_host_checksums(gs_exchanger *exchanger, uint64_t *checksums,
                                  gradsync_stream stream) {
    (void)stream;
    const gs_workload *work = &((gs_host_exchanger *)exchanger)->work;
    for (size_t id = 0; id < work->layout->num_tensors; id++) {
        const gs_tensor *tensor = &work->layout->tensors[id];
        checksums[id] = gs_checksum(work->sources[id].data, tensor->count, tensor->dtype);
    }
    return GRADSYNC_OK;
}
