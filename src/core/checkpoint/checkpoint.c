/* What saving and loading share: the call, and moving tensors to and from rank 0's file. */
#include "core/checkpoint/checkpoint.h"
#include "base/dtype.h"
#include "base/system.h"
#include "base/text.h"
#include "core/group/group.h"
#include "safetensors/safetensors.h"

#include <stdlib.h>
#include <string.h>

/* ---- The call -------------------------------------------------------------------------------- */

enum {
    STILL_WORKING = -1
};

static const double report_every_s = 0.05;

gradsync_status gs_checkpoint_report_progress(gs_checkpoint *self) {
    if (gs_now() - self->reported_at < report_every_s)
        return GRADSYNC_OK;
    gs_control_abort_if_interrupted(gs_control_of(self->group));
    int32_t word = STILL_WORKING;
    GS_TRY(gs_control_broadcast(gs_control_of(self->group), &word, sizeof word));
    self->reported_at = gs_now();
    return GRADSYNC_OK;
}

gradsync_status gs_checkpoint_share_status(gs_checkpoint *self, gradsync_status status) {
    gs_control *control = gs_control_of(self->group);
    if (gs_is_failure(status))
        return status;
    char message[GS_MESSAGE_SIZE] = "";
    if (status != GRADSYNC_OK)
        gs_format(message, sizeof message, "cannot %s \"%.1024s\": %s",
                  self->saving ? "save" : "load", self->path ? self->path : "",
                  gradsync_last_error());
    int32_t word = (int32_t)status;
    do
        GS_TRY(gs_control_broadcast(control, &word, sizeof word));
    while (word == STILL_WORKING);
    self->reported_at = gs_now();
    if (word == GRADSYNC_OK)
        return GRADSYNC_OK;
    GS_TRY(gs_control_broadcast(control, message, sizeof message));
    return gs_error((gradsync_status)word, "%.*s", GS_MESSAGE_SIZE - 1, message);
}

static gradsync_status check_count(size_t num_tensors) {
    if (num_tensors > GS_MAX_FILE_TENSORS)
        return gs_error(GRADSYNC_ERR_ARGUMENT, "num_tensors is %zu; a checkpoint's limit is %d",
                        num_tensors, GS_MAX_FILE_TENSORS);
    return GRADSYNC_OK;
}

gradsync_status gs_check_fit_for_a_file(const gs_tensor_list *tensors) {
    GS_TRY(check_count(tensors->count));
    size_t room = PTRDIFF_MAX - GS_MAX_HEADER_BYTES - GS_HEADER_PREFIX_BYTES;
    for (const gradsync_tensor *tensor = tensors->of; tensor < tensors->of + tensors->count;
         tensor++) {
        uint32_t code;
        for (size_t at = 0, length; tensor->name[at]; at += length)
            if (!(length = gs_utf8_decode(tensor->name + at, &code)))
                return gs_error(GRADSYNC_ERR_ARGUMENT, "the name \"%s\" is not UTF-8 at byte %zu",
                                tensor->name, at);
        if (strcmp(tensor->name, GS_METADATA_KEY) == 0)
            return gs_error(GRADSYNC_ERR_ARGUMENT, "the name \"%s\" is reserved by safetensors",
                            tensor->name);
        if (__builtin_sub_overflow(room, tensor->count * gs_dtype_size(tensor->dtype), &room))
            return gs_error(GRADSYNC_ERR_ARGUMENT,
                            "tensor \"%s\" has count %zu, which is more than a file can hold",
                            tensor->name, tensor->count);
    }
    return GRADSYNC_OK;
}

