/* Reading and writing a header. */
#include "base/dtype.h"
#include "base/error.h"
#include "base/portable.h"
#include "safetensors/safetensors.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Reading --------------------------------------------------------------------------------- */

_Static_assert(sizeof(size_t) == GS_HEADER_PREFIX_BYTES &&
                   __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "lengths and elements are read as they lie in the file");

gradsync_status gs_file_header_length(const char prefix[GS_HEADER_PREFIX_BYTES], size_t *length) {
    memcpy(length, prefix, sizeof *length);
    if (*length <= GS_MAX_HEADER_BYTES)
        return GRADSYNC_OK;
    if (memcmp(prefix, "version ", GS_HEADER_PREFIX_BYTES) == 0)
        return gs_error(GRADSYNC_ERR_FILE, "it is a Git LFS pointer; run `git lfs pull`");
    if (memcmp(prefix, "PK\3\4", 4) == 0)
        return gs_error(GRADSYNC_ERR_FILE,
                        "it is a zip archive, as torch.save writes, and not a safetensors file");
    return gs_error(GRADSYNC_ERR_FILE, "%sits header claims %zu bytes, and the limit is %d MiB",
                    *length > UINT32_MAX ? "it is damaged, or not a safetensors file: " : "",
                    *length, GS_MAX_HEADER_BYTES >> 20);
}

