/* The symbol of the CUDA module, and the libraries of NVIDIA's that it needs. */
#ifndef GRADSYNC_BACKEND_CUDA_MODULE_H
#define GRADSYNC_BACKEND_CUDA_MODULE_H

#include "backend/backend.h"
#include "base/library.h"

/* The module's only exported symbol. */
extern const gs_cuda_module gradsync_cuda_module;

/* The runtime that the module uses. Until the module is loaded, the one that would be tried first.
 */
const gs_library *gs_cuda_runtime(void);

/* The build's definitions say where it found NVIDIA's libraries. */
static const gs_library gs_cublas_library = {"cuBLAS, which WIRE_LOW_RANK needs,",
                                             "libcublas.so." GS_TEXT(GRADSYNC_CUDA_MAJOR),
                                             GRADSYNC_CUBLAS_DIRECTORY, GRADSYNC_ERR_CUDA, NULL};
static const gs_library gs_nccl_library = {"NCCL", "libnccl.so.2", GRADSYNC_NCCL_DIRECTORY,
                                           GRADSYNC_ERR_NCCL, "ncclGetErrorString"};

#endif
