/* Saves that meet other writers, what killed ones leave behind, and what a file keeps when it is
 * replaced. */
#include "checkpoint_fixture.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

TestSuite(checkpoint_writers, .init = enter_directory, .fini = remove_directory);
TestSuite(host_checkpoint_writers, .init = enter_directory, .fini = remove_directory);

/* The disk as the library sees it in this process. */
static struct {
    bool lacks_nameless_files, lacks_locks;
    const char *stalls_in; /* the next call of this function first runs `meanwhile` */
    void (*meanwhile)(void);
} disk;

static void enter(const char *function) {
    if (!disk.stalls_in || strcmp(disk.stalls_in, function) != 0)
        return;
    disk.stalls_in = NULL;
    disk.meanwhile();
}

static int fake_openat(int directory, const char *name, int flags, mode_t mode) {
    enter("openat");
    errno = EOPNOTSUPP;
    bool is_refused = disk.lacks_nameless_files && (flags & O_TMPFILE) == O_TMPFILE;
    return is_refused ? -1 : openat(directory, name, flags, mode);
}

static int fake_flock(int file, int operation) {
    enter("flock");
    errno = ENOSYS;
    return disk.lacks_locks ? -1 : flock(file, operation);
}

static ssize_t fake_pwrite(int file, const void *bytes, size_t count, off_t at) {
    enter("pwrite");
    return pwrite(file, bytes, count, at);
}

static int fake_fsync(int file) {
    (void)file;
    enter("fsync");
    return 0;
}

static int fake_linkat(int from, const char *old_name, int to, const char *new_name, int flags) {
    enter("linkat");
    return linkat(from, old_name, to, new_name, flags);
}

static int fake_renameat(int from, const char *old_name, int to, const char *new_name) {
    enter("renameat");
    return renameat(from, old_name, to, new_name);
}

static void use_fake_disk(bool lacks_nameless_files) {
#define FAKE(name) replace_import(#name, (void (*)(void))fake_##name)
    FAKE(openat);
    FAKE(flock);
    FAKE(pwrite);
    FAKE(fsync);
    FAKE(linkat);
    FAKE(renameat);
    disk.lacks_nameless_files = lacks_nameless_files;
}

static void stall(const char *function, void (*meanwhile)(void)) {
    disk.stalls_in = function;
    disk.meanwhile = meanwhile;
}

static gradsync_status save_step(gradsync_group *group, const char *path, int64_t step) {
    return gradsync_checkpoint_save(
        group, path, &TENSOR("step", &step, 1, GRADSYNC_I64, .on_host = true), 1, NULL);
}

static gradsync_group *other_job(void) {
    gradsync_group *group;
    OK(gradsync_group_local(
        &(gradsync_group_config){sizeof(gradsync_group_config), .memory = GRADSYNC_MEMORY_HOST},
        &group));
    return group;
}

static void save_in_other_job(const char *path, int64_t step) {
    gradsync_group *group = other_job();
    OK(save_step(group, path, step));
    gradsync_group_destroy(group);
}

static int64_t step_in(const char *path) {
    gradsync_group *group = other_job();
    int64_t step = -1;
    OK(gradsync_checkpoint_load(group, path, &TENSOR("step", &step, 1, GRADSYNC_I64), 1, NULL));
    gradsync_group_destroy(group);
    return step;
}

/* ---- A rank that was left out ---------------------------------------------------------------- */

static const struct {
    const char *function;
    bool lacks_nameless_files;
} stalls[] = {{"pwrite", false}, {"fsync", false}, {"renameat", false},
              {"pwrite", true},  {"fsync", true},  {"renameat", true},
              {"linkat", false}, {"openat", true}, {"openat", false}};

enum {
    STALLS_OF_A_BEGUN_SAVE = 7
};

static bool rank_0_has_stalled(void *context) {
    (void)context;
    return me.rank == 1 && access("stalled", F_OK) == 0;
}

static void wait_for_newer_save(void) {
    CHECK(mkdir("stalled", 0700) == 0);
    await_announcements(1);
    CHECK(rmdir("stalled") == 0);
}

/* The interrupt stands for the timeout, and another job for the ranks that go on. */
RANK_TEST(checkpoint_writers, a_rank_that_was_given_up_replaces_no_newer_file, .ranks = {2},
          .variants = COUNT_OF(stalls), .joins_itself = true) {
    me.config.interrupted = rank_0_has_stalled;
    OK(join());
    use_fake_disk(stalls[me.variant].lacks_nameless_files);
    if (me.rank == 0)
        stall(stalls[me.variant].function, wait_for_newer_save);
    BREAKS(save_step(me.group, PATH, 20), "interrupt");
    if (me.rank == 1) {
        save_in_other_job(PATH, 100);
        announce();
    }
    meet();
    CHECK_EQ(step_in(PATH), 100);
    CHECK_EQ(files_in_directory(), 1);
}

static void freeze(void) {
    announce();
    await_announcements(3);
}

