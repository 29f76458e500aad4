#include "fixture.h"
#include "rules/norm.h"
#include "rules/staging.h"

#include <stdio.h>

static gs_staging_plan staging_of(const gs_layout *layout) {
    gs_plan plan;
    gs_staging_plan staging;
    cr_assert_eq(gs_plan_create(layout, NULL, &plan), GRADSYNC_OK);
    cr_assert_eq(gs_staging_plan_create(layout, &plan, &staging), GRADSYNC_OK);
    gs_plan_destroy(&plan);
    return staging;
}

/* The tensor shares its bucket with a small one, so that it is not alone. */
static bool is_staged(gradsync_reducer_config config, int ranks, gs_tensor tensor) {
    gs_tensor tensors[] = {tensor, {.count = 6, .dtype = tensor.dtype}};
    gs_layout layout = layout_of(config, ranks, tensors, COUNT(tensors));
    gs_staging_plan staging = staging_of(&layout);
    bool staged = false;
    for (size_t i = 0; i < staging.transfers[0].num_staged; i++)
        staged |= staging.segments[i].tensor == 0;
    gs_staging_plan_destroy(&staging);
    return staged;
}

Test(staging, leaves_a_large_tensor_in_place_unless_something_needs_a_copy) {
    typedef gradsync_reducer_config config;
    gs_tensor large = {.count = 2 * MIB};
    cr_assert(!is_staged((config){0}, 2, large));
    cr_assert(is_staged((config){0}, 2, (gs_tensor){.count = 2 * MIB - 1}));
    cr_assert(is_staged((config){0}, 2, (gs_tensor){.count = 8 * MIB, .dtype = GRADSYNC_F16}));
    cr_assert(is_staged((config){.in_place_bytes = SIZE_MAX}, 2, large));
    cr_assert(is_staged((config){.wire = GRADSYNC_WIRE_BF16}, 2, large));
    cr_assert(is_staged((config){.ordered = true}, 2, large));
    cr_assert(is_staged((config){.hold_updates = true}, 2, large));
    cr_assert(!is_staged((config){.sharded = true}, 2, large));
    cr_assert(is_staged((config){.sharded = true}, 3, large));
}

/* Lists the transfers of a step as "first-last:staged+in place", by bucket and number of tensors.
 */
static const char *transfers_of(gradsync_reducer_config config, gs_tensor *tensors, size_t count) {
    static char text[256];
    gs_layout layout = layout_of(config, 2, tensors, count);
    gs_staging_plan staging = staging_of(&layout);
    gs_transfers all = gs_all_transfers(&staging, GS_TRANSFER_REDUCE);
    size_t length = 0;
    for (const gs_transfer *t = all.begin; t < all.end; t++)
        length += (size_t)snprintf(text + length, sizeof text - length, " %zu-%zu:%zu+%zu",
                                   t->first_bucket, t->last_bucket, t->num_staged,
                                   t->num_segments - t->num_staged);
    gs_staging_plan_destroy(&staging);
    return text + 1;
}

#define assert_transfers(config, expected, ...)                                                    \
    cr_assert_str_eq(                                                                              \
        transfers_of(config, (gs_tensor[]){__VA_ARGS__}, COUNT(((gs_tensor[]){__VA_ARGS__}))),     \
        expected)
#define F32_MIB(mib)                                                                               \
    { .count = (size_t)((mib)*MIB / 4.0) }

static const gradsync_reducer_config defaults, all_staged = {.in_place_bytes = SIZE_MAX};

Test(staging, leaves_a_lone_tensor_in_place_unless_staging_is_promised_or_needed) {
    assert_transfers(defaults, "0-0:0+1", F32_MIB(1));
    assert_transfers(defaults, "0-0:0+2", F32_MIB(1), F32_MIB(9));
    assert_transfers(defaults, "0-0:2+1", F32_MIB(1), F32_MIB(9), F32_MIB(1));
    assert_transfers(all_staged, "0-0:1+0", F32_MIB(1));
    assert_transfers((gradsync_reducer_config){.wire = GRADSYNC_WIRE_BF16}, "0-0:1+0", F32_MIB(1));
}

Test(staging, sends_a_small_bucket_with_the_next) {
    assert_transfers(defaults, "0-1:0+2", F32_MIB(16), F32_MIB(30));
    assert_transfers(defaults, "0-0:0+1 1-1:0+1", F32_MIB(17), F32_MIB(30));
    assert_transfers(defaults, "0-0:0+1 1-1:0+1", F32_MIB(30), F32_MIB(1));
    assert_transfers(all_staged, "0-1:2+0 0-1:1+0", F32_MIB(1), F32_MIB(30));
}

