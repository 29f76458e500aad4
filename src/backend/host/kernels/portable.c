/* Plain C. Each step is a simple loop over a block in the cache, which compilers vectorise. */
#include "backend/host/kernels/kernels.h"

#include "backend/host/kernels/half.h"
#include "base/dtype.h"

enum {
    BLOCK = GS_COLUMNS
};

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

const gs_kernels gs_portable_kernels = {copy, convert, sum, tile_squares};
