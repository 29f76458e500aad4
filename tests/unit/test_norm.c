#include "fixture.h"
#include "rules/norm.h"

#include <float.h>
#include <math.h>

static gs_squares squares_of(const double *tiles, size_t count) {
    gs_squares squares = {0};
    for (size_t i = 0; i < count; i++)
        gs_squares_add_tile(&squares, tiles[i]);
    return squares;
}

static double total_of(const double *tiles, size_t count) {
    gs_squares squares = squares_of(tiles, count);
    return gs_squares_total(&squares);
}

Test(norm, gives_back_one_tile_sum_of_any_size) {
    for (int exponent = -1074; exponent <= 1023; exponent++) {
        double sums[] = {ldexp(1, exponent), ldexp(2 - DBL_EPSILON, exponent)};
        cr_assert_eq(total_of(&sums[0], 1), sums[0], "2^%d", exponent);
        cr_assert_eq(total_of(&sums[1], 1), sums[1], "below 2^%d", exponent + 1);
    }
    cr_assert_eq(total_of((double[]){0}, 1), 0);
}

Test(norm, keeps_small_tiles_that_a_running_sum_would_drop) {
    double tiles[1 + 4096] = {0x1p60};
    for (size_t i = 1; i < COUNT(tiles); i++)
        tiles[i] = 1;
    cr_assert_eq(total_of(tiles, COUNT(tiles)), 0x1p60 + 4096);
}

Test(norm, has_the_same_bits_however_the_tiles_are_shared_out) {
    double tiles[1000];
    long double reference = 0;
    gs_squares ranks[3] = {0}, sum = {0};
    for (size_t i = COUNT(tiles); i-- > 0;) {
        tiles[i] = ldexp((double)random_below(1ULL << 53), (int)random_below(60) - 100);
        reference += tiles[i];
        gs_squares_add_tile(&ranks[random_below(COUNT(ranks))], tiles[i]);
    }
    for (size_t rank = 0; rank < COUNT(ranks); rank++)
        for (int limb = 0; limb < GS_LIMBS; limb++)
            sum.limbs[limb] += ranks[rank].limbs[limb];
    double total = total_of(tiles, COUNT(tiles));
    cr_assert_eq(gs_squares_total(&sum), total);
    cr_assert_leq(fabsl(total - reference), 2 * DBL_EPSILON * reference);
}

/* Kernels give each limb a thread of its own, which asks for its share of every tile. */
Test(norm, gives_a_limb_the_same_share_when_it_is_asked_alone) {
    for (int exponent = -1074; exponent <= 1023; exponent += 5) {
        double sum = ldexp(2 - DBL_EPSILON, exponent);
        gs_squares squares = squares_of(&sum, 1);
        for (int limb = 0; limb < GS_LIMBS; limb++)
            cr_assert_eq(gs_tile_limb(sum, limb), squares.limbs[limb], "2^%d", exponent);
    }
}

Test(norm, counts_tiles_that_are_not_finite_apart) {
    gs_squares squares = squares_of((double[]){INFINITY, 3, NAN, -NAN}, 4);
    cr_assert(squares.non_finite_tiles == 3 && gs_squares_total(&squares) == 3);
    cr_assert(isinf(total_of((double[]){DBL_MAX, DBL_MAX}, 2)));
}
