"""The state of a holder, which is anything with a state_dict, as it passes between ranks."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync.torch._broadcasts import is_plain
from gradsync.torch._internals import ignored_names
from gradsync.torch._optimizers import parameters_of


class WholeModule:
    """A module's state_dict, with all its buffers, and without what it hides from DDP."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def state_dict(self) -> Any:
        ignored, state = ignored_names(self._module), self._module.state_dict()
        for name in ignored:
            state.pop(name, None)
        buffers = self._module.named_buffers()
        return state, {n: b for n, b in buffers if n not in state and n not in ignored}

    def load_state_dict(self, state: Any) -> None:
        self._module.load_state_dict(state[0], strict=False)
        for name, value in state[1].items():
            buffer = self._module.get_buffer(name)
            buffer.data = value.to(buffer.device)


class Outline(pickle.Pickler):
    """A holder's state, pickled without the elements of its tensors."""

    def __init__(self, holder: Any) -> None:
        file = io.BytesIO()
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}
        self.dump(holder.state_dict())
        self.pickled = file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not is_plain(value):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]

    def forms(self) -> list[tuple[Any, ...]]:
        return [(tensor.dtype, tensor.shape, tensor.is_cuda) for tensor in self.tensors]


@dataclass
class Staged:
    pickled: bytes
    tensors: list[tuple[torch.Tensor, bool]]  # each with whether it belongs on a GPU

    def load_into(self, holder: Any, device: torch.device) -> None:
        # These put their tensors in place themselves, so the GPU never holds the state twice.
        places_them = isinstance(holder, Optimizer | torch.nn.Module | WholeModule)
        gpu = device if device.type == "cuda" else torch.device("cuda")
        tensors = [
            tensor.to(gpu) if is_cuda and not (places_them and tensor.dim()) else tensor
            for tensor, is_cuda in self.tensors
        ]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> torch.Tensor:
                return tensors[number]

        state = Unpickler(io.BytesIO(self.pickled)).load()
        holder.load_state_dict(state)
        if isinstance(holder, Optimizer):
            _restore_types(holder, state)


def _restore_types(optimizer: Optimizer, state: Any) -> None:
    """load_state_dict rounds state to its parameter's type, which the source has not done."""
    if not isinstance(state, dict) or not isinstance(state.get("state"), dict):
        return
    for number, parameter in enumerate(parameters_of(optimizer)):
        loaded = optimizer.state.get(parameter, {})
        for key, value in state["state"].get(number, {}).items() if loaded else ():
            own = loaded.get(key)
            is_pair = isinstance(value, torch.Tensor) and isinstance(own, torch.Tensor)
            if is_pair and own.dtype != value.dtype:
                loaded[key] = value.to(own.device)
