"""What depends on the back end. These tests also run on JAX and on TensorFlow."""

import importlib.util
import pickle
import sys
import threading
import zipfile

import keras
import pytest
from keras.callbacks import (
    BackupAndRestore,
    Callback,
    CallbackList,
    CSVLogger,
    EarlyStopping,
    History,
    LambdaCallback,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
    TensorBoard,
)
from packaging.version import Version
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from hooklog.adapters.keras import HookLog, MonitorError
from tests.adapters.keras_kit import Batches, Score, X, column, fit, logging, model

BEFORE_3_16 = Version(keras.__version__) < Version("3.16")


def test_keras_logs_the_same_with_and_without_the_adapter(tmp_path):
    def run(wrap, name):
        keras.utils.set_random_seed(0)
        batches = Batches()
        callbacks = wrap([CSVLogger(tmp_path / name), batches])
        history = fit(callbacks, model(metrics=["mae"]), validate=True)
        return history, batches.rows, (tmp_path / name).read_bytes()

    assert run(list, "plain") == run(HookLog, "adapted")


def test_batches_always_end_in_order_on_the_training_thread():
    threads, batches = set(), Batches()
    note = LambdaCallback(on_train_batch_end=lambda *_, **__: threads.add(threading.get_ident()))
    hooks = HookLog([note])
    note.async_safe = batches.async_safe = True
    producer = logging(hooks, "on_train_batch_end", "n")
    producer.async_safe = True
    hooks.callbacks += [producer, batches]
    fit(hooks)
    assert threads == {threading.get_ident()}
    assert [row["n"] for row in batches.rows] == list(range(8))


@pytest.mark.skipif(
    BEFORE_3_16 and keras.backend.backend() == "torch", reason="no steps_per_execution on torch"
)
def test_steps_are_the_optimizers_with_several_in_one_execution_and_over_two_fits():
    class Net(keras.Sequential):
        def train_step(self, *args):
            hooks.logbook.log("batches", 1, reduce="sum")
            return super().train_step(*args)

    records = []
    hooks = HookLog(sinks=[records.append])
    net = model(Net, steps_per_execution=3, run_eagerly=True)
    fit([hooks], net)
    fit([hooks], net, epochs=1)
    assert [(record.step, record.values["batches"]) for record in records] == [
        *[(3, 3), (4, 1), (7, 3), (8, 1), (11, 3), (12, 1)]
    ]
    assert int(net.optimizer.iterations.numpy()) == 12


def test_data_of_unknown_length_lose_no_step_value():
    records = []
    hooks = HookLog(sinks=[records.append])
    hooks.callbacks.append(logging(hooks, "on_train_batch_end", "n", on_epoch=True))
    data = ((X[:1], X[:1]) for _ in range(3))
    history = model().fit(data, shuffle=False, verbose=0, callbacks=[hooks]).history
    assert history["n_epoch"] == [1]
    assert [record.step for record in records] == [1, 2, 3, 3]


def test_nor_do_a_validation_and_an_evaluation_of_unknown_length():
    def data():
        if keras.backend.backend() != "tensorflow":
            return ((X[:1], X[:1]) for _ in range(3))
        tensorflow = sys.modules["tensorflow"]
        return tensorflow.data.Dataset.from_tensors((X, X)).repeat(3).filter(lambda *_: True)

    hooks, net = HookLog(), model()
    hooks.callbacks.append(logging(hooks, "on_test_batch_end", "n"))
    options = {"verbose": 0, "callbacks": [hooks]}
    assert net.fit(data(), validation_data=data(), shuffle=False, **options).history["val_n"] == [1]
    net.evaluate(data(), **options)
    assert hooks.logbook.read("n", stage="test").value == 4


def test_evaluate_alone_delivers_to_its_loggers_and_returns_what_it_did():
    seen, records = {}, []
    hooks = HookLog([LambdaCallback(on_test_end=seen.update)], sinks=[records.append])
    hooks.callbacks.append(logging(hooks, "on_test_batch_end", "n"))
    net = model()
    fit(None, net, epochs=1)
    loss = net.evaluate(X, X, batch_size=1, verbose=0, callbacks=[hooks])
    assert seen == {"loss": loss, "n": 1.5}
    assert [(record.stage, record.step, record.values) for record in records] == [
        ("test", 4, {"n": 1.5})
    ]


