/* What all subcommands share. */
#ifndef GRADSYNC_CLI_COMMON_COMMON_H
#define GRADSYNC_CLI_COMMON_COMMON_H

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

/* ---- Subcommands ----------------------------------------------------------------------------- */

/* The subcommands. Each takes its own name as argv[0] and returns an exit status. */

int cli_run(int argc, char **argv);
int cli_status(int argc, char **argv);
int cli_check(int argc, char **argv);
int cli_plan(int argc, char **argv);
int cli_bench(int argc, char **argv);

/* ---- Messages -------------------------------------------------------------------------------- */

/* The command's messages on standard error, its exit statuses, and allocation that cannot fail. */

enum {
    CLI_FAILED = 1,
    CLI_USAGE = 2
};

/* Names the subcommand in later messages. */
void cli_set_command(const char *name);
const char *cli_command(void);

/* Prints one line of plain text in one write, so that the lines of several ranks do not mix. */
void cli_say(const char *format, ...) GS_PRINTF(1);

/* Prints the message and yields `status`. It is a macro so that static analysers see the value. */
#define cli_fail(status, ...) (cli_say(__VA_ARGS__), (status))

/* Flushes standard output, and remembers the cause of an error. */
void cli_flush_output(void);
/* Flushes it and returns `status`, or CLI_FAILED with a message if output was lost. */
int cli_finish_output(int status);

/* Returns zeroed memory, or ends the command with a message. */
void *cli_allocate(size_t count, size_t size);
/* Makes room for element `count` of an array that has only ever been grown by this function. */
void *cli_grow(void *array, size_t count, size_t size);

/* ---- Options --------------------------------------------------------------------------------- */

/* Command-line options, read from a table that also gives the help text. */

/* Exactly one of the pointers from `flag` on is set. It receives the value, and decides how the
 * value is read. */
typedef struct cli_option {
    char letter; /* or 0 */
    const char *name;
    const char *value; /* its name in the help; for a choice, the words, as in "f32|f16" */
    const char *help;
    bool *flag;
    const char **text;
    int *choice; /* the word's position */
    int *integer;
    int min, max;
    size_t *bytes;   /* as in 4096, 64K, 1.5MiB or max */
    double *seconds; /* as in 30, 10m or inf */
} cli_option;

typedef struct cli_syntax {
    const char *operands; /* as shown after "[OPTIONS]" */
    const char *about;
    const char *examples;
    const cli_option *options;        /* the last entry has no name */
    const cli_option *shared_options; /* a second such list, or NULL */
    int max_operands;
    bool wraps_program; /* the first operand ends the options, and any number may follow */
} cli_syntax;

/* Returns the operands, ending with NULL. Exits after --help, or after explaining a mistake. */
char **cli_parse(const cli_syntax *syntax, int argc, char **argv);

bool cli_parse_bytes(const char *text, size_t *bytes);

/* ---- Reports --------------------------------------------------------------------------------- */

/* Results as a text table, as JSON, or both. As in nccl-tests, text that is not data starts with
 * '#'. Single values may come before the table and after it. */

typedef struct cli_column {
    const char *key, *heading, *unit;
    int width, decimals;
} cli_column;

typedef struct cli_cell {
    const cli_column *column;
    double number;    /* NaN for none */
    const char *text; /* replaces the number, unless it is NULL */
} cli_cell;

/* A zeroed report writes nothing. Ranks other than 0 have such a report. */
typedef struct cli_report {
    FILE *text, *json;
    const char *table; /* the JSON's key for the rows; it may be changed after a single value */
    size_t rows;
    bool in_table, progress_shown;
    double progress_time;
} cli_report;

/* Writes the text, or the number if that is NULL. A number that is not finite is null. */
void cli_write_json_value(FILE *json, const char *text, double number);

/* `json_path` is NULL for text alone, and "-" for JSON alone on standard output. */
gradsync_status cli_report_open(const char *json_path, cli_report *report);
gradsync_status cli_report_close(cli_report *report);

void cli_report_comment(cli_report *report, const char *format, ...) GS_PRINTF(2);
/* These two write a single value, to the JSON only. */
void cli_report_text(cli_report *report, const char *key, const char *text);
void cli_report_number(cli_report *report, const char *key, double number);
/* Every row must have the same columns. The first row also prints the headings. */
void cli_report_row(cli_report *report, const cli_cell *cells, size_t count);
/* Shows progress on standard error: a terminal gets one line that is rewritten, and a file gets a
 * new line every few seconds. */
void cli_report_progress(cli_report *report, const char *format, ...) GS_PRINTF(2);

#endif
