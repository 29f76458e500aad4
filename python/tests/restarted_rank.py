"""One rank of a job whose ranks are all lost. With `load`, it resumes from its own checkpoint."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch_support import RANK, batch, mlp

from gradsync.torch import DataParallel

CHECKPOINT = Path(os.environ["GRADSYNC_TEST_DIRECTORY"], "checkpoint.pt")


def train() -> None:
    module, step = mlp(), 0
    if sys.argv[1] == "load" and CHECKPOINT.exists():
        weights, step = torch.load(CHECKPOINT)
        module.load_state_dict(weights)
    model = DataParallel(module)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = first = model.recover(optimizer, step=step)
    while step < 4:
        optimizer.zero_grad()
        model(batch(3, 4, step=step)).sum().backward()
        optimizer.step()
        step += 1
        if RANK == 0:
            torch.save((module.state_dict(), step), CHECKPOINT)
        os.write(1, f"step {step}, begun at {first}\n".encode())
        if step == 2 and "GRADSYNC_REPLACEMENT" not in os.environ:
            model.group.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    train()
