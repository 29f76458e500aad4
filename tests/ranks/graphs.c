/* Steps captured in CUDA graphs. */
#include "harness/gpu.h"
#include "harness/layers.h"
#include "harness/suite.h"

#include <stdlib.h>
#include <unistd.h>

/* A captured step copies `inputs` into the tensors, exchanges them and updates `weights`. */
typedef struct captured {
    model net, inputs;
    tensor weights;
    cudaGraphExec_t graph;
} captured;

static void begin_capture(gradsync_stream stream) {
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
}

static cudaGraphExec_t end_capture(gradsync_stream stream) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    return executable;
}

static captured capture_step(model net) {
    captured step = {.net = net, .inputs = {NULL, scratch(net.count, sizeof(tensor)), net.count}};
    step.weights = new_filled(GRADSYNC_F32, net.tensors[0].count, 0);
    for (size_t id = 0; id < net.count; id++)
        step.inputs.tensors[id] = new_filled(net.tensors[id].dtype, net.tensors[id].count, 1);
    begin_capture(me.stream);
    for (size_t id = 0; id < net.count; id++) {
        copy_tensor(net.tensors[id], step.inputs.tensors[id], me.stream);
        if (id % 3 != 2)
            OK(gradsync_reducer_ready(net.reducer, id, 1, me.stream));
    }
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    if (gradsync_reducer_verdict(net.reducer))
        update(step.weights, net, 0);
    step.graph = end_capture(me.stream);
    return step;
}

static void replay(captured step) {
    CUDA(cudaGraphLaunch(step.graph, me.stream));
}

RANK_TEST(graphs, replays_give_results_and_count_as_steps, .ranks = {1, 2}, .variants = 3) {
    model net = mixed_model(CONFIG(.measure_norm = me.variant > 0, .ordered = me.variant == 2));
    GOOD_STEP(net, 1);
    captured step = capture_step(net);
    CHECK_EQ(state_of(net).current_step, 1);
    for (int number = 2; number <= 4; number++) {
        backward(step.inputs, number);
        replay(step);
        CHECK_AVERAGED(net, number);
        gradsync_result result = result_of(net);
        CHECK(result.exchanged && result.apply && result.used[0] && result.weight == me.size);
        CHECK_EQ(state_of(net).current_step, number);
        CHECK_EQ(state_of(net).last_sync_step, number);
    }
    CHECK_EQ(stats_of(net).exchanges, 4);
    CUDA(cudaGraphExecDestroy(step.graph));
}

static bool status_shows_step(int step) {
    char command[256], wanted[32];
    snprintf(wanted, sizeof wanted, "%d +[0-9]+ +[a-z]+ +%d ", getpid(), step);
    snprintf(command, sizeof command, COMMAND " status | grep -qE ' %s'", wanted);
    return system(command) == 0; /* NOLINT(cert-env33-c): the command is under test */
}

RANK_TEST(graphs, status_counts_replays_as_steps, .ranks = {2}) {
    model net = MODEL(CONFIG(), F32(100));
    GOOD_STEP(net, 1);
    captured step = capture_step(net);
    for (int number = 2; number <= 4; number++)
        replay(step);
    OK(gradsync_wait(me.group));
    CHECK(status_shows_step(4));
    OK(gradsync_barrier(me.group));
    CUDA(cudaGraphExecDestroy(step.graph));
}

/* A second reducer takes the same steps without a graph. */
RANK_TEST(graphs, the_8_bit_wire_rounds_each_replay_as_that_plain_step, .ranks = {2}) {
    gradsync_reducer_config config = CONFIG(.wire = GRADSYNC_WIRE_INT8);
    model net = MODEL(config, F32(1500)), plain = MODEL(config, F32(1500));
    captured step = {0};
    uint64_t last = 0;
    for (const char *kind = "prrprppr"; *kind; kind++) {
        backward(plain, 1);
        finish_step(plain);
        if (*kind == 'r' && !step.graph) {
            step = capture_step(net);
            backward(step.inputs, 1);
        }
        if (*kind == 'r') {
            replay(step);
        } else {
            backward(net, 1);
            finish_step(net);
        }
        CHECK_VALUES(net.tensors[0], get(plain.tensors[0]), 0);
        uint64_t bits = hash_bytes(get_bytes(net.tensors[0]), bytes_of(net.tensors[0]));
        CHECK(bits != last);
        last = bits;
    }
    CUDA(cudaGraphExecDestroy(step.graph));
}

