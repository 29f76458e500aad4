/* The rendezvous that a launcher's variables describe. */
#include "base/log.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "net/net.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---- The environment ------------------------------------------------------------------------- */

enum {
    VALUE_SIZE = 512,
    TOKEN_SIZE = 4096,
    MAX_COMPONENTS = 128 /* Slurm's limit for a heterogeneous job */
};

#define LOCAL_ONLY_ADVICE "; rank 0 listened on this machine only, "
#define HOST_NAME_ADVICE                                                                           \
    ". Containers that differ in host name or network count as separate machines"

typedef struct job_settings {
    const gs_launcher *launcher;
    int port, own_port;                 /* MASTER_PORT and GRADSYNC_PORT */
    bool one_machine, several_machines; /* both false if the launcher does not say */
    bool is_loopback, has_token;
} job_settings;

static bool holds(const char *name, const char *expected) {
    char value[VALUE_SIZE];
    return gs_read_variable(name, value, sizeof value) && !strcmp(value, expected);
}

/* A heterogeneous step lists its hosts sorted, but numbers its ranks component by component. The
 * step may leave out components, and hosts of a component. */
static void find_first_component(const char *step_hosts, char host[GS_HOST_SIZE]) {
    for (int component = 0; component < MAX_COMPONENTS; component++) {
        char name[64];
        snprintf(name, sizeof name, "SLURM_JOB_NODELIST_HET_GROUP_%d", component);
        if (!gs_variable_is_set(name))
            snprintf(name, sizeof name, "SLURM_JOB_NODELIST_PACK_GROUP_%d", component);
        const char *hosts = getenv(name);
        if (hosts && gs_hostlist_first_shared(hosts, step_hosts, host))
            return;
    }
}

static gradsync_status read_slurm_hosts(job_settings *job, gs_rendezvous *rendezvous) {
    const char *name = "SLURM_STEP_NODELIST";
    if (!gs_variable_is_set(name))
        return GRADSYNC_OK;
    gs_hostlist hosts;
    const char *list = getenv(name);
    if (!list || !gs_hostlist_decode(list, &hosts))
        return gs_error(GRADSYNC_ERR_ARGUMENT, "%s is \"%.200s\", which is no host list", name,
                        list ? list : "");
    job->several_machines = hosts.has_others;
    job->one_machine = !hosts.has_others;
    if (rendezvous->host[0])
        return GRADSYNC_OK;
    find_first_component(list, hosts.first);
    memcpy(rendezvous->host, hosts.first, sizeof rendezvous->host);
    rendezvous->host_setting = "the step's first host; MASTER_ADDR overrides it";
    char own[GS_HOST_SIZE];
    if (rendezvous->rank == 0 && hosts.has_others &&
        gs_read_variable("SLURMD_NODENAME", own, sizeof own) && strcmp(own, hosts.first) != 0)
        return gs_error(
            GRADSYNC_ERR_ARGUMENT,
            "srun has put rank 0 on %s, but the other ranks look for it on %s; set MASTER_ADDR "
            "to rank 0's host on every rank",
            own, hosts.first);
    return GRADSYNC_OK;
}

static gradsync_status read_address(job_settings *job, gs_rendezvous *rendezvous) {
    char value[VALUE_SIZE], *host = value;
    gs_read_variable("MASTER_ADDR", value, sizeof value);
    size_t length = strlen(value);
    if (length > 2 && value[0] == '[' && value[length - 1] == ']') {
        value[length - 1] = '\0';
        host++;
    }
    const char *colon = strchr(host, ':');
    if (length >= sizeof rendezvous->host || strpbrk(host, "[]/ ") ||
        (colon && !strchr(colon + 1, ':')))
        return gs_error(
            GRADSYNC_ERR_ARGUMENT,
            "MASTER_ADDR is \"%s\"; it must be a host name or an address, without a port", value);
    memcpy(rendezvous->host, host, strlen(host) + 1);
    rendezvous->host_setting = "MASTER_ADDR";
    if (job->launcher->kind == GS_LAUNCHER_SLURM)
        GS_TRY(read_slurm_hosts(job, rendezvous));
    gs_address literal;
    job->is_loopback =
        gs_address_parse(rendezvous->host, &literal) && gs_address_is_loopback(&literal);
    GS_TRY(gs_variable_number("MASTER_PORT", 1, UINT16_MAX, &job->port));
    GS_TRY(gs_variable_number("GRADSYNC_PORT", 1, UINT16_MAX, &job->own_port));
    if (job->port == GS_UNSET)
        job->port = job->own_port;
    return GRADSYNC_OK;
}

