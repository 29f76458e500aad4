/* A rank's GPU, its streams, and NCCL's table. */
#ifndef GRADSYNC_BACKEND_CUDA_RUNTIME_RUNTIME_H
#define GRADSYNC_BACKEND_CUDA_RUNTIME_RUNTIME_H

#include "backend/backend.h"
#include "base/library.h"
#include "kernels.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>

/* ---- The device ------------------------------------------------------------------------------ */

/* A rank's GPU: choosing it, making it current, and CUDA's errors. */

/* `call` is the text of the call, whose name goes into the message. */
__attribute__((cold)) gradsync_status gs_cuda_failure(cudaError_t error, const char *call);

static inline gradsync_status gs_cuda_status(cudaError_t error, const char *call) {
    return error == cudaSuccess ? GRADSYNC_OK : gs_cuda_failure(error, call);
}

#define GS_CUDA_STATUS(call) gs_cuda_status((call), #call)
#define GS_CUDA(call) GS_TRY(gs_cuda_status((call), #call))

gradsync_status gs_device_probe(int needed_devices);
gradsync_status gs_device_choose(int local_rank, int *device);
/* Collective. Fails the group if NCCL would find two ranks on one GPU. */
gradsync_status gs_device_require_distinct(gs_control *control, int device);
gradsync_status gs_device_check_memory(int device, const void *data);
/* `what` names the memory's purpose in an error message. */
gradsync_status gs_device_allocate(void **memory, size_t bytes, const char *what);
/* Zeroed host memory that kernels can access at the same address. */
gradsync_status gs_device_allocate_mapped(void **memory, size_t bytes);

/* The runtime cannot tell a thread with no device from one on device 0, and restoring device 0
 * would create a context there. So contexts are pushed and popped through the driver. */
typedef struct gs_context {
    CUcontext handle;
    CUresult (*get_current)(CUcontext *);
    CUresult (*push)(CUcontext);
    CUresult (*pop)(CUcontext *);
} gs_context;

/* Records the calling thread's current context. */
gradsync_status gs_context_find(gs_context *context);

typedef enum gs_context_guard_kind {
    GS_GUARD_FOR_QUEUEING,
    /* Also relaxes the capture mode, since allocating, freeing or querying would spoil a capture.
     */
    GS_GUARD_FOR_BLOCKING
} gs_context_guard_kind;

/* Makes the rank's context current on this thread for a while. End it even if beginning failed. */
typedef struct gs_context_guard {
    CUresult (*pop)(CUcontext *);
    bool relaxed;
    enum cudaStreamCaptureMode mode;
} gs_context_guard;

/* The guard's slow paths. The rest is inline, since it runs three times for every tensor. */
gradsync_status gs_context_switch(const gs_context *context, gs_context_guard_kind kind,
                                  gs_context_guard *guard);
gradsync_status gs_context_restore(gs_context_guard *guard, gradsync_status status);

static inline gradsync_status gs_context_guard_begin(const gs_context *context,
                                                     gs_context_guard_kind kind,
                                                     gs_context_guard *guard) {
    CUcontext current;
    *guard = (gs_context_guard){.mode = cudaStreamCaptureModeRelaxed};
    if (kind == GS_GUARD_FOR_QUEUEING && context->get_current(&current) == CUDA_SUCCESS &&
        current == context->handle)
        return GRADSYNC_OK;
    return gs_context_switch(context, kind, guard);
}

/* Returns `status`, unless that is OK and ending fails. */
static inline gradsync_status gs_context_guard_end(gs_context_guard *guard,
                                                   gradsync_status status) {
    return guard->pop || guard->relaxed ? gs_context_restore(guard, status) : status;
}

/* ---- Streams --------------------------------------------------------------------------------- */

/* A rank's streams, and how far the GPU has come with the work on them.
 *
 * Work is queued in operations: a step, a collective, a copy. An operation starts after all that
 * have been closed, so one event says whether the rank's work is done. Another operation may be
 * opened and closed while a step is open; the NCCL stream keeps their transfers in order. */

/* The streams on which kernels report that a transfer has arrived. Each has a count of its own,
 * since neither waits for the other. */
enum {
    GS_ON_NCCL_STREAM,
    GS_ON_UNFLATTEN_STREAM,
    GS_REPORTING_STREAMS
};

