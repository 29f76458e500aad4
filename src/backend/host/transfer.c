/* A large all-reduce has three stages a round. Each rank posts its contributions to the other
 * ranks' slices; reduces its own slice, leaving the result in place of a contribution; and collects
 * the other results. The stages of three rounds are interleaved, so that ranks seldom wait. */
#include "backend/host/exchanger.h"

enum {
    ALIGNMENT = 32,
    /* If the other ranks send at most this many bytes in all, every rank sums everything itself.
     * That takes one wait instead of two. */
    UNSLICED_BYTES = 16 * 1024,
    IN_FLIGHT = 3
};

/* ---- Cutting spans into slices --------------------------------------------------------------- */

/* A position in the list of spans. In a sharded pattern the offset counts from the start of each
 * shard. The offset is always a multiple of GS_TILE. */
typedef struct position {
    size_t span, offset;
} position;

typedef struct round_plan {
    uint64_t number;
    int first_owner, owners; /* the ranks that reduce a slice */
    position starts[GS_MAX_SLICES];
} round_plan;

typedef struct transfer_state {
    gs_channel *channel;
    const gs_host_transfer *transfer;
    bool by_shard, sliced;
    size_t capacity; /* bytes that one slice takes, or one slot if rounds are not sliced */
    uint64_t first_round;
    position next;
    int next_owner;
} transfer_state;

/* Iterates over the parts of spans that fit in one slice. Every rank cuts the spans alike. */
typedef struct slice_iterator {
    const transfer_state *state;
    position next;
    int owner;
    size_t used;
    gs_span span; /* the part that next_span() found */
    size_t at;    /* its offset in the slice */
} slice_iterator;

static slice_iterator iterate_slice(const transfer_state *state, position start, int owner) {
    return (slice_iterator){.state = state, .next = start, .owner = owner};
}

static inline bool next_span(slice_iterator *slice) {
    const transfer_state *state = slice->state;
    const gs_host_transfer *transfer = state->transfer;
    gs_wire wire = transfer->conversion.wire;
    while (slice->next.span < transfer->num_spans) {
        gs_span whole = transfer->span(transfer->list, slice->next.span);
        size_t extent =
            state->by_shard ? gs_shard_stride(whole.count, state->channel->ranks) : whole.count;
        size_t offset = slice->next.offset, count = extent - offset;
        if (gs_wire_bytes(wire, count) <= state->capacity - slice->used) {
            slice->next = (position){slice->next.span + 1, 0};
        } else {
            count = gs_wire_count(wire, state->capacity - slice->used);
            slice->next.offset += count;
            if (count == 0)
                return false;
        }
        slice->at = slice->used;
        slice->used += gs_round_up(gs_wire_bytes(wire, count), ALIGNMENT);
        size_t first = state->by_shard ? extent * (size_t)slice->owner : 0;
        if (first + offset < whole.count) {
            count = gs_min(count, whole.count - first - offset);
            slice->span = gs_span_part_of_shard(&transfer->conversion, whole, first, offset, count);
            return true;
        }
    }
    return false;
}

/* Writes a slice to `to`, unless that is NULL, and returns where the slice ends. */
static position send_slice(const transfer_state *state, position start, int owner, char *to) {
    slice_iterator slice = iterate_slice(state, start, owner);
    while (next_span(&slice))
        if (to)
            gs_span_send(&state->transfer->conversion, &slice.span, to + slice.at);
    return slice.next;
}

static void reduce_slice(const transfer_state *state, position start,
                         const gs_reduce_inputs *inputs) {
    for (slice_iterator slice = iterate_slice(state, start, state->channel->rank);
         next_span(&slice);)
        gs_span_reduce(&state->transfer->conversion, &slice.span, inputs, slice.at);
}

static void receive_slice(const transfer_state *state, position start, int owner,
                          const char *from) {
    /* Between two ranks, a result lies in the slot of its only reader. */
    bool will_write_source = state->sliced && state->channel->ranks == 2;
    for (slice_iterator slice = iterate_slice(state, start, owner); next_span(&slice);)
        gs_span_receive(&state->transfer->conversion, &slice.span, from + slice.at,
                        will_write_source);
}

