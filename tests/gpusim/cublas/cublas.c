/* Handles and routines. Sources in brackets are sections of the cuBLAS manual. */
#include "cublas/product.h"
#include "cudart/runtime.h"

#include <cublas_v2.h>
#include <stdlib.h>

struct cublasContext {
    int device;
    cudaStream_t stream;
    void *workspace;
    size_t workspace_bytes;
    cublasMath_t math_mode;
};

typedef enum routine {
    GEMM,
    BATCHED_GEMM,
    GEMM_EX,
    GEMV,
    AXPY,
    ROUTINES
} routine;

static bool loaded[SIM_MAX_DEVICES][ROUTINES];

/* The body of a call on a handle. `action` runs under the lock unless the call is refused. */
#define CALL(action) NAMED_CALL(__func__, action)
#define NAMED_CALL(name, action)                                                                   \
    (enter(name, handle)                                                                           \
         ? leave(action)                                                                           \
         : leave(handle ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_NOT_INITIALIZED))

static bool enter(const char *call, cublasHandle_t handle) {
    sim_enter(call);
    if (handle)
        sim_handle_check(SIM_CUBLAS_HANDLE, handle);
    return handle && !sim_inject_failure();
}

static cublasStatus_t leave(cublasStatus_t status) {
    sim_unlock();
    return status;
}

/* Creating a handle allocates, which a capture forbids. */
cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    sim_enter(__func__);
    if (!handle || sim_driver_error() != cudaSuccess || sim_inject_failure() ||
        sim_capture_check_unsafe() != cudaSuccess)
        return leave(CUBLAS_STATUS_NOT_INITIALIZED);
    *handle = sim_allocate(sizeof **handle);
    (*handle)->device = sim_current_device();
    sim_make_current((*handle)->device);
    sim_handle_add(SIM_CUBLAS_HANDLE, *handle);
    sim_counts.allocations++;
    return leave(CUBLAS_STATUS_SUCCESS);
}

/* Destroying a handle synchronises the device [cublasDestroy], and frees it even when made to fail.
 */
cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    bool allowed = enter(__func__, handle);
    if (!handle)
        return leave(CUBLAS_STATUS_NOT_INITIALIZED);
    sim_handle_remove(SIM_CUBLAS_HANDLE, handle);
    sim_capture_interrupt(handle->device, false);
    sim_device_synchronize(handle->device);
    free(handle);
    return leave(allowed ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED);
}

/* Setting the stream "unconditionally resets the cuBLAS library workspace" [cublasSetWorkspace]. */
static cublasStatus_t set_stream(cublasHandle_t handle, cudaStream_t stream) {
    *handle = (struct cublasContext){
        .device = handle->device, .stream = stream, .math_mode = handle->math_mode};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
    return CALL(set_stream(handle, streamId));
}

static cublasStatus_t set_workspace(cublasHandle_t handle, void *workspace, size_t bytes) {
    if ((uintptr_t)workspace % 256 != 0)
        return CUBLAS_STATUS_INVALID_VALUE;
    handle->workspace = workspace;
    handle->workspace_bytes = bytes;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace,
                                  size_t workspaceSizeInBytes) {
    return CALL(set_workspace(handle, workspace, workspaceSizeInBytes));
}

/* Every mode allows full precision. */
static cublasStatus_t copy_mode(cublasMath_t *target, cublasMath_t mode) {
    if (!target || (int)mode < 0)
        return CUBLAS_STATUS_INVALID_VALUE;
    *target = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    return CALL(copy_mode(&handle->math_mode, mode));
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) {
    return CALL(copy_mode(mode, handle->math_mode));
}

cublasStatus_t cublasGetVersion(cublasHandle_t handle, int *version) {
    (void)handle;
    if (!version)
        return CUBLAS_STATUS_INVALID_VALUE;
    *version = CUBLAS_VERSION;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    switch (status) {
    case CUBLAS_STATUS_SUCCESS:
        return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED:
        return "the library was not initialized";
    case CUBLAS_STATUS_INVALID_VALUE:
        return "a value is invalid";
    case CUBLAS_STATUS_EXECUTION_FAILED:
        return "the function failed to launch on the GPU";
    default:
        return "unknown status";
    }
}

