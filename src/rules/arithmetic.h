/* The arithmetic of an exchange, written once for the host and the kernels.
 *
 * In the type gs_dtype_for_sums(), each rank sends round(before(value + held)) in the wire type.
 * Where the order is fixed, the copies are added in rank order. If the wire type is the tensor's,
 * the result is round(after(sum)); otherwise the sum is rounded to the wire type first.
 * rules/int8.h says how WIRE_INT8 rounds. */
#ifndef GRADSYNC_RULES_ARITHMETIC_H
#define GRADSYNC_RULES_ARITHMETIC_H

#include "rules/norm.h"

#include <gradsync/gradsync.h>
#include <math.h>

/* A scale takes x to x * factor / divisor, with both first rounded to the type of the sums.
 * Multiplying by a reciprocal instead would miss the last bit: 41 * (1 / 41) is not 1 in F32. */
typedef struct gs_scale {
    double factor, divisor;
} gs_scale;

GS_PORTABLE gs_scale gs_multiplying_by(double factor) {
    gs_scale scale = {factor, 1};
    return scale;
}

GS_PORTABLE bool gs_scale_is_identity(gs_scale scale) {
    return scale.factor == 1 && scale.divisor == 1;
}

GS_PORTABLE int gs_exponent(double positive) {
    return (int)(gs_double_bits(positive) >> 52) - 1023;
}

GS_PORTABLE double gs_power_of_two(int exponent) {
    return gs_double_from_bits((uint64_t)(exponent + 1023) << 52);
}

/* Dividing by a power of two becomes a multiplication, which is as exact and cheaper. Any other
 * divisor is split so that the part that remains a divisor fits F32. */
GS_PORTABLE gs_scale gs_dividing_by(double divisor) {
    int exponent = gs_exponent(divisor);
    int taken = exponent > 120 ? 120 : exponent < -120 ? -120 : exponent;
    if (taken == exponent && divisor != gs_power_of_two(exponent))
        taken = 0;
    gs_scale scale = {gs_power_of_two(-taken), divisor * gs_power_of_two(-taken)};
    return scale;
}

/* The options and settings that enter one exchange's arithmetic. */
typedef struct gs_scale_params {
    double loss_scale;
    double clip_norm;                  /* 0 for none */
    double outer_rate, outer_momentum; /* a rate of 0 means no DiLoCo */
    int32_t ranks;
    bool average, defer_scale, measure;
    bool spans_model; /* the decision covers the other parts of the model too */
    bool f16_wire;    /* WIRE_F16 was asked for; F16 tensors on one rank also have an F16 wire */
} gs_scale_params;

/* From here on, `weight` is the total over all ranks, or their number if they gave no weights. */
GS_PORTABLE double gs_full_divisor(const gs_scale_params *params, double weight) {
    return (params->average && weight > 0 ? weight : 1) * params->loss_scale;
}

/* On an F16 wire the sum is kept to at most half of the mean, so that it stays in range however
 * the additions round. */
GS_PORTABLE gs_scale gs_scale_before(const gs_scale_params *params, double weight,
                                     gradsync_dtype wire) {
    if (wire != GRADSYNC_F16 || !params->f16_wire)
        return gs_multiplying_by(1);
    double count = params->average && weight > 0 ? weight : params->ranks;
    int exponent = gs_exponent(count);
    return gs_multiplying_by(gs_power_of_two(-exponent - 1 - (count > gs_power_of_two(exponent))));
}

GS_PORTABLE gs_scale gs_scale_after(const gs_scale_params *params, double weight,
                                    gradsync_dtype wire) {
    double divisor = params->defer_scale ? 1 : gs_full_divisor(params, weight);
    return gs_dividing_by(divisor * gs_scale_before(params, weight, wire).factor);
}

/* Low rank works on scaled(value) + residual, whose sum over the ranks is the result. Residuals are
 * thus free of the loss scale and the weight. */
GS_PORTABLE gs_scale gs_scale_for_low_rank(const gs_scale_params *params, double weight) {
    return gs_dividing_by(gs_full_divisor(params, weight));
}

/* Orthogonalising takes two passes over each column of P, with dot products in F64. A column with
 * less than this of its length left after either pass is rounding noise, and becomes zeros. After
 * an applied step each column of the summed Q, scaled to length 1, is the next warm start, unless
 * it is all zeros. */
#define GS_MIN_INDEPENDENT_SHARE 1e-5

/* DiLoCo, in the type of the sums. A rank sends its change times its weight. `start` is the outer
 * weight as rounded to the tensor's type, so an untouched weight has changed by exactly 0, even if
 * it is infinite. The update is subtracted from the outer weight. */
#define GS_OUTER_CHANGE(start, now) ((start) == (now) ? 0 : (start) - (now))
#define GS_OUTER_VELOCITY(velocity, change, momentum) ((momentum) * (velocity) + (change))
#define GS_OUTER_UPDATE(velocity, change, momentum, rate)                                          \
    ((rate) * ((change) + (momentum) * (velocity)))

typedef struct gs_outcome {
    double weight, norm, scale;
    gs_scale clip; /* for the clipping stage; the identity if nothing is to be clipped */
    bool apply, skipped, non_finite, sound;
} gs_outcome;

/* `squares` are those of the results as stored, over all ranks' shards, or else those of a
 * gs_model_summary. A step is not `sound` if the ranks' calls differ or the group has failed. */
GS_PORTABLE gs_outcome gs_decide(const gs_scale_params *params, double weight,
                                 const gs_squares *squares, bool skipped, bool sound) {
    double deferred = params->defer_scale ? gs_full_divisor(params, weight) : 1;
    gs_outcome outcome = {weight, 0, 1 / deferred, {1, 1}, false, skipped, false, sound};
    if (params->measure) {
        double total = gs_squares_total(squares);
        outcome.non_finite = squares->non_finite_tiles > 0 || !gs_tile_is_finite(total);
        outcome.norm = outcome.non_finite ? (double)INFINITY
                                          : sqrt(total) / (params->spans_model ? 1 : deferred);
    }
    outcome.apply = sound && !skipped && !outcome.non_finite && weight > 0;
    if (outcome.apply && params->clip_norm > 0 && outcome.norm > params->clip_norm) {
        double excess = outcome.norm / params->clip_norm;
        if (params->defer_scale)
            outcome.scale /= excess;
        else
            outcome.clip = gs_dividing_by(excess);
    }
    return outcome;
}

/* The first reserved word is `apply` without regard to non-finite elements. The PyTorch package
 * reads it, since a program may repair those before its optimiser's step. */
GS_PORTABLE gradsync_verdict gs_verdict_of(const gs_outcome *outcome) {
    gradsync_verdict verdict = {outcome->apply, (float)outcome->norm, (float)outcome->scale, {0}};
    verdict.reserved[0] = outcome->sound && !outcome->skipped && outcome->weight > 0;
    return verdict;
}

/* A tensor's checksum is the wrapping sum of this over its elements, in any order. */
GS_PORTABLE uint64_t gs_element_checksum(uint64_t index, uint64_t bits) {
    return gs_mix(index, bits);
}

#endif
