/* `gradsync run`: reads the options and starts the job. */
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "cli/common/common.h"
#include "cli/run/run.h"
#include "net/net.h"

#include <errno.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- The environment ------------------------------------------------------------------------- */

/* Checks the job's machines, and sets the environment variables that all of its ranks share. */

typedef struct run_cluster {
    int nodes, node_rank; /* -1 if not given */
    const char *address, *witness;
} run_cluster;

enum {
    DEFAULT_PORT = 29500
};

static void set_number(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 1);
}

/* Takes HOST, HOST:PORT, an IPv6 address, or one in brackets with or without a port. */
static bool split_address(const char *address, char *host, size_t capacity, int *port) {
    bool bracketed = *address == '[';
    bool bare_ipv6 = !bracketed && strchr(address, ':') != strrchr(address, ':');
    const char *start = address + bracketed;
    size_t length = strcspn(start, bracketed ? "]" : bare_ipv6 ? "" : ":");
    if (length == 0 || length >= capacity || (bracketed && !start[length]))
        return false;
    snprintf(host, capacity, "%.*s", (int)length, start);
    const char *rest = start + length + bracketed;
    return !strpbrk(host, " /") &&
           (!*rest || (*rest == ':' && gs_parse_integer(rest + 1, 1, 65535, port)));
}

static bool is_loopback(const char *host) {
    gs_address literal;
    return gs_address_parse(host, &literal) && gs_address_is_loopback(&literal);
}

static int set_address(const run_cluster *where) {
    char host[256] = "127.0.0.1";
    int port = where->nodes > 1 ? DEFAULT_PORT : 0;
    if (where->address && !split_address(where->address, host, sizeof host, &port))
        return cli_fail(CLI_USAGE,
                        "--address needs HOST or HOST:PORT, with a port from 1 to 65535, not '%s'",
                        where->address);
    if (where->nodes > 1 && is_loopback(host))
        cli_say("note: no other machine can join at %s; machine 0 also needs the address that the "
                "others use",
                host);
    if (port == 0 && !(port = gs_free_port(false)))
        return cli_fail(CLI_FAILED, "cannot find a free port: %s; name one with --address",
                        strerror(errno));
    setenv("MASTER_ADDR", host, 1);
    set_number("MASTER_PORT", port);
    return 0;
}

static int set_token(const run_cluster *where) {
    unsigned char secret[16];
    char token[2 * sizeof secret + 1];
    if (gs_read_variable("GRADSYNC_TOKEN", token, sizeof token))
        return 0;
    if (where->nodes > 1)
        return cli_fail(CLI_USAGE, "a job on several machines needs a secret: set GRADSYNC_TOKEN "
                                   "to the same value on each, such as the output of "
                                   "'openssl rand -hex 16'");
    if (getentropy(secret, sizeof secret) != 0)
        return cli_fail(CLI_FAILED, "cannot make the job's secret: %s", strerror(errno));
    for (size_t i = 0; i < sizeof secret; i++)
        snprintf(token + 2 * i, 3, "%02x", secret[i]);
    setenv("GRADSYNC_TOKEN", token, 1);
    return 0;
}

static int check_cluster(const run_cluster *where, int ranks) {
    if (where->nodes > 1 && where->node_rank < 0)
        return cli_fail(CLI_USAGE, "--nodes %d needs --node-rank, from 0 to %d", where->nodes,
                        where->nodes - 1);
    if (where->node_rank >= where->nodes)
        return cli_fail(CLI_USAGE, "--node-rank %d must be less than --nodes, which is %d",
                        where->node_rank, where->nodes);
    if (where->nodes > 1 && !where->address)
        return cli_fail(CLI_USAGE, "--nodes %d needs --address, the host with --node-rank 0",
                        where->nodes);
    if (where->nodes * ranks > GRADSYNC_MAX_RANKS)
        return cli_fail(CLI_USAGE, "%d machines of %d ranks exceed the limit of %d ranks",
                        where->nodes, ranks, GRADSYNC_MAX_RANKS);
    return 0;
}

static int set_variables(const run_cluster *where, int ranks) {
    set_number("WORLD_SIZE", where->nodes * ranks);
    set_number("LOCAL_WORLD_SIZE", ranks);
    /* Inherited from an enclosing torchrun, this would send the ranks to a store at our port. */
    unsetenv("TORCHELASTIC_USE_AGENT_STORE");
    unsetenv(GS_SUPERVISOR_VARIABLE);
    /* Only a switch is the user's own. */
    char replacement[32];
    gs_read_variable(GS_REPLACEMENT_VARIABLE, replacement, sizeof replacement);
    if (!gs_parse_boolean(replacement, &(bool){false}))
        unsetenv(GS_REPLACEMENT_VARIABLE);
    unsetenv("GRADSYNC_LAUNCHER"); /* it was meant for a launcher around this one */
    /* Otherwise NCCL listens on a public interface even when no rank is elsewhere. */
    if (where->nodes == 1)
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    if (where->witness)
        setenv(GS_WITNESS_VARIABLE, where->witness, 1);
    int status = set_address(where);
    return status ? status : set_token(where);
}

