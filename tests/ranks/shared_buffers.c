/* Layers that take turns in a buffer: no call may answer with another layer's values. */
#include "checkpoint_fixture.h"
#include "harness/layers.h"
#include "harness/trainer.h"

#include <sys/mman.h>

static stack new_weights(void) {
    stack weights = new_stack(CONFIG(.separate_shards = true), 3, 1260, GRADSYNC_F32);
    write_shards(weights, 1);
    return weights;
}

/* A reducer of one tensor, which lies in the first buffer of `other`. */
static stack new_lodger(gradsync_group *group, stack other) {
    gradsync_group *own = me.group;
    me.group = group;
    model net = {new_reducer(CONFIG(.separate_shards = true)), other.net.tensors, 1};
    me.group = own;
    OK(gradsync_reducer_add(net.reducer, "lodger", net.tensors[0].data, 1260, GRADSYNC_F32));
    stack lodger = {committed(net), bind_new_shards(net), 1};
    write_shards(lodger, 2);
    return lodger;
}

RANK_TEST(shared_buffers, a_second_prefetch_into_a_buffer_is_refused, .ranks = {1, 2}) {
    stack weights = new_weights();
    OK(prefetch_layer(weights, 0));
    BAD_ARGUMENT(prefetch_layer(weights, 2), "\"layer6\"", "\"layer0\"", "await");
    BAD_ARGUMENT(ready_layer(weights, 2), "\"layer6\"", "\"layer0\"", "await");
    OK(await_layer(weights, 0));
    CHECK_GATHERED(weights, 0, 1);
    OK(prefetch_layer(weights, 2));
    OK(await_layer(weights, 2));
    CHECK_GATHERED(weights, 2 * (size_t)PER_LAYER, 1);
}

RANK_TEST(shared_buffers, so_is_that_of_another_reducer_or_a_related_group, .ranks = {2},
          .variants = 2) {
    gradsync_group *part = NULL;
    OK(gradsync_group_split(me.group, 0, 0, "part", &part));
    stack weights = new_weights(), lodger = new_lodger(me.variant ? part : me.group, weights);
    gradsync_reducer *other = lodger.net.reducer;
    OK(prefetch_layer(weights, 0));
    BAD_ARGUMENT(gradsync_reducer_prefetch(other, 0, 1, me.stream), "\"lodger\"", "\"layer0\"");
    BAD_ARGUMENT(gradsync_reducer_gather(other, me.stream), "another reducer");
    BAD_ARGUMENT(gradsync_reducer_ready(other, 0, 1, me.stream), "another reducer");
    OK(await_layer(weights, 0));
    CHECK_GATHERED(weights, 0, 1);

    OK(gradsync_reducer_ready(other, 0, 1, me.stream));
    BAD_ARGUMENT(prefetch_layer(weights, 0), "\"lodger\"", "\"layer0\"");
    BAD_ORDER(await_layer(weights, 0), "\"layer0\"", "another tensor");
    OK(gradsync_reducer_await(other, 0, 1, me.stream));
    OK(prefetch_layer(weights, 0));
    OK(await_layer(weights, 0));
    OK(gradsync_reducer_finish(other, me.stream));
    CHECK_GATHERED(weights, 0, 1);
    OK(gradsync_reducer_gather(other, me.stream));
    BAD_ORDER(await_layer(weights, 0), "\"layer0\"", "another tensor");
    release_all();
    gradsync_group_destroy(part);
}

