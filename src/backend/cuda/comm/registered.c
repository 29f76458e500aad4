/* Device memory that is registered with NCCL, and gradsync_allocate() on a GPU. */
#include "backend/cuda/comm/comm.h"

#include "backend/cuda_module.h"
#include "base/system.h"

#include <stdlib.h>

/* A group of one rank uses NCCL's allocator too, since recovery may give it peers. */
gradsync_status gs_registered_allocate(gs_cuda_group *group, size_t bytes, const char *what,
                                       gs_registered *memory) {
    gs_nccl *nccl = &group->comm.nccl;
    if (!nccl->ncclMemFree)
        GS_TRY(gs_nccl_open(nccl));
    void *data;
    ncclResult_t result = nccl->ncclMemAlloc(&data, bytes);
    if (result == ncclSuccess) {
        *memory = (gs_registered){
            .data = data, .release = nccl->ncclMemFree, .capture_id = group->streams.capture_id};
        return GRADSYNC_OK;
    }
    /* NCCL reports a lack of memory like any other error of CUDA's [allocator.cc]. */
    (void)cudaGetLastError();
    return gs_error(result == ncclUnhandledCudaError ? GRADSYNC_ERR_MEMORY : GRADSYNC_ERR_NCCL,
                    "ncclMemAlloc could not get %zu bytes of GPU memory for %s: %s", bytes, what,
                    nccl->ncclGetErrorString(result));
}

gradsync_status gs_registered_attach(gs_cuda_group *group, gs_registered *memory, size_t bytes) {
    gs_comm *comm = &group->comm;
    /* An earlier handle ended with its communicator, and NCCL need not write a new one. */
    memory->handle = NULL;
    memory->capture_id = group->streams.capture_id;
    /* A recovery needs the abort to end. */
    if (!group->streams.communicates ||
        (group->may_recover && comm->nccl.version >= GS_NCCL_BARRIER_IGNORES_ABORT))
        return GRADSYNC_OK;
    pthread_mutex_lock(&comm->lock);
    ncclResult_t result = comm->handle ? comm->nccl.ncclCommRegister(comm->handle, memory->data,
                                                                     bytes, &memory->handle)
                                       : ncclSuccess;
    pthread_mutex_unlock(&comm->lock);
    if (result != ncclSuccess)
        return gs_error(GRADSYNC_ERR_NCCL, "NCCL failed while registering %zu bytes: %s (%s)",
                        bytes, comm->nccl.ncclGetErrorString(result),
                        comm->nccl.ncclGetLastError(NULL));
    if (memory->handle && comm->drains_before_connecting)
        GS_TRY(gs_connections_add_range(&comm->connections, memory->data, bytes));
    return gs_control_status(group->base.control);
}

void gs_registered_free(gs_registered *memory) {
    if (memory->release)
        (void)memory->release(memory->data);
    *memory = (gs_registered){0};
}

typedef struct cuda_allocation {
    gs_allocation base;
    gs_registered memory;
    gs_deferred_free deferred_free;
} cuda_allocation;

static void destroy(void *allocation) {
    gs_registered_free(&((cuda_allocation *)allocation)->memory);
    free(allocation);
}

/* ---- Ending a registration ------------------------------------------------------------------- */

typedef struct deregistration {
    gs_task task;
    gs_cuda_group *group;
    void *handle;
    ncclResult_t result;
} deregistration;

static void call_deregister(gs_task *task) {
    deregistration *call = (deregistration *)task;
    gs_cuda_group *group = call->group;
    gs_comm *comm = &group->comm;
    gs_context_guard guard;
    bool has_context =
        gs_context_guard_begin(&group->context, GS_GUARD_FOR_BLOCKING, &guard) == GRADSYNC_OK;
    call->result = has_context ? ncclSuccess : ncclUnhandledCudaError;
    pthread_mutex_lock(&comm->lock);
    if (has_context && comm->handle)
        call->result = comm->nccl.ncclCommDeregister(comm->handle, call->handle);
    pthread_mutex_unlock(&comm->lock);
    if (gs_context_guard_end(&guard, GRADSYNC_OK) != GRADSYNC_OK)
        call->result = ncclUnhandledCudaError;
}

