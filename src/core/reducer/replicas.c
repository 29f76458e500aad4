/* Between steps: broadcasting, gathering, comparing and copying a reducer's tensors. */
#include "core/reducer/reducer.h"

#include "core/group/group.h"

#include <stdlib.h>

static gradsync_status distribute(gradsync_reducer *reducer, gs_call call, gradsync_stream stream) {
    gradsync_group *group = reducer->group;
    bool captured;
    GS_TRY(gs_reducer_claim(reducer, 0, reducer->layout.num_tensors));
    bool gathers = call.kind == GS_CALL_GATHER;
    if (gathers)
        GS_TRY(gs_reducer_claim_shards(reducer, 0, reducer->layout.num_tensors));
    gs_index_range all = {0, reducer->layout.num_tensors};
    GS_TRY(gs_reducer_claim_among_others(reducer, all, false));
    bool has_work = gs_communicates(group) || (gathers && reducer->layout.options.separate_shards);
    if (has_work)
        GS_TRY(gs_group_is_capturing(group, stream, &captured));
    gs_reducer_note_gathered(reducer, all, GS_CONTENTS_GATHERED);
    if (!has_work)
        return GRADSYNC_OK;
    call.reducer = reducer->number;
    call.flags = captured ? GS_CALL_CAPTURED : 0;
    gs_logged_call entry;
    GS_TRY(gs_operation_issue(group, call, &entry));
    bool may_write_root = gs_ops(reducer)->has_streams && !gs_layout_stages_all(&reducer->layout);
    if (!gathers && call.root == reducer->layout.rank && !may_write_root)
        return gs_ops(reducer)->distribute(reducer->exchanger, &entry, stream);
    gs_write_begin(group, (gs_write){.call = gathers ? "gather" : "broadcast", .reducer = reducer});
    return gs_write_end(group, reducer,
                        gs_ops(reducer)->distribute(reducer->exchanger, &entry, stream));
}

gradsync_status gs_reducer_start_outer(gradsync_reducer *reducer, gradsync_stream stream) {
    const gs_backend_ops *ops = gs_ops(reducer);
    /* The last step's flags would make `hold` store zeros for its absent tensors. */
    for (size_t id = 0; id < reducer->layout.num_tensors; id++)
        reducer->sources[id].flags = 0;
    GS_TRY(ops->follow(gs_backend_of(reducer->group), stream));
    gs_step_facts step = {.kind = GS_STEP_START_OUTER};
    gs_step_args args = {.flow = gs_dataflow_of(&reducer->layout, step)};
    GS_TRY(ops->hold(reducer->exchanger, &args, stream));
    reducer->state.has_outer_weights = true;
    return GRADSYNC_OK;
}

static gradsync_status broadcast(gradsync_reducer *reducer, int root, gradsync_stream stream) {
    GS_TRY(gs_reducer_check_between_steps(reducer, "broadcast"));
    GS_TRY(gs_group_check_root(reducer->group, root));
    GS_TRY(gs_options_check_weights(&reducer->layout.options, "a broadcast"));
    gs_call call = {.kind = GS_CALL_REDUCER_BROADCAST, .root = root};
    if (!gs_layout_is_diloco(&reducer->layout))
        return distribute(reducer, call, stream);
    bool captured;
    GS_TRY(gs_group_is_capturing(reducer->group, stream, &captured));
    if (captured)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "a broadcast with outer_rate cannot be captured in a graph");
    GS_TRY(distribute(reducer, call, stream));
    return gs_reducer_start_outer(reducer, stream);
}

gradsync_status gradsync_reducer_broadcast(gradsync_reducer *reducer, int root,
                                           gradsync_stream stream) {
    return gs_reducer_return(reducer, broadcast(reducer, root, stream), stream);
}

gradsync_status gs_reducer_return_from_gather(const gradsync_reducer *reducer,
                                              gradsync_status status, gradsync_stream stream) {
    if (gs_is_failure(status))
        gs_write_abandon(reducer->group, (gs_write){.call = "gather", .reducer = reducer});
    return gs_reducer_return(reducer, status, stream);
}

