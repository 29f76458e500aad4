"""Hugging Face's Trainer, beside the stock one and with lost ranks."""

import functools
import json
import signal
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file
from transformers import Trainer as StockTrainer

import gradsync.torch  # noqa: F401
from survival.jobs import (
    IS_CUDA,
    Loss,
    Outcome,
    Rank,
    assert_close,
    assert_same_events,
    digest,
    random_losses,
    run,
)

STEPS = 12


class _Collator:
    """It draws random numbers, as those for masked models do."""

    def __call__(self, rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        ids = torch.stack(rows)
        return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape) < 0.3, -100)}


class _Events(transformers.TrainerCallback):
    def __init__(self, rank: Rank) -> None:
        def on(name: str, args: Any, state: Any, control: Any, **_: Any) -> None:
            if name in ("step_end", "log", "evaluate", "save", "epoch_end", "train_end"):
                rank.note(name, state.global_step)
            rank.passes(name, state.global_step)

        names = "step_begin pre_optimizer_step step_end log prediction_step evaluate save epoch_end"
        for name in (*names.split(), "train_end"):
            setattr(self, f"on_{name}", functools.partial(on, name))


class _Meddler(transformers.TrainerCallback):
    """It edits and unfreezes weights, and draws random numbers."""

    def on_epoch_begin(self, *_: Any, model: Any, **__: Any) -> None:
        model.lm_head.weight.data.mul_(0.9)

    def on_step_begin(self, args: Any, state: Any, *_: Any, model: Any, **__: Any) -> None:
        model.lm_head.weight.data.mul_(0.99)
        if state.global_step == 1:
            model.transformer.wpe.requires_grad_()

    def on_evaluate(self, args: Any, *_: Any, **__: Any) -> None:
        torch.rand(3, device=args.device)


def _train(
    rank: Rank, *, stock: bool = False, lora: bool = False, resume: Any = None, **settings: Any
) -> Any:
    kind = StockTrainer
    rank.start_backend(stock)
    if not stock:
        from gradsync.transformers import Trainer as kind

    class Trainer(kind):
        def compute_loss(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
            if model.training:
                assert stock or type(model).__module__.startswith("gradsync")
                rank.passes("forward", self.state.global_step)
                if (rank.number, self.state.global_step) == skip:
                    model.skip()
            return super().compute_loss(model, *arguments, **keywords)

        def training_step(self, *arguments: Any) -> Any:
            if twice:  # as in adversarial training
                super().training_step(*arguments)
                rank.passes("between", self.state.global_step)
            return super().training_step(*arguments)

        def _save_rng_state(self, directory: str) -> None:
            rank.passes("saving", self.state.global_step)
            super()._save_rng_state(directory)

    skip, twice = settings.pop("skip", None), settings.pop("twice", False)
    meddles = settings.pop("meddles", False)
    defaults = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "max_grad_norm": 0.5,
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_steps": 4,
        "disable_tqdm": True,
        "use_cpu": not IS_CUDA,
    }
    args = transformers.TrainingArguments(rank.directory / "run", **defaults | settings)
    with args.main_process_first():
        transformers.set_seed(0)
        rows = list(torch.randint(32, (44, 6)))
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, eos_token_id=0, bos_token_id=0)
    )
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig("CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
        )
    trainer = Trainer(model, args, _Collator(), rows[:36], rows[36:], callbacks=[_Events(rank)])
    trainer.remove_callback(transformers.PrinterCallback)
    if meddles:
        trainer.create_optimizer()
        model.transformer.wpe.requires_grad_(False)
        trainer.add_callback(_Meddler)
        trainer.evaluate()
    output = trainer.train(resume and str(resume))
    history = [_without_times(row) for row in trainer.state.log_history]
    return [each.detach().cpu() for each in model.parameters()], history, output.training_loss


def _without_times(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if not key.endswith(("time", "second"))}


