#include "rules/staging.h"

#include "base/dtype.h"
#include "base/error.h"
#include "rules/norm.h"

#include <stdlib.h>

enum {
    VECTOR_BYTES = 16,
    SLOT_ALIGNMENT = 256,
    /* Keeps a tiny bucket_bytes from cutting a large tensor into thousands of collectives. */
    MIN_CUT_BYTES = 256 * 1024
};

/* The builder runs twice: without arrays to count, then with them to fill. */
typedef struct builder {
    const gs_layout *layout;
    const gs_plan *plan;
    const gs_dataflow *flow;
    gs_staging_plan *result;
    gs_transfer_kind kind;
    gs_transfer transfer; /* the one being filled */
    size_t staged_transfers;
} builder;

typedef enum placement {
    NOT_INCLUDED,
    IN_PLACE,
    STAGED_FOR_SIZE, /* only so that it shares a collective with other small tensors */
    STAGED
} placement;

static bool reduces(gs_transfer_kind kind) {
    return kind == GS_TRANSFER_REDUCE || kind == GS_TRANSFER_VECTORS;
}

/* Whether transfers of this kind pass through the staging ring and NCCL. */
static bool uses_ring(gs_transfer_kind kind) {
    return reduces(kind) || kind == GS_TRANSFER_BROADCAST || kind == GS_TRANSFER_GATHER;
}

static bool is_included(const builder *b, const gs_tensor *tensor) {
    if (tensor->count == 0 || tensor->dtype != b->transfer.dtype)
        return false;
    switch (b->kind) {
    case GS_TRANSFER_VECTORS:
        return b->flow->low_rank && !gs_is_low_rank(tensor);
    case GS_TRANSFER_MATRICES:
        return gs_is_low_rank(tensor);
    case GS_TRANSFER_BROADCAST:
        return b->layout->communicates;
    default:
        return true;
    }
}

/* Whether what is sent differs from the tensor's bytes, or is sent from a slot in any case. */
static bool reduction_needs_slot(const gs_dataflow *flow, gradsync_dtype dtype) {
    return flow->source != GS_FROM_TENSOR || flow->scaling == GS_SCALED_BEFORE_AND_AFTER ||
           flow->of[dtype].wire.type != dtype || flow->route == GS_ROUTE_RANK_ORDER;
}

static placement placement_of(const builder *b, const gs_tensor *tensor) {
    if (!is_included(b, tensor))
        return NOT_INCLUDED;
    if (!uses_ring(b->kind))
        return b->kind == GS_TRANSFER_PACKED ? STAGED : IN_PLACE;
    if (reduces(b->kind) && reduction_needs_slot(b->flow, tensor->dtype))
        return STAGED;
    if (!b->layout->communicates)
        return IN_PLACE;
    if (gs_layout_stages_all(b->layout) || tensor->count % (size_t)b->transfer.parts != 0)
        return STAGED;
    return gs_tensor_bytes(tensor) < b->layout->options.in_place_bytes ? STAGED_FOR_SIZE : IN_PLACE;
}

/* ---- Filling transfers ----------------------------------------------------------------------- */

static void open_transfer(builder *b, gradsync_dtype dtype, size_t first_bucket) {
    bool by_shard = b->kind == GS_TRANSFER_GATHER ||
                    (gs_ends_in_shard(b->flow) && (reduces(b->kind) || b->kind == GS_TRANSFER_ALL));
    b->transfer =
        (gs_transfer){.first_segment = b->result->num_segments,
                      .first_bucket = first_bucket,
                      .dtype = dtype,
                      .wire = reduces(b->kind) ? b->flow->of[dtype].wire : gs_wire_of_type(dtype),
                      .parts = by_shard ? b->layout->ranks : 1};
}

static size_t slot_bytes_needed(const builder *b) {
    if (!reduces(b->kind) || b->flow->route != GS_ROUTE_RANK_ORDER)
        return b->transfer.part_bytes * (size_t)b->transfer.parts;
    /* The other ranks' copies of this rank's share arrive behind what is sent. */
    return 2 * gs_transfer_shares(&b->transfer, b->layout->ranks).bytes * (size_t)b->layout->ranks;
}

static void assign_slot(builder *b) {
    gs_staging_plan *result = b->result;
    /* A sharded transfer copies only 1 / ranks of its bytes at one end, so that stage needs no slot
     * of its own. */
    size_t max_slots = GS_MAX_SLOTS - gs_ends_in_shard(b->flow);
    b->transfer.slot = b->staged_transfers++ % max_slots;
    result->slots = gs_max(result->slots, b->transfer.slot + 1);
    result->slot_bytes =
        gs_max(result->slot_bytes, gs_round_up(slot_bytes_needed(b), SLOT_ALIGNMENT));
}

