/* The CUDA backend's table. Each entry makes the rank's GPU current, and restores the caller's. */
#include "backend/cuda/comm/comm.h"
#include "backend/cuda/reducer/exchanger.h"
#include "backend/cuda_module.h"

#include <cuda_runtime_api.h>
#include <stdio.h>

/* ---- The table ------------------------------------------------------------------------------- */

#define RETURN_GUARDED(backend, kind, call)                                                        \
    gs_context_guard guard;                                                                        \
    gradsync_status entered = gs_cuda_enter(gs_group_of(backend), kind, &guard);                   \
    return gs_cuda_leave(gs_group_of(backend), &guard, entered == GRADSYNC_OK ? (call) : entered)

/* QUERY serves the checks that are made for every tensor. They cannot race with another
 * thread's quiesce(), and so take no lock. */
#define QUERY(backend, call)                                                                       \
    gs_context_guard guard;                                                                        \
    gradsync_status entered =                                                                      \
        gs_context_guard_begin(&gs_group_of(backend)->context, GS_GUARD_FOR_QUEUEING, &guard);     \
    return gs_context_guard_end(&guard, entered == GRADSYNC_OK ? (call) : entered)

#define QUEUE(backend, call) RETURN_GUARDED(backend, GS_GUARD_FOR_QUEUEING, call)
#define BLOCK(backend, call) RETURN_GUARDED(backend, GS_GUARD_FOR_BLOCKING, call)

static gs_cuda_exchanger *own(gs_exchanger *exchanger) {
    return (gs_cuda_exchanger *)exchanger;
}

static gs_streams *streams_of(gs_backend *backend) {
    return &gs_group_of(backend)->streams;
}

static gradsync_status check_memory(gs_backend *backend, const void *data) {
    QUERY(backend, gs_device_check_memory(backend->device, data));
}

static gradsync_status is_capturing(gs_backend *backend, gradsync_stream stream, bool *capturing) {
    QUERY(backend, gs_streams_is_capturing(streams_of(backend), stream, capturing));
}

static gradsync_status check_not_captured(gs_backend *backend) {
    QUERY(backend,
          gs_streams_check_not_captured(streams_of(backend),
                                        "that work runs only in replays, so it has no result yet"));
}

static gradsync_status wait_for_work(gs_backend *backend, gradsync_stream stream) {
    BLOCK(backend, gs_cuda_wait(gs_group_of(backend), stream));
}

static gradsync_status copy(gs_backend *backend, void *data, void *host, size_t bytes, bool to_host,
                            gradsync_stream stream) {
    BLOCK(backend, gs_cuda_copy(gs_group_of(backend), data, host, bytes, to_host, stream));
}

static gradsync_status scratch(gs_backend *backend, void **memory) {
    BLOCK(backend, gs_cuda_scratch(gs_group_of(backend), memory));
}

static gradsync_status allocate(gs_backend *backend, size_t bytes, gs_allocation **allocation) {
    BLOCK(backend, gs_cuda_allocate(gs_group_of(backend), bytes, allocation));
}

static gradsync_status attach(gs_backend *backend, gs_allocation *allocation, bool is_new) {
    BLOCK(backend, gs_cuda_attach(gs_group_of(backend), allocation, is_new));
}

static gradsync_status allocate_pinned(gs_backend *backend, size_t bytes, gs_pinned **pinned) {
    BLOCK(backend, gs_cuda_allocate_pinned(gs_group_of(backend), bytes, pinned));
}

static gradsync_status copy_to_pinned(gs_backend *backend, const gs_copy_list *list,
                                      gradsync_stream stream) {
    QUEUE(backend, gs_cuda_copy_to_pinned(gs_group_of(backend), list, stream));
}

static gradsync_status collective(gs_backend *backend, const gs_logged_call *entry, void *data,
                                  void *result, gradsync_stream stream) {
    QUEUE(backend, gs_cuda_collective(gs_group_of(backend), entry, data, result, stream));
}

static gradsync_status scalars(gs_backend *backend, const gs_logged_call *entry, void *values) {
    BLOCK(backend, gs_cuda_scalars(gs_group_of(backend), entry, values));
}