static gs_reduce_inputs reduce_inputs_at(const transfer_state *state, uint64_t round, size_t at) {
    const gs_channel *channel = state->channel;
    return (gs_reduce_inputs){.rank = channel->rank,
                              .ranks = channel->ranks,
                              .first = gs_channel_slot(channel, 0, round) + at,
                              .stride = GS_SLOTS * channel->slot_bytes,
                              .arrays = channel->arrays,
                              .squares = state->transfer->squares};
}

/* ---- Rounds in which each slice has an owner who reduces it ---------------------------------- */

static size_t slice_offset(const transfer_state *state, int slice) {
    return (size_t)slice * state->channel->slice_bytes;
}

/* The owner writes its result over the next rank's contribution. It has just fetched those cache
 * lines, so they are the cheapest to write. */
static char *result_of(const transfer_state *state, const round_plan *round, int slice) {
    int neighbour = (round->first_owner + slice + 1) % state->channel->ranks;
    return gs_channel_slot(state->channel, neighbour, round->number) + slice_offset(state, slice);
}

/* With more ranks than slices, the ranks own slices in turn. In a sharded pattern the position
 * advances only after every rank has owned a slice. */
static void send_slices(transfer_state *state, round_plan *round, char *slot) {
    const gs_channel *channel = state->channel;
    state->next_owner = (state->next_owner + round->owners) % channel->ranks;
    for (int slice = 0; slice < round->owners; slice++) {
        int owner = round->first_owner + slice;
        round->starts[slice] = state->next;
        position end =
            send_slice(state, state->next, owner,
                       owner == channel->rank ? NULL : slot + slice_offset(state, slice));
        if (!state->by_shard || owner == channel->ranks - 1)
            state->next = end;
    }
}

static void reduce_own_slice(const transfer_state *state, const round_plan *round) {
    int slice = state->channel->rank - round->first_owner;
    if (slice < 0 || slice >= round->owners)
        return;
    gs_reduce_inputs inputs = reduce_inputs_at(state, round->number, slice_offset(state, slice));
    if (!state->by_shard)
        inputs.shared = result_of(state, round, slice);
    reduce_slice(state, round->starts[slice], &inputs);
}

static gradsync_status collect_results(const transfer_state *state, const round_plan *round) {
    for (int slice = 0; slice < round->owners; slice++) {
        int owner = round->first_owner + slice;
        if (owner == state->channel->rank)
            continue;
        GS_TRY(gs_channel_await_reduced(state->channel, owner, round->number));
        receive_slice(state, round->starts[slice], owner, result_of(state, round, slice));
    }
    gs_channel_release(state->channel, round->number);
    return GRADSYNC_OK;
}

/* ---- Rounds in which every rank reads whole slots -------------------------------------------- */

static bool sends(const transfer_state *state, int rank) {
    return state->transfer->pattern != GS_BROADCAST || rank == state->transfer->root;
}

static void send_slot(transfer_state *state, round_plan *round, char *slot) {
    int rank = state->channel->rank;
    round->starts[0] = state->next;
    state->next = send_slice(state, state->next, rank, sends(state, rank) ? slot : NULL);
}

static void read_slots(const transfer_state *state, const round_plan *round) {
    const gs_channel *channel = state->channel;
    if (state->transfer->pattern == GS_ALL_REDUCE) {
        gs_reduce_inputs inputs = reduce_inputs_at(state, round->number, 0);
        if (channel->rank != 0)
            inputs.squares = NULL;
        reduce_slice(state, round->starts[0], &inputs);
        return;
    }
    for (int rank = 0; rank < channel->ranks; rank++)
        if (rank != channel->rank && sends(state, rank))
            receive_slice(state, round->starts[0], rank,
                          gs_channel_slot(channel, rank, round->number));
}

/* ---- The pipeline ---------------------------------------------------------------------------- */

static bool shares_results(const transfer_state *state) {
    return state->sliced && !state->by_shard;
}

static gradsync_status post(transfer_state *state, round_plan *round) {
    gs_channel *channel = state->channel;
    round->number = channel->next_round++;
    round->first_owner = state->next_owner;
    round->owners =
        (int)gs_min((size_t)channel->slices, (size_t)(channel->ranks - state->next_owner));
    GS_TRY(gs_control_status(channel->control));
    GS_TRY(gs_channel_claim(channel, round->number));
    char *slot = gs_channel_slot(channel, channel->rank, round->number);
    if (state->sliced)
        send_slices(state, round, slot);
    else
        send_slot(state, round, slot);
    gs_channel_post(channel, round->number, state->transfer->entry);
    return GRADSYNC_OK;
}

