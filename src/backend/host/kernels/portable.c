/* The kernels in plain C. */
#include "backend/host/kernels/half.h"
#include "backend/host/kernels/int8_loops.h"
#include "backend/host/kernels/kernels.h"
#include "base/dtype.h"

enum {
    BLOCK = GS_COLUMNS
};

/* ---- Exact operations ------------------------------------------------------------------------ */

/* Operations that round nothing, and have one implementation. */

/* Defines a function that folds the terms with `rule`, an expression in the elements a and b. It
 * goes through a block on the stack, since the output may be any of the terms. */
#define FOLD(name, type, params)                                                                   \
    static void name(const gs_terms *terms, void *to, size_t total) {                              \
        typedef type element;                                                                      \
        element block[BLOCK];                                                                      \
        for (size_t first = 0; first < total; first += BLOCK) {                                    \
            size_t count = gs_min(BLOCK, total - first);                                           \
            memcpy(block, (const element *)terms->arrays[0] + first, count * sizeof *block);       \
            for (int term = 1; term < terms->count; term++) {                                      \
                const element *next = (const element *)terms->arrays[term] + first;                \
                for (size_t i = 0; i < count; i++) {                                               \
                    element a = block[i], b = next[i];                                             \
                    block[i] = (params);                                                           \
                }                                                                                  \
            }                                                                                      \
            memcpy((element *)to + first, block, count * sizeof *block);                           \
        }                                                                                          \
    }

