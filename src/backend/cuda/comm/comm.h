/* A rank's NCCL communicator, and all that works on it apart from reducers. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_COMM_H
#define GRADSYNC_BACKEND_CUDA_COMM_COMM_H

#include "backend/backend.h"
#include "backend/cuda/runtime/runtime.h"
#include "base/error.h"
#include "base/system.h"
#include "control/control.h"

#include <nccl.h>
#include <stdatomic.h>

/* ---- Ranks in one process -------------------------------------------------------------------- */

/* The ranks of one communicator that share this process. NCCL's abort and destroy return at once
 * for all but the last of them, whose call drops the registrations of all [init.cc: commReclaim].
 * Memory that NCCL knows of is therefore freed by the last rank to leave. */

/* An object whose device memory could not safely be freed when it was released. */
typedef struct gs_deferred_free {
    void (*destroy)(void *object);
    void *object; /* holds this struct */
    struct gs_deferred_free *next;
} gs_deferred_free;

/* Destroys the objects, and empties the list. */
void gs_deferred_free_all(gs_deferred_free **list);

typedef struct gs_clique gs_clique;

/* Call it before the communicator is made. */
gradsync_status gs_clique_join(const ncclUniqueId *id, gs_clique **clique);
/* Call it once the communicator's abort or destroy has returned. The objects are destroyed when the
 * last rank leaves, or at once if `clique` is NULL. */
void gs_clique_leave(gs_clique *clique, gs_deferred_free *frees);

/* ---- Connections ----------------------------------------------------------------------------- */

/* Which launches NCCL is known to be connected for. It connects at the first send to a peer, the
 * first receive from one, and the first use of an algorithm. It chooses algorithms by a launch's
 * shape: the kind, type, operator and count of each collective [enqueue.cc: ncclPrepareTasks]. */

/* A hash table of keys, at most half full. It starts zeroed. */
typedef struct gs_key_set {
    uint64_t *slots;
    size_t capacity, count;
} gs_key_set;

/* `is_new` says whether the set lacked the key. */
gradsync_status gs_key_set_add(gs_key_set *set, uint64_t key, bool *is_new);
void gs_key_set_destroy(gs_key_set *set);

/* Starts zeroed. */
typedef struct gs_connections {
    gs_key_set launched; /* shapes, and peers with a direction */
    struct gs_registered_range *ranges;
    uint64_t registrations;
} gs_connections;

gradsync_status gs_connections_add_range(gs_connections *connections, const void *data,
                                         size_t bytes);
void gs_connections_remove_range(gs_connections *connections, const void *data);
void gs_connections_destroy(gs_connections *connections);

/* ---- The order of launches ------------------------------------------------------------------- */

/* One order for the NCCL launches of related groups on a GPU. Communicators that share a GPU can
 * deadlock unless their kernels run in one order on all ranks [NCCL User Guide, Using multiple NCCL
 * communicators concurrently]. So each launch waits for the one that the host issued before it.
 * NCCL_LAUNCH_ORDER_IMPLICIT would do the same, but NCCL does not say whether it is in force. */

/* Starts zeroed. Captured launches always keep the order, since a graph may be replayed after a
 * split. The others keep it once it is started. */
typedef struct gs_launch_order {
    cudaEvent_t last;              /* follows the latest launch, a replayed one too */
    cudaEvent_t last_in_capture;   /* takes its place within a capture */
    unsigned long long capture_id; /* of the capture that recorded last_in_capture */
    bool is_started;
} gs_launch_order;

/* Call it before any launch. A second call does nothing. */
gradsync_status gs_launch_order_create(gs_launch_order *order);
/* No launch may be queued when it first starts. */
gradsync_status gs_launch_order_start(gs_launch_order *order);
void gs_launch_order_destroy(gs_launch_order *order);
/* These two enclose a launch on the NCCL stream. */
gradsync_status gs_launch_order_follow(const gs_launch_order *order, const gs_streams *streams);
gradsync_status gs_launch_order_record(gs_launch_order *order, const gs_streams *streams);
/* Gives cudaErrorNotReady until all ordered launches have ended. It disturbs no capture. */
cudaError_t gs_launch_order_query(const gs_launch_order *order);

/* ---- The communicator ------------------------------------------------------------------------ */

/* The NCCL communicator. It is non-blocking, since only that kind can be aborted safely. */