static void mix_text(gs_digest *key, const char *text) {
    *key = gs_hmac(key, text, strlen(text));
}

static void mix_variable(gs_digest *key, const char *name) {
    char value[TOKEN_SIZE];
    if (name && gs_read_variable(name, value, sizeof value))
        mix_text(key, value);
}

/* Mixes in the process that started this machine's ranks. PMI's socket or port identifies that
 * process even through a wrapper script. */
static void mix_parent(gs_digest *key) {
    int socket;
    pid_t parent = 0;
    if (gs_variable_number("PMI_FD", 0, INT32_MAX, &socket) == GRADSYNC_OK && socket != GS_UNSET)
        gs_socket_is_same_user(socket, &parent);
    if (!parent && gs_variable_is_set("PMI_PORT")) {
        mix_variable(key, "PMI_PORT");
        return;
    }
    if (!parent)
        parent = getppid();
    *key = gs_hmac(key, &parent, sizeof parent);
}

/* The key is equal on the ranks of one job, and includes all that is known to differ between
 * jobs. */
static void derive_key(const job_settings *job, gs_rendezvous *rendezvous) {
    const char *const *names = job->launcher->job;
    rendezvous->key = gs_sha256(&job->port, sizeof job->port);
    mix_variable(&rendezvous->key, names[0]);
    mix_variable(&rendezvous->key, names[1]);
    /* The default port is below Linux's ephemeral range, and reveals nothing of the token. */
    uint16_t by_job = (uint16_t)(20000 + gs_digest_prefix(rendezvous->key) % 10000);
    rendezvous->port = job->port == GS_UNSET ? by_job : (uint16_t)job->port;
    rendezvous->port_setting =
        job->port == GS_UNSET ? "from the job's id; MASTER_PORT overrides it" : "MASTER_PORT";
    /* Under torchrun the port is the store's, and rank 0 listens on a free one. */
    if (job->own_port != GS_UNSET && rendezvous->kind != GS_RENDEZVOUS_TORCH_STORE) {
        rendezvous->port = (uint16_t)job->own_port;
        rendezvous->port_setting = "GRADSYNC_PORT";
        rendezvous->key = gs_hmac(&rendezvous->key, &job->own_port, sizeof job->own_port);
    }
    mix_variable(&rendezvous->key, "GRADSYNC_TOKEN");
    bool named = job->launcher->kind == GS_LAUNCHER_TORCH ? job->port != GS_UNSET || job->has_token
                                                          : gs_variable_is_set(names[0]);
    bool by_hand = job->launcher->kind != GS_LAUNCHER_TORCH && job->port != GS_UNSET &&
                   !gs_variable_is_set("PMI_FD");
    if (rendezvous->kind != GS_RENDEZVOUS_LOCAL)
        return;
    if (!named && !by_hand)
        mix_parent(&rendezvous->key);
    /* Jobs that share a node often share a script too, and so its MASTER_PORT. */
    mix_variable(&rendezvous->key, "SLURM_JOB_ID");
}

