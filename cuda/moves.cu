// The kernels that pass over tensors.
#include "int8.cuh"
#include "squares.cuh"
#include "walk.cuh"

// Three blocks on a multiprocessor leave 80 registers a thread: enough for one tile of floats.
// A warp issues all 4 KiB of its tile's loads at once, so an H100 has 132 x 24 x 4 KiB = 13 MB in
// flight. At an assumed latency of 800 ns, its 3.35 TB/s need 2.7 MB.
// CUDA 12 needs a few more for sm_120, whose slower memory two blocks keep busy.
#if __CUDA_ARCH__ >= 1200
constexpr unsigned MAX_BLOCKS = 2;
#else
constexpr unsigned MAX_BLOCKS = 3;
#endif

#define GS_TILE_KERNEL(TILES)                                                                      \
    static __global__ __launch_bounds__(BLOCK,                                                     \
                                        (TILES) < MAX_BLOCKS ? MAX_BLOCKS + 1 - (TILES) : 1) void

// A tile with its record spills from 80 registers, so this asks for two blocks on every GPU.
constexpr unsigned RECORD_TILES = MAX_BLOCKS - 1;

template <typename Sum>
constexpr unsigned FLOAT_TILES = sizeof(Sum) / sizeof(float);

GS_DEVICE Run in_staging(const gs_move &move, int part, const Place &place, unsigned size) {
    return {address_of(move.staging) + move.part_bytes * part + place.staged_at +
                place.in_segment * size,
            place.count};
}

// Turns a tile of weights into DiLoCo's weighted changes.
template <typename Sum>
GS_DEVICE void find_changes(Tile<Sum> &tile, const gs_move &move, const Place &place, Format own) {
    Tile<Sum> start = load<Sum>(place.in_accumulator(move.tiles, move.operand, sizeof(Sum)));
    round_to(start, own);
#pragma unroll
    for (unsigned i = 0; i < PER_LANE; i++)
        tile.at[i] = GS_OUTER_CHANGE(start.at[i], tile.at[i]) * static_cast<Sum>(move.factor);
}

template <typename Sum, bool ACCUMULATES, bool INT8 = false>
GS_TILE_KERNEL(INT8 && !ACCUMULATES ? RECORD_TILES : FLOAT_TILES<Sum> * (1 + ACCUMULATES))
gradsync_flatten(const __grid_constant__ gs_move move) {
    gs_scale scale = gs_multiplying_by(move.scale == GS_BY_SCALING ? 1 : move.factor);
    // No other wire has to wait for the ranks' weights.
    if (move.scale == GS_BY_SCALING && move.scaling.params.f16_wire)
        scale = gs_scale_before(&move.scaling.params, total_weight(move.scaling), move.wire);
    bool copies = !ACCUMULATES && move.wire == move.tiles.dtype && gs_scale_is_identity(scale);
    Format own = format_of(move.tiles.dtype, copies), wire = format_of(move.wire, copies);
    int part = move.tiles.first_part + static_cast<int>(blockIdx.y);
    uint64_t seed = INT8 ? rounding_seed(move.records, move.records.rank) : 0;
    for_each_tile(move.tiles, part, [&](const Place &place) {
        unsigned flags = move.source == GS_READ_INPUT ? 0 : place.flags;
        bool holds = ACCUMULATES && move.destination == GS_WRITE_SUMS,
             in_place = place.staged_at == GS_IN_PLACE && !holds;
        if (in_place && !(flags & GS_SOURCE_STALE) && !move.tiles.shards)
            return;
        Run values = place.in_shard_or_tensor(move.tiles, size_of<Sum>(own));
        Tile<Sum> tile = flags & GS_SOURCE_STALE ? Tile<Sum>{} : load<Sum>(values, own);
        if (ACCUMULATES && move.source == GS_READ_PLUS_HELD && !(flags & GS_SOURCE_UNUSED))
            add(tile, load<Sum>(place.in_accumulator(move.tiles, move.operand, sizeof(Sum))));
        if (ACCUMULATES && move.source == GS_READ_OUTER_CHANGE && !(flags & GS_SOURCE_STALE))
            find_changes(tile, move, place, own);
        if constexpr (INT8) {
            Record record = record_of(move, part, place);
            quantise(tile, place, seed,
                     record.address(move.staging, record.share, move.records.shares));
            return;
        }
        rescale(tile, gs_multiplying_by(scale.factor));
        Run to = holds      ? place.in_accumulator(move.tiles, move.sums, sizeof(Sum))
                 : in_place ? place.in_tensor(size_of<Sum>(own))
                            : in_staging(move, part, place, size_of<Sum>(wire));
        store(tile, to, wire);
    });
}

