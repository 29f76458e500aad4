// The small kernels of a step: they update addresses, publish progress and make the decision.
#include "squares.cuh"

static __global__ void gradsync_patch(uint64_t *words, const __grid_constant__ gs_patch patch) {
    if (threadIdx.x < patch.count)
        words[patch.indices[threadIdx.x]] = patch.values[threadIdx.x];
}

static __global__ void gradsync_mark(gs_progress_mark mark) {
    set_mark(mark);
}

GS_DEVICE uint64_t *unused_counts(gs_step_summary *summary) {
    return reinterpret_cast<uint64_t *>(summary + 1);
}

static __global__ void gradsync_summarise(const __grid_constant__ gs_finish_args args) {
    static_assert(GRADSYNC_MAX_RANKS <= UINT16_MAX, "no count may carry into its neighbour");
    uint32_t word = blockIdx.x * BLOCK + threadIdx.x;
    if (word == 0) {
        args.summary->hash = args.hash;
        args.summary->skips = args.skip;
        args.summary->ranks_with_unused = args.has_unused;
    }
    if (word >= gs_unused_words(args.num_tensors))
        return;
    uint64_t counts = 0;
    for (uint32_t i = 0; i < 4 && args.has_unused && 4 * word + i < args.num_tensors; i++)
        if ((args.sources[4 * word + i] >> GS_FLAGS_SHIFT | args.all_flags) & GS_SOURCE_UNUSED)
            counts |= uint64_t{1} << 16 * i;
    unused_counts(args.summary)[word] = counts;
}

GS_DEVICE bool is_sound(bool calls_match, uint64_t *disagreed, const uint64_t *failed) {
    if (!calls_match)
        publish(disagreed, 1);
    // An aborted NCCL kernel ends as if all were well, but the failure was published before.
    return calls_match && !poll(disagreed) && !poll(failed);
}

GS_DEVICE bool part_is_sound(const gs_finish_args &args) {
    return is_sound(gs_calls_match(args.summary->hash, args.hash, args.scaling.params.ranks),
                    args.disagreed, args.failed);
}

GS_DEVICE bool model_is_sound(const gs_model_args &model) {
    return is_sound(gs_calls_match(model.summary->hash, model.hash, model.ranks), model.disagreed,
                    model.failed) &&
           model.summary->failures == 0;
}

static __global__ void gradsync_summarise_part(const __grid_constant__ gs_finish_args args) {
    gs_summarise_part(args.model.summary, args.summary, &args.scaling.params,
                      total_weight(args.scaling), part_is_sound(args));
    args.model.summary->hash = args.model.hash;
    set_mark(args.mark);
}

// The host has counted this step already. A recovery needs to know how far the device really got.
GS_DEVICE void record_failed_step(const gs_finish_args &args) {
    gs_failed_steps &failed = args.report->failed;
    if (args.captured) {
        failed.replays++;
    } else if (!failed.has_first) {
        failed.has_first = 1;
        failed.before_first = args.before;
    }
}

GS_DEVICE void decide(const gs_finish_args &args, bool all_used) {
    const gs_model_summary *model = args.model.summary;
    bool sound = part_is_sound(args) && (!model || model_is_sound(args.model));
    gs_outcome outcome = gs_decide(&args.scaling.params, total_weight(args.scaling),
                                   model ? &model->squares : &args.summary->squares,
                                   (model ? model->skips : args.summary->skips) > 0, sound);
    *args.outcome = outcome;
    args.report->outcome = outcome;
    args.report->all_used = all_used;
    if (args.verdict)
        *args.verdict = gs_verdict_of(&outcome);
    if (args.captured)
        set_mark({&args.report->replays, 0});
    if (args.graph_steps && args.captured)
        args.graph_steps->replays++;
    else if (args.graph_steps)
        args.graph_steps->host_steps = args.host_steps;
    if (!sound)
        record_failed_step(args);
}

static __global__ void gradsync_decide(const __grid_constant__ gs_finish_args args) {
    bool all_used = gs_all_are_used(args.summary, args.scaling.params.ranks);
    if (threadIdx.x == 0)
        decide(args, all_used);
    set_mark(args.mark);
    __syncthreads();
    if (args.scaling.params.measure && threadIdx.x < SQUARES_WORDS)
        words_of(&args.summary->squares)[threadIdx.x] = 0;
    uint64_t *reported = reinterpret_cast<uint64_t *>(args.report + 1);
    for (uint32_t i = threadIdx.x; !all_used && i < gs_unused_words(args.num_tensors); i += BLOCK)
        reported[i] = unused_counts(args.summary)[i];
}

cudaError_t gs_preload_bookkeeping(void) {
    return preload(gradsync_patch, gradsync_mark, gradsync_summarise, gradsync_summarise_part,
                   gradsync_decide);
}

cudaError_t gs_launch_patch(uint64_t *words, const gs_patch *patch, cudaStream_t stream) {
    return launch(gradsync_patch, dim3(1), patch->count, stream, words, *patch);
}

cudaError_t gs_launch_mark(gs_progress_mark mark, cudaStream_t stream) {
    return launch(gradsync_mark, dim3(1), 1, stream, mark);
}

cudaError_t gs_launch_summarise(const gs_finish_args *args, cudaStream_t stream) {
    dim3 grid(static_cast<unsigned>(gs_unused_words(args->num_tensors) / BLOCK + 1));
    return launch(gradsync_summarise, grid, BLOCK, stream, *args);
}

cudaError_t gs_launch_summarise_part(const gs_finish_args *args, cudaStream_t stream) {
    return launch(gradsync_summarise_part, dim3(1), 1, stream, *args);
}

cudaError_t gs_launch_decide(const gs_finish_args *args, cudaStream_t stream) {
    return launch(gradsync_decide, dim3(1), BLOCK, stream, *args);
}
