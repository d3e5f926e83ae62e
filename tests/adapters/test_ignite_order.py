"""Handlers move as far as a value needs, and no further."""

import subprocess
import sys

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, EarlyStopping

from hooklog.adapters.ignite import attach
from tests.adapters.indirect import unseen, way  # noqa: F401 (a fixture)
from tests.adapters.test_ignite import Board


def stopper(engine):
    return EarlyStopping(1, lambda engine: -engine.state.metrics["score"], engine)


def test_a_value_logged_indirectly_reaches_the_loggers_and_monitors_before_it(way, tmp_path):  # noqa: F811
    engine, board = Engine(lambda *_: None), Board(tmp_path / "board")
    log = way(attach(engine))
    board.watch(engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED, stopper(engine))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: log(engine.state.epoch))
    assert engine.run([0], max_epochs=5).epoch == 2
    assert board.points() == {"epoch/score": [(1, 1), (2, 2)]}


@pytest.mark.parametrize("event", [Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED], ids=str)
def test_a_call_that_no_source_shows_reaches_each_logger_once_and_later_monitors(event, tmp_path):
    engine = Engine(lambda *_: None)
    before, after = Board(tmp_path / "before"), Board(tmp_path / "after")
    log = unseen(attach(engine))
    before.watch(engine, event)
    engine.add_event_handler(event, lambda: log(engine.state.epoch))
    engine.add_event_handler(event, stopper(engine))
    after.watch(engine, event)
    assert engine.run([0], max_epochs=5).epoch == 2
    assert [*before.points().values()] == [*after.points().values()] == [[(1, 1), (2, 2)]]


def test_a_checkpoint_that_needs_no_value_keeps_its_place(tmp_path):
    net, engine = torch.nn.Linear(1, 1), Engine(lambda *_: None)
    book, saved = attach(engine), net.weight.item()
    engine.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint({"net": net}, tmp_path))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: torch.nn.init.zeros_(net.weight))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: book.log("score", 1))
    engine.run([0])
    assert [torch.load(path)["weight"].item() for path in tmp_path.iterdir()] == [saved]


def test_running_something_that_is_no_engine_does_not_overtake_the_best_checkpoint(tmp_path):
    def upload():
        subprocess.run([sys.executable, "-S", "-c", ""], check=True)
        found.extend(tmp_path.iterdir())

    found, engine = [], Engine(lambda *_: book.log("score", 1, on_step=False, on_epoch=True))
    book = attach(engine)
    best = Checkpoint({"net": torch.nn.Linear(1, 1)}, tmp_path, score_name="score")
    engine.add_event_handler(Events.EPOCH_COMPLETED, best)
    engine.add_event_handler(Events.EPOCH_COMPLETED, upload)
    engine.run([0])
    assert len(found) == 1


def test_a_checkpoint_stays_behind_a_reader_whose_decision_it_saves(tmp_path):
    def decide():
        sgd.param_groups[0]["lr"] = engine.state.metrics["score"]

    sgd, engine = torch.optim.SGD(torch.nn.Linear(1, 1).parameters()), Engine(lambda *_: None)
    book = attach(engine)
    for handler in (decide, Checkpoint({"sgd": sgd}, tmp_path), lambda: book.log("score", 7)):
        engine.add_event_handler(Events.EPOCH_COMPLETED, handler)
    engine.run([0])
    assert [torch.load(path)["param_groups"][0]["lr"] for path in tmp_path.iterdir()] == [7]
