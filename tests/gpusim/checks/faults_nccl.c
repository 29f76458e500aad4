/* Planted faults in the use of NCCL. */
#include "faults.h"
#include "kernels.h"
#include "ranks.h"

#include <pthread.h>
#include <stdlib.h>

static ncclResult_t sum(rank_context *self, const int *from, int *to, size_t count) {
    return ncclAllReduce(from, to, count, ncclInt32, ncclSum, self->comm, self->stream);
}

static void record_after_sum(rank_context *self) {
    int *values = zeros();
    cudaEvent_t done = new_event();
    OK(poll_nccl(self->comm, sum(self, values, values, VALUES))); /* connects */
    ncclResult_t result = sum(self, values, values, VALUES);
    if (!planted)
        OK(poll_nccl(self->comm, result));
    OK(cudaEventRecord(done, self->stream));
}

static void event_recorded_before_nccl_has_enqueued(void) {
    run_ranks(2, record_after_sum);
}

static void sum_twice(rank_context *self) {
    int *values = zeros();
    ncclResult_t result = sum(self, values, values, VALUES);
    if (!planted)
        OK(poll_nccl(self->comm, result));
    self->stream = new_stream();
    OK(poll_nccl(self->comm, sum(self, values, values, VALUES)));
}

static void communicator_used_while_in_progress(void) {
    run_ranks(2, sum_twice);
}

static void sum_while_writing(rank_context *self) {
    int *values = zeros();
    cudaStream_t backward = new_stream();
    OK(launch_add(values, VALUES, 1, 1, backward));
    if (!planted)
        order(backward, self->stream);
    OK(poll_nccl(self->comm, sum(self, values, values, VALUES)));
    finish();
}

static void collective_races_with_a_kernel(void) {
    run_ranks(2, sum_while_writing);
}

static ncclUniqueId second_id;
static bool orders_by_stream;

static void sum_on_two_communicators(rank_context *self) {
    rank_context other = {.stream = new_stream()};
    int *first = zeros(), *second = zeros();
    OK(ncclCommInitRank(&other.comm, self->ranks, second_id, self->rank));
    OK(poll_nccl(self->comm, sum(self, first, first, VALUES)));
    if (orders_by_stream)
        order(self->stream, other.stream);
    OK(sum(&other, second, second, VALUES));
    finish();
    OK(ncclCommDestroy(other.comm));
}

static void two_communicators_without_an_order(void) {
    orders_by_stream = !planted;
    OK(ncclGetUniqueId(&second_id));
    run_ranks(2, sum_on_two_communicators);
}

static void two_communicators_without_the_implicit_order(void) {
    OK(setenv("NCCL_LAUNCH_ORDER_IMPLICIT", planted ? "0" : "1", 1));
    OK(ncclGetUniqueId(&second_id));
    run_ranks(2, sum_on_two_communicators);
}

static void sum_shifted(rank_context *self) {
    int *values = zeros();
    OK(poll_nccl(self->comm, sum(self, values, values + 100 - planted, 100)));
}

static void buffers_overlap_without_being_in_place(void) {
    run_ranks(2, sum_shifted);
}

static void sum_a_sum(rank_context *self) {
    int *values = zeros();
    OK(ncclGroupStart());
    OK(sum(self, values, values + 10, 10));
    OK(sum(self, values + (planted ? 10 : 0), values + 20, 10));
    OK(poll_nccl(self->comm, ncclGroupEnd()));
}

static void group_consumes_its_own_output(void) {
    run_ranks(2, sum_a_sum);
}

static void sum_too_much(rank_context *self) {
    int *values = zeros();
    OK(poll_nccl(self->comm, sum(self, values, values, VALUES + planted)));
}

static void collective_overrun(void) {
    run_ranks(2, sum_too_much);
}

static void sum_on_a_default_stream(rank_context *self) {
    int *values = zeros();
    OK(poll_nccl(self->comm, ncclAllReduce(values, values, VALUES, ncclInt32, ncclSum, self->comm,
                                           planted ? cudaStreamPerThread : cudaStreamLegacy)));
}

