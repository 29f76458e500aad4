/* The files that rank 0 loads from, and the place of each wanted tensor in them. Only one file's
 * header is in memory at a time. */
#include "base/dtype.h"
#include "core/checkpoint/checkpoint.h"
#include "net/net.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* ---- Reading --------------------------------------------------------------------------------- */

static gradsync_status read_at(int descriptor, char *bytes, size_t count, size_t at) {
    for (size_t end = at + count; at < end;) {
        ssize_t got = pread(descriptor, bytes, end - at, (off_t)at);
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0)
            return gs_error(GRADSYNC_ERR_FILE, "reading byte %zu: %s", at, strerror(errno));
        if (got == 0)
            return gs_error(GRADSYNC_ERR_FILE, "it is truncated to %zu bytes", at);
        bytes += got;
        at += (size_t)got;
    }
    return GRADSYNC_OK;
}

gradsync_status gs_source_file_error(const gs_source_file *file, gradsync_status status) {
    return gs_model_file_error(*file->name ? file->name : NULL, status);
}

gradsync_status gs_load_source_read(const gs_wanted *wanted, int descriptor, size_t at, char *bytes,
                                    size_t count) {
    if (read_at(descriptor, bytes, count, wanted->at + at) == GRADSYNC_OK)
        return GRADSYNC_OK;
    gs_set_error("tensor \"%s\": %s", wanted->tensor->name, gradsync_last_error());
    return gs_source_file_error(wanted->file, GRADSYNC_ERR_FILE);
}

static gradsync_status check_unchanged(const gs_source_file *file) {
    const struct stat *then = &file->when_opened;
    struct stat now;
    if (fstat(file->descriptor, &now) != 0)
        return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(errno));
    if (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != then->st_mtim.tv_nsec)
        return gs_error(GRADSYNC_ERR_FILE, "another program wrote to it during the load");
    return GRADSYNC_OK;
}

gradsync_status gs_load_source_check_unchanged(const gs_load_source *source) {
    for (const gs_source_file *file = source->files; file; file = file->next)
        GS_TRY(gs_source_file_error(file, check_unchanged(file)));
    return GRADSYNC_OK;
}

/* ---- One file's header ----------------------------------------------------------------------- */

typedef struct file_header {
    char *text;
    gs_file_header parsed;
    size_t data_at;
} file_header;

static gradsync_status open_file(gs_source_file *file, const char *path) {
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    const int flags = O_RDONLY | O_NONBLOCK | O_CLOEXEC;
    struct rlimit limit;
    file->descriptor = gs_descriptor_own(open(path, flags));
    /* All of a model's files stay open. */
    if (file->descriptor < 0 && errno == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        (void)gs_descriptor_allow((int)limit.rlim_cur + 1024);
        file->descriptor = gs_descriptor_own(open(path, flags));
    }
    if (file->descriptor < 0 || fstat(file->descriptor, &file->when_opened) != 0)
        return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(errno));
    if (!S_ISREG(file->when_opened.st_mode))
        return gs_error(GRADSYNC_ERR_FILE, "it is %s",
                        S_ISDIR(file->when_opened.st_mode) ? "a directory" : "not a regular file");
    return GRADSYNC_OK;
}

static gradsync_status check_length(const file_header *header, size_t size) {
    size_t data_bytes = size - header->data_at;
    size_t expected = header->data_at + header->parsed.data_bytes;
    for (size_t i = 0; i < header->parsed.num_tensors; i++) {
        const gs_file_tensor *tensor = &header->parsed.tensors[i];
        if (tensor->begin <= data_bytes && data_bytes < tensor->end)
            return gs_error(GRADSYNC_ERR_FILE,
                            "it is truncated in tensor \"%.1024s\": it has %zu of %zu bytes",
                            tensor->name, size, expected);
    }
    if (size != expected)
        return gs_error(GRADSYNC_ERR_FILE,
                        "it is damaged or padded: it has %zu bytes, and its header says %zu", size,
                        expected);
    return GRADSYNC_OK;
}

/* Also checks that the file has the length that the header says. */
static gradsync_status read_header(const gs_source_file *file, file_header *header) {
    char prefix[GS_HEADER_PREFIX_BYTES];
    size_t length;
    GS_TRY(read_at(file->descriptor, prefix, sizeof prefix, 0));
    GS_TRY(gs_file_header_length(prefix, &length));
    header->data_at = sizeof prefix + length;
    header->text = malloc(length + 1);
    if (!header->text)
        return gs_out_of_memory("a file's header");
    GS_TRY(read_at(file->descriptor, header->text, length, sizeof prefix));
    GS_TRY(gs_file_header_parse(header->text, length, &header->parsed));
    const char *version = header->parsed.version;
    if (version && strcmp(version, GS_CHECKPOINT_VERSION) != 0)
        return gs_error(GRADSYNC_ERR_FILE,
                        "it has format version \"%.20s\", and this library reads version %s",
                        version, GS_CHECKPOINT_VERSION);
    return check_length(header, (size_t)file->when_opened.st_size);
}

/* ---- Finding the tensors --------------------------------------------------------------------- */

typedef struct finder {
    gs_load_source *source;
    gs_checkpoint *call;
    size_t seen, found; /* tensors in the files so far, and wanted ones among them */
} finder;

