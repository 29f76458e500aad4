"""Every private name of PyTorch that the package uses, since a release may change any of them.

Importing this evaluates few, so most that go break only the feature that needs them.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from gradsync import Refused

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])

UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"  # a GradScaler's operation

# The private methods that PyTorch calls on a process group, and the ones that serve as them.
_PROCESS_GROUP_METHODS = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "_start_coalescing": "coalesce",
    "_end_coalescing": "coalesce",
    "_get_backend": "backend_for",
    "_set_group_name": "setGroupName",
    "_set_group_desc": "setGroupDesc",
}


def _device_types(group: Any) -> Any:
    """Empty while PyTorch sets the group up, or it would attach hooks that need a C++ backend."""
    return group.device_types() if group in torch.distributed.distributed_c10d._world.pg_map else []


def with_private_methods(process_group: _Class) -> _Class:
    for private, public in _PROCESS_GROUP_METHODS.items():
        setattr(process_group, private, getattr(process_group, public))
    process_group._device_types = property(_device_types)  # type: ignore[attr-defined]
    return process_group


_NO_RANGE = contextlib.nullcontext()


def profiler_range(name: str) -> contextlib.AbstractContextManager[object]:
    """Without a profiler, record_function would still cost some microseconds."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _NO_RANGE


def profiled(name: str, start: Callable[[], Any]) -> Any:
    """Starts a work. Under PyTorch's profiler, an event then lasts until its future is complete."""
    if not torch.autograd._profiler_enabled():
        return start()
    with torch.profiler.record_function(name) as event:
        work = start()
        work.profiled = event._call_end_callbacks_on_future(work.future)
    return work


def backward_task() -> int:
    """Autograd's number for the backward pass that this thread is in, or -1."""
    task: int = torch._C._current_graph_task_id()
    return task


def running_node() -> Any:
    """The autograd node that this thread is inside, or None."""
    return torch._C._current_autograd_node()


