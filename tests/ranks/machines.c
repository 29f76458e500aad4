#include "machines.h"

#include <fcntl.h>
#include <ftw.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/wait.h>
#include <unistd.h>

static int machines[MACHINES];

__attribute__((format(printf, 1, 2))) static bool run_ip(const char *format, ...) {
    char command[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    return system(command) == 0; /* NOLINT(cert-env33-c): the commands are this file's own */
}

bool make_machines(void) {
    if (unshare(CLONE_NEWNET) || !run_ip("ip link add fabric up type bridge && ip link set lo up"))
        return false;
    int centre = open("/proc/self/ns/net", O_RDONLY);
    for (int machine = 0; machine < MACHINES; machine++) {
        if (unshare(CLONE_NEWNET) ||
            (machines[machine] = open("/proc/self/ns/net", O_RDONLY)) < 0 ||
            !run_ip("ip link add eth0 type veth peer name link%d netns /proc/%d/fd/%d", machine,
                    getpid(), centre) ||
            !run_ip("ip address add 198.51.100.1%d/24 dev eth0 && ip link set eth0 up && "
                    "ip link set lo up",
                    machine) ||
            setns(centre, CLONE_NEWNET) || !run_ip("ip link set link%d up master fabric", machine))
            return false;
    }
    return true;
}

void move_to_machine(int machine) {
    CHECK(setns(machines[machine], CLONE_NEWNET) == 0);
    setenv("MASTER_ADDR", "198.51.100.10", true);
    setenv("GRADSYNC_TOKEN", "soak", true);
    setenv("NCCL_SOCKET_IFNAME", "eth0", true);
    unsetenv("LOCAL_WORLD_SIZE");
}

bool set_link(int machine, bool is_up) {
    return run_ip("ip link set link%d %s", machine, is_up ? "master fabric" : "nomaster");
}

static int remove_file(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

void remove_tree(const char *directory) {
    CHECK(nftw(directory, remove_file, 4, FTW_DEPTH | FTW_PHYS) == 0);
}

void pass_on_machines(job plan) {
    int status = 0;
    plan.joins_itself = true;
    pid_t parent_of_ranks = fork();
    if (parent_of_ranks == 0)
        _exit(make_machines() ? (int)run_job(plan).end : JOB_SKIPPED);
    cr_assert(waitpid(parent_of_ranks, &status, 0) == parent_of_ranks && WIFEXITED(status));
    if (WEXITSTATUS(status) == JOB_SKIPPED)
        cr_skip_test("network namespaces need root and iproute2");
    cr_assert(WEXITSTATUS(status) == JOB_PASSED, "the job failed; its ranks' logs are above");
}
