/* Committing a reducer, and planning its buckets anew. */
#include "core/reducer/reducer.h"

#include "base/log.h"
#include "core/group/group.h"
#include "rules/layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

size_t gs_reducer_num_items(const gradsync_reducer *reducer) {
    return GS_OPTIONS + 1 + reducer->layout.num_tensors;
}

void gs_reducer_describe(const void *context, size_t index, char *text, size_t capacity) {
    const gradsync_reducer *reducer = context;
    const gs_layout *layout = &reducer->layout;
    if (index < GS_OPTIONS) {
        gs_options_describe(&layout->options, index, text, capacity);
        return;
    }
    if (index == GS_OPTIONS) {
        snprintf(text, capacity, "%zu tensors", layout->num_tensors);
        return;
    }
    size_t id = index - GS_OPTIONS - 1;
    const gs_tensor *tensor = &layout->tensors[id];
    size_t length = (size_t)snprintf(text, capacity, "tensor %zu = \"%s\" of %zu %s", id,
                                     tensor->name, tensor->count, gs_dtype_name(tensor->dtype));
    if (tensor->rows)
        length += (size_t)snprintf(text + length, capacity - length, " in %zu rows", tensor->rows);
    const gs_source *source = &reducer->sources[id];
    if (source->allocation)
        length += (size_t)snprintf(
            text + length, capacity - length, " at byte %td of allocation %" PRIu64,
            (char *)source->data - source->allocation->data, source->allocation->number);
    uint32_t next_section = id + 1 < layout->num_tensors ? tensor[1].section : layout->last_section;
    snprintf(text + length, capacity - length, "%s%s",
             tensor->excluded_from_norm ? ", with exclude_from_norm" : "",
             next_section != tensor->section ? ", then end_bucket" : "");
}

static gradsync_status fill_buffer(gradsync_reducer *reducer, gs_buffer_id id) {
    gs_exchanger *exchanger = reducer->exchanger;
    const gs_buffer *buffer = &exchanger->buffers.of[id];
    if (!buffer->fill || buffer->bytes == 0)
        return GRADSYNC_OK;
    void *contents = malloc(buffer->bytes);
    if (!contents)
        return gs_out_of_memory(buffer->purpose);
    buffer->fill(contents, buffer->bytes);
    gradsync_status status =
        gs_ops(reducer)->copy(exchanger->backend, gs_buffer_address(exchanger, id), contents,
                              buffer->bytes, false, GS_NO_STREAM);
    free(contents);
    return status;
}

gradsync_status gs_reducer_prepare(gradsync_reducer *reducer) {
    if (reducer->exchanger)
        return GRADSYNC_OK;
    GS_TRY(gs_ops(reducer)->prepare(gs_backend_of(reducer->group), &reducer->workload,
                                    &reducer->exchanger));
    for (gs_buffer_id id = 0; id < GS_BUFFERS; id++)
        GS_TRY(fill_buffer(reducer, id));
    return GRADSYNC_OK;
}

static bool always_has_work(const gs_layout *layout) {
    gradsync_wire wire = layout->options.wire;
    return layout->communicates || gs_layout_has_verdict(layout) ||
           layout->options.separate_shards || layout->options.hold_updates ||
           gs_layout_is_diloco(layout) ||
           (wire != GRADSYNC_WIRE_AUTO && wire != GRADSYNC_WIRE_F32 && wire != GRADSYNC_WIRE_INT8);
}

static gradsync_status allocate_step_lists(gradsync_reducer *reducer) {
    size_t count = reducer->layout.num_tensors + 1;
    reducer->unreported = calloc(count, sizeof *reducer->unreported);
    reducer->ready_order = calloc(count, sizeof *reducer->ready_order);
    reducer->used = calloc(count, sizeof *reducer->used);
    if (!reducer->unreported || !reducer->ready_order || !reducer->used)
        return gs_out_of_memory("the state of a step");
    return GRADSYNC_OK;
}

static gradsync_status restart_profile(gradsync_reducer *reducer) {
    if (!reducer->group->profile)
        return GRADSYNC_OK;
    return gs_profile_restart(&reducer->profile, reducer->plan.num_buckets, reducer->layout.ranks);
}

