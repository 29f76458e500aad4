/* A span is a contiguous range of one tensor's elements. These functions cast, scale and reduce
 * spans, by the rules of model/arithmetic.h. */
#ifndef GRADSYNC_BACKEND_HOST_SPAN_H
#define GRADSYNC_BACKEND_HOST_SPAN_H

#include "backend/host/kernels/kernels.h"
#include "base/dtype.h"

typedef struct gs_span {
    char *data;       /* holds this rank's values, and receives the result */
    const char *held; /* the accumulator, which is added to the values; or NULL */
    size_t count;
    bool no_values; /* `data` is not read: it counts as zeros */
    bool excluded_from_norm;
    /* With separate shards. Both start at this rank's shard, and either may be NULL. */
    char *shard;            /* receives the result in place of `data` */
    const char *held_shard; /* sums of earlier steps, which are added to the ranks' sum */
    /* The allocated memory in which every rank has this span at the same place; or NULL. */
    struct gs_window *window;
} gs_span;

/* How elements go from a tensor to the wire type, are reduced, and come back. */
typedef struct gs_conversion {
    const gs_kernels *kernels;
    gradsync_op op; /* SUM, MIN or MAX. Only the SUM of a floating-point type is scaled */
    gs_cast send, receive;
    size_t size, wire_size, held_size; /* of an element */
    size_t result_size; /* that of `size`, unless the sums are stored in the held shards */
    bool sends_as_is;   /* sending neither casts nor scales */
} gs_conversion;

gs_conversion gs_conversion_of(const gs_kernels *kernels, gradsync_op op, gradsync_dtype dtype,
                               gradsync_dtype wire, gs_scale before, gs_scale after);

static inline bool gs_sums_floats(const gs_conversion *conversion) {
    return conversion->op == GRADSYNC_SUM && gs_dtype_is_float(conversion->send.to);
}

static inline gs_span gs_span_part(const gs_conversion *conversion, gs_span span, size_t offset,
                                   size_t count) {
    span.data += offset * conversion->size;
    if (span.held)
        span.held += offset * conversion->held_size;
    if (span.shard)
        span.shard += offset * conversion->result_size;
    if (span.held_shard)
        span.held_shard += offset * conversion->held_size;
    span.count = count;
    return span;
}

/* The run of `count` elements that starts `offset` into the shard that starts at `first`. */
static inline gs_span gs_span_part_of_shard(const gs_conversion *conversion, gs_span span,
                                            size_t first, size_t offset, size_t count) {
    span.data += first * conversion->size;
    if (span.held)
        span.held += first * conversion->held_size;
    return gs_span_part(conversion, span, offset, count);
}

static inline bool gs_span_is_sent_as_is(const gs_conversion *conversion, const gs_span *span) {
    return conversion->sends_as_is && !span->held && !span->no_values;
}

/* Writes this rank's contribution, in the wire type. */
void gs_span_send(const gs_conversion *conversion, const gs_span *span, void *wire);

/* Where the ranks' contributions lie, and where else their sum goes besides the span. */
typedef struct gs_reduce_inputs {
    int rank, ranks;
    const char *first;   /* rank 0's contribution; this rank's own comes from the span */
    size_t stride;       /* bytes from one rank's to the next */
    const void **arrays; /* room for one pointer per rank */
    char *shared;        /* receives the sum for other ranks, or NULL; may be a contribution */
    gs_squares *squares; /* accumulates the result's squares, or NULL */
} gs_reduce_inputs;

/* Reduces the contributions into the span, which must start at a tile boundary. Its contributions
 * start `at` bytes into each input. */
void gs_span_reduce(const gs_conversion *conversion, const gs_span *span,
                    const gs_reduce_inputs *inputs, size_t at);
/* Stores the result of another rank's gs_span_reduce(). */
void gs_span_receive(const gs_conversion *conversion, const gs_span *span, const void *wire,
                     bool will_write_source);

/* Adds the squares of the span's result. The span must start at a tile boundary. */
void gs_span_measure(const gs_conversion *conversion, const gs_span *span, gs_squares *squares);

#endif
