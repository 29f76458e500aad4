/* Saving and loading a checkpoint. */
#ifndef GRADSYNC_CORE_CHECKPOINT_CHECKPOINT_H
#define GRADSYNC_CORE_CHECKPOINT_CHECKPOINT_H

#include "base/error.h"
#include "core/group/group.h"
#include "safetensors/safetensors.h"

#include <sys/stat.h>

/* ---- The call -------------------------------------------------------------------------------- */

/* One save or load, as every rank takes part in it. Rank 0 alone works on the file, and tells the
 * others how that goes. */

typedef struct gs_checkpoint {
    gradsync_group *group;
    gradsync_stream stream;
    const char *path;
    bool saving;
    int rank, ranks;
    gs_tensor_list tensors;
    char *buffer;  /* GS_SCRATCH_BYTES on the host */
    char *scratch; /* as many in the group's memory; with host memory it is `buffer` */
    double reported_at;
} gs_checkpoint;

/* Collective. Checks the arguments, waits for the stream, and calls `run` on every rank. */
gradsync_status gs_checkpoint_run(gs_checkpoint request, const gradsync_tensor *tensors,
                                  size_t num_tensors, gradsync_status (*run)(gs_checkpoint *));

/* Collective. Returns rank 0's `status` on every rank, with its message. */
gradsync_status gs_checkpoint_share_status(gs_checkpoint *self, gradsync_status status);
/* Rank 0 calls this while the others wait in that function, each time that the disk has done some
 * work. It restarts their timeout. */
gradsync_status gs_checkpoint_report_progress(gs_checkpoint *self);

/* ---- Moving tensors -------------------------------------------------------------------------- */

/* Moves a checkpoint's tensors between the ranks' memory and rank 0's file, in batches that fit one
 * buffer. Every rank cuts the same batches. */

/* Consecutive bytes of one tensor, within one shard. */
typedef struct gs_piece {
    size_t id;
    size_t at, bytes; /* in the whole tensor */
    int owner;        /* 0 if every rank has the tensor */
    size_t buffer_at;
} gs_piece;

/* What rank 0 does with a piece's bytes, which are on the host: it writes or reads them. */
typedef gradsync_status gs_file_access(void *context, const gs_piece *piece, char *bytes);

/* Collective. Takes the tensors in the given order, or with NULL in their own. Returns the same
 * status on all ranks. */
gradsync_status gs_move_tensors(gs_checkpoint *call, const size_t *order, gs_file_access *access,
                                void *context);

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

gradsync_status gs_new_file_create(gs_new_file *file, const char *path, size_t size);
gradsync_status gs_new_file_write(gs_new_file *file, const char *bytes, size_t count, size_t at);
/* Waits until the disk has one more stretch of the file. *done says that it has all of it. */
gradsync_status gs_new_file_flush_some(gs_new_file *file, bool *done);
gradsync_status gs_new_file_publish(gs_new_file *file);
/* Removes the file unless it has been published. */
void gs_new_file_close(gs_new_file *file);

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

/* Reads the header, and checks that the file has the length that it says. */
gradsync_status gs_source_file_open(gs_source_file *file, const char *path);
/* Reads from byte `at` of a tensor. Any thread may call this. */
gradsync_status gs_source_file_read(const gs_source_file *file, const gs_file_tensor *tensor,
                                    size_t at, char *bytes, size_t count);
gradsync_status gs_source_file_check_unchanged(const gs_source_file *file);
void gs_source_file_close(gs_source_file *file);

/* ---- Verifying ------------------------------------------------------------------------------- */

/* The first pass of a load: reads the tensors and checks them, before any is overwritten. */

/* A tensor that the caller has asked for. */
typedef struct gs_wanted {
    const gs_file_tensor *in_file;
    _Atomic uint32_t checksum; /* of what has been read; it starts at 0 */
} gs_wanted;

/* On rank 0. `wanted` has an element for each of the call's tensors. */
gradsync_status gs_verify_tensors(gs_checkpoint *call, const gs_source_file *file,
                                  gs_wanted *wanted);

#endif
