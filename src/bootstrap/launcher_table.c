/* The known launchers, and which of them started this process. */
#include "base/system.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* ---- Ancestor processes ---------------------------------------------------------------------- */

/* What /proc shows of the processes that started this one. A process that cannot be read, such as
 * another user's, ends the ancestry. */

enum {
    MAX_GENERATIONS = 64 /* ids can be reused during the walk, which could then go round */
};

static FILE *open_entry(pid_t process, const char *entry) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)process, entry);
    return fopen(path, "re");
}

/* Returns 0 if there is none. */
static pid_t parent_of(pid_t process) {
    pid_t parent;
    gs_process_state(process, &parent);
    return parent;
}

static bool was_started_with(pid_t process, const char *name, const char *value) {
    FILE *file = open_entry(process, "environ");
    if (!file)
        return false;
    char *entry = NULL;
    size_t capacity = 0, length = strlen(name);
    bool found = false;
    while (!found && getdelim(&entry, &capacity, '\0', file) > 0)
        found = !strncmp(entry, name, length) && entry[length] == '=' &&
                !strcmp(entry + length + 1, value);
    free(entry);
    fclose(file);
    return found;
}

/* Counts the processes, from this one upwards, that were started with the values that these
 * variables have now. Names that are NULL or not set are skipped. */
static int count_holders(const char *const *names, size_t count) {
    int holders = 0;
    for (pid_t process = getpid(); process > 0 && holders < MAX_GENERATIONS;
         process = parent_of(process), holders++) {
        for (size_t i = 0; i < count; i++) {
            const char *value = names[i] ? getenv(names[i]) : NULL;
            if (value && !was_started_with(process, names[i], value))
                return holders;
        }
    }
    return holders;
}

static bool is_interactive_shell(pid_t process) {
    FILE *file = open_entry(process, "cmdline");
    if (!file)
        return false;
    char *word = NULL;
    size_t capacity = 0;
    bool is_shell = getdelim(&word, &capacity, '\0', file) > 0 && strlen(word) >= 2 &&
                    !strcmp(word + strlen(word) - 2, "sh");
    bool names_startup_file = false;
    while (is_shell && getdelim(&word, &capacity, '\0', file) > 0) {
        is_shell = word[0] == '-' || names_startup_file;
        names_startup_file = !strcmp(word, "--rcfile") || !strcmp(word, "--init-file");
    }
    free(word);
    fclose(file);
    return is_shell;
}

/* Whether this process runs under a shell that was given no command or script. The search ends
 * with the process `top`, and `reached_top` says whether it got there. */
static bool has_interactive_shell(pid_t top, bool *reached_top) {
    pid_t process = getpid();
    bool found = false;
    for (int generation = 0; generation < MAX_GENERATIONS && process > 0 && process != top;
         generation++) {
        process = parent_of(process);
        found |= is_interactive_shell(process);
    }
    *reached_top = process > 0 && process == top;
    return found;
}

/* ---- Launchers ------------------------------------------------------------------------------- */

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define WORLD_SIZE_ADVICE "export WORLD_SIZE as the number of ranks"

enum {
    VALUE_SIZE = 512
};

/* One launcher often sets several rows' variables, as srun does PMI's. The order only decides among
 * rows that agree: the one that says most about the job comes first. */
