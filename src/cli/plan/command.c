/* `gradsync plan`: draws a plan, or writes it as JSON. */
#include "cli/plan/plan.h"

#include "base/dtype.h"
#include "base/portable.h"
#include "cli/common/common.h"
#include "cli/layout/layout.h"

#include <math.h>
#include <stdlib.h>

enum {
    BAR_WIDTH = 25
};

static const char marks[PLAN_ROUTES] = {'#', '=', '.'};
static const char *const route_names[PLAN_ROUTES] = {"flattened", "in place", "low rank"};

typedef struct size_text {
    char text[24];
} size_text;

static size_text sized(size_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    int unit = bytes ? ilogb((double)bytes) / 10 : 0;
    size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, ldexp((double)bytes, -10 * unit),
             units[unit]);
    return size;
}

static const char *plural(size_t count) {
    return count == 1 ? "" : "s";
}

/* A full bar is `full` bytes; '>' marks one that holds more. */
static void draw_bar(const plan_totals *totals, size_t bytes, size_t full) {
    size_t scale = gs_max(gs_max(bytes, full), 1), so_far = 0, drawn = 0;
    for (int route = 0; route < PLAN_ROUTES; route++) {
        so_far += totals->bytes[route];
        size_t end = gs_max(so_far * BAR_WIDTH / scale, drawn + (totals->bytes[route] > 0));
        for (; drawn < gs_min(end, BAR_WIDTH); drawn++)
            putchar(marks[route]);
    }
    printf("%-*s", BAR_WIDTH + 1 - (int)drawn, bytes > full ? ">" : "");
}

static void draw_bucket(const plan *self, size_t index, bool with_tensors) {
    const gs_bucket *bucket = &self->buckets.buckets[index];
    const plan_totals *totals = &self->by_bucket[index];
    const gs_tensor *tensors = self->layout.tensors;
    printf("%6zu %4s %7zu %10s %9zu  ", index, gs_dtype_name(bucket->dtype), bucket->num_tensors,
           sized(bucket->bytes).text, totals->transfers);
    draw_bar(totals, bucket->bytes, gs_min(self->layout.options.bucket_bytes, self->bytes));
    printf(" %s\n", tensors[bucket->tensors[bucket->num_tensors - 1]].name);
    for (size_t i = 0; with_tensors && i < bucket->num_tensors; i++) {
        size_t id = bucket->tensors[i];
        printf("%30s %10s %-*s %s\n", sized(gs_tensor_bytes(&tensors[id])).text, "", BAR_WIDTH + 1,
               route_names[self->routes[id]], tensors[id].name);
    }
}

static void print_totals(const plan *self) {
    for (int route = 0; route < PLAN_ROUTES; route++)
        if (route != PLAN_LOW_RANK || self->total.tensors[route])
            printf("%c %-10s %10s in %zu tensor%s\n", marks[route], route_names[route],
                   sized(self->total.bytes[route]).text, self->total.tensors[route],
                   plural(self->total.tensors[route]));
    const gs_buffer *buffers = self->buffers.of;
    printf("\nScratch memory: %s per rank, with %s in %zu staging slot%s",
           sized(gs_buffers_bytes(&self->buffers)).text, sized(buffers[GS_BUFFER_SLOTS].bytes).text,
           self->staging.slots, plural(self->staging.slots));
    const gs_buffer *accumulator = &buffers[GS_BUFFER_ACCUMULATOR];
    if (accumulator->bytes)
        printf(" and %s of %s", sized(accumulator->bytes).text, accumulator->purpose);
    printf("\nOn the wire:    %s per exchange (%zu bytes), %.3g%% of the gradients\n",
           sized(self->payload_bytes).text, self->payload_bytes,
           100 * (double)self->payload_bytes / (double)gs_max(self->bytes, 1));
    printf("                in a ring, each rank sends and receives %s\n",
           sized(self->sent_bytes).text);
    printf("Transfers:      %zu for %zu bucket%s; a step makes %zu NCCL group%s\n",
           self->total.transfers, self->buckets.num_buckets, plural(self->buckets.num_buckets),
           self->nccl_groups, plural(self->nccl_groups));
    printf("Kernels:        at most %zu launches per step, besides NCCL's\n", self->max_launches);
    printf("Modelled time:  %.3g ms of transfer at %g GB/s, and %.3g ms of latency\n",
           self->transfer_s * 1e3, PLAN_BYTES_PER_SECOND / 1e9, self->latency_s * 1e3);
}

