/* AVX2 kernels for F32, F16 and BF16. F64 is left to the portable kernels. */
#include "backend/host/kernels/kernels.h"

#include "backend/host/kernels/int8_loops.h"
#include "backend/host/kernels/vector_avx2.h"

enum {
    STREAMS = 4,
    /* Each of two terms is cut into this many. More terms are streams enough as they are. */
    STREAMS_OF_TWO_TERMS = 3,
    MIN_STREAMED_BYTES = 16 * 1024
};

/* Runs `call` with `constant` standing for the value of `dtype`. */
#define SPECIALISE(constant, dtype, call)                                                          \
    do {                                                                                           \
        if ((dtype) == GRADSYNC_F32) {                                                             \
            const gradsync_dtype constant = GRADSYNC_F32;                                          \
            call;                                                                                  \
        } else if ((dtype) == GRADSYNC_BF16) {                                                     \
            const gradsync_dtype constant = GRADSYNC_BF16;                                         \
            call;                                                                                  \
        } else {                                                                                   \
            const gradsync_dtype constant = GRADSYNC_F16;                                          \
            call;                                                                                  \
        }                                                                                          \
    } while (0)

typedef struct vector_scale {
    __m256 factor, divisor;
    int divides;
} vector_scale;

SPECIALISED vector_scale broadcast_scale(const gs_scale *scale) {
    return (vector_scale){_mm256_set1_ps((float)scale->factor),
                          _mm256_set1_ps((float)scale->divisor),
                          gs_double_bits(scale->divisor) != gs_double_bits(1)};
}

SPECIALISED __m256 rescale(__m256 values, const vector_scale *scale) {
    values = _mm256_mul_ps(values, scale->factor);
    return scale->divides ? _mm256_div_ps(values, scale->divisor) : values;
}

SPECIALISED pair rescale_pair(pair values, const vector_scale *scale) {
    return (pair){rescale(values.a, scale), rescale(values.b, scale)};
}

/* On long arrays the processor's own prefetching is faster than ours, if it has several streams to
 * follow. So a loop cuts its arrays into `streams` parts of this many bytes, and goes through them
 * side by side. What remains, which is all of a short array, needs prefetch(). */
SPECIALISED size_t stream_bytes(size_t bytes, size_t streams) {
    return bytes < MIN_STREAMED_BYTES ? 0 : bytes / streams / CACHE_LINE * CACHE_LINE;
}

/* ---- Copying and converting ------------------------------------------------------------------ */

SPECIALISED void copy_line(char *to, const char *from, size_t at) {
    store_pair(GRADSYNC_F32, false, to + at, 0, load_pair(GRADSYNC_F32, false, from + at, 0));
}

/* libc's string instructions are slower than this on lines that another core holds. */
static void copy(void *to, const void *from, size_t bytes, bool will_write_source) {
    const size_t length = stream_bytes(bytes, STREAMS);
    for (size_t at = 0; at < length; at += CACHE_LINE)
        for (size_t stream = 0; stream < STREAMS; stream++)
            copy_line(to, from, stream * length + at);
    for (size_t at = STREAMS * length; at < bytes; at += CACHE_LINE) {
        prefetch(from, at, will_write_source);
        prefetch(to, at, true);
        if (bytes < CACHE_LINE)
            memcpy(to, from, bytes);
        else
            copy_line(to, from, gs_min(at, bytes - CACHE_LINE));
    }
}

SPECIALISED void convert_pair(gradsync_dtype to_type, gradsync_dtype from_type, bool deinterleaved,
                              const vector_scale *scale, void *to, const void *from,
                              const void *held, size_t first) {
    pair values = load_pair(from_type, deinterleaved, from, first);
    if (held)
        values = add_pairs(values, load_pair(GRADSYNC_F32, false, held, first));
    store_pair(to_type, deinterleaved, to, first, rescale_pair(values, scale));
}

SPECIALISED void convert_as(gradsync_dtype to_type, gradsync_dtype from_type, bool deinterleaved,
                            gs_cast cast, void *to, const void *from, const void *held,
                            size_t count) {
    const vector_scale scale = broadcast_scale(&cast.scale);
    const size_t length = stream_bytes(count * size_of(from_type), STREAMS) / size_of(from_type);
    for (size_t i = 0; i < length; i += PAIR)
        for (size_t at = i; at < STREAMS * length; at += length)
            convert_pair(to_type, from_type, deinterleaved, &scale, to, from, held, at);
    size_t i = STREAMS * length;
    for (; i + PAIR <= count; i += PAIR) {
        prefetch(from, i * size_of(from_type), cast.will_write_source);
        prefetch(to, i * size_of(to_type), true);
        if (held)
            prefetch(held, i * sizeof(float), false);
        convert_pair(to_type, from_type, deinterleaved, &scale, to, from, held, i);
    }
    for (; i < count; i += WIDTH) {
        int part = (int)gs_min(WIDTH, count - i);
        __m256 values = load_part(from_type, from, i, part);
        if (held)
            values = _mm256_add_ps(values, load_part(GRADSYNC_F32, held, i, part));
        store_part(to_type, to, i, part, rescale(values, &scale));
    }
}

