/* cuBLAS, which is opened only when it is needed: loading it takes 0.1 s and 200 MB. */
#ifndef GRADSYNC_BACKEND_CUDA_RUNTIME_CUBLAS_H
#define GRADSYNC_BACKEND_CUDA_RUNTIME_CUBLAS_H

#include "backend/cuda/runtime/runtime.h"
#include "base/library.h"

#include <cublas_v2.h>

#define GS_CUBLAS_FUNCTIONS(X)                                                                     \
    X(cublasCreate)                                                                                \
    X(cublasDestroy)                                                                               \
    X(cublasSetStream)                                                                             \
    X(cublasSetWorkspace)                                                                          \
    X(cublasSgemmStridedBatched)                                                                   \
    X(cublasGetStatusString)

/* Starts zeroed. */
typedef struct gs_cublas {
    cublasHandle_t handle;
    GS_CUBLAS_FUNCTIONS(GS_FUNCTION_POINTER)
} gs_cublas;

gradsync_status gs_cublas_open(gs_cublas *cublas);
void gs_cublas_close(gs_cublas *cublas);
gradsync_status gs_cublas_bind(gs_cublas *cublas, cudaStream_t stream, void *workspace,
                               size_t bytes);

/* Column-major matrices, evenly spaced. */
typedef struct gs_operand {
    float *first;
    int rows, columns;
    long long stride;
} gs_operand;

/* product = a b, or a^T b, `count` times. */
gradsync_status gs_cublas_multiply(gs_cublas *cublas, gs_operand a, bool transposed, gs_operand b,
                                   gs_operand product, int count);

#endif