/* The recovery moves the count of replays from the device to the host. */
RANK_TEST(graphs, the_8_bit_wire_counts_replays_once_after_a_recovery, .ranks = {3},
          .joins_itself = true) {
    me.config.min_workers = 2;
    OK(join());
    gradsync_reducer_config config = CONFIG(.wire = GRADSYNC_WIRE_INT8);
    model net = MODEL(config, F32(1500)), plain = MODEL(config, F32(1500));
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    captured step = capture_step(net);
    for (int round = 0; round < 2; round++) {
        replay(step);
        result_of(net);
        backward(plain, 1);
        OK(try_step(plain));
    }
    CUDA(cudaGraphExecDestroy(step.graph));
    meet();
    if (me.rank == 2)
        lose_rank(SIGKILL, 0);
    await_failure();
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    backward(net, 1);
    backward(plain, 1);
    finish_step(net);
    finish_step(plain);
    CHECK_VALUES(net.tensors[0], get(plain.tensors[0]), 0);
}

RANK_TEST(graphs, replays_and_plain_steps_may_alternate, .ranks = {2}) {
    model net = mixed_model(DEFAULTS);
    captured step = capture_step(net);
    for (int round = 1; round <= 3; round++) {
        replay(step);
        replay(step);
        GOOD_STEP(net, round);
        CHECK_EQ(state_of(net).current_step, 3 * round);
        OK(gradsync_barrier(me.group));
    }
    CUDA(cudaGraphExecDestroy(step.graph));
}

static model moved(model net) {
    model home = {net.reducer, scratch(net.count, sizeof(tensor)), net.count};
    for (size_t id = 0; id < net.count; id++) {
        home.tensors[id] = new_tensor(net.tensors[id].dtype, net.tensors[id].count);
        OK(gradsync_reducer_bind(net.reducer, id, home.tensors[id].data));
    }
    return home;
}

RANK_TEST(graphs, a_replay_repeats_its_own_capture_whatever_came_since, .ranks = {1, 2}) {
    model net = mixed_model(CONFIG(.measure_norm = true));
    captured steps[2];
    steps[0] = capture_step(net);
    steps[1] = capture_step(moved(net));
    model plain = moved(net);
    for (int round = 0; round < 4; round++) {
        fill_model(plain, 6);
        OK(gradsync_reducer_add_weight(net.reducer, 3));
        OK(gradsync_reducer_absent(net.reducer, 0, me.stream));
        OK(gradsync_reducer_skip(net.reducer));
        CHECK(finish_step(plain).skipped);
        fill_model(plain, 9);

        captured step = steps[round % 2];
        backward(step.inputs, round);
        replay(step);
        CHECK_AVERAGED(step.net, round);
        gradsync_result result = result_of(net);
        CHECK(result.apply && result.used[0] && result.weight == me.size);
        GOOD_STEP(plain, round + 10);
    }
    CHECK_EQ(state_of(net).current_step, 12);
    CUDA(cudaGraphExecDestroy(steps[0].graph));
    CUDA(cudaGraphExecDestroy(steps[1].graph));
}

RANK_TEST(graphs, a_sharded_step_is_captured_with_its_gather, .ranks = {3}) {
    model net = mixed_model(CONFIG(.sharded = true, .clip_norm = 1000, .wire = GRADSYNC_WIRE_F32));
    begin_capture(me.stream);
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    OK(gradsync_reducer_gather(net.reducer, me.stream));
    cudaGraphExec_t graph = end_capture(me.stream);
    for (int step = 1; step <= 2; step++) {
        backward(net, step);
        CUDA(cudaGraphLaunch(graph, me.stream));
        CHECK_AVERAGED(net, step);
        CHECK(result_of(net).apply);
    }
    CUDA(cudaGraphExecDestroy(graph));
}

