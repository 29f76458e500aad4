#include "rules/layout.h"

#include "base/dtype.h"
#include "base/error.h"
#include "base/portable.h"
#include "base/sized.h"
#include "base/text.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

enum {
    MIB = 1024 * 1024,
    DEFAULT_LOW_RANK = 4,
    /* A fixed order, and so WIRE_INT8, needs a connection from every rank to every other. */
    MAX_ORDERED_RANKS = 64
};

static const char *const wire_names[] = {"WIRE_AUTO", "WIRE_F32",      "WIRE_BF16",
                                         "WIRE_F16",  "WIRE_LOW_RANK", "WIRE_INT8"};

static gradsync_status check_values(const gradsync_reducer_config *options) {
    if (options->op != GRADSYNC_AVERAGE && options->op != GRADSYNC_SUM)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "op is %s (%d); reducers take AVERAGE or SUM",
                        gs_op_name(options->op), (int)options->op);
    if ((unsigned)options->wire > GRADSYNC_WIRE_INT8)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "wire is %d, which is no gradsync_wire",
                        (int)options->wire);
    if (!(options->clip_norm >= 0))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "clip_norm is %g; it must be positive, or 0 for none", options->clip_norm);
    if (!(options->outer_rate == 0 ||
          (options->outer_rate >= FLT_MIN && options->outer_rate <= FLT_MAX)))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "outer_rate is %g; it must be positive and fit F32, or be 0 for no DiLoCo",
                        options->outer_rate);
    if (!(options->outer_momentum >= 0 && options->outer_momentum < 1))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "outer_momentum is %g; it must be at least 0 and below 1",
                        options->outer_momentum);
    if (options->outer_momentum > 0 && options->outer_rate == 0)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "outer_momentum needs an outer_rate");
    if (options->low_rank > GS_MAX_LOW_RANK)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "low_rank is %" PRIu32 "; the limit is %d",
                        options->low_rank, GS_MAX_LOW_RANK);
    return GRADSYNC_OK;
}

/* Low rank and DiLoCo both use the accumulator, and need the whole mean on every rank. */
static const char *conflict_with_own_state(const gradsync_reducer_config *options) {
    if (options->op == GRADSYNC_SUM)
        return "SUM";
    if (options->separate_shards)
        return "separate_shards";
    if (options->sharded)
        return "sharded";
    if (options->defer_scale)
        return "defer_scale";
    return options->hold_updates ? "hold_updates" : NULL;
}

static gradsync_status check_combination(const gradsync_reducer_config *options, int ranks) {
    bool low_rank = options->wire == GRADSYNC_WIRE_LOW_RANK;
    const char *conflict = conflict_with_own_state(options);
    if (options->outer_rate > 0 && (conflict || low_rank))
        return gs_error(GRADSYNC_ERR_UNSUPPORTED, "outer_rate cannot be combined with %s",
                        conflict ? conflict : "WIRE_LOW_RANK");
    if (low_rank && (conflict || options->ordered))
        return gs_error(GRADSYNC_ERR_UNSUPPORTED, "WIRE_LOW_RANK cannot be combined with %s",
                        conflict ? conflict : "ordered");
    /* An F16 wire is scaled by the whole period's weight, which its first step cannot know. */
    if (options->separate_shards && options->hold_updates && options->wire == GRADSYNC_WIRE_F16)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "separate_shards with hold_updates cannot be combined with WIRE_F16");
    if (gs_adds_in_rank_order(options) && ranks > MAX_ORDERED_RANKS)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "%s takes at most %d ranks, and this group has %d",
                        options->ordered ? "ordered" : "WIRE_INT8", MAX_ORDERED_RANKS, ranks);
    return GRADSYNC_OK;
}

/* A ring cuts a bucket into one chunk per rank, and small chunks are all latency. Between machines
 * NCCL's all-reduce can use a tree instead, but its reduce-scatter and all-gather cannot, and their
 * latency grows with every rank. docs/performance.md has the model behind these sizes. */
static size_t default_bucket_bytes(bool sharded, int ranks, int machines) {
    size_t bytes = sharded && machines > 1 ? gs_min((size_t)ranks * 4, 2048) * MIB
                                           : gs_min((size_t)ranks * MIB / 4, 256 * MIB);
    return gs_max(bytes, 25 * MIB);
}

