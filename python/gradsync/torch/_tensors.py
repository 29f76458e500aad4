"""What the library needs to know of PyTorch's tensors, devices and streams."""

import contextlib
import os
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch

from gradsync import Dtype, Group, GroupFailed, Memory, Op, Refused
from gradsync.torch._communicators import follow_open_collectives
from gradsync.torch._internals import wraps_other_tensors

DTYPES: dict[torch.dtype, Dtype] = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
    torch.int32: "i32",
    torch.int64: "i64",
}


def current_stream(device: torch.device) -> Any:
    """None on the CPU."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def handle_of(stream: Any) -> int | None:
    return None if stream is None else stream.cuda_stream


def on_stream(stream: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


def await_current_stream(device: torch.device, group: Group) -> None:
    """Comes before a call that launches NCCL and takes no stream.

    Another communicator's work may be on the current stream, and unordered launches can deadlock.
    This polls, so that signal handlers run and the group's failure is seen.
    """
    follow_open_collectives(device)
    stream, start = current_stream(device), time.monotonic()
    while stream is not None and not stream.query():
        group.check()
        time.sleep(min(1e-3, (time.monotonic() - start) / 10))


def fail(group: Group, error: BaseException) -> BaseException:
    """Tells the other ranks, unless the group has failed already and may yet recover.

    Returns the error to raise. That is never a refusal, which would promise a working group.
    """
    try:
        if group.status() != "OK":
            pass
        elif isinstance(error, SystemExit | KeyboardInterrupt) and group.can_recover:
            group.close()  # the others can go on without a rank that has left
        else:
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


def chosen_timeout_s(timeout: timedelta | None) -> float | None:
    """GRADSYNC_TIMEOUT counts for more than a timeout that the program has not chosen."""
    constants = torch.distributed.constants
    defaults = constants.default_pg_timeout, constants.default_pg_nccl_timeout
    if not timeout or (timeout in defaults and "GRADSYNC_TIMEOUT" in os.environ):
        return None
    return timeout.total_seconds()


def join(
    device: torch.device,
    place: tuple[bytes, int, int] | None,
    timeout_s: float | None,
    min_workers: int | None = None,
    *,
    orders_launches: bool,
) -> Group:
    """`place` is an id, a rank and a size. Without it they come from the launcher."""
    if device.type not in ("cpu", "cuda"):
        raise Refused(f"gradsync serves CPU and CUDA tensors, not those on {device}", "UNSUPPORTED")
    on_gpu = device.type == "cuda"
    kind = _CudaGroup if on_gpu else Group
    memory: Memory = "cuda" if on_gpu else "host"
    options: dict[str, Any] = {
        "timeout_s": timeout_s,
        "min_workers": min_workers,
        "orders_launches": orders_launches,
    }
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        if place is None:
            return kind(memory, keep_device=True, **options)
        return kind.from_id(*place, memory, **options)


def alone(device: torch.device) -> Group:
    if device.type != "cuda":
        return Group.local()
    with torch.cuda.device(device):
        return Group.local("cuda")


def check_plain(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose elements do not lie at its address."""
    if tensor.layout != torch.strided:
        raise Refused(f"{name} is sparse, which gradsync does not support", "UNSUPPORTED")
    if tensor.is_quantized or wraps_other_tensors(tensor):
        kind = "quantized" if tensor.is_quantized else f"a {type(tensor).__name__}"
        raise Refused(f"{name} is {kind}, which gradsync does not support", "UNSUPPORTED")
