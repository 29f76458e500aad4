"""What the library needs to know of PyTorch's tensors, devices and streams."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gradsync import Buffer, Dtype, Group, GroupFailed, Memory, Op, Refused
from gradsync.torch._internals import wraps_other_tensors

DTYPES: dict[torch.dtype, Dtype] = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
    torch.int32: "i32",
    torch.int64: "i64",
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
            raise Refused(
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
        group.check()
        time.sleep(min(1e-3, (time.monotonic() - start) / 10))


def fail(group: Group, error: BaseException) -> BaseException:
    """Tells the other ranks, unless the group has failed already and may yet recover.

    Returns the error to raise. That is never a refusal, which would promise a working group.
    """
    try:
        if group.status() == "OK":
            group.abort(str(error) or type(error).__name__)
    except Refused:  # the group is closed
        return error
    if not isinstance(error, Refused):
        return error
    return GroupFailed(str(error)).with_traceback(error.__traceback__)


class _CudaGroup(Group):
    """Its collectives on host memory come after the work on PyTorch's current stream."""

    def _await_current_stream(self) -> None:
        try:
            await_current_stream(torch.device("cuda", self.device), self)
        except BaseException as error:
            fail(self, error)
            raise

    def all_reduce_scalars(self, values: Iterable[float], op: Op = "average") -> list[float]:
        self._await_current_stream()
        return super().all_reduce_scalars(values, op)

    def broadcast_host(self, data: Any, root: int = 0) -> None:
        self._await_current_stream()
        super().broadcast_host(data, root)


def join(
    device: torch.device,
    place: tuple[bytes, int, int] | None,
    timeout_s: float | None,
    min_workers: int | None = None,
) -> Group:
    """`place` is an id, a rank and a size. Without it they come from the launcher."""
    if device.type not in ("cpu", "cuda"):
        raise Refused(f"gradsync serves CPU and CUDA tensors, not those on {device}", "UNSUPPORTED")
    on_gpu = device.type == "cuda"
    kind = _CudaGroup if on_gpu else Group
    memory: Memory = "cuda" if on_gpu else "host"
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        if place is None:
            return kind(memory, timeout_s=timeout_s, min_workers=min_workers, keep_device=True)
        return kind.from_id(*place, memory, timeout_s=timeout_s, min_workers=min_workers)


def check_plain(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose elements do not lie at its address."""
    if tensor.layout != torch.strided:
        raise Refused(f"{name} is sparse, which gradsync does not support", "UNSUPPORTED")
    if tensor.is_quantized or wraps_other_tensors(tensor):
        kind = "quantized" if tensor.is_quantized else f"a {type(tensor).__name__}"
        raise Refused(f"{name} is {kind}, which gradsync does not support", "UNSUPPORTED")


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
        group.broadcast(Buffer(flat.data_ptr(), flat.nbytes, "u8", group.memory), stream=stream)
        # On a GPU a failed collective leaves anything in `flat`, which must not reach the model.
        group.wait()
        if group.rank > 0:
            parts = flat.split([tensor.numel() for tensor in batch])
            for tensor, part in zip(batch, parts, strict=True):
                tensor.copy_(part.view_as(tensor))
