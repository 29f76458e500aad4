/* A group, as the rest of core sees it. */
#ifndef GRADSYNC_CORE_GROUP_GROUP_H
#define GRADSYNC_CORE_GROUP_GROUP_H

#include "backend/backend.h"
#include "control/control.h"
#include "membership/membership.h"

#include <pthread.h>
#include <stdatomic.h>

/* ---- Settings -------------------------------------------------------------------------------- */

/* What a group is made from: its config, the GRADSYNC_ variables, and whether there is a device. */

typedef struct gs_settings {
    gradsync_group_config config; /* with the defaults filled in */
    const gs_backend_ops *ops;    /* set by a probe that succeeds */
    gs_backend *parent;           /* for a part, which stays on its device */
    bool profile;
    bool choose_by_rank;              /* the rank's device follows from its local rank */
    const gs_backend *same_device_as; /* if set, no device is chosen */
    bool min_workers_is_default;      /* it comes from GRADSYNC_MIN_WORKERS */
    gradsync_status probed;           /* whether there is a device, and if not, why */
    char probe_message[GS_MESSAGE_SIZE];
} gs_settings;

static inline gs_interrupt gs_interrupt_of(const gradsync_group_config *config) {
    return (gs_interrupt){.interrupted = config->interrupted, .context = config->interrupt_context};
}

/* Also checks the pointer that will receive the group, and clears it. */
gradsync_status gs_settings_read(const gradsync_group_config *config, gradsync_group **group,
                                 gs_settings *settings);
/* Finds the backend and its devices, and remembers the result. */
gradsync_status gs_settings_probe(gs_settings *settings, int needed_devices);

/* ---- Generations ----------------------------------------------------------------------------- */

/* One set of a group's members, with their control channel and their backend. A generation never
 * changes: to change the members, a group makes another one. */

typedef struct gs_generation {
    gs_control *control;
    gs_backend *backend;
    gs_rank_info rank_info;
    bool communicates; /* false on one rank, unless no_passthrough is set */
} gs_generation;

/* Collective. Takes over the control channel, and destroys it on failure. */
gradsync_status gs_generation_open(const gs_settings *settings, gs_control *control,
                                   gs_interrupt *interrupt, gs_generation **generation);
void gs_generation_close(gs_generation *generation);

/* Comes before a generation connects NCCL. */
gradsync_status gs_nccl_choose_interface(const gs_rank_info *rank_info, bool may_recover);

/* ---- The group ------------------------------------------------------------------------------- */

/* What a group needs of reducers, which are a layer above it. */
struct gs_tensor_list;

typedef struct gs_reducer_calls {
    void (*detach)(gradsync_reducer *reducer); /* takes one of either of its lists off both */
    /* The rest also look at related groups. The first may give NULL, or else names a tensor. */
    gradsync_reducer *(*find_user)(const gradsync_group *group, const gs_allocation *allocation,
                                   const char **name);
    /* Refuses a tensor whose memory holds another one. */
    gradsync_status (*check_saved)(const gradsync_group *group, const gradsync_tensor *tensor);
    /* Forgets what was derived from these tensors' old values. */
    void (*note_loaded)(const gradsync_group *group, const struct gs_tensor_list *tensors);
} gs_reducer_calls;

/* A group's snapshots embed this first. */
typedef struct gs_snapshot_hooks {
    void (*disconnect)(gradsync_group *group); /* before the generation ends */
    void (*close)(gradsync_group *group);      /* completes a save, and frees them */
    bool (*is_saving)(const gradsync_group *group);
    gradsync_status (*await_save)(gradsync_group *group); /* collective */
} gs_snapshot_hooks;

