/* Taking and restoring snapshots in a group that stays as it is. */
#include "snapshot_fixture.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

RANK_TEST(snapshots, the_last_one_comes_back, .ranks = {1, 3}) {
    bool found = true;
    training_state state = mixed_state(LARGE, 1);
    OK(restore_state(state, &found));
    CHECK(!found);
    CHECK_STATE(state, 1);
    for (uint64_t key = 1; key <= 3; key++) {
        fill_state(state, key);
        OK(take_state(state));
    }
    for (int repeat = 0; repeat < 2; repeat++) {
        fill_state(state, 9);
        OK(restore_state(state, &found));
        CHECK(found);
        CHECK_STATE(state, 3);
    }
}

RANK_TEST(snapshots, ranks_may_be_threads, .ranks = {2}, .threads = true) {
    take_key(100, 1);
    take_key(LARGE, 2);
    take_key(LARGE, 3);
    CHECK_RESTORES(LARGE, 3);
}

RANK_TEST(snapshots, a_take_follows_the_stream_and_the_stream_follows_it, .ranks = {2}) {
    bool found;
    tensor kept = new_filled(GRADSYNC_F32, 5000, 0), before = new_filled(GRADSYNC_F32, 5000, 1),
           after = new_filled(GRADSYNC_F32, 5000, 2);
    training_state state = {&TENSOR("w", kept.data, 10000, GRADSYNC_F32, .sharded = true), 1};
    OK(take_state(state));
    me.memory->delay(me.stream);
    copy_tensor(kept, before, me.stream);
    OK(take_state(state));
    copy_tensor(kept, after, me.stream);
    OK(restore_state(state, &found));
    CHECK_ALL(kept, 1);
}

RANK_TEST(snapshots, later_takes_neither_allocate_nor_wait_for_the_gpu, .ranks = {2},
          .joins_itself = true) {
    me.config.min_workers = 1;
    OK(join());
    training_state state = mixed_state(LARGE, 1);
    usage at_start = available_usage();
    OK(take_state(state));
    usage before = available_usage();
    CHECK_EQ(before.gpu.live_device_bytes, at_start.gpu.live_device_bytes);
    for (int take = 0; take < 4; take++)
        OK(take_state(state));
    usage used = usage_since(before);
    CHECK_EQ(used.heap_allocations, 0);
    CHECK_EQ(used.gpu.allocations, 0);
    CHECK_EQ(used.gpu.host_waits + used.gpu.host_polls + used.gpu.nccl_calls, 0);
}

RANK_TEST(snapshots, the_tensors_may_change, .ranks = {2}) {
    static const size_t sizes[] = {10, 3 * LARGE, 3 * LARGE, 0, 10};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        take_key(sizes[i], i);
        CHECK_RESTORES(sizes[i], i);
    }
    bool found;
    OK(gradsync_snapshot_take(me.group, NULL, 0, me.stream));
    OK(gradsync_snapshot_restore(me.group, NULL, 0, me.stream, &found));
    CHECK(found);
}

RANK_TEST(snapshots, unsharded_tensors_are_rank_0s_and_are_found_by_name, .ranks = {3}) {
    bool found;
    int64_t own = me.rank + 10, step = me.rank + 5;
    tensor weights = new_filled(GRADSYNC_F32, 7, me.rank + 1);
    gradsync_tensor taken[] = {TENSOR("own", &own, 3, GRADSYNC_I64, true, true),
                               TENSOR("w", weights.data, 7, GRADSYNC_F32),
                               TENSOR("step", &step, 1, GRADSYNC_I64, .on_host = true)};
    OK(take_state((training_state){taken, 3}));
    own = step = 0;
    OK(restore_state((training_state){&taken[2], 1}, &found));
    CHECK(step == 5 && own == 0);
    OK(restore_state((training_state){(gradsync_tensor[]){taken[1], taken[0]}, 2}, &found));
    CHECK_ALL(weights, 1);
    CHECK_EQ(own, me.rank + 10);
}

