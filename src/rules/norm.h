/* The sum of squares, defined so that its bits depend on the values alone: not on alignment,
 * buckets, scheduling, the GPU model or the backend.
 *
 * A tensor (with `sharded`, a shard) is cut into tiles of GS_TILE elements, the last one padded
 * with zeros. In F64, element i of a tile adds its square to column i % GS_COLUMNS, in order of i;
 * then neighbouring columns are added in pairs, and those sums in pairs, until one is left. The
 * tiles' sums are added exactly, in fixed point, so that their order does not matter. */
#ifndef GRADSYNC_RULES_NORM_H
#define GRADSYNC_RULES_NORM_H

#include "base/portable.h"

#include <stdbool.h>

enum {
    GS_TILE = 1024,
    GS_COLUMNS = 256,
    /* Spans every F64, and leaves 31 bits of each limb for carries. */
    GS_LIMBS = 64,
    GS_LIMB_BITS = 33
};

/* Starts zeroed. Those of several threads or ranks combine by adding word to word. */
typedef struct gs_squares {
    uint64_t limbs[GS_LIMBS];
    uint64_t non_finite_tiles;
} gs_squares;

GS_PORTABLE bool gs_tile_is_finite(double tile_sum) {
    return (gs_double_bits(tile_sum) >> 52 & 0x7ff) != 0x7ff;
}

/* The place of a finite tile sum's lowest bit, counted from that of the smallest F64. */
GS_PORTABLE int gs_tile_position(double tile_sum) {
    int exponent = (int)(gs_double_bits(tile_sum) >> 52);
    return exponent ? exponent - 1 : 0;
}

/* What a finite tile sum adds to one limb. At most three limbs in a row get anything. */
GS_PORTABLE uint64_t gs_tile_limb(double tile_sum, int limb) {
    int position = gs_tile_position(tile_sum), shift = position - limb * GS_LIMB_BITS;
    uint64_t significand = gs_double_bits(tile_sum) - ((uint64_t)position << 52);
    if (shift >= GS_LIMB_BITS || shift <= -64)
        return 0;
    return (shift >= 0 ? significand << shift : significand >> -shift) &
           ((1ULL << GS_LIMB_BITS) - 1);
}

GS_PORTABLE void gs_squares_add_tile(gs_squares *squares, double tile_sum) {
    if (!gs_tile_is_finite(tile_sum)) {
        squares->non_finite_tiles++;
        return;
    }
    int first = gs_tile_position(tile_sum) / GS_LIMB_BITS;
    for (int limb = first; limb < first + 3; limb++)
        squares->limbs[limb] += gs_tile_limb(tile_sum, limb);
}

GS_PORTABLE double gs_squares_total(const gs_squares *squares) {
    double total = 0, unit = 0x1p1005; /* 2^(63 * 33 - 1074) */
    for (int limb = GS_LIMBS - 1; limb >= 0; limb--) {
        total += (double)squares->limbs[limb] * unit;
        unit *= 0x1p-33;
    }
    return total;
}

#endif
