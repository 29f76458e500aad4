/* The ways to make a group. */
#include "harness/suite.h"

#include <dirent.h>

static void check_place(int rank, int size) {
    CHECK_EQ(gradsync_rank(me.group), rank);
    CHECK_EQ(gradsync_num_workers(me.group), size);
    CHECK_EQ(gradsync_is_distributed(me.group), size > 1);
    CHECK_EQ(gradsync_device(me.group), on_host() ? -1 : me.rank % gradsync_device_count());
    OK(gradsync_group_status(me.group));
}

static void check_whole_group(void) {
    check_place(me.rank, me.size);
    CHECK_EQ(gradsync_local_rank(me.group), me.rank);
    GOOD_STEP(mixed_model(DEFAULTS), 1);
}

static void check_alone(void) {
    check_place(0, 1);
    tensor gradients = new_filled(GRADSYNC_F32, 10, me.rank + 1);
    OK(gradsync_sync_gradients(me.group, gradients.data, gradients.count, me.stream));
    CHECK_ALL(gradients, me.rank + 1);
}

RANK_TEST(groups, from_the_environment, .ranks = {1, 2, 5}) {
    check_whole_group();
}

RANK_TEST(groups, with_a_thread_per_rank, .ranks = {1, 2, 4}, .threads = true) {
    check_whole_group();
}

static void join_by_id(void) {
    gradsync_id *id = (gradsync_id *)me.input;
    prepare_device();
    if (me.rank == 0)
        OK(gradsync_id_create(id));
    meet();
    /* The environment has no say in such a group. */
    set_number("RANK", 7);
    set_number("WORLD_SIZE", 9);
    OK(gradsync_group_from_id(id, me.rank, me.size, &me.config, &me.group));
    check_whole_group();
}

Test(groups, from_an_id) {
    pass_job((job){.run = join_by_id,
                   .ranks = {1, 3},
                   .joins_itself = true,
                   .input = shared_memory(sizeof(gradsync_id))});
}

RANK_TEST(groups, local_whatever_the_environment_says, .ranks = {2}, .joins_itself = true) {
    prepare_device();
    OK(gradsync_group_local(&me.config, &me.group));
    check_alone();
}

RANK_TEST(groups, one_rank_without_a_launcher, .ranks = {2}, .joins_itself = true) {
    static const char *const variables[] = {"RANK",        "WORLD_SIZE",  "LOCAL_RANK",
                                            "MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE"};
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        unsetenv(variables[i]);
    OK(join());
    check_alone();
}

RANK_TEST(groups, two_at_once_do_not_mix, .ranks = {2}) {
    model first = MODEL(DEFAULTS, F32(50));
    gradsync_group *first_group = me.group;
    OK(join());
    model second = MODEL(DEFAULTS, F32(70));
    for (int step = 1; step <= 2; step++) {
        GOOD_STEP(first, step);
        GOOD_STEP(second, step + 10);
    }
    leave();
    me.group = first_group;
    OK(gradsync_barrier(me.group));
}

