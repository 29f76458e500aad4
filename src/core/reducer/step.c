/* A step: tensors are reported, buckets leave in the planned order, and finish ends it. */
#include "base/trace.h"
#include "core/reducer/reducer.h"

#include <inttypes.h>

/* ---- What a step does ------------------------------------------------------------------------ */

static bool exchange_is_due(const gradsync_reducer *reducer) {
    const gs_sync_state *state = &reducer->state;
    if (state->choice != GS_EXCHANGE_WHEN_DUE)
        return state->choice == GS_EXCHANGE_ALWAYS;
    return state->current_step + 1 - state->last_sync_step >= reducer->layout.options.sync_every;
}

/* With hold_updates a step of weight 0 is left out. It cannot be taken out of a caller's own sum.
 */
static bool step_is_weightless(const gradsync_reducer *reducer) {
    return reducer->layout.options.hold_updates && reducer->state.step_weighted &&
           reducer->state.step_weight == 0;
}

static bool contributes(const gradsync_reducer *reducer, size_t id) {
    return !reducer->marks[id].absent && !step_is_weightless(reducer);
}

static gs_scale_params scale_params_of(const gradsync_reducer *reducer, const gs_dataflow *flow) {
    const gradsync_reducer_config *options = &reducer->layout.options;
    return (gs_scale_params){.loss_scale = reducer->state.loss_scale,
                             .clip_norm = options->clip_norm,
                             .outer_rate = options->outer_rate,
                             .outer_momentum = options->outer_momentum,
                             .ranks = reducer->layout.ranks,
                             .average = options->op == GRADSYNC_AVERAGE,
                             .defer_scale = options->defer_scale,
                             .measure =
                                 gs_layout_measures(&reducer->layout) && reducer->step.exchanges,
                             .spans_model = gs_model_group(reducer) != NULL,
                             .f16_wire = flow->scaling == GS_SCALED_BEFORE_AND_AFTER};
}

static gs_step_args step_args_for(const gradsync_reducer *reducer) {
    const gs_sync_state *state = &reducer->state;
    gs_step_kind kind = reducer->step.exchanges ? GS_STEP_EXCHANGE : GS_STEP_WITHOUT_EXCHANGE;
    gs_dataflow flow =
        gs_dataflow_of(&reducer->layout, (gs_step_facts){kind, state->holding, state->exchanges});
    gs_step_args args = {.params = scale_params_of(reducer, &flow),
                         .flow = flow,
                         .number = state->current_step,
                         .follows_capture = reducer->in_graph,
                         .weighted = state->weighted || state->step_weighted,
                         .captured = reducer->step.captured,
                         .weight = state->weight + state->step_weight,
                         .all_flags = step_is_weightless(reducer) ? GS_SOURCE_STALE : 0,
                         .before = {state->last_sync_step, state->exchanges, state->payload_bytes,
                                    state->loss_scale}};
    if (reducer->step.exchanges && args.weighted && args.weight == 0)
        args.all_flags = GS_SOURCE_STALE | GS_SOURCE_UNUSED;
    args.entry.call = (gs_call){.kind = GS_CALL_EXCHANGE,
                                .flags = (args.weighted ? GS_CALL_WEIGHTED : 0) |
                                         (args.captured ? GS_CALL_CAPTURED : 0) |
                                         (flow.low_rank ? GS_CALL_LOW_RANK : 0),
                                .reducer = reducer->number,
                                .count = state->current_step + 1,
                                .loss_scale = state->loss_scale};
    if (flow.destination == GS_TO_HELD_SHARD)
        args.entry.call.flags = GS_CALL_HELD;
    return args;
}

/* Names a setting that holds for one step only, and that every replay would repeat; or NULL. */
static const char *single_step_setting(const gradsync_reducer *reducer, bool absent) {
    const gradsync_reducer_config *options = &reducer->layout.options;
    const gs_sync_state *state = &reducer->state;
    if (options->sync_every > 1)
        return "sync_every above 1";
    if (options->hold_updates)
        return "hold_updates";
    if (options->wire == GRADSYNC_WIRE_LOW_RANK)
        return "WIRE_LOW_RANK";
    if (options->outer_rate > 0)
        return "outer_rate";
    if (state->choice == GS_EXCHANGE_NEVER)
        return "set_exchange(false)";
    if (state->current_step != state->last_sync_step)
        return "pending updates";
    if (state->step_weighted)
        return "add_weight";
    if (state->skip)
        return "skip";
    return absent ? "absent" : NULL;
}

