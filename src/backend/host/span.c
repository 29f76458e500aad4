#include "backend/host/host.h"

enum {
    /* A chunk is cast, summed and squared while it is still in the first-level cache. */
    CHUNK = GS_TILE
};

gs_conversion gs_conversion_of(const gs_kernels *kernels, gradsync_op op, gradsync_dtype dtype,
                               gradsync_dtype wire, gs_scale before, gs_scale after) {
    return (gs_conversion){.kernels = kernels,
                           .op = op,
                           .send = {.from = dtype, .to = wire, .scale = before},
                           .receive = {.from = wire, .to = dtype, .scale = after},
                           .size = gs_dtype_size(dtype),
                           .result_size = gs_dtype_size(dtype),
                           .wire = gs_wire_of_type(wire),
                           .held_size = gs_dtype_size(gs_dtype_for_sums(dtype)),
                           .sends_as_is = dtype == wire && gs_scale_is_identity(before),
                           .sum_is_result = dtype == wire};
}

/* Sends the accumulator of a span that has no values. Zeros are still added, because that turns an
 * accumulated -0 into 0. */
static void send_accumulator_alone(const gs_conversion *conversion, const gs_span *span,
                                   char *wire) {
    static const double zeros[CHUNK];
    for (size_t first = 0; first < span->count; first += CHUNK)
        conversion->kernels->convert(
            &conversion->send, wire + first * gs_dtype_size(conversion->send.to), zeros,
            span->held + first * conversion->held_size, gs_min(CHUNK, span->count - first));
}

static void send_elements(const gs_conversion *conversion, const gs_span *span, void *wire) {
    if (gs_span_is_sent_as_is(conversion, span)) {
        conversion->kernels->copy(wire, span->data, span->count * conversion->size, false);
    } else if (!span->no_values) {
        conversion->kernels->convert(&conversion->send, wire, span->data, span->held, span->count);
    } else if (span->held) {
        send_accumulator_alone(conversion, span, wire);
    } else {
        memset(wire, 0, span->count * gs_dtype_size(conversion->send.to));
    }
}

static void send_records(const gs_conversion *conversion, const gs_span *span, char *records) {
    _Alignas(64) float values[GS_TILE];
    bool is_f32 = conversion->send.from == GRADSYNC_F32 && !span->held && !span->no_values;
    for (size_t first = 0; first < span->count; first += GS_TILE) {
        gs_span tile = gs_span_part(conversion, *span, first, gs_min(GS_TILE, span->count - first));
        if (!is_f32)
            send_elements(conversion, &tile, values);
        conversion->kernels->quantise(records + gs_int8_bytes(first),
                                      is_f32 ? (const float *)tile.data : values, tile.count,
                                      gs_tile_seed(conversion->own_seed, tile.tensor, tile.first));
    }
}

void gs_span_send(const gs_conversion *conversion, const gs_span *span, void *wire) {
    if (conversion->wire.block)
        send_records(conversion, span, wire);
    else
        send_elements(conversion, span, wire);
}

static void receive_records(const gs_conversion *conversion, const gs_span *span,
                            const char *records) {
    _Alignas(64) float values[GS_TILE];
    for (size_t first = 0; first < span->count; first += GS_TILE) {
        size_t count = gs_min(GS_TILE, span->count - first);
        memset(values, 0, count * sizeof *values);
        conversion->kernels->add_record(values, records + gs_int8_bytes(first), count);
        conversion->kernels->convert(&conversion->receive, span->data + first * conversion->size,
                                     values, NULL, count);
    }
}

void gs_span_receive(const gs_conversion *conversion, const gs_span *span, const void *wire,
                     bool will_write_source) {
    if (conversion->wire.block) {
        receive_records(conversion, span, wire);
        return;
    }
    if (conversion->sum_is_result) {
        conversion->kernels->copy(span->data, wire, span->count * conversion->size,
                                  will_write_source);
        return;
    }
    gs_cast cast = conversion->receive;
    cast.will_write_source = will_write_source;
    conversion->kernels->convert(&cast, span->data, wire, NULL, span->count);
}

static char *result_of(const gs_span *span) {
    return span->shard ? span->shard : span->data;
}

