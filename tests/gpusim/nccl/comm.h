/* Communicators, and the groups of calls that are made on them. Sources in brackets are
 * NCCL 2.28's. Every function here needs the lock. */
#ifndef GPUSIM_NCCL_COMM_H
#define GPUSIM_NCCL_COMM_H

#include "cudart/runtime.h"
#include "nccl/kernel.h"
#include "nccl/version.h"

typedef enum job_kind {
    JOB_NONE,
    JOB_INIT,
    JOB_LAUNCH,
    JOB_FINALIZE,
    JOB_FREE
} job_kind;

typedef struct user_operator {
    ncclRedOp_t op;
    ncclDataType_t type;
    uint64_t scalar;
    const void *device_scalar; /* replaces the scalar, and is read when the kernel runs */
} user_operator;

typedef struct ncclComm {
    peer_mesh mesh;
    int device;
    bool blocking, has_joined, finalized, aborted;
    bool retired, mesh_is_closed; /* a retired one waits to be freed with its clique */

    /* The job is put together in a group, then runs, and is over when the caller learns so. */
    job_kind job;
    const char *job_name;
    SIM_LIST(task) tasks;
    SIM_LIST(sim_stream *) streams;
    bool grouped, running, unconfirmed;
    unsigned polls_left;
    ncclResult_t job_result, error;

    size_t callers; /* calls under way, which are all one thread's, as is an open group */
    pthread_t thread;

    uint32_t connected_algorithms;
    bool *connected_peers; /* for each peer, to send and to receive */
    sim_command *last_launch;
    size_t live_launches; /* queued, or held by a graph */
    SIM_LIST(registration *) registrations;
    SIM_LIST(user_operator) operators;
} communicator;

bool variable_is(const char *variable, const char *value);

/* This is signalled when a job or a launch ends. */
extern pthread_cond_t comm_changed;

/* Sets what ncclGetLastError returns. */
ncclResult_t comm_fail(ncclResult_t error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Whether the call that this thread has just entered is to fail. */
ncclResult_t comm_injected_failure(void);

/* Claims a communicator for this thread until comm_leave. */
void comm_enter(communicator *self);
void comm_leave(communicator *self);
/* A violation if the caller does not know the communicator's last job to be over. */
void comm_check_confirmed(const communicator *self);
/* The same, and returns the communicator's error. */
ncclResult_t comm_check_ready(communicator *self);
/* What init or a launch returns when it could not connect. A lost peer makes it wait for an abort,
 * with the lock dropped, unless GPUSIM_NCCL_PEER_ERROR is set. */
ncclResult_t comm_connection_failure(communicator *self);
/* Fails if GPUSIM_NCCL_SMALL_SHM is set at this moment, so that a test can fail a later connection.
 */
ncclResult_t comm_open_shared_memory(void);
void comm_release_streams(communicator *self);
/* Runs the job here if it need not wait, and else on a thread. */
void comm_start_job(communicator *self);
void comm_await_job(communicator *self);
/* Frees nothing until it has been called for all of the process's ranks of that communicator. */
void comm_free(communicator *self);

void group_start(void);
/* Makes the communicator's job part of this thread's open group. */
ncclResult_t group_add(communicator *self, job_kind job);
/* `result` is that of the call which opened the group. The outermost end starts the jobs. */
ncclResult_t group_end(ncclResult_t result);

/* Fills in the task's registrations. */
void registrations_find(const communicator *self, task *call);
void registrations_note_launch(const task *call, bool captured);
void registrations_free(communicator *self);
/* Returns NULL unless the communicator has such an operator. */
user_operator *operator_find(const communicator *self, ncclRedOp_t op);

/* Whether the tasks use an algorithm or a peer for the first time. */
bool launch_needs_connections(const communicator *self);
/* An aborted or freed communicator no longer competes with others for its device. */
void launch_forget(const communicator *self);
/* Queues the tasks as one launch. The lock is dropped while they connect. */
ncclResult_t launch_tasks(communicator *self);

#endif
