/* Several ranks of a group in one process. */
#include "base/system.h"
#include "core/group/group.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* ---- Destroying in turn ---------------------------------------------------------------------- */

typedef struct gs_siblings {
    gradsync_id id;
    struct gs_siblings *next;
    int open, count;
    gradsync_group *groups[];
} gs_siblings;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static gs_siblings *all_siblings;

static gs_siblings **find(const gradsync_id *id) {
    gs_siblings **link = &all_siblings;
    while (*link && memcmp(&(*link)->id, id, sizeof *id) != 0)
        link = &(*link)->next;
    return link;
}

gradsync_status gs_siblings_join(gradsync_group *group, const gradsync_id *id) {
    size_t size = (size_t)gs_rank_info_of(group)->size;
    pthread_mutex_lock(&lock);
    gs_siblings **link = find(id);
    if (!*link)
        *link = calloc(1, sizeof **link + size * sizeof(gradsync_group *));
    gs_siblings *siblings = group->siblings = *link;
    if (siblings) {
        siblings->id = *id;
        siblings->open++;
        siblings->groups[siblings->count++] = group;
    }
    pthread_mutex_unlock(&lock);
    return siblings ? GRADSYNC_OK : gs_out_of_memory("the groups");
}

void gs_siblings_close(gradsync_group *group) {
    gs_siblings *siblings = group->siblings;
    gs_backend_of(group)->ops->start_closing(gs_backend_of(group));
    pthread_mutex_lock(&lock);
    bool is_last = --siblings->open == 0;
    if (is_last)
        *find(&siblings->id) = siblings->next;
    pthread_mutex_unlock(&lock);
    if (!is_last)
        return;
    for (int i = 0; i < siblings->count; i++) {
        gs_generation_close(siblings->groups[i]->generation);
        free(siblings->groups[i]);
    }
    free(siblings);
}

/* ---- Joining --------------------------------------------------------------------------------- */

/* gradsync_group_for_threads(): all ranks of a group in one process, each joining on a thread. */

typedef struct thread_ranks {
    gs_settings settings;         /* its `interrupted` reads is_interrupted */
    gradsync_group_config config; /* the program's */
    gradsync_id id;
    int size;
    pthread_mutex_t lock; /* held until it is known whether all threads could start */
    bool cancelled;
    atomic_int ended;           /* threads */
    atomic_bool is_interrupted; /* as the calling thread has been told */
    gradsync_status status;
    char message[GS_MESSAGE_SIZE];
} thread_ranks;

typedef struct joiner {
    thread_ranks *ranks;
    int rank;
    pthread_t thread;
    gradsync_group *group;
} joiner;

/* PEER only says that another rank has failed, so that rank's own failure replaces it. */
static void record_failure(thread_ranks *ranks, gradsync_status status) {
    bool better = ranks->status == GRADSYNC_OK || ranks->status == GRADSYNC_ERR_PEER;
    if (status != GRADSYNC_OK && better) {
        ranks->status = status;
        gs_save_error(ranks->message);
    }
}

static bool is_interrupted(void *ranks) {
    return ((thread_ranks *)ranks)->is_interrupted;
}

static gradsync_status join(joiner *j) {
    const thread_ranks *ranks = j->ranks;
    gs_interrupt interrupt = gs_interrupt_of(&ranks->settings.config);
    gs_rendezvous rendezvous = {.size = 1};
    gs_control *control;
    if (ranks->size > 1)
        GS_TRY(gs_rendezvous_from_id(&ranks->id, j->rank, ranks->size, &rendezvous));
    GS_TRY(gs_control_join(&rendezvous, ranks->config.timeout_s, &interrupt, &control));
    GS_TRY(gs_group_create(&ranks->settings, control, &j->group));
    j->group->config = ranks->config;
    j->group->interrupt = gs_interrupt_of(&ranks->config);
    return gs_group_return(j->group, gs_siblings_join(j->group, &ranks->id), GS_NO_STREAM);
}

