/* One process's part in the membership protocol. */
#include "base/portable.h"
#include "bootstrap/bootstrap.h"
#include "membership/internal.h"
#include "membership/membership.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* ---- The agent ------------------------------------------------------------------------------- */

/* This range is below Linux's ephemeral ports. */
enum {
    FIRST_PORT = 20000,
    PORTS = 10000
};

uint64_t gs_agent_local_name(const gs_agent *agent, int seat, int slot, bool inbox) {
    int place[] = {seat, slot, inbox};
    gs_digest key = gs_hmac(&agent->key, place, sizeof place);
    return gs_local_name(&key, agent->machine);
}

uint16_t gs_agent_port_of(const gs_agent *agent, int seat) {
    if (seat == 0 && agent->index <= 0)
        return agent->rendezvous.port;
    uint64_t first = gs_mix(agent->rendezvous.port, (uint64_t)agent->index) % PORTS;
    return (uint16_t)(FIRST_PORT + (first + (uint64_t)seat) % PORTS);
}

gs_paxos_message gs_agent_message(const gs_agent *agent, gs_paxos_kind kind) {
    uint32_t flags = agent->flags | (gs_now() < agent->rival_until ? GS_HAS_RIVAL : 0);
    return (gs_paxos_message){.header = {.kind = kind,
                                         .sender = agent->self,
                                         .presence = agent->presence,
                                         .seats = agent->rendezvous.size,
                                         .min_workers = agent->min_workers,
                                         .flags = flags,
                                         .job = agent->view->job,
                                         .generation = agent->view->generation,
                                         .description = agent->description_digest,
                                         .ballot = agent->promised}};
}

void gs_agent_exclude_self(gs_agent *agent) {
    agent->self.incarnation = gs_mix(agent->self.incarnation, 0) | 1;
    agent->was_excluded = true;
    pthread_cond_broadcast(&agent->changed);
}

/* A process that makes one group after another may find slower ranks still in the last one. */
static bool is_of_destroyed_group(const gs_agent *agent, const gs_view *view) {
    int rank = gs_view_find_seat(view, agent->self.seat);
    return rank >= 0 && view->members[rank].token == agent->self.token &&
           view->members[rank].incarnation != agent->self.incarnation;
}

void gs_agent_learn(gs_agent *agent, const gs_view *view, gs_presence of_sender) {
    gs_view *known = agent->view;
    if (known->size ? view->job != known->job || view->generation <= known->generation
                    : of_sender != GS_READY && is_of_destroyed_group(agent, view))
        return;
    if (view->job == agent->ended_job && view->generation <= agent->ended_generation)
        return;
    bool was_member = gs_agent_rank(agent) >= 0;
    gs_view_copy(known, view);
    agent->promised = agent->accepted_ballot = 0;
    for (const gs_node *member = view->members; member < view->members + view->size; member++)
        agent->applicants[member->seat].process.incarnation = 0;
    bool is_member = gs_agent_rank(agent) >= 0;
    if (was_member && !is_member)
        gs_agent_exclude_self(agent);
    if (is_member)
        agent->flags |= GS_APPLIES;
    if (is_member && agent->presence == GS_READY)
        agent->presence = GS_BUSY;
    pthread_cond_broadcast(&agent->changed);
}

/* ---- Opening and closing --------------------------------------------------------------------- */

enum {
    MAX_AGENTS = 64,
    SPARE_DESCRIPTORS = 768,
    FAREWELLS = 8
};

static const double farewell_timeout_s = 2; /* a round waits for an eighth of this */

/* A job's groups all have the launcher's key, so each of a process's agents takes a number. */
static _Atomic uint64_t taken_indices;

static int take_index(void) {
    for (int index = 0; index < MAX_AGENTS; index++)
        if (!(atomic_fetch_or(&taken_indices, UINT64_C(1) << index) >> index & 1))
            return index;
    return -1;
}

static gradsync_status identify(gs_agent *agent) {
    static _Atomic uint64_t process_nonce;
    gs_digest random;
    GS_TRY(gs_digest_random(&random));
    uint64_t unset = 0, incarnation = gs_digest_prefix(random) | 1;
    atomic_compare_exchange_strong(&process_nonce, &unset, incarnation);
    agent->self = (gs_node){.incarnation = incarnation,
                            .token = gs_mix(process_nonce, (uint64_t)agent->pid),
                            .machine = agent->machine,
                            .origin = gs_origin_of_process(),
                            .seat = agent->rendezvous.rank,
                            .pid = agent->pid};
    /* An id is never used for a second job. */
    agent->self.origin.is_declared |= agent->rendezvous.from_id;
    if (!agent->rendezvous.from_id && (agent->index = take_index()) < 0)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED, "a process can have %d groups with min_workers",
                        MAX_AGENTS);
    agent->key = gs_hmac(&agent->rendezvous.key, &agent->index, sizeof agent->index);
    return GRADSYNC_OK;
}

