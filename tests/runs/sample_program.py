"""The program that hooklog 0.2.0 recorded into release-0.2.0. Never record that run again.

It has many kinds of value, since a baseline passes only while each is stored under the same key.
"""

import dataclasses
import enum
import functools
import random
from argparse import Namespace
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pydantic
import torch

from hooklog import Record
from hooklog.runs import RunRecorder


class Mode(enum.Enum):
    FAST = 1


class Size(NamedTuple):
    width: int
    area = property(lambda self: self.width**2)


class Data(pydantic.BaseModel):
    batch: int = 4
    doubled = property(lambda self: 2 * self.batch)


class Client:
    def __init__(self):
        self.token = "not shown"

    def __repr__(self):
        return "Client()"


class Crop:
    __slots__ = ("size",)
    padding = 2


@dataclasses.dataclass
class Config:
    parts: dict
    lr = property(lambda self: 0.5)
    later = property(lambda self: self.missing)
    cached = functools.cached_property(lambda self: 3)


def record(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.BatchNorm1d(1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
        parameter.grad = torch.full_like(parameter, 0.25)
    optimizer.step()
    scheduler.step()
    parts = {
        "objects": [Mode.FAST, Size(3), Data(), Client(), Crop(), Crop, Namespace(depth=2)],
        "others": [PurePosixPath("a/b"), {"y", "x"}, b"\xff", functools.partial(round, ndigits=1)],
        (1, 2): None,
    }
    values = {
        "arrays": [torch.eye(2).bfloat16(), np.array([1 + 2j]), np.ma.array([1, 2], mask=[0, 1])],
        "scalars": [2**70, float("nan"), "é", True, np.float32(0.5), [], {}],
        "generator": np.random.default_rng(0),
    }
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    with RunRecorder(path) as recorder:
        recorder(Record("step", "train", 0, 0, 0, {"loss": 0.5}))
        recorder(Record("epoch", "val", 0, 1, 0, {"accuracy": 0.75}))
        recorder(Record("summary", "train", 0, 0, 0, {"best": 0.25}))
        recorder.dump(0, values)
        recorder.snapshot(
            "end", model=model, optimizers=optimizer, schedulers=scheduler, config=Config(parts)
        )
    return path
