/* A set of address ranges that do not overlap, at most one per tensor id. It never allocates, so
 * that steps may change it. */
#ifndef GRADSYNC_CORE_REDUCER_EXTENTS_H
#define GRADSYNC_CORE_REDUCER_EXTENTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct gs_extent {
    uintptr_t begin, end; /* end is 0 while the id is not in the set */
    /* Links are id + 1, or 0. Side 0 has the lower addresses. */
    uint32_t parent, child[2], neighbour[2];
    uint32_t priority;
} gs_extent;

/* The owner supplies zeroed nodes, by id. */
typedef struct gs_extents {
    gs_extent *nodes;
    uint32_t root;
    uint32_t recent; /* a search looks next to this node first */
} gs_extents;

static inline bool gs_extents_contain(const gs_extents *set, size_t id) {
    return set->nodes[id].end != 0;
}

bool gs_extents_find_overlap(const gs_extents *set, const void *data, size_t bytes, size_t *id);
/* The range is not empty. Returns false, and changes nothing, if it overlaps one in the set. */
bool gs_extents_insert(gs_extents *set, size_t id, const void *data, size_t bytes,
                       size_t *overlapped);
/* Does nothing if the id is not in the set. */
void gs_extents_remove(gs_extents *set, size_t id);

#endif
