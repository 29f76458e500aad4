/* What the supervisor's two files share. */
#ifndef GRADSYNC_CLI_RUN_SUPERVISOR_H
#define GRADSYNC_CLI_RUN_SUPERVISOR_H

#include "cli/run/run.h"

#include <sys/wait.h>

enum {
    REPORTING_S = 4, /* the library names a dead rank within 3 */
    FINISHING_S = 4  /* ranks that end within this time count as ending together */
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
    sigset_t stops;      /* the signals to stop that it has not passed to the launcher */
    int stop_signals;    /* readable while one of them is pending */
    double stop_seen_at; /* since when that is so, or 0 */
    pid_t launcher_pid;
    pid_t group;      /* the launcher's process group, in which the ranks start */
    run_relay *relay; /* NULL without --tag */
    run_rank *ranks;
    run_notices notices;
    int running, failures;
    int restarts;            /* the replacements started */
    double finished_at;      /* when the latest rank finished */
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

static inline void enter(supervisor *self, phase next, double seconds) {
    self->phase = next;
    self->remaining_s = seconds;
}

static inline int exit_status_of(int status) {
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* ---- A job that outlives its ranks ----------------------------------------------------------- */

/* `status` is a wait status. */
void run_say_failure(const char *order, int rank, int status);
void run_note_loss(supervisor *self, int local_rank, int status);
bool run_has_only_latecomers(const supervisor *self);
void run_replace_lost_ranks(supervisor *self);
void run_drop_latecomers(supervisor *self);
bool run_has_finished(const supervisor *self);
void run_note_success(supervisor *self, int local_rank);
bool run_awaits_last_ranks(const supervisor *self);
void run_kill_frozen_last_ranks(supervisor *self, double elapsed_s);
void run_on_notices(supervisor *self);

#endif
