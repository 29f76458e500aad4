"""The ranks behind a process group that recovers.

One group of the library has min_workers, and knows who the members are. The process groups and the
wrappers have ordinary groups, which are made anew for each generation of members.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, ClassVar, NoReturn, Protocol, TypeVar
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist

from gradsync import Group, GroupFailed, Refused, id_create
from gradsync.torch import _inbox, _internals, _tensors
from gradsync.torch._broadcasts import broadcast_blob
from gradsync.torch._journal import Call, Startup

_Result = TypeVar("_Result")
_MIN_WORKERS = "GRADSYNC_MIN_WORKERS"
MAX_ATTEMPTS = 32
_MOST_TIMEOUTS = 4
# A rank that is told to stop aborts its groups at once, but leaves the job only as it exits.
_LEAVING_S = 20
_LENGTH = struct.Struct("q")
ALL_LOST = "every rank that had the state is lost"


class Member(Protocol):
    """A process group or a wrapper."""

    def disconnect(self) -> None:
        """Its groups have failed, and the ranks are about to change."""


def is_wanted() -> bool:
    return Job.current is not None or os.environ.get(_MIN_WORKERS, "").strip("0 ") != ""


class Job:
    """Making one is collective. A replacement joins the running job, and the others wait for it."""

    current: ClassVar[Job | None] = None

    def __init__(self, seat: int, seats: int, timeout_s: float | None) -> None:
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            index = torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0))
            self.device = torch.device("cuda", index % torch.cuda.device_count())
        self.group = _tensors.join(self.device, None, timeout_s, orders_launches=True)
        self.seat, self.seats = seat, seats
        self.rank, self.size = seat, seats  # as the program sees them
        self.is_newcomer = self.group.num_workers < seats  # until it has the job's state
        self.has_begun = False  # some rank has trained
        self.startup = Startup(replays=self.is_newcomer)
        # What the collectives of all process groups go through, if anything.
        self.route: Callable[[Call], Any] | None = self.startup.route
        self.members: weakref.WeakSet[Member] = weakref.WeakSet()
        self.needs_every_seat = False
        self.on_one_machine = True
        self._groups: weakref.WeakSet[Group] = weakref.WeakSet()
        self._capacity = self._timeouts = 0
        self._regroup()
        # The other groups would take the variable as their default too.
        self._min_workers = os.environ.pop(_MIN_WORKERS)
        self._is_closed = threading.Event()
        threading.Thread(target=self._pass_on_failures, name="gradsync", daemon=True).start()
        Job.current = self

    def close(self) -> None:
        if Job.current is self:
            Job.current, os.environ[_MIN_WORKERS] = None, self._min_workers
            self._is_closed.set()
            self.group.close()

    def _pass_on_failures(self) -> None:
        """Only the job's group hears heartbeats, and of a rank that another group lacks."""
        with contextlib.suppress(Refused):  # it is closed at exit
            while not self._is_closed.wait(0.1):
                self._abort_groups_if_failed()

    def _abort_groups_if_failed(self) -> None:
        groups = list(self._groups)  # before the status, or they might be the next generation's
        try:
            self.group.check()
        except GroupFailed as failure:
            for group in groups:
                with contextlib.suppress(Refused):
                    if group.status() == "OK":
                        group.abort(str(failure))

    # Groups for the present members

    def _join(self, device: torch.device, place: tuple[bytes, int, int], **options: Any) -> Group:
        with self.group.watching():
            group = _tensors.join(device, place, **options)
        self._groups.add(group)
        return group

    def join_all(self, device: torch.device, **options: Any) -> Group:
        """Collective. `options` are timeout_s and orders_launches."""
        group = self.group
        created = broadcast_blob(group, id_create() if group.rank == 0 else b"", 0)
        return self._join(device, (created, group.rank, group.num_workers), **options)

    def join_some(self, device: torch.device, seats: list[int], name: str, **options: Any) -> Group:
        """Collective among those ranks."""
        timeout_s = options["timeout_s"]
        deadline = time.monotonic() + timeout_s
        created = id_create() if self.seat == seats[0] else None
        for seat in seats[1:] if created else ():
            # A rank that cannot be reached is lost, or is named by the wait that follows.
            with contextlib.suppress(OSError):
                _inbox.send(self._inboxes[seat], name, created or b"")
        while not (created := created or self._inbox.take(name)):
            if time.monotonic() >= deadline:
                message = f"timed out after {timeout_s:g} s waiting for rank {seats[0]} to join"
                raise GroupFailed(message, "TIMEOUT")
            self.group.check()
            time.sleep(0.002)
        return self._join(device, (created, seats.index(self.seat), len(seats)), **options)

    def all_gather(self, blob: bytes) -> list[bytes]:
        """Collective; blocks. It takes one round, unless a blob is far longer than those before."""
        group, ranks = self.group, self.group.num_workers
        while True:
            each = _LENGTH.size + self._capacity
            data, start = bytearray(each * ranks), each * group.rank
            own = (_LENGTH.pack(len(blob)) + blob)[:each]
            data[start : start + len(own)] = own
            if self.device.type == "cpu":
                group.all_gather(data)
            else:
                _gather_through_gpu(group, self.device, data)
            starts = range(_LENGTH.size, len(data) + 1, each)
            lengths = [_LENGTH.unpack_from(data, start - _LENGTH.size)[0] for start in starts]
            if max(lengths) <= self._capacity:
                return [bytes(data[at : at + n]) for at, n in zip(starts, lengths, strict=True)]
            self._capacity = max(lengths) * 5 // 4

    def all_gather_objects(self, value: Any) -> list[Any]:
        return [pickle.loads(blob) for blob in self.all_gather(pickle.dumps(value))]

    # Recovery

    def end(self, reason: str) -> NoReturn:
        """Fails the job for good."""
        self.group.abort(reason)
        raise GroupFailed(reason)

    def has_lost_everything(self) -> bool:
        """Collective, before training. All ranks replace ranks that may have trained."""
        if self.has_begun:
            return False
        try:
            self.group.snapshot_restore({"step": bytearray(1)})
        except Refused as refusal:
            return refusal.status == "ORDER"
        return False

    def begin(self) -> None:
        """The program's start-up is over, and this rank has the job's state."""
        self.is_newcomer, self.has_begun = False, True
        if self.route == self.startup.route:
            self.route = None

    def recover(self, resume: Callable[[], _Result], *, needs_every_seat: bool) -> _Result:
        """Collective. Regroups if a rank is lost, and then calls `resume` until that succeeds."""
        has_failed = self._has_failed()
        for attempts_left in reversed(range(MAX_ATTEMPTS)):
            if has_failed:
                self._regroup()
            try:
                if needs_every_seat or self.needs_every_seat:
                    self._await_replacements()
                self.rank, self.size = self.group.rank, self.group.num_workers
                _internals.resize_default_group(self.size)
                return resume()
            except GroupFailed:
                if not (attempts_left and (has_failed := self._has_failed())):
                    raise
        raise AssertionError

    def _has_failed(self) -> bool:
        """Raises a failure that no lost rank explains, such as calls that do not match."""
        try:
            for group in list(self._groups):
                with contextlib.suppress(Refused):
                    group.check()
        except GroupFailed as failure:
            is_loss = failure.status in ("PEER", "ABORTED")
            deadline = time.monotonic() + (_LEAVING_S if is_loss else 0)
            while self.group.status() == "OK":
                if time.monotonic() >= deadline:
                    self.group.abort(str(failure))
                    raise
                time.sleep(0.005)
        return self.group.status() != "OK"

    def _regroup(self) -> None:
        self._abort_groups_if_failed()
        for member in list(self.members):
            member.disconnect()
        self._groups = weakref.WeakSet()
        for attempts_left in reversed(range(MAX_ATTEMPTS)):
            failure = self.group.status()
            recovery = self.group.recover({})  # this raises a failure that cannot be overcome
            self._timeouts += failure == "TIMEOUT" and not (recovery.lost or recovery.joined)
            if self._timeouts == _MOST_TIMEOUTS:
                self.end(f"the ranks have timed out {self._timeouts} times, and none was lost")
            self._capacity = 0
            try:
                return self._introduce()
            except GroupFailed:
                if not attempts_left:
                    raise

    def _introduce(self) -> None:
        group, startup = self.group, self.startup
        own = group.local_rank, self.has_begun, startup.is_awaited, self.needs_every_seat
        local_ranks, begun, awaits, needs = zip(*self.all_gather_objects(own), strict=True)
        self.on_one_machine = group.memory == "host" or local_ranks.count(0) == 1
        self.has_begun, self.needs_every_seat = any(begun), any(needs)
        self._inbox = _inbox.Inbox(self.on_one_machine)
        self._inboxes = dict(self.all_gather_objects((self.seat, self._inbox.address)))
        if all(awaits):
            self.end(ALL_LOST)
        if any(awaits):
            source = awaits.index(False)
            blob = broadcast_blob(group, startup.dump() if group.rank == source else b"", source)
            startup.load(blob)

    def _await_replacements(self) -> None:
        """A replacement that arrives fails the group, which is then recovered again."""
        deadline = time.monotonic() + self.group.timeout()
        while missing := self.seats - self.group.num_workers:
            if time.monotonic() >= deadline:
                self.end(
                    f"timed out after {self.group.timeout():g} s waiting for {missing} lost "
                    "rank(s) to be replaced; this program cannot go on with fewer, so start it "
                    "with gradsync run --restarts"
                )
            self.group.check()
            time.sleep(0.005)

    def admit_newcomer(self) -> None:
        """Raises GroupFailed if one is waiting. The library takes a loop of queries for that."""
        for _ in range(3 if self.size < self.seats else 0):
            self.group.check()


