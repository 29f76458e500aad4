/* Calls made at the wrong moment are refused, and the step can go on. */
#include "harness/suite.h"

RANK_TEST(order, steps_need_a_commit, .ranks = {1, 2}) {
    model net = DRAFT(DEFAULTS, F32(10));
    gradsync_bucket bucket = {.struct_size = sizeof bucket};
    BAD_ORDER(gradsync_reducer_ready(net.reducer, 0, 1, me.stream), "commit");
    BAD_ORDER(gradsync_reducer_absent(net.reducer, 0, me.stream), "commit");
    BAD_ORDER(gradsync_reducer_finish(net.reducer, me.stream), "commit");
    BAD_ORDER(gradsync_reducer_broadcast(net.reducer, 0, me.stream), "commit");
    BAD_ORDER(gradsync_reducer_gather(net.reducer, me.stream), "commit");
    BAD_ORDER(gradsync_reducer_compare(net.reducer, &(bool){false}, me.stream), "commit");
    BAD_ORDER(gradsync_reducer_replan(net.reducer), "commit");
    BAD_ORDER(gradsync_reducer_bucket(net.reducer, 0, &bucket), "commit");
    BAD_ORDER(gradsync_reducer_save(net.reducer, NULL, &(size_t){0}), "commit");
    GOOD_STEP(committed(net), 1);
}

RANK_TEST(order, the_layout_is_fixed_by_the_commit, .ranks = {1, 2}) {
    model net = MODEL(DEFAULTS, F32(10));
    if (me.rank == 0) {
        BAD_ORDER(gradsync_reducer_add(net.reducer, "late", NULL, 1, GRADSYNC_F32), "commit");
        BAD_ORDER(gradsync_reducer_set_rows(net.reducer, 0, 2), "commit");
        BAD_ORDER(gradsync_reducer_commit(net.reducer), "commit");
    }
    GOOD_STEP(net, 1);
}

RANK_TEST(order, a_tensor_is_reported_once_a_step, .ranks = {1, 2}) {
    model net = MODEL(CONFIG(.bucket_bytes = 40), F32(10), F32(10), F32(10));
    backward(net, 1);
    OK(gradsync_reducer_ready(net.reducer, 1, 1, me.stream));
    if (me.rank == 0) {
        BAD_ORDER(gradsync_reducer_ready(net.reducer, 1, 1, me.stream), "layer1");
        BAD_ORDER(gradsync_reducer_ready(net.reducer, 0, 3, me.stream), "layer1");
        BAD_ORDER(gradsync_reducer_absent(net.reducer, 1, me.stream), "layer1");
        BAD_ORDER(gradsync_reducer_bind(net.reducer, 1, net.tensors[1].data), "layer1");
    }
    /* The refused range has not taken its first tensor either. */
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    finish_step(net);
    CHECK_AVERAGED(net, 1);
}

RANK_TEST(order, a_tensor_needs_an_address, .ranks = {1, 2}) {
    tensor layers[] = {new_tensor(GRADSYNC_F32, 10), new_tensor(GRADSYNC_F32, 10)};
    model net = {new_reducer(DEFAULTS), layers, 2};
    add_layer(net.reducer, 0, layers[0]);
    add_layer(net.reducer, 1, (tensor){NULL, 10, GRADSYNC_F32});
    committed(net);
    BAD_ORDER(gradsync_reducer_ready(net.reducer, 0, 2, me.stream), "layer1", "bind|bound");
    BAD_ORDER(gradsync_reducer_absent(net.reducer, 1, me.stream), "layer1", "bind|bound");
    BAD_ORDER(gradsync_reducer_finish(net.reducer, me.stream), "layer1", "bind|bound");
    BAD_ORDER(gradsync_reducer_broadcast(net.reducer, 0, me.stream), "layer1", "bind|bound");
    BAD_ORDER(gradsync_reducer_flatten(net.reducer, 0, allocate(80), 1, me.stream), "layer1");
    OK(gradsync_reducer_bind(net.reducer, 1, layers[1].data));
    GOOD_STEP(net, 1);
}

