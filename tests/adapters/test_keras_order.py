"""Callbacks run once and in their order. Only Keras's own loggers and monitors move."""

import os

import keras
import pytest
from keras.callbacks import (
    Callback,
    CSVLogger,
    EarlyStopping,
    History,
    LambdaCallback,
    LearningRateScheduler,
    ModelCheckpoint,
    ProgbarLogger,
    ReduceLROnPlateau,
)

from hooklog.adapters.keras import HookLog, MonitorError
from tests.adapters.keras_kit import Score, column, fit, model


def at_epoch_end(action):
    return LambdaCallback(on_epoch_end=lambda epoch, logs: action(epoch))


@pytest.mark.parametrize(
    "later",
    [Score, lambda: LearningRateScheduler(lambda _: 0.1), lambda: ReduceLROnPlateau("loss")],
)
def test_a_checkpoint_that_needs_nothing_from_a_producer_keeps_its_place(later, tmp_path):
    def upload(epoch):
        found.append((tmp_path / f"{epoch + 1}.keras").exists())

    found = []
    fit(HookLog([ModelCheckpoint(tmp_path / "{epoch}.keras"), at_epoch_end(upload), later()]))
    assert found == [True, True]


def test_a_checkpoint_waits_for_a_key_in_its_file_name(tmp_path):
    fit(HookLog([ModelCheckpoint(tmp_path / "{score:.0f}.keras"), Score()]))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.keras", "1.keras"]


@pytest.mark.filterwarnings("error:Can save best")
@pytest.mark.parametrize("name", ["best", "{epoch}"])
def test_a_best_checkpoint_that_is_listed_first_keeps_the_best_of_an_earlier_fit(name, tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    best = ModelCheckpoint(tmp_path / f"{name}.keras", "score", mode="min", save_best_only=True)
    fit(HookLog([best, Score()]))
    saved = files()
    fit(HookLog([best, Score()]), initial_epoch=2, epochs=4)
    assert (files(), len(saved), best.best) == (saved, 1, 0)


def test_one_that_waits_for_a_key_in_vain_keeps_its_best_file(tmp_path):
    def score_once(epoch, logs):
        if epoch == 0:
            logs["score"] = 1.0
            weights.extend(net.get_weights())

    weights, net, path = [], model(), tmp_path / "best.keras"
    best = ModelCheckpoint(path, "score", mode="min", save_best_only=True)
    fit(HookLog([best, LambdaCallback(on_epoch_end=score_once)]), net)
    assert keras.saving.load_model(path).get_weights() == weights != net.get_weights()


def test_a_csv_logger_that_writes_to_a_pipe_gains_them_too():
    reading, writing = os.pipe()
    fit(HookLog([CSVLogger(f"/dev/fd/{writing}"), Score()]))
    os.close(writing)
    with open(reading) as pipe:
        assert [line.split(",")[2] for line in pipe] == ["score", "0.0", "1.0"]


def test_a_progress_bar_that_is_listed_first_shows_them(capsys):
    fit(HookLog([ProgbarLogger(), Score()]), verbose=2)
    assert capsys.readouterr().out.count("score: 1.0") == 1


def test_a_plateau_that_waits_adds_the_learning_rate_in_its_place():
    def watch(epoch, logs):
        rates.append(logs.get("learning_rate"))

    rates, plateau = [], ReduceLROnPlateau("score", mode="min", factor=0.5, patience=1)
    fit(HookLog([plateau, LambdaCallback(on_epoch_end=watch), Score()]), epochs=3)
    assert rates == pytest.approx([0.01, 0.01, 0.005])


def test_a_monitor_waits_for_a_validation_that_a_callback_makes_itself():
    def validate(epoch, logs):
        logs.update({f"val_{key}": epoch for key in logs})

    hooks = HookLog([EarlyStopping("val_loss"), LambdaCallback(on_epoch_end=validate)])
    assert fit(hooks, epochs=5)["val_loss"] == [0, 1]


def test_a_callback_that_can_do_without_a_key_keeps_its_place():
    seen = []
    fit(
        HookLog(
            [LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs.get("score"))), Score()]
        )
    )
    assert seen == [None, None]


@pytest.mark.parametrize("name", ["epoch", "batch"])
def test_a_logged_name_does_not_replace_a_counter_in_a_checkpoints_name(name, tmp_path):
    save = ModelCheckpoint(tmp_path / "{epoch}-{batch}.keras", save_freq=4)
    log = LambdaCallback(on_train_batch_end=lambda *_, **__: hooks.logbook.log(name, 7))
    hooks = HookLog([log, save])
    fit(hooks, epochs=1)
    assert [path.name for path in tmp_path.iterdir()] == ["1-4.keras"]


