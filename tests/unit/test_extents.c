#include "core/reducer/reducer.h"
#include "fixture.h"

static const void *at(uintptr_t address) {
    return (const void *)address;
}

Test(extents, overlap_by_one_byte_but_not_by_touching) {
    gs_extent nodes[3] = {0};
    gs_extents set = {.nodes = nodes};
    size_t id = 0;
    cr_assert(gs_extents_insert(&set, 2, at(100), 10, &id));
    cr_assert(!gs_extents_find_overlap(&set, at(90), 10, &id));
    cr_assert(!gs_extents_find_overlap(&set, at(110), 10, &id));
    cr_assert(gs_extents_find_overlap(&set, at(90), 11, &id) && id == 2);
    cr_assert(gs_extents_find_overlap(&set, at(109), 1, &id));
    cr_assert(gs_extents_find_overlap(&set, at(1), 1000, &id));
    gs_extents_remove(&set, 2);
    cr_assert(!gs_extents_find_overlap(&set, at(1), 1000, &id));
}

enum {
    IDS = 200,
    ADDRESSES = 3000,
    LONGEST = 30
};

Test(extents, agree_with_a_map_of_bytes_through_random_changes) {
    gs_extent nodes[IDS] = {0};
    gs_extents set = {.nodes = nodes};
    size_t owners[1 + ADDRESSES + LONGEST] = {0}; /* id + 1 */
    for (int turn = 0; turn < 10000; turn++) {
        size_t id = random_below(IDS), begin = 1 + random_below(ADDRESSES);
        size_t bytes = 1 + random_below(LONGEST), found = IDS;
        gs_extents_remove(&set, id);
        for (size_t byte = 0; byte < COUNT(owners); byte++)
            owners[byte] = owners[byte] == id + 1 ? 0 : owners[byte];
        bool overlaps = gs_extents_find_overlap(&set, at(begin), bytes, &found);
        bool taken = false, taken_by_found = false;
        for (size_t byte = begin; byte < begin + bytes; byte++) {
            taken |= owners[byte] != 0;
            taken_by_found |= owners[byte] == found + 1;
            owners[byte] = overlaps ? owners[byte] : id + 1;
        }
        cr_assert(overlaps ? taken_by_found : !taken, "turn %d", turn);
        size_t refused_by = IDS;
        cr_assert_eq(gs_extents_insert(&set, id, at(begin), bytes, &refused_by), !overlaps);
        cr_assert_eq(refused_by, found);
        cr_assert_eq(gs_extents_contain(&set, id), !overlaps);
    }
}

static size_t depth(const gs_extents *set, uint32_t link) {
    if (!link)
        return 0;
    const uint32_t *children = set->nodes[link - 1].child;
    return 1 + gs_max(depth(set, children[0]), depth(set, children[1]));
}

/* Tensors cut from one array come in order, which would make a plain search tree a list. */
Test(extents, stay_shallow_when_addresses_follow_the_ids) {
    static gs_extent nodes[100000];
    gs_extents set = {.nodes = nodes};
    for (size_t id = 0, other; id < COUNT(nodes); id++)
        cr_assert(gs_extents_insert(&set, id, at(16 + 16 * id), 16, &other));
    cr_assert_lt(depth(&set, set.root), 60);
    for (size_t id = 0; id < COUNT(nodes); id += 2)
        gs_extents_remove(&set, id);
    cr_assert_lt(depth(&set, set.root), 60);
}
