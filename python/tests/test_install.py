"""Installs the package in each way into a new environment, and uses it outside the checkout."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import gradsync

ROOT = Path(__file__).parents[2]
PROGRAM = """
import gradsync, importlib.metadata, importlib.resources, sys
assert gradsync.__file__.startswith(sys.prefix)
assert importlib.metadata.version("gradsync") == gradsync.__version__
assert importlib.resources.files("gradsync").joinpath("py.typed").is_file()
assert gradsync.Group().all_reduce_scalars([1], "sum") == [2]
"""


@pytest.mark.parametrize("way", ["wheel", "directory", "git"])
def test_install(way: str, tmp_path: Path) -> None:
    wheel = os.environ.get("GRADSYNC_TEST_WHEEL")
    if way == "wheel" and not wheel:
        pytest.skip("scripts/test-python builds the wheel")
    if way == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    source = {"wheel": wheel, "directory": ROOT, "git": f"git+file://{ROOT}"}[way]
    venv.create(tmp_path)
    python, command = tmp_path / "bin/python", tmp_path / "bin/gradsync"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    # The wheel has the full build. These two are quick ones, as on a machine without CUDA.
    environment["CMAKE_ARGS"] = "-DGRADSYNC_CUDA=OFF -DCMAKE_C_FLAGS_RELWITHDEBINFO=-O0"

    def run(*words: object) -> str:
        arguments = [str(word) for word in words]
        return subprocess.check_output(arguments, cwd=tmp_path, env=environment, text=True)

    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", source)
    assert gradsync.__version__ in run(command, "--version")
    run(command, "run", "-n", 2, "--", python, "-c", PROGRAM)


@pytest.mark.parametrize(
    "version, is_refused", [("2.7.1+cu126", True), ("2.8.0a0+5228986", False), ("2.10.0", False)]
)
def test_an_old_pytorch_is_refused(version: str, is_refused: bool, tmp_path: Path) -> None:
    """The stand-in has only a version, so an accepted one fails at the next import."""
    (tmp_path / "torch.py").write_text(f"__version__ = {version!r}")
    command = [sys.executable, "-c", "import gradsync.torch"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    wanted = f"needs PyTorch 2.8 or later, but .* is {version[:5]}"
    assert re.search(wanted if is_refused else "No module named 'torch.distributed'", errors), (
        errors
    )
