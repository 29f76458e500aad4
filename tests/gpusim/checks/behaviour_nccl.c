/* NCCL on several devices, as each version, and with the failures that settings bring about. */
#include "behaviour.h"
#include "core/floats.h"
#include "ranks.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    SHARD = 70001 /* more than a chunk, and odd */
};

static void exchange_everything(rank_context *self) {
    size_t ranks = (size_t)self->ranks, rank = (size_t)self->rank, count = ranks * SHARD;
    int *host = malloc(count * sizeof *host);
    CHECK(host);
    for (size_t i = 0; i < count; i++)
        host[i] = (int)(i + rank);
    int *input = device_copy(host, count * sizeof *host),
        *output = device_bytes(count * sizeof *host);
    int *shard = output + rank * SHARD;
    OK(poll_nccl(self->comm, ncclReduceScatter(input, shard, SHARD, ncclInt32, ncclSum, self->comm,
                                               self->stream)));
    OK(poll_nccl(self->comm,
                 ncclAllGather(shard, output, SHARD, ncclInt32, self->comm, self->stream)));
    read_back(host, output, count * sizeof *host, self->stream);
    for (size_t i = 0; i < count; i++)
        CHECK(host[i] == (int)(i * ranks + ranks * (ranks - 1) / 2));
    OK(ncclGroupStart());
    for (int peer = 0; peer < self->ranks; peer++) {
        OK(ncclSend(input + peer * SHARD, SHARD, ncclInt32, peer, self->comm, self->stream));
        OK(ncclRecv(output + peer * SHARD, SHARD, ncclInt32, peer, self->comm, self->stream));
    }
    OK(poll_nccl(self->comm, ncclGroupEnd()));
    read_back(host, output, count * sizeof *host, self->stream);
    for (size_t i = 0; i < count; i++)
        CHECK(host[i] == (int)(rank * SHARD + i % SHARD + i / SHARD));
    free(host);
}

static void one_to_eight_ranks_exchange_data(void) {
    static const int sizes[] = {1, 2, 3, 8};
    for (size_t i = 0; i < COUNT(sizes); i++)
        run_ranks(sizes[i], exchange_everything);
}

/* In BF16, 256 + 1 + 1 is 256 but 1 + 1 + 256 is 258. */
static void sum_in_bf16(rank_context *self) {
    uint16_t values[1024];
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] = sim_to_bf16(self->rank == 0 ? 256 : 1);
    uint16_t *device = device_copy(values, sizeof values);
    OK(poll_nccl(self->comm, ncclAllReduce(device, device, COUNT(values), ncclBfloat16, ncclSum,
                                           self->comm, self->stream)));
    read_back(values, device, sizeof values, self->stream);
    size_t exact = 0, rounded = 0;
    for (size_t i = 0; i < COUNT(values); i++) {
        exact += sim_from_bf16(values[i]) == 258;
        rounded += sim_from_bf16(values[i]) == 256;
    }
    CHECK(exact > 0 && rounded > 0 && exact + rounded == COUNT(values));
}

static void sums_round_at_each_addition_in_an_order_that_varies(void) {
    run_ranks(3, sum_in_bf16);
}

static ncclResult_t sum(rank_context *self, int *values, size_t count) {
    return ncclAllReduce(values, values, count, ncclInt32, ncclSum, self->comm, self->stream);
}

static void abort_rank(rank_context *self) {
    OK(ncclCommAbort(self->comm));
    self->comm = NULL;
    OK(cudaStreamSynchronize(self->stream));
}

static void group_differently(rank_context *self) {
    int *values = device_copy((int[]){1, 1, 1}, sizeof(int[3])), result[3];
    OK(poll_nccl(self->comm, sum(self, values + 2, 1)));
    if (self->rank == 0)
        OK(ncclGroupStart());
    OK(poll_nccl(self->comm, sum(self, values, 1)));
    OK(poll_nccl(self->comm, sum(self, values + 1, 1)));
    if (self->rank == 0)
        OK(poll_nccl(self->comm, ncclGroupEnd()));
    pause_ms(100);
    abort_rank(self);
    read_back(result, values, sizeof result, self->stream);
    CHECK(result[0] != 2 && result[1] != 2);
}

static void ranks_that_group_differently_get_no_sum(void) {
    run_ranks(2, group_differently);
}

static void sum_after_a_peer_has_left(rank_context *self) {
    int *values = device_bytes(sizeof *values);
    OK(poll_nccl(self->comm, sum(self, values, 1)));
    OK(cudaStreamSynchronize(self->stream));
    if (self->rank == 0)
        return;
    OK(poll_nccl(self->comm, sum(self, values, 1)));
    pause_ms(100);
    EXPECT(cudaStreamQuery(self->stream), cudaErrorNotReady);
    abort_rank(self);
}

