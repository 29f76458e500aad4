/* What the files of the control channel share. */
#ifndef GRADSYNC_CONTROL_INTERNAL_H
#define GRADSYNC_CONTROL_INTERNAL_H

#include "base/call.h"
#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "bootstrap/bootstrap.h"
#include "control/control.h"
#include "control/protocol.h"

#include <pthread.h>
#include <stdatomic.h>

/* ---- The poller ------------------------------------------------------------------------------ */

/* The epoll set that the control thread sleeps on, and a way to wake the thread. */

/* An event's data is one of these tags or, for the hub's link to a rank, that rank. */
enum {
    GS_TAG_UPLINK = GRADSYNC_MAX_RANKS,
    GS_TAG_WAKE
};

/* Both descriptors are -1 while the poller is closed. */
typedef struct gs_poller {
    int epoll, wakeup;
} gs_poller;

void gs_poller_wake(const gs_poller *poller);

/* ---- The last-call table --------------------------------------------------------------------- */

/* Shared memory in which each rank on rank 0's machine publishes its last call. Reports lag by up
 * to a tick, but this table is exact even for a rank that has just died or been stopped. */

typedef struct gs_last_call_table {
    gs_last_call_slot *slots; /* NULL on other machines */
    int ranks;
} gs_last_call_table;

gradsync_status gs_last_call_table_create(int ranks, int *descriptor);
gradsync_status gs_last_call_table_map(gs_last_call_table *table, int descriptor, int ranks);
void gs_last_call_table_unmap(gs_last_call_table *table);

/* Returns the rank's last call, or `reported` if the table has none. */
gs_call gs_last_call_of(const gs_last_call_table *table, int rank, const gs_call *reported);

/* ---- The data -------------------------------------------------------------------------------- */

/* The data of one rank's control channel, in parts that each belong to one file. Rank 0 has the
 * same parts as any other rank, and is linked to its own hub by a socket pair.
 *
 * One lock guards all that is not atomic or constant, the hub included. Functions in this directory
 * expect the lock to be held, except those of control.h and those whose comment says otherwise. */

/* The calls that this rank has made. calls.c appends to it, without the lock. */
typedef struct gs_call_log {
    uint64_t hash;             /* of all calls; only the thread that enters calls uses it */
    _Atomic uint64_t progress; /* see gs_control_add_progress() */
    _Atomic uint64_t agreed;   /* all ranks are known to agree on this many calls */
    gs_history *history;       /* NULL in a group of one */
    /* What calls are compared with. On rank 0 it is the longest run that any rank has reported.
     * On other ranks it is rank 0's final calls, once rank 0 has left. */
    gs_history *reference;
    gs_last_call_table last_calls;
} gs_call_log;

/* The set-up collective that this rank is in, or was in last. It belongs to calls.c. */
typedef struct gs_setup {
    uint64_t serial; /* counts from 1 */
    gs_setup_kind kind;
    size_t size;
    const void *source;
    void *target;
    int descriptor;
    size_t moved; /* bytes sent or received so far */
    bool is_active, is_announced;
} gs_setup;

/* A failure that a rank has found, and that the hub may make the group's first. */
typedef struct gs_proposal {
    gs_failure failure;
    bool append_awaited; /* the text is a timeout's, and still lacks the awaited ranks */
    bool is_sent;
} gs_proposal;

/* The group's first failure, as this rank reports it. It belongs to failure.c. */
typedef struct gs_failure_state {
    _Atomic gradsync_status status;
    atomic_bool is_begun; /* set before `notify` runs, and so before `status` */
    gs_strbuf message;    /* constant once `status` shows the failure */
    double failed_at;
    gs_log_write *_Atomic log_line;
    gs_proposal proposal;
    double proposed_at;
    bool hub_is_silent; /* the hub did not answer the proposal in time */
    void (*notify)(void *);
    void *notify_context;
    void (*quiesce)(void *);
    void *quiesce_context;
} gs_failure_state;

/* The first request to abort. It belongs to failure.c, and is constant once it is complete. */
typedef struct gs_abort_state {
    atomic_bool is_begun, is_complete;
    gradsync_status status;
    const char *what;
    gs_strbuf reason;
} gs_abort_state;

/* What this rank has to say to the hub, and what it said last. member.c sends it. */
typedef struct gs_heartbeat_state {
    uint64_t wanted, queries, flags; /* as in gs_rank_status */
    double query_sent_at;            /* 0 once the query is answered */
    gs_rank_status sent;
    double sent_at;
    uint64_t fetched_from; /* the hub's `fetch_from` when `sent` was sent */
} gs_heartbeat_state;

/* This rank's link to the hub, and what has come over it. It belongs to member.c. */
typedef struct gs_member {
    gs_identity hub_identity;
    gs_hub_status hub_status;
    double heard_at;
    bool is_welcome;
    _Atomic double exit_heard_at; /* when the hub said that a rank had exited, or 0 */
    gs_log_write *warning;
    gs_link uplink;
} gs_member;

