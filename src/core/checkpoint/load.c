/* gradsync_checkpoint_load. There is no room for a second copy of the tensors, so the file is read
 * twice: once to check it, and once to deliver it. */
#include "base/checksum.h"
#include "base/dtype.h"
#include "base/system.h"
#include "base/text.h"
#include "core/checkpoint/checkpoint.h"
#include "net/net.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---- The file to load ------------------------------------------------------------------------ */

/* The file that rank 0 loads from. What is wrong with it is FILE. */

/* It starts as GS_NO_SOURCE_FILE. */
typedef struct gs_source_file {
    int descriptor;
    struct stat when_opened;
    char *header_text;
    gs_file_header header;
    size_t data_at;
} gs_source_file;

#define GS_NO_SOURCE_FILE ((gs_source_file){.descriptor = -1})

static gradsync_status read_at(const gs_source_file *file, char *bytes, size_t count, size_t at) {
    for (size_t end = at + count; at < end;) {
        ssize_t got = pread(file->descriptor, bytes, end - at, (off_t)at);
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0)
            return gs_error(GRADSYNC_ERR_FILE, "reading byte %zu: %s", at, strerror(errno));
        if (got == 0)
            return gs_error(GRADSYNC_ERR_FILE, "it is truncated to %zu bytes", at);
        bytes += got;
        at += (size_t)got;
    }
    return GRADSYNC_OK;
}

/* Reads from byte `at` of a tensor. Any thread may call this. */
static gradsync_status source_file_read(const gs_source_file *file, const gs_file_tensor *tensor,
                                        size_t at, char *bytes, size_t count) {
    gradsync_status status = read_at(file, bytes, count, file->data_at + tensor->begin + at);
    if (status == GRADSYNC_OK)
        return status;
    return gs_error(status, "tensor \"%s\": %s", tensor->name, gradsync_last_error());
}

static gradsync_status check_length(const gs_source_file *file) {
    size_t size = (size_t)file->when_opened.st_size, data_bytes = size - file->data_at;
    size_t expected = file->data_at + file->header.data_bytes;
    for (size_t i = 0; i < file->header.num_tensors; i++) {
        const gs_file_tensor *tensor = &file->header.tensors[i];
        if (tensor->begin <= data_bytes && data_bytes < tensor->end)
            return gs_error(GRADSYNC_ERR_FILE,
                            "it is truncated in tensor \"%.1024s\": it has %zu of %zu bytes",
                            tensor->name, size, expected);
    }
    if (size != expected)
        return gs_error(GRADSYNC_ERR_FILE,
                        "it is damaged or padded: it has %zu bytes, and its header says %zu", size,
                        expected);
    return GRADSYNC_OK;
}

/* Reads the header, and checks that the file has the length that it says. */
static gradsync_status source_file_open(gs_source_file *file, const char *path) {
    char prefix[GS_HEADER_PREFIX_BYTES];
    size_t length;
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    file->descriptor = gs_descriptor_own(open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    if (file->descriptor < 0 || fstat(file->descriptor, &file->when_opened) != 0)
        return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(errno));
    if (!S_ISREG(file->when_opened.st_mode))
        return gs_error(GRADSYNC_ERR_FILE, "it is %s",
                        S_ISDIR(file->when_opened.st_mode) ? "a directory" : "not a regular file");
    GS_TRY(read_at(file, prefix, sizeof prefix, 0));
    GS_TRY(gs_file_header_length(prefix, &length));
    file->data_at = sizeof prefix + length;
    file->header_text = malloc(length + 1);
    if (!file->header_text)
        return gs_out_of_memory("a file's header");
    GS_TRY(read_at(file, file->header_text, length, sizeof prefix));
    GS_TRY(gs_file_header_parse(file->header_text, length, &file->header));
    const char *version = file->header.version;
    if (version && strcmp(version, GS_CHECKPOINT_VERSION) != 0)
        return gs_error(GRADSYNC_ERR_FILE,
                        "it has format version \"%.20s\", and this library reads version %s",
                        version, GS_CHECKPOINT_VERSION);
    return check_length(file);
}

static gradsync_status source_file_check_unchanged(const gs_source_file *file) {
    const struct stat *then = &file->when_opened;
    struct stat now;
    if (fstat(file->descriptor, &now) != 0)
        return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(errno));
    if (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != then->st_mtim.tv_nsec)
        return gs_error(GRADSYNC_ERR_FILE, "another program wrote to it during the load");
    return GRADSYNC_OK;
}

static void source_file_close(gs_source_file *file) {
    gs_descriptor_close(&file->descriptor);
    gs_file_header_free(&file->header);
    free(file->header_text);
}

/* ---- Verifying ------------------------------------------------------------------------------- */

/* The first pass of a load: reads the tensors and checks them, before any is overwritten. */

/* A tensor that the caller has asked for. */
typedef struct gs_wanted {
    const gs_file_tensor *in_file;
    _Atomic uint32_t checksum; /* of what has been read; it starts at 0 */
} gs_wanted;

