"""A launcher that forks its ranks, since a new process takes seconds to import a trainer."""

import atexit
import contextlib
import hashlib
import os
import pickle
import random
import secrets
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from ranks import DEVICE_TYPE

IS_CUDA = DEVICE_TYPE == "cuda"
SEED = int(os.environ.get("GRADSYNC_TEST_SEED", 0))


@dataclass(frozen=True)
class Loss:
    """This rank ends when it passes that place for the first time, or `delay_s` later."""

    rank: int
    place: str
    step: int
    signal: int = signal.SIGKILL
    delay_s: float = 0


def random_losses(place: str, steps: Iterable[int], ranks: int, longest_s: float) -> list[Loss]:
    draw = random.Random(SEED)
    signals = signal.SIGKILL, signal.SIGTERM
    return [
        Loss(draw.randrange(ranks), place, step, draw.choice(signals), draw.uniform(0, longest_s))
        for step in steps
    ]


@dataclass
class Rank:
    """What a rank's function is given."""

    number: int
    size: int
    directory: Path
    losses: list[Loss]

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.number) if IS_CUDA else torch.device("cpu")

    def passes(self, place: str, step: int) -> None:
        for index, loss in enumerate(self.losses):
            mark = self.directory / f"loss {index}"
            is_here = (loss.rank, loss.place, loss.step) == (self.number, place, step)
            if is_here and not mark.exists():
                mark.touch()
                # An event can be made twice if the others are still in the collective before it.
                timer = threading.Timer(loss.delay_s or 0.25, os.kill, (os.getpid(), loss.signal))
                timer.start()
                if not loss.delay_s:
                    timer.join()
                    time.sleep(10)

    def note(self, *event: Any) -> None:
        with open(self.directory / f"events {self.number}", "ab") as file:
            file.write(pickle.dumps(event))

    def start_backend(self, is_stock: bool = False) -> None:
        """A file serves as the store, since a TCP store would listen on every interface.

        A job that recovers has no store, and is left to start its process group as programs do.
        """
        if "GRADSYNC_MIN_WORKERS" in os.environ:
            return
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore(str(self.directory / f"store {os.environ['GRADSYNC_TOKEN']}"), -1)
        backend = ("nccl" if IS_CUDA else "gloo") if is_stock else "gradsync"
        dist.init_process_group(backend, store=store, rank=self.number, world_size=self.size)


@dataclass
class Outcome:
    directory: Path
    results: list[Any] = field(default_factory=list)  # of the ranks that finished
    errors: list[str] = field(default_factory=list)
    lost: int = 0

    def events(self, rank: int) -> list[Any]:
        events = []
        with open(self.directory / f"events {rank}", "rb") as file, contextlib.suppress(EOFError):
            while True:
                events.append(pickle.load(file))
        return events


def assert_close(ours: Outcome, theirs: Outcome, tolerance: float = 1e-5) -> None:
    torch.testing.assert_close(ours.results, theirs.results, atol=tolerance, rtol=tolerance)


def assert_same_events(disturbed: Outcome, undisturbed: Outcome, losses: list[Loss]) -> None:
    for rank in range(len(undisturbed.results)):
        made, wanted = disturbed.events(rank), undisturbed.events(rank)
        if any(loss.delay_s for loss in losses):  # a rank may die just before a callback
            remaining = iter(wanted)
            assert all(event in remaining for event in made), (made, wanted)
        else:
            assert made == wanted, (made, wanted)


def digest(tensors: Iterable[torch.Tensor]) -> str:
    values = [tensor.detach().cpu().tolist() for tensor in tensors]
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _fork(train: Callable[[Rank], Any], rank: Rank, variables: dict[str, str]) -> int:
    if process := os.fork():
        return process
    status = 1
    try:
        os.environ.pop("GRADSYNC_SUPERVISOR", None)
        os.environ.update(variables, RANK=str(rank.number), LOCAL_RANK=str(rank.number))
        if IS_CUDA:
            torch.cuda.set_device(rank.device)
        result = train(rank)
        (rank.directory / f"result {rank.number}").write_bytes(pickle.dumps(result))
        status = 0
    except BaseException:
        (rank.directory / f"error {os.getpid()}").write_text(traceback.format_exc())
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)


def run(
    train: Callable[[Rank], Any],
    losses: Iterable[Loss] = (),
    *,
    ranks: int = 2,
    min_ranks: int | None = None,
    replaces: bool = True,
    fails: bool = False,
    directory: Path | None = None,
) -> Outcome:
    """The job recovers if it has `losses` or `min_ranks`. A rank that raises is not replaced."""
    directory = directory or Path(tempfile.mkdtemp(dir=os.environ["GRADSYNC_TEST_DIRECTORY"]))
    losses, outcome = list(losses), Outcome(directory)
    variables = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    variables["GRADSYNC_TOKEN"] = secrets.token_hex(16)
    if losses or min_ranks:
        variables["GRADSYNC_MIN_WORKERS"] = str(min_ranks or ranks)
    members = [Rank(number, ranks, directory, losses) for number in range(ranks)]
    running = {_fork(train, rank, variables): rank for rank in members}
    while running:
        process, status = os.wait()
        rank = running.pop(process)
        if os.WIFSIGNALED(status):
            outcome.lost += 1
            if replaces and outcome.lost <= len(losses):
                running[_fork(train, rank, variables | {"GRADSYNC_REPLACEMENT": "1"})] = rank
    for path in sorted(directory.glob("result *")):
        outcome.results.append(pickle.loads(path.read_bytes()))
        path.unlink()
    outcome.errors = [path.read_text() for path in directory.glob("error *")]
    assert bool(outcome.errors) == fails, "\n".join(outcome.errors)
    missed = [loss for i, loss in enumerate(losses) if not (directory / f"loss {i}").exists()]
    assert fails or outcome.lost == len(losses), f"{outcome.lost} were lost; not reached: {missed}"
    return outcome
