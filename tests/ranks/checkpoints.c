/* Saving and loading a reducer's state. */
#include "harness/state_file.h"
#include "harness/suite.h"

enum {
    SAVE_AFTER = 4,
    LAST_STEP = 9,
    MAX_STATE_BYTES = 16384,
    ELEMENTS = 12 * 16
};

static model small_model(gradsync_reducer_config config) {
    if (config.wire == GRADSYNC_WIRE_LOW_RANK)
        return MODEL(config, MATRIX(12, 16), F32(5), MATRIX(10, 10));
    return MODEL(config, F32(ELEMENTS), BF16(5), F64(3), F16(0), F16(4));
}

static gradsync_reducer_config stateful(bool low_rank) {
    return low_rank ? CONFIG(.sync_every = 3, .wire = GRADSYNC_WIRE_LOW_RANK, .low_rank = 2)
                    : CONFIG(.sync_every = 3, .hold_updates = true, .ordered = true);
}

static gradsync_result take_step(model net, int step) {
    backward(net, step);
    OK(gradsync_reducer_add_weight(net.reducer, step + me.rank));
    if (step >= SAVE_AFTER && step <= 6)
        OK(gradsync_reducer_absent(net.reducer, 1, me.stream));
    return finish_step(net);
}

static model trained_model(bool low_rank) {
    model net = small_model(stateful(low_rank));
    for (int step = 1; step <= SAVE_AFTER; step++)
        take_step(net, step);
    return net;
}

static bool same_bytes(saved_state a, saved_state b) {
    return a.size == b.size && !memcmp(a.bytes, b.bytes, a.size);
}

/* ---- Resuming in another job ----------------------------------------------------------------- */

typedef struct handover {
    bool low_rank;
    double tolerance;
    struct {
        size_t size;
        unsigned char bytes[MAX_STATE_BYTES];
        double results[LAST_STEP + 1][ELEMENTS];
    } ranks[2];
} handover;

static void run_uninterrupted(void) {
    handover *shared = (handover *)me.input;
    model net = trained_model(shared->low_rank);
    shared->ranks[me.rank].size = MAX_STATE_BYTES;
    OK(gradsync_reducer_save(net.reducer, shared->ranks[me.rank].bytes,
                             &shared->ranks[me.rank].size));
    for (int step = SAVE_AFTER + 1; step <= LAST_STEP; step++) {
        take_step(net, step);
        memcpy(shared->ranks[me.rank].results[step], get(net.tensors[0]), sizeof(double[ELEMENTS]));
    }
}

static void run_resumed(void) {
    handover *shared = (handover *)me.input;
    saved_state saved = {shared->ranks[me.rank].bytes, shared->ranks[me.rank].size};
    gradsync_reducer_config config = stateful(shared->low_rank);
    config.bucket_bytes = config.in_place_bytes = 100;
    model net = small_model(config);
    OK(gradsync_reducer_load(net.reducer, saved.bytes, saved.size));
    CHECK(same_bytes(save(net), saved));
    gradsync_state state = state_of(net);
    CHECK(state.current_step == SAVE_AFTER && state.last_sync_step == 3);
    CHECK(state.pending_updates[0] == 1 && state.pending_updates[1] == 0);
    for (int step = SAVE_AFTER + 1; step <= LAST_STEP; step++) {
        gradsync_result result = take_step(net, step);
        CHECK_EQ(result.apply, step % 3 == 0);
        CHECK(!result.apply || result.used[1] == (step != 6));
        CHECK_VALUES(net.tensors[0], shared->ranks[me.rank].results[step], shared->tolerance);
    }
}

static void resume(bool low_rank, const memory_kind *from, const memory_kind *to) {
    handover *shared = shared_memory(sizeof *shared);
    shared->low_rank = low_rank;
    /* cuBLAS and the host add their products in different orders. */
    shared->tolerance = low_rank && from != to ? 1e-4 : 0;
    pass_job((job){.run = run_uninterrupted, .ranks = {2}, .input = shared, .memory = from});
    pass_job((job){.run = run_resumed, .ranks = {2}, .input = shared, .memory = to});
}

