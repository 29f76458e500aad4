/* Entry points that NVIDIA's headers declare only to nvcc, or only under other names. */
#ifndef GPUSIM_CUDART_HIDDEN_H
#define GPUSIM_CUDART_HIDDEN_H

#include <cuda_runtime_api.h>

/* [crt/host_runtime.h and crt/device_functions.h] */
void **__cudaRegisterFatBinary(void *wrapper);
void __cudaRegisterFatBinaryEnd(void **handle);
void __cudaUnregisterFatBinary(void **handle);
char __cudaInitModule(void **handle);
void __cudaRegisterFunction(void **handle, const char *stub, char *function, const char *name,
                            int thread_limit, uint3 *thread, uint3 *block, dim3 *block_size,
                            dim3 *grid_size, int *warp_size);
void __cudaRegisterVar(void **handle, char *variable, char *address, const char *name, int external,
                       size_t bytes, int constant, int global);
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream);
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void *stream);
cudaError_t __cudaGetKernel(const void **kernel_handle, const void *stub);
cudaError_t __cudaLaunchKernel(const void *kernel_handle, dim3 grid, dim3 block, void **arguments,
                               size_t shared_bytes, cudaStream_t stream);

/* What CUDA_API_PER_THREAD_DEFAULT_STREAM makes of the calls that take no stream. */
cudaError_t cudaMemcpy_ptds(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind);
cudaError_t cudaMemset_ptds(void *devPtr, int value, size_t count);

#endif
