/* A reducer's tensors, and the buckets that they are planned into. */
#include "rules/layout.h"
#include "base/error.h"
#include "base/portable.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* ---- The layout ------------------------------------------------------------------------------ */

static bool shrinks(const gs_tensor *tensor, uint64_t low_rank) {
    if (tensor->rows == 0)
        return false;
    uint64_t rows = tensor->rows, columns = tensor->count / rows;
    /* cuBLAS takes its sizes as int. */
    return rows <= INT_MAX && columns <= INT_MAX && (rows + columns) * low_rank < tensor->count;
}

static int by_shape_then_id(const void *left, const void *right, void *tensors) {
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    const gs_tensor *x = (const gs_tensor *)tensors + a, *y = (const gs_tensor *)tensors + b;
    if (x->rows != y->rows)
        return x->rows < y->rows ? -1 : 1;
    if (x->count != y->count)
        return x->count < y->count ? -1 : 1;
    return (a > b) - (a < b);
}

size_t gs_accumulator_bytes_of(const gs_tensor *tensor) {
    return gs_round_up(tensor->count * gs_dtype_size(gs_dtype_for_sums(tensor->dtype)), 16);
}

static void place_accumulator(gs_layout *layout, gs_tensor *tensor) {
    tensor->accumulator_at = layout->accumulator_bytes;
    gs_tensor held = {.count = gs_accumulator_count(layout, tensor), .dtype = tensor->dtype};
    layout->accumulator_bytes += gs_accumulator_bytes_of(&held);
}

static gradsync_status place_matrices(gs_layout *layout) {
    uint64_t low_rank = layout->options.low_rank;
    size_t *ids = malloc((layout->num_tensors + 1) * sizeof *ids), count = 0;
    if (!ids)
        return gs_out_of_memory("the list of matrices");
    for (size_t id = 0; id < layout->num_tensors; id++)
        if (shrinks(&layout->tensors[id], low_rank))
            ids[count++] = id;
    qsort_r(ids, count, sizeof *ids, by_shape_then_id, layout->tensors);
    for (size_t i = 0; i < count; i++) {
        gs_tensor *tensor = &layout->tensors[ids[i]];
        tensor->matrix = (gs_matrix){tensor->rows, tensor->count / tensor->rows, layout->p_count,
                                     layout->q_count};
        layout->p_count += tensor->matrix.rows * low_rank;
        layout->q_count += tensor->matrix.columns * low_rank;
        place_accumulator(layout, tensor);
    }
    free(ids);
    return GRADSYNC_OK;
}

gradsync_status gs_layout_arrange(gs_layout *layout) {
    layout->accumulator_bytes = layout->p_count = layout->q_count = 0;
    if (layout->options.wire == GRADSYNC_WIRE_LOW_RANK)
        return place_matrices(layout);
    if (layout->options.hold_updates || gs_layout_is_diloco(layout))
        for (size_t id = 0; id < layout->num_tensors; id++)
            place_accumulator(layout, &layout->tensors[id]);
    return GRADSYNC_OK;
}

size_t gs_shard_stride(size_t count, int ranks) {
    return gs_divide_up(count, (uint64_t)ranks);
}

void gs_shard_range(size_t count, int rank, int ranks, size_t *offset, size_t *length) {
    size_t stride = gs_shard_stride(count, ranks);
    *offset = gs_min(count, stride * (size_t)rank);
    *length = gs_min(stride, count - *offset);
}

size_t gs_own_shard_count(const gs_layout *layout, const gs_tensor *tensor) {
    size_t offset, count;
    gs_shard_range(tensor->count, layout->rank, layout->ranks, &offset, &count);
    return count;
}

size_t gs_accumulator_count(const gs_layout *layout, const gs_tensor *tensor) {
    return gs_layout_holds_shards(layout) ? gs_own_shard_count(layout, tensor) : tensor->count;
}

/* ---- Buckets --------------------------------------------------------------------------------- */

