#include "nccl/mesh.h"

#include "base/portable.h"
#include "nccl/version.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

typedef struct unique_id {
    uint64_t magic;
    net_address root;
} unique_id;

typedef struct handshake {
    uint64_t magic;
    int rank, ranks;
    link_kind kind;
    mesh_member member;
} handshake;

typedef struct root {
    uint64_t magic;
    int listener;
} root;

static unique_id decode(const ncclUniqueId *id) {
    unique_id decoded;
    memcpy(&decoded, id, sizeof decoded);
    return decoded;
}

static bool receive_handshake(int socket, handshake *received, uint64_t magic, int stop) {
    return net_receive(socket, received, sizeof *received, stop) && received->magic == magic &&
           received->rank >= 0 && received->rank < received->ranks;
}

/* The id's thread ends when all ranks have checked in. If they disagree, it leaves them waiting
 * [bootstrap.cc: bootstrapRoot]. */
static void *serve_root(void *argument) {
    root self = *(root *)argument;
    free(argument);
    SIM_LIST(int) callers = {0};
    mesh_member *members = NULL;
    size_t ranks = 1;
    bool agreed = true;
    while (agreed && callers.count < ranks) {
        int socket = net_accept(self.listener, -1);
        handshake received;
        if (!receive_handshake(socket, &received, self.magic, -1)) {
            net_close(socket);
            continue;
        }
        SIM_APPEND(callers, socket);
        if (!members) {
            ranks = (size_t)received.ranks;
            members = sim_allocate(ranks * sizeof *members);
        }
        agreed = (size_t)received.ranks == ranks && !members[received.rank].process;
        if (agreed)
            members[received.rank] = received.member;
    }
    net_close(self.listener);
    for (size_t i = 0; i < callers.count; i++) {
        if (agreed)
            net_send(callers.items[i], members, ranks * sizeof *members, -1);
        net_close(callers.items[i]);
    }
    free(callers.items);
    free(members);
    return NULL;
}

ncclResult_t mesh_create_id(ncclUniqueId *id) {
    unique_id made = {0};
    if (getrandom(&made.magic, sizeof made.magic, 0) != sizeof made.magic)
        return ncclSystemError;
    int listener = net_listen(&made.root);
    if (listener < 0)
        return ncclInvalidUsage;
    memset(id, 0, sizeof *id);
    memcpy(id, &made, sizeof made);
    root *served = sim_allocate(sizeof *served);
    *served = (root){made.magic, listener};
    sim_start_thread("gpusim root", serve_root, served);
    return ncclSuccess;
}

void mesh_open(peer_mesh *mesh, const ncclUniqueId *id, int rank, int ranks) {
    *mesh = (peer_mesh){.rank = rank, .ranks = ranks, .listener = -1, .id = *id};
    mesh->stop = eventfd(0, EFD_CLOEXEC);
    if (mesh->stop < 0)
        sim_violation("cannot open an event descriptor for NCCL");
    mesh->members = sim_allocate((size_t)ranks * sizeof *mesh->members);
    for (int kind = 0; kind < LINK_KINDS; kind++)
        mesh->links[kind] =
            memset(sim_allocate((size_t)ranks * sizeof(int)), -1, (size_t)ranks * sizeof(int));
}

static bool send_handshake(const peer_mesh *mesh, const net_address *address, link_kind kind,
                           int *socket) {
    handshake sent;
    memset(&sent, 0, sizeof sent);
    sent.magic = decode(&mesh->id).magic;
    sent.rank = mesh->rank;
    sent.ranks = mesh->ranks;
    sent.kind = kind;
    sent.member = mesh->members[mesh->rank];
    *socket = net_connect(address, mesh->stop);
    return *socket >= 0 && net_send(*socket, &sent, sizeof sent, mesh->stop);
}

static bool accept_link(peer_mesh *mesh, link_kind kind, int peer) {
    while (mesh->links[kind][peer] < 0) {
        int socket = net_accept(mesh->listener, mesh->stop);
        if (socket < 0)
            return false;
        handshake received;
        if (receive_handshake(socket, &received, decode(&mesh->id).magic, mesh->stop))
            mesh->links[received.kind][received.rank] = socket;
        else
            net_close(socket);
    }
    return true;
}

static bool link_to_hub(peer_mesh *mesh, link_kind kind) {
    if (mesh->rank != 0)
        return send_handshake(mesh, &mesh->members[0].address, kind, &mesh->links[kind][0]);
    for (int peer = 1; peer < mesh->ranks; peer++)
        if (!accept_link(mesh, kind, peer))
            return false;
    return true;
}

/* [misc/utils.cc: getHostHashOnce] */
static uint64_t hash_host(void) {
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    const char *given = getenv("NCCL_HOSTID");
    uint64_t hash = 0;
    for (const char *letter = given ? given : name; *letter; letter++)
        hash = gs_mix(hash, (unsigned char)*letter);
    return hash;
}

/* [init.cc: initTransportsRank] */
static bool shares_a_gpu(const peer_mesh *mesh) {
    const mesh_member *members = mesh->members;
    for (int a = 0; a < mesh->ranks; a++)
        for (int b = 0; b < a; b++)
            if (members[a].host == members[b].host && members[a].gpu == members[b].gpu)
                return true;
    return false;
}

