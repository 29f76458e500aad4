/* Refused calls give a status and the cause, and change nothing: each test ends by working. */
#include "harness/suite.h"

static const gradsync_dtype no_dtype = (gradsync_dtype)99;
static const gradsync_op no_op = (gradsync_op)99;

RANK_TEST(arguments, to_make_a_group, .ranks = {1}, .joins_itself = true) {
    gradsync_id id = {{0}};
    gradsync_group_config config = me.config;
    prepare_device();
    BAD_ARGUMENT(gradsync_group_local(&config, NULL), "receives the group is NULL");
    BAD_ARGUMENT(gradsync_group_from_env(&config, NULL), "receives the group is NULL");
    BAD_ARGUMENT(gradsync_group_for_threads(1, &config, NULL), "receives the group is NULL");
    BAD_ARGUMENT(gradsync_group_for_threads(0, &config, &me.group), "num_workers is 0");
    BAD_ARGUMENT(gradsync_group_for_threads(GRADSYNC_MAX_RANKS + 1, &config, &me.group), "32768");
    BAD_ARGUMENT(gradsync_id_create(NULL), "id is NULL");
    BAD_ARGUMENT(gradsync_group_from_id(NULL, 0, 1, &config, &me.group), "id is NULL");
    BAD_ARGUMENT(gradsync_group_from_id(&id, 1, 2, &config, &me.group), "id is damaged");

    OK(gradsync_id_create(&id));
    BAD_ARGUMENT(gradsync_group_from_id(&id, 2, 2, &config, &me.group), "rank is 2",
                 "num_workers is 2");
    BAD_ARGUMENT(gradsync_group_from_id(&id, -1, 2, &config, &me.group), "rank is -1");
    BAD_ARGUMENT(gradsync_group_from_id(&id, 0, GRADSYNC_MAX_RANKS + 1, &config, &me.group),
                 "32768");
    config.timeout_s = -1;
    BAD_ARGUMENT(gradsync_group_local(&config, &me.group), "timeout");
    config.timeout_s = NAN;
    BAD_ARGUMENT(gradsync_group_local(&config, &me.group), "timeout");
    config = me.config;
    config.memory = (gradsync_memory)7;
    BAD_ARGUMENT(gradsync_group_local(&config, &me.group), "memory is 7");
    CHECK(!me.group);
    OK(gradsync_group_from_id(&id, 0, 1, &me.config, &me.group));
}

RANK_TEST(arguments, in_the_environment, .ranks = {1}, .joins_itself = true) {
    static const char *const settings[][2] = {
        {"GRADSYNC_TIMEOUT", "soon"},  {"GRADSYNC_TIMEOUT", "-5"}, {"GRADSYNC_LOG", "loud"},
        {"GRADSYNC_PROFILE", "maybe"}, {"WORLD_SIZE", "two"},      {"WORLD_SIZE", "32769"}};
    me.config.timeout_s = 0;
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        setenv(settings[i][0], settings[i][1], true);
        BAD_ARGUMENT(join(), settings[i][0], settings[i][1]);
        unsetenv(settings[i][0]);
    }
    setenv("WORLD_SIZE", " 1 ", true);
    setenv("GRADSYNC_TIMEOUT", " 2.5 ", true);
    OK(join());
}

