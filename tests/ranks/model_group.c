/* One decision for a model whose parts lie on several ranks. */
#include "harness/layers.h"
#include "harness/suite.h"

/* The job's ranks form a grid of `parts` columns. me.group becomes this rank's column, whose ranks
 * hold the same part, and its row is the model_group. */
typedef struct grid {
    gradsync_group *world, *model;
    int part, replica, replicas;
} grid;

/* Groups that are made from ids know nothing of each other's failures, unlike those of a split. */
static gradsync_group *unrelated_group(gradsync_group *world, int color, int rank, int size) {
    gradsync_id *ids = scratch((size_t)me.size, sizeof *ids);
    tensor all = new_tensor(GRADSYNC_U8, (size_t)me.size * sizeof *ids);
    if (rank == 0)
        OK(gradsync_id_create(&ids[color]));
    me.memory->upload(all.data, ids, all.count, me.stream);
    OK(gradsync_all_reduce(world, all.data, all.count / sizeof(int32_t), GRADSYNC_I32, GRADSYNC_SUM,
                           me.stream));
    gradsync_group *group = NULL;
    gradsync_group_config config = me.config;
    config.no_passthrough = false;
    OK(gradsync_group_from_id((gradsync_id *)get_bytes(all) + color, rank, size, &config, &group));
    return group;
}

static grid make_grid(int parts, bool related) {
    grid ranks = {me.group, NULL, me.rank % parts, me.rank / parts, me.size / parts};
    if (related) {
        OK(gradsync_group_split(ranks.world, ranks.replica, 0, "model", &ranks.model));
        OK(gradsync_group_split(ranks.world, ranks.part, 0, "data", &me.group));
    } else {
        ranks.model = unrelated_group(ranks.world, ranks.replica, ranks.part, parts);
        me.group = unrelated_group(ranks.world, ranks.part, ranks.replica, ranks.replicas);
    }
    return ranks;
}

static void leave_grid(grid ranks) {
    release_all();
    gradsync_group_destroy(me.group);
    gradsync_group_destroy(ranks.model);
    me.group = ranks.world;
}

static gradsync_result decide(model net) {
    OK(try_step(net));
    gradsync_result result = result_of(net);
    double figures[] = {result.apply, result.skipped, result.non_finite, result.norm};
    SAME_ON_ALL_RANKS(figures, sizeof figures);
    return result;
}

static void check_clipped_to_one(grid ranks, gradsync_reducer_config config) {
    config.clip_norm = 1;
    config.model_group = ranks.model;
    model net = DRAFT(config, F32(1), F32(2000));
    if (ranks.part > 0)
        OK(gradsync_reducer_exclude_from_norm(net.reducer, 1));
    committed(net);
    fill(net.tensors[0], 3 + ranks.part);
    fill(net.tensors[1], 0);
    gradsync_result result = decide(net);
    CHECK_EQ(result.norm, 5);
    size_t offset = 0;
    tensor mine = config.sharded ? shard_of(net, 0, &offset) : net.tensors[0];
    CHECK_ALL_NEAR(mine, (ranks.part ? 0.8 : 0.6) / result.scale, 1e-7 / result.scale);

    /* A replicated tensor counts once, and is clipped everywhere. */
    fill(net.tensors[0], 3 + ranks.part);
    fill(slice(net.tensors[1], 1500, 1), 12);
    fill(slice(net.tensors[1], 0, 1500), 0);
    fill(slice(net.tensors[1], 1501, 499), 0);
    result = decide(net);
    CHECK_EQ(result.norm, 13);
    if (!config.sharded || ranks.replica == ranks.replicas - 1)
        CHECK_ALL_NEAR(slice(net.tensors[1], 1500, 1), 12.0 / 13 / result.scale,
                       1e-6 / result.scale);
}

RANK_TEST(model_group, a_split_gradient_is_clipped_as_one, .ranks = {2, 4}) {
    grid ranks = make_grid(2, true);
    check_clipped_to_one(ranks, DEFAULTS);
    check_clipped_to_one(ranks, CONFIG(.sharded = true));
    check_clipped_to_one(ranks, CONFIG(.defer_scale = true));
    check_clipped_to_one(ranks, CONFIG(.defer_scale = ranks.part, .ordered = true));
    leave_grid(ranks);
}

RANK_TEST(model_group, low_rank_and_diloco_share_the_norm_too, .ranks = {4}) {
    grid ranks = make_grid(2, true);
    for (int diloco = 0; diloco < 2; diloco++) {
        model net =
            DRAFT(CONFIG(.measure_norm = true, .model_group = ranks.model, .outer_rate = diloco,
                         .wire = diloco ? GRADSYNC_WIRE_AUTO : GRADSYNC_WIRE_LOW_RANK),
                  MATRIX(20, 20), MATRIX(20, 20));
        OK(gradsync_reducer_exclude_from_norm(net.reducer, 1));
        fill_model(committed(net), 0);
        OK(gradsync_reducer_broadcast(net.reducer, 0, me.stream));
        fill_model(net, 3 + ranks.part);
        CHECK_NEAR(decide(net).norm, 100, 1e-3);
    }
    leave_grid(ranks);
}

