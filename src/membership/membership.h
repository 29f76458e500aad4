/* Deciding who is in a job whose ranks may die and be replaced. There is no server: every process
 * runs an agent, and the members of each generation vote on those of the next.
 * docs/architecture.md describes the protocol, and tests/membership/protocol.pml is its model. */
#ifndef GRADSYNC_MEMBERSHIP_MEMBERSHIP_H
#define GRADSYNC_MEMBERSHIP_MEMBERSHIP_H

#include "base/wait.h"
#include "bootstrap/bootstrap.h"
#include "net/net.h"

#include <stddef.h>

/* ---- Views ----------------------------------------------------------------------------------- */

/* The members of one generation of a job, and who among them may decide on the next. */

/* A seat is the rank that the launcher gave a process. It never changes, unlike the rank in the
 * group. A process that has been excluded counts as dead, and goes on as a new incarnation. */
typedef struct gs_node {
    uint64_t incarnation;
    uint64_t token; /* the same for all incarnations and groups of one process */
    uint64_t machine;
    gs_origin origin;
    int32_t seat, pid;
    uint16_t slot;      /* tells apart the processes that claim one seat on one machine */
    uint16_t port;      /* 0 if the job is on one machine */
    gs_address address; /* as other machines see it; AF_UNSPEC until one has */
} gs_node;

typedef struct gs_view {
    uint64_t job, generation;
    uint64_t nonce;                 /* makes the key of the generation's control channel */
    uint64_t changes, lost, joined; /* totals since the job began */
    int64_t first_machines;         /* how many the first generation spanned */
    int32_t size;                   /* 0 for no view */
    int32_t port;                   /* of the control channel, or 0 on one machine */
    int32_t seats;
    uint32_t is_restart; /* one of the job's founders was a restart */
    /* By rank, which is in the order of their seats. The last holders of the free seats follow. */
    gs_node members[];
} gs_view;

static inline size_t gs_view_bytes(int seats) {
    return sizeof(gs_view) + (size_t)seats * sizeof(gs_node);
}

void gs_view_copy(gs_view *to, const gs_view *from);
bool gs_view_is_valid(const gs_view *view, size_t bytes, int seats);
/* The seat's present holder, or else its last. */
const gs_node *gs_view_holder(const gs_view *view, int seat);
/* These give a rank, or -1. */
int gs_view_find(const gs_view *view, uint64_t incarnation);
int gs_view_find_seat(const gs_view *view, int seat);
int gs_view_find_machine(const gs_view *view, uint64_t machine);

typedef enum gs_presence {
    GS_SILENT,
    GS_BUSY,   /* it answers, but is not in gradsync_group_recover() */
    GS_READY,  /* it is in that call */
    GS_CLOSED, /* its address refuses connections, which a firewall can also cause */
    GS_DEAD    /* it has said so itself, or its launcher or its successor has */
} gs_presence;

typedef enum gs_quorum {
    GS_NO_QUORUM,
    GS_TIE, /* the witness decides */
    GS_QUORUM
} gs_quorum;

/* Whether the ready members, which are those of `ready`, may decide on the next view. */
gs_quorum gs_view_quorum(const gs_view *view, const gs_presence *presence, const gs_view *ready,
                         bool has_witness);

/* What shows that a process may take over the seat of `holder`, or that it may not. */
typedef enum gs_succession {
    GS_SUCCESSOR, /* it is the same process, or its launcher or the user vouches for it */
    GS_ALIKE,     /* it was started in the same way, as a second run of the job would be too */
    GS_OTHER_COMMAND,
    GS_OTHER_VARIABLES
} gs_succession;

gs_succession gs_succession_of(const gs_node *process, const gs_node *holder);

/* ---- The agent ------------------------------------------------------------------------------- */

#define GS_WITNESS_VARIABLE "GRADSYNC_WITNESS"

/* Every member is sent the whole view, and the coordinator has a connection to each. */
enum {
    GS_MAX_SEATS = 1024
};

typedef struct gs_agent gs_agent;

typedef struct gs_agent_owner {
    void *context;
    /* Runs on rank 0, on the agent's thread, when a fitting newcomer waits for a free seat. */
    void (*announce)(void *context, const gs_node *newcomer);
} gs_agent_owner;

/* A process whose agent has not answered for this long counts as stopped or cut off. */
static inline double gs_silence_s(double timeout_s) {
    return fmin(fmax(timeout_s / 4, 0.25), 4);
}

/* This process's place in a generation. */
typedef struct gs_place {
    bool is_member;           /* false for a newcomer, whose rendezvous is for itself alone */
    gs_rendezvous rendezvous; /* of the generation's control channel */
    uint64_t generation;
    uint64_t incarnation;           /* changes if the job has gone on without this process */
    uint64_t changes, lost, joined; /* totals since the job began */
    int first_machines;
    bool is_restart; /* on all founders of a job, if gs_is_restart() held for any of them */
} gs_place;

/* Starts listening as the holder of the rendezvous's rank. */
gradsync_status gs_agent_open(const gs_rendezvous *rendezvous, int min_workers,
                              gs_agent_owner owner, gs_agent **agent);
/* The others then count this process as dead. Takes NULL. */
void gs_agent_close(gs_agent *agent);

/* Waits until all ranks have started, or until it finds that the job is already running. */
gradsync_status gs_agent_find_job(gs_agent *agent, gs_wait wait, gs_place *place);
/* Waits until this process is a member of a generation that it has not been given before. In
 * a tie, a process without the training state lets the other half go first. */
gradsync_status gs_agent_regroup(gs_agent *agent, gs_wait wait, bool has_state, gs_place *place);

/* Takes over the text, a line for each item, with which newcomers' are compared. */
void gs_agent_describe(gs_agent *agent, char *description);
/* Says whether the group is in use, so that newcomers are to be announced. */
void gs_agent_take_newcomers(gs_agent *agent, bool takes);
/* Tells the others that this process will never take part again. It may wait 0.25 s for them. */
void gs_agent_resign(gs_agent *agent);

/* ---- The watcher ----------------------------------------------------------------------------- */

/* A launcher's thread, which follows the jobs of its ranks. It tells the other machines of their
 * deaths, and sends the launcher a gs_notice when one is frozen or missed, or the job has finished.
 */

typedef struct gs_watcher gs_watcher;

/* A copy of the watcher's views, in memory that is shared with the processes forked afterwards. */
typedef struct gs_watcher_backup gs_watcher_backup;

/* Returns NULL, with errno set, on an error. It lasts as long as the process. */
gs_watcher_backup *gs_watcher_backup_create(void);
/* Tells the other machines of the ranks' deaths in the place of a watcher that has been killed. It
 * takes up to a few seconds. Takes NULL. */
void gs_watcher_take_over(gs_watcher_backup *backup);

/* Reads what follows a GS_NOTICE_VIEW. The first one starts the watcher, which is NULL until then.
 */
void gs_watcher_read_view(gs_watcher **watcher, gs_watcher_backup *backup, int socket,
                          const gs_wait *wait);
/* These two are about the group whose view was read last, and take NULL. Without a group, no rank
 * is left out and the timeout is infinite. */
bool gs_watcher_is_left_out(const gs_watcher *watcher, int local_rank);
double gs_watcher_timeout(const gs_watcher *watcher);
/* Call this once the ranks are gone. It takes up to a few seconds to tell the other machines so,
 * and whether they had finished. Takes NULL. */
void gs_watcher_close(gs_watcher *watcher, bool has_finished);

#endif
