/* Snapshots: training state that is kept in the ranks' host memory.
 *
 * A rank's *part* of a snapshot is its copy of the unsharded tensors, followed by its shards. With
 * min_workers another rank keeps a *copy* of those shards. Whoever needs bytes fetches them from
 * the server of a rank that has them, in pieces with a CRC-32, and fetches a damaged piece again.
 *
 * A connection proves a key that is new in each generation. A take's id is derived from that key,
 * and every request names it, so takes are never mixed. After a recovery the ranks choose the
 * latest snapshot of which they have every shard, and prefer one that no rank knows to lack a copy.
 * They cut it anew into their other slot, so the old one stays until the new one is whole. */
#ifndef GRADSYNC_CORE_SNAPSHOT_SNAPSHOT_H
#define GRADSYNC_CORE_SNAPSHOT_SNAPSHOT_H

#include "base/system.h"
#include "core/group/group.h"

typedef struct gs_snapshots gs_snapshots;

/* ---- Tables ---------------------------------------------------------------------------------- */

/* A snapshot's own list of its tensors, and where they lie in a part. Every shard has the room of
 * rank 0's, so all parts of a snapshot look alike. It starts zeroed. */
typedef struct gs_table {
    char *encoded; /* all but the addresses, as it is sent to a newcomer */
    size_t encoded_bytes;
    gs_tensor_list tensors; /* names and shapes are in `encoded` */
    size_t *offsets;        /* by id */
    int ranks;
    int parts_with_shards; /* the later ranks' shards are all empty */
    size_t unsharded_bytes, shards_at, shard_bytes;
} gs_table;

/* These replace the table's content. Free it even if they fail. */
gradsync_status gs_table_make(gs_table *table, const gs_tensor_list *tensors, int ranks);
gradsync_status gs_table_decode(gs_table *table, const char *encoded, size_t bytes, int ranks);
void gs_table_free(gs_table *table);
/* Whether the two are alike in all but their addresses. */
bool gs_tensors_match(const gradsync_tensor *a, const gradsync_tensor *b);

/* Consecutive bytes of one part. */
typedef struct gs_extract {
    uint64_t snapshot;
    uint64_t part, at, bytes;
} gs_extract;

/* Finds byte `at` of a whole tensor, and at most `bytes` from there. Leaves `snapshot` 0. */
gs_extract gs_table_locate(const gs_table *table, size_t id, size_t at, size_t bytes);

/* ---- Slots ----------------------------------------------------------------------------------- */

/* What a rank holds of one snapshot. The server reads a slot only while `id` is the one that it was
 * asked for, and a slot changes only when the ranks have agreed that none will ask for it. */
typedef struct gs_slot {
    _Atomic uint64_t id; /* 0 while it is empty */
    uint64_t sequence;   /* is higher for a later snapshot */
    uint64_t connection; /* the one whose ranks it is laid out for; 0 if it is not ready for use */
    gs_table table;
    int part;       /* this rank's number at that time */
    gs_pinned *own; /* the mark of the copy into it, and then the part */
    gs_pages copies;
    int *copied_parts, num_copies;
    /* The copier sets these. */
    atomic_bool is_filled;
    atomic_int arrived_copies;
    uint64_t unsharded_checksum;
    uint64_t digest; /* of the part; never 0 */
} gs_slot;

enum {
    GS_MARK_BYTES = 256
};

static inline _Atomic uint64_t *gs_slot_mark(const gs_slot *slot) {
    return (_Atomic uint64_t *)slot->own->data;
}

static inline char *gs_slot_part(const gs_slot *slot) {
    return slot->own->data + GS_MARK_BYTES;
}

static inline bool gs_slot_is_complete(const gs_slot *slot) {
    return slot->is_filled && slot->arrived_copies == slot->num_copies;
}

/* Collective. Makes the slots, whose tables are set and which are empty, ready for the present
 * ranks. If a machine lacks the memory, it is ARGUMENT on all ranks. */
gradsync_status gs_slots_reserve(gs_snapshots *self, gs_slot *const *slots, int count,
                                 gradsync_stream stream);
/* NULL unless the slot has all of these bytes by now, and there are some. */
const char *gs_slot_find(const gs_slot *slot, const gs_extract *extract);
void gs_slot_free(gs_backend *backend, gs_slot *slot);

/* ---- Fetching -------------------------------------------------------------------------------- */

enum {
    GS_MAX_EXTRACT_BYTES = 1 << 20
};

typedef enum gs_save_stage {
    GS_SAVE_CREATING,
    GS_SAVE_READING,
    GS_SAVE_SYNCING,
    GS_SAVE_ENDED
} gs_save_stage;

