#include "base/wait.h"
#include "base/system.h"

#include <stdatomic.h>
#include <time.h>

/* ---- Clocks ---------------------------------------------------------------------------------- */

/* A gap still counts for a little, so that deadlines pass even in a starved process. */
static const double longest_gap_s = 0.3, counted_gap_s = 0.05;

static _Atomic double left_out_s, latest;

double gs_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double gs_running_time(void) {
    for (;;) {
        double left_out = left_out_s, before = latest, now = gs_now() - left_out;
        if (now <= before)
            return before;
        if (before > 0 && now - before > longest_gap_s)
            atomic_compare_exchange_strong(&left_out_s, &left_out,
                                           left_out + now - before - counted_gap_s);
        else if (atomic_compare_exchange_strong(&latest, &before, now))
            return now;
    }
}

/* ---- Interrupts ------------------------------------------------------------------------------ */

/* Waits poll at intervals of up to 50 ms, which makes this a tenth of a second on average. */
static const double between_questions_s = 0.09;

static _Thread_local gs_interrupt *joining;

bool gs_interrupt_is_requested(gs_interrupt *interrupt) {
    if (interrupt->interrupted && !interrupt->was_requested &&
        gs_now() >= interrupt->next_question_at) {
        interrupt->was_requested = interrupt->interrupted(interrupt->context);
        interrupt->next_question_at = gs_now() + between_questions_s;
    }
    return interrupt->was_requested;
}

void gs_set_joining_interrupt(gs_interrupt *interrupt) {
    joining = interrupt;
}

bool gs_joining_is_interrupted(void) {
    return joining && gs_interrupt_is_requested(joining);
}
