"""PyTorch's CUDA build on gpusim computes the right values, and is stopped where it races."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def run(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [HERE.parents[2] / "scripts/torch-on-gpusim", *arguments],
        cwd=HERE,
        env={**os.environ, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
        timeout=900,
    )


def test_right_programs_pass() -> None:
    done = run("programs.py")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "program, operator", [("missing_wait", "add_"), ("missing_record_stream", "mul")]
)
def test_a_planted_race_is_caught(program: str, operator: str) -> None:
    done = run("programs.py", program)
    assert done.returncode != 0 and "gpusim: race on device 0" in done.stderr, done.stderr
    assert f"aten::{operator}" in done.stderr and "aten::zero_" in done.stderr, done.stderr


def test_a_call_that_gpusim_lacks_is_named() -> None:
    # The program's classes can be pickled, as under Python itself.
    code = "import pickle, torch\nclass Own: pass\npickle.dumps(Own())\n"
    done = run("-c", code + "torch.cuda.cudart().cudaHostUnregister(1)")
    assert done.returncode != 0 and "cudaHostUnregister is not simulated" in done.stderr


def test_an_option_of_pythons_is_refused() -> None:
    done = run("-u", "programs.py")
    assert done.returncode != 0 and "-u is not a program" in done.stderr, done.stderr
