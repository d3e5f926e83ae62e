"""The mixin beside plain Lightning: in the example, with many keys, and on two ranks."""

import logging
import os
import runpy
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import LightningModule, Trainer
from timing import overhead

from hooklog.adapters.lightning import HookLogMixin

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "lightning_digits.py"))
KEYS = [f"key{number}" for number in range(20)]
STEPS = 200
# On a busy machine, --cpu gives steadier figures, but leaves out the waits for the other rank.
CLOCK = time.process_time if "--cpu" in sys.argv else time.perf_counter
Checked = example["Digits"]


class PlainDigits(LightningModule):
    training_step = Checked.training_step
    validation_step = Checked.validation_step
    configure_optimizers = Checked.configure_optimizers

    def __init__(self):
        super().__init__()
        self.net = Checked().net


def train_digits(model_class):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer, loaders = example["make_trainer"](folder), example["loaders"]()
        model = model_class()
        start = time.perf_counter()
        trainer.fit(model, *loaders)
        return time.perf_counter() - start


class Tiny(LightningModule):
    def __init__(self, options):
        super().__init__()
        self.layer, self.options = torch.nn.Linear(8, 1), options

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).pow(2).mean()
        for key in KEYS:
            self.log(key, loss, **self.options)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class TinyWithMixin(HookLogMixin, Tiny):
    pass


def train_tiny(model, **options):
    """The seconds of one epoch, with Lightning's default logger and logging interval."""
    batches = torch.utils.data.DataLoader(torch.randn(STEPS, 4, 8), batch_size=None)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            max_epochs=1,
            accelerator="cpu",
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            **options,
        )
        start = CLOCK()
        trainer.fit(model, batches)
        return CLOCK() - start


def compare(label, logged, rounds=5, **options):
    pairs = [
        [train_tiny(kind(logged), **options) for kind in (Tiny, TinyWithMixin)]
        for _ in range(rounds)
    ]
    plain, ours = (statistics.median(it) / STEPS * 1000 for it in zip(*pairs, strict=True))
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(
            f"Lightning, {len(KEYS)} keys {label}: {plain:.2f} ms a step, and {ours:.2f} ms with "
            f"the mixin, which is {plain / ours:.1f} times as fast"
        )


def compare_on_two_ranks(rank, port):
    """Over gloo and a TCP store on loopback."""
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    two = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    compare("on two ranks with sync_dist=True", {"sync_dist": True}, **two)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.multiprocessing.start_processes(
        compare_on_two_ranks, [find_free_network_port()], 2, start_method="fork"
    )
    compare("per step", {})
    compare("per step and epoch", {"on_epoch": True})
    overhead(
        "Lightning", partial(train_digits, PlainDigits), partial(train_digits, Checked), rounds=15
    )