void gs_span_measure(const gs_conversion *conversion, const gs_span *span, gs_squares *squares) {
    for (size_t first = 0; first < span->count; first += GS_TILE) {
        const char *tile = result_of(span) + first * conversion->result_size;
        double sum = conversion->kernels->tile_squares(conversion->receive.to, tile,
                                                       gs_min(GS_TILE, span->count - first));
        if (!span->excluded_from_norm || !gs_tile_is_finite(sum))
            gs_squares_add_tile(squares, sum);
    }
}

/* The sum passes through `rounded`, which may be one of the terms, unless it is for a shard. */
static void combine_records(const gs_conversion *conversion, const gs_span *tile,
                            const gs_terms *terms, void *rounded) {
    _Alignas(64) float sums[GS_TILE];
    memset(sums, 0, tile->count * sizeof *sums);
    for (int term = 0; term < terms->count; term++)
        conversion->kernels->add_record(sums, terms->arrays[term], tile->count);
    if (!conversion->quantises_sum) {
        conversion->kernels->convert(&conversion->receive, result_of(tile), sums, tile->held_shard,
                                     tile->count);
        return;
    }
    conversion->kernels->quantise(rounded, sums, tile->count,
                                  gs_tile_seed(conversion->sum_seed, tile->tensor, tile->first));
    receive_records(conversion, tile, rounded);
}

/* `scratch` may hold this rank's term. */
static void combine(const gs_conversion *conversion, const gs_span *chunk, const gs_terms *terms,
                    void *shared, void *scratch) {
    static const gs_scale unscaled = {1, 1};
    if (!gs_sums_floats(conversion)) {
        gs_combine(terms, conversion->op, result_of(chunk), chunk->count);
        if (shared)
            conversion->kernels->copy(shared, result_of(chunk), chunk->count * conversion->size,
                                      false);
    } else if (conversion->wire.block) {
        combine_records(conversion, chunk, terms, shared ? shared : scratch);
    } else if (conversion->sum_is_result) {
        gs_results results = {(void *[]){result_of(chunk), shared}, shared ? 2 : 1};
        conversion->kernels->sum(terms, &conversion->receive.scale, NULL, &results, chunk->count);
    } else {
        void *rounded = shared ? shared : scratch;
        conversion->kernels->sum(terms, &unscaled, NULL, &(gs_results){&rounded, 1}, chunk->count);
        conversion->kernels->convert(&conversion->receive, result_of(chunk), rounded,
                                     chunk->held_shard, chunk->count);
    }
}

static void reduce_chunk(const gs_conversion *conversion, const gs_span *chunk,
                         const gs_reduce_inputs *inputs, size_t at) {
    _Alignas(64) char scratch[CHUNK * sizeof(double)];
    for (int rank = 0; rank < inputs->ranks; rank++)
        if (rank != inputs->rank)
            inputs->arrays[rank] = inputs->first + (size_t)rank * inputs->stride + at;
    bool as_is = gs_span_is_sent_as_is(conversion, chunk);
    if (!as_is)
        gs_span_send(conversion, chunk, scratch);
    inputs->arrays[inputs->rank] = as_is ? chunk->data : scratch;
    gs_terms terms = {inputs->arrays, inputs->ranks, conversion->send.to};
    combine(conversion, chunk, &terms, inputs->shared ? inputs->shared + at : NULL, scratch);
    inputs->arrays[inputs->rank] = NULL;
}

void gs_span_reduce(const gs_conversion *conversion, const gs_span *span,
                    const gs_reduce_inputs *inputs, size_t at) {
    bool is_result = inputs->ranks == 1 && !inputs->shared && !span->shard &&
                     gs_span_is_sent_as_is(conversion, span) &&
                     gs_scale_is_identity(conversion->receive.scale);
    if (is_result && !inputs->squares)
        return;
    /* A plain sum is fastest in one piece, in which the kernel can follow several streams. */
    bool only_sums = !inputs->squares && gs_span_is_sent_as_is(conversion, span) &&
                     gs_sums_floats(conversion) && conversion->sum_is_result;
    size_t step = only_sums ? span->count : CHUNK;
    for (size_t first = 0; first < span->count; first += step) {
        gs_span chunk = gs_span_part(conversion, *span, first, gs_min(step, span->count - first));
        if (!is_result)
            reduce_chunk(conversion, &chunk, inputs, at + gs_wire_bytes(conversion->wire, first));
        if (inputs->squares)
            gs_span_measure(conversion, &chunk, inputs->squares);
    }
}
