"""Times whole training steps through PyTorch's DDP, and through gradsync.

    gradsync run -n 2 -- python bench/pytorch.py distilgpt2
    gradsync run -- python bench/pytorch.py --device cuda resnet50 gpt2 --mode compiled

The methods take turns. Each figure is the median, over the rounds, of the slowest rank's time.

step    from the start of a step to its end
added   that, less the same round's step without any exchange
host    until the step's calls have returned, starting with an idle GPU
idle    the part of a step in which the GPU runs nothing, by torch.profiler
"""

import argparse
import copy
import math
import os
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel

import gradsync
from gradsync.torch import DataParallel

ALONE, WRAPPER = "no exchange", "DataParallel"
# On a GPU, a round has several steps with no wait between them, so that the host can run ahead.
STEPS_IN_ROUND = {"cpu": 1, "cuda": 5}


def language_model(batch: int, tokens: int, **sizes: int) -> tuple[Any, dict[str, Any]]:
    config = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **sizes)
    ids = torch.randint(config.vocab_size, (batch, tokens))
    return transformers.GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}


def resnet(batch: int, side: int, **sizes: Any) -> tuple[Any, dict[str, Any]]:
    config = transformers.ResNetConfig(num_labels=1000, **sizes)
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    model = transformers.ResNetForImageClassification(config)
    return model, {"pixel_values": images, "labels": labels}


# The weights are random, which does not change the times. The first two are for CPUs, where larger
# inputs leave the exchange as it is and only add to the noise. The last two are for gpusim.
WORKLOADS = {
    "distilgpt2": lambda: language_model(1, 32, n_layer=6),
    "resnet18": lambda: resnet(
        2, 64, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "gpt2": lambda: language_model(8, 1024),
    "resnet50": lambda: resnet(128, 224),
    "tiny_gpt2": lambda: language_model(1, 8, n_layer=1, n_embd=24, vocab_size=64, n_positions=8),
    "tiny_resnet": lambda: resnet(2, 16, embedding_size=8, depths=[1], hidden_sizes=[16]),
}


class Trainer:
    """On a GPU it trains as people do there: in BF16, with a fused optimiser."""

    def __init__(self, model: Any, inputs: dict[str, Any], group: gradsync.Group) -> None:
        self.model, self.inputs, self.group = model, inputs, group
        self.device = inputs["labels"].device.type
        self.on_gpu = self.device == "cuda"
        if self.on_gpu:
            self.optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
        else:
            self.optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step(self) -> None:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.on_gpu):
            loss = self.model(**self.inputs).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def time_round(self) -> dict[str, float]:
        steps = STEPS_IN_ROUND[self.device]
        self.group.barrier()
        start = time.perf_counter()
        self.step()
        host = time.perf_counter() - start
        for _ in range(steps - 1):
            self.step()
        self.wait()
        step = (time.perf_counter() - start) / steps
        step, host = self.group.all_reduce_scalars([step, host], "max")
        return {"step": step, "host": host}

    def busy_time(self) -> float:
        """For how long in a step the GPU runs something. The profiler slows only the host."""
        self.group.barrier()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.step()
            self.wait()
        busy, covered = 0.0, -math.inf
        for start, end in sorted(
            (event.time_range.start, event.time_range.end)
            for event in profile.events()
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        ):
            busy += max(0, end - max(start, covered))
            covered = max(covered, end)
        return busy * 1e-6


def wrap(module: Any, peer: str, backend: Any, compiler: str | None) -> dict[str, Any]:
    models = {
        peer: DistributedDataParallel(copy.deepcopy(module)),
        WRAPPER: DataParallel(copy.deepcopy(module)),
    }
    if compiler:  # each further method would take as long again to compile
        return {name: torch.compile(model, backend=compiler) for name, model in models.items()}
    through_backend = DistributedDataParallel(copy.deepcopy(module), process_group=backend)
    return {ALONE: module, **models, "DDP on gradsync": through_backend}


def measure(trainers: dict[str, Trainer], rounds: int, idle: bool) -> dict[str, dict[str, float]]:
    # Both wrappers plan their buckets anew after the first step.
    warm_up = 1 if next(iter(trainers.values())).on_gpu else 2
    samples = [
        {name: trainer.time_round() for name, trainer in trainers.items()}
        for _ in range(warm_up + rounds)
    ][warm_up:]
    figures = {}
    for name, trainer in trainers.items():
        row = {"step": statistics.median(each[name]["step"] for each in samples)}
        if ALONE in trainers:
            row["added"] = statistics.median(s[name]["step"] - s[ALONE]["step"] for s in samples)
        if trainer.on_gpu:
            row["host"] = statistics.median(each[name]["host"] for each in samples)
        if idle:
            row["idle"] = row["step"] - trainer.busy_time()
        figures[name] = row
    return figures


def report(title: str, figures: dict[str, dict[str, float]], peer: str) -> None:
    print(f"# {title}, PyTorch {torch.__version__}, in ms")
    print(f"{'# method':<16}", *(f"{column:>8}" for column in figures[peer]))
    for name, row in figures.items():
        print(f"{name:<16}", *(f"{1e3 * seconds:>8.1f}" for seconds in row.values()))
    theirs, ours = figures[peer], figures[WRAPPER]
    pairs = [f"{key} {1e3 * theirs[key]:.1f} and {1e3 * ours[key]:.1f}" for key in ours]
    ratio = theirs["step"] / ours["step"]
    print(f"measured {title}: {peer} / {WRAPPER} {ratio:.2f}; in ms, {', '.join(pairs)}")


def join(on_gpu: bool) -> gradsync.Group:
    """Returns a group on the host, so that the benchmark's own calls stay off the GPU."""
    group = gradsync.Group()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # A TCP store would listen on every interface.
    job = int(group.all_reduce_scalars([os.getpid()], "max")[0])
    store = f"file://{tempfile.gettempdir()}/gradsync-bench-{job}"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store, rank=group.rank, world_size=group.num_workers)
    return group


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--mode", choices=["eager", "compiled"], default="eager")
    parser.add_argument("--compiler", default="inductor", help="torch.compile's backend")
    parser.add_argument("--rounds", type=int, help="default: 40, or 9 on GPUs")
    parser.add_argument("--no-idle", action="store_true", help="do not use torch.profiler")
    return parser.parse_args()


def main() -> None:
    arguments = read_arguments()
    on_gpu = arguments.device == "cuda"
    torch.set_num_threads(1)
    group = join(on_gpu)
    backend = dist.new_group(backend="gradsync")
    peer = "DDP on NCCL" if on_gpu else "DDP on Gloo"
    ranks = f"{group.num_workers} rank{'s' if group.num_workers > 1 else ''}"
    if on_gpu and group.num_workers > torch.cuda.device_count():
        ranks += " that share a GPU"
    compiler = arguments.compiler if arguments.mode == "compiled" else None
    for name in arguments.models:
        module, inputs = WORKLOADS[name]()
        inputs = {key: tensor.to(arguments.device) for key, tensor in inputs.items()}
        models = wrap(module.to(arguments.device), peer, backend, compiler)
        figures = measure(
            {method: Trainer(model, inputs, group) for method, model in models.items()},
            arguments.rounds or (9 if on_gpu else 40),
            idle=on_gpu and not arguments.no_idle,
        )
        del models
        if group.rank == 0:
            report(f"{name}, {arguments.mode}, {ranks}", figures, peer)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
