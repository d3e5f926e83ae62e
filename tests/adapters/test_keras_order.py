"""Callbacks move as far as a value needs, and no further."""

import pytest
from keras.callbacks import (
    CSVLogger,
    EarlyStopping,
    LambdaCallback,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
)

from hooklog import HookLogWarning
from hooklog.adapters.keras import HookLog
from tests.adapters.indirect import load, unseen, way  # noqa: F401 (a fixture)
from tests.adapters.keras_kit import Batches, Score, column, fit


def at_epoch_end(action):
    return LambdaCallback(on_epoch_end=lambda epoch, logs: action(epoch))


def test_a_value_logged_indirectly_reaches_the_loggers_and_monitors_before_it(way, tmp_path):  # noqa: F811
    hooks = HookLog([CSVLogger(tmp_path / "log.csv"), EarlyStopping("score", mode="min")])
    assert fit([hooks, at_epoch_end(way(hooks.logbook))], epochs=5)["score"] == [0, 1]
    assert column(tmp_path / "log.csv", "score") == ["0.0", "1.0"]


def test_a_step_value_logged_indirectly_reaches_the_logger_before_it(way):  # noqa: F811
    hooks = HookLog([batches := Batches()])
    log = way(hooks.logbook)
    fit([hooks, LambdaCallback(on_train_batch_end=lambda batch, logs: log(batch))], epochs=1)
    assert [row["score"] for row in batches.rows] == [0, 1, 2, 3]


def test_after_a_call_that_no_source_shows_only_earlier_loggers_miss_it_and_only_once(tmp_path):
    hooks = HookLog([CSVLogger(tmp_path / "log.csv"), EarlyStopping("score", mode="min")])
    vague = LambdaCallback(on_epoch_end=lambda _, logs: logs.update({}))
    with pytest.warns(HookLogWarning, match="`score` was logged in `on_epoch_end`"):
        history = fit([hooks, vague, at_epoch_end(unseen(hooks.logbook))], epochs=5)
    assert history["score"] == [0, 1]
    assert column(tmp_path / "log.csv", "score") == ["NA", "1.0"]


@pytest.mark.filterwarnings("error::hooklog.HookLogWarning")
def test_such_a_call_is_in_time_where_it_is_listed_before_the_loggers(tmp_path):
    hooks = HookLog()
    fit([hooks, at_epoch_end(unseen(hooks.logbook)), CSVLogger(tmp_path / "log.csv")])
    assert column(tmp_path / "log.csv", "score") == ["0.0", "1.0"]


@pytest.mark.parametrize(
    "later",
    [Score, lambda: LearningRateScheduler(lambda _: 0.1), lambda: ReduceLROnPlateau("loss")],
)
def test_a_checkpoint_that_needs_nothing_from_a_producer_keeps_its_place(later, tmp_path):
    def upload(epoch):
        found.append((tmp_path / f"{epoch + 1}.keras").exists())

    found = []
    shows = LambdaCallback(on_epoch_end=lambda _, logs: print(logs))
    fit(
        HookLog([shows, ModelCheckpoint(tmp_path / "{epoch}.keras"), at_epoch_end(upload), later()])
    )
    assert found == [True, True]


def test_a_checkpoint_waits_for_a_key_in_its_file_name(tmp_path):
    fit(HookLog([ModelCheckpoint(tmp_path / "{score:.0f}.keras"), Score()]))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.keras", "1.keras"]


def test_a_callback_typed_at_a_prompt_stays_behind_the_logger_whose_file_it_reads(tmp_path):
    names = {"seen": [], "path": tmp_path / "log.csv"}
    plot = eval("lambda epoch, logs: seen.append(path.read_text().count('\\n'))", names)
    fit(HookLog([CSVLogger(names["path"]), LambdaCallback(on_epoch_end=plot)]))
    assert names["seen"] == [2, 3]


def test_an_installed_package_that_is_given_logs_may_read_them_and_write_to_them(tmp_path):
    source = "def double(logs):\n    logs['double'] = 2 * logs['score']\n"
    package = load(tmp_path / "site-packages" / "doubling.py", source)
    doubles = LambdaCallback(on_epoch_end=lambda _, logs: package.double(logs))
    fit(HookLog([CSVLogger(tmp_path / "log.csv"), doubles, Score()]))
    assert column(tmp_path / "log.csv", "double") == ["0.0", "2.0"]


def test_a_monitor_waits_for_a_validation_that_a_callback_makes_itself():
    def validate(epoch, logs):
        logs.update({f"val_{key}": epoch for key in logs})

    hooks = HookLog([EarlyStopping("val_loss"), LambdaCallback(on_epoch_end=validate)])
    assert fit(hooks, epochs=5)["val_loss"] == [0, 1]
