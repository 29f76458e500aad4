/* NCCL's allocator and registered buffers [NCCL User Guide, User Buffer Registration]. */
#include "nccl/comm.h"

#include "base/portable.h"

#include <stdlib.h>

/* NCCL rounds the size up, but does not promise to [allocator.cc: ncclMemAlloc]. */
ncclResult_t ncclMemAlloc(void **ptr, size_t size) {
    cudaError_t error = SIM_CALL(sim_allocate_memory(ptr, size, SIM_FROM_NCCL));
    return error == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void *ptr) {
    cudaError_t error = SIM_CALL_WITH(SIM_RELEASE, sim_free_memory(ptr, SIM_FROM_NCCL));
    return error == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

static ncclResult_t add(communicator *self, void *buffer, size_t bytes, void **handle) {
    uint64_t begin = (uintptr_t)buffer;
    sim_block *block = sim_block_find(begin);
    if (!block || bytes > block->end - begin || (!block->pinned && block->device != self->device))
        sim_violation("ncclCommRegister: %zu bytes at %p are not within one live allocation of the "
                      "communicator's device",
                      bytes, buffer);
    *handle = NULL;
    if (variable_is("NCCL_LOCAL_REGISTER", "0"))
        return ncclSuccess;
    registration *added = sim_allocate(sizeof *added);
    *added = (registration){.block = block, .begin = begin, .end = begin + bytes};
    block->registrations++;
    SIM_APPEND(self->registrations, added);
    sim_counts.allocations++;
    sim_counts.live_objects++;
    *handle = added;
    return ncclSuccess;
}

/* Registering involves no other rank, and joins no job [register/register.cc]. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle) {
    sim_enter(__func__);
    ncclResult_t result =
        comm && buff && size && handle ? comm_injected_failure() : ncclInvalidArgument;
    if (result == ncclSuccess) {
        comm_enter(comm);
        comm_check_confirmed(comm);
        result = add(comm, buff, size, handle);
        comm_leave(comm);
    }
    sim_unlock();
    return result;
}

static void check_unused(const registration *ending) {
    if (ending->users > 0)
        sim_violation("%s: a queued launch or a graph still uses the buffer [register/register.cc: "
                      "regCleanup]",
                      sim_call_name());
}

static void drop(communicator *self, size_t index) {
    registration *dropped = self->registrations.items[index];
    check_unused(dropped);
    self->registrations.items[index] = self->registrations.items[--self->registrations.count];
    dropped->block->registrations--;
    sim_counts.live_objects--;
    free(dropped);
}

/* A program cannot know when a graph lets go, so here it does so only with the communicator. */
static void release(communicator *self, size_t index) {
    const registration *ending = self->registrations.items[index];
    check_unused(ending);
    if (ending->was_captured && !variable_is("NCCL_GRAPH_REGISTER", "0"))
        return;
    /* The machine's other ranks have mapped it [transport/p2p.cc: ncclIpcDeregBuffer]. */
    if (ending->was_used) {
        sim_unlock();
        mesh_await_stopped_neighbours(&self->mesh);
        sim_lock();
    }
    drop(self, index);
}

static ncclResult_t deregister(communicator *self, const void *handle) {
    if (!handle)
        return ncclSuccess;
    for (size_t i = 0; i < self->registrations.count; i++)
        if (self->registrations.items[i] == handle) {
            release(self, i);
            return ncclSuccess;
        }
    return comm_fail(ncclInvalidUsage, "Deregister: Could not find handle");
}

/* Like cudaFree, it does its work even when it is made to fail. */
ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle) {
    if (!comm)
        return ncclInvalidArgument;
    sim_enter(__func__);
    comm_enter(comm);
    comm_check_confirmed(comm);
    ncclResult_t injected = comm_injected_failure(), result = deregister(comm, handle);
    comm_leave(comm);
    sim_unlock();
    return injected != ncclSuccess ? injected : result;
}

/* [register/register.cc: ncclRegCleanup] */
void registrations_free(communicator *self) {
    while (self->registrations.count > 0)
        drop(self, 0);
    free(self->registrations.items);
}

static registration *find(const communicator *self, const void *buffer, size_t bytes) {
    for (size_t i = 0; bytes > 0 && i < self->registrations.count; i++) {
        registration *each = self->registrations.items[i];
        if (each->begin <= (uintptr_t)buffer && (uintptr_t)buffer + bytes <= each->end)
            return each;
    }
    return NULL;
}

void registrations_note_launch(const task *call, bool captured) {
    for (int side = 0; side < 2; side++)
        if (call->registered[side]) {
            call->registered[side]->was_used = true;
            call->registered[side]->was_captured |= captured;
        }
}

/* A shard that is in place has another offset on each rank, so only whole buffers are compared. */
void registrations_find(const communicator *self, task *call) {
    const registration *input = call->registered[0] = find(self, call->input, call->input_bytes);
    const registration *output = call->registered[1] = find(self, call->output, call->output_bytes);
    if (!input && !output)
        return;
    if ((call->input_bytes && !input) || (call->output_bytes && !output))
        sim_violation("%s: only one of its two buffers is registered, so NCCL uses neither "
                      "registration [NCCL User Guide, User Buffer Registration]",
                      call->name);
    call->registration_key = 1;
    if (input && (call->kind == ALL_REDUCE || call->kind == REDUCE_SCATTER))
        call->registration_key = gs_mix(1, (uintptr_t)call->input - input->begin) | 1;
    if (output && (call->kind == ALL_REDUCE || call->kind == ALL_GATHER))
        call->registration_key =
            gs_mix(call->registration_key, (uintptr_t)call->output - output->begin) | 1;
    sim_counts.nccl_registered_calls++;
}
