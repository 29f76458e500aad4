/* Trains a small language model with each way of sending less, and prints bytes and held-out loss.
 *
 *     gradsync run -n 4 -- language_model TEXT_FILE [STEPS]
 */
#include "../common.h"
#include "perceptron.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SEEDS = 3,
    SAMPLES_PER_RANK = 16, /* in one step */
    DEFAULT_STEPS = 10000,
    MAX_SYMBOLS = 1 << 24,
    /* The text is cut into passages of this length, and every tenth is held out. */
    PASSAGE = 1000
};

#define DILOCO .outer_rate = 0.7, .outer_momentum = 0.9

static const struct method {
    const char *name;
    gradsync_reducer_config config;
} methods[] = {
    {"plain", {.sync_every = 1}},
    {"8-bit wire", {.sync_every = 1, .wire = GRADSYNC_WIRE_INT8}},
    {"local SGD, H = 100", {.sync_every = 100}},
    {"DiLoCo, H = 100", {DILOCO, .sync_every = 100}},
    {"DiLoCo, H = 50, BF16", {DILOCO, .sync_every = 50, .wire = GRADSYNC_WIRE_BF16}},
    {"the same, tuned",
     {.outer_rate = 0.6, .outer_momentum = 0.7, .sync_every = 50, .wire = GRADSYNC_WIRE_BF16}},
    {"the same, with the 8-bit wire",
     {.outer_rate = 0.6, .outer_momentum = 0.7, .sync_every = 50, .wire = GRADSYNC_WIRE_INT8}},
    {"low rank, rank 4", {.wire = GRADSYNC_WIRE_LOW_RANK, .sync_every = 1}},
    /* A control: it shows what the other ranks' data is worth. */
    {"no exchange", {.sync_every = UINT64_MAX}},
};

static uint8_t text[MAX_SYMBOLS];
static size_t passages;
static perceptron net;

/* Letters lose their case, and any run of other characters but . , ; : ? becomes one space. */
static void read_text(const char *path) {
    static const char symbols[SYMBOLS + 1] = " abcdefghijklmnopqrstuvwxyz.,;:?";
    FILE *file = fopen(path, "rb");
    if (!file)
        fail(path, strerror(errno));
    size_t length = 1;
    for (int c; length < MAX_SYMBOLS && (c = getc(file)) != EOF;) {
        const char *found = memchr(symbols, tolower(c), SYMBOLS);
        text[length] = found ? (uint8_t)(found - symbols) : 0;
        length += text[length] || text[length - 1];
    }
    fclose(file);
    passages = length / PASSAGE;
    if (passages < 10)
        fail(path, "the text must have at least 10,000 characters");
}

static const uint8_t *draw_sample(uint64_t *random, bool held_out) {
    size_t tenth = next_random(random) % (passages / 10);
    size_t passage = 10 * tenth + (held_out ? 9 : next_random(random) % 9);
    return text + passage * PASSAGE + next_random(random) % (PASSAGE - CONTEXT);
}

static gradsync_reducer *register_tensors(gradsync_group *group, gradsync_reducer_config config,
                                          parameters *of) {
    const struct {
        const char *name;
        void *data;
        size_t rows, columns;
    } tensors[] = {{"output_bias", of->output_bias, 1, SYMBOLS},
                   {"output", of->output, HIDDEN, SYMBOLS},
                   {"hidden_bias", of->hidden_bias, 1, HIDDEN},
                   {"hidden", of->hidden, INPUTS, HIDDEN},
                   {"embedding", of->embedding, SYMBOLS, EMBEDDING}};
    gradsync_reducer *reducer;
    config.struct_size = sizeof config;
    check(gradsync_reducer_create(group, &config, &reducer));
    for (size_t id = 0; id < sizeof tensors / sizeof *tensors; id++) {
        check(gradsync_reducer_add(reducer, tensors[id].name, tensors[id].data,
                                   tensors[id].rows * tensors[id].columns, GRADSYNC_F32));
        check(gradsync_reducer_set_rows(reducer, id, tensors[id].rows));
    }
    check(gradsync_reducer_commit(reducer));
    return reducer;
}

