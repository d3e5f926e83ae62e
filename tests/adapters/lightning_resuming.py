"""A run that is killed right after a checkpoint, and resumed. For one rank or several."""

import contextlib

import torch
import torchmetrics
from torch.utils.data import DataLoader

from tests.adapters.lightning_kit import Base, pl, trainer


class KilledError(Exception):
    pass


class Net(Base):
    """Its values follow from the batch's index, since Lightning restarts a resumed loader."""

    hooklog_exact = True

    def __init__(self):
        super().__init__()
        self.top = torchmetrics.MaxMetric()
        self.records = []
        self.hooklog_sinks = [self.records.append]

    def training_step(self, batch, batch_idx):
        value = float((4 - batch_idx) ** 2 + 100 * self.current_epoch + 1000 * self.global_rank)
        self.log("loss", value, on_epoch=True, sync_dist=True)
        self.log("own", value, on_step=False, on_epoch=True, reduce_fx="sum", rank_zero_only=True)
        self.top.update(value)
        self.log("top", self.top, on_step=False, on_epoch=True)
        return self(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", batch.mean(), on_step=True, sync_dist=True)


class Thorough(Net):
    """Also has values that a repeated batch or hook would count twice, or a skipped one lose."""

    def __init__(self):
        super().__init__()
        self.count, self.seen = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        scores = torchmetrics.classification
        self.scores = torchmetrics.MetricCollection([scores.BinaryRecall(), scores.BinaryF1Score()])

    def on_train_epoch_start(self):
        self.seen.reset()
        self.log("starts", 1.0, reduce_fx="sum", sync_dist=True)

    def training_step(self, batch, batch_idx):
        self.count(1.0 + self.global_rank)
        self.log("count", self.count, on_epoch=True)
        self.seen.update(float(batch_idx + self.global_rank))
        self.scores.update(torch.tensor([batch_idx % 2, 1]), torch.tensor([1, batch_idx // 3]))
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.log("seen", self.seen.compute().sum(), sync_dist=True)


class Killer(pl.callbacks.Checkpoint):
    """Saves and kills the run at the `count`th call of `hook`, as late as ModelCheckpoint would."""

    def __init__(self, hook, count, path):
        self.left, self.path = count, path
        setattr(self, hook, self.visit)

    def visit(self, run, *_, **__):
        self.left -= not run.sanity_checking
        if self.left == 0:
            run.save_checkpoint(self.path)
            raise KilledError


def run(model, folder, *callbacks, checkpoint=None, loaders=1, **options):
    loader = DataLoader(torch.arange(8.0 * options.get("devices", 1)), batch_size=2)
    options = {"max_epochs": 2, "enable_checkpointing": True} | options
    # Any Checkpoint keeps Lightning from adding its own.
    running = trainer(folder, callbacks=[*callbacks, pl.callbacks.Checkpoint()], **options)
    with contextlib.suppress(KilledError):
        running.fit(model, loader, [loader] * loaders, ckpt_path=checkpoint)
    return running


def joined(*parts):
    """The records of all parts. What a resumed run repeats must be the same, and is left out."""
    records = []
    for part in parts:
        records += [record for record in part.records if record not in records]
    return records


def killed_and_resumed(hook, count, folder, kind=Net, **options):
    first, second, path = kind(), kind(), folder / f"{hook}-{count}.ckpt"
    run(first, folder, Killer(hook, count, path), **options)
    run(second, folder, checkpoint=path, **options)
    return joined(first, second)


def uninterrupted(folder, kind=Net, **options):
    model = kind()
    run(model, folder, **options)
    return model.records
