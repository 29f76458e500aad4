/* Reading a layout from a text table. */
#include "base/dtype.h"
#include "base/error.h"
#include "base/text.h"
#include "cli/common/common.h"
#include "cli/layout/layout.h"

#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* ---- Tables ---------------------------------------------------------------------------------- */

/* Text tables as spreadsheets save them and people type them. A call that fails has set
 * gradsync_last_error(). */

enum {
    CLI_MAX_COLUMNS = 64
};

typedef struct cli_row {
    char *fields[CLI_MAX_COLUMNS]; /* unquoted and trimmed */
    size_t count;                  /* up to the last that is not empty */
} cli_row;

static const char blanks[] = " \t";

/* Converts to UTF-8, and returns the end of the output. A lone surrogate becomes '?', and a
 * character that the end of the file cuts short is dropped. */
static char *from_utf16(char *in, size_t size, char *out, size_t capacity) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return gs_error(NULL, "this system cannot read UTF-16; save the file in UTF-8");
    while (iconv(converter, &in, &size, &out, &capacity) == (size_t)-1 && errno == EILSEQ) {
        in += 2;
        size -= 2;
        *out++ = '?';
        capacity--;
    }
    iconv_close(converter);
    return out;
}

static void normalise(char *text) {
    static const char *const replacements[][2] = {
        {"\r\r\n", "\n"}, /* Python's csv module writes these on Windows */
        {"\r\n", "\n"},    {"\r", "\n"},          {"\xef\xbb\xbf", ""},
        {"\xc2\xa0", " "}, {"\xe2\x80\xaf", " "}, {"\xe2\x80\x8b", ""}};
    const size_t count = sizeof replacements / sizeof *replacements;
    char *out = text;
    for (const char *in = text; *in;) {
        size_t i = *in == '\r' || (unsigned char)*in >= 0x80 ? 0 : count;
        while (i < count && strncmp(in, replacements[i][0], strlen(replacements[i][0])) != 0)
            i++;
        if (i == count) {
            *out++ = *in++;
            continue;
        }
        in += strlen(replacements[i][0]);
        if (*replacements[i][1])
            *out++ = *replacements[i][1];
    }
    *out = '\0';
}

/* Returns UTF-8 with '\n' for every kind of line ending and ' ' for no-break spaces, or NULL if the
 * bytes are not text. The caller frees it. */
static char *decode_text(const void *bytes, size_t size) {
    size_t capacity = size + size / 2; /* two bytes of UTF-16 need at most three in UTF-8 */
    char *text = cli_allocate(capacity + 1, 1);
    bool utf16 =
        size >= 2 && (memcmp(bytes, "\xff\xfe", 2) == 0 || memcmp(bytes, "\xfe\xff", 2) == 0);
    char *end =
        utf16 ? from_utf16((char *)bytes, size, text, capacity) : mempcpy(text, bytes, size);
    if (end && text + strlen(text) != end)
        end = gs_error(NULL, "not a text file; save it as CSV or tab-separated text in UTF-8");
    if (!end) {
        free(text);
        return NULL;
    }
    normalise(text);
    return text;
}

static char *skip_blanks(char *text, char separator) {
    return text + strspn(text, separator == '\t' ? " " : blanks);
}

static bool ends_field(char c, char separator) {
    return !c || c == separator || (separator == ' ' && c == '\t');
}

/* Both scan functions return where the field ends in the line, or NULL after an error. They set
 * `text_end` to the end of the field's value. */
static char *scan_quoted(char *field, char separator, char **text_end) {
    char quote = *field, *in = field + 1, *out = field;
    for (; *in != quote || in[1] == quote; in++) {
        if (!*in)
            return gs_error(NULL, "a quotation mark is not closed");
        in += *in == quote;
        *out++ = *in;
    }
    *text_end = out;
    in = separator == ' ' ? in + 1 : skip_blanks(in + 1, separator);
    return ends_field(*in, separator) ? in
                                      : gs_error(NULL, "text follows a closing quotation mark");
}

static char *scan_bare(char *field, char separator, char **text_end) {
    char *in = field;
    for (size_t depth = 0; *in && (!ends_field(*in, separator) || depth > 0); in++) {
        /* A bracket that is never closed, as in a remark, is ordinary text. */
        if (*in == ')' || *in == ']')
            depth -= depth > 0;
        else if (*in == '(' || *in == '[')
            depth += separator != '\t' && memchr(in, *in == '(' ? ')' : ']', strnlen(in, 256));
    }
    *text_end = in;
    return in;
}

