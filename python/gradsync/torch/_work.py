"""Runs a process group's collectives in order, without holding up the caller."""

from __future__ import annotations

import functools
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradsync import Group, GroupFailed, Refused
from gradsync.torch._communicators import note_own_call
from gradsync.torch._internals import after_backward, backward_task
from gradsync.torch._tensors import fail

Task = Callable[[], None]


def _await(group: Group, has_ended: Callable[[float], bool], timeout: timedelta | None) -> None:
    """`has_ended` takes the seconds left, and pauses briefly. Giving up fails the group."""
    seconds = timeout.total_seconds() if timeout else math.inf
    deadline = time.monotonic() + seconds
    try:
        while not has_ended(deadline - time.monotonic()):
            if time.monotonic() >= deadline:
                raise GroupFailed(f"a collective was not complete after {seconds} s", "TIMEOUT")
    except BaseException as error:
        fail(group, error)
        raise


class FinishedWork(dist.Work):
    def __init__(self, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        devices = {tensor.device for tensor in outputs if tensor.is_cuda}
        self.future: torch.futures.Future[Any] = torch.futures.Future(devices=list(devices))
        self.future.set_result(outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> Any:
        return self.future.value()

    def get_future(self) -> torch.futures.Future[Any]:
        return self.future


class HostWork(dist.Work):
    profiled: Any = None  # a future that is complete once the profiler has this work's event

    def __init__(self, lane: HostLane, task: Task, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._lane, self._group, self._outputs = lane, lane.group, outputs
        self._task: Task | None = task
        self.future: torch.futures.Future[Any] = torch.futures.Future()
        self._done = threading.Event()
        self._error: BaseException | None = None

    def run(self) -> None:
        task, self._task = self._task, None
        assert task is not None
        try:
            with torch.inference_mode():
                task()
        except Exception as error:
            self._error = fail(self._group, error)
        # The future's callbacks run here, and may wait for this work.
        self._done.set()
        if self._error:
            self.future.set_exception(self._error)
        else:
            self.future.set_result(self._outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        while self._lane.is_in_callback() and not self._done.is_set():
            self._lane.run_next()
        # A signal that another thread gets ends no wait, so the waits are short.
        _await(self._group, lambda left_s: self._done.wait(min(0.1, left_s)), timeout)
        if self._error:
            raise self._error
        while self.profiled and not self.profiled.done():
            time.sleep(1e-4)
        return True

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        # DDP waits for its futures in C++ when backward ends, where Ctrl-C is not seen and a
        # Python exception is garbled. This wait comes before that one.
        if backward_task() != -1:
            after_backward(self.wait)
        return self.future


class HostLane:
    """The host backend's collectives block, so a thread makes them."""

    device = torch.device("cpu")

    def __init__(self, group: Group) -> None:
        self.group = group
        self._queue: queue.SimpleQueue[HostWork | None] = queue.SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="gradsync", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while not self._is_closed:
            self.run_next()

    def run_next(self) -> None:
        if work := self._queue.get():
            work.run()
        else:
            self._is_closed = True

    def is_in_callback(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, task: Task, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        if not self._thread.is_alive():
            raise Refused("the process group is closed, or belongs to the parent process", "ORDER")
        work = HostWork(self, task, outputs)
        # A callback may wait for its own collective. Running that at once also gives it the same
        # place on every rank, however far the program's thread has come.
        if self.is_in_callback():
            work.run()
        else:
            self._queue.put(work)
        return work

    def close(self) -> None:
        self._queue.put(None)
        try:
            if not self.is_in_callback():
                self._thread.join()
        finally:
            self.group.close()


class CudaWork(dist.Work):
    """As with NCCL, waiting makes the current stream wait, and the host only if given a timeout."""

    def __init__(
        self, lane: CudaLane, number: int, caller: Any, outputs: list[torch.Tensor]
    ) -> None:
        super().__init__()
        self._lane, self._number, self._caller, self._outputs = lane, number, caller, outputs
        self.event = lane.stream.record_event()
        self.future: torch.futures.Future[Any] = torch.futures.Future(devices=[lane.device])
        self.future.set_result(outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._lane.group.check()
        if timeout:
            self._lane.await_event(self.event, timeout)
        stream = torch.cuda.current_stream(self._lane.device)
        self.event.wait(stream)
        self._lane.note_use(self._number, self.event)
        if stream == self._caller:
            self._lane.release(self._number)
        return True

    def is_completed(self) -> bool:
        self._lane.note_use(self._number, self.event)
        is_completed = bool(self.event.query())
        self._lane.group.check()  # an abort also ends the work
        return is_completed

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        self._lane.note_use(self._number, self.event)
        return self.future


class CudaLane:
    """Collectives go on a stream of their own, behind the work on the current stream."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._lock = threading.RLock()
        self._submitted = 0
        # By a work's number: its event and tensors. They are kept until the caller's stream follows
        # the work, since record_stream would hold their memory for as far as the host runs ahead.
        self._in_flight: dict[int, tuple[Any, list[torch.Tensor]]] = {}
        # The latest work whose result the program may have used, unless it is known to be good.
        self._unconfirmed: tuple[int, Any] | None = None
        _cuda_lanes()[self] = os.getpid()

    def submit(self, task: Task, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        caller = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller)
        with self._lock, torch.cuda.stream(self.stream):
            try:
                with torch.inference_mode():
                    task()
            except BaseException:
                # The caller gets no work to wait for, but copies may have been queued.
                caller.wait_stream(self.stream)
                raise
            # The host reads CPU tensors at once, so a failure must be known by then.
            if not all(tensor.is_cuda for tensor in tensors):
                self.group.wait()
            self._submitted += 1
            work = CudaWork(self, self._submitted, caller, outputs)
            note_own_call(self, self.device, work.event.wait)
            self._keep(work, [tensor for tensor in tensors if tensor.is_cuda])
            return work

    def _keep(self, work: CudaWork, tensors: list[torch.Tensor]) -> None:
        if torch.cuda.is_current_stream_capturing():  # no event can be queried then
            for tensor in tensors:
                tensor.record_stream(self.stream)
            return
        for number, (event, _) in list(self._in_flight.items()):
            if not event.query():
                break
            del self._in_flight[number]
        # An alias keeps the memory even if the program gives a tensor other data.
        self._in_flight[self._submitted] = work.event, [tensor.detach() for tensor in tensors]

    def release(self, number: int) -> None:
        with self._lock:
            self._in_flight.pop(number, None)

    def await_event(self, event: Any, timeout: timedelta | None) -> None:
        start = time.monotonic()

        def has_ended(left_s: float) -> bool:
            has_ended = bool(event.query())
            self.group.check()  # an abort also ends the work
            if not has_ended:
                time.sleep(min(1e-3, (time.monotonic() - start) / 10))
            return has_ended

        _await(self.group, has_ended, timeout)

    def note_use(self, number: int, event: Any) -> None:
        with self._lock:
            is_newer = self._unconfirmed is None or self._unconfirmed[0] < number
            if is_newer and not torch.cuda.is_current_stream_capturing():
                self._unconfirmed = number, event

    def confirm(self) -> None:
        """Blocks until the results that the program may have used are known to be good."""
        with self._lock:
            if self._unconfirmed is None:
                return
            number, event = self._unconfirmed
            # A later work may be waiting for ranks that wait for this one to go on.
            if number == self._submitted:
                self.group.wait()
            else:
                self.await_event(event, None)
            self._unconfirmed = None

    def close(self) -> None:
        _cuda_lanes().pop(self, None)
        with self._lock:
            for _, tensors in self._in_flight.values():
                for tensor in tensors:
                    tensor.record_stream(self.stream)
            self._in_flight.clear()
        self.group.close()


def confirm_results() -> None:
    """Blocks until the results that the program may have used are known to be good."""
    for lane, process in list(_cuda_lanes().items()) if has_cuda_lane() else ():
        if process == os.getpid() and not torch.cuda.is_current_stream_capturing():
            lane.confirm()


def has_cuda_lane() -> bool:
    return bool(_cuda_lanes.cache_info().currsize and _cuda_lanes())


@functools.cache
def _cuda_lanes() -> weakref.WeakKeyDictionary[CudaLane, int]:
    """The open lanes, with their process. From the first on, every optimiser's step checks them.

    An aborted NCCL kernel ends as if it had succeeded, so its result could reach the weights.
    """
    register_optimizer_step_pre_hook(lambda *_: confirm_results())
    return weakref.WeakKeyDictionary()
