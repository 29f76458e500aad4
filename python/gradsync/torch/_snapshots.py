"""Snapshots of anything with a state_dict. Each rank gets back its own, sharded or not."""

from __future__ import annotations

import functools
import operator
import pickle
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync import Group, Refused, Shard
from gradsync.torch import _internals, _options
from gradsync.torch._broadcasts import bytes_of
from gradsync.torch._data_parallel import DataParallel, replica_of
from gradsync.torch._holders import Outline, Staged, WholeModule, meshes_in
from gradsync.torch._job import ALL_LOST, Job
from gradsync.torch._job_replica import JobReplica
from gradsync.torch._optimizers import parameters_of
from gradsync.torch._own_state import Generators
from gradsync.torch._tensors import current_stream
from gradsync.torch._work import confirm_results

_HEADER = struct.Struct("qq")  # the step, and the size of each rank's outline
_LEAST_OUTLINE = 1 << 16
_own_groups: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


def _place() -> tuple[Group, torch.device]:
    if job := Job.current:
        return job.group, job.device
    if (process_group := _options.default_process_group()) is None:
        raise Refused("snapshots need a process group; call init_process_group first", "ORDER")
    if process_group not in _own_groups:
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        _own_groups[process_group] = _options.join_group(process_group, device, None, None)
    group = _own_groups[process_group]
    return group, torch.device("cpu") if group.device < 0 else torch.device("cuda", group.device)


def _holders(state: Sequence[Any], device: torch.device) -> list[Any]:
    for each in state:
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise Refused(f"a {type(each).__name__} has no state_dict and load_state_dict")
    whole = (WholeModule(s, is_own=True) if isinstance(s, torch.nn.Module) else s for s in state)
    return [*whole, Generators(device)]


def _kinds(state: Sequence[Any]) -> list[str]:
    return [type(each).__name__ for each in state]


def _shards(group: Group, runs: dict[str, Any]) -> dict[str, Shard]:
    """The library cuts a sharded tensor into equal runs, so each rank gets its own back."""
    return {
        name: Shard(run, [len(run) * group.num_workers]) for name, run in runs.items() if len(run)
    }


def _padded(flat: torch.Tensor, size: int) -> torch.Tensor:
    return flat if len(flat) == size else torch.cat([flat, flat.new_zeros(size - len(flat))])


def snapshot(*state: Any, step: int) -> None:
    """Collective. Copies `state` and the global random generators to the ranks' host memory.

    `state` is modules, optimisers and anything else with a state_dict, sharded or not. restore()
    then returns `step`. On a GPU the copies follow the work on the current stream.
    """
    step, (group, device) = operator.index(step), _place()
    if job := Job.current:
        if job.is_newcomer:
            raise Refused("this process replaces a lost rank; call restore() first", "ORDER")
        if step > 0:
            group.mark_restored()  # the step comes from the program's own checkpoint
    confirm_results()
    _take(group, device, state, step)
    if job:
        job.begin()


def _take(group: Group, device: torch.device, state: Sequence[Any], step: int) -> None:
    outlines = [Outline(holder) for holder in _holders(state, device)]
    flats = [bytes_of(tensor) for outline in outlines for tensor in outline.tensors]
    contents = [(outline.pickled, outline.forms()) for outline in outlines]
    described = pickle.dumps((_kinds(state), contents))
    count, length = map(int, group.all_reduce_scalars([len(flats), len(described)], "max"))
    flats += [torch.empty(0, dtype=torch.uint8)] * (count - len(flats))
    sizes = [int(size) for size in group.all_reduce_scalars(map(len, flats), "max")]
    # A change of size makes the library allocate, so the outline has room to grow.
    room = max(_LEAST_OUTLINE, 1 << length.bit_length())
    runs: dict[str, Any] = {str(i): _padded(flat, sizes[i]) for i, flat in enumerate(flats)}
    runs["outline"] = bytearray(described.ljust(room) + struct.pack(f"{count}q", *sizes))
    header = bytearray(_HEADER.pack(step, len(runs["outline"])))
    group.snapshot_take({"header": header, **_shards(group, runs)}, stream=current_stream(device))


def restore(*state: Any) -> int:
    """Collective. Takes every rank back to the latest whole snapshot, and returns its step.

    If the default process group has failed, this first waits until the lost ranks are replaced.
    Without a snapshot it takes one of `state` as it is, and returns 0. So call it once before
    training, and again after a gradsync.GroupFailed. A failure that cannot be overcome is raised.
    """
    group, device = _place()
    holders = _holders(state, device)
    if (job := Job.current) is None:
        return _restore(group, device, state, holders)
    resume = functools.partial(_restore, group, device, state, holders)
    try:
        step = job.recover(resume, needs_every_seat=True)
    except Refused:
        job.begin()  # the process groups work, so the program can load a checkpoint
        raise
    job.begin()
    return step


def _restore(group: Group, device: torch.device, state: Sequence[Any], holders: list[Any]) -> int:
    for module in (each for each in state if isinstance(each, torch.nn.Module)):
        replica = replica_of(module) if isinstance(module, DataParallel) else None
        if isinstance(replica, JobReplica):
            replica.connect()
        _internals.reset_sharded_modules(module)
        module.zero_grad()
    header, stream = bytearray(_HEADER.size), current_stream(device)
    if not group.snapshot_restore({"header": header}, stream=stream):
        if Job.current and Job.current.has_begun:
            Job.current.end(ALL_LOST)
        _take(group, device, state, 0)
        group.snapshot_wait()
        return 0
    step, length = _HEADER.unpack(header)
    outline = bytearray(length)
    group.snapshot_restore(_shards(group, {"outline": outline}), stream=stream)
    kinds, contents = pickle.loads(outline)
    if kinds != _kinds(state):
        raise Refused(f"the snapshot holds {kinds}, but restore() was given {_kinds(state)}")
    forms = [form for _, each in contents for form in each]
    (count,) = map(int, group.all_reduce_scalars([len(forms)], "max"))
    sizes = struct.unpack_from(f"{count}q", outline, length - 8 * count)
    runs = [torch.empty(size, dtype=torch.uint8) for size in sizes]
    group.snapshot_restore(_shards(group, {str(i): r for i, r in enumerate(runs)}), stream=stream)
    tensors = (
        (run[: shape.numel() * dtype.itemsize].view(dtype).view(shape), is_cuda)
        if shape.numel()
        else (torch.empty(shape, dtype=dtype), is_cuda)
        for run, (dtype, shape, is_cuda) in zip(runs, forms, strict=False)
    )
    present = [parameters_of(s) if isinstance(s, Optimizer) else s.state_dict() for s in state]
    for holder, (pickled, own) in zip(holders, contents, strict=True):
        Staged(pickled, [next(tensors) for _ in own], meshes_in(present)).load_into(holder, device)
    return int(step)