Test(checkpoints, a_resumed_run_equals_an_uninterrupted_one_with_any_buckets_or_backend) {
    const memory_kind *own = memory_under_test();
    for (int low_rank = 0; low_rank < 2; low_rank++) {
        resume(low_rank, own, own);
        if (own != host_memory) {
            resume(low_rank, own, host_memory);
            resume(low_rank, host_memory, own);
        }
    }
}

RANK_TEST(checkpoints, loading_rolls_a_running_reducer_back, .ranks = {1, 2}, .variants = 2) {
    model net = trained_model(me.variant);
    saved_state saved = save(net);
    const double *outcomes[2];
    for (int round = 0; round < 2; round++) {
        for (int step = SAVE_AFTER + 1; step <= LAST_STEP; step++)
            take_step(net, step);
        outcomes[round] = get(net.tensors[0]);
        take_step(net, LAST_STEP + 1);
        OK(gradsync_reducer_load(net.reducer, saved.bytes, saved.size));
    }
    for (size_t i = 0; i < ELEMENTS; i++)
        CHECK_EQ(outcomes[1][i], outcomes[0][i]);
}

RANK_TEST(checkpoints, a_pending_skip_is_saved, .ranks = {2}) {
    model net = MODEL(CONFIG(.sync_every = 2), F32(4)),
          resumed = MODEL(CONFIG(.sync_every = 2), F32(4));
    fill_model(resumed, 1);
    if (me.rank == 1)
        OK(gradsync_reducer_skip(net.reducer));
    finish_step(net);
    saved_state saved = save(net);
    OK(gradsync_reducer_load(resumed.reducer, saved.bytes, saved.size));
    CHECK(finish_step(resumed).skipped);
}

RANK_TEST(checkpoints, what_is_set_for_the_next_step_is_saved, .ranks = {1, 2}) {
    model net = MODEL(CONFIG(.sync_every = 9), F32(4)),
          resumed = MODEL(CONFIG(.sync_every = 9), F32(4));
    OK(gradsync_reducer_set_exchange(net.reducer, true));
    OK(gradsync_reducer_add_weight(net.reducer, 3));
    OK(gradsync_reducer_set_loss_scale(net.reducer, 4));
    saved_state saved = save(net);
    OK(gradsync_reducer_load(resumed.reducer, saved.bytes, saved.size));
    fill_model(resumed, 24);
    CHECK(finish_step(resumed).apply);
    CHECK_ALL(resumed.tensors[0], 2);

    model sum = MODEL(CONFIG(.op = GRADSYNC_SUM), F32(4));
    BAD_ARGUMENT(gradsync_reducer_load(sum.reducer, saved.bytes, saved.size), "weight", "SUM");
}

/* ---- Refusals -------------------------------------------------------------------------------- */

RANK_TEST(checkpoints, save_refuses_a_buffer_that_is_too_small, .ranks = {1}) {
    model net = trained_model(false);
    size_t needed = save(net).size, size = needed - 1;
    char *buffer = scratch(needed + 8, 1), number[32];
    snprintf(number, sizeof number, "%zu", needed);
    BAD_ARGUMENT(gradsync_reducer_save(net.reducer, buffer, &size), number);
    CHECK_EQ(buffer[0], 0);
    size = needed + 8;
    OK(gradsync_reducer_save(net.reducer, buffer, &size));
    CHECK_EQ(size, needed);
}

/* A copy with no room to spare, so that ASan sees a read beyond its end. */
static gradsync_status load_copy(model net, const unsigned char *bytes, size_t size) {
    void *copy = malloc(size ? size : 1);
    CHECK(copy);
    gradsync_status status = gradsync_reducer_load(net.reducer, memcpy(copy, bytes, size), size);
    free(copy);
    return status;
}

