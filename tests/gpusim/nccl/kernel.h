/* What one launch of NCCL does on the device. Its functions run without the lock. */
#ifndef GPUSIM_NCCL_KERNEL_H
#define GPUSIM_NCCL_KERNEL_H

#include "core/memory.h"
#include "nccl/mesh.h"

typedef enum task_kind {
    ALL_REDUCE,
    REDUCE_SCATTER,
    ALL_GATHER,
    BROADCAST,
    REDUCE,
    SEND,
    RECEIVE
} task_kind;

typedef struct registration {
    sim_block *block;
    uint64_t begin, end;
    size_t users; /* launches that are queued, or held by a graph */
    bool was_used, was_captured;
} registration;

/* One call. */
typedef struct task {
    task_kind kind;
    const char *name;
    const void *input; /* ignored, with no bytes, where this rank has none */
    void *output;
    size_t input_bytes, output_bytes;
    size_t bytes; /* the call's count, in bytes */
    ncclDataType_t type;
    ncclRedOp_t op;
    int peer;           /* or root */
    bool premultiplies; /* the input is first multiplied by one of the next two */
    uint64_t scalar;
    const void *device_scalar;
    registration *registered[2]; /* of the input and of the output */
    uint64_t registration_key;   /* must be equal on all ranks; 0 if nothing is registered */
} task;

static inline bool task_is_collective(const task *call) {
    return call->kind < SEND;
}

/* A task, and where its buffers' bytes lie. With no input, both are the output's. */
typedef struct bound_task {
    const task *call;
    unsigned char *input, *output;
    uint64_t scalar;
} bound_task;

bound_task kernel_bind_task(const task *call, sim_run *run);

size_t reduce_type_size(ncclDataType_t type);
/* The FP8 types can be moved but not reduced, as on any GPU before sm_90. */
bool reduce_is_fp8(ncclDataType_t type);
/* Copies `bytes` of the task's input, multiplied by its scalar if it has one. */
void reduce_load_input(const bound_task *bound, size_t offset, size_t bytes, unsigned char *into);
/* Reduces `bytes` from each rank, which lie one after another in `copies` and are overwritten.
 * `position` picks the ranks' order, which changes along the buffer. */
void reduce_copies(const task *call, unsigned char *copies, int ranks, size_t bytes,
                   uint64_t position, unsigned char *result);

/* Overwrites the outputs if NCCL has raised the abort flag itself. */
void kernel_spoil_if_flagged(peer_mesh *mesh, const bound_task *tasks, size_t count);

/* Both return false if the launch was aborted, or was paired with different calls on a peer. */
bool run_collectives(peer_mesh *mesh, const bound_task *tasks, size_t count);
bool run_transfers(peer_mesh *mesh, const bound_task *tasks, size_t count);

/* A violation unless the buffers are disjoint, or exactly in place. */
void kernel_check_buffers(const task *tasks, size_t count, int rank);
void kernel_run(peer_mesh *mesh, const task *tasks, size_t count, sim_run *run);

#endif
