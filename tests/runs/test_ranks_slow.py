import json
import subprocess
import sys
from pathlib import Path

import pytest

from hooklog.runs import compare_runs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    program = Path(__file__).with_name("two_ranks.py")
    ranks = [subprocess.Popen([sys.executable, program, rank, folder]) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


def test_two_ranks_record_one_run_each_with_its_shard(folder):
    assert compare_runs(folder / "base", folder / "same").ok
    [found] = compare_runs(folder / "base", folder / "changed").mismatched
    assert (found.rank, found.key, found.step) == (1, "weight", 1)
    assert found.detail.startswith("1 of 8 elements, most by 1 at [1, 2]")


def test_a_validation_changes_neither_the_snapshot_nor_the_audit_of_a_sharded_model(folder):
    assert compare_runs(folder / "base", folder / "validated").ok
    assert json.loads((folder / "0.json").read_text())["validated"] == []


def test_state_that_is_split_among_the_ranks_is_stored_under_the_modules_own_names(folder):
    matched = compare_runs(folder / "zero", folder / "zero").matched
    counts = [matched.count(key) for key in ("weight", "weight.exp_avg", "bias.exp_avg")]
    assert counts == [2, 1, 1]


@pytest.mark.parametrize(("rank", "rows"), [(0, 3), (1, 2)])
def test_the_audit_holds_slots_to_the_shard_of_their_parameter(folder, rank, rows):
    report = json.loads((folder / f"{rank}.json").read_text())
    assert report["healthy"] == report["factored"] == []
    whole, other_axis = report["resharded"]
    assert f"`weight` has `exp_avg` of local shape (5, 4), not ({rows}, 4)" in whole
    assert f"`weight` has `exp_avg_sq` of local shape (5, 2), not ({rows}, 4)" in other_axis
