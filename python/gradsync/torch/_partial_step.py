"""Tells whether the pass after a bad exchange begins a new step, or is the rest of the bad one.

The gradients are None by then, so zeroing them leaves no trace, and PyTorch has no hook for it.
Until that pass, `grad` is therefore a property of nn.Parameter that notes who uses it.
"""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import torch

from gradsync.torch._parameters import Slot

_watchers: weakref.WeakSet[PartialStep] = weakref.WeakSet()
_GRAD: Any = torch.Tensor.grad


def _note(parameter: torch.Tensor, writes: bool) -> None:
    caller: Any = inspect.currentframe()
    caller = caller.f_back.f_back
    if caller and caller.f_globals.get("__package__") == __package__:
        return
    zeroes = writes or bool(caller and "zero_grad" in caller.f_code.co_name)
    for watcher in list(_watchers):
        if id(parameter) in watcher.parameters:
            watcher.is_unseen = False
            if zeroes:
                watcher.end()


def _read(parameter: torch.Tensor) -> Any:
    _note(parameter, writes=False)
    return _GRAD.__get__(parameter)


def _write(parameter: torch.Tensor, grad: torch.Tensor | None = None) -> None:
    _note(parameter, writes=True)
    _GRAD.__set__(parameter, grad)


class PartialStep:
    def __init__(self) -> None:
        self.parameters: set[int] = set()
        self.is_open = False  # neither zeroing nor an optimiser's step has followed
        self.is_unseen = False  # nor has the program looked, as an update by hand would have

    def begin(self, slots: list[Slot]) -> None:
        self.parameters = {id(slot.parameter) for slot in slots}
        self.is_open = self.is_unseen = True
        _watchers.add(self)
        torch.nn.Parameter.grad = property(_read, _write, _write)

    def stop_watching(self) -> None:
        if self.parameters:
            self.parameters, self.is_unseen = set(), False
            _watchers.discard(self)
            if not _watchers and "grad" in vars(torch.nn.Parameter):
                del torch.nn.Parameter.grad

    def end(self) -> None:
        self.is_open = False
        self.stop_watching()
