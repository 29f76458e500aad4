"""Times the stall of PyTorch's dcp.async_save, beside a take and a background save of the same
sharded state in host memory. docs/performance.md has the figures.

    gradsync run -n 2 -- python bench/async_save.py NEW_DIRECTORY MIB
"""

import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import gradsync

TENSORS, ROUNDS = 64, 3


def time_stall(group: gradsync.Group, start: Callable[[], Callable[[], Any]]) -> float:
    """`start` begins a save, and returns the function that waits for it."""
    times = []
    for _ in range(1 + ROUNDS):
        group.barrier()
        began = time.perf_counter()
        wait = start()
        stall = time.perf_counter() - began
        wait()
        times.append(group.all_reduce_scalars([stall], op="max")[0])
    return statistics.median(times[1:])


def main(directory: Path, mib: int) -> None:
    with gradsync.Group(memory="host") as group:
        if group.rank == 0:
            directory.mkdir()
        group.barrier()
        ranks, store = group.num_workers, f"file://{directory.resolve()}/store"
        dist.init_process_group("gloo", init_method=store, rank=group.rank, world_size=ranks)
        mesh, count = init_device_mesh("cpu", (ranks,)), (mib << 20) // 4 // TENSORS // ranks
        own = {f"tensor{index}": torch.rand(count) for index in range(TENSORS)}
        theirs = {name: DTensor.from_local(part, mesh, [Shard(0)]) for name, part in own.items()}
        ours = {name: gradsync.Shard(part, (count * ranks,)) for name, part in own.items()}

        def start_ours() -> Callable[[], Any]:
            group.snapshot_take(ours)
            group.snapshot_save(directory / "state.safetensors")
            return group.snapshot_wait

        def start_theirs() -> Callable[[], Any]:
            future: Any = dcp.async_save(theirs, checkpoint_id=directory / "dcp")
            return lambda: future.result()

        snapshot, pytorch = time_stall(group, start_ours), time_stall(group, start_theirs)
        dist.destroy_process_group()
        group.barrier()
        if group.rank == 0:
            print(f"take and save {snapshot:.3f} s, dcp.async_save {pytorch:.3f} s")
            print(f"ratio {snapshot / pytorch:.2f}")
            shutil.rmtree(directory)


if __name__ == "__main__":
    if len(sys.argv) != 3 or not sys.argv[2].isdigit():
        sys.exit(__doc__)
    main(Path(sys.argv[1]), int(sys.argv[2]))
