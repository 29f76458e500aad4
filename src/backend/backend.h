/* The interface between core, which decides what happens to a bucket and when, and a backend, which
 * does it.
 *
 * Core has checked the arguments and the order of calls, and has logged each collective call with
 * the control channel. A backend that returns a failure has set the thread's last error; core
 * passes it on to the other ranks unless the control channel has a failure already. Every wait for
 * another rank goes through gs_control_keep_waiting(). */
#ifndef GRADSYNC_BACKEND_BACKEND_H
#define GRADSYNC_BACKEND_BACKEND_H

#include "base/memory.h"
#include "control/control.h"
#include "rules/buffers.h"
#include "rules/stages.h"

#include <stddef.h>
#include <stdint.h>

/* ---- Allocated memory ------------------------------------------------------------------------ */

/* Memory from gradsync_allocate(). It belongs to the group's handle, and so outlives a backend.
 * Each backend embeds this first in a struct of its own. */
typedef struct gs_allocation {
    char *data;
    size_t bytes;
    uint64_t number; /* the same on every rank; counts from 1 */
    bool is_freed;   /* by the program, while a reducer still uses it */
    struct gs_allocation *next;
} gs_allocation;

/* ---- Pinned memory --------------------------------------------------------------------------- */

/* Host memory to which a stream can copy while the host goes on. It too outlives a backend. */
typedef gs_pages gs_pinned;

typedef struct gs_copy {
    void *to;
    const void *from;
    size_t bytes;
} gs_copy;

typedef struct gs_copy_list {
    const gs_copy *of;
    size_t count;
    _Atomic uint64_t
        *mark; /* in pinned memory; it gets `value`, which is not 0, after the copies */
    uint64_t value;
} gs_copy_list;

/* ---- The table ------------------------------------------------------------------------------- */

/* A backend's part of one rank's group. Each backend embeds this first in a struct of its own. */
typedef struct gs_backend {
    const struct gs_backend_ops *ops;
    gs_control *control;
    int device; /* -1 with host memory */
} gs_backend;

/* A backend's part of one rank's reducer, embedded in the same way. */
typedef struct gs_exchanger {
    gs_backend *backend;
    gradsync_verdict *verdict; /* starts zeroed; NULL unless gs_layout_has_verdict() */
    gs_buffers buffers;
    char *blocks[GS_BLOCKS]; /* in the group's memory */
} gs_exchanger;

/* NULL if the reducer does not need that buffer. */
static inline void *gs_buffer_address(const gs_exchanger *exchanger, gs_buffer_id id) {
    const gs_buffer *buffer = &exchanger->buffers.of[id];
    return buffer->bytes ? exchanger->blocks[buffer->block] + buffer->at : NULL;
}

typedef struct gs_backend_request {
    const struct gs_backend_ops *ops;
    gs_control *control;
    bool communicates;  /* false on one rank, unless no_passthrough is set */
    bool may_recover;   /* min_workers is set */
    int device;         /* from choose_device */
    gs_backend *parent; /* of the group that this one is split from, or NULL */
    const gs_backend
        *same_device_as;  /* a parent or an earlier generation; NULL for the current device */
    bool orders_launches; /* as in the config */
} gs_backend_request;

/* A call as core logged it. */
typedef struct gs_logged_call {
    gs_call call;
    uint64_t hash;             /* of all calls up to this one */
    gs_allocation *allocation; /* holds a plain collective's data on every rank; or NULL */
} gs_logged_call;

/* The arguments of gradsync_all_to_all(). The two buffers do not overlap. */
typedef struct gs_all_to_all {
    const char *send;
    const size_t *send_counts;
    char *receive;
    const size_t *receive_counts;
} gs_all_to_all;

/* Where a tensor is, and what this rank contributes of it. */
typedef struct gs_source {
    void *data;
    unsigned flags;            /* GS_SOURCE_STALE and GS_SOURCE_UNUSED */
    void *shard;               /* with separate_shards, unless the shard is empty */
    gs_allocation *allocation; /* holds it on every rank, from commit on; or NULL */
} gs_source;

/* What a reducer hands to its backend. All of it outlives the exchanger, at these addresses. A
 * source is final from its bucket's `submit_bucket` until the step ends; others may change
 * meanwhile. */
typedef struct gs_workload {
    const gs_layout *layout;
    const gs_plan *plan;
    const gs_source *sources; /* by tensor id */
    bool profile;
    gs_backend *model; /* of the model_group; NULL if there is none, or it does not communicate */
} gs_workload;

