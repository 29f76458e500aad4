/* Which launches NCCL is known to be connected for. It connects at the first send to a peer, the
 * first receive from one, and the first use of an algorithm. It chooses algorithms by a launch's
 * shape: the kind, type, operator and count of each collective [enqueue.cc: ncclPrepareTasks]. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_CONNECTIONS_H
#define GRADSYNC_BACKEND_CUDA_COMM_CONNECTIONS_H

#include "base/error.h"

/* A hash table of keys, at most half full. It starts zeroed. */
typedef struct gs_key_set {
    uint64_t *slots;
    size_t capacity, count;
} gs_key_set;

/* `is_new` says whether the set lacked the key. */
gradsync_status gs_key_set_add(gs_key_set *set, uint64_t key, bool *is_new);
void gs_key_set_destroy(gs_key_set *set);

/* Starts zeroed. */
typedef struct gs_connections {
    gs_key_set launched; /* shapes, and peers with a direction */
    struct gs_registered_range *ranges;
    uint64_t registrations;
} gs_connections;

/* NVLS connects only for buffers that it could not register, so a launch on registered memory
 * vouches for no other address. Such a buffer's key is part of the shape. Any other's is 0. */
uint64_t gs_connections_buffer_key(const gs_connections *connections, const void *data);
gradsync_status gs_connections_add_range(gs_connections *connections, const void *data,
                                         size_t bytes);
void gs_connections_remove_range(gs_connections *connections, const void *data);
void gs_connections_destroy(gs_connections *connections);

#endif
