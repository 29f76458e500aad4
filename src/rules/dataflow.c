/* The one place where the options decide what a step does with a tensor. */
#include "rules/dataflow.h"

static gs_flow_source source_of(const gs_layout *layout, gs_step_facts step) {
    if (step.kind == GS_STEP_EXCHANGE && gs_layout_is_diloco(layout))
        return GS_FROM_OUTER_CHANGE;
    return step.has_held && !gs_layout_holds_shards(layout) ? GS_FROM_TENSOR_PLUS_HELD
                                                            : GS_FROM_TENSOR;
}

static gs_flow_destination destination_of(const gs_layout *layout, gs_step_kind kind) {
    const gradsync_reducer_config *options = &layout->options;
    if (kind == GS_STEP_START_OUTER)
        return GS_TO_OUTER_WEIGHTS;
    if (kind == GS_STEP_WITHOUT_EXCHANGE && !options->hold_updates)
        return GS_TO_NOWHERE;
    if (kind == GS_STEP_WITHOUT_EXCHANGE)
        return gs_layout_holds_shards(layout) ? GS_TO_HELD_SHARD : GS_TO_ACCUMULATOR;
    if (gs_layout_is_diloco(layout))
        return GS_TO_ACCUMULATOR;
    if (options->separate_shards)
        return GS_TO_SEPARATE_SHARD;
    return options->sharded ? GS_TO_SHARD_IN_TENSOR : GS_TO_TENSOR;
}

static gradsync_dtype wire_type_of(const gs_layout *layout, gradsync_dtype dtype) {
    gradsync_wire wire = layout->options.wire;
    if (dtype == GRADSYNC_F64)
        return dtype;
    if (wire == GRADSYNC_WIRE_BF16)
        return GRADSYNC_BF16;
    if (wire == GRADSYNC_WIRE_F16)
        return GRADSYNC_F16;
    /* One rank without an accumulator adds nothing, so a wider type would change no bit. */
    if (!layout->communicates && layout->accumulator_bytes == 0)
        return dtype;
    return wire == GRADSYNC_WIRE_F32 || dtype == GRADSYNC_F16 ? GRADSYNC_F32 : dtype;
}

gs_wire gs_wire_of_type(gradsync_dtype type) {
    return (gs_wire){type, gs_dtype_for_sums(type), (uint32_t)gs_dtype_size(type), 0};
}

/* A rank that sends nothing has no bytes to save, so it does not quantise. */
static gs_wire wire_of(const gs_layout *layout, gradsync_dtype dtype) {
    if (layout->options.wire == GRADSYNC_WIRE_INT8 && layout->communicates && dtype != GRADSYNC_F64)
        return (gs_wire){GRADSYNC_F32, GRADSYNC_F32, 1, GS_INT8_BLOCK};
    return gs_wire_of_type(wire_type_of(layout, dtype));
}

gs_dataflow gs_dataflow_of(const gs_layout *layout, gs_step_facts step) {
    const gradsync_reducer_config *options = &layout->options;
    step.has_held &= options->hold_updates;
    gs_dataflow flow = {.source = source_of(layout, step),
                        .destination = destination_of(layout, step.kind),
                        .adds_held_shard = step.has_held && gs_layout_holds_shards(layout)};
    bool reduces = step.kind == GS_STEP_EXCHANGE || flow.destination == GS_TO_HELD_SHARD;
    if (reduces && layout->communicates)
        flow.route = gs_adds_in_rank_order(options) ? GS_ROUTE_RANK_ORDER : GS_ROUTE_COLLECTIVE;
    if (step.kind == GS_STEP_EXCHANGE) {
        flow.scaling =
            options->wire == GRADSYNC_WIRE_F16 ? GS_SCALED_BEFORE_AND_AFTER : GS_SCALED_AFTER;
        flow.low_rank = layout->q_count > 0 && step.exchanges >= options->low_rank_from;
    }
    for (gradsync_dtype dtype = GRADSYNC_F32; gs_dtype_is_float(dtype); dtype++) {
        gs_flow_types *types = &flow.of[dtype];
        types->result = gs_ends_in_buffer(&flow) ? gs_dtype_for_sums(dtype) : dtype;
        types->wire = reduces ? wire_of(layout, dtype) : gs_wire_of_type(types->result);
        types->sum_is_result =
            types->wire.type == types->result && !types->wire.block && !flow.adds_held_shard;
    }
    return flow;
}

gs_dataflow gs_planned_dataflow(const gs_layout *layout) {
    return gs_dataflow_of(layout, (gs_step_facts){GS_STEP_EXCHANGE, true, UINT64_MAX});
}

uint64_t gs_layout_payload_bytes(const gs_layout *layout, bool low_rank) {
    gs_dataflow flow = gs_planned_dataflow(layout);
    uint64_t bytes = low_rank ? (layout->p_count + layout->q_count) * sizeof(float) : 0;
    for (size_t id = 0; id < layout->num_tensors; id++) {
        const gs_tensor *tensor = &layout->tensors[id];
        if (!low_rank || !gs_is_low_rank(tensor))
            bytes += gs_wire_bytes(flow.of[tensor->dtype].wire, tensor->count);
    }
    return bytes;
}