template <typename Sum, bool ACCUMULATES, bool INT8 = false>
GS_TILE_KERNEL(INT8 && !ACCUMULATES ? RECORD_TILES : FLOAT_TILES<Sum> * (1 + ACCUMULATES))
gradsync_unflatten(const __grid_constant__ gs_move move) {
    __shared__ gs_squares squares;
    set_mark(move.mark);
    if (move.failed && *move.failed)
        return;
    gs_scale scale = gs_multiplying_by(move.factor);
    if (move.scale == GS_BY_SCALING)
        scale = gs_scale_after(&move.scaling.params, total_weight(move.scaling), move.wire);
    bool adds = ACCUMULATES && move.source == GS_READ_PLUS_HELD;
    bool holds = move.destination == GS_WRITE_SUMS;
    bool unchanged =
        move.wire == move.tiles.dtype && !holds && !adds && gs_scale_is_identity(scale);
    bool copies = unchanged && !move.squares;
    Format own = holds ? FORMAT_SUM : format_of(move.tiles.dtype, copies);
    Format wire = format_of(move.wire, copies);
    int part = move.tiles.first_part + static_cast<int>(blockIdx.y);
    if (move.squares)
        start_squares(&squares);
    for_each_tile(move.tiles, part, [&](const Place &place) {
        bool in_place = !INT8 && place.staged_at == GS_IN_PLACE;
        bool is_there = in_place && unchanged && !move.tiles.shards;
        if (is_there && copies)
            return;
        Tile<Sum> tile;
        if constexpr (INT8)
            tile = restore(move, record_of(move, part, place), place.count);
        else
            tile = load<Sum>(in_place ? place.in_tensor(size_of<Sum>(wire))
                                      : in_staging(move, part, place, size_of<Sum>(wire)),
                             wire);
        if (adds)
            add(tile, load<Sum>(place.in_accumulator(move.tiles, move.operand, sizeof(Sum))));
        rescale(tile, scale);
        Run result = holds ? place.in_accumulator(move.tiles, move.sums, sizeof(Sum))
                           : place.in_shard_or_tensor(move.tiles, size_of<Sum>(own));
        if (!is_there)
            store(tile, result, own);
        if (move.squares) {
            round_to(tile, own);
            add_squares(&squares, tile, place.flags);
        }
    });
    if (move.squares)
        end_squares(&squares, move.squares);
}

template <typename Sum>
GS_TILE_KERNEL(2 * FLOAT_TILES<Sum>)
gradsync_sum(const __grid_constant__ gs_sum sum) {
    gs_scale scale = sum.by_scaling
                         ? gs_scale_after(&sum.scaling.params, total_weight(sum.scaling), sum.dtype)
                         : gs_dividing_by(sum.divisor);
    Format format = format_of(sum.dtype);
    unsigned size = size_of<Sum>(format);
    Share share = share_of_warp(gs_divide_up(sum.count, GS_TILE));
    for (uint64_t at = share.first * GS_TILE; at < share.end * GS_TILE; at += GS_TILE) {
        unsigned count = static_cast<unsigned>(gs_min(GS_TILE, sum.count - at));
        Run own = {address_of(sum.data) + at * size, count};
        // Only -0 leaves every first term as it is.
        Tile<Sum> tile;
#pragma unroll
        for (unsigned i = 0; i < PER_LANE; i++)
            tile.at[i] = -Sum{0};
#pragma unroll 1
        for (int term = 0; term < sum.terms; term++) {
            Run other = {address_of(sum.others) + (sum.count * term + at) * size, count};
            add(tile, load<Sum>(term == sum.own ? own : other, format));
        }
        rescale(tile, scale);
        store(tile, own, format);
    }
    set_mark(sum.mark); // last, since a captured mark reads host memory
}

GS_TILE_KERNEL(RECORD_TILES) gradsync_sum_records(const __grid_constant__ gs_move move) {
    uint64_t seed = rounding_seed(move.records, GS_INT8_SUM);
    for_each_tile(move.tiles, 0, [&](const Place &place) {
        Record record = record_of(move, 0, place);
        quantise(restore(move, record, place.count), place, seed,
                 record.address(move.staging, record.share, move.records.shares));
    });
}

struct TilesByDtype {
    gs_tiles of[GRADSYNC_F64]; // the dtypes that are summed in F32
};

template <typename Sum>
GS_TILE_KERNEL(FLOAT_TILES<Sum>)
gradsync_clip(const __grid_constant__ TilesByDtype transfers, const gs_outcome *outcome) {
    const gs_tiles &tiles = transfers.of[blockIdx.y];
    gs_scale scale = outcome->clip;
    if (gs_scale_is_identity(scale))
        return;
    Format format = format_of(tiles.dtype);
    for_each_tile(tiles, tiles.first_part, [&](const Place &place) {
        Run run = place.in_shard_or_tensor(tiles, size_of<Sum>(format));
        Tile<Sum> tile = load<Sum>(run, format);
        rescale(tile, scale);
        store(tile, run, format);
    });
}

