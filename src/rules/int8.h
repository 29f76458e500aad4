/* The format and the arithmetic of WIRE_INT8, written once for the host and the kernels.
 *
 * A tensor, or with `sharded` each shard, is cut into tiles as the norm cuts it. A tile is sent as
 * a record: a 16-bit scale for each of its blocks, and then a signed byte for each element, padded
 * with zeros to a multiple of 16. An element's value is its byte times its block's scale.
 *
 * Each rank quantises what it contributes. The values are added in F32, in rank order. Unless the
 * result is a shard, that sum is quantised again, and every rank takes the result from those bytes.
 * Rounding is stochastic, and its random bits depend only on the step, the rank and the element. */
#ifndef GRADSYNC_RULES_INT8_H
#define GRADSYNC_RULES_INT8_H

#include "rules/norm.h"

enum {
    GS_INT8_BLOCK = 128,
    GS_INT8_BLOCKS = GS_TILE / GS_INT8_BLOCK,
    GS_INT8_SCALES_BYTES = GS_INT8_BLOCKS * sizeof(uint16_t),
    GS_INT8_RECORD_BYTES = GS_INT8_SCALES_BYTES + GS_TILE, /* of a whole tile */
    GS_INT8_PADDING = 16,
    /* In place of a rank, for the rounding of the sum. */
    GS_INT8_SUM = -1
};

/* The bytes of the records of `count` elements that start at a tile. */
GS_PORTABLE uint64_t gs_int8_bytes(uint64_t count) {
    return gs_divide_up(count, GS_TILE) * GS_INT8_SCALES_BYTES +
           gs_round_up(count, GS_INT8_PADDING);
}

/* ---- Scales ---------------------------------------------------------------------------------- */

/* Orders magnitudes as unsigned integers, with infinity and then NaN above all others. */
GS_PORTABLE uint32_t gs_magnitude_bits(float value) {
    return gs_float_bits(value) & 0x7fffffff;
}

/* A block's scale is a BF16, from the largest of its gs_magnitude_bits(). It is a little more than
 * that magnitude over 127, so that no rounding leaves a byte's range, and it is never subnormal, so
 * that it has a reciprocal. It is NaN if an element is not finite, and then so is every value. */
GS_PORTABLE uint32_t gs_int8_scale_bits(uint32_t largest) {
    if (largest >= 0x7f800000)
        return 0x7fc0;
    uint32_t bits = (gs_float_bits(gs_float_from_bits(largest) * 0x1.0205p-7F) + 0xffff) >> 16;
    return bits < 0x80 ? 0x80 : bits;
}

GS_PORTABLE float gs_int8_scale(uint32_t scale_bits) {
    return gs_float_from_bits(scale_bits << 16);
}

/* ---- Stochastic rounding --------------------------------------------------------------------- */

/* `step` counts all of the reducer's earlier steps. `rank` may be GS_INT8_SUM. */
GS_PORTABLE uint64_t gs_rounding_seed(uint64_t step, int rank) {
    return gs_mix(step, (uint32_t)rank);
}

/* `element` is the tile's first, counted in the whole tensor. */
GS_PORTABLE uint32_t gs_tile_seed(uint64_t seed, uint64_t tensor, uint64_t element) {
    return (uint32_t)gs_mix(seed + tensor, element);
}

/* Four neighbouring elements share one random word. A word is a permutation of the tile's seed,
 * and so is an odd multiple of it, so every element's 16 bits are uniform. */
GS_PORTABLE uint32_t gs_random_word(uint32_t tile_seed, uint32_t quad) {
    uint32_t x = tile_seed + quad * 0x9e3779b9;
    x = (x ^ x >> 16) * 0x7feb352d;
    return x ^ x >> 15;
}

GS_PORTABLE uint32_t gs_random_bits(uint32_t word, unsigned in_quad) {
    uint32_t multiplier = in_quad == 0   ? 0x846ca68b
                          : in_quad == 1 ? 0x9e3779b1
                          : in_quad == 2 ? 0xc2b2ae35
                                         : 0x27d4eb2f;
    return word * multiplier >> 16;
}

/* Returns the element's byte in bits 16 to 23. Adding 384 leaves 128 + value / scale in the
 * fraction, with 15 bits after the point. The random bits carry into the integer with a probability
 * of that remainder. Unlike a conversion to an integer, this runs at a GPU's full rate, and is
 * defined for a NaN. */
GS_PORTABLE uint32_t gs_int8_round(float value, float reciprocal_scale, uint32_t random_bits) {
    return gs_float_bits(value * reciprocal_scale + 384) * 2 + random_bits + (128U << 16);
}

#endif
