/* One network trained in three ways, which reach the same weights. docs/large-models.md explains.
 *
 *     build/gradsync run -n 4 -- build/examples/large_model plain|tensor-parallel|fully-sharded
 *
 * Fully sharded, it outlives its ranks by going back to a snapshot; see docs/snapshots.md.
 *
 *     build/gradsync run -n 4 --min-ranks 2 -- build/examples/large_model \
 *         fully-sharded --lose-ranks
 */
#include "common.h"
#include "model/deep.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* `weights` and `gradients` are what the network computes with. The optimiser works on the `own`
 * ones, which are the same unless they are sharded. */
typedef struct layer {
    float *weights, *gradients, *own_weights, *own_gradients, *velocities;
    size_t first, count; /* of the own ones */
} layer;

static deep_network net;
static layer layers[DEPTH];
static gradsync_reducer *gradients, *weights;
static bool sharded, has_failed;
static int64_t finished_steps, fatal_step = -1;

/* After a failure every call returns at once, so a sharded job need only look between its steps. */
static void attempt(gradsync_status status) {
    has_failed |= sharded && gradsync_is_failure(status);
    if (!has_failed)
        check(status);
}

/* Tensors are added in the order of backward. */
static size_t id_of(int index) {
    return (size_t)(HEAD - index);
}

static void sum_parts(void *model_group, float *values, int count) {
    if (model_group)
        check(gradsync_all_reduce(model_group, values, count, GRADSYNC_F32, GRADSYNC_SUM, NULL));
}

static float *new_floats(size_t count) {
    return net.on->allocate((count + 1) * sizeof(float));
}

static void add_layer(gradsync_reducer *reducer, int index, float *data) {
    char name[16];
    snprintf(name, sizeof name, "layer%d", index);
    attempt(gradsync_reducer_add(reducer, name, data, deep_count(&net, index), GRADSYNC_F32));
    attempt(gradsync_reducer_end_bucket(reducer));
}

static void create_layer(int index) {
    layer *self = &layers[index];
    bool takes_turns = sharded && index + 2 < DEPTH;
    self->weights = self->own_weights = takes_turns ? self[2].weights : new_floats(LARGEST_LAYER);
    self->gradients = self->own_gradients =
        takes_turns ? self[2].gradients : new_floats(LARGEST_LAYER);
    self->first = 0;
    self->count = deep_count(&net, index);
    add_layer(gradients, index, self->gradients);
    if (index == HEAD && net.part > 0)
        attempt(gradsync_reducer_exclude_from_norm(gradients, id_of(index)));
    if (sharded) {
        add_layer(weights, index, self->weights);
        attempt(gradsync_reducer_shard(weights, id_of(index), &self->first, &self->count));
        self->own_weights = new_floats(self->count);
        self->own_gradients = new_floats(self->count);
        attempt(gradsync_reducer_bind_shard(weights, id_of(index), self->own_weights));
        attempt(gradsync_reducer_bind_shard(gradients, id_of(index), self->own_gradients));
    }
    self->velocities = new_floats(self->count);
    deep_initialise(&net, index, self->own_weights, (int)self->first, (int)self->count);
}

static void destroy_layer(int index) {
    net.on->release(layers[index].own_weights);
    net.on->release(layers[index].own_gradients);
    net.on->release(layers[index].velocities);
    if (sharded && index + 2 >= DEPTH) {
        net.on->release(layers[index].weights);
        net.on->release(layers[index].gradients);
    }
}

static void prefetch(int index) {
    if (sharded && index >= 0 && index < DEPTH)
        attempt(gradsync_reducer_prefetch(weights, id_of(index), 1, NULL));
}

static void await(gradsync_reducer *reducer, int index) {
    if (sharded && index < DEPTH)
        attempt(gradsync_reducer_await(reducer, id_of(index), 1, NULL));
}

static void train_step(int epoch, int step, float rate) {
    deep_start_step(&net, epoch, step);
    prefetch(0);
    for (int index = 0; index < DEPTH; index++) {
        prefetch(index + 1);
        await(weights, index);
        deep_forward(&net, index, layers[index].weights);
    }
    for (int index = HEAD; index >= 0; index--) {
        if (index < HEAD) /* forward has left the last two layers in the buffers */
            prefetch(index - 1);
        await(weights, index);
        await(gradients, index + 2); /* the layer that had this buffer before */
        deep_backward(&net, index, layers[index].weights, layers[index].gradients);
        attempt(gradsync_reducer_ready(gradients, id_of(index), 1, NULL));
    }
    attempt(gradsync_reducer_finish(gradients, NULL));
    for (const layer *each = layers; each < layers + DEPTH; each++)
        net.on->descend((int)each->count, each->own_weights, each->velocities, each->own_gradients,
                        rate);
}

static void report(gradsync_group *job, int epochs, int steps) {
    gradsync_result result = {.struct_size = sizeof result};
    attempt(gradsync_reducer_result(gradients, &result));
    double loss = deep_take_loss(&net) / net.parts * STEPS_PER_EPOCH / steps;
    attempt(gradsync_all_reduce_scalars(job, &loss, 1, GRADSYNC_SUM));
    if (!has_failed && gradsync_rank(job) == 0)
        printf("epoch %2d/%d  loss %.4f  last norm %.4f\n", (int)finished_steps / STEPS_PER_EPOCH,
               epochs, loss, result.norm);
}

enum {
    STATE = 2 * DEPTH + 1
};