template <typename Bits>
GS_DEVICE uint64_t checksum_of_lane(const Place &place) {
    uint64_t checksum = 0;
    for (unsigned i = lane(); i < place.count; i += WARP)
        checksum += gs_element_checksum(place.element + i,
                                        global<const Bits>(place.data)[place.element + i]);
    return checksum;
}

GS_TILE_KERNEL(1) gradsync_checksums(const __grid_constant__ gs_tiles tiles, uint64_t *checksums) {
    for_each_tile(tiles, static_cast<int>(blockIdx.y), [&](const Place &place) {
        uint64_t checksum =
            warp_sum(tiles.dtype == GRADSYNC_F64   ? checksum_of_lane<uint64_t>(place)
                     : tiles.dtype == GRADSYNC_F32 ? checksum_of_lane<uint32_t>(place)
                                                   : checksum_of_lane<uint16_t>(place));
        if (lane() == 0)
            add_atomically(&checksums[place.tensor], checksum);
    });
}

cudaError_t gs_preload_moves(void) {
    return preload(gradsync_flatten<float, false>, gradsync_flatten<float, true>,
                   gradsync_flatten<double, true>, gradsync_unflatten<float, false>,
                   gradsync_unflatten<float, true>, gradsync_unflatten<double, false>,
                   gradsync_unflatten<double, true>, gradsync_sum<float>, gradsync_sum<double>,
                   gradsync_clip<float>, gradsync_clip<double>, gradsync_checksums,
                   gradsync_flatten<float, false, true>, gradsync_flatten<float, true, true>,
                   gradsync_unflatten<float, false, true>, gradsync_unflatten<float, true, true>,
                   gradsync_sum_records);
}

cudaError_t gs_launch_flatten(const gs_move *move, cudaStream_t stream) {
    bool accumulates = move->source == GS_READ_PLUS_HELD || move->source == GS_READ_OUTER_CHANGE ||
                       move->destination == GS_WRITE_SUMS;
    auto kernel = move->tiles.dtype == GRADSYNC_F64 ? gradsync_flatten<double, true>
                  : accumulates                     ? gradsync_flatten<float, true>
                                                    : gradsync_flatten<float, false>;
    if (move->records.shares.bytes)
        kernel = accumulates ? gradsync_flatten<float, true, true>
                             : gradsync_flatten<float, false, true>;
    return launch(kernel, grid_for(move->tiles), BLOCK, stream, *move);
}

cudaError_t gs_launch_unflatten(const gs_move *move, cudaStream_t stream) {
    bool wide = move->tiles.dtype == GRADSYNC_F64;
    auto kernel = wide ? gradsync_unflatten<double, false> : gradsync_unflatten<float, false>;
    bool adds = move->source == GS_READ_PLUS_HELD;
    if (move->records.shares.bytes)
        kernel =
            adds ? gradsync_unflatten<float, true, true> : gradsync_unflatten<float, false, true>;
    else if (adds)
        kernel = wide ? gradsync_unflatten<double, true> : gradsync_unflatten<float, true>;
    return launch(kernel, grid_for(move->tiles), BLOCK, stream, *move);
}

cudaError_t gs_launch_sum(const gs_sum *sum, cudaStream_t stream) {
    return launch(sum->dtype == GRADSYNC_F64 ? gradsync_sum<double> : gradsync_sum<float>,
                  dim3(blocks_for(gs_divide_up(sum->count, GS_TILE))), BLOCK, stream, *sum);
}

cudaError_t gs_launch_sum_records(const gs_move *move, cudaStream_t stream) {
    return launch(gradsync_sum_records, grid_for(move->tiles), BLOCK, stream, *move);
}

static cudaError_t launch_clip(const gs_tiles *all, int count, bool wide, const gs_outcome *outcome,
                               cudaStream_t stream) {
    TilesByDtype transfers = {};
    dim3 grid(0, 0);
    for (const gs_tiles *tiles = all; tiles < all + count; tiles++)
        if ((tiles->dtype == GRADSYNC_F64) == wide) {
            transfers.of[grid.y++] = *tiles;
            grid.x = static_cast<unsigned>(gs_max(grid.x, blocks_for(tiles->count)));
        }
    if (grid.y == 0)
        return cudaSuccess;
    return launch(wide ? gradsync_clip<double> : gradsync_clip<float>, grid, BLOCK, stream,
                  transfers, outcome);
}

cudaError_t gs_launch_clip(const gs_tiles *transfers, int num_transfers, const gs_outcome *outcome,
                           cudaStream_t stream) {
    cudaError_t error = launch_clip(transfers, num_transfers, false, outcome, stream);
    return error != cudaSuccess ? error
                                : launch_clip(transfers, num_transfers, true, outcome, stream);
}

cudaError_t gs_launch_checksums(const gs_tiles *tiles, uint64_t *checksums, cudaStream_t stream) {
    return launch(gradsync_checksums, grid_for(*tiles), BLOCK, stream, *tiles, checksums);
}