static gradsync_status commit(gradsync_reducer *reducer) {
    gradsync_group *group = reducer->group;
    gs_layout *layout = &reducer->layout;
    reducer->number = group->commits++;
    GS_TRY(gs_operation_issue(group, (gs_call){.kind = GS_CALL_COMMIT, .reducer = reducer->number},
                              NULL));
    for (size_t id = 0; id < layout->num_tensors; id++)
        reducer->sources[id].allocation = gs_allocation_at(group, reducer->sources[id].data);
    GS_TRY(gs_require_agreement(gs_control_of(group), "a reducer", gs_reducer_num_items(reducer),
                                gs_reducer_describe, reducer));
    GS_TRY(gs_model_group_commit(reducer));
    GS_TRY(gs_layout_arrange(layout));
    GS_TRY(gs_plan_create(layout, NULL, &reducer->plan));
    GS_TRY(allocate_step_lists(reducer));
    GS_TRY(restart_profile(reducer));
    gradsync_group *model = gs_model_group(reducer);
    reducer->workload = (gs_workload){layout, &reducer->plan, reducer->sources, group->profile,
                                      .model = model ? gs_backend_of(model) : NULL};
    reducer->payload_bytes[false] = gs_layout_payload_bytes(layout, false);
    reducer->payload_bytes[true] = gs_layout_payload_bytes(layout, true);
    reducer->always_has_work = always_has_work(layout) || model;
    if (reducer->always_has_work)
        GS_TRY(gs_reducer_prepare(reducer));
    /* The barrier makes the commit fail on all ranks or on none, as when one has no memory. */
    GS_TRY(gs_control_barrier(gs_control_of(group)));
    if (model)
        GS_TRY(gs_control_barrier(gs_control_of(model)));
    reducer->committed = true;
    gs_log(GS_LOG_INFO, gs_own_job_rank(gs_control_of(reducer->group)),
           "committed %zu tensors of %zu bytes in %zu buckets", layout->num_tensors,
           reducer->total_bytes, reducer->plan.num_buckets);
    return GRADSYNC_OK;
}

/* The norm's fixed-point sum has room for the carries of 2^31 tiles. The parts of a model get an
 * equal share of them, so that no rank needs to know the others' sizes. */
static gradsync_status check_norm_capacity(const gradsync_reducer *reducer) {
    const gs_layout *layout = &reducer->layout;
    int shards = layout->options.sharded ? layout->ranks : 1;
    int parts = gs_model_group(reducer) ? gradsync_num_workers(gs_model_group(reducer)) : 1;
    uint64_t tiles = 0, limit = ((uint64_t)1 << (64 - GS_LIMB_BITS)) / (uint64_t)parts;
    for (size_t id = 0; id < layout->num_tensors; id++) {
        size_t count = layout->tensors[id].count;
        tiles +=
            gs_min(count, gs_divide_up(gs_shard_stride(count, shards), GS_TILE) * (uint64_t)shards);
    }
    if (tiles <= limit || !gs_layout_measures(layout))
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                    "the norm cannot be measured over %" PRIu64
                    " tiles of up to %d elements; the limit for this reducer is %" PRIu64,
                    tiles, GS_TILE, limit);
}

gradsync_status gradsync_reducer_commit(gradsync_reducer *reducer) {
    GS_TRY(gs_reducer_check(reducer));
    if (reducer->committed)
        return gs_error(GRADSYNC_ERR_ORDER, "the reducer has been committed already");
    GS_TRY(gs_group_check_between_steps(reducer->group, "commit"));
    if (gs_model_group(reducer))
        GS_TRY(gs_group_check_between_steps(gs_model_group(reducer), "commit"));
    GS_TRY(check_norm_capacity(reducer));
    return gs_reducer_return(reducer, commit(reducer), GS_NO_STREAM);
}

void gs_reducer_undo_commit(gradsync_reducer *reducer) {
    if (reducer->exchanger)
        gs_ops(reducer)->release(reducer->exchanger);
    gs_plan_destroy(&reducer->plan);
    free(reducer->unreported);
    free(reducer->ready_order);
    free(reducer->used);
    reducer->exchanger = NULL;
    reducer->plan = (gs_plan){0};
    reducer->unreported = reducer->ready_order = NULL;
    reducer->used = NULL;
}

