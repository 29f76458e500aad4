/* A rank's part in joining: connecting to rank 0, whose id may come from torchrun's store. */
#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "base/wait.h"
#include "bootstrap/bootstrap.h"
#include "net/net.h"

#include <errno.h>
#include <string.h>

/* ---- The store of torchrun ------------------------------------------------------------------- */

/* A client of the key-value store in torchrun's agent, which holds rank 0's id under one key. The
 * protocol is that of PyTorch's TCPStore.cpp. Calls that fail leave the reason in errno.
 *
 * The key outlives restarts, so the id may be stale. That is harmless: its secret is used once, and
 * a rank joins only a rank 0 that answers its fresh nonce with that secret. */

enum {
    VALIDATE = 0,
    SET = 1,
    GET = 3,
    CHECK = 5
};

static const char store_key[] = "/gradsync/id";

typedef struct store_request {
    size_t size;
    uint8_t bytes[64 + sizeof(gradsync_id)];
} store_request;

static store_request begin(uint8_t opcode) {
    return (store_request){.size = 1, .bytes = {opcode}};
}

static void add(store_request *to, const void *data, size_t size) {
    memcpy(to->bytes + to->size, data, size);
    to->size += size;
}

static void add_string(store_request *to, const void *data, uint64_t size) {
    add(to, &size, sizeof size);
    add(to, data, size);
}

static bool ask(int socket, const store_request *question, void *answer, size_t size,
                const gs_wait *wait) {
    return gs_socket_send(socket, question->bytes, question->size, wait) &&
           gs_socket_receive(socket, answer, size, wait);
}

static bool refuse(int error) {
    errno = error;
    return false;
}

static bool store_greet(int socket, const gs_wait *wait) {
    store_request greeting = begin(VALIDATE);
    add(&greeting, &(uint32_t){0x3C85F7CE}, sizeof(uint32_t));
    return ask(socket, &greeting, NULL, 0, wait);
}

static bool has_key(int socket, const gs_wait *wait) {
    store_request check = begin(CHECK);
    add(&check, &(uint64_t){1}, sizeof(uint64_t));
    add_string(&check, store_key, strlen(store_key));
    uint8_t absent;
    if (!ask(socket, &check, &absent, sizeof absent, wait))
        return false;
    return absent == 0 || refuse(absent == 1 ? ENOENT : EPROTO);
}

/* Returns once the store has confirmed that the key exists. */
static bool store_write(int socket, const gs_id *id, const gs_wait *wait) {
    gradsync_id bytes = gs_id_encode(id);
    store_request set = begin(SET);
    add_string(&set, store_key, strlen(store_key));
    add_string(&set, &bytes, sizeof bytes);
    return ask(socket, &set, NULL, 0, wait) && has_key(socket, wait);
}

/* Fails with ENOENT if the store has no id yet. */
static bool store_read(int socket, gs_id *id, const gs_wait *wait) {
    store_request get = begin(GET);
    add_string(&get, store_key, strlen(store_key));
    uint64_t size;
    gradsync_id bytes;
    if (!has_key(socket, wait) || !ask(socket, &get, &size, sizeof size, wait))
        return false;
    if (size != sizeof bytes)
        return refuse(EPROTO);
    return gs_socket_receive(socket, &bytes, sizeof bytes, wait) &&
           (gs_id_decode(&bytes, id) || refuse(EPROTO));
}

/* ---- Connecting ------------------------------------------------------------------------------ */

typedef struct connector {
    const gs_rendezvous *rendezvous;
    gs_identity self;
    gs_wait *wait;
    double attempt_timeout_s; /* grows after each attempt that times out */
    gs_resolver resolver;
    int store;
    gs_strbuf tried; /* the errors of the latest attempt */
    const gs_id *to_publish;
    gs_connection *rank0;
    bool done;
} connector;

static const char *explain(int error) {
    switch (error) {
    case EKEYREJECTED:
        return "it has another secret";
    case EPROTO:
        return "another service answers there";
    case EPROTONOSUPPORT:
        return "it runs another version of gradsync";
    case EPERM:
        return "not permitted";
    default:
        return strerror(error);
    }
}

static gs_wait one_attempt(const connector *state) {
    return gs_wait_at_most(state->wait, state->attempt_timeout_s);
}

static void end_race(connector *state, gs_race *race, const gs_addresses *addresses,
                     uint16_t port) {
    bool timed_out = false;
    for (int i = 0; i < race->count; i++) {
        char text[INET6_ADDRSTRLEN];
        if (race->errors[i])
            gs_strbuf_add(&state->tried, "; tried %s port %d: %s",
                          gs_address_text(&addresses->items[i], text), port,
                          explain(race->errors[i]));
        timed_out |= race->errors[i] == ETIMEDOUT;
    }
    if (timed_out)
        state->attempt_timeout_s = fmin(state->attempt_timeout_s * 1.5, 5);
    gs_race_end(race);
}

