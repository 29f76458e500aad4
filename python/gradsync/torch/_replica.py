"""A module on one rank of a group: all that a wrapper has which cannot be copied."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradsync import Comparison, Error, Group, Refused
from gradsync.torch import _broadcasts, _tensors
from gradsync.torch._backward import Backward
from gradsync.torch._gradients import Gradients
from gradsync.torch._parameters import Members, Slot, form_of
from gradsync.torch._recovery import Recoverer
from gradsync.torch._steps import Steps


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None))


def _has_sync_batch_norm(module: torch.nn.Module) -> bool:
    return any(isinstance(each, torch.nn.SyncBatchNorm) for each in module.modules())


def overlap_pays(group: Group, device: torch.device, module: torch.nn.Module) -> bool:
    if device.type != "cpu":
        return not _has_sync_batch_norm(module)  # its backward uses another communicator
    # With no spare core, an exchange only interrupts backward and evicts its data.
    return bool(group.num_workers * torch.get_num_threads() < len(os.sched_getaffinity(0)))


class Replica:
    """Making one is collective."""

    steps_kind, gradients_kind = Steps, Gradients

    def __init__(
        self,
        module: torch.nn.Module,
        group: Group,
        device: torch.device,
        options: dict[str, Any],
        scaler: Any,
    ) -> None:
        has_peers = group.num_workers > 1
        if has_peers and not torch.distributed.is_initialized() and _has_sync_batch_norm(module):
            raise Refused(
                "SyncBatchNorm would be plain BatchNorm without a process group; call "
                "torch.distributed.init_process_group first"
            )
        self._module, self.group, self._device, self.options = module, group, device, options
        self.steps = self.steps_kind(group, device, scaler)
        self.backward = Backward(self.steps, overlap_pays(group, device, module))
        self._recoverer = Recoverer(group, device)
        self._slots: list[Slot] = []
        self._buffers: _broadcasts.Replicated | None = None
        self.members = Members(module, [])
        self._make_reducer(self.members.slots)
        self.backward.hook(self.members.slots)

    @property
    def public_group(self) -> Group:
        """The one that the program gets, which stays the same through recoveries."""
        return self.group

    def prepare(self) -> None:
        """Comes before all that leads up to an exchange."""

    def change_options(self, options: dict[str, Any]) -> None:
        self.options = options
        self._make_reducer(self._slots)

    def follow_module(self, trains: bool) -> None:
        """Makes a new reducer if a parameter has been unfrozen, added or converted."""
        if not self.members.are_current():
            members = Members(self._module, self._slots)
            if members.are_stand_ins():
                return
            self.members = members
        elif self.backward.slots is self.members.slots:
            return
        slots = self.members.slots
        if not trains:
            return
        if not slots:
            raise Refused("the module has no parameter that requires a gradient")
        if slots != self._slots or any(s.form != form_of(s.parameter) for s in slots):
            self._make_reducer(slots)
            self.broadcast_state(0, with_buffers=False)
        self.backward.hook(slots)

    def _make_reducer(self, slots: list[Slot]) -> None:
        if self._slots and self.steps.gradients.has_pending_steps():
            raise Refused(
                "the trainable parameters cannot change between the steps of one exchange", "ORDER"
            )
        try:
            self.steps.change_gradients(
                lambda: self.gradients_kind(self.group, self._device, self.options, slots)
            )
        except Error as error:
            for slot in (*self._slots, *slots):
                slot.form = ()
            self.backward.unhook()
            failure = _tensors.fail(self.group, error)
            # A refusal by the constructor leaves the program no failed group.
            if self._slots and failure is not error:
                raise failure from None
            raise
        self._slots = slots

    def broadcast_state(self, root: int, with_buffers: bool) -> None:
        """Collective; blocks."""
        named = self.members.parameters | (self.members.buffers if with_buffers else {})
        _broadcasts.broadcast(self.group, self._device, named, root)

    def broadcast_buffers(self, root: int) -> None:
        """Collective."""
        buffers = self.members.buffers
        if not buffers or self.group.num_workers == 1:
            return
        with self.steps.failing_together():
            if self._buffers is None or not self._buffers.fits(buffers):
                self._close_buffers()
                self._buffers = _broadcasts.Replicated(self.group, self._device, buffers)
            self._buffers.broadcast(buffers, root)

    def _close_buffers(self) -> None:
        buffers, self._buffers = self._buffers, None
        if buffers:
            buffers.close()

    def compare(self) -> Comparison:
        self.follow_module(trains=False)
        parameters = self.members.parameters
        weights = _broadcasts.Replicated(self.group, self._device, parameters)
        with contextlib.closing(weights):
            return weights.compare(parameters)

    def forget_step(self) -> None:
        with contextlib.suppress(Error):
            self.backward.end_unfinished()
        self.backward.reset()
        self.steps.reset()
        self.steps.update.forget_optimizers()

    def recover(self, holders: Sequence[Any], step: int) -> int:
        if any(not slot.form for slot in self._slots):
            raise Refused("cannot recover while the trainable parameters change", "UNSUPPORTED")
        self.forget_step()
        self._close_buffers()  # a newcomer has no such reducer yet
        step = self._recoverer.recover(self._module, holders, step)
        self.steps.gradients.read_buckets()
        return step
