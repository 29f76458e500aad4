/* How a process that starts finds its job, or founds it. */
#include "membership/internal.h"

#include <stdlib.h>
#include <string.h>

/* ---- Finding the job ------------------------------------------------------------------------- */

enum {
    PLACES_AT_ONCE = 4
};

static const double invitation_interval_s = 0.25, invitation_timeout_s = 4;

static void add_address(gs_round *round, int seat, gs_address address) {
    if (address.any.sa_family != AF_UNSPEC)
        gs_round_add(round,
                     &(gs_node){.port = gs_agent_port_of(round->agent, seat), .address = address});
}

/* Adds the seat's port on the machine where rank 0 was started. */
static gradsync_status add_first_host(gs_round *round, gs_resolver *resolver, int seat) {
    const gs_rendezvous *rendezvous = &round->agent->rendezvous;
    if (!round->agent->uses_network)
        return GRADSYNC_OK;
    resolver->name = rendezvous->host;
    if (!rendezvous->from_id)
        GS_TRY(gs_resolver_update(resolver));
    const gs_addresses *all = rendezvous->from_id ? &rendezvous->addresses : &resolver->addresses;
    for (int i = 0; i < all->count; i++)
        add_address(round, seat, all->items[i]);
    return GRADSYNC_OK;
}

static gradsync_status add_place(gs_search *search, gs_round *round, int seat, int slot) {
    gs_round_add(
        round, &(gs_node){.machine = round->agent->machine, .seat = seat, .slot = (uint16_t)slot});
    return slot == 0 ? add_first_host(round, &search->resolver, seat) : GRADSYNC_OK;
}

static gradsync_status compare_settings(const gs_agent *agent, const gs_paxos_header *reply) {
    int seat = agent->rendezvous.rank;
    if (reply->seats != agent->rendezvous.size)
        return gs_error(
            GRADSYNC_ERR_MISMATCH, "%s",
            gs_size_mismatch(reply->sender.seat, reply->seats, seat, agent->rendezvous.size)
                .message.text);
    if (reply->min_workers != agent->min_workers)
        return gs_error(GRADSYNC_ERR_MISMATCH,
                        "the ranks disagree on min_workers: rank %d has %d, but rank %d has %d",
                        reply->sender.seat, reply->min_workers, seat, agent->min_workers);
    return GRADSYNC_OK;
}

/* Polls seat 0 and a few other places where a member might listen, so as to learn its view. */
static gradsync_status search_once(gs_search *search, gs_round *round) {
    const gs_agent *agent = round->agent;
    int seats = agent->rendezvous.size;
    gs_round_clear(round);
    GS_TRY(add_place(search, round, 0, 0));
    /* If seat 0 answers, it knows the job or is searching too, and passes on what it finds. */
    for (int i = 0; i < PLACES_AT_ONCE && !search->has_reached_seat0; i++) {
        search->next = search->next % (seats * GS_SLOTS_PER_SEAT - 1) + 1;
        GS_TRY(add_place(search, round, search->next % seats, search->next / seats));
    }
    gs_round_ask(round, GS_PAXOS_POLL, 0, NULL);
    search->has_reached_seat0 = false;
    for (int index = 0; index < round->count; index++) {
        const gs_paxos_header *reply = &round->questions[index].reply.header;
        if (round->questions[index].error || reply->presence == GS_DEAD)
            continue;
        /* Another process that is only starting may be the one that is wrong. */
        if (reply->job || reply->sender.seat == 0)
            GS_TRY(compare_settings(agent, reply));
        search->has_reached_seat0 |= reply->sender.seat == 0 && agent->rendezvous.rank != 0;
    }
    return GRADSYNC_OK;
}

