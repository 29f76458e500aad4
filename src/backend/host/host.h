/* The backend for host memory: ranks on one machine reduce through shared memory. */
#ifndef GRADSYNC_BACKEND_HOST_HOST_H
#define GRADSYNC_BACKEND_HOST_HOST_H

#include "backend/backend.h"
#include "backend/host/kernels/kernels.h"
#include "base/dtype.h"
#include "base/error.h"
#include "base/system.h"
#include "control/control.h"
#include "rules/norm.h"

#include <stdatomic.h>

/* ---- Shared memory --------------------------------------------------------------------------- */

/* Memory that all ranks of a group map. It has no name, so it cannot outlive the ranks. An error
 * from any of these functions has failed the group. */

/* Collective. The memory is zeroed and fully allocated, so touching it cannot raise SIGBUS. */
gradsync_status gs_shared_map(gs_control *control, size_t bytes, void **memory);
void gs_shared_unmap(void *memory, size_t bytes);

/* The steps of gs_shared_map(), for memory of which each rank allocates a part. */

/* ---- The channel ----------------------------------------------------------------------------- */

/* The ranks' ring buffers in shared memory, and the counters that order access to them. Data moves
 * in numbered rounds. In a round, each rank claims a slot of its own ring, fills it and posts it.
 * The rank may then announce that it has reduced its slice, and it releases the round once it has
 * finished reading the other ranks' slots. One thread uses a channel at a time.
 */

enum {
    GS_SLOTS = 4,
    GS_MAX_SLICES = 32,
    /* A slice must hold one tile of any type. */
    GS_MIN_SLICE_BYTES = GS_TILE * sizeof(double)
};

typedef struct gs_channel {
    gs_control *control;
    int rank, ranks;
    /* A slot is cut into slices, one for each rank that reduces in its round. */
    int slices;
    size_t slice_bytes, slot_bytes;
    uint64_t next_round;
    uint64_t released_by_all;             /* all ranks have released every round before this one */
    struct gs_channel_counters *counters; /* by rank; the start of the shared memory */
    char *rings;
    size_t shared_bytes;
    const void **arrays; /* scratch: one pointer per rank */
} gs_channel;

/* Collective. The channel starts with `control`, `rank` and `ranks` set and the rest zero. */
gradsync_status gs_channel_open(gs_channel *channel);
/* This is safe on a channel that was never opened. */
void gs_channel_close(gs_channel *channel);

static inline char *gs_channel_slot(const gs_channel *channel, int rank, uint64_t round) {
    return channel->rings + ((size_t)rank * GS_SLOTS + round % GS_SLOTS) * channel->slot_bytes;
}

/* Waits until no rank still reads the earlier round that used this rank's slot. */
gradsync_status gs_channel_claim(gs_channel *channel, uint64_t round);
void gs_channel_post(gs_channel *channel, uint64_t round, const gs_logged_call *entry);
/* Waits until all ranks have posted the round, and fails the group with MISMATCH unless they posted
 * it for the same call. `first_round` is this transfer's first: a rank that has posted has released
 * every round before that one. */
gradsync_status gs_channel_await_posts(gs_channel *channel, uint64_t round, uint64_t first_round,
                                       const gs_logged_call *entry);
void gs_channel_announce_reduced(gs_channel *channel, uint64_t round);
gradsync_status gs_channel_await_reduced(gs_channel *channel, int rank, uint64_t round);
void gs_channel_release(gs_channel *channel, uint64_t round);

/* ---- Allocated memory ------------------------------------------------------------------------ */

/* Allocated memory on the host. All ranks' copies lie side by side in one file. Each rank maps the
 * whole file as its window, and its own copy again at the address that the program knows. */

typedef struct gs_window {
    gs_allocation base;
    size_t stride; /* the allocation's bytes, in whole pages */
    int ranks;
    char *copies; /* by rank; NULL unless the memory is shared */
    /* An untouched private mapping of this rank's copy. It is made in advance, so that cutting the
     * peers off cannot be refused. */
    void *spare;
} gs_window;

/* Where `rank` has the byte that this rank has at `own`. */
static inline char *gs_window_address(const gs_window *window, int rank, const char *own) {
    return window->copies + (size_t)rank * window->stride + (own - window->base.data);
}

/* Collective. Shares the memory among the channel's ranks, unless the channel was not opened. */
gradsync_status gs_window_attach(gs_window *window, const gs_channel *channel, bool is_new);

/* Moves this rank's copy to private pages at the same address. Peers then neither change it nor see
 * it change. The program's other threads may write to it meanwhile. */
void gs_window_cut_off(gs_window *window);

/* These implement the operations of gs_backend_ops that have the same names. */
gradsync_status gs_host_allocate(gs_backend *backend, size_t bytes, gs_allocation **allocation);
void gs_host_deallocate(gs_backend *backend, gs_allocation *allocation);