static void draw(const plan *self, bool with_tensors) {
    int machines = self->machines;
    const gs_layout *layout = &self->layout;
    printf("%s: %zu tensor%s, %s, on %d GPU%s in %d machine%s\n", self->name, layout->num_tensors,
           plural(layout->num_tensors), sized(self->bytes).text, layout->ranks,
           plural((size_t)layout->ranks), machines, plural((size_t)machines));
    size_t in_place = layout->options.in_place_bytes, bucket_bytes = layout->options.bucket_bytes;
    printf("bucket_bytes %s, in_place_bytes %s\n\n",
           bucket_bytes == SIZE_MAX ? "max" : sized(bucket_bytes).text,
           in_place == SIZE_MAX ? "max" : sized(in_place).text);
    printf("bucket type tensors       size transfers  %*s leaves after\n", BAR_WIDTH + 1, "");
    for (size_t index = 0; index < self->buckets.num_buckets; index++)
        draw_bucket(self, index, with_tensors);
    putchar('\n');
    print_totals(self);
    if (layout->ranks == 1)
        puts("This is with no_passthrough. Without it, one rank does nothing at all.");
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static const char *const sharding_names[PLAN_SHARDINGS] = {"nothing", "optimiser", "gradients",
                                                           "weights"};

/* The ways of sharding that the options allow. */
typedef struct memory_table {
    plan_memory rows[PLAN_SHARDINGS];
    int count;
} memory_table;

static void draw_memory(const memory_table *table) {
    puts("\nMemory per GPU with AdamW, besides activations; each row shards more than the last");
    printf("%-18s %10s %10s %10s %10s %10s\n", "sharded", "weights", "gradients", "optimiser",
           "scratch", "total");
    for (int row = 0; row < table->count; row++) {
        const plan_memory *memory = &table->rows[row];
        printf("%-9s ", sharding_names[row]);
        printf(row == PLAN_REPLICATED ? "        " : "(ZeRO-%d)", row);
        printf(" %10s %10s %10s %10s %10s\n", sized(memory->weights).text,
               sized(memory->gradients).text, sized(memory->optimiser).text,
               sized(memory->scratch).text, sized(plan_memory_total(memory)).text);
    }
}

/* ---- Wires ----------------------------------------------------------------------------------- */

static const char *const wire_names[] = {"auto", "f32", "bf16", "f16", "low-rank", "int8"};

typedef struct wire_row {
    const char *name;
    double sent_bytes, exchange_s, exposed_s;
} wire_row;

/* The wires that the options and the tensors allow, if the link is given. */
typedef struct wire_table {
    plan_link link;
    wire_row rows[sizeof wire_names / sizeof *wire_names];
    int count;
} wire_table;

static gradsync_status compare_wires(const cli_layout *layout, const plan *chosen,
                                     gradsync_reducer_config config, wire_table *table) {
    for (config.wire = 0; config.wire < sizeof wire_names / sizeof *wire_names; config.wire++) {
        plan other;
        gradsync_status status =
            plan_create(layout, &config, chosen->layout.ranks, chosen->machines, &other);
        if (status == GRADSYNC_OK)
            table->rows[table->count++] =
                (wire_row){wire_names[config.wire], other.total.sent_bytes,
                           plan_exposed_s(&other, (plan_link){table->link.bytes_per_s, 0}),
                           plan_exposed_s(&other, table->link)};
        plan_destroy(&other);
        if (status != GRADSYNC_ERR_UNSUPPORTED)
            GS_TRY(status);
    }
    return GRADSYNC_OK;
}

static void draw_wires(const wire_table *table) {
    printf("\nA model, not a measurement: each wire at %g Gb/s, beside a backward of %g ms\n",
           table->link.bytes_per_s * 8 / 1e9, table->link.backward_s * 1e3);
    printf("%-9s %14s %13s %13s\n", "wire", "sent per rank", "exchange", "exposed");
    for (const wire_row *row = table->rows; row < table->rows + table->count; row++)
        printf("%-9s %14s %10.1f ms %10.1f ms\n", row->name, sized((size_t)row->sent_bytes).text,
               row->exchange_s * 1e3, row->exposed_s * 1e3);
}

/* ---- JSON ------------------------------------------------------------------------------------ */

#define FIELD(name) (&(const cli_column){.key = (name)})

static void report_buckets(const plan *self, cli_report *report) {
    cli_report_number(report, "num_buckets", (double)self->buckets.num_buckets);
    report->table = "buckets";
    for (size_t index = 0; index < self->buckets.num_buckets; index++) {
        const gs_bucket *bucket = &self->buckets.buckets[index];
        const plan_totals *totals = &self->by_bucket[index];
        const cli_cell cells[] = {
            {FIELD("dtype"), .text = gs_dtype_name(bucket->dtype)},
            {FIELD("tensors"), .number = (double)bucket->num_tensors},
            {FIELD("transfers"), .number = (double)totals->transfers},
            {FIELD("pieces"), .number = (double)totals->transfers},
            {FIELD("flattened_bytes"), .number = (double)totals->bytes[PLAN_FLATTENED]},
            {FIELD("in_place_bytes"), .number = (double)totals->bytes[PLAN_IN_PLACE]},
            {FIELD("low_rank_bytes"), .number = (double)totals->bytes[PLAN_LOW_RANK]}};
        cli_report_row(report, cells, sizeof cells / sizeof *cells);
    }
}

static void report_tensors(const plan *self, cli_report *report) {
    cli_report_number(report, "num_tensors", (double)self->layout.num_tensors);
    report->table = "tensors";
    for (size_t id = 0; id < self->layout.num_tensors; id++) {
        const cli_cell cells[] = {
            {FIELD("name"), .text = self->layout.tensors[id].name},
            {FIELD("count"), .number = (double)self->layout.tensors[id].count},
            {FIELD("bucket"), .number = (double)self->buckets.bucket_of[id]},
            {FIELD("route"), .text = route_names[self->routes[id]]}};
        cli_report_row(report, cells, sizeof cells / sizeof *cells);
    }
}

static void report_memory(const memory_table *table, cli_report *report) {
    cli_report_number(report, "num_shardings", table->count);
    report->table = "memory";
    for (int row = 0; row < table->count; row++) {
        const plan_memory *memory = &table->rows[row];
        const cli_cell cells[] = {
            {FIELD("sharded"), .text = sharding_names[row]},
            {FIELD("weights_bytes"), .number = (double)memory->weights},
            {FIELD("gradients_bytes"), .number = (double)memory->gradients},
            {FIELD("optimiser_bytes"), .number = (double)memory->optimiser},
            {FIELD("reducers_bytes"), .number = (double)memory->scratch},
            {FIELD("total_bytes"), .number = (double)plan_memory_total(memory)}};
        cli_report_row(report, cells, sizeof cells / sizeof *cells);
    }
}

static void report_wires(const wire_table *table, cli_report *report) {
    cli_report_number(report, "num_wires", table->count);
    report->table = "wires";
    for (const wire_row *row = table->rows; row < table->rows + table->count; row++) {
        const cli_cell cells[] = {{FIELD("wire"), .text = row->name},
                                  {FIELD("sent_bytes"), .number = round(row->sent_bytes)},
                                  {FIELD("modelled_exchange_s"), .number = row->exchange_s},
                                  {FIELD("modelled_exposed_s"), .number = row->exposed_s}};
        cli_report_row(report, cells, sizeof cells / sizeof *cells);
    }
}

static void report_plan(const plan *self, cli_report *report) {
    cli_report_text(report, "layout", self->name);
    cli_report_number(report, "ranks", self->layout.ranks);
    cli_report_number(report, "bytes", (double)self->bytes);
    cli_report_number(report, "scratch_bytes", (double)gs_buffers_bytes(&self->buffers));
    cli_report_number(report, "payload_bytes", (double)self->payload_bytes);
    cli_report_number(report, "ring_bytes_per_rank", (double)self->sent_bytes);
    cli_report_number(report, "transfers", (double)self->total.transfers);
    /* Programs may still read the transfers under their first name. */
    cli_report_number(report, "pieces", (double)self->total.transfers);
    cli_report_number(report, "nccl_groups", (double)self->nccl_groups);
    cli_report_number(report, "most_launches", (double)self->max_launches);
    cli_report_number(report, "modelled_transfer_s", self->transfer_s);
    cli_report_number(report, "modelled_latency_s", self->latency_s);
    report_buckets(self, report);
    report_tensors(self, report);
}

typedef struct plan_options {
    const char *layout, *json;
    int ranks, machines;
    bool with_tensors;
    plan_link link;
    cli_reducer_options choices;
} plan_options;

static gradsync_status show(const cli_layout *layout, const plan *self,
                            const plan_options *options) {
    memory_table memory = {0};
    for (; memory.count < PLAN_SHARDINGS; memory.count++) {
        gradsync_status status =
            plan_memory_of(layout, options->choices.config, options->ranks, options->machines,
                           (plan_sharding)memory.count, &memory.rows[memory.count]);
        if (status == GRADSYNC_ERR_UNSUPPORTED)
            break;
        GS_TRY(status);
    }
    wire_table wires = {.link = options->link};
    if (wires.link.bytes_per_s > 0)
        GS_TRY(compare_wires(layout, self, options->choices.config, &wires));
    cli_report report;
    GS_TRY(cli_report_open(options->json, &report));
    if (report.text) {
        draw(self, options->with_tensors);
        draw_memory(&memory);
        if (wires.count > 0)
            draw_wires(&wires);
    }
    report.text = NULL;
    report_plan(self, &report);
    report_memory(&memory, &report);
    if (wires.count > 0)
        report_wires(&wires, &report);
    return cli_report_close(&report);
}

static double read_number(const char *option, const char *text, double least, double most) {
    char *end = NULL;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= least && value <= most))
        exit(cli_fail(CLI_USAGE, "%s needs a number from %g to %g, not '%s'", option, least, most,
                      text));
    return value;
}

