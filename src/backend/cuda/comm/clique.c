#include "backend/cuda/comm/clique.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct gs_clique {
    ncclUniqueId id;
    int ranks;
    gs_deferred_free *frees;
    gs_clique *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static gs_clique *cliques;

void gs_deferred_free_all(gs_deferred_free **list) {
    while (*list) {
        gs_deferred_free *entry = *list;
        *list = entry->next;
        entry->destroy(entry->object);
    }
}

static gs_clique **find(const ncclUniqueId *id) {
    gs_clique **link = &cliques;
    while (*link && memcmp(&(*link)->id, id, sizeof *id) != 0)
        link = &(*link)->next;
    return link;
}

gradsync_status gs_clique_join(const ncclUniqueId *id, gs_clique **clique) {
    pthread_mutex_lock(&lock);
    gs_clique **link = find(id);
    if (!*link)
        *link = calloc(1, sizeof **link);
    gs_clique *joined = *clique = *link;
    if (joined) {
        joined->id = *id;
        joined->ranks++;
    }
    pthread_mutex_unlock(&lock);
    return joined ? GRADSYNC_OK : gs_out_of_memory("the communicator");
}

/* Returns the objects of all ranks if this was the last, and else NULL. */
static gs_deferred_free *hand_over(gs_clique *clique, gs_deferred_free *frees) {
    gs_deferred_free **end = &clique->frees;
    while (*end)
        end = &(*end)->next;
    *end = frees;
    if (--clique->ranks > 0)
        return NULL;
    gs_deferred_free *all = clique->frees;
    *find(&clique->id) = clique->next;
    free(clique);
    return all;
}

void gs_clique_leave(gs_clique *clique, gs_deferred_free *frees) {
    if (clique) {
        pthread_mutex_lock(&lock);
        frees = hand_over(clique, frees);
        pthread_mutex_unlock(&lock);
    }
    gs_deferred_free_all(&frees);
}
