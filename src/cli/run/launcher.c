/* The process that the user started, which receives the signals for the job. */
#include "base/system.h"
#include "cli/common/common.h"
#include "cli/run/run.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- The sentinel ---------------------------------------------------------------------------- */

/* A signal does not say whether it was sent to one process or to a whole process group. The
 * sentinel is an idle process in the launcher's group that blocks every signal. If a signal is
 * pending there too, then the ranks have had it, and passing it on would deliver it twice. */

typedef struct run_sentinel {
    pid_t pid;
    int socket;
} run_sentinel;

/* Replaces "gradsync run OPTIONS" in the command line. `pkill -f` then selects the sentinel only if
 * it also selects the ranks. */
static void rename_process(const run_job *job) {
    static const char name[] = "gs-sentinel";
    size_t length = (size_t)(job->program[0] - program_invocation_name);
    prctl(PR_SET_NAME, name);
    memset(program_invocation_name, ' ', length);
    if (length >= sizeof name)
        memcpy(program_invocation_name, name, sizeof name - 1);
}

static void answer_questions(int socket) {
    for (siginfo_t asked, own; read(socket, &asked, sizeof asked) == sizeof asked;) {
        bool received = false;
        /* Another sender's signal was for the sentinel alone, and says nothing about this one. */
        while (run_take_pending(asked.si_signo, &own))
            received |= own.si_pid == asked.si_pid;
        send(socket, &received, sizeof received, MSG_NOSIGNAL);
    }
}

/* Returns false, with errno set, if the process cannot be started. */
static bool sentinel_start(const run_job *job, run_sentinel *sentinel) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return false;
    *sentinel = (run_sentinel){fork(), ends[0]};
    if (sentinel->pid == 0) {
        sigset_t all;
        sigfillset(&all);
        sigprocmask(SIG_SETMASK, &all, NULL);
        prctl(PR_SET_PDEATHSIG, SIGCONT); /* it must see the socket's end even if it is stopped */
        close(ends[0]);
        rename_process(job);
        answer_questions(ends[1]);
        /* The launcher has been killed, and perhaps the supervisor with it. */
        gs_watcher_take_over(job->backup);
        _exit(0);
    }
    close(ends[1]);
    return sentinel->pid > 0;
}

/* Whether the same sender has sent the sentinel this signal since the last such question. */
static bool sentinel_received(const run_sentinel *sentinel, const siginfo_t *signal) {
    bool received;
    if (send(sentinel->socket, signal, sizeof *signal, MSG_NOSIGNAL) < 0)
        return false;
    /* After a SIGSTOP to the whole group, somebody may have continued the launcher alone. */
    while (poll(&(struct pollfd){sentinel->socket, POLLIN, 0}, 1, 1000) == 0)
        kill(sentinel->pid, SIGCONT);
    return read(sentinel->socket, &received, sizeof received) == sizeof received && received;
}

static void sentinel_stop(const run_sentinel *sentinel) {
    kill(sentinel->pid, SIGKILL);
    close(sentinel->socket);
    waitpid(sentinel->pid, NULL, 0);
}

/* ---- The launcher ---------------------------------------------------------------------------- */

/* A scheduler signals a job's processes one after another, and timeout(1) signals its child and
 * then the group. Signals of one number within this time count as one. */
static const double merge_window_s = 0.25;

typedef struct launcher {
    run_sentinel sentinel;
    int supervisor_socket;
    bool suspended_ranks; /* by a SIGTSTP that only the launcher was sent */
} launcher;

/* Sites warn of pre-emption with all kinds of signals, so the exceptions are listed instead. */
static void choose_signals(sigset_t *signals) {
    /* These report on the launcher's own input and output. */
    static const int kept[] = {SIGPIPE, SIGXFSZ, SIGTTIN, SIGTTOU};
    sigfillset(signals);
    for (size_t i = 0; i < sizeof kept / sizeof *kept; i++)
        sigdelset(signals, kept[i]);
    struct sigaction hangup;
    sigaction(SIGHUP, NULL, &hangup);
    if (hangup.sa_handler == SIG_IGN) /* as under nohup */
        sigdelset(signals, SIGHUP);
}

static void notify(const launcher *self, int number, run_signal_event event) {
    send(self->supervisor_socket, &(run_signal){number, event}, sizeof(run_signal), MSG_NOSIGNAL);
}

static void deliver(launcher *self, const siginfo_t *signal) {
    int number = signal->si_signo;
    bool ranks_have_it = sentinel_received(&self->sentinel, signal);
    /* A SIGCONT to the group may have reached the ranks before our SIGTSTP did. */
    if (number == SIGCONT && self->suspended_ranks)
        ranks_have_it = false;
    if (number == SIGTSTP || number == SIGCONT)
        self->suspended_ranks = number == SIGTSTP && !ranks_have_it;
    notify(self, number, ranks_have_it ? RUN_SENT_TO_GROUP : RUN_SENT_TO_LAUNCHER);
}

/* The launcher stops too, so that its shell sees the job as stopped. The signal is raised first and
 * unblocked last, because the kernel then discards it if a SIGCONT comes in between. */
static void suspend(launcher *self, const siginfo_t *signal) {
    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTSTP);
    raise(SIGTSTP);
    gs_sleep(merge_window_s);
    deliver(self, signal);
    sigprocmask(SIG_UNBLOCK, &stop, NULL);
    sigprocmask(SIG_BLOCK, &stop, NULL);
}

static void pass_on(launcher *self, const siginfo_t *signal) {
    int number = signal->si_signo;
    bool typed = signal->si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT);
    notify(self, number, typed ? RUN_TYPED : RUN_ARRIVED);
    gs_sleep(merge_window_s);
    while (run_take_pending(number, NULL))
        continue;
    deliver(self, signal);
}

/* Returns the supervisor's wait status. */
static int pass_signals_on(launcher *self, const sigset_t *signals, pid_t supervisor) {
    int status;
    while (waitpid(supervisor, &status, WNOHANG) != supervisor) {
        siginfo_t signal;
        int number = sigwaitinfo(signals, &signal);
        if (number == SIGTSTP)
            suspend(self, &signal);
        else if (number > 0 && number != SIGCHLD)
            pass_on(self, &signal);
    }
    return status;
}

int run_launch(run_job *job) {
    sigset_t signals;
    choose_signals(&signals);
    sigprocmask(SIG_BLOCK, &signals, &job->original_mask);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (job->min_ranks > 0 && !(job->backup = gs_watcher_backup_create()))
        return cli_fail(CLI_FAILED, "cannot share memory with the supervisor: %s", strerror(errno));
    launcher self = {0};
    int ends[2];
    pid_t supervisor = -1;
    if (sentinel_start(job, &self.sentinel) &&
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0)
        supervisor = fork();
    if (supervisor < 0)
        return cli_fail(CLI_FAILED, "cannot start the supervisor: %s", strerror(errno));
    if (supervisor == 0) {
        close(ends[1]);
        close(self.sentinel.socket);
        _exit(run_supervise(job, ends[0]));
    }
    close(ends[0]);
    self.supervisor_socket = ends[1];
    int status = pass_signals_on(&self, &signals, supervisor);
    sentinel_stop(&self.sentinel);
    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    run_kill_descendants();
    gs_watcher_take_over(job->backup);
    return cli_fail(128 + WTERMSIG(status), "the supervisor was killed by signal %d (%s)",
                    WTERMSIG(status), strsignal(WTERMSIG(status)));
}
