/* The supervisor's rules for a job that outlives its ranks: which to replace or kill, and whether
 * the job has finished. */
#include "base/system.h"
#include "cli/common/common.h"
#include "cli/run/supervisor.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

enum {
    FROZEN_S = 20, /* as long as a running job bears with a silent rank */
    SILENCE_S = 4  /* the watcher repeats its notice of a silent rank within this time */
};

void run_say_failure(const char *order, int rank, int status) {
    if (WIFEXITED(status))
        cli_say("%srank %d exited with status %d", order, rank, WEXITSTATUS(status));
    else
        cli_say("%srank %d was killed by signal %d (%s)", order, rank, WTERMSIG(status),
                strsignal(WTERMSIG(status)));
}

static int count_finished(const supervisor *self) {
    int count = 0;
    for (int i = 0; i < self->job->ranks; i++)
        count += self->ranks[i].has_succeeded && !self->ranks[i].is_left_out;
    return count;
}

static bool is_ending(const supervisor *self) {
    return count_finished(self) > 0 || self->finished_elsewhere;
}

void run_note_loss(supervisor *self, int local_rank, int status) {
    run_rank *rank = &self->ranks[local_rank];
    run_say_failure("", self->job->first_rank + local_rank, status);
    if (self->first_loss == 0 && WIFEXITED(status))
        run_explain_script(self->job->program);
    if (self->first_loss == 0)
        self->first_loss = exit_status_of(status);
    rank->is_lost = true;
    if (count_finished(self) > 0)
        self->lost_later |=
            !rank->is_outside && gs_now() - rank->frozen_s > self->finished_at + FINISHING_S;
    if (self->phase < REPORTING)
        enter(self, REPLACING, launcher_delay_s);
}

bool run_has_only_latecomers(const supervisor *self) {
    for (int i = 0; i < self->job->ranks; i++)
        if (self->ranks[i].pid && !self->ranks[i].is_outside)
            return false;
    return is_ending(self);
}

/* Once a rank has finished, a replacement could only start the job again. */
void run_replace_lost_ranks(supervisor *self) {
    const run_job *job = self->job;
    for (int i = 0; i < job->ranks && !is_ending(self) && self->restarts < job->restarts; i++) {
        if (!self->ranks[i].is_lost)
            continue;
        cli_say("replacing rank %d (restart %d of %d)", job->first_rank + i, ++self->restarts,
                job->restarts);
        self->running += run_rank_start(&self->ranks[i], job, i, self->group, &self->notices) == 0;
    }
    int left = self->running + count_finished(self) + job->remote_ranks;
    if (left >= job->min_ranks) {
        enter(self, RUNNING, INFINITY);
        return;
    }
    cli_say("the job needs %d rank%s, and has at most %d left", job->min_ranks,
            job->min_ranks == 1 ? "" : "s", left);
    self->exit_status = self->first_loss;
    enter(self, REPORTING, REPORTING_S);
}

/* Such a replacement has no work to save. */
void run_drop_latecomers(supervisor *self) {
    enter(self, RUNNING, INFINITY);
    if (!run_has_only_latecomers(self))
        return;
    for (int i = 0; i < self->job->ranks; i++) {
        if (!self->ranks[i].pid)
            continue;
        cli_say("the job has finished without the replacement for rank %d",
                self->job->first_rank + i);
        kill(self->ranks[i].pid, SIGKILL);
        self->ranks[i].pid = 0;
        self->running--;
    }
}

/* The ranks of other machines are taken to have ended like those that finished here. */
bool run_has_finished(const supervisor *self) {
    return is_ending(self) && !self->lost_later &&
           count_finished(self) + self->job->remote_ranks >= self->job->min_ranks;
}

static bool can_spare_a_rank(const supervisor *self) {
    const run_job *job = self->job;
    return (self->restarts < job->restarts && !is_ending(self)) ||
           self->running - 1 + count_finished(self) + job->remote_ranks >= job->min_ranks;
}

/* The rank counts as lost at once, since a process that hangs in the kernel may never end. The
 * ranks of a suspended launcher are stopped on purpose. */
