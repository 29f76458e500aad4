/* Collectives in the middle of a step that is captured in a CUDA graph. */
#include "harness/gpu.h"
#include "harness/suite.h"

static gradsync_status sum_on(gradsync_group *group, tensor values, gradsync_stream stream) {
    return gradsync_all_reduce(group, values.data, values.count, GRADSYNC_F32, GRADSYNC_SUM,
                               stream);
}

static void begin_capture(gradsync_stream stream) {
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
}

static cudaGraph_t end_capture(gradsync_stream stream) {
    cudaGraph_t graph = NULL;
    CUDA(cudaStreamEndCapture(stream, &graph));
    return graph;
}

static void make_calls_outside_the_capture(tensor values, gradsync_stream other) {
    BAD_ORDER(sum_on(me.group, values, other), "capture");
    BAD_ORDER(gradsync_all_reduce_scalars(me.group, &(double){0}, 1, GRADSYNC_SUM), "capture");
    BAD_ORDER(gradsync_broadcast_host(me.group, &(char){0}, 1, 0), "capture");
    BAD_ORDER(gradsync_barrier(me.group), "capture");
    begin_capture(other);
    BAD_ORDER(sum_on(me.group, values, other), "another capture");
    CUDA(cudaGraphDestroy(end_capture(other)));
}

RANK_TEST(cuda_operations, join_the_capture_of_their_step, .ranks = {2}) {
    gradsync_group *part;
    OK(gradsync_group_split(me.group, 0, 0, "part", &part));
    model net = MODEL(CONFIG(.bucket_bytes = 80), F32(10), F32(10), F32(20));
    tensor values = new_filled(GRADSYNC_F32, 4, 1);
    gradsync_stream other = new_stream();
    GOOD_STEP(net, 1);
    begin_capture(me.stream);
    /* Rank 1 has not opened the step when the first collective comes. */
    if (me.rank == 0)
        OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    OK(sum_on(me.group, values, me.stream));
    OK(gradsync_reducer_ready(net.reducer, 1 - (size_t)me.rank, 1 + (size_t)me.rank, me.stream));
    make_calls_outside_the_capture(values, other);
    OK(sum_on(part, values, me.stream));
    OK(sum_on(me.group, values, me.stream));
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    cudaGraph_t graph = end_capture(me.stream);
    cudaGraphExec_t executable = NULL;
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    for (int step = 2; step <= 3; step++) {
        fill(values, step);
        backward(net, step);
        CUDA(cudaGraphLaunch(executable, me.stream));
        OK(sum_on(part, values, me.stream));
        CHECK_AVERAGED(net, step);
        CHECK_ALL(values, 16 * step);
        CHECK(result_of(net).apply);
        CHECK_EQ(state_of(net).current_step, step);
    }
    CUDA(cudaGraphExecDestroy(executable));
    gradsync_group_destroy(part);
    OK(gradsync_barrier(me.group));
}

RANK_TEST(cuda_operations, cannot_be_captured_apart_from_their_step, .ranks = {2}) {
    model net = MODEL(CONFIG(.bucket_bytes = 40), F32(10), F32(10));
    tensor values = new_filled(GRADSYNC_F32, 4, 1);
    gradsync_stream other = new_stream();
    backward(net, 1);
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    begin_capture(other);
    BAD_ORDER(sum_on(me.group, values, other), "all_reduce is in a graph capture", "finish");
    CUDA(cudaGraphDestroy(end_capture(other)));
    finish_step(net);
    CHECK_AVERAGED(net, 1);
}

RANK_TEST(cuda_launch_order, a_graph_from_before_the_split_keeps_it, .ranks = {2}) {
    tensor replayed = new_filled(GRADSYNC_F32, 4, 1), eager = new_filled(GRADSYNC_F32, 4, 1);
    gradsync_stream other = new_stream();
    OK(sum_on(me.group, replayed, me.stream));
    begin_capture(me.stream);
    OK(sum_on(me.group, replayed, me.stream));
    cudaGraph_t graph = end_capture(me.stream);
    cudaGraphExec_t executable = NULL;
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    gradsync_group *part;
    OK(gradsync_group_split(me.group, 0, 0, "part", &part));
    for (int turn = 0; turn < 3; turn++) {
        CUDA(cudaGraphLaunch(executable, me.stream));
        OK(sum_on(part, eager, other));
    }
    OK(gradsync_wait(part));
    CHECK_ALL(replayed, 16);
    CHECK_ALL(eager, 8);
    CUDA(cudaGraphExecDestroy(executable));
    gradsync_group_destroy(part);
}
