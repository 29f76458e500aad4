#include "reference.h"

#include "backend/host/kernels/kernels.h"

#include <criterion/criterion.h>

enum {
    /* A row is longer than a tile, and tiles end within rows. */
    ROWS = 7,
    COLUMNS = GS_TILE + 77,
    COUNT = ROWS * COLUMNS,
    RANK = 3
};

static float values[COUNT], residual[COUNT], p[RANK * ROWS], q[RANK * COLUMNS],
    own_q[RANK * COLUMNS], warm_start[RANK * COLUMNS];

static float noise(uint64_t stream, uint64_t index) {
    return (float)(int64_t)gs_mix(stream, index) * 0x1p-63F;
}

static gs_factored random_matrix(void) {
    for (size_t i = 0; i < COUNT; i++) {
        values[i] = noise(1, i);
        residual[i] = noise(2, i);
    }
    for (size_t i = 0; i < RANK * COLUMNS; i++)
        warm_start[i] = noise(3, i);
    return (gs_factored){kernel_set(1),
                         ROWS,
                         COLUMNS,
                         RANK,
                         values,
                         residual,
                         gs_dividing_by(3),
                         .p = p,
                         .q = q,
                         .own_q = own_q,
                         .warm_start = warm_start};
}

/* One rank needs no all-reduce of the factors. Returns the sum of the result's squares. */
static double exchange(const gs_factored *matrix) {
    gs_squares squares = {0};
    gs_matrix_find_p(matrix);
    gs_matrix_find_q(matrix);
    gs_matrix_add_squares(matrix, 0, 2, &squares);
    gs_matrix_add_squares(matrix, 1, 2, &squares);
    gs_matrix_apply(matrix);
    return squares.non_finite_tiles ? NAN : gs_squares_total(&squares);
}

static double inner_product(const float *a, const float *b, size_t count) {
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += (double)a[i] * b[i];
    return total;
}

Test(matrix, result_and_residual_add_up_to_m_and_are_orthogonal) {
    gs_factored matrix = random_matrix();
    double squares = exchange(&matrix);
    for (size_t i = 0; i < COUNT; i++)
        cr_assert(fabsf(values[i] + residual[i] - (noise(1, i) / 3 + noise(2, i))) < 1e-5F);
    cr_assert(fabs(inner_product(values, residual, COUNT)) < 1e-5 * squares);
    cr_assert(fabs(inner_product(values, values, COUNT) - squares) < 1e-12 * squares);
    cr_assert(squares > inner_product(residual, residual, COUNT) / 2);
    for (size_t at = 0; at < RANK * COLUMNS; at += COLUMNS)
        cr_assert(fabs(inner_product(warm_start + at, warm_start + at, COLUMNS) - 1) < 1e-6);
}

Test(matrix, of_rank_one_arrives_whole_and_keeps_the_spare_warm_start) {
    gs_factored matrix = random_matrix();
    for (size_t i = 0; i < COUNT; i++) {
        residual[i] = noise(4, i / COLUMNS) * noise(5, i % COLUMNS);
        values[i] = NAN;
    }
    matrix.no_values = true;
    exchange(&matrix);
    for (size_t i = 0; i < COUNT; i++)
        cr_assert(fabsf(values[i] - noise(4, i / COLUMNS) * noise(5, i % COLUMNS)) < 1e-5F);
    for (size_t i = COLUMNS; i < RANK * COLUMNS; i++)
        cr_assert_eq(warm_start[i], noise(3, i));
}

Test(matrix, of_zeros_gives_zeros_and_keeps_its_warm_start) {
    gs_factored matrix = random_matrix();
    matrix.no_values = true;
    memset(residual, 0, sizeof residual);
    cr_assert_eq(exchange(&matrix), 0);
    for (size_t i = 0; i < COUNT; i++)
        cr_assert(values[i] == 0 && residual[i] == 0);
    for (size_t i = 0; i < RANK * COLUMNS; i++)
        cr_assert_eq(warm_start[i], noise(3, i));
}

Test(matrix, shows_one_infinite_element_in_its_squares) {
    gs_factored matrix = random_matrix();
    values[COUNT - 1] = INFINITY;
    cr_assert(isnan(exchange(&matrix)));
}
