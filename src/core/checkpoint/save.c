/* gradsync_checkpoint_save. The header is written last, when the checksums are known. */
#include "base/checksum.h"
#include "base/dtype.h"
#include "core/checkpoint/checkpoint.h"
#include "safetensors/safetensors.h"

#include <stdlib.h>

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
    return gs_new_file_write(&self->file, bytes, piece->bytes,
                             self->data_at + placement->begin + piece->at);
}

static gradsync_status complete_file(saver *self) {
    const gs_tensor_list *tensors = &self->call->tensors;
    char *header = malloc(self->data_at);
    if (!header)
        return gs_out_of_memory("a checkpoint's header");
    gs_file_header_write(tensors->of, self->placements, tensors->count, header);
    gradsync_status status = gs_new_file_write(&self->file, header, self->data_at, 0);
    free(header);
    GS_TRY(status);
    for (bool done = false; !done;) {
        GS_TRY(gs_new_file_flush_some(&self->file, &done));
        GS_TRY(gs_checkpoint_report_progress(self->call));
    }
    return gs_new_file_complete(&self->file);
}

/* Shares rank 0's status. The ranks enter the barrier only once they have heard it, so on OK none
 * of them had gone on without rank 0 by the time that it returned that status. If they do so later,
 * their next save finds the temporary name that rank 0 has taken, and removes it. */
static gradsync_status confirm_membership(gs_checkpoint *call, gradsync_status status) {
    GS_TRY(gs_checkpoint_share_status(call, status));
    return gs_control_barrier(gs_control_of(call->group));
}

static gradsync_status write_file(saver *self) {
    gs_checkpoint *call = self->call;
    GS_TRY(place_tensors(self));
    size_t size = self->data_at + self->data_bytes;
    bool writes = call->rank == 0;
    GS_TRY(confirm_membership(call, writes ? gs_new_file_create(&self->file, call->path, size)
                                           : GRADSYNC_OK));
    if (writes)
        gs_new_file_remove_abandoned(&self->file);
    GS_TRY(gs_move_tensors(call, self->order, write_piece, self));
    GS_TRY(confirm_membership(call, writes ? complete_file(self) : GRADSYNC_OK));
    return gs_checkpoint_share_status(call,
                                      writes ? gs_new_file_publish(&self->file) : GRADSYNC_OK);
}

static gradsync_status save(gs_checkpoint *call) {
    saver self = {.call = call, .file = GS_NO_NEW_FILE};
    gradsync_status status = write_file(&self);
    gs_new_file_close(&self.file);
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
