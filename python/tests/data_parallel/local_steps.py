"""Steps that make no exchange, and ranks whose passes and steps differ."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from ranks import raises
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_support import PEER_BACKEND, RANK, SIZE, gradients, init_process_group, mlp

import gradsync
from data_parallel.support import loss_of, serial_step, sgd, weights, wrap


def train_locally(model: Any, has_averager: bool) -> list[torch.Tensor]:
    optimizer: Any = sgd(model, fused=True)
    if has_averager:
        optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(2, warmup_steps=1))
    for number in range(5):
        optimizer.zero_grad()
        model.require_backward_grad_sync = number in (0, 3)
        loss_of(model, number).backward()
        if type(model) is DistributedDataParallel:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        model.require_backward_grad_sync |= has_averager
        optimizer.step()
    return weights(model)


def case_local_steps_are_ddps() -> None:
    init_process_group(PEER_BACKEND)
    for has_averager in (False, True):
        own = train_locally(wrap(mlp(), clip_norm=0.5), has_averager)
        assert_close(own, train_locally(DistributedDataParallel(mlp()), has_averager))
    dist.destroy_process_group()


def case_a_local_step_owes_nothing_to_the_last_exchange() -> None:
    model, twin = wrap(mlp()), mlp()
    optimizer = sgd(model, fused=True)
    model.skip()
    loss_of(model, 0).backward()
    optimizer.step()
    with model.no_sync():
        loss_of(model, 1).backward()
        optimizer.step()
        model.add_weight(2)
        loss_of(model, 2).backward()
        with raises("a local step makes no exchange", gradsync.Refused):
            optimizer.step()
    loss_of(twin, 1).backward()
    sgd(twin).step()
    assert_close(weights(model), weights(twin))


def case_an_inner_loop_steps_locally_and_is_taken_back() -> None:
    model, twin = wrap(mlp()), mlp()
    outer = sgd(model, fused=True)
    for number in range(2):
        before = copy.deepcopy(model.state_dict())
        with model.no_sync():
            run(model.module, sgd(model), "BSBS")
        loss_of(model, number).backward()
        model.load_state_dict(before)
        outer.step()
        outer.zero_grad()
        tasks = [copy.deepcopy(twin) for _ in range(SIZE)]
        for rank, task in enumerate(tasks):
            for each in (0, 0, number):
                sgd(task).step()
                task.zero_grad()
                loss_of(task, each, rank).backward()
        for parameter, *grads in zip(twin.parameters(), *map(gradients, tasks), strict=True):
            parameter.data.sub_(sum(grads) / SIZE, alpha=0.05)
    assert_close(weights(model), weights(twin))


def run(model: Any, optimizer: Any, script: str) -> None:
    """F is a forward pass, B one with its backward pass, and S a step."""
    for letter in script:
        if letter == "S":
            optimizer.step()
            optimizer.zero_grad()
        elif letter == "B":
            loss_of(model, 0).backward()
        else:
            loss_of(model, 9)


def case_one_rank_may_run_forward_before_its_step() -> None:
    model, twin = wrap(mlp()), mlp()
    run(model, sgd(model, fused=True), ("BFSBFFSBS", "BSBSBS")[RANK])
    for _ in range(3):
        serial_step(twin, sgd(twin), [0])
    assert_close(weights(model), weights(twin))


def case_exchanges_of_different_steps_are_never_paired() -> None:
    for scripts in (
        ("BSFS", "BSSB"),  # an idle rank's exchange meets that of the other's next step
        ("BSFSB", "BSBB"),
        ("BSBSB", "BSBB"),
        ("BSBFSB", "BSBB"),
    ):
        model = wrap(mlp())
        with raises("the same forward and backward passes", gradsync.GroupFailed):
            run(model, sgd(model, fused=True), scripts[RANK])
            with model._replica().steps.failing_together():
                assert not model.result


def case_a_rank_may_leave_out_the_step_that_it_skips() -> None:
    model, twin = wrap(mlp()), mlp()
    optimizer = sgd(model, fused=True)
    run(model, optimizer, "BS")
    if RANK == 0:
        model.skip()
    run(model, optimizer, ("B", "BSS")[RANK])
    optimizer.zero_grad()
    run(model, optimizer, "BS")
    for _ in range(2):
        serial_step(twin, sgd(twin), [0])
    assert_close(weights(model), weights(twin))
