/* Gradients with known values, and the cases that run on them. */
#include "base/error.h"
#include "base/portable.h"
#include "cli/common/common.h"
#include "cli/measure/measure.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* ---- Workloads ------------------------------------------------------------------------------- */

/* Each tensor starts elsewhere in the sequence, so that two cannot be swapped unnoticed. */
static size_t phase_of(size_t id) {
    return id * 1009 % CLI_PERIOD;
}

size_t cli_workload_bytes(const cli_workload *work, size_t id) {
    const cli_tensor *tensor = &work->layout->tensors[id];
    return tensor->count * gs_dtype_size(tensor->dtype);
}

/* Each tensor is followed by a gap, as separate allocations would be. */
static size_t room_for(const cli_workload *work, size_t id) {
    return gs_round_up(cli_workload_bytes(work, id) + 1, CLI_ALIGNMENT);
}

static gradsync_status create(const cli_member *member, const cli_layout *layout,
                              bool constant_values, bool is_allocated, cli_workload *work) {
    *work = (cli_workload){member,
                           layout,
                           1,
                           .values = {member->rank, member->ranks, .constant = constant_values},
                           .data = cli_allocate(layout->num_tensors, sizeof *work->data),
                           .is_allocated = is_allocated};
    for (size_t id = 0; id < layout->num_tensors; id++)
        work->arena_bytes += room_for(work, id);
    GS_TRY(is_allocated ? gradsync_allocate(member->group, work->arena_bytes, (void **)&work->arena)
                        : cli_member_allocate(member, work->arena_bytes, &work->arena));
    /* In a model, addresses mostly decrease as backward goes on. */
    char *end = work->arena + work->arena_bytes;
    for (size_t id = 0; id < layout->num_tensors; id++)
        work->data[id] = end -= room_for(work, id);
    return cli_patterns_create(work, &work->values, &work->own);
}

gradsync_status cli_workload_create(const cli_member *member, const cli_layout *layout,
                                    bool constant_values, cli_workload *work) {
    return create(member, layout, constant_values, false, work);
}

gradsync_status cli_workload_need_allocated(cli_workload *work) {
    if (work->allocated)
        return GRADSYNC_OK;
    work->allocated = cli_allocate(1, sizeof *work->allocated);
    GS_TRY(create(work->member, work->layout, work->values.constant, true, work->allocated));
    work->allocated->backward_passes = work->backward_passes;
    return GRADSYNC_OK;
}

static void destroy(cli_workload *work) {
    if (work->is_allocated)
        gradsync_free(work->member->group, work->arena);
    char *blocks[] = {work->is_allocated ? NULL : work->arena, work->flat[0], work->flat[1]};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++)
        if (blocks[i])
            work->member->memory->release(blocks[i]);
    cli_patterns_destroy(&work->own);
    free(work->data);
}

void cli_workload_destroy(cli_workload *work) {
    if (work->allocated)
        destroy(work->allocated);
    free(work->allocated);
    destroy(work);
    *work = (cli_workload){0};
}

gradsync_status cli_workload_need_flat(cli_workload *work, int which) {
    return work->flat[which]
               ? GRADSYNC_OK
               : cli_member_allocate(work->member, work->arena_bytes, &work->flat[which]);
}

void cli_workload_write(const cli_workload *work, size_t id) {
    const cli_tensor *tensor = &work->layout->tensors[id];
    cli_pattern_write(&work->own.of[tensor->dtype], phase_of(id), tensor->count, work->data[id]);
}

static void workload_write_all(const cli_workload *work) {
    for (size_t id = 0; id < work->layout->num_tensors; id++)
        cli_workload_write(work, id);
}

