/* Groups that are split from another. Four ranks form rows of neighbours, and columns. */
#include "harness/suite.h"

#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

static gradsync_group *split(gradsync_group *group, int color, int key, const char *name) {
    gradsync_group *part;
    OK(gradsync_group_split(group, color, key, name, &part));
    return part;
}

static double sum_in(gradsync_group *group, double value) {
    tensor values = new_filled(GRADSYNC_F32, 3, value);
    OK(gradsync_all_reduce(group, values.data, values.count, GRADSYNC_F32, GRADSYNC_SUM,
                           me.stream));
    return get(values)[2];
}

static gradsync_reducer *reducer_over(gradsync_group *group, const tensor *layers, size_t count) {
    gradsync_reducer *reducer;
    OK(gradsync_reducer_create(group, &CONFIG(.bucket_bytes = 40, .in_place_bytes = SIZE_MAX),
                               &reducer));
    for (size_t id = 0; id < count; id++)
        add_layer(reducer, id, layers[id]);
    OK(gradsync_reducer_commit(reducer));
    return reducer;
}

static void check_nested_parts(void) {
    /* Rank 1 stays out, and the others are numbered backwards. */
    gradsync_group *three = split(me.group, me.rank == 1 ? -1 : 7, -me.rank, "three");
    CHECK_EQ(three == NULL, me.rank == 1);
    if (!three)
        return;
    CHECK_EQ(gradsync_rank(three), me.rank ? 3 - me.rank : 2);
    CHECK_EQ(gradsync_device(three), gradsync_device(me.group));
    CHECK_EQ(sum_in(three, me.rank), 5);
    gradsync_group *inner = split(three, me.rank == 2, 0, NULL);
    CHECK_EQ(gradsync_num_workers(inner), me.rank == 2 ? 1 : 2);
    CHECK_EQ(gradsync_rank(inner), me.rank == 0);
    gradsync_group_destroy(three);
    CHECK_EQ(sum_in(inner, me.rank + 1), me.rank == 2 ? 3 : 5);
    gradsync_group_destroy(inner);
}

RANK_TEST(split, orders_by_key_and_nests, .ranks = {4}) {
    check_nested_parts();
    CHECK_EQ(sum_in(me.group, 1), 4);
    CHECK(!strstr(own_log(), "second group"));
}

RANK_TEST(split, works_with_a_thread_per_rank, .ranks = {4}, .threads = true) {
    check_nested_parts();
    CHECK_EQ(sum_in(me.group, 1), 4);
}

RANK_TEST(split, a_part_outlives_its_parent, .ranks = {1, 2}) {
    gradsync_group *part = split(me.group, 0, 0, "copy");
    leave();
    me.group = part;
    GOOD_STEP(MODEL(DEFAULTS, F32(10)), 1);
}

static void check_fails(gradsync_group *group, gradsync_status status, const char *words) {
    gradsync_group *whole = me.group;
    me.group = group;
    FAILS(await_failure(), status, words);
    me.group = whole;
}

RANK_TEST(split, a_failure_reaches_every_related_group, .ranks = {4}, .variants = 3) {
    static const char *const causes[] = {"group \"row\": rank 3 aborted the group: on purpose",
                                         "rank 3 (process",
                                         "group \"alone\": rank 3 aborted the group: on purpose"};
    gradsync_status status = me.variant == 1 ? GRADSYNC_ERR_PEER : GRADSYNC_ERR_ABORTED;
    gradsync_group *row = split(me.group, me.rank / 2, 0, "row");
    gradsync_group *alone = split(row, me.rank, 0, "alone");
    meet();
    if (me.rank == 3 && me.variant == 1)
        lose_rank(SIGKILL, 0);
    if (me.rank == 3) {
        gradsync_group_abort(me.variant ? alone : row, "on purpose");
        FAILS(gradsync_group_status(me.group), status, causes[me.variant]);
    }
    check_fails(alone, status, causes[me.variant]);
    check_fails(row, status, causes[me.variant]);
    CHECK_WORDS(gradsync_last_error(), "group \"row\"");
    check_fails(me.group, status, causes[me.variant]);
    gradsync_group_destroy(row);
    gradsync_group_destroy(alone);
}

RANK_TEST(split, a_mismatch_names_ranks_of_the_whole_job, .ranks = {3}) {
    gradsync_group *pair = split(me.group, me.rank ? 0 : -1, 0, "pair");
    double values[2] = {0};
    meet();
    if (pair)
        (void)gradsync_all_reduce_scalars(pair, values, (size_t)me.rank, GRADSYNC_SUM);
    FAILS(await_failure(), GRADSYNC_ERR_MISMATCH, "group \"pair\"",
          "rank 1 is in all_reduce_scalars of 1", "rank 2 is in all_reduce_scalars of 2");
    gradsync_group_destroy(pair);
}

