/* gradsync_snapshot_take. A take of the same tensors as before allocates nothing. */
#include "core/snapshot/snapshot.h"

#include <stdlib.h>

/* Reads the tensors into the list of the last take, if the spare slot is ready for them. */
static gradsync_status reread(gs_snapshots *self, const gradsync_tensor *tensors, size_t count,
                              bool *fits) {
    const gs_slot *slot = gs_spare_slot(self);
    *fits = self->control && slot->connection == self->connection && (tensors || count == 0) &&
            self->given.of && self->given.count == count && slot->table.tensors.count == count;
    for (size_t id = 0; *fits && id < count; id++) {
        GS_TRY(gs_tensor_read(self->group, tensors, id, &self->given.of[id]));
        *fits = gs_tensors_match(&self->given.of[id], &slot->table.tensors.of[id]);
    }
    return GRADSYNC_OK;
}

static gradsync_status read_anew(gs_snapshots *self, const gradsync_tensor *tensors, size_t count) {
    gs_tensor_list_free(&self->given);
    free(self->copies);
    self->copies = NULL;
    gradsync_status status = gs_tensor_list_read(self->group, tensors, count, &self->given);
    if (status == GRADSYNC_OK && !(self->copies = calloc(count + 1, sizeof *self->copies)))
        status = gs_out_of_memory("a snapshot");
    if (status != GRADSYNC_OK)
        gs_tensor_list_free(&self->given);
    return status;
}

/* Collective. With no snapshot to keep, it prepares the next take's slot too. */
static gradsync_status prepare(gs_snapshots *self, gradsync_stream stream) {
    gs_slot *slots[] = {gs_spare_slot(self), &self->slots[1]};
    int count = self->latest ? 1 : 2;
    GS_TRY(gs_tensor_list_compare(self->control, "a snapshot", &self->given));
    for (int i = 0; i < count; i++) {
        slots[i]->id = slots[i]->connection = 0;
        GS_TRY(gs_table_make(&slots[i]->table, &self->given, self->ranks));
    }
    return gs_slots_reserve(self, slots, count, stream);
}

static gradsync_status copy_tensors(gs_snapshots *self, gs_slot *slot, gradsync_stream stream) {
    gs_backend *backend = gs_backend_of(self->group);
    gs_copy_list list = {.of = self->copies, .mark = gs_slot_mark(slot)};
    slot->id = 0;
    for (size_t id = 0; id < self->given.count; id++) {
        const gradsync_tensor *tensor = &self->given.of[id];
        gs_copy copy = {gs_slot_part(slot) + slot->table.offsets[id], tensor->data,
                        gs_part_of_rank(tensor, self->rank, self->ranks).bytes};
        if (copy.bytes > 0 && tensor->on_host)
            memcpy(copy.to, copy.from, copy.bytes);
        else if (copy.bytes > 0)
            self->copies[list.count++] = copy;
    }
    list.value = gs_next_snapshot_id(self);
    GS_TRY(backend->ops->copy_to_pinned(backend, &list, stream));
    gs_copier_start(self, slot, false);
    return GRADSYNC_OK;
}

static gradsync_status take(gradsync_group *group, const gradsync_tensor *tensors, size_t count,
                            gradsync_stream stream) {
    gs_snapshots *self;
    bool fits;
    GS_TRY(gs_snapshots_check_call(group, "snapshot_take", stream));
    GS_TRY(gs_snapshots_of(group, &self));
    GS_TRY(reread(self, tensors, count, &fits));
    if (!fits)
        GS_TRY(read_anew(self, tensors, count));
    for (size_t id = 0; group->reducer_calls && id < count; id++)
        GS_TRY(group->reducer_calls->check_saved(group, &self->given.of[id]));
    GS_TRY(gs_snapshots_begin(self, GS_CALL_SNAPSHOT_TAKE));
    /* The spare slot is free once the last snapshot is whole, and no save reads the one before. A
     * save that cannot even create its file is reported without delay. */
    bool is_new = !fits, is_being_saved = self->save.slot == gs_spare_slot(self);
    gs_awaited awaited = {true, is_being_saved ? GS_SAVE_SYNCING : GS_SAVE_READING};
    GS_TRY(gs_snapshots_await(self, awaited, &is_new));
    GS_TRY(gs_save_report(self));
    if (is_new)
        GS_TRY(prepare(self, stream));
    return copy_tensors(self, gs_spare_slot(self), stream);
}

gradsync_status gradsync_snapshot_take(gradsync_group *group, const gradsync_tensor *tensors,
                                       size_t num_tensors, gradsync_stream stream) {
    return gs_snapshots_return(group, take(group, tensors, num_tensors, stream), stream);
}