RANK_TEST(arguments, null_handles, .ranks = {1}, .joins_itself = true) {
    gradsync_reducer *reducer = NULL;
    size_t size = 0;
    bool equal = false;
    BAD_ARGUMENT(gradsync_set_timeout(NULL, 1), "group is NULL");
    BAD_ARGUMENT(gradsync_group_status(NULL), "group is NULL");
    BAD_ARGUMENT(gradsync_sync_gradients(NULL, NULL, 0, NULL), "group is NULL");
    BAD_ARGUMENT(gradsync_all_reduce(NULL, NULL, 0, GRADSYNC_F32, GRADSYNC_SUM, NULL),
                 "group is NULL");
    BAD_ARGUMENT(gradsync_broadcast(NULL, NULL, 0, GRADSYNC_F32, 0, NULL), "group is NULL");
    BAD_ARGUMENT(gradsync_reduce_scatter(NULL, NULL, 0, GRADSYNC_F32, GRADSYNC_SUM, NULL),
                 "group is NULL");
    BAD_ARGUMENT(gradsync_all_gather(NULL, NULL, 0, GRADSYNC_F32, NULL), "group is NULL");
    BAD_ARGUMENT(gradsync_all_reduce_scalars(NULL, NULL, 0, GRADSYNC_SUM), "group is NULL");
    BAD_ARGUMENT(gradsync_barrier(NULL), "group is NULL");
    BAD_ARGUMENT(gradsync_wait(NULL), "group is NULL");
    BAD_ARGUMENT(gradsync_reducer_create(NULL, NULL, &reducer), "group is NULL");
    BAD_ARGUMENT(gradsync_reducer_add(NULL, "a", NULL, 0, GRADSYNC_F32), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_set_rows(NULL, 0, 1), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_commit(NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_set_exchange(NULL, true), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_add_weight(NULL, 1), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_set_loss_scale(NULL, 1), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_bind(NULL, 0, NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_ready(NULL, 0, 1, NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_absent(NULL, 0, NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_skip(NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_finish(NULL, NULL), "reducer is NULL");
    BAD_ARGUMENT(
        gradsync_reducer_result(NULL, &(gradsync_result){.struct_size = sizeof(gradsync_result)}),
        "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_broadcast(NULL, 0, NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_shard(NULL, 0, &size, &size), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_gather(NULL, NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_compare(NULL, &equal, NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_replan(NULL), "reducer is NULL");
    BAD_ARGUMENT(
        gradsync_reducer_state(NULL, &(gradsync_state){.struct_size = sizeof(gradsync_state)}),
        "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_mark_synced(NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_save(NULL, NULL, &size), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_load(NULL, "", 1), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_bucket(
                     NULL, 0, &(gradsync_bucket){.struct_size = sizeof(gradsync_bucket)}),
                 "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_flatten(NULL, 0, NULL, 1, NULL), "reducer is NULL");
    BAD_ARGUMENT(gradsync_reducer_unflatten(NULL, 0, NULL, 1, NULL), "reducer is NULL");
    BAD_ARGUMENT(
        gradsync_reducer_stats(NULL, &(gradsync_stats){.struct_size = sizeof(gradsync_stats)}),
        "reducer is NULL");
    gradsync_group_abort(NULL, "nothing to abort");
    CHECK(!gradsync_reducer_verdict(NULL));
    CHECK(!gradsync_state_should_sync(NULL, 1));
}

static void make_bad_collective_calls(gradsync_group *group, char *data) {
    const gradsync_dtype f32 = GRADSYNC_F32;
    const gradsync_op sum = GRADSYNC_SUM;
    BAD_ARGUMENT(gradsync_sync_gradients(group, NULL, 4, NULL), "data is NULL");
    BAD_ARGUMENT(gradsync_all_reduce(group, data + 2, 4, f32, sum, NULL), "align");
    BAD_ARGUMENT(gradsync_all_reduce(group, data, 4, no_dtype, sum, NULL), "dtype is 99");
    BAD_ARGUMENT(gradsync_all_reduce(group, data, 4, f32, no_op, NULL), "op is 99");
    BAD_ARGUMENT(gradsync_all_reduce(group, data, 4, GRADSYNC_U8, GRADSYNC_AVERAGE, NULL),
                 "U8 cannot take op AVERAGE");
    BAD_ARGUMENT(gradsync_all_reduce(group, data, 4, GRADSYNC_I32, GRADSYNC_AVERAGE, NULL),
                 "averag");
    BAD_ARGUMENT(gradsync_all_reduce(group, data, SIZE_MAX / 2, f32, sum, NULL), "count|elements");
    BAD_ARGUMENT(gradsync_broadcast(group, data, 4, f32, me.size, NULL), "root");
    BAD_ARGUMENT(gradsync_broadcast(group, data, 4, f32, -1, NULL), "root is -1");
    BAD_ARGUMENT(gradsync_broadcast(group, NULL, 4, f32, 0, NULL), "data is NULL");
    BAD_ARGUMENT(gradsync_reduce_scatter(group, data, 2, GRADSYNC_U8, GRADSYNC_AVERAGE, NULL),
                 "U8 cannot take op AVERAGE");
    BAD_ARGUMENT(gradsync_all_gather(group, data + 1, 2, GRADSYNC_BF16, NULL), "align");
    BAD_ARGUMENT(gradsync_all_gather(group, data, SIZE_MAX / 2 + 2, f32, NULL), "count|elements");
    BAD_ARGUMENT(gradsync_all_reduce_scalars(group, NULL, 1, sum), "values is NULL");
    BAD_ARGUMENT(gradsync_all_reduce_scalars(group, &(double){0}, 1, no_op), "op is 99");
    BAD_ARGUMENT(gradsync_set_timeout(group, -1), "timeout");
    BAD_ARGUMENT(gradsync_set_timeout(group, NAN), "timeout");
    CHECK(gradsync_timeout(group) > 0 && gradsync_timeout(NULL) == 0);
}

/* Only one rank errs, so a refusal that counted as a call would put the ranks out of step. */
RANK_TEST(arguments, to_collectives, .ranks = {1, 2}) {
    tensor data = new_filled(GRADSYNC_F32, 8, me.rank + 1);
    if (me.rank == 0)
        make_bad_collective_calls(me.group, data.data);
    OK(gradsync_sync_gradients(me.group, data.data, data.count, me.stream));
    OK(gradsync_barrier(me.group));
    CHECK_ALL(data, (me.size + 1) / 2.0);
}

static gradsync_status try_create(gradsync_reducer_config config) {
    gradsync_reducer *reducer = NULL;
    gradsync_status status = gradsync_reducer_create(me.group, &config, &reducer);
    CHECK((status == GRADSYNC_OK) == (reducer != NULL));
    gradsync_reducer_destroy(reducer);
    return status;
}

RANK_TEST(arguments, in_a_reducers_config, .ranks = {2}) {
    if (me.rank == 1) {
        BAD_ARGUMENT(gradsync_reducer_create(me.group, NULL, NULL), "receives the reducer is NULL");
        BAD_ARGUMENT(try_create(CONFIG(.op = GRADSYNC_MAX)), "op is MAX");
        BAD_ARGUMENT(try_create(CONFIG(.op = no_op)), "op is unknown (99)");
        BAD_ARGUMENT(try_create(CONFIG(.wire = (gradsync_wire)99)), "wire is 99");
        BAD_ARGUMENT(try_create(CONFIG(.clip_norm = -1)), "clip_norm");
        BAD_ARGUMENT(try_create(CONFIG(.clip_norm = NAN)), "clip_norm");
        BAD_ARGUMENT(try_create(CONFIG(.low_rank = 1025)), "low_rank", "1024");
    }
    GOOD_STEP(MODEL(DEFAULTS, F32(10)), 1);
}

RANK_TEST(arguments, options_that_do_not_combine_are_refused_by_name, .ranks = {1, 2}) {
    const gradsync_wire low = GRADSYNC_WIRE_LOW_RANK;
    UNSUPPORTED(try_create(CONFIG(.wire = low, .op = GRADSYNC_SUM)), "LOW_RANK", "SUM");
    UNSUPPORTED(try_create(CONFIG(.wire = low, .ordered = true)), "LOW_RANK", "ordered");
    UNSUPPORTED(try_create(CONFIG(.wire = low, .sharded = true)), "LOW_RANK", "sharded");
    UNSUPPORTED(try_create(CONFIG(.wire = low, .defer_scale = true)), "LOW_RANK", "defer_scale");
    UNSUPPORTED(try_create(CONFIG(.wire = low, .hold_updates = true)), "LOW_RANK", "hold_updates");
    UNSUPPORTED(
        gradsync_reducer_add(new_reducer(CONFIG(.defer_scale = true)), "a", NULL, 4, GRADSYNC_F16),
        "F16", "defer_scale");
    UNSUPPORTED(gradsync_reducer_add(new_reducer(CONFIG(.wire = low)), "a", NULL, 4, GRADSYNC_BF16),
                "BF16", "LOW_RANK");

    model net = MODEL(CONFIG(.op = GRADSYNC_SUM), F32(10));
    UNSUPPORTED(gradsync_reducer_add_weight(net.reducer, 2), "SUM", "weight");
    backward(net, 1);
    finish_step(net);
    CHECK_REDUCED(net, 1, 1);
}

/* The rule is core's, and no machine has that many GPUs. */
RANK_TEST(arguments, ordered_is_refused_above_64_ranks, .ranks = {1}, .joins_itself = true,
          .memory = host_memory) {
    gradsync_group *groups[65];
    OK(gradsync_group_for_threads(65, &me.config, groups));
    me.group = groups[64];
    UNSUPPORTED(try_create(CONFIG(.ordered = true)), "ordered", "64", "65");
    OK(try_create(DEFAULTS));
    for (size_t rank = 0; rank < 64; rank++)
        gradsync_group_destroy(groups[rank]);
}

static void make_bad_additions(model net) {
    gradsync_reducer *reducer = net.reducer;
    char *taken = net.tensors[0].data, *spare = new_tensor(GRADSYNC_F32, 10).data;
    char *long_name =
        memset(scratch(GRADSYNC_MAX_NAME_LENGTH + 2, 1), 'n', GRADSYNC_MAX_NAME_LENGTH + 1);
    const gradsync_dtype f32 = GRADSYNC_F32;
    BAD_ARGUMENT(gradsync_reducer_add(reducer, NULL, spare, 4, f32), "name");
    BAD_ARGUMENT(gradsync_reducer_add(reducer, long_name, spare, 4, f32), "name", "1024");
    BAD_ARGUMENT(gradsync_reducer_add(reducer, "layer1", spare, 4, f32), "layer1");
    BAD_ARGUMENT(gradsync_reducer_add(reducer, "tied", taken, 10, f32), "tied", "layer0");
    BAD_ARGUMENT(gradsync_reducer_add(reducer, "tail", taken + 36, 1, f32), "tail", "layer0");
    BAD_ARGUMENT(gradsync_reducer_add(reducer, "odd", spare + 2, 4, f32), "odd", "align");
    BAD_ARGUMENT(gradsync_reducer_add(reducer, "ints", spare, 4, GRADSYNC_I32), "ints", "I32");
    BAD_ARGUMENT(gradsync_reducer_add(reducer, "what", spare, 4, no_dtype), "type");
    BAD_ARGUMENT(gradsync_reducer_add(reducer, "vast", NULL, SIZE_MAX / 2, f32), "vast");
    BAD_ARGUMENT(gradsync_reducer_set_rows(reducer, 2, 1), "id 2");
    BAD_ARGUMENT(gradsync_reducer_set_rows(reducer, 0, 0), "layer0", "rows");
    BAD_ARGUMENT(gradsync_reducer_set_rows(reducer, 0, 3), "layer0", "rows");
}

RANK_TEST(arguments, to_add, .ranks = {1, 2}) {
    model net = DRAFT(DEFAULTS, F32(10), BF16(10));
    if (me.rank == 0)
        make_bad_additions(net);
    GOOD_STEP(committed(net), 1);
    CHECK_EQ(stats_of(net).total_parameters, 2);
}

RANK_TEST(arguments, names_are_copied_and_may_be_long, .ranks = {2}) {
    char name[GRADSYNC_MAX_NAME_LENGTH + 1] = {0};
    gradsync_reducer *reducer = new_reducer(DEFAULTS);
    memset(name, 'n', GRADSYNC_MAX_NAME_LENGTH);
    OK(gradsync_reducer_add(reducer, name, NULL, 4, GRADSYNC_F32));
    name[0] = (char)('a' + me.rank);
    OK(gradsync_reducer_commit(reducer));
    BAD_ORDER(gradsync_reducer_ready(reducer, 0, 1, me.stream), "nnnnnnnn", "bind|bound");
}

RANK_TEST(arguments, the_number_of_tensors_has_a_limit, .ranks = {1}, .joins_itself = true) {
    OK(join());
    gradsync_reducer *reducer = new_reducer(DEFAULTS);
    for (size_t id = 0; id < GRADSYNC_MAX_TENSORS; id++)
        add_layer(reducer, id, (tensor){NULL, 1, GRADSYNC_F32});
    BAD_ARGUMENT(gradsync_reducer_add(reducer, "more", NULL, 1, GRADSYNC_F32), "1000000");
}

static void make_bad_step_calls(model net) {
    gradsync_reducer *reducer = net.reducer;
    char *spare = new_tensor(GRADSYNC_F32, 30).data;
    gradsync_bucket bucket = {.struct_size = sizeof bucket};
    size_t size = 0;
    BAD_ARGUMENT(gradsync_reducer_add_weight(reducer, -1), "weight");
    BAD_ARGUMENT(gradsync_reducer_add_weight(reducer, NAN), "weight");
    BAD_ARGUMENT(gradsync_reducer_add_weight(reducer, INFINITY), "weight");
    BAD_ARGUMENT(gradsync_reducer_set_loss_scale(reducer, 0), "scale");
    BAD_ARGUMENT(gradsync_reducer_set_loss_scale(reducer, -2), "scale");
    BAD_ARGUMENT(gradsync_reducer_set_loss_scale(reducer, INFINITY), "scale");
    BAD_ARGUMENT(gradsync_reducer_bind(reducer, 7, spare), "id 7");
    BAD_ARGUMENT(gradsync_reducer_bind(reducer, 0, spare + 1), "layer0", "align");
    BAD_ARGUMENT(gradsync_reducer_ready(reducer, 7, 1, me.stream), "id 7");
    BAD_ARGUMENT(gradsync_reducer_ready(reducer, 1, 2, me.stream), "tensor");
    BAD_ARGUMENT(gradsync_reducer_ready(reducer, 1, SIZE_MAX, me.stream), "tensor");
    BAD_ARGUMENT(gradsync_reducer_absent(reducer, 7, me.stream), "id 7");
    BAD_ARGUMENT(gradsync_reducer_broadcast(reducer, me.size, me.stream), "root");
    BAD_ARGUMENT(gradsync_reducer_shard(reducer, 7, &size, &size), "id 7");
    BAD_ARGUMENT(gradsync_reducer_shard(reducer, 0, NULL, NULL), "offset is NULL");
    BAD_ARGUMENT(gradsync_reducer_compare(reducer, NULL, me.stream), "equal is NULL");
    BAD_ARGUMENT(gradsync_reducer_bucket(reducer, 7, &bucket), "no bucket with index 7");
    BAD_ARGUMENT(gradsync_reducer_flatten(reducer, 7, spare, 1, me.stream),
                 "no bucket with index 7");
    BAD_ARGUMENT(gradsync_reducer_flatten(reducer, 0, NULL, 1, me.stream), "flat is NULL");
    BAD_ARGUMENT(gradsync_reducer_flatten(reducer, 0, spare, NAN, me.stream), "scale");
    BAD_ARGUMENT(gradsync_reducer_unflatten(reducer, 0, spare + 1, 1, me.stream), "align");
    BAD_ARGUMENT(gradsync_reducer_result(reducer, NULL), "gradsync_result to fill is NULL");
    BAD_ARGUMENT(gradsync_reducer_state(reducer, NULL), "gradsync_state to fill is NULL");
    BAD_ARGUMENT(gradsync_reducer_stats(reducer, NULL), "gradsync_stats to fill is NULL");
    BAD_ARGUMENT(gradsync_reducer_bucket(reducer, 0, NULL), "gradsync_bucket to fill is NULL");
    BAD_ARGUMENT(gradsync_reducer_save(reducer, spare, NULL), "size is NULL");
    BAD_ARGUMENT(gradsync_reducer_load(reducer, NULL, 100), "buffer is NULL");
}

RANK_TEST(arguments, in_a_step, .ranks = {1, 2}) {
    model net = MODEL(DEFAULTS, F32(10), F32(10));
    GOOD_STEP(net, 1);
    if (me.rank == 0)
        make_bad_step_calls(net);
    GOOD_STEP(net, 2);
    CHECK_EQ(state_of(net).current_step, 2);
}

/* ---- Structs of other versions --------------------------------------------------------------- */

RANK_TEST(arguments, an_older_config_gets_defaults_for_what_it_lacks, .ranks = {2},
          .joins_itself = true) {
    me.config.struct_size = offsetof(gradsync_group_config, timeout_s);
    me.config.timeout_s = -1;
    OK(join());
    gradsync_reducer_config config = CONFIG(.bucket_bytes = 40, .op = no_op, .clip_norm = -1);
    config.struct_size = offsetof(gradsync_reducer_config, op);
    model net = MODEL(config, F32(10), F32(10));
    CHECK_EQ(stats_of(net).num_buckets, 2);
    GOOD_STEP(net, 1);
}

RANK_TEST(arguments, a_newer_config_is_refused_only_if_it_sets_more, .ranks = {1},
          .joins_itself = true) {
    struct {
        gradsync_group_config known;
        uint64_t unknown;
    } group_config = {me.config, 1};
    struct {
        gradsync_reducer_config known;
        uint64_t unknown;
    } reducer_config = {DEFAULTS, 1};
    gradsync_reducer *reducer = NULL;
    group_config.known.struct_size = sizeof group_config;
    reducer_config.known.struct_size = sizeof reducer_config;

    UNSUPPORTED(gradsync_group_local(&group_config.known, &me.group), "version|know");
    group_config.unknown = 0;
    OK(gradsync_group_local(&group_config.known, &me.group));
    UNSUPPORTED(gradsync_reducer_create(me.group, &reducer_config.known, &reducer), "version|know");
    reducer_config.unknown = 0;
    OK(gradsync_reducer_create(me.group, &reducer_config.known, &reducer));
    own_reducer(reducer);
}

RANK_TEST(arguments, a_struct_without_its_size_is_refused, .ranks = {1}) {
    gradsync_group *group = NULL;
    gradsync_group_config config = {.memory = GRADSYNC_MEMORY_HOST};
    model net = MODEL(DEFAULTS, F32(10));
    GOOD_STEP(net, 1);
    BAD_ARGUMENT(gradsync_group_local(&config, &group), "struct_size");
    BAD_ARGUMENT(try_create((gradsync_reducer_config){.sharded = true}), "struct_size");
    BAD_ARGUMENT(gradsync_reducer_result(net.reducer, &(gradsync_result){0}), "struct_size");
    BAD_ARGUMENT(gradsync_reducer_state(net.reducer, &(gradsync_state){0}), "struct_size");
    BAD_ARGUMENT(gradsync_reducer_stats(net.reducer, &(gradsync_stats){0}), "struct_size");
    BAD_ARGUMENT(gradsync_reducer_bucket(net.reducer, 0, &(gradsync_bucket){0}), "struct_size");
}

RANK_TEST(arguments, outputs_are_written_only_as_far_as_their_size, .ranks = {1}) {
    model net = MODEL(DEFAULTS, F32(10));
    GOOD_STEP(net, 1);
    gradsync_result result = {.struct_size = offsetof(gradsync_result, weight), .weight = -1};
    OK(gradsync_reducer_result(net.reducer, &result));
    CHECK(result.apply && result.weight == -1);
    CHECK_EQ(result.struct_size, offsetof(gradsync_result, weight));

    gradsync_state state = {.struct_size = offsetof(gradsync_state, num_tensors), .num_tensors = 9};
    OK(gradsync_reducer_state(net.reducer, &state));
    CHECK(state.current_step == 1 && state.num_tensors == 9);

    gradsync_bucket bucket = {.struct_size = offsetof(gradsync_bucket, ready_s), .ready_s = -1};
    OK(gradsync_reducer_bucket(net.reducer, 0, &bucket));
    CHECK(bucket.size_bytes == 40 && bucket.ready_s == -1);

    gradsync_stats stats[2] = {
        {.struct_size = offsetof(gradsync_stats, exchanges), .exchanges = 9}};
    OK(gradsync_reducer_stats(net.reducer, stats));
    CHECK(stats[0].world_size == 1 && stats[0].exchanges == 9);
    stats[0].struct_size = sizeof stats;
    OK(gradsync_reducer_stats(net.reducer, stats));
    CHECK(stats[0].exchanges == 1 && stats[1].total_parameters == 0);
}
