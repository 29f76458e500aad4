/* The loss scale, the check for non-finite values, the norm, clipping and the verdict. */
#include "harness/suite.h"

static double norm_of_average(model net, int step) {
    double squares = 0;
    for (size_t id = 0; id < net.count; id++) {
        const double *values = reduced_values(net, id, step, me.size);
        for (size_t i = 0; i < net.tensors[id].count; i++)
            squares += values[i] * values[i];
    }
    return sqrt(squares);
}

static void check_verdict(model net) {
    gradsync_result result = result_of(net);
    gradsync_verdict verdict = verdict_of(net);
    CHECK_EQ(verdict.apply, result.apply);
    CHECK_EQ(verdict.norm, (float)result.norm);
    CHECK_EQ(verdict.scale, (float)result.scale);
}

RANK_TEST(clipping, the_norm_holds_where_squares_overflow_or_vanish, .ranks = {1, 2}) {
    static const struct {
        gradsync_dtype dtype;
        double value, clip_norm;
    } cases[] = {{GRADSYNC_F16, 5000, 1},
                 {GRADSYNC_F32, 1e20, 1},
                 {GRADSYNC_BF16, 0x1p100, 1},
                 {GRADSYNC_F32, 1e-30, 1e-31},
                 {GRADSYNC_F64, 1e100, 1}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        describe_case("%g", cases[i].value);
        model net = MODEL(CONFIG(.clip_norm = cases[i].clip_norm), VECTOR(cases[i].dtype, 4));
        fill_model(net, cases[i].value);
        gradsync_result result = finish_step(net);
        CHECK(result.apply && !result.non_finite);
        CHECK_NEAR(result.norm / cases[i].value, 2, 1e-6);
        CHECK_ALL_NEAR(net.tensors[0], cases[i].clip_norm / 2, 1e-6 * cases[i].clip_norm);
        check_verdict(net);
    }
}

RANK_TEST(clipping, one_norm_of_the_average_sharded_or_not, .ranks = {1, 3}, .variants = 2) {
    model net = mixed_model(CONFIG(.clip_norm = 2, .sharded = me.variant));
    backward(net, 1);
    double norm = norm_of_average(net, 1);
    gradsync_result result = finish_step(net);
    CHECK_NEAR(result.norm, norm, 1e-6 * norm);
    CHECK_EQ(result.scale, 1);
    check_verdict(net);
    for (size_t id = 0; id < net.count; id++) {
        size_t offset = 0;
        tensor mine = me.variant ? shard_of(net, id, &offset) : net.tensors[id];
        double *expected = reduced_values(net, id, 1, me.size) + offset;
        for (size_t i = 0; i < mine.count; i++)
            expected[i] *= 2 / norm;
        CHECK_VALUES(mine, expected, (1e-6 + roundoff(mine.dtype)) * 8 / norm);
    }
}

RANK_TEST(clipping, leaves_a_small_or_zero_gradient_as_it_is, .ranks = {1, 2}) {
    model net = mixed_model(CONFIG(.clip_norm = 1000));
    GOOD_STEP(net, 1);
    fill_model(net, 0);
    gradsync_result result = finish_step(net);
    CHECK(result.apply && result.norm == 0);
    CHECK_ALL(net.tensors[0], 0);
}

RANK_TEST(clipping, replicas_stay_identical_whatever_their_alignment, .ranks = {4}, .variants = 2) {
    static const shape shapes[] = {
        {20011, GRADSYNC_F32, 0}, {5003, GRADSYNC_BF16, 0}, {77, GRADSYNC_F32, 0}};
    tensor views[COUNT_OF(shapes)];
    model net = {new_reducer(CONFIG(.clip_norm = 1, .in_place_bytes = me.variant ? 1 : SIZE_MAX)),
                 views, COUNT_OF(views)};
    for (size_t id = 0; id < net.count; id++) {
        views[id] = new_view(shapes[id].dtype, shapes[id].count, (size_t)me.rank);
        add_layer(net.reducer, id, views[id]);
        generate(views[id], real_value, key_of(me.rank, 1, id));
    }
    CHECK(finish_step(committed(net)).norm > 1);
    for (size_t id = 0; id < net.count; id++)
        SAME_TENSOR_ON_ALL_RANKS(views[id]);
}

RANK_TEST(clipping, one_non_finite_element_stops_every_rank_for_one_step, .ranks = {1, 2}) {
    static const double bad_values[] = {NAN, INFINITY, -INFINITY};
    model net = mixed_model(CONFIG(.measure_norm = true));
    tensor weights = new_filled(GRADSYNC_F32, 100, 5);
    for (size_t id = 0; id < net.count; id++) {
        tensor layer = net.tensors[id];
        if (!layer.count)
            continue;
        describe_case("tensor %zu", id);
        backward(net, 1);
        if (me.rank == me.size - 1)
            fill(slice(layer, layer.count - 1, 1), bad_values[id % 3]);
        OK(gradsync_reducer_finish(net.reducer, me.stream));
        update(weights, net, 0);
        gradsync_result result = result_of(net);
        CHECK(result.exchanged && result.non_finite && !result.apply && !result.skipped);
        CHECK_ALL(weights, 5);
        GOOD_STEP(net, 2);
    }
}

RANK_TEST(clipping, a_non_finite_element_in_another_ranks_shard_counts, .ranks = {3}) {
    model net = MODEL(CONFIG(.measure_norm = true, .sharded = true), F32(30));
    fill_model(net, 1);
    if (me.rank == 0)
        fill(slice(net.tensors[0], 29, 1), NAN);
    gradsync_result result = finish_step(net);
    CHECK(result.non_finite && !result.apply);
}