RANK_TEST(model_group, one_ranks_skip_or_nan_stops_every_part, .ranks = {2, 4}) {
    grid ranks = make_grid(2, true);
    bool is_last = me.rank == me.size - 1;
    model net = DRAFT(CONFIG(.measure_norm = true, .model_group = ranks.model), F32(10), BF16(7));
    OK(gradsync_reducer_exclude_from_norm(net.reducer, 1));
    committed(net);
    for (size_t spoiled = 0; spoiled < net.count; spoiled++) {
        fill_model(net, 1);
        fill(net.tensors[spoiled], is_last ? NAN : 1);
        CHECK(decide(net).non_finite && !verdict_of(net).apply);
    }
    model unmeasured = MODEL(CONFIG(.model_group = ranks.model), F32(10));
    for (int step = 0; step < 4; step++) {
        model either = step < 2 ? net : unmeasured;
        fill_model(either, 1);
        if (is_last && step % 2 == 0)
            OK(gradsync_reducer_skip(either.reducer));
        gradsync_result result = decide(either);
        CHECK(result.skipped == (step % 2 == 0) && result.apply == !result.skipped);
    }
    leave_grid(ranks);
}

RANK_TEST(model_group, the_norm_has_the_bits_of_an_unsplit_model, .ranks = {3}) {
    grid ranks = make_grid(3, true);
    model whole = MODEL(CONFIG(.measure_norm = true), F32(3000), F32(3000), F32(3000));
    model part = MODEL(CONFIG(.measure_norm = true, .model_group = ranks.model), F32(3000));
    for (size_t id = 0; id < whole.count; id++)
        generate(whole.tensors[id], real_value, id);
    generate(part.tensors[0], real_value, (uint64_t)ranks.part);
    CHECK_EQ(decide(part).norm, decide(whole).norm);
    leave_grid(ranks);
}

RANK_TEST(model_group, steps_allocate_nothing_and_never_wait_for_the_gpu, .ranks = {4}) {
    grid ranks = make_grid(2, true);
    model net = MODEL(CONFIG(.clip_norm = 1, .model_group = ranks.model), F32(100));
    tensor weights = new_filled(GRADSYNC_F32, 100, 0);
    fill_model(net, 3 + ranks.part);
    usage before = available_usage();
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    usage after = available_usage();
    CHECK_EQ(after.heap_allocations, before.heap_allocations);
    CHECK_EQ(after.gpu.allocations, before.gpu.allocations);
    CHECK_EQ(after.gpu.host_waits, before.gpu.host_waits);
    CHECK_EQ(after.gpu.host_polls, before.gpu.host_polls);
    update(weights, net, 0);
    CHECK_ALL_NEAR(weights, ranks.part ? -0.08 : -0.06, 1e-7);
    leave_grid(ranks);
}

RANK_TEST(model_group, a_failure_of_either_group_fails_every_part, .ranks = {4}, .variants = 2) {
    grid ranks = make_grid(2, false);
    model net = MODEL(CONFIG(.clip_norm = 1, .model_group = ranks.model), F32(10));
    tensor weights = new_filled(GRADSYNC_F32, 10, 7);
    fill_model(net, 1);
    CHECK(decide(net).apply);
    meet();
    if (me.rank == 3)
        gradsync_group_abort(me.variant ? ranks.model : me.group, "out of luck");
    gradsync_status status = gradsync_reducer_finish(net.reducer, me.stream);
    update(weights, net, 0);
    CHECK_ALL(weights, 7);
    CHECK(status == GRADSYNC_OK || gradsync_is_failure(status));
    gradsync_result result = {.struct_size = sizeof result};
    BREAKS(gradsync_reducer_result(net.reducer, &result), "out of luck|another part");
    CHECK(gradsync_group_status(me.group) && gradsync_group_status(ranks.model));
    meet();
    leave_grid(ranks);
}

RANK_TEST(model_group, that_is_destroyed_detaches_its_reducers, .ranks = {2}, .variants = 2) {
    grid ranks = make_grid(me.variant + 1, true);
    model net = MODEL(CONFIG(.clip_norm = 1, .model_group = ranks.model), F32(10));
    model other = MODEL(DEFAULTS, F32(10));
    fill_model(net, 1);
    CHECK(decide(net).apply);
    gradsync_group_destroy(ranks.model);
    ranks.model = NULL;
    FAILS(try_step(net), GRADSYNC_ERR_ORDER, "model_group has been destroyed");
    OK(try_step(other));
    CHECK(result_of(other).apply);
    leave_grid(ranks);
}

