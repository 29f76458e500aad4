// Shares a transfer's tiles out among warps. Work is thus even by bytes, whatever the tensors'
// sizes.
#pragma once

#include "tile.cuh"

// A warp looks its first tile up and walks on from there. It takes more than one only while that
// leaves enough warps to fill the largest GPUs, and never so many that the last block is long.
GS_PORTABLE uint32_t tiles_per_warp(uint64_t tiles) {
    constexpr uint64_t ENOUGH_WARPS = 4096, MAX_TILES = 8;
    return static_cast<uint32_t>(gs_min(gs_max(tiles / ENOUGH_WARPS, 1), MAX_TILES));
}

static inline unsigned blocks_for(uint64_t tiles) {
    return static_cast<unsigned>(gs_divide_up(tiles, uint64_t{tiles_per_warp(tiles)} * WARPS));
}

static inline dim3 grid_for(const gs_tiles &tiles) {
    return dim3(blocks_for(tiles.count), tiles.num_parts);
}

struct Share {
    uint64_t first, end;
};

GS_DEVICE Share share_of_warp(uint64_t tiles) {
    uint32_t each = tiles_per_warp(tiles);
    uint64_t first = (uint64_t{blockIdx.x} * WARPS + threadIdx.x / WARP) * each;
    return {first, gs_min(first + each, tiles)};
}

// Where one tile is.
struct Place {
    uint32_t tensor, count, flags;
    uint64_t data;       // the tensor's address
    uint64_t element;    // the tile's first, in the tensor
    uint64_t staged_at;  // the segment's
    uint64_t in_segment; // elements before the tile

    __device__ Run in_tensor(unsigned size) const {
        return {data + element * size, count};
    }
    __device__ Run in_shard_or_tensor(const gs_tiles &tiles, unsigned size) const {
        return {(tiles.shards ? tiles.shards[tensor] : data) + element * size, count};
    }
    // Beside separate shards, the accumulator holds only the shards too.
    __device__ Run in_accumulator(const gs_tiles &tiles, const char *accumulator,
                                  unsigned size) const {
        const gs_tensor &whole = tiles.tensors[tensor];
        uint64_t first =
            tiles.shards ? gs_divide_up(whole.count, tiles.parts) * tiles.first_part : 0;
        return {address_of(accumulator) + whole.accumulator_at + (element - first) * size, count};
    }
};

GS_DEVICE uint32_t find_segment(const gs_tiles &tiles, uint32_t tile) {
    uint32_t low = 0, high = tiles.num_segments;
    while (high - low > 1) {
        uint32_t middle = (low + high) / 2;
        if (tiles.segments[middle].first_tile <= tile)
            low = middle;
        else
            high = middle;
    }
    return low;
}

// The whole warp calls `visit` with the same Place. A shard may end before its segment does.
template <typename Visit>
GS_DEVICE void for_each_tile(const gs_tiles &tiles, int part, Visit visit) {
    Share share = share_of_warp(tiles.count);
    if (share.first >= share.end)
        return;
    uint32_t tile = tiles.first + static_cast<uint32_t>(share.first);
    uint32_t end = tiles.first + static_cast<uint32_t>(share.end);
    for (uint32_t index = find_segment(tiles, tile); tile < end; index++) {
        gs_segment segment = tiles.segments[index];
        uint64_t source = tiles.sources[segment.tensor], length = segment.count;
        if (tiles.parts > 1) {
            uint64_t total = tiles.tensors[segment.tensor].count;
            segment.offset += gs_divide_up(total, tiles.parts) * part;
            length = gs_min(length, total - gs_min(total, segment.offset));
        }
        if (segment.tensor < tiles.first_id || segment.tensor >= tiles.end_id)
            length = 0;
        uint64_t at = uint64_t{tile - segment.first_tile} * GS_TILE;
#pragma unroll 1
        for (; tile < end && at < segment.count; tile++, at += GS_TILE)
            if (at < length)
                visit(Place{segment.tensor, static_cast<uint32_t>(gs_min(GS_TILE, length - at)),
                            static_cast<uint32_t>(source >> GS_FLAGS_SHIFT) | tiles.all_flags,
                            source & ((uint64_t{1} << GS_FLAGS_SHIFT) - 1), segment.offset + at,
                            segment.staged_at, at});
    }
}
