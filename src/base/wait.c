#include "base/wait.h"

#include "base/log.h"

#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

/* ---- Clocks ---------------------------------------------------------------------------------- */

/* A gap still counts for a little, so that deadlines pass even in a starved process. */
static const double longest_gap_s = 0.3, counted_gap_s = 0.05;

static _Atomic double left_out_s, latest;

static double read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double gs_now(void) {
    return read_clock(CLOCK_MONOTONIC);
}

double gs_coarse_now(void) {
    return read_clock(CLOCK_MONOTONIC_COARSE);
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

bool gs_interrupt_is_requested(gs_interrupt *interrupt) {
    if (!interrupt)
        return false;
    if (interrupt->interrupted && !interrupt->was_requested &&
        gs_now() >= interrupt->next_question_at) {
        interrupt->was_requested = interrupt->interrupted(interrupt->context);
        interrupt->next_question_at = gs_now() + between_questions_s;
    }
    return interrupt->was_requested;
}

gradsync_status gs_interrupt_error(const gs_interrupt *interrupt, int rank) {
    return gs_error(GRADSYNC_ERR_ABORTED, "rank %d aborted the group: %s", rank,
                    interrupt->reason ? interrupt->reason : "it was interrupted while it waited");
}

/* ---- Waits ----------------------------------------------------------------------------------- */

bool gs_wait_has_grown_long(gs_wait *wait) {
    if (wait->warned || gs_wait_elapsed_s(wait) < gs_wait_warning_s(wait))
        return false;
    return wait->warned = true;
}

gradsync_status gs_wait_check(gs_wait *wait, int rank, const char *awaited) {
    if (wait->shown)
        snprintf(wait->shown->text, sizeof wait->shown->text, "%s", awaited);
    if (gs_interrupt_is_requested(wait->interrupt))
        return gs_interrupt_error(wait->interrupt, rank);
    if (gs_wait_left_s(wait) <= 0)
        return gs_error(GRADSYNC_ERR_TIMEOUT, "rank %d timed out after %g s waiting for %s", rank,
                        wait->timeout_s, awaited);
    if (gs_wait_has_grown_long(wait))
        gs_log(GS_LOG_WARN, rank, "still waiting for %s", awaited);
    return GRADSYNC_OK;
}
