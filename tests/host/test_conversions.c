#include "reference.h"

#include "backend/host/kernels/half.h"
#include "backend/host/kernels/kernels.h"

#include <criterion/criterion.h>
#include <fenv.h>

enum {
    HALVES = 1 << 16
};

static const gradsync_dtype half_types[] = {GRADSYNC_F16, GRADSYNC_BF16};

static void check_conversion(gs_cast cast, const void *from, const void *held, size_t count,
                             size_t slack) {
    for (int set = 0; set < KERNEL_SETS; set++) {
        void *to = array_create(cast.to, count, slack);
        kernel_set(set)->convert(&cast, to, from, held, count);
        for (size_t i = 0; i < count; i++) {
            double value = element(cast.from, from, i), got = element(cast.to, to, i);
            if (held)
                value = added(cast.from, value, element(gs_dtype_for_sums(cast.from), held, i));
            double wanted = rounded(cast.to, scaled(cast.from, value, cast.scale));
            if (!same(got, wanted))
                cr_assert_fail("set %d, %s to %s, element %zu of %zu: %a gave %a, not %a", set,
                               gs_dtype_name(cast.from), gs_dtype_name(cast.to), i, count, value,
                               got, wanted);
        }
        array_free(to, cast.to, count, slack);
    }
}

Test(conversions, every_16_bit_value_reaches_every_type) {
    static uint16_t all[HALVES];
    for (size_t i = 0; i < HALVES; i++)
        all[i] = (uint16_t)i;
    /* Times 1.5, half of all values become ties. The NaN has every payload bit set. */
    const double factors[] = {1.5, 1 + 0x1p-8 + 0x1p-20, gs_double_from_bits(UINT64_MAX >> 1)};
    for (size_t i = 0; i < sizeof factors / sizeof *factors; i++)
        check_conversion((gs_cast){GRADSYNC_BF16, GRADSYNC_BF16, {factors[i], 1}, false}, all, NULL,
                         HALVES, 0);
    for (size_t from = 0; from < 2; from++)
        for (gradsync_dtype to = GRADSYNC_F32; to < GRADSYNC_F64; to++)
            check_conversion((gs_cast){half_types[from], to, {1, 1}, false}, all, NULL, HALVES, 0);
}

Test(conversions, every_tie_rounds_to_even_and_its_neighbours_to_nearest) {
    static float values[3 * HALVES];
    for (size_t type = 0; type < 2; type++) {
        gradsync_dtype dtype = half_types[type];
        for (size_t i = 0; i < HALVES; i++) {
            uint16_t bits[] = {(uint16_t)(i - 1), (uint16_t)i, (uint16_t)(i + 1)};
            double here = element(dtype, bits, 1), gap = element(dtype, bits, 2) - here;
            if (isinf(gap))
                gap = here - element(dtype, bits, 0);
            float tie = (float)(here + gap / 2);
            values[3 * i] = nextafterf(tie, -INFINITY);
            values[3 * i + 1] = tie;
            values[3 * i + 2] = nextafterf(tie, INFINITY);
        }
        check_conversion((gs_cast){GRADSYNC_F32, dtype, {1, 1}, false}, values, NULL, 3 * HALVES,
                         0);
    }
}

Test(conversions, nan_stays_nan_whatever_its_payload) {
    const uint32_t patterns[] = {0x7f800001, 0xff800001, 0x7fffffff, 0xffffffff, 0x7fc00000,
                                 0x7f80ffff, 0x7fff8000, 0x7f800000, 0xff7fffff, 0x00000001};
    float values[sizeof patterns / sizeof *patterns];
    memcpy(values, patterns, sizeof values);
    for (size_t type = 0; type < 2; type++)
        check_conversion((gs_cast){GRADSYNC_F32, half_types[type], {1, 1}, false}, values, NULL,
                         sizeof values / sizeof *values, 0);
}