/* Walking backwards meets each bucket first at the tensor that completes it. */
static void number_by_completion(const gs_layout *layout, const size_t *order, gs_plan *plan) {
    size_t current[GS_FLOAT_DTYPES] = {0}, number[GS_FLOAT_DTYPES] = {0};
    size_t next = plan->num_buckets;
    for (size_t position = layout->num_tensors; position-- > 0;) {
        size_t id = order ? order[position] : position;
        gradsync_dtype dtype = layout->tensors[id].dtype;
        if (current[dtype] != plan->bucket_of[id]) {
            current[dtype] = plan->bucket_of[id];
            number[dtype] = --next;
        }
        plan->bucket_of[id] = number[dtype];
    }
}

/* One bucket per dtype is open at a time. Buckets are labelled from 1 as they open. */
static void assign_buckets(const gs_layout *layout, const size_t *order, gs_plan *plan) {
    size_t open[GS_FLOAT_DTYPES] = {0}, filled[GS_FLOAT_DTYPES] = {0};
    uint32_t section = 0;
    for (size_t position = 0; position < layout->num_tensors; position++) {
        size_t id = order ? order[position] : position;
        gradsync_dtype dtype = layout->tensors[id].dtype;
        size_t bytes = gs_tensor_bytes(&layout->tensors[id]);
        if (layout->tensors[id].section != section)
            memset(open, 0, sizeof open);
        section = layout->tensors[id].section;
        bool overflows =
            bytes > 0 && filled[dtype] > 0 && filled[dtype] + bytes > layout->options.bucket_bytes;
        if (!open[dtype] || overflows) {
            open[dtype] = ++plan->num_buckets;
            filled[dtype] = 0;
        }
        filled[dtype] += bytes;
        plan->bucket_of[id] = open[dtype];
    }
}

static void list_members(const gs_layout *layout, const size_t *order, gs_plan *plan) {
    for (size_t id = 0; id < layout->num_tensors; id++)
        plan->buckets[plan->bucket_of[id]].num_tensors++;
    const size_t *next = plan->members;
    for (gs_bucket *bucket = plan->buckets; bucket < plan->buckets + plan->num_buckets; bucket++) {
        bucket->tensors = next;
        next += bucket->num_tensors;
        bucket->num_tensors = 0;
    }
    for (size_t position = 0; position < layout->num_tensors; position++) {
        size_t id = order ? order[position] : position;
        gs_bucket *bucket = &plan->buckets[plan->bucket_of[id]];
        plan->members[bucket->tensors - plan->members + bucket->num_tensors++] = id;
        bucket->dtype = layout->tensors[id].dtype;
        bucket->section = layout->tensors[id].section;
        bucket->bytes += gs_tensor_bytes(&layout->tensors[id]);
    }
}

gradsync_status gs_plan_create(const gs_layout *layout, const size_t *order, gs_plan *plan) {
    *plan = (gs_plan){.bucket_of = calloc(layout->num_tensors + 1, sizeof(size_t)),
                      .members = calloc(layout->num_tensors + 1, sizeof(size_t))};
    if (plan->bucket_of && plan->members) {
        assign_buckets(layout, order, plan);
        plan->buckets = calloc(plan->num_buckets + 1, sizeof *plan->buckets);
    }
    if (!plan->bucket_of || !plan->buckets) {
        gs_plan_destroy(plan);
        return gs_out_of_memory("the bucket plan");
    }
    number_by_completion(layout, order, plan);
    list_members(layout, order, plan);
    return GRADSYNC_OK;
}

gs_index_range gs_plan_buckets_of(const gs_plan *plan, gs_index_range ids) {
    gs_index_range buckets = {ids.begin < ids.end ? SIZE_MAX : 0, 0};
    for (size_t id = ids.begin; id < ids.end; id++) {
        buckets.begin = gs_min(buckets.begin, plan->bucket_of[id]);
        buckets.end = gs_max(buckets.end, plan->bucket_of[id] + 1);
    }
    return buckets;
}

void gs_plan_destroy(gs_plan *plan) {
    free(plan->buckets);
    free(plan->bucket_of);
    free(plan->members);
    *plan = (gs_plan){0};
}
