"""Finds state that is particular to a rank, before a recovery would replace it with another's."""

from __future__ import annotations

import copyreg
import ctypes
import hashlib
import types
import warnings
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset

from gradsync import Group, Refused
from gradsync.torch._broadcasts import bytes_of, is_plain
from gradsync.torch._holders import Outline
from gradsync.torch._internals import wraps_other_tensors

# These go with the weights, so they are right only as the rank that gives the weights has them.
_GO_WITH_WEIGHTS = torch.nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler
_ADVICE = (
    "recover gives every rank the same state, so leave it out and derive it from the step, as "
    "gradsync.torch.ElasticSampler does"
)


def check_kinds(holders: Sequence[Any]) -> None:
    """Not collective. Loaders begin alike, and a lone survivor has no rank to compare with."""
    for holder in holders:
        name = type(holder).__name__
        if isinstance(holder, DataLoader | IterableDataset):
            raise Refused(f"the position of {name} is particular to a rank; {_ADVICE}")
        if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
            raise Refused(f"{name} cannot be recovered, as it lacks state_dict or load_state_dict")


def _digest(value: Any, ignored: Container[torch.Size] = (), path: tuple[int, ...] = ()) -> bytes:
    """Equal for equal values, which a pickle is not. It leaves out tensors of `ignored` shapes."""
    parts: Any
    if id(value) in path:
        return b"cycle %d" % path.index(id(value))
    if value is None or type(value) in (bool, int, float, complex, str):
        return repr(value).encode()
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(value).digest()
    if isinstance(value, torch.device):
        return value.type.encode()  # each rank has its own GPU
    if isinstance(value, type | types.FunctionType):
        return f"{value.__module__}.{value.__qualname__}".encode()
    if isinstance(value, torch.Tensor):
        parts = [str(value.dtype), *(() if value.shape in ignored else _contents(value))]
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    else:
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        parts = [list(each) if hasattr(each, "__next__") else each for each in parts]
    digests = [_digest(part, ignored, (*path, id(value))) for part in parts]
    is_unordered = isinstance(value, Mapping | set | frozenset)
    return hashlib.sha256(repr(sorted(digests) if is_unordered else digests).encode()).digest()


def _contents(tensor: torch.Tensor) -> list[Any]:
    if wraps_other_tensors(tensor):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if tensor.is_meta:
        return [tensor.shape]
    if tensor.is_nested:
        return list(tensor.unbind())
    if not is_plain(tensor):
        return [tensor.dequantize() if tensor.is_quantized else tensor.to_dense()]
    flat = bytes_of(tensor).cpu()
    memory = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
    return [tensor.shape, hashlib.sha256(memory).digest()]


def _number(digest: bytes) -> int:
    """A float holds it exactly."""
    return int.from_bytes(hashlib.sha256(digest).digest()[:6], "little")


def _gather(group: Group, own: list[int]) -> list[list[float]]:
    """For each of these numbers, the values of all ranks."""
    size = group.num_workers
    table = [0] * len(own) * size
    table[group.rank :: size] = own
    summed = group.all_reduce_scalars(table, "sum")
    return [summed[first : first + size] for first in range(0, len(summed), size)]


def _copied_shapes(module: torch.nn.Module, holder: Any, is_first: bool) -> set[torch.Size] | None:
    """An average of the module differs where the module does: in buffers, and until wrapped.

    Returns None if the holder is no such average.
    """
    trained = Counter(each.shape for each in module.parameters() if each.requires_grad)
    if not trained <= Counter(each.shape for each in Outline(holder).tensors):
        return None
    return {each.shape for each in (*module.buffers(), *(module.parameters() if is_first else ()))}


def _pairs(ranks: Iterable[int], points: Sequence[float]) -> list[tuple[int, int]]:
    """Each rank with the first that is at the same point."""
    firsts: dict[float, int] = {}
    pairs = [(firsts.setdefault(points[rank], rank), rank) for rank in ranks]
    return [(first, rank) for first, rank in pairs if first != rank]


def compare_ranks(
    group: Group, module: torch.nn.Module, holders: Sequence[Any], step: int, has_trained: bool
) -> list[Any]:
    """Collective. Aborts the group if a holder differs between ranks that have got equally far.

    `has_trained` says that this rank's state comes from an earlier recovery. If no rank's does,
    this is the job's first, and all are compared. Returns the holders that remain in doubt.
    """
    suspects = [each for each in holders if not isinstance(each, _GO_WITH_WEIGHTS)]
    if not suspects or group.num_workers == 1:
        return []
    is_first = not group.all_reduce_scalars([has_trained], "max")[0]
    copied = [_copied_shapes(module, each, is_first) for each in suspects]
    own = [
        _digest(each.state_dict(), shapes or ())
        for each, shapes in zip(suspects, copied, strict=True)
    ]
    counts, steps, *columns = _gather(group, [is_first or has_trained, step, *map(_number, own)])
    ranks = [rank for rank, does_count in enumerate(counts) if does_count]
    pairs = _pairs(ranks, steps)
    if any(column[first] != column[second] for column in columns for first, second in pairs):
        # Despite its step, a rank may be one update ahead, or be the only one that loaded a file.
        states = [each.state_dict() for each in holders if isinstance(each, Optimizer)]
        weights = [each for each in module.parameters() if each.requires_grad]
        pairs = _pairs(ranks, *_gather(group, [_number(_digest([step, weights, states]))]))
    for holder, column in zip(suspects, columns, strict=True):
        for first, second in (pair for pair in pairs if column[pair[0]] != column[pair[1]]):
            hint = "; a rank that has loaded no checkpoint passes step=0"
            # A refusal would promise that the ranks can go on, but their steps may differ.
            group.abort(
                f"the state of {type(holder).__name__} is particular to a rank: ranks {first} and "
                f"{second} differ in it at step {steps[first]:.0f}; {_ADVICE}"
                + (hint if is_first and steps[first] else "")
            )
            group.check()
    in_doubt = (each for each, shapes in zip(suspects, copied, strict=True) if shapes is None)
    return [] if pairs else list(in_doubt)


def warn_of_replacement(holder: Any) -> None:
    warnings.warn(
        f"this rank's {type(holder).__name__} now has another rank's state, and no two ranks had "
        f"got equally far to show that all have the same; if it is particular to a rank: {_ADVICE}",
        stacklevel=5,
    )
