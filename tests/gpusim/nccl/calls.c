/* The collective and point-to-point calls [enqueue.cc: ncclEnqueueCheck, taskAppend]. */
#include "nccl/comm.h"

#include <string.h>

typedef struct local_copy {
    sim_work work;
    task call;
} local_copy;

/* Also replaces a created operator with its scalar [misc/argcheck.cc: ArgsCheck]. */
static ncclResult_t check_arguments(const communicator *self, task *call) {
    if (call->peer < 0 || call->peer >= self->mesh.ranks)
        return comm_fail(ncclInvalidArgument, "%s : invalid root %d", call->name, call->peer);
    if ((unsigned)call->type >= ncclNumTypes)
        return comm_fail(ncclInvalidArgument, "%s : invalid type", call->name);
    if (reduce_is_fp8(call->type) &&
        (call->kind == ALL_REDUCE || call->kind == REDUCE_SCATTER || call->kind == REDUCE))
        return comm_fail(ncclInvalidArgument, "FP8 reductions need sm_90");
    if ((unsigned)call->op >= ncclNumOps) {
        const user_operator *found = operator_find(self, call->op);
        if (!found || found->type != call->type)
            return comm_fail(ncclInvalidArgument, "%s : invalid reduction operation", call->name);
        call->op = ncclSum;
        call->premultiplies = true;
        call->scalar = found->scalar;
        call->device_scalar = found->device_scalar;
    }
    if (self->finalized)
        sim_violation("%s: the communicator was finalized [NCCL User Guide, Finalizing a "
                      "communicator]",
                      call->name);
    return ncclSuccess;
}

static void measure(task *call, size_t count, const peer_mesh *ranks) {
    size_t bytes = count * reduce_type_size(call->type), all = bytes * (size_t)ranks->ranks;
    bool reads = call->kind != RECEIVE && (call->kind != BROADCAST || call->peer == ranks->rank);
    bool writes = call->kind != SEND && (call->kind != REDUCE || call->peer == ranks->rank);
    call->bytes = bytes;
    call->input_bytes = !reads ? 0 : call->kind == REDUCE_SCATTER ? all : bytes;
    call->output_bytes = !writes ? 0 : call->kind == ALL_GATHER ? all : bytes;
}

static void run_local_copy(const sim_work *work, sim_run *run) {
    bound_task bound = kernel_bind_task(&((const local_copy *)work)->call, run);
    reduce_load_input(&bound, 0, bound.call->bytes, bound.output);
}

/* One rank's collective is a copy, issued at once even in a group [device/onerank.cu]. */
static ncclResult_t copy_locally(const task *call, cudaStream_t handle) {
    kernel_check_buffers(call, 1, 0);
    if (call->input == call->output && !call->premultiplies)
        return ncclSuccess;
    sim_stream *stream;
    if (sim_stream_use(handle, sim_current_device(), &stream) != cudaSuccess)
        return ncclUnhandledCudaError;
    local_copy *copy = sim_allocate(sizeof *copy);
    *copy = (local_copy){{.name = call->name,
                          .run = run_local_copy,
                          .counter = &sim_counts.nccl_launches,
                          .by_priority = sim_counts.nccl_launches_by_priority,
                          .nccl_bytes = call->bytes},
                         *call};
    return sim_stream_enqueue(stream, &copy->work) == cudaSuccess ? ncclSuccess
                                                                  : ncclUnhandledCudaError;
}

static ncclResult_t add_stream(communicator *self, cudaStream_t handle) {
    if (handle == cudaStreamPerThread && !self->blocking)
        sim_violation("%s: a non-blocking communicator launches from another thread, where "
                      "cudaStreamPerThread is another stream [group.cc: ncclGroupEndInternal]",
                      sim_call_name());
    sim_stream *stream;
    cudaError_t error = sim_stream_use(handle, self->device, &stream);
    if (error == cudaSuccess && stream->device != self->device)
        error = cudaErrorInvalidResourceHandle;
    if (error != cudaSuccess)
        return comm_fail(ncclUnhandledCudaError, "Cuda failure '%s'", cudaGetErrorString(error));
    for (size_t i = 0; i < self->streams.count; i++) {
        if (self->streams.items[i] == stream)
            return ncclSuccess;
        if (self->streams.items[i]->capture != stream->capture)
            return comm_fail(ncclInvalidUsage, "a group's streams must be in one capture, or none");
    }
    SIM_APPEND(self->streams, stream);
    return ncclSuccess;
}

