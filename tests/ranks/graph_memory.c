/* Memory that a capture has used. NCCL can register it, and would then reduce its old pages in
 * place of new memory at that address. gpusim stops a rank that registers anything after such a
 * free. */
#include "harness/gpu.h"
#include "harness/suite.h"

enum {
    COUNT = 1024
};

static void begin_capture(void) {
    CUDA(cudaStreamBeginCapture(me.stream, cudaStreamCaptureModeGlobal));
}

static void end_capture_and_replay(void) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    CUDA(cudaStreamEndCapture(me.stream, &graph));
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    CUDA(cudaGraphLaunch(executable, me.stream));
    OK(gradsync_wait(me.group));
    CUDA(cudaGraphExecDestroy(executable));
}

static void average_in_a_graph(void *data, int turn) {
    tensor values = {data, COUNT, GRADSYNC_F32};
    fill(values, turn + 2 * me.rank);
    begin_capture();
    OK(gradsync_sync_gradients(me.group, data, COUNT, me.stream));
    end_capture_and_replay();
    CHECK_ALL(values, turn + 1);
}

static void use_own_memory(int turn) {
    void *data;
    CUDA(cudaMalloc(&data, COUNT * sizeof(float)));
    average_in_a_graph(data, turn);
    CUDA(cudaFree(data));
}

static void use_allocated_memory(int turn) {
    void *data;
    OK(gradsync_allocate(me.group, COUNT * sizeof(float), &data));
    average_in_a_graph(data, turn);
    gradsync_free(me.group, data);
}

/* NCCL sees only the reducer's own memory. */
static void use_a_reducer(int turn) {
    model net = MODEL(CONFIG(.in_place_bytes = SIZE_MAX), F32(COUNT), F32(3));
    backward(net, turn);
    begin_capture();
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    end_capture_and_replay();
    CHECK_AVERAGED(net, turn);
    release_all();
}

RANK_TEST(cuda_graph_memory, any_may_be_freed_and_replaced_by_default, .ranks = {2}) {
    int64_t first_bytes = 0;
    for (int turn = 1; turn <= 3; turn++) {
        use_own_memory(turn);
        use_allocated_memory(turn);
        use_a_reducer(turn);
        int64_t bytes = (int64_t)available_usage().gpu.live_device_bytes;
        first_bytes = turn == 1 ? bytes : first_bytes;
        CHECK_EQ(bytes, first_bytes);
    }
}

/* In the last two variants gradsync itself holds no registration. */
RANK_TEST(cuda_graph_memory, the_librarys_stays_if_captures_register, .ranks = {2}, .variants = 3,
          .joins_itself = true) {
    set_number("NCCL_GRAPH_REGISTER", 1);
    set_number("NCCL_LOCAL_REGISTER", me.variant != 1);
    me.config.min_workers = me.variant == 2;
    OK(join());
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    for (int turn = 1; turn <= 2; turn++) {
        use_a_reducer(turn);
        use_allocated_memory(turn);
    }
    use_allocated_memory(3);
}
