"""Gradients that were clipped for an update by hand, though an optimiser's step may follow.

At the end of backward the two cannot be told apart. An update by hand must read clipped values, and
the optimiser needs the program's edits of the unclipped ones. So until the step, each of PyTorch's
operations on such a gradient is made on both.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gradsync.torch import _internals
from gradsync.torch._followed import Followed, Follower, followed_in, target_of
from gradsync.torch._parameters import Slot

_NUMBERS = {"item", "equal", "allclose", "is_nonzero", "__bool__", "__float__", "__int__"}
_ZEROINGS = {"zero_", "_foreach_zero_"}
# These give out the memory itself.
_EXPORTS = {"numpy", "data_ptr", "__array__", "__dlpack__"}
# These have effects besides their result, or give one that cannot be followed.
_UNREPEATABLE = {"backward", "grad", "tolist", "bernoulli", "multinomial", "normal", "dropout"}


def _twofold_in(nested: Any) -> list[Followed]:
    return [each for each in followed_in(nested) if each.follower.keeps_unclipped]


class EarlyClip(Follower):
    """Divides the gradients by `divisor`. Edits are followed only with `follows`."""

    keeps_unclipped = True

    def __init__(self, slots: list[Slot], divisor: torch.Tensor, follows: bool) -> None:
        super().__init__()
        self._slots, self.divisor, self._follows = slots, divisor.item(), follows
        self._memory: dict[int, tuple[weakref.ref[Any], int]] = {}  # a gradient, and its version
        self._exported: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with a copy
        self._has_leaked = False  # a clipped value has gone where it is not followed
        self._is_edited = self._is_zeroed = self._is_lost = False
        self._had = [slot.parameter.grad is not None for slot in slots]
        grads = self._gradients()
        is_reversible = math.isfinite(self.divisor)  # or else a GradScaler's loss has overflowed
        self.divisor = self.divisor if is_reversible else 1
        copies = [grad.clone() if follows and not is_reversible else None for grad in grads]
        _internals.divide_all(grads, divisor)
        for grad, unclipped in zip(grads, copies, strict=True):
            self._memory[_internals.memory_of(grad)] = weakref.ref(grad), _internals.version(grad)
            if follows and type(grad) is torch.Tensor:
                self._follow_with(grad, unclipped)

    def _gradients(self) -> list[Any]:
        return [grad for slot in self._slots if (grad := slot.parameter.grad) is not None]

    def _follow_with(self, tensor: Any, unclipped: torch.Tensor | None) -> None:
        """Its memory holds the clipped values. With None, the others are made when first used."""
        self._follow(tensor)
        tensor.unclipped = unclipped

    def _was_written(self, memory: int) -> bool:
        """By something that was not followed."""
        reference, version = self._memory[memory]
        return (grad := reference()) is not None and _internals.version(grad) != version

    # The program's operations

    def run(self, func: Callable[..., Any], inputs: Any, followed: list[Followed]) -> Any:
        (args, kwargs), name = inputs, getattr(func, "__name__", "")
        if name in _EXPORTS or not _internals.is_local_operation(func):
            self._has_leaked = True
            own = [each for each in followed if _internals.memory_of(each) in self._memory]
            self._exported += [(each.detach(), each.detach().clone()) for each in own]
            return func(*args, **kwargs)
        target = target_of(name, args, kwargs)
        written = _twofold_in(target)
        is_partly_plain = target is not None and len(written) < len(_internals.leaves(target))
        memories = self._memory.keys() & map(_internals.memory_of, written)
        if is_partly_plain or name in _UNREPEATABLE or "generator" in kwargs:
            self._has_leaked = True
            self._is_lost |= bool(memories)
            return func(*args, **kwargs)
        self._is_lost |= any(map(self._was_written, memories))
        other = self._repeat(func, inputs, copies=name in ("__set__", "set_"))
        result = func(*args, **kwargs)
        self._note_writes(name, memories)
        if name in _NUMBERS:
            self._has_leaked |= result != other
        elif target is None:
            self._pair(result, other)
        return result

    def _repeat(self, func: Callable[..., Any], inputs: Any, copies: bool) -> Any:
        def unclipped(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, Followed) or not isinstance(tensor.follower, EarlyClip):
                return tensor.clone() if copies else tensor
            if tensor.unclipped is None:
                tensor.unclipped = tensor.detach() * tensor.follower.divisor
            return tensor.unclipped

        with torch.no_grad():
            args, kwargs = _internals.map_tensors(unclipped, inputs)
            return func(*args, **kwargs)

    def _note_writes(self, name: str, memories: set[int]) -> None:
        for memory in memories:
            reference = self._memory[memory][0]
            if (grad := reference()) is not None:
                self._memory[memory] = reference, _internals.version(grad)
        if memories and name in _ZEROINGS:
            self._is_zeroed = True
        elif memories:
            self._is_edited = True
            self._is_lost |= self._has_leaked and name != _internals.UNSCALING

    def _pair(self, result: Any, other: Any) -> None:
        for made, twin in zip(_internals.leaves(result), _internals.leaves(other), strict=False):
            if type(made) is not torch.Tensor:
                continue
            if made.layout != torch.strided:
                self._has_leaked = True
            elif _internals.memory_of(made) != _internals.memory_of(twin):
                self._follow_with(made, twin)

    # The end

    def _review(self) -> None:
        """Finds the edits that were no operation on a followed tensor."""
        for grad in self._gradients():
            memory = _internals.memory_of(grad)
            if memory not in self._memory or self._memory[memory][0]() is None:
                self._is_edited = True
                self._is_lost |= self._has_leaked or not self._follows
            elif self._was_written(memory):
                self._is_edited = self._is_lost = True
        if any(not tensor.equal(copy) for tensor, copy in self._exported):
            self._is_edited = self._is_lost = True
        self._is_zeroed |= self._had != [slot.parameter.grad is not None for slot in self._slots]

    def is_edited(self) -> bool:
        """Zeroing that follows an update by hand is no edit."""
        with _internals.as_plain_tensors():
            self._review()
        return self._is_edited or (self._is_zeroed and self._follows and not self._has_leaked)

    def undo(self, with_derived: bool = False) -> bool:
        """Leaves the edited, unclipped values. Returns False if it had to guess them.

        `with_derived` also does so for what the program has computed from the gradients.
        """
        with _internals.as_plain_tensors(), torch.no_grad():
            self._review()
            grads = self._gradients()
            if self._is_lost or not self._follows:
                _internals.multiply_all(grads, self.divisor)
            else:
                tensors = self._live() if with_derived else _twofold_in(grads)
                own = set(map(id, grads))
                untouched = [each for each in tensors if each.unclipped is None]
                _internals.multiply_all(untouched, self.divisor)
                for tensor in tensors:
                    is_own = id(tensor) in own or not _internals.is_view(tensor)
                    if tensor.unclipped is not None and is_own:
                        tensor.data.copy_(tensor.unclipped)
        self.close()
        return not self._is_lost

    def close(self) -> None:
        super().close()
        self._exported.clear()