RANK_TEST(shared_buffers, await_needs_the_tensor_to_be_in_its_buffer, .ranks = {1, 2}) {
    stack weights = new_weights();
    gradsync_reducer *reducer = weights.net.reducer;
    BAD_ORDER(await_layer(weights, 0), "\"layer0\"", "not been prefetched");
    OK(prefetch_layer(weights, 0));
    OK(await_layer(weights, 0));
    BAD_ARGUMENT(gradsync_reducer_gather(reducer, me.stream), "overlaps");
    BAD_ARGUMENT(gradsync_reducer_prefetch(reducer, 2, 7, me.stream), "overlaps");
    OK(await_layer(weights, 0));
    CHECK_GATHERED(weights, 0, 1);
    OK(prefetch_layer(weights, 2));
    BAD_ORDER(await_layer(weights, 0), "\"layer0\"", "another tensor");
    OK(await_layer(weights, 2));
    OK(gradsync_reducer_bind(reducer, 6, new_tensor(GRADSYNC_F32, 1260).data));
    BAD_ORDER(await_layer(weights, 2), "\"layer6\"", "not been prefetched");
}

RANK_TEST(shared_buffers, a_prefetch_keeps_its_buffer_when_the_tensor_is_bound_anew, .ranks = {2}) {
    stack weights = new_weights();
    gradsync_reducer *reducer = weights.net.reducer;
    OK(gradsync_reducer_prefetch(reducer, 0, 1, me.stream));
    OK(gradsync_reducer_bind(reducer, 0, new_tensor(GRADSYNC_F32, 1260).data));
    OK(gradsync_reducer_prefetch(reducer, 6, 1, me.stream));
    BAD_ORDER(gradsync_reducer_await(reducer, 0, 1, me.stream), "another tensor");
    OK(gradsync_reducer_await(reducer, 6, 1, me.stream));
    OK(gradsync_reducer_prefetch(reducer, 1, 1, me.stream));
    OK(gradsync_reducer_bind(reducer, 1, new_tensor(GRADSYNC_F32, 13).data));
    OK(gradsync_reducer_await(reducer, 1, 1, me.stream));
    BAD_ORDER(gradsync_reducer_await(reducer, 1, 1, me.stream), "not been prefetched");
}

RANK_TEST(shared_buffers, await_of_a_whole_tensor_needs_it_to_be_complete, .ranks = {2}) {
    stack weights = new_stack(CONFIG(.sharded = true), 1, 1260, GRADSYNC_F32);
    fill_model(weights.net, 1);
    BAD_ORDER(await_layer(weights, 0), "not been prefetched");
    OK(gradsync_reducer_broadcast(weights.net.reducer, 0, me.stream));
    OK(await_layer(weights, 0));
    finish_step(weights.net);
    BAD_ORDER(await_layer(weights, 0), "not been prefetched");
    OK(gradsync_reducer_gather(weights.net.reducer, me.stream));
    OK(await_layer(weights, 0));
}

/* Rank 0 has no gradient for one layer in each of the first steps. */
RANK_TEST(shared_buffers, the_loop_still_runs_after_absent_and_replan, .ranks = {2}) {
    stack grads = new_stack(CONFIG(.separate_shards = true), 3, 1260, GRADSYNC_F32);
    for (size_t step = 0; step <= grads.layers; step++) {
        for (size_t layer = 0; layer < grads.layers; layer++) {
            if (layer >= 2)
                OK(await_layer(grads, layer - 2));
            for (size_t id = layer * PER_LAYER; id < (layer + 1) * PER_LAYER; id++) {
                fill(grads.net.tensors[id], 2.0 * (double)(layer + 1));
                OK(layer == step && me.rank == 0
                       ? gradsync_reducer_absent(grads.net.reducer, id, me.stream)
                       : gradsync_reducer_ready(grads.net.reducer, id, 1, me.stream));
            }
        }
        finish_step(grads.net);
        for (size_t layer = 0; layer < grads.layers; layer++)
            CHECK_ALL(grads.shards[layer * PER_LAYER],
                      (layer == step ? 1 : 2) * (double)(layer + 1));
        OK(gradsync_reducer_replan(grads.net.reducer));
    }
}

TestSuite(shared_buffers_in_files, .init = enter_directory, .fini = remove_directory);

