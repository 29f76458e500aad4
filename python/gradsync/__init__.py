"""Gradient synchronisation for data-parallel training. `gradsync.torch` has the PyTorch parts."""

from gradsync._arrays import Buffer, Dtype, Memory
from gradsync._errors import Error, GroupFailed, Refused
from gradsync._group import Allocation, Group, Op, device_count, id_create
from gradsync._native import library
from gradsync._records import Bucket, Comparison, Recovery, Result, State, Stats, Tensor
from gradsync._reducer import Reducer, Wire
from gradsync._state import Shard

__all__ = [
    "Allocation",
    "Bucket",
    "Buffer",
    "Comparison",
    "Dtype",
    "Error",
    "Group",
    "GroupFailed",
    "Memory",
    "Op",
    "Recovery",
    "Reducer",
    "Refused",
    "Result",
    "Shard",
    "State",
    "Stats",
    "Tensor",
    "Wire",
    "device_count",
    "id_create",
]
__version__: str = library.gradsync_version().decode()
del library