static const gs_launcher launchers[] = {
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
     .job = {"TORCHELASTIC_RUN_ID"}, .kind = GS_LAUNCHER_TORCH},
    {"openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", .job = {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    {"mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
     .required = {"MPI_LOCALRANKID", "MPI_LOCALNRANKS"}},
    {"mvapich", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
     "MV2_COMM_WORLD_LOCAL_SIZE", .job = {"MPIRUN_ID"}},
    {"mvapich", "MVP_COMM_WORLD_RANK", "MVP_COMM_WORLD_SIZE", "MVP_COMM_WORLD_LOCAL_RANK",
     "MVP_COMM_WORLD_LOCAL_SIZE", .job = {"MPIRUN_ID"}},
    {"flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", .job = {"FLUX_JOB_ID"},
     .machines = "FLUX_JOB_NNODES"},
    {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK",
     "JSM_NAMESPACE_LOCAL_SIZE", .job = {"LSB_JOBID", "PMIX_NAMESPACE"}},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
     .job = {"SLURM_JOB_ID", "SLURM_STEP_ID"}, .required = {"SLURM_STEP_NUM_TASKS"},
     .kind = GS_LAUNCHER_SLURM},
    {"pals", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE",
     .job = {"PALS_APID"}, .size_advice = WORLD_SIZE_ADVICE},
    {"pmi", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", .local_size = "PMI_LOCAL_SIZE"},
    {"mpich", "PMI_ID", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", .required = {"PMI_PORT"},
     .size_advice = "start mpiexec without -pmi-port, or " WORLD_SIZE_ADVICE},
    {"pmix", "PMIX_RANK", .job = {"PMIX_NAMESPACE"}, .size_advice = WORLD_SIZE_ADVICE},
};

/* Variables that suggest a job of several processes, but do not give this one a rank. With `above`,
 * only a larger number is a sign. */
static const struct {
    const char *name;
    int above;
} signs[] = {
    {"SLURM_NTASKS", 1},
    {"SLURM_JOB_NUM_NODES", 1},
    {"PBS_NUM_NODES", 1},
    {"PET_NNODES", 1},
    {"AWS_BATCH_JOB_NUM_NODES", 1},
    {"HOROVOD_SIZE", 1},
    {"MP_PROCS", 1},
    {"MPIRUN_NPROCS", 1},
    {"LOCAL_WORLD_SIZE", 1},
    {"ALPS_APP_PE", GS_UNSET},
    {"JOB_COMPLETION_INDEX", GS_UNSET},
    {"NODE_RANK", GS_UNSET},
    {"GROUP_RANK", GS_UNSET},
    {"LOCAL_RANK", GS_UNSET},
    {"MASTER_ADDR", GS_UNSET},
    {"MASTER_PORT", GS_UNSET},
};

/* A launcher whose rank variable is set. Numbers that are missing or malformed are GS_UNSET. */
typedef struct candidate {
    const gs_launcher *launcher;
    int rank, size, local_size;
    int at_least; /* the processes that its variables prove */
    int holders;  /* the fewer processes of the ancestry hold its variables, the further in it is */
} candidate;

bool gs_variable_is_set(const char *name) {
    char value[2];
    return name && gs_read_variable(name, value, sizeof value);
}

gradsync_status gs_variable_number(const char *name, int lowest, int highest, int *number) {
    char value[VALUE_SIZE];
    *number = GS_UNSET;
    if (!name || !gs_read_variable(name, value, sizeof value) ||
        gs_parse_integer(value, lowest, highest, number))
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ARGUMENT, "%s is \"%s\"; it must be a whole number from %d to %d",
                    name, value, lowest, highest);
}

gradsync_status gs_variable_missing(const char *missing, const char *present) {
    return gs_error(GRADSYNC_ERR_ARGUMENT,
                    "%s is set but %s is not; a launcher's variables come as a set", present,
                    missing);
}

static int number_or_unset(const char *name) {
    char value[VALUE_SIZE];
    int number;
    return name && gs_read_variable(name, value, sizeof value) &&
                   gs_parse_integer(value, 0, INT_MAX - 1, &number)
               ? number
               : GS_UNSET;
}

static int larger(int a, int b) {
    return a > b ? a : b;
}

/* ---- Which launchers are there --------------------------------------------------------------- */

/* salloc's shell is a step with a special id. The shell of `srun --pty bash` is task 0 of an
 * ordinary step, whose other tasks end at once for lack of input. SLURM_PTY_PORT alone does not
 * show that shell: `srun --pty PROGRAM` sets it too, and steps started from the shell inherit it.
 */
static bool in_slurm_shell(void) {
    char step[VALUE_SIZE];
    gs_read_variable("SLURM_STEP_ID", step, sizeof step);
    if (!strcmp(step, "4294967290") || !strcmp(step, "-6"))
        return true;
    if (!gs_variable_is_set("SLURM_PTY_PORT") || number_or_unset("SLURM_PROCID") != 0)
        return false;
    bool reached_task;
    pid_t task = number_or_unset("SLURM_TASK_PID");
    return has_interactive_shell(task, &reached_task) ||
           (!reached_task && (task == GS_UNSET || isatty(STDIN_FILENO)));
}

static bool is_active(const gs_launcher *launcher) {
    return (!launcher->required[0] || gs_variable_is_set(launcher->required[0]) ||
            gs_variable_is_set(launcher->required[1])) &&
           (launcher->kind != GS_LAUNCHER_SLURM || !in_slurm_shell());
}

static size_t find_candidates(const char *wanted, candidate found[COUNT(launchers)]) {
    size_t count = 0;
    for (const gs_launcher *row = launchers; row < launchers + COUNT(launchers); row++) {
        if (!gs_variable_is_set(row->rank) || !is_active(row) ||
            (wanted[0] && strcasecmp(wanted, row->name) != 0))
            continue;
        candidate *next = &found[count++];
        *next = (candidate){row, number_or_unset(row->rank), number_or_unset(row->size),
                            .local_size = number_or_unset(row->local_size)};
        next->at_least =
            next->size != GS_UNSET ? next->size : larger(next->rank + 1, next->local_size);
    }
    for (size_t i = 0; count > 1 && i < count; i++) {
        const gs_launcher *row = found[i].launcher;
        /* A launcher that may give no size may have inherited another's. */
        const char *names[] = {row->rank, row->size_advice ? NULL : row->size, row->local_rank,
                               row->job[0]};
        found[i].holders = count_holders(names, COUNT(names));
    }
    return count;
}