/* A request is a gs_extract, which may be empty. The bytes follow this answer, if they are there. A
 * server answers only while its group works. */
typedef struct gs_reply {
    uint32_t has_bytes, save_stage;
    uint32_t save_progress;
    uint32_t checksum; /* of the request, the fields above and the bytes */
} gs_reply;

uint32_t gs_reply_checksum(const gs_extract *request, const gs_reply *reply, const char *bytes);

/* Where a generation's servers are. */
typedef struct gs_servers {
    gs_digest key;
    gs_identity own;
    gradsync_id *of; /* by rank; they hold no secret */
} gs_servers;

uint64_t gs_server_name(const gs_servers *servers, int rank);

/* One thread's connections. A wait has no deadline, since the program's own waits have. */
typedef struct gs_client {
    gs_servers servers;
    int *sockets; /* by rank */
    gs_interrupt stop;
    /* Any thread may read these. */
    _Atomic uint32_t progress;
    atomic_int failing_rank, error; /* of the last attempt, whose errno value is 0 if it worked */
} gs_client;

/* Close it even if this fails. */
gradsync_status gs_client_open(gs_client *client, const gs_servers *servers, gs_interrupt stop);
void gs_client_close(gs_client *client);
/* Makes one attempt, and returns 0 or an errno value. */
int gs_client_ask(gs_client *client, int rank, const gs_extract *request, const gs_wait *wait,
                  gs_reply *reply, char *bytes);
/* Tries until the bytes are there, however many. Returns false if it was stopped first. */
bool gs_client_fetch(gs_client *client, int rank, gs_extract extract, char *bytes);

/* ---- The server ------------------------------------------------------------------------------ */

typedef struct gs_server gs_server;

/* Listens on the network only if the group spans machines. Close it even if this fails. */
gradsync_status gs_server_open(gs_snapshots *snapshots, gs_server **server, uint16_t *port);
/* After the snapshots' `is_stopping` is set. Takes NULL. */
void gs_server_close(gs_server *server);

/* ---- The survey ------------------------------------------------------------------------------ */

/* Which snapshot the ranks go back to, and who holds its parts. */

typedef enum gs_finding {
    GS_NO_SNAPSHOT,
    GS_LOST_SNAPSHOT,
    GS_FOUND_SNAPSHOT
} gs_finding;

typedef struct gs_survey {
    gs_finding finding;
    uint64_t id, unsharded_checksum;
    size_t table_bytes;
    int ranks;          /* that took it */
    int missing_part;   /* of a lost one; -1 if no rank has any of it */
    int source;         /* the rank whose unsharded tensors count */
    int source_part;    /* its number in the snapshot */
    bool is_everywhere; /* every rank has its part for the present ranks, and those same tensors */
    int *holders;       /* by part */
} gs_survey;

/* Collective, with no copy under way. Sets the snapshots' `survey` and `latest`. */
gradsync_status gs_survey_run(gs_snapshots *self);
/* Collective. Makes `latest` a whole snapshot that is cut for the present ranks, unless there is
 * none. It is ORDER if that was lost. */
gradsync_status gs_snapshots_recut(gs_snapshots *self, gradsync_stream stream);

/* ---- The copier ------------------------------------------------------------------------------ */

/* The thread that completes a slot: it waits for this rank's part or fetches it, and then fetches
 * the copies. */
typedef struct gs_copier {
    bool has_thread;
    pthread_t thread;
    gs_client client;
    _Atomic(gs_slot *) slot; /* NULL while it is idle */
    /* To cut the surveyed snapshot anew: its table, and this rank's slot of it, if any. */
    gs_table old_table;
    const gs_slot *old_slot;
    bool recuts;
} gs_copier;

gradsync_status gs_copier_open(gs_snapshots *self);
uint64_t gs_next_snapshot_id(const gs_snapshots *self);
/* Gives the empty slot that id, makes it the latest, and starts to complete it. */
void gs_copier_start(gs_snapshots *self, gs_slot *slot, bool recuts);
/* After the snapshots' `is_stopping` is set. */
void gs_copier_close(gs_snapshots *self);

/* ---- Saving ---------------------------------------------------------------------------------- */

/* Rank 0's task that writes a file. A disk can block it for good, so it shares nothing with the
 * group, and fetches even its own rank's part. */
typedef struct gs_saver gs_saver;

/* In the order of how much they say. */
typedef enum gs_save_outcome {
    GS_SAVE_REPORTED, /* or there was none */
    GS_SAVE_UNKNOWN,
    GS_SAVE_FAILED,
    GS_SAVE_SUCCEEDED
} gs_save_outcome;

