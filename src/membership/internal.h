/* What the files of the membership protocol share. */
#ifndef GRADSYNC_MEMBERSHIP_INTERNAL_H
#define GRADSYNC_MEMBERSHIP_INTERNAL_H

#include "base/checksum.h"
#include "base/error.h"
#include "base/system.h"
#include "membership/membership.h"
#include "net/net.h"

#include <limits.h>
#include <poll.h>
#include <stdatomic.h>

/* ---- Messages -------------------------------------------------------------------------------- */

/* The membership protocol's messages. A connection carries one request and its reply, each signed
 * with the job's key. Whoever lacks the key gets no reply. */

typedef enum gs_paxos_kind {
    GS_PAXOS_POLL,
    GS_PAXOS_PREPARE, /* with the view that the sender would propose */
    GS_PAXOS_ACCEPT,  /* with the view that it does propose */
    GS_PAXOS_LEARN,   /* with a view that has been decided */
    GS_PAXOS_RESERVE, /* asks a proposal's rank 0 for a port, which comes as the reply's ballot */
    GS_PAXOS_DIED,    /* says that its sender, for whom a launcher may speak, never votes again */
    /* Replies. */
    GS_PAXOS_STATUS, /* with the view, if the asker's is older */
    GS_PAXOS_AGREED, /* to PREPARE with the view accepted before, if any; or to ACCEPT */
    GS_PAXOS_DIFFERS /* with the job's description, since the newcomer's is another */
} gs_paxos_kind;

enum {
    GS_HAS_WITNESS = 1,
    GS_APPLIES = 2,     /* nothing shows that the sender belongs to another job */
    GS_HAS_RIVAL = 4,   /* another job's process has lately claimed the sender's seat */
    GS_HAS_FINISHED = 8 /* from a launcher, in the place of a rank that has exited with 0 */
};

/* The struct has no padding. Like the handshake's, it is sent as raw bytes. */
typedef struct gs_paxos_header {
    uint32_t protocol, kind;
    uint64_t nonce;  /* a reply repeats the request's */
    uint64_t target; /* the incarnation that a request is for, so that it cannot be replayed */
    gs_node sender;
    uint32_t presence; /* the sender's: BUSY, READY or DEAD */
    int32_t seats, min_workers;
    uint32_t payload_bytes, flags, unused;
    uint64_t job, generation; /* of the sender's view; job is 0 if it has none */
    uint64_t description;     /* a digest of the sender's tensors and options, or 0 */
    uint64_t ballot;          /* in a reply: that of the accepted view, or else the promised one */
    gs_digest payload_digest, proof;
} gs_paxos_header;

typedef struct gs_paxos_message {
    gs_paxos_header header;
    void *payload;
    size_t moved; /* bytes sent or received so far */
} gs_paxos_message;

enum {
    GS_MAX_PAYLOAD = 16 << 20
};

void gs_paxos_set_payload(gs_paxos_message *message, void *payload, size_t bytes);
void gs_paxos_sign(gs_paxos_message *message, const gs_digest *key);

/* These two move what the socket allows. They return 0 when the message is complete, EAGAIN, or
 * another errno value. */
int gs_paxos_send(int socket, gs_paxos_message *message);
/* The caller frees the payload. Gives the sender the address that it has on this connection. */
int gs_paxos_receive(int socket, const gs_digest *key, gs_paxos_message *message);

/* The payload as a view, or NULL. Members on the sender's machine get the sender's address. */
const gs_view *gs_paxos_view(gs_paxos_message *message, int seats);

/* ---- The agent ------------------------------------------------------------------------------- */

/* One process's part in the membership protocol, which its threads share. */

enum {
    GS_SLOTS_PER_SEAT = 4
};

typedef struct gs_applicant {
    gs_node process;       /* its incarnation is 0 if nobody has applied for the seat */
    uint64_t announced;    /* the incarnation for which the group has been given JOINED */
    int announcements;     /* how often, at most once in a generation */
    uint64_t announced_in; /* the last of those generations */
    uint64_t dead;         /* the seat's latest incarnation of whose death word has come */
} gs_applicant;

struct gs_agent {
    /* Constant once the threads run. */
    gs_rendezvous rendezvous; /* `rank` is the seat, and `size` the number of seats */
    gs_agent_owner owner;
    gs_digest key;
    int min_workers, index;
    bool uses_network;
    char witness[PATH_MAX]; /* an absolute path, or empty */
    uint64_t machine;
    pid_t pid;
    int local_listener, network_listener, inbox, wake;
    pthread_t server, inviter;
    bool has_server, has_inviter;
    atomic_bool must_stop;

