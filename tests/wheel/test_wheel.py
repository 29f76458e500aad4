"""Uses the wheel of `make wheel` in a new environment. scripts/test-wheel runs this."""

import os
import re
import struct
import subprocess
import sys
import venv
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WHEEL = Path(os.environ["GRADSYNC_TEST_WHEEL"])
# Each runtime is the oldest of its major version that gradsync takes.
PACKAGES = {
    12: {
        "libcudart.so.12": ("nvidia-cuda-runtime-cu12", "12.1.105"),
        "libcublas.so.12": ("nvidia-cublas-cu12", "12.8.4.1"),
        "libnccl.so.2": ("nvidia-nccl-cu12", "2.27.3"),
    },
    13: {
        "libcudart.so.13": ("nvidia-cuda-runtime", "13.0.48"),
        "libcublas.so.13": ("nvidia-cublas", "13.1.0.3"),
        "libnccl.so.2": ("nvidia-nccl-cu13", "2.32.7"),
    },
}
COUNT = "import gradsync; gradsync.device_count()"
LOW_RANK = "--memory=cuda", "--no-passthrough", "--low-rank=2", "-n1", "--cases=clip", "layout.tsv"
each_major = pytest.mark.parametrize("major", PACKAGES)


def gpusim(major: int) -> Path:
    return ROOT / f"build-wheel/gpusim-{major}/gpusim"


def module(major: int) -> str:
    return f"libgradsync_cuda{major}.so"


@dataclass
class Outcome:
    status: int
    output: str
    loaded: dict[str, Path]  # the CUDA module and NVIDIA's libraries, by name


class Environment:
    """Has the wheel installed, and nothing else on its PATH: no compiler, for one."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        venv.create(self.directory, symlinks=True)
        (self.site,) = self.directory.glob("lib/*/site-packages")
        # Only gpusim has a GPU with such a number, so NVIDIA's libraries find none on any machine.
        self.variables = {"GPUSIM_DEVICES": "256", "CUDA_VISIBLE_DEVICES": "200,201"}
        self.variables |= {"PATH": f"{self.directory}/bin", "NCCL_SOCKET_IFNAME": "lo"}
        pip = sys.executable, "-m", "pip", "--python", "bin/python"
        self.succeed(*pip, "install", "--no-index", "--no-compile", WHEEL)
        (self.directory / "layout.tsv").write_text("name\tshape\tready\nw\t64x64\t1\nb\t64\t0\n")

    def run(self, *words: object, **variables: object) -> Outcome:
        log = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": self.directory / "loader"}
        done = subprocess.run(
            [str(word) for word in words],
            cwd=self.directory,
            env={name: str(value) for name, value in (self.variables | log | variables).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        loaded: dict[str, Path] = {}
        for file in self.directory.glob("loader.*"):
            pattern = r"calling init: (.*/lib(?:cudart|cublas|nccl|gradsync_cuda\d+)\.so.*)"
            for path in map(Path, re.findall(pattern, file.read_text())):
                assert loaded.setdefault(path.name, path) == path, "two copies were loaded"
            file.unlink()
        return Outcome(done.returncode, done.stdout, loaded)

    def succeed(self, *words: object, **variables: object) -> Outcome:
        outcome = self.run(*words, **variables)
        assert outcome.status == 0, outcome.output
        return outcome

    def add(self, major: int, name: str) -> Path:
        """Puts one of NVIDIA's packages where pip would, and returns the library's path."""
        command = ROOT / "scripts/nvidia-package", *PACKAGES[major][name]
        package = Path(subprocess.check_output(command, text=True).strip())
        (library,) = package.rglob(name)
        directory = self.site / library.parent.relative_to(package)
        directory.mkdir(parents=True, exist_ok=True)
        for file in library.parent.glob("*.so*"):
            (directory / file.name).symlink_to(file)
        return directory / name

    def add_pytorch(self, major: int) -> None:
        """The package reads only this file of PyTorch's."""
        (self.site / "torch").mkdir()
        (self.site / "torch/version.py").write_text(f"cuda: Optional[str] = '{major}.6'\n")

    def stand_in(self, major: int, *names: str) -> Path:
        """Returns a directory with some of gpusim's libraries."""
        directory = self.directory / "stand-ins"
        directory.mkdir()
        for name in names:
            (directory / name).symlink_to(gpusim(major) / name)
        return directory


