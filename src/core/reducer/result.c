/* The result of the last finished step, for the host and for kernels. */
#include "base/sized.h"
#include "core/reducer/state.h"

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

gradsync_status gradsync_reducer_result(gradsync_reducer *reducer, gradsync_result *result) {
    GS_TRY(gs_reducer_check_committed(reducer, "result"));
    GS_TRY(gs_check_output("gradsync_result", result));
    GS_TRY(gs_group_check_not_captured(reducer->group));
    GS_TRY(gs_reducer_wait(reducer));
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
            return gs_reducer_propagate(
                reducer,
                gs_error(
                    GRADSYNC_ERR_PEER,
                    "the exchange of another part of the model has failed; its ranks report why"));
        known.apply = outcome.apply;
        known.skipped = outcome.skipped;
        known.non_finite = outcome.non_finite;
        known.weight = outcome.weight;
        known.norm = outcome.norm;
        known.scale = outcome.scale;
    }
    reducer->result_seen_at = gs_reducer_current_state(reducer).exchanges;
    gs_write_output(result, &known, sizeof known);
    return GRADSYNC_OK;
}

const gradsync_verdict *gradsync_reducer_verdict(const gradsync_reducer *reducer) {
    return reducer && reducer->committed && reducer->exchanger ? reducer->exchanger->verdict : NULL;
}
