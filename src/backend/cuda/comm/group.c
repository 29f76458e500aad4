/* One rank of a group on GPUs: opening, closing and recovering it. */
#include "backend/cuda/comm/comm.h"
#include "backend/cuda/runtime/runtime.h"
#include "base/log.h"
#include "base/system.h"
#include "base/text.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

/* ---- Hazards --------------------------------------------------------------------------------- */

enum {
    MAX_DEVICES = 256
};

/* Reads the variable as NCCL does [misc/param.cc]. */
static long long read_parameter(const char *name, long long unset) {
    char value[32];
    return gs_read_variable(name, value, sizeof value) ? strtoll(value, NULL, 0) : unset;
}

void gs_nccl_check_variables(const gs_rank_info *rank_info) {
    /* The variable overrides the config, and a thread that blocks inside NCCL cannot be aborted. */
    if (read_parameter("NCCL_COMM_BLOCKING", 0) == 1)
        gs_log(GS_LOG_WARN, gs_job_rank(rank_info, rank_info->rank),
               "NCCL_COMM_BLOCKING is 1, so a lost rank can hang this one; unset it to be safe");
}

gradsync_status gs_nccl_count_communicator(gs_control *control, bool is_ordered,
                                           atomic_int **counter) {
    const gs_rank_info *rank_info = gs_control_rank_info(control);
    static atomic_int ordered[MAX_DEVICES], unordered[MAX_DEVICES];
    int device = 0;
    *counter = NULL;
    GS_CUDA(cudaGetDevice(&device));
    /* A single rank's collectives wait for nobody. */
    if (rank_info->size == 1 || device >= MAX_DEVICES)
        return GRADSYNC_OK;
    *counter = is_ordered ? &ordered[device] : &unordered[device];
    int alike = atomic_fetch_add(*counter, 1);
    int rivals = is_ordered ? unordered[device] : alike + ordered[device];
    if (rivals > 0 && !gs_control_is_part(control) &&
        !read_parameter("NCCL_LAUNCH_ORDER_IMPLICIT", 0))
        gs_log(GS_LOG_WARN, rank_info->rank,
               "a second group communicates on GPU %d, and collectives of two groups that overlap "
               "can deadlock; make it with gradsync_group_split, let one group's work end before "
               "the other's begins, or set NCCL_LAUNCH_ORDER_IMPLICIT=1",
               device);
    return GRADSYNC_OK;
}

/* ---- The group ------------------------------------------------------------------------------- */

static atomic_int connected_ranks; /* in this process */

gradsync_status gs_cuda_load_kernels(gs_cuda_group *group) {
    if (group->has_kernels)
        return GRADSYNC_OK;
    GS_CUDA(gs_preload_moves());
    GS_CUDA(gs_preload_bookkeeping());
    group->has_kernels = true;
    return GRADSYNC_OK;
}

/* In a group of one this may run in a signal handler, so it takes no lock there. */
static void publish_failure(void *argument) {
    gs_cuda_group *group = argument;
    gs_streams_fail(&group->streams);
    if (gs_control_rank_info(group->base.control)->size > 1)
        gs_cuda_family_publish_failure(group->relative.family);
}

static bool may_use_nccl_stream(gs_cuda_group *group) {
    return !group->comm.is_launching || gs_watchdog_await_abort(&group->watchdog);
}

void gs_cuda_drain(gs_cuda_group *group, cudaStream_t stream) {
    if (may_use_nccl_stream(group))
        gs_streams_drain(&group->streams, stream);
}

/* Skips the wait if a backend call holds `in_use`. On this thread the error-checking mutex refuses
 * at once, and core comes back here after that call returns. For another thread, it gives up after
 * 2 s. */
static void quiesce(void *argument) {
    gs_cuda_group *group = argument;
    double deadline = gs_running_time() + 2;
    int error;
    /* Only a lock that may block tells this thread's hold from another's. */
    while ((error = pthread_mutex_timedlock(&group->in_use, &(struct timespec){0})) == ETIMEDOUT &&
           gs_running_time() < deadline)
        gs_sleep(2e-4);
    if (error)
        return;
    gs_context_guard guard;
    if (gs_context_guard_begin(&group->context, GS_GUARD_FOR_BLOCKING, &guard) == GRADSYNC_OK &&
        may_use_nccl_stream(group))
        gs_streams_quiesce(&group->streams);
    (void)gs_cuda_leave(group, &guard, GRADSYNC_OK);
}

/* Whether freeing device memory could wait for a transfer of a related group, for a group that does
 * not communicate. That transfer may in turn wait for this rank, or for another of this process. */
static bool may_wait_for_relatives(const gs_cuda_group *group) {
    gs_cuda_family *family = group->relative.family;
    return family && family->connected > 0 &&
           (connected_ranks > family->connected || !gs_cuda_family_becomes_idle(family));
}

