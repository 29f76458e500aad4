#include "base/call.h"

#include "base/dtype.h"
#include "base/portable.h"
#include "base/text.h"

#include <inttypes.h>

uint64_t gs_call_hash(uint64_t earlier_calls, const gs_call *call) {
    uint64_t words[sizeof *call / sizeof(uint64_t)];
    memcpy(words, call, sizeof words);
    uint64_t hash = earlier_calls;
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        hash = gs_mix(hash, words[i]);
    return hash;
}

enum {
    SHOW_DATA = 1,
    SHOW_OP = 2,
    SHOW_ROOT = 4,
    SHOW_REDUCER = 8,
    SHOW_DTYPE = 16
};

static const struct {
    const char *name;
    unsigned shown;
} kinds[GS_CALL_KINDS] = {
    [GS_CALL_JOIN] = {"joining the group", 0},
    [GS_CALL_ALL_REDUCE] = {"all_reduce", SHOW_DATA | SHOW_OP},
    [GS_CALL_BROADCAST] = {"broadcast", SHOW_DATA | SHOW_ROOT},
    [GS_CALL_REDUCE_SCATTER] = {"reduce_scatter", SHOW_DATA | SHOW_OP},
    [GS_CALL_ALL_GATHER] = {"all_gather", SHOW_DATA},
    [GS_CALL_SCALARS] = {"all_reduce_scalars", SHOW_DATA | SHOW_OP},
    [GS_CALL_ALL_TO_ALL] = {"all_to_all", SHOW_DTYPE},
    [GS_CALL_BROADCAST_HOST] = {"broadcast_host", SHOW_DATA | SHOW_ROOT},
    [GS_CALL_SPLIT] = {"group_split", 0},
    [GS_CALL_BARRIER] = {"barrier", 0},
    [GS_CALL_COMMIT] = {"commit", SHOW_REDUCER},
    [GS_CALL_EXCHANGE] = {"step", SHOW_REDUCER},
    [GS_CALL_REDUCER_BROADCAST] = {"broadcast", SHOW_REDUCER | SHOW_ROOT},
    [GS_CALL_GATHER] = {"gather", SHOW_REDUCER},
    [GS_CALL_PREFETCH] = {"prefetch", SHOW_REDUCER},
    [GS_CALL_MODEL_STEP] = {"the model_group's sum for step", SHOW_REDUCER},
    [GS_CALL_COMPARE] = {"compare", SHOW_REDUCER},
    [GS_CALL_REPLAN] = {"replan", SHOW_REDUCER},
    [GS_CALL_CHECKPOINT_SAVE] = {"checkpoint_save", 0},
    [GS_CALL_CHECKPOINT_LOAD] = {"checkpoint_load", 0},
    [GS_CALL_RECOVER] = {"recover", 0},
    [GS_CALL_ALLOCATE] = {"allocate", 0},
    [GS_CALL_SNAPSHOT_TAKE] = {"snapshot_take", 0},
    [GS_CALL_SNAPSHOT_RESTORE] = {"snapshot_restore", 0},
    [GS_CALL_SNAPSHOT_SAVE] = {"snapshot_save", 0},
    [GS_CALL_SNAPSHOT_WAIT] = {"snapshot_wait", 0},
};

const char *gs_call_describe(const gs_call *call, char text[GS_CALL_TEXT_SIZE]) {
    text[0] = '\0';
#define APPEND(...) gs_format(text + strlen(text), GS_CALL_TEXT_SIZE - strlen(text), __VA_ARGS__)
    if (call->kind >= GS_CALL_KINDS) {
        APPEND("an unknown call");
        return text;
    }
    unsigned shown = kinds[call->kind].shown;
    APPEND("%s", kinds[call->kind].name);
    if (call->kind == GS_CALL_EXCHANGE || call->kind == GS_CALL_MODEL_STEP)
        APPEND(" %" PRIu64, call->count);
    if (call->kind == GS_CALL_PREFETCH)
        APPEND(" of %" PRIu64 " tensor(s) from id %" PRId32, call->count, call->root);
    if (call->kind == GS_CALL_ALLOCATE)
        APPEND(" of %" PRIu64 " bytes", call->count);
    if (shown & SHOW_DATA)
        APPEND(" of %" PRIu64 " %s", call->count, gs_dtype_name(call->dtype));
    if (shown & SHOW_DTYPE)
        APPEND(" of %s", gs_dtype_name(call->dtype));
    if (shown & SHOW_REDUCER)
        APPEND(" of reducer %" PRIu64, call->reducer);
    if (shown & SHOW_OP)
        APPEND(" with %s", gs_op_name(call->op));
    if (shown & SHOW_ROOT)
        APPEND(" from root %" PRId32, call->root);
    if (call->allocation > 0)
        APPEND(" at byte %" PRIu64 " of allocation %" PRIu64, call->offset, call->allocation);
    if (call->flags & GS_CALL_WEIGHTED)
        APPEND(" with add_weight");
    if (call->flags & GS_CALL_HELD)
        APPEND(" without an exchange");
    if (call->flags & GS_CALL_LOW_RANK)
        APPEND(" at low rank");
    if (call->kind == GS_CALL_EXCHANGE && call->loss_scale != 1)
        APPEND(" with loss scale %.17g", call->loss_scale);
    if (call->after_buckets > 0)
        APPEND(" after %" PRIu64 " bucket(s) of a step", call->after_buckets);
    if (call->flags & GS_CALL_CAPTURED)
        APPEND(" in a graph capture");
#undef APPEND
    return text;
}
