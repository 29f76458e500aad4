#include "backend/cuda/reducer/exchanger.h"

#include "backend/cuda/runtime/cublas.h"
#include "base/trace.h"

#include <stdlib.h>

/* Matrices of one shape and bucket that lie side by side, and so take one cuBLAS call. */
typedef struct gs_stack {
    const gs_tensor *first;
    size_t count;
} gs_stack;

typedef struct gs_low_rank {
    gs_cublas cublas;
    gs_stack *stacks;
    size_t *first_stack; /* by bucket, and one more */
} gs_low_rank;

typedef enum factor {
    FACTOR_P,
    FACTOR_Q
} factor;

gradsync_status gs_cuda_low_rank_open(gs_cuda_exchanger *self) {
    self->low_rank = calloc(1, sizeof *self->low_rank);
    if (!self->low_rank)
        return gs_out_of_memory("the state of low rank");
    GS_CUDA(gs_preload_low_rank());
    return gs_cublas_open(&self->low_rank->cublas);
}

void gs_cuda_low_rank_close(gs_cuda_exchanger *self) {
    if (!self->low_rank)
        return;
    gs_cublas_close(&self->low_rank->cublas);
    free(self->low_rank->stacks);
    free(self->low_rank->first_stack);
    free(self->low_rank);
}

static int by_place(const void *left, const void *right) {
    uint64_t a = ((const gs_stack *)left)->first->matrix.p_at;
    uint64_t b = ((const gs_stack *)right)->first->matrix.p_at;
    return (a > b) - (a < b);
}

static bool continues(const gs_stack *stack, const gs_matrix *next, uint64_t rank) {
    const gs_matrix *first = &stack->first->matrix;
    return next->rows == first->rows && next->columns == first->columns &&
           next->p_at == first->p_at + stack->count * first->rows * rank;
}

static size_t find_stacks(const gs_layout *layout, const gs_bucket *bucket, gs_stack *stacks) {
    size_t matrices = 0, count = 0;
    for (size_t i = 0; i < bucket->num_tensors; i++)
        if (gs_is_low_rank(&layout->tensors[bucket->tensors[i]]))
            stacks[matrices++] = (gs_stack){&layout->tensors[bucket->tensors[i]], 1};
    qsort(stacks, matrices, sizeof *stacks, by_place);
    for (size_t i = 0; i < matrices; i++) {
        const gs_matrix *next = &stacks[i].first->matrix;
        if (count > 0 && continues(&stacks[count - 1], next, layout->options.low_rank))
            stacks[count - 1].count++;
        else
            stacks[count++] = stacks[i];
    }
    return count;
}

gradsync_status gs_cuda_low_rank_plan(gs_cuda_exchanger *self) {
    gs_low_rank *low_rank = self->low_rank;
    const gs_plan *plan = self->work.plan;
    free(low_rank->stacks);
    free(low_rank->first_stack);
    low_rank->stacks = calloc(self->work.layout->num_tensors, sizeof(gs_stack));
    size_t *first = low_rank->first_stack = calloc(plan->num_buckets + 1, sizeof(size_t));
    if (!low_rank->stacks || !first)
        return gs_out_of_memory("the batches of matrices");
    for (size_t bucket = 0; bucket < plan->num_buckets; bucket++)
        first[bucket + 1] = first[bucket] + find_stacks(self->work.layout, &plan->buckets[bucket],
                                                        low_rank->stacks + first[bucket]);
    return gs_cublas_bind(&low_rank->cublas, self->group->streams.nccl,
                          gs_device_buffer(self, GS_BUFFER_WORKSPACE),
                          self->base.buffers.of[GS_BUFFER_WORKSPACE].bytes);
}

/* Without NCCL to sum them, this rank's terms of Q are the sum. */
static float *factors(const gs_cuda_exchanger *self, gs_buffer_id id) {
    bool is_sum = id == GS_BUFFER_OWN_Q && !self->work.layout->communicates;
    return gs_device_buffer(self, is_sum ? GS_BUFFER_Q : id);
}

