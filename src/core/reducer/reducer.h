/* A reducer, as the files of core that implement it see it. */
#ifndef GRADSYNC_CORE_REDUCER_REDUCER_H
#define GRADSYNC_CORE_REDUCER_REDUCER_H

#include "backend/backend.h"
#include "core/group/group.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- Address ranges -------------------------------------------------------------------------- */

/* A set of address ranges that do not overlap, at most one per tensor id. It never allocates, so
 * that steps may change it. */

typedef struct gs_extent {
    uintptr_t begin, end; /* end is 0 while the id is not in the set */
    /* Links are id + 1, or 0. Side 0 has the lower addresses. */
    uint32_t parent, child[2], neighbour[2];
    uint32_t priority;
} gs_extent;

/* The owner supplies zeroed nodes, by id. */
typedef struct gs_extents {
    gs_extent *nodes;
    uint32_t root;
    uint32_t recent; /* a search looks next to this node first */
} gs_extents;

static inline bool gs_extents_contain(const gs_extents *set, size_t id) {
    return set->nodes[id].end != 0;
}

bool gs_extents_find_overlap(const gs_extents *set, const void *data, size_t bytes, size_t *id);
/* The range is not empty. Returns false, and changes nothing, if it overlaps one in the set. */
bool gs_extents_insert(gs_extents *set, size_t id, const void *data, size_t bytes,
                       size_t *overlapped);
/* Does nothing if the id is not in the set. */
void gs_extents_remove(gs_extents *set, size_t id);

/* ---- The profile ----------------------------------------------------------------------------- */

/* With GRADSYNC_PROFILE=1: where the time of a reducer's exchanges goes. */

/* Starts zeroed, and then reports nothing. Times are sums over the exchanges. */
typedef struct gs_profile {
    uint64_t exchanges;
    size_t num_buckets;
    int ranks;
    double complete, backward_ended;
    gs_bucket_times *buckets, *latest_buckets;
    double *exposed, *latest_exposed; /* by rank */
} gs_profile;

gradsync_status gs_profile_restart(gs_profile *profile, size_t num_buckets, int ranks);
void gs_profile_destroy(gs_profile *profile);

/* Collective; waits for the exchange that was just finished. */
gradsync_status gs_profile_add_exchange(gs_profile *profile, gradsync_group *group,
                                        gs_exchanger *exchanger);

void gs_profile_fill_stats(const gs_profile *profile, gradsync_stats *stats);
void gs_profile_fill_bucket(const gs_profile *profile, size_t index, gradsync_bucket *bucket);
/* Draws the timeline on standard error. */
void gs_profile_print(const gs_profile *profile, const gs_plan *plan, uint64_t reducer,
                      const gs_rank_info *rank_info);

/* ---- The reducer ----------------------------------------------------------------------------- */

typedef enum gs_exchange_choice {
    GS_EXCHANGE_WHEN_DUE,
    GS_EXCHANGE_NEVER,
    GS_EXCHANGE_ALWAYS
} gs_exchange_choice;

/* The state that lasts from step to step, and is saved. Graph replays are counted apart, by the
 * backend. */
typedef struct gs_sync_state {
    uint64_t current_step, last_sync_step;
    uint64_t exchanges, payload_bytes;
    double loss_scale;
    bool has_outer_weights; /* DiLoCo: a broadcast or a load has set them */
    /* Since the last exchange. */
    double weight;
    bool weighted, skip, holding;
    /* For the next step alone. */
    bool step_weighted;
    double step_weight;
    gs_exchange_choice choice;
} gs_sync_state;

/* What a tensor's own memory holds. */
typedef enum gs_contents {
    GS_CONTENTS_UNKNOWN,
    GS_CONTENTS_ARRIVING, /* it is prefetched, and neither awaited nor reported since */
    GS_CONTENTS_GATHERED, /* or broadcast */
    GS_CONTENTS_REPLACED, /* it was one of those two, and another tensor has had the memory since */
    GS_CONTENTS_REPORTED
} gs_contents;

typedef struct gs_marks {
    bool reported; /* in the step that is under way */
    bool absent;   /* in the latest step */
    bool released; /* reported and then awaited, so that another tensor may have its memory */
    gs_contents contents;
} gs_marks;

/* The step between its first ready and its finish. */
typedef struct gs_open_step {
    gs_operation operation;
    bool exchanges, captured;
    bool reduces;     /* it exchanges, or adds to held shards */
    bool has_stale;   /* some tensor must be overwritten with zeros */
    bool has_reports; /* it did not start with finish */
    uint64_t trace;
    gs_step_args args;
} gs_open_step;

typedef enum gs_last_step {
    GS_LAST_NO_EXCHANGE,
    GS_LAST_PASSTHROUGH,
    GS_LAST_EXCHANGE
} gs_last_step;

