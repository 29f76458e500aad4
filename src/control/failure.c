/* A group's first failure: proposing it, adopting it, and returning it to callers. */
#include "base/system.h"
#include "base/text.h"
#include "control/internal.h"

#include <errno.h>
#include <stdarg.h>

/* ---- The text of failures -------------------------------------------------------------------- */

gs_failure gs_failure_mismatch(const gs_rank_info *group, int rank_a, const gs_call *call_a,
                               int rank_b, const gs_call *call_b) {
    char a[GS_CALL_TEXT_SIZE], b[GS_CALL_TEXT_SIZE];
    rank_a = gs_job_rank(group, rank_a);
    rank_b = gs_job_rank(group, rank_b);
    bool swap = rank_a > rank_b;
    return gs_failure_of(GRADSYNC_ERR_MISMATCH,
                         "the ranks' calls differ: rank %d is in %s, but rank %d is in %s",
                         swap ? rank_b : rank_a, gs_call_describe(swap ? call_b : call_a, a),
                         swap ? rank_a : rank_b, gs_call_describe(swap ? call_a : call_b, b));
}

gs_failure gs_failure_earlier_mismatch(const gs_rank_info *group, int leaver, const gs_call *last,
                                       int other) {
    char text[GS_CALL_TEXT_SIZE];
    return gs_failure_of(
        GRADSYNC_ERR_MISMATCH,
        "the ranks' calls differ: rank %d left after %s, and rank %d made other calls up to there",
        gs_job_rank(group, leaver), gs_call_describe(last, text), gs_job_rank(group, other));
}

gs_failure gs_failure_rank_left(const gs_rank_info *group, int leaver, const gs_position *end,
                                int other, const gs_position *beyond) {
    char text[GS_CALL_TEXT_SIZE];
    gs_failure failure = gs_failure_of(
        GRADSYNC_ERR_PEER, "rank %d left after %s, but rank %d ", gs_job_rank(group, leaver),
        gs_call_describe(&end->last, text), gs_job_rank(group, other));
    if (beyond->calls > end->calls)
        gs_strbuf_add(&failure.message, "went on to %s", gs_call_describe(&beyond->last, text));
    else
        gs_strbuf_add(&failure.message, "has more to exchange");
    return failure;
}

gs_failure gs_failure_rank_lost(const gs_rank_info *group, const gs_identity *lost, bool is_local,
                                bool garbled, const gs_call *last) {
    char text[GS_CALL_TEXT_SIZE];
    gs_failure failure = {.status = GRADSYNC_ERR_PEER};
    gs_describe_rank(&failure.message, gs_job_rank(group, lost->rank), lost);
    if (garbled)
        gs_strbuf_add(&failure.message, " sent a garbled control message");
    else
        gs_strbuf_add(&failure.message, " died%s", is_local ? "" : " or lost its connection");
    gs_strbuf_add(&failure.message, "; its last %scall was %s", is_local ? "" : "reported ",
                  gs_call_describe(last, text));
    return failure;
}

gs_failure gs_failure_rank_silent(const gs_rank_info *group, const gs_identity *silent,
                                  bool is_local, double silence_s, const gs_call *last) {
    char text[GS_CALL_TEXT_SIZE];
    gs_failure failure = {.status = GRADSYNC_ERR_TIMEOUT};
    gs_describe_rank(&failure.message, gs_job_rank(group, silent->rank), silent);
    gs_strbuf_add(&failure.message,
                  " has been silent for %g s, so it is stopped or cut off; its last %scall was %s",
                  silence_s, is_local ? "" : "reported ", gs_call_describe(last, text));
    return failure;
}

/* ---- The first failure ----------------------------------------------------------------------- */

/* How long to wait until all ranks are notified. The wait is shorter if the hub is lost, because
 * the other ranks notice that by themselves at about the same moment. */
static const double notify_s = 1, notify_without_hub_s = 0.25;

static gradsync_status status_here(const gs_control *control, const gs_failure *failure) {
    const gs_failure *own = &control->failure.proposal.failure;
    bool is_own =
        own->status == failure->status && !strcmp(own->message.text, failure->message.text);
    return gs_is_local_failure(failure->status) && !is_own ? GRADSYNC_ERR_PEER : failure->status;
}

