"""A wrapper's replica beside a process group that recovers. It gets a new group each time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradsync import Group
from gradsync.torch import _communicators, _tensors
from gradsync.torch._job import Job
from gradsync.torch._parameters import Members
from gradsync.torch._recovery import Recoverer
from gradsync.torch._replica import Replica, overlap_pays
from gradsync.torch._retries import KeptGradients, RetriedSteps


class _JobRecoverer(Recoverer):
    def __init__(self, job: Job, connect: Callable[[], None]) -> None:
        super().__init__(job.group, job.device)
        self._job, self._connect = job, connect

    def _regroup(self, holders: Sequence[Any]) -> bool:
        """No reducer outlasts a generation here, so the steps tell which rank is furthest."""
        job = self._job
        job.recover(self._connect, needs_every_seat=False)
        if not self._has_recovered:
            self._has_state = not job.is_newcomer and job.seat == 0
        return False

    def _choose_source(self, is_furthest: bool, step: int) -> int:
        job = self._job
        if (
            not job.has_begun
            and max(job.all_gather_objects(step)) == 0
            and job.has_lost_everything()
        ):
            job.end("every rank was lost; load a checkpoint, and pass its step to recover()")
        return super()._choose_source(is_furthest, step)


class JobReplica(Replica):
    """Making one is collective, except in a replacement, which is alone until it has recovered."""

    steps: RetriedSteps
    steps_kind, gradients_kind = RetriedSteps, KeptGradients

    def __init__(
        self,
        module: torch.nn.Module,
        job: Job,
        device: torch.device,
        options: dict[str, Any],
        scaler: Any,
        timeout_s: float | None,
    ) -> None:
        if device.type == "cuda":
            _communicators.watch_nccl()
        self._job, self._timeout_s, self._is_connected = job, timeout_s, not job.is_newcomer
        group = self._join(device) if self._is_connected else _tensors.alone(device)
        super().__init__(module, group, device, options, scaler)
        self.shares_buffers: Callable[[], None] | None = None  # in place of the broadcast
        self._recoverer = _JobRecoverer(job, self.connect)
        job.members.add(self)

    def _join(self, device: torch.device) -> Group:
        return self._job.join_all(device, timeout_s=self._timeout_s, orders_launches=True)

    @property
    def public_group(self) -> Group:
        return self._job.group

    def disconnect(self) -> None:
        self._is_connected, self._buffers = False, None
        if self.steps.recover is None:
            self.forget_step()

    def connect(self, order: list[int] | None = None) -> None:
        """Collective. `order` is that of the tensors in the buckets."""
        if self._is_connected:
            return
        group = self._join(self._device)
        gradients = KeptGradients(group, self._device, self.options, self._slots)
        if order:
            gradients.take_order(order)
        if self.group.num_workers != group.num_workers:
            self.backward.overlaps = overlap_pays(group, self._device, self._module)
        self.steps.replace_gradients(gradients)
        self.group, self._is_connected = group, True

    def trainable(self) -> tuple[set[str], set[str]]:
        """The names of the parameters in the reducer, and of those that now need gradients."""
        needing = {name for name, each in self._module.named_parameters() if each.requires_grad}
        return {slot.name for slot in self._slots}, needing

    def make_trainable(self, theirs: tuple[set[str], set[str]]) -> None:
        """For a replacement, before it connects. A callback may have unfrozen some."""
        if theirs == self.trainable():
            return
        in_reducer, needing = theirs
        self.backward.unhook()
        self._require_gradients(in_reducer)
        self.members = Members(self._module, [])
        self._slots = self.members.slots
        self.backward.hook(self._slots)
        self._require_gradients(needing)

    def _require_gradients(self, names: set[str]) -> None:
        for name, parameter in self._module.named_parameters():
            parameter.requires_grad_(name in names)

    def prepare(self) -> None:
        if not self._job.is_newcomer and self.steps.recover is None:
            self._job.admit_newcomer()
            self.connect()

    def broadcast_buffers(self, root: int) -> None:
        if self.shares_buffers:
            self.shares_buffers()
        else:
            super().broadcast_buffers(root)

    def recover(self, holders: Sequence[Any], step: int) -> int:
        step = super().recover(holders, step)
        self._job.begin()
        return step
