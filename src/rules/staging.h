/* How buckets pass through a GPU: how they are grouped into transfers, which tensors are staged,
 * and where. This depends only on the layout and the bucket plan, so every rank makes the same NCCL
 * groups, in whatever order it reports its tensors. */
#ifndef GRADSYNC_RULES_STAGING_H
#define GRADSYNC_RULES_STAGING_H

#include "rules/dataflow.h"

#define GS_IN_PLACE UINT64_MAX

/* With three slots, transfers can be flattened, reduced and unflattened at the same time. */
enum {
    GS_MAX_SLOTS = 3
};

/* A run of one tensor's elements. In a transfer of several parts it stands for the same run of
 * every shard, cut short where the tensor ends. */
typedef struct gs_segment {
    uint32_t tensor;
    uint32_t first_tile; /* tiles before it in the transfer */
    uint64_t offset, count;
    uint64_t staged_at; /* byte offset in a part, or GS_IN_PLACE */
} gs_segment;

/* What one kernel launch moves and one NCCL group sends. Its staged segments come first. */
typedef struct gs_transfer {
    size_t first_segment, num_segments, num_staged;
    size_t first_bucket, last_bucket; /* it leaves when the last is complete */
    uint32_t tiles, staged_tiles;
    gradsync_dtype dtype;
    gs_wire wire;
    int parts;         /* one per rank if it is laid out by shard, else 1 */
    size_t part_bytes; /* of staging */
    size_t slot;       /* in the staging ring, if it has staged segments */
} gs_transfer;

typedef enum gs_transfer_kind {
    GS_TRANSFER_REDUCE,
    GS_TRANSFER_VECTORS, /* at low rank: the tensors that are still sent whole */
    GS_TRANSFER_GATHER,
    GS_TRANSFER_BROADCAST,
    GS_TRANSFER_MATRICES, /* at low rank: the other tensors, unstaged */
    GS_TRANSFER_PACKED,   /* each bucket without padding, in the caller's memory */
    GS_TRANSFER_ALL,      /* all tensors of one dtype, unstaged; these belong to no bucket */
    GS_TRANSFER_KINDS
} gs_transfer_kind;

typedef struct gs_staging_plan {
    gs_dataflow flow; /* from gs_planned_dataflow() */
    gs_segment *segments;
    gs_transfer *transfers; /* by kind, then in the order in which they leave */
    size_t num_segments, num_transfers, num_buckets;
    size_t *first_transfer; /* by kind and bucket */
    /* The staging ring, which all kinds of transfer share. */
    size_t slot_bytes, slots;
} gs_staging_plan;

gradsync_status gs_staging_plan_create(const gs_layout *layout, const gs_plan *plan,
                                       gs_staging_plan *staging);
/* Also safe on a zeroed plan. */
void gs_staging_plan_destroy(gs_staging_plan *staging);

typedef struct gs_transfers {
    const gs_transfer *begin, *end;
} gs_transfers;

/* The transfers that leave when this bucket is complete: none if it is empty or waits for the next
 * bucket, and several if it is one staged tensor that is larger than a slot. */
gs_transfers gs_transfers_of_bucket(const gs_staging_plan *staging, gs_transfer_kind kind,
                                    size_t bucket);
/* The transfers that hold any of these buckets, whenever they leave. */
gs_transfers gs_transfers_holding(const gs_staging_plan *staging, gs_transfer_kind kind,
                                  gs_index_range buckets);
gs_transfers gs_all_transfers(const gs_staging_plan *staging, gs_transfer_kind kind);

/* In rank order, a transfer's staged bytes are cut into equal runs, and each rank adds up one as
 * its share. A record of WIRE_INT8 belongs whole to the run in which it starts, so a share then has
 * room beyond its run, and the shares lie that much further apart than `staged_at` says. */
typedef struct gs_shares {
    uint64_t run_bytes, bytes;
} gs_shares;

gs_shares gs_transfer_shares(const gs_transfer *transfer, int ranks);
/* For WIRE_INT8: how many of a part's records start before this offset. */
uint32_t gs_records_before(const gs_staging_plan *staging, const gs_transfer *transfer, size_t at);

#endif
