/* The ranks of one communicator that share this process. NCCL's abort and destroy return at once
 * for all but the last of them, whose call drops the registrations of all [init.cc: commReclaim].
 * Memory that NCCL knows of is therefore freed by the last rank to leave. */
#ifndef GRADSYNC_BACKEND_CUDA_COMM_CLIQUE_H
#define GRADSYNC_BACKEND_CUDA_COMM_CLIQUE_H

#include "base/error.h"

#include <nccl.h>

/* An object whose device memory could not safely be freed when it was released. */
typedef struct gs_deferred_free {
    void (*destroy)(void *object);
    void *object; /* holds this struct */
    struct gs_deferred_free *next;
} gs_deferred_free;

/* Destroys the objects, and empties the list. */
void gs_deferred_free_all(gs_deferred_free **list);

typedef struct gs_clique gs_clique;

/* Call it before the communicator is made. */
gradsync_status gs_clique_join(const ncclUniqueId *id, gs_clique **clique);
/* Call it once the communicator's abort or destroy has returned. The objects are destroyed when the
 * last rank leaves, or at once if `clique` is NULL. */
void gs_clique_leave(gs_clique *clique, gs_deferred_free *frees);

#endif