RANK_TEST(split, replicas_that_differ_are_named_as_ranks_of_the_whole_job, .ranks = {3}) {
    gradsync_group *pair = split(me.group, me.rank ? 0 : -1, 0, "pair");
    if (!pair)
        return;
    tensor layer = new_filled(GRADSYNC_F32, 10, me.rank);
    gradsync_reducer *reducer = reducer_over(pair, &layer, 1);
    bool equal = true;
    OK(gradsync_reducer_compare(reducer, &equal, me.stream));
    CHECK(!equal);
    CHECK_WORDS(gradsync_last_error(), "\"layer0\" on rank 2 differs from that on rank 1");
    gradsync_reducer_destroy(reducer);
    gradsync_group_destroy(pair);
}

RANK_TEST(split, fails_when_a_rank_is_lost_before_it, .ranks = {3}) {
    gradsync_group *part;
    meet();
    if (me.rank == 2)
        lose_rank(SIGKILL, 0);
    FAILS(gradsync_group_split(me.group, 0, 0, "part", &part), GRADSYNC_ERR_PEER, "rank 2");
    CHECK(!part);
}

/* Rank 1 is the part's rank 0, and can open no socket. */
RANK_TEST(split, a_failure_to_join_names_ranks_of_the_whole_job, .ranks = {3}) {
    gradsync_group *part;
    struct rlimit usual;
    OK(gradsync_barrier(me.group));
    CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    CHECK(me.rank != 1 || setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}) == 0);
    gradsync_status status = gradsync_group_split(me.group, me.rank ? 0 : -1, 0, "pair", &part);
    CHECK(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    FAILS(status, me.rank == 1 ? GRADSYNC_ERR_SYSTEM : GRADSYNC_ERR_PEER, "group \"pair\"",
          "rank 1 cannot listen");
    CHECK(!strstr(own_log(), "gradsync[0]") || me.rank == 0);
}

/* One group may take two seconds to give up, so the parts would take longer than PROMPT_S. */
RANK_TEST(split, teardowns_share_their_wait_for_a_stopped_rank, .ranks = {2}, .joins_itself = true,
          .supervise = suspend_rank_1) {
    enum {
        PARTS = 20
    };
    gradsync_group *parts[PARTS];
    setenv("GPUSIM_SLOW_TEARDOWN", "1", true);
    me.config.timeout_s = plus_connecting(4);
    OK(join());
    for (size_t i = 0; i < PARTS; i++)
        parts[i] = split(me.group, 0, 0, "part");
    announce();
    await_announcements(3);
    double start = now();
    for (size_t i = 0; i < PARTS; i++)
        gradsync_group_destroy(parts[i]);
    leave();
    if (me.rank == 0) {
        CHECK_AT_MOST(now() - start, PROMPT_S);
        announce();
    }
}

enum {
    LAYERS = 3
};

/* Returns the NCCL launches that ready made. A rank waits for each of the row's collectives. */
static uint64_t step_with_rows(gradsync_group *row, gradsync_reducer *reducer, const tensor *layers,
                               bool reports) {
    uint64_t launches = 0;
    for (size_t id = 0; id < LAYERS; id++) {
        fill(layers[id], me.rank + (double)id);
        usage before = available_usage();
        if (reports)
            OK(gradsync_reducer_ready(reducer, id, 1, me.stream));
        launches += available_usage().gpu.nccl_launches - before.gpu.nccl_launches;
        CHECK_EQ(sum_in(row, me.rank), me.rank < 2 ? 1 : 5);
    }
    OK(gradsync_reducer_finish(reducer, me.stream));
    for (size_t id = 0; id < LAYERS; id++)
        CHECK_ALL(layers[id], me.rank % 2 + 1 + (double)id);
    return launches;
}

/* In variant 1 ranks 0 and 3 report nothing, so that overlapped buckets would close a circle. */
RANK_TEST(split, rows_communicate_beside_the_buckets_of_columns, .ranks = {4}, .variants = 2) {
    gradsync_group *row = split(me.group, me.rank / 2, 0, "row");
    gradsync_group *column = split(me.group, me.rank % 2, 0, "column");
    tensor layers[LAYERS];
    for (size_t id = 0; id < LAYERS; id++)
        layers[id] = new_tensor(GRADSYNC_F32, 10);
    gradsync_reducer *reducer = reducer_over(column, layers, LAYERS);
    for (int step = 1; step <= 2; step++) {
        uint64_t launches = step_with_rows(row, reducer, layers, me.variant == 0 || me.rank % 3);
        if (!on_host() && gpu_is_counted())
            CHECK_EQ(launches > 0, me.variant == 0 && step > 1);
    }
    if (!on_host() && me.rank < 2)
        CHECK_EQ(strstr(own_log(), "will wait for finish") != NULL, me.variant);
    gradsync_reducer_destroy(reducer);
    gradsync_group_destroy(row);
    gradsync_group_destroy(column);
}

