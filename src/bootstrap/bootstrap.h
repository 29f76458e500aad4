/* Finding a job's ranks, and connecting each of them to rank 0. */
#ifndef GRADSYNC_BOOTSTRAP_BOOTSTRAP_H
#define GRADSYNC_BOOTSTRAP_BOOTSTRAP_H

#include "base/checksum.h"
#include "base/error.h"
#include "net/net.h"

#include <math.h>
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* ---- The rendezvous -------------------------------------------------------------------------- */

/* Where the ranks of one job find rank 0, and the key that proves that they belong to the job.
 * It comes from a launcher's variables or from an id. */

/* Ranks on rank 0's machine always use a local socket. The kind says what other ranks do. */
typedef enum gs_rendezvous_kind {
    GS_RENDEZVOUS_LOCAL,      /* there are no other ranks */
    GS_RENDEZVOUS_NO_TOKEN,   /* other ranks have no secret, and are refused */
    GS_RENDEZVOUS_TCP,        /* other ranks connect to `port` on `host` or `addresses` */
    GS_RENDEZVOUS_TORCH_STORE /* other ranks read an id from the store at `host` and `port` */
} gs_rendezvous_kind;

/* Where a group with min_workers stands in its job, for `gradsync status`. */
typedef struct gs_job_place {
    uint64_t job; /* the same in all generations; 0 without min_workers */
    uint64_t generation, recoveries;
    int32_t seat, seats;
    bool is_newcomer, is_recovering;
} gs_job_place;

typedef struct gs_rendezvous {
    int rank, size;
    int local_rank; /* -1 if the launcher gives none */
    gs_rendezvous_kind kind;
    gs_digest key;
    uint16_t port;
    char host[GS_HOST_SIZE];
    const char *host_setting; /* where `host` came from, for error messages */
    const char *port_setting;
    const char
        *advice_for_absent; /* ends rank 0's message about ranks that have not joined; or NULL */
    gs_addresses addresses; /* an id has these in place of `host` */
    bool from_id;
    const int *job_ranks; /* for a part, each rank's number in the whole job; else NULL */
    gs_job_place place;
} gs_rendezvous;

/* The number by which messages name a rank. */
static inline int gs_named_rank(const gs_rendezvous *rendezvous, int rank) {
    return rendezvous->job_ranks ? rendezvous->job_ranks[rank] : rank;
}

/* The MISMATCH between the sizes that two ranks were given. */
static inline gs_failure gs_size_mismatch(int rank_a, int size_a, int rank_b, int size_b) {
    return gs_failure_of(
        GRADSYNC_ERR_MISMATCH,
        "the ranks disagree on the group's size: rank %d has %d, but rank %d has %d", rank_a,
        size_a, rank_b, size_b);
}

#define GS_TOKEN_ADVICE                                                                            \
    "a job on several machines needs GRADSYNC_TOKEN set to the same secret on every rank"

#define GS_PORT_ADVICE                                                                             \
    "if another program, such as torch.distributed, uses MASTER_PORT, set GRADSYNC_PORT to a "     \
    "free port on every rank"

/* ---- Ids ------------------------------------------------------------------------------------- */

typedef struct gs_id {
    gs_digest secret;
    uint64_t machine;
    uint16_t port; /* 0 if only this machine may join */
    gs_addresses addresses;
} gs_id;

/* Makes an id with a new secret, for a rank 0 on this machine. */
gradsync_status gs_id_generate(uint16_t port, gs_id *id);
/* Drops the addresses that do not fit. */
gradsync_id gs_id_encode(const gs_id *id);
bool gs_id_decode(const gradsync_id *bytes, gs_id *id);

/* With `this_machine_only`, nothing listens on the network. */
gradsync_status gs_id_create(bool this_machine_only, gradsync_id *id);
/* Returns the id as if it had been made with `this_machine_only`. A damaged id is left as it is. */
gradsync_id gs_id_confine(const gradsync_id *id);

gradsync_status gs_rendezvous_from_id(const gradsync_id *id, int rank, int size,
                                      gs_rendezvous *rendezvous);

/* ---- Host lists ------------------------------------------------------------------------------ */

/* Slurm's host lists, such as "gpu[008-011,15],r[1-2]n[01-04]": see NodeName in slurm.conf(5). */

typedef struct gs_hostlist {
    char first[GS_HOST_SIZE];
    bool has_others;
} gs_hostlist;

/* Returns false if the list is malformed. White space around the list is ignored. */
bool gs_hostlist_decode(const char *text, gs_hostlist *hosts);

/* Finds the first host of `list` that `other` has too. Leaves `host` alone and returns false if
 * there is none, or if either list is malformed. */
bool gs_hostlist_first_shared(const char *list, const char *other, char host[GS_HOST_SIZE]);

/* ---- Launchers ------------------------------------------------------------------------------- */

/* The launchers whose variables are read, and which of them started this process. */

