/* Signed messages, and requests to many processes at once. */
#include "base/portable.h"
#include "membership/internal.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* ---- Messages -------------------------------------------------------------------------------- */

enum {
    PROTOCOL = 0x67736d32, /* "gsm2" */
    V4_OFFSET = 12
};

static gs_digest proof_of(const gs_paxos_header *header, const gs_digest *key) {
    return gs_hmac(key, header, offsetof(gs_paxos_header, proof));
}

void gs_paxos_set_payload(gs_paxos_message *message, void *payload, size_t bytes) {
    message->payload = payload;
    message->header.payload_bytes = (uint32_t)bytes;
    message->header.payload_digest = gs_sha256(payload, bytes);
}

void gs_paxos_sign(gs_paxos_message *message, const gs_digest *key) {
    message->header.protocol = PROTOCOL;
    message->header.proof = proof_of(&message->header, key);
    message->moved = 0;
}

/* Moves the message's bytes up to `end`, which is that of its header or of its payload. */
static int move(int socket, gs_paxos_message *message, size_t end, bool sends) {
    while (message->moved < end) {
        char *next = message->moved < sizeof message->header
                         ? (char *)&message->header + message->moved
                         : (char *)message->payload + (message->moved - sizeof message->header);
        ssize_t moved = sends ? send(socket, next, end - message->moved, MSG_NOSIGNAL)
                              : recv(socket, next, end - message->moved, 0);
        if (moved <= 0)
            return moved == 0 ? ECONNRESET : errno == EINTR ? EAGAIN : errno;
        message->moved += (size_t)moved;
    }
    return 0;
}

int gs_paxos_send(int socket, gs_paxos_message *message) {
    int error = move(socket, message, sizeof message->header, true);
    return error ? error
                 : move(socket, message, sizeof message->header + message->header.payload_bytes,
                        true);
}

/* A mapped address is unpacked, since it may be passed on to a machine without IPv6. */
static gs_address peer_of(int socket) {
    gs_address peer = {.v6.sin6_family = AF_UNSPEC}, plain = peer;
    socklen_t size = sizeof peer;
    if (getpeername(socket, &peer.any, &size) || peer.any.sa_family == AF_UNIX)
        return plain;
    if (peer.any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&peer.v6.sin6_addr))
        return peer;
    plain.v4.sin_family = AF_INET;
    memcpy(&plain.v4.sin_addr, peer.v6.sin6_addr.s6_addr + V4_OFFSET, sizeof plain.v4.sin_addr);
    return plain;
}

int gs_paxos_receive(int socket, const gs_digest *key, gs_paxos_message *message) {
    gs_paxos_header *header = &message->header;
    int error = move(socket, message, sizeof *header, false);
    if (error)
        return error;
    gs_digest proof = proof_of(header, key);
    if (!gs_digest_equal(&proof, &header->proof) || header->protocol != PROTOCOL ||
        header->payload_bytes > GS_MAX_PAYLOAD)
        return EKEYREJECTED;
    if (header->payload_bytes > 0) {
        if (!message->payload && !(message->payload = calloc(header->payload_bytes + 1, 1)))
            return ENOMEM;
        if ((error = move(socket, message, sizeof *header + header->payload_bytes, false)))
            return error;
        gs_digest digest = gs_sha256(message->payload, header->payload_bytes);
        if (!gs_digest_equal(&digest, &header->payload_digest))
            return EKEYREJECTED;
    }
    header->sender.address = peer_of(socket);
    return 0;
}

const gs_view *gs_paxos_view(gs_paxos_message *message, int seats) {
    gs_view *view = message->payload;
    const gs_node *sender = &message->header.sender;
    if (!view || message->header.kind == GS_PAXOS_DIFFERS ||
        !gs_view_is_valid(view, message->header.payload_bytes, seats))
        return NULL;
    for (gs_node *member = view->members; member < view->members + seats; member++)
        if (member->machine == sender->machine && member->address.any.sa_family == AF_UNSPEC)
            member->address = sender->address;
    return view;
}

/* ---- Requests -------------------------------------------------------------------------------- */

enum {
    SLICE_MS = 20,
    SPARE_QUESTIONS = 64
};

static const double longest_poll_s = 1;

gradsync_status gs_round_create(gs_agent *agent, const gs_wait *wait, gs_round *round) {
    size_t capacity = 2 * (size_t)agent->rendezvous.size + SPARE_QUESTIONS;
    *round = (gs_round){agent, wait, calloc(capacity, sizeof *round->questions),
                        calloc(capacity, sizeof *round->sockets), .capacity = (int)capacity};
    return round->questions && round->sockets ? GRADSYNC_OK
                                              : gs_out_of_memory("the list of ranks to ask");
}

void gs_round_clear(gs_round *round) {
    while (round->count > 0)
        free(round->questions[--round->count].reply.payload);
}

void gs_round_destroy(gs_round *round) {
    gs_round_clear(round);
    free(round->questions);
    free(round->sockets);
}

void gs_round_add(gs_round *round, const gs_node *process) {
    if (round->count < round->capacity)
        round->questions[round->count++] = (gs_question){.to = *process};
}

/* Returns the socket, or -1 with errno set. */
static int connect_to(const gs_agent *agent, const gs_node *process) {
    if (process->machine == agent->machine)
        return gs_connect_local(gs_agent_local_name(agent, process->seat, process->slot, false));
    gs_race race;
    gs_addresses one = {1, {process->address}};
    gs_race_start(&race, &one, process->port, POLLOUT);
    errno = race.errors[0];
    return race.sockets[0].fd;
}

