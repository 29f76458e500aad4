"""What reaches the weights: clipping, loss scales, and steps that are skipped."""

import itertools
import threading
import warnings
from typing import Any
from unittest import mock

import torch
from ranks import raises
from torch import nn
from torch.testing import assert_close
from torch_support import DEVICE, RANK, gradients, mean_gradients, mlp

import gradsync
from data_parallel.by_hand import backward_alone
from data_parallel.support import loss_of, serial_step, sgd, squares, weights, wrap


def case_accumulation_without_no_sync_counts_once() -> None:
    for options, divisor in (({"clip_norm": 0.5}, 2), ({"op": "sum"}, 1), ({}, 3 * (100 + 200))):
        model, twin = wrap(mlp(), **options), mlp()
        optimizer, reference = sgd(model), sgd(twin)
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            for number in range(3):
                if not options:
                    model.add_weight(100 + 100 * RANK)
                loss_of(model, number).backward()
            optimizer.step()
            serial_step(twin, reference, range(3), 0.5 * ("clip_norm" in options), divisor)
        assert_close(weights(model), weights(twin))


def case_an_update_by_hand_is_clipped_and_weighted() -> None:
    model = wrap(mlp(), clip_norm=0.01)
    expected = mean_gradients(mlp(), lambda m, rank: 2 * squares(m, rank))
    norm = nn.utils.get_total_norm(expected)
    for _ in range(2):
        for _ in range(2):
            model.add_weight(4)
            squares(model, RANK).backward()
        assert_close(gradients(model), [grad * 0.01 / norm for grad in expected])
        assert_close(model.result.norm, norm.item() / 8, rtol=1e-5, atol=0)
        for grad in gradients(model):
            grad.data.zero_()


def case_clipping_comes_after_the_programs_own_scaling() -> None:
    for fused in (False, True):
        model, twin = wrap(mlp(), clip_norm=0.5), mlp()
        optimizer, reference = sgd(model, fused=fused), sgd(twin)
        for number in range(2):
            optimizer.zero_grad()
            (1024 * loss_of(model, number)).backward()
            for parameter in model.parameters():
                grad = parameter.grad
                parameter.grad = grad.div_(1024) if fused else grad / 1024
            optimizer.step()
            serial_step(twin, reference, [number], 0.5)
        assert_close(weights(model), weights(twin))


def case_clipping_finds_a_scaler_that_was_not_passed() -> None:
    """Two optimisers share the module, and the first step overflows."""
    for fused, unscales in itertools.product((False, True), repeat=2):
        model, twin = wrap(mlp(), clip_norm=0.5), mlp()
        scaler, reference = torch.amp.GradScaler(DEVICE.type), sgd(twin)
        optimizers = sgd(model.module[:2], fused=fused), sgd(model.module[2:], fused=fused)
        for number in range(4):
            model.zero_grad()
            overflows = number == 0 and RANK == 1
            scaler.scale(loss_of(model, number) * (1e38 if overflows else 1)).backward()
            for optimizer in optimizers:
                if unscales:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
            scaler.update()
            if number > 0:
                serial_step(twin, reference, [number], 0.5)
        assert_close(weights(model), weights(twin))
        assert scaler.get_scale() == 2**15


def case_an_overflow_stops_only_its_own_optimiser() -> None:
    """Clipping zeroes the other's gradients, or spreads a NaN to them. A layer may have none."""
    for fused, clip_norm, bad, count in itertools.product(
        (False, True), (0, 0.5), (torch.inf, torch.nan), (1, 2)
    ):
        model, twin = wrap(mlp(), measure_norm=True, clip_norm=clip_norm), mlp()
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1, backoff_factor=1 - 1e-9)
        optimizers, references = (
            [sgd(part, fused=fused, weight_decay=0.5) for part in (m[2:], m[:2])[:count]]
            for m in (model.module, twin)
        )
        for number, overflows in enumerate((True, False, True)):
            for module in (model, twin):
                module.zero_grad()
            spoilt = model.module[0].bias.sum() * (bad if overflows and RANK else 0)
            scaler.scale(loss_of(model, number) + spoilt).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            backward_alone(twin, number)
            twin[0].bias.grad += bad if overflows else 0
            if clip_norm:
                nn.utils.clip_grad_norm_(twin.parameters(), clip_norm)
            if twin[2].bias.grad.isfinite().all():
                for reference in references[: 1 if overflows else 2]:
                    reference.step()
        assert_close(weights(model), weights(twin))


def case_the_norm_outlasts_a_change_of_the_loss_scale() -> None:
    model, scaler = wrap(mlp(), clip_norm=0.5), torch.amp.GradScaler(DEVICE.type, growth_interval=1)
    optimizer = torch.optim.SGD(model.parameters(), 0, fused=True)
    norm = nn.utils.get_total_norm(mean_gradients(mlp(), squares)).item()
    for finish in (scaler.step, scaler.step, scaler.unscale_):
        optimizer.zero_grad()
        scaler.scale(squares(model, RANK)).backward()
        finish(optimizer)
        scaler.update()
        assert_close(model.result.norm, norm, rtol=1e-5, atol=0)