/* Needs the lock. */
static void add_free_seats(gs_round *round, gs_resolver *resolver) {
    const gs_agent *agent = round->agent;
    const gs_view *view = agent->view;
    for (int index = view->size; index < view->seats; index++)
        add_address(round, view->members[index].seat, view->members[index].address);
    /* During a recovery, the view still lists the ranks that were just lost. */
    if (view->members[0].seat != 0 || agent->coordinates)
        (void)add_first_host(round, resolver, 0);
}

void *gs_invite_newcomers(void *argument) {
    gs_agent *agent = argument;
    gs_wait wait = {.timeout_s = invitation_timeout_s};
    gs_resolver resolver = {0};
    gs_round round;
    gs_view *view = malloc(gs_view_bytes(agent->rendezvous.size));
    bool can_invite = gs_round_create(agent, &wait, &round) == GRADSYNC_OK && view;
    pthread_mutex_lock(&agent->lock);
    while (can_invite && !agent->must_stop) {
        bool invites = agent->presence != GS_DEAD &&
                       (agent->coordinates ||
                        (gs_agent_rank(agent) == 0 && agent->view->size < agent->rendezvous.size));
        if (!invites) {
            gs_condition_wait(&agent->changed, &agent->lock, INFINITY);
            continue;
        }
        gs_view_copy(view, agent->view);
        gs_round_clear(&round);
        add_free_seats(&round, &resolver);
        pthread_mutex_unlock(&agent->lock);
        gs_round_ask(&round, GS_PAXOS_POLL, 0, NULL);
        gs_round_update_stale(&round, view);
        pthread_mutex_lock(&agent->lock);
        double next = gs_running_time() + invitation_interval_s;
        while (!agent->must_stop && gs_condition_wait(&agent->changed, &agent->lock, next))
            continue;
    }
    pthread_mutex_unlock(&agent->lock);
    gs_resolver_end(&resolver);
    gs_round_destroy(&round);
    free(view);
    return NULL;
}

/* ---- Applying to join ------------------------------------------------------------------------ */

static gradsync_status quote_difference(gs_election *election, const char *theirs) {
    /* Only the calling thread replaces the description. */
    const char *mine = election->agent->description;
    for (size_t length; *mine && !strncmp(mine, theirs, length = strcspn(mine, "\n") + 1);) {
        mine += length;
        theirs += length;
    }
    return gs_error(GRADSYNC_ERR_MISMATCH,
                    "rank %d cannot join the running job: the job has %.*s, but this rank has %.*s",
                    election->self.seat, (int)strcspn(theirs, "\n"), theirs,
                    (int)strcspn(mine, "\n"), mine);
}

gradsync_status gs_apply(gs_election *election) {
    const gs_view *view = election->view;
    const gs_node *self = &election->self;
    pthread_mutex_lock(&election->agent->lock);
    const char *history = election->agent->was_excluded
                              ? "the job went on without this rank, which was stopped or cut off; "
                              : "";
    pthread_mutex_unlock(&election->agent->lock);
    gs_election_poll(election, 0, view->size, 0);
    bool has_answered = false, has_silent_member = false;
    for (int rank = 0; rank < view->size; rank++) {
        const gs_question *question = &election->round.questions[rank];
        const gs_paxos_message *reply = &question->reply;
        bool is_alive = election->presence[rank] == GS_BUSY || election->presence[rank] == GS_READY;
        has_answered |= is_alive;
        has_silent_member |= election->presence[rank] == GS_SILENT;
        if (!is_alive || reply->header.generation != view->generation)
            continue;
        if (reply->header.kind == GS_PAXOS_DIFFERS && reply->payload)
            return quote_difference(election, reply->payload);
        if (question->to.seat == self->seat)
            return gs_error(GRADSYNC_ERR_MISMATCH,
                            "%stwo processes claim rank %d: process %d is in the running job, and "
                            "this one is process %d",
                            history, self->seat, question->to.pid, self->pid);
    }
    election->obstacle.text[0] = '\0';
    gs_strbuf_add(&election->obstacle, "the running job to let it in; %sits ranks must call %s",
                  history, "gradsync_group_recover, and be within reach");
    if (has_answered || has_silent_member)
        election->view_since = gs_running_time();
    if (has_answered)
        return GRADSYNC_OK;
    /* The job may live on in members of which this process has not heard. */
    if (gs_running_time() - election->view_since < gs_silence_s(election->wait.timeout_s))
        return search_once(&election->search, &election->round);
    return gs_error(GRADSYNC_ERR_PEER, "rank %d cannot join: %sthe job has ended", self->seat,
                    history);
}