/* What `gradsync status` reads, and the sums behind its share of waiting. It belongs to
 * status_page.c. */
typedef struct gs_status_state {
    gs_status_file file;
    double recent_s, recent_wait_s, counted_s;
} gs_status_state;

/* The control thread. It belongs to control.c. */
typedef struct gs_loop {
    gs_poller poller;
    pthread_t thread;
    bool has_thread, must_stop;
} gs_loop;

/* The group's entry in the list that fork and exit go through. It belongs to process.c. */
typedef struct gs_fork_list_entry {
    gs_control *next;
    bool is_forked_copy;
    atomic_bool uses_caller_memory;
} gs_fork_list_entry;

/* The group's place among related groups. It belongs to family.c. */
typedef struct gs_family_link {
    struct gs_family *_Atomic family; /* NULL unless the group is split, or is a part */
    gs_control *next;
    char name[GS_GROUP_NAME_SIZE]; /* empty unless it is a part */
    uint64_t turns;
} gs_family_link;

struct gs_control {
    gs_rank_info rank_info;
    gs_digest key; /* the rendezvous's */
    _Atomic double timeout_s;
    pthread_mutex_t lock;
    pthread_cond_t changed; /* signalled after each turn of the thread, and at a failure */
    gs_call_log calls;
    gs_setup setup;
    gs_failure_state failure;
    gs_abort_state abort;
    double silence_s;        /* see gs_control_outlive_ranks(); 0 unless that has been called */
    atomic_bool is_leaving;  /* it has been interrupted since */
    gs_interrupt *interrupt; /* only the thread that is in a call uses it */
    gs_heartbeat_state report;
    gs_member member;
    gs_status_state status;
    gs_loop loop;
    gs_fork_list_entry process;
    gs_family_link family_link;
    uint64_t *terms;    /* on rank 0, room for gs_control_sum() */
    struct gs_hub *hub; /* NULL except on rank 0 */
};

static inline gs_position gs_own_position(const gs_call_log *calls, const gs_setup *setup) {
    uint64_t count = calls->history->count;
    const gs_history_entry *last = gs_history_at(calls->history, count);
    return (gs_position){count, last->hash, setup->serial, calls->progress, last->call};
}

static inline bool gs_member_hub_has_left(const gs_member *member) {
    return member->hub_status.flags & GS_HUB_LEFT;
}

/* Both ends of a link send something at least this often. */
static inline double gs_heartbeat_s(double silence_s) {
    return silence_s > 0 ? fmin(silence_s / 10, GS_HEARTBEAT_S) : GS_HEARTBEAT_S;
}

static inline bool gs_has_fallen_silent(double heard_at, double silence_s) {
    return silence_s > 0 && gs_running_time() - heard_at > silence_s;
}

static inline gs_call gs_last_call_of_hub(const gs_control *control) {
    return gs_last_call_of(&control->calls.last_calls, 0, &control->member.hub_status.hub.last);
}

/* ---- Creating and destroying ----------------------------------------------------------------- */

/* With several ranks this starts the thread, and on rank 0 the hub. Other ranks' links are not yet
 * open. */
gradsync_status gs_control_create(const gs_rendezvous *rendezvous, const gs_wait *joining,
                                  gs_control **control);

/* ---- Leaving --------------------------------------------------------------------------------- */

/* Leaving a group in good order, so that the other ranks do not take it for a death. */

/* Leaves with these further report flags, and waits briefly until the last messages are delivered.
 * Call it without the lock. */
void gs_control_disconnect(gs_control *control, uint64_t flags);

/* ---- Reports --------------------------------------------------------------------------------- */

/* What a rank sends to the hub: its status and calls, set-up arrivals, and proposed failures. */

/* Sends what is pending, and a report if the rank's status has changed. Does not block. */
void gs_heartbeat_send(gs_control *control);
/* Whether another rank is waiting for calls that this rank has not reported. */
bool gs_heartbeat_is_awaited(const gs_control *control);

/* ---- Messages from the hub ------------------------------------------------------------------- */

/* What a rank does with the hub's messages, and once the hub has left. */

/* Handles all that has arrived. A link that ends unannounced fails the group. */
void gs_member_receive(gs_control *control, bool process_ended);
/* Rank 0, as this rank describes it when it gets no answer. */
gs_rank_summary gs_summary_of_hub(const gs_control *control);
/* Does the rank's periodic work. It reports at a tick, or sooner if a report is urgent. */
void gs_member_serve(gs_control *control, bool is_tick);

/* ---- The text of failures -------------------------------------------------------------------- */

/* The text of failures that either the hub or another rank may find, so that both word them
 * alike. */

gs_failure gs_failure_mismatch(const gs_rank_info *group, int rank_a, const gs_call *call_a,
                               int rank_b, const gs_call *call_b);
