"""What recover() does in a healthy job. test_recovery.py loses ranks."""

import copy
import random
import re
import warnings
from typing import Any

import torch
from ranks import raises
from torch import nn
from torch.testing import assert_close
from torch_support import DEVICE, RANK, mlp

from data_parallel.support import loss_of, weights, wrap
from gradsync import Refused


class Lookahead(torch.optim.SGD):
    """It counts in its groups, and makes state late, in lists, and of another type."""

    def step(self, closure: Any = None) -> None:
        super().step()
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for parameter in group["params"] if group["count"] % 2 == 0 else ():
                state = self.state[parameter]
                slow = state.setdefault("slow", parameter.detach().double())
                state.setdefault("history", []).append(parameter.detach().clone())
                parameter.data.copy_(slow.lerp_(parameter.detach().double(), 0.5))


def train(model: Any, optimizer: Any, numbers: range) -> None:
    """All ranks have the same batches, so one process is the reference."""
    for number in numbers:

        def closure(number: int = number) -> torch.Tensor:
            optimizer.zero_grad()
            loss = loss_of(model, number, 0)
            loss.backward()
            return loss

        closure()
        optimizer.step(closure)


def case_recover_takes_any_optimiser() -> None:
    """Rank 0 alone has trained, and has state of a layer that is frozen by now."""
    makers = [
        lambda m: Lookahead(m.parameters(), 0.05),
        lambda m: torch.optim.AdamW(m.parameters(), 0.05, fused=True),
    ]
    if DEVICE.type == "cpu":  # gpusim has no dot product
        makers.append(lambda m: torch.optim.LBFGS(m.parameters(), 0.05, max_iter=2))
    for make in makers:
        module, twin = mlp(), mlp()
        optimizer, reference = make(module), make(twin)
        train(twin, reference, range(3))
        train(module, optimizer, range(3 if RANK == 0 else 0))
        for each in (module, twin):
            each.zero_grad()
            each[0].requires_grad_(False)
        model = wrap(module)
        assert model.recover(optimizer, step=3 if RANK == 0 else 0) == 3
        assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])
        train(model, optimizer, range(3, 5))
        train(twin, reference, range(3, 5))
        assert_close(weights(model), weights(twin))
        assert model.compare()


def case_recover_leaves_no_trace() -> None:
    model = wrap(mlp())
    optimizer = Lookahead(model.parameters(), 0.05)
    groups, state = optimizer.param_groups, optimizer.state
    model.recover(optimizer)
    assert optimizer.param_groups is groups and optimizer.state is state
    assert not state and "count" not in groups[0]


class Counted(nn.Linear):
    count = 0

    def get_extra_state(self) -> Any:
        return {"count": self.count}

    def set_extra_state(self, state: Any) -> None:
        self.count = state["count"]


def case_recover_takes_state_of_any_size() -> None:
    torch.manual_seed(RANK)
    module, average = Counted(2, 2).to(DEVICE), nn.Linear(600, 600).to(DEVICE)
    module.register_buffer("unsaved", torch.zeros(1, device=DEVICE), persistent=False)
    model = wrap(module)
    module.count = 7 - RANK
    module.unsaved += 7 - RANK
    model.recover(average)
    assert module.count == module.unsaved.item() == 7
    torch.manual_seed(0)
    expected = (Counted(2, 2), nn.Linear(600, 600))[1].to(DEVICE)
    assert_close(weights(average), weights(expected), rtol=0, atol=0)


class Holder:
    def __init__(self, state: Any) -> None:
        self.state = state

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        self.state = state


def case_recover_refuses_state_of_one_rank() -> None:
    generator = torch.Generator().manual_seed(RANK)
    for state in RANK, generator.get_state(), random.Random(RANK), torch.ones(4).to(DEVICE) * RANK:
        for step, is_first in (0, True), (2, False):
            model, holder = wrap(mlp()), Holder(None)
            if not is_first:
                model.recover(holder)
            holder.state = own = {"position": state}
            with raises(f"Holder is particular to a rank: ranks 0 and 1 differ .* step {step}"):
                model.recover(holder, step=step)
            assert holder.state is own
    model = wrap(mlp())
    with raises("position of DataLoader is particular to a rank", Refused):
        model.recover(torch.utils.data.DataLoader([0]))
    with raises("Generator .* lacks state_dict", Refused):
        model.recover(generator)


def case_recover_takes_equal_state_however_it_was_made() -> None:
    keys = [0, 8, "a" * 2][:: 1 - 2 * RANK]
    cycle: list[Any] = [torch.device("cuda", RANK), float("nan"), random.Random(1), torch.float16]
    cycle += cycle, torch.eye(2).to_sparse(), torch.empty(0), re.compile("a"), len
    wrap(mlp()).recover(Holder([dict.fromkeys(keys), set(keys), cycle]))


def case_recover_replaces_state_that_goes_with_the_weights() -> None:
    torch.manual_seed(RANK)
    module = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)).to(DEVICE)
    average = Holder(copy.deepcopy(module.state_dict()))  # of weights that still differ
    model, counter = wrap(module), Holder(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    model.recover(optimizer, average, counter)
    loss_of(model, 0).backward()
    optimizer.step()
    average.state = copy.deepcopy(module.state_dict())  # each rank has its own statistics
    model.recover(optimizer, average, counter, step=1)
    assert_close(average.state, module.state_dict())
    if RANK == 0:  # it has made an update, and not yet counted it
        module[0].bias.data += 1
        counter.state = 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.recover(optimizer, average, counter, step=1)
    doubts = [each.filename for each in caught if "Holder now has another" in str(each.message)]
    assert model.group.all_reduce_scalars([doubts.count(__file__)], "sum") == [1]
    assert model.compare() and model.group.all_reduce_scalars([counter.state]) == [counter.state]


def case_recover_takes_a_checkpoint_that_only_rank_0_has_loaded() -> None:
    for momentum, step in (0, 3 * (RANK == 0)), (0.5, 3):
        module, counter = mlp(), Holder(0)
        optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=momentum)
        if RANK == 0:
            train(module, optimizer, range(3))
            counter.state = 3
        assert wrap(module).recover(optimizer, counter, step=step) == counter.state == 3
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0 + RANK)
    wrap(mlp()).recover(scaler, step=3)
    assert scaler.get_scale() == 2
