/* gradsync_checkpoint_save. The header is written last, when the checksums are known. */
#include "base/checksum.h"
#include "base/dtype.h"
#include "base/portable.h"
#include "core/checkpoint/checkpoint.h"
#include "net/net.h"
#include "safetensors/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- Replacing a file ------------------------------------------------------------------------ */

/* A file that takes the place of another in one step, once it is on disk. Errors are FILE. */

/* It starts as GS_NO_NEW_FILE. */
typedef struct gs_new_file {
    int directory, descriptor;
    const char *name; /* the end of the caller's path */
    char temporary_name[32];
    bool has_temporary_name;
    size_t size;
    size_t flushing, flushed; /* up to here the disk has been given the bytes, and has them */
} gs_new_file;

#define GS_NO_NEW_FILE ((gs_new_file){.directory = -1, .descriptor = -1})

/* The disk works while later bytes are gathered, and never falls so far behind that one wait for it
 * would look like a hang to the other ranks. */
enum {
    STRETCH = 4 << 20,
    MOST_UNFLUSHED = 256 << 20
};

static gradsync_status refuse(const char *doing) {
    return gs_error(GRADSYNC_ERR_FILE, "%s: %s", doing, strerror(errno));
}

static gradsync_status open_directory(gs_new_file *file, const char *path) {
    char directory[PATH_MAX];
    const char *slash = strrchr(path, '/');
    file->name = slash ? slash + 1 : path;
    if (strlen(path) >= sizeof directory)
        return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(ENAMETOOLONG));
    snprintf(directory, sizeof directory, "%.*s.", (int)(file->name - path), path);
    file->directory = gs_descriptor_own(open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return file->directory >= 0 ? GRADSYNC_OK : refuse("opening its directory");
}

