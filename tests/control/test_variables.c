/* What the launchers' variables are taken to mean. */
#include "job.h"
#include "mocks.h"

#include "bootstrap/bootstrap.h"
#include "net/net.h"

#include <stdio.h>
#include <stdlib.h>

#define TORCH "RANK=1 WORLD_SIZE=4 MASTER_PORT=29500 "
#define OPEN_MPI                                                                                   \
    "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5 OMPI_COMM_WORLD_LOCAL_RANK=2 "                  \
    "OMPI_COMM_WORLD_LOCAL_SIZE=5 PMIX_NAMESPACE=7 "
#define MPICH "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=6 "
#define SBATCH "SLURM_PROCID=0 SLURM_NTASKS=7 SLURM_LOCALID=0 SLURM_JOB_ID=11 "
#define SRUN                                                                                       \
    SBATCH "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=1 SLURM_STEP_ID=0 "                \
           "SLURM_STEP_NODELIST=gpu1 "
#define FLUX "FLUX_TASK_RANK=2 FLUX_JOB_SIZE=3 FLUX_TASK_LOCAL_ID=1 "
#define PALS "PALS_RANKID=1 PMIX_RANK=1 PALS_LOCAL_RANKID=1 PALS_APID=a "
#define ALONE "RANK=0 WORLD_SIZE=1 "
#define HETEROGENEOUS SRUN TOKEN "SLURM_STEP_NODELIST=n[08-10],r[1-2]x[3,5] "
#define TOKEN "GRADSYNC_TOKEN=s3cret "

static gradsync_status read_rendezvous(const char *variables, gs_rendezvous *rendezvous) {
    clear_launcher_variables();
    set_variables("%s", variables);
    return gs_rendezvous_from_env(rendezvous);
}

static gs_rendezvous rendezvous_of(const char *variables) {
    gs_rendezvous rendezvous;
    cr_assert_eq(read_rendezvous(variables, &rendezvous), GRADSYNC_OK, "%s: %s", variables,
                 gradsync_last_error());
    return rendezvous;
}

Test(variables, one_launcher_gives_the_whole_set) {
    static const struct {
        const char *variables;
        int rank, size, local_rank;
    } cases[] = {
        {"", 0, 1, 0},
        {"MASTER_ADDR=head MASTER_PORT=1 LOCAL_RANK=3", 0, 1, 0},
        {SBATCH, 0, 1, 0},
        {SRUN "SLURM_STEP_ID=4294967290", 0, 1, 0},
        {SRUN "SLURM_STEP_ID=-6", 0, 1, 0},
        {"RANK=0 WORLD_SIZE=1", 0, 1, -1},
        {SRUN, 4, 7, 1},
        {SRUN "PMI_RANK=4 PMI_SIZE=7", 4, 7, 1},
        {SRUN "WORLD_SIZE=7", 4, 7, 1},
        {SRUN "WORLD_SIZE=7 MASTER_ADDR=gpu1 MASTER_PORT=29500", 4, 7, 1},
        {OPEN_MPI "WORLD_SIZE=5", 2, 5, 2},
        {MPICH "WORLD_SIZE=6", 3, 6, 3},
        {SRUN MPICH, 3, 6, 3},
        {SRUN OPEN_MPI, 2, 5, 2},
        {SRUN TORCH "LOCAL_WORLD_SIZE=4", 1, 4, -1},
        {SRUN "RANK=4", 4, 7, 1},
        {OPEN_MPI TORCH "WORLD_SIZE=10 LOCAL_WORLD_SIZE=2 MASTER_ADDR=::1", 1, 10, -1},
        {ALONE OPEN_MPI "PMIX_RANK=2", 2, 5, 2},
        {SRUN OPEN_MPI "PMIX_RANK=2 PMI_SIZE=7", 2, 5, 2},
        {OPEN_MPI TORCH "LOCAL_RANK=0", 1, 4, 0},
        {ALONE SRUN, 4, 7, 1},
        {TORCH "PMI_RANK=0 PMI_SIZE=1", 1, 4, -1},
        {TORCH OPEN_MPI "GRADSYNC_LAUNCHER=OpenMPI", 2, 5, 2},
        {TORCH OPEN_MPI "GRADSYNC_LAUNCHER=none", 0, 1, 0},
        {SRUN "SLURM_PROCID=0 SLURM_PTY_PORT=4000", 0, 1, 0},
        {SRUN "SLURM_PTY_PORT=4000", 4, 7, 1},
        {FLUX, 2, 3, 1},
        {FLUX "PMI_RANK=2 PMI_SIZE=3 PALS_RANKID=2 PMIX_RANK=2", 2, 3, 1},
        {PALS "WORLD_SIZE=2", 1, 2, 1},
        {PALS "PMI_RANK=1 PMI_SIZE=2", 1, 2, 1},
        {"PMIX_RANK=3 WORLD_SIZE=4", 3, 4, -1},
        {"PMI_RANK=3 PMI_SIZE=4", 3, 4, -1},
        {"MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK=0 PMI_ID=1 "
         "PMI_PORT=a:1",
         1, 2, 0},
        {"MVP_COMM_WORLD_RANK=1 MVP_COMM_WORLD_SIZE=2 MVP_COMM_WORLD_LOCAL_RANK=0", 1, 2, 0},
        {"JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_LOCAL_RANK=2 PMIX_RANK=5", 5, 6,
         2},
        {"PMI_ID=1 PMI_PORT=here:1 PMI_SIZE=2 MPI_LOCALRANKID=1", 1, 2, 1},
        {"RANK=\t1\n WORLD_SIZE=\r2\t LOCAL_RANK=0\n MASTER_PORT=\t80", 1, 2, 0},
        {OPEN_MPI "RANK= WORLD_SIZE=\t", 2, 5, 2},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        gs_rendezvous rendezvous = rendezvous_of(cases[i].variables);
        cr_expect(rendezvous.rank == cases[i].rank && rendezvous.size == cases[i].size &&
                      rendezvous.local_rank == cases[i].local_rank,
                  "%s: rank %d of %d, local %d", cases[i].variables, rendezvous.rank,
                  rendezvous.size, rendezvous.local_rank);
    }
}

