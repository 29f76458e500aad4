/* Which ranks the others wait for, and the words that name them. */
#include "control/protocol.h"
#include "control/status.h"

#include <inttypes.h>

enum {
    RANKS_NAMED = 8
};

static bool is_before(const gs_position *a, const gs_position *b) {
    if (a->calls != b->calls)
        return a->calls < b->calls;
    return a->setups != b->setups ? a->setups < b->setups : a->progress < b->progress;
}

void gs_describe_rank(gs_strbuf *buffer, int job_rank, const gs_identity *identity) {
    gs_strbuf_add(buffer, "rank %d (process %d on %s)", job_rank, identity->pid, identity->host);
}

static bool mark_with_contact(gs_rank_summary *ranks, int size, gs_contact contact) {
    bool has_any = false;
    for (gs_rank_summary *rank = ranks; rank < ranks + size; rank++) {
        rank->is_awaited = rank->contact == contact;
        has_any |= rank->is_awaited;
    }
    return has_any;
}

/* The slowest ranks are the cause only if no rank is absent or silent. */
const gs_rank_summary *gs_mark_awaited(gs_rank_summary *ranks, int size) {
    const gs_rank_summary *slowest = NULL, *furthest = ranks;
    for (const gs_rank_summary *rank = ranks; rank < ranks + size; rank++) {
        if (rank->contact != GS_CONTACT_UNKNOWN &&
            (!slowest || is_before(&rank->position, &slowest->position)))
            slowest = rank;
        if (is_before(&furthest->position, &rank->position))
            furthest = rank;
    }
    if (mark_with_contact(ranks, size, GS_CONTACT_ABSENT) ||
        mark_with_contact(ranks, size, GS_CONTACT_SILENT) || !slowest)
        return furthest;
    for (gs_rank_summary *rank = ranks; rank < ranks + size; rank++)
        rank->is_awaited = rank->contact != GS_CONTACT_UNKNOWN &&
                           !is_before(&slowest->position, &rank->position) &&
                           is_before(&rank->position, &furthest->position);
    return furthest;
}

static void add_delayed(gs_strbuf *buffer, const gs_rank_summary *rank) {
    if (rank->contact == GS_CONTACT_ABSENT) {
        gs_strbuf_add(buffer, "rank %d, which has not joined", rank->job_rank);
        return;
    }
    char text[GS_CALL_TEXT_SIZE];
    bool is_silent = rank->contact == GS_CONTACT_SILENT;
    gs_describe_rank(buffer, rank->job_rank, &rank->identity);
    gs_strbuf_add(buffer, ", which is %s; its last %scall was %s",
                  is_silent ? "stopped or cut off" : "running but behind",
                  is_silent && !rank->is_exact ? "reported " : "",
                  gs_call_describe(&rank->position.last, text));
}

static bool spans_machines(const gs_rank_summary *ranks, int size) {
    for (int rank = 1; rank < size; rank++)
        if (ranks[rank].identity.machine != ranks[0].identity.machine)
            return true;
    return false;
}

/* Replays of a graph make no calls, so then only the steps show the difference. */
static void add_furthest(gs_strbuf *buffer, const gs_rank_summary *awaited,
                         const gs_rank_summary *furthest) {
    char text[GS_CALL_TEXT_SIZE];
    gs_strbuf_add(buffer, ". The others have reached %s",
                  gs_call_describe(&furthest->position.last, text));
    if (gs_same_call(&awaited->position.last, &furthest->position.last) &&
        awaited->activity.step < furthest->activity.step)
        gs_strbuf_add(buffer, ", but they are at step %" PRIu64 " and rank %d at step %" PRIu64,
                      furthest->activity.step, awaited->job_rank, awaited->activity.step);
}

gs_strbuf gs_describe_awaited(const gs_rank_summary *ranks, int size,
                              const gs_rank_summary *furthest, const char *advice) {
    char text[GS_CALL_TEXT_SIZE];
    gs_strbuf buffer = {0};
    const gs_rank_summary *first = NULL;
    int count = 0;
    for (const gs_rank_summary *rank = ranks; rank < ranks + size; rank++) {
        if (!rank->is_awaited || ++count > RANKS_NAMED)
            continue;
        gs_strbuf_add(&buffer, "%s", first ? "; and for " : "");
        add_delayed(&buffer, rank);
        first = first ? first : rank;
    }
    if (count > RANKS_NAMED)
        gs_strbuf_add(&buffer, "; and for %d more", count - RANKS_NAMED);
    if (first && first->contact == GS_CONTACT_ABSENT)
        gs_strbuf_add(&buffer, "%s", advice);
    if (!furthest)
        return buffer;
    if (first) {
        if (furthest->position.calls > 0)
            add_furthest(&buffer, first, furthest);
        return buffer;
    }
    gs_strbuf_add(&buffer, "the transfer itself: every rank is running and has reached %s",
                  gs_call_describe(&furthest->position.last, text));
    if (spans_machines(ranks, size))
        gs_strbuf_add(&buffer, ". Check the network between the machines, and NCCL_SOCKET_IFNAME");
    return buffer;
}