/* The thread stands in for one of the program's, and so asks the interrupt while it waits. */
static void *join_as_rank(void *argument) {
    joiner *j = argument;
    pthread_setname_np(pthread_self(), "gradsync-join");
    thread_ranks *ranks = j->ranks;
    pthread_mutex_lock(&ranks->lock);
    bool cancelled = ranks->cancelled;
    pthread_mutex_unlock(&ranks->lock);
    if (cancelled)
        return NULL;
    gradsync_status status = join(j);
    pthread_mutex_lock(&ranks->lock);
    record_failure(ranks, status);
    pthread_mutex_unlock(&ranks->lock);
    ranks->ended++;
    return NULL;
}

static void join_on_threads(thread_ranks *ranks, joiner *joiners) {
    int started = 0;
    pthread_mutex_init(&ranks->lock, NULL);
    pthread_mutex_lock(&ranks->lock);
    while (started < ranks->size && ranks->status == GRADSYNC_OK) {
        joiner *j = &joiners[started];
        *j = (joiner){.ranks = ranks, .rank = started};
        int error = gs_thread_create(&j->thread, join_as_rank, j);
        if (error)
            record_failure(ranks,
                           gs_error(GRADSYNC_ERR_SYSTEM,
                                    "cannot start the gradsync-join thread: %s", strerror(error)));
        started += ranks->status == GRADSYNC_OK;
    }
    if (ranks->status == GRADSYNC_OK)
        record_failure(ranks, gs_id_create(true, &ranks->id));
    ranks->cancelled = ranks->status != GRADSYNC_OK;
    pthread_mutex_unlock(&ranks->lock);
    gs_interrupt interrupt = gs_interrupt_of(&ranks->config);
    for (bool is_waiting = !ranks->cancelled; is_waiting; is_waiting = ranks->ended < started) {
        ranks->is_interrupted = gs_interrupt_is_requested(&interrupt);
        gs_sleep(0.002);
    }
    if (ranks->is_interrupted && ranks->status == GRADSYNC_OK)
        record_failure(ranks, gs_interrupt_error(&interrupt, 0));
    for (int rank = 0; rank < started; rank++)
        pthread_join(joiners[rank].thread, NULL);
    pthread_mutex_destroy(&ranks->lock);
}

static gradsync_status form_groups(thread_ranks *ranks, joiner *joiners, gradsync_group **groups) {
    join_on_threads(ranks, joiners);
    for (int rank = 0; rank < ranks->size; rank++) {
        groups[rank] = ranks->status == GRADSYNC_OK ? joiners[rank].group : NULL;
        if (!groups[rank])
            gradsync_group_destroy(joiners[rank].group);
    }
    return ranks->status == GRADSYNC_OK ? GRADSYNC_OK
                                        : gs_error(ranks->status, "%s", ranks->message);
}

gradsync_status gradsync_group_for_threads(int num_workers, const gradsync_group_config *config,
                                           gradsync_group **groups) {
    thread_ranks ranks = {.size = num_workers};
    GS_TRY(gs_check_num_workers(num_workers));
    GS_TRY(gs_settings_read(config, groups, &ranks.settings));
    if (!ranks.settings.min_workers_is_default)
        return gs_error(
            GRADSYNC_ERR_UNSUPPORTED,
            "min_workers cannot be used with threads as ranks, which can only be lost together");
    GS_TRY(gs_settings_probe(&ranks.settings, num_workers));
    ranks.settings.choose_by_rank = true;
    ranks.config = ranks.settings.config;
    ranks.settings.config.interrupted = is_interrupted;
    ranks.settings.config.interrupt_context = &ranks;
    joiner *joiners = calloc((size_t)num_workers, sizeof *joiners);
    gradsync_status status =
        joiners ? form_groups(&ranks, joiners, groups) : gs_out_of_memory("the groups");
    free(joiners);
    return status;
}
