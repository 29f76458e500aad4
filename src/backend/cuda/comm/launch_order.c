#include "backend/cuda/comm/launch_order.h"

#include <limits.h>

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