RANK_TEST(clipping, a_result_that_overflows_its_type_is_non_finite, .ranks = {2}) {
    model net = MODEL(CONFIG(.op = GRADSYNC_SUM, .measure_norm = true), F16(4));
    fill_model(net, 60000);
    gradsync_result result = finish_step(net);
    CHECK(result.non_finite && !result.apply);
}

RANK_TEST(clipping, the_loss_scale_divides_until_it_is_set_again, .ranks = {1, 3}, .variants = 2) {
    double ranks = me.variant == GRADSYNC_SUM ? 1 : me.size;
    model net = mixed_model(CONFIG(.op = (gradsync_op)me.variant));
    for (int step = 1; step <= 4; step++) {
        double scale = step < 3 ? 1024 : 3;
        if (step % 2)
            OK(gradsync_reducer_set_loss_scale(net.reducer, scale));
        backward(net, step);
        finish_step(net);
        CHECK_REDUCED(net, step, ranks * scale);
    }
}

RANK_TEST(clipping, the_norm_is_taken_after_unscaling, .ranks = {1, 2}) {
    model net = MODEL(CONFIG(.clip_norm = 5), F16(16));
    OK(gradsync_reducer_set_loss_scale(net.reducer, 4096));
    fill_model(net, 4096);
    CHECK_EQ(finish_step(net).norm, 4);
    CHECK_ALL(net.tensors[0], 1);
}

RANK_TEST(clipping, defer_scale_leaves_the_sum_and_reports_the_factor, .ranks = {1, 3},
          .variants = 2) {
    model net = mixed_model(CONFIG(.defer_scale = true, .clip_norm = me.variant));
    OK(gradsync_reducer_set_loss_scale(net.reducer, 8));
    backward(net, 1);
    gradsync_result result = finish_step(net);
    CHECK_REDUCED(net, 1, 1);
    double norm = norm_of_average(net, 1) / 8, factor = me.variant ? 1 / result.norm : 1;
    if (me.variant)
        CHECK_NEAR(result.norm, norm, 2e-3 * norm);
    CHECK_NEAR(result.scale * 8 * me.size / factor, 1, 1e-6);
    check_verdict(net);
}

RANK_TEST(clipping, the_verdict_guides_an_optimiser_with_no_host_wait, .ranks = {1, 2}) {
    model net = MODEL(CONFIG(.defer_scale = true, .clip_norm = 8), F32(16));
    const gradsync_verdict *address = gradsync_reducer_verdict(net.reducer);
    const double values[] = {1, NAN, 4, 1, 100};
    tensor weights = new_filled(GRADSYNC_F32, 16, 10), sources[COUNT_OF(values)];
    for (size_t step = 0; step < COUNT_OF(values); step++)
        sources[step] = new_filled(GRADSYNC_F32, 16, values[step]);
    for (size_t step = 0; step < COUNT_OF(values); step++) {
        copy_tensor(net.tensors[0], sources[step], me.stream);
        if (step == 3 && me.rank == 0)
            OK(gradsync_reducer_skip(net.reducer));
        OK(gradsync_reducer_set_exchange(net.reducer, step < 4));
        OK(gradsync_reducer_finish(net.reducer, me.stream));
        update(weights, net, 0);
    }
    /* The first step whole, and the third clipped from 4 to 2. */
    CHECK_ALL(weights, 10 - 1 - 2);
    CHECK(address == gradsync_reducer_verdict(net.reducer));
}

RANK_TEST(clipping, a_kept_verdict_tells_of_skips_without_a_norm, .ranks = {1, 2}) {
    model net = DRAFT(DEFAULTS, F32(16));
    OK(gradsync_reducer_keep_verdict(net.reducer));
    net = committed(net);
    BAD_ORDER(gradsync_reducer_keep_verdict(net.reducer), "before gradsync_reducer_commit");
    for (int step = 0; step < 3; step++) {
        fill_model(net, NAN);
        if (step == 1 && me.rank == 0)
            OK(gradsync_reducer_skip(net.reducer));
        OK(gradsync_reducer_finish(net.reducer, me.stream));
        CHECK_EQ(verdict_of(net).apply, step != 1);
    }
}

RANK_TEST(clipping, f64_values_whose_squares_overflow_count_as_non_finite, .ranks = {1, 2}) {
    model net = MODEL(CONFIG(.measure_norm = true), F64(4));
    fill_model(net, 1e150);
    CHECK_NEAR(finish_step(net).norm, 2e150, 1e136);
    fill_model(net, 1e155);
    gradsync_result result = finish_step(net);
    CHECK(result.non_finite && !result.apply);
}

RANK_TEST(clipping, a_result_may_be_read_after_the_next_step_has_begun, .ranks = {1, 2}) {
    model net = MODEL(CONFIG(.measure_norm = true, .bucket_bytes = 64), F32(16), F32(9));
    fill_model(net, 1);
    OK(gradsync_reducer_absent(net.reducer, 1, me.stream));
    OK(gradsync_reducer_finish(net.reducer, me.stream));
    fill_model(net, 6);
    OK(gradsync_reducer_add_weight(net.reducer, 3));
    OK(gradsync_reducer_ready(net.reducer, 0, 2, me.stream));
    gradsync_result result = result_of(net);
    CHECK(result.apply && result.norm == 4 && result.weight == me.size);
    CHECK_EQ(finish_step(net).norm, 10);
}