    pthread_mutex_t lock; /* guards all that follows */
    pthread_cond_t changed;
    gs_node self;
    gs_presence presence;
    gs_view *view;        /* the latest that is known to be decided */
    uint64_t entered;     /* 1 + the generation that the owner was last given */
    int local_rank;       /* -1 until it is known */
    bool was_excluded;    /* an earlier incarnation was a member */
    bool takes_newcomers; /* the group is in use */
    bool coordinates;
    bool has_state; /* as gs_agent_regroup() was told; only its caller uses this */
    bool has_found_job;
    double found_at;
    uint64_t ended_job, ended_generation; /* of a view whose members it has found to be gone */
    double rival_until;                   /* when GS_HAS_RIVAL ends */
    uint32_t flags;                       /* all others that its messages have */
    gs_node displaced; /* before there is a job: an applicant whose seat another has claimed */
    uint64_t promised, accepted_ballot; /* ballots for the view after this one */
    gs_view *accepted;
    gs_applicant *applicants; /* by seat */
    char *description;
    uint64_t description_digest;
};

/* Gives an agent that can ask, but has no identity or key yet, and does not listen. */
gradsync_status gs_agent_create(const gs_rendezvous *rendezvous, int min_workers, gs_agent **agent);
gradsync_status gs_agent_serve(gs_agent *agent);

/* The name of a process's listening socket, or of its inbox. */
uint64_t gs_agent_local_name(const gs_agent *agent, int seat, int slot, bool inbox);
/* The port on which a seat's holder listens if it is free. */
uint16_t gs_agent_port_of(const gs_agent *agent, int seat);

/* The rest need the lock. */

static inline int gs_agent_rank(const gs_agent *agent) {
    return gs_view_find(agent->view, agent->self.incarnation);
}

/* Starts a message with what this process is and knows. */
gs_paxos_message gs_agent_message(const gs_agent *agent, gs_paxos_kind kind);
/* Takes over a decided view, unless it is old or another job's. */
void gs_agent_learn(gs_agent *agent, const gs_view *view, gs_presence of_sender);
/* Ends this incarnation, and starts one that is no member. */
void gs_agent_exclude_self(gs_agent *agent);

/* ---- Requests -------------------------------------------------------------------------------- */

/* Sending one request to many processes at once, and collecting their replies. */

typedef struct gs_question {
    gs_node to; /* without an incarnation, whoever listens there */
    gs_paxos_message request, reply;
    int error; /* 0 if there is a reply, or else an errno value */
} gs_question;

/* A list of questions, which is used again and again by one thread. */
typedef struct gs_round {
    gs_agent *agent;
    const gs_wait *wait;
    gs_question *questions;
    struct pollfd *sockets;
    int count, capacity;
} gs_round;

gradsync_status gs_round_create(gs_agent *agent, const gs_wait *wait, gs_round *round);
void gs_round_destroy(gs_round *round);
void gs_round_clear(gs_round *round);
/* Ignores the process if the list is full. */
void gs_round_add(gs_round *round, const gs_node *process);

/* Call these without the lock. */
/* Waits for the replies, for a limited time, and learns any newer view that they hold. `view` is
 * the payload, or NULL. Unless it tells a view, it gives up as soon as a newer one is known. */
void gs_round_ask(gs_round *round, gs_paxos_kind kind, uint64_t ballot, gs_view *view);
/* After a poll: passes the view on to those whose replies show that they lack it. */
void gs_round_update_stale(gs_round *round, gs_view *view);

/* What the reply, or its absence, says of the member that was asked. */
gs_presence gs_question_presence(const gs_question *question, const gs_view *view);

/* ---- Fences ---------------------------------------------------------------------------------- */

/* Fencing the members on this machine that a proposal leaves out. Each process has an inbox, a
 * datagram socket, which takes a fence even while the process is stopped. A process reads its inbox
 * after it has fenced others and before it votes, so of two that fence each other, at most one
 * votes. */

/* Excludes this process if it has been fenced. It needs the lock. */
void gs_fence_read_inbox(gs_agent *agent);

/* ---- The acceptor ---------------------------------------------------------------------------- */

/* The thread that answers POLL, PREPARE, ACCEPT and LEARN. It also records newcomers' requests to
 * join, and sleeps while nobody asks. */

/* Runs until the agent's `must_stop` is set and its `wake` is written. */
void *gs_server_run(void *agent);

/* ---- Finding the job ------------------------------------------------------------------------- */

/* How a process that starts finds its job, and how a job finds a process that cannot. */