/* Returns the norm that these values have over all the tensors. */
static double workload_norm(const cli_workload *work, const cli_values *values) {
    double *before = cli_allocate(CLI_PERIOD + 1, sizeof *before), squares = 0;
    for (size_t i = 0; i < CLI_PERIOD; i++)
        before[i + 1] = before[i] + pow(cli_value_at(values, i), 2);
    for (size_t id = 0; id < work->layout->num_tensors; id++) {
        size_t end = phase_of(id) + work->layout->tensors[id].count, periods = end / CLI_PERIOD;
        squares +=
            (double)periods * before[CLI_PERIOD] + before[end % CLI_PERIOD] - before[phase_of(id)];
    }
    free(before);
    return sqrt(squares);
}

/* Counts the wrong ones among `count` elements of a tensor, from element `offset` on. */
static size_t workload_count_wrong(const cli_workload *work, cli_patterns *expected, size_t id,
                                   size_t offset, size_t count) {
    gradsync_dtype dtype = work->layout->tensors[id].dtype;
    return cli_pattern_count_wrong(&expected->of[dtype], phase_of(id) + offset, count,
                                   work->data[id] + offset * gs_dtype_size(dtype));
}

gradsync_status cli_patterns_create(const cli_workload *work, const cli_values *values,
                                    cli_patterns *patterns) {
    for (size_t id = 0; id < work->layout->num_tensors; id++) {
        gradsync_dtype dtype = work->layout->tensors[id].dtype;
        if (!patterns->of[dtype].memory)
            GS_TRY(cli_pattern_create(work->member->memory, dtype, values, &patterns->of[dtype]));
    }
    return GRADSYNC_OK;
}

void cli_patterns_destroy(cli_patterns *patterns) {
    for (int dtype = 0; dtype < GS_FLOAT_DTYPES; dtype++)
        cli_pattern_destroy(&patterns->of[dtype]);
}

/* ---- Cases ----------------------------------------------------------------------------------- */

bool cli_case_find(const cli_method *methods, const char *name, cli_case *self) {
    *self = (cli_case){.name = name,
                       .is_allocated = strncmp(name, CLI_ALLOCATED, strlen(CLI_ALLOCATED)) == 0};
    name += self->is_allocated ? strlen(CLI_ALLOCATED) : 0;
    for (self->method = methods; self->method->name; self->method++) {
        size_t length = strlen(self->method->name);
        if (strncmp(name, self->method->name, length) == 0 &&
            (name[length - 1] == '=' ? cli_parse_bytes(name + length, &self->size) : !name[length]))
            return true;
    }
    return false;
}

static gradsync_status create_reducer(cli_case *self) {
    const cli_layout *layout = self->work->layout;
    GS_TRY(gradsync_reducer_create(self->work->member->group, &self->config, &self->reducer));
    for (size_t id = 0; id < layout->num_tensors; id++) {
        const cli_tensor *tensor = &layout->tensors[id];
        GS_TRY(gradsync_reducer_add(self->reducer, tensor->name, self->work->data[id],
                                    tensor->count, tensor->dtype));
        if (self->config.wire == GRADSYNC_WIRE_LOW_RANK && tensor->rows && tensor->count)
            GS_TRY(gradsync_reducer_set_rows(self->reducer, id, tensor->rows));
    }
    return gradsync_reducer_commit(self->reducer);
}

static bool has_16_bit_tensor(const cli_layout *layout) {
    for (size_t id = 0; id < layout->num_tensors; id++)
        if (gs_dtype_size(layout->tensors[id].dtype) == 2)
            return true;
    return false;
}

static double tolerance_of(const cli_case *self) {
    /* The norm is that of the stored means, so their rounding reaches every clipped tensor. */
    bool coarse_norm =
        self->method->outcome == CLI_CLIPPED && has_16_bit_tensor(self->work->layout);
    /* Each of two roundings is within 1/126 of the largest value, which is 8 times the least. */
    if (self->config.wire == GRADSYNC_WIRE_INT8)
        return 0.14;
    if (coarse_norm || self->config.wire == GRADSYNC_WIRE_BF16 ||
        self->config.wire == GRADSYNC_WIRE_F16)
        return 0x1p-7;
    if (self->config.wire == GRADSYNC_WIRE_LOW_RANK)
        return 1e-3;
    /* The norm is summed in F32, and a factor such as 1/3 is rounded to it. */
    return self->method->outcome == CLI_CLIPPED ? 1e-5 : 0x1p-22;
}

