"""A module's gradients as the tensors of a reducer: registering, reporting and handing back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from gradsync import Buffer, Group, Reducer, Refused, Result
from gradsync.torch._internals import is_shared
from gradsync.torch._tensors import DTYPES, check_plain, handle_of, on_stream

_REAL_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def unshare_gradient(parameter: torch.Tensor) -> None:
    grad = parameter.grad
    if grad is not None and grad.layout == torch.strided and is_shared(grad):
        with torch.inference_mode(False):  # the next backward pass must be able to add to it
            parameter.grad = grad.clone()


def form_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _element_order(strides: tuple[int, ...], shape: torch.Size) -> list[int]:
    """The strides that matter: that of a dimension of size 1 is arbitrary."""
    return [step for step, size in zip(strides, shape, strict=True) if size > 1]


def _lies_as(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    own, shape = tensor.stride(), tensor.shape
    return own == strides or _element_order(own, shape) == _element_order(strides, shape)


@dataclass(eq=False)
class Slot:
    """One parameter. It outlives the reducer, which changes with the trainable parameters."""

    name: str
    parameter: torch.Tensor
    overlaps: bool  # it leaves during backward, until a nested pass has accumulated into it
    id: int = -1
    form: tuple[Any, ...] = ()
    strides: tuple[int, ...] = ()  # of its gradient
    hook: Any = None
    buffer: Any = None  # has no owner, so that the reducer does not keep what zero_grad() frees
    bound: torch.Tensor | None = None  # keeps alive the memory that the library is working on
    absent: bool = False  # this rank has no gradient, and `bound` only receives the others'
    pending: torch.Tensor | None = None  # the gradient of the steps since the last exchange


class Gradients:
    """Making one is collective, and checks that all ranks hold the same trainable parameters."""

    def __init__(
        self, group: Group, device: torch.device, options: dict[str, Any], slots: list[Slot]
    ) -> None:
        self.slots = slots
        self.reducer = Reducer(group, **options)
        self._holds_updates = options.get("hold_updates", False)
        for slot in slots:
            self._add(slot, device)
        self.reducer.commit()

    def _add(self, slot: Slot, device: torch.device) -> None:
        parameter = slot.parameter
        check_plain(slot.name, parameter)
        if parameter.device != device:
            raise Refused(f"{slot.name} is on {parameter.device}, but the group is on {device}")
        dtype = _REAL_PARTS.get(parameter.dtype, parameter.dtype)
        if dtype not in DTYPES:
            raise Refused(f"{slot.name} is of {dtype}, which cannot be reduced", "UNSUPPORTED")
        like = torch.empty_like(parameter, device="meta")
        slot.form, slot.strides = form_of(parameter), like.stride()
        # Commit compares names, so this makes it compare shapes and memory formats too.
        order = _element_order(slot.strides, like.shape)
        label = f"{slot.name} {list(like.shape)} by {order}"
        count = like.nbytes // dtype.itemsize
        slot.id = self.reducer.add(label, count=count, dtype=DTYPES[dtype])
        slot.buffer = Buffer(0, count, DTYPES[dtype], self.reducer.group.memory)
        if like.dim() >= 2 and count > 0 and like.stride(0) * len(like) == like.numel():
            self.reducer.set_rows(slot.id, len(like))

    def has_pending_steps(self) -> bool:
        state = self.reducer.state()
        return bool(state.current_step != state.last_sync_step)

    def bind(self, slot: Slot, stream: Any) -> None:
        """zero_grad() frees gradients, so their addresses are bound anew in every step."""
        parameter, grad = slot.parameter, slot.parameter.grad
        if grad is not None:
            check_plain(f"the gradient of {slot.name}", grad)
        if form_of(parameter) != slot.form or (grad is not None and grad.dtype != parameter.dtype):
            raise Refused(f"{slot.name} or its gradient has changed in type or shape since forward")
        if slot.pending is not None:
            with on_stream(stream):
                grad = slot.pending if grad is None else slot.pending.add_(grad.detach())
            slot.pending = None
        # Reducing shared memory in place would spoil it for its other user.
        elif grad is not None and (
            not _lies_as(grad, slot.strides) or grad.is_conj() or grad.is_neg() or is_shared(grad)
        ):
            with on_stream(stream):
                grad = torch.empty_like(parameter).copy_(grad.detach())
        slot.absent = grad is None
        slot.bound = torch.empty_like(parameter) if grad is None else grad
        slot.buffer.address = slot.bound.data_ptr()
        self.reducer.bind(slot.id, slot.buffer)
        if slot.absent:
            self.reducer.absent(slot.id, stream=handle_of(stream))

    def report(self, slot: Slot, stream: Any) -> None:
        if slot.parameter.grad is not None:
            self.bind(slot, stream)
            self.reducer.ready(slot.id, stream=handle_of(stream))

    def finish(self, stream: Any) -> Result:
        """Leaves each gradient the same on every rank, or None on every rank."""
        for slot in self.slots:
            if slot.bound is None:
                self.bind(slot, stream)
        self.reducer.finish(stream=handle_of(stream))
        # Any rank may have skipped, so only the result tells whether to apply the gradients.
        result = self.reducer.result()
        for slot in self.slots:
            if not result.exchanged and not self._holds_updates and not slot.absent:
                slot.pending = slot.bound
            slot.parameter.grad = slot.bound if result.apply and result.used[slot.id] else None
            slot.bound = None
        return result

    def drop(self) -> None:
        """Comes after a call has reported a failure, when the library has let go of the memory."""
        for slot in self.slots:
            slot.parameter.grad = slot.bound = slot.pending = None
