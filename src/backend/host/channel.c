/* The ranks' ring buffers in shared memory, and the waits between the stages of a round. */
#include "backend/host/host.h"

#include "backend/host/kernels/kernels.h"
#include "base/system.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    KIB = 1024,
    PAGE = 4 * KIB,
    /* Processors fetch cache lines in pairs, so counters lie this far apart to avoid false sharing.
     */
    CACHE_LINE_PAIR = 128,
    PAIR_SLICE_BYTES = 128 * KIB,
    MIN_SLOT_BYTES = 64 * KIB,
    MAX_SLOT_BYTES = 512 * KIB,
    ALL_SLOTS_BYTES = 32 * KIB * KIB,
    SPINS_BETWEEN_CHECKS = 32,
    SLEEP_NANOSECONDS = 20 * 1000 * 1000
};

/* A rank spins for longer than it takes to wake a thread. Otherwise two ranks would put each other
 * to sleep in turn. */
#define SPIN_SECONDS 200e-6

/* One more than the last round that a rank has brought to some stage. Most rounds skip a stage, so
 * a counter can lag by any amount, and must not wrap. 64 bits last for 500 years at 1 ns a round.
 */
typedef struct counter {
    _Atomic uint64_t rounds;
    atomic_uint sleepers;
} counter;

typedef struct slot_header {
    _Alignas(CACHE_LINE_PAIR) counter posted;
    gs_logged_call entry;
} slot_header;

typedef struct gs_channel_counters {
    slot_header headers[GS_SLOTS];
    _Alignas(CACHE_LINE_PAIR) counter reduced;
    _Alignas(CACHE_LINE_PAIR) counter released;
    _Alignas(CACHE_LINE_PAIR)
        atomic_int core; /* the core that the rank last posted from, counting from 1 */
} gs_channel_counters;

/* Two ranks are fastest when the rounds in flight stay in the second-level cache. More ranks often
 * share cores, so they get larger slots, which save context switches. With very many ranks the
 * slots shrink again, to bound the shared memory. */
static void choose_sizes(gs_channel *channel) {
    size_t ranks = (size_t)channel->ranks;
    size_t slot = ranks <= 2
                      ? ranks * PAIR_SLICE_BYTES
                      : gs_min(MAX_SLOT_BYTES, gs_max(MIN_SLOT_BYTES, ALL_SLOTS_BYTES / ranks));
    size_t slices = gs_min(gs_min(ranks, GS_MAX_SLICES), slot / GS_MIN_SLICE_BYTES);
    channel->slices = (int)slices;
    channel->slice_bytes = slot / slices / GS_MIN_SLICE_BYTES * GS_MIN_SLICE_BYTES;
    channel->slot_bytes = slices * channel->slice_bytes;
}

gradsync_status gs_channel_open(gs_channel *channel) {
    choose_sizes(channel);
    size_t ranks = (size_t)channel->ranks;
    channel->arrays = calloc(ranks, sizeof *channel->arrays);
    if (!channel->arrays)
        return gs_out_of_memory("the list of ranks");
    size_t counter_bytes = gs_round_up(ranks * sizeof(gs_channel_counters), PAGE);
    channel->shared_bytes = counter_bytes + ranks * GS_SLOTS * channel->slot_bytes;
    void *memory;
    GS_TRY(gs_shared_map(channel->control, channel->shared_bytes, &memory));
    channel->counters = memory;
    channel->rings = (char *)memory + counter_bytes;
    return GRADSYNC_OK;
}

void gs_channel_close(gs_channel *channel) {
    gs_shared_unmap(channel->counters, channel->shared_bytes);
    free(channel->arrays);
}

/* ---- Counters -------------------------------------------------------------------------------- */

/* A futex has 32 bits, so ranks sleep on the counter's lower half, which every advance changes.
 * The exception, a jump by a multiple of 2^32, can delay a sleeper only until its timeout. */
static void *futex_word(counter *stage) {
    return (char *)&stage->rounds + (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? sizeof(uint32_t) : 0);
}

static bool has_passed(counter *stage, uint64_t round) {
    return atomic_load_explicit(&stage->rounds, memory_order_acquire) > round;
}

/* All ranks advance their counters in the same order, and wait only for stages that they have
 * passed themselves. An awaited rank therefore always has a lower progress count than the waiting
 * one, which is how a timeout finds the rank to name. */
