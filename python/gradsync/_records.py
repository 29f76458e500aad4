"""What calls return. Each field means what it does in the struct of gradsync.h."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsync import _native
from gradsync._arrays import Buffer
from gradsync._errors import whole
from gradsync._native import library


@dataclass(frozen=True)
class Result:
    """The outcome of a step, which is the same on every rank."""

    exchanged: bool = False
    apply: bool = False
    skipped: bool = False
    non_finite: bool = False
    weight: float = 0.0
    norm: float = 0.0
    scale: float = 1.0
    used: tuple[bool, ...] = field(default=(), repr=False)  # by id: some rank contributed


@dataclass(frozen=True)
class Comparison:
    """True if all ranks hold the same bits. Otherwise `difference` names a tensor and a rank."""

    equal: bool
    difference: str = ""

    def __bool__(self) -> bool:
        return self.equal


@dataclass(frozen=True)
class State:
    current_step: int
    last_sync_step: int
    pending_updates: tuple[int, ...]
    loss_scale: float = 1.0
    weight: float = 0.0
    weighted: bool = False

    def should_sync(self, frequency: int) -> bool:
        """Whether at least `frequency` steps have passed since the last exchange."""
        raw = _native.State(current_step=self.current_step, last_sync_step=self.last_sync_step)
        return bool(library.gradsync_state_should_sync(raw, whole("frequency", frequency)))


@dataclass(frozen=True)
class Bucket:
    tensors: tuple[int, ...]
    flattened_grad: int | None  # an address
    size_bytes: int
    ready_s: float
    sent_s: float
    done_s: float


@dataclass(frozen=True)
class Stats:
    total_parameters: int
    parameters_with_grad: int
    num_buckets: int
    total_gradient_size_mb: float
    world_size: int
    exchanges: int
    payload_bytes: int
    scratch_bytes: int
    profiled_exchanges: int
    exchange_s: float
    exposed_s: float
    last_rank: int
    last_rank_s: float


class Tensor(NamedTuple):
    """A reducer's tensor. A dict of these can be given to a checkpoint or a recovery."""

    name: str
    buffer: Buffer


@dataclass(frozen=True)
class Recovery:
    generation: int
    lost: int
    joined: int
