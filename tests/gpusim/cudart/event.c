/* Events [CUDA Runtime API, Event Management]. */
#include "cudart/runtime.h"

#include <stdlib.h>

cudaError_t sim_event_check(cudaEvent_t event) {
    if (!event)
        return cudaErrorInvalidResourceHandle;
    sim_handle_check(SIM_EVENT, event);
    return cudaSuccess;
}

void sim_event_release(sim_event *event) {
    if (!event || --event->references > 0)
        return;
    sim_command_release(event->command);
    free(event);
}

static cudaError_t create(cudaEvent_t *handle, unsigned flags) {
    if (!handle || (flags & ~(unsigned)(cudaEventBlockingSync | cudaEventDisableTiming)))
        return cudaErrorInvalidValue;
    sim_event *event = sim_allocate(sizeof *event);
    *event = (sim_event){.device = sim_current_device(),
                         .timed = !(flags & cudaEventDisableTiming),
                         .references = 1};
    sim_handle_add(SIM_EVENT, event);
    sim_counts.allocations++;
    *handle = event;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    return SIM_CALL(create(event, cudaEventDefault));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return SIM_CALL(create(event, flags));
}

static cudaError_t destroy(cudaEvent_t event) {
    if (!event)
        return cudaErrorInvalidResourceHandle;
    sim_handle_remove(SIM_EVENT, event);
    event->destroyed = true;
    sim_event_release(event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return SIM_CALL_WITH(SIM_RELEASE, destroy(event));
}

/* Recording and waiting each have one flag, for an external node, which needs a capture. */
static cudaError_t prepare(cudaEvent_t event, cudaStream_t handle, unsigned flags,
                           sim_stream **stream) {
    cudaError_t error = sim_event_check(event);
    if (error == cudaSuccess)
        error = sim_stream_use(handle, sim_current_device(), stream);
    if (error != cudaSuccess)
        return error;
    if (flags > cudaEventRecordExternal)
        return cudaErrorInvalidValue;
    return flags && !(*stream)->capture ? cudaErrorIllegalState : cudaSuccess;
}

static cudaError_t record(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
    sim_stream *stream;
    cudaError_t error = prepare(event, handle, flags, &stream);
    if (error != cudaSuccess)
        return error;
    if (event->device != stream->device)
        return cudaErrorInvalidResourceHandle;
    if (stream->capture)
        return sim_capture_record(stream, event, flags == cudaEventRecordExternal);
    sim_stream_append(stream, sim_stream_next(stream, NULL));
    sim_command_assign(&event->command, stream->tail);
    event->capture_id = 0;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return SIM_CALL(record(event, stream, cudaEventRecordDefault));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return SIM_CALL(record(event, stream, flags));
}

static cudaError_t wait_on_stream(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
    sim_stream *stream;
    cudaError_t error = prepare(event, handle, flags, &stream);
    if (error != cudaSuccess)
        return error;
    if (stream->capture || event->capture_id)
        return sim_capture_wait(stream, event, flags == cudaEventWaitExternal);
    sim_command *marker = sim_stream_next(stream, NULL);
    marker->blocks_queue = true;
    sim_command_follow(marker, event->command);
    sim_stream_append(stream, marker);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return SIM_CALL(wait_on_stream(stream, event, flags));
}

static cudaError_t query(cudaEvent_t event, bool wait) {
    cudaError_t error = sim_event_check(event);
    if (error == cudaSuccess)
        error = event->capture_id ? sim_capture_refuse_event(event) : sim_capture_check_unsafe();
    if (error != cudaSuccess)
        return error;
    sim_counts.host_waits += wait;
    sim_counts.host_polls += !wait;
    sim_command *command = NULL;
    sim_command_assign(&command, event->command);
    if (wait)
        sim_command_await(command);
    bool done = !command || command->done;
    if (done)
        sim_command_observe(command);
    sim_command_release(command);
    return done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return SIM_CALL(query(event, false));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return SIM_CALL(query(event, true));
}

static cudaError_t check_timed(cudaEvent_t event) {
    cudaError_t error = sim_event_check(event);
    if (error != cudaSuccess)
        return error;
    if (event->capture_id)
        return sim_capture_refuse_event(event);
    return event->timed && event->command ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

static cudaError_t elapsed(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    cudaError_t error = milliseconds ? check_timed(start) : cudaErrorInvalidValue;
    if (error == cudaSuccess)
        error = check_timed(end);
    if (error != cudaSuccess)
        return error;
    if (start->device != end->device)
        return cudaErrorInvalidResourceHandle;
    if (!start->command->done || !end->command->done)
        return cudaErrorNotReady;
    *milliseconds = (float)((end->command->end_time - start->command->end_time) * 1e3);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    return SIM_CALL(elapsed(ms, start, end));
}
