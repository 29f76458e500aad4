/* Fetching bytes of a snapshot from a rank's server. */
#include "core/snapshot/snapshot.h"

#include <errno.h>
#include <stdlib.h>

static const double connecting_s = 5, first_pause_s = 1e-4, longest_pause_s = 0.01;

uint32_t gs_reply_checksum(const gs_extract *request, const gs_reply *reply, const char *bytes) {
    uint32_t checksum =
        gs_crc32(gs_crc32(0, request, sizeof *request), reply, offsetof(gs_reply, checksum));
    return reply->has_bytes && request->bytes ? gs_crc32(checksum, bytes, request->bytes)
                                              : checksum;
}

uint64_t gs_server_name(const gs_servers *servers, int rank) {
    return gs_local_name(&servers->key, servers->own.machine + (uint64_t)rank);
}

gradsync_status gs_client_open(gs_client *client, const gs_servers *servers, gs_interrupt stop) {
    size_t ranks = (size_t)servers->own.size;
    *client =
        (gs_client){.servers = *servers, .sockets = malloc(ranks * sizeof(int)), .stop = stop};
    for (size_t rank = 0; client->sockets && rank < ranks; rank++)
        client->sockets[rank] = -1;
    client->servers.of = malloc(ranks * sizeof *servers->of);
    if (!client->sockets || !client->servers.of)
        return gs_out_of_memory("the snapshots' connections");
    memcpy(client->servers.of, servers->of, ranks * sizeof *servers->of);
    return GRADSYNC_OK;
}

void gs_client_close(gs_client *client) {
    for (int rank = 0; client->sockets && rank < client->servers.own.size; rank++)
        gs_socket_close(&client->sockets[rank]);
    free(client->sockets);
    free(client->servers.of);
    client->sockets = NULL;
    client->servers.of = NULL;
}

/* Takes the socket. An address that several machines have may lead to another rank of the job. */
static int greet(gs_client *client, int rank, int socket, const gs_wait *wait) {
    gs_identity server;
    int error =
        gs_handshake(socket, &client->servers.key, &client->servers.own, wait, wait, &server);
    if (!error && server.rank != rank)
        error = EADDRNOTAVAIL;
    if (error)
        gs_socket_close(&socket);
    client->sockets[rank] = socket;
    return error;
}

static int connect_over_network(gs_client *client, int rank, gs_id *id, const gs_wait *wait) {
    gs_address loopback;
    gs_race race;
    if (id->addresses.count == 0 && gs_address_parse("localhost", &loopback))
        gs_addresses_add(&id->addresses, &loopback.any);
    gs_race_start(&race, &id->addresses, id->port, POLLIN);
    for (int index, socket; (socket = gs_race_next(&race, wait, &index)) >= 0;)
        if ((race.errors[index] = greet(client, rank, socket, wait)) == 0)
            break;
    gs_race_end(&race);
    int error = client->sockets[rank] >= 0 ? 0 : race.errors[0];
    for (int index = 0; error && index < race.count; index++)
        if (race.errors[index] == ECONNREFUSED)
            error = ECONNREFUSED;
    return error;
}

static int connect_to(gs_client *client, int rank, const gs_wait *whole_wait) {
    gs_wait wait = gs_wait_at_most(whole_wait, connecting_s);
    gs_id id;
    if (!gs_id_decode(&client->servers.of[rank], &id))
        return EBADMSG;
    if (id.machine != client->servers.own.machine)
        return connect_over_network(client, rank, &id, &wait);
    int socket = gs_connect_local(gs_server_name(&client->servers, rank));
    return socket < 0 ? errno : greet(client, rank, socket, &wait);
}

static int exchange(int socket, const gs_extract *request, const gs_wait *wait, gs_reply *reply,
                    char *bytes) {
    if (!gs_socket_send(socket, request, sizeof *request, wait) ||
        !gs_socket_receive(socket, reply, sizeof *reply, wait) ||
        (reply->has_bytes && !gs_socket_receive(socket, bytes, request->bytes, wait)))
        return errno;
    return reply->checksum == gs_reply_checksum(request, reply, bytes) ? 0 : EBADMSG;
}

int gs_client_ask(gs_client *client, int rank, const gs_extract *request, const gs_wait *wait,
                  gs_reply *reply, char *bytes) {
    int error = client->sockets[rank] < 0 ? connect_to(client, rank, wait) : 0;
    if (!error)
        error = exchange(client->sockets[rank], request, wait, reply, bytes);
    if (error)
        gs_socket_close(&client->sockets[rank]);
    client->failing_rank = rank;
    client->error = error;
    return error;
}

/* A rank that has died is the control channel's to report, so every error is only tried again. */
static bool fetch_piece(gs_client *client, int rank, const gs_extract *request, char *bytes) {
    gs_wait wait = gs_wait_start(INFINITY, &client->stop);
    double pause_s = first_pause_s;
    while (!client->stop.interrupted(client->stop.context)) {
        gs_reply reply = {0};
        if (gs_client_ask(client, rank, request, &wait, &reply, bytes) == 0 &&
            (reply.has_bytes || request->bytes == 0)) {
            client->progress++;
            return true;
        }
        gs_sleep(pause_s);
        pause_s = fmin(2 * pause_s, longest_pause_s);
    }
    return false;
}

bool gs_client_fetch(gs_client *client, int rank, gs_extract extract, char *bytes) {
    for (gs_extract piece = extract;; piece.at += piece.bytes, bytes += piece.bytes) {
        piece.bytes = gs_min(extract.at + extract.bytes - piece.at, GS_MAX_EXTRACT_BYTES);
        if (!fetch_piece(client, rank, &piece, bytes))
            return false;
        if (piece.at + piece.bytes == extract.at + extract.bytes)
            return true;
    }
}
