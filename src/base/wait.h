/* Clocks, and waits that the program can interrupt. */
#ifndef GRADSYNC_BASE_WAIT_H
#define GRADSYNC_BASE_WAIT_H

#include "base/error.h"

#include <math.h>

/* ---- Clocks ---------------------------------------------------------------------------------- */

/* Returns the seconds on the monotonic clock. */
double gs_now(void);
/* The same to within a few milliseconds, at a fraction of the cost. */
double gs_coarse_now(void);

/* Returns seconds that leave out the time for which the process was stopped, so that a suspended
 * job does not time out when it is continued. A library cannot claim SIGCONT, so any long gap
 * between two readings counts as a stop. This is safe in a signal handler. */
double gs_running_time(void);
/* A thread that waits for a deadline reads that clock at least this often. */
#define GS_CLOCK_READING_S 0.1

/* ---- Interrupts ------------------------------------------------------------------------------ */

/* The program's `interrupted` callback, which is asked while one of its calls waits. Only the first
 * three fields are set by its maker. One thread at a time may ask. */
typedef struct gs_interrupt {
    bool (*interrupted)(void *context); /* may be NULL */
    void *context;
    const char *reason; /* NULL unless the callback stands for something else than the program */
    double next_question_at;
    bool was_requested;
} gs_interrupt;

/* Asks the callback if a tenth of a second has passed since it was last asked. True is final.
 * Takes NULL. */
bool gs_interrupt_is_requested(gs_interrupt *interrupt);
/* The ABORTED with which this rank then ends its call. */
gradsync_status gs_interrupt_error(const gs_interrupt *interrupt, int rank);

/* ---- Waits ----------------------------------------------------------------------------------- */

/* One wait for other ranks. Whoever waits asks it at least every GS_CLOCK_READING_S. */
typedef struct gs_wait {
    double started; /* a gs_running_time() */
    double timeout_s;
    gs_interrupt *interrupt; /* may be NULL */
    bool warned;
    gs_strbuf *shown; /* if not NULL, gs_wait_check() keeps what is awaited there */
} gs_wait;

static inline gs_wait gs_wait_start(double timeout_s, gs_interrupt *interrupt) {
    return (gs_wait){.started = gs_running_time(), .timeout_s = timeout_s, .interrupt = interrupt};
}

static inline double gs_wait_elapsed_s(const gs_wait *wait) {
    return gs_running_time() - wait->started;
}

static inline double gs_wait_left_s(const gs_wait *wait) {
    return wait->timeout_s - gs_wait_elapsed_s(wait);
}

/* The time after which a wait logs a warning. */
static inline double gs_wait_warning_s(const gs_wait *wait) {
    return fmin(wait->timeout_s / 2, 60);
}

/* A wait within `wait`, which ends with it at the latest. */
static inline gs_wait gs_wait_at_most(const gs_wait *wait, double seconds) {
    return gs_wait_start(fmin(gs_wait_left_s(wait), seconds), wait->interrupt);
}

/* Whether the time is up or the program has interrupted it. */
static inline bool gs_wait_is_over(const gs_wait *wait) {
    return gs_wait_left_s(wait) <= 0 || gs_interrupt_is_requested(wait->interrupt);
}

/* True once, when the warning is due. */
bool gs_wait_has_grown_long(gs_wait *wait);

/* Gives ABORTED or TIMEOUT once the wait is over, and logs the warning. `awaited` completes
 * "waiting for". Within a group, gs_control_keep_waiting() does this and names the ranks. */
gradsync_status gs_wait_check(gs_wait *wait, int rank, const char *awaited);

#endif
