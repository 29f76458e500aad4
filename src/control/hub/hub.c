/* Rank 0's end of all links. It notices a lost rank, and tells the others. */
#include "control/hub/hub.h"
#include "control/internal.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

/* ---- Sending --------------------------------------------------------------------------------- */

/* This many messages keep a socket busy, without letting one rank delay the others. */
enum {
    MESSAGES_PER_TURN = 64
};

static bool post_welcome(const gs_hub *hub, gs_peer *peer) {
    if (hub->machines == 0 || peer->was_welcomed || gs_hub_has_failed(hub))
        return false;
    gs_message *message = &peer->link.out;
    message->welcome.local_rank = peer->local_rank;
    message->welcome.machines = hub->machines;
    message->welcome.group = hub->group;
    gs_message_set_header(message, GS_MESSAGE_WELCOME, 0);
    gs_link_post(&peer->link, peer->link.is_local ? hub->last_calls_descriptor : -1);
    return peer->was_welcomed = true;
}

static bool others_are_released(const gs_hub *hub) {
    for (int rank = 1; rank < hub->size; rank++) {
        if (hub->peers[rank].released != hub->open_setup)
            return false;
    }
    return true;
}

/* Rank 0 is released last, because the data is read from its caller's memory. */
static bool post_setup_data(gs_hub *hub, gs_peer *peer) {
    gs_setup *setup = hub->setup;
    gs_message *message = &peer->link.out;
    if (peer->released == hub->open_setup || gs_hub_has_failed(hub))
        return false;
    if (peer == &hub->peers[0]) {
        if (others_are_released(hub))
            peer->released = hub->open_setup;
        return false;
    }
    if (setup->kind == GS_SETUP_BROADCAST && peer->bytes_sent < setup->size) {
        size_t size = gs_min(setup->size - peer->bytes_sent, GS_CHUNK_SIZE);
        memcpy(message->chunk, (const char *)setup->source + peer->bytes_sent, size);
        gs_message_set_header(message, GS_MESSAGE_CHUNK, size);
        gs_link_post(&peer->link, -1);
        peer->bytes_sent += size;
        setup->moved += size;
        return true;
    }
    if (setup->kind == GS_SETUP_DESCRIPTOR && !peer->was_given_descriptor) {
        gs_message_set_header(message, GS_MESSAGE_CHUNK, 0);
        gs_link_post(&peer->link, setup->descriptor);
        return peer->was_given_descriptor = true;
    }
    peer->released = hub->open_setup;
    return false;
}

static bool is_urgent(const gs_hub_status *hub_status, const gs_peer *peer) {
    const gs_hub_status *sent_status = &peer->sent_status;
    uint64_t wanted = peer->status.wanted, calls = peer->status.position.calls;
    return (sent_status->agreed < wanted && hub_status->agreed >= wanted) ||
           (sent_status->wanted <= calls && hub_status->wanted > calls) ||
           (hub_status->fetch_from != 0 && hub_status->fetch_from != sent_status->fetch_from) ||
           hub_status->status_poll != sent_status->status_poll ||
           hub_status->released != sent_status->released ||
           hub_status->exited_rank != sent_status->exited_rank ||
           hub_status->flags != sent_status->flags;
}

static bool post_hub_status(const gs_hub *hub, gs_peer *peer, bool is_tick) {
    gs_hub_status hub_status = hub->status;
    hub_status.released = peer->released;
    if (peer->agreed < peer->status.position.calls && !gs_hub_has_failed(hub))
        hub_status.fetch_from = peer->agreed + 1;
    bool is_stale = hub_status.agreed != peer->sent_status.agreed ||
                    hub_status.hub.calls != peer->sent_status.hub.calls ||
                    (is_tick && hub->silence_s > 0 &&
                     gs_running_time() > peer->status_sent_at + gs_heartbeat_s(hub->silence_s));
    if (!is_urgent(&hub_status, peer) && !(is_tick && is_stale))
        return false;
    peer->link.out.hub_status = peer->sent_status = hub_status;
    peer->status_sent_at = gs_running_time();
    gs_message_set_header(&peer->link.out, GS_MESSAGE_HUB_STATUS, 0);
    gs_link_post(&peer->link, -1);
    return true;
}

