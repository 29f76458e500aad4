/* What a step costs the GPU, by gpusim's counts. */
#include "harness/suite.h"

/* Of the step alone: the tensors are written before it and not read after it. */
static gpusim_counts cost_of_step(model net) {
    CHECK(on_gpusim());
    backward(net, 1);
    OK(gradsync_barrier(me.group));
    usage before = usage_now();
    for (size_t id = 0; id < net.count; id++)
        OK(gradsync_reducer_ready(net.reducer, id, 1, me.stream));
    CHECK(finish_step(net).apply);
    me.memory->synchronize(me.stream);
    return usage_since(before).gpu;
}

/* Aligned tensors, most of odd length. */
static model odd_lengths(gradsync_reducer_config config, gradsync_dtype dtype, double *elements) {
    shape shapes[12];
    *elements = 0;
    for (size_t id = 0; id < COUNT_OF(shapes); id++) {
        shapes[id] = VECTOR(dtype, 6000 + 1237 * id);
        *elements += (double)shapes[id].count;
    }
    config.bucket_bytes = 256 << 10;
    return committed(draft_model(config, shapes, COUNT_OF(shapes)));
}

#define FLAT .in_place_bytes = SIZE_MAX
#define IN_PLACE .in_place_bytes = 1

/* Bytes per element that kernels must read and write, and that NCCL must carry. */
static const struct {
    const char *name;
    gradsync_reducer_config config;
    gradsync_dtype dtype;
    double kernel_bytes, wire_bytes;
} routes[] = {
    {"flattened", {FLAT}, GRADSYNC_F32, 16, 4},
    {"flattened BF16", {FLAT}, GRADSYNC_BF16, 8, 2},
    {"flattened F64", {FLAT}, GRADSYNC_F64, 32, 8},
    {"F16, summed in F32", {FLAT}, GRADSYNC_F16, 12, 4},
    {"F32 on a BF16 wire", {IN_PLACE, .wire = GRADSYNC_WIRE_BF16}, GRADSYNC_F32, 12, 2},
    {"in place", {IN_PLACE}, GRADSYNC_F32, 8, 4},
    {"flattened, with a norm", {FLAT, .measure_norm = true}, GRADSYNC_F32, 16, 4},
    {"in place, with a norm", {IN_PLACE, .measure_norm = true}, GRADSYNC_F32, 8, 4},
    {"in place, clipped", {IN_PLACE, .clip_norm = 1}, GRADSYNC_F32, 16, 4},
    {"deferred and clipped", {IN_PLACE, .clip_norm = 1, .defer_scale = true}, GRADSYNC_F32, 4, 4},
};

RANK_TEST(counts, each_route_moves_only_its_bytes_in_wide_accesses, .ranks = {2}) {
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        describe_case("%s", routes[i].name);
        gradsync_reducer_config config = routes[i].config;
        config.struct_size = sizeof config;
        double elements = 0;
        model net = odd_lengths(config, routes[i].dtype, &elements);
        gpusim_counts cost = cost_of_step(net);
        double moved = (double)(cost.kernel_bytes_read + cost.kernel_bytes_written);
        CHECK_NEAR(moved / elements / routes[i].kernel_bytes, 1, 0.02);
        CHECK_NEAR((double)cost.nccl_bytes / elements / routes[i].wire_bytes, 1, 0.02);
        CHECK_AT_MOST(0.98, (double)cost.kernel_bytes_coalesced_16 / moved);
        CHECK_AT_MOST(cost.kernel_launches, 2 * stats_of(net).num_buckets + 3);
        CHECK_EQ(cost.kernel_local_bytes, 0);
        release_all();
    }
}

static gpusim_counts cost_in_rank_order(gradsync_wire wire, bool sharded, double *elements) {
    gpusim_counts cost = cost_of_step(odd_lengths(
        CONFIG(.wire = wire, .ordered = true, .sharded = sharded), GRADSYNC_F32, elements));
    release_all();
    return cost;
}

static double narrow_bytes(gpusim_counts cost) {
    return (double)(cost.kernel_bytes_read + cost.kernel_bytes_written -
                    cost.kernel_bytes_coalesced_16);
}

/* gpusim counts an all-reduce's buffer once, though a ring sends it twice. So the bytes of two
 * wires can be compared only on one route. */