RANK_TEST(order, overlapping_tensors_cannot_both_be_reported, .ranks = {1, 2}) {
    model net = MODEL(DEFAULTS, F32(10), F32(4));
    backward(net, 1);
    OK(gradsync_reducer_bind(net.reducer, 1, slice(net.tensors[0], 6, 4).data));
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    BAD_ARGUMENT(gradsync_reducer_ready(net.reducer, 1, 1, me.stream), "layer0", "layer1");
    BAD_ARGUMENT(gradsync_reducer_finish(net.reducer, me.stream), "layer0", "layer1");
    OK(gradsync_reducer_bind(net.reducer, 1, net.tensors[1].data));
    finish_step(net);
    CHECK_AVERAGED(net, 1);
}

RANK_TEST(order, a_step_is_set_up_before_its_first_report, .ranks = {1, 2}) {
    model net = MODEL(DEFAULTS, F32(10), F32(10));
    backward(net, 1);
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    BAD_ORDER(gradsync_reducer_set_exchange(net.reducer, false), "before the step's first ready");
    BAD_ORDER(gradsync_reducer_add_weight(net.reducer, 2), "before the step's first ready");
    BAD_ORDER(gradsync_reducer_set_loss_scale(net.reducer, 2), "before the step's first ready");
    BAD_ORDER(gradsync_reducer_mark_synced(net.reducer), "before the step's first ready");
    BAD_ORDER(gradsync_reducer_save(net.reducer, NULL, &(size_t){0}), "middle of a step");
    finish_step(net);
    CHECK_AVERAGED(net, 1);
}

RANK_TEST(order, the_loss_scale_is_fixed_while_updates_are_pending, .ranks = {1, 2}) {
    model net = MODEL(CONFIG(.sync_every = 2), F32(10));
    OK(gradsync_reducer_set_loss_scale(net.reducer, 4));
    backward(net, 1);
    finish_step(net);
    BAD_ORDER(gradsync_reducer_set_loss_scale(net.reducer, 2), "pending");
    finish_step(net);
    CHECK_REDUCED(net, 1, 4 * me.size);
    OK(gradsync_reducer_set_loss_scale(net.reducer, 2));
}

static void make_other_collective_calls(model net, model other, model draft) {
    BAD_ORDER(gradsync_group_split(me.group, 0, 0, "part", &(gradsync_group *){NULL}), "finish");
    BAD_ORDER(gradsync_reducer_ready(other.reducer, 0, 1, me.stream), "finish");
    BAD_ORDER(gradsync_reducer_finish(other.reducer, me.stream), "finish");
    BAD_ORDER(gradsync_reducer_commit(draft.reducer), "finish");
    BAD_ORDER(gradsync_reducer_broadcast(net.reducer, 0, me.stream), "finish");
    BAD_ORDER(gradsync_reducer_gather(net.reducer, me.stream), "finish");
    BAD_ORDER(gradsync_reducer_compare(net.reducer, &(bool){false}, me.stream), "finish");
    BAD_ORDER(gradsync_reducer_replan(net.reducer), "finish");
}

RANK_TEST(order, an_open_step_excludes_reducers_other_calls, .ranks = {1, 2}) {
    model net = MODEL(CONFIG(.bucket_bytes = 40), F32(10), F32(10));
    model other = MODEL(DEFAULTS, F32(10)), draft = DRAFT(DEFAULTS, F32(10));
    backward(net, 1);
    OK(gradsync_reducer_ready(net.reducer, 0, 1, me.stream));
    if (me.rank == 0)
        make_other_collective_calls(net, other, draft);
    finish_step(net);
    CHECK_AVERAGED(net, 1);
    GOOD_STEP(other, 2);
    GOOD_STEP(committed(draft), 3);
}
