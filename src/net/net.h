/* Descriptors, addresses and sockets. */
#ifndef GRADSYNC_NET_NET_H
#define GRADSYNC_NET_NET_H

#include "base/wait.h"

#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

/* ---- Descriptors ----------------------------------------------------------------------------- */

/* Tracks the descriptors that a forked child must close, so that they close when their rank
 * dies, and keeps them clear of standard streams that the program has closed. */

/* Starts tracking the descriptor, which may be the -1 of a failed call. Returns the number to use
 * from now on, which is above 2, or else -1 with errno set. */
int gs_descriptor_own(int descriptor);
/* Closes the descriptor unless it is -1, and sets it to -1. Preserves errno. */
void gs_descriptor_close(int *descriptor);
/* Closes all tracked descriptors, in the child of a fork. */
void gs_descriptor_close_all(void);
/* For code that opens descriptors itself, as NCCL does. Each closed standard stream gets a stand-in
 * for good, which still fails to read and write, and is closed at exec. */
void gs_descriptor_reserve_standard(void);
/* Raises the soft limit on open files towards `count`. Returns false if the hard limit is lower. */
bool gs_descriptor_allow(int count);

/* ---- Addresses ------------------------------------------------------------------------------- */

enum {
    GS_MAX_ADDRESSES = 32,
    GS_HOST_SIZE = 256,
    GS_HOSTNAME_SIZE = 72
};

typedef union gs_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} gs_address;

typedef struct gs_addresses {
    int count;
    gs_address items[GS_MAX_ADDRESSES];
} gs_addresses;

/* Skips duplicates, families other than IPv4 and IPv6, and addresses that do not fit. */
void gs_addresses_add(gs_addresses *addresses, const struct sockaddr *address);
/* Returns the addresses by which other machines might reach this one. */
gs_addresses gs_addresses_of_machine(void);

/* Takes IPv4 and IPv6 literals, and "localhost". */
bool gs_address_parse(const char *text, gs_address *address);
const char *gs_address_text(const gs_address *address, char text[INET6_ADDRSTRLEN]);
socklen_t gs_address_size(const gs_address *address);
gs_address gs_address_with_port(gs_address address, uint16_t port);
/* The unspecified address counts as loopback, since connecting to it reaches loopback. */
bool gs_address_is_loopback(const gs_address *address);
bool gs_address_is_own(const gs_address *address);

void gs_hostname(char name[GS_HOSTNAME_SIZE]);
/* Tells running kernels apart. It is 0 if it cannot be read. */
uint64_t gs_boot_id(void);
/* The id is equal in processes that share a running kernel, a network namespace and a host name. */
uint64_t gs_machine_id(void);

/* ---- Name look-up ---------------------------------------------------------------------------- */

/* Resolves a name repeatedly, on a thread, because getaddrinfo() takes no deadline. */

/* A resolver starts zeroed, except for its name. */
typedef struct gs_resolver {
    const char *name;
    gs_addresses addresses; /* the latest that were found */
    const char *problem;    /* why there are no addresses */
    struct gs_lookup *lookup;
    double next_lookup;
} gs_resolver;

/* Collects a finished look-up, or starts one that is due. Does not block. */
gradsync_status gs_resolver_update(gs_resolver *resolver);
void gs_resolver_end(gs_resolver *resolver);

/* ---- Sockets --------------------------------------------------------------------------------- */

/* Non-blocking stream sockets. Calls that fail leave the reason in errno. A wait that is over
 * gives ETIMEDOUT, and so does NULL if the call would have to wait. */

/* Local sockets lie in the abstract namespace: they leave no file, and vanish with their owner. */
int gs_listen_local(uint64_t name);
int gs_connect_local(uint64_t name);
/* An inbox is a local datagram socket, which receives even while its process is stopped. */
int gs_inbox_open(uint64_t name);
bool gs_inbox_send(uint64_t name, const void *data, size_t size);
/* Whether the other end of a local socket belongs to this user. `pid` is 0 if it is not visible. */
bool gs_socket_is_same_user(int socket, pid_t *pid);

/* Listens on every address, IPv6 and IPv4. Port 0 is replaced by a free port. */
int gs_listen_network(uint16_t *port);
/* Returns a free port, or 0. For about a minute the kernel assigns a reserved one to nobody, and
 * only a socket with SO_REUSEADDR can take it. */
uint16_t gs_free_port(bool reserves);
int gs_accept(int listener);
/* Also ends the connection for any process that inherited it. */
void gs_socket_close(int *socket);

/* These move the whole size or fail. The end of the stream gives ECONNRESET. */
bool gs_socket_send(int socket, const void *data, size_t size, const gs_wait *wait);
bool gs_socket_receive(int socket, void *data, size_t size, const gs_wait *wait);

/* Connects to several addresses at once, so that a dead one delays no other. */
typedef struct gs_race {
    int count;
    struct pollfd sockets[GS_MAX_ADDRESSES];
    int errors[GS_MAX_ADDRESSES];
} gs_race;

void gs_race_start(gs_race *race, const gs_addresses *addresses, uint16_t port, short events);
/* Hands over the next socket that has the events, and its index. Returns -1 if none does in
 * time. */
int gs_race_next(gs_race *race, const gs_wait *wait, int *index);
void gs_race_end(gs_race *race);

/* ---- The accept loop ------------------------------------------------------------------------- */

/* Listening sockets, and the connections that they have accepted. One poll() serves them all, so a
 * silent or garbled one delays no other. Local connections of other users are turned away, and the
 * oldest connection is dropped when there is no room. Nothing here allocates. */

enum {
    GS_LISTENER_LOCAL,
    GS_LISTENER_TCP,
    GS_LISTENER_WAKE, /* a descriptor that only ends the pause */
    GS_LISTENER_FIXED,
    GS_LISTENER_SLOTS = 128
};

typedef struct gs_listener {
    /* The owner sets the fixed ones that it has, and the listener closes none of those. */
    struct pollfd sockets[GS_LISTENER_FIXED + GS_LISTENER_SLOTS];
    struct gs_accepted {
        bool is_local;
        pid_t pid; /* as gs_socket_is_same_user() gives it */
        double since;
    } accepted[GS_LISTENER_SLOTS];
    /* `start` runs for a new connection, and `serve` when it has its events, which are POLLIN at
     * first. Either frees the slot by setting its descriptor to -1. */
    gradsync_status (*start)(void *context, int slot);
    void (*serve)(void *context, int slot);
    void *context;
} gs_listener;

static inline struct pollfd *gs_listener_socket(gs_listener *listener, int slot) {
    return &listener->sockets[GS_LISTENER_FIXED + slot];
}

/* Sets every descriptor to -1. */
void gs_listener_init(gs_listener *listener);
/* Serves what happens within the pause, which may be -1. Fails as `start` does, or if it can get no
 * descriptor and has none to give up. */
gradsync_status gs_listener_serve(gs_listener *listener, int pause_ms);
void gs_listener_drop_all(gs_listener *listener);

#endif
