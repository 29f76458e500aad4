/* Recovery where the host does not know how far the GPU has got. */
#include "harness/gpu.h"
#include "harness/suite.h"
#include "harness/trainer.h"
#include "recovery_soak.h"

#include <pthread.h>

static cudaGraphExec_t capture_step(const trainer *own) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    CUDA(cudaStreamBeginCapture(me.stream, cudaStreamCaptureModeGlobal));
    copy_tensor(own->net.tensors[COUNTS], own->ones, me.stream);
    OK(gradsync_reducer_finish(own->net.reducer, me.stream));
    update(own->weights[COUNTS], own->net, COUNTS);
    CUDA(cudaStreamEndCapture(me.stream, &graph));
    CUDA(cudaGraphInstantiate(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    return executable;
}

static void replay(cudaGraphExec_t executable, int times) {
    for (int i = 0; i < times; i++)
        CUDA(cudaGraphLaunch(executable, me.stream));
}

RANK_TEST(cuda_recovery, only_replays_that_completed_are_counted, .ranks = {3},
          .joins_itself = true) {
    trainer own = start_trainer(2, false);
    OK(recover_trainer(&own));
    fill_model(own.net, 0);
    cudaGraphExec_t executable = capture_step(&own);
    replay(executable, 2);
    OK(gradsync_wait(me.group));
    if (me.rank != 2)
        replay(executable, 3);
    meet();
    if (me.rank == 2)
        lose_rank(SIGKILL, 0);
    await_failure();
    CUDA(cudaGraphExecDestroy(executable));
    OK(recover_trainer(&own));
    CHECK_EQ(state_of(own.net).current_step, 2);
    executable = capture_step(&own);
    replay(executable, 4);
    OK(gradsync_wait(me.group));
    CUDA(cudaGraphExecDestroy(executable));
    CHECK_EQ(state_of(own.net).current_step, 6);
    CHECK_ALL(own.weights[COUNTS], -6);
}

RANK_TEST(cuda_recovery, steps_that_the_host_only_queued_are_not_counted, .ranks = {3},
          .joins_itself = true) {
    trainer own = start_trainer(2, false);
    OK(recover_trainer(&own));
    train_until(&own, 2);
    for (int step = 0; me.rank != 2 && step < 3; step++) {
        OK(train_step(&own));
        OK(gradsync_reducer_set_loss_scale(own.net.reducer, 2));
    }
    meet();
    if (me.rank == 2)
        lose_rank(SIGKILL, 0);
    await_failure();
    CHECK_EQ(state_of(own.net).current_step, 5);
    OK(recover_trainer(&own));
    CHECK(state_of(own.net).current_step == 2 && stats_of(own.net).exchanges == 2);
    train_until(&own, 4);
    CHECK_EQ(count_lost_steps(&own), 0);
}

/* ---- An abort that takes long ---------------------------------------------------------------- */

static gradsync_status sum(tensor values) {
    return gradsync_all_reduce(me.group, values.data, values.count, GRADSYNC_F32, GRADSYNC_SUM,
                               me.stream);
}

static void *announce_the_next_nccl_call(void *calls_before) {
    while (usage_now().gpu.nccl_calls == *(uint64_t *)calls_before)
        sleep_for(0.001);
    announce();
    return NULL;
}

/* Rank 2 dies while the others wait for it inside a launch, for which NCCL has to connect. */
static void lose_rank_2_while_connecting(void) {
    if (me.rank == 2) {
        await_announcements(2);
        lose_rank(SIGKILL, 0);
    }
    tensor large = {allocate(1 << 17), 1 << 15, GRADSYNC_F32};
    uint64_t calls = usage_now().gpu.nccl_calls;
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, announce_the_next_nccl_call, &calls) == 0);
    FAILS(sum(large), GRADSYNC_ERR_PEER, "rank 2");
    pthread_join(thread, NULL);
}

/* The abort takes 5 s, and a failing call waits for it for a quarter of the timeout. */
RANK_TEST(gpusim_recovery, outlasts_the_abort_of_many_launches, .ranks = {3},
          .joins_itself = true) {
    set_number("GPUSIM_NCCL_VERSION", 22809);
    set_number("GPUSIM_NCCL_ABORT_MS", 500);
    trainer own = start_trainer(2, false);
    OK(recover_trainer(&own));
    train_until(&own, 2);
    OK(gradsync_barrier(me.group));
    OK(gradsync_set_timeout(me.group, 12));
    for (int launch = 0; me.rank != 2 && launch < 10; launch++)
        OK(sum(own.ones));
    lose_rank_2_while_connecting();
    OK(recover_trainer(&own));
    CHECK_EQ(gradsync_num_workers(me.group), 2);
}

