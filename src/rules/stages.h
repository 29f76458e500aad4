/* How an exchange ends: the stages of finish, the summary that the ranks add up, and the decision
 * that follows from it. */
#ifndef GRADSYNC_RULES_STAGES_H
#define GRADSYNC_RULES_STAGES_H

#include "rules/arithmetic.h"

/* Core runs the stages in this order, and each backend implements every one. */
typedef enum gs_stage {
    GS_STAGE_FLUSH,            /* issue the transfers of every bucket that has been sent */
    GS_STAGE_SUM_SUMMARY,      /* fill in this rank's gs_step_summary, and add up all ranks' */
    GS_STAGE_MEASURE_LOW_RANK, /* add the squares of the products that some rank used */
    GS_STAGE_SUM_MODEL,        /* fill in this part's gs_model_summary, and add up all parts' */
    GS_STAGE_DECIDE,           /* apply gs_decide(), and write the verdict */
    GS_STAGE_APPLY_LOW_RANK, /* if the step is applied, store the products and the new residuals */
    GS_STAGE_OUTER_STEP, /* DiLoCo: clip and apply the changes, or else return to the outer weights
                          */
    GS_STAGE_CLIP,       /* scale all tensors by the outcome's `clip` */
    GS_STAGE_END,        /* make the caller's stream wait for all of this */
} gs_stage;

static inline bool gs_stage_is_needed(gs_stage stage, const gs_scale_params *params,
                                      bool low_rank) {
    if (stage == GS_STAGE_MEASURE_LOW_RANK || stage == GS_STAGE_APPLY_LOW_RANK)
        return low_rank;
    if (stage == GS_STAGE_SUM_MODEL)
        return params->spans_model;
    if (stage == GS_STAGE_OUTER_STEP)
        return params->outer_rate > 0;
    return stage != GS_STAGE_CLIP ||
           (params->clip_norm > 0 && !params->defer_scale && params->outer_rate == 0);
}

/* Flags that say what a rank contributes of a tensor in one step. */
enum {
    /* The tensor's memory counts as zeros. It may hold NaN, so it is not read. */
    GS_SOURCE_STALE = 1,
    /* Always with STALE. This rank has no gradient since the last exchange: its held updates are
     * not added, and it does not make the tensor `used`. It still sends its low-rank residual,
     * which may be large and cancel only in the sum over all ranks. */
    GS_SOURCE_UNUSED = 2,
    /* Only on a GPU. The norm takes no more from this tensor than whether it is finite. */
    GS_SOURCE_EXCLUDED = 4
};

/* The ranks add this up as 64-bit words. The squares come first, so that they can be left out when
 * every rank already has them all. */
typedef struct gs_step_summary {
    gs_squares squares;
    uint64_t hash; /* of all of the rank's collective calls so far */
    uint64_t skips, ranks_with_unused;
} gs_step_summary;

/* The ranks of a model_group add this up as 64-bit words. */
typedef struct gs_model_summary {
    gs_squares squares;
    uint64_t hash; /* of all of the rank's collective calls on the model_group so far */
    uint64_t skips, failures;
} gs_model_summary;

/* Fills in what one part adds to the model's summary, from its own summed one. The parts may have
 * different divisors, so a deferred one is applied here. */
GS_PORTABLE void gs_summarise_part(gs_model_summary *model, const gs_step_summary *part,
                                   const gs_scale_params *params, double weight, bool sound) {
    model->skips = part->skips > 0;
    model->failures = !sound;
    model->squares.non_finite_tiles = part->squares.non_finite_tiles;
    for (int limb = 0; limb < GS_LIMBS; limb++)
        model->squares.limbs[limb] = params->defer_scale ? 0 : part->squares.limbs[limb];
    if (!params->defer_scale)
        return;
    double divisor = gs_full_divisor(params, weight);
    gs_squares_add_tile(&model->squares, gs_squares_total(&part->squares) / divisor / divisor);
}

/* The byte offset from which the summary is sent. */
GS_PORTABLE size_t gs_summary_start(bool with_squares) {
    return with_squares ? 0 : sizeof(gs_squares);
}

GS_PORTABLE bool gs_calls_match(uint64_t summed_hash, uint64_t own_hash, int ranks) {
    return summed_hash == own_hash * (uint64_t)ranks;
}

/* A tensor can be unused only if every rank lacks some gradient. */
GS_PORTABLE bool gs_all_are_used(const gs_step_summary *summary, int ranks) {
    return summary->ranks_with_unused < (uint64_t)ranks;
}

/* On a GPU the summary is followed by a 16-bit count for each tensor, of the ranks that did not use
 * it. The counts take this many words. */
GS_PORTABLE uint64_t gs_unused_words(uint64_t num_tensors) {
    return gs_divide_up(num_tensors, sizeof(uint64_t) / sizeof(uint16_t));
}

/* On a GPU, for WIRE_INT8. A captured step must know how many steps came before each replay. */
typedef struct gs_graph_steps {
    uint64_t host_steps; /* those that the host has counted, once it has run one since a capture */
    uint64_t replays;
} gs_graph_steps;

/* A reducer's counters as of one exchange. */
typedef struct gs_counters {
    uint64_t last_sync_step, exchanges, payload_bytes;
    double loss_scale;
} gs_counters;

/* The exchanges that the host has queued, and that the group's failure then cut short. */
typedef struct gs_failed_steps {
    uint64_t has_first, replays;
    gs_counters before_first; /* of those that were not replays */
} gs_failed_steps;

#endif
