"""While the update may be by hand: edits of clipped gradients, scalers and bad micro-batches."""

import contextlib
import copy
import io
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from ranks import raises
from torch import nn
from torch.testing import assert_close
from torch_support import DEVICE, RANK, SIZE, gradients, mlp

import gradsync
from data_parallel.support import loss_of, serial_step, sgd, weights, wrap


def update_by_hand(parameters: Any) -> None:
    with torch.no_grad():
        for parameter in parameters:
            if parameter.grad is not None:
                parameter -= 0.05 * parameter.grad
                parameter.grad.zero_()


def backward_alone(twin: nn.Module, number: int) -> None:
    for rank in range(SIZE):
        (loss_of(twin, number, rank) / SIZE).backward()


def each(edit: Callable[[Any], object]) -> Callable[[nn.Module], object]:
    return lambda module: [edit(parameter) for parameter in module.parameters()]


EDITS = [
    lambda module: nn.utils.clip_grad_value_(module.parameters(), 0.3, foreach=True),
    lambda module: nn.utils.clip_grad_norm_(module.parameters(), 0.25).item(),
    each(lambda p: p.grad.add_(p.detach(), alpha=2)),
    each(lambda p: setattr(p, "grad", p.grad.tanh() + 1)),
    each(lambda p: p.grad.data.mul_(0.01)),
    each(lambda p: setattr(p.grad, "data", p.grad.data / 4)),
    each(lambda p: (copy.deepcopy(p.grad), torch.save(p.grad, io.BytesIO()))),
    each(lambda p: p.grad[:1].fill_(3)),
    each(lambda p: p.grad.add_(torch.randn_like(p.grad, device="cpu").to(DEVICE))),
    lambda module: setattr(next(module.parameters()), "grad", None),
]


def case_an_edit_comes_before_clipping() -> None:
    """The optimiser has all of the parameters, or only some."""
    for edit, count in itertools.product(EDITS, (6, 2)):
        model, twin = wrap(mlp(), clip_norm=0.5), mlp()
        optimizer, reference = (
            torch.optim.SGD([*m.parameters()][:count], 0.1) for m in (model, twin)
        )
        for number in range(2):
            for module in (model, twin):
                module.zero_grad()
                if module is model:
                    loss_of(model, number).backward()
                else:
                    backward_alone(twin, number)
                torch.manual_seed(number)
                edit(module)
            nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            optimizer.step()
            reference.step()
            assert {type(grad) for grad in gradients(model)} <= {torch.Tensor, type(None)}
        assert_close(weights(model), weights(twin))


def case_an_edit_between_micro_batches_or_unscaled_optimisers() -> None:
    model, twin = wrap(mlp(), clip_norm=0.5), mlp()
    optimizer, reference = sgd(model), sgd(twin)
    for number in range(2):
        loss_of(model, number).backward()
        backward_alone(twin, number)
        for parameter in (*model.parameters(), *twin.parameters()):
            parameter.grad.data.clamp_(-0.3, 0.3)
    nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
    optimizer.step()
    reference.step()
    assert_close(weights(model), weights(twin))

    model, twin, scaler = wrap(mlp(), clip_norm=0.5), mlp(), torch.amp.GradScaler(DEVICE.type)
    optimizers, reference = (sgd(model.module[:2], fused=True), sgd(model.module[2:])), sgd(twin)
    for number in range(2):
        model.zero_grad()
        twin.zero_grad()
        scaler.scale(loss_of(model, number)).backward()
        backward_alone(twin, number)
        scaler.unscale_(optimizers[1])
        for module in (model.module, twin):
            nn.utils.clip_grad_value_(module[2:].parameters(), 0.1)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        reference.step()
    assert_close(weights(model), weights(twin))


def case_an_edit_that_cannot_be_followed_is_refused() -> None:
    def by_a_number(parameter: Any) -> None:
        parameter.grad.div_(parameter.grad.norm().item())

    def through_memory(parameter: Any) -> None:
        torch.from_dlpack(parameter.grad).clamp_(-0.01, 0.01)

    for edit, has_optimizer in ((by_a_number, True), (through_memory, True), (EDITS[0], False)):
        model = wrap(mlp(), clip_norm=0.5)
        optimizer = sgd(model.module[:2]) if has_optimizer else None
        loss_of(model, 0).backward()
        (each(edit) if has_optimizer else edit)(model)
        gradsync.Group().barrier()
        with raises("edited in a way that cannot be undone"):
            (optimizer or sgd(model)).step()
        assert_close(weights(model), weights(mlp()), rtol=0, atol=0)