/* ---- Which of them started this process ------------------------------------------------------ */

static bool agree(const candidate *a, const candidate *b) {
    if (a->size != GS_UNSET && b->size != GS_UNSET)
        return a->rank == b->rank && a->size == b->size;
    int size = larger(a->size, b->size);
    return a->rank == b->rank && (size == GS_UNSET || larger(a->at_least, b->at_least) <= size);
}

/* A script that numbers each process and ends with exec leaves no trace in the ancestry. Unlike a
 * pod's variables it gives a local rank, and unlike torchrun no local size. */
static bool is_wrapper(const candidate *found) {
    return found->launcher->kind == GS_LAUNCHER_TORCH && found->local_size == GS_UNSET &&
           gs_variable_is_set(found->launcher->local_rank);
}

/* Whether the evidence says that `a`, rather than `b`, describes this process's job. */
static bool prevails(const candidate *a, const candidate *b) {
    /* `mpirun -n 1` or `srun -n 1` under RANK and WORLD_SIZE merely starts that one rank. */
    if (a->launcher->kind == GS_LAUNCHER_TORCH && a->size > 1 && b->size == 1)
        return true;
    if (b->launcher->kind == GS_LAUNCHER_TORCH && b->size > 1 && a->size == 1)
        return false;
    if (a->holders != b->holders)
        return a->holders < b->holders;
    /* Both sets arrived at once: a daemon has forwarded one, or a container hides the ancestry. */
    if (agree(a, b))
        return (a->size == GS_UNSET) == (b->size == GS_UNSET) ? a < b : b->size == GS_UNSET;
    if (a->at_least == 1 || b->at_least == 1)
        return a->at_least > 1;
    if (is_wrapper(a) != is_wrapper(b))
        return is_wrapper(a);
    /* Each of b's processes has started one machine's share of a's. */
    if (a->local_size > 1 && a->size == (long)b->size * a->local_size)
        return true;
    /* Launchers start their daemons with srun. Only a launcher counts a machine's ranks. */
    return b->launcher->kind == GS_LAUNCHER_SLURM && a->local_size != GS_UNSET;
}

static gs_strbuf describe(const candidate *found) {
    gs_strbuf buffer = {0};
    char value[64];
    gs_read_variable(found->launcher->rank, value, sizeof value);
    gs_strbuf_add(&buffer, "%s (%s=%s", found->launcher->name, found->launcher->rank, value);
    if (found->launcher->size && gs_read_variable(found->launcher->size, value, sizeof value))
        gs_strbuf_add(&buffer, ", %s=%s", found->launcher->size, value);
    gs_strbuf_add(&buffer, ")");
    return buffer;
}

static gradsync_status choose(const candidate *found, size_t count, const candidate **chosen) {
    *chosen = found;
    for (const candidate *other = found + 1; other < found + count; other++) {
        if (prevails(other, *chosen))
            *chosen = other;
    }
    for (const candidate *other = found; other < found + count; other++) {
        if (agree(*chosen, other) || other == *chosen || prevails(*chosen, other))
            continue;
        return gs_error(
            GRADSYNC_ERR_ARGUMENT,
            "the variables of %s and of %s disagree, and nothing shows which of them "
            "started this process; unset one's variables, or set GRADSYNC_LAUNCHER to %s or %s",
            describe(*chosen).text, describe(other).text, (*chosen)->launcher->name,
            other->launcher->name);
    }
    return GRADSYNC_OK;
}

/* ---- What it says ---------------------------------------------------------------------------- */

/* Batch scripts often export WORLD_SIZE and leave the rank to the launcher. If the two sizes
 * differ, a launcher that should have started more ranks is probably missing. */
static gradsync_status read_size(const candidate *chosen, gs_launch *launch) {
    const gs_launcher *row = chosen->launcher;
    int size, exported = GS_UNSET;
    GS_TRY(gs_variable_number(row->size, 1, GRADSYNC_MAX_RANKS, &size));
    if (!gs_variable_is_set("RANK"))
        GS_TRY(gs_variable_number("WORLD_SIZE", 1, GRADSYNC_MAX_RANKS, &exported));
    if (size != GS_UNSET && exported != GS_UNSET && size != exported)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "WORLD_SIZE is %d but %s is %d; make them equal, or set RANK as well",
                        exported, row->size, size);
    if (size != GS_UNSET || exported != GS_UNSET) {
        launch->size = larger(size, exported);
        return GRADSYNC_OK;
    }
    if (!row->size_advice)
        return gs_variable_missing(row->size, row->rank);
    if (chosen->at_least > 1)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "%s started several processes, but does not say how many; %s%s. For "
                        "separate jobs, set GRADSYNC_LAUNCHER=none",
                        describe(chosen).text, row->size_advice,
                        gs_variable_is_set("RANK") ? ", and unset RANK" : "");
    launch->size = 1;
    gs_strbuf_add(
        &launch->warning,
        "this process runs alone, as rank 0 of 1: %s does not say how many it started; %s",
        describe(chosen).text, row->size_advice);
    return GRADSYNC_OK;
}

