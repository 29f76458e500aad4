#include "membership/internal.h"

#include "base/log.h"
#include "base/portable.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>

static const double first_pause_s = 0.001, longest_pause_s = 0.1;
/* A shorter timeout would end before a stopped rank could be told from a slow one. */
static const double shortest_regrouping_s = 2;

/* ---- What attempts share --------------------------------------------------------------------- */

/* Only one process at a time can hold a slot, so another that answers from it proves a death. */
static gs_presence presence_of(const gs_question *question, const gs_view *view) {
    const gs_note_header *reply = &question->reply.header;
    const gs_process *asked = &question->to, *sender = &reply->sender;
    if (question->error)
        return question->error == ECONNREFUSED ? GS_CLOSED : GS_SILENT;
    if (sender->incarnation != asked->incarnation)
        return sender->machine == asked->machine && sender->seat == asked->seat &&
                       sender->slot == asked->slot
                   ? GS_DEAD
                   : GS_CLOSED;
    if (reply->presence == GS_DEAD)
        return GS_DEAD;
    bool is_current = reply->job == view->job && reply->generation == view->generation;
    return reply->presence == GS_READY && is_current ? GS_READY : GS_BUSY;
}

void gs_meeting_poll(gs_meeting *meeting, int first, int end, uint64_t ballot) {
    gs_round *round = &meeting->round;
    gs_round_clear(round);
    for (int rank = first; rank < end; rank++)
        gs_round_add(round, &meeting->view->members[rank]);
    gs_round_ask(round, GS_NOTE_POLL, ballot, NULL);
    for (int rank = first; rank < end; rank++) {
        const gs_question *question = &round->questions[rank - first];
        if (meeting->presence[rank] != GS_DEAD)
            meeting->presence[rank] = presence_of(question, meeting->view);
        if (question->error)
            continue;
        meeting->heard_at[rank] = gs_running_time();
        meeting->ballot = gs_max(meeting->ballot, question->reply.header.ballot);
    }
}

void gs_meeting_add_applicants(gs_meeting *meeting) {
    gs_agent *agent = meeting->agent;
    gs_round *round = &meeting->round;
    gs_view *proposal = meeting->proposal;
    gs_round_clear(round);
    pthread_mutex_lock(&agent->lock);
    for (int seat = 0; seat < agent->rendezvous.size; seat++)
        if (agent->applicants[seat].process.incarnation && gs_view_find_seat(proposal, seat) < 0)
            gs_round_add(round, &agent->applicants[seat].process);
    pthread_mutex_unlock(&agent->lock);
    gs_round_ask(round, GS_NOTE_POLL, 0, NULL);
    pthread_mutex_lock(&agent->lock);
    for (const gs_question *asked = round->questions; asked < round->questions + round->count;
         asked++) {
        const gs_note_header *reply = &asked->reply.header;
        /* An applicant that is dropped here, and is alive, soon applies again. */
        if (asked->error || reply->sender.incarnation != asked->to.incarnation)
            agent->applicants[asked->to.seat].process.incarnation = 0;
        else if (reply->presence == GS_READY && reply->job == meeting->view->job &&
                 reply->description == agent->description_digest)
            proposal->members[proposal->size++] = asked->to;
    }
    pthread_mutex_unlock(&agent->lock);
}

gradsync_status gs_meeting_complete_proposal(gs_meeting *meeting) {
    gs_view *proposal = meeting->proposal;
    gs_digest random;
    GS_TRY(gs_digest_random(&random));
    proposal->nonce = gs_digest_prefix(random) | 1;
    proposal->port = 0;
    for (int rank = 0; rank < proposal->size && !proposal->port; rank++)
        if (proposal->members[rank].machine != meeting->self.machine &&
            !(proposal->port = gs_reserve_port()))
            return gs_error(GRADSYNC_ERR_SYSTEM, "rank %d cannot find a free port: %s",
                            meeting->self.seat, strerror(errno));
    return GRADSYNC_OK;
}

void gs_meeting_announce(gs_meeting *meeting) {
    gs_agent *agent = meeting->agent;
    gs_view *decided = meeting->proposal;
    pthread_mutex_lock(&agent->lock);
    gs_agent_learn(agent, decided, GS_READY);
    pthread_mutex_unlock(&agent->lock);
    gs_round_clear(&meeting->round);
    for (int rank = 0; rank < decided->size; rank++)
        gs_round_add(&meeting->round, &decided->members[rank]);
    gs_round_ask(&meeting->round, GS_NOTE_TELL, 0, decided);
}

/* ---- Holding a meeting ----------------------------------------------------------------------- */

/* Without the launcher's word, a process counts the lower seats that may be on its machine. */
static int local_rank_of(const gs_agent *agent) {
    const gs_view *view = agent->view;
    int local_rank = agent->self.seat;
    for (const gs_process *member = view->members; member < view->members + view->size; member++)
        local_rank -= member->seat < agent->self.seat && member->machine != agent->machine;
    return local_rank;
}