/* Starts zeroed. */
typedef struct gs_search {
    gs_resolver resolver;
    int next; /* the next of the places to try besides seat 0 */
    bool has_reached_seat0;
    struct gs_errand *reading; /* of the witness's record, while it is under way */
    struct gs_errand *record;  /* the latest reading that has ended */
    double next_reading_at;
} gs_search;

/* Polls seat 0 and other places where a member might listen, so as to learn its view. */
gradsync_status gs_search_once(gs_search *search, gs_round *round);
void gs_search_end(gs_search *search);

/* A thread's function. A replacement on a machine where no member is left has no address to ask,
 * so the job polls the free seats' last addresses. Takes the agent. */
void *gs_invite_newcomers(void *argument);

/* ---- Elections ------------------------------------------------------------------------------- */

/* A shorter timeout would end before a stopped rank could be told from a slow one. */
#define GS_SHORTEST_REGROUPING_S 2.0

/* One wait for a new generation, as the waiting thread sees it. */

typedef struct gs_election {
    gs_agent *agent;
    gs_round round;
    gs_search search;
    gs_wait wait;
    /* Copies of the agent's, which may change at any time. */
    gs_view *view;
    gs_node self;
    int rank; /* in `view`, or -1 */
    /* By rank in `view`. */
    gs_presence *presence;
    double *heard_at;
    bool *was_ready;
    double view_since; /* for a newcomer: when the view last seemed to have members */
    double put_off_at; /* for a newcomer: when a member last answered that it was busy */
    gs_view *proposal;
    uint64_t ballot;       /* the highest that has been seen */
    double pause_s;        /* before the next attempt */
    gs_strbuf obstacle;    /* completes "waiting for" */
    double next_poll_at;   /* a follower asks nobody before this time */
    struct gs_errand *tie; /* the request to the witness to break this view's tie */
} gs_election;

/* One try to get further. An error ends the election. */
typedef gradsync_status gs_attempt(gs_election *election);

/* Repeats `attempt` until this process is in a new generation, or with `any_view` has found its
 * job. */
gradsync_status gs_election_hold(gs_agent *agent, gs_wait wait, gs_attempt *attempt, bool any_view,
                                 gs_place *place);

/* Polls these ranks, and updates their presence. The replies stay in the round. */
void gs_election_poll(gs_election *election, int first, int end);
/* Appends to the proposal the applicants for its free seats that still answer and are ready. */
void gs_election_add_applicants(gs_election *election);
/* Numbers the proposal's members, and gives it what its control channel needs. Its nonce stays 0 if
 * its rank 0 does not answer. */
gradsync_status gs_election_complete_proposal(gs_election *election);
/* Tells its members, and this process, that the proposal is decided. */
void gs_election_announce(gs_election *election);
/* Whether the agent has learnt a newer view, or been excluded, during this attempt. */
bool gs_election_is_outdated(const gs_election *election);

/* ---- Applying to join ------------------------------------------------------------------------ */

/* A process that is no member asks the job to let it in. */

/* Its first contact, on finding the job. Fails if it was not started like its seat's last holder.
 */
gradsync_status gs_introduce(gs_election *election, bool *is_running);
/* Fails if this process differs from the job, if its seat is taken, or if the job has ended. */
gradsync_status gs_apply(gs_election *election);

/* ---- The witness ----------------------------------------------------------------------------- */

/* A directory that all machines share. It breaks ties, and says where the job's members are.
 * Storage may hang, so each use of it is an errand, which runs as a task. */

typedef struct gs_errand gs_errand;

/* Takes NULL. */
void gs_errand_release(gs_errand *errand);

/* Sets the agent's `witness` from the environment. */
gradsync_status gs_witness_choose(gs_agent *agent);
/* These two wait. The first makes the directory of the proposed job, and the second requires that
 * this machine sees that of the job which it has founded with others. */
gradsync_status gs_witness_open_job(gs_election *election);
gradsync_status gs_witness_check_shared(gs_election *election);
/* Starts to record where the view's members are, and does not wait. */
void gs_witness_record(const gs_agent *agent, const gs_view *view);
/* Adds the members of the latest record that has been read, which may be an earlier job's. */
gradsync_status gs_witness_add_members(gs_search *search, gs_round *round);
/* Asks for the tie to be broken in favour of the proposal. If it is not, or not yet, the election's
 * obstacle says why. */
gradsync_status gs_witness_break_tie(gs_election *election, bool *is_won);

/* ---- The watcher ----------------------------------------------------------------------------- */

/* Gives the view to this process's `gradsync run`, if it has one. It needs the lock, and never
 * blocks. */
void gs_watcher_send_view(const gs_election *election);

#endif