static void kill_frozen_rank(supervisor *self, const gs_notice *notice) {
    run_rank *rank = &self->ranks[notice->local_rank];
    bool is_left_out = notice->kind == GS_NOTICE_LEFT_OUT;
    if (self->phase >= REPORTING || run_is_stopped(getppid()) ||
        !(is_left_out || can_spare_a_rank(self)) || !run_rank_kill_frozen(rank, notice->pid))
        return;
    cli_say("killing rank %d, which does not answer; the job %s",
            self->job->first_rank + notice->local_rank,
            is_left_out ? "has gone on without it" : "is waiting for it");
    rank->pid = 0;
    rank->is_outside = is_left_out;
    self->running--;
    run_note_loss(self, notice->local_rank, W_EXITCODE(0, SIGKILL));
}

/* An exit with 0, as after a signal to this rank alone, then does not mean that the job has
 * finished. */
static void replace_missed_rank(supervisor *self, int local_rank) {
    run_rank *rank = &self->ranks[local_rank];
    if (self->phase >= REPORTING || rank->pid || rank->is_lost || !rank->has_joined ||
        self->restarts == self->job->restarts)
        return;
    cli_say("rank %d has left the job, which goes on", self->job->first_rank + local_rank);
    rank->has_succeeded = false;
    rank->is_lost = true;
    enter(self, REPLACING, launcher_delay_s);
}

void run_note_success(supervisor *self, int local_rank) {
    self->ranks[local_rank].has_succeeded = true;
    if (self->ranks[local_rank].is_left_out) {
        replace_missed_rank(self, local_rank);
        return;
    }
    self->finished_at = gs_now();
    self->lost_later = false;
}

/* A rank that is still running may join again. */
static void note_left_out_ranks(supervisor *self) {
    for (int i = 0; i < self->job->ranks; i++) {
        run_rank *rank = &self->ranks[i];
        if (rank->pid || !rank->is_left_out)
            rank->is_left_out = gs_watcher_is_left_out(self->notices.watcher, i);
        if (rank->is_left_out)
            replace_missed_rank(self, i);
    }
}

bool run_awaits_last_ranks(const supervisor *self) {
    return self->job->min_ranks > 0 && self->phase == RUNNING && is_ending(self);
}

/* No collective is left to time out on such a rank. One that is merely slow is neither stopped nor
 * silent, since a thread of the library answers for it. */
void run_kill_frozen_last_ranks(supervisor *self, double elapsed_s) {
    bool is_awaited = run_awaits_last_ranks(self);
    for (int i = 0; i < self->job->ranks; i++) {
        run_rank *rank = &self->ranks[i];
        bool is_stopped = is_awaited && rank->pid && run_rank_is_stopped(rank);
        bool is_silent = is_awaited && rank->pid && rank->silent_at > 0 &&
                         gs_now() < rank->silent_at + SILENCE_S;
        if (self->phase == RUNNING)
            rank->frozen_s = is_stopped || is_silent ? rank->frozen_s + elapsed_s : 0;
        double limit_s =
            is_stopped ? fmin(gs_watcher_timeout(self->notices.watcher), FROZEN_S) : FROZEN_S;
        if (!(is_stopped || is_silent) || rank->frozen_s < limit_s)
            continue;
        cli_say("killing rank %d, which is frozen; others have finished",
                self->job->first_rank + i);
        if (!rank->member || !run_rank_kill_frozen(rank, rank->member))
            kill(rank->pid, SIGKILL);
        rank->pid = 0;
        self->running--;
        run_note_loss(self, i, W_EXITCODE(0, SIGKILL));
    }
}

void run_on_notices(supervisor *self) {
    for (gs_notice notice; run_notices_next(&self->notices, self->job, &notice);) {
        run_rank *rank = &self->ranks[notice.local_rank];
        if (notice.kind == GS_NOTICE_MEMBER || notice.kind == GS_NOTICE_VIEW) {
            rank->has_joined |= notice.kind == GS_NOTICE_MEMBER;
            rank->is_outside = !rank->has_joined;
            self->notices.job_has_run |= rank->has_joined;
            rank->member = notice.pid;
            if (notice.kind == GS_NOTICE_VIEW)
                note_left_out_ranks(self);
        } else if (notice.kind == GS_NOTICE_SILENT) {
            rank->silent_at = gs_now();
        } else if (notice.kind == GS_NOTICE_MISSED) {
            replace_missed_rank(self, notice.local_rank);
        } else if (notice.kind == GS_NOTICE_FINISHED) {
            self->finished_elsewhere = true;
        } else {
            kill_frozen_rank(self, &notice);
        }
    }
    if (self->phase == RUNNING && self->running > 0 && run_has_only_latecomers(self))
        enter(self, FINISHING, FINISHING_S);
}
