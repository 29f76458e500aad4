"""Runs Python's signal handlers while a call of the library waits."""

import contextlib
import ctypes
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gradsync import _native


def _run_handlers(raised: list[BaseException], checks: list[Callable[[], None]]) -> Iterator[bool]:
    """Tells whether signal handlers or `checks` have raised anything, and keeps that.

    Python runs handlers as soon as it enters a function, where no `try` could catch their
    exceptions. A generator is resumed inside its `try`.
    """
    while True:
        try:
            while True:
                yield bool(raised)
                ctypes.pythonapi.PyErr_CheckSignals()
                for check in () if raised else checks:
                    check()
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)


class _Thread(threading.local):
    """Threads as ranks share one callback, but a generator runs on one thread at a time."""

    def __init__(self) -> None:
        self.checks: list[Callable[[], None]] = []
        self.reset()

    def reset(self) -> None:
        self.raised: list[BaseException] = []
        self.answers: Any = _run_handlers(self.raised, self.checks)
        next(self.answers)


_thread = _Thread()
# This is `lambda context: next(_thread.answers)`, made of built-ins so that it enters no function.
_answers = map(next, map(operator.attrgetter("answers"), itertools.repeat(_thread)))
interrupted = _native.Interrupted(functools.partial(next, _answers))


@contextlib.contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Inside this context, what `check` raises interrupts this thread's calls."""
    _thread.checks.append(check)
    try:
        yield
    finally:
        _thread.checks.pop()


def call_interruptibly(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Calls `function`, and then raises what a signal handler raised meanwhile."""
    answers, raised = _thread.answers, _thread.raised
    if answers.gi_running:  # a handler is making this call, from inside another
        _thread.reset()
        try:
            return call_interruptibly(function, arguments)
        finally:
            _thread.answers, _thread.raised = answers, raised
    try:
        return function(*arguments)
    finally:
        if raised:
            _thread.reset()
            raise raised[-1]