static gradsync_status read_posts(const transfer_state *state, const round_plan *round) {
    gs_channel *channel = state->channel;
    GS_TRY(
        gs_channel_await_posts(channel, round->number, state->first_round, state->transfer->entry));
    if (state->sliced)
        reduce_own_slice(state, round);
    else
        read_slots(state, round);
    if (shares_results(state))
        gs_channel_announce_reduced(channel, round->number);
    else
        gs_channel_release(channel, round->number);
    return GRADSYNC_OK;
}

static transfer_state start(gs_channel *channel, const gs_host_transfer *transfer) {
    gs_pattern pattern = transfer->pattern;
    gs_wire wire = transfer->conversion.wire;
    size_t bytes = gs_wire_bytes(wire, transfer->elements);
    transfer_state state = {.channel = channel,
                            .transfer = transfer,
                            .by_shard = gs_goes_by_shard(pattern),
                            .capacity = channel->slot_bytes,
                            .first_round = channel->next_round};
    if (pattern == GS_REDUCE_SCATTER) {
        state.sliced = true;
        state.capacity = channel->slice_bytes;
    } else if (pattern == GS_ALL_REDUCE && bytes * (size_t)(channel->ranks - 1) > UNSLICED_BYTES) {
        size_t even_share =
            gs_round_up(gs_divide_up(bytes, (size_t)channel->slices), gs_wire_bytes(wire, GS_TILE));
        state.sliced = true;
        state.capacity = gs_min(channel->slice_bytes, gs_round_up(even_share, ALIGNMENT));
    }
    return state;
}

/* Even an empty transfer takes one round, in which the ranks compare their calls. */
static gradsync_status run_rounds(gs_channel *channel, const gs_host_transfer *transfer) {
    transfer_state state = start(channel, transfer);
    round_plan rounds[IN_FLIGHT];
    GS_TRY(post(&state, &rounds[0]));
    for (size_t posted = 1, turn = 0; turn <= posted; turn++) {
        if (state.next.span < transfer->num_spans)
            GS_TRY(post(&state, &rounds[posted++ % IN_FLIGHT]));
        if (turn < posted)
            GS_TRY(read_posts(&state, &rounds[turn % IN_FLIGHT]));
        if (turn > 0 && shares_results(&state))
            GS_TRY(collect_results(&state, &rounds[(turn - 1) % IN_FLIGHT]));
    }
    return GRADSYNC_OK;
}

static void run_on_one_rank(const gs_host_transfer *transfer) {
    if (transfer->pattern == GS_ALL_GATHER || transfer->pattern == GS_BROADCAST)
        return;
    const void *own;
    gs_reduce_inputs inputs = {.ranks = 1, .arrays = &own, .squares = transfer->squares};
    for (size_t index = 0; index < transfer->num_spans; index++) {
        gs_span span = transfer->span(transfer->list, index);
        gs_span_reduce(&transfer->conversion, &span, &inputs, 0);
    }
}

static gs_span span_for_ring(const void *list, size_t index) {
    const gs_host_transfer *whole = list;
    gs_span span = whole->span(whole->list, index);
    span.count = gs_goes_direct(&whole->conversion, &span) ? 0 : span.count;
    return span;
}

static gradsync_status run_direct_then_rounds(gs_channel *channel,
                                              const gs_host_transfer *transfer) {
    size_t direct;
    GS_TRY(gs_direct_run(channel, transfer, &direct));
    if (transfer->pass == GS_PASS_WRITE || (direct > 0 && direct == transfer->elements))
        return GRADSYNC_OK;
    gs_host_transfer rest = *transfer;
    rest.span = span_for_ring;
    rest.list = transfer;
    rest.elements -= direct;
    return run_rounds(channel, &rest);
}

gradsync_status gs_host_transfer_run(gs_channel *channel, const gs_host_transfer *transfer) {
    if (channel->counters)
        return transfer->has_windows ? run_direct_then_rounds(channel, transfer)
                                     : run_rounds(channel, transfer);
    run_on_one_rank(transfer);
    return GRADSYNC_OK;
}
