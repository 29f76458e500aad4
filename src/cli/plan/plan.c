/* What the CUDA backend would do with a layout. */
#include "cli/plan/plan.h"
#include "base/portable.h"
#include "cli/common/common.h"
#include "rules/stages.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The part of a name that says which layer it is: up to its first number, as in "h.11.mlp.weight",
 * or else up to its last dot. */
static size_t layer_length(const char *name) {
    size_t before = strcspn(name, "0123456789");
    if (name[before])
        return before + strspn(name + before, "0123456789");
    const char *dot = strrchr(name, '.');
    return dot ? (size_t)(dot - name) : before;
}

static bool in_one_layer(const char *a, const char *b) {
    return layer_length(a) == layer_length(b) && strncmp(a, b, layer_length(a)) == 0;
}

/* With separate shards, the plan is that of a program that ends a bucket after each layer. */
static gradsync_status copy_tensors(const cli_layout *source, gs_layout *layout) {
    layout->num_tensors = source->num_tensors;
    layout->tensors = cli_allocate(source->num_tensors, sizeof *layout->tensors);
    for (size_t id = 0; id < source->num_tensors; id++) {
        const cli_tensor *tensor = &source->tensors[id];
        GS_TRY(gs_options_check_tensor(&layout->options, tensor->name, tensor->dtype));
        layout->tensors[id] = (gs_tensor){tensor->name, tensor->count,
                                          tensor->count ? tensor->rows : 0, .dtype = tensor->dtype};
        if (layout->options.separate_shards && id > 0 &&
            !in_one_layer(tensor[-1].name, tensor->name))
            layout->last_section++;
        layout->tensors[id].section = layout->last_section;
    }
    return gs_layout_arrange(layout);
}

static gs_transfer_kind kind_of_step(const plan *self) {
    return self->staging.flow.low_rank ? GS_TRANSFER_VECTORS : GS_TRANSFER_REDUCE;
}

static void count_transfer(plan *self, const gs_transfer *transfer) {
    const gs_segment *segments = self->staging.segments + transfer->first_segment;
    for (size_t i = transfer->num_staged; i < transfer->num_segments; i++)
        self->routes[segments[i].tensor] = PLAN_IN_PLACE;
    self->by_bucket[transfer->last_bucket].transfers++;
    self->total.transfers++;
}

static void count_tensor(plan_totals *totals, const gs_tensor *tensor, plan_route route) {
    totals->tensors[route]++;
    totals->bytes[route] += gs_tensor_bytes(tensor);
}

static void find_routes(plan *self) {
    const gs_layout *layout = &self->layout;
    self->routes = cli_allocate(layout->num_tensors, sizeof *self->routes);
    self->by_bucket = cli_allocate(self->buckets.num_buckets, sizeof *self->by_bucket);
    gs_transfers transfers = gs_all_transfers(&self->staging, kind_of_step(self));
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++)
        count_transfer(self, transfer);
    for (size_t id = 0; id < layout->num_tensors; id++) {
        const gs_tensor *tensor = &layout->tensors[id];
        if (gs_is_low_rank(tensor))
            self->routes[id] = PLAN_LOW_RANK;
        count_tensor(&self->by_bucket[self->buckets.bucket_of[id]], tensor, self->routes[id]);
        count_tensor(&self->total, tensor, self->routes[id]);
        self->bytes += gs_tensor_bytes(tensor);
    }
}

/* The two latencies are NCCL's own model for its LL128 protocol [NCCL 2.28.9, graph/tuning.cc]. */
static double ring_latency_s(int ranks, int machines) {
    return (14 + 1.9 * (ranks - machines) + 4 * (machines - 1)) * 1e-6;
}

static double tree_latency_s(int ranks, int machines) {
    return (14 + 2 * (1.25 * ((double)ranks / machines - 1) + 8.5 * log2(machines))) * 1e-6;
}

static double ring_bytes(const plan *self, size_t payload_bytes) {
    double passes = gs_ends_in_shard(&self->staging.flow) ? 1 : 2;
    return passes * (1 - 1.0 / self->layout.ranks) * (double)payload_bytes;
}

/* With the padding of staged tensors and of shares. */
static size_t bytes_of_transfer(const plan *self, const gs_transfer *transfer) {
    int ranks = self->layout.ranks;
    if (self->staging.flow.route == GS_ROUTE_RANK_ORDER)
        return gs_transfer_shares(transfer, ranks).bytes * (size_t)ranks;
    const gs_segment *segments = self->staging.segments + transfer->first_segment;
    size_t bytes = transfer->part_bytes;
    for (size_t i = transfer->num_staged; i < transfer->num_segments; i++)
        bytes += gs_wire_bytes(transfer->wire, segments[i].count);
    return bytes * (size_t)transfer->parts;
}

