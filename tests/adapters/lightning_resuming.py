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

    def validation_step(self, batch, batch_idx):
        self.log("val", batch.mean(), on_step=True, sync_dist=True)


class Killer(pl.Callback):
    """Saves and kills the run at the `count`th call of `hook`."""

    def __init__(self, hook, count, path):
        self.left, self.path = count, path
        setattr(self, hook, self.visit)

    def visit(self, run, *_):
        self.left -= not run.sanity_checking
        if self.left == 0:
            run.save_checkpoint(self.path)
            raise KilledError


def run(model, folder, *callbacks, checkpoint=None, **options):
    loader = DataLoader(torch.arange(8.0 * options.get("devices", 1)), batch_size=2)
    running = trainer(folder, callbacks=list(callbacks), **{"max_epochs": 2} | options)
    with contextlib.suppress(KilledError):
        running.fit(model, loader, loader, ckpt_path=checkpoint)
    return running


def killed_and_resumed(hook, count, folder, **options):
    """The records of both parts. What a resumed run repeats must be the same, and is left out."""
    first, second, path = Net(), Net(), folder / f"{hook}-{count}.ckpt"
    run(first, folder, Killer(hook, count, path), **options)
    run(second, folder, checkpoint=path, **options)
    return first.records + [record for record in second.records if record not in first.records]


def uninterrupted(folder, **options):
    model = Net()
    run(model, folder, **options)
    return model.records
