"""Loops by hand beside a process group that recovers."""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from ranks import raises
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import gradsync
from gradsync.torch import DataParallel, restore, snapshot
from survival.jobs import IS_CUDA, Loss, Rank, digest, random_losses, run


def _network(rank: Rank) -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers = (
        torch.nn.Linear(4, 7),
        torch.nn.Dropout(0.3),
        torch.nn.Linear(7, 5),
        torch.nn.Linear(5, 1),
    )
    return torch.nn.Sequential(*layers).to(rank.device)


class _Cursor:
    """Its state differs between the ranks, in size too."""

    def __init__(self) -> None:
        self.seen: list[torch.Tensor] = []

    def state_dict(self) -> Any:
        return self.seen

    def load_state_dict(self, state: Any) -> None:
        self.seen = state


def _sharded(rank: Rank, shape: tuple[int, ...]) -> Any:
    if len(shape) > 1:  # FSDP lets the two groups' launches overlap
        os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    rank.start_backend()
    if not dist.is_initialized():
        dist.init_process_group("gradsync")
    seed = [int.from_bytes(os.urandom(4)) if rank.number == 0 else None]
    dist.broadcast_object_list(seed)
    rank.note("seed", *seed)
    names = ("copies", "shards")[-len(shape) :]
    mesh = init_device_mesh(rank.device.type, shape, mesh_dim_names=names)
    model, cursor = _network(rank), _Cursor()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    model[2].register_full_backward_hook(lambda *_: rank.passes("backward", step))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = model, optimizer, scheduler, cursor
    torch.manual_seed(rank.number)
    step = restore(*state)
    while step < 14:
        try:
            rank.passes("start", step)
            loss = model(torch.randn(3, 4, device=rank.device)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            cursor.seen += [torch.full([step + rank.number], rank.number)] * (
                step < rank.number + 2
            )
            rank.passes("update", step)
            step += 1
            snapshot(*state, step=step)
        except gradsync.GroupFailed:
            step = restore(*state)
    tensors = [*model.parameters(), *(t for s in optimizer.state.values() for t in s.values())]
    return digest([t.to_local() if isinstance(t, DTensor) else t for t in tensors + cursor.seen])


def _survives_sharded(shape: tuple[int, ...], losses: list[Loss]) -> None:
    train, ranks = functools.partial(_sharded, shape=shape), torch.Size(shape).numel()
    undisturbed, disturbed = run(train, ranks=ranks), run(train, losses, ranks=ranks)
    assert disturbed.results == undisturbed.results and len(set(disturbed.results)) > 1
    # Rank 0's replacement makes up another seed, but the others' get the job's.
    assert len(set(disturbed.events(1))) == 1 < len(disturbed.events(1))


def case_fsdp2_survives_with_the_same_bits() -> None:
    losses = [Loss(0, "start", 0), Loss(1, "backward", 2), Loss(0, "update", 4)]
    _survives_sharded((2,), losses + random_losses("start", [6], 2, 0.01))


def case_sub_groups_work_again() -> None:
    _survives_sharded((2, 2), [Loss(0, "backward", 1), Loss(1, "start", 4)])


def _replicated(rank: Rank) -> Any:
    dist.init_process_group("gradsync")
    norm = torch.nn.SyncBatchNorm(1) if IS_CUDA else torch.nn.BatchNorm1d(1)
    model = DataParallel(torch.nn.Sequential(_network(rank), norm).to(rank.device))
    optimizer, group = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), model.group
    step, sizes = model.recover(optimizer), []
    while step < 6 or (len(rank.losses) > 1 and sizes[-1:] != [rank.size]):
        try:
            rank.passes("start", step)
            optimizer.zero_grad()
            model(torch.randn(3, 4, device=rank.device))[0].sum().backward()
            total = torch.tensor(dist.get_rank() + 1, device=rank.device)
            dist.all_reduce(total)
            count = total.item()
            optimizer.step()
        except gradsync.GroupFailed:
            step = model.recover(optimizer, step=step)
            continue
        size = dist.get_world_size()
        assert count == size * (size + 1) // 2 and group.num_workers == size
        step, sizes = step + 1, [*sizes, size]
    return digest(model.parameters()), sizes[-1]


def case_the_default_group_shrinks_and_grows() -> None:
    shrunk = run(_replicated, [Loss(0, "start", 2)], ranks=3, min_ranks=2, replaces=False)
    assert len(shrunk.results) == 2 and {size for _, size in shrunk.results} == {2}
    grown = run(_replicated, [Loss(0, "start", 2), Loss(2, "start", 4)], ranks=3, min_ranks=1)
    assert len(grown.results) == 3 and len(set(shrunk.results)) == len(set(grown.results)) == 1


def case_what_cannot_be_overcome_is_raised() -> None:
    def mismatches(rank: Rank) -> None:
        dist.init_process_group("gradsync")
        with raises('must have the backend "gradsync"', RuntimeError):
            dist.new_group(backend="gloo")
        model = _network(rank)
        restore(model)
        with raises("holds .'Sequential'., but restore.. was given .'_Cursor'."):
            restore(_Cursor())
        with raises("all_reduce", gradsync.GroupFailed):
            dist.all_reduce(torch.zeros(1 + rank.number))
        with raises("all_reduce", gradsync.GroupFailed):
            restore(model)

    def is_not_replaced(rank: Rank) -> None:
        os.environ["GRADSYNC_TIMEOUT"] = "1"
        _sharded(rank, (2,))

    run(mismatches, min_ranks=1)
    outcome = run(is_not_replaced, [Loss(1, "start", 1)], min_ranks=1, replaces=False, fails=True)
    assert "waiting for 1 lost rank(s) to be replaced" in outcome.errors[0]


def case_a_shard_that_is_lost_with_its_copy_comes_from_a_checkpoint() -> None:
    def train(rank: Rank) -> Any:
        dist.init_process_group("gradsync")
        model, loaded = _network(rank), False
        while True:
            try:
                try:
                    restore(model)
                except gradsync.Refused:
                    loaded = True
                    snapshot(model, step=1)
                rank.passes("start", 0)
                dist.all_reduce(total := torch.ones(1, device=rank.device))
                return loaded, total.item()
            except gradsync.GroupFailed:
                continue

    assert (
        run(train, [Loss(0, "start", 0), Loss(1, "start", 0)], ranks=3).results == [(True, 3)] * 3
    )


def case_replacements_of_all_ranks_do_not_start_again() -> None:
    def train(rank: Rank) -> None:
        os.environ["GRADSYNC_REPLACEMENT"] = "1"
        dist.init_process_group("gradsync")
        model = _network(rank)
        with raises("checkpoint", gradsync.Refused):
            restore(model)
        snapshot(model, step=7)
        assert restore(model) == 7

    run(train, min_ranks=2)
