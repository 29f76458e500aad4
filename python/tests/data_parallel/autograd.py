"""When gradients leave, under checkpoints and other uses of autograd."""

from typing import Any

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_support import (
    DEVICE,
    RANK,
    batch,
    gradients,
    mean_gradients,
    mlp,
)

import gradsync
from data_parallel.support import Custom, Loss, check_steps, having_cores, squares, wrap
from gradsync.torch import DataParallel


def leaves_during_backward(model: DataParallel) -> bool:
    check_steps(model)
    inputs = batch(3, 4).requires_grad_()
    reducer, refused = model._replica().steps.gradients.reducer, []

    def probe(_: object) -> None:
        try:
            reducer.set_exchange(True)
        except gradsync.Refused as error:  # the step has reported a tensor
            refused.append(error.status)

    inputs.register_hook(probe)
    model(inputs).sum().backward()
    assert refused in ([], ["ORDER"])
    return bool(refused)


def case_gradients_leave_during_backward() -> None:
    assert leaves_during_backward(wrap(mlp()))


def case_the_exchange_shows_in_the_profiler() -> None:
    with having_cores(64):
        model = wrap(mlp())
    check_steps(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(batch(3, 4)).sum().backward()
    names = [event.name for event in profile.events()]
    assert names.count("gradsync:exchange") == 1
    assert "gradsync:send_bucket" in names


def case_cpu_gradients_wait_if_no_core_is_spare() -> None:
    with having_cores(2):
        model = wrap(mlp())
    assert leaves_during_backward(model) == (DEVICE.type == "cuda")


def case_ranks_may_differ_in_spare_cores() -> None:
    with having_cores(2 + RANK):
        check_steps(wrap(mlp()))


def case_activation_checkpointing() -> None:
    def loss(model: Any, rank: int) -> torch.Tensor:
        output = model(batch(3, 4, rank=rank).requires_grad_())
        return getattr(output, "hidden", output).square().sum()

    for reentrant in (False, True):

        def shared(m: Any, x: torch.Tensor, reentrant: bool = reentrant) -> torch.Tensor:
            for layer in (m.first, m.second, m.second):
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return checkpoint(m.last, m.first(x), use_reentrant=reentrant)

        check_steps(wrap(Custom(shared)), loss)
        # No hook can be put on an output that is hidden in an object.
        check_steps(wrap(Custom(lambda m, x: type("Box", (), {"hidden": shared(m, x)}))), loss)


def case_a_checkpoint_around_the_wrapper() -> None:
    def loss(model: Any, rank: int) -> torch.Tensor:
        return checkpoint(model, batch(3, 4, rank=rank).requires_grad_(), use_reentrant=True).sum()

    module = mlp()
    module[0].requires_grad_(False)
    model = wrap(module)
    module[0].requires_grad_(True)
    check_steps(model, loss)


def case_checkpointing_that_starts_late() -> None:
    def forward(m: Any, x: torch.Tensor, late: bool) -> torch.Tensor:
        x = checkpoint(m.first, x, use_reentrant=True) if late else x
        return m.first(m.second(x))

    def loss(late: bool) -> Loss:
        return lambda m, rank: m(batch(3, 4, rank=rank).requires_grad_(), late).sum()

    model = wrap(Custom(forward))
    check_steps(model, loss(False))
    check_steps(model, loss(True))


def case_other_uses_of_autograd() -> None:
    def penalty(model: Any, rank: int) -> torch.Tensor:
        inputs = batch(3, 4, rank=rank).requires_grad_()
        output = model(inputs).sum()
        return output + torch.autograd.grad(output, inputs, create_graph=True)[0].square().sum()

    model = wrap(mlp())
    check_steps(model, penalty)
    check_steps(model, lambda m, rank: m(batch(3, 4, rank=rank)).mul_(2).sum())
    expected = mean_gradients(model.module, lambda m, rank: 2 * squares(m, rank))
    model.zero_grad()
    for loss in [squares(model, RANK), squares(model, RANK)]:
        loss.backward()
    assert_close(gradients(model), expected)
    torch.optim.SGD(model.parameters(), 0).step()
    if RANK == 0:
        squares(model.module, 0).backward()  # as in DDP, this is no step
    check_steps(model)


def case_two_models_in_one_backward() -> None:
    first, second = wrap(mlp()[:2]), wrap(mlp()[2:])
    for _ in range(3):
        both = nn.Sequential(first, second)
        both.zero_grad()
        squares(both, RANK).backward()
        assert_close(gradients(both), mean_gradients(mlp(), squares))


def case_compiled() -> None:
    model = wrap(mlp())
    compiled = torch.compile(model, backend="aot_eager")
    check_steps(model, lambda m, rank: squares(compiled if m is model else m, rank))
