#include "rules/buffers.h"

#include "rules/stages.h"

enum {
    HOST_ALIGNMENT = 16,
    DEVICE_ALIGNMENT = 256 /* as cuBLAS asks for its workspace */
};

static gs_byte_range sums_of(const gs_layout *layout, const gs_tensor *tensor, bool has_part) {
    size_t bytes =
        gs_accumulator_count(layout, tensor) * gs_dtype_size(gs_dtype_for_sums(tensor->dtype));
    return (gs_byte_range){tensor->accumulator_at, has_part ? bytes : 0};
}

static gs_byte_range accumulator_part(const gs_layout *layout, const gs_tensor *tensor) {
    return sums_of(layout, tensor, layout->options.hold_updates || gs_is_low_rank(tensor));
}

static gs_byte_range outer_part(const gs_layout *layout, const gs_tensor *tensor) {
    return sums_of(layout, tensor, gs_layout_is_diloco(layout));
}

static gs_byte_range warm_start_part(const gs_layout *layout, const gs_tensor *tensor) {
    return (gs_byte_range){tensor->matrix.q_at * sizeof(float),
                           tensor->matrix.columns * layout->options.low_rank * sizeof(float)};
}

/* Every rank starts from the same pseudo-random factors, uniform in [-1, 1). */
static void fill_warm_start(void *data, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        ((float *)data)[i] = (float)(gs_mix(0, i) >> 40) * 0x1p-23F - 1;
}

static void assign_offsets(gs_buffers *buffers, size_t alignment) {
    for (gs_buffer *buffer = buffers->of; buffer < buffers->of + GS_BUFFERS; buffer++) {
        buffer->at = buffers->block_bytes[buffer->block];
        buffers->block_bytes[buffer->block] += gs_round_up(buffer->bytes, alignment);
    }
}

gs_buffers gs_buffers_of(const gs_layout *layout, const gs_staging_plan *staging) {
    size_t tensors = layout->num_tensors, q_bytes = layout->q_count * sizeof(float);
    size_t unused_counts = gs_unused_words(tensors) * sizeof(uint64_t);
    size_t outer_bytes = gs_layout_is_diloco(layout) ? layout->accumulator_bytes : 0;
    size_t weights = staging ? gs_num_weights(&staging->flow, layout->ranks) : 0;
    bool is_int8 = layout->options.wire == GRADSYNC_WIRE_INT8;
#define ON_GPU(count) .bytes = staging ? (count) : 0
    gs_buffers buffers = {
        .of = {
            [GS_BUFFER_ACCUMULATOR] = {layout->q_count ? "low rank's residuals"
                                       : outer_bytes   ? "DiLoCo's changes"
                                                       : "held updates",
                                       layout->accumulator_bytes, .saved_part = accumulator_part},
            [GS_BUFFER_WARM_START] = {"low rank's factors", q_bytes, .saved_part = warm_start_part,
                                      .fill = fill_warm_start, .is_replicated = true},
            [GS_BUFFER_OUTER_WEIGHTS] = {"DiLoCo's outer weights", outer_bytes,
                                         .saved_part = outer_part, .is_replicated = true},
            [GS_BUFFER_OUTER_VELOCITIES] = {"DiLoCo's momentum", outer_bytes,
                                            .saved_part = outer_part, .is_replicated = true},
            [GS_BUFFER_P] = {"low rank's factors", .bytes = layout->p_count * sizeof(float)},
            [GS_BUFFER_Q] = {"low rank's factors", .bytes = q_bytes},
            [GS_BUFFER_OWN_Q] = {"low rank's factors", .bytes = q_bytes},
            /* NVIDIA advises 32 MiB from Hopper on, and less before. */
            [GS_BUFFER_WORKSPACE] = {"cuBLAS's workspace", ON_GPU(q_bytes ? 32 << 20 : 0)},
            [GS_BUFFER_TENSORS] = {"a reducer", ON_GPU(tensors * sizeof(gs_tensor))},
            [GS_BUFFER_SOURCES] = {"a reducer", ON_GPU(gs_source_words(layout) * sizeof(uint64_t))},
            [GS_BUFFER_CHECKSUMS] = {"a reducer", ON_GPU(tensors * sizeof(uint64_t))},
            [GS_BUFFER_WEIGHTS] = {"a reducer", ON_GPU(weights * sizeof(double)),
                                   .block = GS_BLOCK_UNTIL_REPLAN},
            [GS_BUFFER_SUMMARY] = {"a reducer", ON_GPU(sizeof(gs_step_summary) + unused_counts)},
            [GS_BUFFER_MODEL_SUMMARY] = {"a reducer", ON_GPU(layout->options.model_group
                                                                 ? sizeof(gs_model_summary)
                                                                 : 0)},
            [GS_BUFFER_OUTCOME] = {"a reducer", ON_GPU(sizeof(gs_outcome))},
            [GS_BUFFER_VERDICT] = {"a reducer", ON_GPU(sizeof(gradsync_verdict))},
            [GS_BUFFER_FAILED] = {"a reducer", ON_GPU(sizeof(uint64_t))},
            [GS_BUFFER_GRAPH_STEPS] = {"a reducer", ON_GPU(is_int8 ? sizeof(gs_graph_steps) : 0)},
            [GS_BUFFER_SLOTS] = {"staging, which bucket_bytes sets",
                                 ON_GPU(staging->slots * staging->slot_bytes),
                                 .block = GS_BLOCK_UNTIL_REPLAN},
            [GS_BUFFER_SEGMENTS] = {"the list of transfers",
                                    ON_GPU(staging->num_segments * sizeof(gs_segment)),
                                    .block = GS_BLOCK_UNTIL_REPLAN},
        }};
#undef ON_GPU
    assign_offsets(&buffers, staging ? DEVICE_ALIGNMENT : HOST_ALIGNMENT);
    return buffers;
}

const char *gs_block_purpose(const gs_buffers *buffers, gs_block block) {
    const gs_buffer *largest = NULL;
    for (const gs_buffer *buffer = buffers->of; buffer < buffers->of + GS_BUFFERS; buffer++)
        if (buffer->block == block && (!largest || buffer->bytes > largest->bytes))
            largest = buffer;
    return largest ? largest->purpose : "a reducer";
}
