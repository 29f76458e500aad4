"""Runs a Python program with PyTorch's CUDA build on gpusim. scripts/torch-on-gpusim starts this.

The program may import this module, to read gpusim's counts.
"""

import ctypes
import os
import runpy
import sys
from pathlib import Path
from typing import Any

# These launch nothing, or only call other operators.
_LEFT_ALONE = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("_local_scalar_dense", "_efficientzerotensor", "is_pinned", "_pin_memory"),
    *("_fused_sdp_choice", "_to_sparse", "_fused_rms_norm_backward"),
}
# The host code of these reads what their kernels have computed.
_WAITING = {
    *("equal", "nonzero", "masked_select", "bincount", "repeat_interleave", "histc"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("_linalg_svd", "_linalg_eigh", "linalg_qr"),
}
_registrations: list[object] = []


def count(name: str) -> int:
    """One of the counts in gpusim.h."""
    read = ctypes.CDLL(None).gpusim_read_count
    read.restype = ctypes.c_uint64
    return int(read(name.encode()))


def _dropout(values: Any, probability: float, train: bool | None) -> tuple[Any, Any]:
    """The operator takes no generator, so its twin could not follow the GPU's seed."""
    kept = 1 if train is False else 1 - probability
    mask = values.new_empty(values.shape).bernoulli_(kept)
    return values * mask * (1 / kept if kept else 0), mask.bool()


# The CPU has none of SyncBatchNorm's operators, so these make them of others.


def _by_channel(values: Any) -> Any:
    return values.transpose(0, 1).reshape(values.shape[1], -1).float()


def _along_channels(like: Any, *vectors: Any) -> list[Any]:
    """An absent weight counts as 1."""
    shape = -1, *[1] * (like.dim() - 2)
    return [1 if vector is None else vector.view(shape) for vector in vectors]


def _batch_norm_stats(values: Any, epsilon: float) -> tuple[Any, Any]:
    rows = _by_channel(values)
    return rows.mean(1), (rows.var(1, correction=0) + epsilon).rsqrt()


def _batch_norm_gather_stats_with_counts(*arguments: Any) -> tuple[Any, Any]:
    _, means, inverse_deviations, running_mean, running_variance = arguments[:5]
    momentum, epsilon, counts = arguments[5:]
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (means * shares).sum(0)
    variance = ((inverse_deviations**-2 - epsilon + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + epsilon).rsqrt()


def _batch_norm_elemt(values: Any, weight: Any, bias: Any, *statistics: Any) -> Any:
    scale, shift, mean, inverse = _along_channels(values, weight, bias, *statistics[:2])
    return ((values - mean) * inverse * scale + (0 if bias is None else shift)).to(values.dtype)


def _batch_norm_backward_reduce(grad: Any, values: Any, mean: Any, inverse: Any, *_: Any) -> Any:
    rows = _by_channel(grad)
    total, centred = rows.sum(1), (rows * (_by_channel(values) - mean[:, None])).sum(1)
    return total, centred, centred * inverse, total.clone()


def _batch_norm_backward_elemt(grad: Any, values: Any, *rest: Any) -> Any:
    mean, inverse, weight, total, centred = _along_channels(values, *rest[:5])
    correction = (total + (values - mean) * inverse**2 * centred) / rest[5].sum()
    return ((grad - correction) * inverse * weight).to(values.dtype)


_COMPOSED = {
    function.__name__[1:]: function
    for function in (
        _batch_norm_stats,
        _batch_norm_gather_stats_with_counts,
        _batch_norm_elemt,
        _batch_norm_backward_reduce,
        _batch_norm_backward_elemt,
    )
} | {"native_dropout": _dropout}


def _take_operators(directory: Path) -> None:
    import torch

    operators = ctypes.CDLL(str(directory / "liboperators.so"))
    ctypes.pythonapi.Py_AtExit(operators.gpusim_stop_twins)
    # copy_ has no kernel of its own for CUDA.
    for full in (*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"):
        qualified, _, overload = full.partition(".")
        space, _, name = qualified.partition("::")
        if space != "aten" or name in _LEFT_ALONE or name in _COMPOSED:
            continue
        schema = torch._C._get_schema(qualified, overload)
        is_view = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)
        if not is_view:
            waits = name in _WAITING and not schema.is_mutable
            operators.gpusim_take_operator(full.encode(), waits)
    library = torch.library.Library("aten", "IMPL")
    for name, function in _COMPOSED.items():
        library.impl(name, function, "CUDA")
    # The CPU has no such operator.
    backward = torch.ops.aten._fused_rms_norm_backward.default
    library.impl(backward, torch._decomp.decomposition_table[backward], "CUDA")
    _registrations.append(library)


def _load(directory: Path) -> None:
    # The watchdog of PyTorch's "nccl" backend polls communicators that other threads are using.
    os.environ["GPUSIM_NCCL_ALLOW_POLLS"] = "1"
    os.environ["DISABLE_ADDMM_CUDA_LT"] = "1"
    os.environ["USE_PYTORCH_KERNEL_CACHE"] = "0"
    # PyTorch's RPATH beats LD_LIBRARY_PATH, but a soname that is loaded already beats both. The
    # stubs bring the stand-ins with them.
    ctypes.CDLL(str(directory / "libstubs.so"), ctypes.RTLD_GLOBAL)
    import torch

    _take_operators(directory)
    # These have no twin on the CPU.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def main() -> None:
    """The arguments are the directory of the libraries, and then a file or -c or -m."""
    directory = Path(sys.argv[1])
    del sys.argv[:2]
    if sys.argv[0].startswith("-") and sys.argv[0] not in ("-c", "-m"):
        sys.exit(f"torch-on-gpusim: {sys.argv[0]} is not a program; give a file, -c or -m")
    _load(directory)
    if sys.argv[0] == "-c":
        exec(sys.argv.pop(1), vars(sys.modules["__main__"]))
    elif sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
