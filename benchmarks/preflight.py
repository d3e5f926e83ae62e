"""The time that Preflight adds to a run, for a model with 2,000 lines of source."""

import logging
import runpy
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
from timing import verdict

from hooklog.adapters.lightning import Preflight

HEAD = """\
import lightning as L, torch
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.w, self.scale = torch.nn.Parameter(torch.ones(())), 2
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
    def training_step(self, batch, batch_idx):
        self.measure_0(batch, "train")
        return (self.w * batch).sum()
    def validation_step(self, batch, batch_idx):
        self.measure_0(batch, "val")
"""
HELPER = """\
    def measure_{n}(self, batch, stage):
        value = (batch * self.scale).mean()
        if value > 0:
            value = value.log()
        self.log(f"{{stage}}/{n}", value, on_step=False, on_epoch=True)
"""


class Timed(Preflight):
    seconds = 0.0

    def _check(self, *args):
        start = time.perf_counter()
        super()._check(*args)
        self.seconds += time.perf_counter() - start


def main():
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.py")
        path.write_text(HEAD + "".join(HELPER.format(n=n) for n in range(400)), encoding="utf-8")
        model, preflight = runpy.run_path(str(path))["Net"](), Timed()
        data = torch.utils.data.DataLoader(torch.arange(8.0))
        L.Trainer(
            callbacks=[L.pytorch.callbacks.ModelCheckpoint(folder, monitor="val/0"), preflight],
            enable_model_summary=False,
            enable_progress_bar=False,
            logger=False,
            max_epochs=1,
        ).fit(model, data, data)
    verdict("Seconds in Preflight", preflight.seconds, at_most=1)


if __name__ == "__main__":
    main()
