"""Starts ranks for the tests. Importing PyTorch is slow, so one job runs a whole file of cases."""

import functools
import importlib
import os
import re
import subprocess
import sys
import tempfile
import traceback
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradsync

HERE = Path(__file__).parent
# The cases run on CUDA tensors, and beside NCCL instead of Gloo, if this is "cuda".
DEVICE_TYPE = os.environ.get("GRADSYNC_TEST_DEVICE", "cpu")
# What runs a rank's program: this interpreter, or scripts/torch-on-gpusim.
RUNNER = os.environ.get("GRADSYNC_TEST_RUNNER", sys.executable)


def run_ranks(ranks: int, *arguments: Any, options: tuple[str, ...] = ()) -> tuple[int, str]:
    """Runs Python with these arguments on each rank, and returns the status and all output."""
    launcher = [sys.executable, "-m", "gradsync", "run", "-n", str(ranks), *options, "--"]
    with tempfile.TemporaryDirectory() as directory:
        settings = {
            "PYTHON": sys.executable,
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "GRADSYNC_TEST_DIRECTORY": directory,
        }
        done = subprocess.run(
            [*launcher, RUNNER, *map(str, arguments)],
            env={"GRADSYNC_TIMEOUT": "120", **os.environ, **settings},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
    return done.returncode, done.stdout


def _topics(file: str) -> list[Path]:
    """The cases of NAME_cases.py include those of the files in NAME/."""
    return sorted((HERE / Path(file).name.removesuffix("_cases.py")).glob("*.py"))


def cases_in(file: str) -> list[str]:
    source = "".join(path.read_text() for path in (HERE / file, *_topics(file)))
    return re.findall(r"^def case_(\w+)", source, re.MULTILINE)


@functools.cache
def _run_cases(file: str, ranks: int) -> tuple[int, str]:
    return run_ranks(ranks, HERE / file)


def assert_passed(file: str, case: str, ranks: int = 2) -> None:
    status, output = _run_cases(file, ranks)
    reasons = re.findall(rf"\[skipped {case}: (.*)\]", output)
    skip_if(len(reasons) == ranks, "".join(reasons[:1]))
    assert output.count(f"[passed {case}]") == ranks, output
    assert status == 0 or "FAILED" in output, output


def main(namespace: dict[str, Any], between: Callable[[], object] = lambda: None) -> None:
    """On a rank: runs a file's cases, or those that the command line names."""
    failed, file = False, Path(namespace["__file__"]).name
    for path in _topics(file):
        namespace = namespace | vars(importlib.import_module(f"{path.parent.name}.{path.stem}"))
    for name in sys.argv[1:] or cases_in(file):
        try:
            namespace[f"case_{name}"]()
            os.write(1, f"[passed {name}]\n".encode())
        except unittest.SkipTest as reason:
            os.write(1, f"[skipped {name}: {reason}]\n".encode())
        except Exception:
            failed = True
            report = f"FAILED {name}: on rank {os.environ['RANK']}\n{traceback.format_exc()}"
            os.write(1, report.encode())
        between()
    sys.exit(failed)


def skip_if(condition: bool, reason: str) -> None:
    if condition:
        raise unittest.SkipTest(reason)


@contextmanager
def raises(words: str, kind: type[BaseException] = gradsync.Error) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert re.search(words, str(error)), f"expected {words!r}, got: {error}"
    else:
        raise AssertionError(f"expected {words!r}, got no error")
