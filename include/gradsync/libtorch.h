/* Data-parallel training for a LibTorch module.
 *
 *     gradsync::DataParallel parallel(*model, group);
 *     for (each step) {
 *         optimizer.zero_grad();
 *         first_loss.backward();         // accumulates on this rank, like DDP's no_sync()
 *         parallel.backward(last_loss);  // exchanges the gradients while it computes them
 *         optimizer.step();
 *     }
 *
 * After backward(), grad() is the same on every rank, or undefined on every rank, so an optimiser
 * needs no guard. It may be called several times for one step of the optimiser: clipping, weights
 * and the loss scale then count once. Failures are thrown as c10::Error, with gradsync's message.
 */
#ifndef GRADSYNC_LIBTORCH_H
#define GRADSYNC_LIBTORCH_H

#include <gradsync/gradsync.h>

#include <ATen/Functions.h>
#include <c10/core/AutogradState.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/nn/module.h>
#include <torch/utils.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

/* Only CUDA builds of LibTorch have this file. */
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>)
#include <c10/cuda/CUDAStream.h>
namespace gradsync::detail {
inline gradsync_stream handle_of(c10::Stream stream) {
    return stream.device().is_cuda() ? c10::cuda::CUDAStream(stream).stream() : nullptr;
}
} // namespace gradsync::detail
#else
namespace gradsync::detail {
inline gradsync_stream handle_of(c10::Stream) {
    return nullptr;
}
} // namespace gradsync::detail
#endif

namespace gradsync {

inline void check(gradsync_status status) {
    TORCH_CHECK(status == GRADSYNC_OK, "gradsync: ", gradsync_last_error());
}

/* Where a module must be for this group. */
inline torch::Device device_of(const gradsync_group *group) {
    const int index = gradsync_device(group);
    return index < 0 ? torch::Device(torch::kCPU)
                     : torch::Device(torch::kCUDA, static_cast<c10::DeviceIndex>(index));
}

namespace detail {

inline gradsync_state state_of(const gradsync_reducer *reducer) {
    gradsync_state state = {};
    state.struct_size = sizeof state;
    check(gradsync_reducer_state(reducer, &state));
    return state;
}

/* In a parameter's hook, which torch::autograd::grad() calls too. */
inline bool will_accumulate(const torch::Tensor &parameter) {
    const auto *chosen = torch::autograd::get_current_graph_task_exec_info();
    if (!chosen || chosen->empty())
        return true;
    const auto node =
        chosen->find(torch::autograd::impl::try_get_grad_accumulator(parameter).get());
    return node != chosen->end() && node->second.needed_;
}

/* An exchange leaves gradients that are divided, unscaled and clipped, since LibTorch has no hook
 * for the optimiser's step. If more is accumulated instead, this makes them a share of the sum. */
class LastExchange {
  public:
    LastExchange(double factor, std::optional<double> weight) : factor_(factor), weight_(weight) {}

    void add(const torch::Tensor &parameter) {
        versions_.emplace_back(parameter, parameter.grad()._version());
    }

    void undo(gradsync_reducer *reducer) const {
        const torch::NoGradGuard no_grad;
        if (weight_ && goes_on())
            check(gradsync_reducer_add_weight(reducer, *weight_));
        std::vector<torch::Tensor> grads;
        for (const auto &[parameter, version] : versions_)
            if (parameter.grad().defined())
                grads.push_back(parameter.grad());
        const double factor = factor_ * state_of(reducer).loss_scale;
        if (factor != 1 && !grads.empty())
            at::_foreach_mul_(grads, factor);
    }

  private:
    /* Only the values show whether a write was a zeroing, or one was made through data(). */
    bool goes_on() const {
        const auto is_kept = [](const auto &each) {
            return each.first.grad().defined() && each.first.grad().any().template item<bool>();
        };
        const auto is_dropped = [&](const auto &each) {
            const torch::Tensor &grad = each.first.grad();
            return !grad.defined() || (grad._version() != each.second && !is_kept(each));
        };
        if (std::none_of(versions_.begin(), versions_.end(), is_kept))
            return false;
        TORCH_CHECK(std::none_of(versions_.begin(), versions_.end(), is_dropped),
                    "gradsync: only some gradients were zeroed after an exchange with add_weight, "
                    "so no one weight fits them all; zero them together, or divide the loss "
                    "yourself");
        return true;
    }