RANK_TEST(checkpoints, truncated_or_damaged_data_is_refused, .ranks = {1}, .variants = 2) {
    saved_state saved = save(trained_model(me.variant));
    model net = small_model(stateful(me.variant));
    saved_state before = save(net);
    for (size_t i = 0; i < saved.size; i++) {
        describe_case("byte %zu", i);
        BAD_ARGUMENT(load_copy(net, saved.bytes, i), "truncated|short");
        saved.bytes[i] ^= 1U << i % 8;
        BAD_ARGUMENT(load_copy(net, saved.bytes, saved.size), "damaged|checksum|version|not ");
        saved.bytes[i] ^= 1U << i % 8;
    }
    CHECK(same_bytes(save(net), before));
}

RANK_TEST(checkpoints, a_newer_version_is_refused, .ranks = {1}) {
    model net = trained_model(false);
    saved_state saved = save(net);
    store(GRADSYNC_I32, saved.bytes + SAVED_VERSION_AT, 0, 77);
    repair_checksum(saved);
    BAD_ARGUMENT(gradsync_reducer_load(net.reducer, saved.bytes, saved.size), "version", "77");
}

RANK_TEST(checkpoints, impossible_values_are_refused_despite_a_right_checksum, .ranks = {1}) {
    static const struct {
        size_t at;
        gradsync_dtype dtype;
        double value;
    } edits[] = {{SAVED_LAST_SYNC_AT, GRADSYNC_I64, SAVE_AFTER + 1},
                 {SAVED_PENDING_AT, GRADSYNC_I64, 2},
                 {SAVED_LOSS_SCALE_AT, GRADSYNC_F64, 0},
                 {SAVED_LOSS_SCALE_AT, GRADSYNC_F64, NAN},
                 {SAVED_WEIGHT_AT, GRADSYNC_F64, -1}};
    model net = trained_model(false);
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        describe_case("edit %zu", i);
        saved_state saved = save(net);
        store(edits[i].dtype, saved.bytes + edits[i].at, 0, edits[i].value);
        repair_checksum(saved);
        BAD_ARGUMENT(gradsync_reducer_load(net.reducer, saved.bytes, saved.size), "contradict");
    }
}

RANK_TEST(checkpoints, another_layouts_state_is_refused, .ranks = {1}) {
    const gradsync_reducer_config held = CONFIG(.hold_updates = true, .sync_every = 2);
    const gradsync_reducer_config low = CONFIG(.wire = GRADSYNC_WIRE_LOW_RANK);
    model renamed = {new_reducer(held), NULL, 1};
    OK(gradsync_reducer_add(renamed.reducer, "another", NULL, 400, GRADSYNC_F32));
    const model pairs[][2] = {
        {MODEL(held, F32(400)), committed(renamed)},
        {MODEL(held, F32(400)), MODEL(held, F32(401))},
        {MODEL(held, F32(400)), MODEL(held, BF16(400))},
        {MODEL(held, F32(400)), MODEL(held, F32(400), F32(0))},
        {MODEL(held, F32(400)), MODEL(CONFIG(.sync_every = 2), F32(400))},
        {MODEL(low, MATRIX(16, 25)), MODEL(low, MATRIX(25, 16))},
        {MODEL(low, MATRIX(16, 25)),
         MODEL(CONFIG(.wire = GRADSYNC_WIRE_LOW_RANK, .low_rank = 2), MATRIX(16, 25))},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        describe_case("pair %zu", i);
        backward(pairs[i][0], 1);
        finish_step(pairs[i][0]);
        saved_state saved = save(pairs[i][0]);
        BAD_ARGUMENT(gradsync_reducer_load(pairs[i][1].reducer, saved.bytes, saved.size),
                     "layout|tensor|option");
        CHECK_EQ(state_of(pairs[i][1]).current_step, 0);
    }
}

static saved_state state_of_rank_0(model net) {
    saved_state saved = save(net);
    tensor parcel = new_tensor(GRADSYNC_U8, saved.size);
    me.memory->upload(parcel.data, saved.bytes, saved.size, me.stream);
    OK(gradsync_broadcast(me.group, parcel.data, parcel.count, GRADSYNC_U8, 0, me.stream));
    return (saved_state){get_bytes(parcel), saved.size};
}

