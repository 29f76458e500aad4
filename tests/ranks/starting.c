/* Jobs that cannot start. Every rank that did start says why. */
#include "harness/suite.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

static gradsync_status join_together(void) {
    prepare_device();
    meet();
    me.config.timeout_s = 2;
    double start = now();
    gradsync_status status = join();
    CHECK_AT_MOST(now() - start, PROMPT_S);
    CHECK(!me.group);
    return status;
}

RANK_TEST(starting, a_rank_that_never_starts_is_named, .ranks = {3}, .variants = 2,
          .joins_itself = true) {
    if (me.rank == (me.variant ? 0 : 2))
        meet();
    else
        FAILS(join_together(), GRADSYNC_ERR_TIMEOUT, me.variant ? "rank 0" : "rank 2");
}

RANK_TEST(starting, two_processes_claim_one_rank, .ranks = {3}, .joins_itself = true) {
    set_number("RANK", me.rank > 0);
    BREAKS(join_together(), "rank 1", "two|twice|already|second");
}

RANK_TEST(starting, sizes_disagree, .ranks = {2}, .joins_itself = true) {
    set_number("WORLD_SIZE", me.rank ? 7 : 2);
    set_number("LOCAL_WORLD_SIZE", me.rank ? 7 : 2);
    FAILS(join_together(), GRADSYNC_ERR_MISMATCH, "rank 0 has 2", "rank 1 has 7");
}

RANK_TEST(starting, one_ranks_allocation_fails_at_commit, .ranks = {3}) {
    model net = DRAFT(DEFAULTS, F32(100));
    if (me.rank == 1)
        fail_heap_allocation(available_usage().heap_allocations + 1);
    meet();
    double start = now();
    FAILS(gradsync_reducer_commit(net.reducer),
          me.rank == 1 ? GRADSYNC_ERR_MEMORY : GRADSYNC_ERR_PEER, "rank 1", "memory");
    CHECK_AT_MOST(now() - start, PROMPT_S);
    SAME_ERROR_ON_ALL_RANKS();
}

static void step_or_blame_shared_memory(void) {
    gradsync_status status = join();
    if (status != GRADSYNC_OK) {
        BREAKS(status, "/dev/shm", "--shm-size");
        return;
    }
    GOOD_STEP(MODEL(DEFAULTS, F32(300000)), 1);
}

/* Less than any container gives, so that a small model is enough to outgrow it. */
static bool shrink_own_shared_memory(void) {
    return unshare(CLONE_NEWNS) == 0 && mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
           mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=1m") == 0;
}

/* Host only: the real NCCL needs more of /dev/shm than this, and asks for it after joining. */
Test(host_starting, a_small_dev_shm_never_brings_a_bus_error) {
    pid_t parent_of_ranks = fork();
    if (parent_of_ranks == 0) {
        job plan = {.run = step_or_blame_shared_memory, .ranks = {2}, .joins_itself = true};
        _exit(shrink_own_shared_memory() ? (int)run_job(plan).end : JOB_SKIPPED);
    }
    int status = 0;
    cr_assert(waitpid(parent_of_ranks, &status, 0) == parent_of_ranks && WIFEXITED(status));
    if (WEXITSTATUS(status) == JOB_SKIPPED)
        cr_skip_test("a mount namespace needs privileges");
    cr_assert(WEXITSTATUS(status) == JOB_PASSED);
}

RANK_TEST(starting, only_one_rank_is_profiled, .ranks = {2}, .joins_itself = true) {
    set_number("GRADSYNC_PROFILE", me.rank);
    FAILS(join(), GRADSYNC_ERR_MISMATCH, "GRADSYNC_PROFILE", "rank 0", "rank 1");
}
