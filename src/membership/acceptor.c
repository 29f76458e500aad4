/* The Paxos acceptor, which answers the other processes on a thread. */
#include "base/portable.h"
#include "membership/internal.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>

/* ---- Fences ---------------------------------------------------------------------------------- */

typedef struct fence {
    uint64_t incarnation, generation;
    gs_digest proof;
} fence;

static gs_digest proof_of(const gs_agent *agent, const fence *message) {
    return gs_hmac(&agent->key, message, offsetof(fence, proof));
}

/* Returns true once the member, which is on this machine, is dead or will never vote again. */
static bool send_fence(const gs_agent *agent, const gs_node *member) {
    fence message = {.incarnation = member->incarnation, .generation = agent->view->generation};
    message.proof = proof_of(agent, &message);
    uint64_t inbox = gs_agent_local_name(agent, member->seat, member->slot, true);
    return gs_inbox_send(inbox, &message, sizeof message) || errno == ECONNREFUSED;
}

void gs_fence_read_inbox(gs_agent *agent) {
    fence message;
    for (ssize_t size; (size = recv(agent->inbox, &message, sizeof message, 0)) >= 0;) {
        if (size != sizeof message)
            continue;
        gs_digest proof = proof_of(agent, &message);
        if (gs_digest_equal(&proof, &message.proof) &&
            message.incarnation == agent->self.incarnation &&
            message.generation >= agent->view->generation)
            gs_agent_exclude_self(agent);
    }
}

/* ---- The acceptor ---------------------------------------------------------------------------- */

static gs_paxos_message reply_with(const gs_agent *agent, gs_paxos_kind kind, const void *payload,
                                   size_t bytes) {
    void *copy = malloc(bytes);
    gs_paxos_message reply = gs_agent_message(agent, copy ? kind : GS_PAXOS_STATUS);
    if (copy)
        gs_paxos_set_payload(&reply, memcpy(copy, payload, bytes), bytes);
    return reply;
}

static bool may_vote(gs_agent *agent, const gs_paxos_header *request) {
    gs_fence_read_inbox(agent);
    return request->target == agent->self.incarnation && agent->presence == GS_READY &&
           gs_agent_rank(agent) >= 0 && request->job == agent->view->job &&
           request->generation == agent->view->generation && request->ballot >= agent->promised;
}

static bool is_first_voter_on_machine(const gs_agent *agent, const gs_view *proposal) {
    for (const gs_node *member = proposal->members; member < proposal->members + proposal->size;
         member++)
        if (member->machine == agent->machine &&
            gs_view_find(agent->view, member->incarnation) >= 0)
            return member->incarnation == agent->self.incarnation;
    return false;
}

/* The first voter on each machine fences for all of them. */
static bool fence_neighbours(const gs_agent *agent, const gs_view *proposal) {
    const gs_view *view = agent->view;
    if (!is_first_voter_on_machine(agent, proposal))
        return true;
    for (const gs_node *member = view->members; member < view->members + view->size; member++)
        if (member->machine == agent->machine && gs_view_find(proposal, member->incarnation) < 0 &&
            !send_fence(agent, member))
            return false;
    return true;
}

static gs_paxos_message promise(gs_agent *agent, const gs_paxos_header *request,
                                const gs_view *proposal) {
    if (!may_vote(agent, request) || !fence_neighbours(agent, proposal) ||
        !may_vote(agent, request))
        return gs_agent_message(agent, GS_PAXOS_STATUS);
    agent->promised = request->ballot;
    gs_paxos_message reply = agent->accepted_ballot
                                 ? reply_with(agent, GS_PAXOS_AGREED, agent->accepted,
                                              gs_view_bytes(agent->accepted->seats))
                                 : gs_agent_message(agent, GS_PAXOS_AGREED);
    reply.header.ballot = agent->accepted_ballot;
    return reply;
}

static gs_paxos_message accept_view(gs_agent *agent, const gs_paxos_header *request,
                                    const gs_view *view) {
    if (!may_vote(agent, request))
        return gs_agent_message(agent, GS_PAXOS_STATUS);
    agent->promised = agent->accepted_ballot = request->ballot;
    gs_view_copy(agent->accepted, view);
    return gs_agent_message(agent, GS_PAXOS_AGREED);
}

static gs_paxos_message reserve_port(const gs_agent *agent) {
    gs_paxos_message reply = gs_agent_message(agent, GS_PAXOS_AGREED);
    reply.header.ballot = gs_free_port(true);
    return reply;
}

enum {
    MAX_ANNOUNCEMENTS = 4
};

/* Returns true if the group must now be told. A newcomer may miss the recovery that it caused, as
 * when it is stopped, so it is announced again. But one that can never be let in must not disturb
 * the job for ever. */
static bool record_applicant(gs_agent *agent, const gs_node *process) {
    gs_applicant *applicant = &agent->applicants[process->seat];
    if (!agent->view->size && applicant->process.incarnation &&
        applicant->process.token != process->token)
        agent->displaced = applicant->process;
    applicant->process = *process;
    if (!agent->takes_newcomers || gs_agent_rank(agent) != 0 ||
        gs_view_find_seat(agent->view, process->seat) >= 0)
        return false;
    if (applicant->announced != process->incarnation)
        applicant->announcements = 0;
    else if (applicant->announced_in == agent->view->generation ||
             applicant->announcements == MAX_ANNOUNCEMENTS)
        return false;
    applicant->announced = process->incarnation;
    applicant->announced_in = agent->view->generation;
    applicant->announcements++;
    return true;
}

/* A second job's ranks may start this far apart, and be replaced when they are turned away. */
static const double rival_memory_s = 60;

