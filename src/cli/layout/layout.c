/* Loading a layout. */
#include "cli/layout/layout.h"
#include "base/dtype.h"
#include "base/text.h"
#include "cli/common/common.h"
#include "safetensors/safetensors.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

/* ---- The list -------------------------------------------------------------------------------- */

void cli_layout_uniform(size_t tensors, size_t count, gradsync_dtype dtype, cli_layout *layout) {
    enum {
        NAME_SIZE = 32
    };
    *layout = (cli_layout){"uniform", cli_allocate(tensors, sizeof(cli_tensor)), tensors, ""};
    for (size_t i = 0; i < tensors; i++) {
        layout->tensors[i] = (cli_tensor){cli_allocate(NAME_SIZE, 1), count, .dtype = dtype};
        snprintf(layout->tensors[i].name, NAME_SIZE, "tensor%zu", i);
    }
}

void cli_layout_free(cli_layout *layout) {
    for (size_t i = 0; i < layout->num_tensors; i++)
        free(layout->tensors[i].name);
    free(layout->tensors);
    *layout = (cli_layout){0};
}

size_t cli_layout_bytes(const cli_layout *layout) {
    size_t bytes = 0;
    for (size_t i = 0; i < layout->num_tensors; i++)
        bytes += layout->tensors[i].count * gs_dtype_size(layout->tensors[i].dtype);
    return bytes;
}

/* ---- Safetensors files ----------------------------------------------------------------------- */

/* Turns the header of a safetensors file into a layout. */

/* Judges by the name, or else by the first bytes, of which the file has given `size`. */
static bool is_safetensors(const char *name, const char prefix[GS_HEADER_PREFIX_BYTES],
                           size_t size) {
    const char *extension = strrchr(name, '.');
    /* No text has four zero bytes in a row, as the upper half of the header's length does. */
    return (extension && strcasecmp(extension, ".safetensors") == 0) ||
           (size == GS_HEADER_PREFIX_BYTES && memcmp(prefix + 4, "\0\0\0\0", 4) == 0);
}

static bool is_integer(const char *dtype) {
    return strcmp(dtype, "BOOL") == 0 ||
           ((dtype[0] == 'I' || dtype[0] == 'U') && isdigit((unsigned char)dtype[1]));
}

static bool add_tensor(cli_layout *layout, const gs_file_tensor *found) {
    gradsync_dtype dtype = GRADSYNC_F32;
    while (gs_dtype_is_float(dtype) && strcmp(gs_dtype_name(dtype), found->dtype) != 0)
        dtype++;
    if (!gs_dtype_is_float(dtype))
        return gs_error(false,
                        "tensor \"%.1024s\" has dtype %.20s; gradients are F32, F16, BF16 or F64",
                        found->name, found->dtype);
    gs_shape shape = gs_file_tensor_shape(found);
    size_t size = strlen(found->name) + 1;
    cli_tensor *tensor = &layout->tensors[layout->num_tensors];
    *tensor = (cli_tensor){.name = memcpy(cli_allocate(size, 1), found->name, size),
                           .count = found->count,
                           .rows = shape.num_dimensions > 1 ? shape.of[0] : 0,
                           .dtype = dtype,
                           .ready = layout->num_tensors};
    layout->num_tensors++;
    gs_make_plain(tensor->name);
    return true;
}

/* Backward usually finishes a model's last tensor first. */
static int last_first(const void *left, const void *right) {
    const gs_file_tensor *a = left, *b = right;
    return (a->position < b->position) - (a->position > b->position);
}

static bool add_tensors(gs_file_header *header, cli_layout *layout) {
    size_t elements = 0;
    qsort(header->tensors, header->num_tensors, sizeof *header->tensors, last_first);
    layout->tensors = cli_allocate(header->num_tensors + 1, sizeof *layout->tensors);
    for (size_t i = 0; i < header->num_tensors; i++) {
        if (is_integer(header->tensors[i].dtype))
            continue;
        if (!add_tensor(layout, &header->tensors[i]))
            return false;
        if ((elements += header->tensors[i].count) > CLI_MAX_ELEMENTS)
            return gs_error(false, "more than 2^48 elements in all");
    }
    return layout->num_tensors > 0 || gs_error(false, "it has no floating-point tensors");
}