static gs_operand factors_in(float *all, uint64_t at, uint64_t rows, uint32_t rank) {
    return (gs_operand){all + at, (int)rows, (int)rank, (long long)(rows * rank)};
}

/* To cuBLAS a row-major M is its own transpose. */
static gradsync_status multiply(gs_cuda_exchanger *self, const gs_stack *stack, factor wanted) {
    char *accumulator = gs_device_buffer(self, GS_BUFFER_ACCUMULATOR);
    const gs_matrix *matrix = &stack->first->matrix;
    uint32_t rank = self->work.layout->options.low_rank;
    gs_operand m = {(float *)(accumulator + stack->first->accumulator_at), (int)matrix->columns,
                    (int)matrix->rows,
                    (long long)(gs_accumulator_bytes_of(stack->first) / sizeof(float))};
    gs_operand p = factors_in(factors(self, GS_BUFFER_P), matrix->p_at, matrix->rows, rank);
    gs_operand q =
        factors_in(factors(self, wanted == FACTOR_P ? GS_BUFFER_WARM_START : GS_BUFFER_OWN_Q),
                   matrix->q_at, matrix->columns, rank);
    gs_cublas *cublas = &self->low_rank->cublas;
    return wanted == FACTOR_P ? gs_cublas_multiply(cublas, m, true, q, p, (int)stack->count)
                              : gs_cublas_multiply(cublas, m, false, p, q, (int)stack->count);
}

static gs_collective summing(const gs_cuda_exchanger *self, const gs_stack *stack, factor wanted) {
    const gs_matrix *matrix = &stack->first->matrix;
    size_t columns = stack->count * self->work.layout->options.low_rank;
    if (wanted == FACTOR_P)
        return gs_summing(factors(self, GS_BUFFER_P) + matrix->p_at, columns * matrix->rows,
                          GRADSYNC_F32);
    gs_collective sum = gs_summing(factors(self, GS_BUFFER_Q) + matrix->q_at,
                                   columns * matrix->columns, GRADSYNC_F32);
    /* The residual needs this rank's terms afterwards. */
    sum.terms = factors(self, GS_BUFFER_OWN_Q) + matrix->q_at;
    return sum;
}

static gradsync_status form_terms(gs_cuda_exchanger *self, size_t bucket, factor wanted) {
    const gs_low_rank *low_rank = self->low_rank;
    for (size_t i = low_rank->first_stack[bucket]; i < low_rank->first_stack[bucket + 1]; i++)
        GS_TRY(multiply(self, &low_rank->stacks[i], wanted));
    return GRADSYNC_OK;
}

static gradsync_status sum_terms(gs_cuda_exchanger *self, size_t bucket, factor wanted) {
    const gs_stack *first = self->low_rank->stacks + self->low_rank->first_stack[bucket];
    const gs_stack *end = self->low_rank->stacks + self->low_rank->first_stack[bucket + 1];
    if (first == end || !self->work.layout->communicates)
        return GRADSYNC_OK;
    gs_batch batch = gs_batch_open(&self->group->comm);
    for (const gs_stack *stack = first; stack < end; stack++)
        gs_batch_add(&batch, summing(self, stack, wanted));
    return gs_batch_launch(&batch);
}

static gradsync_status find_factor(gs_cuda_exchanger *self, size_t bucket, factor wanted) {
    GS_TRY(form_terms(self, bucket, wanted));
    return sum_terms(self, bucket, wanted);
}

static gradsync_status for_all_factors(gs_cuda_exchanger *self,
                                       gradsync_status (*work)(gs_cuda_exchanger *, size_t,
                                                               factor)) {
    for (size_t bucket = 0; bucket < self->work.plan->num_buckets; bucket++) {
        GS_TRY(work(self, bucket, FACTOR_P));
        GS_TRY(work(self, bucket, FACTOR_Q));
    }
    return GRADSYNC_OK;
}

