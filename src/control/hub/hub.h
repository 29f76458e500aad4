/* The hub on rank 0, which holds a link to every rank. */
#ifndef GRADSYNC_CONTROL_HUB_HUB_H
#define GRADSYNC_CONTROL_HUB_HUB_H

#include "bootstrap/bootstrap.h"
#include "control/internal.h"

/* ---- The data -------------------------------------------------------------------------------- */

/* The hub's data: rank 0's view of all ranks. The control channel's lock guards it. */

typedef struct gs_peer {
    gs_identity identity;
    int local_rank;
    bool has_joined;

    /* What the rank has sent. */
    gs_rank_status status;
    gs_arrival arrival;
    bool has_proposed;
    double heard_at;

    uint64_t agreed;          /* this many of its calls equal the reference */
    uint64_t queries_polled;  /* this many of its queries have been through a status poll */
    uint64_t requests_polled; /* and this many of its requests for the summaries */

    /* What the hub has sent. */
    gs_hub_status sent_status;
    double status_sent_at;
    bool was_welcomed, was_sent_failure, was_given_descriptor;
    uint64_t queries_answered, final_calls_sent;
    uint64_t requests_answered;
    uint64_t request; /* the one that is being answered */
    size_t summaries_sent;
    uint64_t released; /* this many set-up collectives are complete for the rank */
    size_t bytes_sent; /* of the open broadcast */

    gs_link link;
} gs_peer;

typedef struct gs_hub {
    /* The parts of rank 0's own gs_control that the hub works with. */
    const gs_rank_info *rank_info;
    const gs_poller *poller;
    const gs_call_log *calls;
    gs_setup *setup;
    const gs_failure_state *own_failure;

    int size;
    int machines;   /* 0 until all ranks have joined */
    uint64_t group; /* as on the status page */
    int last_calls_descriptor;
    double silence_s; /* 0 unless heartbeats are expected */
    const char *advice_for_absent;
    bool is_due;                /* there is work that should not wait for the next tick */
    gs_hub_status status;       /* the fields that are the same for all ranks */
    uint64_t open_setup;        /* the latest set-up collective that all ranks have arrived at */
    double poll_deadline;       /* 0 unless a status poll is under way */
    gs_rank_summary *summaries; /* all ranks, as the last status poll found them */
    gs_strbuf awaited;          /* the awaited ones among them */
    gs_proposal proposal;       /* becomes the first failure when the status poll ends */
    gs_failure first_failure;
    gs_peer peers[];
} gs_hub;

static inline bool gs_hub_has_failed(const gs_hub *hub) {
    return hub->first_failure.status != GRADSYNC_OK;
}

/* Records the group's first failure. Later ones are ignored. */
static inline void gs_hub_fail(gs_hub *hub, const gs_failure *failure) {
    if (!gs_hub_has_failed(hub))
        hub->first_failure = *failure;
}

/* Makes the control thread serve the hub without waiting for a tick. */
static inline void gs_hub_serve_soon(gs_hub *hub) {
    hub->is_due = true;
    gs_poller_wake(hub->poller);
}

static inline bool gs_peer_has_left(const gs_peer *peer) {
    return peer->status.flags & GS_REPORT_LEFT;
}

/* ---- Serving the links ----------------------------------------------------------------------- */

/* The hub on rank 0, which holds a link to every rank: its life, and its share of the event loop.
 */

/* Sets `control->hub`, which must be closed and freed even if this fails. */
gradsync_status gs_hub_create(gs_control *control, const gs_rendezvous *rendezvous);
void gs_hub_close(gs_hub *hub);
/* Takes the socket, even if it fails. */
gradsync_status gs_hub_attach(gs_hub *hub, const gs_connection *connection);
/* Announces to every rank that the group is complete. */
void gs_hub_welcome(gs_hub *hub, const gs_roster *roster);

/* From now on a rank that sends nothing for this long fails the group. */
void gs_hub_expect_heartbeats(gs_hub *hub, double silence_s);

/* Handles all that has arrived from a rank. A link that ends unannounced fails the group. */
void gs_hub_receive(gs_hub *hub, int rank, bool process_ended);
/* Compares the ranks, advances any status poll, and sends each rank what is pending. */
void gs_hub_serve(gs_hub *hub, bool is_tick);

/* Whether rank 0's calls have all been compared, or all ranks know of the failure. */
bool gs_hub_can_leave(const gs_hub *hub);
/* Sends the other ranks rank 0's final calls, and then closes their links. */
void gs_hub_leave(gs_hub *hub);
bool gs_hub_has_others(const gs_hub *hub);

/* ---- Comparing calls ------------------------------------------------------------------------- */

/* The hub compares every rank's calls with a reference: the longest run that any rank has
 * reported. Equal hashes confirm a whole run at once, so the calls themselves are fetched only if
 * the reference lacks them or a difference must be found. */

/* Compares the calls of one report. */
void gs_compare_calls(gs_hub *hub, int rank, const gs_calls *calls, size_t count);
/* Updates the hub's status, fails the group if a rank has gone beyond one that left, and opens the
 * set-up collective that all ranks have arrived at. */
void gs_compare_ranks(gs_hub *hub);

/* ---- The status poll ------------------------------------------------------------------------- */

/* Before the hub names a rank as a cause, it asks every rank for its status. The poll finds ranks
 * that are stopped or behind, and lets a death be reported in place of the errors that it caused.
 */

/* Takes a rank's proposal. One that may have its cause on another rank waits for a poll. */
void gs_status_poll_propose(gs_hub *hub, const gs_failure_message *failure);
/* Starts a poll if a rank has asked about the others, or ends one that is complete or late. */
void gs_status_poll_serve(gs_hub *hub);

#endif
