/* One rank of a group on GPUs. Its GPU must be current for all calls but opening and closing. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_GROUP_H
#define GRADSYNC_BACKEND_CUDA_COMM_GROUP_H

#include "backend/cuda/comm/family.h"
#include "backend/cuda/comm/watchdog.h"

enum {
    GS_SCALARS_AT_ONCE = 4096
};

typedef struct gs_scalars {
    uint64_t hash;
    double values[GS_SCALARS_AT_ONCE];
} gs_scalars;

/* A call of ncclCommDeregister, which runs on a thread of its own. */
typedef struct gs_deregistration {
    pthread_t thread;
    void *handle;
    ncclResult_t result;
    atomic_bool has_ended;
    bool is_left_behind; /* the group failed first, and joins the thread when it closes */
} gs_deregistration;

typedef struct gs_cuda_group {
    gs_backend base;
    gs_context context;
    pthread_mutex_t in_use; /* held in the entries of the table, since any thread may quiesce */
    gs_streams streams;
    gs_cuda_relative relative;
    gs_comm comm;
    gs_watchdog watchdog;
    gs_scalars *host_scalars, *device_scalars;
    void *scratch; /* NULL until it is asked for */
    bool has_kernels, may_recover;
    bool is_connected;      /* it counts among its family's connected members */
    bool registers_staging; /* the program has asked for registered memory */
    bool unverified; /* a transfer has been queued since the last that compares the ranks' calls */
    gs_deferred_free *deferred_frees;
    gs_deferred_free *frees_after_communicator;
    gs_deregistration deregistration;
} gs_cuda_group;

static inline gs_cuda_group *gs_group_of(gs_backend *backend) {
    return (gs_cuda_group *)backend;
}

/* These two enclose each entry of the backend's table. Leave even if entering fails. */
static inline gradsync_status gs_cuda_enter(gs_cuda_group *group, gs_context_guard_kind kind,
                                            gs_context_guard *guard) {
    pthread_mutex_lock(&group->in_use);
    return gs_context_guard_begin(&group->context, kind, guard);
}

static inline gradsync_status gs_cuda_leave(gs_cuda_group *group, gs_context_guard *guard,
                                            gradsync_status status) {
    pthread_mutex_unlock(&group->in_use);
    return gs_context_guard_end(guard, status);
}

gradsync_status gs_cuda_open(const gs_backend_request *request, gs_backend **backend);
void gs_cuda_start_closing(gs_backend *backend);
void gs_cuda_close(gs_backend *backend);
gradsync_status gs_cuda_load_kernels(gs_cuda_group *group);
void gs_cuda_drain(gs_cuda_group *group, cudaStream_t stream);
/* Waits for the queued work, and then destroys the object now or when that has become safe. */
void gs_cuda_free_when_safe(gs_cuda_group *group, gs_deferred_free *entry);
/* Freeing is safe in a collective call that blocks, and when the group closes. */
void gs_cuda_free_deferred(gs_cuda_group *group);

#endif
