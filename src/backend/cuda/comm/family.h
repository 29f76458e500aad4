/* What a group and all that were split from it share on their GPU. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_FAMILY_H
#define GRADSYNC_BACKEND_CUDA_COMM_FAMILY_H

#include "backend/cuda/comm/launch_order.h"

typedef struct gs_cuda_family {
    gs_launch_order order;
    atomic_int connected; /* members with a communicator */
    pthread_mutex_t lock; /* guards the list */
    struct gs_cuda_relative *members;
} gs_cuda_family;

/* One group's place in its family. It starts zeroed. */
typedef struct gs_cuda_relative {
    gs_cuda_family *family;
    const gs_streams *streams;
    struct gs_cuda_relative *next;
} gs_cuda_relative;

/* Joins the parent's family, or with NULL founds one. */
gradsync_status gs_cuda_family_join(gs_cuda_relative *member, const gs_cuda_relative *parent,
                                    const gs_streams *streams);
/* The last member frees the family. The GPU must be current. */
void gs_cuda_family_leave(gs_cuda_relative *member);
/* Waits a moment for all members' launches to end, and says whether they have. */
bool gs_cuda_family_becomes_idle(const gs_cuda_family *family);
/* Tells every member's kernels of a failure, since one group's garbage can reach the others. */
void gs_cuda_family_publish_failure(gs_cuda_family *family);

#endif
