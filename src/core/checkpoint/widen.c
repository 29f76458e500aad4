/* Widening F16 and BF16 for a load. It works on the bits, so that subnormal numbers and NaNs come
 * through whatever floating-point mode the program has set. */
#include "core/checkpoint/checkpoint.h"

#include <string.h>

typedef struct format {
    int bits, fraction_bits;
} format;

static const format f16 = {16, 10}, bf16 = {16, 7}, f32 = {32, 23}, f64 = {64, 52};

static inline int top_exponent(format of) {
    return (1 << (of.bits - 1 - of.fraction_bits)) - 1;
}

static inline uint64_t widen(uint16_t bits, format from, format to) {
    uint64_t one = (uint64_t)1 << from.fraction_bits, fraction = bits & (one - 1);
    int exponent = (bits & 0x7fff) >> from.fraction_bits;
    int bias_gap = top_exponent(to) / 2 - top_exponent(from) / 2;
    if (exponent == top_exponent(from)) {
        exponent = top_exponent(to);
    } else if (exponent > 0) {
        exponent += bias_gap;
    } else if (fraction > 0 && bias_gap > 0) {
        for (exponent = bias_gap + 1; fraction < one; exponent--)
            fraction <<= 1;
        fraction -= one;
    }
    return (uint64_t)(bits >> 15) << (to.bits - 1) | (uint64_t)exponent << to.fraction_bits |
           fraction << (to.fraction_bits - from.fraction_bits);
}

/* It runs backwards, so that no element is overwritten before it has been read. */
__attribute__((always_inline)) static inline void widen_all(char *bytes, size_t count, format from,
                                                            format to) {
    size_t size = (size_t)to.bits / 8;
    for (size_t i = count; i-- > 0;) {
        uint16_t narrow;
        memcpy(&narrow, bytes + i * sizeof narrow, sizeof narrow);
        uint64_t wide = widen(narrow, from, to);
        memcpy(bytes + i * size, &wide, size);
    }
}

bool gs_widens(gradsync_dtype from, gradsync_dtype to) {
    return (from == GRADSYNC_F16 || from == GRADSYNC_BF16) &&
           (to == GRADSYNC_F32 || to == GRADSYNC_F64);
}

void gs_widen(char *bytes, size_t count, gradsync_dtype from, gradsync_dtype to) {
    if (from == GRADSYNC_BF16 && to == GRADSYNC_F32)
        widen_all(bytes, count, bf16, f32);
    else if (from == GRADSYNC_BF16)
        widen_all(bytes, count, bf16, f64);
    else if (to == GRADSYNC_F32)
        widen_all(bytes, count, f16, f32);
    else
        widen_all(bytes, count, f16, f64);
}