    double factor_;                /* leaves out the loss scale, which may yet change */
    std::optional<double> weight_; /* this rank's */
    std::vector<std::pair<torch::Tensor, int64_t>> versions_; /* of the parameters' gradients */
};

} // namespace detail

class DataParallel {
  public:
    /* Collective. Checks that all ranks hold the same model, and gives each rank 0's parameters
     * and buffers. The module and the group must outlive this object. */
    DataParallel(torch::nn::Module &module, gradsync_group *group,
                 const gradsync_reducer_config *config = nullptr)
        : module_(module), group_(group), device_(device_of(group)), config_(honoured(config)) {
        make_reducer();
    }

    DataParallel(const DataParallel &) = delete;
    DataParallel &operator=(const DataParallel &) = delete;

    ~DataParallel() {
        remove_hooks();
    }

    /* Collective; waits for the GPU. loss.backward(), after which each grad() holds the result of
     * all ranks, and the buffers are rank 0's. Returns the result's `apply`. Optimisers pass over
     * an undefined grad(), which is what a parameter has if no rank used it, if the result is not
     * to be applied, or if this call throws. A step without an exchange is added to the next.
     * If autograd throws, all ranks skip the step, and training can go on. */
    bool backward(const torch::Tensor &loss, bool retain_graph = false) {
        std::exception_ptr bad_batch;
        bool applies = false;
        try {
            begin_step();
            /* A loss that uses no parameter has no graph. */
            if (loss.requires_grad())
                bad_batch = run_autograd(loss, retain_graph);
            applies = finish();
        } catch (const std::exception &error) {
            abandon_step(error.what());
            throw;
        } catch (...) {
            abandon_step("an exception in backward");
            throw;
        }
        if (bad_batch)
            std::rethrow_exception(bad_batch);
        if (applies && !loss.requires_grad())
            TORCH_CHECK(std::any_of(parameters_.begin(), parameters_.end(), has_gradient),
                        "gradsync: the loss does not require a gradient, and no rank has one");
        return applies;
    }

    /* Collective. Makes a new reducer for the parameters that are trainable now. backward() does so
     * by itself, unless reducer() has been called: that pointer and its settings end here. */
    void update_parameters() {
        TORCH_CHECK(!has_pending_steps(), "gradsync: the trainable parameters cannot change "
                                          "between the steps of one exchange");
        make_reducer();
    }

    /* Stops backward() from broadcasting the buffers, which may then differ between ranks. */
    void keep_buffers_local() {
        shares_buffers_ = false;
    }

    /* Collective. Gives every rank rank 0's buffers, such as batch-norm statistics. */
    void broadcast_buffers() {
        broadcast(module_.buffers());
    }

    /* Of the last backward. */
    gradsync_result result() {
        gradsync_result result = {};
        result.struct_size = sizeof result;
        check(gradsync_reducer_result(reducer_.get(), &result));
        return result;
    }

    /* The trainable parameters by tensor id, a tied one only once: for the optimiser. */
    std::vector<torch::Tensor> parameters() const {
        std::vector<torch::Tensor> tensors;
        for (const Parameter &parameter : parameters_)
            tensors.push_back(parameter.tensor);
        return tensors;
    }

    /* For weights, loss scales and statistics. */
    gradsync_reducer *reducer() {
        reducer_is_lent_ = true;
        return reducer_.get();
    }

  private:
    static constexpr int max_non_finite_steps = 100;

