/* How a process that starts finds its job, and how a job finds a process that cannot. */
#include "membership/internal.h"

#include <stdlib.h>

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
    bool has_witness = agent->witness[0];
    if (!(reply->flags & GS_HAS_WITNESS) == has_witness)
        return gs_error(
            GRADSYNC_ERR_MISMATCH, "rank %d has " GS_WITNESS_VARIABLE ", but rank %d has not",
            has_witness ? seat : reply->sender.seat, has_witness ? reply->sender.seat : seat);
    return GRADSYNC_OK;
}

gradsync_status gs_search_once(gs_search *search, gs_round *round) {
    const gs_agent *agent = round->agent;
    int seats = agent->rendezvous.size;
    gs_round_clear(round);
    GS_TRY(add_place(search, round, 0, 0));
    /* If seat 0 answers, it knows the job or is searching too, and passes on what it finds. */
    for (int i = 0; i < PLACES_AT_ONCE && !search->has_reached_seat0; i++) {
        search->next = search->next % (seats * GS_SLOTS_PER_SEAT - 1) + 1;
        GS_TRY(add_place(search, round, search->next % seats, search->next / seats));
    }
    if (agent->witness[0] && !search->has_reached_seat0)
        GS_TRY(gs_witness_add_members(search, round));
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

void gs_search_end(gs_search *search) {
    gs_resolver_end(&search->resolver);
    gs_errand_release(search->reading);
    gs_errand_release(search->record);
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
