/* An election: one wait for a new generation, in which attempts are made until one is decided. */
#include "membership/internal.h"

#include "base/portable.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>

static const double first_pause_s = 0.001, longest_pause_s = 0.1;

/* ---- What attempts share --------------------------------------------------------------------- */

void gs_election_poll(gs_election *election, int first, int end) {
    gs_round *round = &election->round;
    gs_round_clear(round);
    for (int rank = first; rank < end; rank++)
        gs_round_add(round, &election->view->members[rank]);
    gs_round_ask(round, GS_PAXOS_POLL, 0, NULL);
    pthread_mutex_lock(&election->agent->lock);
    for (int rank = first; rank < end; rank++) {
        const gs_node *member = &election->view->members[rank];
        if (election->agent->applicants[member->seat].dead == member->incarnation)
            election->presence[rank] = GS_DEAD;
    }
    pthread_mutex_unlock(&election->agent->lock);
    for (int rank = first; rank < end; rank++) {
        const gs_question *question = &round->questions[rank - first];
        if (election->presence[rank] != GS_DEAD)
            election->presence[rank] = gs_question_presence(question, election->view);
        if (question->error)
            continue;
        election->heard_at[rank] = gs_running_time();
        election->was_ready[rank] |= election->presence[rank] == GS_READY;
        election->ballot = gs_max(election->ballot, question->reply.header.ballot);
    }
}

void gs_election_add_applicants(gs_election *election) {
    gs_agent *agent = election->agent;
    gs_round *round = &election->round;
    gs_view *proposal = election->proposal;
    gs_round_clear(round);
    pthread_mutex_lock(&agent->lock);
    for (int seat = 0; seat < agent->rendezvous.size; seat++)
        if (agent->applicants[seat].process.incarnation && gs_view_find_seat(proposal, seat) < 0)
            gs_round_add(round, &agent->applicants[seat].process);
    pthread_mutex_unlock(&agent->lock);
    gs_round_ask(round, GS_PAXOS_POLL, 0, NULL);
    pthread_mutex_lock(&agent->lock);
    for (const gs_question *asked = round->questions; asked < round->questions + round->count;
         asked++) {
        const gs_paxos_header *reply = &asked->reply.header;
        /* An applicant that is dropped here, and is alive, soon applies again. */
        if (asked->error || reply->sender.incarnation != asked->to.incarnation)
            agent->applicants[asked->to.seat].process.incarnation = 0;
        else if (reply->presence == GS_READY && reply->job == election->view->job &&
                 reply->description == agent->description_digest)
            proposal->members[proposal->size++] = asked->to;
    }
    pthread_mutex_unlock(&agent->lock);
}

static int by_seat(const void *left, const void *right) {
    return ((const gs_node *)left)->seat - ((const gs_node *)right)->seat;
}

static void number_members(gs_view *proposal, const gs_view *view) {
    qsort(proposal->members, (size_t)proposal->size, sizeof *proposal->members, by_seat);
    gs_node *vacant = proposal->members + proposal->size;
    for (const gs_node *holder = view->members; holder < view->members + view->seats; holder++)
        if (gs_view_find_seat(proposal, holder->seat) < 0)
            *vacant++ = *holder;
}

/* The port must be free on the machine of rank 0, which may be a newcomer. */
static gradsync_status reserve_port(gs_election *election) {
    gs_view *proposal = election->proposal;
    gs_round *round = &election->round;
    if (proposal->members[0].machine == election->self.machine) {
        proposal->port = gs_free_port(true);
        return proposal->port ? GRADSYNC_OK
                              : gs_error(GRADSYNC_ERR_SYSTEM, "rank %d cannot find a free port: %s",
                                         election->self.seat, strerror(errno));
    }
    gs_round_clear(round);
    gs_round_add(round, &proposal->members[0]);
    gs_round_ask(round, GS_PAXOS_RESERVE, 0, NULL);
    const gs_paxos_header *reply = &round->questions[0].reply.header;
    if (!round->questions[0].error && reply->kind == GS_PAXOS_AGREED)
        proposal->port = (uint16_t)reply->ballot;
    return GRADSYNC_OK;
}

gradsync_status gs_election_complete_proposal(gs_election *election) {
    gs_view *proposal = election->proposal;
    gs_digest random;
    GS_TRY(gs_digest_random(&random));
    number_members(proposal, election->view);
    bool spans_machines = false;
    for (int rank = 0; rank < proposal->size; rank++)
        spans_machines |= proposal->members[rank].machine != proposal->members[0].machine;
    proposal->port = 0;
    if (spans_machines)
        GS_TRY(reserve_port(election));
    proposal->nonce = spans_machines && !proposal->port ? 0 : gs_digest_prefix(random) | 1;
    return GRADSYNC_OK;
}

void gs_election_announce(gs_election *election) {
    gs_agent *agent = election->agent;
    gs_view *decided = election->proposal;
    pthread_mutex_lock(&agent->lock);
    gs_agent_learn(agent, decided, GS_READY);
    pthread_mutex_unlock(&agent->lock);
    gs_round_clear(&election->round);
    for (int rank = 0; rank < decided->size; rank++)
        gs_round_add(&election->round, &decided->members[rank]);
    gs_round_ask(&election->round, GS_PAXOS_LEARN, 0, decided);
}

/* ---- Holding an election --------------------------------------------------------------------- */