RANK_TEST(graphs, each_replay_has_its_own_verdict, .ranks = {1, 2}, .variants = 2) {
    static const double values[] = {1, NAN, 4}, norms[] = {4, 0, 16}, weights[] = {-1, -1, -3};
    model net = MODEL(CONFIG(.clip_norm = 8, .defer_scale = me.variant), F32(16));
    captured step = capture_step(net);
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        fill_model(step.inputs, i == 1 && me.rank ? 1 : values[i]);
        replay(step);
        CHECK_ALL(step.weights, weights[i]);
        gradsync_result result = result_of(net);
        CHECK(result.apply == (i != 1) && result.non_finite == (i == 1));
        CHECK(!result.apply || result.norm == norms[i]);
    }
    CUDA(cudaGraphExecDestroy(step.graph));
}

RANK_TEST(graphs, plain_collectives_can_be_captured, .ranks = {2}) {
    tensor data = new_filled(GRADSYNC_F32, 100, 1);
    begin_capture(me.stream);
    OK(gradsync_all_reduce(me.group, data.data, 100, GRADSYNC_F32, GRADSYNC_SUM, me.stream));
    OK(gradsync_sync_gradients(me.group, data.data, 100, me.stream));
    cudaGraphExec_t graph = end_capture(me.stream);
    for (int i = 0; i < 3; i++)
        CUDA(cudaGraphLaunch(graph, me.stream));
    CHECK_ALL(data, 8);
    OK(gradsync_barrier(me.group));
    CUDA(cudaGraphExecDestroy(graph));
}

RANK_TEST(graphs, a_replay_on_another_stream_follows_the_step_before_it, .ranks = {2}) {
    model net = MODEL(DEFAULTS, F32(16));
    tensor flat = new_filled(GRADSYNC_F32, 16, 0);
    gradsync_stream other = new_stream();
    fill_model(net, me.rank);
    begin_capture(other);
    OK(gradsync_reducer_flatten(net.reducer, 0, flat.data, 1, other));
    cudaGraphExec_t graph = end_capture(other);
    await_announcements(me.rank);
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    CUDA(cudaGraphLaunch(graph, other));
    announce();
    CHECK(result_of(net).apply);
    CUDA(cudaStreamSynchronize(other));
    CHECK_ALL(flat, 0.5);
    CUDA(cudaGraphExecDestroy(graph));
}

RANK_TEST(graphs, calls_on_two_branches_of_a_graph_keep_their_order, .ranks = {2}) {
    model net = MODEL(DEFAULTS, F32(16));
    tensor loss = new_filled(GRADSYNC_F32, 1, 1);
    gradsync_stream side = new_stream();
    cudaEvent_t event = NULL;
    CUDA(cudaEventCreate(&event));
    begin_capture(me.stream);
    CUDA(cudaEventRecord(event, me.stream));
    CUDA(cudaStreamWaitEvent(side, event, 0));
    OK(gradsync_all_reduce(me.group, loss.data, 1, GRADSYNC_F32, GRADSYNC_SUM, side));
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    CUDA(cudaEventRecord(event, side));
    CUDA(cudaStreamWaitEvent(me.stream, event, 0));
    cudaGraphExec_t graph = end_capture(me.stream);
    for (int step = 1; step <= 3; step++) {
        backward(net, step);
        CUDA(cudaGraphLaunch(graph, me.stream));
        CHECK_AVERAGED(net, step);
    }
    CHECK_ALL(loss, 8);
    CUDA(cudaGraphExecDestroy(graph));
    CUDA(cudaEventDestroy(event));
}

