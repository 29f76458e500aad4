/* A rank's streams: ordering work on them, and waiting for it. */
#include "backend/cuda/runtime/runtime.h"

#include "base/system.h"
#include "base/text.h"
#include "base/trace.h"

#include <sched.h>
#include <stdlib.h>

/* The abort comes only after the other ranks have been told, which may take a second. */
static const double drain_s = 1.5;

/* A blocking stream would wait for the legacy one, and with it for the rest of backward. */
static gradsync_status create_stream(cudaStream_t *stream, int priority, const char *name) {
    cudaStream_t created;
    GS_CUDA(cudaStreamCreateWithPriority(&created, cudaStreamNonBlocking, priority));
    *stream = created;
    gs_trace_name_stream(created, name);
    return GRADSYNC_OK;
}

static bool has_one_hardware_queue(void) {
    char value[16];
    return gs_read_variable("CUDA_DEVICE_MAX_CONNECTIONS", value, sizeof value) &&
           strtol(value, NULL, 10) == 1;
}

gradsync_status gs_streams_create(gs_streams *streams, gs_control *control, bool communicates) {
    int lowest, highest;
    *streams = (gs_streams){.control = control,
                            .communicates = communicates,
                            .share_one_queue = has_one_hardware_queue(),
                            .capture_id = GS_NO_CAPTURE,
                            .count_lock = PTHREAD_MUTEX_INITIALIZER};
    GS_CUDA(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    /* An NCCL block needs a multiprocessor to itself, so it must not queue behind the hundreds of
     * blocks that copy. Those still go before backward. A lower number is a higher priority. */
    int copying = highest < lowest ? highest + 1 : highest;
    GS_TRY(create_stream(&streams->setup, highest, "gradsync set-up"));
    GS_TRY(create_stream(&streams->flatten, copying, "gradsync flatten"));
    if (communicates) {
        GS_TRY(create_stream(&streams->nccl, highest, "gradsync NCCL"));
        GS_TRY(create_stream(&streams->unflatten, copying, "gradsync unflatten"));
    } else {
        streams->nccl = streams->unflatten = streams->flatten;
    }
    GS_CUDA(cudaEventCreateWithFlags(&streams->handoff, cudaEventDisableTiming));
    GS_CUDA(cudaEventCreateWithFlags(&streams->done, cudaEventDisableTiming));
    GS_CUDA(cudaEventCreateWithFlags(&streams->done_in_capture, cudaEventDisableTiming));
    return gs_device_allocate_mapped((void **)&streams->signals, sizeof *streams->signals);
}

static void destroy_event(cudaEvent_t event) {
    if (event)
        (void)cudaEventDestroy(event);
}

void gs_streams_destroy(gs_streams *streams) {
    cudaStream_t all[] = {streams->setup, streams->flatten, streams->nccl, streams->unflatten};
    for (size_t i = 0; i < (streams->communicates ? 4U : 2U); i++)
        if (all[i])
            (void)cudaStreamDestroy(all[i]);
    destroy_event(streams->handoff);
    destroy_event(streams->done);
    destroy_event(streams->done_in_capture);
    if (streams->signals)
        (void)cudaFreeHost(streams->signals);
}

static gradsync_status is_capturing(cudaStream_t stream, bool *capturing) {
    enum cudaStreamCaptureStatus status;
    cudaError_t error = cudaStreamIsCapturing(stream, &status);
    if (error == cudaErrorStreamCaptureImplicit) {
        (void)cudaGetLastError();
        return gs_error(GRADSYNC_ERR_ORDER, "the legacy default stream cannot be used while a "
                                            "blocking stream is being captured");
    }
    GS_TRY(gs_cuda_status(error, "cudaStreamIsCapturing"));
    *capturing = status != cudaStreamCaptureStatusNone;
    return GRADSYNC_OK;
}

static cudaError_t find_capture_id(cudaStream_t stream, unsigned long long *id) {
    enum cudaStreamCaptureStatus status;
#if CUDART_VERSION >= 13000
    return cudaStreamGetCaptureInfo(stream, &status, id, NULL, NULL, NULL, NULL);
#else
    return cudaStreamGetCaptureInfo(stream, &status, id, NULL, NULL, NULL);
#endif
}

static gradsync_status check_same_capture(const gs_streams *streams, cudaStream_t stream) {
    unsigned long long id = 0;
    GS_CUDA(find_capture_id(stream, &id));
    if (id == streams->capture_id)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ORDER,
                    "a graph capture must hold a whole step, from its first ready to its finish, "
                    "and this stream is in another capture");
}