/* Returns 0 for a type that is not known. Such a tensor does not keep the others from loading. */
static size_t bits_of(const char *dtype) {
    static const struct {
        const char *name;
        size_t bits;
    } types[] = {{"F32", 32}, {"F16", 16}, {"BF16", 16},   {"F64", 64},    {"I8", 8},   {"I16", 16},
                 {"I32", 32}, {"I64", 64}, {"U8", 8},      {"U16", 16},    {"U32", 32}, {"U64", 64},
                 {"BOOL", 8}, {"C64", 64}, {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F4", 4}};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (strcmp(types[i].name, dtype) == 0)
            return types[i].bits;
    return 0;
}

typedef struct named_checksum {
    const char *name;
    uint32_t value;
} named_checksum;

typedef struct parser {
    gs_json json;
    gs_file_header *header;
    named_checksum *checksums; /* they may come before their tensors */
    size_t num_checksums;
    size_t capacity; /* of the tensors, and of the checksums */
    bool has_metadata;
    gs_file_tensor tensor; /* the one that is being read */
    bool has_offsets;
} parser;

static bool refuse_repeat(const char *key) {
    return gs_error(false, "\"%.200s\" comes twice", key);
}

static bool refuse_too_many(void) {
    return gs_error(false, "it has more than the limit of %d tensors", GS_MAX_FILE_TENSORS);
}

static bool read_metadata_value(void *context, const char *key) {
    parser *self = context;
    const char *value = NULL;
    if (!gs_json_string(&self->json, &value))
        return false;
    if (strcmp(key, GS_VERSION_KEY) == 0) {
        if (self->header->version)
            return refuse_repeat(key);
        self->header->version = value;
    }
    if (strncmp(key, GS_CHECKSUM_KEY, strlen(GS_CHECKSUM_KEY)) != 0)
        return true;
    const char *name = key + strlen(GS_CHECKSUM_KEY);
    if (strlen(value) != 8 || strspn(value, "0123456789abcdef") != 8)
        return gs_error(false, "the checksum of tensor \"%.200s\" is not 8 hex digits", name);
    if (self->num_checksums == self->capacity)
        return refuse_too_many();
    self->checksums[self->num_checksums++] =
        (named_checksum){name, (uint32_t)strtoul(value, NULL, 16)};
    return true;
}

static bool read_shape(gs_json *json, gs_shape *shape) {
    return gs_json_numbers(json, shape->of, GS_MAX_DIMENSIONS, &shape->num_dimensions);
}

bool gs_file_tensor_dtype(const gs_file_tensor *tensor, gradsync_dtype *dtype) {
    for (*dtype = 0; (int)*dtype < GS_DTYPES; ++*dtype)
        if (strcmp(gs_dtype_name(*dtype), tensor->dtype) == 0)
            return true;
    return false;
}

gs_shape gs_file_tensor_shape(const gs_file_tensor *tensor) {
    gs_shape shape = {0};
    read_shape(&(gs_json){.start = tensor->shape_text, .at = tensor->shape_text}, &shape);
    return shape;
}

static bool read_tensor_field(void *context, const char *key) {
    parser *self = context;
    gs_file_tensor *tensor = &self->tensor;
    if (strcmp(key, "dtype") == 0)
        return tensor->dtype ? refuse_repeat(key) : gs_json_string(&self->json, &tensor->dtype);
    if (strcmp(key, "shape") == 0) {
        if (tensor->shape_text)
            return refuse_repeat(key);
        tensor->shape_text = self->json.at;
        return read_shape(&self->json, &(gs_shape){0});
    }
    if (strcmp(key, "data_offsets") != 0)
        return gs_error(false, "it has the unknown field \"%.200s\"", key);
    if (self->has_offsets)
        return refuse_repeat(key);
    self->has_offsets = true;
    size_t offsets[2] = {0}, count;
    if (!gs_json_numbers(&self->json, offsets, 2, &count))
        return false;
    tensor->begin = offsets[0];
    tensor->end = offsets[1];
    return (count == 2 && tensor->begin <= tensor->end && tensor->end <= PTRDIFF_MAX) ||
           gs_error(false, "its data_offsets are not a range");
}

static bool read_tensor(parser *self) {
    gs_file_tensor *tensor = &self->tensor;
    self->has_offsets = false;
    if (!gs_json_object(&self->json, read_tensor_field, self))
        return false;
    if (!tensor->dtype || !tensor->shape_text || !self->has_offsets)
        return gs_error(false, "it lacks one of dtype, shape and data_offsets");
    gs_shape shape = gs_file_tensor_shape(tensor);
    char text[GS_SHAPE_TEXT_SIZE];
    size_t bits = bits_of(tensor->dtype), total_bits, bytes = tensor->end - tensor->begin;
    tensor->count = gs_shape_count(&shape);
    if (tensor->count == SIZE_MAX || __builtin_mul_overflow(tensor->count, bits, &total_bits) ||
        (bits > 0 && (total_bits % 8 != 0 || total_bits / 8 != bytes)))
        return gs_error(false, "its %zu bytes do not fit %.20s of shape %s", bytes, tensor->dtype,
                        gs_shape_text(&shape, text));
    return true;
}

static bool read_member(void *context, const char *key) {
    parser *self = context;
    gs_file_header *header = self->header;
    if (strcmp(key, GS_METADATA_KEY) == 0) {
        if (self->has_metadata)
            return refuse_repeat(key);
        self->has_metadata = true;
        return gs_json_accept(&self->json, "null") ||
               gs_json_object(&self->json, read_metadata_value, self);
    }
    self->tensor = (gs_file_tensor){.name = key, .position = (uint32_t)header->num_tensors};
    if (!read_tensor(self))
        return gs_error(false, "tensor \"%.1024s\": %s", key, gradsync_last_error());
    if (header->num_tensors == self->capacity)
        return refuse_too_many();
    header->tensors[header->num_tensors++] = self->tensor;
    return true;
}

static int by_range(const void *left, const void *right) {
    const gs_file_tensor *a = left, *b = right;
    return 2 * ((a->begin > b->begin) - (a->begin < b->begin)) + (a->end > b->end) -
           (a->end < b->end);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const gs_file_tensor *)left)->name, ((const gs_file_tensor *)right)->name);
}

gs_file_tensor *gs_file_header_find(const gs_file_header *header, const char *name) {
    return bsearch(&(gs_file_tensor){.name = name}, header->tensors, header->num_tensors,
                   sizeof *header->tensors, by_name);
}

static bool check_ranges(gs_file_header *header) {
    qsort(header->tensors, header->num_tensors, sizeof *header->tensors, by_range);
    for (size_t i = 0; i < header->num_tensors; i++) {
        const gs_file_tensor *tensor = &header->tensors[i];
        if (tensor->begin != header->data_bytes)
            return gs_error(
                false, "tensor \"%.1024s\" %s: it starts at byte %zu instead of %zu", tensor->name,
                tensor->begin < header->data_bytes ? "overlaps another" : "follows a gap",
                tensor->begin, header->data_bytes);
        header->data_bytes = tensor->end;
    }
    return true;
}

