/* `gradsync bench` on a layout: whole steps. */
#include "cli/bench/bench.h"

#include "cli/common/common.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct series {
    double *seconds, *host_seconds; /* by iteration */
    cli_sample summary;
} series;

static gradsync_status run_interleaved(bench *self, series *all) {
    int rounds = self->warmups + self->iterations;
    for (int round = 0; round < rounds; round++) {
        for (size_t turn = 0; turn < self->num_cases; turn++) {
            size_t i = (turn + (size_t)round) % self->num_cases;
            cli_report_progress(&self->report, "round %d of %d: %s", round + 1, rounds,
                                self->cases[i].name);
            cli_sample sample;
            GS_TRY(cli_case_measure(&self->cases[i], 1, &sample));
            sample.wrong += all[i].summary.wrong;
            all[i].summary = sample;
            if (round < self->warmups)
                continue;
            all[i].seconds[round - self->warmups] = sample.seconds;
            all[i].host_seconds[round - self->warmups] = sample.host_seconds;
        }
    }
    return GRADSYNC_OK;
}

static void report_case(bench *self, size_t i, const series *times, double backward_s) {
    static const cli_column columns[] = {{"case", "case", "", -18, 0},
                                         {"median_ms", "median", "(ms)", 10, 3},
                                         {"fastest_ms", "fastest", "(ms)", 10, 3},
                                         {"exposed_ms", "exposed", "(ms)", 10, 3},
                                         {"algbw_gb_s", "algbw", "(GB/s)", 8, 2},
                                         {"host_ms", "in calls", "(ms)", 10, 3},
                                         {"host_ns_per_tensor", "per tensor", "(ns)", 11, 0}};
    const cli_method *method = self->cases[i].method;
    const cli_sample *median = &times->summary;
    double exposed_s = median->seconds - (method->has_backward ? backward_s : 0);
    double bytes = (double)cli_layout_bytes(&self->layout);
    cli_cell cells[BENCH_MAX_CELLS] = {
        {&columns[0], .text = self->cases[i].name},
        {&columns[1], .number = 1e3 * median->seconds},
        {&columns[2], .number = 1e3 * times->seconds[0]},
        {&columns[3], .number = method->outcome == CLI_UNCHANGED ? NAN : 1e3 * exposed_s},
        {&columns[4], .number = method->has_backward ? NAN : 1e-9 * bytes / median->seconds},
        {&columns[5], .number = 1e3 * median->host_seconds},
        {&columns[6], .number = 1e9 * median->host_seconds / (double)self->layout.num_tensors}};
    bench_report_row(self, cells, 7, 6, median);
}

static void report_cases(bench *self, series *all) {
    double backward_s = NAN;
    for (size_t i = 0; i < self->num_cases; i++) {
        all[i].summary.seconds = cli_median(all[i].seconds, (size_t)self->iterations);
        all[i].summary.host_seconds = cli_median(all[i].host_seconds, (size_t)self->iterations);
        if (strcmp(self->cases[i].name, "backward") == 0)
            backward_s = all[i].summary.seconds;
    }
    for (size_t i = 0; i < self->num_cases; i++)
        report_case(self, i, &all[i], backward_s);
}

static void describe_layout(bench *self) {
    const cli_layout *layout = &self->layout;
    double bytes = (double)cli_layout_bytes(layout);
    cli_report_comment(&self->report,
                       "%s: %zu tensors, %.1f MiB; %d iterations after %d to warm up", layout->name,
                       layout->num_tensors, bytes / 0x1p20, self->iterations, self->warmups);
    if (!self->member.read_count)
        cli_report_comment(&self->report, "'exposed' is what backward did not hide. 'in calls' is "
                                          "host time until the calls returned.");
    cli_report_text(&self->report, "layout", layout->name);
    cli_report_number(&self->report, "tensors", (double)layout->num_tensors);
    cli_report_number(&self->report, "bytes", bytes);
    cli_report_number(&self->report, "iterations", self->iterations);
}

static gradsync_status prepare(bench *self, cli_workload *work) {
    const gradsync_reducer_config *config = &self->reducer_options.config;
    GS_TRY(cli_workload_create(&self->member, &self->layout, config->wire == GRADSYNC_WIRE_LOW_RANK,
                               work));
    if (self->backward_passes)
        work->backward_passes = self->backward_passes;
    /* The plain cases come first, since on GPUs nothing of theirs may be registered. */
    for (int allocated = 0; allocated <= 1; allocated++)
        for (cli_case *each = self->cases; each < self->cases + self->num_cases; each++) {
            if (each->is_allocated != allocated)
                continue;
            cli_report_progress(&self->report, "preparing %s", each->name);
            gradsync_status status = cli_case_prepare(each, work, config);
            if (status != GRADSYNC_OK)
                return gs_error(status, "case '%s': %s", each->name, gradsync_last_error());
        }
    return GRADSYNC_OK;
}

gradsync_status bench_layout(bench *self) {
    describe_layout(self);
    size_t iterations = (size_t)self->iterations;
    double *times = cli_allocate(2 * self->num_cases * iterations, sizeof *times);
    series *all = cli_allocate(self->num_cases, sizeof *all);
    for (size_t i = 0; i < self->num_cases; i++) {
        all[i].seconds = times + 2 * i * iterations;
        all[i].host_seconds = all[i].seconds + iterations;
    }
    cli_workload work;
    gradsync_status status = prepare(self, &work);
    if (status == GRADSYNC_OK)
        status = run_interleaved(self, all);
    if (status == GRADSYNC_OK)
        report_cases(self, all);
    for (size_t i = 0; i < self->num_cases; i++)
        cli_case_destroy(&self->cases[i]);
    cli_workload_destroy(&work);
    free(all);
    free(times);
    return status;
}
