/* The interface that NCCL is told to listen on. gpusim itself defaults to loopback, so these tests
 * read the variable as NCCL would. */
#include "harness/suite.h"

#include <sys/mman.h>
#include <unistd.h>

static const char variable[] = "NCCL_SOCKET_IFNAME";

static bool is_told(const char *interface) {
    const char *value = getenv(variable);
    return interface ? value && strcmp(value, interface) == 0 : !value;
}

static void forget_interface(void) {
    unsetenv(variable);
    setenv("NCCL_CONF_FILE", "/dev/null", true);
}

static void become_open_mpi(void) {
    set_number("OMPI_COMM_WORLD_RANK", me.rank);
    set_number("OMPI_COMM_WORLD_SIZE", me.size);
    set_number("OMPI_COMM_WORLD_LOCAL_SIZE", me.size);
    setenv("GRADSYNC_LAUNCHER", "openmpi", true);
}

/* The variants: torchrun, Open MPI, a launcher that does not count machines, and min_workers. */
RANK_TEST(gpusim_interface, one_machine_stays_on_loopback, .ranks = {2}, .variants = 4,
          .joins_itself = true) {
    forget_interface();
    if (me.variant == 1)
        become_open_mpi();
    if (me.variant == 2) {
        unsetenv("LOCAL_WORLD_SIZE");
        setenv("MASTER_ADDR", "localhost", true);
    }
    me.config.min_workers = me.variant == 3;
    OK(join());
    CHECK(is_told("lo"));
    OK(gradsync_barrier(me.group));
}

RANK_TEST(gpusim_interface, so_do_threads_without_a_launcher, .ranks = {1}, .joins_itself = true) {
    gradsync_group *groups[2];
    forget_interface();
    setenv(variable, "", true);
    setenv("GRADSYNC_LAUNCHER", "none", true);
    OK(gradsync_group_for_threads(2, NULL, groups));
    CHECK(is_told("lo"));
    gradsync_group_destroy(groups[0]);
    gradsync_group_destroy(groups[1]);
}

RANK_TEST(gpusim_interface, the_users_choice_wins, .ranks = {2}, .variants = 2,
          .joins_itself = true) {
    char path[64];
    int file = memfd_create("nccl.conf", 0);
    dprintf(file, "# NCCL's own settings\nNCCL_DEBUG=WARN\n%s==lo\n", variable);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    forget_interface();
    setenv(me.variant ? "NCCL_CONF_FILE" : variable, me.variant ? path : "=lo", true);
    OK(join());
    CHECK(is_told(me.variant ? NULL : "=lo"));
    close(file);
}

/* The variants: the launcher counts this machine's ranks, or only the job's. */
RANK_TEST(gpusim_interface, a_local_group_of_a_larger_job_changes_nothing, .ranks = {1},
          .variants = 2, .joins_itself = true) {
    forget_interface();
    set_number("WORLD_SIZE", 4);
    setenv("MASTER_ADDR", "first.invalid", true);
    if (me.variant)
        unsetenv("LOCAL_WORLD_SIZE");
    me.config.no_passthrough = true;
    OK(gradsync_group_local(&me.config, &me.group));
    CHECK(is_told(NULL));
}