typedef enum gs_launcher_kind {
    GS_LAUNCHER_OTHER,
    GS_LAUNCHER_TORCH, /* people and platforms also set these variables by hand */
    GS_LAUNCHER_SLURM
} gs_launcher_kind;

/* Apart from `name` and `size_advice`, the strings are names of variables, or NULL. */
typedef struct gs_launcher {
    const char *name; /* as in GRADSYNC_LAUNCHER */
    const char *rank, *size, *local_rank, *local_size;
    const char *job[2];      /* these tell two jobs apart */
    const char *machines;    /* holds their number */
    const char *required[2]; /* without either, the rank variable is another launcher's */
    const char *size_advice; /* set if the launcher may give no size */
    gs_launcher_kind kind;
} gs_launcher;

typedef struct gs_launch {
    const gs_launcher *launcher; /* NULL if there is none */
    int rank, size;              /* 0 and 1 without a launcher */
    int local_rank, local_size;  /* GS_UNSET if the launcher does not say */
    gs_strbuf warning;           /* a sign of a launcher that was not followed, or empty */
} gs_launch;

enum {
    GS_UNSET = -1
};

/* After an error, `size` is still the most processes that any launcher has shown. */
gradsync_status gs_launch_find(gs_launch *launch);

/* These two accept NULL as the name of a variable that is not set. */
bool gs_variable_is_set(const char *name);
/* Sets `number` to GS_UNSET if the variable is not set. */
gradsync_status gs_variable_number(const char *name, int lowest, int highest, int *number);
/* The error for a variable that is `missing` from the set that `present` belongs to. */
gradsync_status gs_variable_missing(const char *missing, const char *present);

/* ---- The environment ------------------------------------------------------------------------- */

/* The rendezvous that a launcher's environment variables describe. */

/* Without a launcher, the size is 1. Logs a warning of any launcher that is not followed. */
gradsync_status gs_rendezvous_from_env(gs_rendezvous *rendezvous);
/* Of the launcher's whole job. Where the variables do not say, `ranks_here` decides: the size of a
 * group that is on this machine and will stay there, or else 0. */
bool gs_job_has_one_machine(int ranks_here);

/* ---- Replacements ---------------------------------------------------------------------------- */

/* What a process knows of how it was started, and what it tells `gradsync run`. */

/* A switch that users set for a process that replaces a lost rank. `gradsync run` sets one of the
 * two words instead, according to whether any of its ranks has been in the job. */
#define GS_REPLACEMENT_VARIABLE "GRADSYNC_REPLACEMENT"
#define GS_REPLACES_MEMBER "member"
#define GS_REPLACES_STARTER "starter"

/* "NAME:LOCAL_RANK", where NAME is that of the local socket on which `gradsync run` takes notices.
 */
#define GS_SUPERVISOR_VARIABLE "GRADSYNC_SUPERVISOR"

/* The struct has no padding. */
typedef struct gs_origin {
    uint64_t launch;               /* the name of its `gradsync run`, or 0 */
    uint64_t command, environment; /* digests of what it was started with */
    int32_t local_rank;            /* under that `gradsync run` */
    uint16_t is_restart;
    uint16_t is_declared; /* the user has said that it belongs to the running job */
} gs_origin;

gs_origin gs_origin_of_process(void);

/* Whether this process stands in for one that was in a running job, and has not joined since. */
bool gs_is_restart(void);

typedef enum gs_notice_kind {
    /* From a rank. */
    GS_NOTICE_MEMBER, /* it is in the job */
    GS_NOTICE_VIEW, /* it has found the job, or a new generation; what the watcher needs follows */
    /* From the watcher. */
    GS_NOTICE_AWAITED,  /* the process is frozen, and the job waits for it */
    GS_NOTICE_LEFT_OUT, /* the process is frozen, and the job has gone on without it */
    GS_NOTICE_MISSED,   /* the process has left, and the job goes on or waits for another */
    GS_NOTICE_FINISHED, /* the job has finished on the other machines */
    GS_NOTICE_SILENT    /* the process is a member, and has not answered the latest question */
} gs_notice_kind;

/* A connection to `gradsync run` carries one of these. */
typedef struct gs_notice {
    int32_t kind, local_rank, pid;
} gs_notice;

/* Never blocks. Returns the connection, which the caller closes, or -1. */
int gs_notice_send(uint64_t launch, gs_notice notice);

/* These never block. The first is for a process that has made a group with min_workers as one of
 * its founders, and the second for one whose recovery has succeeded. */
void gs_founder_has_joined(void);
void gs_replacement_has_joined(void);

/* ---- The handshake --------------------------------------------------------------------------- */

/* The start of a connection: rank 0 sends a challenge, the rank a hello, and rank 0 an answer. Each
 * side proves that it has the key by an HMAC over the other's nonce. The rank proves it first, so
 * that a process without the key learns nothing from rank 0. */

