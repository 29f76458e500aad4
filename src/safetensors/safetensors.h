/* The header of a safetensors file, and the index of a model in several files. */
#ifndef GRADSYNC_SAFETENSORS_SAFETENSORS_H
#define GRADSYNC_SAFETENSORS_SAFETENSORS_H

#include "base/dtype.h"
#include "base/error.h"

#include <gradsync/gradsync.h>
#include <limits.h>

/* ---- The format ------------------------------------------------------------------------------ */

/* What the reader and the writer of safetensors headers share. docs/checkpoints.md has the format.
 */

enum {
    GS_HEADER_PREFIX_BYTES = 8, /* the header's length comes first */
    /* These two keep a checkpoint's extra memory below 64 MiB. */
    GS_MAX_HEADER_BYTES = 16 << 20,
    GS_MAX_FILE_TENSORS = 100000,
    GS_MAX_INDEX_BYTES = 32 << 20,
    GS_MAX_INDEX_TENSORS = 500000
};

#define GS_METADATA_KEY "__metadata__"
#define GS_VERSION_KEY "gradsync.version"
#define GS_CHECKPOINT_VERSION "1"
/* The tensor's name follows. */
#define GS_CHECKSUM_KEY "gradsync.crc32."

/* ---- JSON ------------------------------------------------------------------------------------ */

/* The part of JSON that headers and indexes use: objects, strings and arrays of whole numbers.
 * Other values can only be skipped. A call that returns false has set the last error. */

/* A NUL follows the text. Strings are decoded in place. */
typedef struct gs_json {
    char *start, *at;
    size_t line_breaks; /* before `at` */
} gs_json;

/* Skips white space, and then `token` if it is next. Sets no error. */
bool gs_json_accept(gs_json *json, const char *token);
/* Sets the error "expected `what`", with the line or the byte, and returns false. */
bool gs_json_expected(const gs_json *json, const char *what);

/* The string is valid UTF-8, without NUL. */
bool gs_json_string(gs_json *json, const char **string);
bool gs_json_numbers(gs_json *json, size_t *numbers, size_t capacity, size_t *count);
/* Calls `read_value` for each member of an object. */
bool gs_json_object(gs_json *json, bool (*read_value)(void *context, const char *key),
                    void *context);
/* Skips a value of any kind, which may be nested 32 deep. */
bool gs_json_skip(gs_json *json);
/* Checks that only white space is left of a text of this length. */
bool gs_json_end(gs_json *json, size_t length);

/* ---- Reading --------------------------------------------------------------------------------- */

/* Reads the header of a safetensors file. What is malformed is FILE, with a message that is to
 * follow the file's name. */

/* Its strings lie in the header's text. */
typedef struct gs_file_tensor {
    const char *name, *dtype;
    char *shape_text;
    size_t count;
    size_t begin, end; /* in bytes from the start of the data */
    uint32_t position; /* among the header's tensors */
    uint32_t checksum;
    bool has_checksum;
} gs_file_tensor;

typedef struct gs_file_header {
    gs_file_tensor *tensors; /* sorted by name */
    size_t num_tensors;
    size_t data_bytes;   /* which the tensors cover without a gap */
    const char *version; /* NULL unless gradsync wrote the file */
} gs_file_header;

/* The length of the text that follows the file's first bytes. */
gradsync_status gs_file_header_length(const char prefix[GS_HEADER_PREFIX_BYTES], size_t *length);
/* `text` has room for one more byte, is changed, and must outlive the header. Free the header even
 * if this fails. */
gradsync_status gs_file_header_parse(char *text, size_t length, gs_file_header *header);
void gs_file_header_free(gs_file_header *header);

/* NULL if there is none. */
gs_file_tensor *gs_file_header_find(const gs_file_header *header, const char *name);
/* False for a type that the library does not have. */
bool gs_file_tensor_dtype(const gs_file_tensor *tensor, gradsync_dtype *dtype);
gs_shape gs_file_tensor_shape(const gs_file_tensor *tensor);

/* ---- Models ---------------------------------------------------------------------------------- */

/* The files that a path stands for. It is a safetensors file, an index of several, or a folder with
 * either. Errors are as in reading. */

typedef struct gs_model {
    char path[PATH_MAX]; /* of the index, or of the one file */
    bool has_index, was_in_folder;
} gs_model;

/* It fails only for a folder without exactly one model, or a path that is too long. */
gradsync_status gs_model_find(const char *path, gs_model *model);

typedef struct gs_index_entry {
    const char *tensor, *file;
} gs_index_entry;

typedef struct gs_model_file {
    const char *path;
    const char *name;              /* for messages; NULL if it is the path that was given */
    const gs_index_entry *entries; /* its own, sorted by tensor; NULL without an index */
    size_t num_entries;
} gs_model_file;

typedef gradsync_status gs_file_visitor(void *context, const gs_model_file *file);

/* Checks the whole index, and then visits the files in the order of their names, up to the first
 * error. Its message then names the file. */
gradsync_status gs_model_visit(const gs_model *model, gs_file_visitor *visit, void *context);
/* Leaves in a file's header the tensors that the index puts there. It must have them all. */
gradsync_status gs_model_file_select(const gs_model_file *file, gs_file_header *header);
/* The name of the folder's entry that was chosen; NULL if no folder was given. */
const char *gs_model_chosen_name(const gs_model *model);
/* Returns `status`. If that is FILE, it first puts the name, unless NULL, before the last error. */
gradsync_status gs_model_file_error(const char *name, gradsync_status status);

/* ---- Writing --------------------------------------------------------------------------------- */

/* Where a tensor's bytes lie in the file's data, and what they add up to. */
typedef struct gs_placement {
    size_t begin;
    uint32_t checksum;
} gs_placement;

/* Returns the length of all that precedes the data, and writes it unless `text` is NULL. The length
 * is a multiple of 8, and does not depend on the checksums. */
size_t gs_file_header_write(const gradsync_tensor *tensors, const gs_placement *placements,
                            size_t num_tensors, char *text);

#endif
