"""A LightningModule under a team's rules: python examples/lightning_digits.py [FOLDER]"""

import sys
import tempfile

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from hooklog import Registry, Rule
from hooklog.adapters.lightning import HookLogMixin
from hooklog.sinks import ConsoleSink

# Stricter than Lightning, which would let a monitor decide on the last batch alone.
RULES = Registry.preset("lightning")
RULES.register("validation_step", Rule.epoch_only(), replace=True)


class Digits(HookLogMixin, LightningModule):
    hooklog_registry = RULES

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
        )

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = cross_entropy(self.net(images), labels)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        scores = self.net(images)
        accuracy = (scores.argmax(1) == labels).float().mean()
        self.log_dict({"val_loss": cross_entropy(scores, labels), "val_accuracy": accuracy})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def loaders():
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    digits = TensorDataset(images.float() / 16, labels)
    train, val = TensorDataset(*digits[:1500]), TensorDataset(*digits[1500:])
    return DataLoader(train, batch_size=32, shuffle=True), DataLoader(val, batch_size=32)


def make_trainer(folder):
    return Trainer(
        max_epochs=5,
        devices=1,
        callbacks=[EarlyStopping("val_loss")],
        logger=CSVLogger(folder),
        log_every_n_steps=10,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


if __name__ == "__main__":
    seed_everything(0)
    model = Digits()
    model.hooklog_sinks = [ConsoleSink()]
    with tempfile.TemporaryDirectory() as temporary:
        make_trainer(sys.argv[1] if sys.argv[1:] else temporary).fit(model, *loaders())
