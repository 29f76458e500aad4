/* All-to-all with unequal counts, bytes on the host, and reductions of U8. */
#include "harness/suite.h"

/* Some runs are empty, and one takes several rounds on the host. */
static size_t count_of(int sender, int receiver) {
    if (sender == 1 && receiver == 0)
        return 100003;
    return (size_t)((sender * 5 + receiver * 3 + 1) % 4) * 7;
}

typedef struct runs {
    size_t counts[MAX_RANKS], starts[MAX_RANKS + 1];
} runs;

static runs own_runs(bool sends) {
    runs own = {0};
    for (int peer = 0; peer < me.size; peer++) {
        own.counts[peer] = sends ? count_of(me.rank, peer) : count_of(peer, me.rank);
        own.starts[peer + 1] = own.starts[peer] + own.counts[peer];
    }
    return own;
}

RANK_TEST(all_to_all, moves_unequal_runs, .ranks = {1, 2, 3}) {
    static const gradsync_dtype dtypes[] = {GRADSYNC_BF16, GRADSYNC_I64};
    runs out = own_runs(true), in = own_runs(false);
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        tensor send = new_tensor(dtypes[i], out.starts[me.size]);
        tensor receive = new_view(dtypes[i], in.starts[me.size], 1);
        for (int peer = 0; peer < me.size; peer++)
            generate(slice(send, out.starts[peer], out.counts[peer]), whole_value,
                     key_of(me.rank, peer, 0));
        OK(gradsync_all_to_all(me.group, send.data, out.counts, receive.data, in.counts, dtypes[i],
                               me.stream));
        for (int peer = 0; peer < me.size; peer++)
            CHECK_GENERATED(slice(receive, in.starts[peer], in.counts[peer]), whole_value,
                            key_of(peer, me.rank, 0));
        CHECK_NEIGHBOURS(receive);
    }
    const size_t none[MAX_RANKS] = {0};
    OK(gradsync_all_to_all(me.group, NULL, none, NULL, none, GRADSYNC_F32, me.stream));
    OK(gradsync_wait(me.group));
}

RANK_TEST(all_to_all, counts_that_differ_are_named_and_write_nothing, .ranks = {3}, .variants = 2) {
    size_t out[] = {2, 2, 2}, in[] = {2, 2, 2};
    if (me.rank == 2)
        out[1] = me.variant ? 900 : 0;
    tensor send = new_filled(GRADSYNC_F32, 904, 1), receive = new_filled(GRADSYNC_F32, 6, 5);
    FAILS(gradsync_all_to_all(me.group, send.data, out, receive.data, in, GRADSYNC_F32, me.stream),
          GRADSYNC_ERR_MISMATCH, me.variant ? "rank 2 sends 900 " : "rank 2 sends 0 ",
          "to rank 1, which expects 2");
    CHECK_ALL(receive, 5);
}

RANK_TEST(all_to_all, refuses_bad_arguments, .ranks = {2}) {
    const size_t two[] = {2, 2}, huge[] = {SIZE_MAX / 16, SIZE_MAX / 8};
    const gradsync_dtype f32 = GRADSYNC_F32;
    char *data = allocate(64);
    BAD_ARGUMENT(gradsync_all_to_all(me.group, data, NULL, data + 16, two, f32, NULL),
                 "send_counts");
    BAD_ARGUMENT(gradsync_all_to_all(me.group, data, two, NULL, two, f32, NULL), "receive is NULL");
    BAD_ARGUMENT(gradsync_all_to_all(me.group, data, two, data + 12, two, f32, NULL), "overlap");
    BAD_ARGUMENT(gradsync_all_to_all(me.group, data, huge, data, two, f32, NULL), "send_counts[1]");
    BAD_ARGUMENT(gradsync_broadcast_host(me.group, NULL, 1, 0), "data is NULL");
    BAD_ARGUMENT(gradsync_broadcast_host(me.group, &(char){0}, 1, 2), "root");
    OK(gradsync_barrier(me.group));
}

RANK_TEST(collectives, broadcast_host_moves_any_bytes_from_any_root, .ranks = {1, 3}) {
    static const size_t sizes[] = {0, 5, 70001};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        int root = (int)i % me.size;
        unsigned char *bytes = (unsigned char *)scratch(sizes[i] + 2, 1) + 1;
        for (size_t at = 0; at < sizes[i]; at++)
            bytes[at] = (unsigned char)(at % 251 + (size_t)me.rank);
        OK(gradsync_broadcast_host(me.group, bytes, sizes[i], root));
        for (size_t at = 0; at < sizes[i]; at++)
            CHECK_EQ(bytes[at], at % 251 + (size_t)root);
        CHECK_EQ(bytes[sizes[i]], 0);
    }
}

RANK_TEST(collectives, u8_is_unsigned_and_its_sum_wraps, .ranks = {3}) {
    static const double expected[] = {
        [GRADSYNC_SUM] = 360 - 256, [GRADSYNC_MIN] = 20, [GRADSYNC_MAX] = 220};
    for (gradsync_op op = GRADSYNC_SUM; op <= GRADSYNC_MAX; op++) {
        tensor all = new_filled(GRADSYNC_U8, 20001, 20 + 100 * me.rank);
        tensor parts = new_filled(GRADSYNC_U8, 21, 20 + 100 * me.rank);
        OK(gradsync_all_reduce(me.group, all.data, all.count, GRADSYNC_U8, op, me.stream));
        OK(gradsync_reduce_scatter(me.group, parts.data, 7, GRADSYNC_U8, op, me.stream));
        CHECK_ALL(all, expected[op]);
        CHECK_ALL(slice(parts, 7 * (size_t)me.rank, 7), expected[op]);
    }
}

/* The variant is the side that differs. The last rank has no elements, and so no say. */
RANK_TEST(all_to_all, gpus_need_allocated_memory_on_all_ranks_or_none, .ranks = {3},
          .variants = 2) {
    const size_t counts[] = {me.rank < 2, me.rank < 2, 0};
    tensor send = new_filled(GRADSYNC_F32, 2, 1), receive = new_filled(GRADSYNC_F32, 2, 5);
    float *pool;
    OK(gradsync_allocate(me.group, 4 * sizeof *pool, (void **)&pool));
    OK(gradsync_all_to_all(me.group, me.rank < 2 ? pool : NULL, counts,
                           me.rank < 2 ? pool + 2 : NULL, counts, GRADSYNC_F32, me.stream));
    OK(gradsync_barrier(me.group));
    if (me.rank == 1)
        (me.variant ? &receive : &send)->data = pool;
    gradsync_status status = gradsync_all_to_all(me.group, send.data, counts, receive.data, counts,
                                                 GRADSYNC_F32, me.stream);
    if (on_host())
        OK(status);
    else
        FAILS(status, GRADSYNC_ERR_MISMATCH, me.variant ? "receive is" : "send is", "1 of 2 ranks");
}
