"""A tiny model that trains on any back end."""

import csv
import itertools

import keras
import numpy as np
from keras.callbacks import Callback, LambdaCallback

X = np.ones((4, 1), "float32")


def model(kind=keras.Sequential, **options):
    net = kind([keras.Input((1,)), keras.layers.Dense(1)])
    net.compile(keras.optimizers.SGD(0.01), "mse", **options)
    return net


def fit(callbacks, net=None, *, validate=False, **options):
    """Four batches an epoch. Returns the history."""
    options = {"epochs": 2, "batch_size": 1, "verbose": 0, **options}
    if validate:
        options["validation_data"] = (X, X)
    return (net or model()).fit(X, X, callbacks=callbacks, **options).history


def column(path, key):
    with open(path, newline="") as file:
        return [row[key] for row in csv.DictReader(file)]


def logging(hooks, hook, name, **options):
    """A callback that logs 0, 1, 2, ... in `hook`."""
    count = itertools.count()
    return LambdaCallback(
        **{hook: lambda *_, **__: hooks.logbook.log(name, next(count), **options)}
    )


class Score(Callback):
    """Writes into `logs`, the Keras way, a score that gets worse."""

    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = float(epoch)


class Batches(Callback):
    """A logger that reads batches."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def on_train_batch_end(self, batch, logs=None):
        self.rows.append(dict(logs))
