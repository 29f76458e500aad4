"""Records the results of collectives, so that a replacement can go through them alone."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsync import Refused
from gradsync.torch._work import FinishedWork, confirm_results

_STARTUP_BYTES = 64 << 20
_STARTUP_CALLS = 10_000
_STEP_BYTES = 1 << 30


@dataclass
class Call:
    """One collective of a process group."""

    name: str
    outputs: Sequence[torch.Tensor]
    inputs: Sequence[torch.Tensor]
    has_all_ranks: bool
    start: Callable[[], Any]

    @property
    def is_recordable(self) -> bool:
        """Every rank gets the same result, so any rank's record will do."""
        alike = "all_reduce", "all_gather", "broadcast", "barrier"
        return self.has_all_ranks and self.name in alike

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.outputs)

    def __str__(self) -> str:
        return self.name if self.has_all_ranks else f"{self.name} in a group of some ranks"

    def complete(self) -> Any:
        self.start().wait()
        confirm_results()
        return self.finished()

    def finished(self) -> Any:
        return FinishedWork(list(self.outputs))


@dataclass
class Entry:
    name: str
    results: list[Any] | None  # tensors on the host, or None if they were too large to keep

    @classmethod
    def of(cls, call: Call, keeps: bool = True) -> Entry:
        copies = (tensor.detach().to("cpu", copy=True) for tensor in call.outputs)
        return cls(call.name, list(copies) if keeps else None)

    def answer(self, call: Call) -> bool:
        """Writes the call's outputs, unless this is the record of another call."""
        if self.name != call.name or self.results is None:
            return False
        recorded, wanted = ([(t.dtype, t.shape) for t in s] for s in (self.results, call.outputs))
        if recorded != wanted:
            # The root of broadcast_object_list sends what it has now, and reads nothing.
            return call.name == "broadcast" and recorded[0][0] == wanted[0][0] == torch.uint8
        with torch.inference_mode():
            for output, result in zip(call.outputs, self.results, strict=True):
                output.copy_(result)
        return True


class Startup:
    """The collectives before training. A replacement makes them while the others wait."""

    def __init__(self, replays: bool) -> None:
        self._replays = self.is_awaited = replays
        self._entries: list[Entry] = []
        self._cursor = self._bytes = 0

    def dump(self) -> bytes:
        return pickle.dumps(self._entries)

    def load(self, blob: bytes) -> None:
        if self.is_awaited:
            self._entries, self.is_awaited = pickle.loads(blob), False

    def route(self, call: Call) -> Any:
        if self._replays:
            return self._replay(call)
        if call.name == "barrier" or not call.is_recordable or len(self._entries) >= _STARTUP_CALLS:
            return call.start()
        work, keeps = call.complete(), self._bytes + call.nbytes <= _STARTUP_BYTES
        self._bytes += call.nbytes * keeps
        self._entries.append(Entry.of(call, keeps))
        return work

    def _replay(self, call: Call) -> Any:
        if call.name == "barrier":
            return call.finished()
        entry = None
        if call.is_recordable and self._cursor < len(self._entries):
            entry, self._cursor = self._entries[self._cursor], self._cursor + 1
            if entry.answer(call):
                return call.finished()
        # These deal out the first weights, which the job's state is about to replace.
        is_unrecorded = not call.is_recordable or (entry is not None and entry.results is None)
        has_weights = all(tensor.is_floating_point() for tensor in call.outputs)
        if call.name in ("broadcast", "scatter") and is_unrecorded and has_weights:
            return call.finished()
        raise Refused(
            f"this process replaces a lost rank, and the job has no record of its {call} before "
            "training; make that call after the first restore() or recover()",
            "ORDER",
        )


@dataclass
class Journal:
    """What a trainer has done since its present step began. Positions count on across steps."""

    first: int = 0  # the position of the first entry
    entries: list[Entry] = field(default_factory=list)
    nbytes: int = 0
    gap: str = ""  # why a replacement could not go through this step
    progress: bytes = b""  # the loop's counters, as the step began
    after_update: bytes | None = None
    outcomes: dict[Any, Any] = field(default_factory=dict)
    # Each rank's own state as the epoch's first step began, and as the step before this one did.
    at_epoch: list[bytes] = field(default_factory=list)
    at_last_step: list[bytes] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.entries)

    def record(self, call: Call) -> None:
        self.nbytes += call.nbytes
        keeps = self.nbytes <= _STEP_BYTES
        if not keeps:
            self.gap = "collectives whose results take more than 1 GiB"
        self.entries.append(Entry.of(call, keeps))