@pytest.fixture
def user(tmp_path: Path) -> Environment:
    return Environment(tmp_path)


# ---- What the file holds -------------------------------------------------------------------------


def test_it_holds_only_gradsync_and_no_path_of_the_build(user: Environment) -> None:
    assert WHEEL.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    with zipfile.ZipFile(WHEEL) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    binaries = {name for name, data in files.items() if data.startswith(b"\x7fELF")}
    names = "bin/gradsync", "lib/libgradsync.so.0", f"lib/{module(12)}", f"lib/{module(13)}"
    assert binaries == {f"gradsync/{name}" for name in names}
    for name in binaries:
        assert bytes(ROOT) not in files[name] and b"/.cache/" not in files[name], name
        entries = subprocess.check_output(["objdump", "-p", user.site / name], text=True)
        assert set(re.findall(r"R(?:UN)?PATH +(.*)", entries)) <= {"$ORIGIN", "$ORIGIN/../lib"}


def images_of_each_source(library: bytes) -> Iterator[set[str]]:
    """Reads the headers of the fat binaries, as tests/gpusim/ptx/module.c does."""
    for header in re.finditer(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)), library):
        (size,) = struct.unpack_from("<Q", library, header.end())
        offset, images = header.start() + 16, set()
        while offset < header.start() + 16 + size:
            kind, head, body, architecture = struct.unpack_from("<H2xIQ12xI", library, offset)
            images.add(f"{'compute' if kind == 1 else 'sm'}_{architecture}")
            offset += head + body
        yield images


@each_major
def test_it_has_kernels_for_every_gpu(major: int) -> None:
    with zipfile.ZipFile(WHEEL) as wheel:
        found = list(images_of_each_source(wheel.read(f"gradsync/lib/{module(major)}")))
    wanted = {"sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_75"}
    assert found == [wanted for _ in ROOT.glob("cuda/*.cu")]


# ---- With neither --------------------------------------------------------------------------------


def test_without_cuda_the_host_works_and_a_gpu_is_refused(user: Environment) -> None:
    hider = user.directory / "hider.so"
    source = ROOT / "tests/loading/hide_libraries.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", source, "-o", hider], check=True)
    user.variables |= {"LD_AUDIT": str(hider), "HIDDEN_LIBRARIES": "*/lib@(cuda|nccl|cublas)*"}
    program = f"{COUNT}; print(gradsync.Group().all_reduce_scalars([1.5], 'sum'))"
    outcome = user.succeed("gradsync", "run", "-n", 2, "--", "python", "-c", program)
    assert outcome.output.count("[3.0]") == 2 and not outcome.loaded
    for command in (
        ("python", "-c", "import gradsync; gradsync.Group('cuda')"),
        ("gradsync", "check", "--memory", "cuda"),
    ):
        outcome = user.run(*command)
        assert outcome.status != 0
        assert "libcudart.so.12 or libcudart.so.13; install PyTorch" in outcome.output


# ---- With NVIDIA's libraries, which find no GPU --------------------------------------------------


@each_major
def test_pytorchs_runtime_is_chosen(user: Environment, major: int) -> None:
    """The module is opened with RTLD_NOW, so one that loads has all its symbols."""
    runtimes = {each: user.add(each, f"libcudart.so.{each}") for each in PACKAGES}
    user.add_pytorch(major)
    wanted = {runtimes[major], user.site / "gradsync/lib" / module(major)}
    assert set(user.succeed("python", "-c", COUNT).loaded.values()) == wanted
    # As on a cluster that has put its own toolkit on the path.
    outcome = user.run("gradsync", "check", "--memory", "cuda", LD_LIBRARY_PATH=gpusim(25 - major))
    assert set(outcome.loaded.values()) == wanted
    assert "there is no GPU to use" in outcome.output


