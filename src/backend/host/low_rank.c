#include "backend/host/exchanger.h"

static float *factors(const gs_host_exchanger *self, gs_buffer_id id) {
    return gs_buffer_address(&self->base, id);
}

/* Returns false if the tensor is sent whole. */
static bool find_matrix(const gs_host_exchanger *self, size_t id, gs_factored *matrix) {
    const gs_tensor *tensor = &self->work.layout->tensors[id];
    if (!gs_is_low_rank(tensor))
        return false;
    char *accumulator = gs_buffer_address(&self->base, GS_BUFFER_ACCUMULATOR);
    unsigned flags = gs_flags_of(self, self->step, id);
    *matrix =
        (gs_factored){.kernels = self->group->kernels,
                      .rows = tensor->matrix.rows,
                      .columns = tensor->matrix.columns,
                      .rank = self->work.layout->options.low_rank,
                      .values = self->work.sources[id].data,
                      .residual = (float *)(accumulator + tensor->accumulator_at),
                      .scale = gs_scale_for_low_rank(&self->step->params, self->weight),
                      .no_values = flags & GS_SOURCE_STALE,
                      .p = factors(self, GS_BUFFER_P) + tensor->matrix.p_at,
                      .q = factors(self, GS_BUFFER_Q) + tensor->matrix.q_at,
                      .own_q = factors(self, GS_BUFFER_OWN_Q) + tensor->matrix.q_at,
                      .warm_start = factors(self, GS_BUFFER_WARM_START) + tensor->matrix.q_at};
    return true;
}

static gs_span p_of(const void *list, size_t index) {
    const gs_members *members = list;
    gs_factored matrix;
    if (!find_matrix(members->exchanger, members->ids[index], &matrix))
        return (gs_span){0};
    return (gs_span){.data = (char *)matrix.p, .count = matrix.rows * matrix.rank};
}

static gs_span q_of(const void *list, size_t index) {
    const gs_members *members = list;
    gs_factored matrix;
    if (!find_matrix(members->exchanger, members->ids[index], &matrix))
        return (gs_span){0};
    return (gs_span){.data = (char *)matrix.q, .count = matrix.columns * matrix.rank};
}

/* Finds this rank's term of one factor of each matrix, and sums those over the ranks. */
static gradsync_status sum_factor(gs_host_exchanger *self, size_t bucket,
                                  void (*find)(const gs_factored *),
                                  gs_span (*factor)(const void *, size_t)) {
    gs_members members;
    gs_host_transfer transfer =
        gs_host_bucket_transfer(self, bucket, &self->step->entry, factor, &members);
    transfer.elements = 0;
    for (size_t index = 0; index < transfer.num_spans; index++) {
        gs_factored matrix;
        if (find_matrix(self, members.ids[index], &matrix))
            find(&matrix);
        transfer.elements += factor(&members, index).count;
    }
    return transfer.elements ? gs_host_transfer_run(&self->group->channel, &transfer) : GRADSYNC_OK;
}

gradsync_status gs_low_rank_reduce(gs_host_exchanger *exchanger, size_t bucket) {
    GS_TRY(sum_factor(exchanger, bucket, gs_matrix_find_p, p_of));
    return sum_factor(exchanger, bucket, gs_matrix_find_q, q_of);
}

/* The ranks take turns with the tiles, and then add up their squares. */
gradsync_status gs_low_rank_measure(gs_host_exchanger *exchanger) {
    const gs_layout *layout = exchanger->work.layout;
    gs_squares squares = {0}, excluded = {0};
    for (size_t id = 0; id < layout->num_tensors; id++) {
        gs_factored matrix;
        if (exchanger->used[id] && find_matrix(exchanger, id, &matrix))
            gs_matrix_add_squares(&matrix, (size_t)layout->rank, (size_t)layout->ranks,
                                  layout->tensors[id].excluded_from_norm ? &excluded : &squares);
    }
    squares.non_finite_tiles += excluded.non_finite_tiles;
    GS_TRY(gs_host_agree(exchanger->group, &exchanger->step->entry, GRADSYNC_SUM, &squares,
                         sizeof squares / sizeof(uint64_t), GRADSYNC_I64));
    for (int limb = 0; limb < GS_LIMBS; limb++)
        exchanger->summary.squares.limbs[limb] += squares.limbs[limb];
    exchanger->summary.squares.non_finite_tiles += squares.non_finite_tiles;
    return GRADSYNC_OK;
}

void gs_low_rank_apply(const gs_host_exchanger *exchanger) {
    for (size_t id = 0; id < exchanger->work.layout->num_tensors; id++) {
        gs_factored matrix;
        if (!find_matrix(exchanger, id, &matrix))
            continue;
        if (exchanger->used[id])
            gs_matrix_apply(&matrix);
        else
            memset(matrix.values, 0, matrix.rows * matrix.columns * sizeof(float));
    }
}
