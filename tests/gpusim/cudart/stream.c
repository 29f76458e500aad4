/* Streams [CUDA Runtime API, Stream Management and Stream synchronization behavior]. */
#include "cudart/runtime.h"

#include <stdlib.h>

enum {
    GREATEST_PRIORITY = 1 - GPUSIM_PRIORITIES,
    QUEUE_DEPTH = 1024
};

typedef struct device_streams {
    sim_stream legacy;
    SIM_LIST(sim_stream *) others;
    sim_command *left_behind[2]; /* by destroyed streams: non-blocking, then blocking */
} device_streams;

static device_streams devices[SIM_MAX_DEVICES];
static _Thread_local sim_stream *per_thread[SIM_MAX_DEVICES];

static sim_stream *add_stream(int device, bool blocking) {
    sim_stream *stream = sim_allocate(sizeof *stream);
    *stream = (sim_stream){.device = device, .blocking = blocking};
    SIM_APPEND(devices[device].others, stream);
    return stream;
}

static bool is_legacy(const sim_stream *stream) {
    return stream == &devices[stream->device].legacy;
}

sim_stream *sim_stream_lookup(cudaStream_t handle, int device) {
    if (!handle || handle == cudaStreamLegacy) {
        devices[device].legacy.device = device;
        return &devices[device].legacy;
    }
    if (handle == cudaStreamPerThread) {
        if (!per_thread[device])
            per_thread[device] = add_stream(device, true);
        return per_thread[device];
    }
    sim_handle_check(SIM_STREAM, handle);
    return handle;
}

cudaError_t sim_stream_use(cudaStream_t handle, int device, sim_stream **stream) {
    *stream = sim_stream_lookup(handle, device);
    if ((*stream)->reserved_by)
        sim_violation("%s uses a stream before NCCL has enqueued on it: %s returned "
                      "ncclInProgress, and ncclCommGetAsyncError has not yet given ncclSuccess "
                      "[NCCL User Guide, Nonblocking Group Operation]",
                      sim_call_name(), (*stream)->reserved_by);
    if (is_legacy(*stream) && sim_capture_interrupt(device, true))
        return cudaErrorStreamCaptureImplicit;
    return cudaSuccess;
}

static void follow_device(sim_command *command, bool only_blocking) {
    device_streams *streams = &devices[command->device];
    sim_command_follow(command, streams->legacy.tail);
    sim_command_follow(command, streams->left_behind[true]);
    if (!only_blocking)
        sim_command_follow(command, streams->left_behind[false]);
    for (size_t i = 0; i < streams->others.count; i++)
        if (streams->others.items[i]->blocking || !only_blocking)
            sim_command_follow(command, streams->others.items[i]->tail);
}

sim_command *sim_stream_next(sim_stream *stream, sim_work *work) {
    sim_command *command = sim_command_create(work, stream->device);
    command->priority = stream->priority;
    if (is_legacy(stream))
        follow_device(command, true);
    else
        sim_command_follow(command, stream->tail);
    if (stream->blocking)
        sim_command_follow(command, devices[stream->device].legacy.tail);
    return command;
}

void sim_stream_append(sim_stream *stream, sim_command *command) {
    sim_counts.queued_commands++;
    sim_command_enqueue(command);
    sim_command_release(stream->tail);
    stream->tail = command;
}

cudaError_t sim_stream_enqueue(sim_stream *stream, sim_work *work) {
    cudaError_t error = cudaSuccess;
    work->references++;
    if (stream->capture)
        error = sim_capture_add(stream, work);
    else
        sim_stream_append(stream, sim_stream_next(stream, work));
    sim_work_release(work);
    return error;
}

/* "Any CUDA API call may block" [CUDA Runtime API, API synchronization behavior]. A launch does
 * once one to two times QUEUE_DEPTH of them are waiting. */
void sim_stream_make_room(sim_stream *stream) {
    if (stream->capture || ++stream->since_milestone < QUEUE_DEPTH)
        return;
    sim_command *previous = stream->milestone;
    stream->milestone = NULL;
    stream->since_milestone = 0;
    sim_command_assign(&stream->milestone, stream->tail);
    sim_command_await(previous);
    sim_command_release(previous);
}

void sim_stream_follow(sim_stream *stream, sim_stream *earlier) {
    if (stream->capture) {
        sim_event event = {0};
        if (sim_capture_record(earlier, &event, false) == cudaSuccess)
            sim_capture_wait(stream, &event, false);
        return;
    }
    sim_command *marker = sim_stream_next(stream, NULL);
    marker->blocks_queue = true;
    sim_command_follow(marker, earlier->tail);
    sim_stream_append(stream, marker);
}

/* Submits and releases the marker. Returns whether it has ended, which orders later work after it.
 */
