/* Descriptors and non-blocking sockets. */
#include "base/system.h"
#include "base/wait.h"
#include "net/net.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <unistd.h>

/* ---- Descriptors ----------------------------------------------------------------------------- */

/* Descriptors are tracked up to Linux's default ceiling, fs.nr_open. */
enum {
    TRACKED = 1 << 20,
    WORD_BITS = 64
};

static _Atomic uint64_t owned[TRACKED / WORD_BITS];
static atomic_int words_in_use;

static uint64_t bit_of(int descriptor) {
    return UINT64_C(1) << descriptor % WORD_BITS;
}

int gs_descriptor_own(int descriptor) {
    if (descriptor >= 0 && descriptor <= STDERR_FILENO) {
        int standard = descriptor;
        descriptor = fcntl(standard, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        gs_descriptor_close(&standard);
    }
    if (descriptor < 0 || descriptor >= TRACKED)
        return descriptor;
    int word = descriptor / WORD_BITS, in_use = words_in_use;
    while (in_use <= word && !atomic_compare_exchange_weak(&words_in_use, &in_use, word + 1)) {
    }
    owned[word] |= bit_of(descriptor);
    return descriptor;
}

void gs_descriptor_close(int *descriptor) {
    if (*descriptor < 0)
        return;
    int error = errno;
    if (*descriptor < TRACKED)
        owned[*descriptor / WORD_BITS] &= ~bit_of(*descriptor);
    close(*descriptor);
    *descriptor = -1;
    errno = error;
}

void gs_descriptor_close_all(void) {
    for (int word = 0; word < words_in_use; word++) {
        for (uint64_t bits = atomic_exchange(&owned[word], 0); bits; bits &= bits - 1)
            close(word * WORD_BITS + __builtin_ctzll(bits));
    }
}

void gs_descriptor_reserve_standard(void) {
    int opened;
    do
        opened = open("/", O_PATH | O_CLOEXEC);
    while (opened >= 0 && opened <= STDERR_FILENO);
    gs_descriptor_close(&opened);
}

bool gs_descriptor_allow(int count) {
    struct rlimit limit;
    rlim_t wanted = (rlim_t)count;
    if (getrlimit(RLIMIT_NOFILE, &limit))
        return false;
    if (limit.rlim_cur >= wanted)
        return true;
    limit.rlim_cur = wanted < limit.rlim_max ? wanted : limit.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur == wanted;
}

/* ---- Sockets --------------------------------------------------------------------------------- */

static void set_option(int socket, int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
}

static int open_socket(int family) {
    int opened = gs_descriptor_own(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (opened < 0)
        return opened;
    /* A restarted job must get its port back while the old connections linger. */
    set_option(opened, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(opened, IPPROTO_TCP, TCP_NODELAY, 1);
    if (family == AF_INET6)
        set_option(opened, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    return opened;
}

static int keep_if(int socket, bool worked) {
    if (!worked)
        gs_descriptor_close(&socket);
    return socket;
}

typedef struct local_address {
    union {
        struct sockaddr any;
        struct sockaddr_un local;
    };
    socklen_t size;
} local_address;

static local_address address_of(uint64_t name) {
    local_address address = {.local.sun_family = AF_UNIX};
    int length = snprintf(address.local.sun_path + 1, sizeof address.local.sun_path - 1,
                          "gradsync-%u-%016" PRIx64, geteuid(), name);
    address.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    return address;
}

static int open_local(uint64_t name, int type, bool binds) {
    local_address address = address_of(name);
    int opened = gs_descriptor_own(socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    return keep_if(opened, opened >= 0 && !(binds ? bind(opened, &address.any, address.size)
                                                  : connect(opened, &address.any, address.size)));
}

int gs_listen_local(uint64_t name) {
    int bound = open_local(name, SOCK_STREAM, true);
    return keep_if(bound, bound >= 0 && !listen(bound, GRADSYNC_MAX_RANKS));
}

int gs_connect_local(uint64_t name) {
    return open_local(name, SOCK_STREAM, false);
}

int gs_inbox_open(uint64_t name) {
    return open_local(name, SOCK_DGRAM, true);
}

/* Unread datagrams count against the socket that sent them, so each gets a socket of its own. */
bool gs_inbox_send(uint64_t name, const void *data, size_t size) {
    int sender = open_local(name, SOCK_DGRAM, false);
    bool is_sent = sender >= 0 && send(sender, data, size, MSG_NOSIGNAL) == (ssize_t)size;
    gs_descriptor_close(&sender);
    return is_sent;
}

bool gs_socket_is_same_user(int socket, pid_t *pid) {
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    bool known = getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
    *pid = peer.pid;
    return known && peer.uid == geteuid();
}

static int bind_wildcard(int family, uint16_t *port) {
    gs_address address = gs_address_with_port((gs_address){.v6.sin6_family = family}, *port);
    socklen_t size = gs_address_size(&address);
    int bound = open_socket(family);
    if (bound < 0 || bind(bound, &address.any, size) || getsockname(bound, &address.any, &size))
        return keep_if(bound, false);
    *port = ntohs(family == AF_INET ? address.v4.sin_port : address.v6.sin6_port);
    return bound;
}

int gs_listen_network(uint16_t *port) {
    int bound = bind_wildcard(AF_INET6, port);
    if (bound < 0 && errno != EADDRINUSE)
        bound = bind_wildcard(AF_INET, port);
    return keep_if(bound, bound >= 0 && !listen(bound, GRADSYNC_MAX_RANKS));
}

static bool await(struct pollfd *sockets, int count, const gs_wait *wait) {
    for (;;) {
        double left = wait ? gs_wait_left_s(wait) : 0;
        int pause_ms = (int)ceil(fmax(0, fmin(left, GS_CLOCK_READING_S)) * 1000);
        if (poll(sockets, (nfds_t)count, pause_ms) > 0)
            return true;
        if (!wait || left <= 0 || gs_wait_is_over(wait)) {
            errno = ETIMEDOUT;
            return false;
        }
    }
}

/* A socket that connects to itself and closes leaves its port in TIME_WAIT. That keeps automatic
 * choices off the port and lets SO_REUSEADDR bind it, with no descriptor to hold meanwhile. */
uint16_t gs_free_port(bool reserves) {
    uint16_t port = 0;
    int bound = bind_wildcard(AF_INET, &port);
    if (bound < 0)
        return 0;
    gs_address self;
    gs_address_parse("localhost", &self);
    self = gs_address_with_port(self, port);
    gs_wait wait = gs_wait_start(0.1, NULL);
    if (reserves && connect(bound, &self.any, gs_address_size(&self)) && errno == EINPROGRESS)
        await(&(struct pollfd){.fd = bound, .events = POLLOUT}, 1, &wait);
    gs_descriptor_close(&bound);
    return port;
}

int gs_accept(int listener) {
    return gs_descriptor_own(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

void gs_socket_close(int *socket) {
    int error = errno;
    if (*socket >= 0)
        shutdown(*socket, SHUT_RDWR);
    gs_descriptor_close(socket);
    errno = error;
}

static bool transfer(struct pollfd *socket, char *data, size_t size, const gs_wait *wait) {
    while (size > 0) {
        ssize_t moved = socket->events == POLLIN ? recv(socket->fd, data, size, 0)
                                                 : send(socket->fd, data, size, MSG_NOSIGNAL);
        if (moved > 0) {
            data += moved;
            size -= (size_t)moved;
        } else if (moved == 0) {
            errno = ECONNRESET;
            return false;
        } else if ((errno != EAGAIN && errno != EINTR) || !await(socket, 1, wait)) {
            return false;
        }
    }
    return true;
}

bool gs_socket_send(int socket, const void *data, size_t size, const gs_wait *wait) {
    return transfer(&(struct pollfd){.fd = socket, .events = POLLOUT}, (char *)data, size, wait);
}

bool gs_socket_receive(int socket, void *data, size_t size, const gs_wait *wait) {
    return transfer(&(struct pollfd){.fd = socket, .events = POLLIN}, data, size, wait);
}

void gs_race_start(gs_race *race, const gs_addresses *addresses, uint16_t port, short events) {
    race->count = addresses->count;
    for (int i = 0; i < race->count; i++) {
        gs_address address = gs_address_with_port(addresses->items[i], port);
        int opened = open_socket(address.any.sa_family);
        if (opened >= 0 && connect(opened, &address.any, gs_address_size(&address)))
            opened = keep_if(opened, errno == EINPROGRESS);
        race->errors[i] = opened < 0 ? errno : ETIMEDOUT;
        race->sockets[i] = (struct pollfd){.fd = opened, .events = events};
    }
}

static bool has_open_sockets(const gs_race *race) {
    for (int i = 0; i < race->count; i++) {
        if (race->sockets[i].fd >= 0)
            return true;
    }
    return false;
}

int gs_race_next(gs_race *race, const gs_wait *wait, int *index) {
    while (has_open_sockets(race) && await(race->sockets, race->count, wait)) {
        for (int i = 0; i < race->count; i++) {
            int candidate = race->sockets[i].fd;
            if (!race->sockets[i].revents)
                continue;
            race->sockets[i].fd = -1;
            socklen_t size = sizeof *race->errors;
            getsockopt(candidate, SOL_SOCKET, SO_ERROR, &race->errors[i], &size);
            *index = i;
            if (keep_if(candidate, race->errors[i] == 0) >= 0)
                return candidate;
        }
    }
    return -1;
}

void gs_race_end(gs_race *race) {
    for (int i = 0; i < race->count; i++)
        gs_socket_close(&race->sockets[i].fd);
}
