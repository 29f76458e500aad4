/* Starts ranks and judges how they end. The caller must not have used CUDA, since it forks. */
#ifndef RANKS_JOB_H
#define RANKS_JOB_H

#include "harness/processes.h"
#include "memory.h"

enum {
    MAX_RANKS = 8
};

typedef struct job {
    void (*run)(void);
    /* The job runs once for each of these sizes, and for each variant. A single rank runs twice:
     * as a passthrough, and with no_passthrough. */
    int ranks[MAX_RANKS];
    int variants;
    const void *input;
    const memory_kind *memory; /* default: memory_under_test() */
    bool joins_itself;         /* `run` starts with a launcher's variables, and nothing else */
    bool threads;              /* one process, with a thread per rank */
    unsigned schedule;         /* GPUSIM_SEED; default: as inherited */
    double deadline_s;         /* for each run; default 90 */
    /* Runs in the parent while the ranks do. The run fails if it returns false. */
    bool (*supervise)(void);
} job;

typedef enum job_end {
    JOB_PASSED = 0,
    JOB_FAILED = 1,
    JOB_SKIPPED = 77
} job_end;

typedef struct job_outcome {
    job_end end;
    uint64_t digest; /* of all that the last run's ranks recorded */
} job_outcome;

/* A run fails if a rank fails a check, crashes, leaks, writes to standard output, records more,
 * less or other bits than the rest, or is not done by the deadline. Then every rank's log is
 * printed. */
job_outcome run_job(job plan);

/* For tools that follow one process. `run` is the only rank, and joins itself. */
_Noreturn void run_in_this_process(void (*run)(void), const memory_kind *memory);

/* Whether GRADSYNC_TEST_SUBSET is set, to 1 or 2 ranks, as `make gpu-check` does. Jobs then run at
 * one size, and the GPU's counters count as missing even on gpusim. */
bool in_hardware_subset(void);

/* ---- For `supervise` ------------------------------------------------------------------------- */

/* The job may pass without a rank that stays killed or stopped. */
void kill_rank(int rank);
void stop_rank(int rank);
void continue_rank(int rank);
/* Kills the rank if it still runs, and starts it again with me.restarts one higher. Its records
 * and its count of meet() calls start anew. A rank that has failed stays as it is. */
void restart_rank(int rank);
/* As the ranks' await_announcements(). False if they fail, end or run out of time first. */
bool await_announced(int count);
void announce_to_ranks(void);
/* A whole `supervise`, for two ranks: once both have announced, it stops rank 1 and announces. At
 * the fourth announcement it lets rank 1 continue. */
bool suspend_rank_1(void);
/* False once a rank has failed, or the job has run out of time. */
bool ranks_are_running(void);

#endif
