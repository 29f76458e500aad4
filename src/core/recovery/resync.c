/* Bringing all ranks to the state of the one that has got furthest. */
#include "base/checksum.h"
#include "base/log.h"
#include "base/portable.h"
#include "core/group/group.h"
#include "core/recovery/recovery.h"

#include <stdlib.h>

/* ---- Replicated memory ----------------------------------------------------------------------- */

static size_t bytes_of(const gs_array *array) {
    return array->count * array->element_bytes;
}

gradsync_status gs_replicas_list(const gradsync_group *group, const gs_tensor_list *tensors,
                                 gs_replicas *replicas) {
    size_t capacity = tensors->count + 1;
    GS_FOR_COMMITTED(reducer, group)
    capacity += GS_BUFFERS;
    *replicas = (gs_replicas){.of = calloc(capacity, sizeof *replicas->of)};
    if (!replicas->of)
        return gs_out_of_memory("the list of tensors");
    for (const gradsync_tensor *tensor = tensors->of; replicas->count < tensors->count; tensor++)
        replicas->of[replicas->count++] =
            (gs_replica){.array = {tensor->data, tensor->count, gs_dtype_size(tensor->dtype)},
                         .on_host = tensor->on_host};
    /* A reducer without an exchanger has no such buffer on any rank. */
    GS_FOR_COMMITTED(reducer, group) {
        for (gs_buffer_id id = 0; reducer->exchanger && id < GS_BUFFERS; id++) {
            const gs_buffer *buffer = &reducer->exchanger->buffers.of[id];
            if (buffer->is_replicated && buffer->bytes > 0)
                replicas->of[replicas->count++] =
                    (gs_replica){.array = {gs_buffer_address(reducer->exchanger, id),
                                           buffer->bytes / sizeof(float), sizeof(float)}};
        }
    }
    return GRADSYNC_OK;
}

void gs_replicas_drop_backups(gs_replicas *replicas) {
    for (size_t index = 0; index < replicas->count; index++) {
        free(replicas->of[index].backup);
        replicas->of[index].backup = NULL;
    }
    replicas->has_backups = false;
}

void gs_replicas_free(gs_replicas *replicas) {
    gs_replicas_drop_backups(replicas);
    free(replicas->of);
}

/* All of these block. */
static gradsync_status replicas_checksums(const gradsync_group *group, const gs_replicas *replicas,
                                          uint64_t *checksums) {
    gs_backend *backend = gs_backend_of(group);
    gs_array *arrays = calloc(replicas->count + 1, sizeof *arrays);
    if (!arrays)
        return gs_out_of_memory("the tensors' checksums");
    for (size_t index = 0; index < replicas->count; index++)
        if (!replicas->of[index].on_host)
            arrays[index] = replicas->of[index].array;
    gradsync_status status =
        backend->ops->array_checksums(backend, arrays, replicas->count, checksums);
    free(arrays);
    for (size_t index = 0; index < replicas->count; index++)
        if (replicas->of[index].on_host)
            checksums[index] = gs_quick_checksum(replicas->of[index].array.data,
                                                 bytes_of(&replicas->of[index].array));
    return status;
}

static gradsync_status copy_backup(const gradsync_group *group, const gs_replica *replica,
                                   bool to_backup, gradsync_stream stream) {
    gs_backend *backend = gs_backend_of(group);
    void *data = replica->array.data;
    size_t bytes = bytes_of(&replica->array);
    if (!replica->on_host)
        return backend->ops->copy(backend, data, replica->backup, bytes, to_backup, stream);
    memcpy(to_backup ? replica->backup : data, to_backup ? data : replica->backup, bytes);
    return GRADSYNC_OK;
}

/* Copies the replicas whose checksums differ to the host. Without the memory, it copies none. */
static gradsync_status replicas_back_up(const gradsync_group *group, gs_replicas *replicas,
                                        const uint64_t *own, const uint64_t *wanted,
                                        gradsync_stream stream) {
    for (size_t index = 0; index < replicas->count; index++) {
        gs_replica *replica = &replicas->of[index];
        if (own[index] == wanted[index])
            continue;
        replica->backup = malloc(bytes_of(&replica->array));
        gradsync_status status =
            replica->backup ? copy_backup(group, replica, true, stream) : GRADSYNC_OK;
        if (!replica->backup || status != GRADSYNC_OK) {
            gs_replicas_drop_backups(replicas);
            return status;
        }
    }
    replicas->has_backups = true;
    return GRADSYNC_OK;
}

