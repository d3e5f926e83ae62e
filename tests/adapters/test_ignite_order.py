"""Handlers run once and in their order. Only Ignite's own loggers and monitors move."""

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import (
    Checkpoint,
    EarlyStopping,
    ProgressBar,
    ReduceLROnPlateauScheduler,
    TensorboardLogger,
)
from ignite.metrics import Average

from hooklog.adapters.ignite import attach
from tests.adapters.ignite_kit import Board

ENDS = pytest.mark.parametrize(
    "event", [Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED], ids=lambda event: event.value
)


def log_epoch(engine, book):
    book.log("score", engine.state.epoch)


@ENDS
def test_loggers_get_a_value_once_and_a_monitor_gets_it_in_time(event):
    engine = Engine(lambda *_: None)
    before, after = Board(), Board()
    book = attach(engine)
    before.watch(engine, event)
    stopper = EarlyStopping(1, lambda engine: -engine.state.metrics["score"], engine)
    engine.add_event_handler(event, stopper)
    engine.add_event_handler(event, log_epoch, book)
    after.watch(engine, event)
    assert engine.run([0], max_epochs=5).epoch == 2
    assert [*before.points.values()] == [*after.points.values()] == [[(1, 1), (2, 2)]]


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


@pytest.mark.filterwarnings("error")
def test_a_logger_does_not_warn_of_a_name_that_comes_later_in_the_event():
    engine, board = Engine(lambda *_: None), Board()
    board.watch(engine, Events.EPOCH_COMPLETED, metric_names=["score"])
    engine.add_event_handler(Events.EPOCH_COMPLETED, log_epoch, attach(engine))
    engine.run([0])
    board.watch(engine, Events.COMPLETED, metric_names=["scroe"])
    with pytest.warns(UserWarning, match="'scroe' is missing"):
        engine.run([0])
    assert board.points == {"epoch/score": [(1, 1), (1, 1)]}


def test_a_filtered_logger_gains_values_only_where_it_runs():
    engine, board = Engine(lambda *_: None), Board()
    board.watch(engine, Events.ITERATION_COMPLETED(every=2))
    engine.add_event_handler(Events.ITERATION_COMPLETED, log_epoch, attach(engine))
    engine.run(range(5))
    assert board.points == {"iteration/score": [(2, 1), (4, 1)]}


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


def asking(through, calls):
    def reader(engine, book):
        calls.append("reader")
        metrics = engine.state.metrics
        calls.append(metrics["score"] if through == "metrics" else book.read("score").value)

    return reader


@ENDS
@pytest.mark.parametrize("through", ["metrics", "read"])
def test_a_handler_sees_what_those_before_it_have_logged(event, through):
    calls, engine = [], Engine(lambda *_: None)
    book = attach(engine)
    engine.add_event_handler(event, log_epoch, book)
    engine.add_event_handler(event, asking(through, calls), book)
    engine.run([0], max_epochs=2)
    assert calls == ["reader", 1, "reader", 2]


@ENDS
@pytest.mark.parametrize("through", ["metrics", "read"])
def test_one_that_asks_too_early_runs_once_and_its_error_says_what_to_move(event, through):
    calls, engine = [], Engine(lambda *_: None)
    book = attach(engine)
    engine.add_event_handler(event, asking(through, calls), book)
    engine.add_event_handler(event, lambda: calls.append("later"))
    engine.add_event_handler(event, log_epoch, book)
    with pytest.raises(KeyError, match=r"(?s)`score` is not in .* move `asking.*reader` after"):
        engine.run([0])
    assert calls == ["reader"]


def test_a_score_function_runs_once_an_event_and_its_monitor_after_the_other_handlers():
    def score(engine):
        calls.append("score")
        return engine.state.metrics["score"]

    calls, engine = [], Engine(lambda *_: None)
    save = Checkpoint({"engine": engine}, lambda *_: calls.append("saved"), score_function=score)
    engine.add_event_handler(Events.EPOCH_COMPLETED, save)
    engine.add_event_handler(Events.EPOCH_COMPLETED, log_epoch, attach(engine))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: calls.append("last"))
    assert type(engine.run([0], max_epochs=2).metrics) is dict
    assert calls == ["score", "last", "saved", "last", "score", "saved"]
    assert save.score_function is score


def test_a_monitor_whose_key_is_there_keeps_its_place(tmp_path):
    net, engine = torch.nn.Linear(1, 1), Engine(lambda *_: None)
    saved = net.weight.item()
    best = Checkpoint({"net": net}, tmp_path, score_name="score")
    engine.add_event_handler(Events.EPOCH_COMPLETED, log_epoch, attach(engine))
    engine.add_event_handler(Events.EPOCH_COMPLETED, best)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: torch.nn.init.zeros_(net.weight))
    engine.run([0])
    assert torch.load(best.last_checkpoint)["weight"].item() == saved


def test_monitors_never_take_the_last_epochs_value_of_a_metric_that_is_attached_after_them():
    engine = Engine(lambda engine, batch: float(engine.state.epoch))
    attach(engine)
    sgd = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1)
    plateau = ReduceLROnPlateauScheduler(sgd, "mean", mode="max")
    stopper = EarlyStopping(9, lambda engine: engine.state.metrics["mean"], engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED, plateau)
    engine.add_event_handler(Events.EPOCH_COMPLETED, stopper)
    Average().attach(engine, "mean")
    engine.run([0], max_epochs=3)
    assert (plateau.scheduler.best, stopper.best_score) == (3, 3)