/* The handle that a program holds. Whatever depends on the members is in the generation. */
struct gradsync_group {
    _Atomic(gs_generation *) generation;
    atomic_int control_holders; /* other threads that may be using the generation's control */
    struct gs_elastic *elastic; /* NULL without min_workers */
    struct gs_training_state *training_state; /* NULL without min_workers */
    gs_snapshot_hooks *snapshots;             /* NULL until the first call on them */
    gradsync_reducer *reducers;               /* a list, in the order of their creation */
    gradsync_reducer
        *model_reducers; /* a list of those that have this group as their model_group */
    const gs_reducer_calls *reducer_calls; /* NULL until it or a related group has a reducer */
    gradsync_group *next_related;          /* in a ring */
    gradsync_group_config config;
    gs_interrupt interrupt; /* one for all generations, so that a request outlasts them */
    bool profile;
    bool has_left;
    uint64_t commits;
    uint64_t splits;                           /* that have made this group, or divided it */
    gs_allocation *allocations;                /* oldest first */
    uint64_t last_allocation;                  /* the number that was given last */
    const struct gs_operation *open_operation; /* a step, from its first ready to its finish */
    struct gs_siblings *siblings;              /* of gradsync_group_for_threads(), or of its part */
};

static inline gs_control *gs_control_of(const gradsync_group *group) {
    return group->generation->control;
}

static inline gs_backend *gs_backend_of(const gradsync_group *group) {
    return group->generation->backend;
}

static inline const gs_rank_info *gs_rank_info_of(const gradsync_group *group) {
    return &group->generation->rank_info;
}

static inline bool gs_communicates(const gradsync_group *group) {
    return group->generation->communicates;
}

/* A group and its parts form a ring, in which all have the calls once any has had a reducer. */
void gs_group_set_reducer_calls(gradsync_group *group, const gs_reducer_calls *calls);
void gs_group_relate(gradsync_group *parent, gradsync_group *part);
void gs_group_leave_relatives(gradsync_group *group);

/* For any thread and for signal handlers: a recovery does not close the control channel until it
 * is released. */
gs_control *gs_group_hold_control(const gradsync_group *group);
void gs_group_release_control(const gradsync_group *group);

/* Refuses a group that is NULL or has left, and repeats its failure. */
static inline gradsync_status gs_group_check(const gradsync_group *group) {
    if (!group)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "group is NULL");
    GS_TRY(gs_control_status(gs_control_of(group)));
    return group->has_left ? gs_error(GRADSYNC_ERR_ORDER, "this rank has left the group")
                           : GRADSYNC_OK;
}

/* The same, and refuses `call` in the middle of a step. */
gradsync_status gs_group_check_between_steps(const gradsync_group *group, const char *call);
gradsync_status gs_group_check_root(const gradsync_group *group, int root);
/* `data` must be aligned, in the group's memory, and not NULL. The message starts with "is", for
 * gs_prefix_error() to put the buffer's name before it. */
gradsync_status gs_group_check_buffer(const gradsync_group *group, const void *data,
                                      gradsync_dtype dtype);
#define gs_prefix_error(status, format, ...)                                                       \
    (gs_is_failure(status) ? (status)                                                              \
                           : gs_error(status, format " %s", __VA_ARGS__, gradsync_last_error()))

/* How a public call ends; the functions below it only return a status. If that is a failure, all
 * ranks are told, and the group's first failure is returned. The library has then let go of the
 * caller's memory, at the latest by the time that `stream`, or GS_NO_STREAM, goes on. The group may
 * be NULL if the call was only refused. */
gradsync_status gs_group_return(const gradsync_group *group, gradsync_status status,
                                gradsync_stream stream);

static inline gradsync_status gs_group_is_capturing(const gradsync_group *group,
                                                    gradsync_stream stream, bool *capturing) {
    return gs_backend_of(group)->ops->is_capturing(gs_backend_of(group), stream, capturing);
}

/* For calls that report on the work so far, which within a capture has not run. */
static inline gradsync_status gs_group_check_not_captured(const gradsync_group *group) {
    return gs_backend_of(group)->ops->check_not_captured(gs_backend_of(group));
}

/* Fails a group whose other ranks wait for the rest of this one's step. With min_workers they can
 * recover from that. */
void gs_group_abandon_step(gradsync_group *group, const char *reason);

/* Blocks until this rank's queued work is done, or the group fails. */
gradsync_status gs_group_wait(const gradsync_group *group);

/* ---- The training state ---------------------------------------------------------------------- */

/* What a process knows about its copy of the training state. A group shares it with its parts. */

