/* Choosing the next generation. The lowest ready member coordinates, and the members of the present
 * view decide by single-decree Paxos, so that a coordinator may die or be cut off at any point. */
#include "membership/internal.h"

#include "base/portable.h"

static const double follower_pause_s = 0.1;

/* ---- The vote -------------------------------------------------------------------------------- */

static bool all_agree(gs_election *election, gs_paxos_kind kind, uint64_t ballot) {
    gs_round *round = &election->round;
    gs_round_ask(round, kind, ballot, election->proposal);
    for (int index = 0; index < round->count; index++)
        if (round->questions[index].error ||
            round->questions[index].reply.header.kind != GS_PAXOS_AGREED)
            return false;
    return true;
}

/* A view that a voter has accepted may have been decided, so it replaces the proposal. If some of
 * its members are gone, its generation fails at once, and the next one leaves them out. */
static void adopt_accepted_view(gs_election *election) {
    uint64_t highest = 0;
    for (int index = 0; index < election->round.count; index++) {
        gs_paxos_message *reply = &election->round.questions[index].reply;
        const gs_view *accepted = gs_paxos_view(reply, election->agent->rendezvous.size);
        if (accepted && reply->header.ballot > highest) {
            highest = reply->header.ballot;
            gs_view_copy(election->proposal, accepted);
        }
    }
}

static gradsync_status vote(gs_election *election, int voters) {
    const gs_view *view = election->view;
    gs_view *proposal = election->proposal;
    proposal->changes += voters < view->size || voters < proposal->size;
    proposal->lost += (uint64_t)(view->size - voters);
    proposal->joined += (uint64_t)(proposal->size - voters);
    GS_TRY(gs_election_complete_proposal(election));
    if (!proposal->nonce)
        return GRADSYNC_OK;
    /* No two ranks use one ballot. */
    uint64_t ballot =
        (election->ballot / GS_MAX_SEATS + 1) * GS_MAX_SEATS + (uint64_t)election->rank;
    election->ballot = ballot;
    gs_round_clear(&election->round);
    for (int rank = 0; rank < view->size; rank++)
        if (election->presence[rank] == GS_READY)
            gs_round_add(&election->round, &view->members[rank]);
    if (!all_agree(election, GS_PAXOS_PREPARE, ballot))
        return GRADSYNC_OK;
    adopt_accepted_view(election);
    if (all_agree(election, GS_PAXOS_ACCEPT, ballot)) {
        gs_witness_record(election->agent, proposal);
        gs_election_announce(election);
    }
    return GRADSYNC_OK;
}

/* ---- Deciding when to vote ------------------------------------------------------------------- */

/* A rank that answers may be evaluating or saving, and is never left out. One that has been in the
 * call has merely timed out sooner, so another is named first. */
static int find_busy_rank(const gs_election *election) {
    int found = -1;
    for (int rank = election->view->size; rank-- > 0;)
        if (election->presence[rank] == GS_BUSY &&
            (found < 0 || election->was_ready[rank] <= election->was_ready[found]))
            found = rank;
    return found;
}

static int find_newly_silent_rank(const gs_election *election) {
    double now = gs_running_time(), silence_s = gs_silence_s(election->wait.timeout_s);
    for (int rank = 0; rank < election->view->size; rank++)
        if (election->presence[rank] == GS_SILENT && now - election->heard_at[rank] < silence_s)
            return rank;
    return -1;
}

static void describe_minority(gs_election *election, int voters) {
    gs_strbuf_add(&election->obstacle,
                  "a majority%s: only %d of the group's %d ranks are here to recover. The others "
                  "are stopped, cut off or not known to be dead, and may go on without these",
                  election->agent->witness[0] ? ", or half of the machines" : "", voters,
                  election->view->size);
}