def _gather_through_gpu(group: Group, device: torch.device, data: bytearray) -> None:
    on_host = torch.frombuffer(data, dtype=torch.uint8)
    _tensors.await_current_stream(device, group)
    on_gpu = on_host.to(device)
    group.all_gather(on_gpu, stream=_tensors.current_stream(device))
    group.wait()
    on_host.copy_(on_gpu)


class _NoStore(dist.Store):
    def _refuse(self, *arguments: object) -> NoReturn:
        raise Refused(
            'in a job that recovers, every process group must have the backend "gradsync", and '
            "PyTorch's store cannot be used",
            "UNSUPPORTED",
        )

    set = get = add = wait = check = compare_set = delete_key = num_keys = _refuse


_no_store = _NoStore()


def rendezvous(stock: Callable[..., Iterator[Any]], url: str, **keywords: Any) -> Iterator[Any]:
    """PyTorch's store is served by rank 0, whose replacement would wait for ranks to arrive."""
    if not (is_wanted() and _internals.backend_being_started() == "gradsync"):
        return stock(url, **keywords)
    query = parse_qs(urlparse(url).query)
    try:
        rank = int(query["rank"][0] if "rank" in query else os.environ["RANK"])
        size = int(query["world_size"][0] if "world_size" in query else os.environ["WORLD_SIZE"])
    except KeyError:
        return stock(url, **keywords)  # it names what is missing
    return iter([(_no_store, rank, size)])


def start(rank: int, size: int, timeout: timedelta) -> Job | None:
    """Collective. For the default process group."""
    if size == 1 or not is_wanted():
        return None
    job = Job(rank, size, _tensors.chosen_timeout_s(timeout))
    if not job.is_newcomer and (job.group.rank, job.group.num_workers) != (rank, size):
        message = f"the launcher made this rank {job.group.rank} of {job.group.num_workers}"
        job.close()
        raise Refused(f"{message}, but the process group has it as rank {rank} of {size}")
    return job