static gradsync_status all_to_all(gs_backend *backend, const gs_logged_call *entry,
                                  const gs_all_to_all *runs, gradsync_stream stream) {
    QUEUE(backend, gs_cuda_all_to_all(gs_group_of(backend), entry, runs, stream));
}

static gradsync_status barrier(gs_backend *backend, const gs_logged_call *entry) {
    (void)entry;
    BLOCK(backend, gs_cuda_barrier(gs_group_of(backend)));
}

static gradsync_status prepare(gs_backend *backend, const gs_workload *workload,
                               gs_exchanger **exchanger) {
    BLOCK(backend, gs_cuda_prepare(gs_group_of(backend), workload, exchanger));
}

static gradsync_status replan(gs_exchanger *exchanger) {
    BLOCK(exchanger->backend, gs_cuda_replan(own(exchanger)));
}

/* These four go ahead even if the GPU cannot be made current: they cannot report it. */
static void release(gs_exchanger *exchanger) {
    gs_context_guard guard;
    gs_cuda_group *group = own(exchanger)->group;
    (void)gs_cuda_enter(group, GS_GUARD_FOR_BLOCKING, &guard);
    gs_cuda_release(own(exchanger));
    (void)gs_cuda_leave(group, &guard, GRADSYNC_OK);
}

static void deallocate(gs_backend *backend, gs_allocation *allocation) {
    gs_context_guard guard;
    (void)gs_cuda_enter(gs_group_of(backend), GS_GUARD_FOR_BLOCKING, &guard);
    gs_cuda_deallocate(gs_group_of(backend), allocation);
    (void)gs_cuda_leave(gs_group_of(backend), &guard, GRADSYNC_OK);
}

static void free_pinned(gs_backend *backend, gs_pinned *pinned) {
    gs_context_guard guard;
    (void)gs_cuda_enter(gs_group_of(backend), GS_GUARD_FOR_BLOCKING, &guard);
    gs_cuda_free_pinned(gs_group_of(backend), pinned);
    (void)gs_cuda_leave(gs_group_of(backend), &guard, GRADSYNC_OK);
}

static void drain(gs_backend *backend, gradsync_stream stream) {
    gs_context_guard guard;
    (void)gs_cuda_enter(gs_group_of(backend), GS_GUARD_FOR_BLOCKING, &guard);
    gs_cuda_drain(gs_group_of(backend), stream);
    (void)gs_cuda_leave(gs_group_of(backend), &guard, GRADSYNC_OK);
}

static gradsync_status follow(gs_backend *backend, gradsync_stream stream) {
    QUEUE(backend, gs_stream_wait(streams_of(backend), stream, streams_of(backend)->flatten));
}

static gradsync_status rejoin(gs_backend *backend, gradsync_stream stream) {
    QUEUE(backend, gs_stream_wait(streams_of(backend), streams_of(backend)->flatten, stream));
}

static gradsync_status begin(gs_exchanger *exchanger, const gs_step_args *step) {
    QUEUE(exchanger->backend, gs_cuda_begin(own(exchanger), step));
}

static gradsync_status submit_bucket(gs_exchanger *exchanger, size_t bucket, bool finishing) {
    QUEUE(exchanger->backend, gs_cuda_send(own(exchanger), bucket, finishing));
}

static gradsync_status run_stage(gs_exchanger *exchanger, gs_stage stage, gradsync_stream stream) {
    QUEUE(exchanger->backend, gs_cuda_run_stage(own(exchanger), stage, stream));
}

static gradsync_status order_call(gs_backend *backend, const gs_call *next, gs_exchanger *open) {
    (void)backend, (void)next;
    return open ? run_stage(open, GS_STAGE_FLUSH, NULL) : GRADSYNC_OK;
}

static gradsync_status hold(gs_exchanger *exchanger, const gs_step_args *step,
                            gradsync_stream stream) {
    QUEUE(exchanger->backend, gs_cuda_hold(own(exchanger), step, stream));
}

static gradsync_status await(gs_exchanger *exchanger, gs_index_range ids, gradsync_stream stream) {
    QUEUE(exchanger->backend, gs_cuda_await(own(exchanger), ids, stream));
}

