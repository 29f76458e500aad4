// PyTorch's CUDA operators on gpusim. Each first runs dry, which allocates its results and counts
// its launches. Its twin, the CPU's operator of the same name, is then queued on the current
// stream.
#include "cudart/operator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>
#include <shared_mutex>

namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

IValue map_tensors(const IValue &value, c10::function_ref<Tensor(const Tensor &)> change) {
    if (value.isTensor())
        return value.toTensor().defined() ? change(value.toTensor()) : value;
    if (!value.isList())
        return value;
    c10::impl::GenericList changed(value.toList().elementType());
    for (const IValue &item : value.toListRef())
        changed.push_back(map_tensors(item, change));
    return changed;
}

// A CPU tensor with the layout of `like` at any address. It owns nothing.
Tensor view_at(const void *address, const Tensor &like) {
    Tensor view = at::from_blob(const_cast<void *>(address), like.sizes(), like.strides(),
                                at::TensorOptions(like.scalar_type()));
    view._set_conj(like.is_conj());
    view._set_neg(like.is_neg());
    return view;
}

// What a twin keeps of a tensor. It holds no device storage, so that the caching allocator hands
// the memory out again as on a GPU. It holds nothing of Python's either, which would need the GIL.
Tensor keep(const Tensor &tensor) {
    if (tensor.is_cuda())
        return view_at(tensor.const_data_ptr(), tensor);
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
}

struct Dimension {
    int64_t stride, size; // the stride is in bytes
    auto operator<=>(const Dimension &) const = default;
};

// The dimensions are sorted. Gaps between the elements are not noted.
void note_runs(sim_run *run, const char *address, int64_t bytes, c10::ArrayRef<Dimension> rest,
               bool writes) {
    if (rest.empty())
        return gpusim_twin_note(run, address, bytes, writes);
    auto [stride, size] = rest.front();
    if (stride == bytes)
        return note_runs(run, address, bytes * size, rest.slice(1), writes);
    for (int64_t i = 0; i < rest.back().size; i++)
        note_runs(run, address + i * rest.back().stride, bytes, rest.slice(0, rest.size() - 1),
                  writes);
}

// Turns a kept tensor into one that the host can use.
Tensor open(sim_run *run, const Tensor &kept, bool writes) {
    auto address = static_cast<const char *>(kept.const_data_ptr());
    if (kept.numel() == 0 || !gpusim_is_device_memory(address))
        return kept;
    int64_t width = kept.element_size(), span = width;
    std::vector<Dimension> dimensions;
    for (int64_t i = 0; i < kept.dim(); i++) {
        span += (kept.size(i) - 1) * kept.stride(i) * width;
        if (kept.size(i) > 1 && kept.stride(i) > 0)
            dimensions.push_back({kept.stride(i) * width, kept.size(i)});
    }
    std::sort(dimensions.begin(), dimensions.end());
    Tensor opened = view_at(gpusim_twin_locate(run, address, span), kept);
    note_runs(run, address, width, dimensions, writes);
    return opened;
}

// The schemas of batch normalisation do not say that training updates the running statistics.
bool writes_argument(const c10::FunctionSchema &schema, const Stack &arguments, size_t index) {
    const c10::Argument &formal = schema.arguments()[index];
    if (formal.alias_info())
        return formal.alias_info()->isWrite();
    auto training = schema.argumentIndexWithName("training");
    return formal.name().starts_with("running_") && training && arguments[*training].toBool();
}

// The CPU leaves empty some results that only the GPU's backward pass needs.
void store_result(sim_run *run, const IValue &target, const IValue &result) {
    if (target.isList()) {
        for (size_t i = 0; i < target.toListRef().size(); i++)
            store_result(run, target.toListRef()[i], result.toListRef().at(i));
    } else if (target.isTensor() && target.toTensor().numel() > 0 && result.isTensor() &&
               result.toTensor().numel() > 0) {
        open(run, target.toTensor(), true)
            .copy_(result.toTensor().reshape(target.toTensor().sizes()));
    }
}

// gpusim's threads outlast PyTorch's static objects, so no twin may run once the process is ending.
auto &twins_lock = *new std::shared_mutex;
bool is_ending = false;

struct Twin {
    c10::OperatorHandle op;
    Stack arguments, results;

    void compute(sim_run *run) const {
        c10::impl::ExcludeDispatchKeyGuard plain(
            c10::autograd_dispatch_keyset_with_ADInplaceOrView);
        Stack stack;
        for (size_t i = 0; i < arguments.size(); i++) {
            bool writes = writes_argument(op.schema(), arguments, i);
            stack.push_back(
                map_tensors(arguments[i], [&](const Tensor &t) { return open(run, t, writes); }));
        }
        op.callBoxed(stack);
        for (size_t i = 0; i < results.size(); i++)
            store_result(run, results[i], stack[i]);
    }

