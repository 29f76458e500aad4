"""Every private name of PyTorch that the package uses, since a release may change any of them.

Importing this evaluates none, so a name that has gone breaks only the feature that needs it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)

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


def profiled(name: str, start: Callable[[], Any]) -> Any:
    """Starts a work. Under PyTorch's profiler, an event then lasts until its future is complete."""
    if not torch.autograd._profiler_enabled():
        return start()
    with torch.profiler.record_function(name) as event:
        work = start()
        event._call_end_callbacks_on_future(work.future)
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


def _storage_users(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    users: int = torch._C._storage_Use_Count(storage._cdata)
    return users


@functools.cache
def _one_user() -> int:
    return _storage_users(torch.empty(1, device="cpu"))


def is_shared(grad: torch.Tensor) -> bool:
    """Autograd may adopt memory that another gradient, the rest of backward or a graph still uses.

    A view is the caller's own arrangement.
    """
    return not grad._is_view() and _storage_users(grad) != _one_user()


def wraps_other_tensors(tensor: torch.Tensor) -> bool:
    """True of subclasses such as DTensor."""
    return hasattr(tensor, "__tensor_flatten__")


def ddp_ignore_list(module: torch.nn.Module) -> str | None:
    """The name of the attribute with which the module hides tensors from DDP, if it does."""
    name = "_ddp_params_and_buffers_to_ignore"
    return name if getattr(module, name, None) else None


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, nested)
