// Tiles to and from the records of rules/int8.h. Each lane's nth vector belongs to block n.
#pragma once

#include "walk.cuh"

static_assert(Tile<float>::VECTORS == GS_INT8_BLOCKS && GS_INT8_SCALES_BYTES == VECTOR_BYTES &&
              GS_INT8_PADDING == VECTOR_BYTES);

// ---- Where records lie, and their seeds ---------------------------------------------------------

// Where a tile's record is, within the share that holds it.
struct Record {
    uint64_t share, at;

    __device__ uint64_t address(const char *shares, uint64_t index, const gs_shares &sizes) const {
        return address_of(shares) + index * sizes.bytes + at;
    }
};

GS_DEVICE Record record_of(const gs_move &move, int part, const Place &place) {
    uint64_t at = place.staged_at + place.in_segment / GS_TILE * GS_INT8_RECORD_BYTES;
    uint64_t run = move.records.shares.run_bytes;
    return {part + at / run, at % run};
}

GS_DEVICE uint64_t rounding_seed(const gs_records &records, int rank) {
    const gs_graph_steps &graph = *records.graph_steps;
    return gs_rounding_seed(gs_max(records.step, graph.host_steps) + graph.replays, rank);
}

// ---- Bytes --------------------------------------------------------------------------------------

// A lane holds four bytes of each block. So that memory is still accessed 16 bytes at a time, four
// neighbouring lanes trade their words of four blocks, and each then has one block's.
GS_DEVICE unsigned byte_vector(unsigned half) {
    return half * WARP + lane() % 4 * (WARP / 4) + lane() / 4;
}

// Turns what a lane accesses into what it holds, and back.
GS_DEVICE uint4 trade_in_quad(uint4 words) {
    bool odd = lane() & 1, upper = lane() & 2;
    unsigned a = __shfl_xor_sync(ALL_LANES, odd ? words.x : words.y, 1);
    unsigned b = __shfl_xor_sync(ALL_LANES, odd ? words.z : words.w, 1);
    words = odd ? uint4{a, words.y, b, words.w} : uint4{words.x, a, words.z, b};
    a = __shfl_xor_sync(ALL_LANES, upper ? words.x : words.z, 2);
    b = __shfl_xor_sync(ALL_LANES, upper ? words.y : words.w, 2);
    return upper ? uint4{a, b, words.z, words.w} : uint4{words.x, words.y, a, b};
}

// ---- Quantising ---------------------------------------------------------------------------------

constexpr unsigned LANES_PER_SCALE = WARP / GS_INT8_BLOCKS;

// Gives each lane the largest magnitude of block lane() / LANES_PER_SCALE. In each round a lane
// gives half of its blocks away, so eight maxima take nine shuffles and not forty.
GS_DEVICE unsigned largest_of_own_block(const Tile<float> &tile) {
    unsigned largest[GS_INT8_BLOCKS] = {};
#pragma unroll
    for (unsigned i = 0; i < PER_LANE; i++)
        largest[i / 4] = max(largest[i / 4], gs_magnitude_bits(tile.at[i]));
#pragma unroll
    for (unsigned round = 1; round <= 3; round++) {
        unsigned kept = GS_INT8_BLOCKS >> round, distance = WARP >> round;
        bool upper = lane() & distance;
#pragma unroll
        for (unsigned i = 0; i < kept; i++) {
            unsigned low = largest[i], high = largest[kept + i];
            largest[i] =
                max(upper ? high : low, __shfl_xor_sync(ALL_LANES, upper ? low : high, distance));
        }
    }
    unsigned result = max(largest[0], __shfl_xor_sync(ALL_LANES, largest[0], 2));
    return max(result, __shfl_xor_sync(ALL_LANES, result, 1));
}

GS_DEVICE void store_scales(uint64_t record, unsigned own_bits) {
    unsigned pair = own_bits | __shfl_xor_sync(ALL_LANES, own_bits, LANES_PER_SCALE) << 16;
    uint4 scales = {pair, __shfl_sync(ALL_LANES, pair, 2 * LANES_PER_SCALE),
                    __shfl_sync(ALL_LANES, pair, 4 * LANES_PER_SCALE),
                    __shfl_sync(ALL_LANES, pair, 6 * LANES_PER_SCALE)};
    if (lane() == 0)
        *global<uint4>(record) = scales;
}

