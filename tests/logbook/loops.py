"""Random training loops as lists of hook calls, with the records that they should give."""

import random
from fractions import Fraction
from typing import NamedTuple

from hooklog import Registry, Stage


class Call(NamedTuple):
    hook: str
    stage: str | None = None  # as the trainer tells it
    value: int | None = None
    raises: bool = False
    again: tuple = ()  # the `begin` calls that a trainer repeats if it resumes after this one


class RandomLoop:
    """The expected records are worked out from the loop's own nesting, with no logbook."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.has_epochs, self.accumulates, self.shares = (rng.random() < p for p in (0.7, 0.4, 0.4))
        self.val_begins, self.val_ends = (rng.random() < 0.7 for _ in range(2))
        self.window = rng.choice([None, None, 1, 3])
        self.val_batch = "batch" if self.shares else "eval_batch"
        self.calls, self.expected, self.open_begins = [], [], []
        self.step, self.epoch, self.in_window, self.steps_in_window = -1, 0, [], 0
        self.call("start")
        for epoch in range(rng.randrange(1, 4) if self.has_epochs else 1):
            self.epoch = epoch
            self.train()
        self.call("stop")

    def registry(self):
        epochs = (["epoch"], ["epoch_end", "checkpoint"]) if self.has_epochs else ([], [])
        steps = ["fetch", "batch", "optimizer"] if self.accumulates else ["fetch", "batch"]
        stages = {
            "train": Stage(epochs[0], steps, epochs[1]),
            "val": Stage(["eval"] * self.val_begins, self.val_batch, ["eval_end"] * self.val_ends),
        }
        registry = Registry.from_stages(stages, before="start", after="stop")
        registry.register("mine", "epoch-only")
        return registry

    def call(self, hook, stage=None, logs=False):
        value = self.rng.randrange(100) if logs else None
        told = stage if hook == "batch" and not (self.val_begins and stage == "val") else None
        call = Call(hook, told, value, self.rng.random() < 0.1)
        if hook in ("epoch", "eval") and (hook == "epoch" or self.val_ends):
            self.open_begins.append(call._replace(raises=False))
        elif hook in ("epoch_end", "eval_end") and (hook == "epoch_end" or self.val_begins):
            self.open_begins.pop()
        self.calls.append(call._replace(again=tuple(self.open_begins)))
        return value

    def expect(self, level, stage, values):
        if values := {key: float(value) for key, value in values.items() if value is not None}:
            self.expected.append((level, stage, max(self.step, 0), self.epoch, values))

    def train(self):
        losses, own = [], []
        begun = self.call("epoch", logs=True) if self.has_epochs else None
        for _ in range(self.rng.randrange(1, 6)):
            for _ in range(self.rng.randrange(1, 4) if self.accumulates else 1):
                self.call("fetch")
                losses.append(self.call("batch", "train", logs=True))
                self.in_window.append(losses[-1])
            if self.accumulates:
                self.call("optimizer")
            self.step += 1
            self.steps_in_window += 1
            if self.steps_in_window == (self.window or 1):
                self.deliver_window()
            if self.rng.random() < 0.3:
                own.append(self.call("mine", logs=True))
            if self.rng.random() < 0.3:
                self.validate()
        self.deliver_window()
        values = {"batch_epoch": mean(losses), "epoch": begun, "mine": sum(own) if own else None}
        self.expect("epoch", "train", values)
        if self.has_epochs:
            self.expect("epoch", "train", {"epoch_end": self.call("epoch_end", logs=True)})
            self.expect("epoch", "train", {"checkpoint": self.call("checkpoint", logs=True)})

    def deliver_window(self):
        self.expect("step", "train", {"batch_step": mean(self.in_window)})
        self.in_window, self.steps_in_window = [], 0

    def validate(self):
        begun = self.call("eval", logs=True) if self.val_begins else None
        batches = self.rng.randrange(0 if self.val_begins else 1, 4)
        errors = [self.call(self.val_batch, "val", logs=True) for _ in range(batches)]
        self.expect("epoch", "val", {self.val_batch: mean(errors), "eval": begun})
        if self.val_ends and self.rng.random() < 0.7:
            self.expect("epoch", "val", {"eval_end": self.call("eval_end", logs=True)})
        elif self.val_ends and self.val_begins:  # an evaluation that is broken off
            self.open_begins.pop()


def mean(values):
    return Fraction(sum(values), len(values)) if values else None


def run(book, calls, inside=lambda position: None):
    """Fire the calls. `inside` runs at the end of each hook. Exceptions are caught."""
    for position, call in enumerate(calls):
        try:
            with book.hook(call.hook, stage=call.stage):
                if call.value is not None:
                    reduce = "mean" if "batch" in call.hook else "sum"
                    book.log(call.hook, call.value, on_epoch=True, reduce=reduce)
                inside(position)
                if call.raises:
                    raise InterruptedError
        except InterruptedError:
            pass
