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

#endif
