/* A treap: a search tree by address, and a heap by a hash of the id, which keeps it shallow. Nodes
 * also link to their parents and to their neighbours by address. So removing takes no search, and
 * neither does adding a range next to the one before, which is how allocators tend to hand them
 * out.
 */
#include "core/reducer/reducer.h"

#include "base/portable.h"

static gs_extent *node(const gs_extents *set, uint32_t link) {
    return &set->nodes[link - 1];
}

/* The last node that begins below an address, and the first that does not; 0 if there is none. */
typedef struct gap {
    uint32_t ends[2];
} gap;

static inline gap find_gap(const gs_extents *set, uintptr_t address) {
    if (set->recent) {
        const gs_extent *recent = node(set, set->recent);
        bool above = address > recent->begin;
        uint32_t beyond = recent->neighbour[above];
        if (!beyond || (address > node(set, beyond)->begin) != above)
            return above ? (gap){{set->recent, beyond}} : (gap){{beyond, set->recent}};
    }
    gap found = {{0, 0}};
    for (uint32_t link = set->root; link;) {
        bool above = address > node(set, link)->begin;
        found.ends[!above] = link;
        link = node(set, link)->child[above];
    }
    return found;
}

static inline bool overlaps_an_end(const gs_extents *set, gap found, uintptr_t begin, size_t bytes,
                                   size_t *id) {
    uint32_t below = found.ends[0], above = found.ends[1];
    if (below && node(set, below)->end > begin)
        *id = below - 1;
    else if (above && node(set, above)->begin < begin + bytes)
        *id = above - 1;
    else
        return false;
    return true;
}

bool gs_extents_find_overlap(const gs_extents *set, const void *data, size_t bytes, size_t *id) {
    return overlaps_an_end(set, find_gap(set, (uintptr_t)data), (uintptr_t)data, bytes, id);
}

/* Puts `link`, which may be 0, where `old` hangs in the tree. */
static inline void replace(gs_extents *set, uint32_t old, uint32_t link) {
    uint32_t parent = node(set, old)->parent;
    if (parent)
        node(set, parent)->child[node(set, parent)->child[1] == old] = link;
    else
        set->root = link;
    if (link)
        node(set, link)->parent = parent;
}

/* Rotates a node above its parent. */
static inline void lift(gs_extents *set, uint32_t link) {
    gs_extent *lifted = node(set, link);
    uint32_t parent = lifted->parent;
    bool side = node(set, parent)->child[1] == link;
    uint32_t inner = lifted->child[!side];
    replace(set, parent, link);
    node(set, parent)->child[side] = inner;
    if (inner)
        node(set, inner)->parent = parent;
    lifted->child[!side] = parent;
    node(set, parent)->parent = link;
}

bool gs_extents_insert(gs_extents *set, size_t id, const void *data, size_t bytes,
                       size_t *overlapped) {
    uint32_t link = (uint32_t)id + 1;
    gap found = find_gap(set, (uintptr_t)data);
    if (overlaps_an_end(set, found, (uintptr_t)data, bytes, overlapped))
        return false;
    gs_extent *added = node(set, link);
    *added = (gs_extent){.begin = (uintptr_t)data,
                         .end = (uintptr_t)data + bytes,
                         .neighbour = {found.ends[0], found.ends[1]},
                         .priority = (uint32_t)gs_mix(0, link)};
    /* Exactly one of the neighbours has no child on the side of the gap. */
    for (int side = 0; side < 2; side++) {
        if (!found.ends[side])
            continue;
        gs_extent *neighbour = node(set, found.ends[side]);
        neighbour->neighbour[!side] = link;
        if (!neighbour->child[!side]) {
            neighbour->child[!side] = link;
            added->parent = found.ends[side];
        }
    }
    if (!added->parent)
        set->root = link;
    while (added->parent && added->priority > node(set, added->parent)->priority)
        lift(set, link);
    set->recent = link;
    return true;
}

void gs_extents_remove(gs_extents *set, size_t id) {
    if (!gs_extents_contain(set, id))
        return;
    uint32_t link = (uint32_t)id + 1;
    gs_extent *removed = node(set, link);
    const uint32_t *child = removed->child, *neighbour = removed->neighbour;
    while (child[0] && child[1])
        lift(set, child[node(set, child[1])->priority > node(set, child[0])->priority]);
    replace(set, link, child[0] | child[1]);
    for (int side = 0; side < 2; side++)
        if (neighbour[side])
            node(set, neighbour[side])->neighbour[!side] = neighbour[!side];
    if (set->recent == link)
        set->recent = neighbour[0] ? neighbour[0] : neighbour[1];
    removed->end = 0;
}
