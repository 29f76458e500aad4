#include "shell.h"

#include "cli/plan/plan.h"

TestSuite(plan, .init = shell_enter, .fini = shell_leave);

/* In ready order: 4 KiB, 2 MiB and 16 bytes, which fill a bucket; then 4 MiB, and 2 KiB. */
static const char model[] =
    "name,shape\nfirst,512\nbig,1024x1024\nbias,4\nmid,512x1024\nlast,1024\n";

static outcome draw(const char *options) {
    write_file("model.csv", model);
    outcome result = shell("gradsync plan model.csv -n 4 --bucket-bytes 3M %s", options);
    assert_status(result, 0);
    return result;
}

Test(plan, draws_what_is_flattened_and_what_goes_in_place) {
    const char *out = draw("--in-place-bytes 1M").out;
    assert_contains(out,
                    "     0  F32       3    2.0 MiB         1  #===============           bias\n");
    assert_contains(out,
                    "     1  F32       1    4.0 MiB         1  =========================> big\n");
    assert_contains(out, "# flattened     4.0 KiB in 2 tensors\n");
    assert_contains(out, "= in place      6.0 MiB in 3 tensors\n");
    assert_contains(out, "per rank, with 4.2 KiB in 1 staging slot\n");
    assert_contains(out, "(6297616 bytes), 100% of the gradients");
    assert_contains(out, "each rank sends and receives 9.0 MiB");
    assert_contains(out, "at most 7 launches");
    assert_contains(out, "3 for 3 buckets; a step makes 4 NCCL groups");
}

Test(plan, a_staged_tensor_larger_than_a_bucket_takes_several_transfers) {
    assert_contains(draw("--in-place-bytes max").out, "4.0 MiB         2  ####");
}

Test(plan, the_wire_type_changes_the_bytes) {
    assert_contains(draw("--wire bf16 --json -").out, "\"payload_bytes\": 3148808,");
    assert_contains(draw("--dtype F64 --json -").out, "\"payload_bytes\": 12595232,");
    /* Two factors of rank 2 for each matrix, and the 1540 elements of the vectors. */
    assert_contains(draw("--low-rank 2 --json -").out, "\"payload_bytes\": 34832,");
}

/* Two ranks send two tensors of 50 MB, which each take 400 ms at 1 Gb/s in F32. They are ready
 * after 150 and 300 ms. */
Test(plan, models_how_much_of_each_wires_exchange_is_exposed) {
    write_file("two.csv", "name,shape\na,12500000\nb,12500000\n");
    const char *command = "gradsync plan two.csv -n 2 --link-gbps 1 --backward-ms 300";
    const char *out = shell("%s", command).out;
    assert_contains(out, "A model, not a measurement: each wire at 1 Gb/s");
    assert_contains(out, "f32             95.4 MiB      800.0 ms      650.0 ms\n");
    assert_contains(out, "bf16            47.7 MiB      400.0 ms      250.0 ms\n");
    assert_contains(out, "int8            24.2 MiB      203.2 ms      101.6 ms\n");
    assert_contains(shell("%s --json -", command).out, "\"num_wires\": 6,");
    /* Low rank takes no shards. */
    assert_contains(shell("%s --sharded --json -", command).out, "\"num_wires\": 5,");
    assert_contains(draw("--low-rank 2 --link-gbps 1 --backward-ms 0 --json -").out,
                    "\"wire\": \"low-rank\", \"sent_bytes\": 52248,");
}

Test(plan, shows_the_memory_for_each_way_of_sharding) {
    /* 8,030,261,248 weights take 2 + 2 + 12 bytes each. The largest layer is the embedding, of
     * 1002 MiB, and sharding adds two buffers of that size. */
    const char *out = shell("gradsync plan llama3_8b -n 8 --dtype bf16").out;
    assert_contains(out, "nothing              15.0 GiB   15.0 GiB   89.7 GiB");
    assert_contains(out, "optimiser (ZeRO-1)   15.0 GiB   15.0 GiB   11.2 GiB");
    assert_contains(out, "gradients (ZeRO-2)   15.0 GiB    3.8 GiB   11.2 GiB");
    assert_contains(out, "weights   (ZeRO-3)    3.8 GiB    3.8 GiB   11.2 GiB");
    /* Shards of 2 + 2 + 3 + 1 + 1 elements, and two buffers of the layer "h.1", cut to the whole
     * model's 16. */
    write_file("layers.csv", "name,shape\nin.w,4\nh.1.a,4\nh.1.b,5\nh.10.a,2\nout,1\n");
    assert_contains(shell("gradsync plan layers.csv -n 2 --json -").out, "\"weights_bytes\": 100,");
    assert_contains(shell("gradsync plan layers.csv --separate-shards --json -").out,
                    "\"num_buckets\": 4,");
    assert_contains(draw("--low-rank 2 --json -").out, "\"num_shardings\": 1,");
}

Test(plan, the_command_works_wherever_it_is_moved) {
    outcome result = shell("cp \"$(command -v gradsync)\" moved && ./moved plan ResNet-50");
    assert_contains(result.out, "resnet50: 161 tensors, 97.5 MiB");
}

