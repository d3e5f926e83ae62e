"""Tiny real Lightning runs. LIGHTNING_PACKAGE picks the package that they use."""

import importlib
import os

import torch
from packaging.version import Version
from torch.utils.data import DataLoader

from hooklog import Registry
from hooklog.adapters.lightning import HookLogMixin
from hooklog.adapters.lightning._installed import preset_of

pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))
PRESET = preset_of(pl.__version__)
BEFORE_2 = PRESET == "lightning-1.9"
BEFORE_2_5 = Version(pl.__version__) < Version("2.5")
OWN_SAMPLER = "replace_sampler_ddp" if BEFORE_2 else "use_distributed_sampler"


class Rows(pl.loggers.Logger):
    """Keeps (key, step, value) rows."""

    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows += [(key, step, value) for key, value in metrics.items() if key != "epoch"]

    def log_hyperparams(self, *args, **kwargs):
        pass

    def of(self, key):
        return [(step, value) for name, step, value in self.rows if name == key]


def data():
    """Four batches of two, whose means are 0.5, 2.5, 4.5 and 6.5."""
    return DataLoader(torch.arange(8.0), batch_size=2)


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return (self.w * batch).pow(2).mean()

    def training_step(self, batch, batch_idx):
        return self(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    def test_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


class Base(HookLogMixin, Plain):
    pass


def rules(**hooks):
    registry = Registry.preset(PRESET)
    for name, rule in hooks.items():
        registry.register(name, rule, replace=True)
    return registry


def trainer(folder, **options):
    quiet = {
        "accelerator": "cpu",
        "default_root_dir": folder,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "log_every_n_steps": 1,
        "logger": Rows(),
        "max_epochs": 1,
    }
    return pl.Trainer(**quiet | options)


def fit(model, folder, *, validate=False, **options):
    run = trainer(folder, **options)
    run.fit(model, data(), data() if validate else None)
    return run