def case_an_update_by_hand_is_clipped_beside_an_optimiser() -> None:
    """The optimiser has the other parameters."""
    model, twin = wrap(mlp(), clip_norm=0.5), mlp()
    optimizer, reference = sgd(model.module[2:]), sgd(twin)
    for number in range(3):
        optimizer.zero_grad()
        loss_of(model, number).backward()
        update_by_hand(model.module[:2].parameters())
        optimizer.step()
        serial_step(twin, reference, [number], 0.5)
    assert_close(weights(model), weights(twin))


UPDATES = [
    each(lambda p: p.sub_(0.05 * p.grad)),
    each(lambda p: p.data.add_(p.grad.data, alpha=-0.05)),
    each(lambda p: setattr(p, "data", p.data - p.grad / 20)),
    lambda m: torch._foreach_add_([*m.parameters()], torch._foreach_mul(gradients(m), -0.05)),
]


def update_with_momentum(module: nn.Module) -> None:
    for parameter in module.parameters():
        velocity = vars(parameter).setdefault("velocity", torch.zeros_like(parameter))
        parameter.data.sub_(velocity.mul_(0.5).add_(parameter.grad), alpha=0.05)


def case_an_update_by_hand_in_place_of_an_optimisers_is_clipped() -> None:
    """S is the optimiser's step, H an update by hand, and M one with momentum."""
    for update, script in itertools.product(UPDATES, ("HHM", "SSHMMSH")):
        model, twin = wrap(mlp(), clip_norm=0.5), mlp()
        optimizers = sgd(model, fused=True), sgd(twin)
        for number, letter in enumerate(script):
            loss_of(model, number).backward()
            backward_alone(twin, number)
            assert nn.utils.clip_grad_norm_(twin.parameters(), 0.5) > 0.5
            for module, optimizer in zip((model, twin), optimizers, strict=True):
                if letter == "S":
                    optimizer.step()
                else:
                    with torch.no_grad():
                        (update if letter == "H" else update_with_momentum)(module)
                module.zero_grad(set_to_none=number % 2 == 0)
            assert_close(weights(model), weights(twin))


def case_a_first_update_by_hand_that_cannot_be_clipped_is_refused() -> None:
    by_a_number = each(lambda p: p.data.sub_(p.grad / p.grad.norm().item()))
    for update, skips in ((update_with_momentum, False), (by_a_number, False), (UPDATES[1], True)):
        model = wrap(mlp(), clip_norm=0.5)
        optimizer = sgd(model)
        loss_of(model, 0).backward()
        optimizer.step()
        before = weights(model)
        if skips and RANK == 0:
            model.skip()
        loss_of(model, 1).backward()
        with raises("about to be updated by hand", gradsync.Refused):
            update(model)
        assert_close(weights(model), before, rtol=0, atol=0)


def case_one_operation_takes_the_gradients_of_two_wrappers() -> None:
    """Each has its own norm, so what was computed from both cannot be clipped afterwards."""
    models = nn.ModuleList(wrap(mlp(), clip_norm=0.5) for _ in range(2))
    optimizer = sgd(models)
    for number, model in enumerate(models):
        loss_of(model, number).backward()
    with raises("about to be updated by hand", gradsync.Refused), torch.no_grad():
        UPDATES[-1](models)
    assert_close(weights(models), 2 * weights(mlp()), rtol=0, atol=0)
    del optimizer  # it had to be there, and idle


def case_one_operation_also_updates_a_tensor_of_no_wrapper() -> None:
    model, twin = wrap(mlp(), clip_norm=0.5), mlp()
    optimizer, other = sgd(model), torch.zeros(2, device=DEVICE)
    loss_of(model, 0).backward()
    with torch.no_grad():
        steps = [*gradients(model), torch.ones_like(other)]
        torch._foreach_add_([*model.parameters(), other], steps, alpha=-0.05)
    serial_step(twin, sgd(twin), [0], 0.5)
    assert_close([*weights(model), other], [*weights(twin), torch.full_like(other, -0.05)])
    del optimizer


def case_updates_by_hand_outside_pytorch_are_refused() -> None:
    model = wrap(mlp(), clip_norm=0.5)
    optimizer = sgd(model)
    for number in range(2):
        loss_of(model, number).backward()
        for parameter in model.parameters():
            parameter.data.sub_(torch.from_dlpack(parameter.grad), alpha=0.05)
        optimizer.zero_grad()
    gradsync.Group().barrier()
    with raises("being updated by hand"):
        loss_of(model, 0).backward()