RANK_TEST(graphs, a_replay_without_its_peer_fails_and_is_not_applied, .ranks = {2}, .variants = 2) {
    gradsync_result result = {.struct_size = sizeof result};
    captured step = capture_step(MODEL(CONFIG(.measure_norm = true), F32(16)));
    replay(step);
    CHECK_ALL(step.weights, -1);
    meet();
    if (me.rank == 1 && me.variant)
        lose_rank(SIGKILL, 0.1);
    if (me.rank == 0) {
        OK(gradsync_set_timeout(me.group, me.variant ? 60 : 1));
        double start = now();
        replay(step);
        CHECK_ALL(step.weights, -1);
        CHECK_AT_MOST(now() - start, PROMPT_S);
        FAILS(gradsync_reducer_result(step.net.reducer, &result),
              me.variant ? GRADSYNC_ERR_PEER : GRADSYNC_ERR_TIMEOUT, "rank 1");
        announce();
    }
    await_announcements(1);
    CUDA(cudaGraphExecDestroy(step.graph));
}

RANK_TEST(graphs, an_extra_replay_is_never_applied, .ranks = {2}) {
    captured step = capture_step(MODEL(CONFIG(.measure_norm = true), F32(16)));
    replay(step);
    CHECK_ALL(step.weights, -1);
    OK(gradsync_set_timeout(me.group, 1));
    meet();
    if (me.rank == 0)
        replay(step);
    gradsync_status status = try_step(step.net);
    BREAKS(status ? status : gradsync_barrier(me.group), "rank 0|rank 1");
    CHECK_ALL(step.weights, -1);
    CUDA(cudaGraphExecDestroy(step.graph));
}

/* The refusal must leave the application's capture valid. */
static void check_capture_refused(model net, const char *name) {
    describe_case("%s", name);
    begin_capture(me.stream);
    UNSUPPORTED(gradsync_reducer_ready(net.reducer, 0, 1, me.stream), name, "capture");
    UNSUPPORTED(gradsync_reducer_finish(net.reducer, me.stream), name, "capture");
    CUDA(cudaGraphExecDestroy(end_capture(me.stream)));
    fill_model(net, 1);
    finish_step(net);
}

RANK_TEST(graphs, options_that_capture_would_freeze_are_refused, .ranks = {1, 2}) {
    check_capture_refused(MODEL(CONFIG(.sync_every = 2), F32(9)), "sync_every");
    check_capture_refused(MODEL(CONFIG(.hold_updates = true), F32(9)), "hold_updates");
    check_capture_refused(MODEL(CONFIG(.wire = GRADSYNC_WIRE_LOW_RANK), MATRIX(20, 20)),
                          "LOW_RANK|low rank");
}

RANK_TEST(graphs, calls_that_capture_would_freeze_are_refused, .ranks = {1, 2}) {
    model net = MODEL(DEFAULTS, F32(9));
    OK(gradsync_reducer_set_exchange(net.reducer, false));
    check_capture_refused(net, "set_exchange");
    check_capture_refused(net, "pending");
    OK(gradsync_reducer_add_weight(net.reducer, 2));
    check_capture_refused(net, "add_weight");
    OK(gradsync_reducer_skip(net.reducer));
    check_capture_refused(net, "skip");

    begin_capture(me.stream);
    UNSUPPORTED(gradsync_reducer_absent(net.reducer, 0, me.stream), "absent", "capture");
    UNSUPPORTED(gradsync_reducer_compare(net.reducer, &(bool){false}, me.stream), "compare");
    CUDA(cudaGraphExecDestroy(end_capture(me.stream)));
    GOOD_STEP(net, 1);
}

RANK_TEST(graphs, a_capture_holds_a_whole_step_or_none_of_it, .ranks = {2}) {
    model net = MODEL(DEFAULTS, F32(9), F32(9));
    gradsync_stream other = new_stream();
    backward(net, 1);
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    begin_capture(other);
    BAD_ORDER(gradsync_reducer_finish(net.reducer, other), "whole step");
    CUDA(cudaGraphExecDestroy(end_capture(other)));
    finish_step(net);
    CHECK_AVERAGED(net, 1);

    begin_capture(me.stream);
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    UNSUPPORTED(gradsync_reducer_skip(net.reducer), "skip", "capture");
    BAD_ORDER(gradsync_reducer_finish(net.reducer, other), "whole step");
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    CUDA(cudaGraphExecDestroy(end_capture(me.stream)));
    GOOD_STEP(net, 2);
}

