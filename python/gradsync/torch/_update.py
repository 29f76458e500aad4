"""From an exchange to the update: further accumulation, clipping, and whether to apply it.

Unless optimisers hold all trainable parameters, the update may be written by hand. Then each
exchange is clipped at once, and leaves None if it is bad. Otherwise both decisions wait for the
optimiser's step, and go by the gradients as they are there. Once the optimisers have stepped,
backward does not wait, and a fused optimiser decides on the device. If an update by hand comes
first after all, clip_norm goes back to the first way until an optimiser steps.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync import Refused, Result
from gradsync.torch import _internals, _optimizers
from gradsync.torch._early_clip import EarlyClip
from gradsync.torch._gradients import Gradients
from gradsync.torch._guards import NonFiniteSteps, UpdatesByHand, check_master_copies
from gradsync.torch._late_clip import LateClip
from gradsync.torch._parameters import Slot
from gradsync.torch._partial_step import PartialStep
from gradsync.torch._tensors import is_capturing

_DISTORTED = (
    "clip_norm had clipped the gradients for an update by hand, since optimisers did not hold "
    "all trainable parameters, and they were then edited in a way that cannot be undone; give "
    "all of them to optimisers before the first backward pass, or use clip_grad_norm_ in place of "
    "clip_norm"
)
_UNCLIPPED = (
    "a parameter was about to be updated by hand from gradients that are {}, since clip_norm "
    "waits for the step of the optimiser that holds it; delete that optimiser, or use "
    "clip_grad_norm_ in place of clip_norm"
)


@dataclass(eq=False)
class _Exchange:
    skips: bool  # this rank asked for that
    weight: float | None  # this rank's
    is_captured: bool
    scale: _optimizers.LossScale | None  # if the norm needs it
    result: Result | None = None  # once the host has waited for it
    versions: list[int] | None = None  # of the gradients that it left
    is_erased: bool = False  # its values are gone, so the program cannot repair them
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
        self._non_finite, self._by_hand = NonFiniteSteps(), UpdatesByHand()
        # The optimisers that have stepped on these gradients, and the norm that the first saw.
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._norm: torch.Tensor | None = None
        self._probe: torch.Tensor | None = None  # 1, or NaN if that norm is not finite
        # A bad exchange has left None, so what accumulates from here on is only a part of a step.
        self.partial = PartialStep()
        self._found: weakref.WeakSet[Optimizer] | None = None  # by a search
        self._early_clip: EarlyClip | None = None
        self._late_clip: LateClip | None = None
        self._is_by_hand = False  # such an update has come since the last step of an optimiser
        self._is_distorted = False  # an edit of clipped gradients could not be followed
        self._divided_twice: set[Slot] = set()  # by the weights of two steps

    @property
    def will_drop_step(self) -> bool:
        """The ranks must agree on this, since each drops the step by itself."""
        return self.partial.is_open and bool(self._found)

    def forget_optimizers(self) -> None:
        """A rank that joins has seen none, and all ranks must decide at the same point."""
        self._shares.clear()
        self._found, self._is_by_hand = None, False
        self._scaler, self._non_finite = self._given_scaler, NonFiniteSteps()

    def reset(self, result: Result | None = None) -> None:
        """`result` is that of an exchange which left this rank no gradients."""
        self._last = _Exchange(False, None, False, None, result, is_open=False) if result else None
        self._divided_twice, self._is_distorted = set(), False
        self._by_hand.forget()
        self.partial.end()
        self._end_late_clip()
        self._keep_early_clip()

    def change_gradients(self, gradients: Gradients) -> None:
        """Comes after `result`, since the old reducer is closed."""
        self.gradients, self._found = gradients, None
        numbers = [0, 1, math.inf, gradients.clip_norm]
        constants = torch.tensor(numbers, dtype=torch.float32, device=self._device)
        self._zero, self._one, self._infinity, self._clip_norm = constants
        self._by_hand.forget()
        self._end_late_clip()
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
        return self._optimizers_cover_all() and not (self.gradients.spans_steps or self._is_by_hand)

    def _find_optimizers(self, anew: bool = False) -> set[Optimizer]:
        """Those that hold some of the parameters, even if they have not stepped yet."""
        if self._found is None or anew:
            self._found = weakref.WeakSet(
                optimizer
                for optimizer in _optimizers.find_all(Optimizer)
                if hasattr(optimizer, "param_groups") and self._slots_in(optimizer)
            )
        return {*self._found, *(each for each, share in self._shares.items() if share.slots)}

    def _optimizers_hold_all(self) -> bool:
        if self._optimizers_cover_all():
            return True
        held = map(self._slots_in, self._find_optimizers())
        return len(set().union(*held)) == len(self.gradients.slots)

    def _step_will_follow(self) -> bool:
        if self._is_by_hand:
            return False
        if self.gradients.spans_steps:
            return self._optimizers_cover_all()
        return self._optimizers_hold_all()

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
            with _internals.profiler_range("gradsync:wait"):
                last.result = result = self.gradients.reducer.result()
            # A GradScaler may leave out the optimiser's step, which would count this one.
            if result.non_finite and not result.skipped and self._scaler is not None:
                self._non_finite.note(self._step, is_expected=True)
        return last.result

    def is_usable(self) -> bool:
        """The last exchange's gradients can be applied, if they are finite by then."""
        if (last := self._last) is None:
            return False
        result = self._wait(last)
        return result.exchanged and not (result.skipped or last.is_erased) and result.weight > 0

    def result(self) -> Result:
        if (last := self._last) is None:
            return Result()
        result = self._wait(last)
        if last.scale is None:
            return result
        return dataclasses.replace(result, norm=result.norm / last.scale.value.item())

    # Backward

    def resume(self) -> tuple[bool, float | None]:
        """Before a pass accumulates: makes what the last exchange left a share of the sum again.

        Returns whether this rank skips, and its weight so far.
        """
        last, gradients = self._last, self.gradients
        self._stepped.clear()
        self._end_late_clip()
        if last is None or last.is_resumed or gradients.spans_steps:
            self._keep_early_clip()
            return False, None
        was_open, last.is_open, last.is_resumed = last.is_open, False, True
        is_rest_of_bad_step = self.partial.is_unseen
        self.partial.stop_watching()
        if not was_open:
            self._resume_after_step(last)
        elif gradients.clip_norm and not is_capturing(self._device) and self._step_will_follow():
            self._by_hand.check(gradients)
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

    def _end_late_clip(self) -> None:
        clip, self._late_clip = self._late_clip, None
        if clip:
            clip.close()

    def _keep_early_clip(self) -> None:
        clip, self._early_clip = self._early_clip, None
        if clip:
            clip.close()

    def _undo_early_clip(self, in_step: bool) -> None:
        clip, self._early_clip = self._early_clip, None
        if clip:
            # An update by hand may keep what it has computed from the clipped values.
            self._is_distorted |= not clip.undo(in_step and self._optimizers_hold_all())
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
        scale = None
        if gradients.measures and _internals.loss_scale(self._scaler) is not None:
            scale = _optimizers.LossScale(self._scaler, is_captured)
        self._step, self._goes_on = self._step + (not self._goes_on), False
        self._keep_early_clip()
        self._stepped.clear()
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
        if gradients.clip_norm and not is_captured and (not is_early or self._step_will_follow()):
            self._late_clip = LateClip(gradients.slots, self._clip_for_hand)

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
        is_by_hand = is_early and gradients.measures and not self._step_will_follow()
        # A GradScaler finds an overflow by itself, and may step the optimisers that have none.
        is_unguarded = is_by_hand and self._scaler is None
        if result.non_finite and (is_unguarded or gradients.is_low_rank or gradients.spans_steps):
            last.is_erased = True
            if not result.skipped:
                self._non_finite.note(self._step, self._scaler is not None)
        is_usable = self.is_usable()
        for slot in gradients.slots if lacks_some else ():
            if result.used[slot.id] and slot in absent:
                slot.parameter.grad = absent[slot]
            elif not result.used[slot.id] and is_usable:
                slot.parameter.grad = None
        if is_usable:
            if is_by_hand and gradients.clip_norm:
                self._clip_early(self._early_divisor(last))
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

    def _early_divisor(self, last: _Exchange) -> torch.Tensor | None:
        """None if there is nothing to clip."""
        assert self.gradients.verdict is not None
        divisor = self._divisor(self.gradients.verdict.norm)
        if last.scale is not None:
            divisor = (divisor / last.scale.value).clamp_(min=1)
        return None if divisor.item() == 1 else divisor

    def _clip_early(self, divisor: torch.Tensor | None) -> None:
        if divisor is not None:
            follows = bool(self._find_optimizers())
            self._early_clip = EarlyClip(self.gradients.slots, divisor, follows)

    @torch.no_grad()
    def _clip_for_hand(self, multiples: list[torch.Tensor] | None) -> None:
        """Comes before an update by hand of gradients that were left for an optimiser."""
        last, self._is_by_hand = self._last, True
        assert last is not None
        if not self.is_usable() or self._wait(last).non_finite:
            raise Refused(_UNCLIPPED.format("skipped or not finite"), "UNSUPPORTED")
        if (divisor := self._early_divisor(last)) is None:
            return
        if multiples is None:
            raise Refused(_UNCLIPPED.format("not clipped"), "UNSUPPORTED")
        _internals.divide_all(multiples, divisor.item())
        self._clip_early(divisor)

    # The optimiser's step

    def before_other_update(self, optimizer: Optimizer) -> None:
        """The optimiser has none of the parameters, but it may have copies of them."""
        if self._early_clip and not self._stepped and not self._find_optimizers():
            check_master_copies(optimizer, self.gradients)

    @torch.no_grad()
    def decide(self, optimizer: Optimizer, share: Share, is_local: bool) -> None:
        """With `is_local`, the gradients do not come from the last exchange."""
        gradients, last = self.gradients, None if is_local else self._last
        is_first, share.has_stepped = not share.has_stepped, True
        # A second step of one optimiser may be on gradients that the program has assigned.
        is_new = not self._stepped or optimizer in self._stepped
        if is_new:
            self._stepped.clear()
            self._norm = self._probe = None
        self._stepped.add(optimizer)
        self._by_hand.forget()
        self._end_late_clip()
        self._is_by_hand = False
        self._find_scaler(optimizer, is_first)
        if last is None:
            self._step += is_new
        else:
            self._close(last, share)
        on_device = self._decides_on_device(last, optimizer, share)
        if last and not on_device and not self._may_apply(last, optimizer, share):
            self._keep_early_clip()
            self._hide(optimizer, share)
            return
        if is_new and gradients.measures:
            self._measure_and_clip(last, optimizer, share)
        if on_device:
            self._guard_on_device(optimizer, share, is_new)
        elif self._is_not_finite(last) and not self._overflow_is_elsewhere(optimizer, share):
            self._non_finite.note(self._step, self._scaler is not None)
            self._hide(optimizer, share)

    def _close(self, last: _Exchange, share: Share) -> None:
        if last.weight is not None:
            last.stepped.update(share.slots)
            if spoilt := self._divided_twice.intersection(share.slots):
                raise Refused(
                    f"the gradient of {min(slot.name for slot in spoilt)} has accumulated across "
                    "another optimiser's step, and add_weight has divided it again; step the "
                    "optimisers together, or divide the loss yourself",
                    "UNSUPPORTED",
                )
        last.is_open = False
        if self.partial.is_open and self.is_usable():
            last.result = dataclasses.replace(self._wait(last), apply=False, skipped=True)
        self.partial.end()

    def _decides_on_device(
        self, last: _Exchange | None, optimizer: Optimizer, share: Share
    ) -> bool:
        if last is None or self.gradients.verdict is None:
            return False
        asks_host = self._decides_on_host or (last.result is not None and not last.is_captured)
        if not asks_host and _optimizers.can_skip_on_device(optimizer, len(share.slots)):
            return True
        if is_capturing(self._device):
            raise Refused(
                f"{type(optimizer).__name__} cannot skip a bad step in a replay of a CUDA "
                "graph; use Adam, AdamW or SGD with fused=True",
                "UNSUPPORTED",
            )
        return False

    def _may_apply(self, last: _Exchange, optimizer: Optimizer, share: Share) -> bool:
        if is_capturing(self._device):
            return True
        spoils = _optimizers.would_spoil_its_state
        return self.is_usable() and not spoils(optimizer, len(share.slots))

    def _is_not_finite(self, last: _Exchange | None) -> bool:
        """Reading the norm is a second wait, which a finite exchange makes needless."""
        if self._norm is None or (last and not self._wait(last).non_finite):
            return False
        return not math.isfinite(self._norm.item())

    def _overflow_is_elsewhere(self, optimizer: Optimizer, share: Share) -> bool:
        """A GradScaler decides for each optimiser alone."""
        if self._scaler is None or not _internals.has_checked(self._scaler, optimizer):
            return False
        grads = (slot.parameter.grad for slot in share.slots)
        return all(grad.isfinite().all() for grad in grads if grad is not None)

    def _hide(self, optimizer: Optimizer, share: Share) -> None:
        for slot in share.slots:
            _optimizers.hide_gradient(optimizer, slot.parameter)

    def _guard_on_device(self, optimizer: Optimizer, share: Share, is_new: bool) -> None:
        verdict, norm = self.gradients.verdict, self._norm
        assert verdict is not None
        theirs = getattr(optimizer, "found_inf", None)
        probe, self._probe = self._probe, None
        if isinstance(theirs, torch.Tensor):  # a GradScaler has checked this optimiser's gradients
            found_inf = torch.where(verdict.apply_if_finite, theirs, self._one)
            is_partial = len(share.slots) < len(self.gradients.slots)
            if norm is not None and is_partial and self.gradients.clip_norm:
                found_inf = found_inf.maximum(norm.isnan())  # clipping has spread another's NaN
        elif norm is None:
            found_inf = torch.where(verdict.apply_if_finite, self._zero, self._one)
        else:
            probe = torch.addcmul(self._one, norm, self._zero) if probe is None else probe
            found_inf = probe.ne_(verdict.apply_if_finite)
        _optimizers.set_for_step(optimizer, "found_inf", found_inf)
        if is_new and norm is not None and not is_capturing(self._device):
            self._non_finite.watch(self._step, norm, self._scaler is not None)

    def _find_scaler(self, optimizer: Optimizer, is_first: bool) -> None:
        if self.gradients.measures:
            searches = is_first and self._scaler is None
            self._scaler = _optimizers.scaler_at_work(optimizer, searches) or self._scaler

    def _measure_and_clip(self, last: _Exchange | None, optimizer: Optimizer, share: Share) -> None:
        """Does what clip_grad_norm_ would do here, over the whole module and unscaled."""
        gradients, clip = self.gradients, self._early_clip
        scale = _internals.loss_scale(self._scaler)
        missed_scale = last is not None and last.scale is None and scale is not None
        if clip and not clip.is_edited() and not missed_scale:
            self._keep_early_clip()
            return
        self._undo_early_clip(in_step=True)
        if self._is_distorted:
            raise Refused(_DISTORTED, "UNSUPPORTED")
        if not (grads := gradients.present()):
            return
        if last and missed_scale:
            last.scale = _optimizers.LossScale(self._scaler, last.is_captured)
        is_whole = share.size == len(share.slots) == len(gradients.slots)
        if is_whole and _optimizers.is_fused(optimizer):
            # A fused optimiser divides as it goes, which saves a pass over the gradients.
            self._norm = _internals.norm_of_all(grads)
            if gradients.clip_norm:
                self._clip_in_kernel(optimizer, self._norm, last.scale if last else None)
        else:
            self._norm = self._unscaled_norm(optimizer)
            if gradients.clip_norm:
                _internals.divide_all(grads, self._divisor(self._norm))

    def _clip_in_kernel(
        self, optimizer: Optimizer, norm: torch.Tensor, scale: _optimizers.LossScale | None
    ) -> None:
        """One launch divides the norm, tests it, and copies the loss scale."""
        ratio, self._probe, copy = _internals.add_quotients(
            (self._zero, norm, self._clip_norm),
            (self._one, norm, self._infinity),
            (scale.value if scale else self._zero, self._zero, self._one),
        )
        if scale:
            scale.keep(copy)
        left_in = getattr(optimizer, "grad_scale", None)
        divisor = ratio.clamp_(min=1) if left_in is None else ratio.maximum(left_in)
        _optimizers.set_for_step(optimizer, "grad_scale", divisor)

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

    def _divisor(self, norm: torch.Tensor) -> torch.Tensor:
        """What clips gradients that have this norm."""
        return (norm / self.gradients.clip_norm).clamp_(min=1)