    static void run(void *self, sim_run *run) try {
        std::shared_lock running(twins_lock);
        if (!is_ending)
            static_cast<Twin *>(self)->compute(run);
    } catch (const c10::Error &error) {
        gpusim_twin_fail(run, error.what_without_backtrace());
    } catch (const std::exception &error) {
        gpusim_twin_fail(run, error.what());
    }

    static void release(void *self) {
        std::shared_lock running(twins_lock);
        if (!is_ending)
            delete static_cast<Twin *>(self);
    }
};

// A NULL name suspends the dry run around it.
struct DryRun {
    static inline thread_local const char *current = nullptr;
    const char *outer = current;

    explicit DryRun(const char *name) {
        gpusim_run_dry(current = name);
    }
    ~DryRun() {
        gpusim_run_dry(current = outer);
    }
};

std::optional<at::Device> gpu_among(const Stack &values) {
    std::optional<at::Device> gpu;
    for (const IValue &value : values)
        map_tensors(value, [&](const Tensor &t) {
            gpu = t.is_cuda() ? t.device() : gpu;
            return t;
        });
    return gpu;
}

// The dry run has advanced the offset, so each operator draws other numbers.
at::Generator generator_on_host(const IValue &given, at::Device gpu) {
    at::Generator own =
        given.isNone() ? at::globalContext().defaultGenerator(gpu) : given.toGenerator();
    return at::detail::createCPUGenerator(c10::hash_combine(own.current_seed(), own.get_offset()));
}

// The result's size depends on the data, so on a GPU the host waits too. Another operator may
// need that size in its dry run, as indexing by a mask does.
void run_and_wait(const c10::OperatorHandle &op, Stack &stack) {
    DryRun suspended(nullptr);
    Stack values = torch::jit::pop(stack, op.schema().arguments().size());
    at::Device gpu = gpu_among(values).value();
    for (IValue &value : values)
        value = map_tensors(value, [](const Tensor &t) { return t.cpu(); });
    op.callBoxed(values);
    for (const IValue &value : values)
        stack.push_back(map_tensors(value, [&](const Tensor &t) { return t.to(gpu); }));
}

class Kernel : public c10::OperatorKernel {
  public:
    Kernel(const c10::OperatorHandle &op, std::string name, bool waits)
        : real_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)), name_(std::move(name)),
          waits_(waits) {}

    void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet keys, Stack *stack) {
        if (waits_)
            return run_and_wait(op, *stack);
        if (gpusim_runs_dry())
            return real_.callBoxed(op, keys, stack);
        Stack arguments = torch::jit::last(*stack, op.schema().arguments().size()).vec();
        // Between devices, the real cudaMemcpyAsync must run.
        if (name_ == "aten::copy_" &&
            arguments[0].toTensor().device() != arguments[1].toTensor().device())
            return real_.callBoxed(op, keys, stack);
        {
            DryRun dry(name_.c_str());
            real_.callBoxed(op, keys, stack);
        }
        queue_twin(op, arguments, torch::jit::last(*stack, op.schema().returns().size()).vec());
    }

  private:
    void queue_twin(const c10::OperatorHandle &op, const Stack &arguments, const Stack &results) {
        std::optional<at::Device> gpu = gpu_among(results);
        if (!gpu && !(gpu = gpu_among(arguments)))
            return;
        c10::impl::ExcludeDispatchKeyGuard plain(
            c10::autograd_dispatch_keyset_with_ADInplaceOrView);
        auto twin = std::make_unique<Twin>(Twin{op, {}, {}});
        for (size_t i = 0; i < arguments.size(); i++) {
            if (op.schema().arguments()[i].name() == "generator")
                twin->arguments.emplace_back(generator_on_host(arguments[i], *gpu));
            else if (arguments[i].isDevice())
                twin->arguments.emplace_back(at::Device(at::kCPU));
            else
                twin->arguments.push_back(map_tensors(arguments[i], keep));
        }
        for (size_t i = 0; i < results.size(); i++) {
            bool is_an_argument = op.schema().returns()[i].alias_info();
            twin->results.push_back(is_an_argument ? IValue() : map_tensors(results[i], keep));
        }
        c10::cuda::CUDAGuard current(*gpu);
        C10_CUDA_CHECK(
            gpusim_enqueue_twin(c10::cuda::getCurrentCUDAStream(),
                                {name_.c_str(), Twin::run, Twin::release, twin.release()}));
    }

    c10::SafeKernelFunction real_;
    std::string name_;
    bool waits_;
};

struct Silence : c10::WarningHandler {
    void process(const c10::Warning &) override {}
};

} // namespace

// The name is such as "aten::add.Tensor".
extern "C" void gpusim_take_operator(const char *name, bool waits) {
    static auto *library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA,
                                              __FILE__, __LINE__);
    Silence silence; // PyTorch warns of a kernel that is replaced
    c10::WarningUtils::WarningHandlerGuard silenced(&silence);
    auto op = c10::Dispatcher::singleton().findSchema(torch::jit::parseName(name)).value();
    library->impl(
        name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op, name, waits)));
}

extern "C" void gpusim_stop_twins() {
    std::unique_lock alone(twins_lock);
    is_ending = true;
}