static size_t bytes_of_factors(const plan *self, const gs_transfer *matrices) {
    const gs_segment *segments = self->staging.segments + matrices->first_segment;
    size_t length = 0;
    for (size_t i = 0; i < matrices->num_segments; i++) {
        const gs_matrix *matrix = &self->layout.tensors[segments[i].tensor].matrix;
        length += matrix->rows + matrix->columns;
    }
    return length * self->layout.options.low_rank * sizeof(float);
}

static void add_cost(plan *self, const gs_transfer *transfer, size_t bytes, double latency_s) {
    plan_totals *bucket = &self->by_bucket[transfer->last_bucket];
    bucket->sent_bytes += ring_bytes(self, bytes);
    bucket->latency_s += latency_s;
    self->total.sent_bytes += ring_bytes(self, bytes);
    self->total.latency_s += latency_s;
}

/* The model is cautious: each collective of an NCCL group pays the latency in full. */
static void add_up_transfers(plan *self) {
    bool ordered = self->staging.flow.route == GS_ROUTE_RANK_ORDER;
    bool sharded = gs_ends_in_shard(&self->staging.flow);
    double tree_s = tree_latency_s(self->layout.ranks, self->machines);
    double ring_s = ring_latency_s(self->layout.ranks, self->machines);
    gs_transfers transfers = gs_all_transfers(&self->staging, kind_of_step(self));
    for (const gs_transfer *transfer = transfers.begin; transfer < transfers.end; transfer++) {
        bool flattens = transfer->num_staged > 0;
        size_t collectives = transfer->num_segments - transfer->num_staged + flattens;
        /* Rank order exchanges the shares, adds them in a kernel, and gathers the sums. */
        size_t groups = ordered && !sharded ? 2 : 1;
        bool adds_apart = ordered && !(sharded && transfer->wire.block); /* from unflatten */
        self->nccl_groups += groups;
        self->max_launches += flattens + adds_apart + 1;
        add_cost(self, transfer, bytes_of_transfer(self, transfer),
                 (double)(collectives * groups) * (sharded || ordered ? ring_s : tree_s));
    }
    /* Low rank sums P and Q, and launches swap-in, orthogonalise and a progress mark. */
    gs_transfers matrices = gs_all_transfers(&self->staging, GS_TRANSFER_MATRICES);
    size_t buckets_with_matrices = (size_t)(matrices.end - matrices.begin);
    self->nccl_groups += 2 * buckets_with_matrices + 1; /* and the summary */
    self->max_launches += 3 * buckets_with_matrices;
    for (const gs_transfer *transfer = matrices.begin; transfer < matrices.end; transfer++)
        add_cost(self, transfer, bytes_of_factors(self, transfer), 2 * tree_s);
    self->latency_s = self->total.latency_s + tree_s;
}

static size_t launches_of_finish(const plan *self) {
    gs_transfers dtypes = gs_all_transfers(&self->staging, GS_TRANSFER_ALL);
    bool mixes_f64 = dtypes.end - dtypes.begin > 1 && dtypes.end[-1].dtype == GRADSYNC_F64;
    const size_t launches[GS_STAGE_END + 1] = {
        [GS_STAGE_SUM_SUMMARY] = 1,     [GS_STAGE_MEASURE_LOW_RANK] = 1,
        [GS_STAGE_SUM_MODEL] = 2,       [GS_STAGE_DECIDE] = 1,
        [GS_STAGE_APPLY_LOW_RANK] = 2,  [GS_STAGE_OUTER_STEP] = (size_t)(dtypes.end - dtypes.begin),
        [GS_STAGE_CLIP] = 1 + mixes_f64};
    gs_scale_params params = {.clip_norm = 1,
                              .outer_rate = self->layout.options.outer_rate,
                              .defer_scale = self->layout.options.defer_scale};
    size_t total = 0;
    for (gs_stage stage = GS_STAGE_FLUSH; stage <= GS_STAGE_END; stage++)
        total +=
            gs_stage_is_needed(stage, &params, self->staging.flow.low_rank) ? launches[stage] : 0;
    return total;
}