#define SEPARATE_JOB_ADVICE                                                                        \
    "a separate job on this machine alone. For one job on several machines, pass --nodes, "        \
    "--node-rank and --address, or start the program without 'gradsync run'. If separate jobs "    \
    "are meant, pass --nodes 1"

static bool is_above(const char *name, int alone, char *sign, size_t capacity) {
    char value[32];
    int count;
    if (!gs_read_variable(name, value, sizeof value) ||
        !gs_parse_integer(value, alone + 1, INT_MAX, &count))
        return false;
    snprintf(sign, capacity, "%s is %d", name, count);
    return true;
}

/* Describes a sign that this command is one of several that were meant to form a single job. Apart,
 * they would train different models, and save them to one path. */
static bool find_outer_job(char *sign, size_t capacity) {
    gs_launch outer;
    /* An error still leaves the size. */
    (void)gs_launch_find(&outer);
    snprintf(sign, capacity, "the environment describes a job of %d processes", outer.size);
    /* Kubeflow sets these, and leaves the ranks to a launcher. */
    return outer.size > 1 || is_above("PET_NNODES", 1, sign, capacity) ||
           is_above("NODE_RANK", 0, sign, capacity);
}

/* Separate jobs often have these too. */
static bool find_hint_of_outer_job(char *sign, size_t capacity) {
    char value[GS_HOST_SIZE];
    if (is_above("JOB_COMPLETION_INDEX", 0, sign, capacity))
        return true;
    /* Scripts for one machine often name it, so only another host is a sign. */
    char own[GS_HOST_SIZE] = "";
    gethostname(own, sizeof own - 1);
    if (!gs_read_variable("MASTER_ADDR", value, sizeof value) || is_loopback(value))
        return false;
    snprintf(sign, capacity, "MASTER_ADDR is %s", value);
    return strcmp(value, own) != 0;
}

/* `ranks` is the number on each machine. Returns 0, or an exit status after a message. */
static int set_environment(run_cluster where, int ranks) {
    char sign[GS_HOST_SIZE + 32];
    bool is_told = where.nodes >= 0 || where.node_rank >= 0;
    if (!is_told && find_outer_job(sign, sizeof sign))
        return cli_fail(CLI_USAGE, "%s, but this command would start " SEPARATE_JOB_ADVICE, sign);
    if (!is_told && find_hint_of_outer_job(sign, sizeof sign))
        cli_say("warning: %s, but this command starts " SEPARATE_JOB_ADVICE, sign);
    where.nodes = where.nodes < 0 ? 1 : where.nodes;
    int status = check_cluster(&where, ranks);
    return status ? status : set_variables(&where, ranks);
}

/* ---- The command ----------------------------------------------------------------------------- */

enum {
    GRACE_S = 30,
    NSYS_GRACE_S = 120 /* nsys writes its report only once it has been told to stop */
};

/* Counts in a child process, since CUDA's threads and state must not be there when the launcher
 * forks. */
static int count_gpus(void) {
    int status;
    pid_t child = fork();
    if (child == 0)
        _exit(gradsync_device_count());
    return child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status)
               ? WEXITSTATUS(status)
               : 0;
}

static int make_directory(const char *directory) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/", directory) >= (int)sizeof path)
        return cli_fail(CLI_USAGE, "the path given to --nsys is too long");
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) != 0 && errno != EEXIST)
            return cli_fail(CLI_FAILED, "cannot create %s: %s", path, strerror(errno));
        *slash = '/';
    }
    if (access(path, W_OK) != 0)
        return cli_fail(CLI_FAILED, "cannot write reports to %s: %s", path, strerror(errno));
    return 0;
}