/* Several threads share this pass, so that it adds little to the one that delivers the bytes. Each
 * takes one long run of the tensors' bytes, through a descriptor of its own, so that the kernel
 * reads ahead for it. Its block stays in its core's cache. */
enum {
    THREADS = 4,
    BLOCK = 256 << 10,
    SHORTEST_RUN = 8 * BLOCK
};

_Static_assert(THREADS *BLOCK <= GS_SCRATCH_BYTES, "the blocks share the call's buffer");

typedef struct verifier {
    gs_checkpoint *call;
    const gs_source_file *file;
    gs_wanted *wanted;
    _Atomic size_t blocks_read, running;
    atomic_bool has_error;
} verifier;

typedef struct worker {
    verifier *shared;
    size_t begin, end; /* among the bytes of all wanted tensors, by id */
    char *block;
    bool has_thread;
    pthread_t thread;
    gradsync_status status;
    char message[GS_MESSAGE_SIZE];
} worker;

static size_t bytes_of(const gs_wanted *tensor) {
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): every wanted tensor has been found
    return tensor->in_file->end - tensor->in_file->begin;
}

static gradsync_status read_part(const worker *self, const gs_source_file *file, gs_wanted *tensor,
                                 size_t begin, size_t end) {
    uint32_t checksum = 0;
    for (size_t at = begin; at < end && !self->shared->has_error; at += BLOCK) {
        size_t count = gs_min(end - at, BLOCK);
        GS_TRY(source_file_read(file, tensor->in_file, at, self->block, count));
        if (tensor->in_file->has_checksum)
            checksum = gs_crc32(checksum, self->block, count);
        self->shared->blocks_read++;
        if (!self->has_thread)
            GS_TRY(gs_checkpoint_report_progress(self->shared->call));
    }
    tensor->checksum ^= gs_crc32_term(checksum, bytes_of(tensor) - end);
    return GRADSYNC_OK;
}

static gradsync_status read_run(const worker *self, const gs_source_file *file) {
    gs_wanted *tensor = self->shared->wanted;
    for (size_t start = 0; start < self->end; start += bytes_of(tensor++)) {
        size_t begin = gs_max(self->begin, start),
               end = gs_min(self->end, start + bytes_of(tensor));
        if (begin < end)
            GS_TRY(read_part(self, file, tensor, begin - start, end - start));
    }
    return GRADSYNC_OK;
}

static void record(worker *self, gradsync_status status) {
    if (status == GRADSYNC_OK || gs_is_failure(self->status))
        return;
    self->status = status;
    gs_save_error(self->message);
    self->shared->has_error = true;
}

static void *work(void *argument) {
    worker *self = argument;
    gs_source_file file = *self->shared->file;
    char path[32];
    gs_format(path, sizeof path, "/proc/self/fd/%d", file.descriptor);
    int own = gs_descriptor_own(open(path, O_RDONLY | O_CLOEXEC));
    if (own >= 0)
        file.descriptor = own;
    record(self, read_run(self, &file));
    gs_descriptor_close(&own);
    self->shared->running--;
    return NULL;
}

/* The other ranks wait for as long as they hear that some thread is reading. */
static void report_until_done(worker *first) {
    verifier *self = first->shared;
    for (size_t seen = self->blocks_read; self->running > 0; gs_sleep(2e-4))
        if (seen != self->blocks_read && !self->has_error) {
            seen = self->blocks_read;
            record(first, gs_checkpoint_report_progress(self->call));
        }
}

static gradsync_status read_all(verifier *self) {
    size_t total = 0;
    for (size_t id = 0; id < self->call->tensors.count; id++)
        total += bytes_of(&self->wanted[id]);
    size_t count = gs_min(THREADS, gs_max(1, total / SHORTEST_RUN));
    self->running = count;
    size_t run = gs_divide_up(total, count);
    worker workers[THREADS];
    for (size_t i = 0; i < count; i++) {
        worker *next = &workers[i];
        *next = (worker){self, i * run, gs_min(total, (i + 1) * run),
                         self->call->buffer + i * BLOCK, .has_thread = i > 0};
        if (next->has_thread && gs_thread_create(&next->thread, work, next) != 0)
            next->has_thread = false;
    }
    /* The caller's thread takes the first run, and those for which no thread could be started. */
    for (size_t i = 0; i < count; i++)
        if (!workers[i].has_thread)
            work(&workers[i]);
    report_until_done(&workers[0]);
    const worker *worst = &workers[0];
    for (const worker *each = workers; each < workers + count; each++) {
        if (each->has_thread)
            pthread_join(each->thread, NULL);
        if (!worst->status || (gs_is_failure(each->status) && !gs_is_failure(worst->status)))
            worst = each;
    }
    return worst->status ? gs_error(worst->status, "%s", worst->message) : GRADSYNC_OK;
}

