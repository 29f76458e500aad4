/* Every call on the NCCL communicator. */
#include "backend/cuda/comm/comm.h"
#include "base/dtype.h"
#include "base/log.h"
#include "base/portable.h"
#include "base/system.h"

#include <stdlib.h>
#include <string.h>

/* ---- Connections ----------------------------------------------------------------------------- */

static const size_t first_capacity = 256;

static uint64_t *slot_of(const gs_key_set *set, uint64_t key) {
    size_t at = (key >> 1) % set->capacity;
    while (set->slots[at] && set->slots[at] != key)
        at = (at + 1) % set->capacity;
    return &set->slots[at];
}

static gradsync_status grow(gs_key_set *set) {
    gs_key_set larger = {.capacity = gs_max(2 * set->capacity, first_capacity),
                         .count = set->count};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return gs_out_of_memory("the sizes of the transfers");
    for (size_t i = 0; i < set->capacity; i++)
        if (set->slots[i])
            *slot_of(&larger, set->slots[i]) = set->slots[i];
    free(set->slots);
    *set = larger;
    return GRADSYNC_OK;
}

gradsync_status gs_key_set_add(gs_key_set *set, uint64_t key, bool *is_new) {
    key |= 1; /* 0 marks an empty slot */
    *is_new = set->capacity == 0 || !*slot_of(set, key);
    if (!*is_new)
        return GRADSYNC_OK;
    if (2 * set->count >= set->capacity)
        GS_TRY(grow(set));
    *slot_of(set, key) = key;
    set->count++;
    return GRADSYNC_OK;
}

void gs_key_set_destroy(gs_key_set *set) {
    free(set->slots);
}

/* ---- Registered memory ----------------------------------------------------------------------- */

typedef struct gs_registered_range {
    uintptr_t begin;
    size_t bytes;
    uint64_t number; /* tells apart registrations that had the same address */
    struct gs_registered_range *next;
} gs_registered_range;

/* NVLS connects only for buffers that it could not register, so a launch on registered memory
 * vouches for no other address. Such a buffer's key is part of the shape. Any other's is 0. */
static uint64_t connections_buffer_key(const gs_connections *connections, const void *data) {
    for (const gs_registered_range *range = connections->ranges; range; range = range->next)
        if ((uintptr_t)data - range->begin < range->bytes)
            return gs_mix(gs_mix(1, range->number), (uintptr_t)data);
    return 0;
}

gradsync_status gs_connections_add_range(gs_connections *connections, const void *data,
                                         size_t bytes) {
    gs_registered_range *range = malloc(sizeof *range);
    if (!range)
        return gs_out_of_memory("the list of registered memory");
    *range = (gs_registered_range){(uintptr_t)data, bytes, ++connections->registrations,
                                   connections->ranges};
    connections->ranges = range;
    return GRADSYNC_OK;
}

static void unlink_range(gs_registered_range **link) {
    gs_registered_range *range = *link;
    *link = range->next;
    free(range);
}

void gs_connections_remove_range(gs_connections *connections, const void *data) {
    gs_registered_range **link = &connections->ranges;
    while (*link && (*link)->begin != (uintptr_t)data)
        link = &(*link)->next;
    if (*link)
        unlink_range(link);
}

void gs_connections_destroy(gs_connections *connections) {
    gs_key_set_destroy(&connections->launched);
    while (connections->ranges)
        unlink_range(&connections->ranges);
}

/* ---- The communicator ------------------------------------------------------------------------ */

/* NCCL reports a dead rank or differing calls as an error of its own. The control channel gets this
 * long to name the real cause. */
static const double diagnosis_s = 0.5;

/* Differing sizes can give ncclInvalidUsage [transport/net_socket.cc], and a peer that is lost
 * while connecting ncclInternalError [proxy.cc]. */
static bool may_come_from_peer(ncclResult_t result) {
    return result == ncclRemoteError || result == ncclSystemError || result == ncclInvalidUsage ||
           result == ncclInternalError;
}

