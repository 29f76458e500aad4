/* The control channel: one socket from each rank to rank 0, served by a background thread. It
 * compares the ranks' calls and reports the first failure to all ranks. It never carries gradients.
 *
 * A call that returns a status other than OK has set the calling thread's last error. */
#ifndef GRADSYNC_CONTROL_CONTROL_H
#define GRADSYNC_CONTROL_CONTROL_H

#include "base/call.h"
#include "base/checksum.h"
#include "base/error.h"
#include "base/wait.h"
#include "control/status.h"

typedef struct gs_control gs_control;

/* ---- Joining and leaving --------------------------------------------------------------------- */

/* This rank's position in its group. It does not change after joining. */
typedef struct gs_rank_info {
    int rank, size;
    int local_rank; /* the launcher's, or else the position among the machine's ranks */
    int machines;
    const int *job_ranks; /* in a part, each rank's number in the whole job; else NULL */
} gs_rank_info;

/* The number by which messages name a rank. */
static inline int gs_job_rank(const gs_rank_info *rank_info, int rank) {
    return rank_info->job_ranks && rank >= 0 && rank < rank_info->size ? rank_info->job_ranks[rank]
                                                                       : rank;
}

/* Joins wherever the rendezvous says. A group of one rank has no socket and no thread, and all
 * functions here work on it. The interrupt may be NULL, and is not used afterwards. */
gradsync_status gs_control_join(const gs_rendezvous *rendezvous, double timeout_s,
                                gs_interrupt *interrupt, gs_control **control);
const gs_rank_info *gs_control_rank_info(const gs_control *control);
/* What `gradsync status` shows of this rank. It lasts as long as the control channel. */
gs_status_page *gs_control_status_page(const gs_control *control);
/* A key for other connections among the ranks, which only those with the group's secret can know.
 */
gs_digest gs_control_derive_key(const gs_control *control, const gs_digest *nonce);

/* Whether this process is a forked child of the one that the group belongs to. The group has then
 * failed, and its backend, whose threads and mappings are missing, must not be used. */
bool gs_control_is_forked_copy(const gs_control *control);

/* Says that this rank makes no more calls. From then on the group fails with PEER as soon as any
 * rank has entered a call, or reported progress, beyond this rank's last. Does not block. */
void gs_control_leave(gs_control *control);
/* Leaves if need be, delivers what is still unsent, and frees. Takes at most about a second. */
void gs_control_destroy(gs_control *control);

/* ---- Related groups: one that has been split, and all of its parts --------------------------- */

/* Makes the group one that parts can be related to. */
gradsync_status gs_control_found_family(gs_control *control);
/* Relates a part that has just joined to `parent`, and takes over its `job_ranks`, which is from
 * malloc(). From then on, a failure of any related group fails all of them. */
void gs_control_relate(gs_control *part, gs_control *parent, const char *name);
bool gs_control_has_family(const gs_control *control);
bool gs_control_is_part(const gs_control *control);
int gs_own_job_rank(const gs_control *control);
/* Counts this group's uses of the device that it shares with related groups, and returns the count
 * of theirs. */
uint64_t gs_control_take_turns(gs_control *control, uint64_t turns);
/* How long a teardown may wait for other ranks: `limit_s`, but only a moment if a related group has
 * just waited in vain, so that their waits for a stopped rank do not add up. */
double gs_control_teardown_limit(const gs_control *control, double limit_s);
void gs_control_note_teardown_overdue(gs_control *control);

/* ---- Failure: from any thread ---------------------------------------------------------------- */

/* Returns the group's first failure, or OK at the cost of a few atomic loads. On the program's
 * threads a failure is returned only once it has been logged and `quiesce` has run. */
gradsync_status gs_control_status(gs_control *control);
/* Proposes a failure, and returns the first one, which rank 0 picks so that all ranks report the
 * same message. MEMORY, CUDA, NCCL and SYSTEM become PEER on the ranks that did not propose them;
 * other statuses are the same everywhere. The text should name the rank. Blocks for at most about a
 * second. Each rank logs the first failure once. Only that log line needs memory. */
gradsync_status gs_control_fail(gs_control *control, gradsync_status status, const char *format,
                                ...) GS_PRINTF(3);
/* Proposes a failure that this rank has met, with the thread's last error as its text, unless the
 * group has failed already. Returns the group's first. Other statuses pass through. */
gradsync_status gs_control_propagate(gs_control *control, gradsync_status status);
/* Proposes ABORTED, and is safe in a signal handler. Blocks for at most about a second. */
void gs_control_abort(gs_control *control, const char *reason);
/* Proposes the MISMATCH between two ranks' calls. */
gradsync_status gs_control_fail_mismatch(gs_control *control, int rank_a, const gs_call *call_a,
                                         int rank_b, const gs_call *call_b);
