/* Stream capture [Programming Guide, Creating a Graph Using Stream Capture]. */
#include "cudart/graph.h"

#include <stdlib.h>

static SIM_LIST(sim_graph *) captures;
static uint64_t captures_begun;
static _Thread_local enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

cudaError_t sim_capture_fail(sim_graph *capture, cudaError_t error) {
    capture->invalidated = true;
    return error;
}

/* [CUDA Runtime API, cudaThreadExchangeStreamCaptureMode] */
static bool forbids_unsafe_calls(const sim_graph *capture) {
    if (thread_mode == cudaStreamCaptureModeRelaxed)
        return false;
    if (pthread_equal(capture->thread, pthread_self()))
        return capture->mode != cudaStreamCaptureModeRelaxed;
    return thread_mode == cudaStreamCaptureModeGlobal &&
           capture->mode == cudaStreamCaptureModeGlobal;
}

cudaError_t sim_capture_check_unsafe(void) {
    cudaError_t error = cudaSuccess;
    for (size_t i = 0; i < captures.count; i++)
        if (forbids_unsafe_calls(captures.items[i]))
            error = sim_capture_fail(captures.items[i], cudaErrorStreamCaptureUnsupported);
    return error;
}

static bool involves(const sim_graph *capture, int device, bool only_blocking) {
    for (size_t i = 0; i < capture->streams.count; i++)
        if (capture->streams.items[i]->device == device &&
            (capture->streams.items[i]->blocking || !only_blocking))
            return true;
    return false;
}

bool sim_capture_interrupt(int device, bool only_blocking) {
    bool found = false;
    for (size_t i = 0; i < captures.count; i++)
        if (involves(captures.items[i], device, only_blocking))
            found = captures.items[i]->invalidated = true;
    return found;
}

static sim_graph *capture_of(const sim_event *event) {
    for (size_t i = 0; i < captures.count; i++)
        if (captures.items[i]->id == event->capture_id)
            return captures.items[i];
    return NULL;
}

cudaError_t sim_capture_refuse_event(const sim_event *event) {
    sim_graph *capture = capture_of(event);
    return capture ? sim_capture_fail(capture, cudaErrorCapturedEvent) : cudaErrorInvalidValue;
}

static cudaError_t add_node(sim_stream *stream, sim_node node) {
    sim_graph *capture = stream->capture;
    if (capture->invalidated)
        return cudaErrorStreamCaptureInvalidated;
    node.after[0] = stream->capture_tail;
    node.device = stream->device;
    node.priority = stream->priority;
    if (node.work)
        node.work->references++;
    if (node.records)
        node.records->references++;
    if (node.awaits)
        node.awaits->references++;
    stream->capture_tail = capture->nodes.count;
    SIM_APPEND(capture->nodes, node);
    return cudaSuccess;
}

cudaError_t sim_capture_add(sim_stream *stream, sim_work *work) {
    return add_node(stream, (sim_node){.work = work, .must_join = true});
}

cudaError_t sim_capture_record(sim_stream *stream, sim_event *event, bool external) {
    if (external)
        return add_node(stream, (sim_node){.records = event, .must_join = true});
    if (stream->capture->invalidated)
        return cudaErrorStreamCaptureInvalidated;
    sim_command_assign(&event->command, NULL);
    event->capture_id = stream->capture->id;
    event->capture_node = stream->capture_tail;
    return cudaSuccess;
}

static void join_capture(sim_stream *stream, sim_graph *capture) {
    stream->capture = capture;
    stream->capture_tail = 0;
    SIM_APPEND(capture->streams, stream);
}

static bool is_legacy(const sim_stream *stream) {
    return stream == sim_stream_lookup(cudaStreamLegacy, stream->device);
}

cudaError_t sim_capture_wait(sim_stream *stream, sim_event *event, bool external) {
    if (external)
        return add_node(stream, (sim_node){.awaits = event, .must_join = true});
    if (!event->capture_id)
        return event->command ? sim_capture_fail(stream->capture, cudaErrorStreamCaptureIsolation)
                              : cudaSuccess;
    sim_graph *capture = capture_of(event);
    if (!capture)
        return cudaErrorInvalidValue;
    if (is_legacy(stream))
        return sim_capture_fail(capture, cudaErrorStreamCaptureImplicit);
    if (stream->capture && stream->capture != capture)
        return sim_capture_fail(capture,
                                sim_capture_fail(stream->capture, cudaErrorStreamCaptureMerge));
    bool forks = !stream->capture;
    if (forks)
        join_capture(stream, capture);
    return add_node(stream, (sim_node){.after = {0, event->capture_node}, .must_join = forks});
}

static bool is_mode(enum cudaStreamCaptureMode mode) {
    return (unsigned)mode <= cudaStreamCaptureModeRelaxed;
}

