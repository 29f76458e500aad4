/* Rank 0's task that writes a snapshot as a checkpoint. */
#include "base/dtype.h"
#include "core/checkpoint/checkpoint.h"
#include "core/snapshot/snapshot.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

struct gs_saver {
    gs_task task;
    uint64_t snapshot;
    char path[2 * PATH_MAX];
    gs_table table;
    gs_writer writer;
    gs_client client;
    _Atomic gs_save_stage stage;
    atomic_bool is_cancelled;
    gs_failure outcome; /* from GS_SAVE_ENDED on */
    char buffer[GS_MAX_EXTRACT_BYTES];
};

static const double cancelling_s = 0.5;

static bool is_cancelled(void *saver) {
    return ((const gs_saver *)saver)->is_cancelled;
}

static gradsync_status fetch(gs_saver *self, gs_extract extract) {
    extract.snapshot = self->snapshot;
    return gs_client_fetch(&self->client, (int)extract.part, extract, self->buffer)
               ? GRADSYNC_OK
               : gs_error(GRADSYNC_ERR_FILE, "the group failed before the file was complete");
}

/* As in a blocking save: a rank that answers had not gone on without this one when it was asked. */
static gradsync_status confirm_membership(gs_saver *self) {
    for (int rank = 0; rank < self->table.ranks; rank++)
        GS_TRY(fetch(self, (gs_extract){.part = (uint64_t)rank}));
    return GRADSYNC_OK;
}

static gradsync_status write_tensor(gs_saver *self, size_t id) {
    const gradsync_tensor *tensor = &self->table.tensors.of[id];
    size_t bytes = tensor->count * gs_dtype_size(tensor->dtype);
    for (gs_piece piece = {.id = id}; piece.at < bytes; piece.at += piece.bytes) {
        gs_extract extract = gs_table_locate(&self->table, id, piece.at,
                                             gs_min(bytes - piece.at, sizeof self->buffer));
        piece.bytes = extract.bytes;
        GS_TRY(fetch(self, extract));
        GS_TRY(gs_writer_write_piece(&self->writer, &piece, self->buffer));
    }
    return GRADSYNC_OK;
}

static gradsync_status write_file(gs_saver *self) {
    gs_new_file *file = &self->writer.file;
    GS_TRY(gs_writer_create(&self->writer, self->path));
    /* A write of no bytes finds a limit on the file's size. */
    GS_TRY(gs_new_file_write(file, self->buffer, 0, 0));
    self->stage = GS_SAVE_READING;
    GS_TRY(confirm_membership(self));
    gs_new_file_remove_abandoned(file);
    for (size_t position = 0; position < self->table.tensors.count; position++)
        GS_TRY(write_tensor(self, self->writer.order[position]));
    self->stage = GS_SAVE_SYNCING;
    GS_TRY(gs_writer_write_header(&self->writer));
    for (bool done = false; !done && !self->is_cancelled; self->client.progress++)
        GS_TRY(gs_new_file_flush_some(file, &done));
    GS_TRY(gs_new_file_complete(file));
    GS_TRY(confirm_membership(self));
    return gs_new_file_publish(file);
}

static void release_parts(gs_saver *self) {
    gs_writer_close(&self->writer);
    gs_client_close(&self->client);
    gs_table_free(&self->table);
}

static void run(gs_task *task) {
    gs_saver *self = (gs_saver *)task;
    gradsync_status status = write_file(self);
    self->outcome = gs_failure_of(status, "%s", gradsync_last_error());
    release_parts(self);
    gs_count_running_saves(-1);
    self->stage = GS_SAVE_ENDED;
}

/* The program may change its directory while the task runs. */
static gradsync_status set_path(gs_saver *self, const char *path) {
    if (strlen(path) >= PATH_MAX)
        return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(ENAMETOOLONG));
    if (*path != '/' && !getcwd(self->path, PATH_MAX))
        return gs_error(GRADSYNC_ERR_FILE, "finding the current directory: %s", strerror(errno));
    size_t at = strlen(self->path);
    if (*path != '/')
        self->path[at++] = '/';
    memcpy(self->path + at, path, strlen(path) + 1);
    return GRADSYNC_OK;
}

static gradsync_status prepare(gs_saver *self, const gs_snapshots *snapshots, const char *path) {
    const gs_table *table = &snapshots->latest->table;
    if (!path || !*path)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "path is NULL or empty");
    self->snapshot = snapshots->latest->id;
    GS_TRY(set_path(self, path));
    GS_TRY(gs_check_fit_for_a_file(&table->tensors));
    GS_TRY(gs_table_decode(&self->table, table->encoded, table->encoded_bytes, table->ranks));
    GS_TRY(gs_writer_plan(&self->writer, &self->table.tensors));
    /* The hub has a connection to each rank too, and each of those has two descriptors. */
    (void)gs_descriptor_allow(3 * table->ranks + 1024);
    return gs_client_open(&self->client, &snapshots->servers,
                          (gs_interrupt){.interrupted = is_cancelled, .context = self});
}

gradsync_status gs_saver_start(const gs_snapshots *snapshots, const char *path, gs_saver **saver) {
    gs_saver *self = calloc(1, sizeof *self);
    if (!self)
        return gs_out_of_memory("a save");
    self->writer.file = GS_NO_NEW_FILE;
    gradsync_status status = prepare(self, snapshots, path);
    if (status != GRADSYNC_OK) {
        release_parts(self);
        free(self);
        return status;
    }
    /* A task that cannot start is freed, so its parts are released from a copy. */
    gs_table table = self->table;
    gs_writer writer = self->writer;
    gs_client client = self->client;
    gs_count_running_saves(1);
    status = gs_task_start(&self->task, "gradsync-save", run);
    if (status == GRADSYNC_OK) {
        *saver = self;
        return status;
    }
    gs_count_running_saves(-1);
    gs_writer_close(&writer);
    gs_client_close(&client);
    gs_table_free(&table);
    return status;
}

gs_save_state gs_saver_state(const gs_saver *saver) {
    if (!saver)
        return (gs_save_state){.stage = GS_SAVE_ENDED};
    return (gs_save_state){saver->stage, saver->client.progress, saver->client.failing_rank,
                           saver->client.error};
}

gs_save_outcome gs_saver_end(gs_saver *saver, gs_strbuf *cause) {
    gs_save_outcome outcome = GS_SAVE_UNKNOWN;
    saver->is_cancelled = true;
    (void)gs_task_await(&saver->task, gs_running_time() + cancelling_s);
    if (saver->stage == GS_SAVE_ENDED)
        outcome = saver->outcome.status == GRADSYNC_OK ? GS_SAVE_SUCCEEDED : GS_SAVE_FAILED;
    if (outcome == GS_SAVE_FAILED)
        *cause = saver->outcome.message;
    gs_task_release(&saver->task);
    return outcome;
}
