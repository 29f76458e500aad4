/* What a recovery needs of a rank's GPU, apart from its reducers. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_RECOVERY_H
#define GRADSYNC_BACKEND_CUDA_COMM_RECOVERY_H

#include "backend/cuda/comm/group.h"

gradsync_status gs_cuda_await_idle(gs_cuda_group *group, gs_interrupt *interrupt,
                                   cudaStream_t stream);
gradsync_status gs_cuda_array_checksums(gs_cuda_group *group, const gs_array *arrays, size_t count,
                                        uint64_t *checksums);

#endif
