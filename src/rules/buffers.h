/* The table of a reducer's buffers. Both backends allocate from it, `gradsync plan` adds it up, and
 * the saved state is the parts of it that say so. */
#ifndef GRADSYNC_RULES_BUFFERS_H
#define GRADSYNC_RULES_BUFFERS_H

#include "rules/staging.h"

/* Saved buffers are written in this order, so a new one goes after the others that are saved. */
typedef enum gs_buffer_id {
    GS_BUFFER_ACCUMULATOR,
    GS_BUFFER_WARM_START,
    GS_BUFFER_OUTER_WEIGHTS,
    GS_BUFFER_OUTER_VELOCITIES,
    GS_BUFFER_P,
    GS_BUFFER_Q,     /* summed over the ranks */
    GS_BUFFER_OWN_Q, /* this rank's term of that sum */
    /* The rest exist only on a GPU. */
    GS_BUFFER_WORKSPACE,
    GS_BUFFER_TENSORS,
    GS_BUFFER_SOURCES, /* each tensor's address and flags, and then its separate shard's address */
    GS_BUFFER_CHECKSUMS,
    GS_BUFFER_WEIGHTS,
    GS_BUFFER_SUMMARY,
    GS_BUFFER_MODEL_SUMMARY,
    GS_BUFFER_OUTCOME,
    GS_BUFFER_VERDICT,
    GS_BUFFER_FAILED, /* a copy of the group's failure flag, which is in host memory */
    GS_BUFFER_GRAPH_STEPS,
    GS_BUFFER_SLOTS,
    GS_BUFFER_SEGMENTS,
    GS_BUFFERS
} gs_buffer_id;

/* Buffers of one lifetime share an allocation. Only those that last until a replan may have a size
 * that depends on the number of ranks, which a recovery changes. */
typedef enum gs_block {
    GS_BLOCK_UNTIL_DESTROY,
    GS_BLOCK_UNTIL_REPLAN,
    GS_BLOCKS
} gs_block;

typedef struct gs_byte_range {
    size_t at, bytes;
} gs_byte_range;

typedef struct gs_buffer {
    const char *purpose; /* for the message if there is no memory */
    size_t bytes;        /* 0 if this reducer does not need the buffer */
    gs_block block;
    /* The part that is saved with a tensor. NULL if the buffer is not saved. */
    gs_byte_range (*saved_part)(const gs_layout *layout, const gs_tensor *tensor);
    /* Writes the first contents into host memory. NULL if the buffer starts zeroed. */
    void (*fill)(void *data, size_t bytes);
    bool is_replicated; /* equal on all ranks, so that a recovery can fetch it from any */
    size_t at;          /* byte offset in its block */
} gs_buffer;

typedef struct gs_buffers {
    gs_buffer of[GS_BUFFERS];
    size_t block_bytes[GS_BLOCKS];
} gs_buffers;

/* `staging` is NULL for host memory. */
gs_buffers gs_buffers_of(const gs_layout *layout, const gs_staging_plan *staging);
/* The purpose of the block's largest buffer. */
const char *gs_block_purpose(const gs_buffers *buffers, gs_block block);

/* Whether a recovery zeroes this buffer, which lasts until destroy. A rank's own saved state makes
 * sense only beside that of the same other ranks, and a step that fails leaves it half changed. */
static inline bool gs_buffer_is_reset(const gs_buffer *buffer, bool after_failure) {
    return buffer->bytes > 0 && buffer->block == GS_BLOCK_UNTIL_DESTROY && !buffer->is_replicated &&
           (after_failure || !buffer->saved_part);
}

static inline size_t gs_buffers_bytes(const gs_buffers *buffers) {
    return buffers->block_bytes[GS_BLOCK_UNTIL_DESTROY] +
           buffers->block_bytes[GS_BLOCK_UNTIL_REPLAN];
}

/* The buffer that receives the results, if gs_ends_in_buffer(). */
static inline gs_buffer_id gs_destination_buffer(const gs_dataflow *flow) {
    return flow->destination == GS_TO_OUTER_WEIGHTS ? GS_BUFFER_OUTER_WEIGHTS
                                                    : GS_BUFFER_ACCUMULATOR;
}

static inline size_t gs_source_words(const gs_layout *layout) {
    return layout->num_tensors * (layout->options.separate_shards ? 2 : 1);
}

/* The ranks' weights take the tensors' route: to be added in rank order, all are gathered. */
static inline size_t gs_num_weights(const gs_dataflow *flow, int ranks) {
    return flow->route == GS_ROUTE_RANK_ORDER ? (size_t)ranks : 1;
}

#endif