RANK_TEST(model_group, parts_that_would_decide_differently_are_a_mismatch, .ranks = {2},
          .variants = 2) {
    grid ranks = make_grid(2, false);
    model net = DRAFT(CONFIG(.clip_norm = me.variant ? 1 : 1 + me.rank, .model_group = ranks.model),
                      F32(10));
    fill_model(net, 1);
    if (me.variant == 0) {
        FAILS(gradsync_reducer_commit(net.reducer), GRADSYNC_ERR_MISMATCH, "model_group",
              "clip_norm = 2");
    } else {
        OK(gradsync_reducer_set_exchange(committed(net).reducer, me.rank == 0));
        if (me.rank == 1)
            OK(try_step(net));
        FAILS(try_step(net), GRADSYNC_ERR_MISMATCH, "model_group", "step 1", "step 2");
        CHECK(!verdict_of(net).apply);
    }
    meet();
    leave_grid(ranks);
}

RANK_TEST(model_group, a_part_that_never_finishes_is_named_at_the_timeout, .ranks = {2}) {
    grid ranks = make_grid(2, true);
    model net = MODEL(CONFIG(.clip_norm = 1, .model_group = ranks.model), F32(10));
    fill_model(net, 1);
    meet();
    if (me.rank == 0) {
        OK(gradsync_set_timeout(ranks.model, 0.5));
        FAILS(try_step(net), GRADSYNC_ERR_TIMEOUT, "rank 1");
        CHECK(!verdict_of(net).apply);
    }
    CHECK_EQ(await_failure(), GRADSYNC_ERR_TIMEOUT);
    meet();
    leave_grid(ranks);
}

RANK_TEST(model_group, must_be_another_group_of_the_same_memory, .ranks = {2}) {
    gradsync_reducer *reducer = NULL;
    BAD_ARGUMENT(gradsync_reducer_create(me.group, &CONFIG(.model_group = me.group), &reducer),
                 "own group");
    gradsync_group *alone = NULL;
    gradsync_group_config config = {.struct_size = sizeof config, .memory = GRADSYNC_MEMORY_HOST};
    OK(gradsync_group_local(&config, &alone));
    if (on_host())
        GOOD_STEP(MODEL(CONFIG(.model_group = alone), F32(5)), 1);
    else
        BAD_ARGUMENT(gradsync_reducer_create(me.group, &CONFIG(.model_group = alone), &reducer),
                     "memory");
    release_all();
    gradsync_group_destroy(alone);
}

RANK_TEST(model_group, cannot_hold_another_replica, .ranks = {4}) {
    grid ranks = make_grid(2, true);
    gradsync_reducer *reducer = NULL;
    BAD_ARGUMENT(gradsync_reducer_create(me.group, &CONFIG(.model_group = ranks.world), &reducer),
                 "count twice");
    leave_grid(ranks);
}

RANK_TEST(model_group, clips_separate_shards_that_were_held, .ranks = {4}) {
    grid ranks = make_grid(2, true);
    model net = MODEL(CONFIG(.clip_norm = 2, .model_group = ranks.model, .separate_shards = true,
                             .hold_updates = true, .sync_every = 2),
                      F32(4));
    tensor shard = bind_new_shards(net)[0];
    for (int step = 1; step <= 2; step++) {
        fill_model(net, 3 + ranks.part);
        CHECK_EQ(decide(net).norm, step == 2 ? 20 : 0);
    }
    CHECK_ALL_NEAR(shard, ranks.part ? 0.8 : 0.6, 1e-7);
    leave_grid(ranks);
}

RANK_TEST(model_group, replicas_must_exclude_the_same_tensors, .ranks = {2}) {
    model net = DRAFT(CONFIG(.clip_norm = 1), F32(3), F32(4));
    BAD_ARGUMENT(gradsync_reducer_exclude_from_norm(net.reducer, 2), "id 2");
    if (me.rank == 1)
        OK(gradsync_reducer_exclude_from_norm(net.reducer, 1));
    FAILS(gradsync_reducer_commit(net.reducer), GRADSYNC_ERR_MISMATCH, "layer1",
          "exclude_from_norm");
}

/* Each part has 2^30 + 1 tiles, so that together they could overflow the norm's exact sum. */
RANK_TEST(model_group, that_is_too_large_for_an_exact_norm_is_refused, .ranks = {2}) {
    grid ranks = make_grid(2, true);
    gradsync_reducer *reducer = new_reducer(CONFIG(.model_group = ranks.model, .clip_norm = 1));
    OK(gradsync_reducer_add(reducer, "experts", NULL, ((size_t)1 << 40) + 1, GRADSYNC_BF16));
    UNSUPPORTED(gradsync_reducer_commit(reducer), "norm", "1073741825 tiles", "1073741824");
    leave_grid(ranks);
}
