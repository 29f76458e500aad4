"""Follows which parameters and buffers a module has, at a small cost for each forward pass."""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass
from typing import Any

import torch

from gradsync.torch import _internals
from gradsync.torch._broadcasts import is_plain


def form_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


@dataclass(eq=False, slots=True)
class Slot:
    """One trainable parameter. It outlives the reducer, which changes with those parameters."""

    name: str
    parameter: torch.Tensor
    overlaps: bool = True  # it leaves during backward, until a nested pass has accumulated into it
    id: int = -1
    form: tuple[Any, ...] = ()
    strides: tuple[int, ...] = ()  # of its gradient
    nbytes: int = 0
    hook: Any = None
    pending: torch.Tensor | None = None  # with sync_every, the gradient since the last exchange


class Members:
    """A module's tensors at one moment, without those that it hides from DDP.

    A parameter that has always been frozen gets no slot. One that is frozen later keeps its slot
    from `before`, because a program may switch it in every step.
    """

    def __init__(self, module: torch.nn.Module, before: list[Slot]) -> None:
        ignored = _internals.ignored_names(module)
        self.parameters = {n: p for n, p in module.named_parameters() if n not in ignored}
        self.buffers = {n: b for n, b in module.named_buffers() if n not in ignored}
        known = {id(slot.parameter): slot for slot in before}
        # Backward runs roughly from the last parameter to the first.
        self.slots = [
            known.get(id(parameter)) or Slot(name, parameter)
            for name, parameter in reversed(self.parameters.items())
            if parameter.requires_grad or parameter.grad is not None or id(parameter) in known
        ]
        self.trains = any(slot.parameter.requires_grad for slot in self.slots)
        self._views = _internals.member_views(module)
        self._members = list(itertools.chain.from_iterable(self._views))
        self._trainable = [slot.parameter for slot in self.slots]
        # Any other is refused by name when it is added to a reducer.
        self._plain = [] if self.are_stand_ins() else list(filter(is_plain, self._trainable))
        self._signs = self._read_signs()

    def _read_signs(self) -> list[Any]:
        """A conversion changes a parameter's address or type."""
        trainable = self._plain
        return [
            [parameter.requires_grad for parameter in self.parameters.values()],
            [parameter.dtype for parameter in trainable],
            [parameter.data_ptr() for parameter in trainable],
            _internals.implementations(trainable),
        ]

    def are_current(self) -> bool:
        members = list(itertools.chain.from_iterable(self._views))
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and self._read_signs() == self._signs
        )

    def are_stand_ins(self) -> bool:
        """torch.func.functional_call has put other tensors in the parameters' places."""
        return not all(isinstance(each, torch.nn.Parameter) for each in self._trainable)
