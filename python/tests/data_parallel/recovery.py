"""What recover() does in a healthy job. test_recovery.py loses ranks."""

from typing import Any

import torch
from torch import nn
from torch.testing import assert_close
from torch_support import DEVICE, RANK, mlp

from data_parallel.support import loss_of, weights, wrap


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
