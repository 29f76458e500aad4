/* A reducer's memory on the GPU, and what commit does to prepare it. */
#include "backend/cuda/reducer/exchanger.h"

#include <stdlib.h>

/* ---- Addresses and tiles --------------------------------------------------------------------- */

gradsync_status gs_exchanger_copy(const gs_cuda_exchanger *self, void *to, const void *from,
                                  size_t bytes, enum cudaMemcpyKind kind) {
    cudaStream_t stream = self->group->streams.setup;
    if (bytes > 0)
        GS_CUDA(cudaMemcpyAsync(to, from, bytes, kind, stream));
    return GS_CUDA_STATUS(cudaStreamSynchronize(stream));
}

/* A word of GS_BUFFER_SOURCES. */
static uint64_t encode(const gs_cuda_exchanger *self, size_t word) {
    const gs_layout *layout = self->work.layout;
    bool is_shard = word >= layout->num_tensors;
    size_t id = is_shard ? word - layout->num_tensors : word, offset, count;
    const gs_tensor *tensor = &layout->tensors[id];
    const gs_source *source = &self->work.sources[id];
    if (!is_shard) {
        uint64_t flags = source->flags | (tensor->excluded_from_norm ? GS_SOURCE_EXCLUDED : 0);
        return (uintptr_t)source->data | flags << GS_FLAGS_SHIFT;
    }
    gs_shard_range(tensor->count, layout->rank, layout->ranks, &offset, &count);
    return (uintptr_t)source->shard - offset * gs_dtype_size(tensor->dtype);
}

static gradsync_status upload_sources(gs_cuda_exchanger *self) {
    size_t count = gs_source_words(self->work.layout);
    self->sent_sources = calloc(count + 1, sizeof(uint64_t));
    if (!self->sent_sources)
        return gs_out_of_memory("the tensors' addresses");
    for (size_t word = 0; word < count; word++)
        self->sent_sources[word] = encode(self, word);
    return gs_exchanger_copy(self, gs_device_buffer(self, GS_BUFFER_SOURCES), self->sent_sources,
                             count * sizeof(uint64_t), cudaMemcpyHostToDevice);
}

static gradsync_status flush_patch(const gs_cuda_exchanger *self, gs_patch *patch,
                                   cudaStream_t stream) {
    if (patch->count > 0)
        GS_CUDA(gs_launch_patch(gs_device_buffer(self, GS_BUFFER_SOURCES), patch, stream));
    patch->count = 0;
    return GRADSYNC_OK;
}

static gradsync_status patch_tensor(gs_cuda_exchanger *self, size_t id, gs_patch *patch,
                                    cudaStream_t stream) {
    const gs_layout *layout = self->work.layout;
    for (size_t word = id; word < gs_source_words(layout); word += layout->num_tensors) {
        uint64_t value = encode(self, word);
        if (value == self->sent_sources[word] && !self->in_graph)
            continue;
        self->sent_sources[word] = patch->values[patch->count] = value;
        patch->indices[patch->count++] = (uint32_t)word;
        if (patch->count == GS_PATCH_WORDS)
            GS_TRY(flush_patch(self, patch, stream));
    }
    return GRADSYNC_OK;
}

gradsync_status gs_exchanger_update_sources(gs_cuda_exchanger *self, size_t first_bucket,
                                            size_t end_bucket, cudaStream_t stream) {
    gs_patch patch;
    patch.count = 0;
    self->in_graph |= self->group->streams.captured;
    for (size_t index = first_bucket; index < end_bucket; index++) {
        const gs_bucket *bucket = &self->work.plan->buckets[index];
        for (size_t i = 0; i < bucket->num_tensors; i++)
            GS_TRY(patch_tensor(self, bucket->tensors[i], &patch, stream));
    }
    return flush_patch(self, &patch, stream);
}