static void lost_peer_is_waited_for_until_abort(void) {
    run_ranks(2, sum_after_a_peer_has_left);
    CHECK(counts().live_objects == 2);
}

static void sum_a_new_size(rank_context *self) {
    int *values = device_bytes(1 << 20);
    OK(poll_nccl(self->comm, sum(self, values, 1)));
    rank_barrier();
    uint64_t before = counts().allocations;
    OK(poll_nccl(self->comm, sum(self, values, 2)));
    CHECK(counts().allocations == before);
    rank_barrier();
    if (self->rank == 0) {
        ncclResult_t state = sum(self, values, 1 << 18);
        while (counts().allocations == before)
            pause_ms(1);
        for (int poll = 0; poll < 20; poll++, pause_ms(1))
            OK(ncclCommGetAsyncError(self->comm, &state));
        EXPECT(state, ncclInProgress);
        abort_rank(self);
    }
}

static void new_size_connects_and_so_waits_for_peers(void) {
    run_ranks(2, sum_a_new_size);
}

static void one_thread_drives_two_blocking_communicators(void) {
    OK(setenv("NCCL_COMM_BLOCKING", "1", 1));
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    rank_context ranks[2];
    int *values[2], result;
    OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
        OK(cudaSetDevice(rank));
        OK(start_comm(&ranks[rank].comm, &id, rank, 2, false));
        ranks[rank].stream = new_stream();
        values[rank] = device_copy(&(int){rank + 1}, sizeof(int));
    }
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++)
        OK(sum(&ranks[rank], values[rank], 1));
    OK(ncclGroupEnd());
    read_back(&result, values[0], sizeof result, ranks[0].stream);
    CHECK(result == 3 && counts().nccl_launches == 2 && counts().nccl_bytes == 8);
    CHECK(counts().nccl_launches_by_priority[0] == 2);
}

static void sum_twice(rank_context *self) {
    int *values = device_bytes(sizeof *values);
    for (int round = 0; round < 2; round++) {
        EXPECT(sum(self, values, 1), ncclInProgress);
        OK(poll_nccl(self->comm, ncclInProgress));
    }
}

static void every_launch_is_left_in_progress(void) {
    run_ranks(2, sum_twice);
}

static void sum_alone(rank_context *self) {
    if (self->rank == 0)
        OK(poll_nccl(self->comm, sum(self, device_bytes(sizeof(int)), 1)));
    rank_barrier();
    abort_rank(self);
}

static void runtime_connect_0_moves_the_connections_into_init(void) {
    OK(setenv("NCCL_RUNTIME_CONNECT", "0", 1));
    run_ranks(2, sum_alone);
}

static void await_error(rank_context *self, ncclResult_t wanted, const char *words) {
    ncclResult_t state;
    while ((state = poll_nccl(self->comm, ncclInProgress)) == ncclSuccess)
        pause_ms(1);
    EXPECT(state, wanted);
    CHECK(strstr(ncclGetLastError(NULL), words));
}

static void sum_different_sizes(rank_context *self) {
    sum(self, device_bytes(2 * sizeof(int)), 1 + (size_t)self->rank);
    await_error(self, ncclInvalidUsage, "message truncated");
    EXPECT(cudaStreamQuery(self->stream), cudaErrorNotReady);
    rank_barrier();
    abort_rank(self);
}

static void disagreement_can_be_reported(void) {
    OK(setenv("GPUSIM_NCCL_PEER_ERROR", "5", 1));
    run_ranks(2, sum_different_sizes);
}

static void outlive_a_peer(rank_context *self) {
    int *values = device_bytes(sizeof *values);
    OK(poll_nccl(self->comm, sum(self, values, 1)));
    OK(cudaStreamSynchronize(self->stream));
    if (self->rank == 0)
        return;
    sum(self, values, 1);
    await_error(self, ncclRemoteError, "closed by remote peer");
    abort_rank(self);
}

static void lost_peer_can_be_reported(void) {
    OK(setenv("GPUSIM_NCCL_PEER_ERROR", "6", 1));
    run_ranks(2, outlive_a_peer);
}

static void sum_without_shared_memory(rank_context *self) {
    sum(self, device_bytes(sizeof(int)), 1);
    await_error(self, ncclSystemError, "/dev/shm/nccl-");
    abort_rank(self);
}

static void small_dev_shm_fails_the_first_collective(void) {
    OK(setenv("GPUSIM_NCCL_SMALL_SHM", "1", 1));
    run_ranks(2, sum_without_shared_memory);
}

static bool queued_sum_is_right;

