"""Runs on the torch back end here, and on JAX from test_keras_jax.py."""

import importlib.util
import itertools
import pickle
import runpy
import sys
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import keras
import pytest
import torch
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
    ProgbarLogger,
    ReduceLROnPlateau,
    TensorBoard,
)
from packaging.version import Version
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from hooklog import (
    HookLogWarning,
    KeyConflictError,
    LogbookStateError,
    LoggingForbiddenError,
    Registry,
    Rule,
    UnknownKeyError,
)
from hooklog.adapters.keras import HookLog
from tests.adapters.keras_kit import Batches, Score, X, column, fit, model

BEFORE_3_16 = Version(keras.__version__) < Version("3.16")


def logging(hooks, hook, name, **options):
    """A callback that logs 0, 1, 2, ... in `hook`."""
    count = itertools.count()
    return LambdaCallback(
        **{hook: lambda *_, **__: hooks.logbook.log(name, next(count), **options)}
    )


@pytest.mark.parametrize("through", ["logs", "hooklog"])
@pytest.mark.parametrize("position", [0, 2, 3])
def test_decisions_and_loggers_see_a_value_wherever_its_producer_is(through, position, tmp_path):
    hooks = HookLog(
        [
            CSVLogger(tmp_path / "log.csv"),
            EarlyStopping("score", mode="min", patience=1),
            ModelCheckpoint(
                tmp_path / "{epoch}.weights.h5",
                "score",
                mode="min",
                save_best_only=True,
                save_weights_only=True,
            ),
        ]
    )
    producer = Score() if through == "logs" else logging(hooks, "on_epoch_end", "score")
    hooks.callbacks.insert(position, producer)
    assert fit([hooks], epochs=5)["score"] == [0, 1]
    assert column(tmp_path / "log.csv", "score") == ["0.0", "1.0"]
    assert [path.name for path in tmp_path.glob("*.h5")] == ["1.weights.h5"]


def test_callbacks_beside_the_hooklog_are_served_too():
    seen = []
    hooks = HookLog()
    reader = LambdaCallback(on_epoch_end=lambda _, values: seen.append(values["mine"]))
    stopper = EarlyStopping("mine", mode="min", patience=1)
    fit([stopper, hooks, logging(hooks, "on_epoch_end", "mine"), reader], epochs=5)
    assert seen == [0, 1]


