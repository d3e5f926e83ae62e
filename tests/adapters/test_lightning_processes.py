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
from tests.adapters.lightning_ranks import FAILURES, LATE_HOOKS
from tests.adapters.lightning_resuming import Net, run

ROOT = Path(__file__).parents[2]
OLD_LIGHTNING = Path(sys.prefix, "lightning-1.9")


def python(*arguments, path=(), cwd=ROOT, **variables):
    path = [*path, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "MASTER_ADDR": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | variables,
        text=True,
        capture_output=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@pytest.mark.parametrize(
    ("path", "chosen"),
    [([], "legal_calls or refusal"), ([OLD_LIGHTNING], "lightning and not compiled")],
    ids=["newest", "1.9"],
)
def test_the_adapter_serves_pytorch_lightning_without_importing_the_other_package(
    path, chosen, tmp_path
):
    program = """if True:
        import sys, pytest, pytorch_lightning
        status = pytest.main(sys.argv[1:])
        print(pytorch_lightning.__version__, "lightning" in sys.modules)
        sys.exit(status)
    """
    files = ["lightning", "lightning_exact", "lightning_differential", "lightning_resume"]
    tests = [f"tests/adapters/test_{name}.py" for name in (*files, "conformance")]
    options = ["-k", chosen, "-p", "no:cacheprovider", "--basetemp", tmp_path]
    output = python(
        "-c", program, *tests, *options, path=path, LIGHTNING_PACKAGE="pytorch_lightning"
    )
    version, other_is_imported = output.split()[-2:]
    assert (version == "1.9.5", other_is_imported) == (bool(path), "False")


def test_a_missing_or_old_pytorch_lightning_names_the_extra_or_the_version():
    program = """if True:
        import sys, types
        from hooklog import HookLogError

        def attempt(action):
            try:
                action()
            except HookLogError as error:
                print(type(error).__name__, str(error).splitlines()[0])

        sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "lightning_fabric"]))
        attempt(lambda: __import__("hooklog.adapters.lightning"))
        attempt(lambda: __import__("hooklog.adapters.fabric"))

        for name in ("pytorch_lightning", "lightning_fabric"):
            del sys.modules[name]
        import lightning_fabric, pytorch_lightning
        from hooklog.adapters.fabric import attach
        from hooklog.adapters.lightning import HookLogMixin

        attempt(lambda: attach(lightning_fabric.Fabric()))
        pytorch_lightning.__version__ = "1.8.6"
        attempt(lambda: type("Net", (HookLogMixin, pytorch_lightning.LightningModule), {}))
    """
    no_lightning, no_fabric, old_fabric, old_lightning = python(
        "-c", program, path=[OLD_LIGHTNING]
    ).splitlines()
    assert "hooklog[lightning] needs" in no_lightning
    assert "hooklog[fabric] needs" in no_fabric
    assert "2.1.4 or newer, and found 1.9.5" in old_fabric
    assert "1.9.5 or newer, and found 1.8.6" in old_lightning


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
        ("epoch_key_on_one_rank", {"rare": 4.0}),
        ("step_key_on_one_rank", {"rare": 4.0}),
        ("step_key_lost_on_one_rank", {"rare": 4.0}),
        ("late_and_alone", {"rare": 4.0}),
        ("at_the_end_alone", {"rare": 4.0}),
        ("metric_on_one_rank", {"a": 4.0, "b": 2.0}),
    ],
)
def test_two_ranks_get_the_right_values_with_the_switch_and_are_told_without(ranks, name, values):
    for outcome in ranks(f"{name}, exact"):
        assert outcome["monitored"] == {key: value for key, _, value in outcome["rows"]} == values
    told = "HookLogWarning" if name == "uneven_sizes" else "LogbookStateError"
    outcome = ranks(f"{name}, native")[1]
    assert outcome.startswith(told)
    assert "hooklog_exact = True" in outcome


