/* The loops over elements. Every set of kernels gives the same bits, but for the payload of a NaN.
 * Buffers need only the alignment of their elements. An output may be one of the inputs if its type
 * is the same, and must not overlap them otherwise. */
#ifndef GRADSYNC_BACKEND_HOST_KERNELS_KERNELS_H
#define GRADSYNC_BACKEND_HOST_KERNELS_KERNELS_H

#include "model/arithmetic.h"

/* A scaled cast between floating-point types. Either both types are F64, or neither is. */
typedef struct gs_cast {
    gradsync_dtype from, to;
    gs_scale scale;
    /* A hint that this core writes the source next, so the source is prefetched for writing. */
    bool will_write_source;
} gs_cast;

/* Arrays of one type, to be combined element by element in this order. */
typedef struct gs_terms {
    const void *const *arrays;
    int count;
    gradsync_dtype dtype;
} gs_terms;

typedef struct gs_results {
    void *const *arrays;
    int count;
} gs_results;

typedef struct gs_kernels {
    void (*copy)(void *to, const void *from, size_t bytes, bool will_write_source);
    /* to = round(scale(from + held)). `held` is an accumulator, in the type of the sums, or NULL.
     */
    void (*convert)(const gs_cast *cast, void *to, const void *from, const void *held,
                    size_t count);
    /* Each of `results` gets round(scale(sum of the terms)), or round(clip(that)) unless `clip` is
     * NULL. */
    void (*sum)(const gs_terms *terms, const gs_scale *scale, const gs_scale *clip,
                const gs_results *results, size_t count);
    /* The sum of squares of one tile, of 1 to GS_TILE elements, as model/norm.h defines it. */
    double (*tile_squares)(gradsync_dtype dtype, const void *tile, size_t count);
} gs_kernels;

extern const gs_kernels gs_portable_kernels;

/* Computes the MIN or MAX of any type, ignoring NaN as NCCL does, or the wrapping SUM of integers.
 */
void gs_combine(const gs_terms *terms, gradsync_op op, void *to, size_t count);

/* Sums gs_element_checksum() over the elements. */
uint64_t gs_checksum(const void *data, size_t count, gradsync_dtype dtype);

#endif