/* These words are in mapped memory, so that the host can follow the GPU without calling CUDA. */
typedef struct gs_signals {
    _Atomic uint64_t failed;    /* set by the host before NCCL is aborted */
    _Atomic uint64_t disagreed; /* set by a step that found that the ranks' calls differ */
    _Atomic uint64_t arrived[GS_REPORTING_STREAMS];
    /* A graph would freeze a transfer's number, so replays count themselves instead. */
    _Atomic uint64_t replays_started[2]; /* of other operations, and of steps */
    _Atomic uint64_t replays_ended;
} gs_signals;

#define GS_NO_CAPTURE (~0ULL)

typedef struct gs_streams {
    gs_control *control;
    bool communicates;
    /* All streams feed one hardware queue, in which a kernel that must wait holds up the rest. */
    bool share_one_queue;
    /* These three are one stream unless the group communicates. */
    cudaStream_t flatten, nccl, unflatten;
    cudaStream_t setup; /* never captured, and never waits for another rank */
    cudaEvent_t handoff;
    cudaEvent_t done;              /* follows every operation that has been closed */
    cudaEvent_t done_in_capture;   /* takes the place of `done` within a capture */
    unsigned long long capture_id; /* of the last capture; GS_NO_CAPTURE before the first */
    bool closed_in_capture;        /* that capture has recorded done_in_capture */
    bool has_captured;             /* the application may not have ended that capture yet */
    gs_signals *signals;
    _Atomic uint64_t issued[GS_REPORTING_STREAMS]; /* what signals->arrived will reach */
    pthread_mutex_t count_lock;                    /* guards the next two */
    uint64_t counted_replays, counted_steps;
    const void *stepping_reducer;     /* the first exchanger that was captured, or NULL */
    _Atomic uint64_t arrived_in_time; /* 1 + the count of arrivals at the failure; 0 before it */
    int open_operations;
    uint64_t closed_operations;
    double drain_deadline;     /* 0 until the first wait after a failure */
    uint64_t drained_arrivals; /* the count of arrivals when that deadline was set */
    bool captured;             /* the open operations, or else the last one, are being captured */
} gs_streams;

/* The streams must be destroyed even if this fails. */
gradsync_status gs_streams_create(gs_streams *streams, gs_control *control, bool communicates);
/* Also safe on zeroed streams. */
void gs_streams_destroy(gs_streams *streams);

/* Tells the kernels of the group's failure. It is safe in a signal handler. */
void gs_streams_fail(gs_streams *streams);
gs_transfer_counts gs_streams_count_transfers(const gs_streams *streams);

/* Gives ORDER, with the objection, while a capture holds these streams. */
gradsync_status gs_streams_check_not_captured(gs_streams *streams, const char *objection);
gradsync_status gs_streams_is_capturing(gs_streams *streams, cudaStream_t stream, bool *capturing);
/* Later work on `to` waits for what is on `from` now. */
gradsync_status gs_stream_wait(gs_streams *streams, cudaStream_t from, cudaStream_t to);

/* `caller` waits for an event that was recorded in that capture, or in none. If `caller` is in
 * another, the event is out of its reach, and it waits for all closed operations instead. */
gradsync_status gs_streams_wait_for_event(gs_streams *streams, cudaEvent_t event,
                                          unsigned long long capture_id, cudaStream_t caller);

/* ---- Operations ------------------------------------------------------------------------------ */

/* An operation must be watched if it waits for other ranks. */
typedef enum gs_watch {
    GS_UNWATCHED,
    GS_WATCHED,
    GS_WATCHED_STEP /* `gradsync status` counts its replays as steps */
} gs_watch;

typedef struct gs_stream_operation {
    gs_streams *streams;
    bool watched;           /* the watchdog times its transfers */
    uint64_t closed_before; /* streams->closed_operations when it was opened */
} gs_stream_operation;

/* Starts an operation on the stream `first`. */
gradsync_status gs_streams_open(gs_streams *streams, cudaStream_t first, bool captured,
                                gs_watch watch, gs_stream_operation *operation);
/* The same, behind the work on the caller's stream, and captured if that stream is. */
gradsync_status gs_streams_open_behind(gs_streams *streams, cudaStream_t caller, cudaStream_t first,
                                       gs_watch watch, gs_stream_operation *operation);
/* Makes the watchdog wait for a transfer. A kernel that follows the transfer on `stream` must set
 * the mark, or a later mark of the same stream. `last` says that it ends the operation. */
gs_progress_mark gs_streams_mark(const gs_stream_operation *operation, cudaStream_t stream,
                                 bool last);