RANK_TEST(counts, the_8_bit_wire_halves_the_bytes_in_no_more_launches, .ranks = {2},
          .variants = 2) {
    double elements = 0;
    gpusim_counts bf16 = cost_in_rank_order(GRADSYNC_WIRE_BF16, me.variant, &elements);
    gpusim_counts int8 = cost_in_rank_order(GRADSYNC_WIRE_INT8, me.variant, &elements);
    CHECK_AT_MOST((double)int8.nccl_bytes / (double)bf16.nccl_bytes, 0.53);
    CHECK_AT_MOST(int8.kernel_launches, bf16.kernel_launches);
    CHECK_AT_MOST(int8.nccl_launches, bf16.nccl_launches);
    CHECK_EQ(int8.allocations + int8.kernel_local_bytes + int8.lazy_loads, 0);
    CHECK_AT_MOST(int8.host_waits, bf16.host_waits);
    double moved = (double)(int8.kernel_bytes_read + int8.kernel_bytes_written);
    CHECK_AT_MOST(moved / elements, me.variant ? 8.3 : 11.9);
    /* A shard of odd length leaves the next one unaligned, whatever the wire. */
    CHECK_AT_MOST(narrow_bytes(int8), narrow_bytes(bf16) + moved / 50);
}

RANK_TEST(counts, defer_scale_leaves_large_tensors_to_nccl, .ranks = {2}) {
    double elements = 0;
    model net = odd_lengths(CONFIG(IN_PLACE, .defer_scale = true), GRADSYNC_F32, &elements);
    gpusim_counts cost = cost_of_step(net);
    /* Less than the smallest tensor: only the step's own few words. */
    CHECK_AT_MOST(cost.kernel_bytes_read + cost.kernel_bytes_written, 2000);
    /* One thread after each bucket, to tell the watchdog that it has arrived. */
    CHECK_AT_MOST(cost.kernel_launches, stats_of(net).num_buckets + 2);
    CHECK_REDUCED(net, 1, 1);
}

RANK_TEST(counts, launches_go_by_buckets_not_by_tensors, .ranks = {2}) {
    shape shapes[400];
    for (size_t id = 0; id < COUNT_OF(shapes); id++)
        shapes[id] = VECTOR(id % 2 ? GRADSYNC_F32 : GRADSYNC_BF16, id % 50 ? 1 + id % 60 : 1100);
    gradsync_reducer_config config =
        CONFIG(.bucket_bytes = 8192, .in_place_bytes = 2048, .clip_norm = 1);
    model net = committed(draft_model(config, shapes, COUNT_OF(shapes)));
    gpusim_counts cost = cost_of_step(net);
    size_t buckets = stats_of(net).num_buckets;
    CHECK_AT_MOST(cost.kernel_launches, 2 * buckets + 3);
    CHECK_AT_MOST(cost.nccl_launches, buckets + 2);
    CHECK_AT_MOST(cost.copies, buckets + 3);
}

enum {
    MAX_LAYERS = 1024
};

/* The second column holds shapes such as 64x3. Returns the number of tensors. */
static size_t read_layout(const char *name, shape *shapes, size_t *elements) {
    char line[512];
    snprintf(line, sizeof line, LAYOUT_DIRECTORY "/%s.tsv", name);
    FILE *file = fopen(line, "r");
    CHECK_THAT(file && fgets(line, sizeof line, file), "cannot read the layout %s", name);
    size_t count = 0;
    for (*elements = 0; fgets(line, sizeof line, file); *elements += shapes[count++].count) {
        CHECK(count < MAX_LAYERS);
        shapes[count] = F32(1);
        for (char *at = strchr(line, '\t'); at; at = *at == 'x' ? at : NULL)
            shapes[count].count *= strtoull(at + 1, &at, 10);
    }
    fclose(file);
    return count;
}