/* ---- The first generation -------------------------------------------------------------------- */

/* Seat 0 makes it once every seat has a process that knows of no job. */

enum {
    MAX_NAMED = 8
};

static void name_missing_seats(gs_election *election, const gs_view *present) {
    const gs_rendezvous *rendezvous = &election->agent->rendezvous;
    int missing = 0;
    for (int seat = 0; seat < rendezvous->size; seat++)
        if (gs_view_find_seat(present, seat) < 0 && missing++ < MAX_NAMED)
            gs_strbuf_add(&election->obstacle, "%srank %d", missing > 1 ? ", " : "", seat);
    if (missing > MAX_NAMED)
        gs_strbuf_add(&election->obstacle, " and %d more", missing - MAX_NAMED);
}

static gradsync_status try_to_found(gs_election *election) {
    gs_agent *agent = election->agent;
    gs_view *first = election->proposal;
    *first = (gs_view){.size = 1, .seats = agent->rendezvous.size};
    first->members[0] = election->self;
    pthread_mutex_lock(&agent->lock);
    for (int seat = 1; seat < agent->rendezvous.size; seat++)
        if (agent->applicants[seat].process.incarnation)
            first->members[first->size++] = agent->applicants[seat].process;
    pthread_mutex_unlock(&agent->lock);
    if (first->size == agent->rendezvous.size) {
        first->size = 1;
        gs_election_add_applicants(election);
    }
    if (first->size < agent->rendezvous.size) {
        name_missing_seats(election, first);
        gs_strbuf_add(&election->obstacle, " to start, or for a running job to answer");
        election->pause_s = fmin(election->pause_s, 0.02);
        return GRADSYNC_OK;
    }
    GS_TRY(gs_election_complete_proposal(election));
    first->job = first->nonce;
    for (int rank = 0; rank < first->size; rank++) {
        first->first_machines += gs_view_find_machine(first, first->members[rank].machine) == rank;
        first->is_restart |= first->members[rank].origin.is_restart;
    }
    gs_election_announce(election);
    return GRADSYNC_OK;
}

static gradsync_status try_to_start(gs_election *election) {
    const gs_rendezvous *rendezvous = &election->agent->rendezvous;
    GS_TRY(search_once(&election->search, &election->round));
    election->obstacle.text[0] = '\0';
    if (election->self.seat == 0 && election->self.slot == 0)
        GS_TRY(try_to_found(election));
    else if (election->search.has_reached_seat0)
        gs_strbuf_add(&election->obstacle, "the other ranks to start; rank 0 names them");
    else
        gs_strbuf_add(&election->obstacle, "rank 0 or a running job, neither of which answers");
    if (election->agent->uses_network && !rendezvous->from_id)
        gs_strbuf_add(&election->obstacle, " at \"%s\", port %d", rendezvous->host,
                      rendezvous->port);
    gs_strbuf_add(&election->obstacle, ". Every rank needs min_workers, and the same %s",
                  rendezvous->from_id ? "id" : "MASTER_PORT and GRADSYNC_TOKEN");
    if (rendezvous->advice_for_absent)
        gs_strbuf_add(&election->obstacle, "%s", rendezvous->advice_for_absent);
    return GRADSYNC_OK;
}

gradsync_status gs_agent_find_job(gs_agent *agent, gs_wait wait, gs_place *place) {
    return gs_election_hold(agent, wait, try_to_start, true, place);
}