/* Returns the bytes that this rank exchanged. */
static double train(gradsync_group *group, const struct method *how, uint64_t seed, long steps) {
    bool local = how->config.sync_every > 1; /* it exchanges weights, and not gradients */
    uint64_t random = 1000 * seed + (uint64_t)gradsync_rank(group);
    perceptron_init(&net, seed);
    gradsync_reducer *reducer =
        register_tensors(group, how->config, local ? &net.weights : &net.gradients);
    if (local)
        check(gradsync_reducer_broadcast(reducer, 0, NULL));
    for (long step = 0; step < steps; step++) {
        for (int sample = 0; sample < SAMPLES_PER_RANK; sample++)
            perceptron_learn(&net, draw_sample(&random, false), 1.0F / SAMPLES_PER_RANK);
        if (!local)
            check(gradsync_reducer_finish(reducer, NULL));
        perceptron_update(&net, 5e-3F * (1 - (float)step / (float)steps));
        if (local)
            check(gradsync_reducer_finish(reducer, NULL));
    }
    gradsync_stats stats = {.struct_size = sizeof stats};
    check(gradsync_reducer_stats(reducer, &stats));
    gradsync_reducer_destroy(reducer);
    return (double)stats.payload_bytes;
}

/* The ranks share out the same samples in every run. */
static double held_out_loss(gradsync_group *group, long samples) {
    uint64_t random = 0;
    double loss = 0;
    for (long i = 0; i < samples; i++) {
        const uint8_t *sample = draw_sample(&random, true);
        if (i % gradsync_num_workers(group) == gradsync_rank(group))
            loss += perceptron_learn(&net, sample, 0) / (double)samples;
    }
    check(gradsync_all_reduce_scalars(group, &loss, 1, GRADSYNC_SUM));
    return loss;
}

int main(int argc, char **argv) {
    char *end = "";
    long steps = argc == 3 ? strtol(argv[2], &end, 10) : DEFAULT_STEPS;
    if (argc < 2 || argc > 3 || *end || steps <= 0 || steps % 100 != 0)
        fail("usage", "language_model TEXT_FILE [STEPS, a multiple of 100]");
    read_text(argv[1]);
    gradsync_group *group = join_job(true);
    if (!gradsync_is_distributed(group))
        fail("language_model", "one rank exchanges nothing: start it with `gradsync run -n 4`");
    bool prints = gradsync_rank(group) == 0;
    if (prints)
        printf(
            "\n| Method | Bytes exchanged | Of plain | Mean loss | Above plain | Over %d seeds |\n"
            "|---|--:|--:|--:|--:|--:|\n",
            SEEDS);
    double plain_bytes = 0, plain_loss = 0;
    for (size_t i = 0; i < sizeof methods / sizeof *methods; i++) {
        double bytes = 0, mean = 0, lowest = INFINITY, highest = 0;
        for (uint64_t seed = 1; seed <= SEEDS; seed++) {
            bytes = train(group, &methods[i], seed, steps);
            double loss = held_out_loss(group, 2 * steps);
            mean += loss / SEEDS;
            lowest = fmin(lowest, loss);
            highest = fmax(highest, loss);
        }
        plain_bytes = i == 0 ? bytes : plain_bytes;
        plain_loss = i == 0 ? mean : plain_loss;
        if (prints)
            printf("| %s | %.0f | %.1f%% | %.4f | %.1f%% | %.4f to %.4f |\n", methods[i].name,
                   bytes, 100 * bytes / plain_bytes, mean, 100 * (mean / plain_loss - 1), lowest,
                   highest);
    }
    gradsync_group_destroy(group);
    return 0;
}
