/* Starting this machine's ranks, and replacing them. */
#include "base/system.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "cli/common/common.h"
#include "cli/run/run.h"
#include "membership/membership.h"
#include "net/net.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- Scripts --------------------------------------------------------------------------------- */

/* Gives the file that execvp would try, or the name itself if the PATH has none. */
static void find_on_path(const char *name, char path[PATH_MAX]) {
    const char *rest = strchr(name, '/') ? NULL : getenv("PATH");
    while (rest) {
        int length = (int)strcspn(rest, ":");
        snprintf(path, PATH_MAX, "%.*s%s%s", length, rest, length ? "/" : "", name);
        if (access(path, X_OK) == 0)
            return;
        rest = rest[length] ? rest + length + 1 : NULL;
    }
    snprintf(path, PATH_MAX, "%s", name);
}

/* Gives an empty text unless the path is a regular file: reading a pipe could block. */
static void read_start(const char *path, char *text, size_t capacity) {
    struct stat status;
    bool regular = stat(path, &status) == 0 && S_ISREG(status.st_mode);
    int file = regular ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t length = file < 0 ? 0 : read(file, text, capacity - 1);
    text[length > 0 ? length : 0] = '\0';
    if (file >= 0)
        close(file);
}

static void explain_file(const char *path, bool executed) {
    char text[4096];
    read_start(path, text, sizeof text);
    if (strstr(text, "\r\n")) {
        cli_say("note: '%s' has Windows (CRLF) line ends, which break a shell script or a #! line; "
                "convert it with dos2unix, or with sed -i 's/\\r$//'",
                path);
    } else if (strncmp(text, "\xef\xbb\xbf", 3) == 0) {
        cli_say("note: '%s' starts with a byte-order mark, which breaks its first line; save it as "
                "UTF-8 without one",
                path);
    } else if (executed && strncmp(text, "#!", 2) == 0) {
        char *interpreter = text + 2 + strspn(text + 2, " \t");
        interpreter[strcspn(interpreter, " \t\n")] = '\0';
        if (access(interpreter, F_OK) != 0)
            cli_say("note: '%s' names the interpreter '%s', which does not exist", path,
                    interpreter);
    }
}

void run_explain_script(char *const *program) {
    char path[PATH_MAX];
    find_on_path(program[0], path);
    explain_file(path, true);
    if (!gs_parse_word(basename(program[0]), "sh|bash|dash|zsh|ksh", NULL))
        return;
    do
        program++;
    while (*program && **program == '-');
    if (*program)
        explain_file(*program, false);
}

/* ---- Processes ------------------------------------------------------------------------------- */

enum {
    CANNOT_EXECUTE = 126, /* as in the shell */
    NOT_FOUND = 127,
    KILL_TIMEOUT_S = 10
};

static char **under_nsys(const run_job *job, int rank) {
    static char output[PATH_MAX + 32];
    snprintf(output, sizeof output, "--output=%s/rank%d", job->nsys_directory, rank);
    char *prefix[] = {"nsys",          "profile",         "--trace=cuda,nvtx",
                      "--sample=none", "--cpuctxsw=none", "--force-overwrite=true",
                      output};
    size_t prefix_words = sizeof prefix / sizeof *prefix, words = 0;
    while (job->program[words])
        words++;
    char **command = cli_allocate(prefix_words + words + 1, sizeof *command);
    memcpy(command, prefix, sizeof prefix);
    memcpy(command + prefix_words, job->program, words * sizeof *command);
    return command;
}

static void set_rank_variables(int rank, int local_rank) {
    char text[16];
    snprintf(text, sizeof text, "%d", rank);
    setenv("RANK", text, 1);
    snprintf(text, sizeof text, "%d", local_rank);
    setenv("LOCAL_RANK", text, 1);
}