/* Tensors, buckets and the limit for flattening all shrink alike, which keeps the plan's shape. */
RANK_TEST(counts, every_shipped_layout_takes_two_launches_a_bucket, .ranks = {2}) {
    static const char *const names[] = {"bert_base", "densenet201",       "gpt2_124m",
                                        "llama3_8b", "mobilenetv3_large", "resnet50"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        describe_case("%s", names[i]);
        shape *shapes = scratch(MAX_LAYERS, sizeof *shapes);
        size_t elements = 0, count = read_layout(names[i], shapes, &elements);
        size_t shrink = elements / 100000;
        CHECK(count > 100 && shrink > 1);
        for (size_t id = 0; id < count; id++)
            shapes[id].count = (shapes[id].count + shrink - 1) / shrink;
        gradsync_reducer_config config =
            CONFIG(.bucket_bytes = (25 << 20) / shrink, .in_place_bytes = (8 << 20) / shrink,
                   .clip_norm = 1);
        model net = committed(draft_model(config, shapes, count));
        CHECK_AT_MOST(cost_of_step(net).kernel_launches, 2 * stats_of(net).num_buckets + 3);
        release_all();
    }
}

RANK_TEST(counts, one_rank_with_options_needs_no_nccl, .ranks = {1}, .joins_itself = true) {
    OK(join());
    gpusim_counts cost = cost_of_step(mixed_model(CONFIG(.clip_norm = 1, .ordered = true)));
    CHECK(cost.kernel_launches > 0);
    CHECK_EQ(usage_now().gpu.nccl_calls, 0);
}

RANK_TEST(counts, no_passthrough_runs_kernels_and_nccl_on_one_rank, .ranks = {1},
          .joins_itself = true) {
    me.config.no_passthrough = true;
    OK(join());
    gpusim_counts cost = cost_of_step(mixed_model(DEFAULTS));
    CHECK(cost.kernel_launches > 0 && cost.nccl_calls > 0);
}

RANK_TEST(counts, scratch_bytes_is_what_the_reducer_holds, .ranks = {2}) {
    model net = DRAFT(CONFIG(.hold_updates = true, .measure_norm = true), F32(100000), BF16(50000));
    usage before = usage_now();
    double reported = (double)stats_of(committed(net)).scratch_bytes;
    CHECK_NEAR(usage_since(before).gpu.live_device_bytes, reported, 0.05 * reported);
}

RANK_TEST(counts, low_rank_batches_its_products_where_shapes_repeat, .ranks = {2}) {
    uint64_t calls[2];
    for (size_t round = 0; round < 2; round++) {
        shape shapes[12];
        for (size_t id = 0; id < COUNT_OF(shapes); id++)
            shapes[id] = MATRIX(24, 32);
        model net =
            committed(draft_model(CONFIG(.wire = GRADSYNC_WIRE_LOW_RANK), shapes, round ? 12 : 2));
        calls[round] = cost_of_step(net).cublas_calls;
    }
    CHECK(calls[0] > 0 && calls[1] == calls[0]);
}

static void join_with_unequal_gpus(void) {
    set_number("GPUSIM_MULTIPROCESSORS", me.rank ? 7 : 2);
    OK(join());
}

RANK_TEST(unequal_gpus, agree_on_the_norm_and_the_clipped_bits, .ranks = {2},
          .joins_itself = true) {
    join_with_unequal_gpus();
    model net = MODEL(CONFIG(.clip_norm = 1, .in_place_bytes = 200000), F32(100003), F32(30001));
    for (size_t id = 0; id < net.count; id++)
        generate(net.tensors[id], real_value, key_of(me.rank, 1, id));
    CHECK(finish_step(net).norm > 1);
    for (size_t id = 0; id < net.count; id++)
        SAME_TENSOR_ON_ALL_RANKS(net.tensors[id]);
}

/* cuBLAS rounds differently on each, so nothing that it computes may follow the last sum. */
RANK_TEST(unequal_gpus, agree_on_the_bits_of_low_rank, .ranks = {2}, .joins_itself = true) {
    join_with_unequal_gpus();
    model net = MODEL(CONFIG(.wire = GRADSYNC_WIRE_LOW_RANK), MATRIX(70, 90));
    for (int step = 1; step <= 3; step++) {
        generate(net.tensors[0], real_value, key_of(me.rank, step, 0));
        CHECK(finish_step(net).apply);
        SAME_TENSOR_ON_ALL_RANKS(net.tensors[0]);
    }
    CHECK_AT_MOST(stats_of(net).payload_bytes, bytes_of(net.tensors[0]));
}
