/* Rank 0's part in joining: it listens until every rank has connected. */
#include "base/log.h"
#include "base/system.h"
#include "base/wait.h"
#include "bootstrap/bootstrap.h"
#include "net/net.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* ---- The roster ------------------------------------------------------------------------------ */

/* Starts a roster in which only rank 0 has joined. */
static gradsync_status create_roster(const gs_identity *rank0, gs_roster *roster) {
    *roster = (gs_roster){.size = rank0->size};
    roster->ranks = calloc((size_t)roster->size, sizeof *roster->ranks);
    if (!roster->ranks)
        return gs_out_of_memory("the roster of ranks");
    roster->ranks[0] = (gs_roster_entry){.identity = *rank0, .has_joined = true};
    return GRADSYNC_OK;
}

typedef struct machine_rank {
    uint64_t machine;
    int rank;
} machine_rank;

static int by_machine_and_rank(const void *left, const void *right) {
    const machine_rank *a = left, *b = right;
    if (a->machine != b->machine)
        return a->machine < b->machine ? -1 : 1;
    return a->rank - b->rank;
}

/* Sets `machines` and the local ranks, once all ranks have joined. */
static gradsync_status assign_local_ranks(gs_roster *roster) {
    machine_rank *sorted = malloc((size_t)roster->size * sizeof *sorted);
    if (!sorted)
        return gs_out_of_memory("the table of machines");
    for (int rank = 0; rank < roster->size; rank++)
        sorted[rank] = (machine_rank){roster->ranks[rank].identity.machine, rank};
    qsort(sorted, (size_t)roster->size, sizeof *sorted, by_machine_and_rank);
    for (int i = 0, local_rank = 0; i < roster->size; i++) {
        if (i == 0 || sorted[i].machine != sorted[i - 1].machine) {
            roster->machines++;
            local_rank = 0;
        }
        roster->ranks[sorted[i].rank].local_rank = local_rank++;
    }
    free(sorted);
    return GRADSYNC_OK;
}

/* ---- Accepting ranks ------------------------------------------------------------------------- */

enum {
    PAUSE_MS = 20,
    SPARE_DESCRIPTORS = 768
};

/* After a failure, rank 0 listens this much longer, to give late ranks the cause. */
static const double late_ranks_s = 2;

/* A connection that has not finished the handshake. */
typedef struct handshake {
    gs_challenge challenge;
    gs_hello hello;
    size_t received;
} handshake;

typedef struct acceptor {
    const gs_rendezvous *rendezvous;
    gs_wait *wait;
    const gs_connection_owner *owner;
    gs_roster roster; /* its `ranks` is NULL if the allocation failed */
    gs_failure failure;
    int arrivals, expected;
    bool can_watch_processes;
    gs_identity self;
    gs_digest network_key;
    gs_listener listener;
    handshake handshakes[GS_LISTENER_SLOTS];
} acceptor;

static void fail(acceptor *state, const gs_failure *failure) {
    if (state->failure.status == GRADSYNC_OK)
        state->failure = state->owner->fail(state->owner->context, failure);
}

static void check(acceptor *state, gradsync_status status) {
    if (status == GRADSYNC_OK)
        return;
    gs_failure failure = gs_failure_of(status, "rank %d: %s", gs_named_rank(state->rendezvous, 0),
                                       gradsync_last_error());
    fail(state, &failure);
}

static gs_failure describe_duplicate(const gs_rendezvous *rendezvous, const gs_identity *a,
                                     const gs_identity *b) {
    gs_failure failure = gs_failure_of(
        GRADSYNC_ERR_MISMATCH, "two processes claim rank %d: process %d on %s and process %d on %s",
        a->rank, a->pid, a->host, b->pid, b->host);
    if (!rendezvous->from_id)
        gs_strbuf_add(&failure.message,
                      ". If they belong to different jobs, port %d is taken: give each job its own "
                      "MASTER_PORT",
                      rendezvous->port);
    return failure;
}

static gs_roster_entry *entry_of(const acceptor *state, const gs_identity *identity) {
    bool is_listed = state->roster.ranks && identity->rank < state->roster.size;
    return is_listed ? &state->roster.ranks[identity->rank] : NULL;
}

/* A process that connects again after a failure is joining its next group. It gets no answer, and
 * so retries until that group's listener is open. */
static bool is_wanted(const acceptor *state, const gs_identity *identity) {
    const gs_roster_entry *entry = entry_of(state, identity);
    bool is_known = entry && entry->identity.pid == identity->pid &&
                    entry->identity.machine == identity->machine;
    return !is_known || !state->owner->has_failed(state->owner->context);
}