static void convert(const gs_cast *cast, void *to, const void *from, const void *held,
                    size_t count) {
    bool all_bf16 = cast->from == GRADSYNC_BF16 && cast->to == GRADSYNC_BF16 && !held;
    if (cast->from == GRADSYNC_F64)
        gs_portable_kernels.convert(cast, to, from, held, count);
    else if (all_bf16 && !isnan(cast->scale.factor))
        convert_as(GRADSYNC_BF16, GRADSYNC_BF16, true, *cast, to, from, NULL, count);
    else
        SPECIALISE(to_type, cast->to,
                   SPECIALISE(from_type, cast->from,
                              convert_as(to_type, from_type, false, *cast, to, from, held, count)));
}

/* ---- Summing --------------------------------------------------------------------------------- */

/* The pair as it would be after being stored and loaded again. */
SPECIALISED pair round_pair(gradsync_dtype dtype, pair values) {
    __m256 stored[2];
    store_pair(dtype, dtype == GRADSYNC_BF16, stored, 0, values);
    return load_pair(dtype, dtype == GRADSYNC_BF16, stored, 0);
}

/* Sums one cache line of each term. The result is rounded once, and then only copied. */
SPECIALISED void sum_line(gradsync_dtype dtype, gs_terms terms, gs_results results,
                          const vector_scale *scale, const vector_scale *clip, size_t first) {
    const bool deinterleaved = dtype == GRADSYNC_BF16;
    const size_t pairs = CACHE_LINE / PAIR / size_of(dtype);
    pair sums[2];
    for (size_t i = 0; i < pairs; i++)
        sums[i] = load_pair(dtype, deinterleaved, terms.arrays[0], first + i * PAIR);
    for (int term = 1; term < terms.count; term++)
        for (size_t i = 0; i < pairs; i++)
            sums[i] = add_pairs(
                sums[i], load_pair(dtype, deinterleaved, terms.arrays[term], first + i * PAIR));
    __m256 line[2];
    for (size_t i = 0; i < pairs; i++) {
        pair result = rescale_pair(sums[i], scale);
        store_pair(dtype, deinterleaved, line, i * PAIR,
                   clip ? rescale_pair(round_pair(dtype, result), clip) : result);
    }
    for (int i = 0; i < results.count; i++)
        store_pair(GRADSYNC_F32, false, (char *)results.arrays[i] + first * size_of(dtype), 0,
                   (pair){line[0], line[1]});
}

SPECIALISED void sum_part(gradsync_dtype dtype, gs_terms terms, gs_results results,
                          const vector_scale *scale, const vector_scale *clip, size_t first,
                          int count) {
    __m256 total = load_part(dtype, terms.arrays[0], first, count);
    for (int term = 1; term < terms.count; term++)
        total = _mm256_add_ps(total, load_part(dtype, terms.arrays[term], first, count));
    total = rescale(total, scale);
    if (clip)
        total = rescale(dtype == GRADSYNC_F32 ? total : widen(dtype, narrow(dtype, total)), clip);
    for (int i = 0; i < results.count; i++)
        store_part(dtype, results.arrays[i], first, count, total);
}

/* The result usually replaces a term, so the terms are fetched for writing. */
SPECIALISED void prefetch_terms(gs_terms terms, size_t byte) {
    for (int term = 0; term < terms.count; term++)
        prefetch(terms.arrays[term], byte, true);
}

SPECIALISED void sum_as(gradsync_dtype dtype, gs_terms terms, gs_results results,
                        vector_scale scale, const gs_scale *clip, size_t count) {
    const size_t size = size_of(dtype), line = CACHE_LINE / size;
    const size_t streams = terms.count <= 2 ? STREAMS_OF_TWO_TERMS : 1;
    const size_t length = stream_bytes(count * size, streams) / size;
    const vector_scale clip_scale = clip ? broadcast_scale(clip) : scale;
    const vector_scale *clip_by = clip ? &clip_scale : NULL;
    for (size_t i = 0; i < length; i += line)
        for (size_t stream = 0; stream < streams; stream++)
            sum_line(dtype, terms, results, &scale, clip_by, stream * length + i);
    size_t i = streams * length;
    for (; i + line <= count; i += line) {
        prefetch_terms(terms, i * size);
        sum_line(dtype, terms, results, &scale, clip_by, i);
    }
    prefetch_terms(terms, i * size);
    for (; i < count; i += WIDTH)
        sum_part(dtype, terms, results, &scale, clip_by, i, (int)gs_min(WIDTH, count - i));
}

