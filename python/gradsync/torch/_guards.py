"""Finds the loops in which clipping or skipping would go wrong unnoticed."""

from __future__ import annotations

import collections
import math
import warnings
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync import Refused
from gradsync.torch import _internals, _optimizers
from gradsync.torch._gradients import Gradients

MAX_NON_FINITE_STEPS = 100
_COPY_TOLERANCE = 0.02  # of a norm, which clipping in BF16 misses by less


class NonFiniteSteps:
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


class UpdatesByHand:
    """Exchanges that were left for an optimiser to clip, and were zeroed without its step.

    This finds the updates that LateClip cannot see, as through NumPy. The weights may change after
    one such exchange, since sharpness-aware training does that.
    """

    def __init__(self) -> None:
        self._weights: torch.Tensor | None = None  # their norms, after the last such exchange

    def forget(self) -> None:
        self._weights = None

    @torch.no_grad()
    def check(self, gradients: Gradients) -> None:
        """Comes before a pass accumulates, if no step has followed the last exchange."""
        if (grads := gradients.present()) and _internals.norms_of(grads).any():
            return
        before = self._weights
        self._weights = _internals.norms_of([slot.parameter for slot in gradients.slots])
        if before is not None and not before.equal(self._weights):
            raise Refused(
                "the weights are being updated by hand with gradients that are not clipped, since "
                "clip_norm waits for the step of the optimiser that holds them; delete that "
                "optimiser, or use clip_grad_norm_ in place of clip_norm",
                "UNSUPPORTED",
            )


def _begin_alike(master: torch.Tensor, parameter: torch.Tensor) -> bool:
    count = min(master.numel(), parameter.numel(), 16)
    return master.flatten()[:count].to(parameter).equal(parameter.flatten()[:count])


@torch.no_grad()
def check_master_copies(optimizer: Optimizer, gradients: Gradients) -> None:
    """The gradients have been clipped, so copies of them must still have that norm in a step."""
    masters = [each for each in _optimizers.parameters_of(optimizer) if each.grad is not None]
    parameters = [slot.parameter for slot in gradients.slots if slot.parameter.grad is not None]
    if not masters or sum(map(torch.numel, masters)) != sum(map(torch.numel, parameters)):
        return
    grads: list[Any] = [each.grad for each in masters]
    scale = getattr(optimizer, "grad_scale", None)
    norm = _internals.norm_of_all(grads).item() / (1 if scale is None else scale.item())
    is_changed = abs(norm / gradients.clip_norm - 1) > _COPY_TOLERANCE
    if is_changed and any(_begin_alike(masters[0], each) for each in parameters):
        raise Refused(
            "clip_norm had clipped the gradients at the end of backward, since no optimiser holds "
            "the parameters, and their master copies were then unscaled or edited; scale the loss "
            "with a GradScaler, or use clip_grad_norm_ on the copies in place of clip_norm",
            "UNSUPPORTED",
        )
