/* Tests the checker that `gradsync bench` and `gradsync check` rely on to find wrong elements. */
#include "cli/measure/measure.h"

#include "base/dtype.h"

#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

enum {
    COUNT = 5 * CLI_PERIOD + 3,
    FIRST = 77
};

static char data[COUNT * sizeof(double)];

static void write_values(gradsync_dtype dtype, cli_values values) {
    cli_pattern pattern;
    cr_assert_eq(cli_pattern_create(&cli_host_memory, dtype, &values, &pattern), GRADSYNC_OK);
    cli_pattern_write(&pattern, FIRST, COUNT, data);
    cli_pattern_destroy(&pattern);
}

static size_t count_wrong(gradsync_dtype dtype, cli_values values, size_t first) {
    cli_pattern pattern;
    cr_assert_eq(cli_pattern_create(&cli_host_memory, dtype, &values, &pattern), GRADSYNC_OK);
    size_t wrong = cli_pattern_count_wrong(&pattern, first, COUNT, data);
    cli_pattern_destroy(&pattern);
    return wrong;
}

Test(pattern, values_are_encoded_as_the_types_require) {
    cli_values values = {.ranks = 1, .constant = true};
    values.factor = 1.5 / cli_value_at(&values, 0);
    const uint64_t bits[GS_FLOAT_DTYPES] = {[GRADSYNC_F32] = 0x3fc00000,
                                            [GRADSYNC_F16] = 0x3e00,
                                            [GRADSYNC_BF16] = 0x3fc0,
                                            [GRADSYNC_F64] = 0x3ff8000000000000};
    for (gradsync_dtype dtype = 0; gs_dtype_is_float(dtype); dtype++) {
        write_values(dtype, values);
        cr_assert_eq(memcmp(data, &bits[dtype], gs_dtype_size(dtype)), 0);
    }
}

Test(pattern, one_damaged_element_is_found_wherever_it_is) {
    const cli_values mean = {.rank = CLI_ALL_RANKS, .ranks = 3};
    const size_t places[] = {0, CLI_PERIOD - 1, CLI_PERIOD, COUNT - 1};
    for (gradsync_dtype dtype = 0; gs_dtype_is_float(dtype); dtype++) {
        size_t size = gs_dtype_size(dtype);
        write_values(dtype, mean);
        cr_assert_eq(count_wrong(dtype, mean, FIRST), 0);
        for (size_t i = 0; i < 4; i++) {
            unsigned char *element = (unsigned char *)data + places[i] * size;
            if (i < 2)
                memset(element, i ? 0xff : 0, size); /* zero, and NaN */
            else
                element[size - 1] ^= i == 2 ? 0x80 : 1; /* the sign, and the magnitude */
            cr_assert_eq(count_wrong(dtype, mean, FIRST), i + 1);
        }
    }
}

Test(pattern, shifted_unreduced_and_unscaled_results_are_wrong) {
    const cli_values mean = {.rank = CLI_ALL_RANKS, .ranks = 2};
    write_values(GRADSYNC_BF16, mean);
    cr_assert_gt(count_wrong(GRADSYNC_BF16, mean, FIRST + 1), COUNT / 2);
    write_values(GRADSYNC_BF16, (cli_values){.rank = 1, .ranks = 2});
    cr_assert_gt(count_wrong(GRADSYNC_BF16, mean, FIRST), COUNT / 2);
    write_values(GRADSYNC_BF16, (cli_values){CLI_ALL_RANKS, 2, .op = GRADSYNC_SUM});
    cr_assert_eq(count_wrong(GRADSYNC_BF16, mean, FIRST), COUNT);
}

Test(pattern, sums_over_many_ranks_stay_exact_in_bf16) {
    const cli_values sum = {CLI_ALL_RANKS, 1000, .op = GRADSYNC_SUM};
    for (size_t i = 0; i < CLI_PERIOD; i++) {
        double value = cli_value_at(&sum, i);
        cr_assert(value >= 1 && value <= 256 && value == floor(value));
    }
}
