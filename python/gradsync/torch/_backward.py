"""Follows autograd, and makes each backward pass one step of the reducer."""

from __future__ import annotations

import contextlib
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsync import Error, Group, GroupFailed, Refused, Result
from gradsync.torch._gradients import Gradients, Slot, unshare_gradient
from gradsync.torch._internals import after_backward, backward_task, running_node
from gradsync.torch._tensors import current_stream, fail, on_stream, refuse_capture


@dataclass(eq=False)
class _Pass:
    task: int  # autograd's number for it; a re-entrant checkpoint's pass has another
    stream: Any
    accumulated: dict[Slot, Any] = field(default_factory=dict)  # in order, with their streams
    latest: tuple[Slot, Any] | None = None
    started: bool = False
    end_is_queued: bool = False


class _End:
    """Autograd calls this when a backward pass ends, or drops it uncalled if the pass raises."""

    def __init__(self, steps: Steps, current: _Pass) -> None:
        self._steps, self._pass, self._called = steps, current, False

    def __call__(self) -> None:
        self._called = True
        self._steps.end(self._pass)

    def __del__(self) -> None:
        if self._called:
            return
        # The program is getting another exception, so the next call raises these.
        try:
            self._steps.skip_unfinished(self._pass)
        except Error:
            pass  # the group keeps its failure
        except BaseException as error:
            self._steps.interruption = error


