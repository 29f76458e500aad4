/* What a step launches and moves, as gpusim counts it, against what `gradsync plan` promises. */
#include "shell.h"

#include "base/portable.h"
#include "cli/layout/layout.h"

#include <stdio.h>
#include <stdlib.h>

TestSuite(launches, .init = shell_enter, .fini = shell_leave);

static double number_after(const char *json, const char *key) {
    const char *found = strstr(json, key);
    cr_assert(found, "no %s in:\n%s", key, json);
    return strtod(found + strlen(key) + strlen("\": "), NULL);
}

static double total_of(const char *json, const char *key) {
    double total = 0;
    for (const char *at = json; (at = strstr(at, key)); at++)
        total += number_after(at, key);
    return total;
}

typedef struct budget {
    double launches, groups, payload, in_place, flattened;
} budget;

static budget planned(const char *arguments) {
    const char *plan = shell("gradsync plan %s -n 2 --json -", arguments).out;
    budget limits = {number_after(plan, "\"most_launches"), number_after(plan, "\"nccl_groups"),
                     number_after(plan, "\"payload_bytes"), total_of(plan, "\"in_place_bytes"),
                     total_of(plan, "\"flattened_bytes")};

    return limits;
}

static const char *counted(const char *arguments, const char *name, const budget *limits) {
    outcome result = shell("gradsync run -n 2 -- gradsync bench %s --memory cuda --cases %s -J -",
                           arguments, name);
    assert_status(result, 0);
    cr_expect_leq(number_after(result.out, "\"launches"), limits->launches, "%s", result.out);
    cr_expect_eq(number_after(result.out, "\"nccl_launches"), limits->groups, "%s", result.out);
    cr_expect_eq(number_after(result.out, "\"allocations"), 0, "%s", result.out);
    return result.out;
}

static void check_bytes(const char *arguments) {
    budget limits = planned(arguments);
    /* A pass is one read and one write. Clipping adds one over everything. */
    const struct {
        const char *name;
        double passed;
    } cases[] = {{"step", 2 * limits.flattened + limits.in_place},
                 {"clip", 3 * limits.flattened + 2 * limits.in_place},
                 {"defer-scale", 2 * limits.flattened}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *counts = counted(arguments, cases[i].name, &limits);
        double moved = number_after(counts, "\"kernel_bytes");
        cr_expect_float_eq(number_after(counts, "\"nccl_bytes") / limits.payload, 1, 0.02, "%s",
                           counts);
        cr_expect_float_eq(moved / (2 * cases[i].passed), 1, 0.02, "%s", counts);
        cr_expect_geq(number_after(counts, "\"coalesced_bytes"), 0.98 * moved, "%s", counts);
    }
}

static const char odd_model[] = "name,shape\na,300x301\nb,301\nc,70001\nd,64x64\ne,200000\nf,3\n";

Test(launches, odd_lengths_move_only_the_bytes_of_their_route) {
    write_file("model.csv", odd_model);
    check_bytes("model.csv --bucket-bytes 400K --in-place-bytes 300K");
}

Test(launches, so_does_a_tensor_that_takes_several_transfers) {
    write_file("model.csv", odd_model);
    check_bytes("model.csv --bucket-bytes 400K --in-place-bytes max");
}

/* The plan's figure is what a rank sends. gpusim also counts the half of an all-gather that stays.
 */
static void check_bytes_of_int8(const char *layout) {
    char arguments[128];
    snprintf(arguments, sizeof arguments, "%s --wire int8", layout);
    budget limits = planned(arguments);
    const char *plan =
        shell("gradsync plan %s -n 2 --link-gbps 1 --backward-ms 0 --json -", arguments).out;
    double sent = number_after(strstr(plan, "\"int8\""), "\"sent_bytes");
    const char *counts = counted(arguments, "clip", &limits);
    cr_expect_float_eq(number_after(counts, "\"nccl_bytes") / sent, 1.5, 0.005, "%s", counts);
}

Test(launches, the_8_bit_wire_sends_the_bytes_of_its_plan) {
    write_file("model.csv", odd_model);
    check_bytes_of_int8("model.csv --bucket-bytes 400K");
}

/* Launches follow from the tensors and buckets, and shrinking all sizes alike keeps those. */
Test(launches, every_shipped_layout_in_miniature) {
    for (const cli_shipped_layout *shipped = cli_shipped_layouts; shipped->name; shipped++) {
        cli_layout layout;
        cr_assert(cli_layout_load(shipped->name, &layout));
        size_t divisor = gs_divide_up(cli_layout_bytes(&layout), 1 << 18);
        FILE *file = fopen("small.csv", "w");
        cr_assert(file);
        fputs("name,shape,ready\n", file);
        for (size_t id = 0; id < layout.num_tensors; id++)
            fprintf(file, "%s,%zu,%zu\n", layout.tensors[id].name,
                    (size_t)gs_divide_up(layout.tensors[id].count, divisor), id);
        fclose(file);
        cli_layout_free(&layout);
        char arguments[128];
        snprintf(arguments, sizeof arguments, "small.csv --bucket-bytes %zu --in-place-bytes %zu",
                 (25 << 20) / divisor, (8 << 20) / divisor);
        budget limits = planned(arguments);
        counted(arguments, "overlap-clip", &limits);
    }
}

TestSuite(full_size, .init = shell_enter, .fini = shell_leave);

Test(full_size, the_layout_that_the_environment_names) {
    const char *layout = getenv("TEST_LAYOUT");
    check_bytes(layout ? layout : "mobilenetv3_large");
}