static bool post_failure(const gs_hub *hub, gs_peer *peer) {
    if (!gs_hub_has_failed(hub) || peer->was_sent_failure)
        return false;
    gs_message_of_failure(&peer->link.out, GS_MESSAGE_FAILURE, &hub->first_failure, false);
    gs_link_post(&peer->link, -1);
    return peer->was_sent_failure = true;
}

static bool post_awaited(const gs_hub *hub, gs_peer *peer) {
    if (peer->queries_answered == peer->queries_polled)
        return false;
    size_t size = strlen(hub->awaited.text) + 1;
    memcpy(peer->link.out.awaited, hub->awaited.text, size);
    gs_message_set_header(&peer->link.out, GS_MESSAGE_AWAITED, size);
    gs_link_post(&peer->link, -1);
    peer->queries_answered = peer->queries_polled;
    return true;
}

static bool post_summaries(const gs_hub *hub, gs_peer *peer) {
    if (peer->requests_answered == peer->requests_polled)
        return false;
    if (peer->summaries_sent == 0)
        peer->request = peer->requests_polled;
    gs_summaries *part = &peer->link.out.summaries;
    size_t count = gs_min((size_t)hub->size - peer->summaries_sent, GS_SUMMARIES_PER_MESSAGE);
    part->request = peer->request;
    part->first = peer->summaries_sent;
    memcpy(part->items, hub->summaries + part->first, count * sizeof *part->items);
    gs_message_set_header(&peer->link.out, GS_MESSAGE_SUMMARIES, count);
    gs_link_post(&peer->link, -1);
    peer->summaries_sent = (part->first + count) % (size_t)hub->size;
    if (peer->summaries_sent == 0)
        peer->requests_answered = peer->request;
    return true;
}

static bool post_final_calls(const gs_hub *hub, gs_peer *peer) {
    uint64_t sent = gs_max(peer->final_calls_sent, peer->sent_status.agreed),
             last = hub->peers[0].agreed;
    if (!(hub->status.flags & GS_HUB_LEFT) || gs_hub_has_failed(hub) || sent >= last ||
        peer == &hub->peers[0])
        return false;
    size_t count = gs_history_copy(hub->calls->reference, sent, last, &peer->link.out.calls);
    gs_message_set_header(&peer->link.out, GS_MESSAGE_FINAL_CALLS, count);
    gs_link_post(&peer->link, -1);
    peer->final_calls_sent = sent + count;
    return true;
}

/* Closing a TCP socket with unread input would drop its unsent output. So the hub only shuts its
 * sending side, and the rank closes the connection. */
static void close_if_done(const gs_hub *hub, gs_peer *peer) {
    bool is_compared = peer->agreed >= peer->status.position.calls || gs_hub_has_failed(hub);
    bool is_closing = (peer->status.flags & GS_REPORT_CLOSING) && is_compared;
    if (peer == &hub->peers[0] || !(is_closing || (hub->status.flags & GS_HUB_LEFT)))
        return;
    if (peer->link.is_local) {
        gs_link_close(&peer->link);
    } else if (!peer->link.cannot_send) {
        shutdown(peer->link.socket, SHUT_WR);
        peer->link.cannot_send = true;
    }
}

/* Sends all that is pending for the rank. A status that is not urgent waits for a tick. */
static void hub_send(gs_hub *hub, int rank, bool is_tick) {
    gs_peer *peer = &hub->peers[rank];
    for (int turn = 0; gs_link_flush(&peer->link); turn++) {
        if (turn == MESSAGES_PER_TURN) {
            gs_hub_serve_soon(hub);
            return;
        }
        if (!post_welcome(hub, peer) && !post_setup_data(hub, peer) &&
            !post_hub_status(hub, peer, is_tick) && !post_failure(hub, peer) &&
            !post_awaited(hub, peer) && !post_final_calls(hub, peer) &&
            !post_summaries(hub, peer)) {
            close_if_done(hub, peer);
            return;
        }
    }
}

/* ---- Serving the links ----------------------------------------------------------------------- */