def test_a_better_file_is_never_written_to(tmp_path):
    def score(epoch):
        seen.append(path.read_bytes())
        hooks.logbook.log("score", 5)

    seen, path = [], tmp_path / "best.keras"
    path.write_bytes(b"the best")
    best = ModelCheckpoint(path, "score", 0, True, mode="min", initial_value_threshold=1)
    fit(hooks := HookLog([best, at_epoch_end(score)]))
    assert [*seen, path.read_bytes()] == [b"the best"] * 3


def test_loggers_write_once_with_all_that_the_hook_has_logged(tmp_path):
    def log(value):
        return at_epoch_end(lambda _: hooks.logbook.log("twice", value))

    path, history = tmp_path / "log.csv", History()
    fit(hooks := HookLog([log(1), CSVLogger(path), history, log(3), Score()]))
    assert (history.history["score"], history.history["twice"]) == ([0, 1], [2, 2])
    assert (column(path, "score"), column(path, "twice")) == (["0.0", "1.0"], ["2.0", "2.0"])


def test_a_logger_before_a_callback_that_raises_still_writes_that_epoch(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(HookLog([CSVLogger(tmp_path / "log.csv"), Score(), at_epoch_end(lambda _: 1 / 0)]))
    assert column(tmp_path / "log.csv", "score") == ["0.0"]


def asking(through, calls, hooks):
    class Reader(Callback):
        def on_epoch_end(self, epoch, logs=None):
            calls.append("reader")
            calls.append(logs["mine"] if through == "logs" else hooks.logbook.read("mine").value)

    return [Reader(), at_epoch_end(lambda epoch: hooks.logbook.log("mine", epoch))]


@pytest.mark.parametrize("through", ["logs", "read"])
def test_a_callback_sees_what_those_before_it_have_logged(through):
    calls, hooks = [], HookLog()
    fit([hooks, *reversed(asking(through, calls, hooks))])
    assert calls == ["reader", 0, "reader", 1]


@pytest.mark.parametrize("through", ["logs", "read"])
def test_one_that_asks_too_early_runs_once_and_its_error_says_what_to_move(through):
    calls, hooks = [], HookLog()
    with pytest.raises(KeyError, match=r"(?s)`mine` is not in .* move `Reader` after"):
        fit([hooks, *asking(through, calls, hooks)])
    assert calls == ["reader"]


@pytest.mark.parametrize("base", [Callback, EarlyStopping])
def test_so_does_the_error_for_a_monitor_of_ones_own(base):
    class Mine(base):
        def on_epoch_end(self, epoch, logs=None):
            seen.append(logs.get(self.monitor))

    seen, mine = [], Mine()
    mine.monitor = "score"
    with pytest.raises(MonitorError, match=r"Mine monitors `score`.*\nList Mine after"):
        fit(HookLog([mine, Score()]))
    fit(HookLog([Score(), mine]))
    assert seen == [None, 0, 1]


def test_a_subclass_that_only_sets_a_monitor_up_counts_as_keras_own():
    class Stopper(EarlyStopping):
        def __init__(self):
            super().__init__("score", mode="min")

    assert fit(HookLog([Stopper(), Score()]), epochs=9)["score"] == [0, 1]


def test_a_monitor_attribute_is_no_fault_in_a_callback_that_does_not_read_the_epochs_logs():
    class Report(Callback):
        monitor = "score"

        def on_train_end(self, logs=None):
            self.best = min(self.model.history.history[self.monitor])

    fit([HookLog([report := Report(), Score()])])
    assert report.best == 0


def test_a_loggers_subclass_keeps_its_place_in_the_older_batch_hook():
    class Counting(History):
        def on_batch_end(self, batch, logs=None):
            calls.append("first")

    calls = []
    second = LambdaCallback(on_batch_end=lambda *_, **__: calls.append("second"))
    fit([HookLog([Counting(), second])], epochs=1)
    assert calls == ["first", "second"] * 4


def test_a_hook_that_a_callback_gains_during_the_fit_is_called():
    class Late(Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.on_batch_begin = self.on_train_batch_end = lambda batch, logs: calls.append(batch)

    calls = []
    fit([HookLog(Late())])
    assert calls == [0, 0, 1, 1, 2, 2, 3, 3]
