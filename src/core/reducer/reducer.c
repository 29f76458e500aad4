/* Creating and destroying a reducer, and what its calls share. */
#include "core/reducer/reducer.h"
#include "base/text.h"
#include "base/trace.h"
#include "core/group/group.h"
#include "rules/layout.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

/* ---- The reducer ----------------------------------------------------------------------------- */

static void pass_on_failure(const gradsync_group *from, const gradsync_group *to,
                            const char *where) {
    gradsync_status status = gs_group_check(from);
    if (gs_is_failure(status) && !gs_is_failure(gs_group_check(to)))
        (void)gs_control_fail(gs_control_of(to), status, "%s: %s", where, gradsync_last_error());
}

gradsync_status gs_reducer_return(const gradsync_reducer *reducer, gradsync_status status,
                                  gradsync_stream stream) {
    if (!gs_is_failure(status))
        return status;
    const gradsync_group *group = reducer->group, *model = gs_model_group(reducer);
    if (model) {
        pass_on_failure(model, group, "in the model_group");
        status = gs_control_propagate(gs_control_of(group), status);
        pass_on_failure(group, model, "in the group of one part of the model");
        (void)gs_group_return(model, status, stream);
    }
    (void)gs_group_return(group, status, stream);
    /* No stream waits for a prefetch unless it is told to, and the caller may now free the memory.
     */
    if (stream != GS_NO_STREAM && reducer->committed && reducer->exchanger &&
        !gs_control_is_forked_copy(gs_control_of(group)))
        (void)gs_ops(reducer)->await(reducer->exchanger,
                                     (gs_index_range){0, reducer->layout.num_tensors}, stream);
    return gs_group_check(group);
}

gradsync_status gs_reducer_wait(const gradsync_reducer *reducer) {
    /* The model_group goes first, since only it can name the part that a step is waiting for. */
    if (gs_model_group(reducer))
        GS_TRY(gs_group_wait(gs_model_group(reducer)));
    return gs_group_wait(reducer->group);
}

gradsync_status gs_reducer_check_between_steps(const gradsync_reducer *reducer, const char *call) {
    GS_TRY(gs_reducer_check_committed(reducer, call));
    return gs_group_check_between_steps(reducer->group, call);
}

gradsync_status gs_reducer_check_bucket(const gradsync_reducer *reducer, size_t index) {
    if (!reducer->committed)
        return gs_error(GRADSYNC_ERR_ORDER, "there are no buckets before gradsync_reducer_commit");
    if (index >= reducer->plan.num_buckets)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "there is no bucket with index %zu; the reducer has %zu", index,
                        reducer->plan.num_buckets);
    return GRADSYNC_OK;
}

static gradsync_reducer **link_to(gradsync_group *group, const gradsync_reducer *reducer) {
    gradsync_reducer **link = &group->reducers;
    while (*link != reducer)
        link = &(*link)->next;
    return link;
}

static void drop_open_step(gradsync_reducer *reducer) {
    gradsync_group *group = reducer->group;
    group->open_operation = NULL;
    gs_trace_end(reducer->step.trace);
    /* The other ranks are waiting for the rest of its buckets. */
    if (reducer->step.operation.exchanger && gs_communicates(group) &&
        gs_group_check(group) == GRADSYNC_OK)
        gs_group_abandon_step(group, "a reducer was destroyed in the middle of a step");
}

/* The log of writes outlives the reducer, so it takes the tensors' addresses instead. */
static void hand_over_writes(const gradsync_reducer *reducer) {
    gs_training_state *state = reducer->group->training_state;
    const char *call = NULL;
    if (!state)
        return;
    bool has_failed = gs_group_wait(reducer->group) != GRADSYNC_OK;
    gs_writes_drop_complete(state);
    size_t kept = 0;
    for (size_t index = 0; index < state->count; index++)
        if (state->writes[index].reducer == reducer)
            call = state->writes[index].call;
        else
            state->writes[kept++] = state->writes[index];
    state->count = kept;
    for (size_t id = 0; call && has_failed && id < reducer->layout.num_tensors; id++)
        gs_write_abandon(reducer->group,
                         (gs_write){.call = call,
                                    .data = reducer->sources[id].data,
                                    .bytes = gs_tensor_bytes(&reducer->layout.tensors[id])});
}

