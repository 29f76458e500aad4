"""The state of a holder, which is anything with a state_dict, as it passes between ranks."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from gradsync import Group, Refused
from gradsync.torch._broadcasts import broadcast_blob, broadcast_bytes, bytes_of, is_plain
from gradsync.torch._internals import ignored_names, leaves
from gradsync.torch._optimizers import parameters_of


class WholeModule:
    """A module's state_dict, with all its buffers. What it hides from DDP is only its `own`."""

    def __init__(self, module: torch.nn.Module, *, is_own: bool = False) -> None:
        self._module, self._ignored = module, set() if is_own else ignored_names(module)

    def state_dict(self) -> Any:
        ignored, state = self._ignored, self._module.state_dict()
        for name in ignored:
            state.pop(name, None)
        buffers = self._module.named_buffers()
        return state, {n: b for n, b in buffers if n not in state and n not in ignored}

    def load_state_dict(self, state: Any) -> None:
        self._module.load_state_dict(state[0], strict=False)
        for name, value in state[1].items():
            buffer = self._module.get_buffer(name)
            buffer.data = value.to(buffer.device)


def _is_sharded(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def _name_of(mesh: Any) -> str:
    """A mesh holds process groups, so it cannot pass to another process."""
    return f"{mesh.device_type} {mesh.mesh.tolist()} {mesh.mesh_dim_names}"


def meshes_in(nested: Any) -> dict[str, Any]:
    meshes = {each.device_mesh for each in leaves(nested) if _is_sharded(each)}
    return {_name_of(mesh): mesh for mesh in meshes}


class Outline(pickle.Pickler):
    """A holder's state, pickled without the elements of its tensors."""

    def __init__(self, holder: Any) -> None:
        file = io.BytesIO()
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}
        self.dump(holder.state_dict())
        self.pickled = file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        if _is_sharded(value):
            form = value.placements, value.shape, value.stride()
            return self.persistent_id(value.detach().to_local()), _name_of(value.device_mesh), form
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not is_plain(value):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]

    def forms(self) -> list[tuple[Any, ...]]:
        return [(tensor.dtype, tensor.shape, tensor.is_cuda) for tensor in self.tensors]


def fill(pickled: bytes, tensors: list[torch.Tensor], meshes: dict[str, Any]) -> Any:
    """The state that an Outline was made of."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> torch.Tensor:
            if isinstance(saved, int):
                return tensors[saved]
            number, mesh, (placements, shape, stride) = saved
            if mesh not in meshes:
                raise Refused(
                    f"the state has a DTensor on the mesh {mesh}, but the program has none"
                )
            from_local = torch.distributed.tensor.DTensor.from_local
            return from_local(tensors[number], meshes[mesh], placements, shape=shape, stride=stride)

    return Unpickler(io.BytesIO(pickled)).load()


@dataclass
class Staged:
    pickled: bytes
    tensors: list[tuple[torch.Tensor, bool]]  # each with whether it belongs on a GPU
    meshes: dict[str, Any] = field(default_factory=dict)  # those that its DTensors may have

    def load_into(self, holder: Any, device: torch.device) -> None:
        # These put their tensors in place themselves, so the GPU never holds the state twice.
        places_them = isinstance(holder, Optimizer | torch.nn.Module | WholeModule)
        gpu = device if device.type == "cuda" else torch.device("cuda")
        tensors = [
            tensor.to(gpu) if is_cuda and not (places_them and tensor.dim()) else tensor
            for tensor, is_cuda in self.tensors
        ]

        state = fill(self.pickled, tensors, self.meshes)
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


def receive(
    group: Group, device: torch.device, own: Outline, source: int, keeps: bool = True
) -> Staged | None:
    """Collective. Returns None if this rank has the source's state already, or keeps its own."""
    own_forms = own.forms()
    if group.num_workers == 1:
        return None
    sent = pickle.dumps((own.pickled, own_forms)) if group.rank == source else b""
    pickled, forms = pickle.loads(broadcast_blob(group, sent, source))
    is_alike = (pickled, forms) == (own.pickled, own_forms)
    staged, differs = Staged(pickled, []), not is_alike
    for index, (dtype, shape, is_cuda) in enumerate(forms):
        if group.rank == source:
            broadcast_bytes(group, bytes_of(own.tensors[index]).to(device), source)
            continue
        tensor = torch.empty(shape, dtype=dtype, device=device)
        broadcast_bytes(group, bytes_of(tensor), source)
        if not keeps:
            continue
        mine = own.tensors[index] if is_alike else None
        if mine is not None and bytes_of(mine).to(device).equal(bytes_of(tensor)):
            staged.tensors.append((mine.detach(), is_cuda))
        else:
            staged.tensors.append((tensor.cpu(), is_cuda))
            differs = True
    return staged if differs and keeps else None
