"""Checkpoints, runs and optimizer tables of the release resume and compare as they should."""

import json
import shutil

import pytest

from hooklog import Logbook
from hooklog.runs import OptimizerTable, RunRecorder, compare_runs, state_shape
from tests.logbook.ranks import on_ranks
from tests.released import programs
from tests.released.programs import SAMPLES, SAMPLES_0_2, stored

pytestmark = pytest.mark.usefixtures("own_process_state")
STEP_VALUES = [0.5, 2.5, 4.5, 6.5, 10.5, 12.5, 14.5, 16.5]


def series(records, key):
    return [(record.step, record.values[key]) for record in records if key in record.values]


def steps_after(done, first):
    """The step values that follow `done` steps, on an axis that counts from `first`."""
    return list(enumerate(STEP_VALUES, first))[done:]


@on_ranks()
def test_states_of_two_ranks_resume_on_two(rank):
    for name in (f"rank-{rank}-of-2.json", "two-ranks-synced.json"):
        with programs.plain_book([]) as book:
            book.load_state_dict(stored(f"logbook/{name}"))
            with book.epoch("train"):
                book.log("x", 7.0 + 2 * rank, on_epoch=True, hook="training_step")
                book.end_step()
        assert book.read("x_epoch").value == 4  # 1 of weight 3 and 5 are stored

        with Logbook(window=2) as book:
            book.load_state_dict(json.loads((SAMPLES_0_2 / name).read_text()))
            with book.epoch():
                book.log("n", 100, on_epoch=True, reduce="sum")
                book.end_step()
        assert book.read("n_step").value == book.read("n_epoch").value == 211


def accelerate_checkpoint(name):
    """Accelerate's own files are pickles, so they are made anew."""
    from accelerate import Accelerator

    Accelerator(cpu=True).save_state("checkpoint")
    return shutil.copytree(SAMPLES / "accelerate" / name, "checkpoint", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("name", "skip", "epochs"), [("mid-epoch", 2, (0, 1)), ("last-batch", 0, (1,))]
)
def test_accelerate(name, skip, epochs):
    records = []
    programs.run_accelerate(records, resume=accelerate_checkpoint(name), skip=skip, epochs=epochs)
    assert series(records, "x_step") == steps_after(skip or 4, first=0)
    assert series(records, "x_epoch") == [(3, 3.5), (7, 13.5)]


def test_accelerate_from_two_ranks_on_one():
    records = []  # one step on two ranks has used two batches
    programs.run_accelerate(records, resume=accelerate_checkpoint("two-ranks"), skip=2, epochs=(0,))
    assert series(records, "x_step") == [(1, 4.5), (2, 6.5)]
    assert series(records, "x_epoch") == [(2, 3.5)]


@pytest.mark.parametrize("done", [2, 4])
def test_transformers(done):
    records = []
    trainer = programs.make_transformers(records, "out", save_strategy="no")
    trainer.train(str(SAMPLES / f"transformers/checkpoint-{done}"))
    # The sample's logging_steps is 500, so the remaining steps make one row.
    assert series(records, "x_step") == [(8, sum(STEP_VALUES[done:]) / (8 - done))]
    assert series(records, "x_epoch") == [(4, 3.5), (8, 13.5)]
    rows = [row for row in trainer.state.log_history if "x_epoch" in row]
    assert [(row["step"], row["x_epoch"]) for row in rows] == [(4, 3.5), (8, 13.5)]


@pytest.mark.parametrize(
    ("name", "done", "means"),
    [("mid-epoch", 2, [(4, 3.5), (8, 13.5)]), ("epoch-completed", 4, [(8, 13.5)])],
)
def test_ignite(name, done, means):
    from ignite.handlers import Checkpoint

    records = []
    engine, to_load = programs.make_ignite(records)
    Checkpoint.load_objects(to_load, stored(f"ignite/{name}.json"))
    engine.run(range(4))
    assert series(records, "x_step") == steps_after(done, first=1)
    assert series(records, "x_epoch") == means


def test_keras():
    records = []
    programs.run_keras(records, state=stored("keras/epoch-end.json"), initial_epoch=1)
    assert [value for _, value in series(records, "x_step")] == STEP_VALUES[4:]
    assert [(r.epoch, r.values["x_epoch"]) for r in records if r.level == "epoch"] == [(1, 13.5)]


def test_a_recorded_run_matches_the_same_program_and_no_other():
    for folder, lr in (("same", 0.5), ("other", 0.25)):
        with RunRecorder(folder) as recorder:
            programs.record_run(recorder, lr)
    same = compare_runs(SAMPLES / "run", "same")
    assert same.ok, str(same)
    other = compare_runs(SAMPLES / "run", "other")
    assert (other.first_divergence.step, other.first_divergence.key) == (1, "loss_step")
    assert {"config", "parameters", "optimizers", "schedulers"} <= {
        d.section for d in other.mismatched
    }


def test_an_optimizer_table():
    table = OptimizerTable.load(SAMPLES / "optimizers.toml")
    shapes = {
        slot: state_shape("Factored", slot, (4, 8), table=table) for slot in table["Factored"]
    }
    assert shapes == {"step": (), "rows": (4, 1), "columns": (8,), "momentum": (4, 8)}
