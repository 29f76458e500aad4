"""What the cases of DataParallel share."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.testing import assert_close
from torch_support import (
    RANK,
    SIZE,
    batch,
    gradients,
    mean_gradients,
    mlp,
)

from gradsync.torch import DataParallel

Loss = Callable[[Any, int], Any]


class Custom(nn.Module):
    """The layers of mlp(), with any forward pass."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.first, _, self.second, self.last = mlp()
        self.function = forward

    def forward(self, *inputs: Any) -> Any:
        return self.function(self, *inputs)


def squares(model: Any, rank: int) -> torch.Tensor:
    return model(batch(3, 4, rank=rank)).square().sum()


def check_steps(model: DataParallel, loss: Loss = squares, **tolerances: float) -> None:
    """The first step sends nothing early, and the second follows a new plan."""
    for _ in range(3):
        expected = mean_gradients(model.module, loss)
        model.zero_grad()
        loss(model, RANK).backward()
        assert model.result.apply
        assert_close(gradients(model), expected, **tolerances)


def having_cores(count: int) -> Any:
    return mock.patch("os.sched_getaffinity", return_value=set(range(count)))


def wrap(module: nn.Module, **options: Any) -> DataParallel:
    return DataParallel(module, bucket_bytes=16, **options)


def fail(_: object) -> None:
    raise ValueError("a bad batch")


def weights(module: nn.Module) -> list[torch.Tensor]:
    return [parameter.detach().clone() for parameter in module.parameters()]


def loss_of(model: Any, number: int, rank: int = RANK) -> torch.Tensor:
    return model(batch(3, 4, step=number, rank=rank)).square().sum()


def serial_step(
    twin: nn.Module, optimizer: Any, batches: Any, clip_norm: float = 0, divisor: float = SIZE
) -> None:
    """What all ranks should do with the batches of these numbers, done here alone."""
    optimizer.zero_grad()
    for number in batches:
        for rank in range(SIZE):
            (loss_of(twin, number, rank) / divisor).backward()
    if clip_norm:
        nn.utils.clip_grad_norm_(twin.parameters(), clip_norm)
    optimizer.step()


def sgd(module: nn.Module, **options: Any) -> torch.optim.SGD:
    return torch.optim.SGD(module.parameters(), 0.05, **options)
