/* The process that watches the ranks, replaces them, and ends the job as a whole. */
#include "cli/run/run.h"

#include "base/system.h"
#include "cli/common/common.h"
#include "net/net.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    REPORTING_S = 4, /* the library names a dead rank within 3 */
    FINISHING_S = 4, /* ranks that end within this time count as ending together */
    FAILURES_NAMED = 8,
    EVENTS = 3
};

static const double launcher_delay_s = 0.25; /* how late its report of a signal may be */

typedef enum phase {
    RUNNING,
    REPLACING,   /* a rank is lost, unless the launcher is about to report a signal that ended it */
    FINISHING,   /* ranks have finished, and only replacements that have not joined are left */
    REPORTING,   /* a rank has failed, and the others may be about to say how */
    STOPPING,    /* the ranks have been told to stop */
    RANKS_GONE,  /* they left processes behind, and the launcher may be about to report why */
    CLEANING_UP, /* those processes have been told to stop */
    OVER
} phase;

typedef struct supervisor {
    const run_job *job;
    int launcher, child_signals;
    pid_t group;      /* the launcher's process group, in which the ranks start */
    run_relay *relay; /* NULL without --tag */
    run_rank *ranks;
    run_notices notices;
    int running, failures;
    int finished, restarts;  /* the ranks that have exited with 0, and the replacements started */
    double finished_at;      /* when the latest of those ranks did */
    int first_loss;          /* the exit status of the first rank that the job outlived, or 0 */
    bool lost_later;         /* the job went on after `finished_at`, and then lost a rank */
    bool finished_elsewhere; /* another machine's launcher has said so */
    phase phase;
    double remaining_s;    /* of the phase */
    bool stop_requested;   /* by a signal, or by the supervisor after a failure */
    bool stop_undelivered; /* the launcher has yet to say who got it, and time does not count */
    bool group_told_to_stop, all_told_to_stop; /* by somebody else's signal */
    int stop_signal;                           /* the one that stopped a healthy job, or 0 */
    int exit_status;
} supervisor;

static void enter(supervisor *self, phase next, double seconds) {
    self->phase = next;
    self->remaining_s = seconds;
}

static void signal_ranks(const supervisor *self, int number) {
    for (int i = 0; i < self->job->ranks; i++)
        if (self->ranks[i].pid)
            kill(self->ranks[i].pid, number);
}