RANK_TEST(gpusim_split, an_order_that_changes_later_ends_in_a_named_error, .ranks = {2}) {
    gradsync_group *other = split(me.group, 0, 0, "other");
    model net = MODEL(CONFIG(.bucket_bytes = 40), F32(10));
    tensor values = new_filled(GRADSYNC_F32, 4, 1);
    GOOD_STEP(net, 1);
    CHECK_EQ(sum_in(other, 1), 2);
    meet();
    OK(gradsync_set_timeout(me.group, 1));
    if (me.rank == 0)
        (void)gradsync_reducer_ready(net.reducer, 0, 1, me.stream);
    (void)gradsync_sync_gradients(other, values.data, values.count, me.stream);
    FAILS(try_step(net), GRADSYNC_ERR_TIMEOUT, "related groups", "in one order");
    gradsync_group_destroy(other);
}

RANK_TEST(gpusim_split, a_reducer_is_freed_at_once, .ranks = {2}) {
    gradsync_group *part = split(me.group, 0, 0, "part");
    tensor layer = new_filled(GRADSYNC_F32, 1000, 1);
    uint64_t before = usage_now().gpu.live_device_bytes;
    gradsync_reducer *reducer = reducer_over(part, &layer, 1);
    OK(gradsync_sync_gradients(me.group, layer.data, layer.count, me.stream));
    CHECK(usage_now().gpu.live_device_bytes > before);
    gradsync_reducer_destroy(reducer);
    CHECK_EQ(usage_now().gpu.live_device_bytes, before);
    gradsync_group_destroy(part);
}

/* Rank 1 joins the open bucket only once rank 0 has freed. gpusim's ncclMemFree waits for nothing,
 * though the real one may, so the count shows that the library has not called it. */
RANK_TEST(split, freeing_does_not_wait_for_a_related_groups_bucket, .ranks = {2}, .variants = 2) {
    gradsync_group *part = split(me.group, 0, 0, "part");
    tensor layer = new_filled(GRADSYNC_F32, 1000, 1);
    gradsync_reducer *reducer = me.variant == 0 ? reducer_over(part, &layer, 1) : NULL;
    void *memory;
    OK(gradsync_allocate(part, me.variant == 1 ? 4096 : 0, &memory));
    model net = MODEL(CONFIG(.bucket_bytes = 40), F32(10));
    for (int step = 1; step <= 2; step++) {
        backward(net, step);
        if (step == 2 && me.rank == 1)
            await_announcements(1);
        OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
        if (step == 2 && me.rank == 0) {
            uint64_t held = usage_now().gpu.live_device_bytes;
            gradsync_reducer_destroy(reducer);
            gradsync_free(part, memory);
            CHECK_EQ(usage_now().gpu.live_device_bytes, held);
            announce();
        }
        finish_step(net);
        CHECK_AVERAGED(net, step);
        OK(gradsync_set_timeout(me.group, PROMPT_S));
    }
    if (me.rank == 1)
        gradsync_reducer_destroy(reducer);
    gradsync_group_destroy(part);
}

/* Freeing may wait for all of the process's GPUs, and rank 1's waits for rank 0's next call. */
RANK_TEST(split, freeing_a_part_of_one_rank_holds_up_no_other_thread, .ranks = {2},
          .threads = true) {
    gradsync_group *alone = split(me.group, me.rank, 0, "alone");
    gradsync_reducer *reducer;
    OK(gradsync_reducer_create(alone, &CONFIG(.measure_norm = true), &reducer));
    add_layer(reducer, 0, new_filled(GRADSYNC_F32, 10, 1));
    OK(gradsync_reducer_commit(reducer));
    model net = MODEL(CONFIG(.bucket_bytes = 40), F32(10));
    for (int step = 1; step <= 2; step++) {
        backward(net, step);
        if (step == 2 && me.rank == 0) {
            await_announcements(1);
            gradsync_reducer_destroy(reducer);
            gradsync_group_destroy(alone);
        }
        OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
        if (step == 2 && me.rank == 1)
            announce();
        finish_step(net);
        CHECK_AVERAGED(net, step);
        OK(gradsync_set_timeout(me.group, PROMPT_S));
    }
    if (me.rank == 1) {
        gradsync_reducer_destroy(reducer);
        gradsync_group_destroy(alone);
    }
}