def test_a_monitors_key_that_never_comes_is_its_own_error_and_no_value_is_lost():
    records, engine = [], Engine(lambda *_: None)
    stopper = EarlyStopping(1, lambda engine: engine.state.metrics["scroe"], engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED, stopper)
    book = attach(engine, sinks=[records.append])
    engine.add_event_handler(Events.EPOCH_COMPLETED, log_epoch, book)
    with pytest.raises(KeyError, match=r"^'scroe'$"):
        engine.run([0])
    assert [record.values for record in records] == [{"score": 1}]


def test_a_logger_is_called_once_an_event_and_closed_after_it_has_written(tmp_path):
    class Closing(TensorboardLogger):
        def close(self):
            calls.append("closed")

    calls, engine, logger = [], Engine(lambda *_: None), Closing(tmp_path)
    logger.attach_output_handler(
        engine, Events.COMPLETED, "tag", "all", lambda _: calls.append("written") or {}
    )
    engine.add_event_handler(Events.COMPLETED, logger.close)
    engine.add_event_handler(Events.COMPLETED, log_epoch, attach(engine))
    engine.run([0])
    assert calls == ["written", "closed"]


def test_what_a_loggers_transform_logs_stands_at_its_own_step():
    def transform(output):
        book.log("n", engine.state.iteration)
        return {}

    records, engine = [], Engine(lambda *_: None)
    book = attach(engine, sinks=[records.append])
    Board().watch(engine, Events.ITERATION_COMPLETED, output_transform=transform)
    engine.run(range(2))
    assert [(record.step, record.values["n"]) for record in records] == [(1, 1), (2, 2)]


def test_a_key_error_that_no_later_handler_can_explain_is_left_as_it_is():
    engine = Engine(lambda *_: None)
    attach(engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: {}["other"])
    with pytest.raises(KeyError, match=r"^'other'$"):
        engine.run([0])


def test_windows_begin_anew_with_the_epoch_after_one_that_was_cut_short():
    def step(engine, batch):
        book.log("n", engine.state.iteration)
        if engine.state.iteration == 1:
            engine.terminate_epoch()

    engine, board = Engine(step), Board()
    book = attach(engine, window=2)
    board.watch(engine, Events.ITERATION_COMPLETED)
    engine.run(range(4), max_epochs=2)
    assert board.points == {"iteration/n": [(1, 1), (3, 2.5), (5, 4.5)]}


@ENDS
@pytest.mark.parametrize("part", ["sgd", "stopper"])
def test_a_checkpoint_saves_the_work_of_a_waiting_monitor_that_stands_before_it(event, part):
    def save(file, *_):
        state = file[part]
        saved.append(state["param_groups"][0]["lr"] if part == "sgd" else state["best_score"])

    saved, engine = [], Engine(lambda *_: None)
    book, sgd = attach(engine), torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1)
    plateau = ReduceLROnPlateauScheduler(sgd, "score", patience=0, factor=0.5)
    stopper = EarlyStopping(9, lambda engine: engine.state.metrics["score"], engine)
    engine.add_event_handler(event, plateau if part == "sgd" else stopper)
    engine.add_event_handler(event, log_epoch, book)
    parts = {"book": book, part: sgd if part == "sgd" else stopper}
    engine.add_event_handler(event, Checkpoint(parts, save))
    engine.run([0], max_epochs=3)
    assert saved == ([1, 0.5, 0.25] if part == "sgd" else [1, 2, 3])


def test_a_score_function_with_a_fallback_cannot_swallow_the_error_of_another_handler():
    def score(engine):
        try:
            return engine.state.metrics["score"]
        except KeyError:
            return 0

    engine = Engine(lambda *_: None)
    attach(engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED, stopper := EarlyStopping(1, score, engine))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: {}["other"])
    with pytest.raises(KeyError, match="other"):
        engine.run([0])
    assert stopper.best_score is None


def test_a_handler_that_fires_an_epochs_end_skips_no_logger_of_its_own_event():
    engine, board = Engine(lambda *_: None), Board()
    board.watch(engine, Events.COMPLETED)
    engine.add_event_handler(Events.COMPLETED, lambda: engine.fire_event(Events.EPOCH_COMPLETED))
    engine.add_event_handler(Events.COMPLETED, log_epoch, attach(engine))
    with pytest.warns(match="entered twice"):
        engine.run([0])
    assert board.points == {"completed/score": [(1, 1)]}


@pytest.mark.parametrize("is_first", [True, False])
def test_a_monitor_sees_the_window_so_far_wherever_it_is_and_loggers_see_whole_ones(is_first):
    def score(engine):
        scores.append(engine.state.metrics["n"])
        return scores[-1]

    scores, engine, board = [], Engine(lambda *_: None), Board()
    book = attach(engine, window=2)
    board.watch(engine, Events.ITERATION_COMPLETED)
    handlers = [EarlyStopping(9, score, engine), lambda: book.log("n", engine.state.iteration)]
    for handler in handlers if is_first else reversed(handlers):
        engine.add_event_handler(Events.ITERATION_COMPLETED, handler)
    engine.run(range(5))
    assert scores == [1, 1.5, 3, 3.5, 5]
    assert board.points == {"iteration/n": [(2, 1.5), (4, 3.5), (5, 5)]}
