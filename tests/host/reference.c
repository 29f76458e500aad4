#include "reference.h"

#include "backend/host/kernels/kernels.h"

#include <criterion/criterion.h>
#include <sys/mman.h>
#include <unistd.h>

const gs_kernels *kernel_set(int index) {
    return index == 0 ? &gs_portable_kernels : gs_fastest_kernels();
}

size_t length_at(int index) {
    static const size_t longer[] = {127, 128, 129, 255, 256, 257, 273, 777, 1023, 1024};
    int shorter = LENGTHS - (int)(sizeof longer / sizeof *longer);
    return index < shorter ? (size_t)index + 1 : longer[index - shorter];
}

typedef struct format {
    int fraction_bits, bias;
} format;

static format format_of(gradsync_dtype dtype) {
    return dtype == GRADSYNC_F16 ? (format){10, 15} : (format){7, 127};
}

double element(gradsync_dtype dtype, const void *array, size_t index) {
    if (dtype == GRADSYNC_F64)
        return ((const double *)array)[index];
    if (dtype == GRADSYNC_F32)
        return ((const float *)array)[index];
    format f = format_of(dtype);
    int bits = ((const uint16_t *)array)[index], one = 1 << f.fraction_bits;
    int exponent = (bits & 0x7fff) / one, fraction = bits % one;
    double magnitude = exponent ? ldexp(one + fraction, exponent - f.bias - f.fraction_bits)
                                : ldexp(fraction, 1 - f.bias - f.fraction_bits);
    if (exponent == 2 * f.bias + 1)
        magnitude = fraction ? NAN : INFINITY;
    return bits >> 15 ? -magnitude : magnitude;
}

static int exponent_in(format f, double value) {
    return fabs(value) < ldexp(1, 1 - f.bias) ? 1 - f.bias : ilogb(value);
}

double rounded(gradsync_dtype dtype, double value) {
    if (dtype == GRADSYNC_F64 || !isfinite(value))
        return value;
    if (dtype == GRADSYNC_F32)
        return (float)value;
    format f = format_of(dtype);
    double step = ldexp(1, exponent_in(f, value) - f.fraction_bits);
    double nearest = nearbyint(value / step) * step;
    return fabs(nearest) >= ldexp(2, f.bias) ? copysign(INFINITY, value) : nearest;
}

static uint16_t encoded(format f, double value) {
    int one = 1 << f.fraction_bits, sign = signbit(value) ? 0x8000 : 0;
    if (!isfinite(value))
        return (uint16_t)(sign + (2 * f.bias + 1) * one + (isnan(value) != 0));
    int exponent = exponent_in(f, value);
    int significand = (int)ldexp(fabs(value), f.fraction_bits - exponent);
    return (uint16_t)(sign + (exponent + f.bias - 1) * one + significand);
}

void set_element(gradsync_dtype dtype, void *array, size_t index, double value) {
    if (dtype == GRADSYNC_F64)
        ((double *)array)[index] = value;
    else if (dtype == GRADSYNC_F32)
        ((float *)array)[index] = (float)value;
    else
        ((uint16_t *)array)[index] = encoded(format_of(dtype), rounded(dtype, value));
}

/* F64 has over twice the digits of F32, so rounding first to one and then to the other is exact. */
double added(gradsync_dtype dtype, double a, double b) {
    return rounded(gs_dtype_for_sums(dtype), a + b);
}

double scaled(gradsync_dtype dtype, double value, gs_scale scale) {
    gradsync_dtype sums = gs_dtype_for_sums(dtype);
    double product = rounded(sums, value * rounded(sums, scale.factor));
    return rounded(sums, product / rounded(sums, scale.divisor));
}

bool same(double a, double b) {
    return gs_double_bits(a) == gs_double_bits(b) || (isnan(a) && isnan(b));
}

enum {
    MARGIN = 64,
    PATTERN = 0xa5
};

static size_t page_bytes(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

static size_t usable_bytes(size_t bytes) {
    return gs_round_up(bytes + MARGIN, page_bytes());
}

void *array_create(gradsync_dtype dtype, size_t count, size_t slack) {
    static uint64_t seed;
    size_t bytes = (count + slack) * gs_dtype_size(dtype), usable = usable_bytes(bytes);
    char *pages = mmap(NULL, usable + page_bytes(), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    cr_assert(pages != MAP_FAILED && mprotect(pages + usable, page_bytes(), PROT_NONE) == 0);
    char *array = pages + usable - bytes;
    memset(array - MARGIN, PATTERN, MARGIN + bytes);
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = gs_mix(seed++, 0);
        set_element(dtype, array, i, ldexp((double)(int64_t)bits, (int)(bits % 16) - 71));
    }
    return array;
}

void array_free(void *array, gradsync_dtype dtype, size_t count, size_t slack) {
    unsigned char *start = array;
    size_t size = gs_dtype_size(dtype), bytes = (count + slack) * size;
    bool intact = true;
    for (size_t i = 1; i <= MARGIN; i++)
        intact &= *(start - i) == PATTERN;
    for (size_t i = count * size; i < bytes; i++)
        intact &= start[i] == PATTERN;
    cr_assert(intact, "bytes around %zu %s were written", count, gs_dtype_name(dtype));
    munmap(start + bytes - usable_bytes(bytes), usable_bytes(bytes) + page_bytes());
}
