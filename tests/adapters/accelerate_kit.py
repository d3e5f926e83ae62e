"""A tiny loop: an epoch is four batches of two rows, and each row's value is its number."""

from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import GeneralTracker


class Tracker(GeneralTracker):
    name = "rows"
    requires_logging_directory = False
    tracker = None

    def __init__(self):
        super().__init__()
        self.rows = []

    def log(self, values, step=None):
        self.rows += [(key, step, value) for key, value in values.items()]

    def series(self, key):
        return [(step, value) for name, step, value in self.rows if name == key]


@contextmanager
def fresh_state():
    """Accelerate keeps its state in singletons."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    try:
        yield
    finally:
        reset()


def start(**options):
    tracker = Tracker()
    accelerator = Accelerator(cpu=True, log_with=tracker, **options)
    accelerator.init_trackers("run")
    return accelerator, tracker


def loader(accelerator, rows=8):
    return accelerator.prepare(torch.utils.data.DataLoader(torch.arange(float(rows)), batch_size=2))


def train(accelerator, book, batches, after_step=lambda index: None):
    with book.epoch("train"):
        for index, batch in enumerate(batches):
            with accelerator.accumulate(), book.hook("train_step"):
                book.log("x", batch.mean(), on_epoch=True, weight=len(batch))
            book.end_step()
            after_step(index)
