"""The ranks' handlers need not be the same."""

import json

import ignite.distributed as idist
import pytest
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, EarlyStopping

from hooklog.adapters.ignite import attach
from tests.adapters.ignite_kit import Board
from tests.adapters.test_ignite_resume import POINTS, SAMPLES, after, train


def first_mean(records):
    return next(it.values["loss_epoch"] for it in records if it.level == "epoch")


def check_the_first_ranks_file_resumes_all_and_a_group_keeps_to_itself(rank, folder):
    whole, _ = train(rank=rank)
    assert whole == [] if rank else first_mean(whole) == pytest.approx(14 / 3 + 200 / 3)
    for name, at in POINTS:
        saved = [train(Events[name](once=at), rank=rank)[1]]
        dist.broadcast_object_list(saved)
        assert train(saved=saved[0], rank=rank)[0] == after(whole, name, at), (name, at)

    stored = json.loads((SAMPLES / "ignite-0.2.0-two-ranks-5.json").read_bytes())
    assert train(saved=stored, rank=rank)[0] == after(whole, "ITERATION_COMPLETED", 5)

    on_one_rank = Events.ITERATION_COMPLETED(once=2) if rank == 0 else None
    assert train(on_one_rank, rank=rank)[0] == whole

    own = [dist.new_group([member]) for member in range(2)][rank]
    assert first_mean(train(rank=rank, group=own)[0]) == pytest.approx(14 / 3 + 100 * rank)


def read(rank, *, flushes=False, has_reader=False):
    """What a handler, and a monitor on one rank, get of a value that is logged before them."""

    def reader(engine):
        seen.append(engine.state.metrics["score"])
        return 0

    engine, seen = Engine(lambda *_: None), []
    book = attach(engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: book.log("score", rank))
    if flushes:
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: book.flush())
    if has_reader:
        engine.add_event_handler(Events.EPOCH_COMPLETED, reader)
    if rank == 0:
        engine.add_event_handler(Events.EPOCH_COMPLETED, EarlyStopping(9, reader, engine))
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: book.log("alone", rank))
    engine.run([0], max_epochs=2)
    return seen


def log_windows(rank):
    engine, logger = Engine(lambda engine, batch: book.log("n", batch + 10 * rank)), Board()
    book = attach(engine, window=2)
    if rank == 0:
        logger.watch(engine, Events.ITERATION_COMPLETED)
    engine.run(range(5))
    return logger.points.get("iteration/n", [])


def check_readers_get_the_value_of_all_ranks_or_an_error(rank, folder):
    idist.sync()  # or Ignite does so, with a collective, when one rank makes an EarlyStopping
    assert read(rank) == ([] if rank else [0.5] * 2)
    assert read(rank, flushes=True, has_reader=True) == [0.5] * (2 if rank else 4)
    assert log_windows(rank) == ([] if rank else [(2, 5.5), (4, 7.5), (5, 9)])
    with pytest.raises(KeyError, match=r"(?s)reduced over the ranks.*Call flush"):
        read(rank, has_reader=True)


def check_the_last_window_reaches_the_loggers_of_a_rank_that_logs_nothing(rank, folder):
    engine, logger = Engine(lambda engine, batch: rank and book.log("n", batch)), Board()
    book = attach(engine, window=2)
    logger.watch(engine, Events.ITERATION_COMPLETED)
    engine.run(range(3), max_epochs=2)
    assert logger.points == {"iteration/n": [(2, 0.5), (3, 2), (5, 0.5), (6, 2)]}


def save_on_the_first_rank(rank, way):
    """Return the steps of the second epoch at which this rank saves."""

    def step(engine, batch):
        book.log("n", batch + 10 * rank, on_epoch=True)

    engine, steps, event = Engine(step), [], Events.ITERATION_COMPLETED
    book = attach(engine)
    save = Checkpoint({"book": book}, lambda *_: steps.append(engine.state.iteration))
    if way == "decorator":
        engine.add_event_handler(event, idist.one_rank_only()(save))
    elif way == "filter":
        engine.add_event_handler(event(event_filter=lambda *_: rank == 0), save)
    elif way == "attached later" and rank == 0:
        engine.add_event_handler(
            Events.EPOCH_STARTED, lambda: engine.add_event_handler(event, save)
        )
    elif way == "removed later":
        handle = engine.add_event_handler(event, save)
        engine.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: rank and handle.remove())
    # As with DDP, no rank gets past a batch without the other.
    engine.add_event_handler(Events.ITERATION_STARTED, lambda: dist.barrier())
    assert engine.run(range(2), max_epochs=2).metrics == {"n_epoch": 5.5}
    return {step for step in steps if step > 2}


def check_a_checkpoint_that_one_rank_saves_waits_for_no_other(rank, folder):
    for way in ("decorator", "filter", "attached later", "removed later"):
        assert save_on_the_first_rank(rank, way) == (set() if rank else {3, 4}), way


def check_a_checkpoint_holds_all_ranks_values_though_the_handlers_change(rank, folder):
    def make():
        engine = Engine(lambda engine, batch: book.log("n", batch + 10 * rank, on_epoch=True))
        book = attach(engine)
        return engine, {"engine": engine, "book": book}

    (engine, parts), files, event = make(), [], Events.ITERATION_COMPLETED
    save = Checkpoint(parts, lambda file, *_: files.append(file))
    engine.add_event_handler(Events.STARTED, lambda: engine.add_event_handler(event(once=2), save))
    if rank == 0:
        handle = engine.add_event_handler(event, lambda: None)
        engine.add_event_handler(Events.EPOCH_STARTED, handle.remove)
    engine.run(range(3))
    dist.broadcast_object_list(files)
    engine, parts = make()
    Checkpoint.load_objects(parts, files[0])
    assert engine.run([2] * 3).metrics == {"n_epoch": 6}


def check_a_rank_without_handlers_ends_the_last_window_when_the_others_do(rank, folder):
    def step(engine, batch):
        book.log("n", batch + 10 * rank)
        if batch == 2:
            engine.terminate()

    engine, logger = Engine(step), Board()
    book = attach(engine, window=5)
    if rank == 0:
        logger.watch(engine, Events.ITERATION_COMPLETED)
    engine.add_event_handler(Events.TERMINATE, lambda: dist.barrier())
    engine.run(range(5))
    assert logger.points.get("iteration/n", []) == ([] if rank else [(3, 6)])


def check_an_evaluator_that_one_rank_runs_holds_up_no_checkpoint_also_after_a_resume(rank, folder):
    def run(saved=None):
        trainer = Engine(lambda engine, batch: book.log("n", batch + 10 * rank, on_epoch=True))
        book = attach(trainer)
        parts = {"trainer": trainer, "book": book}
        if rank == 0:
            evaluator = Engine(lambda engine, batch: val_book.log("score", batch))
            val_book = attach(evaluator, trainer=trainer, group=first_rank)
            events = Events.STARTED | Events.EPOCH_STARTED | Events.EPOCH_COMPLETED
            trainer.add_event_handler(events, lambda: scores.append(evaluator.run([1, 2]).metrics))
        save = Checkpoint(parts, lambda file, *_: files.append(file))
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=3), save)
        if saved is not None:
            Checkpoint.load_objects(parts, saved)
        return trainer.run([1, 1], max_epochs=3).metrics

    first_rank, files, scores = dist.new_group([0]), [], []
    assert run() == {"n_epoch": 6}
    dist.broadcast_object_list(files)
    assert run(files[0]) == {"n_epoch": 6}
    assert scores == ([] if rank else [{"score": 1.5}] * 12)