static void add_up_costs(plan *self) {
    const gs_layout *layout = &self->layout;
    self->buffers = gs_buffers_of(layout, &self->staging);
    self->payload_bytes = gs_layout_payload_bytes(layout, self->staging.flow.low_rank);
    self->sent_bytes = (size_t)ring_bytes(self, self->payload_bytes);
    self->transfer_s = (double)self->sent_bytes / PLAN_BYTES_PER_SECOND;
    self->max_launches = launches_of_finish(self);
    add_up_transfers(self);
}

gradsync_status plan_create(const cli_layout *source, const gradsync_reducer_config *config,
                            int ranks, int machines, plan *self) {
    *self = (plan){source->name, machines, .layout = {.ranks = ranks, .communicates = true}};
    GS_TRY(gs_options_resolve(config, ranks, machines, &self->layout.options));
    GS_TRY(copy_tensors(source, &self->layout));
    GS_TRY(gs_plan_create(&self->layout, NULL, &self->buckets));
    GS_TRY(gs_staging_plan_create(&self->layout, &self->buckets, &self->staging));
    find_routes(self);
    add_up_costs(self);
    return GRADSYNC_OK;
}

/* Backward finishes the gradients at an even rate of bytes. The link takes one transfer at a time,
 * and the summary last. */
double plan_exposed_s(const plan *self, plan_link link) {
    double free_at = 0, finished_bytes = 0;
    for (size_t index = 0; index < self->buckets.num_buckets; index++) {
        const plan_totals *bucket = &self->by_bucket[index];
        finished_bytes += (double)self->buckets.buckets[index].bytes;
        double ready_at = link.backward_s * finished_bytes / (double)gs_max(self->bytes, 1);
        free_at = fmax(free_at, ready_at) + bucket->sent_bytes / link.bytes_per_s;
        free_at += bucket->latency_s;
    }
    return fmax(free_at - link.backward_s, 0) + tree_latency_s(self->layout.ranks, self->machines);
}

void plan_destroy(plan *self) {
    gs_staging_plan_destroy(&self->staging);
    gs_plan_destroy(&self->buckets);
    free(self->layout.tensors);
    free(self->routes);
    free(self->by_bucket);
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static void add_tensors(const gs_layout *layout, plan_sharding sharding, plan_memory *memory) {
    size_t whole = 0, shards = 0, layer = 0, largest_layer = 0;
    for (size_t id = 0; id < layout->num_tensors; id++) {
        const gs_tensor *tensor = &layout->tensors[id];
        size_t size = gs_dtype_size(tensor->dtype), own = gs_own_shard_count(layout, tensor);
        size_t wide = gs_dtype_size(gs_dtype_for_sums(tensor->dtype));
        memory->optimiser +=
            (sharding == PLAN_REPLICATED ? tensor->count : own) * wide * (size < wide ? 3 : 2);
        whole += tensor->count * size;
        shards += own * size;
        layer =
            (id > 0 && tensor[-1].section == tensor->section ? layer : 0) + tensor->count * size;
        largest_layer = gs_max(largest_layer, layer);
    }
    size_t sharded = shards + gs_min(2 * largest_layer, whole);
    memory->gradients = sharding >= PLAN_SHARDED_GRADIENTS ? sharded : whole;
    memory->weights = sharding >= PLAN_SHARDED_WEIGHTS ? sharded : whole;
}

gradsync_status plan_memory_of(const cli_layout *source, gradsync_reducer_config config, int ranks,
                               int machines, plan_sharding sharding, plan_memory *memory) {
    plan gradients, weights = {0};
    config.sharded = sharding >= PLAN_SHARDED_OPTIMISER;
    config.separate_shards = sharding >= PLAN_SHARDED_GRADIENTS;
    gradsync_reducer_config gathering = {.struct_size = sizeof gathering,
                                         .bucket_bytes = config.bucket_bytes,
                                         .in_place_bytes = config.in_place_bytes,
                                         .sharded = true,
                                         .separate_shards = sharding >= PLAN_SHARDED_WEIGHTS};
    gradsync_status status = plan_create(source, &config, ranks, machines, &gradients);
    if (status == GRADSYNC_OK && config.sharded)
        status = plan_create(source, &gathering, ranks, machines, &weights);
    *memory = (plan_memory){.scratch = gs_buffers_bytes(&gradients.buffers) +
                                       gs_buffers_bytes(&weights.buffers)};
    if (status == GRADSYNC_OK)
        add_tensors(&gradients.layout, sharding, memory);
    plan_destroy(&gradients);
    plan_destroy(&weights);
    return status;
}
