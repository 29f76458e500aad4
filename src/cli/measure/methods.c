/* The cases that `gradsync bench` can run on a layout. */
#include "cli/measure/measure.h"

#include "base/error.h"
#include "base/portable.h"

static gradsync_stream stream_of(const cli_case *self) {
    return self->work->member->stream;
}

static size_t num_tensors(const cli_case *self) {
    return self->work->layout->num_tensors;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static gradsync_status finish(cli_case *self) {
    return gradsync_reducer_finish(self->reducer, stream_of(self));
}

static gradsync_status backward(cli_case *self) {
    for (size_t id = 0; id < num_tensors(self); id++) {
        for (int pass = 0; pass < self->work->backward_passes; pass++)
            cli_workload_write(self->work, id);
        if (self->reducer)
            GS_TRY(gradsync_reducer_ready(self->reducer, id, 1, stream_of(self)));
    }
    return self->reducer ? finish(self) : GRADSYNC_OK;
}

static gradsync_status bind_and_report_each(cli_case *self) {
    for (size_t id = 0; id < num_tensors(self); id++) {
        GS_TRY(gradsync_reducer_bind(self->reducer, id, self->work->data[id]));
        GS_TRY(gradsync_reducer_ready(self->reducer, id, 1, stream_of(self)));
    }
    return finish(self);
}

static gradsync_status all_reduce_each(cli_case *self) {
    for (size_t id = 0; id < num_tensors(self); id++) {
        const cli_tensor *tensor = &self->work->layout->tensors[id];
        GS_TRY(gradsync_all_reduce(self->work->member->group, self->work->data[id], tensor->count,
                                   tensor->dtype, GRADSYNC_AVERAGE, stream_of(self)));
    }
    return GRADSYNC_OK;
}

static gradsync_status defer_scale(cli_case *self) {
    self->config.defer_scale = true;
    return GRADSYNC_OK;
}

/* Shards are not quantised again, so on one GPU the step only quantises and restores. */
static gradsync_status use_int8_shards(cli_case *self) {
    self->config.wire = GRADSYNC_WIRE_INT8;
    self->config.sharded = true;
    return GRADSYNC_OK;
}

static gradsync_status set_in_place_bytes(cli_case *self) {
    self->config.in_place_bytes = self->size;
    return GRADSYNC_OK;
}

static gradsync_status set_bucket_bytes(cli_case *self) {
    self->config.bucket_bytes = self->size;
    return GRADSYNC_OK;
}

/* ---- Copies
 * -------------------------------------------------------------------------------------- */

/* A copy is checked by clearing its destination first, and copying the data back afterwards. */

static void clear(const cli_case *self, char *block) {
    self->work->member->memory->clear(block, self->work->arena_bytes);
}

static gradsync_status need_flat(cli_case *self) {
    return cli_workload_need_flat(self->work, 0);
}

static gradsync_status need_two_flats(cli_case *self) {
    GS_TRY(cli_workload_need_flat(self->work, 1));
    return need_flat(self);
}

static gradsync_status clear_flat(cli_case *self) {
    clear(self, self->work->flat[0]);
    return GRADSYNC_OK;
}

static gradsync_status move_buckets(cli_case *self, bool to_flat) {
    char *flat = self->work->flat[0];
    for (size_t index = 0, moved = 0; moved < num_tensors(self); index++) {
        gradsync_bucket bucket = {.struct_size = sizeof bucket};
        GS_TRY(gradsync_reducer_bucket(self->reducer, index, &bucket));
        GS_TRY(to_flat
                   ? gradsync_reducer_flatten(self->reducer, index, flat, 1, stream_of(self))
                   : gradsync_reducer_unflatten(self->reducer, index, flat, 1, stream_of(self)));
        flat += gs_round_up(bucket.size_bytes, CLI_ALIGNMENT);
        moved += bucket.num_tensors;
    }
    return GRADSYNC_OK;
}

static gradsync_status flatten(cli_case *self) {
    return move_buckets(self, true);
}

static gradsync_status unflatten(cli_case *self) {
    return move_buckets(self, false);
}

static gradsync_status flatten_and_clear(cli_case *self) {
    GS_TRY(flatten(self));
    clear(self, self->work->arena);
    return GRADSYNC_OK;
}

static gradsync_status clear_and_unflatten(cli_case *self) {
    clear(self, self->work->arena);
    return unflatten(self);
}

static gradsync_status copy_tensors(cli_case *self, char *flat, bool to_flat) {
    for (size_t id = 0; id < num_tensors(self); id++) {
        size_t bytes = cli_workload_bytes(self->work, id);
        char *tensor = self->work->data[id];
        self->work->member->memory->copy(to_flat ? flat : tensor, to_flat ? tensor : flat, bytes);
        flat += bytes;
    }
    return GRADSYNC_OK;
}

static gradsync_status copy_each(cli_case *self) {
    return copy_tensors(self, self->work->flat[0], true);
}

static gradsync_status copy_each_back(cli_case *self) {
    clear(self, self->work->arena);
    return copy_tensors(self, self->work->flat[0], false);
}

static gradsync_status fill_second_flat(cli_case *self) {
    clear(self, self->work->flat[0]);
    return copy_tensors(self, self->work->flat[1], true);
}

static gradsync_status copy_whole(cli_case *self) {
    const cli_workload *work = self->work;
    work->member->memory->copy(work->flat[0], work->flat[1], cli_layout_bytes(work->layout));
    return GRADSYNC_OK;
}

const cli_method cli_methods[] = {
    {"step", "finish alone, with every gradient already there", CLI_AVERAGED, true, .run = finish},
    {"clip", "the same, clipped to half its norm", CLI_CLIPPED, true, .run = finish},
    {"backward", "a stand-in that only writes each gradient", CLI_UNCHANGED, false, true,
     .run = backward},
    {"overlap", "backward, reporting each tensor ready, and finish", CLI_AVERAGED, true, true,
     .run = backward},
    {"overlap-clip", "the same, clipped", CLI_CLIPPED, true, true, .run = backward},
    {"ready", "bind and ready for each tensor, and finish", CLI_AVERAGED, true,
     .run = bind_and_report_each},
    {"defer-scale", "step with defer_scale", CLI_AVERAGED, true, .prepare = defer_scale,
     .run = finish},
    {"int8-shards", "step with sharded and the 8-bit wire", CLI_AVERAGED, true,
     .prepare = use_int8_shards, .run = finish},
    {"in-place=", "step with this in_place_bytes", CLI_AVERAGED, true,
     .prepare = set_in_place_bytes, .run = finish},
    {"bucket=", "step with this bucket_bytes", CLI_AVERAGED, true, .prepare = set_bucket_bytes,
     .run = finish},
    {"all-reduce", "gradsync_all_reduce for each tensor", CLI_AVERAGED, .run = all_reduce_each},
    {"flatten", "every bucket into flat memory", CLI_UNCHANGED, true, .prepare = need_flat,
     clear_flat, clear_and_unflatten, flatten},
    {"unflatten", "and out of it", CLI_UNCHANGED, true, .prepare = need_flat, flatten_and_clear,
     .run = unflatten},
    {"copy-each", "flattening by one copy per tensor", CLI_UNCHANGED, .prepare = need_flat,
     clear_flat, copy_each_back, copy_each},
    {"copy", "one copy of as many bytes: the ceiling for flattening", CLI_UNCHANGED,
     .prepare = need_two_flats, fill_second_flat, copy_each_back, copy_whole},
    {0}};
