#include "core/group/interleaving.h"

#include "base/log.h"

/* A backend without streams reduces each group's buckets on a thread of its own. */
static bool shares_device(const gradsync_group *group) {
    return gs_control_has_family(gs_control_of(group)) && gs_backend_of(group)->ops->follow &&
           gs_membership_of(group)->size > 1;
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
    const gs_membership *membership = gs_membership_of(group);
    uint64_t own = gs_mix(1, self->signature), sum = own;
    *self = (gs_interleaving){.compared_at = group->splits};
    GS_TRY(gs_control_sum(gs_control_of(group), &sum));
    self->ranks_differ = !gs_calls_match(sum, own, membership->size);
    if (self->ranks_differ && membership->rank == 0)
        gs_log(GS_LOG_WARN, gs_job_rank(membership, 0),
               "the ranks fill a reducer's buckets at different points among other groups' "
               "collectives, so the buckets will wait for finish; to overlap them, report the "
               "same tensors between the same collectives on every rank");
    return GRADSYNC_OK;
}
