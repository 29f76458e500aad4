/* What the library uses: its own heap allocations, and on gpusim all that it asks of the GPU. */
#ifndef RANKS_USAGE_H
#define RANKS_USAGE_H

#include "gpusim/gpusim.h"

#include <stdbool.h>

typedef struct usage {
    uint64_t heap_allocations; /* attempts, failed ones too */
    int64_t live_heap_blocks;
    gpusim_counts gpu; /* all zero without gpusim */
} usage;

/* Redirects the library's calls to the allocator, and nobody else's. Call it before any thread. */
void watch_heap(void);
/* The library's allocation that brings heap_allocations to `number` fails. */
void fail_heap_allocation(uint64_t number);
/* Each of the library's allocations asks `fails`, on the thread that makes it. */
void fail_heap_allocations_if(bool (*fails)(void));
/* From now on the library calls `function` in place of the C library's function of this name. */
void replace_import(const char *name, void (*function)(void));
/* From now on the library cannot open a shared object with this word in its name. */
void hide_library(const char *word);
/* Whether the process has loaded one. */
bool is_loaded(const char *word);

bool on_gpusim(void);
/* Only gpusim counts a GPU's work, so on a real GPU these two report the job as skipped. */
bool gpu_is_counted(void);
usage usage_now(void);
/* The same without the skip, for a caller that checks the heap, and the GPU only where it can. */
usage available_usage(void);
/* The difference in each total. */
usage usage_since(usage before);

#endif