/* A second job has a process for every seat, also for those that are taken. */
static void note_rival(gs_agent *agent, const gs_paxos_header *request) {
    const gs_node *process = &request->sender;
    bool is_of_job = request->flags & GS_APPLIES && request->job == agent->view->job;
    if (process->seat == agent->self.seat && gs_agent_rank(agent) >= 0 && !is_of_job &&
        gs_succession_of(process, &agent->self) != GS_SUCCESSOR)
        agent->rival_until = gs_now() + rival_memory_s;
}

static gs_paxos_message answer_poll(gs_agent *agent, const gs_paxos_header *request,
                                    bool *announces) {
    const gs_view *view = agent->view;
    note_rival(agent, request);
    if (view->size &&
        (!request->job || (request->job == view->job && request->generation < view->generation)))
        return reply_with(agent, GS_PAXOS_STATUS, view, gs_view_bytes(view->seats));
    bool applies = request->presence == GS_READY && request->job == view->job &&
                   (!view->size || request->flags & GS_APPLIES) &&
                   gs_view_find(view, request->sender.incarnation) < 0;
    if (applies && request->description == agent->description_digest)
        *announces = record_applicant(agent, &request->sender);
    else if (applies && agent->description && gs_agent_rank(agent) >= 0)
        return reply_with(agent, GS_PAXOS_DIFFERS, agent->description,
                          gs_min(strlen(agent->description) + 1, GS_MAX_PAYLOAD));
    return gs_agent_message(agent, GS_PAXOS_STATUS);
}

static gs_paxos_message dispatch(gs_agent *agent, gs_paxos_message *request, bool *announces) {
    const gs_paxos_header *header = &request->header;
    const gs_view *view = gs_paxos_view(request, agent->rendezvous.size);
    bool fits = header->seats == agent->rendezvous.size &&
                header->min_workers == agent->min_workers && header->sender.seat >= 0 &&
                header->sender.seat < header->seats &&
                !((header->flags ^ agent->flags) & GS_HAS_WITNESS);
    if (agent->presence == GS_DEAD) {
        if (agent->flags & GS_HAS_FINISHED && header->job == agent->view->job)
            return reply_with(agent, GS_PAXOS_STATUS, agent->view,
                              gs_view_bytes(agent->view->seats));
    } else if (fits && header->kind == GS_PAXOS_DIED) {
        agent->applicants[header->sender.seat].dead = header->sender.incarnation;
    } else if (fits && header->kind == GS_PAXOS_POLL) {
        return answer_poll(agent, header, announces);
    } else if (fits && header->kind == GS_PAXOS_RESERVE &&
               header->target == agent->self.incarnation) {
        return reserve_port(agent);
    } else if (fits && view && header->kind == GS_PAXOS_PREPARE) {
        return promise(agent, header, view);
    } else if (fits && view && header->kind == GS_PAXOS_ACCEPT) {
        return accept_view(agent, header, view);
    } else if (fits && view && header->kind == GS_PAXOS_LEARN &&
               header->target == agent->self.incarnation) {
        gs_agent_learn(agent, view, header->presence);
    }
    return gs_agent_message(agent, GS_PAXOS_STATUS);
}

/* Gives a signed reply, whose payload the caller frees. */
static gs_paxos_message answer(gs_agent *agent, gs_paxos_message *request) {
    bool announces = false;
    pthread_mutex_lock(&agent->lock);
    gs_fence_read_inbox(agent);
    gs_paxos_message reply = dispatch(agent, request, &announces);
    pthread_mutex_unlock(&agent->lock);
    if (announces)
        agent->owner.announce(agent->owner.context, &request->header.sender);
    reply.header.nonce = request->header.nonce;
    gs_paxos_sign(&reply, &agent->key);
    return reply;
}

/* ---- The server ------------------------------------------------------------------------------ */

typedef struct server {
    gs_agent *agent;
    gs_listener listener;
    gs_paxos_message messages[GS_LISTENER_SLOTS]; /* a slot's request, and then its reply */
} server;

static void clear(gs_paxos_message *message) {
    free(message->payload);
    *message = (gs_paxos_message){0};
}

static void serve(void *context, int slot) {
    server *state = context;
    struct pollfd *socket = gs_listener_socket(&state->listener, slot);
    gs_paxos_message *message = &state->messages[slot];
    int error = 0;
    if (socket->events == POLLIN &&
        !(error = gs_paxos_receive(socket->fd, &state->agent->key, message))) {
        gs_paxos_message reply = answer(state->agent, message);
        free(message->payload);
        *message = reply;
        socket->events = POLLOUT;
    }
    if (!error)
        error = gs_paxos_send(socket->fd, message);
    if (error == EAGAIN)
        return;
    gs_socket_close(&socket->fd);
    clear(message);
}

static gradsync_status start_serving(void *context, int slot) {
    clear(&((server *)context)->messages[slot]);
    serve(context, slot);
    return GRADSYNC_OK;
}

void *gs_server_run(void *agent) {
    server state = {agent, .listener = {.start = start_serving, .serve = serve, .context = &state}};
    gs_listener_init(&state.listener);
    state.listener.sockets[GS_LISTENER_LOCAL].fd = state.agent->local_listener;
    state.listener.sockets[GS_LISTENER_TCP].fd = state.agent->network_listener;
    state.listener.sockets[GS_LISTENER_WAKE].fd = state.agent->wake;
    while (!state.agent->must_stop)
        if (gs_listener_serve(&state.listener, -1) != GRADSYNC_OK)
            gs_sleep(0.01);
    gs_listener_drop_all(&state.listener);
    for (int slot = 0; slot < GS_LISTENER_SLOTS; slot++)
        clear(&state.messages[slot]);
    return NULL;
}