static gradsync_status check_arguments(gs_checkpoint *self, const gradsync_tensor *tensors,
                                       size_t num_tensors) {
    const char *call = self->saving ? "checkpoint_save" : "checkpoint_load";
    bool capturing;
    GS_TRY(gs_group_check_between_steps(self->group, call));
    if (self->saving)
        GS_TRY(gs_group_check_has_state(self->group, call));
    GS_TRY(gs_group_is_capturing(self->group, self->stream, &capturing));
    if (capturing)
        return gs_error(GRADSYNC_ERR_UNSUPPORTED, "%s blocks, so a graph cannot capture it", call);
    GS_TRY(check_count(num_tensors));
    GS_TRY(gs_tensor_list_read(self->group, tensors, num_tensors, &self->tensors));
    const gs_reducer_calls *reducers = self->saving ? self->group->reducer_calls : NULL;
    for (size_t id = 0; reducers && id < self->tensors.count; id++)
        GS_TRY(reducers->check_saved(self->group, &self->tensors.of[id]));
    return gs_check_fit_for_a_file(&self->tensors);
}

/* The ranks meet before and after they allocate, so that no transfer is under way meanwhile. */
static gradsync_status begin(gs_checkpoint *self) {
    gs_backend *backend = gs_backend_of(self->group);
    gs_call call = {.kind = self->saving ? GS_CALL_CHECKPOINT_SAVE : GS_CALL_CHECKPOINT_LOAD};
    self->rank = gradsync_rank(self->group);
    self->ranks = gradsync_num_workers(self->group);
    GS_TRY(gs_operation_issue(self->group, call, NULL));
    GS_TRY(backend->ops->wait(backend, self->stream));
    GS_TRY(gs_tensor_list_compare(backend->control, "a checkpoint", &self->tensors));
    /* A save in the background was asked for first, and may be to the same file. */
    if (self->group->snapshots)
        GS_TRY(self->group->snapshots->await_save(self->group));
    self->scratch = self->buffer = malloc(GS_SCRATCH_BYTES);
    if (!self->buffer)
        return gs_out_of_memory("a checkpoint");
    if (backend->ops->has_streams && self->ranks > 1)
        GS_TRY(backend->ops->scratch(backend, (void **)&self->scratch));
    bool has_path = self->rank != 0 || (self->path && *self->path);
    return gs_checkpoint_share_status(
        self, has_path ? GRADSYNC_OK : gs_error(GRADSYNC_ERR_ARGUMENT, "path is NULL or empty"));
}

gradsync_status gs_checkpoint_run(gs_checkpoint request, const gradsync_tensor *tensors,
                                  size_t num_tensors, gradsync_status (*run)(gs_checkpoint *)) {
    gradsync_status status = check_arguments(&request, tensors, num_tensors);
    if (status == GRADSYNC_OK)
        status = begin(&request);
    if (status == GRADSYNC_OK) {
        gs_group_note_checkpoint(request.group, true);
        status = run(&request);
        gs_group_note_checkpoint(request.group, false);
    }
    status = gs_group_return(request.group, status, request.stream);
    if (status != GRADSYNC_OK && request.has_changed_tensors &&
        !strstr(gradsync_last_error(), "partly loaded"))
        gs_set_error("%.3900s; the tensors are partly loaded", gradsync_last_error());
    gs_tensor_list_free(&request.tensors);
    free(request.buffer);
    return status;
}

/* ---- Moving tensors -------------------------------------------------------------------------- */

enum {
    /* A smaller piece shares its batch with others, since a transfer's latency would dominate. */
    LARGE_PIECE = 128 << 10,
    PIECES_IN_BATCH = 256,
    /* The ranks learn of a write error after at most this many more bytes. */
    BYTES_BETWEEN_REPORTS = 64 << 20
};

typedef struct batch {
    gs_piece pieces[PIECES_IN_BATCH];
    size_t count, bytes;
    bool needs_transfer; /* a rank other than 0 sends or needs a piece */
} batch;

typedef struct relay {
    gs_checkpoint *call;
    gs_backend *backend;
    const size_t *order;
    gs_file_access *access;
    void *context;
    size_t position, at;         /* the next piece's tensor in `order`, and its first byte */
    gradsync_status file_status; /* rank 0's first refusal, which it has yet to share */
} relay;

static const gradsync_tensor *tensor_of(const relay *self, const gs_piece *piece) {
    return &self->call->tensors.of[piece->id];
}