/* The tensors that a broadcast, gather or prefetch moves. */
static inline gs_index_range gs_tensors_of_call(const gs_layout *layout, const gs_call *call) {
    if (call->kind != GS_CALL_PREFETCH)
        return (gs_index_range){0, layout->num_tensors};
    return (gs_index_range){(size_t)call->root, (size_t)call->root + call->count};
}

/* Core keeps these at one address from `begin` until the step ends. */
typedef struct gs_step_args {
    gs_logged_call entry;       /* set before the first `submit_bucket` */
    bool skip;                  /* set before the first stage of finish */
    gs_logged_call model_entry; /* on the model_group; set before GS_STAGE_SUM_MODEL */
    gs_scale_params params;
    gs_dataflow flow; /* with GS_TO_HELD_SHARD, the step's stages are FLUSH and END */
    uint64_t number;  /* the reducer's earlier steps, but for the replays that the backend counts */
    bool weighted, captured;
    bool follows_capture; /* an earlier step was captured, and may be replayed after this one */
    double weight;        /* this rank's, if weighted; the ranks' are added in rank order */
    unsigned all_flags;   /* as if set on every source */
    gs_counters before;   /* to go back to, if the exchange fails on the device */
} gs_step_args;

/* Seconds from the step's `begin`. */
typedef struct gs_bucket_times {
    double ready, sent, done;
} gs_bucket_times;

typedef struct gs_timeline {
    gs_bucket_times *buckets;
    double backward_ended, complete;
} gs_timeline;

typedef struct gs_array {
    void *data;
    size_t count, element_bytes;
} gs_array;

/* Work that was queued when `issued` was n is done, with the right result, once `completed` is n.
 * That count stops at a failure. After a captured call `issued` is UINT64_MAX, since a replay may
 * come at any time. */
typedef struct gs_transfer_counts {
    uint64_t issued, completed;
} gs_transfer_counts;

enum {
    GS_SCRATCH_BYTES = 4 << 20
};

/* In place of a stream, for a call that has none. NULL is CUDA's default stream. */
#define GS_NO_STREAM ((gradsync_stream)UINTPTR_MAX) // NOLINT(performance-no-int-to-ptr)

/* Every entry is set. A backend without streams works in host memory, and what concerns streams or
 * graphs does nothing there. */
