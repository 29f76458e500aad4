"""Describes the state of training as tensors, for Group.recover."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradsync import Group, Refused
from gradsync.torch._tensors import current_stream

# All ranks must list the same sizes, so whatever is no tensor is pickled into this many bytes.
_OTHER_BYTES = 1 << 20


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in their logical order: a view if they lie so, or else a copy."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _write_bytes(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """The inverse of _bytes_of."""
    if source.data_ptr() != tensor.data_ptr() and tensor.numel() > 0:
        tensor.copy_(source.view(tensor.dtype).view(tensor.shape))


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _make_missing_state(optimizer: torch.optim.Optimizer) -> None:
    """An optimiser makes its state in its first step, so this takes one on stand-in values."""
    kept = [(parameter, parameter.data, parameter.grad) for parameter in _parameters(optimizer)]
    missing = {p for p, _, _ in kept if p.requires_grad and not optimizer.state.get(p)}
    if not missing:
        return
    try:
        for parameter, data, _ in kept:
            parameter.grad = torch.zeros_like(data) if parameter in missing else None
            if parameter in missing:
                parameter.data = torch.zeros_like(data)
        # This passes over the wrapper with which a scheduler counts steps.
        type(optimizer).step(optimizer)
    finally:
        for parameter, data, grad in kept:
            parameter.data, parameter.grad = data, grad


def _state_tensors(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    for index, parameter in enumerate(_parameters(optimizer)):
        for key, value in sorted(optimizer.state.get(parameter, {}).items()):
            if isinstance(value, torch.Tensor):
                yield f"{key} of parameter {index}", value
            elif isinstance(value, list | tuple | dict):
                raise Refused(f"the optimiser's {key} is a collection of values", "UNSUPPORTED")


def _other_state(holder: Any) -> Any:
    if not isinstance(holder, torch.optim.Optimizer):
        return holder.state_dict()
    states = [holder.state.get(parameter) for parameter in _parameters(holder)]
    return (
        [{k: v for k, v in group.items() if k != "params"} for group in holder.param_groups],
        [
            {k: v for k, v in state.items() if not isinstance(v, torch.Tensor)} if state else None
            for state in states
        ],
    )


def _load_other_state(holder: Any, other: Any) -> None:
    if not isinstance(holder, torch.optim.Optimizer):
        holder.load_state_dict(other)
        return
    for group, settings in zip(holder.param_groups, other[0], strict=True):
        group.update(settings)
    for parameter, state in zip(_parameters(holder), other[1], strict=True):
        if state is None:
            holder.state.pop(parameter, None)
        else:
            holder.state[parameter].update(state)


def _transfer(group: Group, device: torch.device, named: list[tuple[str, torch.Tensor]]) -> None:
    flats = {name: _bytes_of(tensor.data) for name, tensor in named}
    # A frozen part of the model may be on another GPU than the group, and then goes by the host.
    flats = {name: flat if flat.device == device else flat.cpu() for name, flat in flats.items()}
    group.recover(flats, stream=current_stream(device))
    for (_, tensor), flat in zip(named, flats.values(), strict=True):
        _write_bytes(tensor.data, flat)


def recover(
    group: Group, device: torch.device, module: torch.nn.Module, holders: Sequence[Any], step: int
) -> int:
    """One call of the library moves everything, so that no rank keeps a part of an older state."""
    own = step, [_other_state(holder) for holder in holders]
    pickled = pickle.dumps(own)
    if len(pickled) > _OTHER_BYTES:
        raise Refused(
            f"besides the module's and the optimisers' tensors, the state has {len(pickled)} "
            f"bytes; the limit is {_OTHER_BYTES}"
        )
    other = bytearray(pickled.ljust(_OTHER_BYTES, b"\0"))
    named = [*module.named_parameters(), *module.named_buffers()]
    named.append(("the step and other state", torch.frombuffer(other, dtype=torch.uint8)))
    adopted = own
    try:
        for index, holder in enumerate(holders):
            if isinstance(holder, torch.optim.Optimizer):
                _make_missing_state(holder)
                named += [(f"optimiser {index}: {k}", v) for k, v in _state_tensors(holder)]
        _transfer(group, device, named)
        adopted = pickle.loads(other)
    finally:
        # This also drops the state that was made above, unless the source had it.
        for holder, state in zip(holders, adopted[1], strict=True):
            _load_other_state(holder, state)
    return adopted[0]