Test(variables, errors_name_the_variable) {
    static const char *const cases[][2] = {
        {"RANK=0", "WORLD_SIZE is not"},
        {"WORLD_SIZE=2", "RANK is not"},
        {SBATCH "WORLD_SIZE=7", "RANK is not"},
        {TORCH OPEN_MPI, "RANK=1, WORLD_SIZE=4|OMPI_COMM_WORLD_SIZE=5|GRADSYNC_LAUNCHER"},
        {MPICH OPEN_MPI, "mpich|openmpi"},
        {SRUN "RANK=0 WORLD_SIZE=7", "RANK=0|SLURM_PROCID=4"},
        {PALS, "PALS_RANKID=1|export WORLD_SIZE"},
        {ALONE PALS, "PALS_RANKID=1|unset RANK"},
        {"PALS_RANKID=0 PALS_LOCAL_SIZE=2", "PALS_RANKID=0|export WORLD_SIZE"},
        {"PMIX_RANK=1", "PMIX_RANK=1|export WORLD_SIZE"},
        {"FLUX_TASK_RANK=1", "FLUX_JOB_SIZE is not"},
        {FLUX TOKEN "FLUX_JOB_NNODES=2", "set MASTER_ADDR"},
        {"GRADSYNC_LAUNCHER=slurm", "\"slurm\"|srun, pals, pmi, pmix, or none"},
        {TORCH "GRADSYNC_LAUNCHER=flux", "FLUX_TASK_RANK"},
        {TORCH "GRADSYNC_PORT=0", "GRADSYNC_PORT"},
        {SRUN TOKEN "SLURM_PROCID=0 SLURM_STEP_NODELIST=a,b SLURMD_NODENAME=b",
         "rank 0 on b|MASTER_ADDR"},
        {SRUN "WORLD_SIZE=56", "WORLD_SIZE is 56 but SLURM_STEP_NUM_TASKS is 7|set RANK"},
        {SRUN "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 WORLD_SIZE=8", "WORLD_SIZE is 8"},
        {"RANK=0 WORLD_SIZE=2", "MASTER_ADDR and MASTER_PORT are not"},
        {"RANK=0 WORLD_SIZE=2 MASTER_ADDR=head", "MASTER_PORT is not"},
        {"OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE is not"},
        {"PMI_SIZE=2", "PMI_RANK is not"},
        {"PMI_ID=1 PMI_PORT=here:1", "PMI_ID=1|-pmi-port"},
        {"SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID is not"},
        {TORCH "RANK=one", "RANK is \"one\""},
        {TORCH "RANK=1x", "RANK is \"1x\""},
        {TORCH "RANK=4", "RANK is \"4\"|0 to 3"},
        {TORCH "RANK=-1", "RANK is \"-1\""},
        {TORCH "WORLD_SIZE=0", "WORLD_SIZE is \"0\""},
        {TORCH "WORLD_SIZE=32769", "WORLD_SIZE|32768"},
        {TORCH "WORLD_SIZE=99999999999999999999", "WORLD_SIZE"},
        {TORCH "LOCAL_RANK=1.5", "LOCAL_RANK"},
        {TORCH "MASTER_PORT=65536", "MASTER_PORT"},
        {TORCH "MASTER_ADDR=head:29500", "MASTER_ADDR|without a port"},
        {TORCH "MASTER_ADDR=[::1]:29500", "MASTER_ADDR is \"[::1]:29500\""},
        {TORCH "MASTER_ADDR=head LOCAL_WORLD_SIZE=2", "GRADSYNC_TOKEN"},
        {OPEN_MPI "OMPI_COMM_WORLD_LOCAL_SIZE=3", "set MASTER_ADDR|GRADSYNC_TOKEN"},
        {MPICH TOKEN "MPI_LOCALNRANKS=4", "set MASTER_ADDR"},
        {SRUN "SLURM_STEP_NODELIST=gpu[1-2]", "GRADSYNC_TOKEN"},
        {SRUN "SLURM_STEP_NODELIST=gpu[1-", "SLURM_STEP_NODELIST"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        gs_rendezvous rendezvous;
        cr_expect_eq(read_rendezvous(cases[i][0], &rendezvous), GRADSYNC_ERR_ARGUMENT, "%s",
                     cases[i][0]);
        expect_text(gradsync_last_error(), cases[i][1]);
    }
}

Test(variables, the_network_is_used_only_across_machines_and_with_a_secret) {
    static const struct {
        const char *variables, *host;
        gs_rendezvous_kind kind;
    } cases[] = {
        {OPEN_MPI TOKEN, "", GS_RENDEZVOUS_LOCAL},
        {SRUN TOKEN, "gpu1", GS_RENDEZVOUS_LOCAL},
        {TORCH TOKEN "MASTER_ADDR=localhost", "localhost", GS_RENDEZVOUS_LOCAL},
        {TORCH TOKEN "MASTER_ADDR=[::1] LOCAL_WORLD_SIZE=1", "::1", GS_RENDEZVOUS_LOCAL},
        {TORCH TOKEN "MASTER_ADDR=head LOCAL_WORLD_SIZE=4", "head", GS_RENDEZVOUS_LOCAL},
        {TORCH "MASTER_ADDR=head", "head", GS_RENDEZVOUS_NO_TOKEN},
        {TORCH TOKEN "MASTER_ADDR=[2001:db8::1]", "2001:db8::1", GS_RENDEZVOUS_TCP},
        {TORCH "MASTER_ADDR=head TORCHELASTIC_USE_AGENT_STORE=True", "head",
         GS_RENDEZVOUS_TORCH_STORE},
        {SRUN TOKEN "SLURM_STEP_NODELIST=gpu[008-011],x", "gpu008", GS_RENDEZVOUS_TCP},
        {SRUN TOKEN "SLURM_STEP_NODELIST=a,b MASTER_ADDR=b", "b", GS_RENDEZVOUS_TCP},
        {HETEROGENEOUS "SLURM_JOB_NODELIST_PACK_GROUP_0=n[09-10]", "n09", GS_RENDEZVOUS_TCP},
        {HETEROGENEOUS
         "SLURM_JOB_NODELIST_HET_GROUP_0=n[8-9] SLURM_JOB_NODELIST_HET_GROUP_1=a,r2x[4-6] "
         "SLURM_JOB_NODELIST_HET_GROUP_2=n08",
         "r2x5", GS_RENDEZVOUS_TCP},
        {HETEROGENEOUS "SLURM_JOB_NODELIST_HET_GROUP_0=n[", "n08", GS_RENDEZVOUS_TCP},
        {FLUX TOKEN "FLUX_JOB_NNODES=1 MASTER_ADDR=head", "head", GS_RENDEZVOUS_LOCAL},
        {FLUX TOKEN "FLUX_JOB_NNODES=2 MASTER_ADDR=head", "head", GS_RENDEZVOUS_TCP},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        gs_rendezvous rendezvous = rendezvous_of(cases[i].variables);
        cr_expect_eq(rendezvous.kind, cases[i].kind, "%s", cases[i].variables);
        cr_expect_str_eq(rendezvous.host, cases[i].host);
    }
}

Test(variables, a_process_that_runs_alone_warns_of_each_sign_of_others) {
    static const char *const cases[][2] = {
        {"MASTER_ADDR=head MASTER_PORT=1", "alone|MASTER_ADDR is head|RANK and WORLD_SIZE"},
        {SBATCH, "alone|SLURM_NTASKS is 7|srun"},
        {SRUN "SLURM_PROCID=0 SLURM_PTY_PORT=4000", "alone|srun"},
        {"PALS_RANKID=0 PMIX_RANK=0", "alone|PALS_RANKID=0|WORLD_SIZE"},
        {"PMIX_RANK=0", "alone|PMIX_RANK=0"},
        {"ALPS_APP_PE=3", "alone|ALPS_APP_PE is 3"},
        {"", NULL},
        {SBATCH "SLURM_NTASKS=1", NULL},
        {ALONE "MASTER_ADDR=head", NULL},
        {SBATCH "GRADSYNC_LAUNCHER=none", NULL},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        gs_launch launch;
        clear_launcher_variables();
        set_variables("%s", cases[i][0]);
        cr_assert(gs_launch_find(&launch) == GRADSYNC_OK && launch.size == 1, "%s", cases[i][0]);
        if (cases[i][1])
            expect_text(launch.warning.text, cases[i][1]);
        else
            cr_expect_str_empty(launch.warning.text);
    }
}

Test(variables, gradsync_port_overrides_master_port_except_as_the_port_of_the_store) {
    cr_expect_eq(rendezvous_of(TORCH TOKEN "MASTER_ADDR=head GRADSYNC_PORT=7").port, 7);
    cr_expect_eq(rendezvous_of(TORCH TOKEN "MASTER_ADDR=head GRADSYNC_PORT=7 MASTER_PORT=").port,
                 7);
    cr_expect_eq(
        rendezvous_of(TORCH "MASTER_ADDR=head GRADSYNC_PORT=7 TORCHELASTIC_USE_AGENT_STORE=True")
            .port,
        29500);
}

/* Two host names on one loopback. Each rank has its own MASTER_ADDR. */
static const char *addresses[2], *more_variables = "";
static uint16_t port;

static gradsync_status join_as_container(int index, gs_control **control) {
    mock.machine = index;
    mock.addresses = "127.0.0.1";
    set_variables("RANK=%d WORLD_SIZE=2 MASTER_ADDR=%s MASTER_PORT=%d " TOKEN "%s", index,
                  addresses[index], port, more_variables);
    return join_from_env(the_job.timeout_s, control);
}

static void run_containers(const char *first, const char *second, double timeout_s) {
    addresses[0] = first;
    addresses[1] = second;
    port = port ? port : gs_free_port(true);
    job_run((job){.size = 2, .timeout_s = timeout_s, .join = join_as_container});
}

Test(variables, rank_0_on_loopback_opens_no_port_and_says_so) {
    run_containers("localhost", "head.test", 0.5);
    expect_failure(0, GRADSYNC_ERR_TIMEOUT, 2, "this machine only|MASTER_ADDR is a loopback");
    expect_failure(1, GRADSYNC_ERR_TIMEOUT, 2, "head.test|not a loopback address");
}

Test(variables, containers_on_one_loopback_are_told_of_their_host_names) {
    run_containers("127.0.0.1", "127.0.0.1", 0.3);
    expect_failure(0, GRADSYNC_ERR_TIMEOUT, 2, "differ in host name");
    expect_failure(1, GRADSYNC_ERR_TIMEOUT, 2, "same host name, \"node1\"");
}

Test(variables, gradsync_port_leaves_master_port_to_another_program) {
    char own_port[32];
    cr_assert_geq(listen_at("127.0.0.1", &port), 0);
    run_containers("head.test", "head.test", 0.5);
    expect_failure(0, GRADSYNC_ERR_SYSTEM, 2, "set GRADSYNC_PORT");
    expect_failure(1, GRADSYNC_ERR_TIMEOUT, 2, "set GRADSYNC_PORT");
    snprintf(own_port, sizeof own_port, "GRADSYNC_PORT=%d", gs_free_port(true));
    more_variables = own_port;
    run_containers("head.test", "head.test", 20);
    expect_success();
}

static bool is_one_job(const char *a, const char *b) {
    gs_rendezvous first = rendezvous_of(a), second = rendezvous_of(b);
    return gs_digest_equal(&first.key, &second.key);
}

Test(variables, jobs_are_told_apart_and_ranks_are_not) {
    cr_expect(is_one_job(TORCH, TORCH "RANK=2 MASTER_ADDR=localhost"));
    cr_expect(is_one_job(SRUN, SRUN "SLURM_PROCID=0"));
    cr_expect(is_one_job(TORCH TOKEN, TORCH "GRADSYNC_TOKEN=s3cret\n"));
    cr_expect_not(is_one_job(TORCH, TORCH "MASTER_PORT=29501"));
    cr_expect_not(is_one_job(TORCH, TORCH TOKEN));
    cr_expect_not(is_one_job(TORCH "TORCHELASTIC_RUN_ID=a", TORCH "TORCHELASTIC_RUN_ID=b"));
    cr_expect_not(is_one_job(TORCH SBATCH, TORCH SBATCH "SLURM_JOB_ID=12"));
    cr_expect_not(is_one_job(OPEN_MPI, OPEN_MPI "PMIX_NAMESPACE=8"));
    cr_expect_not(is_one_job(MPICH "PMI_PORT=here:1", MPICH "PMI_PORT=here:2"));
    cr_expect_not(is_one_job(SRUN, SRUN "SLURM_STEP_ID=1"));
    cr_expect_neq(rendezvous_of(SRUN).port, rendezvous_of(SRUN "SLURM_STEP_ID=1").port);
}
