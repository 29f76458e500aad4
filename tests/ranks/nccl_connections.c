/* Launches for which NCCL has yet to connect. In 2.27, a connection that fails aborts the kernels
 * that are queued. */
#include "harness/gpu.h"
#include "harness/suite.h"

#include <semaphore.h>
#include <stdatomic.h>

enum {
    LARGE = 1 << 15 /* floats, for which gpusim takes another algorithm */
};

static void join_with_nccl_2_27(void) {
    set_number("GPUSIM_NCCL_VERSION", 22707);
    OK(join());
}

static gradsync_status sum(tensor values) {
    return gradsync_all_reduce(me.group, values.data, values.count, GRADSYNC_F32, GRADSYNC_SUM,
                               me.stream);
}

static gradsync_status swap(tensor values, size_t count) {
    const size_t counts[] = {count, count};
    return gradsync_all_to_all(me.group, values.data, counts, slice(values, 2 * count, 1).data,
                               counts, GRADSYNC_F32, me.stream);
}

static void queue_step(model net, tensor weights) {
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    update(weights, net, 0);
}

static cudaGraphExec_t capture_step(model net, tensor weights) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    CUDA(cudaStreamBeginCapture(me.stream, cudaStreamCaptureModeGlobal));
    queue_step(net, weights);
    CUDA(cudaStreamEndCapture(me.stream, &graph));
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    return executable;
}

static gradsync_status sum_in_a_capture(tensor values) {
    cudaGraph_t graph = NULL;
    CUDA(cudaStreamBeginCapture(me.stream, cudaStreamCaptureModeGlobal));
    gradsync_status status = sum(values);
    if (cudaStreamEndCapture(me.stream, &graph) == cudaSuccess)
        CUDA(cudaGraphDestroy(graph));
    (void)cudaGetLastError();
    return status;
}

static atomic_bool has_caught_up;

/* Long enough for the hosts to get to their next call. */
static void fall_behind(void *unused) {
    (void)unused;
    sleep_for(0.2);
    has_caught_up = true;
}

enum {
    NEW_PEER,
    NEW_SIZE,
    NEW_SIZE_BEHIND_A_REPLAY,
    NEW_SIZE_IN_A_CAPTURE,
    CAUSES
};

RANK_TEST(gpusim_connections, a_failed_one_lets_no_rank_apply_a_spoilt_step, .ranks = {2},
          .variants = CAUSES, .joins_itself = true) {
    me.config.timeout_s = 4;
    join_with_nccl_2_27();
    model net = MODEL(CONFIG(.measure_norm = true), F32(512));
    tensor weights = new_filled(GRADSYNC_F32, 512, 0), large = new_filled(GRADSYNC_F32, LARGE, 0);
    fill_model(net, 0);
    queue_step(net, weights);
    cudaGraphExec_t step =
        me.variant == NEW_SIZE_BEHIND_A_REPLAY ? capture_step(net, weights) : NULL;
    fill_model(net, 1 + 2 * me.rank);
    OK(gradsync_barrier(me.group));
    set_number("GPUSIM_NCCL_SMALL_SHM", 1);
    if (me.rank == 0)
        CUDA(cudaLaunchHostFunc(me.stream, fall_behind, NULL));
    if (step) {
        CUDA(cudaGraphLaunch(step, me.stream));
        CUDA(cudaGraphExecDestroy(step));
    } else {
        queue_step(net, weights);
    }
    BREAKS(me.variant == NEW_PEER                ? swap(large, 1)
           : me.variant == NEW_SIZE_IN_A_CAPTURE ? sum_in_a_capture(large)
                                                 : sum(large),
           "/dev/shm");
    CHECK_ALL(weights, verdict_of(net).apply ? -2 : 0);
}

static void await_opening(void *gate) {
    sem_wait(gate);
}

/* The stream stands still, so a call that waited for the GPU would time out. */
RANK_TEST(gpusim_connections, steady_calls_never_wait_for_the_gpu, .ranks = {2}, .variants = 3,
          .joins_itself = true) {
    me.config.timeout_s = 10;
    join_with_nccl_2_27();
    tensor values = new_filled(GRADSYNC_F32, 16, 0);
    if (me.variant == 2)
        OK(gradsync_allocate(me.group, bytes_of(values), &values.data));
    model net = MODEL(CONFIG(.ordered = me.variant == 1, .in_place_bytes = 1000), F32(500), F32(9));
    fill_model(net, 1 + 2 * me.rank);
    sem_t gate;
    CHECK(sem_init(&gate, 0, 0) == 0);
    for (size_t turn = 1; turn <= 3; turn++) {
        if (turn == 2)
            CUDA(cudaLaunchHostFunc(me.stream, await_opening, &gate));
        if (turn == 3)
            OK(gradsync_reducer_bind(net.reducer, 0, allocate(bytes_of(net.tensors[0]))));
        OK(gradsync_reducer_finish(net.reducer, me.stream));
        OK(sum(values));
        OK(swap(values, turn));
    }
    sem_post(&gate);
    OK(gradsync_wait(me.group));
    CHECK_ALL(net.tensors[1], 2);
}

/* NVLS connects only for buffers that it has not registered, so such memory proves nothing. */
RANK_TEST(gpusim_connections, a_size_is_new_again_in_other_memory, .ranks = {2},
          .joins_itself = true) {
    join_with_nccl_2_27();
    tensor plain = new_filled(GRADSYNC_F32, 16, 1), registered = plain;
    OK(gradsync_allocate(me.group, bytes_of(plain), &registered.data));
    OK(sum(registered));
    CUDA(cudaLaunchHostFunc(me.stream, fall_behind, NULL));
    OK(sum(registered));
    OK(sum(plain));
    CHECK(has_caught_up);
}
