/* Groups made from the program's own NCCL communicator. */
#include "harness/gpu.h"
#include "harness/suite.h"

#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

/* The tests do not link NCCL, so that they show when the library loads it. */
static void *find_in_nccl(const char *name) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    if (!library)
        skip_job();
    return dlsym(library, name);
}

#define NCCL(function) (__extension__(__typeof__(&(function))) find_in_nccl(#function))

static void complete(ncclComm_t comm, ncclResult_t result) {
    do
        CHECK(result == ncclSuccess || result == ncclInProgress);
    while (NCCL(ncclCommGetAsyncError)(comm, &result) == ncclSuccess && result != ncclSuccess);
    CHECK_EQ(NCCL(ncclCommCount)(comm, &(int){0}), ncclSuccess);
}

/* The communicator numbers the ranks backwards. Odd variants are blocking. */
static ncclComm_t own_communicator(void) {
    ncclUniqueId *id = (ncclUniqueId *)me.input;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL;
    config.blocking = me.variant % 2;
    prepare_device();
    if (me.rank == 0)
        CHECK_EQ(NCCL(ncclGetUniqueId)(id), ncclSuccess);
    meet();
    ncclResult_t result =
        NCCL(ncclCommInitRankConfig)(&comm, me.size, *id, me.size - 1 - me.rank, &config);
    complete(comm, result);
    return comm;
}

static void join_and_use_both(void) {
    ncclComm_t comm = own_communicator();
    BAD_ARGUMENT(gradsync_group_from_nccl(NULL, &me.config, &me.group), "comm is NULL");
    CUDA(cudaSetDevice(0));
    OK(gradsync_group_from_nccl(comm, &me.config, &me.group));
    CHECK_EQ(gradsync_rank(me.group), me.size - 1 - me.rank);
    CHECK_EQ(gradsync_device(me.group), me.rank % gradsync_device_count());
    GOOD_STEP(MODEL(DEFAULTS, F32(10)), 1);
    leave();
    tensor ones = new_filled(GRADSYNC_F32, 4, 1);
    complete(comm,
             NCCL(ncclAllReduce)(ones.data, ones.data, 4, ncclFloat32, ncclSum, comm, me.stream));
    CHECK_ALL(ones, me.size);
    complete(comm, NCCL(ncclCommFinalize)(comm));
    CHECK_EQ(NCCL(ncclCommDestroy)(comm), ncclSuccess);
}

Test(cuda_from_nccl, takes_the_ranks_and_leaves_the_communicator_usable) {
    pass_job((job){.run = join_and_use_both,
                   .ranks = {1, 2, 3},
                   .variants = 2,
                   .joins_itself = true,
                   .input = shared_memory(sizeof(ncclUniqueId))});
}

/* The abandoned collective keeps its buffer, so the ranks end before the check for leaks. */
static void join_alone(void) {
    ncclComm_t comm = own_communicator();
    me.config.timeout_s = 0.3;
    if (me.rank == 0)
        FAILS(gradsync_group_from_nccl(comm, &me.config, &me.group), GRADSYNC_ERR_TIMEOUT, "rank 1",
              "abort the communicator");
    CHECK(!me.group);
    meet();
    _exit(JOB_PASSED);
}

Test(cuda_from_nccl, times_out_without_the_other_ranks) {
    pass_job((job){.run = join_alone,
                   .ranks = {2},
                   .variants = 2,
                   .joins_itself = true,
                   .input = shared_memory(sizeof(ncclUniqueId))});
}
