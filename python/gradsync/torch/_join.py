"""Uneven inputs: a rank that has ended takes part in the collectives of those that have not."""

from __future__ import annotations

import enum

from torch.distributed.algorithms.join import JoinHook

from gradsync import Refused
from gradsync.torch._internals import is_joining
from gradsync.torch._replica import Replica


class _Event(enum.IntEnum):
    NONE = 0
    FORWARD = 1
    EXCHANGE = 2


class Uneven(JoinHook):
    """The ranks that go on announce each forward pass and each exchange, which blocks."""

    def __init__(self, replica: Replica, counts_all: bool, throws: bool, buffers: bool) -> None:
        self._replica, self._group = replica, replica.group
        self._counts_all, self._throws, self._has_buffers = counts_all, throws, buffers
        self._last = 0  # the highest rank that was still going at the last announcement
        self._expects_exchange = False
        self._is_over = False
        self.is_torchs = False  # a torch.distributed.algorithms.Join runs it

    def is_active(self, wrapper: object) -> bool:
        return is_joining(wrapper) if self.is_torchs else not self._is_over

    def _meet(self, event: _Event, flag: bool = False, exchanges: bool = False) -> tuple[int, bool]:
        has_ended = event == _Event.NONE
        own = [event, flag, exchanges, -1 if has_ended else self._group.rank, has_ended]
        agreed = [int(value) for value in self._group.all_reduce_scalars(own, "max")]
        if agreed[0] != _Event.NONE:
            self._expects_exchange, self._last = bool(agreed[2]), agreed[3]
            if self._throws and agreed[4]:
                who = f"rank {self._group.rank}" if has_ended else "another rank"
                raise Refused(f"{who} has exhausted its inputs", "ORDER")
        return agreed[0], bool(agreed[1])

    def announce_forward(self, broadcasts: bool, exchanges: bool) -> int:
        """Returns the rank whose buffers count."""
        self._meet(_Event.FORWARD, broadcasts, exchanges)
        self._replica.steps.announce = self._announce_exchange
        return self._last

    def _announce_exchange(self, is_weighted: bool) -> None:
        self._meet(_Event.EXCHANGE, is_weighted or not self._counts_all)
        if not is_weighted and not self._counts_all:
            self._replica.steps.gradients.reducer.add_weight(1)

    def follow(self) -> bool:
        """Takes part in the others' next event. Returns False once all ranks have ended."""
        event, flag = self._meet(_Event.NONE)
        if event == _Event.FORWARD and flag:
            self._replica.broadcast_buffers(self._last)
        elif event == _Event.EXCHANGE:
            with self._replica.steps.failing_together():
                self._replica.steps.exchange_nothing(is_weighted=flag)
        return event != _Event.NONE

    def main_hook(self) -> None:
        """PyTorch's Join calls this once for each forward pass of the others."""
        self.follow()
        if self._expects_exchange:
            self.follow()

    def post_hook(self, is_last_joiner: bool) -> None:
        self.stop()
        self._replica.broadcast_state(self._last, self._has_buffers)

    def stop(self) -> None:
        self._replica.steps.announce, self._is_over = None, True
        self._replica.steps.forget_last_exchange()
