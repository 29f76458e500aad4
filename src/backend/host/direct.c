/* A rank's post says that its tensors are ready, and its announcement that it has finished with
 * everybody's. Peers touch a rank's memory only between the two, while it is inside this transfer.
 */
#include "backend/host/exchanger.h"

/* The ranks take the pieces of an all-reduce as they come, so that none waits for a slower one. The
 * bits do not depend on who takes a piece. */
enum {
    PIECES_PER_RANK = 4,
    MIN_PIECE_TILES = 8,
    MAX_PIECE_TILES = 64,
    /* A chunk is squared or copied while it is still in the first-level cache. */
    CHUNK_BYTES = 16 * 1024
};

/* The span, which is empty unless it goes direct. */
static gs_span direct_span(const gs_host_transfer *transfer, size_t index) {
    gs_span span = transfer->span(transfer->list, index);
    span.count = gs_goes_direct(&transfer->conversion, &span) ? span.count : 0;
    return span;
}

static gs_span shard_of(const gs_host_transfer *transfer, gs_span span, int rank, int ranks) {
    size_t offset, count;
    gs_shard_range(span.count, rank, ranks, &offset, &count);
    return gs_span_part(&transfer->conversion, span, offset, count);
}

/* ---- Reducing -------------------------------------------------------------------------------- */

/* Peers see neither this rank's accumulator nor its flags, so it writes what it would have sent. */
static void write_contributions(const gs_host_transfer *transfer) {
    const gs_conversion *conversion = &transfer->conversion;
    for (size_t index = 0; index < transfer->num_spans; index++) {
        gs_span span = direct_span(transfer, index);
        if (span.count > 0 && !gs_span_is_sent_as_is(conversion, &span))
            gs_span_send(conversion, &span, span.data);
    }
}

/* Returns where this rank has the result, which is `scratch` if no tensor is to be written. */
static void *combine(const gs_channel *channel, const gs_host_transfer *transfer,
                     const gs_span *chunk, void *scratch) {
    const gs_conversion *conversion = &transfer->conversion;
    const gs_kernels *kernels = conversion->kernels;
    for (int rank = 0; rank < channel->ranks; rank++)
        channel->arrays[rank] = rank == channel->rank
                                    ? chunk->data
                                    : gs_window_address(chunk->window, rank, chunk->data);
    gs_terms terms = {channel->arrays, channel->ranks, conversion->send.to};
    void *result = transfer->pass == GS_PASS_MEASURE ? scratch : chunk->data;
    bool for_all = transfer->pattern == GS_ALL_REDUCE && result == chunk->data;
    if (!gs_sums_floats(conversion)) {
        gs_combine(&terms, conversion->op, result, chunk->count);
        for (int rank = 0; for_all && rank < channel->ranks; rank++)
            if (rank != channel->rank)
                kernels->copy((void *)terms.arrays[rank], result, chunk->count * conversion->size,
                              false);
    } else {
        gs_results all = {(void *const *)channel->arrays, channel->ranks}, own = {&result, 1};
        kernels->sum(&terms, &conversion->receive.scale, transfer->clip, for_all ? &all : &own,
                     chunk->count);
    }
    return result;
}

/* The span starts at a tile boundary. */
static void reduce(const gs_channel *channel, const gs_host_transfer *transfer, gs_span span) {
    const gs_conversion *conversion = &transfer->conversion;
    _Alignas(64) char scratch[CHUNK_BYTES];
    bool only_sums = !transfer->squares && gs_sums_floats(conversion);
    size_t step = only_sums ? span.count : CHUNK_BYTES / conversion->size;
    for (size_t first = 0; first < span.count; first += step) {
        gs_span chunk = gs_span_part(conversion, span, first, gs_min(step, span.count - first));
        chunk.data = combine(channel, transfer, &chunk, scratch);
        if (transfer->squares)
            gs_span_measure(conversion, &chunk, transfer->squares);
    }
}