struct gradsync_reducer {
    gradsync_group *group;                  /* NULL once it is detached */
    gradsync_reducer *next, *next_of_model; /* in the lists of the group and the model_group */
    gs_layout layout;
    gs_plan plan;
    gs_workload workload;
    gs_exchanger *exchanger; /* NULL until a passthrough first has work */
    bool committed;
    bool always_has_work;          /* false for a passthrough */
    bool in_graph;                 /* a step has been captured, and may be replayed at any time */
    bool plan_is_captured;         /* so has a prefetch */
    bool is_named_as_state;        /* by the recovery under way, on this rank */
    bool was_moved;                /* to a new generation, in which it has not been restarted yet */
    uint64_t number, model_number; /* among the commits of its group, and of its model_group */
    size_t total_bytes;
    bool has_loaded_state;     /* and has not stepped since */
    size_t ungathered_before;  /* the training state's, before its last exchange */
    uint64_t payload_bytes[2]; /* of an exchange: whole, and at low rank */

    /* By tensor id, with room for `capacity`. */
    size_t capacity;
    gs_source *sources;
    gs_marks *marks;
    uint64_t *pending;
    gs_extents extents;  /* has two nodes for each: the tensor, and its separate shard */
    gs_extents gathered; /* with separate_shards, where tensors are gathered or arriving */
    size_t num_arriving;
    void *names; /* a tsearch() tree, to find a name that is added twice */

    /* These exist from commit on, with room for an element per tensor. */
    size_t *unreported; /* by bucket: its tensors that this step has yet to report */
    size_t *ready_order;
    size_t num_ready; /* in the latest step */
    bool *used;

    gs_sync_state state;
    gs_open_step step;
    gs_interleaving interleaving;
    gs_last_step last_step;
    uint64_t result_seen_at; /* state.exchanges when a result was last returned */
    /* With min_workers: the last call was a finish, which had queued this many transfers. */
    bool result_is_due;
    uint64_t transfers_at_finish;
    uint64_t stepped_in; /* the admission's iteration of its last step */
    bool last_skipped;
    bool verdict_is_set;
    gs_profile profile;
};

static inline const gs_backend_ops *gs_ops(const gradsync_reducer *reducer) {
    return gs_backend_of(reducer->group)->ops;
}

/* NULL if there is none, or if it does not communicate. */
static inline gradsync_group *gs_model_group(const gradsync_reducer *reducer) {
    gradsync_group *model = reducer->layout.options.model_group;
    return model && gs_communicates(model) ? model : NULL;
}

static inline bool gs_step_is_open(const gradsync_reducer *reducer) {
    return reducer->group->open_operation == &reducer->step.operation;
}

/* gs_group_return() for a reducer's calls. A failure of the group or the model_group fails both. */
gradsync_status gs_reducer_return(const gradsync_reducer *reducer, gradsync_status status,
                                  gradsync_stream stream);
/* Like gs_group_wait(), for both groups. */
gradsync_status gs_reducer_wait(const gradsync_reducer *reducer);

/* gs_reducer_return() for a gather, which leaves the tensors incomplete even if it cannot begin. */
gradsync_status gs_reducer_return_from_gather(const gradsync_reducer *reducer,
                                              gradsync_status status, gradsync_stream stream);

/* Refuses a reducer that is NULL or detached, and repeats the failure of either of its groups. A
 * call that can fail in no other way needs no gs_reducer_return(). */
static inline gradsync_status gs_reducer_check(const gradsync_reducer *reducer) {
    if (!reducer)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "reducer is NULL");
    if (!reducer->group)
        return gs_error(GRADSYNC_ERR_ORDER, "the reducer's group or model_group has been "
                                            "destroyed, or the group that allocated its tensors");
    gradsync_status status = gs_group_check(reducer->group);
    if (status == GRADSYNC_OK && gs_model_group(reducer))
        status = gs_group_check(gs_model_group(reducer));
    return status == GRADSYNC_OK ? status : gs_reducer_return(reducer, status, GS_NO_STREAM);
}

static inline gradsync_status gs_reducer_check_committed(const gradsync_reducer *reducer,
                                                         const char *call) {
    GS_TRY(gs_reducer_check(reducer));
    if (!reducer->committed)
        return gs_error(GRADSYNC_ERR_ORDER, "%s must come after gradsync_reducer_commit", call);
    return GRADSYNC_OK;
}

/* The reducer must be committed, and no step of the group under way. */
gradsync_status gs_reducer_check_between_steps(const gradsync_reducer *reducer, const char *call);
static inline gradsync_status gs_reducer_check_id(const gradsync_reducer *reducer, size_t id) {
    if (id >= reducer->layout.num_tensors)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "there is no tensor with id %zu; the reducer has %zu", id,
                        reducer->layout.num_tensors);
    return GRADSYNC_OK;
}