/* In the second variant the program has to be reminded of its graph. */
RANK_TEST(gpusim_recovery, goes_on_once_the_graph_is_destroyed, .ranks = {3}, .variants = 2,
          .joins_itself = true) {
    trainer own = start_trainer(2, false);
    OK(recover_trainer(&own));
    fill_model(own.net, 0);
    cudaGraphExec_t executable = capture_step(&own);
    replay(executable, 2);
    OK(gradsync_barrier(me.group));
    OK(gradsync_set_timeout(me.group, 3));
    lose_rank_2_while_connecting();
    if (me.variant == 1)
        FAILS(recover_trainer(&own), GRADSYNC_ERR_TIMEOUT, "NCCL's abort", "destroy", "graphs");
    CUDA(cudaGraphExecDestroy(executable));
    OK(recover_trainer(&own));
    train_until(&own, 4);
    CHECK_ALL(own.weights[COUNTS], -4);
}

static void *abort_soon(void *group) {
    sleep_for(0.2);
    gradsync_group_abort(group, "enough");
    return NULL;
}

RANK_TEST(gpusim_recovery, a_wait_for_the_abort_can_be_aborted, .ranks = {3},
          .joins_itself = true) {
    trainer own = start_trainer(2, false);
    OK(recover_trainer(&own));
    cudaGraphExec_t executable = capture_step(&own);
    OK(gradsync_barrier(me.group));
    OK(gradsync_set_timeout(me.group, 6));
    lose_rank_2_while_connecting();
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, abort_soon, me.group) == 0);
    FAILS(recover_trainer(&own), GRADSYNC_ERR_ABORTED, "enough");
    pthread_join(thread, NULL);
    CUDA(cudaGraphExecDestroy(executable));
}

static bool interrupts_once(void *is_armed) {
    bool answer = *(bool *)is_armed && gradsync_group_status(me.group) != GRADSYNC_OK;
    *(bool *)is_armed &= !answer;
    return answer;
}

/* The failing call waits for NCCL's abort, which the graph holds up, for 10 s unless interrupted.
 */
RANK_TEST(gpusim_recovery, an_interrupt_ends_the_wait_for_the_abort_and_the_recovery, .ranks = {3},
          .joins_itself = true) {
    static bool is_armed;
    me.config.interrupted = interrupts_once;
    me.config.interrupt_context = &is_armed;
    trainer own = start_trainer(2, false);
    OK(recover_trainer(&own));
    cudaGraphExec_t executable = capture_step(&own);
    OK(gradsync_barrier(me.group));
    is_armed = true;
    double started = now();
    lose_rank_2_while_connecting();
    FAILS(recover_trainer(&own), GRADSYNC_ERR_ABORTED, "interrupted");
    CHECK_AT_MOST(now() - started, 8);
    CUDA(cudaGraphExecDestroy(executable));
}

/* The launches take twice as long to end as a failing call waits for work that stands still. */
RANK_TEST(gpusim_recovery, a_failure_is_returned_once_aborted_launches_have_ended, .ranks = {2},
          .joins_itself = true) {
    set_number("GPUSIM_NCCL_ABORT_MS", 200);
    OK(join());
    tensor values = new_filled(GRADSYNC_F32, 4, 1);
    OK(sum(values));
    OK(gradsync_barrier(me.group));
    for (int launch = 0; me.rank == 0 && launch < 15; launch++)
        OK(sum(values));
    meet();
    if (me.rank == 1)
        lose_rank(SIGKILL, 0);
    FAILS(gradsync_wait(me.group), GRADSYNC_ERR_PEER, "rank 1");
    /* This stream follows nothing, so gpusim would find a race with a launch that was left. */
    CUDA(cudaMemsetAsync(values.data, 0, bytes_of(values), new_stream()));
    CUDA(cudaDeviceSynchronize());
}

/* ---- The soak -------------------------------------------------------------------------------- */

/* A step that fails halfway leaves a capture that cannot be ended well, and then no graph. */
static void *capture_whatever(void (*queue)(void)) {
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    CUDA(cudaStreamBeginCapture(me.stream, cudaStreamCaptureModeGlobal));
    queue();
    cudaError_t ended = cudaStreamEndCapture(me.stream, &graph);
    (void)cudaGetLastError();
    if (gradsync_group_status(me.group) == GRADSYNC_OK) {
        CUDA(ended);
        CUDA(cudaGraphInstantiate(&executable, graph, 0));
    }
    if (graph)
        CUDA(cudaGraphDestroy(graph));
    return executable;
}

static void launch(void *executable) {
    replay(executable, 1);
}

static void destroy(void *executable) {
    CUDA(cudaGraphExecDestroy(executable));
}

static const graph_calls graphs = {capture_whatever, launch, destroy};

Test(gpusim_recovery_soak, graphs) {
    soak((soak_kind){.graphs = &graphs}, 9, 1);
}

Test(slow_gpusim_recovery_soak, graphs) {
    soak((soak_kind){.graphs = &graphs}, 9000, 200);
}
