#include "backend/cuda/comm/hazards.h"

#include "backend/cuda/runtime/device.h"
#include "base/log.h"
#include "base/text.h"

#include <stdlib.h>

enum {
    MAX_DEVICES = 256
};

/* Reads the variable as NCCL does [misc/param.cc]. */
static long long read_parameter(const char *name, long long unset) {
    char value[32];
    return gs_read_variable(name, value, sizeof value) ? strtoll(value, NULL, 0) : unset;
}

void gs_nccl_check_variables(const gs_membership *membership) {
    /* The variable overrides the config, and a thread that blocks inside NCCL cannot be aborted. */
    if (read_parameter("NCCL_COMM_BLOCKING", 0) == 1)
        gs_log(GS_LOG_WARN, gs_job_rank(membership, membership->rank),
               "NCCL_COMM_BLOCKING is 1, so a lost rank can hang this one; unset it to be safe");
}

bool gs_nccl_graphs_register(void) {
    return read_parameter("NCCL_GRAPH_REGISTER", 1);
}

gradsync_status gs_nccl_count_communicator(gs_control *control, atomic_int **counter) {
    const gs_membership *membership = gs_control_membership(control);
    static atomic_int communicators[MAX_DEVICES];
    int device = 0;
    *counter = NULL;
    GS_CUDA(cudaGetDevice(&device));
    /* A single rank's collectives wait for nobody. */
    if (membership->size == 1 || device >= MAX_DEVICES)
        return GRADSYNC_OK;
    *counter = &communicators[device];
    if (atomic_fetch_add(*counter, 1) > 0 && !gs_control_is_part(control) &&
        !read_parameter("NCCL_LAUNCH_ORDER_IMPLICIT", 0))
        gs_log(GS_LOG_WARN, membership->rank,
               "a second group communicates on GPU %d, and collectives of two groups that overlap "
               "can deadlock; make it with gradsync_group_split, let one group's work end before "
               "the other's begins, or set NCCL_LAUNCH_ORDER_IMPLICIT=1",
               device);
    return GRADSYNC_OK;
}