gs_tiles gs_exchanger_tiles(const gs_cuda_exchanger *self, const gs_transfer *transfer) {
    const gs_segment *segments = gs_device_buffer(self, GS_BUFFER_SEGMENTS);
    return (gs_tiles){.segments = segments + transfer->first_segment,
                      .tensors = gs_device_buffer(self, GS_BUFFER_TENSORS),
                      .sources = gs_device_buffer(self, GS_BUFFER_SOURCES),
                      .num_segments = (uint32_t)transfer->num_segments,
                      .count = transfer->tiles,
                      .end_id = (uint32_t)self->work.layout->num_tensors,
                      .parts = transfer->parts,
                      .num_parts = transfer->parts,
                      .dtype = transfer->dtype};
}

void gs_exchanger_keep_shards(const gs_cuda_exchanger *self, gs_tiles *tiles) {
    const gs_layout *layout = self->work.layout;
    tiles->first_part = tiles->parts > 1 ? layout->rank : 0;
    tiles->num_parts = 1;
    if (gs_ends_in_separate_shard(&self->staging.flow))
        tiles->shards = tiles->sources + layout->num_tensors;
}

/* ---- Warming up ------------------------------------------------------------------------------ */

/* NCCL connects at the first collective of each size, and cuBLAS loads a kernel at its first use.
 * Both allocate and wait, so commit runs each once, without touching the tensors. */

/* The dummy buffer is no larger than this, since memory may be short. NCCL can change its algorithm
 * even at 1 GB, so the first step may still connect for a transfer that is larger. */
static const size_t max_dummy_bytes = (size_t)128 << 20;

static size_t in_place_bytes(const gs_staging_plan *staging, const gs_transfer *transfer) {
    size_t count = 0;
    for (size_t i = transfer->num_staged; i < transfer->num_segments; i++)
        count += staging->segments[transfer->first_segment + i].count;
    return gs_wire_bytes(transfer->wire, count * (size_t)transfer->parts);
}

static uint64_t shape_of(const gs_staging_plan *staging, const gs_transfer *transfer,
                         gs_call_kind call) {
    const gs_segment *segments = staging->segments + transfer->first_segment;
    uint64_t shape = gs_mix(gs_mix(call, transfer->wire.type), transfer->part_bytes);
    for (size_t i = transfer->num_staged; i < transfer->num_segments; i++)
        shape = gs_mix(shape, segments[i].count);
    return shape;
}

/* The transfers of steps, with or without low rank, and then those of any likely gathers. */
static gs_transfers expected_transfers(const gs_cuda_exchanger *self) {
    _Static_assert(GS_TRANSFER_VECTORS == GS_TRANSFER_REDUCE + 1 &&
                       GS_TRANSFER_GATHER == GS_TRANSFER_VECTORS + 1,
                   "their transfers lie side by side");
    gs_transfer_kind last =
        gs_layout_expects_gathers(self->work.layout) ? GS_TRANSFER_GATHER : GS_TRANSFER_VECTORS;
    return (gs_transfers){gs_all_transfers(&self->staging, GS_TRANSFER_REDUCE).begin,
                          gs_all_transfers(&self->staging, last).end};
}

static gradsync_status allocate_dummy(gs_cuda_exchanger *self) {
    const gs_staging_plan *staging = &self->staging;
    gs_transfers transfers = expected_transfers(self);
    size_t bytes = 0;
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++)
        bytes = gs_max(bytes, gs_min(in_place_bytes(staging, transfer), max_dummy_bytes));
    if (bytes > 0)
        GS_TRY(gs_device_allocate(&self->dummy_buffer, bytes, "letting NCCL connect"));
    /* Loading and allocating may wait for the process's other GPUs, so until every rank has done
     * both, no GPU may be waiting for another. */
    return gs_control_barrier(self->group->base.control);
}