/* ---- The worker ------------------------------------------------------------------------------ */

/* A queue of items, which a background thread runs in order while the program computes. A caller
 * that has to wait runs them itself. One thread at a time may call these functions. */

/* One item for each of some buckets, as part of the call `entry`. An item fails only with its
 * group.
 */
typedef struct gs_work_item {
    gradsync_status (*run)(void *context, const gs_logged_call *entry, size_t bucket);
    void *context;
    gs_logged_call entry;
    gs_index_range buckets;
} gs_work_item;

enum {
    GS_QUEUED_CALLS = 256
};

/* A worker starts zeroed. */
typedef struct gs_worker {
    gs_control *control;
    /* Only the calling thread uses these. An item's ticket is its number, counting from 1. */
    bool started;
    uint64_t submitted, known_done;

    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t job_submitted, job_ended;
    gs_work_item queue[GS_QUEUED_CALLS]; /* a ring of the items that have not begun */
    size_t first, length;
    uint64_t done;
    _Atomic uint64_t succeeded; /* of those; none does after one has failed */
    atomic_bool busy;           /* the thread is in an item */
    bool caller_takes_over, stopping;
} gs_worker;

/* From now until it is stopped, no call returns the group's failure while an item is under way. No
 * item begins after a failure. */
void gs_worker_attach(gs_worker *worker, gs_control *control);
/* Starts the thread, unless it is running already. */
gradsync_status gs_worker_start(gs_worker *worker);
/* This is safe on a worker that was never attached or started. */
void gs_worker_stop(gs_worker *worker);

/* Returns the last item's ticket. It blocks only if the queue is full. */
uint64_t gs_worker_submit(gs_worker *worker, const gs_work_item *item);
/* Returns once the items up to this ticket have ended. If that is known, it takes no lock. */
void gs_worker_complete(gs_worker *worker, uint64_t ticket);

/* ---- Spans ----------------------------------------------------------------------------------- */

/* A span is a contiguous range of one tensor's elements. These functions cast, scale and reduce
 * spans, by the rules of rules/arithmetic.h. */

typedef struct gs_span {
    char *data;       /* holds this rank's values, and receives the result */
    const char *held; /* the accumulator, which is added to the values; or NULL */
    size_t count;
    bool no_values; /* `data` is not read: it counts as zeros */
    bool excluded_from_norm;
    uint32_t tensor; /* this and the index of the first element seed stochastic rounding */
    size_t first;
    /* With separate shards, or a reduce-scatter that is not in place. Both start at this rank's
     * shard, and either may be NULL. */
    char *shard;            /* receives the result in place of `data` */
    const char *held_shard; /* sums of earlier steps, which are added to the ranks' sum */
    /* The allocated memory in which every rank has this span at the same place; or NULL. */
    struct gs_window *window;
} gs_span;

/* How elements go from a tensor to the wire type, are reduced, and come back. */
typedef struct gs_conversion {
    const gs_kernels *kernels;
    gradsync_op op; /* SUM, MIN or MAX. Only the SUM of a floating-point type is scaled */
    gs_cast send, receive;
    gs_wire wire;
    /* These three matter only if the wire has blocks. */
    uint64_t own_seed, sum_seed;
    bool quantises_sum;
    size_t size, held_size; /* of an element */
    size_t result_size;     /* that of `size`, unless the sums are stored in the held shards */
    bool sends_as_is;       /* sending neither casts nor scales */
    bool sum_is_result;     /* as in gs_flow_types */
} gs_conversion;

gs_conversion gs_conversion_of(const gs_kernels *kernels, gradsync_op op, gradsync_dtype dtype,
                               gradsync_dtype wire, gs_scale before, gs_scale after);

static inline bool gs_sums_floats(const gs_conversion *conversion) {
    return conversion->op == GRADSYNC_SUM && gs_dtype_is_float(conversion->send.to);
}

static inline gs_span gs_span_part(const gs_conversion *conversion, gs_span span, size_t offset,
                                   size_t count) {
    span.data += offset * conversion->size;
    if (span.held)
        span.held += offset * conversion->held_size;
    if (span.shard)
        span.shard += offset * conversion->result_size;
    if (span.held_shard)
        span.held_shard += offset * conversion->held_size;
    span.first += offset;
    span.count = count;
    return span;
}

/* The run of `count` elements that starts `offset` into the shard that starts at `first`. */
static inline gs_span gs_span_part_of_shard(const gs_conversion *conversion, gs_span span,
                                            size_t first, size_t offset, size_t count) {
    span.data += first * conversion->size;
    span.first += first;
    if (span.held)
        span.held += first * conversion->held_size;
    return gs_span_part(conversion, span, offset, count);
}

