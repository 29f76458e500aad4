"""Gives the ranks that are left, and any newcomers, one rank's state of training.

State is what state_dict() gives, so its size is unknown to the ranks that lack it. The library
therefore only regroups and names the furthest rank. That rank's state is then staged on the host,
and loaded once all of it has arrived, so a rank's state is whole at every failure.
"""

from __future__ import annotations

import io
import pickle
import secrets
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync import Group, GroupFailed
from gradsync.torch._broadcasts import broadcast_blob, broadcast_bytes, bytes_of, is_plain
from gradsync.torch._internals import ignored_names
from gradsync.torch._optimizers import parameters_of
from gradsync.torch._tensors import current_stream, fail

_MAX_ATTEMPTS = 32


class _WholeModule:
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


class _Outline(pickle.Pickler):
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
class _Staged:
    pickled: bytes
    tensors: list[tuple[torch.Tensor, bool]]  # each with whether it belongs on a GPU

    def load_into(self, holder: Any, device: torch.device) -> None:
        # These put their tensors in place themselves, so the GPU never holds the state twice.
        places_them = isinstance(holder, Optimizer | torch.nn.Module | _WholeModule)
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


class Recoverer:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._generation = -1  # of the last regrouping that this rank took part in
        self._has_state = False  # until a recovery has been completed, only rank 0 has it

    def recover(self, module: torch.nn.Module, holders: Sequence[Any], step: int) -> int:
        holders = [_WholeModule(module), *holders]
        outlines = [_Outline(holder) for holder in holders]
        if step > 0 and self._generation < 0 and self._group.status() == "OK":
            self._group.mark_restored()  # the step comes from the program's own checkpoint
        is_furthest = self._regroup(holders)
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            try:
                source = self._choose_source(is_furthest, step)
                adopted: int = pickle.loads(broadcast_blob(self._group, pickle.dumps(step), source))
                staged = [self._receive(outline, source) for outline in outlines]
                self._group.barrier()
                break
            except GroupFailed:
                if attempts_left == 0:
                    raise
                self._regroup(holders)  # this raises a failure that cannot be overcome
        try:
            for holder, state in zip(holders, staged, strict=True):
                if state:
                    state.load_into(holder, self._device)
        except BaseException as error:
            fail(self._group, error)  # this rank's state is not whole
            raise
        self._has_state = True
        return adopted

    def _regroup(self, holders: Sequence[Any]) -> bool:
        """Returns whether this rank is the one that had got furthest."""
        own = struct.pack("q", self._generation) + secrets.token_bytes(16)
        token = bytearray(own)
        # The library compares names, so it turns away a newcomer that passes other state.
        name = "the state of " + ", ".join(type(holder).__name__ for holder in holders[1:])
        stream = current_stream(self._device)
        recovery = self._group.recover({name[:1000]: token}, stream=stream)
        (sources_generation,) = struct.unpack_from("q", token)
        if self._generation < 0:
            self._has_state = token == own
        elif self._generation < sources_generation:
            self._has_state = False  # the job has gone on without this rank
        self._generation = recovery.generation
        return token == own

    def _choose_source(self, is_furthest: bool, step: int) -> int:
        """If the furthest rank is lost meanwhile, the highest step that is left will do."""
        group, is_candidate = self._group, self._has_state
        for merit in (is_furthest, step, -group.rank):
            (best,) = group.all_reduce_scalars([merit if is_candidate else -(2.0**62)], "max")
            is_candidate = is_candidate and merit == best
        if best < -group.num_workers:
            group.abort("every rank that had the state is lost")
            group.check()
        return int(-best)

    def _receive(self, own: _Outline, source: int) -> _Staged | None:
        """Returns None if this rank has the source's state already."""
        group, own_forms = self._group, own.forms()
        if group.num_workers == 1:
            return None
        sent = pickle.dumps((own.pickled, own_forms)) if group.rank == source else b""
        pickled, forms = pickle.loads(broadcast_blob(group, sent, source))
        is_alike = (pickled, forms) == (own.pickled, own_forms)
        staged, differs = _Staged(pickled, []), not is_alike
        for index, (dtype, shape, is_cuda) in enumerate(forms):
            if group.rank == source:
                broadcast_bytes(group, bytes_of(own.tensors[index]).to(self._device), source)
                continue
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            broadcast_bytes(group, bytes_of(tensor), source)
            mine = own.tensors[index] if is_alike else None
            if mine is not None and bytes_of(mine).to(self._device).equal(bytes_of(tensor)):
                staged.tensors.append((mine.detach(), is_cuda))
            else:
                staged.tensors.append((tensor.cpu(), is_cuda))
                differs = True
        return staged if differs else None
