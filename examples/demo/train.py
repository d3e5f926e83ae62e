"""A home-made NumPy trainer with callbacks learns the digits.

hooklog.toml describes its loop, and the `with` in `Trainer.call` is the whole integration: no code
here ends a step, begins an epoch or takes a mean over batches.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from hooklog import Logbook, LoggingForbiddenError, Registry
from hooklog.sinks import ConsoleSink


class Trainer:
    def __init__(self, book, model, callbacks):
        self.book, self.model, self.callbacks = book, model, [model, *callbacks]
        self.lr = 2.0

    def call(self, hook, *args):
        with self.book.hook(hook):
            for callback in self.callbacks:
                if hasattr(callback, hook):
                    getattr(callback, hook)(self.book, *args)

    def fit(self, training, validation, epochs):
        self.call("before_run")
        for epoch in range(epochs):
            self.call("before_epoch")
            if epoch >= 2:
                self.lr *= 0.8
                self.call("on_lr_decay", self.lr)
            for batch in training:
                self.call("train_batch", *batch)
                self.call("before_update", self.model.gradient)
                self.model.weights -= self.lr * self.model.gradient
            for batch in validation:
                self.call("val_batch", *batch)
            self.call("after_val")
            self.call("after_epoch")
        self.call("after_run")


class SoftmaxRegression:
    def __init__(self):
        self.weights = np.zeros((64, 10))

    def predict(self, images):
        scores = np.exp(images @ self.weights)
        return scores / scores.sum(axis=1, keepdims=True)

    def train_batch(self, book, images, labels):
        chances = self.predict(images)
        self.gradient = images.T @ (chances - np.eye(10)[labels]) / len(labels)
        loss = -np.log(chances[np.arange(len(labels)), labels]).mean()
        book.log("loss", loss, on_epoch=True, weight=len(labels))  # each step, and the epoch's mean

    def val_batch(self, book, images, labels):
        is_right = self.predict(images).argmax(axis=1) == labels
        book.log("accuracy", is_right.mean(), weight=len(labels))  # by default, the epoch's mean


class Optimization:
    def before_update(self, book, gradient):
        book.log("grad_norm", np.linalg.norm(gradient))

    def on_lr_decay(self, book, lr):
        book.log("lr", lr)


class BestAccuracy:
    best = 0.0

    def after_val(self, book):
        self.best = max(self.best, book.read("accuracy").value)

    def after_run(self, book):
        try:
            book.log("best_accuracy", self.best)
        except LoggingForbiddenError as error:
            print(f"\nOne call is refused, on purpose:\n{type(error).__name__}: {error}\n")
        book.summary("best_accuracy", self.best)  # a value of the whole run is legal in any hook


def batches(images, labels, size=64):
    return [(images[at : at + size], labels[at : at + size]) for at in range(0, len(labels), size)]


def main():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    training, validation = (
        batches(images[rows] / 16, labels[rows]) for rows in np.split(order, [1400])
    )
    rules = Registry.load(Path(__file__).with_name("hooklog.toml"))
    with Logbook(rules, sinks=[ConsoleSink(every=44)]) as book:
        trainer = Trainer(book, SoftmaxRegression(), [Optimization(), BestAccuracy()])
        trainer.fit(training, validation, epochs=6)
    return trainer.model, validation


if __name__ == "__main__":
    main()
