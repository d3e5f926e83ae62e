"""A handler leaves its place only if it cannot work there."""

import math

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, EarlyStopping, ProgressBar, ReduceLROnPlateauScheduler

from hooklog.adapters.ignite import attach
from tests.adapters.test_ignite import Board

ENDS = pytest.mark.parametrize(
    "event", [Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED], ids=lambda event: event.value
)


def log_epoch(engine, book):
    book.log("score", engine.state.epoch)


@ENDS
def test_loggers_get_a_value_once_and_a_monitor_gets_it_in_time(event, tmp_path):
    engine = Engine(lambda *_: None)
    before, after = Board(tmp_path / "before"), Board(tmp_path / "after")
    book = attach(engine)
    before.watch(engine, event)
    stopper = EarlyStopping(1, lambda engine: -engine.state.metrics["score"], engine)
    engine.add_event_handler(event, stopper)
    engine.add_event_handler(event, log_epoch, book)
    after.watch(engine, event)
    assert engine.run([0], max_epochs=5).epoch == 2
    assert [*before.points().values()] == [*after.points().values()] == [[(1, 1), (2, 2)]]


@ENDS
@pytest.mark.parametrize("through", ["metrics", "read"])
@pytest.mark.parametrize("reader_first", [True, False])
def test_a_handler_that_asks_for_a_key_gets_this_events_value(event, through, reader_first):
    def reader(engine, book):
        value = engine.state.metrics["score"] if through == "metrics" else book.read("score").value
        seen.append(math.log(value, 2))

    seen, engine = [], Engine(lambda *_: None)
    book = attach(engine)
    for handler in [reader, log_epoch][:: 1 if reader_first else -1]:
        engine.add_event_handler(event, handler, book)
    engine.run([0], max_epochs=2)
    assert seen == [0, 1]


def test_it_is_tried_too_early_only_once_and_runs_as_soon_as_its_key_is_there():
    def reader(engine):
        calls.append("reader")
        calls.append(engine.state.metrics["score"])

    calls, engine = [], Engine(lambda *_: None)
    engine.add_event_handler(Events.EPOCH_COMPLETED, reader)
    engine.add_event_handler(Events.EPOCH_COMPLETED, log_epoch, attach(engine))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: calls.append("last"))
    engine.run([0], max_epochs=2)
    assert calls == ["reader", "reader", 1, "last", "reader", 2, "last"]


def test_a_key_that_never_comes_is_the_handlers_own_error():
    def reader(engine):
        calls.append("reader")
        return engine.state.metrics["scroe"]

    calls, records, engine = [], [], Engine(lambda *_: None)
    engine.add_event_handler(Events.EPOCH_COMPLETED, reader)
    book = attach(engine, sinks=[records.append])
    engine.add_event_handler(Events.EPOCH_COMPLETED, log_epoch, book)
    with pytest.raises(KeyError, match="scroe"):
        engine.run([0])
    assert (calls, [record.values for record in records]) == (["reader"], [{"score": 1}])


@pytest.mark.parametrize(("logged_before", "calls"), [(False, ["caught"]), (True, [2, "later"])])
def test_an_error_that_a_handler_catches_waits_only_for_a_key_that_has_been_logged(
    logged_before, calls
):
    seen, engine = [], Engine(lambda *_: None)
    book, second = attach(engine), Events.EPOCH_COMPLETED(once=2)
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda error: seen.append("caught"))
    engine.add_event_handler(second, lambda: seen.append(engine.state.metrics["score"]))
    engine.add_event_handler(Events.EPOCH_COMPLETED if logged_before else second, log_epoch, book)
    engine.add_event_handler(second, lambda: seen.append("later"))
    engine.run([0], max_epochs=2)
    assert seen == calls


def test_a_plateau_scheduler_waits_for_its_metric():
    engine, sgd = Engine(lambda *_: None), torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1)
    plateau = ReduceLROnPlateauScheduler(sgd, "score", patience=0, factor=0.5)
    engine.add_event_handler(Events.EPOCH_COMPLETED, plateau)
    engine.add_event_handler(Events.EPOCH_COMPLETED, log_epoch, attach(engine))
    engine.run([0], max_epochs=3)
    assert sgd.param_groups[0]["lr"] == 0.25