static bool can_vote(gs_election *election, int *voters, gs_quorum *quorum) {
    const gs_view *view = election->view;
    gs_view *proposal = election->proposal;
    gs_strbuf *obstacle = &election->obstacle;
    *proposal = *view;
    proposal->generation++;
    proposal->size = 0;
    for (int rank = 0; rank < view->size; rank++)
        if (election->presence[rank] == GS_READY)
            proposal->members[proposal->size++] = view->members[rank];
    *voters = proposal->size;
    obstacle->text[0] = '\0';
    int busy = find_busy_rank(election);
    if (busy >= 0) {
        gs_strbuf_add(obstacle,
                      "rank %d (process %d), which is running, to call gradsync_group_recover",
                      busy, view->members[busy].pid);
        return false;
    }
    *quorum = gs_view_quorum(view, election->presence, proposal, election->agent->witness[0]);
    if (*quorum == GS_NO_QUORUM) {
        describe_minority(election, *voters);
        return false;
    }
    int silent = find_newly_silent_rank(election);
    if (silent >= 0) {
        gs_strbuf_add(obstacle, "rank %d, which does not answer", silent);
        return false;
    }
    gs_election_add_applicants(election);
    if (proposal->size < election->agent->min_workers) {
        gs_strbuf_add(obstacle, "newcomers: the group has %d rank(s) left, and min_workers is %d",
                      proposal->size, election->agent->min_workers);
        return false;
    }
    gs_strbuf_add(obstacle, "the %d ranks that are left to agree on a new group", *voters);
    return true;
}

/* The range grows, so that a member asks few others unless many are gone. */
static bool has_lower_ready_rank(gs_election *election) {
    for (int first = 0, end; first < election->rank; first = end) {
        end = (int)gs_min((uint64_t)election->rank, 4 * (uint64_t)first + 2);
        gs_election_poll(election, first, end);
        /* Ranks that have the next view are no longer ready, but one of them has coordinated. */
        if (gs_election_is_outdated(election))
            return true;
        for (int rank = first; rank < end; rank++)
            if (election->presence[rank] == GS_READY)
                return true;
    }
    return false;
}

static void set_coordinates(gs_agent *agent, bool coordinates) {
    pthread_mutex_lock(&agent->lock);
    if (coordinates && !agent->coordinates)
        pthread_cond_broadcast(&agent->changed);
    agent->coordinates = coordinates;
    pthread_mutex_unlock(&agent->lock);
}

/* A follower's interval grows with the number of `pollers`, so that the ranks that they all poll
 * are not overloaded. */
static void postpone_poll(gs_election *election, int pollers) {
    election->pause_s = follower_pause_s;
    election->next_poll_at = gs_running_time() + follower_pause_s * pollers / 8;
}

static gradsync_status try_to_regroup(gs_election *election) {
    if (election->rank < 0)
        return gs_apply(election);
    if (gs_running_time() < election->next_poll_at)
        return GRADSYNC_OK;
    bool follows = has_lower_ready_rank(election);
    set_coordinates(election->agent, !follows);
    /* A follower surveys the group only when it is about to say why it is still waiting. */
    if (follows && gs_wait_elapsed_s(&election->wait) < gs_wait_warning_s(&election->wait) * 0.9) {
        election->obstacle = (gs_strbuf){"a lower rank to form the new group"};
        postpone_poll(election, election->rank);
        return GRADSYNC_OK;
    }
    int voters;
    gs_election_poll(election, 0, election->view->size);
    gs_round_update_stale(&election->round, election->view);
    if (follows)
        postpone_poll(election, election->view->size);
    gs_quorum quorum;
    if (!can_vote(election, &voters, &quorum))
        return GRADSYNC_OK;
    bool coordinates = election->proposal->members[0].incarnation == election->self.incarnation;
    /* The witness is asked last, since the side that it chooses is the only one from then on. */
    bool may_go_on = quorum == GS_QUORUM;
    if (!may_go_on && coordinates)
        GS_TRY(gs_witness_break_tie(election, &may_go_on));
    else if (!may_go_on)
        gs_strbuf_add(&election->obstacle, ", for which the lowest must win the witness's vote");
    return coordinates && may_go_on ? vote(election, voters) : GRADSYNC_OK;
}

gradsync_status gs_agent_regroup(gs_agent *agent, gs_wait wait, bool has_state, gs_place *place) {
    agent->has_state = has_state;
    return gs_election_hold(agent, wait, try_to_regroup, false, place);
}
