/* Ranges and names for Nsight Systems, in the NVTX domain "gradsync". They cost almost nothing
 * without a profiler. */
#ifndef GRADSYNC_BASE_TRACE_H
#define GRADSYNC_BASE_TRACE_H

#include <gradsync/gradsync.h>

typedef enum gs_trace_label {
    GS_TRACE_STEP,
    GS_TRACE_FLATTEN,
    GS_TRACE_REDUCE,
    GS_TRACE_UNFLATTEN,
    GS_TRACE_LABELS
} gs_trace_label;

/* Pushed ranges nest within one thread. `index` is the bucket's. */
void gs_trace_push(gs_trace_label range, uint64_t index, uint64_t bytes);
void gs_trace_pop(void);

/* A started range may end on another thread, as a step may. */
uint64_t gs_trace_start(gs_trace_label range, uint64_t index, uint64_t bytes);
void gs_trace_end(uint64_t started);

void gs_trace_name_thread(const char *name);
void gs_trace_name_stream(gradsync_stream stream, const char *name);

#endif