typedef struct gs_comm {
    gs_streams *streams;
    gs_nccl nccl;         /* filled by connecting */
    pthread_mutex_t lock; /* around every call on the handle, since even polling changes it */
    ncclComm_t handle;    /* NULL once it is aborted or destroyed */
    gs_clique *clique;    /* joined by connecting, and left by the owner */
    int rank, ranks;
    bool is_launching;      /* only NCCL may use its stream until a launch succeeds or is aborted */
    gs_launch_order *order; /* shared with related groups */
    bool drains_before_connecting; /* a connection that fails would abort the queued launches */
    gs_connections connections;
    /* The number of communicators on this GPU, or NULL if that does not include this one. */
    _Atomic(atomic_int *) device_count;
} gs_comm;

void gs_comm_init(gs_comm *comm, gs_streams *streams, gs_launch_order *order);
/* Collective. */
gradsync_status gs_comm_connect(gs_comm *comm, bool is_ordered);
/* For the watchdog. Fails if NCCL has met an error. */
gradsync_status gs_comm_check(gs_comm *comm);
/* Aborting and closing may block for ever, and do not use the control channel. */
void gs_comm_abort(gs_comm *comm);
/* Also follows an abort. Aborts if finalizing fails, or if `given_up` is set meanwhile. */
void gs_comm_close(gs_comm *comm, const atomic_bool *given_up);

/* An in-place collective. The fields mean what they do in the public call of that kind. */
typedef struct gs_collective {
    gs_call_kind kind;
    void *data;
    size_t count;
    gradsync_dtype dtype;
    gradsync_op op; /* AVERAGE only sums */
    int root;
    const void *terms; /* the input of a call that is not in place, whose result is `data` */
} gs_collective;

static inline gs_collective gs_summing(void *data, size_t count, gradsync_dtype dtype) {
    return (gs_collective){GS_CALL_ALL_REDUCE, data, count, dtype, GRADSYNC_SUM, 0, NULL};
}

/* One NCCL group on the NCCL stream. Nothing else may come between open and launch, which reports
 * the first error. */
typedef struct gs_batch {
    gs_comm *comm;
    bool started;
    ncclResult_t result;
    /* These three serve drains_before_connecting. */
    uint64_t shape; /* a hash of the collectives; 0 if there are none */
    bool may_connect;
    gradsync_status status;
} gs_batch;

gs_batch gs_batch_open(gs_comm *comm);
void gs_batch_add(gs_batch *batch, gs_collective collective);
void gs_batch_send(gs_batch *batch, int peer, const void *outgoing, size_t bytes);
void gs_batch_receive(gs_batch *batch, int peer, void *incoming, size_t bytes);
void gs_batch_swap(gs_batch *batch, int peer, const void *outgoing, void *incoming, size_t bytes);
/* Returns once the work is on the stream, so that an event recorded there stands for it. */
gradsync_status gs_batch_launch(gs_batch *batch);

/* A batch of one. */
gradsync_status gs_comm_run(gs_comm *comm, gs_collective collective);

/* ---- The watchdog ---------------------------------------------------------------------------- */

/* The thread that keeps a rank from hanging. It times transfers while the application is anywhere,
 * inside cudaStreamSynchronize too, and aborts NCCL when the group fails. Since NCCL's abort and
 * destroy can hang themselves, it also does the teardown, and can be abandoned. */

typedef struct gs_watchdog_duty {
    const gs_context *context;
    gs_comm *comm;
    void *owner;                    /* from malloc(); holds the watchdog */
    void (*dismantle)(void *owner); /* runs in the GPU's context, after NCCL's teardown */
} gs_watchdog_duty;

/* Starts zeroed. */
typedef struct gs_watchdog {
    gs_watchdog_duty duty;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool started, closing, is_done_with_control, has_aborted, has_ended;
    atomic_bool abandoned;
    double abort_deadline; /* 0 until someone waits for the abort */
} gs_watchdog;

gradsync_status gs_watchdog_start(gs_watchdog *watchdog, gs_watchdog_duty duty);
/* Waits for NCCL's abort after a failure. False if the deadline passed first: freeing device memory
 * might then never return. */
bool gs_watchdog_await_abort(gs_watchdog *watchdog);
bool gs_watchdog_has_aborted(gs_watchdog *watchdog);
void gs_watchdog_start_closing(gs_watchdog *watchdog);
/* Dismantles and frees the owner. If NCCL's teardown outlasts the deadline, this returns, and the
 * thread does both when the teardown ends. */