    struct Parameter {
        std::string name;
        torch::Tensor tensor;
        torch::Tensor form;    /* the registered shape, strides and dtype, without memory */
        torch::Tensor bound;   /* keeps alive the memory that the library is working on */
        torch::Tensor pending; /* the gradient of the steps since the last exchange */
        uint64_t accumulated_in_step = 0, reported_in_step = 0;
        std::optional<unsigned> hook_before = std::nullopt;
    };

    static bool has_gradient(const Parameter &parameter) {
        return parameter.tensor.grad().defined();
    }

    struct Accumulated {
        size_t id;
        c10::Stream stream;
    };

    /* Tensor::register_hook would fire too early, before the gradient is added to grad(). */
    struct Hook : torch::autograd::PostAccumulateGradHook {
        Hook(DataParallel &owner, size_t id) : owner(owner), id(id) {}
        void operator()(const torch::Tensor &) override {
            owner.in_hook([this] { owner.on_accumulated(id); });
        }
        DataParallel &owner;
        size_t id;
    };

    static std::unique_ptr<torch::autograd::PostAccumulateGradHook> &
    hook_of(const torch::Tensor &parameter) {
        return torch::autograd::impl::post_acc_grad_hooks(parameter);
    }

    static gradsync_dtype dtype_of(const std::string &name, const torch::Tensor &tensor) {
        switch (c10::toRealValueType(tensor.scalar_type())) {
        case torch::kFloat32:
            return GRADSYNC_F32;
        case torch::kFloat16:
            return GRADSYNC_F16;
        case torch::kBFloat16:
            return GRADSYNC_BF16;
        case torch::kFloat64:
            return GRADSYNC_F64;
        default:
            TORCH_CHECK(false, "gradsync: cannot reduce ", name, " of type ", tensor.dtype());
        }
    }

    c10::Stream current_stream() const {
        return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
    }

    /* An optimiser needs whole, scaled gradients. They also suit a program that asked for less,
     * since its shard is among them and the factor that is left to it is 1. */
    static gradsync_reducer_config honoured(const gradsync_reducer_config *given) {
        gradsync_reducer_config config = {};
        if (given) {
            TORCH_CHECK(given->struct_size >= sizeof given->struct_size,
                        "gradsync: the config's struct_size is not set");
            std::memcpy(&config, given, std::min(given->struct_size, sizeof config));
        }
        config.struct_size = sizeof config;
        const auto *bytes = reinterpret_cast<const char *>(&config);
        const size_t served = offsetof(gradsync_reducer_config, clip_norm) + sizeof(double);
        TORCH_CHECK(std::all_of(bytes + served, bytes + sizeof config, [](char b) { return !b; }),
                    "gradsync: the LibTorch adapter does not support model_group, "
                    "separate_shards, outer_rate or outer_momentum");
        config.measure_norm |= config.defer_scale; /* either gives the reducer a verdict */
        config.defer_scale = config.sharded = false;
        return config;
    }

    /* Backward runs roughly from the last parameter to the first. A tied one is listed once. A
     * frozen one costs nothing, unless it holds a gradient that an optimiser would apply. */
    std::vector<std::pair<std::string, torch::Tensor>> trainable() const {
        const auto named = module_.named_parameters();
        std::unordered_set<const c10::TensorImpl *> seen;
        std::vector<std::pair<std::string, torch::Tensor>> found;
        for (size_t i = named.size(); i-- > 0;) {
            const torch::Tensor &tensor = named[i].value();
            if (tensor.defined() && (tensor.requires_grad() || tensor.grad().defined()) &&
                seen.insert(tensor.unsafeGetTensorImpl()).second)
                found.emplace_back(named[i].key(), tensor);
        }
        return found;
    }

    void make_reducer() {
        remove_hooks();
        parameters_.clear();
        gradsync_reducer *created = nullptr;
        check(gradsync_reducer_create(group_, &config_, &created));
        reducer_.reset(created);
        reducer_is_lent_ = false;
        steps_ = 0;
        for (const auto &[name, tensor] : trainable())
            add_parameter(name, tensor);
        check(gradsync_reducer_commit(created));
        /* A parameter that is new may hold another value on each rank. */
        for (const torch::Tensor &parameter : module_.parameters())
            broadcast({parameter});
        if (shares_buffers_)
            broadcast_buffers();
        for (size_t id = 0; id < parameters_.size(); id++)
            hook_of(parameters_[id].tensor) = std::make_unique<Hook>(*this, id);
        hook_before_accumulation();
    }