gradsync_status gs_hub_attach(gs_hub *hub, const gs_connection *connection) {
    int rank = connection->identity.rank;
    gs_peer *peer = &hub->peers[rank];
    GS_TRY(gs_link_open(&peer->link, connection, hub->poller->epoll, (uint64_t)rank));
    peer->identity = connection->identity;
    peer->has_joined = true;
    peer->sent_status.exited_rank = -1;
    return GRADSYNC_OK;
}

static gradsync_status link_own_rank(gs_control *control, const gs_rendezvous *rendezvous) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends))
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot make a socket pair: %s", strerror(errno));
    control->member.hub_identity = gs_identity_of(rendezvous);
    gs_connection down = {gs_descriptor_own(ends[0]), .is_local = true,
                          .identity = control->member.hub_identity};
    gs_connection up = {gs_descriptor_own(ends[1]), .is_local = true};
    gradsync_status status = gs_hub_attach(control->hub, &down);
    if (status == GRADSYNC_OK)
        return gs_link_open(&control->member.uplink, &up, control->loop.poller.epoll,
                            GS_TAG_UPLINK);
    gs_socket_close(&up.socket);
    return status;
}

gradsync_status gs_hub_create(gs_control *control, const gs_rendezvous *rendezvous) {
    gs_hub *hub = control->hub =
        calloc(1, sizeof *hub + (size_t)rendezvous->size * sizeof(gs_peer));
    if (!hub)
        return gs_out_of_memory("the table of ranks");
    hub->rank_info = &control->rank_info;
    hub->poller = &control->loop.poller;
    hub->calls = &control->calls;
    hub->setup = &control->setup;
    hub->own_failure = &control->failure;
    hub->size = rendezvous->size;
    hub->group = gs_status_name_group(gs_control_status_page(control));
    hub->status.exited_rank = -1;
    hub->advice_for_absent = rendezvous->advice_for_absent ? rendezvous->advice_for_absent : "";
    GS_TRY(gs_last_call_table_create(hub->size, &hub->last_calls_descriptor));
    GS_TRY(
        gs_last_call_table_map(&control->calls.last_calls, hub->last_calls_descriptor, hub->size));
    hub->summaries = calloc((size_t)hub->size, sizeof *hub->summaries);
    if (!hub->summaries)
        return gs_out_of_memory("the table of ranks");
    return link_own_rank(control, rendezvous);
}

void gs_hub_close(gs_hub *hub) {
    for (int rank = 0; rank < hub->size; rank++)
        gs_link_close(&hub->peers[rank].link);
    gs_descriptor_close(&hub->last_calls_descriptor);
}

void gs_hub_welcome(gs_hub *hub, const gs_roster *roster) {
    for (int rank = 0; rank < hub->size; rank++)
        hub->peers[rank].local_rank = roster->ranks[rank].local_rank;
    hub->machines = roster->machines;
    gs_hub_serve_soon(hub);
}

/* A routine report does not make the hub due, because a pass over all ranks for each report would
 * take quadratic time. */
static void handle_report(gs_hub *hub, int rank, const gs_message *message) {
    gs_peer *peer = &hub->peers[rank];
    const gs_rank_status *now = &message->report.status;
    hub->is_due |=
        peer->agreed < hub->status.wanted || gs_rank_status_needs_reply(now, &peer->status);
    peer->status = *now;
    gs_compare_calls(hub, rank, &message->report.calls, gs_message_items(message));
    hub->is_due |= peer->agreed < now->position.calls || gs_hub_has_failed(hub) ||
                   hub->open_setup < now->position.setups;
}

static bool handle(gs_hub *hub, int rank, const gs_message *message) {
    gs_peer *peer = &hub->peers[rank];
    hub->is_due |= message->kind != GS_MESSAGE_REPORT;
    peer->heard_at = gs_running_time();
    switch (message->kind) {
    case GS_MESSAGE_REPORT:
        handle_report(hub, rank, message);
        return true;
    case GS_MESSAGE_ARRIVAL:
        memcpy(&peer->arrival, &message->arrival, message->size);
        peer->bytes_sent = 0;
        peer->was_given_descriptor = false;
        return true;
    case GS_MESSAGE_PROPOSAL:
        peer->has_proposed = true;
        gs_status_poll_propose(hub, &message->failure);
        return true;
    default:
        return false;
    }
}

