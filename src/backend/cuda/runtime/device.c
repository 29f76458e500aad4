/* A rank's GPU: choosing it, making it current, allocating on it, and CUDA's errors. */
#include "backend/cuda/runtime/runtime.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char *advice_on(cudaError_t error) {
    switch (error) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
        return "; build gradsync with this GPU in GRADSYNC_ARCHITECTURES";
    case cudaErrorIllegalAddress:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure:
        return "; any earlier kernel may be the cause, and compute-sanitizer finds it";
    default:
        return "";
    }
}

gradsync_status gs_cuda_failure(cudaError_t error, const char *call) {
    /* Clear the runtime's last error, which the application would blame on its own next launch. */
    (void)cudaGetLastError();
    return gs_error(error == cudaErrorMemoryAllocation ? GRADSYNC_ERR_MEMORY : GRADSYNC_ERR_CUDA,
                    "%.*s gave %s (%s)%s", (int)strcspn(call, "("), call, cudaGetErrorName(error),
                    cudaGetErrorString(error), advice_on(error));
}

gradsync_status gs_device_probe(int needed_devices) {
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaSuccess && count >= needed_devices)
        return GRADSYNC_OK;
    char setting[256] = "";
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible)
        snprintf(setting, sizeof setting, ", and CUDA_VISIBLE_DEVICES is \"%.200s\"", visible);
    if (error == cudaSuccess && count > 0)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "%d ranks need a GPU each, but there are %d%s",
                        needed_devices, count, setting);
    return gs_error(GRADSYNC_ERR_CUDA,
                    "there is no GPU to use (%s)%s; to run without one, set memory to "
                    "GRADSYNC_MEMORY_HOST",
                    cudaGetErrorString(error == cudaSuccess ? cudaErrorNoDevice : error), setting);
}

/* The modulo serves launchers that show each rank only its own GPU. If it gives two ranks one GPU,
 * gs_device_require_distinct() names both. */
gradsync_status gs_device_choose(int local_rank, int *device) {
    int count = 0;
    if (local_rank < 0) {
        GS_CUDA(cudaGetDevice(device));
    } else {
        GS_CUDA(cudaGetDeviceCount(&count));
        *device = count > 0 ? local_rank % count : 0;
    }
    return GS_CUDA_STATUS(cudaSetDevice(*device));
}

/* ---- One rank on each GPU -------------------------------------------------------------------- */

typedef struct gpu_identity {
    char host[128], boot[40], bus[24];
    int rank;
} gpu_identity;

/* NCCL tells machines apart by NCCL_HOSTID, or else by name and boot. */
static gradsync_status identify_gpu(int device, gpu_identity *mine) {
    if (!gs_read_variable("NCCL_HOSTID", mine->host, sizeof mine->host)) {
        (void)gethostname(mine->host, sizeof mine->host - 1);
        FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
        if (boot) {
            (void)!fread(mine->boot, 1, sizeof mine->boot - 1, boot);
            fclose(boot);
        }
    }
    return GS_CUDA_STATUS(cudaDeviceGetPCIBusId(mine->bus, sizeof mine->bus, device));
}

static int by_gpu(const gpu_identity *a, const gpu_identity *b) {
    return memcmp(a, b, offsetof(gpu_identity, rank));
}

static int by_gpu_then_rank(const void *a, const void *b) {
    int order = by_gpu(a, b);
    return order ? order : ((const gpu_identity *)a)->rank - ((const gpu_identity *)b)->rank;
}

static gradsync_status refuse_shared_gpu(gs_control *control, gpu_identity *identities,
                                         size_t count) {
    char allowed[8];
    if (gs_read_variable("NCCL_MULTI_RANK_GPU_ENABLE", allowed, sizeof allowed) && *allowed == '1')
        return GRADSYNC_OK;
    qsort(identities, count, sizeof *identities, by_gpu_then_rank);
    for (const gpu_identity *one = identities; one + 1 < identities + count; one++)
        if (by_gpu(one, one + 1) == 0)
            return gs_control_fail(control, GRADSYNC_ERR_CUDA,
                                   "rank %d and rank %d both have GPU %.23s of %.127s; start at "
                                   "most one rank per GPU, and check CUDA_VISIBLE_DEVICES",
                                   one->rank, one[1].rank, one->bus, one->host);
    return GRADSYNC_OK;
}

