/* Which ranks the others wait for, and the words that name them. */
#include "control/status.h"

enum {
    RANKS_NAMED = 8
};

/* The kinds of rank that can hold the others up. The first that any rank has is the cause. */
static const gs_contact causes[] = {GS_CONTACT_ABSENT, GS_CONTACT_SILENT, GS_CONTACT_ANSWERS};

typedef struct delay {
    gs_contact cause; /* ranks that answer are the cause only if they are behind */
    const gs_position *slowest, *fastest;
    int ranks;
} delay;

static bool is_before(const gs_position *a, const gs_position *b) {
    if (a->calls != b->calls)
        return a->calls < b->calls;
    return a->setups != b->setups ? a->setups < b->setups : a->progress < b->progress;
}

void gs_describe_rank(gs_strbuf *buffer, int job_rank, const gs_identity *identity) {
    gs_strbuf_add(buffer, "rank %d (process %d on %s)", job_rank, identity->pid, identity->host);
}

static bool is_delayed(const gs_rank_summary *rank, const delay *found) {
    if (found->cause != GS_CONTACT_ANSWERS)
        return rank->contact == found->cause;
    return rank->contact != GS_CONTACT_UNKNOWN && !is_before(found->slowest, &rank->position) &&
           is_before(&rank->position, found->fastest);
}

static delay find_delay(const gs_rank_summary *ranks, int size) {
    static const gs_position start = {0}, end = {.calls = UINT64_MAX};
    delay found = {.slowest = &end, .fastest = &start};
    for (const gs_rank_summary *rank = ranks; rank < ranks + size; rank++) {
        if (rank->contact != GS_CONTACT_UNKNOWN && is_before(&rank->position, found.slowest))
            found.slowest = &rank->position;
        if (is_before(found.fastest, &rank->position))
            found.fastest = &rank->position;
    }
    for (size_t i = 0; i < sizeof causes / sizeof *causes && found.ranks == 0; i++) {
        found.cause = causes[i];
        for (int rank = 0; rank < size; rank++)
            found.ranks += is_delayed(&ranks[rank], &found);
    }
    return found;
}

void gs_find_awaited(const gs_rank_summary *ranks, int size, bool *is_awaited) {
    delay found = find_delay(ranks, size);
    for (int rank = 0; rank < size; rank++)
        is_awaited[rank] = is_delayed(&ranks[rank], &found);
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

gs_strbuf gs_describe_awaited(const gs_rank_summary *ranks, int size, const char *advice) {
    char text[GS_CALL_TEXT_SIZE];
    gs_strbuf buffer = {0};
    delay found = find_delay(ranks, size);
    const char *furthest = gs_call_describe(&found.fastest->last, text);
    if (found.ranks == 0) {
        gs_strbuf_add(&buffer, "the transfer itself: every rank is running and has reached %s",
                      furthest);
        if (spans_machines(ranks, size))
            gs_strbuf_add(&buffer,
                          ". Check the network between the machines, and NCCL_SOCKET_IFNAME");
        return buffer;
    }
    for (int rank = 0, named = 0; rank < size && named < RANKS_NAMED; rank++) {
        if (!is_delayed(&ranks[rank], &found))
            continue;
        gs_strbuf_add(&buffer, "%s", named++ > 0 ? "; and for " : "");
        add_delayed(&buffer, &ranks[rank]);
    }
    if (found.ranks > RANKS_NAMED)
        gs_strbuf_add(&buffer, "; and for %d more", found.ranks - RANKS_NAMED);
    if (found.cause == GS_CONTACT_ABSENT)
        gs_strbuf_add(&buffer, "%s", advice);
    if (found.fastest->calls > 0 && found.ranks < size)
        gs_strbuf_add(&buffer, ". The others have reached %s", furthest);
    return buffer;
}