static gradsync_status check_capture(const gradsync_reducer *reducer, gradsync_stream stream,
                                     bool absent, bool *captured) {
    GS_TRY(gs_group_is_capturing(reducer->group, stream, captured));
    if (gs_model_group(reducer))
        GS_TRY(gs_group_is_capturing(gs_model_group(reducer), stream, captured));
    if (gs_step_is_open(reducer) && *captured != reducer->step.captured)
        return gs_error(GRADSYNC_ERR_ORDER,
                        "a graph capture must hold a whole step, from its first ready to its "
                        "finish, and this stream %s being captured",
                        *captured ? "is" : "is not");
    const char *frozen = *captured ? single_step_setting(reducer, absent) : NULL;
    if (frozen)
        return gs_error(
            GRADSYNC_ERR_UNSUPPORTED,
            "a step with %s cannot be captured in a graph: every replay would repeat it", frozen);
    return GRADSYNC_OK;
}

/* ---- Recovery -------------------------------------------------------------------------------- */

/* A recovery drops pending steps, so a newcomer waits for the end of the longest period. */
static bool periods_have_ended(const gradsync_reducer *reducer) {
    const gradsync_reducer *slowest = reducer;
    for (const gradsync_reducer *other = reducer->group->reducers; other; other = other->next)
        if (other->layout.options.sync_every > slowest->layout.options.sync_every)
            slowest = other;
    return reducer->state.current_step == reducer->state.last_sync_step &&
           slowest->state.current_step == slowest->state.last_sync_step;
}

/* One update may follow the steps of several reducers. It is certainly over when the first of them
 * steps again, or any of them a second time. */
static gradsync_status admit_newcomer_before_step(gradsync_reducer *reducer, bool captured) {
    const gradsync_group *job = gs_whole_job_of(reducer->group);
    if (!job)
        return GRADSYNC_OK;
    gs_admission *admission = &job->elastic->admission;
    admission->has_graph |= captured;
    admission->has_stepped = true;
    if (gs_newcomer_waits(job))
        admission->polls = 0;
    /* A part's reducers set the pace only if the job has none, whose periods could be longer. */
    if (reducer->layout.holds_state || (job != reducer->group && job->reducers))
        return GRADSYNC_OK;
    bool steps_again = reducer->stepped_in == admission->iterations &&
                       reducer->state.current_step == reducer->state.last_sync_step;
    if (!admission->first_reducer || steps_again)
        admission->first_reducer = reducer;
    admission->iterations += admission->first_reducer == reducer;
    reducer->stepped_in = admission->iterations;
    if (!gs_newcomer_waits(job) || captured || admission->first_reducer != reducer ||
        !periods_have_ended(reducer))
        return GRADSYNC_OK;
    return gs_admit_newcomer(reducer->group);
}

/* Over weights, the exchange itself ends the update. */
static gradsync_status admit_newcomer_after_step(gradsync_reducer *reducer) {
    if (!gs_newcomer_waits(reducer->group) || !reducer->layout.holds_state ||
        reducer->step.captured || !periods_have_ended(reducer))
        return GRADSYNC_OK;
    /* That makes this rank the source, and not one that has begun the next period. */
    reducer->result_seen_at = reducer->state.exchanges;
    return gs_admit_newcomer(reducer->group);
}

/* An average that is staged leaves each element old or new, and DiLoCo writes only after deciding.
 */
static bool failure_spoils_tensors(const gradsync_reducer *reducer) {
    const gs_step_args *args = &reducer->step.args;
    if (!reducer->step.exchanges || gs_layout_is_diloco(&reducer->layout))
        return false;
    return !gs_layout_stages_all(&reducer->layout) || args->flow.destination != GS_TO_TENSOR ||
           !args->params.average || args->params.defer_scale || args->weighted ||
           args->params.loss_scale != 1 || args->flow.low_rank ||
           reducer->layout.options.hold_updates;
}

/* ---- Opening a step -------------------------------------------------------------------------- */

