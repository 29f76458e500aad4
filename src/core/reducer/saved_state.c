/* Saving and loading a reducer's state. docs/state-format.md describes the bytes. */
#include "base/checksum.h"
#include "base/dtype.h"
#include "base/error.h"
#include "core/reducer/reducer.h"

#include <inttypes.h>

enum {
    PLAIN_VERSION = 1,
    /* Only DiLoCo needs it, so that older libraries can read all other states. */
    DILOCO_VERSION = 2,
    HOLDS_SHARDS = 2, /* in holds_updates, in place of 1 */
    /* The flags: */
    WEIGHTED = 1,          /* `weight` was given */
    SKIP = 2,              /* a skip is pending */
    HOLDING = 4,           /* updates are held */
    STEP_WEIGHTED = 8,     /* `step_weight` was given */
    HAS_OUTER_WEIGHTS = 16 /* they have been set; only in DiLoCo's version */
};

static const char magic[8] = {'G', 'R', 'A', 'D', 'S', 'Y', 'N', 'C'};

typedef struct header {
    char magic[8];
    uint32_t version, flags;
    uint64_t length; /* of the whole state, with its checksum */
    uint32_t rank, ranks;
    uint64_t num_tensors;
    /* tensors_crc covers each tensor's name with its NUL, and then three u64: its count, its
     * gradsync_dtype, and its rows if it goes at low rank or else 0. holds_updates is 1 with
     * hold_updates, and low_rank is 0 on other wires. choice is for the next step: 0 follows
     * sync_every, 1 is set_exchange(false), and 2 is set_exchange(true). */
    uint32_t tensors_crc, holds_updates, low_rank, choice;
    /* As in gradsync_state and gradsync_stats. */
    uint64_t current_step, last_sync_step, exchanges, payload_bytes;
    /* weight is this rank's, in finished steps since the last exchange. step_weight has already
     * been added for the next step. */
    double loss_scale, weight, step_weight;
} header;

_Static_assert(sizeof(header) == 112 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "the format is this struct and the arrays as they lie in memory");

static gs_byte_range saved_part(const gs_buffer *buffer, const gs_layout *layout,
                                const gs_tensor *tensor) {
    return buffer->saved_part ? buffer->saved_part(layout, tensor) : (gs_byte_range){0};
}

/* Fills in the fields that say which rank and layout a state belongs to. */
static header identity_of(const gs_layout *layout) {
    bool low_rank = layout->options.wire == GRADSYNC_WIRE_LOW_RANK;
    header h = {.version = gs_layout_is_diloco(layout) ? DILOCO_VERSION : PLAIN_VERSION,
                .length = sizeof h + layout->num_tensors * sizeof(uint64_t) + sizeof(uint32_t),
                .rank = (uint32_t)layout->rank,
                .ranks = (uint32_t)layout->ranks,
                .num_tensors = layout->num_tensors,
                .holds_updates =
                    gs_layout_holds_shards(layout) ? HOLDS_SHARDS : layout->options.hold_updates,
                .low_rank = low_rank ? layout->options.low_rank : 0};
    gs_buffers buffers = gs_buffers_of(layout, NULL);
    memcpy(h.magic, magic, sizeof magic);
    for (size_t id = 0; id < layout->num_tensors; id++) {
        const gs_tensor *tensor = &layout->tensors[id];
        uint64_t shape[3] = {tensor->count, tensor->dtype, tensor->matrix.rows};
        h.tensors_crc = gs_crc32(h.tensors_crc, tensor->name, strlen(tensor->name) + 1);
        h.tensors_crc = gs_crc32(h.tensors_crc, shape, sizeof shape);
        for (gs_buffer_id buffer = 0; buffer < GS_BUFFERS; buffer++)
            h.length += saved_part(&buffers.of[buffer], layout, tensor).bytes;
    }
    return h;
}

static void put_state(header *h, const gs_sync_state *state) {
    h->flags = (state->weighted ? WEIGHTED : 0) | (state->skip ? SKIP : 0) |
               (state->holding ? HOLDING : 0) | (state->step_weighted ? STEP_WEIGHTED : 0) |
               (state->has_outer_weights ? HAS_OUTER_WEIGHTS : 0);
    h->choice = state->choice;
    h->current_step = state->current_step;
    h->last_sync_step = state->last_sync_step;
    h->exchanges = state->exchanges;
    h->payload_bytes = state->payload_bytes;
    h->loss_scale = state->loss_scale;
    h->weight = state->weight;
    h->step_weight = state->step_weight;
}

