/* What the CUDA backend would do with a layout, as the library's own planner decides it. */
#ifndef GRADSYNC_CLI_PLAN_PLAN_H
#define GRADSYNC_CLI_PLAN_PLAN_H

#include "cli/layout/layout.h"
#include "rules/buffers.h"

/* How a tensor is sent. */
typedef enum plan_route {
    PLAN_FLATTENED,
    PLAN_IN_PLACE,
    PLAN_LOW_RANK,
    PLAN_ROUTES
} plan_route;

typedef struct plan_totals {
    size_t tensors[PLAN_ROUTES], bytes[PLAN_ROUTES];
    size_t transfers;
    double sent_bytes, latency_s; /* by each rank, of the transfers that leave with these tensors */
} plan_totals;

typedef struct plan {
    const char *name;
    int machines;
    gs_layout layout;
    gs_plan buckets;
    gs_staging_plan staging;
    gs_buffers buffers;
    plan_route *routes;     /* by tensor id */
    plan_totals *by_bucket; /* a transfer counts for its last bucket */
    plan_totals total;
    size_t bytes, payload_bytes, sent_bytes;
    /* In a step that clips, and has no weights, absent tensors or new addresses. */
    size_t nccl_groups, max_launches;
    /* Modelled seconds per step: see docs/performance.md. */
    double transfer_s, latency_s;
} plan;

/* The bus bandwidth that the model assumes: NVLink, or a 400 Gb/s port for each GPU. */
#define PLAN_BYTES_PER_SECOND 360e9

/* The plan borrows the layout's names. Destroy it whether or not this succeeds. */
gradsync_status plan_create(const cli_layout *source, const gradsync_reducer_config *config,
                            int ranks, int machines, plan *self);
void plan_destroy(plan *self);

/* What a step is modelled on. */
typedef struct plan_link {
    double bytes_per_s; /* that one rank can send while it receives as many */
    double backward_s;
} plan_link;

/* The modelled seconds for which the exchange goes on after backward has ended. */
double plan_exposed_s(const plan *self, plan_link link);

/* ---- Memory ---------------------------------------------------------------------------------- */

/* What one GPU holds of a model, for each way of sharding it. Activations are not counted. */

/* Each way also shards what the one before it does. The numbers are ZeRO's stages. */
typedef enum plan_sharding {
    PLAN_REPLICATED,
    PLAN_SHARDED_OPTIMISER,
    PLAN_SHARDED_GRADIENTS,
    PLAN_SHARDED_WEIGHTS,
    PLAN_SHARDINGS
} plan_sharding;

/* Bytes on rank 0, whose shards are the longest. Sharded weights and gradients each come with two
 * buffers of the largest layer's size. */
typedef struct plan_memory {
    size_t weights, gradients;
    size_t optimiser; /* AdamW's two moments, and an F32 copy of 16-bit weights */
    size_t scratch;   /* of the gradients' reducer, and of the weights' if they are gathered */
} plan_memory;

/* UNSUPPORTED if the options do not combine with that way. */
gradsync_status plan_memory_of(const cli_layout *source, gradsync_reducer_config config, int ranks,
                               int machines, plan_sharding sharding, plan_memory *memory);

static inline size_t plan_memory_total(const plan_memory *memory) {
    return memory->weights + memory->gradients + memory->optimiser + memory->scratch;
}

#endif
