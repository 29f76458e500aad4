/* The process that watches the ranks, replaces them, and ends the job as a whole. */
#include "cli/run/supervisor.h"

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
    FAILURES_NAMED = 8,
    EVENTS = 4
};

static void signal_ranks(const supervisor *self, int number) {
    for (int i = 0; i < self->job->ranks; i++)
        if (self->ranks[i].pid)
            kill(self->ranks[i].pid, number);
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
    run_say_failure(self->failures > 1 ? "then " : "", rank, status);
    if (first && WIFEXITED(status))
        run_explain_script(self->job->program);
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
            run_note_success(self, i);
        } else if (self->job->min_ranks > 0 &&
                   (self->phase < REPORTING || self->ranks[i].is_outside)) {
            run_note_loss(self, i, status);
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
    else if (self->phase == RUNNING && run_has_only_latecomers(self))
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
            run_replace_lost_ranks(self);
        else
            run_drop_latecomers(self);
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

/* A signal to stop that the launcher has not reported was for the supervisor alone. It stays
 * pending until deliver() takes it. */
static void pass_own_signals_on(supervisor *self, bool is_pending) {
    if (is_pending)
        self->stop_seen_at = gs_now();
    if (self->stop_seen_at == 0 || gs_now() < self->stop_seen_at + 2 * launcher_delay_s)
        return;
    sigset_t pending;
    sigpending(&pending);
    for (int number = 1; number < NSIG; number++) {
        if (!sigismember(&self->stops, number) || !sigismember(&pending, number))
            continue;
        sigdelset(&self->stops, number);
        if (!self->stop_requested && getppid() == self->launcher_pid)
            kill(self->launcher_pid, number);
    }
    signalfd(self->stop_signals, &self->stops, 0);
    self->stop_seen_at = 0;
}

/* Time does not count while the job is suspended. Ctrl-Z stops the launcher but not the supervisor.
 * A scheduler stops both, which shows as a wait that took far longer than was asked.
 * Returns the time that counts. */
static double wait_for_events(supervisor *self, struct pollfd events[EVENTS]) {
    bool is_timed =
        !isinf(self->remaining_s) || run_awaits_last_ranks(self) || self->stop_seen_at > 0;
    if (!is_timed || self->stop_undelivered) {
        poll(events, EVENTS, -1);
        return 0;
    }
    double start = gs_now();
    poll(events, EVENTS, (int)ceil(1000 * fmax(0, fmin(self->remaining_s, 0.1))));
    return run_is_stopped(getppid()) ? 0 : fmin(gs_now() - start, 0.5);
}

static void watch(supervisor *self) {
    while (self->phase != OVER) {
        struct pollfd events[EVENTS] = {
            {self->launcher, POLLIN, 0},
            {self->child_signals, POLLIN, 0},
            {self->notices.listener, POLLIN, 0},
            {self->stop_seen_at > 0 ? -1 : self->stop_signals, POLLIN, 0}};
        double elapsed_s = wait_for_events(self, events);
        self->remaining_s -= elapsed_s;
        run_on_notices(self);
        run_kill_frozen_last_ranks(self, elapsed_s);
        if (!events[0].revents)
            pass_own_signals_on(self, events[3].revents != 0);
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

static int watch_stop_signals(sigset_t *stops) {
    sigemptyset(stops);
    for (int number = 1; number < NSIG; number++)
        if (run_stops_job(number))
            sigaddset(stops, number);
    return signalfd(-1, stops, SFD_CLOEXEC | SFD_NONBLOCK);
}

int run_supervise(const run_job *job, int launcher) {
    supervisor self = {job,
                       launcher,
                       take_child_signals(),
                       .launcher_pid = getppid(),
                       .group = getpgrp(),
                       .remaining_s = INFINITY};
    if (self.child_signals < 0 || (self.stop_signals = watch_stop_signals(&self.stops)) < 0)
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
    if (self.exit_status == 0 && !run_has_finished(&self))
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