/* A stopped process keeps its sockets, so its replacement takes the next slot. */
static gradsync_status listen_locally(gs_agent *agent) {
    gs_node *self = &agent->self;
    for (self->slot = 0; self->slot < GS_SLOTS_PER_SEAT; self->slot++) {
        agent->inbox = gs_inbox_open(gs_agent_local_name(agent, self->seat, self->slot, true));
        if (agent->inbox >= 0 && (agent->local_listener = gs_listen_local(gs_agent_local_name(
                                      agent, self->seat, self->slot, false))) >= 0)
            return GRADSYNC_OK;
        gs_descriptor_close(&agent->inbox);
        if (errno != EADDRINUSE)
            return gs_error(GRADSYNC_ERR_SYSTEM, "rank %d cannot listen: %s", self->seat,
                            strerror(errno));
    }
    return gs_error(GRADSYNC_ERR_MISMATCH, "%d other processes on this machine claim rank %d",
                    GS_SLOTS_PER_SEAT, self->seat);
}

/* Only the first holder of seat 0 needs its usual port, since the others start by finding it. */
static gradsync_status listen_on_network(gs_agent *agent) {
    gs_node *self = &agent->self;
    self->port = gs_agent_port_of(agent, self->seat);
    agent->network_listener = gs_listen_network(&self->port);
    if (agent->network_listener < 0 && (self->seat > 0 || self->slot > 0)) {
        self->port = 0;
        agent->network_listener = gs_listen_network(&self->port);
    }
    if (agent->network_listener >= 0)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_SYSTEM, "rank %d cannot listen on port %d: %s; %s", self->seat,
                    self->port, strerror(errno),
                    agent->rendezvous.from_id ? "make a new id" : GS_PORT_ADVICE);
}

gradsync_status gs_agent_serve(gs_agent *agent) {
    if ((agent->wake = gs_descriptor_own(eventfd(0, EFD_CLOEXEC))) < 0)
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot make an eventfd: %s", strerror(errno));
    GS_TRY(gs_thread_start(&agent->server, "gradsync-agent", gs_server_run, agent));
    agent->has_server = true;
    return GRADSYNC_OK;
}

static gradsync_status start(gs_agent *agent) {
    GS_TRY(identify(agent));
    GS_TRY(gs_witness_choose(agent));
    GS_TRY(listen_locally(agent));
    /* A coordinator asks every member while it is still rank 0 of the old generation. */
    gs_descriptor_allow(agent->inbox + 5 * agent->rendezvous.size + GS_LISTENER_SLOTS +
                        SPARE_DESCRIPTORS);
    if (agent->uses_network)
        GS_TRY(listen_on_network(agent));
    GS_TRY(gs_agent_serve(agent));
    if (agent->uses_network)
        GS_TRY(gs_thread_start(&agent->inviter, "gradsync-invite", gs_invite_newcomers, agent));
    agent->has_inviter = agent->uses_network;
    return GRADSYNC_OK;
}

gradsync_status gs_agent_create(const gs_rendezvous *rendezvous, int min_workers,
                                gs_agent **agent) {
    gs_agent *made = *agent = malloc(sizeof *made);
    if (!made)
        return gs_out_of_memory("the list of members");
    *made = (gs_agent){.rendezvous = *rendezvous,
                       .min_workers = min_workers,
                       .uses_network = rendezvous->from_id ? rendezvous->port != 0
                                                           : rendezvous->kind == GS_RENDEZVOUS_TCP,
                       .machine = gs_machine_id(),
                       .pid = getpid(),
                       .index = -1,
                       .local_rank = rendezvous->local_rank,
                       .local_listener = -1,
                       .network_listener = -1,
                       .inbox = -1,
                       .wake = -1,
                       .presence = GS_BUSY,
                       .view = calloc(1, gs_view_bytes(rendezvous->size)),
                       .accepted = calloc(1, gs_view_bytes(rendezvous->size)),
                       .applicants = calloc((size_t)rendezvous->size, sizeof *made->applicants)};
    pthread_mutex_init(&made->lock, NULL);
    gs_condition_init(&made->changed);
    if (made->view && made->accepted && made->applicants)
        return GRADSYNC_OK;
    gs_agent_close(made);
    *agent = NULL;
    return gs_out_of_memory("the list of members");
}