/* The library's streams stay in a capture until the application ends it. */
gradsync_status gs_streams_check_not_captured(gs_streams *streams, const char *objection) {
    if (streams->has_captured)
        GS_TRY(is_capturing(streams->nccl, &streams->has_captured));
    if (!streams->has_captured)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ORDER,
                    "a graph capture holds this group's work, and %s; end the capture first",
                    objection);
}

gradsync_status gs_streams_is_capturing(gs_streams *streams, cudaStream_t stream, bool *capturing) {
    GS_TRY(is_capturing(stream, capturing));
    if (*capturing && streams->captured && streams->open_operations > 0)
        return check_same_capture(streams, stream);
    return *capturing ? GRADSYNC_OK
                      : gs_streams_check_not_captured(streams, "this stream is not being captured");
}

/* A wait takes the event as it is recorded at that moment, so one event serves every handoff. */
gradsync_status gs_stream_wait(gs_streams *streams, cudaStream_t from, cudaStream_t to) {
    if (from == to)
        return GRADSYNC_OK;
    GS_CUDA(cudaEventRecord(streams->handoff, from));
    return GS_CUDA_STATUS(cudaStreamWaitEvent(to, streams->handoff, 0));
}

/* A graph's first operation follows whatever precedes each replay; the others follow each other. */
static gradsync_status follow_in_capture(gs_streams *streams, cudaStream_t first) {
    unsigned long long id = 0;
    GS_CUDA(find_capture_id(first, &id));
    streams->closed_in_capture &= id == streams->capture_id;
    streams->capture_id = id;
    if (streams->closed_in_capture)
        return GS_CUDA_STATUS(cudaStreamWaitEvent(first, streams->done_in_capture, 0));
    return GS_CUDA_STATUS(cudaStreamWaitEvent(first, streams->done, cudaEventWaitExternal));
}

static gradsync_status follow_closed_operations(gs_streams *streams, cudaStream_t stream) {
    if (streams->captured)
        return follow_in_capture(streams, stream);
    return GS_CUDA_STATUS(cudaStreamWaitEvent(stream, streams->done, 0));
}

gradsync_status gs_streams_wait_for_event(gs_streams *streams, cudaEvent_t event,
                                          unsigned long long capture_id, cudaStream_t caller) {
    bool captured;
    unsigned long long id = GS_NO_CAPTURE;
    GS_TRY(is_capturing(caller, &captured));
    if (captured)
        GS_CUDA(find_capture_id(caller, &id));
    if (captured && id != capture_id)
        return follow_in_capture(streams, caller);
    return GS_CUDA_STATUS(cudaStreamWaitEvent(caller, id == capture_id ? event : streams->done, 0));
}

gradsync_status gs_streams_open(gs_streams *streams, cudaStream_t first, bool captured,
                                gs_watch watch, gs_stream_operation *operation) {
    /* A replay counts its operations with plain stores, so the open step's count comes first. */
    if (captured && streams->open_operations > 0)
        GS_TRY(gs_stream_wait(streams, streams->flatten, first));
    *operation = (gs_stream_operation){streams, watch != GS_UNWATCHED && streams->communicates,
                                       streams->closed_operations};
    streams->open_operations++;
    streams->captured = captured;
    streams->has_captured |= captured;
    GS_TRY(follow_closed_operations(streams, first));
    if (!captured || !operation->watched)
        return GRADSYNC_OK;
    _Atomic uint64_t *started = &streams->signals->replays_started[watch == GS_WATCHED_STEP];
    return gs_streams_launch_mark((gs_progress_mark){(uint64_t *)started, 0}, first);
}

