/* A reducer's counters and settings, and its last result. */
#include "base/sized.h"
#include "core/reducer/reducer.h"

#include <float.h>

/* ---- Counters and settings ------------------------------------------------------------------- */

/* With these limits a weight times a loss scale can always be divided out in F32. */
#define MIN_WEIGHT 1e-18
#define MAX_WEIGHT 1e18

void gs_count_replays(const gradsync_reducer *reducer, uint64_t replays, gs_sync_state *state) {
    state->current_step += replays;
    state->last_sync_step += replays;
    state->exchanges += replays;
    if (reducer->layout.communicates)
        state->payload_bytes += replays * reducer->payload_bytes[false];
}

gs_sync_state gs_reducer_current_state(const gradsync_reducer *reducer) {
    gs_sync_state state = reducer->state;
    if (reducer->in_graph)
        gs_count_replays(reducer, gs_ops(reducer)->replays(reducer->exchanger), &state);
    return state;
}

void gs_reducer_drop_pending(gradsync_reducer *reducer) {
    gs_sync_state *state = &reducer->state;
    for (size_t id = 0; id < reducer->layout.num_tensors; id++)
        reducer->pending[id] = 0;
    state->last_sync_step = state->current_step;
    state->weight = state->step_weight = 0;
    state->weighted = state->step_weighted = state->holding = false;
}

gradsync_status gs_check_weight(double weight) {
    if (weight == 0 || (weight >= MIN_WEIGHT && weight <= MAX_WEIGHT))
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ARGUMENT, "weight is %g; it must be 0, or from %g to %g", weight,
                    MIN_WEIGHT, MAX_WEIGHT);
}

gradsync_status gs_check_loss_scale(double scale) {
    if (scale >= FLT_MIN && scale <= FLT_MAX)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ARGUMENT, "the loss scale is %g; it must be from %g to %g", scale,
                    (double)FLT_MIN, (double)FLT_MAX);
}

static gradsync_status check_before_reports(const gradsync_reducer *reducer, const char *call) {
    GS_TRY(gs_reducer_check_committed(reducer, call));
    if (gs_step_is_open(reducer))
        return gs_error(GRADSYNC_ERR_ORDER, "%s must come before the step's first ready or absent",
                        call);
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_set_exchange(gradsync_reducer *reducer, bool exchange) {
    GS_TRY(check_before_reports(reducer, "set_exchange"));
    if (!exchange && reducer->in_graph)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "set_exchange(false) cannot follow a graph capture: replays would not see "
                        "the pending updates");
    reducer->state.choice = exchange ? GS_EXCHANGE_ALWAYS : GS_EXCHANGE_NEVER;
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_add_weight(gradsync_reducer *reducer, double weight) {
    GS_TRY(check_before_reports(reducer, "add_weight"));
    gs_sync_state *state = &reducer->state;
    if (reducer->layout.options.op != GRADSYNC_AVERAGE)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "add_weight cannot be combined with SUM, which divides by nothing");
    GS_TRY(gs_check_weight(weight));
    GS_TRY(gs_check_weight(state->weight + (state->step_weight + weight)));
    state->step_weighted = true;
    state->step_weight += weight;
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_set_loss_scale(gradsync_reducer *reducer, double scale) {
    GS_TRY(check_before_reports(reducer, "set_loss_scale"));
    GS_TRY(gs_check_loss_scale(scale));
    gs_sync_state *state = &reducer->state;
    if (scale == state->loss_scale)
        return GRADSYNC_OK;
    if (gs_layout_is_diloco(&reducer->layout))
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "a loss scale cannot be combined with outer_rate: weights are not scaled");
    if (state->current_step != state->last_sync_step)
        return gs_error(GRADSYNC_ERR_ORDER,
                        "set_loss_scale cannot change the loss scale while updates are pending");
    if (reducer->in_graph)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "set_loss_scale cannot change the loss scale that a graph capture has "
                        "frozen; make a new reducer");
    state->loss_scale = scale;
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_skip(gradsync_reducer *reducer) {
    GS_TRY(gs_reducer_check_committed(reducer, "skip"));
    if (gs_step_is_open(reducer) && reducer->step.captured)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "skip cannot be captured in a graph: every replay would repeat it");
    reducer->state.skip = true;
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_mark_synced(gradsync_reducer *reducer) {
    GS_TRY(check_before_reports(reducer, "mark_synced"));
    gs_reducer_drop_pending(reducer);
    return GRADSYNC_OK;
}