static char *trim(char *start, char *end) {
    while (end > start && strchr(blanks, end[-1]))
        end--;
    *end = '\0';
    return start + strspn(start, blanks);
}

/* Splits one line in place. A separator within quotes or brackets does not count, and ' ' stands
 * for any run of blanks. */
static bool split_row(char *line, char separator, cli_row *row) {
    row->count = 0;
    for (size_t column = 0; line; column++) {
        char *field = skip_blanks(line, separator), *text_end;
        char *end = (*field == '"' ? scan_quoted : scan_bare)(field, separator, &text_end);
        if (!end)
            return false;
        line = *end ? end + 1 : NULL;
        field = trim(field, text_end);
        if (column < CLI_MAX_COLUMNS)
            row->fields[column] = field;
        else if (*field)
            return gs_error(false, "more than %d columns", CLI_MAX_COLUMNS);
        if (*field)
            row->count = column + 1;
    }
    return true;
}

/* ---- Cells ----------------------------------------------------------------------------------- */

static bool take(const char **text, const char *prefix) {
    bool found = strncasecmp(*text, prefix, strlen(prefix)) == 0;
    *text += found ? strlen(prefix) : 0;
    return found;
}

static bool take_spaces(const char **text) {
    size_t spaces = strspn(*text, " ");
    *text += spaces;
    return spaces > 0;
}

/* Takes "64" or "64.0". "64.000" is left alone, since the point may separate thousands. */
static bool take_number(const char **text, size_t *value) {
    const char *start = *text;
    for (*value = 0; isdigit((unsigned char)**text); ++*text)
        if (*value <= CLI_MAX_ELEMENTS)
            *value = *value * 10 + (size_t)(**text - '0');
    if (*text == start)
        return false;
    size_t zeros = **text == '.' ? strspn(*text + 1, "0") : 0;
    if (zeros != 0 && zeros != 3)
        *text += 1 + zeros;
    return true;
}

/* Takes an opening such as "torch.Size([", and fills in the brackets that must end the shape. */
static void take_opening(const char **text, char closing[3]) {
    if (!take(text, "torch.Size"))
        take(text, "TensorShape");
    bool round = take(text, "("), square = take(text, "[");
    if (square)
        *closing++ = ']';
    if (round)
        *closing++ = ')';
    *closing = '\0';
}

/* Outside brackets, a bare comma or space could be part of one number. */
static bool take_separator(const char **text, bool bracketed) {
    bool spaced = take_spaces(text);
    bool found = take(text, "x") || take(text, "*") || take(text, "\xc3\x97") ||
                 take(text, bracketed ? "," : ", ");
    take_spaces(text);
    return found || (spaced && bracketed);
}

static bool refuse_shape(const char *shape, const char *at) {
    if (at > shape && isdigit((unsigned char)at[-1]) && *at && strchr(",.' ", *at) &&
        isdigit((unsigned char)at[1]))
        return gs_error(false,
                        "the shape '%s' is ambiguous; write dimensions as 64x3 or [64, 3], and "
                        "numbers with digits only",
                        shape);
    return gs_error(false, "cannot read the shape '%s'; write it as 64x3, [64, 3] or (64,)", shape);
}

static bool parse_shape(const char *text, cli_tensor *tensor) {
    const char *at = text;
    char closing[3];
    take_opening(&at, closing);
    take_spaces(&at);
    size_t dimensions = 0, first = 0;
    for (tensor->count = 1; strcmp(at, closing) != 0; dimensions++) {
        size_t extent;
        if (at[0] == '0' && isdigit((unsigned char)at[1])) /* the tail of "[1,024]" */
            return refuse_shape(text, at > text ? at - 1 : at);
        if (!take_number(&at, &extent))
            return refuse_shape(text, at);
        if (__builtin_mul_overflow(tensor->count, extent, &tensor->count) ||
            tensor->count > CLI_MAX_ELEMENTS)
            return gs_error(false, "the shape '%s' has more than 2^48 elements", text);
        first = dimensions == 0 ? extent : first;
        const char *end = at;
        if (strcmp(at, closing) != 0 && (!take_separator(&at, *closing) || !*at))
            return refuse_shape(text, end);
    }
    tensor->rows = dimensions > 1 ? first : 0;
    return true;
}

/* Parses "1.2e+01", as NumPy writes it. Shapes may not use this form, because a spreadsheet may
 * have rounded digits away: a rounded position is caught as a duplicate, but a rounded size would
 * go unnoticed. */
static bool parse_scientific(const char *text, size_t *value) {
    char *end;
    double number = strtod(text, &end);
    if (*end || !strpbrk(text, "eE") || text[strspn(text, "0123456789.eE+")] ||
        number > (double)CLI_MAX_ELEMENTS)
        return false;
    *value = (size_t)number;
    return (double)*value == number;
}

