"""Training loops drawn by a seed, against one process. GRADSYNC_TEST_LOOPS sets how many."""

import contextlib
import functools
import os
import random
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_support import DEVICE, RANK, SIZE, batch

from data_parallel.support import Custom, fail, having_cores, weights
from gradsync.torch import DataParallel

NO_SCALER = torch.amp.GradScaler(DEVICE.type, enabled=False)


@dataclass
class Batch:
    number: int
    spelling: str
    depths: list[int]  # by rank, how many layers it uses
    tokens: list[int]
    has_penalty: bool
    mishap: str | None  # on rank 1


@dataclass
class Loop:
    steps: list[list[Batch]]
    clip_norm: float
    is_weighted: bool
    scaler: str | None
    optimizer: str
    uses_closure: bool
    sets_to_none: bool
    checkpoints: bool
    bucket_bytes: int
    edits: bool = False  # the gradients, before the step
    looks_ahead: bool = False  # rank 0 makes a forward pass before the step
    ends_locally: bool = False  # with a step under no_sync()


def draw(seed: int) -> Loop:
    pick = random.Random(seed).choice
    clip_norm, scaler = pick([0, 0.3]), pick([None, None, "passed", "not passed"])
    checkpoints = pick([False, False, True])
    mishaps = [None] * 12 + ["skip", "exception"] + ["nan"] * bool(clip_norm or scaler)

    def draw_batch(number: int, is_last: bool) -> Batch:
        spelling = "plain" if is_last else pick(["plain", "no_sync", "attribute"])
        mishap = pick(mishaps)
        mishap = None if mishap == "exception" and spelling != "plain" else mishap
        depths = [3, 3 if mishap else pick([3, 3, 3, 1, 0])]
        penalty = not checkpoints and not mishap and depths[1] > 0 and pick([False, False, True])
        return Batch(number, spelling, depths, [pick([1, 5]), pick([2, 7])], penalty, mishap)

    lengths = [pick([1, 1, 2, 3]) for _ in range(4)]
    steps = [[draw_batch(4 * i + j, j == n - 1) for j in range(n)] for i, n in enumerate(lengths)]
    optimizer = pick(["plain", "fused", "fused momentum", "two"])
    closure = not scaler and optimizer != "two" and pick([False, True])
    flags = pick([False, True]), scaler, optimizer, closure, pick([False, True]), checkpoints
    loop = Loop(steps, clip_norm, *flags, pick([16, 100, 0]))
    if not closure:
        loop.optimizer = pick([optimizer] * 2 + ["some", "masters" if scaler else "by hand"])
    is_good = not any(each.mishap for step in steps for each in step)
    if loop.optimizer == "masters" and not (is_good and clip_norm):
        loop.optimizer = optimizer
    if loop.optimizer not in ("masters", "by hand"):
        loop.edits = not (scaler and loop.optimizer == "some") and pick([False, True])
        loop.looks_ahead = is_good and pick([False, True])
        loop.ends_locally = not scaler and pick([False, True])
    return loop


def make_module(loop: Loop) -> nn.Module:
    def forward(m: Any, x: torch.Tensor, depth: int) -> torch.Tensor:
        for layer in (m.first, m.second, m.last)[:depth]:
            x = (checkpoint(layer, x, use_reentrant=True) if loop.checkpoints else layer(x)).tanh()
        return x

    return Custom(forward)


class ByHand:
    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def step(self) -> None:
        for parameter in self.module.parameters():
            if parameter.grad is not None:
                parameter.data.sub_(0.1 * parameter.grad)


def make_optimizers(loop: Loop, module: nn.Module) -> list[Any]:
    parameters = list(module.parameters())
    if loop.optimizer == "by hand":
        return [ByHand(module)]
    if loop.optimizer in ("some", "masters"):
        return [
            torch.optim.SGD(parameters[:4] if loop.optimizer == "some" else weights(module), 0.1)
        ]
    if loop.optimizer == "two":
        return [
            torch.optim.SGD(parameters[:2], 0.1, fused=True),
            torch.optim.SGD(parameters[2:], 0.2),
        ]
    momentum = 0.5 * ("momentum" in loop.optimizer)
    return [torch.optim.SGD(parameters, 0.1, momentum, fused="fused" in loop.optimizer)]