/* After a failure, work may still be queued. Unlike cudaFree, ncclMemFree would not wait for it. */
static void await_queued_work(const gs_cuda_group *group) {
    (void)cudaEventSynchronize(group->streams.done);
}

/* Freeing device memory may wait for all of the process's GPUs. One of them may be stuck in a
 * transfer that has not been aborted, or be waiting for this rank's next call. */
void gs_cuda_free_when_safe(gs_cuda_group *group, gs_deferred_free *entry) {
    gs_cuda_family *family = group->relative.family;
    gradsync_status status =
        gs_control_propagate(group->base.control, gs_streams_await(&group->streams));
    bool is_safe = (!group->streams.communicates && !may_wait_for_relatives(group)) ||
                   (group->streams.communicates &&
                    (status == GRADSYNC_OK || gs_watchdog_await_abort(&group->watchdog)) &&
                    connected_ranks <= family->connected && gs_cuda_family_becomes_idle(family));
    if (is_safe) {
        if (status != GRADSYNC_OK)
            await_queued_work(group);
        entry->destroy(entry->object);
        return;
    }
    entry->next = group->deferred_frees;
    group->deferred_frees = entry;
}

void gs_cuda_free_deferred(gs_cuda_group *group) {
    gs_deferred_free_all(&group->deferred_frees);
}

static void dismantle(void *owner) {
    gs_cuda_group *group = owner;
    gs_cuda_family_leave(&group->relative);
    if (group->deregistration)
        gs_task_await(group->deregistration, INFINITY);
    gs_task_release(group->deregistration);
    if (group->deferred_frees || group->frees_after_communicator)
        await_queued_work(group);
    gs_deferred_free_all(&group->deferred_frees);
    gs_clique_leave(group->comm.clique, group->frees_after_communicator);
    if (group->device_scalars)
        (void)cudaFree(group->device_scalars);
    if (group->scratch)
        (void)cudaFree(group->scratch);
    if (group->host_scalars)
        (void)cudaFreeHost(group->host_scalars);
    gs_connections_destroy(&group->comm.connections);
    gs_streams_destroy(&group->streams);
}

static gradsync_status set_up(gs_cuda_group *group, const gs_backend_request *request,
                              const gs_cuda_group *parent) {
    gs_control *control = group->base.control;
    GS_TRY(gs_streams_create(&group->streams, control, request->communicates));
    GS_TRY(
        gs_cuda_family_join(&group->relative, parent ? &parent->relative : NULL, &group->streams));
    gs_control_on_failure(control, publish_failure, group);
    if (!request->communicates)
        return GRADSYNC_OK;
    gs_descriptor_reserve_standard();
    GS_TRY(gs_cuda_load_kernels(group));
    GS_TRY(gs_device_allocate_mapped((void **)&group->host_scalars, sizeof(gs_scalars)));
    GS_TRY(gs_device_allocate((void **)&group->device_scalars, sizeof(gs_scalars), "scalars"));
    GS_TRY(gs_device_require_distinct(control, group->base.device));
    gs_comm_init(&group->comm, &group->streams, &group->relative.family->order);
    GS_TRY(gs_watchdog_start(&group->watchdog,
                             (gs_watchdog_duty){&group->context, &group->comm, group, dismantle}));
    connected_ranks++;
    group->relative.family->connected++;
    group->is_connected = true;
    GS_TRY(gs_comm_connect(&group->comm, request->orders_launches));
    /* The barrier makes opening fail on all ranks or on none. */
    return gs_control_barrier(control);
}

gradsync_status gs_cuda_open(const gs_backend_request *request, gs_backend **backend) {
    const gs_cuda_group *parent = gs_group_of(request->parent);
    gs_context context;
    if (request->same_device_as)
        context = ((const gs_cuda_group *)request->same_device_as)->context;
    else
        GS_TRY(gs_context_find(&context));
    gs_cuda_group *group = calloc(1, sizeof *group);
    if (!group)
        return gs_out_of_memory("the CUDA backend");
    group->base = (gs_backend){request->ops, request->control, request->device};
    group->context = context;
    group->may_recover = request->may_recover;
    group->in_use = (pthread_mutex_t)PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    *backend = &group->base;
    gs_context_guard guard;
    gradsync_status status = gs_context_guard_begin(&context, GS_GUARD_FOR_BLOCKING, &guard);
    if (status == GRADSYNC_OK)
        status = set_up(group, request, parent);
    if (status == GRADSYNC_OK)
        gs_control_before_returning_failure(request->control, quiesce, group);
    return gs_context_guard_end(&guard, status);
}

void gs_cuda_start_closing(gs_backend *backend) {
    gs_cuda_group *group = gs_group_of(backend);
    gs_control_on_failure(backend->control, NULL, NULL);
    gs_control_before_returning_failure(backend->control, NULL, NULL);
    if (group->is_connected)
        group->relative.family->connected--;
    group->is_connected = false;
    if (group->watchdog.started)
        gs_watchdog_start_closing(&group->watchdog);
}

