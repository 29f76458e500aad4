/* A group once it exists: queries, failure, and the order of its operations. */
#include "core/group/group.h"
#include "base/dtype.h"
#include "base/log.h"

/* ---- Queries and checks ---------------------------------------------------------------------- */

int gradsync_rank(const gradsync_group *group) {
    return group ? gs_rank_info_of(group)->rank : -1;
}

int gradsync_local_rank(const gradsync_group *group) {
    return group ? gs_rank_info_of(group)->local_rank : -1;
}

int gradsync_num_workers(const gradsync_group *group) {
    return group ? gs_rank_info_of(group)->size : 0;
}

bool gradsync_is_distributed(const gradsync_group *group) {
    return gradsync_num_workers(group) > 1;
}

int gradsync_device(const gradsync_group *group) {
    return group ? gs_backend_of(group)->device : -1;
}

gradsync_status gradsync_set_timeout(gradsync_group *group, double timeout_s) {
    /* With min_workers a failed group takes one too, for its recovery. */
    if (!group || !group->elastic)
        GS_TRY(gs_group_check(group));
    if (!(timeout_s > 0))
        return gs_error(GRADSYNC_ERR_ARGUMENT, "timeout_s is %g; it must be positive or INFINITY",
                        timeout_s);
    gs_control_set_timeout(gs_control_of(group), timeout_s);
    return GRADSYNC_OK;
}

double gradsync_timeout(const gradsync_group *group) {
    return group ? gs_control_timeout(gs_control_of(group)) : 0;
}

gs_control *gs_group_hold_control(const gradsync_group *group) {
    ((gradsync_group *)group)->control_holders++;
    return gs_control_of(group);
}

void gs_group_release_control(const gradsync_group *group) {
    ((gradsync_group *)group)->control_holders--;
}

gradsync_status gs_group_check_between_steps(const gradsync_group *group, const char *call) {
    GS_TRY(gs_group_check(group));
    if (group->open_operation)
        return gs_error(
            GRADSYNC_ERR_ORDER,
            "%s cannot come in the middle of a step; call gradsync_reducer_finish first", call);
    return GRADSYNC_OK;
}

gradsync_status gs_group_check_root(const gradsync_group *group, int root) {
    if (root < 0 || root >= gs_rank_info_of(group)->size)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "root is %d, but the ranks are 0 to %d", root,
                        gs_rank_info_of(group)->size - 1);
    return GRADSYNC_OK;
}

gradsync_status gs_group_check_buffer(const gradsync_group *group, const void *data,
                                      gradsync_dtype dtype) {
    if (!data)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "is NULL");
    if ((uintptr_t)data & (gs_dtype_size(dtype) - 1))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "is at %p, which is not aligned to the %zu bytes of %s", data,
                        gs_dtype_size(dtype), gs_dtype_name(dtype));
    gradsync_status status = gs_backend_of(group)->ops->check_memory(gs_backend_of(group), data);
    if (status == GRADSYNC_ERR_ARGUMENT)
        return gs_error(status, "is %s", gradsync_last_error());
    return status;
}

gradsync_status gs_group_return(const gradsync_group *group, gradsync_status status,
                                gradsync_stream stream) {
    if (!gs_is_failure(status))
        return status;
    (void)gs_control_propagate(gs_control_of(group), status);
    /* The others need not wait while this rank winds up. */
    if (group->elastic && group->interrupt.was_requested)
        gs_agent_resign(group->elastic->agent);
    if (stream != GS_NO_STREAM && !gs_control_is_forked_copy(gs_control_of(group)))
        gs_backend_of(group)->ops->drain(gs_backend_of(group), stream);
    return gs_group_check(group);
}

void gs_group_abandon_step(gradsync_group *group, const char *reason) {
    if (!group->training_state) {
        gradsync_group_abort(group, reason);
        return;
    }
    if (group->elastic)
        gs_elastic_record_abort(group->elastic, reason);
    (void)gs_control_fail(gs_control_of(group), GRADSYNC_ERR_PEER, "rank %d leaves the job: %s",
                          gs_own_job_rank(gs_control_of(group)), reason);
}

gradsync_status gs_group_wait(const gradsync_group *group) {
    GS_TRY(gs_backend_of(group)->ops->wait(gs_backend_of(group), GS_NO_STREAM));
    return gs_control_status(gs_control_of(group));
}

/* ---- Related groups -------------------------------------------------------------------------- */

void gs_group_set_reducer_calls(gradsync_group *group, const gs_reducer_calls *calls) {
    for (; !group->reducer_calls; group = group->next_related)
        group->reducer_calls = calls;
}

