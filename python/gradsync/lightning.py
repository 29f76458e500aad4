"""A strategy for Lightning's Trainer, with gradsync's DataParallel and backend."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn

from gradsync._lightning_recovery import Loop, keep_logs, refuse_what_cannot_recover
from gradsync.torch import DataParallel
from gradsync.torch._job import Job

__all__ = ["Strategy"]


class Strategy(DDPStrategy):
    """It takes the arguments of DDPStrategy, and those of DataParallel, such as wire="bf16".

    If training_step returns None on any rank, all ranks skip that step of the optimiser. Under
    `gradsync run --restarts`, a rank that is lost during fit() is replaced.
    """

    _loop: Loop | None = None

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("gradsync", cls, description="gradsync's DataParallel")

    def _get_process_group_backend(self) -> str:
        return str(self._process_group_backend or "gradsync")

    def _setup_model(self, model: torch.nn.Module) -> DataParallel:
        scaler = getattr(self.precision_plugin, "scaler", None)
        options = {"grad_scaler": scaler, **self._ddp_kwargs}
        return DataParallel(model, self.determine_ddp_device_ids(), **options)

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        output = super().training_step(*arguments, **keywords)
        has_loss = output is not None and not (
            isinstance(output, Mapping) and output.get("loss", 0) is None
        )
        if has_loss or not self.lightning_module.automatic_optimization:
            return output
        self.model.skip()
        # Lightning needs a loss, and the other ranks need this one's backward pass.
        parameter = next(each for each in self.model.parameters() if each.requires_grad)
        return parameter.flatten()[:0].sum()

    # The rest serves only a job that recovers.

    @property
    def _is_fitting(self) -> bool:
        return bool(self.lightning_module.trainer.state.fn == TrainerFn.FITTING)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        if Job.current and self._is_fitting:
            keep_logs(self.lightning_module.trainer, Job.current)

    def on_train_start(self) -> None:
        if job := Job.current:
            trainer = self.lightning_module.trainer
            refuse_what_cannot_recover(trainer, job)
            # Lightning's handler would stop all ranks, where only this one is to be replaced.
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._loop = Loop(trainer, job)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._loop:
            self._loop.after_batch_start()

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        if self._loop and self.model.require_backward_grad_sync:
            self._loop.recovery.before_update()

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> Any:
        output = super().optimizer_step(*arguments, **keywords)
        if self._loop:
            self._loop.recovery.after_update()
        return output

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """A replacement of the root must get what the job had, such as the checkpoints' folder."""
        if not Job.current:
            return super().broadcast(obj, src)
        gathered = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, obj if dist.get_rank() == src else None)
        return gathered[src]

    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        if not (self._loop and self._loop.recovery.is_behind):
            super().save_checkpoint(*arguments, **keywords)

    def on_train_end(self) -> None:
        if self._loop:
            self._loop.recovery.end()
        self._close()

    def on_exception(self, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.close()


Strategy.register_strategies(StrategyRegistry)
