/* Test values whose sums are exact, and their expected results. */
#include "cli/measure/measure.h"

#include "base/dtype.h"
#include "base/portable.h"
#include "cli/common/common.h"

#include <math.h>
#include <stdlib.h>

/* BF16 holds whole numbers up to 256, so at most 32 ranks contribute to an element, each at most 8.
 */
enum {
    LARGEST_VALUE = 8,
    CONTRIBUTORS = 32
};

static double rank_value(int rank, int ranks, size_t index) {
    bool contributes = (index + (size_t)rank) % gs_divide_up((uint64_t)ranks, CONTRIBUTORS) == 0;
    return contributes ? (double)(1 + gs_mix((uint64_t)rank, index) % LARGEST_VALUE) : 0;
}

static double reduced_value(const cli_values *values, size_t index) {
    double result = rank_value(0, values->ranks, index);
    for (int rank = 1; rank < values->ranks; rank++) {
        double value = rank_value(rank, values->ranks, index);
        result = values->op == GRADSYNC_MIN   ? fmin(result, value)
                 : values->op == GRADSYNC_MAX ? fmax(result, value)
                                              : result + value;
    }
    return values->op == GRADSYNC_AVERAGE ? result / values->ranks : result;
}

double cli_value_at(const cli_values *values, size_t index) {
    index = values->constant ? 0 : index % CLI_PERIOD;
    double value = values->rank == CLI_ALL_RANKS ? reduced_value(values, index)
                                                 : rank_value(values->rank, values->ranks, index);
    return values->factor != 0 ? value * values->factor : value;
}

/* The checker has conversions of its own, so that it shares no fault with the library's. */
static const int fraction_bits[GS_FLOAT_DTYPES] = {
    [GRADSYNC_F32] = 23, [GRADSYNC_F16] = 10, [GRADSYNC_BF16] = 7, [GRADSYNC_F64] = 52};

static int exponent_bias(gradsync_dtype dtype) {
    return (1 << (8 * (int)gs_dtype_size(dtype) - 2 - fraction_bits[dtype])) - 1;
}

/* Encodes zero or a normal positive number, rounding towards zero. Assumes a little-endian machine.
 */
static void encode(double value, gradsync_dtype dtype, char *element) {
    uint64_t rebias = (uint64_t)(1023 - exponent_bias(dtype)) << 52;
    uint64_t bits = value > 0 ? (gs_double_bits(value) - rebias) >> (52 - fraction_bits[dtype]) : 0;
    memcpy(element, &bits, gs_dtype_size(dtype));
}

/* Decodes what encode() writes. Any other bits give a value far from every expected one. */
static double decode(const char *element, gradsync_dtype dtype) {
    uint64_t bits = 0, rebias = (uint64_t)(1023 - exponent_bias(dtype)) << 52;
    memcpy(&bits, element, gs_dtype_size(dtype));
    return bits ? gs_double_from_bits((bits << (52 - fraction_bits[dtype])) + rebias) : 0;
}

gradsync_status cli_pattern_create(const cli_memory *memory, gradsync_dtype dtype,
                                   const cli_values *values, cli_pattern *pattern) {
    size_t size = gs_dtype_size(dtype), period_bytes = CLI_PERIOD * size;
    size_t periods = memory->copy_bytes / period_bytes;
    *pattern = (cli_pattern){memory,
                             dtype,
                             values->tolerance + ldexp(1, -fraction_bits[dtype]),
                             cli_allocate(CLI_PERIOD, sizeof(double)),
                             cli_allocate(2, period_bytes),
                             .run = periods * CLI_PERIOD};
    for (size_t i = 0; i < CLI_PERIOD; i++) {
        pattern->exact[i] = cli_value_at(values, i);
        encode(pattern->exact[i], dtype, pattern->encoded + i * size);
    }
    memcpy(pattern->encoded + period_bytes, pattern->encoded, period_bytes);
    GS_TRY(memory->allocate((periods + 1) * period_bytes, &pattern->source));
    memory->upload(pattern->source, pattern->encoded, period_bytes);
    for (size_t done = 1; done <= periods; done *= 2)
        memory->copy(pattern->source + done * period_bytes, pattern->source,
                     gs_min(done, periods + 1 - done) * period_bytes);
    return memory->synchronize();
}

void cli_pattern_destroy(cli_pattern *pattern) {
    if (pattern->source)
        pattern->memory->release(pattern->source);
    free(pattern->exact);
    free(pattern->encoded);
    *pattern = (cli_pattern){0};
}

void cli_pattern_write(const cli_pattern *pattern, size_t first, size_t count, char *data) {
    size_t size = gs_dtype_size(pattern->dtype);
    for (size_t done = 0; done < count; done += pattern->run)
        pattern->memory->copy(data + done * size, pattern->source + first % CLI_PERIOD * size,
                              gs_min(pattern->run, count - done) * size);
}

/* Elements within the tolerance replace the encoded ones, so that later periods need only memcmp.
 */
static size_t wrong_in_period(cli_pattern *pattern, size_t phase, size_t count, const char *seen) {
    size_t size = gs_dtype_size(pattern->dtype), wrong = 0;
    char *known = pattern->encoded + phase * size;
    if (memcmp(seen, known, count * size) == 0)
        return 0;
    for (size_t i = 0; i < count; i++) {
        double exact = pattern->exact[(phase + i) % CLI_PERIOD];
        if (fabs(decode(seen + i * size, pattern->dtype) - exact) <= pattern->tolerance * exact)
            memcpy(known + i * size, seen + i * size, size);
        else
            wrong++;
    }
    return wrong;
}

size_t cli_pattern_count_wrong(cli_pattern *pattern, size_t first, size_t count, const char *data) {
    size_t size = gs_dtype_size(pattern->dtype), wrong = 0;
    for (size_t done = 0; done < count; done += pattern->run) {
        size_t shown = gs_min(pattern->run, count - done);
        const char *seen = pattern->memory->view(data + done * size, shown * size);
        for (size_t i = 0; i < shown; i += CLI_PERIOD)
            wrong += wrong_in_period(pattern, first % CLI_PERIOD, gs_min(CLI_PERIOD, shown - i),
                                     seen + i * size);
    }
    return wrong;
}