static gradsync_status read_launch(const candidate *chosen, gs_launch *launch) {
    const gs_launcher *row = launch->launcher = chosen->launcher;
    GS_TRY(read_size(chosen, launch));
    GS_TRY(gs_variable_number(row->rank, 0, launch->size - 1, &launch->rank));
    GS_TRY(gs_variable_number(row->local_size, 1, GRADSYNC_MAX_RANKS, &launch->local_size));
    return gs_variable_number(row->local_rank, 0, GRADSYNC_MAX_RANKS - 1, &launch->local_rank);
}

static void warn_of_others(const candidate *found, size_t count, const candidate *chosen,
                           gs_launch *launch) {
    for (const candidate *other = found; other < found + count && !launch->warning.text[0];
         other++) {
        if (launch->size == 1 && other->at_least > 1)
            gs_strbuf_add(&launch->warning,
                          "this process runs alone, as %s says, although %s started several. Set "
                          "GRADSYNC_LAUNCHER to %s to join them, or to none if this is meant",
                          describe(chosen).text, describe(other).text, other->launcher->name);
        else if (launch->rank == 0 && launch->size > 1 && other->size == 1 &&
                 other->launcher->kind == GS_LAUNCHER_TORCH && other->holders == chosen->holders)
            gs_strbuf_add(
                &launch->warning,
                "following %s rather than RANK=0 and WORLD_SIZE=1. For separate jobs, set "
                "GRADSYNC_LAUNCHER=none",
                describe(chosen).text);
    }
}

static gradsync_status read_without_launcher(gs_launch *launch) {
    for (const gs_launcher *row = launchers; row < launchers + COUNT(launchers); row++) {
        if (gs_variable_is_set(row->size) && !row->size_advice && is_active(row))
            return gs_variable_missing(row->rank, row->size);
    }
    for (size_t i = 0; i < COUNT(signs) && !launch->warning.text[0]; i++) {
        char value[128];
        if (gs_read_variable(signs[i].name, value, sizeof value) &&
            (signs[i].above == GS_UNSET || number_or_unset(signs[i].name) > signs[i].above))
            gs_strbuf_add(
                &launch->warning,
                "this process runs alone, as rank 0 of 1, although %s is %s. For one job, %s; "
                "to run alone, set GRADSYNC_LAUNCHER=none",
                signs[i].name, value,
                strncmp(signs[i].name, "SLURM_", 6) ? "set RANK and WORLD_SIZE for each process"
                                                    : "start it with srun");
    }
    return GRADSYNC_OK;
}

static gradsync_status refuse_wanted(const char *wanted) {
    for (const gs_launcher *row = launchers; row < launchers + COUNT(launchers); row++) {
        if (!strcasecmp(wanted, row->name))
            return gs_error(
                GRADSYNC_ERR_ARGUMENT,
                "GRADSYNC_LAUNCHER is %s, but that launcher has given this process no rank in %s",
                row->name, row->rank);
    }
    gs_strbuf names = {0};
    for (const gs_launcher *row = launchers; row < launchers + COUNT(launchers); row++) {
        const gs_launcher *first = launchers;
        while (strcmp(first->name, row->name) != 0)
            first++;
        if (first == row)
            gs_strbuf_add(&names, "%s, ", row->name);
    }
    return gs_error(GRADSYNC_ERR_ARGUMENT, "GRADSYNC_LAUNCHER is \"%s\"; it must be %sor none",
                    wanted, names.text);
}

gradsync_status gs_launch_find(gs_launch *launch) {
    *launch = (gs_launch){.size = 1};
    char wanted[64];
    gs_read_variable("GRADSYNC_LAUNCHER", wanted, sizeof wanted);
    if (!strcasecmp(wanted, "none"))
        return GRADSYNC_OK;
    candidate found[COUNT(launchers)];
    size_t count = find_candidates(wanted, found);
    if (count == 0)
        return wanted[0] ? refuse_wanted(wanted) : read_without_launcher(launch);
    for (size_t i = 0; i < count; i++)
        launch->size = larger(launch->size, found[i].at_least);
    const candidate *chosen;
    GS_TRY(choose(found, count, &chosen));
    GS_TRY(read_launch(chosen, launch));
    warn_of_others(found, count, chosen, launch);
    return GRADSYNC_OK;
}
