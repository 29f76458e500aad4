/* Writing a snapshot as a checkpoint, while the ranks go on. */
#include "snapshot_fixture.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <unistd.h>

TestSuite(snapshot_saves, .init = enter_directory, .fini = remove_directory);

static void check_file(const char *path, size_t large, uint64_t key) {
    training_state state = present_state(large, 99);
    OK(load_state(state, path));
    CHECK_PRESENT(state, key);
}

static void check_same_files(const char *first, const char *second) {
    FILE *a = fopen(first, "r"), *b = fopen(second, "r");
    CHECK(a && b);
    for (int byte = 0; byte != EOF;)
        CHECK((byte = getc_unlocked(a)) == getc_unlocked(b));
    CHECK(fclose(a) == 0 && fclose(b) == 0);
}

RANK_TEST(snapshot_saves, the_file_is_that_of_a_blocking_save, .ranks = {1, 3}) {
    training_state state = mixed_state(LARGE, 1 + (uint64_t)me.rank);
    OK(save_state(state, "blocking"));
    OK(take_state(state));
    OK(gradsync_snapshot_save(me.group, me.rank == 0 ? PATH : NULL));
    fill_state(state, 9);
    OK(gradsync_snapshot_wait(me.group));
    check_same_files(PATH, "blocking");
    CHECK_EQ(files_in_directory(), 2);
}

/* ---- A slow disk ----------------------------------------------------------------------------- */

static struct {
    atomic_bool stalls_writes, stalls_syncs, has_stalled;
    atomic_int error;
    double delay_s;
} disk;

static void stall_while(const atomic_bool *stalls) {
    for (; *stalls; sleep_for(0.002))
        disk.has_stalled = true;
}

static ssize_t fake_pwrite(int file, const void *bytes, size_t count, off_t at) {
    stall_while(&disk.stalls_writes);
    sleep_for(disk.delay_s);
    errno = disk.error;
    return disk.error ? -1 : pwrite(file, bytes, count, at);
}

static int fake_fsync(int file) {
    (void)file;
    stall_while(&disk.stalls_syncs);
    return 0;
}

static void use_fake_disk(void) {
    replace_import("pwrite", (void (*)(void))fake_pwrite);
    replace_import("fsync", (void (*)(void))fake_fsync);
}

RANK_TEST(snapshot_saves, a_blocking_save_or_load_comes_after_it, .ranks = {1, 3}, .variants = 2) {
    use_fake_disk();
    take_key(10, 1);
    disk.delay_s = 0.02;
    OK(gradsync_snapshot_save(me.group, PATH));
    if (me.variant)
        OK(save_state(present_state(10, 2), PATH));
    check_file(PATH, 10, 1 + (uint64_t)me.variant);
    OK(gradsync_snapshot_wait(me.group));
    check_file(PATH, 10, 1 + (uint64_t)me.variant);
}

static void await_stall(void) {
    while (me.rank == 0 && !disk.has_stalled)
        sleep_for(0.002);
}

static bool lets_writes_go_on(void *polls) {
    if (*(int *)polls > 0 && --*(int *)polls == 0)
        disk.stalls_writes = false;
    return false;
}

RANK_TEST(snapshot_saves, takes_go_on_and_do_not_reach_the_file, .ranks = {2},
          .joins_itself = true) {
    static int polls;
    me.config.interrupted = lets_writes_go_on;
    me.config.interrupt_context = &polls;
    OK(join());
    use_fake_disk();
    disk.stalls_writes = disk.stalls_syncs = true;
    take_key(LARGE, 1);
    OK(gradsync_snapshot_save(me.group, PATH));
    take_key(LARGE, 2);
    /* The third take needs the first one's memory, so it waits until the writes have gone on. */
    training_state third = mixed_state(LARGE, 3);
    polls = 3;
    OK(take_state(third));
    take_key(LARGE, 4);
    CHECK_RESTORES(LARGE, 4);
    CHECK(access(PATH, F_OK) != 0);
    meet();
    disk.stalls_syncs = false;
    OK(gradsync_snapshot_wait(me.group));
    check_file(PATH, LARGE, 1);
}

RANK_TEST(snapshot_saves, a_save_may_outlast_the_timeout_while_it_makes_progress, .ranks = {2}) {
    use_fake_disk();
    disk.delay_s = 0.12;
    take_key(100, 1);
    OK(gradsync_set_timeout(me.group, 1));
    OK(gradsync_snapshot_save(me.group, PATH));
    OK(gradsync_snapshot_wait(me.group));
    check_file(PATH, 100, 1);
}

static bool is_saving(void) {
    glob_t threads;
    bool found = false;
    CHECK(glob("/proc/self/task/*/comm", 0, NULL, &threads) == 0);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char name[16];
        FILE *file = fopen(threads.gl_pathv[i], "r");
        found |= file && fgets(name, sizeof name, file) && strstr(name, "gradsync-save");
        CHECK(!file || fclose(file) == 0);
    }
    globfree(&threads);
    return found;
}

static void await_end_of_writer(void) {
    disk.stalls_syncs = false;
    while (is_saving())
        sleep_for(0.002);
}

