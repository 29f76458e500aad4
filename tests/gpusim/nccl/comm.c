/* The life of a communicator [NCCL User Guide, Creating a Communicator]. */
#include "nccl/comm.h"

#include "base/portable.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

pthread_cond_t comm_changed = PTHREAD_COND_INITIALIZER;
static char last_error[256];
static SIM_LIST(communicator *) joined; /* those whose init met the other ranks */

ncclResult_t comm_fail(ncclResult_t error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return error;
}

ncclResult_t comm_injected_failure(void) {
    return sim_inject_failure() ? comm_fail(ncclSystemError, "injected failure") : ncclSuccess;
}

/* One text for the process [init.cc: ncclGetLastError]. It is copied, since it may change. */
const char *ncclGetLastError(ncclComm_t comm) {
    static _Thread_local char copy[sizeof last_error];
    (void)comm;
    sim_lock();
    memcpy(copy, last_error, sizeof copy);
    sim_unlock();
    return copy;
}

const char *ncclGetErrorString(ncclResult_t result) {
    static const char *const texts[] = {[ncclSuccess] = "no error",
                                        [ncclUnhandledCudaError] = "unhandled cuda error",
                                        [ncclSystemError] = "system error",
                                        [ncclInternalError] = "internal error",
                                        [ncclInvalidArgument] = "invalid argument",
                                        [ncclInvalidUsage] = "invalid usage",
                                        [ncclRemoteError] = "remote error",
                                        [ncclInProgress] = "operation in progress"};
    return (unsigned)result <= ncclInProgress ? texts[result] : "unknown result code";
}

static ncclResult_t leave(ncclResult_t result) {
    sim_unlock();
    return result;
}

ncclResult_t ncclGetVersion(int *version) {
    sim_enter(__func__);
    ncclResult_t result = version ? comm_injected_failure() : ncclInvalidArgument;
    if (result == ncclSuccess)
        *version = simulated_version();
    return leave(result);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    sim_enter(__func__);
    ncclResult_t result = uniqueId ? comm_injected_failure() : ncclInvalidArgument;
    if (result == ncclSuccess && (result = mesh_create_id(uniqueId)) != ncclSuccess)
        comm_fail(result, "Bootstrap : no socket interface found");
    return leave(result);
}

void comm_enter(communicator *self) {
    sim_handle_check(SIM_COMMUNICATOR, self);
    if ((self->callers > 0 || self->grouped) && !pthread_equal(self->thread, pthread_self()))
        sim_violation("%s: another thread is inside a call or a group on this communicator [NCCL "
                      "User Guide, Thread Safety and Fault Tolerance]",
                      sim_call_name());
    self->thread = pthread_self();
    self->callers++;
}

void comm_leave(communicator *self) {
    self->callers--;
}

/* The network proxy's error counts as the communicator's [init.cc: ncclCommGetAsyncError]. */
static ncclResult_t current_error(communicator *self) {
    const char *fault = self->mesh.peer_fault;
    if (self->error == ncclSuccess && fault && sim_settings.nccl_peer_error)
        self->error = comm_fail((ncclResult_t)sim_settings.nccl_peer_error, "%s", fault);
    return self->error;
}

void comm_check_confirmed(const communicator *self) {
    if (self->unconfirmed)
        sim_violation("%s uses a communicator too early: %s returned ncclInProgress, and "
                      "ncclCommGetAsyncError has not yet given ncclSuccess [init.cc: "
                      "ncclCommEnsureReady]",
                      sim_call_name(), self->job_name);
}

ncclResult_t comm_check_ready(communicator *self) {
    comm_check_confirmed(self);
    return current_error(self);
}

