/* `gradsync check`: tests a machine or a cluster before training. */
#include "base/library.h"
#include "base/portable.h"
#include "base/text.h"
#include "cli/common/common.h"
#include "cli/measure/measure.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    DEFAULT_TIMEOUT_S = 60, /* an operator is watching, so this is shorter than the library's */
    TENSORS = 4,
    ELEMENTS = 65537
};

typedef struct rank_facts {
    char host[72];
    cli_gpu_facts gpu;
} rank_facts;

static rank_facts own_facts(const cli_member *member) {
    rank_facts facts = {0};
    gethostname(facts.host, sizeof facts.host - 1);
    cli_gpu_describe(member->group ? gradsync_device(member->group) : -1, &facts.gpu);
    return facts;
}

/* These texts came through the collective under test, so they may be damaged. */
static void make_printable(rank_facts *facts) {
    char *texts[] = {facts->host, facts->gpu.gpu, facts->gpu.driver, facts->gpu.nccl};
    const size_t sizes[] = {sizeof facts->host, sizeof facts->gpu.gpu, sizeof facts->gpu.driver,
                            sizeof facts->gpu.nccl};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        texts[i][sizes[i] - 1] = '\0';
        gs_make_plain(texts[i]);
    }
}

static void print_libraries(void) {
    char path[PATH_MAX];
    printf("gradsync: %s\n", gs_library_path(gradsync_version(), path));
    cli_gpu_print_libraries();
}

static void print_ranks(rank_facts *all, int ranks) {
    int host = 4, gpu = 3, driver = 6, unlike = 0;
    for (int rank = ranks - 1; rank >= 0; rank--) {
        make_printable(&all[rank]);
        host = (int)gs_max((uint64_t)host, strlen(all[rank].host));
        gpu = (int)gs_max((uint64_t)gpu, strlen(all[rank].gpu.gpu));
        driver = (int)gs_max((uint64_t)driver, strlen(all[rank].gpu.driver));
    }
    printf("rank  %-*s  %-*s  %-*s  NCCL\n", host, "host", gpu, "GPU", driver, "driver");
    for (int rank = 0; rank < ranks; rank++) {
        const cli_gpu_facts *facts = &all[rank].gpu;
        printf("%4d  %-*s  %-*s  %-*s  %s\n", rank, host, all[rank].host, gpu, facts->gpu, driver,
               facts->driver, facts->nccl);
        if (!unlike && strcmp(facts->driver, all[0].gpu.driver) != 0)
            unlike = rank;
    }
    if (unlike)
        printf("Note: rank %d has another driver than rank 0.\n", unlike);
    print_libraries();
    cli_flush_output();
}

static gradsync_status list_ranks(const cli_member *member) {
    const cli_memory *memory = member->memory;
    rank_facts own = own_facts(member);
    size_t size = (size_t)member->ranks * sizeof own;
    _Static_assert(GRADSYNC_MAX_RANKS * sizeof own <= CLI_VIEW_BYTES, "one view shows all ranks");
    char *parts;
    GS_TRY(memory->allocate(size, &parts));
    memory->upload(parts + (size_t)member->rank * sizeof own, &own, sizeof own);
    gradsync_status status =
        gradsync_all_gather(member->group, parts, sizeof own, GRADSYNC_U8, member->stream);
    if (status == GRADSYNC_OK)
        status = cli_member_barrier(member);
    if (status == GRADSYNC_OK && member->rank == 0) {
        rank_facts *all = memcpy(cli_allocate(size, 1), memory->view(parts, size), size);
        print_ranks(all, member->ranks);
        free(all);
    }
    memory->release(parts);
    return status;
}

static gradsync_status verify(cli_workload *work, const char *name, const char *what,
                              double *wrong) {
    cli_case test;
    cli_sample sample;
    cli_case_find(cli_methods, name, &test);
    gradsync_status status = cli_case_prepare(
        &test, work, &(gradsync_reducer_config){.struct_size = sizeof(gradsync_reducer_config)});
    if (status == GRADSYNC_OK)
        status = cli_case_measure(&test, 1, &sample);
    cli_case_destroy(&test);
    GS_TRY(status);
    *wrong += sample.wrong;
    if (work->member->rank == 0 && sample.wrong == 0)
        printf("%s: every element is right on every rank\n", what);
    else if (work->member->rank == 0)
        printf("%s: %.0f elements are WRONG\n", what, sample.wrong);
    return GRADSYNC_OK;
}

static gradsync_status verify_all(const cli_member *member, double *wrong) {
    cli_layout layout;
    cli_workload work;
    cli_layout_uniform(TENSORS, ELEMENTS, GRADSYNC_F32, &layout);
    gradsync_status status = cli_workload_create(member, &layout, false, &work);
    if (status == GRADSYNC_OK)
        status = verify(&work, "all-reduce", "All-reduce", wrong);
    if (status == GRADSYNC_OK)
        status = verify(&work, "overlap-clip", "Training step", wrong);
    cli_workload_destroy(&work);
    cli_layout_free(&layout);
    return status;
}

