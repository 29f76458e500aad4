/* Choosing the next generation. The lowest ready member coordinates, and the members of the present
 * view decide by single-decree Paxos, so that a coordinator may die or be cut off at any point. */
#include "membership/internal.h"

#include "base/portable.h"

static const double follower_pause_s = 0.1;

/* ---- The vote -------------------------------------------------------------------------------- */

static bool all_agree(gs_meeting *meeting, gs_note_kind kind, uint64_t ballot) {
    gs_round *round = &meeting->round;
    gs_round_ask(round, kind, ballot, meeting->proposal);
    for (int index = 0; index < round->count; index++)
        if (round->questions[index].error ||
            round->questions[index].reply.header.kind != GS_NOTE_AGREED)
            return false;
    return true;
}

/* A view that a voter has accepted may have been decided, so it replaces the proposal. If some of
 * its members are gone, its generation fails at once, and the next one leaves them out. */
static void adopt_accepted_view(gs_meeting *meeting) {
    uint64_t highest = 0;
    for (int index = 0; index < meeting->round.count; index++) {
        gs_note *reply = &meeting->round.questions[index].reply;
        const gs_view *accepted = gs_note_view(reply, meeting->agent->rendezvous.size);
        if (accepted && reply->header.ballot > highest) {
            highest = reply->header.ballot;
            gs_view_copy(meeting->proposal, accepted);
        }
    }
}

/* The voters are the proposal's first members. */
static gradsync_status vote(gs_meeting *meeting, int voters) {
    const gs_view *view = meeting->view;
    gs_view *proposal = meeting->proposal;
    proposal->changes += voters < view->size || voters < proposal->size;
    proposal->lost += (uint64_t)(view->size - voters);
    proposal->joined += (uint64_t)(proposal->size - voters);
    GS_TRY(gs_meeting_complete_proposal(meeting));
    /* No two ranks use one ballot. */
    uint64_t ballot = (meeting->ballot / GS_MAX_SEATS + 1) * GS_MAX_SEATS + (uint64_t)meeting->rank;
    meeting->ballot = ballot;
    gs_round_clear(&meeting->round);
    for (int rank = 0; rank < voters; rank++)
        gs_round_add(&meeting->round, &proposal->members[rank]);
    if (!all_agree(meeting, GS_NOTE_PREPARE, ballot))
        return GRADSYNC_OK;
    adopt_accepted_view(meeting);
    if (all_agree(meeting, GS_NOTE_ACCEPT, ballot))
        gs_meeting_announce(meeting);
    return GRADSYNC_OK;
}

/* ---- Deciding when to vote ------------------------------------------------------------------- */

/* A busy rank is waited for much longer than a silent one: it may be evaluating or saving. */
static int find_awaited_rank(const gs_meeting *meeting) {
    double now = gs_running_time(), silence_s = gs_silence_s(meeting->timeout_s);
    for (int rank = 0; rank < meeting->view->size; rank++) {
        gs_presence presence = meeting->presence[rank];
        if ((presence == GS_SILENT && now - meeting->heard_at[rank] < silence_s) ||
            (presence == GS_BUSY && now - meeting->started < meeting->timeout_s / 2))
            return rank;
    }
    return -1;
}

static bool is_ripe(gs_meeting *meeting, int *voters) {
    const gs_view *view = meeting->view;
    gs_view *proposal = meeting->proposal;
    gs_strbuf *obstacle = &meeting->obstacle;
    *proposal = *view;
    proposal->generation++;
    proposal->size = 0;
    for (int rank = 0; rank < view->size; rank++)
        if (meeting->presence[rank] == GS_READY)
            proposal->members[proposal->size++] = view->members[rank];
    *voters = proposal->size;
    obstacle->text[0] = '\0';
    if (!gs_view_has_quorum(view, meeting->presence, proposal)) {
        gs_strbuf_add(obstacle,
                      "a majority: only %d of the group's %d ranks are here to recover. The others "
                      "are stopped, cut off or not known to be dead, and may go on without these",
                      *voters, view->size);
        return false;
    }
    int awaited = find_awaited_rank(meeting);
    if (awaited >= 0) {
        gs_strbuf_add(obstacle, "rank %d to call gradsync_group_recover", awaited);
        return false;
    }
    gs_meeting_add_applicants(meeting);
    if (proposal->size < meeting->agent->min_workers) {
        gs_strbuf_add(obstacle, "newcomers: the group has %d rank(s) left, and min_workers is %d",
                      proposal->size, meeting->agent->min_workers);
        return false;
    }
    gs_strbuf_add(obstacle, "the %d ranks that are left to agree on a new group", *voters);
    return true;
}

/* The range grows, so that a member asks few others unless many are gone. */
static bool has_lower_ready_rank(gs_meeting *meeting) {
    for (int first = 0, end; first < meeting->rank; first = end) {
        end = (int)gs_min((uint64_t)meeting->rank, 4 * (uint64_t)first + 2);
        gs_meeting_poll(meeting, first, end, 0);
        /* Ranks that have the next view are no longer ready, but one of them has coordinated. */
        if (gs_meeting_is_outdated(meeting))
            return true;
        for (int rank = first; rank < end; rank++)
            if (meeting->presence[rank] == GS_READY)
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
static void postpone_poll(gs_meeting *meeting, int pollers) {
    meeting->pause_s = follower_pause_s;
    meeting->next_poll_at = gs_running_time() + follower_pause_s * pollers / 8;
}

static gradsync_status try_to_regroup(gs_meeting *meeting) {
    if (meeting->rank < 0)
        return gs_apply(meeting);
    if (gs_running_time() < meeting->next_poll_at)
        return GRADSYNC_OK;
    bool follows = has_lower_ready_rank(meeting);
    set_coordinates(meeting->agent, !follows);
    /* A follower surveys the group only when it is about to say why it is still waiting. */
    if (follows &&
        gs_running_time() - meeting->started < gs_long_wait_s(meeting->timeout_s) * 0.9) {
        meeting->obstacle = (gs_strbuf){"a lower rank to form the new group"};
        postpone_poll(meeting, meeting->rank);
        return GRADSYNC_OK;
    }
    int voters;
    gs_meeting_poll(meeting, 0, meeting->view->size, !follows);
    gs_round_tell_laggards(&meeting->round, meeting->view);
    if (follows)
        postpone_poll(meeting, meeting->view->size);
    if (is_ripe(meeting, &voters) &&
        meeting->proposal->members[0].incarnation == meeting->self.incarnation)
        return vote(meeting, voters);
    return GRADSYNC_OK;
}

gradsync_status gs_agent_regroup(gs_agent *agent, const gs_patience *patience, gs_place *place) {
    return gs_meeting_hold(agent, patience, try_to_regroup, false, place);
}
