import pickle

import keras
import pytest
from keras.callbacks import (
    Callback,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    ReduceLROnPlateau,
)

from hooklog import HookLogWarning
from hooklog.adapters.keras import HookLog, MonitorError
from tests.adapters.keras_kit import Score, fit, model

pytestmark = pytest.mark.filterwarnings("ignore:.*available")


def stopper(key, **options):
    return EarlyStopping(key, mode="min", patience=9, **options)


def failure(callbacks, net=None, **options):
    """The error, and how many batches had been trained."""
    net = net or model()
    with pytest.raises(MonitorError) as caught:
        fit(callbacks, net, **options)
    return caught.value, int(net.optimizer.iterations.numpy())


class Late(Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["score"] = 1.0
        if epoch == 2:
            logs["scores"] = 1.0


class Computed(Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 2:
            logs.update({f"val_{name}": 1.0 for name in ["map"]})


def best_only(key, folder, **options):
    return ModelCheckpoint(folder / "best.keras", key, mode="min", save_best_only=True, **options)


@pytest.mark.parametrize("kind", ["EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau"])
def test_a_typo_beside_a_callback_of_ones_own_is_reported_at_the_end_with_the_key_that_was_meant(
    kind, tmp_path
):
    watcher = {
        "EarlyStopping": stopper("scroe"),
        "ModelCheckpoint": best_only("scroe", tmp_path),
        "ReduceLROnPlateau": ReduceLROnPlateau("scroe", mode="min"),
    }[kind]
    error, batches = failure([HookLog([Score(), watcher])])
    assert (error.key, error.near, batches) == ("scroe", ("score",), 8)
    assert str(pickle.loads(pickle.dumps(error))).startswith(f"{kind} monitors `scroe`")


@pytest.mark.parametrize(
    "options",
    [{}, {"validate": True, "validation_freq": 3}, {"validate": True, "validation_freq": [5]}],
)
def test_a_validation_key_in_a_fit_that_never_validates_is_reported(options):
    error, batches = failure([HookLog([stopper("val_loss")])], **options)
    assert "no epoch of this fit() has a validation" in str(error)
    assert batches == 0


@pytest.mark.parametrize(("on_epoch", "hint"), [(False, "each step only"), (True, "`mine_epoch`")])
def test_a_name_that_never_becomes_an_epoch_key_is_reported(on_epoch, hint):
    def log(batch, logs):
        hooks.logbook.log("mine", 1, on_epoch=on_epoch)

    hooks = HookLog([stopper("mine"), LambdaCallback(on_train_batch_end=log)])
    error, batches = failure([hooks])
    assert hint in str(error)
    assert batches <= 4


def test_a_checkpoint_that_saves_on_batches_cannot_monitor_a_validation(tmp_path):
    hooks = HookLog([best_only("val_loss", tmp_path, save_freq=2)])
    error, batches = failure([hooks], validate=True)
    assert ("decides after a step" in str(error), error.near, batches) == (True, (), 0)


def test_where_keys_are_computed_it_is_certain_only_at_the_end():
    error, batches = failure([HookLog([stopper("val_mpa"), Computed()])], epochs=3)
    assert (error.near[0], batches) == ("val_map", 12)


def test_with_steps_of_ones_own_it_is_certain_only_at_the_end():
    class Net(keras.Sequential):
        def test_step(self, *args):
            return super().test_step(*args)

    hooks = HookLog([stopper("val_los")])
    error, batches = failure([hooks], model(Net), epochs=4, validate=True, validation_freq=2)
    assert (error.near[0], batches) == ("val_loss", 16)


def test_warn_mode_says_it_once_and_trains_on():
    with pytest.warns(HookLogWarning, match="Did you mean `score`") as caught:
        history = fit([HookLog([Score(), stopper("scroe")], on_violation="warn")])
    assert sum(warning.category is HookLogWarning for warning in caught) == 1
    assert history["score"] == [0, 1]


def test_sound_monitors_never_stop_a_run(tmp_path):
    class Combined(EarlyStopping):
        def get_monitor_value(self, logs):
            return logs["loss"]

    class Helped(Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 2:
                helper()

        def on_test_batch_end(self, batch, logs=None):
            hooks.logbook.log("forked", 1, on_step=True)

    def helper():
        hooks.logbook.log("helped", 1)

    keys = ["loss", "val_loss", "scores", "helped", "val_forked_epoch", "learning_rate"]
    hooks = HookLog(
        [
            *map(stopper, keys),
            Combined("anything", mode="min", patience=9),
            ModelCheckpoint(tmp_path / "last.keras", "unused", mode="min"),
            best_only("loss", tmp_path, save_freq=6),
            ReduceLROnPlateau(),
            Late(),
            Helped(),
        ]
    )
    history = fit([hooks], epochs=3, validate=True, validation_freq=2)
    assert len(history["loss"]) == 3
    assert history.keys() >= set(keys)


def test_a_computed_key_that_comes_late_beside_a_near_one_is_sound():
    hooks = HookLog([stopper("val_map"), Computed()])
    assert fit([hooks], model(metrics=["mae"]), epochs=3, validate=True)["val_map"] == [1]


def test_a_run_that_ends_before_a_key_was_due_is_not_faulted():
    early = EarlyStopping("score", mode="min")
    assert fit([HookLog([stopper("scores"), early, Late()])], epochs=5)["score"] == [1, 1]
    assert fit([HookLog([stopper("scores", start_from_epoch=2), Late()])])["score"] == [1, 1]
    assert fit([HookLog([stopper("scores"), Late()])], epochs=4, initial_epoch=3)["score"] == [1]


def test_a_key_that_is_written_under_another_name_of_logs_is_sound():
    def write(epoch, logs):
        out = logs
        out["f1"] = 1.0

    assert fit([HookLog([LambdaCallback(on_epoch_end=write), stopper("f1")])])["f1"] == [1, 1]


def test_a_checkpoint_on_batches_may_monitor_a_validation_that_a_callback_makes(tmp_path):
    def validate(batch, logs):
        if batch == 3:
            logs["val_loss"] = 1.0

    best = best_only("val_loss", tmp_path, save_freq=4)
    fit([HookLog([LambdaCallback(on_train_batch_end=validate), best])])
    assert best.best == 1


@pytest.mark.parametrize("place", ["metric", "loss", "schedule", "kept logs"])
def test_a_key_that_comes_late_from_outside_the_hooks_source_is_sound(place):
    def log():
        if hooks.logbook.validator.can_log() and len(net.history.epoch) == 1:
            hooks.logbook.log("late", 1, on_step=False, on_epoch=True)

    class Metric(keras.metrics.MeanAbsoluteError):
        def update_state(self, *args, **kwargs):
            log()
            super().update_state(*args, **kwargs)

    class Loss(keras.losses.MeanSquaredError):
        def call(self, *args):
            log()
            return super().call(*args)

    class Keeps(Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.kept = logs
            if epoch:
                self.kept["late"] = 1

    net, hooks = model(), HookLog([stopper("late")])
    loss, metrics = Loss() if place == "loss" else "mse", [Metric()] if place == "metric" else None
    net.compile("sgd", loss, metrics=metrics, run_eagerly=True)
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: log() or 0.01)
    hooks.callbacks += {"schedule": [schedule], "kept logs": [Keeps()]}.get(place, [])
    assert fit([hooks], net)["late"] == [1]


def test_two_monitors_of_one_key_with_opposite_modes_are_told_of():
    with pytest.warns(HookLogWarning, match="takes the worst value for the best"):
        fit(HookLog([stopper("loss"), ReduceLROnPlateau("loss", mode="max")]), epochs=1)
