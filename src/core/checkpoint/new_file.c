/* A file that takes the place of another in one step, once it is on disk.
 *
 * It is renamed from a temporary name that only its writer uses. A writer lists the directory
 * before it takes its name, and just before its rename removes the listed names for the same path.
 * So once a file is in place, no writer that had a name before it can still rename, however long it
 * has been stalled. No two writers remove each other's names, so one of them succeeds. */
#include "base/checksum.h"
#include "base/portable.h"
#include "core/checkpoint/checkpoint.h"
#include "net/net.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/xattr.h>
#include <unistd.h>

static gradsync_status refuse(const char *doing) {
    return gs_error(GRADSYNC_ERR_FILE, "%s: %s", doing, strerror(errno));
}

static gradsync_status refuse_overtaken(void) {
    return gs_error(GRADSYNC_ERR_FILE,
                    "another save to the same path began later, and has taken this one's place");
}

/* NFS gives ESTALE for a file that another machine has removed. */
static gradsync_status refuse_writing(void) {
    return errno == ESTALE ? refuse_overtaken() : refuse("writing");
}

/* ---- Finding the file ------------------------------------------------------------------------ */

enum {
    MOST_LINKS = 40 /* as in the kernel */
};

/* Moves to the directory and the name of a path, which starts from the present directory. */
static gradsync_status follow_path(gs_new_file *file, const char *path) {
    char directory[PATH_MAX + 1];
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    if (strlen(path) >= PATH_MAX || strlen(name) >= sizeof file->name)
        return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(ENAMETOOLONG));
    snprintf(directory, sizeof directory, "%.*s.", (int)(name - path), path);
    int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    int opened = gs_descriptor_own(file->directory < 0 ? open(directory, flags)
                                                       : openat(file->directory, directory, flags));
    if (opened < 0)
        return gs_error(GRADSYNC_ERR_FILE, "opening the directory of \"%.1024s\": %s", path,
                        strerror(errno));
    gs_descriptor_close(&file->directory);
    file->directory = opened;
    memcpy(file->name, name, strlen(name) + 1);
    return GRADSYNC_OK;
}

/* The kernel's rule with fs.protected_symlinks. Without it, anyone could plant a link in /tmp that
 * makes a save replace some other file of the user's. */
static bool may_follow(const gs_new_file *file, const struct stat *link) {
    struct stat directory;
    const mode_t shared = S_ISVTX | S_IWOTH;
    return link->st_uid == geteuid() ||
           (fstat(file->directory, &directory) == 0 &&
            ((directory.st_mode & shared) != shared || directory.st_uid == link->st_uid));
}

/* Follows symbolic links, also to a file that does not exist yet. Then st_mode is 0. */
static gradsync_status find_target(gs_new_file *file, const char *path, struct stat *old) {
    char target[PATH_MAX + 1];
    GS_TRY(follow_path(file, path));
    for (int links = 0; links <= MOST_LINKS; links++) {
        *old = (struct stat){0};
        if (fstatat(file->directory, *file->name ? file->name : ".", old, AT_SYMLINK_NOFOLLOW) != 0)
            return errno == ENOENT ? GRADSYNC_OK : refuse("looking it up");
        if (S_ISREG(old->st_mode))
            return GRADSYNC_OK;
        if (!S_ISLNK(old->st_mode))
            return gs_error(GRADSYNC_ERR_FILE, "it is %s",
                            S_ISDIR(old->st_mode) ? "a directory" : "not a regular file");
        if (!may_follow(file, old))
            return gs_error(GRADSYNC_ERR_FILE,
                            "it is another user's symbolic link in a directory that anyone can "
                            "write to, so it is not followed");
        ssize_t length = readlinkat(file->directory, file->name, target, PATH_MAX);
        if (length < 0)
            return refuse("reading its symbolic link");
        target[length] = '\0';
        GS_TRY(follow_path(file, target));
    }
    return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(ELOOP));
}

/* If the group or the access control list cannot be kept, the file's group gets no more than all
 * other users. A file system without owners or modes refuses these calls. */
static void copy_access(const gs_new_file *file, const char *path, const struct stat *old) {
    static const char list_name[] = "system.posix_acl_access";
    char list[4096];
    mode_t mode = old->st_mode & ACCESSPERMS;
    bool keeps_group = fchown(file->descriptor, (uid_t)-1, old->st_gid) == 0;
    ssize_t length = getxattr(path, list_name, list, sizeof list);
    bool keeps_list = length < 0 && (errno == ENODATA || errno == EOPNOTSUPP);
    if (length > 0)
        keeps_list = fsetxattr(file->descriptor, list_name, list, (size_t)length, 0) == 0;
    else
        (void)fremovexattr(file->descriptor, list_name); /* the directory's default */
    if (!keeps_group || !keeps_list)
        mode &= ~(mode_t)S_IRWXG | (mode & S_IRWXO) << 3;
    (void)fchmod(file->descriptor, mode);
    (void)!fchown(file->descriptor, old->st_uid, (gid_t)-1);
}