static cudaError_t begin(cudaStream_t handle, enum cudaStreamCaptureMode mode) {
    sim_stream *stream;
    cudaError_t error = sim_stream_use(handle, sim_current_device(), &stream);
    if (error != cudaSuccess)
        return error;
    if (!is_mode(mode))
        return cudaErrorInvalidValue;
    if (is_legacy(stream))
        return cudaErrorStreamCaptureUnsupported;
    if (stream->capture)
        return cudaErrorIllegalState;
    sim_graph *capture = sim_allocate(sizeof *capture);
    *capture = (sim_graph){
        .references = 1, .id = ++captures_begun, .mode = mode, .thread = pthread_self()};
    SIM_APPEND(capture->nodes, (sim_node){.device = stream->device});
    join_capture(stream, capture);
    SIM_APPEND(captures, capture);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    return SIM_CALL(begin(stream, mode));
}

static bool is_joined(const sim_graph *capture) {
    bool *reached = sim_allocate(capture->nodes.count), joined = true;
    reached[capture->last] = true;
    for (size_t i = capture->nodes.count; i-- > 0;) {
        const sim_node *node = &capture->nodes.items[i];
        if (reached[i])
            reached[node->after[0]] = reached[node->after[1]] = true;
        else if (node->must_join)
            joined = false;
    }
    free(reached);
    return joined;
}

static void remove_capture(sim_graph *capture) {
    for (size_t i = 0; i < capture->streams.count; i++)
        capture->streams.items[i]->capture = NULL;
    size_t index = 0;
    while (captures.items[index] != capture)
        index++;
    captures.items[index] = captures.items[--captures.count];
}

static cudaError_t end(cudaStream_t handle, cudaGraph_t *graph) {
    sim_stream *stream;
    cudaError_t error = sim_stream_use(handle, sim_current_device(), &stream);
    if (error != cudaSuccess || !graph)
        return error != cudaSuccess ? error : cudaErrorInvalidValue;
    *graph = NULL;
    sim_graph *capture = stream->capture;
    if (!capture)
        return cudaErrorIllegalState;
    if (capture->streams.items[0] != stream)
        return sim_capture_fail(capture, cudaErrorStreamCaptureUnmatched);
    if (capture->mode != cudaStreamCaptureModeRelaxed &&
        !pthread_equal(capture->thread, pthread_self()))
        return sim_capture_fail(capture, cudaErrorStreamCaptureWrongThread);
    capture->last = stream->capture_tail;
    remove_capture(capture);
    if (capture->invalidated || !is_joined(capture)) {
        error = capture->invalidated ? cudaErrorStreamCaptureInvalidated
                                     : cudaErrorStreamCaptureUnjoined;
        sim_graph_release(capture);
        return error;
    }
    *graph = sim_graph_publish(capture);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
    return SIM_CALL(end(stream, pGraph));
}

/* Asking the legacy stream fails without invalidating [CUDA Runtime API, cudaStreamIsCapturing]. */
static cudaError_t get_status(cudaStream_t handle, enum cudaStreamCaptureStatus *status,
                              unsigned long long *id) {
    const sim_stream *stream = sim_stream_lookup(handle, sim_current_device());
    if (!status)
        return cudaErrorInvalidValue;
    for (size_t i = 0; is_legacy(stream) && i < captures.count; i++)
        if (involves(captures.items[i], stream->device, true))
            return cudaErrorStreamCaptureImplicit;
    *status = !stream->capture               ? cudaStreamCaptureStatusNone
              : stream->capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                             : cudaStreamCaptureStatusActive;
    if (id && *status == cudaStreamCaptureStatusActive)
        *id = stream->capture->id;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  enum cudaStreamCaptureStatus *pCaptureStatus) {
    return SIM_CALL(get_status(stream, pCaptureStatus, NULL));
}

/* The graph and the stream's last node are only tokens, which every other call refuses. */
static cudaError_t get_info(cudaStream_t handle, enum cudaStreamCaptureStatus *status,
                            unsigned long long *id, cudaGraph_t *graph,
                            const cudaGraphNode_t **dependencies, size_t *count) {
    static _Thread_local cudaGraphNode_t last;
    cudaError_t error = get_status(handle, status, id);
    if (error != cudaSuccess)
        return error;
    const sim_stream *stream = sim_stream_lookup(handle, sim_current_device());
    last = stream->capture ? (cudaGraphNode_t)stream->capture_tail : NULL;
    if (graph)
        *graph = (cudaGraph_t)stream->capture;
    if (dependencies)
        *dependencies = &last;
    if (count)
        *count = last != NULL;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     enum cudaStreamCaptureStatus *captureStatus_out,
                                     unsigned long long *id_out, cudaGraph_t *graph_out,
                                     const cudaGraphNode_t **dependencies_out,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edgeData_out __attribute__((unused)),
#endif
                                     size_t *numDependencies_out) {
    return SIM_CALL(get_info(stream, captureStatus_out, id_out, graph_out, dependencies_out,
                             numDependencies_out));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    if (!mode || !is_mode(*mode))
        return cudaErrorInvalidValue;
    enum cudaStreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return cudaSuccess;
}
