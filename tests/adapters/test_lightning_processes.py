"""What needs a process of its own: other Lightnings, and two ranks."""

import csv
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from hooklog import HookLogWarning
from tests.adapters.lightning_resuming import Thorough, epoch_values, resumed

ROOT = Path(__file__).parents[2]
OLD_LIGHTNING = Path(sys.prefix, "lightning-1.9")


def python(*arguments, path=(), **variables):
    path = [*path, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | variables,
        text=True,
        capture_output=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """What lightning_other.py finds in a process that runs the tests on Lightning 1.9."""
    files = [f"lightning{it}" for it in ("", "_values", "_differential", "_resume", "_private")]
    tests = [f"tests/adapters/test_{name}.py" for name in (*files, "conformance")]
    options = ["-k", "lightning and not (compiled or two_ranks)", "-p", "no:cacheprovider"]
    options += ["--basetemp", tmp_path_factory.mktemp("oldest")]
    program = "-m", "tests.adapters.lightning_other", *tests, *options
    output = python(*program, path=[OLD_LIGHTNING], LIGHTNING_PACKAGE="pytorch_lightning")
    return json.loads(output.splitlines()[-1])


def test_the_adapter_serves_the_oldest_pytorch_lightning_without_the_other_package(oldest):
    assert (oldest["version"], oldest["imports lightning"]) == ("1.9.5", False)


def test_a_missing_or_old_pytorch_lightning_names_the_extra_or_the_version(oldest):
    assert "hooklog[lightning] needs" in oldest["no lightning"]
    assert "hooklog[fabric] needs" in oldest["no fabric"]
    assert "2.1.4 or newer, and found 1.9.5" in oldest["old fabric"]
    assert "1.9.5 or newer, and found 1.8.6" in oldest["old lightning"]


def test_the_example_learns_the_digits(tmp_path, monkeypatch):
    example = ROOT / "examples" / "lightning_digits.py"
    monkeypatch.setattr(sys, "argv", [str(example), str(tmp_path)])
    runpy.run_path(str(example), run_name="__main__")
    (path,) = tmp_path.rglob("metrics.csv")
    with path.open(newline="") as file:
        scores = [float(row["val_accuracy"]) for row in csv.DictReader(file) if row["val_accuracy"]]
    assert len(scores) == 5
    assert scores[-1] > 0.85


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("ranks")
    python("-m", "tests.adapters.lightning_ranks", made)
    return made


@pytest.fixture(scope="module")
def ranks(folder):
    """What a scenario of lightning_ranks.py gave on each rank."""
    return lambda name: [json.loads(it.read_text()) for it in sorted(folder.glob(f"{name}/rank-*"))]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("uneven_sizes", {"one": 1.0}),
        ("epoch_order", {"small": 1.0, "large": 100.0}),
        ("step_order", {"small": 1.0, "large": 100.0}),
        ("epoch_end_order", {"small": 1.0, "large": 100.0}),
        ("step_key_on_one_rank", {"rare": 4.0}),
        ("step_key_lost_on_one_rank", {"rare": 4.0}),
        ("late_and_alone", {"rare": 4.0}),
        ("at_the_end_alone", {"rare": 4.0}),
        ("metric_on_one_rank", {"a": 4.0, "b": 2.0}),
    ],
)
def test_two_ranks_get_the_right_values_whichever_logs_them(ranks, name, values):
    first, second = ranks(name)
    assert first["monitored"] == second["monitored"] == values
    assert {key: value for key, _, value in first["rows"]} == values


def test_a_key_of_the_second_rank_alone_keeps_its_options(ranks):
    first, second = ranks("epoch_key_on_one_rank")
    assert first["monitored"] == second["monitored"] == {"rare": 4.0, "hidden": 1.0}
    assert first["rows"] == [["rare", 1, 4.0]]


def test_values_are_reduced_over_the_ranks_unless_sync_dist_is_false(ranks):
    first, second = ranks("choices")
    means = {"synced": 1.5, "default": 1.5, "first": 1.0}
    wanted = {f"{key}_{level}": it for key, it in means.items() for level in ("step", "epoch")}
    wanted |= {"several": 6.0, "watched": 1.5, "alone": 3.0}
    assert {key: value for key, _, value in first["rows"]} == wanted
    for outcome in (first, second):
        for key in wanted.keys() - {"default_step", "first_step"}:
            assert outcome["monitored"][key] == wanted[key], key
    assert (first["records"], second["records"]) == (3, 0)


def test_a_callback_reads_a_step_value_as_reduced_if_it_is_synced_or_monitored(ranks):
    for rank, outcome in enumerate(ranks("choices")):
        seen = outcome["after_first_batch"]
        assert (seen["synced"], seen["watched"], seen["default"]) == (1.5, 1.5, rank + 1)


def test_both_ranks_pick_the_same_checkpoint_without_sync_dist(ranks):
    assert ranks("best_checkpoint") == [["epoch=2.ckpt", 2.0]] * 2


def test_repeated_samples_are_told_of_before_an_evaluations_first_batch(ranks):
    whole, shortened, fabric_training, fabric_evaluation = ranks("repeats")[0]
    assert shortened == fabric_training == []
    for (message,) in (whole, fabric_evaluation):
        assert "repeat" in message


