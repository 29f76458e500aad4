"""Keeps the ranks' parameters and buffers alike: broadcasts and comparisons."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gradsync import Buffer, Comparison, Group, Reducer
from gradsync.torch._communicators import follow_open_collectives
from gradsync.torch._internals import wraps_other_tensors
from gradsync.torch._tensors import await_current_stream, current_stream, handle_of

_BATCH_BYTES = 32 << 20


def is_plain(tensor: torch.Tensor) -> bool:
    """Its elements lie at its address."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not (tensor.is_quantized or tensor.is_meta or wraps_other_tensors(tensor))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in their logical order: a view if they lie so, or else a copy."""
    dense = tensor.data.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _write_bytes(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Writing through `data` leaves valid the graphs that have saved the tensor."""
    if tensor.numel() > 0:
        tensor.data.copy_(source.view(tensor.dtype).view(tensor.shape))


def _parts(named: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Takes subclasses apart. A DTensor's part is this rank's own, and stays so."""
    for name, tensor in named:
        if not wraps_other_tensors(tensor):
            yield name, tensor
        elif not hasattr(tensor, "device_mesh"):
            inner = tensor.__tensor_flatten__()[0]
            yield from _parts((f"{name}.{each}", getattr(tensor, each)) for each in inner)


def _batches(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Small tensors of one type and device share a batch."""
    kinds: dict[Any, list[torch.Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    for alike in kinds.values():
        first = size = 0
        for index, tensor in enumerate(alike):
            if size and size + tensor.nbytes > _BATCH_BYTES:
                yield alike[first:index]
                first, size = index, 0
            size += tensor.nbytes
        yield alike[first:]


def broadcast_bytes(group: Group, flat: torch.Tensor, root: int) -> None:
    """Blocks, since on a GPU a failed collective leaves anything in `flat`."""
    buffer = Buffer(flat.data_ptr(), flat.nbytes, "u8", group.memory)
    follow_open_collectives(flat.device)
    group.broadcast(buffer, root, stream=handle_of(current_stream(flat.device)))
    group.wait()


def broadcast_blob(group: Group, blob: bytes, root: int) -> bytes:
    (size,) = group.all_reduce_scalars([len(blob) if group.rank == root else 0], "max")
    received = bytearray(blob) if group.rank == root else bytearray(int(size))
    group.broadcast_host(received, root)
    return bytes(received)


def broadcast(
    group: Group, device: torch.device, named: dict[str, torch.Tensor], root: int = 0
) -> None:
    """Collective; blocks. Gives every rank the root's values, whatever the tensors' kind."""
    if group.num_workers == 1:
        return
    tensors = [tensor for _, tensor in _parts(named.items()) if not tensor.is_meta]
    for batch in _batches(filter(is_plain, tensors)):
        flat = torch.cat([bytes_of(tensor) for tensor in batch]).to(device)
        broadcast_bytes(group, flat, root)
        if group.rank != root:
            for tensor, part in zip(batch, flat.split([t.nbytes for t in batch]), strict=True):
                _write_bytes(tensor, part)
    if others := [tensor for tensor in tensors if not is_plain(tensor)]:
        file = io.BytesIO()
        torch.save([tensor.detach() for tensor in others] if group.rank == root else [], file)
        file = io.BytesIO(broadcast_blob(group, file.getvalue(), root))
        values = torch.load(file, map_location="cpu", weights_only=True)
        for tensor, value in zip(others, values, strict=True):
            tensor.data = value.to(tensor.device)


class Replicated:
    """A reducer over tensors of any plain type, which it treats as bits. Making one is collective.

    Its broadcast makes no host wait, and leaves the tensors as they were if the group fails.
    """

    def __init__(self, group: Group, device: torch.device, named: dict[str, torch.Tensor]) -> None:
        self._device = device
        self._forms = self._forms_of(named)
        await_current_stream(device, group)
        self._reducer = Reducer(group, in_place_bytes=2 * sys.maxsize + 1)
        for name, tensor in self._plain(named):
            width = self._width(tensor)
            count = -(-tensor.nbytes // width)
            self._reducer.add(name, count=count, dtype="f32" if width == 4 else "bf16")
        self._reducer.commit()
        self._named: dict[str, torch.Tensor] | None = None
        self._tensors: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._copies: dict[int, torch.Tensor] = {}

    @staticmethod
    def _width(tensor: torch.Tensor) -> int:
        return 2 if tensor.itemsize <= 2 else 4

    @staticmethod
    def _plain(named: dict[str, torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        return [(name, tensor) for name, tensor in _parts(named.items()) if is_plain(tensor)]

    @staticmethod
    def _forms_of(named: dict[str, torch.Tensor]) -> list[Any]:
        return [(tensor.dtype, tensor.shape) for tensor in named.values()]

    def fits(self, named: dict[str, torch.Tensor]) -> bool:
        return self._forms_of(named) == self._forms

    def close(self) -> None:
        self._reducer.close()

    def _choose_copies(self) -> None:
        """A reducer takes only dense tensors that do not overlap. The others go by a copy."""
        self._copies, storages = {}, set()
        for index, tensor in enumerate(self._tensors):
            size, start, width = tensor.nbytes, tensor.data_ptr(), self._width(tensor)
            storage = start - tensor.storage_offset() * tensor.itemsize
            is_dense = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
            is_usable = is_dense and tensor.device == self._device and storage not in storages
            if size and not (is_usable and size % width == start % width == 0):
                padded = size + size % 2
                self._copies[index] = torch.zeros(padded, dtype=torch.uint8, device=self._device)
            storages.add(storage)

    def _bind(self, named: dict[str, torch.Tensor]) -> None:
        if named is not self._named:
            self._tensors = [tensor for _, tensor in self._plain(named)]
        follow_open_collectives(self._device)
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        if named is not self._named or addresses != self._addresses:
            with torch.inference_mode(False):
                self._choose_copies()
            bound = [self._copies.get(i, each).data_ptr() for i, each in enumerate(self._tensors)]
            self._reducer.bind_addresses(range(len(bound)), bound)
            self._named, self._addresses = named, addresses
        for index, copy in self._copies.items():
            copy[: self._tensors[index].nbytes].copy_(bytes_of(self._tensors[index]))

    def broadcast(self, named: dict[str, torch.Tensor], root: int) -> None:
        self._bind(named)
        self._reducer.broadcast(root, stream=handle_of(current_stream(self._device)))
        for index, copy in self._copies.items() if self._reducer.group.rank != root else ():
            _write_bytes(self._tensors[index], copy[: self._tensors[index].nbytes])

    def compare(self, named: dict[str, torch.Tensor]) -> Comparison:
        self._bind(named)
        return self._reducer.compare(stream=handle_of(current_stream(self._device)))
