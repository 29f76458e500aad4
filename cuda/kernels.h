/* The kernels, each behind a C function that queues it. Pointers are the device's. */
#ifndef GRADSYNC_CUDA_KERNELS_H
#define GRADSYNC_CUDA_KERNELS_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "rules/stages.h"
#include "rules/staging.h"

/* Each loads one file's kernels now, since a first launch may wait for the whole device. */
cudaError_t gs_preload_moves(void);
cudaError_t gs_preload_bookkeeping(void);
cudaError_t gs_preload_low_rank(void);
cudaError_t gs_preload_array_checksum(void);
cudaError_t gs_preload_outer_step(void);

/* A word of `sources` is a tensor's address, with its GS_SOURCE flags in the top bits. */
enum {
    GS_FLAGS_SHIFT = 61
};

/* How a kernel tells the host that the GPU has reached it: it writes `value` to a word of mapped
 * memory, or adds 1 to the word if `value` is 0. */
typedef struct gs_progress_mark {
    uint64_t *word; /* NULL for none */
    uint64_t value;
} gs_progress_mark;

/* All that a kernel needs to compute a step's scales. */
typedef struct gs_scaling {
    gs_scale_params params;
    /* The weight of all ranks is `known` plus these, in this order. */
    double known;
    const double *weights;
    int32_t num_weights;
} gs_scaling;

/* `count` tiles of a transfer from `first` on, in `num_parts` of its `parts` parts. */
typedef struct gs_tiles {
    const gs_segment *segments;
    const gs_tensor *tensors;
    const uint64_t *sources;
    /* NULL, unless the one part lies in separate shards. Each word is the address at which the
     * whole tensor would start, modulo 2^64. */
    const uint64_t *shards;
    uint32_t num_segments, first, count;
    uint32_t first_id, end_id; /* the tiles of other tensors are skipped */
    int32_t parts, first_part, num_parts;
    uint32_t all_flags; /* as if set on every source */
    gradsync_dtype dtype;
} gs_tiles;

/* ---- moves.cu -------------------------------------------------------------------------------- */

/* What a move reads. Flatten's input is the tensors, and unflatten's is the ranks' sum. */
typedef enum gs_move_source {
    GS_READ_INPUT,        /* whatever the sources' flags say */
    GS_READ_CONTRIBUTION, /* flatten only: the input as the flags say, which the next two obey too
                           */
    GS_READ_PLUS_HELD,    /* the input plus `operand` */
    GS_READ_OUTER_CHANGE  /* flatten only: `operand` minus the input, times `factor` */
} gs_move_source;

typedef enum gs_move_destination {
    GS_WRITE_OUTPUT, /* flatten's is staging, and unflatten's is the tensors or their shards */
    GS_WRITE_SUMS
} gs_move_destination;

typedef enum gs_move_scale {
    GS_BY_FACTOR,
    GS_BY_SCALING /* flatten applies gs_scale_before(), and unflatten gs_scale_after() */
} gs_move_scale;

/* What the kernels need for WIRE_INT8. */
typedef struct gs_records {
    gs_shares shares; /* zero on any other wire */
    int32_t rank;
    /* The copies of each record to add up, or 0 to read the one in staging. That one is this rank's
     * term, and `others` has a share for each rank. */
    int32_t terms;
    const char *others;
    uint64_t step; /* as the host has counted */
    const gs_graph_steps *graph_steps;
} gs_records;

/* A copy between tensors and staging, which may cast and scale. */
typedef struct gs_move {
    gs_tiles tiles;
    gs_move_source source;
    gs_move_destination destination;
    gs_move_scale scale;
    gradsync_dtype wire;
    char *staging;
    uint64_t part_bytes;
    gs_records records;
    double factor;
    gs_scaling scaling;
    /* Both are laid out as the accumulator is. */
    const char *operand;
    char *sums;
    /* For unflatten. */
    gs_squares *squares;    /* receives the results' squares, or is NULL */
    const uint64_t *failed; /* NULL, or a word of device memory: if set, nothing is written */
    gs_progress_mark mark;
} gs_move;

/* Fills staging. Of the tensors that go in place it zeroes the stale, or fills in the shards. */
cudaError_t gs_launch_flatten(const gs_move *move, cudaStream_t stream);
/* Empties staging, and scales the tensors that went in place, into their shards if any. */
cudaError_t gs_launch_unflatten(const gs_move *move, cudaStream_t stream);

/* Adds arrays in order, and leaves the result in the `own` one. */
typedef struct gs_sum {
    char *data;         /* array number `own` */
    const char *others; /* array number i starts i array lengths from here */
    uint64_t count;
    int32_t terms, own;
    gradsync_dtype dtype;
    bool by_scaling; /* scale as `scaling` says, and do not divide by `divisor` */
    double divisor;
    gs_scaling scaling;
    gs_progress_mark mark;
} gs_sum;

cudaError_t gs_launch_sum(const gs_sum *sum, cudaStream_t stream);
/* The same for the records of the move's tiles, whose sum it quantises. */
cudaError_t gs_launch_sum_records(const gs_move *move, cudaStream_t stream);

