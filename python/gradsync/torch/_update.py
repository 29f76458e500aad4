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
from gradsync.torch._early_clip import EarlyClip
from gradsync.torch._gradients import Gradients
from gradsync.torch._parameters import Slot
from gradsync.torch._partial_step import PartialStep
from gradsync.torch._tensors import is_capturing

MAX_NON_FINITE_STEPS = 100
_DISTORTED = (
    "clip_norm had clipped the gradients for an update by hand, since optimisers had not stepped "
    "all trainable parameters, and they were then edited in a way that cannot be undone; give "
    "all of them to optimisers and call step() once before the first backward pass, or use "
    "clip_grad_norm_ in place of clip_norm"
)


@dataclass(eq=False)
class _Exchange:
    skips: bool  # this rank asked for that
    weight: float | None  # this rank's
    is_captured: bool
    scale: torch.Tensor | None  # the loss scale, if the norm needs it
    result: Result | None = None  # once the host has waited for it
    versions: list[int] | None = None  # of the gradients that it left
    is_clipped: bool = False  # at once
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
    steps: int = 0  # since that exchange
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
    """With `can_recover`, the host learns of a failure before the program counts the step."""

    gradients: Gradients

    def __init__(self, device: torch.device, scaler: Any, can_recover: bool) -> None:
        self._device = device
        self._scaler = self._given_scaler = scaler
        if scaler is None:
            _optimizers.watch_scalers()
        self._decides_on_host = can_recover or device.type != "cuda"
        # Whether the program's recovery loop covers the optimiser's step. None if it has no loop.
        self.catches_step: bool | None = None
        self._last: _Exchange | None = None
        self._shares: weakref.WeakKeyDictionary[Optimizer, Share] = weakref.WeakKeyDictionary()
        self._step = 0  # counts runs of accumulation
        self._goes_on = False  # the next exchange belongs to the last one's run
        self._non_finite = _NonFiniteSteps()
        self._zero, self._one = torch.arange(2, dtype=torch.float32, device=device)
        # A bad exchange has left None, so what accumulates from here on is only a part of a step.
        self.partial = PartialStep()
        self._found: weakref.WeakSet[Optimizer] | None = None  # by a search
        self._early_clip: EarlyClip | None = None
        self._is_distorted = False  # an edit of clipped gradients could not be followed
        self._divided_twice: set[Slot] = set()  # by the weights of two steps

    @property
    def will_drop_step(self) -> bool:
        """The ranks must agree on this, since each drops the step by itself."""
        return self.partial.is_open and bool(self._found)

    def forget_optimizers(self) -> None:
        """A rank that joins has seen none, and all ranks must decide at the same point."""
        self._shares.clear()
        self._found = None
        self._scaler, self._non_finite = self._given_scaler, _NonFiniteSteps()

    def reset(self, result: Result | None = None) -> None:
        """`result` is that of an exchange which left this rank no gradients."""
        self._last = _Exchange(False, None, False, None, result, is_open=False) if result else None
        self._divided_twice, self._is_distorted = set(), False
        self.partial.end()
        self._keep_early_clip()

    def change_gradients(self, gradients: Gradients) -> None:
        """Comes after `result`, since the old reducer is closed."""
        self.gradients, self._found = gradients, None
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

    def _optimizers_cover_all(self) -> bool:
        shares = [self.share_of(optimizer).slots for optimizer in list(self._shares)]
        count = len(shares[0]) if len(shares) == 1 else len(set().union(*shares))
        return count == len(self.gradients.slots)

    def _optimizers_decide(self) -> bool:
        return self._optimizers_cover_all() and not self.gradients.spans_steps

    def _find_optimizers(self, anew: bool = False) -> set[Optimizer]:
        """Those that hold some of the parameters, even if they have not stepped yet."""
        if self._found is None or anew:
            self._found = weakref.WeakSet(
                optimizer
                for optimizer in _optimizers.find_all(Optimizer)
                if hasattr(optimizer, "param_groups") and self._slots_in(optimizer)
            )
        return {*self._found, *(each for each, share in self._shares.items() if share.slots)}

    def check_can_capture(self) -> None:
        if not self._optimizers_decide() or self._decides_on_host or not self.gradients.buckets:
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
            self._keep_early_clip()
            return False, None
        was_open, last.is_open, last.is_resumed = last.is_open, False, True
        is_rest_of_bad_step = self.partial.is_unseen
        self.partial.stop_watching()
        if not was_open:
            self._resume_after_step(last)
        if not was_open or last.versions is None:
            return False, None
        grads = gradients.present()
        is_untouched = _internals.versions(grads) == last.versions
        self.partial.is_open &= is_untouched
        self._undo_early_clip(in_step=False)
        # The mean of the ranks' shares, with the next pass added, is then the whole.
        factor = 1 if last.weight is None else last.weight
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
        skips = (last.skips and goes_on) or (is_rest_of_bad_step and is_untouched)
        return skips, last.weight if goes_on else None

    def _keep_early_clip(self) -> None:
        clip, self._early_clip = self._early_clip, None
        if clip:
            clip.close()

    def _undo_early_clip(self, in_step: bool) -> None:
        clip, self._early_clip = self._early_clip, None
        if clip:
            # An update by hand may keep what it has computed from the clipped values.
            held = map(self._slots_in, self._find_optimizers() if in_step else ())
            is_all_held = len(set().union(*held)) == len(self.gradients.slots)
            self._is_distorted |= not clip.undo(with_derived=is_all_held)
        if self._is_distorted:
            self._is_distorted = any(grad.any() for grad in self.gradients.present())

    def note_scaler(self) -> None:
        """In a backward pass."""
        if self._given_scaler is None:
            self._scaler = _optimizers.scaler_of_backward() or self._scaler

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
        self._keep_early_clip()
        self._last = last = _Exchange(skips, weight, is_captured, scale)
        is_early = not self._optimizers_decide()
        # Only a rank that gave nothing to a gradient must ask whether another did.
        lacks_some = bool(gradients.absent) or weight == 0
        if is_early or waits or lacks_some or self._waits_in_backward() or gradients.is_low_rank:
            with torch.no_grad():
                self._settle(last, is_early, lacks_some)
        is_plain = not (gradients.measures or gradients.sums or skips or self.partial.is_open)
        if not is_plain or weight is not None:
            last.versions = _internals.versions(gradients.present())

    def _waits_in_backward(self) -> bool:
        """A GradScaler leaves out a step whose gradients look bad, as those of a failure may."""
        leaves_it_to_step = self.catches_step is not False and self._scaler is None
        return self._device.type != "cuda" or (self._decides_on_host and not leaves_it_to_step)

    def _settle(self, last: _Exchange, is_early: bool, lacks_some: bool) -> None:
        gradients = self.gradients
        result = self._wait(last)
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
            if is_early and gradients.clip_norm and not self._optimizers_cover_all():
                self._clip_early(last)
        elif is_early and self._scaler is None:
            if (result.skipped or result.non_finite) and not gradients.spans_steps:
                self._find_optimizers(anew=True)
                self.partial.begin(gradients.slots)
            for slot in gradients.slots:
                grad = slot.parameter.grad
                is_kept = grad is not None and _internals.is_view(grad)
                slot.parameter.grad = grad.zero_() if is_kept else None
        elif is_early or gradients.is_low_rank:
            # A GradScaler needs gradients, and lowers its scale if they are not finite.
            for grad in gradients.present():
                grad.fill_(torch.nan if result.non_finite and not result.skipped else 0)

    def _clip_early(self, last: _Exchange) -> None:
        gradients, last.is_clipped = self.gradients, True
        assert gradients.verdict is not None
        divisor = self._divisor(gradients.verdict.norm, last.scale)
        if (value := divisor.item()) > 1:
            _internals.divide_all(gradients.present(), divisor)
            self._early_clip = EarlyClip(gradients.slots, value, bool(self._find_optimizers()))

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
        self._find_scaler(optimizer, is_first)
        is_new = last.is_open or last.is_captured  # another optimiser may have come first
        last.is_open = False
        if self.partial.is_open and (result := self._wait(last)).apply:
            last.result = dataclasses.replace(result, apply=False, skipped=True)
        self.partial.end()
        is_captured, trainable = is_capturing(self._device), len(share.slots)
        asks_host = self._decides_on_host or (last.result is not None and not last.is_captured)
        if not asks_host and verdict and _optimizers.can_skip_on_device(optimizer, trainable):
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
            self._keep_early_clip()
            for slot in share.slots:
                _optimizers.hide_gradient(optimizer, slot.parameter)
            return
        if is_new and self.gradients.clip_norm:
            self._clip(last, optimizer, share)

    def _find_scaler(self, optimizer: Optimizer, is_first: bool) -> None:
        if self.gradients.measures:
            searches = is_first and self._scaler is None
            self._scaler = _optimizers.scaler_at_work(optimizer, searches) or self._scaler

    @torch.no_grad()
    def decide_alone(self, optimizer: Optimizer, share: Share) -> None:
        """A local step, on gradients that are this rank's own."""
        grads = self.gradients.present()
        if not self.gradients.measures or not grads:
            return
        is_first, share.has_stepped = not share.has_stepped, True
        self._find_scaler(optimizer, is_first)
        self._step += 1
        norm = self._unscaled_norm(optimizer)
        if not math.isfinite(norm.item()):
            self._non_finite.note(self._step, self._scaler is not None)
            for slot in share.slots:
                _optimizers.hide_gradient(optimizer, slot.parameter)
        elif self.gradients.clip_norm:
            _internals.divide_all(grads, self._divisor(norm, None))

    def _clip(self, last: _Exchange, optimizer: Optimizer, share: Share) -> None:
        """Does what clip_grad_norm_ would do here, over the whole module and unscaled."""
        gradients, clip = self.gradients, self._early_clip
        grads = gradients.present()
        is_edited = clip.is_edited() if clip else _internals.versions(grads) != last.versions
        scale = _internals.loss_scale(self._scaler)
        if last.is_clipped and not is_edited and (scale is None or last.scale is not None):
            self._keep_early_clip()
        else:
            self._undo_early_clip(in_step=True)
            last.is_clipped = False
        if self._is_distorted:
            raise Refused(_DISTORTED, "UNSUPPORTED")
        if last.is_clipped or not grads:
            return
        if last.scale is None and scale is not None:
            last.scale = scale.clone()
        left_in = getattr(optimizer, "grad_scale", None)  # the scale that its kernels take out
        if is_edited:
            norm, scale = self._unscaled_norm(optimizer), None
        else:
            assert gradients.verdict is not None
            norm, scale = gradients.verdict.norm, left_in if scale is None else scale
        is_whole = share.size == len(share.slots) == len(gradients.slots)
        divisor = self._divisor(norm, scale)
        if is_whole and _optimizers.is_fused(optimizer):
            # A fused optimiser divides as it goes, which saves a pass over the gradients.
            divisor = divisor if left_in is None else divisor * left_in
            _optimizers.set_for_step(optimizer, "grad_scale", divisor)
        else:
            _internals.divide_all(grads, divisor)

    def _unscaled_norm(self, optimizer: Optimizer) -> torch.Tensor:
        """Between the steps of several optimisers, only some gradients have been unscaled."""
        slots, scaler = self.gradients.slots, self._scaler
        left_in, scale = getattr(optimizer, "grad_scale", None), _internals.loss_scale(scaler)
        own = self.share_of(optimizer).slots
        scales = dict.fromkeys(slots, scale)
        for other in self._find_optimizers() if scale is not None and own != slots else ():
            if _internals.has_unscaled(scaler, other):
                scales.update(dict.fromkeys(self._slots_in(other)))
        scales.update(dict.fromkeys(own, left_in))
        parts: dict[Any, list[torch.Tensor]] = {}
        for slot in slots:
            if (grad := slot.parameter.grad) is not None:
                parts.setdefault(scales[slot], []).append(grad)
        norms = [
            _internals.norm_of_all(grads) if by is None else _internals.norm_of_all(grads) / by
            for by, grads in parts.items()
        ]
        return norms[0] if len(norms) == 1 else _internals.norm_of_all(norms)

    def _divisor(self, norm: torch.Tensor, scale: Any) -> torch.Tensor:
        """What clips gradients that have this norm at this loss scale."""
        divisor = norm / self.gradients.clip_norm
        return (divisor if scale is None else divisor / scale).clamp_(min=1)
