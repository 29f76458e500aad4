#include "option_table.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A combination takes at most one row of each axis. With none, the axis has its default. */
typedef enum option_axis {
    NORM,
    OP,
    DEFER_SCALE,
    ORDERED,
    SHARDED,
    HOLD_UPDATES,
    WIRE
} option_axis;

typedef struct option_row {
    const char *name;
    option_axis axis;
    unsigned excluded_axes; /* these must keep their defaults */
    gradsync_reducer_config config;
} option_row;

#define AXIS(axis) (1U << (axis))

static const option_row rows[] = {
    {"measure_norm", NORM, .config = {.measure_norm = true}},
    {"clip_norm", NORM, .config = {.clip_norm = 0.75}},
    {"op=sum", OP, .config = {.op = GRADSYNC_SUM}},
    {"defer_scale", DEFER_SCALE, .config = {.defer_scale = true}},
    {"ordered", ORDERED, .config = {.ordered = true}},
    {"sharded", SHARDED, .config = {.sharded = true}},
    {"separate_shards", SHARDED, .config = {.sharded = true, .separate_shards = true}},
    {"hold_updates", HOLD_UPDATES, .config = {.hold_updates = true}},
    {"wire=f32", WIRE, .config = {.wire = GRADSYNC_WIRE_F32}},
    {"wire=bf16", WIRE, .config = {.wire = GRADSYNC_WIRE_BF16}},
    {"wire=f16", WIRE, .config = {.wire = GRADSYNC_WIRE_F16}},
    {"wire=int8", WIRE, .config = {.wire = GRADSYNC_WIRE_INT8}},
    {"wire=low_rank", WIRE, .config = {.wire = GRADSYNC_WIRE_LOW_RANK},
     .excluded_axes =
         AXIS(OP) | AXIS(DEFER_SCALE) | AXIS(ORDERED) | AXIS(SHARDED) | AXIS(HOLD_UPDATES)},
};

enum {
    NUM_ROWS = sizeof rows / sizeof *rows
};

static option_list accepted, refused;

/* Zero is every field's default, so rows of different axes combine byte by byte. */
static void add_row(option_combination *to, const option_row *row) {
    for (size_t i = 0; i < sizeof to->config; i++)
        ((unsigned char *)&to->config)[i] |= ((const unsigned char *)&row->config)[i];
    size_t length = strlen(to->name);
    snprintf(to->name + length, sizeof to->name - length, "%s%s", length ? " " : "", row->name);
}

static void append(option_list *list, const option_combination *combination) {
    option_combination *grown = realloc((void *)list->at, (list->count + 1) * sizeof *grown);
    if (!grown)
        abort();
    grown[list->count] = *combination;
    *list = (option_list){grown, list->count + 1};
}

/* The one refusal that takes three rows. */
static bool holds_shards_on_f16(const gradsync_reducer_config *config) {
    return config->separate_shards && config->hold_updates && config->wire == GRADSYNC_WIRE_F16;
}

static void list_combinations(void) {
    for (unsigned chosen = 0; chosen < 1U << NUM_ROWS; chosen++) {
        option_combination combination = {.config.struct_size = sizeof combination.config};
        unsigned axes = 0, repeated_axes = 0, excluded_axes = 0;
        for (unsigned i = 0; i < NUM_ROWS; i++) {
            if (!(chosen >> i & 1))
                continue;
            repeated_axes |= axes & AXIS(rows[i].axis);
            axes |= AXIS(rows[i].axis);
            excluded_axes |= rows[i].excluded_axes;
            add_row(&combination, &rows[i]);
        }
        if (!repeated_axes)
            append(axes & excluded_axes || holds_shards_on_f16(&combination.config) ? &refused
                                                                                    : &accepted,
                   &combination);
    }
}

static pthread_once_t listed = PTHREAD_ONCE_INIT;

option_list accepted_options(void) {
    pthread_once(&listed, list_combinations);
    return accepted;
}

option_list refused_options(void) {
    pthread_once(&listed, list_combinations);
    return refused;
}
