"""Fine-tunes distilgpt2 on a text, and goes on with the same samples when ranks are lost.

    gradsync run -n 3 --min-ranks 2 -- python examples/pytorch/fine_tune.py README.md --lose-rank-0

It needs PyTorch and Hugging Face's transformers.
"""

import argparse
import itertools
import os
import signal
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader

import gradsync
from gradsync.torch import DataParallel, ElasticSampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--batch", type=int, default=4, help="samples in a step, of all ranks")
    parser.add_argument("--lose-rank-0", action="store_true", help="kill it halfway")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text(), return_tensors="pt", verbose=False).input_ids
    if tokens.numel() < arguments.length:
        parser.error(f"{arguments.text} has fewer than {arguments.length} tokens")
    samples = tokens[0].unfold(0, arguments.length, arguments.length)

    module = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
    model = DataParallel(module, clip_norm=1)
    group = model.group
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    is_doomed = arguments.lose_rank_0 and group.rank == 0 and group.num_workers > 1

    sampler = ElasticSampler(group, len(samples), arguments.batch)
    step = model.recover(optimizer)
    while step < arguments.steps:
        # A loader fetches ahead for the ranks of its time, so each recovery needs a new one.
        loader = DataLoader(samples, batch_sampler=sampler.from_step(step, pad=True))
        try:
            for ids in itertools.islice(loader, arguments.steps - step):
                if is_doomed and step == arguments.steps // 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                ids, share = ids.to(device), len(sampler.indices(step))  # 0 if ids is padding
                optimizer.zero_grad()
                model.add_weight(share)
                loss = model(ids, labels=ids).loss * share
                loss.backward()
                total, count = group.all_reduce_scalars([loss.item(), share], "sum")
                optimizer.step()
                step += 1
                if group.rank == 0:
                    ranks = group.num_workers
                    print(f"step {step} on {ranks} ranks: loss {total / count:.3f}", flush=True)
        except gradsync.GroupFailed:
            step = model.recover(optimizer, step=step)


if __name__ == "__main__":
    main()
