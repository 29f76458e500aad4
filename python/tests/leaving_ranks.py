"""One rank of four. Rank 3 exits on SIGTERM as it waits, and the next source dies as it sends."""

import os
import signal
import sys
import threading
import time
from unittest import mock

import torch
from torch_support import RANK, batch, mlp

import gradsync
from gradsync.torch import DataParallel


def die(*_: object) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def train() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    model = DataParallel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    step = model.recover(optimizer)
    if RANK == 0:
        mock.patch("gradsync.torch._holders.broadcast_bytes", die).start()
    while step < 3:
        if step == 1 and model.group.num_workers == 4:
            if RANK == 3:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
            else:
                time.sleep(1)
        try:
            optimizer.zero_grad()
            model(batch(3, 4, step=step)).sum().backward()
            while step == 1 and model.group.num_workers == 4:
                model.group.barrier()  # until rank 3 has left, however late its signal comes
        except gradsync.GroupFailed:
            step = model.recover(optimizer, step=step)
            continue
        optimizer.step()
        step += 1
    assert model.compare()
    (updates,) = {int(state["step"]) for state in optimizer.state.values()}
    os.write(1, f"finished on {model.group.num_workers} ranks with {updates} updates\n".encode())


if __name__ == "__main__":
    train()
