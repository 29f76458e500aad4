#include "backend/cuda/reducer/prepare.h"

#include "backend/cuda/reducer/low_rank.h"
#include "backend/cuda/reducer/warmup.h"

#include <stdlib.h>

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
    GS_TRY(gs_exchanger_upload_sources(self));
    if (gs_layout_has_verdict(layout))
        self->base.verdict = gs_device_buffer(self, GS_BUFFER_VERDICT);
    /* A program that plans its gathers may prefetch each tensor by itself. */
    gs_transfers gathers = gs_all_transfers(&self->staging, GS_TRANSFER_GATHER);
    size_t prefetches = gs_layout_expects_gathers(layout) ? layout->num_tensors : 0;
    GS_TRY(gs_tickets_create(&self->tickets, layout->num_tensors,
                             gs_max((size_t)(gathers.end - gathers.begin), prefetches)));
    size_t unused_counts = gs_unused_words(layout->num_tensors) * sizeof(uint64_t);
    return gs_device_allocate_mapped((void **)&self->report, sizeof(gs_report) + unused_counts);
}

static gradsync_status prepare_for_steps(gs_cuda_exchanger *self) {
    if (self->work.profile)
        GS_TRY(gs_timers_restart(&self->timers, self->work.plan->num_buckets));
    if (self->low_rank)
        GS_TRY(gs_cuda_low_rank_plan(self));
    return gs_warm_up(self);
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
    if (gs_layout_is_diloco(workload->layout))
        GS_CUDA(gs_preload_outer_step());
    GS_TRY(create_staging(self));
    GS_TRY(create_lasting_buffers(self));
    GS_TRY(prepare_for_steps(self));
    return workload->model ? gs_warm_up_model_group(self) : GRADSYNC_OK;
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
    gs_report *report = ((gs_cuda_exchanger *)exchanger)->report;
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
    *self->report = (gs_report){0};
    self->pipeline = (gs_pipeline){0};
    self->in_graph = false;
    GS_TRY(upload(self, GS_BUFFER_TENSORS, self->work.layout->tensors));
    free(self->sent_sources);
    GS_TRY(gs_exchanger_upload_sources(self));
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
        (void)gs_propagate_failure(control, leave_to_graphs(self, GS_BLOCK_UNTIL_REPLAN));
        (void)gs_propagate_failure(control, leave_to_graphs(self, GS_BLOCK_UNTIL_DESTROY));
    }
    gs_registered_detach(self->group, &self->registered_staging);
    self->deferred_free = (gs_deferred_free){.destroy = destroy, .object = self};
    gs_cuda_free_when_safe(self->group, &self->deferred_free);
}