static gradsync_status replicas_restore(const gradsync_group *group, gs_replicas *replicas,
                                        gradsync_stream stream) {
    for (size_t index = 0; index < replicas->count; index++)
        if (replicas->of[index].backup)
            GS_TRY(copy_backup(group, &replicas->of[index], false, stream));
    gs_replicas_drop_backups(replicas);
    return GRADSYNC_OK;
}

static gradsync_status send_pieces(gradsync_group *group, const gs_replica *replica, int source,
                                   size_t piece_bytes, void *spare, gradsync_stream stream) {
    size_t bytes = bytes_of(&replica->array);
    for (size_t at = 0; at < bytes; at += piece_bytes) {
        void *piece = spare ? spare : (char *)replica->array.data + at;
        size_t count = gs_min(piece_bytes, bytes - at);
        if (replica->on_host)
            GS_TRY(gradsync_broadcast_host(group, piece, count, source));
        else if (gs_rank_info_of(group)->rank == source)
            GS_TRY(gs_broadcast_as_root(group, piece, count, stream));
        else
            GS_TRY(gradsync_broadcast(group, piece, count, GRADSYNC_U8, source, stream));
    }
    return GRADSYNC_OK;
}

/* NCCL may not be given registered memory on some ranks and scratch memory on others. */
static gradsync_status send_through_host(gradsync_group *group, const gs_array *array, int source,
                                         bool need, gradsync_stream stream) {
    gs_backend *backend = gs_backend_of(group);
    void *host = malloc(GS_SCRATCH_BYTES);
    gradsync_status status = host ? GRADSYNC_OK : gs_out_of_memory("sending a tensor");
    for (size_t at = 0; status == GRADSYNC_OK && at < bytes_of(array); at += GS_SCRATCH_BYTES) {
        char *piece = (char *)array->data + at;
        size_t bytes = gs_min(GS_SCRATCH_BYTES, bytes_of(array) - at);
        if (gs_rank_info_of(group)->rank == source)
            status = backend->ops->copy(backend, piece, host, bytes, true, stream);
        if (status == GRADSYNC_OK)
            status = gradsync_broadcast_host(group, host, bytes, source);
        if (status == GRADSYNC_OK && need)
            status = backend->ops->copy(backend, piece, host, bytes, false, stream);
    }
    free(host);
    return status;
}

/* Collective. Sends the source's replica. A broadcast that fails may leave anything in the buffers
 * of its receivers, so a rank that has no `need` receives into a spare one. `all_need` says that
 * there is no such rank. */
static gradsync_status replica_send(gradsync_group *group, const gs_replica *replica, int source,
                                    bool need, bool all_need, gradsync_stream stream) {
    gs_backend *backend = gs_backend_of(group);
    bool needs_scratch = !all_need || (backend->ops->has_streams && !replica->on_host);
    size_t piece_bytes = needs_scratch ? GS_SCRATCH_BYTES : bytes_of(&replica->array);
    void *spare = NULL;
    if (!replica->on_host && needs_scratch && gs_allocation_at(group, replica->array.data))
        return send_through_host(group, &replica->array, source, need, stream);
    if (need || gs_rank_info_of(group)->rank == source)
        return send_pieces(group, replica, source, piece_bytes, NULL, stream);
    if (!replica->on_host) {
        GS_TRY(backend->ops->scratch(backend, &spare));
        return send_pieces(group, replica, source, piece_bytes, spare, stream);
    }
    if (!(spare = malloc(gs_min(piece_bytes, bytes_of(&replica->array)))))
        return gs_out_of_memory("receiving a tensor");
    gradsync_status status = send_pieces(group, replica, source, piece_bytes, spare, stream);
    free(spare);
    return status;
}

/* ---- Resynchronising ------------------------------------------------------------------------- */

/* If fewer ranks than this hold the source's state, others keep a copy of their own while it is
 * overwritten. Two more ranks can then be lost at any moment. */