#define FLOAT_EXTREMES(name, type, value)                                                          \
    FOLD(min_##name, type, value(b) < value(a) || isnan(value(a)) ? b : a)                         \
    FOLD(max_##name, type, value(b) > value(a) || isnan(value(a)) ? b : a)

#define INTEGER_EXTREMES(name, type)                                                               \
    FOLD(min_##name, type, b < a ? b : a)                                                          \
    FOLD(max_##name, type, b > a ? b : a)

FLOAT_EXTREMES(f32, float, (float))
FLOAT_EXTREMES(f16, uint16_t, gs_from_f16)
FLOAT_EXTREMES(bf16, uint16_t, gs_from_bf16)
FLOAT_EXTREMES(f64, double, (double))
INTEGER_EXTREMES(i32, int32_t)
INTEGER_EXTREMES(i64, int64_t)
INTEGER_EXTREMES(u8, uint8_t)
FOLD(sum_i32, uint32_t, a + b)
FOLD(sum_i64, uint64_t, a + b)
FOLD(sum_u8, uint8_t, (uint8_t)(a + b))

void gs_combine(const gs_terms *terms, gradsync_op op, void *to, size_t count) {
    static void (*const folds[GS_DTYPES][GRADSYNC_MAX + 1])(const gs_terms *, void *, size_t) = {
        [GRADSYNC_F32] = {[GRADSYNC_MIN] = min_f32, max_f32},
        [GRADSYNC_F16] = {[GRADSYNC_MIN] = min_f16, max_f16},
        [GRADSYNC_BF16] = {[GRADSYNC_MIN] = min_bf16, max_bf16},
        [GRADSYNC_F64] = {[GRADSYNC_MIN] = min_f64, max_f64},
        [GRADSYNC_I32] = {[GRADSYNC_SUM] = sum_i32, min_i32, max_i32},
        [GRADSYNC_I64] = {[GRADSYNC_SUM] = sum_i64, min_i64, max_i64},
        [GRADSYNC_U8] = {[GRADSYNC_SUM] = sum_u8, min_u8, max_u8},
    };
    folds[terms->dtype][op](terms, to, count);
}

static inline uint64_t element_bits(const void *data, size_t index, size_t size) {
    if (size == sizeof(uint16_t))
        return ((const uint16_t *)data)[index];
    if (size == sizeof(float))
        return gs_float_bits(((const float *)data)[index]);
    return gs_double_bits(((const double *)data)[index]);
}

uint64_t gs_checksum(const void *data, size_t count, gradsync_dtype dtype) {
    size_t size = gs_dtype_size(dtype);
    uint64_t checksum = 0;
    for (size_t i = 0; i < count; i++)
        checksum += gs_element_checksum(i, element_bits(data, i, size));
    return checksum;
}

/* ---- Arithmetic ------------------------------------------------------------------------------ */

/* Plain C. Each step is a simple loop over a block in the cache, which compilers vectorise. */

/* Holds `wide` for F64, and `narrow` for the other types. */
typedef union block {
    float narrow[BLOCK];
    double wide[BLOCK];
} block;

#define EACH(statement)                                                                            \
    for (size_t i = 0; i < count; i++)                                                             \
    statement

static void load(block *restrict to, gradsync_dtype dtype, const void *restrict array, size_t first,
                 size_t count) {
    const void *from = (const char *)array + first * gs_dtype_size(dtype);
    if (dtype == GRADSYNC_F16)
        EACH(to->narrow[i] = gs_from_f16(((const uint16_t *)from)[i]));
    else if (dtype == GRADSYNC_BF16)
        EACH(to->narrow[i] = gs_from_bf16(((const uint16_t *)from)[i]));
    else
        memcpy(to, from, count * gs_dtype_size(dtype));
}

static void store(const block *restrict from, gradsync_dtype dtype, void *restrict array,
                  size_t first, size_t count) {
    void *to = (char *)array + first * gs_dtype_size(dtype);
    if (dtype == GRADSYNC_F16)
        EACH(((uint16_t *)to)[i] = gs_to_f16(from->narrow[i]));
    else if (dtype == GRADSYNC_BF16)
        EACH(((uint16_t *)to)[i] = gs_to_bf16(from->narrow[i]));
    else
        memcpy(to, from, count * gs_dtype_size(dtype));
}

static void add(block *restrict to, gradsync_dtype dtype, const void *restrict array, size_t first,
                size_t count) {
    if (dtype == GRADSYNC_F16)
        EACH(to->narrow[i] += gs_from_f16(((const uint16_t *)array)[first + i]));
    else if (dtype == GRADSYNC_BF16)
        EACH(to->narrow[i] += gs_from_bf16(((const uint16_t *)array)[first + i]));
    else if (dtype == GRADSYNC_F32)
        EACH(to->narrow[i] += ((const float *)array)[first + i]);
    else
        EACH(to->wide[i] += ((const double *)array)[first + i]);
}

static void rescale(block *values, gradsync_dtype dtype, gs_scale scale, size_t count) {
    if (dtype == GRADSYNC_F64 && scale.divisor == 1)
        EACH(values->wide[i] *= scale.factor);
    else if (dtype == GRADSYNC_F64)
        EACH(values->wide[i] = values->wide[i] * scale.factor / scale.divisor);
    else if (scale.divisor == 1)
        EACH(values->narrow[i] *= (float)scale.factor);
    else
        EACH(values->narrow[i] = values->narrow[i] * (float)scale.factor / (float)scale.divisor);
}

static void copy(void *to, const void *from, size_t bytes, bool will_write_source) {
    (void)will_write_source;
    memcpy(to, from, bytes);
}

static void convert(const gs_cast *cast, void *to, const void *from, const void *held,
                    size_t total) {
    block values;
    for (size_t first = 0; first < total; first += BLOCK) {
        size_t count = gs_min(BLOCK, total - first);
        load(&values, cast->from, from, first, count);
        if (held)
            add(&values, gs_dtype_for_sums(cast->from), held, first, count);
        rescale(&values, cast->from, cast->scale, count);
        store(&values, cast->to, to, first, count);
    }
}

static void sum(const gs_terms *terms, const gs_scale *scale, const gs_scale *clip,
                const gs_results *results, size_t total) {
    block values, rounded;
    size_t size = gs_dtype_size(terms->dtype);
    for (size_t first = 0; first < total; first += BLOCK) {
        size_t count = gs_min(BLOCK, total - first);
        load(&values, terms->dtype, terms->arrays[0], first, count);
        for (int term = 1; term < terms->count; term++)
            add(&values, terms->dtype, terms->arrays[term], first, count);
        rescale(&values, terms->dtype, *scale, count);
        if (clip) {
            store(&values, terms->dtype, &rounded, 0, count);
            load(&values, terms->dtype, &rounded, 0, count);
            rescale(&values, terms->dtype, *clip, count);
        }
        store(&values, terms->dtype, &rounded, 0, count);
        for (int result = 0; result < results->count; result++)
            memcpy((char *)results->arrays[result] + first * size, &rounded, count * size);
    }
}

/* Adding the zeros that pad a tile would change nothing, so only the columns in use are visited. */
static double add_in_pairs(double *columns, size_t count) {
    for (; count > 1; count = (count + 1) / 2) {
        for (size_t i = 0; i < count / 2; i++)
            columns[i] = columns[2 * i] + columns[2 * i + 1];
        if (count % 2)
            columns[count / 2] = columns[count - 1];
    }
    return columns[0];
}

static double tile_squares(gradsync_dtype dtype, const void *tile, size_t total) {
    double columns[GS_COLUMNS];
    size_t width = gs_min(GS_COLUMNS, total);
    memset(columns, 0, width * sizeof *columns);
    block row;
    for (size_t first = 0; first < total; first += GS_COLUMNS) {
        size_t count = gs_min(GS_COLUMNS, total - first);
        load(&row, dtype, tile, first, count);
        if (dtype == GRADSYNC_F64)
            EACH(columns[i] += row.wide[i] * row.wide[i]);
        else
            EACH(columns[i] += (double)row.narrow[i] * (double)row.narrow[i]);
    }
    return width ? add_in_pairs(columns, width) : 0;
}

const gs_kernels gs_portable_kernels = {copy,         convert,          sum,
                                        tile_squares, gs_quantise_tile, gs_add_record};
