/* The library as a guest in a process: forks, exits, standard streams and the caller's memory. */
#include "harness/suite.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static model two_buckets(void) {
    return MODEL(CONFIG(.bucket_bytes = 400, .measure_norm = true), F32(100), F32(100));
}

/* ---- Forked children ------------------------------------------------------------------------- */

static void await_child(pid_t child) {
    int wait_status;
    CHECK(waitpid(child, &wait_status, 0) == child);
    CHECK_EQ(wait_status, 0);
}

static void use_in_child(model net) {
    alarm((unsigned)PROMPT_S);
    bool is_whole = on_host() && me.size == 1 && !me.config.no_passthrough;
    const gradsync_status statuses[] = {
        gradsync_group_status(me.group), gradsync_reducer_finish(net.reducer, me.stream),
        gradsync_sync_gradients(me.group, net.tensors[0].data, 100, me.stream),
        gradsync_barrier(me.group), gradsync_wait(me.group)};
    for (size_t i = 0; i < COUNT_OF(statuses); i++)
        CHECK_EQ(statuses[i], is_whole ? GRADSYNC_OK : GRADSYNC_ERR_SYSTEM);
    if (!is_whole)
        CHECK_WORDS(gradsync_last_error(), "forked");
    CHECK_EQ(state_of(net).current_step, 1 + is_whole);
    gradsync_group_abort(me.group, "in the child");
    leave();
    _exit(0);
}

RANK_TEST(process, calls_in_a_forked_child_return_and_harm_nothing, .ranks = {1, 2},
          .variants = 2) {
    model net = two_buckets();
    GOOD_STEP(net, 1);
    backward(net, 2);
    /* The last rank's transfer is still under way at the fork, since no other has begun it. */
    if (me.variant && me.rank == me.size - 1) {
        OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
        sleep_for(0.05);
    }
    pid_t child = fork();
    if (child == 0)
        use_in_child(net);
    await_child(child);
    meet();
    finish_step(net);
    CHECK_AVERAGED(net, 2);
}

static void forbid_cuda(void) {
    fail_at(HERE, "the library called CUDA in a forked child");
}

static void fail_without_cuda(model net) {
    static const char *const calls[] = {"cudaEventRecord", "cudaGetLastError", "cudaMemsetAsync",
                                        "cudaStreamWaitEvent",
                                        "cudaThreadExchangeStreamCaptureMode"};
    alarm((unsigned)PROMPT_S);
    for (size_t i = 0; i < COUNT_OF(calls); i++)
        replace_import(calls[i], forbid_cuda);
    FAILS(gradsync_reducer_await(net.reducer, 0, 1, me.stream), GRADSYNC_ERR_SYSTEM, "forked");
    FAILS(gradsync_reducer_prefetch(net.reducer, 1, 1, me.stream), GRADSYNC_ERR_SYSTEM, "forked");
    FAILS(gradsync_reducer_finish(net.reducer, me.stream), GRADSYNC_ERR_SYSTEM, "forked");
    _exit(0);
}

/* The prefetch is still under way at the fork, since rank 1 has not begun it. The child has neither
 * the host's worker nor a usable CUDA runtime. */
RANK_TEST(process, a_forked_child_neither_awaits_a_prefetch_nor_calls_cuda, .ranks = {2}) {
    model net = two_buckets();
    GOOD_STEP(net, 1);
    for (int turn = 0; turn < 2; turn++) {
        if (turn == 1 && me.rank == 1)
            await_announcements(1);
        OK(gradsync_reducer_prefetch(net.reducer, 0, 1, me.stream));
        if (turn == 1 && me.rank == 0) {
            sleep_for(0.05);
            pid_t child = fork();
            if (child == 0)
                fail_without_cuda(net);
            await_child(child);
            announce();
        }
        OK(gradsync_reducer_await(net.reducer, 0, 1, me.stream));
        CHECK_AVERAGED(net, 1);
    }
}

/* ---- The caller's memory --------------------------------------------------------------------- */

enum {
    LARGE = 1 << 22
};

static void *mapped_tensor;

static void unmap_tensor(void) {
    CHECK(munmap(mapped_tensor, LARGE * sizeof(float)) == 0);
    sleep_for(0.05);
}