static inline bool gs_span_is_sent_as_is(const gs_conversion *conversion, const gs_span *span) {
    return conversion->sends_as_is && !span->held && !span->no_values;
}

/* Writes this rank's contribution as it is sent. With blocks, the span must start at a tile. */
void gs_span_send(const gs_conversion *conversion, const gs_span *span, void *wire);

/* Where the ranks' contributions lie, and where else their sum goes besides the span. */
typedef struct gs_reduce_inputs {
    int rank, ranks;
    const char *first;   /* rank 0's contribution; this rank's own comes from the span */
    size_t stride;       /* bytes from one rank's to the next */
    const void **arrays; /* room for one pointer per rank */
    char *shared;        /* receives the sum for other ranks, or NULL; may be a contribution */
    gs_squares *squares; /* accumulates the result's squares, or NULL */
} gs_reduce_inputs;

/* Reduces the contributions into the span, which must start at a tile boundary. Its contributions
 * start `at` bytes into each input. */
void gs_span_reduce(const gs_conversion *conversion, const gs_span *span,
                    const gs_reduce_inputs *inputs, size_t at);
/* Stores the result of another rank's gs_span_reduce(). */
void gs_span_receive(const gs_conversion *conversion, const gs_span *span, const void *wire,
                     bool will_write_source);

/* Adds the squares of the span's result. The span must start at a tile boundary. */
void gs_span_measure(const gs_conversion *conversion, const gs_span *span, gs_squares *squares);

/* ---- What a transfer does -------------------------------------------------------------------- */

/* What a transfer is to do, through the ring or directly. */

/* A rank's shard of a span is that of gs_shard_range(). */
typedef enum gs_pattern {
    GS_ALL_REDUCE,
    GS_REDUCE_SCATTER,
    GS_ALL_GATHER,
    GS_BROADCAST
} gs_pattern;

static inline bool gs_goes_by_shard(gs_pattern pattern) {
    return pattern == GS_REDUCE_SCATTER || pattern == GS_ALL_GATHER;
}

/* To clip, an all-reduce can take the spans that go direct in two passes. The first only reads
 * them, for the norm, and the second writes the clipped sum. Other spans are reduced in the first.
 */
typedef enum gs_pass {
    GS_PASS_ONLY,
    GS_PASS_MEASURE,
    GS_PASS_WRITE
} gs_pass;

typedef struct gs_host_transfer {
    const gs_logged_call *entry;
    gs_pattern pattern;
    int root;
    gs_conversion conversion;
    gs_span (*span)(const void *list, size_t index);
    const void *list;
    size_t num_spans;
    size_t elements; /* in all spans */
    /* Unless NULL, accumulates this rank's share of the result's squares. Each element is counted
     * by exactly one rank. */
    gs_squares *squares;
    bool has_windows; /* some span may have one */
    gs_pass pass;
    const gs_scale *clip; /* for GS_PASS_WRITE; or NULL */
} gs_host_transfer;

/* ---- Transfers through the ring -------------------------------------------------------------- */

/* One collective over a list of spans, cut into rounds of the channel. */

/* Runs the collective, and blocks until it is done. Only complete results are written, so after a
 * failure each element that took the ring is either unchanged or fully reduced. A single rank may
 * pass a channel that was not opened: the transfer then only casts and scales. */
gradsync_status gs_host_transfer_run(gs_channel *channel, const gs_host_transfer *transfer);

/* ---- The group ------------------------------------------------------------------------------- */

/* One rank's part of a host group, and its plain collectives. */

typedef struct gs_host_group {
    gs_backend base;
    const gs_kernels *kernels;
    gs_channel channel; /* opened only if the group communicates */
    gs_worker worker;   /* exchanges buckets while backward runs */
    void *scratch;      /* NULL until it is first asked for */
} gs_host_group;

/* A conversion that neither casts nor scales. */
gs_conversion gs_plain_conversion(const gs_host_group *group, gradsync_op op, gradsync_dtype dtype);

/* Combines one array over the ranks, as part of the call `entry`. */
gradsync_status gs_host_agree(gs_host_group *group, const gs_logged_call *entry, gradsync_op op,
                              void *data, size_t count, gradsync_dtype dtype);

gradsync_status gs_host_barrier(gs_backend *backend, const gs_logged_call *entry);

/* ---- Pinned memory --------------------------------------------------------------------------- */

gradsync_status gs_host_allocate_pinned(gs_backend *backend, size_t bytes, gs_pinned **pinned);
void gs_host_free_pinned(gs_backend *backend, gs_pinned *pinned);
gradsync_status gs_host_copy_to_pinned(gs_backend *backend, const gs_copy_list *list,
                                       gradsync_stream stream);

#endif
