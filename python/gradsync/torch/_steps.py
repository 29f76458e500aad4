"""One wrapper's exchanges: what goes into each, and how the ranks stay in step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync import Error, Group, GroupFailed, Refused
from gradsync.torch import _internals, _optimizers
from gradsync.torch._broadcasts import Replicated, is_plain
from gradsync.torch._gradients import Gradients
from gradsync.torch._parameters import Slot
from gradsync.torch._tensors import current_stream, fail, is_capturing
from gradsync.torch._update import Share, Update

_OUT_OF_STEP = (
    "; the ranks must make the same forward and backward passes, and the same steps of the "
    "optimiser, so run a forward pass that gets no backward pass under torch.no_grad(), in eval() "
    "or on model.module, and use model.join() for uneven inputs"
)
_UNEXCHANGED = (
    "; the last backward pass before a step must follow a forward pass of the wrapper, outside "
    "no_sync(), or for a local step, call step() inside no_sync() too"
)
_MOST_STEPS_COMPARED = 8


def refuse_step_in_backward(name: str) -> Refused:
    return Refused(
        f"{name} is updated, or its gradient is taken away, during backward and before the "
        "gradient has been exchanged; step the optimiser after backward",
        "UNSUPPORTED",
    )


class Steps:
    gradients: Gradients

    def __init__(self, group: Group, device: torch.device, scaler: Any) -> None:
        self.group, self.device = group, device
        self.update = Update(device, scaler, can_recover=group.can_recover)
        self.exchanges = 0
        self.skips = False
        self._weight: float | None = None  # given since the last exchange
        self.is_captured = False
        # Synchronising forward passes since the last exchange, and those in training mode whose
        # outputs autograd has not reached.
        self.forwards = self.training_forwards = 0
        self._trains_in_eval = True  # until an exchange has followed a pass in training mode
        self.unreached: set[object] = set()
        self.unexchanged: dict[int, Slot] = {}  # by the parameter's identity
        self.is_in_no_sync = False
        self._averages_weights = False
        # Until another pass follows the last exchange: the version of one gradient that it left,
        # and the most steps that an optimiser has taken since.
        self._left: list[int] | None = None
        self._steps = 0
        # Inside join(), this tells the ranks that have ended whether the exchange has weights.
        self.announce: Callable[[bool], None] | None = None

    def change_gradients(self, make: Callable[[], Gradients]) -> None:
        if hasattr(self, "gradients"):
            self.update.result()
            self.gradients.close()
        self.gradients = make()
        self.update.change_gradients(self.gradients)
        self.is_captured = False
        self.forget_last_exchange()
        if self._weight is not None:
            self.gradients.reducer.add_weight(self._weight)

    def add_weight(self, weight: float) -> None:
        self.gradients.reducer.add_weight(weight)
        self._weight = (self._weight or 0) + float(weight)

    def reset(self) -> None:
        self._weight, self.skips = None, False
        self._forget_passes()
        self.forget_last_exchange()
        self.update.reset()
        self.gradients.drop()

    def forget_last_exchange(self) -> None:
        """What has followed it may differ between the ranks."""
        self._left = None

    def _first_gradient(self) -> list[torch.Tensor]:
        grads = (slot.parameter.grad for slot in self.gradients.slots)
        return next(([grad] for grad in grads if grad is not None), [])

    def _forget_passes(self) -> None:
        self.forwards = self.training_forwards = 0
        self.unreached.clear()
        self.unexchanged.clear()

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """The other ranks would wait for the rest of a step that cannot be completed."""
        try:
            yield
        except BaseException as error:
            failure = fail(self.group, error)
            with contextlib.suppress(Error):
                self.group.wait()
            self.reset()
            if (
                isinstance(error, GroupFailed)
                and error.status == "MISMATCH"
                and "step" in str(error)
            ):
                hint = "" if _OUT_OF_STEP in str(error) else _OUT_OF_STEP
                raise GroupFailed(f"{error}{hint}", error.status) from None
            if failure is not error:
                raise failure from None
            raise

    def _compares_passes(self) -> bool:
        return not (self.announce or self.is_captured or self.gradients.spans_steps)

    def _mark_what_followed(self) -> None:
        """Makes the ranks compare what has come since the last exchange, unless that is one step.

        After a bad exchange, a rank may have left out its step.
        """
        left, self._left = self._left, None
        if left is None or self._steps == 1 or self.group.num_workers == 1:
            return
        goes_on = not self._steps and left == _internals.versions(self._first_gradient())
        mark = 1 if goes_on else min(self._steps, _MOST_STEPS_COMPARED)
        if mark and self._compares_passes() and not is_capturing(self.device):
            self._count_idle_steps(mark * self.update.result().apply, current_stream(self.device))

    def before_accumulation(self) -> None:
        self._mark_what_followed()
        skips, weight = self.update.resume()
        self.skips |= skips
        if weight is not None:
            self.add_weight(weight)

    def _idle_steps(self) -> int:
        """What the ranks must agree on besides the exchanges: chiefly, forward passes sat out."""
        if not self._compares_passes():
            return 0
        # One forward pass belongs to this exchange, however its loss was made.
        return max(0, min(len(self.unreached), self.forwards - 1)) + self.update.will_drop_step

    def may_send_early(self) -> bool:
        has_more_to_say = self.skips or self.announce is not None or self._idle_steps() > 0
        return bool(self.gradients.buckets) and not has_more_to_say

    def note_capture(self) -> None:
        if not self.is_captured and is_capturing(self.device):
            self.update.check_can_capture()
            self.is_captured = True

    def exchange(
        self,
        arrived: Sequence[Slot] = (),
        sent: int = 0,
        *,
        has_raised: bool = False,
        idle: int = 0,
    ) -> None:
        """Collective. `sent` buckets have left, and the current stream follows all gradients."""
        gradients, stream = self.gradients, current_stream(self.device)
        skips, weight = self.skips or has_raised, self._weight
        self.note_capture()
        rest = (
            [s for bucket in gradients.buckets[sent:] for s in bucket] if sent else gradients.slots
        )
        gradients.bind(rest)
        if gradients.absent and not has_raised:
            for slot in gradients.absent.keys() & arrived:
                if _internals.has_hooks_after_accumulation(slot.parameter):
                    raise refuse_step_in_backward(slot.name)
        if sent == 0:
            self._open(idle + self._idle_steps(), stream)
        if skips:
            gradients.reducer.skip()
            # A NaN from a bad batch would make a GradScaler lower its scale.
            with torch.no_grad():
                _internals.zero_all([s.parameter.grad for s in rest if s not in gradients.absent])
        gradients.finish(arrived, stream)
        self._end_exchange()
        self.update.begin_deciding(skips, weight, waits=has_raised or not gradients.buckets)
        self._left, self._steps = _internals.versions(self._first_gradient()), 0
        gradients.plan_once()

    def exchange_more(self, late: dict[Slot, torch.Tensor]) -> None:
        """Collective. Adds what a re-entrant checkpoint gave to gradients that had left."""
        if self.gradients.spans_steps:
            raise Refused(
                f"a re-entrant checkpoint added to the gradient of {next(iter(late)).name} after "
                "it had been sent; with sync_every, use checkpoints from the first step on"
            )
        if self.update.is_usable():
            self.before_accumulation()
            for slot, grad in late.items():
                slot.parameter.grad.detach().add_(grad.detach())
            self.exchange(idle=1)  # a rank that has nothing late must not take it for the next

    def _count_idle_steps(self, count: int, stream: Any) -> None:
        if count:
            self.gradients.count_idle_steps(count, stream)
            if self._weight is not None:
                self.gradients.reducer.add_weight(self._weight)

    def _open(self, idle_steps: int, stream: Any) -> None:
        self._count_idle_steps(idle_steps, stream)
        if self.announce:
            self.announce(self._weight is not None)

    def _end_exchange(self) -> None:
        self.exchanges += 1
        if self.forwards:
            self._trains_in_eval = not self.training_forwards
        self._weight, self.skips = None, False
        self._forget_passes()

    def exchange_nothing(self, *, is_weighted: bool = False, skips: bool = False) -> None:
        """Collective. Takes part in the other ranks' exchange, and ignores its result."""
        gradients, stream = self.gradients, current_stream(self.device)
        if skips:
            self._mark_what_followed()
        self.forget_last_exchange()
        gradients.bind_nothing()
        if skips:
            self._open(self._idle_steps(), stream)
            gradients.reducer.skip()
        if is_weighted:
            gradients.reducer.add_weight(0)
        gradients.finish((), stream)
        result = gradients.reducer.result()
        gradients.absent.clear()
        self._end_exchange()
        self.update.reset(result if skips else None)
        gradients.plan_once()

    def _passes(self) -> int:
        """Forward passes since the last exchange that were no validation, which one rank may do."""
        return self.forwards if self._trains_in_eval else self.training_forwards

    def before_update(self, optimizer: Optimizer) -> bool:
        """In the step of any optimiser. Returns whether that has some of the parameters."""
        share = self.update.share_of(optimizer)
        if not share.slots:
            self.update.before_other_update(optimizer)
            return False
        has_sat_out = share.exchanges == self.exchanges and self._passes() > share.passes
        if has_sat_out and not self.gradients.spans_steps:
            # This rank's loss did not come from the module, but the other ranks' may have.
            with self.failing_together():
                self.before_accumulation()
                self.exchange()
        if share.exchanges != self.exchanges:
            share.steps = 0
            self._excuse_last_forward_passes()
        share.exchanges, share.passes = self.exchanges, self._passes()
        share.steps += 1
        self._steps = max(self._steps, share.steps)
        is_local = self._is_local_step(share)
        with self.failing_together():
            self.update.decide(optimizer, share, is_local)
        return True

    def _excuse_last_forward_passes(self) -> None:
        """They came between an exchange and its step.

        If another rank has made a backward pass for them, its mark shows that it went on.
        """
        is_marked = self._left is not None and self._first_gradient()
        if self.unreached and is_marked and not self.is_captured and self.update.result().apply:
            self.unreached.clear()

    def _is_local_step(self, share: Share) -> bool:
        """Refuses a step on this rank's own gradients, unless the program shows that intent."""
        if not self.unexchanged:
            return False
        own = [slot for slot in share.slots if id(slot.parameter) in self.unexchanged]
        if not (own and (self.is_in_no_sync or self._averages_weights)):
            grads = ((slot, slot.parameter.grad) for slot in own if self.group.num_workers > 1)
            slot = next((slot for slot, grad in grads if grad is not None and grad.any()), None)
            if slot is None:
                return False
            self._averages_weights = _optimizers.has_model_averager()
            if not self._averages_weights:
                self._refuse_unless_equal(share, slot)
        if self.skips or self._weight is not None or self.gradients.spans_steps:
            raise Refused(
                "a local step makes no exchange, so it cannot be combined with skip(), "
                "add_weight(), sync_every or hold_updates",
                "UNSUPPORTED",
            )
        return True

    def _refuse_unless_equal(self, share: Share, slot: Slot) -> None:
        """Collective. The program may have averaged the gradients itself."""
        grads = {s.name: grad for s in share.slots if (grad := s.parameter.grad) is not None}
        cause = f"the gradient of {slot.name} has not been exchanged"
        try:
            if all(map(is_plain, grads.values())):
                with contextlib.closing(Replicated(self.group, self.device, grads)) as replicated:
                    if replicated.compare(grads):
                        return
        except GroupFailed as error:
            message = f"{cause}, and the ranks could not compare it: {error}{_UNEXCHANGED}"
            raise GroupFailed(message, error.status) from None
        raise Refused(
            f"{cause}, so this step would make the ranks' weights differ{_UNEXCHANGED}", "ORDER"
        )
