/* Gathering some tensors while the program computes, and waiting for a tensor's own transfers. */
#include "core/reducer/reducer.h"

static gradsync_status check_capture(const gradsync_reducer *reducer, const char *call,
                                     gradsync_stream stream, bool *captured) {
    GS_TRY(gs_group_is_capturing(reducer->group, stream, captured));
    return gs_operation_check_capture(reducer->group, call, *captured);
}

static gradsync_status start_gather(gradsync_reducer *reducer, size_t first_id, size_t count,
                                    bool captured, gradsync_stream stream) {
    const gs_backend_ops *ops = gs_ops(reducer);
    /* A passthrough has nothing to gather, but await must still follow this stream. */
    if (!reducer->exchanger && !captured)
        return ops->follow(gs_backend_of(reducer->group), stream);
    gs_call call = {.kind = GS_CALL_PREFETCH,
                    .flags = captured ? GS_CALL_CAPTURED : 0,
                    .root = (int32_t)first_id,
                    .reducer = reducer->number,
                    .count = count};
    gs_logged_call entry;
    GS_TRY(gs_reducer_prepare(reducer));
    GS_TRY(gs_operation_issue(reducer->group, call, &entry));
    gs_write_begin(reducer->group, (gs_write){.call = "prefetch", .reducer = reducer});
    return gs_write_end(reducer->group, reducer,
                        ops->distribute(reducer->exchanger, &entry, stream));
}

static gradsync_status prefetch(gradsync_reducer *reducer, size_t first_id, size_t count,
                                gradsync_stream stream) {
    bool captured;
    GS_TRY(gs_reducer_check_committed(reducer, "prefetch"));
    GS_TRY(gs_reducer_check_ids(reducer, first_id, count));
    if (gs_step_is_open(reducer))
        return gs_error(GRADSYNC_ERR_ORDER,
                        "prefetch cannot come in the middle of its own reducer's step; give the "
                        "weights a reducer of their own");
    if (count == 0)
        return GRADSYNC_OK;
    GS_TRY(gs_reducer_claim(reducer, first_id, count));
    GS_TRY(gs_reducer_claim_shards(reducer, first_id, count));
    gs_index_range ids = {first_id, first_id + count};
    GS_TRY(gs_reducer_claim_among_others(reducer, ids, false));
    GS_TRY(check_capture(reducer, "prefetch", stream, &captured));
    gs_reducer_note_gathered(reducer, ids, GS_CONTENTS_ARRIVING);
    reducer->plan_is_captured |= captured;
    return start_gather(reducer, first_id, count, captured, stream);
}

gradsync_status gradsync_reducer_prefetch(gradsync_reducer *reducer, size_t first_id, size_t count,
                                          gradsync_stream stream) {
    return gs_reducer_return_from_gather(reducer, prefetch(reducer, first_id, count, stream),
                                         stream);
}

/* Buckets leave in order, so this is the first unreported tensor of the first that is incomplete.
 */
static const char *missing_tensor(const gradsync_reducer *reducer) {
    const size_t *id = reducer->plan.members;
    while (reducer->marks[*id].reported)
        id++;
    return reducer->layout.tensors[*id].name;
}

static gradsync_status check_awaitable_in_step(const gradsync_reducer *reducer, size_t id) {
    const gs_marks *marks = &reducer->marks[id];
    const char *name = reducer->layout.tensors[id].name;
    size_t bucket = reducer->plan.bucket_of[id];
    if (!reducer->layout.options.separate_shards && marks->reported)
        return gs_error(GRADSYNC_ERR_ORDER,
                        "tensor \"%s\" receives the step's result, so only finish can wait for it; "
                        "await after ready needs separate_shards",
                        name);
    bool is_waiting = reducer->step.reduces ? bucket >= reducer->step.operation.sent_buckets
                                            : reducer->unreported[bucket] > 0;
    if (reducer->layout.options.separate_shards && marks->contents != GS_CONTENTS_ARRIVING &&
        is_waiting)
        return gs_error(
            GRADSYNC_ERR_ORDER,
            "tensor \"%s\" cannot be awaited yet: its bucket leaves only once \"%s\" has been "
            "reported; gradsync_reducer_end_bucket gives a layer buckets of its own",
            name, missing_tensor(reducer));
    return GRADSYNC_OK;
}

/* After a step, separate shards leave the memory free, and other shards leave it incomplete. */
static gradsync_status check_contents(const gradsync_reducer *reducer, size_t id) {
    const gradsync_reducer_config *options = &reducer->layout.options;
    const gs_tensor *tensor = &reducer->layout.tensors[id];
    gs_contents contents = reducer->marks[id].contents;
    bool is_incomplete =
        contents == GS_CONTENTS_REPORTED && options->sharded && !options->separate_shards;
    if (contents == GS_CONTENTS_REPLACED)
        return gs_error(GRADSYNC_ERR_ORDER,
                        "tensor \"%s\" cannot be awaited: another tensor has had its memory since "
                        "it was gathered; prefetch it again",
                        tensor->name);
    if (tensor->count > 0 && (contents == GS_CONTENTS_UNKNOWN || is_incomplete))
        return gs_error(GRADSYNC_ERR_ORDER,
                        "tensor \"%s\" cannot be awaited: it has not been prefetched",
                        tensor->name);
    return GRADSYNC_OK;
}

static gradsync_status await(gradsync_reducer *reducer, size_t first_id, size_t count,
                             gradsync_stream stream) {
    bool captured;
    GS_TRY(gs_reducer_check_committed(reducer, "await"));
    GS_TRY(gs_reducer_check_ids(reducer, first_id, count));
    gs_index_range ids = {first_id, first_id + count};
    for (size_t id = ids.begin; id < ids.end && gs_step_is_open(reducer); id++)
        GS_TRY(check_awaitable_in_step(reducer, id));
    for (size_t id = ids.begin; id < ids.end; id++)
        GS_TRY(check_contents(reducer, id));
    GS_TRY(check_capture(reducer, "await", stream, &captured));
    for (size_t id = ids.begin; id < ids.end; id++) {
        reducer->marks[id].released = reducer->marks[id].reported && reducer->step.reduces;
        gs_reducer_note_awaited(reducer, id);
    }
    const gs_backend_ops *ops = gs_ops(reducer);
    if (reducer->exchanger)
        return ops->await(reducer->exchanger, ids, stream);
    return captured ? GRADSYNC_OK : ops->rejoin(gs_backend_of(reducer->group), stream);
}

gradsync_status gradsync_reducer_await(gradsync_reducer *reducer, size_t first_id, size_t count,
                                       gradsync_stream stream) {
    return gs_reducer_return(reducer, await(reducer, first_id, count, stream), stream);
}
