/* A rank of a job that recovers, which the tests steer through files in its directory.
 *
 * It writes its process id to rankRANK when it starts, and to ofN-RANK whenever it is one of N. It
 * waits while hold-start exists, and before its first recovery while hold-recover does. The job
 * ends once `stop` exists. MACHINE replaces its host name, and GRADIENT what it adds to each step's
 * maximum. With RESTORES it says that it has loaded its state. SIGUSR1 makes it leave the job, and
 * exit with 0. At the end it writes endedRANK and waits while hold-endRANK exists. It does the same
 * with closedRANK and hold-exitRANK once it has destroyed its group.
 *
 * With STEPS a reducer steps too. The rank then waits before step 6 while hold-stepRANK exists, and
 * with SLOW it takes its time before each. With PAIRS two ranks meet before each step, unless one
 * has OMITS_BARRIER. With HIDES it cannot share its status page. */
#include "base/system.h"
#include "cli/measure/measure.h"
#include "control/status.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#define REPLACES_LIBC __attribute__((visibility("default")))

static const char *variable(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

static void wait_while(const char *path) {
    while (access(path, F_OK) == 0)
        gs_sleep(0.01);
}

REPLACES_LIBC int gethostname(char *name, size_t len) {
    struct utsname real;
    if (uname(&real) != 0)
        return -1;
    snprintf(name, len, "%s", variable("MACHINE", real.nodename));
    return 0;
}

REPLACES_LIBC int fsync(int fd) {
    wait_while("hold-storage");
    return (int)syscall(SYS_fsync, fd);
}

REPLACES_LIBC int memfd_create(const char *name, unsigned flags) {
    if (getenv("HIDES") && strcmp(name, GS_STATUS_PAGE_NAME) == 0)
        return -1;
    return (int)syscall(SYS_memfd_create, name, flags);
}

static volatile sig_atomic_t must_leave;

static void note_request(int number) {
    (void)number;
    must_leave = true;
}

static void check(gradsync_status status) {
    if (status == GRADSYNC_OK)
        return;
    printf("%s: %s\n", gradsync_status_name(status), gradsync_last_error());
    exit(EXIT_FAILURE);
}

static void record_pid(const char *kind) {
    char path[64];
    snprintf(path, sizeof path, "%s%s", kind, variable("RANK", "0"));
    FILE *file = fopen(path, "w");
    if (!file || fprintf(file, "%d\n", getpid()) < 0 || fclose(file) != 0)
        exit(EXIT_FAILURE);
}

static void pause_at(const char *kind, const char *hold) {
    char path[64];
    snprintf(path, sizeof path, "%s%s", hold, variable("RANK", "0"));
    record_pid(kind);
    wait_while(path);
}

static void recover(const cli_member *member, const gradsync_tensor *state) {
    char kind[32];
    check(gradsync_group_recover(member->group, state, 1, member->stream, NULL));
    snprintf(kind, sizeof kind, "of%d-", gradsync_num_workers(member->group));
    record_pid(kind);
}

static gradsync_reducer *make_reducer(const cli_member *member, char **gradient) {
    gradsync_reducer *reducer;
    check(cli_member_allocate(member, sizeof(float), gradient));
    member->memory->clear(*gradient, sizeof(float));
    check(gradsync_reducer_create(member->group, NULL, &reducer));
    check(gradsync_reducer_add(reducer, "w", *gradient, 1, GRADSYNC_F32));
    check(gradsync_reducer_commit(reducer));
    return reducer;
}

static gradsync_status step(const cli_member *member, gradsync_reducer *reducer,
                            gradsync_group *pair) {
    static int steps;
    if (++steps == 6)
        pause_at("stepped", "hold-step");
    if (getenv("SLOW"))
        gs_sleep(0.1);
    if (pair && !getenv("OMITS_BARRIER"))
        GS_TRY(gradsync_barrier(pair));
    GS_TRY(gradsync_reducer_finish(reducer, member->stream));
    return gradsync_wait(member->group);
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGUSR1, note_request);
    record_pid("rank");
    wait_while("hold-start");
    cli_member member;
    bool on_gpu = strcmp(variable("TEST_MEMORY", "host"), "cuda") == 0;
    check(cli_member_open(on_gpu ? GRADSYNC_MEMORY_CUDA : GRADSYNC_MEMORY_HOST,
                          (gradsync_group_config){0}, &member));
    record_pid("made");
    if (getenv("RESTORES"))
        check(gradsync_group_mark_restored(member.group));
    wait_while("hold-recover");
    char *gradient = NULL;
    gradsync_reducer *reducer = getenv("STEPS") ? make_reducer(&member, &gradient) : NULL;
    double largest = 0;
    gradsync_tensor state = {sizeof state, "largest", &largest, 1, GRADSYNC_F64, .on_host = true};
    recover(&member, &state);
    gradsync_group *pair = NULL;
    if (getenv("PAIRS"))
        check(gradsync_group_split(member.group, member.rank / 2, 0, "pair", &pair));
    for (; !must_leave; gs_sleep(0.01)) {
        double values[] = {strtod(variable("GRADIENT", "1"), NULL), access("stop", F_OK) == 0};
        if ((reducer && step(&member, reducer, pair) != GRADSYNC_OK) ||
            gradsync_all_reduce_scalars(member.group, values, 2, GRADSYNC_MAX) != GRADSYNC_OK) {
            recover(&member, &state);
            continue;
        }
        largest = values[0] > largest ? values[0] : largest;
        if (values[1] > 0)
            break;
    }
    printf("rank %s ends as %d of %d with %g\n", variable("RANK", "0"), gradsync_rank(member.group),
           gradsync_num_workers(member.group), largest);
    pause_at("ended", "hold-end");
    gradsync_group_destroy(pair);
    gradsync_reducer_destroy(reducer);
    member.memory->release(gradient);
    cli_member_close(&member);
    pause_at("closed", "hold-exit");
    return EXIT_SUCCESS;
}