static gradsync_status choose_kind(const job_settings *job, gs_rendezvous *rendezvous) {
    bool has_host = rendezvous->host[0];
    if (job->launcher->kind == GS_LAUNCHER_TORCH && job->port == GS_UNSET && has_host)
        return gs_variable_missing("MASTER_PORT", "MASTER_ADDR");
    if (job->launcher->kind == GS_LAUNCHER_TORCH && job->port == GS_UNSET && !job->one_machine &&
        !job->has_token)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "RANK and WORLD_SIZE are set but MASTER_ADDR and MASTER_PORT are not; set "
                        "them to rank 0's host and a port of this job's own");
    if (job->one_machine || job->is_loopback || (!has_host && !job->several_machines))
        rendezvous->kind = GS_RENDEZVOUS_LOCAL;
    else if (!has_host)
        return gs_error(
            GRADSYNC_ERR_ARGUMENT,
            "the job spans machines, and its launcher does not say where rank 0 is; set "
            "MASTER_ADDR to rank 0's host on every rank%s",
            job->has_token ? "" : ". Also, " GS_TOKEN_ADVICE);
    else if (job->launcher->kind == GS_LAUNCHER_TORCH &&
             holds("TORCHELASTIC_USE_AGENT_STORE", "True"))
        rendezvous->kind = GS_RENDEZVOUS_TORCH_STORE;
    else if (job->has_token)
        rendezvous->kind = GS_RENDEZVOUS_TCP;
    else if (job->several_machines)
        return gs_error(GRADSYNC_ERR_ARGUMENT, GS_TOKEN_ADVICE);
    else
        rendezvous->kind = GS_RENDEZVOUS_NO_TOKEN;
    return GRADSYNC_OK;
}

static const char *advise_on_absent_ranks(const job_settings *job, gs_rendezvous_kind kind) {
    if (kind == GS_RENDEZVOUS_NO_TOKEN)
        return "; " GS_TOKEN_ADVICE HOST_NAME_ADVICE;
    if (kind != GS_RENDEZVOUS_LOCAL || job->one_machine)
        return NULL;
    if (job->is_loopback)
        return LOCAL_ONLY_ADVICE
            "because MASTER_ADDR is a loopback address; for other machines, set it "
            "on every rank to a name by which they reach rank 0, and set "
            "GRADSYNC_TOKEN" HOST_NAME_ADVICE;
    return LOCAL_ONLY_ADVICE "because MASTER_ADDR is not set; for other machines, set it and "
                             "GRADSYNC_TOKEN on every rank" HOST_NAME_ADVICE;
}

static gradsync_status read_job(const gs_launch *launch, job_settings *job,
                                gs_rendezvous *rendezvous) {
    int machines;
    *job = (job_settings){launch->launcher, .has_token = gs_variable_is_set("GRADSYNC_TOKEN")};
    GS_TRY(gs_variable_number(launch->launcher->machines, 1, INT32_MAX, &machines));
    job->one_machine = launch->local_size >= launch->size || machines == 1;
    job->several_machines = !job->one_machine && (launch->local_size != GS_UNSET || machines > 1);
    return read_address(job, rendezvous);
}

static bool has_one_machine(int ranks_here) {
    gs_launch launch;
    job_settings job;
    if (gs_launch_find(&launch) != GRADSYNC_OK)
        return launch.size == 1 && ranks_here > 0;
    if (launch.size == 1)
        return ranks_here > 0;
    return read_job(&launch, &job, &(gs_rendezvous){.rank = launch.rank}) == GRADSYNC_OK &&
           !job.several_machines &&
           (job.one_machine || job.is_loopback || ranks_here == launch.size);
}

bool gs_job_has_one_machine(int ranks_here) {
    char earlier_error[GS_MESSAGE_SIZE];
    gs_save_error(earlier_error);
    bool answer = has_one_machine(ranks_here);
    gs_set_error("%s", earlier_error);
    return answer;
}

gradsync_status gs_rendezvous_from_env(gs_rendezvous *rendezvous) {
    gs_launch launch;
    *rendezvous = (gs_rendezvous){.size = 1};
    GS_TRY(gs_launch_find(&launch));
    if (launch.warning.text[0])
        gs_log(GS_LOG_WARN, launch.rank, "%s", launch.warning.text);
    *rendezvous =
        (gs_rendezvous){.rank = launch.rank, .size = launch.size, .local_rank = launch.local_rank};
    if (launch.size == 1)
        return GRADSYNC_OK;
    job_settings job;
    GS_TRY(read_job(&launch, &job, rendezvous));
    GS_TRY(choose_kind(&job, rendezvous));
    derive_key(&job, rendezvous);
    rendezvous->advice_for_absent = advise_on_absent_ranks(&job, rendezvous->kind);
    return GRADSYNC_OK;
}
