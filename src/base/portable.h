/* For arithmetic that the host and the kernels must do alike, and so take from one header. */
#ifndef GRADSYNC_BASE_PORTABLE_H
#define GRADSYNC_BASE_PORTABLE_H

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define GS_PORTABLE static __host__ __device__ __forceinline__
#else
#define GS_PORTABLE static inline
#endif

GS_PORTABLE uint64_t gs_min(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

GS_PORTABLE uint64_t gs_max(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

GS_PORTABLE uint64_t gs_divide_up(uint64_t value, uint64_t divisor) {
    return value / divisor + (value % divisor != 0);
}

GS_PORTABLE uint64_t gs_round_up(uint64_t value, uint64_t multiple) {
    return gs_divide_up(value, multiple) * multiple;
}

GS_PORTABLE uint32_t gs_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

GS_PORTABLE float gs_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

GS_PORTABLE uint64_t gs_double_bits(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

GS_PORTABLE double gs_double_from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Folds a word into a hash. For a given hash, different words give different results. */
GS_PORTABLE uint64_t gs_mix(uint64_t hash, uint64_t word) {
    uint64_t x = (hash + 1) * 0x9e3779b97f4a7c15ULL ^ word;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
    return x ^ x >> 31;
}

#endif
