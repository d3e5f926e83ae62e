"""A checkpoint at any point resumes to the records of the uninterrupted run."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, FastaiLRFinder, ModelCheckpoint

from hooklog import HookLogWarning
from hooklog.adapters.ignite import attach

BATCHES, EPOCHS = 3, 3
POINTS = [
    *(("ITERATION_COMPLETED", at) for at in range(1, BATCHES * EPOCHS)),
    *(("EPOCH_COMPLETED", at) for at in range(1, EPOCHS)),
    *(("EPOCH_STARTED", at) for at in range(1, EPOCHS + 1)),
]


def train(
    event=None, *, folder=None, last=False, saved=None, load_when_started=False, rank=0, **options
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
    if event is not None:
        handlers.insert(len(handlers) if last else 0, (event, Checkpoint(parts, folder or save)))
    if load_when_started:
        engine.add_event_handler(Events.STARTED, lambda: Checkpoint.load_objects(parts, saved))
    elif saved is not None:
        Checkpoint.load_objects(parts, saved)
    for handler in handlers:
        engine.add_event_handler(*handler)
    engine.run(range(BATCHES), max_epochs=EPOCHS)
    files += (
        [torch.load(path, weights_only=True) for path in folder.iterdir()]
        if folder and not rank
        else []
    )
    return records, files[-1] if files else None


def after(records, name, at):
    """The records that were still to come when the event had fired."""
    at -= name == "EPOCH_STARTED"
    step, levels = (at, ["epoch"]) if name == "ITERATION_COMPLETED" else (at * BATCHES, [])
    return [it for it in records if it.step > step or (it.step == step and it.level in levels)]


@pytest.mark.parametrize("how", ["attached first", "attached last", "first, to a folder"])
@pytest.mark.parametrize(("name", "at"), POINTS)
def test_one_process(name, at, how, tmp_path):
    whole, _ = train()
    folder = tmp_path if "folder" in how else None
    records, saved = train(Events[name](once=at), folder=folder, last="last" in how)
    assert records == whole
    assert train(saved=saved)[0] == after(whole, name, at)
    assert train(saved=saved, load_when_started=True)[0] == after(whole, name, at)


def test_a_checkpoint_is_written_once_if_nothing_is_logged_after_it():
    names, engine = [], Engine(lambda *_: book.log("x", 1, on_epoch=True))
    book = attach(engine)
    save = Checkpoint({"engine": engine, "book": book}, lambda _, name, __: names.append(name))
    engine.add_event_handler(Events.ITERATION_COMPLETED, save)
    engine.run(range(2))
    assert names == ["checkpoint_1.pt", "checkpoint_2.pt"]


def test_a_file_with_the_logbook_alone_gains_a_later_value_and_is_announced_once(tmp_path):
    calls, engine = [], Engine(lambda *_: None)
    book, save = attach(engine), ModelCheckpoint(tmp_path)
    engine.register_events(Checkpoint.SAVED_CHECKPOINT)
    engine.add_event_handler(Checkpoint.SAVED_CHECKPOINT, lambda: calls.append("saved"))
    engine.add_event_handler(Events.ITERATION_COMPLETED, save, {"book": book})
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: book.log("x", 7, on_epoch=True))
    engine.run([0])
    book.load_state_dict(torch.load(save.last_checkpoint, weights_only=True))
    assert (book.peek("x_epoch"), calls) == (7, ["saved"])


def test_a_file_that_only_pickle_can_load_is_left_as_it_is_with_a_warning(tmp_path):
    engine = Engine(lambda *_: None)
    book, odd = attach(engine), SimpleNamespace(state_dict=lambda: {"path": tmp_path})
    save = Checkpoint({"book": book, "odd": odd}, tmp_path)
    engine.add_event_handler(Events.ITERATION_COMPLETED, save)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: book.log("x", 7, on_epoch=True))
    with pytest.warns(HookLogWarning, match="Attach the Checkpoint after"):
        engine.run([0])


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


def scenarios_of(rank, folder):
    found = {}
    whole, _ = train(rank=rank)
    found["first mean"] = [it.values["loss_epoch"] for it in whole if it.level == "epoch"][:1]
    found["resumes that differ"] = []
    for name, at in POINTS:
        own = folder / f"{name}{at}" if at % 2 else None
        saved = [train(Events[name](once=at), folder=own, rank=rank)[1]]
        dist.broadcast_object_list(saved)  # Ignite keeps the file of rank 0
        if train(saved=saved[0], rank=rank)[0] != after(whole, name, at):
            found["resumes that differ"].append([name, at])

    event = Events.ITERATION_COMPLETED(once=2) if rank == 0 else None
    found["checkpoint on rank 0 only"] = train(event, rank=rank)[0] == whole

    groups = [dist.new_group([member]) for member in range(2)]
    records, _ = train(rank=rank, group=groups[rank])
    found["own group"] = next(it.values["loss_epoch"] for it in records if it.level == "epoch")

    engine, seen = Engine(lambda *_: None), []
    book = attach(engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: book.log("score", rank))
    engine.add_event_handler(
        Events.EPOCH_COMPLETED, lambda e: seen.append(e.state.metrics["score"])
    )
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: seen.append(book.read("score").value))
    if rank == 0:
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: book.log("alone", rank))
    engine.run([0], max_epochs=2)
    return found | {"readers": seen}


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    Path(folder, f"{rank}.json").write_text(json.dumps(scenarios_of(rank, Path(folder))))
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.adapters.test_ignite_resume", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=300)
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == {
            "first mean": [] if rank else [pytest.approx(14 / 3 + 200 / 3)],
            "resumes that differ": [],
            "checkpoint on rank 0 only": True,
            "own group": pytest.approx(14 / 3 + 100 * rank),
            "readers": [0.5] * 4,
        }


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=2, start_method="fork")
