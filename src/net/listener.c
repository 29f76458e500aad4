/* The accept loop, which serves both a joining rank 0 and a membership agent. */
#include "base/system.h"
#include "net/net.h"

#include <errno.h>

/* When all slots are taken, a connection of this age is dropped to make room. A process whose
 * connection is dropped tries again. */
static const double min_age_s = 0.1;

enum {
    FULL_PAUSE_MS = 20
};

void gs_listener_init(gs_listener *listener) {
    for (int i = 0; i < GS_LISTENER_FIXED + GS_LISTENER_SLOTS; i++)
        listener->sockets[i] = (struct pollfd){.fd = -1, .events = POLLIN};
}

void gs_listener_drop_all(gs_listener *listener) {
    for (int slot = 0; slot < GS_LISTENER_SLOTS; slot++)
        gs_socket_close(&gs_listener_socket(listener, slot)->fd);
}

static bool is_taken(gs_listener *listener, int slot) {
    return gs_listener_socket(listener, slot)->fd >= 0;
}

/* Returns -1 if no slot is taken. */
static int oldest_slot(gs_listener *listener) {
    int found = -1;
    for (int slot = 0; slot < GS_LISTENER_SLOTS; slot++)
        if (is_taken(listener, slot) &&
            (found < 0 || listener->accepted[slot].since < listener->accepted[found].since))
            found = slot;
    return found;
}

static bool can_evict(const gs_listener *listener, int slot) {
    return gs_now() - listener->accepted[slot].since >= min_age_s;
}

static int find_slot(gs_listener *listener) {
    for (int slot = 0; slot < GS_LISTENER_SLOTS; slot++)
        if (!is_taken(listener, slot))
            return slot;
    int slot = oldest_slot(listener);
    return can_evict(listener, slot) ? slot : -1;
}

static gradsync_status free_a_descriptor(gs_listener *listener) {
    int slot = oldest_slot(listener);
    if (slot < 0)
        return gs_error(GRADSYNC_ERR_SYSTEM,
                        "too many open files for a connection to each rank; raise `ulimit -n`");
    if (can_evict(listener, slot))
        gs_socket_close(&gs_listener_socket(listener, slot)->fd);
    else
        gs_sleep(0.001);
    return GRADSYNC_OK;
}

static gradsync_status accept_all(gs_listener *listener, int which) {
    for (int count = 0, slot; count < GS_LISTENER_SLOTS && (slot = find_slot(listener)) >= 0;
         count++) {
        struct gs_accepted accepted = {.is_local = which == GS_LISTENER_LOCAL, .since = gs_now()};
        int socket = gs_accept(listener->sockets[which].fd);
        if (socket < 0)
            return count == 0 && (errno == EMFILE || errno == ENFILE) ? free_a_descriptor(listener)
                                                                      : GRADSYNC_OK;
        if (accepted.is_local && !gs_socket_is_same_user(socket, &accepted.pid)) {
            gs_socket_close(&socket);
            continue;
        }
        gs_socket_close(&gs_listener_socket(listener, slot)->fd);
        *gs_listener_socket(listener, slot) = (struct pollfd){.fd = socket, .events = POLLIN};
        listener->accepted[slot] = accepted;
        GS_TRY(listener->start(listener->context, slot));
    }
    return GRADSYNC_OK;
}

gradsync_status gs_listener_serve(gs_listener *listener, int pause_ms) {
    bool has_room = find_slot(listener) >= 0;
    for (int which = GS_LISTENER_LOCAL; which <= GS_LISTENER_TCP; which++)
        listener->sockets[which].events = has_room ? POLLIN : 0;
    /* poll() refuses more entries than the descriptor limit, even unused ones. */
    int used = GS_LISTENER_SLOTS;
    while (used > 0 && !is_taken(listener, used - 1))
        used--;
    if (poll(listener->sockets, (nfds_t)GS_LISTENER_FIXED + used,
             has_room ? pause_ms : FULL_PAUSE_MS) <= 0)
        return GRADSYNC_OK;
    for (int slot = 0; slot < used; slot++)
        if (gs_listener_socket(listener, slot)->revents)
            listener->serve(listener->context, slot);
    for (int which = GS_LISTENER_LOCAL; which <= GS_LISTENER_TCP; which++)
        if (listener->sockets[which].revents)
            GS_TRY(accept_all(listener, which));
    return GRADSYNC_OK;
}
