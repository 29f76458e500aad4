"""One rank of three, in a job that shrinks and grows while DataLoader workers fetch ahead."""

import os
import signal
import time
from typing import Any

import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torch_support import DEVICE, RANK, batch, mlp

import gradsync
from gradsync.torch import DataParallel, ElasticSampler

SAMPLES, GLOBAL_BATCH, STEPS_PER_EPOCH = 11, 5, 3  # so shares are unequal, and some are empty
DATA = TensorDataset(torch.arange(SAMPLES), batch(SAMPLES, 4, rank=0).cpu())


class Log:
    def __init__(self) -> None:
        self.steps: list[tuple[int, list[float]]] = []  # the ranks, and the uses of each sample

    def state_dict(self) -> Any:
        return self.steps

    def load_state_dict(self, state: Any) -> None:
        self.steps = state

    def is_complete(self) -> bool:
        """An epoch has ended, and it had all ranks again."""
        sizes = [size for size, _ in self.steps]
        is_whole = sizes[-STEPS_PER_EPOCH:] == [3] * STEPS_PER_EPOCH
        return len(sizes) % STEPS_PER_EPOCH == 0 and 2 in sizes and is_whole


def optimizer_of(module: torch.nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(module.parameters(), 0.01, momentum=0.5)


def loss_of(model: Any, inputs: torch.Tensor) -> torch.Tensor:
    inputs = inputs.to(DEVICE)
    return (model(inputs) - inputs[:, :2]).square().sum()


def train() -> tuple[torch.nn.Module, Log]:
    model, log = DataParallel(mlp()), Log()
    optimizer, group = optimizer_of(model), model.group
    sampler = ElasticSampler(group, SAMPLES, GLOBAL_BATCH, seed=7)
    step = model.recover(optimizer, log, catches_step=True)
    while not log.is_complete():
        shares = sampler.from_step(step, pad=True)
        try:
            for numbers, inputs in DataLoader(DATA, batch_sampler=shares, num_workers=2):
                if step == 4 and RANK == 0 and "GRADSYNC_REPLACEMENT" not in os.environ:
                    os.kill(os.getpid(), signal.SIGKILL)
                weight = len(sampler.indices(step))
                optimizer.zero_grad()
                model.add_weight(weight)
                loss_of(model, inputs).backward()
                uses = group.all_reduce_scalars(numbers[:weight].bincount(minlength=SAMPLES), "sum")
                optimizer.step()
                log.steps.append((group.num_workers, uses))
                step += 1
                if log.is_complete():
                    break
                time.sleep(0.3 * (group.num_workers < 3))
        except gradsync.GroupFailed:
            step = model.recover(optimizer, log, step=step)
    return model.module, log


def check(module: torch.nn.Module, log: Log) -> None:
    uses = torch.tensor([uses for _, uses in log.steps]).view(-1, STEPS_PER_EPOCH, SAMPLES)
    assert (uses.sum(1) == 1).all(), uses
    twin, alone = mlp(), ElasticSampler(gradsync.Group.local(), SAMPLES, GLOBAL_BATCH, seed=7)
    optimizer = optimizer_of(twin)
    for step in range(len(log.steps)):
        _, inputs = DATA[alone.indices(step)]
        optimizer.zero_grad()
        (loss_of(twin, inputs) / len(inputs)).backward()
        optimizer.step()
    assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)
    os.write(1, f"agrees with one process after {len(log.steps)} steps\n".encode())


if __name__ == "__main__":
    check(*train())
