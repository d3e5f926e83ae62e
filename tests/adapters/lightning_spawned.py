"""Two-process runs of both adapters. What loggers and sinks received goes to the folder given."""

import json
import runpy
import sys
from pathlib import Path

import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader, TensorDataset

from hooklog import Rule
from hooklog.adapters.fabric import attach
from hooklog.runs import RunRecorder, compare_runs
from tests.adapters import lightning_kit as kit


class FileSink:
    def __init__(self, path):
        self.path = path

    def __call__(self, record):
        with self.path.open("a") as file:
            print(json.dumps([record.level, record.stage, record.values]), file=file)


class Net(kit.Base):
    def setup(self, stage):
        self.recorder = RunRecorder(Path(self.trainer.default_root_dir, "run"))
        self.hooklog_sinks = [*self.hooklog_sinks, self.recorder]

    def teardown(self, stage):
        self.recorder.close()

    def training_step(self, batch, batch_idx):
        self.log("mean", batch.mean())
        return self(batch)

    def on_train_end(self):
        self.log("ranks", self.global_rank + 1, reduce_fx="sum", sync_dist=True)


def under_the_trainer(folder):
    model = Net()
    model.hooklog_registry = kit.rules(
        training_step=Rule.epoch_default(), on_train_end=Rule.epoch_only()
    )
    model.hooklog_sinks = [FileSink(folder / "trainer.jsonl")]
    kit.trainer(folder, strategy="ddp_spawn", devices=2).fit(model, kit.data())
    recorded = compare_runs(folder / "run", folder / "run")
    assert recorded.ok and recorded.matched, recorded


def under_fabric(fabric, book):
    with book.epoch("train"), book.hook("on_train_epoch_end"):
        # The ranks differ in their order and in their weights.
        for name, value in [("one", 1.0), ("hundred", 100.0)][:: 1 - 2 * fabric.global_rank]:
            book.log(name, value)
        book.log("weighted", 3.0 * fabric.global_rank, weight=2 - fabric.global_rank)
    assert book.read("weighted").value == 1.0

    # Of five samples only the first is right, and it is the one that pads the second rank.
    samples = TensorDataset(torch.eye(2)[[0] * 5], torch.tensor([0, 1, 1, 1, 1]))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fabric_digits.py"))
    for batch_size in (2, 3):
        loader = fabric.setup_dataloaders(DataLoader(samples, batch_size=batch_size))
        example["validate"](fabric, book, torch.nn.Identity(), loader)
    return fabric.logger.rows


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    under_the_trainer(folder)
    fabric = Fabric(accelerator="cpu", strategy="ddp_spawn", devices=2, loggers=kit.Rows())
    rows = fabric.launch(under_fabric, attach(fabric, sinks=[FileSink(folder / "fabric.jsonl")]))
    (folder / "rows.json").write_text(json.dumps(rows))
