/* Turns the calls of a group into one launch. */
#include "nccl/comm.h"

#include "base/portable.h"

typedef struct launch {
    sim_work work;
    communicator *owner;
    size_t count;
    task tasks[];
} launch;

/* Each algorithm connects at its first use, and size chooses the algorithm
 * [group.cc: ncclCollPreconnect]. Here each collective has three. */
static uint32_t new_algorithms(const communicator *self) {
    uint32_t used = 0;
    for (size_t i = 0; i < self->tasks.count; i++) {
        const task *call = &self->tasks.items[i];
        if (task_is_collective(call))
            used |= 1U << (3 * call->kind + (call->bytes >= 64 << 10) + (call->bytes >= 4 << 20));
    }
    return used & ~self->connected_algorithms;
}

static bool *peer_flag(const communicator *self, const task *call) {
    return &self->connected_peers[2 * call->peer + (call->kind == RECEIVE)];
}

static bool has_new_peer(const communicator *self, const task *call) {
    return !task_is_collective(call) && call->peer != self->mesh.rank && !*peer_flag(self, call);
}

bool launch_needs_connections(const communicator *self) {
    for (size_t i = 0; i < self->tasks.count; i++)
        if (has_new_peer(self, &self->tasks.items[i]))
            return true;
    return new_algorithms(self) != 0;
}

/* Runs one stage of connecting for each new peer that the tasks of one kind have. */
static bool connect_peers(communicator *self, task_kind kind, bool (*stage)(peer_mesh *, int),
                          bool last) {
    for (size_t i = 0; i < self->tasks.count; i++) {
        const task *call = &self->tasks.items[i];
        if (call->kind != kind || !has_new_peer(self, call) ||
            (!last && self->mesh.links[LINK_OUTGOING][call->peer] >= 0))
            continue;
        if (!stage(&self->mesh, call->peer))
            return false;
        *peer_flag(self, call) = last;
    }
    return true;
}

static bool make_connections(communicator *self) {
    uint32_t algorithms = new_algorithms(self);
    self->connected_algorithms |= algorithms;
    sim_counts.allocations++;
    sim_unlock();
    bool connected = (!algorithms || mesh_barrier(&self->mesh)) &&
                     connect_peers(self, SEND, mesh_connect, false) &&
                     connect_peers(self, RECEIVE, mesh_accept, true) &&
                     connect_peers(self, SEND, mesh_await_accept, true);
    sim_lock();
    return connected;
}

static void run_launch(const sim_work *work, sim_run *run) {
    const launch *self = (const launch *)work;
    kernel_run(&self->owner->mesh, self->tasks, self->count, run);
}

static void count_users(const task *call, int change) {
    for (int side = 0; side < 2; side++)
        if (call->registered[side])
            call->registered[side]->users += (size_t)change;
}

static void finalize_launch(sim_work *work) {
    launch *self = (launch *)work;
    for (size_t i = 0; i < self->count; i++)
        count_users(&self->tasks[i], -1);
    if (--self->owner->live_launches == 0)
        pthread_cond_broadcast(&comm_changed);
}

/* The latest launch on each device that waits for other ranks. */
static struct {
    const communicator *owner;
    sim_command *command;
} latest[SIM_MAX_DEVICES];

void launch_forget(const communicator *self) {
    if (latest[self->device].owner == self)
        sim_command_assign(&latest[self->device].command, NULL);
}

/* NCCL reads the variable once, at its first launch [misc/param.cc: ncclLoadParam]. */
static bool orders_implicitly(void) {
    static int setting = -1;
    if (setting < 0)
        setting = variable_is("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
    return setting;
}

/* Communicators that share a device can deadlock unless stream dependencies or synchronisation put
 * all of their operations in one order. NCCL_LAUNCH_ORDER_IMPLICIT takes that order from
 * the host's launches instead [NCCL User Guide, Using multiple NCCL communicators concurrently].
 * Before CUDA 12.3 the kernels then do not overlap, which is the unkind choice. */
static void order_among_communicators(const sim_work *work, sim_command *command) {
    const communicator *owner = ((const launch *)work)->owner;
    sim_command *earlier = latest[owner->device].command;
    if (owner->mesh.ranks == 1 || owner->aborted)
        return;
    if (orders_implicitly())
        sim_command_run_after(command, earlier);
    else if (earlier && sim_clock_tick(&command->clock, earlier->lane) <
                            sim_clock_tick(&earlier->clock, earlier->lane))
        sim_violation("%s: nothing orders it after the last launch of another communicator on "
                      "device %d, so the two can deadlock [NCCL User Guide, Using multiple NCCL "
                      "communicators concurrently]",
                      work->name, owner->device);
    latest[owner->device].owner = owner;
    sim_command_assign(&latest[owner->device].command, command);
}

/* A communicator's launches run in the order of issue, whatever their streams
 * [enqueue.cc: ncclLaunchPrepare]. */
static sim_work *pack(communicator *self) {
    size_t count = self->tasks.count;
    launch *packed = sim_allocate(sizeof *packed + count * sizeof(task));
    packed->work = (sim_work){.name = count == 1 ? self->tasks.items->name : "an NCCL group",
                              .run = run_launch,
                              .finalize = finalize_launch,
                              .on_submit = order_among_communicators,
                              .blocks = true,
                              .series = &self->last_launch,
                              .counter = &sim_counts.nccl_launches,
                              .by_priority = sim_counts.nccl_launches_by_priority};
    packed->owner = self;
    packed->count = count;
    for (size_t i = 0; i < count; i++) {
        const task *call = &self->tasks.items[i];
        packed->tasks[i] = *call;
        count_users(call, 1);
        registrations_note_launch(call, self->streams.items[0]->capture != NULL);
        if (call->kind != RECEIVE)
            packed->work.nccl_bytes += gs_max(call->input_bytes, call->output_bytes);
    }
    self->live_launches++;
    return &packed->work;
}

/* [enqueue.cc: scheduleP2pTasksToPlan] */
static bool pairs_with_itself(const communicator *self) {
    long unmatched = 0;
    for (size_t i = 0; i < self->tasks.count; i++) {
        const task *call = &self->tasks.items[i];
        if (!task_is_collective(call) && call->peer == self->mesh.rank)
            unmatched += call->kind == SEND ? 1 : -1;
    }
    return unmatched == 0;
}

/* All streams of a group wait for each other [NCCL User Guide, CUDA Stream Semantics]. */
ncclResult_t launch_tasks(communicator *self) {
    if (!pairs_with_itself(self))
        return comm_fail(ncclInvalidUsage, "a send to self has no receive in its group");
    kernel_check_buffers(self->tasks.items, self->tasks.count, self->mesh.rank);
    if (launch_needs_connections(self)) {
        ncclResult_t result = comm_open_shared_memory();
        if (result == ncclSuccess && (!make_connections(self) || self->aborted))
            result = comm_connection_failure(self);
        if (result != ncclSuccess) {
            self->mesh.spoils_a_launch = !version_has(CONNECTS_WITHOUT_ABORTING);
            return result;
        }
    }
    sim_stream **streams = self->streams.items;
    for (size_t i = 1; i < self->streams.count; i++)
        sim_stream_follow(streams[0], streams[i]);
    cudaError_t error = sim_stream_enqueue(streams[0], pack(self));
    if (error != cudaSuccess)
        return comm_fail(ncclUnhandledCudaError, "Cuda failure '%s'", cudaGetErrorString(error));
    for (size_t i = 1; i < self->streams.count; i++)
        sim_stream_follow(streams[i], streams[0]);
    return ncclSuccess;
}