static gradsync_status plan_anew(gradsync_reducer *reducer, const size_t *order) {
    gs_plan plan;
    GS_TRY(gs_plan_create(&reducer->layout, order, &plan));
    gs_plan_destroy(&reducer->plan);
    reducer->plan = plan;
    reducer->interleaving = (gs_interleaving){0};
    return restart_profile(reducer);
}

/* The recovery's next attempt must not find an exchanger that is half made. */
static gradsync_status prepare_or_release(gradsync_reducer *reducer) {
    if (gs_control_propagate(gs_control_of(reducer->group), gs_reducer_prepare(reducer)) ==
        GRADSYNC_OK)
        return GRADSYNC_OK;
    if (reducer->exchanger)
        gs_ops(reducer)->release(reducer->exchanger);
    reducer->exchanger = NULL;
    return gs_group_check(reducer->group);
}

gradsync_status gs_reducer_restart(gradsync_reducer *reducer, const size_t *order) {
    GS_TRY(plan_anew(reducer, order));
    reducer->always_has_work = always_has_work(&reducer->layout);
    /* A group of one may have another wire type. */
    reducer->payload_bytes[false] = gs_layout_payload_bytes(&reducer->layout, false);
    reducer->payload_bytes[true] = gs_layout_payload_bytes(&reducer->layout, true);
    reducer->verdict_is_set = false;
    for (size_t id = 0; id < reducer->layout.num_tensors; id++)
        if (reducer->marks[id].contents == GS_CONTENTS_ARRIVING)
            gs_reducer_set_contents(reducer, id, GS_CONTENTS_GATHERED); /* or the recovery fails */
    if (!reducer->exchanger)
        return reducer->always_has_work ? prepare_or_release(reducer) : GRADSYNC_OK;
    return gs_ops(reducer)->restart(reducer->exchanger, reducer->was_moved);
}

/* A step does not show where an absent tensor belongs. With separate shards a wrong guess would
 * make a later await impossible. */
static bool must_keep_order(const gradsync_reducer *reducer) {
    for (size_t id = 0; id < reducer->layout.num_tensors; id++)
        if (reducer->marks[id].absent)
            return reducer->layout.options.separate_shards;
    return false;
}

/* Appends the tensors that the last step did not report, by id. */
static void complete_ready_order(gradsync_reducer *reducer) {
    if (must_keep_order(reducer)) {
        reducer->num_ready = reducer->layout.num_tensors;
        memcpy(reducer->ready_order, reducer->plan.members, reducer->num_ready * sizeof(size_t));
    }
    for (size_t i = 0; i < reducer->num_ready; i++)
        reducer->marks[reducer->ready_order[i]].reported = true;
    for (size_t id = 0; id < reducer->layout.num_tensors; id++) {
        if (!reducer->marks[id].reported)
            reducer->ready_order[reducer->num_ready++] = id;
        reducer->marks[id].reported = false;
    }
}

static gradsync_status replan(gradsync_reducer *reducer) {
    gradsync_group *group = reducer->group;
    GS_TRY(gs_operation_issue(group, (gs_call){.kind = GS_CALL_REPLAN, .reducer = reducer->number},
                              NULL));
    GS_TRY(gs_group_wait(group));
    complete_ready_order(reducer);
    GS_TRY(gs_control_broadcast(gs_control_of(group), reducer->ready_order,
                                reducer->num_ready * sizeof *reducer->ready_order));
    GS_TRY(plan_anew(reducer, reducer->ready_order));
    if (reducer->exchanger)
        GS_TRY(gs_ops(reducer)->replan(reducer->exchanger));
    return gs_control_barrier(gs_control_of(group));
}

gradsync_status gradsync_reducer_replan(gradsync_reducer *reducer) {
    GS_TRY(gs_reducer_check_between_steps(reducer, "replan"));
    if (reducer->in_graph || reducer->plan_is_captured)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "replan cannot follow a graph capture, which has frozen the buckets");
    return gs_reducer_return(reducer, replan(reducer), GS_NO_STREAM);
}