/* A mismatch with a rank that has left, of whose calls only the hash and the last are known. */
gs_failure gs_failure_earlier_mismatch(const gs_rank_info *group, int leaver, const gs_call *last,
                                       int other);
gs_failure gs_failure_rank_left(const gs_rank_info *group, int leaver, const gs_position *end,
                                int other, const gs_position *beyond);
gs_failure gs_failure_rank_lost(const gs_rank_info *group, const gs_identity *lost, bool is_local,
                                bool garbled, const gs_call *last);
gs_failure gs_failure_rank_silent(const gs_rank_info *group, const gs_identity *silent,
                                  bool is_local, double silence_s, const gs_call *last);

/* ---- The first failure ----------------------------------------------------------------------- */

/* Proposing a failure to the hub, and adopting the one that the hub picks as the group's first. */

/* Makes the failure this rank's own, unless the rank has failed already. */
void gs_failure_adopt(gs_control *control, const gs_failure *failure);
/* Sends the failure to the hub, without waiting for the hub's choice. */
void gs_failure_propose(gs_control *control, const gs_failure *failure, bool append_awaited);
/* Proposes the failure, and waits for the group's first. Call it without the lock. */
gradsync_status gs_failure_raise(gs_control *control, const gs_failure *failure,
                                 bool append_awaited);
/* On the control thread: proposes a requested abort, and gives up on a hub that does not answer. */
void gs_failure_serve(gs_control *control);
/* Raises a requested abort, and waits until the failure, if any, has been logged. Call it without
 * the lock. */
void gs_failure_flush(gs_control *control);
/* Completes "waiting for ..." when the hub does not say which ranks are awaited. */
gs_strbuf gs_describe_silent_hub(const gs_control *control);

/* ---- Calls and waits ------------------------------------------------------------------------- */

/* Waits for `is_done`, a failure or the timeout, with the lock released meanwhile. The timeout
 * counts from `started`, or from now if that is 0. */
gradsync_status gs_wait_until(gs_control *control, bool (*is_done)(const gs_control *),
                              double started);

/* ---- The status page ------------------------------------------------------------------------- */

/* Returns a memfd of this size that cannot shrink, or -1 with errno set. It needs no lock. */
int gs_shared_file_create(const char *name, size_t size);
/* A name for the group whose rank 0 has this page, which no other group has. */
uint64_t gs_status_name_group(const gs_status_page *page);

/* The control thread calls this at each tick. */
void gs_status_publish(gs_control *control);
void gs_status_publish_failure(gs_control *control, gradsync_status status);
/* Returns false if the group has no such ranks. */
bool gs_status_publish_ranks(gs_control *control, const gs_summaries *part, size_t count);

/* ---- Related groups -------------------------------------------------------------------------- */

/* A group that has been split, and all of its parts, as one rank sees them. They share their first
 * failure, which each then proposes to its own hub, so that it spreads to all ranks. */

/* Returns the hub's text as this group reports it. */
gs_strbuf gs_family_label(const gs_control *control, const gs_failure *failure);

/* The rest need no lock, and do nothing for a group without a family. */

/* Records the family's first failure. With `what`, the text is the reason of an abort request. This
 * is safe in a signal handler. */
void gs_family_fail(gs_control *control, gradsync_status status, const char *what,
                    const char *text);
bool gs_family_has_failed(const gs_control *control);
/* What a member proposes once the family has failed. */
gs_failure gs_family_failure(const gs_control *control);
/* Visits the other members, which cannot be destroyed meanwhile. Call it without the lock. */
void gs_family_visit(gs_control *control, void (*visit)(gs_control *relative));
void gs_family_leave(gs_control *control);

/* ---- Aborting -------------------------------------------------------------------------------- */

/* Failing the group from a signal handler or an exit handler, where the thread may hold any lock.
 * The handler only leaves a request. The control thread proposes it, or else the next call does. */

/* Asks for the failure "rank N <what><reason>", and waits about a second at most for the group's
 * first. `what` must be a literal. Call it without the lock. */
void gs_abort_request(gs_control *control, gradsync_status status, const char *what,
                      const char *reason);

/* Neither of these needs the lock. A related group's failure is pending in the same way. */
static inline bool gs_abort_is_pending(const gs_control *control) {
    return (control->abort.is_complete || gs_family_has_failed(control)) &&
           control->failure.status == GRADSYNC_OK;
}
gs_failure gs_abort_failure(const gs_control *control);

/* ---- Fork and exit --------------------------------------------------------------------------- */

/* What happens to a process's groups when it forks or exits. Call these without a group's lock. */

/* Installs the fork and exit handlers, once. */
gradsync_status gs_fork_list_prepare(void);
void gs_fork_list_add(gs_control *control);
void gs_fork_list_remove(gs_control *control);

#endif
