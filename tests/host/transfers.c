/* Every pattern over the channel, with ranks as threads. The sizes reach one round and many, and
 * the largest group has more ranks than a round has slices. */
#include "backend/host/host.h"
#include "backend/host/kernels/kernels.h"
#include "base/system.h"
#include "bootstrap/bootstrap.h"
#include "rules/layout.h"

#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s; %s\n", __LINE__, #condition, gradsync_last_error());     \
            _Exit(1);                                                                              \
        }                                                                                          \
    } while (0)

enum {
    SPANS = 7,
    MAX_RANKS = GS_MAX_SLICES + 3
};

/* On two ranks, the last layout goes more than once around the ring of slots. */
static const size_t layouts[][SPANS] = {
    {0}, {1, 0, 7, 33, 0, 2, 0}, {1025, 3, 0, 9000, 64, 1, 2048}, {5, 300001, 0, 1024, 70000, 9}};

typedef struct member {
    const gradsync_id *id;
    uint64_t first_round;
    gs_channel channel;
    gs_span spans[SPANS];
} member;

/* Small whole numbers, whose sums are exact. */
static float pattern_of(size_t span, size_t index) {
    return (float)((span * 31 + index) % 251);
}

static float wanted(const gs_channel *channel, const gs_host_transfer *transfer, size_t span,
                    size_t index, size_t count) {
    int ranks = channel->ranks, owner = (int)(index / gs_shard_stride(count, ranks));
    int from = transfer->pattern == GS_BROADCAST ? transfer->root : owner;
    float pattern = pattern_of(span, index);
    if (transfer->pattern == GS_ALL_GATHER || transfer->pattern == GS_BROADCAST)
        return pattern + (float)from;
    if (transfer->pattern == GS_REDUCE_SCATTER && owner != channel->rank)
        return pattern + (float)channel->rank;
    return pattern * (float)ranks + (float)(ranks * (ranks - 1)) / 2;
}

static gs_span span_at(const void *spans, size_t index) {
    return ((const gs_span *)spans)[index];
}

static gs_host_transfer sum_of(const gs_span *spans, size_t num_spans, gradsync_dtype dtype,
                               const gs_logged_call *entry) {
    gs_scale one = gs_multiplying_by(1);
    gs_host_transfer transfer = {
        .entry = entry,
        .conversion = gs_conversion_of(gs_fastest_kernels(), GRADSYNC_SUM, dtype, dtype, one, one),
        .span = span_at,
        .list = spans,
        .num_spans = num_spans};
    for (size_t i = 0; i < num_spans; i++)
        transfer.elements += spans[i].count;
    return transfer;
}

static void check_squares(member *self, gs_squares *squares, double wanted_total) {
    gs_span words = {.data = (char *)squares, .count = sizeof *squares / sizeof(uint64_t)};
    gs_logged_call entry = {0};
    gs_host_transfer transfer = sum_of(&words, 1, GRADSYNC_I64, &entry);
    CHECK(gs_host_transfer_run(&self->channel, &transfer) == GRADSYNC_OK);
    CHECK(gs_squares_total(squares) == wanted_total);
}

static void check_pattern(member *self, gs_pattern pattern) {
    gs_channel *channel = &self->channel;
    for (size_t span = 0; span < SPANS; span++)
        for (size_t i = 0; i < self->spans[span].count; i++)
            ((float *)self->spans[span].data)[i] = pattern_of(span, i) + (float)channel->rank;
    gs_logged_call entry = {0};
    gs_squares squares = {0};
    gs_host_transfer transfer = sum_of(self->spans, SPANS, GRADSYNC_F32, &entry);
    transfer.pattern = pattern;
    transfer.root = channel->ranks - 1;
    transfer.squares = &squares;
    CHECK(gs_host_transfer_run(channel, &transfer) == GRADSYNC_OK);
    double total = 0;
    for (size_t span = 0; span < SPANS; span++)
        for (size_t i = 0, count = self->spans[span].count; i < count; i++) {
            float result = ((float *)self->spans[span].data)[i];
            CHECK(result == wanted(channel, &transfer, span, i, count));
            total += (double)result * result;
        }
    if (pattern == GS_ALL_REDUCE)
        check_squares(self, &squares, total);
}

static void check_layout(member *self, const size_t *counts) {
    for (size_t span = 0; span < SPANS; span++) {
        self->spans[span] = (gs_span){.count = counts[span]};
        self->spans[span].data = counts[span] ? malloc(counts[span] * sizeof(float)) : NULL;
    }
    for (gs_pattern pattern = GS_ALL_REDUCE; pattern <= GS_BROADCAST; pattern++)
        check_pattern(self, pattern);
    for (size_t span = 0; span < SPANS; span++)
        free(self->spans[span].data);
}

/* The control channel has seen no calls, so only the shared memory can reveal the mismatch. */
static void check_mismatch(member *self) {
    float value = 1;
    gs_span span = {.data = (char *)&value, .count = 1};
    bool is_odd = self->channel.rank == self->channel.ranks - 1;
    gs_logged_call entry = {.call = {.kind = is_odd ? GS_CALL_BARRIER : GS_CALL_ALL_REDUCE},
                            .hash = is_odd};
    gs_host_transfer transfer = sum_of(&span, 1, GRADSYNC_F32, &entry);
    CHECK(gs_host_transfer_run(&self->channel, &transfer) == GRADSYNC_ERR_MISMATCH);
    CHECK(strstr(gradsync_last_error(), "barrier") && strstr(gradsync_last_error(), "all_reduce"));
    CHECK(value == 1);
}

static void *run_rank(void *argument) {
    member *self = argument;
    gs_channel *channel = &self->channel;
    gs_rendezvous rendezvous;
    CHECK(gs_rendezvous_from_id(self->id, channel->rank, channel->ranks, &rendezvous) ==
          GRADSYNC_OK);
    CHECK(gs_control_join(&rendezvous, 60, NULL, &channel->control) == GRADSYNC_OK);
    CHECK(gs_channel_open(channel) == GRADSYNC_OK);
    channel->next_round = channel->released_by_all = self->first_round;
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++)
        check_layout(self, layouts[i]);
    if (channel->ranks > 1)
        check_mismatch(self);
    gs_channel_close(channel);
    gs_control_destroy(channel->control);
    return NULL;
}

static void check_group(int ranks, uint64_t first_round) {
    gradsync_id id;
    CHECK(gs_id_create(true, &id) == GRADSYNC_OK);
    member members[MAX_RANKS];
    pthread_t threads[MAX_RANKS];
    for (int rank = 0; rank < ranks; rank++) {
        members[rank] = (member){&id, first_round, .channel = {.rank = rank, .ranks = ranks}};
        CHECK(gs_thread_start(&threads[rank], "rank", run_rank, &members[rank]) == GRADSYNC_OK);
    }
    for (int rank = 0; rank < ranks; rank++)
        pthread_join(threads[rank], NULL);
}

int main(void) {
    const int sizes[] = {1, 2, 3, 8, MAX_RANKS};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        check_group(sizes[i], 0);
    /* The shared counters stay at 0, as one does whose stage no round has needed for that long.
     * The rounds then cross the limits of 32-bit and of signed 64-bit numbers. */
    const int limits[] = {31, 32, 33, 63};
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++)
        check_group(2 + (int)i % 2, (UINT64_C(1) << limits[i]) - 20);
    return 0;
}
