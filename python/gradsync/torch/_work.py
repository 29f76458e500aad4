"""Runs a process group's collectives in order, without holding up the caller."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradsync import Group, GroupFailed, Refused
from gradsync.torch._internals import after_backward, backward_task
from gradsync.torch._tensors import fail

Task = Callable[[], None]


class HostWork(dist.Work):
    def __init__(self, group: Group, task: Task, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._group, self._outputs = group, outputs
        self._task: Task | None = task
        self._future: torch.futures.Future[Any] = torch.futures.Future()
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
            self._future.set_exception(self._error)
        else:
            self._future.set_result(self._outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else math.inf
        deadline = time.monotonic() + seconds
        try:
            # A signal that another thread gets ends no wait, so the waits are short.
            while not self._done.wait(min(0.1, deadline - time.monotonic())):
                if time.monotonic() >= deadline:
                    raise GroupFailed(f"a collective was not complete after {seconds} s", "TIMEOUT")
        except BaseException as error:
            fail(self._group, error)
            raise
        if self._error:
            raise self._error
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
        return self._future


class HostLane:
    """The host backend's collectives block, so a thread makes them."""

    device = torch.device("cpu")

    def __init__(self, group: Group) -> None:
        self.group = group
        self._queue: queue.SimpleQueue[HostWork | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="gradsync", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while work := self._queue.get():
            work.run()
            del work  # its tensors need not wait for the next collective

    def submit(self, task: Task, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        if not self._thread.is_alive():
            raise Refused("the process group is closed, or belongs to the parent process", "ORDER")
        work = HostWork(self.group, task, outputs)
        self._queue.put(work)
        return work

    def close(self) -> None:
        self._queue.put(None)
        try:
            if self._thread is not threading.current_thread():
                self._thread.join()
        finally:
            self.group.close()


class CudaWork(dist.Work):
    """As with NCCL, waiting makes the current stream wait, and not the host."""

    def __init__(self, lane: CudaLane, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._lane, self._outputs = lane, outputs
        self._event = lane.stream.record_event()
        self._future: torch.futures.Future[Any] = torch.futures.Future(devices=[lane.device])
        self._future.set_result(outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._lane.group.check()
        self._event.wait(torch.cuda.current_stream(self._lane.device))
        return True

    def is_completed(self) -> bool:
        self._lane.group.check()
        return bool(self._event.query())

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        return self._future


class CudaLane:
    """Collectives go on a stream of their own, behind the work on the current stream."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device
        self.stream = torch.cuda.Stream(device, priority=-1)
        self._lock = threading.RLock()

    def submit(self, task: Task, tensors: list[torch.Tensor], outputs: list[torch.Tensor]) -> Any:
        caller = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller)
        with self._lock, torch.cuda.stream(self.stream):
            for tensor in tensors:
                if tensor.is_cuda:
                    tensor.record_stream(self.stream)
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
            return CudaWork(self, outputs)

    def close(self) -> None:
        self.group.close()
