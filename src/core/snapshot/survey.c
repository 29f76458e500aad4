/* Finding the latest snapshot of which the ranks have every part. */
#include "core/snapshot/snapshot.h"

#include <stdlib.h>

/* What one rank says of one slot. */
typedef struct slot_claim {
    uint64_t id, sequence, unsharded_checksum, table_bytes;
    int32_t ranks, parts_with_shards, part;
    uint8_t is_filled, is_complete, is_current, unused;
} slot_claim;

typedef struct rank_claim {
    slot_claim slots[2];
    uint64_t sequence, unbegun;
    uint64_t knows_of_one; /* that was whole */
} rank_claim;

static rank_claim own_claim(const gs_snapshots *self) {
    const gs_elastic *elastic = self->group->elastic;
    rank_claim claim = {.sequence = self->sequence,
                        .unbegun = self->unbegun,
                        .knows_of_one = elastic && elastic->own.history.snapshot};
    for (int i = 0; i < 2; i++) {
        const gs_slot *slot = &self->slots[i];
        if (slot->id)
            claim.slots[i] = (slot_claim){.id = slot->id,
                                          .sequence = slot->sequence,
                                          .unsharded_checksum = slot->unsharded_checksum,
                                          .table_bytes = slot->table.encoded_bytes,
                                          .ranks = slot->table.ranks,
                                          .parts_with_shards = slot->table.parts_with_shards,
                                          .part = slot->part,
                                          .is_filled = slot->is_filled,
                                          .is_complete = gs_slot_is_complete(slot),
                                          .is_current = slot->connection == self->connection};
    }
    return claim;
}

static const slot_claim *claim_to(const rank_claim *claim, uint64_t id) {
    return claim->slots[0].id == id   ? &claim->slots[0]
           : claim->slots[1].id == id ? &claim->slots[1]
                                      : NULL;
}

static gs_slot *slot_of(gs_snapshots *self, uint64_t id) {
    return self->slots[0].id == id   ? &self->slots[0]
           : self->slots[1].id == id ? &self->slots[1]
                                     : NULL;
}

static bool is_later(const slot_claim *a, const slot_claim *b) {
    return a->sequence != b->sequence ? a->sequence > b->sequence : a->id > b->id;
}

/* The latest snapshot before `limit`, which may be NULL. */
static const slot_claim *next_candidate(const rank_claim *claims, int ranks,
                                        const slot_claim *limit) {
    const slot_claim *next = NULL;
    for (int i = 0; i < 2 * ranks; i++) {
        const slot_claim *each = &claims[i / 2].slots[i % 2];
        if (each->id && (!limit || is_later(limit, each)) && (!next || is_later(each, next)))
            next = each;
    }
    return next;
}

static bool is_known_incomplete(const rank_claim *claims, int ranks, uint64_t id) {
    for (int rank = 0; rank < ranks; rank++) {
        const slot_claim *claim = claim_to(&claims[rank], id);
        if (claim ? !claim->is_complete : claims[rank].unbegun == id)
            return true;
    }
    return false;
}

/* As in a checkpoint, the unsharded tensors are those of rank 0, or of the first rank that is left.
 */
static void choose_source(gs_survey *survey, const rank_claim *claims, int ranks) {
    survey->source = -1;
    survey->is_everywhere = true;
    for (int rank = 0; rank < ranks; rank++) {
        const slot_claim *claim = claim_to(&claims[rank], survey->id);
        if (claim && claim->is_filled && survey->source < 0) {
            survey->source = rank;
            survey->source_part = claim->part;
            survey->unsharded_checksum = claim->unsharded_checksum;
        }
        survey->is_everywhere &= claim && claim->is_current && claim->is_complete &&
                                 claim->unsharded_checksum == survey->unsharded_checksum;
    }
}

/* Collective. Each part goes to the highest bid, and a rank bids more for its own than for a copy.
 */
