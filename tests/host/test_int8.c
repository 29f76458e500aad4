#include "reference.h"

#include "rules/int8.h"

#include <criterion/criterion.h>

#include <float.h>
#include <math.h>

static void fill_tile(float *values, size_t count, double largest) {
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(largest * ((double)(gs_mix(count, i) % 2001) / 1000 - 1));
    values[0] = (float)-largest;
}

Test(int8, both_sets_write_the_same_record_and_stay_within_a_step) {
    const size_t counts[] = {1, 15, 16, 17, 127, 128, 129, 1000, GS_TILE};
    const double sizes[] = {0, 0x1p-149, 1e-37, 1e-9, 1, 127, 65504, FLT_MAX / 1.01};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
        for (size_t j = 0; j < sizeof sizes / sizeof *sizes; j++) {
            size_t count = counts[i];
            float values[GS_TILE];
            unsigned char records[KERNEL_SETS][GS_INT8_RECORD_BYTES + 1];
            fill_tile(values, count, sizes[j]);
            for (int set = 0; set < KERNEL_SETS; set++) {
                float restored[GS_TILE] = {0};
                memset(records[set], 0xa0 + set, sizeof *records);
                kernel_set(set)->quantise(records[set], values, count, 7);
                kernel_set(set)->add_record(restored, records[set], count);
                cr_assert_eq(records[set][gs_int8_bytes(count)], 0xa0 + set);
                cr_assert_arr_eq(records[set], records[0], gs_int8_bytes(count));
                for (size_t k = 0; k < count; k++)
                    if (!(fabs((double)restored[k] - values[k]) <= fmax(sizes[j] / 126, FLT_MIN)))
                        cr_assert_fail("set %d: %a came back as %a", set, values[k], restored[k]);
            }
        }
}

/* The sign would flip if the largest element could be rounded up to 128. */
Test(int8, no_rounding_leaves_the_range_of_a_byte) {
    for (uint32_t bits = gs_float_bits(1); bits < gs_float_bits(2); bits++) {
        float reciprocal = 1 / gs_int8_scale(gs_int8_scale_bits(bits));
        int8_t high = (int8_t)(gs_int8_round(gs_float_from_bits(bits), reciprocal, 0xffff) >> 16);
        int8_t low = (int8_t)(gs_int8_round(-gs_float_from_bits(bits), reciprocal, 0) >> 16);
        if (high < 126 || low > -126 || low < -127)
            cr_assert_fail("%a is rounded to %d and %d", gs_float_from_bits(bits), high, low);
    }
}

Test(int8, the_mean_over_all_random_bits_is_the_value) {
    const float values[] = {-126.75F, -1, -0x1p-15F, 0, 0x1p-15F, 0.3125F, 126.5F};
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
        double sum = 0;
        for (uint32_t random = 0; random <= 0xffff; random++)
            sum += (int8_t)(gs_int8_round(values[i], 1, random) >> 16);
        cr_expect_eq(sum / 0x10000, values[i]);
    }
}
