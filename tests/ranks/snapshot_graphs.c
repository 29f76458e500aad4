/* Snapshots beside CUDA graphs. */
#include "harness/gpu.h"
#include "snapshot_fixture.h"

RANK_TEST(cuda_snapshots, come_between_replays_and_not_in_a_capture, .ranks = {2}) {
    bool found;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    tensor sums = new_filled(GRADSYNC_F32, 100, 1);
    training_state state = {&TENSOR("sums", sums.data, 100, GRADSYNC_F32), 1};
    OK(gradsync_all_reduce(me.group, sums.data, 100, GRADSYNC_F32, GRADSYNC_SUM, me.stream));
    OK(take_state(state));
    CUDA(cudaStreamBeginCapture(me.stream, cudaStreamCaptureModeGlobal));
    UNSUPPORTED(take_state(state), "snapshot_take", "graph");
    UNSUPPORTED(restore_state(state, &found), "snapshot_restore", "graph");
    OK(gradsync_all_reduce(me.group, sums.data, 100, GRADSYNC_F32, GRADSYNC_SUM, me.stream));
    BAD_ORDER(gradsync_snapshot_wait(me.group), "capture");
    CUDA(cudaStreamEndCapture(me.stream, &graph));
    CUDA(cudaGraphInstantiate(&replay, graph, 0));
    CUDA(cudaGraphLaunch(replay, me.stream));
    OK(take_state(state));
    CUDA(cudaGraphLaunch(replay, me.stream));
    OK(restore_state(state, &found));
    CHECK_ALL(sums, 4);
    CUDA(cudaGraphExecDestroy(replay));
    CUDA(cudaGraphDestroy(graph));
}