static void per_thread_stream_on_a_non_blocking_communicator(void) {
    run_ranks(2, sum_on_a_default_stream);
}

static void *abort_comm(void *comm) {
    OK(ncclCommAbort(comm));
    return NULL;
}

static void abort_from_a_watchdog(rank_context *self) {
    int *values = zeros();
    OK(ncclGroupStart());
    OK(sum(self, values, values, VALUES));
    if (!planted)
        OK(poll_nccl(self->comm, ncclGroupEnd()));
    pthread_t watchdog;
    OK(pthread_create(&watchdog, NULL, abort_comm, self->comm));
    OK(pthread_join(watchdog, NULL));
    self->comm = NULL;
}

static void abort_under_another_thread(void) {
    run_ranks(2, abort_from_a_watchdog);
}

static int *registered(rank_context *self, void **handle) {
    int *values;
    OK(ncclMemAlloc((void **)&values, BYTES));
    OK(ncclCommRegister(self->comm, values, BYTES, handle));
    return values;
}

static void nccl_memory_given_to_cuda_free(void) {
    void *memory;
    OK(ncclMemAlloc(&memory, BYTES));
    OK(planted ? (int)cudaFree(memory) : (int)ncclMemFree(memory));
}

static void free_registered(rank_context *self) {
    void *handle;
    int *values = registered(self, &handle);
    if (!planted)
        OK(ncclCommDeregister(self->comm, handle));
    OK(ncclMemFree(values));
}

static void buffer_freed_while_registered(void) {
    run_ranks(1, free_registered);
}

static void free_after_abort(rank_context *self) {
    void *handle;
    int *values = registered(self, &handle);
    rank_barrier();
    for (int turn = 0; turn < 2; turn++) {
        if (self->rank == turn)
            OK(ncclCommAbort(self->comm));
        if (self->rank == turn && planted)
            OK(ncclMemFree(values));
        rank_barrier();
    }
    self->comm = NULL;
    OK(ncclMemFree(values));
}

static void buffer_freed_before_the_last_rank_of_the_process_aborts(void) {
    run_ranks(2, free_after_abort);
}

static void capture_twice(rank_context *self) {
    for (int turn = 0; turn < 2; turn++) {
        cudaGraph_t graph;
        int *values = zeros();
        OK(cudaStreamBeginCapture(self->stream, cudaStreamCaptureModeThreadLocal));
        OK(poll_nccl(self->comm, sum(self, values, values, VALUES)));
        OK(cudaStreamEndCapture(self->stream, &graph));
        OK(cudaGraphDestroy(graph));
        OK(cudaFree(values));
    }
}

static void capture_after_a_captured_buffer_is_freed(void) {
    OK(planted ? unsetenv("NCCL_GRAPH_REGISTER") : setenv("NCCL_GRAPH_REGISTER", "0", 1));
    run_ranks(2, capture_twice);
}

static void deregister_early(rank_context *self) {
    void *handle;
    gate held;
    int *values = registered(self, &handle);
    close_gate(&held, self->stream);
    OK(poll_nccl(self->comm, sum(self, values, values, VALUES)));
    if (!planted) {
        open_gate(&held);
        finish();
    }
    OK(ncclCommDeregister(self->comm, handle));
}

static void buffer_deregistered_while_in_use(void) {
    run_ranks(2, deregister_early);
}

static void sum_registered_or_not(rank_context *self) {
    void *handle;
    int *values = planted && self->rank == 1 ? zeros() : registered(self, &handle);
    OK(poll_nccl(self->comm, sum(self, values, values, VALUES)));
}

static void only_one_rank_registers(void) {
    run_ranks(2, sum_registered_or_not);
}

static void send_registered_or_not(rank_context *self) {
    void *handle;
    int *values = planted && self->rank == 1 ? zeros() : registered(self, &handle);
    OK(poll_nccl(self->comm, self->rank
                                 ? ncclRecv(values, 1, ncclInt32, 0, self->comm, self->stream)
                                 : ncclSend(values, 1, ncclInt32, 1, self->comm, self->stream)));
}

static void only_the_sender_registers(void) {
    run_ranks(2, send_registered_or_not);
}

