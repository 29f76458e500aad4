/* What a step does with a tensor: what is read, how it is sent and summed, where the result goes,
 * and where it is scaled. Only dataflow.c derives this from the options. The backends, the staging
 * plan and `gradsync plan` switch on its answer. */
#ifndef GRADSYNC_RULES_DATAFLOW_H
#define GRADSYNC_RULES_DATAFLOW_H

#include "rules/int8.h"
#include "rules/layout.h"

typedef enum gs_flow_source {
    GS_FROM_TENSOR,
    GS_FROM_TENSOR_PLUS_HELD,
    GS_FROM_OUTER_CHANGE /* the outer weights minus the tensor, times this rank's weight */
} gs_flow_source;

/* The host takes both routes through shared memory, and always adds in rank order. */
typedef enum gs_route {
    GS_ROUTE_NONE,       /* nothing leaves this rank */
    GS_ROUTE_COLLECTIVE, /* an all-reduce, or a reduce-scatter if the result is a shard */
    GS_ROUTE_RANK_ORDER  /* all-to-all, a sum, and an all-gather unless the result is a shard */
} gs_route;

typedef enum gs_flow_destination {
    GS_TO_NOWHERE, /* the step leaves the tensors alone */
    GS_TO_TENSOR,
    GS_TO_SHARD_IN_TENSOR,
    GS_TO_SEPARATE_SHARD,
    GS_TO_HELD_SHARD, /* the accumulator, which holds only this rank's shards */
    GS_TO_ACCUMULATOR,
    GS_TO_OUTER_WEIGHTS
} gs_flow_destination;

/* Which of gs_scale_before() and gs_scale_after() apply. */
typedef enum gs_flow_scaling {
    GS_UNSCALED,
    GS_SCALED_AFTER,
    GS_SCALED_BEFORE_AND_AFTER
} gs_flow_scaling;

typedef struct gs_wire {
    gradsync_dtype type;     /* of the elements that are sent; NCCL also adds in this type */
    gradsync_dtype sum_type; /* in which the library adds and scales */
    uint32_t bytes;          /* of an element */
    /* 0, or the elements that share a scale. They are then quantised from `type`, and sent as the
     * records of rules/int8.h. */
    uint32_t block;
} gs_wire;

/* The part of a dataflow that depends on the tensor's type. */
typedef struct gs_flow_types {
    gs_wire wire;
    gradsync_dtype result;
    /* If the library adds the terms itself, it then scales their sum before the one rounding.
     * Otherwise the sum is rounded to the wire's type, and scaled when it is stored. */
    bool sum_is_result;
} gs_flow_types;

typedef struct gs_dataflow {
    gs_flow_source source;
    gs_route route;
    gs_flow_destination destination;
    gs_flow_scaling scaling;
    bool adds_held_shard; /* to the ranks' sum */
    bool low_rank;        /* matrices go as factors; the wires are then the other tensors' */
    gs_flow_types of[GS_FLOAT_DTYPES];
} gs_dataflow;

typedef enum gs_step_kind {
    GS_STEP_EXCHANGE,
    GS_STEP_WITHOUT_EXCHANGE,
    GS_STEP_START_OUTER /* DiLoCo takes the tensors as its outer weights */
} gs_step_kind;

typedef struct gs_step_facts {
    gs_step_kind kind;
    bool has_held;      /* earlier steps have held their values; ignored without hold_updates */
    uint64_t exchanges; /* before this step */
} gs_step_facts;

/* The layout must be arranged. */
gs_dataflow gs_dataflow_of(const gs_layout *layout, gs_step_facts step);
/* That of an exchange with held updates and low rank, if the layout has them. Every step that sends
 * has the same route and wires, and needs no more staging. */
gs_dataflow gs_planned_dataflow(const gs_layout *layout);

/* Bytes of tensor data that one exchange hands to the network. */
uint64_t gs_layout_payload_bytes(const gs_layout *layout, bool low_rank);

gs_wire gs_wire_of_type(gradsync_dtype type);

/* The elements must start at a tile. */
static inline size_t gs_wire_bytes(gs_wire wire, size_t count) {
    return wire.block ? gs_int8_bytes(count) : count * wire.bytes;
}

/* The elements of the whole tiles that fit. */
static inline size_t gs_wire_count(gs_wire wire, size_t bytes) {
    return bytes / gs_wire_bytes(wire, GS_TILE) * GS_TILE;
}

/* Whether the result lies outside the tensor, which the program may then reuse in mid-step. */
static inline bool gs_ends_in_separate_shard(const gs_dataflow *flow) {
    return flow->destination == GS_TO_SEPARATE_SHARD || flow->destination == GS_TO_HELD_SHARD;
}

static inline bool gs_ends_in_shard(const gs_dataflow *flow) {
    return flow->destination == GS_TO_SHARD_IN_TENSOR || gs_ends_in_separate_shard(flow);
}

/* Whether the result lies in one of the reducer's buffers, which hold the type of the sums. */
static inline bool gs_ends_in_buffer(const gs_dataflow *flow) {
    return flow->destination == GS_TO_HELD_SHARD || flow->destination == GS_TO_ACCUMULATOR ||
           flow->destination == GS_TO_OUTER_WEIGHTS;
}

#endif
