/* Which GPU a rank uses, and what the library leaves alone. */
#include "harness/gpu.h"
#include "harness/suite.h"

#include <pthread.h>

static int current_device(void) {
    int device = -1;
    CUDA(cudaGetDevice(&device));
    return device;
}

static void need_devices(int count) {
    if (gradsync_device_count() < count)
        skip_job();
}

/* Without the harness's choice of a device. */
static void average_on_the_groups_device(void) {
    tensor data = new_filled(GRADSYNC_F32, 10, me.rank);
    OK(gradsync_sync_gradients(me.group, data.data, data.count, NULL));
    CHECK_ALL(data, (me.size - 1) / 2.0);
}

RANK_TEST(devices, the_local_rank_chooses_the_gpu, .ranks = {2}, .joins_itself = true) {
    need_devices(2);
    set_number("LOCAL_RANK", 1 - me.rank);
    OK(gradsync_group_from_env(NULL, &me.group));
    CHECK(current_device() == 1 - me.rank && gradsync_device(me.group) == 1 - me.rank);
    average_on_the_groups_device();
    CHECK(!gpu_is_counted() || usage_now().gpu.contexts == 1U << (1 - me.rank));
}

RANK_TEST(devices, keep_device_overrides_the_local_rank, .ranks = {2}, .joins_itself = true) {
    need_devices(2);
    CUDA(cudaSetDevice(1 - me.rank));
    OK(gradsync_group_from_env(&me.config, &me.group));
    CHECK(current_device() == 1 - me.rank && gradsync_device(me.group) == 1 - me.rank);
    average_on_the_groups_device();
}

RANK_TEST(devices, each_rank_may_see_only_its_own_gpu, .ranks = {2}, .joins_itself = true) {
    set_number("CUDA_VISIBLE_DEVICES", me.rank);
    need_devices(1);
    meet();
    OK(gradsync_group_from_env(NULL, &me.group));
    CHECK_EQ(gradsync_device(me.group), 0);
    average_on_the_groups_device();
}

RANK_TEST(devices, hiding_every_gpu_is_an_error_that_names_the_variable, .ranks = {2},
          .joins_itself = true) {
    setenv("CUDA_VISIBLE_DEVICES", me.rank ? "" : "0", true);
    BREAKS(gradsync_group_from_env(NULL, &me.group), "CUDA_VISIBLE_DEVICES");
}

RANK_TEST(devices, ranks_must_use_one_kind_of_memory, .ranks = {2}, .joins_itself = true) {
    me.config.memory = me.rank ? GRADSYNC_MEMORY_HOST : GRADSYNC_MEMORY_CUDA;
    FAILS(join(), GRADSYNC_ERR_MISMATCH, "MEMORY_HOST", "MEMORY_CUDA", "rank 0", "rank 1");
}

RANK_TEST(devices, two_ranks_on_one_gpu_are_refused, .ranks = {2}, .joins_itself = true) {
    setenv("CUDA_VISIBLE_DEVICES", "0", true);
    BREAKS(gradsync_group_from_env(NULL, &me.group), "rank 0|ranks 0", "rank 1|and 1", "GPU");
    CHECK_THAT(!strstr(gradsync_last_error(), "Duplicate GPU"), "NCCL was started");
}

RANK_TEST(devices, more_ranks_than_gpus_are_refused, .ranks = {3}, .joins_itself = true) {
    setenv("CUDA_VISIBLE_DEVICES", "0,1", true);
    need_devices(2);
    BREAKS(gradsync_group_from_env(NULL, &me.group), "rank 2|and 2", "GPU");
}

RANK_TEST(devices, more_threads_than_gpus_are_refused, .ranks = {1}, .joins_itself = true) {
    gradsync_group *groups[2] = {NULL};
    setenv("CUDA_VISIBLE_DEVICES", "0", true);
    CHECK(gradsync_group_for_threads(2, NULL, groups) != GRADSYNC_OK);
    CHECK_WORDS(gradsync_last_error(), "2 ranks need a GPU each", "there are 1");
    CHECK(!groups[0] && !groups[1]);
}

RANK_TEST(devices, ranks_with_their_own_host_ids_may_share_a_gpu, .ranks = {2},
          .joins_itself = true) {
    setenv("CUDA_VISIBLE_DEVICES", "0", true);
    OK(join());
    CHECK(getenv("NCCL_HOSTID"));
    GOOD_STEP(mixed_model(DEFAULTS), 1);
}

