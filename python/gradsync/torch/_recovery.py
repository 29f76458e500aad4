"""Gives the ranks that are left, and any newcomers, one rank's state of training.

State is what state_dict() gives, so its size is unknown to the ranks that lack it. The library
therefore only regroups and names the furthest rank. That rank's state is then staged on the host,
and loaded once all of it has arrived, so a rank's state is whole at every failure.
"""

from __future__ import annotations

import pickle
import secrets
import struct
from collections.abc import Sequence
from typing import Any

import torch

from gradsync import Group, GroupFailed
from gradsync.torch._broadcasts import broadcast_blob
from gradsync.torch._holders import Outline, WholeModule, receive
from gradsync.torch._job import MAX_ATTEMPTS
from gradsync.torch._rank_state import check_kinds, compare_ranks, warn_of_replacement
from gradsync.torch._tensors import current_stream, fail


class Recoverer:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._generation = -1  # of the last regrouping that this rank took part in
        self._has_state = False  # until a recovery has been completed, only rank 0 has it
        self._has_recovered = False

    def recover(self, module: torch.nn.Module, holders: Sequence[Any], step: int) -> int:
        check_kinds(holders)
        given, holders = holders, [WholeModule(module), *holders]
        outlines = [Outline(holder) for holder in holders]
        if step > 0 and self._generation < 0 and self._group.status() == "OK":
            self._group.mark_restored()  # the step comes from the program's own checkpoint
        is_furthest = self._regroup(holders)
        for attempts_left in reversed(range(MAX_ATTEMPTS)):
            try:
                source = self._choose_source(is_furthest, step)
                has_trained = self._has_state and self._has_recovered
                in_doubt = compare_ranks(self._group, module, given, step, has_trained)
                adopted: int = pickle.loads(broadcast_blob(self._group, pickle.dumps(step), source))
                staged = [receive(self._group, self._device, own, source) for own in outlines]
                self._group.barrier()
                break
            except GroupFailed:
                if attempts_left == 0:
                    raise
                self._regroup(holders)  # this raises a failure that cannot be overcome
        try:
            for holder, state in zip(holders, staged, strict=True):
                if state:
                    state.load_into(holder, self._device)
        except BaseException as error:
            fail(self._group, error)  # this rank's state is not whole
            raise
        self._has_state = self._has_recovered = True
        for holder, state in zip(holders, staged, strict=True):
            if state and any(holder is each for each in in_doubt):
                warn_of_replacement(holder)
        return adopted

    def _regroup(self, holders: Sequence[Any]) -> bool:
        """Returns whether this rank is the one that had got furthest."""
        own = struct.pack("q", self._generation) + secrets.token_bytes(16)
        token = bytearray(own)
        # The library compares names, so it turns away a newcomer that passes other state.
        name = "the state of " + ", ".join(type(holder).__name__ for holder in holders[1:])
        stream = current_stream(self._device)
        recovery = self._group.recover({name[:1000]: token}, stream=stream)
        (sources_generation,) = struct.unpack_from("q", token)
        if self._generation < 0:
            self._has_state = token == own
        elif self._generation < sources_generation:
            self._has_state = False  # the job has gone on without this rank
        self._generation = recovery.generation
        return token == own

    def _choose_source(self, is_furthest: bool, step: int) -> int:
        """If the furthest rank is lost meanwhile, the highest step that is left will do."""
        group, is_candidate = self._group, self._has_state
        for merit in (is_furthest, step, -group.rank):
            (best,) = group.all_reduce_scalars([merit if is_candidate else -(2.0**62)], "max")
            is_candidate = is_candidate and merit == best
        if best < -group.num_workers:
            group.abort("every rank that had the state is lost")
            group.check()
        return int(-best)
