#include "fixture.h"
#include "rules/layout.h"

#include <stdio.h>

/* As in "0 2|1": the ids of each bucket, in the order in which they leave. */
static void assert_plan(size_t bucket_bytes, gs_tensor *tensors, size_t count, const size_t *order,
                        const char *wanted) {
    gs_layout layout =
        layout_of((gradsync_reducer_config){.bucket_bytes = bucket_bytes}, 2, tensors, count);
    gs_plan plan;
    cr_assert_eq(gs_plan_create(&layout, order, &plan), GRADSYNC_OK);
    char text[100] = "", *end = text;
    for (size_t bucket = 0; bucket < plan.num_buckets; bucket++)
        for (size_t i = 0; i < plan.buckets[bucket].num_tensors; i++)
            end += sprintf(end, "%c%zu", i ? ' ' : '|', plan.buckets[bucket].tensors[i]);
    cr_assert_str_eq(text + (end > text), wanted);
    gs_plan_destroy(&plan);
}

Test(plan, closes_a_bucket_before_the_tensor_that_would_overfill_it) {
    gs_tensor tensors[] = {{.count = 6}, {.count = 4}, {.count = 1}, {.count = 9}};
    assert_plan(40, tensors, COUNT(tensors), NULL, "0 1|2 3");
    assert_plan(39, tensors, COUNT(tensors), NULL, "0|1 2|3");
    assert_plan(SIZE_MAX, tensors, COUNT(tensors), NULL, "0 1 2 3");
}

Test(plan, gives_an_oversized_tensor_a_bucket_that_only_empty_ones_share) {
    gs_tensor tensors[] = {{.count = 0}, {.count = 99}, {.count = 0}, {.count = 1}, {.count = 99}};
    assert_plan(8, tensors, COUNT(tensors), NULL, "0 1 2|3|4");
}

Test(plan, of_no_tensors_has_no_buckets) {
    assert_plan(8, NULL, 0, NULL, "");
}

Test(plan, keeps_a_bucket_open_for_each_dtype_and_sends_the_first_complete_one_first) {
    gs_tensor tensors[] = {{.count = 1},
                           {.count = 2, .dtype = GRADSYNC_BF16},
                           {.count = 2, .dtype = GRADSYNC_BF16},
                           {.count = 2, .dtype = GRADSYNC_BF16},
                           {.count = 1}};
    assert_plan(8, tensors, COUNT(tensors), NULL, "1 2|3|0 4");
}

Test(plan, follows_the_given_order) {
    gs_tensor tensors[] = {{.count = 1}, {.count = 1}, {.count = 1}, {.count = 2}};
    assert_plan(8, tensors, COUNT(tensors), (size_t[]){2, 0, 3, 1}, "2 0|3|1");
}

static void check_bucket(const gs_layout *layout, const gs_plan *plan, size_t index, int *seen) {
    const gs_bucket *bucket = &plan->buckets[index];
    size_t bytes = 0, with_elements = 0;
    cr_assert_gt(bucket->num_tensors, 0);
    for (size_t i = 0; i < bucket->num_tensors; i++) {
        size_t id = bucket->tensors[i];
        cr_assert(plan->bucket_of[id] == index && layout->tensors[id].dtype == bucket->dtype);
        bytes += layout->tensors[id].count * gs_dtype_size(bucket->dtype);
        with_elements += layout->tensors[id].count > 0;
        seen[id]++;
    }
    cr_assert_eq(bucket->bytes, bytes);
    cr_assert(bytes <= layout->options.bucket_bytes || with_elements == 1);
}

Test(plan, of_a_random_layout_holds_each_tensor_once_within_the_limit) {
    for (int trial = 0; trial < 500; trial++) {
        gs_tensor tensors[MAX_RANDOM_TENSORS];
        gs_layout layout = random_layout(tensors);
        gs_plan plan;
        cr_assert_eq(gs_plan_create(&layout, NULL, &plan), GRADSYNC_OK);
        int seen[MAX_RANDOM_TENSORS] = {0};
        for (size_t index = 0, next_end = 0; index < plan.num_buckets; index++) {
            check_bucket(&layout, &plan, index, seen);
            size_t last = plan.buckets[index].tensors[plan.buckets[index].num_tensors - 1];
            cr_assert_geq(last, next_end, "bucket %zu is complete before an earlier one", index);
            next_end = last + 1;
        }
        for (size_t id = 0; id < layout.num_tensors; id++)
            cr_assert_eq(seen[id], 1);
        gs_plan_destroy(&plan);
    }
}