/* On rank 0. `wanted` has an element for each of the call's tensors. */
static gradsync_status verify_tensors(gs_checkpoint *call, const gs_source_file *file,
                                      gs_wanted *wanted) {
    GS_TRY(read_all(&(verifier){.call = call, .file = file, .wanted = wanted}));
    for (const gs_wanted *tensor = wanted; tensor < wanted + call->tensors.count; tensor++)
        if (tensor->in_file->has_checksum && tensor->checksum != tensor->in_file->checksum)
            return gs_error(GRADSYNC_ERR_FILE,
                            "tensor \"%s\" is damaged: its checksum is %08" PRIx32
                            ", and the header says %08" PRIx32,
                            tensor->in_file->name, (uint32_t)tensor->checksum,
                            tensor->in_file->checksum);
    return source_file_check_unchanged(file);
}

/* ---- Loading --------------------------------------------------------------------------------- */

typedef struct loader {
    gs_checkpoint *call;
    gs_source_file file;
    gs_wanted *wanted; /* by id, on rank 0 */
} loader;

static gradsync_status check_match(const gradsync_tensor *tensor, const gs_file_tensor *found) {
    char theirs[GS_SHAPE_TEXT_SIZE], ours[GS_SHAPE_TEXT_SIZE];
    gs_shape in_file = gs_file_tensor_shape(found), given = gs_shape_of(tensor);
    if (strcmp(found->dtype, gs_dtype_name(tensor->dtype)) != 0)
        return gs_error(GRADSYNC_ERR_FILE,
                        "tensor \"%s\" has dtype %.20s in the file, but %s in the call",
                        tensor->name, found->dtype, gs_dtype_name(tensor->dtype));
    if (found->count != tensor->count)
        return gs_error(GRADSYNC_ERR_FILE,
                        "tensor \"%s\" has count %zu in the file, but %zu in the call",
                        tensor->name, found->count, tensor->count);
    /* A vector on either side is a tensor whose shape was not given. */
    if (in_file.num_dimensions > 1 && given.num_dimensions > 1 &&
        strcmp(gs_shape_text(&in_file, theirs), gs_shape_text(&given, ours)) != 0)
        return gs_error(GRADSYNC_ERR_FILE,
                        "tensor \"%s\" has shape %s in the file, but %s in the call", tensor->name,
                        theirs, ours);
    return GRADSYNC_OK;
}

static gradsync_status check_file(loader *self) {
    const gs_tensor_list *tensors = &self->call->tensors;
    const gs_file_header *header = &self->file.header;
    GS_TRY(source_file_open(&self->file, self->call->path));
    self->wanted = calloc(tensors->count + 1, sizeof *self->wanted);
    if (!self->wanted)
        return gs_out_of_memory("a checkpoint");
    for (size_t id = 0; id < tensors->count; id++) {
        const char *name = tensors->of[id].name;
        const gs_file_tensor *found = gs_file_header_find(header, name);
        if (!found)
            return gs_error(GRADSYNC_ERR_FILE, "tensor \"%s\" is missing from its %zu tensors",
                            name, header->num_tensors);
        GS_TRY(check_match(&tensors->of[id], found));
        if (header->version && !found->has_checksum)
            return gs_error(GRADSYNC_ERR_FILE,
                            "its header is damaged: tensor \"%s\" has no checksum", name);
        self->wanted[id].in_file = found;
    }
    return verify_tensors(self->call, &self->file, self->wanted);
}

/* A refusal would promise that nothing has changed, so in the second pass the group fails. */
static gradsync_status fail_unless_ok(const loader *self, gradsync_status status) {
    if (status == GRADSYNC_OK)
        return status;
    return gs_error(GRADSYNC_ERR_SYSTEM, "the tensors are partly loaded from \"%.1024s\": %s",
                    self->call->path, gradsync_last_error());
}

static gradsync_status read_piece(void *context, const gs_piece *piece, char *bytes) {
    const loader *self = context;
    return fail_unless_ok(self, source_file_read(&self->file, self->wanted[piece->id].in_file,
                                                 piece->at, bytes, piece->bytes));
}

static gradsync_status read_file(loader *self) {
    gs_checkpoint *call = self->call;
    GS_TRY(gs_checkpoint_share_status(call, call->rank == 0 ? check_file(self) : GRADSYNC_OK));
    GS_TRY(gs_move_tensors(call, NULL, read_piece, self));
    if (call->rank == 0)
        GS_TRY(fail_unless_ok(self, source_file_check_unchanged(&self->file)));
    return gs_checkpoint_share_status(call, GRADSYNC_OK);
}

static gradsync_status load(gs_checkpoint *call) {
    loader self = {.call = call, .file = GS_NO_SOURCE_FILE};
    gradsync_status status = read_file(&self);
    source_file_close(&self.file);
    free(self.wanted);
    return status;
}

gradsync_status gradsync_checkpoint_load(gradsync_group *group, const char *path,
                                         const gradsync_tensor *tensors, size_t num_tensors,
                                         gradsync_stream stream) {
    gs_checkpoint request = {group, stream, path, .saving = false};
    return gs_group_note_load(group, gs_checkpoint_run(request, tensors, num_tensors, load));
}