static void sum_at_an_offset(rank_context *self) {
    void *handle;
    int *values = registered(self, &handle) + (planted ? self->rank : 1);
    OK(poll_nccl(self->comm, sum(self, values, values, 1)));
}

static void registered_offsets_differ(void) {
    run_ranks(2, sum_at_an_offset);
}

static void sum_into_plain_memory(rank_context *self) {
    void *handle;
    int *values = registered(self, &handle);
    OK(poll_nccl(self->comm, sum(self, values, planted ? zeros() : values + 1, 1)));
}

static void only_the_input_is_registered(void) {
    run_ranks(2, sum_into_plain_memory);
}

static void swap_in_one_buffer(rank_context *self) {
    int *value = zeros();
    OK(ncclGroupStart());
    OK(ncclSend(value, 1, ncclInt32, !self->rank, self->comm, self->stream));
    OK(ncclRecv(value, 1, ncclInt32, !self->rank, self->comm, self->stream));
    OK(poll_nccl(self->comm, ncclGroupEnd()));
}

static void send_overlaps_a_receive(void) {
    OK(setenv("GPUSIM_NCCL_ALLOW_OVERLAP", planted ? "0" : "1", 1));
    run_ranks(2, swap_in_one_buffer);
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
static void scatter_swap_and_gather(rank_context *self) {
    int *values = device_copy((int[8]){1, 2, 3, 4}, sizeof(int[8])), result[4];
    int *own = values + 2 * self->rank, *swapped = values + 4 + 2 * self->rank;
    OK(poll_nccl(self->comm, ncclScatter(values, own, 2, ncclInt32, 0, self->comm, self->stream)));
    OK(poll_nccl(self->comm, ncclAlltoAll(own, swapped, 1, ncclInt32, self->comm, self->stream)));
    OK(poll_nccl(self->comm,
                 ncclGather(swapped, values + 4, 2, ncclInt32, 1, self->comm, self->stream)));
    read_back(result, values + 4, sizeof result, self->stream);
    CHECK(self->rank == 0 ||
          (result[0] == 1 && result[1] == 3 && result[2] == 2 && result[3] == 4));
}

static void call_that_the_version_lacks(void) {
    OK(setenv("GPUSIM_NCCL_VERSION", planted ? "22707" : "22803", 1));
    run_ranks(2, scatter_swap_and_gather);
}
#endif

static const fault faults[] = {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
    {CASE(call_that_the_version_lacks), "ncclScatter came with NCCL 2.28"},
#endif
    {CASE(nccl_memory_given_to_cuda_free), "allocation from cudaMalloc"},
    {CASE(buffer_freed_while_registered), "still registered"},
    {CASE(buffer_freed_before_the_last_rank_of_the_process_aborts), "still registered"},
    {CASE(capture_after_a_captured_buffer_is_freed), "would get its old pages"},
    {CASE(buffer_deregistered_while_in_use), "still uses the buffer"},
    {CASE(only_one_rank_registers), "not registered alike"},
    {CASE(only_the_sender_registers), "not registered alike"},
    {CASE(registered_offsets_differ), "at equal offsets"},
    {CASE(only_the_input_is_registered), "only one of its two buffers"},
    {CASE(send_overlaps_a_receive), "of one group overlap"},
    {CASE(event_recorded_before_nccl_has_enqueued), "before NCCL has enqueued"},
    {CASE(communicator_used_while_in_progress), "uses a communicator too early"},
    {CASE(collective_races_with_a_kernel), "gpusim: race"},
    {CASE(buffers_overlap_without_being_in_place), "without being in place"},
    {CASE(group_consumes_its_own_output), "of one group overlap"},
    {CASE(two_communicators_without_an_order), "the two can deadlock"},
    {CASE(two_communicators_without_the_implicit_order), "the two can deadlock"},
    {CASE(collective_overrun), "ncclAllReduce is out of bounds"},
    {CASE(per_thread_stream_on_a_non_blocking_communicator), "cudaStreamPerThread"},
    {CASE(abort_under_another_thread), "another thread is inside"}};

int run_nccl_faults(const char *filter) {
    return run_faults(faults, COUNT(faults), filter);
}
