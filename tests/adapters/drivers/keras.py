"""A fit with validation, and a prediction, on whichever back end Keras has loaded."""

import contextlib
import csv
import os

import keras
import numpy as np

from hooklog.adapters.keras import HookLog

PRESET = "keras"
UNREACHABLE = {"traced_step": "torch runs each step"} if keras.backend.backend() == "torch" else {}
BATCHES = 3


def framework_hooks():
    # These two are other names of the training batch's hooks, and run as those.
    aliases = {"on_batch_begin", "on_batch_end"}
    hooks = {name for name in dir(keras.callbacks.Callback) if name.startswith("on_")} - aliases
    return hooks | {name for name in dir(keras.Model) if name.endswith("_step")} - {"_initial_step"}


def run(probe, folder):
    at = {"epoch": 0, "train": 0, "test": 0}
    rows = []

    def visit(hook, number=None):
        if hook == "on_epoch_begin":
            at["epoch"] = number
        if hook in ("on_train_batch_begin", "on_test_batch_begin"):
            at[hook.split("_")[1]] += 1
        batch = at["test" if "test" in hook else "train"]
        probe(hook, hooks.logbook.log, step=(batch, batch), epoch=(at["epoch"], at["epoch"]))

    class Net(keras.Sequential):
        def train_step(self, *args):
            visit("train_step" if self.run_eagerly else "traced_step")
            return super().train_step(*args)

        def test_step(self, *args):
            visit("test_step")
            return super().test_step(*args)

        def predict_step(self, *args):
            visit("predict_step")
            return super().predict_step(*args)

    class Batches(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            rows.extend((key, at["train"], value) for key, value in logs.items())

        def on_test_batch_end(self, batch, logs=None):
            rows.extend((key, at["test"], value) for key, value in logs.items())

    names = [name for name in framework_hooks() if name.startswith("on_")]
    visitor = keras.callbacks.LambdaCallback(
        **{name: lambda *args, hook=name, **_: visit(hook, *args[:1]) for name in names}
    )
    # The logger comes first, which is the order that loses values without hooklog.
    hooks = HookLog([keras.callbacks.CSVLogger(folder / "log.csv"), visitor, Batches()])
    net = Net([keras.Input((1,)), keras.layers.Dense(1)])
    net.compile("sgd", "mse", run_eagerly=True)
    x = np.ones((BATCHES, 1), "float32")
    net.fit(x, x, batch_size=1, epochs=2, validation_data=(x, x), verbose=0, callbacks=[hooks])
    net.predict(x, verbose=0, callbacks=[hooks])
    if not UNREACHABLE:
        net.compile("sgd", "mse")
        hooks = HookLog()
        net.fit(x, x, verbose=0, callbacks=[hooks])

    with open(folder / "log.csv", newline="") as file:
        for row in csv.DictReader(file):
            rows += [(key, int(row["epoch"]), cell) for key, cell in row.items() if cell != "NA"]
    return rows


def train(trial):
    class Saw(keras.callbacks.Callback):
        def __init__(self, name):
            super().__init__()
            for hook in filter(lambda it: it.startswith("on_"), framework_hooks()):
                setattr(self, hook, lambda *_, hook=hook, **__: trial.saw(f"{name} {hook}"))

    class Steps(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.done = epoch * len(batches)

        def on_train_batch_begin(self, batch, logs=None):
            if self.done + batch == trial.save_at:
                raise InterruptedError
            if trial.uses_hooklog:
                trial.log(hooks.logbook.log, batches[batch])

    ranks = 2 // trial.batch_size
    rank = int(os.environ["RANK"]) if ranks > 1 else 0
    x = np.array(trial.samples[rank::ranks], "float32")
    batches = x.reshape(-1, trial.batch_size)
    backup = keras.callbacks.BackupAndRestore(trial.folder / str(rank), trial.save_at or "epoch")
    callbacks = [Saw("first"), Steps(), backup, Saw("second")]
    if trial.uses_hooklog:
        callbacks = hooks = HookLog(callbacks, sinks=[trial.sink])
    net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    net.compile(keras.optimizers.SGD(1e-4), "mse", run_eagerly=True)
    with contextlib.suppress(InterruptedError):
        net.fit(x, -x, trial.batch_size, trial.epochs, 0, callbacks, shuffle=False)
    return [weights.item() for weights in net.get_weights()]
