"""TensorBoard's files, and the loggers that `TrackerSink` serves."""

import csv
import os
import resource
from collections import defaultdict

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from hooklog import HookLogWarning, InvalidLogError, Logbook, Record
from hooklog.sinks import TensorBoardSink, TrackerSink
from tests.sinks.loops import SERIES, TWO_COUNTERS, logbook, reinforce, train


def read_events(folder):
    """The series in `folder`, on which both of TensorBoard's Python readers have to agree."""
    old = event_accumulator.EventAccumulator(str(folder)).Reload()
    new = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    series = {tag: [(e.step, e.value) for e in old.Scalars(tag)] for tag in old.Tags()["scalars"]}
    assert series == {
        tag: [(event.step, event.tensor_proto.float_val[0]) for event in new.Tensors(tag)]
        for tag in new.Tags()["tensors"]
    }
    return series


def steps(book, values):
    for value in values:
        book.log("x", value, on_epoch=True, hook="training_step")
        book.end_step()


def test_tensorboard(tmp_path):
    sink = TensorBoardSink(tmp_path / "new")
    assert not (tmp_path / "new").exists()
    train(sink)
    assert read_events(tmp_path / "new") == SERIES


def test_tensorboard_keeps_two_counters_apart(tmp_path):
    reinforce(TensorBoardSink(tmp_path))
    assert read_events(tmp_path) == TWO_COUNTERS


@pytest.mark.parametrize("same_sink", [False, True], ids=["resume", "rollback"])
@pytest.mark.parametrize("done", [1, 3], ids=["mid-epoch", "last step"])
def test_tensorboard_shows_no_step_twice(tmp_path, done, same_sink):
    sink = TensorBoardSink(tmp_path)
    with logbook(sink) as book:
        with book.epoch("train"):
            steps(book, [1, 2, 3][:done])
            state = book.state_dict()
            steps(book, [9, 9, 9][done:])
        with book.epoch("train"):
            steps(book, [9, 9, 9])
    with logbook(sink if same_sink else TensorBoardSink(tmp_path)) as book:
        book.load_state_dict(state)
        for values in ([1, 2, 3][done:], [4, 5, 6]):
            with book.epoch("train"):
                steps(book, values)
    assert read_events(tmp_path) == {
        "x_step": list(enumerate([1, 2, 3, 4, 5, 6])),
        "x_epoch": [(2, 2), (5, 5)],
    }


@pytest.mark.parametrize("same_sink", [False, True])
@pytest.mark.parametrize(("loop", "series"), [(train, SERIES), (reinforce, TWO_COUNTERS)])
def test_tensorboard_shows_a_new_run_beside_the_old(tmp_path, loop, series, same_sink):
    sink = TensorBoardSink(tmp_path)
    for _ in range(3):
        loop(sink if same_sink else TensorBoardSink(tmp_path))
    for folder in (".", "rerun-1", "rerun-2"):
        assert read_events(tmp_path / folder) == series


def test_tensorboard_spares_the_old_run_also_if_the_new_one_has_a_larger_window(tmp_path):
    for window in (2, 4):
        with Logbook(sinks=[TensorBoardSink(tmp_path)], window=window) as book:
            for _ in book.steps(range(4), timing=False):
                book.log("x", window)
    assert read_events(tmp_path) == {"x": [(1, 2), (3, 2)]}
    assert read_events(tmp_path / "rerun-1") == {"x": [(3, 4)]}


@pytest.mark.parametrize("window", [None, 2])
def test_tensorboard_replaces_points_only_for_a_logbook_that_has_loaded_a_state(tmp_path, window):
    def attempt(value, tokens, state=None):
        with Logbook(sinks=[TensorBoardSink(tmp_path)], window=window) as book:
            book.summary("size", value)
            if state:
                book.load_state_dict(state)
            for count in tokens:
                book.log("x", value)
                book.end_step(count)
                states[count] = book.state_dict()

    states = {}
    attempt(1, [10, 20, 30, 40, 50, 60])
    attempt(2, [25, 50, 75, 100])
    attempt(3, [75, 100], states[50])
    attempt(4, [125, 150])  # it hides nothing
    old = [(10, 1), (20, 1), (30, 1), (40, 1), (50, 1), (60, 1)]
    new = [(25, 2), (50, 2), (75, 3), (100, 3), (125, 4), (150, 4)]
    shown = slice(1, None, 2) if window else slice(None)
    assert read_events(tmp_path) == {"size": [(0, 1)], "x": old[shown]}
    assert read_events(tmp_path / "rerun-1") == {"size": [(0, 4)], "x": new[shown]}