enum {
    SAFE_COPIES = 3
};

typedef struct claim {
    uint64_t is_consistent;
    gs_progress progress;
    char cause[sizeof((gs_replica_status){0}.cause)];
} claim;

/* The source's message. The reducers' state follows the checksums. */
typedef struct offer {
    gs_job_history history;
    uint64_t checksums[];
} offer;

typedef struct resync {
    gradsync_group *group;
    gs_replicas *replicas;
    gs_replica_status *replica_status;
    gradsync_stream stream;
    int rank, ranks, source;
    claim *claims;
    offer *offer;
    size_t offer_bytes;
    uint64_t *own;
    /* Summed over the ranks: how many need each replica, and then each rank's kind. */
    double *tally;
} resync;

enum {
    INCONSISTENT,
    CONSISTENT_AND_OTHER,
    CONSISTENT_AND_SAME
};

static bool is_ahead(const claim *a, const claim *b) {
    if (a->progress.exchanges != b->progress.exchanges)
        return a->progress.exchanges > b->progress.exchanges;
    return a->progress.results_seen > b->progress.results_seen;
}

static gradsync_status choose_source(resync *state) {
    gs_control *control = gs_control_of(state->group);
    claim own = {state->replica_status->is_consistent, gs_reducers_progress(state->group), ""};
    memcpy(own.cause, state->replica_status->cause, sizeof own.cause);
    GS_TRY(gs_control_gather(control, &own, sizeof own, state->rank == 0 ? state->claims : NULL));
    state->source = -1;
    for (int rank = 0; state->rank == 0 && rank < state->ranks; rank++)
        if (state->claims[rank].is_consistent &&
            (state->source < 0 || is_ahead(&state->claims[rank], &state->claims[state->source])))
            state->source = rank;
    return gs_control_broadcast(control, &state->source, sizeof state->source);
}

/* Collective. Any rank's cause will do, since a newcomer has none. */
static gradsync_status explain_lack_of_source(const resync *state) {
    claim told = {0};
    for (int rank = 0; state->rank == 0 && rank < state->ranks && !*told.cause; rank++)
        told = state->claims[rank];
    GS_TRY(gs_control_broadcast(gs_control_of(state->group), &told, sizeof told));
    if (!*told.cause)
        return gs_error(GRADSYNC_ERR_PEER, "every rank that had the training state is lost; start "
                                           "again from a checkpoint");
    return gs_error(GRADSYNC_ERR_PEER,
                    "no rank that is left has the whole training state, so start again from a "
                    "checkpoint: %s",
                    told.cause);
}

/* Without a reducer to count steps, only the tensors or a snapshot show that the job has got
 * further. */
static gs_job_history history_to_offer(const resync *state) {
    gs_job_history history = state->replica_status->history;
    uint64_t progress = gs_reducers_progress(state->group).exchanges + history.snapshot;
    for (size_t index = 0; !state->group->reducers && index < state->replicas->count; index++)
        progress = gs_mix(progress, state->own[index]);
    if (progress != history.progress)
        history.recoveries_in_vain = 0;
    history.recoveries_in_vain += state->replica_status->is_in_vain;
    history.progress = progress;
    const gs_training_state *training = state->group->training_state;
    history.must_load = training && training->kind == GS_STATE_LOST;
    return history;
}

static char *reducers_state(const resync *state) {
    return (char *)(state->offer->checksums + state->replicas->count);
}

static bool needs(const resync *state, size_t index) {
    return state->own[index] != state->offer->checksums[index];
}

static bool needs_any(const resync *state) {
    return memcmp(state->own, state->offer->checksums,
                  state->replicas->count * sizeof *state->own) != 0;
}

static gradsync_status compare_with_source(resync *state) {
    size_t count = state->replicas->count;
    GS_TRY(replicas_checksums(state->group, state->replicas, state->own));
    if (state->rank == state->source) {
        *state->offer = (offer){history_to_offer(state)};
        memcpy(state->offer->checksums, state->own, count * sizeof *state->own);
        gs_reducers_get_state(state->group, reducers_state(state));
    }
    GS_TRY(gradsync_broadcast_host(state->group, state->offer, state->offer_bytes, state->source));
    for (size_t index = 0; index < count; index++)
        state->tally[index] = needs(state, index);
    if (state->replica_status->is_consistent)
        state->tally[count + (size_t)state->rank] =
            needs_any(state) ? CONSISTENT_AND_OTHER : CONSISTENT_AND_SAME;
    return gradsync_all_reduce_scalars(state->group, state->tally, count + (size_t)state->ranks,
                                       GRADSYNC_SUM);
}

