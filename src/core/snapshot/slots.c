/* Which rank keeps whose shards, and the memory for them. */
#include "core/snapshot/snapshot.h"

#include <stdlib.h>

/* ---- Placing the copies ---------------------------------------------------------------------- */

/* Positions are those in the snapshots' `by_machine`. */
typedef struct machine_span {
    int first, count;
} machine_span;

static machine_span machine_at(const gs_snapshots *self, int first) {
    machine_span span = {first, 1};
    while (first + span.count < self->ranks &&
           self->by_machine[first + span.count].machine == self->by_machine[first].machine)
        span.count++;
    return span;
}

static machine_span largest_machine(const gs_snapshots *self) {
    machine_span largest = {0};
    for (machine_span each = {0}; each.first + each.count < self->ranks;) {
        each = machine_at(self, each.first + each.count);
        if (each.count > largest.count)
            largest = each;
    }
    return largest;
}

/* A shift by the largest machine's ranks leaves every machine, and gives each rank one copy. Only
 * if one machine has most of the ranks must the others keep several. */
static int keeper_of(int position, machine_span largest, int ranks) {
    int from = (position - largest.first + ranks) % ranks, to = from + largest.count;
    if (largest.count == ranks)
        to = from + 1;
    else if (2 * largest.count > ranks)
        to = from < largest.count ? largest.count + from % (ranks - largest.count)
                                  : from - largest.count;
    return (largest.first + to) % ranks;
}

static gradsync_status list_copies(const gs_snapshots *self, gs_slot *slot) {
    free(slot->copied_parts);
    slot->copied_parts = NULL;
    slot->num_copies = 0;
    slot->part = self->rank;
    if (!self->group->elastic || self->ranks == 1)
        return GRADSYNC_OK;
    if (!(slot->copied_parts = calloc((size_t)self->ranks, sizeof *slot->copied_parts)))
        return gs_out_of_memory("a snapshot");
    machine_span largest = largest_machine(self);
    for (int position = 0; position < self->ranks; position++)
        if (self->by_machine[keeper_of(position, largest, self->ranks)].rank == self->rank &&
            self->by_machine[position].rank < slot->table.parts_with_shards)
            slot->copied_parts[slot->num_copies++] = (int)self->by_machine[position].rank;
    return GRADSYNC_OK;
}

static bool lies_within(const gs_extract *extract, size_t begin, size_t end) {
    return begin <= extract->at && extract->at <= end && extract->bytes <= end - extract->at;
}

const char *gs_slot_find(const gs_slot *slot, const gs_extract *extract) {
    if (extract->bytes == 0 || !extract->snapshot || slot->id != extract->snapshot ||
        !slot->is_filled)
        return NULL;
    const gs_table *table = &slot->table;
    size_t end = table->shards_at + table->shard_bytes;
    if (extract->part == (uint64_t)slot->part)
        return lies_within(extract, 0, end) ? gs_slot_part(slot) + extract->at : NULL;
    for (int i = 0; i < slot->arrived_copies; i++)
        if (extract->part == (uint64_t)slot->copied_parts[i] &&
            lies_within(extract, table->shards_at, end))
            return slot->copies.data + (size_t)i * table->shard_bytes +
                   (extract->at - table->shards_at);
    return NULL;
}

/* ---- Memory ---------------------------------------------------------------------------------- */

/* A list whose sizes vary a little, as those of pickled objects do, keeps its memory. */
enum {
    GRANULE = 1 << 20,
    MOST_UNUSED = 8 << 20
};

static size_t own_bytes(const gs_slot *slot) {
    return gs_round_up(GS_MARK_BYTES + slot->table.shards_at + slot->table.shard_bytes, GRANULE);
}

static size_t copies_bytes(const gs_slot *slot) {
    return gs_round_up((size_t)slot->num_copies * slot->table.shard_bytes, GRANULE);
}

static bool suits(size_t capacity, size_t bytes) {
    return bytes <= capacity && capacity - bytes <= MOST_UNUSED;
}

static bool own_suits(const gs_slot *slot) {
    return slot->own && suits(slot->own->bytes, own_bytes(slot));
}

static bool copies_suit(const gs_slot *slot) {
    return suits(slot->copies.bytes, copies_bytes(slot));
}

static size_t growth(const gs_slot *slot) {
    size_t own = slot->own ? slot->own->bytes : 0;
    return gs_max(own_bytes(slot), own) - own + gs_max(copies_bytes(slot), slot->copies.bytes) -
           slot->copies.bytes;
}

static void free_memory(gs_backend *backend, gs_slot *slot) {
    if (slot->own)
        backend->ops->free_pinned(backend, slot->own);
    slot->own = NULL;
    (void)gs_pages_resize(&slot->copies, 0);
}

