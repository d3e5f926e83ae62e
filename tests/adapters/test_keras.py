import runpy
from pathlib import Path

import pytest
import torch
from keras.callbacks import (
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
)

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
from tests.adapters.keras_kit import Batches, Score, column, fit, logging, model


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


def test_a_history_and_a_progress_bar_that_are_given_replace_the_defaults(capsys):
    mine = History()
    hooks = HookLog([mine, ProgbarLogger(), Score()])
    assert fit([hooks], verbose=2) is mine.history
    assert mine.history["score"] == [0, 1]
    printed = capsys.readouterr().out
    assert (printed.count("Epoch 1/2"), printed.count("score: 1.0")) == (1, 1)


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
        LambdaCallback(on_train_end=lambda logs: hooks.logbook.log("refused", 0)),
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