def test_one_rank_may_run_and_save_a_trainer_of_its_own(ranks):
    assert ranks("own_trainer") == [None, [{"loss_step": 16.0}]]


def test_logging_takes_no_collective(ranks):
    for silent, logging in ranks("collectives"):
        assert silent == logging > 0


def test_ranks_may_validate_on_different_numbers_of_batches(ranks):
    rows, _ = ranks("uneven_validation")[0]
    steps = [["val_step", 0, 1.5], ["val_step", 1, 0.0], ["val_step", 2, 0.0]]
    assert rows == [["val_epoch", 1, 0.75], *steps]
    means = {f"val/dataloader_idx_{index}": it for index, it in enumerate([0.0, 2.25, 3.0])}
    assert [monitored for _, monitored in ranks("uneven_validation")] == [means] * 2


def test_each_process_group_reduces_and_resumes_on_its_own_and_feeds_its_sinks(ranks):
    assert ranks("groups") == [[{"val": 0.0}, 1, 7.5], [{"val": 3.0}, 1, 1007.5]]


def test_a_call_with_a_group_of_its_own_is_left_to_lightning_after_one_notice(ranks):
    for rank, (monitored, (notice,)) in enumerate(ranks("group_of_one_call")):
        assert monitored == {"all": 1.5, "own": 3.0 * rank}
        assert "the values are Lightning's" in notice


def test_a_value_delivered_at_once_is_reduced_if_it_is_synced_or_monitored(ranks):
    watched = [["watched", 2, 1.5], ["watched", 2, 5]]
    rows = [["first", 2, 7], ["ranks", 2, 3], *watched, ["weighted", 2, 1]]
    assert ranks("delivered_at_once")[0] == rows


def test_values_delivered_at_once_are_independent_of_earlier_fits_and_never_mixed_up(ranks):
    rows = [[["x", 3]], [["x", 2]], [["small", 1], ["large", 100]]]
    assert ranks("delivered_in_several_fits")[0] == rows


def test_a_synced_value_is_reduced_for_a_reader_in_the_hook_that_logs_it(ranks):
    *seen, alone = ranks("read_at_once")[0]
    assert [(it["mean"], it["sum"], it["max"]) for it in seen] == [(1, 3, 3)] * 7 + [(1, 6, 3)]
    assert [it["watched"] for it in seen[:2] + seen[4:]] == [0.5, 1.5, 0.5, 1.5, 0.5, 1]
    assert alone == 4


def test_two_ranks_resume_to_the_uninterrupted_epoch_also_from_format_2(ranks):
    whole, *others = ranks("resumed")[0]
    assert whole[0]["loss_epoch"] == 507.5
    assert others == [whole] * 4


def test_a_step_value_that_was_on_its_way_at_the_checkpoint_is_written_after_a_resume(ranks):
    assert ranks("held_back")[0][0] == {"rare": 7.0}


def test_a_checkpoint_saved_on_an_exception_of_all_ranks_holds_the_values_of_all(ranks):
    assert ranks("resume, all")[0] == [ranks("resumed")[0][0], []]


def test_a_checkpoint_without_a_stuck_ranks_values_resumes_with_one_warning(ranks):
    (values,), (warning,) = ranks("resume, first")[0]
    assert values["loss_epoch"] == (16 + 9 + 4 + 1004 + 1 + 1001) / 6
    assert "resumed in the middle" in warning


@pytest.mark.parametrize("name", ["on_train_batch_start-3.ckpt", "on_before_backward-3.changed"])
def test_the_values_of_two_ranks_resume_on_one(folder, name):
    with pytest.warns(HookLogWarning, match="resumed in the middle"):  # for the Metrics' states
        (values,) = epoch_values(resumed(folder / "resumed" / name, kind=Thorough))
    assert values["loss_epoch"] == (16 + 1016 + 9 + 1009 + 4 + 1) / 6


def test_fabric_reduces_by_name_and_by_weight_over_the_given_group(ranks):
    for rank, (everyone, alone) in enumerate(ranks("fabric_means")):
        assert everyone == {"small": 1.0, "large": 100.0, "weighted": 1.0, "first": 5.0}
        assert alone == everyone | {"weighted": 3.0 * rank, "first": 5.0 + rank}


def test_fabric_resumes_to_the_uninterrupted_records_on_two_ranks(ranks):
    pairs = ranks("fabric_resumed")[0]
    assert [len(whole) for _, whole in pairs] == [15] * 4
    assert all(records == whole for records, whole in pairs)


def test_the_fabric_example_learns_the_digits_and_counts_each_image_once(ranks):
    first, second = ranks("fabric_example")
    assert first == second
    assert (first["images"], first["accuracy"] > 0.85) == (297, True)


def test_the_adapter_serves_the_newest_pytorch_lightning_beside_the_other_package(folder):
    assert json.loads((folder / "other.jsonl").read_text()) == {"x": 3.5}


def test_under_ddp_spawn_the_rules_travel_and_the_sinks_hear_from_the_first_rank(folder):
    records = [json.loads(line) for line in (folder / "spawned.jsonl").read_text().splitlines()]
    assert records[4:] == [{"loss_epoch": 507.5, "own": 30.0, "top": 1016.0}, {"late": 1.0}]