/* The text is that of a proxy whose peer has gone [proxy.cc: ncclPollProxyResponse]. */
ncclResult_t comm_connection_failure(communicator *self) {
    if (!self->aborted && sim_settings.nccl_peer_error)
        return comm_fail((ncclResult_t)sim_settings.nccl_peer_error,
                         "Socket recv failed while polling for opId=%p", (void *)self);
    sim_unlock();
    net_hang(self->mesh.stop);
    sim_lock();
    return comm_fail(ncclInternalError, "aborted");
}

/* The network proxy creates a pool in /dev/shm for its first connection [proxy.cc:
 * proxyProgressInit]. The text is NCCL's [misc/shmutils.cc: ncclShmOpen]. */
ncclResult_t comm_open_shared_memory(void) {
    if (!variable_is("GPUSIM_NCCL_SMALL_SHM", "1"))
        return ncclSuccess;
    return comm_fail(ncclSystemError,
                     "Error while creating shared memory segment /dev/shm/nccl-gpusim (size "
                     "34210180), error: No space left on device (28)");
}

void comm_release_streams(communicator *self) {
    for (size_t i = 0; self->unconfirmed && i < self->streams.count; i++)
        self->streams.items[i]->reserved_by = NULL;
    self->streams.count = self->tasks.count = 0;
    self->unconfirmed = false;
}

bool variable_is(const char *variable, const char *value) {
    const char *setting = getenv(variable);
    return setting && strcmp(setting, value) == 0;
}

/* [init.cc: initTransportsRank, runtimeConn] */
static bool connects_in_init(void) {
    return variable_is("NCCL_RUNTIME_CONNECT", "0") || variable_is("NCCL_CUMEM_ENABLE", "0");
}

static ncclResult_t run_init(communicator *self) {
    const char *problem;
    sim_unlock();
    ncclResult_t result = mesh_join(&self->mesh, sim_settings.physical[self->device], &problem);
    sim_lock();
    if (result != ncclSuccess)
        return problem ? comm_fail(result, "%s", problem) : comm_connection_failure(self);
    self->has_joined = true;
    SIM_APPEND(joined, self);
    if (self->mesh.ranks == 1 || !connects_in_init())
        return ncclSuccess;
    self->connected_algorithms = UINT32_MAX;
    return comm_open_shared_memory();
}

/* Teardown waits for queued launches, and for every graph that holds one [init.cc:
 * commDestroySync]. */
static ncclResult_t drain(communicator *self) {
    while (self->live_launches > 0)
        sim_wait(&comm_changed);
    return ncclSuccess;
}

static void run_job(communicator *self) {
    self->job_result = self->job == JOB_INIT     ? run_init(self)
                       : self->job == JOB_LAUNCH ? launch_tasks(self)
                                                 : drain(self);
    self->running = false;
    pthread_cond_broadcast(&comm_changed);
}

static void *run_job_thread(void *self) {
    sim_lock();
    run_job(self);
    sim_unlock();
    return NULL;
}

void comm_start_job(communicator *self) {
    self->running = true;
    if (self->job == JOB_LAUNCH && !launch_needs_connections(self))
        run_job(self);
    else
        sim_start_thread("gpusim nccl", run_job_thread, self);
}

void comm_await_job(communicator *self) {
    while (self->running)
        sim_wait(&comm_changed);
}

/* Slow teardown adds the other two waits: for the host's other ranks [proxy.cc: ncclProxyService],
 * and for the device, as any free does. */
static void free_resources(communicator *self) {
    drain(self);
    launch_forget(self);
    sim_command_release(self->last_launch);
    sim_unlock();
    if (!self->mesh_is_closed)
        mesh_close(&self->mesh, sim_settings.slow_teardown);
    sim_lock();
    if (sim_settings.slow_teardown)
        sim_device_synchronize(self->device);
    registrations_free(self);
    free(self->operators.items);
    free(self->connected_peers);
    free(self->tasks.items);
    free(self->streams.items);
    free(self);
}

/* A clique is the ranks of one communicator that share a process. */
static bool in_one_clique(const communicator *a, const communicator *b) {
    return memcmp(&a->mesh.id, &b->mesh.id, sizeof a->mesh.id) == 0;
}