typedef enum gs_state_kind {
    GS_STATE_OF_JOB,     /* a recovery has given it the job's */
    GS_STATE_OF_FOUNDER, /* the job began with it, and only rank 0's counts */
    GS_STATE_ELSEWHERE,  /* it is a newcomer, and has not joined yet */
    GS_STATE_LOST        /* all ranks are replacements */
} gs_state_kind;

#define GS_RESTART_ADVICE                                                                          \
    "every rank that had the training state is lost, and these ranks replace them; load a "        \
    "checkpoint first, or call gradsync_group_mark_restored if the program has restored its "      \
    "state by other means"

/* Memory that a call writes, and that holds anything unless the call completes. */
typedef struct gs_write {
    const char *call;
    const gradsync_reducer *reducer; /* all of its tensors; or NULL, and then these bytes */
    const void *data;
    size_t bytes;
    bool is_sum; /* a plain collective's, which may be of gradients */
    /* The log sets the rest. */
    const gradsync_group *group; /* NULL once it is destroyed */
    uint64_t transfers;          /* it is complete once the group has completed this many */
    bool is_open;
} gs_write;

typedef struct gs_state_range {
    uintptr_t begin, end; /* `end` and `name` are those of the tensor so far that ends last */
    const char *name;
} gs_state_range;

/* The memory of the tensors to recover, in the order of addresses. The caller frees `of`. */
typedef struct gs_state_ranges {
    gs_state_range *of;
    size_t count, elements;
} gs_state_ranges;

gradsync_status gs_state_ranges_list(const struct gs_tensor_list *tensors, gs_state_ranges *ranges);
/* The name of a tensor that has one of these bytes, or NULL. */
const char *gs_state_ranges_at(const gs_state_ranges *ranges, const void *data, size_t bytes);

typedef struct gs_training_state {
    gs_state_kind kind;
    gs_state_ranges named; /* by the last recovery; its names are no longer valid */
    size_t ungathered;     /* elements of a sharded exchange that no gather has followed yet */
    bool is_resuming;      /* replacements have loaded something, and have not used it yet */
    bool load_has_failed;
    bool is_in_checkpoint;        /* a newcomer must not cut a save or a load short */
    bool has_verdict, has_waited; /* the program has shown that it can guard its update so */
    bool relies_on_snapshots;     /* so the recovery under way has no state to keep whole */
    int groups;
    const gradsync_group *whole_job; /* the group with min_workers among them, or NULL */
    gs_write *writes;                /* a log of those that may be incomplete */
    size_t count, capacity;
} gs_training_state;

gradsync_status gs_training_state_create(gradsync_group *group, gs_state_kind kind);
void gs_training_state_share(const gradsync_group *parent, gradsync_group *part);
/* Before the group's backend is closed. */
void gs_training_state_release(gradsync_group *group);

/* Refuses `call`, a step or a save, in a replacement that has no state yet. */
gradsync_status gs_group_check_has_state(const gradsync_group *group, const char *call);
/* Records how a load has ended, and returns its status. The group may be NULL. */
gradsync_status gs_group_note_load(const gradsync_group *group, gradsync_status status);

/* A load or a restore has written these tensors. */
void gs_group_note_loaded(const gradsync_group *group, const struct gs_tensor_list *tensors);

static inline void gs_group_note_gather(const gradsync_group *group, size_t elements) {
    gs_training_state *state = group->training_state;
    if (state)
        state->ungathered -= elements < state->ungathered ? elements : state->ungathered;
}

static inline void gs_group_note_checkpoint(const gradsync_group *group, bool is_under_way) {
    if (group->training_state)
        group->training_state->is_in_checkpoint = is_under_way;
}

static inline void gs_group_note_wait(const gradsync_group *group) {
    if (group->training_state)
        group->training_state->has_waited = true;
}

/* These two surround the queueing of a write, whose status the second returns. */
void gs_write_begin(const gradsync_group *group, gs_write write);
gradsync_status gs_write_end(const gradsync_group *group, const gradsync_reducer *reducer,
                             gradsync_status status);
/* Logs a write that will never complete. A gather that fails before it begins is one, since the
 * program has updated only its own shard. */
