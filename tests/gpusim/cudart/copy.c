/* Copies and fills. Each returns as early as [CUDA Runtime API, API synchronization behavior]
 * allows, so a plain cudaMemcpy to the device may still be running afterwards. */
#include "cudart/hidden.h"
#include "cudart/runtime.h"

#include <string.h>

typedef enum place {
    PAGEABLE,
    PINNED,
    DEVICE
} place;

typedef struct transfer {
    sim_work work;
    void *target;
    const void *source;
    place from, to;
    size_t bytes;
    int fill;
    unsigned char staged[];
} transfer;

static place place_of(const void *pointer, size_t bytes) {
    uint64_t address = (uintptr_t)pointer;
    const sim_block *block = sim_block_find(address);
    if (block ? bytes > block->end - address : sim_is_device_address(address))
        sim_violation("%s is out of bounds: %zu bytes at %p are not within one live allocation",
                      sim_call_name(), bytes, pointer);
    return !block ? PAGEABLE : block->pinned ? PINNED : DEVICE;
}

static void *reach(sim_run *run, const void *pointer, place where, size_t bytes,
                   ptx_access access) {
    run->reaches_peers = true;
    return where == PAGEABLE ? (void *)pointer : sim_run_touch(run, pointer, bytes, 1, access);
}

static void run_copy(const sim_work *work, sim_run *run) {
    const transfer *copy = (const transfer *)work;
    memcpy(reach(run, copy->target, copy->to, copy->bytes, PTX_WRITE),
           reach(run, copy->source, copy->from, copy->bytes, PTX_READ), copy->bytes);
}

static void run_fill(const sim_work *work, sim_run *run) {
    const transfer *fill = (const transfer *)work;
    memset(reach(run, fill->target, fill->to, fill->bytes, PTX_WRITE), fill->fill, fill->bytes);
}

static cudaError_t enqueue(sim_stream *stream, const transfer *plan, bool staged) {
    if (sim_dry_operator && plan->to != DEVICE)
        sim_violation("%s is not simulated: its host code reads what its kernels compute",
                      sim_dry_operator);
    if (sim_dry_operator)
        return sim_enqueue_dry(stream, &sim_counts.copies);
    sim_stream_make_room(stream);
    transfer *queued = sim_allocate(sizeof *queued + (staged ? plan->bytes : 0));
    *queued = *plan;
    queued->work.name = sim_call_name();
    queued->work.counter = &sim_counts.copies;
    if (staged)
        queued->source = memcpy(queued->staged, plan->source, plan->bytes);
    return sim_stream_enqueue(stream, &queued->work);
}

static cudaError_t choose_stream(cudaStream_t handle, bool asynchronous, sim_stream **stream) {
    cudaError_t error = sim_stream_use(handle, sim_current_device(), stream);
    if (error != cudaSuccess || asynchronous)
        return error;
    return (*stream)->capture
               ? sim_capture_fail((*stream)->capture, cudaErrorStreamCaptureUnsupported)
               : sim_capture_check_unsafe();
}

/* A wrong direction and an overlap are both undefined [CUDA Runtime API, cudaMemcpy]. */
static void check_copy(const transfer *copy, enum cudaMemcpyKind kind) {
    bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    if (kind != cudaMemcpyDefault && (copy->from == (from_device ? PAGEABLE : DEVICE) ||
                                      copy->to == (to_device ? PAGEABLE : DEVICE)))
        sim_violation("%s: the pointers do not match the direction [CUDA Runtime API, cudaMemcpy]",
                      sim_call_name());
    uintptr_t source = (uintptr_t)copy->source, target = (uintptr_t)copy->target;
    if (source < target + copy->bytes && target < source + copy->bytes)
        sim_violation("%s: source and destination overlap [CUDA Runtime API, cudaMemcpy]",
                      sim_call_name());
}

static cudaError_t copy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind,
                        cudaStream_t handle, bool asynchronous) {
    if ((unsigned)kind > cudaMemcpyDefault)
        return cudaErrorInvalidMemcpyDirection;
    sim_stream *stream;
    cudaError_t error = choose_stream(handle, asynchronous, &stream);
    if (error != cudaSuccess || bytes == 0)
        return error;
    if (!target || !source)
        return cudaErrorInvalidValue;
    transfer plan = {.work.run = run_copy, .target = target, .source = source, .bytes = bytes};
    plan.from = place_of(source, bytes);
    plan.to = place_of(target, bytes);
    check_copy(&plan, kind);
    if (stream->capture)
        return enqueue(stream, &plan, false);
    bool staged = plan.from == PAGEABLE && plan.to == DEVICE;
    if (staged && asynchronous)
        sim_counts.host_waits++; /* it is allowed to wait */
    else if (staged)
        sim_stream_synchronize(stream);
    error = enqueue(stream, &plan, staged);
    bool waits = plan.to == PAGEABLE || (plan.to == PINNED && plan.from != DEVICE) ||
                 (!asynchronous && (plan.to == PINNED || plan.from == PINNED));
    if (waits)
        sim_stream_synchronize(stream);
    return error;
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    return SIM_CALL(copy(dst, src, count, kind, cudaStreamLegacy, false));
}

cudaError_t cudaMemcpy_ptds(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    return SIM_CALL(copy(dst, src, count, kind, cudaStreamPerThread, false));
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return SIM_CALL(copy(dst, src, count, kind, stream, true));
}

static cudaError_t fill(void *target, int value, size_t bytes, cudaStream_t handle,
                        bool asynchronous) {
    sim_stream *stream;
    cudaError_t error = choose_stream(handle, asynchronous, &stream);
    if (error != cudaSuccess || bytes == 0)
        return error;
    transfer plan = {.work.run = run_fill, .target = target, .bytes = bytes, .fill = value};
    plan.to = place_of(target, bytes);
    if (plan.to == PAGEABLE)
        return cudaErrorInvalidValue;
    error = enqueue(stream, &plan, false);
    if (!asynchronous && plan.to == PINNED)
        sim_stream_synchronize(stream);
    return error;
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count) {
    return SIM_CALL(fill(devPtr, value, count, cudaStreamLegacy, false));
}

cudaError_t cudaMemset_ptds(void *devPtr, int value, size_t count) {
    return SIM_CALL(fill(devPtr, value, count, cudaStreamPerThread, false));
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    return SIM_CALL(fill(devPtr, value, count, stream, true));
}