static plan_link read_link(const char *gbps, const char *backward_ms) {
    if (!gbps != !backward_ms)
        exit(cli_fail(CLI_USAGE, "--link-gbps and --backward-ms go together"));
    if (!gbps)
        return (plan_link){0, 0};
    double bytes_per_s = read_number("--link-gbps", gbps, 1e-3, 1e6) * 1e9 / 8;
    return (plan_link){bytes_per_s, read_number("--backward-ms", backward_ms, 0, 1e7) / 1e3};
}

static void read_options(int argc, char **argv, plan_options *chosen) {
    const char *gbps = NULL, *backward_ms = NULL;
    const cli_option options[] = {
        {'n', "ranks", "N", "GPUs in the whole job (default 8)", .integer = &chosen->ranks,
         .min = 1, .max = GRADSYNC_MAX_RANKS},
        {0, "nodes", "N", "machines that they are in (default: one for every 8)",
         .integer = &chosen->machines, .min = 1, .max = GRADSYNC_MAX_RANKS},
        {0, "hold-updates", NULL, "accumulate steps in the reducer",
         .flag = &chosen->choices.config.hold_updates},
        {0, "separate-shards", NULL, "keep shards apart, and end a bucket after each layer",
         .flag = &chosen->choices.config.separate_shards},
        {0, "link-gbps", "N", "gigabits a second that a GPU can send; compares the wires",
         .text = &gbps},
        {0, "backward-ms", "N", "how long backward takes, for --link-gbps", .text = &backward_ms},
        {'v', "verbose", NULL, "list each bucket's tensors", .flag = &chosen->with_tensors},
        {'J', "json", "FILE", "also write JSON; '-' writes it in place of the drawing",
         .text = &chosen->json},
        {0}};
    char about[1024];
    snprintf(about, sizeof about,
             "Draws the buckets in which a model's gradients would be sent between GPUs: what is\n"
             "flattened or goes in place, transfers, launches, memory and bytes. Needs no GPU.\n\n"
             "LAYOUT is one of\n  %s\n"
             "or a .safetensors file, or a Hugging Face index or folder,\n"
             "or a file ('-' for standard input) with a header line and a row per tensor:\n"
             "  name,shape,ready\n  fc.weight,10x64,1\n  fc.bias,10,0\n"
             "'ready' is the order in which backward finishes them; without it, the last is first.",
             cli_shipped_names());
    const cli_syntax syntax = {"LAYOUT",
                               about,
                               "  gradsync plan resnet50\n"
                               "  gradsync plan gpt2 -n 64 --wire bf16\n"
                               "  gradsync plan gpt2 -n 4 --link-gbps 10 --backward-ms 300\n"
                               "  gradsync plan model.csv --low-rank 4 --verbose",
                               options,
                               cli_reducer_options_table(&chosen->choices),
                               .max_operands = 1};
    chosen->layout = cli_parse(&syntax, argc, argv)[0];
    cli_reducer_options_resolve(&chosen->choices);
    chosen->link = read_link(gbps, backward_ms);
    if (chosen->machines == 0)
        chosen->machines = (chosen->ranks + 7) / 8;
}

int cli_plan(int argc, char **argv) {
    plan_options options = {.ranks = 8};
    read_options(argc, argv, &options);
    if (!options.layout)
        return cli_fail(CLI_USAGE, "name a layout: a file, or one of %s", cli_shipped_names());
    if (options.machines > options.ranks)
        return cli_fail(CLI_USAGE, "%d ranks cannot fill %d machines", options.ranks,
                        options.machines);
    cli_layout layout;
    cli_reducer_options_load_layout(&options.choices, options.layout, &layout);
    plan self;
    gradsync_status status =
        plan_create(&layout, &options.choices.config, options.ranks, options.machines, &self);
    if (status == GRADSYNC_OK)
        status = show(&layout, &self, &options);
    plan_destroy(&self);
    cli_layout_free(&layout);
    if (status == GRADSYNC_OK)
        return 0;
    return cli_fail(gs_is_failure(status) ? CLI_FAILED : CLI_USAGE, "%s", gradsync_last_error());
}
