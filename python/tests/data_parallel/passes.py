"""Which backward passes are exchanged, and how ranks that differ are caught."""

from typing import Any

import torch
from ranks import raises
from torch import nn
from torch.testing import assert_close
from torch_support import (
    DEVICE,
    RANK,
    batch,
    gradients,
    mean_gradients,
    mlp,
)

import gradsync
from data_parallel.support import Custom, check_steps, loss_of, sgd, squares, weights, wrap


def case_a_rank_uses_no_parameter() -> None:
    for idle in (lambda x: x * 1, lambda x: x):
        model = wrap(Custom(lambda m, x, rank, idle=idle: idle(x) if rank else m.first(x)))
        check_steps(model, lambda m, rank: m(batch(3, 4, rank=rank).requires_grad_(), rank).sum())


def case_a_rank_steps_without_backward() -> None:
    model, twin = wrap(mlp()), mlp()
    optimizer, reference = sgd(model), sgd(twin)
    for number in range(3):
        optimizer.zero_grad()
        reference.zero_grad()
        loss = loss_of(model, number)
        if RANK == 0:
            loss.backward()
        optimizer.step()
        (loss_of(twin, number, 0) / 2).backward()
        reference.step()
    assert_close(weights(model), weights(twin))


def case_a_rank_that_sits_out_a_batch_is_caught() -> None:
    model = wrap(mlp())
    check_steps(model)
    squares(model, RANK)  # all ranks may do so
    check_steps(model)
    if RANK == 0:
        squares(model.eval(), RANK)
    check_steps(model.train())
    gradsync.Group().barrier()
    if RANK == 0:
        squares(model, RANK)
    with raises("the same forward and backward passes", gradsync.GroupFailed):
        squares(model, RANK).backward()


def case_ranks_may_unroll_to_different_lengths() -> None:
    def loss(model: Any, rank: int) -> torch.Tensor:
        state = batch(3, 4, rank=rank)
        for _ in range(2 + rank):
            state = model(state)
        return state.square().sum()

    check_steps(wrap(mlp()[:3]), loss)


def case_backward_inside_forward() -> None:
    model = wrap(Custom(lambda m, x: m.last(m.first(x)).square().sum().backward()))
    expected = mean_gradients(model.module, lambda m, r: squares(lambda x: m.last(m.first(x)), r))
    for _ in range(3):
        model.zero_grad()
        model(batch(3, 4))
        assert_close(gradients(model), expected)


def case_several_backward_passes_of_one_forward() -> None:
    """The output is hidden in an object, and a penalty reaches the parameters without it."""

    def parts(model: Any, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = batch(3, 4, rank=rank).requires_grad_()
        score = model(inputs).mean.sum()
        return score, torch.autograd.grad(score, inputs, create_graph=True)[0].square().sum()

    model = wrap(Custom(lambda m, x: torch.distributions.Normal(m.last(m.first(x).tanh()), 1)))
    expected = mean_gradients(model.module, lambda m, rank: sum(parts(m, rank)))
    for _ in range(3):
        model.zero_grad()
        for loss in parts(model, RANK):
            loss.backward(retain_graph=True)
        assert_close(gradients(model), expected)


def case_autograd_grad_is_no_exchange() -> None:
    model = wrap(mlp())
    check_steps(model)
    loss, before = squares(model, RANK), model.stats().exchanges
    if RANK == 0:
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    model.zero_grad()
    loss.backward(inputs=list(model.parameters()))
    assert_close(gradients(model), mean_gradients(mlp(), squares))
    assert model.stats().exchanges == before + 1


def case_the_attribute_of_no_sync() -> None:
    model = wrap(mlp())
    for number in range(3):
        model.require_backward_grad_sync = number == 2
        squares(model, RANK).backward()
    assert model.stats().exchanges == 1
    assert_close(gradients(model), mean_gradients(mlp(), lambda m, rank: 3 * squares(m, rank)))


def case_a_step_on_unexchanged_gradients_is_refused() -> None:
    model = wrap(mlp())
    optimizer = sgd(model)
    squares(model.module, RANK).backward()
    with raises("has not been exchanged", gradsync.Refused):
        optimizer.step()
    with model.no_sync():
        squares(model, RANK).backward()
    with raises("has not been exchanged", gradsync.Refused):
        optimizer.step()
    assert_close(weights(model), weights(mlp()), rtol=0, atol=0)
    check_steps(model)


def case_an_update_during_backward_is_refused() -> None:
    def by_hand(parameter: torch.Tensor) -> None:
        parameter.data.sub_(parameter.grad)

    for update in (by_hand, lambda parameter: torch.optim.SGD([parameter], 1).step()):
        model = wrap(mlp())
        gradsync.Group().barrier()
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        with raises("step the optimiser after backward"):
            squares(model, RANK).backward()
        assert_close(weights(model), weights(mlp()), rtol=0, atol=0)


def case_swapped_and_assigned_weights() -> None:
    model = wrap(mlp())
    check_steps(model)
    model.zero_grad()
    for parameter in model.parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach() * 2))
    check_steps(model)
    model.module.load_state_dict(mlp().state_dict(), assign=True)
    check_steps(model)


def case_a_second_wrapper_takes_over() -> None:
    module = mlp()
    first, second = wrap(module, op="sum"), wrap(module)
    for _ in range(2):
        check_steps(second)
        sgd(module).step()
        squares(first, RANK).backward()


def case_torch_func_with_a_buffer() -> None:
    module = Custom(lambda m, x: m.last(m.first(x * m.gain).tanh()))
    module.register_buffer("gain", torch.full((4,), 2.0, device=DEVICE))

    def loss(model: Any, rank: int) -> torch.Tensor:
        return torch.func.grad(lambda x: model(x).sum())(batch(3, 4, rank=rank)).square().sum()

    check_steps(wrap(module), loss)


def case_compiled_autograd() -> None:
    model, expected = wrap(mlp()), mean_gradients(mlp(), squares)
    for _ in range(2):
        model.zero_grad()
        loss = squares(model, RANK)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        assert_close(gradients(model), expected)
    torch._dynamo.reset()