RANK_TEST(snapshots, a_restore_of_other_tensors_changes_nothing, .ranks = {2}) {
    bool found;
    take_key(100, 1);
    training_state state = mixed_state(101, 2);
    BAD_ARGUMENT(restore_state(state, &found), "\"large\"", "101", "100");
    CHECK_STATE(state, 2);
    state = mixed_state(100, 2);
    state.tensors[4].name = "other";
    BAD_ARGUMENT(restore_state(state, &found), "no tensor \"other\"");
    CHECK_STATE(state, 2);
    CHECK(!found);
    CHECK_RESTORES(100, 1);
}

RANK_TEST(snapshots, bad_calls_are_refused, .ranks = {2}) {
    bool found;
    training_state state = mixed_state(100, 1);
    BAD_ARGUMENT(gradsync_snapshot_take(NULL, NULL, 0, NULL), "group is NULL");
    BAD_ARGUMENT(gradsync_snapshot_restore(NULL, NULL, 0, NULL, &found), "group is NULL");
    BAD_ARGUMENT(gradsync_snapshot_save(NULL, PATH), "group is NULL");
    BAD_ARGUMENT(gradsync_snapshot_wait(NULL), "group is NULL");
    BAD_ARGUMENT(restore_state(state, NULL), "found is NULL");
    BAD_ORDER(gradsync_snapshot_save(me.group, PATH), "no snapshot");
    OK(gradsync_snapshot_wait(me.group));
    OK(take_state(state));
    BAD_ARGUMENT(gradsync_snapshot_take(me.group, NULL, state.count, me.stream), "tensors is NULL");
    BAD_ARGUMENT(gradsync_snapshot_save(me.group, NULL), "path is NULL");
    state.tensors[1].data = NULL;
    BAD_ARGUMENT(take_state(state), "\"weight\" is NULL");
    model net = MODEL(DEFAULTS, F32(4), F32(4));
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    BAD_ORDER(take_state(state), "middle of a step");
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    CHECK_RESTORES(100, 1);
}

RANK_TEST(snapshots, ranks_whose_tensors_differ_mismatch, .ranks = {2}, .variants = 2) {
    if (me.variant == 1)
        take_key(100, 1);
    FAILS(take_state(mixed_state(100 + (size_t)me.rank, 2)), GRADSYNC_ERR_MISMATCH, "a snapshot",
          "\"large\" of 101");
}

RANK_TEST(snapshots, a_buffer_that_holds_another_layer_is_refused, .ranks = {2}) {
    gradsync_reducer *weights;
    tensor buffer = new_tensor(GRADSYNC_F32, 8);
    OK(gradsync_reducer_create(me.group, &CONFIG(.separate_shards = true), &weights));
    own_reducer(weights);
    for (size_t id = 0; id < 2; id++) {
        OK(gradsync_reducer_add(weights, id ? "second" : "first", buffer.data, 8, GRADSYNC_F32));
        OK(gradsync_reducer_end_bucket(weights));
        OK(gradsync_reducer_bind_shard(weights, id, new_filled(GRADSYNC_F32, 4, 1).data));
    }
    OK(gradsync_reducer_commit(weights));
    OK(gradsync_reducer_prefetch(weights, 1, 1, me.stream));
    OK(gradsync_reducer_await(weights, 1, 1, me.stream));
    BAD_ARGUMENT(take_state((training_state){&TENSOR("first", buffer.data, 8, GRADSYNC_F32), 1}),
                 "now holds \"second\"");
}

/* ---- Listening ------------------------------------------------------------------------------- */

static int find_listener(sa_family_t family, struct sockaddr_storage *address, socklen_t *size) {
    for (int socket = 3; socket < 256; socket++) {
        int listens = 0;
        *size = sizeof *address;
        if (getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) ==
                0 &&
            listens && getsockname(socket, (struct sockaddr *)address, size) == 0 &&
            address->ss_family == family)
            return socket;
    }
    return -1;
}