static void check_claim(acceptor *state, const gs_identity *identity,
                        const gs_roster_entry *entry) {
    gs_failure failure;
    if (identity->size != state->rendezvous->size)
        failure = gs_size_mismatch(0, state->rendezvous->size, identity->rank, identity->size);
    else if (entry && entry->has_joined)
        failure = describe_duplicate(state->rendezvous, &entry->identity, identity);
    else
        return;
    fail(state, &failure);
}

static void admit(acceptor *state, gs_connection connection) {
    gs_roster_entry *entry = entry_of(state, &connection.identity);
    state->arrivals++;
    if (connection.identity.size > state->expected)
        state->expected = connection.identity.size;
    check_claim(state, &connection.identity, entry);
    if (entry && !entry->has_joined)
        entry->identity = connection.identity;
    if (!entry || state->failure.status != GRADSYNC_OK) {
        state->owner->refuse(connection.socket, &state->failure);
        return;
    }
    if (!state->can_watch_processes)
        connection.pid = 0;
    gradsync_status status = state->owner->attach(state->owner->context, &connection);
    entry->has_joined = status == GRADSYNC_OK;
    check(state, status);
}

static gradsync_status send_challenge(void *context, int slot) {
    acceptor *state = context;
    handshake *pending = &state->handshakes[slot];
    int *socket = &gs_listener_socket(&state->listener, slot)->fd;
    pending->received = 0;
    gradsync_status status = gs_challenge_generate(&pending->challenge);
    if (status != GRADSYNC_OK ||
        !gs_socket_send(*socket, &pending->challenge, sizeof pending->challenge, NULL))
        gs_socket_close(socket);
    return status;
}

static void check_hello(acceptor *state, const handshake *pending, gs_connection connection) {
    const gs_digest *key = connection.is_local ? &state->rendezvous->key : &state->network_key;
    gs_hello_kind kind = gs_hello_check(&pending->hello, &pending->challenge, key);
    if (kind == GS_HELLO_WRONG_KEY)
        gs_socket_send(connection.socket, &(gs_answer){0}, sizeof(gs_answer), NULL);
    /* Ranks on this machine must use the local socket, which alone identifies the user and passes
     * descriptors. */
    bool on_right_listener =
        connection.is_local == (connection.identity.machine == state->self.machine);
    if (kind == GS_HELLO_GOOD && on_right_listener && is_wanted(state, &connection.identity)) {
        gs_answer answer = gs_answer_make(&pending->hello, &state->self, key);
        if (gs_socket_send(connection.socket, &answer, sizeof answer, NULL)) {
            admit(state, connection);
            return;
        }
    }
    gs_socket_close(&connection.socket);
}

static void receive_hello(void *context, int slot) {
    acceptor *state = context;
    handshake *pending = &state->handshakes[slot];
    int *socket = &gs_listener_socket(&state->listener, slot)->fd;
    ssize_t received = recv(*socket, (char *)&pending->hello + pending->received,
                            sizeof pending->hello - pending->received, 0);
    if (received > 0)
        pending->received += (size_t)received;
    else if (received == 0 || (errno != EAGAIN && errno != EINTR))
        gs_socket_close(socket);
    if (pending->received < sizeof pending->hello)
        return;
    const struct gs_accepted *peer = &state->listener.accepted[slot];
    gs_connection connection = {*socket, peer->is_local, peer->pid, pending->hello.identity};
    *socket = -1;
    check_hello(state, pending, connection);
}

static gradsync_status open_network(acceptor *state) {
    const gs_rendezvous *rendezvous = state->rendezvous;
    if (rendezvous->kind != GS_RENDEZVOUS_TCP && rendezvous->kind != GS_RENDEZVOUS_TORCH_STORE)
        return GRADSYNC_OK;
    uint16_t port = rendezvous->kind == GS_RENDEZVOUS_TORCH_STORE ? 0 : rendezvous->port;
    if ((state->listener.sockets[GS_LISTENER_TCP].fd = gs_listen_network(&port)) < 0)
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot listen on port %d: %s; %s", port,
                        strerror(errno), rendezvous->from_id ? "make a new id" : GS_PORT_ADVICE);
    if (rendezvous->kind == GS_RENDEZVOUS_TCP)
        return GRADSYNC_OK;
    gs_id id;
    GS_TRY(gs_id_generate(port, &id));
    state->network_key = gs_torch_store_key(rendezvous, &id.secret);
    return gs_publish_id(rendezvous, &id, state->wait);
}

