"""Runs Python's signal handlers while a call of the library waits."""

import ctypes
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gradsync import _native

_NOTHING, _EXIT, _MORE = range(3)


def _run_handlers(raised: list[BaseException]) -> Iterator[int]:
    """Tells what signal handlers have raised, and keeps that.

    Python runs handlers as soon as it enters a function, where no `try` could catch their
    exceptions. A generator is resumed inside its `try`.
    """
    while True:
        try:
            while True:
                is_exit = len(raised) == 1 and isinstance(raised[0], SystemExit)
                yield _EXIT if is_exit else _MORE if raised else _NOTHING
                ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)


class _Thread(threading.local):
    """Threads as ranks share one callback, but a generator runs on one thread at a time."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.raised: list[BaseException] = []
        self.answers: Any = _run_handlers(self.raised)
        next(self.answers)


_thread = _Thread()
# This is `lambda context: next(_thread.answers)`, made of built-ins so that it enters no function.
_answers = map(next, map(operator.attrgetter("answers"), itertools.repeat(_thread)))
interrupted = _native.Interrupted(functools.partial(next, map(bool, _answers)))
# An abort would be final for all ranks, whereas they can recover from one that leaves.
interrupted_unless_leaving = _native.Interrupted(
    functools.partial(next, map(_EXIT.__lt__, _answers))
)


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
