/* F16 and BF16 in plain C. Rounding is to nearest even, and a NaN stays a NaN. */
#ifndef GRADSYNC_BACKEND_HOST_KERNELS_HALF_H
#define GRADSYNC_BACKEND_HOST_KERNELS_HALF_H

#include "base/portable.h"

/* Rounds away the low bits of a number. If the fraction overflows, the exponent rises, as it
 * should. */
static inline uint32_t gs_shift_to_nearest_even(uint32_t bits, int shift) {
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline float gs_from_bf16(uint16_t bits) {
    return gs_float_from_bits((uint32_t)bits << 16);
}

static inline uint16_t gs_to_bf16(float value) {
    uint32_t bits = gs_float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)gs_shift_to_nearest_even(bits, 16);
}

enum {
    GS_F16_BIAS_GAP = (127 - 15) << 23
};

static inline float gs_from_f16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = bits & 0x7fff;
    if (magnitude < 0x400)
        return gs_float_from_bits(sign | gs_float_bits((float)magnitude * 0x1p-24F));
    uint32_t gap = magnitude < 0x7c00 ? GS_F16_BIAS_GAP : 2 * GS_F16_BIAS_GAP;
    return gs_float_from_bits(sign | ((magnitude << 13) + gap));
}

static inline uint16_t gs_to_f16(float value) {
    uint32_t bits = gs_float_bits(value), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return (uint16_t)(sign | 0x7e00 | (magnitude >> 13 & 0x3ff));
    if (magnitude >= gs_float_bits(65520))
        return (uint16_t)(sign | 0x7c00);
    if (magnitude >= gs_float_bits(0x1p-14F))
        return (uint16_t)(sign | gs_shift_to_nearest_even(magnitude - GS_F16_BIAS_GAP, 13));
    /* The last place of 0.5 in F32 is the step of the F16 subnormals, so the addition rounds. */
    float rounded = gs_float_from_bits(magnitude) + 0.5F;
    return (uint16_t)(sign | (gs_float_bits(rounded) - gs_float_bits(0.5F)));
}

#endif
