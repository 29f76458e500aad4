/* libcuda.so.1, as far as PyTorch uses it [CUDA Driver API]. A context is a primary one, and a
 * module is one that PyTorch has compiled with NVRTC, whose kernels only run dry. */
#include "cudart/runtime.h"

#include <cuda.h>

/* The runtime looks for this. */
const bool gpusim_has_driver = true;

struct CUmod_st {
    struct CUfunc_st {
        int device;
    } function;
};

static struct CUmod_st modules[SIM_MAX_DEVICES];

#define CALL(action)                                                                               \
    (sim_enter(__func__), leave(can_call() ? (action) : CUDA_ERROR_NOT_INITIALIZED))

static bool can_call(void) {
    return sim_driver_error() == cudaSuccess;
}

static CUresult leave(CUresult result) {
    sim_unlock();
    return result;
}

static CUresult check_device(CUdevice device, bool has_outputs) {
    if (device < 0 || device >= sim_settings.devices)
        return CUDA_ERROR_INVALID_DEVICE;
    return has_outputs ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    CUresult result = CALL(check_device(ordinal, device));
    if (result == CUDA_SUCCESS)
        *device = ordinal;
    return result;
}

static CUresult get_state(CUdevice device, unsigned *flags, int *active) {
    CUresult result = check_device(device, flags && active);
    if (result == CUDA_SUCCESS) {
        *flags = 0;
        *active = sim_context_is_active(device);
    }
    return result;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active) {
    return CALL(get_state(dev, flags, active));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    CUresult result = CALL(check_device(dev, pctx));
    if (result == CUDA_SUCCESS)
        *pctx = sim_context_of(dev);
    return result;
}

CUresult cuCtxGetCurrent(CUcontext *pctx) {
    CUresult result = CALL(pctx ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE);
    if (result == CUDA_SUCCESS)
        *pctx = sim_current_context();
    return result;
}

static CUresult set_current(CUcontext context) {
    if (!context)
        sim_violation("cuCtxSetCurrent: leaving a thread without a context is not simulated");
    int device = sim_context_device(context);
    if (device < 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    sim_make_current(device);
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
    return CALL(set_current(ctx));
}

static CUresult load_module(CUmodule *module, const void *image) {
    if (!module || !image)
        return CUDA_ERROR_INVALID_VALUE;
    if (!sim_current_context())
        return CUDA_ERROR_INVALID_CONTEXT;
    *module = &modules[sim_current_device()];
    (*module)->function.device = sim_current_device();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return CALL(load_module(module, image));
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    CUresult result = CALL(hfunc && hmod && name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE);
    if (result == CUDA_SUCCESS)
        *hfunc = &hmod->function;
    return result;
}

static CUresult launch(CUfunction function, dim3 grid, dim3 block, CUstream stream) {
    if (!function || function->device != sim_current_device())
        return CUDA_ERROR_INVALID_HANDLE;
    if (!sim_launch_fits(grid, block))
        return CUDA_ERROR_INVALID_VALUE;
    /* The two APIs give a launch's errors the same numbers. */
    return (CUresult)sim_launch_dry(stream, &sim_counts.kernel_launches);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra) {
    (void)sharedMemBytes, (void)kernelParams, (void)extra;
    dim3 grid = {gridDimX, gridDimY, gridDimZ}, block = {blockDimX, blockDimY, blockDimZ};
    return CALL(launch(f, grid, block, hStream));
}

#if CUDA_VERSION >= 12090
/* gpusim keeps no log of errors, so the callback is never called. */
CUresult cuLogsRegisterCallback(CUlogsCallback callbackFunc, void *userData,
                                CUlogsCallbackHandle *callback_out) {
    (void)userData;
    if (callback_out)
        *callback_out = (CUlogsCallbackHandle)callbackFunc;
    return callbackFunc ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle callback) {
    return callback ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
#endif