static gradsync_status find_holders(gs_snapshots *self, int parts, double *bids) {
    gs_survey *survey = &self->survey;
    const gs_slot *slot = slot_of(self, survey->id);
    for (int i = 0; slot && i < slot->arrived_copies; i++)
        bids[slot->copied_parts[i]] = self->ranks + self->rank;
    if (slot && slot->is_filled)
        bids[slot->part] = 2 * self->ranks + self->rank;
    GS_TRY(gradsync_all_reduce_scalars(self->group, bids, (size_t)parts, GRADSYNC_MAX));
    for (int part = parts; part-- > 0;) {
        survey->holders[part] = (int)bids[part] % self->ranks;
        if (bids[part] == 0)
            survey->missing_part = part;
    }
    return GRADSYNC_OK;
}

static gradsync_status examine(gs_snapshots *self, const rank_claim *claims,
                               const slot_claim *candidate) {
    gs_survey *survey = &self->survey;
    free(survey->holders);
    *survey = (gs_survey){.id = candidate->id,
                          .table_bytes = candidate->table_bytes,
                          .ranks = candidate->ranks,
                          .missing_part = -1,
                          .holders = calloc((size_t)candidate->ranks, sizeof *survey->holders)};
    choose_source(survey, claims, self->ranks);
    double *bids = calloc((size_t)candidate->ranks, sizeof *bids);
    gradsync_status status = bids && survey->holders
                                 ? find_holders(self, candidate->parts_with_shards, bids)
                                 : gs_out_of_memory("comparing the ranks' snapshots");
    free(bids);
    if (survey->source >= 0 && survey->missing_part < 0)
        survey->finding = GS_FOUND_SNAPSHOT;
    return status;
}

/* A snapshot that never became whole is the last resort, since some of its shards have no copy. If
 * it lacks a part, that is no loss. */
static gradsync_status choose(gs_snapshots *self, const rank_claim *claims) {
    gs_survey lost = {.finding = GS_NO_SNAPSHOT, .missing_part = -1};
    for (int rank = 0; rank < self->ranks; rank++) {
        self->sequence = gs_max(self->sequence, claims[rank].sequence);
        if (claims[rank].knows_of_one)
            lost.finding = GS_LOST_SNAPSHOT;
    }
    for (int incomplete = 0; incomplete < 2; incomplete++) {
        for (const slot_claim *each = NULL; (each = next_candidate(claims, self->ranks, each));) {
            if (is_known_incomplete(claims, self->ranks, each->id) != incomplete)
                continue;
            GS_TRY(examine(self, claims, each));
            if (self->survey.finding == GS_FOUND_SNAPSHOT)
                return GRADSYNC_OK;
            if (!incomplete && lost.missing_part < 0)
                lost = (gs_survey){.finding = GS_LOST_SNAPSHOT,
                                   .ranks = each->ranks,
                                   .missing_part = self->survey.missing_part};
        }
    }
    free(self->survey.holders);
    self->survey = lost;
    return GRADSYNC_OK;
}

gradsync_status gs_survey_run(gs_snapshots *self) {
    rank_claim own = own_claim(self);
    void *claims = NULL;
    gradsync_status status = gs_snapshots_all_gather(self, &own, sizeof own, &claims);
    if (status == GRADSYNC_OK)
        status = choose(self, claims);
    free(claims);
    GS_TRY(status);
    self->latest =
        self->survey.finding == GS_FOUND_SNAPSHOT ? slot_of(self, self->survey.id) : NULL;
    /* The rank which knows that they never became whole may be lost later. */
    if (self->survey.finding == GS_NO_SNAPSHOT)
        self->slots[0].id = self->slots[1].id = 0;
    /* The ranks that hold it may all be lost later, and then the newcomers must know of it. */
    gs_elastic *elastic = self->group->elastic;
    if (elastic && self->survey.finding != GS_NO_SNAPSHOT && !elastic->own.history.snapshot)
        elastic->own.history.snapshot = 1;
    return GRADSYNC_OK;
}