typedef struct gs_backend_ops {
    bool has_streams;

    /* ---- The group ---- */
    /* Makes the device for `local_rank` current, or with -1 keeps the current one. */
    gradsync_status (*choose_device)(int local_rank, int *device);
    /* Collective. On failure too, a backend left in *backend is closed by core. */
    gradsync_status (*open)(const gs_backend_request *request, gs_backend **backend);
    /* Starts the teardown without blocking, for ranks that share a thread. */
    void (*start_closing)(gs_backend *backend);
    /* Does not use the control channel afterwards. */
    void (*close)(gs_backend *backend);
    /* ARGUMENT, with a message that continues "... is ", if it is the wrong memory. */
    gradsync_status (*check_memory)(gs_backend *backend, const void *data);
    /* Whether `stream` is being captured into a graph. */
    gradsync_status (*is_capturing)(gs_backend *backend, gradsync_stream stream, bool *capturing);
    /* ORDER while a capture holds the group's work. */
    gradsync_status (*check_not_captured)(gs_backend *backend);
    /* Blocks until all queued work and that on `stream`, if there is one, are done, and the calls
     * so far are known to match. */
    gradsync_status (*wait)(gs_backend *backend, gradsync_stream stream);
    /* Makes the transfers of `next` follow all earlier ones. `open` is the exchanger of a step that
     * has submitted buckets and is not finished, or NULL. */
    gradsync_status (*order_call)(gs_backend *backend, const gs_call *next, gs_exchanger *open);
    /* After a failure: what was under way no longer touches the caller's memory, at the latest by
     * the time that `stream` goes on. */
    void (*drain)(gs_backend *backend, gradsync_stream stream);
    /* Copies between the group's memory and the host, which need not be aligned. It first blocks
     * for the queued work and that on `stream`. With GS_NO_STREAM, no work may be queued. */
    gradsync_status (*copy)(gs_backend *backend, void *data, void *host, size_t bytes, bool to_host,
                            gradsync_stream stream);
    /* GS_SCRATCH_BYTES of the group's memory for a call that blocks, kept until `close`. The first
     * use allocates, so no rank of this process may have a transfer queued. */
    gradsync_status (*scratch)(gs_backend *backend, void **scratch);

    /* ---- Allocated memory. An allocation may come from an earlier backend of the group. ---- */
    /* Zeroed. On failure too, core deallocates what is left in *allocation. */
    gradsync_status (*allocate)(gs_backend *backend, size_t bytes, gs_allocation **allocation);
    /* Collective. Shares or registers the memory, and keeps its address and contents. */
    gradsync_status (*attach)(gs_backend *backend, gs_allocation *allocation, bool is_new);
    void (*deallocate)(gs_backend *backend, gs_allocation *allocation);

    /* ---- Pinned memory ---- */
    /* As `scratch`, these two may wait for the transfers of all of the process's ranks. The first
     * replaces any *pinned, and its content; on failure too, core frees what is left there. */
    gradsync_status (*allocate_pinned)(gs_backend *backend, size_t bytes, gs_pinned **pinned);
    void (*free_pinned)(gs_backend *backend, gs_pinned *pinned);
    /* Queues copies from the group's memory behind all earlier work. `stream` waits for them. */
    gradsync_status (*copy_to_pinned)(gs_backend *backend, const gs_copy_list *list,
                                      gradsync_stream stream);

    /* ---- Plain collectives: only if the group communicates. The count may be 0. ---- */
    /* ALL_REDUCE, BROADCAST, REDUCE_SCATTER or ALL_GATHER. `result` is NULL unless a reduce-scatter
     * is not in place, or with streams the root's part of a broadcast. */
    gradsync_status (*collective)(gs_backend *backend, const gs_logged_call *entry, void *data,
                                  void *result, gradsync_stream stream);
    /* SCALARS or BROADCAST_HOST, of values in host memory. Blocks. */
    gradsync_status (*scalars)(gs_backend *backend, const gs_logged_call *entry, void *values);
    /* Also on a rank that does not communicate. The ranks agree on the counts. */
    gradsync_status (*all_to_all)(gs_backend *backend, const gs_logged_call *entry,
                                  const gs_all_to_all *runs, gradsync_stream stream);
    gradsync_status (*barrier)(gs_backend *backend, const gs_logged_call *entry);

    /* ---- A reducer ---- */
    /* Collective. Allocates all that steps need. On failure too, core releases what it left. On one
     * rank, core calls it only once there is work. */
    gradsync_status (*prepare)(gs_backend *backend, const gs_workload *workload,
                               gs_exchanger **exchanger);
    /* Collective, with no work queued. The plan has changed; GS_BLOCK_UNTIL_DESTROY stays. */
    gradsync_status (*replan)(gs_exchanger *exchanger);
    /* May come in the middle of a step, but then the group has failed or has one rank. */
    void (*release)(gs_exchanger *exchanger);
    /* The staging that the bucket passes through, or NULL. */
    const void *(*staging_of)(const gs_exchanger *exchanger, size_t bucket);

    /* ---- A step ---- */
    /* The library's next work waits for what is on `stream` now. Core calls it for every
     * ready, absent and finish of a step that exchanges or holds. */
    gradsync_status (*follow)(gs_backend *backend, gradsync_stream stream);
    /* Ends a step that had no work: `stream` waits for the streams that were followed. */
    gradsync_status (*rejoin)(gs_backend *backend, gradsync_stream stream);
    /* An exchange is `begin`, `submit_bucket` for every bucket in order, and the stages of finish.
     * `begin` sends nothing, and `submit_bucket` waits for no transfer. Between two buckets, core
     * may run GS_STAGE_FLUSH and then another operation of the group, whose transfers must follow
     * those of the buckets sent so far. */
    gradsync_status (*begin)(gs_exchanger *exchanger, const gs_step_args *step);
    /* `finishing` says that finish follows at once, so that there is nothing left to overlap. */
    gradsync_status (*submit_bucket)(gs_exchanger *exchanger, size_t bucket, bool finishing);
    gradsync_status (*run_stage)(gs_exchanger *exchanger, gs_stage stage, gradsync_stream stream);
    /* A step without an exchange: stores the values in the accumulator, or adds them to it.  */
    gradsync_status (*hold)(gs_exchanger *exchanger, const gs_step_args *step,
                            gradsync_stream stream);
    /* `stream` waits for the latest prefetch of these tensors, and with separate_shards for their
     * buckets that have been sent. Also called after a failure. */
    gradsync_status (*await)(gs_exchanger *exchanger, gs_index_range ids, gradsync_stream stream);
    /* Zeroes the verdict, if there is one. Also called after a failure. */
    gradsync_status (*clear_verdict)(gs_exchanger *exchanger, gradsync_stream stream);
    /* Of the last exchange, after `wait`. `used` has an element per tensor. */
    void (*outcome)(const gs_exchanger *exchanger, gs_outcome *outcome, bool *used);
    /* Captured steps that have been replayed to their end. */
    uint64_t (*replays)(const gs_exchanger *exchanger);
    /* Of the last exchange, after `wait`, if the workload is profiled. */
    gradsync_status (*timeline)(gs_exchanger *exchanger, gs_timeline *timeline);

    /* ---- Between steps; the sources' flags do not apply ---- */
    /* REDUCER_BROADCAST, GATHER or PREFETCH, bit for bit. `stream` does not wait for a prefetch,
     * which may come during another reducer's step. */
    gradsync_status (*distribute)(gs_exchanger *exchanger, const gs_logged_call *entry,
                                  gradsync_stream stream);
    /* To or from the caller's packed memory, in the tensors' type. Times 1 copies the bits. */
    gradsync_status (*pack)(gs_exchanger *exchanger, size_t bucket, void *flat, bool to_flat,
                            double factor, gradsync_stream stream);
    /* Blocks. Gives a checksum for each tensor; see gs_element_checksum(). */
    gradsync_status (*checksums)(gs_exchanger *exchanger, uint64_t *checksums,
                                 gradsync_stream stream);

    /* ---- Recovery ---- */
    /* Makes no system call, and does not block. */
    gs_transfer_counts (*count_transfers)(const gs_backend *backend);
    /* After a failure, blocks until this rank's work and that on `stream` have ended. */
    gradsync_status (*await_idle)(gs_backend *backend, gs_wait wait, gradsync_stream stream);
    /* With no work queued. Blocks. An empty array's checksum is 0. */
    gradsync_status (*array_checksums)(gs_backend *backend, const gs_array *arrays, size_t count,
                                       uint64_t *checksums);
    /* With no work queued. Gives the record, and clears it. */
    void (*take_failed_steps)(gs_exchanger *exchanger, gs_failed_steps *failed);
    /* Hands an idle exchanger, with its memory, to another generation's backend on its device. */
    void (*move)(gs_exchanger *exchanger, gs_backend *backend);
    /* As `replan`, for ranks that may have changed. It also zeroes the verdict, the count of
     * replays and the buffers that gs_buffer_is_reset() names. */
    gradsync_status (*restart)(gs_exchanger *exchanger, bool after_failure);
} gs_backend_ops;

