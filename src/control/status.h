/* The description of a group's ranks, from which both errors and `gradsync status` are worded, and
 * the shared memory through which that command reads it. */
#ifndef GRADSYNC_CONTROL_STATUS_H
#define GRADSYNC_CONTROL_STATUS_H

#include "base/call.h"
#include "base/error.h"
#include "bootstrap/bootstrap.h"

#include <stdatomic.h>

/* ---- The description of the ranks ------------------------------------------------------------ */

/* How far a rank has come: its calls and their hash, its set-up collectives, and its transfers. */
typedef struct gs_position {
    uint64_t calls, hash, setups, progress;
    gs_call last;
} gs_position;

/* What a rank is doing. It has durations and no times, since each machine has its own clock. */
typedef struct gs_activity {
    uint64_t step;       /* the latest that it has begun, or 0 */
    uint64_t call_order; /* of its last call among those of its process, in any group */
    float steps_per_s;
    float since_step_s, since_call_s;
    float waited_s;   /* in its present wait; 0 unless it is in one */
    float wait_share; /* of the last few seconds, the part in which it waited for other ranks */
    int16_t gpu;      /* or -1 */
    int16_t seat;     /* with min_workers, the rank that the launcher gave it; else -1 */
    uint32_t is_recovering;
} gs_activity;

typedef enum gs_contact {
    GS_CONTACT_UNKNOWN, /* only the hub could tell, and it has not been heard */
    GS_CONTACT_ANSWERS,
    GS_CONTACT_ABSENT, /* it has not joined */
    GS_CONTACT_SILENT,
    GS_CONTACT_LOST,
    GS_CONTACT_LEFT,
    GS_CONTACTS
} gs_contact;

typedef struct gs_rank_summary {
    gs_identity identity;
    gs_position position;
    gs_activity activity;
    int32_t job_rank; /* the number by which messages name it */
    uint16_t contact;
    uint8_t is_exact; /* its last call is from shared memory, and not from a report */
    uint8_t is_awaited;
} gs_rank_summary;

/* Appends text such as "rank 3 (process 4711 on node7)". */
void gs_describe_rank(gs_strbuf *buffer, int job_rank, const gs_identity *identity);
/* Sets each rank's `is_awaited`, and returns the rank that has come furthest. */
const gs_rank_summary *gs_mark_awaited(gs_rank_summary *ranks, int size);
/* Completes "waiting for ..." with the marked ranks. `furthest` may be NULL if there are any. The
 * advice follows ranks that have not joined. */
gs_strbuf gs_describe_awaited(const gs_rank_summary *ranks, int size,
                              const gs_rank_summary *furthest, const char *advice);

/* ---- The last call --------------------------------------------------------------------------- */

enum {
    GS_CALL_WORDS = sizeof(gs_call) / sizeof(uint64_t)
};

/* A rank's last call, in shared memory. The rank writes the two calls in turn, so that one is whole
 * even if the rank stops in mid-write. */
typedef struct gs_last_call_slot {
    _Alignas(128) _Atomic uint64_t index;
    _Atomic uint64_t calls[2][GS_CALL_WORDS];
} gs_last_call_slot;

void gs_last_call_write(gs_last_call_slot *slot, uint64_t index, const gs_call *call);
gs_call gs_last_call_read(const gs_last_call_slot *slot);

/* ---- The status page ------------------------------------------------------------------------- */

/* Each rank of each group keeps its state in a sealed memfd. `gradsync status` opens that through
 * /proc, which the kernel allows only the process's own user. So it can read a rank that is
 * stopped, and no rank ever waits for it. Times are those of gs_now(). */

#define GS_STATUS_PAGE_NAME "gradsync-status"
/* Change the upper half whenever a field's meaning changes. */
#define GS_STATUS_PAGE_FORMAT (UINT64_C(1) << 32 | sizeof(gs_status_page))

enum {
    GS_GROUP_NAME_SIZE = 128
};

typedef struct gs_step_mark {
    _Atomic uint64_t steps;
    _Atomic double at;
} gs_step_mark;

typedef struct gs_status_page {
    _Atomic uint64_t format; /* set last, and 0 again once the rank has closed the page */
    gs_identity identity;
    int32_t job_rank;
    double created_at;
    /* These two tell groups apart. The second is 0 until all ranks have joined. */
    uint64_t key_name;
    _Atomic uint64_t group;
    atomic_int gpu;
    char name[GS_GROUP_NAME_SIZE]; /* of a part */
    gs_job_place place;

    /* While it joins or recovers, a rank says what for in the words of its timeout. */
    _Atomic double recovering_since;
    gs_strbuf awaited;

    /* The rank's calls, steps and waits write these. */
    gs_last_call_slot last_call;
    _Atomic double called_at;
    _Atomic uint64_t call_order;
    _Atomic uint64_t step;
    gs_step_mark latest_step, rate_marks[2];
    _Atomic double waiting_since, waiting_seen_at, waited_s;

    /* The control thread writes these. */
    _Atomic double alive_at; /* 0 if there is no such thread */
    _Atomic uint64_t setups, progress;
    _Atomic double wait_share;
    _Atomic gradsync_status status; /* `failure` is constant once this shows it */
    gs_strbuf failure;

    /* A reader asks for `ranks` by adding 1 to `requests`, and `answered` then follows. */
    _Atomic uint64_t requests, answered;
    _Atomic uint64_t version; /* odd while `hub` or `ranks` is being written */
    gs_rank_summary hub;      /* rank 0, as this rank last heard of it */
    gs_rank_summary ranks[];
} gs_status_page;

static inline size_t gs_status_page_size(int ranks) {
    return sizeof(gs_status_page) + (size_t)ranks * sizeof(gs_rank_summary);
}

/* The owner's hold on its page. */
typedef struct gs_status_file {
    gs_status_page *page;
    size_t size;
    int descriptor; /* -1 if the page is not shared */
} gs_status_file;

/* If no shared memory is to be had, the page is private, so that the job goes on. A rank that waits
 * to join has no control channel yet, and opens a page only to be seen. */
gradsync_status gs_status_file_open(const gs_rendezvous *rendezvous, gs_status_file *file);
/* Takes a file that is zeroed or has failed to open. */
void gs_status_file_close(gs_status_file *file);
/* In the child of a fork, which must not write to its parent's page. */
void gs_status_file_detach(gs_status_file *file);

/* These two are on a step's path, and take a few nanoseconds. */
void gs_status_note_call(gs_status_page *page, const gs_call *call);
void gs_status_note_step(gs_status_page *page, uint64_t step);
/* For steps that make no call. Any thread may call this and the next two. */
void gs_status_note_replays(gs_status_page *page, uint64_t steps);
/* A wait has lasted this long, and goes on. */
void gs_status_note_waiting(gs_status_page *page, double elapsed_s);
/* Adds to the time spent waiting for other ranks. */
void gs_status_add_wait(gs_status_page *page, double seconds);
/* `device` is CUDA's number for it, or -1. */
void gs_status_note_device(gs_status_page *page, int device);

gs_activity gs_status_activity(const gs_status_page *page);

#endif