gradsync_status gs_streams_open_behind(gs_streams *streams, cudaStream_t caller, cudaStream_t first,
                                       gs_watch watch, gs_stream_operation *operation) {
    bool captured;
    GS_TRY(is_capturing(caller, &captured));
    GS_TRY(gs_stream_wait(streams, caller, first));
    return gs_streams_open(streams, first, captured, watch, operation);
}

gs_progress_mark gs_streams_mark(const gs_stream_operation *operation, cudaStream_t stream,
                                 bool last) {
    gs_streams *streams = operation->streams;
    if (!operation->watched || (streams->captured && !last))
        return (gs_progress_mark){NULL, 0};
    if (streams->captured)
        return (gs_progress_mark){(uint64_t *)&streams->signals->replays_ended, 0};
    int on = stream == streams->nccl ? GS_ON_NCCL_STREAM : GS_ON_UNFLATTEN_STREAM;
    return (gs_progress_mark){(uint64_t *)&streams->signals->arrived[on], ++streams->issued[on]};
}

gradsync_status gs_streams_launch_mark(gs_progress_mark mark, cudaStream_t stream) {
    return mark.word ? GS_CUDA_STATUS(gs_launch_mark(mark, stream)) : GRADSYNC_OK;
}

gradsync_status gs_streams_close(const gs_stream_operation *operation, cudaStream_t last,
                                 cudaStream_t caller) {
    gs_streams *streams = operation->streams;
    if (operation->closed_before != streams->closed_operations)
        GS_TRY(follow_closed_operations(streams, last));
    if (streams->captured) {
        /* Every replay then records `done`, so that the host can wait for replays too. */
        GS_CUDA(cudaEventRecordWithFlags(streams->done, last, cudaEventRecordExternal));
    }
    cudaEvent_t ended = streams->captured ? streams->done_in_capture : streams->done;
    GS_CUDA(cudaEventRecord(ended, last));
    if (last != caller)
        GS_CUDA(cudaStreamWaitEvent(caller, ended, 0));
    streams->closed_in_capture |= streams->captured;
    streams->open_operations--;
    streams->closed_operations++;
    return GRADSYNC_OK;
}

gradsync_status gs_streams_mark_and_close(const gs_stream_operation *operation, cudaStream_t last,
                                          cudaStream_t caller) {
    GS_TRY(gs_streams_launch_mark(gs_streams_mark(operation, last, true), last));
    return gs_streams_close(operation, last, caller);
}

/* ---- Waiting --------------------------------------------------------------------------------- */

bool gs_streams_awaits_ranks(const gs_streams *streams) {
    const gs_signals *signals = streams->signals;
    for (int on = 0; on < GS_REPORTING_STREAMS; on++)
        if (signals->arrived[on] != streams->issued[on])
            return true;
    return signals->replays_ended != signals->replays_started[0] + signals->replays_started[1];
}

static uint64_t count_arrivals(const gs_signals *signals) {
    return signals->arrived[GS_ON_NCCL_STREAM] + signals->arrived[GS_ON_UNFLATTEN_STREAM];
}

/* No rank aborts NCCL before all have come here, so the transfers that have arrived are sound. */
void gs_streams_fail(gs_streams *streams) {
    uint64_t unset = 0;
    atomic_compare_exchange_strong(&streams->arrived_in_time, &unset,
                                   1 + count_arrivals(streams->signals));
    streams->signals->failed = true;
}

gs_transfer_counts gs_streams_count_transfers(const gs_streams *streams) {
    uint64_t issued = streams->issued[GS_ON_NCCL_STREAM] + streams->issued[GS_ON_UNFLATTEN_STREAM];
    uint64_t arrived = count_arrivals(streams->signals), in_time = streams->arrived_in_time;
    return (gs_transfer_counts){streams->captured ? UINT64_MAX : issued,
                                in_time ? in_time - 1 : arrived};
}

