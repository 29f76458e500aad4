/* Large blocks of host memory, and how much of it is left. */
#ifndef GRADSYNC_BASE_MEMORY_H
#define GRADSYNC_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Resident memory that a forked child does not inherit. It starts zeroed. */
typedef struct gs_pages {
    char *data;
    size_t bytes;
} gs_pages;

/* Takes a multiple of the page size, or 0 to free. The pages that it has are used again, since new
 * ones cost several times as much as a copy. Returns false, and changes nothing, if it is refused.
 */
bool gs_pages_resize(gs_pages *pages, size_t bytes);

/* The bytes that this process could still fill, within its machine and its control groups. Linux
 * grants more than that, and kills a process when they are used. UINT64_MAX if it is not known. */
uint64_t gs_available_memory(void);

#endif