static bool is_last_of_clique(const communicator *self) {
    for (size_t i = 0; i < joined.count; i++)
        if (!joined.items[i]->retired && in_one_clique(joined.items[i], self))
            return false;
    return true;
}

/* All but the last call return at once, with their launches still queued and their buffers still
 * registered [init.cc: commReclaim]. An idle rank's peers do learn that it has gone. */
void comm_free(communicator *self) {
    sim_handle_remove(SIM_COMMUNICATOR, self);
    self->retired = true;
    if (!self->has_joined) {
        free_resources(self);
        return;
    }
    if (!is_last_of_clique(self)) {
        self->mesh_is_closed = self->live_launches == 0;
        if (self->mesh_is_closed)
            mesh_close(&self->mesh, false);
        return;
    }
    SIM_LIST(communicator *) clique = {0};
    for (size_t i = joined.count; i-- > 0;)
        if (in_one_clique(joined.items[i], self)) {
            SIM_APPEND(clique, joined.items[i]);
            joined.items[i] = joined.items[--joined.count];
        }
    for (size_t i = 0; i < clique.count; i++)
        free_resources(clique.items[i]);
    free(clique.items);
}

/* NCCL reads no more of a config than the caller's size field or its own struct covers, so any
 * header suits any library [init.cc: parseCommConfig]. gpusim uses only the oldest fields. */
static ncclConfig_t read_config(const ncclConfig_t *given) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (given) {
        config.magic = 0;
        memcpy(&config, given, gs_min(given->size, sizeof config));
    }
    return config;
}

static ncclResult_t check_init(ncclComm_t *handle, int ranks, int rank,
                               const ncclConfig_t *config) {
    if (!version_has(IS_SIMULATED))
        sim_violation("%s: the rules of NCCL %d are not simulated", sim_call_name(),
                      simulated_version());
    if (sim_driver_error() != cudaSuccess)
        return comm_fail(ncclUnhandledCudaError, "Cuda failure '%s'",
                         cudaGetErrorString(sim_driver_error()));
    if (!handle || ranks < 1 || rank < 0 || rank >= ranks)
        return comm_fail(ncclInvalidArgument, "Invalid rank requested : %d/%d", rank, ranks);
    if (config->magic != ((ncclConfig_t)NCCL_CONFIG_INITIALIZER).magic)
        return comm_fail(ncclInvalidArgument, "the config was not set to NCCL_CONFIG_INITIALIZER");
    if (config->blocking != NCCL_CONFIG_UNDEF_INT && (unsigned)config->blocking > 1)
        return comm_fail(ncclInvalidArgument, "Invalid config blocking value %d", config->blocking);
    return comm_injected_failure();
}

/* The variable overrides the config [NCCL User Guide, NCCL_COMM_BLOCKING]. */
static bool is_blocking(const ncclConfig_t *config) {
    return variable_is("NCCL_COMM_BLOCKING", "1") ||
           (!variable_is("NCCL_COMM_BLOCKING", "0") && config->blocking != 0);
}

static ncclResult_t init(ncclComm_t *handle, int ranks, const ncclUniqueId *id, int rank,
                         const ncclConfig_t *given) {
    ncclConfig_t config = read_config(given);
    group_start();
    ncclResult_t result = check_init(handle, ranks, rank, &config);
    if (result != ncclSuccess)
        return group_end(result);
    communicator *self = sim_allocate(sizeof *self);
    self->device = sim_current_device();
    self->blocking = is_blocking(&config);
    self->connected_peers = sim_allocate(2 * (size_t)ranks);
    sim_make_current(self->device);
    mesh_open(&self->mesh, id, rank, ranks);
    sim_handle_add(SIM_COMMUNICATOR, self);
    sim_counts.allocations++;
    *handle = self;
    comm_enter(self);
    result = group_end(group_add(self, JOB_INIT));
    comm_leave(self);
    return result;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    sim_enter(__func__);
    return leave(init(comm, nranks, &commId, rank, config));
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    sim_enter(__func__);
    return leave(init(comm, nranks, &commId, rank, NULL));
}

