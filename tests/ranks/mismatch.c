/* Ranks that disagree are told so, with both sides of the difference. */
#include "harness/suite.h"

#define MISMATCH(call, ...)                                                                        \
    (FAILS(call, GRADSYNC_ERR_MISMATCH, __VA_ARGS__), SAME_ERROR_ON_ALL_RANKS())

/* ---- At commit: the last of three ranks differs ---------------------------------------------- */

static bool is_odd_one(void) {
    return me.rank == me.size - 1;
}

static void check_commit_fails(gradsync_reducer *reducer, const char *what, const char *usual,
                               const char *odd) {
    meet();
    double start = now();
    MISMATCH(gradsync_reducer_commit(reducer), what, usual, odd, "rank 0", "rank 2");
    CHECK_AT_MOST(now() - start, PROMPT_S);
    MISMATCH(gradsync_barrier(me.group), what);
}

static const struct {
    const char *name;
    size_t count;
    gradsync_dtype dtype;
    size_t rows;
    const char *what, *usual, *odd;
} odd_tensors[] = {
    {"decoder", 640, GRADSYNC_F32, 16, "tensor 2", "encoder", "decoder"},
    {"encoder", 656, GRADSYNC_F32, 16, "encoder", "640", "656"},
    {"encoder", 640, GRADSYNC_BF16, 16, "encoder", "F32", "BF16"},
    {"encoder", 640, GRADSYNC_F32, 80, "rows", "16", "80"},
};

RANK_TEST(mismatch, commit_reports_the_first_tensor_that_differs, .ranks = {3},
          .variants = COUNT_OF(odd_tensors)) {
    model net = DRAFT(DEFAULTS, F32(10), F16(10));
    size_t v = (size_t)me.variant;
    bool odd = is_odd_one();
    OK(gradsync_reducer_add(net.reducer, odd ? odd_tensors[v].name : "encoder", NULL,
                            odd ? odd_tensors[v].count : 640,
                            odd ? odd_tensors[v].dtype : GRADSYNC_F32));
    OK(gradsync_reducer_set_rows(net.reducer, 2, odd ? odd_tensors[v].rows : 16));
    OK(gradsync_reducer_add(net.reducer, "later", NULL, 5 + odd, GRADSYNC_F32));
    check_commit_fails(net.reducer, odd_tensors[v].what, odd_tensors[v].usual, odd_tensors[v].odd);
    CHECK(!strstr(gradsync_last_error(), "later"));
}

RANK_TEST(mismatch, commit_reports_another_number_of_tensors, .ranks = {3}, .variants = 2) {
    gradsync_reducer *reducer = new_reducer(DEFAULTS);
    size_t count = is_odd_one() ? (me.variant ? 16 : 18) : 17;
    for (size_t id = 0; id < count; id++)
        add_layer(reducer, id, (tensor){NULL, 4, GRADSYNC_F32});
    check_commit_fails(reducer, "about a reducer", "has 17 tensors",
                       me.variant ? "has 16 tensors" : "has 18 tensors");
}

static const struct {
    gradsync_reducer_config usual_config, odd_config;
    const char *name, *usual, *odd;
} odd_options[] = {
    {{.bucket_bytes = 4444}, {.bucket_bytes = 5555}, "bucket_bytes", "4444", "5555"},
    {{.in_place_bytes = 4444}, {.in_place_bytes = 5555}, "in_place_bytes", "4444", "5555"},
    {{.sync_every = 44}, {.sync_every = 55}, "sync_every", "44", "55"},
    {{.op = GRADSYNC_AVERAGE}, {.op = GRADSYNC_SUM}, "op", "AVERAGE", "SUM"},
    {{.wire = GRADSYNC_WIRE_F32}, {.wire = GRADSYNC_WIRE_BF16}, "wire", "F32", "BF16"},
    {{0}, {.measure_norm = true}, "measure_norm", "false|off", "true|on"},
    {{0}, {.defer_scale = true}, "defer_scale", "false|off", "true|on"},
    {{0}, {.ordered = true}, "ordered", "false|off", "true|on"},
    {{0}, {.sharded = true}, "sharded", "false|off", "true|on"},
    {{0}, {.hold_updates = true}, "hold_updates", "false|off", "true|on"},
    {{.wire = GRADSYNC_WIRE_LOW_RANK, .low_rank = 7},
     {.wire = GRADSYNC_WIRE_LOW_RANK, .low_rank = 9},
     "low_rank",
     "7",
     "9"},
    {{.wire = GRADSYNC_WIRE_LOW_RANK, .low_rank_from = 44},
     {.wire = GRADSYNC_WIRE_LOW_RANK, .low_rank_from = 55},
     "low_rank_from",
     "44",
     "55"},
    {{.clip_norm = 1.5}, {.clip_norm = 1.5 + 0x1p-30}, "clip_norm", "1.5", "1.5000000009313226"},
};

RANK_TEST(mismatch, commit_reports_any_option_that_differs, .ranks = {3},
          .variants = COUNT_OF(odd_options)) {
    size_t v = (size_t)me.variant;
    gradsync_reducer_config config =
        is_odd_one() ? odd_options[v].odd_config : odd_options[v].usual_config;
    config.struct_size = sizeof config;
    check_commit_fails(DRAFT(config, F32(10)).reducer, odd_options[v].name, odd_options[v].usual,
                       odd_options[v].odd);
}