/* Another process listens as rank 0 of this job. Connecting to it makes it fail too, so that two
 * jobs cannot mix. Returns OK if that process has just stopped listening. */
static gradsync_status report_duplicate_rank0(const gs_rendezvous *rendezvous,
                                              const gs_identity *self, const gs_wait *wait) {
    gs_connection duplicate;
    int error = gs_connect_to_local_rank0(rendezvous, self, wait, &duplicate);
    if (error == 0) {
        gs_socket_close(&duplicate.socket);
        return gs_error(GRADSYNC_ERR_MISMATCH, "%s",
                        describe_duplicate(rendezvous, &duplicate.identity, self).message.text);
    }
    if (error != EPERM && gs_wait_left_s(wait) > 0)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_SYSTEM, "rank %d: %s process holds the job's local socket; %s",
                    gs_named_rank(rendezvous, 0), error == EPERM ? "another user's" : "another",
                    rendezvous->from_id ? "make a new id" : "choose another MASTER_PORT");
}

static gradsync_status open_local(const gs_rendezvous *rendezvous, const gs_wait *wait,
                                  int *local_socket) {
    gs_identity self = gs_identity_of(rendezvous);
    while ((*local_socket = gs_listen_local(gs_local_name(&rendezvous->key, self.machine))) < 0) {
        if (errno != EADDRINUSE)
            return gs_error(GRADSYNC_ERR_SYSTEM, "rank %d cannot listen: %s",
                            gs_named_rank(rendezvous, 0), strerror(errno));
        if (gs_interrupt_is_requested(wait->interrupt))
            return gs_interrupt_error(wait->interrupt, gs_named_rank(rendezvous, 0));
        GS_TRY(report_duplicate_rank0(rendezvous, &self, wait));
        gs_sleep(PAUSE_MS / 1000.0);
    }
    return GRADSYNC_OK;
}

static void await_ranks(acceptor *state) {
    while (state->failure.status == GRADSYNC_OK && state->arrivals < state->expected) {
        gradsync_status status = state->owner->keep_waiting(state->owner->context);
        if (status == GRADSYNC_OK)
            check(state, gs_listener_serve(&state->listener, PAUSE_MS));
        else
            state->failure = gs_failure_of(status, "%s", gradsync_last_error());
    }
    gs_wait late = gs_wait_at_most(state->wait, late_ranks_s);
    while (state->arrivals < state->expected && !gs_wait_is_over(&late) &&
           gs_listener_serve(&state->listener, PAUSE_MS) == GRADSYNC_OK) {
    }
}

gradsync_status gs_accept_ranks(const gs_rendezvous *rendezvous, gs_wait *wait,
                                const gs_connection_owner *owner, gs_roster *roster) {
    acceptor state = {rendezvous,
                      wait,
                      owner,
                      .arrivals = 1,
                      .expected = rendezvous->size,
                      .self = gs_identity_of(rendezvous),
                      .network_key = rendezvous->key};
    int local_socket;
    gradsync_status status = open_local(rendezvous, wait, &local_socket);
    if (status != GRADSYNC_OK) {
        gs_log(GS_LOG_ERROR, gs_named_rank(rendezvous, 0), "%s", gradsync_last_error());
        return status;
    }
    /* A new descriptor gets the lowest free number, which estimates how many are in use. */
    state.can_watch_processes =
        gs_descriptor_allow(local_socket + 2 * rendezvous->size + SPARE_DESCRIPTORS);
    gs_listener_init(&state.listener);
    state.listener.sockets[GS_LISTENER_LOCAL].fd = local_socket;
    state.listener.start = send_challenge;
    state.listener.serve = receive_hello;
    state.listener.context = &state;
    status = create_roster(&state.self, &state.roster);
    check(&state, status == GRADSYNC_OK ? owner->start(owner->context) : status);
    check(&state, open_network(&state));
    await_ranks(&state);
    /* No rank has been welcomed yet, so none can reach this listener with its next group. */
    gs_socket_close(&state.listener.sockets[GS_LISTENER_LOCAL].fd);
    gs_socket_close(&state.listener.sockets[GS_LISTENER_TCP].fd);
    gs_listener_drop_all(&state.listener);
    if (state.failure.status == GRADSYNC_OK)
        check(&state, assign_local_ranks(&state.roster));
    if (state.failure.status != GRADSYNC_OK) {
        free(state.roster.ranks);
        return gs_error(state.failure.status, "%s", state.failure.message.text);
    }
    *roster = state.roster;
    return GRADSYNC_OK;
}