/* The real call joins the job's thread without a lock [group.cc: ncclGroupJobComplete]. Letting
 * other threads in at that point shows up any that use the communicator meanwhile. */
static ncclResult_t poll_job(communicator *self) {
    if (!self->unconfirmed)
        return current_error(self);
    if (self->running || self->polls_left-- > 0)
        return ncclInProgress;
    sim_unlock();
    sched_yield();
    sim_lock();
    comm_release_streams(self);
    self->error = self->job_result;
    return current_error(self);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    sim_enter(__func__);
    ncclResult_t result = comm && asyncError ? comm_injected_failure() : ncclInvalidArgument;
    if (result != ncclSuccess)
        return leave(result);
    /* A blocking communicator has no job to join, so this only reads [init.cc]. */
    sim_handle_check(SIM_COMMUNICATOR, comm);
    if (comm->blocking && variable_is("GPUSIM_NCCL_ALLOW_POLLS", "1")) {
        *asyncError = current_error(comm);
        return leave(ncclSuccess);
    }
    comm_enter(comm);
    *asyncError = poll_job(comm);
    comm_leave(comm);
    return leave(ncclSuccess);
}

static ncclResult_t query(const char *call, communicator *self, int *answer, size_t offset) {
    sim_enter(call);
    ncclResult_t result = self && answer ? comm_injected_failure() : ncclInvalidArgument;
    if (result != ncclSuccess)
        return leave(result);
    comm_enter(self);
    result = comm_check_ready(self);
    if (result == ncclSuccess)
        memcpy(answer, (char *)self + offset, sizeof *answer);
    comm_leave(self);
    return leave(result);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
    return query(__func__, comm, count, offsetof(communicator, mesh.ranks));
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
    return query(__func__, comm, rank, offsetof(communicator, mesh.rank));
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) {
    return query(__func__, comm, device, offsetof(communicator, device));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    if (!comm)
        return ncclSuccess;
    sim_enter(__func__);
    comm_enter(comm);
    group_start();
    ncclResult_t result = comm_check_ready(comm);
    if (result == ncclSuccess)
        result = comm->finalized ? ncclInvalidArgument : comm_injected_failure();
    if (result == ncclSuccess) {
        comm->finalized = true;
        result = group_add(comm, JOB_FINALIZE);
    }
    result = group_end(result);
    comm_leave(comm);
    return leave(result);
}

/* Like cudaFree, it frees even when it is made to fail. */
static ncclResult_t dispose(communicator *self) {
    ncclResult_t injected = comm_injected_failure();
    group_start();
    ncclResult_t result = group_end(group_add(self, JOB_FREE));
    return injected != ncclSuccess ? injected : result;
}

/* After an error it frees nothing: only an abort does [init.cc: ncclCommDestroy]. */
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (!comm)
        return ncclSuccess;
    sim_enter(__func__);
    comm_enter(comm);
    if (comm_check_ready(comm) != ncclSuccess)
        sim_violation("ncclCommDestroy: the communicator has failed, and needs ncclCommAbort [NCCL "
                      "User Guide, Error handling and communicator abort]");
    return leave(dispose(comm));
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (!comm)
        return ncclSuccess;
    sim_enter(__func__);
    comm_enter(comm);
    if (comm->grouped)
        sim_violation("ncclCommAbort: the communicator has calls in an open group, which must be "
                      "ended first [NCCL User Guide, Group Calls]");
    comm->aborted = true;
    launch_forget(comm);
    mesh_stop(&comm->mesh);
    if (comm->job != JOB_FINALIZE)
        comm_await_job(comm);
    comm_release_streams(comm);
    return leave(dispose(comm));
}
