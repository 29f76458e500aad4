/* What differs between NCCL's versions, and how its errors reach the user. gpusim stops a rank that
 * breaks the rules of the version that it plays. */
#include "harness/suite.h"

#include <pthread.h>

static const int versions[] = {22703, 22809};

static void use_nccl(int version) {
    set_number("GPUSIM_NCCL_VERSION", version);
}

typedef struct thread_call {
    gradsync_status (*function)(void);
    rank_context context;
    gradsync_status status;
    char error[1024];
} thread_call;

static void *run_call(void *argument) {
    thread_call *call = argument;
    me = call->context;
    call->status = call->function();
    snprintf(call->error, sizeof call->error, "%s", gradsync_last_error());
    call->context = me;
    return NULL;
}

/* The thread ends as soon as the function returns. */
static thread_call on_new_thread(gradsync_status (*function)(void)) {
    thread_call call = {.function = function, .context = me};
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run_call, &call) == 0);
    pthread_join(thread, NULL);
    me = call.context;
    return call;
}

static gradsync_status join_group(void) {
    me.config.keep_device = false;
    return gradsync_group_from_env(&me.config, &me.group);
}

static gradsync_status sum_ranks(void) {
    double sum = me.rank + 1;
    gradsync_status status = gradsync_all_reduce_scalars(me.group, &sum, 1, GRADSYNC_SUM);
    CHECK(status != GRADSYNC_OK || sum == 3);
    return status;
}

RANK_TEST(gpusim_nccl_versions, a_thread_may_end_after_any_call, .ranks = {2},
          .variants = COUNT_OF(versions), .joins_itself = true) {
    use_nccl(versions[me.variant]);
    OK(on_new_thread(join_group).status);
    OK(on_new_thread(sum_ranks).status);
    OK(on_new_thread(sum_ranks).status);
}

static gradsync_status join_and_sum(void) {
    gradsync_status status = join_group();
    return status == GRADSYNC_OK ? sum_ranks() : status;
}

RANK_TEST(gpusim_nccl_versions, a_small_dev_shm_is_named_and_the_thread_may_end, .ranks = {2},
          .variants = COUNT_OF(versions), .joins_itself = true) {
    use_nccl(versions[me.variant]);
    set_number("GPUSIM_NCCL_SMALL_SHM", 1);
    thread_call call = on_new_thread(join_and_sum);
    CHECK(call.status == GRADSYNC_ERR_NCCL || call.status == GRADSYNC_ERR_PEER);
    CHECK_WORDS(call.error, "/dev/shm/nccl-", "--shm-size");
}

RANK_TEST(gpusim_nccl_versions, one_that_is_too_old_is_refused, .ranks = {2},
          .joins_itself = true) {
    use_nccl(me.rank ? 22605 : 22703);
    BREAKS(join(), "rank 1", "libnccl.so.2", "2.26.5", "pip install 'nvidia-nccl-cu", ">=2.27.3'");
}

RANK_TEST(gpusim_nccl_versions, ranks_must_have_the_same_one, .ranks = {2}, .joins_itself = true) {
    use_nccl(me.rank ? 22809 : 22703);
    BREAKS(join(), "rank 1", "2.28.9 here", "2.27.3 on rank 0");
}

/* ncclInternalError and ncclInvalidUsage. */
static const int peer_errors[] = {3, 5};

RANK_TEST(gpusim_nccl_errors, differing_calls_are_a_mismatch_whatever_nccl_reports, .ranks = {2},
          .variants = COUNT_OF(peer_errors), .joins_itself = true) {
    set_number("GPUSIM_NCCL_PEER_ERROR", peer_errors[me.variant]);
    OK(join());
    tensor data = new_filled(GRADSYNC_F32, 8, 1);
    OK(gradsync_all_reduce(me.group, data.data, 8, GRADSYNC_F32, GRADSYNC_SUM, me.stream));
    OK(gradsync_wait(me.group));
    meet();
    (void)gradsync_all_reduce(me.group, data.data, me.rank ? 8 : 4, GRADSYNC_F32, GRADSYNC_SUM,
                              me.stream);
    FAILS(await_failure(), GRADSYNC_ERR_MISMATCH, "rank 1");
}

RANK_TEST(gpusim_nccl_errors, a_dead_rank_is_named_whatever_nccl_reports, .ranks = {2},
          .variants = COUNT_OF(peer_errors), .joins_itself = true) {
    set_number("GPUSIM_NCCL_PEER_ERROR", peer_errors[me.variant]);
    OK(join());
    meet();
    if (me.rank == 1)
        lose_rank(SIGKILL, 0);
    FAILS(sum_ranks(), GRADSYNC_ERR_PEER, "rank 1");
}

RANK_TEST(gpusim_nccl_errors, a_second_group_on_a_gpu_warns_unless_nccl_orders_launches,
          .ranks = {2}, .variants = 2, .joins_itself = true) {
    const char *warning = "warn: a second group communicates on GPU";
    set_number("NCCL_LAUNCH_ORDER_IMPLICIT", me.variant);
    OK(join());
    leave();
    OK(join());
    CHECK(!strstr(own_log(), warning));
    gradsync_group *first = me.group;
    OK(join());
    leave();
    me.group = first;
    if (me.variant == 1)
        CHECK(!strstr(own_log(), warning));
    else
        CHECK_WORDS(own_log(), warning, "NCCL_LAUNCH_ORDER_IMPLICIT=1");
}

/* The variant's two bits say which of the groups the program orders. */
RANK_TEST(gpusim_nccl_errors, a_second_group_on_a_gpu_warns_unless_the_program_orders_both,
          .ranks = {2}, .variants = 4, .joins_itself = true) {
    me.config.orders_launches = me.variant & 1;
    OK(join());
    gradsync_group *first = me.group;
    me.config.orders_launches = me.variant & 2;
    OK(join());
    leave();
    me.group = first;
    CHECK(!strstr(own_log(), "a second group") == (me.variant == 3));
}

/* In the second variant the variable comes too late for NCCL, which reads it at its first launch.
 */
RANK_TEST(cuda_launch_order, related_groups_keep_it_whatever_nccl_is_told, .ranks = {2},
          .variants = 2, .joins_itself = true) {
    set_number("NCCL_LAUNCH_ORDER_IMPLICIT", me.variant == 0);
    OK(join());
    OK(sum_ranks());
    set_number("NCCL_LAUNCH_ORDER_IMPLICIT", 1);
    gradsync_group *groups[] = {me.group, NULL};
    OK(gradsync_group_split(me.group, 0, 0, "part", &groups[1]));
    tensor values[] = {new_filled(GRADSYNC_F32, 4, 1), new_filled(GRADSYNC_F32, 4, 1)};
    gradsync_stream streams[] = {new_stream(), new_stream()};
    for (int call = 0; call < 6; call++)
        OK(gradsync_all_reduce(groups[call % 2], values[call % 2].data, 4, GRADSYNC_F32,
                               GRADSYNC_SUM, streams[call % 2]));
    for (int i = 0; i < 2; i++) {
        OK(gradsync_wait(groups[i]));
        CHECK_ALL(values[i], 8);
    }
    gradsync_group_destroy(groups[1]);
}