static void close_transfer(builder *b, size_t last_bucket) {
    gs_staging_plan *result = b->result;
    if (b->transfer.num_segments == 0)
        return;
    b->transfer.last_bucket = last_bucket;
    if (b->transfer.num_staged > 0 && uses_ring(b->kind))
        assign_slot(b);
    if (result->transfers)
        result->transfers[result->num_transfers] = b->transfer;
    result->num_transfers++;
    open_transfer(b, b->transfer.dtype, b->transfer.first_bucket);
}

static void add_segment(builder *b, size_t id, size_t offset, size_t count, bool staged) {
    gs_transfer *transfer = &b->transfer;
    if (b->result->segments)
        b->result->segments[b->result->num_segments] =
            (gs_segment){(uint32_t)id, transfer->tiles, offset, count,
                         staged ? transfer->part_bytes : GS_IN_PLACE};
    b->result->num_segments++;
    transfer->num_segments++;
    transfer->tiles += (uint32_t)gs_divide_up(count, GS_TILE);
    if (staged) {
        transfer->num_staged++;
        transfer->staged_tiles = transfer->tiles;
        transfer->part_bytes += gs_round_up(gs_wire_bytes(transfer->wire, count),
                                            b->kind == GS_TRANSFER_PACKED ? 1 : VECTOR_BYTES);
    }
}

/* The most elements of each shard that one transfer stages. Cuts fall between the norm's tiles. */
static size_t longest_run(const builder *b, const gs_tensor *tensor) {
    size_t limit = gs_max(b->layout->options.bucket_bytes, MIN_CUT_BYTES);
    if (b->kind == GS_TRANSFER_PACKED || gs_tensor_bytes(tensor) <= limit)
        return SIZE_MAX;
    return gs_max(gs_wire_count(b->transfer.wire, limit / (size_t)b->transfer.parts), GS_TILE);
}

static void add_tensor(builder *b, size_t id, bool staged, size_t last_bucket) {
    const gs_tensor *tensor = &b->layout->tensors[id];
    size_t count = gs_shard_stride(tensor->count, b->transfer.parts), offset = 0;
    size_t run = staged ? longest_run(b, tensor) : SIZE_MAX;
    for (; count - offset > run; offset += run) {
        add_segment(b, id, offset, run, staged);
        close_transfer(b, last_bucket);
    }
    add_segment(b, id, offset, count - offset, staged);
}

/* ---- Grouping buckets ------------------------------------------------------------------------ */

/* What some buckets would put into the open transfer. */
typedef struct contents {
    size_t bytes, staged_bytes;
    size_t tensors[STAGED + 1]; /* by placement */
} contents;

static void add_contents(const builder *b, size_t index, contents *sum) {
    const gs_bucket *bucket = &b->plan->buckets[index];
    for (size_t i = 0; i < bucket->num_tensors; i++) {
        const gs_tensor *tensor = &b->layout->tensors[bucket->tensors[i]];
        placement place = placement_of(b, tensor);
        sum->tensors[place]++;
        sum->bytes += place != NOT_INCLUDED ? gs_tensor_bytes(tensor) : 0;
        sum->staged_bytes += place >= STAGED_FOR_SIZE ? gs_tensor_bytes(tensor) : 0;
    }
}

/* Each transfer costs a launch and NCCL's latency, so buckets that hold less than two thirds of
 * bucket_bytes wait for the next one, unless a slot would have to grow by more than a sixteenth.
 * With separate shards none waits, since the program may need its memory for the next. */
static bool waits_for_next(const builder *b, size_t index, const contents *held) {
    size_t limit = b->layout->options.bucket_bytes;
    if (!uses_ring(b->kind) || index + 1 == b->plan->num_buckets ||
        b->plan->buckets[index + 1].dtype != b->transfer.dtype || held->bytes >= limit / 3 * 2)
        return false;
    if (gs_ends_in_separate_shard(b->flow) ||
        b->plan->buckets[index + 1].section != b->plan->buckets[index].section)
        return false;
    contents next = {0};
    add_contents(b, index + 1, &next);
    size_t staged_bytes = held->staged_bytes + gs_min(next.staged_bytes, limit);
    return staged_bytes <= limit || staged_bytes - limit <= limit / 16;
}

static void add_buckets(builder *b, size_t last_bucket, const contents *held) {
    /* Staging a lone tensor would copy it twice, and save no collective. */
    bool is_lone = held->tensors[STAGED_FOR_SIZE] == 1 && held->tensors[STAGED] == 0;
    const gs_bucket *last = &b->plan->buckets[last_bucket];
    const size_t *first_id = b->plan->buckets[b->transfer.first_bucket].tensors;
    for (int staged = 1; staged >= 0; staged--)
        for (const size_t *id = first_id; id < last->tensors + last->num_tensors; id++) {
            placement place = placement_of(b, &b->layout->tensors[*id]);
            if (place != NOT_INCLUDED && (place >= STAGED_FOR_SIZE && !is_lone) == staged)
                add_tensor(b, *id, staged, last_bucket);
        }
    close_transfer(b, last_bucket);
}