/* NCCL waits, with no deadline, for the peers that have mapped the buffer, and one may be stopped
 * [transport/p2p.cc: ncclIpcDeregBuffer]. So a task makes the call, and this thread can time out.
 */
static gradsync_status deregister(gs_cuda_group *group, void *handle) {
    GS_TRY(gs_streams_await(&group->streams));
    deregistration *call = calloc(1, sizeof *call);
    if (!call)
        return gs_out_of_memory("deregistering memory");
    call->group = group;
    call->handle = handle;
    GS_TRY(gs_task_start(&call->task, "gradsync-dereg", call_deregister));
    group->deregistration = &call->task;
    for (gs_wait_state waiting = {0}; !call->task.is_done;)
        GS_TRY(gs_streams_pause(&group->streams, &waiting));
    ncclResult_t result = call->result;
    group->deregistration = NULL;
    gs_task_release(&call->task);
    if (result == ncclSuccess)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_NCCL, "NCCL failed while deregistering memory: %s",
                    group->comm.nccl.ncclGetErrorString(result));
}

gradsync_status gs_registered_keep(gs_cuda_group *group, gs_registered *memory) {
    cuda_allocation *kept = calloc(1, sizeof *kept);
    if (!kept)
        return gs_out_of_memory("the list of registered memory");
    kept->memory = *memory;
    kept->deferred_free = (gs_deferred_free){destroy, kept, group->frees_after_communicator};
    group->frees_after_communicator = &kept->deferred_free;
    *memory = (gs_registered){.data = memory->data};
    return GRADSYNC_OK;
}

bool gs_registered_by_captures(const gs_cuda_group *group) {
    return group->streams.communicates && gs_captures_may_register();
}

/* After a failure NCCL may still use the memory, and only the abort drops the registration. */
void gs_registered_detach(gs_cuda_group *group, gs_registered *memory) {
    bool may_be_in_graph = memory->release && memory->capture_id != group->streams.capture_id &&
                           gs_registered_by_captures(group);
    if (!memory->handle && !may_be_in_graph)
        return;
    gs_connections_remove_range(&group->comm.connections, memory->data);
    gs_control *control = group->base.control;
    if (!may_be_in_graph &&
        gs_control_propagate(control, deregister(group, memory->handle)) == GRADSYNC_OK)
        memory->handle = NULL;
    else
        (void)gs_control_propagate(control, gs_registered_keep(group, memory));
}

/* ---- gradsync_allocate ----------------------------------------------------------------------- */

gradsync_status gs_cuda_allocate(gs_cuda_group *group, size_t bytes, gs_allocation **allocation) {
    cuda_allocation *self = calloc(1, sizeof *self);
    if (!self)
        return gs_out_of_memory("an allocation");
    *allocation = &self->base;
    gs_cuda_free_deferred(group);
    GS_TRY(gs_registered_allocate(group, bytes, "gradsync_allocate", &self->memory));
    self->base = (gs_allocation){.data = self->memory.data, .bytes = bytes};
    GS_CUDA(cudaMemsetAsync(self->base.data, 0, bytes, group->streams.setup));
    return GS_CUDA_STATUS(cudaStreamSynchronize(group->streams.setup));
}

gradsync_status gs_cuda_attach(gs_cuda_group *group, gs_allocation *allocation, bool is_new) {
    (void)is_new;
    group->registers_staging = group->streams.communicates;
    return gs_registered_attach(group, &((cuda_allocation *)allocation)->memory, allocation->bytes);
}

void gs_cuda_deallocate(gs_cuda_group *group, gs_allocation *allocation) {
    cuda_allocation *self = (cuda_allocation *)allocation;
    gs_registered_detach(group, &self->memory);
    self->deferred_free = (gs_deferred_free){.destroy = destroy, .object = self};
    gs_cuda_free_when_safe(group, &self->deferred_free);
}