void gs_watchdog_close(gs_watchdog *watchdog);

/* ---- Related groups -------------------------------------------------------------------------- */

/* What a group and all that were split from it share on their GPU. */

typedef struct gs_cuda_family {
    gs_launch_order order;
    atomic_int connected; /* members with a communicator */
    pthread_mutex_t lock; /* guards the list */
    struct gs_cuda_relative *members;
} gs_cuda_family;

/* One group's place in its family. It starts zeroed. */
typedef struct gs_cuda_relative {
    gs_cuda_family *family;
    gs_streams *streams;
    struct gs_cuda_relative *next;
} gs_cuda_relative;

/* Joins the parent's family, or with NULL founds one. */
gradsync_status gs_cuda_family_join(gs_cuda_relative *member, const gs_cuda_relative *parent,
                                    gs_streams *streams);
/* The last member frees the family. The GPU must be current. */
void gs_cuda_family_leave(gs_cuda_relative *member);
/* Waits a moment for all members' launches to end, and says whether they have. */
bool gs_cuda_family_becomes_idle(const gs_cuda_family *family);
/* Tells every member's kernels of a failure, since one group's garbage can reach the others. */
void gs_cuda_family_publish_failure(gs_cuda_family *family);

/* ---- The group ------------------------------------------------------------------------------- */

/* One rank of a group on GPUs. Its GPU must be current for all calls but opening and closing. */

enum {
    GS_SCALARS_AT_ONCE = 4096
};

typedef struct gs_scalars {
    uint64_t hash;
    double values[GS_SCALARS_AT_ONCE];
} gs_scalars;

typedef struct gs_cuda_group {
    gs_backend base;
    gs_context context;
    pthread_mutex_t in_use; /* held in the entries of the table, since any thread may quiesce */
    gs_streams streams;
    gs_cuda_relative relative;
    gs_comm comm;
    gs_watchdog watchdog;
    gs_scalars *host_scalars, *device_scalars;
    void *scratch; /* NULL until it is asked for */
    bool has_kernels, may_recover;
    bool is_connected;      /* it counts among its family's connected members */
    bool registers_staging; /* the program has asked for registered memory */
    bool unverified; /* a transfer has been queued since the last that compares the ranks' calls */
    gs_deferred_free *deferred_frees;
    gs_deferred_free *frees_after_communicator;
    gs_task *deregistration; /* one that a failure has left behind; or NULL */
} gs_cuda_group;

static inline gs_cuda_group *gs_group_of(gs_backend *backend) {
    return (gs_cuda_group *)backend;
}

/* These two enclose each entry of the backend's table. Leave even if entering fails. */
static inline gradsync_status gs_cuda_enter(gs_cuda_group *group, gs_context_guard_kind kind,
                                            gs_context_guard *guard) {
    pthread_mutex_lock(&group->in_use);
    return gs_context_guard_begin(&group->context, kind, guard);
}

static inline gradsync_status gs_cuda_leave(gs_cuda_group *group, gs_context_guard *guard,
                                            gradsync_status status) {
    pthread_mutex_unlock(&group->in_use);
    return gs_context_guard_end(guard, status);
}

gradsync_status gs_cuda_open(const gs_backend_request *request, gs_backend **backend);
void gs_cuda_start_closing(gs_backend *backend);
void gs_cuda_close(gs_backend *backend);
gradsync_status gs_cuda_load_kernels(gs_cuda_group *group);
void gs_cuda_drain(gs_cuda_group *group, cudaStream_t stream);
/* Waits for the queued work, and then destroys the object now or when that has become safe. */
void gs_cuda_free_when_safe(gs_cuda_group *group, gs_deferred_free *entry);
/* Freeing is safe in a collective call that blocks, and when the group closes. */
void gs_cuda_free_deferred(gs_cuda_group *group);

/* ---- Hazards --------------------------------------------------------------------------------- */

/* Settings and uses of NCCL under which a job can hang, whatever the watchdog does. */

/* Warns of NCCL's environment variables. */
void gs_nccl_check_variables(const gs_rank_info *rank_info);

/* Counts a communicator on the current GPU. Unless it is a part's, warns if the process has another
 * one there, and the program does not order both. The caller decrements *counter when the
 * communicator ends, unless it is NULL. */
