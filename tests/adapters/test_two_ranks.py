"""Transformers and Accelerate share one launch, since starting a process costs seconds."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from hooklog import HookLogWarning
from hooklog.adapters.accelerate import attach
from tests.adapters import accelerate_kit, transformers_kit

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [*TORCHRUN, "-m", "tests.adapters.two_ranks", folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def saw(folder):
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return lambda framework, key: [rank[framework][key] for rank in ranks]


def test_accelerate_gives_every_rank_the_mean_and_the_trackers_one_row(saw):
    assert saw("accelerate", "x_epoch") == saw("accelerate", "resumed") == [3.5, 3.5]
    first, second = saw("accelerate", "rows")
    assert [row for row in first if row[0] == "x_epoch"] == [["x_epoch", 1, 3.5]]
    assert second == []


def test_gather_for_metrics_drops_the_padding_of_the_last_batch(saw):
    assert saw("accelerate", "padded") == [1.625, 1.625]
    assert saw("accelerate", "real") == [2.0, 2.0]
    assert saw("transformers", "evaluation") == [[1.625, 2.0]] * 2


def test_the_trainer_gives_the_mean_over_both_ranks_also_after_a_resume(saw):
    means = [[[2, 3.5], [4, 3.5]]] * 2
    assert saw("transformers", "means") == saw("transformers", "resumed") == means


def test_step_values_are_reduced_over_both_ranks(saw):
    assert saw("transformers", "steps") == [[[1, 1.5], [2, 5.5], [3, 1.5], [4, 5.5]]] * 2
    rows = saw("accelerate", "rows")[0]
    assert [row[1:] for row in rows if row[0] == "x_step"] == [[0, 1.5], [1, 5.5]]


@pytest.mark.parametrize("framework", ["accelerate", "transformers"])
def test_repeated_samples_are_told_of_before_the_first_batch(saw, framework):
    at_first_batch, (message,) = saw(framework, "told")[0]
    assert at_first_batch == 1
    assert re.search(r"\b3\b", message)


def test_the_exchanges_do_not_depend_on_the_callbacks_and_an_early_read_is_explained(saw):
    for ranks, score, error in saw("transformers", "uneven"):
        assert (ranks, score) == (2, 3)
        assert error.startswith("ReadingEarly reads `eval_score`, which is reduced over the ranks")


def test_ranks_that_save_in_different_events_resume_with_all_sums(saw):
    means = [[2, 3.5], [4, 3.5]]
    assert saw("transformers", "signalled") == [[means, means, 0]] * 2


def test_both_ranks_stop_on_a_value_that_a_callback_of_one_logs(saw):
    assert saw("transformers", "stopped") == [2, 2]


@pytest.mark.parametrize("framework", ["accelerate", "transformers"])
def test_a_checkpoint_at_any_point_resumes_to_the_uninterrupted_records(saw, framework):
    pairs = saw(framework, "resumes")[0]
    assert len(pairs) >= 8
    for resumed, uninterrupted in pairs:
        assert resumed == uninterrupted
    assert sum(bool(uninterrupted) for _, uninterrupted in pairs) >= 8


@pytest.mark.parametrize("framework", ["accelerate", "transformers"])
def test_values_are_reduced_over_the_given_group_alone(saw, framework):
    assert saw(framework, "in a group") == [2.5, 4.5]


def test_accelerates_checkpoint_of_two_ranks_resumes_on_one(folder):
    with accelerate_kit.fresh_state():
        accelerator, _ = accelerate_kit.start()
        book = attach(accelerator)
        accelerator.load_state(folder / "accelerate" / "all")
        rest = accelerator.skip_first_batches(accelerate_kit.loader(accelerator), 2)
        accelerate_kit.train(accelerator, book, rest)
    assert book.read("x_epoch").value == 3.5


def test_a_checkpoint_that_the_first_rank_saved_alone_warns_of_the_missing_sums(folder):
    with accelerate_kit.fresh_state():
        accelerator, _ = accelerate_kit.start()
        attach(accelerator)
        with pytest.warns(HookLogWarning, match="Rank 0 of 2 saved this state alone"):
            accelerator.load_state(folder / "accelerate" / "first")


def test_the_trainers_checkpoint_of_two_ranks_resumes_on_one(folder, tmp_path):
    trainer = transformers_kit.build(
        tmp_path, transformers_kit.Logging, gradient_accumulation_steps=2
    )
    trainer.train(str(folder / "transformers" / "checkpoint-1"))
    assert transformers_kit.series(trainer, "x_epoch") == [(2, 3.5), (4, 3.5)]


def test_the_accelerate_example_learns_on_two_processes_and_counts_each_image_once(saw):
    output = saw("accelerate", "example")[0]
    accuracy, images = re.findall(r"accuracy (\S+) on (\d+) images", output)[-1]
    assert float(accuracy) > 0.85
    assert images == "297"


def test_the_transformers_example_picks_its_best_checkpoint_by_a_logged_value(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "transformers_digits.py"))
    trainer = example["set_up"](tmp_path)
    trainer.train()
    accuracies = [value for _, value in transformers_kit.series(trainer, "eval_accuracy")]
    assert trainer.state.best_metric == max(accuracies) > 0.85