void gs_write_abandon(const gradsync_group *group, gs_write write);
void gs_writes_drop_complete(gs_training_state *state);

/* ---- Elastic groups -------------------------------------------------------------------------- */

/* The part of a group with min_workers that outlasts its generations. */

typedef enum gs_abort_stage {
    GS_NOT_ABORTED,
    GS_ABORT_BEGUN,
    GS_ABORT_RECORDED
} gs_abort_stage;

/* The job as its last recovery left it. It is the same on all ranks that have the state. */
typedef struct gs_job_history {
    uint64_t lost, joined;       /* totals */
    uint64_t progress;           /* changes with every step */
    uint64_t recoveries_in_vain; /* since then */
    uint64_t snapshot;           /* a digest of the last one that was whole, or 0 */
    uint64_t must_load;          /* all ranks are replacements, and have loaded nothing yet */
} gs_job_history;

/* What one rank brings to a recovery, beside its tensors and counters. */
typedef struct gs_replica_status {
    bool is_consistent; /* its tensors and counters are those of one moment between updates */
    char cause[160];    /* why not, if it once was; or empty */
    bool is_in_vain;    /* the failure has neither lost a rank nor brought one */
    gs_job_history history;
} gs_replica_status;

enum {
    GS_MAX_SUMS_OF_A_STEP = 1024
};

/* A program without a reducer sums the same buffers in each step, which shows where steps begin. A
 * buffer is known by a digest of its address and size. */
typedef struct gs_sum_cycle {
    uint64_t first, last; /* of a step, or 0 */
    uint64_t latest;
    uint64_t seen[GS_MAX_SUMS_OF_A_STEP]; /* since `first` came */
    size_t count;
    uint64_t rival; /* the earliest of those that has come again, and how often */
    int rivals_turns;
} gs_sum_cycle;

/* Rank 0 tells the others of a newcomer by failing the group, which it puts off until that cuts no
 * update short. */
typedef struct gs_admission {
    _Atomic uint64_t newcomer; /* its seat, and its process id in the upper half; 0 for none */
    _Atomic pthread_t caller;  /* the thread that made the group's last call */
    atomic_int polls;          /* that thread's queries since its last transfer */
    const gradsync_reducer *first_reducer; /* the one whose step opens an iteration of training */
    uint64_t iterations;
    bool has_graph; /* a step has been captured, and its replays make no call */
    /* What may have begun an update since the last recovery, in the group or in a part of it. */
    bool has_stepped, has_summed;
    bool sums_state; /* the program averages its weights itself, and only those sums count */
    gs_sum_cycle sums;
} gs_admission;

typedef struct gs_elastic {
    gradsync_group *group;
    gs_agent *agent;
    gs_settings settings;
    gs_job_place start; /* where the launcher put this process */
    gs_place place;     /* in the present generation */
    gs_replica_status own;
    gs_admission admission;
    /* An abort that meets a generation which has failed already must end the recovery instead. */
    _Atomic gs_abort_stage abort_stage;
    char abort_reason[512];
} gs_elastic;

/* Collective. Starts the job, or, if it is running, gives a newcomer a control channel for itself
 * alone. The caller sets `group`, or leaves the job if this fails. */
gradsync_status gs_elastic_join(const gs_settings *settings, const gs_rendezvous *rendezvous,
                                gs_wait wait, gs_elastic **joined, gs_control **control);
/* Takes NULL. */
void gs_elastic_leave(gs_elastic *elastic);

/* Waits until the next generation is decided. */
gradsync_status gs_elastic_regroup(gradsync_group *group, gs_place *place);
/* Collective. Opens that generation, and puts it in the group. The caller closes the old one. */
gradsync_status gs_elastic_enter(gradsync_group *group, const gs_place *place, gs_generation **old);

/* The group with min_workers that this one is, or is a part of; or NULL. */
static inline const gradsync_group *gs_whole_job_of(const gradsync_group *group) {
    return group->training_state ? group->training_state->whole_job : NULL;
}

static inline bool gs_newcomer_waits(const gradsync_group *group) {
    return group->elastic && group->elastic->admission.newcomer != 0;
}