static void check_lengths(gradsync_dtype from_type, gradsync_dtype to_type) {
    const gs_scale scales[] = {{1, 1}, {0.1, 1}, {0.25, 41}};
    gradsync_dtype held_type = gs_dtype_for_sums(from_type);
    for (int i = 0; i < LENGTHS; i++) {
        size_t count = length_at(i), slack = (size_t)i % 5;
        void *from = array_create(from_type, count, 0), *held = array_create(held_type, count, 0);
        gs_cast cast = {from_type, to_type, scales[i % 3], i % 2};
        check_conversion(cast, from, NULL, count, slack);
        check_conversion(cast, from, held, count, slack);
        array_free(from, from_type, count, 0);
        array_free(held, held_type, count, 0);
    }
}

Test(conversions, add_held_values_and_scale_at_any_length_and_alignment) {
    for (gradsync_dtype from = GRADSYNC_F32; from < GRADSYNC_F64; from++)
        for (gradsync_dtype to = GRADSYNC_F32; to < GRADSYNC_F64; to++)
            check_lengths(from, to);
    check_lengths(GRADSYNC_F64, GRADSYNC_F64);
}

static void check_scaling_in_place(const gs_kernels *kernels, gradsync_dtype dtype, size_t count) {
    gs_cast cast = {dtype, dtype, {0.3, 1}, true};
    void *before = array_create(dtype, count, 0), *data = array_create(dtype, count, 0);
    memcpy(data, before, count * gs_dtype_size(dtype));
    kernels->convert(&cast, data, data, NULL, count);
    for (size_t i = 0; i < count; i++)
        if (!same(element(dtype, data, i),
                  rounded(dtype, scaled(dtype, element(dtype, before, i), cast.scale))))
            cr_assert_fail("element %zu of %zu %s", i, count, gs_dtype_name(dtype));
    array_free(before, dtype, count, 0);
    array_free(data, dtype, count, 0);
}

Test(conversions, long_arrays_are_scaled_in_place_once) {
    const size_t counts[] = {8191, 8192, 8255, 20001};
    for (int set = 0; set < KERNEL_SETS; set++)
        for (gradsync_dtype dtype = GRADSYNC_F32; dtype <= GRADSYNC_F64; dtype++)
            for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
                check_scaling_in_place(kernel_set(set), dtype, counts[i]);
}

Test(conversions, copies_are_exact_at_any_length_and_alignment) {
    for (int set = 0; set < KERNEL_SETS; set++)
        for (int i = 0; i < 2 * LENGTHS; i++) {
            /* The second half of the lengths lie around the least that is copied in streams. */
            size_t count = length_at(i % LENGTHS) + (i < LENGTHS ? 0 : 8 * GS_TILE - 20);
            size_t slack = (size_t)i % 3;
            void *from = array_create(GRADSYNC_F16, count, 0);
            void *to = array_create(GRADSYNC_F16, count, slack);
            kernel_set(set)->copy(to, from, count * sizeof(uint16_t), i % 2);
            cr_assert(memcmp(to, from, count * sizeof(uint16_t)) == 0, "%zu elements", count);
            array_free(from, GRADSYNC_F16, count, 0);
            array_free(to, GRADSYNC_F16, count, slack);
        }
}

Test(conversions, ignore_the_callers_rounding_mode_and_restore_it) {
    float value = 1;
    cr_assert(fesetround(FE_DOWNWARD) == 0);
    unsigned mode = gs_float_mode_enter();
    gs_cast third = {GRADSYNC_F32, GRADSYNC_F32, {1, 3}, false};
    gs_fastest_kernels()->convert(&third, &value, &value, NULL, 1);
    gs_float_mode_leave(mode);
    cr_assert_eq(gs_float_bits(value), 0x3eaaaaab);
    value = 1;
    gs_fastest_kernels()->convert(&third, &value, &value, NULL, 1);
    cr_assert_eq(gs_float_bits(value), 0x3eaaaaaa);
}
