"""Hooks into the step of every PyTorch optimiser, and finds optimisers and loss scalers."""

from __future__ import annotations

import functools
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsync.torch._internals import has_checked, is_view

_MISSING = object()
# These pass `found_inf` and `grad_scale` to their kernels. A subclass may do more in its step.
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
# What to take back when an optimiser's step has ended.
_undo: weakref.WeakKeyDictionary[Optimizer, list[Callable[[Any], None]]] = (
    weakref.WeakKeyDictionary()
)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_fused(optimizer: Optimizer) -> bool:
    return type(optimizer) in _FUSABLE and all(g.get("fused") for g in optimizer.param_groups)


def can_skip_on_device(optimizer: Optimizer, trainable: int) -> bool:
    """A skipped step would leave a new momentum of SGD uninitialised."""
    has_momentum = any(group.get("momentum") for group in optimizer.param_groups)
    return is_fused(optimizer) and not (has_momentum and len(optimizer.state) < trainable)


def would_spoil_its_state(optimizer: Optimizer, trainable: int) -> bool:
    """A GradScaler is about to skip such a step, which would leave each rank other garbage."""
    found_inf = getattr(optimizer, "found_inf", None)
    if found_inf is None or not is_fused(optimizer) or can_skip_on_device(optimizer, trainable):
        return False
    return bool(found_inf)


def set_for_step(optimizer: Optimizer, name: str, value: torch.Tensor) -> None:
    before = getattr(optimizer, name, _MISSING)

    def restore(optimizer: Optimizer) -> None:
        if getattr(optimizer, name, None) is not value:
            return
        if before is _MISSING:
            delattr(optimizer, name)
        else:
            setattr(optimizer, name, before)

    setattr(optimizer, name, value)
    _undo.setdefault(optimizer, []).append(restore)


def hide_gradient(optimizer: Optimizer, parameter: torch.Tensor) -> None:
    """The step leaves this parameter alone. A view of the program's buffer comes back, zeroed."""
    grad, parameter.grad = parameter.grad, None
    if grad is not None and is_view(grad):
        grad.detach().zero_()
        _undo.setdefault(optimizer, []).append(lambda _: setattr(parameter, "grad", grad))


def _end_step(optimizer: Optimizer, *_: object) -> None:
    for undo in reversed(_undo.pop(optimizer, ())):
        undo(optimizer)


@functools.cache
def call_before_updates(decide: Callable[[Optimizer], None]) -> None:
    """From now on `decide` runs in each optimiser's step, once the gradients are final."""

    def begin_step(optimizer: Optimizer, arguments: Any, keywords: dict[str, Any]) -> Any:
        _end_step(optimizer)  # the last one may have raised
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            decide(optimizer)
            return None

        @torch.compiler.disable
        def decide_now() -> None:
            _end_step(optimizer)
            decide(optimizer)

        def evaluate(*inputs: Any, **options: Any) -> Any:
            loss = closure(*inputs, **options)
            decide_now()
            return loss

        if "closure" in keywords:
            return arguments, {**keywords, "closure": evaluate}
        return (optimizer, evaluate, *arguments[2:]), keywords

    register_optimizer_step_pre_hook(torch.compiler.disable(begin_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_end_step))


def call_at_zero_grad(optimizer: Optimizer, callback: Callable[[], None]) -> None:
    """Once. PyTorch has no hook for this, so the method is replaced, as schedulers do `step`."""
    own, reference = vars(optimizer).get("zero_grad"), weakref.ref(optimizer)

    def zero_grad(*arguments: Any, **keywords: Any) -> Any:
        live: Any = reference()
        if vars(live).get("zero_grad") is zero_grad:
            del live.zero_grad
            if own is not None:
                live.zero_grad = own
        callback()
        return (own or functools.partial(type(live).zero_grad, live))(*arguments, **keywords)

    vars(optimizer)["zero_grad"] = zero_grad


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def find_all(kind: type) -> list[Any]:
    """Every instance in the process. This takes some milliseconds, so no steady step calls it."""
    kinds = set(_with_subclasses(kind))
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def scaler_at_work(optimizer: Optimizer, searches: bool) -> Any:
    """The GradScaler that is calling this step or, by a search, one that has unscaled for it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "step" and frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, torch.amp.GradScaler) and caller.is_enabled():
                return caller
    scalers = find_all(torch.amp.GradScaler) if searches else []
    return next((scaler for scaler in scalers if has_checked(scaler, optimizer)), None)