/* Pieces count in tiles through all spans. `next_tile` is the first that no rank has taken. */
static gradsync_status reduce_pieces(const gs_channel *channel, const gs_host_transfer *transfer,
                                     size_t elements, atomic_size_t *next_tile) {
    size_t share = elements / GS_TILE / PIECES_PER_RANK / (size_t)channel->ranks;
    size_t piece = gs_max(MIN_PIECE_TILES, gs_min(MAX_PIECE_TILES, share));
    size_t tile = 0, piece_end = 0, span_start = 0;
    for (size_t index = 0; index < transfer->num_spans; index++) {
        gs_span span = direct_span(transfer, index);
        size_t span_end = span_start + gs_divide_up(span.count, GS_TILE);
        while (tile < span_end) {
            if (tile == piece_end) {
                GS_TRY(gs_control_status(channel->control));
                tile = atomic_fetch_add_explicit(next_tile, piece, memory_order_relaxed);
                piece_end = tile + piece;
                continue;
            }
            size_t first = (tile - span_start) * GS_TILE;
            tile = gs_min(piece_end, span_end);
            size_t end = gs_min((tile - span_start) * GS_TILE, span.count);
            reduce(channel, transfer,
                   gs_span_part(&transfer->conversion, span, first, end - first));
        }
        span_start = span_end;
    }
    return GRADSYNC_OK;
}

/* ---- The patterns in which a rank writes only its own memory --------------------------------- */

static void fetch(const gs_host_transfer *transfer, gs_span span, int rank) {
    gs_span_receive(&transfer->conversion, &span, gs_window_address(span.window, rank, span.data),
                    false);
}

static void fill_own(const gs_channel *channel, const gs_host_transfer *transfer, gs_span span) {
    if (transfer->pattern == GS_REDUCE_SCATTER)
        reduce(channel, transfer, shard_of(transfer, span, channel->rank, channel->ranks));
    if (transfer->pattern == GS_BROADCAST && channel->rank != transfer->root)
        fetch(transfer, span, transfer->root);
    for (int rank = 0; transfer->pattern == GS_ALL_GATHER && rank < channel->ranks; rank++)
        if (rank != channel->rank)
            fetch(transfer, shard_of(transfer, span, rank, channel->ranks), rank);
}

/* ---- The round ------------------------------------------------------------------------------- */

static gradsync_status run_round(gs_channel *channel, const gs_host_transfer *transfer,
                                 size_t elements) {
    uint64_t round = channel->next_round++;
    atomic_size_t *next_tile = (atomic_size_t *)gs_channel_slot(channel, 0, round);
    GS_TRY(gs_control_status(channel->control));
    if (transfer->pass != GS_PASS_WRITE)
        write_contributions(transfer);
    GS_TRY(gs_channel_claim(channel, round));
    if (channel->rank == 0)
        atomic_store_explicit(next_tile, 0, memory_order_relaxed);
    gs_channel_post(channel, round, transfer->entry);
    GS_TRY(gs_channel_await_posts(channel, round, round, transfer->entry));

    if (transfer->pattern == GS_ALL_REDUCE)
        GS_TRY(reduce_pieces(channel, transfer, elements, next_tile));
    for (size_t i = 0; transfer->pattern != GS_ALL_REDUCE && i < transfer->num_spans; i++) {
        gs_span span = direct_span(transfer, i);
        if (span.count > 0)
            fill_own(channel, transfer, span);
    }

    /* After measuring, nothing changes before every rank has posted the pass that writes. */
    if (transfer->pass != GS_PASS_MEASURE) {
        gs_channel_announce_reduced(channel, round);
        for (int rank = 0; rank < channel->ranks; rank++)
            GS_TRY(gs_channel_await_reduced(channel, rank, round));
    }
    gs_channel_release(channel, round);
    return GRADSYNC_OK;
}

gradsync_status gs_direct_run(gs_channel *channel, const gs_host_transfer *transfer,
                              size_t *elements) {
    *elements = 0;
    for (size_t index = 0; index < transfer->num_spans; index++)
        *elements += direct_span(transfer, index).count;
    gradsync_status status = *elements ? run_round(channel, transfer, *elements) : GRADSYNC_OK;
    for (size_t index = 0; status != GRADSYNC_OK && index < transfer->num_spans; index++) {
        gs_span span = direct_span(transfer, index);
        if (span.count > 0)
            gs_window_cut_off(span.window);
    }
    return status;
}