    /* A frozen tensor takes no such hook, so each exchange tries again. */
    void hook_before_accumulation() {
        for (Parameter &parameter : parameters_)
            if (!parameter.hook_before && parameter.tensor.requires_grad())
                parameter.hook_before =
                    parameter.tensor.register_hook([this, &parameter](const torch::Tensor &grad) {
                        if (last_ && grad.defined() && detail::will_accumulate(parameter.tensor))
                            resume();
                    });
    }

    void resume() {
        if (last_)
            last_->undo(reducer_.get());
        last_.reset();
    }

    void remove_hooks() {
        for (const Parameter &parameter : parameters_) {
            hook_of(parameter.tensor).reset();
            if (parameter.hook_before)
                parameter.tensor.remove_hook(*parameter.hook_before);
        }
    }

    void add_parameter(const std::string &name, const torch::Tensor &tensor) {
        TORCH_CHECK(tensor.device() == device_, "gradsync: ", name, " is on ", tensor.device(),
                    ", but the group is on ", device_);
        TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "gradsync: ", name, " is not dense");
        TORCH_CHECK(!hook_of(tensor), "gradsync: ", name, " already has an accumulation hook");
        /* Commit compares names, so this makes it compare shapes and memory formats too. */
        const std::string label = c10::str(name, " ", tensor.sizes(), " by ", tensor.strides());
        check(gradsync_reducer_add(reducer_.get(), label.c_str(), nullptr,
                                   tensor.numel() * (tensor.is_complex() ? 2 : 1),
                                   dtype_of(name, tensor)));
        if (tensor.dim() >= 2 && tensor.numel() > 0 && tensor.is_contiguous())
            check(gradsync_reducer_set_rows(reducer_.get(), parameters_.size(), tensor.size(0)));
        parameters_.push_back({name, tensor, torch::empty_like(tensor, torch::kMeta), {}, {}});
    }

    /* One collective for all. Writing through data() leaves graphs that saved a buffer valid. */
    void broadcast(const std::vector<torch::Tensor> &tensors) {
        const torch::NoGradGuard no_grad;
        std::vector<torch::Tensor> targets, bytes;
        for (const torch::Tensor &tensor : tensors)
            if (tensor.defined() && tensor.numel() > 0) {
                targets.push_back(tensor.data());
                bytes.push_back(tensor.data().to(device_).contiguous().view(-1).view(torch::kByte));
            }
        if (bytes.empty() || !gradsync_is_distributed(group_))
            return;
        const torch::Tensor flat = torch::cat(bytes);
        check(gradsync_broadcast(group_, flat.data_ptr(), flat.nbytes(), GRADSYNC_U8, 0,
                                 detail::handle_of(current_stream())));
        if (gradsync_rank(group_) == 0)
            return;
        for (int64_t i = 0, offset = 0; i < static_cast<int64_t>(bytes.size()); i++) {
            const torch::Tensor &target = targets[i];
            bytes[i].copy_(flat.narrow(0, offset, bytes[i].numel()));
            offset += bytes[i].numel();
            if (bytes[i].data_ptr() != target.data_ptr())
                target.copy_(bytes[i].view(target.scalar_type()).view(target.sizes()));
        }
    }

    bool has_pending_steps() const {
        const gradsync_state state = detail::state_of(reducer_.get());
        return state.current_step != state.last_sync_step;
    }

    bool is_registered(const torch::Tensor &tensor) const {
        const auto *hook = dynamic_cast<const Hook *>(hook_of(tensor).get());
        if (!hook || &hook->owner != this)
            return false;
        const torch::Tensor &form = parameters_[hook->id].form;
        return tensor.device() == device_ && tensor.dtype() == form.dtype() &&
               tensor.sizes() == form.sizes() && tensor.strides() == form.strides();
    }

