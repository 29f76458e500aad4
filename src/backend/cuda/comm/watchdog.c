/* The thread that times transfers, and aborts NCCL when the group fails. */
#include "backend/cuda/comm/comm.h"

#include "base/log.h"
#include "base/system.h"

#include <stdlib.h>

static const double poll_interval_s = 0.02;
/* An abandoned teardown loses nothing, so its deadline is shorter than a long timeout. */
static const double min_teardown_s = 1, max_teardown_s = 10;

static gs_control *control_of(const gs_watchdog *watchdog) {
    return watchdog->duty.comm->streams->control;
}

/* ---- The thread ------------------------------------------------------------------------------ */

/* This makes no CUDA call, so it cannot disturb a stream capture. */
static gradsync_status check_progress(gs_comm *comm, gs_wait_state *waiting) {
    gs_streams_count_replays(comm->streams);
    if (!gs_streams_awaits_ranks(comm->streams)) {
        *waiting = (gs_wait_state){0};
        return gs_control_status(comm->streams->control);
    }
    gs_status_add_wait(gs_control_status_page(comm->streams->control), poll_interval_s);
    GS_TRY(gs_streams_keep_waiting(comm->streams, waiting));
    return gs_comm_check(comm);
}

static bool await_closing(gs_watchdog *watchdog, double deadline) {
    pthread_mutex_lock(&watchdog->lock);
    while (!watchdog->closing && gs_condition_wait(&watchdog->changed, &watchdog->lock, deadline))
        continue;
    bool closing = watchdog->closing;
    pthread_mutex_unlock(&watchdog->lock);
    return closing;
}

static gradsync_status watch(gs_watchdog *watchdog) {
    gs_wait_state waiting = {0};
    while (!await_closing(watchdog, gs_running_time() + poll_interval_s))
        GS_TRY(check_progress(watchdog->duty.comm, &waiting));
    return gs_control_status(control_of(watchdog));
}

static void set_flag(gs_watchdog *watchdog, bool *flag) {
    pthread_mutex_lock(&watchdog->lock);
    *flag = true;
    pthread_cond_broadcast(&watchdog->changed);
    pthread_mutex_unlock(&watchdog->lock);
}

static void free_owner(gs_watchdog *watchdog) {
    pthread_cond_destroy(&watchdog->changed);
    pthread_mutex_destroy(&watchdog->lock);
    free(watchdog->duty.owner);
}

static void *run(void *argument) {
    gs_watchdog *watchdog = argument;
    gs_comm *comm = watchdog->duty.comm;
    gs_context_guard guard;
    gradsync_status status =
        gs_context_guard_begin(watchdog->duty.context, GS_GUARD_FOR_BLOCKING, &guard);
    status = gs_control_propagate(control_of(watchdog),
                                  status == GRADSYNC_OK ? watch(watchdog) : status);
    if (status != GRADSYNC_OK) {
        gs_streams_fail(comm->streams);
        gs_control_await_notified(control_of(watchdog));
    }
    set_flag(watchdog, &watchdog->is_done_with_control);
    if (status != GRADSYNC_OK)
        gs_comm_abort(comm);
    set_flag(watchdog, &watchdog->has_aborted);

    await_closing(watchdog, INFINITY);
    gs_comm_close(comm, &watchdog->abandoned);
    watchdog->duty.dismantle(watchdog->duty.owner);
    (void)gs_context_guard_end(&guard, GRADSYNC_OK);

    pthread_mutex_lock(&watchdog->lock);
    bool abandoned = watchdog->abandoned;
    watchdog->has_ended = true;
    pthread_cond_broadcast(&watchdog->changed);
    pthread_mutex_unlock(&watchdog->lock);
    if (abandoned)
        free_owner(watchdog);
    return NULL;
}

/* ---- The owner's side ------------------------------------------------------------------------ */

gradsync_status gs_watchdog_start(gs_watchdog *watchdog, gs_watchdog_duty duty) {
    watchdog->duty = duty;
    pthread_mutex_init(&watchdog->lock, NULL);
    gs_condition_init(&watchdog->changed);
    GS_TRY(gs_thread_start(&watchdog->thread, "gradsync-watch", run, watchdog));
    watchdog->started = true;
    return GRADSYNC_OK;
}

static bool await_flag(gs_watchdog *watchdog, const bool *flag, double deadline) {
    while (!*flag && gs_condition_wait(&watchdog->changed, &watchdog->lock, deadline))
        continue;
    return *flag;
}

/* The caller may already have waited for a whole timeout, so teardown gets a quarter of one. */
static double teardown_deadline(const gs_watchdog *watchdog) {
    double share_s = gs_control_timeout(control_of(watchdog)) / 4;
    double limit_s = fmin(fmax(share_s, min_teardown_s), max_teardown_s);
    return gs_running_time() + gs_control_teardown_limit(control_of(watchdog), limit_s);
}

static double abort_deadline(gs_watchdog *watchdog) {
    /* This wait ends, since every call on the control channel has a deadline. */
    await_flag(watchdog, &watchdog->is_done_with_control, INFINITY);
    if (watchdog->abort_deadline == 0)
        watchdog->abort_deadline = teardown_deadline(watchdog);
    return watchdog->abort_deadline;
}

/* Even after an interrupt, a teardown that works gets the time to end. */
static bool await_flag_or_interrupt(gs_watchdog *watchdog, const bool *flag, double deadline) {
    double earliest = gs_running_time() + min_teardown_s;
    while (!await_flag(watchdog, flag, fmin(deadline, gs_running_time() + poll_interval_s))) {
        if (gs_running_time() >= deadline)
            return false;
        pthread_mutex_unlock(&watchdog->lock);
        if (gs_control_abort_if_interrupted(control_of(watchdog)))
            deadline = fmin(deadline, earliest);
        pthread_mutex_lock(&watchdog->lock);
    }
    return true;
}

bool gs_watchdog_await_abort(gs_watchdog *watchdog) {
    pthread_mutex_lock(&watchdog->lock);
    bool has_aborted =
        await_flag_or_interrupt(watchdog, &watchdog->has_aborted, abort_deadline(watchdog));
    pthread_mutex_unlock(&watchdog->lock);
    return has_aborted;
}

bool gs_watchdog_has_aborted(gs_watchdog *watchdog) {
    pthread_mutex_lock(&watchdog->lock);
    bool has_aborted = watchdog->has_aborted;
    pthread_mutex_unlock(&watchdog->lock);
    return has_aborted;
}

void gs_watchdog_start_closing(gs_watchdog *watchdog) {
    set_flag(watchdog, &watchdog->closing);
}

void gs_watchdog_close(gs_watchdog *watchdog) {
    pthread_t thread = watchdog->thread;
    gs_control *control = control_of(watchdog);
    gs_watchdog_start_closing(watchdog);
    pthread_mutex_lock(&watchdog->lock);
    bool has_ended =
        await_flag_or_interrupt(watchdog, &watchdog->has_aborted, abort_deadline(watchdog)) &&
        await_flag_or_interrupt(watchdog, &watchdog->has_ended, teardown_deadline(watchdog));
    watchdog->abandoned = !has_ended;
    pthread_mutex_unlock(&watchdog->lock);
    if (has_ended) {
        pthread_join(thread, NULL);
        free_owner(watchdog);
        return;
    }
    pthread_detach(thread);
    gs_control_note_teardown_overdue(control);
    gs_log(GS_LOG_WARN, gs_own_job_rank(control),
           "NCCL is still shutting down, and is left to it; it waits for this machine's other "
           "ranks, and for graphs that captured the group");
}
