"""What needs a process of its own: other Lightnings, two ranks, the examples."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLD_LIGHTNING = Path(sys.prefix, "lightning-1.9")


def python(*arguments, path=(), cwd=ROOT, **variables):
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


@pytest.mark.parametrize("path", [[], [OLD_LIGHTNING]], ids=["newest", "1.9"])
def test_the_adapter_serves_pytorch_lightning_without_importing_the_other_package(path, tmp_path):
    program = """if True:
        import sys, pytest, pytorch_lightning
        status = pytest.main(sys.argv[1:])
        print(pytorch_lightning.__version__, "lightning" in sys.modules)
        sys.exit(status)
    """
    tests = ["tests/adapters/test_lightning.py", "tests/adapters/test_conformance.py"]
    options = ["-k", "lightning", "-p", "no:cacheprovider", "--basetemp", tmp_path]
    output = python(
        "-c", program, *tests, *options, path=path, LIGHTNING_PACKAGE="pytorch_lightning"
    )
    version, other_is_imported = output.split()[-2:]
    assert (version == "1.9.5", other_is_imported) == (bool(path), "False")


def test_a_missing_or_old_framework_names_the_extra_or_the_version():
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


@pytest.fixture(scope="module")
def spawned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spawned")
    python("-m", "tests.adapters.lightning_spawned", folder)
    return lambda name: [json.loads(line) for line in (folder / name).read_text().splitlines()]


def test_under_ddp_spawn_the_rules_travel_and_the_sinks_hear_from_the_first_rank(spawned):
    mean, ranks = spawned("trainer.jsonl")
    assert (mean[:2], list(mean[2])) == (["epoch", "train"], ["mean"])
    assert ranks == ["epoch", "train", {"ranks": 3.0}]


def test_two_fabric_processes_give_the_right_means(spawned):
    right = {"one": 1.0, "hundred": 100.0, "weighted": 1.0}
    assert spawned("fabric.jsonl")[0] == ["epoch", "train", right]
    assert {key: value for key, _, value in spawned("rows.json")[0][:3]} == right


def test_the_fabric_example_drops_the_padding_of_the_last_evaluation_batch(spawned):
    evaluations = [values for _, stage, values in spawned("fabric.jsonl") if stage == "val"]
    assert [(it["images"], it["accuracy"]) for it in evaluations] == [(5, pytest.approx(0.2))] * 2


@pytest.mark.parametrize(
    ("command", "key"),
    [
        (["lightning_digits.py"], "val_accuracy"),
        (["fabric_digits.py", "--devices", "2", "--folder"], "val/accuracy"),
    ],
)
def test_the_example_learns_the_digits(tmp_path, command, key):
    python(ROOT / "examples" / command[0], *command[1:], tmp_path, cwd=tmp_path)
    (path,) = tmp_path.rglob("metrics.csv")
    with path.open(newline="") as file:
        scores = [float(row[key]) for row in csv.DictReader(file) if row[key]]
    assert len(scores) == 5
    assert scores[-1] > 0.85
