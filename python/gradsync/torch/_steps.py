"""One wrapper's exchanges: what goes into each, and how the ranks stay in step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync import Error, Group, GroupFailed, Refused
from gradsync.torch import _internals
from gradsync.torch._gradients import Gradients
from gradsync.torch._parameters import Slot
from gradsync.torch._tensors import current_stream, fail, is_capturing
from gradsync.torch._update import Update

_OUT_OF_STEP = (
    "; the ranks must make the same forward and backward passes, so run a forward pass that gets "
    "no backward pass under torch.no_grad(), in eval() or on model.module, and use model.join() "
    "for uneven inputs"
)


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
        self.update = Update(device, scaler, always_waits=group.can_recover)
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
        # Inside join(), this tells the ranks that have ended whether the exchange has weights.
        self.announce: Callable[[bool], None] | None = None

    def change_gradients(self, make: Callable[[], Gradients]) -> None:
        if hasattr(self, "gradients"):
            self.update.result()
            self.gradients.close()
        self.gradients = make()
        self.update.change_gradients(self.gradients)
        self.is_captured = False
        if self._weight is not None:
            self.gradients.reducer.add_weight(self._weight)

    def add_weight(self, weight: float) -> None:
        self.gradients.reducer.add_weight(weight)
        self._weight = (self._weight or 0) + float(weight)

    def reset(self) -> None:
        self._weight, self.skips = None, False
        self._forget_passes()
        self.update.reset()
        self.gradients.drop()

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

    def before_accumulation(self) -> None:
        skips, weight = self.update.resume()
        self.skips |= skips
        if weight is not None:
            self.add_weight(weight)

    def _idle_steps(self) -> int:
        """What the ranks must agree on besides the exchanges: chiefly, forward passes sat out."""
        if self.announce or self.is_captured or self.gradients.spans_steps:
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
        gradients.plan_once()

    def exchange_more(self, late: dict[Slot, torch.Tensor]) -> None:
        """Collective. Adds what a re-entrant checkpoint gave to gradients that had left."""
        if self.gradients.spans_steps:
            raise Refused(
                f"a re-entrant checkpoint added to the gradient of {next(iter(late)).name} after "
                "it had been sent; with sync_every, use checkpoints from the first step on"
            )
        if self.update.result().apply:
            self.before_accumulation()
            for slot, grad in late.items():
                slot.parameter.grad.detach().add_(grad.detach())
            self.exchange(idle=1)  # a rank that has nothing late must not take it for the next

    def _open(self, idle_steps: int, stream: Any) -> None:
        if idle_steps:
            self.gradients.count_idle_steps(idle_steps, stream)
            if self._weight is not None:
                self.gradients.reducer.add_weight(self._weight)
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
            return False
        has_sat_out = share.exchanges == self.exchanges and self._passes() > share.passes
        if has_sat_out and not self.gradients.spans_steps:
            # This rank's loss did not come from the module, but the other ranks' may have.
            with self.failing_together():
                self.before_accumulation()
                self.exchange()
        share.exchanges, share.passes = self.exchanges, self._passes()
        for slot in share.slots if self.unexchanged and self.group.num_workers > 1 else ():
            grad = slot.parameter.grad
            if id(slot.parameter) in self.unexchanged and grad is not None and grad.any():
                raise Refused(
                    f"the gradient of {slot.name} has not been exchanged, so this step would make "
                    "the ranks' weights differ; the last backward pass before a step must follow "
                    "a forward pass of the wrapper, outside no_sync()",
                    "ORDER",
                )
        with self.failing_together():
            self.update.decide(optimizer, share)
        return True
