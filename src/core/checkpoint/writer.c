/* Writing tensors to a new file. The header is written last, when the checksums are known. */
#include "base/checksum.h"
#include "base/dtype.h"
#include "core/checkpoint/checkpoint.h"

#include <stdlib.h>

/* Wider types go first. That aligns every tensor for a reader that maps the file. */
gradsync_status gs_writer_plan(gs_writer *self, const gs_tensor_list *tensors) {
    *self = (gs_writer){.tensors = tensors,
                        .order = calloc(tensors->count + 1, sizeof *self->order),
                        .placements = calloc(tensors->count + 1, sizeof *self->placements),
                        .file = GS_NO_NEW_FILE};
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

gradsync_status gs_writer_create(gs_writer *self, const char *path) {
    return gs_new_file_create(&self->file, path, self->data_at + self->data_bytes);
}

gradsync_status gs_writer_write_piece(void *writer, const gs_piece *piece, char *bytes) {
    gs_writer *self = writer;
    gs_placement *placement = &self->placements[piece->id];
    placement->checksum = gs_crc32(placement->checksum, bytes, piece->bytes);
    return gs_new_file_write(&self->file, bytes, piece->bytes,
                             self->data_at + placement->begin + piece->at);
}

gradsync_status gs_writer_write_header(gs_writer *self) {
    char *header = malloc(self->data_at);
    if (!header)
        return gs_out_of_memory("a checkpoint's header");
    gs_file_header_write(self->tensors->of, self->placements, self->tensors->count, header);
    gradsync_status status = gs_new_file_write(&self->file, header, self->data_at, 0);
    free(header);
    return status;
}

void gs_writer_close(gs_writer *self) {
    gs_new_file_close(&self->file);
    free(self->order);
    free(self->placements);
}
