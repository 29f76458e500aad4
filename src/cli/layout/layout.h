/* Layouts: lists of a model's gradient tensors, and the files that hold them. */
#ifndef GRADSYNC_CLI_LAYOUT_LAYOUT_H
#define GRADSYNC_CLI_LAYOUT_LAYOUT_H

#include "cli/common/common.h"
#include "safetensors/safetensors.h"

#include <gradsync/gradsync.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>

/* ---- The list -------------------------------------------------------------------------------- */

typedef struct cli_tensor {
    char *name;
    size_t count;
    size_t rows; /* the first of two or more dimensions, else 0 */
    gradsync_dtype dtype;
    size_t ready; /* the position at which backward finishes the gradient */
    size_t line;  /* in the file, for messages */
} cli_tensor;

typedef struct cli_layout {
    const char *name;
    cli_tensor *tensors; /* in the order in which backward finishes them */
    size_t num_tensors;
    char ignored_columns[128]; /* their names, or empty */
    bool has_quantised;        /* floating-point tensors of 8 bits or fewer, which count as BF16 */
    bool is_part;              /* its file is named as one of several */
} cli_layout;

/* Makes a synthetic layout whose tensors all have `count` elements. */
void cli_layout_uniform(size_t tensors, size_t count, gradsync_dtype dtype, cli_layout *layout);
void cli_layout_free(cli_layout *layout);

size_t cli_layout_bytes(const cli_layout *layout);

/* ---- Cells ----------------------------------------------------------------------------------- */

/* Parses the values in a layout's cells. A call that fails has set gradsync_last_error(). */

/* The limit for a tensor and for a whole layout. It keeps counts of bytes far from overflow. */
#define CLI_MAX_ELEMENTS ((size_t)1 << 48)

bool cli_parse_dtype(const char *text, cli_tensor *tensor);

/* ---- Rows ------------------------------------------------------------------------------------ */

/* Turns a text table into a layout: finds the header, reads the rows and sorts them. */

/* `name` starts each error message. A call that fails has set gradsync_last_error(). */
bool cli_layout_parse(const char *name, const void *bytes, size_t size, cli_layout *layout);

/* ---- Loading --------------------------------------------------------------------------------- */

/* Loads a layout: a shipped one, a user's table or a published model. bench/layouts/README.md
 * describes the formats. A call that fails has set gradsync_last_error(). */

/* `source` is a path, "-" for standard input, or the start of a shipped layout's name. */
bool cli_layout_load(const char *source, cli_layout *layout);

typedef struct cli_shipped_layout {
    const char *name;
    const unsigned char *bytes;
    size_t size;
} cli_shipped_layout;

/* The last entry has no name. */
extern const cli_shipped_layout cli_shipped_layouts[];
/* Returns the shipped layouts' names, separated by commas. */
const char *cli_shipped_names(void);

/* ---- Reducer options ------------------------------------------------------------------------- */

/* The options that `plan` and `bench` share: a layout, and how its reducer is configured. */

typedef struct cli_reducer_options {
    gradsync_reducer_config config; /* complete once cli_reducer_options_resolve() has run */
    gradsync_dtype dtype;           /* also set by that call */
    const char *dtype_name;         /* NULL leaves a layout's own types */
    int wire, low_rank;
} cli_reducer_options;

/* Returns the option table that fills `self`, which must start zeroed. */
const cli_option *cli_reducer_options_table(cli_reducer_options *self);
/* These two print a message and exit if an option or the layout is wrong. */
void cli_reducer_options_resolve(cli_reducer_options *self);
void cli_reducer_options_load_layout(const cli_reducer_options *self, const char *source,
                                     cli_layout *layout);

#endif
