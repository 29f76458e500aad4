"""What the library needs to know of PyTorch's tensors, devices and streams."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._utils import _unflatten_dense_tensors

from gradsync._group import Group
from gradsync._native import DTYPES, Error, library

DTYPE_CODES = {
    torch.float32: DTYPES["f32"],
    torch.float16: DTYPES["f16"],
    torch.bfloat16: DTYPES["bf16"],
    torch.float64: DTYPES["f64"],
    torch.int32: DTYPES["i32"],
    torch.int64: DTYPES["i64"],
}
_BATCH_BYTES = 32 << 20


def current_stream(device: torch.device) -> Any:
    """None on the CPU."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def handle_of(stream: Any) -> int | None:
    return None if stream is None else stream.cuda_stream


def on_stream(stream: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def refuse_capture(device: torch.device) -> None:
    if device.type != "cuda":
        return
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise Error(
                "DataParallel cannot be captured in a CUDA graph, since a replay could not skip a "
                "bad step; capture only its module, with torch.cuda.make_graphed_callables",
                "UNSUPPORTED",
            )


def await_current_stream(device: torch.device, group: Group) -> None:
    """Comes before a call that launches NCCL and takes no stream.

    Another communicator's work may be on the current stream, and unordered launches can deadlock.
    This polls, so that signal handlers run and the group's failure is seen.
    """
    stream, start = current_stream(device), time.monotonic()
    while stream is not None and not stream.query():
        group._connection.check()
        time.sleep(min(1e-3, (time.monotonic() - start) / 10))


class _CudaGroup(Group):
    _device: torch.device

    def all_reduce_scalars(self, values: Iterable[float], op: str = "average") -> list[float]:
        try:
            await_current_stream(self._device, self)
        except BaseException as error:
            self._connection.fail(error)
            raise
        return super().all_reduce_scalars(values, op)


def join(
    device: torch.device,
    place: tuple[bytes, int, int] | None,
    timeout_s: float | None,
    **settings: Any,
) -> Group:
    if device.type == "cpu":
        return Group._on_current_device(place, "host", timeout_s, **settings)
    if device.type != "cuda":
        raise Error(f"gradsync serves CPU and CUDA tensors, not those on {device}", "UNSUPPORTED")
    with torch.cuda.device(device):
        group = _CudaGroup._on_current_device(place, "cuda", timeout_s, **settings)
    group._device = device
    return group


def check_plain(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose elements do not lie at its address."""
    if tensor.layout != torch.strided:
        raise Error(f"{name} is sparse, which gradsync does not support", "UNSUPPORTED")
    if tensor.is_quantized or hasattr(tensor, "__tensor_flatten__"):
        kind = "quantized" if tensor.is_quantized else f"a {type(tensor).__name__}"
        raise Error(f"{name} is {kind}, which gradsync does not support", "UNSUPPORTED")


def _batches(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Small tensors of one type and device share a batch."""
    kinds: dict[Any, list[torch.Tensor]] = {}
    for tensor in tensors:
        # Writing through `data` leaves valid the graphs that have saved the tensor.
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor.data)
    for alike in kinds.values():
        first = size = 0
        for index, tensor in enumerate(alike):
            if size and size + tensor.nbytes > _BATCH_BYTES:
                yield alike[first:index]
                first, size = index, 0
            size += tensor.nbytes
        yield alike[first:]


def broadcast(group: Group, device: torch.device, tensors: Iterable[torch.Tensor]) -> None:
    """Gives every rank rank 0's values."""
    if group.num_workers == 1:
        return
    stream = handle_of(current_stream(device))
    for batch in _batches(tensors):
        refuse_capture(device)
        flat = torch.cat([tensor.flatten() for tensor in batch]).to(device)
        group._call(
            library.gradsync_broadcast, flat.data_ptr(), flat.nbytes, DTYPES["u8"], 0, stream
        )
        # On a GPU a failed collective leaves anything in `flat`, which must not reach the model.
        group._call(library.gradsync_wait)
        if group.rank > 0:
            for tensor, part in zip(batch, _unflatten_dense_tensors(flat, batch), strict=True):
                tensor.copy_(part)