RANK_TEST(snapshot_saves, a_disk_that_hangs_times_out_and_replaces_nothing, .ranks = {2}) {
    use_fake_disk();
    disk.stalls_syncs = true;
    take_key(100, 1);
    OK(gradsync_snapshot_save(me.group, PATH));
    await_stall();
    meet();
    OK(gradsync_set_timeout(me.group, 0.5));
    FAILS(gradsync_snapshot_wait(me.group), GRADSYNC_ERR_TIMEOUT, "rank 0", "save");
    leave();
    CHECK_WORDS(own_log(), "may not have been written");
    await_end_of_writer();
    meet();
    CHECK_EQ(files_in_directory(), 0);
}

RANK_TEST(snapshot_saves, destroying_completes_it, .ranks = {3}, .joins_itself = true) {
    OK(join());
    use_fake_disk();
    disk.delay_s = 0.02;
    take_key(100, 1);
    OK(gradsync_snapshot_save(me.group, PATH));
    CHECK(chdir("/") == 0);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%d/cwd/" PATH, getppid());
    leave();
    CHECK(access(path, F_OK) == 0);
    OK(join());
    check_file(path, 100, 1);
}

/* ---- Failures -------------------------------------------------------------------------------- */

static gradsync_status make_next_call(int kind) {
    if (kind == 0)
        return gradsync_snapshot_wait(me.group);
    return kind == 1 ? take_state(mixed_state(100, 2)) : gradsync_snapshot_save(me.group, "next");
}

RANK_TEST(snapshot_saves, the_next_call_reports_a_failure_once, .ranks = {2}) {
    take_key(100, 1);
    for (int kind = 0; kind < 3; kind++) {
        OK(gradsync_snapshot_save(me.group, "missing/file"));
        FAILS(make_next_call(kind), GRADSYNC_ERR_FILE, "missing/file", "No such file");
        SAME_ERROR_ON_ALL_RANKS();
        CHECK_RESTORES(100, 1);
        OK(gradsync_snapshot_wait(me.group));
    }
    OK(gradsync_snapshot_save(me.group, "missing/unasked"));
    leave();
    if (me.rank == 0)
        CHECK_WORDS(own_log(), "cannot save", "missing/unasked");
    CHECK_EQ(files_in_directory(), 0);
}

RANK_TEST(snapshot_saves, a_full_disk_leaves_the_old_file, .ranks = {2}) {
    OK(save_state(mixed_state(100, 1), PATH));
    use_fake_disk();
    disk.error = ENOSPC;
    take_key(100, 2);
    OK(gradsync_snapshot_save(me.group, PATH));
    CHECK_RESTORES(100, 2);
    FAILS(gradsync_snapshot_wait(me.group), GRADSYNC_ERR_FILE, PATH, "No space");
    check_file(PATH, 100, 1);
    CHECK_EQ(files_in_directory(), 1);
}

RANK_TEST(snapshot_saves, a_lost_rank_is_reported_and_the_survivors_save_again, .ranks = {3},
          .variants = 2, .joins_itself = true) {
    me.config.min_workers = 2;
    OK(join());
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    use_fake_disk();
    (void)remove(PATH);
    disk.stalls_syncs = me.rank == 0;
    take_key(LARGE, 1);
    OK(gradsync_snapshot_wait(me.group));
    OK(gradsync_snapshot_save(me.group, PATH));
    await_stall();
    meet();
    if (me.rank == me.variant)
        lose_rank(SIGKILL, 0);
    await_failure();
    disk.stalls_syncs = false;
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    FAILS(gradsync_snapshot_save(me.group, PATH), GRADSYNC_ERR_FILE, PATH, "group failed");
    CHECK(access(PATH, F_OK) != 0);
    OK(gradsync_snapshot_save(me.group, PATH));
    OK(gradsync_snapshot_wait(me.group));
    check_file(PATH, LARGE, 1);
}

static bool replace_rank_2(void) {
    if (!await_announced(2))
        return false;
    restart_rank(2);
    return true;
}

RANK_TEST(snapshot_saves, a_newcomer_waits_for_it, .ranks = {3}, .joins_itself = true,
          .supervise = replace_rank_2) {
    me.config.min_workers = 2;
    OK(join());
    if (me.restarts)
        announce();
    OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    if (!me.restarts) {
        meet();
        if (me.rank == 2)
            lose_rank(SIGKILL, 0);
        await_failure();
        OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
        use_fake_disk();
        disk.stalls_syncs = true;
        take_key(100, 1);
        OK(gradsync_snapshot_save(me.group, PATH));
        announce();
        await_announcements(3);
        for (int poll = 0; poll < 50; poll++, sleep_for(0.01))
            OK(gradsync_group_status(me.group));
        announce();
        await_announcements(5);
        disk.stalls_syncs = false;
        CHECK_EQ(await_failure(), GRADSYNC_ERR_JOINED);
        OK(gradsync_group_recover(me.group, NULL, 0, me.stream, NULL));
    }
    OK(gradsync_snapshot_wait(me.group));
    check_file(PATH, 100, 1);
}