static bool peek_piece(relay *self, gs_piece *piece) {
    for (; self->position < self->call->tensors.count; self->position++, self->at = 0) {
        *piece = (gs_piece){.id = self->order ? self->order[self->position] : self->position,
                            .at = self->at};
        const gradsync_tensor *tensor = tensor_of(self, piece);
        if (self->at == tensor->count * gs_dtype_size(tensor->dtype))
            continue;
        piece->owner = (int)(self->at / gs_part_of_rank(tensor, 0, self->call->ranks).bytes);
        gs_byte_range part = gs_part_of_rank(tensor, piece->owner, self->call->ranks);
        piece->bytes = gs_min(part.at + part.bytes - self->at, GS_SCRATCH_BYTES);
        return true;
    }
    return false;
}

static bool cut_batch(relay *self, batch *next) {
    gs_piece piece;
    next->count = next->bytes = 0;
    next->needs_transfer = false;
    while (next->count < PIECES_IN_BATCH && peek_piece(self, &piece)) {
        bool is_large = piece.bytes >= LARGE_PIECE;
        if (next->count > 0 && (is_large || next->bytes + piece.bytes > GS_SCRATCH_BYTES))
            break;
        piece.buffer_at = next->bytes;
        next->pieces[next->count++] = piece;
        next->bytes += piece.bytes;
        next->needs_transfer |= piece.owner != 0 || (!self->call->saving && self->call->ranks > 1 &&
                                                     !tensor_of(self, &piece)->sharded);
        self->at += piece.bytes;
        if (is_large)
            break;
    }
    return next->count > 0;
}

/* NULL unless this rank gives the piece to a save, or gets it from a load. */
static char *own_address(const relay *self, const gs_piece *piece) {
    const gs_checkpoint *call = self->call;
    const gradsync_tensor *tensor = tensor_of(self, piece);
    if (piece->owner != call->rank && (call->saving || tensor->sharded))
        return NULL;
    return (char *)tensor->data + (piece->at - gs_part_of_rank(tensor, call->rank, call->ranks).at);
}

static bool is_on_gpu(const relay *self, const gs_piece *piece) {
    return self->backend->ops->has_streams && !tensor_of(self, piece)->on_host;
}

/* Copies this rank's pieces into the buffer for a save, and out of it for a load. */
static gradsync_status copy_own_pieces(const relay *self, const batch *current) {
    bool saving = self->call->saving;
    for (const gs_piece *piece = current->pieces; piece < current->pieces + current->count;
         piece++) {
        char *own = own_address(self, piece), *buffered = self->call->buffer + piece->buffer_at;
        if (own && is_on_gpu(self, piece))
            GS_TRY(self->backend->ops->copy(self->backend, own, buffered, piece->bytes, saving,
                                            self->call->stream));
        else if (own)
            memcpy(saving ? buffered : own, saving ? own : buffered, piece->bytes);
    }
    return GRADSYNC_OK;
}

static gradsync_status copy_scratch(const relay *self, size_t bytes, bool to_buffer) {
    const gs_checkpoint *call = self->call;
    if (call->scratch == call->buffer)
        return GRADSYNC_OK;
    return self->backend->ops->copy(self->backend, call->scratch, call->buffer, bytes, to_buffer,
                                    call->stream);
}

/* After a refusal rank 0 leaves the file alone, but keeps in step until it can tell the others. */
static gradsync_status access_file(relay *self, const batch *current, char *bytes) {
    for (size_t i = 0; self->call->rank == 0 && !self->file_status && i < current->count; i++)
        self->file_status =
            self->access(self->context, &current->pieces[i], bytes + current->pieces[i].buffer_at);
    return gs_is_failure(self->file_status) ? self->file_status : GRADSYNC_OK;
}

/* Where a batch of one piece lies in this rank's tensor, if that is the kind of memory asked for.
 * Such a batch need not pass through the buffer, unless it is in allocated memory, which a
 * broadcast takes from all ranks or from none. */
static char *address_in_place(const relay *self, const batch *current, bool on_gpu) {
    bool fits = current->count == 1 && is_on_gpu(self, current->pieces) == on_gpu;
    char *address = fits ? own_address(self, current->pieces) : NULL;
    return gs_allocation_at(self->call->group, address) ? NULL : address;
}

