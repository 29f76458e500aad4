#include "fixture.h"
#include "rules/dataflow.h"

Test(layout, cuts_shards_into_equal_runs_of_which_the_last_may_be_short_or_empty) {
    static const size_t wanted[4][2] = {{0, 2}, {2, 2}, {4, 1}, {5, 0}};
    size_t offset, length;
    for (int rank = 0; rank < 4; rank++) {
        gs_shard_range(5, rank, 4, &offset, &length);
        cr_assert(offset == wanted[rank][0] && length == wanted[rank][1], "rank %d", rank);
    }
    gs_shard_range(0, 1, 2, &offset, &length);
    cr_assert(offset == 0 && length == 0);
    gs_shard_range((size_t)3 << 32, 2, 3, &offset, &length);
    cr_assert(offset == (size_t)2 << 32 && length == (size_t)1 << 32);
}

Test(layout, holds_updates_in_the_type_of_their_sums) {
    gs_tensor tensors[] = {
        {.count = 5, .dtype = GRADSYNC_BF16}, {.count = 3, .dtype = GRADSYNC_F64}, {.count = 1}};
    gs_layout layout = layout_of((gradsync_reducer_config){.hold_updates = true}, 2, tensors, 3);
    cr_assert(tensors[1].accumulator_at == 32 && tensors[2].accumulator_at == 64 &&
              layout.accumulator_bytes == 80);
    cr_assert_eq(gs_layout_payload_bytes(&layout, false), 5 * 2 + 3 * 8 + 4);
    cr_assert_eq(layout_of((gradsync_reducer_config){0}, 2, tensors, 3).accumulator_bytes, 0);
}

Test(layout, sends_at_low_rank_only_matrices_that_shrink) {
    gs_tensor tensors[] = {{.count = 8 * 8, .rows = 8},
                           {.count = 8 * 9, .rows = 8},
                           {.count = 1000},
                           {.count = (size_t)100 << 31, .rows = 100}};
    gs_layout layout =
        layout_of((gradsync_reducer_config){.wire = GRADSYNC_WIRE_LOW_RANK}, 2, tensors, 4);
    for (size_t id = 0; id < COUNT(tensors); id++)
        cr_assert_eq(gs_is_low_rank(&tensors[id]), id == 1, "tensor %zu", id);
    cr_assert(layout.p_count == 8 * 4 && layout.q_count == 9 * 4 &&
              layout.accumulator_bytes == 72 * 4);
    cr_assert_eq(gs_layout_payload_bytes(&layout, false) - gs_layout_payload_bytes(&layout, true),
                 (72 - 68) * sizeof(float));
}

Test(layout, spaces_matrices_of_one_shape_evenly) {
    gs_tensor tensors[6];
    for (size_t id = 0; id < COUNT(tensors); id++)
        tensors[id] = (gs_tensor){.count = id % 2 ? 11 * 13 : 11 * 20, .rows = 11};
    layout_of((gradsync_reducer_config){.wire = GRADSYNC_WIRE_LOW_RANK}, 2, tensors, 6);
    for (size_t id = 2; id < COUNT(tensors); id++) {
        const gs_tensor *earlier = &tensors[id - 2], *later = &tensors[id];
        cr_assert_eq(later->matrix.p_at - earlier->matrix.p_at, 11 * 4);
        cr_assert_eq(later->matrix.q_at - earlier->matrix.q_at, id % 2 ? 13 * 4 : 20 * 4);
        cr_assert_eq(later->accumulator_at - earlier->accumulator_at, id % 2 ? 576 : 880);
    }
}
