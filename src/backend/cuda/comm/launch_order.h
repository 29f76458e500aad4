/* One order for the NCCL launches of related groups on a GPU. Communicators that share a GPU can
 * deadlock unless their kernels run in one order on all ranks [NCCL User Guide, Using multiple NCCL
 * communicators concurrently]. So each launch waits for the one that the host issued before it.
 * NCCL_LAUNCH_ORDER_IMPLICIT would do the same, but NCCL does not say whether it is in force. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_LAUNCH_ORDER_H
#define GRADSYNC_BACKEND_CUDA_COMM_LAUNCH_ORDER_H

#include "backend/cuda/runtime/streams.h"

/* Starts zeroed. Captured launches always keep the order, since a graph may be replayed after a
 * split. The others keep it once it is started. */
typedef struct gs_launch_order {
    cudaEvent_t last;              /* follows the latest launch, a replayed one too */
    cudaEvent_t last_in_capture;   /* takes its place within a capture */
    unsigned long long capture_id; /* of the capture that recorded last_in_capture */
    bool is_started;
} gs_launch_order;

/* Call it before any launch. A second call does nothing. */
gradsync_status gs_launch_order_create(gs_launch_order *order);
/* No launch may be queued when it first starts. */
gradsync_status gs_launch_order_start(gs_launch_order *order);
void gs_launch_order_destroy(gs_launch_order *order);
/* These two enclose a launch on the NCCL stream. */
gradsync_status gs_launch_order_follow(const gs_launch_order *order, const gs_streams *streams);
gradsync_status gs_launch_order_record(gs_launch_order *order, const gs_streams *streams);
/* Gives cudaErrorNotReady until all ordered launches have ended. It disturbs no capture. */
cudaError_t gs_launch_order_query(const gs_launch_order *order);

#endif
