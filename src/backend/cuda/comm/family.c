/* Communicators that depend on each other: those of related groups, and those of one process. */
#include "backend/cuda/comm/comm.h"
#include "base/system.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* ---- Related groups -------------------------------------------------------------------------- */

/* A bucket of an open step may wait for ranks that wait for this one, so the wait is short. */
static const double idle_wait_s = 1;

gradsync_status gs_cuda_family_join(gs_cuda_relative *member, const gs_cuda_relative *parent,
                                    gs_streams *streams) {
    gs_cuda_family *family = parent ? parent->family : calloc(1, sizeof *family);
    if (!family)
        return gs_out_of_memory("the CUDA backend");
    if (!parent)
        pthread_mutex_init(&family->lock, NULL);
    pthread_mutex_lock(&family->lock);
    *member = (gs_cuda_relative){family, streams, family->members};
    family->members = member;
    pthread_mutex_unlock(&family->lock);
    return parent ? gs_launch_order_start(&family->order) : GRADSYNC_OK;
}

void gs_cuda_family_leave(gs_cuda_relative *member) {
    gs_cuda_family *family = member->family;
    if (!family)
        return;
    pthread_mutex_lock(&family->lock);
    gs_cuda_relative **link = &family->members;
    while (*link != member)
        link = &(*link)->next;
    *link = member->next;
    bool was_last = !family->members;
    pthread_mutex_unlock(&family->lock);
    if (!was_last)
        return;
    gs_launch_order_destroy(&family->order);
    pthread_mutex_destroy(&family->lock);
    free(family);
}

bool gs_cuda_family_becomes_idle(const gs_cuda_family *family) {
    for (double deadline = gs_running_time() + idle_wait_s;
         gs_launch_order_query(&family->order) == cudaErrorNotReady; gs_sleep(0.0002))
        if (gs_running_time() > deadline)
            return false;
    return true;
}

void gs_cuda_family_publish_failure(gs_cuda_family *family) {
    pthread_mutex_lock(&family->lock);
    for (gs_cuda_relative *member = family->members; member; member = member->next)
        gs_streams_fail(member->streams);
    pthread_mutex_unlock(&family->lock);
}

/* ---- The order of launches ------------------------------------------------------------------- */

gradsync_status gs_launch_order_create(gs_launch_order *order) {
    if (order->last)
        return GRADSYNC_OK;
    order->capture_id = ULLONG_MAX;
    if (!order->last_in_capture)
        GS_CUDA(cudaEventCreateWithFlags(&order->last_in_capture, cudaEventDisableTiming));
    return GS_CUDA_STATUS(cudaEventCreateWithFlags(&order->last, cudaEventDisableTiming));
}

gradsync_status gs_launch_order_start(gs_launch_order *order) {
    GS_TRY(gs_launch_order_create(order));
    order->is_started = true;
    return GRADSYNC_OK;
}

void gs_launch_order_destroy(gs_launch_order *order) {
    if (order->last)
        (void)cudaEventDestroy(order->last);
    if (order->last_in_capture)
        (void)cudaEventDestroy(order->last_in_capture);
}

gradsync_status gs_launch_order_follow(const gs_launch_order *order, const gs_streams *streams) {
    if (!order->is_started && !streams->captured)
        return GRADSYNC_OK;
    if (streams->captured && streams->capture_id == order->capture_id)
        return GS_CUDA_STATUS(cudaStreamWaitEvent(streams->nccl, order->last_in_capture, 0));
    return GS_CUDA_STATUS(cudaStreamWaitEvent(streams->nccl, order->last,
                                              streams->captured ? cudaEventWaitExternal : 0));
}

gradsync_status gs_launch_order_record(gs_launch_order *order, const gs_streams *streams) {
    if (!order->is_started && !streams->captured)
        return GRADSYNC_OK;
    if (!streams->captured)
        return GS_CUDA_STATUS(cudaEventRecord(order->last, streams->nccl));
    order->capture_id = streams->capture_id;
    GS_CUDA(cudaEventRecordWithFlags(order->last, streams->nccl, cudaEventRecordExternal));
    return GS_CUDA_STATUS(cudaEventRecord(order->last_in_capture, streams->nccl));
}

cudaError_t gs_launch_order_query(const gs_launch_order *order) {
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaError_t error = order->last ? cudaThreadExchangeStreamCaptureMode(&mode) : cudaSuccess;
    if (!order->last || error != cudaSuccess)
        return error;
    cudaError_t state = cudaEventQuery(order->last);
    error = cudaThreadExchangeStreamCaptureMode(&mode);
    return error == cudaSuccess ? state : error;
}

/* ---- Ranks in one process -------------------------------------------------------------------- */

struct gs_clique {
    ncclUniqueId id;
    int ranks;
    gs_deferred_free *frees;
    gs_clique *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static gs_clique *cliques;

void gs_deferred_free_all(gs_deferred_free **list) {
    while (*list) {
        gs_deferred_free *entry = *list;
        *list = entry->next;
        entry->destroy(entry->object);
    }
}

static gs_clique **find(const ncclUniqueId *id) {
    gs_clique **link = &cliques;
    while (*link && memcmp(&(*link)->id, id, sizeof *id) != 0)
        link = &(*link)->next;
    return link;
}

gradsync_status gs_clique_join(const ncclUniqueId *id, gs_clique **clique) {
    pthread_mutex_lock(&lock);
    gs_clique **link = find(id);
    if (!*link)
        *link = calloc(1, sizeof **link);
    gs_clique *joined = *clique = *link;
    if (joined) {
        joined->id = *id;
        joined->ranks++;
    }
    pthread_mutex_unlock(&lock);
    return joined ? GRADSYNC_OK : gs_out_of_memory("the communicator");
}

/* Returns the objects of all ranks if this was the last, and else NULL. */
static gs_deferred_free *hand_over(gs_clique *clique, gs_deferred_free *frees) {
    gs_deferred_free **end = &clique->frees;
    while (*end)
        end = &(*end)->next;
    *end = frees;
    if (--clique->ranks > 0)
        return NULL;
    gs_deferred_free *all = clique->frees;
    *find(&clique->id) = clique->next;
    free(clique);
    return all;
}

void gs_clique_leave(gs_clique *clique, gs_deferred_free *frees) {
    if (clique) {
        pthread_mutex_lock(&lock);
        frees = hand_over(clique, frees);
        pthread_mutex_unlock(&lock);
    }
    gs_deferred_free_all(&frees);
}
