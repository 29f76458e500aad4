#include "mocks.h"

#include "base/system.h"
#include "net/net.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

mock_settings mock;

#define WRAP(result, name, ...)                                                                    \
    result __real_##name(__VA_ARGS__);                                                             \
    result __wrap_##name(__VA_ARGS__);                                                             \
    result __wrap_##name(__VA_ARGS__)

static bool must_fail(void) {
    if (++mock.allocations != mock.failing_allocation)
        return false;
    errno = ENOMEM;
    return true;
}

WRAP(void *, malloc, size_t size) {
    return must_fail() ? NULL : __real_malloc(size);
}

WRAP(void *, calloc, size_t count, size_t size) {
    return must_fail() ? NULL : __real_calloc(count, size);
}

WRAP(void *, mmap, void *at, size_t size, int protection, int flags, int file, off_t offset) {
    return must_fail() ? MAP_FAILED : __real_mmap(at, size, protection, flags, file, offset);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument) {
    return must_fail() ? ENOMEM : __real_pthread_create(thread, attributes, run, argument);
}

WRAP(int, gethostname, char *name, size_t size) {
    snprintf(name, size, "node%d", mock.machine);
    return 0;
}

WRAP(int, getifaddrs, struct ifaddrs **interfaces) {
    *interfaces = NULL;
    return 0;
}

/* Rank 0 listens on every address, so a silent or refusing address has to be simulated. */
WRAP(int, connect, int opened, const struct sockaddr *address, socklen_t size) {
    if (!mock.silent_port || address->sa_family != AF_INET)
        return __real_connect(opened, address, size);
    gs_address target = {0};
    memcpy(&target, address, size);
    uint32_t host = ntohl(target.v4.sin_addr.s_addr) - INADDR_LOOPBACK + 1;
    if (host == 3) {
        errno = ECONNREFUSED;
        return -1;
    }
    if (host == 2)
        target = gs_address_with_port(target, mock.silent_port);
    return __real_connect(opened, &target.any, size);
}

typedef struct record {
    struct addrinfo info;
    gs_address address;
} record;

WRAP(int, getaddrinfo, const char *name, const char *service, const struct addrinfo *hints,
     struct addrinfo **found) {
    (void)name, (void)service, (void)hints;
    gs_sleep(mock.lookup_s);
    if (!mock.addresses || gs_now() < mock.resolves_at)
        return EAI_NONAME;
    char words[256], *rest;
    snprintf(words, sizeof words, "%s", mock.addresses);
    for (char *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        record *next = __real_calloc(1, sizeof *next);
        gs_address_parse(word, &next->address);
        next->info.ai_addr = &next->address.any;
        *found = &next->info;
        found = &next->info.ai_next;
    }
    return 0;
}

WRAP(void, freeaddrinfo, struct addrinfo *found) {
    for (struct addrinfo *next; found; found = next) {
        next = found->ai_next;
        free(found);
    }
}

static int open_for(const char *text, uint16_t port, gs_address *address) {
    gs_address_parse(text, address);
    *address = gs_address_with_port(*address, port);
    return socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
}

static int discard(int opened) {
    if (opened >= 0)
        close(opened);
    return -1;
}

int listen_at(const char *address, uint16_t *port) {
    gs_address bound;
    int opened = open_for(address, *port, &bound);
    socklen_t size = gs_address_size(&bound);
    if (opened < 0 || setsockopt(opened, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(opened, &bound.any, size) || listen(opened, 64) ||
        getsockname(opened, &bound.any, &size))
        return discard(opened);
    *port = ntohs(bound.any.sa_family == AF_INET ? bound.v4.sin_port : bound.v6.sin6_port);
    return opened;
}

int connect_to(const char *address, uint16_t port) {
    gs_address target;
    int opened = open_for(address, port, &target);
    if (opened < 0 || connect(opened, &target.any, gs_address_size(&target)))
        return discard(opened);
    return opened;
}
