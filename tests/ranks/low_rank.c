/* PowerSGD: Vogels, Karimireddy and Jaggi, "PowerSGD: Practical Low-Rank Gradient Compression for
 * Distributed Optimization", 2019. */
#include "harness/state_file.h"
#include "harness/suite.h"

#include <dlfcn.h>

#define LOW_RANK(...) CONFIG(.wire = GRADSYNC_WIRE_LOW_RANK, __VA_ARGS__)

/* The paper's algorithms 1 and 2 are linear, so they can be followed on the mean over ranks. */
typedef struct power_sgd {
    size_t rows, columns, rank;
    double *q;     /* `rank` vectors of length `columns` */
    double *error; /* the mean residual */
} power_sgd;

static double dot(const double *a, const double *b, size_t length) {
    double sum = 0;
    for (size_t i = 0; i < length; i++)
        sum += a[i] * b[i];
    return sum;
}

static void orthonormalise(double *vectors, size_t count, size_t length) {
    for (double *v = vectors; v < vectors + count * length; v += length) {
        for (const double *earlier = vectors; earlier < v; earlier += length) {
            double overlap = dot(v, earlier, length);
            for (size_t i = 0; i < length; i++)
                v[i] -= overlap * earlier[i];
        }
        double norm = sqrt(dot(v, v, length));
        for (size_t i = 0; i < length; i++)
            v[i] /= norm;
    }
}

static double *compress(power_sgd *state, const double *gradient) {
    size_t rows = state->rows, columns = state->columns, count = rows * columns;
    double *m = state->error, *p = scratch(state->rank * rows, sizeof *p);
    double *result = scratch(count, sizeof *result);
    for (size_t i = 0; i < count; i++)
        m[i] += gradient[i];
    for (size_t i = 0; i < state->rank * rows; i++)
        p[i] = dot(m + i % rows * columns, state->q + i / rows * columns, columns);
    orthonormalise(p, state->rank, rows);
    for (size_t k = 0; k < state->rank; k++) {
        double *q = memset(state->q + k * columns, 0, columns * sizeof *q);
        for (size_t i = 0; i < count; i++)
            q[i % columns] += m[i] * p[k * rows + i / columns];
        for (size_t i = 0; i < count; i++)
            result[i] += p[k * rows + i / columns] * q[i % columns];
    }
    for (size_t i = 0; i < count; i++)
        m[i] -= result[i];
    return result;
}

/* The matrices come first. */
static void check_against_the_paper(size_t rank, const shape *shapes, size_t matrices, size_t count,
                                    bool starts_with_zeros) {
    gradsync_reducer_config config = LOW_RANK(.low_rank = (uint32_t)rank, .bucket_bytes = 5000);
    model net = committed(draft_model(config, shapes, count));
    power_sgd *states = scratch(matrices, sizeof *states);
    for (size_t id = 0; id < matrices; id++) {
        states[id] = (power_sgd){shapes[id].rows, shapes[id].count / shapes[id].rows, rank,
                                 saved_factor(save(net), shapes, id, rank),
                                 scratch(shapes[id].count, sizeof(double))};
    }
    if (starts_with_zeros) {
        fill_model(net, 0);
        CHECK(finish_step(net).apply);
        CHECK_ALL(net.tensors[0], 0);
    }
    for (int step = 1; step <= 5; step++) {
        backward(net, step);
        CHECK(finish_step(net).apply);
        for (size_t id = 0; id < count; id++) {
            describe_case("rank %zu, step %d, tensor %zu", rank, step, id);
            double *expected = reduced_values(net, id, step, me.size);
            if (id < matrices)
                expected = compress(&states[id], expected);
            CHECK_VALUES(net.tensors[id], expected, id < matrices ? 1e-3 : 0);
            SAME_TENSOR_ON_ALL_RANKS(net.tensors[id]);
        }
    }
}

RANK_TEST(low_rank, agrees_with_the_paper_and_sends_the_rest_whole, .ranks = {1, 3}) {
    const shape shapes[] = {MATRIX(20, 30), MATRIX(20, 30), MATRIX(33, 17), MATRIX(20, 30),
                            F32(500),       MATRIX(2, 2),   MATRIX(1, 50),  MATRIX(50, 1)};
    check_against_the_paper(1, shapes, 4, COUNT_OF(shapes), false);
    check_against_the_paper(4, shapes, 4, COUNT_OF(shapes), false);
}

RANK_TEST(low_rank, a_zero_gradient_does_not_spoil_the_warm_start, .ranks = {2}) {
    check_against_the_paper(2, &MATRIX(20, 30), 1, 1, true);
}

