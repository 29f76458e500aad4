"""gradsync's Accelerator in a process that no launcher has started."""

import copy
import sys

import torch
from ranks import DEVICE_TYPE

import gradsync.torch

if __name__ == "__main__":
    assert "accelerate" not in sys.modules
    from gradsync.accelerate import Accelerator

    accelerator = Accelerator(cpu=DEVICE_TYPE == "cpu")
    module = torch.nn.Linear(4, 2)
    model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), 0.5))
    assert isinstance(model, gradsync.torch.DataParallel) and model.in_features == 4
    assert accelerator.unwrap_model(model) is module and not torch.distributed.is_initialized()
    before = copy.deepcopy(module)
    for skips in True, False:
        optimizer.zero_grad()
        if skips:
            model.skip()
        accelerator.backward(model(torch.ones(4, device=accelerator.device)).sum())
        optimizer.step()
    torch.testing.assert_close(module.weight, before.weight - 0.5)
