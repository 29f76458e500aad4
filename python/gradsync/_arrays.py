"""Finds the address, type and stream of an array, without importing the library that made it."""

from __future__ import annotations

import ctypes
import math
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from gradsync._errors import Refused, whole

# A PyTorch tensor, a Buffer, or an object with __cuda_array_interface__, __array_interface__ or
# the buffer protocol. No one protocol covers these.
Array: TypeAlias = Any
# None for the arrays' own; a cudaStream_t as an int; or a stream of PyTorch, CuPy or cuda.core.
Stream: TypeAlias = Any
Dtype: TypeAlias = Literal["f32", "f16", "bf16", "f64", "i32", "i64", "u8"]
Memory: TypeAlias = Literal["host", "cuda"]

ITEM_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "f64": 8, "i32": 4, "i64": 8, "u8": 1}
_TORCH_DTYPES: dict[str, Dtype] = {
    "torch.float32": "f32",
    "torch.float16": "f16",
    "torch.bfloat16": "bf16",
    "torch.float64": "f64",
    "torch.int32": "i32",
    "torch.int64": "i64",
    "torch.uint8": "u8",
}
_TYPESTRS: dict[str, Dtype] = {
    "f4": "f32",
    "f2": "f16",
    "f8": "f64",
    "i4": "i32",
    "i8": "i64",
    "u1": "u8",
}
# The buffer protocol's formats, as the kinds of a typestr.
_KINDS = dict.fromkeys("efd", "f") | dict.fromkeys("bhilq", "i") | dict.fromkeys("BHILQc", "u")
_LEGACY_STREAM = 1  # cudaStreamLegacy, which is how __cuda_array_interface__ spells stream 0