static void open_step(gradsync_reducer *reducer, bool captured) {
    reducer->group->open_operation = &reducer->step.operation;
    reducer->step = (gs_open_step){.exchanges = exchange_is_due(reducer), .captured = captured};
    reducer->step.operation.captured = captured;
    reducer->step.reduces = reducer->step.exchanges || gs_layout_holds_shards(&reducer->layout);
    reducer->step.args = step_args_for(reducer);
    if (!captured)
        gs_status_note_step(gs_control_status_page(gs_control_of(reducer->group)),
                            reducer->step.args.entry.call.count);
    reducer->step.trace =
        gs_trace_start(GS_TRACE_STEP, reducer->state.current_step + 1, reducer->total_bytes);
    reducer->num_ready = 0;
    for (size_t index = 0; index < reducer->plan.num_buckets; index++)
        reducer->unreported[index] = reducer->plan.buckets[index].num_tensors;
}

/* Makes every check that can refuse a ready, absent or finish, and then opens the step. */
static gradsync_status admit(gradsync_reducer *reducer, size_t first_id, size_t count, bool absent,
                             gradsync_stream stream) {
    bool captured;
    if (!gs_step_is_open(reducer))
        GS_TRY(gs_group_check_between_steps(reducer->group, "another reducer's step"));
    GS_TRY(gs_group_check_has_state(reducer->group, "a step"));
    if (gs_layout_is_diloco(&reducer->layout) && !reducer->state.has_outer_weights)
        return gs_error(GRADSYNC_ERR_ORDER,
                        "with outer_rate, gradsync_reducer_broadcast or gradsync_reducer_load must "
                        "come before the first step, and follow a load of the weights, to set the "
                        "outer weights");
    GS_TRY(gs_reducer_claim(reducer, first_id, count));
    GS_TRY(gs_reducer_claim_shards(reducer, first_id, count));
    gs_index_range ids = {first_id, first_id + count};
    GS_TRY(gs_reducer_claim_among_others(reducer, ids, true));
    GS_TRY(check_capture(reducer, stream, absent, &captured));
    gs_reducer_note_overwritten(reducer, ids);
    if (gs_step_is_open(reducer))
        return GRADSYNC_OK;
    GS_TRY(admit_newcomer_before_step(reducer, captured));
    open_step(reducer, captured);
    return GRADSYNC_OK;
}

/* ---- Reporting tensors ----------------------------------------------------------------------- */

static gradsync_status follow(gradsync_reducer *reducer, gradsync_stream stream) {
    bool reads_tensors = reducer->step.exchanges || reducer->layout.options.hold_updates;
    if (!reads_tensors)
        return GRADSYNC_OK;
    return gs_ops(reducer)->follow(gs_backend_of(reducer->group), stream);
}

static void mark_reported(gradsync_reducer *reducer, size_t id, bool absent) {
    gs_reducer_set_contents(reducer, id, GS_CONTENTS_REPORTED);
    reducer->marks[id] =
        (gs_marks){.reported = true, .absent = absent, .contents = GS_CONTENTS_REPORTED};
    unsigned flags = 0;
    if (!contributes(reducer, id) && reducer->pending[id] == 0)
        flags = GS_SOURCE_STALE | GS_SOURCE_UNUSED;
    else if (absent && reducer->layout.options.hold_updates)
        flags = GS_SOURCE_STALE;
    reducer->sources[id].flags = flags;
    reducer->step.has_stale |= flags != 0;
    reducer->unreported[reducer->plan.bucket_of[id]]--;
}

static bool has_work(const gradsync_reducer *reducer) {
    const gs_open_step *step = &reducer->step;
    return reducer->always_has_work || step->has_stale || step->args.weighted ||
           step->args.params.loss_scale != 1 || step->captured || reducer->in_graph;
}

/* The exchange is issued only with its first bucket. Until then, a rank that has reported some
 * tensors is at the same place in the group's order as one that has reported none. */
