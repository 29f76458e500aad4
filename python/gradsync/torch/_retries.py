"""Exchanges that outlive a lost rank, since this rank keeps a copy of its own gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradsync import Error, Group, GroupFailed, Result
from gradsync.torch import _internals
from gradsync.torch._gradients import Gradients
from gradsync.torch._parameters import Slot
from gradsync.torch._steps import Steps
from gradsync.torch._tensors import current_stream
from gradsync.torch._update import Update


class _OwnGradients:
    """An exchange works in place, so one that fails leaves neither the parts nor their mean."""

    def __init__(self) -> None:
        self._memory: dict[Slot, torch.Tensor] = {}
        self.kept: dict[Slot, torch.Tensor | None] = {}
        self.arrived: list[Slot] = []
        self.skips = False
        self.weight: float | None = None

    def keep(self, slots: list[Slot], absent: dict[Slot, torch.Tensor]) -> None:
        new = [slot for slot in slots if slot not in self.kept]
        self.kept.update(dict.fromkeys(new))
        present = [slot for slot in new if slot not in absent]
        for slot in present:
            if slot not in self._memory:
                self._memory[slot] = torch.empty_like(slot.parameter)
            self.kept[slot] = self._memory[slot]
        with torch.no_grad():
            copies = [self._memory[slot] for slot in present]
            _internals.copy_all(copies, [slot.parameter.grad for slot in present])

    def put_back(self) -> None:
        for slot, copy in self.kept.items():
            slot.parameter.grad = None if copy is None else copy.clone()


class KeptGradients(Gradients):
    """A failure in the middle of backward is left for its end, when all gradients are there."""

    own: _OwnGradients | None = None
    is_late = False  # the exchange under way began on the reducer before this one

    def bind_to(self, slots: list[Slot], grads: list[torch.Tensor]) -> None:
        if self.own is None:
            return super().bind_to(slots, grads)
        self.own.keep(slots, self.absent)
        with contextlib.suppress(GroupFailed):
            super().bind_to(slots, grads)

    def send_bucket(self, index: int, stream: Any) -> None:
        with contextlib.suppress(*[GroupFailed] if self.own else []):
            if not self.is_late:
                super().send_bucket(index, stream)

    def take_order(self, order: list[int]) -> None:
        """Collective. With NCCL, other buckets would give other bits."""
        self.bind_nothing()
        self.absent.clear()
        self.reducer.set_exchange(False)
        self.finish([self.slots[id] for id in order], current_stream(self.device))
        self.reducer.mark_synced()
        self.plan_once()


class RetriedSteps(Steps):
    """Those of a wrapper in a job. It retries only while a trainer has given it `recover`."""

    gradients: KeptGradients

    def __init__(self, group: Group, device: torch.device, scaler: Any) -> None:
        super().__init__(group, device, scaler)
        self.update = Update(device, scaler, can_recover=True)
        self.recover: Callable[[], None] | None = None
        self.is_moot = False  # the job has made this step's update already
        self._owns: list[_OwnGradients] = []  # for each exchange of a step
        self.order: list[int] = []  # of the tensors in the planned buckets
        self._completed = 0  # of this step's exchanges

    def retry_with(self, recover: Callable[[], None] | None) -> None:
        self.recover, self._owns = recover, []
        self.update.catches_step = False
        self._keep_from(0)

    def begin_step(self) -> None:
        self.is_moot = False
        self.note_order()
        self._keep_from(0)

    def _keep_from(self, completed: int) -> None:
        self._completed, self.gradients.own = completed, None
        if self.recover:
            if completed == len(self._owns):
                self._owns.append(_OwnGradients())
            self.gradients.own = self._owns[completed]
            self.gradients.own.kept.clear()

    def replace_gradients(self, gradients: KeptGradients) -> None:
        """Unlike change_gradients, this does not call the old reducer, whose group has failed."""
        old, self.gradients = self.gradients, gradients
        old.verdict = None
        gradients.own, self.group = old.own, gradients.reducer.group
        self.update.change_gradients(gradients)
        self.forget_last_exchange()
        old.reducer.group.close()

    def change_gradients(self, make: Callable[[], Gradients]) -> None:
        super().change_gradients(make)
        self.order = []
        self._keep_from(self._completed)

    def note_order(self) -> None:
        """Comes after a step, since a repetition of the first needs the buckets before that."""
        if not self.order:
            reducer, count = self.gradients.reducer, len(self.gradients.buckets)
            self.order = [id for index in range(count) for id in reducer.bucket(index).tensors]

    def _compares_passes(self) -> bool:
        """A trainer's ranks are kept in step otherwise, and a repeated exchange has no passes."""
        return self.recover is None and super()._compares_passes()

    def may_send_early(self) -> bool:
        return not self.is_moot and super().may_send_early()

    def exchange(
        self,
        arrived: Sequence[Slot] = (),
        sent: int = 0,
        *,
        has_raised: bool = False,
        idle: int = 0,
    ) -> None:
        if self.recover is None or (own := self.gradients.own) is None:
            return super().exchange(arrived, sent, has_raised=has_raised, idle=idle)
        if self.is_moot:
            self._end_exchange()
            return self.update.reset(Result(exchanged=True, skipped=True))
        own.arrived, own.skips, own.weight = list(arrived), self.skips or has_raised, self._weight
        while True:
            if self.gradients.is_late:
                own.put_back()
                sent, self.skips, self.gradients.is_late = 0, own.skips, False
            try:
                super().exchange(arrived, sent, has_raised=has_raised)
                return self._keep_from(self._completed + 1)
            except GroupFailed:
                with contextlib.suppress(Error):
                    self.group.wait()
                self._weight = own.weight
                self.recover()

    def resume(self, repeats: bool) -> None:
        """Ends a recovery. With `repeats` it is collective, for ranks that lack the exchanges."""
        gradients, own, weight, skips = self.gradients, self.gradients.own, self._weight, self.skips
        grads = [(slot.parameter, slot.parameter.grad) for slot in gradients.slots]
        try:
            gradients.own = None
            for completed in self._owns[: self._completed] if repeats else ():
                self._repeat(completed)
        finally:
            gradients.own, self._weight, self.skips = own, weight, skips
            for parameter, grad in grads:
                parameter.grad = grad
        gradients.is_late = bool(own and own.kept)
        if weight is not None:
            gradients.reducer.add_weight(weight)

    def _repeat(self, own: _OwnGradients) -> None:
        own.put_back()
        self._weight, self.skips = None, own.skips
        if own.weight is not None:
            self.add_weight(own.weight)
        Steps.exchange(self, own.arrived)