/* Runs in the child, and returns only if the program could not be executed. */
static void become_rank(const run_job *job, int local_rank, const int outputs[2]) {
    int rank = job->first_rank + local_rank;
    set_rank_variables(rank, local_rank);
    int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (rank != 0 && nothing >= 0)
        dup2(nothing, STDIN_FILENO);
    for (int i = 0; i < 2; i++)
        if (outputs[i] >= 0)
            dup2(outputs[i], STDOUT_FILENO + i);
    /* A script's background jobs inherit SIG_IGN for these, but ranks must obey them. */
    signal(SIGINT, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    sigprocmask(SIG_SETMASK, &job->original_mask, NULL);
    char **command = job->nsys_directory ? under_nsys(job, rank) : job->program;
    execvp(command[0], command);
}

static int explain_failed_start(const run_job *job, int error) {
    const char *program = job->nsys_directory ? "nsys" : job->program[0];
    const char *hint = "";
    if (error == ENOENT && job->nsys_directory)
        hint = "; --nsys needs Nsight Systems on the PATH";
    else if (error == ENOENT && !strchr(program, '/') && access(program, X_OK) == 0)
        hint = "; for a program in this directory, put ./ before its name";
    return cli_fail(error == ENOENT ? NOT_FOUND : CANNOT_EXECUTE, "cannot start '%s': %s%s",
                    program, strerror(error), hint);
}

/* `outputs` become the rank's standard output and error unless they are -1. Returns 0, or an exit
 * status after printing why the program could not be started. */
static int start_rank(const run_job *job, int local_rank, pid_t group, const int outputs[2],
                      pid_t *pid) {
    int report[2], error = 0;
    if (pipe2(report, O_CLOEXEC) != 0)
        return explain_failed_start(job, errno);
    pid_t supervisor = getpid(), child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getpgrp() != group) /* the supervisor has left it by the time of a replacement */
            setpgid(0, group);
        if (getppid() == supervisor)
            become_rank(job, local_rank, outputs);
        error = errno;
        _exit(write(report[1], &error, sizeof error) < 0 ? CLI_FAILED : CANNOT_EXECUTE);
    }
    if (child < 0)
        error = errno;
    close(report[1]);
    bool failed = child < 0 || read(report[0], &error, sizeof error) > 0;
    close(report[0]);
    if (failed)
        return explain_failed_start(job, error);
    *pid = child;
    return 0;
}

static bool descends_from(pid_t pid, pid_t ancestor) {
    do
        gs_process_state(pid, &pid);
    while (pid > 1 && pid != ancestor);
    return pid == ancestor;
}

/* If /proc is that of another PID namespace, its numbers would name the wrong processes. */
static bool proc_is_ours(void) {
    char text[16] = "";
    int pid;
    return readlink("/proc/self", text, sizeof text - 1) > 0 &&
           gs_parse_integer(text, 1, INT_MAX, &pid) && pid == getpid();
}

bool run_is_stopped(pid_t pid) {
    return proc_is_ours() && gs_process_state(pid, &(pid_t){0}) == 'T';
}

void run_signal_descendants(int number, pid_t spared) {
    DIR *processes = proc_is_ours() ? opendir("/proc") : NULL;
    if (!processes)
        return;
    for (struct dirent *entry; (entry = readdir(processes));) {
        int pid;
        if (gs_parse_integer(entry->d_name, 1, INT_MAX, &pid) && descends_from(pid, getpid()) &&
            (!spared || getpgid(pid) != spared))
            kill(pid, number);
    }
    closedir(processes);
}

void run_kill_descendants(void) {
    /* Descendants may fork meanwhile, so this goes on until there is no child left to wait for. */
    for (double deadline = gs_now() + KILL_TIMEOUT_S; gs_now() < deadline;) {
        pid_t reaped = waitpid(-1, NULL, WNOHANG);
        if (reaped < 0)
            return;
        if (reaped == 0) {
            run_signal_descendants(SIGKILL, 0);
            gs_sleep(0.01);
        }
    }
    cli_say("some of the job's processes are still there %d s after SIGKILL", KILL_TIMEOUT_S);
}

