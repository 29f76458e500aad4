/* Layouts to test with, repeatable random numbers, and a check of refusals. */
#ifndef GRADSYNC_TESTS_UNIT_FIXTURE_H
#define GRADSYNC_TESTS_UNIT_FIXTURE_H

#include "base/dtype.h"
#include "base/portable.h"
#include "rules/layout.h"

#include <criterion/criterion.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIB ((size_t)1 << 20)

#define assert_refused(call, status, words)                                                        \
    do {                                                                                           \
        cr_assert_eq(call, status);                                                                \
        cr_assert(strstr(gradsync_last_error(), words), "\"%s\" lacks \"%s\"",                     \
                  gradsync_last_error(), words);                                                   \
    } while (0)

enum {
    MAX_RANDOM_TENSORS = 24
};

/* Every test starts from the same seed. */
uint64_t random_below(uint64_t limit);

/* Arranged, for rank 0 on one machine. It keeps pointing at `tensors`. */
gs_layout layout_of(gradsync_reducer_config config, int ranks, gs_tensor *tensors, size_t count);
/* Any accepted options and group size, with empty, odd and large tensors. */
gs_layout random_layout(gs_tensor tensors[MAX_RANDOM_TENSORS]);

#endif
