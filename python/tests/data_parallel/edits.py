"""The optimiser's step goes by the gradients as the program has left them."""

import itertools
import warnings

import torch
from ranks import raises
from torch import nn
from torch.testing import assert_close
from torch_support import RANK, gradients, mlp

import gradsync
from data_parallel.by_hand import backward_alone
from data_parallel.support import loss_of, serial_step, sgd, weights, wrap


def case_the_first_step_shows_unclipped_gradients() -> None:
    model, twin = wrap(mlp(), clip_norm=0.01), mlp()
    optimizer = sgd(model)
    loss_of(model, 0).backward()
    backward_alone(twin, 0)
    assert_close(gradients(model), gradients(twin))
    optimizer.step()
    serial_step(twin, sgd(twin), [0], 0.01)
    assert_close(weights(model), weights(twin))


def case_gradients_that_the_program_assigns_are_clipped() -> None:
    """A is a step on assigned gradients, N on such after no_sync(), and B an ordinary one."""
    for fused, script in itertools.product((False, True), ("AA", "BBAA", "NBN")):
        model, twin = wrap(mlp(), clip_norm=0.5), mlp()
        optimizer, reference = sgd(model, fused=fused), sgd(twin)
        for number, letter in enumerate(script):
            model.zero_grad()
            twin.zero_grad()
            model.require_backward_grad_sync = letter != "N"
            if letter != "A":
                loss_of(model, number).backward()
            model.require_backward_grad_sync = True
            if letter != "B":
                backward_alone(twin, number)
                for parameter, grad in zip(model.parameters(), gradients(twin), strict=True):
                    parameter.grad = grad.clone()
            optimizer.step()
            serial_step(twin, reference, [number], 0.5)
        assert_close(weights(model), weights(twin))


def case_an_outer_optimiser_steps_on_averaged_changes() -> None:
    """They are no gradients, and so are not clipped."""
    model = wrap(mlp(), clip_norm=0.5)
    inner, outer = sgd(model), torch.optim.SGD(model.parameters(), 1)
    with model.no_sync():
        loss_of(model, 0).backward()
        inner.step()
    with raises("has not been exchanged", gradsync.Refused):
        outer.step()
    before = weights(model)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    outer.step()
    assert_close(weights(model), [each - 1 for each in before])


def case_a_step_that_the_program_makes_finite_is_applied() -> None:
    """Unless a rank has skipped it. The program repairs all steps but the fourth."""
    for fused, clip_norm in itertools.product((False, True), (0, 0.5)):
        model, twin = wrap(mlp(), measure_norm=True, clip_norm=clip_norm), mlp()
        optimizer, reference = sgd(model, fused=fused), sgd(twin)
        for number in range(5):
            model.zero_grad()
            twin.zero_grad()
            if number == 2 and RANK == 0:
                model.skip()
            spoilt = model.module[0].bias.sum() * (torch.nan if RANK else 0)
            (loss_of(model, number) + spoilt).backward()
            backward_alone(twin, number)
            twin[0].bias.grad.zero_()
            for grad in gradients(model) if number != 3 else ():
                grad.data.nan_to_num_(0)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                optimizer.step()
            assert number > 1 or not caught
            if clip_norm:
                nn.utils.clip_grad_norm_(twin.parameters(), clip_norm)
            if number not in (2, 3):
                reference.step()
            assert_close(weights(model), weights(twin))


def case_one_ranks_step_on_its_own_gradients_is_named() -> None:
    model = wrap(mlp())
    gradsync.Group().barrier()
    with raises("has not been exchanged" if RANK == 0 else "rank 0", gradsync.GroupFailed):
        loss_of(model.module if RANK == 0 else model, 0).backward()
        sgd(model).step()
    assert_close(weights(model), weights(mlp()), rtol=0, atol=0)
