/* A call on a blocking communicator has no deadline, so the collective runs in a task that the
 * caller can abandon. The program may then abort its communicator, so the task makes no further
 * call on it. NCCL may still use the buffer and the stream, which are therefore never freed. */
#include "backend/cuda/comm/comm.h"

#include "backend/cuda/runtime/runtime.h"
#include "base/system.h"

#include <stdlib.h>

static const double poll_interval_s = 0.001;

typedef struct borrowed_call {
    gs_task task;
    gs_nccl nccl;
    ncclComm_t comm;
    int device;
    pthread_mutex_t lock; /* guards is_abandoned, and is held while the communicator is polled */
    bool is_abandoned;
    gradsync_status status;
    char message[GS_MESSAGE_SIZE];
    size_t bytes;
    uint64_t words[];
} borrowed_call;

static gradsync_status status_of(const gs_nccl *nccl, ncclResult_t result) {
    if (result == ncclSuccess)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_NCCL, "the program's NCCL communicator gave %s (%s)",
                    nccl->ncclGetErrorString(result), nccl->ncclGetLastError(NULL));
}

static ncclResult_t state_of(const gs_nccl *nccl, ncclComm_t comm) {
    ncclResult_t state = ncclSuccess, result = nccl->ncclCommGetAsyncError(comm, &state);
    return result == ncclSuccess ? state : result;
}

gradsync_status gs_borrowed_describe(struct ncclComm *comm, int *rank, int *size, int *device) {
    gs_nccl nccl;
    GS_TRY(gs_nccl_open(&nccl));
    ncclResult_t state = state_of(&nccl, comm);
    if (state == ncclInProgress)
        return gs_error(GRADSYNC_ERR_ORDER, "the communicator's last call is still in progress; "
                                            "poll ncclCommGetAsyncError until it has succeeded");
    GS_TRY(status_of(&nccl, state));
    GS_TRY(status_of(&nccl, nccl.ncclCommCount(comm, size)));
    GS_TRY(status_of(&nccl, nccl.ncclCommUserRank(comm, rank)));
    return status_of(&nccl, nccl.ncclCommCuDevice(comm, device));
}

/* Gives ncclInProgress until the collective has run. */
static ncclResult_t poll_collective(const borrowed_call *self, cudaStream_t stream) {
    ncclResult_t state = state_of(&self->nccl, self->comm);
    return state == ncclSuccess && cudaStreamQuery(stream) == cudaErrorNotReady ? ncclInProgress
                                                                                : state;
}

static gradsync_status reduce(borrowed_call *self, void *buffer, cudaStream_t stream) {
    ncclResult_t state = self->nccl.ncclAllReduce(buffer, buffer, self->bytes / sizeof(uint64_t),
                                                  ncclUint64, ncclMax, self->comm, stream);
    if (state == ncclSuccess)
        state = ncclInProgress;
    for (bool is_abandoned = false; state == ncclInProgress && !is_abandoned;
         gs_sleep(poll_interval_s)) {
        pthread_mutex_lock(&self->lock);
        is_abandoned = self->is_abandoned;
        if (!is_abandoned)
            state = poll_collective(self, stream);
        pthread_mutex_unlock(&self->lock);
    }
    return state == ncclInProgress ? GRADSYNC_ERR_TIMEOUT : status_of(&self->nccl, state);
}

static gradsync_status copy(void *to, const void *from, size_t bytes, cudaStream_t stream) {
    GS_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    return GS_CUDA_STATUS(cudaStreamSynchronize(stream));
}

static gradsync_status exchange(borrowed_call *self) {
    void *buffer = NULL;
    cudaStream_t stream;
    GS_CUDA(cudaSetDevice(self->device));
    GS_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    gradsync_status status = gs_device_allocate(&buffer, self->bytes, "passing an id");
    if (status == GRADSYNC_OK)
        status = copy(buffer, self->words, self->bytes, stream);
    if (status == GRADSYNC_OK) {
        GS_TRY(reduce(self, buffer, stream));
        status = copy(self->words, buffer, self->bytes, stream);
    }
    if (buffer)
        (void)cudaFree(buffer);
    (void)cudaStreamDestroy(stream);
    return status;
}

static void run(gs_task *task) {
    borrowed_call *self = (borrowed_call *)task;
    self->status = exchange(self);
    gs_save_error(self->message);
}

static gradsync_status await_end(const borrowed_call *self, int rank, gs_wait *wait) {
    while (!gs_task_await(&self->task, gs_running_time() + poll_interval_s)) {
        gradsync_status status = gs_wait_check(
            wait, rank, "the communicator's other ranks to call gradsync_group_from_nccl");
        if (status != GRADSYNC_OK)
            return gs_error(status, "%s; abort the communicator", gradsync_last_error());
    }
    return self->status == GRADSYNC_OK ? GRADSYNC_OK
                                       : gs_error(self->status, "rank %d: %s", rank, self->message);
}

gradsync_status gs_borrowed_max(struct ncclComm *comm, void *words, size_t bytes, int rank,
                                gs_wait wait) {
    borrowed_call call = {.comm = comm, .lock = PTHREAD_MUTEX_INITIALIZER, .bytes = bytes};
    GS_TRY(gs_nccl_open(&call.nccl));
    GS_CUDA(cudaGetDevice(&call.device));
    borrowed_call *self = malloc(sizeof *self + bytes);
    if (!self)
        return gs_out_of_memory("passing an id");
    *self = call;
    memcpy(self->words, words, bytes);
    GS_TRY(gs_task_start(&self->task, "gradsync-join", run));
    gradsync_status status = await_end(self, rank, &wait);
    if (status == GRADSYNC_OK)
        memcpy(words, self->words, bytes);
    pthread_mutex_lock(&self->lock);
    self->is_abandoned = true;
    pthread_mutex_unlock(&self->lock);
    gs_task_release(&self->task);
    return status;
}
