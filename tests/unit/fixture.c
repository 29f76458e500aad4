#include "fixture.h"

#include "rules/layout.h"

uint64_t random_below(uint64_t limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (state >> 11) % limit;
}

gs_layout layout_of(gradsync_reducer_config config, int ranks, gs_tensor *tensors, size_t count) {
    gs_layout layout = {
        .ranks = ranks, .communicates = ranks > 1, .tensors = tensors, .num_tensors = count};
    config.struct_size = sizeof config;
    cr_assert_eq(gs_options_resolve(&config, ranks, 1, &layout.options), GRADSYNC_OK, "%s",
                 gradsync_last_error());
    cr_assert_eq(gs_layout_arrange(&layout), GRADSYNC_OK);
    return layout;
}

static gradsync_reducer_config random_config(void) {
    gradsync_reducer_config config = {0};
    config.bucket_bytes = (size_t)1 << random_below(24);
    config.in_place_bytes = random_below(4) ? (size_t)1 << random_below(24) : SIZE_MAX;
    config.wire = random_below(2) ? GRADSYNC_WIRE_AUTO : (gradsync_wire)random_below(6);
    if (config.wire == GRADSYNC_WIRE_LOW_RANK)
        return config;
    config.ordered = random_below(4) == 0;
    config.sharded = random_below(3) == 0;
    config.hold_updates = random_below(5) == 0;
    return config;
}

gs_layout random_layout(gs_tensor tensors[MAX_RANDOM_TENSORS]) {
    static const int sizes[] = {1, 2, 3, 4, 7, 64};
    gradsync_reducer_config config = random_config();
    size_t count = random_below(MAX_RANDOM_TENSORS + 1);
    for (size_t id = 0; id < count; id++) {
        size_t rows = 1 + random_below((uint64_t)1 << random_below(11));
        tensors[id] = (gs_tensor){.count = rows * random_below((uint64_t)1 << random_below(13))};
        if (config.wire == GRADSYNC_WIRE_LOW_RANK)
            tensors[id].rows = random_below(3) ? rows : 0;
        else
            tensors[id].dtype = (gradsync_dtype)random_below(GS_FLOAT_DTYPES);
    }
    return layout_of(config, sizes[random_below(COUNT(sizes))], tensors, count);
}
