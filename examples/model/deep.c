/* A block is two matrices with a row for each hidden unit, one after the other. It adds
 * relu(x U') V to its input x. */
#include "deep.h"

static float *new_floats(const deep_network *net, int count) {
    return net->on->allocate(count * sizeof(float));
}

void deep_create(deep_network *net) {
    if (net->replicas > BATCH)
        fail("large_model", "there are more replicas than rows in a batch");
    net->first_row = net->replica * BATCH / net->replicas;
    net->rows = (net->replica + 1) * BATCH / net->replicas - net->first_row;
    net->shuffled_for = -1;
    net->data = net->on->allocate(sizeof *net->data);
    /* All activations lie in one allocation, which starts at `zeros`. */
    const int size = BATCH * PIXELS;
    float *next = net->zeros = new_floats(net, (2 * HEAD + 6) * size);
    for (int layer = 0; layer < HEAD; layer++) {
        net->inputs[layer + 1] = next += size;
        net->hidden[layer] = next += size;
    }
    net->logits = next += size;
    net->deltas = next += size;
    net->hidden_deltas = next += size;
    net->branch = next += size;
    net->losses = next + size;
}

void deep_destroy(deep_network *net) {
    net->on->release(net->data);
    net->on->release(net->zeros);
}

int deep_count(const deep_network *net, int layer) {
    return layer == HEAD ? CLASSES * PIXELS : LARGEST_LAYER / net->parts;
}

static int number_of(const deep_network *net, int layer, int index) {
    int matrix = deep_count(net, layer) / 2;
    if (layer != HEAD)
        index = (index / matrix * net->parts + net->part) * matrix + index % matrix;
    return layer * LARGEST_LAYER + index;
}

void deep_initialise(const deep_network *net, int layer, float *weights, int first, int count) {
    static float all[DEPTH * LARGEST_LAYER];
    uint64_t random = 2;
    for (int i = 0; i < DEPTH * LARGEST_LAYER; i++)
        all[i] = 0.15F * (2 * random_fraction(&random) - 1);
    float own[LARGEST_LAYER];
    for (int i = 0; i < count; i++)
        own[i] = all[number_of(net, layer, first + i)];
    net->on->copy(weights, own, count * sizeof(float));
}

void deep_print(const deep_network *net, int layer, const float *weights, int first, int count,
                FILE *file) {
    float own[LARGEST_LAYER];
    net->on->copy(own, weights, count * sizeof(float));
    for (int i = 0; i < count; i++)
        fprintf(file, "%d %.9g\n", number_of(net, layer, first + i), own[i]);
}

/* Each epoch has a seed of its own, so that training can go on from any step. */
void deep_start_step(deep_network *net, int epoch, int step) {
    static dataset shuffled;
    if (net->shuffled_for != epoch) {
        net->shuffled_for = epoch;
        load_shuffled(&shuffled, &(uint64_t){(uint64_t)epoch + 1});
        net->on->copy(net->data, &shuffled, sizeof shuffled);
    }
    net->inputs[0] = net->data->images[step * BATCH + net->first_row];
}

static void add(const deep_network *net, float *sum, const float *addend) {
    net->on->activate(net->rows * PIXELS, sum, addend, net->rows * PIXELS, false);
}

void deep_forward(deep_network *net, int layer, const float *weights) {
    const device *on = net->on;
    int rows = net->rows, units = UNITS / net->parts;
    if (layer == HEAD) {
        int first_row = (int)((net->inputs[0] - net->data->images[0]) / PIXELS);
        on->multiply(net->logits, net->inputs[HEAD], false, weights, true, rows, CLASSES, PIXELS);
        on->score(rows, net->logits, &net->data->labels[first_row], net->losses,
                  (float)net->replicas / BATCH);
        return;
    }
    float *hidden = net->hidden[layer], *output = net->inputs[layer + 1];
    on->multiply(hidden, net->inputs[layer], false, weights, true, rows, units, PIXELS);
    on->activate(rows * units, hidden, net->zeros, units, true);
    on->multiply(output, hidden, false, &weights[units * PIXELS], false, rows, PIXELS, units);
    net->sum_parts(net->context, output, rows * PIXELS);
    add(net, output, net->inputs[layer]);
}

void deep_backward(deep_network *net, int layer, const float *weights, float *gradients) {
    const device *on = net->on;
    int rows = net->rows, units = UNITS / net->parts, second = units * PIXELS;
    if (layer == HEAD) {
        on->multiply(gradients, net->logits, true, net->inputs[HEAD], false, CLASSES, PIXELS, rows);
        on->multiply(net->deltas, net->logits, false, weights, false, rows, PIXELS, CLASSES);
        return;
    }
    on->multiply(&gradients[second], net->hidden[layer], true, net->deltas, false, units, PIXELS,
                 rows);
    on->multiply(net->hidden_deltas, net->deltas, false, &weights[second], true, rows, units,
                 PIXELS);
    on->gate(rows * units, net->hidden_deltas, net->hidden[layer]);
    on->multiply(gradients, net->hidden_deltas, true, net->inputs[layer], false, units, PIXELS,
                 rows);
    on->multiply(net->branch, net->hidden_deltas, false, weights, false, rows, PIXELS, units);
    net->sum_parts(net->context, net->branch, rows * PIXELS);
    add(net, net->deltas, net->branch);
}

double deep_take_loss(deep_network *net) {
    return take_mean_loss(net->on, net->losses, net->rows);
}
