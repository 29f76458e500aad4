/* Checkpoint files on a disk that is full, slow or failing, and ranks that die while they save. */
#include "checkpoint_fixture.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

TestSuite(checkpoint_faults, .init = enter_directory, .fini = remove_directory);

/* The disk as the library sees it in this process. */
static struct {
    _Atomic int calls;
    int fails_at; /* the call with this number, counting from 1 */
    bool kills;   /* that call kills the rank, instead of giving an error */
    bool lacks_nameless_files;
    double delay_s;
    char steps[64]; /* a letter for each call that makes the file last */
} disk;

static bool disk_works(const char *step) {
    if (disk.delay_s > 0)
        sleep_for(disk.delay_s);
    if (*step)
        strncat(disk.steps, step, sizeof disk.steps - 1 - strlen(disk.steps));
    if (++disk.calls != disk.fails_at)
        return true;
    if (disk.kills)
        lose_rank(SIGKILL, 0);
    errno = ENOSPC;
    return false;
}

static ssize_t fake_pread(int file, void *bytes, size_t count, off_t at) {
    return disk_works("") ? pread(file, bytes, count, at) : -1;
}

static ssize_t fake_pwrite(int file, const void *bytes, size_t count, off_t at) {
    return disk_works("") ? pwrite(file, bytes, count, at) : -1;
}

static int fake_sync_file_range(int file, off_t at, off_t count, unsigned flags) {
    return disk_works("") ? sync_file_range(file, at, count, flags) : -1;
}

static int fake_fsync(int file) {
    struct stat status;
    CHECK(fstat(file, &status) == 0);
    return disk_works(S_ISDIR(status.st_mode) ? "D" : "F") ? 0 : -1;
}

static int fake_renameat(int from, const char *old_name, int to, const char *new_name) {
    return disk_works("R") ? renameat(from, old_name, to, new_name) : -1;
}

static int fake_openat(int directory, const char *name, int flags, mode_t mode) {
    errno = EOPNOTSUPP;
    bool is_refused = disk.lacks_nameless_files && (flags & O_TMPFILE) == O_TMPFILE;
    return is_refused ? -1 : openat(directory, name, flags, mode);
}

static void use_fake_disk(void) {
#define FAKE(name) replace_import(#name, (void (*)(void))fake_##name)
    FAKE(pread);
    FAKE(pwrite);
    FAKE(sync_file_range);
    FAKE(fsync);
    FAKE(renameat);
    FAKE(openat);
}

static training_state two_tensors(uint64_t key) {
    const gradsync_tensor tensors[] = {TENSOR("whole", .count = 40000),
                                       TENSOR("shards", .count = 80000, .sharded = true)};
    return new_state(tensors, 2, key);
}

static void check_file_holds(training_state state, uint64_t key) {
    fill_state(state, 9);
    OK(load_state(state, PATH));
    CHECK_STATE(state, key);
}

RANK_TEST(checkpoint_faults, a_full_disk_at_any_call_leaves_the_old_file, .ranks = {2},
          .variants = 2) {
    training_state state = two_tensors(1);
    use_fake_disk();
    disk.lacks_nameless_files = me.variant;
    OK(save_state(state, PATH));
    CHECK_THAT(strcmp(disk.steps, me.rank == 0 ? "FRD" : "") == 0, "steps: %s", disk.steps);
    double calls = disk.calls;
    OK(gradsync_all_reduce_scalars(me.group, &calls, 1, GRADSYNC_MAX));
    CHECK(calls >= 8);
    for (int call = 1; call <= calls; call++) {
        describe_case("call %d", call);
        fill_state(state, 2);
        disk.fails_at = disk.calls + call;
        FAILS(save_state(state, PATH), GRADSYNC_ERR_FILE, PATH, "no space",
              call == calls ? "is in place" : " ");
        SAME_ERROR_ON_ALL_RANKS();
        check_file_holds(state, call == calls ? 2 : 1);
        CHECK(me.rank > 0 || files_in_directory() == 1);
    }
}

RANK_TEST(checkpoint_faults, a_file_size_limit_raises_no_signal, .ranks = {2}) {
    training_state state = two_tensors(1);
    struct rlimit old;
    OK(save_state(state, PATH));
    fill_state(state, 2);
    CHECK(getrlimit(RLIMIT_FSIZE, &old) == 0);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){200000, old.rlim_max}) == 0);
    FAILS(save_state(state, PATH), GRADSYNC_ERR_FILE, "ulimit -f");
    CHECK(setrlimit(RLIMIT_FSIZE, &old) == 0);
    check_file_holds(state, 1);
    CHECK_EQ(files_in_directory(), 1);
}

static void save_old_file(void) {
    OK(save_state(two_tensors(1), PATH));
}

static void check_old_file(void) {
    check_file_holds(two_tensors(9), 1);
}

