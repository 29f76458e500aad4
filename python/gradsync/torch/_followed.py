"""Gradients, and what is computed from them, as tensors whose every operation is seen."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from gradsync.torch import _internals

_WRITING_OPERATORS = {"__set__", "__setitem__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
}
# These use no values.
_BLIND_PREFIXES, _BLIND_SUFFIX = ("new_", "register_", "__repr", "__format", "__reduce"), "_like"


class Followed(torch.Tensor):
    follower: Follower
    unclipped: torch.Tensor | None = None
    # A GradScaler reads these of every gradient, which is slow through __torch_function__.
    is_sparse, dtype, device = False, None, None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _internals.as_plain_tensors():
            name, kwargs = getattr(func, "__name__", ""), kwargs or {}
            if name == "__get__" and not isinstance(result := func(*args), torch.Tensor):
                return result
            is_blind = name.startswith(_BLIND_PREFIXES) or name.endswith(_BLIND_SUFFIX)
            if is_blind or torch.compiler.is_compiling():
                return func(*args, **kwargs)
            result = _run(func, args, kwargs)
            if name == "__set__" and type(args[0]) is Followed:  # `data` may be of another kind
                args[0].dtype, args[0].device = args[0].data.dtype, args[0].data.device
            return result

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _internals.as_plain_tensors():
            return self.detach().__reduce_ex__(protocol)


_internals.allow_in_foreach(Followed)


@_internals.untraced
def _run(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if followed := followed_in((args, kwargs)):
        # With several wrappers, unclipped values must miss no operation.
        follower = max((each.follower for each in followed), key=lambda it: it.keeps_unclipped)
        return follower.run(func, (args, kwargs), followed)
    return func(*args, **kwargs)


def followed_in(nested: Any) -> list[Followed]:
    return [each for each in _internals.leaves(nested) if type(each) is Followed]


def target_of(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the operation of this name writes to, or None."""
    is_in_place = name.endswith("_") and not name.endswith("__") or name in _WRITING_OPERATORS
    return args[0] if args and (is_in_place or kwargs.get("inplace")) else kwargs.get("out")


class Follower:
    keeps_unclipped = False

    def __init__(self) -> None:
        _internals.compile_only_inline(Followed.__torch_function__)
        self._tensors: list[weakref.ref[Any]] = []

    def run(self, func: Callable[..., Any], inputs: Any, followed: list[Followed]) -> Any:
        """Makes one of the program's operations."""
        raise NotImplementedError

    def _follow(self, tensor: Any) -> None:
        tensor.__dict__.update(follower=self, dtype=tensor.dtype, device=tensor.device)
        tensor.__class__ = Followed
        self._tensors.append(weakref.ref(tensor))

    def _live(self) -> list[Any]:
        return [tensor for reference in self._tensors if (tensor := reference()) is not None]

    def close(self) -> None:
        for tensor in self._live():
            del tensor.follower, tensor.dtype, tensor.device
            vars(tensor).pop("unclipped", None)
            tensor.__class__ = torch.Tensor
        self._tensors.clear()
