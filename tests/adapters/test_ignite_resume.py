"""A checkpoint at any point resumes to the records of the uninterrupted run."""

import io
import json
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, EarlyStopping, FastaiLRFinder

from hooklog import HookLogWarning
from hooklog.adapters.ignite import attach

SAMPLES = Path(__file__).with_name("samples")
BATCHES, EPOCHS = 3, 3
POINTS = [
    *(("ITERATION_COMPLETED", at) for at in range(1, BATCHES * EPOCHS)),
    *(("EPOCH_COMPLETED", at) for at in range(1, EPOCHS)),
    *(("EPOCH_STARTED", at) for at in range(1, EPOCHS + 1)),
]


def train(
    event=None, *, first=False, waits=False, saved=None, load_when_started=False, rank=0, **options
):
    """Return the records, and the checkpoint that `event` saved."""
    records, files = [], []

    def step(engine, batch):
        book.log("loss", engine.state.iteration**2 + 100 * rank, on_epoch=True, weight=1 + rank)

    def save(checkpoint, name, metadata):
        torch.save(checkpoint, file := io.BytesIO())
        files.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    engine = Engine(step)
    book = attach(engine, sinks=[records.append], **options)
    parts = {"engine": engine, "book": book}
    handlers = [
        (Events.STARTED, lambda: book.log("runs", 1, reduce="sum")),
        (Events.EPOCH_STARTED, lambda: book.log("starts", 1, reduce="sum")),
        (Events.ITERATION_COMPLETED, lambda e: book.log("late", e.state.iteration, on_epoch=True)),
    ]
    if waits:
        parts["stopper"] = EarlyStopping(9, lambda e: e.state.metrics["late_step"], engine)
        handlers.insert(0, (Events.ITERATION_COMPLETED, parts["stopper"]))
    if event is not None:
        handlers.insert(0 if first else len(handlers), (event, Checkpoint(parts, save)))
    if load_when_started:
        engine.add_event_handler(Events.STARTED, lambda: Checkpoint.load_objects(parts, saved))
    elif saved is not None:
        Checkpoint.load_objects(parts, saved)
    for handler in handlers:
        engine.add_event_handler(*handler)
    engine.run(range(BATCHES), max_epochs=EPOCHS)
    return records, files[-1] if files else None


def after(records, name, at):
    """The records that were still to come when the event had fired."""
    at -= name == "EPOCH_STARTED"
    step, levels = (at, ["epoch"]) if name == "ITERATION_COMPLETED" else (at * BATCHES, [])
    return [it for it in records if it.step > step or (it.step == step and it.level in levels)]


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize(("name", "at"), POINTS)
def test_any_checkpoint_resumes_to_the_same_records(name, at, window):
    whole, _ = train(window=window)
    for first in [False] if name == "ITERATION_COMPLETED" else [False, True]:
        records, saved = train(Events[name](once=at), first=first, window=window)
        assert records == whole
        for late in (False, True):
            resumed, _ = train(saved=saved, load_when_started=late, window=window)
            assert resumed == after(whole, name, at)


@pytest.mark.parametrize("at", [1, BATCHES, BATCHES + 1])
def test_so_does_one_that_has_waited_for_a_monitor(at):
    whole, saved = train(Events.ITERATION_COMPLETED(once=at), waits=True)
    assert train(saved=saved, waits=True)[0] == after(whole, "ITERATION_COMPLETED", at)


def test_resuming_warns_if_a_handler_after_the_checkpoint_logs_an_epoch_value():
    _, saved = train(Events.ITERATION_COMPLETED(once=2), first=True)
    with pytest.warns(HookLogWarning, match="before `iteration_completed` could log `late_epoch`"):
        records, _ = train(saved=saved)
    first = next(it.values for it in records if it.level == "epoch")
    assert (first["loss_epoch"], first["late_epoch"]) == (14 / 3, (1 + 3) / 2)


@pytest.mark.parametrize(
    ("name", "at"),
    [("ITERATION_COMPLETED", 5), ("ITERATION_COMPLETED", 6), ("EPOCH_COMPLETED", 1)],
)
def test_a_checkpoint_of_release_0_2_resumes(name, at):
    saved = json.loads((SAMPLES / f"ignite-0.2.0-{name.lower()}-{at}.json").read_bytes())
    assert train(saved=saved)[0] == after(train()[0], name, at)


def test_a_checkpoint_is_written_once_whatever_is_logged_after_it():
    names, engine = [], Engine(lambda *_: None)
    book = attach(engine)
    save = Checkpoint({"engine": engine, "book": book}, lambda _, name, __: names.append(name))
    engine.add_event_handler(Events.ITERATION_COMPLETED, save)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: book.log("x", 1, on_epoch=True))
    engine.run(range(2))
    assert names == ["checkpoint_1.pt", "checkpoint_2.pt"]


def test_the_rate_finders_trial_reaches_no_sink_and_leaves_no_trace():
    def run(find_rate):
        def step(engine, batch):
            sgd.step()
            book.log("loss", engine.state.iteration, on_epoch=True)
            return 1.0

        records, sgd = [], torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
        trainer, evaluator = Engine(step), Engine(lambda *_: val_book.log("accuracy", 1))
        book = attach(trainer, sinks=[records.append])
        val_book = attach(evaluator, trainer=trainer, sinks=[records.append])
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        if find_rate:
            finder = FastaiLRFinder()
            with finder.attach(trainer, {"optimizer": sgd}), pytest.warns(match="diverging"):
                trainer.run(range(4))
            assert (len(finder.get_results()["lr"]), records) == (4, [])
        trainer.run(range(3), max_epochs=2)
        return records

    assert run(find_rate=True) == run(find_rate=False) != []
