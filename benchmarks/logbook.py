"""The logbook beside a hand-written mean, RLlib and Lightning, and how it scales.

RLlib comes with `pip install --group benchmark`.
"""

import contextlib
import io
import logging
import tempfile
import time
import tracemalloc
import warnings
from collections import defaultdict

import lightning.pytorch as pl
import torch
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from timing import best_times
from tqdm import tqdm

from hooklog import Logbook, Registry

KEYS = list("abcdefghij")


class RunningMean:
    """What people write for themselves."""

    def __init__(self, sink):
        self.sums, self.weights, self.step = defaultdict(float), defaultdict(float), {}
        self.sink = sink

    def log(self, name, value, weight=1):
        self.sums[name] += value * weight
        self.weights[name] += weight

    def log_step(self, name, value, weight=1):
        self.sums[name] += value * weight
        self.weights[name] += weight
        self.step[name] = value

    def end_step(self):
        self.sink(self.step)
        self.step = {}


def drop(record):
    pass


def full_step(keys):
    book = Logbook(Registry.preset("lightning"), sinks=[drop])

    def step():
        with book.hook("training_step"):
            for key in keys:
                book.log(key, 0.37, on_epoch=True, weight=32)
        book.end_step()

    return book, step


def step_by_hand():
    mean = RunningMean(drop)

    def step():
        for key in KEYS:
            mean.log_step(key, 0.37, weight=32)
        mean.end_step()

    return step


class Timed(pl.LightningModule):
    """Times them all inside a real training step, which Lightning's `self.log` needs."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        book = Logbook(Registry.preset("lightning"))
        names = {"self": self, "book": book, "rllib": MetricsLogger(), "mean": RunningMean(drop)}
        names |= {"float": 0.37, "tensor": (self.w * 0.37).detach()}
        cases = {"by hand, float": ("mean.log('float', float, weight=32)", names)}
        for kind in ("float", "tensor"):
            call = f"log('{kind}', {kind}, on_step=True, on_epoch=True"
            cases[f"hooklog, {kind}"] = (f"book.{call}, weight=32)", names)
            cases[f"RLlib, {kind}"] = (f"rllib.log_value('{kind}', {kind}, reduce='mean')", names)
            cases[f"Lightning, {kind}"] = (f"self.{call}, batch_size=32)", names)
        cases["hooklog, step of ten keys"] = full_step(KEYS)[1]
        cases["by hand, step of ten keys"] = step_by_hand()
        with book.hook("training_step"):
            self.times = best_times(cases, rounds=30)
        return self.w

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def calls():
    logging.disable(logging.INFO)
    model, quiet = Timed(), {"enable_progress_bar": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(accelerator="cpu", max_steps=1, default_root_dir=folder, **quiet)
        trainer.fit(model, [torch.ones(1)])
    for name, seconds in model.times.items():
        ratio = seconds / model.times[f"hooklog,{name.partition(',')[2]}"]
        beside = (
            f"{ratio:.2f} times hooklog's" if ratio >= 1 else f"hooklog takes {1 / ratio:.2f} times"
        )
        print(f"{name:<28}{seconds * 1e6:8.2f} µs   {beside}")


def plain_loop():
    """A loop over `steps`, beside one with tqdm, two times logged by hand and `end_step`."""
    batches = range(5000)

    def with_steps():
        with Logbook(sinks=[drop]) as book:
            for _ in book.steps(batches, progress=True):
                book.log("loss", 0.37)

    def by_hand():
        with Logbook(sinks=[drop]) as book, book.epoch():
            started = time.perf_counter()
            for _ in tqdm(batches):
                loaded = time.perf_counter()
                book.log("loss", 0.37)
                ended = time.perf_counter()
                book.log("time/data", loaded - started)
                book.log("time/step", ended - started)
                book.end_step()
                started = ended

    with contextlib.redirect_stderr(io.StringIO()):
        ours, theirs = best_times({"steps": with_steps, "by hand": by_hand}, rounds=25).values()
    print(
        f"a loop over steps: {ours / len(batches) * 1e6:.1f} µs, {ours / theirs:.2f} times by hand"
    )


def scaling():
    def epoch_of(count):
        book, step = full_step([f"key{number}" for number in range(count)])
        return lambda: (step(), step(), book.flush())

    def new_keys(count):
        book = Logbook()
        for number in range(count):
            book.log(f"episode{number}", 1.0, on_step=False, on_epoch=True)
            book.flush()

    times = best_times({count: epoch_of(count) for count in (100, 1000, 10_000)}, rounds=5)
    for count, seconds in times.items():
        print(f"two steps and a flush, {count:>6} keys: {seconds / count * 1e6:.2f} µs a key")
    times = best_times({n: lambda n=n: new_keys(n) for n in (1000, 4000)}, rounds=3)
    print(
        f"a new key at each flush, 4 times the keys: {times[4000] / times[1000]:.1f} times as long"
    )

    _, step = full_step(["loss"])
    tracemalloc.start()
    for done in range(1, 300_001):
        step()
        if done in (1000, 300_000):
            print(f"peak memory after {done:>7,} steps: {tracemalloc.get_traced_memory()[1]} bytes")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    calls()
    plain_loop()
    scaling()
