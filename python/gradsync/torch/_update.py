"""From an exchange to the update: further accumulation, clipping, and whether to apply it.

Until optimisers have been seen to step all trainable parameters, the update may be written by hand.
Then each exchange is waited for and clipped at once, and leaves None if it is bad. Afterwards both
decisions wait for the optimiser's step, and a fused optimiser takes them on the device.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync import Refused, Result
from gradsync.torch import _internals, _optimizers
from gradsync.torch._gradients import Gradients
from gradsync.torch._parameters import Slot
from gradsync.torch._tensors import is_capturing

MAX_NON_FINITE_STEPS = 100


@dataclass(eq=False)
class _Exchange:
    skips: bool  # this rank asked for that
    weight: float | None  # this rank's
    is_captured: bool
    scale: torch.Tensor | None  # the loss scale, if the norm needs it
    result: Result | None = None  # once the host has waited for it
    versions: list[int] | None = None  # of the gradients that it left
    divisor: float | None = None  # by which it was clipped at once
    is_open: bool = True  # neither a step nor another pass has followed
    is_resumed: bool = False  # another pass has followed
    stepped: set[Slot] = dataclasses.field(default_factory=set)  # noted only with a weight


@dataclass(eq=False)
class Share:
    """The part of the module that one optimiser steps."""

    size: int  # of all the optimiser's parameters
    slots: list[Slot]
    exchanges: int = 0  # the wrapper's count at its last step
    passes: int = 0  # and its forward passes since the exchange before
    has_stepped: bool = False


class _NonFiniteSteps:
    """A run that skips every step must not look like one that trains."""

    def __init__(self) -> None:
        self._last, self._in_a_row = -2, 0
        self._norms: collections.deque[tuple[int, torch.Tensor, Any]] = collections.deque()

    def note(self, step: int, is_expected: bool) -> None:
        if step <= self._last:
            return
        if self._in_a_row == 0 and not is_expected:
            warnings.warn(
                "gradsync: a gradient is not finite, so all ranks skip this step. "
                f"{MAX_NON_FINITE_STEPS} such steps in a row are an error.",
                stacklevel=1,
            )
        self._in_a_row = self._in_a_row + 1 if step == self._last + 1 else 1
        self._last = step
        if self._in_a_row >= MAX_NON_FINITE_STEPS:
            raise Refused(f"a gradient was not finite in each of the last {self._in_a_row} steps")

    def watch(self, step: int, norm: torch.Tensor, is_expected: bool) -> None:
        """Learns the same from the device, some steps late, without waiting for it."""
        while self._norms and self._norms[0][2].query():
            earlier, value, _ = self._norms.popleft()
            if not math.isfinite(value.item()):
                self.note(earlier, is_expected)
        copy = torch.empty((), dtype=norm.dtype, device="cpu", pin_memory=True)
        copy.copy_(norm, non_blocking=True)
        self._norms.append((step, copy, torch.cuda.current_stream(norm.device).record_event()))


class Update:
    """With `always_waits`, backward learns the result, so that it is what raises a failure."""

    gradients: Gradients

    def __init__(self, device: torch.device, scaler: Any, always_waits: bool) -> None:
        self._device = device
        self._scaler = self._given_scaler = scaler
        self._always_waits = always_waits or device.type != "cuda"
        self._last: _Exchange | None = None
        self._shares: weakref.WeakKeyDictionary[Optimizer, Share] = weakref.WeakKeyDictionary()
        self._step = 0  # counts runs of accumulation
        self._goes_on = False  # the next exchange belongs to the last one's run
        self._non_finite = _NonFiniteSteps()
        self._zero, self._one = torch.arange(2, dtype=torch.float32, device=device)
        # A bad exchange has left None, so what accumulates from here on is only a part of a step.
        self.is_partial = False
        self._has_found_optimizers = False
        self._divided_twice: set[Slot] = set()  # by the weights of two steps

    @property
    def will_drop_step(self) -> bool:
        """The ranks must agree on this, since each drops the step by itself."""
        return self.is_partial and self._has_found_optimizers

    def forget_optimizers(self) -> None:
        """A rank that joins has seen none, and all ranks must decide at the same point."""
        self._shares.clear()
        self._scaler, self._non_finite = self._given_scaler, _NonFiniteSteps()

    def reset(self, result: Result | None = None) -> None:
        """`result` is that of an exchange which left this rank no gradients."""
        self._last = _Exchange(False, None, False, None, result, is_open=False) if result else None
        self.is_partial, self._divided_twice = False, set()

    def change_gradients(self, gradients: Gradients) -> None:
        """Comes after `result`, since the old reducer is closed."""
        self.gradients = gradients
        for share in self._shares.values():
            share.size = -1

    def share_of(self, optimizer: Optimizer) -> Share:
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        share = self._shares.setdefault(optimizer, Share(-1, []))
        if share.size != size:
            share.size, share.slots = size, self._slots_in(optimizer)
        return share

    def _slots_in(self, optimizer: Optimizer) -> list[Slot]:
        own = set(map(id, _optimizers.parameters_of(optimizer)))
        return [slot for slot in self.gradients.slots if id(slot.parameter) in own]

    def _optimizers_decide(self) -> bool:
        shares = [self.share_of(optimizer).slots for optimizer in list(self._shares)]
        count = len(shares[0]) if len(shares) == 1 else len(set().union(*shares))
        return count == len(self.gradients.slots) and not self.gradients.spans_steps

    def check_can_capture(self) -> None:
        if not self._optimizers_decide() or self._always_waits or not self.gradients.buckets:
            raise Refused(
                "a step can be captured in a CUDA graph only if a fused optimiser guards its "
                "replays; first take an ordinary step with one, over all trainable parameters, and "
                "without min_workers or sync_every",
                "UNSUPPORTED",
            )

    # The result

    def _wait(self, last: _Exchange) -> Result:
        if last.result is None or last.is_captured:
            last.result = result = self.gradients.reducer.result()
            if result.non_finite and not result.skipped:
                self._non_finite.note(self._step, self._scaler is not None)
        return last.result

    def result(self) -> Result:
        if (last := self._last) is None:
            return Result()
        result = self._wait(last)
        if last.scale is None:
            return result
        return dataclasses.replace(result, norm=result.norm / last.scale.item())

    # Backward

    def resume(self) -> tuple[bool, float | None]:
        """Before a pass accumulates: makes what the last exchange left a share of the sum again.

        Returns whether this rank skips, and its weight so far.
        """
        last, gradients = self._last, self.gradients
        if last is None or last.is_resumed or gradients.spans_steps:
            return False, None
        was_open, last.is_open, last.is_resumed = last.is_open, False, True
        if not was_open:
            self._resume_after_step(last)
        if not was_open or last.versions is None:
            return False, None
        grads = gradients.present()
        is_untouched = _internals.versions(grads) == last.versions
        self.is_partial &= is_untouched
        # The mean of the ranks' shares, with the next pass added, is then the whole.
        factor = (last.divisor or 1) * (1 if last.weight is None else last.weight)
        if gradients.sums:
            factor /= gradients.reducer.group.num_workers
        goes_on = is_untouched and bool(grads)
        # Only the values show whether a write was a zeroing, or one was made through `data`.
        if last.weight and not (is_untouched and (last.result is None or last.result.skipped)):
            goes_on = any(grad.any() for grad in grads)
        if factor != 1:
            with torch.no_grad():
                _internals.multiply_all(grads, factor)
        self._goes_on = goes_on
        return (last.skips, last.weight) if goes_on else (False, None)

    @torch.no_grad()
    def _resume_after_step(self, last: _Exchange) -> None:
        """An optimiser that steps less often than another has kept its gradients."""
        gradients = self.gradients
        if gradients.sums and last.versions is not None and (kept := gradients.present()):
            _internals.multiply_all(kept, 1 / gradients.reducer.group.num_workers)
        waiting = set() if last.weight is None else set(gradients.slots) - last.stepped
        self._divided_twice = {
            slot for slot in waiting if (grad := slot.parameter.grad) is not None and grad.any()
        }

    def begin_deciding(self, skips: bool, weight: float | None, waits: bool) -> None:
        """Comes after an exchange has been queued."""
        gradients, is_captured = self.gradients, is_capturing(self._device)
        scale = _internals.loss_scale(self._scaler) if gradients.measures else None
        scale = None if scale is None else scale.clone()
        self._step, self._goes_on = self._step + (not self._goes_on), False
        self._last = last = _Exchange(skips, weight, is_captured, scale)
        is_early = not self._optimizers_decide()
        # Only a rank that gave nothing to a gradient must ask whether another did.
        lacks_some = bool(gradients.absent) or weight == 0
        if is_early or waits or lacks_some or self._always_waits or gradients.is_low_rank:
            with torch.no_grad():
                self._settle(last, is_early, lacks_some)
        if gradients.measures or gradients.sums or skips or weight is not None or self.is_partial:
            last.versions = _internals.versions(gradients.present())

    def _settle(self, last: _Exchange, is_early: bool, lacks_some: bool) -> None:
        gradients = self.gradients
        scaler_steps = False
        result = gradients.reducer.result()
        if is_early and result.exchanged and not result.apply:
            scaler_steps = self._prepare_for_bad_step(result)
        self._wait(last)
        absent, gradients.absent = gradients.absent, {}
        if not result.exchanged:
            for slot in gradients.slots:
                slot.pending = None if gradients.holds_updates else slot.parameter.grad
                slot.parameter.grad = None
            return
        for slot in gradients.slots if lacks_some else ():
            if result.used[slot.id] and slot in absent:
                slot.parameter.grad = absent[slot]
            elif not result.used[slot.id] and result.apply:
                slot.parameter.grad = None
        if result.apply:
            if is_early and gradients.clip_norm:
                assert gradients.verdict is not None
                divisor = self._divide(gradients.present(), gradients.verdict.norm, last.scale)
                last.divisor = divisor.item()
        elif is_early and not scaler_steps:
            for slot in gradients.slots:
                grad = slot.parameter.grad
                is_kept = grad is not None and _internals.is_view(grad)
                slot.parameter.grad = grad.zero_() if is_kept else None
        elif is_early or gradients.is_low_rank:
            # A GradScaler needs gradients, and lowers its scale if they are not finite.
            for grad in gradients.present():
                grad.fill_(torch.nan if result.non_finite and not result.skipped else 0)

    def _prepare_for_bad_step(self, result: Result) -> bool:
        """No optimiser has shown itself yet. Returns whether a GradScaler will step one."""
        optimizers = [
            optimizer
            for optimizer in _optimizers.find_all(Optimizer)
            if hasattr(optimizer, "param_groups") and self._slots_in(optimizer)
        ]
        if self._scaler is None and optimizers:
            scalers = _optimizers.find_all(torch.amp.GradScaler)
            if any(_internals.loss_scale(scaler) is not None for scaler in scalers):
                if result.non_finite:
                    self._non_finite.note(self._step, is_expected=True)
                return True
        if self._scaler is not None:
            return True
        if (result.skipped or result.non_finite) and not self.gradients.spans_steps:
            self.is_partial, self._has_found_optimizers = True, bool(optimizers)
            for optimizer in optimizers:
                _optimizers.call_at_zero_grad(optimizer, self.start_afresh)
        return False

    def start_afresh(self) -> None:
        self.is_partial = False

    # The optimiser's step

    @torch.no_grad()
    def decide(self, optimizer: Optimizer, share: Share) -> None:
        last, verdict = self._last, self.gradients.verdict
        is_first, share.has_stepped = not share.has_stepped, True
        if last is None:
            return
        if last.weight is not None:
            last.stepped.update(share.slots)
            if spoilt := self._divided_twice.intersection(share.slots):
                raise Refused(
                    f"the gradient of {min(slot.name for slot in spoilt)} has accumulated across "
                    "another optimiser's step, and add_weight has divided it again; step the "
                    "optimisers together, or divide the loss yourself",
                    "UNSUPPORTED",
                )
        if self.gradients.measures:
            searches = is_first and self._scaler is None
            self._scaler = _optimizers.scaler_at_work(optimizer, searches) or self._scaler
        is_new = last.is_open or last.is_captured  # another optimiser may have come first
        last.is_open = False
        if self.is_partial and (result := self._wait(last)).apply:
            last.result = dataclasses.replace(result, apply=False, skipped=True)
        self.is_partial = False
        is_captured, trainable = is_capturing(self._device), len(share.slots)
        is_known = last.result is not None and not last.is_captured
        if not is_known and verdict and _optimizers.can_skip_on_device(optimizer, trainable):
            theirs = getattr(optimizer, "found_inf", None)
            theirs = theirs if isinstance(theirs, torch.Tensor) else self._zero
            found_inf = torch.where(verdict.apply, theirs, self._one)
            _optimizers.set_for_step(optimizer, "found_inf", found_inf)
            if is_new and self.gradients.measures and not is_captured:
                self._non_finite.watch(self._step, verdict.norm, self._scaler is not None)
        elif is_captured:
            if verdict:
                raise Refused(
                    f"{type(optimizer).__name__} cannot skip a bad step in a replay of a CUDA "
                    "graph; use Adam, AdamW or SGD with fused=True",
                    "UNSUPPORTED",
                )
        elif not self._wait(last).apply or _optimizers.would_spoil_its_state(optimizer, trainable):
            for slot in share.slots:
                _optimizers.hide_gradient(optimizer, slot.parameter)
            return
        if is_new and self.gradients.clip_norm:
            self._clip(last, optimizer, share)

    def _clip(self, last: _Exchange, optimizer: Optimizer, share: Share) -> None:
        """Does what clip_grad_norm_ would do here, over the whole module and unscaled."""
        gradients = self.gradients
        grads = gradients.present()
        is_edited = _internals.versions(grads) != last.versions
        scale = _internals.loss_scale(self._scaler)
        if last.divisor is not None:
            if not is_edited and (scale is None or last.scale is not None):
                return
            _internals.multiply_all(grads, last.divisor)
        if last.scale is None and scale is not None:
            last.scale = scale.clone()
        is_whole = len(share.slots) == len(gradients.slots)
        left_in = getattr(optimizer, "grad_scale", None)  # the scale that its kernels take out
        # Between the steps of several optimisers, only some gradients have been unscaled.
        if is_edited and (is_whole or scale is None):
            norm, scale = torch.nn.utils.get_total_norm(grads).float(), left_in
        else:
            assert gradients.verdict is not None
            norm, scale = gradients.verdict.norm, left_in if scale is None else scale
        if not (is_whole and share.size == len(share.slots) and _optimizers.is_fused(optimizer)):
            self._divide(grads, norm, scale)
            return
        # A fused optimiser divides as it goes, which saves a pass over the gradients.
        divisor = norm / gradients.clip_norm
        if scale is not None and left_in is None:
            divisor /= scale
        floor = self._one if left_in is None else left_in
        _optimizers.set_for_step(optimizer, "grad_scale", torch.maximum(divisor, floor))

    def _divide(self, grads: list[torch.Tensor], norm: torch.Tensor, scale: Any) -> torch.Tensor:
        """Clips gradients that have this norm at this loss scale, and returns the divisor."""
        divisor = norm / self.gradients.clip_norm
        divisor = (divisor if scale is None else divisor / scale).clamp_(min=1)
        _internals.divide_all(grads, divisor)
        return divisor
