"""What a steady step costs on gpusim."""

import gc
import sys
from collections import Counter
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from ranks import skip_if
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_support import DEVICE, RANK, batch, init_process_group

import gradsync
from gradsync.torch import DataParallel


def count_step(wrapper: Any, norm: type, fused: bool, scales: bool, **options: Any) -> Counter[str]:
    """The library polls as it waits, so its waits are counted by its calls."""
    read = sys.modules["gpusim_torch"].count
    gc.collect()  # closing an earlier wrapper waits
    layers = [layer for _ in range(40) for layer in (nn.Linear(8, 8), norm(8))]
    model = nn.Sequential(*layers).to(DEVICE)
    clips_itself = wrapper is not DistributedDataParallel
    clip_norm = 0 if clips_itself else options.pop("clip_norm")
    recovery = options.pop("recovery", None)
    model = wrapper(model, **options)
    if recovery is not None:
        model.recover(**recovery)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, fused=fused)
    scaler, inputs = torch.amp.GradScaler(init_scale=2, enabled=scales), batch(3, 8)
    names = "host_waits", "kernel_launches", "copies"
    for _ in range(3 if clips_itself else 12):  # DDP waits to time its first ten steps
        before = {name: read(name) for name in names}
        result, wait = gradsync.Reducer.result, gradsync.Group.wait
        with (
            mock.patch.object(gradsync.Reducer, "result", autospec=True, side_effect=result) as one,
            mock.patch.object(gradsync.Group, "wait", autospec=True, side_effect=wait) as other,
        ):
            optimizer.zero_grad()
            scaler.scale(model(inputs).sum()).backward()
            in_backward = one.call_count
            if clip_norm:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            scaler.step(optimizer)
            scaler.update()
    counts = Counter({name: read(name) - before[name] for name in names})
    counts["host_waits"] += one.call_count + other.call_count
    counts["waits_in_backward"] = in_backward
    torch.cuda.synchronize()
    return counts


def case_a_steady_step_waits_and_launches_little() -> None:
    skip_if("gpusim_torch" not in sys.modules, "only gpusim counts")
    init_process_group("nccl")
    for norm, fused, scales, clip_norms in (
        (nn.LayerNorm, True, False, (0, 1)),
        (nn.LayerNorm, True, True, (0, 1)),
        (nn.BatchNorm1d, True, False, (0,)),
        (nn.LayerNorm, False, False, (1,)),
    ):
        alone = count_step(lambda module: module, norm, fused, scales)
        for clip_norm in clip_norms:
            added, ddp = (
                count_step(wrapper, norm, fused, scales, clip_norm=clip_norm)
                for wrapper in (DataParallel, DistributedDataParallel)
            )
            added.subtract(alone)
            ddp.subtract(alone)
            work, ddps_work = (each["kernel_launches"] + each["copies"] for each in (added, ddp))
            if RANK == 0:
                print(
                    f"measured {norm.__name__}, {fused=}, {scales=}, {clip_norm=}: "
                    f"{added['host_waits']} waits and {work} launches and copies; "
                    f"DDP {ddp['host_waits']} and {ddps_work}"
                )
            assert added["host_waits"] == (0 if fused else 1) and not added["waits_in_backward"]
            assert work <= 16 < ddps_work
    dist.destroy_process_group()


def case_with_min_workers_the_one_wait_is_in_the_step() -> None:
    """Unless the program recovers, and expects its failures from backward."""
    skip_if("gpusim_torch" not in sys.modules, "only gpusim counts")
    alone = count_step(lambda module: module, nn.LayerNorm, True, False)
    for recovery, in_backward in ((None, 0), ({"catches_step": True}, 0), ({}, 1)):
        added = count_step(
            DataParallel, nn.LayerNorm, True, False, min_workers=1, recovery=recovery
        )
        added.subtract(alone)
        assert (added["host_waits"], added["waits_in_backward"]) == (1, in_backward)
