/* What a test can ask of gpusim. Find it with dlsym(RTLD_DEFAULT, "gpusim_read_counts"), which
 * fails on real hardware, so that one program serves both. */
#ifndef GPUSIM_GPUSIM_H
#define GPUSIM_GPUSIM_H

#include <stdint.h>

enum {
    GPUSIM_PRIORITIES = 6 /* stream priorities run from 0, the lowest, to -5, as on an H100 */
};

/* Totals for this process. Launches and copies count when they are queued, by a graph too; a
 * kernel's bytes count when it runs. */
typedef struct gpusim_counts {
    uint64_t kernel_launches; /* not NCCL's or cuBLAS's */
    uint64_t nccl_calls;      /* collectives, sends and receives, even if they launch nothing */
    uint64_t nccl_launches;   /* a group counts once */
    uint64_t nccl_bytes;      /* each collective's larger buffer, and each send's */
    uint64_t cublas_calls;
    uint64_t copies;       /* cudaMemcpy* and cudaMemset* */
    uint64_t allocations;  /* device and pinned memory, streams, events and NCCL connections */
    uint64_t live_objects; /* memory blocks, streams, events, graphs, communicators and handles */
    uint64_t live_device_bytes, peak_device_bytes;
    uint64_t host_waits;      /* calls that block until the device has got somewhere */
    uint64_t host_polls;      /* queries of a stream or an event, which return at once */
    uint64_t queued_commands; /* anything put on a stream, event records and waits too */
    uint64_t lazy_loads;      /* kernels loaded by their first launch */
    uint64_t contexts;        /* bit d is set once device d has a context */
    uint64_t fallible_calls;  /* those that GPUSIM_FAIL_AT counts */
    uint64_t kernel_bytes_read, kernel_bytes_written;
    uint64_t kernel_bytes_coalesced_16;
    uint64_t kernel_local_bytes;
    /* Loads and atomics on mapped host memory. A warp's counts once if it reads one address or
     * consecutive ones, and otherwise once for each lane. */
    uint64_t kernel_host_reads;
    /* The index is minus the stream's priority, so a larger index is more urgent. A graph's
     * launches take its launch stream's priority, unless it has
     * cudaGraphInstantiateFlagUseNodePriority. */
    uint64_t kernel_launches_by_priority[GPUSIM_PRIORITIES];
    uint64_t nccl_launches_by_priority[GPUSIM_PRIORITIES];
    uint64_t nccl_registered_calls; /* those of nccl_calls whose buffers are registered */
} gpusim_counts;

typedef void gpusim_read_counts_function(gpusim_counts *counts);
gpusim_read_counts_function gpusim_read_counts;
/* Returns one count by its field's name, for programs that do not include this header. The arrays
 * have no such name, and an unknown one is a violation. */
uint64_t gpusim_read_count(const char *name);

#endif