static gradsync_status check_match(const gradsync_tensor *tensor, const gs_file_tensor *found,
                                   gradsync_dtype *dtype) {
    char theirs[GS_SHAPE_TEXT_SIZE], ours[GS_SHAPE_TEXT_SIZE];
    gs_shape in_file = gs_file_tensor_shape(found), given = gs_shape_of(tensor);
    if (!gs_file_tensor_dtype(found, dtype) ||
        (*dtype != tensor->dtype && !gs_widens(*dtype, tensor->dtype)))
        return gs_error(GRADSYNC_ERR_FILE,
                        "tensor \"%s\" has dtype %.20s in the file, but %s in the call; a load "
                        "only widens F16 and BF16",
                        tensor->name, found->dtype, gs_dtype_name(tensor->dtype));
    if (found->count != tensor->count)
        return gs_error(GRADSYNC_ERR_FILE,
                        "tensor \"%s\" has count %zu in the file, but %zu in the call",
                        tensor->name, found->count, tensor->count);
    /* A vector on either side is a tensor whose shape was not given. */
    if (in_file.num_dimensions > 1 && given.num_dimensions > 1 &&
        strcmp(gs_shape_text(&in_file, theirs), gs_shape_text(&given, ours)) != 0)
        return gs_error(GRADSYNC_ERR_FILE,
                        "tensor \"%s\" has shape %s in the file, but %s in the call", tensor->name,
                        theirs, ours);
    return GRADSYNC_OK;
}

static int compare_with_wanted(const void *name, const void *wanted) {
    return strcmp(name, (*(gs_wanted *const *)wanted)->tensor->name);
}

static int by_name(const void *left, const void *right) {
    return compare_with_wanted((*(gs_wanted *const *)left)->tensor->name, right);
}

static gradsync_status place_if_wanted(finder *self, const file_header *header,
                                       const gs_file_tensor *in_file) {
    gs_wanted **match =
        (gs_wanted **)bsearch(in_file->name, (void *)self->source->sorted,
                              self->call->tensors.count, sizeof(gs_wanted *), compare_with_wanted);
    if (!match)
        return GRADSYNC_OK;
    gs_wanted *wanted = *match;
    GS_TRY(check_match(wanted->tensor, in_file, &wanted->dtype));
    if (header->parsed.version && !in_file->has_checksum)
        return gs_error(GRADSYNC_ERR_FILE, "its header is damaged: tensor \"%s\" has no checksum",
                        in_file->name);
    wanted->file = self->source->files;
    wanted->at = header->data_at + in_file->begin;
    wanted->bytes = in_file->end - in_file->begin;
    wanted->has_checksum = wanted->needs_checksum = in_file->has_checksum;
    wanted->expected_checksum = in_file->checksum;
    self->found++;
    return GRADSYNC_OK;
}

static gradsync_status search_file(finder *self, const gs_model_file *listed, file_header *header) {
    GS_TRY(open_file(self->source->files, listed->path));
    GS_TRY(read_header(self->source->files, header));
    GS_TRY(gs_model_file_select(listed, &header->parsed));
    for (size_t i = 0; i < header->parsed.num_tensors; i++)
        GS_TRY(place_if_wanted(self, header, &header->parsed.tensors[i]));
    self->seen += header->parsed.num_tensors;
    return gs_checkpoint_report_progress(self->call);
}

static void close_latest(gs_load_source *source) {
    gs_source_file *file = source->files;
    source->files = file->next;
    gs_descriptor_close(&file->descriptor);
    free(file);
}

static gradsync_status visit_file(void *context, const gs_model_file *listed) {
    finder *self = context;
    const char *name = listed->name ? listed->name : "";
    gs_source_file *file = malloc(sizeof *file + strlen(name) + 1);
    if (!file)
        return gs_out_of_memory("a checkpoint");
    *file = (gs_source_file){.descriptor = -1, .next = self->source->files};
    memcpy(file->name, name, strlen(name) + 1);
    self->source->files = file;
    file_header header = {0};
    size_t found_before = self->found;
    gradsync_status status = search_file(self, listed, &header);
    gs_file_header_free(&header.parsed);
    free(header.text);
    if (self->found == found_before)
        close_latest(self->source);
    return status;
}

gradsync_status gs_load_source_open(gs_load_source *source, gs_checkpoint *call) {
    size_t count = call->tensors.count;
    source->wanted = calloc(count + 1, sizeof *source->wanted);
    source->sorted = (gs_wanted **)calloc(count + 1, sizeof(gs_wanted *));
    if (!source->wanted || !source->sorted)
        return gs_out_of_memory("a checkpoint");
    for (size_t id = 0; id < count; id++) {
        source->wanted[id].tensor = &call->tensors.of[id];
        source->sorted[id] = &source->wanted[id];
    }
    qsort((void *)source->sorted, count, sizeof(gs_wanted *), by_name);
    finder self = {source, .call = call};
    gs_model model;
    GS_TRY(gs_model_find(call->path, &model));
    GS_TRY(gs_model_visit(&model, visit_file, &self));
    for (size_t id = 0; id < count; id++)
        if (!source->wanted[id].file)
            return gs_model_file_error(gs_model_chosen_name(&model),
                                       gs_error(GRADSYNC_ERR_FILE,
                                                "tensor \"%s\" is missing from its %zu tensors",
                                                call->tensors.of[id].name, self.seen));
    return GRADSYNC_OK;
}

void gs_load_source_close(gs_load_source *source) {
    while (source->files)
        close_latest(source);
    free(source->wanted);
    free((void *)source->sorted);
}
