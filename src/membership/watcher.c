/* A launcher's part in the membership protocol. For each group of its ranks it has an agent that
 * asks, but neither listens nor votes. */
#include "membership/internal.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MAX_WATCHED = 16 /* groups; a further one takes the place of the oldest */
};

static const double interval_s = 0.25, question_timeout_s = 8;
/* At the end: how long it tries to reach the other machines, and waits to be asked by them. */
static const double telling_s = 3, answering_s = 1.5;

/* What a rank sends before its view. */
typedef struct briefing {
    gs_digest key;
    gs_node rank;
    double timeout_s;
    int32_t seats, min_workers;
    uint32_t flags, unused;
} briefing;

typedef struct watched {
    gs_agent *agent;
    gs_round round;
    gs_view *view; /* a copy of the agent's */
    uint64_t launch;
    double timeout_s;
    double awaited_since; /* since when the job has waited for a frozen rank; or 0 */
    uint64_t told;        /* the incarnation of whose death all have heard */
    uint64_t told_in;     /* the generation whose members those were */
} watched;

struct gs_watcher {
    pthread_t thread;
    gs_wait wait;
    pthread_mutex_t lock; /* guards all that follows */
    pthread_cond_t changed;
    bool must_stop;
    watched *groups[MAX_WATCHED];
    int next;        /* where the next group goes */
    watched *in_use; /* by the thread, which frees it if it has lost its place meanwhile */
    watched *latest; /* whose view was read last, or NULL; only the reader uses it */
};

void gs_watcher_send_view(const gs_election *election) {
    const gs_agent *agent = election->agent;
    const gs_origin *origin = &agent->self.origin;
    briefing about = {
        agent->key,         agent->self,        election->wait.timeout_s,
        agent->view->seats, agent->min_workers, .flags = agent->flags & GS_HAS_WITNESS};
    int socket = gs_notice_send(origin->launch, (gs_notice){GS_NOTICE_VIEW, origin->local_rank, 0});
    if (socket >= 0 && gs_socket_send(socket, &about, sizeof about, NULL))
        gs_socket_send(socket, agent->view, gs_view_bytes(about.seats), NULL);
    gs_socket_close(&socket);
}

/* ---- Watching one group ---------------------------------------------------------------------- */

static bool is_own(const watched *group, const gs_node *process) {
    return process->origin.launch == group->launch && process->machine == group->agent->machine;
}

static void notify(const watched *group, gs_notice_kind kind, const gs_node *process) {
    int socket =
        gs_notice_send(group->launch, (gs_notice){kind, process->origin.local_rank, process->pid});
    gs_socket_close(&socket);
}

static void copy_view(watched *group) {
    pthread_mutex_lock(&group->agent->lock);
    gs_view_copy(group->view, group->agent->view);
    pthread_mutex_unlock(&group->agent->lock);
}

/* Asks this launcher's processes among the first `count` of the view, or else the others. */
static void ask(watched *group, gs_paxos_kind kind, bool own, int count) {
    gs_round_clear(&group->round);
    for (const gs_node *process = group->view->members; count-- > 0; process++)
        if (is_own(group, process) == own)
            gs_round_add(&group->round, process);
    gs_round_ask(&group->round, kind, 0, NULL);
}

static int count_replies(const watched *group, gs_presence presence) {
    int count = 0;
    for (int index = 0; index < group->round.count; index++)
        count += gs_question_presence(&group->round.questions[index], group->view) == presence;
    return count;
}

static void speak_for(watched *group, const gs_node *process) {
    pthread_mutex_lock(&group->agent->lock);
    group->agent->self = *process;
    group->agent->self.origin.is_declared = true; /* it is no rival for that seat */
    pthread_mutex_unlock(&group->agent->lock);
}

/* One death on a machine is enough to break a tie. Returns whether all have heard of it. */
static bool tell_of_death(watched *group, const gs_node *dead) {
    if (group->told == dead->incarnation && group->told_in == group->view->generation)
        return true;
    speak_for(group, dead);
    ask(group, GS_PAXOS_DIED, false, group->view->size);
    if (count_replies(group, GS_SILENT) > 0)
        return false;
    group->told = dead->incarnation;
    group->told_in = group->view->generation;
    return true;
}

