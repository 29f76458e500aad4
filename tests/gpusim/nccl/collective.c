/* Collectives, a chunk at a time through rank 0, which takes the fewest messages. */
#include "nccl/kernel.h"

#include "base/portable.h"

#include <stdlib.h>

enum {
    CHUNK_BYTES = 256 << 10
};

typedef enum verdict {
    MATCHED,
    CORRUPT,
    HANG,
    PEER_LOST
} verdict;

typedef struct exchange {
    peer_mesh *mesh;
    int rank, ranks;
    uint64_t shape, registrations;
    unsigned char *copies; /* only rank 0 has these */
    unsigned char *result; /* holds a premultiplied input, and then rank 0's result */
} exchange;

static bool put(const exchange *with, int peer, const void *data, size_t bytes) {
    return net_send(with->mesh->links[LINK_COLLECTIVE][peer], data, bytes, with->mesh->stop);
}

static bool get(const exchange *with, int peer, void *data, size_t bytes) {
    return net_receive(with->mesh->links[LINK_COLLECTIVE][peer], data, bytes, with->mesh->stop);
}

/* Rank 0 receives one rank's data. */
static bool collect(const exchange *with, int from, const void *own, void *into, size_t bytes) {
    int rank = with->rank;
    if (rank != 0)
        return rank != from || put(with, 0, own, bytes);
    if (from != 0)
        return get(with, from, into, bytes);
    memmove(into, own, bytes);
    return true;
}

/* Rank 0 gives one rank its result. */
static bool deliver(const exchange *with, int to, const void *result, void *into, size_t bytes) {
    int rank = with->rank;
    if (rank != 0)
        return rank != to || get(with, 0, into, bytes);
    if (to != 0)
        return put(with, to, result, bytes);
    memmove(into, result, bytes);
    return true;
}

static bool deliver_to_all(const exchange *with, const void *result, void *into, size_t bytes) {
    for (int to = 0; to < with->ranks; to++)
        if (!deliver(with, to, result, into, bytes))
            return false;
    return true;
}

static bool reduce_chunk(const exchange *with, const bound_task *bound, size_t offset,
                         size_t bytes) {
    bool hub = with->rank == 0;
    const unsigned char *input = bound->input + offset;
    if (bound->call->premultiplies) {
        reduce_load_input(bound, offset, bytes, with->result);
        input = with->result;
    }
    for (int from = 0; from < with->ranks; from++)
        if (!collect(with, from, input, hub ? with->copies + (size_t)from * bytes : NULL, bytes))
            return false;
    if (hub)
        reduce_copies(bound->call, with->copies, with->ranks, bytes,
                      gs_mix(with->shape, offset) >> 1, with->result);
    return true;
}

static bool spread_chunk(const exchange *with, int from, const unsigned char *input,
                         unsigned char *output, size_t bytes) {
    return collect(with, from, input, with->result, bytes) &&
           deliver_to_all(with, with->result, output, bytes);
}

static bool run_chunk(const exchange *with, const bound_task *bound, size_t offset, size_t bytes) {
    const task *call = bound->call;
    const unsigned char *input = bound->input + offset;
    unsigned char *output = bound->output ? bound->output + offset : with->result;
    if (call->kind == REDUCE)
        return reduce_chunk(with, bound, offset, bytes) &&
               deliver(with, call->peer, with->result, output, bytes);
    if (call->kind == ALL_REDUCE)
        return reduce_chunk(with, bound, offset, bytes) &&
               deliver_to_all(with, with->result, output, bytes);
    if (call->kind == BROADCAST)
        return spread_chunk(with, call->peer, input, output, bytes);
    for (int owner = 0; owner < with->ranks; owner++) {
        size_t shard = (size_t)owner * call->bytes;
        if (call->kind == ALL_GATHER ? !spread_chunk(with, owner, input, output + shard, bytes)
                                     : !reduce_chunk(with, bound, shard + offset, bytes) ||
                                           !deliver(with, owner, with->result, output, bytes))
            return false;
    }
    return true;
}

/* NCCL compares nothing: calls that differ hang or corrupt [NCCL User Guide, Collective
 * Operations]. Where only types or operators differ, rank 0's apply without a word. */
static verdict compare_shapes(const exchange *with) {
    uint64_t all = sim_settings.seed, own[] = {with->shape, with->registrations};
    uint64_t theirs[] = {own[0], own[1]};
    bool same = true, registered_alike = true;
    for (int from = 0; from < with->ranks; from++) {
        if (!collect(with, from, own, theirs, sizeof theirs))
            return PEER_LOST;
        same = same && theirs[0] == own[0];
        registered_alike = registered_alike && theirs[1] == own[1];
        all = gs_mix(all, theirs[0]);
    }
    if (same && !registered_alike)
        sim_violation(
            "a collective's buffers are not registered alike: all ranks or none must pass "
            "registered ones, at equal offsets [NCCL User Guide, User Buffer Registration]");
    verdict found = same ? MATCHED : all % 2 ? CORRUPT : HANG;
    return deliver_to_all(with, &found, &found, sizeof found) ? found : PEER_LOST;
}

static bool run_all(const exchange *with, const bound_task *tasks, size_t count) {
    for (const bound_task *bound = tasks; bound < tasks + count; bound++) {
        size_t bytes = task_is_collective(bound->call) ? bound->call->bytes : 0;
        for (size_t offset = 0; offset < bytes; offset += CHUNK_BYTES)
            if (!run_chunk(with, bound, offset, gs_min(CHUNK_BYTES, bytes - offset)))
                return false;
    }
    return true;
}

/* The kernel waits for an abort even when the proxy has reported the fault. The text is the socket
 * transport's [transport/net_socket.cc: ncclNetSocketTest]. Returns false. */
static bool fail_launch(peer_mesh *mesh, verdict found) {
    if (found == PEER_LOST)
        mesh_note_lost_peer(mesh);
    else
        mesh->peer_fault = "NET/Socket : peer message truncated";
    if (found != CORRUPT || sim_settings.nccl_peer_error)
        net_hang(mesh->stop);
    return false;
}

bool run_collectives(peer_mesh *mesh, const bound_task *tasks, size_t count) {
    exchange with = {.mesh = mesh, .rank = mesh->rank, .ranks = mesh->ranks};
    size_t chunk = 0;
    for (const bound_task *bound = tasks; bound < tasks + count; bound++) {
        const task *call = bound->call;
        if (!task_is_collective(call))
            continue;
        with.shape =
            gs_mix(gs_mix(gs_mix(with.shape, call->kind), call->bytes), (uint64_t)call->peer);
        with.registrations = gs_mix(with.registrations, call->registration_key);
        chunk = gs_max(chunk, gs_min(call->bytes, CHUNK_BYTES));
    }
    if (chunk == 0)
        return true;
    verdict found = compare_shapes(&with);
    if (found != MATCHED)
        return fail_launch(mesh, found);
    kernel_spoil_if_flagged(mesh, tasks, count);
    if (with.rank == 0)
        with.copies = sim_allocate((size_t)with.ranks * chunk);
    with.result = sim_allocate(chunk);
    bool finished = run_all(&with, tasks, count);
    free(with.copies);
    free(with.result);
    return finished || fail_launch(mesh, PEER_LOST);
}