typedef struct gs_identity {
    int32_t rank, size, pid, unused;
    uint64_t machine;
    char host[GS_HOSTNAME_SIZE];
} gs_identity;

/* A socket that has completed the handshake, and the rank at its other end. */
typedef struct gs_connection {
    int socket;
    bool is_local;
    pid_t pid; /* the other end's id in this process's PID namespace, or 0 */
    gs_identity identity;
} gs_connection;

typedef struct gs_challenge {
    char name[8];
    uint64_t protocol;
    gs_digest nonce;
} gs_challenge;

typedef struct gs_hello {
    gs_challenge challenge;
    gs_digest nonce;
    gs_identity identity;
    gs_digest proof;
} gs_hello;

/* An answer of all zeros rejects the rank. */
typedef struct gs_answer {
    gs_digest nonce;
    gs_identity identity;
    gs_digest proof;
} gs_answer;

gs_identity gs_identity_of(const gs_rendezvous *rendezvous);
/* Names the local socket of the job with this key. */
uint64_t gs_local_name(const gs_digest *key, uint64_t machine);
/* The key for an id that came through torchrun's store; it also depends on any GRADSYNC_TOKEN. */
gs_digest gs_torch_store_key(const gs_rendezvous *rendezvous, const gs_digest *secret);

gradsync_status gs_challenge_generate(gs_challenge *challenge);
typedef enum gs_hello_kind {
    GS_HELLO_GARBLED,
    GS_HELLO_WRONG_KEY,
    GS_HELLO_GOOD
} gs_hello_kind;
gs_hello_kind gs_hello_check(const gs_hello *hello, const gs_challenge *sent, const gs_digest *key);
gs_answer gs_answer_make(const gs_hello *hello, const gs_identity *self, const gs_digest *key);

/* Runs the connecting rank's side. Returns 0, or an errno value: EKEYREJECTED for the wrong key,
 * EPROTO for a service that is not gradsync, EPROTONOSUPPORT for another version of gradsync. */
int gs_handshake(int socket, const gs_digest *key, const gs_identity *self,
                 const gs_wait *for_challenge, const gs_wait *wait, gs_identity *rank0);

/* ---- Connecting ------------------------------------------------------------------------------ */

/* Connecting to rank 0 or to torchrun's store. Either may start late, at any of several
 * addresses. */

/* Retries until the handshake succeeds, this rank is rejected, or the wait is over. */
gradsync_status gs_connect_to_rank0(const gs_rendezvous *rendezvous, gs_wait *wait,
                                    gs_connection *rank0);
/* Tries the local socket once. Returns 0 or an errno value, EPERM if another user holds the
 * socket. */
int gs_connect_to_local_rank0(const gs_rendezvous *rendezvous, const gs_identity *self,
                              const gs_wait *wait, gs_connection *rank0);
/* Writes rank 0's id to torchrun's store, retrying until the wait is over. */
gradsync_status gs_publish_id(const gs_rendezvous *rendezvous, const gs_id *id, gs_wait *wait);

/* ---- The roster ------------------------------------------------------------------------------ */

/* Rank 0's list of a group's ranks, and of the machines that they run on. */

typedef struct gs_roster_entry {
    gs_identity identity; /* also set for a process that was refused */
    bool has_joined;
    int local_rank; /* the position among its machine's ranks */
} gs_roster_entry;

typedef struct gs_roster {
    int size, machines;
    gs_roster_entry *ranks;
} gs_roster;

/* ---- Accepting ranks ------------------------------------------------------------------------- */

/* Rank 0's part in joining: it listens until every rank has connected, and no longer. */

/* Takes over each connection as it arrives, so that a rank which dies or times out while others are
 * still joining is reported to all. The functions run on the joining thread. */
typedef struct gs_connection_owner {
    void *context;
    /* Runs once this process is known to be the job's only rank 0. If it fails, or is never run,
     * only `has_failed`, `fail` and `refuse` follow. */
    gradsync_status (*start)(void *context);
    /* Takes the socket, even if it fails. */
    gradsync_status (*attach)(void *context, const gs_connection *connection);
    /* Gives the group's failure, a timeout included, and sets the last error to its text. */
    gradsync_status (*keep_waiting)(void *context);
    bool (*has_failed)(void *context);
    /* Reports a failure to the attached ranks. Returns the group's first, which may be another. */
    gs_failure (*fail)(void *context, const gs_failure *failure);
    /* Sends the failure to a rank that will not be attached, and closes its socket. */
    void (*refuse)(int socket, const gs_failure *failure);
} gs_connection_owner;

/* On success, every rank is attached and the caller frees the roster's `ranks`. Failures are
 * logged. */
gradsync_status gs_accept_ranks(const gs_rendezvous *rendezvous, gs_wait *wait,
                                const gs_connection_owner *owner, gs_roster *roster);

#endif