RANK_TEST(graphs, changes_that_a_graph_would_miss_are_refused, .ranks = {2}) {
    model net = MODEL(DEFAULTS, F32(9));
    OK(gradsync_reducer_set_loss_scale(net.reducer, 4));
    captured step = capture_step(net);
    saved_state saved = save(net);
    UNSUPPORTED(gradsync_reducer_replan(net.reducer), "replan", "capture|graph");
    UNSUPPORTED(gradsync_reducer_load(net.reducer, saved.bytes, saved.size), "load", "capture");
    UNSUPPORTED(gradsync_reducer_set_exchange(net.reducer, false), "set_exchange", "capture");
    UNSUPPORTED(gradsync_reducer_set_loss_scale(net.reducer, 2), "scale", "capture|graph");
    OK(gradsync_reducer_set_loss_scale(net.reducer, 4));
    replay(step);
    CHECK_ALL(net.tensors[0], 0.25);
    CUDA(cudaGraphExecDestroy(step.graph));
}

RANK_TEST(graphs, a_captured_broadcast_outlives_a_replan, .ranks = {2}) {
    model net = MODEL(DEFAULTS, F32(10), F32(20));
    begin_capture(me.stream);
    OK(gradsync_reducer_broadcast(net.reducer, 1, me.stream));
    cudaGraphExec_t graph = end_capture(me.stream);
    backward(net, 1);
    OK(gradsync_reducer_ready(net.reducer, 1, 1, me.stream));
    finish_step(net);
    OK(gradsync_reducer_replan(net.reducer));
    fill_model(net, me.rank + 4);
    CUDA(cudaGraphLaunch(graph, me.stream));
    for (size_t id = 0; id < net.count; id++)
        CHECK_ALL(net.tensors[id], 5);
    GOOD_STEP(net, 2);
    CUDA(cudaGraphExecDestroy(graph));
}

/* NCCL would take new memory at a freed address for the one that the graph had registered. */
RANK_TEST(graphs, allocated_memory_can_be_freed_and_made_anew_after_a_graph, .ranks = {2}) {
    for (int turn = 1; turn <= 2; turn++) {
        tensor layers[] = {
            {NULL, 500, GRADSYNC_F32}, new_tensor(GRADSYNC_F32, 10), new_tensor(GRADSYNC_F32, 10)};
        OK(gradsync_allocate(me.group, bytes_of(layers[0]), &layers[0].data));
        model net = {new_reducer(CONFIG(.in_place_bytes = 1000)), layers, COUNT_OF(layers)};
        for (size_t id = 0; id < net.count; id++)
            add_layer(net.reducer, id, layers[id]);
        captured step = capture_step(committed(net));
        backward(step.inputs, turn);
        replay(step);
        CHECK_AVERAGED(net, turn);
        CUDA(cudaGraphExecDestroy(step.graph));
        release_all();
        gradsync_free(me.group, layers[0].data);
    }
}

RANK_TEST(graphs, the_watchdog_leaves_an_applications_capture_alone, .ranks = {2}) {
    model net = MODEL(DEFAULTS, F32(100));
    tensor from = new_filled(GRADSYNC_F32, 10, 3), to = new_filled(GRADSYNC_F32, 10, 0);
    gradsync_stream other = new_stream();
    backward(net, 1);
    await_announcements(me.rank);
    OK(gradsync_reducer_finish(net.reducer, me.stream));

    /* Rank 0's step is under way, and being watched, throughout. */
    begin_capture(other);
    sleep_for(0.3);
    announce();
    sleep_for(0.2);
    copy_tensor(to, from, other);
    cudaGraphExec_t graph = end_capture(other);
    CUDA(cudaGraphLaunch(graph, me.stream));
    CHECK_ALL(to, 3);
    CHECK(result_of(net).apply);
    CHECK_AVERAGED(net, 1);
    CUDA(cudaGraphExecDestroy(graph));
}