static void check_device(cublasHandle_t handle) {
    if (handle->device != sim_current_device())
        sim_violation("%s: the handle is device %d's, but device %d is current [cuBLAS, cuBLAS "
                      "Context]",
                      sim_call_name(), handle->device, sim_current_device());
}

static cublasStatus_t enqueue_dry(cublasHandle_t handle) {
    check_device(handle);
    return sim_launch_dry(handle->stream, &sim_counts.cublas_calls) == cudaSuccess
               ? CUBLAS_STATUS_SUCCESS
               : CUBLAS_STATUS_EXECUTION_FAILED;
}

/* Every product that PyTorch asks for comes here, whatever its types: see torch/write_stubs.py. */
cublasStatus_t gpusim_dry_product(const char *name, cublasHandle_t handle);
cublasStatus_t gpusim_dry_product(const char *name, cublasHandle_t handle) {
    return NAMED_CALL(name, enqueue_dry(handle));
}

/* Without a workspace of its own a captured call may add allocation nodes [CUDA Graphs Support]. */
static cublasStatus_t enqueue(cublasHandle_t handle, routine which, product plan) {
    check_device(handle);
    sim_stream *stream;
    if (sim_stream_use(handle->stream, handle->device, &stream) != cudaSuccess ||
        stream->device != handle->device)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    if (plan.c.rows == 0 || plan.c.columns == 0 || plan.batches == 0)
        return CUBLAS_STATUS_SUCCESS;
    if (!loaded[handle->device][which]) {
        loaded[handle->device][which] = true;
        sim_load_lazily(handle->device);
    }
    sim_stream_make_room(stream);
    sim_counts.allocations += stream->capture && !handle->workspace;
    plan.work = (sim_work){
        .name = sim_call_name(), .run = product_run, .counter = &sim_counts.cublas_calls};
    plan.workspace = handle->workspace;
    plan.workspace_bytes = handle->workspace_bytes;
    product *queued = sim_allocate(sizeof *queued);
    *queued = plan;
    return sim_stream_enqueue(stream, &queued->work) == cudaSuccess
               ? CUBLAS_STATUS_SUCCESS
               : CUBLAS_STATUS_EXECUTION_FAILED;
}

/* An argument as the caller gives it: column-major, before any transposition. */
typedef struct operand {
    const void *address;
    cublasOperation_t operation;
    int leading;
    long long batch_step;
    cudaDataType type;
} operand;

static bool describe(const operand *given, int rows, int columns, matrix *shape) {
    bool plain = given->operation == CUBLAS_OP_N;
    if ((given->type != CUDA_R_32F && given->type != CUDA_R_16BF) || given->batch_step < 0)
        sim_violation("%s: type %d with stride %lld is not simulated", sim_call_name(),
                      (int)given->type, given->batch_step);
    if (!given->address && rows > 0 && columns > 0)
        sim_violation("%s: a matrix is NULL", sim_call_name());
    *shape = (matrix){.address = given->address,
                      .rows = (size_t)rows,
                      .columns = (size_t)columns,
                      .row_step = plain ? 1 : (size_t)given->leading,
                      .column_step = plain ? (size_t)given->leading : 1,
                      .batch_step = (size_t)given->batch_step,
                      .bf16 = given->type == CUDA_R_16BF};
    return (unsigned)given->operation <= CUBLAS_OP_C && rows >= 0 && columns >= 0 &&
           given->leading >= 1 && given->leading >= (plain ? rows : columns);
}

