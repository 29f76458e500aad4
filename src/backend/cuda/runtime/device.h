/* A rank's GPU: choosing it, making it current, and CUDA's errors. */
#ifndef GRADSYNC_BACKEND_CUDA_RUNTIME_DEVICE_H
#define GRADSYNC_BACKEND_CUDA_RUNTIME_DEVICE_H

#include "backend/backend.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

/* `call` is the text of the call, whose name goes into the message. */
__attribute__((cold)) gradsync_status gs_cuda_failure(cudaError_t error, const char *call);

static inline gradsync_status gs_cuda_status(cudaError_t error, const char *call) {
    return error == cudaSuccess ? GRADSYNC_OK : gs_cuda_failure(error, call);
}

#define GS_CUDA_STATUS(call) gs_cuda_status((call), #call)
#define GS_CUDA(call) GS_TRY(gs_cuda_status((call), #call))

gradsync_status gs_device_probe(int needed_devices);
gradsync_status gs_device_choose(int local_rank, int *device);
/* Collective. Fails the group if NCCL would find two ranks on one GPU. */
gradsync_status gs_device_require_distinct(gs_control *control, int device);
gradsync_status gs_device_check_memory(int device, const void *data);
/* `what` names the memory's purpose in an error message. */
gradsync_status gs_device_allocate(void **memory, size_t bytes, const char *what);
/* Zeroed host memory that kernels can access at the same address. */
gradsync_status gs_device_allocate_mapped(void **memory, size_t bytes);

/* The runtime cannot tell a thread with no device from one on device 0, and restoring device 0
 * would create a context there. So contexts are pushed and popped through the driver. */
typedef struct gs_context {
    CUcontext handle;
    CUresult (*get_current)(CUcontext *);
    CUresult (*push)(CUcontext);
    CUresult (*pop)(CUcontext *);
} gs_context;

/* Records the calling thread's current context. */
gradsync_status gs_context_find(gs_context *context);

typedef enum gs_context_guard_kind {
    GS_GUARD_FOR_QUEUEING,
    /* Also relaxes the capture mode, since allocating, freeing or querying would spoil a capture.
     */
    GS_GUARD_FOR_BLOCKING
} gs_context_guard_kind;

/* Makes the rank's context current on this thread for a while. End it even if beginning failed. */
typedef struct gs_context_guard {
    CUresult (*pop)(CUcontext *);
    bool relaxed;
    enum cudaStreamCaptureMode mode;
} gs_context_guard;

/* The guard's slow paths. The rest is inline, since it runs three times for every tensor. */
gradsync_status gs_context_switch(const gs_context *context, gs_context_guard_kind kind,
                                  gs_context_guard *guard);
gradsync_status gs_context_restore(gs_context_guard *guard, gradsync_status status);

static inline gradsync_status gs_context_guard_begin(const gs_context *context,
                                                     gs_context_guard_kind kind,
                                                     gs_context_guard *guard) {
    CUcontext current;
    *guard = (gs_context_guard){.mode = cudaStreamCaptureModeRelaxed};
    if (kind == GS_GUARD_FOR_QUEUEING && context->get_current(&current) == CUDA_SUCCESS &&
        current == context->handle)
        return GRADSYNC_OK;
    return gs_context_switch(context, kind, guard);
}

/* Returns `status`, unless that is OK and ending fails. */
static inline gradsync_status gs_context_guard_end(gs_context_guard *guard,
                                                   gradsync_status status) {
    return guard->pop || guard->relaxed ? gs_context_restore(guard, status) : status;
}

#endif
