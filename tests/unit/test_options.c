#include "fixture.h"
#include "rules/layout.h"

#include <math.h>

typedef gradsync_reducer_config config;

static gradsync_status resolve(config given, int ranks) {
    config options;
    given.struct_size = sizeof given;
    return gs_options_resolve(&given, ranks, 1, &options);
}

static config defaults(int ranks, int machines) {
    config options;
    cr_assert_eq(gs_options_resolve(NULL, ranks, machines, &options), GRADSYNC_OK);
    return options;
}

Test(options, have_defaults_that_follow_the_group) {
    cr_assert(defaults(2, 1).sync_every == 1 && defaults(2, 1).low_rank == 4);
    cr_assert_eq(defaults(100, 1).bucket_bytes, 25 * MIB);
    cr_assert_eq(defaults(512, 64).bucket_bytes, 128 * MIB);
    cr_assert_eq(defaults(GRADSYNC_MAX_RANKS, 4096).bucket_bytes, 256 * MIB);
    cr_assert_eq(defaults(8, 1).in_place_bytes, 8 * MIB);
    cr_assert_eq(defaults(8, 2).in_place_bytes, 25 * MIB);
}

Test(options, measure_the_norm_if_they_clip) {
    cr_assert(layout_of((config){.clip_norm = 1}, 2, NULL, 0).options.measure_norm);
    config options = layout_of((config){.clip_norm = -0.0}, 2, NULL, 0).options;
    cr_assert(!options.measure_norm && !signbit(options.clip_norm));
}

Test(options, refuse_bad_values_by_name) {
    assert_refused(resolve((config){.op = GRADSYNC_MAX}, 2), GRADSYNC_ERR_ARGUMENT, "op is MAX");
    assert_refused(resolve((config){.wire = 6}, 2), GRADSYNC_ERR_ARGUMENT, "wire is 6");
    assert_refused(resolve((config){.wire = -1}, 2), GRADSYNC_ERR_ARGUMENT, "wire is -1");
    assert_refused(resolve((config){.clip_norm = -1}, 2), GRADSYNC_ERR_ARGUMENT, "clip_norm is -1");
    assert_refused(resolve((config){.clip_norm = NAN}, 2), GRADSYNC_ERR_ARGUMENT, "clip_norm");
    assert_refused(resolve((config){.low_rank = 1025}, 2), GRADSYNC_ERR_ARGUMENT, "low_rank");
    cr_assert_eq(resolve((config){.low_rank = 1024}, 2), GRADSYNC_OK);
}

Test(options, all_combine_except_with_low_rank) {
    static const char *const names[] = {"SUM", "sharded", "defer_scale", "hold_updates", "ordered"};
    for (gradsync_wire wire = 0; wire <= GRADSYNC_WIRE_INT8; wire++)
        for (unsigned set = 0; set < 1U << COUNT(names); set++) {
            config given = {.wire = wire,
                            .clip_norm = 1,
                            .sync_every = 2,
                            .op = set & 1 ? GRADSYNC_SUM : GRADSYNC_AVERAGE,
                            .sharded = set & 2,
                            .defer_scale = set & 4,
                            .hold_updates = set & 8,
                            .ordered = set & 16};
            if (wire == GRADSYNC_WIRE_LOW_RANK && set)
                assert_refused(resolve(given, 2), GRADSYNC_ERR_UNSUPPORTED,
                               names[__builtin_ctz(set)]);
            else
                cr_assert_eq(resolve(given, 2), GRADSYNC_OK);
        }
}

Test(options, limit_ordered_to_64_ranks) {
    cr_assert_eq(resolve((config){.ordered = true}, 64), GRADSYNC_OK);
    assert_refused(resolve((config){.ordered = true}, 65), GRADSYNC_ERR_UNSUPPORTED, "has 65");
}

Test(options, limit_the_8_bit_wire_to_64_ranks) {
    config given = {.wire = GRADSYNC_WIRE_INT8};
    cr_assert_eq(resolve(given, 64), GRADSYNC_OK);
    assert_refused(resolve(given, 65), GRADSYNC_ERR_UNSUPPORTED, "WIRE_INT8 takes at most 64");
}

Test(options, refuse_a_tensor_that_they_cannot_serve) {
    config plain = {0}, deferred = {.defer_scale = true}, low = {.wire = GRADSYNC_WIRE_LOW_RANK};
    assert_refused(gs_options_check_tensor(&plain, "w", GRADSYNC_I32), GRADSYNC_ERR_ARGUMENT,
                   "\"w\" has dtype I32");
    assert_refused(gs_options_check_tensor(&plain, "w", 99), GRADSYNC_ERR_ARGUMENT, "(99)");
    assert_refused(gs_options_check_tensor(&deferred, "w", GRADSYNC_F16), GRADSYNC_ERR_UNSUPPORTED,
                   "defer_scale");
    assert_refused(gs_options_check_tensor(&low, "w", GRADSYNC_BF16), GRADSYNC_ERR_UNSUPPORTED,
                   "only F32");
    cr_assert_eq(gs_options_check_tensor(&deferred, "w", GRADSYNC_BF16), GRADSYNC_OK);
    cr_assert_eq(gs_options_check_tensor(&low, "w", GRADSYNC_F32), GRADSYNC_OK);
}

/* Ranks compare these texts, so one that missed an option would let them disagree. */
Test(options, are_each_described_by_one_text) {
    static char group; /* only its address is used */
    static const struct {
        config options;
        const char *text;
    } changes[GS_OPTIONS] = {
        {{.separate_shards = true}, "separate_shards = true"},
        {{.sharded = true}, "sharded = true"},
        {{.bucket_bytes = 7}, "bucket_bytes = 7"},
        {{.in_place_bytes = SIZE_MAX}, "in_place_bytes = 18446744073709551615"},
        {{.sync_every = 3}, "sync_every = 3"},
        {{.op = GRADSYNC_SUM}, "op = SUM"},
        {{.wire = GRADSYNC_WIRE_F16}, "wire = WIRE_F16"},
        {{.clip_norm = 1 + 0x1p-52}, "clip_norm = 1.0000000000000002"},
        {{.measure_norm = true}, "measure_norm = true"},
        {{.defer_scale = true}, "defer_scale = true"},
        {{.ordered = true}, "ordered = true"},
        {{.hold_updates = true}, "hold_updates = true"},
        {{.low_rank = 2}, "low_rank = 2"},
        {{.low_rank_from = 9}, "low_rank_from = 9"},
        {{.model_group = (gradsync_group *)&group}, "model_group = a group"},
        {{.outer_rate = 0.5}, "outer_rate = 0.5"},
        {{.outer_momentum = 0.25}, "outer_momentum = 0.25"}};
    for (size_t changed = 0; changed < GS_OPTIONS; changed++)
        for (size_t index = 0; index < GS_OPTIONS; index++) {
            char before[64] = "", after[64] = "";
            gs_options_describe(&(config){0}, index, before, sizeof before);
            gs_options_describe(&changes[changed].options, index, after, sizeof after);
            cr_assert_str_eq(after, index == changed ? changes[changed].text : before);
        }
}
