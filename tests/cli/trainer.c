/* A rank for the tests to launch. Each mode puts the process into a state that real programs reach.
 *
 * usage: trainer signals | trainer locale MEMORY | trainer log MEMORY STATE */
#include "base/log.h"
#include "base/system.h"
#include "cli/measure/measure.h"

#include <fcntl.h>
#include <locale.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            dprintf(STDOUT_FILENO, "line %d: %s; %s\n", __LINE__, #condition,                      \
                    gradsync_last_error());                                                        \
            _Exit(1);                                                                              \
        }                                                                                          \
    } while (0)

static int create_rank_file(const char *kind) {
    char path[64];
    snprintf(path, sizeof path, "%s%s", kind, getenv("RANK"));
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
    CHECK(file >= 0);
    return file;
}

/* Lists the signals that arrive in signalsRANK, until SIGRTMAX does. The files parentRANK and
 * rankRANK get the process ids once the rank is listening. */
static void list_signals(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    int list = create_rank_file("signals");
    dprintf(create_rank_file("parent"), "%d\n", getppid());
    dprintf(create_rank_file("rank"), "%d\n", getpid());
    for (int number; (number = sigwaitinfo(&all, NULL)) != SIGRTMAX;)
        if (number > 0 && number != SIGCONT)
            dprintf(list, "%d\n", number);
}

static void join(const char *memory, cli_member *member) {
    int kind = strcmp(memory, "cuda") == 0 ? GRADSYNC_MEMORY_CUDA : GRADSYNC_MEMORY_HOST;
    CHECK(cli_member_open(kind, (gradsync_group_config){0}, member) == GRADSYNC_OK);
}

/* Takes a clipped step with the environment's number format, and prints a refusal's message. */
static void step_in_locale(const char *memory) {
    CHECK(setlocale(LC_NUMERIC, ""));
    cli_member member;
    cli_layout layout;
    cli_workload work;
    cli_case step;
    cli_sample sample;
    gradsync_reducer_config config = {.struct_size = sizeof config};
    join(memory, &member);
    cli_layout_uniform(2, 100, GRADSYNC_F32, &layout);
    CHECK(cli_workload_create(&member, &layout, false, &work) == GRADSYNC_OK);
    CHECK(cli_case_find(cli_methods, "clip", &step));
    CHECK(cli_case_prepare(&step, &work, &config) == GRADSYNC_OK);
    CHECK(cli_case_measure(&step, 1, &sample) == GRADSYNC_OK && sample.wrong == 0);
    CHECK(gradsync_set_timeout(member.group, -0.5) == GRADSYNC_ERR_ARGUMENT);
    printf("rank %d writes %.1f; %s\n", member.rank, 0.5, gradsync_last_error());
    cli_case_destroy(&step);
    cli_workload_destroy(&work);
    cli_layout_free(&layout);
    cli_member_close(&member);
}

static void *hold_stdio_lock(void *unused) {
    flockfile(stderr);
    return unused;
}

/* The limit never exceeds the hard one. */
static void limit_file_size(rlim_t bytes) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_FSIZE, &limit) == 0);
    limit.rlim_cur = bytes < limit.rlim_max ? bytes : limit.rlim_max;
    CHECK(setrlimit(RLIMIT_FSIZE, &limit) == 0);
}

static void break_standard_error(const char *state) {
    int ends[2];
    pthread_t thread;
    CHECK(pipe2(ends, O_NONBLOCK) == 0);
    if (strcmp(state, "full-pipe") == 0) {
        while (write(ends[1], "x", 1) == 1)
            continue;
        CHECK(fcntl(ends[1], F_SETFL, 0) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    } else if (strcmp(state, "no-reader") == 0) {
        CHECK(close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    } else if (strcmp(state, "closed") == 0) {
        close(STDERR_FILENO);
    } else if (strcmp(state, "file-limit") == 0) {
        limit_file_size(0);
    } else {
        CHECK(strcmp(state, "locked") == 0);
        CHECK(pthread_create(&thread, NULL, hold_stdio_lock, NULL) == 0);
        pthread_join(thread, NULL);
    }
}

/* Rank 1 aborts, which rank 0 logs to a broken standard error, and must still return. */
static void log_to_broken_stream(const char *memory, const char *state) {
    cli_member member;
    join(memory, &member);
    if (member.rank == 0)
        break_standard_error(state);
    gradsync_status status = gradsync_barrier(member.group);
    if (member.rank == 1)
        gradsync_group_abort(member.group, "on purpose");
    if (status == GRADSYNC_OK)
        status = gradsync_barrier(member.group);
    CHECK(status != GRADSYNC_OK && strstr(gradsync_last_error(), "on purpose"));
    gs_log(GS_LOG_ERROR, member.rank, "a line from the calling thread");
    cli_member_close(&member);
    limit_file_size(RLIM_INFINITY); /* a build for coverage writes files at exit */
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "signals") == 0) {
        list_signals();
    } else if (argc == 3 && strcmp(argv[1], "locale") == 0) {
        step_in_locale(argv[2]);
    } else {
        CHECK(argc == 4 && strcmp(argv[1], "log") == 0);
        log_to_broken_stream(argv[2], argv[3]);
    }
    return 0;
}