static bool parse_ready(const char *text, cli_tensor *tensor) {
    const char *at = text;
    if (take_number(&at, &tensor->ready) && !*at && tensor->ready <= CLI_MAX_ELEMENTS)
        return true;
    if (parse_scientific(text, &tensor->ready))
        return true;
    return gs_error(false, "'ready' must be a position such as 0 or 12, in digits only, not '%s'",
                    text);
}

bool cli_parse_dtype(const char *text, cli_tensor *tensor) {
    static const char *const names[GS_FLOAT_DTYPES] = {[GRADSYNC_F32] = "f32|fp32|float32|float",
                                                       [GRADSYNC_F16] = "f16|fp16|float16|half",
                                                       [GRADSYNC_BF16] = "bf16|bfloat16",
                                                       [GRADSYNC_F64] = "f64|fp64|float64|double"};
    const char *name = text;
    take(&name, "torch.");
    for (int dtype = 0; dtype < GS_FLOAT_DTYPES; dtype++) {
        if (gs_parse_word(name, names[dtype], NULL)) {
            tensor->dtype = (gradsync_dtype)dtype;
            return true;
        }
    }
    return gs_error(false, "the dtype must be f32, f16, bf16 or f64, not '%s'", text);
}

/* ---- Rows ------------------------------------------------------------------------------------ */

static bool parse_name(const char *text, cli_tensor *tensor) {
    size_t size = strlen(text) + 1;
    if (size - 1 > GRADSYNC_MAX_NAME_LENGTH)
        return gs_error(false, "the name is longer than %d bytes", GRADSYNC_MAX_NAME_LENGTH);
    if (gs_parse_word(text, "total|total:|totals|sum|grand total", NULL))
        return gs_error(false, "'%s' may be a tensor or a total; rename or remove the row", text);
    tensor->name = memcpy(cli_allocate(size, 1), text, size);
    return true;
}

enum {
    NAME,
    SHAPE,
    READY,
    DTYPE,
    KINDS,
    ABSENT = -1
};

static const struct {
    const char *name, *headings;
    bool (*parse)(const char *text, cli_tensor *tensor);
} kinds[KINDS] = {[NAME] = {"name", "name|tensor|parameter|param", parse_name},
                  [SHAPE] = {"shape", "shape|dims|dimensions", parse_shape},
                  [READY] = {"ready", "ready|ready order|ready_order", parse_ready},
                  [DTYPE] = {"dtype", "dtype", cli_parse_dtype}};

typedef struct reader {
    cli_layout *layout;
    size_t line;    /* the line that a message is about, or 0 */
    char separator; /* 0 until the header is found */
    int column[KINDS];
    size_t columns, elements;
    int repeated_kind;
} reader;

static void ignore_column(cli_layout *layout, const char *heading) {
    size_t length = strlen(layout->ignored_columns);
    snprintf(layout->ignored_columns + length, sizeof layout->ignored_columns - length, "%s'%s'",
             length ? ", " : "", heading);
}

static bool match_headings(reader *self, const cli_row *row, char separator) {
    *self->layout->ignored_columns = '\0';
    self->repeated_kind = ABSENT;
    for (int kind = 0; kind < KINDS; kind++)
        self->column[kind] = ABSENT;
    for (size_t i = 0; i < row->count; i++) {
        int kind = 0;
        while (kind < KINDS && !gs_parse_word(row->fields[i], kinds[kind].headings, NULL))
            kind++;
        if (kind < KINDS && self->column[kind] != ABSENT)
            self->repeated_kind = kind;
        else if (kind < KINDS)
            self->column[kind] = (int)i;
        else if (*row->fields[i])
            ignore_column(self->layout, row->fields[i]);
    }
    self->columns = row->count;
    /* A title may well have "name" and "shape" among its words. */
    bool prose = separator == ' ' && *self->layout->ignored_columns;
    return self->column[NAME] != ABSENT && self->column[SHAPE] != ABSENT && !prose;
}

static bool look_for_header(reader *self, const char *line) {
    line += *line == '#'; /* as numpy.savetxt writes it */
    size_t size = strlen(line) + 1;
    char *copy = cli_allocate(size, 1);
    for (const char *separator = "\t,;| "; *separator && !self->separator; separator++) {
        cli_row row;
        if (split_row(memcpy(copy, line, size), *separator, &row) &&
            match_headings(self, &row, *separator))
            self->separator = *separator;
    }
    free(copy);
    if (self->separator && self->repeated_kind != ABSENT)
        return gs_error(false, "two columns could be the %s", kinds[self->repeated_kind].name);
    return true;
}