@each_major
def test_a_loaded_runtime_is_chosen(user: Environment, major: int) -> None:
    runtimes = {each: user.add(each, f"libcudart.so.{each}") for each in PACKAGES}
    user.add_pytorch(25 - major)
    outcome = user.succeed(
        "python", "-c", f"import ctypes; ctypes.CDLL('{runtimes[major]}'); {COUNT}"
    )
    assert set(outcome.loaded) == {runtimes[major].name, module(major)}


@each_major
def test_the_runtime_is_found_without_pytorch_and_in_another_site(
    user: Environment, major: int
) -> None:
    user.site = user.directory / "another site"
    runtime = user.add(major, f"libcudart.so.{major}")
    outcome = user.succeed("python", "-c", COUNT, PYTHONPATH=user.site)
    assert outcome.loaded[runtime.name] == runtime and module(major) in outcome.loaded


def test_condas_libraries_are_found(user: Environment) -> None:
    (user.directory / "conda-meta").mkdir()
    runtime = user.directory / "lib/libcudart.so.12"
    runtime.symlink_to(gpusim(12) / runtime.name)
    assert user.succeed("python", "-c", COUNT).loaded[runtime.name] == runtime


def test_a_damaged_library_is_named(user: Environment) -> None:
    runtime = user.add(13, "libcudart.so.13")
    runtime.unlink()
    runtime.write_text("cut short")
    outcome = user.run("gradsync", "check", "--memory", "cuda")
    assert outcome.status != 0 and f"could not be loaded from {runtime} (" in outcome.output


@each_major
@pytest.mark.parametrize(
    "name, failure", [("nccl", "NCCL failed while connecting"), ("cublas", "cublasCreate failed")]
)
def test_nccl_and_cublas_are_bound(user: Environment, major: int, name: str, failure: str) -> None:
    """gpusim plays the other two. A library is called only once its whole table is filled."""
    (soname,) = (each for each in PACKAGES[major] if name in each)
    library = user.add(major, soname)
    others = user.stand_in(major, *PACKAGES[major].keys() - {soname})
    outcome = user.run("gradsync", "bench", *LOW_RANK, LD_LIBRARY_PATH=others)
    assert outcome.loaded[soname] == library
    assert failure in outcome.output


# ---- On gpusim -----------------------------------------------------------------------------------


@each_major
def test_steps_on_gpusim(user: Environment, major: int) -> None:
    """LD_LIBRARY_PATH overrides the environment's copies. Both commands check every element."""
    for name in PACKAGES[major]:
        user.add(major, name)
    user.add_pytorch(major)
    user.variables["LD_LIBRARY_PATH"] = str(gpusim(major))
    launch = "gradsync", "run", "--", "gradsync"
    output = user.succeed(*launch, "check").output
    assert "OK: 2 ranks, CUDA memory" in output
    assert re.search(rf" 1: gpusim.* CUDA {major}\.", output), output
    assert set(user.succeed(*launch, "bench", *LOW_RANK).loaded) == {
        *PACKAGES[major],
        module(major),
    }


@each_major
def test_glibc_2_28_with_the_systems_cuda(user: Environment, major: int) -> None:
    """The ranks run on the C library that the wheel was built for, whose own path has gpusim."""
    glibc = ROOT / ".cache/toolchain-12/x86_64-conda-linux-gnu/sysroot/lib64"
    loader = glibc / "ld-2.28.so", "--inhibit-cache", "--library-path", f"{glibc}:{gpusim(major)}"
    check = user.site / "gradsync/bin/gradsync", "check", "--memory"
    for memory in "host", "cuda":
        outcome = user.succeed("gradsync", "run", "-n", 2, "--", *loader, *check, memory)
        assert "OK: 2 ranks" in outcome.output
    assert module(major) in outcome.loaded