static gradsync_status run_transfers(gs_cuda_exchanger *self, gs_key_set *shapes) {
    gs_transfers transfers = expected_transfers(self);
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++) {
        bool gathers = transfer >= gs_all_transfers(&self->staging, GS_TRANSFER_GATHER).begin;
        gs_call_kind call = gathers ? GS_CALL_ALL_GATHER : gs_reducing_call(&self->staging.flow);
        bool is_new;
        GS_TRY(gs_key_set_add(shapes, shape_of(&self->staging, transfer, call), &is_new));
        if (!is_new)
            continue;
        gs_transfer_op op = gs_transfer_op_of(self, transfer, call);
        size_t bytes = in_place_bytes(&self->staging, transfer);
        gs_dummy_buffer dummy = {self->dummy_buffer, gs_divide_up(bytes, max_dummy_bytes)};
        GS_TRY(gs_pipeline_communicate(self, &op, &dummy));
    }
    if (self->work.layout->q_count > 0)
        GS_TRY(gs_cuda_low_rank_warm_up_transfers(self));
    GS_TRY(gs_exchange_weights(self));
    return gs_exchange_summary(self);
}

static gradsync_status run_each_once(gs_cuda_exchanger *self, gs_key_set *shapes) {
    gs_streams *streams = &self->group->streams;
    gs_stream_operation operation;
    GS_TRY(gs_streams_open(streams, streams->nccl, false, GS_WATCHED, &operation));
    if (self->work.layout->q_count > 0)
        GS_TRY(gs_cuda_low_rank_warm_up_products(self));
    if (streams->communicates) {
        GS_TRY(allocate_dummy(self));
        GS_TRY(run_transfers(self, shapes));
    }
    GS_TRY(gs_streams_mark_and_close(&operation, streams->nccl, streams->nccl));
    return gs_streams_await(streams);
}

/* Collective; blocks. */
static gradsync_status warm_up(gs_cuda_exchanger *self) {
    if (!self->work.layout->communicates && self->work.layout->q_count == 0)
        return GRADSYNC_OK;
    gs_key_set shapes = {0};
    gradsync_status status = run_each_once(self, &shapes);
    gs_key_set_destroy(&shapes);
    /* After a failure, freeing could wait for a stuck transfer; release knows when it is safe. */
    GS_TRY(status);
    void *dummy = self->dummy_buffer;
    self->dummy_buffer = NULL;
    return dummy ? GS_CUDA_STATUS(cudaFree(dummy)) : GRADSYNC_OK;
}