static cublasStatus_t gemm(cublasHandle_t handle, routine which, int m, int n, int k, int batches,
                           const float *alpha, const float *beta, const operand given[3]) {
    product plan = {.batches = (size_t)batches};
    if (!alpha || !beta || batches < 0 || !describe(&given[0], m, k, &plan.a) ||
        !describe(&given[1], k, n, &plan.b) || !describe(&given[2], m, n, &plan.c))
        return CUBLAS_STATUS_INVALID_VALUE;
    if (plan.a.bf16 != plan.b.bf16 || (plan.c.bf16 && !plan.a.bf16))
        return CUBLAS_STATUS_NOT_SUPPORTED; /* [cublasGemmEx] */
    plan.alpha = *alpha;
    plan.beta = *beta;
    return enqueue(handle, which, plan);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t transa,
                           cublasOperation_t transb, int m, int n, int k, const float *alpha,
                           const float *A, int lda, const float *B, int ldb, const float *beta,
                           float *C, int ldc) {
    operand given[] = {{A, transa, lda, 0, CUDA_R_32F},
                       {B, transb, ldb, 0, CUDA_R_32F},
                       {C, CUBLAS_OP_N, ldc, 0, CUDA_R_32F}};
    return CALL(gemm(handle, GEMM, m, n, k, 1, alpha, beta, given));
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t transa,
                                         cublasOperation_t transb, int m, int n, int k,
                                         const float *alpha, const float *A, int lda,
                                         long long strideA, const float *B, int ldb,
                                         long long strideB, const float *beta, float *C, int ldc,
                                         long long strideC, int batchCount) {
    operand given[] = {{A, transa, lda, strideA, CUDA_R_32F},
                       {B, transb, ldb, strideB, CUDA_R_32F},
                       {C, CUBLAS_OP_N, ldc, strideC, CUDA_R_32F}};
    return CALL(gemm(handle, BATCHED_GEMM, m, n, k, batchCount, alpha, beta, given));
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void *alpha,
                            const void *A, cudaDataType Atype, int lda, const void *B,
                            cudaDataType Btype, int ldb, const void *beta, void *C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo) {
    (void)algo;
    if (computeType != CUBLAS_COMPUTE_32F && computeType != CUBLAS_COMPUTE_32F_PEDANTIC)
        sim_violation("cublasGemmEx: compute type %d is not simulated", (int)computeType);
    operand given[] = {
        {A, transa, lda, 0, Atype}, {B, transb, ldb, 0, Btype}, {C, CUBLAS_OP_N, ldc, 0, Ctype}};
    return CALL(gemm(handle, GEMM_EX, m, n, k, 1, alpha, beta, given));
}

static matrix vector(const float *address, size_t length, int step) {
    if (!address || step < 0)
        sim_violation("%s: a vector is NULL, or runs backwards, which is not simulated",
                      sim_call_name());
    return (matrix){.address = address, .rows = length, .columns = 1, .row_step = (size_t)step};
}

static cublasStatus_t gemv(cublasHandle_t handle, const operand *a, int m, int n,
                           const float *alpha, const float *x, int incx, const float *beta,
                           float *y, int incy) {
    bool plain = a->operation == CUBLAS_OP_N;
    product plan = {.batches = 1};
    if (!alpha || !beta || !incx || !incy || !describe(a, plain ? m : n, plain ? n : m, &plan.a))
        return CUBLAS_STATUS_INVALID_VALUE;
    if (m == 0 || n == 0)
        return CUBLAS_STATUS_SUCCESS;
    plan.b = vector(x, plan.a.columns, incx);
    plan.c = vector(y, plan.a.rows, incy);
    plan.alpha = *alpha;
    plan.beta = *beta;
    return enqueue(handle, GEMV, plan);
}

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t trans, int m, int n,
                           const float *alpha, const float *A, int lda, const float *x, int incx,
                           const float *beta, float *y, int incy) {
    operand a = {A, trans, lda, 0, CUDA_R_32F};
    return CALL(gemv(handle, &a, m, n, alpha, x, incx, beta, y, incy));
}

static cublasStatus_t axpy(cublasHandle_t handle, int n, const float *alpha, const float *x,
                           int incx, float *y, int incy) {
    if (!alpha)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (n <= 0)
        return CUBLAS_STATUS_SUCCESS;
    return enqueue(handle, AXPY,
                   (product){.a = vector(x, (size_t)n, incx),
                             .b = {.rows = 1, .columns = 1},
                             .c = vector(y, (size_t)n, incy),
                             .alpha = *alpha,
                             .beta = 1,
                             .batches = 1});
}

cublasStatus_t cublasSaxpy(cublasHandle_t handle, int n, const float *alpha, const float *x,
                           int incx, float *y, int incy) {
    return CALL(axpy(handle, n, alpha, x, incx, y, incy));
}
