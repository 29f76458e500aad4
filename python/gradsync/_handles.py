"""Owns the library's objects: who may call them, and when each is destroyed."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gradsync._errors import Refused, check
from gradsync._native import library
from gradsync._signals import call_interruptibly


class Family:
    """Related groups, with their reducers and allocations. They serve one call at a time."""

    def __init__(self) -> None:
        self.members: list[Handle] = []
        self.lock = threading.Lock()
        self.process = os.getpid()

    def absorb(self, other: Family) -> None:
        """Relates two families for good, as a reducer does whose model_group is in the other."""
        if other is self:
            return
        if other.lock.locked():
            raise Refused("model_group is in a call; it serves one thread at a time", "ORDER")
        for member in other.members:
            member.family = self
        self.members += other.members

    def sweep(self) -> None:
        """Destroys each closed member that nothing uses any more. The caller holds the lock."""
        while unused := self._find_unused():
            self.members.remove(unused)
            unused.destroy()

    def _find_unused(self) -> Handle | None:
        needed = {parent for member in self.members for parent in member.parents}
        for member in reversed(self.members):
            if member.is_closed and member not in needed and not member.has_views():
                return member
        return None

    def sweep_if_abandoned(self) -> None:
        """For the garbage collector, which may run in the middle of a step or of a graph capture.

        While a related group is open, the sweep is left to one of its blocking calls.
        """
        in_use = any(isinstance(each, GroupHandle) and not each.is_closed for each in self.members)
        if not in_use and os.getpid() == self.process and self.lock.acquire(blocking=False):
            try:
                call_interruptibly(self.sweep, ())
            except KeyboardInterrupt:  # a finaliser cannot raise, so this comes again just after it
                threading.Timer(0.01, signal.raise_signal, (signal.SIGINT,)).start()
            finally:
                self.lock.release()


class Handle:
    """A group, a reducer or an allocation. Closing it ends its calls; a sweep destroys it.

    It is destroyed before its `parents`, and after the last view of its memory has gone.
    """

    def __init__(
        self,
        kind: str,
        destroy: Callable[[Any], object],
        family: Family,
        parents: tuple[Handle, ...] = (),
    ) -> None:
        self.kind, self.family, self.parents = kind, family, parents
        self.pointer = ctypes.c_void_p()
        self.is_closed = False
        self.kept: list[Any] = []  # collections of the program's arrays that the library may touch
        self._destroy = destroy
        self._views: list[Any] = []
        family.members.append(self)

    def check_open(self) -> None:
        if self.is_closed:
            kinds = zip(("group", "model_group"), self.parents, strict=False)
            closed = next((kind for kind, parent in kinds if parent.is_closed), self.kind)
            raise Refused(f"the {closed} is closed", "ORDER")

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        lock = self.family.lock
        if lock.locked():
            raise Refused(
                "this group or a related one is in a call already; they serve one thread at a time",
                "ORDER",
            )
        with lock:
            if self.is_closed:
                self.check_open()
            return call_interruptibly(function, arguments)

    def call(self, function: Any, *arguments: Any) -> None:
        """Calls a function that takes this object first, and returns a status."""
        if status := self.run(function, self.pointer, *arguments):
            check(status)

    def sweep(self) -> None:
        """Destroys what has been collected. A forked child leaves that to its parent."""
        if os.getpid() == self.family.process:
            self.run(self.family.sweep)

    def mark_closed(self) -> None:
        for member in tuple(self.family.members):  # another thread may be sweeping
            if member is self or self in member.parents:
                member.is_closed = True

    def close(self) -> None:
        if not self.is_closed and os.getpid() == self.family.process:
            self.run(self._close_and_sweep)

    def _close_and_sweep(self) -> None:
        self.mark_closed()
        self.family.sweep()

    def destroy(self) -> None:
        self._destroy(self.pointer)
        self.pointer.value = None
        for arrays in self.kept:
            arrays.clear()

    def add_view(self, view: object) -> None:
        gone = weakref.finalize(view, lambda: self.family.sweep_if_abandoned())
        gone.atexit = False
        self._views = [*(each for each in self._views if each.alive), gone]

    def has_views(self) -> bool:
        return any(each.alive for each in self._views)


class GroupHandle(Handle):
    """A group also has queries and an abort, which any thread may call at any time."""

    def __init__(self, owner: object, family: Family) -> None:
        super().__init__("group", library.gradsync_group_destroy, family)
        self._lifetime = threading.RLock()  # keeps the group while it is queried or aborted
        weakref.finalize(owner, self._finalize, weakref.ref(owner))

    def query(self, function: Any) -> int:
        with self._lifetime:
            self.check_open()
            return int(function(self.pointer))

    def abort(self, reason: str) -> None:
        with self._lifetime:
            if not self.is_closed:
                library.gradsync_group_abort(self.pointer, reason.encode(errors="replace"))

    def mark_closed(self) -> None:
        with self._lifetime:
            super().mark_closed()

    def _close_and_sweep(self) -> None:
        super()._close_and_sweep()
        if self.pointer:  # a view keeps it, but the other ranks need not wait for that
            library.gradsync_group_leave(self.pointer)

    def close(self) -> None:
        # A forked child has a copy of this object, whose locks may be held for ever.
        if self.is_closed or os.getpid() != self.family.process:
            return
        lock = self.family.lock
        if lock.locked():
            self.abort("the group was closed during a call")
        # If a signal handler has come here from inside a call, that call cannot end first.
        if not lock.acquire(timeout=5):
            return
        try:
            call_interruptibly(self._close_and_sweep, ())
        finally:
            lock.release()

    def _finalize(self, owner: weakref.ref[Any]) -> None:
        if owner() is not None:  # the interpreter is exiting
            self.close()
        elif os.getpid() == self.family.process:
            self.mark_closed()
            self.family.sweep_if_abandoned()


@contextlib.contextmanager
def creating(handle: Handle) -> Iterator[None]:
    """Closes a handle whose object could not be made, so that it keeps nothing open."""
    try:
        yield
    except BaseException:
        handle.mark_closed()
        handle.family.sweep_if_abandoned()
        raise
