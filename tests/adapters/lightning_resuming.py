"""A run that is saved and resumed. For one rank or several."""

import contextlib
from pathlib import Path

import torch
import torchmetrics
from torch.utils.data import DataLoader

from tests.adapters.lightning_kit import Base, pl, trainer


class KilledError(Exception):
    pass


class Net(Base):
    """Its values follow from the batch's index, since Lightning restarts a resumed loader."""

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


class Rare(Net):
    def on_after_backward(self):
        if self.global_step == 0:
            self.log("rare", 7.0)
            self.log("hidden", 1.0, logger=False)


class Saver(pl.callbacks.Checkpoint):
    """Saves at the `count`th call of `hook`, as late as ModelCheckpoint would."""

    def __init__(self, hook, count, folder, *, kills=False):
        self.left, self.kills, self.path = count, kills, folder / f"{hook}-{count}.ckpt"
        setattr(self, hook, self.visit)

    def visit(self, run, *_, **__):
        self.left -= 1
        if self.left == 0:
            run.save_checkpoint(self.path)
            if self.kills:
                raise KilledError


def run(model, folder, *callbacks, checkpoint=None, loaders=1, **options):
    """Fit on four batches for each rank."""
    loader = DataLoader(torch.arange(8.0 * options.get("devices", 1)), batch_size=2)
    options = {"enable_checkpointing": True, "num_sanity_val_steps": 0} | options
    # Any Checkpoint keeps Lightning from adding its own.
    running = trainer(folder, callbacks=[*callbacks, pl.callbacks.Checkpoint()], **options)
    with contextlib.suppress(KilledError):
        running.fit(model, loader, [loader] * loaders, ckpt_path=checkpoint)
    return running


def saved_at(hook, count, folder, kind=Net, **options):
    """The checkpoint of a run that is killed right after it."""
    run(kind(), folder, saver := Saver(hook, count, folder, kills=True), **options)
    return saver.path


def resumed(path, *callbacks, kind=Net, **options):
    """The records of a run that goes on from `path`."""
    run(model := kind(), path.parent, *callbacks, checkpoint=path, **options)
    return model.records


def epoch_values(records, stage="train"):
    return [it.values for it in records if (it.level, it.stage) == ("epoch", stage)]


def stored_state(name):
    return (Path(__file__).parent / "lightning-states" / f"{name}.json").read_text()


def with_stored_state(path, name):
    """Give a checkpoint the state that an earlier release saved at the same point."""
    return with_state(path, stored_state(name))


def with_state(path, text):
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["loops"]["fit_loop"]["hooklog"] = text
    torch.save(checkpoint, path.with_suffix(".changed"))
    return path.with_suffix(".changed")
