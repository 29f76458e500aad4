/* The two modes of `gradsync bench`. */
#ifndef GRADSYNC_CLI_BENCH_BENCH_H
#define GRADSYNC_CLI_BENCH_BENCH_H

#include "cli/common/common.h"
#include "cli/layout/layout.h"
#include "cli/measure/measure.h"

/* ---- Settings and rows ----------------------------------------------------------------------- */

/* What the two modes of `gradsync bench` share: the settings, and the rows of the report. */

typedef enum bench_collective {
    BENCH_ALL_REDUCE,
    BENCH_REDUCE_SCATTER,
    BENCH_ALL_GATHER,
    BENCH_BROADCAST
} bench_collective;

typedef struct bench {
    cli_member member;
    cli_report report;
    cli_reducer_options reducer_options;
    int iterations, warmups;
    double wrong; /* elements so far, warm-ups included */
    /* For the sweep over sizes. */
    size_t min_bytes, max_bytes, step_bytes;
    int step_factor, collective, op, root;
    bool allocated; /* the buffers are from gradsync_allocate() */
    /* For steps on a layout. */
    cli_layout layout;
    cli_case *cases;
    size_t num_cases;
    size_t cases_for_several_ranks; /* the last ones, which one rank leaves out */
    int backward_passes;
} bench;

enum {
    BENCH_MAX_CELLS = 16
};

/* Appends the number of wrong elements to a row, and reports it. `cells` has room for
 * BENCH_MAX_CELLS. Under gpusim, counts replace the row's last `timings` cells. */
void bench_report_row(bench *self, cli_cell *cells, size_t count, size_t timings,
                      const cli_sample *sample);

/* ---- Layouts --------------------------------------------------------------------------------- */

/* Times whole steps on a model's gradients. The cases are interleaved, so that a change in the
 * machine's load affects them all alike. */

gradsync_status bench_layout(bench *self);

/* ---- Sweeps ---------------------------------------------------------------------------------- */

/* Times one collective over a range of sizes. Calls are timed back to back, each on a buffer of its
 * own, so that every one of them can be checked afterwards. */

gradsync_status bench_sweep(bench *options);

#endif