@pytest.mark.parametrize(
    "name",
    [
        *(f"late in {hook}" for hook in LATE_HOOKS),
        "alone after validation",
        "alone_before_the_users_collective",
        "read_on_one_rank",
    ],
)
def test_a_rank_that_would_sync_alone_raises_wherever_the_other_is_stuck(ranks, name):
    told = "LogbookStateError: Rank 1 is about to sync `rare`, but rank 0 has gone on without it."
    assert ranks(name)[1].startswith(told)


def test_ranks_that_sync_the_same_keys_at_different_times_are_left_alone(ranks):
    assert ranks("slow_or_shifted_but_sound") == [[1.0], [1.0]]
    assert ranks("sending_ahead") == [{"x": 1.0}] * 2


def test_one_rank_may_run_and_save_a_trainer_of_its_own(ranks):
    assert ranks("own_trainer") == [None, [{"loss_step": 16.0}]]


def test_a_rank_stops_using_the_store_when_the_first_has_finished(ranks):
    assert ranks("slow_at_the_end") == [[], [False]]


def test_checking_the_step_keys_takes_no_collective(ranks):
    for plain, checked in ranks("collectives"):
        assert plain == checked > 0


def test_where_lightning_is_right_on_two_ranks_the_switch_changes_nothing(ranks):
    first, second = ranks("sound, exact")
    assert [first, second] == ranks("sound, native")
    assert first["after_first_batch"] == {"mean": 0.5, "mean_step": 0.5, "first": 3.0}
    assert (first["monitored"]["own"], second["monitored"]["own"]) == (5.0, 6.0)
    assert (first["records"], second["records"]) == (3, 0)


def test_ranks_may_validate_on_different_numbers_of_batches(ranks):
    native, exact = ranks("uneven_validation")[0]
    assert native == {"val": 2.25}
    steps = [["val_step", 0, 1.5], ["val_step", 1, 0.0], ["val_step", 2, 0.0]]
    assert exact == [["val_epoch", 1, 0.75], *steps]


def test_each_process_group_reduces_on_its_own_and_its_first_rank_feeds_the_sinks(ranks):
    assert ranks("groups") == [[[{"val": 0.0}, 1]] * 2, [[{"val": 3.0}, 1]] * 2]


def test_a_value_delivered_at_once_is_reduced_over_the_ranks(ranks):
    assert ranks("delivered_at_once")[0] == [["ranks", 2, 3.0]]


def test_two_ranks_resume_to_the_uninterrupted_records(ranks):
    for resumed, uninterrupted in ranks("resumed")[0]:
        assert len(resumed) == 10
        assert resumed == uninterrupted


@pytest.mark.parametrize("name", [name for name in FAILURES if name != "second dies"])
def test_a_checkpoint_saved_on_an_exception_holds_the_values_of_all_ranks(ranks, name):
    _, uninterrupted = ranks("resumed")[0][0]
    resumed = ranks(f"resume, {name}")[0]
    assert len(resumed) >= 6
    assert resumed == uninterrupted[-len(resumed) :]


def test_a_checkpoint_without_a_dead_ranks_values_gives_a_warning(ranks):
    assert ["resumed in the middle" in it for it in ranks("resume, second dies")] == [True, True]


def test_the_values_of_two_ranks_resume_on_one(folder, tmp_path):
    model = Net()
    with pytest.warns(HookLogWarning, match="resumed in the middle"):  # for the Metric's state
        run(model, tmp_path, checkpoint=folder / "resumed" / "on_train_batch_start-3.ckpt")
    first_epoch = next(record for record in model.records if "loss_epoch" in record.values)
    assert first_epoch.values["loss_epoch"] == (16 + 1016 + 9 + 1009 + 4 + 1) / 6


def test_under_ddp_spawn_the_rules_travel_and_the_sinks_hear_from_the_first_rank(folder):
    records = [json.loads(line) for line in (folder / "spawned.jsonl").read_text().splitlines()]
    assert records[4:] == [{"loss_epoch": 507.5, "own": 30.0, "top": 1016.0}, {"late": 1.0}]