static bool read_header(const char *prefix, FILE *file, cli_layout *layout) {
    size_t length = 0;
    if (gs_file_header_length(prefix, &length) != GRADSYNC_OK)
        return false;
    char *text = cli_allocate(length + 1, 1);
    gs_file_header header = {0};
    bool parsed;
    if (feof(file) || ferror(file) || fread(text, 1, length, file) < length)
        parsed = gs_error(false, "%s", ferror(file) ? strerror(errno) : "its header is truncated");
    else
        parsed = gs_file_header_parse(text, length, &header) == GRADSYNC_OK &&
                 add_tensors(&header, layout);
    gs_file_header_free(&header);
    free(text);
    return parsed;
}

/* Reads on from the prefix to the end of the header. A call that fails has set
 * gradsync_last_error(). */
static bool layout_read_safetensors(const char *name, const char prefix[GS_HEADER_PREFIX_BYTES],
                                    FILE *file, cli_layout *layout) {
    *layout = (cli_layout){.name = name};
    if (read_header(prefix, file, layout))
        return true;
    cli_layout_free(layout);
    return gs_error(false, "%s: %s", name, gradsync_last_error());
}

/* ---- Loading --------------------------------------------------------------------------------- */

/* Finds a layout's bytes: in a file, on standard input, or among the shipped ones. */

enum {
    LARGEST_FILE_MIB = 256,
    BLOCK = 65536
};

const char *cli_shipped_names(void) {
    static char names[256];
    size_t length = 0;
    for (const cli_shipped_layout *shipped = cli_shipped_layouts;
         shipped->name && length < sizeof names; shipped++)
        length += (size_t)snprintf(names + length, sizeof names - length, "%s%s",
                                   length ? ", " : "", shipped->name);
    return names;
}

/* Matches a prefix, ignoring letter case and punctuation: "GPT-2" matches "gpt2_124m". */
static bool starts_name(const char *typed, const char *name) {
    for (;; typed++, name++) {
        typed += strspn(typed, "-_ ");
        name += strspn(name, "_");
        if (!*typed)
            return true;
        if (tolower((unsigned char)*typed) != *name)
            return false;
    }
}

static const cli_shipped_layout *find_shipped(const char *typed) {
    const cli_shipped_layout *found = NULL;
    for (const cli_shipped_layout *shipped = cli_shipped_layouts; shipped->name; shipped++) {
        if (!starts_name(typed, shipped->name))
            continue;
        if (found)
            return NULL;
        found = shipped;
    }
    return found;
}

static bool parse_stream(const char *name, FILE *file, cli_layout *layout) {
    const size_t limit = (size_t)LARGEST_FILE_MIB << 20;
    char prefix[GS_HEADER_PREFIX_BYTES] = {0};
    size_t size = fread(prefix, 1, sizeof prefix, file);
    if (is_safetensors(name, prefix, size))
        return layout_read_safetensors(name, prefix, file, layout);
    char *bytes = memcpy(cli_grow(NULL, 0, BLOCK), prefix, size);
    size += fread(bytes + size, 1, BLOCK - size, file);
    while (!feof(file) && !ferror(file) && size < limit) {
        bytes = cli_grow(bytes, size / BLOCK, BLOCK);
        size += fread(bytes + size, 1, BLOCK, file);
    }
    bool parsed;
    if (ferror(file))
        parsed = gs_error(false, "cannot read %s: %s", name, strerror(errno));
    else if (size >= limit)
        parsed = gs_error(false, "%s is too large for a layout: the limit is %d MiB", name,
                          LARGEST_FILE_MIB);
    else
        parsed = cli_layout_parse(name, bytes, size, layout);
    free(bytes);
    return parsed;
}

bool cli_layout_load(const char *source, cli_layout *layout) {
    if (strcmp(source, "-") == 0)
        return parse_stream("standard input", stdin, layout);
    struct stat status;
    bool is_file = stat(source, &status) == 0 && !S_ISDIR(status.st_mode);
    const cli_shipped_layout *shipped = is_file ? NULL : find_shipped(source);
    if (shipped)
        return cli_layout_parse(shipped->name, shipped->bytes, shipped->size, layout);
    FILE *file = fopen(source, "rb");
    if (!file)
        return gs_error(false, "cannot open '%s': %s; the shipped layouts are %s", source,
                        strerror(errno), cli_shipped_names());
    bool parsed = parse_stream(source, file, layout);
    fclose(file);
    return parsed;
}
