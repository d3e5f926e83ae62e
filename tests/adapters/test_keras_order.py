"""A callback leaves its place only if it cannot work there, and Keras's loggers miss nothing."""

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

from hooklog.adapters.keras import HookLog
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
    with pytest.warns(UserWarning, match="Can save best model only with score"):
        fit(HookLog([best, LambdaCallback(on_epoch_end=score_once)]), net)
    assert keras.saving.load_model(path).get_weights() == weights != net.get_weights()


def test_loggers_write_in_their_place_and_gain_what_comes_after_it(tmp_path):
    def plot(epoch):
        seen.append((len(column(path, "loss")), len(history.history["loss"])))
        hooks.logbook.log("twice", 3)

    seen, path, history = [], tmp_path / "log.csv", History()
    first = at_epoch_end(lambda _: hooks.logbook.log("twice", 1))
    hooks = HookLog([first, CSVLogger(path), history, at_epoch_end(plot), Score()])
    fit(hooks)
    assert seen == [(1, 1), (2, 2)]
    assert (history.history["score"], history.history["twice"]) == ([0, 1], [2, 2])
    assert (column(path, "score"), column(path, "twice")) == (["0.0", "1.0"], ["2.0", "2.0"])
    assert path.read_text().startswith("epoch,loss,score,twice,val_loss,")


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


def test_a_subclass_of_a_monitor_waits_too():
    class AfterWarmUp(EarlyStopping):
        def on_epoch_end(self, epoch, logs=None):
            if epoch >= 1:
                super().on_epoch_end(epoch, logs)

    assert fit(HookLog([AfterWarmUp("score", mode="min"), Score()]), epochs=9)["score"] == [0, 1, 2]


def test_a_monitor_waits_for_a_validation_that_a_callback_makes_itself():
    def validate(epoch, logs):
        logs.update({f"val_{key}": epoch for key in logs})

    hooks = HookLog([EarlyStopping("val_loss"), LambdaCallback(on_epoch_end=validate)])
    assert fit(hooks, epochs=5)["val_loss"] == [0, 1]


@pytest.mark.parametrize("through", ["logs", "read"])
@pytest.mark.parametrize("reader_first", [True, False])
def test_a_callback_that_asks_for_a_key_gets_this_epochs_value(through, reader_first):
    def read(epoch, logs):
        seen.append(logs["mine"] if through == "logs" else hooks.logbook.read("mine").value)

    seen, producer = [], at_epoch_end(lambda epoch: hooks.logbook.log("mine", epoch))
    hooks = HookLog([LambdaCallback(on_epoch_end=read), producer][:: 1 if reader_first else -1])
    fit(hooks, epochs=3)
    assert seen == [0, 1, 2]


def test_a_callback_is_tried_too_early_only_once_in_a_fit():
    def read(epoch, logs):
        calls.append("tried")
        calls.append(logs["score"])

    calls = []
    fit(HookLog([LambdaCallback(on_epoch_end=read), Score()]), epochs=3)
    assert calls == ["tried", "tried", 0, "tried", 1, "tried", 2]


def test_a_callback_that_can_do_without_a_key_keeps_its_place():
    seen = []
    fit(
        HookLog(
            [LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs.get("score"))), Score()]
        )
    )
    assert seen == [None, None]


def test_one_with_a_monitor_waits_once_that_key_has_been_logged():
    class Mine(Callback):
        monitor = "mine"

        def on_epoch_end(self, epoch, logs=None):
            seen.append(logs.get(self.monitor))

    seen = []
    hooks = HookLog([Mine(), at_epoch_end(lambda epoch: hooks.logbook.log("mine", epoch))])
    fit(hooks, epochs=3)
    assert seen == [None, 1, 2]


@pytest.mark.parametrize("name", ["epoch", "batch"])
def test_a_logged_name_does_not_replace_a_counter_in_a_checkpoints_name(name, tmp_path):
    save = ModelCheckpoint(tmp_path / "{epoch}-{batch}.keras", save_freq=4)
    log = LambdaCallback(on_train_batch_end=lambda *_, **__: hooks.logbook.log(name, 7))
    hooks = HookLog([log, save])
    fit(hooks, epochs=1)
    assert [path.name for path in tmp_path.iterdir()] == ["1-4.keras"]