/* Call it between two updates, with the job's group or a part. If a newcomer waits, it completes
 * the queued work and gives JOINED. */
gradsync_status gs_admit_newcomer(const gradsync_group *group);
/* For a collective that is about to begin; `sum` is what it writes if it sums floats, or NULL.
 * While no reducer steps, such sums are the program's step; and while there are none, any call is.
 */
gradsync_status gs_admit_newcomer_before_call(const gradsync_group *group, const gs_write *sum,
                                              bool captured);
/* For a sum of floats that has been queued. Over weights, the step's last one ends the update. */
gradsync_status gs_admit_newcomer_after_sum(const gradsync_group *group, const gs_write *sum);
/* For a blocking call that has succeeded. The next call reports the newcomer, after the update. */
static inline void gs_admit_newcomer_between_replays(const gradsync_group *group) {
    if (gs_newcomer_waits(group) && group->elastic->admission.has_graph && !group->open_operation)
        (void)gs_admit_newcomer(group);
}

/* As gs_admit_newcomer() for a call that only asks or meets, once the program is looping on it. */
gradsync_status gs_admit_newcomer_if_polling(const gradsync_group *group);

/* Safe in a signal handler. */
void gs_elastic_record_abort(gs_elastic *elastic, const char *reason);
/* ABORTED once that has been called. */
gradsync_status gs_elastic_check_abort(const gs_elastic *elastic);
/* Ends a recovery's waits at the program's interrupt, or at such an abort. */
gs_interrupt gs_elastic_interrupt(gs_elastic *elastic);

/* ---- Ranks in one process -------------------------------------------------------------------- */

/* The ranks of one gradsync_group_for_threads(), or of one of its parts. One thread may destroy
 * them in turn. A backend's teardown may wait for the other ranks', so only the last one waits for
 * any. */

/* Adds the group to the ranks that joined with this id. */
gradsync_status gs_siblings_join(gradsync_group *group, const gradsync_id *id);
/* Starts the group's teardown. The last sibling completes everyone's, and frees the groups. */
void gs_siblings_close(gradsync_group *group);

/* ---- Creating and destroying ----------------------------------------------------------------- */

gradsync_status gs_check_num_workers(int num_workers);
/* Collective. Makes a group of the ranks that have joined `control`, which it takes over. */
gradsync_status gs_group_create(const gs_settings *settings, gs_control *control,
                                gradsync_group **group);

/* ---- Operations ------------------------------------------------------------------------------ */

/* The order of a group's operations. Every rank must issue the same transfers in the same order, so
 * every collective call is issued here. An operation that spans several calls, as a step does,
 * stays open meanwhile. A call that comes in between goes behind the buckets that have been sent,
 * and the ranks compare that position as part of the call. */

typedef struct gs_operation {
    gs_exchanger *exchanger; /* set before its first bucket is sent */
    size_t sent_buckets;
    bool captured;
} gs_operation;

/* Refuses `call` if it would be captured apart from the open step. `captured` is false for a call
 * that blocks. */
gradsync_status gs_operation_check_capture(const gradsync_group *group, const char *call,
                                           bool captured);
/* Gives `call` its place in the order, and logs it with the control channel. `logged` may be NULL.
 */
gradsync_status gs_operation_issue(const gradsync_group *group, gs_call call,
                                   gs_logged_call *logged);

/* The root's side of a gradsync_broadcast() of U8, which even a failure leaves as it is. On a GPU
 * it takes at most GS_SCRATCH_BYTES, and no allocated memory. */
gradsync_status gs_broadcast_as_root(gradsync_group *group, const void *data, size_t bytes,
                                     gradsync_stream stream);

/* ---- Comparing the ranks --------------------------------------------------------------------- */

/* Finding the first thing on which the ranks differ. Both calls are collective and block. */

typedef struct gs_difference {
    uint64_t index;
    int64_t rank; /* the lowest that differs from rank 0 there; -1 if all agree */
} gs_difference;

/* Lists may differ in length only if an earlier item says so. */
gradsync_status gs_find_difference(gs_control *control, const uint64_t *items, size_t count,
                                   gs_difference *difference);

