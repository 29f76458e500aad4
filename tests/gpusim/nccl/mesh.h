/* The connections of one communicator. Collectives go through rank 0; a send has a socket of its
 * own. None of this needs the lock. Waits fail once the mesh is stopped or the peer is gone. */
#ifndef GPUSIM_NCCL_MESH_H
#define GPUSIM_NCCL_MESH_H

#include "nccl/socket.h"

#include <nccl.h>
#include <stdint.h>

typedef enum link_kind {
    LINK_SETUP, /* between rank 0 and each other rank, as is the next */
    LINK_COLLECTIVE,
    LINK_INCOMING,
    LINK_OUTGOING,
    LINK_KINDS
} link_kind;

typedef struct mesh_member {
    net_address address;
    uint64_t host;
    int gpu, process, version;
} mesh_member;

typedef struct peer_mesh {
    int rank, ranks, stop, listener;
    ncclUniqueId id;
    mesh_member *members;
    int *links[LINK_KINDS];         /* by peer; -1 until connected */
    const char *_Atomic peer_fault; /* NCCL's text for a lost peer or a disagreement in a launch */
    _Atomic bool spoils_a_launch;   /* NCCL has raised the abort flag itself */
} peer_mesh;

ncclResult_t mesh_create_id(ncclUniqueId *id);
void mesh_open(peer_mesh *mesh, const ncclUniqueId *id, int rank, int ranks);
/* Meets the other ranks. On failure `problem` says why, or is NULL after an abort or a lost peer.
 */
ncclResult_t mesh_join(peer_mesh *mesh, int gpu, const char **problem);
bool mesh_barrier(peer_mesh *mesh);
/* A send's connection is made in three stages. A rank takes all of its peers through one stage
 * before the next, and so waits only for peers that have not made the matching call. */
bool mesh_connect(peer_mesh *mesh, int peer);
bool mesh_accept(peer_mesh *mesh, int peer);
bool mesh_await_accept(peer_mesh *mesh, int peer);
/* Any thread may stop the mesh, which ends its waits. */
void mesh_stop(peer_mesh *mesh);
bool mesh_is_stopped(const peer_mesh *mesh);
/* Records that a launch has lost a peer, unless it failed because of an abort. */
void mesh_note_lost_peer(peer_mesh *mesh);
/* Waits for as long as another process of the host is stopped. */
void mesh_await_stopped_neighbours(const peer_mesh *mesh);
/* With `linger`, first waits until the host's other processes have closed theirs. */
void mesh_close(peer_mesh *mesh, bool linger);

#endif
