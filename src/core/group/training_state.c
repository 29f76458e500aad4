/* What a process knows about its copy of the training state: whether it has one at all, and which
 * memory its unfinished transfers write. */
#include "base/dtype.h"
#include "core/group/group.h"

#include <stdlib.h>

/* More than a GPU's queue holds, so that steady steps never make the log grow. */
enum {
    FIRST_CAPACITY = 4096
};

gradsync_status gs_training_state_create(gradsync_group *group, gs_state_kind kind) {
    gs_write *writes = malloc(FIRST_CAPACITY * sizeof *writes);
    gs_training_state *state = group->training_state = writes ? malloc(sizeof *state) : NULL;
    if (!state) {
        free(writes);
        return gs_out_of_memory("the group");
    }
    *state = (gs_training_state){.kind = kind,
                                 .groups = 1,
                                 .whole_job = group->elastic ? group : NULL,
                                 .writes = writes,
                                 .capacity = FIRST_CAPACITY};
    return GRADSYNC_OK;
}

void gs_training_state_share(const gradsync_group *parent, gradsync_group *part) {
    part->training_state = parent->training_state;
    if (part->training_state)
        part->training_state->groups++;
}

void gs_training_state_release(gradsync_group *group) {
    gs_training_state *state = group->training_state;
    if (!state)
        return;
    gs_writes_drop_complete(state);
    for (gs_write *write = state->writes; write < state->writes + state->count; write++)
        if (write->group == group)
            write->group = NULL;
    if (state->whole_job == group)
        state->whole_job = NULL;
    group->training_state = NULL;
    if (--state->groups > 0)
        return;
    free(state->writes);
    free(state->named.of);
    free(state);
}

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
        ranges->elements += tensor->count;
    }
    qsort(ranges->of, ranges->count, sizeof *ranges->of, compare_starts);
    for (gs_state_range *range = ranges->of + 1; range < ranges->of + ranges->count; range++)
        if (range->end < range[-1].end)
            *range = (gs_state_range){range->begin, range[-1].end, range[-1].name};
    return GRADSYNC_OK;
}

const char *gs_state_ranges_at(const gs_state_ranges *ranges, const void *data, size_t bytes) {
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

/* ---- Replacements ---------------------------------------------------------------------------- */

gradsync_status gs_group_check_has_state(const gradsync_group *group, const char *call) {
    if (!group->training_state)
        return GRADSYNC_OK;
    gs_state_kind kind = group->training_state->kind;
    group->training_state->is_resuming = false;
    if (kind == GS_STATE_ELSEWHERE)
        return gs_error(GRADSYNC_ERR_ORDER,
                        "%s is refused: this process replaces a rank of a running job, and has "
                        "not joined it; call gradsync_group_recover first",
                        call);
    if (kind == GS_STATE_LOST)
        return gs_error(GRADSYNC_ERR_ORDER, "%s is refused: " GS_RESTART_ADVICE, call);
    return GRADSYNC_OK;
}

gradsync_status gs_group_note_load(const gradsync_group *group, gradsync_status status) {
    gs_training_state *state = group ? group->training_state : NULL;
    if (!state)
        return status;
    state->load_has_failed |= gs_is_failure(status);
    if (status == GRADSYNC_OK && state->kind == GS_STATE_LOST) {
        state->kind = GS_STATE_OF_FOUNDER;
        state->is_resuming = true;
    }
    /* What was loaded before may be only the pretrained model that the job began with. */
    if (status == GRADSYNC_ERR_FILE && state->is_resuming && state->kind == GS_STATE_OF_FOUNDER)
        state->kind = GS_STATE_LOST;
    return status;
}

void gs_group_note_loaded(const gradsync_group *group, const gs_tensor_list *tensors) {
    if (group->training_state)
        group->training_state->ungathered = 0;
    if (group->reducer_calls)
        group->reducer_calls->note_loaded(group, tensors);
}

gradsync_status gradsync_group_mark_restored(gradsync_group *group) {
    GS_TRY(gs_group_check(group));
    return gs_group_note_load(group, GRADSYNC_OK);
}

/* ---- Writes ---------------------------------------------------------------------------------- */

static gs_transfer_counts counts_of(const gradsync_group *group) {
    return gs_backend_of(group)->ops->count_transfers(gs_backend_of(group));
}

void gs_writes_drop_complete(gs_training_state *state) {
    size_t kept = 0;
    for (const gs_write *write = state->writes; write < state->writes + state->count; write++)
        if (!write->group || write->transfers > counts_of(write->group).completed)
            state->writes[kept++] = *write;
    state->count = kept;
}

static bool make_room(gs_training_state *state) {
    gs_writes_drop_complete(state);
    if (state->count <= state->capacity / 2)
        return true;
    gs_write *grown = realloc(state->writes, 2 * state->capacity * sizeof *grown);
    if (grown) {
        state->writes = grown;
        state->capacity *= 2;
    }
    return state->count < state->capacity;
}

void gs_write_begin(const gradsync_group *group, gs_write write) {
    gs_training_state *state = group->training_state;
    if (!state || !gs_communicates(group))
        return;
    if (state->count == state->capacity && !make_room(state)) {
        state->writes[0] = (gs_write){.call = write.call, .bytes = SIZE_MAX};
        return;
    }
    write.group = group;
    write.transfers = UINT64_MAX;
    write.is_open = true;
    state->writes[state->count++] = write;
}

gradsync_status gs_write_end(const gradsync_group *group, const gradsync_reducer *reducer,
                             gradsync_status status) {
    gs_training_state *state = group->training_state;
    for (size_t index = state && status == GRADSYNC_OK ? state->count : 0; index-- > 0;) {
        gs_write *write = &state->writes[index];
        if (!write->is_open || write->group != group || write->reducer != reducer)
            continue;
        write->is_open = false;
        write->transfers = counts_of(group).issued;
        break;
    }
    return status;
}

void gs_write_abandon(const gradsync_group *group, gs_write write) {
    const gs_training_state *state = group->training_state;
    if (state && state->count > 0) {
        const gs_write *last = &state->writes[state->count - 1];
        if (last->is_open && last->reducer == write.reducer && last->data == write.data &&
            last->bytes == write.bytes)
            return;
    }
    gs_write_begin(group, write);
}
