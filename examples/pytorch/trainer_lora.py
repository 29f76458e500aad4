"""Fine-tunes distilgpt2 with LoRA in Hugging Face's Trainer, and prints the weights' checksum.

    python examples/pytorch/trainer_lora.py README.md

Started like that, it runs two jobs under `gradsync run --restarts`. The first is undisturbed. In
the second, ranks are killed in a step, an evaluation and a save. It then compares their checksums.

It needs `pip install ".[transformers]" peft`. Only the import of Trainer is particular to gradsync.
"""

import argparse
import hashlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from gradsync.transformers import Trainer

# By the rank, the event and the step.
LOSSES = {
    (1, "on_pre_optimizer_step", 2): "in a step",
    (0, "on_prediction_step", 4): "in an evaluation",
    (0, "state_dict", 8): "in a save",
}


class Killer(transformers.TrainerCallback):
    """Stands for a cluster that loses machines. A file marks each loss, so that it comes once."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._step = directory, 0

    def _kill(self, event: str) -> None:
        key = int(os.environ["RANK"]), event, self._step
        mark = self._directory / "-".join(map(str, key))
        if key in LOSSES and not mark.exists():
            mark.touch()
            print(f"Rank {key[0]} is killed {LOSSES[key]}, after step {self._step}.", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        optimizer.optimizer.register_state_dict_pre_hook(lambda _: self._kill("state_dict"))

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._step = state.global_step

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._kill("on_pre_optimizer_step")

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._kill("on_prediction_step")


def train(arguments: argparse.Namespace) -> None:
    settings = transformers.TrainingArguments(
        arguments.output,
        max_steps=10,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        disable_tqdm=True,
        full_determinism=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
    )
    transformers.set_seed(settings.seed)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text(), return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < 16 * arguments.length:
        sys.exit(f"{arguments.text} has fewer than {16 * arguments.length} tokens")
    runs = tokens.unfold(0, arguments.length, arguments.length)
    samples = [{"input_ids": run, "labels": run} for run in runs]
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(arguments.model),
        peft.LoraConfig("CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True),
    )
    callbacks = [Killer(arguments.output)] if arguments.kill else []
    trainer = Trainer(model, settings, None, samples[4:], samples[:4], callbacks=callbacks)
    trainer.train()
    if trainer.is_world_process_zero():
        weights = [each.tolist() for each in model.parameters() if each.requires_grad]
        (arguments.output / "checksum").write_text(
            hashlib.sha256(repr(weights).encode()).hexdigest()
        )


def run_job(title: str, ranks: int, *options: str) -> str:
    print(f"== {title}", flush=True)
    launcher = [sys.executable, "-m", "gradsync", "run", "-n", str(ranks), "--restarts", "3", "--"]
    with tempfile.TemporaryDirectory() as output:
        program = [sys.executable, *sys.argv, "--output", output, *options]
        if status := subprocess.run([*launcher, *program]).returncode:
            sys.exit(status)
        return Path(output, "checksum").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--length", type=int, default=32, help="tokens in a sample")
    parser.add_argument("--output", type=Path, help="be one rank of a job, and save there")
    parser.add_argument("--kill", action="store_true", help="with --output: lose ranks")
    arguments = parser.parse_args()
    if arguments.output:
        return train(arguments)
    if arguments.ranks < 2:
        parser.error("a rank can be replaced only if there is another")
    undisturbed = run_job("An undisturbed job", arguments.ranks)
    disturbed = run_job("A job that loses ranks", arguments.ranks, "--kill")
    print(f"undisturbed:     {undisturbed}\nwith lost ranks: {disturbed}")
    if disturbed != undisturbed:
        sys.exit("The weights differ.")
    print("The weights have the same bits.")


if __name__ == "__main__":
    main()