static gradsync_status new_file_create(gs_new_file *file, const char *path, size_t size) {
    struct stat old;
    file->size = size;
    GS_TRY(open_directory(file, path));
    bool replaces = stat(path, &old) == 0;
    if (!replaces && errno != ENOENT)
        return refuse("looking it up");
    if (replaces && !S_ISREG(old.st_mode))
        return gs_error(GRADSYNC_ERR_FILE, "it is %s",
                        S_ISDIR(old.st_mode) ? "a directory" : "not a regular file");
    /* The name depends only on the path, so a save removes what a killed one has left. */
    snprintf(file->temporary_name, sizeof file->temporary_name, ".gradsync-%08" PRIx32 ".tmp",
             gs_crc32(0, file->name, strlen(file->name)));
    (void)unlinkat(file->directory, file->temporary_name, 0);
    /* A file without a name vanishes with its process. Network file systems have no such files. */
    mode_t mode = replaces ? old.st_mode & ACCESSPERMS : DEFFILEMODE;
    file->descriptor = openat(file->directory, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    if (file->descriptor < 0 && errno == EOPNOTSUPP) {
        file->descriptor = openat(file->directory, file->temporary_name,
                                  O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
        file->has_temporary_name = file->descriptor >= 0;
    }
    file->descriptor = gs_descriptor_own(file->descriptor);
    if (file->descriptor < 0)
        return refuse("creating a file in its directory");
    /* The umask may have removed some of the old file's permissions. */
    if (replaces)
        (void)fchmod(file->descriptor, mode);
    return GRADSYNC_OK;
}

/* A wait consumes the error that fsync() would have reported, so it must not be ignored. */
static gradsync_status flush(const gs_new_file *file, size_t *from, size_t to, unsigned flags) {
    if (sync_file_range(file->descriptor, (off_t)*from, (off_t)(to - *from), flags) != 0 &&
        errno != ENOSYS)
        return refuse("writing");
    *from = to;
    return GRADSYNC_OK;
}

/* Waits until the disk has one more stretch of the file. *done says that it has all of it. */
static gradsync_status new_file_flush_some(gs_new_file *file, bool *done) {
    size_t to = gs_min(file->flushed + STRETCH, file->size);
    *done = to == file->size;
    return flush(file, &file->flushed, to,
                 SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
}

static gradsync_status new_file_write(gs_new_file *file, const char *bytes, size_t count,
                                      size_t at) {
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
            return refuse("writing");
        bytes += written;
        at += (size_t)written;
    }
    bool done;
    if (at >= file->flushing + STRETCH)
        GS_TRY(flush(file, &file->flushing, at - at % STRETCH, SYNC_FILE_RANGE_WRITE));
    return at > file->flushed + MOST_UNFLUSHED ? new_file_flush_some(file, &done) : GRADSYNC_OK;
}

/* Another process that saves to the same path may have taken the name. */
static bool still_has_temporary_name(const gs_new_file *file) {
    struct stat named, own;
    return file->has_temporary_name && fstat(file->descriptor, &own) == 0 &&
           fstatat(file->directory, file->temporary_name, &named, AT_SYMLINK_NOFOLLOW) == 0 &&
           named.st_ino == own.st_ino;
}

static gradsync_status new_file_publish(gs_new_file *file) {
    if (fsync(file->descriptor) != 0)
        return refuse("writing");
    /* A link cannot replace a file, so it goes to the temporary name first. */
    if (!file->has_temporary_name) {
        char own_path[32];
        snprintf(own_path, sizeof own_path, "/proc/self/fd/%d", file->descriptor);
        if (linkat(AT_FDCWD, own_path, file->directory, file->temporary_name, AT_SYMLINK_FOLLOW))
            return refuse("naming the new file");
        file->has_temporary_name = true;
    } else if (!still_has_temporary_name(file)) {
        return gs_error(GRADSYNC_ERR_FILE, "another process is saving to the same path");
    }
    if (renameat(file->directory, file->temporary_name, file->directory, file->name) != 0)
        return refuse("replacing it");
    file->has_temporary_name = false;
    if (fsync(file->directory) != 0 && errno != EINVAL)
        return refuse("the new file is in place, but may not outlast a power failure");
    return GRADSYNC_OK;
}

/* Removes the file unless it has been published. */
static void new_file_close(gs_new_file *file) {
    if (still_has_temporary_name(file))
        (void)unlinkat(file->directory, file->temporary_name, 0);
    gs_descriptor_close(&file->descriptor);
    gs_descriptor_close(&file->directory);
}

/* ---- Saving ---------------------------------------------------------------------------------- */

typedef struct saver {
    gs_checkpoint *call;
    size_t *order;            /* the ids, as the data lies in the file */
    gs_placement *placements; /* by id */
    size_t data_at, data_bytes;
    gs_new_file file;
} saver;

/* Wider types go first. That aligns every tensor for a reader that maps the file. */
static gradsync_status place_tensors(saver *self) {
    const gs_tensor_list *tensors = &self->call->tensors;
    self->order = calloc(tensors->count + 1, sizeof *self->order);
    self->placements = calloc(tensors->count + 1, sizeof *self->placements);
    if (!self->order || !self->placements)
        return gs_out_of_memory("a checkpoint");
    for (size_t width = sizeof(double), placed = 0; width > 0; width /= 2) {
        for (size_t id = 0; id < tensors->count; id++) {
            if (gs_dtype_size(tensors->of[id].dtype) != width)
                continue;
            self->order[placed++] = id;
            self->placements[id].begin = self->data_bytes;
            self->data_bytes += tensors->of[id].count * width;
        }
    }
    self->data_at = gs_file_header_write(tensors->of, self->placements, tensors->count, NULL);
    if (self->data_at - GS_HEADER_PREFIX_BYTES > GS_MAX_HEADER_BYTES)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "the tensors' names and shapes need a header of %zu bytes, and the limit "
                        "is %d MiB; save them in several files",
                        self->data_at - GS_HEADER_PREFIX_BYTES, GS_MAX_HEADER_BYTES >> 20);
    return GRADSYNC_OK;
}

static gradsync_status write_piece(void *context, const gs_piece *piece, char *bytes) {
    saver *self = context;
    gs_placement *placement = &self->placements[piece->id];
    placement->checksum = gs_crc32(placement->checksum, bytes, piece->bytes);
    return new_file_write(&self->file, bytes, piece->bytes,
                          self->data_at + placement->begin + piece->at);
}

static gradsync_status complete_file(saver *self) {
    const gs_tensor_list *tensors = &self->call->tensors;
    char *header = malloc(self->data_at);
    if (!header)
        return gs_out_of_memory("a checkpoint's header");
    gs_file_header_write(tensors->of, self->placements, tensors->count, header);
    gradsync_status status = new_file_write(&self->file, header, self->data_at, 0);
    free(header);
    GS_TRY(status);
    for (bool done = false; !done;) {
        GS_TRY(new_file_flush_some(&self->file, &done));
        GS_TRY(gs_checkpoint_report_progress(self->call));
    }
    return new_file_publish(&self->file);
}

static gradsync_status write_file(saver *self) {
    gs_checkpoint *call = self->call;
    GS_TRY(place_tensors(self));
    size_t size = self->data_at + self->data_bytes;
    GS_TRY(gs_checkpoint_share_status(
        call, call->rank == 0 ? new_file_create(&self->file, call->path, size) : GRADSYNC_OK));
    GS_TRY(gs_move_tensors(call, self->order, write_piece, self));
    return gs_checkpoint_share_status(call, call->rank == 0 ? complete_file(self) : GRADSYNC_OK);
}

static gradsync_status save(gs_checkpoint *call) {
    saver self = {.call = call, .file = GS_NO_NEW_FILE};
    gradsync_status status = write_file(&self);
    new_file_close(&self.file);
    free(self.order);
    free(self.placements);
    return status;
}

gradsync_status gradsync_checkpoint_save(gradsync_group *group, const char *path,
                                         const gradsync_tensor *tensors, size_t num_tensors,
                                         gradsync_stream stream) {
    return gs_checkpoint_run((gs_checkpoint){group, stream, path, .saving = true}, tensors,
                             num_tensors, save);
}