void gs_failure_adopt(gs_control *control, const gs_failure *failure) {
    if (control->failure.status != GRADSYNC_OK)
        return;
    control->failure.is_begun = true;
    control->failure.message = gs_family_label(control, failure);
    gs_family_fail(control, status_here(control, failure), NULL, failure->message.text);
    control->failure.failed_at = gs_running_time();
    gs_status_publish_failure(control, failure->status);
    if (control->failure.notify)
        control->failure.notify(control->failure.notify_context);
    control->report.flags |= GS_REPORT_NOTIFIED;
    gs_heartbeat_send(control);
    gs_log_level level = failure->status == GRADSYNC_ERR_JOINED ? GS_LOG_INFO : GS_LOG_ERROR;
    control->failure.log_line =
        gs_log_start(level, gs_own_job_rank(control), control->failure.message.text);
    control->failure.status = status_here(control, failure);
    pthread_cond_broadcast(&control->changed);
}

void gs_failure_propose(gs_control *control, const gs_failure *failure, bool append_awaited) {
    if (control->failure.status != GRADSYNC_OK ||
        control->failure.proposal.failure.status != GRADSYNC_OK)
        return;
    control->failure.proposal = (gs_proposal){*failure, .append_awaited = append_awaited};
    control->failure.proposed_at = gs_running_time();
    gs_heartbeat_send(control);
}

gs_strbuf gs_describe_silent_hub(const gs_control *control) {
    char text[GS_CALL_TEXT_SIZE];
    gs_rank_summary hub = gs_summary_of_hub(control);
    gs_strbuf buffer = {0};
    if (control->rank_info.size == 1) {
        gs_strbuf_add(&buffer, "rank %d's own work", gs_own_job_rank(control));
    } else if (hub.contact == GS_CONTACT_LEFT) {
        gs_strbuf_add(&buffer, "a rank that cannot be named, since rank %d left after %s",
                      hub.job_rank, gs_call_describe(&hub.position.last, text));
    } else {
        hub.contact = GS_CONTACT_SILENT;
        hub.is_awaited = true;
        buffer = gs_describe_awaited(&hub, 1, NULL, "");
    }
    return buffer;
}

/* Adopts this rank's own proposal. The completed text is sent too, so that a stopped hub reports
 * the same failure if it resumes. */
static void fail_without_hub(gs_control *control) {
    gs_proposal *proposal = &control->failure.proposal;
    control->failure.hub_is_silent = true;
    if (proposal->append_awaited) {
        gs_strbuf_add(&proposal->failure.message, "%s", gs_describe_silent_hub(control).text);
        proposal->append_awaited = proposal->is_sent = false;
    }
    gs_failure_adopt(control, &proposal->failure);
}

void gs_failure_serve(gs_control *control) {
    if (gs_abort_is_pending(control)) {
        gs_failure failure = gs_abort_failure(control);
        gs_failure_propose(control, &failure, false);
    }
    if (control->failure.status == GRADSYNC_OK && control->failure.proposed_at > 0 &&
        (!control->member.uplink.is_open ||
         gs_running_time() > control->failure.proposed_at + GS_HUB_REPLY_S))
        fail_without_hub(control);
}

static void propose_and_await(gs_control *control, const gs_failure *failure, bool append_awaited) {
    pthread_mutex_lock(&control->lock);
    gs_failure_propose(control, failure, append_awaited);
    double deadline = gs_running_time() + GS_HUB_REPLY_S;
    while (control->failure.status == GRADSYNC_OK && control->member.uplink.is_open &&
           gs_condition_wait(&control->changed, &control->lock, deadline)) {
    }
    if (control->failure.status == GRADSYNC_OK)
        fail_without_hub(control);
    pthread_mutex_unlock(&control->lock);
}

void gs_failure_flush(gs_control *control) {
    if (gs_abort_is_pending(control)) {
        gs_failure failure = gs_abort_failure(control);
        propose_and_await(control, &failure, false);
    }
    if (!gs_on_library_thread())
        gs_log_await(control->failure.log_line);
}

gradsync_status gs_control_status(gs_control *control) {
    const gs_failure_state *failure = &control->failure;
    /* `notify` may already have made the GPU give up a step, so OK would be untrue. */
    if (failure->is_begun && failure->status == GRADSYNC_OK) {
        pthread_mutex_lock(&control->lock);
        pthread_mutex_unlock(&control->lock);
    }
    if (!gs_abort_is_pending(control) && failure->status == GRADSYNC_OK)
        return GRADSYNC_OK;
    gs_failure_flush(control);
    if (!gs_on_library_thread() && failure->quiesce)
        failure->quiesce(failure->quiesce_context);
    bool has_left = control->is_leaving && failure->status == GRADSYNC_ERR_PEER;
    return gs_error(has_left ? GRADSYNC_ERR_ABORTED : failure->status, "%s", failure->message.text);
}