RANK_TEST(host_snapshots, a_connection_without_the_secret_gets_nothing, .ranks = {2}) {
    struct {
        char challenge[48], nonce[32];
        int32_t rank, size;
        char rest[88], proof[32];
    } hello = {.rank = 1, .size = 2};
    struct sockaddr_storage address = {0};
    socklen_t size;
    CHECK(find_listener(AF_UNIX, &address, &size) < 0);
    take_key(100, 1);
    CHECK(find_listener(AF_INET, &address, &size) < 0 &&
          find_listener(AF_INET6, &address, &size) < 0);
    CHECK(find_listener(AF_UNIX, &address, &size) >= 0);
    int own = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(connect(own, (struct sockaddr *)&address, size) == 0);
    CHECK_EQ(recv(own, hello.challenge, sizeof hello.challenge, MSG_WAITALL),
             sizeof hello.challenge);
    CHECK_EQ(send(own, &hello, sizeof hello, 0), sizeof hello);
    CHECK_EQ(recv(own, &hello, sizeof hello, 0), 0);
    CHECK(close(own) == 0);
    CHECK_RESTORES(100, 1);
    leave();
    CHECK(find_listener(AF_UNIX, &address, &size) < 0);
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static training_state untouched_state(gradsync_tensor *only, size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(pages != MAP_FAILED);
    *only = TENSOR("huge", pages, bytes * (size_t)me.size, GRADSYNC_U8, true, true);
    return (training_state){only, 1};
}

/* Linux would grant each rank's memory, and kill one of them when it is used. */
RANK_TEST(snapshots, more_than_the_machine_has_is_refused, .ranks = {3}) {
    gradsync_tensor huge;
    size_t memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)getpagesize();
    BAD_ARGUMENT(take_state(untouched_state(&huge, memory)), "too little host memory",
                 "machine of rank 0");
    SAME_ERROR_ON_ALL_RANKS();
    take_key(100, 1);
    BAD_ARGUMENT(take_state((training_state){&huge, 1}), "too little host memory");
    CHECK_RESTORES(100, 1);
}

static void *no_mapping(void) {
    return MAP_FAILED;
}

RANK_TEST(snapshots, memory_that_one_rank_is_denied_is_refused_on_all, .ranks = {2},
          .joins_itself = true) {
    me.config.min_workers = 1;
    OK(join());
    if (me.rank == 1)
        replace_import("mmap", (void (*)(void))no_mapping);
    BAD_ARGUMENT(take_state(mixed_state(100, 1)), "too little host memory", "rank 1");
    replace_import("mmap", (void (*)(void))mmap);
    take_key(100, 2);
    CHECK_RESTORES(100, 2);
}

static double resident_mib(void) {
    char text[128] = "";
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fgets(text, sizeof text, file) && fclose(file) == 0);
    return strtod(strchr(text, ' '), NULL) * getpagesize() / (1 << 20);
}

RANK_TEST(host_snapshots, a_rank_holds_four_times_its_share, .ranks = {3}, .joins_itself = true) {
    const double share_mib = 32;
    gradsync_tensor shard;
    me.config.min_workers = 1;
    OK(join());
    training_state state = untouched_state(&shard, (size_t)share_mib << 20);
    double before = resident_mib();
    for (int take = 0; take < 4; take++)
        OK(take_state(state));
    OK(gradsync_snapshot_wait(me.group));
    CHECK_NEAR(resident_mib() - before, 4 * share_mib, share_mib / 2);
}

RANK_TEST(host_snapshots, a_forked_child_has_none, .ranks = {1}) {
    int status;
    training_state state = mixed_state(100, 1);
    OK(take_state(state));
    pid_t child = fork();
    if (child == 0)
        _exit(take_state(state) == GRADSYNC_OK || !strstr(gradsync_last_error(), "forked"));
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK_RESTORES(100, 1);
}
