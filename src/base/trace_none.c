/* For builds without the NVTX headers. */
#include "base/trace.h"

void gs_trace_push(gs_trace_label range, uint64_t index, uint64_t bytes) {
    (void)range, (void)index, (void)bytes;
}

void gs_trace_pop(void) {}

uint64_t gs_trace_start(gs_trace_label range, uint64_t index, uint64_t bytes) {
    (void)range, (void)index, (void)bytes;
    return 0;
}

void gs_trace_end(uint64_t started) {
    (void)started;
}

void gs_trace_name_thread(const char *name) {
    (void)name;
}

void gs_trace_name_stream(gradsync_stream stream, const char *name) {
    (void)stream, (void)name;
}