void gs_slot_free(gs_backend *backend, gs_slot *slot) {
    free_memory(backend, slot);
    free(slot->copied_parts);
    gs_table_free(&slot->table);
}

static gradsync_status allocate(gs_backend *backend, gs_slot *slot) {
    if (!own_suits(slot))
        GS_TRY(backend->ops->allocate_pinned(backend, own_bytes(slot), &slot->own));
    if (!copies_suit(slot) && !gs_pages_resize(&slot->copies, copies_bytes(slot)))
        return gs_out_of_memory("a snapshot");
    return GRADSYNC_OK;
}

typedef struct demand {
    uint64_t bytes, available;
} demand;

static gradsync_status refuse(const gs_snapshots *self, int64_t rank, const char *who,
                              uint64_t bytes, const char *lack) {
    return gs_error(GRADSYNC_ERR_ARGUMENT,
                    "there is too little host memory for snapshots of these tensors: %s %d would "
                    "need %.0f MiB more, %s; use checkpoints instead",
                    who, gs_job_rank(gs_rank_info_of(self->group), (int)rank),
                    (double)bytes / (1 << 20), lack);
}

static gradsync_status check_machines(const gs_snapshots *self, const demand *demands) {
    for (machine_span each = {0}; each.first + each.count < self->ranks;) {
        demand total = {0, UINT64_MAX};
        each = machine_at(self, each.first + each.count);
        for (int position = each.first; position < each.first + each.count; position++) {
            const demand *one = &demands[self->by_machine[position].rank];
            total = (demand){total.bytes + one->bytes, gs_min(total.available, one->available)};
        }
        if (total.bytes <= total.available)
            continue;
        gs_strbuf lack = {0};
        gs_strbuf_add(&lack, "and has %.0f MiB", (double)total.available / (1 << 20));
        return refuse(self, self->by_machine[each.first].rank, "the machine of rank", total.bytes,
                      lack.text);
    }
    return GRADSYNC_OK;
}

static gradsync_status check_ranks(const gs_snapshots *self, const demand *demands) {
    for (int rank = 0; rank < self->ranks; rank++)
        if (demands[rank].available == 0)
            return refuse(self, rank, "rank", demands[rank].bytes, "which the system refuses");
    return GRADSYNC_OK;
}

static gradsync_status check_all(const gs_snapshots *self, demand own,
                                 gradsync_status (*check)(const gs_snapshots *, const demand *)) {
    void *demands = NULL;
    gradsync_status status = gs_snapshots_all_gather(self, &own, sizeof own, &demands);
    if (status == GRADSYNC_OK)
        status = check(self, demands);
    free(demands);
    return status;
}

/* The ranks meet around each stage. So no transfer is under way while they allocate, and none
 * measures its machine's memory while another changes it. */
static gradsync_status reallocate(gs_snapshots *self, gs_slot *const *slots, int count,
                                  gradsync_stream stream) {
    gs_backend *backend = gs_backend_of(self->group);
    uint64_t bytes = 0;
    GS_TRY(backend->ops->wait(backend, stream));
    for (int i = 0; i < count; i++)
        bytes += growth(slots[i]);
    GS_TRY(check_all(self, (demand){bytes, gs_available_memory()}, check_machines));
    gradsync_status status = GRADSYNC_OK;
    for (int i = 0; i < count && status == GRADSYNC_OK; i++)
        status = allocate(backend, slots[i]);
    if (status != GRADSYNC_OK && status != GRADSYNC_ERR_MEMORY)
        return status;
    status = check_all(self, (demand){bytes, status == GRADSYNC_OK ? UINT64_MAX : 0}, check_ranks);
    if (status != GRADSYNC_ERR_ARGUMENT)
        return status;
    for (int i = 0; i < count; i++)
        free_memory(backend, slots[i]);
    GS_TRY(gs_control_barrier(self->control));
    return status;
}

gradsync_status gs_slots_reserve(gs_snapshots *self, gs_slot *const *slots, int count,
                                 gradsync_stream stream) {
    uint64_t unsuited = 0;
    for (int i = 0; i < count; i++) {
        GS_TRY(list_copies(self, slots[i]));
        unsuited += !own_suits(slots[i]) || !copies_suit(slots[i]);
    }
    GS_TRY(gs_control_sum(self->control, &unsuited));
    if (unsuited > 0)
        GS_TRY(reallocate(self, slots, count, stream));
    for (int i = 0; i < count; i++)
        slots[i]->connection = self->connection;
    return GRADSYNC_OK;
}
