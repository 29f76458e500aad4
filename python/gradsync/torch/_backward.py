"""Follows autograd: sends buckets while a backward pass runs, and exchanges when it ends."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync import Error
from gradsync.torch import _communicators, _internals, _optimizers
from gradsync.torch._gradients import unshare_gradient
from gradsync.torch._internals import backward_task, running_node
from gradsync.torch._parameters import Slot
from gradsync.torch._steps import Steps, refuse_step_in_backward
from gradsync.torch._tensors import current_stream, on_stream

_NEVER = sys.maxsize
_wrappers: list[weakref.ref[Backward]] = []
_clock = itertools.count(1)
_thread = threading.local()  # `turn` is that of this thread's latest forward pass


def _all_wrappers() -> list[Backward]:
    """In the order of backward, in which every rank must exchange: the latest forward first."""
    live = [wrapper for reference in tuple(_wrappers) if (wrapper := reference())]
    return sorted((wrapper for wrapper in live if wrapper.slots), key=lambda each: -each.turn)


def _before_update(optimizer: Optimizer) -> None:
    for wrapper in _all_wrappers():
        wrapper.before_update(optimizer)


@dataclass(eq=False)
class _Pass:
    task: int  # autograd's number for it; a re-entrant checkpoint's pass has another
    stream: Any
    exchanges: bool
    is_threaded: bool  # it runs on a thread of autograd's, and may outlast its exception
    is_compiled: bool
    accumulates: bool = False  # it is no torch.autograd.grad()
    has_started: bool = False
    ends_with: int | None = None  # the task whose end has been hooked
    arrived: list[Slot] = field(default_factory=list)  # the last may not have been written yet
    nested: list[Slot] = field(default_factory=list)  # accumulated into by other tasks
    streams: set[Any] = field(default_factory=set)
    counted: int = 0  # of `arrived`
    waiting: set[Slot] | None = None  # what the next bucket lacks
    sent: int = 0  # buckets
    late: dict[Slot, Any] = field(default_factory=dict)  # gradients that had left too early
    weights: dict[Slot, torch.Tensor] = field(default_factory=dict)  # from before hooks ran
    other_calls: int | None = None


class _End:
    """Autograd calls this when a backward pass ends, or drops it uncalled if the pass raises."""

    def __init__(self, wrapper: Backward, current: _Pass) -> None:
        self._wrapper, self._pass, self._called = wrapper, current, False

    def __call__(self) -> None:
        self._called = True
        if self._wrapper.current is not self._pass:
            return
        outer = running_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if following:
            # This was a checkpoint's own pass. The exchange comes with the end of the one around.
            self._wrapper.end_later(following)
            return
        for wrapper in self._ending():
            wrapper.end()

    def _ending(self) -> list[Backward]:
        task = self._pass.ends_with
        ending = [(w, p) for w in _all_wrappers() if (p := w.current) and p.ends_with == task]
        return [wrapper for wrapper, _ in sorted(ending, key=lambda each: each[1].exchanges)]

    def __del__(self) -> None:
        current = self._pass
        if self._called or current.is_threaded or self._wrapper.current is not current:
            return
        for wrapper in self._ending():
            # A finaliser cannot raise, so the wrapper's next call does.
            try:
                wrapper.end(has_raised=not current.is_compiled)  # that calls no callback
            except Error:
                pass  # the group keeps its failure
            except BaseException as error:
                wrapper.interruption = error


class Backward:
    """Each parameter has one hook, which runs just before autograd accumulates into it."""

    def __init__(self, steps: Steps, overlaps: bool) -> None:
        self.steps, self.overlaps, self._device = steps, overlaps, steps.device
        self.slots: list[Slot] = []  # empty while another wrapper has taken them over
        self.turn = 0
        self.current: _Pass | None = None
        self.is_armed = False  # a pass that reaches a parameter is exchanged
        self.interruption: BaseException | None = None
        self._read_task, self._read_stream = _internals.task_and_stream_readers(self._device)
        # While the task and the stream are these, a hook only notes its parameter.
        self._task: int | None = None
        self._stream = 0
        self._only_notes = False  # neither matters on the CPU, if nothing leaves early
        self._arrived: list[Slot] = []
        self._look_at = _NEVER  # with this many arrivals, a bucket may be complete
        self._confirmation: Any = None
        self._leaf_hooks: list[Any] = []
        _wrappers.append(weakref.ref(self, _wrappers.remove))
        _optimizers.call_before_updates(_before_update)

    # Hooks

    def hook(self, slots: list[Slot]) -> None:
        """An earlier wrapper of the same parameters rests until its own next forward pass."""
        own = {id(slot.parameter) for slot in slots}
        for other in _all_wrappers():
            if other is not self and all(id(slot.parameter) in own for slot in other.slots):
                other.unhook()
        for slot in set(self.slots).difference(slots):
            self._unhook(slot)
        self.slots = slots
        for slot in slots:
            if slot.parameter.requires_grad:
                hook = functools.partial(self._before_accumulation, slot)
                slot.hook = slot.hook or slot.parameter.register_hook(hook)
                _internals.reattach_hooks(slot.parameter)

    def unhook(self) -> None:
        for slot in self.slots:
            self._unhook(slot)
        self.slots, self.is_armed = [], False
        self._unhook_leaves()

    def _unhook(self, slot: Slot) -> None:
        if slot.hook:
            slot.hook.remove()
        slot.hook = None

    def _unhook_leaves(self) -> None:
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def _before_accumulation(self, slot: Slot, grad: Any) -> None:
        if grad is None:
            return
        if self._only_notes:
            self._arrived.append(slot)
            return
        # Compiled autograd has no such task, so the compiler never traces past the first test.
        task = self._task
        if task is None or self._read_task() != task or self._read_stream() != self._stream:
            self._confirm(slot)
            return
        self._arrived.append(slot)
        if len(self._arrived) >= self._look_at:
            self._send_complete_buckets()

    @_internals.untraced
    def _confirm(self, slot: Slot) -> None:
        """torch.autograd.grad() runs a parameter's hooks too, but not those of its node."""
        task, node = backward_task(), running_node()
        if self._confirmation:
            self._confirmation.remove()
        if task == self._task or node is None or _internals.in_compiled_backward():
            self._arrive(slot)
            return

        def confirm(_: object) -> None:
            self._confirmation.remove()
            if backward_task() == task:
                self._arrive(slot)

        self._confirmation = node.register_prehook(confirm)

    # Forward

    def before_forward(self) -> None:
        self.end_unfinished()
        # A graphed module writes each pass's gradients to memory that autograd may have adopted.
        for slot in self.steps.unexchanged.values():
            unshare_gradient(slot.parameter)

    def take_turn(self) -> None:
        """Comes before a forward pass with gradients."""
        self.turn = _thread.turn = next(_clock)
        self.keep_on_this_thread()

    def keep_on_this_thread(self) -> None:
        """On a device's own thread, a wait sees no signals, and may outlast its pass's exception.

        The setting stays, since any number of backward passes may follow a forward pass.
        """
        if torch.cuda.is_initialized():  # a model on the CPU may have frozen parts on a GPU
            torch.autograd.set_multithreading_enabled(False)

    def expect(self, outputs: Iterable[torch.Tensor], counts: bool, trains: bool) -> None:
        """A backward pass through these is exchanged, even if it reaches no parameter."""
        self._unhook_leaves()
        forward, has_tensors = object(), False
        hook = functools.partial(self._on_output, forward)
        for tensor in outputs:
            has_tensors = True
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(hook)
            elif tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):
                self._leaf_hooks.append(tensor.register_hook(hook))
        self.steps.forwards += counts
        self.steps.training_forwards += counts and trains
        if counts and trains and has_tensors:
            self.steps.unreached.add(forward)

    # Backward

    @_internals.untraced
    def _on_output(self, forward: object, gradients: object) -> None:
        if not self.slots:
            return
        self.steps.unreached.discard(forward)
        current = self._begin()
        current.exchanges = True
        current.accumulates |= _internals.accumulates_everywhere()

    def _begin(self) -> _Pass:
        if self.current is None:
            is_compiled = _internals.in_compiled_backward()
            is_threaded = self._device.type == "cuda" and torch.autograd.is_multithreading_enabled()
            stream = current_stream(self._device)
            self.current = _Pass(backward_task(), stream, self.is_armed, is_threaded, is_compiled)
            self.steps.update.note_scaler()  # if the pass raises, its end is too late for this
        self._hook_end()
        return self.current

    def end_later(self, nodes: list[Any]) -> None:
        """The pass ends with the task that runs one of these."""
        assert self.current is not None
        self.current.ends_with, self._only_notes = None, False
        for node in nodes:
            node.register_prehook(self._hook_end)

    def _hook_end(self, *_: object) -> None:
        if self.current and self.current.ends_with is None:
            self.current.ends_with = backward_task()
            _internals.after_backward(_End(self, self.current))

    def _arrive(self, slot: Slot) -> None:
        current = self._begin()
        if not current.has_started:
            self._start(current)
        current.streams.add(current_stream(self._device))
        if backward_task() == current.task:
            current.arrived.append(slot)
            if not current.is_compiled:
                self._task, self._stream = current.task, self._read_stream()
                self._only_notes = self._device.type == "cpu" and not self.overlaps
            if len(current.arrived) >= self._look_at:
                self._send_complete_buckets()
            return
        slot.overlaps = False
        current.nested.append(slot)
        sent = self.steps.gradients.buckets[: current.sent]
        if slot not in current.late and any(slot in bucket for bucket in sent):
            current.late[slot], slot.parameter.grad = slot.parameter.grad, None

    def _start(self, current: _Pass) -> None:
        current.has_started = current.accumulates = True
        self._arrived = current.arrived
        with self._failing_together():
            self.steps.before_accumulation()
        if not current.exchanges:
            return
        if not self.steps.gradients.buckets:
            hooked = (s for s in self.slots if _internals.has_hooks_after_accumulation(s.parameter))
            current.weights = {slot: slot.parameter.detach().clone() for slot in hooked}
        if self.overlaps and self._device.type == "cuda":
            current.other_calls = _communicators.count_calls(self._device)
        # Launches of two communicators need one order, so only one wrapper sends in backward.
        has_turn = getattr(_thread, "turn", None) == self.turn
        if self.overlaps and has_turn and not current.is_threaded and not current.is_compiled:
            self._look_at = 2

    def _send_complete_buckets(self) -> None:
        """Each gradient counts one hook late, when autograd has written it and let go of it."""
        current, gradients = self.current, self.steps.gradients
        assert current is not None
        self._look_at = _NEVER
        if current.sent == 0 and not self.steps.may_send_early():
            return
        written = len(current.arrived) - 1
        while current.sent < len(gradients.buckets) - 1:
            bucket = gradients.buckets[current.sent]
            if current.waiting is None:
                current.waiting, current.counted = set(bucket), 0
            # Gradients mostly come in the planned order, so the latest are looked at first.
            for index in range(written - 1, current.counted - 1, -1):
                current.waiting.discard(current.arrived[index])
                if not current.waiting:
                    break
            current.counted = written
            if current.waiting:
                self._look_at = written + 1 + len(current.waiting)
                return
            if not all(slot.overlaps for slot in bucket) or self._has_met_other_calls(current):
                return
            with self._failing_together():
                self._send(current, bucket)
            current.sent, current.waiting = current.sent + 1, None

    def _has_met_other_calls(self, current: _Pass) -> bool:
        """Ends the overlap for good if backward launches on another communicator."""
        if current.other_calls is None:
            return False
        self.overlaps &= current.other_calls == _communicators.count_calls(self._device)
        return not self.overlaps

    def _send(self, current: _Pass, bucket: list[Slot]) -> None:
        gradients, stream = self.steps.gradients, current_stream(self._device)
        if current.sent == 0:
            self.steps.note_capture()
            _communicators.follow_open_collectives(self._device)
        for other in current.streams - {stream}:
            stream.wait_stream(other)
        gradients.bind(bucket)
        for slot in gradients.absent:
            raise refuse_step_in_backward(slot.name)
        gradients.send_bucket(current.sent, stream)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            with self.steps.failing_together():
                yield
        except BaseException:
            self.reset()
            raise

    def reset(self) -> None:
        self.current, self._task, self._arrived, self._look_at = None, None, [], _NEVER
        self._only_notes = False

    def end(self, has_raised: bool = False) -> None:
        """If the pass has raised, all ranks skip its step, and so stay in step."""
        current, steps = self.current, self.steps
        assert current is not None
        self.reset()
        arrived = current.arrived + current.nested if current.nested else current.arrived
        if current.accumulates:
            steps.update.note_scaler()
        if not current.exchanges:
            steps.unexchanged.update({id(slot.parameter): slot for slot in arrived})
            return
        if not current.accumulates:
            return
        self._has_met_other_calls(current)
        with steps.failing_together(), on_stream(current.stream if has_raised else None):
            # Autograd joins the streams of backward only when a pass succeeds.
            for stream in current.streams - {current.stream} if has_raised else ():
                current.stream.wait_stream(stream)
            if not current.has_started:
                steps.before_accumulation()
            self._refuse_changed_weights(current)
            late = {slot: slot.parameter.grad for slot in current.late}
            for slot, sent in current.late.items():
                slot.parameter.grad = sent
            steps.exchange(arrived, current.sent, has_raised=has_raised)
            if late and not has_raised:
                steps.exchange_more(late)
        for other in _all_wrappers():
            for slot in self.slots if other.steps.unexchanged else ():
                other.steps.unexchanged.pop(id(slot.parameter), None)

    def _refuse_changed_weights(self, current: _Pass) -> None:
        changed = [s for s, before in current.weights.items() if not before.equal(s.parameter)]
        for slot in changed:
            slot.parameter.data.copy_(current.weights[slot])
        if changed:
            raise refuse_step_in_backward(changed[0].name)

    # Between passes

    def end_unfinished(self) -> None:
        """Completes a pass that raised, if that could not be done then."""
        interruption, self.interruption = self.interruption, None
        if interruption:
            raise interruption
        current = self.current
        if current is None or backward_task() != -1:
            return
        if current.sent or not (current.exchanges and current.accumulates):
            self.end(has_raised=True)
            return
        # The program may have used or zeroed the gradients since.
        self.reset()
        with self.steps.failing_together():
            self.steps.exchange_nothing(skips=True)
        self.steps.gradients.drop()

    def before_update(self, optimizer: Optimizer) -> None:
        if self.current and backward_task() != -1:
            if slots := self.steps.update.share_of(optimizer).slots:
                raise refuse_step_in_backward(slots[0].name)
            return
        self.end_unfinished()
        if self.steps.before_update(optimizer) and not self.steps.forwards:
            self.is_armed = False