/* ---- Queries, which also work after a failure ------------------------------------------------ */

static gradsync_status check_query(const gradsync_reducer *reducer, const char *type,
                                   const void *output) {
    if (!reducer)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "reducer is NULL");
    return gs_check_output(type, output);
}

gradsync_status gradsync_reducer_state(const gradsync_reducer *reducer, gradsync_state *state) {
    GS_TRY(check_query(reducer, "gradsync_state", state));
    gs_sync_state now = gs_reducer_current_state(reducer);
    gradsync_state known = {.current_step = now.current_step,
                            .last_sync_step = now.last_sync_step,
                            .pending_updates = reducer->pending,
                            .num_tensors = reducer->layout.num_tensors,
                            .loss_scale = now.loss_scale,
                            .weight = now.weight + now.step_weight,
                            .weighted = now.weighted || now.step_weighted};
    gs_write_output(state, &known, sizeof known);
    return GRADSYNC_OK;
}

bool gradsync_state_should_sync(const gradsync_state *state, uint64_t frequency) {
    return state && state->current_step >= state->last_sync_step &&
           state->current_step - state->last_sync_step >= frequency;
}

gradsync_status gradsync_reducer_bucket(const gradsync_reducer *reducer, size_t index,
                                        gradsync_bucket *bucket) {
    GS_TRY(check_query(reducer, "gradsync_bucket", bucket));
    GS_TRY(gs_reducer_check_bucket(reducer, index));
    const gs_bucket *planned = &reducer->plan.buckets[index];
    gradsync_bucket known = {.tensors = planned->tensors,
                             .num_tensors = planned->num_tensors,
                             .size_bytes = planned->bytes};
    if (reducer->exchanger)
        known.flattened_grad = gs_ops(reducer)->staging_of(reducer->exchanger, index);
    gs_profile_fill_bucket(&reducer->profile, index, &known);
    gs_write_output(bucket, &known, sizeof known);
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_stats(const gradsync_reducer *reducer, gradsync_stats *stats) {
    GS_TRY(check_query(reducer, "gradsync_stats", stats));
    gs_sync_state now = gs_reducer_current_state(reducer);
    gradsync_stats known = {
        .total_parameters = reducer->layout.num_tensors,
        .num_buckets = reducer->plan.num_buckets,
        .world_size = (uint32_t)reducer->layout.ranks,
        .exchanges = now.exchanges,
        .payload_bytes = now.payload_bytes,
        .scratch_bytes = reducer->exchanger ? gs_buffers_bytes(&reducer->exchanger->buffers) : 0};
    size_t bytes = 0;
    for (size_t id = 0; id < reducer->layout.num_tensors; id++) {
        const gs_tensor *tensor = &reducer->layout.tensors[id];
        bool bound = reducer->sources[id].data || tensor->count == 0;
        if (bound && !reducer->marks[id].absent) {
            known.parameters_with_grad++;
            bytes += gs_tensor_bytes(tensor);
        }
    }
    known.total_gradient_size_mb = (float)((double)bytes / (1 << 20));
    gs_profile_fill_stats(&reducer->profile, &known);
    gs_write_output(stats, &known, sizeof known);
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_shard(const gradsync_reducer *reducer, size_t id, size_t *offset,
                                       size_t *count) {
    if (!reducer || !offset || !count)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "%s is NULL",
                        reducer ? offset ? "count" : "offset" : "reducer");
    GS_TRY(gs_reducer_check_id(reducer, id));
    const gs_layout *layout = &reducer->layout;
    gs_shard_range(layout->tensors[id].count, layout->rank, layout->ranks, offset, count);
    return GRADSYNC_OK;
}

/* ---- The result ------------------------------------------------------------------------------ */

/* The result of the last finished step, for the host and for kernels. */

static gs_outcome last_outcome(gradsync_reducer *reducer) {
    gs_outcome outcome = {.weight = 1,
                          .scale = 1,
                          .sound = true,
                          .apply = !reducer->last_skipped,
                          .skipped = reducer->last_skipped};
    if (reducer->last_step == GS_LAST_EXCHANGE)
        gs_ops(reducer)->outcome(reducer->exchanger, &outcome, reducer->used);
    else
        memset(reducer->used, true, reducer->layout.num_tensors);
    return outcome;
}

static gradsync_status await_step(gradsync_reducer *reducer) {
    GS_TRY(gs_reducer_check_committed(reducer, "result"));
    GS_TRY(gs_group_check_not_captured(reducer->group));
    return gs_reducer_wait(reducer);
}

/* A recovery counts an exchange that was complete before the failure. So the program is still given
 * its result, and makes the update. */
static bool completed_before_failure(gradsync_reducer *reducer) {
    const gs_backend *backend = gs_backend_of(reducer->group);
    return reducer->result_is_due && !gs_control_is_forked_copy(backend->control) &&
           backend->ops->count_transfers(backend).completed >= reducer->transfers_at_finish &&
           last_outcome(reducer).sound;
}

static gradsync_status await_result(gradsync_reducer *reducer, gradsync_result *result) {
    GS_TRY(check_query(reducer, "gradsync_result", result));
    if (!reducer->group)
        return gs_reducer_check_committed(reducer, "result");
    gs_group_note_wait(reducer->group);
    gradsync_status status = gs_reducer_return(reducer, await_step(reducer), GS_NO_STREAM);
    if (status != GRADSYNC_OK && !(gs_is_failure(status) && completed_before_failure(reducer))) {
        if (reducer->result_is_due)
            gs_reducer_note_scattered(reducer, false);
        return status;
    }
    reducer->result_is_due = false;
    if (gs_reducer_current_state(reducer).exchanges > reducer->state.exchanges)
        reducer->last_step = GS_LAST_EXCHANGE;
    gradsync_result known;
    memset(&known, 0, sizeof known);
    known.scale = 1;
    known.used = reducer->used;
    known.exchanged = reducer->last_step != GS_LAST_NO_EXCHANGE;
    if (known.exchanged) {
        gs_outcome outcome = last_outcome(reducer);
        /* The GPU may have learnt this before the ranks of that part have made any call. */
        if (!outcome.sound && gs_model_group(reducer))
            return gs_error(
                GRADSYNC_ERR_PEER,
                "the exchange of another part of the model has failed; its ranks report why");
        if (!outcome.apply)
            gs_reducer_note_scattered(reducer, false);
        known.apply = outcome.apply;
        known.skipped = outcome.skipped;
        known.non_finite = outcome.non_finite;
        known.weight = outcome.weight;
        known.norm = outcome.norm;
        known.scale = outcome.scale;
    }
    reducer->result_seen_at = gs_reducer_current_state(reducer).exchanges;
    gs_write_output(result, &known, sizeof known);
    gs_admit_newcomer_between_replays(reducer->group);
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_result(gradsync_reducer *reducer, gradsync_result *result) {
    return gs_reducer_return(reducer, await_result(reducer, result), GS_NO_STREAM);
}

const gradsync_verdict *gradsync_reducer_verdict(const gradsync_reducer *reducer) {
    if (!reducer || !reducer->committed || !reducer->exchanger)
        return NULL;
    if (reducer->group->training_state && reducer->exchanger->verdict)
        reducer->group->training_state->has_verdict = true;
    return reducer->exchanger->verdict;
}
