/* Runs a framework's operators, whose kernels have no PTX. An operator first runs dry: its
 * launches and its writes to device memory are checked, queued and counted, but do nothing. A twin
 * on the host then does their arithmetic, in stream order. None of this needs the lock. */
#ifndef GPUSIM_CUDART_OPERATOR_H
#define GPUSIM_CUDART_OPERATOR_H

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct sim_run;

typedef struct gpusim_twin {
    const char *name; /* lasts as long as the process */
    void (*run)(void *argument, struct sim_run *run);
    void (*release)(void *argument); /* must not call gpusim */
    void *argument;
} gpusim_twin;

/* This thread runs the named operator dry, until it passes NULL. */
void gpusim_run_dry(const char *name);
bool gpusim_runs_dry(void);
/* Releases the twin if it fails. */
cudaError_t gpusim_enqueue_twin(cudaStream_t stream, gpusim_twin twin);
bool gpusim_is_device_memory(const void *pointer);

/* A running twin calls these: to learn where device memory's bytes lie, and for the race check. */
void *gpusim_twin_locate(struct sim_run *run, const void *pointer, size_t bytes);
void gpusim_twin_note(struct sim_run *run, const void *pointer, size_t bytes, bool writes);
__attribute__((noreturn)) void gpusim_twin_fail(const struct sim_run *run, const char *reason);

#ifdef __cplusplus
}
#endif

#endif