/* On the host, the memory is mapped, so that touching it after it is freed is a fault. */
static model start_large_step(bool unmaps_at_exit) {
    model net = MODEL(CONFIG(.bucket_bytes = 400), F32(on_host() ? LARGE : 1000), F32(100));
    fill_model(net, 1);
    if (on_host()) {
        mapped_tensor = mmap(NULL, LARGE * sizeof(float), PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        OK(gradsync_reducer_bind(net.reducer, 0, mapped_tensor));
    }
    if (on_host() && unmaps_at_exit)
        CHECK(atexit(unmap_tensor) == 0);
    meet();
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    meet();
    return net;
}

static void *ask_for_status(void *group) {
    FAILS(gradsync_group_status(group), GRADSYNC_ERR_ABORTED, "exception");
    return NULL;
}

/* gpusim reports a write that is not ordered after the library's. */
RANK_TEST(process, no_memory_is_touched_once_any_call_has_failed, .ranks = {2}, .variants = 4) {
    model net = start_large_step(false);
    gradsync_group_abort(me.group, "an exception");
    pthread_t thread;
    if (me.variant == 0)
        FAILS(gradsync_wait(me.group), GRADSYNC_ERR_ABORTED, "exception");
    else if (me.variant == 1)
        FAILS(gradsync_reducer_skip(net.reducer), GRADSYNC_ERR_ABORTED, "exception");
    else if (me.variant == 2)
        ask_for_status(me.group);
    else
        CHECK(!pthread_create(&thread, NULL, ask_for_status, me.group) &&
              !pthread_join(thread, NULL));
    if (on_host())
        unmap_tensor();
    fill_model(net, 7);
    leave();
    CHECK_ALL(net.tensors[0], 7);
}

RANK_TEST(process, exiting_in_mid_step_does_not_crash, .ranks = {2}, .variants = 2) {
    model net = start_large_step(true);
    if (me.rank == me.variant)
        exit(0);
    FAILS(try_step(net), GRADSYNC_ERR_PEER, me.variant ? "rank 1" : "rank 0");
}

/* ---- Standard streams ------------------------------------------------------------------------ */

static void check_streams_are_unusable(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        CHECK(write(stream, "loss 0.5\n", 9) < 0);
        int flags = fcntl(stream, F_GETFL);
        CHECK(flags < 0 || (!on_host() && (flags & O_PATH)));
    }
}

static bool check_streams_while_waiting(void *unused) {
    (void)unused;
    check_streams_are_unusable();
    return false;
}

RANK_TEST(process, closed_standard_streams_stay_closed, .ranks = {2}, .joins_itself = true) {
    prepare_device();
    int log = dup(STDERR_FILENO);
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        close(stream);
    me.config.interrupted = check_streams_while_waiting;
    OK(join());
    model net = two_buckets();
    check_streams_are_unusable();
    GOOD_STEP(net, 1);
    OK(gradsync_barrier(me.group));
    leave();
    dup2(log, STDERR_FILENO);
}

/* Returns the descriptor that was standard error. */
static int block_standard_error(void) {
    int log = dup(STDERR_FILENO), ends[2];
    CHECK(pipe2(ends, O_NONBLOCK) == 0);
    while (write(ends[1], (char[4096]){0}, 4096) > 0)
        continue;
    CHECK(fcntl(ends[1], F_SETFL, 0) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    return log;
}

RANK_TEST(process, a_blocked_standard_error_hides_no_failure, .ranks = {3}) {
    int log = me.rank == 0 ? block_standard_error() : STDERR_FILENO;
    OK(gradsync_set_timeout(me.group, me.rank == 0 ? 0.2 : 60));
    meet();
    FAILS(me.rank == 2 ? await_failure() : gradsync_barrier(me.group), GRADSYNC_ERR_TIMEOUT,
          "rank 2", "behind");
    SAME_ERROR_ON_ALL_RANKS();
    leave();
    dup2(log, STDERR_FILENO);
    /* The blocked write is still there, and would count as a leak. */
    _exit(0);
}

/* ---- Resource limits ------------------------------------------------------------------------- */

RANK_TEST(process, a_file_size_limit_raises_no_signal, .ranks = {2}, .joins_itself = true) {
    prepare_device();
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}) == 0);
    meet();
    BREAKS(join(), "rank 0", "ulimit -f");
    /* A build for coverage would write its counts now. */
    _exit(0);
}

RANK_TEST(process, too_few_descriptors_are_an_error_on_every_rank, .ranks = {2}, .variants = 8,
          .joins_itself = true, .memory = host_memory) {
    int lowest_free = dup(STDERR_FILENO);
    close(lowest_free);
    rlim_t limit = (rlim_t)lowest_free + 1 + (rlim_t)me.variant;
    if (me.rank == 1)
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}) == 0);
    gradsync_status status = join();
    if (status == GRADSYNC_OK)
        status = gradsync_barrier(me.group);
    if (me.variant == 0 || status != GRADSYNC_OK)
        BREAKS(status, "rank 1", "open files");
    leave();
    /* A sanitizer's leak check needs descriptors of its own. */
    _exit(0);
}