/* A job that needs a frozen rank, for its majority or its min_workers, cannot leave it out. */
static void check_frozen(watched *group, const gs_node *frozen, int ready, int silent) {
    double now = gs_running_time();
    if (!frozen || ready < silent)
        group->awaited_since = 0;
    else if (group->awaited_since == 0)
        group->awaited_since = now;
    else if (now - group->awaited_since >= gs_silence_s(group->timeout_s))
        notify(group, GS_NOTICE_AWAITED, frozen);
}

/* A launcher whose ranks have exited with 0 may be wrong about the rest of the job. */
static bool has_finished_elsewhere(const watched *group) {
    bool has_word = false;
    for (int index = 0; index < group->round.count; index++) {
        const gs_question *question = &group->round.questions[index];
        has_word |= !question->error && question->reply.header.flags & GS_HAS_FINISHED &&
                    question->reply.header.job == group->view->job;
    }
    return has_word &&
           count_replies(group, GS_CLOSED) + count_replies(group, GS_DEAD) == group->round.count;
}

/* How this launcher's processes stand. The members are the view's. */
typedef struct census {
    const gs_node *dead, *frozen; /* one such member of each kind, or NULL */
    int silent, ready, answering;
} census;

static census count_own_members(const watched *group) {
    census own = {0};
    for (int index = 0; index < group->round.count; index++) {
        const gs_question *question = &group->round.questions[index];
        gs_presence presence = gs_question_presence(question, group->view);
        int rank = gs_view_find(group->view, question->to.incarnation);
        if (rank < 0)
            continue;
        if (presence == GS_CLOSED || presence == GS_DEAD)
            own.dead = &group->view->members[rank];
        if (presence == GS_SILENT)
            own.frozen = &group->view->members[rank];
        own.silent += presence == GS_SILENT;
        own.ready += presence == GS_READY;
        own.answering += presence == GS_READY || presence == GS_BUSY;
    }
    return own;
}

static void report_own_absent(const watched *group, const census *own) {
    for (int index = 0; index < group->round.count; index++) {
        const gs_question *question = &group->round.questions[index];
        gs_presence presence = gs_question_presence(question, group->view);
        bool is_member = gs_view_find(group->view, question->to.incarnation) >= 0;
        if (presence == GS_SILENT)
            notify(group, is_member ? GS_NOTICE_SILENT : GS_NOTICE_LEFT_OUT, &question->to);
        if (presence == GS_CLOSED && (is_member ? own->ready : own->answering) > 0)
            notify(group, GS_NOTICE_MISSED, &question->to);
    }
}

/* Returns true once this launcher's members are all dead, and everybody has heard so. */
static bool watch_group(watched *group) {
    copy_view(group);
    int members = group->view->size;
    ask(group, GS_PAXOS_POLL, true, group->view->seats);
    census own = count_own_members(group);
    report_own_absent(group, &own);
    bool is_told = !own.dead || tell_of_death(group, own.dead);
    int ready = own.ready;
    if (own.frozen || own.answering == 0) {
        ask(group, GS_PAXOS_POLL, false, members);
        ready += count_replies(group, GS_READY);
        if (has_finished_elsewhere(group))
            notify(group, GS_NOTICE_FINISHED, &(gs_node){0});
    }
    check_frozen(group, own.frozen, ready, own.silent);
    return is_told && own.answering + own.silent == 0;
}

static void watch_until_told(watched *group, double deadline) {
    while (group && !watch_group(group) && gs_running_time() < deadline)
        gs_sleep(GS_CLOCK_READING_S);
}

static void destroy(watched *group) {
    if (!group)
        return;
    gs_round_destroy(&group->round);
    gs_agent_close(group->agent);
    free(group->view);
    free(group);
}

/* ---- The thread ------------------------------------------------------------------------------ */

static void *watch(void *argument) {
    gs_watcher *watcher = argument;
    pthread_mutex_lock(&watcher->lock);
    while (!watcher->must_stop) {
        for (int index = 0; index < MAX_WATCHED; index++) {
            watched *group = watcher->in_use = watcher->groups[index];
            if (!group)
                continue;
            pthread_mutex_unlock(&watcher->lock);
            watch_group(group);
            pthread_mutex_lock(&watcher->lock);
            if (group != watcher->groups[index])
                destroy(group);
        }
        watcher->in_use = NULL;
        double next = gs_running_time() + interval_s;
        while (!watcher->must_stop && gs_condition_wait(&watcher->changed, &watcher->lock, next))
            continue;
    }
    pthread_mutex_unlock(&watcher->lock);
    return NULL;
}