static bool versions_differ(const peer_mesh *mesh) {
    for (int peer = 0; peer < mesh->ranks; peer++)
        if (mesh->members[peer].version != simulated_version())
            return true;
    return false;
}

static bool check_in(peer_mesh *mesh) {
    unique_id id = decode(&mesh->id);
    int socket;
    bool met =
        send_handshake(mesh, &id.root, LINK_SETUP, &socket) &&
        net_receive(socket, mesh->members, (size_t)mesh->ranks * sizeof *mesh->members, mesh->stop);
    net_close(socket);
    return met;
}

ncclResult_t mesh_join(peer_mesh *mesh, int gpu, const char **problem) {
    mesh_member *self = &mesh->members[mesh->rank];
    *self = (mesh_member){
        .host = hash_host(), .gpu = gpu, .process = getpid(), .version = simulated_version()};
    int family = decode(&mesh->id).root.any.sa_family;
    *problem = "the unique id did not come from ncclGetUniqueId";
    if (family != AF_INET && family != AF_INET6)
        return ncclInternalError;
    *problem = "Bootstrap : no socket interface found";
    mesh->listener = net_listen(&self->address);
    if (mesh->listener < 0)
        return ncclInvalidUsage;
    *problem = NULL;
    if (!check_in(mesh))
        return ncclInternalError;
    if (versions_differ(mesh)) {
        *problem = "Mismatched NCCL version detected";
        return ncclInvalidUsage;
    }
    if (shares_a_gpu(mesh)) {
        *problem = "Duplicate GPU detected : two ranks are on one CUDA device";
        return ncclInvalidUsage;
    }
    bool linked =
        link_to_hub(mesh, LINK_SETUP) && link_to_hub(mesh, LINK_COLLECTIVE) && mesh_barrier(mesh);
    return linked ? ncclSuccess : ncclInternalError;
}

bool mesh_barrier(peer_mesh *mesh) {
    const int *links = mesh->links[LINK_SETUP];
    char token = 0;
    if (mesh->rank != 0)
        return net_send(links[0], &token, 1, mesh->stop) &&
               net_receive(links[0], &token, 1, mesh->stop);
    for (int peer = 1; peer < mesh->ranks; peer++)
        if (!net_receive(links[peer], &token, 1, mesh->stop))
            return false;
    for (int peer = 1; peer < mesh->ranks; peer++)
        if (!net_send(links[peer], &token, 1, mesh->stop))
            return false;
    return true;
}

bool mesh_connect(peer_mesh *mesh, int peer) {
    return send_handshake(mesh, &mesh->members[peer].address, LINK_INCOMING,
                          &mesh->links[LINK_OUTGOING][peer]);
}

bool mesh_accept(peer_mesh *mesh, int peer) {
    return accept_link(mesh, LINK_INCOMING, peer) &&
           net_send(mesh->links[LINK_INCOMING][peer], "", 1, mesh->stop);
}

bool mesh_await_accept(peer_mesh *mesh, int peer) {
    char token;
    return net_receive(mesh->links[LINK_OUTGOING][peer], &token, 1, mesh->stop);
}

void mesh_stop(peer_mesh *mesh) {
    eventfd_write(mesh->stop, 1);
}

bool mesh_is_stopped(const peer_mesh *mesh) {
    return poll(&(struct pollfd){mesh->stop, POLLIN, 0}, 1, 0) > 0;
}

/* [misc/socket.cc: socketProgress] */
void mesh_note_lost_peer(peer_mesh *mesh) {
    if (!mesh_is_stopped(mesh))
        mesh->peer_fault = "socketProgress: Connection closed by remote peer";
}

/* Only rank 0 is linked to everyone, so it waits for all and each of the others waits for it. */
static void await_neighbours(const peer_mesh *mesh) {
    const mesh_member *self = &mesh->members[mesh->rank];
    const int *links = mesh->links[LINK_SETUP];
    for (int peer = 0; peer < mesh->ranks; peer++) {
        const mesh_member *other = &mesh->members[peer];
        if (links[peer] < 0 || other->host != self->host || other->process == self->process)
            continue;
        if (mesh->rank != 0)
            shutdown(links[peer], SHUT_WR);
        net_wait(links[peer], POLLRDHUP, -1);
    }
}

static bool is_stopped(int process) {
    char path[32], status[512] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", process);
    FILE *file = fopen(path, "re");
    if (file) {
        (void)!fread(status, 1, sizeof status - 1, file);
        fclose(file);
    }
    return strstr(status, ") T ") != NULL;
}

void mesh_await_stopped_neighbours(const peer_mesh *mesh) {
    for (const mesh_member *peer = mesh->members; peer < mesh->members + mesh->ranks; peer++)
        while (peer->host == mesh->members[mesh->rank].host && is_stopped(peer->process) &&
               !mesh_is_stopped(mesh))
            usleep(1000);
}

void mesh_close(peer_mesh *mesh, bool linger) {
    if (linger)
        await_neighbours(mesh);
    for (int kind = 0; kind < LINK_KINDS; kind++) {
        for (int peer = 0; peer < mesh->ranks; peer++)
            net_close(mesh->links[kind][peer]);
        free(mesh->links[kind]);
    }
    net_close(mesh->listener);
    net_close(mesh->stop);
    free(mesh->members);
}
