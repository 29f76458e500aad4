/* gradsync_snapshot_restore. The ranks first cut the snapshot anew in their spare slots, and copy
 * it. Only then does each fill its tensors, which needs no other rank. */
#include "base/dtype.h"
#include "core/snapshot/snapshot.h"

#include <stdlib.h>

/* ---- Cutting anew ---------------------------------------------------------------------------- */

static gradsync_status refuse_lost(const gs_survey *survey) {
    static const char advice[] = "load a checkpoint instead";
    if (survey->missing_part < 0)
        return gs_error(GRADSYNC_ERR_ORDER,
                        "the last snapshot's shards were lost with all their copies; %s", advice);
    return gs_error(GRADSYNC_ERR_ORDER,
                    "the last snapshot's shard %d of %d was lost with all its copies; %s",
                    survey->missing_part, survey->ranks, advice);
}

/* Collective. A newcomer has no table, so all ranks take the source's. */
static gradsync_status share_table(gs_snapshots *self) {
    const gs_survey *survey = &self->survey;
    char *encoded = malloc(survey->table_bytes);
    if (!encoded)
        return gs_out_of_memory("a snapshot's list of tensors");
    if (self->rank == survey->source)
        memcpy(encoded, self->latest->table.encoded, survey->table_bytes);
    gradsync_status status =
        gradsync_broadcast_host(self->group, encoded, survey->table_bytes, survey->source);
    if (status == GRADSYNC_OK)
        status =
            gs_table_decode(&self->copier.old_table, encoded, survey->table_bytes, survey->ranks);
    free(encoded);
    return status;
}

gradsync_status gs_snapshots_recut(gs_snapshots *self, gradsync_stream stream) {
    const gs_table *old = &self->copier.old_table;
    GS_TRY(gs_snapshots_await(self, (gs_awaited){.copies = true}, NULL));
    GS_TRY(gs_survey_run(self));
    if (self->survey.finding == GS_LOST_SNAPSHOT)
        return refuse_lost(&self->survey);
    if (self->survey.finding == GS_NO_SNAPSHOT || self->survey.is_everywhere)
        return GRADSYNC_OK;
    gs_slot *slot = gs_spare_slot(self);
    if (self->save.slot == slot)
        GS_TRY(gs_snapshots_await(self, (gs_awaited){.save = GS_SAVE_SYNCING}, NULL));
    GS_TRY(share_table(self));
    slot->id = slot->connection = 0;
    GS_TRY(gs_table_decode(&slot->table, old->encoded, old->encoded_bytes, self->ranks));
    GS_TRY(gs_slots_reserve(self, &slot, 1, stream));
    self->copier.old_slot = self->latest;
    gs_copier_start(self, slot, true);
    return gs_snapshots_await(self, (gs_awaited){.copies = true}, NULL);
}

/* ---- Filling the tensors --------------------------------------------------------------------- */

typedef struct restoring {
    gs_snapshots *snapshots;
    gradsync_stream stream;
    gs_tensor_list wanted;
    const gradsync_tensor **by_name; /* the snapshot's tensors */
    size_t *ids;                     /* of each wanted tensor among them */
} restoring;

static int compare_names(const void *a, const void *b) {
    return strcmp((*(const gradsync_tensor *const *)a)->name,
                  (*(const gradsync_tensor *const *)b)->name);
}

static gradsync_status check_alike(const gradsync_tensor *wanted, const gradsync_tensor *kept) {
    if (wanted->count == kept->count && wanted->dtype == kept->dtype &&
        wanted->sharded == kept->sharded)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_ARGUMENT,
                    "tensor \"%s\" is %zu %s, %s, but the snapshot has %zu %s, %s", wanted->name,
                    wanted->count, gs_dtype_name(wanted->dtype),
                    wanted->sharded ? "sharded" : "not sharded", kept->count,
                    gs_dtype_name(kept->dtype), kept->sharded ? "sharded" : "not sharded");
}

static gradsync_status find_tensors(restoring *self, const gs_tensor_list *kept) {
    size_t size = sizeof(const gradsync_tensor *);
    self->by_name = (const gradsync_tensor **)calloc(kept->count + 1, size);
    self->ids = calloc(self->wanted.count + 1, sizeof *self->ids);
    if (!self->by_name || !self->ids)
        return gs_out_of_memory("the list of tensors");
    for (size_t id = 0; id < kept->count; id++)
        self->by_name[id] = &kept->of[id];
    qsort((void *)self->by_name, kept->count, size, compare_names);
    for (size_t index = 0; index < self->wanted.count; index++) {
        const gradsync_tensor *wanted = &self->wanted.of[index];
        const gradsync_tensor *const *found = bsearch(
            (const void *)&wanted, (const void *)self->by_name, kept->count, size, compare_names);
        if (!found)
            return gs_error(GRADSYNC_ERR_ARGUMENT, "the snapshot has no tensor \"%s\"",
                            wanted->name);
        GS_TRY(check_alike(wanted, *found));
        self->ids[index] = (size_t)(*found - kept->of);
    }
    return GRADSYNC_OK;
}

static gradsync_status fill_tensors(const restoring *self, const gs_slot *slot) {
    gs_backend *backend = gs_backend_of(self->snapshots->group);
    for (size_t index = 0; index < self->wanted.count; index++) {
        const gradsync_tensor *tensor = &self->wanted.of[index];
        char *kept = gs_slot_part(slot) + slot->table.offsets[self->ids[index]];
        size_t bytes = gs_part_of_rank(tensor, slot->part, slot->table.ranks).bytes;
        if (bytes > 0 && tensor->on_host)
            memcpy(tensor->data, kept, bytes);
        else if (bytes > 0)
            GS_TRY(backend->ops->copy(backend, tensor->data, kept, bytes, false, GS_NO_STREAM));
    }
    return GRADSYNC_OK;
}

static gradsync_status restore(restoring *self, bool *found) {
    gs_snapshots *snapshots = self->snapshots;
    gs_backend *backend = gs_backend_of(snapshots->group);
    GS_TRY(gs_snapshots_begin(snapshots, GS_CALL_SNAPSHOT_RESTORE));
    GS_TRY(backend->ops->wait(backend, self->stream));
    GS_TRY(gs_tensor_list_compare(snapshots->control, "what to restore", &self->wanted));
    GS_TRY(gs_snapshots_recut(snapshots, self->stream));
    if (!snapshots->latest)
        return GRADSYNC_OK;
    GS_TRY(find_tensors(self, &snapshots->latest->table.tensors));
    gs_group_note_loaded(snapshots->group, &self->wanted);
    GS_TRY(gs_group_note_load(snapshots->group, fill_tensors(self, snapshots->latest)));
    *found = true;
    return GRADSYNC_OK;
}

gradsync_status gradsync_snapshot_restore(gradsync_group *group, const gradsync_tensor *tensors,
                                          size_t num_tensors, gradsync_stream stream, bool *found) {
    if (!found)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "found is NULL");
    *found = false;
    restoring self = {.stream = stream};
    gradsync_status status = gs_snapshots_check_call(group, "snapshot_restore", stream);
    if (status == GRADSYNC_OK)
        status = gs_tensor_list_read(group, tensors, num_tensors, &self.wanted);
    if (status == GRADSYNC_OK)
        status = gs_snapshots_of(group, &self.snapshots);
    if (status == GRADSYNC_OK)
        status = restore(&self, found);
    gs_tensor_list_free(&self.wanted);
    free((void *)self.by_name);
    free(self.ids);
    return gs_snapshots_return(group, status, stream);
}
