/* A model as Hugging Face publishes it: a folder, with one file or with several and an index. */
#include "base/portable.h"
#include "safetensors/safetensors.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static gradsync_status refuse_errno(void) {
    return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(errno));
}

static gradsync_status join_path(char path[PATH_MAX], const char *folder, size_t length,
                                 const char *name) {
    const char *slash = length == 0 || folder[length - 1] == '/' ? "" : "/";
    if (length + strlen(slash) + strlen(name) >= PATH_MAX)
        return gs_error(GRADSYNC_ERR_FILE, "%s", strerror(ENAMETOOLONG));
    stpcpy(stpcpy(mempcpy(path, folder, length), slash), name);
    return GRADSYNC_OK;
}

static const char *last_part(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* ---- Finding it ------------------------------------------------------------------------------ */

/* The first pattern that a folder has any entry for decides. The first two are in the order of
 * Hugging Face's transformers. The others are for names such as diffusers and PEFT give. */
static const char *const patterns[] = {"model.safetensors", "model.safetensors.index.json",
                                       "*.safetensors*.json", "*.safetensors"};

static gradsync_status choose_entry(DIR *folder, char chosen[NAME_MAX + 1]) {
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns && !*chosen; i++) {
        rewinddir(folder);
        for (const struct dirent *entry; (errno = 0, entry = readdir(folder));) {
            if (fnmatch(patterns[i], entry->d_name, FNM_PERIOD) != 0)
                continue;
            if (*chosen)
                return gs_error(
                    GRADSYNC_ERR_FILE,
                    "it is a directory with several files that could be the model, "
                    "such as \"%s\" and \"%s\"; give the path of one, or of their index",
                    chosen, entry->d_name);
            memcpy(chosen, entry->d_name, strlen(entry->d_name) + 1);
        }
        if (errno != 0)
            return refuse_errno();
    }
    return *chosen ? GRADSYNC_OK
                   : gs_error(GRADSYNC_ERR_FILE,
                              "it is a directory without a .safetensors file or an index of them");
}

/* A checkpoint too may be called *.json. The upper half of its header's length is zero, as no text
 * is. */
static bool is_index(const char *path) {
    char start[GS_HEADER_PREFIX_BYTES];
    struct stat status;
    if (fnmatch("*.json", path, FNM_CASEFOLD) != 0 || stat(path, &status) != 0 ||
        !S_ISREG(status.st_mode))
        return false;
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0)
        return false;
    bool is_full = read(file, start, sizeof start) == sizeof start;
    close(file);
    return !is_full || memcmp(start + 4, "\0\0\0\0", 4) != 0;
}

gradsync_status gs_model_find(const char *path, gs_model *model) {
    char name[NAME_MAX + 1] = "";
    DIR *folder = opendir(path);
    *model = (gs_model){.was_in_folder = folder != NULL};
    if (folder) {
        gradsync_status status = choose_entry(folder, name);
        closedir(folder);
        GS_TRY(status);
        GS_TRY(join_path(model->path, path, strlen(path), name));
    } else {
        GS_TRY(join_path(model->path, "", 0, path));
    }
    model->has_index = is_index(model->path);
    return GRADSYNC_OK;
}

/* ---- The index ------------------------------------------------------------------------------- */

typedef struct model_index {
    char *text;
    gs_json json;
    gs_index_entry *entries;
    size_t count, capacity;
    bool has_map;
} model_index;

static gradsync_status read_text(FILE *file, model_index *self, size_t *length) {
    struct stat status;
    if (fstat(fileno(file), &status) != 0)
        return refuse_errno();
    if (status.st_size > GS_MAX_INDEX_BYTES)
        return gs_error(GRADSYNC_ERR_FILE,
                        "it has %lld bytes, and the limit for an index is %d MiB",
                        (long long)status.st_size, GS_MAX_INDEX_BYTES >> 20);
    self->text = calloc((size_t)status.st_size + 1, 1);
    if (!self->text)
        return gs_out_of_memory("a model's index");
    *length = fread(self->text, 1, (size_t)status.st_size, file);
    return ferror(file) ? refuse_errno() : GRADSYNC_OK;
}

/* This judges the name alone, and check_directory() its symbolic links. */
static bool leaves_folder(const char *name) {
    for (const char *part = name; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 0 || (length == 2 && strncmp(part, "..", 2) == 0))
            return true;
        part += length;
    }
    return false;
}

static bool read_entry(void *context, const char *tensor) {
    model_index *self = context;
    const char *file = NULL;
    if (!gs_json_string(&self->json, &file))
        return false;
    if (!*file)
        return gs_error(false, "it names no file for tensor \"%.200s\"", tensor);
    if (leaves_folder(file))
        return gs_error(false, "it puts tensor \"%.200s\" in \"%.1024s\", outside its own folder",
                        tensor, file);
    if (self->count == self->capacity)
        return gs_error(false, "it has more than the limit of %d tensors", GS_MAX_INDEX_TENSORS);
    self->entries[self->count++] = (gs_index_entry){tensor, file};
    return true;
}

static bool read_member(void *context, const char *key) {
    model_index *self = context;
    if (strcmp(key, "weight_map") != 0)
        return gs_json_skip(&self->json);
    if (self->has_map)
        return gs_error(false, "\"weight_map\" comes twice");
    self->has_map = true;
    return gs_json_object(&self->json, read_entry, self);
}

static int by_tensor(const void *left, const void *right) {
    return strcmp(((const gs_index_entry *)left)->tensor, ((const gs_index_entry *)right)->tensor);
}

