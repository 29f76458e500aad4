#include "fixture.h"
#include "rules/dataflow.h"

#include <stdio.h>

typedef gradsync_reducer_config config;

static gs_layout matrix_layout(config options, int ranks) {
    static gs_tensor matrix;
    matrix = (gs_tensor){.count = 100 * 100, .rows = 100};
    return layout_of(options, ranks, &matrix, 1);
}

/* The types of F32, F16, BF16 and F64 tensors, each as "wire>result", or "wire=result" if the sum
 * is the result. */
static const char *types_of(const gs_dataflow *flow) {
    static char text[64];
    size_t length = 0;
    for (const gs_flow_types *types = flow->of; types < flow->of + GS_FLOAT_DTYPES; types++)
        length += (size_t)snprintf(text + length, sizeof text - length, " %s%c%s",
                                   types->wire.block ? "INT8" : gs_dtype_name(types->wire.type),
                                   types->sum_is_result ? '=' : '>', gs_dtype_name(types->result));
    return text + 1;
}

#define EXCHANGE                                                                                   \
    { GS_STEP_EXCHANGE, false, 0 }
#define EXCHANGE_WITH_HELD                                                                         \
    { GS_STEP_EXCHANGE, true, 0 }
#define FIRST_BETWEEN                                                                              \
    { GS_STEP_WITHOUT_EXCHANGE, false, 0 }
#define LATER_BETWEEN                                                                              \
    { GS_STEP_WITHOUT_EXCHANGE, true, 0 }

#define DEFAULT_TYPES "F32=F32 F32>F16 BF16=BF16 F64=F64"
#define OWN_TYPES "F32=F32 F16=F16 BF16=BF16 F64=F64"
#define SUM_TYPES "F32=F32 F32=F32 F32=F32 F64=F64"

/* clang-format off */
static const struct {
    config options;
    int ranks;
    gs_step_facts step;
    gs_dataflow flow;
    const char *types;
} cases[] = {
    {{0}, 2, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_COLLECTIVE, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER}, DEFAULT_TYPES},
    {{0}, 2, LATER_BETWEEN,
     {GS_FROM_TENSOR, GS_ROUTE_NONE, GS_TO_NOWHERE, .scaling = GS_UNSCALED}, OWN_TYPES},
    {{.ordered = true}, 2, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_RANK_ORDER, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER}, DEFAULT_TYPES},

    /* Wires. One rank narrows, but widens only to add what it holds. */
    {{.wire = GRADSYNC_WIRE_F32}, 2, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_COLLECTIVE, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER},
     "F32=F32 F32>F16 F32>BF16 F64=F64"},
    {{.wire = GRADSYNC_WIRE_BF16}, 2, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_COLLECTIVE, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER},
     "BF16>F32 BF16>F16 BF16=BF16 F64=F64"},
    {{.wire = GRADSYNC_WIRE_F16}, 2, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_COLLECTIVE, GS_TO_TENSOR, .scaling = GS_SCALED_BEFORE_AND_AFTER},
     "F16>F32 F16=F16 F16>BF16 F64=F64"},
    {{.wire = GRADSYNC_WIRE_INT8}, 2, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_RANK_ORDER, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER},
     "INT8>F32 INT8>F16 INT8>BF16 F64=F64"},
    {{.wire = GRADSYNC_WIRE_INT8}, 1, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_NONE, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER}, OWN_TYPES},
    {{.wire = GRADSYNC_WIRE_F32, .ordered = true}, 1, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_NONE, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER}, OWN_TYPES},
    {{.wire = GRADSYNC_WIRE_BF16}, 1, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_NONE, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER},
     "BF16>F32 BF16>F16 BF16=BF16 F64=F64"},
    {{.hold_updates = true}, 1, EXCHANGE_WITH_HELD,
     {GS_FROM_TENSOR_PLUS_HELD, GS_ROUTE_NONE, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER},
     DEFAULT_TYPES},

    /* Held updates stay on their rank, in the type of the sums, whatever the wire. */
    {{.hold_updates = true, .wire = GRADSYNC_WIRE_F16}, 2, FIRST_BETWEEN,
     {GS_FROM_TENSOR, GS_ROUTE_NONE, GS_TO_ACCUMULATOR, .scaling = GS_UNSCALED}, SUM_TYPES},
    {{.hold_updates = true, .sharded = true}, 2, LATER_BETWEEN,
     {GS_FROM_TENSOR_PLUS_HELD, GS_ROUTE_NONE, GS_TO_ACCUMULATOR, .scaling = GS_UNSCALED},
     SUM_TYPES},
    {{.hold_updates = true, .sharded = true}, 2, EXCHANGE_WITH_HELD,
     {GS_FROM_TENSOR_PLUS_HELD, GS_ROUTE_COLLECTIVE, GS_TO_SHARD_IN_TENSOR,
      .scaling = GS_SCALED_AFTER}, DEFAULT_TYPES},

    /* With separate shards every step is reduced, and what is held joins the ranks' sum. */
    {{.separate_shards = true}, 2, EXCHANGE,
     {GS_FROM_TENSOR, GS_ROUTE_COLLECTIVE, GS_TO_SEPARATE_SHARD, .scaling = GS_SCALED_AFTER},
     DEFAULT_TYPES},
    {{.separate_shards = true}, 2, FIRST_BETWEEN,
     {GS_FROM_TENSOR, GS_ROUTE_NONE, GS_TO_NOWHERE, .scaling = GS_UNSCALED}, OWN_TYPES},
    {{.separate_shards = true, .hold_updates = true}, 2, FIRST_BETWEEN,
     {GS_FROM_TENSOR, GS_ROUTE_COLLECTIVE, GS_TO_HELD_SHARD, .scaling = GS_UNSCALED},
     "F32=F32 F32=F32 BF16>F32 F64=F64"},
    {{.separate_shards = true, .hold_updates = true, .ordered = true}, 2, LATER_BETWEEN,
     {GS_FROM_TENSOR, GS_ROUTE_RANK_ORDER, GS_TO_HELD_SHARD, GS_UNSCALED, .adds_held_shard = true},
     "F32>F32 F32>F32 BF16>F32 F64>F64"},
    {{.separate_shards = true, .hold_updates = true}, 2, EXCHANGE_WITH_HELD,
     {GS_FROM_TENSOR, GS_ROUTE_COLLECTIVE, GS_TO_SEPARATE_SHARD, GS_SCALED_AFTER,
      .adds_held_shard = true}, "F32>F32 F32>F16 BF16>BF16 F64>F64"},

    /* DiLoCo. */
    {{.outer_rate = 1, .wire = GRADSYNC_WIRE_BF16}, 2, {GS_STEP_START_OUTER, false, 0},
     {GS_FROM_TENSOR, GS_ROUTE_NONE, GS_TO_OUTER_WEIGHTS, .scaling = GS_UNSCALED}, SUM_TYPES},
    {{.outer_rate = 1}, 2, FIRST_BETWEEN,
     {GS_FROM_TENSOR, GS_ROUTE_NONE, GS_TO_NOWHERE, .scaling = GS_UNSCALED}, OWN_TYPES},
    {{.outer_rate = 1}, 2, EXCHANGE,
     {GS_FROM_OUTER_CHANGE, GS_ROUTE_COLLECTIVE, GS_TO_ACCUMULATOR, .scaling = GS_SCALED_AFTER},
     "F32=F32 F32=F32 BF16>F32 F64=F64"},

    /* Low rank starts after low_rank_from exchanges, also on one rank. */
    {{.wire = GRADSYNC_WIRE_LOW_RANK, .low_rank_from = 3}, 2, {GS_STEP_EXCHANGE, false, 2},
     {GS_FROM_TENSOR, GS_ROUTE_COLLECTIVE, GS_TO_TENSOR, .scaling = GS_SCALED_AFTER}, DEFAULT_TYPES},
    {{.wire = GRADSYNC_WIRE_LOW_RANK, .low_rank_from = 3}, 1, {GS_STEP_EXCHANGE, false, 3},
     {GS_FROM_TENSOR, GS_ROUTE_NONE, GS_TO_TENSOR, GS_SCALED_AFTER, .low_rank = true},
     DEFAULT_TYPES},
};
/* clang-format on */