static void sum(const gs_terms *terms, const gs_scale *scale, const gs_scale *clip,
                const gs_results *results, size_t count) {
    vector_scale by = broadcast_scale(scale);
    if (terms->dtype == GRADSYNC_F64) {
        gs_portable_kernels.sum(terms, scale, clip, results, count);
    } else if (terms->count == 2 && results->count <= 2) {
        /* With constant counts, the pointers stay in registers. */
        gs_terms two = {(const void *[]){terms->arrays[0], terms->arrays[1]}, 2, terms->dtype};
        void *to[] = {results->arrays[0], results->arrays[results->count - 1]};
        if (results->count == 1)
            SPECIALISE(dtype, two.dtype, sum_as(dtype, two, (gs_results){to, 1}, by, clip, count));
        else
            SPECIALISE(dtype, two.dtype, sum_as(dtype, two, (gs_results){to, 2}, by, clip, count));
    } else {
        SPECIALISE(dtype, terms->dtype, sum_as(dtype, *terms, *results, by, clip, count));
    }
}

/* ---- Squares --------------------------------------------------------------------------------- */

/* Does two levels of the pairwise sum, which turn 16 neighbours into 4. */
SPECIALISED __m256d fold_16(const __m256d *x) {
    __m256d ab = _mm256_hadd_pd(x[0], x[1]), cd = _mm256_hadd_pd(x[2], x[3]);
    return _mm256_add_pd(_mm256_blend_pd(ab, cd, 0xc), _mm256_permute2f128_pd(ab, cd, 0x21));
}

/* The square of an F32 is exact in F64, so fusing the addition changes no bit. */
SPECIALISED __m256d squares_of_16_columns(const float *tile, bool whole, size_t column,
                                          size_t count) {
    __m256d columns[4] = {0};
    for (size_t row = 0; row < count; row += GS_COLUMNS)
        for (size_t i = 0; i < 4; i++) {
            size_t first = row + column + 4 * i;
            const float *from = (const float *)((uintptr_t)tile + first * sizeof *tile);
            __m128i mask = _mm256_castsi256_si128(first_lanes((int)count - (int)first));
            __m256d values =
                _mm256_cvtps_pd(whole ? _mm_loadu_ps(from) : _mm_maskload_ps(from, mask));
            columns[i] = _mm256_fmadd_pd(values, values, columns[i]);
        }
    return fold_16(columns);
}

/* Sums a tile's squares. It also prefetches the next tile of `source`, because memory would
 * otherwise be idle during the arithmetic. */
SPECIALISED double squares_of(const float *tile, bool whole, size_t count, const void *source,
                              size_t size) {
    __m256d quarters[4] = {0};
    for (size_t quarter = 0; quarter < 4 && quarter * 64 < count; quarter++) {
        __m256d sums[4];
        for (size_t i = 0; i < 4; i++) {
            size_t column = quarter * 64 + i * 16;
            for (size_t byte = 0; whole && byte < 64 * size; byte += CACHE_LINE)
                prefetch(source, (GS_TILE + 4 * column) * size + byte - PREFETCH_DISTANCE, false);
            sums[i] = squares_of_16_columns(tile, whole, column, count);
        }
        quarters[quarter] = fold_16(sums);
    }
    __m256d last = fold_16(quarters);
    return (last[0] + last[1]) + (last[2] + last[3]);
}

SPECIALISED void widen_tile(gradsync_dtype dtype, float *to, const void *tile, size_t count) {
    size_t i = 0;
    for (; i + PAIR <= count; i += PAIR)
        store_pair(GRADSYNC_F32, false, to, i, load_pair(dtype, false, tile, i));
    for (; i < count; i += WIDTH)
        _mm256_store_ps(to + i, load_part(dtype, tile, i, (int)gs_min(WIDTH, count - i)));
}

/* Converting to F64 is cheapest straight from memory, so 16-bit tiles go there first as F32. */
SPECIALISED double tile_squares_as(gradsync_dtype dtype, const void *tile, size_t count) {
    _Alignas(CACHE_LINE) float widened[GS_TILE];
    if (dtype != GRADSYNC_F32)
        widen_tile(dtype, widened, tile, count);
    const float *values = dtype == GRADSYNC_F32 ? tile : widened;
    return count == GS_TILE ? squares_of(values, true, GS_TILE, tile, size_of(dtype))
                            : squares_of(values, false, count, tile, size_of(dtype));
}

static double tile_squares(gradsync_dtype dtype, const void *tile, size_t count) {
    _Static_assert(GS_COLUMNS == 256, "the pairwise sum is written for 256 columns");
    if (dtype == GRADSYNC_F64)
        return gs_portable_kernels.tile_squares(dtype, tile, count);
    double total;
    SPECIALISE(type, dtype, total = tile_squares_as(type, tile, count));
    return total;
}

const gs_kernels gs_avx2_kernels = {copy,         convert,          sum,
                                    tile_squares, gs_quantise_tile, gs_add_record};