bool run_take_pending(int number, siginfo_t *info) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    return sigtimedwait(&set, info, &(struct timespec){0}) == number;
}

/* ---- Ranks ----------------------------------------------------------------------------------- */

static const double notice_limit_s = 0.1;

bool run_notices_open(run_notices *notices) {
    if (getentropy(&notices->name, sizeof notices->name) != 0)
        return false;
    notices->name |= 1;
    notices->listener = gs_listen_local(notices->name);
    return notices->listener >= 0;
}

bool run_notices_next(run_notices *notices, const run_job *job, gs_notice *notice) {
    for (int caller; notices->listener >= 0 && (caller = gs_accept(notices->listener)) >= 0;) {
        gs_wait wait = gs_wait_start(notice_limit_s, NULL);
        pid_t sender = 0;
        bool is_valid = gs_socket_is_same_user(caller, &sender) &&
                        gs_socket_receive(caller, notice, sizeof *notice, &wait) &&
                        notice->local_rank >= 0 && notice->local_rank < job->ranks;
        if (is_valid && notice->pid == 0)
            notice->pid = sender;
        if (is_valid && notice->kind == GS_NOTICE_VIEW)
            gs_watcher_read_view(&notices->watcher, job->backup, caller, &wait);
        gs_socket_close(&caller);
        if (is_valid)
            return true;
    }
    return false;
}

void run_notices_close(run_notices *notices, const run_job *job, bool has_finished) {
    while (run_notices_next(notices, job, &(gs_notice){0}))
        continue;
    gs_socket_close(&notices->listener);
    gs_watcher_close(notices->watcher, has_finished);
}

/* Until the job has run, a replacement keeps a switch that the user has set. */
static void describe_start(const run_rank *rank, int local_rank, const run_notices *notices) {
    char text[64];
    snprintf(text, sizeof text, "%" PRIu64 ":%d", notices->name, local_rank);
    setenv(GS_SUPERVISOR_VARIABLE, text, 1);
    if (rank->is_lost)
        setenv(GS_REPLACEMENT_VARIABLE,
               notices->job_has_run ? GS_REPLACES_MEMBER : GS_REPLACES_STARTER,
               notices->job_has_run);
}

/* A signal to the group that came before a rank existed is still pending in the supervisor. */
int run_rank_start(run_rank *rank, const run_job *job, int local_rank, pid_t group,
                   const run_notices *notices) {
    if (notices->listener >= 0)
        describe_start(rank, local_rank, notices);
    sigset_t missed;
    sigpending(&missed);
    int status = start_rank(job, local_rank, group, rank->outputs, &rank->pid);
    if (status != 0) {
        run_explain_script(job->program);
        return status;
    }
    *rank = (run_rank){rank->pid, .is_outside = rank->is_lost,
                       .outputs = {rank->outputs[0], rank->outputs[1]}};
    for (int number = 1; number < NSIG; number++)
        if (run_stops_job(number) && sigismember(&missed, number))
            kill(rank->pid, number);
    return 0;
}

bool run_rank_kill_frozen(run_rank *rank, pid_t process) {
    if (!rank->pid ||
        (process != rank->pid && !(proc_is_ours() && descends_from(process, rank->pid))))
        return false;
    kill(process, SIGKILL);
    kill(rank->pid, SIGKILL);
    return true;
}

bool run_rank_is_stopped(const run_rank *rank) {
    bool has_member = rank->member && descends_from(rank->member, rank->pid) &&
                      gs_process_state(rank->member, &(pid_t){0}) != 'Z';
    return run_is_stopped(has_member ? rank->member : rank->pid);
}

void run_rank_close_outputs(run_rank *rank) {
    for (int stream = 0; stream < 2; stream++) {
        if (rank->outputs[stream] >= 0)
            close(rank->outputs[stream]);
        rank->outputs[stream] = -1;
    }
}
