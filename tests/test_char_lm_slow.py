"""The language model of examples/char_lm.py, on two gloo ranks."""

import json
import math
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest

KILLED_IN_STEP = 17
WINDOW, EVAL_EVERY, SAVE_EVERY, PATIENCE, STEPS = 5, 3, 13, 2, 300
OPTIONS = [
    *(f"--window={WINDOW}", f"--eval-every={EVAL_EVERY}", f"--save-every={SAVE_EVERY}"),
    *(f"--patience={PATIENCE}", f"--steps={STEPS}"),
    "--lr=0.1",  # so high that the validation loss soon stops falling
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("char_lm")
    command = [sys.executable, Path(__file__).with_name("char_lm_ranks.py"), root, *OPTIONS]
    done = subprocess.run([*command, str(KILLED_IN_STEP)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return root


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def records(folder, level=None):
    return [each for each in read(folder / "records.jsonl") if level in (None, each["level"])]


def losses(root, stage):
    """(steps taken, loss, tokens) of each batch of both ranks, as torch computed it."""
    rows = [row for rank in (0, 1) for row in read(root / "straight" / f"losses-{rank}.jsonl")]
    return [row[1:] for row in rows if row[0] == stage]


def weighted_mean(rows):
    return float(sum(Fraction(loss) * n for _, loss, n in rows) / sum(n for _, _, n in rows))


def test_each_window_is_the_token_weighted_mean_of_both_ranks_at_the_tokens_seen(root):
    batches = losses(root, "train")
    steps = len(batches) // 4  # two ranks accumulate two batches each
    windows = records(root / "straight", "step")
    for start, record in zip(range(0, steps, WINDOW), windows, strict=True):
        rows = [row for row in batches if start <= row[0] < start + WINDOW]
        assert record["step"] == sum(n for step, _, n in batches if step < start + WINDOW)
        assert record["values"]["tokens"] == sum(n for _, _, n in rows)
        assert record["values"]["loss"] == weighted_mean(rows)
        assert record["values"]["perplexity"] == math.exp(weighted_mean(rows))


def test_it_learns_and_stops_once_the_validation_loss_has_stopped_falling(root):
    batches = losses(root, "val")
    steps = len(losses(root, "train")) // 4
    moments = range(EVAL_EVERY, steps + 1, EVAL_EVERY)
    expected = [weighted_mean([row for row in batches if row[0] == step]) for step in moments]
    found = [record["values"] for record in records(root / "straight", "epoch")]
    assert found == [{"loss": loss, "perplexity": math.exp(loss)} for loss in expected]

    since_best = [i - expected.index(min(expected[: i + 1])) for i in range(len(expected))]
    assert since_best.index(PATIENCE) == len(expected) - 1 and steps < STEPS
    assert records(root / "straight", "summary")[0]["values"] == {"best_val_loss": min(expected)}
    assert math.exp(min(expected)) < 20  # guessing among 128 characters gives 128


def test_killed_in_mid_window_and_resumed_it_gives_the_records_of_the_straight_run(root):
    assert SAVE_EVERY % WINDOW and KILLED_IN_STEP % WINDOW
    straight, killed, resumed = (records(root / name) for name in ("straight", "killed", "resumed"))
    saved = SAVE_EVERY // WINDOW + SAVE_EVERY // EVAL_EVERY
    assert saved < len(killed) < len(straight)
    assert killed == straight[: len(killed)]
    assert resumed == straight[saved:]
