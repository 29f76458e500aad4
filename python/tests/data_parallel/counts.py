"""What a steady step costs on gpusim."""

import gc
import sys
from collections import Counter
from typing import Any
from unittest import mock

import torch
from ranks import skip_if
from torch import nn
from torch_support import DEVICE, RANK, batch

import gradsync
from gradsync.torch import DataParallel


def count_step(wrapper: Any, norm: type, fused: bool, scales: bool, **options: Any) -> Counter[str]:
    """The library polls as it waits, so its waits are counted by its calls."""
    read = sys.modules["gpusim_torch"].count
    gc.collect()  # closing an earlier wrapper waits
    layers = [layer for _ in range(40) for layer in (nn.Linear(8, 8), norm(8))]
    model = wrapper(nn.Sequential(*layers).to(DEVICE), **options)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, fused=fused)
    scaler, inputs = torch.amp.GradScaler(init_scale=2, enabled=scales), batch(3, 8)
    names = "host_waits", "kernel_launches", "copies"
    for _ in range(3):
        before = {name: read(name) for name in names}
        result, wait = gradsync.Reducer.result, gradsync.Group.wait
        with (
            mock.patch.object(gradsync.Reducer, "result", autospec=True, side_effect=result) as one,
            mock.patch.object(gradsync.Group, "wait", autospec=True, side_effect=wait) as other,
        ):
            optimizer.zero_grad()
            scaler.scale(model(inputs).sum()).backward()
            in_backward = one.call_count
            scaler.step(optimizer)
            scaler.update()
    counts = Counter({name: read(name) - before[name] for name in names})
    counts["host_waits"] += one.call_count + other.call_count
    counts["waits_in_backward"] = in_backward
    torch.cuda.synchronize()
    return counts


def case_a_steady_step_waits_and_launches_little() -> None:
    skip_if("gpusim_torch" not in sys.modules, "only gpusim counts")
    for norm, fused, scales, clip_norms in (
        (nn.LayerNorm, True, False, (0, 1)),
        (nn.LayerNorm, True, True, (0, 1)),
        (nn.BatchNorm1d, True, False, (0,)),
        (nn.LayerNorm, False, False, (1,)),
    ):
        alone = count_step(lambda module: module, norm, fused, scales)
        for clip_norm in clip_norms:
            added = count_step(DataParallel, norm, fused, scales, clip_norm=clip_norm)
            added.subtract(alone)
            if RANK == 0:
                print(f"measured {norm.__name__}, {fused=}, {scales=}, {clip_norm=}: {dict(added)}")
            assert added["host_waits"] == (0 if fused else 1) and not added["waits_in_backward"]
            assert added["kernel_launches"] + added["copies"] <= 16
