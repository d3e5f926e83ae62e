"""Many runs in one process. Each has a class of its own, by which the tests find it."""

import importlib
import itertools
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch.utils.data import DataLoader, IterableDataset

from hooklog.adapters.lightning import HookLogMixin, Preflight

pl = importlib.import_module(os.environ["LIGHTNING_PACKAGE"])
Checkpoint, EarlyStopping = pl.callbacks.ModelCheckpoint, pl.callbacks.EarlyStopping
DATA = DataLoader(torch.ones(20_000), batch_size=2)


class Net(pl.LightningModule):
    def __init__(self, plateau=None):
        super().__init__()
        self.w, self.plateau = torch.nn.Parameter(torch.ones(())), plateau

    def training_step(self, batch, batch_idx):
        self.log("loss", batch.mean(), on_epoch=True)
        self.log("last", batch.mean())
        return (self.w * batch).pow(2).mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("/".join(reversed(["err", "val"])), batch.mean())

    def test_step(self, batch, batch_idx):
        self.log("test/err", batch.mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.001)
        if self.plateau is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **self.plateau}}


def named(name, *bases, **attributes):
    return type(name, bases or (Net,), attributes)


def fit(model, *callbacks, train=DATA, val=DATA, ckpt_path=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"max_epochs": 1_000_000, **quiet, **options}
    trainer = pl.Trainer(accelerator="cpu", callbacks=list(callbacks), **options)
    trainer.fit(model, train, val, ckpt_path=ckpt_path)
    return trainer


class OwnLogger(pl.loggers.Logger):
    name, version = "own", 0

    def log_hyperparams(self, *args, **kwargs):
        Path("own-logger.txt").touch()

    log_metrics = log_hyperparams


class Sound(Net):
    def forward(self, batch):
        return batch

    def configure_optimizers(self):
        print("planned steps:", self.trainer.estimated_stepping_batches)
        return super().configure_optimizers()

    def on_validation_epoch_end(self):
        self.logger.experiment.add_text("note", "the logger is still of its class")


loggers = [
    pl.loggers.TensorBoardLogger("tb"),
    pl.loggers.CSVLogger(Path("csv").absolute()),
    pl.loggers.WandbLogger(offline=True, save_dir="wandb", log_model=True),
    pl.loggers.CometLogger(),
    OwnLogger(),
]
if not pl.__version__.startswith(("1.", "2.1.")):  # those need all of MLflow, not its client
    loggers.append(pl.loggers.MLFlowLogger(save_dir="mlruns"))
best = Checkpoint("best", monitor="val/err", every_n_epochs=10, save_last=True)
trainer = fit(
    Sound({"monitor": "loss"}),
    best,
    EarlyStopping("val/err"),
    logger=loggers,
    accumulate_grad_batches=100,
    log_every_n_steps=1,
    profiler=pl.profilers.SimpleProfiler(".", "profile"),
)
trainer.test(dataloaders=DATA, ckpt_path="best", verbose=False)
print("predicted:", len(trainer.predict(dataloaders=DataLoader(range(9)), ckpt_path="best")))
trainer.save_checkpoint("final.ckpt")
Sound.load_from_checkpoint("final.ckpt")
fit(named("Resumed")(), Checkpoint("best"), ckpt_path="final.ckpt")


class Faulty(Net):
    def on_train_start(self):
        self.log("a", 1.0, on_step=True)

    def on_train_batch_end(self, *args):
        self.log("b", 1.0, on_step=False)

    def on_validation_epoch_end(self):
        self.log("c", 1.0, self.current_epoch > 0)
        self.log_dict({"d": "text", "e": 1.0, "g": "text"})

    def on_train_end(self):
        self.log("f", 1.0)


for cls in (Faulty, named("FaultyWithMixin", HookLogMixin, Faulty)):
    monitors = Checkpoint(monitor="val_err"), EarlyStopping("val/er")
    trainer = fit(cls({"monitor": "los"}), *monitors, Preflight())
    trainer.test(dataloaders=DATA, ckpt_path="best", verbose=False)

exact = named("Exact", HookLogMixin, Net)
fit(exact(), EarlyStopping("val/err/dataloader_idx_1"), Checkpoint(monitor="los"), val=[DATA] * 2)
fit(named("TwoLoaders")(), EarlyStopping("val/err"), val=[DATA, DATA])
fit(named("RareValidation")({"monitor": "val/err"}), check_val_every_n_epoch=50)
fit(named("RareDecision")({"monitor": "val/err", "frequency": 50}), check_val_every_n_epoch=50)
fit(named("FrequentValidation")(), EarlyStopping("loss_epoch"), val_check_interval=100)
fit(named("NoValidation")(), Checkpoint(monitor="val/err"), val=None)
fit(named("LastBatch")(), Checkpoint(monitor="last", filename="{epoch}-{val_err:.2f}"))
fit(named("FastDevRun")(), EarlyStopping("val_err"), fast_dev_run=True)


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.repeat(torch.ones(()))


endless = DataLoader(Endless())
by_steps = {"max_epochs": -1, "check_val_every_n_epoch": None, "val_check_interval": 5000}
fit(named("Stream")(), EarlyStopping("val/err"), train=endless, val=endless, **by_steps)


class Tuned(Net):
    lr = 0.1


tuned, trainer = Tuned(), pl.Trainer(accelerator="cpu", enable_progress_bar=False, max_epochs=99)
pl.tuner.tuning.Tuner(trainer).lr_find(tuned, DATA, DATA, num_training=5)
trainer.fit(tuned, DATA, DATA)


class Direct(Net):
    def on_validation_epoch_end(self):
        self.logger.log_metrics({"score": 1.0})


fit(Direct(), EarlyStopping("score"), logger=True)


class Late(Net):
    def on_validation_epoch_end(self):
        if self.current_epoch >= 4:
            self.log("fid", 1.0)


fit(Late(), Checkpoint(monitor="fid", every_n_epochs=5))


class WarmUp(Net):
    def on_train_batch_end(self, *args):
        if self.global_step > 4:
            self.log("warm", 1.0, on_epoch=True)

    def on_validation_epoch_end(self):
        if self.current_epoch > 0:
            self.log("second", 1.0)


fit(WarmUp(), EarlyStopping("second"), Checkpoint(monitor="warm"))


class Dead(Net):
    def on_val_epoch_end(self):
        self.log("never", 1.0)


fit(Dead())


class Scored(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val/err", 1.0)  # a key that the source does not tell could be "score"

    def on_validation_epoch_end(self):
        self.log("score", 1.0)


class Reader(pl.Callback):
    def on_validation_epoch_end(self, trainer, module):
        print(trainer.callback_metrics.get("score"), trainer.callback_metrics.get("val/err"))


fit(Scored(), Reader())

fit(named("Opposite")(), EarlyStopping("val/err"), Checkpoint(monitor="val/err", mode="max"))

# Each of these would end the script.
with suppress(SystemExit):
    EarlyStopping("val/err", mode="maximum")
with suppress(SystemExit):
    Checkpoint(save_top_k=3)
with suppress(SystemExit):
    fit(named("NoMonitor")({}))
