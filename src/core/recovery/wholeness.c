/* Deciding whether this rank's state is whole, and so may be the source of a recovery. */
#include "base/dtype.h"
#include "base/text.h"
#include "core/recovery/recovery.h"

#include <stdlib.h>

/* ---- Finding a tensor by address ------------------------------------------------------------- */

static int compare_starts(const void *a, const void *b) {
    uintptr_t first = ((const gs_state_range *)a)->begin,
              second = ((const gs_state_range *)b)->begin;
    return (first > second) - (first < second);
}

gradsync_status gs_state_ranges_list(const gs_tensor_list *tensors, gs_state_ranges *ranges) {
    *ranges = (gs_state_ranges){.of = calloc(tensors->count + 1, sizeof *ranges->of)};
    if (!ranges->of)
        return gs_out_of_memory("the list of tensors");
    for (const gradsync_tensor *tensor = tensors->of; tensor < tensors->of + tensors->count;
         tensor++) {
        uintptr_t begin = (uintptr_t)tensor->data;
        if (tensor->count > 0)
            ranges->of[ranges->count++] = (gs_state_range){
                begin, begin + tensor->count * gs_dtype_size(tensor->dtype), tensor->name};
    }
    qsort(ranges->of, ranges->count, sizeof *ranges->of, compare_starts);
    for (gs_state_range *range = ranges->of + 1; range < ranges->of + ranges->count; range++)
        if (range->end < range[-1].end)
            *range = (gs_state_range){range->begin, range[-1].end, range[-1].name};
    return GRADSYNC_OK;
}

/* The name of a tensor that has one of these bytes, or NULL. */
static const char *find_in_bytes(const gs_state_ranges *ranges, const void *data, size_t bytes) {
    size_t low = 0, high = bytes ? ranges->count : 0;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (ranges->of[middle].begin < (uintptr_t)data + bytes)
            low = middle + 1;
        else
            high = middle;
    }
    return low > 0 && ranges->of[low - 1].end > (uintptr_t)data ? ranges->of[low - 1].name : NULL;
}

const char *gs_state_ranges_find(const gs_state_ranges *ranges, const gradsync_reducer *reducer) {
    const char *name = NULL;
    for (size_t id = 0; !name && id < reducer->layout.num_tensors; id++)
        if (reducer->sources[id].data)
            name = find_in_bytes(ranges, reducer->sources[id].data,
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
                                          : find_in_bytes(ranges, write->data, write->bytes);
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

void gs_wholeness_check(const gradsync_group *group, const gs_state_ranges *ranges) {
    gs_training_state *state = group->training_state;
    state->relies_on_snapshots = group->snapshots && ranges->count == 0;
    if (state->relies_on_snapshots)
        state->load_has_failed = false;
    check_origin(group, ranges);
    if (!state->relies_on_snapshots)
        check_writes(group, ranges);
    state->count = 0;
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
