import json

import pytest

from tests.dry_run.kit import assert_faults, dry_run

SCRIPT = "own_loops.py"
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TWO_RANKS += ["--nproc-per-node=2"]


def run(folder, kind, launcher=()):
    (folder / "best.pt").write_text("a week's work")
    words = "--format", "json", *launcher, SCRIPT, kind
    result = dry_run(folder, *words, project=f"scripts/{SCRIPT}")
    assert result.changed == []
    return result


@pytest.mark.parametrize(
    ("kind", "launcher", "steps", "unreached"),
    [
        ("plain", TWO_RANKS, 6, []),
        ("fabric", [], 6, []),
        ("accelerate", [], 2, []),
        ("ignite", [], 6, ["test"]),
    ],
)
def test_the_loop_is_cut_and_its_monitor_judged(kind, launcher, steps, unreached, tmp_path):
    result = run(tmp_path, kind, launcher)
    assert result.status == 1, result.errors[-4000:]
    (found,) = json.loads(result.output)["runs"]
    assert (found["steps"], found["epochs"], found["unreached"]) == (steps, 2, unreached)
    keys = {(key, stage, level) for key, _, stage, level in result.keys(SCRIPT)}
    assert keys >= {("loss", "train", "step"), ("error", "val", "epoch")}
    assert_faults(result.faults(SCRIPT), ("error HL006", "Did you mean `error`"))
    assert ("came to the end" in result.errors) == (kind == "ignite")


@pytest.mark.parametrize(("kind", "place"), [("by_next", "a next()"), ("without_steps", SCRIPT)])
def test_a_loop_with_no_epochs_is_ended_and_passes(kind, place, tmp_path):
    result = run(tmp_path, kind)
    assert result.status == 0, result.errors[-4000:]
    assert result.run(SCRIPT)["stopped_at"].startswith(place)
    assert [key for key, *_ in result.keys(SCRIPT)] == ["loss"]
