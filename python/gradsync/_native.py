"""gradsync.h in ctypes. A test holds these declarations to the header."""

import ctypes
import os
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_size_t,
    c_uint,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

from gradsync import _nvidia

# Each name is an enumerator in lower case, without its prefix.
DTYPES = {"f32": 0, "f16": 1, "bf16": 2, "f64": 3, "i32": 4, "i64": 5, "u8": 6}
OPS = {"average": 0, "sum": 1, "min": 2, "max": 3}
MEMORIES = {"cuda": 0, "host": 1}
WIRES = {"auto": 0, "f32": 1, "bf16": 2, "f16": 3, "low_rank": 4, "int8": 5}
MAX_RANKS = 32768

Enum = c_uint
Interrupted = ctypes.CFUNCTYPE(c_bool, c_void_p)


class Sized(ctypes.Structure):
    """A struct that starts with its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class GroupConfig(Sized):
    _fields_ = [
        ("struct_size", c_size_t),
        ("memory", Enum),
        ("keep_device", c_bool),
        ("no_passthrough", c_bool),
        ("timeout_s", c_double),
        ("min_workers", c_int),
        ("interrupted", Interrupted),
        ("interrupt_context", c_void_p),
        ("orders_launches", c_bool),
    ]


class Id(ctypes.Structure):
    _fields_ = [("bytes", c_char * 256)]


class ReducerConfig(Sized):
    _fields_ = [
        ("struct_size", c_size_t),
        ("bucket_bytes", c_size_t),
        ("in_place_bytes", c_size_t),
        ("sync_every", c_uint64),
        ("op", Enum),
        ("wire", Enum),
        ("measure_norm", c_bool),
        ("defer_scale", c_bool),
        ("ordered", c_bool),
        ("sharded", c_bool),
        ("hold_updates", c_bool),
        ("low_rank", c_uint32),
        ("low_rank_from", c_uint64),
        ("clip_norm", c_double),
        ("model_group", c_void_p),
        ("separate_shards", c_bool),
        ("outer_rate", c_double),
        ("outer_momentum", c_double),
    ]


class Result(Sized):
    _fields_ = [
        ("struct_size", c_size_t),
        ("exchanged", c_bool),
        ("apply", c_bool),
        ("skipped", c_bool),
        ("non_finite", c_bool),
        ("weight", c_double),
        ("norm", c_double),
        ("scale", c_double),
        ("used", POINTER(c_bool)),
    ]


class Verdict(ctypes.Structure):
    _fields_ = [
        ("apply", c_int32),
        ("norm", c_float),
        ("scale", c_float),
        ("reserved", c_int32 * 5),
    ]


class State(Sized):
    _fields_ = [
        ("struct_size", c_size_t),
        ("current_step", c_uint64),
        ("last_sync_step", c_uint64),
        ("pending_updates", POINTER(c_uint64)),
        ("num_tensors", c_size_t),
        ("loss_scale", c_double),
        ("weight", c_double),
        ("weighted", c_bool),
    ]


class Bucket(Sized):
    _fields_ = [
        ("struct_size", c_size_t),
        ("tensors", POINTER(c_size_t)),
        ("num_tensors", c_size_t),
        ("flattened_grad", c_void_p),
        ("size_bytes", c_size_t),
        ("ready_s", c_double),
        ("sent_s", c_double),
        ("done_s", c_double),
    ]


class Stats(Sized):
    _fields_ = [
        ("struct_size", c_size_t),
        ("total_parameters", c_size_t),
        ("parameters_with_grad", c_size_t),
        ("num_buckets", c_size_t),
        ("total_gradient_size_mb", c_float),
        ("world_size", c_uint32),
        ("exchanges", c_uint64),
        ("payload_bytes", c_uint64),
        ("scratch_bytes", c_size_t),
        ("profiled_exchanges", c_uint64),
        ("exchange_s", c_double),
        ("exposed_s", c_double),
        ("last_rank", c_int32),
        ("last_rank_s", c_double),
    ]


class Tensor(Sized):
    _fields_ = [
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("data", c_void_p),
        ("count", c_size_t),
        ("dtype", Enum),
        ("sharded", c_bool),
        ("on_host", c_bool),
        ("shape", POINTER(c_size_t)),
        ("num_dimensions", c_size_t),
    ]


class Recovery(Sized):
    _fields_ = [
        ("struct_size", c_size_t),
        ("generation", c_uint64),
        ("lost", c_int),
        ("joined", c_int),
    ]


Status = Enum
Handle = Stream = Address = c_void_p
Sizes = POINTER(c_size_t)

# The result's type, and then the arguments'.
SIGNATURES: dict[str, list[Any]] = {
    "version": [c_char_p],
    "status_name": [c_char_p, Status],
    "is_failure": [c_bool, Status],
    "last_error": [c_char_p],
    "device_count": [c_int],
    "group_from_env": [Status, POINTER(GroupConfig), POINTER(Handle)],
    "id_create": [Status, POINTER(Id)],
    "group_from_id": [Status, POINTER(Id), c_int, c_int, POINTER(GroupConfig), POINTER(Handle)],
    "group_from_nccl": [Status, Address, POINTER(GroupConfig), POINTER(Handle)],
    "group_for_threads": [Status, c_int, POINTER(GroupConfig), POINTER(Handle)],
    "group_local": [Status, POINTER(GroupConfig), POINTER(Handle)],
    "group_split": [Status, Handle, c_int, c_int, c_char_p, POINTER(Handle)],
    "group_mark_restored": [Status, Handle],
    "group_leave": [None, Handle],
    "group_destroy": [None, Handle],
    "rank": [c_int, Handle],
    "local_rank": [c_int, Handle],
    "num_workers": [c_int, Handle],
    "is_distributed": [c_bool, Handle],
    "device": [c_int, Handle],
    "set_timeout": [Status, Handle, c_double],
    "timeout": [c_double, Handle],
    "group_status": [Status, Handle],
    "group_abort": [None, Handle, c_char_p],
    "sync_gradients": [Status, Handle, Address, c_size_t, Stream],
    "all_reduce": [Status, Handle, Address, c_size_t, Enum, Enum, Stream],
    "broadcast": [Status, Handle, Address, c_size_t, Enum, c_int, Stream],
    "reduce_scatter": [Status, Handle, Address, c_size_t, Enum, Enum, Stream],
    "reduce_scatter_to": [Status, Handle, Address, Address, c_size_t, Enum, Enum, Stream],
    "all_gather": [Status, Handle, Address, c_size_t, Enum, Stream],
    "all_to_all": [Status, Handle, Address, Sizes, Address, Sizes, Enum, Stream],
    "broadcast_host": [Status, Handle, Address, c_size_t, c_int],
    "all_reduce_scalars": [Status, Handle, POINTER(c_double), c_size_t, Enum],
    "barrier": [Status, Handle],
    "wait": [Status, Handle],
    "allocate": [Status, Handle, c_size_t, POINTER(Address)],
    "free": [None, Handle, Address],
    "reducer_create": [Status, Handle, POINTER(ReducerConfig), POINTER(Handle)],
    "reducer_add": [Status, Handle, c_char_p, Address, c_size_t, Enum],
    "reducer_set_rows": [Status, Handle, c_size_t, c_size_t],
    "reducer_commit": [Status, Handle],
    "reducer_destroy": [None, Handle],
    "reducer_set_exchange": [Status, Handle, c_bool],
    "reducer_add_weight": [Status, Handle, c_double],
    "reducer_set_loss_scale": [Status, Handle, c_double],
    "reducer_bind": [Status, Handle, c_size_t, Address],
    "reducer_ready": [Status, Handle, c_size_t, c_size_t, Stream],
    "reducer_absent": [Status, Handle, c_size_t, Stream],
    "reducer_skip": [Status, Handle],
    "reducer_finish": [Status, Handle, Stream],
    "reducer_result": [Status, Handle, POINTER(Result)],
    "reducer_verdict": [Address, Handle],
    "reducer_broadcast": [Status, Handle, c_int, Stream],
    "reducer_shard": [Status, Handle, c_size_t, Sizes, Sizes],
    "reducer_gather": [Status, Handle, Stream],
    "reducer_compare": [Status, Handle, POINTER(c_bool), Stream],
    "reducer_replan": [Status, Handle],
    "reducer_exclude_from_norm": [Status, Handle, c_size_t],
    "reducer_end_bucket": [Status, Handle],
    "reducer_keep_verdict": [Status, Handle],
    "reducer_bind_shard": [Status, Handle, c_size_t, Address],
    "reducer_prefetch": [Status, Handle, c_size_t, c_size_t, Stream],
    "reducer_await": [Status, Handle, c_size_t, c_size_t, Stream],
    "reducer_state": [Status, Handle, POINTER(State)],
    "state_should_sync": [c_bool, POINTER(State), c_uint64],
    "reducer_mark_synced": [Status, Handle],
    "reducer_save": [Status, Handle, Address, Sizes],
    "reducer_load": [Status, Handle, Address, c_size_t],
    "reducer_bucket": [Status, Handle, c_size_t, POINTER(Bucket)],
    "reducer_flatten": [Status, Handle, c_size_t, Address, c_double, Stream],
    "reducer_unflatten": [Status, Handle, c_size_t, Address, c_double, Stream],
    "reducer_stats": [Status, Handle, POINTER(Stats)],
    "reducer_tensor": [Status, Handle, c_size_t, POINTER(Tensor)],
    "checkpoint_save": [Status, Handle, c_char_p, POINTER(Tensor), c_size_t, Stream],
    "checkpoint_load": [Status, Handle, c_char_p, POINTER(Tensor), c_size_t, Stream],
    "snapshot_take": [Status, Handle, POINTER(Tensor), c_size_t, Stream],
    "snapshot_restore": [Status, Handle, POINTER(Tensor), c_size_t, Stream, POINTER(c_bool)],
    "snapshot_save": [Status, Handle, c_char_p],
    "snapshot_wait": [Status, Handle],
    "group_recover": [Status, Handle, POINTER(Tensor), c_size_t, Stream, POINTER(Recovery)],
}

_nvidia.announce_directories()
# This needs only libc. NVIDIA's libraries wait for the first CUDA group.
library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "lib", "libgradsync.so.0"))
for _name, (_result, *_arguments) in SIGNATURES.items():
    _function = getattr(library, f"gradsync_{_name}")
    _function.restype, _function.argtypes = _result, _arguments