void gs_group_relate(gradsync_group *parent, gradsync_group *part) {
    part->reducer_calls = parent->reducer_calls;
    part->next_related = parent->next_related;
    parent->next_related = part;
}

void gs_group_leave_relatives(gradsync_group *group) {
    gradsync_group *before = group;
    while (before->next_related != group)
        before = before->next_related;
    before->next_related = group->next_related;
    group->next_related = group;
}

/* ---- Calls from any thread ------------------------------------------------------------------- */

/* The calls that any thread may make at any time, also while a recovery changes the generation. */

gradsync_status gradsync_group_status(const gradsync_group *group) {
    if (!group)
        return gs_group_check(group);
    gradsync_status status = gs_control_status(gs_group_hold_control(group));
    gs_group_release_control(group);
    return status == GRADSYNC_OK ? gs_admit_newcomer_if_polling(group) : status;
}

void gradsync_group_abort(gradsync_group *group, const char *reason) {
    if (!group)
        return;
    if (!reason)
        reason = "no reason given";
    if (group->elastic)
        gs_elastic_record_abort(group->elastic, reason);
    gs_control_abort(gs_group_hold_control(group), reason);
    gs_group_release_control(group);
}

/* ---- Operations ------------------------------------------------------------------------------ */

gradsync_status gs_operation_check_capture(const gradsync_group *group, const char *call,
                                           bool captured) {
    const gs_operation *open = group->open_operation;
    if (!open || open->captured == captured)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ORDER,
                    "%s is %s a graph capture, but the step under way %s; call "
                    "gradsync_reducer_finish first",
                    call, captured ? "in" : "outside", captured ? "is not" : "is being captured");
}

gradsync_status gs_operation_issue(const gradsync_group *group, gs_call call,
                                   gs_logged_call *logged) {
    const gs_operation *open = group->open_operation;
    call.after_buckets = open ? open->sent_buckets : 0;
    if (gs_newcomer_waits(group) && call.kind != GS_CALL_BARRIER)
        group->elastic->admission.polls = 0;
    if (group->elastic)
        atomic_store_explicit(&group->elastic->admission.caller, pthread_self(),
                              memory_order_relaxed);
    /* The call is logged first, so that a difference is found even if the flush waits for ever. */
    uint64_t hash = gs_control_enter(gs_control_of(group), &call);
    gs_control_take_turns(gs_control_of(group), 1);
    if (logged)
        *logged = (gs_logged_call){.call = call, .hash = hash};
    gs_backend *backend = gs_backend_of(group);
    return backend->ops->order_call(backend, &call, call.after_buckets ? open->exchanger : NULL);
}

/* ---- Interleaving ---------------------------------------------------------------------------- */

/* A backend without streams reduces each group's buckets on a thread of its own. */
static bool shares_device(const gradsync_group *group) {
    return gs_control_has_family(gs_control_of(group)) && gs_backend_of(group)->ops->has_streams &&
           gs_rank_info_of(group)->size > 1;
}

static bool is_observed(const gs_interleaving *self, const gradsync_group *group) {
    return shares_device(group) && self->compared_at != group->splits;
}

/* The signature counts the related groups' turns that follow each number of buckets. Turns before
 * the first bucket are left out, since one replica may evaluate by itself between steps. */
bool gs_interleaving_holds(gs_interleaving *self, const gradsync_group *group,
                           const size_t *unreported, size_t num_buckets) {
    if (!is_observed(self, group))
        return shares_device(group) && self->ranks_differ;
    size_t before = self->complete_buckets;
    while (self->complete_buckets < num_buckets && unreported[self->complete_buckets] == 0)
        self->complete_buckets++;
    uint64_t turns = gs_control_take_turns(gs_control_of(group), self->complete_buckets - before);
    if (before > 0)
        self->signature += (turns - self->related_turns) * gs_mix(1, before);
    self->related_turns = turns;
    return true;
}

gradsync_status gs_interleaving_compare(gs_interleaving *self, const gradsync_group *group) {
    if (!is_observed(self, group))
        return GRADSYNC_OK;
    const gs_rank_info *rank_info = gs_rank_info_of(group);
    uint64_t own = gs_mix(1, self->signature), sum = own;
    *self = (gs_interleaving){.compared_at = group->splits};
    GS_TRY(gs_control_sum(gs_control_of(group), &sum));
    self->ranks_differ = !gs_calls_match(sum, own, rank_info->size);
    if (self->ranks_differ && rank_info->rank == 0)
        gs_log(GS_LOG_WARN, gs_job_rank(rank_info, 0),
               "the ranks fill a reducer's buckets at different points among other groups' "
               "collectives, so the buckets will wait for finish; to overlap them, report the "
               "same tensors between the same collectives on every rank");
    return GRADSYNC_OK;
}
