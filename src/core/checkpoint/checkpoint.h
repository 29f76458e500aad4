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
    bool has_changed_tensors; /* a load has begun to deliver */
} gs_checkpoint;

/* Collective. Checks the arguments, waits for the stream, and calls `run` on every rank. */
gradsync_status gs_checkpoint_run(gs_checkpoint request, const gradsync_tensor *tensors,
                                  size_t num_tensors, gradsync_status (*run)(gs_checkpoint *));

/* Refuses names and sizes that a file cannot hold. */
gradsync_status gs_check_fit_for_a_file(const gs_tensor_list *tensors);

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

/* ---- Widening -------------------------------------------------------------------------------- */

/* Whether a load turns the one type into the other. */
bool gs_widens(gradsync_dtype from, gradsync_dtype to);
/* The elements lie at the start of `bytes`, which has room for the wider ones. */
void gs_widen(char *bytes, size_t count, gradsync_dtype from, gradsync_dtype to);

/* ---- The files to load ----------------------------------------------------------------------- */

/* Rank 0's side of a load. What is wrong with a file is FILE. */

/* An open file. One that replaces it meanwhile does not disturb the load. */
typedef struct gs_source_file {
    int descriptor;
    struct stat when_opened;
    struct gs_source_file *next;
    char name[]; /* for messages; empty if it is the path that was given */
} gs_source_file;

/* A tensor that the caller has asked for, and where it lies. */
typedef struct gs_wanted {
    const gradsync_tensor *tensor;
    const gs_source_file *file; /* NULL until it has been found */
    size_t at, bytes;           /* in the file */
    gradsync_dtype dtype;       /* in the file */
    bool has_checksum, needs_checksum;
    uint32_t expected_checksum;
    _Atomic uint32_t checksum; /* of what has been read; it starts at 0 */
} gs_wanted;

/* It starts zeroed. */
typedef struct gs_load_source {
    gs_source_file *files; /* a list of those that hold a wanted tensor */
    gs_wanted *wanted;     /* by id */
    gs_wanted **sorted;    /* the same, in whichever order was needed last */
} gs_load_source;

/* Reads the headers, and finds each of the call's tensors. Close it even if this fails. */
gradsync_status gs_load_source_open(gs_load_source *source, gs_checkpoint *call);
/* Reads from byte `at` of a tensor, through a descriptor of its file. Any thread may call this. */
gradsync_status gs_load_source_read(const gs_wanted *wanted, int descriptor, size_t at, char *bytes,
                                    size_t count);
/* Returns `status`, after it has put the file's name before the last error. */
gradsync_status gs_source_file_error(const gs_source_file *file, gradsync_status status);
gradsync_status gs_load_source_check_unchanged(const gs_load_source *source);
void gs_load_source_close(gs_load_source *source);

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

/* ---- Writing tensors ------------------------------------------------------------------------- */

/* A new file, and the tensors' places in it. The calls come in the order in which they are
 * declared, and the file is completed and published before the last. */
typedef struct gs_writer {
    const gs_tensor_list *tensors;
    size_t *order;            /* the ids, as the data lies in the file */
    gs_placement *placements; /* by id */
    size_t data_at, data_bytes;
    gs_new_file file;
} gs_writer;

/* Close the writer even if this fails. */
gradsync_status gs_writer_plan(gs_writer *self, const gs_tensor_list *tensors);
gradsync_status gs_writer_create(gs_writer *self, const char *path);
/* A gs_file_access. It takes each tensor's bytes in order. */
gradsync_status gs_writer_write_piece(void *writer, const gs_piece *piece, char *bytes);
gradsync_status gs_writer_write_header(gs_writer *self);
void gs_writer_close(gs_writer *self);

#endif