int gs_connect_to_local_rank0(const gs_rendezvous *rendezvous, const gs_identity *self,
                              const gs_wait *wait, gs_connection *rank0) {
    *rank0 =
        (gs_connection){.socket = gs_connect_local(gs_local_name(&rendezvous->key, self->machine)),
                        .is_local = true};
    if (rank0->socket < 0)
        return errno;
    int error = EPERM;
    if (gs_socket_is_same_user(rank0->socket, &rank0->pid))
        error = gs_handshake(rank0->socket, &rendezvous->key, self, wait, wait, &rank0->identity);
    if (error)
        gs_socket_close(&rank0->socket);
    return error;
}

/* Returns true if a gradsync listener rejected this rank's key or version. */
static bool try_network(connector *state, const gs_addresses *addresses, uint16_t port,
                        const gs_digest *key) {
    gs_race race;
    gs_race_start(&race, addresses, port, POLLIN);
    gs_wait racing = one_attempt(state);
    bool refused = false;
    int index, socket;
    while (!state->done && (socket = gs_race_next(&race, &racing, &index)) >= 0) {
        *state->rank0 = (gs_connection){.socket = socket};
        gs_wait for_challenge = one_attempt(state);
        int error = gs_handshake(socket, key, &state->self, &for_challenge, state->wait,
                                 &state->rank0->identity);
        race.errors[index] = error;
        refused |= error == EKEYREJECTED || error == EPROTONOSUPPORT;
        state->done = !error;
        if (error)
            gs_socket_close(&socket);
    }
    end_race(state, &race, addresses, port);
    return refused && !state->done;
}

static int connect_to_store(connector *state) {
    gs_race race;
    int index;
    gs_race_start(&race, &state->resolver.addresses, state->rendezvous->port, POLLOUT);
    gs_wait racing = one_attempt(state);
    int socket = gs_race_next(&race, &racing, &index);
    if (socket >= 0)
        gs_race_end(&race);
    else
        end_race(state, &race, &state->resolver.addresses, state->rendezvous->port);
    return socket;
}

static bool open_store(connector *state) {
    if (state->store >= 0)
        return true;
    state->store = connect_to_store(state);
    gs_wait greeting = one_attempt(state);
    if (state->store >= 0 && !store_greet(state->store, &greeting))
        gs_socket_close(&state->store);
    return state->store >= 0;
}

/* Records errno for the timeout's message. */
static void note_store_error(connector *state) {
    if (errno == ENOENT) {
        gs_strbuf_add(&state->tried, "; rank 0 has put no address in torchrun's store");
        return;
    }
    gs_strbuf_add(&state->tried, "; torchrun's store: %s", explain(errno));
    gs_socket_close(&state->store);
}

static void try_store(connector *state) {
    gs_id id;
    if (!open_store(state))
        return;
    if (!store_read(state->store, &id, state->wait)) {
        note_store_error(state);
        return;
    }
    if (id.machine == state->self.machine)
        return;
    /* The store usually runs on rank 0's machine, and its name may resolve to an address that none
     * of that machine's interfaces has, as behind NAT. */
    gs_addresses addresses = state->resolver.addresses;
    for (int i = 0; i < id.addresses.count; i++)
        gs_addresses_add(&addresses, &id.addresses.items[i].any);
    gs_digest key = gs_torch_store_key(state->rendezvous, &id.secret);
    try_network(state, &addresses, id.port, &key);
}

static gradsync_status resolve(connector *state) {
    if (!state->rendezvous->host[0])
        return GRADSYNC_OK;
    GS_TRY(gs_resolver_update(&state->resolver));
    if (state->resolver.addresses.count == 0)
        gs_strbuf_add(&state->tried, "; the name does not resolve: %s", state->resolver.problem);
    return GRADSYNC_OK;
}

static gradsync_status refuse_other_machine(const connector *state) {
    const gs_addresses *addresses = &state->resolver.addresses;
    for (int i = 0; i < addresses->count; i++) {
        if (gs_address_is_own(&addresses->items[i]))
            return GRADSYNC_OK;
    }
    if (addresses->count == 0)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ARGUMENT,
                    "rank 0's host \"%s\" is another machine; " GS_TOKEN_ADVICE,
                    state->rendezvous->host);
}