RANK_TEST(checkpoints, another_ranks_state_is_refused, .ranks = {2}) {
    model net = trained_model(false);
    saved_state saved = save(net);
    const void *of_rank_0 = state_of_rank_0(net).bytes;
    if (me.rank == 1)
        BAD_ARGUMENT(gradsync_reducer_load(net.reducer, of_rank_0, saved.size), "rank 0", "rank 1");
    CHECK(same_bytes(save(net), saved));

    leave();
    OK(gradsync_group_local(&me.config, &me.group));
    BAD_ARGUMENT(gradsync_reducer_load(small_model(stateful(false)).reducer, of_rank_0, saved.size),
                 "that of rank 0 of 2", "this is rank 0 of 1");
}

RANK_TEST(checkpoints, a_parts_refusal_gives_the_rank_in_the_part_and_in_the_job, .ranks = {3}) {
    gradsync_group *whole = me.group;
    OK(gradsync_group_split(whole, me.rank ? 0 : -1, 0, "pair", &me.group));
    if (me.group) {
        model net = small_model(DEFAULTS);
        OK(gradsync_reducer_skip(net.reducer));
        saved_state saved = state_of_rank_0(net);
        if (me.rank == 2)
            BAD_ARGUMENT(gradsync_reducer_load(net.reducer, saved.bytes, saved.size),
                         "that of rank 0 of 2", "this is rank 1 of 2 in its part",
                         "rank 2 of the job");
        leave();
    }
    me.group = whole;
}

RANK_TEST(checkpoints, a_state_with_nothing_of_its_rank_loads_anywhere, .ranks = {2},
          .variants = 2) {
    gradsync_reducer_config config = stateful(me.variant);
    config.low_rank_from = me.variant;
    model net = small_model(config);
    for (int step = 1; step <= 3; step++)
        take_step(net, step);
    saved_state saved = state_of_rank_0(net);
    model other = small_model(config);
    OK(gradsync_reducer_load(other.reducer, saved.bytes, saved.size));
    CHECK(same_bytes(save(other), save(net)));

    unsigned char kept[MAX_STATE_BYTES];
    memcpy(kept, saved.bytes, saved.size);
    leave();
    OK(gradsync_group_local(&me.config, &me.group));
    model alone = small_model(config);
    OK(gradsync_reducer_load(alone.reducer, kept, saved.size));
    for (int step = 4; step <= 6; step++) {
        fill_model(alone, step);
        CHECK_EQ(finish_step(alone).apply, step == 6);
    }
    CHECK_EQ(stats_of(alone).exchanges, 2);
}

RANK_TEST(checkpoints, the_refusal_says_what_is_particular, .ranks = {2}, .variants = 3) {
    static const char *const words[] = {"residuals", "weight", "skip"};
    model net = small_model(stateful(me.variant == 0));
    for (int step = 1; step <= 3; step++)
        take_step(net, step);
    if (me.variant > 0)
        OK(me.variant == 1 ? gradsync_reducer_add_weight(net.reducer, 2)
                           : gradsync_reducer_skip(net.reducer));
    saved_state saved = state_of_rank_0(net);
    if (me.rank == 1)
        BAD_ARGUMENT(gradsync_reducer_load(net.reducer, saved.bytes, saved.size), "rank 0",
                     words[me.variant]);
}

RANK_TEST(checkpoints, the_same_tensors_in_another_order_are_refused, .ranks = {1}) {
    model nets[2];
    for (int i = 0; i < 2; i++) {
        nets[i] = (model){new_reducer(DEFAULTS), NULL, 2};
        OK(gradsync_reducer_add(nets[i].reducer, i ? "a" : "b", NULL, 4, GRADSYNC_F32));
        OK(gradsync_reducer_add(nets[i].reducer, i ? "b" : "a", NULL, 4, GRADSYNC_F32));
        committed(nets[i]);
    }
    saved_state saved = save(nets[0]);
    BAD_ARGUMENT(gradsync_reducer_load(nets[1].reducer, saved.bytes, saved.size), "order");
}

