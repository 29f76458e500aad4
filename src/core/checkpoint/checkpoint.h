/* Saving and loading a checkpoint. */
#ifndef GRADSYNC_CORE_CHECKPOINT_CHECKPOINT_H
#define GRADSYNC_CORE_CHECKPOINT_CHECKPOINT_H

#include "base/error.h"
#include "core/group/group.h"
#include "safetensors/safetensors.h"

#include <limits.h>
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

/* A file that takes the place of another in one step, once it is on disk. Errors are FILE. The
 * calls come in the order in which they are declared. */

typedef char gs_temporary_name[80];

/* It starts as GS_NO_NEW_FILE. */
typedef struct gs_new_file {
    int directory, descriptor;
    char name[NAME_MAX + 1]; /* in `directory`, at the end of any symbolic links */
    gs_temporary_name temporary_name;
    bool has_temporary_name, was_nameless;
    double old_birth;           /* when the file that it is to replace was created */
    gs_temporary_name *earlier; /* those that the directory had before this one's */
    size_t num_earlier;
    size_t size;
    size_t flushing, flushed; /* up to here the disk has been given the bytes, and has them */
} gs_new_file;

#define GS_NO_NEW_FILE ((gs_new_file){.directory = -1, .descriptor = -1})

gradsync_status gs_new_file_create(gs_new_file *file, const char *path, size_t size);
/* Removes what killed writers have left in the directory. */
void gs_new_file_remove_abandoned(const gs_new_file *file);
gradsync_status gs_new_file_write(gs_new_file *file, const char *bytes, size_t count, size_t at);
/* Waits until the disk has one more stretch of the file. *done says that it has all of it. */
gradsync_status gs_new_file_flush_some(gs_new_file *file, bool *done);
/* Syncs the file, which from then on has a temporary name. */
gradsync_status gs_new_file_complete(gs_new_file *file);
/* Puts it in place, unless a writer that came later has put its own there. */
gradsync_status gs_new_file_publish(gs_new_file *file);
/* Removes the file unless it has been published. */
void gs_new_file_close(gs_new_file *file);

#endif