// Returns the lane's four bytes of a block.
GS_DEVICE unsigned quantise_quad(const Tile<float> &tile, unsigned block, float own_reciprocal,
                                 uint32_t tile_seed) {
    float reciprocal = __shfl_sync(ALL_LANES, own_reciprocal, block * LANES_PER_SCALE);
    uint32_t word = gs_random_word(tile_seed, block * WARP + lane()), rounded[4];
#pragma unroll
    for (unsigned i = 0; i < 4; i++)
        rounded[i] = gs_int8_round(tile.at[4 * block + i], reciprocal, gs_random_bits(word, i));
    return __byte_perm(__byte_perm(rounded[0], rounded[1], 0x62),
                       __byte_perm(rounded[2], rounded[3], 0x62), 0x5410);
}

// The tile's elements beyond the place's count must be zeros.
GS_DEVICE void quantise(const Tile<float> &tile, const Place &place, uint64_t seed,
                        uint64_t record) {
    unsigned scale_bits = gs_int8_scale_bits(largest_of_own_block(tile));
    store_scales(record, scale_bits);
    float reciprocal = 1 / gs_int8_scale(scale_bits);
    uint32_t tile_seed = gs_tile_seed(seed, place.tensor, place.element);
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        unsigned words[4];
#pragma unroll
        for (unsigned i = 0; i < 4; i++)
            words[i] = quantise_quad(tile, 4 * half + i, reciprocal, tile_seed);
        uint4 bytes = trade_in_quad({words[0], words[1], words[2], words[3]});
        if (byte_vector(half) * VECTOR_BYTES < place.count)
            global<uint4>(record + GS_INT8_SCALES_BYTES)[byte_vector(half)] = bytes;
    }
}

// ---- Restoring ----------------------------------------------------------------------------------

// The signed byte, biased by 128, becomes the fraction of 2^23. That is faster than a conversion.
GS_DEVICE float byte_as_float(unsigned word, unsigned byte) {
    return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + byte)) -
           (0x1p23F + 128);
}

// What one lane reads of a record.
struct Packed {
    uint4 scales, halves[2];
};

GS_DEVICE Packed load_record(uint64_t record, unsigned count) {
    Packed packed = {*global<const uint4>(record), {}};
#pragma unroll
    for (unsigned half = 0; half < 2; half++)
        if (byte_vector(half) * VECTOR_BYTES < count)
            packed.halves[half] =
                global<const uint4>(record + GS_INT8_SCALES_BYTES)[byte_vector(half)];
    return packed;
}

template <bool ADDS>
GS_DEVICE void unpack(Tile<float> &tile, const Packed &packed) {
    float scales[GS_INT8_BLOCKS];
    widen_row(packed.scales, FORMAT_BF16, scales);
#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        uint4 held = trade_in_quad(packed.halves[half]);
        const unsigned words[] = {held.x, held.y, held.z, held.w};
#pragma unroll
        for (unsigned i = 0; i < PER_LANE / 2; i++) {
            unsigned slot = half * PER_LANE / 2 + i;
            float value = byte_as_float(words[i / 4], i % 4) * scales[slot / 4];
            tile.at[slot] = ADDS ? tile.at[slot] + value : value;
        }
    }
}

// Reads the record in staging, or with `terms` adds up all ranks' copies of it, in rank order.
GS_DEVICE Tile<float> restore(const gs_move &move, Record record, unsigned count) {
    const gs_records &records = move.records;
    auto load_term = [&](int term) {
        bool is_own = !records.terms || term == records.rank;
        return load_record(is_own ? record.address(move.staging, record.share, records.shares)
                                  : record.address(records.others, term, records.shares),
                           count);
    };
    Tile<float> tile;
    unpack<false>(tile, load_term(0));
#pragma unroll 1
    for (int term = 1; term < records.terms; term++)
        unpack<true>(tile, load_term(term));
    return tile;
}