void gs_hub_receive(gs_hub *hub, int rank, bool process_ended) {
    gs_peer *peer = &hub->peers[rank];
    if (!peer->link.is_open)
        return;
    gs_message message;
    gs_link_result result;
    while ((result = gs_link_read(&peer->link, &message)) == GS_LINK_MESSAGE &&
           handle(hub, rank, &message)) {
    }
    hub->is_due |= peer->link.awaits_room;
    if (result == GS_LINK_EMPTY && !process_ended)
        return;
    hub->is_due = true;
    gs_link_close(&peer->link);
    if (gs_peer_has_left(peer) || peer->has_proposed || (hub->status.flags & GS_HUB_LEFT))
        return;
    gs_call last = gs_last_call_of(&hub->calls->last_calls, rank, &peer->status.position.last);
    bool garbled = result == GS_LINK_MESSAGE || result == GS_LINK_GARBLED;
    gs_failure failure =
        gs_failure_rank_lost(hub->rank_info, &peer->identity, peer->link.is_local, garbled, &last);
    gs_hub_fail(hub, &failure);
}

void gs_hub_expect_heartbeats(gs_hub *hub, double silence_s) {
    hub->silence_s = silence_s;
    for (int rank = 0; rank < hub->size; rank++)
        hub->peers[rank].heard_at = gs_running_time();
}

static void check_heartbeats(gs_hub *hub) {
    for (int rank = 1; rank < hub->size && !gs_hub_has_failed(hub); rank++) {
        const gs_peer *peer = &hub->peers[rank];
        if (!peer->link.is_open || gs_peer_has_left(peer) ||
            !gs_has_fallen_silent(peer->heard_at, hub->silence_s))
            continue;
        gs_call last = gs_last_call_of(&hub->calls->last_calls, rank, &peer->status.position.last);
        gs_failure failure = gs_failure_rank_silent(hub->rank_info, &peer->identity,
                                                    peer->link.is_local, hub->silence_s, &last);
        gs_hub_fail(hub, &failure);
    }
}

static bool all_are_notified(const gs_hub *hub) {
    for (int rank = 0; rank < hub->size; rank++) {
        const gs_peer *peer = &hub->peers[rank];
        if (peer->link.is_open && !(peer->status.flags & GS_REPORT_NOTIFIED))
            return false;
    }
    return true;
}

void gs_hub_serve(gs_hub *hub, bool is_tick) {
    const gs_failure_state *own = hub->own_failure;
    if (!is_tick && !hub->is_due && hub->poll_deadline == 0)
        return;
    hub->is_due = false;
    if (own->status != GRADSYNC_OK && !gs_hub_has_failed(hub))
        hub->first_failure = (gs_failure){own->status, own->message};
    if (!gs_hub_has_failed(hub))
        gs_compare_ranks(hub);
    if (is_tick && gs_on_library_thread())
        check_heartbeats(hub);
    gs_status_poll_serve(hub);
    if (gs_hub_has_failed(hub) && all_are_notified(hub))
        hub->status.flags |= GS_HUB_ALL_NOTIFIED;
    /* Rank 0 is sent its messages last, because its process may exit as soon as it has them. */
    for (int rank = hub->size - 1; rank >= 0; rank--)
        hub_send(hub, rank, is_tick);
}

bool gs_hub_can_leave(const gs_hub *hub) {
    if (gs_hub_has_failed(hub))
        return hub->status.flags & GS_HUB_ALL_NOTIFIED;
    return gs_peer_has_left(&hub->peers[0]) && hub->proposal.failure.status == GRADSYNC_OK &&
           hub->status.agreed >= hub->calls->history->count;
}

void gs_hub_leave(gs_hub *hub) {
    if (hub->proposal.failure.status != GRADSYNC_OK)
        hub->poll_deadline = gs_running_time();
    hub->status.flags |= GS_HUB_LEFT;
    gs_hub_serve(hub, true);
}

bool gs_hub_has_others(const gs_hub *hub) {
    for (int rank = 1; rank < hub->size; rank++) {
        if (hub->peers[rank].link.is_open)
            return true;
    }
    return false;
}