static void read_options(int argc, char **argv, run_job *job, run_cluster *where) {
    const cli_option options[] = {
        {'n', "ranks", "N", "ranks on this machine (default: one per GPU)", .integer = &job->ranks,
         .min = 1, .max = GRADSYNC_MAX_RANKS},
        {'t', "tag", NULL, "start each line of output with its rank", .flag = &job->tag},
        {0, "nodes", "N", "machines in the job, each with the same -n (default 1)",
         .integer = &where->nodes, .min = 1, .max = GRADSYNC_MAX_RANKS},
        {0, "node-rank", "I", "which of them this is, counting from 0",
         .integer = &where->node_rank, .max = GRADSYNC_MAX_RANKS - 1},
        {0, "address", "HOST[:PORT]", "where machine 0 can be reached (default port 29500)",
         .text = &where->address},
        {0, "min-ranks", "N", "go on after failures while N of the job's ranks are left",
         .integer = &job->min_ranks, .min = 1, .max = GRADSYNC_MAX_RANKS},
        {0, "restarts", "K", "replace up to K failed ranks on this machine (default 0)",
         .integer = &job->restarts, .max = INT_MAX},
        {0, "witness", "DIR", "shared by all machines; lets the job outlive half of them",
         .text = &where->witness},
        {0, "grace", "TIME", "from stopping ranks to killing them (default 30s; 120s with --nsys)",
         .seconds = &job->grace_s},
        {0, "nsys", "DIR", "profile with Nsight Systems into DIR/rankN.nsys-rep",
         .text = &job->nsys_directory},
        {0}};
    const cli_syntax syntax = {
        "[--] PROGRAM [ARGUMENTS]",
        "Starts PROGRAM once per rank, with RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE,\n"
        "MASTER_ADDR, MASTER_PORT and GRADSYNC_TOKEN set. Rank 0 gets the standard input.\n"
        "On one machine, NCCL_SOCKET_IFNAME defaults to lo.\n\n"
        "Each signal reaches each rank once. After SIGTERM, SIGINT, SIGHUP or SIGQUIT the ranks\n"
        "have --grace to save their work, and the exit status is 0 if all of them exit with 0.\n\n"
        "When a rank fails, the others have 4 seconds to end by themselves\n"
        "and are then stopped. The exit status is that of the first rank to fail. Nothing that\n"
        "the ranks started outlives the job.\n\n"
        "With --min-ranks, which sets GRADSYNC_MIN_WORKERS, the others go on instead, and the "
        "exit\n"
        "status is 0 if the job finished. The program must call gradsync_group_recover.\n"
        "--restarts alone makes the job wait for every replacement. A frozen rank is killed.\n\n"
        "For several machines, run it on each, with the same secret in GRADSYNC_TOKEN.",
        "  gradsync run -- ./train\n"
        "  gradsync run -n 4 --tag -- ./train --epochs 3\n"
        "  gradsync run --nodes 2 --node-rank 1 --address node0 -- ./train",
        options, .wraps_program = true};
    job->program = cli_parse(&syntax, argc, argv);
    if (job->grace_s < 0)
        job->grace_s = job->nsys_directory ? NSYS_GRACE_S : GRACE_S;
}

/* The launcher and the library must agree on whether the job outlives a rank. */
static int share_min_ranks(run_job *job) {
    const char *name = "GRADSYNC_MIN_WORKERS", *setting = job->min_ranks ? "--min-ranks" : name;
    char text[64];
    int size = job->ranks + job->remote_ranks;
    if (job->min_ranks == 0 && gs_read_variable(name, text, sizeof text) &&
        !gs_parse_integer(text, 0, INT_MAX, &job->min_ranks))
        return cli_fail(CLI_USAGE, "%s is '%s'; it must be a whole number", name, text);
    if (job->min_ranks > size)
        return cli_fail(CLI_USAGE, "%s is %d, but the job has only %d rank%s", setting,
                        job->min_ranks, size, size == 1 ? "" : "s");
    if (job->min_ranks == 0 && job->restarts > 0)
        job->min_ranks = size;
    snprintf(text, sizeof text, "%d", job->min_ranks);
    if (job->min_ranks > 0)
        setenv(name, text, 1);
    return 0;
}

int cli_run(int argc, char **argv) {
    run_job job = {.grace_s = -1};
    run_cluster where = {.nodes = -1, .node_rank = -1};
    read_options(argc, argv, &job, &where);
    if (!job.program[0])
        return cli_fail(CLI_USAGE, "no program to run; try 'gradsync run -n 2 -- PROGRAM'");
    signal(SIGCHLD, SIG_DFL); /* an inherited SIG_IGN would discard exit statuses */
    if (job.ranks == 0 && (job.ranks = count_gpus()) == 0)
        return cli_fail(CLI_USAGE, "found no GPU to count ranks by; give their number with -n");
    job.first_rank = where.node_rank > 0 ? where.node_rank * job.ranks : 0;
    int status = set_environment(where, job.ranks);
    job.remote_ranks = where.nodes > 1 ? (where.nodes - 1) * job.ranks : 0;
    if (status == 0)
        status = share_min_ranks(&job);
    if (status == 0 && where.witness && (!where.witness[0] || job.min_ranks == 0))
        status = cli_fail(CLI_USAGE, "--witness needs a directory, and --min-ranks or --restarts");
    if (status == 0 && job.nsys_directory)
        status = make_directory(job.nsys_directory);
    return status ? status : run_launch(&job);
}
