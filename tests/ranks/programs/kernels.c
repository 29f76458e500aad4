/* Reaches every kernel from one rank in one process, briefly enough for compute-sanitizer.
 * tests/gpu_check/reaches_every_kernel.sh fails if a kernel of the build is missing here. */
#include "harness/option_table.h"
#include "ranks/harness/gpu.h"
#include "ranks/harness/layers.h"
#include "ranks/harness/trainer.h"

#include <math.h>
#include <string.h>

/* Flattened and in place, aligned and not, with whole tiles and partial ones. */
static model varied_model(gradsync_reducer_config config) {
    config.bucket_bytes = 8192;
    config.in_place_bytes = 4096;
    model net = config.wire == GRADSYNC_WIRE_LOW_RANK
                    ? MODEL(config, F32(601), MATRIX(40, 37), MATRIX(40, 37), MATRIX(9, 70))
                    : MODEL(config, F32(601), F32(1500), BF16(701), F64(300), F64(600));
    net.tensors[0] = new_view(GRADSYNC_F32, 601, 1);
    OK(gradsync_reducer_bind(net.reducer, 0, net.tensors[0].data));
    return net;
}

static void take_clipped_step(gradsync_reducer_config config) {
    config.sync_every = config.hold_updates ? 2 : 1;
    model net = varied_model(config);
    const tensor *results = config.separate_shards ? bind_new_shards(net) : net.tensors;
    gradsync_result result = {0};
    while (!result.exchanged) {
        fill_model(net, 2);
        result = finish_step(net);
    }
    CHECK(result.apply);
    size_t elements = 0;
    for (size_t id = 0; id < net.count; id++)
        elements += net.tensors[id].count;
    double expected = config.clip_norm / sqrt((double)elements) / result.scale;
    double tolerance = config.wire == GRADSYNC_WIRE_INT8 ? 0x1p-5 : 0x1p-7;
    for (size_t id = 0; id < net.count; id++)
        CHECK_ALL_NEAR(results[id], expected, expected * tolerance);
}

static void clip_with_each_option(void) {
    option_list options = accepted_options();
    for (const option_combination *each = options.at; each < options.at + options.count; each++) {
        bool at_most_two_rows = strchr(each->name, ' ') == strrchr(each->name, ' ');
        if (each->config.clip_norm == 0 || !at_most_two_rows)
            continue;
        describe_case("%s", each->name);
        take_clipped_step(each->config);
        release_all();
    }
}

static void replay_and_compare(void) {
    describe_case("a captured step");
    model net = varied_model(CONFIG(.measure_norm = true));
    tensor weights = new_filled(GRADSYNC_F32, net.tensors[0].count, 5);
    fill_model(net, 2);
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    CUDA(cudaStreamBeginCapture(me.stream, cudaStreamCaptureModeGlobal));
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    update(weights, net, 0);
    CUDA(cudaStreamEndCapture(me.stream, &graph));
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphLaunch(executable, me.stream));
    CHECK_ALL(weights, 3);
    CUDA(cudaGraphExecDestroy(executable));
    CUDA(cudaGraphDestroy(graph));

    bool equal = false;
    OK(gradsync_reducer_compare(net.reducer, &equal, me.stream));
    CHECK(equal);

    describe_case("a recovery");
    gradsync_tensor state = state_tensor("weights", weights);
    OK(gradsync_group_recover(me.group, &state, 1, me.stream, NULL));
    CHECK_ALL(weights, 3);
}

static void take_outer_step(void) {
    describe_case("DiLoCo");
    model net = varied_model(CONFIG(.outer_rate = 0.5));
    fill_model(net, 2);
    OK(gradsync_reducer_broadcast(net.reducer, 0, me.stream));
    fill_model(net, 4);
    CHECK(finish_step(net).apply);
    for (size_t id = 0; id < net.count; id++)
        CHECK_ALL(net.tensors[id], 3);
}

static void hold_shards_of_a_split_model(void) {
    describe_case("held shards, and a model_group");
    take_clipped_step(CONFIG(.clip_norm = 0.75, .separate_shards = true, .hold_updates = true));
    gradsync_group *parts = NULL;
    OK(gradsync_group_local(&me.config, &parts));
    take_clipped_step(CONFIG(.clip_norm = 0.75, .model_group = parts));
    release_all();
    gradsync_group_destroy(parts);
}

static void hold_updates_on_the_8_bit_wire(void) {
    for (int shards = 0; shards < 2; shards++) {
        describe_case("held %s on the 8-bit wire", shards ? "shards" : "updates");
        take_clipped_step(CONFIG(.clip_norm = 0.75, .separate_shards = shards, .hold_updates = true,
                                 .wire = GRADSYNC_WIRE_INT8));
    }
}

static void reach_every_kernel(void) {
    me.config.no_passthrough = true;
    OK(join());
    clip_with_each_option();
    replay_and_compare();
    take_outer_step();
    hold_updates_on_the_8_bit_wire();
    hold_shards_of_a_split_model();
}

int main(void) {
    run_in_this_process(reach_every_kernel, cuda_memory);
}