def test_an_evaluation_from_a_callback_does_not_disturb_the_fit():
    class Tests(Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.evaluate(X, X, verbose=0, callbacks=[hooks])
            hooks.logbook.log("tested", hooks.logbook.read("n", stage="test").value)

    hooks = HookLog([Tests()])
    hooks.callbacks.append(logging(hooks, "on_test_end", "n"))
    assert fit([hooks])["tested"] == [0, 1]


@pytest.mark.skipif(
    BEFORE_3_16 and not importlib.util.find_spec("tensorflow"), reason="it needs TensorFlow"
)
def test_tensorboard_gets_each_level_at_its_step(tmp_path):
    def points(run, tag):
        events = EventAccumulator(str(tmp_path / run), {"tensors": 0}).Reload()
        if tag in events.Tags()["tensors"]:  # as TensorFlow writes them
            return [(it.step, make_ndarray(it.tensor_proto).item()) for it in events.Tensors(tag)]
        return [(point.step, point.value) for point in events.Scalars(tag)]

    hooks = HookLog([TensorBoard(tmp_path, update_freq="batch")])
    hooks.callbacks += [
        logging(hooks, "on_train_batch_end", "n", on_epoch=True),
        logging(hooks, "on_test_batch_end", "m"),
        logging(hooks, "on_test_end", "at_end"),
        LearningRateScheduler(lambda epoch: 0.5),
        Score(),
    ]
    fit([hooks], validate=True)
    assert points("train", "batch_n_step") == [(step + 1, step) for step in range(8)]
    assert points("train", "epoch_n_epoch") == [(0, 1.5), (1, 5.5)]
    assert points("validation", "epoch_m") == [(0, 1.5), (1, 5.5)]
    assert points("validation", "evaluation_at_end_vs_iterations") == [(4, 0), (8, 1)]
    assert points("train", "epoch_score") == [(0, 0), (1, 1)]
    assert points("train", "epoch_learning_rate") == [(0, 0.5), (1, 0.5)]


@pytest.mark.parametrize("place", ["callback", "train_step", "test_step", "data"])
def test_an_exception_leaves_no_hook_and_loses_no_value(place):
    armed = True

    def fail(here):
        if armed and here == place and len(batches.rows) >= 2:
            raise ZeroDivisionError("on purpose")

    class Net(keras.Sequential):
        def train_step(self, *args):
            fail("train_step")
            return super().train_step(*args)

        def test_step(self, *args):
            fail("test_step")
            return super().test_step(*args)

    def data():
        for _ in range(12):
            fail("data")
            yield X, X

    records, batches = [], Batches()
    failing = LambdaCallback(on_train_batch_begin=lambda *_, **__: fail("callback"))
    hooks = HookLog([batches, failing], sinks=[records.append])
    options = {"on_step": False, "on_epoch": True, "reduce": "max"}
    hooks.callbacks.append(logging(hooks, "on_train_batch_end", "last", **options))
    net = model(Net, run_eagerly=True)
    # TensorFlow wraps an error of the data in one of its own.
    with pytest.raises(Exception, match="on purpose"):
        net.fit(data(), shuffle=False, validation_data=(X, X), verbose=0, callbacks=[hooks])
    armed, done = False, len(batches.rows)
    assert hooks.logbook.validator.current is None
    assert [record.values for record in records] == [{"last": done - 1}]
    assert fit([hooks], net, epochs=1)["last"] == [done + 3]


def test_a_model_saved_during_the_fit_holds_nothing_of_hooklog(tmp_path):
    net = model()
    net.hooks = hooks = HookLog([ModelCheckpoint(tmp_path / "net.keras")])
    fit([hooks, logging(hooks, "on_train_batch_end", "n")], net)
    with zipfile.ZipFile(tmp_path / "net.keras") as archive:
        assert not any(b"hooklog" in archive.read(name) for name in archive.namelist())
    assert keras.saving.load_model(tmp_path / "net.keras").get_weights() == net.get_weights()
    assert pickle.loads(pickle.dumps(net)).get_weights() == net.get_weights()


def test_a_loop_of_ones_own_drives_it_through_a_callback_list():
    hooks, history, net = HookLog(), History(), model()
    producer = logging(hooks, "on_train_batch_end", "n", on_epoch=True)
    callbacks = CallbackList([history, hooks, producer], model=net)
    callbacks.on_train_begin()
    callbacks.on_epoch_begin(0)
    for batch in range(3):
        callbacks.on_train_batch_begin(batch)
        callbacks.on_train_batch_end(batch, net.train_on_batch(X, X, return_dict=True))
    callbacks.on_epoch_end(0)
    callbacks.on_train_end()
    assert history.history == {"n_epoch": [1]}


def test_keras_has_the_private_names_that_the_adapter_uses(tmp_path):
    net = model()
    assert net.optimizer._iterations.numpy() == 0
    assert net.layers[0] in net._flatten_layers()
    assert keras.metrics.MeanMetricWrapper(abs)._fn is abs
    assert BackupAndRestore(tmp_path)._batches_seen_since_last_saving == 0


def test_a_backup_in_mid_epoch_resumes_at_the_optimizers_step(tmp_path):
    def train(fail_at):
        fail = LambdaCallback(on_train_batch_begin=lambda batch, logs: 1 / (batch - fail_at))
        hooks = HookLog([BackupAndRestore(tmp_path, 2), fail], sinks=[records.append])
        fit([hooks, logging(hooks, "on_train_batch_end", "n")])

    records = []
    with pytest.raises(ZeroDivisionError):
        train(fail_at=2)
    train(fail_at=9)
    assert [record.step for record in records] == list(range(1, 9))


def test_the_csv_file_gains_a_column_for_a_key_that_comes_later(tmp_path):
    class Late(Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["val_early"] = 1  # which makes CSVLogger believe that it has all `val_` keys
            if epoch >= 2:
                hooks.logbook.log("late", epoch)

    path = tmp_path / "log.csv"
    hooks = HookLog([CSVLogger(path), Late()])
    hooks.callbacks.append(logging(hooks, "on_test_end", "mine"))
    history = fit([hooks], epochs=4, validate=True, validation_freq=2)
    assert column(path, "late") == ["NA", "NA", "2.0", "3.0"]
    assert column(path, "val_mine") == ["NA", "0.0", "NA", "1.0"]
    assert [float(cell) for cell in column(path, "val_loss")[1::2]] == history["val_loss"]
    assert [entry.name for entry in tmp_path.iterdir()] == ["log.csv"]

    fit([HookLog([CSVLogger(path, append=True), Score()])], epochs=5, initial_epoch=4)
    assert column(path, "late") == ["NA", "NA", "2.0", "3.0", "NA"]
    assert column(path, "score") == ["NA", "NA", "NA", "NA", "4.0"]


def test_a_backup_has_the_learning_rate_that_a_waiting_plateau_before_it_has_set(tmp_path):
    plateau = ReduceLROnPlateau("score", mode="min", patience=0, factor=0.5)
    fit([HookLog([plateau, Score(), BackupAndRestore(tmp_path, delete_checkpoint=False)])])
    fit([HookLog(BackupAndRestore(tmp_path))], restored := model())
    assert float(restored.optimizer.learning_rate) == pytest.approx(0.005)


def test_a_wrong_name_of_a_validation_metric_does_not_wait_for_a_validation():
    net = model(metrics=["mae"])
    with pytest.raises(MonitorError) as caught:
        fit(HookLog(EarlyStopping("val_mea", mode="min")), net, validate=True, validation_freq=2)
    assert (caught.value.near[0], int(net.optimizer.iterations.numpy())) == ("val_mae", 1)


def test_a_checkpoint_that_waits_for_its_key_saves_the_weights_of_that_epoch(tmp_path):
    best = ModelCheckpoint(tmp_path / "best.keras", "score", mode="min", save_best_only=True)
    weights, net = [], model()
    note = LambdaCallback(on_epoch_end=lambda *_: weights.append(note.model.get_weights()))
    hooks = HookLog([best, note])
    fit([hooks, logging(hooks, "on_epoch_end", "score")], net)
    assert keras.saving.load_model(best.filepath).get_weights() == weights[0] != weights[1]