gradsync_status gradsync_reducer_gather(gradsync_reducer *reducer, gradsync_stream stream) {
    gradsync_status status = gs_reducer_check_between_steps(reducer, "gather");
    if (status == GRADSYNC_OK)
        status = distribute(reducer, (gs_call){.kind = GS_CALL_GATHER}, stream);
    return gs_reducer_return_from_gather(reducer, status, stream);
}

static gradsync_status find_drift(gradsync_reducer *reducer, gs_difference *difference,
                                  gradsync_stream stream) {
    size_t count = reducer->layout.num_tensors;
    GS_TRY(gs_operation_issue(
        reducer->group, (gs_call){.kind = GS_CALL_COMPARE, .reducer = reducer->number}, NULL));
    uint64_t *checksums = calloc(count + 1, sizeof *checksums);
    if (!checksums)
        return gs_out_of_memory("the tensors' checksums");
    gradsync_status status = gs_ops(reducer)->checksums(reducer->exchanger, checksums, stream);
    if (status == GRADSYNC_OK)
        status = gs_find_difference(gs_control_of(reducer->group), checksums, count, difference);
    free(checksums);
    return status;
}

static gradsync_status compare(gradsync_reducer *reducer, bool *equal, gradsync_stream stream) {
    gs_difference difference = {.rank = -1};
    bool captured;
    GS_TRY(gs_reducer_check_between_steps(reducer, "compare"));
    if (!equal)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "equal is NULL");
    GS_TRY(gs_reducer_claim(reducer, 0, reducer->layout.num_tensors));
    GS_TRY(gs_group_is_capturing(reducer->group, stream, &captured));
    if (captured)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "compare blocks, so it cannot be captured in a graph");
    if (gs_communicates(reducer->group))
        GS_TRY(find_drift(reducer, &difference, stream));
    *equal = difference.rank < 0;
    if (!*equal)
        gs_set_error("tensor \"%s\" on rank %d differs from that on rank %d",
                     reducer->layout.tensors[difference.index].name,
                     gs_job_rank(gs_rank_info_of(reducer->group), (int)difference.rank),
                     gs_job_rank(gs_rank_info_of(reducer->group), 0));
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_compare(gradsync_reducer *reducer, bool *equal,
                                         gradsync_stream stream) {
    return gs_reducer_return(reducer, compare(reducer, equal, stream), stream);
}

static gradsync_status pack(gradsync_reducer *reducer, size_t index, void *flat, bool to_flat,
                            double scale, gradsync_stream stream) {
    const char *call = to_flat ? "flatten" : "unflatten";
    GS_TRY(gs_reducer_check_between_steps(reducer, call));
    GS_TRY(gs_reducer_check_bucket(reducer, index));
    const gs_bucket *bucket = &reducer->plan.buckets[index];
    if (!isfinite(scale))
        return gs_error(GRADSYNC_ERR_ARGUMENT, "%s: scale is %g; it must be finite", call, scale);
    if (bucket->bytes == 0)
        return GRADSYNC_OK;
    gradsync_status status = gs_group_check_buffer(reducer->group, flat, bucket->dtype);
    if (status != GRADSYNC_OK)
        return gs_prefix_error(status, "%s: flat", call);
    for (size_t i = 0; i < bucket->num_tensors; i++)
        GS_TRY(gs_reducer_claim(reducer, bucket->tensors[i], 1));
    for (size_t i = 0; i < bucket->num_tensors && !to_flat; i++)
        gs_reducer_note_overwritten(reducer,
                                    (gs_index_range){bucket->tensors[i], bucket->tensors[i] + 1});
    GS_TRY(gs_reducer_prepare(reducer));
    return gs_ops(reducer)->pack(reducer->exchanger, index, flat, to_flat, scale, stream);
}

gradsync_status gradsync_reducer_flatten(gradsync_reducer *reducer, size_t index, void *flat,
                                         double scale, gradsync_stream stream) {
    return gs_reducer_return(reducer, pack(reducer, index, flat, true, scale, stream), stream);
}

gradsync_status gradsync_reducer_unflatten(gradsync_reducer *reducer, size_t index,
                                           const void *flat, double scale, gradsync_stream stream) {
    return gs_reducer_return(reducer, pack(reducer, index, (void *)flat, false, scale, stream),
                             stream);
}
