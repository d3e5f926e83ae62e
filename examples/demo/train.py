"""A home-made NumPy trainer with callbacks, which learns the digits under hooklog's rules."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from hooklog import HookLogError, Registry, Validator


class Trainer:
    def __init__(self, callbacks):
        self.callbacks = callbacks
        self.weights, self.lr = np.zeros((64, 10)), 2.0
        self.step_values, self.epoch_values, self.levels = {}, defaultdict(list), {}
        registry = Registry.load(Path(__file__).with_name("hooklog.toml"))
        self.validator = Validator(registry, stacklevel=2)  # hooklog: 1 of 3

    def call(self, hook):
        with self.validator.hook(hook):  # hooklog: 2 of 3
            for callback in self.callbacks:
                if hasattr(callback, hook):
                    getattr(callback, hook)(self)

    def log(self, name, value, on_step=None, on_epoch=None):
        on_step, on_epoch = self.validator.resolve_current(on_step, on_epoch)  # hooklog: 3 of 3
        self.levels[name] = (self.validator.current, on_step, on_epoch)
        if on_step:
            self.step_values[name] = value
        if on_epoch:
            self.epoch_values[name].append(value)

    def predict(self, images):
        scores = np.exp(images @ self.weights)
        return scores / scores.sum(axis=1, keepdims=True)

    def training_step(self, images, labels):
        chances = self.predict(images)
        self.log("loss", -np.log(chances[np.arange(len(labels)), labels]).mean(), on_epoch=True)
        self.gradient = images.T @ (chances - np.eye(10)[labels]) / len(labels)

    def validation_step(self, images, labels):
        self.log("accuracy", (self.predict(images).argmax(axis=1) == labels).mean())

    def fit(self, training, validation, epochs):
        for self.epoch in range(epochs):
            for batch in training:
                with self.validator.hook("training_step"):
                    self.training_step(*batch)
                self.call("on_before_optimizer_step")
                self.weights -= self.lr * self.gradient
            for batch in validation:
                with self.validator.hook("validation_step"):
                    self.validation_step(*batch)
            self.lr *= 0.8
            self.call("on_lr_decay")  # our own hook, from hooklog.toml
            self.call("on_train_epoch_end")
            self.epoch_values.clear()
        self.call("on_train_end")


class Monitor:
    def on_before_optimizer_step(self, trainer):
        trainer.log("grad_norm", np.linalg.norm(trainer.gradient))

    def on_lr_decay(self, trainer):
        trainer.log("lr", trainer.lr)


class Progress:
    def on_train_epoch_end(self, trainer):
        means = "  ".join(f"{k} {np.mean(v):.3f}" for k, v in trainer.epoch_values.items())
        last = "  ".join(f"{k} {v:.3f}" for k, v in trainer.step_values.items())
        print(f"epoch {trainer.epoch}:  {means}  | last step:  {last}")

    def on_train_end(self, trainer):
        print("\nThe levels that hooklog resolved:")
        for name, (hook, on_step, on_epoch) in trainer.levels.items():
            print(f"  {name:<10} {hook:<25} on_step={on_step!s:<6} on_epoch={on_epoch}")


class TooLate:
    def on_train_end(self, trainer):
        try:
            trainer.log("weight_norm", np.linalg.norm(trainer.weights))
        except HookLogError as error:
            print(f"\nOne call is refused, on purpose:\n{type(error).__name__}: {error}")


if __name__ == "__main__":
    images, labels = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(labels))[:1750].reshape(-1, 50)
    batches = [(images[batch] / 16, labels[batch]) for batch in rows]
    Trainer([Monitor(), Progress(), TooLate()]).fit(batches[:28], batches[28:], epochs=8)
