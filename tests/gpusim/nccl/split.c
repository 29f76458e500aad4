/* Splitting a communicator. The hosts exchange colours and keys over the parent's sockets, and no
 * stream takes part [init.cc: ncclCommSplit, commGetSplitInfo]. */
#include "nccl/comm.h"

#include <stdlib.h>

typedef struct choice {
    int colour, key;
    ncclUniqueId id; /* from the part's first rank in the parent */
} choice;

typedef struct place {
    int rank, ranks;
    ncclUniqueId id;
} place;

static bool gather_choices(peer_mesh *mesh, choice *all) {
    const int *links = mesh->links[LINK_SETUP];
    size_t bytes = (size_t)mesh->ranks * sizeof *all;
    if (mesh->rank != 0)
        return net_send(links[0], &all[mesh->rank], sizeof *all, mesh->stop) &&
               net_receive(links[0], all, bytes, mesh->stop);
    for (int peer = 1; peer < mesh->ranks; peer++)
        if (!net_receive(links[peer], &all[peer], sizeof *all, mesh->stop))
            return false;
    for (int peer = 1; peer < mesh->ranks; peer++)
        if (!net_send(links[peer], all, bytes, mesh->stop))
            return false;
    return true;
}

/* Equal keys keep the parent's order [NCCL User Guide, ncclCommSplit]. This needs no lock. */
static bool find_place(peer_mesh *mesh, choice *all, place *found) {
    choice *own = &all[mesh->rank], *first = NULL;
    if (!gather_choices(mesh, all))
        return false;
    for (choice *other = all; other < all + mesh->ranks; other++) {
        if (other->colour != own->colour)
            continue;
        first = first ? first : other;
        found->ranks++;
        found->rank += other->key < own->key || (other->key == own->key && other < own);
    }
    bool leads = first == own && own->colour != NCCL_SPLIT_NOCOLOR;
    if ((leads && mesh_create_id(&own->id) != ncclSuccess) || !gather_choices(mesh, all) || !first)
        return false;
    found->id = first->id;
    return true;
}

static ncclResult_t agree(communicator *parent, int colour, int key, place *found) {
    if (!parent->blocking || parent->grouped)
        sim_violation("ncclCommSplit: only a blocking parent with no grouped calls is simulated");
    ncclResult_t result = comm_check_ready(parent);
    if (result == ncclSuccess)
        result = comm_injected_failure();
    if (result != ncclSuccess)
        return result;
    choice *all = sim_allocate((size_t)parent->mesh.ranks * sizeof *all);
    all[parent->mesh.rank] = (choice){.colour = colour, .key = key};
    sim_unlock();
    bool met = find_place(&parent->mesh, all, found);
    sim_lock();
    free(all);
    return met ? ncclSuccess : comm_connection_failure(parent);
}

/* The part is on the parent's device. Without a config it takes the parent's, and so blocks. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm,
                           ncclConfig_t *config) {
    if (!comm || !newcomm)
        return ncclInvalidArgument;
    *newcomm = NULL;
    place found = {0};
    sim_enter(__func__);
    comm_enter(comm);
    ncclResult_t result = agree(comm, color, key, &found);
    comm_leave(comm);
    int current = sim_current_device();
    bool joins = result == ncclSuccess && color != NCCL_SPLIT_NOCOLOR;
    if (joins)
        sim_make_current(comm->device);
    sim_unlock();
    if (!joins)
        return result;
    result = ncclCommInitRankConfig(newcomm, found.ranks, found.id, found.rank, config);
    sim_lock();
    sim_make_current(current);
    sim_unlock();
    return result;
}
