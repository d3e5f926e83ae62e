"""Runs the recipes of docs/recipes.md as they are printed, and works out what they should give."""

import re
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.docs.run_page import FENCE

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def blocks(trainer):
    """The code of the integration, and the code that saves the state."""
    section = re.search(rf"^## {trainer}\n(.*?)(^## |\Z)", PAGE.read_text("utf-8"), re.M | re.S)
    return [body for language, _, body in FENCE.findall(section[1]) if language == "python"]


def load(trainer):
    """The recipe's names, with a new logbook whose sink fills `records`."""
    records = []
    names = {"print": records.append, "__name__": "recipe"}
    exec("\n".join(blocks(trainer)), names)
    return SimpleNamespace(**names, records=records)


def lines_after_the_preset(trainer):
    lines = blocks(trainer)[0].partition("Registry.preset(")[2].splitlines()[1:]
    return len([line for line in lines if line])


def points(records):
    return [
        (record.stage, record.epoch, record.step, key, value)
        for record in records
        for key, value in record.values.items()
    ]


def samples(count):
    """They differ from rank to rank."""
    return torch.arange(count) / 4 + (dist.get_rank() if dist.is_initialized() else 0)


def weight():
    """A model's one parameter. As under DDP, a collective keeps it the same on all ranks."""
    parameter = torch.nn.Parameter(torch.ones(()))
    if dist.is_initialized():
        parameter.register_post_accumulate_grad_hook(lambda it: dist.all_reduce(it.grad))
    return parameter


def joined(batches):
    """The loss and the size of each batch, over all ranks."""
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, batches)
    shares = zip(*everyone, strict=True)
    return [(weighted_mean(share), sum(size for _, size in share)) for share in shares]


def assert_on_first_rank(points, expected):
    expected = expected if dist.get_rank() == 0 else []
    assert points == [pytest.approx(point) for point in expected], (points, expected)


class Expected:
    """The points of a run, from the losses and batch sizes that its model saw."""

    def __init__(self, val_stage):
        self.val_stage = val_stage
        self.points, self.batches, self.step, self.epoch = [], [], -1, 0

    def train_step(self, loss, size):
        self.step += 1
        self.batches.append((loss, size))
        self.points.append(("train", self.epoch, self.step, "loss_step", loss))

    def validation(self, batches, *, after_the_epoch=False):
        epoch = self.epoch - after_the_epoch
        self.points.append((self.val_stage, epoch, self.step, "loss", weighted_mean(batches)))

    def end_epoch(self):
        mean = weighted_mean(self.batches)
        self.points.append(("train", self.epoch, self.step, "loss_epoch", mean))
        self.batches, self.epoch = [], self.epoch + 1


def weighted_mean(batches):
    return statistics.mean(loss for loss, size in batches for _ in range(size))
