"""Gradients that were clipped for an update by hand, though an optimiser's step may follow.

At the end of backward the two cannot be told apart. An update by hand must read clipped values, and
the optimiser needs the program's edits of the unclipped ones. So until the step, each of PyTorch's
operations on such a gradient is made on both.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from gradsync.torch import _internals
from gradsync.torch._parameters import Slot

_WRITING_OPERATORS = {"__set__", "__setitem__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
}
_NUMBERS = {"item", "equal", "allclose", "is_nonzero", "__bool__", "__float__", "__int__"}
_ZEROINGS = {"zero_", "_foreach_zero_"}
# These give out the memory itself.
_EXPORTS = {"numpy", "data_ptr", "__array__", "__dlpack__"}
# These have effects besides their result, or give one that cannot be followed.
_UNREPEATABLE = {"backward", "grad", "tolist", "bernoulli", "multinomial", "normal", "dropout"}
# These use no values.
_BLIND_PREFIXES, _BLIND_SUFFIX = ("new_", "register_", "__repr", "__format", "__reduce"), "_like"


class _Twofold(torch.Tensor):
    """Its memory holds the clipped values. A gradient's others are made at their first use."""

    clip: EarlyClip
    unclipped: torch.Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _internals.as_plain_tensors():
            inputs = args, kwargs or {}
            if not (twofold := _twofold_in(inputs)):
                return func(*inputs[0], **inputs[1])
            return twofold[0].clip.run(func, inputs, twofold)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _internals.as_plain_tensors():
            return self.detach().__reduce_ex__(protocol)


_internals.allow_in_foreach(_Twofold)


def _twofold_in(nested: Any) -> list[_Twofold]:
    return [each for each in _internals.leaves(nested) if type(each) is _Twofold]


def _make_plain(tensor: Any) -> None:
    tensor.__class__ = torch.Tensor
    del tensor.clip, tensor.unclipped


class EarlyClip:
    """The gradients have been divided by `divisor`. Edits are followed only with `follows`."""

    def __init__(self, slots: list[Slot], divisor: float, follows: bool) -> None:
        self._slots, self.divisor, self._follows = slots, divisor, follows
        self._tensors: list[weakref.ref[Any]] = []
        self._memory: dict[int, tuple[weakref.ref[Any], int]] = {}  # a gradient, and its version
        self._exported: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with a copy
        self._has_leaked = False  # a clipped value has gone where it is not followed
        self._is_edited = self._is_zeroed = self._is_lost = False
        self._had = [slot.parameter.grad is not None for slot in slots]
        for grad in self._gradients():
            self._memory[_internals.memory_of(grad)] = weakref.ref(grad), _internals.version(grad)
            if follows and type(grad) is torch.Tensor:
                self._follow(grad, None)

    def _gradients(self) -> list[Any]:
        return [grad for slot in self._slots if (grad := slot.parameter.grad) is not None]

    def _follow(self, tensor: Any, unclipped: torch.Tensor | None) -> None:
        tensor.__class__, tensor.clip, tensor.unclipped = _Twofold, self, unclipped
        self._tensors.append(weakref.ref(tensor))

    def _was_written(self, memory: int) -> bool:
        """By something that was not followed."""
        reference, version = self._memory[memory]
        return (grad := reference()) is not None and _internals.version(grad) != version

    # The program's operations

    def run(self, func: Callable[..., Any], inputs: Any, twofold: list[_Twofold]) -> Any:
        (args, kwargs), name = inputs, getattr(func, "__name__", "")
        if name.startswith(_BLIND_PREFIXES) or name.endswith(_BLIND_SUFFIX):
            return func(*args, **kwargs)
        if name == "__get__" and not isinstance(result := func(*args), torch.Tensor):
            return result
        if name in _EXPORTS or not _internals.is_local_operation(func):
            self._has_leaked = True
            own = [each for each in twofold if _internals.memory_of(each) in self._memory]
            self._exported += [(each.detach(), each.detach().clone()) for each in own]
            return func(*args, **kwargs)
        is_in_place = name.endswith("_") and not name.endswith("__") or name in _WRITING_OPERATORS
        target = args[0] if args and (is_in_place or kwargs.get("inplace")) else kwargs.get("out")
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
            if not isinstance(tensor, _Twofold):
                return tensor.clone() if copies else tensor
            if tensor.unclipped is None:
                tensor.unclipped = tensor.detach() * tensor.clip.divisor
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
                self._follow(made, twin)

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

    def _live(self) -> list[Any]:
        return [tensor for reference in self._tensors if (tensor := reference()) is not None]

    def close(self) -> None:
        for tensor in self._live():
            _make_plain(tensor)
        self._tensors.clear()
        self._exported.clear()