/* Applies outcome->clip to at most one transfer of each dtype, in one part of each. */
cudaError_t gs_launch_clip(const gs_tiles *transfers, int num_transfers, const gs_outcome *outcome,
                           cudaStream_t stream);
/* Adds to a checksum per tensor. */
cudaError_t gs_launch_checksums(const gs_tiles *tiles, uint64_t *checksums, cudaStream_t stream);

/* ---- array_checksum.cu ----------------------------------------------------------------------- */

/* Adds to `checksum`. Elements have 1, 2, 4 or 8 bytes, and there is at least one. */
cudaError_t gs_launch_array_checksum(const void *data, uint64_t count, uint64_t element_bytes,
                                     uint64_t *checksum, cudaStream_t stream);

/* ---- bookkeeping.cu -------------------------------------------------------------------------- */

/* A patch overwrites words of an array. It is passed by value, so that the host keeps no buffer
 * that it would have to wait for. */
enum {
    GS_PATCH_WORDS = 336 /* fills 4 KiB of kernel parameters */
};

typedef struct gs_patch {
    uint64_t values[GS_PATCH_WORDS];
    uint32_t indices[GS_PATCH_WORDS];
    uint32_t count;
} gs_patch;

cudaError_t gs_launch_patch(uint64_t *words, const gs_patch *patch, cudaStream_t stream);
cudaError_t gs_launch_mark(gs_progress_mark mark, cudaStream_t stream);

/* A step's result, in mapped host memory. Unless all_used is set, the counts that
 * gs_unused_words() describes follow it. */
typedef struct gs_step_report {
    gs_outcome outcome;
    uint64_t replays;
    uint64_t all_used;
    gs_failed_steps failed;
} gs_step_report;

/* What gs_finish_args holds for a reducer's own group, but for its model_group. */
typedef struct gs_model_args {
    gs_model_summary *summary; /* NULL without one */
    uint64_t hash;
    int32_t ranks;
    const uint64_t *failed;
    uint64_t *disagreed;
} gs_model_args;

typedef struct gs_finish_args {
    gs_step_summary *summary;
    const uint64_t *sources;
    uint32_t num_tensors, all_flags;
    uint64_t hash;
    bool skip, has_unused, captured;
    gs_counters before;
    gs_graph_steps *graph_steps; /* or NULL */
    uint64_t host_steps;         /* for `graph_steps`, unless the step is captured */
    gs_scaling scaling;
    const uint64_t *failed;
    uint64_t *disagreed;
    gs_outcome *outcome;
    gradsync_verdict *verdict; /* or NULL */
    gs_step_report *report;
    gs_model_args model;
    gs_progress_mark mark;
} gs_finish_args;

/* Fills in this rank's summary. */
cudaError_t gs_launch_summarise(const gs_finish_args *args, cudaStream_t stream);
/* Fills in this part's share of the model's summary, from the summed summary. */
cudaError_t gs_launch_summarise_part(const gs_finish_args *args, cudaStream_t stream);
/* Decides from the summed summary, and zeroes the squares for the next step. */
cudaError_t gs_launch_decide(const gs_finish_args *args, cudaStream_t stream);

/* ---- outer_step.cu --------------------------------------------------------------------------- */

typedef struct gs_outer_step {
    gs_tiles tiles;
    double rate, momentum;
    const char *changes;
    char *velocities, *outer_weights;
    const gs_outcome *outcome;
} gs_outer_step;

/* Implements GS_STAGE_OUTER_STEP for the tensors of one dtype. It writes nothing after a failure.
 */
cudaError_t gs_launch_outer_step(const gs_outer_step *step, cudaStream_t stream);

/* ---- low_rank.cu ----------------------------------------------------------------------------- */

/* The arguments of the low-rank kernels, which skip tensors that are sent whole. */
typedef struct gs_factoring {
    gs_tiles tiles;
    gs_scaling scaling;
    uint32_t rank;
    char *accumulator;
    float *p, *q, *own_q, *warm_start;
    gs_step_summary *summary;
    const gs_outcome *outcome;
} gs_factoring;

/* Leaves M, the scaled gradient plus the residual, in the accumulator, where matrices of one shape
 * are evenly spaced for cuBLAS. The old residual waits in the tensor until the step is decided. */
cudaError_t gs_launch_swap_in(const gs_factoring *factoring, cudaStream_t stream);
cudaError_t gs_launch_orthogonalise(const gs_factoring *factoring, cudaStream_t stream);
/* Adds the squares of P Q^T to the summed summary, without storing the product. */
cudaError_t gs_launch_measure_product(const gs_factoring *factoring, cudaStream_t stream);
/* Stores the results and the new residuals, or puts the old residuals back. */
cudaError_t gs_launch_swap_out(const gs_factoring *factoring, cudaStream_t stream);
cudaError_t gs_launch_renew_warm_start(const gs_factoring *factoring, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