gradsync_status gs_streams_keep_waiting(gs_streams *streams, gs_wait_state *waiting) {
    uint64_t progress = count_arrivals(streams->signals) + streams->signals->replays_ended;
    if (progress != waiting->progress)
        waiting->wait = (gs_wait){0};
    waiting->progress = progress;
    return gs_control_keep_waiting(streams->control, &waiting->wait);
}

void gs_streams_count_replays(gs_streams *streams) {
    pthread_mutex_lock(&streams->count_lock);
    uint64_t steps = streams->signals->replays_started[1];
    uint64_t started = streams->signals->replays_started[0] + steps;
    gs_status_note_replays(gs_control_status_page(streams->control),
                           steps - streams->counted_steps);
    streams->counted_steps = steps;
    gs_control_add_progress(streams->control, started - streams->counted_replays);
    streams->counted_replays = started;
    pthread_mutex_unlock(&streams->count_lock);
}

/* The GPU idles for as long as the host oversleeps, so the naps are short while a step may last. */
static void nap(double *started) {
    double now = gs_now();
    if (*started == 0)
        *started = now;
    if (now - *started < 200e-6)
        sched_yield();
    else
        gs_sleep(now - *started < 2 ? 20e-6 : 1e-3);
}

gradsync_status gs_streams_pause(gs_streams *streams, gs_wait_state *waiting) {
    /* The watchdog warns of a late transfer, so this wait need not. */
    waiting->wait.warned |= gs_streams_awaits_ranks(streams);
    GS_TRY(gs_streams_keep_waiting(streams, waiting));
    nap(&waiting->napping_since);
    return GRADSYNC_OK;
}

/* Makes `done` follow the work that open operations have queued so far. */
static gradsync_status cover_open_operation(gs_streams *streams) {
    if (streams->open_operations == 0 || streams->captured)
        return GRADSYNC_OK;
    GS_TRY(gs_stream_wait(streams, streams->flatten, streams->unflatten));
    GS_TRY(gs_stream_wait(streams, streams->nccl, streams->unflatten));
    return GS_CUDA_STATUS(cudaEventRecord(streams->done, streams->unflatten));
}

gradsync_status gs_streams_await(gs_streams *streams) {
    gs_wait_state waiting = {0};
    GS_TRY(gs_control_status(streams->control));
    GS_TRY(cover_open_operation(streams));
    cudaError_t state;
    while ((state = cudaEventQuery(streams->done)) == cudaErrorNotReady)
        GS_TRY(gs_streams_pause(streams, &waiting));
    GS_TRY(gs_cuda_status(state, "cudaEventQuery"));
    gs_streams_count_replays(streams);
    /* An abort also ends the work, so being done does not prove success. */
    return gs_control_status(streams->control);
}

gradsync_status gs_streams_await_behind(gs_streams *streams, cudaStream_t stream) {
    gs_stream_operation operation;
    GS_TRY(gs_streams_open_behind(streams, stream, streams->flatten, GS_UNWATCHED, &operation));
    GS_TRY(gs_streams_close(&operation, streams->flatten, streams->flatten));
    return gs_streams_await(streams);
}

void gs_streams_quiesce(gs_streams *streams) {
    if (streams->captured || cover_open_operation(streams) != GRADSYNC_OK)
        return;
    for (double started = 0; cudaEventQuery(streams->done) == cudaErrorNotReady; nap(&started)) {
        /* Each aborted launch takes its time to end, so the deadline moves on as they do. */
        uint64_t arrived = count_arrivals(streams->signals);
        if (streams->drain_deadline == 0 || arrived != streams->drained_arrivals)
            streams->drain_deadline = gs_running_time() + drain_s;
        streams->drained_arrivals = arrived;
        if (gs_running_time() >= streams->drain_deadline)
            return;
    }
}

void gs_streams_drain(gs_streams *streams, cudaStream_t caller) {
    if (streams->open_operations == 0 || streams->captured)
        return;
    gs_streams_quiesce(streams);
    streams->open_operations = 0;
    (void)cudaStreamWaitEvent(caller, streams->done, 0);
}
