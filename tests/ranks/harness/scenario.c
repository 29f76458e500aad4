#include "scenario.h"

#include <math.h>

/* A prime stride spreads even a few consecutive seeds over all options. */
static const option_combination *combination_for(uint64_t seed) {
    const uint64_t stride = 1009;
    option_list all = accepted_options();
    CHECK(all.count % stride != 0);
    return &all.at[seed * stride % all.count];
}

/* Draws the numbers that go with the options. */
static gradsync_reducer_config draw_config(gradsync_reducer_config config, uint64_t *random) {
    config.sync_every = 1 + draw_below(random, 3);
    if (config.clip_norm > 0 && one_in(random, 4))
        config.clip_norm = 1e4;
    if (config.wire == GRADSYNC_WIRE_LOW_RANK) {
        config.low_rank = (uint32_t)draw_below(random, 4);
        config.low_rank_from = draw_below(random, 2);
    }
    return config;
}

static shape draw_shape(const gradsync_reducer_config *config, uint64_t *random) {
    static const size_t limits[] = {2, 10, 10, 100, 100, 100, 1200};
    bool low_rank = config->wire == GRADSYNC_WIRE_LOW_RANK;
    if (low_rank && !one_in(random, 3)) {
        size_t rows = 1 + draw_below(random, 30);
        return MATRIX(rows, 1 + draw_below(random, 30));
    }
    gradsync_dtype dtype = (gradsync_dtype)draw_below(random, 4);
    if (low_rank || (dtype == GRADSYNC_F16 && config->defer_scale))
        dtype = GRADSYNC_F32;
    size_t limit = DRAW_FROM(random, limits);
    return VECTOR(dtype, draw_below(random, limit));
}

scenario draw_scenario(uint64_t seed, int ranks) {
    uint64_t random = seed;
    const option_combination *options = combination_for(seed);
    scenario run = {.seed = seed, .ranks = ranks, .options = options->name};
    run.config = draw_config(options->config, &random);
    run.num_tensors = 1 + draw_below(&random, SCENARIO_TENSORS);
    for (size_t id = 0; id < run.num_tensors; id++)
        run.shapes[id] = draw_shape(&run.config, &random);
    run.weighted = one_in(&random, 2) && run.config.op == GRADSYNC_AVERAGE;
    run.has_absences = one_in(&random, 2);
    run.exact = one_in(&random, 2);
    for (size_t id = 0; id < run.num_tensors; id++)
        run.excluded[id] = one_in(&random, 6);
    return run;
}

static bool checks_finiteness(const gradsync_reducer_config *config) {
    return config->measure_norm || config->clip_norm > 0 || config->wire == GRADSYNC_WIRE_LOW_RANK;
}

/* Low rank is exact only while every rank sends each matrix, so none is absent or weighs 0. */
step_plan draw_step(const scenario *run, int step) {
    static const double loss_scales[] = {0, 0, 0, 1, 0.25, 8, 3};
    bool low_rank = run->config.wire == GRADSYNC_WIRE_LOW_RANK;
    uint64_t random = key_of(-1, step, run->seed);
    step_plan plan = {.new_loss_scale = DRAW_FROM(&random, loss_scales), .spoiled_rank = -1};
    if (one_in(&random, 4))
        plan.choice = one_in(&random, 2) ? FORCE_EXCHANGE : NO_EXCHANGE;
    if (step == SCENARIO_STEPS)
        plan.choice = FORCE_EXCHANGE;
    for (int rank = 0; rank < run->ranks; rank++) {
        plan.weight[rank] = 1.5 * (double)(low_rank + draw_below(&random, 4));
        plan.skips[rank] = one_in(&random, 16 * (size_t)run->ranks);
        for (size_t id = 0; id < run->num_tensors; id++)
            plan.absent[rank][id] =
                one_in(&random, 3) && run->has_absences && !run->shapes[id].rows;
    }
    if (checks_finiteness(&run->config) && one_in(&random, 10))
        plan.spoiled_rank = (int)draw_below(&random, (size_t)run->ranks);
    return plan;
}