static ncclResult_t append(communicator *self, task *call, size_t count, cudaStream_t handle) {
    ncclResult_t result = comm_check_ready(self);
    if (result == ncclSuccess)
        result = check_arguments(self, call);
    if (result == ncclSuccess)
        result = comm_injected_failure();
    if (result != ncclSuccess || count == 0)
        return result;
    sim_counts.nccl_calls++;
    measure(call, count, &self->mesh);
    if (self->mesh.ranks == 1 && task_is_collective(call))
        return copy_locally(call, handle);
    registrations_find(self, call);
    result = group_add(self, JOB_LAUNCH);
    if (result == ncclSuccess)
        result = add_stream(self, handle);
    SIM_APPEND(self->tasks, *call);
    return result;
}

/* Ends the group that the call made, and leaves the communicator. */
static ncclResult_t end_call(communicator *self, ncclResult_t result) {
    if (self && result != ncclSuccess && !self->blocking)
        self->error = result;
    result = group_end(result);
    if (self)
        comm_leave(self);
    sim_unlock();
    return result;
}

static ncclResult_t submit(task call, size_t count, communicator *self, cudaStream_t stream) {
    sim_enter(call.name);
    group_start();
    if (!self)
        return end_call(self, ncclInvalidArgument);
    comm_enter(self);
    return end_call(self, append(self, &call, count, stream));
}

#define TASK(which, ...)                                                                           \
    (task) {                                                                                       \
        .kind = (which), .name = __func__, .type = datatype, __VA_ARGS__                           \
    }

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    task call = TASK(ALL_REDUCE, .input = sendbuff, .output = recvbuff, .op = op);
    return submit(call, count, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    task call = TASK(REDUCE_SCATTER, .input = sendbuff, .output = recvbuff, .op = op);
    return submit(call, recvcount, comm, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    task call = TASK(ALL_GATHER, .input = sendbuff, .output = recvbuff);
    return submit(call, sendcount, comm, stream);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    task call = TASK(BROADCAST, .input = sendbuff, .output = recvbuff, .peer = root);
    return submit(call, count, comm, stream);
}

ncclResult_t ncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buff, buff, count, datatype, root, comm, stream);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    task call = TASK(REDUCE, .input = sendbuff, .output = recvbuff, .op = op, .peer = root);
    return submit(call, count, comm, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return submit(TASK(SEND, .input = sendbuff, .peer = peer), count, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return submit(TASK(RECEIVE, .output = recvbuff, .peer = peer), count, comm, stream);
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
enum {
    EVERY_RANK = -1
};

/* These collectives are made of sends and receives [enqueue.cc: taskAppend]. A rank that has
 * several peers in one direction uses one part of its buffer for each. */
static ncclResult_t submit_transfers(task whole, size_t count, int sender, int receiver,
                                     communicator *self, cudaStream_t stream) {
    sim_enter(whole.name);
    require_version(28, whole.name);
    group_start();
    if (!self)
        return end_call(self, ncclInvalidArgument);
    comm_enter(self);
    ncclResult_t result = comm_check_ready(self);
    if (result == ncclSuccess)
        result = check_arguments(self, &whole);
    int rank = self->mesh.rank;
    for (int peer = 0; result == ncclSuccess && peer < self->mesh.ranks; peer++) {
        size_t offset = (size_t)peer * count * reduce_type_size(whole.type);
        task send = {.kind = SEND, .name = whole.name, .type = whole.type, .peer = peer};
        task receive = send;
        receive.kind = RECEIVE;
        send.input = (void *)((uintptr_t)whole.input + (receiver == EVERY_RANK ? offset : 0));
        receive.output = (void *)((uintptr_t)whole.output + (sender == EVERY_RANK ? offset : 0));
        if ((sender == EVERY_RANK || sender == rank) &&
            (receiver == EVERY_RANK || receiver == peer))
            result = append(self, &send, count, stream);
        if (result == ncclSuccess && (sender == EVERY_RANK || sender == peer) &&
            (receiver == EVERY_RANK || receiver == rank))
            result = append(self, &receive, count, stream);
    }
    return end_call(self, result);
}

ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    task whole = TASK(SEND, .input = sendbuff, .output = recvbuff);
    return submit_transfers(whole, count, EVERY_RANK, EVERY_RANK, comm, stream);
}

ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream) {
    task whole = TASK(SEND, .input = sendbuff, .output = recvbuff, .peer = root);
    return submit_transfers(whole, count, EVERY_RANK, root, comm, stream);
}

ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream) {
    task whole = TASK(SEND, .input = sendbuff, .output = recvbuff, .peer = root);
    return submit_transfers(whole, count, root, EVERY_RANK, comm, stream);
}
#endif
