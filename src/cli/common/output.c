/* The command's messages and reports. */
#include "base/system.h"
#include "base/text.h"
#include "cli/common/common.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---- Messages -------------------------------------------------------------------------------- */

static char command[32] = "gradsync";
static int output_error = EIO; /* of the last flush that failed; stdio keeps only a flag */

void cli_set_command(const char *name) {
    snprintf(command, sizeof command, "gradsync %s", name);
}

const char *cli_command(void) {
    return command;
}

void cli_flush_output(void) {
    if (fflush(stdout) != 0)
        output_error = errno;
}

void cli_say(const char *format, ...) {
    char text[GS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    gs_make_plain(text);
    cli_flush_output();
    fprintf(stderr, "%s: %s\n", command, text);
}

int cli_finish_output(int status) {
    cli_flush_output();
    if (status == 0 && ferror(stdout))
        return cli_fail(CLI_FAILED, "cannot write the output: %s", strerror(output_error));
    return status;
}

static void *or_exit(void *memory) {
    if (!memory)
        exit(cli_fail(CLI_FAILED, "out of memory"));
    return memory;
}

void *cli_allocate(size_t count, size_t size) {
    return or_exit(calloc(count ? count : 1, size));
}

void *cli_grow(void *array, size_t count, size_t size) {
    bool full = (count & (count - 1)) == 0;
    return full ? or_exit(reallocarray(array, count ? 2 * count : 1, size)) : array;
}

/* ---- Reports --------------------------------------------------------------------------------- */

enum {
    PROGRESS_INTERVAL_S = 3
};

static void write_json_text(FILE *json, const char *text) {
    char plain[GS_MESSAGE_SIZE];
    snprintf(plain, sizeof plain, "%s", text);
    gs_make_plain(plain);
    fputc('"', json);
    for (const char *c = plain; *c; c++)
        fprintf(json, *c == '"' || *c == '\\' ? "\\%c" : "%c", *c);
    fputc('"', json);
}

void cli_write_json_value(FILE *json, const char *text, double number) {
    if (text)
        write_json_text(json, text);
    else if (!isfinite(number))
        fputs("null", json);
    else
        fprintf(json, number == floor(number) ? "%.0f" : "%.7g", number);
}

gradsync_status cli_report_open(const char *json_path, cli_report *report) {
    bool json_alone = json_path && strcmp(json_path, "-") == 0;
    *report = (cli_report){
        .text = json_alone ? NULL : stdout, .table = "results", .progress_time = gs_now()};
    if (!json_path)
        return GRADSYNC_OK;
    report->json = json_alone ? stdout : fopen(json_path, "w");
    if (!report->json)
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot write %s: %s", json_path, strerror(errno));
    fprintf(report->json, "{\n  \"gradsync\": \"%s\"", gradsync_version());
    return GRADSYNC_OK;
}

static void clear_progress(cli_report *report) {
    if (report->progress_shown)
        fputs("\r\033[K", stderr);
    report->progress_shown = false;
}

static void leave_table(cli_report *report) {
    if (report->in_table)
        fputs("\n  ]", report->json);
    report->in_table = false;
}

gradsync_status cli_report_close(cli_report *report) {
    clear_progress(report);
    if (!report->json)
        return GRADSYNC_OK;
    leave_table(report);
    fputs("\n}\n", report->json);
    if (report->json == stdout)
        return GRADSYNC_OK;
    bool failed_earlier = ferror(report->json);
    if (fclose(report->json) != 0 || failed_earlier)
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot write the JSON: %s", strerror(errno));
    return GRADSYNC_OK;
}

void cli_report_comment(cli_report *report, const char *format, ...) {
    if (!report->text)
        return;
    char line[GS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    gs_make_plain(line);
    clear_progress(report);
    fprintf(report->text, "# %s\n", line);
    cli_flush_output();
}

static void write_json_field(cli_report *report, const char *key, const char *text, double number) {
    if (!report->json)
        return;
    leave_table(report);
    fprintf(report->json, ",\n  \"%s\": ", key);
    cli_write_json_value(report->json, text, number);
}

void cli_report_text(cli_report *report, const char *key, const char *text) {
    write_json_field(report, key, text, 0);
}

void cli_report_number(cli_report *report, const char *key, double number) {
    write_json_field(report, key, NULL, number);
}

static void print_headings(FILE *out, const cli_cell *cells, size_t count) {
    fputs("#\n#", out);
    for (size_t i = 0; i < count; i++)
        fprintf(out, " %*s", cells[i].column->width, cells[i].column->heading);
    fputs("\n#", out);
    while (count > 0 && !*cells[count - 1].column->unit)
        count--;
    for (size_t i = 0; i < count; i++)
        fprintf(out, " %*s", cells[i].column->width, cells[i].column->unit);
    fputc('\n', out);
}

static void print_row(FILE *out, const cli_cell *cells, size_t count) {
    fputc(' ', out);
    for (const cli_cell *cell = cells; cell < cells + count; cell++) {
        if (cell->text || !isfinite(cell->number))
            fprintf(out, " %*s", cell->column->width, cell->text ? cell->text : "-");
        else
            fprintf(out, " %*.*f", cell->column->width, cell->column->decimals, cell->number);
    }
    fputc('\n', out);
    cli_flush_output();
}

static void write_json_row(cli_report *report, const cli_cell *cells, size_t count) {
    if (report->in_table)
        fputs(",\n    {", report->json);
    else
        fprintf(report->json, ",\n  \"%s\": [\n    {", report->table);
    report->in_table = true;
    for (size_t i = 0; i < count; i++) {
        fprintf(report->json, "%s\"%s\": ", i ? ", " : "", cells[i].column->key);
        cli_write_json_value(report->json, cells[i].text, cells[i].number);
    }
    fputc('}', report->json);
}

void cli_report_row(cli_report *report, const cli_cell *cells, size_t count) {
    clear_progress(report);
    if (report->text && report->rows == 0)
        print_headings(report->text, cells, count);
    if (report->text) {
        print_row(report->text, cells, count);
        report->progress_time = gs_now();
    }
    if (report->json)
        write_json_row(report, cells, count);
    report->rows++;
}

void cli_report_progress(cli_report *report, const char *format, ...) {
    bool on_terminal = isatty(STDERR_FILENO);
    bool due = gs_now() - report->progress_time >= (on_terminal ? 0.1 : PROGRESS_INTERVAL_S);
    if (!due || (!report->text && !report->json))
        return;
    char line[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    clear_progress(report);
    fprintf(stderr, on_terminal ? "# %s" : "# %s\n", line);
    report->progress_shown = on_terminal;
    report->progress_time = gs_now();
}
