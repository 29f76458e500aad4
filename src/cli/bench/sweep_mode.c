/* `gradsync bench` on one collective, over a range of sizes. */
#include "cli/bench/bench.h"

#include "base/portable.h"

enum {
    BATCH_BYTES = 256 << 20
};

typedef struct sweep {
    bench *bench;
    gradsync_dtype dtype;
    cli_pattern input, expected;
    char *buffers;
    size_t capacity;
    size_t part, count, stride; /* elements of one rank's part and of all; bytes between buffers */
    int calls;                  /* in the batch under way */
} sweep;

static bool has_parts(const sweep *self) {
    return self->bench->collective == BENCH_REDUCE_SCATTER ||
           self->bench->collective == BENCH_ALL_GATHER;
}

static bool reduces(const sweep *self) {
    return self->bench->collective <= BENCH_REDUCE_SCATTER;
}

static size_t own_part(const sweep *self) {
    return has_parts(self) ? (size_t)self->bench->member.rank * self->part : 0;
}

static char *element(const sweep *self, int call, size_t index) {
    return self->buffers + (size_t)call * self->stride + index * gs_dtype_size(self->dtype);
}

static gradsync_status call_once(void *context, int call) {
    const sweep *self = context;
    const bench *options = self->bench;
    gradsync_group *group = options->member.group;
    gradsync_stream stream = options->member.stream;
    char *data = element(self, call, 0);
    switch (options->collective) {
    case BENCH_ALL_REDUCE:
        return gradsync_all_reduce(group, data, self->part, self->dtype, options->op, stream);
    case BENCH_REDUCE_SCATTER:
        return gradsync_reduce_scatter(group, data, self->part, self->dtype, options->op, stream);
    case BENCH_ALL_GATHER:
        return gradsync_all_gather(group, data, self->part, self->dtype, stream);
    default:
        return gradsync_broadcast(group, data, self->part, self->dtype, options->root, stream);
    }
}

static void write_input(const sweep *self, int call) {
    const cli_member *member = &self->bench->member;
    if (reduces(self)) {
        cli_pattern_write(&self->input, (size_t)call, self->count, element(self, call, 0));
        return;
    }
    member->memory->clear(element(self, call, 0), self->stride);
    if (has_parts(self) || member->rank == self->bench->root)
        cli_pattern_write(&self->input, (size_t)call + own_part(self), self->part,
                          element(self, call, own_part(self)));
}

static gradsync_status count_wrong(void *context, size_t *wrong) {
    sweep *self = context;
    size_t first = reduces(self) ? own_part(self) : 0;
    size_t count = reduces(self) ? self->part : self->count;
    for (int call = 0; call < self->calls; call++)
        *wrong += cli_pattern_count_wrong(&self->expected, (size_t)call + first, count,
                                          element(self, call, first));
    return GRADSYNC_OK;
}

/* Leaves the mean time of the calls in `total`, and adds to its wrong elements. */
static gradsync_status measure_calls(sweep *self, int calls, cli_sample *total) {
    double seconds = 0;
    for (int done = 0; done < calls; done += self->calls) {
        self->calls =
            (int)gs_min((uint64_t)(calls - done), self->capacity / gs_max(self->stride, 1));
        for (int call = 0; call < self->calls; call++)
            write_input(self, call);
        double wrong = total->wrong;
        GS_TRY(cli_measure(&self->bench->member, &(cli_task){call_once, count_wrong, self},
                           self->calls, total));
        total->wrong += wrong;
        seconds += total->seconds * self->calls;
    }
    total->seconds = calls ? seconds / calls : 0;
    return GRADSYNC_OK;
}

/* Returns the share of the bytes that crosses each link, as nccl-tests' PERFORMANCE.md derives it.
 */
static double bus_factor(const sweep *self) {
    double others = 1 - 1.0 / self->bench->member.ranks;
    return has_parts(self) ? others : reduces(self) ? 2 * others : 1;
}