extern const gs_backend_ops gs_host_backend;

/* ---- The CUDA module ------------------------------------------------------------------------- */

/* The CUDA backend is a module beside the library, because its kernels register with the CUDA
 * runtime as soon as they are loaded. */
typedef struct gs_cuda_module {
    const gs_backend_ops *ops;
    int (*device_count)(void);
    /* For the command, since the struct that holds the name differs between major versions. */
    bool (*device_name)(int device, char *name, size_t capacity);
    /* Checks that there are enough devices, before the rank joins its group. */
    gradsync_status (*probe)(int needed_devices);
    /* These two take a communicator of the program's own. */
    gradsync_status (*describe_nccl)(struct ncclComm *comm, int *rank, int *size, int *device);
    /* Collective; blocks. Replaces each word by the ranks' largest, on the current device. */
    gradsync_status (*max_over_nccl)(struct ncclComm *comm, void *words, size_t bytes, int rank,
                                     gs_wait wait);
} gs_cuda_module;

/* UNSUPPORTED in a build without CUDA. A failure is not final, since the program may yet load the
 * CUDA runtime itself. */
gradsync_status gs_cuda_module_load(const gs_cuda_module **module);

/* ---- Registration in captures ---------------------------------------------------------------- */

/* NCCL_GRAPH_REGISTER, which the library sets to 0 as it is loaded, unless it is set already.
 *
 * Otherwise a capture registers every buffer that it gives NCCL. That registration outlives the
 * graph and is found by address, so new memory there would get the old pages [register/register.cc:
 * graphRefs]. With NVLS, the capture also waits for other ranks in a way that no abort ends. No
 * field of a communicator's config turns this off. */

/* False only if NCCL is certain to find the variable 0. */
bool gs_captures_may_register(void);

#endif
