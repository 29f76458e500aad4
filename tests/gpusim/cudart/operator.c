#include "cudart/operator.h"

#include "cudart/runtime.h"

typedef struct twin_work {
    sim_work work;
    gpusim_twin twin;
} twin_work;

_Thread_local const char *sim_dry_operator;

void gpusim_run_dry(const char *name) {
    sim_dry_operator = name;
}

bool gpusim_runs_dry(void) {
    return sim_dry_operator != NULL;
}

static void do_nothing(const sim_work *work, sim_run *run) {
    (void)work, (void)run;
}

cudaError_t sim_enqueue_dry(sim_stream *stream, uint64_t *counter) {
    sim_stream_make_room(stream);
    sim_work *work = sim_allocate(sizeof *work);
    *work = (sim_work){.name = sim_dry_operator, .run = do_nothing, .counter = counter};
    if (counter == &sim_counts.kernel_launches)
        work->by_priority = sim_counts.kernel_launches_by_priority;
    return sim_stream_enqueue(stream, work);
}

static cudaError_t choose_stream(cudaStream_t handle, sim_stream **stream) {
    cudaError_t error = sim_stream_use(handle, sim_current_device(), stream);
    if (error == cudaSuccess && (*stream)->device != sim_current_device())
        return cudaErrorInvalidResourceHandle;
    return error;
}

cudaError_t sim_launch_dry(cudaStream_t handle, uint64_t *counter) {
    if (!sim_dry_operator)
        sim_violation("%s is simulated only inside an operator of PyTorch", sim_call_name());
    sim_stream *stream;
    cudaError_t error = choose_stream(handle, &stream);
    return error == cudaSuccess ? sim_enqueue_dry(stream, counter) : error;
}

static void run_twin(const sim_work *work, sim_run *run) {
    const gpusim_twin *twin = &((const twin_work *)work)->twin;
    twin->run(twin->argument, run);
}

static void release_twin(sim_work *work) {
    const gpusim_twin *twin = &((twin_work *)work)->twin;
    twin->release(twin->argument);
}

/* This is no call of NVIDIA's, so GPUSIM_FAIL_AT does not count it. */
cudaError_t gpusim_enqueue_twin(cudaStream_t stream, gpusim_twin twin) {
    sim_enter(twin.name);
    sim_stream *chosen;
    cudaError_t error = choose_stream(stream, &chosen);
    if (error == cudaSuccess) {
        twin_work *queued = sim_allocate(sizeof *queued);
        *queued = (twin_work){{.name = twin.name, .run = run_twin, .finalize = release_twin}, twin};
        error = sim_stream_enqueue(chosen, &queued->work);
    } else {
        twin.release(twin.argument);
    }
    sim_unlock();
    return error;
}

bool gpusim_is_device_memory(const void *pointer) {
    return sim_is_device_address((uintptr_t)pointer);
}

void *gpusim_twin_locate(sim_run *run, const void *pointer, size_t bytes) {
    return sim_run_locate(run, pointer, bytes, 1);
}

void gpusim_twin_note(sim_run *run, const void *pointer, size_t bytes, bool writes) {
    sim_lock();
    *(writes ? &sim_counts.kernel_bytes_written : &sim_counts.kernel_bytes_read) += bytes;
    sim_unlock();
    uint64_t begin = (uintptr_t)pointer;
    sim_run_note(run, begin, begin + bytes, writes ? PTX_WRITE : PTX_READ);
}

void gpusim_twin_fail(const sim_run *run, const char *reason) {
    sim_violation("%s failed on the host: %s", run->name, reason);
}