RANK_TEST(mismatch, a_default_equals_the_same_value_spelled_out, .ranks = {2}) {
    GOOD_STEP(MODEL(CONFIG(.sync_every = me.rank, .low_rank = 4 * me.rank), F32(10)), 1);
}

/* ---- Later: rank 1 makes another call than rank 0 -------------------------------------------- */

typedef enum call {
    SUM_100,
    SUM_200,
    MAX_100,
    SUM_100_I32,
    SUM_NOTHING,
    FROM_ROOT_0,
    FROM_ROOT_1,
    GATHER,
    SCALARS,
    BARRIER,
    STEP,
    OTHER_STEP,
    WEIGHTED_STEP,
    SCALED_STEP,
    COMPARE,
} call;

static gradsync_status make_call(call which, model net, model other) {
    void *data = new_filled(GRADSYNC_F32, 200, 1).data;
    gradsync_dtype dtype = which == SUM_100_I32 ? GRADSYNC_I32 : GRADSYNC_F32;
    gradsync_op op = which == MAX_100 ? GRADSYNC_MAX : GRADSYNC_SUM;
    size_t count = which == SUM_200 ? 200 : which == SUM_NOTHING ? 0 : 100;
    meet();
    if (which <= SUM_NOTHING)
        return gradsync_all_reduce(me.group, data, count, dtype, op, me.stream);
    if (which <= FROM_ROOT_1)
        return gradsync_broadcast(me.group, data, count, dtype, which == FROM_ROOT_1, me.stream);
    if (which == GATHER)
        return gradsync_all_gather(me.group, data, count, dtype, me.stream);
    if (which == SCALARS)
        return gradsync_all_reduce_scalars(me.group, &(double){1}, 1, op);
    if (which == BARRIER)
        return gradsync_barrier(me.group);
    if (which == COMPARE)
        return gradsync_reducer_compare(net.reducer, &(bool){false}, me.stream);
    if (which == WEIGHTED_STEP)
        OK(gradsync_reducer_add_weight(net.reducer, 1));
    if (which == SCALED_STEP)
        OK(gradsync_reducer_set_loss_scale(net.reducer, 128));
    return try_step(which == OTHER_STEP ? other : net);
}

static const struct {
    call calls[2];
    const char *words[2];
} differing_calls[] = {
    {{SUM_100, SUM_200}, {"100", "200"}},
    {{SUM_100, MAX_100}, {"SUM", "MAX"}},
    {{SUM_100, SUM_100_I32}, {"F32", "I32"}},
    {{SUM_NOTHING, SUM_100}, {"of 0", "100"}},
    {{FROM_ROOT_0, FROM_ROOT_1}, {"root 0", "root 1"}},
    {{SUM_100, GATHER}, {"all_reduce", "all_gather"}},
    {{BARRIER, SCALARS}, {"barrier", "scalars"}},
    {{STEP, SUM_100}, {"step 2", "all_reduce"}},
    {{BARRIER, STEP}, {"barrier", "step 2"}},
    {{STEP, OTHER_STEP}, {"step 2", "step 1"}},
    {{STEP, WEIGHTED_STEP}, {"step 2", "weight"}},
    {{STEP, SCALED_STEP}, {"step 2", "128"}},
    {{COMPARE, STEP}, {"compare", "step 2"}},
};

RANK_TEST(mismatch, differing_calls_never_come_back_good, .ranks = {2},
          .variants = COUNT_OF(differing_calls)) {
    model net = MODEL(DEFAULTS, F32(100)), other = MODEL(DEFAULTS, F32(100));
    const char *const *words = differing_calls[me.variant].words;
    call mine = differing_calls[me.variant].calls[me.rank];
    fill_model(other, 1);
    GOOD_STEP(net, 1);
    double start = now();
    gradsync_status status = make_call(mine, net, other);
    /* The calls before SCALARS only queue their work. */
    if (status == GRADSYNC_OK && mine < SCALARS)
        status = gradsync_wait(me.group);
    MISMATCH(status, words[0], words[1], "rank 0", "rank 1");
    CHECK_AT_MOST(now() - start, PROMPT_S);
}

RANK_TEST(mismatch, a_missed_exchange_names_both_steps_and_is_not_applied, .ranks = {2}) {
    model net = MODEL(CONFIG(.measure_norm = true), F32(100));
    tensor weights = new_filled(GRADSYNC_F32, 100, 5);
    GOOD_STEP(net, 1);
    if (me.rank == 1) {
        OK(gradsync_reducer_set_exchange(net.reducer, false));
        OK(gradsync_reducer_finish(net.reducer, me.stream));
    }
    meet();
    gradsync_status status = gradsync_reducer_finish(net.reducer, me.stream);
    if (status == GRADSYNC_OK) {
        update(weights, net, 0);
        status = try_step(net);
    }
    MISMATCH(status, "step 2", "step 3", "rank 0", "rank 1");
    CHECK_ALL(weights, 5);
}

RANK_TEST(mismatch, an_earlier_difference_spoils_a_step_that_looks_right, .ranks = {2}) {
    model net = MODEL(DEFAULTS, F32(100));
    tensor data = new_filled(GRADSYNC_F32, 10, 1);
    backward(net, 1);
    gradsync_status status = gradsync_all_reduce(me.group, data.data, 10, GRADSYNC_F32,
                                                 me.rank ? GRADSYNC_MIN : GRADSYNC_MAX, me.stream);
    MISMATCH(status ? status : try_step(net), "MIN", "MAX");
}
