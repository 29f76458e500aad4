"""A sampler whose steps have the same samples, whichever ranks there are."""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
import struct
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist

from gradsync import Group, Refused

_MASK = 2**64 - 1
_LEAST_SIDE = 16  # a smaller network mixes badly


def _whole(name: str, value: Any, least: int) -> int:
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        if least <= operator.index(number) <= _MASK and not isinstance(value, bool):
            return operator.index(number)
    except TypeError:
        pass
    raise Refused(f"{name} is {value!r}; it must be from {least} to {_MASK}, and whole")


def _shuffled(positions: range, count: int, seed: int, epoch: int) -> list[int]:
    """What these positions hold in a permutation of range(count), which is never stored.

    A Feistel network permutes a square, and is repeated until the result is in range. It uses only
    Python's integers, so no library's release can change the order.
    """
    keys = struct.unpack("<8Q", hashlib.blake2b(f"{seed} {epoch}".encode()).digest())
    side = max(math.isqrt(count - 1) + 1, _LEAST_SIDE)

    def sample_at(index: int) -> int:
        while True:
            row, column = divmod(index, side)
            for key in keys:
                mixed = (column ^ key) * 0xBF58476D1CE4E5B9 & _MASK
                mixed = (mixed ^ mixed >> 31) * 0x94D049BB133111EB & _MASK
                row, column = column, (row + (mixed >> 16)) % side
            index = row * side + column
            if index < count:
                return index

    return [sample_at(position) for position in positions]


class ElasticSampler:
    """Deals each step's `global_batch` samples to the ranks that the group has at that time.

    The samples depend on the step alone, so there is no state to save or recover. Steps run on
    across epochs, and an epoch's last batch may be short. The shares may differ by one sample, so
    give their sizes to DataParallel.add_weight. All ranks must pass the same numbers.

    `group` is a gradsync.Group, such as model.group, or a process group of torch.distributed.
    """

    def __init__(
        self,
        group: Group | dist.ProcessGroup,
        num_samples: int,
        global_batch: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        if not isinstance(group, Group | dist.ProcessGroup):
            raise Refused(
                f"group is of type {type(group).__name__}; it must be a gradsync.Group, such as "
                "model.group, or a process group that has this rank"
            )
        if shuffle not in (False, True):
            raise Refused(f"shuffle is {shuffle!r}; it must be True or False")
        self._group, self._shuffles = group, shuffle
        self._num_samples = _whole("num_samples", num_samples, 1)
        self._global_batch = _whole("global_batch", global_batch, 1)
        self._seed = _whole("seed", seed, -(2**63))

    @property
    def steps_per_epoch(self) -> int:
        return -(-self._num_samples // self._global_batch)

    def indices(self, step: int) -> list[int]:
        """This rank's share of that step. It is empty if the samples do not go round."""
        return self._share(_whole("step", step, 0), *self._place())

    def from_step(self, step: int, *, pad: bool | None = None) -> Iterable[list[int]]:
        """The shares of that step and all later ones, as a DataLoader's batch_sampler.

        They end with an error once the group has recovered, since a loader fetches ahead.

        With `pad`, one of the step's samples stands in for an empty share, which a DataLoader
        cannot collate. It must then get the weight 0, which is len(indices(step)).
        """
        step, group = _whole("step", step, 0), self._group
        rank, size = self._place()
        shortest = self._num_samples % self._global_batch or self._global_batch
        if pad is None and rank >= shortest:
            warnings.warn(
                f"a batch of {shortest} leaves rank {rank} of {size} no sample, and a DataLoader's "
                "default collate_fn fails on that; pass pad=True to from_step and call "
                "model.add_weight(len(sampler.indices(step))), or pass pad=False",
                stacklevel=2,
            )
        recoveries, share = getattr(group, "recoveries", 0), self._share

        class Shares:
            def __iter__(self) -> Iterator[list[int]]:
                for each in itertools.count(step):
                    # A gradsync.Error would make some loops recover, and come back here for ever.
                    if getattr(group, "recoveries", 0) != recoveries:
                        raise RuntimeError(
                            f"the group has recovered since from_step({step}), so these batches "
                            "are for other steps or ranks; make a new DataLoader from the step "
                            "that the recovery returned"
                        )
                    yield share(each, rank, size) or (share(each, 0, size) if pad else [])

        return Shares()

    def _place(self) -> tuple[int, int]:
        if isinstance(self._group, Group):
            return self._group.rank, self._group.num_workers
        return self._group.rank(), self._group.size()

    def _share(self, step: int, rank: int, size: int) -> list[int]:
        epoch, number = divmod(step, self.steps_per_epoch)
        first, count = number * self._global_batch, self._num_samples
        positions = range(first, min(first + self._global_batch, count))[rank::size]
        return _shuffled(positions, count, self._seed, epoch) if self._shuffles else [*positions]