static gradsync_status try_rank0(connector *state) {
    const gs_rendezvous *rendezvous = state->rendezvous;
    int error = gs_connect_to_local_rank0(rendezvous, &state->self, state->wait, state->rank0);
    state->done = !error;
    if (error == EMFILE || error == ENFILE)
        return gs_error(GRADSYNC_ERR_SYSTEM, "rank %d has too many open files; raise `ulimit -n`",
                        gs_named_rank(rendezvous, rendezvous->rank));
    if (error == EPERM)
        gs_strbuf_add(&state->tried, "; another user's process holds the job's local socket");
    else if (error && error != ECONNREFUSED)
        gs_strbuf_add(&state->tried, "; tried the job's local socket: %s", explain(error));
    if (state->done || rendezvous->kind == GS_RENDEZVOUS_LOCAL)
        return GRADSYNC_OK;
    GS_TRY(resolve(state));
    if (rendezvous->kind == GS_RENDEZVOUS_NO_TOKEN)
        return refuse_other_machine(state);
    if (rendezvous->kind == GS_RENDEZVOUS_TORCH_STORE) {
        try_store(state);
        return GRADSYNC_OK;
    }
    const gs_addresses *addresses =
        rendezvous->from_id ? &rendezvous->addresses : &state->resolver.addresses;
    if (!try_network(state, addresses, rendezvous->port, &rendezvous->key))
        return GRADSYNC_OK;
    return gs_error(
        GRADSYNC_ERR_ARGUMENT, "rank %d turned rank %d down%s. %s", gs_named_rank(rendezvous, 0),
        gs_named_rank(rendezvous, rendezvous->rank), state->tried.text,
        rendezvous->from_id
            ? "Every rank needs the same id"
            : "Every rank needs the same GRADSYNC_TOKEN, and each job its own MASTER_PORT");
}

static gradsync_status publish(connector *state) {
    GS_TRY(resolve(state));
    if (!open_store(state))
        return GRADSYNC_OK;
    state->done = store_write(state->store, state->to_publish, state->wait);
    if (!state->done)
        note_store_error(state);
    return GRADSYNC_OK;
}

static gs_strbuf describe(const connector *state, const gs_strbuf *tried) {
    const gs_rendezvous *rendezvous = state->rendezvous;
    gs_strbuf buffer = {0};
    if (state->to_publish)
        gs_strbuf_add(&buffer, "torchrun's store");
    else
        gs_strbuf_add(&buffer, "rank %d, which has not appeared", gs_named_rank(rendezvous, 0));
    if (rendezvous->kind == GS_RENDEZVOUS_LOCAL)
        gs_strbuf_add(&buffer,
                      " on this machine. It must have the same host name, \"%s\", which containers "
                      "that share a network may not, and run as the same user, with the same %s",
                      state->self.host,
                      rendezvous->from_id ? "id" : "MASTER_PORT and GRADSYNC_TOKEN");
    else if (rendezvous->from_id)
        gs_strbuf_add(&buffer, " at the id's addresses");
    else
        gs_strbuf_add(&buffer, " at \"%s\" (%s), port %d (%s)", rendezvous->host,
                      rendezvous->host_setting, rendezvous->port, rendezvous->port_setting);
    gs_strbuf_add(&buffer, "%s", tried->text);
    if (rendezvous->kind == GS_RENDEZVOUS_NO_TOKEN)
        gs_strbuf_add(&buffer,
                      ". If rank 0's host name is not \"%s\", it counts as another machine, "
                      "and " GS_TOKEN_ADVICE,
                      state->self.host);
    else if (rendezvous->kind == GS_RENDEZVOUS_TCP && !rendezvous->from_id)
        gs_strbuf_add(
            &buffer, ". Rank 0 listens there only if it has GRADSYNC_TOKEN, and its MASTER_ADDR is "
                     "not a loopback address; " GS_PORT_ADVICE);
    return buffer;
}

static gradsync_status repeat(connector *state, gradsync_status (*attempt)(connector *)) {
    int rank = gs_named_rank(state->rendezvous, state->rendezvous->rank);
    double pause_s = 0.001;
    gs_strbuf latest = {0};
    for (;;) {
        state->tried.text[0] = '\0';
        GS_TRY(attempt(state));
        if (state->done)
            return GRADSYNC_OK;
        /* An attempt that the deadline cut short has less useful errors than the one before. */
        if (gs_wait_left_s(state->wait) > 0 || !latest.text[0])
            latest = state->tried;
        GS_TRY(gs_wait_check(state->wait, rank, describe(state, &latest).text));
        gs_sleep(fmax(0, fmin(pause_s, gs_wait_left_s(state->wait))));
        pause_s = fmin(pause_s * 1.3, GS_CLOCK_READING_S);
    }
}

static gradsync_status run(connector *state, gradsync_status (*attempt)(connector *)) {
    state->self = gs_identity_of(state->rendezvous);
    state->attempt_timeout_s = 0.5;
    state->resolver.name = state->rendezvous->host;
    state->store = -1;
    gradsync_status status = repeat(state, attempt);
    gs_resolver_end(&state->resolver);
    gs_socket_close(&state->store);
    return status;
}

gradsync_status gs_connect_to_rank0(const gs_rendezvous *rendezvous, gs_wait *wait,
                                    gs_connection *rank0) {
    return run(&(connector){.rendezvous = rendezvous, .wait = wait, .rank0 = rank0}, try_rank0);
}

gradsync_status gs_publish_id(const gs_rendezvous *rendezvous, const gs_id *id, gs_wait *wait) {
    return run(&(connector){.rendezvous = rendezvous, .wait = wait, .to_publish = id}, publish);
}