Test(dataflow, follows_from_the_options_and_the_step) {
    for (size_t i = 0; i < COUNT(cases); i++) {
        gs_layout layout = matrix_layout(cases[i].options, cases[i].ranks);
        gs_dataflow flow = gs_dataflow_of(&layout, cases[i].step);
        const gs_dataflow *wanted = &cases[i].flow;
        cr_expect_eq(flow.source, wanted->source, "case %zu", i);
        cr_expect_eq(flow.route, wanted->route, "case %zu", i);
        cr_expect_eq(flow.destination, wanted->destination, "case %zu", i);
        cr_expect_eq(flow.scaling, wanted->scaling, "case %zu", i);
        cr_expect_eq(flow.adds_held_shard, wanted->adds_held_shard, "case %zu", i);
        cr_expect_eq(flow.low_rank, wanted->low_rank, "case %zu", i);
        cr_expect_str_eq(types_of(&flow), cases[i].types, "case %zu: %s", i, types_of(&flow));
    }
}

Test(dataflow, gives_a_wire_its_size_and_the_type_of_its_sums) {
    gs_layout layout = matrix_layout((config){.wire = GRADSYNC_WIRE_BF16}, 2);
    gs_dataflow flow = gs_planned_dataflow(&layout);
    gs_wire narrow = flow.of[GRADSYNC_F32].wire, wide = flow.of[GRADSYNC_F64].wire;
    cr_assert(gs_wire_bytes(narrow, 5) == 10 && narrow.sum_type == GRADSYNC_F32);
    cr_assert(gs_wire_bytes(wide, 5) == 40 && wide.sum_type == GRADSYNC_F64);
}

/* Transfers and slots are laid out once, for the planned dataflow. */
Test(dataflow, of_every_step_that_sends_fits_the_planned_one) {
    for (size_t i = 0; i < COUNT(cases); i++) {
        gs_layout layout = matrix_layout(cases[i].options, cases[i].ranks);
        gs_dataflow flow = gs_dataflow_of(&layout, cases[i].step);
        gs_dataflow planned = gs_planned_dataflow(&layout);
        if (flow.route == GS_ROUTE_NONE)
            continue;
        cr_expect(flow.route == planned.route && flow.low_rank <= planned.low_rank, "case %zu", i);
        cr_expect(flow.source == GS_FROM_TENSOR || flow.source == planned.source, "case %zu", i);
        cr_expect_eq(gs_ends_in_shard(&flow), gs_ends_in_shard(&planned), "case %zu", i);
        for (gradsync_dtype dtype = GRADSYNC_F32; gs_dtype_is_float(dtype); dtype++)
            cr_expect_eq(flow.of[dtype].wire.type, planned.of[dtype].wire.type, "case %zu", i);
    }
}
