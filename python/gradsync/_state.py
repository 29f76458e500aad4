"""The state of training as a list of gradsync_tensor, for checkpoints and recovery."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradsync import _native
from gradsync._arrays import Array, Buffer, Memory, describe
from gradsync._errors import Refused, text, whole


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's run of a flattened tensor, whose whole has this `shape`: see Reducer.shard."""

    __module__ = "gradsync"

    array: Array
    shape: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.shape, Sequence):
            raise Refused(f"a Shard's shape is {self.shape!r}; it must be a tuple of dimensions")


def _check_shard(label: str, buffer: Buffer, shape: list[int], rank: int, ranks: int) -> None:
    """The library knows only the whole's count, and would read or write past a short shard."""
    count = math.prod(shape)
    each = -(-count // ranks)
    own = max(0, min(each, count - rank * each))
    if buffer.count != own:
        raise Refused(f"{label} has {buffer.count} elements, but this rank's shard has {own}")
    if buffer.shape and len(buffer.shape) > 1 and own and list(buffer.shape[1:]) != shape[1:]:
        raise Refused(
            f"{label} has the shape {list(buffer.shape)}, which is not rows of {shape}; a shard is "
            "a run of the flattened tensor"
        )


def list_tensors(
    tensors: Mapping[str, Array], memory: Memory, rank: int, ranks: int, writes: bool
) -> tuple[Any, list[Buffer]]:
    """Returns the C array, and the buffers that keep its memory. Any group takes host memory."""
    if not isinstance(tensors, Mapping):
        raise Refused(f"tensors is a {type(tensors).__name__}; it must be a dict of arrays by name")
    table, buffers = (_native.Tensor * len(tensors))(), []
    for index, (name, value) in enumerate(tensors.items()):
        label, is_shard = f'tensor "{name}"', isinstance(value, Shard)
        array = value.array if is_shard else value
        buffer = describe(label, array, "host" if memory == "host" else None, writes)
        given = value.shape if is_shard else buffer.shape
        shape = [buffer.count] if given is None else [whole("a dimension", n) for n in given]
        count = whole(f"the count of {label}", math.prod(shape)) if is_shard else buffer.count
        if is_shard:
            _check_shard(label, buffer, shape, rank, ranks)
        table[index] = _native.Tensor(
            name=text("a tensor's name", name),
            data=buffer.address,
            count=count,
            dtype=_native.DTYPES[buffer.dtype],
            sharded=is_shard,
            on_host=buffer.memory == "host",
            shape=(ctypes.c_size_t * len(shape))(*shape),
            num_dimensions=len(shape),
        )
        buffers.append(buffer)
    return table, buffers