@pytest.mark.parametrize("saved_value", [0.1, 0.7], ids=["the older run", "neither run"])
def test_tensorboard_spares_a_later_run_when_another_is_resumed(tmp_path, saved_value):
    def run(sinks, value, count, state=None):
        with Logbook(sinks=sinks) as book:
            if state:
                book.load_state_dict(state)
            for _ in book.steps(range(count), timing=False):
                book.log("x", value)
            return book.state_dict()

    run([TensorBoardSink(tmp_path)], 0.1, 3)
    run([TensorBoardSink(tmp_path)], 2, 3)
    run([TensorBoardSink(tmp_path)], 3, 2, state=run([], saved_value, 1))
    assert read_events(tmp_path / "rerun-1") == {"x": [(0, 2), (1, 2), (2, 2)]}
    folder = tmp_path if saved_value == 0.1 else tmp_path / "rerun-2"
    assert read_events(folder)["x"][-2:] == [(1, 3), (2, 3)]


@pytest.mark.parametrize("same_logbook", [False, True])
def test_tensorboard_does_not_take_a_retry_of_a_new_run_for_a_resume(tmp_path, same_logbook):
    """As under Transformers' auto_find_batch_size, which loads the state that a try began with."""

    def run(book, value):
        for step in (1, 2, 3):
            book.log("x", value)
            book.end_step(step)

    book = Logbook(sinks=[TensorBoardSink(tmp_path)])
    run(book, 1)
    if not same_logbook:
        book = Logbook(sinks=[TensorBoardSink(tmp_path)])
    book.summary("size", 1)
    book.load_state_dict(book.state_dict(), discard=True)
    run(book, 2)
    assert read_events(tmp_path)["x"] == [(1, 1), (2, 1), (3, 1)]
    assert read_events(tmp_path / "rerun-1") == {"x": [(1, 2), (2, 2), (3, 2)]}


@pytest.mark.parametrize("damage", [b"\x09", b"\xff" * 40, b"\x05" + bytes(11) + b"\xff" * 9])
def test_tensorboard_looks_past_a_damaged_file(tmp_path, damage):
    (tmp_path / "events.out.tfevents.0").write_bytes(damage)
    train(TensorBoardSink(tmp_path))
    train(TensorBoardSink(tmp_path))
    assert read_events(tmp_path / "rerun-1") == SERIES


def test_tensorboard_keeps_the_series_of_an_earlier_script(tmp_path):
    train(TensorBoardSink(tmp_path))
    TensorBoardSink(tmp_path)(Record("epoch", "test", 0, 0, 0, {"score": 12}))
    assert read_events(tmp_path) == {**SERIES, "test/score": [(0, 12)]}


def test_tensorboard_does_not_take_a_slip_for_a_rollback(tmp_path):
    sink = TensorBoardSink(tmp_path)
    with pytest.warns(HookLogWarning, match="went back from 1 to 0"):
        for count, step in enumerate([0, 1, 0]):
            sink(Record("step", "train", step, count, 0, {"x": count}))
    assert read_events(tmp_path) == {"x": [(0, 0), (1, 1), (1, 2)]}


@pytest.mark.parametrize("failing", [0, 2])
def test_tensorboard_stays_readable_after_a_failed_write(tmp_path, failing):
    sink, limits = TensorBoardSink(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in range(4):
        record = Record("step", "train", step, step, 0, {"x": step})
        if step != failing:
            sink(record)
            continue
        size = sum(path.stat().st_size for path in tmp_path.iterdir())
        with pytest.raises(OSError, match="too large"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 20, limits[1]))
            try:
                sink(record)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_events(tmp_path) == {"x": [(step, step) for step in range(4) if step != failing]}


def test_tensorboard_with_odd_keys_steps_and_values(tmp_path):
    sink = TensorBoardSink(tmp_path)
    with pytest.raises(InvalidLogError, match="steps below"):
        sink(Record("step", "train", 2**63, 0, 0, {"x": 1}))
    sink(Record("step", "train", 1, 1, 0, {os.fsdecode(b"\xff"): 2**24 + 1, "huge": 1e300}))
    assert read_events(tmp_path) == {r"\udcff": [(1, 2**24)], "huge": [(1, float("inf"))]}


@pytest.mark.parametrize(
    "log_dir", [None, 3, "s3://bucket/logs", "a\0b", __file__, f"{__file__}/a"]
)
def test_tensorboard_needs_a_local_folder(log_dir):
    with pytest.raises(InvalidLogError, match="`log_dir` must be a local folder"):
        TensorBoardSink(log_dir)


def test_a_lightning_logger(tmp_path):
    from lightning.fabric.loggers import CSVLogger

    logger = CSVLogger(tmp_path)
    train(TrackerSink(logger.log_metrics))
    logger.save()
    series = defaultdict(list)
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        for row in csv.DictReader(file):
            step = int(row.pop("step"))
            for key in filter(row.get, row):
                series[key].append((step, float(row[key])))
    assert series == SERIES


def test_an_accelerate_tracker(tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("run")
    train(TrackerSink(accelerator.log))
    accelerator.end_training()
    assert read_events(tmp_path / "run") == SERIES
