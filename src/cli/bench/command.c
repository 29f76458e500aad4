/* `gradsync bench`: its options, and what both of its modes print. */
#include "cli/bench/bench.h"
#include "cli/common/common.h"
#include "cli/measure/measure.h"

#include <stdlib.h>
#include <string.h>

/* ---- Rows ------------------------------------------------------------------------------------ */

void bench_report_row(bench *self, cli_cell *cells, size_t count, size_t timings,
                      const cli_sample *sample) {
    static const cli_column wrong = {"wrong", "#wrong", "", 7, 0};
    static const cli_column counts[CLI_COUNTS] = {
        [CLI_LAUNCHES] = {"launches", "kernels", "", 7, 0},
        [CLI_NCCL_LAUNCHES] = {"nccl_launches", "NCCL", "", 5, 0},
        [CLI_COPIES] = {"copies", "copies", "", 6, 0},
        [CLI_ALLOCATIONS] = {"allocations", "allocs", "", 6, 0},
        [CLI_NCCL_BYTES] = {"nccl_bytes", "to NCCL", "(B)", 11, 0},
        [CLI_KERNEL_BYTES] = {"kernel_bytes", "kernels moved", "(B)", 13, 0},
        [CLI_COALESCED_BYTES] = {"coalesced_bytes", "16 B coalesced", "(B)", 14, 0}};
    if (self->member.read_count) {
        count -= timings;
        for (int i = 0; i < CLI_COUNTS; i++)
            cells[count++] = (cli_cell){&counts[i], sample->counts[i], NULL};
    }
    cells[count++] = (cli_cell){&wrong, sample->wrong, NULL};
    cli_report_row(&self->report, cells, count);
    self->wrong += sample->wrong;
}

/* ---- The command ----------------------------------------------------------------------------- */

static void describe_job(bench *self, bool passthrough) {
    const cli_member *member = &self->member;
    cli_report *report = &self->report;
    cli_report_comment(report, "gradsync %s, %d rank%s, %s memory", gradsync_version(),
                       member->ranks, member->ranks == 1 ? "" : "s", member->memory->name);
    cli_report_number(report, "ranks", member->ranks);
    cli_report_text(report, "memory", member->memory->name);
    cli_report_text(report, "figures", member->read_count ? "gpusim counts" : "timings");
    if (member->read_count) {
        cli_report_comment(report, "This is gpusim, not a GPU: it has no timings. These are rank "
                                   "0's counts for one iteration.");
    } else if (member->memory != &cli_host_memory) {
        cli_gpu_facts facts;
        cli_gpu_describe(gradsync_device(member->group), &facts);
        cli_report_comment(report, "GPU %s, driver %s, NCCL %s", facts.gpu, facts.driver,
                           facts.nccl);
        cli_report_text(report, "gpu", facts.gpu);
        cli_report_text(report, "driver", facts.driver);
        cli_report_text(report, "nccl", facts.nccl);
    }
    if (member->ranks == 1 && passthrough)
        cli_report_comment(report, "One rank is a passthrough. For real work, start this with "
                                   "'gradsync run -n N', or give --no-passthrough.");
}

static gradsync_status run_bench(bench *self, int memory, bool no_passthrough, const char *json) {
    GS_TRY(cli_member_open(memory, (gradsync_group_config){.no_passthrough = no_passthrough},
                           &self->member));
    if (self->member.rank == 0)
        GS_TRY(cli_report_open(json, &self->report));
    /* Counts are the same every time, and gpusim is slow. */
    bool simulated = self->member.read_count, sweep = self->layout.num_tensors == 0;
    if (self->iterations == 0)
        self->iterations = simulated ? 1 : 20;
    if (self->warmups < 0)
        self->warmups = simulated ? 0 : sweep ? 5 : 2;
    if (self->max_bytes == 0)
        self->max_bytes = simulated ? 1 << 20 : 128 << 20;
    if (self->member.ranks == 1)
        self->num_cases -= self->cases_for_several_ranks;
    describe_job(self, !no_passthrough);
    GS_TRY(sweep ? bench_sweep(self) : bench_layout(self));
    cli_report_comment(&self->report, "Wrong elements    : %.0f %s", self->wrong,
                       self->wrong == 0 ? "OK" : "FAILED");
    cli_report_number(&self->report, "wrong", self->wrong);
    return GRADSYNC_OK;
}