static void dismantle_and_free(gs_cuda_group *group) {
    gs_context_guard guard;
    (void)gs_context_guard_begin(&group->context, GS_GUARD_FOR_BLOCKING, &guard);
    dismantle(group);
    (void)gs_context_guard_end(&guard, GRADSYNC_OK);
    free(group);
}

typedef struct teardown {
    gs_task task;
    gs_cuda_group *group;
} teardown;

static void run_teardown(gs_task *task) {
    dismantle_and_free(((teardown *)task)->group);
}

static bool dismantle_in_background(gs_cuda_group *group) {
    teardown *self = calloc(1, sizeof *self);
    if (!self)
        return false;
    self->group = group;
    if (gs_task_start(&self->task, "gradsync-free", run_teardown) != GRADSYNC_OK)
        return false;
    gs_task_release(&self->task);
    return true;
}

void gs_cuda_close(gs_backend *backend) {
    gs_cuda_group *group = gs_group_of(backend);
    gs_cuda_start_closing(backend);
    if (group->watchdog.started) {
        connected_ranks--;
        gs_watchdog_close(&group->watchdog);
    } else if (!may_wait_for_relatives(group) || !dismantle_in_background(group)) {
        dismantle_and_free(group);
    }
}

/* ---- Copies ---------------------------------------------------------------------------------- */

/* A copy of pageable memory may block the host until its stream gets to it, with no deadline. So
 * the wait comes first, and the copy goes on a stream that waits for nothing. */
gradsync_status gs_cuda_copy(gs_cuda_group *group, void *device, void *host, size_t bytes,
                             bool to_host, cudaStream_t stream) {
    gs_streams *streams = &group->streams;
    if (stream != GS_NO_STREAM)
        GS_TRY(gs_streams_await_behind(streams, stream));
    if (bytes == 0)
        return GRADSYNC_OK;
    GS_CUDA(cudaMemcpyAsync(to_host ? host : device, to_host ? device : host, bytes,
                            to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice,
                            streams->setup));
    return GS_CUDA_STATUS(cudaStreamSynchronize(streams->setup));
}

gradsync_status gs_cuda_scratch(gs_cuda_group *group, void **scratch) {
    if (!group->scratch)
        GS_TRY(gs_device_allocate(&group->scratch, GS_SCRATCH_BYTES, "passing host data"));
    *scratch = group->scratch;
    return GRADSYNC_OK;
}

/* ---- Recovery -------------------------------------------------------------------------------- */

static gradsync_status pause_for(const gs_cuda_group *group, gs_wait *wait, const char *awaited) {
    gs_sleep(2e-4);
    return gs_wait_check(wait, gs_own_job_rank(group->base.control), awaited);
}

gradsync_status gs_cuda_await_idle(gs_cuda_group *group, gs_wait wait, cudaStream_t stream) {
    const gs_streams *streams = &group->streams;
    /* The abort waits for each queued launch, and for graphs. It need end only if NCCL is still
     * launching, since nothing else says when NCCL lets go of its stream. */
    while (group->comm.is_launching && !gs_watchdog_has_aborted(&group->watchdog))
        GS_TRY(pause_for(group, &wait,
                         "NCCL's abort; destroy the graphs that captured the group, and "
                         "call recover again"));
    cudaStream_t all[] = {streams->flatten, streams->nccl, streams->unflatten, stream};
    for (size_t i = 0; i < sizeof all / sizeof(cudaStream_t); i++) {
        cudaError_t state;
        while ((state = cudaStreamQuery(all[i])) == cudaErrorNotReady)
            GS_TRY(pause_for(group, &wait,
                             "its GPU to finish the work that was queued before the failure"));
        GS_TRY(gs_cuda_status(state, "cudaStreamQuery"));
    }
    return GRADSYNC_OK;
}

gradsync_status gs_cuda_array_checksums(gs_cuda_group *group, const gs_array *arrays, size_t count,
                                        uint64_t *checksums) {
    cudaStream_t stream = group->streams.setup;
    void *sums;
    GS_CUDA(gs_preload_array_checksum());
    GS_TRY(gs_cuda_scratch(group, &sums));
    for (size_t first = 0, batch; first < count; first += batch) {
        batch = gs_min(count - first, GS_SCRATCH_BYTES / sizeof *checksums);
        GS_CUDA(cudaMemsetAsync(sums, 0, batch * sizeof *checksums, stream));
        for (size_t i = 0; i < batch; i++) {
            const gs_array *array = &arrays[first + i];
            if (array->count > 0)
                GS_CUDA(gs_launch_array_checksum(array->data, array->count, array->element_bytes,
                                                 (uint64_t *)sums + i, stream));
        }
        GS_CUDA(cudaMemcpyAsync(checksums + first, sums, batch * sizeof *checksums,
                                cudaMemcpyDeviceToHost, stream));
        GS_CUDA(cudaStreamSynchronize(stream));
    }
    return GRADSYNC_OK;
}