def case_a_compiled_step_may_edit_the_gradients() -> None:
    def step(module: nn.Module, optimizer: Any) -> None:
        torch._foreach_mul_(gradients(module), 0.5)
        nn.utils.clip_grad_value_(module.parameters(), 0.3)
        optimizer.step()

    model, twin = wrap(mlp(), clip_norm=0.5), mlp()
    optimizer, reference = sgd(model), sgd(twin)
    compiled = torch.compile(step, backend="aot_eager")
    for number in range(2):
        loss_of(model, number).backward()
        compiled(model.module, optimizer)
        backward_alone(twin, number)
        torch._foreach_mul_(gradients(twin), 0.5)
        nn.utils.clip_grad_value_(twin.parameters(), 0.3)
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        reference.step()
        for module in (model, twin):
            module.zero_grad()
    assert_close(weights(model), weights(twin))
    torch._dynamo.reset()


def case_a_sharpness_aware_step_is_no_update_by_hand() -> None:
    def train(module: nn.Module, backward: Callable[[int], object], clips: bool) -> Any:
        optimizer = sgd(module)
        for number in range(3):
            backward(number)
            before = weights(module)
            for parameter in module.parameters():
                parameter.data.add_(0.05 * parameter.grad)
            optimizer.zero_grad()
            backward(number)
            for parameter, weight in zip(module.parameters(), before, strict=True):
                parameter.data.copy_(weight)
            if clips:
                nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        return weights(module)

    model, twin = wrap(mlp(), clip_norm=0.5), mlp()
    own = train(model, lambda number: loss_of(model, number).backward(), False)
    assert_close(own, train(twin, lambda number: backward_alone(twin, number), True))


def case_master_copies_that_are_unscaled_by_hand_are_refused() -> None:
    model = wrap(mlp(), clip_norm=0.5)
    masters = weights(model)
    others = [1 + each for each in masters]
    (128 * loss_of(model, 0)).backward()
    for master, other, parameter in zip(masters, others, model.parameters(), strict=True):
        master.grad = other.grad = parameter.grad / 128
    torch.optim.SGD(others, 0.05).step()
    with raises("master copies were then unscaled", gradsync.Refused):
        torch.optim.SGD(masters, 0.05).step()
    assert_close(masters, weights(model), rtol=0, atol=0)


def case_clipping_finds_the_scaler_of_master_copies() -> None:
    """A scaler that is at work on something else does not count."""
    for scales in (True, False):
        model, twin = wrap(mlp(), clip_norm=0.5), mlp()
        scaler, reference = torch.amp.GradScaler(DEVICE.type), sgd(twin)
        masters = weights(model)
        optimizer = torch.optim.SGD(masters, 0.05)
        for number in range(3):
            model.zero_grad()
            overflows = scales and number == 0
            loss = loss_of(model, number) * (1e38 if overflows and RANK == 1 else 1)
            scaler.scale(loss_of(mlp(), 0)).backward()
            (scaler.scale(loss) if scales else loss).backward()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad = parameter.grad.clone()
            if scales:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                parameter.data.copy_(master)
            if not overflows:
                serial_step(twin, reference, [number], 0.5)
        assert_close(weights(model), weights(twin))


def case_an_update_by_hand_drops_the_rest_of_a_bad_step() -> None:
    for skips in (True, False):
        model, twin = wrap(mlp(), measure_norm=True), mlp()
        for step in range(2):
            for number in range(4):
                is_bad = (step, number, RANK) == (0, 0, 1)
                if is_bad and skips:
                    model.skip()
                context = model.no_sync() if number == 1 else contextlib.nullcontext()
                with warnings.catch_warnings(record=True), context:
                    (loss_of(model, number) * (torch.nan if is_bad and not skips else 1)).backward()
                if RANK == 0:
                    assert model.result.exchanged
            update_by_hand(model.parameters())
        serial_step(twin, sgd(twin), range(4))
        assert_close(weights(model), weights(twin))
        assert "grad" not in vars(nn.Parameter)


def case_any_zeroing_ends_a_bad_step() -> None:
    for zero in (lambda model: model.module.zero_grad(), each(lambda p: setattr(p, "grad", None))):
        model, twin = wrap(mlp()), mlp()
        optimizer = sgd(model)
        model.skip()
        loss_of(model, 0).backward()
        zero(model)
        loss_of(model, 1).backward()
        optimizer.step()
        serial_step(twin, sgd(twin), [1])
        assert_close(weights(model), weights(twin))
