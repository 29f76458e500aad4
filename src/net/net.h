/* Descriptors, addresses and sockets. */
#ifndef GRADSYNC_NET_NET_H
#define GRADSYNC_NET_NET_H

#include "base/error.h"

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

/* Network addresses, and this machine's identity. */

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

/* Non-blocking stream sockets. Calls that fail leave the reason in errno. A deadline is a
 * gs_running_time(), and counts as passed once joining is interrupted. */

/* Local sockets lie in the abstract namespace: they leave no file, and vanish with their owner. */
int gs_listen_local(uint64_t name);
int gs_connect_local(uint64_t name);
/* Whether the other end of a local socket belongs to this user. `pid` is 0 if it is not visible. */
bool gs_socket_is_same_user(int socket, pid_t *pid);

/* Listens on every address, IPv6 and IPv4. Port 0 is replaced by a free port. */
int gs_listen_network(uint16_t *port);
/* Returns a free port that the kernel will not assign to others for about a minute, or 0. */
uint16_t gs_reserve_port(void);
int gs_accept(int listener);
/* Also ends the connection for any process that inherited it. */
void gs_socket_close(int *socket);

/* These move the whole size by the deadline, or fail. The end of the stream gives ECONNRESET. */
bool gs_socket_send(int socket, const void *data, size_t size, double deadline);
bool gs_socket_receive(int socket, void *data, size_t size, double deadline);

/* Connects to several addresses at once, so that a dead one delays no other. */
typedef struct gs_race {
    int count;
    struct pollfd sockets[GS_MAX_ADDRESSES];
    int errors[GS_MAX_ADDRESSES];
} gs_race;

void gs_race_start(gs_race *race, const gs_addresses *addresses, uint16_t port, short events);
/* Hands over the next socket that has the events, and its index. Returns -1 if none does in
 * time. */
int gs_race_next(gs_race *race, double deadline, int *index);
void gs_race_end(gs_race *race);

#endif