/* With 0 the other rank dies, before it has sent its shard. */
static void die_while_saving(void) {
    training_state state = two_tensors(2);
    use_fake_disk();
    disk.kills = true;
    disk.fails_at = *(const int *)me.input;

    if (disk.fails_at == 0 && me.rank == 1)
        lose_rank(SIGKILL, 0);
    BREAKS(save_state(state, PATH), disk.fails_at ? "rank 0" : "rank 1");
}

/* The calls are four writes, a flush, an fsync and the rename. */
Test(checkpoint_faults, a_kill_at_any_call_leaves_the_old_file) {
    const int rename_call = 7;
    job helper = {.run = save_old_file, .ranks = {2}, .memory = host_memory};
    pass_job(helper);
    for (int call = 0; call <= rename_call; call++) {
        pass_job((job){.run = die_while_saving, .ranks = {2}, .input = &call});
        helper.run = check_old_file;
        pass_job(helper);
        cr_assert_eq(files_in_directory(), call == rename_call ? 2 : 1, "call %d", call);
    }
    helper.run = save_old_file;
    pass_job(helper);
    cr_assert_eq(files_in_directory(), 1);
}

RANK_TEST(checkpoint_faults, a_read_error_changes_nothing_or_fails_the_group, .ranks = {2}) {
    training_state state = two_tensors(1);
    OK(save_state(state, PATH));
    fill_state(state, 2);
    use_fake_disk();
    /* Two reads of the header and three of the tensors come before the second pass. */
    for (int call = 1; call <= 5; call++) {
        disk.fails_at = disk.calls + call;
        FAILS(load_state(state, PATH), GRADSYNC_ERR_FILE, call > 2 ? "tensor" : "reading");
        CHECK_STATE(state, 2);
    }
    disk.fails_at = disk.calls + 7;
    BREAKS(load_state(state, PATH), "partly loaded", "\"shards\"");
}

/* Each pass over the file takes longer than the timeout. */
RANK_TEST(checkpoint_faults, a_slow_disk_times_nobody_out, .ranks = {2}) {
    static char names[32][8];
    gradsync_tensor tensors[COUNT_OF(names)];
    for (size_t id = 0; id < COUNT_OF(names); id++) {
        snprintf(names[id], sizeof *names, "%zu", id);
        tensors[id] = TENSOR(names[id], .count = 32768, .sharded = id == COUNT_OF(names) - 1);
    }
    training_state state = new_state(tensors, COUNT_OF(names), 1);
    use_fake_disk();
    disk.delay_s = 0.05;
    meet();
    OK(gradsync_set_timeout(me.group, plus_connecting(1.3)));
    OK(save_state(state, PATH));
    check_file_holds(state, 1);
}

RANK_TEST(checkpoint_faults, a_failed_allocation_ends_every_ranks_call, .ranks = {2},
          .variants = 2) {
    training_state state = two_tensors(1);
    OK(save_state(state, PATH));
    uint64_t before = available_usage().heap_allocations;
    OK((me.variant ? load_state : save_state)(state, PATH));
    uint64_t after = available_usage().heap_allocations;
    if (me.rank == 0)
        fail_heap_allocation(after + (after - before));
    FAILS((me.variant ? load_state : save_state)(state, PATH),
          me.rank == 0 ? GRADSYNC_ERR_MEMORY : GRADSYNC_ERR_PEER, "rank 0", "memory");
    CHECK_EQ(files_in_directory(), 1);
}

static bool has_written_twice(void *context) {
    (void)context;
    return disk.calls >= 2;
}

/* A single rank never waits, so nothing else would ask. */
RANK_TEST(checkpoint_faults, an_interrupt_ends_a_save, .ranks = {1}, .joins_itself = true) {
    me.config.interrupted = has_written_twice;
    OK(join());
    training_state state = mixed_state(40000, 1);
    use_fake_disk();
    disk.delay_s = 0.1;
    FAILS(save_state(state, PATH), GRADSYNC_ERR_ABORTED, "interrupt");
    CHECK_EQ(files_in_directory(), 0);
}

static int prints;

static int print_and_sync(int descriptor) {
    prints++;
    CHECK(write(STDOUT_FILENO, "loss 0.5\n", 9) < 0);
    CHECK(fcntl(STDOUT_FILENO, F_GETFD) < 0);
    return fsync(descriptor);
}

/* A CUDA group of several ranks would fill the closed descriptor by itself. */
RANK_TEST(checkpoint_faults, a_closed_standard_output_does_not_become_the_file, .ranks = {1},
          .joins_itself = true) {
    OK(join());
    training_state state = mixed_state(100, 1);
    replace_import("fsync", (void (*)(void))print_and_sync);
    int output = dup(STDOUT_FILENO);
    close(STDOUT_FILENO);
    OK(save_state(state, PATH));
    dup2(output, STDOUT_FILENO);
    CHECK(prints > 0);
    fill_state(state, 2);
    OK(load_state(state, PATH));
    CHECK_STATE(state, 1);
}