/* Launches a kernel that only sets such a mark. */
gradsync_status gs_streams_launch_mark(gs_progress_mark mark, cudaStream_t stream);
/* Ends an operation whose work is all on the stream `last`, or before it. `caller` waits for it. */
gradsync_status gs_streams_close(const gs_stream_operation *operation, cudaStream_t last,
                                 cudaStream_t caller);
/* The same, after a kernel that only sets the operation's last mark. */
gradsync_status gs_streams_mark_and_close(const gs_stream_operation *operation, cudaStream_t last,
                                          cudaStream_t caller);

/* ---- Waiting --------------------------------------------------------------------------------- */

/* A wait whose timeout starts again at each transfer that arrives. It starts zeroed. */
typedef struct gs_wait_state {
    gs_wait wait;
    uint64_t progress;
    double napping_since;
} gs_wait_state;

/* Any thread may call the next three functions. */
/* Whether a transfer has been issued and has not yet arrived. */
bool gs_streams_awaits_ranks(const gs_streams *streams);
/* Calls gs_control_keep_waiting(), and restarts the wait whenever a transfer arrives. */
gradsync_status gs_streams_keep_waiting(gs_streams *streams, gs_wait_state *waiting);
/* Tells the control channel of graph replays, which bypass the host. */
void gs_streams_count_replays(gs_streams *streams);

/* The thread that uses the group calls this between two polls. It sleeps briefly. */
gradsync_status gs_streams_pause(gs_streams *streams, gs_wait_state *waiting);
/* Blocks until all queued work is done, or the group fails. */
gradsync_status gs_streams_await(gs_streams *streams);
/* The same, and for the work on `stream`. */
gradsync_status gs_streams_await_behind(gs_streams *streams, cudaStream_t stream);
/* After a failure, waits for the abort to end the queued work. All such waits share one short
 * deadline, which starts anew whenever a transfer ends. */
void gs_streams_quiesce(gs_streams *streams);
/* The same if an operation is open, which this ends. `caller` waits for whatever work is left. */
void gs_streams_drain(gs_streams *streams, cudaStream_t caller);

/* ---- NCCL ------------------------------------------------------------------------------------ */

/* NCCL, which is opened by the first group that communicates. */

/* Each of these must exist in the oldest supported NCCL. */
#define GS_NCCL_FUNCTIONS(X)                                                                       \
    X(ncclGetVersion)                                                                              \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommCount)                                                                               \
    X(ncclCommUserRank)                                                                            \
    X(ncclCommCuDevice)                                                                            \
    X(ncclCommFinalize)                                                                            \
    X(ncclCommDestroy)                                                                             \
    X(ncclCommAbort)                                                                               \
    X(ncclMemAlloc)                                                                                \
    X(ncclMemFree)                                                                                 \
    X(ncclCommRegister)                                                                            \
    X(ncclCommDeregister)                                                                          \
    X(ncclGroupStart)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclAllReduce)                                                                               \
    X(ncclBroadcast)                                                                               \
    X(ncclReduceScatter)                                                                           \
    X(ncclAllGather)                                                                               \
    X(ncclSend)                                                                                    \
    X(ncclRecv)

/* The first version with each behaviour. */
enum {
    /* A connection that fails leaves queued kernels alone, where it raised their abort flag
     * [2.27.7 and 2.28.3 group.cc: asyncJobLaunch]. */
    GS_NCCL_CONNECTS_WITHOUT_ABORTING = 22800,
    /* A launch on registered buffers can meet the machine's other ranks in a barrier, and that no
     * longer ends at an abort [2.28.3 misc/shmutils.cc: ncclShmemAllgather]. */
    GS_NCCL_BARRIER_IGNORES_ABORT = 22800
};

/* The arguments of "%d.%d.%d". Up to 2.8, NCCL gave the minor version one digit. */
#define GS_NCCL_VERSION_PARTS(code)                                                                \
    (code) < 10000 ? (code) / 1000 : (code) / 10000, (code) / 100 % ((code) < 10000 ? 10 : 100),   \
        (code) % 100

typedef struct gs_nccl {
    int version; /* of the loaded library, which may differ from the header's */
    GS_NCCL_FUNCTIONS(GS_FUNCTION_POINTER)
} gs_nccl;

/* Fails if NCCL is missing or too old. */
gradsync_status gs_nccl_open(gs_nccl *nccl);

#endif