static gs_sync_state get_state(const header *h) {
    return (gs_sync_state){.current_step = h->current_step,
                           .last_sync_step = h->last_sync_step,
                           .exchanges = h->exchanges,
                           .payload_bytes = h->payload_bytes,
                           .loss_scale = h->loss_scale,
                           .weight = h->weight,
                           .weighted = h->flags & WEIGHTED,
                           .skip = h->flags & SKIP,
                           .holding = h->flags & HOLDING,
                           .step_weighted = h->flags & STEP_WEIGHTED,
                           .step_weight = h->step_weight,
                           .has_outer_weights = h->flags & HAS_OUTER_WEIGHTS,
                           .choice = (gs_exchange_choice)h->choice};
}

static gradsync_status copy_part(gradsync_reducer *reducer, gs_buffer_id id,
                                 const gs_tensor *tensor, unsigned char **cursor, bool saving) {
    gs_exchanger *exchanger = reducer->exchanger;
    gs_byte_range range = saved_part(&exchanger->buffers.of[id], &reducer->layout, tensor);
    unsigned char *part = *cursor;
    *cursor += range.bytes;
    if (range.bytes == 0)
        return GRADSYNC_OK;
    /* While no updates are held, the accumulator has only what earlier steps left in it. */
    if (saving && id == GS_BUFFER_ACCUMULATOR && reducer->layout.options.hold_updates &&
        !reducer->state.holding) {
        memset(part, 0, range.bytes);
        return GRADSYNC_OK;
    }
    char *stored = (char *)gs_buffer_address(exchanger, id) + range.at;
    return gs_ops(reducer)->copy(exchanger->backend, stored, part, range.bytes, saving,
                                 GS_NO_STREAM);
}

static gradsync_status copy_arrays(gradsync_reducer *reducer, unsigned char *data,
                                   bool with_buffers, bool saving) {
    const gs_layout *layout = &reducer->layout;
    unsigned char *cursor = data + sizeof(header);
    for (size_t id = 0; id < layout->num_tensors; id++, cursor += sizeof(uint64_t)) {
        void *pending = &reducer->pending[id];
        memcpy(saving ? cursor : pending, saving ? pending : cursor, sizeof(uint64_t));
    }
    /* A passthrough has no exchanger, and no buffer to save. */
    for (size_t id = 0; with_buffers && reducer->exchanger && id < layout->num_tensors; id++)
        for (gs_buffer_id buffer = 0; buffer < GS_BUFFERS; buffer++)
            GS_TRY(copy_part(reducer, buffer, &layout->tensors[id], &cursor, saving));
    return GRADSYNC_OK;
}

static gradsync_status save(gradsync_reducer *reducer, void *buffer, size_t *size) {
    GS_TRY(gs_reducer_check_between_steps(reducer, "save"));
    if (!size)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "size is NULL");
    header h = identity_of(&reducer->layout);
    size_t capacity = *size;
    *size = h.length;
    if (!buffer)
        return GRADSYNC_OK;
    if (capacity < h.length)
        return gs_error(GRADSYNC_ERR_ARGUMENT,
                        "the buffer's size is %zu bytes, but the state needs %" PRIu64, capacity,
                        h.length);
    GS_TRY(gs_group_wait(reducer->group));
    gs_sync_state state = gs_reducer_current_state(reducer);
    put_state(&h, &state);
    memcpy(buffer, &h, sizeof h);
    GS_TRY(copy_arrays(reducer, buffer, true, true));
    uint32_t crc = gs_crc32(0, buffer, h.length - sizeof crc);
    memcpy((char *)buffer + h.length - sizeof crc, &crc, sizeof crc);
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_save(gradsync_reducer *reducer, void *buffer, size_t *size) {
    return gs_reducer_return(reducer, save(reducer, buffer, size), GS_NO_STREAM);
}

#define refuse(...) gs_error(GRADSYNC_ERR_ARGUMENT, "cannot load the state: " __VA_ARGS__)