static gradsync_status status_of(const gs_comm *comm, ncclResult_t result, const char *doing) {
    if (result == ncclSuccess || result == ncclInProgress)
        return GRADSYNC_OK;
    if (comm->ranks > 1 && may_come_from_peer(result))
        for (double until = gs_running_time() + diagnosis_s; gs_running_time() < until;
             gs_sleep(0.005))
            GS_TRY(gs_control_status(comm->streams->control));
    const char *detail = comm->nccl.ncclGetLastError(NULL);
    const char *advice = strstr(detail, "/dev/shm")
                             ? "NCCL needs more room in /dev/shm; in Docker, pass --shm-size=1g"
                             : "NCCL_DEBUG=WARN tells more";
    return gs_error(GRADSYNC_ERR_NCCL, "NCCL failed while %s: %s (%s); %s", doing,
                    comm->nccl.ncclGetErrorString(result), detail, advice);
}

void gs_comm_init(gs_comm *comm, gs_streams *streams, gs_launch_order *order) {
    const gs_rank_info *rank_info = gs_control_rank_info(streams->control);
    *comm = (gs_comm){.streams = streams,
                      .order = order,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .rank = rank_info->rank,
                      .ranks = rank_info->size};
}

static ncclResult_t state_of(const gs_comm *comm) {
    ncclResult_t state = ncclSuccess;
    ncclResult_t result =
        comm->handle ? comm->nccl.ncclCommGetAsyncError(comm->handle, &state) : ncclSuccess;
    return result == ncclSuccess ? state : result;
}

/* The lock is free between polls, so that the watchdog can abort. */
static gradsync_status complete(gs_comm *comm, ncclResult_t result, const char *doing) {
    gs_wait_state waiting = {0};
    while (result == ncclInProgress) {
        GS_TRY(gs_streams_pause(comm->streams, &waiting));
        pthread_mutex_lock(&comm->lock);
        result = state_of(comm);
        pthread_mutex_unlock(&comm->lock);
    }
    GS_TRY(gs_control_status(comm->streams->control));
    return status_of(comm, result, doing);
}

/* NCCL refuses to mix versions too, but its error names neither them nor the ranks. */
static gradsync_status share_id(gs_comm *comm, ncclUniqueId *id) {
    struct {
        ncclUniqueId id;
        int version;
    } first = {.version = comm->nccl.version};
    if (comm->rank == 0)
        GS_TRY(status_of(comm, comm->nccl.ncclGetUniqueId(&first.id), "making its id"));
    GS_TRY(gs_control_broadcast(comm->streams->control, &first, sizeof first));
    *id = first.id;
    if (first.version != comm->nccl.version)
        return gs_error(GRADSYNC_ERR_NCCL,
                        "NCCL is version %d.%d.%d here and %d.%d.%d on rank %d; all ranks need the "
                        "same one",
                        GS_NCCL_VERSION_PARTS(comm->nccl.version),
                        GS_NCCL_VERSION_PARTS(first.version),
                        gs_job_rank(gs_control_rank_info(comm->streams->control), 0));
    return GRADSYNC_OK;
}

gradsync_status gs_comm_connect(gs_comm *comm, bool is_ordered) {
    gs_control *control = comm->streams->control;
    ncclUniqueId id;
    GS_TRY(gs_nccl_open(&comm->nccl));
    comm->drains_before_connecting =
        comm->ranks > 1 && comm->nccl.version < GS_NCCL_CONNECTS_WITHOUT_ABORTING;
    if (comm->ranks > 1)
        GS_TRY(gs_launch_order_create(comm->order));
    if (comm->drains_before_connecting)
        GS_TRY(gs_launch_order_start(comm->order));
    GS_TRY(share_id(comm, &id));
    GS_TRY(gs_clique_join(&id, &comm->clique));
    /* On rank 0, making the id has loaded nccl.conf into the environment [misc/param.cc]. */
    gs_nccl_check_variables(gs_control_rank_info(control));
    atomic_int *device_count;
    GS_TRY(gs_nccl_count_communicator(control, is_ordered, &device_count));
    comm->device_count = device_count;

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result = ncclSuccess;
    pthread_mutex_lock(&comm->lock);
    /* After a failure the watchdog may already have looked for a communicator to abort. */
    if (gs_control_status(control) == GRADSYNC_OK)
        result =
            comm->nccl.ncclCommInitRankConfig(&comm->handle, comm->ranks, id, comm->rank, &config);
    pthread_mutex_unlock(&comm->lock);
    gradsync_status status =
        complete(comm, result == ncclSuccess ? ncclInProgress : result, "connecting");
    if (status == GRADSYNC_ERR_TIMEOUT)
        gs_log(GS_LOG_WARN, gs_own_job_rank(control),
               "NCCL did not connect. It picks its own network interface; if the machines cannot "
               "reach each other through that one, set NCCL_SOCKET_IFNAME");
    return status;
}

