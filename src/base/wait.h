/* Clocks, and waits that the program can interrupt. */
#ifndef GRADSYNC_BASE_WAIT_H
#define GRADSYNC_BASE_WAIT_H

#include "base/error.h"

/* ---- Clocks ---------------------------------------------------------------------------------- */

/* One clock to measure with, and one for deadlines. */

/* Returns the seconds on the monotonic clock. */
double gs_now(void);

/* Returns seconds that leave out the time for which the process was stopped, so that a suspended
 * job does not time out when it is continued. A library cannot claim SIGCONT, so any long gap
 * between two readings counts as a stop. This is safe in a signal handler. */
double gs_running_time(void);
/* A thread that waits for a deadline reads that clock at least this often. */
#define GS_CLOCK_READING_S 0.1

/* ---- Interrupts ------------------------------------------------------------------------------ */

/* The program's `interrupted` callback, which is asked while one of its calls waits. */

/* Only the first two fields are set by its maker. One thread at a time may ask. */
typedef struct gs_interrupt {
    bool (*interrupted)(void *context); /* may be NULL */
    void *context;
    double next_question_at;
    bool was_requested;
} gs_interrupt;

/* Asks the callback if a tenth of a second has passed since it was last asked. True is final. */
bool gs_interrupt_is_requested(gs_interrupt *interrupt);

/* Joining waits in sockets, before there is a group to hold the callback. So the joining thread
 * sets it here first, and NULL afterwards. */
void gs_set_joining_interrupt(gs_interrupt *interrupt);
bool gs_joining_is_interrupted(void);

/* A format that takes the rank. */
#define GS_INTERRUPTED_TEXT "rank %d aborted the group: it was interrupted while it waited"

#endif
