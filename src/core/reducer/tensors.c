/* Adding and binding a reducer's tensors, and checking that they do not overlap. */
#include "core/reducer/reducer.h"

#include "base/sized.h"
#include "core/group/group.h"
#include "rules/layout.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

/* This limit on a reducer's bytes keeps every size and tile number in range. */
#define MAX_BYTES ((size_t)1 << 42)

static gradsync_status check_uncommitted(const gradsync_reducer *reducer, const char *call) {
    GS_TRY(gs_reducer_check(reducer));
    if (reducer->committed)
        return gs_error(GRADSYNC_ERR_ORDER, "%s must come before gradsync_reducer_commit", call);
    return GRADSYNC_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(a, b);
}

bool gs_reducer_has_name(const gradsync_reducer *reducer, const char *name) {
    return tfind(name, &reducer->names, compare_names) != NULL;
}

static gradsync_status check_name(const gradsync_reducer *reducer, const char *name) {
    GS_TRY(gs_check_tensor_name(name, reducer->layout.num_tensors));
    if (gs_reducer_has_name(reducer, name))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "the name \"%s\" has been added already; add a tied weight only once",
                        name);
    return GRADSYNC_OK;
}

/* `count` is 0 for a shard, which no other rank reaches and which may thus lie anywhere. */
static gradsync_status check_address(const gradsync_reducer *reducer, const char *name,
                                     const void *data, size_t count, gradsync_dtype dtype) {
    gs_allocation *allocation = NULL;
    gradsync_status status = gs_group_check_buffer(reducer->group, data, dtype);
    if (status == GRADSYNC_OK)
        status =
            gs_allocation_find(reducer->group, data, count * gs_dtype_size(dtype), &allocation);
    /* Only commit can check that the ranks put it at the same place. */
    if (allocation && reducer->committed)
        status =
            gs_error(GRADSYNC_ERR_ARGUMENT,
                     "cannot be bound to memory from gradsync_allocate after commit; add it there");
    return status == GRADSYNC_OK ? status : gs_prefix_error(status, "tensor \"%s\"", name);
}

/* Each tensor has two nodes among the extents. */
static size_t node_of(size_t id, bool is_shard) {
    return 2 * id + is_shard;
}

static const char *advise_on_overlap(const gradsync_reducer *owner, size_t node) {
    const gs_marks *marks = &owner->marks[node / 2];
    bool takes_turns = owner->layout.options.separate_shards && node % 2 == 0 && marks->reported;
    if (marks->contents == GS_CONTENTS_ARRIVING)
        return "; that one is being prefetched, so await it and use it first";
    if (!takes_turns)
        return "";
    return owner->step.reduces
               ? "; await that one before its memory is reused"
               : "; without hold_updates, a step that does not exchange leaves its gradient there";
}

static gradsync_status refuse_overlap(const gradsync_reducer *reducer, const char *name,
                                      bool is_shard, const gradsync_reducer *owner, size_t node) {
    return gs_error(
        GRADSYNC_ERR_ARGUMENT, "the memory of %stensor \"%s\" overlaps that of %s\"%s\"%s%s",
        is_shard ? "the shard of " : "", name, node % 2 ? "the shard of " : "",
        owner->layout.tensors[node / 2].name, owner == reducer ? "" : " in another reducer",
        is_shard ? "" : advise_on_overlap(owner, node));
}

static gradsync_status check_new_tensor(gradsync_reducer *reducer, const char *name,
                                        const void *data, size_t count, gradsync_dtype dtype) {
    size_t other;
    if (reducer->layout.num_tensors == GRADSYNC_MAX_TENSORS)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "a reducer has reached the limit of %d tensors",
                        GRADSYNC_MAX_TENSORS);
    GS_TRY(check_name(reducer, name));
    GS_TRY(gs_options_check_tensor(&reducer->layout.options, name, dtype));
    if (count > (MAX_BYTES - reducer->total_bytes) / gs_dtype_size(dtype))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "tensor \"%s\" has count %zu, which takes the reducer past 4 TiB", name,
                        count);
    if (!data || count == 0)
        return GRADSYNC_OK;
    GS_TRY(check_address(reducer, name, data, count, dtype));
    if (gs_extents_find_overlap(&reducer->extents, data, count * gs_dtype_size(dtype), &other))
        return refuse_overlap(reducer, name, false, reducer, other);
    return GRADSYNC_OK;
}

/* Leaves the array as it is, and clears *grown, if there is no memory. */
static void *regrow(void *array, size_t bytes, bool *grown) {
    void *larger = *grown ? realloc(array, bytes) : NULL;
    *grown = larger != NULL;
    return larger ? larger : array;
}

static bool make_room(gradsync_reducer *r) {
    if (r->layout.num_tensors < r->capacity)
        return true;
    size_t capacity = gs_max(2 * r->capacity, 64);
    bool grown = true;
    r->layout.tensors = regrow(r->layout.tensors, capacity * sizeof(gs_tensor), &grown);
    r->sources = regrow(r->sources, capacity * sizeof(gs_source), &grown);
    r->marks = regrow(r->marks, capacity * sizeof(gs_marks), &grown);
    r->pending = regrow(r->pending, capacity * sizeof(uint64_t), &grown);
    r->extents.nodes = regrow(r->extents.nodes, 2 * capacity * sizeof(gs_extent), &grown);
    r->gathered.nodes = regrow(r->gathered.nodes, capacity * sizeof(gs_extent), &grown);
    if (grown)
        r->capacity = capacity;
    return grown;
}

