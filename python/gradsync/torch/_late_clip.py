"""Gradients that were left for an optimiser to clip, though an update by hand may come first.

Such an update shows when values from the gradients move a parameter down its gradient. A move up it
is the ascent of sharpness-aware training, which is not clipped.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gradsync.torch import _internals
from gradsync.torch._followed import Followed, Follower, followed_in, target_of
from gradsync.torch._parameters import Slot

# These give a multiple of their first operand. Names go without the marks of their variants.
_PROPORTIONAL = {"get", "detach", "clone", "contiguous", "to", "float", "view", "view_as", "neg"}
_PROPORTIONAL |= {"mul", "rmul", "imul", "div", "truediv", "itruediv", "zero"}
# `p.data = p.data - step` is seen by its sum, since PyTorch does not tell of the assignment.
_SUMS = {"add", "sub", "addcmul", "addcdiv"}


def _has_magnitude(value: Any) -> bool:
    """Sizes, indices and masks have none."""
    if isinstance(value, torch.Tensor):
        return bool(value.is_floating_point() or value.is_complex())
    return not (value is None or isinstance(value, int | torch.Size))


class LateClip(Follower):
    """Calls the method `clip` before the first update by hand.

    That gets what the program has computed from the gradients, or None unless all are multiples.
    """

    def __init__(
        self, slots: list[Slot], clip: Callable[[list[torch.Tensor] | None], None]
    ) -> None:
        super().__init__()
        self._slots, self._clip = slots, weakref.WeakMethod(clip)
        self._has_only_multiples = True
        for slot in slots:
            if type(grad := slot.parameter.grad) is torch.Tensor:
                self._follow(grad)

    @functools.cached_property
    def _owners(self) -> dict[int, list[torch.Tensor]]:
        """The parameters in each piece of memory."""
        owners: dict[int, list[torch.Tensor]] = {}
        for slot in self._slots:
            owners.setdefault(_internals.memory_of(slot.parameter), []).append(slot.parameter)
        return owners

    def _parameters_in(self, tensor: Any) -> list[torch.Tensor]:
        is_other = not isinstance(tensor, torch.Tensor) or type(tensor) is Followed
        if is_other or not _internals.has_memory(tensor):
            return []
        owners = self._owners.get(_internals.memory_of(tensor), ())
        return [parameter for parameter in owners if parameter.grad is not None]

    def run(self, func: Callable[..., Any], inputs: Any, followed: list[Followed]) -> Any:
        (args, kwargs), name = inputs, getattr(func, "__name__", "")
        stem, target = name.removeprefix("_foreach").strip("_"), target_of(name, *inputs)
        self._has_only_multiples &= all(each.follower is self for each in followed)
        call = functools.partial(func, *args, **kwargs)
        if _internals.in_dispatch_mode():  # that of a compiled graph's first run takes no subclass
            for follower in {each.follower for each in followed}:
                follower.close()
            return call()
        if any(map(self._parameters_in, targets := _internals.leaves(target))):
            return self._write(call, targets)
        result = call()
        if stem in _SUMS and target is None and args and (moves := self._moves(args[0], result)):
            return self._clip_and_repeat(call) if self._descends(moves) else result
        is_linear = stem in _PROPORTIONAL or name == _internals.UNSCALING
        is_multiple = is_linear and not followed_in((args[1:], kwargs))
        if is_multiple and isinstance(args[0], list | tuple):
            is_multiple = len(followed) == len(args[0])  # another tensor's multiple is not clipped
        is_multiple |= name in ("mul", "__mul__") and target is None and len(followed) == 1
        for each in _internals.leaves(result if target is None else target):
            if _has_magnitude(each):
                self._has_only_multiples &= is_multiple
                # A norm moves no parameter by itself, and programs take many.
                is_worthy = type(each) is torch.Tensor and (is_multiple or each.dim() > 0)
                if is_worthy and _internals.has_memory(each):
                    self._follow(each)
        return result

    def _moves(self, starts: Any, ends: Any) -> list[tuple[Any, Any, Any]]:
        pairs = zip(_internals.leaves(starts), _internals.leaves(ends), strict=False)
        return [
            (parameter, start, end)
            for start, end in pairs
            for parameter in self._parameters_in(start)
            if parameter.data_ptr() == start.data_ptr() and parameter.shape == end.shape
        ]

    def _write(self, call: Callable[[], Any], targets: list[Any]) -> Any:
        """Only a trial shows the direction. One operation may also write to other tensors."""
        own = {parameter for each in targets for parameter in self._parameters_in(each)}
        others = [each for each in targets if not self._parameters_in(each)]
        before = {each: each.detach().clone() for each in (*own, *others)}
        result = call()
        if not self._descends([(parameter, before[parameter], parameter) for parameter in own]):
            return result
        for each, values in before.items():
            each.detach().copy_(values)
        return self._clip_and_repeat(call)

    @torch.no_grad()
    def _descends(self, moves: list[tuple[Any, Any, Any]]) -> bool:
        """A move is a parameter, its start and its end. An ascent ends the watch."""
        slopes = (((end - start) * p.grad.conj()).real for p, start, end in moves)
        slope = sum(each.nan_to_num(0, 0, 0).sum(dtype=torch.float64).item() for each in slopes)
        if slope > 0:
            self.close()
        return bool(slope < 0)

    def _clip_and_repeat(self, call: Callable[[], Any]) -> Any:
        derived = {_internals.memory_of(each): each for each in self._live()}
        for slot in self._slots:
            if (grad := slot.parameter.grad) is not None:
                derived.pop(_internals.memory_of(grad), None)
        self.close()
        if clip := self._clip():
            clip(list(derived.values()) if self._has_only_multiples else None)
        return call()
