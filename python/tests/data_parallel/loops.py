"""Training loops drawn by a seed, against one process. GRADSYNC_TEST_LOOPS sets how many."""

import contextlib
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
    return Loop(steps, clip_norm, *flags, pick([16, 100, 0]))


def make_module(loop: Loop) -> nn.Module:
    def forward(m: Any, x: torch.Tensor, depth: int) -> torch.Tensor:
        for layer in (m.first, m.second, m.last)[:depth]:
            x = (checkpoint(layer, x, use_reentrant=True) if loop.checkpoints else layer(x)).tanh()
        return x

    return Custom(forward)


def make_optimizers(loop: Loop, module: nn.Module) -> list[torch.optim.SGD]:
    parameters = list(module.parameters())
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
        if loop.clip_norm:
            nn.utils.clip_grad_norm_(module.parameters(), loop.clip_norm)
        for optimizer in optimizers:
            optimizer.step()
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


def train(loop: Loop) -> DataParallel:
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=bool(loop.scaler))
    model = DataParallel(
        make_module(loop),
        clip_norm=loop.clip_norm,
        bucket_bytes=loop.bucket_bytes,
        grad_scaler=scaler if loop.scaler == "passed" else None,
    )
    optimizers = make_optimizers(loop, model)
    for step in loop.steps:
        for optimizer in optimizers:
            optimizer.zero_grad(loop.sets_to_none)
        if loop.uses_closure:
            optimizers[0].step(lambda step=step: accumulate(loop, model, scaler, step))
            continue
        accumulate(loop, model, scaler, step)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    return model


def case_drawn_loops_equal_one_process() -> None:
    count = int(os.environ.get("GRADSYNC_TEST_LOOPS", 40 if DEVICE.type == "cpu" else 12))
    for seed in (*range(count), 681):  # that one skips its first steps under a scaler, with weights
        loop = draw(seed)
        try:
            with warnings.catch_warnings(record=True), having_cores(64 if seed % 3 else 1):
                model = train(loop)
            assert model.compare()
            assert_close(weights(model), weights(train_alone(loop)), rtol=1e-4, atol=1e-5)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {loop}") from error