gradsync_status gs_nccl_count_communicator(gs_control *control, bool is_ordered,
                                           atomic_int **counter);

/* ---- Copies ---------------------------------------------------------------------------------- */

/* Blocking copies between the host and a GPU, outside any reducer. */

gradsync_status gs_cuda_copy(gs_cuda_group *group, void *device, void *host, size_t bytes,
                             bool to_host, cudaStream_t stream);
gradsync_status gs_cuda_scratch(gs_cuda_group *group, void **scratch);

/* ---- Pinned memory --------------------------------------------------------------------------- */

gradsync_status gs_cuda_allocate_pinned(gs_cuda_group *group, size_t bytes, gs_pinned **pinned);
void gs_cuda_free_pinned(gs_cuda_group *group, gs_pinned *pinned);
gradsync_status gs_cuda_copy_to_pinned(gs_cuda_group *group, const gs_copy_list *list,
                                       cudaStream_t stream);

/* ---- Recovery -------------------------------------------------------------------------------- */

/* What a recovery needs of a rank's GPU, apart from its reducers. */

gradsync_status gs_cuda_await_idle(gs_cuda_group *group, gs_wait wait, cudaStream_t stream);
gradsync_status gs_cuda_array_checksums(gs_cuda_group *group, const gs_array *arrays, size_t count,
                                        uint64_t *checksums);

/* ---- Collectives ----------------------------------------------------------------------------- */

/* The plain collectives, and the waits that check that the ranks' calls matched. */

gradsync_status gs_cuda_collective(gs_cuda_group *group, const gs_logged_call *entry, void *data,
                                   void *result, cudaStream_t stream);
gradsync_status gs_cuda_scalars(gs_cuda_group *group, const gs_logged_call *entry, void *values);
gradsync_status gs_cuda_all_to_all(gs_cuda_group *group, const gs_logged_call *entry,
                                   const gs_all_to_all *runs, cudaStream_t stream);
gradsync_status gs_cuda_barrier(gs_cuda_group *group);
gradsync_status gs_cuda_wait(gs_cuda_group *group, cudaStream_t stream);

/* ---- Registered memory ----------------------------------------------------------------------- */

/* Device memory from NCCL's allocator, registered with the communicator. NCCL's behaviour is
 * undefined unless all ranks pass such memory to a collective, or none. */

/* Starts zeroed. */
typedef struct gs_registered {
    void *data;
    void *handle;                        /* NULL if there is nothing to deregister */
    ncclResult_t (*release)(void *data); /* NULL once the group has taken the memory over */
    unsigned long long capture_id; /* the group's last capture before the memory became its own */
} gs_registered;

/* `what` names the memory's purpose in an error message. */
gradsync_status gs_registered_allocate(gs_cuda_group *group, size_t bytes, const char *what,
                                       gs_registered *memory);
gradsync_status gs_registered_attach(gs_cuda_group *group, gs_registered *memory, size_t bytes);
/* Whether NCCL may hold registrations that the group's captures made of its own accord. */
bool gs_registered_by_captures(const gs_cuda_group *group);
/* Deregisters the memory, or keeps it if NCCL may not let go. No queued work or graph may use it.
 * This and freeing also take memory that was never allocated. */
void gs_registered_detach(gs_cuda_group *group, gs_registered *memory);
/* Hands memory over to the group, which releases it once its communicator has ended. */
gradsync_status gs_registered_keep(gs_cuda_group *group, gs_registered *memory);
/* The memory is detached, or its communicator has ended. */
void gs_registered_free(gs_registered *memory);

/* These implement the operations of gs_backend_ops that have the same names. */
gradsync_status gs_cuda_allocate(gs_cuda_group *group, size_t bytes, gs_allocation **allocation);
gradsync_status gs_cuda_attach(gs_cuda_group *group, gs_allocation *allocation, bool is_new);
void gs_cuda_deallocate(gs_cuda_group *group, gs_allocation *allocation);

/* ---- Borrowed communicators ------------------------------------------------------------------ */

/* A communicator that belongs to the program. It may be blocking, and must never be aborted here.
 */

/* These implement describe_nccl and max_over_nccl of gs_backend_ops. */
gradsync_status gs_borrowed_describe(struct ncclComm *comm, int *rank, int *size, int *device);
gradsync_status gs_borrowed_max(struct ncclComm *comm, void *words, size_t bytes, int rank,
                                gs_wait wait);

#endif