/* The same for the sum over the model_group, whose ranks all call it. */
static gradsync_status warm_up_model_group(gs_cuda_exchanger *self) {
    gs_cuda_group *model = gs_group_of(self->work.model);
    /* As above, every rank must have allocated before any GPU waits for another. */
    GS_TRY(gs_control_barrier(model->base.control));
    GS_TRY(gs_exchange_model_summary(self, self->group->streams.unflatten));
    return gs_streams_await(&model->streams);
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static gradsync_status allocate_block(gs_cuda_exchanger *self, gs_block block) {
    size_t bytes = self->base.buffers.block_bytes[block];
    if (bytes == 0)
        return GRADSYNC_OK;
    const char *purpose = gs_block_purpose(&self->base.buffers, block);
    if (block == GS_BLOCK_UNTIL_REPLAN && self->group->registers_staging) {
        GS_TRY(gs_registered_allocate(self->group, bytes, purpose, &self->registered_staging));
        self->base.blocks[block] = self->registered_staging.data;
        GS_TRY(gs_registered_attach(self->group, &self->registered_staging, bytes));
    } else {
        GS_TRY(gs_device_allocate((void **)&self->base.blocks[block], bytes, purpose));
    }
    return GS_CUDA_STATUS(
        cudaMemsetAsync(self->base.blocks[block], 0, bytes, self->group->streams.setup));
}

static gradsync_status upload(const gs_cuda_exchanger *self, gs_buffer_id id,
                              const void *contents) {
    return gs_exchanger_copy(self, gs_device_buffer(self, id), contents,
                             self->base.buffers.of[id].bytes, cudaMemcpyHostToDevice);
}

static gradsync_status create_staging(gs_cuda_exchanger *self) {
    GS_TRY(gs_staging_plan_create(self->work.layout, self->work.plan, &self->staging));
    self->base.buffers = gs_buffers_of(self->work.layout, &self->staging);
    GS_TRY(allocate_block(self, GS_BLOCK_UNTIL_REPLAN));
    for (size_t slot = 0; slot < self->staging.slots && self->work.layout->communicates; slot++)
        if (!self->slot_is_free[slot])
            GS_CUDA(cudaEventCreateWithFlags(&self->slot_is_free[slot], cudaEventDisableTiming));
    return upload(self, GS_BUFFER_SEGMENTS, self->staging.segments);
}

static cudaError_t destroy_staging(gs_cuda_exchanger *self) {
    char *block = self->registered_staging.data ? NULL : self->base.blocks[GS_BLOCK_UNTIL_REPLAN];
    gs_registered_free(&self->registered_staging);
    self->base.blocks[GS_BLOCK_UNTIL_REPLAN] = NULL;
    gs_staging_plan_destroy(&self->staging);
    return block ? cudaFree(block) : cudaSuccess;
}

static gradsync_status create_lasting_buffers(gs_cuda_exchanger *self) {
    const gs_layout *layout = self->work.layout;
    GS_TRY(allocate_block(self, GS_BLOCK_UNTIL_DESTROY));
    GS_TRY(upload(self, GS_BUFFER_TENSORS, layout->tensors));
    GS_TRY(upload_sources(self));
    if (gs_layout_has_verdict(layout))
        self->base.verdict = gs_device_buffer(self, GS_BUFFER_VERDICT);
    /* A program that plans its gathers may prefetch each tensor by itself. */
    gs_transfers gathers = gs_all_transfers(&self->staging, GS_TRANSFER_GATHER);
    size_t prefetches = gs_layout_expects_gathers(layout) ? layout->num_tensors : 0;
    GS_TRY(gs_tickets_create(&self->tickets, layout->num_tensors,
                             gs_max((size_t)(gathers.end - gathers.begin), prefetches)));
    size_t unused_counts = gs_unused_words(layout->num_tensors) * sizeof(uint64_t);
    return gs_device_allocate_mapped((void **)&self->report,
                                     sizeof(gs_step_report) + unused_counts);
}

static gradsync_status prepare_for_steps(gs_cuda_exchanger *self) {
    if (self->work.profile)
        GS_TRY(gs_timers_restart(&self->timers, self->work.plan->num_buckets));
    if (self->low_rank)
        GS_TRY(gs_cuda_low_rank_plan(self));
    return warm_up(self);
}

gradsync_status gs_cuda_prepare(gs_cuda_group *group, const gs_workload *workload,
                                gs_exchanger **exchanger) {
    gs_cuda_exchanger *self = malloc(sizeof *self);
    if (!self)
        return gs_out_of_memory("a reducer's state");
    *self = (gs_cuda_exchanger){.base.backend = &group->base, .group = group, .work = *workload};
    *exchanger = &self->base;
    gs_cuda_free_deferred(group);
    GS_TRY(gs_cuda_load_kernels(group));
    if (workload->layout->q_count > 0)
        GS_TRY(gs_cuda_low_rank_open(self));
    if (gs_planned_dataflow(workload->layout).source == GS_FROM_OUTER_CHANGE)
        GS_CUDA(gs_preload_outer_step());
    GS_TRY(create_staging(self));
    GS_TRY(create_lasting_buffers(self));
    GS_TRY(prepare_for_steps(self));
    return workload->model ? warm_up_model_group(self) : GRADSYNC_OK;
}

static ncclResult_t free_plain_block(void *block) {
    return cudaFree(block) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

/* The group frees the block once its communicator has ended. */
static gradsync_status leave_to_graphs(gs_cuda_exchanger *self, gs_block block) {
    gs_registered plain = {self->base.blocks[block], .release = free_plain_block};
    bool is_registered = block == GS_BLOCK_UNTIL_REPLAN && self->registered_staging.data;
    GS_TRY(gs_registered_keep(self->group, is_registered ? &self->registered_staging : &plain));
    self->base.blocks[block] = NULL;
    return GRADSYNC_OK;
}

gradsync_status gs_cuda_replan(gs_cuda_exchanger *self) {
    /* A captured gather, broadcast or flatten goes on using the old slots and segments. */
    if (self->in_graph)
        GS_TRY(leave_to_graphs(self, GS_BLOCK_UNTIL_REPLAN));
    gs_registered_detach(self->group, &self->registered_staging);
    GS_TRY(gs_control_status(self->group->base.control));
    GS_TRY(gs_cuda_status(destroy_staging(self), "cudaFree"));
    GS_TRY(create_staging(self));
    return prepare_for_steps(self);
}

void gs_cuda_take_failed_steps(gs_exchanger *exchanger, gs_failed_steps *failed) {
    gs_step_report *report = ((gs_cuda_exchanger *)exchanger)->report;
    *failed = report->failed;
    report->failed = (gs_failed_steps){0};
}

void gs_cuda_move(gs_exchanger *exchanger, gs_backend *backend) {
    exchanger->backend = backend;
    ((gs_cuda_exchanger *)exchanger)->group = gs_group_of(backend);
    /* The registration ends with the old communicator. */
    gs_registered *staging = &((gs_cuda_exchanger *)exchanger)->registered_staging;
    staging->handle = NULL;
    staging->capture_id = gs_group_of(backend)->streams.capture_id;
}

gradsync_status gs_cuda_restart(gs_cuda_exchanger *self, bool after_failure) {
    void *dummy = self->dummy_buffer;
    self->dummy_buffer = NULL;
    if (dummy)
        GS_CUDA(cudaFree(dummy));
    GS_TRY(gs_cuda_load_kernels(self->group));
    for (gs_buffer_id id = 0; id < GS_BUFFERS; id++)
        if (gs_buffer_is_reset(&self->base.buffers.of[id], after_failure))
            GS_CUDA(cudaMemsetAsync(gs_device_buffer(self, id), 0, self->base.buffers.of[id].bytes,
                                    self->group->streams.setup));
    *self->report = (gs_step_report){0};
    self->pipeline = (gs_pipeline){0};
    self->in_graph = false;
    GS_TRY(upload(self, GS_BUFFER_TENSORS, self->work.layout->tensors));
    free(self->sent_sources);
    GS_TRY(upload_sources(self));
    return gs_cuda_replan(self);
}

/* The workload may be gone by now. Device memory is freed first, because that waits for the device,
 * so that no kernel still uses the rest. */
static void destroy(void *exchanger) {
    gs_cuda_exchanger *self = exchanger;
    if (self->base.blocks[GS_BLOCK_UNTIL_DESTROY])
        (void)cudaFree(self->base.blocks[GS_BLOCK_UNTIL_DESTROY]);
    if (self->dummy_buffer)
        (void)cudaFree(self->dummy_buffer);
    (void)destroy_staging(self);
    for (size_t slot = 0; slot < GS_MAX_SLOTS; slot++)
        if (self->slot_is_free[slot])
            (void)cudaEventDestroy(self->slot_is_free[slot]);
    gs_cuda_low_rank_close(self);
    gs_timers_destroy(&self->timers);
    gs_tickets_destroy(&self->tickets);
    if (self->report)
        (void)cudaFreeHost(self->report);
    free(self->sent_sources);
    free(self);
}

void gs_cuda_release(gs_cuda_exchanger *self) {
    if (self->in_graph && gs_registered_by_captures(self->group)) {
        gs_control *control = self->group->base.control;
        (void)gs_control_propagate(control, leave_to_graphs(self, GS_BLOCK_UNTIL_REPLAN));
        (void)gs_control_propagate(control, leave_to_graphs(self, GS_BLOCK_UNTIL_DESTROY));
    }
    gs_registered_detach(self->group, &self->registered_staging);
    if (self->group->streams.stepping_reducer == self)
        self->group->streams.stepping_reducer = NULL;
    self->deferred_free = (gs_deferred_free){.destroy = destroy, .object = self};
    gs_cuda_free_when_safe(self->group, &self->deferred_free);
}
