/* A reducer's options, tensors and buckets. */
#ifndef GRADSYNC_RULES_LAYOUT_H
#define GRADSYNC_RULES_LAYOUT_H

#include "base/dtype.h"

#include <gradsync/gradsync.h>

/* ---- Options --------------------------------------------------------------------------------- */

/* Checks the options and fills in the defaults. `config` may be NULL, older or newer. */
gradsync_status gs_options_resolve(const gradsync_reducer_config *config, int ranks, int machines,
                                   gradsync_reducer_config *options);

gradsync_status gs_options_check_tensor(const gradsync_reducer_config *options, const char *name,
                                        gradsync_dtype dtype);

/* Refuses a wire that would spoil weights. `evidence` names the call that shows the tensors to be
 * weights. */
gradsync_status gs_options_check_weights(const gradsync_reducer_config *options,
                                         const char *evidence);

/* NCCL cannot add blocks that have scales of their own. */
static inline bool gs_adds_in_rank_order(const gradsync_reducer_config *options) {
    return options->ordered || options->wire == GRADSYNC_WIRE_INT8;
}

enum {
    GS_MAX_LOW_RANK = 1024,
    GS_OPTIONS = 17
};

/* Option `index` as "name = value", for comparing ranks. */
void gs_options_describe(const gradsync_reducer_config *options, size_t index, char *text,
                         size_t capacity);

/* ---- The layout ------------------------------------------------------------------------------ */

/* A tensor that is sent at low rank, as P (rows x low_rank) times the transpose of Q (columns x
 * low_rank). The factors are F32, stored one column after another. */
typedef struct gs_matrix {
    uint64_t rows, columns; /* 0 for a tensor that is sent whole */
    uint64_t p_at, q_at;    /* element offsets among all P, and among all Q */
} gs_matrix;

typedef struct gs_tensor {
    char *name;
    size_t count;
    size_t rows; /* from set_rows, or 0 */
    gradsync_dtype dtype;
    uint32_t section; /* how often end_bucket came before it */
    bool excluded_from_norm;
    /* Set by gs_layout_arrange(). */
    size_t accumulator_at; /* byte offset in the accumulator; a multiple of 16 */
    gs_matrix matrix;
} gs_tensor;

/* What all ranks agreed on at commit: a reducer's options and tensors, without addresses. */
typedef struct gs_layout {
    gradsync_reducer_config options; /* with the defaults filled in */
    bool keeps_verdict;              /* the ranks may differ in this */
    bool holds_state;                /* with min_workers, a recovery has named one of its tensors */
    int rank, ranks;
    bool communicates; /* false on one rank, unless no_passthrough is set */
    gs_tensor *tensors;
    size_t num_tensors;
    uint32_t last_section; /* of the next tensor to be added */
    /* Set by gs_layout_arrange(). The accumulator is what a rank keeps from step to step: held
     * updates, or the residuals of low rank. With DiLoCo it receives the ranks' mean change. Its
     * elements have the type gs_dtype_for_sums(). */
    size_t accumulator_bytes;
    size_t p_count, q_count;
} gs_layout;

/* Picks the matrices that low rank shrinks, and gives tensors their offsets in the accumulator and
 * the factors. The offsets do not depend on the buckets. Matrices of one shape lie evenly spaced in
 * order of id, so that cuBLAS can batch them. */
gradsync_status gs_layout_arrange(gs_layout *layout);
/* The bytes that a tensor takes in the accumulator, if it has a place there, with padding. */
size_t gs_accumulator_bytes_of(const gs_tensor *tensor);

/* The most elements in one rank's shard. */
size_t gs_shard_stride(size_t count, int ranks);
/* The run that `rank` really has, which may be short or empty. */
void gs_shard_range(size_t count, int rank, int ranks, size_t *offset, size_t *length);
/* The elements of this rank's shard, and of the tensor's part of the accumulator. */
size_t gs_own_shard_count(const gs_layout *layout, const gs_tensor *tensor);
size_t gs_accumulator_count(const gs_layout *layout, const gs_tensor *tensor);

static inline size_t gs_tensor_bytes(const gs_tensor *tensor) {
    return tensor->count * gs_dtype_size(tensor->dtype);
}

static inline bool gs_is_low_rank(const gs_tensor *tensor) {
    return tensor->matrix.rows != 0;
}

/* DiLoCo's outer weights and velocities lie at the same offsets as the accumulator's elements. */
static inline bool gs_layout_is_diloco(const gs_layout *layout) {
    return layout->options.outer_rate > 0;
}

/* Low rank and DiLoCo must see non-finite elements, which would stay in their state for ever. */
static inline bool gs_layout_measures(const gs_layout *layout) {
    return layout->options.measure_norm || layout->options.wire == GRADSYNC_WIRE_LOW_RANK ||
           gs_layout_is_diloco(layout);
}

/* Every step is then reduced, and the accumulator holds the sums of this rank's shards. */
static inline bool gs_layout_holds_shards(const gs_layout *layout) {
    return layout->options.hold_updates && layout->options.separate_shards;
}

/* Whether the program has shown that it will gather, so that commit should prepare NCCL for it. */
static inline bool gs_layout_expects_gathers(const gs_layout *layout) {
    return layout->options.sharded || layout->last_section > 0;
}

static inline bool gs_layout_has_verdict(const gs_layout *layout) {
    return layout->keeps_verdict || layout->options.measure_norm || layout->options.defer_scale;
}

/* With either setting the header promises that a failed exchange leaves each element either as it
 * was or fully averaged. NCCL may then never write to a tensor. */
static inline bool gs_layout_stages_all(const gs_layout *layout) {
    return layout->options.in_place_bytes == SIZE_MAX || layout->holds_state;
}

/* ---- Buckets --------------------------------------------------------------------------------- */

typedef struct gs_bucket {
    const size_t *tensors; /* ids */
    size_t num_tensors;
    size_t bytes;
    gradsync_dtype dtype;
    uint32_t section; /* of all its tensors */
} gs_bucket;

/* Which tensors share a bucket, and the order in which buckets leave. */
typedef struct gs_plan {
    gs_bucket *buckets;
    size_t num_buckets;
    size_t *bucket_of; /* by tensor id */
    size_t *members;   /* the buckets' lists of ids, one after another */
} gs_plan;

/* `order` lists all ids as they are expected to become ready; NULL means by id. Buckets are
 * numbered as they would become complete in that order. */
gradsync_status gs_plan_create(const gs_layout *layout, const size_t *order, gs_plan *plan);
/* Also safe on a zeroed plan. */
void gs_plan_destroy(gs_plan *plan);

typedef struct gs_index_range {
    size_t begin, end;
} gs_index_range;

static inline bool gs_range_contains(gs_index_range range, size_t index) {
    return index >= range.begin && index < range.end;
}

/* The shortest run of buckets that holds these tensors. */
gs_index_range gs_plan_buckets_of(const gs_plan *plan, gs_index_range ids);

#endif