static int by_file(const void *left, const void *right) {
    int order =
        strverscmp(((const gs_index_entry *)left)->file, ((const gs_index_entry *)right)->file);
    return order ? order : by_tensor(left, right);
}

static bool parse(model_index *self, size_t length) {
    gs_json *json = &self->json;
    *json = (gs_json){.start = self->text, .at = self->text};
    if (length == 0)
        return gs_error(false, "it is empty");
    if (gs_json_accept(json, "version "))
        return gs_error(false, "it is a Git LFS pointer; run `git lfs pull`");
    if (gs_json_accept(json, "\xff\xfe") || gs_json_accept(json, "\xfe\xff"))
        return gs_error(false, "it is in UTF-16; save it in UTF-8");
    gs_json_accept(json, "\xef\xbb\xbf");
    if (!gs_json_object(json, read_member, self) || !gs_json_end(json, length))
        return false;
    if (self->count == 0)
        return gs_error(false, self->has_map ? "it lists no tensors" : "it has no \"weight_map\"");
    qsort(self->entries, self->count, sizeof *self->entries, by_tensor);
    for (size_t i = 1; i < self->count; i++)
        if (by_tensor(&self->entries[i - 1], &self->entries[i]) == 0)
            return gs_error(false, "\"%.200s\" comes twice", self->entries[i].tensor);
    qsort(self->entries, self->count, sizeof *self->entries, by_file);
    return true;
}

static gradsync_status read_index(const char *path, model_index *self) {
    size_t length = 0;
    FILE *file = fopen(path, "rbe");
    if (!file)
        return refuse_errno();
    gradsync_status status = read_text(file, self, &length);
    fclose(file);
    GS_TRY(status);
    self->capacity = gs_min(length / strlen("\"\":\"f\",") + 1, GS_MAX_INDEX_TENSORS);
    self->entries = calloc(self->capacity, sizeof *self->entries);
    if (!self->entries)
        return gs_out_of_memory("a model's index");
    if (!parse(self, length))
        return gs_error(GRADSYNC_ERR_FILE, "the index is damaged or unsupported: %s",
                        gradsync_last_error());
    return GRADSYNC_OK;
}

/* ---- Its files ------------------------------------------------------------------------------- */

gradsync_status gs_model_file_error(const char *name, gradsync_status status) {
    if (status != GRADSYNC_ERR_FILE || !name)
        return status;
    return gs_error(status, "file \"%.1024s\": %s", name, gradsync_last_error());
}

static bool resolve_directory(const char *path, char resolved[PATH_MAX]) {
    char directory[PATH_MAX];
    snprintf(directory, sizeof directory, "%.*s", (int)(last_part(path) - path), path);
    return realpath(*directory ? directory : ".", resolved) != NULL;
}

/* The file itself may be a link to anywhere, since the hub's cache is made of those. */
static gradsync_status check_directory(const gs_model *model, const char *path) {
    char folder[PATH_MAX], directory[PATH_MAX];
    if (!resolve_directory(model->path, folder) || !resolve_directory(path, directory))
        return refuse_errno();
    size_t length = strcmp(folder, "/") == 0 ? 0 : strlen(folder);
    if (strncmp(directory, folder, length) == 0 && (!directory[length] || directory[length] == '/'))
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_FILE,
                    "a symbolic link puts it in \"%.1024s\", outside the index's folder",
                    directory);
}

static gradsync_status visit_listed(const gs_model *model, const model_index *self,
                                    gs_file_visitor *visit, void *context) {
    char path[PATH_MAX];
    size_t folder_length = (size_t)(last_part(model->path) - model->path);
    for (size_t first = 0, end = 0; first < self->count; first = end) {
        const char *name = self->entries[first].file;
        while (end < self->count && strcmp(self->entries[end].file, name) == 0)
            end++;
        gradsync_status status = join_path(path, model->path, folder_length, name);
        if (status == GRADSYNC_OK && strchr(name, '/'))
            status = check_directory(model, path);
        if (status == GRADSYNC_OK)
            status =
                visit(context, &(gs_model_file){path, name, self->entries + first, end - first});
        GS_TRY(gs_model_file_error(name, status));
    }
    return GRADSYNC_OK;
}

const char *gs_model_chosen_name(const gs_model *model) {
    return model->was_in_folder ? last_part(model->path) : NULL;
}

gradsync_status gs_model_visit(const gs_model *model, gs_file_visitor *visit, void *context) {
    const char *name = gs_model_chosen_name(model);
    if (!model->has_index)
        return gs_model_file_error(name,
                                   visit(context, &(gs_model_file){model->path, .name = name}));
    model_index listed = {0};
    gradsync_status status = read_index(model->path, &listed);
    if (status == GRADSYNC_OK)
        status = visit_listed(model, &listed, visit, context);
    free(listed.entries);
    free(listed.text);
    return gs_model_file_error(name, status);
}

gradsync_status gs_model_file_select(const gs_model_file *file, gs_file_header *header) {
    if (!file->entries)
        return GRADSYNC_OK;
    /* Both lists are sorted by name. */
    const gs_file_tensor *next = header->tensors, *end = next + header->num_tensors;
    for (size_t i = 0; i < file->num_entries; i++) {
        while (next < end && strcmp(next->name, file->entries[i].tensor) != 0)
            next++;
        if (next == end)
            return gs_error(GRADSYNC_ERR_FILE,
                            "it lacks tensor \"%.1024s\", which the index puts there",
                            file->entries[i].tensor);
        header->tensors[i] = *next++;
    }
    header->num_tensors = file->num_entries;
    return GRADSYNC_OK;
}