/* Returns the bus bandwidth. */
static double report_size(const sweep *self, const cli_sample *sample) {
    static const char *const types[GS_FLOAT_DTYPES] = {"float", "half", "bfloat16", "double"};
    static const char *const ops[] = {"avg", "sum", "min", "max"};
    static const cli_column columns[] = {{"size", "size", "(B)", 11, 0},
                                         {"count", "count", "(elements)", 12, 0},
                                         {"type", "type", "", 8, 0},
                                         {"redop", "redop", "", 6, 0},
                                         {"root", "root", "", 5, 0},
                                         {"time_us", "time", "(us)", 10, 2},
                                         {"algbw_gb_s", "algbw", "(GB/s)", 7, 2},
                                         {"busbw_gb_s", "busbw", "(GB/s)", 7, 2}};
    bench *options = self->bench;
    double bytes = (double)(self->count * gs_dtype_size(self->dtype));
    double algbw = 1e-9 * bytes / sample->seconds;
    cli_cell cells[BENCH_MAX_CELLS] = {
        {&columns[0], .number = bytes},
        {&columns[1], .number = (double)self->part},
        {&columns[2], .text = types[self->dtype]},
        {&columns[3], .text = reduces(self) ? ops[options->op] : "none"},
        {&columns[4], .number = options->collective == BENCH_BROADCAST ? options->root : -1},
        {&columns[5], .number = 1e6 * sample->seconds},
        {&columns[6], .number = algbw},
        {&columns[7], .number = algbw * bus_factor(self)}};
    bench_report_row(options, cells, 8, 3, sample);
    return algbw * bus_factor(self);
}

static size_t stride_for(size_t bytes) {
    return gs_round_up(bytes, CLI_ALIGNMENT);
}

static size_t next_size(const bench *options, size_t bytes) {
    size_t next, factor = options->step_factor ? (size_t)options->step_factor : 2;
    if (options->step_bytes && !options->step_factor)
        return bytes + options->step_bytes;
    return __builtin_mul_overflow(bytes, factor, &next) ? SIZE_MAX : next;
}

static gradsync_status measure_sizes(sweep *self) {
    bench *options = self->bench;
    size_t parts = has_parts(self) ? (size_t)options->member.ranks : 1;
    double bus_sum = 0, sizes = 0;
    for (size_t bytes = options->min_bytes; bytes <= options->max_bytes;
         bytes = next_size(options, bytes)) {
        cli_report_progress(&options->report, "%zu bytes", bytes);
        self->part = bytes / gs_dtype_size(self->dtype) / parts;
        self->count = self->part * parts;
        self->stride = stride_for(bytes);
        cli_sample sample = {0};
        GS_TRY(measure_calls(self, options->warmups, &sample));
        GS_TRY(measure_calls(self, options->iterations, &sample));
        bus_sum += report_size(self, &sample);
        sizes++;
    }
    if (!options->member.read_count)
        cli_report_comment(&options->report, "Avg bus bandwidth : %.3f", bus_sum / sizes);
    return GRADSYNC_OK;
}

static gradsync_status prepare(sweep *self) {
    const bench *options = self->bench;
    const cli_member *member = &options->member;
    cli_values input = {.rank = 0, .ranks = 1}, expected = input;
    if (reduces(self)) {
        input = (cli_values){.rank = member->rank, .ranks = member->ranks};
        expected = (cli_values){.rank = CLI_ALL_RANKS, .ranks = member->ranks, .op = options->op};
    }
    GS_TRY(cli_pattern_create(member->memory, self->dtype, &input, &self->input));
    GS_TRY(cli_pattern_create(member->memory, self->dtype, &expected, &self->expected));
    size_t largest = stride_for(options->max_bytes);
    size_t calls = gs_max((uint64_t)options->iterations, (uint64_t)options->warmups);
    self->capacity = largest * gs_max(1, gs_min(calls, BATCH_BYTES / largest));
    if (options->allocated)
        return gradsync_allocate(member->group, self->capacity, (void **)&self->buffers);
    return cli_member_allocate(member, self->capacity, &self->buffers);
}

gradsync_status bench_sweep(bench *options) {
    static const char *const names[] = {"all_reduce", "reduce_scatter", "all_gather", "broadcast"};
    if (options->min_bytes == 0)
        options->min_bytes = gs_min(8, options->max_bytes);
    options->max_bytes = gs_max(options->min_bytes, options->max_bytes);
    cli_report_comment(&options->report, "%s in place%s; %d iterations after %d to warm up",
                       names[options->collective],
                       options->allocated ? ", in allocated memory" : "", options->iterations,
                       options->warmups);
    cli_report_text(&options->report, "collective", names[options->collective]);
    cli_report_number(&options->report, "iterations", options->iterations);
    sweep self = {.bench = options, .dtype = options->reducer_options.dtype};
    gradsync_status status = prepare(&self);
    if (status == GRADSYNC_OK)
        status = measure_sizes(&self);
    if (options->allocated)
        gradsync_free(options->member.group, self.buffers);
    else
        options->member.memory->release(self.buffers);
    cli_pattern_destroy(&self.input);
    cli_pattern_destroy(&self.expected);
    return status;
}