/* An empty range may start at the end. */
static inline gradsync_status gs_reducer_check_ids(const gradsync_reducer *reducer, size_t first_id,
                                                   size_t count) {
    size_t total = reducer->layout.num_tensors;
    if (count > 0 || first_id > total)
        GS_TRY(gs_reducer_check_id(reducer, first_id));
    if (count > total - first_id)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "count is %zu from id %zu, but the reducer has %zu tensors", count,
                        first_id, total);
    return GRADSYNC_OK;
}

gradsync_status gs_reducer_check_bucket(const gradsync_reducer *reducer, size_t index);

/* ---- Tensors --------------------------------------------------------------------------------- */

/* The register of a reducer's tensors: their names, shapes and addresses. */

/* Checks that tensors about to be used are bound, and overlap neither each other nor one that this
 * step has reported and not released, nor one that is arriving. Overlapping any other tensor is
 * fine: its address may be out of date. */
gradsync_status gs_reducer_claim(gradsync_reducer *reducer, size_t first_id, size_t count);

/* The same for their separate shards, if the reducer has any. */
gradsync_status gs_reducer_claim_shards(gradsync_reducer *reducer, size_t first_id, size_t count);

/* Checks that the claimed tensors and their shards overlap nothing that `other` has in use. */
gradsync_status gs_reducer_check_apart(const gradsync_reducer *reducer, gs_index_range ids,
                                       const gradsync_reducer *other);
bool gs_reducer_has_name(const gradsync_reducer *reducer, const char *name);

/* ---- Contents -------------------------------------------------------------------------------- */

/* What a tensor's own memory holds, where layers and reducers take turns in it. The other reducers
 * are those of the group and of its related groups. */

void gs_reducer_set_contents(gradsync_reducer *reducer, size_t id, gs_contents contents);
/* Follows the claims of a call that writes these tensors. */
gradsync_status gs_reducer_claim_among_others(const gradsync_reducer *reducer, gs_index_range ids,
                                              bool for_step);
/* These two come once a call can no longer be refused. They leave out reported tensors. */
void gs_reducer_note_overwritten(const gradsync_reducer *reducer, gs_index_range ids);
/* After an exchange that leaves shards, which the program updates from unless it is told not to. */
void gs_reducer_note_scattered(gradsync_reducer *reducer, bool may_update);
void gs_reducer_note_gathered(gradsync_reducer *reducer, gs_index_range ids, gs_contents contents);
void gs_reducer_note_awaited(gradsync_reducer *reducer, size_t id);

/* For gs_reducer_calls. */
gradsync_reducer *gs_reducers_find_user(const gradsync_group *group,
                                        const gs_allocation *allocation, const char **name);
void gs_reducers_note_loaded(const gradsync_group *group, const gs_tensor_list *tensors);
gradsync_status gs_reducers_check_saved(const gradsync_group *group, const gradsync_tensor *tensor);

/* ---- Committing ------------------------------------------------------------------------------ */

/* Creates the reducer's exchanger, unless it has one. */
gradsync_status gs_reducer_prepare(gradsync_reducer *reducer);

/* A gs_describer of a reducer's options and tensors, on which the ranks must agree. */
void gs_reducer_describe(const void *context, size_t index, char *text, size_t capacity);
size_t gs_reducer_num_items(const gradsync_reducer *reducer);

/* Frees what a failed commit has left, so that it can be made again. */
void gs_reducer_undo_commit(gradsync_reducer *reducer);
/* Collective, with no work queued. Plans the buckets in this order for the layout's ranks, which
 * may have changed, and clears what steps have left behind. */
gradsync_status gs_reducer_restart(gradsync_reducer *reducer, const size_t *order);

/* ---- Counters and settings ------------------------------------------------------------------- */

/* A reducer's counters and settings: what callers set between steps, and what they can ask. */

/* The reducer's state, with graph replays counted in. */
gs_sync_state gs_reducer_current_state(const gradsync_reducer *reducer);
/* Starts a new period between exchanges at the current step. */
void gs_reducer_drop_pending(gradsync_reducer *reducer);
gradsync_status gs_check_weight(double weight);
gradsync_status gs_check_loss_scale(double scale);

/* Counts that many replays of a captured step in `state`. */
void gs_count_replays(const gradsync_reducer *reducer, uint64_t replays, gs_sync_state *state);

/* ---- Between steps --------------------------------------------------------------------------- */

/* Between steps: broadcasting, gathering, comparing and copying a reducer's tensors. */

/* Makes the tensors, which must be claimed, DiLoCo's outer weights, behind the work on `stream`. */
gradsync_status gs_reducer_start_outer(gradsync_reducer *reducer, gradsync_stream stream);

/* ---- The model group ------------------------------------------------------------------------- */

/* A reducer's calls on its model_group: the ranks that hold the other parts of the model. */

/* Collective over the model_group, if there is one. Checks that the parts will decide alike. */
gradsync_status gs_model_group_commit(gradsync_reducer *reducer);
/* Gives the open step's sum its place among the model_group's calls. */
gradsync_status gs_model_group_issue_step(gradsync_reducer *reducer);

#endif
