/* NCCL, which is opened by the first group that communicates. */
#ifndef GRADSYNC_BACKEND_CUDA_RUNTIME_NCCL_TABLE_H
#define GRADSYNC_BACKEND_CUDA_RUNTIME_NCCL_TABLE_H

#include "base/library.h"

#include <nccl.h>

/* Each of these must exist in the oldest supported NCCL. */
#define GS_NCCL_FUNCTIONS(X)                                                                       \
    X(ncclGetVersion)                                                                              \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommCount)                                                                               \
    X(ncclCommUserRank)                                                                            \
    X(ncclCommCuDevice)                                                                            \
    X(ncclCommFinalize)                                                                            \
    X(ncclCommDestroy)                                                                             \
    X(ncclCommAbort)                                                                               \
    X(ncclMemAlloc)                                                                                \
    X(ncclMemFree)                                                                                 \
    X(ncclCommRegister)                                                                            \
    X(ncclCommDeregister)                                                                          \
    X(ncclGroupStart)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclAllReduce)                                                                               \
    X(ncclBroadcast)                                                                               \
    X(ncclReduceScatter)                                                                           \
    X(ncclAllGather)                                                                               \
    X(ncclSend)                                                                                    \
    X(ncclRecv)

/* The first version with each behaviour. */
enum {
    /* A connection that fails leaves queued kernels alone, where it raised their abort flag
     * [2.27.7 and 2.28.3 group.cc: asyncJobLaunch]. */
    GS_NCCL_CONNECTS_WITHOUT_ABORTING = 22800,
    /* A launch on registered buffers can meet the machine's other ranks in a barrier, and that no
     * longer ends at an abort [2.28.3 misc/shmutils.cc: ncclShmemAllgather]. */
    GS_NCCL_BARRIER_IGNORES_ABORT = 22800
};

/* The arguments of "%d.%d.%d". Up to 2.8, NCCL gave the minor version one digit. */
#define GS_NCCL_VERSION_PARTS(code)                                                                \
    (code) < 10000 ? (code) / 1000 : (code) / 10000, (code) / 100 % ((code) < 10000 ? 10 : 100),   \
        (code) % 100

typedef struct gs_nccl {
    int version; /* of the loaded library, which may differ from the header's */
    GS_NCCL_FUNCTIONS(GS_FUNCTION_POINTER)
} gs_nccl;

/* Fails if NCCL is missing or too old. */
gradsync_status gs_nccl_open(gs_nccl *nccl);

#endif