RANK_TEST(devices, memory_that_is_not_the_groups_is_refused, .ranks = {1}) {
    void *foreign[3] = {scratch(10, sizeof(float))};
    CUDA(cudaMallocHost(&foreign[1], 40));
    if (gradsync_device_count() > 1) {
        CUDA(cudaSetDevice(1));
        foreign[2] = allocate(40);
        CUDA(cudaSetDevice(0));
    }
    model net = DRAFT(DEFAULTS, F32(10));
    for (size_t i = 0; i < COUNT_OF(foreign) && foreign[i]; i++) {
        const char *cause = i < 2 ? "host" : "device 1|GPU 1";
        BAD_ARGUMENT(gradsync_reducer_add(net.reducer, "stray", foreign[i], 10, GRADSYNC_F32),
                     "stray", cause);
        BAD_ARGUMENT(gradsync_sync_gradients(me.group, foreign[i], 10, me.stream), cause);
    }
    committed(net);
    BAD_ARGUMENT(gradsync_reducer_bind(net.reducer, 0, foreign[0]), "layer0", "host");
    BAD_ARGUMENT(gradsync_reducer_flatten(net.reducer, 0, foreign[0], 1, me.stream), "host");
    GOOD_STEP(net, 1);
    CUDA(cudaFreeHost(foreign[1]));
}

typedef struct errand {
    rank_context rank;
    tensor layer;
    int device; /* that the calling thread has, and must keep */
} errand;

#define KEEPS_DEVICE(call) (OK(call), CHECK_EQ(current_device(), task->device))

static void *use_the_library(void *argument) {
    const errand *task = argument;
    gradsync_reducer *reducer = NULL;
    me = task->rank;
    KEEPS_DEVICE(gradsync_reducer_create(me.group, &CONFIG(.clip_norm = 100), &reducer));
    KEEPS_DEVICE(gradsync_reducer_add(reducer, "layer", task->layer.data, 100, GRADSYNC_F32));
    KEEPS_DEVICE(gradsync_reducer_commit(reducer));
    KEEPS_DEVICE(gradsync_reducer_ready(reducer, 0, 1, me.stream));
    KEEPS_DEVICE(try_step((model){reducer, NULL, 1}));
    KEEPS_DEVICE(gradsync_reducer_broadcast(reducer, 0, me.stream));
    KEEPS_DEVICE(gradsync_reducer_compare(reducer, &(bool){false}, me.stream));
    KEEPS_DEVICE(gradsync_sync_gradients(me.group, task->layer.data, 100, me.stream));
    KEEPS_DEVICE(gradsync_all_reduce_scalars(me.group, &(double){1}, 1, GRADSYNC_SUM));
    KEEPS_DEVICE(gradsync_barrier(me.group));
    gradsync_reducer_destroy(reducer);
    gradsync_group_destroy(me.group);
    CHECK_EQ(current_device(), task->device);
    me.group = NULL;
    return NULL;
}

RANK_TEST(devices, the_callers_device_stays_current, .ranks = {2}) {
    need_devices(2);
    errand task = {me, new_filled(GRADSYNC_F32, 100, me.rank), 1 - me.rank};
    CUDA(cudaSetDevice(task.device));
    use_the_library(&task);
    CUDA(cudaSetDevice(me.rank));
    CHECK_ALL(task.layer, 0.5);
}

RANK_TEST(devices, a_new_thread_makes_no_context_on_device_0, .ranks = {2}) {
    need_devices(2);
    errand task = {me, new_filled(GRADSYNC_F32, 100, me.rank), 0};
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, use_the_library, &task) == 0);
    pthread_join(thread, NULL);
    me.group = NULL;
    CHECK_ALL(task.layer, 0.5);
    CHECK(!gpu_is_counted() || usage_now().gpu.contexts == 1U << me.rank);
}

RANK_TEST(devices, a_group_for_threads_leaves_the_device_current, .ranks = {1},
          .joins_itself = true) {
    gradsync_group *groups[2];
    need_devices(2);
    OK(gradsync_group_for_threads(2, NULL, groups));
    CHECK_EQ(current_device(), 0);
    CHECK(gradsync_device(groups[0]) == 0 && gradsync_device(groups[1]) == 1);
    /* One thread may destroy them in turn. */
    double start = now();
    gradsync_group_destroy(groups[0]);
    gradsync_group_destroy(groups[1]);
    CHECK_AT_MOST(now() - start, PROMPT_S);
}