gradsync_status gs_comm_check(gs_comm *comm) {
    if (pthread_mutex_trylock(&comm->lock) != 0)
        return GRADSYNC_OK;
    ncclResult_t state = state_of(comm);
    pthread_mutex_unlock(&comm->lock);
    return status_of(comm, state, "exchanging");
}

static void uncount(gs_comm *comm) {
    atomic_int *count = atomic_exchange(&comm->device_count, NULL);
    if (count)
        --*count;
}

void gs_comm_abort(gs_comm *comm) {
    uncount(comm);
    pthread_mutex_lock(&comm->lock);
    ncclComm_t handle = comm->handle;
    comm->handle = NULL;
    pthread_mutex_unlock(&comm->lock);
    if (handle)
        (void)comm->nccl.ncclCommAbort(handle);
}

void gs_comm_close(gs_comm *comm, const atomic_bool *given_up) {
    uncount(comm);
    if (!comm->handle)
        return;
    ncclResult_t state = comm->nccl.ncclCommFinalize(comm->handle);
    for (; state == ncclInProgress && !*given_up; state = state_of(comm))
        gs_sleep(1e-3);
    if (state == ncclSuccess)
        (void)comm->nccl.ncclCommDestroy(comm->handle);
    else
        gs_comm_abort(comm);
    comm->handle = NULL;
}

/* ---- Batches --------------------------------------------------------------------------------- */

gs_batch gs_batch_open(gs_comm *comm) {
    gradsync_status admitted = GRADSYNC_OK;
    if (comm->ranks > 1)
        admitted = gs_control_propagate(comm->streams->control,
                                        gs_launch_order_follow(comm->order, comm->streams));
    pthread_mutex_lock(&comm->lock);
    /* Unless it was admitted and has a handle, the group has failed, which is what launching
     * reports. */
    ncclResult_t result =
        admitted == GRADSYNC_OK && comm->handle ? comm->nccl.ncclGroupStart() : ncclInvalidUsage;
    return (gs_batch){.comm = comm, .started = result == ncclSuccess, .result = result};
}

static bool has_no_error(const gs_batch *batch) {
    return batch->result == ncclSuccess || batch->result == ncclInProgress;
}

static ncclResult_t issue(const gs_comm *comm, const gs_collective *c) {
    static const ncclDataType_t types[GS_DTYPES] = {
        [GRADSYNC_F32] = ncclFloat32, [GRADSYNC_F16] = ncclFloat16, [GRADSYNC_BF16] = ncclBfloat16,
        [GRADSYNC_F64] = ncclFloat64, [GRADSYNC_I32] = ncclInt32,   [GRADSYNC_I64] = ncclInt64,
        [GRADSYNC_U8] = ncclUint8};
    /* ncclAvg is biased in BF16, and turns NCCL's fastest paths off. */
    ncclRedOp_t op = c->op == GRADSYNC_MIN ? ncclMin : c->op == GRADSYNC_MAX ? ncclMax : ncclSum;
    ncclDataType_t type = types[c->dtype];
    cudaStream_t stream = comm->streams->nccl;
    size_t own_part = (size_t)comm->rank * c->count * gs_dtype_size(c->dtype);
    char *data = c->data;
    switch (c->kind) {
    case GS_CALL_BROADCAST:
        return comm->nccl.ncclBroadcast(c->terms ? c->terms : data, data, c->count, type, c->root,
                                        comm->handle, stream);
    case GS_CALL_REDUCE_SCATTER:
        return comm->nccl.ncclReduceScatter(c->terms ? c->terms : data,
                                            c->terms ? data : data + own_part, c->count, type, op,
                                            comm->handle, stream);
    case GS_CALL_ALL_GATHER:
        return comm->nccl.ncclAllGather(data + own_part, data, c->count, type, comm->handle,
                                        stream);
    default:
        return comm->nccl.ncclAllReduce(c->terms ? c->terms : data, data, c->count, type, op,
                                        comm->handle, stream);
    }
}