Test(plan, mistakes_are_explained) {
    assert_refused("gradsync plan", 2, "name a layout: a file, or one of bert_base");
    assert_refused("gradsync plan absent.csv", 2, "cannot open 'absent.csv'");
    assert_refused("gradsync plan .", 2, "a directory without a .safetensors file");
    assert_refused("gradsync plan gpt2 bert", 2, "unexpected argument 'bert'");
    assert_refused("printf 'name;shape\\nw;1,024' | gradsync plan -", 2, "standard input, line 2");
    assert_refused("gradsync plan gpt2 --wire fp8", 2, "needs one of auto|f32");
    assert_refused("gradsync plan gpt2 --low-rank 4 --sharded", 2, "cannot be combined");
    assert_refused("gradsync plan gpt2 --link-gbps 10", 2, "--backward-ms go together");
    assert_refused("gradsync plan gpt2 --link-gbps 0 --backward-ms 1", 2, "--link-gbps needs");
    assert_refused("gradsync plan gpt2 --link-gbps 1 --backward-ms 3s", 2, "not '3s'");
    assert_refused("gradsync plan gpt2 >/dev/full", 1, "cannot write the output");
}

static plan planned_with(gradsync_reducer_config config, const char *name, gradsync_dtype dtype,
                         int ranks) {
    cli_layout layout;
    plan result;
    cr_assert(cli_layout_load(name, &layout));
    for (size_t id = 0; id < layout.num_tensors; id++)
        layout.tensors[id].dtype = dtype;
    config.struct_size = sizeof config;
    cr_assert_eq(plan_create(&layout, &config, ranks, (ranks + 7) / 8, &result), GRADSYNC_OK);
    cli_layout_free(&layout); /* only the plan's counts are used */
    return result;
}

static plan planned(const char *name, gradsync_dtype dtype, bool sharded, int ranks) {
    return planned_with((gradsync_reducer_config){.sharded = sharded}, name, dtype, ranks);
}

Test(plan, the_8_bit_wire_halves_the_bytes_of_every_shipped_layout) {
    const gradsync_wire wires[] = {GRADSYNC_WIRE_INT8, GRADSYNC_WIRE_BF16, GRADSYNC_WIRE_F32};
    for (const cli_shipped_layout *shipped = cli_shipped_layouts; shipped->name; shipped++)
        for (int variant = 0; variant < 6; variant++) {
            int ranks = (int[]){2, 8, 64}[variant / 2];
            plan p[3];
            for (int i = 0; i < 3; i++) {
                gradsync_reducer_config config = {
                    .wire = wires[i], .sharded = variant % 2, .ordered = i == 1};
                p[i] = planned_with(config, shipped->name, GRADSYNC_F32, ranks);
            }
            double sent = p[0].total.sent_bytes;
            cr_expect_leq(sent / p[1].total.sent_bytes, 0.53, "%s, %d", shipped->name, variant);
            cr_expect_leq(sent / p[2].total.sent_bytes, 0.27, "%s, %d", shipped->name, variant);
            cr_expect_leq(p[0].max_launches, p[1].max_launches, "%s", shipped->name);
            for (int i = 0; i < 3; i++)
                plan_destroy(&p[i]);
        }
}

/* test_launches.c shows that a step makes the groups and launches that its plan says. */
Test(plan, no_shipped_layout_takes_more_than_a_transfer_and_two_launches_per_bucket) {
    for (const cli_shipped_layout *shipped = cli_shipped_layouts; shipped->name; shipped++)
        for (int ranks = 2; ranks <= 1024; ranks *= 4)
            for (int variant = 0; variant < 4; variant++) {
                bool sharded = variant & 2;
                plan p = planned(shipped->name, variant & 1 ? GRADSYNC_BF16 : GRADSYNC_F32, sharded,
                                 ranks);
                cr_assert_leq(p.nccl_groups, p.buckets.num_buckets + 1, "%s", shipped->name);
                cr_assert_leq(p.max_launches, 2 * p.buckets.num_buckets + 3);
                cr_assert_leq((double)gs_buffers_bytes(&p.buffers),
                              (sharded ? 2.2 : 3.3) * (double)p.layout.options.bucket_bytes);
                plan_destroy(&p);
            }
}

Test(plan, llama_on_eight_gpus_takes_few_groups_and_launches) {
    plan p = planned("llama3_8b", GRADSYNC_BF16, false, 8);
    cr_assert_eq(p.buckets.num_buckets, 259);
    cr_assert_leq(p.nccl_groups, 170);
    cr_assert_leq(p.max_launches, 200);
    plan_destroy(&p);
}

Test(plan, sharded_llama_on_512_gpus_spends_little_on_the_rings_latency) {
    plan p = planned("llama3_8b", GRADSYNC_BF16, true, 512);
    cr_assert_geq(p.latency_s, 1.1e-3 * (double)p.total.transfers);
    cr_assert_lt(p.latency_s, p.transfer_s / 4);
    plan_destroy(&p);
}
