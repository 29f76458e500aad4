/* Random scenarios against the F64 reference. Besides its scenario a run has a manner, which must
 * not change the meaning: bucket sizes, routes, addresses, ready orders, replans and restarts. */
#include "harness/layers.h"
#include "harness/scenario.h"
#include "harness/suite.h"

typedef struct series {
    uint64_t first_seed, count, manner;
    bool (*wanted)(const gradsync_reducer_config *config); /* NULL for all */
} series;

typedef struct trial {
    scenario run;
    reference state;
    model net;
    tensor *shards; /* with separate_shards */
    uint64_t shared_random, own_random;
} trial;

static void make_reducer(trial *test) {
    static const size_t bucket_sizes[] = {0, 1, 100, 1000, 4000};
    static const size_t routes[] = {0, 1, 64, 400, SIZE_MAX};
    gradsync_reducer_config config = test->run.config;
    config.bucket_bytes = DRAW_FROM(&test->shared_random, bucket_sizes);
    config.in_place_bytes = DRAW_FROM(&test->shared_random, routes);
    describe_case("seed %llu: {%s}, clip %g, sync_every %d, weighted %d, exact %d, bucket %zu, "
                  "in place %zu",
                  (unsigned long long)test->run.seed, test->run.options, config.clip_norm,
                  (int)config.sync_every, test->run.weighted, test->run.exact, config.bucket_bytes,
                  config.in_place_bytes);
    test->net.reducer = new_reducer(config);
    for (size_t id = 0; id < test->net.count; id++) {
        add_layer(test->net.reducer, id, test->net.tensors[id]);
        if (test->run.shapes[id].rows)
            OK(gradsync_reducer_set_rows(test->net.reducer, id, test->run.shapes[id].rows));
        if (test->run.excluded[id])
            OK(gradsync_reducer_exclude_from_norm(test->net.reducer, id));
        if (one_in(&test->shared_random, 5))
            OK(gradsync_reducer_end_bucket(test->net.reducer));
    }
    committed(test->net);
    if (config.separate_shards)
        test->shards = bind_new_shards(test->net);
}

static void place_tensor(trial *test, size_t id) {
    const shape *layer = &test->run.shapes[id];
    test->net.tensors[id] =
        one_in(&test->own_random, 2)
            ? new_tensor(layer->dtype, layer->count)
            : new_view(layer->dtype, layer->count, draw_below(&test->own_random, 8));
}

static void change_manner(trial *test) {
    if (one_in(&test->shared_random, 8))
        OK(gradsync_reducer_replan(test->net.reducer));
    if (one_in(&test->shared_random, 8)) {
        saved_state saved = save(test->net);
        make_reducer(test);
        OK(gradsync_reducer_set_loss_scale(test->net.reducer, test->state.loss_scale));
        OK(gradsync_reducer_load(test->net.reducer, saved.bytes, saved.size));
    }
    if (test->shards && one_in(&test->own_random, 8))
        test->shards = bind_new_shards(test->net);
    for (size_t id = 0; id < test->net.count; id++) {
        if (!one_in(&test->own_random, 8))
            continue;
        place_tensor(test, id);
        OK(gradsync_reducer_bind(test->net.reducer, id, test->net.tensors[id].data));
    }
}

static void set_step_up(trial *test, const step_plan *plan) {
    gradsync_reducer *reducer = test->net.reducer;
    if (plan->new_loss_scale && test->state.current_step == test->state.last_sync_step) {
        OK(gradsync_reducer_set_loss_scale(reducer, plan->new_loss_scale));
        test->state.loss_scale = plan->new_loss_scale;
    }
    if (plan->choice != AS_SCHEDULED)
        OK(gradsync_reducer_set_exchange(reducer, plan->choice == FORCE_EXCHANGE));
    if (test->run.weighted)
        OK(gradsync_reducer_add_weight(reducer, plan->weight[me.rank]));
}