static gs_watcher *open_watcher(void) {
    gs_watcher *watcher = calloc(1, sizeof *watcher);
    if (!watcher)
        return NULL;
    watcher->wait.timeout_s = question_timeout_s;
    pthread_mutex_init(&watcher->lock, NULL);
    gs_condition_init(&watcher->changed);
    if (gs_thread_start(&watcher->thread, "gs-watcher", watch, watcher) == GRADSYNC_OK)
        return watcher;
    free(watcher);
    return NULL;
}

static watched *create(const gs_wait *wait, const briefing *about, const gs_view *view) {
    watched *group = calloc(1, sizeof *group);
    if (!group || !(group->view = malloc(gs_view_bytes(about->seats))) ||
        gs_agent_create(&(gs_rendezvous){.size = about->seats}, about->min_workers,
                        &group->agent) != GRADSYNC_OK ||
        gs_round_create(group->agent, wait, &group->round) != GRADSYNC_OK) {
        destroy(group);
        return NULL;
    }
    gs_descriptor_allow(GS_MAX_SEATS + 4 * about->seats);
    group->launch = about->rank.origin.launch;
    group->timeout_s = about->timeout_s;
    group->agent->key = about->key;
    group->agent->machine = about->rank.machine;
    group->agent->flags = about->flags;
    gs_view_copy(group->agent->view, view);
    speak_for(group, &about->rank);
    return group;
}

/* ---- The backup ------------------------------------------------------------------------------ */

typedef struct saved_group {
    briefing about;
    _Alignas(gs_view) char view[sizeof(gs_view) + GS_MAX_SEATS * sizeof(gs_node)];
} saved_group;

/* A group's two copies are written in turn, since the writer may be killed at any time. */
struct gs_watcher_backup {
    atomic_uint writes[MAX_WATCHED];
    saved_group copies[MAX_WATCHED][2];
};

