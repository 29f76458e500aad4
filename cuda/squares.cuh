// The sum of squares, as rules/norm.h defines it. A block gathers its tiles' sums in shared memory.
#pragma once

#include "tile.cuh"

constexpr unsigned SQUARES_WORDS = sizeof(gs_squares) / sizeof(uint64_t);
static_assert(SQUARES_WORDS <= BLOCK, "a thread takes one word");

GS_DEVICE uint64_t *words_of(gs_squares *squares) {
    return reinterpret_cast<uint64_t *>(squares);
}

template <unsigned COUNT>
GS_DEVICE double add_in_pairs(const double *terms) {
    if constexpr (COUNT == 1)
        return terms[0];
    else
        return add_in_pairs<COUNT / 2>(terms) + add_in_pairs<COUNT / 2>(terms + COUNT / 2);
}

// A float's square is exact in F64, so fusing changes no bit.
GS_DEVICE double add_square(double sum, float value) {
    return fma(double{value}, double{value}, sum);
}

GS_DEVICE double add_square(double sum, double value) {
    return sum + value * value;
}

template <typename Sum>
GS_DEVICE double squares_of(const Tile<Sum> &tile) {
    constexpr unsigned WIDTH = Tile<Sum>::WIDTH, COLUMNS = GS_COLUMNS / WARP;
    double stretches[COLUMNS / WIDTH]; // each of WARP * WIDTH neighbouring columns
#pragma unroll
    for (unsigned stretch = 0; stretch < COLUMNS / WIDTH; stretch++) {
        double columns[WIDTH] = {};
#pragma unroll
        for (unsigned i = 0; i < ROWS * WIDTH; i++)
            columns[i % WIDTH] = add_square(
                columns[i % WIDTH], tile.at[i / WIDTH * COLUMNS + stretch * WIDTH + i % WIDTH]);
        stretches[stretch] = warp_sum(add_in_pairs<WIDTH>(columns));
    }
    return add_in_pairs<COLUMNS / WIDTH>(stretches);
}

// Every thread of the block must call start_squares() and end_squares().
GS_DEVICE void start_squares(gs_squares *of_block) {
    if (threadIdx.x < SQUARES_WORDS)
        words_of(of_block)[threadIdx.x] = 0;
    __syncthreads();
}

template <typename Sum>
GS_DEVICE void add_squares(gs_squares *of_block, const Tile<Sum> &tile, unsigned flags) {
    double sum = squares_of(tile);
    if (!gs_tile_is_finite(sum)) {
        if (lane() == 0)
            add_atomically(&of_block->non_finite_tiles, 1);
    } else if (lane() < 3 && !(flags & GS_SOURCE_EXCLUDED)) {
        int limb = gs_tile_position(sum) / GS_LIMB_BITS + static_cast<int>(lane());
        add_atomically(&of_block->limbs[limb], gs_tile_limb(sum, limb));
    }
}

GS_DEVICE void end_squares(gs_squares *of_block, gs_squares *total) {
    __syncthreads();
    if (threadIdx.x < SQUARES_WORDS && words_of(of_block)[threadIdx.x])
        add_atomically(words_of(total) + threadIdx.x, words_of(of_block)[threadIdx.x]);
}
