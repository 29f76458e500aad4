/* What comparing weights with DDP cannot show: the overlap, shared memory, the ways in which
 * replicas could drift, and the refusals.
 *
 *     gradsync run -n 2 -- check_adapter
 */
#include "gradsync_torch.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/functional/embedding.h>
#include <torch/optim/sgd.h>

#include <cmath>
#include <functional>
#include <iostream>

namespace {

struct Chain : torch::nn::Module {
    explicit Chain(torch::IntArrayRef shape = {2, 3})
        : first(register_parameter("first", torch::ones(shape))),
          second(register_parameter("second", torch::ones(shape))),
          third(register_parameter("third", torch::ones(shape))) {}

    torch::Tensor loss(const torch::Tensor &input) const {
        return (input * first * second * third).sum();
    }

    torch::Tensor first, second, third;
};

gradsync_reducer_config default_config() {
    gradsync_reducer_config config = {};
    config.struct_size = sizeof config;
    return config;
}

void expect_refusal(const std::string &words, const std::function<void()> &action) {
    std::string message = "no error";
    try {
        action();
    } catch (const std::exception &error) {
        message = error.what();
    }
    TORCH_CHECK(message.find(words) != std::string::npos, "expected '", words, "', got: ", message);
}

/* set_exchange is refused once a step has reported a tensor, which shows that this one has. */
void gradients_leave_during_backward(gradsync_group *group) {
    Chain model;
    gradsync::DataParallel parallel(model, group);
    const torch::Tensor input = torch::full({2, 3}, 1.0 + gradsync_rank(group)).requires_grad_();
    const torch::Tensor scaled = input * 2;
    gradsync_status late_in_backward = GRADSYNC_OK;
    scaled.register_hook([&](const torch::Tensor &) {
        late_in_backward = gradsync_reducer_set_exchange(parallel.reducer(), true);
    });
    parallel.backward(model.loss(scaled));
    TORCH_CHECK(late_in_backward == GRADSYNC_ERR_ORDER, "nothing was reported during backward");
    for (const torch::Tensor &parameter : model.parameters())
        TORCH_CHECK(parameter.grad().eq(3).all().item<bool>(), "not the mean of 2 and 4");
}

/* Autograd gives these three parameters one gradient, which clipping must not scale thrice. */
void shared_gradients_are_separated(gradsync_group *group) {
    Chain model;
    gradsync_reducer_config config = default_config();
    config.clip_norm = 1;
    gradsync::DataParallel parallel(model, group, &config);
    const torch::Tensor sum = model.first.view(6) + model.second.view(6) + model.third.view(6);
    parallel.backward((sum * torch::full({6}, 1.0 + gradsync_rank(group))).sum());
    for (const torch::Tensor &parameter : model.parameters())
        TORCH_CHECK(parameter.grad().allclose(torch::full({2, 3}, 1 / std::sqrt(18.0))),
                    "18 equal elements of norm 1 cannot be ", parameter.grad());
}

void shapes_are_compared(gradsync_group *group) {
    const int64_t rank = gradsync_rank(group);
    Chain model({2 + rank, 3 - rank});
    expect_refusal("third [3, 2]", [&] { const gradsync::DataParallel parallel(model, group); });
}

/* One rank's refusal aborts the group, and may reach the other before it has begun. */
void expect_refused_backward(gradsync_group *group, const std::string &words,
                             const std::function<torch::Tensor(const Chain &)> &loss) {
    Chain model;
    expect_refusal(words, [&] { gradsync::DataParallel(model, group).backward(loss(model)); });
}

void sparse_gradients_are_refused(gradsync_group *group) {
    expect_refused_backward(group, "first has a sparse gradient", [](const Chain &model) {
        namespace F = torch::nn::functional;
        const auto sparse = F::EmbeddingFuncOptions().sparse(true);
        return F::embedding(torch::zeros({1}, torch::kInt64), model.first, sparse).sum();
    });
}

/* The inner pass comes last, so no later hook would notice that `third` had already left. */
void reentrant_backward_is_refused(gradsync_group *group) {
    expect_refused_backward(group, "third is accumulated into twice", [](const Chain &model) {
        const torch::Tensor input = torch::ones({2, 3}).requires_grad_() * 2;
        input.register_hook([&model](const torch::Tensor &) {
            const torch::AutoGradMode recording(true);
            model.third.sum().backward();
        });
        return model.loss(input);
    });
}

/* While the weights are 1, every gradient is 1 on rank 0 and 2 on rank 1. */
torch::Tensor input_of(const gradsync_group *group) {
    return torch::full({2, 3}, 1.0 + gradsync_rank(group));
}

void expect_all(const torch::Tensor &tensor, double value) {
    TORCH_CHECK(tensor.defined() && tensor.eq(value).all().item<bool>(), "expected ", value,
                ", got ", tensor);
}

/* The manual's loop, which does not look at the result. */
void train(Chain &model, gradsync::DataParallel &parallel, const torch::Tensor &input) {
    torch::optim::SGD optimizer(model.parameters(), 1);
    optimizer.zero_grad();
    parallel.backward(model.loss(input));
    optimizer.step();
}

void parameters_may_be_unfrozen_and_frozen(gradsync_group *group) {
    Chain model;
    model.first.requires_grad_(false);
    gradsync::DataParallel parallel(model, group);
    parallel.backward(model.loss(input_of(group)));
    TORCH_CHECK(!model.first.grad().defined(), "a frozen parameter has a gradient");
    model.zero_grad();
    model.first.requires_grad_(true);
    model.second.requires_grad_(false);
    parallel.backward(model.loss(input_of(group)));
    expect_all(model.first.grad(), 1.5);
    TORCH_CHECK(!model.second.grad().defined(), "a frozen parameter has a gradient");
}

void parameters_may_be_added(gradsync_group *group) {
    Chain model;
    gradsync::DataParallel parallel(model, group);
    const torch::Tensor late = model.register_parameter("late", input_of(group));
    parallel.backward((late + model.first).mul(input_of(group)).sum());
    expect_all(late, 1);
    expect_all(late.grad(), 1.5);
}

void parameters_may_be_converted(gradsync_group *group) {
    Chain model;
    gradsync::DataParallel parallel(model, group);
    model.to(torch::kFloat64);
    parallel.backward(model.loss(input_of(group)));
    expect_all(model.first.grad(), 1.5);
}

void unfreezing_on_one_rank_is_refused(gradsync_group *group) {
    Chain model;
    model.first.requires_grad_(false);
    gradsync::DataParallel parallel(model, group);
    model.first.requires_grad_(gradsync_rank(group) == 1);
    expect_refusal("commit", [&] { parallel.backward(model.loss(input_of(group))); });
}

void unfreezing_never_drops_settings(gradsync_group *group) {
    Chain model;
    model.first.requires_grad_(false);
    gradsync::DataParallel parallel(model, group);
    gradsync::check(gradsync_reducer_set_loss_scale(parallel.reducer(), 2));
    model.first.requires_grad_(true);
    parallel.update_parameters();
    gradsync::check(gradsync_reducer_set_loss_scale(parallel.reducer(), 2));
    parallel.backward(model.loss(input_of(group)));
    expect_all(model.first.grad(), 0.75);
    model.register_parameter("late", torch::ones(1));
    expect_refusal("late was unfrozen, added",
                   [&] { parallel.backward(model.loss(input_of(group))); });
}

void deferred_scales_are_applied(gradsync_group *group) {
    Chain model;
    gradsync_reducer_config config = default_config();
    config.defer_scale = true;
    gradsync::DataParallel parallel(model, group, &config);
    parallel.backward(model.loss(input_of(group)));
    expect_all(model.first.grad(), 1.5);
    TORCH_CHECK(parallel.result().scale == 1, "a program would scale the gradients again");
}

void sharded_gradients_are_whole(gradsync_group *group) {
    Chain model;
    gradsync_reducer_config config = default_config();
    config.sharded = true;
    gradsync::DataParallel parallel(model, group, &config);
    parallel.backward(model.loss(input_of(group)));
    expect_all(model.first.grad(), 1.5);
}

void non_finite_steps_change_nothing(gradsync_group *group) {
    Chain model;
    gradsync_reducer_config config = default_config();
    config.clip_norm = 100;
    gradsync::DataParallel parallel(model, group, &config);
    train(model, parallel, input_of(group) * (gradsync_rank(group) ? NAN : 1));
    expect_all(model.first, 1);
    train(model, parallel, input_of(group));
    expect_all(model.first, -0.5);
}

void skipped_steps_change_nothing(gradsync_group *group) {
    Chain model;
    gradsync::DataParallel parallel(model, group);
    if (gradsync_rank(group) == 1)
        gradsync::check(gradsync_reducer_skip(parallel.reducer()));
    train(model, parallel, input_of(group));
    expect_all(model.first, 1);
}

void steps_without_exchange_accumulate(gradsync_group *group) {
    for (const bool hold_updates : {false, true}) {
        Chain model;
        gradsync_reducer_config config = default_config();
        config.sync_every = 2;
        config.hold_updates = hold_updates;
        gradsync::DataParallel parallel(model, group, &config);
        train(model, parallel, input_of(group));
        expect_all(model.first, 1);
        train(model, parallel, input_of(group));
        expect_all(model.first, -2);
    }
}

void buffers_follow_rank_0(gradsync_group *group) {
    Chain model;
    const torch::Tensor flags = model.register_buffer("flags", torch::zeros(3, torch::kInt8));
    const torch::Tensor mean = model.register_buffer("mean", torch::zeros({3, 2}).t());
    gradsync::DataParallel parallel(model, group);
    flags.fill_(1 + gradsync_rank(group));
    mean.copy_(input_of(group));
    train(model, parallel, input_of(group));
    expect_all(flags, 1);
    expect_all(mean, 1);
    parallel.keep_buffers_local();
    mean.copy_(input_of(group));
    train(model, parallel, input_of(group));
    expect_all(mean, 1 + gradsync_rank(group));
}

/* Large gradients are on their way when backward throws. */
void an_exception_skips_the_step(gradsync_group *group) {
    Chain model({2048, 2048});
    gradsync_reducer_config config = default_config();
    config.bucket_bytes = 1024;
    gradsync::DataParallel parallel(model, group, &config);
    const torch::Tensor input = torch::ones(1).requires_grad_() * 2;
    input.register_hook([](const torch::Tensor &) { throw std::runtime_error("a bad batch"); });
    if (gradsync_rank(group) == 1)
        expect_refusal("a bad batch", [&] { parallel.backward(model.loss(input)); });
    else
        TORCH_CHECK(!parallel.backward(model.loss(torch::ones(1))), "the step was not skipped");
    for (const torch::Tensor &parameter : model.parameters())
        TORCH_CHECK(!parameter.grad().defined(), "a half-reduced gradient was left");
    train(model, parallel, torch::full({1}, 1.0 + gradsync_rank(group)));
    expect_all(model.first, -0.5);
}

/* Passes with and without an exchange give gradients of 1, 10 and 100 times input_of(). */
void accumulate(gradsync_group *group, gradsync_reducer_config config, bool is_weighted,
                double loss_scale, double expected) {
    Chain model;
    gradsync::DataParallel parallel(model, group, &config);
    gradsync::check(gradsync_reducer_set_loss_scale(parallel.reducer(), loss_scale));
    for (const bool sets_to_none : {true, false, true}) {
        model.zero_grad(sets_to_none);
        for (const double size : {1, -10, 100, 1}) {
            if (is_weighted)
                gradsync::check(
                    gradsync_reducer_add_weight(parallel.reducer(), 1 + 2 * gradsync_rank(group)));
            const torch::Tensor loss = model.loss(input_of(group) * size * loss_scale);
            if (size < 0)
                loss.backward();
            else
                parallel.backward(loss);
        }
        torch::autograd::grad({model.loss(input_of(group))}, model.parameters());
        for (const torch::Tensor &parameter : model.parameters())
            TORCH_CHECK(parameter.grad().allclose(torch::full({2, 3}, expected)), "expected ",
                        expected, ", got ", parameter.grad());
    }
}

void several_exchanges_make_one_step(gradsync_group *group) {
    const double sum = 3 * (1 - 10 + 100 + 1);
    gradsync_reducer_config config = default_config();
    accumulate(group, config, true, 1, sum / 16);
    accumulate(group, config, false, 8, sum / 2);
    config.op = GRADSYNC_SUM;
    accumulate(group, config, false, 1, sum);
}

/* Only the first of the two exchanges is clipped. */
void clipping_counts_once(gradsync_group *group) {
    Chain model;
    gradsync_reducer_config config = default_config();
    config.clip_norm = 10;
    gradsync::DataParallel parallel(model, group, &config);
    parallel.backward(model.loss(input_of(group) * 8));
    parallel.backward(model.loss(input_of(group) * -7));
    TORCH_CHECK(model.first.grad().allclose(torch::full({2, 3}, 1.5)), "got ", model.first.grad());
}

void weights_need_all_gradients_zeroed(gradsync_group *group) {
    Chain model;
    gradsync::DataParallel parallel(model, group);
    gradsync::check(gradsync_reducer_add_weight(parallel.reducer(), 2));
    parallel.backward(model.loss(input_of(group)));
    model.first.grad().zero_();
    expect_refusal("only some gradients were zeroed",
                   [&] { parallel.backward(model.loss(input_of(group))); });
}

void a_rank_may_use_no_parameter(gradsync_group *group) {
    Chain model;
    gradsync::DataParallel parallel(model, group);
    parallel.backward(gradsync_rank(group) ? torch::zeros({}) : model.loss(input_of(group)));
    expect_all(model.first.grad(), 0.5);
    model.zero_grad();
    expect_refusal("no rank has one", [&] { parallel.backward(torch::zeros({})); });
}

void complex_gradients_are_averaged(gradsync_group *group) {
    torch::nn::Module model;
    const torch::Tensor weight =
        model.register_parameter("weight", torch::ones({2, 3}, torch::kComplexFloat));
    gradsync::DataParallel parallel(model, group);
    parallel.backward((torch::view_as_real(weight) * (1.0 + gradsync_rank(group))).sum());
    expect_all(torch::view_as_real(weight.grad()), 1.5);
}

void endless_non_finite_steps_are_an_error(gradsync_group *group) {
    Chain model;
    gradsync_reducer_config config = default_config();
    config.measure_norm = true;
    gradsync::DataParallel parallel(model, group, &config);
    expect_refusal("not finite in each of the last 100", [&] {
        for (int step = 0; step < 100; step++)
            train(model, parallel, input_of(group) * NAN);
    });
}

void a_graph_may_be_retained(gradsync_group *group) {
    Chain model;
    gradsync::DataParallel parallel(model, group);
    const torch::Tensor loss = model.loss(input_of(group));
    parallel.backward(loss, true);
    parallel.backward(loss);
    expect_all(model.first.grad(), 3);
}

#define TEST(name) std::pair(#name, &name)

const auto tests = {TEST(gradients_leave_during_backward),
                    TEST(shared_gradients_are_separated),
                    TEST(shapes_are_compared),
                    TEST(sparse_gradients_are_refused),
                    TEST(reentrant_backward_is_refused),
                    TEST(parameters_may_be_unfrozen_and_frozen),
                    TEST(parameters_may_be_added),
                    TEST(parameters_may_be_converted),
                    TEST(unfreezing_on_one_rank_is_refused),
                    TEST(unfreezing_never_drops_settings),
                    TEST(deferred_scales_are_applied),
                    TEST(sharded_gradients_are_whole),
                    TEST(non_finite_steps_change_nothing),
                    TEST(skipped_steps_change_nothing),
                    TEST(steps_without_exchange_accumulate),
                    TEST(buffers_follow_rank_0),
                    TEST(an_exception_skips_the_step),
                    TEST(several_exchanges_make_one_step),
                    TEST(clipping_counts_once),
                    TEST(weights_need_all_gradients_zeroed),
                    TEST(a_rank_may_use_no_parameter),
                    TEST(complex_gradients_are_averaged),
                    TEST(endless_non_finite_steps_are_an_error),
                    TEST(a_graph_may_be_retained)};

} // namespace

int main() {
    gradsync_group_config config = {};
    config.struct_size = sizeof config;
    config.memory = GRADSYNC_MEMORY_HOST;
    int failed = 0;
    for (const auto &[name, test] : tests) {
        gradsync_group *group = nullptr;
        try {
            gradsync::check(gradsync_group_from_env(&config, &group));
            test(group);
        } catch (const c10::Error &error) {
            std::cerr << "FAILED " << name << ": " << error.what_without_backtrace() << '\n';
            failed++;
        }
        gradsync_group_destroy(group);
    }
    return failed > 0;
}