static void list_state(gradsync_tensor state[STATE]) {
    static char names[2 * DEPTH][24];
    for (int i = 0; i < 2 * DEPTH; i++) {
        const layer *of = &layers[i / 2];
        snprintf(names[i], sizeof *names, "layer%d.%s", i / 2, i % 2 ? "velocity" : "weight");
        state[i] =
            (gradsync_tensor){sizeof *state, names[i], i % 2 ? of->velocities : of->own_weights,
                              (size_t)deep_count(&net, i / 2), .sharded = true};
    }
    state[STATE - 1] =
        (gradsync_tensor){sizeof *state, "step", &finished_steps, 1, GRADSYNC_I64, .on_host = true};
}

/* With no snapshot to go back to, it starts from the first weights. */
static void train(gradsync_group *job, int epochs) {
    gradsync_tensor state[STATE];
    bool found = false;
    list_state(state);
    finished_steps = 0;
    if (sharded)
        attempt(gradsync_snapshot_restore(job, state, STATE, NULL, &found));
    if (found && gradsync_rank(job) == 0)
        printf("back at step %d on %d ranks\n", (int)finished_steps, gradsync_num_workers(job));
    for (int unreported = 1; !has_failed && finished_steps < (int64_t)epochs * STEPS_PER_EPOCH;
         unreported++) {
        if (finished_steps == fatal_step)
            raise(SIGKILL);
        int epoch = (int)(finished_steps / STEPS_PER_EPOCH);
        train_step(epoch, (int)(finished_steps++ % STEPS_PER_EPOCH),
                   learning_rate(epoch, epochs) / 4);
        if (finished_steps % STEPS_PER_EPOCH == 0) {
            report(job, epochs, unreported);
            unreported = 0;
        }
        if (sharded)
            attempt(gradsync_snapshot_take(job, state, STATE, NULL));
    }
}

static void save(const char *prefix, int rank) {
    char path[FILENAME_MAX];
    snprintf(path, sizeof path, "%s.%d", prefix, rank);
    FILE *file = fopen(path, "w");
    for (int i = 0; file && i < DEPTH; i++)
        deep_print(&net, i, layers[i].own_weights, (int)layers[i].first, (int)layers[i].count,
                   file);
    if (!file || ferror(file) | fclose(file))
        fail(path, "cannot be written");
}

/* The shards and the rows of a batch depend on the ranks, so a recovery is followed by this. */
static void create_model(gradsync_group *replicas, gradsync_group *model) {
    net = (deep_network){.on = gradsync_device(replicas) < 0 ? host_device() : cuda_device(),
                         .replica = gradsync_rank(replicas),
                         .replicas = gradsync_num_workers(replicas),
                         .part = model ? gradsync_rank(model) : 0,
                         .parts = model ? gradsync_num_workers(model) : 1,
                         .sum_parts = sum_parts,
                         .context = model};
    deep_create(&net);
    gradsync_reducer_config config = {.struct_size = sizeof config, .separate_shards = sharded};
    if (sharded)
        attempt(gradsync_reducer_create(replicas, &config, &weights));
    config.clip_norm = 0.5;
    config.model_group = model;
    attempt(gradsync_reducer_create(replicas, &config, &gradients));
    for (int index = HEAD; index >= 0; index--)
        create_layer(index);
    attempt(gradsync_reducer_commit(gradients));
    if (sharded)
        attempt(gradsync_reducer_commit(weights));
}

static void destroy_model(void) {
    gradsync_reducer_destroy(gradients);
    gradsync_reducer_destroy(weights);
    gradients = weights = NULL;
    for (int index = 0; index < DEPTH; index++)
        destroy_layer(index);
    deep_destroy(&net);
}

int main(int argc, char **argv) {
    const char *way = argc > 1 ? argv[1] : "";
    int parts = strcmp(way, "tensor-parallel") ? 1 : 2;
    sharded = !strcmp(way, "fully-sharded");
    bool loses_ranks = sharded && argc > 2 && !strcmp(argv[2], "--lose-ranks");
    const char *usage = "large_model plain|tensor-parallel|fully-sharded [--lose-ranks] [--host] "
                        "[--epochs N] [--save PREFIX]";
    if (parts == 1 && !sharded && strcmp(way, "plain") != 0)
        fail("usage", usage);
    options given = parse_options(argc - 1 - loses_ranks, argv + 1 + loses_ranks, usage);
    gradsync_group *job = join_job(given.host), *replicas = job, *model = NULL;
    int rank = gradsync_rank(job);
    if (gradsync_num_workers(job) % parts != 0)
        fail(way, "needs an even number of ranks");
    if (parts > 1) {
        check(gradsync_group_split(job, rank / parts, rank, "tensor-parallel", &model));
        check(gradsync_group_split(job, rank % parts, rank, "data-parallel", &replicas));
    }
    /* Rank 0 kills itself after a third of the steps, and rank 1 after two thirds. */
    if (loses_ranks && gradsync_is_distributed(job) && rank < 2)
        fatal_step = (int64_t)given.epochs * STEPS_PER_EPOCH * (rank + 1) / 3;

    do {
        has_failed = false;
        if (sharded)
            check(gradsync_group_recover(job, NULL, 0, NULL, NULL));
        create_model(replicas, model);
        train(job, given.epochs);
        if (given.save && !has_failed)
            save(given.save, gradsync_rank(job));
        destroy_model();
    } while (has_failed);

    gradsync_group_destroy(model);
    if (replicas != job)
        gradsync_group_destroy(replicas);
    gradsync_group_destroy(job);
    return 0;
}
