"""One rank of a job that loses rank 0. It prints a digest of its final state."""

import hashlib
import os
import signal
import sys
import time

import torch
from torch_support import DEVICE, RANK, batch, mlp

import gradsync
from gradsync.torch import DataParallel

IS_REPLACEMENT = "GRADSYNC_REPLACEMENT" in os.environ
CATCHES_STEP = "catches_step" in sys.argv


def train() -> None:
    module = torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(2).to(DEVICE))
    module.register_parameter("unused", torch.nn.Parameter(torch.ones(2, device=DEVICE)))
    model = DataParallel(module, min_workers=1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1, fused=CATCHES_STEP)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    before = [parameter.detach().clone() for parameter in module.parameters()]
    step = model.recover(optimizer, scheduler, catches_step=CATCHES_STEP)
    if IS_REPLACEMENT:
        assert step >= 3 and model.group.rank == 0
    else:
        assert not optimizer.state and all(map(torch.equal, before, module.parameters()))

    steps_left = 3  # once the replacement has joined
    while steps_left > 0:
        if step == 3 and RANK == 0 and not IS_REPLACEMENT:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            optimizer.zero_grad()
            model(batch(3, 4, step=step, rank=model.group.rank))[0].sum().backward()
            if CATCHES_STEP:
                optimizer.step()
        except gradsync.GroupFailed:
            step = model.recover(optimizer, scheduler, step=step)
            continue
        if not CATCHES_STEP:
            optimizer.step()
        scheduler.step()
        step += 1
        if model.group.num_workers == 1:
            time.sleep(0.2)
        elif step > 3:
            steps_left -= 1

    assert module.unused not in optimizer.state and scheduler.last_epoch == step
    assert all(state["step"] == step for state in optimizer.state.values())
    tensors = [*module.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
    values = step, optimizer.param_groups[0]["lr"], sorted(repr(t.tolist()) for t in tensors)
    os.write(1, f"digest {hashlib.sha256(repr(values).encode()).hexdigest()}\n".encode())


if __name__ == "__main__":
    train()
