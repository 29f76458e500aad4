/* What passes between a rank and the hub on rank 0, and when. */
#ifndef GRADSYNC_CONTROL_PROTOCOL_H
#define GRADSYNC_CONTROL_PROTOCOL_H

#include "base/call.h"
#include "base/error.h"
#include "base/portable.h"
#include "bootstrap/bootstrap.h"
#include "control/status.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

/* ---- Intervals ------------------------------------------------------------------------------- */

/* The control channel's own intervals, in seconds. */

/* A rank that has not answered a status poll after this long counts as stopped or cut off. */
#define GS_STATUS_POLL_S 0.5
/* Rank 0 counts as stopped or cut off if its reply takes this long, which allows for a status
 * poll. */
#define GS_HUB_REPLY_S 0.95
/* How long a group that is being destroyed waits for its last messages to be delivered. */
#define GS_DISCONNECT_S 1.0
/* What a teardown waits once a related group has waited in vain, and for how long that holds. */
#define GS_OVERDUE_TEARDOWN_S 0.05
#define GS_OVERDUE_LASTS_S 2.0
/* How long a wait may make no progress after a rank has exited without destroying its group. */
#define GS_AFTER_EXIT_S 2.0
/* An idle rank sends a report this often, so that firewalls keep its connection open. */
#define GS_HEARTBEAT_S 15.0

/* A tick is the interval at which a rank reports its calls, if they have changed. */
static inline double gs_tick_s(int ranks) {
    return ranks <= 128 ? 0.1 : 0.25;
}

/* ---- Messages -------------------------------------------------------------------------------- */

/* The messages between a rank and the hub on rank 0, after the handshake. Calls count from 1. */

enum {
    GS_CHUNK_SIZE = 4096,
    GS_CALLS_PER_MESSAGE = GS_CHUNK_SIZE / sizeof(gs_call),
    GS_SUMMARIES_PER_MESSAGE = GS_CHUNK_SIZE / sizeof(gs_rank_summary)
};

typedef enum gs_message_kind {
    /* To the hub. */
    GS_MESSAGE_REPORT,
    GS_MESSAGE_ARRIVAL,
    GS_MESSAGE_PROPOSAL,
    /* From the hub. */
    GS_MESSAGE_WELCOME,
    GS_MESSAGE_HUB_STATUS,
    GS_MESSAGE_CHUNK,       /* part of a broadcast, or empty with a descriptor attached */
    GS_MESSAGE_FINAL_CALLS, /* rank 0's last calls, sent when it leaves */
    GS_MESSAGE_AWAITED,     /* text that names the awaited ranks */
    GS_MESSAGE_FAILURE,
    GS_MESSAGE_SUMMARIES, /* part of the answer to `gradsync status` */
    GS_MESSAGE_KINDS
} gs_message_kind;

/* Consecutive calls from number `first` on, with the hash of all calls before them. */
typedef struct gs_calls {
    uint64_t first, hash_before;
    gs_call items[GS_CALLS_PER_MESSAGE];
} gs_calls;

enum {
    GS_REPORT_LEFT = 1,
    GS_REPORT_EXITED = 2,  /* the rank left through exit(), perhaps with work in flight */
    GS_REPORT_CLOSING = 4, /* the hub may close the link once it has compared all calls */
    GS_REPORT_NOTIFIED = 8 /* the rank has run its failure callback */
};

typedef struct gs_rank_status {
    gs_position position;
    uint64_t wanted;      /* the rank waits until all ranks agree on this many calls */
    uint64_t status_poll; /* the number of the latest poll that the rank has seen */
    uint64_t queries;     /* how often the rank has asked which ranks are awaited */
    uint64_t requests;    /* how often `gradsync status` has asked it for all ranks' summaries */
    uint64_t flags;
    gs_activity activity;
} gs_rank_status;

/* The summaries of consecutive ranks, from `first` on. */
typedef struct gs_summaries {
    uint64_t request, first;
    gs_rank_summary items[GS_SUMMARIES_PER_MESSAGE];
} gs_summaries;

typedef enum gs_setup_kind {
    GS_SETUP_BARRIER,
    GS_SETUP_BROADCAST,
    GS_SETUP_GATHER,
    GS_SETUP_DESCRIPTOR,
    GS_SETUP_KINDS
} gs_setup_kind;

/* Announces that a rank has reached a set-up collective. */
typedef struct gs_arrival {
    uint64_t serial, kind, size;
    char gathered[GS_CHUNK_SIZE];
} gs_arrival;

enum {
    GS_HUB_ALL_NOTIFIED = 1,
    GS_HUB_LEFT = 2
};

/* The hub's view of the group, as far as it concerns one rank. Each one replaces the one before. */
typedef struct gs_hub_status {
    uint64_t agreed;      /* all ranks have made this many calls, and the same ones */
    uint64_t wanted;      /* a rank waits for this many calls, so others report promptly */
    uint64_t fetch_from;  /* if not 0, the hub asks for the calls from this one on */
    uint64_t status_poll; /* the number of the latest poll; a new number asks for a report */
    uint64_t released;    /* this many set-up collectives are complete for the rank */
    gs_position hub;      /* rank 0's own position */
    gs_call exited_after; /* the last call of `exited_rank` */
    int32_t exited_rank;  /* a rank that left through exit(), or -1 */
    uint32_t flags;
} gs_hub_status;