Test(staging, keeps_buckets_apart_if_their_types_differ_or_a_slot_would_grow) {
    assert_transfers(defaults, "0-0:0+1 1-1:0+1", F32_MIB(1), {.count = 8, .dtype = GRADSYNC_BF16});
    assert_transfers(all_staged, "0-0:1+0 1-1:1+0", F32_MIB(10), F32_MIB(20));
}

Test(staging, on_one_rank_stages_only_for_a_cast) {
    gs_tensor small = {.count = 5};
    cr_assert(!is_staged((gradsync_reducer_config){.ordered = true}, 1, small));
    cr_assert(is_staged((gradsync_reducer_config){.wire = GRADSYNC_WIRE_BF16}, 1, small));
}

Test(staging, puts_staged_tensors_first_and_pads_each_to_16_bytes) {
    gs_tensor tensors[] = {{.count = 3000}, {.count = 5}, {.count = 0}, {.count = 1025}};
    gs_layout layout =
        layout_of((gradsync_reducer_config){.in_place_bytes = 8000}, 2, tensors, COUNT(tensors));
    gs_staging_plan staging = staging_of(&layout);
    gs_transfers transfers = gs_transfers_of_bucket(&staging, GS_TRANSFER_REDUCE, 0);
    cr_assert_eq(transfers.end - transfers.begin, 1);
    const gs_segment wanted[] = {
        {1, 0, 0, 5, 0}, {3, 1, 0, 1025, 32}, {0, 3, 0, 3000, GS_IN_PLACE}};
    cr_assert_eq(transfers.begin->num_segments, COUNT(wanted));
    cr_assert_arr_eq(staging.segments + transfers.begin->first_segment, wanted, sizeof wanted);
    cr_assert_eq(transfers.begin->part_bytes, 32 + 4112);
    cr_assert_eq(gs_transfers_of_bucket(&staging, GS_TRANSFER_PACKED, 0).begin->part_bytes,
                 4 * 4030);
    gs_staging_plan_destroy(&staging);
}

Test(staging, takes_a_tensor_beyond_32_bits_through_three_bucket_sized_slots) {
    gs_tensor tensor = {.count = ((size_t)25 << 28) + 1};
    gs_layout layout =
        layout_of((gradsync_reducer_config){.in_place_bytes = SIZE_MAX}, 2, &tensor, 1);
    gs_staging_plan staging = staging_of(&layout);
    gs_transfers transfers = gs_transfers_of_bucket(&staging, GS_TRANSFER_REDUCE, 0);
    cr_assert_eq(transfers.end - transfers.begin, 1025);
    const gs_segment *last = &staging.segments[transfers.end[-1].first_segment];
    cr_assert(last->offset == tensor.count - 1 && last->count == 1);
    cr_assert(staging.slots == 3 && staging.slot_bytes == 25 * MIB);
    gs_staging_plan_destroy(&staging);
}

/* ---- What holds for every layout ------------------------------------------------------------- */

static bool reduces(gs_transfer_kind kind) {
    return kind == GS_TRANSFER_REDUCE || kind == GS_TRANSFER_VECTORS;
}

static size_t elements_to_cover(const gs_layout *layout, gs_transfer_kind kind, size_t id) {
    const gs_tensor *tensor = &layout->tensors[id];
    if ((kind == GS_TRANSFER_BROADCAST && !layout->communicates) ||
        (kind == GS_TRANSFER_MATRICES && !gs_is_low_rank(tensor)) ||
        (kind == GS_TRANSFER_VECTORS && (gs_is_low_rank(tensor) || layout->q_count == 0)))
        return 0;
    bool by_shard = kind == GS_TRANSFER_GATHER ||
                    (layout->options.sharded && (reduces(kind) || kind == GS_TRANSFER_ALL));
    return by_shard ? gs_shard_stride(tensor->count, layout->ranks) : tensor->count;
}

/* `covered` counts the elements of each tensor that earlier transfers took. */
static void check_segments(const gs_layout *layout, const gs_segment *segments,
                           const gs_transfer *transfer, size_t alignment, size_t *covered) {
    size_t staged_end = 0, tiles = 0;
    for (size_t i = 0; i < transfer->num_segments; i++) {
        const gs_segment *segment = &segments[i];
        cr_assert_eq(layout->tensors[segment->tensor].dtype, transfer->dtype);
        cr_assert(segment->count > 0 && segment->offset == covered[segment->tensor]);
        cr_assert(segment->offset % GS_TILE == 0 && segment->first_tile == tiles);
        covered[segment->tensor] += segment->count;
        tiles += gs_divide_up(segment->count, GS_TILE);
        cr_assert_eq(segment->staged_at,
                     i < transfer->num_staged ? gs_round_up(staged_end, alignment) : GS_IN_PLACE);
        if (i < transfer->num_staged)
            staged_end = segment->staged_at + gs_wire_bytes(transfer->wire, segment->count);
        else
            cr_assert_eq(transfer->wire.type, transfer->dtype);
        cr_assert(i + 1 != transfer->num_staged || transfer->staged_tiles == tiles);
    }
    cr_assert(transfer->tiles == tiles &&
              transfer->part_bytes == gs_round_up(staged_end, alignment));
}

