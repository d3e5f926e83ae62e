"""The time of Preflight and of a dry run, for a model with 2,000 lines of source."""

import logging
import runpy
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from hooklog.adapters.lightning import Preflight

HEAD = """\
import sys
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
TAIL = """\
def fit(*callbacks, batches=100_000, **options):
    data = torch.utils.data.DataLoader(torch.ones(batches))
    callbacks = [L.pytorch.callbacks.EarlyStopping("val/0"), *callbacks]
    quiet = dict.fromkeys(["enable_checkpointing", "enable_model_summary", "logger"], False)
    trainer = L.Trainer(callbacks=callbacks, enable_progress_bar=False, **quiet, **options)
    trainer.fit(Net(), data, data)
if __name__ == "__main__":
    fit(max_epochs=1_000_000, fast_dev_run=len(sys.argv) > 1)
"""


def seconds(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def python(*words):
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "net.py")
        helpers = "".join(HELPER.format(n=n) for n in range(400))
        path.write_text(HEAD + helpers + TAIL, encoding="utf-8")
        fit = runpy.run_path(str(path))["fit"]
        logging.disable(logging.INFO)
        warnings.simplefilter("ignore")
        plain = min(seconds(fit, batches=8, max_epochs=1) for _ in range(5))
        checked = min(seconds(fit, Preflight(), batches=8, max_epochs=1) for _ in range(5))
        print(f"Preflight adds {checked - plain:.2f} s to a fit of 8 batches ({plain:.2f} s)")
        peer = seconds(python, path, "fast")
        dry = seconds(python, "-m", "hooklog", "dry-run", path)
        print(f"A dry run of a million epochs: {dry:.1f} s, {dry / peer:.2f} times fast_dev_run")


if __name__ == "__main__":
    main()
