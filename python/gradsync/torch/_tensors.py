"""What the library needs to know of PyTorch's tensors, devices and streams."""

import contextlib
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
        return Group._on_current_device(place, "cuda", timeout_s, **settings)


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
        flat = torch.cat([tensor.flatten() for tensor in batch]).to(device)
        group._call(
            library.gradsync_broadcast, flat.data_ptr(), flat.nbytes, DTYPES["u8"], 0, stream
        )
        # On a GPU a failed collective leaves anything in `flat`, which must not reach the model.
        group._call(library.gradsync_wait)
        if group.rank > 0:
            for tensor, part in zip(batch, _unflatten_dense_tensors(flat, batch), strict=True):
                tensor.copy_(part)