static bool freeze_rank_0(void) {
    if (!await_announced(1))
        return false;
    stop_rank(0);
    announce_to_ranks();
    bool has_saved = await_announced(3);
    continue_rank(0);
    return has_saved;
}

RANK_TEST(host_checkpoint_writers, a_frozen_rank_0_wakes_in_its_save_after_a_recovery, .ranks = {3},
          .joins_itself = true, .supervise = freeze_rank_0) {
    int64_t step = 20;
    gradsync_tensor kept = TENSOR("step", &step, 1, GRADSYNC_I64);
    me.config.min_workers = 2;
    OK(join());
    OK(gradsync_group_recover(me.group, &kept, 1, NULL, NULL));
    use_fake_disk(false);
    if (me.rank == 0)
        stall("fsync", freeze);
    meet();
    OK(gradsync_set_timeout(me.group, 1));
    CHECK(gradsync_is_failure(save_step(me.group, PATH, 20)));
    if (me.rank > 0) {
        OK(gradsync_group_recover(me.group, &kept, 1, NULL, NULL));
        OK(save_step(me.group, PATH, 100));
    }
    if (me.rank == 1)
        announce();
    meet();
    CHECK_EQ(step_in(PATH), 100);
}

/* ---- A second writer ------------------------------------------------------------------------- */

static void save_newer(void) {
    sleep_for(0.02); /* more than a tick of the file system's clock */
    save_in_other_job(PATH, 100);
}

RANK_TEST(host_checkpoint_writers, a_save_that_a_later_one_overtakes_is_refused, .ranks = {2}) {
    for (size_t i = 0; i < STALLS_OF_A_BEGUN_SAVE; i++) {
        describe_case("stall %zu", i);
        use_fake_disk(stalls[i].lacks_nameless_files);
        stall(stalls[i].function, save_newer);
        FAILS(save_step(me.group, PATH, 20), GRADSYNC_ERR_FILE, "began later");
        CHECK_EQ(step_in(PATH), 100);
        CHECK(me.rank > 0 || files_in_directory() == 1);
        meet();
    }
}

static void fail_for_lack_of_space(void) {
    struct rlimit old;
    gradsync_group *group = other_job();
    CHECK(getrlimit(RLIMIT_FSIZE, &old) == 0);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){8, old.rlim_max}) == 0);
    gradsync_status status = save_step(group, PATH, 100);
    CHECK(setrlimit(RLIMIT_FSIZE, &old) == 0);
    CHECK_EQ(status, GRADSYNC_ERR_FILE);
    gradsync_group_destroy(group);
}

RANK_TEST(host_checkpoint_writers, a_later_save_that_fails_does_not_undo_an_earlier_one,
          .ranks = {2}) {
    use_fake_disk(true);
    stall("fsync", fail_for_lack_of_space);
    OK(save_step(me.group, PATH, 20));
    CHECK_EQ(step_in(PATH), 20);
}

/* "plumless" and "buckeroo" have the same CRC-32. */
static void save_to_another_path(void) {
    save_in_other_job("buckeroo", 100);
}

RANK_TEST(host_checkpoint_writers, a_save_leaves_the_writer_of_another_path_alone, .ranks = {2}) {
    static const char *const functions[] = {"flock", "pwrite", "renameat"};
    for (int i = 0; i < 12; i++) {
        describe_case("case %d", i);
        use_fake_disk(i & 1);
        disk.lacks_locks = i & 2;
        stall(functions[i / 4], save_to_another_path);
        OK(save_step(me.group, "plumless", i));
        CHECK_EQ(step_in("plumless"), i);
        meet();
    }
    CHECK_EQ(files_in_directory(), 2);
}

/* ---- What killed saves leave ----------------------------------------------------------------- */

static void die(void) {
    lose_rank(SIGKILL, 0);
}

static void die_in_numbered_save(void) {
    use_fake_disk(true);
    stall("fsync", die);
    char path[32];
    snprintf(path, sizeof path, "step-%d", *(const int *)me.input);
    BREAKS(save_step(me.group, path, 0), "rank 0");
}

static void save_with_locks(void) {
    OK(save_step(me.group, PATH, 1));
}

static void save_without_locks(void) {
    use_fake_disk(true);
    disk.lacks_locks = true;
    OK(save_step(me.group, PATH, 1));
}

Test(host_checkpoint_writers, the_next_save_removes_what_killed_ones_left_for_any_path) {
    for (int step = 0; step < 3; step++) {
        pass_job((job){.run = die_in_numbered_save, .ranks = {2}, .input = &step});
        cr_assert_eq(files_in_directory(), 1);
    }
    pass_job((job){.run = save_with_locks, .ranks = {2}});
    cr_assert_eq(files_in_directory(), 1);
}