gradsync_status gs_device_require_distinct(gs_control *control, int device) {
    const gs_rank_info *rank_info = gs_control_rank_info(control);
    gpu_identity mine = {.rank = gs_own_job_rank(control)};
    GS_TRY(identify_gpu(device, &mine));
    if (rank_info->rank != 0)
        return gs_control_gather(control, &mine, sizeof mine, NULL);
    gpu_identity *identities = malloc((size_t)rank_info->size * sizeof *identities);
    if (!identities)
        return gs_out_of_memory("the list of GPUs");
    gradsync_status status = gs_control_gather(control, &mine, sizeof mine, identities);
    if (status == GRADSYNC_OK)
        status = refuse_shared_gpu(control, identities, (size_t)rank_info->size);
    free(identities);
    return status;
}

/* ---- Memory ---------------------------------------------------------------------------------- */

gradsync_status gs_device_check_memory(int device, const void *data) {
    struct cudaPointerAttributes found;
    GS_CUDA(cudaPointerGetAttributes(&found, data));
    if (found.type != cudaMemoryTypeDevice && found.type != cudaMemoryTypeManaged)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "in host memory, but the group is on GPU %d; use device memory, or a group "
                        "with GRADSYNC_MEMORY_HOST",
                        device);
    if (found.type == cudaMemoryTypeDevice && found.device != device)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "on GPU %d, but the group is on GPU %d",
                        found.device, device);
    return GRADSYNC_OK;
}

gradsync_status gs_device_allocate(void **memory, size_t bytes, const char *what) {
    gradsync_status status = GS_CUDA_STATUS(cudaMalloc(memory, bytes));
    if (status == GRADSYNC_OK)
        return status;
    *memory = NULL;
    return gs_error(status, "%s, asked for %zu bytes of GPU memory for %s", gradsync_last_error(),
                    bytes, what);
}

gradsync_status gs_device_allocate_mapped(void **memory, size_t bytes) {
    void *block = NULL;
    GS_CUDA(cudaHostAlloc(&block, bytes, cudaHostAllocMapped));
    *memory = memset(block, 0, bytes);
    return GRADSYNC_OK;
}

/* ---- Contexts -------------------------------------------------------------------------------- */

/* Driver functions come through the runtime, so the module loads on a machine without a driver.
 * The newer call came in 12.5, but a build must load beside any runtime of its major version. */
static gradsync_status find_in_driver(const char *name, void *function) {
    void *found = NULL;
#if CUDART_VERSION >= 13000
    GS_CUDA(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, NULL));
#else
    GS_CUDA(cudaGetDriverEntryPoint(name, &found, cudaEnableDefault, NULL));
#endif
    memcpy(function, &found, sizeof found);
    return found ? GRADSYNC_OK : gs_error(GRADSYNC_ERR_CUDA, "the CUDA driver lacks %s", name);
}

static gradsync_status driver_status(CUresult result, const char *call) {
    return result == CUDA_SUCCESS
               ? GRADSYNC_OK
               : gs_error(GRADSYNC_ERR_CUDA, "%s gave CUDA driver error %d", call, (int)result);
}

gradsync_status gs_context_find(gs_context *context) {
    GS_TRY(find_in_driver("cuCtxGetCurrent", &context->get_current));
    GS_TRY(find_in_driver("cuCtxPushCurrent", &context->push));
    GS_TRY(find_in_driver("cuCtxPopCurrent", &context->pop));
    return driver_status(context->get_current(&context->handle), "cuCtxGetCurrent");
}

gradsync_status gs_context_switch(const gs_context *context, gs_context_guard_kind kind,
                                  gs_context_guard *guard) {
    CUcontext current = NULL;
    GS_TRY(driver_status(context->get_current(&current), "cuCtxGetCurrent"));
    if (current != context->handle) {
        GS_TRY(driver_status(context->push(context->handle), "cuCtxPushCurrent"));
        guard->pop = context->pop;
    }
    if (kind == GS_GUARD_FOR_BLOCKING) {
        GS_CUDA(cudaThreadExchangeStreamCaptureMode(&guard->mode));
        guard->relaxed = true;
    }
    return GRADSYNC_OK;
}

gradsync_status gs_context_restore(gs_context_guard *guard, gradsync_status status) {
    CUcontext ours;
    cudaError_t error =
        guard->relaxed ? cudaThreadExchangeStreamCaptureMode(&guard->mode) : cudaSuccess;
    CUresult result = guard->pop ? guard->pop(&ours) : CUDA_SUCCESS;
    GS_TRY(status);
    GS_TRY(gs_cuda_status(error, "cudaThreadExchangeStreamCaptureMode"));
    return driver_status(result, "cuCtxPopCurrent");
}
