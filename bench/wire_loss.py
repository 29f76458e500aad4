"""Fine-tunes distilgpt2 on a text once for each wire, and prints the held-out losses.

    gradsync run -n 2 -- python bench/wire_loss.py kjv.txt

Every run has the same samples and the same dropout. It needs Hugging Face's transformers.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from gradsync.torch import DataParallel

NAME = "distilbert/distilgpt2"
METHODS = ("none", "auto", "int8", "bf16_hook")
HELD_OUT_SAMPLES = 128


def wrap(module: nn.Module, method: str) -> nn.Module:
    if method != "bf16_hook":
        return DataParallel(module, wire=method)
    model = DistributedDataParallel(module)
    model.register_comm_hook(None, bf16_compress_hook)
    return model


@torch.no_grad()
def held_out_loss(module: nn.Module, samples: torch.Tensor) -> float:
    module.eval()
    losses = [module(ids, labels=ids).loss for ids in samples.split(8)]
    mean = torch.stack(losses).mean() / dist.get_world_size()
    dist.all_reduce(mean)
    return float(mean)


def fine_tune(module: nn.Module, method: str, samples: torch.Tensor) -> None:
    model = wrap(module.train(), method)
    optimizer = torch.optim.AdamW(module.parameters(), 5e-5, fused=True)
    torch.manual_seed(dist.get_rank())
    for ids in samples.split(1):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=32, help="tokens for each rank in a step")
    parser.add_argument("--methods", nargs="+", default=METHODS, help="wires, bf16_hook or none")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # The tokenizer is slow, and the runs need only the start of a long text.
    text = " ".join(arguments.text.read_text()[:1_000_000].split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    wanted = HELD_OUT_SAMPLES + arguments.steps * ranks
    if len(tokens) < wanted * arguments.length:
        parser.error(f"{arguments.text} has fewer than {wanted * arguments.length} tokens")
    samples = tokens.unfold(0, arguments.length, arguments.length)
    samples = samples[torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))]
    held_out = samples[rank:HELD_OUT_SAMPLES:ranks]

    for method in arguments.methods:
        module = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        if method != "none":
            fine_tune(module, method, samples[HELD_OUT_SAMPLES + rank : wanted : ranks])
        loss = held_out_loss(module, held_out)
        if rank == 0:
            print(f"{method}: held-out loss {loss:.5f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
