/* A process that is no member shows that it belongs to the job, and asks to be let in. */
#include "membership/internal.h"

#include <string.h>

/* ---- Telling a replacement from another job's process ---------------------------------------- */

/* A process for which nobody vouches waits this long for a second job's other ranks to show. */
static double probation_s(const gs_election *election) {
    return fmin(gs_silence_s(election->wait.timeout_s), 2);
}

static gradsync_status turn_away(const gs_election *election, const char *cause) {
    return gs_error(
        GRADSYNC_ERR_MISMATCH,
        "rank %d has found a running job with its port and secret, and does not join "
        "it, since %s. Give each job its own MASTER_PORT or GRADSYNC_TOKEN; or, if this "
        "process replaces a lost rank of that job, set " GS_REPLACEMENT_VARIABLE "=1",
        election->self.seat, cause);
}

static void start_applying(gs_agent *agent) {
    pthread_mutex_lock(&agent->lock);
    agent->flags |= GS_APPLIES;
    pthread_mutex_unlock(&agent->lock);
}

/* Another newcomer may have told of a job whose members are all gone. Taking its word, replacements
 * would fail in turn, and never found the job anew. */
static bool forget_if_ended(gs_election *election) {
    gs_agent *agent = election->agent;
    for (int rank = 0; rank < election->view->size; rank++)
        if (election->presence[rank] != GS_CLOSED && election->presence[rank] != GS_DEAD)
            return false;
    pthread_mutex_lock(&agent->lock);
    if (agent->view->generation == election->view->generation) {
        agent->ended_job = agent->view->job;
        agent->ended_generation = agent->view->generation;
        *agent->view = (gs_view){0};
    }
    pthread_mutex_unlock(&agent->lock);
    return true;
}

gradsync_status gs_introduce(gs_election *election, bool *is_running) {
    const gs_node *self = &election->self;
    /* If the seat is taken, its holder learns from this that a second job is starting. */
    gs_election_poll(election, 0, election->view->size);
    if (!(*is_running = !forget_if_ended(election)))
        return GRADSYNC_OK;
    gs_succession succession = gs_succession_of(self, gs_view_holder(election->view, self->seat));
    if (succession == GS_SUCCESSOR)
        start_applying(election->agent);
    if (succession == GS_SUCCESSOR || succession == GS_ALIKE)
        return GRADSYNC_OK;
    return turn_away(election, succession == GS_OTHER_COMMAND
                                   ? "that job's rank had another command line"
                                   : "that job's rank had other variables");
}

/* Call this after a poll of all members. `has_served` says whether it began after the probation. */
static gradsync_status look_for_rivals(gs_election *election, bool has_served) {
    for (int rank = 0; rank < election->round.count; rank++) {
        const gs_question *question = &election->round.questions[rank];
        if (!question->error && question->reply.header.flags & GS_HAS_RIVAL)
            return turn_away(election, "a second job has also claimed ranks that are taken");
    }
    if (has_served)
        start_applying(election->agent);
    return GRADSYNC_OK;
}

/* ---- Applying to join ------------------------------------------------------------------------ */

static gradsync_status quote_difference(gs_election *election, const char *theirs) {
    /* Only the calling thread replaces the description. */
    const char *mine = election->agent->description;
    for (size_t length; *mine && !strncmp(mine, theirs, length = strcspn(mine, "\n") + 1);) {
        mine += length;
        theirs += length;
    }
    return gs_error(GRADSYNC_ERR_MISMATCH,
                    "rank %d cannot join the running job: the job has %.*s, but this rank has %.*s",
                    election->self.seat, (int)strcspn(theirs, "\n"), theirs,
                    (int)strcspn(mine, "\n"), mine);
}

gradsync_status gs_apply(gs_election *election) {
    const gs_view *view = election->view;
    const gs_node *self = &election->self;
    pthread_mutex_lock(&election->agent->lock);
    const char *history = election->agent->was_excluded
                              ? "the job went on without this rank, which was stopped or cut off; "
                              : "";
    bool applies = election->agent->flags & GS_APPLIES;
    bool has_served = gs_running_time() > election->agent->found_at + probation_s(election);
    pthread_mutex_unlock(&election->agent->lock);
    gs_election_poll(election, 0, view->size);
    bool has_answered = false, has_silent_member = false;
    for (int rank = 0; rank < view->size; rank++) {
        const gs_question *question = &election->round.questions[rank];
        const gs_paxos_message *reply = &question->reply;
        bool is_alive = election->presence[rank] == GS_BUSY || election->presence[rank] == GS_READY;
        has_answered |= is_alive;
        if (election->presence[rank] == GS_BUSY)
            election->put_off_at = gs_running_time();
        has_silent_member |= election->presence[rank] == GS_SILENT;
        if (!is_alive || reply->header.generation != view->generation)
            continue;
        if (reply->header.kind == GS_PAXOS_DIFFERS && reply->payload)
            return quote_difference(election, reply->payload);
        if (question->to.seat == self->seat)
            return gs_error(GRADSYNC_ERR_MISMATCH,
                            "%stwo processes claim rank %d: process %d is in the running job, and "
                            "this one is process %d",
                            history, self->seat, question->to.pid, self->pid);
    }
    if (!applies && has_answered)
        GS_TRY(look_for_rivals(election, has_served));
    election->obstacle.text[0] = '\0';
    gs_strbuf_add(&election->obstacle, "the running job to let it in; %sits ranks must call %s",
                  history, "gradsync_group_recover, and be within reach");
    if (has_answered || has_silent_member)
        election->view_since = gs_running_time();
    if (has_answered)
        return GRADSYNC_OK;
    /* The job may live on in members of which this process has not heard. */
    if (gs_running_time() - election->view_since < gs_silence_s(election->wait.timeout_s))
        return gs_search_once(&election->search, &election->round);
    return gs_error(GRADSYNC_ERR_PEER, "rank %d cannot join: %sthe job has ended", self->seat,
                    history);
}
