"""State that is particular to a rank: generators, and buffers and attributes that change."""

from __future__ import annotations

import importlib
import pickle
import random
import sys
from collections.abc import Container, Iterator
from typing import Any

import torch

from gradsync.torch._broadcasts import bytes_of, is_plain
from gradsync.torch._holders import Outline, fill

_MOST_WHOLE_NUMBERS = 4096  # a larger buffer of them is a mask or a quantised weight
_MOST_ELEMENTS = 4096  # of a tensor that is an attribute; a larger one is a batch or a cache
_MOST_LIST_BYTES = 1 << 20


class Generators:
    """The global ones of Python, NumPy and PyTorch."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None

    def state_dict(self) -> bytes:
        numpy = sys.modules.get("numpy.random")
        states = [
            torch.get_rng_state(),
            *([torch.cuda.get_rng_state(self._gpu)] if self._gpu else []),
        ]
        own = random.getstate(), numpy and numpy.get_state(), list(map(_to_bytes, states))
        return pickle.dumps(own)

    def load_state_dict(self, state: bytes) -> None:
        pythons, numpys, torchs = pickle.loads(state)
        random.setstate(pythons)
        if numpys:
            importlib.import_module("numpy.random").set_state(numpys)
        torch.set_rng_state(_from_bytes(torchs[0]))
        if self._gpu:
            torch.cuda.set_rng_state(_from_bytes(torchs[1]), self._gpu)


def _to_bytes(flat: torch.Tensor) -> bytearray:
    data = bytearray(len(flat))
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(flat)
    return data


def _from_bytes(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


class _Value:
    def __init__(self, value: Any) -> None:
        self._value = value

    def state_dict(self) -> Any:
        return self._value


def pack(value: Any) -> bytes:
    """As pickle.dumps, but quick with many small tensors, and with one copy from a GPU."""
    outline = Outline(_Value(value))
    parts = [[bytes_of(t) for t in outline.tensors if t.is_cuda == on] for on in (False, True)]
    flats = [_to_bytes(torch.cat(each)) if each else bytearray() for each in parts]
    forms = [(dtype, tuple(shape), is_cuda) for dtype, shape, is_cuda in outline.forms()]
    return pickle.dumps((outline.pickled, forms, flats))


def unpack(blob: bytes, device: torch.device) -> Any:
    pickled, forms, flats = pickle.loads(blob)
    rests = [_from_bytes(flats[0]), _from_bytes(flats[1]).to(device)]
    tensors = []
    for dtype, shape, is_cuda in forms:
        rest = rests[is_cuda]
        tensor = torch.empty(shape, dtype=dtype, device=rest.device)
        bytes_of(tensor).copy_(rest[: tensor.nbytes])
        rests[is_cuda] = rest[tensor.nbytes :]
        tensors.append(tensor)
    return fill(pickled, tensors, {})


class ChangingBuffers:
    """Those of a module's buffers that have ever changed. Only their values show that."""

    def __init__(self, module: torch.nn.Module, buffers: dict[str, torch.Tensor]) -> None:
        self._module = module
        self._changing: dict[str, tuple[torch.nn.Module, str]] = {}
        self._constant = {
            name: self._place_of(name)
            for name, buffer in buffers.items()
            if is_plain(buffer)
            and (buffer.is_floating_point() or buffer.numel() <= _MOST_WHOLE_NUMBERS)
        }
        self._remember()

    def _place_of(self, name: str) -> tuple[torch.nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self._module.get_submodule(path), attribute

    def _read_constant(self) -> list[torch.Tensor]:
        return [bytes_of(getattr(*place)) for place in self._constant.values()]

    def _remember(self) -> None:
        parts = self._read_constant()
        self._sizes, self._before = list(map(len, parts)), self._joined(parts)

    @staticmethod
    def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([part.to(parts[0].device) for part in parts] or [torch.empty(0)])

    def find_changes(self) -> None:
        parts = self._read_constant()
        if not self._joined(parts).equal(self._before):
            pairs = zip(self._constant, parts, self._before.split(self._sizes), strict=True)
            self._note_changes([n for n, now, old in pairs if not now.to(old.device).equal(old)])

    def _note_changes(self, names: list[str]) -> None:
        for name in names:
            self._constant.pop(name, None)
            self._changing[name] = self._place_of(name)
        if names:
            self._remember()

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: getattr(*place) for name, place in self._changing.items()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._note_changes([name for name in state if name not in self._changing])
        for name, value in state.items():
            buffer = getattr(*self._changing[name])
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
            else:
                buffer.data = value.to(buffer.device)


class ChangingAttributes:
    """Those of an object's numbers, texts, small tensors and lists that have ever changed."""

    def __init__(self, owner: Any, ignored: Container[str]) -> None:
        self._owner, self._ignored = owner, ignored
        self._before = {name: self._sign_of(value) for name, value in self._plain()}
        self._changing: set[str] = set()
        self._packed: dict[
            str, list[tuple[Any, bytes]]
        ] = {}  # so that a list costs only its growth
        self._lengths: dict[str, list[int]] = {}  # the latest, of lists that are left out
        self.too_long = ""  # the name of a list that was left out

    def _plain(self) -> Iterator[tuple[str, Any]]:
        for name, value in vars(self._owner).items():
            is_small = isinstance(value, torch.Tensor) and value.numel() <= _MOST_ELEMENTS
            is_simple = is_small or type(value) in (type(None), bool, int, float, str, list)
            if is_simple and name not in self._ignored:
                yield name, value

    @staticmethod
    def _sign_of(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.tolist()
        return len(value) if isinstance(value, list) else value

    def _pack_list(self, name: str, items: list[Any]) -> list[bytes] | None:
        packed = self._packed.setdefault(name, [])
        if packed and (len(packed) > len(items) or packed[-1][0] is not items[len(packed) - 1]):
            packed.clear()
        size = sum(len(blob) for _, blob in packed)
        for item in items[len(packed) :]:
            if size > _MOST_LIST_BYTES:
                break
            try:
                packed.append((item, pack(item)))
            except (pickle.PicklingError, TypeError, AttributeError):  # such as a hook's handle
                size = _MOST_LIST_BYTES + 1
                break
            size += len(packed[-1][1])
        if size > _MOST_LIST_BYTES:
            # One that only a validation fills is not needed, since the next fills it again.
            lengths = self._lengths[name] = [*self._lengths.get(name, [])[-4:], len(items)]
            self.too_long = name if len(set(lengths)) > 2 else self.too_long
            return None
        return [blob for _, blob in packed]

    def state_dict(self) -> tuple[dict[str, Any], bytes]:
        values, lists, self.too_long = {}, {}, ""
        for name, value in self._plain():
            if name in self._changing or self._sign_of(value) != self._before.get(name, self):
                self._changing.add(name)
                if isinstance(value, list):
                    lists[name] = self._pack_list(name, value)
                else:
                    values[name] = value
        return values, pickle.dumps(lists)

    def load_state_dict(self, state: tuple[dict[str, Any], bytes], device: torch.device) -> None:
        values, lists = state[0], pickle.loads(state[1])
        vars(self._owner).update(values)
        for name, blobs in lists.items():
            vars(self._owner)[name] = [unpack(blob, device) for blob in blobs or ()]
        self._changing |= {*values, *lists}