gradsync_status gs_cuda_low_rank_warm_up_products(gs_cuda_exchanger *self) {
    return for_all_factors(self, form_terms);
}

gradsync_status gs_cuda_low_rank_warm_up_transfers(gs_cuda_exchanger *self) {
    return for_all_factors(self, sum_terms);
}

static gs_factoring factoring_of(const gs_cuda_exchanger *self, const gs_transfer *transfer) {
    gs_step_summary *summary = gs_device_buffer(self, GS_BUFFER_SUMMARY);
    gs_factoring factoring = {.tiles = gs_exchanger_tiles(self, transfer),
                              .scaling = self->scaling,
                              .rank = self->work.layout->options.low_rank,
                              .accumulator = gs_device_buffer(self, GS_BUFFER_ACCUMULATOR),
                              .p = factors(self, GS_BUFFER_P),
                              .q = factors(self, GS_BUFFER_Q),
                              .own_q = factors(self, GS_BUFFER_OWN_Q),
                              .warm_start = factors(self, GS_BUFFER_WARM_START),
                              .summary = summary,
                              .outcome = gs_device_buffer(self, GS_BUFFER_OUTCOME)};
    factoring.tiles.all_flags = self->step->all_flags;
    return factoring;
}

static gradsync_status reduce_matrices(gs_cuda_exchanger *self, size_t bucket,
                                       gs_factoring factoring, bool is_followed) {
    gs_streams *streams = &self->group->streams;
    GS_CUDA(gs_launch_swap_in(&factoring, streams->flatten));
    GS_TRY(gs_stream_wait(streams, streams->flatten, streams->nccl));
    GS_TRY(gs_timers_note(&self->timers, GS_MOMENT_SENT, bucket, bucket, streams->nccl));
    GS_TRY(find_factor(self, bucket, FACTOR_P));
    GS_CUDA(gs_launch_orthogonalise(&factoring, streams->nccl));
    GS_TRY(find_factor(self, bucket, FACTOR_Q));
    if (!is_followed)
        GS_TRY(gs_streams_launch_mark(
            gs_streams_mark(&self->pipeline.operation, streams->nccl, false), streams->nccl));
    return gs_timers_note(&self->timers, GS_MOMENT_DONE, bucket, bucket, streams->nccl);
}

gradsync_status gs_cuda_low_rank_reduce(gs_cuda_exchanger *self, size_t bucket, bool is_followed) {
    gs_transfers transfers = gs_transfers_of_bucket(&self->staging, GS_TRANSFER_MATRICES, bucket);
    if (transfers.begin == transfers.end)
        return GRADSYNC_OK;
    gs_trace_push(GS_TRACE_REDUCE, bucket, self->work.plan->buckets[bucket].bytes);
    gradsync_status status =
        reduce_matrices(self, bucket, factoring_of(self, transfers.begin), is_followed);
    gs_trace_pop();
    return status;
}

/* All tensors are F32, and so make one transfer. */
static gs_factoring factoring_of_all(const gs_cuda_exchanger *self) {
    return factoring_of(self, gs_all_transfers(&self->staging, GS_TRANSFER_ALL).begin);
}

gradsync_status gs_cuda_low_rank_measure(gs_cuda_exchanger *self) {
    gs_streams *streams = &self->group->streams;
    gs_factoring factoring = factoring_of_all(self);
    GS_TRY(gs_stream_wait(streams, streams->nccl, streams->unflatten));
    return GS_CUDA_STATUS(gs_launch_measure_product(&factoring, streams->unflatten));
}

gradsync_status gs_cuda_low_rank_apply(gs_cuda_exchanger *self) {
    gs_factoring factoring = factoring_of_all(self);
    GS_CUDA(gs_launch_swap_out(&factoring, self->group->streams.unflatten));
    return GS_CUDA_STATUS(gs_launch_renew_warm_start(&factoring, self->group->streams.unflatten));
}