gradsync_status gs_failure_raise(gs_control *control, const gs_failure *failure,
                                 bool append_awaited) {
    propose_and_await(control, failure, append_awaited);
    return gs_control_status(control);
}

gradsync_status gs_control_fail(gs_control *control, gradsync_status status, const char *format,
                                ...) {
    gs_failure failure = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    gs_vformat(failure.message.text, sizeof failure.message.text, format, arguments);
    va_end(arguments);
    return gs_failure_raise(control, &failure, false);
}

gradsync_status gs_control_propagate(gs_control *control, gradsync_status status) {
    if (!gs_is_failure(status))
        return status;
    GS_TRY(gs_control_status(control));
    return gs_control_fail(control, status, "rank %d: %s", gs_own_job_rank(control),
                           gradsync_last_error());
}

gradsync_status gs_control_fail_mismatch(gs_control *control, int rank_a, const gs_call *call_a,
                                         int rank_b, const gs_call *call_b) {
    gs_failure failure = gs_failure_mismatch(&control->rank_info, rank_a, call_a, rank_b, call_b);
    return gs_failure_raise(control, &failure, false);
}

void gs_control_on_failure(gs_control *control, void (*notify)(void *), void *context) {
    pthread_mutex_lock(&control->lock);
    control->failure.notify = notify;
    control->failure.notify_context = context;
    if (notify && control->failure.status != GRADSYNC_OK)
        notify(context);
    pthread_mutex_unlock(&control->lock);
}

void gs_control_before_returning_failure(gs_control *control, void (*quiesce)(void *),
                                         void *context) {
    control->failure.quiesce_context = context;
    control->failure.quiesce = quiesce;
}

static double notify_deadline(const gs_control *control) {
    bool has_hub = control->member.uplink.is_open && !control->failure.hub_is_silent;
    return control->failure.failed_at + (has_hub ? notify_s : notify_without_hub_s);
}

static void await_notified(gs_control *control) {
    if (control->rank_info.size == 1 || control->process.is_forked_copy)
        return;
    pthread_mutex_lock(&control->lock);
    while (!(control->member.hub_status.flags & GS_HUB_ALL_NOTIFIED) &&
           gs_condition_wait(&control->changed, &control->lock, notify_deadline(control))) {
    }
    pthread_mutex_unlock(&control->lock);
}

static void fail_and_await_notified(gs_control *relative) {
    gs_failure_flush(relative);
    await_notified(relative);
}

void gs_control_await_notified(gs_control *control) {
    await_notified(control);
    gs_family_visit(control, fail_and_await_notified);
}

/* ---- Aborting -------------------------------------------------------------------------------- */

/* The control thread gives up on a silent hub at the first tick after GS_HUB_REPLY_S. */
static const double longest_wait_s = GS_HUB_REPLY_S + 0.3;

/* The caller may end the process next, so the other ranks and the log should have the reason by
 * then. The wait is in vain only if the interrupted thread holds the lock. */
static void await_failure(const gs_control *control) {
    for (double deadline = gs_running_time() + longest_wait_s;
         (control->failure.status == GRADSYNC_OK || gs_log_is_pending(control->failure.log_line)) &&
         gs_running_time() < deadline;)
        gs_sleep(0.0002);
}

void gs_abort_request(gs_control *control, gradsync_status status, const char *what,
                      const char *reason) {
    gs_abort_state *request = &control->abort;
    int error = errno;
    if (!atomic_exchange(&request->is_begun, true)) {
        request->status = status;
        request->what = what;
        memcpy(request->reason.text, reason, strnlen(reason, sizeof request->reason.text - 1));
        request->is_complete = true;
    }
    if (control->process.is_forked_copy)
        return;
    if (control->rank_info.size > 1) {
        gs_poller_wake(&control->loop.poller);
        await_failure(control);
    } else {
        gs_family_fail(control, status, what, reason);
        if (control->failure.notify)
            control->failure.notify(control->failure.notify_context);
    }
    errno = error;
}

gs_failure gs_abort_failure(const gs_control *control) {
    const gs_abort_state *request = &control->abort;
    if (!request->is_complete)
        return gs_family_failure(control);
    return gs_failure_of(request->status, "rank %d %s%s", gs_own_job_rank(control), request->what,
                         request->reason.text);
}

void gs_control_abort(gs_control *control, const char *reason) {
    gs_abort_request(control, GRADSYNC_ERR_ABORTED, "aborted the group: ", reason);
}