def case_an_overflow_leaves_fused_sgd_no_momentum() -> None:
    """PyTorch would leave it uninitialised, and so different on each rank."""
    model, scaler = wrap(mlp()), torch.amp.GradScaler(DEVICE.type)
    optimizer = sgd(model, fused=True, momentum=0.5)
    scaler.scale(squares(model, RANK) * 1e38).backward()
    scaler.step(optimizer)
    assert not optimizer.state


def case_a_skip_keeps_the_loss_scale() -> None:
    for fused in (False, True):
        scaler = torch.amp.GradScaler(DEVICE.type)
        model, twin = wrap(mlp(), grad_scaler=scaler), mlp()
        optimizer, reference = sgd(model, fused=fused, momentum=0.5), sgd(twin, momentum=0.5)
        for number in range(4):
            is_bad = number % 2 == 0
            if is_bad and RANK == 1:
                model.skip()
            optimizer.zero_grad()
            scaler.scale(loss_of(model, number) * (torch.nan if is_bad and RANK else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            if not is_bad:
                serial_step(twin, reference, [number])
        assert_close(weights(model), weights(twin))
        assert scaler.get_scale() == 2**16
    with raises("cannot be combined with sync_every", gradsync.Refused):
        wrap(mlp(), grad_scaler=scaler, sync_every=2)


def case_a_bad_micro_batch_skips_the_whole_step() -> None:
    model = wrap(mlp(), measure_norm=True)
    with warnings.catch_warnings(record=True):
        for number in range(3):
            (loss_of(model, number) * (torch.nan if number == RANK == 1 else 1)).backward()
    sgd(model).step()
    assert_close(weights(model), weights(mlp()), rtol=0, atol=0)


def case_a_dropped_first_batch_costs_no_other() -> None:
    model, twin = wrap(mlp()), mlp()
    optimizer = sgd(model)
    model.skip()
    loss_of(model, 0).backward()
    optimizer.zero_grad()
    loss_of(model, 1).backward()
    optimizer.step()
    serial_step(twin, sgd(twin), [1])
    assert_close(weights(model), weights(twin))


def case_steps_that_are_never_finite_are_an_error() -> None:
    for fused in (False, True):
        model = wrap(mlp(), clip_norm=1)
        optimizer = sgd(model, fused=fused)
        limit = mock.patch("gradsync.torch._guards.MAX_NON_FINITE_STEPS", 4)
        with limit, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with raises("not finite in each of the last 4 steps", gradsync.GroupFailed):
                for _ in range(20):
                    optimizer.zero_grad()
                    with model.no_sync():
                        (squares(model, RANK) * torch.nan).backward()
                    squares(model, RANK).backward()
                    optimizer.step()
                    weights(model)[0].cpu()
        assert ["not finite" in str(each.message) for each in caught] == [True]
        assert_close(weights(model), weights(mlp()), rtol=0, atol=0)


def case_views_of_one_buffer_outlast_a_skipped_step() -> None:
    model = wrap(mlp())
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat, optimizer = torch.zeros(sum(sizes), device=DEVICE), torch.optim.SGD(model.parameters(), 0)
    for parameter, view in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = view.view_as(parameter)
    for number in range(4):
        flat.zero_()
        if number % 2 == 0:
            model.skip()
        squares(model, RANK).backward()
        optimizer.step()
        expected = torch.cat([grad.flatten() for grad in mean_gradients(mlp(), squares)])
        assert_close(flat, expected * (number % 2))


def case_a_failed_step_never_reaches_the_weights() -> None:
    model = wrap(mlp())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        squares(model, RANK).backward()
        optimizer.step()

    step()
    step()
    before = weights(model)
    assert model.result.apply
    with gradsync.Group() as other:
        other.barrier()
        if RANK == 1:
            threading.Timer(0.3, model.group.abort, ["enough"]).start()
        else:
            with raises("enough", gradsync.GroupFailed):
                step()
                assert not model.result
        other.barrier()
    assert_close(weights(model), before, rtol=0, atol=0)


def case_validation_on_one_rank_is_no_step() -> None:
    model, twin = wrap(mlp()), mlp()
    optimizer, reference = sgd(model), sgd(twin)
    for number in range(3):
        optimizer.zero_grad()
        loss_of(model, number).backward()
        optimizer.step()
        if RANK == 0:
            loss_of(model.eval(), 9)
            model.train()
        optimizer.zero_grad()
        optimizer.step()  # as for a batch that is empty on all ranks
        serial_step(twin, reference, [number])
    assert_close(weights(model), weights(twin))


def case_optimisers_at_different_rates() -> None:
    def train(weight: float | None, **options: Any) -> list[float]:
        module = nn.Linear(1, 1, device=DEVICE)
        for parameter in module.parameters():
            nn.init.zeros_(parameter)
        model = wrap(module, **options)
        fast, slow = (torch.optim.SGD([parameter], 1) for parameter in module.parameters())
        for _ in range(2):
            if weight:
                model.add_weight(weight)
            model(torch.ones(1, device=DEVICE)).sum().backward()
            fast.step()
            fast.zero_grad()
        model.group.barrier()
        slow.step()
        return [parameter.item() for parameter in module.parameters()]

    assert train(None) == [-2, -2]
    assert train(None, op="sum") == [-4, -4]
    with raises("bias has accumulated across another optimiser's step"):
        train(100)