class Buffer:
    """`count` contiguous elements at a raw address, which nothing can check.

    `owner` is kept alive for as long as the library may touch the memory, and gives the default
    stream if it is an array. Without an owner, keeping the memory is the caller's job.
    """

    __module__ = "gradsync"
    __slots__ = ("address", "count", "dtype", "memory", "owner", "shape")

    def __init__(
        self,
        address: int,
        count: int,
        dtype: Dtype,
        memory: Memory,
        owner: object = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        if dtype not in ITEM_BYTES:
            raise Refused(f"dtype is {dtype!r}; it must be one of {', '.join(ITEM_BYTES)}")
        self.address, self.count = whole("address", address), whole("count", count)
        self.dtype, self.memory, self.owner, self.shape = dtype, memory, owner, shape

    @property
    def nbytes(self) -> int:
        return self.count * ITEM_BYTES[self.dtype]

    def has_moved(self) -> bool:
        """Whether the owner's memory is no longer at `address`. Only a tensor can say."""
        return False

    def was_dropped(self) -> bool:
        """Whether this is a gradient that PyTorch has let go of, as in zero_grad()."""
        return False

    def __repr__(self) -> str:
        return f"Buffer({self.address:#x}, {self.count}, {self.dtype!r}, {self.memory!r})"


class _TensorBuffer(Buffer):
    __slots__ = ("gradient",)
    gradient: weakref.ref[Any] | None

    def was_dropped(self) -> bool:
        return self.gradient is not None and self.gradient() is None

    def has_moved(self) -> bool:
        tensor: Any = self.owner
        return bool(self.count and tensor.data_ptr() != self.address)


class _PyBuffer(ctypes.Structure):
    """CPython's Py_buffer, of which only the address is read."""

    _fields_ = [("buf", ctypes.c_void_p), ("others", ctypes.c_void_p * 10)]


def _refuse_dtype(name: str, found: object) -> Refused:
    known = ", ".join(ITEM_BYTES)
    return Refused(f"{name} has the dtype {found}; it must be one of {known}", "UNSUPPORTED")


def _refuse_gaps(name: str) -> Refused:
    return Refused(f"{name} is not contiguous in row-major order; pass a contiguous copy")


def _dtype_of(name: str, typestr: str, spelling: str) -> Dtype:
    if typestr[1:] not in _TYPESTRS:
        raise _refuse_dtype(name, repr(spelling))
    if typestr[0] in ">!" and typestr[1:] != "u1":
        raise Refused(
            f"{name} is big-endian; convert it to the machine's byte order", "UNSUPPORTED"
        )
    return _TYPESTRS[typestr[1:]]


def _is_tensor(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_tensor(name: str, tensor: Any) -> Buffer:
    dtype = _TORCH_DTYPES.get(str(tensor.dtype))
    if dtype is None:
        raise _refuse_dtype(name, tensor.dtype)
    if not tensor.is_cpu and not tensor.is_cuda:
        raise Refused(f"{name} is on {tensor.device}, which is not the CPU or a GPU", "UNSUPPORTED")
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or tensor.is_neg():
        raise Refused(f"{name} is sparse, nested or lazily negated; pass a plain tensor")
    if not tensor.is_contiguous():
        raise _refuse_gaps(name)
    address, count = tensor.data_ptr(), tensor.numel()
    if count and address == tensor.storage_offset() * tensor.element_size():
        raise Refused(f"{name} is a {type(tensor).__name__} that has no memory of its own")
    # The alias keeps this memory, even if the program gives the tensor other data.
    memory: Memory = "cuda" if tensor.is_cuda else "host"
    buffer = _TensorBuffer(address, count, dtype, memory, tensor.detach(), tensor.shape)
    # A .grad has a second holder, its parameter.
    is_gradient = not tensor.requires_grad and tensor._use_count() > 1
    buffer.gradient = weakref.ref(tensor) if is_gradient else None
    return buffer


def _is_row_major(shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> bool:
    expected = item_bytes
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _from_interface(
    name: str, array: Array, interface: dict[str, Any], memory: Memory
) -> tuple[Buffer, bool]:
    dtype = _dtype_of(name, interface["typestr"], interface["typestr"])
    shape, strides = interface["shape"], interface.get("strides")
    count = math.prod(shape)
    if count and strides and not _is_row_major(shape, strides, ITEM_BYTES[dtype]):
        raise _refuse_gaps(name)
    if interface.get("mask") is not None or hasattr(type(array), "mask"):
        raise Refused(f"{name} is a masked array, whose mask would be ignored", "UNSUPPORTED")
    address, is_read_only = interface["data"]
    return Buffer(address or 0, count, dtype, memory, array, shape), is_read_only


def _from_buffer_protocol(name: str, array: Array) -> tuple[Buffer, bool]:
    try:
        view = memoryview(array)  # while this exists, the array cannot be resized or closed
    except TypeError:
        raise Refused(
            f"{name} is a {type(array).__name__}, which has no address; pass an array of NumPy, "
            "CuPy or PyTorch, or a gradsync.Buffer"
        ) from None
    order, kind = view.format[:-1] or "=", _KINDS.get(view.format[-1], "?")
    dtype = _dtype_of(name, f"{order}{kind}{view.itemsize}", view.format)
    if view.nbytes and not view.c_contiguous:
        raise _refuse_gaps(name)
    raw = _PyBuffer()
    if view.nbytes:
        ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), ctypes.byref(raw), 0)
        ctypes.pythonapi.PyBuffer_Release(ctypes.byref(raw))
    count = view.nbytes // view.itemsize
    return Buffer(raw.buf or 0, count, dtype, "host", view, view.shape), view.readonly


def _describe(name: str, array: Array) -> tuple[Buffer, bool]:
    """Also returns whether the array is read-only."""
    if _is_tensor(array):
        return _from_tensor(name, array), False
    if interface := getattr(array, "__cuda_array_interface__", None):
        return _from_interface(name, array, interface, "cuda")
    interface = getattr(array, "__array_interface__", None)
    # The interface of a NumPy scalar, which has a "__ref", describes a temporary copy.
    if interface and isinstance(interface.get("data"), tuple) and "__ref" not in interface:
        return _from_interface(name, array, interface, "host")
    return _from_buffer_protocol(name, array)


def describe(name: str, array: Array, memory: Memory | None, writes: bool = True) -> Buffer:
    """Refuses an array that the library would misread. With no `memory`, either kind will do."""
    buffer, is_read_only = (array, False) if isinstance(array, Buffer) else _describe(name, array)
    if is_read_only and writes:
        raise Refused(f"{name} is read-only, but the call writes to it")
    if buffer.memory != memory and (memory or buffer.memory not in ("host", "cuda")):
        wanted = memory or "host or cuda"
        raise Refused(f"{name} is in {buffer.memory} memory, but must be in {wanted} memory")
    return buffer


def _given_stream(stream: Stream, device: int) -> int:
    # PyTorch and CuPy each have their own names for a stream's GPU and for its handle.
    own = getattr(stream, "device_index", getattr(stream, "device_id", device))
    if own not in (device, -1):
        raise Refused(f"the stream is on GPU {own}, but the group is on GPU {device}")
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise Refused(f"stream is {stream!r}; it must be an int, or a stream of PyTorch or CuPy")
    return whole("stream", handle)


def _default_stream(buffers: Iterable[Buffer | None], device: int) -> int:
    """The stream on which the arrays' own library would queue its next kernel."""
    streams, has_tensors = set(), False
    for buffer in buffers:
        if buffer is None or buffer.memory == "host":
            continue
        if _is_tensor(buffer.owner):
            has_tensors = True
            continue
        stream = getattr(buffer.owner, "__cuda_array_interface__", {}).get("stream")
        if stream is None:
            raise Refused("a CUDA array does not say which stream it is used on; pass `stream`")
        streams.add(0 if stream == _LEGACY_STREAM else stream)
    if has_tensors:
        streams.add(sys.modules["torch"].cuda.current_stream(device).cuda_stream)
    if len(streams) > 1:
        raise Refused("the arrays are used on different streams; order those, and pass `stream`")
    return int(streams.pop()) if streams else 0


def stream_for(stream: Stream, buffers: Iterable[Buffer | None], device: int) -> int:
    """The cudaStream_t for a call on these buffers. `device` is the group's, or -1 on the host."""
    if device < 0:
        return 0
    if stream is None:
        return _default_stream(buffers, device)
    return whole("stream", stream) if type(stream) is int else _given_stream(stream, device)


class _DeviceView:
    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


def view_of(address: int, nbytes: int, memory: Memory) -> Array:
    """Bytes in the form that array libraries adopt. An array that is made of it keeps it alive."""
    if memory == "cuda":
        return _DeviceView(address, nbytes)
    kind = ctypes.c_ubyte * nbytes
    return kind.from_address(address) if address else kind()