static bool query_marker(sim_command *marker, bool wait) {
    sim_counts.host_waits += wait;
    sim_counts.host_polls += !wait;
    sim_command_submit(marker);
    if (wait)
        sim_command_await(marker);
    bool done = marker->done;
    if (done)
        sim_command_observe(marker);
    sim_command_release(marker);
    return done;
}

static sim_command *mark_stream(sim_stream *stream) {
    if (is_legacy(stream))
        return sim_stream_next(stream, NULL);
    sim_command *marker = sim_command_create(NULL, stream->device);
    sim_command_follow(marker, stream->tail);
    return marker;
}

static sim_command *mark_device(int device) {
    sim_command *marker = sim_command_create(NULL, device);
    follow_device(marker, false);
    return marker;
}

void sim_stream_synchronize(sim_stream *stream) {
    query_marker(mark_stream(stream), true);
}

void sim_device_synchronize(int device) {
    query_marker(mark_device(device), true);
}

void sim_device_await(int device) {
    sim_command *marker = mark_device(device);
    sim_command_submit(marker);
    sim_command_await(marker);
    sim_command_release(marker);
}

/* [Programming Guide, Lazy Loading, Concurrent Execution] */
void sim_load_lazily(int device) {
    if (sim_settings.eager_loading)
        return;
    sim_counts.lazy_loads++;
    sim_counts.host_waits++;
    sim_device_await(device);
}

static cudaError_t create(cudaStream_t *handle, unsigned flags, int priority) {
    if (!handle || (flags & ~(unsigned)cudaStreamNonBlocking))
        return cudaErrorInvalidValue;
    sim_stream *stream = add_stream(sim_current_device(), !(flags & cudaStreamNonBlocking));
    stream->priority = priority > 0                   ? 0
                       : priority < GREATEST_PRIORITY ? GREATEST_PRIORITY
                                                      : priority;
    sim_handle_add(SIM_STREAM, stream);
    sim_counts.allocations++;
    *handle = stream;
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *pStream) {
    return SIM_CALL(create(pStream, cudaStreamDefault, 0));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags) {
    return SIM_CALL(create(pStream, flags, 0));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority) {
    return SIM_CALL(create(pStream, flags, priority));
}

static void retire(sim_stream *stream) {
    device_streams *streams = &devices[stream->device];
    sim_command *marker = mark_stream(stream);
    sim_command_follow(marker, streams->left_behind[stream->blocking]);
    sim_command_submit(marker);
    sim_command_release(streams->left_behind[stream->blocking]);
    streams->left_behind[stream->blocking] = marker;
    size_t index = 0;
    while (streams->others.items[index] != stream)
        index++;
    streams->others.items[index] = streams->others.items[--streams->others.count];
    sim_command_release(stream->tail);
    sim_command_release(stream->milestone);
    free(stream);
}

static cudaError_t destroy(cudaStream_t handle) {
    if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread)
        return cudaErrorInvalidResourceHandle;
    sim_stream *stream;
    sim_stream_use(handle, sim_current_device(), &stream);
    if (stream->capture)
        sim_violation("cudaStreamDestroy: the stream is being captured");
    sim_handle_remove(SIM_STREAM, stream);
    retire(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return SIM_CALL_WITH(SIM_RELEASE, destroy(stream));
}

static cudaError_t get_priority_range(int *least, int *greatest) {
    if (least)
        *least = 0;
    if (greatest)
        *greatest = GREATEST_PRIORITY;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
    return SIM_CALL(get_priority_range(leastPriority, greatestPriority));
}

static cudaError_t get_priority(cudaStream_t handle, int *priority) {
    if (!priority)
        return cudaErrorInvalidValue;
    *priority = sim_stream_lookup(handle, sim_current_device())->priority;
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t hStream, int *priority) {
    return SIM_CALL(get_priority(hStream, priority));
}

static cudaError_t query(cudaStream_t handle, bool wait) {
    sim_stream *stream;
    cudaError_t error = sim_stream_use(handle, sim_current_device(), &stream);
    if (error == cudaSuccess && stream->capture)
        error = sim_capture_fail(stream->capture, cudaErrorStreamCaptureUnsupported);
    if (error == cudaSuccess)
        error = sim_capture_check_unsafe();
    if (error != cudaSuccess)
        return error;
    return query_marker(mark_stream(stream), wait) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return SIM_CALL(query(stream, false));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return SIM_CALL(query(stream, true));
}

/* A device cannot be synchronised in any capture mode [Programming Guide, Prohibited and Unhandled
 * Operations]. */
static cudaError_t synchronize_device(void) {
    if (sim_capture_interrupt(sim_current_device(), false))
        return cudaErrorStreamCaptureUnsupported;
    sim_device_synchronize(sim_current_device());
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    return SIM_CALL(synchronize_device());
}