class Steps:
    gradients: Gradients

    def __init__(self, group: Group, device: torch.device, grad_scaler: Any) -> None:
        self._group, self._device, self._scaler = group, device, grad_scaler
        self._pass: _Pass | None = None
        self._ending = threading.RLock()  # autograd may drop an _End on a thread of its own
        self.armed = False  # a forward pass awaits its backward pass
        self.has_seen_backward = False
        self.interruption: BaseException | None = None  # raised where a finaliser would lose it
        self._unsynchronised: set[Slot] = set()  # accumulated into since the last forward pass
        self.weight: float | None = None  # given for the next step, and kept for a new reducer
        self.skips = False
        self.result = Result()

    @property
    def in_backward(self) -> bool:
        return self._pass is not None

    def keep_backward_on_this_thread(self) -> None:
        """On a device's own thread, a step sees no signals, and may outlast its pass's exception.

        The setting stays, since any number of backward passes may follow a forward pass.
        """
        if torch.cuda.is_initialized():  # a model on the CPU may have frozen parts on a GPU
            torch.autograd.set_multithreading_enabled(False)

    def add_weight(self, weight: float) -> None:
        # The program expects to hear of a failure from forward or backward, which repeat it.
        with contextlib.suppress(GroupFailed):
            if backward_task() == -1:
                self.skip_unfinished()
            try:
                self.gradients.reducer.add_weight(weight)
            except Refused as refusal:
                # A loop that recovers from every gradsync.Error would repeat this step for ever.
                if refusal.status == "ARGUMENT":
                    raise ValueError(str(refusal)) from None
                raise
            self.weight = (self.weight or 0) + float(weight)

    def begin(self, *_: object) -> None:
        """The hook of a module's outputs."""
        if self._pass is None:
            self._check_can_begin()
            self._pass = _Pass(backward_task(), current_stream(self._device))
        if not self._pass.end_is_queued:
            self._pass.end_is_queued = True
            after_backward(_End(self, self._pass))

    def on_accumulated(self, slot: Slot) -> None:
        if self._pass is None and not self.armed:
            self._unsynchronised.add(slot)
            return
        self.begin()
        current = self._pass
        assert current is not None
        try:
            self._start(current)
            if slot in current.accumulated or backward_task() != current.task:
                slot.overlaps = False
            if slot.bound is not None:
                self._skip_spoilt_step(slot)
            current.accumulated[slot] = stream = current_stream(self._device)
            # Each gradient is reported one hook late. By then autograd has let go of it, which
            # shows whether anything else uses its memory.
            previous, current.latest = current.latest, (slot, stream)
            # Only a whole pass shows which parameters are accumulated into again.
            if previous and previous[0].overlaps and self.has_seen_backward:
                self.gradients.report(*previous)
        except BaseException as error:
            self._fail_together(error)
            raise

    def end(self, current: _Pass) -> None:
        outer = running_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if following:
            # This was a checkpoint's own pass. The step ends with the pass around it.
            current.end_is_queued = False
            for node in following:
                node.register_prehook(self.begin)
        elif current.started:
            self._finish(current)
        else:
            self._pass = None  # torch.autograd.grad() accumulates nothing

    def before_forward(self) -> None:
        self.skip_unfinished()
        # A graphed module writes each pass's gradients to memory that autograd may have adopted.
        while self._unsynchronised:
            unshare_gradient(self._unsynchronised.pop().parameter)

    def skip_unfinished(self, which: _Pass | None = None) -> None:
        """Completes the step of a pass that raised, so that all ranks skip it and stay in step."""
        with self._ending:
            interruption, self.interruption = self.interruption, None
            if interruption:
                raise interruption
            current = self._pass
            if current is None or which not in (None, current):
                return
            try:
                with on_stream(current.stream):
                    # Autograd joins the streams of backward only when a pass succeeds.
                    for stream in set(current.accumulated.values()) - {current.stream}:
                        current.stream.wait_stream(stream)
                    self._start(current)
                    self.gradients.reducer.skip()
                    self._finish(current, complete=False)
            except BaseException as error:
                self._fail_together(error)
                raise

    def reset(self) -> None:
        self._pass, self.weight = None, None
        self.armed = self.skips = False
        self.result = Result()
        self.gradients.drop()

    def _fail_together(self, error: BaseException) -> None:
        """The other ranks would wait for the rest of a step that cannot be completed."""
        failure = fail(self._group, error)
        with contextlib.suppress(Error):
            self._group.wait()
        self.reset()
        if failure is not error:
            raise failure from None

    def _check_can_begin(self) -> None:
        refuse_capture(self._device)
        if self._device.type == "cuda" and torch.autograd.is_multithreading_enabled():
            raise Refused(
                "autograd's own threads may not run backward; call "
                "torch.autograd.set_multithreading_enabled(False) just before backward, on the "
                "same thread",
                "UNSUPPORTED",
            )

    def _start(self, current: _Pass) -> None:
        if current.started:
            return
        current.started = True
        reducer = self.gradients.reducer
        if self.skips:
            reducer.skip()
        if self._scaler and not self.gradients.has_pending_steps():
            reducer.set_loss_scale(self._scaler.get_scale())
        self.weight, self.skips = None, False

    def _skip_spoilt_step(self, slot: Slot) -> None:
        self.gradients.reducer.skip()
        warnings.warn(
            f"gradsync: a re-entrant checkpoint added to the gradient of {slot.name} after it had "
            "been sent. All ranks skip this step; from now on that gradient is sent last.",
            stacklevel=1,
        )

    def _finish(self, current: _Pass, complete: bool = True) -> None:
        """The current stream follows all the streams of backward."""
        gradients, stream = self.gradients, current_stream(self._device)
        try:
            for slot in current.accumulated:
                if slot.overlaps and slot.bound is None:
                    gradients.report(slot, stream)
            self.result = gradients.finish(stream)
            self._pass, self.armed = None, False
            self.has_seen_backward |= complete
            if self._scaler and self.result.exchanged:
                self._hand_to_scaler()
            if gradients.reducer.state().current_step == 1:
                gradients.reducer.replan()
        except BaseException as error:
            self._fail_together(error)
            raise

    def _hand_to_scaler(self) -> None:
        """A GradScaler unscales by itself, and skips a step only for non-finite gradients."""
        scale = self._scaler.get_scale()
        for slot in self.gradients.slots:
            if not self.result.apply:
                slot.parameter.grad = torch.full_like(slot.parameter, torch.nan)
            elif slot.parameter.grad is not None:
                slot.parameter.grad.mul_(scale)
