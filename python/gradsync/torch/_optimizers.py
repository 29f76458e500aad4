"""Hooks into the step of every PyTorch optimiser, and finds optimisers and loss scalers."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradsync.torch._internals import after_backward, has_checked, is_view, loss_scale, untraced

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


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def find_all(kind: type) -> list[Any]:
    """Every instance in the process. This takes some milliseconds, so no steady step calls it."""
    kinds = set(_with_subclasses(kind))
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]


def has_model_averager() -> bool:
    """PyTorch's post-local SGD has one."""
    averagers = sys.modules.get("torch.distributed.algorithms.model_averaging.averagers")
    return bool(averagers and find_all(averagers.ModelAverager))


class _ScaledPass:
    """Autograd keeps this callback for as long as the backward pass of a scaled loss lasts."""

    running: ClassVar[weakref.WeakSet[_ScaledPass]] = weakref.WeakSet()

    def __init__(self, scaler: Any) -> None:
        self.scaler = scaler
        self.running.add(self)

    def __call__(self) -> None:
        pass


def _marking_losses(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def scale_and_mark(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaled is not outputs:  # as it is if the scaler is off
            _mark(scaler, scaled)
        return scaled

    return scale_and_mark


@untraced
def _mark(scaler: Any, losses: Any) -> None:
    for loss in losses if isinstance(losses, list | tuple) else [losses]:
        if node := getattr(loss, "grad_fn", None):
            node.register_prehook(untraced(lambda _: after_backward(_ScaledPass(scaler))))


@functools.cache
def watch_scalers() -> None:
    """PyTorch has no hook for GradScaler.scale, so the method is wrapped."""
    for kind in set(_with_subclasses(torch.amp.GradScaler)):
        if scale := vars(kind).get("scale"):
            kind.scale = _marking_losses(scale)  # type: ignore[attr-defined]


class LossScale:
    """A GradScaler's present scale.

    A copy takes a launch, so it is put off until update(). By then a step may have made one.
    """

    uncopied: ClassVar[weakref.WeakSet[LossScale]] = weakref.WeakSet()

    def __init__(self, scaler: Any, is_captured: bool) -> None:
        self.value: torch.Tensor = loss_scale(scaler)
        if is_captured or _watched_update() is not getattr(type(scaler), "update", None):
            self.value = self.value.clone()
        else:
            self.uncopied.add(self)

    def keep(self, copy: torch.Tensor) -> None:
        if self in self.uncopied:
            self.uncopied.remove(self)
            self.value = copy


@untraced
def _copy_scales() -> None:
    for scale in list(LossScale.uncopied):
        scale.keep(scale.value.clone())


@functools.cache
def _watched_update() -> Callable[..., None]:
    update = torch.amp.GradScaler.update

    @functools.wraps(update)
    def copy_and_update(*arguments: Any, **keywords: Any) -> None:
        _copy_scales()
        update(*arguments, **keywords)

    torch.amp.GradScaler.update = copy_and_update
    return copy_and_update


def scaler_of_backward() -> Any:
    """The GradScaler that scaled the loss of the backward pass under way, or None."""
    return next((each.scaler for each in _ScaledPass.running), None)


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