def losses(model: Any, each: Batch, rank: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
    inputs = batch(3, 4, step=each.number, rank=rank).requires_grad_()
    loss = model(inputs, each.depths[rank]).square().sum()
    if not each.has_penalty:
        return inputs, [loss]
    return inputs, [loss, torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()]


def update(loop: Loop, module: nn.Module, optimizers: list[Any], scaler: Any, clips: bool) -> None:
    masters = optimizers[0].param_groups[0]["params"] if loop.optimizer == "masters" else []
    pairs = list(zip(masters, module.parameters(), strict=False))
    if loop.edits:
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        edit(module)
    if clips:
        nn.utils.clip_grad_norm_(module.parameters(), loop.clip_norm)
    for master, parameter in pairs:
        master.grad = parameter.grad.clone()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    for master, parameter in pairs:
        parameter.data.copy_(master)


def edit(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.grad is not None:
            parameter.grad.add_(parameter.grad.tanh())


def step_locally(loop: Loop, model: nn.Module, optimizers: list[Any], clips: bool) -> None:
    model.zero_grad()
    model(batch(3, 4).requires_grad_(), 3).square().sum().backward()
    update(loop, model, optimizers, NO_SCALER, clips)


def train_alone(loop: Loop) -> nn.Module:
    module = make_module(loop)
    optimizers = make_optimizers(loop, module)
    for step in loop.steps:
        if any(each.mishap for each in step):
            continue
        module.zero_grad()
        divisor = sum(sum(each.tokens) for each in step) if loop.is_weighted else SIZE
        for each in step:
            for rank in range(SIZE):
                (torch.stack(losses(module, each, rank)[1]).sum() / divisor).backward()
        update(loop, module, optimizers, NO_SCALER, bool(loop.clip_norm))
    if loop.ends_locally:
        step_locally(loop, module, optimizers, bool(loop.clip_norm))
    return module


def accumulate(loop: Loop, model: DataParallel, scaler: Any, step: list[Batch]) -> None:
    for each in step:
        mishap = each.mishap if RANK == 1 else None
        if loop.is_weighted:
            model.add_weight(each.tokens[RANK])
        if mishap == "skip":
            model.skip()
        model.require_backward_grad_sync = each.spelling != "attribute"
        with model.no_sync() if each.spelling == "no_sync" else contextlib.nullcontext():
            inputs, parts = losses(model, each, RANK)
            if mishap == "exception":
                inputs.register_hook(fail)
            for loss in parts:
                with contextlib.suppress(ValueError):
                    scaled = scaler.scale(loss * (torch.nan if mishap == "nan" else 1))
                    scaled.backward(retain_graph=each.has_penalty)
    if loop.looks_ahead and RANK == 0:
        losses(model, step[0], RANK)


def train(loop: Loop) -> DataParallel:
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=bool(loop.scaler))
    model = DataParallel(
        make_module(loop),
        clip_norm=loop.clip_norm,
        bucket_bytes=loop.bucket_bytes,
        grad_scaler=scaler if loop.scaler == "passed" else None,
    )
    optimizers = make_optimizers(loop, model)

    def evaluate(step: list[Batch]) -> None:
        accumulate(loop, model, scaler, step)
        if loop.edits:
            edit(model)

    for step in loop.steps:
        model.zero_grad(loop.sets_to_none)
        if loop.uses_closure:
            optimizers[0].step(functools.partial(evaluate, step))
            continue
        accumulate(loop, model, scaler, step)
        update(loop, model, optimizers, scaler, clips=False)
    assert model.compare()
    if loop.ends_locally:
        with model.no_sync():
            step_locally(loop, model, optimizers, clips=False)
    return model


def case_drawn_loops_equal_one_process() -> None:
    count = int(os.environ.get("GRADSYNC_TEST_LOOPS", 40 if DEVICE.type == "cpu" else 12))
    for seed in (*range(count), 681):  # that one skips its first steps under a scaler, with weights
        loop = draw(seed)
        try:
            with warnings.catch_warnings(record=True), having_cores(64 if seed % 3 else 1):
                model = train(loop)
            assert_close(weights(model), weights(train_alone(loop)), rtol=1e-4, atol=1e-5)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {loop}") from error
