#include "fixture.h"
#include "rules/arithmetic.h"

static const gs_scale_params averaging = {
    .loss_scale = 1, .ranks = 4, .average = true, .measure = true, .f16_wire = true};

static float scaled(float value, gs_scale scale) {
    return value * (float)scale.factor / (float)scale.divisor;
}

static gs_outcome decide(gs_scale_params params, double weight, double tile_sum) {
    gs_squares squares = {0};
    gs_squares_add_tile(&squares, tile_sum);
    return gs_decide(&params, weight, &squares, false, true);
}

Test(arithmetic, divides_exactly_as_a_division_does) {
    for (int ranks = 1; ranks <= 1024; ranks++) {
        float value = (float)random_below(1 << 24);
        cr_assert_eq(scaled((float)ranks, gs_dividing_by(ranks)), 1, "%d", ranks);
        cr_assert_eq(scaled(value, gs_dividing_by(ranks)), value / (float)ranks, "%d", ranks);
    }
}

Test(arithmetic, multiplies_in_place_of_dividing_by_a_power_of_two) {
    gs_scale scale = gs_dividing_by(8);
    cr_assert(scale.factor == 0.125 && scale.divisor == 1);
    cr_assert(gs_scale_is_identity(gs_dividing_by(1)) && !gs_scale_is_identity(gs_dividing_by(3)));
}

Test(arithmetic, divides_by_what_f32_cannot_hold) {
    cr_assert_eq(scaled(0x3p126F, gs_dividing_by(0x3p180)), 0x1p-54F);
    cr_assert_eq(scaled(0x3p-126F, gs_dividing_by(0x3p-180)), 0x1p54F);
}

Test(arithmetic, divides_by_weight_and_loss_scale_unless_told_otherwise) {
    gs_scale_params params = averaging;
    params.loss_scale = 8;
    cr_assert_eq(scaled(48, gs_scale_after(&params, 3, GRADSYNC_F32)), 2);
    cr_assert_eq(scaled(48, gs_scale_for_low_rank(&params, 3)), 2);
    cr_assert_eq(scaled(48, gs_scale_after(&params, 0, GRADSYNC_F32)), 6);
    params.average = false;
    cr_assert_eq(scaled(48, gs_scale_after(&params, 3, GRADSYNC_F32)), 6);
    params.defer_scale = true;
    cr_assert(gs_scale_is_identity(gs_scale_after(&params, 3, GRADSYNC_F32)));
}

Test(arithmetic, keeps_an_f16_sum_between_a_quarter_and_half_of_the_mean) {
    static const double weights[] = {1e-18, 0.3, 1, 2, 3, 4, 5, 1000, 32768, 1e18};
    for (size_t i = 0; i < COUNT(weights); i++) {
        gs_scale before = gs_scale_before(&averaging, weights[i], GRADSYNC_F16);
        double share = weights[i] * before.factor;
        cr_assert(share > 0.25 && share <= 0.5 && before.divisor == 1, "%g", weights[i]);
        gs_scale after = gs_scale_after(&averaging, weights[i], GRADSYNC_F16);
        cr_assert_eq(scaled(scaled((float)weights[i], before), after), 1, "%g", weights[i]);
        cr_assert(gs_scale_is_identity(gs_scale_before(&averaging, weights[i], GRADSYNC_BF16)));
    }
}

Test(arithmetic, clips_only_above_the_limit_and_reports_the_norm_before) {
    gs_scale_params params = averaging;
    params.clip_norm = 5;
    cr_assert(gs_scale_is_identity(decide(params, 4, 25).clip));
    gs_outcome outcome = decide(params, 4, 225);
    cr_assert(outcome.apply && outcome.norm == 15 && outcome.scale == 1);
    cr_assert_eq(scaled(15, outcome.clip), 5);
}

Test(arithmetic, folds_weight_loss_scale_and_clipping_into_a_deferred_scale) {
    gs_scale_params params = averaging;
    params.defer_scale = true;
    params.loss_scale = 2;
    params.clip_norm = 5;
    gs_outcome outcome = decide(params, 4, 80 * 80);
    cr_assert(outcome.norm == 10 && outcome.scale == 1.0 / 16 &&
              gs_scale_is_identity(outcome.clip));
    gradsync_verdict verdict = gs_verdict_of(&outcome);
    cr_assert(verdict.apply == 1 && verdict.norm == 10 && verdict.scale == 0.0625F);
}

Test(arithmetic, applies_no_step_that_is_skipped_unsound_weightless_or_not_finite) {
    gs_scale_params params = averaging;
    params.clip_norm = 1;
    gs_squares zero = {0};
    cr_assert(gs_decide(&params, 4, &zero, false, true).apply);
    cr_assert(!gs_decide(&params, 4, &zero, true, true).apply);
    cr_assert(!gs_decide(&params, 4, &zero, false, false).apply);
    cr_assert(!gs_decide(&params, 0, &zero, false, true).apply);
    gs_outcome outcome = decide(params, 4, NAN);
    cr_assert(!outcome.apply && outcome.non_finite && isinf(outcome.norm));
    cr_assert(gs_scale_is_identity(outcome.clip));
    params.measure = false;
    cr_assert(decide(params, 4, NAN).apply);
}

Test(arithmetic, checksums_tell_swapped_elements_apart) {
    cr_assert_neq(gs_element_checksum(0, 1) + gs_element_checksum(1, 0),
                  gs_element_checksum(0, 0) + gs_element_checksum(1, 1));
}