/* A matrix's columns are all multiples of one vector, so that low rank loses nothing. */
double gradient_of(const scenario *run, int rank, int step, size_t id, size_t index) {
    const shape *layer = &run->shapes[id];
    uint64_t key = mix(run->seed, key_of(rank, step, id));
    if (!layer->rows)
        return round_to(layer->dtype, (run->exact ? whole_value : real_value)(key, index));
    size_t columns = layer->count / layer->rows;
    return (float)(real_value(mix(run->seed, id), index / columns) *
                   (1 + real_value(key, index % columns) / 2));
}

reference start_reference(const scenario *run) {
    reference state = {.run = run, .loss_scale = 1};
    for (int rank = 0; rank < run->ranks; rank++) {
        for (size_t id = 0; id < run->num_tensors; id++) {
            state.ranks[rank].sums[id] = scratch(run->shapes[id].count, sizeof(double));
            state.ranks[rank].magnitudes[id] = scratch(run->shapes[id].count, sizeof(double));
        }
    }
    return state;
}

static bool is_due(const reference *state, const step_plan *plan) {
    uint64_t steps = state->current_step + 1 - state->last_sync_step;
    return plan->choice == AS_SCHEDULED ? steps >= state->run->config.sync_every
                                        : plan->choice == FORCE_EXCHANGE;
}

static bool contributes(const reference *state, int rank, size_t id) {
    const rank_totals *totals = &state->ranks[rank];
    return totals->updates[id] > 0 && (!state->run->weighted || totals->weight > 0);
}

/* Without hold_updates the caller accumulates in the tensor, and so in its type. */
static void accumulate_tensor(reference *state, const step_plan *plan, int rank, size_t id,
                              double *buffer) {
    const scenario *run = state->run;
    rank_totals *totals = &state->ranks[rank];
    bool held = run->config.hold_updates;
    bool counts = !plan->absent[rank][id] && !(held && run->weighted && plan->weight[rank] == 0);
    for (size_t i = 0; i < run->shapes[id].count; i++) {
        double *sum = &totals->sums[id][i], *magnitude = &totals->magnitudes[id][i];
        double gradient = gradient_of(run, rank, (int)state->current_step + 1, id, i);
        if (rank == plan->spoiled_rank && id == 0 && i == 0)
            gradient = NAN;
        if (!totals->updates[id])
            *sum = *magnitude = 0;
        if (counts)
            *sum = held ? *sum + gradient : round_to(run->shapes[id].dtype, *sum + gradient);
        if (counts)
            *magnitude =
                reduces_every_step(&run->config) ? *magnitude + fabs(gradient) : fabs(*sum);
        if (buffer)
            buffer[i] = held ? gradient : *sum;
    }
    totals->updates[id] += counts;
    bool ignored = held ? !counts : is_due(state, plan) && !contributes(state, rank, id);
    for (size_t i = 0; buffer && ignored && i < run->shapes[id].count; i++)
        buffer[i] = NAN;
}

void accumulate(reference *state, const step_plan *plan, int rank, double **buffers) {
    for (int other = 0; other < state->run->ranks; other++) {
        state->ranks[other].weight += plan->weight[other];
        state->skipped |= plan->skips[other];
        for (size_t id = 0; id < state->run->num_tensors; id++)
            accumulate_tensor(state, plan, other, id, other == rank ? buffers[id] : NULL);
    }
}

static gradsync_dtype wire_type(gradsync_wire wire, gradsync_dtype dtype) {
    if (dtype == GRADSYNC_F64 || (wire == GRADSYNC_WIRE_AUTO && dtype == GRADSYNC_BF16))
        return dtype;
    return wire == GRADSYNC_WIRE_BF16  ? GRADSYNC_BF16
           : wire == GRADSYNC_WIRE_F16 ? GRADSYNC_F16
                                       : GRADSYNC_F32;
}

