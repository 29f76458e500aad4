"""What the cases of DataParallel share."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.testing import assert_close
from torch_support import (
    RANK,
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
