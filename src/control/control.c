/* A control channel's life: creating it, its thread, which notices a closed socket, and leaving. */
#include "control/hub/hub.h"
#include "control/internal.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

/* ---- The poller ------------------------------------------------------------------------------ */

/* The poller must be closed afterwards even if this fails. */
static gradsync_status poller_open(gs_poller *poller) {
    poller->epoll = gs_descriptor_own(epoll_create1(EPOLL_CLOEXEC));
    poller->wakeup = gs_descriptor_own(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    struct epoll_event wake = {.events = EPOLLIN, .data.u64 = GS_TAG_WAKE};
    if (poller->epoll < 0 || poller->wakeup < 0 ||
        epoll_ctl(poller->epoll, EPOLL_CTL_ADD, poller->wakeup, &wake))
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot set up the control channel: %s",
                        strerror(errno));
    return GRADSYNC_OK;
}

void gs_poller_wake(const gs_poller *poller) {
    eventfd_write(poller->wakeup, 1);
}

static void poller_close(gs_poller *poller) {
    gs_descriptor_close(&poller->epoll);
    gs_descriptor_close(&poller->wakeup);
}

/* ---- The control thread ---------------------------------------------------------------------- */

/* The control thread, which serves this rank's link and, on rank 0, the hub. */

enum {
    EVENTS_AT_ONCE = 256
};

static void dispatch(gs_control *control, uint64_t data) {
    bool process_ended = data & GS_LINK_PROCESS_ENDED;
    uint64_t tag = data & ~GS_LINK_PROCESS_ENDED;
    eventfd_t wakes;
    if (tag == GS_TAG_WAKE)
        eventfd_read(control->loop.poller.wakeup, &wakes);
    else if (tag == GS_TAG_UPLINK)
        gs_member_receive(control, process_ended);
    else
        gs_hub_receive(control->hub, (int)tag, process_ended);
}

/* Entering a call does not wake the thread. So while another rank waits for this rank's next call,
 * the thread polls, at a growing interval. */
static double next_pause(const gs_control *control, double until_tick, double *poll_interval_s) {
    if (control->hub && control->hub->poll_deadline > 0)
        until_tick = fmin(until_tick, control->hub->poll_deadline - gs_running_time());
    if (!gs_heartbeat_is_awaited(control)) {
        *poll_interval_s = 0;
        return until_tick;
    }
    *poll_interval_s = fmin(fmax(*poll_interval_s * 1.1, 0.0005), 0.02);
    return fmin(until_tick, *poll_interval_s);
}

static void *serve(void *argument) {
    gs_control *control = argument;
    double tick_s = gs_tick_s(control->rank_info.size), next_tick = gs_running_time() + tick_s,
           poll_interval_s = 0;
    pthread_mutex_lock(&control->lock);
    while (!control->loop.must_stop) {
        struct epoll_event events[EVENTS_AT_ONCE];
        int pause_ms = (int)ceil(
            fmax(0, next_pause(control, next_tick - gs_running_time(), &poll_interval_s)) * 1000);
        pthread_mutex_unlock(&control->lock);
        int count = epoll_wait(control->loop.poller.epoll, events, EVENTS_AT_ONCE, pause_ms);
        /* Linux interrupts epoll_wait() in a process that was stopped. The messages that arrived
         * meanwhile must be read before any rank is taken for silent. */
        if (count < 0)
            count = epoll_wait(control->loop.poller.epoll, events, EVENTS_AT_ONCE, 0);
        pthread_mutex_lock(&control->lock);
        for (int i = 0; i < count; i++)
            dispatch(control, events[i].data.u64);
        bool is_tick = gs_running_time() >= next_tick;
        if (is_tick) {
            next_tick = gs_running_time() + tick_s;
            gs_status_publish(control);
        }
        gs_member_serve(control, is_tick);
        gs_failure_serve(control);
        if (control->hub)
            gs_hub_serve(control->hub, is_tick);
        pthread_cond_broadcast(&control->changed);
    }
    pthread_mutex_unlock(&control->lock);
    return NULL;
}

/* Call both without the lock. The poller must be open. */
static gradsync_status loop_start(gs_control *control) {
    GS_TRY(gs_thread_start(&control->loop.thread, "gradsync-ctl", serve, control));
    control->loop.has_thread = true;
    return GRADSYNC_OK;
}

static void loop_stop(gs_control *control) {
    pthread_mutex_lock(&control->lock);
    control->loop.must_stop = true;
    gs_poller_wake(&control->loop.poller);
    pthread_mutex_unlock(&control->lock);
    pthread_join(control->loop.thread, NULL);
}

/* ---- Leaving --------------------------------------------------------------------------------- */