/* For a sum whose terms' sizes add up to `magnitude`, before it is divided. */
static double error_of_sum(const reference *state, size_t id, double sum, double magnitude,
                           double weight) {
    const scenario *run = state->run;
    gradsync_dtype dtype = run->shapes[id].dtype, wire = wire_type(run->config.wire, dtype);
    double error = roundoff(wire) * (run->exact ? fabs(sum) : (run->ranks + 1) * magnitude);
    error += roundoff(dtype) * 2 * fabs(sum);
    if (run->config.hold_updates && !run->exact)
        error += roundoff(dtype == GRADSYNC_F64 ? dtype : GRADSYNC_F32) * 20 * run->ranks;
    if (wire == GRADSYNC_F16 && !run->exact)
        error += 0x1p-23 * (run->ranks + 1) * weight;
    return error + (run->shapes[id].rows ? 2e-3 * run->ranks : 0);
}

/* Each rounding to 8 bits moves an element by less than 1/126 of the largest in its block. */
static double error_of_int8(const reference *state, size_t id) {
    const scenario *run = state->run;
    if (run->config.wire != GRADSYNC_WIRE_INT8 || run->shapes[id].dtype == GRADSYNC_F64)
        return 0;
    double error = 0;
    for (int rank = 0; rank < run->ranks; rank++) {
        const rank_totals *totals = &state->ranks[rank];
        double largest = 0;
        for (size_t i = 0; contributes(state, rank, id) && i < run->shapes[id].count; i++)
            largest = fmax(largest, totals->magnitudes[id][i]);
        double roundings = reduces_every_step(&run->config) ? (double)totals->updates[id]
                           : run->config.sharded            ? 1
                                                            : 2;
        error += roundings * largest / 125;
    }
    return error;
}

static void expect_tensor(const reference *state, size_t id, expectation *expected) {
    const shape *layer = &state->run->shapes[id];
    double *values = expected->values[id] = scratch(layer->count, sizeof(double));
    double *errors = expected->errors[id] = scratch(layer->count, sizeof(double));
    for (int rank = 0; rank < state->run->ranks; rank++) {
        bool counts = contributes(state, rank, id);
        expected->used[id] |= counts;
        for (size_t i = 0; counts && i < layer->count; i++) {
            values[i] += state->ranks[rank].sums[id][i];
            errors[i] += state->ranks[rank].magnitudes[id][i];
        }
    }
    double quantising = error_of_int8(state, id);
    for (size_t i = 0; i < layer->count; i++) {
        errors[i] = error_of_sum(state, id, values[i], errors[i], expected->result.weight);
        errors[i] = (errors[i] + quantising) / expected->divisor;
        errors[i] += layer->dtype == GRADSYNC_F16 ? 0x1p-24 : 0;
        values[i] /= expected->divisor;
        /* A NaN in an excluded tensor still counts. */
        expected->result.norm = hypot(expected->result.norm, values[i] * !state->run->excluded[id]);
        expected->norm_error = hypot(expected->norm_error, errors[i]);
    }
}

static expectation expect_exchange(const reference *state) {
    const scenario *run = state->run;
    expectation expected = {.result = {.exchanged = true, .skipped = state->skipped}};
    gradsync_result *result = &expected.result;
    for (int rank = 0; rank < run->ranks; rank++)
        result->weight += run->weighted ? state->ranks[rank].weight : 1;
    expected.divisor = state->loss_scale;
    if (run->config.op == GRADSYNC_AVERAGE && result->weight > 0)
        expected.divisor *= result->weight;
    for (size_t id = 0; id < run->num_tensors; id++)
        expect_tensor(state, id, &expected);
    result->non_finite = isnan(result->norm);
    result->apply = !result->skipped && !result->non_finite && result->weight > 0;
    return expected;
}

expectation finish_reference(reference *state, const step_plan *plan) {
    bool due = is_due(state, plan);
    state->current_step++;
    if (!due)
        return (expectation){.result.exchanged = false};
    expectation expected = expect_exchange(state);
    state->last_sync_step = state->current_step;
    state->skipped = false;
    for (int rank = 0; rank < state->run->ranks; rank++) {
        state->ranks[rank].weight = 0;
        for (size_t id = 0; id < state->run->num_tensors; id++)
            state->ranks[rank].updates[id] = 0;
    }
    return expected;
}