/* A capture may register buffers of its own accord, so its launches vouch for nothing. */
static void note_key(gs_batch *batch, uint64_t key) {
    gs_comm *comm = batch->comm;
    bool is_new = true;
    if (!comm->drains_before_connecting)
        return;
    if (!comm->streams->captured && batch->status == GRADSYNC_OK)
        batch->status = gs_key_set_add(&comm->connections.launched, key, &is_new);
    batch->may_connect |= is_new;
}

static void extend_shape(gs_batch *batch, const gs_collective *c) {
    const gs_connections *connections = &batch->comm->connections;
    const uint64_t traits[] = {c->kind,
                               c->dtype,
                               c->op,
                               c->count,
                               connections_buffer_key(connections, c->data),
                               connections_buffer_key(connections, c->terms)};
    for (size_t i = 0; i < sizeof traits / sizeof *traits; i++)
        batch->shape = gs_mix(batch->shape, traits[i]);
}

void gs_batch_add(gs_batch *batch, gs_collective collective) {
    if (!has_no_error(batch) || collective.count == 0)
        return;
    if (batch->comm->drains_before_connecting)
        extend_shape(batch, &collective);
    batch->result = issue(batch->comm, &collective);
}

void gs_batch_send(gs_batch *batch, int peer, const void *outgoing, size_t bytes) {
    const gs_comm *comm = batch->comm;
    note_key(batch, gs_mix(0, 2 * (uint64_t)peer));
    if (has_no_error(batch))
        batch->result = comm->nccl.ncclSend(outgoing, bytes, ncclUint8, peer, comm->handle,
                                            comm->streams->nccl);
}

void gs_batch_receive(gs_batch *batch, int peer, void *incoming, size_t bytes) {
    const gs_comm *comm = batch->comm;
    note_key(batch, gs_mix(0, 2 * (uint64_t)peer + 1));
    if (has_no_error(batch))
        batch->result = comm->nccl.ncclRecv(incoming, bytes, ncclUint8, peer, comm->handle,
                                            comm->streams->nccl);
}

void gs_batch_swap(gs_batch *batch, int peer, const void *outgoing, void *incoming, size_t bytes) {
    gs_batch_send(batch, peer, outgoing, bytes);
    gs_batch_receive(batch, peer, incoming, bytes);
}

/* The watchdog cannot look for NCCL's errors while the batch holds the lock, so this does. */
static gradsync_status await_earlier_launches(gs_comm *comm) {
    gs_wait_state waiting = {0};
    cudaError_t state;
    while ((state = gs_launch_order_query(comm->order)) == cudaErrorNotReady) {
        GS_TRY(status_of(comm, state_of(comm), "exchanging"));
        GS_TRY(gs_streams_pause(comm->streams, &waiting));
    }
    return gs_cuda_status(state, "cudaEventQuery");
}

/* An aborted kernel passes stale data on, and NCCL would abort it before any rank could know. So
 * none may be queued while NCCL connects, unless all ranks know of a failure already. */
static void prepare_for_connecting(gs_batch *batch) {
    gs_control *control = batch->comm->streams->control;
    if (batch->shape)
        note_key(batch, batch->shape);
    if (!batch->started || !batch->may_connect)
        return;
    if (batch->status == GRADSYNC_OK)
        batch->status = await_earlier_launches(batch->comm);
    if (gs_control_propagate(control, batch->status) != GRADSYNC_OK)
        gs_control_await_notified(control);
}

gradsync_status gs_batch_launch(gs_batch *batch) {
    gs_comm *comm = batch->comm;
    prepare_for_connecting(batch);
    ncclResult_t ended = batch->started ? comm->nccl.ncclGroupEnd() : batch->result;
    pthread_mutex_unlock(&comm->lock);
    if (!comm->streams->captured)
        gs_control_add_progress(comm->streams->control, 1);
    comm->is_launching = true;
    GS_TRY(complete(comm, has_no_error(batch) ? ended : batch->result, "launching a collective"));
    comm->is_launching = false;
    return comm->ranks > 1 ? gs_launch_order_record(comm->order, comm->streams) : GRADSYNC_OK;
}

gradsync_status gs_comm_run(gs_comm *comm, gs_collective collective) {
    gs_batch batch = gs_batch_open(comm);
    gs_batch_add(&batch, collective);
    return gs_batch_launch(&batch);
}