def _job(losses: Any = (), fails: bool = False, ranks: int = 2, **settings: Any) -> Outcome:
    return run(functools.partial(_train, **settings), losses, fails=fails, ranks=ranks)


def _saved(outcome: Outcome) -> Any:
    saved = {}
    for path in sorted((outcome.directory / "run").glob("*/*")):
        content = None
        if path.suffix == ".safetensors":
            content = digest(load_file(path).values())
        if path.name == "trainer_state.json":
            content = list(map(_without_times, json.loads(path.read_text())["log_history"]))
        saved[path.parent.name, path.name] = content
    return saved


def _assert_survives(losses: list[Loss], **settings: Any) -> None:
    undisturbed, disturbed = _job(**settings), _job(losses, **settings)
    assert_close(disturbed, undisturbed, tolerance=0)
    assert _saved(disturbed) == _saved(undisturbed) != {}
    assert_same_events(disturbed, undisturbed, losses)


def case_trainer_gives_ddps_results_and_checkpoints() -> None:
    ours, theirs = _job(), _job(stock=True)
    assert_close(ours, theirs)
    assert _saved(ours).keys() == _saved(theirs).keys() and ours.events(0) == theirs.events(0)
    ours_resumed = _job(resume=theirs.directory / "run/checkpoint-8")
    assert_close(ours_resumed, _job(stock=True, resume=ours.directory / "run/checkpoint-8"))


def case_trainer_gives_ddps_results_with_lora_and_mixed_precision() -> None:
    settings = {"lora": True, "fp16" if IS_CUDA else "bf16": True, "max_steps": 4}
    assert_close(_job(**settings), _job(stock=True, **settings), 1e-3)


def case_one_rank_skips_a_step_of_trainer_for_all() -> None:
    settings = {"lr_scheduler_type": "constant", "eval_strategy": "no", "save_strategy": "no"}
    skipped, shorter = _job(max_steps=3, skip=(1, 2), **settings), _job(max_steps=2, **settings)
    assert [digest(each[0]) for each in skipped.results] == [digest(shorter.results[0][0])] * 2


def case_trainer_survives_a_loss_at_every_place() -> None:
    losses = [
        Loss(1, "forward", 0),
        Loss(0, "pre_optimizer_step", 1),
        Loss(1, "step_end", 3),
        Loss(0, "prediction_step", 4),
        Loss(1, "epoch_end", 5),
        Loss(0, "log", 6, signal.SIGTERM),
        Loss(1, "log", 10),
        Loss(0, "saving", 8),
        Loss(1, "step_begin", 9),
        Loss(0, "train_end", 12),
    ]
    _assert_survives(losses)


def case_trainer_survives_between_the_exchanges_of_a_step() -> None:
    losses = [Loss(0, "between", 1), Loss(1, "pre_optimizer_step", 2)]
    _assert_survives(losses, twice=True, gradient_accumulation_steps=1, max_steps=4)


def case_trainer_survives_with_callbacks_that_change_the_training() -> None:
    """The event that was interrupted is made again, since it draws random numbers."""
    losses = [Loss(0, "forward", 2), Loss(1, "evaluate", 4), Loss(0, "forward", 6)]
    undisturbed, disturbed = (_job(each, meddles=True, max_steps=7) for each in ((), losses))
    assert_close(disturbed, undisturbed, tolerance=0)
    assert disturbed.events(0) == undisturbed.events(0)


def case_trainer_survives_at_random_moments() -> None:
    settings = {"lora": True, "fp16": IS_CUDA, "dataloader_num_workers": int(not IS_CUDA)}
    _assert_survives(random_losses("step_begin", [1, 3, 6, 7], 3, 0.03), ranks=3, **settings)


def case_trainer_refuses_what_cannot_recover() -> None:
    settings = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    outcome = _job([Loss(0, "forward", 0)], fails=True, **settings)
    assert all("replaced with dataloader_persistent_workers" in each for each in outcome.errors)