static void fill_defaults(gradsync_reducer_config *options, int ranks, int machines) {
    options->sharded |= options->separate_shards;
    if (!options->bucket_bytes)
        options->bucket_bytes = default_bucket_bytes(options->sharded, ranks, machines);
    if (!options->in_place_bytes)
        options->in_place_bytes = machines > 1 ? options->bucket_bytes : 8 * MIB;
    if (!options->sync_every)
        options->sync_every = 1;
    if (!options->low_rank)
        options->low_rank = DEFAULT_LOW_RANK;
    /* Adding 0 turns -0 into 0, so that ranks describe it alike. */
    options->outer_rate += 0;
    options->outer_momentum += 0;
    if (options->clip_norm > 0)
        options->measure_norm = true;
    else
        options->clip_norm = 0; /* not -0 */
}

gradsync_status gs_options_resolve(const gradsync_reducer_config *config, int ranks, int machines,
                                   gradsync_reducer_config *options) {
    GS_TRY(gs_read_config("gradsync_reducer_config", config, options, sizeof *options));
    GS_TRY(check_values(options));
    GS_TRY(check_combination(options, ranks));
    fill_defaults(options, ranks, machines);
    return GRADSYNC_OK;
}

gradsync_status gs_options_check_tensor(const gradsync_reducer_config *options, const char *name,
                                        gradsync_dtype dtype) {
    if (!gs_dtype_is_float(dtype))
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "tensor \"%s\" has dtype %s (%d); reducers take F32, F16, BF16 and F64",
                        name, gs_dtype_name(dtype), (int)dtype);
    if (options->defer_scale && dtype == GRADSYNC_F16)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "tensor \"%s\" is F16, which cannot hold the plain sum that defer_scale "
                        "leaves",
                        name);
    if (options->wire == GRADSYNC_WIRE_LOW_RANK && dtype != GRADSYNC_F32)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "tensor \"%s\" is %s, and WIRE_LOW_RANK takes only F32", name,
                        gs_dtype_name(dtype));
    return GRADSYNC_OK;
}

gradsync_status gs_options_check_weights(const gradsync_reducer_config *options,
                                         const char *evidence) {
    /* DiLoCo sends changes. Held updates and shards are gradients, and the same reducer may be
     * bound to the weights in between. */
    if (options->wire != GRADSYNC_WIRE_INT8 || options->outer_rate > 0 || options->hold_updates ||
        options->sharded)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                    "WIRE_INT8 cannot be combined with %s: that marks the tensors as weights, "
                    "which every exchange would round to 8 bits; outer_rate = 1 gives local SGD "
                    "that sends their changes",
                    evidence);
}

void gs_options_describe(const gradsync_reducer_config *options, size_t index, char *text,
                         size_t capacity) {
    size_t position = 0;
#define OPTION(name, format, value)                                                                \
    if (position++ == index)                                                                       \
    gs_format(text, capacity, #name " = " format, value)
#define NUMBER(name) OPTION(name, "%" PRIu64, (uint64_t)options->name)
#define SWITCH(name) OPTION(name, "%s", options->name ? "true" : "false")
    /* An option comes before those whose defaults follow from it. */
    SWITCH(separate_shards);
    SWITCH(sharded);
    NUMBER(bucket_bytes);
    NUMBER(in_place_bytes);
    NUMBER(sync_every);
    OPTION(op, "%s", gs_op_name(options->op));
    OPTION(wire, "%s", wire_names[options->wire]);
    OPTION(clip_norm, "%.17g", options->clip_norm);
    SWITCH(measure_norm);
    SWITCH(defer_scale);
    SWITCH(ordered);
    SWITCH(hold_updates);
    NUMBER(low_rank);
    NUMBER(low_rank_from);
    OPTION(model_group, "%s", options->model_group ? "a group" : "NULL");
    OPTION(outer_rate, "%.17g", options->outer_rate);
    OPTION(outer_momentum, "%.17g", options->outer_momentum);
#undef SWITCH
#undef NUMBER
#undef OPTION
}
