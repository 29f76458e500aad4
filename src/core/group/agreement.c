/* Finding the first thing on which the ranks differ. */
#include "core/group/group.h"

#include "base/portable.h"

#include <stdlib.h>

enum {
    ITEM_SIZE = GRADSYNC_MAX_NAME_LENGTH + 256
};

#define NO_DIFFERENCE UINT64_MAX

/* Tells every rank the smallest of their indices, and the lowest rank that has it. */
static gradsync_status find_earliest(gs_control *control, uint64_t index, gs_difference *earliest) {
    const gs_rank_info *rank_info = gs_control_rank_info(control);
    uint64_t *all = NULL;
    if (rank_info->rank == 0 && !(all = malloc((size_t)rank_info->size * sizeof *all)))
        return gs_out_of_memory("comparing the ranks");
    gradsync_status status = gs_control_gather(control, &index, sizeof index, all);
    *earliest = (gs_difference){NO_DIFFERENCE, -1};
    for (int rank = 0; all && status == GRADSYNC_OK && rank < rank_info->size; rank++)
        if (all[rank] < earliest->index)
            *earliest = (gs_difference){all[rank], rank};
    free(all);
    GS_TRY(status);
    return gs_control_broadcast(control, earliest, sizeof *earliest);
}

static gradsync_status compare_with_first_rank(gs_control *control, const uint64_t *items,
                                               size_t count, size_t first_count, uint64_t *index) {
    uint64_t *first = malloc((first_count + 1) * sizeof *first);
    if (!first)
        return gs_out_of_memory("comparing the ranks");
    size_t common = gs_min(count, first_count);
    memcpy(first, items, common * sizeof *first);
    gradsync_status status = gs_control_broadcast(control, first, first_count * sizeof *first);
    *index = NO_DIFFERENCE;
    for (size_t i = common; i-- > 0;)
        if (first[i] != items[i])
            *index = i;
    free(first);
    return status;
}

gradsync_status gs_find_difference(gs_control *control, const uint64_t *items, size_t count,
                                   gs_difference *difference) {
    /* Ranks that agree exchange only a digest, however long the list. */
    uint64_t digest = count, index;
    for (size_t i = 0; i < count; i++)
        digest = gs_mix(digest, items[i]);
    uint64_t first[2] = {digest, count};
    GS_TRY(gs_control_broadcast(control, first, sizeof first));
    GS_TRY(find_earliest(control, first[0] == digest ? NO_DIFFERENCE : 0, difference));
    if (difference->rank < 0)
        return GRADSYNC_OK;
    GS_TRY(compare_with_first_rank(control, items, count, first[1], &index));
    return find_earliest(control, index, difference);
}

static uint64_t hash_text(const char *text) {
    size_t length = strlen(text);
    uint64_t hash = length;
    for (size_t at = 0; at < length; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, text + at, gs_min(sizeof word, length - at));
        hash = gs_mix(hash, word);
    }
    return hash;
}

static gradsync_status report(gs_control *control, const char *subject, int rank, char *mine) {
    char first[ITEM_SIZE];
    memcpy(first, mine, sizeof first);
    GS_TRY(gs_control_broadcast(control, first, sizeof first));
    first[sizeof first - 1] = '\0';
    if (gs_control_rank_info(control)->rank != rank)
        return gs_control_barrier(control); /* ends with that rank's report */
    return gs_control_fail(control, GRADSYNC_ERR_MISMATCH,
                           "the ranks disagree about %s: rank %d has %s, but rank %d has %s",
                           subject, gs_job_rank(gs_control_rank_info(control), 0), first,
                           gs_own_job_rank(control), mine);
}

gradsync_status gs_require_agreement(gs_control *control, const char *subject, size_t count,
                                     gs_describer *describe, const void *context) {
    if (gs_control_rank_info(control)->size == 1)
        return GRADSYNC_OK;
    char text[ITEM_SIZE] = {0};
    uint64_t *hashes = malloc((count + 1) * sizeof *hashes);
    if (!hashes)
        return gs_out_of_memory("comparing the ranks");
    for (size_t index = 0; index < count; index++) {
        describe(context, index, text, sizeof text);
        hashes[index] = hash_text(text);
    }
    gs_difference difference;
    gradsync_status status = gs_find_difference(control, hashes, count, &difference);
    free(hashes);
    if (status != GRADSYNC_OK || difference.rank < 0)
        return status;
    if (difference.index < count)
        describe(context, difference.index, text, sizeof text);
    return report(control, subject, (int)difference.rank, text);
}