RANK_TEST(shared_buffers_in_files, a_save_takes_no_layer_for_another, .ranks = {2}) {
    stack weights = new_weights();
    gradsync_tensor first = {.struct_size = sizeof first};
    OK(gradsync_reducer_tensor(weights.net.reducer, 0, &first));
    OK(prefetch_layer(weights, 0));
    OK(await_layer(weights, 0));
    OK(save_state((training_state){&first, 1}, PATH));
    OK(prefetch_layer(weights, 2));
    OK(await_layer(weights, 2));
    BAD_ARGUMENT(save_state((training_state){&first, 1}, PATH), "\"layer0\"", "\"layer6\"",
                 "shard");
}

RANK_TEST(shared_buffers_in_files, a_load_of_a_shard_outdates_its_layer, .ranks = {2}) {
    stack weights = new_weights();
    gradsync_tensor shard = state_tensor(
        "w", (tensor){weights.shards[0].data, weights.net.tensors[0].count, GRADSYNC_F32});
    shard.sharded = true;
    OK(prefetch_layer(weights, 0));
    OK(await_layer(weights, 0));
    OK(save_state((training_state){&shard, 1}, PATH));
    OK(await_layer(weights, 0));
    OK(gradsync_checkpoint_load(me.group, PATH, &shard, 1, me.stream));
    BAD_ORDER(await_layer(weights, 0), "\"layer0\"", "prefetched");
}

/* ---- Allocated memory that is freed too soon ------------------------------------------------- */

static tensor allocated(size_t count) {
    tensor values = {.count = count};
    OK(gradsync_allocate(me.group, count * sizeof(float), &values.data));
    return values;
}

static bool is_mapped(tensor values) {
    return msync(values.data, 1, MS_ASYNC) == 0;
}

/* The variants: a tensor, a shard, and a tensor of a related group's reducer. */
RANK_TEST(shared_buffers, freed_memory_stays_until_its_reducers_are_destroyed, .ranks = {2},
          .variants = 3) {
    gradsync_group *part = NULL;
    gradsync_reducer *reducer;
    OK(gradsync_group_split(me.group, 0, 0, "part", &part));
    tensor pool = allocated(5000), gradient = me.variant == 1 ? new_tensor(0, 10000) : pool;
    OK(gradsync_reducer_create(me.variant == 2 ? part : me.group,
                               &CONFIG(.separate_shards = me.variant == 1), &reducer));
    add_layer(reducer, 0, gradient);
    OK(me.variant == 1 ? gradsync_reducer_bind_shard(reducer, 0, pool.data) : GRADSYNC_OK);
    OK(gradsync_reducer_commit(reducer));
    gradsync_free(me.group, pool.data);
    CHECK_WORDS(own_log(), "gradsync_free", "\"layer0\"");
    fill(gradient, 2 * me.rank);
    OK(gradsync_reducer_finish(reducer, me.stream));
    CHECK_ALL(pool, 1);
    gradsync_reducer_destroy(reducer);
    CHECK(!on_host() || !is_mapped(pool));
    gradsync_group_destroy(part);
}

RANK_TEST(shared_buffers, a_group_takes_the_reducers_of_its_memory_with_it, .ranks = {2}) {
    gradsync_group *part = NULL;
    tensor gradient = {.count = 5000};
    OK(gradsync_group_split(me.group, 0, 0, "part", &part));
    OK(gradsync_allocate(part, gradient.count * sizeof(float), &gradient.data));
    gradsync_reducer *reducer = new_reducer(DEFAULTS);
    add_layer(reducer, 0, gradient);
    OK(gradsync_reducer_commit(reducer));
    OK(gradsync_reducer_finish(reducer, me.stream));
    gradsync_group_destroy(part);
    BAD_ORDER(gradsync_reducer_finish(reducer, me.stream), "allocated its tensors");
    GOOD_STEP(mixed_model(DEFAULTS), 1);
}