static void build_by_bucket(builder *b, size_t *first_transfer) {
    contents held = {0};
    bool waits = false;
    for (size_t index = 0; index < b->plan->num_buckets; index++) {
        if (!waits) {
            open_transfer(b, b->plan->buckets[index].dtype, index);
            held = (contents){0};
        }
        add_contents(b, index, &held);
        waits = waits_for_next(b, index, &held);
        if (!waits)
            add_buckets(b, index, &held);
        first_transfer[index + 1] = b->result->num_transfers;
    }
}

static void build_by_dtype(builder *b) {
    for (gradsync_dtype dtype = GRADSYNC_F32; gs_dtype_is_float(dtype); dtype++) {
        open_transfer(b, dtype, 0);
        for (size_t id = 0; id < b->layout->num_tensors; id++)
            if (is_included(b, &b->layout->tensors[id]))
                add_tensor(b, id, false, 0);
        close_transfer(b, 0);
    }
}

/* Each kind has a row of first_transfer, with an entry for each bucket and one for its end. */
static size_t *row_of(const gs_staging_plan *staging, gs_transfer_kind kind) {
    return staging->first_transfer + kind * (staging->num_buckets + 1);
}

static void build(const gs_layout *layout, const gs_plan *plan, gs_staging_plan *result) {
    result->num_segments = result->num_transfers = 0;
    for (gs_transfer_kind kind = 0; kind < GS_TRANSFER_KINDS; kind++) {
        builder b = {layout, plan, &result->flow, .result = result, .kind = kind};
        size_t *row = row_of(result, kind);
        row[0] = result->num_transfers;
        if (kind == GS_TRANSFER_ALL)
            build_by_dtype(&b);
        else
            build_by_bucket(&b, row);
        row[plan->num_buckets] = result->num_transfers;
    }
}

gradsync_status gs_staging_plan_create(const gs_layout *layout, const gs_plan *plan,
                                       gs_staging_plan *staging) {
    *staging = (gs_staging_plan){gs_planned_dataflow(layout), .num_buckets = plan->num_buckets};
    staging->first_transfer = calloc((plan->num_buckets + 1) * GS_TRANSFER_KINDS, sizeof(size_t));
    if (staging->first_transfer) {
        build(layout, plan, staging);
        staging->segments = calloc(staging->num_segments + 1, sizeof(gs_segment));
        staging->transfers = calloc(staging->num_transfers + 1, sizeof(gs_transfer));
    }
    if (!staging->first_transfer || !staging->segments || !staging->transfers) {
        gs_staging_plan_destroy(staging);
        return gs_out_of_memory("the list of transfers");
    }
    build(layout, plan, staging);
    return GRADSYNC_OK;
}

void gs_staging_plan_destroy(gs_staging_plan *staging) {
    free(staging->segments);
    free(staging->transfers);
    free(staging->first_transfer);
    *staging = (gs_staging_plan){0};
}

gs_transfers gs_transfers_of_bucket(const gs_staging_plan *staging, gs_transfer_kind kind,
                                    size_t bucket) {
    const size_t *row = row_of(staging, kind);
    return (gs_transfers){staging->transfers + row[bucket], staging->transfers + row[bucket + 1]};
}

gs_transfers gs_all_transfers(const gs_staging_plan *staging, gs_transfer_kind kind) {
    const size_t *row = row_of(staging, kind);
    return (gs_transfers){staging->transfers + row[0],
                          staging->transfers + row[staging->num_buckets]};
}

gs_transfers gs_transfers_holding(const gs_staging_plan *staging, gs_transfer_kind kind,
                                  gs_index_range buckets) {
    const size_t *row = row_of(staging, kind);
    size_t end = row[buckets.end];
    while (end < row[staging->num_buckets] && staging->transfers[end].first_bucket < buckets.end)
        end++;
    return (gs_transfers){staging->transfers + row[buckets.begin], staging->transfers + end};
}

gs_shares gs_transfer_shares(const gs_transfer *transfer, int ranks) {
    size_t bytes = transfer->part_bytes * (size_t)transfer->parts;
    size_t run = gs_round_up(gs_divide_up(bytes, (uint64_t)ranks), VECTOR_BYTES);
    bool cuts_records = transfer->wire.block && transfer->parts < ranks;
    size_t overhang = cuts_records ? gs_min(bytes, GS_INT8_RECORD_BYTES) - VECTOR_BYTES : 0;
    return (gs_shares){run, run + overhang};
}

uint32_t gs_records_before(const gs_staging_plan *staging, const gs_transfer *transfer, size_t at) {
    const gs_segment *segment = staging->segments + transfer->first_segment;
    for (size_t count = transfer->num_staged; count > 1; count -= count / 2)
        segment += segment[count / 2].staged_at <= at ? count / 2 : 0;
    return segment->first_tile +
           (uint32_t)gs_min(gs_divide_up(at - segment->staged_at, GS_INT8_RECORD_BYTES),
                            gs_divide_up(segment->count, GS_TILE));
}