static const char *advice(gradsync_status status, bool joined) {
    const char *message = gradsync_last_error();
    if ((status == GRADSYNC_ERR_CUDA || status == GRADSYNC_ERR_NCCL) &&
        (strstr(message, "could not be loaded") || strstr(message, "it must be 2.")))
        return "install the library named above, or a newer release of it, and put its directory "
               "first in LD_LIBRARY_PATH on every machine";
    switch (status) {
    case GRADSYNC_ERR_ARGUMENT:
        return "correct the setting named above, on every rank";
    case GRADSYNC_ERR_UNSUPPORTED:
    case GRADSYNC_ERR_CUDA:
        return "see that nvidia-smi lists a GPU for each rank here, that CUDA_VISIBLE_DEVICES does "
               "not hide it, and that the driver is new enough for this build; '--memory host' "
               "checks one machine without GPUs";
    case GRADSYNC_ERR_NCCL:
        return "run again with NCCL_DEBUG=WARN; the usual causes are the wrong network interface "
               "(set NCCL_SOCKET_IFNAME), a small /dev/shm, two ranks on one GPU, and different "
               "NCCL versions";
    case GRADSYNC_ERR_TIMEOUT:
        return joined ? "the ranks met, but their data did not arrive: set NCCL_SOCKET_IFNAME, and "
                        "try NCCL_IB_DISABLE=1 and NCCL_P2P_DISABLE=1 to find the broken path"
                      : "see that every rank was started, with the same MASTER_ADDR, MASTER_PORT "
                        "and GRADSYNC_TOKEN, and that no firewall blocks that port; if the ranks "
                        "met and NCCL did not connect, set NCCL_SOCKET_IFNAME";
    case GRADSYNC_ERR_MISMATCH:
        return "start the same build with the same options and job size on every rank";
    case GRADSYNC_ERR_MEMORY:
        return "free some memory: another job may be using this machine or its GPU";
    case GRADSYNC_ERR_SYSTEM:
        return "if the port is taken, set GRADSYNC_PORT; otherwise look at this machine's "
               "limits (ulimit -a)";
    default:
        return "look at the output of the rank named above, which failed first";
    }
}

static int explain_failure(const cli_member *member, gradsync_status status) {
    rank_facts own = own_facts(member);
    print_libraries();
    cli_say("FAILED on %s (GPU %s, driver %s, NCCL %s): %s", own.host, own.gpu.gpu, own.gpu.driver,
            own.gpu.nccl, gradsync_last_error());
    return cli_fail(CLI_FAILED, "what to change: %s", advice(status, member->group));
}

static int conclude(const cli_member *member, double wrong) {
    if (member->rank != 0)
        return wrong > 0 ? CLI_FAILED : 0;
    if (wrong > 0)
        return cli_fail(CLI_FAILED, "FAILED: data was damaged on its way, so do not train here. To "
                                    "find the path, try NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1, "
                                    "and look for ECC errors with 'nvidia-smi -q'");
    if (member->memory == &cli_host_memory)
        puts("No GPU was checked: this was the host backend.");
    if (member->read_count)
        puts("No GPU was checked: this was gpusim.");
    if (member->ranks == 1)
        puts("There was only one rank. Start this like a training job to check several.");
    printf("OK: %d rank%s, %s memory\n", member->ranks, member->ranks == 1 ? "" : "s",
           member->memory->name);
    return 0;
}

int cli_check(int argc, char **argv) {
    int memory;
    char inherited[32];
    gradsync_group_config config = {.no_passthrough = true};
    if (!gs_read_variable("GRADSYNC_TIMEOUT", inherited, sizeof inherited))
        config.timeout_s = DEFAULT_TIMEOUT_S;
    const cli_option options[] = {
        cli_memory_option(&memory),
        {0, "timeout", "TIME", "the longest wait for a rank (default: GRADSYNC_TIMEOUT, or 60s)",
         .seconds = &config.timeout_s},
        {0}};
    const cli_syntax syntax = {
        "",
        "Shows whether a job can run here. Start it like a training job. It lists each rank's "
        "host,\nGPU, driver and NCCL version, verifies an all-reduce and a training step, and says "
        "what to\nchange if either fails.",
        "  gradsync run -- gradsync check\n"
        "  srun --nodes 4 --ntasks-per-node 8 gradsync check\n"
        "  torchrun --nproc-per-node 8 --no-python gradsync check",
        .options = options};
    cli_parse(&syntax, argc, argv);
    cli_member member;
    double wrong = 0;
    gradsync_status status = cli_member_open(memory, config, &member);
    if (status == GRADSYNC_OK)
        status = list_ranks(&member);
    if (status == GRADSYNC_OK)
        status = verify_all(&member, &wrong);
    int exit_status =
        status == GRADSYNC_OK ? conclude(&member, wrong) : explain_failure(&member, status);
    cli_member_close(&member);
    return exit_status;
}