/* Seconds on the file system's clock, or 0 if it does not say. An empty name is the descriptor. */
static double birth_of(int descriptor, const char *name) {
    struct statx status;
    if (statx(descriptor, name, AT_EMPTY_PATH, STATX_BTIME, &status) != 0 ||
        !(status.stx_mask & STATX_BTIME))
        return 0;
    return (double)status.stx_btime.tv_sec + status.stx_btime.tv_nsec * 1e-9;
}

/* ---- Temporary names ------------------------------------------------------------------------- */

/* A name is ".gradsync-PATH-KERNEL-RANDOM.tmp". PATH is a hash of the file's final name. KERNEL
 * says whose locks show that the writer is alive, and is 0 if it could take none. */

enum {
    PATH_AT = sizeof ".gradsync-" - 1,
    FIELD = 16 + 1,
    KERNEL_AT = PATH_AT + FIELD,
    ATTEMPTS = 8,
    ABANDONED_AFTER_S = 24 * 3600
};

static gradsync_status choose_name(gs_new_file *file, bool is_locked) {
    gs_digest random;
    GS_TRY(gs_digest_random(&random));
    snprintf(file->temporary_name, sizeof file->temporary_name,
             ".gradsync-%016" PRIx64 "-%016" PRIx64 "-%016" PRIx64 ".tmp",
             gs_digest_prefix(gs_sha256(file->name, strlen(file->name))),
             is_locked ? gs_boot_id() : 0, gs_digest_prefix(random));
    return GRADSYNC_OK;
}

static bool is_for_same_path(const gs_new_file *file, const char *name) {
    return strncmp(name, file->temporary_name, KERNEL_AT) == 0;
}

static bool is_from_this_kernel(const char *name) {
    return strlen(name) > KERNEL_AT && gs_boot_id() != 0 &&
           strtoull(name + KERNEL_AT, NULL, 16) == gs_boot_id();
}

static gradsync_status add_earlier(gs_new_file *file, const char *name) {
    if (strlen(name) >= sizeof *file->earlier || fnmatch(".gradsync-*.tmp", name, 0) != 0)
        return GRADSYNC_OK;
    void *longer = reallocarray(file->earlier, file->num_earlier + 1, sizeof *file->earlier);
    if (!longer)
        return gs_out_of_memory("a checkpoint");
    file->earlier = longer;
    memcpy(file->earlier[file->num_earlier++], name, strlen(name) + 1);
    return GRADSYNC_OK;
}

static gradsync_status read_names(gs_new_file *file, DIR *listing) {
    for (file->num_earlier = 0;;) {
        errno = 0;
        const struct dirent *entry = readdir(listing);
        if (!entry)
            return errno == 0 ? GRADSYNC_OK : refuse("listing its directory");
        GS_TRY(add_earlier(file, entry->d_name));
    }
}

/* Opening the directory anew makes NFS check its cached listing. */
static gradsync_status list_earlier(gs_new_file *file) {
    int descriptor = openat(file->directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = descriptor < 0 ? NULL : fdopendir(descriptor);
    gradsync_status status = listing ? read_names(file, listing) : refuse("listing its directory");
    if (listing)
        closedir(listing);
    else if (descriptor >= 0)
        close(descriptor);
    return status;
}

/* Until the file is locked, another save may take it for abandoned. Then this one starts again. */
static gradsync_status create_named(gs_new_file *file, mode_t mode) {
    bool has_locks = true;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        GS_TRY(choose_name(file, has_locks));
        file->descriptor = gs_descriptor_own(openat(file->directory, file->temporary_name,
                                                    O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode));
        if (file->descriptor < 0)
            return refuse("creating a file in its directory");
        if (has_locks && flock(file->descriptor, LOCK_EX | LOCK_NB) != 0) {
            has_locks = errno == EWOULDBLOCK;
        } else if (fstatat(file->directory, file->temporary_name, &(struct stat){0}, 0) == 0) {
            file->has_temporary_name = true;
            return GRADSYNC_OK;
        }
        (void)unlinkat(file->directory, file->temporary_name, 0);
        gs_descriptor_close(&file->descriptor);
    }
    return gs_error(GRADSYNC_ERR_FILE, "another program keeps removing the new file");
}

