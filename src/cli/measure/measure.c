/* Timing work on every rank at once. */
#include "cli/measure/measure.h"
#include "base/error.h"
#include "base/portable.h"
#include "base/system.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

/* ---- Memory ---------------------------------------------------------------------------------- */

static gradsync_status host_open(gradsync_stream *stream) {
    *stream = NULL;
    return GRADSYNC_OK;
}

static void host_close(void) {}

static gradsync_status host_allocate(size_t size, char **data) {
    *data = aligned_alloc(CLI_ALIGNMENT, gs_round_up(gs_max(size, 1), CLI_ALIGNMENT));
    return *data ? GRADSYNC_OK : gs_out_of_memory("the gradients");
}

static void host_release(char *data) {
    free(data);
}

static void host_copy(void *to, const void *from, size_t size) {
    memcpy(to, from, size);
}

static void host_clear(void *data, size_t size) {
    memset(data, 0, size);
}

static const void *host_view(const void *data, size_t size) {
    (void)size;
    return data;
}

static gradsync_status host_synchronize(void) {
    return GRADSYNC_OK;
}

const cli_memory cli_host_memory = {.name = "host",
                                    .copy_bytes = 64 << 10,
                                    .open = host_open,
                                    .close = host_close,
                                    .allocate = host_allocate,
                                    .release = host_release,
                                    .upload = host_copy,
                                    .copy = host_copy,
                                    .clear = host_clear,
                                    .view = host_view,
                                    .synchronize = host_synchronize};

/* Fails if the machine has less memory than this. With overcommit the allocation itself would
 * succeed, and the kernel would kill a process later. */
static gradsync_status check_host_capacity(size_t bytes) {
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    if ((double)bytes <= installed)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_MEMORY,
                    "the ranks' buffers need %.1f GiB, and this machine has %.1f GiB",
                    (double)bytes / 0x1p30, installed / 0x1p30);
}

/* ---- This rank ------------------------------------------------------------------------------- */

cli_option cli_memory_option(int *memory) {
    *memory = CLI_MEMORY_AUTO;
    return (cli_option){0, "memory", "cuda|host", "default: cuda, or host where there is no GPU",
                        .choice = memory};
}

gradsync_status cli_member_open(int memory, gradsync_group_config config, cli_member *member) {
    bool on_gpu = memory == CLI_MEMORY_AUTO ? cli_gpu_expected() : memory == GRADSYNC_MEMORY_CUDA;
    config.struct_size = sizeof config;
    config.memory = on_gpu ? GRADSYNC_MEMORY_CUDA : GRADSYNC_MEMORY_HOST;
    *member = (cli_member){0};
    GS_TRY(gradsync_group_from_env(&config, &member->group));
    member->rank = gradsync_rank(member->group);
    member->ranks = gradsync_num_workers(member->group);
    member->memory = on_gpu ? cli_gpu_memory() : &cli_host_memory;
    if (on_gpu)
        *(void **)&member->read_count = dlsym(RTLD_DEFAULT, "gpusim_read_count");
    return member->memory->open(&member->stream);
}

void cli_member_close(cli_member *member) {
    gradsync_group_destroy(member->group);
    if (member->memory)
        member->memory->close();
}

/* Waits for this rank's stream, and returns the group's status. */
static gradsync_status member_wait(const cli_member *member) {
    GS_TRY(member->memory->synchronize());
    return gradsync_group_status(member->group);
}

gradsync_status cli_member_barrier(const cli_member *member) {
    GS_TRY(member_wait(member));
    return gradsync_barrier(member->group);
}

gradsync_status cli_member_allocate(const cli_member *member, size_t size, char **data) {
    size_t all_ranks;
    if (__builtin_mul_overflow(size, (size_t)member->ranks, &all_ranks))
        all_ranks = SIZE_MAX;
    if (member->memory == &cli_host_memory)
        GS_TRY(check_host_capacity(all_ranks));
    return member->memory->allocate(size, data);
}

/* ---- Timing ---------------------------------------------------------------------------------- */

static void add_counts(const cli_member *member, double weight, double sums[CLI_COUNTS]) {
    static const struct {
        cli_count sum;
        const char *name;
    } counts[] = {{CLI_LAUNCHES, "kernel_launches"},
                  {CLI_NCCL_LAUNCHES, "nccl_launches"},
                  {CLI_COPIES, "copies"},
                  {CLI_ALLOCATIONS, "allocations"},
                  {CLI_NCCL_BYTES, "nccl_bytes"},
                  {CLI_KERNEL_BYTES, "kernel_bytes_read"},
                  {CLI_KERNEL_BYTES, "kernel_bytes_written"},
                  {CLI_COALESCED_BYTES, "kernel_bytes_coalesced_16"}};
    for (size_t i = 0; member->read_count && i < sizeof counts / sizeof *counts; i++)
        sums[counts[i].sum] += weight * (double)member->read_count(counts[i].name);
}

gradsync_status cli_measure(const cli_member *member, const cli_task *task, int repetitions,
                            cli_sample *sample) {
    *sample = (cli_sample){0};
    /* Ranks may have to wake from sleep in the first barrier. They leave the second one together.
     */
    GS_TRY(cli_member_barrier(member));
    GS_TRY(cli_member_barrier(member));
    add_counts(member, -1, sample->counts);
    double start = gs_now();
    for (int i = 0; i < repetitions; i++)
        GS_TRY(task->run(task->context, i));
    double returned = gs_now();
    GS_TRY(member_wait(member));
    double times[] = {gs_now() - start, returned - start};
    add_counts(member, 1, sample->counts);
    /* This collective comes before the check, so that a fast rank's checking cannot slow down a
     * rank that is still being timed. */
    GS_TRY(gradsync_all_reduce_scalars(member->group, times, 2, GRADSYNC_MAX));
    sample->seconds = times[0] / repetitions;
    sample->host_seconds = times[1] / repetitions;
    for (int i = 0; i < CLI_COUNTS; i++)
        sample->counts[i] /= repetitions;
    size_t wrong = 0;
    GS_TRY(task->count_wrong(task->context, &wrong));
    GS_TRY(member_wait(member));
    sample->wrong = (double)wrong;
    return gradsync_all_reduce_scalars(member->group, &sample->wrong, 1, GRADSYNC_SUM);
}

static int by_value(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double cli_median(double *values, size_t count) {
    qsort(values, count, sizeof *values, by_value);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}