def after_backward(callback: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulates_everywhere() -> bool:
    """In a node's hook: this is a backward() without `inputs`, and so no autograd.grad()."""
    return bool(torch.autograd._is_checkpoint_valid())


def in_compiled_backward() -> bool:
    return bool(torch._dynamo.compiled_autograd.in_compiled_autograd_region)


def task_and_stream_readers(device: torch.device) -> tuple[Callable[[], int], Callable[[], int]]:
    """backward_task and the current stream's handle, as built-ins, for a hook's sake."""
    task = torch._C._current_graph_task_id
    if device.type != "cuda":
        return task, int
    return task, functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def untraced(function: _Function, *, recursive: bool = True) -> _Function:
    """As torch.compiler.disable, but the compiler is imported only by the first call."""
    wrapped: _Function = torch._disable_dynamo(function, recursive)
    return wrapped


@functools.cache
def compile_only_inline(function: Callable[..., Any]) -> None:
    """The compiler may trace through it, but compiles nothing when plain Python has called it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def is_shared(grad: torch.Tensor) -> bool:
    """Autograd may adopt memory that another gradient, the rest of backward or a graph still uses.

    A view is the caller's own arrangement.
    """
    core = torch._C
    return core._storage_Use_Count(core._storage_address(grad)) > 1 and not grad._is_view()


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """These change if a tensor is replaced, or written other than by a GradScaler or `data`."""
    return [tensor._cdata + tensor._version for tensor in tensors]


def version(tensor: torch.Tensor) -> int:
    return int(tensor._version)


def memory_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and all its views."""
    return int(torch._C._storage_address(tensor))


def has_memory(tensor: torch.Tensor) -> bool:
    """False of sparse tensors, and of those inside torch.func."""
    return bool(torch._C._has_storage(tensor))


def as_plain_tensors() -> Any:
    """Inside this context, operations ignore the __torch_function__ of subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def in_dispatch_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def is_local_operation(function: Any) -> bool:
    """It is no collective, and no operator of torch.ops, which could write any argument."""
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    module = getattr(function, "__module__", None) or "torch"
    return not is_operator and module.startswith("torch") and "distributed" not in module


def allow_in_foreach(subclass: type) -> None:
    importlib.import_module("torch.utils._foreach_utils")._foreach_supported_types.append(subclass)


def implementations(tensors: Iterable[torch.Tensor]) -> list[int]:
    """These change with torch.utils.swap_tensors."""
    return [tensor._cdata for tensor in tensors]


def reattach_hooks(tensor: torch.Tensor) -> None:
    """After a swap, a tensor lists hooks that autograd no longer knows."""
    tensor._backward_hooks = tensor._backward_hooks


def has_hooks_after_accumulation(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def divide_all(tensors: list[torch.Tensor], divisor: Any) -> None:
    if tensors:
        torch._foreach_div_(tensors, divisor)


def copy_all(targets: list[torch.Tensor], sources: list[Any]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def multiply_all(tensors: list[torch.Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def add_quotients(*rows: tuple[torch.Tensor, ...]) -> Any:
    """Gives a + b / c for each row (a, b, c), in one launch."""
    return torch._foreach_addcdiv(*zip(*rows, strict=True))


def norms_of(tensors: list[torch.Tensor]) -> torch.Tensor:
    """In F32 at least, in which a scaled F16 gradient's norm does not overflow."""
    narrow = [tensor for tensor in tensors if tensor.itemsize < 4]
    wide = [tensor for tensor in tensors if tensor.itemsize >= 4]
    norms = [*torch._foreach_norm(narrow, 2, torch.float32)] if narrow else []
    norms += torch._foreach_norm(wide) if wide else []
    return torch.stack(norms)


def norm_of_all(tensors: list[torch.Tensor]) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(norms_of(tensors))
    return norm.float()


def zero_all(tensors: list[torch.Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def wraps_other_tensors(tensor: torch.Tensor) -> bool:
    """True of subclasses such as DTensor."""
    return hasattr(tensor, "__tensor_flatten__")


def member_views(module: torch.nn.Module) -> list[Iterable[Any]]:
    """Live views of the parameters, buffers and children of the module and all below it."""
    return [
        members.values()
        for each in module.modules()
        for members in (each._parameters, each._buffers, each._modules)
    ]


def loss_scale(scaler: Any) -> Any:
    """A GradScaler's scale on its device, or None if it is off or has scaled nothing."""
    return scaler._scale if scaler is not None and scaler.is_enabled() else None


def has_checked(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """The GradScaler has looked at this optimiser's gradients since its last update."""
    return bool(scaler.is_enabled() and id(optimizer) in scaler._per_optimizer_states)


def has_unscaled(scaler: Any, optimizer: torch.optim.Optimizer) -> bool:
    """Or has stepped it, which also leaves its gradients unscaled."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def ignored_names(module: torch.nn.Module) -> set[str]:
    """The parameters and buffers that the module hides from DDP."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def timeout_of(process_group: Any, device: torch.device) -> timedelta | None:
    if seconds := getattr(process_group, "_timeout_s", None):  # the "gradsync" backend's
        return timedelta(seconds=seconds)
    try:
        timeout: timedelta = process_group._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):
        return None
    return timeout


def wrap_rendezvous(wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets PyTorch's handler and its arguments."""
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    for scheme in ("env", "tcp"):
        if getattr(handlers[scheme], "func", None) is not wrapper:
            handlers[scheme] = functools.partial(wrapper, handlers[scheme])


def backend_being_started() -> str | None:
    """Of the init_process_group under way, which does not tell its rendezvous."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "init_process_group":
            return str(frame.f_locals.get("backend"))
    return None


def resize_default_group(size: int) -> None:
    world = torch.distributed.distributed_c10d._world
    world.pg_group_ranks[world.default_pg] = {rank: rank for rank in range(size)}


def reset_sharded_modules(module: torch.nn.Module) -> None:
    """Makes FSDP2 forget a pass that has raised, and the collectives that it had started."""
    states = [
        each._get_fsdp_state() for each in module.modules() if hasattr(each, "_get_fsdp_state")
    ]
    for root in {id(state): state for state in states if state._is_root}.values():
        if root._device.type == "cuda":
            torch.cuda.synchronize(root._device)
        root._comm_ctx.all_gather_state = None
        groups = [group for state in root._state_ctx.all_states for group in _sharded_groups(state)]
        for group in groups:
            group._all_gather_result = None
        if hasattr(root, "_reset_iter_state"):  # PyTorch 2.11 lacks it
            root._reset_iter_state()
            continue
        idle = type(root._training_state).IDLE
        root._comm_ctx.reduce_scatter_state = root._state_ctx.iter_forward_root = None
        root._comm_ctx.post_forward_order.clear()
        root._state_ctx.post_backward_final_callback_queued = False
        for state in root._state_ctx.all_states:
            state._training_state = idle
            state._modules_to_run_forward.clear()
        for group in groups:
            group._training_state, group._partial_reduce_output = idle, None
            group._post_forward_indices.clear()
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
            group._to_sharded()


def _sharded_groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group]


def uses_nccl(group: Any) -> bool:
    """False once the process group has been destroyed."""
    name = torch.distributed.distributed_c10d._world.pg_map.get(group, ("",))[0]
    return bool("nccl" in name or name == "undefined")


def count_nccl_calls(device: torch.device) -> int:
    """How many collectives the "nccl" backend has made, in all process groups."""
    count = 0
    for group in torch.distributed.distributed_c10d._world.pg_map:
        if uses_nccl(group):
            with contextlib.suppress(AttributeError, RuntimeError):
                count += group._get_backend(device)._get_sequence_number_for_group()
    return count


def is_joining(joinable: Any) -> bool:
    """A torch.distributed.algorithms.Join has been made over it."""
    return bool(joinable._join_config.enable)


def set_active_ddp(wrapper: Any) -> Any:
    """Dynamo cuts graphs at this wrapper's buckets. Returns the one before."""
    ddp = torch.nn.parallel.DistributedDataParallel
    before, ddp._active_ddp_module = ddp._active_ddp_module, wrapper
    return before


class DdpReducer:
    """What Lightning calls on DDP's reducer before a backward pass inside forward."""

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, outputs: object) -> None:
        """The wrapper exchanges such a pass without being told."""


class DdpInternals(torch.nn.parallel.DistributedDataParallel):
    """The private methods of DDP that trainers call."""

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _register_buffer_comm_hook(self, *arguments: Any, **keywords: Any) -> None:
        raise Refused("a communication hook for buffers is not supported", "UNSUPPORTED")

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        hooks = importlib.import_module("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
        self.register_comm_hook(None, getattr(hooks, f"{comm_hook_type.name.lower()}_hook"))


def leaves(nested: Any) -> list[Any]:
    if isinstance(nested, list | tuple):
        return [leaf for each in nested for leaf in leaves(each)]
    return leaves([*nested.values()]) if isinstance(nested, dict) else [nested]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, nested)