RANK_TEST(split, one_thread_destroys_the_parts_of_all_ranks, .ranks = {2}, .threads = true) {
    static gradsync_group *parts[2];
    parts[me.rank] = split(me.group, 0, 0, "part");
    CHECK_EQ(sum_in(parts[me.rank], 1), 2);
    meet();
    for (int rank = 0; me.rank == 0 && rank < me.size; rank++)
        gradsync_group_destroy(parts[rank]);
    meet();
    CHECK(!strstr(own_log(), "still shutting down"));
}

/* Gives this process and its ranks a network of their own, with the one address 10.0.0.1. */
static void enter_private_network(void) {
    if (unshare(CLONE_NEWNET) != 0)
        cr_skip_test("needs the right to make a network namespace");
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP}, alias = {.ifr_name = "lo:1"};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(0x0a000001)};
    memcpy(&alias.ifr_addr, &address, sizeof address);
    int any = socket(AF_INET, SOCK_DGRAM, 0);
    cr_assert(ioctl(any, SIOCSIFFLAGS, &up) == 0 && ioctl(any, SIOCSIFADDR, &alias) == 0);
    close(any);
}

static void split_across_machines(void) {
    CHECK(unshare(CLONE_NEWUTS) == 0 && sethostname(me.rank < 2 ? "node0" : "node1", 5) == 0);
    setenv("GRADSYNC_TOKEN", "a secret of this test", true);
    setenv("MASTER_ADDR", "10.0.0.1", true);
    set_number("LOCAL_WORLD_SIZE", 2);
    set_number("LOCAL_RANK", me.rank % 2);
    OK(join());
    gradsync_group *row = split(me.group, me.rank / 2, 0, "row");
    gradsync_group *column = split(me.group, me.rank % 2, -me.rank, "column");
    CHECK_EQ(gradsync_local_rank(row), me.rank % 2);
    CHECK_EQ(gradsync_local_rank(column), 0);
    CHECK_EQ(sum_in(column, sum_in(row, me.rank)), 6);
    gradsync_group_destroy(row);
    gradsync_group_destroy(column);
}

Test(gpusim_split, parts_may_span_machines) {
    enter_private_network();
    pass_job((job){.run = split_across_machines, .ranks = {4}, .joins_itself = true});
}

static int tcp_sockets(void) {
    int lines = 0;
    FILE *table = fopen("/proc/self/net/tcp", "re");
    CHECK(table);
    for (int c; (c = fgetc(table)) != EOF;)
        lines += c == '\n';
    fclose(table);
    return lines;
}

/* A port that was reserved would stay in the table for a minute. */
static void split_and_count_sockets(void) {
    int before = tcp_sockets();
    gradsync_group *part = split(me.group, 0, 0, "part");
    CHECK_EQ(tcp_sockets(), before);
    gradsync_group_destroy(part);
}

Test(host_split, on_one_machine_opens_no_port) {
    enter_private_network();
    pass_job((job){.run = split_and_count_sockets, .ranks = {2}});
}

RANK_TEST(split, a_rank_without_descriptors_is_named_at_once, .ranks = {2}, .variants = 2) {
    gradsync_group *part;
    struct rlimit usual;
    OK(gradsync_barrier(me.group));
    CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    if (me.rank == me.variant)
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}) == 0);
    double started = now();
    gradsync_status status = gradsync_group_split(me.group, 0, 0, "pair", &part);
    CHECK(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    BREAKS(status, "cannot form group \"pair\"", "open files");
    CHECK_AT_MOST(now() - started, PROMPT_S);
    meet();
    CHECK_THAT(!strstr(own_log(), "interrupted"), "nobody interrupted the split");
}

/* Rank 1 joins the bucket only once rank 0 has destroyed the part's reducer, or the part. */
RANK_TEST(split, a_part_of_one_rank_ends_beside_an_open_bucket, .ranks = {2}, .variants = 2) {
    gradsync_group *part;
    gradsync_reducer *reducer;
    OK(gradsync_group_split(me.group, me.rank, 0, "alone", &part));
    OK(gradsync_reducer_create(part, &CONFIG(.measure_norm = true), &reducer));
    add_layer(reducer, 0, new_filled(GRADSYNC_F32, 10, 1));
    OK(gradsync_reducer_commit(reducer));
    model net = MODEL(CONFIG(.bucket_bytes = 40), F32(10));
    GOOD_STEP(net, 1);
    OK(gradsync_set_timeout(me.group, PROMPT_S));
    backward(net, 2);
    if (me.rank == 1)
        await_announcements(1);
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    if (me.variant == 1)
        gradsync_group_destroy(part);
    gradsync_reducer_destroy(reducer);
    announce();
    finish_step(net);
    OK(gradsync_wait(me.group));
    if (me.variant == 0)
        gradsync_group_destroy(part);
}