void gs_control_leave(gs_control *control) {
    pthread_mutex_lock(&control->lock);
    control->report.flags |= GS_REPORT_LEFT;
    gs_heartbeat_send(control);
    pthread_mutex_unlock(&control->lock);
}

/* Rank 0 waits briefly for slower ranks, because only the hub can compare them with each other. */
static void disconnect_hub(gs_control *control, double deadline) {
    control->report.wanted = control->calls.history->count;
    gs_heartbeat_send(control);
    while (!gs_hub_can_leave(control->hub) &&
           gs_condition_wait(&control->changed, &control->lock, deadline - GS_DISCONNECT_S * 0.4)) {
    }
    gs_hub_leave(control->hub);
    while (gs_hub_has_others(control->hub) &&
           gs_condition_wait(&control->changed, &control->lock, deadline)) {
    }
}

static void disconnect_member(gs_control *control, double deadline) {
    control->report.flags |= GS_REPORT_CLOSING;
    gs_heartbeat_send(control);
    while (control->member.uplink.is_open && control->failure.status == GRADSYNC_OK &&
           gs_condition_wait(&control->changed, &control->lock, deadline)) {
    }
}

void gs_control_disconnect(gs_control *control, uint64_t flags) {
    double deadline = gs_running_time() + gs_control_teardown_limit(control, GS_DISCONNECT_S);
    pthread_mutex_lock(&control->lock);
    control->report.flags |= GS_REPORT_LEFT | flags;
    if (control->hub)
        disconnect_hub(control, deadline);
    else
        disconnect_member(control, deadline);
    pthread_mutex_unlock(&control->lock);
    if (gs_running_time() >= deadline)
        gs_control_note_teardown_overdue(control);
}

/* ---- Creating and destroying ----------------------------------------------------------------- */

static gradsync_status start(gs_control *control, const gs_rendezvous *rendezvous) {
    control->calls.history = calloc(1, sizeof *control->calls.history);
    control->calls.reference = calloc(1, sizeof *control->calls.reference);
    if (!control->calls.history || !control->calls.reference)
        return gs_out_of_memory("the log of calls");
    GS_TRY(poller_open(&control->loop.poller));
    if (rendezvous->rank == 0) {
        control->terms = calloc((size_t)rendezvous->size, sizeof *control->terms);
        if (!control->terms)
            return gs_out_of_memory("the table of ranks");
        GS_TRY(gs_hub_create(control, rendezvous));
    }
    return loop_start(control);
}

static void release(gs_control *control) {
    /* A forked child has closed the descriptors already, and may have reused their numbers. */
    if (!control->process.is_forked_copy) {
        if (control->hub)
            gs_hub_close(control->hub);
        gs_link_close(&control->member.uplink);
        poller_close(&control->loop.poller);
        gs_log_end(control->member.warning);
        gs_log_end(control->failure.log_line);
        pthread_cond_destroy(&control->changed);
        pthread_mutex_destroy(&control->lock);
    }
    gs_status_file_close(&control->status.file);
    gs_last_call_table_unmap(&control->calls.last_calls);
    if (control->hub)
        free(control->hub->summaries);
    free(control->hub);
    free(control->terms);
    free(control->calls.history);
    free(control->calls.reference);
    free(control);
}

gradsync_status gs_control_create(const gs_rendezvous *rendezvous, const gs_wait *joining,
                                  gs_control **control) {
    *control = NULL;
    gs_control *made = calloc(1, sizeof *made);
    if (!made)
        return gs_out_of_memory("the control channel");
    made->rank_info = (gs_rank_info){rendezvous->rank, rendezvous->size, rendezvous->local_rank,
                                     .machines = 1, .job_ranks = rendezvous->job_ranks};
    made->timeout_s = joining->timeout_s;
    made->interrupt = joining->interrupt;
    made->loop.poller = (gs_poller){-1, -1};
    made->member.hub_status.exited_rank = -1;
    pthread_mutex_init(&made->lock, NULL);
    gs_condition_init(&made->changed);
    gradsync_status status = gs_status_file_open(rendezvous, &made->status.file);
    if (status == GRADSYNC_OK && rendezvous->size > 1)
        status = start(made, rendezvous);
    if (status != GRADSYNC_OK) {
        release(made);
        return status;
    }
    gs_fork_list_add(made);
    *control = made;
    return GRADSYNC_OK;
}

const gs_rank_info *gs_control_rank_info(const gs_control *control) {
    return &control->rank_info;
}

void gs_control_destroy(gs_control *control) {
    if (!control)
        return;
    gs_fork_list_remove(control);
    gs_failure_flush(control);
    if (control->loop.has_thread && !control->process.is_forked_copy) {
        gs_control_disconnect(control, 0);
        loop_stop(control);
    }
    gs_family_leave(control);
    release(control);
}
