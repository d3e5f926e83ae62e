"""Random lists of callbacks do and see the same with HookLog as without it."""

import csv
import random
import warnings

import h5py
import keras
import numpy as np
import pytest
from keras import callbacks as stock

from hooklog.adapters.keras import HookLog

X = np.linspace(-1, 1, 4, dtype="float32").reshape(4, 1)
EPOCHS = 4


def rate(model):
    return float(keras.ops.convert_to_numpy(model.optimizer.learning_rate))


def own_keys(logs):
    return {key: value for key, value in logs.items() if "diagnostic" not in key}


def write_in_odd_epochs(epoch, logs):
    if epoch % 2:
        logs["odd"] = logs["loss"]


class Run:
    """One fit with the callbacks that `seed` picks. `trace` is all that they saw."""

    def __init__(self, seed, folder, mode):
        self.random, self.folder, self.trace = random.Random(seed), folder, []
        self.hooks, self.logs_diagnostics = HookLog(on_violation="warn"), mode == "diagnostics"
        folder.mkdir()
        self.history = stock.History()
        makers = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("make_")]
        listed = [make() for make in self.random.sample(makers, self.random.randint(5, 10))]
        listed = keras.tree.flatten(listed)
        listed.insert(self.random.randrange(len(listed)), self.history)
        listed.append(
            self.random.choice([it for it in listed if is_handwritten(it)] or [self.make_watcher()])
        )
        # It comes first, so that no monitor can gain its key.
        listed.insert(0, stock.LambdaCallback(on_epoch_end=write_in_odd_epochs))
        cut = self.random.randrange(len(listed))
        if mode != "plain" and self.random.choice([True, False]):
            self.hooks.callbacks = listed
            listed = [self.hooks]
        elif mode != "plain":
            listed.insert(cut, self.hooks)

        net = keras.Sequential(
            [keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")]
        )
        net.compile(keras.optimizers.SGD(0.2, use_ema=True), "mse", run_eagerly=True)
        options = {"validation_data": (X, -X), "validation_freq": 1 + seed % 2, "shuffle": False}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*available")
            warnings.filterwarnings("ignore", ".*monitors `(absent|odd)`")
            net.fit(X, 3 * X, 2, EPOCHS, verbose=0, callbacks=listed, **options)
        self.outcome = [weights.tolist() for weights in net.get_weights()], rate(net)

    def rows(self):
        if not (self.folder / "log.csv").exists():
            return []
        with open(self.folder / "log.csv", newline="") as file:
            return list(csv.DictReader(file))

    def handwritten(self, action):
        hook = self.random.choice(["on_epoch_end"] * 3 + ["on_train_batch_end", "on_test_end"])
        name = f"diagnostic{self.random.randrange(10**9)}"

        def method(*args, logs=None):
            model, logs = callback.model, args[-1] if logs is None else logs
            files = sorted(
                path.name for path in self.folder.rglob("*") if "hooklog" not in path.name
            )
            weight = model.get_weights()[0].item()
            seen = own_keys(logs), rate(model), weight, model.stop_training
            self.trace.append((name, hook, seen, files))
            action(model, logs)
            if self.logs_diagnostics:
                self.hooks.logbook.log(name, weight)

        callback = stock.LambdaCallback(**{hook: method})
        return callback

    def make_watcher(self):
        return self.handwritten(lambda model, logs: None)

    def make_writer(self):
        return self.handwritten(lambda model, logs: logs.update(score=rate(model)))

    def make_overwriter(self):
        return self.handwritten(lambda model, logs: logs.update(loss=logs["loss"] + 1))

    def make_rate_changer(self):
        def halve(model, logs):
            model.optimizer.learning_rate = rate(model) * (0.9 if logs.get("score") else 0.8)

        return self.handwritten(halve)

    def make_weight_changer(self):
        def shrink(model, logs):
            model.set_weights([0.9 * weights for weights in model.get_weights()])

        return self.handwritten(shrink)

    def make_stopper(self):
        def stop(model, logs):
            model.stop_training |= logs.get("learning_rate", 1) < 0.05

        return self.handwritten(stop)

    def make_evaluator(self):
        def evaluate(model, logs):
            logs["test_loss"] = model.test_on_batch(X, X)

        return self.handwritten(evaluate)

    def monitored(self):
        return self.random.choice(["loss", "val_loss", "odd", "absent"])

    def make_early_stopping(self):
        return stock.EarlyStopping(
            self.monitored(), patience=2, mode="min", restore_best_weights=True
        )

    def make_plateau(self):
        return stock.ReduceLROnPlateau(self.monitored(), 0.5, 1, mode="min", min_delta=1)

    def make_scheduler(self):
        return stock.LearningRateScheduler(lambda epoch, old: 0.9 * old)

    def make_checkpoint(self):
        path, best_only = self.folder / "{epoch}-{loss:.3f}.weights.h5", self.random.random() < 0.7
        return stock.ModelCheckpoint(path, "loss", 0, best_only, True, "min")

    def make_best_checkpoint(self):
        options = {"save_freq": self.random.choice(["epoch", "epoch", 3])}
        options["initial_value_threshold"] = self.random.choice([None, 9])
        path = self.folder / "best.weights.h5"
        checkpoint = stock.ModelCheckpoint(path, "loss", 0, True, True, "min", **options)
        return [checkpoint, self.make_weight_changer()]

    def make_monitor_with_side_effects(self):
        class Monitor(self.random.choice([stock.EarlyStopping, stock.Callback])):
            def on_epoch_end(self, epoch, logs=None):
                self.model.optimizer.learning_rate = rate(self.model) - 0.001
                super().on_epoch_end(epoch, logs)

        monitor = Monitor()
        monitor.monitor, monitor.mode, monitor.patience = self.monitored(), "min", 9
        return monitor

    def make_reader_that_catches_its_error(self):
        def read(model, logs):
            try:
                self.trace.append(logs["score"])
            except KeyError:
                self.trace.append("no score")

        return self.handwritten(read)

    def make_backup(self):
        return stock.BackupAndRestore(self.folder / "backup")

    def make_csv(self):
        return stock.CSVLogger(self.folder / "log.csv")

    def make_swap(self):
        return stock.SwapEMAWeights(swap_on_epoch=True)

    def make_nan_guard(self):
        return stock.TerminateOnNaN()


def is_handwritten(callback):
    return isinstance(callback, stock.LambdaCallback)


def saved_weights(folder):
    found = {}
    for path in folder.glob("*.h5"):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            arrays = [file[name] for name in names if isinstance(file[name], h5py.Dataset)]
            found[path.name] = [array[()].tolist() for array in arrays]
    return found


@pytest.mark.parametrize("seed", range(10))
def test_hooklog_and_diagnostics_change_nothing_but_what_loggers_gain(seed, tmp_path):
    plain = Run(seed, tmp_path / "plain", "plain")
    assert plain.trace
    for mode in ("silent", "diagnostics"):
        adapted = Run(seed, tmp_path / mode, mode)
        assert adapted.trace == plain.trace
        assert adapted.outcome == plain.outcome
        assert saved_weights(adapted.folder) == saved_weights(plain.folder)
        assert adapted.history.history.keys() >= plain.history.history.keys()
        for row, before in zip(adapted.rows(), plain.rows(), strict=True):
            assert all(row[key] != "NA" for key, cell in before.items() if cell != "NA")