typedef struct gs_failure_message {
    uint32_t status;
    uint32_t append_awaited; /* the hub is to append the awaited ranks to the text */
    char text[GS_MESSAGE_SIZE];
} gs_failure_message;

/* Only `size` bytes of the body are sent, so an array at its end may be cut short. */
typedef struct gs_message {
    uint32_t kind, size;
    union {
        struct {
            gs_rank_status status;
            gs_calls calls;
        } report;
        gs_arrival arrival;
        gs_failure_message failure;
        struct {
            int32_t local_rank, machines;
            uint64_t group; /* as on the status page */
        } welcome;
        gs_hub_status hub_status;
        gs_calls calls;
        gs_summaries summaries;
        char chunk[GS_CHUNK_SIZE];
        char awaited[GS_MESSAGE_SIZE];
    };
} gs_message;

#define GS_MESSAGE_HEADER offsetof(gs_message, chunk)

/* Sets the kind and the size, for an array of `items` at the body's end. */
void gs_message_set_header(gs_message *message, gs_message_kind kind, size_t items);
size_t gs_message_items(const gs_message *message);
void gs_message_of_failure(gs_message *message, gs_message_kind kind, const gs_failure *failure,
                           bool append_awaited);

/* Returns the number of bytes used, 0 if more are needed, or -1 if they are not a valid message. */
ptrdiff_t gs_message_decode(const void *bytes, size_t size, gs_message *message);

/* Whether a rank at `position` has begun a call, set-up collective or transfer that comes after
 * `end`. */
bool gs_is_beyond(const gs_position *position, const gs_position *end);
/* Whether anything but the position and the activity has changed. */
bool gs_rank_status_needs_reply(const gs_rank_status *now, const gs_rank_status *before);

/* ---- The history of calls -------------------------------------------------------------------- */

/* A ring of a rank's latest calls, to which one thread appends. A call is overwritten only after
 * all ranks agree on a later one, so other threads may read from the agreed call on without a
 * lock. */

enum {
    GS_HISTORY_CALLS = 32768
};

typedef struct gs_history_entry {
    gs_call call;
    uint64_t hash; /* of this call and all before it */
} gs_history_entry;

/* A zeroed history holds call 0, which stands for joining the group. */
typedef struct gs_history {
    _Atomic uint64_t count;
    gs_history_entry entries[GS_HISTORY_CALLS];
} gs_history;

static inline const gs_history_entry *gs_history_at(const gs_history *history, uint64_t index) {
    return &history->entries[index % GS_HISTORY_CALLS];
}

static inline void gs_history_put(gs_history *history, uint64_t index, const gs_call *call,
                                  uint64_t hash) {
    history->entries[index % GS_HISTORY_CALLS] = (gs_history_entry){*call, hash};
    atomic_store_explicit(&history->count, index, memory_order_release);
}

/* Copies the calls after `before`, up to `last` or as many as fit. Returns their number. */
static inline size_t gs_history_copy(const gs_history *history, uint64_t before, uint64_t last,
                                     gs_calls *calls) {
    size_t count = gs_min(last - before, GS_CALLS_PER_MESSAGE);
    calls->first = before + 1;
    calls->hash_before = gs_history_at(history, before)->hash;
    for (size_t i = 0; i < count; i++)
        calls->items[i] = gs_history_at(history, calls->first + i)->call;
    return count;
}

static inline bool gs_same_call(const gs_call *a, const gs_call *b) {
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): calls are defined to compare so */
    return memcmp(a, b, sizeof *a) == 0;
}

/* ---- Links ----------------------------------------------------------------------------------- */

/* Sends and receives one connection's messages, without blocking or allocating. A link holds one
 * outgoing message, and its owner composes the next only when that one is sent, so no queue builds
 * up for a stopped peer. */

typedef struct gs_link {
    bool is_open, is_local;
    bool awaits_room, cannot_send;
    int socket, epoll;
    int process; /* a pidfd or -1; signals the peer's death even if a child holds its socket */
    uint64_t tag;
    int attached; /* a descriptor that goes with the outgoing message, or -1 */
    int received; /* a descriptor that has been received, or -1 */
    size_t in_size, out_size, out_sent;
    char in[sizeof(gs_message)];
    gs_message out;
} gs_link;

/* An event's data is the link's tag, with this bit if the peer's process has ended. */
#define GS_LINK_PROCESS_ENDED (UINT64_C(1) << 63)

/* Takes the socket, even if it fails. */
gradsync_status gs_link_open(gs_link *link, const gs_connection *connection, int epoll,
                             uint64_t tag);
void gs_link_close(gs_link *link);

/* Sends what the socket accepts. Returns true if `out` is then free for the next message. */
bool gs_link_flush(gs_link *link);
/* Queues `out`, with a descriptor or -1. */
void gs_link_post(gs_link *link, int descriptor);

typedef enum gs_link_result {
    GS_LINK_MESSAGE,
    GS_LINK_EMPTY,
    GS_LINK_ENDED,
    GS_LINK_GARBLED
} gs_link_result;
gs_link_result gs_link_read(gs_link *link, gs_message *message);
/* Hands over the descriptor that came with the last message, or -1. */
int gs_link_take_descriptor(gs_link *link);

/* Sends a failure over a socket that never became a link, without waiting, and closes the
 * socket. */
void gs_link_refuse(int socket, gs_message_kind kind, const gs_failure *failure);

#endif