/* Gives up all that depends on the groups. The queries still work afterwards. */
static void detach(gradsync_reducer *reducer) {
    gradsync_group *model = reducer->layout.options.model_group;
    *link_to(reducer->group, reducer) = reducer->next;
    if (model) {
        gradsync_reducer **link = &model->model_reducers;
        while (*link != reducer)
            link = &(*link)->next_of_model;
        *link = reducer->next_of_model;
    }
    if (gs_step_is_open(reducer))
        drop_open_step(reducer);
    /* Its queued work may wait for either group, so neither may be left waiting for the other. */
    if (reducer->exchanger && gs_model_group(reducer))
        (void)gs_reducer_return(reducer, gs_reducer_wait(reducer), GS_NO_STREAM);
    hand_over_writes(reducer);
    const gradsync_group *job = gs_whole_job_of(reducer->group);
    if (job && job->elastic->admission.first_reducer == reducer) {
        job->elastic->admission.first_reducer = NULL;
        job->elastic->admission.has_stepped = false;
    }
    reducer->state = gs_reducer_current_state(reducer);
    reducer->in_graph = false;
    if (reducer->exchanger)
        gs_ops(reducer)->release(reducer->exchanger);
    if (reducer->layout.rank == 0)
        gs_profile_print(&reducer->profile, &reducer->plan, reducer->number,
                         gs_rank_info_of(reducer->group));
    reducer->exchanger = NULL;
    gradsync_group *group = reducer->group;
    reducer->group = reducer->layout.options.model_group = NULL;
    gs_allocations_free_unused(group);
}

static const gs_reducer_calls calls = {detach, gs_reducers_find_user, gs_reducers_check_saved,
                                       gs_reducers_note_loaded};

/* Another rank that two parts of one job have in common, as the job numbers it; or -1. */
static int shared_rank(const gradsync_group *group, const gradsync_group *model) {
    const gs_rank_info *a = gs_rank_info_of(group), *b = gs_rank_info_of(model);
    int own = gs_job_rank(a, a->rank);
    if (!gs_control_has_family(gs_control_of(group)) ||
        !gs_control_has_family(gs_control_of(model)) || own != gs_job_rank(b, b->rank))
        return -1;
    for (int i = 0; i < a->size; i++)
        for (int k = 0; k < b->size && i != a->rank; k++)
            if (gs_job_rank(a, i) == gs_job_rank(b, k))
                return gs_job_rank(a, i);
    return -1;
}

static gradsync_status check_model_group(const gradsync_group *group, const gradsync_group *model) {
    if (!model)
        return GRADSYNC_OK;
    if (model == group && gradsync_is_distributed(group))
        return gs_error(GRADSYNC_ERR_ARGUMENT, "model_group is the reducer's own group, whose "
                                               "ranks all hold the same part of the model");
    if (model->elastic)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "model_group cannot be a group with min_workers, whose ranks may change");
    int shared = shared_rank(group, model);
    if (shared >= 0)
        return gs_error(
            GRADSYNC_ERR_ARGUMENT,
            "rank %d is both in the reducer's group and in model_group, so its gradients would "
            "count twice in the norm; model_group takes one rank for each part of the model",
            shared);
    if (gs_backend_of(model)->ops != gs_backend_of(group)->ops)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "model_group has another kind of memory than the reducer's group");
    if (gradsync_device(model) != gradsync_device(group))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "model_group is on GPU %d, and the reducer's group on GPU %d",
                        gradsync_device(model), gradsync_device(group));
    return gs_group_check(model);
}