/* Returns what the tensors should hold afterwards. With defer_scale they hold the plain sum, and
 * check_result() checks the factor. */
static cli_values expected_values(const cli_case *self) {
    cli_values values = self->result;
    if (self->reducer && self->config.defer_scale && values.rank == CLI_ALL_RANKS) {
        values.op = GRADSYNC_SUM;
        values.factor = 1;
    }
    return values;
}

gradsync_status cli_case_prepare(cli_case *self, cli_workload *work,
                                 const gradsync_reducer_config *config) {
    cli_outcome outcome = self->method->outcome;
    if (self->is_allocated) {
        GS_TRY(cli_workload_need_allocated(work));
        work = work->allocated;
    }
    self->work = work;
    self->config = *config;
    self->result = work->values;
    if (outcome != CLI_HALVED && outcome != CLI_UNCHANGED)
        self->result.rank = CLI_ALL_RANKS;
    self->result.op = outcome == CLI_SUMMED ? GRADSYNC_SUM : GRADSYNC_AVERAGE;
    if (outcome == CLI_CLIPPED)
        self->config.clip_norm = workload_norm(work, &self->result) / 2;
    self->result.factor = outcome == CLI_CLIPPED || outcome == CLI_HALVED ? 0.5 : 1;
    if (self->method->prepare)
        GS_TRY(self->method->prepare(self));
    self->result.tolerance = tolerance_of(self);
    if (self->method->has_reducer)
        GS_TRY(create_reducer(self));
    cli_values expected = expected_values(self);
    return cli_patterns_create(work, &expected, &self->expected);
}

void cli_case_destroy(cli_case *self) {
    gradsync_reducer_destroy(self->reducer);
    cli_patterns_destroy(&self->expected);
}

static gradsync_status run(void *context, int repetition) {
    cli_case *self = context;
    (void)repetition;
    return self->method->run(self);
}

/* A wrong `apply`, `norm` or `scale` in the step's result counts as one wrong element. */
static gradsync_status check_result(const cli_case *self, size_t *wrong) {
    gradsync_result result = {.struct_size = sizeof result};
    GS_TRY(gradsync_reducer_result(self->reducer, &result));
    double scale = self->config.defer_scale ? self->result.factor / self->work->member->ranks : 1;
    double norm = 2 * self->config.clip_norm, tolerance = self->result.tolerance;
    *wrong += !result.apply || !(fabs(result.scale - scale) <= tolerance * scale) ||
              (norm > 0 && !(fabs(result.norm - norm) <= (tolerance + 0x1p-8) * norm));
    return GRADSYNC_OK;
}

static gradsync_status count_wrong(void *context, size_t *wrong) {
    cli_case *self = context;
    bool exchanged = self->reducer && self->method->outcome != CLI_UNCHANGED;
    if (self->method->after)
        GS_TRY(self->method->after(self));
    for (size_t id = 0; id < self->work->layout->num_tensors; id++) {
        size_t offset = 0, count = self->work->layout->tensors[id].count;
        if (exchanged && self->config.sharded)
            GS_TRY(gradsync_reducer_shard(self->reducer, id, &offset, &count));
        *wrong += workload_count_wrong(self->work, &self->expected, id, offset, count);
    }
    return exchanged ? check_result(self, wrong) : GRADSYNC_OK;
}

gradsync_status cli_case_measure(cli_case *self, int repetitions, cli_sample *sample) {
    workload_write_all(self->work);
    if (self->method->before)
        GS_TRY(self->method->before(self));
    return cli_measure(self->work->member, &(cli_task){run, count_wrong, self}, repetitions,
                       sample);
}