/* In an order of this rank's own, leaving some tensors to finish. */
static void report_tensors(trial *test, const step_plan *plan) {
    size_t order[SCENARIO_TENSORS] = {0};
    for (size_t i = 0; i < test->net.count; i++) {
        size_t other = draw_below(&test->own_random, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (size_t i = 0; i < test->net.count; i++) {
        if (plan->absent[me.rank][order[i]])
            OK(gradsync_reducer_absent(test->net.reducer, order[i], me.stream));
        else if (!one_in(&test->own_random, 4))
            OK(gradsync_reducer_ready(test->net.reducer, order[i], 1, me.stream));
    }
    if (plan->skips[me.rank])
        OK(gradsync_reducer_skip(test->net.reducer));
}

static void check_tensor(const trial *test, size_t id, const expectation *expected, double clip,
                         double scale) {
    size_t offset = 0;
    bool sharded = test->run.config.sharded;
    tensor mine = sharded ? shard_of(test->net, id, &offset) : test->net.tensors[id];
    const double *actual = get(test->shards ? test->shards[id] : mine);
    double slack = clip < 1 || test->run.config.defer_scale ? 1e-6 + roundoff(mine.dtype) : 0;
    for (size_t i = 0; i < mine.count; i++) {
        double value = expected->values[id][offset + i] * clip;
        double tolerance = expected->errors[id][offset + i] * clip + slack * fabs(value);
        tolerance += mine.dtype == GRADSYNC_F16 ? 0x1p-24 : 0;
        CHECK_THAT(is_near(actual[i] * scale, value, tolerance),
                   "step %d: element %zu of tensor %zu (dtype %d) is %.9g, not %.9g (within %g)",
                   (int)test->state.current_step, offset + i, id, mine.dtype, actual[i] * scale,
                   value, tolerance);
    }
    if (sharded)
        record(actual, mine.count * sizeof *actual);
    else
        SAME_ON_ALL_RANKS(actual, mine.count * sizeof *actual);
}

static void check_applied(const trial *test, const expectation *expected, gradsync_result result) {
    const gradsync_reducer_config *config = &test->run.config;
    double clip = config->clip_norm ? fmin(1, config->clip_norm / result.norm) : 1;
    if (config->measure_norm || config->clip_norm)
        CHECK_NEAR(result.norm, expected->result.norm, expected->norm_error + 1e-6 * result.norm);
    double scale = config->defer_scale ? clip / expected->divisor : 1;
    CHECK_NEAR(result.scale, scale, config->defer_scale ? 1e-6 * scale : 0);
    for (size_t id = 0; id < test->net.count; id++) {
        CHECK_EQ(result.used[id], expected->used[id]);
        check_tensor(test, id, expected, clip, result.scale);
    }
}

static void check_result(const trial *test, const expectation *expected, gradsync_result result) {
    CHECK_EQ(result.exchanged, expected->result.exchanged);
    CHECK_EQ(result.apply, expected->result.apply);
    if (gradsync_reducer_verdict(test->net.reducer)) {
        gradsync_verdict verdict = verdict_of(test->net);
        CHECK_EQ(verdict.apply, result.apply);
        CHECK(!result.apply ||
              (verdict.norm == (float)result.norm && verdict.scale == (float)result.scale));
    }
    if (!result.exchanged)
        return;
    CHECK_EQ(result.skipped, expected->result.skipped);
    CHECK_EQ(result.weight, expected->result.weight);
    if (!result.skipped && result.weight > 0)
        CHECK_EQ(result.non_finite, expected->result.non_finite);
    if (result.apply)
        check_applied(test, expected, result);
}

static void check_state(const trial *test) {
    gradsync_state state = state_of(test->net);
    CHECK_EQ(state.current_step, test->state.current_step);
    CHECK_EQ(state.last_sync_step, test->state.last_sync_step);
    for (size_t id = 0; id < test->net.count && !test->run.weighted; id++)
        CHECK_EQ(state.pending_updates[id], test->state.ranks[me.rank].updates[id]);
}

static void take_step(trial *test, int step) {
    step_plan plan = draw_step(&test->run, step);
    double *buffers[SCENARIO_TENSORS];
    for (size_t id = 0; id < test->net.count; id++)
        buffers[id] = scratch(test->run.shapes[id].count, sizeof(double));
    change_manner(test);
    set_step_up(test, &plan);
    accumulate(&test->state, &plan, me.rank, buffers);
    for (size_t id = 0; id < test->net.count; id++)
        put(test->net.tensors[id], buffers[id]);
    report_tensors(test, &plan);

    expectation expected = finish_reference(&test->state, &plan);
    check_result(test, &expected, finish_step(test->net));
    bool keeps_tensors = !expected.result.exchanged && !reduces_every_step(&test->run.config);
    for (size_t id = 0; id < test->net.count && keeps_tensors; id++)
        CHECK_VALUES(test->net.tensors[id], buffers[id], 0);
    check_state(test);
}

static void run_series(void) {
    const series *plan = me.input;
    for (uint64_t seed = plan->first_seed, done = 0; done < plan->count; seed++) {
        trial test = {.run = draw_scenario(seed, me.size),
                      .shared_random = mix(seed, plan->manner)};
        if (plan->wanted && !plan->wanted(&test.run.config))
            continue;
        test.own_random = mix(test.shared_random, (uint64_t)me.rank);
        test.state = start_reference(&test.run);
        test.net = (model){NULL, scratch(SCENARIO_TENSORS, sizeof(tensor)), test.run.num_tensors};
        for (size_t id = 0; id < test.net.count; id++)
            place_tensor(&test, id);
        make_reducer(&test);
        for (int step = 1; step <= SCENARIO_STEPS; step++)
            take_step(&test, step);
        release_all();
        done++;
    }
}

static uint64_t pass_series(series plan, int ranks, const memory_kind *memory) {
    return pass_job((job){.run = run_series,
                          .ranks = {ranks},
                          .input = &plan,
                          .memory = memory,
                          .schedule = (unsigned)(1 + plan.first_seed + plan.manner),
                          .deadline_s = 90 + (double)plan.count});
}

static bool is_low_rank(const gradsync_reducer_config *config) {
    return config->wire == GRADSYNC_WIRE_LOW_RANK;
}

static bool is_ordered(const gradsync_reducer_config *config) {
    return config->ordered || config->wire == GRADSYNC_WIRE_INT8;
}

/* Most scenarios go to the small groups, which cost least. */
Test(property, every_combination_of_options_agrees_with_the_reference) {
    static const uint64_t percentages[MAX_RANKS] = {15, 50, 20, 5, 3, 3, 2, 2};
    uint64_t seed = 0, total = accepted_options().count;
    for (int ranks = 1; ranks <= MAX_RANKS; ranks++) {
        uint64_t count = (total * percentages[ranks - 1] + 99) / 100;
        pass_series((series){.first_seed = seed, .count = count}, ranks, NULL);
        seed += count;
    }
    cr_assert(seed >= total);
}

/* Short enough for two ranks that share one real GPU. */
Test(property, a_sample_of_options_agrees_with_the_reference) {
    pass_series((series){.first_seed = 7000, .count = 12}, 2, NULL);
}

static gradsync_status try_create(const gradsync_reducer_config *config) {
    gradsync_reducer *reducer = NULL;
    gradsync_status status = gradsync_reducer_create(me.group, config, &reducer);
    gradsync_reducer_destroy(reducer);
    return status;
}

RANK_TEST(property, the_option_table_leaves_out_nothing_that_is_accepted, .ranks = {1}) {
    option_list refused = refused_options(), accepted = accepted_options();
    CHECK(refused.count > 0);
    for (size_t i = 0; i < refused.count; i++) {
        describe_case("%s", refused.at[i].name);
        CHECK_EQ(try_create(&refused.at[i].config), GRADSYNC_ERR_UNSUPPORTED);
    }
    for (gradsync_wire wire = 0; try_create(&CONFIG(.wire = wire)) == GRADSYNC_OK; wire++) {
        size_t i = 0;
        while (i < accepted.count && accepted.at[i].config.wire != wire)
            i++;
        CHECK_THAT(i < accepted.count, "wire %d has no row in the option table", wire);
    }
}

Test(property, low_rank_agrees_with_the_reference) {
    for (int ranks = 1; ranks <= 3; ranks++)
        pass_series((series){.first_seed = 9000U * ranks, .count = 9, .wanted = is_low_rank}, ranks,
                    NULL);
}

Test(slow_property, every_combination_on_every_number_of_ranks) {
    for (int ranks = 1; ranks <= MAX_RANKS; ranks++) {
        series plan = {.first_seed = 100000U * ranks, .count = accepted_options().count};
        pass_series(plan, ranks, NULL);
        plan.count = 30;
        plan.wanted = is_low_rank;
        pass_series(plan, ranks, NULL);
    }
}

/* The run to compare with is on the host, so with CUDA memory this also compares the backends. */
static void compare_manners(int ranks, uint64_t count) {
    series plan = {.first_seed = 500U * ranks, .count = count, .wanted = is_ordered};
    uint64_t expected = pass_series(plan, ranks, host_memory);
    for (plan.manner = 1; plan.manner <= 2; plan.manner++)
        cr_assert(pass_series(plan, ranks, NULL) == expected, "%d ranks differ in manner %d", ranks,
                  (int)plan.manner);
}

Test(reproducible, ordered_bits_depend_on_no_plan_schedule_or_backend) {
    compare_manners(1, 8);
    compare_manners(3, 16);
}

Test(slow_property, ordered_bits_depend_on_no_plan_schedule_or_backend) {
    for (int ranks = 1; ranks <= 5; ranks++)
        compare_manners(ranks, accepted_options().count / 2);
}

static void clip_large_tensors(void) {
    const gradsync_reducer_config *config = me.input;
    model net = MODEL(*config, F32(70001), BF16(9), BF16(140003), F16(5000), F64(33000));
    for (size_t id = 0; id < net.count; id++)
        generate(net.tensors[id], real_value, key_of(me.rank, 1, id));
    CHECK(finish_step(net).norm > config->clip_norm);
    for (size_t id = 0; id < net.count; id++)
        SAME_TENSOR_ON_ALL_RANKS(net.tensors[id]);
}

Test(reproducible, an_ordered_norm_does_not_depend_on_where_tensors_are_cut) {
    gradsync_reducer_config config = CONFIG(.ordered = true, .clip_norm = 0.3);
    job plan = {.run = clip_large_tensors, .ranks = {3}, .input = &config, .memory = host_memory};
    uint64_t expected = pass_job(plan);
    config.bucket_bytes = 1000;
    plan.memory = NULL;
    cr_assert(pass_job(plan) == expected);
}

/* Each rank sums its share of one global batch. */
static void step_on_a_global_batch(void) {
    const int samples = 12;
    model net = MODEL(CONFIG(.clip_norm = 1, .ordered = true), F32(1001), BF16(100), F16(100));
    for (size_t id = 0; id < net.count; id++) {
        double *sums = scratch(net.tensors[id].count, sizeof *sums);
        for (int sample = me.rank; sample < samples; sample += me.size) {
            for (size_t i = 0; i < net.tensors[id].count; i++)
                sums[i] += whole_value(key_of(sample, 1, id), i);
        }
        put(net.tensors[id], sums);
    }
    OK(gradsync_reducer_add_weight(net.reducer, (double)samples / me.size));
    uint64_t *hashes = (uint64_t *)me.input, hash = hash_bytes(&(double){finish_step(net).norm}, 8);
    for (size_t id = 0; id < net.count; id++)
        hash = mix(hash, hash_bytes(get_bytes(net.tensors[id]), bytes_of(net.tensors[id])));
    if (!*hashes)
        *hashes = hash;
    CHECK(*hashes == hash);
}

Test(reproducible, one_rank_gives_the_same_answer_as_many) {
    pass_job((job){.run = step_on_a_global_batch,
                   .ranks = {1, 2, 4},
                   .input = shared_memory(sizeof(uint64_t))});
}