static int entries_in(const char *path) {
    int count = 0;
    DIR *directory = opendir(path);
    CHECK(directory);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

RANK_TEST(groups, one_after_another_leave_no_descriptor_behind, .ranks = {2}) {
    int descriptors[4];
    for (int round = 0; round < 4; round++) {
        GOOD_STEP(MODEL(DEFAULTS, F32(50)), round);
        leave();
        descriptors[round] = entries_in("/proc/self/fd");
        OK(join());
    }
    CHECK_AT_MOST(descriptors[3], descriptors[1]);
}

RANK_TEST(groups, may_wait_for_ever, .ranks = {2}, .joins_itself = true) {
    me.config.timeout_s = INFINITY;
    OK(join());
    check_whole_group();
}

RANK_TEST(groups, cuda_memory_without_a_gpu_names_the_host_option, .ranks = {1},
          .joins_itself = true) {
    gradsync_status expected = cuda_memory ? GRADSYNC_ERR_CUDA : GRADSYNC_ERR_UNSUPPORTED;
    setenv("CUDA_VISIBLE_DEVICES", "", true);
    CHECK_EQ(gradsync_device_count(), 0);
    FAILS(gradsync_group_local(NULL, &me.group), expected, "GRADSYNC_MEMORY_HOST");
    FAILS(gradsync_group_from_env(NULL, &me.group), expected, "GRADSYNC_MEMORY_HOST");
    FAILS(gradsync_group_for_threads(1, NULL, &me.group), expected, "GRADSYNC_MEMORY_HOST");
    CHECK(!me.group);
}

Test(groups, basics_need_no_group) {
    cr_assert(strspn(gradsync_version(), "0123456789") > 0);
    cr_assert_str_eq(gradsync_status_name(GRADSYNC_OK), "GRADSYNC_OK");
    cr_assert_str_eq(gradsync_status_name(GRADSYNC_ERR_TIMEOUT), "GRADSYNC_ERR_TIMEOUT");
    cr_assert_not_null(gradsync_status_name((gradsync_status)55));
    cr_assert(!gradsync_is_failure(GRADSYNC_OK) && !gradsync_is_failure(GRADSYNC_ERR_FILE));
    cr_assert(gradsync_is_failure(GRADSYNC_ERR_MISMATCH) &&
              gradsync_is_failure(GRADSYNC_ERR_JOINED));
    cr_assert_not_null(gradsync_last_error());
    gradsync_group_destroy(NULL);
    gradsync_reducer_destroy(NULL);
}

/* In the second variant a step is open, which the other rank is waiting for. */
RANK_TEST(groups, destroying_one_detaches_its_reducers, .ranks = {1, 2}, .variants = 2) {
    model net = MODEL(CONFIG(.bucket_bytes = 40, .clip_norm = 1e9), F32(10), F32(10));
    model draft = DRAFT(DEFAULTS, F32(3));
    GOOD_STEP(net, 1);
    OK(gradsync_barrier(me.group));
    meet();
    if (me.variant == 1 && me.rank == 0)
        OK(gradsync_reducer_ready(net.reducer, 1, 1, me.stream));
    else if (me.variant == 1)
        FAILS(await_failure(), GRADSYNC_ERR_ABORTED, "destroyed in the middle of a step");
    gradsync_group_destroy(me.group);
    me.group = NULL;

    FAILS(try_step(net), GRADSYNC_ERR_ORDER, "has been destroyed");
    FAILS(gradsync_reducer_bind(net.reducer, 0, NULL), GRADSYNC_ERR_ORDER, "has been destroyed");
    FAILS(gradsync_reducer_commit(draft.reducer), GRADSYNC_ERR_ORDER, "has been destroyed");
    CHECK(!gradsync_reducer_verdict(net.reducer));
    CHECK_EQ(state_of(net).current_step, 1);
    gradsync_bucket bucket = {.struct_size = sizeof bucket};
    OK(gradsync_reducer_bucket(net.reducer, 0, &bucket));
    CHECK(bucket.size_bytes == 40 && !bucket.flattened_grad);
}

RANK_TEST(groups, a_rank_that_leaves_keeps_its_memory, .ranks = {2}, .variants = 2) {
    tensor kept = {.dtype = GRADSYNC_F32, .count = 100};
    OK(gradsync_allocate(me.group, 400, &kept.data));
    fill(kept, 3);
    OK(gradsync_sync_gradients(me.group, kept.data, 100, me.stream));
    if (me.rank == me.variant) {
        gradsync_group_leave(me.group);
        FAILS(gradsync_barrier(me.group), GRADSYNC_ERR_ORDER, "has left");
    }
    meet();
    if (me.rank != me.variant)
        FAILS(gradsync_barrier(me.group), GRADSYNC_ERR_PEER, "left after all_reduce");
    meet();
    CHECK_ALL(kept, 3);
}