    void adopt_new_parameters() {
        for (const auto &[name, tensor] : trainable()) {
            if (is_registered(tensor))
                continue;
            TORCH_CHECK(!reducer_is_lent_, "gradsync: ", name,
                        " was unfrozen, added or converted; call update_parameters(), and then "
                        "make the settings of reducer() again");
            update_parameters();
            return;
        }
    }

    void begin_step() {
        adopt_new_parameters();
        resume();
        /* Only a real backward pass shows the order in which gradients become ready. */
        if (steps_++ == 1)
            check(gradsync_reducer_replan(reducer_.get()));
        const bool continues = has_pending_steps();
        for (Parameter &parameter : parameters_) {
            const torch::Tensor pending = std::exchange(parameter.pending, {});
            torch::Tensor &grad = parameter.tensor.mutable_grad();
            if (continues && pending.defined())
                grad = grad.defined() ? pending.add_(grad) : pending;
        }
    }

    /* Returns autograd's own exception. On a device's thread, the pass could outlast that. */
    std::exception_ptr run_autograd(const torch::Tensor &loss, bool retain_graph) {
        c10::AutogradState &state = c10::AutogradState::get_tls_state();
        const auto restore = c10::make_scope_exit([&, was = state.get_multithreading_enabled()] {
            state.set_multithreading_enabled(was);
            in_backward_ = false;
        });
        state.set_multithreading_enabled(false);
        in_backward_ = true;
        try {
            loss.backward({}, retain_graph);
            return nullptr;
        } catch (...) {
            if (std::exchange(hook_has_failed_, false))
                throw;
            /* Autograd joins the streams of backward only when a pass succeeds. */
            if (latest_)
                report_ready(latest_->id, latest_->stream);
            check(gradsync_reducer_skip(reducer_.get()));
            return std::current_exception();
        }
    }

    /* Unlike a bad batch, what the adapter refuses would come again in every step. */
    template <typename Action>
    void in_hook(const Action &action) {
        hook_has_failed_ = true;
        action();
        hook_has_failed_ = false;
    }

    /* The other ranks would wait for the rest of the step. Once finish has reported the failure,
     * the library has let go of the gradients. */
    void abandon_step(const char *reason) {
        latest_.reset();
        last_.reset();
        gradsync_group_abort(group_, reason);
        (void)gradsync_reducer_finish(reducer_.get(), detail::handle_of(current_stream()));
        for (Parameter &parameter : parameters_)
            parameter.bound.reset();
        module_.zero_grad(true);
    }

    /* Each gradient is reported one hook late. By then autograd has let go of it, which shows
     * whether anything else uses its memory. */
    void on_accumulated(size_t id) {
        if (!in_backward_)
            return;
        Parameter &parameter = parameters_[id];
        TORCH_CHECK(std::exchange(parameter.accumulated_in_step, steps_) != steps_,
                    "gradsync: ", parameter.name,
                    " is accumulated into twice in one backward pass");
        if (const auto previous = std::exchange(latest_, Accumulated{id, current_stream()}))
            report_ready(previous->id, previous->stream);
    }

    /* Autograd may adopt as grad() memory that another gradient, or the rest of backward, still
     * reads; reducing that in place would spoil both. A view is the caller's own arrangement. */
    static bool reducible_in_place(const torch::Tensor &grad, const torch::Tensor &parameter) {
        return grad.strides() == parameter.strides() && !grad.is_conj() && !grad.is_neg() &&
               (grad.is_view() || grad.storage().use_count() == 1);
    }