static const char *cell(const reader *self, const cli_row *row, int kind) {
    return (size_t)self->column[kind] < row->count ? row->fields[self->column[kind]] : "";
}

static bool add_tensor(reader *self, const cli_row *row) {
    cli_layout *layout = self->layout;
    if (layout->num_tensors == GRADSYNC_MAX_TENSORS)
        return gs_error(false, "more than %d tensors", GRADSYNC_MAX_TENSORS);
    layout->tensors = cli_grow(layout->tensors, layout->num_tensors, sizeof *layout->tensors);
    cli_tensor *tensor = &layout->tensors[layout->num_tensors++];
    /* Backward usually finishes a model's last tensor first. */
    *tensor = (cli_tensor){.line = self->line, .ready = SIZE_MAX - self->line};
    for (int kind = 0; kind < KINDS; kind++) {
        if (self->column[kind] == ABSENT)
            continue;
        const char *text = cell(self, row, kind);
        if (!*text)
            return gs_error(false, "the row has nothing in the column '%s'", kinds[kind].name);
        if (!kinds[kind].parse(text, tensor))
            return false;
    }
    self->elements += tensor->count;
    return self->elements <= CLI_MAX_ELEMENTS || gs_error(false, "more than 2^48 elements in all");
}

static bool read_row(reader *self, char *line) {
    /* Skip comments, empty rows, the rule under a Markdown header, and code fences. */
    if (line[strspn(line, " \t")] == '#' || !line[strspn(line, " \t,;|\"-=:`\x1a")])
        return true;
    cli_row row;
    if (!split_row(line, self->separator, &row))
        return false;
    if (row.count > self->columns)
        return gs_error(false,
                        "the row has %zu fields but the header %zu; if the shape holds '%c', "
                        "write it as 64x3 or [64, 3]",
                        row.count, self->columns, self->separator);
    bool repeats_header = gs_parse_word(cell(self, &row, SHAPE), kinds[SHAPE].headings, NULL);
    return repeats_header || add_tensor(self, &row);
}

static bool read_lines(reader *self, char *text) {
    for (char *line; (line = strsep(&text, "\n"));) {
        self->line++;
        if (!(self->separator ? read_row(self, line) : look_for_header(self, line)))
            return false;
    }
    self->line = 0;
    if (!self->separator)
        return gs_error(false, "no line is a header; put one such as 'name,shape' or "
                               "'name,shape,ready' above the tensors");
    return self->layout->num_tensors > 0 || gs_error(false, "no tensors follow the header");
}

static int compare_sizes(size_t a, size_t b) {
    return (a > b) - (a < b);
}

static int by_name(const void *left, const void *right) {
    const cli_tensor *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : compare_sizes(a->line, b->line);
}

static int by_ready(const void *left, const void *right) {
    const cli_tensor *a = left, *b = right;
    return compare_sizes(a->ready, b->ready) * 2 + compare_sizes(a->line, b->line);
}

static bool put_in_order(reader *self) {
    cli_tensor *tensors = self->layout->tensors;
    size_t count = self->layout->num_tensors;
    qsort(tensors, count, sizeof *tensors, by_name);
    for (size_t i = 1; i < count; i++) {
        self->line = tensors[i].line;
        if (strcmp(tensors[i].name, tensors[i - 1].name) == 0)
            return gs_error(false, "'%s' is also on line %zu; list each tensor once",
                            tensors[i].name, tensors[i - 1].line);
    }
    qsort(tensors, count, sizeof *tensors, by_ready);
    for (size_t i = 0; i < count; i++) {
        self->line = tensors[i].line;
        if (i > 0 && tensors[i].ready == tensors[i - 1].ready)
            return gs_error(false, "line %zu is also ready at position %zu; give each its own",
                            tensors[i - 1].line, tensors[i].ready);
        gs_make_plain(tensors[i].name);
    }
    return true;
}

bool cli_layout_parse(const char *name, const void *bytes, size_t size, cli_layout *layout) {
    *layout = (cli_layout){.name = name};
    reader self = {.layout = layout};
    char *text = decode_text(bytes, size);
    bool parsed = text && read_lines(&self, text) && put_in_order(&self);
    free(text);
    if (parsed)
        return true;
    cli_layout_free(layout);
    if (self.line)
        return gs_error(false, "%s, line %zu: %s", name, self.line, gradsync_last_error());
    return gs_error(false, "%s: %s", name, gradsync_last_error());
}
