/* Each thread's stack of primary contexts. The runtime's current device is that of the top one
 * [CUDA Runtime API, Interactions with the CUDA Driver API]. */
#include "cudart/runtime.h"

#include <cuda.h>
#include <dlfcn.h>
#include <string.h>

enum {
    MAX_DEPTH = 64
};

struct CUctx_st {
    bool is_active, was_reset;
};

static struct CUctx_st contexts[SIM_MAX_DEVICES];
static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local size_t depth;

int sim_current_device(void) {
    return depth ? (int)(stack[depth - 1] - contexts) : 0;
}

CUcontext sim_context_of(int device) {
    return &contexts[device];
}

int sim_context_device(const struct CUctx_st *context) {
    bool known = (uintptr_t)context - (uintptr_t)contexts < sizeof contexts;
    return known ? (int)(context - contexts) : -1;
}

bool sim_context_is_active(int device) {
    return contexts[device].is_active;
}

CUcontext sim_current_context(void) {
    return depth ? stack[depth - 1] : NULL;
}

void sim_forbid_context(int device) {
    contexts[device].was_reset = true;
}

void sim_make_current(int device) {
    if (contexts[device].was_reset)
        sim_violation("%s: using a device after cudaDeviceReset is not simulated", sim_call_name());
    contexts[device].is_active = true;
    if (device < 64)
        sim_counts.contexts |= UINT64_C(1) << device;
    depth += depth == 0;
    stack[depth - 1] = &contexts[device];
}

static CUresult get_current(CUcontext *context) {
    if (!context)
        return CUDA_ERROR_INVALID_VALUE;
    *context = sim_current_context();
    return CUDA_SUCCESS;
}

static CUresult push_current(CUcontext context) {
    if (sim_context_device(context) < 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (depth == MAX_DEPTH)
        sim_violation("cuCtxPushCurrent: %d contexts were pushed and never popped", MAX_DEPTH);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

static CUresult pop_current(CUcontext *context) {
    if (depth == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (context)
        *context = stack[depth];
    return CUDA_SUCCESS;
}

/* The stand-in for the driver is loaded only for PyTorch. NVIDIA's own must never answer. */
static void *find_in_driver(const char *symbol) {
    void *function = dlsym(RTLD_DEFAULT, "gpusim_has_driver") ? dlsym(RTLD_DEFAULT, symbol) : NULL;
    if (!function)
        sim_violation("%s: %s is not simulated", sim_call_name(), symbol);
    return function;
}

static cudaError_t find_entry_point(const char *symbol, void **function,
                                    enum cudaDriverEntryPointQueryResult *status) {
    if (!symbol || !function)
        return cudaErrorInvalidValue;
    if (strcmp(symbol, "cuCtxGetCurrent") == 0)
        *function = (void *)get_current;
    else if (strcmp(symbol, "cuCtxPushCurrent") == 0)
        *function = (void *)push_current;
    else if (strcmp(symbol, "cuCtxPopCurrent") == 0)
        *function = (void *)pop_current;
    else
        *function = find_in_driver(symbol);
    if (status)
        *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **funcPtr,
                                             unsigned cudaVersion, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *driverStatus) {
    (void)cudaVersion, (void)flags;
    return SIM_CALL_WITH(SIM_DRIVER, find_entry_point(symbol, funcPtr, driverStatus));
}
#endif

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *symbol, void **funcPtr, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *driverStatus) {
    (void)flags;
    return SIM_CALL_WITH(SIM_DRIVER, find_entry_point(symbol, funcPtr, driverStatus));
}
#endif
