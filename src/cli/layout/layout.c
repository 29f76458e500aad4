/* Loading a layout. */
#include "cli/layout/layout.h"
#include "base/dtype.h"
#include "base/text.h"
#include "cli/common/common.h"
#include "safetensors/safetensors.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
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
    *layout =
        (cli_layout){"uniform", cli_allocate(tensors, sizeof(cli_tensor)), .num_tensors = tensors};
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

/* Turns the headers of a model's safetensors files into a layout. */

/* Judges by the name, or else by the first bytes, of which the file has given `size`. */
static bool is_safetensors(const char *name, const char prefix[GS_HEADER_PREFIX_BYTES],
                           size_t size) {
    const char *extension = strrchr(name, '.');
    /* No text has four zero bytes in a row, as the upper half of the header's length does. */
    return (extension && strcasecmp(extension, ".safetensors") == 0) ||
           (size == GS_HEADER_PREFIX_BYTES && memcmp(prefix + 4, "\0\0\0\0", 4) == 0);
}

static bool has_number_after(const char *dtype, const char *letters) {
    return *dtype && strchr(letters, *dtype) && isdigit((unsigned char)dtype[1]);
}

/* F8_E8M0 holds the scales of a block format. */
static bool has_no_gradient(const char *dtype) {
    return strcmp(dtype, "BOOL") == 0 || strcmp(dtype, "F8_E8M0") == 0 ||
           has_number_after(dtype, "IU");
}

static bool is_quantised(const char *dtype) {
    return has_number_after(dtype, "F") && strtol(dtype + 1, NULL, 10) <= 8;
}

static bool add_tensor(cli_layout *layout, const gs_file_tensor *found) {
    gradsync_dtype dtype = GRADSYNC_BF16;
    if (is_quantised(found->dtype))
        layout->has_quantised = true;
    else if (!gs_file_tensor_dtype(found, &dtype))
        return gs_error(false,
                        "tensor \"%.1024s\" has dtype %.20s; gradients are F32, F16, BF16 or F64",
                        found->name, found->dtype);
    gs_shape shape = gs_file_tensor_shape(found);
    size_t size = strlen(found->name) + 1;
    layout->tensors = cli_grow(layout->tensors, layout->num_tensors, sizeof *layout->tensors);
    cli_tensor *tensor = &layout->tensors[layout->num_tensors++];
    *tensor = (cli_tensor){.name = memcpy(cli_allocate(size, 1), found->name, size),
                           .count = found->count,
                           .rows = shape.num_dimensions > 1 ? shape.of[0] : 0,
                           .dtype = dtype};
    gs_make_plain(tensor->name);
    return true;
}

static int by_position(const void *left, const void *right) {
    const gs_file_tensor *a = left, *b = right;
    return (a->position > b->position) - (a->position < b->position);
}

static bool add_tensors(gs_file_header *header, cli_layout *layout) {
    qsort(header->tensors, header->num_tensors, sizeof *header->tensors, by_position);
    for (size_t i = 0; i < header->num_tensors; i++)
        if (!has_no_gradient(header->tensors[i].dtype) && !add_tensor(layout, &header->tensors[i]))
            return false;
    return true;
}

/* Reads on from the prefix to the end of the header. */
static bool read_header(const char *prefix, FILE *stream, const gs_model_file *file,
                        cli_layout *layout) {
    size_t length = 0;
    if (gs_file_header_length(prefix, &length) != GRADSYNC_OK)
        return false;
    char *text = cli_allocate(length + 1, 1);
    gs_file_header header = {0};
    bool parsed;
    if (feof(stream) || ferror(stream) || fread(text, 1, length, stream) < length)
        parsed =
            gs_error(false, "%s", ferror(stream) ? strerror(errno) : "its header is truncated");
    else
        parsed = gs_file_header_parse(text, length, &header) == GRADSYNC_OK &&
                 gs_model_file_select(file, &header) == GRADSYNC_OK && add_tensors(&header, layout);
    gs_file_header_free(&header);
    free(text);
    layout->is_part = !file->entries &&
                      fnmatch("*[0-9]-of-[0-9]*.safetensors", file->path, 0) == 0 &&
                      fnmatch("*-of-00001.*", file->path, 0) != 0;
    return parsed;
}

/* Backward usually finishes a model's last tensor first. */
static bool put_last_first(cli_layout *layout) {
    size_t count = layout->num_tensors, elements = 0;
    for (size_t i = 0; i < count; i++) {
        cli_tensor *tensor = &layout->tensors[i], *mirror = &layout->tensors[count - 1 - i];
        if (tensor < mirror) {
            cli_tensor first = *tensor;
            *tensor = *mirror;
            *mirror = first;
        }
        tensor->ready = i;
        if (tensor->count > CLI_MAX_ELEMENTS - elements)
            return gs_error(false, "more than 2^48 elements in all");
        elements += tensor->count;
    }
    return count > 0 || gs_error(false, "it has no floating-point tensors");
}

static bool complete(const char *name, bool was_read, cli_layout *layout) {
    layout->name = name;
    if (was_read && put_last_first(layout))
        return true;
    cli_layout_free(layout);
    return gs_error(false, "%s: %s", name, gradsync_last_error());
}

static gradsync_status read_model_file(void *layout, const gs_model_file *file) {
    char prefix[GS_HEADER_PREFIX_BYTES] = {0};
    struct stat status;
    if (stat(file->path, &status) == 0 && !S_ISREG(status.st_mode))
        return gs_error(GRADSYNC_ERR_FILE, "it is not a regular file");
    FILE *stream = fopen(file->path, "rb");
    if (!stream)
        return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(errno));
    (void)!fread(prefix, 1, sizeof prefix, stream);
    bool parsed = read_header(prefix, stream, file, layout);
    fclose(stream);
    return parsed ? GRADSYNC_OK : GRADSYNC_ERR_FILE;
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
        return complete(name, read_header(prefix, file, &(gs_model_file){.path = name}, layout),
                        layout);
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
    *layout = (cli_layout){0};
    if (strcmp(source, "-") == 0)
        return parse_stream("standard input", stdin, layout);
    gs_model model;
    bool is_found = gs_model_find(source, &model) == GRADSYNC_OK;
    if (is_found && (model.has_index || model.was_in_folder))
        return complete(source, gs_model_visit(&model, read_model_file, layout) == GRADSYNC_OK,
                        layout);
    struct stat status;
    bool is_file = stat(source, &status) == 0 && !S_ISDIR(status.st_mode);
    const cli_shipped_layout *shipped = is_file ? NULL : find_shipped(source);
    if (shipped)
        return cli_layout_parse(shipped->name, shipped->bytes, shipped->size, layout);
    if (!is_found)
        return complete(source, false, layout);
    FILE *file = fopen(source, "rb");
    if (!file)
        return gs_error(false, "cannot open '%s': %s; the shipped layouts are %s", source,
                        strerror(errno), cli_shipped_names());
    bool parsed = parse_stream(source, file, layout);
    fclose(file);
    return parsed;
}