gs_watcher_backup *gs_watcher_backup_create(void) {
    void *memory = mmap(NULL, sizeof(gs_watcher_backup), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

static void back_up(gs_watcher_backup *backup, int place, const briefing *about, gs_agent *agent) {
    saved_group *copy = &backup->copies[place][(backup->writes[place] + 1) % 2];
    copy->about = *about;
    pthread_mutex_lock(&agent->lock);
    memcpy(copy->view, agent->view, gs_view_bytes(agent->view->seats));
    pthread_mutex_unlock(&agent->lock);
    backup->writes[place]++;
}

/* Returns NULL if there is no such group. The writer may still be alive. */
static watched *restore(gs_watcher_backup *backup, int place, const gs_wait *wait) {
    saved_group *copy = backup->writes[place] > 0 ? malloc(sizeof *copy) : NULL;
    if (!copy)
        return NULL;
    unsigned writes;
    do {
        writes = backup->writes[place];
        *copy = backup->copies[place][writes % 2];
    } while (writes != atomic_fetch_add(&backup->writes[place], 0));
    watched *group = create(wait, &copy->about, (const gs_view *)copy->view);
    free(copy);
    return group;
}

void gs_watcher_take_over(gs_watcher_backup *backup) {
    gs_wait wait = {.timeout_s = question_timeout_s};
    double deadline = gs_running_time() + telling_s;
    for (int place = 0; backup && place < MAX_WATCHED; place++) {
        watched *group = restore(backup, place, &wait);
        watch_until_told(group, deadline);
        destroy(group);
    }
}

/* ---- The ranks' views ------------------------------------------------------------------------ */

/* Needs the watcher's lock, and returns the group's place. A later job with the same key takes the
 * place of the earlier. */
static int take_view(gs_watcher *watcher, const briefing *about, const gs_view *view) {
    int place = -1;
    for (int index = 0; index < MAX_WATCHED && place < 0; index++) {
        gs_agent *agent = watcher->groups[index] ? watcher->groups[index]->agent : NULL;
        if (!agent || !gs_digest_equal(&agent->key, &about->key) ||
            agent->machine != about->rank.machine)
            continue;
        pthread_mutex_lock(&agent->lock);
        bool is_same_job = agent->view->job == view->job;
        gs_agent_learn(agent, view, GS_READY);
        pthread_mutex_unlock(&agent->lock);
        if (is_same_job)
            return index;
        place = index;
    }
    if (place < 0) {
        place = watcher->next;
        watcher->next = (place + 1) % MAX_WATCHED;
    }
    if (watcher->groups[place] != watcher->in_use)
        destroy(watcher->groups[place]);
    watcher->groups[place] = create(&watcher->wait, about, view);
    return place;
}

void gs_watcher_read_view(gs_watcher **watcher, gs_watcher_backup *backup, int socket,
                          const gs_wait *wait) {
    briefing about;
    if (!gs_socket_receive(socket, &about, sizeof about, wait) || about.seats < 1 ||
        about.seats > GS_MAX_SEATS)
        return;
    size_t bytes = gs_view_bytes(about.seats);
    gs_view *view = malloc(bytes);
    if (view && gs_socket_receive(socket, view, bytes, wait) &&
        gs_view_is_valid(view, bytes, about.seats) && (*watcher || (*watcher = open_watcher()))) {
        pthread_mutex_lock(&(*watcher)->lock);
        int place = take_view(*watcher, &about, view);
        watched *group = (*watcher)->latest = (*watcher)->groups[place];
        if (group)
            back_up(backup, place, &about, group->agent);
        pthread_mutex_unlock(&(*watcher)->lock);
    }
    free(view);
}

bool gs_watcher_is_left_out(const gs_watcher *watcher, int local_rank) {
    const watched *group = watcher ? watcher->latest : NULL;
    if (!group)
        return false;
    bool is_left_out = false;
    pthread_mutex_lock(&group->agent->lock);
    const gs_view *view = group->agent->view;
    for (const gs_node *last = view->members + view->size; last < view->members + view->seats;
         last++)
        is_left_out |= is_own(group, last) && last->origin.local_rank == local_rank;
    pthread_mutex_unlock(&group->agent->lock);
    return is_left_out;
}

double gs_watcher_timeout(const gs_watcher *watcher) {
    return watcher && watcher->latest ? watcher->latest->timeout_s : INFINITY;
}

/* ---- The end --------------------------------------------------------------------------------- */

/* A launcher with no rank in the job cannot tell its end from the death of all ranks, after which a
 * replacement must go on waiting. So this one answers for a while at one of its ranks' ports. */
static bool answer_as_finished(watched *group) {
    gs_agent *agent = group->agent;
    const gs_node *own = NULL;
    bool has_other_launcher = false;
    copy_view(group);
    for (int index = 0; index < group->view->seats; index++) {
        const gs_node *process = &group->view->members[index];
        if (index < group->view->size && is_own(group, process))
            own = process;
        has_other_launcher |= process->origin.launch && process->origin.launch != group->launch;
    }
    uint16_t port = own ? own->port : 0;
    if (!port || !has_other_launcher || (agent->network_listener = gs_listen_network(&port)) < 0)
        return false;
    speak_for(group, own);
    agent->presence = GS_DEAD;
    agent->flags |= GS_HAS_FINISHED;
    return gs_agent_serve(agent) == GRADSYNC_OK;
}

void gs_watcher_close(gs_watcher *watcher, bool has_finished) {
    if (!watcher)
        return;
    pthread_mutex_lock(&watcher->lock);
    watcher->must_stop = true;
    pthread_cond_broadcast(&watcher->changed);
    pthread_mutex_unlock(&watcher->lock);
    pthread_join(watcher->thread, NULL);
    bool answers = false;
    double deadline = gs_running_time() + telling_s;
    for (watched **group = watcher->groups; group < watcher->groups + MAX_WATCHED; group++) {
        watch_until_told(*group, deadline);
        answers |= *group && has_finished && answer_as_finished(*group);
    }
    if (answers)
        gs_sleep(answering_s);
    for (int index = 0; index < MAX_WATCHED; index++)
        destroy(watcher->groups[index]);
    pthread_cond_destroy(&watcher->changed);
    pthread_mutex_destroy(&watcher->lock);
    free(watcher);
}
