#include "reference.h"

#include <criterion/criterion.h>

enum {
    MAX_TERMS = 5,
    MAX_COUNT = 10001
};

/* The results are the first `num_results` of: an array apart, and then the terms from the last. */
static void check_sum(int set, gradsync_dtype dtype, int num_terms, int num_results, size_t count,
                      const gs_scale *clip) {
    static double wanted[MAX_COUNT];
    void *arrays[MAX_TERMS] = {0}, *results[MAX_TERMS + 1] = {array_create(dtype, count, 0)};
    gs_scale scale = gs_dividing_by(num_terms);
    for (int term = 0; term < num_terms; term++) {
        results[num_terms - term] = arrays[term] = array_create(dtype, count, (size_t)term);
        for (size_t i = 0; i < count; i++) {
            double value = element(dtype, arrays[term], i);
            wanted[i] = term ? added(dtype, wanted[i], value) : value;
        }
    }
    gs_terms terms = {(const void *const *)arrays, num_terms, dtype};
    kernel_set(set)->sum(&terms, &scale, clip, &(gs_results){results, num_results}, count);
    for (size_t i = 0; i < count; i++) {
        double result = rounded(dtype, scaled(dtype, wanted[i], scale));
        result = clip ? rounded(dtype, scaled(dtype, result, *clip)) : result;
        for (int each = 0; each < num_results; each++)
            if (!same(element(dtype, results[each], i), result))
                cr_assert_fail("set %d, %d terms of %zu %s: element %zu of result %d is not %a",
                               set, num_terms, count, gs_dtype_name(dtype), i, each, result);
    }
    for (int term = 0; term < num_terms; term++)
        array_free(arrays[term], dtype, count, (size_t)term);
    array_free(results[0], dtype, count, 0);
}

/* Successive lengths take turns in their number of results. */
static void check_sums(const gs_scale *clip) {
    const size_t long_counts[] = {4095, 4096, 8191, 8192, 8255, MAX_COUNT};
    for (int set = 0; set < KERNEL_SETS; set++)
        for (gradsync_dtype dtype = GRADSYNC_F32; dtype <= GRADSYNC_F64; dtype++)
            for (int terms = 1; terms <= MAX_TERMS; terms++)
                for (int i = 0; i < LENGTHS + (int)(sizeof long_counts / sizeof *long_counts); i++)
                    check_sum(set, dtype, terms, 1 + i % (terms + 1),
                              i < LENGTHS ? length_at(i) : long_counts[i - LENGTHS], clip);
}

Test(sums, add_in_order_then_scale_and_round_once) {
    check_sums(NULL);
}

Test(sums, are_rounded_before_they_are_clipped) {
    gs_scale clip = gs_dividing_by(1.7);
    check_sums(&clip);
}

Test(sums, negative_zeros_sum_to_negative_zero) {
    for (int set = 0; set < KERNEL_SETS; set++) {
        float zero = -0.0F, result = 1;
        gs_terms terms = {(const void *[]){&zero, &zero}, 2, GRADSYNC_F32};
        kernel_set(set)->sum(&terms, &(gs_scale){1, 1}, NULL, &(gs_results){(void *[]){&result}, 1},
                             1);
        cr_assert(same(result, -0.0));
    }
}

Test(sums, min_and_max_pass_over_nan) {
    const double values[3][4] = {{NAN, -1, 2, NAN}, {3, NAN, -4, NAN}, {5, -2, NAN, NAN}};
    const double least[] = {3, -2, -4, NAN}, greatest[] = {5, -1, 2, NAN};
    for (gradsync_dtype dtype = GRADSYNC_F32; dtype <= GRADSYNC_F64; dtype++) {
        void *arrays[3], *to = array_create(dtype, 4, 0);
        for (size_t term = 0; term < 3; term++) {
            arrays[term] = array_create(dtype, 4, 0);
            for (size_t i = 0; i < 4; i++)
                set_element(dtype, arrays[term], i, values[term][i]);
        }
        gs_terms terms = {(const void *const *)arrays, 3, dtype};
        gs_combine(&terms, GRADSYNC_MIN, to, 4);
        gs_combine(&terms, GRADSYNC_MAX, arrays[1], 4);
        for (size_t i = 0; i < 4; i++) {
            cr_assert(same(element(dtype, to, i), least[i]));
            cr_assert(same(element(dtype, arrays[1], i), greatest[i]));
        }
    }
}

Test(sums, integers_wrap_and_compare_with_their_sign) {
    int32_t a[] = {INT32_MAX, -1}, b[] = {1, 1}, narrow[2];
    gs_terms terms = {(const void *[]){a, b}, 2, GRADSYNC_I32};
    gs_combine(&terms, GRADSYNC_SUM, narrow, 2);
    cr_assert(narrow[0] == INT32_MIN && narrow[1] == 0);
    gs_combine(&terms, GRADSYNC_MIN, narrow, 2);
    cr_assert(narrow[0] == 1 && narrow[1] == -1);

    int64_t c[] = {INT64_MAX - 1, -1}, d[] = {1, 1}, wide[2];
    terms = (gs_terms){(const void *[]){c, d}, 2, GRADSYNC_I64};
    gs_combine(&terms, GRADSYNC_SUM, wide, 2);
    cr_assert(wide[0] == INT64_MAX && wide[1] == 0);
    gs_combine(&terms, GRADSYNC_MAX, wide, 2);
    cr_assert(wide[0] == INT64_MAX - 1 && wide[1] == 1);
}

Test(sums, a_checksum_takes_each_elements_index_and_bits) {
    const uint16_t halves[] = {0x8001, 7};
    const float floats[] = {-0.0F};
    const double doubles[] = {-0.0};
    cr_assert_eq(gs_checksum(halves, 2, GRADSYNC_BF16), gs_mix(0, 0x8001) + gs_mix(1, 7));
    cr_assert_eq(gs_checksum(floats, 1, GRADSYNC_F32), gs_mix(0, 1ULL << 31));
    cr_assert_eq(gs_checksum(doubles, 1, GRADSYNC_F64), gs_mix(0, 1ULL << 63));
}
