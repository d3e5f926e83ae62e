import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import DataLoader

from hooklog import Logbook, Registry

CALLS = {
    "on_train_start": {"size": {}},
    "on_train_epoch_start": {"lr": {}},
    "training_step": {
        "plain": {},
        "both": {"on_epoch": True},
        "peak": {"on_step": False, "on_epoch": True, "reduce": "max"},
        "count": {"on_epoch": True, "reduce": "sum"},
    },
    "validation_step": {"error": {}, "low": {"reduce": "min"}},
    "on_validation_epoch_end": {"score": {}},
    "on_train_epoch_end": {"time": {}},
}


class Rows(pl.loggers.Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows += [(key, step, value) for key, value in metrics.items() if key != "epoch"]

    def log_hyperparams(self, params): ...


class Net(pl.LightningModule):
    """Makes each call twice: to Lightning, and to a logbook."""

    def __init__(self, book):
        super().__init__()
        self.book, self.w, self.calls = book, torch.nn.Parameter(torch.ones(())), 0

    def both(self, hook, size=1):
        for name, options in CALLS[hook].items():
            self.calls += 1
            value = self.calls**2 % 17 / 3
            self.book.log(name, value, weight=size, hook=hook, **options)
            theirs = {key.replace("reduce", "reduce_fx"): it for key, it in options.items()}
            self.log(name, value, batch_size=size, **theirs)

    def on_train_start(self):
        self.both("on_train_start")

    def on_train_epoch_start(self):
        self.book.begin_epoch("train")
        self.both("on_train_epoch_start")

    def training_step(self, batch):
        self.both("training_step", len(batch))
        self.book.end_step()
        return self.w * batch.sum()

    def on_validation_epoch_start(self):
        self.book.begin_epoch("val")

    def validation_step(self, batch):
        self.both("validation_step", len(batch))

    def on_validation_epoch_end(self):
        self.both("on_validation_epoch_end")
        self.book.end_epoch()

    def on_train_epoch_end(self):
        self.both("on_train_epoch_end")
        self.book.end_epoch()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
def test_a_sound_program_gives_lightnings_keys_steps_and_values(tmp_path):
    records, logger = [], Rows()
    data = DataLoader(torch.arange(8.0), batch_size=3)
    pl.Trainer(
        accelerator="cpu",
        default_root_dir=tmp_path,
        logger=logger,
        max_epochs=2,
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Net(Logbook(Registry.preset("lightning"), sinks=[records.append])), data, data)

    ours = sorted((key, r.step, value) for r in records for key, value in r.values.items())
    assert ours == [(key, step, pytest.approx(value)) for key, step, value in sorted(logger.rows)]
    assert len({key for key, _, _ in ours}) == 12
