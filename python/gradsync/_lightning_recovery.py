"""Where Lightning's fit loop is, and the way back there for a replacement."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import functools
import glob
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.trainer.connectors.logger_connector import result
from torchmetrics import Metric

from gradsync.torch._internals import leaves
from gradsync.torch._job import Job
from gradsync.torch._own_state import ChangingAttributes
from gradsync.torch._trainers import Recovery, refuse, refuse_to_start_again

# These swap, prune or unfreeze weights, which a replacement would do again or not at all.
_CHANGING_THE_MODEL = (
    stock.BaseFinetuning,
    stock.BatchSizeFinder,
    stock.LearningRateFinder,
    stock.ModelPruning,
    stock.StochasticWeightAveraging,
    stock.WeightAveraging,
)
_MONITORS = stock.Checkpoint, stock.EarlyStopping
_ENDINGS = "on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"
_IN_STEP = "on_train_batch_start", "on_before_", "on_after_backward"
# What has been computed counts too, since computing it again would take collectives.
_OF_METRIC = "_forward_cache", "_computed", "_update_count"
_OF_LOGGED_METRIC = *_OF_METRIC, "has_reset"
_OF_LOGGED_TENSOR = *_OF_LOGGED_METRIC, "value", "cumulated_batch_size"
_OF_CONNECTOR = (
    *("_callback_metrics", "_logged_metrics", "_progress_bar_metrics"),
    *("_first_loop_iter", "_current_fx"),  # or the next log() would reset the epoch's sums
)


def refuse_what_cannot_recover(trainer: Any, job: Job) -> None:
    loop = trainer.fit_loop
    combined = loop._combined_loader, loop.epoch_loop.val_loop._combined_loader
    loaders = [loader for each in combined if each is not None for loader in each.flattened]
    refuse(
        {type(each).__name__: isinstance(each, _CHANGING_THE_MODEL) for each in trainer.callbacks}
        | {
            "automatic_optimization=False": not trainer.lightning_module.automatic_optimization,
            "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
            "dataloader_iter": isinstance(loop._data_fetcher, _DataLoaderIterDataFetcher),
            "persistent_workers": any(getattr(each, "persistent_workers", 0) for each in loaders),
            "in_order=False": not all(getattr(each, "in_order", True) for each in loaders),
            "a val_check_interval in time": trainer._val_check_time_interval is not None,
        }
    )
    folders = [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
    has_saved = any(glob.glob("*.ckpt", root_dir=folder) for folder in folders if folder)
    if job.has_lost_everything() and has_saved and not trainer.ckpt_path:
        refuse_to_start_again("pass ckpt_path to fit()")


def keep_logs(trainer: Any, job: Job) -> None:
    """Collective. A replacement of rank 0 goes on in the job's folders, and keeps their rows."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger | TensorBoardLogger):
            logger._version = trainer.strategy.broadcast(logger.version)
        if not (isinstance(logger, CSVLogger) and job.is_newcomer and trainer.is_global_zero):
            continue
        path = os.path.join(logger.log_dir, "metrics.csv")
        if os.path.exists(path) and logger._experiment is None:
            os.replace(path, f"{path}.kept")  # opening the logger deletes the file
            writer = logger.experiment
            os.replace(f"{path}.kept", path)
            with open(path, newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])


class _EpochLoop(_TrainingEpochLoop):
    __slots__ = ("_owner",)  # all else stays the stock loop's

    def __init__(self, stock_loop: Any, loop: Loop) -> None:
        self.__dict__, self._owner = vars(stock_loop), loop  # type: ignore[misc]

    def on_run_start(self, data_fetcher: Any) -> None:
        self._owner.begin_epoch(data_fetcher, super().on_run_start)

    def advance(self, data_fetcher: Any) -> None:
        self._owner.begin_batch()
        super().advance(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """A rank that is told to stop is replaced."""


class _Shares(stock.Callback):
    """It comes first, so no rank is past one of these hooks unless all have reached it."""

    def __init__(self, share: Callable[[bool], None]) -> None:
        self._call = share

    def _share(self, *_: object) -> None:
        self._call(True)

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        self._call(trainer._logger_connector.should_update_logs)

    on_validation_start = on_validation_epoch_end = on_validation_end = _share
    on_train_epoch_start = on_train_epoch_end = on_train_end = _share


class _Profiler:
    """Lightning tells its profiler of each callback's hook, and of each save."""

    def __init__(self, profiler: Any, around: Callable[[str], Any]) -> None:
        self._profiler, self._around = profiler, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._profiler, name)

    @contextlib.contextmanager
    def profile(self, action: str) -> Iterator[Any]:
        with self._around(action), self._profiler.profile(action) as profiled:
            yield profiled


