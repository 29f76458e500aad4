"""Hugging Face's Trainer, with gradsync's DataParallel and backend.

TrainingArguments would start another backend before a Trainer exists. So under a launcher,
importing this module starts the "gradsync" process group, which is collective.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.trainer_callback import CallbackHandler, ExportableState
from transformers.trainer_utils import get_last_checkpoint

from gradsync import Refused
from gradsync.torch import DataParallel
from gradsync.torch._job import Job
from gradsync.torch._trainers import Recovery, refuse, refuse_to_start_again

__all__ = ["Trainer"]

_JOINED = "GRADSYNC_JOINED_AS"
# A replacement needs these, whatever the job has been through.
_BEGINNINGS = "on_train_begin", "on_epoch_begin"
_IN_STEP = "on_step_begin", "on_substep_end", "on_pre_optimizer_step"
# All ranks make these. A program may log on one alone, and the loop gathers before it logs anyway.
_ENDINGS = "on_step_end", "on_evaluate", "on_epoch_end", "on_train_end"
_OF_PROCESS = "is_local_process_zero", "is_world_process_zero", "stateful_callbacks"
_IN_MEMORY = "the other ranks' memory"  # in place of a checkpoint's path
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)


def _start_process_group() -> None:
    """A loader's worker may import the program again, with the variables of its rank."""
    place = f"{os.environ.get('RANK')} at {os.environ.get('MASTER_PORT')}"
    is_rank = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_rank and os.environ.get(_JOINED) != place and not dist.is_initialized():
        os.environ[_JOINED] = place
        dist.init_process_group("gradsync")


_start_process_group()


class _Events(CallbackHandler):
    """Tells the recovery where the step is, and spares a replacement the events that are over."""

    __slots__ = ("_loop",)  # all else stays the stock handler's

    def __init__(self, stock: CallbackHandler, loop: _Loop) -> None:
        self.__dict__, self._loop = stock.__dict__, loop  # type: ignore[misc]

    def call_event(self, event: str, args: Any, state: Any, control: Any, **keywords: Any) -> Any:
        loop, call = self._loop, super().call_event
        if event == "on_epoch_begin" and not loop.begin_epoch():
            return control
        if (recovery := loop.recovery) is None or event in _BEGINNINGS:
            control = call(event, args, state, control, **keywords)
            if event == "on_train_begin":
                loop.start()
            return control
        if event == "on_optimizer_step":
            loop.after_update()
        if event in _ENDINGS:
            recovery.share()
        flags = recovery.once(
            event,
            lambda: dict(vars(call(event, args, state, control, **keywords))),
            follows_collective=event in (*_ENDINGS, "on_log", "on_save"),
            repeats=event in _IN_STEP and not recovery.is_moot,
        )
        vars(control).update(flags)
        if event == "on_step_begin":
            recovery.after_first_hooks()
        if event == "on_pre_optimizer_step":
            recovery.before_update()
        return control


