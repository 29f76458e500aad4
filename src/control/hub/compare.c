/* Comparing the ranks' calls, which finds a mismatch or a rank that has left early. */
#include "control/hub/hub.h"

#include "control/internal.h"

#include <inttypes.h>

/* The lowest rank that is known to have made this call of the reference. */
static int first_rank_with_call(const gs_hub *hub, uint64_t index) {
    int rank = 0;
    while (rank < hub->size - 1 && hub->peers[rank].agreed < index)
        rank++;
    return rank;
}

static void compare_next(gs_hub *hub, int rank, const gs_call *call) {
    gs_history *reference = hub->calls->reference;
    uint64_t index = hub->peers[rank].agreed + 1;
    const gs_call *expected = &gs_history_at(reference, index)->call;
    if (index > reference->count) {
        gs_history_put(reference, index, call,
                       gs_call_hash(gs_history_at(reference, index - 1)->hash, call));
    } else if (!gs_same_call(call, expected)) {
        gs_failure failure = gs_failure_mismatch(hub->rank_info, first_rank_with_call(hub, index),
                                                 expected, rank, call);
        gs_hub_fail(hub, &failure);
        return;
    }
    hub->peers[rank].agreed = index;
}

static void compare_hash(gs_hub *hub, gs_peer *peer, uint64_t calls, uint64_t hash) {
    const gs_history *reference = hub->calls->reference;
    if (calls > peer->agreed && calls <= reference->count &&
        gs_history_at(reference, calls)->hash == hash)
        peer->agreed = calls;
}

static void compare_own_calls(gs_hub *hub) {
    const gs_history *own = hub->calls->history;
    for (uint64_t count = own->count; hub->peers[0].agreed < count && !gs_hub_has_failed(hub);)
        compare_next(hub, 0, &gs_history_at(own, hub->peers[0].agreed + 1)->call);
}

void gs_compare_calls(gs_hub *hub, int rank, const gs_calls *calls, size_t count) {
    gs_peer *peer = &hub->peers[rank];
    compare_own_calls(hub);
    compare_hash(hub, peer, calls->first - 1, calls->hash_before);
    for (size_t i = 0; i < count && !gs_hub_has_failed(hub); i++) {
        if (calls->first + i == peer->agreed + 1)
            compare_next(hub, rank, &calls->items[i]);
    }
}

/* Compares the hash of a rank's latest status. Once the rank's link is closed its calls cannot be
 * fetched, so a mismatch cannot name the call that differs. */
static void compare_latest(gs_hub *hub, int rank) {
    gs_peer *peer = &hub->peers[rank];
    const gs_position *position = &peer->status.position;
    compare_hash(hub, peer, position->calls, position->hash);
    if (!peer->link.is_open && peer->agreed < position->calls &&
        position->calls <= hub->calls->reference->count) {
        gs_failure failure = gs_failure_earlier_mismatch(
            hub->rank_info, rank, &position->last, first_rank_with_call(hub, position->calls));
        gs_hub_fail(hub, &failure);
    }
}

static bool is_compared(const gs_peer *peer) {
    return peer->agreed >= peer->status.position.calls;
}

static void check_nobody_is_beyond(gs_hub *hub, int leaver) {
    const gs_position *end = &hub->peers[leaver].status.position;
    for (int rank = 0; rank < hub->size; rank++) {
        const gs_peer *peer = &hub->peers[rank];
        gs_position position = peer->status.position;
        /* A rank is compared first, because a mismatch would explain the failure better. */
        if (!gs_is_beyond(&position, end) || (peer->link.is_open && !is_compared(peer)))
            continue;
        if (peer->agreed > end->calls)
            position.last = gs_history_at(hub->calls->reference, end->calls + 1)->call;
        gs_failure failure = gs_failure_rank_left(hub->rank_info, leaver, end, rank, &position);
        gs_hub_fail(hub, &failure);
        return;
    }
}

static void check_leavers(gs_hub *hub) {
    const gs_position *earliest = NULL;
    int leaver = -1;
    for (int rank = 0; rank < hub->size; rank++) {
        const gs_peer *peer = &hub->peers[rank];
        if (!gs_peer_has_left(peer) || (peer->link.is_open && !is_compared(peer)))
            continue;
        if (!earliest || gs_is_beyond(earliest, &peer->status.position)) {
            earliest = &peer->status.position;
            leaver = rank;
        }
        /* An exit is announced only once all ranks have entered the leaver's last call. Until then,
         * a late rank is the reason for any wait. */
        bool all_have_entered = rank == 0 || hub->status.agreed >= peer->agreed;
        if ((peer->status.flags & GS_REPORT_EXITED) && all_have_entered &&
            hub->status.exited_rank < 0) {
            hub->status.exited_rank = rank;
            hub->status.exited_after = peer->status.position.last;
        }
    }
    if (earliest)
        check_nobody_is_beyond(hub, leaver);
}

static void add_arrival(gs_strbuf *buffer, const gs_hub *hub, const gs_peer *peer) {
    static const char *const kinds[GS_SETUP_KINDS] = {"a barrier", "a broadcast", "a gather",
                                                      "a descriptor"};
    char call[GS_CALL_TEXT_SIZE];
    gs_strbuf_add(buffer, "rank %d is in %s (call %" PRIu64 ", at %s of %" PRIu64 " bytes)",
                  gs_job_rank(hub->rank_info, peer->identity.rank),
                  gs_call_describe(&peer->status.position.last, call), peer->status.position.calls,
                  kinds[peer->arrival.kind], peer->arrival.size);
}

static void check_same_arrival(gs_hub *hub, const gs_peer *peer) {
    const gs_peer *own = &hub->peers[0];
    if (peer->agreed == own->agreed && peer->arrival.kind == own->arrival.kind &&
        peer->arrival.size == own->arrival.size)
        return;
    gs_failure failure = gs_failure_of(GRADSYNC_ERR_MISMATCH, "the ranks' calls differ: ");
    add_arrival(&failure.message, hub, own);
    gs_strbuf_add(&failure.message, ", but ");
    add_arrival(&failure.message, hub, peer);
    gs_hub_fail(hub, &failure);
}

static void open_setup(gs_hub *hub) {
    const gs_setup *setup = hub->setup;
    if (!setup->is_active || setup->serial == hub->open_setup)
        return;
    for (int rank = 0; rank < hub->size; rank++) {
        if (hub->peers[rank].arrival.serial != setup->serial || !is_compared(&hub->peers[rank]))
            return;
    }
    for (int rank = 1; rank < hub->size && !gs_hub_has_failed(hub); rank++)
        check_same_arrival(hub, &hub->peers[rank]);
    if (gs_hub_has_failed(hub) || hub->proposal.failure.status != GRADSYNC_OK)
        return;
    for (int rank = 0; rank < hub->size && setup->kind == GS_SETUP_GATHER && setup->size; rank++)
        memcpy((char *)setup->target + (size_t)rank * setup->size,
               hub->peers[rank].arrival.gathered, setup->size);
    hub->open_setup = setup->serial;
}

void gs_compare_ranks(gs_hub *hub) {
    compare_own_calls(hub);
    uint64_t agreed = UINT64_MAX;
    for (int rank = 0; rank < hub->size; rank++) {
        compare_latest(hub, rank);
        agreed = gs_min(agreed, hub->peers[rank].agreed);
        hub->status.wanted = gs_max(hub->status.wanted, hub->peers[rank].status.wanted);
    }
    hub->status.agreed = agreed;
    hub->status.hub = gs_own_position(hub->calls, hub->setup);
    check_leavers(hub);
    open_setup(hub);
}
