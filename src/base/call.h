/* The signature of a collective call: everything about it that the ranks must agree on. */
#ifndef GRADSYNC_BASE_CALL_H
#define GRADSYNC_BASE_CALL_H

#include <stddef.h>
#include <stdint.h>

typedef enum gs_call_kind {
    GS_CALL_JOIN, /* stands as the last call of a rank that has made none */
    GS_CALL_ALL_REDUCE,
    GS_CALL_BROADCAST,
    GS_CALL_REDUCE_SCATTER,
    GS_CALL_ALL_GATHER,
    GS_CALL_SCALARS,
    GS_CALL_BARRIER,
    GS_CALL_COMMIT,
    GS_CALL_EXCHANGE,
    GS_CALL_REDUCER_BROADCAST,
    GS_CALL_GATHER,
    GS_CALL_COMPARE,
    GS_CALL_REPLAN,
    GS_CALL_CHECKPOINT_SAVE,
    GS_CALL_CHECKPOINT_LOAD,
    GS_CALL_PREFETCH,
    GS_CALL_MODEL_STEP,
    GS_CALL_ALL_TO_ALL,
    GS_CALL_BROADCAST_HOST,
    GS_CALL_SPLIT,
    GS_CALL_RECOVER,
    GS_CALL_ALLOCATE,
    GS_CALL_SNAPSHOT_TAKE,
    GS_CALL_SNAPSHOT_RESTORE,
    GS_CALL_SNAPSHOT_SAVE,
    GS_CALL_SNAPSHOT_WAIT,
    GS_CALL_KINDS
} gs_call_kind;

enum {
    GS_CALL_WEIGHTED = 1,
    GS_CALL_CAPTURED = 2,
    GS_CALL_LOW_RANK = 4,
    GS_CALL_HELD = 128 /* a step that only adds to the held shards */
};

/* The struct has no padding, and unused fields are zero, so it can be hashed and compared as bytes.
 */
typedef struct gs_call {
    uint8_t kind, dtype, op, flags;
    int32_t root;     /* for a prefetch, the first tensor */
    uint64_t reducer; /* counts from 0 in the order of commits */
    uint64_t count;   /* elements; for an exchange, the step, counting from 1 */
    double loss_scale;
    uint64_t allocation, offset; /* where a plain collective's data lies, if in allocated memory */
    uint64_t after_buckets; /* in the middle of a step: how many of its buckets were sent before */
} gs_call;

enum {
    GS_CALL_TEXT_SIZE = 192
};

uint64_t gs_call_hash(uint64_t earlier_calls, const gs_call *call);

/* Writes and returns a text such as "all_reduce of 8 F32 with SUM" or "step 7 of reducer 0". The
 * call may hold any bytes, since it can come from another rank.
 */
const char *gs_call_describe(const gs_call *call, char text[GS_CALL_TEXT_SIZE]);

#endif
