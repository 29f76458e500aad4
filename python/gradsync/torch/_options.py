"""Turns DDP's arguments and communication hooks into a group and a reducer's options."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gradsync import Group, Reducer, Refused, id_create
from gradsync.torch import _communicators, _internals, _tensors

# These only tune DDP, or tell it what this wrapper does by itself.
_NEEDLESS = ("skip_all_reduce_unused_params", "batched_grad_copy", "lazy_bucket_allocation")
# These options of a reducer leave gradients that a PyTorch optimiser cannot apply as they are.
_UNSUPPORTED = (
    "defer_scale",
    "sharded",
    "separate_shards",
    "model_group",
    "outer_rate",
    "outer_momentum",
)
_STOCK_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks."
_WIRES_OF_HOOKS = {
    "default_hooks.allreduce_hook": None,
    "default_hooks.fp16_compress_hook": "f16",
    "default_hooks.bf16_compress_hook": "bf16",
    "powerSGD_hook.powerSGD_hook": "low_rank",
    "powerSGD_hook.batched_powerSGD_hook": "low_rank",
}


def reducer_options(given: dict[str, Any]) -> dict[str, Any]:
    """None stands for an option's default."""
    known = [name for name in inspect.signature(Reducer).parameters if name != "group"]
    known = [name for name in known if name not in _UNSUPPORTED]
    for name, value in given.items():
        if name in _UNSUPPORTED and value:
            raise Refused(f"the option {name} is not supported by DataParallel", "UNSUPPORTED")
        if name not in (*known, *_UNSUPPORTED, *_NEEDLESS):
            raise TypeError(
                f"there is no option called {name}; the reducer's are {', '.join(known)}"
            )
    options = {name: given[name] for name in known if given.get(name) is not None}
    for name in options.keys() & {"op", "wire"}:
        options[name] = str(options[name]).strip().lower().replace("-", "_")
    clip_norm = options.get("clip_norm", 0)
    with contextlib.suppress(TypeError, ValueError):
        options["clip_norm"] = float(clip_norm)
        if not math.isnan(options["clip_norm"]) and options["clip_norm"] >= 0:
            return options
    raise Refused(f"clip_norm is {clip_norm!r}; it must be a number, and not negative")


def options_for_hook(state: Any, hook: Callable[..., Any], process_group: Any) -> dict[str, Any]:
    """The options that do what one of PyTorch's stock hooks does."""
    name = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__name__', type(hook).__name__)}"
    name = name.removeprefix(_STOCK_HOOKS)
    if name.removesuffix("_compress_wrapper_hook") in ("default_hooks.fp16", "default_hooks.bf16"):
        inner = options_for_hook(
            state, inspect.getclosurevars(hook).nonlocals["hook"], process_group
        )
        if not inner:
            return {"wire": "bf16" if "bf16" in name else "f16"}
    if name not in _WIRES_OF_HOOKS:
        raise Refused(
            f"the communication hook {name} is not supported; DataParallel has a wire for each of "
            f"{', '.join(_WIRES_OF_HOOKS)}",
            "UNSUPPORTED",
        )
    wire = _WIRES_OF_HOOKS[name]
    theirs = state.process_group if wire == "low_rank" else state
    if theirs is not None and theirs is not process_group:
        ranks = process_group and dist.get_process_group_ranks(process_group)
        if dist.get_process_group_ranks(theirs) != ranks:
            raise Refused(f"the hook {name} has other ranks than the wrapper", "UNSUPPORTED")
    if wire != "low_rank":
        return {"wire": wire} if wire else {}
    rank, first = state.matrix_approximation_rank, state.start_powerSGD_iter
    return {"wire": wire, "low_rank": rank, "low_rank_from": first}


def default_process_group() -> Any:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def timeout_of(process_group: Any, device: torch.device) -> float | None:
    return _tensors.chosen_timeout_s(_internals.timeout_of(process_group, device))


def join_group(
    process_group: Any, device: torch.device, timeout_s: float | None, min_workers: int | None
) -> Group:
    """Collective. Without a process group, the ranks are those of the launcher's job."""
    if device.type == "cuda":
        _communicators.watch_nccl()
    if process_group is None:
        return _tensors.join(device, None, timeout_s, min_workers, orders_launches=True)
    rank = dist.get_rank(process_group)
    if rank < 0:
        raise Refused("this process is not a member of process_group")
    sent = [id_create() if rank == 0 else b""]
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.broadcast_object_list(sent, dist.get_global_rank(process_group, 0), process_group)
    place = sent[0], rank, dist.get_world_size(process_group)
    timeout_s = timeout_s or timeout_of(process_group, device)
    return _tensors.join(device, place, timeout_s, min_workers, orders_launches=True)
