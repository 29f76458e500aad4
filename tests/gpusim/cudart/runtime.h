/* The runtime's insides, which the stand-ins for NCCL and cuBLAS use too. */
#ifndef GPUSIM_CUDART_RUNTIME_H
#define GPUSIM_CUDART_RUNTIME_H

#include "core/command.h"

#include <cuda_runtime_api.h>

/* The body of a runtime call. `action` runs under the lock unless the call is refused. */
#define SIM_CALL_WITH(needs, action)                                                               \
    (sim_call_begin(__func__, needs) ? sim_call_end(action) : sim_call_end(cudaSuccess))
#define SIM_CALL(action) SIM_CALL_WITH(SIM_CONTEXT, action)

typedef enum sim_call_needs {
    SIM_DRIVER,  /* only a driver and a device */
    SIM_CONTEXT, /* a context on the current device, which it creates */
    SIM_RELEASE  /* as SIM_CONTEXT; it frees its object even when it is made to fail */
} sim_call_needs;

bool sim_call_begin(const char *call, sim_call_needs needs);
cudaError_t sim_call_end(cudaError_t result);
/* Why this process cannot use a GPU, or cudaSuccess. */
cudaError_t sim_driver_error(void);

int sim_current_device(void);
/* Creates the device's context, and puts it on top of this thread's stack in place of another. */
void sim_make_current(int device);
/* A device's primary context, and the other way round. An unknown context has device -1. */
struct CUctx_st *sim_context_of(int device);
int sim_context_device(const struct CUctx_st *context);
bool sim_context_is_active(int device);
/* NULL if this thread has none. */
struct CUctx_st *sim_current_context(void);

cudaError_t sim_allocate_memory(void **pointer, size_t bytes, sim_allocator allocator);
cudaError_t sim_free_memory(void *pointer, sim_allocator allocator);
/* Makes any later use of the device's context a violation. */
void sim_forbid_context(int device);

typedef struct sim_graph sim_graph;

typedef struct CUstream_st {
    int device, priority;
    bool blocking; /* ordered against the legacy stream */
    sim_command *tail;
    sim_graph *capture;
    size_t capture_tail;
    const char *reserved_by; /* an NCCL call that is not yet known to have enqueued */
    sim_command *milestone;
    size_t since_milestone;
} sim_stream;

typedef struct CUevent_st {
    int device;
    bool timed, destroyed;
    size_t references;
    sim_command *command; /* the latest record, unless it was captured */
    uint64_t capture_id;  /* else its capture, and the node there */
    size_t capture_node;
} sim_event;

/* The stream that a handle means to this thread, where `device` is current. */
sim_stream *sim_stream_lookup(cudaStream_t handle, int device);
/* Looks the stream up, and checks that work may be put on it now. */
cudaError_t sim_stream_use(cudaStream_t handle, int device, sim_stream **stream);
/* A command that follows the stream's work so far, not yet submitted. */
sim_command *sim_stream_next(sim_stream *stream, sim_work *work);
/* Submits such a command as the stream's tail, and gives up the caller's reference. */
void sim_stream_append(sim_stream *stream, sim_command *command);
/* Queues or captures the work. Frees it on failure. */
cudaError_t sim_stream_enqueue(sim_stream *stream, sim_work *work);
/* Blocks while the stream's launch queue is full. */
void sim_stream_make_room(sim_stream *stream);
void sim_stream_synchronize(sim_stream *stream);
/* Makes a stream wait for another. Both must be in one capture, or in none. */
void sim_stream_follow(sim_stream *stream, sim_stream *earlier);
void sim_device_synchronize(int device);
/* These two wait for the device as a side effect of a call, and so order no later work. */
void sim_device_await(int device);
void sim_load_lazily(int device);

bool sim_launch_fits(dim3 grid, dim3 block);

/* The name of the operator that this thread is running dry, or NULL. See operator.h. */
extern _Thread_local const char *sim_dry_operator;
/* Queues work that does nothing, and adds to `counter` as the real work would. */
cudaError_t sim_enqueue_dry(sim_stream *stream, uint64_t *counter);
/* The same for a library whose kernels are never simulated. It is a violation outside a dry run. */
cudaError_t sim_launch_dry(cudaStream_t handle, uint64_t *counter);

/* The first call traces the kernels that were registered before the trace was opened. */
void sim_trace_early_kernels(void);

cudaError_t sim_event_check(cudaEvent_t event);
void sim_event_release(sim_event *event);

/* Refuses a call that the captures under way forbid to this thread, and invalidates them. */
cudaError_t sim_capture_check_unsafe(void);
/* Invalidates the captures on a device, or only those that involve a blocking stream. */
bool sim_capture_interrupt(int device, bool only_blocking);
cudaError_t sim_capture_fail(sim_graph *capture, cudaError_t error);
cudaError_t sim_capture_add(sim_stream *stream, sim_work *work);
cudaError_t sim_capture_record(sim_stream *stream, sim_event *event, bool external);
cudaError_t sim_capture_wait(sim_stream *stream, sim_event *event, bool external);
/* Invalidates the event's capture if that is still under way. */
cudaError_t sim_capture_refuse_event(const sim_event *event);

#endif