/* A checksum without a tensor is left over from a program that removed the tensor. */
static bool index_by_name(const parser *self) {
    gs_file_header *header = self->header;
    qsort(header->tensors, header->num_tensors, sizeof *header->tensors, by_name);
    for (size_t i = 1; i < header->num_tensors; i++)
        if (by_name(&header->tensors[i - 1], &header->tensors[i]) == 0)
            return refuse_repeat(header->tensors[i].name);
    for (size_t i = 0; i < self->num_checksums; i++) {
        gs_file_tensor *tensor = gs_file_header_find(header, self->checksums[i].name);
        if (!tensor)
            continue;
        if (tensor->has_checksum)
            return gs_error(false, "tensor \"%.1024s\" has two checksums", tensor->name);
        tensor->has_checksum = true;
        tensor->checksum = self->checksums[i].value;
    }
    return true;
}

static bool parse(parser *self, size_t length) {
    return gs_json_object(&self->json, read_member, self) && gs_json_end(&self->json, length) &&
           check_ranges(self->header) && index_by_name(self);
}

gradsync_status gs_file_header_parse(char *text, size_t length, gs_file_header *header) {
    /* No tensor or checksum is written in fewer bytes than its key's prefix has. */
    size_t capacity = gs_min(length / strlen(GS_CHECKSUM_KEY) + 1, GS_MAX_FILE_TENSORS);
    text[length] = '\0';
    *header = (gs_file_header){.tensors = calloc(capacity, sizeof *header->tensors)};
    parser self = {.json = {.start = text, .at = text},
                   .header = header,
                   .checksums = calloc(capacity, sizeof *self.checksums),
                   .capacity = capacity};
    gradsync_status status = GRADSYNC_OK;
    if (!header->tensors || !self.checksums)
        status = gs_out_of_memory("a file's header");
    else if (!parse(&self, length))
        status = gs_error(GRADSYNC_ERR_FILE, "its header is damaged or unsupported: %s",
                          gradsync_last_error());
    free(self.checksums);
    return status;
}

void gs_file_header_free(gs_file_header *header) {
    free(header->tensors);
    *header = (gs_file_header){0};
}

/* ---- Writing --------------------------------------------------------------------------------- */

typedef struct writer {
    char *text; /* NULL while only measuring */
    size_t length;
} writer;

static void put_bytes(writer *out, const char *bytes, size_t count) {
    if (out->text)
        memcpy(out->text + out->length, bytes, count);
    out->length += count;
}

GS_PRINTF(2) static void put(writer *out, const char *format, ...) {
    char part[GS_SHAPE_TEXT_SIZE + 128];
    va_list arguments;
    va_start(arguments, format);
    put_bytes(out, part, (size_t)vsnprintf(part, sizeof part, format, arguments));
    va_end(arguments);
}

static void put_key(writer *out, const char *prefix, const char *name) {
    put(out, ",\"%s", prefix);
    for (; *name; name++) {
        if ((unsigned char)*name < ' ')
            put(out, "\\u%04x", (unsigned)*name);
        else if (*name == '"' || *name == '\\')
            put(out, "\\%c", *name);
        else
            put_bytes(out, name, 1);
    }
    put(out, "\":");
}

size_t gs_file_header_write(const gradsync_tensor *tensors, const gs_placement *placements,
                            size_t num_tensors, char *text) {
    writer out = {text, GS_HEADER_PREFIX_BYTES};
    /* Hugging Face's loaders look for "format". With "pt" they transpose nothing. */
    put(&out, "{\"%s\":{\"format\":\"pt\",\"%s\":\"%s\"", GS_METADATA_KEY, GS_VERSION_KEY,
        GS_CHECKPOINT_VERSION);
    for (size_t i = 0; i < num_tensors; i++) {
        put_key(&out, GS_CHECKSUM_KEY, tensors[i].name);
        put(&out, "\"%08" PRIx32 "\"", placements[i].checksum);
    }
    put(&out, "}");
    for (size_t i = 0; i < num_tensors; i++) {
        const gradsync_tensor *tensor = &tensors[i];
        gs_shape shape = gs_shape_of(tensor);
        char shape_text[GS_SHAPE_TEXT_SIZE];
        size_t begin = placements[i].begin;
        put_key(&out, "", tensor->name);
        put(&out, "{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%zu,%zu]}",
            gs_dtype_name(tensor->dtype), gs_shape_text(&shape, shape_text), begin,
            begin + tensor->count * gs_dtype_size(tensor->dtype));
    }
    put(&out, "}");
    while (out.length % 8 != 0)
        put(&out, " ");
    size_t json_bytes = out.length - GS_HEADER_PREFIX_BYTES;
    if (text)
        memcpy(text, &json_bytes, GS_HEADER_PREFIX_BYTES);
    return out.length;
}
