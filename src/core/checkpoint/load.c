/* gradsync_checkpoint_load. There is no room for a second copy of the tensors, so the files are
 * read twice: once to check them, and once to deliver them. */
#include "base/checksum.h"
#include "base/dtype.h"
#include "base/system.h"
#include "base/text.h"
#include "core/checkpoint/checkpoint.h"
#include "net/net.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---- Verifying ------------------------------------------------------------------------------- */

/* The first pass of a load: reads the tensors and checks them, before any is overwritten. */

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
    gs_wanted *wanted;
    _Atomic size_t blocks_read, running;
    atomic_bool has_error;
} verifier;

typedef struct worker {
    verifier *shared;
    size_t begin, end; /* among the bytes of all wanted tensors, by id */
    char *block;
    const gs_source_file *file; /* that it read last */
    int descriptor;             /* its own for that file, or -1 */
    bool has_thread;
    pthread_t thread;
    gradsync_status status;
    char message[GS_MESSAGE_SIZE];
} worker;

static int descriptor_for(worker *self, const gs_source_file *file) {
    if (self->file != file) {
        char path[32];
        gs_format(path, sizeof path, "/proc/self/fd/%d", file->descriptor);
        gs_descriptor_close(&self->descriptor);
        self->descriptor = gs_descriptor_own(open(path, O_RDONLY | O_CLOEXEC));
        self->file = file;
    }
    return self->descriptor >= 0 ? self->descriptor : file->descriptor;
}

static gradsync_status read_part(worker *self, gs_wanted *tensor, size_t begin, size_t end) {
    uint32_t checksum = 0;
    int descriptor = descriptor_for(self, tensor->file);
    for (size_t at = begin; at < end && !self->shared->has_error; at += BLOCK) {
        size_t count = gs_min(end - at, BLOCK);
        GS_TRY(gs_load_source_read(tensor, descriptor, at, self->block, count));
        if (tensor->needs_checksum)
            checksum = gs_crc32(checksum, self->block, count);
        self->shared->blocks_read++;
        if (!self->has_thread)
            GS_TRY(gs_checkpoint_report_progress(self->shared->call));
    }
    tensor->checksum ^= gs_crc32_term(checksum, tensor->bytes - end);
    return GRADSYNC_OK;
}

static gradsync_status read_run(worker *self) {
    gs_wanted *tensor = self->shared->wanted;
    for (size_t start = 0; start < self->end; start += tensor++->bytes) {
        size_t begin = gs_max(self->begin, start), end = gs_min(self->end, start + tensor->bytes);
        if (begin < end)
            GS_TRY(read_part(self, tensor, begin - start, end - start));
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
    record(self, read_run(self));
    gs_descriptor_close(&self->descriptor);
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
        total += self->wanted[id].bytes;
    size_t count = gs_min(THREADS, gs_max(1, total / SHORTEST_RUN));
    self->running = count;
    size_t run = gs_divide_up(total, count);
    worker workers[THREADS];
    for (size_t i = 0; i < count; i++) {
        worker *next = &workers[i];
        *next = (worker){self,
                         i * run,
                         gs_min(total, (i + 1) * run),
                         self->call->buffer + i * BLOCK,
                         .descriptor = -1,
                         .has_thread = i > 0};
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

static int compare_sizes(size_t a, size_t b) {
    return (a > b) - (a < b);
}

static int by_memory(const void *left, const void *right) {
    const gradsync_tensor *a = (*(gs_wanted *const *)left)->tensor,
                          *b = (*(gs_wanted *const *)right)->tensor;
    return 4 * compare_sizes((uintptr_t)a->data, (uintptr_t)b->data) +
           2 * compare_sizes(a->count, b->count) + compare_sizes(a->dtype, b->dtype);
}

static gradsync_status check_checksum(const gs_wanted *wanted) {
    if (!wanted->has_checksum || wanted->checksum == wanted->expected_checksum)
        return GRADSYNC_OK;
    gs_set_error("tensor \"%s\" is damaged: its checksum is %08" PRIx32
                 ", and the header says %08" PRIx32,
                 wanted->tensor->name, (uint32_t)wanted->checksum, wanted->expected_checksum);
    return gs_source_file_error(wanted->file, GRADSYNC_ERR_FILE);
}

/* On rank 0. Tied weights may have one buffer, but other tensors would overwrite each other. */
static gradsync_status verify_tensors(gs_checkpoint *call, const gs_load_source *source) {
    size_t count = call->tensors.count;
    gs_wanted **sorted = source->sorted;
    qsort((void *)sorted, count, sizeof(gs_wanted *), by_memory);
    for (size_t i = 1; i < count; i++)
        if (by_memory((void *)&sorted[i - 1], (void *)&sorted[i]) == 0)
            sorted[i - 1]->needs_checksum = sorted[i]->needs_checksum = true;
    GS_TRY(read_all(&(verifier){.call = call, .wanted = source->wanted}));
    for (size_t id = 0; id < count; id++)
        GS_TRY(check_checksum(&source->wanted[id]));
    for (size_t i = 1; i < count; i++)
        if (by_memory((void *)&sorted[i - 1], (void *)&sorted[i]) == 0 &&
            sorted[i - 1]->checksum != sorted[i]->checksum)
            return gs_error(GRADSYNC_ERR_FILE,
                            "tensors \"%s\" and \"%s\" differ in the file, but have the same "
                            "memory in the call",
                            sorted[i - 1]->tensor->name, sorted[i]->tensor->name);
    return gs_load_source_check_unchanged(source);
}

/* ---- Loading --------------------------------------------------------------------------------- */

typedef struct loader {
    gs_checkpoint *call;
    gs_load_source source; /* on rank 0 */
} loader;

static gradsync_status check_file(loader *self) {
    GS_TRY(gs_load_source_open(&self->source, self->call));
    return verify_tensors(self->call, &self->source);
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
    const gs_wanted *wanted = &self->source.wanted[piece->id];
    size_t growth = gs_dtype_size(wanted->tensor->dtype) / gs_dtype_size(wanted->dtype);
    GS_TRY(fail_unless_ok(self,
                          gs_load_source_read(wanted, wanted->file->descriptor, piece->at / growth,
                                              bytes, piece->bytes / growth)));
    if (growth > 1)
        gs_widen(bytes, piece->bytes / gs_dtype_size(wanted->tensor->dtype), wanted->dtype,
                 wanted->tensor->dtype);
    return GRADSYNC_OK;
}

static gradsync_status read_file(loader *self) {
    gs_checkpoint *call = self->call;
    GS_TRY(gs_checkpoint_share_status(call, call->rank == 0 ? check_file(self) : GRADSYNC_OK));
    call->has_changed_tensors = true;
    gs_group_note_loaded(call->group, &call->tensors);
    GS_TRY(gs_move_tensors(call, NULL, read_piece, self));
    if (call->rank == 0)
        GS_TRY(fail_unless_ok(self, gs_load_source_check_unchanged(&self->source)));
    return gs_checkpoint_share_status(call, GRADSYNC_OK);
}

static gradsync_status load(gs_checkpoint *call) {
    loader self = {.call = call};
    gradsync_status status = read_file(&self);
    gs_load_source_close(&self.source);
    return status;
}

gradsync_status gradsync_checkpoint_load(gradsync_group *group, const char *path,
                                         const gradsync_tensor *tensors, size_t num_tensors,
                                         gradsync_stream stream) {
    gs_checkpoint request = {group, stream, path, .saving = false};
    return gs_group_note_load(group, gs_checkpoint_run(request, tensors, num_tensors, load));
}
