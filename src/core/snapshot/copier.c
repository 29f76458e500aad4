/* The thread that completes a slot while training goes on. Its functions return false once it must
 * stop. It makes no CUDA call. */
#include "core/snapshot/snapshot.h"

static const double shortest_nap_s = 1e-4, longest_nap_s = 2e-3;

/* An aborted transfer ends as if it had succeeded, but no rank aborts before all know of the
 * failure. So a part is sound if the group still works after its mark has been seen. */
static bool await_part(gs_snapshots *self, const gs_slot *slot) {
    double nap_s = shortest_nap_s;
    while (*gs_slot_mark(slot) != slot->id) {
        if (gs_snapshots_must_stop(self))
            return false;
        gs_sleep(nap_s);
        nap_s = fmin(2 * nap_s, longest_nap_s);
    }
    return !gs_snapshots_must_stop(self);
}

static bool compute_checksums(gs_snapshots *self, gs_slot *slot) {
    const gs_table *table = &slot->table;
    const char *part = gs_slot_part(slot);
    uint64_t checksum = 0;
    for (size_t at = 0; at < table->unsharded_bytes; at += GS_MAX_EXTRACT_BYTES) {
        size_t bytes = gs_min(table->unsharded_bytes - at, GS_MAX_EXTRACT_BYTES);
        checksum = gs_mix(checksum, gs_quick_checksum(part + at, bytes));
        self->copier.client.progress++;
        if (gs_snapshots_must_stop(self))
            return false;
    }
    slot->unsharded_checksum = checksum;
    /* The digest only shows that training has moved on, so a sample of each shard will do. */
    for (size_t id = 0; id < table->tensors.count; id++) {
        size_t bytes = gs_part_of_rank(&table->tensors.of[id], slot->part, table->ranks).bytes;
        checksum = gs_mix(checksum, gs_crc32(0, part + table->offsets[id], gs_min(bytes, 4096)));
    }
    slot->digest = checksum | 1;
    return true;
}

/* ---- Cutting a snapshot anew ----------------------------------------------------------------- */

static bool obtain(gs_snapshots *self, int holder, gs_extract extract, char *to) {
    const gs_slot *old = self->copier.old_slot;
    extract.snapshot = self->survey.id;
    const char *own = old ? gs_slot_find(old, &extract) : NULL;
    if (!own)
        return gs_client_fetch(&self->copier.client, holder, extract, to);
    memcpy(to, own, extract.bytes);
    self->copier.client.progress++;
    return !gs_snapshots_must_stop(self);
}

static bool obtain_unsharded(gs_snapshots *self, gs_slot *slot) {
    const gs_slot *old = self->copier.old_slot;
    const gs_survey *survey = &self->survey;
    bool has_same = old && old->is_filled && old->unsharded_checksum == survey->unsharded_checksum;
    gs_extract all = {.part = (uint64_t)(has_same ? old->part : survey->source_part),
                      .bytes = slot->table.unsharded_bytes};
    return all.bytes == 0 || obtain(self, survey->source, all, gs_slot_part(slot));
}

static bool obtain_shard(gs_snapshots *self, gs_slot *slot, size_t id) {
    gs_byte_range shard = gs_part_of_rank(&slot->table.tensors.of[id], slot->part, self->ranks);
    for (size_t done = 0; done < shard.bytes;) {
        gs_extract extract =
            gs_table_locate(&self->copier.old_table, id, shard.at + done, shard.bytes - done);
        if (!obtain(self, self->survey.holders[extract.part], extract,
                    gs_slot_part(slot) + slot->table.offsets[id] + done))
            return false;
        done += extract.bytes;
    }
    return true;
}

static bool cut_part(gs_snapshots *self, gs_slot *slot) {
    for (size_t id = 0; id < slot->table.tensors.count; id++)
        if (slot->table.tensors.of[id].sharded && !obtain_shard(self, slot, id))
            return false;
    return obtain_unsharded(self, slot);
}

/* ---- The thread ------------------------------------------------------------------------------ */

static bool complete(gs_snapshots *self, gs_slot *slot) {
    const gs_table *table = &slot->table;
    if (!(self->copier.recuts ? cut_part(self, slot) : await_part(self, slot)) ||
        !compute_checksums(self, slot))
        return false;
    slot->is_filled = true;
    for (int i = 0; i < slot->num_copies; slot->arrived_copies = ++i) {
        int part = slot->copied_parts[i];
        gs_extract shards = {slot->id, (uint64_t)part, table->shards_at, table->shard_bytes};
        if (!gs_client_fetch(&self->copier.client, part, shards,
                             slot->copies.data + (size_t)i * table->shard_bytes))
            return false;
    }
    return true;
}

static gs_slot *next_slot(gs_snapshots *self) {
    pthread_mutex_lock(&self->lock);
    while (!self->copier.slot && !self->is_stopping)
        gs_condition_wait(&self->changed, &self->lock, INFINITY);
    pthread_mutex_unlock(&self->lock);
    return self->copier.slot;
}

static void *run(void *argument) {
    gs_snapshots *self = argument;
    for (gs_slot *slot; (slot = next_slot(self)); self->copier.slot = NULL) {
        gs_snapshot_thread_begin();
        bool is_complete = !gs_snapshots_must_stop(self) && complete(self, slot);
        gs_snapshot_thread_end();
        if (!is_complete)
            break;
    }
    return NULL;
}

gradsync_status gs_copier_open(gs_snapshots *self) {
    gs_copier *copier = &self->copier;
    gs_interrupt stop = {.interrupted = gs_snapshots_must_stop, .context = self};
    GS_TRY(gs_client_open(&copier->client, &self->servers, stop));
    GS_TRY(gs_thread_start(&copier->thread, "gradsync-copy", run, self));
    copier->has_thread = true;
    return GRADSYNC_OK;
}

static void hand_over(gs_snapshots *self, gs_slot *slot) {
    pthread_mutex_lock(&self->lock);
    if (slot)
        self->copier.slot = slot;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

/* The key is new in each generation, so takes that a failure has parted never share an id. */
uint64_t gs_next_snapshot_id(const gs_snapshots *self) {
    return gs_local_name(&self->servers.key, self->sequence + 1) | 1;
}

void gs_copier_start(gs_snapshots *self, gs_slot *slot, bool recuts) {
    slot->is_filled = false;
    slot->arrived_copies = 0;
    slot->id = gs_next_snapshot_id(self);
    slot->sequence = ++self->sequence;
    self->copier.recuts = recuts;
    self->latest = slot;
    hand_over(self, slot);
}

void gs_copier_close(gs_snapshots *self) {
    gs_copier *copier = &self->copier;
    hand_over(self, NULL);
    if (copier->has_thread)
        pthread_join(copier->thread, NULL);
    copier->has_thread = false;
    copier->slot = NULL;
    gs_client_close(&copier->client);
    gs_table_free(&copier->old_table);
}