/* Locks may be missing, or may not reach from one machine to another. */
Test(host_checkpoint_writers, a_file_whose_writer_cannot_be_seen_stays_for_a_day) {
    static const char foreign[] = ".gradsync-0123456789abcdef-0123456789abcdef-01234567.tmp";
    glob_t left;
    pass_job((job){.run = die_in_numbered_save, .ranks = {2}, .input = &(int){0}});
    pass_job((job){.run = save_without_locks, .ranks = {2}});
    cr_assert_eq(glob(".gradsync-*", 0, NULL, &left), 0);
    cr_assert_eq(rename(left.gl_pathv[0], foreign), 0);
    globfree(&left);
    for (int hours = 23; hours <= 25; hours += 2) {
        struct timespec then = {time(NULL) - (time_t)hours * 3600, 0};
        cr_assert_eq(utimensat(AT_FDCWD, foreign, (struct timespec[]){then, then}, 0), 0);
        pass_job((job){.run = save_with_locks, .ranks = {2}});
        cr_assert_eq(files_in_directory(), hours < 24 ? 2 : 1);
    }
}

/* ---- What the file keeps --------------------------------------------------------------------- */

static bool is_link(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISLNK(status.st_mode);
}

RANK_TEST(checkpoint_writers, a_save_goes_through_symbolic_links, .ranks = {1}) {
    CHECK(mkdir("lasting", 0700) == 0 && symlink("lasting/next", "link") == 0);
    CHECK(symlink("../lasting/" PATH, "lasting/next") == 0 && symlink("loop", "loop") == 0);
    CHECK(symlink("nowhere/file", "lost") == 0);
    for (int step = 0; step < 4; step++) {
        use_fake_disk(step / 2);
        OK(save_step(me.group, "link", step));
        CHECK(is_link("link") && is_link("lasting/next"));
        CHECK_EQ(step_in("lasting/" PATH), step);
        CHECK(step % 2 == 0 || remove("lasting/" PATH) == 0);
    }
    FAILS(save_step(me.group, "loop", 0), GRADSYNC_ERR_FILE, "symbolic links");
    FAILS(save_step(me.group, "lost", 0), GRADSYNC_ERR_FILE, "nowhere/", "no such file");
    CHECK(remove("lasting/next") == 0 && remove("lasting") == 0);
    CHECK(remove("link") == 0 && remove("loop") == 0 && remove("lost") == 0);
}

enum {
    OTHER_USER = 12345,
    OTHER_GROUP = 23456
};

static void need_root(void) {
    if (chown(".", OTHER_USER, OTHER_GROUP) != 0 || chown(".", 0, 0) != 0)
        skip_job();
}

static void check_access(uid_t owner, gid_t group, mode_t mode) {
    struct stat status;
    CHECK(stat(PATH, &status) == 0);
    CHECK_EQ(status.st_uid, owner);
    CHECK_EQ(status.st_gid, group);
    CHECK_EQ(status.st_mode & ALLPERMS, mode);
}

RANK_TEST(host_checkpoint_writers, a_save_keeps_owner_and_group_as_far_as_it_may, .ranks = {1}) {
    need_root();
    OK(save_step(me.group, PATH, 0));
    CHECK(chown(PATH, OTHER_USER, OTHER_GROUP) == 0 && chmod(PATH, 0640) == 0);
    for (int named = 0; named < 2; named++) {
        use_fake_disk(named);
        OK(save_step(me.group, PATH, 1));
        check_access(OTHER_USER, OTHER_GROUP, 0640);
    }
    /* Another user cannot give the file to that group, and the user's own gains no access. */
    CHECK(chmod(".", 0777) == 0 && seteuid(OTHER_USER + 1) == 0);
    OK(save_step(me.group, PATH, 2));
    CHECK(seteuid(0) == 0);
    check_access(OTHER_USER + 1, getegid(), 0600);
}

/* With a list, the group's bits in the mode are only a limit for the named users and groups. */
RANK_TEST(host_checkpoint_writers, a_save_keeps_the_access_control_list, .ranks = {1}) {
    static const char name[] = "system.posix_acl_access";
    /* The version, and then "user::rw- user:12345:r-- group::--- mask::r-- other::---". */
    static const uint32_t list[] = {2,   0x60001, ~0U, 0x40002, OTHER_USER, 0x4,
                                    ~0U, 0x40010, ~0U, 0x20,    ~0U};
    uint32_t found[COUNT_OF(list)];
    OK(save_step(me.group, PATH, 0));
    if (setxattr(PATH, name, list, sizeof list, 0) != 0)
        skip_job();
    OK(save_step(me.group, PATH, 1));
    CHECK(getxattr(PATH, name, found, sizeof found) == sizeof list);
    CHECK(memcmp(found, list, sizeof list) == 0);
}

RANK_TEST(host_checkpoint_writers, another_users_link_in_a_directory_like_tmp_is_not_followed,
          .ranks = {1}) {
    need_root();
    CHECK(chmod(".", 01777) == 0 && symlink(PATH, "link") == 0);
    CHECK(lchown("link", OTHER_USER, OTHER_GROUP) == 0);
    FAILS(save_step(me.group, "link", 0), GRADSYNC_ERR_FILE, "another user|permission denied");
    CHECK(is_link("link") && files_in_directory() == 1 && remove("link") == 0);
}