/* The last save, as every rank knows it. */
typedef struct gs_save {
    const gs_slot *slot; /* NULL unless it may be under way */
    gs_saver *saver;     /* changes under the snapshots' lock */
    gs_save_outcome outcome;
    char path[1024]; /* for messages */
    gs_strbuf cause; /* of GS_SAVE_FAILED */
} gs_save;

typedef struct gs_save_state {
    gs_save_stage stage; /* GS_SAVE_ENDED on the other ranks */
    uint32_t progress;
    int failing_rank, error;
} gs_save_state;

/* Starts to write the latest snapshot. */
gradsync_status gs_saver_start(const gs_snapshots *snapshots, const char *path, gs_saver **saver);
/* Takes NULL. */
gs_save_state gs_saver_state(const gs_saver *saver);
/* Stops the task, or leaves it behind. */
gs_save_outcome gs_saver_end(gs_saver *saver, gs_strbuf *cause);

/* Any thread may call this. */
gs_save_state gs_save_state_of(gs_snapshots *self);
/* Stops the task if need be, and records what this rank knows of the outcome. */
void gs_save_end(gs_snapshots *self);
/* Collective. Gives every rank the outcome that says most, of a save that has ended. */
gradsync_status gs_save_share_outcome(gs_snapshots *self);
/* FILE, once, if the ranks know that the last save did not succeed. */
gradsync_status gs_save_report(gs_snapshots *self);
/* Not collective. Waits for the save, and logs a failure that was never reported. */
void gs_save_complete(gs_snapshots *self);

/* ---- A group's snapshots --------------------------------------------------------------------- */

typedef struct gs_rank_on_machine {
    uint64_t machine;
    int64_t rank;
} gs_rank_on_machine;

struct gs_snapshots {
    gs_snapshot_hooks hooks;
    gradsync_group *group;
    pid_t process;
    gs_slot slots[2];
    gs_slot *latest; /* the one to keep, or NULL */
    uint64_t sequence;
    uint64_t unbegun; /* the id of the take that a failure kept this rank from beginning */
    uint64_t incarnation;
    gs_survey survey;
    gs_save save;
    /* The last take's tensors, and room for their copies. */
    gs_tensor_list given;
    gs_copy *copies;

    /* A connection lasts from a generation's first call on the snapshots to its end. */
    uint64_t connection;
    gs_control *control; /* NULL between connections */
    int rank, ranks;
    gs_servers servers;
    gs_rank_on_machine *by_machine;
    gs_server *server;
    gs_copier copier;
    atomic_bool is_stopping;
    pthread_mutex_t lock;
    pthread_cond_t changed; /* the copier's slot, or `is_stopping` */
};

/* Whether `latest` was taken or cut by the present ranks, which is the same on all of them. */
static inline bool gs_latest_is_current(const gs_snapshots *self) {
    return self->latest && self->latest->connection == self->connection;
}

static inline gs_slot *gs_spare_slot(gs_snapshots *self) {
    return &self->slots[self->latest == &self->slots[0]];
}

/* Refuses a call that cannot come now. `stream` may be GS_NO_STREAM. */
gradsync_status gs_snapshots_check_call(const gradsync_group *group, const char *call,
                                        gradsync_stream stream);
/* Not collective. Finds the group's snapshots, or makes them. */
gradsync_status gs_snapshots_of(gradsync_group *group, gs_snapshots **self);
/* Collective. Issues the call, and connects the present ranks if they are not yet. */
gradsync_status gs_snapshots_begin(gs_snapshots *self, gs_call_kind kind);
/* As gs_group_return(). Between the two calls no newcomer is let in. */
gradsync_status gs_snapshots_return(const gradsync_group *group, gradsync_status status,
                                    gradsync_stream stream);

typedef struct gs_awaited {
    bool copies;
    gs_save_stage save;
} gs_awaited;

/* Collective. Waits until all ranks have come this far, for as long as any makes progress. If
 * `flag` is not NULL, it becomes true if it is on any rank. */
gradsync_status gs_snapshots_await(gs_snapshots *self, gs_awaited awaited, bool *flag);
/* Collective. Gives every rank all ranks' bytes, at most 4096 each. The caller frees *all. */
gradsync_status gs_snapshots_all_gather(const gs_snapshots *self, const void *own, size_t bytes,
                                        void **all);

/* For the server and the copier. They run between the two calls, and end when this says so. */
void gs_snapshot_thread_begin(void);
void gs_snapshot_thread_end(void);
bool gs_snapshots_must_stop(void *snapshots);
/* Counts the saves that an exit of the process would cut short. */
void gs_count_running_saves(int change);

#endif