def test_a_producer_sees_earlier_values_and_two_values_of_a_key_are_still_reduced():
    class Doubles(Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["double"] = 2 * logs["batch"] + logs["same"]
            hooks.logbook.log("same", 10)

    hooks = HookLog()
    hooks.callbacks += [
        logging(hooks, "on_train_batch_end", "batch", on_step=False, on_epoch=True),
        logging(hooks, "on_epoch_end", "same"),
        Doubles(),
    ]
    history = fit([hooks])
    assert (history["double"], history["same"]) == ([3, 12], [5, 5.5])


def test_a_callback_that_only_watches_keeps_its_place_after_early_stopping():
    class Watcher(Callback):
        def on_epoch_end(self, epoch, logs=None):
            stopping.append(self.model.stop_training)

    stopping = []
    fit([HookLog([Score(), EarlyStopping("score", mode="min"), Watcher()])], epochs=5)
    assert stopping == [False, True]


@pytest.mark.parametrize(
    "scheduler", [ReduceLROnPlateau("loss"), LearningRateScheduler(lambda epoch: 0.01)]
)
def test_the_learning_rate_reaches_a_logger_that_is_listed_first(scheduler, tmp_path):
    fit([HookLog([CSVLogger(tmp_path / "log.csv"), scheduler])], epochs=1)
    assert float(column(tmp_path / "log.csv", "learning_rate")[0]) == pytest.approx(0.01)


def test_keras_logs_the_same_with_and_without_the_adapter(tmp_path):
    def run(wrap, name):
        keras.utils.set_random_seed(0)
        batches = Batches()
        callbacks = wrap([CSVLogger(tmp_path / name), batches])
        history = fit(callbacks, model(metrics=["mae"]), validate=True)
        return history, batches.rows, (tmp_path / name).read_bytes()

    assert run(list, "plain") == run(HookLog, "adapted")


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


def test_a_history_and_a_progress_bar_that_are_given_replace_the_defaults(capsys):
    mine = History()
    hooks = HookLog([mine, ProgbarLogger(), Score()])
    assert fit([hooks], verbose=2) is mine.history
    assert mine.history["score"] == [0, 1]
    printed = capsys.readouterr().out
    assert (printed.count("Epoch 1/2"), printed.count("score: 1.0")) == (1, 1)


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


@pytest.mark.parametrize("key", ["loss", "score"])
def test_a_key_that_keras_or_a_callback_has_too_is_never_overwritten(key):
    def run(on_violation):
        hooks = HookLog([Score()], on_violation=on_violation)
        options = {"on_step": False, "on_epoch": True}
        hooks.callbacks.append(logging(hooks, "on_train_batch_end", key, **options))
        return fit([hooks])

    with pytest.raises(KeyConflictError, match=f"`{key}` is logged through hooklog"):
        run("raise")
    with pytest.warns(HookLogWarning, match=f"delivered as `hooklog_{key}`"):
        history = run("warn")
    assert history[f"hooklog_{key}"] == [1.5, 5.5]
    assert history["score"] == [0, 1]
    assert history["loss"] != [1.5, 5.5]


def test_summaries_and_values_refused_in_warn_mode_are_in_the_history():
    hooks = HookLog(on_violation="warn")
    hooks.callbacks += [
        logging(hooks, "on_train_end", "refused"),
        LambdaCallback(on_train_end=lambda logs: hooks.logbook.summary("loss", 7)),
    ]
    with pytest.warns(HookLogWarning, match="on_train_end") as caught:
        history = fit([hooks])
    assert [w.filename for w in caught if w.category is HookLogWarning] == [__file__]
    assert (history["refused"], history["summary_loss"], len(history["loss"])) == ([0], [7], 2)


def test_the_logbooks_monitors_and_derived_values_follow_keras_epochs():
    hooks = HookLog([EarlyStopping("val_double", mode="min")])
    hooks.callbacks.append(logging(hooks, "on_test_end", "n"))
    hooks.logbook.derive("double", lambda n: 2 * n, "n")
    best = hooks.logbook.monitor("n", stage="val", patience=1)
    assert fit([hooks], epochs=5, validate=True)["val_double"] == [0, 2]
    assert (best.best, best.should_stop) == (0, True)

    hooks.logbook.monitor("absent", stage="train")
    with pytest.raises(UnknownKeyError, match="absent"):
        fit([hooks], validate=True)


def test_a_team_can_make_the_rules_stricter():
    registry = Registry.preset("keras")
    registry.register("on_epoch_begin", Rule.forbidden("too early"), replace=True)
    hooks = HookLog(registry=registry)
    with pytest.raises(LoggingForbiddenError, match="too early"):
        fit([hooks, logging(hooks, "on_epoch_begin", "n")])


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


def test_two_hooklogs_or_a_list_without_a_model_are_refused():
    with pytest.raises(LogbookStateError, match="takes one HookLog"):
        fit([HookLog(), HookLog()])
    with pytest.raises(LogbookStateError, match="has a model"):
        CallbackList([HookLog()]).on_train_begin()


def test_the_example_learns_the_digits(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["example", "--folder", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/keras_digits.py"), run_name="__main__")
    last = {key: float(column(tmp_path / "log.csv", key)[-1]) for key in ("loss", "peak_loss")}
    assert last["loss"] <= last["peak_loss"] < 1
    assert float(column(tmp_path / "log.csv", "val_worst_recall")[-1]) > 0.3


@pytest.mark.parametrize("found", [None, SimpleNamespace(__version__="0.1")], ids=["none", "old"])
def test_a_framework_that_is_missing_or_too_old_names_the_extra(found, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", found)
    with pytest.raises(
        ImportError, match=r"hooklog\[keras\] needs .*(cannot be imported|found 0.1)"
    ):
        runpy.run_path(sys.modules["hooklog.adapters.keras"].__file__)


def test_a_window_thins_what_loggers_and_sinks_get_and_callbacks_see_it_so_far():
    records, batches, logged = [], Batches(), []
    bar = ProgbarLogger()
    bar.on_train_batch_end = lambda batch, logs: logged.append(logs.get("n"))
    hooks = HookLog([bar], window=3, sinks=[records.append])
    hooks.callbacks += [logging(hooks, "on_train_batch_end", "n"), batches]
    fit(hooks, epochs=1)
    assert logged == [None, None, 1, 3]
    assert [(record.step, record.values["n"]) for record in records] == [(3, 1), (4, 3)]
    assert [row["n"] for row in batches.rows] == [0, 0.5, 1, 3]


@pytest.mark.parametrize("within_fit", [False, True])
def test_an_evaluation_tells_of_repeated_samples_before_its_first_batch(within_fit):
    rows = torch.utils.data.TensorDataset(torch.ones(5, 1), torch.ones(5, 1))
    sampler = torch.utils.data.DistributedSampler(rows, num_replicas=2, rank=0)
    loader, batches = torch.utils.data.DataLoader(rows, sampler=sampler), []
    hooks = HookLog([LambdaCallback(on_test_batch_begin=lambda at, logs: batches.append(at))])
    with pytest.raises(HookLogWarning, match="repeat"):  # the tests make it an error
        if within_fit:
            fit([hooks], validation_data=loader)
        else:
            model().evaluate(loader, verbose=0, callbacks=[hooks])
    assert batches == []


def test_a_list_without_a_hooklog_is_as_keras_makes_it():
    score = Score()
    callbacks = CallbackList([score], True, model=model(), epochs=3)
    assert [type(callback) for callback in callbacks.callbacks] == [Score, History]
    assert score.params == {"epochs": 3}


def test_keras_has_the_private_names_that_the_adapter_uses(tmp_path):
    net = model()
    assert net.optimizer._iterations.numpy() == 0
    assert net.layers[0] in net._flatten_layers()
    assert keras.metrics.MeanMetricWrapper(abs)._fn is abs
    assert BackupAndRestore(tmp_path)._batches_seen_since_last_saving == 0