static gradsync_status clear_verdict(gs_exchanger *exchanger, gradsync_stream stream) {
    QUEUE(exchanger->backend, gs_cuda_clear_verdict(own(exchanger), stream));
}

static gradsync_status read_timeline(gs_exchanger *exchanger, gs_timeline *timeline) {
    BLOCK(exchanger->backend, gs_timers_read(&own(exchanger)->timers, timeline));
}

static gradsync_status distribute(gs_exchanger *exchanger, const gs_logged_call *entry,
                                  gradsync_stream stream) {
    QUEUE(exchanger->backend, gs_cuda_distribute(own(exchanger), &entry->call, stream));
}

static gradsync_status pack(gs_exchanger *exchanger, size_t bucket, void *flat, bool to_flat,
                            double factor, gradsync_stream stream) {
    QUEUE(exchanger->backend, gs_cuda_pack(own(exchanger), bucket, flat, to_flat, factor, stream));
}

static gradsync_status checksums(gs_exchanger *exchanger, uint64_t *sums, gradsync_stream stream) {
    BLOCK(exchanger->backend, gs_cuda_checksums(own(exchanger), sums, stream));
}

static gs_transfer_counts count_transfers(const gs_backend *backend) {
    return gs_streams_count_transfers(&((const gs_cuda_group *)backend)->streams);
}

static gradsync_status await_idle(gs_backend *backend, gs_wait wait, gradsync_stream stream) {
    BLOCK(backend, gs_cuda_await_idle(gs_group_of(backend), wait, stream));
}

static gradsync_status array_checksums(gs_backend *backend, const gs_array *arrays, size_t count,
                                       uint64_t *sums) {
    BLOCK(backend, gs_cuda_array_checksums(gs_group_of(backend), arrays, count, sums));
}

static gradsync_status restart(gs_exchanger *exchanger, bool after_failure) {
    BLOCK(exchanger->backend, gs_cuda_restart(own(exchanger), after_failure));
}

static const gs_backend_ops table = {
    .has_streams = true,
    .choose_device = gs_device_choose,
    .open = gs_cuda_open,
    .start_closing = gs_cuda_start_closing,
    .close = gs_cuda_close,
    .check_memory = check_memory,
    .is_capturing = is_capturing,
    .check_not_captured = check_not_captured,
    .wait = wait_for_work,
    .order_call = order_call,
    .copy = copy,
    .scratch = scratch,
    .allocate = allocate,
    .attach = attach,
    .deallocate = deallocate,
    .allocate_pinned = allocate_pinned,
    .free_pinned = free_pinned,
    .copy_to_pinned = copy_to_pinned,

    .collective = collective,
    .scalars = scalars,
    .all_to_all = all_to_all,
    .barrier = barrier,
    .prepare = prepare,
    .replan = replan,
    .release = release,
    .staging_of = gs_cuda_staging_of,
    .follow = follow,
    .rejoin = rejoin,
    .begin = begin,
    .submit_bucket = submit_bucket,
    .run_stage = run_stage,
    .drain = drain,
    .hold = hold,
    .await = await,
    .clear_verdict = clear_verdict,
    .outcome = gs_cuda_outcome,
    .replays = gs_cuda_replays,
    .timeline = read_timeline,
    .distribute = distribute,
    .pack = pack,
    .checksums = checksums,
    .count_transfers = count_transfers,
    .await_idle = await_idle,
    .array_checksums = array_checksums,
    .take_failed_steps = gs_cuda_take_failed_steps,
    .move = gs_cuda_move,
    .restart = restart,
};

/* ---- The module ------------------------------------------------------------------------------ */

static int device_count(void) {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

static bool device_name(int device, char *name, size_t capacity) {
    struct cudaDeviceProp properties;
    if (cudaGetDeviceProperties(&properties, device) != cudaSuccess)
        return false;
    snprintf(name, capacity, "%s", properties.name);
    return true;
}

const gs_cuda_module gradsync_cuda_module = {
    &table, device_count, device_name, gs_device_probe, gs_borrowed_describe, gs_borrowed_max};