    /* zero_grad() frees gradients, so their addresses are bound anew in every step. */
    void report_ready(size_t id, c10::Stream stream) {
        Parameter &parameter = parameters_[id];
        torch::Tensor &grad = parameter.tensor.mutable_grad();
        TORCH_CHECK(grad.layout() == torch::kStrided, "gradsync: ", parameter.name,
                    " has a sparse gradient, which cannot be reduced");
        if (!reducible_in_place(grad, parameter.tensor)) {
            const c10::StreamGuard on_stream(stream);
            grad = torch::empty_like(parameter.tensor).copy_(grad);
        }
        parameter.bound = grad;
        check(gradsync_reducer_bind(reducer_.get(), id, grad.data_ptr()));
        check(gradsync_reducer_ready(reducer_.get(), id, 1, detail::handle_of(stream)));
        parameter.reported_in_step = steps_;
    }

    /* New memory receives the other ranks' gradient. */
    void report_absent(size_t id, c10::Stream stream) {
        Parameter &parameter = parameters_[id];
        parameter.bound = torch::empty_like(parameter.tensor);
        check(gradsync_reducer_bind(reducer_.get(), id, parameter.bound.data_ptr()));
        check(gradsync_reducer_absent(reducer_.get(), id, detail::handle_of(stream)));
    }

    /* Autograd has already made the current stream wait for all the streams of backward. */
    bool finish() {
        const c10::Stream stream = current_stream();
        const gradsync_state before = detail::state_of(reducer_.get());
        latest_.reset();
        for (size_t id = 0; id < parameters_.size(); id++) {
            if (!parameters_[id].tensor.grad().defined())
                report_absent(id, stream);
            else if (parameters_[id].reported_in_step != steps_)
                report_ready(id, stream);
        }
        check(gradsync_reducer_finish(reducer_.get(), detail::handle_of(stream)));
        /* Any rank may have skipped, so only the result tells whether to apply the gradients. */
        const gradsync_result outcome = result();
        for (size_t id = 0; id < parameters_.size(); id++) {
            Parameter &parameter = parameters_[id];
            torch::Tensor &grad = parameter.tensor.mutable_grad();
            const torch::Tensor bound = std::exchange(parameter.bound, {});
            if (!outcome.exchanged && !config_.hold_updates)
                parameter.pending = grad;
            grad = outcome.apply && outcome.used[id] ? bound : torch::Tensor();
        }
        if (outcome.apply)
            note_exchange(before, outcome.norm);
        if (outcome.exchanged && !outcome.skipped)
            non_finite_steps_ = outcome.non_finite ? non_finite_steps_ + 1 : 0;
        TORCH_CHECK(non_finite_steps_ < max_non_finite_steps,
                    "gradsync: a gradient was not finite in each of the last ", non_finite_steps_,
                    " steps");
        if (outcome.exchanged && shares_buffers_)
            broadcast_buffers();
        return outcome.apply;
    }

    void note_exchange(const gradsync_state &before, double norm) {
        double factor = before.weighted ? before.weight : 1;
        if (config_.op == GRADSYNC_SUM)
            factor /= gradsync_num_workers(group_);
        if (config_.clip_norm > 0)
            factor *= std::max(1.0, norm / config_.clip_norm);
        last_.emplace(factor, before.weighted ? std::optional(before.weight) : std::nullopt);
        for (const Parameter &parameter : parameters_)
            if (has_gradient(parameter))
                last_->add(parameter.tensor);
        hook_before_accumulation();
    }

    torch::nn::Module &module_;
    gradsync_group *group_;
    torch::Device device_;
    gradsync_reducer_config config_;
    std::vector<Parameter> parameters_; /* by tensor id */
    std::unique_ptr<gradsync_reducer, void (*)(gradsync_reducer *)> reducer_{
        nullptr, gradsync_reducer_destroy};
    std::optional<Accumulated> latest_;
    std::optional<detail::LastExchange> last_; /* until more is accumulated */
    uint64_t steps_ = 0;
    int non_finite_steps_ = 0; /* in a row */
    bool in_backward_ = false, hook_has_failed_ = false;
    bool reducer_is_lent_ = false, shares_buffers_ = true;
};

} // namespace gradsync

#endif