static const char *about(void) {
    static char text[4096] =
        "Measures the library and checks every result. Start it like a training job.\n\n"
        "Without LAYOUT it sweeps one collective over sizes, with the flags and columns of\n"
        "nccl-tests. With LAYOUT it times whole steps on a model's gradients: the cases take\n"
        "turns, and each time is the slowest rank's. The default cases are the first five, and on\n"
        "several ranks also allocated-step and allocated-overlap:\n";
    for (const cli_method *method = cli_methods; method->name; method++) {
        size_t length = strlen(text);
        int width = (int)strlen(method->name);
        snprintf(text + length, sizeof text - length, "  %s%-*s%s\n", method->name, 16 - width,
                 method->name[width - 1] == '=' ? "SIZE" : "", method->help);
    }
    size_t length = strlen(text);
    snprintf(text + length, sizeof text - length,
             "With \"" CLI_ALLOCATED
             "\" before its name, a case has its gradients in a second copy, from\n"
             "gradsync_allocate.\n"
             "\nLAYOUT is a file, or one of:\n  %s",
             cli_shipped_names());
    return text;
}

/* The cases keep pointers into `names`. */
static void find_cases(bench *self, char *names) {
    for (char *name; (name = strsep(&names, ","));) {
        self->cases = cli_grow(self->cases, self->num_cases, sizeof *self->cases);
        if (!cli_case_find(cli_methods, name, &self->cases[self->num_cases++]))
            exit(cli_fail(CLI_USAGE, "unknown case '%s'; see 'gradsync bench --help'", name));
    }
}

typedef struct job_options {
    const char *layout, *cases, *json;
    int memory, tensors;
    bool no_passthrough;
} job_options;

static void read_options(int argc, char **argv, bench *self, job_options *job) {
    int checks, gpus;
    const cli_option options[] = {
        {'n', "iters", "N", "timed iterations (default 20)", .integer = &self->iterations, .min = 1,
         .max = 10000000},
        {'w', "warmup_iters", "N", "iterations before those", .integer = &self->warmups,
         .max = 10000000},
        {'J', "json", "FILE", "also write JSON; '-' writes it in place of the table",
         .text = &job->json},
        cli_memory_option(&job->memory),
        {0, "no-passthrough", NULL, "do the whole work even on one rank",
         .flag = &job->no_passthrough},
        {'b', "minbytes", "SIZE", "sweep: the first size (default 8)", .bytes = &self->min_bytes},
        {'e', "maxbytes", "SIZE", "sweep: the last size (default 128M)", .bytes = &self->max_bytes},
        {'f', "stepfactor", "N", "sweep: multiply the size by this (default 2)",
         .integer = &self->step_factor, .min = 2, .max = 1 << 20},
        {'i', "stepbytes", "SIZE", "sweep: add this instead", .bytes = &self->step_bytes},
        {0, "collective", "all_reduce|reduce_scatter|all_gather|broadcast",
         "sweep: the call (default all_reduce)", .choice = &self->collective},
        {'o', "op", "avg|sum|min|max", "sweep: the operator (default sum)", .choice = &self->op},
        {'r', "root", "RANK", "sweep: the root of a broadcast", .integer = &self->root,
         .max = GRADSYNC_MAX_RANKS - 1},
        {0, "allocated", NULL, "sweep: use memory from gradsync_allocate",
         .flag = &self->allocated},
        {'c', "check", "N", "accepted from nccl-tests; every result is checked anyway",
         .integer = &checks, .max = 10000000},
        {'g', "ngpus", "1", "accepted from nccl-tests; each rank has one GPU", .integer = &gpus,
         .min = 1, .max = 1},
        {0, "cases", "A,B", "layout: which cases to run", .text = &job->cases},
        {0, "backward-passes", "N", "layout: lengthen backward by writing each gradient N times",
         .integer = &self->backward_passes, .min = 1, .max = 100000},
        {0, "tensors", "N", "for LAYOUT, take N tensors of 4 elements: the cost per tensor",
         .integer = &job->tensors, .min = 1, .max = GRADSYNC_MAX_TENSORS},
        {0}};
    const cli_syntax syntax = {
        "[LAYOUT]",
        about(),
        "  gradsync run -- gradsync bench -b 8 -e 1G -f 2\n"
        "  gradsync run -n 2 -- gradsync bench resnet50 --json resnet50.json\n"
        "  gradsync run -- gradsync bench gpt2 --cases in-place=1M,in-place=8M,in-place=max\n"
        "  gradsync bench bert --no-passthrough --cases flatten,unflatten,copy",
        options,
        cli_reducer_options_table(&self->reducer_options),
        .max_operands = 1};
    job->layout = cli_parse(&syntax, argc, argv)[0];
    cli_reducer_options_resolve(&self->reducer_options);
}

