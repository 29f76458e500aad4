/* Sharded training with Adam, which stops on four ranks and goes on with another number. */
#include "checkpoint_fixture.h"

TestSuite(checkpoint_resume, .init = enter_directory, .fini = remove_directory);

enum {
    FEATURES = 37, /* no number of ranks here divides them evenly */
    BATCH = 12,
    SAVE_AFTER = 8,
    LAST_STEP = 16
};

typedef struct run {
    bool resumes;
    int64_t last_step;
    double weights[FEATURES]; /* at the end */
} run;

typedef struct trainer {
    model gradients, weights;
    tensor mean, variance; /* this rank's shards of Adam's moments */
    int64_t step;
} trainer;

/* Least squares. The ranks share each batch, which does not depend on how many they are. */
static void compute_gradient(const trainer *self) {
    const double *weights = get(self->weights.tensors[0]);
    double gradient[FEATURES] = {0};
    for (int sample = me.rank; sample < BATCH; sample += me.size) {
        uint64_t key = key_of(sample, (int)self->step, 0);
        double error = 0;
        for (size_t i = 0; i < FEATURES; i++)
            error += (weights[i] - real_value(1, i)) * real_value(key, i);
        for (size_t i = 0; i < FEATURES; i++)
            gradient[i] += error * real_value(key, i);
        OK(gradsync_reducer_add_weight(self->gradients.reducer, 1));
    }
    put(self->gradients.tensors[0], gradient);
}

static void update_shard(const trainer *self) {
    size_t offset = 0;
    tensor shard = shard_of(self->weights, 0, &offset);
    const double *gradient = get(shard_of(self->gradients, 0, &offset)), step = (double)self->step;
    double *weights = get(shard), *mean = get(self->mean), *variance = get(self->variance);
    for (size_t i = 0; i < shard.count; i++) {
        mean[i] = 0.9 * mean[i] + 0.1 * gradient[i];
        variance[i] = 0.99 * variance[i] + 0.01 * gradient[i] * gradient[i];
        weights[i] -= 0.05 * mean[i] / (1 - pow(0.9, step)) /
                      (sqrt(variance[i] / (1 - pow(0.99, step))) + 1e-8);
    }
    put(shard, weights);
    put(self->mean, mean);
    put(self->variance, variance);
}

static void train(void) {
    run *plan = (run *)me.input;
    size_t offset = 0;
    trainer self = {.gradients = MODEL(CONFIG(.sharded = true), F32(FEATURES)),
                    .weights = MODEL(DEFAULTS, F32(FEATURES))};
    tensor shard = shard_of(self.weights, 0, &offset);
    fill_model(self.weights, 0);
    self.mean = new_filled(GRADSYNC_F32, shard.count, 0);
    self.variance = new_filled(GRADSYNC_F32, shard.count, 0);
    saved_state counters = save(self.gradients);
    gradsync_tensor tensors[] = {
        TENSOR("weights", shard.data, FEATURES, .sharded = true),
        TENSOR("mean", self.mean.data, FEATURES, .sharded = true),
        TENSOR("variance", self.variance.data, FEATURES, .sharded = true),
        TENSOR("step", &self.step, 1, GRADSYNC_I64, .on_host = true),
        TENSOR("reducer", counters.bytes, counters.size, GRADSYNC_U8, .on_host = true)};
    training_state state = {tensors, COUNT_OF(tensors)};
    if (plan->resumes) {
        OK(load_state(state, PATH));
        OK(gradsync_reducer_load(self.gradients.reducer, counters.bytes, counters.size));
        OK(gradsync_reducer_gather(self.weights.reducer, me.stream));
        CHECK_EQ(self.step, SAVE_AFTER);
    }
    while (self.step < plan->last_step) {
        self.step++;
        compute_gradient(&self);
        CHECK(finish_step(self.gradients).apply);
        update_shard(&self);
        OK(gradsync_reducer_gather(self.weights.reducer, me.stream));
    }
    CHECK_EQ(state_of(self.gradients).current_step, plan->last_step);
    if (plan->last_step == SAVE_AFTER) {
        OK(gradsync_reducer_save(self.gradients.reducer, counters.bytes, &counters.size));
        OK(save_state(state, PATH));
    }
    SAME_TENSOR_ON_ALL_RANKS(self.weights.tensors[0]);
    if (me.rank == 0)
        memcpy(plan->weights, get(self.weights.tensors[0]), sizeof plan->weights);
}

static const double *weights_after(int ranks, bool resumes, int last_step) {
    run *plan = shared_memory(sizeof *plan);
    *plan = (run){.resumes = resumes, .last_step = last_step};
    pass_job((job){.run = train, .ranks = {ranks}, .input = plan});
    return plan->weights;
}

static double distance(const double *a, const double *b) {
    double squares = 0;
    for (size_t i = 0; i < FEATURES; i++)
        squares += (a[i] - b[i]) * (a[i] - b[i]);
    return sqrt(squares);
}

Test(checkpoint_resume, four_ranks_go_on_as_three_or_one) {
    const double *uninterrupted = weights_after(4, false, LAST_STEP);
    cr_assert_gt(distance(weights_after(4, false, SAVE_AFTER), uninterrupted), 0.5);
    cr_assert_lt(distance(weights_after(3, true, LAST_STEP), uninterrupted), 1e-5);
    cr_assert_lt(distance(weights_after(1, true, LAST_STEP), uninterrupted), 1e-5);
}

/* In the second variant the reducer's own state is loaded first, and has the outer weights. */
RANK_TEST(checkpoint_resume, loaded_weights_outdate_the_outer_ones, .ranks = {2}, .variants = 2) {
    model weights = MODEL(CONFIG(.outer_rate = 0.5), F32(10));
    gradsync_tensor state = TENSOR(.name = "w", .data = weights.tensors[0].data, .count = 10);
    char saved[4096];
    size_t size = sizeof saved;
    fill_model(weights, 100);
    OK(gradsync_reducer_broadcast(weights.reducer, 0, me.stream));
    OK(gradsync_checkpoint_save(me.group, PATH, &state, 1, me.stream));
    OK(gradsync_reducer_save(weights.reducer, saved, &size));
    fill_model(weights, 0);
    OK(gradsync_reducer_broadcast(weights.reducer, 0, me.stream));
    if (me.variant)
        OK(gradsync_reducer_load(weights.reducer, saved, size));
    OK(gradsync_checkpoint_load(me.group, PATH, &state, 1, me.stream));
    if (!me.variant) {
        BAD_ORDER(gradsync_reducer_finish(weights.reducer, me.stream), "a load of the weights");
        OK(gradsync_reducer_broadcast(weights.reducer, 0, me.stream));
    }
    OK(gradsync_reducer_finish(weights.reducer, me.stream));
    CHECK_ALL(weights.tensors[0], 100);
}
