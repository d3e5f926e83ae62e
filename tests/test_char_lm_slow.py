"""The language model of examples/char_lm.py, on one gloo rank and on two."""

import json
import math
import os
import runpy
import shutil
import signal
import sys
from fractions import Fraction
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.logbook.ranks import launch

EXAMPLE = Path(__file__).parents[1] / "examples" / "char_lm.py"
EVAL_EVERY, SAVE_EVERY, PATIENCE, STEPS = 3, 13, 2, 300
OPTIONS = [
    *(f"--eval-every={EVAL_EVERY}", f"--save-every={SAVE_EVERY}"),
    *(f"--patience={PATIENCE}", f"--steps={STEPS}"),
    "--lr=0.1",  # so high that the validation loss soon stops falling
]


def run_example(rank, folder, killed_in_step=None):
    """Run it, and note every loss that torch computes."""
    cross_entropy, steps = torch.nn.functional.cross_entropy, []

    def noting_loss(scores, targets, **options):
        loss = cross_entropy(scores, targets, **options)
        stage = "train" if torch.is_grad_enabled() else "val"
        with (folder / f"losses-{rank}.jsonl").open("a") as file:
            row = [stage, len(steps), loss.item(), int(targets.count_nonzero())]
            print(json.dumps(row), file=file)
        return loss

    def after_step(*_):
        steps.append(None)
        if len(steps) == killed_in_step:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.functional.cross_entropy = noting_loss
    register_optimizer_step_post_hook(after_step)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(dist.get_world_size()))
    sys.argv[1:] = [str(folder), *OPTIONS]
    with mock.patch.object(dist, "init_process_group"):  # `launch` has started it
        runpy.run_path(str(EXAMPLE), run_name="__main__")


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("char_lm")
    assert launch(run_example, folder, size=2) == [0, 0]
    return folder


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def records(folder, level=None):
    found = [each for each in read(folder / "records.jsonl") if level in (None, each["level"])]
    for record in found:
        record["values"] = {k: v for k, v in record["values"].items() if not k.startswith("time/")}
    return found


def losses(folder, stage):
    """(steps taken, loss, tokens) of each batch of both ranks, as torch computed it."""
    rows = [row for rank in (0, 1) for row in read(folder / f"losses-{rank}.jsonl")]
    return [row[1:] for row in rows if row[0] == stage]


def weighted_mean(rows):
    return float(sum(Fraction(loss) * n for _, loss, n in rows) / sum(n for _, _, n in rows))


def assert_close(found, wanted):
    """Another number of ranks adds the gradients in another order, so the last digits drift."""
    assert len(found) >= 20
    for ours, theirs in zip(found[:25], wanted, strict=False):
        assert ours == {**theirs, "values": pytest.approx(theirs["values"], rel=1e-2)}
        assert ours["values"].get("tokens") == theirs["values"].get("tokens")


def test_each_step_is_the_token_weighted_mean_of_both_ranks(straight):
    batches, steps = losses(straight, "train"), records(straight, "step")
    assert [record["step"] for record in steps] == list(range(len(batches) // 4))
    for record in steps:
        rows = [row for row in batches if row[0] == record["step"]]
        assert record["values"]["tokens"] == sum(n for _, _, n in rows)
        assert record["values"]["loss"] == weighted_mean(rows)
        assert record["values"]["perplexity"] == math.exp(weighted_mean(rows))


def test_it_learns_and_stops_once_the_validation_loss_has_stopped_falling(straight):
    batches = losses(straight, "val")
    steps = len(losses(straight, "train")) // 4
    moments = range(EVAL_EVERY, steps + 1, EVAL_EVERY)
    expected = [weighted_mean([row for row in batches if row[0] == step]) for step in moments]
    found = [record["values"] for record in records(straight, "epoch")]
    assert found == [{"loss": loss, "perplexity": math.exp(loss)} for loss in expected]

    since_best = [i - expected.index(min(expected[: i + 1])) for i in range(len(expected))]
    assert since_best.index(PATIENCE) == len(expected) - 1 and steps < STEPS
    assert records(straight, "summary")[0]["values"] == {"best_val_loss": min(expected)}
    assert math.exp(min(expected)) < 20  # guessing among 128 characters gives 128


def test_one_rank_gives_the_curves_of_two(straight, tmp_path):
    assert launch(run_example, tmp_path, size=1) == [0]
    assert records(tmp_path)[0]["values"]["loss"] == records(straight)[0]["values"]["loss"]
    assert_close(records(tmp_path), records(straight))


@pytest.mark.parametrize("killed_in_step", [SAVE_EVERY + 1, SAVE_EVERY + 4])
def test_killed_and_resumed_its_file_has_the_records_of_the_straight_run(
    straight, tmp_path, killed_in_step
):
    two, one = tmp_path / "two", tmp_path / "one"
    two.mkdir()
    assert launch(run_example, two, killed_in_step, size=2) == [-signal.SIGKILL] * 2
    shutil.copytree(two, one)
    assert launch(run_example, two, size=2) == [0, 0]
    assert records(two) == records(straight)
    if killed_in_step > SAVE_EVERY + 1:  # once is enough for another number of ranks
        assert launch(run_example, one, size=1) == [0]
        assert_close(records(one), records(straight))
