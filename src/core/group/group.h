/* A group, as the rest of core sees it. */
#ifndef GRADSYNC_CORE_GROUP_GROUP_H
#define GRADSYNC_CORE_GROUP_GROUP_H

#include "core/group/generation.h"

#include <stdatomic.h>

/* The handle that a program holds. Whatever depends on the members is in the generation. */
struct gradsync_group {
    _Atomic(gs_generation *) generation;
    atomic_int control_holders; /* other threads that may be using the generation's control */
    struct gs_job *job;         /* NULL without min_workers */
    gradsync_reducer *reducers; /* a list, in the order of their creation */
    gradsync_group_config config;
    bool profile;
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

static inline const gs_membership *gs_membership_of(const gradsync_group *group) {
    return &group->generation->membership;
}

static inline bool gs_communicates(const gradsync_group *group) {
    return group->generation->communicates;
}

/* For any thread and for signal handlers: a recovery does not close the control channel until it
 * is released. */
gs_control *gs_group_hold_control(const gradsync_group *group);
void gs_group_release_control(const gradsync_group *group);

/* Refuses a NULL group, and repeats its failure. */
static inline gradsync_status gs_group_check(const gradsync_group *group) {
    return group ? gs_control_status(gs_control_of(group))
                 : gs_error(GRADSYNC_ERR_ARGUMENT, "group is NULL");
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

/* Calls gs_propagate_failure() for the group's control channel. */
static inline gradsync_status gs_group_propagate(const gradsync_group *group,
                                                 gradsync_status status) {
    return gs_propagate_failure(gs_control_of(group), status);
}

/* The same for a call that works on the caller's memory, which the caller may free if it fails. */
gradsync_status gs_group_propagate_and_drain(const gradsync_group *group, gradsync_status status,
                                             gradsync_stream stream);

static inline gradsync_status gs_group_is_capturing(const gradsync_group *group,
                                                    gradsync_stream stream, bool *capturing) {
    gs_backend *backend = gs_backend_of(group);
    *capturing = false;
    if (!backend->ops->is_capturing)
        return GRADSYNC_OK;
    return gs_group_propagate(group, backend->ops->is_capturing(backend, stream, capturing));
}

/* For calls that report on the work so far, which within a capture has not run. */
gradsync_status gs_group_check_not_captured(const gradsync_group *group);
/* Blocks until this rank's queued work is done, or the group fails. */
gradsync_status gs_group_wait(const gradsync_group *group);

#endif
