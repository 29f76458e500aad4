"""torch.distributed's collectives, made of the library's, which work in place on flat memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradsync import Buffer, Dtype, Group, Op, Refused
from gradsync.torch._tensors import DTYPES

Tensors = Sequence[torch.Tensor]

_OPS: dict[str, Op] = {"SUM": "sum", "AVG": "average", "MIN": "min", "MAX": "max"}
_WIDENED = (torch.bool, torch.uint8, torch.int8, torch.int16)


def op_name(op: Any, dtype: torch.dtype) -> Op:
    """Refuses at once what could not be reduced later."""
    kinds = dist.ReduceOp.RedOpType.__members__
    name = next((name for name, kind in kinds.items() if op == kind), str(op))
    if name not in _OPS:
        raise Refused(f"the gradsync backend does not support ReduceOp.{name}", "UNSUPPORTED")
    real = dtype.to_real() if dtype.is_complex and name in ("SUM", "AVG") else dtype
    if real not in (*DTYPES, *_WIDENED) or (name == "AVG" and real == torch.bool):
        raise Refused(f"the gradsync backend cannot reduce {dtype} by {name}", "UNSUPPORTED")
    return _OPS[name]


def _wire_type(dtype: torch.dtype) -> tuple[Dtype, int]:
    """A name and a width. A dtype that the library lacks goes as its real parts, or as bytes."""
    real = dtype.to_real() if dtype.is_complex else dtype
    return (DTYPES[real], real.itemsize) if real in DTYPES else ("u8", 1)


def _share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr())


def _write(targets: Tensors, flat: torch.Tensor) -> None:
    """Fills the targets from consecutive runs of `flat`, unless they are those runs."""
    for target, run in zip(targets, flat.split([t.numel() for t in targets]), strict=True):
        if run.data_ptr() != target.data_ptr() or not _is_flat(target):
            target.copy_(run.view(target.shape))


def _is_flat(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


class Collectives:
    """Each call blocks on the host backend, and queues on the current stream on a GPU."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._rank, self._size = group.rank, group.num_workers

    def _flat(self, tensors: Tensors, copy: bool = False) -> torch.Tensor:
        """The tensors one after another, in the group's memory: a view where that will do."""
        first = tensors[0]
        if len(tensors) == 1 and not copy and _is_flat(first) and first.device == self._device:
            return first.view(-1)
        counts = [tensor.numel() for tensor in tensors]
        flat = torch.empty(sum(counts), dtype=first.dtype, device=self._device)
        for tensor, run in zip(tensors, flat.split(counts), strict=True):
            run.view(tensor.shape).copy_(tensor)
        return flat

    def _buffer(self, flat: torch.Tensor) -> Buffer:
        dtype, width = _wire_type(flat.dtype)
        return Buffer(flat.data_ptr(), flat.nbytes // width, dtype, self._group.memory, flat)

    def _reducible(self, tensors: Tensors, copy: bool) -> torch.Tensor:
        flat = self._flat(tensors, copy)
        return flat.int() if flat.dtype in _WIDENED else flat

    def _reduce(self, collective: Callable[[Buffer, Op], None], flat: torch.Tensor, op: Op) -> None:
        """As with NCCL, the average of integers is their sum divided and truncated."""
        truncates = op == "average" and not (flat.is_floating_point() or flat.is_complex())
        collective(self._buffer(flat), "sum" if truncates else op)
        if truncates:
            flat.div_(self._size, rounding_mode="trunc")

    def all_reduce(self, tensor: torch.Tensor, op: Op, root: int | None = None) -> None:
        """With a root, the other ranks' tensors stay as they are."""
        receives = root in (None, self._rank)
        flat = self._reducible([tensor], copy=not receives)
        self._reduce(self._group.all_reduce, flat, op)
        if receives:
            _write([tensor], flat)

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        flat = self._flat([tensor])
        self._group.broadcast(self._buffer(flat), root)
        if self._rank != root:
            _write([tensor], flat)

    def all_gather(self, outputs: Tensors, tensor: torch.Tensor) -> None:
        """`outputs` is one tensor for all ranks, or one for each."""
        count = tensor.numel()
        if len(outputs) == 1:
            flat = self._flat(outputs)
        else:
            flat = torch.empty(count * self._size, dtype=tensor.dtype, device=self._device)
        _write([flat.narrow(0, self._rank * count, count)], self._flat([tensor]))
        self._group.all_gather(self._buffer(flat))
        _write(outputs, flat)

    def reduce_scatter(self, output: torch.Tensor, inputs: Tensors, op: Op) -> None:
        part = self._reducible([output], copy=False)
        flat = self._reducible(inputs, copy=_share_memory(part, inputs[0]))
        self._reduce(partial(self._group.reduce_scatter_to, self._buffer(flat)), part, op)
        _write([output], part)

    def all_to_all(
        self, outputs: Tensors, output_counts: list[int], inputs: Tensors, input_counts: list[int]
    ) -> None:
        """The counts are the elements of the outputs and of the inputs, by rank."""
        received = self._flat(outputs)
        sent = self._flat(inputs, copy=_share_memory(received, inputs[0]))
        each = sent.element_size() // _wire_type(sent.dtype)[1]
        self._group.all_to_all(
            self._buffer(sent),
            [count * each for count in input_counts],
            self._buffer(received),
            [count * each for count in output_counts],
        )
        _write(outputs, received)

    def gather(self, outputs: Tensors, tensor: torch.Tensor, root: int) -> None:
        self.all_to_all(*self._at_root(outputs, tensor), [tensor], self._for_root(tensor, root))

    def scatter(self, output: torch.Tensor, inputs: Tensors, root: int) -> None:
        self.all_to_all([output], self._for_root(output, root), *self._at_root(inputs, output))

    def _for_root(self, tensor: torch.Tensor, root: int) -> list[int]:
        return [tensor.numel() if rank == root else 0 for rank in range(self._size)]

    def _at_root(self, parts: Tensors, like: torch.Tensor) -> tuple[Tensors, list[int]]:
        """Only the root has `parts`."""
        return parts or [like.new_empty(0)], [like.numel() if parts else 0] * self._size

    def barrier(self, timeout_s: float, usual_timeout_s: float) -> None:
        self._group.set_timeout(timeout_s)
        self._group.barrier()
        self._group.set_timeout(usual_timeout_s)
