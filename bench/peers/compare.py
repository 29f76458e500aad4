#!/usr/bin/env python3
"""Measures gradsync and its peers in one interleaved run, and checks every result.

Build the CMake target `peers` first. A peer that is not installed is left out, with a note. The
exit status is 1 if a result was wrong or a job failed.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import figures
import render
import suites
from jobs import Job, JobError
from render import Column, Series
from suites import Method, Table

# DDP plans its buckets anew after its first step.
WARM_UP_ROUNDS = 2
FEWEST_ROUNDS = 3
# Everything stays on this machine, and Open MPI may run in containers and with few cores.
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    # Shared memory alone: "^tcp" would let in transports whose polling triples MPI's latency.
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "HYDRA_IFACE": "lo",
    "FI_TCP_IFACE": "lo",
    "UCX_TLS": "self,sm",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
TWO_RANKS = Path(__file__).resolve().parents[2] / "scripts" / "two-ranks"
# For gpusim, which is slow: every route, with few bytes.
REHEARSAL = "rehearsal"
MADE_UP_LAYOUTS = {suites.SMALL_MESSAGE: [1024], REHEARSAL: [10, 1280, 128, 70001, 3, 8192]}


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.command = str(options.build / "gradsync")
        self.deadline = time.monotonic() + options.budget
        self.jobs: dict[str, Job] = {}
        self.ranks = 0
        self.lacking: set[str] = set()
        self.versions: dict[str, str] = {}
        self.notes: list[str] = []
        self.failed = False
        self.mpis = self.find_mpis() if options.half == "host" else {}
        self.machine = self.ask_command("bench", "-e", "8", "--memory", self.memory())
        self.simulated = self.machine["figures"] != "timings"

    def memory(self) -> str:
        return "cuda" if self.options.half == "gpu" else "host"

    def output_of(self, *arguments: str) -> str:
        done = subprocess.run([self.command, *arguments], stdout=subprocess.PIPE, check=False)
        if done.returncode != 0:
            sys.exit(1)  # the command has said why
        return done.stdout.decode()

    def ask_command(self, *arguments: str) -> Any:
        return json.loads(self.output_of(*arguments, "--json", "-"))

    def note(self, message: str, failed: bool = False) -> None:
        self.failed |= failed
        if message not in self.notes:
            self.notes.append(message)
            progress(message)

    def find_mpis(self) -> dict[str, tuple[str, str]]:
        """Each MPI's launcher and program, by its version."""
        programs, mpis = self.options.build / "bench", {}
        if "mpi" in self.options.without:
            return {}
        for line in (programs / "mpi.txt").read_text().splitlines():
            if not line:
                continue
            name, launcher = line.split("\t")
            words = subprocess.check_output([programs / name, "--version"], text=True).split()
            version = " ".join(word.removeprefix("v") for word in words if word != "Version:")
            mpis[version] = (launcher, str(programs / name))
        if not mpis:
            self.note("MPI is left out: the build found none.")
        return mpis

    def tables(self) -> list[Table]:
        layouts = self.options.layouts or ([REHEARSAL] if self.simulated else suites.MODELS)
        if self.options.half == "host":
            tables = suites.host_tables(layouts, list(self.mpis), len(os.sched_getaffinity(0)))
        else:
            gpus = len(self.output_of("run", "echo").splitlines())
            tables = suites.gpu_tables(layouts, min(gpus, 2) if self.simulated else gpus)
        wanted = self.options.tables or list(tables)
        if not set(wanted) <= set(tables):
            sys.exit(f"--tables takes some of {','.join(tables)}")
        return [table for name, table in tables.items() if name in wanted]

    def job_command(self, name: str, ranks: int) -> list[str] | None:
        programs, half = self.options.build / "bench", self.options.half
        launch = [self.command, "run", "-n", str(ranks), "--"]
        if half == "gpu" and ranks == 2:
            launch = [str(TWO_RANKS)]
        if name in self.mpis:
            launcher, program = self.mpis[name]
            return [launcher, "-n", str(ranks), program]
        if name == "torch":
            if self.simulated:
                self.note("PyTorch is left out: gpusim has no timings.")
                return None
            probe = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"
            if subprocess.run([self.options.python, "-c", probe], check=False).returncode:
                self.note("PyTorch is left out: name a Python that has it with --python.")
                return None
            worker = Path(__file__).with_name("ddp_worker.py")
            return [*launch, self.options.python, str(worker), half]
        return [*launch, str(programs / f"peer_{half}")]

    def start_jobs(self, table: Table) -> None:
        if table.ranks != self.ranks:
            self.stop_jobs()
        self.ranks = table.ranks
        wanted = {method.job for method in table.methods} - {*self.jobs, *self.options.without}
        for name in sorted(wanted):
            if command := self.job_command(name, table.ranks):
                extra = suites.JOB_VARIABLES.get(name, {}) | {"GRADSYNC": self.command}
                # Version 5's launcher refuses the loopback interface if the machine has another.
                if name.startswith("Open MPI 4."):
                    extra["OMPI_MCA_oob_tcp_if_include"] = "lo"
                path = Path(tempfile.mkdtemp(dir=self.scratch)) / "job"
                patience = min(300, self.options.budget / 2)
                self.jobs[name] = Job(command, table.ranks, path, VARIABLES | extra, patience)
        for name in sorted(wanted & set(self.jobs)):
            try:
                greeting = self.jobs[name].greet()
                self.versions[name] = name if name in self.mpis else greeting["version"]
                self.lacking.update(greeting.get("lacks", []))
            except JobError as error:
                self.drop(name, error)

    def drop(self, name: str, error: JobError) -> None:
        del self.jobs[name]
        self.options.without.append(name)
        self.note(f"FAILED: the {name} job {error}", failed=True)

    def stop_jobs(self) -> None:
        while self.jobs:
            name, job = self.jobs.popitem()
            if not job.close():
                self.note(f"FAILED: the {name} job {job.failure('ended badly')}", failed=True)

    def ask(self, name: str, request: str) -> dict[str, float] | None:
        """The largest of the ranks' figures; None if there is no such job any more."""
        try:
            replies = self.jobs[name].ask(request) if name in self.jobs else None
        except JobError as error:
            self.drop(name, error)
            return None
        return (
            {key: max(reply[key] for reply in replies) for key in replies[0]} if replies else None
        )

    def load(self, table: Table, layout: str) -> None:
        counts = MADE_UP_LAYOUTS.get(layout) or [
            tensor["count"] for tensor in self.ask_command("plan", layout)["tensors"]
        ]
        rows = [f"t{index}\t{count}\t{index}\n" for index, count in enumerate(counts)]
        path = self.scratch / "layout.tsv"
        path.write_text("".join(["name\tshape\tready\n", *rows]))
        for name in {method.job for method in table.methods}:
            self.ask(name, f"load {table.dtype} {path}")

    def sample(self, method: Method, series: Series) -> None:
        reply = self.ask(method.job, f"run {method.repetitions} {series.request}")
        if reply is None:
            return
        if reply["wrong"]:
            self.note(f"FAILED: '{method.label}' gave wrong results.", failed=True)
        series.seconds.append(reply[method.clock])
        series.launches = reply.get("launches", 0)

    def warm_up(self, method: Method) -> Series:
        """Returns an empty series for the method's fastest request."""
        trials = [Series(request) for request in method.requests]
        for _ in range(0 if self.simulated else WARM_UP_ROUNDS):
            for trial in trials:
                self.sample(method, trial)
        return Series(min(trials, key=lambda trial: min(trial.seconds, default=0)).request)

    def measure(self, table: Table, layout: str, deadline: float) -> Column:
        progress(f"{table.title}, {layout}")
        self.load(table, layout)
        column = Column(Path(layout).name)
        methods = [
            m for m in table.methods if m.job in self.jobs and m.requests[0] not in self.lacking
        ]
        for method in methods:
            column.series[method.label] = self.warm_up(method)
            if method is suites.OURS and self.options.half == "host":
                column.extra_bytes = (self.ask(method.job, "memory") or {}).get("extra_bytes")
        for turn in range(1 if self.simulated else self.options.rounds):
            if turn >= FEWEST_ROUNDS and time.monotonic() > deadline:
                self.note(f"{table.title}, {layout}: only {turn} rounds, for lack of time.")
                break
            for index in range(len(methods)):
                method = methods[(index + turn) % len(methods)]
                self.sample(method, column.series[method.label])
        return column

    def measure_all(self, tables: list[Table]) -> list[tuple[Table, list[Column]]]:
        results = []
        columns_left = sum(len(table.layouts) for table in tables)
        for table in tables:
            columns = []
            for layout in table.layouts:
                if time.monotonic() > self.deadline:
                    self.note(f"{table.title}, {layout}: left out for lack of time.")
                    continue
                self.start_jobs(table)
                share = (self.deadline - time.monotonic()) / columns_left
                columns.append(self.measure(table, layout, time.monotonic() + share))
                if not self.simulated:  # so that a run that is cut short has shown its figures
                    progress(render.time_table(table, columns[-1:]))
                columns_left -= 1
            if columns := [column for column in columns if render.medians(table, column)]:
                results.append((table, columns))
        return results

    def setting(self) -> str:
        if self.simulated:
            return "A rehearsal on gpusim, which has no timings."
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = f"{len(os.sched_getaffinity(0))} cores of "
        hardware += model[1] if model else platform.machine()
        if "gpu" in self.machine:
            hardware = f"GPU {self.machine['gpu']}, driver {self.machine['driver']}; {hardware}"
        versions = ", ".join(sorted(set(self.versions.values())))
        rounds = (
            f"Medians of {self.options.rounds} interleaved rounds, each the slowest rank's time"
        )
        return f"{hardware}; {versions}.\n{rounds}."


