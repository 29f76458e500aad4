/* The parts of gradsync_group_recover(). */
#ifndef GRADSYNC_CORE_RECOVERY_RECOVERY_H
#define GRADSYNC_CORE_RECOVERY_RECOVERY_H

#include "core/group/group.h"
#include "core/reducer/reducer.h"

/* ---- Replicated memory ----------------------------------------------------------------------- */

/* The memory that must be the same on all ranks: the caller's tensors, and the reducers' replicated
 * buffers. */

typedef struct gs_replica {
    gs_array array;
    bool on_host;
    void *backup; /* in host memory: what the array held before it was overwritten, or NULL */
} gs_replica;

typedef struct gs_replicas {
    gs_replica *of;
    size_t count;
    bool has_backups; /* putting them back makes this rank's state consistent again */
} gs_replicas;

/* Free the list even if this fails. */
gradsync_status gs_replicas_list(const gradsync_group *group, const gs_tensor_list *tensors,
                                 gs_replicas *replicas);
void gs_replicas_free(gs_replicas *replicas);

void gs_replicas_drop_backups(gs_replicas *replicas);

/* ---- Wholeness ------------------------------------------------------------------------------- */

/* Whether this rank's state may be the source of a recovery. Only for groups with min_workers. */

/* The name of a tensor that overlaps one of the reducer's, or NULL. */
const char *gs_state_ranges_find(const gs_state_ranges *ranges, const gradsync_reducer *reducer);

/* With the group failed or at rest. Marks the state as inconsistent if this rank never had it, or
 * if a failed call was writing it. Empties the log of writes. */
void gs_wholeness_check(const gradsync_group *group, const gs_state_ranges *ranges,
                        gradsync_status of_group);
/* The same if the program has updated from one of the exchanges that failed on the device. */
void gs_wholeness_check_guard(const gradsync_reducer *reducer, uint64_t failed_exchanges);

/* ---- Reducers -------------------------------------------------------------------------------- */

/* Taking a group's reducers through a recovery. Their memory stays where it is. */

/* Goes through the committed reducers, in the order of their creation. */
#define GS_FOR_COMMITTED(reducer, group)                                                           \
    for (gradsync_reducer * (reducer) = gs_first_committed((group)->reducers); (reducer);          \
         (reducer) = gs_first_committed((reducer)->next))

static inline gradsync_reducer *gs_first_committed(gradsync_reducer *reducer) {
    while (reducer && !reducer->committed)
        reducer = reducer->next;
    return reducer;
}

/* Refuses reducers whose memory or groups depend on who the other ranks are. */
gradsync_status gs_reducers_check_recoverable(const gradsync_group *group);
/* With no work queued. Sets each reducer back to its last complete exchange, but for the inner
 * steps of one over weights. Drops pending updates and any open step, and undoes a commit that
 * failed. */
void gs_reducers_rewind(gradsync_group *group);
/* Hands the reducers to the group's new generation, before the old one is closed. */
void gs_reducers_move(gradsync_group *group);

/* How far this rank has come. A rank that has seen an exchange's result has certainly updated. */
typedef struct gs_progress {
    uint64_t exchanges, results_seen;
} gs_progress;

gs_progress gs_reducers_progress(const gradsync_group *group);

/* The reducers' replicated state on the host: counters, loss scales and the order of buckets. */
size_t gs_reducers_state_bytes(const gradsync_group *group);
void gs_reducers_get_state(const gradsync_group *group, char *state);
/* Takes over the counters, which cannot fail. */
void gs_reducers_set_counters(gradsync_group *group, const char *state);
/* Collective. Plans the buckets as `state` says, and makes the reducers ready for steps. */
gradsync_status gs_reducers_restart(gradsync_group *group, const char *state,
                                    gradsync_stream stream);

/* ---- Resynchronising ------------------------------------------------------------------------- */

/* Bringing all ranks of a working generation to the state of the one that has got furthest. */

/* Collective, with no work queued. Keeps `replica_status` true wherever it fails. Sets
 * `is_hopeless` if no rank's state is consistent. */
gradsync_status gs_resync_ranks(gradsync_group *group, gs_replicas *replicas,
                                gs_replica_status *replica_status, bool *is_hopeless,
                                gradsync_stream stream);

#endif