static int exit_status_of(int status) {
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void say_failure(const char *order, int rank, int status) {
    if (WIFEXITED(status))
        cli_say("%srank %d exited with status %d", order, rank, WEXITSTATUS(status));
    else
        cli_say("%srank %d was killed by signal %d (%s)", order, rank, WTERMSIG(status),
                strsignal(WTERMSIG(status)));
}

static void note_failure(supervisor *self, int rank, int status) {
    int exit_status = exit_status_of(status);
    bool first = self->exit_status == 0;
    if (first)
        self->exit_status = exit_status;
    if (self->phase == RUNNING)
        enter(self, REPORTING, REPORTING_S);
    bool unexpected =
        self->stop_signal ? exit_status != 128 + self->stop_signal : self->phase == REPORTING;
    if (!unexpected || self->failures++ >= FAILURES_NAMED)
        return;
    say_failure(self->failures > 1 ? "then " : "", rank, status);
    if (first && WIFEXITED(status))
        run_explain_script(self->job->program);
}

/* ---- A job that outlives its ranks ----------------------------------------------------------- */

static bool is_ending(const supervisor *self) {
    return self->finished > 0 || self->finished_elsewhere;
}

static void note_loss(supervisor *self, int local_rank, int status) {
    run_rank *rank = &self->ranks[local_rank];
    say_failure("", self->job->first_rank + local_rank, status);
    if (self->first_loss == 0 && WIFEXITED(status))
        run_explain_script(self->job->program);
    if (self->first_loss == 0)
        self->first_loss = exit_status_of(status);
    rank->is_lost = true;
    if (self->finished > 0)
        self->lost_later |= !rank->is_outside && gs_now() > self->finished_at + FINISHING_S;
    if (self->phase < REPORTING)
        enter(self, REPLACING, launcher_delay_s);
}

static bool only_latecomers_run(const supervisor *self) {
    for (int i = 0; i < self->job->ranks; i++)
        if (self->ranks[i].pid && !self->ranks[i].is_outside)
            return false;
    return is_ending(self);
}

/* Once a rank has finished, a replacement could only start the job again. */
static void replace_lost_ranks(supervisor *self) {
    const run_job *job = self->job;
    for (int i = 0; i < job->ranks && !is_ending(self) && self->restarts < job->restarts; i++) {
        if (!self->ranks[i].is_lost)
            continue;
        cli_say("replacing rank %d (restart %d of %d)", job->first_rank + i, ++self->restarts,
                job->restarts);
        self->running += run_rank_start(&self->ranks[i], job, i, self->group, &self->notices) == 0;
    }
    int left = self->running + self->finished + job->remote_ranks;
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
static void drop_latecomers(supervisor *self) {
    enter(self, RUNNING, INFINITY);
    if (!only_latecomers_run(self))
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
static bool has_finished(const supervisor *self) {
    return is_ending(self) && !self->lost_later &&
           self->finished + self->job->remote_ranks >= self->job->min_ranks;
}

static bool can_spare_a_rank(const supervisor *self) {
    const run_job *job = self->job;
    return (self->restarts < job->restarts && !is_ending(self)) ||
           self->running - 1 + self->finished + job->remote_ranks >= job->min_ranks;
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
    note_loss(self, notice->local_rank, W_EXITCODE(0, SIGKILL));
}

/* An exit with 0, as after a signal to this rank alone, then does not mean that the job has
 * finished. */
static void replace_missed_rank(supervisor *self, int local_rank) {
    run_rank *rank = &self->ranks[local_rank];
    if (self->phase >= REPORTING || rank->pid || rank->is_lost || !rank->has_joined ||
        self->restarts == self->job->restarts)
        return;
    cli_say("rank %d has left the job, which goes on", self->job->first_rank + local_rank);
    self->finished--;
    rank->is_lost = true;
    enter(self, REPLACING, launcher_delay_s);
}

static void on_notices(supervisor *self) {
    for (gs_notice notice; run_notices_next(&self->notices, self->job, &notice);) {
        run_rank *rank = &self->ranks[notice.local_rank];
        if (notice.kind == GS_NOTICE_MEMBER || notice.kind == GS_NOTICE_VIEW) {
            rank->has_joined |= notice.kind == GS_NOTICE_MEMBER;
            rank->is_outside = !rank->has_joined;
            self->notices.job_has_run |= rank->has_joined;
        } else if (notice.kind == GS_NOTICE_MISSED) {
            replace_missed_rank(self, notice.local_rank);
        } else if (notice.kind == GS_NOTICE_FINISHED) {
            self->finished_elsewhere = true;
        } else {
            kill_frozen_rank(self, &notice);
        }
    }
    if (self->phase == RUNNING && self->running > 0 && only_latecomers_run(self))
        enter(self, FINISHING, FINISHING_S);
}

/* ---- Events ---------------------------------------------------------------------------------- */

/* Returns what waitpid does. */
static pid_t reap(supervisor *self, pid_t which) {
    int status;
    pid_t pid = waitpid(which, &status, WNOHANG);
    for (int i = 0; pid > 0 && i < self->job->ranks; i++) {
        if (self->ranks[i].pid != pid)
            continue;
        self->ranks[i].pid = 0;
        self->running--;
        if (status == 0) {
            self->finished++;
            self->finished_at = gs_now();
            self->lost_later = false;
        } else if (self->job->min_ranks > 0 &&
                   (self->phase < REPORTING || self->ranks[i].is_outside)) {
            note_loss(self, i, status);
        } else {
            note_failure(self, self->job->first_rank + i, status);
        }
    }
    return pid;
}

static void on_children(supervisor *self) {
    /* If several ranks have ended, the signal names the one that ended first, whereas waitpid would
     * return the oldest. */
    struct signalfd_siginfo info;
    if (read(self->child_signals, &info, sizeof info) == sizeof info)
        reap(self, (pid_t)info.ssi_pid);
    pid_t last;
    do
        last = reap(self, -1);
    while (last > 0);
    if (self->phase == REPLACING)
        return;
    if (last < 0)
        self->phase = OVER;
    else if (self->running == 0 && self->phase < RANKS_GONE)
        enter(self, RANKS_GONE, launcher_delay_s);
    else if (self->phase == RUNNING && only_latecomers_run(self))
        enter(self, FINISHING, FINISHING_S);
}

/* Sends the signal to those ranks that have not had it. */
static void deliver(supervisor *self, run_signal signal) {
    /* The supervisor is outside the group, so it gets only what is sent to every process. */
    bool sent_to_all = false;
    while (run_take_pending(signal.number, NULL))
        sent_to_all = true;
    /* A SIGWINCH from the terminal came before the ranks' pseudo-terminals had the new size. */
    bool resized = signal.number == SIGWINCH && self->relay && run_relay_resize(self->relay);
    for (int i = 0; i < self->job->ranks; i++) {
        pid_t rank = self->ranks[i].pid;
        bool has_it =
            signal.event == RUN_SENT_TO_GROUP && (sent_to_all || getpgid(rank) == self->group);
        if (rank && (!has_it || resized))
            kill(rank, signal.number);
    }
    if (!run_stops_job(signal.number))
        return;
    signal_ranks(self, SIGCONT);
    self->stop_undelivered = false;
    self->group_told_to_stop |= signal.event == RUN_SENT_TO_GROUP;
    self->all_told_to_stop |= signal.event == RUN_SENT_TO_GROUP && sent_to_all;
}

static void on_launcher(supervisor *self) {
    run_signal signal;
    bool launcher_died = read(self->launcher, &signal, sizeof signal) != sizeof signal;
    if (launcher_died || (signal.event == RUN_TYPED && self->stop_requested)) {
        self->phase = OVER;
    } else if (signal.event == RUN_SENT_TO_LAUNCHER || signal.event == RUN_SENT_TO_GROUP) {
        deliver(self, signal);
    } else if (run_stops_job(signal.number)) {
        self->stop_requested = self->stop_undelivered = true;
        if (self->phase < REPORTING)
            self->stop_signal = signal.number;
        if (self->phase < STOPPING) {
            enter(self, STOPPING, self->job->grace_s);
            on_children(self); /* the ranks may all be gone, with replacements due */
        }
    }
}

/* A rank may have been a wrapper script that died of a signal, while the program that it started is
 * saving its work. A second signal could cut that short. */
static void stop_leftovers(supervisor *self) {
    if (!self->all_told_to_stop)
        run_signal_descendants(SIGTERM, self->group_told_to_stop ? self->group : 0);
    run_signal_descendants(SIGCONT, 0);
    self->stop_requested = true;
    enter(self, CLEANING_UP, self->job->grace_s);
}

static void on_deadline(supervisor *self) {
    if (self->phase < REPORTING) {
        if (self->phase == REPLACING)
            replace_lost_ranks(self);
        else
            drop_latecomers(self);
        on_children(self);
        return;
    }
    if (self->phase == RANKS_GONE) {
        stop_leftovers(self);
        return;
    }
    const char *plural = self->running == 1 ? "" : "s";
    if (self->phase == REPORTING) {
        cli_say("stopping the other %d rank%s", self->running, plural);
        signal_ranks(self, SIGTERM);
        signal_ranks(self, SIGCONT);
        self->stop_requested = true;
        enter(self, STOPPING, self->job->grace_s);
        return;
    }
    if (self->phase == STOPPING)
        cli_say("killing %d rank%s that did not stop within %g s; --grace gives more time",
                self->running, plural, self->job->grace_s);
    self->phase = OVER;
}

/* Time does not count while the job is suspended. Ctrl-Z stops the launcher but not the supervisor.
 * A scheduler stops both, which shows as a wait that took far longer than was asked. */
static void wait_for_events(supervisor *self, struct pollfd events[EVENTS]) {
    if (isinf(self->remaining_s) || self->stop_undelivered) {
        poll(events, EVENTS, -1);
        return;
    }
    double start = gs_now();
    poll(events, EVENTS, (int)ceil(1000 * fmax(0, fmin(self->remaining_s, 0.1))));
    if (!run_is_stopped(getppid()))
        self->remaining_s -= fmin(gs_now() - start, 0.5);
}

static void watch(supervisor *self) {
    while (self->phase != OVER) {
        struct pollfd events[EVENTS] = {{self->launcher, POLLIN, 0},
                                        {self->child_signals, POLLIN, 0},
                                        {self->notices.listener, POLLIN, 0}};
        wait_for_events(self, events);
        on_notices(self);
        if (events[0].revents)
            on_launcher(self);
        else if (events[1].revents)
            on_children(self);
        else if (self->remaining_s <= 0 && !self->stop_undelivered)
            on_deadline(self);
    }
}

static int start_ranks(supervisor *self) {
    const run_job *job = self->job;
    int status = 0;
    for (int i = 0; i < job->ranks; i++)
        self->ranks[i] = (run_rank){.outputs = {-1, -1}};
    self->notices.listener = -1;
    if (job->min_ranks > 0 && !run_notices_open(&self->notices))
        return cli_fail(CLI_FAILED, "cannot listen to the ranks: %s", strerror(errno));
    for (int i = 0; status == 0 && i < job->ranks; i++) {
        if (self->relay && !run_relay_open(self->relay, i, self->ranks[i].outputs))
            status = cli_fail(CLI_FAILED, "cannot tag the output of rank %d: %s",
                              job->first_rank + i, strerror(errno));
        else
            status = run_rank_start(&self->ranks[i], job, i, self->group, &self->notices);
        self->running += status == 0;
        if (job->restarts == 0) /* a replacement writes where its rank did */
            run_rank_close_outputs(&self->ranks[i]);
    }
    return status;
}

/* Returns whether all output was written. The reader may never go on, so this gives up when the
 * launcher dies or gets another signal to stop. */
static bool finish_output(const supervisor *self) {
    bool interrupted = false, lost = true;
    while (!run_relay_finish(self->relay, 0.2, &lost) && !interrupted) {
        run_signal signal;
        ssize_t size = recv(self->launcher, &signal, sizeof signal, MSG_DONTWAIT);
        interrupted = size == 0 || (size > 0 && run_stops_job(signal.number) &&
                                    (signal.event == RUN_ARRIVED || signal.event == RUN_TYPED));
    }
    return !lost;
}

/* Blocks every signal, since the launcher reports those for the job. Returns a descriptor that
 * delivers SIGCHLD. */
static int take_child_signals(void) {
    sigset_t signals;
    sigfillset(&signals);
    sigprocmask(SIG_SETMASK, &signals, NULL);
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    /* A rank that merely stops must not use up the signal that says which one ended first. */
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL, .sa_flags = SA_NOCLDSTOP}, NULL);
    return signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
}

int run_supervise(const run_job *job, int launcher) {
    supervisor self = {job, launcher, take_child_signals(), getpgrp(), .remaining_s = INFINITY};
    if (self.child_signals < 0)
        return cli_fail(CLI_FAILED, "cannot watch for signals: %s", strerror(errno));
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_NAME, "gs-supervisor");
    self.ranks = cli_allocate((size_t)job->ranks, sizeof *self.ranks);
    self.relay = job->tag ? run_relay_create(job) : NULL;
    self.exit_status = start_ranks(&self);
    /* The ranks stay in the launcher's process group, where the terminal and Ctrl-Z reach them. The
     * supervisor leaves it, to outlast a SIGKILL sent to the whole group. */
    setpgid(0, 0);
    if (self.exit_status == 0 && self.relay && !run_relay_start(self.relay))
        self.exit_status = cli_fail(CLI_FAILED, "%s", gradsync_last_error());
    bool started = self.exit_status == 0;
    if (started)
        watch(&self);
    if (self.exit_status == 0 && self.running > 0)
        self.exit_status = 128 + (self.stop_signal ? self.stop_signal : SIGKILL);
    if (self.exit_status == 0 && !has_finished(&self))
        self.exit_status = self.first_loss;
    signal_ranks(&self, SIGKILL);
    run_kill_descendants();
    for (int i = 0; i < job->ranks; i++)
        run_rank_close_outputs(&self.ranks[i]);
    run_notices_close(&self.notices, job, self.exit_status == 0 && !self.stop_signal);
    if (self.relay && started && !finish_output(&self) && self.exit_status == 0)
        self.exit_status = CLI_FAILED;
    free(self.ranks);
    return self.exit_status;
}