gradsync_status gs_new_file_create(gs_new_file *file, const char *path, size_t size) {
    struct stat old;
    file->size = size;
    GS_TRY(find_target(file, path, &old));
    file->old_birth = birth_of(file->directory, file->name);
    GS_TRY(list_earlier(file));
    mode_t mode = old.st_mode ? S_IRUSR | S_IWUSR : DEFFILEMODE;
    /* A file without a name vanishes with its process. Network file systems have no such files. */
    file->descriptor =
        gs_descriptor_own(openat(file->directory, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
    if (file->descriptor >= 0)
        GS_TRY(choose_name(file, flock(file->descriptor, LOCK_EX | LOCK_NB) == 0));
    else if (errno == EOPNOTSUPP || errno == EISDIR || errno == EINVAL)
        GS_TRY(create_named(file, mode));
    else
        return refuse("creating a file in its directory");
    if (old.st_mode)
        copy_access(file, path, &old);
    return GRADSYNC_OK;
}

/* Some network file systems keep each machine's locks to itself. So a free lock shows only that no
 * process of this machine is writing, and another machine's file must also be old. */
static void remove_if_abandoned(const gs_new_file *file, const char *name, time_t now) {
    struct stat status;
    if (fstatat(file->directory, name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        !S_ISREG(status.st_mode))
        return;
    int other = gs_descriptor_own(
        openat(file->directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    bool is_free = other >= 0 && flock(other, LOCK_SH | LOCK_NB) == 0;
    bool is_held = other >= 0 && !is_free && errno == EWOULDBLOCK;
    if (!is_held && (is_for_same_path(file, name) || (is_free && is_from_this_kernel(name)) ||
                     now - status.st_mtime > ABANDONED_AFTER_S))
        (void)unlinkat(file->directory, name, 0);
    gs_descriptor_close(&other);
}

void gs_new_file_remove_abandoned(const gs_new_file *file) {
    struct stat own;
    for (size_t i = 0; i < file->num_earlier && fstat(file->descriptor, &own) == 0; i++)
        remove_if_abandoned(file, file->earlier[i], own.st_mtime);
}

/* ---- Writing --------------------------------------------------------------------------------- */

/* The disk works while later bytes are gathered, and never falls so far behind that one wait for it
 * would look like a hang to the other ranks. */
enum {
    STRETCH = 4 << 20,
    MOST_UNFLUSHED = 256 << 20
};

/* A wait consumes the error that fsync() would have reported, so it must not be ignored. */
static gradsync_status flush(const gs_new_file *file, size_t *from, size_t to, unsigned flags) {
    if (sync_file_range(file->descriptor, (off_t)*from, (off_t)(to - *from), flags) != 0 &&
        errno != ENOSYS)
        return refuse_writing();
    *from = to;
    return GRADSYNC_OK;
}

gradsync_status gs_new_file_flush_some(gs_new_file *file, bool *done) {
    size_t to = gs_min(file->flushed + STRETCH, file->size);
    *done = to == file->size;
    return flush(file, &file->flushed, to,
                 SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
}

gradsync_status gs_new_file_write(gs_new_file *file, const char *bytes, size_t count, size_t at) {
    /* A write beyond the limit would raise SIGXFSZ, which ends the process. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < file->size)
        return gs_error(GRADSYNC_ERR_FILE,
                        "its %zu bytes are more than the file size limit; raise `ulimit -f`",
                        file->size);
    for (size_t end = at + count; at < end;) {
        ssize_t written = pwrite(file->descriptor, bytes, end - at, (off_t)at);
        if (written < 0 && errno == EINTR)
            continue;
        if (written <= 0)
            return refuse_writing();
        bytes += written;
        at += (size_t)written;
    }
    bool done;
    if (at >= file->flushing + STRETCH)
        GS_TRY(flush(file, &file->flushing, at - at % STRETCH, SYNC_FILE_RANGE_WRITE));
    return at > file->flushed + MOST_UNFLUSHED ? gs_new_file_flush_some(file, &done) : GRADSYNC_OK;
}

/* ---- Replacing the old file ------------------------------------------------------------------ */

gradsync_status gs_new_file_complete(gs_new_file *file) {
    if (fsync(file->descriptor) != 0)
        return refuse_writing();
    if (file->has_temporary_name)
        return GRADSYNC_OK;
    char own_path[32];
    snprintf(own_path, sizeof own_path, "/proc/self/fd/%d", file->descriptor);
    GS_TRY(list_earlier(file));
    if (linkat(AT_FDCWD, own_path, file->directory, file->temporary_name, AT_SYMLINK_FOLLOW) != 0)
        return refuse("naming the new file");
    file->has_temporary_name = file->was_nameless = true;
    return GRADSYNC_OK;
}

/* A later save could not stop this one while it had no name. */
static bool later_file_is_in_place(const gs_new_file *file) {
    double birth = birth_of(file->directory, file->name);
    return file->was_nameless && birth != file->old_birth && birth > birth_of(file->descriptor, "");
}

gradsync_status gs_new_file_publish(gs_new_file *file) {
    /* EPERM is another user's file in a sticky directory, who cannot replace ours either. */
    for (size_t i = 0; i < file->num_earlier; i++)
        if (is_for_same_path(file, file->earlier[i]) &&
            unlinkat(file->directory, file->earlier[i], 0) != 0 && errno != ENOENT &&
            errno != EPERM)
            return refuse("removing an earlier save's file");
    if (later_file_is_in_place(file))
        return refuse_overtaken();
    if (renameat(file->directory, file->temporary_name, file->directory, file->name) != 0)
        return errno == ENOENT ? refuse_overtaken() : refuse("replacing it");
    file->has_temporary_name = false;
    if (fsync(file->directory) != 0 && errno != EINVAL)
        return refuse("the new file is in place, but may not outlast a power failure");
    return GRADSYNC_OK;
}

void gs_new_file_close(gs_new_file *file) {
    if (file->has_temporary_name)
        (void)unlinkat(file->directory, file->temporary_name, 0);
    free(file->earlier);
    gs_descriptor_close(&file->descriptor);
    gs_descriptor_close(&file->directory);
}
