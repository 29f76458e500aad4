/* The NCCL communicator. It is non-blocking, since only that kind can be aborted safely. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_COMMUNICATOR_H
#define GRADSYNC_BACKEND_CUDA_COMM_COMMUNICATOR_H

#include "backend/cuda/comm/clique.h"
#include "backend/cuda/comm/connections.h"
#include "backend/cuda/comm/launch_order.h"
#include "backend/cuda/runtime/nccl_table.h"
#include "backend/cuda/runtime/streams.h"

typedef struct gs_comm {
    gs_streams *streams;
    gs_nccl nccl;         /* filled by connecting */
    pthread_mutex_t lock; /* around every call on the handle, since even polling changes it */
    ncclComm_t handle;    /* NULL once it is aborted or destroyed */
    gs_clique *clique;    /* joined by connecting, and left by the owner */
    int rank, ranks;
    bool is_launching;      /* only NCCL may use its stream until a launch succeeds or is aborted */
    gs_launch_order *order; /* shared with related groups */
    bool drains_before_connecting; /* a connection that fails would abort the queued launches */
    gs_connections connections;
    /* The number of communicators on this GPU, or NULL if that does not include this one. */
    _Atomic(atomic_int *) device_count;
} gs_comm;

void gs_comm_init(gs_comm *comm, gs_streams *streams, gs_launch_order *order);
/* Collective. */
gradsync_status gs_comm_connect(gs_comm *comm);
/* For the watchdog. Fails if NCCL has met an error. */
gradsync_status gs_comm_check(gs_comm *comm);
/* Aborting and closing may block for ever, and do not use the control channel. */
void gs_comm_abort(gs_comm *comm);
/* Also follows an abort. Aborts if finalizing fails, or if `given_up` is set meanwhile. */
void gs_comm_close(gs_comm *comm, const atomic_bool *given_up);

/* An in-place collective. The fields mean what they do in the public call of that kind. */
typedef struct gs_collective {
    gs_call_kind kind;
    void *data;
    size_t count;
    gradsync_dtype dtype;
    gradsync_op op; /* AVERAGE only sums */
    int root;
    const void *terms; /* the input of an all-reduce that is not in place */
} gs_collective;

static inline gs_collective gs_summing(void *data, size_t count, gradsync_dtype dtype) {
    return (gs_collective){GS_CALL_ALL_REDUCE, data, count, dtype, GRADSYNC_SUM, 0, NULL};
}

/* One NCCL group on the NCCL stream. Nothing else may come between open and launch, which reports
 * the first error. */
typedef struct gs_batch {
    gs_comm *comm;
    bool started;
    ncclResult_t result;
    /* These three serve drains_before_connecting. */
    uint64_t shape; /* a hash of the collectives; 0 if there are none */
    bool may_connect;
    gradsync_status status;
} gs_batch;

gs_batch gs_batch_open(gs_comm *comm);
void gs_batch_add(gs_batch *batch, gs_collective collective);
void gs_batch_send(gs_batch *batch, int peer, const void *outgoing, size_t bytes);
void gs_batch_receive(gs_batch *batch, int peer, void *incoming, size_t bytes);
void gs_batch_swap(gs_batch *batch, int peer, const void *outgoing, void *incoming, size_t bytes);
/* Returns once the work is on the stream, so that an event recorded there stands for it. */
gradsync_status gs_batch_launch(gs_batch *batch);

/* A batch of one. */
gradsync_status gs_comm_run(gs_comm *comm, gs_collective collective);

#endif