class _Loop:
    """Where a Trainer is in its training, and the way back there for a replacement."""

    def __init__(self, trainer: Any, job: Job) -> None:
        self._trainer, self._job = trainer, job
        self.recovery: Recovery | None = None
        self.epoch = 0
        # Batches of this epoch: those that a resumed run left out, and those that were read since.
        self.skipped = self.read = self._read_in_last_step = 0

    def start(self) -> None:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        optimizer = trainer.optimizer.optimizer  # without Accelerate's wrapper
        others = [trainer.lr_scheduler, *([scaler] if scaler else [])]
        self.epoch = trainer._first_epoch - 1
        self.recovery = Recovery(self._job, trainer._data_parallel, optimizer, others, self)
        if self.recovery.is_entering:
            self._load_progress()

    def begin_epoch(self) -> bool:
        """Returns False for the epochs that a replacement passes over."""
        self.epoch += 1
        return not self.is_entering or self.epoch == self._entry["epoch"]

    @property
    def is_entering(self) -> bool:
        return bool(self.recovery and self.recovery.is_entering)

    def begin_step(self, batches: Iterator[Any], count: int) -> None:
        assert self.recovery is not None
        if self.is_entering:
            self.skipped, self.read, self._read_in_last_step = self._entry["batches"]
            self.recovery.skip_batches(lambda _: batches, self.read, self._read_in_last_step)
            self._load_progress()
        self.recovery.begin_step(is_first_of_epoch=self.read == 0)
        self.read, self._read_in_last_step = self.read + count, count

    def after_update(self) -> None:
        assert self.recovery is not None
        optimizer = self._trainer.optimizer
        optimizer._is_overflow = self.recovery.after_update(optimizer.step_was_skipped)

    def progress(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {k: v for k, v in vars(trainer.state).items() if k not in _OF_PROCESS}
        return {
            "state": state | {"log_history": len(state["log_history"])},
            "control": vars(trainer.control),
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
            "epoch": self.epoch,
            "batches": (self.skipped, self.read, self._read_in_last_step),
        }

    @property
    def _entry(self) -> Any:
        assert self.recovery is not None
        return self.recovery.progress

    @property
    def batches_before_entry(self) -> tuple[int, int]:
        skipped, read, _ = self._entry["batches"]
        return skipped, read

    def _load_progress(self) -> None:
        trainer, entry = self._trainer, self._entry
        history = trainer.state.log_history[: entry["state"]["log_history"]]
        vars(trainer.state).update(entry["state"], log_history=history)
        vars(trainer.control).update(entry["control"])
        vars(trainer).update(entry["counters"])

    def own_state(self, in_step: bool) -> Any:
        trainer = self._trainer
        return trainer._tr_loss, trainer.current_flos, trainer.state.stateful_callbacks

    def load_own_state(self, state: Any) -> None:
        self._trainer._tr_loss.copy_(state[0])
        self._trainer.current_flos, self._trainer.state.stateful_callbacks = state[1:]

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def state_dict(self) -> Any:
        states = [each.state().get("attributes", {}) for each in self._stateful_callbacks()]
        return self._trainer.state.log_history, states

    def load_state_dict(self, state: Any) -> None:
        if self.recovery is None:  # a later load must keep what this rank has logged since
            self._trainer.state.log_history = state[0]
        for callback, attributes in zip(self._stateful_callbacks(), state[1], strict=True):
            vars(callback).update(attributes)


class Trainer(transformers.Trainer):
    """It takes the arguments of transformers.Trainer.

    Under `gradsync run --restarts`, a rank that is lost during train() is replaced.
    """

    callback_handler: Any
    _loop: _Loop | None = None
    _data_parallel: DataParallel | None = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return
        if self.args.world_size == 1:
            raise Refused(
                f"the job has {dist.get_world_size()} ranks, but each would train alone; without "
                "GPUs, set use_cpu in TrainingArguments"
            )
        config = self.accelerator.parallelism_config
        is_split = config and config.total_size != config.dp_replicate_size
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or is_split:
            raise Refused(
                "gradsync's Trainer replicates the model; for FSDP, DeepSpeed or a "
                "parallelism_config, use transformers.Trainer",
                "UNSUPPORTED",
            )
        timeout = timedelta(seconds=self.args.ddp_timeout)
        if dist.get_backend() == "gradsync" and timeout != dist.constants.default_pg_timeout:
            dist.group.WORLD.set_timeout(timeout)

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        accelerator, wrapped = self.accelerator, super()._wrap_model(model, training, dataloader)
        if not training or self.args.world_size == 1 or wrapped is not self.model:
            return wrapped
        # This places the module and adds autocast, both in place, and makes no DDP.
        accelerator.prepare_model(model, evaluation_mode=True)
        options = accelerator.ddp_handler.to_kwargs() if accelerator.ddp_handler else {}
        self._data_parallel = DataParallel(model, grad_scaler=accelerator.scaler, **options)
        if not self.args.torch_compile:
            return self._data_parallel
        return torch.compile(self._data_parallel, **accelerator.state.dynamo_plugin.to_kwargs())

    # The rest serves only a job that recovers.

    @property
    def _recovery(self) -> Recovery | None:
        return self._loop.recovery if self._loop else None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if (job := Job.current) is None:
            return super().train(resume_from_checkpoint, *arguments, **keywords)
        self._refuse_what_cannot_recover()
        output = self.args.output_dir
        has_saved = os.path.isdir(output) and get_last_checkpoint(output)
        if job.has_lost_everything() and has_saved and not resume_from_checkpoint:
            refuse_to_start_again("pass resume_from_checkpoint to train()")
        stock, self._loop = self.callback_handler, _Loop(self, job)
        self.callback_handler = _Events(stock, self._loop)
        try:
            checkpoint = None if job.is_newcomer else resume_from_checkpoint
            result = super().train(checkpoint, *arguments, **keywords)
            assert self._recovery is not None
            self._recovery.end()
            return result
        finally:
            if self._recovery:
                self._recovery.close()
            self.callback_handler, self._loop = stock, None

    def _refuse_what_cannot_recover(self) -> None:
        args, accelerator = self.args, self.accelerator
        dispatches = accelerator.dispatch_batches
        if dispatches is None:
            dispatches = isinstance(self.train_dataset, torch.utils.data.IterableDataset)
        names = "auto_find_batch_size", "dataloader_persistent_workers", "enable_jit_checkpoint"
        refuse(
            {name: getattr(args, name, False) for name in (*names, "ignore_data_skip")}
            | {
                "dataloader_in_order=False": not getattr(args, "dataloader_in_order", True),
                "dispatch_batches in accelerator_config, the default for a stream": dispatches,
                "use_seedable_sampler=False": not accelerator.use_seedable_sampler,
                "sync_each_batch": accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"),
                "an optimiser that steps in backward": "lomo" in args.optim
                or "layerwise" in args.optim,
            }
        )

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        self._first_epoch, batches = super()._init_training_state(*arguments, **keywords)
        return self._first_epoch, batches

    def _run_epoch(self, **given: Any) -> None:
        if loop := self._loop:
            loop.skipped = loop.read = 0
        if loop and loop.is_entering:
            if given["epoch"] != loop._entry["epoch"]:
                return
            # The Trainer's own way of resuming puts its counters in the middle of the epoch.
            given["resume_from_checkpoint"], given["epochs_trained"] = _IN_MEMORY, given["epoch"]
            given["steps_trained_in_current_epoch"] = sum(loop.batches_before_entry)
        super()._run_epoch(**given)

    def get_resumed_dataloader(self, dataloader: Any, count: int) -> Any:
        if loop := self._loop:
            count = loop.skipped = loop.batches_before_entry[0] if loop.is_entering else count
        return super().get_resumed_dataloader(dataloader, count) if count else dataloader

    def _load_rng_state(self, checkpoint: Any) -> None:
        if checkpoint is not _IN_MEMORY:
            super()._load_rng_state(checkpoint)
            self._share()

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        if self._loop:
            self._loop.begin_step(epoch_iterator, num_batches)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, grad_norm)
        if (recovery := self._recovery) is None:
            return norm
        return recovery.once("norm", lambda: float(norm), repeats=not recovery.is_moot)

    def _share(self, verifies: bool = False) -> None:
        if self._recovery:
            self._recovery.share(verifies=verifies)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, **keywords: Any) -> Any:
        is_over = self._loop and self._loop.is_entering  # it is the evaluation before training
        return {} if is_over else super()._evaluate(trial, ignore_keys_for_eval, **keywords)

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        if not (Job.current and Job.current.is_newcomer):
            return super().evaluate(*arguments, **keywords)
        # The job has reported this evaluation, which came before training.
        callbacks, self.callback_handler.callbacks = self.callback_handler.callbacks, []
        try:
            return super().evaluate(*arguments, **keywords)
        finally:
            self.callback_handler.callbacks = callbacks

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        self._share()
        output = super().evaluation_loop(*arguments, **keywords)
        self._share()
        return output

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        save = super()._save_checkpoint
        if (recovery := self._recovery) is None:
            return save(model, trial)

        def save_on_all_ranks() -> tuple[Any, ...]:
            recovery.share(verifies=True)
            save(model, trial)
            recovery.share()
            return self.state.best_model_checkpoint, self.state.total_flos

        outcome = recovery.once("save", save_on_all_ranks, follows_collective=True)
        self.state.best_model_checkpoint, self.state.total_flos = outcome