def write_results(comparison: Comparison, results: list[tuple[Table, list[Column]]]) -> None:
    options = comparison.options
    draw = render.count_table if comparison.simulated else render.time_table
    verdict = "Something FAILED." if comparison.failed else "Every result was right."
    parts = [f"{comparison.setting()}\n", *(draw(*result) for result in results)]
    report = "\n".join([*parts, *comparison.notes, f"{verdict}\n"])
    print(f"\n{report}")
    out = options.out or options.build / "peers"
    out.mkdir(parents=True, exist_ok=True)
    files = {"md": report}
    if results and not comparison.simulated:
        files["svg"] = render.chart(*results[0])
        samples = {t.title: [dataclasses.asdict(c) for c in columns] for t, columns in results}
        files["json"] = json.dumps({"setting": comparison.setting(), "tables": samples}) + "\n"
    for suffix, content in files.items():
        path = out / f"{options.half}.{suffix}"
        path.write_text(content)
        print(f"Wrote {path}")


def read_options() -> argparse.Namespace:
    def words(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=["host", "gpu"])
    parser.add_argument("--build", type=Path, default=Path("build"), help="default: build")
    parser.add_argument("--out", type=Path, help="for the table and chart; default: BUILD/peers")
    parser.add_argument("--python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--layouts", type=words, help=f"default: {','.join(suites.MODELS)}")
    parser.add_argument(
        "--tables", type=words, help="of f32,bf16,latency,4,8; on GPUs, of 1,launches,all"
    )
    parser.add_argument("--without", type=words, default=[], help="leave out torch or mpi")
    parser.add_argument("--rounds", type=int, default=9, help="default: 9")
    parser.add_argument("--budget", type=float, help="seconds; default: 90 on GPUs, else 3600")
    parser.add_argument("--judge", action="store_true", help="add the lines for make gpu-check")
    options = parser.parse_args()
    options.build = options.build.resolve()
    options.budget = options.budget or (90 if options.half == "gpu" else 3600)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not (options.build / "bench" / f"peer_{options.half}").exists():
        parser.error(f"{options.build} lacks bench/peer_{options.half}; build the target 'peers'")
    return options


def main() -> int:
    options = read_options()
    with tempfile.TemporaryDirectory(prefix="peers") as scratch:
        comparison = Comparison(options, Path(scratch))
        tables = comparison.tables()
        try:
            results = comparison.measure_all(tables)
        finally:
            comparison.stop_jobs()
    write_results(comparison, results)
    if options.judge:
        print(*figures.judge(tables, results, comparison.simulated), sep="\n")
    return int(comparison.failed)


if __name__ == "__main__":
    sys.exit(main())
