/* gradsync_snapshot_save, and how every rank comes to know the outcome. */
#include "base/log.h"
#include "base/text.h"
#include "core/checkpoint/checkpoint.h"
#include "core/snapshot/snapshot.h"

#include <errno.h>
#include <stdlib.h>

/* ---- The outcome ----------------------------------------------------------------------------- */

static gs_saver *swap_saver(gs_snapshots *self, gs_saver *next) {
    pthread_mutex_lock(&self->lock);
    gs_saver *before = self->save.saver;
    self->save.saver = next;
    pthread_mutex_unlock(&self->lock);
    return before;
}

gs_save_state gs_save_state_of(gs_snapshots *self) {
    pthread_mutex_lock(&self->lock);
    gs_save_state state = gs_saver_state(self->save.saver);
    pthread_mutex_unlock(&self->lock);
    return state;
}

void gs_save_end(gs_snapshots *self) {
    gs_save *save = &self->save;
    gs_saver *saver = swap_saver(self, NULL);
    save->slot = NULL;
    if (saver)
        save->outcome = gs_saver_end(saver, &save->cause);
}

gradsync_status gs_save_share_outcome(gs_snapshots *self) {
    gs_save *save = &self->save;
    gs_save_outcome *all = NULL;
    int best = 0;
    gradsync_status status =
        gs_snapshots_all_gather(self, &save->outcome, sizeof save->outcome, (void **)&all);
    for (int rank = 0; status == GRADSYNC_OK && rank < self->ranks; rank++)
        if (all[rank] > all[best])
            best = rank;
    gs_save_outcome outcome = status == GRADSYNC_OK ? all[best] : save->outcome;
    free(all);
    GS_TRY(status);
    if (outcome == GS_SAVE_UNKNOWN || outcome == GS_SAVE_FAILED) {
        gs_save told = *save;
        GS_TRY(gradsync_broadcast_host(self->group, told.path, sizeof told.path, best));
        GS_TRY(gradsync_broadcast_host(self->group, &told.cause, sizeof told.cause, best));
        memcpy(save->path, told.path, sizeof told.path);
        save->cause = told.cause;
    }
    save->outcome = outcome;
    return GRADSYNC_OK;
}

gradsync_status gs_save_report(gs_snapshots *self) {
    gs_save *save = &self->save;
    gs_save_outcome outcome = save->outcome;
    if (save->slot)
        return GRADSYNC_OK;
    save->outcome = GS_SAVE_REPORTED;
    if (outcome == GS_SAVE_FAILED)
        return gs_error(GRADSYNC_ERR_FILE, "cannot save \"%s\": %s", save->path, save->cause.text);
    if (outcome == GS_SAVE_UNKNOWN)
        return gs_error(GRADSYNC_ERR_FILE,
                        "the group failed during the save to \"%s\", which may not have been "
                        "written; save again",
                        save->path);
    return GRADSYNC_OK;
}

/* ---- Leaving --------------------------------------------------------------------------------- */

static const double asking_s = 1, between_questions_s = 0.005;

/* Rank 0 stops listening only once its save has ended, or the group has failed. */
static gs_save_state ask_rank_0(gs_client *client, gs_save_state before) {
    gs_wait wait = gs_wait_start(asking_s, &client->stop);
    gs_reply reply = {0};
    int error = gs_client_ask(client, 0, &(gs_extract){0}, &wait, &reply, NULL);
    if (error == ECONNREFUSED)
        return (gs_save_state){.stage = GS_SAVE_ENDED};
    return error ? before
                 : (gs_save_state){.stage = reply.save_stage, .progress = reply.save_progress};
}

/* One thread may destroy several ranks in turn, so the other ranks' callers need not take part. */
static gradsync_status await_saver(gs_snapshots *self, gs_client *client) {
    gs_wait wait = gs_wait_start(gs_control_timeout(self->control), &self->group->interrupt);
    gs_interrupt stop = {.interrupted = gs_snapshots_must_stop, .context = self};
    GS_TRY(gs_client_open(client, &self->servers, stop));
    for (gs_save_state state = {0};; gs_sleep(between_questions_s)) {
        uint32_t progress = state.progress;
        state = self->rank == 0 ? gs_save_state_of(self) : ask_rank_0(client, state);
        if (state.stage == GS_SAVE_ENDED)
            return GRADSYNC_OK;
        if (state.progress != progress)
            wait = gs_wait_start(wait.timeout_s, wait.interrupt);
        GS_TRY(gs_control_status(self->control));
        GS_TRY(gs_wait_check(&wait, gs_own_job_rank(self->control), "the save of a snapshot"));
    }
}

void gs_save_complete(gs_snapshots *self) {
    if (self->save.slot) {
        gs_client client = {0};
        (void)gs_group_return(self->group, await_saver(self, &client), GS_NO_STREAM);
        gs_client_close(&client);
        gs_save_end(self);
    }
    /* In a group that works, rank 0 speaks for all. */
    bool has_failed = gs_control_status(gs_control_of(self->group)) != GRADSYNC_OK;
    if ((has_failed || gradsync_rank(self->group) == 0) && gs_save_report(self) != GRADSYNC_OK)
        gs_log(GS_LOG_ERROR, gs_own_job_rank(gs_control_of(self->group)), "%s",
               gradsync_last_error());
}

/* ---- The call -------------------------------------------------------------------------------- */

static gradsync_status start(gs_snapshots *self, const char *path) {
    gs_save *save = &self->save;
    gs_saver *saver = NULL;
    gs_checkpoint call = {.group = self->group, .path = path, .saving = true};
    gradsync_status status = self->rank == 0 ? gs_saver_start(self, path, &saver) : GRADSYNC_OK;
    (void)swap_saver(self, saver);
    gs_format(save->path, sizeof save->path, "%s", path ? path : "");
    GS_TRY(gs_checkpoint_share_status(&call, status));
    save->slot = self->latest;
    save->outcome = GS_SAVE_UNKNOWN;
    return gs_control_broadcast(self->control, save->path, sizeof save->path);
}

static gradsync_status save_latest(gradsync_group *group, const char *path) {
    gs_snapshots *self;
    GS_TRY(gs_snapshots_check_call(group, "snapshot_save", GS_NO_STREAM));
    GS_TRY(gs_snapshots_of(group, &self));
    GS_TRY(gs_snapshots_begin(self, GS_CALL_SNAPSHOT_SAVE));
    if (self->save.slot)
        GS_TRY(gs_snapshots_await(self, (gs_awaited){.save = GS_SAVE_ENDED}, NULL));
    GS_TRY(gs_save_report(self));
    if (!gs_latest_is_current(self))
        GS_TRY(gs_snapshots_recut(self, GS_NO_STREAM));
    if (!self->latest)
        return gs_error(GRADSYNC_ERR_ORDER,
                        "there is no snapshot to save; call gradsync_snapshot_take first");
    return start(self, path);
}

gradsync_status gradsync_snapshot_save(gradsync_group *group, const char *path) {
    return gs_snapshots_return(group, save_latest(group, path), GS_NO_STREAM);
}
