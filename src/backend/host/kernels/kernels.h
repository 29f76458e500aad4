/* The host backend's loops. */
#ifndef GRADSYNC_BACKEND_HOST_KERNELS_KERNELS_H
#define GRADSYNC_BACKEND_HOST_KERNELS_KERNELS_H

#include "rules/arithmetic.h"

/* ---- Elements -------------------------------------------------------------------------------- */

/* The loops over elements. Every set of kernels gives the same bits, but for the payload of a NaN.
 * Buffers need only the alignment of their elements. An output may be one of the inputs if its type
 * is the same, and must not overlap them otherwise. */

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
    /* The sum of squares of one tile, of 1 to GS_TILE elements, as rules/norm.h defines it. */
    double (*tile_squares)(gradsync_dtype dtype, const void *tile, size_t count);
    /* These write one record of rules/int8.h, and add one to a tile. The two may not overlap. */
    void (*quantise)(void *record, const float *tile, size_t count, uint32_t tile_seed);
    void (*add_record)(float *tile, const void *record, size_t count);
} gs_kernels;

extern const gs_kernels gs_portable_kernels;

/* Computes the MIN or MAX of any type, ignoring NaN as NCCL does, or the wrapping SUM of integers.
 */
void gs_combine(const gs_terms *terms, gradsync_op op, void *to, size_t count);

/* Sums gs_element_checksum() over the elements. */
uint64_t gs_checksum(const void *data, size_t count, gradsync_dtype dtype);

/* ---- Matrices -------------------------------------------------------------------------------- */

/* Low-rank compression (PowerSGD) of one matrix. M, which is scaled(values) + residual, is never
 * stored, so that the values and the residual stay untouched until it is known whether the step is
 * applied. */

/* Values and residual are row-major. The factors are stored one column after another. */
typedef struct gs_factored {
    const gs_kernels *kernels;
    size_t rows, columns, rank;
    float *values, *residual;
    gs_scale scale;
    bool no_values; /* the values are not read, and count as zeros */
    float *p, *q, *own_q, *warm_start;
} gs_factored;

/* P = M times the warm start. */
void gs_matrix_find_p(const gs_factored *matrix);
/* Makes the columns of P orthonormal, or zero. Then Q and own_q are both M^T P. */
void gs_matrix_find_q(const gs_factored *matrix);
/* Adds the squares of every `stride`-th tile of P Q^T, from tile `first` on. */
void gs_matrix_add_squares(const gs_factored *matrix, size_t first, size_t stride,
                           gs_squares *squares);
/* The values become P Q^T, the residual M - P own_q^T, and Q the next warm start. */
void gs_matrix_apply(const gs_factored *matrix);

/* ---- The processor --------------------------------------------------------------------------- */

/* What depends on the processor's architecture. The build picks one implementation. */

const gs_kernels *gs_fastest_kernels(void);

/* Pauses for one iteration of a spin wait. */
void gs_processor_relax(void);

/* A program built with -ffast-math flushes subnormals to zero, which would make results depend on
 * the thread that computes them. This switches to the IEEE defaults and returns the old mode. */
unsigned gs_float_mode_enter(void);
void gs_float_mode_leave(unsigned mode);

/* ---- AVX2 ------------------------------------------------------------------------------------ */

/* These kernels need AVX2, FMA and F16C. */
extern const gs_kernels gs_avx2_kernels;

#endif
