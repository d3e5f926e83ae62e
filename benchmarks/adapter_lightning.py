"""The Lightning example's training with the mixin, beside the same with Lightning's own log()."""

import logging
import runpy
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from timing import overhead

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "lightning_digits.py"))


class Native(example["Digits"]):
    log, log_dict = LightningModule.log, LightningModule.log_dict


def train(model_class):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer, loaders = example["make_trainer"](folder), example["loaders"]()
        model = model_class()
        start = time.perf_counter()
        trainer.fit(model, *loaders)
        return time.perf_counter() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    overhead("Lightning", partial(train, Native), partial(train, example["Digits"]), rounds=25)