static gradsync_status read_intact_header(const unsigned char *data, size_t size, header *h) {
    uint32_t crc;
    if (memcmp(data, magic, gs_min(size, sizeof magic)) != 0)
        return refuse("it is damaged, or not gradsync's: it does not start with \"GRADSYNC\"");
    if (size < sizeof *h + sizeof crc)
        return refuse("it is truncated to %zu bytes", size);
    memcpy(h, data, sizeof *h);
    if (h->version > DILOCO_VERSION)
        return refuse("it has format version %" PRIu32 ", which is newer than this library's %d",
                      h->version, DILOCO_VERSION);
    if (h->length != size)
        return refuse("it is %s: it has %zu bytes, and says that it has %" PRIu64,
                      size < h->length ? "truncated" : "damaged or padded", size, h->length);
    memcpy(&crc, data + size - sizeof crc, sizeof crc);
    if (crc != gs_crc32(0, data, size - sizeof crc))
        return refuse("it is damaged: its checksum is wrong");
    return GRADSYNC_OK;
}

static gradsync_status check_identity(const header *saved, const header *own) {
    if (saved->num_tensors != own->num_tensors)
        return refuse("its layout has %" PRIu64 " tensors, and this reducer's has %" PRIu64,
                      saved->num_tensors, own->num_tensors);
    if (!saved->holds_updates != !own->holds_updates)
        return refuse("it was saved %s hold_updates, unlike this reducer's layout",
                      own->holds_updates ? "without" : "with");
    if (saved->holds_updates != own->holds_updates)
        return refuse("it was saved %s separate_shards, unlike this reducer's layout",
                      own->holds_updates == HOLDS_SHARDS ? "without" : "with");
    if ((saved->version == DILOCO_VERSION) != (own->version == DILOCO_VERSION))
        return refuse("it was saved %s outer_rate, unlike this reducer's layout",
                      own->version == DILOCO_VERSION ? "without" : "with");
    if (saved->low_rank != own->low_rank)
        return refuse("its layout has low_rank %" PRIu32 ", and this reducer's has %" PRIu32
                      " (0 without WIRE_LOW_RANK)",
                      saved->low_rank, own->low_rank);
    if (saved->tensors_crc != own->tensors_crc || saved->length != own->length)
        return refuse("its layout differs in the order of the tensors, or in a tensor's name, "
                      "count, dtype or rows");
    return GRADSYNC_OK;
}

static bool weight_is_valid(double weight, bool given) {
    return gs_check_weight(weight) == GRADSYNC_OK && (given || weight == 0);
}

/* A right checksum does not prove that this library wrote the values. */
static gradsync_status check_values(const header *h, const unsigned char *pending) {
    uint64_t waiting = h->current_step - h->last_sync_step;
    uint32_t known_flags = WEIGHTED | SKIP | HOLDING | STEP_WEIGHTED |
                           (h->version == DILOCO_VERSION ? HAS_OUTER_WEIGHTS : 0);
    bool valid = h->version > 0 && !(h->flags & ~known_flags) && h->choice <= GS_EXCHANGE_ALWAYS &&
                 h->last_sync_step <= h->current_step && h->current_step <= INT64_MAX &&
                 h->exchanges <= h->last_sync_step &&
                 gs_check_loss_scale(h->loss_scale) == GRADSYNC_OK &&
                 weight_is_valid(h->weight, h->flags & WEIGHTED) &&
                 weight_is_valid(h->step_weight, h->flags & STEP_WEIGHTED) &&
                 (bool)(h->flags & HOLDING) == (h->holds_updates && waiting > 0);
    for (size_t id = 0; valid && id < h->num_tensors; id++) {
        uint64_t count;
        memcpy(&count, pending + id * sizeof count, sizeof count);
        valid = count <= waiting;
    }
    return valid ? GRADSYNC_OK : refuse("it is damaged: its counters contradict each other");
}

static bool is_all_zero(const unsigned char *bytes, size_t count) {
    return count == 0 || (bytes[0] == 0 && memcmp(bytes, bytes + 1, count - 1) == 0);
}