static void put_outer_product(tensor to, size_t columns, int step, double size) {
    double *values = scratch(to.count, sizeof *values);
    for (size_t i = 0; i < to.count; i++)
        values[i] = size * real_value(step, i / columns) * (2 + real_value(99, i % columns));
    put(to, values);
}

RANK_TEST(low_rank, a_gradient_of_lower_rank_comes_through_whole_at_any_size, .ranks = {2}) {
    static const double sizes[] = {1, 1e-15, 1e15};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        describe_case("size %g", sizes[i]);
        model net = MODEL(LOW_RANK(.low_rank = 4), MATRIX(24, 32));
        for (int step = 1; step <= 4; step++) {
            put_outer_product(net.tensors[0], 32, step, sizes[i]);
            const double *sent = get(net.tensors[0]);
            CHECK(finish_step(net).apply);
            CHECK_VALUES(net.tensors[0], sent, 1e-4 * sizes[i]);
        }
    }
}

RANK_TEST(low_rank, starts_after_the_exchanges_that_are_sent_whole, .ranks = {2}) {
    model net = MODEL(LOW_RANK(.low_rank_from = 2), MATRIX(20, 30), F32(7));
    GOOD_STEP(net, 1);
    GOOD_STEP(net, 2);
    uint64_t whole = stats_of(net).payload_bytes;
    CHECK_EQ(whole, 2 * 607 * sizeof(float));
    backward(net, 3);
    finish_step(net);
    CHECK_EQ(stats_of(net).payload_bytes - whole, (4 * (20 + 30) + 7) * sizeof(float));
}

static double scaled_by_512(uint64_t key, size_t index) {
    return 512 * whole_value(key, index);
}

static double scaled_by_1024(uint64_t key, size_t index) {
    return 1024 * whole_value(key, index);
}

enum {
    NAN_IN_MATRIX,
    NAN_IN_VECTOR,
    SKIPPED,
    NO_WEIGHT,
    SPOILERS
};

static void take_spoiled_step(model net, int spoiler) {
    backward(net, 99);
    if (spoiler == NO_WEIGHT)
        OK(gradsync_reducer_add_weight(net.reducer, 0));
    if (spoiler == SKIPPED && me.rank == 1)
        OK(gradsync_reducer_skip(net.reducer));
    if (spoiler <= NAN_IN_VECTOR && me.rank == 1)
        fill(slice(net.tensors[spoiler], 3, 1), spoiler ? NAN : INFINITY);
    gradsync_result result = finish_step(net);
    CHECK(!result.apply && result.non_finite == (spoiler <= NAN_IN_VECTOR));
}

RANK_TEST(low_rank, a_step_that_is_not_applied_leaves_no_trace, .ranks = {2}, .variants = 2) {
    for (int spoiler = 0; spoiler < SPOILERS; spoiler++) {
        describe_case("spoiler %d", spoiler);
        gradsync_reducer_config config = LOW_RANK(.measure_norm = me.variant, .bucket_bytes = 1);
        model plain = MODEL(config, MATRIX(20, 30), F32(7));
        model net = MODEL(config, MATRIX(20, 30), F32(7));
        OK(gradsync_reducer_set_loss_scale(net.reducer, 1024));
        for (int step = 1; step <= 4; step++) {
            if (step == 3) {
                take_spoiled_step(net, spoiler);
                OK(gradsync_reducer_set_loss_scale(net.reducer, 512));
            }
            backward(plain, step);
            for (size_t id = 0; id < net.count; id++)
                generate(net.tensors[id], step < 3 ? scaled_by_1024 : scaled_by_512,
                         key_of(me.rank, step, id));
            CHECK(finish_step(plain).apply && finish_step(net).apply);
            CHECK_VALUES(net.tensors[0], get(plain.tensors[0]), 1e-4);
        }
    }
}

/* Each step of zeros takes four dimensions out of the residual, until nothing is left. */
RANK_TEST(low_rank, all_that_was_given_arrives_in_the_end_despite_absences, .ranks = {3}) {
    model net = MODEL(LOW_RANK(.low_rank = 4), MATRIX(12, 40));
    tensor matrix = net.tensors[0];
    double *owed = scratch(matrix.count, sizeof *owed);
    for (int step = 1; step <= 10; step++) {
        int away = step == 2 || step == 3 ? step - 1 : -1;
        for (int rank = 0; rank < me.size && step <= 4; rank++) {
            for (size_t i = 0; i < matrix.count && rank != away; i++)
                owed[i] += whole_value(key_of(rank, step, 0), i) / me.size;
        }
        backward(net, step);
        if (step > 4 || me.rank == away)
            fill(matrix, step > 4 ? 0 : NAN);
        if (me.rank == away)
            OK(gradsync_reducer_absent(net.reducer, 0, me.stream));
        CHECK(finish_step(net).apply);
        const double *received = get(matrix);
        for (size_t i = 0; i < matrix.count; i++)
            owed[i] -= received[i];
    }
    CHECK_AT_MOST(sqrt(dot(owed, owed, matrix.count)), 1e-3);
}

