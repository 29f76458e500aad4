"""The reducer's options, weights and accumulation."""

from typing import Any

import torch
from ranks import raises
from torch import nn
from torch.testing import assert_close
from torch_support import (
    DEVICE,
    RANK,
    batch,
    gradients,
    mean_gradients,
    mlp,
)

import gradsync
from data_parallel.support import check_steps, squares, wrap
from gradsync.torch import DataParallel


def case_no_sync_accumulates() -> None:
    model = wrap(mlp())
    expected = mean_gradients(model.module, lambda m, rank: squares(m, rank) + squares(m, rank + 2))
    for _ in range(3):
        model.zero_grad(set_to_none=False)
        with model.no_sync():
            squares(model, RANK + 2).backward()
        assert_close(
            gradients(model), mean_gradients(model.module, lambda m, _: squares(m, RANK + 2))
        )
        squares(model, RANK).backward()
        assert_close(gradients(model), expected)


def case_autocast_with_grad_scaler() -> None:
    def loss(model: Any, rank: int) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.float16):
            return model(batch(3, 4, rank=rank)).float().square().sum()

    for clips in (False, True):
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=64)
        model = wrap(mlp(), **({"clip_norm": 0.5, "grad_scaler": scaler} if clips else {}))
        optimizer = torch.optim.SGD(model.parameters(), 0)
        expected = mean_gradients(model.module, loss)
        norm = torch.cat([grad.flatten() for grad in expected]).norm()
        for overflows in (True, False):
            optimizer.zero_grad()
            scaler.scale(loss(model, RANK) * (1e30 if overflows and RANK else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 32
        expected = [grad * (0.5 / norm if clips else 1) for grad in expected]
        assert_close(gradients(model), expected, rtol=1e-2, atol=1e-3)


def case_weights_and_skip() -> None:
    model = wrap(mlp(), measure_norm=True)
    expected = [grad / 4 for grad in mean_gradients(model.module, squares)]
    model.add_weight(2)
    model.add_weight(torch.tensor(4 * RANK))
    squares(model, RANK).backward()
    assert_close(gradients(model), expected)
    assert model.result.weight == 8
    norm = torch.cat([grad.flatten() for grad in expected]).norm().item()
    assert_close(model.result.norm, norm, rtol=1e-5, atol=0)
    if RANK == 1:
        model.skip()
    squares(model, RANK).backward()
    assert model.result.skipped and gradients(model) == [None] * 6
    (squares(model, RANK) * (torch.nan if RANK else 1)).backward()
    assert model.result.non_finite and gradients(model) == [None] * 6


def case_a_bad_weight_is_refused_when_it_is_given() -> None:
    model = wrap(mlp())
    for weight in (1e-30, -1, float("nan"), 1e19):
        with raises("it must be 0, or from 1e-18 to 1e.18", ValueError):
            model.add_weight(weight)
    check_steps(model)
    model.add_weight(1e18)
    with raises("weight is 2e.18", ValueError):
        model.add_weight(1e18)
    squares(model, RANK).backward()
    assert_close(model.result.weight, 2e18)
    model = wrap(mlp(), op="sum")
    with raises("cannot be combined with SUM", gradsync.Refused):
        model.add_weight(1)
    squares(model, RANK).backward()
    assert_close(gradients(model), [2 * grad for grad in mean_gradients(mlp(), squares)])


def case_a_weight_outlasts_a_new_reducer_but_no_recovery() -> None:
    module = mlp()
    module[0].requires_grad_(False)
    model = wrap(module)
    model.add_weight(3)
    module[0].requires_grad_(True)
    squares(model, RANK).backward()
    assert model.result.weight == 6
    model.add_weight(5)
    model.recover()
    check_steps(model)
    gradsync.Group().barrier()  # or the abort could overtake the other rank's last step
    model.group.abort("enough")
    model.add_weight(1)  # this may stand outside the program's `try`
    with raises("enough", gradsync.GroupFailed):
        squares(model, RANK).backward()


def case_sync_every() -> None:
    for hold_updates in (False, True):
        model = wrap(mlp(), sync_every=3, hold_updates=hold_updates)
        expected = mean_gradients(model.module, lambda m, rank: 3 * squares(m, rank))
        for step in range(6):
            model.zero_grad()
            squares(model, RANK).backward()
            assert_close(gradients(model), expected if step % 3 == 2 else [None] * 6)


def case_wires() -> None:
    check_steps(wrap(mlp(), wire="bf16"), rtol=2e-2, atol=2e-2)
    check_steps(wrap(mlp(), wire="int8"), rtol=2e-2, atol=5e-2)
    model = wrap(nn.Linear(64, 64).to(DEVICE), wire="low-rank", low_rank=1)
    model(batch(8, 64)).square().sum().backward()
    assert torch.linalg.matrix_rank(model.module.weight.grad, rtol=1e-4) == 1


def case_refusals() -> None:
    for words, options in (
        ("sharded is not supported", {"sharded": True}),
        ("defer_scale is not supported", {"defer_scale": True}),
        ("sync_every is -1", {"sync_every": -1}),
        ("ordered is 'no'", {"ordered": "no"}),
        ("wire is 'fp8'", {"wire": "fp8"}),
    ):
        with raises(words, gradsync.Refused):
            DataParallel(mlp(), **options)
    with raises("no option called clip", TypeError):
        DataParallel(mlp(), clip=1)
    with raises(r"weight \[3, 2\]"):
        DataParallel(nn.Linear(2 + RANK, 3 - RANK, bias=False).to(DEVICE))
    with raises("the gradient of weight is sparse", gradsync.GroupFailed):
        model = DataParallel(nn.Embedding(4, 2, sparse=True).to(DEVICE))
        model(torch.tensor([1], device=DEVICE)).sum().backward()
