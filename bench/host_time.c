/* The host's time in the library's own code during a GPU step, per tensor. This program replaces
 * the step's CUDA and NCCL calls with ones that return at once while the clock runs. So nothing is
 * reduced, and gpusim serves as well as a GPU. */
#include "base/portable.h"
#include "cli/common/common.h"
#include "cli/measure/measure.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>
#include <stdio.h>
#include <time.h>

enum {
    MAX_STEPS = 2000,
    MANY_TENSORS = 100000
};

static _Thread_local bool muted;

// NOLINTBEGIN(bugprone-macro-parentheses): `arguments` brings its own
#define MUTABLE(type, call, parameters, arguments, instead)                                        \
    type call parameters;                                                                          \
    type call parameters {                                                                         \
        if (muted)                                                                                 \
            return instead;                                                                        \
        return ((__typeof__(&(call)))dlsym(RTLD_NEXT, #call))arguments;                            \
    }
// NOLINTEND(bugprone-macro-parentheses)

static cudaError_t not_capturing(enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

static cudaError_t on_any_device(struct cudaPointerAttributes *attributes) {
    attributes->type = cudaMemoryTypeManaged;
    return cudaSuccess;
}

// clang-format off
MUTABLE(cudaError_t, cudaStreamIsCapturing, (cudaStream_t s, enum cudaStreamCaptureStatus *status),
        (s, status), not_capturing(status))
MUTABLE(cudaError_t, cudaPointerGetAttributes,
        (struct cudaPointerAttributes *attributes, const void *ptr), (attributes, ptr),
        on_any_device(attributes))
MUTABLE(cudaError_t, cudaEventRecord, (cudaEvent_t e, cudaStream_t s), (e, s), cudaSuccess)
MUTABLE(cudaError_t, cudaStreamWaitEvent, (cudaStream_t s, cudaEvent_t e, unsigned flags),
        (s, e, flags), cudaSuccess)
MUTABLE(cudaError_t, cudaLaunchKernel,
        (const void *func, dim3 grid, dim3 block, void **args, size_t shared, cudaStream_t s),
        (func, grid, block, args, shared, s), cudaSuccess)
MUTABLE(ncclResult_t, ncclGroupStart, (void), (), ncclSuccess)
MUTABLE(ncclResult_t, ncclGroupEnd, (void), (), ncclSuccess)
MUTABLE(ncclResult_t, ncclAllReduce,
        (const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
         ncclComm_t comm, cudaStream_t s),
        (send, recv, count, type, op, comm, s), ncclSuccess)
// clang-format on

typedef enum report_style {
    FINISH_ALONE,
    READY_EACH,
    MOVE_AND_READY_EACH,
    SCATTER_AND_READY_EACH,
    REPORT_STYLES
} report_style;

/* Two places for every tensor, in an order that has nothing to do with the ids. */
static char *scattered[2][MANY_TENSORS];

static void scatter(const cli_workload *work, int which) {
    static size_t order[MANY_TENSORS];
    for (size_t id = 0; id < work->layout->num_tensors; id++) {
        size_t other = gs_mix((uint64_t)which, id) % (id + 1);
        order[id] = order[other];
        order[other] = id;
    }
    char *next = work->flat[which];
    for (size_t i = 0; i < work->layout->num_tensors; i++) {
        scattered[which][order[i]] = next;
        next += gs_round_up(cli_workload_bytes(work, order[i]), CLI_ALIGNMENT);
    }
}

static gradsync_status take_step(const cli_case *job, report_style style, int step) {
    const cli_workload *work = job->work;
    char *base = step % 2 ? work->arena : work->flat[0];
    for (size_t id = 0; style != FINISH_ALONE && id < work->layout->num_tensors; id++) {
        if (style == MOVE_AND_READY_EACH)
            GS_TRY(gradsync_reducer_bind(job->reducer, id, base + (work->data[id] - work->arena)));
        if (style == SCATTER_AND_READY_EACH)
            GS_TRY(gradsync_reducer_bind(job->reducer, id, scattered[step % 2][id]));
        GS_TRY(gradsync_reducer_ready(job->reducer, id, 1, work->member->stream));
    }
    return gradsync_reducer_finish(job->reducer, work->member->stream);
}

static double thread_seconds(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (double)used.tv_sec + 1e-9 * (double)used.tv_nsec;
}

static gradsync_status print_row(const cli_case *job) {
    const cli_layout *layout = job->work->layout;
    /* Even, so that the tensors end where they began. */
    int steps = layout->num_tensors < MANY_TENSORS ? MAX_STEPS : 40;
    printf("| %s | %zu |", layout->name, layout->num_tensors);
    for (report_style style = 0; style < REPORT_STYLES; style++) {
        double seconds[MAX_STEPS];
        for (int step = 0; step < steps; step++) {
            double start = thread_seconds();
            GS_TRY(take_step(job, style, step));
            seconds[step] = thread_seconds() - start;
        }
        printf(" %.0f |", 1e9 * cli_median(seconds, (size_t)steps) / (double)layout->num_tensors);
    }
    putchar('\n');
    return GRADSYNC_OK;
}

/* Frees the layout. */
static gradsync_status measure(const cli_member *member, cli_layout *layout) {
    cli_workload work;
    cli_case job;
    cli_case_find(cli_methods, "clip", &job);
    gradsync_status status = cli_workload_create(member, layout, false, &work);
    for (int which = 0; which < 2 && status == GRADSYNC_OK; which++)
        if ((status = cli_workload_need_flat(&work, which)) == GRADSYNC_OK)
            scatter(&work, which);
    if (status == GRADSYNC_OK)
        status = cli_case_prepare(&job, &work,
                                  &(gradsync_reducer_config){.struct_size = sizeof job.config});
    muted = true;
    if (status == GRADSYNC_OK)
        status = print_row(&job);
    muted = false;
    cli_case_destroy(&job);
    cli_workload_destroy(&work);
    cli_layout_free(layout);
    return status;
}

static gradsync_status measure_all(const cli_member *member) {
    static const char *const models[] = {"resnet50", "densenet201", "gpt2_124m"};
    cli_layout layout;
    puts("| ns per tensor per step | Tensors | `finish` alone | `ready` for each | "
         "A new address and `ready` for each | The same, at addresses in no order |\n| --- | ---: "
         "| ---: | ---: | ---: | ---: |");
    for (size_t i = 0; i < sizeof models / sizeof *models; i++) {
        if (!cli_layout_load(models[i], &layout))
            return GRADSYNC_ERR_ARGUMENT;
        GS_TRY(measure(member, &layout));
    }
    cli_layout_uniform(MANY_TENSORS, 4, GRADSYNC_F32, &layout);
    return measure(member, &layout);
}

int main(void) {
    cli_member member;
    gradsync_status status = cli_member_open(
        GRADSYNC_MEMORY_CUDA, (gradsync_group_config){.no_passthrough = true}, &member);
    if (status == GRADSYNC_OK)
        status = measure_all(&member);
    if (status != GRADSYNC_OK)
        cli_say("%s", gradsync_last_error());
    cli_member_close(&member);
    return status == GRADSYNC_OK ? 0 : CLI_FAILED;
}
