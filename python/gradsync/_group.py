"""A group: its lifetime, and the one way in which the package calls the library."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from gradsync import _native
from gradsync._native import Error, check, choose, library

_Kind = TypeVar("_Kind", bound="Group")


def _run_signal_handlers(raised: list[BaseException]) -> Generator[bool, Any, None]:
    """Answers the library's `interrupted`, and keeps what a signal handler raised.

    Python runs handlers as soon as it enters a function, where no `try` could catch their
    exceptions. A generator is resumed inside its `try`.
    """
    while True:
        try:
            while True:
                yield bool(raised)
                ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)


class Connection:
    """Owns a gradsync_group and its reducers, and lets one call at a time use them."""

    def __init__(self) -> None:
        self.handle = _native.Handle()
        self.reducers: list[ctypes.c_void_p] = []
        self._process = os.getpid()
        self._in_call = threading.Lock()
        self._lifetime = threading.RLock()  # keeps the group while it is queried or aborted
        self._raised: list[BaseException] = []
        handlers = _run_signal_handlers(self._raised)
        next(handlers)
        self.interrupted = _native.Interrupted(handlers.send)

    def call(self, function: Any, handle: Any, *arguments: Any) -> None:
        """`handle` is the first argument, and is null once it has been destroyed."""
        if self._in_call.locked():
            raise Error("the group is in a call already; it serves one thread at a time", "ORDER")
        with self._in_call:
            if not handle:
                raise Error("the group is closed", "ORDER")
            status = function(handle, *arguments)
        if self._raised:
            raise self._raised.pop()
        check(status)

    def query(self, function: Any) -> int:
        with self._lifetime:
            if not self.handle:
                raise Error("the group is closed", "ORDER")
            return int(function(self.handle))

    def check(self) -> None:
        check(self.query(library.gradsync_group_status))

    def abort(self, reason: str) -> None:
        with self._lifetime:
            library.gradsync_group_abort(self.handle, reason.encode(errors="replace"))

    def fail(self, error: BaseException) -> None:
        """Tells the other ranks, unless the group has failed already and may yet recover."""
        with self._lifetime:
            if self.handle and not library.gradsync_group_status(self.handle):
                self.abort(str(error) or type(error).__name__)

    def close(self) -> None:
        # A forked child has a copy of this object, whose locks may be held for ever.
        if os.getpid() != self._process:
            return
        if self._in_call.locked():
            self.abort("the group was closed during a call")
        # If a signal handler has come here from inside a call, that call cannot end first.
        if not self._in_call.acquire(timeout=5):
            return
        try:
            with self._lifetime:
                group, self.handle.value = self.handle.value, None
            for reducer in self.reducers:
                library.gradsync_reducer_destroy(reducer)
                reducer.value = None
            library.gradsync_group_destroy(group)
        finally:
            self._in_call.release()
        if self._raised:
            raise self._raised.pop()


def create_id() -> bytes:
    created = _native.Id()
    check(library.gradsync_id_create(created))
    return bytes(created)


class Group:
    """The ranks that train together. It closes when it is collected, or at exit.

    Making one is collective: it joins the job that `gradsync run`, torchrun, mpirun or srun
    started, and has one rank without a launcher. `memory` is "host" or "cuda".
    """

    __module__ = "gradsync"

    def __init__(self, memory: str = "host", *, timeout_s: float | None = None) -> None:
        self._join(None, memory, timeout_s)

    @classmethod
    def _on_current_device(cls: type[_Kind], *arguments: Any, **settings: Any) -> _Kind:
        group = cls.__new__(cls)
        group._join(*arguments, keep_device=True, **settings)
        return group

    def _join(
        self,
        place: tuple[bytes, int, int] | None,
        memory: str,
        timeout_s: float | None,
        **settings: Any,
    ) -> None:
        """`place` is an id, a rank and a size. Without it they come from the launcher."""
        self._connection = connection = Connection()
        weakref.finalize(self, connection.close)
        config = _native.GroupConfig(
            memory=choose("memory", _native.MEMORIES, memory),
            timeout_s=timeout_s or 0,
            interrupted=connection.interrupted,
            **settings,
        )
        if place is None:
            connection.call(library.gradsync_group_from_env, config, connection.handle)
        else:
            known = _native.Id.from_buffer_copy(place[0])
            connection.call(
                library.gradsync_group_from_id, known, *place[1:], config, connection.handle
            )

    def _call(self, function: Any, *arguments: Any) -> None:
        self._connection.call(function, self._connection.handle, *arguments)

    @property
    def rank(self) -> int:
        return self._connection.query(library.gradsync_rank)

    @property
    def local_rank(self) -> int:
        return self._connection.query(library.gradsync_local_rank)

    @property
    def num_workers(self) -> int:
        return self._connection.query(library.gradsync_num_workers)

    def all_reduce_scalars(self, values: Iterable[float], op: str = "average") -> list[float]:
        """Collective. Combines losses or counters by "average", "sum", "min" or "max"."""
        numbers = [float(value) for value in values]
        array = (ctypes.c_double * len(numbers))(*numbers)
        code = choose("op", _native.OPS, op)
        self._call(library.gradsync_all_reduce_scalars, array, len(array), code)
        return list(array)

    def barrier(self) -> None:
        """Collective. Returns once every rank has called it."""
        self._call(library.gradsync_barrier)

    def set_timeout(self, timeout_s: float) -> None:
        """Sets the longest wait for another rank, for this rank's later calls."""
        self._call(library.gradsync_set_timeout, timeout_s)

    def abort(self, reason: str) -> None:
        """Fails the group on every rank. Any thread may call this, at any time."""
        self._connection.abort(reason)

    def close(self) -> None:
        """Leaves in good order. Closing again does nothing."""
        self._connection.close()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