static gs_place take_place(gs_agent *agent) {
    const gs_view *view = agent->view;
    int rank = gs_agent_rank(agent);
    if (agent->local_rank < 0)
        agent->local_rank = local_rank_of(agent);
    gs_place place = {.is_member = rank >= 0,
                      .rendezvous = {.size = 1, .local_rank = agent->local_rank},
                      .incarnation = agent->self.incarnation,
                      .changes = view->changes,
                      .lost = view->lost,
                      .joined = view->joined,
                      .first_machines = (int)view->first_machines};
    if (!place.is_member)
        return place;
    agent->entered = view->generation + 1;
    gs_rendezvous *rendezvous = &place.rendezvous;
    bool uses_network = view->port && (rank == 0 || view->members[0].machine != agent->machine);
    rendezvous->rank = rank;
    rendezvous->size = view->size;
    rendezvous->kind = uses_network ? GS_RENDEZVOUS_TCP : GS_RENDEZVOUS_LOCAL;
    rendezvous->key = gs_hmac(&agent->key, &view->nonce, sizeof view->nonce);
    rendezvous->port = (uint16_t)view->port;
    rendezvous->from_id = true;
    gs_addresses_add(&rendezvous->addresses, &view->members[0].address.any);
    return place;
}

static bool has_news(const gs_meeting *meeting) {
    const gs_view *view = meeting->agent->view;
    return view->job != meeting->view->job || view->generation != meeting->view->generation ||
           meeting->agent->self.incarnation != meeting->self.incarnation;
}

bool gs_meeting_is_outdated(const gs_meeting *meeting) {
    pthread_mutex_lock(&meeting->agent->lock);
    bool is_outdated = has_news(meeting);
    pthread_mutex_unlock(&meeting->agent->lock);
    return is_outdated;
}

static void copy_news(gs_meeting *meeting) {
    const gs_agent *agent = meeting->agent;
    gs_view_copy(meeting->view, agent->view);
    meeting->self = agent->self;
    meeting->rank = gs_agent_rank(agent);
    meeting->view_since = gs_running_time();
    meeting->pause_s = first_pause_s;
    meeting->next_poll_at = 0;
    for (int rank = 0; rank < meeting->view->size; rank++) {
        meeting->presence[rank] = GS_SILENT;
        meeting->heard_at[rank] = meeting->view_since;
    }
}

static gradsync_status check_time(gs_meeting *meeting, double limit_s, bool *warned) {
    double waited_s = gs_running_time() - meeting->started;
    if (waited_s >= limit_s)
        return gs_error(GRADSYNC_ERR_TIMEOUT, "rank %d timed out after %g s waiting for %s",
                        meeting->self.seat, limit_s, meeting->obstacle.text);
    if (!*warned && waited_s >= gs_long_wait_s(limit_s)) {
        gs_log(GS_LOG_WARN, meeting->self.seat, "still waiting for %s", meeting->obstacle.text);
        *warned = true;
    }
    return GRADSYNC_OK;
}

/* Is called, and returns, with the lock. */
static gradsync_status repeat(gs_meeting *meeting, gs_attempt *attempt, bool any_view) {
    gs_agent *agent = meeting->agent;
    double limit_s =
        any_view ? meeting->timeout_s : fmax(meeting->timeout_s, shortest_regrouping_s);
    gradsync_status status = GRADSYNC_OK;
    for (bool warned = false;;) {
        gs_fence_read_inbox(agent);
        if (any_view ? agent->view->size > 0
                     : gs_agent_rank(agent) >= 0 && agent->view->generation >= agent->entered)
            return meeting->round.interruption;
        GS_TRY(status);
        if (has_news(meeting))
            copy_news(meeting);
        agent->presence = GS_READY;
        pthread_mutex_unlock(&agent->lock);
        double attempted_at = gs_running_time();
        meeting->pause_s = fmin(meeting->pause_s * 1.5, longest_pause_s);
        status = attempt(meeting);
        if (status == GRADSYNC_OK)
            status = gs_round_may_go_on(&meeting->round) ? check_time(meeting, limit_s, &warned)
                                                         : meeting->round.interruption;
        /* In a large job an attempt takes long, and the others need the time as well. */
        double now = gs_running_time(),
               pause_s = fmax(meeting->pause_s, fmin(now - attempted_at, 0.1));
        pthread_mutex_lock(&agent->lock);
        while (status == GRADSYNC_OK && !has_news(meeting) &&
               gs_condition_wait(&agent->changed, &agent->lock, now + pause_s))
            continue;
    }
}

gradsync_status gs_meeting_hold(gs_agent *agent, const gs_patience *patience, gs_attempt *attempt,
                                bool any_view, gs_place *place) {
    int seats = agent->rendezvous.size;
    gs_meeting meeting = {.agent = agent,
                          .started = gs_running_time(),
                          .timeout_s = patience->timeout_s,
                          .view = calloc(1, gs_view_bytes(seats)),
                          .presence = calloc((size_t)seats, sizeof *meeting.presence),
                          .heard_at = calloc((size_t)seats, sizeof *meeting.heard_at),
                          .proposal = calloc(1, gs_view_bytes(seats))};
    gradsync_status status = gs_round_create(agent, patience, &meeting.round);
    if (!meeting.view || !meeting.presence || !meeting.heard_at || !meeting.proposal)
        status = gs_out_of_memory("the list of members");
    pthread_mutex_lock(&agent->lock);
    if (agent->presence == GS_DEAD)
        status = gs_error(GRADSYNC_ERR_PEER, "rank %d has left its job", agent->self.seat);
    if (status == GRADSYNC_OK) {
        status = repeat(&meeting, attempt, any_view);
        agent->presence = GS_BUSY;
        agent->coordinates = false;
    }
    if (status == GRADSYNC_OK)
        *place = take_place(agent);
    pthread_mutex_unlock(&agent->lock);
    gs_resolver_end(&meeting.search.resolver);
    gs_round_destroy(&meeting.round);
    free(meeting.view);
    free(meeting.presence);
    free(meeting.heard_at);
    free(meeting.proposal);
    return status;
}
