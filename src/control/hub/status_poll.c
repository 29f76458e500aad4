/* Asking every rank for its status, for errors and for `gradsync status`. */
#include "control/hub/hub.h"

#include "control/internal.h"

static void start(gs_hub *hub) {
    hub->status.status_poll++;
    hub->poll_deadline = gs_running_time() + GS_STATUS_POLL_S;
}

static bool may_be_secondary(gradsync_status status) {
    return status == GRADSYNC_ERR_PEER || status == GRADSYNC_ERR_NCCL ||
           status == GRADSYNC_ERR_CUDA || status == GRADSYNC_ERR_SYSTEM;
}

void gs_status_poll_propose(gs_hub *hub, const gs_failure_message *failure) {
    gs_proposal proposal = {gs_failure_of((gradsync_status)failure->status, "%s", failure->text),
                            .append_awaited = failure->append_awaited};
    bool has_earlier = hub->proposal.failure.status != GRADSYNC_OK;
    if (has_earlier && (proposal.append_awaited || !hub->proposal.append_awaited))
        return;
    if (!proposal.append_awaited && !may_be_secondary(proposal.failure.status)) {
        gs_hub_fail(hub, &proposal.failure);
        return;
    }
    hub->proposal = proposal;
    /* A timeout can use a poll that is under way, but an error needs answers from after it
     * arose. */
    if (!has_earlier && !(proposal.append_awaited && hub->poll_deadline > 0))
        start(hub);
}

static bool is_silent(const gs_hub *hub, const gs_peer *peer) {
    return peer->link.is_open && peer->status.status_poll != hub->status.status_poll;
}

static gs_contact contact_with(const gs_hub *hub, const gs_peer *peer) {
    if (!peer->has_joined)
        return GS_CONTACT_ABSENT;
    if (!peer->link.is_open)
        return gs_peer_has_left(peer) ? GS_CONTACT_LEFT : GS_CONTACT_LOST;
    return is_silent(hub, peer) ? GS_CONTACT_SILENT : GS_CONTACT_ANSWERS;
}

static gs_rank_summary summarise(const gs_hub *hub, int rank) {
    const gs_peer *peer = &hub->peers[rank];
    gs_rank_summary summary = {.identity = peer->identity,
                               .position = peer->status.position,
                               .activity = peer->status.activity,
                               .job_rank = gs_job_rank(hub->rank_info, rank),
                               .contact = contact_with(hub, peer),
                               .is_exact = peer->link.is_local};
    summary.position.last = gs_last_call_of(&hub->calls->last_calls, rank, &summary.position.last);
    float since_report_s = (float)(gs_running_time() - peer->heard_at);
    summary.activity.since_step_s += since_report_s;
    summary.activity.since_call_s += since_report_s;
    return summary;
}

static void conclude(gs_hub *hub) {
    hub->poll_deadline = 0;
    for (int rank = 0; rank < hub->size; rank++) {
        gs_peer *peer = &hub->peers[rank];
        hub->summaries[rank] = summarise(hub, rank);
        peer->queries_polled = peer->status.queries;
        peer->requests_polled = peer->status.requests;
    }
    const gs_rank_summary *furthest = gs_mark_awaited(hub->summaries, hub->size);
    hub->awaited = gs_describe_awaited(hub->summaries, hub->size, furthest, hub->advice_for_absent);
    if (hub->proposal.failure.status == GRADSYNC_OK || gs_hub_has_failed(hub))
        return;
    if (hub->proposal.append_awaited)
        gs_strbuf_add(&hub->proposal.failure.message, "%s", hub->awaited.text);
    gs_hub_fail(hub, &hub->proposal.failure);
}

void gs_status_poll_serve(gs_hub *hub) {
    bool is_asked = false, is_complete = true;
    for (int rank = 0; rank < hub->size; rank++) {
        const gs_peer *peer = &hub->peers[rank];
        is_asked |= peer->status.queries != peer->queries_polled ||
                    peer->status.requests != peer->requests_polled;
        is_complete &= !is_silent(hub, peer);
    }
    if (hub->poll_deadline == 0 && is_asked)
        start(hub);
    else if (hub->poll_deadline > 0 && (is_complete || gs_running_time() >= hub->poll_deadline))
        conclude(hub);
}
