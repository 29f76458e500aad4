"""A reducer: named arrays that are exchanged in buckets."""

from __future__ import annotations

import ctypes
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

from gradsync import _native
from gradsync._arrays import Array, Buffer, Dtype, Stream, describe, stream_for, view_of
from gradsync._errors import (
    INT_RANGE,
    Error,
    Refused,
    check,
    choose,
    flag,
    last_error,
    number,
    text,
    whole,
)
from gradsync._group import Group
from gradsync._handles import Handle, creating
from gradsync._native import DTYPES, OPS, WIRES, library
from gradsync._records import Bucket, Comparison, Result, State, Stats, Tensor

Wire: TypeAlias = Literal["auto", "f32", "bf16", "f16", "low_rank", "int8"]
_UNOWNED = Buffer(0, 0, "u8", "cuda")  # stands for memory that only the library has the address of


@dataclasses.dataclass(slots=True)
class _Entry:
    """One tensor, with the arrays that the library has the addresses of."""

    label: str
    count: int
    dtype: Dtype
    data: Buffer | None
    shard: Buffer | None = None
    is_reported: bool = False


def _check_fits(label: str, buffer: Buffer, count: int, dtype: str) -> None:
    if buffer.count != count or buffer.dtype != dtype:
        raise Refused(
            f"{label} has {count} elements of {dtype}, but the array has {buffer.count} of "
            f"{buffer.dtype}"
        )


