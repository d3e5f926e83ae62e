"""The mixin beside plain Lightning: in the example, with many keys, and on two ranks."""

import logging
import os
import runpy
import statistics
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


class Checked(example["Digits"]):
    hooklog_exact = False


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
    def __init__(self, on_epoch):
        super().__init__()
        self.layer, self.on_epoch = torch.nn.Linear(8, 1), on_epoch

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).pow(2).mean()
        for key in KEYS:
            self.log(key, loss, on_epoch=self.on_epoch)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class ExactTiny(HookLogMixin, Tiny):
    hooklog_exact = True


def train_tiny(model, **options):
    """The CPU seconds of one epoch, with Lightning's default logger and logging interval."""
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
        start = time.process_time()
        trainer.fit(model, batches)
        return time.process_time() - start


def milliseconds(pairs):
    return [statistics.median(seconds) / STEPS * 1000 for seconds in zip(*pairs, strict=True)]


def compare_exact(label, on_epoch, rounds=5):
    pairs = [(train_tiny(Tiny(on_epoch)), train_tiny(ExactTiny(on_epoch))) for _ in range(rounds)]
    plain, exact = milliseconds(pairs)
    print(
        f"Lightning, {len(KEYS)} keys {label}: {plain:.2f} ms a step, and {exact:.2f} ms with "
        f"hooklog_exact, which is {plain / exact:.1f} times as fast"
    )


class Syncing(Tiny):
    def __init__(self, sync_dist):
        super().__init__(on_epoch=False)
        self.sync_dist = sync_dist

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).pow(2).mean()
        self.log("loss", loss, sync_dist=self.sync_dist)
        return loss


class CheckedSyncing(HookLogMixin, Syncing):
    pass


def compare_ranks(rank, port, rounds=7):
    """What the check of the ranks' keys adds to a step, over gloo and a TCP store on loopback."""
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    train = partial(train_tiny, strategy="ddp", devices=2, use_distributed_sampler=False)
    for syncs in (False, True):
        pairs = [(train(Syncing(syncs)), train(CheckedSyncing(syncs))) for _ in range(rounds)]
        plain, checked = milliseconds(pairs)
        if rank == 0:
            print(
                f"Lightning, two ranks, one step key with sync_dist={syncs}: {plain:.2f} "
                f"ms of CPU a step on the first rank, and {checked:.2f} ms with the mixin"
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.multiprocessing.start_processes(
        compare_ranks, [find_free_network_port()], 2, start_method="fork"
    )
    compare_exact("per step", on_epoch=False)
    compare_exact("per step and epoch", on_epoch=True)
    overhead(
        "Lightning", partial(train_digits, PlainDigits), partial(train_digits, Checked), rounds=15
    )