static gradsync_status send_complete_buckets(gradsync_reducer *reducer, bool finishing) {
    gs_open_step *step = &reducer->step;
    gs_operation *operation = &step->operation;
    if (!step->reduces || !has_work(reducer))
        return GRADSYNC_OK;
    if (!operation->exchanger) {
        GS_TRY(gs_reducer_prepare(reducer));
        operation->exchanger = reducer->exchanger;
        if (failure_spoils_tensors(reducer))
            gs_write_begin(reducer->group, (gs_write){.call = "exchange", .reducer = reducer});
        GS_TRY(gs_ops(reducer)->begin(reducer->exchanger, &step->args));
    }
    /* Separate shards free a layer's memory in mid-step, so their buckets cannot be held. */
    bool may_hold = !reducer->layout.options.separate_shards;
    if (may_hold &&
        gs_interleaving_holds(&reducer->interleaving, reducer->group, reducer->unreported,
                              reducer->plan.num_buckets) &&
        !finishing)
        return GRADSYNC_OK;
    if (operation->sent_buckets == 0 && (finishing || reducer->unreported[0] == 0))
        GS_TRY(gs_operation_issue(reducer->group, step->args.entry.call, &step->args.entry));
    while (operation->sent_buckets < reducer->plan.num_buckets &&
           reducer->unreported[operation->sent_buckets] == 0)
        GS_TRY(gs_ops(reducer)->submit_bucket(reducer->exchanger, operation->sent_buckets++,
                                              finishing));
    return finishing && may_hold ? gs_interleaving_compare(&reducer->interleaving, reducer->group)
                                 : GRADSYNC_OK;
}

static gradsync_status check_unreported(const gradsync_reducer *reducer, size_t first_id,
                                        size_t count) {
    GS_TRY(gs_reducer_check_ids(reducer, first_id, count));
    for (size_t id = first_id; id < first_id + count; id++)
        if (reducer->marks[id].reported)
            return gs_error(GRADSYNC_ERR_ORDER,
                            "tensor \"%s\" has been reported already in step %" PRIu64
                            "; report a tied weight once, after its last use",
                            reducer->layout.tensors[id].name,
                            gs_reducer_current_state(reducer).current_step + 1);
    return GRADSYNC_OK;
}

static gradsync_status report(gradsync_reducer *reducer, size_t first_id, size_t count, bool absent,
                              gradsync_stream stream) {
    if (reducer)
        reducer->result_is_due = false;
    GS_TRY(gs_reducer_check_committed(reducer, absent ? "absent" : "ready"));
    if (count == 0 && first_id <= reducer->layout.num_tensors)
        return GRADSYNC_OK;
    GS_TRY(check_unreported(reducer, first_id, count));
    GS_TRY(admit(reducer, first_id, count, absent, stream));
    GS_TRY(follow(reducer, stream));
    for (size_t id = first_id; id < first_id + count; id++) {
        mark_reported(reducer, id, absent);
        if (!absent)
            reducer->ready_order[reducer->num_ready++] = id;
    }
    reducer->step.has_reports = true;
    return send_complete_buckets(reducer, false);
}

gradsync_status gradsync_reducer_ready(gradsync_reducer *reducer, size_t first_id, size_t count,
                                       gradsync_stream stream) {
    return gs_reducer_return(reducer, report(reducer, first_id, count, false, stream), stream);
}

gradsync_status gradsync_reducer_absent(gradsync_reducer *reducer, size_t id,
                                        gradsync_stream stream) {
    return gs_reducer_return(reducer, report(reducer, id, 1, true, stream), stream);
}

/* ---- Finishing ------------------------------------------------------------------------------- */

static gradsync_status finish_exchange(gradsync_reducer *reducer, gradsync_stream stream) {
    const gs_backend_ops *ops = gs_ops(reducer);
    if (!has_work(reducer)) {
        /* Tensors reported on other streams must still be complete for what follows on this one. */
        return reducer->step.has_reports ? ops->rejoin(gs_backend_of(reducer->group), stream)
                                         : GRADSYNC_OK;
    }
    GS_TRY(follow(reducer, stream));
    GS_TRY(send_complete_buckets(reducer, true));
    reducer->verdict_is_set = true;
    gs_step_args *args = &reducer->step.args;
    args->skip = reducer->state.skip;
    for (gs_stage stage = GS_STAGE_FLUSH; stage <= GS_STAGE_END; stage++) {
        if (!gs_stage_is_needed(stage, &args->params, args->flow.low_rank))
            continue;
        if (stage == GS_STAGE_SUM_MODEL)
            GS_TRY(gs_model_group_issue_step(reducer));
        GS_TRY(ops->run_stage(reducer->exchanger, stage, stream));
    }
    return GRADSYNC_OK;
}