class Reducer:
    """Named arrays that the ranks of a group exchange. It keeps the group and the arrays alive.

    The options are the fields of gradsync_reducer_config, and 0 is the library's default. Each
    method is the call of gradsync.h that has its name, and the header gives its rules.
    """

    __module__ = "gradsync"

    def __init__(
        self,
        group: Group,
        *,
        bucket_bytes: int = 0,
        in_place_bytes: int = 0,
        sync_every: int = 0,
        op: Literal["average", "sum"] = "average",
        wire: Wire = "auto",
        measure_norm: bool = False,
        defer_scale: bool = False,
        ordered: bool = False,
        sharded: bool = False,
        hold_updates: bool = False,
        low_rank: int = 0,
        low_rank_from: int = 0,
        clip_norm: float = 0,
        model_group: Group | None = None,
        separate_shards: bool = False,
        outer_rate: float = 0,
        outer_momentum: float = 0,
    ) -> None:
        self._groups = (group,) if model_group is None else (group, model_group)
        for each in self._groups:
            if not isinstance(each, Group):
                raise Refused(f"a reducer needs a gradsync.Group, not a {type(each).__name__}")
            each._handle.check_open()
        config = _native.ReducerConfig(
            bucket_bytes=whole("bucket_bytes", bucket_bytes),
            in_place_bytes=whole("in_place_bytes", in_place_bytes),
            sync_every=whole("sync_every", sync_every),
            op=choose("op", OPS, op),
            wire=choose("wire", WIRES, wire),
            measure_norm=flag("measure_norm", measure_norm),
            defer_scale=flag("defer_scale", defer_scale),
            ordered=flag("ordered", ordered),
            sharded=flag("sharded", sharded),
            hold_updates=flag("hold_updates", hold_updates),
            low_rank=whole("low_rank", low_rank, 0, 2**32 - 1),
            low_rank_from=whole("low_rank_from", low_rank_from),
            clip_norm=number("clip_norm", clip_norm),
            model_group=None if model_group is None else model_group._handle.pointer,
            separate_shards=flag("separate_shards", separate_shards),
            outer_rate=number("outer_rate", outer_rate),
            outer_momentum=number("outer_momentum", outer_momentum),
        )
        self._memory, self._device = group.memory, group.device
        self._entries: list[_Entry] = []
        # By id, the arrays of prefetches that have not been awaited. A bind may replace them.
        self._prefetched: dict[int, set[Buffer | None]] = {}
        self._uncertain: list[Buffer | None] = []  # their bind was interrupted
        parents = tuple(each._handle for each in self._groups)
        family = group._handle.family
        group._handle.sweep()
        family.absorb(parents[-1].family)
        self._handle = handle = Handle("reducer", library.gradsync_reducer_destroy, family, parents)
        handle.kept += self._entries, self._prefetched, self._uncertain
        weakref.finalize(self, handle.mark_closed).atexit = False
        with creating(handle):
            group._handle.call(library.gradsync_reducer_create, config, handle.pointer)

    @property
    def group(self) -> Group:
        return self._groups[0]

    def close(self) -> None:
        """Waits for its queued work, and lets go of its arrays. Closing again does nothing."""
        self._handle.close()

    destroy = close

    def __enter__(self) -> Reducer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _entry(self, id: int) -> _Entry:
        if (id := whole("id", id)) >= len(self._entries):
            self._handle.check_open()
            raise Refused(f"there is no tensor with id {id}; the reducer has {len(self._entries)}")
        return self._entries[id]

    def _buffers(self, first_id: int, count: int) -> Iterator[Buffer | None]:
        for entry in self._entries[first_id : first_id + count]:
            yield from (entry.data, entry.shard)

    def _stream(self, stream: Stream, first_id: int = 0, count: int = 2**64) -> int:
        if self._device < 0:
            return 0
        buffers = self._buffers(first_id, count) if stream is None else ()
        return stream_for(stream, buffers, self._device)

    def _follow_moves(self, ids: Iterable[int]) -> None:
        """PyTorch may give a tensor's storage other memory, as share_memory_() does."""
        for id in ids:
            entry = self._entries[id]
            if entry.data and entry.data.was_dropped():
                raise Refused(
                    f"{entry.label} is a gradient that PyTorch has dropped, so its result would be "
                    "lost; bind the new .grad, or call zero_grad(set_to_none=False)",
                    "ORDER",
                )
            if entry.data and entry.data.has_moved():
                self.bind(id, entry.data.owner)
            if entry.shard and entry.shard.has_moved():
                self.bind_shard(id, entry.shard.owner)

    def _ids(self, first_id: int = 0, count: int = 2**64) -> range:
        first_id = whole("first_id", first_id)
        return range(first_id, min(first_id + count, len(self._entries)))

    def _report(self, function: Any, ids: range, *arguments: int) -> None:
        self._follow_moves(ids)
        self._handle.call(function, *arguments)
        for id in ids:
            self._entries[id].is_reported = True

    def _call_on_all(self, function: Any, stream: Stream, *arguments: Any) -> None:
        self._follow_moves(self._ids())
        self._handle.call(function, *arguments, self._stream(stream))

    def _call_on_range(self, function: Any, first_id: int, count: int, stream: Stream) -> None:
        first_id, count = whole("first_id", first_id), whole("count", count)
        self._handle.call(function, first_id, count, self._stream(stream, first_id, count))

    # Before commit

    def add(
        self,
        name: str,
        array: Array = None,
        *,
        count: int | None = None,
        dtype: Dtype | None = None,
    ) -> int:
        """Returns the tensor's id. One that is bound later has a count and a dtype instead."""
        label = f'tensor "{name}"'
        data = None if array is None else describe(label, array, self._memory)
        if data is not None:
            _check_fits(label, data, data.count if count is None else count, dtype or data.dtype)
            count, dtype = data.count, data.dtype
        elif count is None or dtype not in DTYPES:
            raise Refused(f"{label} needs an array, or a count and one of {', '.join(DTYPES)}")
        entry = _Entry(label, whole("count", count), dtype, data)
        arguments = text("name", name), data and data.address, entry.count, DTYPES[dtype]

        def add() -> int:
            status: int = library.gradsync_reducer_add(self._handle.pointer, *arguments)
            if not status:
                self._entries.append(entry)
            return status

        check(self._handle.run(add))
        return len(self._entries) - 1

    def set_rows(self, id: int, rows: int) -> None:
        """The tensor is a row-major matrix, which the low-rank wire may compress."""
        self._handle.call(library.gradsync_reducer_set_rows, whole("id", id), whole("rows", rows))

    def exclude_from_norm(self, id: int) -> None:
        """Another rank of model_group counts this tensor in the norm."""
        self._handle.call(library.gradsync_reducer_exclude_from_norm, whole("id", id))

    def end_bucket(self) -> None:
        """What has been added so far shares no bucket with what follows."""
        self._handle.call(library.gradsync_reducer_end_bucket)

    def keep_verdict(self) -> None:
        """There is a verdict, even if no option asks for one."""
        self._handle.call(library.gradsync_reducer_keep_verdict)

    def commit(self) -> None:
        """Collective; blocks. Checks that all ranks agree, and plans the buckets."""
        self._handle.call(library.gradsync_reducer_commit)

    # A step

    def set_exchange(self, exchange: bool) -> None:
        """Before the first ready: overrides sync_every for this step, on all ranks alike."""
        self._handle.call(library.gradsync_reducer_set_exchange, flag("exchange", exchange))

    def add_weight(self, weight: float) -> None:
        """Before the first ready: the tensors hold sums over this many more samples or tokens."""
        self._handle.call(library.gradsync_reducer_add_weight, number("weight", weight))

    def set_loss_scale(self, scale: float) -> None:
        """Before the first ready: results are divided by this, until it is set again."""
        self._handle.call(library.gradsync_reducer_set_loss_scale, number("scale", scale))

    def _rebind(self, function: Any, id: int, new: Buffer | None) -> None:
        try:
            self._handle.call(function, int(id), new and new.address)
        except Error:
            raise
        except BaseException:
            self._uncertain.append(new)
            raise

    def bind(self, id: int, array: Array) -> None:
        """Before its ready: the tensor now lives in this array, or with None in none."""
        entry = self._entry(id)
        data = None if array is None else describe(entry.label, array, self._memory)
        if data is not None:
            _check_fits(entry.label, data, entry.count, entry.dtype)
        self._rebind(library.gradsync_reducer_bind, id, data)
        entry.data = data

    def bind_addresses(self, ids: Sequence[int], addresses: Sequence[int]) -> None:
        """Binds many tensors quickly, to memory that the caller checks and keeps alive.

        It stops at the first that is refused. Calls on these tensors need a `stream`.
        """
        if len(ids) != len(addresses):
            raise Refused(f"there are {len(ids)} ids, but {len(addresses)} addresses")
        for id in (min(ids), max(ids)) if ids else ():
            self._entry(id)

        def bind() -> int:
            function, pointer = library.gradsync_reducer_bind, self._handle.pointer
            entries = self._entries
            for id, address in zip(ids, addresses, strict=True):
                if status := function(pointer, id, address):
                    return int(status)
                entries[id].data = _UNOWNED
            return 0

        check(self._handle.run(bind))

    def bind_shard(self, id: int, array: Array) -> None:
        """With separate_shards: this rank's shard of the tensor lives in this array."""
        entry = self._entry(id)
        label = f"the shard of {entry.label}"
        shard = None if array is None else describe(label, array, self._memory)
        if shard is not None:
            _check_fits(label, shard, self.shard(id)[1], entry.dtype)
        self._rebind(library.gradsync_reducer_bind_shard, id, shard)
        entry.shard = shard

    def ready(self, first_id: int, count: int = 1, *, stream: Stream = None) -> None:
        """The last writes to these tensors have been queued. Leave them alone until finish."""
        first_id, count = whole("first_id", first_id), whole("count", count)
        ids, on = self._ids(first_id, count), self._stream(stream, first_id, count)
        self._report(library.gradsync_reducer_ready, ids, first_id, count, on)

    def absent(self, id: int, *, stream: Stream = None) -> None:
        """In place of ready: this rank has no gradient for the tensor in this step."""
        id = whole("id", id)
        self._report(
            library.gradsync_reducer_absent, self._ids(id, 1), id, self._stream(stream, id, 1)
        )

    def skip(self) -> None:
        """This rank's batch is bad, so every rank's next exchange reports `skipped`."""
        self._handle.call(library.gradsync_reducer_skip)

    def finish(self, *, stream: Stream = None) -> None:
        """Collective. Takes the remaining tensors as ready, and ends the step."""
        unreported = [id for id, entry in enumerate(self._entries) if not entry.is_reported]
        self._follow_moves(unreported)
        for entry in self._entries:
            entry.is_reported = False
        self._handle.call(library.gradsync_reducer_finish, self._stream(stream))

    def result(self) -> Result:
        """Blocks until the last finished step is done."""
        raw, count = _native.Result(), len(self._entries)
        used = self._read(library.gradsync_reducer_result, raw, lambda: raw.used[:count])
        flags = raw.exchanged, raw.apply, raw.skipped, raw.non_finite
        return Result(*flags, raw.weight, raw.norm, raw.scale, tuple(used))

    def verdict(self) -> Array | None:
        """A view of the bytes of gradsync_verdict, for a kernel to read: see Allocation.view.

        It is None without measure_norm, clip_norm, defer_scale or keep_verdict.
        """
        address = self._handle.run(library.gradsync_reducer_verdict, self._handle.pointer)
        if not address:
            return None
        view = view_of(address, ctypes.sizeof(_native.Verdict), self._memory)
        self._handle.add_view(view)
        return view

    # Between steps

    def broadcast(self, root: int = 0, *, stream: Stream = None) -> None:
        """Collective. Every rank gets the root's tensors."""
        root = whole("root", root, *INT_RANGE)
        self._call_on_all(library.gradsync_reducer_broadcast, stream, root)

    def shard(self, id: int) -> tuple[int, int]:
        """The offset and the count of this rank's elements of the flattened tensor."""
        offset, count = ctypes.c_size_t(), ctypes.c_size_t()
        self._handle.call(library.gradsync_reducer_shard, whole("id", id), offset, count)
        return offset.value, count.value

    def gather(self, *, stream: Stream = None) -> None:
        """Collective. Every rank gets every rank's shards."""
        self._call_on_all(library.gradsync_reducer_gather, stream)

    def prefetch(self, first_id: int, count: int = 1, *, stream: Stream = None) -> None:
        """Collective. Starts to gather these tensors. Leave them alone until await_."""
        self._follow_moves(self._ids(first_id, whole("count", count)))
        self._call_on_range(library.gradsync_reducer_prefetch, first_id, count, stream)
        for id in range(int(first_id), int(first_id + count)):
            self._prefetched.setdefault(id, set()).update(self._buffers(id, 1))

    def await_(self, first_id: int, count: int = 1, *, stream: Stream = None) -> None:
        """The stream waits until the library is done with these tensors' own memory."""
        self._call_on_range(library.gradsync_reducer_await, first_id, count, stream)
        for id in range(int(first_id), int(first_id + count)):
            self._prefetched.pop(id, None)

    def compare(self, *, stream: Stream = None) -> Comparison:
        """Collective; blocks. Whether all ranks hold the same bits."""
        equal = ctypes.c_bool()
        self._call_on_all(library.gradsync_reducer_compare, stream, equal)
        return Comparison(True) if equal else Comparison(False, last_error())

    def replan(self) -> None:
        """Collective; blocks. Plans the buckets anew, in the order of rank 0's last ready calls."""
        self._handle.call(library.gradsync_reducer_replan)

    def mark_synced(self) -> None:
        """On all ranks: drops the pending updates and weight, without sending them."""
        self._handle.call(library.gradsync_reducer_mark_synced)

    def save(self) -> bytes:
        """Blocks. This rank's counters, held updates, residuals and DiLoCo's state."""
        size = ctypes.c_size_t()
        self._handle.call(library.gradsync_reducer_save, None, size)
        saved = ctypes.create_string_buffer(size.value)
        self._handle.call(library.gradsync_reducer_save, saved, size)
        return saved.raw

    def load(self, saved: bytes | Array) -> None:
        """Blocks. Takes what save returned, as bytes or as an array on the host."""
        buffer = describe("the saved state", saved, "host", writes=False)
        self._handle.call(library.gradsync_reducer_load, buffer.address, buffer.nbytes)

    def _pack(self, function: Any, index: int, flat: Buffer, scale: float, stream: Stream) -> None:
        ids = self.bucket(index).tensors
        self._follow_moves(ids)
        entries = [self._entries[id] for id in ids]
        count = sum(entry.count for entry in entries)
        _check_fits(f"bucket {index}", flat, count, entries[0].dtype)
        on = stream_for(stream, [flat, *(entry.data for entry in entries)], self._device)
        self._handle.call(function, int(index), flat.address, number("scale", scale), on)

    def flatten(self, index: int, flat: Array, scale: float = 1, *, stream: Stream = None) -> None:
        """Copies a bucket's tensors, times `scale`, into `flat`."""
        buffer = describe("flat", flat, self._memory)
        self._pack(library.gradsync_reducer_flatten, index, buffer, scale, stream)

    def unflatten(
        self, index: int, flat: Array, scale: float = 1, *, stream: Stream = None
    ) -> None:
        """Copies `flat`, times `scale`, into a bucket's tensors."""
        buffer = describe("flat", flat, self._memory, writes=False)
        self._pack(library.gradsync_reducer_unflatten, index, buffer, scale, stream)

    # Queries, which also work after a failure

    def _read(self, function: Any, raw: Any, copy: Callable[[], Any], *arguments: int) -> Any:
        """Fills `raw`, and copies what it points to before another thread can close the reducer."""

        def read() -> Any:
            check(function(self._handle.pointer, *arguments, raw))
            return copy()

        return self._handle.run(read)

    def state(self) -> State:
        raw = _native.State()
        pending = self._read(
            library.gradsync_reducer_state, raw, lambda: raw.pending_updates[: raw.num_tensors]
        )
        settings = raw.loss_scale, raw.weight, raw.weighted
        return State(raw.current_step, raw.last_sync_step, tuple(pending), *settings)

    def bucket(self, index: int) -> Bucket:
        raw, index = _native.Bucket(), whole("index", index)
        ids = self._read(
            library.gradsync_reducer_bucket, raw, lambda: raw.tensors[: raw.num_tensors], index
        )
        times = raw.ready_s, raw.sent_s, raw.done_s
        return Bucket(tuple(ids), raw.flattened_grad, raw.size_bytes, *times)

    def stats(self) -> Stats:
        raw = _native.Stats()
        self._handle.call(library.gradsync_reducer_stats, raw)
        return Stats(*(getattr(raw, field.name) for field in dataclasses.fields(Stats)))

    def tensor(self, id: int) -> Tensor:
        """What was added under this id, at its present address, which is 0 while it is unbound."""
        raw, entry = _native.Tensor(), self._entry(id)
        name = self._read(library.gradsync_reducer_tensor, raw, lambda: raw.name.decode(), int(id))
        if entry.data is None or entry.data is _UNOWNED:
            return Tensor(name, Buffer(raw.data or 0, entry.count, entry.dtype, self._memory))
        return Tensor(name, entry.data)
