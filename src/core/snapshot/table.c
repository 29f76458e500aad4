/* A snapshot's list of tensors, and where each lies in a rank's part. */
#include "base/dtype.h"
#include "core/snapshot/snapshot.h"

#include <stdlib.h>

/* The encoding is the number of tensors, and for each this entry, its shape and its name. */
typedef struct entry {
    uint64_t count;
    uint8_t dtype, sharded, on_host, has_shape;
    uint32_t num_dimensions;
} entry;

enum {
    ALIGNMENT = 256
};

static size_t shape_bytes(const gradsync_tensor *tensor) {
    return tensor->shape ? tensor->num_dimensions * sizeof *tensor->shape : 0;
}

static size_t encoded_bytes(const gradsync_tensor *tensor) {
    return sizeof(entry) + shape_bytes(tensor) +
           gs_round_up(strlen(tensor->name) + 1, sizeof(uint64_t));
}

bool gs_tensors_match(const gradsync_tensor *a, const gradsync_tensor *b) {
    return a->count == b->count && a->dtype == b->dtype && a->sharded == b->sharded &&
           a->on_host == b->on_host && !a->shape == !b->shape &&
           a->num_dimensions == b->num_dimensions && strcmp(a->name, b->name) == 0 &&
           (!a->shape || !b->shape || memcmp(a->shape, b->shape, shape_bytes(a)) == 0);
}

/* Tensors of an odd size go last, so that the others stay aligned without any gap. */
static gradsync_status place(gs_table *table, bool sharded, size_t *end) {
    for (int odd = 0; odd < 2; odd++) {
        for (size_t id = 0; id < table->tensors.count; id++) {
            const gradsync_tensor *tensor = &table->tensors.of[id];
            size_t room = gs_part_of_rank(tensor, 0, table->ranks).bytes;
            if (tensor->sharded != sharded || (room % ALIGNMENT != 0) != odd)
                continue;
            /* The limit lets a rank add up its own needs, and those of all other ranks. */
            if (room > PTRDIFF_MAX / 4 / GRADSYNC_MAX_RANKS - *end)
                return gs_error(GRADSYNC_ERR_ARGUMENT,
                                "tensor \"%s\" has count %zu, which is more than host memory can "
                                "hold for a snapshot",
                                tensor->name, tensor->count);
            table->offsets[id] = *end;
            *end += room;
            if (sharded && room > 0)
                table->parts_with_shards =
                    (int)gs_max((size_t)table->parts_with_shards,
                                gs_divide_up(tensor->count * gs_dtype_size(tensor->dtype), room));
        }
    }
    return GRADSYNC_OK;
}

static gradsync_status read_entries(gs_table *table) {
    const char *at = table->encoded + sizeof(uint64_t);
    size_t count = *(const uint64_t *)table->encoded;
    table->tensors.of = calloc(count + 1, sizeof *table->tensors.of);
    table->offsets = calloc(count + 1, sizeof *table->offsets);
    if (!table->tensors.of || !table->offsets)
        return gs_out_of_memory("a snapshot's list of tensors");
    for (; table->tensors.count < count; table->tensors.count++) {
        const entry *read = (const entry *)at;
        gradsync_tensor *tensor = &table->tensors.of[table->tensors.count];
        *tensor = (gradsync_tensor){.count = read->count,
                                    .dtype = read->dtype,
                                    .sharded = read->sharded,
                                    .on_host = read->on_host,
                                    .shape = read->has_shape ? (const size_t *)(read + 1) : NULL,
                                    .num_dimensions = read->num_dimensions};
        tensor->name = at + sizeof *read + shape_bytes(tensor);
        at += encoded_bytes(tensor);
    }
    GS_TRY(place(table, false, &table->unsharded_bytes));
    size_t end = table->shards_at = gs_round_up(table->unsharded_bytes, ALIGNMENT);
    GS_TRY(place(table, true, &end));
    table->shard_bytes = end - table->shards_at;
    return GRADSYNC_OK;
}

static gradsync_status start_anew(gs_table *table, size_t bytes, int ranks) {
    gs_table_free(table);
    *table = (gs_table){.encoded = calloc(1, bytes), .encoded_bytes = bytes, .ranks = ranks};
    return table->encoded ? GRADSYNC_OK : gs_out_of_memory("a snapshot's list of tensors");
}

gradsync_status gs_table_make(gs_table *table, const gs_tensor_list *tensors, int ranks) {
    size_t bytes = sizeof(uint64_t);
    for (size_t id = 0; id < tensors->count; id++)
        bytes += encoded_bytes(&tensors->of[id]);
    GS_TRY(start_anew(table, bytes, ranks));
    *(uint64_t *)table->encoded = tensors->count;
    char *at = table->encoded + sizeof(uint64_t);
    for (const gradsync_tensor *tensor = tensors->of; tensor < tensors->of + tensors->count;
         at += encoded_bytes(tensor++)) {
        *(entry *)at =
            (entry){tensor->count,   (uint8_t)tensor->dtype, tensor->sharded,
                    tensor->on_host, tensor->shape != NULL,  (uint32_t)tensor->num_dimensions};
        if (tensor->shape)
            memcpy(at + sizeof(entry), tensor->shape, shape_bytes(tensor));
        memcpy(at + sizeof(entry) + shape_bytes(tensor), tensor->name, strlen(tensor->name) + 1);
    }
    return read_entries(table);
}

gradsync_status gs_table_decode(gs_table *table, const char *encoded, size_t bytes, int ranks) {
    GS_TRY(start_anew(table, bytes, ranks));
    memcpy(table->encoded, encoded, bytes);
    return read_entries(table);
}

void gs_table_free(gs_table *table) {
    free(table->encoded);
    free(table->offsets);
    gs_tensor_list_free(&table->tensors);
    *table = (gs_table){0};
}

gs_extract gs_table_locate(const gs_table *table, size_t id, size_t at, size_t bytes) {
    size_t room = gs_part_of_rank(&table->tensors.of[id], 0, table->ranks).bytes;
    return (gs_extract){.part = at / room,
                        .at = table->offsets[id] + at % room,
                        .bytes = gs_min(bytes, room - at % room)};
}
