/* Deciding whether this rank's state is whole, and so may be the source of a recovery. */
#include "base/text.h"
#include "core/recovery/recovery.h"

const char *gs_state_ranges_find(const gs_state_ranges *ranges, const gradsync_reducer *reducer) {
    const char *name = NULL;
    for (size_t id = 0; !name && id < reducer->layout.num_tensors; id++)
        if (reducer->sources[id].data)
            name = gs_state_ranges_at(ranges, reducer->sources[id].data,
                                      gs_tensor_bytes(&reducer->layout.tensors[id]));
    return name;
}

/* ---- What spoils a state --------------------------------------------------------------------- */

static void spoil(gs_replica_status *own, const char *cause) {
    if (own->is_consistent)
        gs_format(own->cause, sizeof own->cause, "%s", cause);
    own->is_consistent = false;
}

static void check_origin(const gradsync_group *group, const gs_state_ranges *ranges) {
    gs_training_state *state = group->training_state;
    gs_replica_status *own = &group->elastic->own;
    if (state->kind == GS_STATE_OF_FOUNDER && gradsync_rank(group) != 0 && ranges->count > 0)
        spoil(own, "rank 0 was lost before a first gradsync_group_recover had spread its state");
    if (state->kind == GS_STATE_OF_FOUNDER)
        state->kind = GS_STATE_OF_JOB;
    if (state->load_has_failed) {
        own->is_consistent = true; /* so that this cause takes the place of the one above */
        spoil(own, "a load has failed");
    }
    state->load_has_failed = false;
}

static const char unguarded[] =
    "an update has used gradients whose exchange failed; on a GPU, guard the optimiser with the "
    "result or the verdict";

static void check_writes(const gradsync_group *group, const gs_state_ranges *ranges) {
    gs_training_state *state = group->training_state;
    gs_replica_status *own = &group->elastic->own;
    const gradsync_reducer *checked = NULL;
    gs_writes_drop_complete(state);
    for (const gs_write *write = state->writes; write < state->writes + state->count; write++) {
        if (write->reducer && write->reducer == checked)
            continue;
        checked = write->reducer;
        const char *name = write->reducer ? gs_state_ranges_find(ranges, write->reducer)
                                          : gs_state_ranges_at(ranges, write->data, write->bytes);
        char cause[sizeof own->cause];
        if (name) {
            gs_format(cause, sizeof cause, "a failed %s was writing tensor \"%.100s\"", write->call,
                      name);
            spoil(own, cause);
        }
        if (write->is_sum && !write->is_open && !group->reducers && !state->has_waited)
            spoil(own, "an update has used a sum that failed; on a GPU, call gradsync_wait before "
                       "the optimiser, or use a reducer's verdict");
    }
}

void gs_wholeness_check(const gradsync_group *group, const gs_state_ranges *ranges,
                        gradsync_status of_group) {
    gs_training_state *state = group->training_state;
    state->relies_on_snapshots = group->snapshots && ranges->count == 0;
    if (state->relies_on_snapshots)
        state->load_has_failed = false;
    check_origin(group, ranges);
    if (!state->relies_on_snapshots)
        check_writes(group, ranges);
    /* Tensors that are smaller than the gradients cannot be the weights. */
    if (of_group != GRADSYNC_OK && of_group != GRADSYNC_ERR_JOINED && state->ungathered > 0 &&
        ranges->elements >= state->ungathered)
        spoil(&group->elastic->own,
              "no gather has followed the last sharded exchange, so each rank "
              "has updated only its own shard");
    state->count = state->ungathered = 0;
}

/* A program that goes by results has learnt of the first failed exchange before it made another. */
void gs_wholeness_check_guard(const gradsync_reducer *reducer, uint64_t failed_exchanges) {
    const gs_training_state *state = reducer->group->training_state;
    if (!reducer->group->elastic || reducer->layout.holds_state || state->has_verdict ||
        state->relies_on_snapshots)
        return;
    if (failed_exchanges > (state->has_waited ? 1 : 0))
        spoil(&reducer->group->elastic->own, unguarded);
}
