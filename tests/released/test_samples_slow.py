"""Checkpoints, runs and optimizer tables of the release resume and compare as they should."""

import shutil
import subprocess
import sys

import pytest

from hooklog.runs import OptimizerTable, RunRecorder, compare_runs, state_shape
from tests.released import programs
from tests.released.programs import SAMPLES, stored

pytestmark = pytest.mark.usefixtures("own_process_state")
STEP_VALUES = [0.5, 2.5, 4.5, 6.5, 10.5, 12.5, 14.5, 16.5]


def series(records, key):
    return [(record.step, record.values[key]) for record in records if key in record.values]


def steps_after(done, first):
    """The step values that follow `done` steps, on an axis that counts from `first`."""
    return list(enumerate(STEP_VALUES, first))[done:]


def test_states_of_two_ranks_resume_on_two(tmp_path):
    command = [sys.executable, "-m", "tests.released.resume_rank"]
    store = (tmp_path / "store").as_uri()
    ranks = [
        subprocess.Popen([*command, rank, store], cwd=SAMPLES.parents[2], stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        means = [rank.communicate(timeout=300)[0].split() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert means == 2 * [[b"4.0", b"4.0"]]  # 1 of weight 3 and 5 are stored; 7 and 9 are new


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
