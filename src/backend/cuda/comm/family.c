#include "backend/cuda/comm/family.h"

#include "base/system.h"

#include <stdlib.h>

/* A bucket of an open step may wait for ranks that wait for this one, so the wait is short. */
static const double idle_wait_s = 1;

gradsync_status gs_cuda_family_join(gs_cuda_relative *member, const gs_cuda_relative *parent,
                                    const gs_streams *streams) {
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
        member->streams->signals->failed = true;
    pthread_mutex_unlock(&family->lock);
}
