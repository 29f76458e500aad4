#include "backend/cuda/comm/recovery.h"

#include "backend/cuda/comm/host_copy.h"
#include "base/system.h"

typedef struct idle_wait {
    gs_control *control;
    gs_interrupt *interrupt;
    double started;
} idle_wait;

static gradsync_status pause_for(const idle_wait *wait, const char *awaited) {
    int rank = gs_control_membership(wait->control)->rank;
    double timeout_s = gs_control_timeout(wait->control);
    if (gs_interrupt_is_requested(wait->interrupt))
        return gs_error(GRADSYNC_ERR_ABORTED, GS_INTERRUPTED_TEXT, rank);
    if (gs_running_time() > wait->started + timeout_s)
        return gs_error(GRADSYNC_ERR_TIMEOUT, "rank %d timed out after %g s waiting for %s", rank,
                        timeout_s, awaited);
    gs_sleep(2e-4);
    return GRADSYNC_OK;
}

gradsync_status gs_cuda_await_idle(gs_cuda_group *group, gs_interrupt *interrupt,
                                   cudaStream_t stream) {
    const gs_streams *streams = &group->streams;
    idle_wait wait = {group->base.control, interrupt, gs_running_time()};
    /* The abort waits for each queued launch, and for graphs. It need end only if NCCL is still
     * launching, since nothing else says when NCCL lets go of its stream. */
    while (group->comm.is_launching && !gs_watchdog_has_aborted(&group->watchdog))
        GS_TRY(pause_for(&wait, "NCCL's abort; destroy the graphs that captured the group, and "
                                "call recover again"));
    cudaStream_t all[] = {streams->flatten, streams->nccl, streams->unflatten, stream};
    for (size_t i = 0; i < sizeof all / sizeof(cudaStream_t); i++) {
        cudaError_t state;
        while ((state = cudaStreamQuery(all[i])) == cudaErrorNotReady)
            GS_TRY(
                pause_for(&wait, "its GPU to finish the work that was queued before the failure"));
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
