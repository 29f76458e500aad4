/* The loops of WIRE_INT8, in plain C. Each set of kernels compiles them for its own processor. GCC
 * makes vectors of a loop only if its length is constant, so a short block is padded. */
#ifndef GRADSYNC_BACKEND_HOST_KERNELS_INT8_LOOPS_H
#define GRADSYNC_BACKEND_HOST_KERNELS_INT8_LOOPS_H

#include "rules/int8.h"

#include <stddef.h>

/* Returns the block's scale. */
static inline uint16_t gs_quantise_block(uint8_t *restrict bytes, const float *restrict values,
                                         uint32_t tile_seed, uint32_t first_quad) {
    uint32_t largest = 0, random[GS_INT8_BLOCK];
    for (size_t i = 0; i < GS_INT8_BLOCK; i++) {
        uint32_t magnitude = gs_magnitude_bits(values[i]);
        largest = magnitude > largest ? magnitude : largest;
    }
    for (size_t quad = 0; quad < GS_INT8_BLOCK / 4; quad++) {
        uint32_t word = gs_random_word(tile_seed, first_quad + (uint32_t)quad);
        random[4 * quad] = gs_random_bits(word, 0);
        random[4 * quad + 1] = gs_random_bits(word, 1);
        random[4 * quad + 2] = gs_random_bits(word, 2);
        random[4 * quad + 3] = gs_random_bits(word, 3);
    }
    uint32_t scale_bits = gs_int8_scale_bits(largest);
    float reciprocal = 1 / gs_int8_scale(scale_bits);
    for (size_t i = 0; i < GS_INT8_BLOCK; i++)
        bytes[i] = (uint8_t)(gs_int8_round(values[i], reciprocal, random[i]) >> 16);
    return (uint16_t)scale_bits;
}

static inline void gs_quantise_tile(void *restrict record, const float *restrict values,
                                    size_t count, uint32_t tile_seed) {
    uint16_t scales[GS_INT8_BLOCKS] = {0};
    uint8_t *bytes = (uint8_t *)record + GS_INT8_SCALES_BYTES;
    size_t first = 0;
    for (; count - first >= GS_INT8_BLOCK; first += GS_INT8_BLOCK)
        scales[first / GS_INT8_BLOCK] =
            gs_quantise_block(bytes + first, values + first, tile_seed, (uint32_t)first / 4);
    if (first < count) {
        float padded[GS_INT8_BLOCK] = {0};
        uint8_t last[GS_INT8_BLOCK];
        memcpy(padded, values + first, (count - first) * sizeof *values);
        scales[first / GS_INT8_BLOCK] =
            gs_quantise_block(last, padded, tile_seed, (uint32_t)first / 4);
        memcpy(bytes + first, last, gs_round_up(count - first, GS_INT8_PADDING));
    }
    memcpy(record, scales, sizeof scales);
}

static inline void gs_add_record(float *restrict sums, const void *restrict record, size_t count) {
    uint16_t scales[GS_INT8_BLOCKS];
    memcpy(scales, record, sizeof scales);
    const int8_t *bytes = (const int8_t *)record + GS_INT8_SCALES_BYTES;
    size_t first = 0;
    for (; count - first >= GS_INT8_BLOCK; first += GS_INT8_BLOCK) {
        float scale = gs_int8_scale(scales[first / GS_INT8_BLOCK]);
        for (size_t i = 0; i < GS_INT8_BLOCK; i++)
            sums[first + i] += (float)bytes[first + i] * scale;
    }
    for (size_t i = first; i < count; i++)
        sums[i] += (float)bytes[i] * gs_int8_scale(scales[first / GS_INT8_BLOCK]);
}

#endif