/* If the launcher does not say, a process counts the lower seats that may be on its machine. */
static int local_rank_of(const gs_agent *agent) {
    const gs_view *view = agent->view;
    int local_rank = agent->self.seat;
    for (const gs_node *member = view->members; member < view->members + view->size; member++)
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
                      .generation = view->generation,
                      .incarnation = agent->self.incarnation,
                      .changes = view->changes,
                      .lost = view->lost,
                      .joined = view->joined,
                      .first_machines = (int)view->first_machines};
    if (!place.is_member)
        return place;
    agent->entered = view->generation + 1;
    place.is_restart = view->is_restart && view->generation == 0;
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

static bool has_news(const gs_election *election) {
    const gs_view *view = election->agent->view;
    return view->job != election->view->job || view->generation != election->view->generation ||
           election->agent->self.incarnation != election->self.incarnation;
}

bool gs_election_is_outdated(const gs_election *election) {
    pthread_mutex_lock(&election->agent->lock);
    bool is_outdated = has_news(election);
    pthread_mutex_unlock(&election->agent->lock);
    return is_outdated;
}

static void copy_news(gs_election *election) {
    const gs_agent *agent = election->agent;
    gs_view_copy(election->view, agent->view);
    election->self = agent->self;
    election->rank = gs_agent_rank(agent);
    election->view_since = gs_running_time();
    election->pause_s = first_pause_s;
    election->next_poll_at = 0;
    gs_errand_release(election->tie);
    election->tie = NULL;
    for (int rank = 0; rank < election->view->size; rank++) {
        election->presence[rank] = GS_SILENT;
        election->heard_at[rank] = election->view_since;
        election->was_ready[rank] = false;
    }
}

/* Is called, and returns, with the lock. */
static gradsync_status repeat(gs_election *election, gs_attempt *attempt, bool any_view) {
    gs_agent *agent = election->agent;
    gs_wait limit = election->wait;
    if (!any_view)
        limit.timeout_s = fmax(limit.timeout_s, GS_SHORTEST_REGROUPING_S);
    const double patience_s = limit.timeout_s;
    gradsync_status status = GRADSYNC_OK;
    for (;;) {
        if (agent->presence == GS_DEAD && status == GRADSYNC_OK)
            status = gs_error(GRADSYNC_ERR_PEER, "rank %d has left its job", agent->self.seat);
        if (agent->presence == GS_DEAD)
            return status;
        gs_fence_read_inbox(agent);
        if (any_view ? agent->has_found_job
                     : gs_agent_rank(agent) >= 0 && agent->view->generation >= agent->entered)
            return status == GRADSYNC_ERR_ABORTED ? status : GRADSYNC_OK;
        GS_TRY(status);
        if (has_news(election))
            copy_news(election);
        if (!any_view || !agent->view->size)
            agent->presence = GS_READY;
        pthread_mutex_unlock(&agent->lock);
        double attempted_at = gs_running_time();
        election->pause_s = fmin(election->pause_s * 1.5, longest_pause_s);
        status = attempt(election);
        /* A job lets newcomers in between two updates, which may be more than a timeout apart. */
        if (election->put_off_at >= attempted_at)
            limit.timeout_s =
                fmax(limit.timeout_s, election->put_off_at - limit.started + patience_s);
        if (status == GRADSYNC_OK)
            status = gs_wait_check(&limit, election->self.seat, election->obstacle.text);
        /* In a large job an attempt takes long, and the others need the time as well. */
        double now = gs_running_time(),
               pause_s = fmax(election->pause_s, fmin(now - attempted_at, 0.1));
        pthread_mutex_lock(&agent->lock);
        while (status == GRADSYNC_OK && !has_news(election) &&
               !(any_view && agent->has_found_job) &&
               gs_condition_wait(&agent->changed, &agent->lock, now + pause_s))
            continue;
    }
}

gradsync_status gs_election_hold(gs_agent *agent, gs_wait wait, gs_attempt *attempt, bool any_view,
                                 gs_place *place) {
    int seats = agent->rendezvous.size;
    gs_election election = {.agent = agent,
                            .wait = wait,
                            .view = calloc(1, gs_view_bytes(seats)),
                            .presence = calloc((size_t)seats, sizeof *election.presence),
                            .heard_at = calloc((size_t)seats, sizeof *election.heard_at),
                            .was_ready = calloc((size_t)seats, sizeof *election.was_ready),
                            .proposal = calloc(1, gs_view_bytes(seats))};
    gradsync_status status = gs_round_create(agent, &election.wait, &election.round);
    if (!election.view || !election.presence || !election.heard_at || !election.was_ready ||
        !election.proposal)
        status = gs_out_of_memory("the list of members");
    pthread_mutex_lock(&agent->lock);
    if (status == GRADSYNC_OK) {
        status = repeat(&election, attempt, any_view);
        if (agent->presence == GS_READY)
            agent->presence = GS_BUSY;
        agent->coordinates = false;
    }
    if (status == GRADSYNC_OK) {
        *place = take_place(agent);
        gs_watcher_send_view(&election);
    }
    pthread_mutex_unlock(&agent->lock);
    gs_search_end(&election.search);
    gs_errand_release(election.tie);
    gs_round_destroy(&election.round);
    free(election.view);
    free(election.presence);
    free(election.heard_at);
    free(election.was_ready);
    free(election.proposal);
    return status;
}
