#include "backend/cuda/comm/connections.h"

#include "base/portable.h"

#include <stdlib.h>

static const size_t first_capacity = 256;

static uint64_t *slot_of(const gs_key_set *set, uint64_t key) {
    size_t at = (key >> 1) % set->capacity;
    while (set->slots[at] && set->slots[at] != key)
        at = (at + 1) % set->capacity;
    return &set->slots[at];
}

static gradsync_status grow(gs_key_set *set) {
    gs_key_set larger = {.capacity = gs_max(2 * set->capacity, first_capacity),
                         .count = set->count};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return gs_out_of_memory("the sizes of the transfers");
    for (size_t i = 0; i < set->capacity; i++)
        if (set->slots[i])
            *slot_of(&larger, set->slots[i]) = set->slots[i];
    free(set->slots);
    *set = larger;
    return GRADSYNC_OK;
}

gradsync_status gs_key_set_add(gs_key_set *set, uint64_t key, bool *is_new) {
    key |= 1; /* 0 marks an empty slot */
    *is_new = set->capacity == 0 || !*slot_of(set, key);
    if (!*is_new)
        return GRADSYNC_OK;
    if (2 * set->count >= set->capacity)
        GS_TRY(grow(set));
    *slot_of(set, key) = key;
    set->count++;
    return GRADSYNC_OK;
}

void gs_key_set_destroy(gs_key_set *set) {
    free(set->slots);
}

/* ---- Registered memory ----------------------------------------------------------------------- */

typedef struct gs_registered_range {
    uintptr_t begin;
    size_t bytes;
    uint64_t number; /* tells apart registrations that had the same address */
    struct gs_registered_range *next;
} gs_registered_range;

uint64_t gs_connections_buffer_key(const gs_connections *connections, const void *data) {
    for (const gs_registered_range *range = connections->ranges; range; range = range->next)
        if ((uintptr_t)data - range->begin < range->bytes)
            return gs_mix(gs_mix(1, range->number), (uintptr_t)data);
    return 0;
}

gradsync_status gs_connections_add_range(gs_connections *connections, const void *data,
                                         size_t bytes) {
    gs_registered_range *range = malloc(sizeof *range);
    if (!range)
        return gs_out_of_memory("the list of registered memory");
    *range = (gs_registered_range){(uintptr_t)data, bytes, ++connections->registrations,
                                   connections->ranges};
    connections->ranges = range;
    return GRADSYNC_OK;
}

static void unlink_range(gs_registered_range **link) {
    gs_registered_range *range = *link;
    *link = range->next;
    free(range);
}

void gs_connections_remove_range(gs_connections *connections, const void *data) {
    gs_registered_range **link = &connections->ranges;
    while (*link && (*link)->begin != (uintptr_t)data)
        link = &(*link)->next;
    if (*link)
        unlink_range(link);
}

void gs_connections_destroy(gs_connections *connections) {
    gs_key_set_destroy(&connections->launched);
    while (connections->ranges)
        unlink_range(&connections->ranges);
}