/* `notify` runs once, on any thread, before gs_control_status() shows the failure, and that gives
 * no more OK once it has begun. If the group has already failed, it runs at once. It must not block
 * or call into the control channel. Once it has been replaced, even by NULL, it does not run. In a
 * group of one, gs_control_abort() runs it an extra time, so it must be safe in a signal handler.
 */
void gs_control_on_failure(gs_control *control, void (*notify)(void *), void *context);
/* For a backend that works in the background. `quiesce` waits until that work has let go of the
 * caller's memory. It runs without the lock whenever one of the program's threads is about to be
 * given a failure. Set it while opening, and NULL while closing. */
void gs_control_before_returning_failure(gs_control *control, void (*quiesce)(void *),
                                         void *context);
/* Says whether a thread of the library has work in the caller's host memory. If so, exit() fails
 * the group and runs `quiesce`, before the exit handlers that the program had by its first such
 * work. */
void gs_control_set_uses_caller_memory(gs_control *control, bool uses);
/* After a failure, waits until every reachable rank has run its `notify`, for at most a second. A
 * rank that aborted NCCL sooner could feed garbage to a rank that does not know of the failure. The
 * same wait follows for each related group. */
void gs_control_await_notified(gs_control *control);

/* ---- Calls and waits ------------------------------------------------------------------------- */

/* Logs the start of a collective call and returns the hash of all calls so far. On the step's path:
 * no system call, no allocation, tens of nanoseconds. Differing calls fail the group with MISMATCH
 * within a fraction of a second. Every 8,192nd call sends a message, and a rank that is 32,768
 * calls ahead of another waits for it, so that no call is forgotten before it has been compared. */
uint64_t gs_control_enter(gs_control *control, const gs_call *call);
/* Adds to the count of transfers that this rank has begun, which is equal on ranks that have come
 * equally far. The count shows which rank is behind within a call, or among graph replays, which
 * log no calls. Any thread may call this; it costs one atomic add. */
void gs_control_add_progress(gs_control *control, uint64_t transfers);
/* Blocks until every rank is known to have entered the calls that this rank has. It is not
 * collective: the other ranks' control threads answer. It returns at once if no call was entered
 * since it last succeeded. */
gradsync_status gs_control_confirm(gs_control *control);

/* Any thread may call these. The timeout may be INFINITY. A change also applies to waits under
 * way. */
void gs_control_set_timeout(gs_control *control, double timeout_s);
double gs_control_timeout(gs_control *control);

/* For a group whose ranks go on without one that is lost. A rank whose heartbeat has stopped for
 * `silence_s`, which may be INFINITY, then fails the group with TIMEOUT, whether or not it is
 * awaited. And an interrupt is ABORTED only on its own rank, and PEER on the others. */
void gs_control_outlive_ranks(gs_control *control, double silence_s);

/* Set it before the group is used. It must outlive the control channel. */
void gs_control_set_interrupt(gs_control *control, gs_interrupt *interrupt);
/* For a wait that needs no timeout of its own. On the program's threads it asks the interrupt, and
 * if that says so, aborts the group and returns true. gs_control_keep_waiting() does this too. */
bool gs_control_abort_if_interrupted(gs_control *control);

/* Call this while waiting, at least every 50 ms, from any thread. Returns the group's failure if it
 * has one. Logs one warning that names the awaited ranks when the wait grows long, and at the
 * timeout fails the group with TIMEOUT, naming those ranks and their last calls. The wait takes
 * the group's timeout, so start it zeroed, and zero it again whenever it makes progress. */
gradsync_status gs_control_keep_waiting(gs_control *control, gs_wait *wait);

/* ---- Set-up collectives: blocking, and bounded by the timeout -------------------------------- */

/* Copies rank 0's bytes to all ranks. Every rank passes the same size, which may be large. */
gradsync_status gs_control_broadcast(gs_control *control, void *data, size_t size);
/* Every rank passes the same size, at most 4096. On rank 0, `all` receives each rank's bytes in
 * rank order; the other ranks pass NULL. */
gradsync_status gs_control_gather(gs_control *control, const void *mine, size_t size, void *all);
/* Replaces the value by the sum of all ranks', modulo 2^64. Allocates nothing. */
gradsync_status gs_control_sum(gs_control *control, uint64_t *value);
/* Succeeds only if all ranks have made the same calls before it. */
gradsync_status gs_control_barrier(gs_control *control);
/* Gives every rank a close-on-exec duplicate of rank 0's descriptor. It works on one machine only,
 * and no process outside the group can obtain the descriptor. */
gradsync_status gs_control_share_descriptor(gs_control *control, int *descriptor);

#endif
