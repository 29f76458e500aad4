/* A call on a blocking communicator has no deadline, so the collective runs on a thread that the
 * caller can abandon. The program may then abort its communicator, so the thread makes no further
 * call on it. NCCL may still use the buffer and the stream, which are therefore never freed. */
#include "backend/cuda/comm/comm.h"

#include "backend/cuda/runtime/runtime.h"
#include "base/system.h"

#include <stdatomic.h>
#include <stdlib.h>

static const double poll_interval_s = 0.001;

typedef struct borrowed_call {
    gs_nccl nccl;
    ncclComm_t comm;
    int device;
    pthread_mutex_t lock; /* guards is_abandoned, and is held while the communicator is polled */
    bool is_abandoned;
    atomic_bool has_ended;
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

static void free_call(borrowed_call *self) {
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static void *run(void *argument) {
    borrowed_call *self = argument;
    self->status = exchange(self);
    gs_save_error(self->message);
    pthread_mutex_lock(&self->lock);
    bool is_abandoned = self->is_abandoned;
    self->has_ended = true;
    pthread_mutex_unlock(&self->lock);
    if (is_abandoned)
        free_call(self);
    return NULL;
}

static gradsync_status await_end(const borrowed_call *self, double timeout_s) {
    for (double deadline = gs_running_time() + timeout_s; !self->has_ended;
         gs_sleep(poll_interval_s)) {
        if (gs_joining_is_interrupted())
            return gs_error(
                GRADSYNC_ERR_ABORTED,
                "group_from_nccl was interrupted while it waited; abort the communicator");
        if (gs_running_time() > deadline)
            return gs_error(GRADSYNC_ERR_TIMEOUT,
                            "timed out after %g s waiting for the communicator's other ranks to "
                            "call gradsync_group_from_nccl; abort the communicator",
                            timeout_s);
    }
    return self->status == GRADSYNC_OK ? GRADSYNC_OK : gs_error(self->status, "%s", self->message);
}

static gradsync_status start(borrowed_call *self) {
    pthread_t thread;
    GS_TRY(gs_nccl_open(&self->nccl));
    GS_CUDA(cudaGetDevice(&self->device));
    GS_TRY(gs_thread_start(&thread, "gradsync-join", run, self));
    pthread_detach(thread);
    return GRADSYNC_OK;
}

gradsync_status gs_borrowed_max(struct ncclComm *comm, void *words, size_t bytes,
                                double timeout_s) {
    borrowed_call *self = calloc(1, sizeof *self + bytes);
    if (!self)
        return gs_out_of_memory("passing an id");
    self->comm = comm;
    self->bytes = bytes;
    memcpy(self->words, words, bytes);
    pthread_mutex_init(&self->lock, NULL);
    gradsync_status status = start(self);
    bool is_abandoned = false;
    if (status == GRADSYNC_OK) {
        status = await_end(self, timeout_s);
        pthread_mutex_lock(&self->lock);
        self->is_abandoned = is_abandoned = !self->has_ended;
        pthread_mutex_unlock(&self->lock);
    }
    if (is_abandoned)
        return status;
    memcpy(words, self->words, bytes);
    free_call(self);
    return status;
}
