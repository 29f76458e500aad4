/* Taking a group's reducers through a recovery. */
#include "core/recovery/recovery.h"

#include "base/trace.h"
#include "core/reducer/reducer.h"

/* The state starts with the group's count of commits. Each reducer's part is this, and its ids in
 * the order of its buckets. */
typedef struct counters {
    gs_sync_state state;
    uint64_t number, holds_state;
} counters;

static size_t order_bytes(const gradsync_reducer *reducer) {
    return reducer->layout.num_tensors * sizeof(size_t);
}

gradsync_status gs_reducers_check_recoverable(const gradsync_group *group) {
    for (const gradsync_reducer *reducer = group->reducers; reducer; reducer = reducer->next) {
        const gradsync_reducer_config *options = &reducer->layout.options;
        if (options->model_group || options->separate_shards)
            return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                            "recover cannot take along a reducer with %s, which depends on the "
                            "other ranks; destroy it first, and make it anew afterwards",
                            options->model_group ? "model_group" : "separate_shards");
    }
    return GRADSYNC_OK;
}

/* The host may have counted steps that the device gave up. */
static void rewind_counters(gradsync_reducer *reducer) {
    gs_sync_state *state = &reducer->state;
    gs_failed_steps failed = {0};
    if (reducer->exchanger)
        gs_ops(reducer)->take_failed_steps(reducer->exchanger, &failed);
    gs_wholeness_check_guard(
        reducer,
        failed.replays + (failed.has_first ? state->exchanges - failed.before_first.exchanges : 0));
    if (failed.has_first) {
        state->last_sync_step = failed.before_first.last_sync_step;
        state->exchanges = failed.before_first.exchanges;
        state->payload_bytes = failed.before_first.payload_bytes;
        state->loss_scale = failed.before_first.loss_scale;
    }
    if (reducer->in_graph)
        gs_count_replays(reducer, gs_ops(reducer)->replays(reducer->exchanger) - failed.replays,
                         state);
    reducer->in_graph = reducer->plan_is_captured = false;
    /* Inner steps stay in the weights. */
    uint64_t steps =
        reducer->layout.holds_state ? state->current_step + failed.replays : state->last_sync_step;
    state->current_step =
        steps - (steps - state->last_sync_step) % reducer->layout.options.sync_every;
    state->skip = false;
    state->choice = GS_EXCHANGE_WHEN_DUE;
    gs_reducer_drop_pending(reducer);
    state->current_step = steps;
}

void gs_reducers_rewind(gradsync_group *group) {
    for (gradsync_reducer *reducer = group->reducers; reducer; reducer = reducer->next) {
        if (gs_step_is_open(reducer))
            gs_trace_end(reducer->step.trace);
        if (!reducer->committed) {
            gs_reducer_undo_commit(reducer);
            continue;
        }
        rewind_counters(reducer);
        for (size_t id = 0; id < reducer->layout.num_tensors; id++) {
            reducer->marks[id].reported = false;
            reducer->sources[id].flags = 0;
        }
        reducer->last_step = GS_LAST_NO_EXCHANGE;
        reducer->result_is_due = false;
    }
    group->open_operation = NULL;
}

void gs_reducers_move(gradsync_group *group) {
    for (gradsync_reducer *reducer = group->reducers; reducer; reducer = reducer->next) {
        reducer->layout.rank = gs_rank_info_of(group)->rank;
        reducer->layout.ranks = gs_rank_info_of(group)->size;
        reducer->layout.communicates = gs_communicates(group);
        reducer->was_moved = reducer->committed;
        if (reducer->exchanger)
            gs_ops(reducer)->move(reducer->exchanger, gs_backend_of(group));
    }
}

gs_progress gs_reducers_progress(const gradsync_group *group) {
    gs_progress progress = {0};
    GS_FOR_COMMITTED(reducer, group) {
        progress.exchanges += reducer->state.exchanges;
        progress.results_seen += reducer->result_seen_at == reducer->state.exchanges;
    }
    return progress;
}

size_t gs_reducers_state_bytes(const gradsync_group *group) {
    size_t bytes = sizeof group->commits;
    GS_FOR_COMMITTED(reducer, group)
    bytes += sizeof(counters) + order_bytes(reducer);
    return bytes;
}

void gs_reducers_get_state(const gradsync_group *group, char *state) {
    state = mempcpy(state, &group->commits, sizeof group->commits);
    GS_FOR_COMMITTED(reducer, group) {
        counters own = {reducer->state, reducer->number, reducer->is_named_as_state};
        state = mempcpy(state, &own, sizeof own);
        if (order_bytes(reducer) > 0)
            state = mempcpy(state, reducer->plan.members, order_bytes(reducer));
    }
}

void gs_reducers_set_counters(gradsync_group *group, const char *state) {
    memcpy(&group->commits, state, sizeof group->commits);
    state += sizeof group->commits;
    GS_FOR_COMMITTED(reducer, group) {
        counters given;
        memcpy(&given, state, sizeof given);
        reducer->state = given.state;
        reducer->number = given.number;
        reducer->layout.holds_state = given.holds_state;
        reducer->result_seen_at = given.state.exchanges;
        state += sizeof given + order_bytes(reducer);
    }
}

/* The first recovery stands for the broadcast that would set DiLoCo's outer weights. It has made
 * the weights equal already, and another broadcast could damage them if it failed. */
static gradsync_status start_outer(gradsync_reducer *reducer, gradsync_stream stream) {
    bool equal = false;
    GS_TRY(gradsync_reducer_compare(reducer, &equal, stream));
    if (!equal)
        return gs_error(GRADSYNC_ERR_MISMATCH,
                        "%s; give recover all the tensors of a reducer with outer_rate",
                        gradsync_last_error());
    return gs_reducer_start_outer(reducer, stream);
}

static gradsync_status restart(gradsync_reducer *reducer, const size_t *order,
                               gradsync_stream stream) {
    GS_TRY(gs_reducer_restart(reducer, order));
    reducer->was_moved = false;
    if (!gs_layout_is_diloco(&reducer->layout) || reducer->state.has_outer_weights)
        return GRADSYNC_OK;
    return start_outer(reducer, stream);
}

gradsync_status gs_reducers_restart(gradsync_group *group, const char *state,
                                    gradsync_stream stream) {
    state += sizeof group->commits;
    GS_FOR_COMMITTED(reducer, group) {
        GS_TRY(restart(reducer, (const size_t *)(state + sizeof(counters)), stream));
        state += sizeof(counters) + order_bytes(reducer);
    }
    return GRADSYNC_OK;
}
