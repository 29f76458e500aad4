/* Network addresses, and looking them up by name. */
#include "base/checksum.h"
#include "base/system.h"
#include "net/net.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- Addresses ------------------------------------------------------------------------------- */

static bool same_host(const gs_address *a, const gs_address *b) {
    if (a->any.sa_family != b->any.sa_family)
        return false;
    if (a->any.sa_family == AF_INET)
        return a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
    return IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
}

static bool convert(const struct sockaddr *from, gs_address *address) {
    if (!from || (from->sa_family != AF_INET && from->sa_family != AF_INET6))
        return false;
    *address = (gs_address){.v6.sin6_family = from->sa_family};
    memcpy(address, from, gs_address_size(address));
    return true;
}

void gs_addresses_add(gs_addresses *addresses, const struct sockaddr *address) {
    gs_address added;
    if (addresses->count == GS_MAX_ADDRESSES || !convert(address, &added))
        return;
    for (int i = 0; i < addresses->count; i++) {
        if (same_host(&addresses->items[i], &added))
            return;
    }
    addresses->items[addresses->count++] = added;
}

static bool is_reachable(const struct ifaddrs *interface) {
    gs_address address;
    if (!(interface->ifa_flags & IFF_UP) || !convert(interface->ifa_addr, &address))
        return false;
    bool needs_scope =
        address.any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr);
    return !needs_scope && !gs_address_is_loopback(&address);
}

gs_addresses gs_addresses_of_machine(void) {
    gs_addresses addresses = {0};
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces))
        return addresses;
    for (const struct ifaddrs *interface = interfaces; interface; interface = interface->ifa_next) {
        if (is_reachable(interface))
            gs_addresses_add(&addresses, interface->ifa_addr);
    }
    freeifaddrs(interfaces);
    return addresses;
}

bool gs_address_parse(const char *text, gs_address *address) {
    if (!strcasecmp(text, "localhost"))
        text = "127.0.0.1";
    *address = (gs_address){.v6.sin6_family = AF_INET};
    if (inet_pton(AF_INET, text, &address->v4.sin_addr) == 1)
        return true;
    address->any.sa_family = AF_INET6;
    return inet_pton(AF_INET6, text, &address->v6.sin6_addr) == 1;
}

const char *gs_address_text(const gs_address *address, char text[INET6_ADDRSTRLEN]) {
    if (address->any.sa_family == AF_INET)
        return inet_ntop(AF_INET, &address->v4.sin_addr, text, INET6_ADDRSTRLEN);
    return inet_ntop(AF_INET6, &address->v6.sin6_addr, text, INET6_ADDRSTRLEN);
}

socklen_t gs_address_size(const gs_address *address) {
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

gs_address gs_address_with_port(gs_address address, uint16_t port) {
    if (address.any.sa_family == AF_INET)
        address.v4.sin_port = htons(port);
    else
        address.v6.sin6_port = htons(port);
    return address;
}

bool gs_address_is_loopback(const gs_address *address) {
    if (address->any.sa_family == AF_INET) {
        uint32_t bits = ntohl(address->v4.sin_addr.s_addr);
        return bits >> 24 == IN_LOOPBACKNET || bits == INADDR_ANY;
    }
    const struct in6_addr *bits = &address->v6.sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(bits) || IN6_IS_ADDR_UNSPECIFIED(bits) ||
           (IN6_IS_ADDR_V4MAPPED(bits) && bits->s6_addr[12] == IN_LOOPBACKNET);
}

bool gs_address_is_own(const gs_address *address) {
    gs_addresses own = gs_addresses_of_machine();
    for (int i = 0; i < own.count; i++) {
        if (same_host(&own.items[i], address))
            return true;
    }
    return gs_address_is_loopback(address);
}

void gs_hostname(char name[GS_HOSTNAME_SIZE]) {
    memset(name, 0, GS_HOSTNAME_SIZE);
    gethostname(name, GS_HOSTNAME_SIZE - 1);
}

/* The boot id is cached, so that the machine's id does not change when descriptors run out. */
uint64_t gs_boot_id(void) {
    static _Atomic uint64_t known;
    char text[40] = "";
    int file =
        known ? -1
              : gs_descriptor_own(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
    if (file >= 0 && read(file, text, sizeof text) > 0)
        known = gs_digest_prefix(gs_sha256(text, sizeof text));
    gs_descriptor_close(&file);
    return known;
}

uint64_t gs_machine_id(void) {
    struct {
        uint64_t network, boot;
        char name[GS_HOSTNAME_SIZE];
    } identity;
    memset(&identity, 0, sizeof identity);
    struct stat network;
    if (stat("/proc/thread-self/ns/net", &network) == 0)
        identity.network = network.st_ino;
    identity.boot = gs_boot_id();
    gs_hostname(identity.name);
    return gs_digest_prefix(gs_sha256(&identity, sizeof identity));
}

/* ---- Name look-up ---------------------------------------------------------------------------- */

static const double retry_s = 0.25, refresh_s = 2;

typedef struct gs_lookup {
    gs_task task;
    char name[GS_HOST_SIZE];
    int error;
    gs_addresses addresses;
} gs_lookup;

static void look_up(gs_task *task) {
    gs_lookup *lookup = (gs_lookup *)task;
    struct addrinfo *found, hints = {.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
    lookup->error = getaddrinfo(lookup->name, NULL, &hints, &found);
    if (!lookup->error) {
        for (const struct addrinfo *item = found; item; item = item->ai_next)
            gs_addresses_add(&lookup->addresses, item->ai_addr);
        freeaddrinfo(found);
    }
}

static gradsync_status start(gs_resolver *resolver) {
    gs_lookup *lookup = calloc(1, sizeof *lookup);
    if (!lookup)
        return gs_out_of_memory("a name look-up");
    snprintf(lookup->name, sizeof lookup->name, "%s", resolver->name);
    GS_TRY(gs_task_start(&lookup->task, "gradsync-names", look_up));
    resolver->lookup = lookup;
    if (!resolver->problem)
        resolver->problem = "the name server has not answered";
    return GRADSYNC_OK;
}

gradsync_status gs_resolver_update(gs_resolver *resolver) {
    gs_address literal;
    if (gs_address_parse(resolver->name, &literal)) {
        gs_addresses_add(&resolver->addresses, &literal.any);
        return GRADSYNC_OK;
    }
    const gs_lookup *lookup = resolver->lookup;
    if (!lookup)
        return gs_now() < resolver->next_lookup ? GRADSYNC_OK : start(resolver);
    if (!lookup->task.is_done)
        return GRADSYNC_OK;
    if (lookup->error)
        resolver->problem = gai_strerror(lookup->error);
    else
        resolver->addresses = lookup->addresses;
    resolver->next_lookup = gs_now() + (lookup->error ? retry_s : refresh_s);
    gs_resolver_end(resolver);
    return GRADSYNC_OK;
}

void gs_resolver_end(gs_resolver *resolver) {
    gs_task_release((gs_task *)resolver->lookup);
    resolver->lookup = NULL;
}