/* Without min_workers there is no second attempt, and so no use for a copy. */
static bool keeps_a_copy(const resync *state) {
    const double *kinds = state->tally + state->replicas->count;
    int copies = 0;
    for (int rank = 0; rank < state->ranks; rank++)
        copies += kinds[rank] == CONSISTENT_AND_SAME ||
                  (kinds[rank] == CONSISTENT_AND_OTHER && rank < state->rank);
    return state->group->elastic && state->replica_status->is_consistent && copies < SAFE_COPIES;
}

static gradsync_status send_what_differs(resync *state) {
    gs_replicas *replicas = state->replicas;
    bool receives = needs_any(state);
    size_t sent_bytes = 0;
    if (receives && keeps_a_copy(state))
        GS_TRY(replicas_back_up(state->group, replicas, state->own, state->offer->checksums,
                                state->stream));
    state->replica_status->is_consistent &= !receives;
    for (size_t index = 0; index < replicas->count; index++) {
        const gs_replica *replica = &replicas->of[index];
        if (state->tally[index] == 0)
            continue;
        GS_TRY(replica_send(state->group, replica, state->source, needs(state, index),
                            state->tally[index] == state->ranks - 1, state->stream));
        sent_bytes += replica->array.count * replica->array.element_bytes;
    }
    GS_TRY(gs_group_wait(state->group));
    gs_log(GS_LOG_INFO, state->rank, "rank %d had got furthest, and sent %zu bytes", state->source,
           sent_bytes);
    /* A transfer that another rank has aborted can seem to succeed. */
    if (receives)
        GS_TRY(replicas_checksums(state->group, replicas, state->own));
    if (needs_any(state))
        return gs_error(GRADSYNC_ERR_SYSTEM, "the tensors from rank %d arrived damaged, or overlap",
                        state->source);
    return GRADSYNC_OK;
}

static gradsync_status resync_ranks(resync *state, bool *is_hopeless) {
    if (state->replicas->has_backups) {
        GS_TRY(replicas_restore(state->group, state->replicas, state->stream));
        state->replica_status->is_consistent = true;
    }
    GS_TRY(choose_source(state));
    *is_hopeless = state->source < 0;
    if (*is_hopeless)
        return explain_lack_of_source(state);
    GS_TRY(compare_with_source(state));
    GS_TRY(send_what_differs(state));
    gs_replicas_drop_backups(state->replicas);
    gs_reducers_set_counters(state->group, reducers_state(state));
    *state->replica_status =
        (gs_replica_status){.is_consistent = true, .history = state->offer->history};
    return gs_reducers_restart(state->group, reducers_state(state), state->stream);
}

gradsync_status gs_resync_ranks(gradsync_group *group, gs_replicas *replicas,
                                gs_replica_status *replica_status, bool *is_hopeless,
                                gradsync_stream stream) {
    size_t ranks = (size_t)gs_rank_info_of(group)->size, count = replicas->count;
    size_t offer_bytes = sizeof(offer) + count * sizeof(uint64_t) + gs_reducers_state_bytes(group);
    resync state = {.group = group,
                    .replicas = replicas,
                    .replica_status = replica_status,
                    .stream = stream,
                    .rank = gs_rank_info_of(group)->rank,
                    .ranks = (int)ranks,
                    .claims = calloc(ranks, sizeof *state.claims),
                    .offer = calloc(1, offer_bytes),
                    .offer_bytes = offer_bytes,
                    .own = calloc(count + 1, sizeof *state.own),
                    .tally = calloc(count + ranks, sizeof *state.tally)};
    gradsync_status status = state.claims && state.offer && state.own && state.tally
                                 ? resync_ranks(&state, is_hopeless)
                                 : gs_out_of_memory("comparing the ranks");
    free(state.claims);
    free(state.offer);
    free(state.own);
    free(state.tally);
    return status;
}