/* ---- Old and hostile files ------------------------------------------------------------------- */

static saved_state read_file(const char *path) {
    saved_state saved = {scratch(MAX_STATE_BYTES, 1), 0};
    FILE *file = fopen(path, "rb");
    CHECK_THAT(file, "cannot open %s", path);
    saved.size = fread(saved.bytes, 1, MAX_STATE_BYTES, file);
    fclose(file);
    return saved;
}

/* The files hold trained_model() on one rank. Never replace them: add one for each new version. */
RANK_TEST(checkpoints, files_of_the_first_version_still_load, .ranks = {1}, .variants = 2) {
    saved_state saved = read_file(me.variant ? DATA_DIRECTORY "/low-rank-v1.state"
                                             : DATA_DIRECTORY "/held-v1.state");
    model net = small_model(stateful(me.variant)), fresh = trained_model(me.variant);
    OK(gradsync_reducer_load(net.reducer, saved.bytes, saved.size));
    CHECK_EQ(state_of(net).current_step, SAVE_AFTER);
    for (int step = SAVE_AFTER + 1; step <= 6; step++) {
        take_step(net, step);
        take_step(fresh, step);
    }
    CHECK(result_of(net).apply && result_of(net).weight == 4 + 5 + 6);
    for (size_t id = 0; id < net.count; id++)
        CHECK_VALUES(net.tensors[id], get(fresh.tensors[id]), me.variant ? 1e-4 : 0);
}

static void mutate(saved_state *saved, uint64_t *random) {
    static const uint64_t words[] = {0, 1, UINT32_MAX, INT64_MAX, UINT64_MAX, 0x7ff8000000000000};
    /* The counters and lengths are near the start. */
    size_t place = draw_below(random, one_in(random, 4) ? saved->size - 8 : 128);
    if (one_in(random, 2))
        saved->bytes[place] = (unsigned char)draw_below(random, 256);
    else
        memcpy(saved->bytes + place / 4 * 4, &DRAW_FROM(random, words), sizeof(uint64_t));
    if (one_in(random, 16))
        saved->size -= draw_below(random, 64);
}

/* What is refused changes nothing, and what is accepted leaves a reducer that works. */
static void fuzz_loader(int rounds) {
    model net = trained_model(me.variant);
    const saved_state original = save(net);
    unsigned char *bytes = scratch(original.size, 1);
    int accepted = 0;
    for (int round = 0; round < rounds; round++) {
        describe_case("round %d", round);
        uint64_t random = (uint64_t)round;
        saved_state mutant = {memcpy(bytes, original.bytes, original.size), original.size};
        for (size_t left = 1 + draw_below(&random, 3); left > 0; left--)
            mutate(&mutant, &random);
        if (round % 4)
            repair_checksum(mutant);
        gradsync_status status = load_copy(net, mutant.bytes, mutant.size);
        if (status != GRADSYNC_OK) {
            BAD_ARGUMENT(status, "cannot load the state");
            CHECK(same_bytes(save(net), original));
            continue;
        }
        CHECK(round % 4 || same_bytes(mutant, original));
        CHECK(state_of(net).last_sync_step <= state_of(net).current_step);
        OK(gradsync_reducer_set_exchange(net.reducer, true));
        CHECK(!(take_step(net, 1).weight < 0));
        OK(gradsync_reducer_load(net.reducer, original.bytes, original.size));
        accepted++;
    }
    CHECK_THAT(accepted > rounds / 50, "only %d got past the checksum", accepted);
}

RANK_TEST(checkpoints, the_loader_withstands_fuzzing, .ranks = {1}, .variants = 2) {
    fuzz_loader(400);
}

RANK_TEST(slow_property, the_loader_withstands_long_fuzzing, .ranks = {1}, .variants = 2,
          .deadline_s = 900) {
    fuzz_loader(10000);
}