RANK_TEST(low_rank, a_matrix_that_no_rank_has_stays_zero_and_keeps_its_residual, .ranks = {2}) {
    model plain = MODEL(LOW_RANK(), MATRIX(20, 30)), net = MODEL(LOW_RANK(), MATRIX(20, 30));
    for (int step = 1; step <= 2; step++) {
        backward(plain, step);
        backward(net, step);
        CHECK(finish_step(plain).apply && finish_step(net).apply);
        CHECK_VALUES(net.tensors[0], get(plain.tensors[0]), 0);
        OK(gradsync_reducer_absent(net.reducer, 0, me.stream));
        CHECK(!finish_step(net).used[0]);
        CHECK_ALL(net.tensors[0], 0);
    }
}

RANK_TEST(low_rank, needs_cublas_only_on_a_gpu_and_only_when_asked_for, .ranks = {2}) {
    GOOD_STEP(MODEL(DEFAULTS, MATRIX(20, 30)), 1);
    CHECK(!is_loaded("cublas"));
    if (me.rank == 1)
        hide_library("cublas");
    gradsync_status status = gradsync_reducer_commit(DRAFT(LOW_RANK(), MATRIX(20, 30)).reducer);
    if (on_host())
        OK(status);
    else
        BREAKS(status, "rank 1", "cuBLAS", "missing|not found|cannot|could not");
}

static void *open_when_told(const char *name, int flags) {
    await_announcements(1);
    return dlopen(name, flags);
}

static struct {
    double deadline; /* 0 while nothing is watched */
    gpusim_counts at_start, at_wait;
} commit_watch;

static bool announce_once_cublas_has_run(void *unused) {
    (void)unused;
    if (!commit_watch.deadline)
        return false;
    commit_watch.at_wait = usage_now().gpu;
    if (commit_watch.at_wait.cublas_calls > 0 || now() > commit_watch.deadline) {
        commit_watch.deadline = 0;
        announce();
    }
    return false;
}

/* Loading a cuBLAS kernel waits for the GPU, so it must not follow a transfer that waits for
 * another rank. Rank 1 is held where it opens cuBLAS, until rank 0 has run it and waits. */
RANK_TEST(gpusim_low_rank, commit_loads_cublas_kernels_before_any_transfer, .ranks = {2},
          .joins_itself = true) {
    me.config.interrupted = announce_once_cublas_has_run;
    OK(join());
    model net = DRAFT(LOW_RANK(), MATRIX(20, 30), MATRIX(20, 30), MATRIX(24, 16));
    commit_watch.at_start = usage_now().gpu;
    if (me.rank == 0)
        commit_watch.deadline = now() + PROMPT_S;
    else
        replace_import("dlopen", (void (*)(void))open_when_told);
    backward(committed(net), 1);
    CHECK(finish_step(net).apply);
    if (me.rank == 0) {
        CHECK(commit_watch.at_wait.cublas_calls > 0);
        CHECK_EQ(commit_watch.at_wait.nccl_calls, commit_watch.at_start.nccl_calls);
        CHECK_EQ(usage_now().gpu.lazy_loads, commit_watch.at_wait.lazy_loads);
    }
}

/* The ranks' gradients differ by a lasting part that cancels in their sum. So do their residuals,
 * which grow without bound, and which a rank must therefore send even when it has no gradient. */
RANK_TEST(low_rank, does_not_spike_when_a_rank_sits_a_step_out, .ranks = {2}, .variants = 2) {
    bool weighted = me.variant;
    model net = MODEL(LOW_RANK(.low_rank = 4, .measure_norm = true), MATRIX(32, 32));
    double *values = scratch(net.tensors[0].count, sizeof *values);
    for (int step = 1; step <= 41; step++) {
        for (size_t i = 0; i < net.tensors[0].count; i++) {
            values[i] =
                (me.rank ? -1 : 1) * real_value(1, i) + real_value(key_of(0, step, 0), i) / 8;
        }
        put(net.tensors[0], values);
        bool sits_out = step == 41 && me.rank == 1;
        if (weighted)
            OK(gradsync_reducer_add_weight(net.reducer, !sits_out));
        else if (sits_out)
            OK(gradsync_reducer_absent(net.reducer, 0, me.stream));
        CHECK_AT_MOST(finish_step(net).norm, 20); /* one gradient has a norm of 19 */
    }
}
