/* Each allocation, CUDA call and NCCL call of a short job fails in turn on one of two ranks. Every
 * rank must get an error, and no wrong step may be reported good. The harness watches for hangs,
 * crashes and leaks. */
#include "harness/suite.h"

#include <unistd.h>

typedef enum workload {
    HELD,
    LOW_RANK,
    ORDERED_SHARDS_PROFILED,
    WORKLOADS
} workload;

typedef struct fault {
    bool on_gpu;
    workload kind;
    int victim;
    uint64_t number; /* 0 for the run that only counts */
    /* Set by that run: the count before the job, and after it. */
    uint64_t first, last;
    _Atomic bool victim_was_set_up, victim_failed;
} fault;

#define TRY(call)                                                                                  \
    do {                                                                                           \
        gradsync_status tried = call;                                                              \
        if (tried != GRADSYNC_OK)                                                                  \
            return tried;                                                                          \
    } while (0)

enum {
    BIASES = 41,
    ELEMENTS = BIASES + 400
};

static gradsync_status set_up(model *net, workload kind) {
    gradsync_reducer_config config =
        CONFIG(.bucket_bytes = 1024, .in_place_bytes = 1024, .clip_norm = 1,
               .hold_updates = kind == HELD, .sync_every = kind == HELD ? 2 : 1);
    config.wire = kind == LOW_RANK ? GRADSYNC_WIRE_LOW_RANK : GRADSYNC_WIRE_AUTO;
    config.ordered = config.sharded = kind == ORDERED_SHARDS_PROFILED;
    set_number("GRADSYNC_PROFILE", kind == ORDERED_SHARDS_PROFILED);
    TRY(join());
    TRY(gradsync_reducer_create(me.group, &config, &net->reducer));
    own_reducer(net->reducer);
    TRY(gradsync_reducer_add(net->reducer, "bias", net->tensors[0].data, BIASES, GRADSYNC_F32));
    TRY(gradsync_reducer_add(net->reducer, "matrix", net->tensors[1].data, 400, GRADSYNC_F32));
    TRY(gradsync_reducer_set_rows(net->reducer, 1, 20));
    return gradsync_reducer_commit(net->reducer);
}

/* Every element is 10 on both ranks, with a weight of 2. */
static void check_if_applied(model net) {
    gradsync_verdict verdict = verdict_of(net);
    if (!verdict.apply)
        return;
    CHECK_NEAR(verdict.norm, 5 * sqrt(ELEMENTS), 1e-3);
    for (size_t id = 0; id < net.count; id++)
        CHECK_ALL_NEAR(shard_of(net, id, &(size_t){0}), 1 / sqrt(ELEMENTS), 1e-5);
}

