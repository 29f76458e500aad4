"""Times distilgpt2 in Hugging Face's Trainer and in Lightning, on two CPU ranks.

    gradsync run -n 2 -- python bench/trainers.py steps /some/new/directory
    python bench/trainers.py loss /some/new/directory

steps   A healthy step with the stock trainer on Gloo, through the adapter, and in a job that could
        recover. They take turns, and each figure is rank 0's median.
loss    From a kill of rank 0 in Trainer to the start of the next step, with `gradsync run
        --restarts`, and with torchrun, which restarts all ranks from the checkpoint of the step
        before. torchrun's store listens on every interface.
"""

import argparse
import collections
import itertools
import json
import logging
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import peft
import torch
import torch.distributed as dist
import transformers

import gradsync.lightning

METHODS = "stock, on Gloo", "the adapter", "the adapter, recoverable"
STEPS, WARM_UP, KILLED_AT = 8, 2, 3


def make_model(lora: bool) -> Any:
    """The weights are random, which does not change the times."""
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    settings = peft.LoraConfig("CAUSAL_LM", fan_in_fan_out=True)
    return peft.get_peft_model(model, settings) if lora else model


def make_samples(tokens: int) -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, (100, tokens))]


def run_trainer(
    arguments: argparse.Namespace, stock: bool, on: Callable[[str, int], None], **settings: Any
) -> None:
    class Events(transformers.TrainerCallback):
        def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            on("start", state.global_step)

        def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            on("step", state.global_step)

    kind = transformers.Trainer
    if not stock:
        from gradsync.transformers import Trainer as kind
    defaults = {"max_steps": STEPS, "per_device_train_batch_size": 1, "save_strategy": "no"}
    args = transformers.TrainingArguments(
        arguments.directory, use_cpu=True, disable_tqdm=True, **defaults | settings
    )
    model, samples = make_model(arguments.lora), make_samples(arguments.tokens)
    trainer = kind(model, args, train_dataset=samples, callbacks=[Events()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(stock and any(arguments.directory.glob("checkpoint-*")))


def run_lightning(
    arguments: argparse.Namespace, stock: bool, on: Callable[[str, int], None]
) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = make_model(arguments.lora)

        def training_step(self, batch: Any, index: int) -> Any:
            on("step", index)
            return self.model(**batch).loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], fused=True)

    strategy = "ddp" if stock else gradsync.lightning.Strategy()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        max_steps=STEPS,
        barebones=True,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(make_samples(arguments.tokens)))


def time_steps(arguments: argparse.Namespace) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(arguments.directory / "store"), -1)
    trainers: dict[str, Any] = {"Trainer": run_trainer, "Lightning": run_lightning}
    seconds: dict[Any, list[float]] = collections.defaultdict(list)
    starts: list[float] = []

    def note(event: str, step: int) -> None:
        starts.append(time.perf_counter())

    for turn in itertools.product(range(arguments.rounds), trainers, METHODS):
        _, name, method = turn
        os.environ["WORLD_SIZE"] = str(size)  # Lightning deletes it
        os.environ["GRADSYNC_MIN_WORKERS"] = str(size if method == METHODS[2] else 0)
        backend, own = (
            "gloo" if method == METHODS[0] else "gradsync",
            dist.PrefixStore(str(turn), store),
        )
        dist.init_process_group(backend, store=own, rank=rank, world_size=size)
        trainers[name](arguments, method == METHODS[0], note)
        dist.barrier()
        dist.destroy_process_group()
        seconds[name, method] += [b - a for a, b in itertools.pairwise(starts[WARM_UP - STEPS :])]
    for name in trainers if rank == 0 else ():
        medians = [statistics.median(seconds[name, method]) for method in METHODS]
        for method, median, above in zip(METHODS, medians, [None, *medians], strict=False):
            ratio = f"{median / above:.3f} of the line above" if above else ""
            print(f"{name:10} {method:25} {median * 1e3:7.0f} ms  {ratio}")


def lose_a_rank(arguments: argparse.Namespace) -> None:
    """One rank of a job. Rank 0 and its successor note when they get how far."""
    path, stock = arguments.directory / "times", "TORCHELASTIC_RUN_ID" in os.environ
    times = json.loads(path.read_text()) if path.exists() else {}

    def note(event: str, step: int) -> None:
        if os.environ["RANK"] != "0":
            return
        is_time = not times and (event, step) == ("step", KILLED_AT)
        if is_time or times:
            times.setdefault("kill" if is_time else event, time.time())
            path.write_text(json.dumps(times))
        if is_time:
            os.kill(os.getpid(), signal.SIGKILL)

    if stock:  # the agent's store would still hold the first attempt's addresses
        name = f"store {os.environ['TORCHELASTIC_RESTART_COUNT']}"
        store = dist.FileStore(str(arguments.directory / name), -1)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    saving = {"save_strategy": "steps", "save_steps": KILLED_AT} if stock else {}
    run_trainer(arguments, stock, note, max_steps=KILLED_AT + 1, **saving)


def time_losses(arguments: argparse.Namespace) -> None:
    launchers = {
        "gradsync": ["gradsync", "run", "-n", "2", "--restarts", "1", "--", sys.executable],
        "torchrun": ["torch.distributed.run", "--nproc-per-node", "2", "--max-restarts", "1"],
    }
    options = ["--tokens", str(arguments.tokens), *["--lora"] * arguments.lora]
    for index, name in itertools.product(range(arguments.rounds), launchers):
        directory = arguments.directory / f"{name}-{index}"
        program = [__file__, "rank", str(directory), *options]
        command = [sys.executable, "-m", *launchers[name], *program]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(done.stderr)
        times = json.loads((directory / "times").read_text())
        whole, start = times["step"] - times["kill"], times["start"] - times["kill"]
        print(f"{name}: {whole:.2f} s, of which {start:.2f} s until training begins", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = {"steps": time_steps, "loss": time_losses, "rank": lose_a_rank}
    parser.add_argument("mode", choices=modes)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="for each rank in a step")
    parser.add_argument("--lora", action="store_true")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    modes[arguments.mode](arguments)


if __name__ == "__main__":
    main()