static int check_mode(const bench *self, const job_options *job) {
    const gradsync_reducer_config *config = &self->reducer_options.config;
    bool has_layout = job->layout || job->tensors;
    bool for_sweep = self->min_bytes || self->max_bytes || self->step_bytes || self->step_factor ||
                     self->collective || self->root || self->allocated || self->op != GRADSYNC_SUM;
    bool for_layout = job->cases || self->backward_passes || config->bucket_bytes ||
                      config->in_place_bytes || config->wire || config->ordered ||
                      config->sharded || config->defer_scale;
    if (job->layout && job->tensors)
        return cli_fail(CLI_USAGE, "give LAYOUT or --tensors, not both");
    if (job->layout && strcmp(job->layout, "-") == 0)
        return cli_fail(CLI_USAGE, "give LAYOUT as a file: only rank 0 gets the standard input");
    if (has_layout && for_sweep)
        return cli_fail(CLI_USAGE, "the sweep's options do not go with a layout");
    if (!has_layout && for_layout)
        return cli_fail(CLI_USAGE, "these options need a layout: a file, or one of %s",
                        cli_shipped_names());
    if (self->max_bytes && self->min_bytes > self->max_bytes)
        return cli_fail(CLI_USAGE, "-b must not be above -e");
    if (self->min_bytes == SIZE_MAX || self->max_bytes == SIZE_MAX || self->step_bytes == SIZE_MAX)
        return cli_fail(CLI_USAGE, "the sweep needs sizes such as 1G, not 'max'");
    return 0;
}

int cli_bench(int argc, char **argv) {
    bench self = {.warmups = -1, .op = GRADSYNC_SUM};
    job_options job = {0};
    read_options(argc, argv, &self, &job);
    if (check_mode(&self, &job) != 0)
        return CLI_USAGE;
    char names[1024];
    snprintf(names, sizeof names, "%s",
             job.cases ? job.cases
             : job.tensors
                 ? "step,clip,ready"
                 : "step,clip,backward,overlap,overlap-clip,allocated-step,allocated-overlap");
    self.cases_for_several_ranks = job.cases || job.tensors ? 0 : 2;
    find_cases(&self, names);
    if (job.layout)
        cli_reducer_options_load_layout(&self.reducer_options, job.layout, &self.layout);
    else if (job.tensors)
        cli_layout_uniform((size_t)job.tensors, 4, self.reducer_options.dtype, &self.layout);
    gradsync_status status = run_bench(&self, job.memory, job.no_passthrough, job.json);
    if (status != GRADSYNC_OK)
        cli_say("%s", gradsync_last_error());
    if (cli_report_close(&self.report) != GRADSYNC_OK)
        status = cli_fail(GRADSYNC_ERR_SYSTEM, "%s", gradsync_last_error());
    if (self.wrong > 0 && self.member.rank == 0)
        cli_say("%.0f elements came out wrong", self.wrong);
    cli_member_close(&self.member);
    cli_layout_free(&self.layout);
    free(self.cases);
    return status == GRADSYNC_OK && self.wrong == 0 ? 0 : CLI_FAILED;
}
