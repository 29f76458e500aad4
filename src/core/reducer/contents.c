/* What a tensor's own memory holds, where layers and reducers take turns in it. */
#include "core/reducer/reducer.h"

/* Goes through the reducers of a group and of its related groups. It starts with NULL. */
static gradsync_reducer *next_related(const gradsync_group *first, const gradsync_reducer *last) {
    if (last ? last->next : first->reducers)
        return last ? last->next : first->reducers;
    for (const gradsync_group *group = (last ? last->group : first)->next_related; group != first;
         group = group->next_related)
        if (group->reducers)
            return group->reducers;
    return NULL;
}

void gs_reducer_set_contents(gradsync_reducer *reducer, size_t id, gs_contents contents) {
    gs_marks *marks = &reducer->marks[id];
    reducer->num_arriving -= marks->contents == GS_CONTENTS_ARRIVING;
    reducer->num_arriving += contents == GS_CONTENTS_ARRIVING;
    marks->contents = contents;
    if (reducer->gathered.root && contents != GS_CONTENTS_ARRIVING &&
        contents != GS_CONTENTS_GATHERED)
        gs_extents_remove(&reducer->gathered, id);
}

gradsync_status gs_reducer_claim_among_others(const gradsync_reducer *reducer, gs_index_range ids,
                                              bool for_step) {
    for (gradsync_reducer *other = NULL; (other = next_related(reducer->group, other));) {
        /* The steps of two groups may share a tied weight's gradient. */
        bool has_step =
            gs_step_is_open(other) && (!for_step || other->layout.options.separate_shards);
        if (other != reducer && (other->num_arriving > 0 || has_step))
            GS_TRY(gs_reducer_check_apart(reducer, ids, other));
    }
    return GRADSYNC_OK;
}

void gs_reducer_note_overwritten(const gradsync_reducer *reducer, gs_index_range ids) {
    for (gradsync_reducer *other = NULL; (other = next_related(reducer->group, other));) {
        for (size_t id = ids.begin, found; id < ids.end && other->gathered.root; id++) {
            size_t bytes = gs_tensor_bytes(&reducer->layout.tensors[id]);
            while (
                bytes > 0 && !reducer->marks[id].reported &&
                gs_extents_find_overlap(&other->gathered, reducer->sources[id].data, bytes, &found))
                gs_reducer_set_contents(other, found, GS_CONTENTS_REPLACED);
        }
    }
}

static size_t elements_of(const gradsync_reducer *reducer, gs_index_range ids) {
    size_t elements = 0;
    for (size_t id = ids.begin; id < ids.end; id++)
        elements += reducer->layout.tensors[id].count;
    return elements;
}

void gs_reducer_note_scattered(gradsync_reducer *reducer, bool may_update) {
    gs_training_state *state = reducer->group->training_state;
    const gs_layout *layout = &reducer->layout;
    if (!state || !layout->options.sharded || layout->options.separate_shards ||
        !layout->communicates || !reducer->step.exchanges || reducer->in_graph)
        return;
    if (!may_update) {
        state->ungathered = gs_min(state->ungathered, reducer->ungathered_before);
        return;
    }
    reducer->ungathered_before = state->ungathered;
    state->ungathered =
        gs_max(state->ungathered, elements_of(reducer, (gs_index_range){0, layout->num_tensors}));
}

void gs_reducer_note_gathered(gradsync_reducer *reducer, gs_index_range ids, gs_contents contents) {
    gs_group_note_gather(reducer->group, elements_of(reducer, ids));
    gs_reducer_note_overwritten(reducer, ids);
    for (size_t id = ids.begin; id < ids.end; id++) {
        size_t bytes = gs_tensor_bytes(&reducer->layout.tensors[id]);
        gs_reducer_set_contents(reducer, id, contents);
        if (!reducer->layout.options.separate_shards || bytes == 0)
            continue;
        gs_extents_remove(&reducer->gathered, id);
        (void)gs_extents_insert(&reducer->gathered, id, reducer->sources[id].data, bytes,
                                &(size_t){0});
    }
}

void gs_reducer_note_awaited(gradsync_reducer *reducer, size_t id) {
    if (reducer->marks[id].contents != GS_CONTENTS_ARRIVING)
        return;
    bool has_moved = gs_extents_contain(&reducer->gathered, id) &&
                     reducer->gathered.nodes[id].begin != (uintptr_t)reducer->sources[id].data;
    gs_reducer_set_contents(reducer, id, has_moved ? GS_CONTENTS_UNKNOWN : GS_CONTENTS_GATHERED);
}

/* ---- What the group asks --------------------------------------------------------------------- */

static bool lies_in(const gs_allocation *allocation, const void *data) {
    return (uintptr_t)data - (uintptr_t)allocation->data < allocation->bytes;
}

gradsync_reducer *gs_reducers_find_user(const gradsync_group *group,
                                        const gs_allocation *allocation, const char **name) {
    for (gradsync_reducer *each = NULL; (each = next_related(group, each));)
        for (size_t id = 0; id < each->layout.num_tensors; id++)
            if (lies_in(allocation, each->sources[id].data) ||
                lies_in(allocation, each->sources[id].shard)) {
                *name = each->layout.tensors[id].name;
                return each;
            }
    return NULL;
}

static bool has_any_of(const gradsync_reducer *reducer, const gs_tensor_list *tensors) {
    size_t node;
    for (const gradsync_tensor *tensor = tensors->of; tensor < tensors->of + tensors->count;
         tensor++) {
        size_t bytes = tensor->sharded ? 1 : tensor->count * gs_dtype_size(tensor->dtype);
        if (tensor->data && tensor->count > 0 &&
            gs_extents_find_overlap(&reducer->extents, tensor->data, bytes, &node))
            return true;
    }
    return false;
}

void gs_reducers_note_loaded(const gradsync_group *group, const gs_tensor_list *tensors) {
    for (gradsync_reducer *each = NULL; (each = next_related(group, each));) {
        if (!has_any_of(each, tensors))
            continue;
        /* A saved state that is loaded with the weights has the outer weights that fit them. */
        each->state.has_outer_weights &= each->has_loaded_state;
        for (size_t id = 0; each->layout.options.separate_shards && id < each->layout.num_tensors;
             id++)
            if (each->marks[id].contents == GS_CONTENTS_GATHERED)
                gs_reducer_set_contents(each, id, GS_CONTENTS_UNKNOWN);
    }
}

gradsync_status gs_reducers_check_saved(const gradsync_group *group,
                                        const gradsync_tensor *tensor) {
    for (gradsync_reducer *each = NULL; (each = next_related(group, each));) {
        size_t id;
        if (tensor->sharded || tensor->count == 0 ||
            !gs_extents_find_overlap(&each->gathered, tensor->data, 1, &id))
            continue;
        const char *holder = each->layout.tensors[id].name;
        if (strcmp(holder, tensor->name) != 0 && gs_reducer_has_name(each, tensor->name))
            return gs_error(GRADSYNC_ERR_ARGUMENT,
                            "the memory of tensor \"%s\" now holds \"%s\"; with separate_shards, "
                            "save each shard as a sharded tensor",
                            tensor->name, holder);
    }
    return GRADSYNC_OK;
}