static gradsync_status finish_without_exchange(gradsync_reducer *reducer, gradsync_stream stream) {
    if (reducer->step.reduces) {
        GS_TRY(follow(reducer, stream));
        GS_TRY(send_complete_buckets(reducer, true));
        GS_TRY(gs_ops(reducer)->run_stage(reducer->exchanger, GS_STAGE_FLUSH, stream));
        GS_TRY(gs_ops(reducer)->run_stage(reducer->exchanger, GS_STAGE_END, stream));
    } else if (reducer->layout.options.hold_updates) {
        GS_TRY(follow(reducer, stream));
        GS_TRY(gs_ops(reducer)->hold(reducer->exchanger, &reducer->step.args, stream));
    }
    if (reducer->verdict_is_set)
        GS_TRY(gs_ops(reducer)->clear_verdict(reducer->exchanger, stream));
    reducer->verdict_is_set = false;
    return GRADSYNC_OK;
}

static void count_step(gradsync_reducer *reducer) {
    gs_sync_state *state = &reducer->state;
    const gs_open_step *step = &reducer->step;
    state->current_step++;
    if (step->reduces && reducer->layout.communicates)
        state->payload_bytes += reducer->payload_bytes[step->args.flow.low_rank];
    if (step->exchanges) {
        reducer->last_step = step->operation.exchanger ? GS_LAST_EXCHANGE : GS_LAST_PASSTHROUGH;
        reducer->last_skipped = state->skip;
        state->exchanges++;

        state->skip = false;
        gs_reducer_drop_pending(reducer);
        return;
    }
    reducer->last_step = GS_LAST_NO_EXCHANGE;
    for (size_t id = 0; id < reducer->layout.num_tensors; id++)
        reducer->pending[id] += contributes(reducer, id);
    state->weighted = step->args.weighted;
    state->weight = step->args.weight;
    state->holding = reducer->layout.options.hold_updates;
    state->step_weighted = false;
    state->step_weight = 0;
}

static void close_step(gradsync_reducer *reducer) {
    /* A capture only records the step. Its replays are counted by the backend. */
    if (reducer->step.captured)
        reducer->in_graph = true;
    else
        count_step(reducer);
    reducer->state.choice = GS_EXCHANGE_WHEN_DUE;
    for (size_t id = 0; id < reducer->layout.num_tensors; id++)
        reducer->marks[id].reported = false;
    reducer->group->open_operation = NULL;
    gs_trace_end(reducer->step.trace);
}

static gradsync_status finish(gradsync_reducer *reducer, gradsync_stream stream) {
    if (reducer)
        reducer->result_is_due = false;
    GS_TRY(gs_reducer_check_committed(reducer, "finish"));
    GS_TRY(admit(reducer, 0, reducer->layout.num_tensors, false, stream));
    for (size_t id = 0; id < reducer->layout.num_tensors; id++)
        if (!reducer->marks[id].reported)
            mark_reported(reducer, id, false);
    GS_TRY(reducer->step.exchanges ? finish_exchange(reducer, stream)
                                   : finish_without_exchange(reducer, stream));
    if (reducer->step.operation.exchanger && failure_spoils_tensors(reducer))
        (void)gs_write_end(reducer->group, reducer, GRADSYNC_OK);
    close_step(reducer);
    reducer->has_loaded_state = false;
    gs_reducer_note_scattered(reducer, true);
    if (reducer->group->profile && reducer->step.operation.exchanger && reducer->step.exchanges &&
        !reducer->step.captured)
        GS_TRY(gs_profile_add_exchange(&reducer->profile, reducer->group, reducer->exchanger));
    GS_TRY(admit_newcomer_after_step(reducer));
    if (reducer->group->elastic && reducer->step.exchanges && !reducer->in_graph) {
        reducer->result_is_due = true;
        reducer->transfers_at_finish =
            gs_ops(reducer)->count_transfers(gs_backend_of(reducer->group)).issued;
    }
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_finish(gradsync_reducer *reducer, gradsync_stream stream) {
    if (!reducer)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "reducer is NULL");
    uint64_t steps_before = reducer->state.current_step;
    gradsync_status status = gs_reducer_return(reducer, finish(reducer, stream), stream);
    /* The weights have had this step's inner update, whatever has become of the exchange. */
    if (gs_is_failure(status) && reducer->layout.holds_state)
        reducer->state.current_step = steps_before + 1;
    if (!gs_is_failure(status) || !reducer->verdict_is_set ||
        gs_control_is_forked_copy(gs_control_of(reducer->group)))
        return status;
    /* An optimiser that trusts the verdict must not take the last step's for this one's. */
    (void)gs_ops(reducer)->clear_verdict(reducer->exchanger, stream);
    return gs_group_check(reducer->group);
}
