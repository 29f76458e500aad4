/* ncclCommSplit, which PyTorch calls and the library does not. */
#include "behaviour.h"
#include "ranks.h"

enum {
    RANKS = 4
};

static ncclUniqueId parent_id;

/* Ranks 2 and 0 make a part, in that order. Rank 1 is alone, and rank 3 stays out. */
static void split_behind_a_gate(rank_context *self) {
    static const int colours[RANKS] = {7, 0, 7, NCCL_SPLIT_NOCOLOR}, keys[RANKS] = {5, 0, -1, 0};
    ncclComm_t parent, part;
    OK(start_comm(&parent, &parent_id, self->rank, RANKS, true));
    gate held;
    close_gate(&held, self->stream);
    OK(cudaSetDevice(RANKS));
    OK(ncclCommSplit(parent, colours[self->rank], keys[self->rank], &part, NULL));
    open_gate(&held);
    int device, rank, value = self->rank;
    OK(cudaGetDevice(&device));
    CHECK(device == RANKS && (part == NULL) == (self->rank == 3));
    OK(cudaSetDevice(self->rank));
    OK(cudaStreamSynchronize(self->stream));
    OK(ncclCommDestroy(parent));
    if (!part)
        return;
    OK(ncclCommCuDevice(part, &device));
    OK(ncclCommUserRank(part, &rank));
    CHECK(device == self->rank && rank == (self->rank == 0));
    int *sum = device_copy(&value, sizeof value);
    OK(ncclAllReduce(sum, sum, 1, ncclInt32, ncclSum, part, self->stream));
    read_back(&value, sum, sizeof value, self->stream);
    CHECK(value == (self->rank == 1 ? 1 : 2));
    OK(ncclCommDestroy(part));
}

static void split_follows_colours_and_keys_and_waits_for_no_stream(void) {
    OK(ncclGetUniqueId(&parent_id));
    run_ranks(RANKS, split_behind_a_gate);
}

int run_split_behaviour(const char *filter) {
    static const test_case cases[] = {CASE(split_follows_colours_and_keys_and_waits_for_no_stream)};
    return run_cases(cases, COUNT(cases), filter);
}