/* Each record belongs to one rank, and lies whole in that rank's share. */
static void check_records(const gs_staging_plan *staging, const gs_transfer *transfer, int ranks) {
    gs_shares shares = gs_transfer_shares(transfer, ranks);
    const gs_segment *segments = staging->segments + transfer->first_segment;
    for (const gs_segment *each = segments; each < segments + transfer->num_staged; each++)
        for (size_t first = 0; first < each->count; first += GS_TILE) {
            size_t at = each->staged_at + gs_int8_bytes(first), start = at - at % shares.run_bytes;
            size_t tile = each->first_tile + first / GS_TILE;
            if (at - start + gs_int8_bytes(gs_min(GS_TILE, each->count - first)) > shares.bytes ||
                tile < gs_records_before(staging, transfer, start) ||
                tile >= gs_records_before(staging, transfer, start + shares.run_bytes))
                cr_assert_fail("tile %zu is outside its share", tile);
        }
    cr_assert_eq(gs_records_before(staging, transfer, 0), 0);
    cr_assert_eq(gs_records_before(staging, transfer, shares.run_bytes * (size_t)ranks),
                 transfer->tiles);
}

static void check_fit(const gs_layout *layout, const gs_staging_plan *staging,
                      const gs_transfer *transfer, gs_transfer_kind kind) {
    size_t bytes = transfer->part_bytes * (size_t)transfer->parts, ranks = (size_t)layout->ranks;
    if (reduces(kind) && gs_adds_in_rank_order(&layout->options) && layout->communicates) {
        size_t share = gs_transfer_shares(transfer, layout->ranks).bytes;
        cr_assert(share % 16 == 0 && share * ranks >= bytes);
        bytes = 2 * share * ranks;
    }
    if (transfer->wire.block)
        check_records(staging, transfer, layout->ranks);
    cr_assert(bytes <= staging->slot_bytes && (bytes == 0 || transfer->slot < staging->slots));
}

static void check_kind(const gs_layout *layout, const gs_staging_plan *staging,
                       gs_transfer_kind kind) {
    size_t covered[MAX_RANDOM_TENSORS] = {0};
    gs_transfers transfers = gs_all_transfers(staging, kind);
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++) {
        check_segments(layout, staging->segments + transfer->first_segment, transfer,
                       kind == GS_TRANSFER_PACKED ? 1 : 16, covered);
        if (kind != GS_TRANSFER_PACKED)
            check_fit(layout, staging, transfer, kind);
    }
    for (size_t id = 0; id < layout->num_tensors; id++)
        cr_assert_eq(covered[id], elements_to_cover(layout, kind, id), "kind %d, tensor %zu", kind,
                     id);
}

Test(staging, of_a_random_layout_covers_each_element_once_and_fits_its_slots) {
    for (int trial = 0; trial < 500; trial++) {
        gs_tensor tensors[MAX_RANDOM_TENSORS];
        gs_layout layout = random_layout(tensors);
        gs_staging_plan staging = staging_of(&layout);
        for (gs_transfer_kind kind = 0; kind < GS_TRANSFER_KINDS; kind++)
            check_kind(&layout, &staging, kind);
        gs_staging_plan_destroy(&staging);
    }
}

Test(staging, numbers_the_tiles_of_the_largest_reducer_without_wrapping) {
    const size_t half = (size_t)1 << 40;
    gs_tensor tensors[] = {{.count = half - 1, .dtype = GRADSYNC_BF16},
                           {.count = half - 1, .dtype = GRADSYNC_BF16},
                           {.count = 1, .dtype = GRADSYNC_BF16},
                           {.count = 1, .dtype = GRADSYNC_BF16}};
    gs_layout layout = layout_of((gradsync_reducer_config){0}, 2, tensors, COUNT(tensors));
    gs_staging_plan staging = staging_of(&layout);
    const gs_transfer *all = gs_all_transfers(&staging, GS_TRANSFER_ALL).begin;
    cr_assert_eq((uint64_t)all->tiles, 2 * half / GS_TILE + 2);
    cr_assert_eq((uint64_t)staging.segments[all->first_segment + 3].first_tile,
                 2 * half / GS_TILE + 1);
    gs_staging_plan_destroy(&staging);
}
