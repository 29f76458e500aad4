"""Orders a wrapper's launches after those of torch.distributed, which has other communicators.

Launches of two NCCL communicators can deadlock unless every rank runs them in the same order.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gradsync.torch import _internals

# A send or a receive is left out, since its peer may come only after a backward pass.
_COLLECTIVES = (
    "allreduce",
    "reduce",
    "broadcast",
    "allgather",
    "all_gather",
    "gather",
    "scatter",
    "alltoall",
    "all_to_all",
    "end_coalescing",
)
# By what has a stream of its own: its device, a way to make the current stream follow its latest
# work, and whether that work is in a graph.
_open: weakref.WeakKeyDictionary[Any, tuple[int, Callable[[], object], bool]] = (
    weakref.WeakKeyDictionary()
)
_own_calls = 0


def note_own_call(lane: Any, device: torch.device, follow: Callable[[], object]) -> None:
    """The "gradsync" backend has queued a collective."""
    global _own_calls
    _own_calls += 1
    _open[lane] = device.index, follow, torch.cuda.is_current_stream_capturing()


def count_calls(device: torch.device) -> int:
    """How many collectives the backends "nccl" and "gradsync" have made on GPUs."""
    return _own_calls + _internals.count_nccl_calls(device)


def _noting(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def call_and_note(group: Any, *arguments: Any, **keywords: Any) -> Any:
        work = collective(group, *arguments, **keywords)
        if work is not None and _internals.uses_nccl(group):
            given = _internals.leaves((arguments, keywords))
            devices = (getattr(each, "device", each) for each in given)
            device = next((each for each in devices if isinstance(each, torch.device)), None)
            if device and device.type == "cuda":
                index = torch.cuda.current_device() if device.index is None else device.index
                _open[group] = index, work.wait, torch.cuda.is_current_stream_capturing()
        return work

    return call_and_note


@functools.cache
def watch_nccl() -> None:
    """Only a work leads to the stream of "nccl", so the methods that give one are wrapped."""
    for name, method in list(vars(dist.ProcessGroup).items()):
        if name.lstrip("_").startswith(_COLLECTIVES) and callable(method):
            setattr(dist.ProcessGroup, name, _noting(method))


def follow_open_collectives(device: torch.device) -> None:
    """The current stream waits for the asynchronous collectives so far. The host does not."""
    for owner, (index, follow, is_captured) in list(_open.items()) if _open else ():
        if device.type != "cuda" or index != device.index:
            continue
        with torch.cuda.device(device):
            is_capturing = torch.cuda.is_current_stream_capturing()
            if is_capturing and not is_captured:
                continue
            _open.pop(owner, None)
            is_gone = isinstance(owner, dist.ProcessGroup) and not _internals.uses_nccl(owner)
            if is_capturing == is_captured and not is_gone:
                follow()
