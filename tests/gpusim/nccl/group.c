/* Groups belong to a thread, and nest. Every call makes one [group.cc: ncclGroupEndInternal]. */
#include "nccl/comm.h"

#include <stdlib.h>

typedef SIM_LIST(communicator *) comm_list;

static _Thread_local struct {
    size_t depth;
    ncclResult_t error;
    comm_list members;
} group;

void group_start(void) {
    group.depth++;
}

static bool waits(const communicator *self) {
    return self->blocking || self->job == JOB_FREE;
}

ncclResult_t group_add(communicator *self, job_kind job) {
    if (self->grouped && self->job == JOB_LAUNCH && job == JOB_LAUNCH)
        return ncclSuccess;
    if (self->grouped)
        sim_violation("%s: one group mixes collectives with setting up or freeing a communicator "
                      "[NCCL User Guide, Group Calls]",
                      sim_call_name());
    self->job = job;
    self->job_name = sim_call_name();
    self->grouped = true;
    SIM_APPEND(group.members, self);
    if (waits(self) != waits(group.members.items[0]))
        return comm_fail(ncclInvalidArgument, "blocking and non-blocking communicators in a group");
    return ncclSuccess;
}

static void cancel(const comm_list *members, ncclResult_t error) {
    for (size_t i = 0; i < members->count; i++) {
        communicator *self = members->items[i];
        self->grouped = false;
        comm_release_streams(self);
        if (!self->blocking)
            self->error = error;
    }
}

/* The call returns ncclInProgress even if the launch is already queued, so that a caller who does
 * not poll is caught every time. */
static void leave_unconfirmed(communicator *self) {
    self->grouped = false;
    self->unconfirmed = true;
    self->job_name = sim_call_name();
    self->polls_left = sim_random() % 4 == 0;
    for (size_t i = 0; i < self->streams.count; i++)
        self->streams.items[i]->reserved_by = self->job_name;
}

static ncclResult_t wait_for_job(communicator *self) {
    comm_await_job(self);
    if (self->job == JOB_FREE) {
        comm_free(self);
        return ncclSuccess;
    }
    self->grouped = false;
    comm_release_streams(self);
    if (self->job == JOB_INIT || !self->blocking)
        self->error = self->job_result;
    return self->job_result;
}

/* Every non-blocking job gets a thread [group.cc: ncclGroupEndInternal]. */
static ncclResult_t start_jobs(const comm_list *members) {
    bool in_caller = members->count > 0 && waits(members->items[0]);
    for (size_t i = 0; i < members->count; i++) {
        communicator *self = members->items[i];
        if (in_caller && self->job == JOB_LAUNCH) /* [enqueue.cc: waitWorkFifoAvailable] */
            sim_stream_make_room(self->streams.items[0]);
        if (self->job != JOB_FREE)
            comm_start_job(self);
    }
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < members->count; i++) {
        ncclResult_t own = ncclInProgress;
        if (in_caller)
            own = wait_for_job(members->items[i]);
        else
            leave_unconfirmed(members->items[i]);
        result = result == ncclSuccess ? own : result;
    }
    return result;
}

ncclResult_t group_end(ncclResult_t result) {
    if (group.error == ncclSuccess)
        group.error = result;
    if (--group.depth > 0)
        return result;
    comm_list members = group.members;
    result = group.error;
    group.members = (comm_list){0};
    group.error = ncclSuccess;
    if (result == ncclSuccess)
        result = start_jobs(&members);
    else
        cancel(&members, result);
    free(members.items);
    return result;
}

/* NOLINTBEGIN(readability-redundant-declaration): those of nccl.h are not prototypes in C */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
/* NOLINTEND(readability-redundant-declaration) */

ncclResult_t ncclGroupStart(void) {
    sim_enter(__func__);
    ncclResult_t result = comm_injected_failure();
    if (result == ncclSuccess)
        group_start();
    sim_unlock();
    return result;
}

ncclResult_t ncclGroupEnd(void) {
    sim_enter(__func__);
    ncclResult_t result = group.depth > 0
                              ? group_end(comm_injected_failure())
                              : comm_fail(ncclInvalidUsage, "ncclGroupEnd: not in a group call.");
    sim_unlock();
    return result;
}
