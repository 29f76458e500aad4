/* One rank of a job that compare.py drives. It sleeps on a socket while other jobs are measured.
 * jobs.py describes the lines that pass. */
#ifndef GRADSYNC_BENCH_PEERS_WORKER_H
#define GRADSYNC_BENCH_PEERS_WORKER_H

#include "cli/measure/measure.h"

/* Serves `methods` and those of `gradsync bench`, and returns an exit status. */
int peer_serve(gradsync_memory memory, const cli_method *methods, const char *version);

/* to = from * factor, for F32 and BF16. They may be the same. */
void peer_scale(void *to, const void *from, size_t count, gradsync_dtype dtype, float factor);
void peer_add_bf16(uint16_t *sums, const uint16_t *terms, size_t count);

#endif
