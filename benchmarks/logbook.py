"""The logbook beside Lightning's `self.log`, and how it scales."""

import logging
import tempfile
import tracemalloc
import warnings

import lightning.pytorch as pl
import torch
from timing import best_times, verdict

from hooklog import Logbook, Registry


def new_book():
    return Logbook(Registry.preset("lightning"), sinks=[lambda record: None])


def full_step(book, keys):
    def step():
        with book.hook("training_step"):
            for key in keys:
                book.log(key, 0.37, on_epoch=True)
        book.end_step()

    return step


class Timed(pl.LightningModule):
    """Times both inside a real training step."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        book = new_book()
        names = {"self": self, "book": book, "float": 0.37, "tensor": self.w * 0.37}
        cases = {}
        for kind in ("float", "tensor"):
            call = f"log('{kind}', {kind}, on_step=True, on_epoch=True"
            cases[f"Lightning, {kind}"] = (f"self.{call}, batch_size=32)", names)
            cases[f"hooklog, {kind}"] = (f"book.{call}, weight=32)", names)
        cases["hooklog, hook + 10 keys + end_step"] = full_step(new_book(), list("abcdefghij"))
        with book.hook("training_step"):
            self.times = best_times(cases, rounds=30)
        return self.w

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def calls():
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    model, quiet = Timed(), {"enable_progress_bar": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(accelerator="cpu", max_steps=1, default_root_dir=folder, **quiet)
        trainer.fit(model, [torch.ones(1)])
    for name, seconds in model.times.items():
        print(f"{name:<36}{seconds * 1e6:8.2f} µs")
    for kind, target in (("float", 200), ("tensor", 100)):
        ratio = model.times[f"Lightning, {kind}"] / model.times[f"hooklog, {kind}"]
        verdict(f"Lightning / hooklog, {kind}", ratio, at_least=target)


def scaling():
    def epoch_of(count):
        book = new_book()
        step = full_step(book, [f"key{number}" for number in range(count)])
        return lambda: (step(), step(), book.flush())

    times = best_times({count: epoch_of(count) for count in (100, 1000, 10_000)}, rounds=8)
    for count, seconds in times.items():
        print(f"two steps and a flush, {count:>6} keys: {seconds / count * 1e6:.2f} µs a key")

    step = full_step(new_book(), ["loss"])
    tracemalloc.start()
    for done in range(1, 1_000_001):
        step()
        if done in (1000, 100_000, 1_000_000):
            print(f"peak memory after {done:>9,} steps: {tracemalloc.get_traced_memory()[1]} bytes")


if __name__ == "__main__":
    calls()
    scaling()
