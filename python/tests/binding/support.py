"""What the cases of Group and Reducer share. NumPy computes every expected answer."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ranks import raises
from torch_support import DEVICE, RANK, SIZE

import gradsync

ON_GPU = DEVICE.type == "cuda"
MEMORY: gradsync.Memory = "cuda" if ON_GPU else "host"
DIRECTORY = Path(os.environ["GRADSYNC_TEST_DIRECTORY"])


def join() -> gradsync.Group:
    return gradsync.Group(MEMORY, keep_device=True)


def values(*shape: int, rank: int = RANK, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, rank]).standard_normal(shape, np.float32)


def mean(*shape: int, seed: int = 0) -> np.ndarray:
    return np.mean([values(*shape, rank=rank, seed=seed) for rank in range(SIZE)], 0)


def put(host: Any) -> Any:
    """A copy in the group's memory."""
    return torch.tensor(host, device=DEVICE) if ON_GPU else np.array(host)


def get(array: Any) -> np.ndarray:
    return array.cpu().numpy() if isinstance(array, torch.Tensor) else np.array(array)


def zeros(*shape: int) -> Any:
    return put(np.zeros(shape, np.float32))


def adopt(view: Any) -> Any:
    """The library's memory as an array of F32."""
    if ON_GPU:
        return torch.as_tensor(view, device=DEVICE).view(torch.float32)
    return np.frombuffer(view, np.float32)


def same(array: Any, expected: Any) -> None:
    np.testing.assert_allclose(get(array), expected, rtol=1e-5, atol=1e-6)


def refused(words: str) -> Any:
    return raises(words, gradsync.Refused)


def committed(group: gradsync.Group, *arrays: Any, **options: Any) -> gradsync.Reducer:
    reducer = gradsync.Reducer(group, **options)
    for index, array in enumerate(arrays):
        assert reducer.add(f"t{index}", array) == index
    reducer.commit()
    return reducer