RANK_TEST(devices, the_per_thread_stream_is_a_stream_like_any_other, .ranks = {2}) {
    model net = MODEL(DEFAULTS, F32(100));
    tensor source = new_filled(GRADSYNC_F32, 100, me.rank), result = new_tensor(GRADSYNC_F32, 100);
    copy_tensor(net.tensors[0], source, cudaStreamPerThread);
    OK(gradsync_reducer_finish(net.reducer, cudaStreamPerThread));
    OK(gradsync_sync_gradients(me.group, net.tensors[0].data, 100, cudaStreamPerThread));
    copy_tensor(result, net.tensors[0], cudaStreamPerThread);
    me.memory->synchronize(cudaStreamPerThread);
    CHECK_ALL(result, 0.5);
}

typedef struct layer_errand {
    rank_context rank;
    model net;
    tensor source;
} layer_errand;

static void *write_and_report(void *argument) {
    const layer_errand *task = argument;
    me = task->rank;
    CUDA(cudaSetDevice(gradsync_device(me.group)));
    me.memory->delay(cudaStreamPerThread);
    copy_tensor(task->net.tensors[0], task->source, cudaStreamPerThread);
    OK(gradsync_reducer_ready(task->net.reducer, 0, 1, cudaStreamPerThread));
    return NULL;
}

/* The handle is the same in both threads, and the stream is not. */
RANK_TEST(devices, each_thread_reports_on_its_own_per_thread_stream, .ranks = {1, 2}) {
    layer_errand task = {me, MODEL(DEFAULTS, F32(100), F32(100)),
                         new_filled(GRADSYNC_F32, 100, me.rank)};
    tensor result = new_tensor(GRADSYNC_F32, 100);
    pthread_t thread;
    fill_model(task.net, 7);
    CHECK(pthread_create(&thread, NULL, write_and_report, &task) == 0);
    pthread_join(thread, NULL);
    OK(gradsync_reducer_finish(task.net.reducer, cudaStreamPerThread));
    copy_tensor(result, task.net.tensors[0], cudaStreamPerThread);
    me.memory->synchronize(cudaStreamPerThread);
    CHECK_ALL(result, (me.size - 1) / 2.0);
}

RANK_TEST(devices, no_kernel_loads_while_a_collective_waits_for_a_late_rank, .ranks = {2}) {
    model net = mixed_model(CONFIG(.clip_norm = 1000, .ordered = true, .hold_updates = true));
    tensor plain = new_filled(GRADSYNC_BF16, 10, me.rank), flat = new_tensor(GRADSYNC_U8, 4096);
    backward(net, 1);
    OK(gradsync_all_reduce(me.group, plain.data, 10, GRADSYNC_BF16, GRADSYNC_MIN, me.stream));
    OK(gradsync_wait(me.group));
    usage before = usage_now();
    await_announcements(me.rank);
    OK(gradsync_all_reduce(me.group, plain.data, 10, GRADSYNC_BF16, GRADSYNC_AVERAGE, me.stream));
    OK(gradsync_reducer_flatten(net.reducer, 0, flat.data, 2, me.stream));
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    announce();
    CHECK_AVERAGED(net, 1);
    CHECK_EQ(usage_since(before).gpu.lazy_loads, 0);
}

RANK_TEST(devices, a_thread_may_destroy_a_reducer_while_its_sibling_waits_for_it, .ranks = {2},
          .threads = true) {
    tensor data = new_filled(GRADSYNC_F32, 10, me.rank);
    OK(gradsync_set_timeout(me.group, 5));
    uint64_t held[3];
    for (int round = 0; round < 3; round++) {
        gradsync_reducer *reducer = NULL;
        OK(gradsync_reducer_create(me.group, NULL, &reducer));
        add_layer(reducer, 0, data);
        OK(gradsync_reducer_commit(reducer));
        meet();
        held[round] = usage_now().gpu.live_objects;
        meet();
        if (me.rank == 0)
            await_announcements(round + 1);
        gradsync_reducer_destroy(reducer);
        OK(gradsync_sync_gradients(me.group, data.data, data.count, me.stream));
        if (me.rank == 1)
            announce();
        OK(gradsync_wait(me.group));
    }
    CHECK_ALL(data, 0.5);
    CHECK_EQ(held[2], held[1]);
}

RANK_TEST(nccl_settings, a_blocking_communicator_works_with_a_warning, .ranks = {2},
          .joins_itself = true) {
    set_number("NCCL_COMM_BLOCKING", 1);
    OK(join());
    GOOD_STEP(mixed_model(DEFAULTS), 1);
    CHECK(strstr(own_log(), "warn: NCCL_COMM_BLOCKING"));
}
