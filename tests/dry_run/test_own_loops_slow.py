import pytest

from tests.dry_run.kit import assert_faults, copy, dry_run_each, write

KINDS = ["fabric", "accelerate", "ignite", "by_next", "by_slices", "with_workers"]
KINDS += ["without_steps", "without_logbook"]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    copy(folder := tmp_path_factory.mktemp("loops"), "scripts/own_loops.py")
    scripts = {f"run_{kind}": f"import own_loops; own_loops.{kind}()" for kind in KINDS}
    write(folder, {"best.pt": "a week's work", **scripts})
    return dry_run_each(folder, [*scripts, f"{TORCHRUN} own_loops.py"], "torch._dynamo")


def assert_cut_and_judged(result, script, steps, unreached):
    assert result.status == 1, result.errors[-4000:]
    found = result.run(script)
    assert (found["steps"], found["epochs"], found["unreached"]) == (steps, 2, unreached)
    keys = {(key, stage, level) for key, _, stage, level in result.keys(script)}
    assert keys >= {("loss", "train", "step"), ("error", "val", "epoch")}
    assert_faults(result.faults(script), ("error HL006", "Did you mean `error`"))


def test_the_ranks_of_torchrun_are_cut_and_give_one_report(result):
    assert result.has_status(f"{TORCHRUN} own_loops.py"), result.errors[-4000:]
    assert_cut_and_judged(result, "own_loops.py", 6, [])
    assert [it["model"] for it in result.report["runs"]].count("own_loops.py") == 1


@pytest.mark.parametrize(
    ("kind", "steps", "unreached"),
    [("fabric", 6, []), ("accelerate", 2, []), ("ignite", 6, ["test"])],
)
def test_an_adapters_loop_is_cut_and_its_monitor_judged(result, kind, steps, unreached):
    assert result.has_status(f"run_{kind}"), result.errors[-4000:]
    assert_cut_and_judged(result, f"run_{kind}", steps, unreached)
    assert (result.run(f"run_{kind}")["stopped_at"] is None) == (kind == "ignite")


def test_the_code_after_ignites_engine_runs(result):
    assert "came to the end" in result.errors


@pytest.mark.parametrize("kind", ["by_next", "by_slices", "with_workers"])
def test_an_iterator_that_outlasts_an_epoch_serves_each(result, kind):
    assert result.has_status(f"run_{kind}"), result.errors[-4000:]
    found = result.run(f"run_{kind}")
    assert (found["steps"], found["epochs"], found["faults"]) == (6, 2, [])


def test_a_loop_that_ends_no_step_is_ended_and_passes(result):
    assert result.has_status("run_without_steps") and result.faults("run_without_steps") == []
    assert result.run("run_without_steps")["stopped_at"].startswith("own_loops.py")
    assert [key for key, *_ in result.keys("run_without_steps")] == ["loss"]


def test_a_torch_loop_without_a_logbook_is_stopped_and_fails(result):
    assert result.has_status("run_without_logbook", 1)
    assert "stopped the script after 100 optimizer steps" in result.errors
