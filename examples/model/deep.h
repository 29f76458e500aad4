/* A deeper network for the digits: residual blocks, and then a linear head. It stands for a model
 * that is too large for one GPU, so it owns neither its weights nor its gradients. A block's hidden
 * units may be split into parts; every part has the whole head. */
#ifndef DIGITS_DEEP_H
#define DIGITS_DEEP_H

#include "network.h"

#include <stdio.h>

enum {
    DEPTH = 7,
    HEAD = DEPTH - 1,
    UNITS = 32,
    LARGEST_LAYER = 2 * UNITS * PIXELS
};

typedef struct deep_network {
    /* The caller sets these. `sum_parts` adds the parts' activations up, in place. */
    const device *on;
    int replica, replicas, part, parts;
    void (*sum_parts)(void *context, float *values, int count);
    void *context;

    int first_row, rows; /* this replica's share of a batch */
    int shuffled_for;    /* an epoch */
    dataset *data;
    float *inputs[DEPTH], *hidden[HEAD];
    float *logits, *deltas, *hidden_deltas, *branch, *zeros, *losses;
} deep_network;

void deep_create(deep_network *net);
void deep_destroy(deep_network *net);
/* The weights that this part has of a layer. */
int deep_count(const deep_network *net, int layer);
/* These two work on `count` of those weights, from `first` on. */
void deep_initialise(const deep_network *net, int layer, float *weights, int first, int count);
/* Writes each weight on a line, after its number in the whole network. */
void deep_print(const deep_network *net, int layer, const float *weights, int first, int count,
                FILE *file);

void deep_start_step(deep_network *net, int epoch, int step);
/* Call these for each layer, forward from the first and backward from the last. */
void deep_forward(deep_network *net, int layer, const float *weights);
void deep_backward(deep_network *net, int layer, const float *weights, float *gradients);
/* This replica's share of the mean loss over the epoch that has just ended. */
double deep_take_loss(deep_network *net);

#endif
