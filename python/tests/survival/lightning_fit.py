"""Lightning's Trainer, beside its DDP and with lost ranks."""

import csv
import functools
import itertools
import logging
import signal
import warnings
from typing import Any

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from gradsync.lightning import Strategy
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


class _Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, index: int) -> Any:
        inputs, label = super().__getitem__(index)
        return inputs + torch.randn(4) / 10, label


class _Classifier(lightning.LightningModule):
    def __init__(self, rank: Rank, skip: Any) -> None:
        super().__init__()
        self.own, self.skip, nn = rank, skip, torch.nn
        layers = nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
        self.network = nn.Sequential(*layers)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.batches, self.losses = 0, []

    def training_step(self, batch: Any, index: int) -> Any:
        self.own.passes("forward", self.global_step)
        logits = self.network(batch[0])
        loss = torch.nn.functional.cross_entropy(logits, batch[1])
        self.batches += 1
        loss = loss * (1 + self.batches / 100)
        self.losses.append(loss.detach())
        self.accuracy(logits, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return (
            None if (self.global_rank, self.trainer.fit_loop.total_batch_idx) == self.skip else loss
        )

    def on_train_epoch_end(self) -> None:
        self.log("worst", self.all_gather(torch.stack(self.losses)).max())
        self.losses.clear()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.own.passes("update", self.global_step)
        self.log("first", self.network[0].weight[0, 0], sync_dist=True)

    def validation_step(self, batch: Any, index: int) -> None:
        if not self.trainer.sanity_checking:
            self.own.passes("validation", self.global_step)
        loss = torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("held_out", loss, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: Any) -> None:
        self.own.passes("saving", self.global_step)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class _Events(lightning.Callback):
    def __init__(self, rank: Rank) -> None:
        def on(name: str, trainer: Any, *_: Any) -> None:
            if not trainer.sanity_checking:
                rank.note(name, trainer.fit_loop.total_batch_idx)
                rank.passes(name, trainer.global_step)

        for name in ("train_batch_end", "validation_end", "train_epoch_end", "train_end"):
            setattr(self, f"on_{name}", functools.partial(on, name))


class _Decay(lightning.Callback):
    """It has state, logs, and changes the training."""

    calls = 0

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self.calls += 1
        trainer.optimizers[0].param_groups[0]["weight_decay"] = self.calls / 100
        module.log("calls", float(self.calls))

    def state_dict(self) -> Any:
        return {"calls": self.calls}

    def load_state_dict(self, state: Any) -> None:
        self.calls = state["calls"]


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __iter__(self) -> Any:
        return iter([self._samples[index] for index in range(24)])


class _Stock(lightning.pytorch.strategies.DDPStrategy):
    def _setup_model(self, model: Any) -> Any:
        """Lightning makes DDP on a stream that nothing orders, which gpusim reports as a race."""
        return torch.nn.parallel.DistributedDataParallel(model, self.determine_ddp_device_ids())


def _fit(
    rank: Rank,
    *,
    stock: bool = False,
    resume: Any = None,
    skip: Any = None,
    loading: Any = None,
    streams: bool = False,
    **settings: Any,
) -> Any:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rank.start_backend(stock)
    lightning.seed_everything(0)
    data = _Noisy(torch.randn(24 * rank.size, 4), torch.randint(3, [24 * rank.size]))
    model = _Classifier(rank, skip)
    defaults = {
        "accelerator": rank.device.type,
        "devices": rank.size,
        "strategy": _Stock() if stock else Strategy(),
        "max_epochs": 4,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "limit_val_batches": 2,
        "log_every_n_steps": 2,
        "logger": CSVLogger(rank.directory),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    monitors = (
        ModelCheckpoint(monitor="held_out", save_top_k=2),
        EarlyStopping("held_out", patience=9),
    )
    callbacks = [_Events(rank), LearningRateMonitor(), _Decay(), *monitors]
    trainer = lightning.Trainer(callbacks=callbacks, **defaults | settings)
    loaders = [
        torch.utils.data.DataLoader(data, 4, shuffle, **loading or {}) for shuffle in (True, False)
    ]
    if streams:
        loaders[0] = torch.utils.data.DataLoader(_Stream(data), 4)
    trainer.fit(model, *loaders, ckpt_path=resume)
    return model.state_dict(), {
        name: value.cpu() for name, value in trainer.callback_metrics.items()
    }


def _job(losses: Any = (), fails: bool = False, ranks: int = 2, **settings: Any) -> Outcome:
    return run(functools.partial(_fit, **settings), losses, fails=fails, ranks=ranks)


def _checkpoints(outcome: Outcome) -> list[Any]:
    return sorted(outcome.directory.glob("**/*.ckpt"))


def _saved(outcome: Outcome) -> Any:
    weights = (torch.load(path, "cpu")["state_dict"].values() for path in _checkpoints(outcome))
    names = (path.relative_to(outcome.directory) for path in _checkpoints(outcome))
    return dict(zip(names, map(digest, weights), strict=True))


def _rows(outcome: Outcome) -> list[Any]:
    (path,) = outcome.directory.glob("**/metrics.csv")
    with open(path, newline="") as file:
        return [{key: cell for key, cell in row.items() if cell} for row in csv.DictReader(file)]


def _assert_survives(losses: list[Loss], **settings: Any) -> None:
    undisturbed, disturbed = _job(**settings), _job(losses, **settings)
    assert_close(disturbed, undisturbed, tolerance=0)
    assert _saved(disturbed) == _saved(undisturbed) != {}
    assert_same_events(disturbed, undisturbed, losses)
    made, wanted = _rows(disturbed), _rows(undisturbed)
    if any(loss.delay_s for loss in losses):  # rank 0 may die just as it has written a row
        made, wanted = ([row for row, _ in itertools.groupby(rows)] for rows in (made, wanted))
    assert made == wanted, [pair for pair in zip(made, wanted, strict=False) if pair[0] != pair[1]]


def case_lightning_gives_ddps_results_and_checkpoints() -> None:
    ours, theirs = _job(max_epochs=2), _job(stock=True, max_epochs=2)
    assert_close(ours, theirs)
    assert _saved(ours).keys() == _saved(theirs).keys() and ours.events(0) == theirs.events(0)
    settings = {"max_epochs": 3, "precision": "16-mixed" if IS_CUDA else "bf16-mixed"}
    ours_resumed = _job(resume=_checkpoints(theirs)[-1], **settings)
    assert_close(ours_resumed, _job(stock=True, resume=_checkpoints(ours)[-1], **settings), 1e-3)


def case_a_training_step_that_returns_none_skips_for_all() -> None:
    def weights(**settings: Any) -> list[str]:
        results = _job(val_check_interval=4, **settings).results
        return [digest([state["network.0.weight"]]) for state, _ in results]

    shorter = weights(max_steps=2)
    assert weights(max_steps=3, skip=(1, 4)) == weights(max_steps=3, skip=(0, 5)) == shorter


def case_lightning_survives_a_loss_at_every_place() -> None:
    losses = [
        Loss(1, "forward", 0),
        Loss(0, "update", 1),
        Loss(0, "validation", 3),
        Loss(1, "train_batch_end", 4, signal.SIGTERM),
        Loss(0, "saving", 6),
        Loss(0, "train_batch_end", 8),
        Loss(1, "train_epoch_end", 9),
        Loss(1, "forward", 10),
        Loss(0, "validation_end", 12),
    ]
    _assert_survives(losses)


def case_lightning_survives_at_random_moments() -> None:
    on_gpu = {"precision": "16-mixed", "sync_batchnorm": True}
    settings = on_gpu if IS_CUDA else {"loading": {"num_workers": 1}}
    _assert_survives(random_losses("forward", [1, 4, 5, 8], 3, 0.03), ranks=3, **settings)


def case_lightning_survives_with_a_stream() -> None:
    _assert_survives([Loss(0, "forward", 1), Loss(1, "update", 5)], streams=True, max_epochs=2)


def case_lightning_refuses_what_cannot_recover() -> None:
    loading = {"num_workers": 1, "persistent_workers": True}
    outcome = _job([Loss(0, "forward", 0)], fails=True, loading=loading)
    assert all("replaced with persistent_workers" in each for each in outcome.errors)
