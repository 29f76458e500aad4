import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from ranks import HERE, assert_passed, cases_in, run_ranks

import gradsync


@pytest.mark.parametrize("case", cases_in("group_cases.py"))
def test_case(case: str) -> None:
    assert_passed("group_cases.py", case)


def test_without_a_launcher_there_is_one_rank() -> None:
    with gradsync.Group() as group:
        assert (group.rank, group.num_workers) == (0, 1)


def test_a_dead_rank_is_named() -> None:
    program = "import gradsync, os; g = gradsync.Group(); g.rank and os._exit(3); g.barrier()"
    status, output = run_ranks(2, "-c", program)
    assert status == 3 and "gradsync.GroupFailed: rank 1" in output, output


def test_exit_while_a_thread_waits() -> None:
    program = """
import gradsync, threading, time
group, other = gradsync.Group(), gradsync.Group()
if group.rank == 0:
    threading.Thread(target=group.barrier, daemon=True).start()
    time.sleep(0.3)
else:
    try:
        other.barrier()
    except gradsync.Error as error:
        print(f"told: {error}")
"""
    status, output = run_ranks(2, "-c", program)
    assert status == 0 and "told: rank 0" in output, output


def test_ranks_do_not_inherit_ignored_signals() -> None:
    command = [sys.executable, "-m", "gradsync", "run", "-n", "1", "--"]
    line = subprocess.check_output([*command, "grep", "SigIgn", "/proc/self/status"], text=True)
    assert int(line.split()[1], 16) & (1 << 12 | 1 << 24) == 0  # SIGPIPE and SIGXFSZ


def test_threads_as_ranks_wait_side_by_side() -> None:
    def train(group: gradsync.Group) -> list[float]:
        with group:
            time.sleep(0.5 if group.rank == 0 else 0)  # the others ask for signals meanwhile
            return group.all_reduce_scalars([group.rank], "sum")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, gradsync.Group.for_threads(3))) == [[3]] * 3


def test_errors_can_be_pickled() -> None:
    error = pickle.loads(pickle.dumps(gradsync.GroupFailed("rank 1 died", "PEER")))
    assert (type(error), str(error), error.status) == (gradsync.GroupFailed, "rank 1 died", "PEER")


def test_allocated_memory_lasts_through_the_exit() -> None:
    program = """
import atexit
atexit.register(lambda: print(f"read {view[0]}"))
import gradsync
group = gradsync.Group()
view = group.allocate(4096).view()
view[0] = 3 + group.rank
group.all_reduce(view, "sum")
"""
    status, output = run_ranks(2, "-c", program)
    assert status == 0 and output.count("read 7") == 2, output


def test_the_manuals_program(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    manual = (HERE.parents[1] / "docs/python.md").read_text()
    status, output = run_ranks(2, "-c", manual.split("```python\n")[1].split("```")[0])
    assert status == 0 and "weights [1. 2. 3.]" in output, output


def test_the_manuals_diloco_program() -> None:
    manual = (HERE.parents[1] / "docs/slow-links.md").read_text()
    status, output = run_ranks(2, "-c", manual.split("```python\n")[1].split("```")[0])
    assert status == 0 and output.count("weights [[1. 2. 3.]]") == 2, output
