/* The options of a layout and its reducer, which `plan` and `bench` share. */
#include "cli/layout/layout.h"

#include "cli/common/common.h"
#include "rules/layout.h"

#include <stdlib.h>
#include <string.h>

const cli_option *cli_reducer_options_table(cli_reducer_options *self) {
    gradsync_reducer_config *config = &self->config;
    const cli_option options[] = {
        {'d', "dtype", "TYPE", "f32, f16, bf16 or f64 (default: the layout's own, else f32)",
         .text = &self->dtype_name},
        {0, "bucket-bytes", "SIZE", "the most that a bucket holds, such as 25M",
         .bytes = &config->bucket_bytes},
        {0, "in-place-bytes", "SIZE", "tensors this large skip flattening; max flattens all",
         .bytes = &config->in_place_bytes},
        {0, "wire", "auto|f32|bf16|f16|low-rank|int8", "what is sent (default auto)",
         .choice = &self->wire},
        {0, "low-rank", "R", "send matrices at this rank; implies --wire low-rank",
         .integer = &self->low_rank, .min = 1, .max = GS_MAX_LOW_RANK},
        {0, "ordered", NULL, "add in rank order, for reproducible bits", .flag = &config->ordered},
        {0, "sharded", NULL, "give each rank only its shard", .flag = &config->sharded},
        {0, "defer-scale", NULL, "leave the plain sum", .flag = &config->defer_scale},
        {0}};
    static cli_option kept[sizeof options / sizeof *options];
    return memcpy(kept, options, sizeof options);
}

void cli_reducer_options_resolve(cli_reducer_options *self) {
    cli_tensor typed = {0};
    if (self->dtype_name && !cli_parse_dtype(self->dtype_name, &typed))
        exit(cli_fail(CLI_USAGE, "%s", gradsync_last_error()));
    if (self->low_rank && self->wire != GRADSYNC_WIRE_AUTO && self->wire != GRADSYNC_WIRE_LOW_RANK)
        exit(cli_fail(CLI_USAGE, "--low-rank goes only with --wire low-rank"));
    self->dtype = typed.dtype;
    self->config.struct_size = sizeof self->config;
    self->config.wire = self->low_rank ? GRADSYNC_WIRE_LOW_RANK : self->wire;
    self->config.low_rank = (uint32_t)self->low_rank;
}

void cli_reducer_options_load_layout(const cli_reducer_options *self, const char *source,
                                     cli_layout *layout) {
    if (!cli_layout_load(source, layout))
        exit(cli_fail(CLI_USAGE, "%s", gradsync_last_error()));
    if (*layout->ignored_columns)
        cli_say("%s: ignoring %s; the known columns are name, shape, ready and dtype", layout->name,
                layout->ignored_columns);
    if (layout->has_quantised && !self->dtype_name)
        cli_say(
            "%s: counting its tensors of 8 bits or fewer as BF16, which their gradients usually "
            "are; --dtype chooses another type",
            layout->name);
    if (layout->is_part)
        cli_say("%s: this is only one of a model's several files; for the whole model, give the "
                "index that lists them",
                layout->name);
    for (size_t i = 0; self->dtype_name && i < layout->num_tensors; i++)
        layout->tensors[i].dtype = self->dtype;
}
