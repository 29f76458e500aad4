#include "backend/host/kernels/kernels.h"

enum {
    /* This many independent sums are kept, so that a dot product vectorises without being
     * reordered. */
    PARTIAL_SUMS = 16
};

/* Neighbouring elements of one row, at most a tile of them. */
typedef struct run {
    size_t row, column, count;
} run;

/* Returns the run that starts at an element and ends before element `end` at the latest. */
static run run_at(const gs_factored *matrix, size_t element, size_t end) {
    size_t column = element % matrix->columns;
    return (run){element / matrix->columns, column,
                 gs_min(gs_min(GS_TILE, end - element), matrix->columns - column)};
}

static run first_run(const gs_factored *matrix) {
    return (run){0, 0, gs_min(GS_TILE, matrix->columns)};
}

static run next_run(const gs_factored *matrix, run part) {
    part.column += part.count;
    if (part.column == matrix->columns)
        part = (run){.row = part.row + 1};
    part.count = gs_min(GS_TILE, matrix->columns - part.column);
    return part;
}

static size_t start_of(const gs_factored *matrix, run part) {
    return part.row * matrix->columns + part.column;
}

static float dot(const float *a, const float *b, size_t count) {
    float sums[PARTIAL_SUMS] = {0}, total = 0;
    size_t i = 0;
    for (; i + PARTIAL_SUMS <= count; i += PARTIAL_SUMS)
        for (size_t j = 0; j < PARTIAL_SUMS; j++)
            sums[j] += a[i + j] * b[i + j];
    for (; i < count; i++)
        total += a[i] * b[i];
    for (size_t j = 0; j < PARTIAL_SUMS; j++)
        total += sums[j];
    return total;
}

static double wide_dot(const float *a, const float *b, size_t count) {
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += (double)a[i] * (double)b[i];
    return total;
}

static void add_multiple(float *restrict to, float factor, const float *restrict from,
                         size_t count) {
    for (size_t i = 0; i < count; i++)
        to[i] += factor * from[i];
}

static void divide(float *to, const float *from, double divisor, size_t count) {
    for (size_t i = 0; i < count; i++)
        to[i] = (float)(from[i] / divisor);
}

static void load_m(const gs_factored *matrix, run part, float *m) {
    size_t start = start_of(matrix, part);
    gs_cast cast = {.from = GRADSYNC_F32, .to = GRADSYNC_F32, .scale = matrix->scale};
    if (matrix->no_values)
        memset(m, 0, part.count * sizeof *m);
    else
        matrix->kernels->convert(&cast, m, matrix->values + start, NULL, part.count);
    add_multiple(m, 1, matrix->residual + start, part.count);
}

/* Adds a run of sign * P q^T. */
static void add_product(const gs_factored *matrix, float sign, const float *q, run part,
                        float *to) {
    for (size_t k = 0; k < matrix->rank; k++)
        add_multiple(to, sign * matrix->p[k * matrix->rows + part.row],
                     q + k * matrix->columns + part.column, part.count);
}

static void find_result(const gs_factored *matrix, run part, float *to) {
    memset(to, 0, part.count * sizeof *to);
    add_product(matrix, 1, matrix->q, part, to);
}

void gs_matrix_find_p(const gs_factored *matrix) {
    memset(matrix->p, 0, matrix->rows * matrix->rank * sizeof(float));
    float m[GS_TILE];
    for (run part = first_run(matrix); part.row < matrix->rows; part = next_run(matrix, part)) {
        load_m(matrix, part, m);
        for (size_t k = 0; k < matrix->rank; k++)
            matrix->p[k * matrix->rows + part.row] +=
                dot(m, matrix->warm_start + k * matrix->columns + part.column, part.count);
    }
}

/* One pass of Gram-Schmidt over column k. A column that is not finite becomes NaN, which the norm
 * then reports. */
static void orthogonalise(const gs_factored *matrix, size_t k) {
    size_t rows = matrix->rows;
    float *column = matrix->p + k * rows;
    double before = sqrt(wide_dot(column, column, rows));
    for (const float *earlier = matrix->p; earlier < column; earlier += rows)
        add_multiple(column, (float)-wide_dot(column, earlier, rows), earlier, rows);
    double after = sqrt(wide_dot(column, column, rows));
    if (after == 0 || after < before * GS_MIN_INDEPENDENT_SHARE)
        memset(column, 0, rows * sizeof *column);
    else
        divide(column, column, after, rows);
}

void gs_matrix_find_q(const gs_factored *matrix) {
    for (size_t k = 0; k < matrix->rank; k++) {
        orthogonalise(matrix, k);
        orthogonalise(matrix, k);
    }
    size_t bytes = matrix->columns * matrix->rank * sizeof(float);
    memset(matrix->own_q, 0, bytes);
    float m[GS_TILE];
    for (run part = first_run(matrix); part.row < matrix->rows; part = next_run(matrix, part)) {
        load_m(matrix, part, m);
        for (size_t k = 0; k < matrix->rank; k++)
            add_multiple(matrix->own_q + k * matrix->columns + part.column,
                         matrix->p[k * matrix->rows + part.row], m, part.count);
    }
    memcpy(matrix->q, matrix->own_q, bytes);
}

void gs_matrix_add_squares(const gs_factored *matrix, size_t first, size_t stride,
                           gs_squares *squares) {
    size_t count = matrix->rows * matrix->columns;
    float tile[GS_TILE];
    for (size_t start = first * GS_TILE; start < count; start += stride * GS_TILE) {
        size_t end = gs_min(count, start + GS_TILE);
        for (size_t element = start; element < end;) {
            run part = run_at(matrix, element, end);
            find_result(matrix, part, tile + (element - start));
            element += part.count;
        }
        gs_squares_add_tile(squares,
                            matrix->kernels->tile_squares(GRADSYNC_F32, tile, end - start));
    }
}

static void renew_warm_start(const gs_factored *matrix) {
    for (size_t at = 0; at < matrix->rank * matrix->columns; at += matrix->columns) {
        double length = sqrt(wide_dot(matrix->q + at, matrix->q + at, matrix->columns));
        if (length > 0)
            divide(matrix->warm_start + at, matrix->q + at, length, matrix->columns);
    }
}

void gs_matrix_apply(const gs_factored *matrix) {
    float buffer[GS_TILE];
    for (run part = first_run(matrix); part.row < matrix->rows; part = next_run(matrix, part)) {
        size_t start = start_of(matrix, part);
        load_m(matrix, part, buffer);
        add_product(matrix, -1, matrix->own_q, part, buffer);
        memcpy(matrix->residual + start, buffer, part.count * sizeof *buffer);
        find_result(matrix, part, matrix->values + start);
    }
    renew_warm_start(matrix);
}