typedef void gs_describer(const void *context, size_t index, char *text, size_t capacity);

/* Fails the group with MISMATCH, quoting both texts, unless all ranks describe every item alike. */
gradsync_status gs_require_agreement(gs_control *control, const char *subject, size_t count,
                                     gs_describer *describe, const void *context);

/* ---- Allocated memory ------------------------------------------------------------------------ */

/* Finds the allocation that holds `data`, or NULL. It is ARGUMENT if `bytes` reach out of one or
 * into one, with a message for gs_prefix_error(). */
gradsync_status gs_allocation_find(const gradsync_group *group, const void *data, size_t bytes,
                                   gs_allocation **found);
/* The allocation that holds this byte, or NULL. */
gs_allocation *gs_allocation_at(const gradsync_group *group, const void *byte);
/* Numbers the allocations from 1 again, since a newcomer has not made those that others have freed.
 */
void gs_allocations_renumber(gradsync_group *group);
/* Collective, once the members have changed and compared their allocations. Shares or registers
 * each anew, keeping its address and contents. */
gradsync_status gs_allocations_attach(gradsync_group *group);
/* Releases what the program has freed, here and in related groups, once no reducer uses it. */
void gs_allocations_free_unused(gradsync_group *group);
/* First detaches the reducers of related groups that use them. */
void gs_allocations_free(gradsync_group *group);

/* ---- Lists of tensors ------------------------------------------------------------------------ */

/* A caller's array of gradsync_tensor, checked and brought to this version's struct. */

/* Names, shapes and data stay the caller's. */
typedef struct gs_tensor_list {
    gradsync_tensor *of;
    size_t count;
} gs_tensor_list;

/* Refuses a name that is empty or too long. */
gradsync_status gs_check_tensor_name(const char *name, size_t index);

/* Reads and checks one element, without allocating. */
gradsync_status gs_tensor_read(const gradsync_group *group, const gradsync_tensor *tensors,
                               size_t index, gradsync_tensor *tensor);
/* Not collective. Free the list even if this fails. */
gradsync_status gs_tensor_list_read(const gradsync_group *group, const gradsync_tensor *tensors,
                                    size_t num_tensors, gs_tensor_list *list);
void gs_tensor_list_free(gs_tensor_list *list);

/* A gs_describer for the list's count + 1 items: its length, and all of each tensor but `data`. */
void gs_tensor_list_describe(const void *list, size_t index, char *text, size_t capacity);
/* Collective. Fails the group with MISMATCH unless all ranks have the same list. */
gradsync_status gs_tensor_list_compare(gs_control *control, const char *subject,
                                       const gs_tensor_list *list);

/* The bytes of the whole tensor that a rank holds at `data`. */
gs_byte_range gs_part_of_rank(const gradsync_tensor *tensor, int rank, int ranks);

/* ---- Interleaving ---------------------------------------------------------------------------- */

/* Whether a reducer's buckets may leave between the collectives of related groups.
 *
 * On a GPU, related groups' transfers run in the order of their issue. Ranks may report tensors in
 * any order, so a bucket could come before another group's collective on one rank and after it on
 * another, which can deadlock. The first exchange after a split therefore holds its buckets until
 * finish, and notes where each would have left. Later ones overlap only if the ranks agreed. */

/* Starts zeroed. Zero it again when the buckets change. */
typedef struct gs_interleaving {
    uint64_t compared_at; /* the group's count of splits at the last comparison */
    bool ranks_differ;
    /* Of the exchange that is being observed. */
    size_t complete_buckets;
    uint64_t related_turns, signature;
} gs_interleaving;

/* Notes the leading buckets that have no unreported tensor, and says whether they must be held. */
bool gs_interleaving_holds(gs_interleaving *self, const gradsync_group *group,
                           const size_t *unreported, size_t num_buckets);
/* Collective, once all of an exchange's buckets are sent. If it was observed, this blocks until all
 * ranks' hosts have come as far. */
gradsync_status gs_interleaving_compare(gs_interleaving *self, const gradsync_group *group);

#endif
