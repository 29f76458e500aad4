/* The thread that gives a rank's snapshots to the other ranks, once they have proved the key. */
#include "core/snapshot/snapshot.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

enum {
    PAUSE_MS = 100
};

typedef struct connection {
    bool is_admitted;
    gs_challenge challenge;
    size_t received;
    union {
        gs_hello hello;
        gs_extract request;
    } message;
} connection;

struct gs_server {
    gs_snapshots *snapshots;
    gs_listener listener;
    connection connections[GS_LISTENER_SLOTS];
    gs_interrupt stop;
    bool has_thread;
    pthread_t thread;
};

static gradsync_status challenge(void *context, int slot) {
    gs_server *self = context;
    connection *new = &self->connections[slot];
    int *socket = &gs_listener_socket(&self->listener, slot)->fd;
    *new = (connection){0};
    GS_TRY(gs_challenge_generate(&new->challenge));
    if (!gs_socket_send(*socket, &new->challenge, sizeof new->challenge, NULL))
        gs_socket_close(socket);
    return GRADSYNC_OK;
}

static bool admit(const gs_server *self, connection *from, int socket) {
    const gs_servers *servers = &self->snapshots->servers;
    if (gs_hello_check(&from->message.hello, &from->challenge, &servers->key) != GS_HELLO_GOOD)
        return false;
    gs_answer answer = gs_answer_make(&from->message.hello, &servers->own, &servers->key);
    from->is_admitted = true;
    return gs_socket_send(socket, &answer, sizeof answer, NULL);
}

/* This blocks only for a rank of the job, which reads at once unless the job is held up anyway. */
static bool answer(gs_server *self, const gs_extract *request, int socket) {
    gs_snapshots *snapshots = self->snapshots;
    if (gs_snapshots_must_stop(snapshots) || request->bytes > GS_MAX_EXTRACT_BYTES)
        return false;
    const char *bytes = gs_slot_find(&snapshots->slots[0], request);
    if (!bytes)
        bytes = gs_slot_find(&snapshots->slots[1], request);
    gs_save_state save = gs_save_state_of(snapshots);
    gs_reply reply = {bytes != NULL, save.stage, save.progress, 0};
    reply.checksum = gs_reply_checksum(request, &reply, bytes);
    gs_wait wait = gs_wait_start(INFINITY, &self->stop);
    return gs_socket_send(socket, &reply, sizeof reply, &wait) &&
           (!bytes || gs_socket_send(socket, bytes, request->bytes, &wait));
}

static void serve(void *context, int slot) {
    gs_server *self = context;
    connection *from = &self->connections[slot];
    int *socket = &gs_listener_socket(&self->listener, slot)->fd;
    size_t size = from->is_admitted ? sizeof from->message.request : sizeof from->message.hello;
    ssize_t count =
        recv(*socket, (char *)&from->message + from->received, size - from->received, 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (count > 0 && (from->received += (size_t)count) < size)
        return;
    from->received = 0;
    if (count <= 0 || !(from->is_admitted ? answer(self, &from->message.request, *socket)
                                          : admit(self, from, *socket)))
        gs_socket_close(socket);
}

static void stop_listening(gs_server *self) {
    gs_listener_drop_all(&self->listener);
    gs_descriptor_close(&self->listener.sockets[GS_LISTENER_LOCAL].fd);
    gs_descriptor_close(&self->listener.sockets[GS_LISTENER_TCP].fd);
}

static void *run(void *argument) {
    gs_server *self = argument;
    gs_snapshot_thread_begin();
    while (!gs_snapshots_must_stop(self->snapshots))
        (void)gs_control_propagate(self->snapshots->control,
                                   gs_listener_serve(&self->listener, PAUSE_MS));
    stop_listening(self);
    gs_snapshot_thread_end();
    return NULL;
}

gradsync_status gs_server_open(gs_snapshots *snapshots, gs_server **server, uint16_t *port) {
    gs_server *self = *server = calloc(1, sizeof *self);
    if (!self)
        return gs_out_of_memory("the snapshots' server");
    self->snapshots = snapshots;
    self->stop = (gs_interrupt){.interrupted = gs_snapshots_must_stop, .context = snapshots};
    self->listener = (gs_listener){.start = challenge, .serve = serve, .context = self};
    gs_listener_init(&self->listener);
    struct pollfd *sockets = self->listener.sockets;
    *port = 0;
    if ((sockets[GS_LISTENER_WAKE].fd = gs_descriptor_own(eventfd(0, EFD_CLOEXEC))) < 0 ||
        (sockets[GS_LISTENER_LOCAL].fd =
             gs_listen_local(gs_server_name(&snapshots->servers, snapshots->rank))) < 0 ||
        (gs_rank_info_of(snapshots->group)->machines > 1 &&
         (sockets[GS_LISTENER_TCP].fd = gs_listen_network(port)) < 0))
        return gs_error(GRADSYNC_ERR_SYSTEM, "cannot listen for the snapshots' connections: %s",
                        strerror(errno));
    GS_TRY(gs_thread_start(&self->thread, "gradsync-serve", run, self));
    self->has_thread = true;
    return GRADSYNC_OK;
}

void gs_server_close(gs_server *server) {
    if (!server)
        return;
    int *wake = &server->listener.sockets[GS_LISTENER_WAKE].fd;
    if (server->has_thread) {
        (void)eventfd_write(*wake, 1);
        pthread_join(server->thread, NULL);
    }
    stop_listening(server);
    gs_descriptor_close(wake);
    free(server);
}