RANK_TEST(graphs, a_prefetch_and_its_await_are_replayed, .ranks = {1, 2}, .variants = 2) {
    stack weights = new_stack(CONFIG(.separate_shards = me.variant), 2, 1260, GRADSYNC_F32);
    stack grads = new_stack(CONFIG(.separate_shards = true), 3, 1260, GRADSYNC_F32);
    write_shards(weights, 0);
    OK(prefetch_layer(weights, 0));
    begin_capture(me.stream);
    OK(await_layer(weights, 0));
    OK(prefetch_layer(weights, 0));
    for (size_t layer = 0; layer < 3; layer++) {
        if (layer == 1)
            OK(prefetch_layer(weights, 1));
        OK(await_layer(weights, layer % 2));
        if (layer == 2)
            OK(await_layer(grads, 0));
        for (size_t i = 0; i < PER_LAYER; i++)
            copy_tensor(grads.net.tensors[layer * PER_LAYER + i],
                        weights.net.tensors[layer % 2 * PER_LAYER + i], me.stream);
        OK(ready_layer(grads, layer));
    }
    OK(gradsync_reducer_finish(grads.net.reducer, me.stream));
    OK(prefetch_layer(weights, 1));
    OK(await_layer(weights, 1));
    cudaGraphExec_t graph = end_capture(me.stream);
    OK(await_layer(weights, 0));
    for (int version = 1; version <= 2; version++) {
        write_shards(weights, version);
        CUDA(cudaGraphLaunch(graph, me.stream));
        for (size_t id = 0; id < grads.net.count; id++)
            CHECK_VALUES(grads.shards[id], get(weights.shards[id % weights.net.count]), 0);
    }
    CHECK(result_of(grads.net).apply);
    UNSUPPORTED(gradsync_reducer_replan(weights.net.reducer), "graph capture");
    CUDA(cudaGraphExecDestroy(graph));
}

RANK_TEST(graphs, replays_clip_over_the_model_group, .ranks = {2, 4}) {
    gradsync_group *world = me.group, *parts = NULL;
    OK(gradsync_group_split(world, me.rank / 2, 0, "model", &parts));
    OK(gradsync_group_split(world, me.rank % 2, 0, "data", &me.group));
    captured step = capture_step(MODEL(CONFIG(.clip_norm = 1, .model_group = parts), F32(1)));
    for (int round = 1; round <= 2; round++) {
        fill_model(step.inputs, round * (3 + me.rank % 2));
        replay(step);
        CHECK_EQ(result_of(step.net).norm, 5 * round);
        CHECK_ALL_NEAR(step.weights, -round * (me.rank % 2 ? 0.8 : 0.6), 1e-6);
    }
    CUDA(cudaGraphExecDestroy(step.graph));
    release_all();
    gradsync_group_destroy(me.group);
    gradsync_group_destroy(parts);
    me.group = world;
}

RANK_TEST(graphs, a_capture_gives_no_earlier_steps_result, .ranks = {1, 2}) {
    model net = MODEL(CONFIG(.measure_norm = true), F32(16));
    fill_model(net, 1);
    OK(gradsync_reducer_skip(net.reducer));
    CHECK(finish_step(net).skipped);
    gradsync_result result = {.struct_size = sizeof result};
    begin_capture(me.stream);
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    BAD_ORDER(gradsync_reducer_result(net.reducer, &result), "capture");
    BAD_ORDER(gradsync_wait(me.group), "capture");
    cudaGraphExec_t graph = end_capture(me.stream);
    CUDA(cudaGraphLaunch(graph, me.stream));
    result = result_of(net);
    CHECK(result.apply && !result.skipped);
    CUDA(cudaGraphExecDestroy(graph));
}
