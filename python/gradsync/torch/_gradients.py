"""A module's gradients as the tensors of a reducer: registering, binding and reporting."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from gradsync import Group, Reducer, Refused
from gradsync.torch._communicators import follow_open_collectives
from gradsync.torch._internals import is_shared, profiler_range
from gradsync.torch._parameters import Slot, form_of
from gradsync.torch._tensors import DTYPES, await_current_stream, check_plain, handle_of

_REAL_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def unshare_gradient(parameter: torch.Tensor) -> None:
    grad = parameter.grad
    if grad is not None and grad.layout == torch.strided and is_shared(grad):
        with torch.inference_mode(False):  # the next backward pass must be able to add to it
            parameter.grad = grad.clone()


def _element_order(strides: tuple[int, ...], shape: torch.Size) -> list[int]:
    """The strides that matter: that of a dimension of size 1 is arbitrary."""
    return [step for step, size in zip(strides, shape, strict=True) if size > 1]


def _runs(ids: Iterable[int]) -> list[list[int]]:
    """The first id and the count of each run of consecutive ids."""
    runs: list[list[int]] = []
    for id in ids:
        if runs and sum(runs[-1]) == id:
            runs[-1][1] += 1
        else:
            runs.append([id, 1])
    return runs


@dataclass(frozen=True)
class Verdict:
    """The library's gradsync_verdict, as tensors on the group's device."""

    apply_if_finite: torch.Tensor  # the first reserved word
    norm: torch.Tensor


class Gradients:
    """Making one is collective, and checks that all ranks hold the same trainable parameters.

    The reducer only measures the norm. Clipping is left for when accumulation has ended.
    """

    def __init__(
        self, group: Group, device: torch.device, options: dict[str, Any], slots: list[Slot]
    ) -> None:
        self.slots, self.device = slots, device
        options = dict(options)
        self.clip_norm: float = options.pop("clip_norm", 0.0)
        if self.clip_norm:
            options["measure_norm"] = True
        self.reducer = Reducer(group, **options)
        self.measures = bool(options.get("measure_norm"))
        self.sums = options.get("op") == "sum"
        self.is_low_rank = options.get("wire") == "low_rank"
        self.holds_updates = bool(options.get("hold_updates"))
        self.spans_steps = self.holds_updates or options.get("sync_every", 1) > 1
        self.absent: dict[Slot, torch.Tensor] = {}  # where the other ranks' gradients arrive
        self._in_use: list[Any] = []  # keeps alive the memory that the library is working on
        self.buckets: list[list[Slot]] = []  # empty until a pass has shown the order
        self._runs: list[list[list[int]]] = []
        for slot in slots:
            self._add(slot)
        if device.type == "cuda" and group.num_workers > 1:
            self.reducer.keep_verdict()
        await_current_stream(device, group)
        self.reducer.commit()
        self.verdict = self._view_verdict()

    def _add(self, slot: Slot) -> None:
        parameter, device = slot.parameter, self.device
        check_plain(slot.name, parameter)
        if parameter.device != device:
            raise Refused(f"{slot.name} is on {parameter.device}, but the group is on {device}")
        dtype = _REAL_PARTS.get(parameter.dtype, parameter.dtype)
        if dtype not in DTYPES:
            raise Refused(f"{slot.name} is of {dtype}, which cannot be reduced", "UNSUPPORTED")
        like = torch.empty_like(parameter, device="meta")
        slot.form, slot.strides, slot.nbytes = form_of(parameter), like.stride(), like.nbytes
        # Commit compares names, so this makes it compare shapes, memory formats and clipping too.
        label = f"{slot.name} {list(like.shape)} by {_element_order(slot.strides, like.shape)}"
        if self.clip_norm and slot is self.slots[0]:
            label += f", with clip_norm {self.clip_norm}"
        count = like.nbytes // dtype.itemsize
        slot.id = self.reducer.add(label, count=count, dtype=DTYPES[dtype])
        if like.dim() >= 2 and count > 0 and like.stride(0) * len(like) == like.numel():
            self.reducer.set_rows(slot.id, len(like))

    def _view_verdict(self) -> Verdict | None:
        view = self.reducer.verdict()
        if view is None:
            return None
        if self.device.type == "cuda":
            raw = torch.as_tensor(view, device=self.device)
        else:
            raw = torch.frombuffer(view, dtype=torch.uint8)
        return Verdict(raw[12:13].view(torch.bool)[0], raw[4:8].view(torch.float32)[0])

    def close(self) -> None:
        await_current_stream(self.device, self.reducer.group)
        self.verdict = None  # the reducer lasts as long as a view of it
        self.reducer.close()

    def present(self) -> list[torch.Tensor]:
        return [grad for slot in self.slots if (grad := slot.parameter.grad) is not None]

    def has_pending_steps(self) -> bool:
        state = self.reducer.state()
        return bool(state.current_step != state.last_sync_step)

    def read_buckets(self) -> None:
        """The ranks plan once, after their first step, so a recovery must tell them alike."""
        reducer, has_stepped = self.reducer, self.reducer.state().current_step > 0
        count = reducer.stats().num_buckets if has_stepped else 0
        ids = [sorted(reducer.bucket(index).tensors) for index in range(count)]
        self.buckets = [[self.slots[id] for id in each] for each in ids]
        self._runs = [_runs(each) for each in ids]

    def bind(self, slots: list[Slot]) -> None:
        """zero_grad() frees gradients, so their addresses are bound anew in every step."""
        grads, plain, strided = [], torch.Tensor, torch.strided
        for slot in slots:
            grad = slot.parameter.grad
            if (
                type(grad) is not plain
                or grad.layout is not strided
                or grad.dtype is not slot.form[0]
                or grad.nbytes != slot.nbytes
                or grad.stride() != slot.strides
                or grad.is_conj()
                or grad.is_neg()
                or slot.pending is not None
                or is_shared(grad)
            ):
                grad = self._make_reducible(slot, grad)
            grads.append(grad)
        self.bind_to(slots, grads)

    def bind_nothing(self) -> None:
        """This rank takes part in the step, but leaves its gradients alone."""
        self.absent = {slot: torch.empty_like(slot.parameter) for slot in self.slots}
        self.bind_to(self.slots, list(self.absent.values()))

    def bind_to(self, slots: list[Slot], grads: list[torch.Tensor]) -> None:
        self._in_use.append(grads)
        self.reducer.bind_addresses([slot.id for slot in slots], [g.data_ptr() for g in grads])

    def _make_reducible(self, slot: Slot, grad: torch.Tensor | None) -> torch.Tensor:
        parameter = slot.parameter
        if grad is not None:
            check_plain(f"the gradient of {slot.name}", grad)
        if form_of(parameter) != slot.form or (grad is not None and grad.dtype != parameter.dtype):
            raise Refused(f"{slot.name} or its gradient has changed in type or shape since forward")
        self._in_use.append(grad)
        if slot.pending is not None:
            grad = slot.pending if grad is None else slot.pending.add_(grad.detach())
            slot.pending = None
        elif grad is None:
            self.absent[slot] = torch.empty_like(parameter)
            return self.absent[slot]
        elif (
            _element_order(grad.stride(), grad.shape) != _element_order(slot.strides, grad.shape)
            or grad.is_conj()
            or grad.is_neg()
            or is_shared(grad)  # reducing it in place would spoil it for its other user
        ):
            grad = torch.empty_like(parameter).copy_(grad.detach())
        parameter.grad = grad
        return grad

    def send_bucket(self, index: int, stream: Any) -> None:
        """Its gradients are bound, and none is absent."""
        with profiler_range("gradsync:send_bucket"):
            for first, count in self._runs[index]:
                self.reducer.ready(first, count, stream=handle_of(stream))

    def count_idle_steps(self, count: int, stream: Any) -> None:
        """Moves the number of the step, which the ranks compare in each exchange."""
        for _ in range(count):
            self.reducer.set_exchange(False)
            self.reducer.finish(stream=handle_of(stream))
        self.reducer.mark_synced()

    def finish(self, arrived: Iterable[Slot], stream: Any) -> None:
        """All gradients are bound. The first step's order of arrival gives the plan."""
        reducer, handle = self.reducer, handle_of(stream)
        follow_open_collectives(self.device)
        with profiler_range("gradsync:exchange"):
            if not self.buckets:
                present = (slot for slot in dict.fromkeys(arrived) if slot not in self.absent)
                for first, count in _runs(slot.id for slot in present):
                    reducer.ready(first, count, stream=handle)
            for slot in self.absent:
                reducer.absent(slot.id, stream=handle)
            reducer.finish(stream=handle)
        self._in_use.clear()

    def plan_once(self) -> None:
        if not self.buckets:
            await_current_stream(self.device, self.reducer.group)
            self.reducer.replan()
            self.read_buckets()

    def drop(self) -> None:
        """Comes after a call has reported a failure, when the library has let go of the memory."""
        for slot in self.slots:
            slot.parameter.grad = slot.pending = None
        self.absent.clear()
        self._in_use.clear()
