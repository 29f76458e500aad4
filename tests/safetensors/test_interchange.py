"""usage: test_interchange.py BUILD_DIRECTORY MODEL_CACHE

Checks gradsync's checkpoints against Python's safetensors package and a published model.
"""

import ctypes
import subprocess
import sys
import tempfile
import unittest
import zlib
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save_file

BUILD, MODEL_CACHE = map(Path, sys.argv[1:3])
# In the order of gradsync_dtype. NumPy has no BF16, so uint16 holds its bits.
DTYPES = {
    "float32": "F32",
    "float16": "F16",
    "uint16": "BF16",
    "float64": "F64",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
}
MEMORY_HOST, ERR_FILE = 1, 4

library = ctypes.CDLL(str(BUILD.resolve() / "libgradsync.so"))
library.gradsync_last_error.restype = ctypes.c_char_p


class GroupConfig(ctypes.Structure):
    _fields_ = (("struct_size", ctypes.c_size_t), ("memory", ctypes.c_int))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("count", ctypes.c_size_t),
        ("dtype", ctypes.c_int),
        ("sharded", ctypes.c_bool),
        ("on_host", ctypes.c_bool),
        ("shape", ctypes.POINTER(ctypes.c_size_t)),
        ("num_dimensions", ctypes.c_size_t),
    )


def describe(name, array):
    return Tensor(
        struct_size=ctypes.sizeof(Tensor),
        name=name.encode(),
        data=array.ctypes.data,
        count=array.size,
        dtype=list(DTYPES).index(array.dtype.name),
        shape=(ctypes.c_size_t * (array.ndim + 1))(*array.shape),
        num_dimensions=array.ndim,
    )


def awkward_arrays():
    random = np.random.default_rng(1)
    arrays = {dtype: random.uniform(0, 200, (3, 1, 5)).astype(dtype) for dtype in DTYPES}
    arrays["scalar"] = np.array(7, np.int64)
    arrays["empty"] = np.zeros((0, 4), np.float32)
    arrays['"\\/\b\t\n\x7f \xe9 \u65e5 \u2028 \U0001f600'] = random.random(2_000_003, np.float32)
    return arrays


class Interchange(unittest.TestCase):
    def setUp(self):
        self.group = ctypes.c_void_p()
        config = GroupConfig(ctypes.sizeof(GroupConfig), MEMORY_HOST)
        status = library.gradsync_group_local(ctypes.byref(config), ctypes.byref(self.group))
        self.assertEqual(status, 0)
        self.addCleanup(library.gradsync_group_destroy, self.group)
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.path = Path(directory.name, "state.safetensors")

    def call(self, function, path, arrays, expected=0):
        tensors = (Tensor * len(arrays))(*(describe(*item) for item in arrays.items()))
        status = function(self.group, bytes(path), tensors, ctypes.c_size_t(len(arrays)), None)
        self.assertEqual(status, expected, library.gradsync_last_error())

    def assert_loads_as(self, path, arrays):
        loaded = {name: np.ones_like(array) for name, array in arrays.items()}
        self.call(library.gradsync_checkpoint_load, path, loaded)
        for name, array in arrays.items():
            self.assertEqual(loaded[name].tobytes(), array.tobytes(), name)

    def test_python_reads_our_file(self):
        arrays = awkward_arrays()
        self.call(library.gradsync_checkpoint_save, self.path, arrays)
        found = dict(deserialize(self.path.read_bytes()))
        self.assertEqual(found.keys(), arrays.keys())
        with safe_open(self.path, "numpy") as file:
            metadata = file.metadata()
        self.assertEqual(metadata["gradsync.version"], "1")
        for name, array in arrays.items():
            self.assertEqual(found[name]["dtype"], DTYPES[array.dtype.name])
            self.assertEqual(tuple(found[name]["shape"]), array.shape)
            self.assertEqual(bytes(found[name]["data"]), array.tobytes())
            self.assertEqual(metadata[f"gradsync.crc32.{name}"], f"{zlib.crc32(array):08x}")

    def test_we_read_pythons_file(self):
        arrays = awkward_arrays()
        other_types = {"mask": np.ones(3, bool), "short": arrays.pop("uint16")}
        save_file(arrays | other_types, self.path, {"note": "\U0001f600"})
        self.assert_loads_as(self.path, arrays)
        self.call(library.gradsync_checkpoint_load, self.path, {"mask": np.ones(3, "u1")}, ERR_FILE)

    def test_a_published_model_loads_and_is_a_layout(self):
        model = Path(
            hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", cache_dir=MODEL_CACHE)
        )
        arrays = load_file(model)
        self.assertEqual(arrays["fc.weight"].shape, (1000, 512))
        self.assert_loads_as(model, arrays)
        self.assert_loads_as(model.parent, arrays)
        floats = sum(array.dtype.kind == "f" for array in arrays.values())
        self.assertLess(floats, len(arrays))
        plan = subprocess.check_output([BUILD / "gradsync", "plan", model.parent], text=True)
        self.assertIn(f"{floats} tensors", plan)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1], verbosity=2)
