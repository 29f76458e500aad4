"""Which arrays and streams are accepted, and which are refused."""

import array
import ctypes
from typing import Any

import numpy as np
import torch
from ranks import skip_if
from torch_support import DEVICE, RANK, SIZE

import gradsync
from binding.support import MEMORY, ON_GPU, committed, join, mean, put, refused, same, values, zeros


class LikeCupy:
    """A CUDA tensor that shows only what a CuPy array does, which includes the current stream."""

    def __init__(self, tensor: torch.Tensor, **changes: Any) -> None:
        self.tensor, self.changes = tensor, changes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        stream = torch.cuda.current_stream().cuda_stream or 1
        added = {"version": 3, "stream": stream}
        return self.tensor.__cuda_array_interface__ | added | self.changes


class LikeCupyStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.ptr, self.device_id = stream.cuda_stream, DEVICE.index


class Wrapper(torch.Tensor):
    """Like a DTensor, this has a shape and a device, but its elements are elsewhere."""

    @classmethod
    def around(cls, tensor: torch.Tensor) -> Any:
        return cls._make_wrapper_subclass(cls, tensor.shape, device=tensor.device)

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any) -> Any:
        return NotImplemented


def case_every_dtype_of_pytorch() -> None:
    with join() as group:
        for name in ("float32", "float16", "bfloat16", "float64", "int32", "int64", "uint8"):
            tensor = torch.full((2, 1), RANK + 40, dtype=getattr(torch, name), device=DEVICE)
            group.all_reduce(tensor, "sum")
            assert tensor.tolist() == [[123]] * 2, name
        group.all_reduce(torch.empty(0, device=DEVICE))


def case_every_kind_of_host_array() -> None:
    own = [RANK + 40] * 2
    with gradsync.Group() as group:
        for data in (
            *(np.array(own, dtype) for dtype in ("f2", "f4", "f8", "i4", "i8", "u1")),
            *(array.array(code, own) for code in "fdilqB"),
            (ctypes.c_double * 2)(*own),
            bytearray(own),
            memoryview(bytearray([0, *own]))[1:],
        ):
            group.all_reduce(data, "sum")
            assert list(data) == [123] * 2, data
        received = bytearray(SIZE)
        group.all_to_all(bytes([RANK] * SIZE), [1] * SIZE, received, [1] * SIZE)
        assert list(received) == list(range(SIZE))


def case_host_arrays_that_would_be_misread() -> None:
    matrix = np.zeros((2, 3), np.float32)
    with gradsync.Group() as group:
        for words, data in (
            ("not contiguous", matrix.T),
            ("not contiguous", matrix[0, ::-1]),
            ("not contiguous", memoryview(bytearray(4))[::2]),
            ("read-only", np.frombuffer(bytes(4), np.float32)),
            ("read-only", bytes(4)),
            ("read-only", np.float32(1)),
            ("big-endian", matrix.astype(">f4")),
            ("big-endian", memoryview(matrix.astype(">f4"))),
            ("dtype '<c8'", matrix.astype(np.complex64)),
            ("dtype 'h'", array.array("h", [1])),
            ("masked", np.ma.array(matrix)),
            ("not aligned", np.frombuffer(bytearray(5), np.float32, offset=1)),
            ("is a list, which has no address", [1.0]),
        ):
            with refused(words):
                group.all_reduce(data, "sum")
        group.barrier()


def case_arguments_that_would_be_misread() -> None:
    matrix = torch.zeros(2, 3, device=DEVICE)
    elsewhere = np.zeros(1, np.float32) if ON_GPU else gradsync.Buffer(256, 1, "f32", "cuda")
    with join() as group:
        for words, data in (
            ("not contiguous", matrix.t()),
            ("dtype torch.bool", matrix.bool()),
            ("sparse", matrix.cpu().to_sparse()),
            ("negated", torch.ones(1, dtype=torch.complex64).conj().imag),
            ("no memory of its own", Wrapper.around(matrix)),
            ("on meta", matrix.to("meta")),
            (f"must be in {MEMORY} memory", elsewhere),
        ):
            with refused(words):
                group.all_reduce(data)
        with refused("4 elements, which 3 ranks cannot share"):
            group.all_gather(zeros(4))
        with refused("must share the 3 elements of receive"):
            group.all_to_all(zeros(6), [2] * SIZE, zeros(3), [2] * SIZE)
        with refused("dtype f64, not f32"):
            group.sync_gradients(matrix.double())
        with refused("root is 4294967296"):
            group.broadcast(matrix, 2**32)
        grads = gradsync.Reducer(group)
        with refused("needs an array, or a count"):
            grads.add("w")
        with refused("has 7 elements of f32, but the array has 6"):
            grads.add("w", matrix, count=7)
        with refused("null character"):
            grads.add("w\0x", matrix)
        with refused("I32"):
            grads.add("w", matrix.int())
        assert grads.add("w", count=6, dtype="f32") == 0
        grads.commit()
        for wrong in (zeros(5), matrix.half()):
            with refused('"w" has 6 elements of f32, but the array has'):
                grads.bind(0, wrong)
        for id in (-1, 1):
            with refused(f"id (is )?{id}"):
                grads.bind(id, matrix)
        grads.bind(0, data := put(values(6)))
        grads.finish()
        same(data, mean(6))


def case_another_gpus_memory_is_refused() -> None:
    skip_if(not ON_GPU or torch.cuda.device_count() < 2, "it needs two GPUs")
    other = (DEVICE.index + 1) % torch.cuda.device_count()
    with join() as group:
        with refused(f"on GPU {other}, but the group"):
            group.all_reduce(torch.empty(1, device=f"cuda:{other}"))
        with refused(f"the stream is on GPU {other}"):
            group.all_reduce(zeros(1), stream=torch.cuda.Stream(other))


def case_the_default_stream_is_the_arrays_own() -> None:
    """gpusim reports a race if a call takes any other."""
    skip_if(not ON_GPU, "the CPU has no streams")
    for wrap in (lambda tensor: tensor, LikeCupy):
        with join() as group:
            first, second = zeros(4), zeros(2)
            grads = committed(group, wrap(first), wrap(second))
            for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
                torch.cuda.synchronize()
                with torch.cuda.stream(stream):
                    first[:] = put(values(4))
                    grads.ready(0)
                    second[:] = put(values(2))
                    grads.finish()
                    group.all_reduce(wrap(second), "sum")
                    same(first, mean(4))
                    same(second, SIZE * mean(2))


def case_a_given_stream() -> None:
    skip_if(not ON_GPU, "the CPU has no streams")
    side = torch.cuda.Stream()
    with join() as group:
        for stream in (side, side.cuda_stream, LikeCupyStream(side)):
            with torch.cuda.stream(side):
                data = put(values(4)) * 2
            group.all_reduce(LikeCupy(data, stream=None), stream=stream)
            with torch.cuda.stream(side):
                same(data, 2 * mean(4))
        with refused("does not say which stream"):
            group.all_reduce(LikeCupy(data, stream=None))
        with refused("different streams"):
            committed(group, zeros(1), LikeCupy(data, stream=side.cuda_stream)).finish()
        with refused("must be an int, or a stream"):
            group.all_reduce(data, stream="side")
        with refused("not contiguous"):
            group.all_reduce(LikeCupy(data[::2]))
