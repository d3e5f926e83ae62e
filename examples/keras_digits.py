"""A Keras fit with a logbook: python examples/keras_digits.py [--folder DIR]"""

import argparse
import os
import tempfile

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras
import numpy as np
from sklearn.datasets import load_digits

from hooklog.adapters.keras import HookLog

IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = (IMAGES / 16).astype("float32")


def build():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10)]
    net = keras.Sequential([keras.Input((64,)), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
    return net


def worst_recall(net):
    guesses = net.predict_on_batch(IMAGES[1500:]).argmax(1)
    return min(np.mean(guesses[LABELS[1500:] == digit] == digit) for digit in range(10))


class Health(keras.callbacks.Callback):
    def __init__(self, book):
        super().__init__()
        self.book = book

    def on_train_batch_end(self, batch, logs=None):
        self.book.log("peak_loss", logs["loss"], on_step=False, on_epoch=True, reduce="max")

    def on_epoch_end(self, epoch, logs=None):
        self.book.log("val_worst_recall", worst_recall(self.model))


def readers(folder):
    return [
        keras.callbacks.CSVLogger(f"{folder}/log.csv"),
        keras.callbacks.EarlyStopping("val_worst_recall", mode="max", patience=3),
    ]


def callbacks(folder):
    hooks = HookLog(readers(folder))
    return [hooks, Health(hooks.logbook)]  # listed last, and the readers still see its values


def fit(net, callbacks, verbose=2):
    data, validation = (IMAGES[:1500], LABELS[:1500]), (IMAGES[1500:], LABELS[1500:])
    net.fit(*data, epochs=5, validation_data=validation, callbacks=callbacks, verbose=verbose)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", help="keep the CSV file in this existing folder")
    with tempfile.TemporaryDirectory() as temporary:
        fit(build(), callbacks(parser.parse_args().folder or temporary))