static gradsync_status broadcast(const relay *self, char *in_place, size_t bytes, int root) {
    const gs_checkpoint *call = self->call;
    GS_TRY(gradsync_broadcast(call->group, in_place ? in_place : call->scratch, bytes, GRADSYNC_U8,
                              root, call->stream));
    return gs_group_wait(call->group);
}

/* Every byte comes from one rank and is zero on the others, so a sum of integers merges them. */
static gradsync_status merge_pieces(const relay *self, const batch *current) {
    const gs_checkpoint *call = self->call;
    size_t words = gs_divide_up(current->bytes, sizeof(int64_t)), bytes = words * sizeof(int64_t);
    memset(call->buffer, 0, bytes);
    GS_TRY(copy_own_pieces(self, current));
    GS_TRY(copy_scratch(self, bytes, false));
    GS_TRY(gradsync_all_reduce(call->group, call->scratch, words, GRADSYNC_I64, GRADSYNC_SUM,
                               call->stream));
    return gs_group_wait(call->group);
}

static gradsync_status save_batch(relay *self, const batch *current) {
    gs_checkpoint *call = self->call;
    if (!current->needs_transfer) {
        char *on_host = address_in_place(self, current, false);
        if (!on_host)
            GS_TRY(copy_own_pieces(self, current));
        return access_file(self, current, on_host ? on_host : call->buffer);
    }
    if (current->count > 1) {
        GS_TRY(merge_pieces(self, current));
    } else {
        int owner = current->pieces[0].owner;
        char *in_place = address_in_place(self, current, self->backend->ops->has_streams);
        if (call->rank == owner && !in_place) {
            GS_TRY(copy_own_pieces(self, current));
            GS_TRY(copy_scratch(self, current->bytes, false));
        }
        GS_TRY(broadcast(self, in_place, current->bytes, owner));
    }
    if (call->rank == 0)
        GS_TRY(copy_scratch(self, current->bytes, true));
    return access_file(self, current, call->buffer);
}

static gradsync_status load_batch(relay *self, const batch *current) {
    gs_checkpoint *call = self->call;
    bool has_gpu = self->backend->ops->has_streams;
    char *in_place = address_in_place(self, current, has_gpu && current->needs_transfer);
    if (call->rank == 0) {
        bool reads_in_place = in_place && !is_on_gpu(self, current->pieces);
        GS_TRY(access_file(self, current, reads_in_place ? in_place : call->buffer));
        if (!reads_in_place)
            GS_TRY(copy_own_pieces(self, current));
        if (current->needs_transfer && !in_place)
            GS_TRY(copy_scratch(self, current->bytes, false));
    }
    if (!current->needs_transfer)
        return GRADSYNC_OK;
    GS_TRY(broadcast(self, in_place, current->bytes, 0));
    if (call->rank == 0 || in_place || (current->count == 1 && !own_address(self, current->pieces)))
        return GRADSYNC_OK;
    GS_TRY(copy_scratch(self, current->bytes, true));
    return copy_own_pieces(self, current);
}

gradsync_status gs_move_tensors(gs_checkpoint *call, const size_t *order, gs_file_access *access,
                                void *context) {
    relay self = {call, gs_backend_of(call->group), order, access, .context = context};
    batch current;
    size_t unreported = 0;
    bool worked_alone = false;
    while (cut_batch(&self, &current)) {
        /* A transfer's deadline covers one batch of rank 0's work. For more, the ranks wait where
         * they hear of its progress. */
        if (current.needs_transfer && (worked_alone || unreported >= BYTES_BETWEEN_REPORTS)) {
            GS_TRY(gs_checkpoint_share_status(call, self.file_status));
            unreported = 0;
        }
        unreported += current.bytes;
        worked_alone = !current.needs_transfer;
        if (worked_alone && (call->rank != 0 || self.file_status))
            continue;
        GS_TRY(call->saving ? save_batch(&self, &current) : load_batch(&self, &current));
        if (worked_alone)
            GS_TRY(gs_checkpoint_report_progress(call));
    }
    return gs_checkpoint_share_status(call, self.file_status);
}