static gradsync_status add(gradsync_reducer *reducer, const char *name, void *data, size_t count,
                           gradsync_dtype dtype) {
    GS_TRY(check_uncommitted(reducer, "add"));
    GS_TRY(check_new_tensor(reducer, name, data, count, dtype));
    char *copy = make_room(reducer) ? strdup(name) : NULL;
    if (!copy || !tsearch(copy, &reducer->names, compare_names)) {
        free(copy);
        return gs_out_of_memory("the list of tensors");
    }
    size_t id = reducer->layout.num_tensors++;
    gs_tensor *tensor = &reducer->layout.tensors[id];
    *tensor = (gs_tensor){
        .name = copy, .count = count, .dtype = dtype, .section = reducer->layout.last_section};
    reducer->sources[id] = (gs_source){.data = count ? data : NULL};
    reducer->marks[id] = (gs_marks){0};
    reducer->pending[id] = 0;
    memset(&reducer->extents.nodes[node_of(id, false)], 0, 2 * sizeof(gs_extent));
    reducer->gathered.nodes[id] = (gs_extent){0};
    reducer->total_bytes += gs_tensor_bytes(tensor);
    /* With separate shards, tensors may take turns in their memory. */
    if (reducer->sources[id].data && !reducer->layout.options.separate_shards)
        (void)gs_extents_insert(&reducer->extents, node_of(id, false), data,
                                gs_tensor_bytes(tensor), &(size_t){0});
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_add(gradsync_reducer *reducer, const char *name, void *data,
                                     size_t count, gradsync_dtype dtype) {
    return gs_reducer_return(reducer, add(reducer, name, data, count, dtype), GS_NO_STREAM);
}

gradsync_status gradsync_reducer_set_rows(gradsync_reducer *reducer, size_t id, size_t rows) {
    GS_TRY(check_uncommitted(reducer, "set_rows"));
    GS_TRY(gs_reducer_check_id(reducer, id));
    gs_tensor *tensor = &reducer->layout.tensors[id];
    if (rows ? tensor->count % rows != 0 : tensor->count != 0)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "tensor \"%s\" has %zu elements, which do not make %zu rows", tensor->name,
                        tensor->count, rows);
    tensor->rows = rows;
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_exclude_from_norm(gradsync_reducer *reducer, size_t id) {
    GS_TRY(check_uncommitted(reducer, "exclude_from_norm"));
    GS_TRY(gs_reducer_check_id(reducer, id));
    reducer->layout.tensors[id].excluded_from_norm = true;
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_end_bucket(gradsync_reducer *reducer) {
    GS_TRY(check_uncommitted(reducer, "end_bucket"));
    gs_layout *layout = &reducer->layout;
    if (layout->num_tensors > 0)
        layout->last_section = layout->tensors[layout->num_tensors - 1].section + 1;
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_keep_verdict(gradsync_reducer *reducer) {
    GS_TRY(check_uncommitted(reducer, "keep_verdict"));
    reducer->layout.keeps_verdict = true;
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_tensor(const gradsync_reducer *reducer, size_t id,
                                        gradsync_tensor *tensor) {
    if (!reducer)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "reducer is NULL");
    GS_TRY(gs_check_output("gradsync_tensor", tensor));
    GS_TRY(gs_reducer_check_id(reducer, id));
    const gs_tensor *added = &reducer->layout.tensors[id];
    gradsync_tensor known;
    memset(&known, 0, sizeof known);
    known.name = added->name;
    known.data = reducer->sources[id].data;
    known.count = added->count;
    known.dtype = added->dtype;
    gs_write_output(tensor, &known, sizeof known);
    return GRADSYNC_OK;
}

static size_t bytes_of(const gradsync_reducer *reducer, size_t id, bool is_shard) {
    const gs_tensor *tensor = &reducer->layout.tensors[id];
    return (is_shard ? gs_own_shard_count(&reducer->layout, tensor) : tensor->count) *
           gs_dtype_size(tensor->dtype);
}

static void **address_of(const gradsync_reducer *reducer, size_t id, bool is_shard) {
    return is_shard ? &reducer->sources[id].shard : &reducer->sources[id].data;
}

static gradsync_status bind_tensor(gradsync_reducer *reducer, size_t id, bool is_shard,
                                   void *data) {
    GS_TRY(gs_reducer_check_id(reducer, id));
    const gs_tensor *tensor = &reducer->layout.tensors[id];
    if (reducer->marks[id].reported)
        return gs_error(GRADSYNC_ERR_ORDER,
                        "tensor \"%s\" has been reported in step %" PRIu64
                        "; %s must come before its ready",
                        tensor->name, gs_reducer_current_state(reducer).current_step + 1,
                        is_shard ? "bind_shard" : "bind");
    if (bytes_of(reducer, id, is_shard) == 0 || data == *address_of(reducer, id, is_shard))
        return GRADSYNC_OK;
    if (!is_shard && reducer->sources[id].allocation)
        return gs_error(
            GRADSYNC_ERR_ARGUMENT,
            "tensor \"%s\" lies in memory from gradsync_allocate, so it cannot be bound anew",
            tensor->name);
    if (data)
        GS_TRY(check_address(reducer, tensor->name, data, is_shard ? 0 : tensor->count,
                             tensor->dtype));
    bool is_arriving = reducer->marks[id].contents == GS_CONTENTS_ARRIVING;
    /* A prefetch that is queued for a thread has yet to read the old address. */
    if (is_arriving && reducer->exchanger && !gs_ops(reducer)->has_streams)
        GS_TRY(gs_ops(reducer)->await(reducer->exchanger, (gs_index_range){id, id + 1}, NULL));
    gs_extents_remove(&reducer->extents, node_of(id, is_shard));
    *address_of(reducer, id, is_shard) = data;
    if (!is_arriving && reducer->marks[id].contents != GS_CONTENTS_REPORTED)
        gs_reducer_set_contents(reducer, id, GS_CONTENTS_UNKNOWN);
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_bind(gradsync_reducer *reducer, size_t id, void *data) {
    GS_TRY(gs_reducer_check(reducer));
    return gs_reducer_return(reducer, bind_tensor(reducer, id, false, data), GS_NO_STREAM);
}

gradsync_status gradsync_reducer_bind_shard(gradsync_reducer *reducer, size_t id, void *shard) {
    GS_TRY(gs_reducer_check(reducer));
    if (!reducer->layout.options.separate_shards)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "bind_shard needs a reducer with separate_shards");
    return gs_reducer_return(reducer, bind_tensor(reducer, id, true, shard), GS_NO_STREAM);
}

/* Whether the memory of this node is taken, while the tensors `ids` are about to be used. */
static bool is_in_use(const gradsync_reducer *reducer, size_t node, gs_index_range ids) {
    const gs_marks *marks = &reducer->marks[node / 2];
    if (marks->reported)
        return node % 2 || !marks->released;
    return gs_range_contains(ids, node / 2) || marks->contents == GS_CONTENTS_ARRIVING;
}

static gradsync_status claim(gradsync_reducer *reducer, gs_index_range ids, bool shards) {
    gs_extents *extents = &reducer->extents;
    for (size_t id = ids.begin, other; id < ids.end; id++) {
        size_t node = node_of(id, shards);
        if (gs_extents_contain(extents, node) || !is_in_use(reducer, node, ids))
            continue;
        const char *name = reducer->layout.tensors[id].name;
        const void *data = *address_of(reducer, id, shards);
        size_t bytes = bytes_of(reducer, id, shards);
        if (bytes == 0)
            continue;
        if (!data)
            return gs_error(
                GRADSYNC_ERR_ORDER,
                "%stensor \"%s\" is unbound; give it an address with gradsync_reducer_bind%s",
                shards ? "the shard of " : "", name, shards ? "_shard" : "");
        while (!gs_extents_insert(extents, node, data, bytes, &other)) {
            if (is_in_use(reducer, other, ids))
                return refuse_overlap(reducer, name, shards, reducer, other);
            gs_extents_remove(extents, other);
        }
    }
    return GRADSYNC_OK;
}

gradsync_status gs_reducer_claim(gradsync_reducer *reducer, size_t first_id, size_t count) {
    return claim(reducer, (gs_index_range){first_id, first_id + count}, false);
}

gradsync_status gs_reducer_claim_shards(gradsync_reducer *reducer, size_t first_id, size_t count) {
    if (!reducer->layout.options.separate_shards)
        return GRADSYNC_OK;
    return claim(reducer, (gs_index_range){first_id, first_id + count}, true);
}

/* Two reducers may read one shard at once. */
static gradsync_status check_node_apart(const gradsync_reducer *reducer, size_t node,
                                        const gradsync_reducer *other) {
    const gs_extent *own = &reducer->extents.nodes[node];
    const char *start = *address_of(reducer, node / 2, node % 2);
    size_t found;
    for (uintptr_t at = own->begin;
         at < own->end &&
         gs_extents_find_overlap(&other->extents, start + (at - own->begin), own->end - at, &found);
         at = other->extents.nodes[found].end)
        if (is_in_use(other, found, (gs_index_range){0}) && !(node % 2 && found % 2))
            return refuse_overlap(reducer, reducer->layout.tensors[node / 2].name, node % 2, other,
                                  found);
    return GRADSYNC_OK;
}

gradsync_status gs_reducer_check_apart(const gradsync_reducer *reducer, gs_index_range ids,
                                       const gradsync_reducer *other) {
    for (size_t node = node_of(ids.begin, false); node < node_of(ids.end, false); node++)
        if (!reducer->marks[node / 2].reported)
            GS_TRY(check_node_apart(reducer, node, other));
    return GRADSYNC_OK;
}