class Loop:
    """Making one is collective. It comes just before the first epoch."""

    def __init__(self, trainer: Any, job: Job) -> None:
        self._trainer, self._fit, strategy = trainer, trainer.fit_loop, trainer.strategy
        self._callbacks = list(trainer.callbacks)
        self._metrics = {
            name: each
            for name, each in trainer.lightning_module.named_modules()
            if isinstance(each, Metric)
        }
        # The callbacks that the loop does not depend on, each with the endings that it implements.
        self._passive = {
            each.state_key: {name for name in _ENDINGS if _implements(each, name)}
            for each in self._callbacks
            if not isinstance(each, (*_MONITORS, stock.ProgressBar))
        }
        self._at_epoch: bytes | None = None
        self._read = self._read_in_last_step = self._read_before_step = 0
        self._small = list(range(len(self._callbacks)))  # those whose state is
        owners = (
            (trainer.lightning_module, LightningModule),
            (trainer.datamodule, LightningDataModule),
        )
        self._attributes = [
            ChangingAttributes(owner, vars(kind())) for owner, kind in owners if owner is not None
        ]
        self._has_logged = False
        self._shadows = contextlib.ExitStack()
        others = [config.scheduler for config in trainer.lr_scheduler_configs]
        others.append(strategy.precision_plugin)
        self.recovery = Recovery(job, strategy.model, strategy.optimizers[0], others, self)

        self._stock = self._fit.epoch_loop, trainer.profiler
        self._fit.epoch_loop = _EpochLoop(self._fit.epoch_loop, self)
        trainer.profiler = _Profiler(trainer.profiler, self._around)
        trainer.callbacks = [_Shares(self._share), *self._callbacks]
        if self.recovery.is_entering:
            for logger in trainer.loggers:
                self._shadow(logger, "log_metrics", lambda: self.recovery.is_behind)
            self._load_counters()
            # The loop is about to start that epoch.
            for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
                tracker.ready, tracker.started = tracker.ready - 1, tracker.started - 1

    def close(self) -> None:
        self.recovery.close()
        self._shadows.close()
        self._fit.epoch_loop, self._trainer.profiler = self._stock
        callbacks = self._trainer.callbacks
        self._trainer.callbacks = [each for each in callbacks if not isinstance(each, _Shares)]

    # Steps

    def begin_epoch(self, fetcher: Any, start: Callable[[Any], None]) -> None:
        recovery, before = self.recovery, fetcher.combined_loader._iterator
        if not recovery.is_entering:
            state = recovery.random_state()
            start(fetcher)
            self._at_epoch = None if fetcher.combined_loader._iterator is before else state
            self._read = self._read_before_step = 0
            return
        entry = recovery.progress
        self._read, self._read_in_last_step, fetched = entry["batches"]
        self._read_before_step = self._read - self._read_in_last_step

        def batches(is_new: Any) -> Iterator[Any]:
            return iter(fetcher) if is_new else fetcher

        recovery.skip_batches(batches, self._read, self._read_in_last_step)
        fetcher.fetched = fetched
        self._load_counters()
        for index, state in entry["callbacks"].items():
            if state and self._callbacks[index].state_key not in self._passive:
                self._callbacks[index].load_state_dict(state)
        self._leave_out_what_is_over()

    def begin_batch(self) -> None:
        recovery = self.recovery
        if self._read == 0 or recovery.is_entering or recovery.has_updated:
            if not recovery.is_entering:
                self._shadows.close()
            if self._has_logged:
                self._flush_logs()
            self._read_in_last_step = self._read - self._read_before_step
            self._read_before_step = self._read
            recovery.begin_step(self._read == 0, self._at_epoch)
            for name in (each.too_long for each in self._attributes if each.too_long):
                recovery.note_gap(f"the list {name}, which is above 1 MiB or cannot be pickled")
        self._read += 1

    def after_batch_start(self) -> None:
        self.recovery.after_first_hooks()
        if self._trainer._logger_connector.should_update_logs:
            self._share(logs=True)

    def _share(self, logs: bool) -> None:
        """Rows count as written once a later collective has been made, so none may be buffered."""
        if logs:
            self._flush_logs()
        self.recovery.share()
        self._has_logged |= logs  # or it is about to

    def _flush_logs(self) -> None:
        self._has_logged = False
        for logger in self._trainer.loggers if self._trainer.is_global_zero else ():
            if isinstance(logger, CSVLogger):
                logger.save()
            elif isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()

    def progress(self) -> dict[str, Any]:
        """A callback that is called again needs its state from before, unless that is large."""
        states = {index: self._callbacks[index].state_dict() for index in self._small}
        self._small = [index for index, state in states.items() if _is_small(state)]
        return {
            "loops": self._fit.state_dict(),
            "should_stop": self._trainer.should_stop,
            "batches": (self._read, self._read_in_last_step, self._fit._data_fetcher.fetched),
            "callbacks": {index: states[index] for index in self._small},
        }

    def _load_counters(self) -> None:
        entry, epoch_loop = self.recovery.progress, self._fit.epoch_loop
        self._fit.load_state_dict(entry["loops"])
        self._trainer.should_stop = entry["should_stop"]
        # Lightning would take the counters for a checkpoint's, and move them to a batch's end.
        self._fit.restarting = False
        for loop in (self._fit, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()

    # Callbacks and loggers

    @contextlib.contextmanager
    def _around(self, action: str) -> Iterator[None]:
        if action == "save_checkpoint":
            self.recovery.share(verifies=True)
        if not action.startswith("[Callback]"):
            yield
            return
        key, _, name = action.removeprefix("[Callback]").rpartition(".")
        if key not in self._passive:
            yield
            return
        before, is_own = self._effects(), name in self._passive[key]
        with self.recovery.watching(action, follows_collective=is_own) as hook:
            yield
        if self._effects() != before:
            self._passive.pop(key, None)
        if not self.recovery.is_catching_up:
            self.recovery.notes.setdefault(key, []).append((action, name, hook))

    def _effects(self) -> tuple[Any, ...]:
        return self.recovery.position, len(self._trainer._results or ()), self._trainer.should_stop

    def _leave_out_what_is_over(self) -> None:
        """A callback's hooks come in pairs, so only those up to the last ending are left out."""
        recovery = self.recovery
        for callback in (each for each in self._callbacks if each.state_key in self._passive):
            noted = recovery.notes.get(callback.state_key, ())
            hooks = [name for action, name, hook in noted if recovery.is_over(action, hook)]
            while hooks and hooks[-1] not in _ENDINGS:
                hooks.pop()
            twins = sum(each.state_key == callback.state_key for each in self._callbacks)
            for hook in set(hooks):
                if recovery.is_moot or not hook.startswith(_IN_STEP):
                    times = iter(range(hooks.count(hook) // twins))
                    self._shadow(callback, hook, functools.partial(_has_more, times))

    def _shadow(self, owner: Any, name: str, is_over: Callable[[], bool]) -> None:
        method = getattr(owner, name)
        if name in vars(owner):
            self._shadows.callback(setattr, owner, name, method)
        else:
            self._shadows.callback(delattr, owner, name)
        setattr(owner, name, lambda *given, **named: is_over() or method(*given, **named))

    def state_dict(self) -> Any:
        return self._passive, [each.state_dict() for each in self._callbacks]

    def load_state_dict(self, state: Any) -> None:
        self._passive = state[0]
        for callback, own in zip(self._callbacks, state[1], strict=True):
            if own and not isinstance(callback, _MONITORS):
                callback.load_state_dict(own)

    # Metrics

    def own_state(self, in_step: bool) -> Any:
        """What a validation collects is left out, since a replacement collects it again."""
        attributes = [each.state_dict() for each in self._attributes if in_step]
        logged = {
            key: (_describe(each.meta), _read(each, _fields_of(each)))
            for key, each in self._fit.epoch_loop._results.items()
        }
        metrics = {n: m.metric_state | _read(m, _OF_METRIC) for n, m in self._metrics.items()}
        connector = self._trainer._logger_connector
        return logged, metrics, _read(connector, _OF_CONNECTOR), attributes

    def load_own_state(self, state: Any) -> None:
        (logged, metrics, latest, attributes), strategy = state, self._trainer.strategy
        for owner, own in zip(self._attributes, attributes, strict=False):
            owner.load_state_dict(own, strategy.root_device)
        vars(self._trainer._logger_connector).update(latest)
        for name, values in metrics.items():
            vars(self._metrics[name]).update(values)
        results = self._fit.epoch_loop._results
        for key, ((fields, should, only_rank_0), values) in logged.items():
            if key not in results:
                meta = result._Metadata(**fields)
                meta.sync = result._Sync(strategy.reduce, should, only_rank_0)
                results[key] = result._ResultMetric(meta, is_tensor="value" in values)
                if "value" not in values:
                    results[key].value = self._metrics[meta.metric_attribute]
            vars(results[key]).update(values)


def _implements(callback: Any, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(stock.Callback, hook)


def _is_small(state: Any) -> bool:
    return sum(each.numel() for each in leaves(state) if isinstance(each, torch.Tensor)) < 10_000


def _has_more(items: Iterator[int]) -> bool:
    return next(items, None) is not None


def _read(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(owner, name, None) for name in names}


def _fields_of(logged: Any) -> tuple[str, ...]:
    """The value of a logged Metric is that object, which the module holds."""
    return _OF_LOGGED_TENSOR if logged.is_tensor else _OF_LOGGED_METRIC


def _describe(meta: Any) -> tuple[Any, ...]:
    names = [field.name for field in dataclasses.fields(meta) if field.name != "_sync"]
    fields = {name: getattr(meta, name) for name in names} | {"reduce_fx": meta.reduce_fx.__name__}
    return fields, meta.sync.should, meta.sync.rank_zero_only