gradsync_status gs_agent_open(const gs_rendezvous *rendezvous, int min_workers,
                              gs_agent_owner owner, gs_agent **agent) {
    *agent = NULL;
    if (rendezvous->size > GS_MAX_SEATS)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "min_workers takes at most %d ranks, and this group has %d", GS_MAX_SEATS,
                        rendezvous->size);
    if (rendezvous->kind == GS_RENDEZVOUS_TORCH_STORE)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "min_workers cannot be used under torchrun on several machines, since "
                        "torchrun kills the ranks that are left");
    gs_agent *made;
    GS_TRY(gs_agent_create(rendezvous, min_workers, &made));
    made->owner = owner;
    gradsync_status status = start(made);
    if (status == GRADSYNC_OK)
        *agent = made;
    else
        gs_agent_close(made);
    return status;
}

/* A closed port could be a firewall's doing, so a member that leaves says so to the other machines.
 * One of their lowest ranks will coordinate. */
static void say_farewell(gs_agent *agent) {
    gs_wait wait = {.timeout_s = farewell_timeout_s};
    gs_round round;
    char earlier_error[GS_MESSAGE_SIZE];
    gs_save_error(earlier_error);
    if (gs_round_create(agent, &wait, &round) == GRADSYNC_OK) {
        pthread_mutex_lock(&agent->lock);
        const gs_view *view = agent->view;
        int members = gs_agent_rank(agent) >= 0 ? view->size : 0;
        for (int rank = 0; rank < members && round.count < FAREWELLS; rank++)
            if (view->members[rank].machine != agent->machine)
                gs_round_add(&round, &view->members[rank]);
        pthread_mutex_unlock(&agent->lock);
        gs_round_ask(&round, GS_PAXOS_DIED, 0, NULL);
    }
    gs_round_destroy(&round);
    gs_set_error("%s", earlier_error);
}

static void stop(gs_agent *agent) {
    gs_agent_resign(agent);
    pthread_mutex_lock(&agent->lock);
    agent->must_stop = true;
    pthread_cond_broadcast(&agent->changed);
    pthread_mutex_unlock(&agent->lock);
    if (agent->has_server && eventfd_write(agent->wake, 1) == 0)
        pthread_join(agent->server, NULL);
    if (agent->has_inviter)
        pthread_join(agent->inviter, NULL);
    gs_socket_close(&agent->network_listener);
    gs_socket_close(&agent->local_listener);
    gs_descriptor_close(&agent->inbox);
    gs_descriptor_close(&agent->wake);
    pthread_cond_destroy(&agent->changed);
    pthread_mutex_destroy(&agent->lock);
}

void gs_agent_close(gs_agent *agent) {
    if (!agent)
        return;
    /* A forked child has no threads, and has closed the descriptors already. */
    if (agent->pid == getpid())
        stop(agent);
    if (agent->index >= 0)
        taken_indices &= ~(UINT64_C(1) << agent->index);
    free(agent->view);
    free(agent->accepted);
    free(agent->applicants);
    free(agent->description);
    free(agent);
}

void gs_agent_describe(gs_agent *agent, char *description) {
    uint64_t digest = gs_digest_prefix(gs_sha256(description, strlen(description))) | 1;
    pthread_mutex_lock(&agent->lock);
    free(agent->description);
    agent->description = description;
    agent->description_digest = digest;
    pthread_mutex_unlock(&agent->lock);
}

void gs_agent_take_newcomers(gs_agent *agent, bool takes) {
    pthread_mutex_lock(&agent->lock);
    agent->takes_newcomers = takes;
    pthread_mutex_unlock(&agent->lock);
}

void gs_agent_resign(gs_agent *agent) {
    if (agent->pid != getpid())
        return;
    pthread_mutex_lock(&agent->lock);
    bool has_resigned = agent->presence == GS_DEAD;
    agent->presence = GS_DEAD;
    pthread_mutex_unlock(&agent->lock);
    if (!has_resigned && agent->has_inviter)
        say_farewell(agent);
}
