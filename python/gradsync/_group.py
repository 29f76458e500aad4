"""A group: joining, collectives, allocated memory, checkpoints and recovery."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from gradsync import _native, _signals
from gradsync._arrays import Array, Buffer, Memory, Stream, describe, stream_for, view_of
from gradsync._errors import (
    INT_RANGE,
    Refused,
    check,
    choose,
    flag,
    number,
    status_name,
    text,
    whole,
)
from gradsync._handles import Family, GroupHandle, Handle, creating
from gradsync._native import DTYPES, MEMORIES, OPS, library
from gradsync._records import Recovery
from gradsync._state import list_tensors

Op: TypeAlias = Literal["average", "sum", "min", "max"]
Tensors: TypeAlias = Mapping[str, Array]  # a value may be a Shard
_Self = TypeVar("_Self", bound="Group")


def device_count() -> int:
    """The visible GPUs; 0 without a driver, or in a build without CUDA."""
    return int(library.gradsync_device_count())


def id_create() -> bytes:
    """On the process that will be rank 0: an id for Group.from_id. It holds a secret."""
    created = _native.Id()
    check(library.gradsync_id_create(created))
    return bytes(created)


def _can_recover(min_workers: int | None) -> bool:
    return bool(min_workers) or os.environ.get("GRADSYNC_MIN_WORKERS", "").strip("0 ") != ""


def _config(
    memory: Memory,
    timeout_s: float | None,
    no_passthrough: bool,
    min_workers: int | None = None,
    keep_device: bool = False,
    orders_launches: bool = False,
) -> _native.GroupConfig:
    return _native.GroupConfig(
        memory=choose("memory", MEMORIES, memory),
        timeout_s=number("timeout_s", timeout_s or 0),
        no_passthrough=flag("no_passthrough", no_passthrough),
        min_workers=whole("min_workers", min_workers or 0, *INT_RANGE),
        keep_device=flag("keep_device", keep_device),
        orders_launches=flag("orders_launches", orders_launches),
        interrupted=_signals.interrupted,
    )


def _free(group: ctypes.c_void_p, data: ctypes.c_void_p) -> None:
    library.gradsync_wait(group)  # a queued collective may use the memory
    library.gradsync_free(group, data)


class Allocation:
    """Memory from Group.allocate. It lasts until it is freed, or its group is closed."""

    __module__ = "gradsync"

    def __init__(self, group: Group, handle: Handle, nbytes: int) -> None:
        self._group, self._handle, self.nbytes = group, handle, nbytes

    def view(self) -> Array:
        """The bytes, with the buffer protocol on the host and __cuda_array_interface__ on a GPU.

        The memory stays for as long as the view does, or any array that was made of it.
        """
        self._handle.check_open()
        view = view_of(self._handle.pointer.value or 0, self.nbytes, self._group.memory)
        self._handle.add_view(view)
        return view


class Group:
    """The ranks that train together. It closes when it is collected, or at exit.

    Making one is collective: it joins the job that `gradsync run`, torchrun, mpirun or srun
    started, and has one rank without a launcher. Each method is the call of gradsync.h that has
    its name, and the header gives its rules.
    """

    __module__ = "gradsync"
    _parts: Sequence[weakref.ref[Group]] = ()
    _can_recover = False
    _recoveries = 0

    def __init__(
        self,
        memory: Memory = "host",
        *,
        timeout_s: float | None = None,
        min_workers: int | None = None,
        keep_device: bool = False,
        no_passthrough: bool = False,
        orders_launches: bool = False,
    ) -> None:
        config = _config(
            memory, timeout_s, no_passthrough, min_workers, keep_device, orders_launches
        )
        self._open(Family(), library.gradsync_group_from_env, config)

    @classmethod
    def from_env(
        cls: type[_Self],
        memory: Memory = "host",
        *,
        timeout_s: float | None = None,
        min_workers: int | None = None,
        keep_device: bool = False,
        no_passthrough: bool = False,
        orders_launches: bool = False,
    ) -> _Self:
        """The same as Group()."""
        config = _config(
            memory, timeout_s, no_passthrough, min_workers, keep_device, orders_launches
        )
        return cls.__new__(cls)._open(Family(), library.gradsync_group_from_env, config)

    @classmethod
    def from_id(
        cls: type[_Self],
        id: bytes,
        rank: int,
        num_workers: int,
        memory: Memory = "host",
        *,
        timeout_s: float | None = None,
        min_workers: int | None = None,
        no_passthrough: bool = False,
        orders_launches: bool = False,
    ) -> _Self:
        """Collective. Joins with the id that rank 0 got from id_create, on the current device."""
        if not isinstance(id, bytes | bytearray) or len(id) != ctypes.sizeof(_native.Id):
            raise Refused("id must be the bytes that gradsync.id_create() returned")
        return cls.__new__(cls)._open(
            Family(),
            library.gradsync_group_from_id,
            _native.Id.from_buffer_copy(id),
            whole("rank", rank, *INT_RANGE),
            whole("num_workers", num_workers, *INT_RANGE),
            _config(
                memory, timeout_s, no_passthrough, min_workers, orders_launches=orders_launches
            ),
        )

    @classmethod
    def from_nccl(
        cls: type[_Self],
        comm: int,
        memory: Memory = "cuda",
        *,
        timeout_s: float | None = None,
        min_workers: int | None = None,
        no_passthrough: bool = False,
    ) -> _Self:
        """Collective over the ranks of an ncclComm_t, which is given as its address."""
        config = _config(memory, timeout_s, no_passthrough, min_workers)
        join = library.gradsync_group_from_nccl
        return cls.__new__(cls)._open(Family(), join, whole("comm", comm), config)

    @classmethod
    def local(
        cls: type[_Self],
        memory: Memory = "host",
        *,
        timeout_s: float | None = None,
        no_passthrough: bool = False,
    ) -> _Self:
        """One rank on the current device, whatever the environment says."""
        config = _config(memory, timeout_s, no_passthrough)
        return cls.__new__(cls)._open(Family(), library.gradsync_group_local, config)

    @classmethod
    def for_threads(
        cls: type[_Self],
        num_workers: int,
        memory: Memory = "host",
        *,
        timeout_s: float | None = None,
        no_passthrough: bool = False,
    ) -> list[_Self]:
        """A group for each of this many threads of one process. Rank i gets device i."""
        size = whole("num_workers", num_workers, 1, _native.MAX_RANKS)
        pointers = (_native.Handle * size)()
        arguments = size, _config(memory, timeout_s, no_passthrough), pointers
        groups = [cls.__new__(cls) for _ in pointers]
        try:
            check(_signals.call_interruptibly(library.gradsync_group_for_threads, arguments))
        finally:
            # The groups may exist even if a signal handler has raised, and must then be closed.
            for group, pointer in zip(groups, pointers, strict=True):
                group._handle = GroupHandle(group, Family())
                group._handle.pointer.value = pointer
                group._note_device()
        return groups

    def _open(self: _Self, family: Family, create: Any, *arguments: Any) -> _Self:
        self._handle = handle = GroupHandle(self, family)
        self._can_recover = _can_recover(getattr(arguments[-1], "min_workers", 0))
        with creating(handle):
            check(handle.run(create, *arguments, handle.pointer))
        self._note_device()
        return self

    def _note_device(self) -> None:
        self._device = self._handle.query(library.gradsync_device)
        self._memory: Memory = "host" if self._device < 0 else "cuda"

    # With `| None`, a type checker would ask for a test after every split.
    def split(self, color: int, key: int = 0, name: str = "") -> Group | Any:
        """Collective. The ranks of one color form a group. A negative color gives None."""
        arguments = whole("color", color, *INT_RANGE), whole("key", key, *INT_RANGE)
        self._handle.sweep()
        part = Group.__new__(Group)._open(
            self._handle.family,
            library.gradsync_group_split,
            self._handle.pointer,
            *arguments,
            text("name", name),
        )
        if part._handle.pointer:
            self._parts = [*(each for each in self._parts if each()), weakref.ref(part)]
            return part
        part._handle.mark_closed()
        return None

    def close(self) -> None:
        """Closes its reducers, and leaves in good order. Closing again does nothing.

        Its memory stays for as long as views of it do.
        """
        self._handle.close()

    destroy = leave = close

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """An exception also closes the parts, since other ranks may be waiting in one of them."""
        for part in reversed(self._parts if error else []):
            if alive := part():
                alive.__exit__(kind, error, traceback)
        self.close()

    # Any thread may use the members from here to abort, at any time.

    @property
    def rank(self) -> int:
        return self._handle.query(library.gradsync_rank)

    @property
    def local_rank(self) -> int:
        return self._handle.query(library.gradsync_local_rank)

    @property
    def num_workers(self) -> int:
        return self._handle.query(library.gradsync_num_workers)

    @property
    def is_distributed(self) -> bool:
        return bool(self._handle.query(library.gradsync_is_distributed))

    @property
    def device(self) -> int:
        """The GPU's number, or -1 with host memory."""
        return self._device

    @property
    def memory(self) -> Memory:
        return self._memory

    @property
    def can_recover(self) -> bool:
        """It was made with min_workers, or with GRADSYNC_MIN_WORKERS set."""
        return self._can_recover

    @property
    def recoveries(self) -> int:
        """How many of this rank's calls of recover have succeeded."""
        return self._recoveries

    def status(self) -> str:
        """Returns "OK", or the status of the group's failure."""
        return status_name(self._handle.query(library.gradsync_group_status))

    def check(self) -> None:
        """Raises the group's failure, if it has one."""
        check(self._handle.query(library.gradsync_group_status))

    def abort(self, reason: str) -> None:
        """Fails the group on every rank."""
        self._handle.abort(reason)

    def timeout(self) -> float:
        """The longest wait for another rank, in seconds."""
        return float(self._handle.run(library.gradsync_timeout, self._handle.pointer))

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Inside this context, this group's failure ends the thread's waits in other groups too."""
        return _signals.checking(self.check)

    def set_timeout(self, timeout_s: float) -> None:
        """Sets the longest wait for another rank, for this rank's later calls."""
        self._handle.call(library.gradsync_set_timeout, number("timeout_s", timeout_s))

    def sync_gradients(self, gradients: Array, *, stream: Stream = None) -> None:
        """Collective. Averages one array of F32 in place."""
        buffer = describe("gradients", gradients, self._memory)
        if buffer.dtype != "f32":
            raise Refused(f"gradients has the dtype {buffer.dtype}, not f32; use all_reduce")
        on = stream_for(stream, [buffer], self._device)
        self._handle.call(library.gradsync_sync_gradients, buffer.address, buffer.count, on)

    def _in_place(self, function: Any, data: Array, parts: int, stream: Stream, *more: int) -> None:
        buffer = describe("data", data, self._memory)
        count, rest = divmod(buffer.count, parts)
        if rest:
            raise Refused(f"data has {buffer.count} elements, which {parts} ranks cannot share")
        on = stream_for(stream, [buffer], self._device)
        self._handle.call(function, buffer.address, count, DTYPES[buffer.dtype], *more, on)

    def all_reduce(self, data: Array, op: Op = "average", *, stream: Stream = None) -> None:
        """Collective. Combines the ranks' arrays in place."""
        self._in_place(library.gradsync_all_reduce, data, 1, stream, choose("op", OPS, op))

    def broadcast(self, data: Array, root: int = 0, *, stream: Stream = None) -> None:
        """Collective. Every rank gets the root's array."""
        self._in_place(library.gradsync_broadcast, data, 1, stream, whole("root", root, *INT_RANGE))

    def reduce_scatter(self, data: Array, op: Op = "average", *, stream: Stream = None) -> None:
        """Collective. `data` has an equal part for each rank, and only its own gets the result."""
        code = choose("op", OPS, op)
        self._in_place(library.gradsync_reduce_scatter, data, self.num_workers, stream, code)

    def reduce_scatter_to(
        self, data: Array, part: Array, op: Op = "average", *, stream: Stream = None
    ) -> None:
        """Collective. The same, but `data` is only read, and this rank's result goes to `part`."""
        source, own = (
            describe("data", data, self._memory, False),
            describe("part", part, self._memory),
        )
        if (source.dtype, source.count) != (own.dtype, own.count * self.num_workers):
            raise Refused(
                f"data has {source.count} of {source.dtype}, which is not {self.num_workers} parts "
                f"of {own.count} {own.dtype}"
            )
        self._handle.call(
            library.gradsync_reduce_scatter_to,
            source.address,
            own.address,
            own.count,
            DTYPES[own.dtype],
            choose("op", OPS, op),
            stream_for(stream, [source, own], self._device),
        )

    def all_gather(self, data: Array, *, stream: Stream = None) -> None:
        """Collective. `data` has an equal part for each rank, and every rank gets all of them."""
        self._in_place(library.gradsync_all_gather, data, self.num_workers, stream)

    def _counts(self, name: str, counts: Sequence[int], buffer: Buffer) -> Any:
        sizes = [whole(f"one of {name}_counts", count) for count in counts]
        if len(sizes) != self.num_workers or sum(sizes) != buffer.count:
            raise Refused(
                f"{name}_counts is {sizes}, but must share the {buffer.count} elements of {name} "
                f"among {self.num_workers} ranks"
            )
        return (ctypes.c_size_t * len(sizes))(*sizes)

    def all_to_all(
        self,
        send: Array,
        send_counts: Sequence[int],
        receive: Array,
        receive_counts: Sequence[int],
        *,
        stream: Stream = None,
    ) -> None:
        """Collective. Rank r is sent the r-th run of `send`. The counts are elements, by rank."""
        source = describe("send", send, self._memory, writes=False)
        target = describe("receive", receive, self._memory)
        if source.dtype != target.dtype:
            raise Refused(f"send has the dtype {source.dtype}, but receive has {target.dtype}")
        self._handle.call(
            library.gradsync_all_to_all,
            source.address,
            self._counts("send", send_counts, source),
            target.address,
            self._counts("receive", receive_counts, target),
            DTYPES[source.dtype],
            stream_for(stream, [source, target], self._device),
        )

    def broadcast_host(self, data: Array, root: int = 0) -> None:
        """Collective; blocks. Broadcasts host memory, such as a bytearray, in any group."""
        buffer, root = describe("data", data, "host"), whole("root", root, *INT_RANGE)
        self._handle.call(library.gradsync_broadcast_host, buffer.address, buffer.nbytes, root)

    def all_reduce_scalars(self, values: Iterable[float], op: Op = "average") -> list[float]:
        """Collective; blocks. Combines losses or counters, in any group."""
        numbers = [float(value) for value in values]
        array = (ctypes.c_double * len(numbers))(*numbers)
        code = choose("op", OPS, op)
        self._handle.call(library.gradsync_all_reduce_scalars, array, len(array), code)
        return list(array)

    def barrier(self) -> None:
        """Collective. Returns once every rank has called it, and the queued work is done."""
        self._handle.call(library.gradsync_barrier)

    def wait(self) -> None:
        """Not collective. Returns once this rank's queued work is done."""
        self._handle.call(library.gradsync_wait)

    def allocate(self, nbytes: int) -> Allocation:
        """Collective; blocks. Zeroed memory that is exchanged without a copy."""
        nbytes, group = whole("nbytes", nbytes), self._handle
        group.sweep()
        free = functools.partial(_free, group.pointer)
        handle = Handle("allocation", free, group.family, (group,))
        with creating(handle):
            group.call(library.gradsync_allocate, nbytes, handle.pointer)
        return Allocation(self, handle, nbytes)

    def free(self, allocation: Allocation) -> None:
        """Not collective. Comes after its reducers are closed, and its views have gone."""
        if not isinstance(allocation, Allocation) or allocation._group is not self:
            raise Refused("free takes an Allocation from this group's allocate")
        if allocation._handle.is_closed:
            return
        self._handle.sweep()
        if allocation._handle.has_views():
            raise Refused(
                "the allocation still has a view; delete the arrays that lie in it, and close the "
                "reducers that hold them",
                "ORDER",
            )
        allocation._handle.close()

    def _list(self, tensors: Tensors, writes: bool) -> tuple[Any, list[Buffer]]:
        return list_tensors(tensors, self._memory, self.rank, self.num_workers, writes)

    def checkpoint_save(
        self, path: str | os.PathLike[str], tensors: Tensors, *, stream: Stream = None
    ) -> None:
        """Collective; blocks. Rank 0 writes the arrays and Shards to one safetensors file."""
        table, buffers = self._list(tensors, writes=False)
        file, on = text("path", os.fsencode(path)), stream_for(stream, buffers, self._device)
        self._handle.call(library.gradsync_checkpoint_save, file, table, len(table), on)

    def checkpoint_load(
        self, path: str | os.PathLike[str], tensors: Tensors, *, stream: Stream = None
    ) -> None:
        """Collective; blocks. Fills the arrays and Shards. A refusal changes nothing.

        `path` is a safetensors file, or a Hugging Face index or folder.
        """
        table, buffers = self._list(tensors, writes=True)
        file, on = text("path", os.fsencode(path)), stream_for(stream, buffers, self._device)
        self._handle.call(library.gradsync_checkpoint_load, file, table, len(table), on)

    def snapshot_take(self, tensors: Tensors, *, stream: Stream = None) -> None:
        """Collective. Copies the arrays and Shards to the ranks' host memory, behind `stream`."""
        table, buffers = self._list(tensors, writes=False)
        on = stream_for(stream, buffers, self._device)
        self._handle.call(library.gradsync_snapshot_take, table, len(table), on)

    def snapshot_restore(self, tensors: Tensors, *, stream: Stream = None) -> bool:
        """Collective; blocks. Fills the arrays and Shards from the latest whole snapshot.

        Returns False, and changes nothing, if there is none yet.
        """
        table, buffers = self._list(tensors, writes=True)
        found, on = ctypes.c_bool(), stream_for(stream, buffers, self._device)
        self._handle.call(library.gradsync_snapshot_restore, table, len(table), on, found)
        return found.value

    def snapshot_save(self, path: str | os.PathLike[str]) -> None:
        """Collective. Rank 0 writes the last snapshot as a checkpoint, while training goes on."""
        self._handle.call(library.gradsync_snapshot_save, text("path", os.fsencode(path)))

    def snapshot_wait(self) -> None:
        """Collective; blocks until the last take and save are complete, or that save has failed."""
        self._handle.call(library.gradsync_snapshot_wait)

    def mark_restored(self) -> None:
        """Lets ranks that replace a whole job go on, once the program has restored its state."""
        self._handle.call(library.gradsync_group_mark_restored)

    def recover(self, tensors: Tensors, *, stream: Stream = None) -> Recovery:
        """Collective among the ranks that are left, and those that wait to join; blocks.

        Every rank gets the `tensors` of the rank that had got furthest.
        """
        table, buffers = self._list(tensors, writes=True)
        raw, on = _native.Recovery(), stream_for(stream, buffers, self._device)
        # The ranks compare their reducers, so that must not depend on when their collectors ran.
        gc.collect()
        self._handle.sweep()
        for member in self._handle.family.members:
            if member.kind == "reducer" and member.is_closed and self._handle in member.parents:
                message = "a closed reducer still has a view of its verdict; delete that first"
                raise Refused(message, "ORDER")
        self._handle.call(library.gradsync_group_recover, table, len(table), on, raw)
        self._recoveries += 1
        return Recovery(raw.generation, raw.lost, raw.joined)
