/* The parts of `gradsync run`. */
#ifndef GRADSYNC_CLI_RUN_RUN_H
#define GRADSYNC_CLI_RUN_RUN_H

#include "membership/membership.h"

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* ---- The job --------------------------------------------------------------------------------- */

/* `gradsync run` is three processes. The launcher, which the user started, receives signals, and
 * asks the sentinel whether the ranks have had them too. The supervisor starts the ranks, signals
 * them and adopts whatever they leave behind. The launcher and the supervisor each clean up when
 * the other is killed, which one process could not do for itself after SIGKILL. If both are, the
 * sentinel tells the other machines. */

typedef struct run_job {
    char **program;        /* points into the process's own command line */
    int ranks, first_rank; /* on this machine */
    int remote_ranks;      /* on the other machines */
    int min_ranks;         /* the job goes on while this many can be left; 0 if no rank may fail */
    int restarts;          /* the most replacements on this machine */
    bool tag;
    double grace_s;             /* from asking the ranks to stop until killing them */
    const char *nsys_directory; /* or NULL */
    sigset_t original_mask;     /* the blocked signals that ranks inherit */
    gs_watcher_backup *backup;  /* NULL if no rank may fail */
} run_job;

static inline bool run_stops_job(int signal) {
    return signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT;
}

/* ---- The launcher ---------------------------------------------------------------------------- */

/* The launcher: the process that the user started, which receives the signals for the job. */

/* Runs the job, and returns its exit status. */
int run_launch(run_job *job);

/* ---- Scripts --------------------------------------------------------------------------------- */

/* Explains the mistakes in a script's text for which the kernel and shells give misleading errors.
 */

/* Prints a note if the program, or the script that it runs as a shell, has CRLF line ends, a
 * byte-order mark or a missing interpreter. Some such scripts work, so call this after a failure.
 */
void run_explain_script(char *const *program);

/* ---- Processes ------------------------------------------------------------------------------- */

/* Starts one rank, and finds every process that descends from this one. */

/* Whether a signal has stopped the process. */
bool run_is_stopped(pid_t pid);
/* Leaves out the members of process group `spared`, unless that is 0. */
void run_signal_descendants(int number, pid_t spared);
/* Kills and reaps all descendants, so the caller must be a subreaper. */
void run_kill_descendants(void);

/* Takes a blocked signal of this process if one is pending. `info` may be NULL. */
bool run_take_pending(int number, siginfo_t *info);

/* ---- Output ---------------------------------------------------------------------------------- */

/* Copies the ranks' output a whole line at a time, with the rank in front. */

typedef struct run_relay run_relay;

run_relay *run_relay_create(const run_job *job);
/* Gives the descriptors that the rank is to write to; the caller closes them. */
bool run_relay_open(run_relay *relay, int local_rank, int outputs[2]);
/* Copies on a thread, so that a stalled reader cannot keep signals from being handled. */
bool run_relay_start(run_relay *relay);
/* Copies the terminal's size to the ranks' pseudo-terminals. Returns false if they have none. */
bool run_relay_resize(run_relay *relay);
/* Call this once the ranks are gone. Returns false if the rest of their output has not been copied
 * within `seconds`. Otherwise frees the relay, and sets `lost` if any write failed. */
bool run_relay_finish(run_relay *relay, double seconds, bool *lost);

/* ---- Ranks ----------------------------------------------------------------------------------- */

/* This machine's ranks, and the processes that replace them. */

typedef struct run_rank {
    pid_t pid;    /* 0 unless running */
    bool is_lost; /* it has failed, and has not been replaced */
    bool has_joined;
    bool has_succeeded; /* it has exited with 0 */
    bool is_left_out;   /* the job has gone on without it */
    pid_t member;       /* its process that is in the job, since it may be a wrapper; or 0 */
    double silent_at;   /* when that process last failed to answer, or 0 */
    double frozen_s;    /* for how long it has been frozen while the job was ending */
    bool is_outside;    /* it is a replacement or has found the job, and has not joined so far */
    int outputs[2];     /* where it writes with --tag; otherwise -1 */
} run_rank;

/* Where the ranks of a job that outlives them say how they stand. */
typedef struct run_notices {
    uint64_t name;
    int listener;     /* -1 if no rank may fail */
    bool job_has_run; /* one of the ranks has been in it */
    gs_watcher *watcher;
} run_notices;

/* Returns false, with errno set, on an error. */
bool run_notices_open(run_notices *notices);
/* Returns false if no more have arrived. A notice from a rank gets its sender's process id. */
bool run_notices_next(run_notices *notices, const run_job *job, gs_notice *notice);
/* Call this once the ranks are gone. The other machines then hear of it. */
void run_notices_close(run_notices *notices, const run_job *job, bool has_finished);

/* Starts the rank, or its replacement if it is lost, in the process group `group`. Returns 0, or an
 * exit status once it has said why not. */
int run_rank_start(run_rank *rank, const run_job *job, int local_rank, pid_t group,
                   const run_notices *notices);
/* Kills the rank if `process` is it or descends from it. */
bool run_rank_kill_frozen(run_rank *rank, pid_t process);
/* Whether a signal has stopped the rank's member, or the rank itself if it has none. */
bool run_rank_is_stopped(const run_rank *rank);
void run_rank_close_outputs(run_rank *rank);

/* ---- The supervisor -------------------------------------------------------------------------- */

/* The supervisor: watches the ranks, and ends the job as a whole. */

/* The launcher reports a signal twice: as soon as it arrives, and when it knows who else got it. */
typedef enum run_signal_event {
    RUN_ARRIVED,
    RUN_TYPED, /* it has arrived from the keyboard */
    RUN_SENT_TO_LAUNCHER,
    RUN_SENT_TO_GROUP
} run_signal_event;

typedef struct run_signal {
    int number;
    run_signal_event event;
} run_signal;

/* `launcher` is a socket that delivers run_signal messages, and reaches its end when the launcher
 * dies. Returns the job's exit status. */
int run_supervise(const run_job *job, int launcher);

#endif