/* Names what ties a state to the rank that saved it, or returns NULL. */
static const char *find_rank_specific(const gs_layout *layout, const header *h,
                                      const unsigned char *data) {
    if (h->current_step != h->last_sync_step)
        return "pending updates";
    if (h->flags & (SKIP | WEIGHTED | STEP_WEIGHTED))
        return h->flags & SKIP ? "a pending skip" : "a pending weight";
    gs_buffers buffers = gs_buffers_of(layout, NULL);
    const unsigned char *cursor = data + sizeof *h + layout->num_tensors * sizeof(uint64_t);
    for (size_t id = 0; id < layout->num_tensors; id++) {
        for (gs_buffer_id buffer = 0; buffer < GS_BUFFERS; buffer++) {
            size_t bytes = saved_part(&buffers.of[buffer], layout, &layout->tensors[id]).bytes;
            /* Every other saved buffer is the same on all ranks. */
            if (buffer == GS_BUFFER_ACCUMULATOR && !is_all_zero(cursor, bytes))
                return buffers.of[buffer].purpose;
            cursor += bytes;
        }
    }
    return NULL;
}

/* Held shards have the sizes of the rank that saved them. */
static gs_layout layout_as_saved(const gs_layout *layout, const header *saved) {
    gs_layout as_saved = *layout;
    if (saved->rank < saved->ranks && saved->ranks <= GRADSYNC_MAX_RANKS) {
        as_saved.rank = (int)saved->rank;
        as_saved.ranks = (int)saved->ranks;
    }
    return as_saved;
}

static gradsync_status check_rank(const gradsync_reducer *reducer, const header *saved,
                                  const unsigned char *data) {
    const gs_layout *layout = &reducer->layout;
    const gs_control *control = gs_control_of(reducer->group);
    if (saved->rank == (uint32_t)layout->rank && saved->ranks == (uint32_t)layout->ranks)
        return GRADSYNC_OK;
    gs_layout as_saved = layout_as_saved(layout, saved);
    const char *rank_specific = find_rank_specific(&as_saved, saved, data);
    if (!rank_specific)
        return GRADSYNC_OK;
    /* A state records its place in the reducer's group, which need not be the whole job. */
    gs_strbuf in_job = {0};
    if (gs_control_is_part(control))
        gs_strbuf_add(&in_job, " in its part (rank %d of the job)", gs_own_job_rank(control));
    return refuse("it is that of rank %" PRIu32 " of %" PRIu32
                  ", and this is rank %d of %d%s; it holds what is particular to a rank (%s)",
                  saved->rank, saved->ranks, layout->rank, layout->ranks, in_job.text,
                  rank_specific);
}

static gradsync_status load(gradsync_reducer *reducer, const void *buffer, size_t size) {
    GS_TRY(gs_reducer_check_between_steps(reducer, "load"));
    if (!buffer)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "buffer is NULL");
    if (reducer->in_graph)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED,
                        "load cannot follow a graph capture; load first, then capture");
    header saved;
    GS_TRY(read_intact_header(buffer, size, &saved));
    gs_layout as_saved = layout_as_saved(&reducer->layout, &saved);
    header own = identity_of(&as_saved);
    GS_TRY(check_identity(&saved, &own));
    GS_TRY(check_values(&saved, (const unsigned char *)buffer + sizeof saved));
    GS_TRY(check_rank(reducer, &saved, buffer));
    if (saved.flags & (WEIGHTED | STEP_WEIGHTED) && reducer->layout.options.op == GRADSYNC_SUM)
        return refuse("it has a pending weight, which SUM cannot take");
    GS_TRY(gs_group_wait(reducer->group));
    bool with_buffers = saved.holds_updates != HOLDS_SHARDS || saved.flags & HOLDING;
    GS_TRY(copy_arrays(reducer, (unsigned char *)buffer, with_buffers, false));
    reducer->state = get_state(&saved);
    reducer->has_loaded_state = true;
    reducer->last_step = GS_LAST_NO_EXCHANGE;
    return GRADSYNC_OK;
}

gradsync_status gradsync_reducer_load(gradsync_reducer *reducer, const void *buffer, size_t size) {
    gradsync_status status = gs_reducer_return(reducer, load(reducer, buffer, size), GS_NO_STREAM);
    return gs_group_note_load(reducer ? reducer->group : NULL, status);
}
