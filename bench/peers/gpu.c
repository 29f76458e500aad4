/* gradsync on GPUs, and NCCL as people call it by hand: one group, with a call per tensor. */
#include "worker.h"

#include "base/error.h"
#include "cli/measure/measure.h"

#include <nccl.h>
#include <stdio.h>

static ncclComm_t communicator;

static gradsync_status checked(ncclResult_t result, const char *call) {
    if (result == ncclSuccess)
        return GRADSYNC_OK;
    return gs_error(GRADSYNC_ERR_NCCL, "%s failed: %s", call, ncclGetErrorString(result));
}

static gradsync_status connect_ranks(cli_case *self) {
    const cli_member *member = self->work->member;
    if (communicator)
        return GRADSYNC_OK;
    ncclUniqueId id = {0};
    if (member->rank == 0)
        GS_TRY(checked(ncclGetUniqueId(&id), "ncclGetUniqueId"));
    double bytes[sizeof id.internal];
    for (size_t i = 0; i < sizeof id.internal; i++)
        bytes[i] = (unsigned char)id.internal[i];
    GS_TRY(gradsync_all_reduce_scalars(member->group, bytes, sizeof id.internal, GRADSYNC_SUM));
    for (size_t i = 0; i < sizeof id.internal; i++)
        id.internal[i] = (char)(unsigned char)bytes[i];
    return checked(ncclCommInitRank(&communicator, member->ranks, id, member->rank),
                   "ncclCommInitRank");
}

static gradsync_status grouped(cli_case *self) {
    static const ncclDataType_t types[GS_FLOAT_DTYPES] = {[GRADSYNC_F32] = ncclFloat32,
                                                          [GRADSYNC_F16] = ncclFloat16,
                                                          [GRADSYNC_BF16] = ncclBfloat16,
                                                          [GRADSYNC_F64] = ncclFloat64};
    const cli_workload *work = self->work;
    GS_TRY(checked(ncclGroupStart(), "ncclGroupStart"));
    ncclResult_t result = ncclSuccess;
    for (size_t id = 0; result == ncclSuccess && id < work->layout->num_tensors; id++) {
        const cli_tensor *tensor = &work->layout->tensors[id];
        result = ncclAllReduce(work->data[id], work->data[id], tensor->count, types[tensor->dtype],
                               ncclSum, communicator, work->member->stream);
    }
    ncclResult_t ended = ncclGroupEnd();
    GS_TRY(checked(result, "ncclAllReduce"));
    return checked(ended, "ncclGroupEnd");
}

int main(void) {
    static const cli_method methods[] = {{"grouped", "ncclAllReduce for each tensor, in one group",
                                          CLI_SUMMED, .prepare = connect_ranks, .run = grouped},
                                         {0}};
    cli_gpu_facts facts;
    cli_gpu_describe(-1, &facts);
    char version[128];
    snprintf(version, sizeof version, "gradsync %s with NCCL %s", gradsync_version(), facts.nccl);
    int status = peer_serve(GRADSYNC_MEMORY_CUDA, methods, version);
    if (communicator)
        (status == 0 ? ncclCommDestroy : ncclCommAbort)(communicator);
    return status;
}
