"""Fine-tunes distilgpt2 on a text, and goes on when ranks are lost.

    gradsync run -n 3 --min-ranks 2 -- python examples/pytorch/fine_tune.py README.md --lose-rank-0

It needs PyTorch and Hugging Face's transformers.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import transformers

import gradsync
from gradsync.torch import DataParallel


class Position:
    """How many samples the job has used. The step does not tell, since the ranks may change."""

    used = 0

    def state_dict(self) -> dict[str, int]:
        return {"used": self.used}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.used = state["used"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens for each rank in a step")
    parser.add_argument("--lose-rank-0", action="store_true", help="kill it halfway")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text(), return_tensors="pt", verbose=False).input_ids
    if tokens.numel() < arguments.length:
        parser.error(f"{arguments.text} has fewer than {arguments.length} tokens")
    samples = tokens[0].unfold(0, arguments.length, arguments.length).to(device)

    module = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
    model = DataParallel(module, clip_norm=1)
    group = model.group
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    is_doomed = arguments.lose_rank_0 and group.rank == 0 and group.num_workers > 1

    position = Position()
    step = model.recover(optimizer, position)
    while step < arguments.steps:
        if is_doomed and step == arguments.steps // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            # Ranks are numbered anew after a recovery.
            ids = samples[(position.used + group.rank) % len(samples)][None]
            optimizer.zero_grad()
            loss = model(ids, labels=ids).loss
            loss.backward()
            (mean,) = group.all_reduce_scalars([loss.item()])
        except gradsync.GroupFailed:
            step = model.recover(optimizer, position, step=step)
            continue
        optimizer.step()
        position.used += group.num_workers
        step += 1
        if group.rank == 0:
            print(f"step {step} on {group.num_workers} ranks: loss {mean:.3f}", flush=True)


if __name__ == "__main__":
    main()