gradsync_status gradsync_reducer_create(gradsync_group *group,
                                        const gradsync_reducer_config *config,
                                        gradsync_reducer **reducer) {
    if (!reducer)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "the pointer that receives the reducer is NULL");
    *reducer = NULL;
    GS_TRY(gs_group_check(group));
    gs_layout layout = {.rank = gs_rank_info_of(group)->rank,
                        .ranks = gs_rank_info_of(group)->size,
                        .communicates = gs_communicates(group)};
    /* With min_workers the defaults are those of the job as it began, so that a newcomer's match.
     */
    const gs_elastic *elastic = group->elastic;
    GS_TRY(gs_options_resolve(config, elastic ? elastic->start.seats : layout.ranks,
                              elastic ? elastic->place.first_machines
                                      : gs_rank_info_of(group)->machines,
                              &layout.options));
    GS_TRY(check_model_group(group, layout.options.model_group));
    *reducer = malloc(sizeof **reducer);
    if (!*reducer)
        return gs_group_return(group, gs_out_of_memory("a reducer"), GS_NO_STREAM);
    **reducer = (gradsync_reducer){.group = group, .layout = layout, .state.loss_scale = 1};
    *link_to(group, NULL) = *reducer;
    gs_group_set_reducer_calls(group, &calls);
    gradsync_group *model = layout.options.model_group;
    if (model) {
        (*reducer)->next_of_model = model->model_reducers;
        model->model_reducers = *reducer;
        gs_group_set_reducer_calls(model, &calls);
    }
    return GRADSYNC_OK;
}

/* The layout owns the names, so the tree frees none. */
static void keep_name(void *name) {
    (void)name;
}

void gradsync_reducer_destroy(gradsync_reducer *reducer) {
    if (!reducer || (reducer->group && gs_control_is_forked_copy(gs_control_of(reducer->group))))
        return;
    if (reducer->group)
        detach(reducer);
    gs_profile_destroy(&reducer->profile);
    tdestroy(reducer->names, keep_name);
    for (size_t id = 0; id < reducer->layout.num_tensors; id++)
        free(reducer->layout.tensors[id].name);
    gs_plan_destroy(&reducer->plan);
    free(reducer->layout.tensors);
    free(reducer->sources);
    free(reducer->marks);
    free(reducer->pending);
    free(reducer->extents.nodes);
    free(reducer->gathered.nodes);
    free(reducer->unreported);
    free(reducer->ready_order);
    free(reducer->used);
    free(reducer);
}

/* ---- The model group ------------------------------------------------------------------------- */

enum {
    SHARED_OPTIONS = 3
};

static void describe_shared_option(const void *context, size_t index, char *text, size_t capacity) {
    const gs_layout *layout = context;
    if (index == 0)
        gs_format(text, capacity, "clip_norm = %.17g", layout->options.clip_norm);
    else if (index == 1)
        gs_format(text, capacity, "measure_norm = %s",
                  gs_layout_measures(layout) ? "true" : "false");
    else
        gs_format(text, capacity, "sync_every = %" PRIu64, layout->options.sync_every);
}

gradsync_status gs_model_group_commit(gradsync_reducer *reducer) {
    gradsync_group *model = gs_model_group(reducer);
    if (!model)
        return GRADSYNC_OK;
    reducer->model_number = model->commits++;
    GS_TRY(gs_operation_issue(
        model, (gs_call){.kind = GS_CALL_COMMIT, .reducer = reducer->model_number}, NULL));
    return gs_require_agreement(gs_control_of(model), "the reducers of a model_group",
                                SHARED_OPTIONS, describe_shared_option, &reducer->layout);
}

gradsync_status gs_model_group_issue_step(gradsync_reducer *reducer) {
    gs_step_args *args = &reducer->step.args;
    gs_call call = {.kind = GS_CALL_MODEL_STEP,
                    .flags = args->captured ? GS_CALL_CAPTURED : 0,
                    .reducer = reducer->model_number,
                    .count = args->entry.call.count};
    return gs_operation_issue(gs_model_group(reducer), call, &args->model_entry);
}
