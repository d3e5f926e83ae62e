"""Many runs in one process. Each has a class of its own, by which the tests find it."""

import itertools

import keras
import numpy as np
from keras import callbacks as cb

from hooklog.adapters.keras import HookLog

X = np.ones((400, 1), "float32")


def fit(name, *callbacks, x=X, y=X, **options):
    cls = type(name, (keras.Sequential,), {}) if name else keras.Sequential
    model = cls([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    options = {"epochs": 1_000_000, "validation_data": (X, X), **options}
    model.fit(x, y, verbose=0, callbacks=list(callbacks), **options)
    return model


class Score(cb.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = float(len(self.model.predict(X, verbose=0)))


model = fit(
    None,
    Score(),
    cb.EarlyStopping("score", mode="max"),
    cb.ModelCheckpoint("best.keras", save_best_only=True),
    cb.ModelCheckpoint("steps/last.weights.h5", save_weights_only=True, save_freq=5000),
    cb.CSVLogger("log.csv"),
    cb.BackupAndRestore("backup"),
)
keras.saving.load_model("best.keras")
model.load_weights("steps/last.weights.h5")
model.save("final.keras")
model.evaluate(((X[:2], X[:2]) for _ in itertools.count()), verbose=0)
for x in (X, ((X[:2],) for _ in range(10))):
    print("predicted", model.predict(x, verbose=0).shape)

fit(
    "Faulty",
    cb.EarlyStopping("val_mea"),
    cb.ReduceLROnPlateau("score", mode="max"),
    Score(),
    cb.ModelCheckpoint("{epoch}-{val_los:.2f}.weights.h5", save_weights_only=True),
)
fit("NoValidation", cb.EarlyStopping(), validation_data=None)
fit("RareValidation", cb.EarlyStopping(), validation_freq=10)
fit("NeverValidates", cb.EarlyStopping(), validation_freq=10, epochs=5)
by_batch = cb.ModelCheckpoint(
    "a.weights.h5", save_best_only=True, save_weights_only=True, save_freq=9
)
fit("ByBatch", by_batch)
fit("Stream", x=((X[:2], X[:2]) for _ in itertools.count()), y=None, shuffle=False)

backup = cb.BackupAndRestore("interrupted")
backup.set_model(model)
backup.on_epoch_end(49)
fit("Restored", cb.BackupAndRestore("interrupted"))


class Logs(cb.Callback):
    def on_epoch_end(self, epoch, logs=None):
        hooks.logbook.log("own", 1.0)

    def on_train_end(self, logs=None):
        hooks.logbook.log("late", 1.0)


hooks = HookLog([Logs(), cb.EarlyStopping("own", mode="min")])
fit("WithHookLog", hooks)
fit("MisspeltWithHookLog", HookLog([cb.EarlyStopping("val_los", mode="min")]))
fit("Opposite", cb.EarlyStopping(mode="min"), cb.ReduceLROnPlateau(mode="max"))
fit("NoMode", Score(), cb.EarlyStopping("score"))