static void advance(const gs_agent *agent, gs_question *question, struct pollfd *socket) {
    int error = socket->events == POLLOUT ? gs_paxos_send(socket->fd, &question->request) : 0;
    if (!error) {
        socket->events = POLLIN;
        error = gs_paxos_receive(socket->fd, &agent->key, &question->reply);
    }
    if (error == EAGAIN)
        return;
    const gs_paxos_header *reply = &question->reply.header;
    bool is_reply =
        reply->nonce == question->request.header.nonce && reply->kind >= GS_PAXOS_STATUS;
    question->error = error || is_reply ? error : EPROTO;
    gs_socket_close(&socket->fd);
}

static void start(gs_round *round, int index, const gs_paxos_message *request) {
    gs_question *question = &round->questions[index];
    struct pollfd *socket = &round->sockets[index];
    free(question->reply.payload);
    question->reply = (gs_paxos_message){0};
    question->request = *request;
    question->request.header.target = question->to.incarnation;
    question->request.header.nonce += (uint64_t)index;
    gs_paxos_sign(&question->request, &round->agent->key);
    *socket = (struct pollfd){.fd = connect_to(round->agent, &question->to), .events = POLLOUT};
    question->error = socket->fd < 0 ? errno : ETIMEDOUT;
    if (socket->fd >= 0)
        advance(round->agent, question, socket);
}

static bool is_outdated(gs_agent *agent, const gs_paxos_header *request) {
    pthread_mutex_lock(&agent->lock);
    bool changed =
        agent->view->job != request->job || agent->view->generation != request->generation;
    pthread_mutex_unlock(&agent->lock);
    return changed && request->kind != GS_PAXOS_LEARN;
}

static bool has_open_sockets(const gs_round *round) {
    for (int index = 0; index < round->count; index++)
        if (round->sockets[index].fd >= 0)
            return true;
    return false;
}

static void learn_from_replies(gs_round *round) {
    gs_agent *agent = round->agent;
    pthread_mutex_lock(&agent->lock);
    for (int index = 0; index < round->count; index++) {
        gs_paxos_message *reply = &round->questions[index].reply;
        const gs_view *view = gs_paxos_view(reply, agent->rendezvous.size);
        if (!round->questions[index].error && reply->header.kind == GS_PAXOS_STATUS && view)
            gs_agent_learn(agent, view, reply->header.presence);
    }
    pthread_mutex_unlock(&agent->lock);
}

void gs_round_ask(gs_round *round, gs_paxos_kind kind, uint64_t ballot, gs_view *view) {
    gs_agent *agent = round->agent;
    pthread_mutex_lock(&agent->lock);
    gs_paxos_message request = gs_agent_message(agent, kind);
    pthread_mutex_unlock(&agent->lock);
    request.header.ballot = ballot;
    request.header.nonce =
        gs_mix(request.header.sender.incarnation, gs_double_bits(gs_running_time()));
    if (view)
        gs_paxos_set_payload(&request, view, gs_view_bytes(view->seats));
    /* A vote is for the successor of one view, even if a newer one has just been learnt. */
    if (view && kind != GS_PAXOS_LEARN)
        request.header.generation = view->generation - 1;
    for (int index = 0; index < round->count; index++)
        start(round, index, &request);
    /* Polls are repeated, and a coordinator may need several to find that it is one. */
    double limit_s = gs_silence_s(round->wait->timeout_s) / 2;
    gs_wait for_replies =
        gs_wait_start(view ? limit_s : fmin(limit_s, longest_poll_s), round->wait->interrupt);
    while (has_open_sockets(round) && !gs_wait_is_over(&for_replies) && !agent->must_stop &&
           !is_outdated(agent, &request.header)) {
        if (poll(round->sockets, (nfds_t)round->count, SLICE_MS) <= 0)
            continue;
        for (int index = 0; index < round->count; index++)
            if (round->sockets[index].revents)
                advance(agent, &round->questions[index], &round->sockets[index]);
    }
    for (int index = 0; index < round->count; index++)
        gs_socket_close(&round->sockets[index].fd);
    learn_from_replies(round);
}

void gs_round_update_stale(gs_round *round, gs_view *view) {
    int asked = round->count;
    round->count = 0;
    for (int index = 0; index < asked; index++) {
        gs_question question = round->questions[index];
        const gs_paxos_header *reply = &question.reply.header;
        free(question.reply.payload);
        if (!question.error && reply->presence != GS_DEAD &&
            (!reply->job || (reply->job == view->job && reply->generation < view->generation)))
            gs_round_add(round, &reply->sender);
    }
    if (round->count > 0)
        gs_round_ask(round, GS_PAXOS_LEARN, 0, view);
}

/* Only one process at a time can hold a slot, so a successor that answers from it proves a death.
 */
gs_presence gs_question_presence(const gs_question *question, const gs_view *view) {
    const gs_paxos_header *reply = &question->reply.header;
    const gs_node *asked = &question->to, *sender = &reply->sender;
    if (question->error)
        return question->error == ECONNREFUSED ? GS_CLOSED : GS_SILENT;
    if (sender->incarnation != asked->incarnation) {
        bool has_its_slot = sender->machine == asked->machine && sender->seat == asked->seat &&
                            sender->slot == asked->slot;
        bool is_of_job = gs_succession_of(sender, asked) == GS_SUCCESSOR ||
                         (reply->flags & GS_APPLIES && reply->job == view->job);
        return has_its_slot && is_of_job ? GS_DEAD : GS_CLOSED;
    }
    if (reply->presence == GS_DEAD)
        return GS_DEAD;
    bool is_current = reply->job == view->job && reply->generation == view->generation;
    return reply->presence == GS_READY && is_current ? GS_READY : GS_BUSY;
}
