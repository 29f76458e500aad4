/* Asking every rank for its status, to name the ranks that the others wait for. */
#include "control/hub/hub.h"

#include "control/internal.h"

enum {
    RANKS_NAMED = 8
};

typedef enum delay {
    ABSENT,
    SILENT,
    BEHIND,
    DELAYS
} delay;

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

static bool is_before(const gs_position *a, const gs_position *b) {
    if (a->calls != b->calls)
        return a->calls < b->calls;
    return a->setups != b->setups ? a->setups < b->setups : a->progress < b->progress;
}

typedef struct position_range {
    const gs_position *slowest, *fastest;
} position_range;

static position_range find_position_range(const gs_hub *hub) {
    position_range ends = {&hub->peers[0].status.position, &hub->peers[0].status.position};
    for (int rank = 1; rank < hub->size; rank++) {
        const gs_position *position = &hub->peers[rank].status.position;
        if (is_before(position, ends.slowest))
            ends.slowest = position;
        if (is_before(ends.fastest, position))
            ends.fastest = position;
    }
    return ends;
}

static bool is_delayed(const gs_hub *hub, const gs_peer *peer, delay kind, position_range ends) {
    const gs_position *position = &peer->status.position;
    if (kind == BEHIND)
        return !is_before(ends.slowest, position) && is_before(position, ends.fastest);
    return kind == ABSENT ? !peer->has_joined : is_silent(hub, peer);
}

static void add_delayed(gs_strbuf *buffer, const gs_hub *hub, int rank, delay kind) {
    if (kind == ABSENT) {
        gs_strbuf_add(buffer, "rank %d, which has not joined", gs_job_rank(hub->rank_info, rank));
        return;
    }
    char text[GS_CALL_TEXT_SIZE];
    const gs_peer *peer = &hub->peers[rank];
    gs_call last = gs_last_call_of(&hub->calls->last_calls, rank, &peer->status.position.last);
    gs_describe_rank(buffer, hub->rank_info, &peer->identity);
    gs_strbuf_add(buffer, ", which is %s; its last %scall was %s",
                  kind == SILENT ? "stopped or cut off" : "running but behind",
                  kind == SILENT && !peer->link.is_local ? "reported " : "",
                  gs_call_describe(&last, text));
}

static bool name_delayed(gs_strbuf *buffer, const gs_hub *hub, delay kind, position_range ends) {
    int count = 0;
    for (int rank = 0; rank < hub->size; rank++) {
        if (!is_delayed(hub, &hub->peers[rank], kind, ends) || ++count > RANKS_NAMED)
            continue;
        gs_strbuf_add(buffer, "%s", count > 1 ? "; and for " : "");
        add_delayed(buffer, hub, rank, kind);
    }
    if (count > RANKS_NAMED)
        gs_strbuf_add(buffer, "; and for %d more", count - RANKS_NAMED);
    if (count > 0 && kind == ABSENT)
        gs_strbuf_add(buffer, "%s", hub->advice_for_absent);
    return count > 0;
}

static gs_strbuf describe_awaited(const gs_hub *hub) {
    char text[GS_CALL_TEXT_SIZE];
    gs_strbuf buffer = {0};
    position_range ends = find_position_range(hub);
    const char *furthest = gs_call_describe(&ends.fastest->last, text);
    for (delay kind = ABSENT; kind < DELAYS; kind++) {
        if (!name_delayed(&buffer, hub, kind, ends))
            continue;
        if (ends.fastest->calls > 0)
            gs_strbuf_add(&buffer, ". The others have reached %s", furthest);
        return buffer;
    }
    gs_strbuf_add(&buffer, "the transfer itself: every rank is running and has reached %s",
                  furthest);
    if (hub->machines > 1)
        gs_strbuf_add(&buffer, ". Check the network between the machines, and NCCL_SOCKET_IFNAME");
    return buffer;
}

static void conclude(gs_hub *hub) {
    hub->poll_deadline = 0;
    hub->awaited = describe_awaited(hub);
    for (int rank = 0; rank < hub->size; rank++)
        hub->peers[rank].queries_polled = hub->peers[rank].status.queries;
    if (hub->proposal.append_awaited)
        gs_strbuf_add(&hub->proposal.failure.message, "%s", hub->awaited.text);
    if (hub->proposal.failure.status != GRADSYNC_OK)
        gs_hub_fail(hub, &hub->proposal.failure);
}

void gs_status_poll_serve(gs_hub *hub) {
    if (gs_hub_has_failed(hub)) {
        hub->poll_deadline = 0;
        return;
    }
    bool is_asked = false, is_complete = true;
    for (int rank = 0; rank < hub->size; rank++) {
        const gs_peer *peer = &hub->peers[rank];
        is_asked |= peer->status.queries != peer->queries_polled;
        is_complete &= !is_silent(hub, peer);
    }
    if (hub->poll_deadline == 0 && is_asked)
        start(hub);
    else if (hub->poll_deadline > 0 && (is_complete || gs_running_time() >= hub->poll_deadline))
        conclude(hub);
}