static void advance(gs_channel *channel, counter *stage, uint64_t round) {
    atomic_store(&stage->rounds, round + 1);
    if (atomic_load(&stage->sleepers))
        syscall(SYS_futex, futex_word(stage), FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    gs_control_add_progress(channel->control, 1);
}

static void record_core(gs_channel *channel) {
    atomic_int *recorded = &channel->counters[channel->rank].core;
    int core = sched_getcpu() + 1;
    if (atomic_load_explicit(recorded, memory_order_relaxed) != core)
        atomic_store_explicit(recorded, core, memory_order_relaxed);
}

static bool shares_core(const gs_channel *channel) {
    int core = sched_getcpu() + 1;
    for (int rank = 0; rank < channel->ranks; rank++)
        if (rank != channel->rank &&
            atomic_load_explicit(&channel->counters[rank].core, memory_order_relaxed) == core)
            return true;
    return false;
}

/* Spinning on a core that another rank needs would only hold that rank up. */
static bool spin(const gs_channel *channel, counter *stage, uint64_t round) {
    if (shares_core(channel))
        return false;
    for (double deadline = 0;;) {
        for (int turn = 0; turn < SPINS_BETWEEN_CHECKS; turn++) {
            if (has_passed(stage, round))
                return true;
            gs_processor_relax();
        }
        if (deadline == 0)
            deadline = gs_now() + SPIN_SECONDS;
        else if (gs_now() > deadline)
            return false;
    }
}

static void futex_sleep(counter *stage, uint64_t round) {
    atomic_fetch_add(&stage->sleepers, 1);
    uint64_t seen = atomic_load(&stage->rounds);
    if (seen <= round)
        syscall(SYS_futex, futex_word(stage), FUTEX_WAIT, (uint32_t)seen,
                &(struct timespec){.tv_nsec = SLEEP_NANOSECONDS}, NULL, 0);
    atomic_fetch_sub(&stage->sleepers, 1);
}

static gradsync_status await(gs_channel *channel, counter *stage, uint64_t round) {
    if (has_passed(stage, round) || spin(channel, stage, round))
        return GRADSYNC_OK;
    gs_wait wait = {0};
    do {
        gradsync_status status = gs_control_keep_waiting(channel->control, &wait);
        /* The awaited rank may have done its part just before it failed in a later call. */
        if (status != GRADSYNC_OK)
            return has_passed(stage, round) ? GRADSYNC_OK : status;
        double asleep_at = gs_running_time();
        futex_sleep(stage, round);
        gs_status_add_wait(gs_control_status_page(channel->control), gs_running_time() - asleep_at);
    } while (!has_passed(stage, round));
    return GRADSYNC_OK;
}

/* ---- The stages of a round ------------------------------------------------------------------- */

gradsync_status gs_channel_claim(gs_channel *channel, uint64_t round) {
    if (round < channel->released_by_all + GS_SLOTS)
        return GRADSYNC_OK;
    for (int rank = 0; rank < channel->ranks; rank++)
        GS_TRY(await(channel, &channel->counters[rank].released, round - GS_SLOTS));
    channel->released_by_all = round - GS_SLOTS + 1;
    return GRADSYNC_OK;
}

void gs_channel_post(gs_channel *channel, uint64_t round, const gs_logged_call *entry) {
    slot_header *own = &channel->counters[channel->rank].headers[round % GS_SLOTS];
    record_core(channel);
    own->entry = *entry;
    advance(channel, &own->posted, round);
}

gradsync_status gs_channel_await_posts(gs_channel *channel, uint64_t round, uint64_t first_round,
                                       const gs_logged_call *entry) {
    for (int rank = 0; rank < channel->ranks; rank++) {
        if (rank == channel->rank)
            continue;
        slot_header *theirs = &channel->counters[rank].headers[round % GS_SLOTS];
        GS_TRY(await(channel, &theirs->posted, round));
        if (theirs->entry.hash != entry->hash)
            return gs_control_fail_mismatch(channel->control, channel->rank, &entry->call, rank,
                                            &theirs->entry.call);
    }
    channel->released_by_all = gs_max(channel->released_by_all, first_round);
    return GRADSYNC_OK;
}

void gs_channel_announce_reduced(gs_channel *channel, uint64_t round) {
    advance(channel, &channel->counters[channel->rank].reduced, round);
}

gradsync_status gs_channel_await_reduced(gs_channel *channel, int rank, uint64_t round) {
    return await(channel, &channel->counters[rank].reduced, round);
}

void gs_channel_release(gs_channel *channel, uint64_t round) {
    advance(channel, &channel->counters[channel->rank].released, round);
}