static gradsync_status take_step(model net, bool is_victim) {
    TRY(gradsync_reducer_add_weight(net.reducer, 2));
    TRY(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    gradsync_status status = try_step(net);
    /* On the victim, the fault could strike the check's own calls. */
    if (!is_victim)
        check_if_applied(net);
    return status;
}

static gradsync_status train(model net, workload kind, void *flat, bool is_victim) {
    unsigned char state[8192];
    size_t size = sizeof state;
    TRY(gradsync_reducer_broadcast(net.reducer, 0, me.stream));
    if (kind == HELD)
        TRY(take_step(net, is_victim));
    TRY(take_step(net, is_victim));
    TRY(gradsync_reducer_gather(net.reducer, me.stream));
    TRY(gradsync_reducer_save(net.reducer, state, &size));
    TRY(gradsync_reducer_load(net.reducer, state, size));
    TRY(gradsync_reducer_compare(net.reducer, &(bool){false}, me.stream));
    TRY(gradsync_reducer_replan(net.reducer));
    TRY(gradsync_reducer_flatten(net.reducer, 0, flat, 2, me.stream));
    TRY(gradsync_sync_gradients(me.group, flat, BIASES, me.stream));
    TRY(gradsync_all_reduce_scalars(me.group, &(double){1}, 1, GRADSYNC_SUM));
    return gradsync_wait(me.group);
}

static void check_queries_work(model net) {
    CHECK_AT_MOST(state_of(net).current_step, 2);
    for (size_t index = 0; index < stats_of(net).num_buckets; index++)
        CHECK_EQ(bucket_of(net, index).num_tensors, 1);
}

static uint64_t chances_to_fail(const fault *plan) {
    return plan->on_gpu ? usage_now().gpu.fallible_calls : available_usage().heap_allocations;
}

static void arm(const fault *plan) {
    if (plan->on_gpu)
        set_number("GPUSIM_FAIL_AT", (long long)plan->number);
    else
        fail_heap_allocation(plan->number);
}

/* The sweep is not about the harness's own calls, such as those that free its tensors. */
static void end_rank(usage before) {
    for (double start = now(); usage_since(before).gpu.live_objects || usage_now().live_heap_blocks;
         sleep_for(0.01))
        CHECK_THAT(now() - start < 5, "%d CUDA or NCCL objects and %d heap blocks have leaked",
                   (int)usage_since(before).gpu.live_objects, (int)usage_now().live_heap_blocks);
    _exit(JOB_PASSED);
}

static void run_with_fault(void) {
    fault *plan = (fault *)me.input;
    bool is_victim = me.rank == plan->victim;
    describe_case("failure %llu on rank %d, workload %d", (unsigned long long)plan->number,
                  plan->victim, plan->kind);
    if (is_victim && plan->number)
        arm(plan);
    prepare_device();
    tensor layers[] = {new_filled(GRADSYNC_F32, BIASES, 10), new_filled(GRADSYNC_F32, 400, 10)};
    void *flat = new_tensor(GRADSYNC_F32, BIASES).data;
    model net = {NULL, layers, 2};
    usage before = usage_now();
    uint64_t first = chances_to_fail(plan) + 1;
    /* A rank that fails before it has reached the other can only be missed. */
    me.config.timeout_s = plan->number ? plus_connecting(2) : 60;
    meet();

    gradsync_status status = set_up(&net, plan->kind);
    bool was_set_up = status == GRADSYNC_OK;
    if (is_victim)
        plan->victim_was_set_up = was_set_up;
    if (was_set_up) {
        status = train(net, plan->kind, flat, is_victim);
        check_queries_work(net);
    }
    bool struck = is_victim && plan->number && chances_to_fail(plan) >= plan->number;
    /* The fault may have struck the watchdog, which reports it a moment later. */
    if (status == GRADSYNC_OK)
        status = struck ? await_failure() : gradsync_barrier(me.group);
    if (struck || (plan->number && status))
        BREAKS(status, struck && !plan->on_gpu ? "out of host memory" : " ");
    else
        OK(status);
    if (struck)
        plan->victim_failed = true;
    /* A fault in the teardown has no status to come back by, but must not hang, crash or leak. */
    leave();
    meet();
    CHECK(status != GRADSYNC_OK || !plan->victim_failed);
    CHECK_THAT(!was_set_up || plan->victim_was_set_up, "commit succeeded on one rank only");
    if (is_victim && !plan->number) {
        plan->first = first;
        plan->last = chances_to_fail(plan);
    }
    end_rank(before);
}

static void sweep(bool on_gpu, workload kind, int victim, uint64_t stride) {
    fault *plan = shared_memory(sizeof *plan);
    *plan = (fault){.on_gpu = on_gpu, .kind = kind, .victim = victim};
    job each = {.run = run_with_fault, .ranks = {2}, .joins_itself = true, .input = plan};
    pass_job(each);
    cr_assert(plan->last > plan->first + 5, "the job has too few chances to fail");
    for (plan->number = plan->first + kind % stride; plan->number <= plan->last;
         plan->number += stride) {
        plan->victim_failed = false;
        pass_job(each);
    }
    cr_log_info("workload %d, rank %d: %d chances", kind, victim,
                (int)(plan->last - plan->first + 1));
}

static void sweep_some(bool on_gpu, uint64_t stride) {
    for (workload kind = 0; kind < WORKLOADS; kind++)
        sweep(on_gpu, kind, (int)kind % 2, stride);
}

static void sweep_everything(bool on_gpu) {
    for (workload kind = 0; kind < WORKLOADS; kind++) {
        sweep(on_gpu, kind, 0, 1);
        sweep(on_gpu, kind, 1, 1);
    }
}

Test(sweep, some_allocations_fail) {
    sweep_some(false, 7);
}

Test(slow_sweep, every_allocation_fails) {
    sweep_everything(false);
}

Test(gpu_sweep, some_calls_fail) {
    sweep_some(true, 29);
}

Test(slow_gpu_sweep, every_call_fails) {
    sweep_everything(true);
}

/* With one process there is nobody to tell, but the call that met the fault must report it. */
RANK_TEST(sweep, allocations_fail_while_making_a_group_for_threads, .ranks = {1},
          .joins_itself = true) {
    gradsync_group *groups[2];
    if (!on_host() && gradsync_device_count() < 2)
        skip_job();
    me.config.timeout_s = plus_connecting(0.3);
    for (uint64_t number = 1;; number++) {
        describe_case("allocation %d", (int)number);
        uint64_t doomed = available_usage().heap_allocations + number;
        fail_heap_allocation(doomed);
        gradsync_status status = gradsync_group_for_threads(2, &me.config, groups);
        if (available_usage().heap_allocations < doomed) {
            fail_heap_allocation(0);
            for (int rank = 0; rank < 2 && status == GRADSYNC_OK; rank++)
                gradsync_group_destroy(groups[rank]);
            CHECK(number > 5);
            return;
        }
        BREAKS(status, "out of host memory");
        CHECK(!groups[0]);
    }
}