static void fail_to_connect_behind_a_sum(rank_context *self) {
    int *values = device_copy((int[]){0, 1, 1}, sizeof(int[3])), result[3];
    OK(poll_nccl(self->comm, sum(self, values, 1)));
    OK(cudaStreamSynchronize(self->stream));
    gate held;
    close_gate(&held, self->stream);
    OK(poll_nccl(self->comm, sum(self, values + 1, 1)));
    OK(poll_nccl(self->comm, sum(self, values + 2, 1)));
    rank_barrier();
    if (self->rank == 1) {
        OK(setenv("GPUSIM_NCCL_SMALL_SHM", "1", 1));
        EXPECT(poll_nccl(self->comm, ncclSend(values, 1, ncclInt32, 0, self->comm, self->stream)),
               ncclSystemError);
    }
    rank_barrier();
    open_gate(&held);
    read_back(result, values, sizeof result, self->stream);
    CHECK((result[1] == 2) == queued_sum_is_right && result[2] == 2);
    abort_rank(self);
}

static void before_2_28_a_failed_connection_spoils_a_queued_sum(void) {
    OK(setenv("GPUSIM_NCCL_VERSION", "22707", 1));
    run_ranks(2, fail_to_connect_behind_a_sum);
}

static void from_2_28_a_failed_connection_spares_queued_sums(void) {
    OK(setenv("GPUSIM_NCCL_VERSION", "22803", 1));
    queued_sum_is_right = true;
    run_ranks(2, fail_to_connect_behind_a_sum);
}

static void abort_behind_a_gate(rank_context *self) {
    int *values = device_bytes(sizeof *values);
    OK(poll_nccl(self->comm, sum(self, values, 1)));
    OK(cudaStreamSynchronize(self->stream));
    gate held;
    if (self->rank == 0) {
        close_gate(&held, self->stream);
        OK(poll_nccl(self->comm, sum(self, values, 1)));
        OK(ncclCommAbort(self->comm));
        self->comm = NULL;
        EXPECT(cudaStreamQuery(self->stream), cudaErrorNotReady);
        open_gate(&held);
        OK(cudaStreamSynchronize(self->stream));
    }
    rank_barrier();
}

static void first_abort_in_a_process_leaves_its_stream_busy(void) {
    run_ranks(2, abort_behind_a_gate);
}

static void abort_four_sums(rank_context *self) {
    int *values = device_bytes(sizeof *values);
    OK(poll_nccl(self->comm, sum(self, values, 1)));
    OK(cudaStreamSynchronize(self->stream));
    if (self->rank == 0) {
        struct timespec start, end;
        for (int launch = 0; launch < 4; launch++)
            OK(poll_nccl(self->comm, sum(self, values, 1)));
        OK(clock_gettime(CLOCK_MONOTONIC, &start));
        abort_rank(self);
        OK(clock_gettime(CLOCK_MONOTONIC, &end));
        CHECK(1000 * (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) / 1000000 >= 199);
    }
    rank_barrier();
}

static void each_aborted_launch_takes_its_time(void) {
    OK(setenv("GPUSIM_NCCL_ABORT_MS", "50", 1));
    run_ranks(2, abort_four_sums);
}

static void config_is_read_only_as_far_as_its_size(void) {
    ncclUniqueId id;
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.size = offsetof(ncclConfig_t, blocking);
    OK(ncclGetUniqueId(&id));
    OK(ncclCommInitRankConfig(&comm, 1, id, 0, &config));
}

int run_nccl_behaviour(const char *filter) {
    static const test_case cases[] = {CASE(one_to_eight_ranks_exchange_data),
                                      CASE(sums_round_at_each_addition_in_an_order_that_varies),
                                      CASE(ranks_that_group_differently_get_no_sum),
                                      CASE(lost_peer_is_waited_for_until_abort),
                                      CASE(new_size_connects_and_so_waits_for_peers),
                                      CASE(one_thread_drives_two_blocking_communicators),
                                      CASE(every_launch_is_left_in_progress),
                                      CASE(runtime_connect_0_moves_the_connections_into_init),
                                      CASE(disagreement_can_be_reported),
                                      CASE(lost_peer_can_be_reported),
                                      CASE(small_dev_shm_fails_the_first_collective),
                                      CASE(before_2_28_a_failed_connection_spoils_a_queued_sum),
                                      CASE(from_2_28_a_failed_connection_spares_queued_sums),
                                      CASE(first_abort_in_a_process_leaves_its_stream_busy),
                                      CASE(each_aborted_launch_takes_its_time),
                                      CASE(config_is_read_only_as_far_as_its_size)};
    return run_cases(cases, COUNT(cases), filter);
}