def test_a_checkpoint_that_needs_no_value_keeps_its_place(tmp_path):
    net, engine = torch.nn.Linear(1, 1), Engine(lambda *_: None)
    book, saved = attach(engine), net.weight.item()
    engine.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint({"net": net}, tmp_path))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: torch.nn.init.zeros_(net.weight))
    engine.add_event_handler(Events.EPOCH_COMPLETED, log_epoch, book)
    engine.run([0])
    assert [torch.load(path)["weight"].item() for path in tmp_path.iterdir()] == [saved]


def test_only_a_lambda_that_logs_a_constant_runs_before_its_turn():
    seen, engine, other = [], Engine(lambda *_: None), []
    book = attach(engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda e: seen.append(dict(e.state.metrics)))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: book.log("length", len(other)))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: book.log("constant", 1))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: log_epoch(engine, book))
    names = {"book": book, "log": lambda book: book.log("helped", 1)}
    engine.add_event_handler(Events.EPOCH_COMPLETED, eval("lambda: log(book)", names))
    assert engine.run([0]).metrics == {"length": 0, "constant": 1, "score": 1, "helped": 1}
    assert seen == [{"constant": 1}]


@pytest.mark.filterwarnings("error")
def test_a_logger_does_not_warn_of_a_name_that_comes_later_in_the_event(tmp_path):
    engine, board = Engine(lambda *_: None), Board(tmp_path)
    board.watch(engine, Events.EPOCH_COMPLETED, metric_names=["score"])
    engine.add_event_handler(Events.EPOCH_COMPLETED, log_epoch, attach(engine))
    engine.run([0])
    board.watch(engine, Events.COMPLETED, metric_names=["scroe"])
    with pytest.warns(UserWarning, match="'scroe' is missing"):
        engine.run([0])
    assert board.points() == {"epoch/score": [(1, 1), (1, 1)]}


def test_a_filtered_logger_gains_values_only_where_it_runs(tmp_path):
    engine, board = Engine(lambda *_: None), Board(tmp_path)
    board.watch(engine, Events.ITERATION_COMPLETED(every=2))
    engine.add_event_handler(Events.ITERATION_COMPLETED, log_epoch, attach(engine))
    engine.run(range(5))
    assert board.points() == {"iteration/score": [(2, 1), (4, 1)]}


def test_what_a_loggers_transform_logs_stands_at_its_own_step(tmp_path):
    def transform(output):
        book.log("n", engine.state.iteration)
        return {}

    engine, board = Engine(lambda *_: None), Board(tmp_path)
    book = attach(engine)
    board.watch(engine, Events.ITERATION_COMPLETED, output_transform=transform)
    engine.run(range(2))
    assert board.points() == {"iteration/n": [(1, 1), (2, 2)]}


def test_a_progress_bar_shows_a_value_that_is_logged_after_it(capsys):
    engine = Engine(lambda *_: None)
    ProgressBar(persist=True).attach(engine, "all")
    engine.add_event_handler(Events.ITERATION_COMPLETED, log_epoch, attach(engine))
    engine.run(range(2))
    assert "[2/2]" in (last := capsys.readouterr().err.split("\r")[-1])
    assert "score=1" in last


@pytest.mark.parametrize("other", [Events.STARTED, Events.COMPLETED], ids=lambda it: it.value)
def test_one_handler_may_log_at_epochs_and_at_an_end_of_the_run(other):
    records, engine = [], Engine(lambda *_: None)
    book = attach(engine, sinks=[records.append])
    engine.add_event_handler(Events.EPOCH_COMPLETED(every=2) | other, log_epoch, book)
    engine.run([0], max_epochs=3)
    assert [record.values["score"] for record in records] == (
        [0, 2] if other is Events.STARTED else [2, 3]
    )
