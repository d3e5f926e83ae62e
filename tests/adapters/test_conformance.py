"""The adapters' one promise, held against a real run of each framework.

A module in `drivers/` has:

PRESET              the name of the adapter's preset
framework_hooks()   the names of the hooks that the installed framework has
run(probe, folder)  trains for real, calls `probe(...)` in every hook, and returns the
                    (key, step, value) rows that the framework's own logger received
train(trial)        trains as the `Trial` says, on one rank or two, and returns the weights
UNREACHABLE         optional: {hook: why no local run can reach it}; such a hook must be forbidden
"""

import gc
import importlib
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from hooklog import Registry
from hooklog.testing import assert_conforms

FRAMEWORKS = sorted(path.stem for path in Path(__file__).with_name("drivers").glob("*.py"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def driver_of(framework):
    return importlib.import_module(f"tests.adapters.drivers.{framework}")


def run_trials(driver):
    assert_conforms(Registry.preset(driver.PRESET), train=driver.train)


@pytest.fixture(scope="module", params=FRAMEWORKS)
def driver(request):
    return driver_of(request.param)


def test_each_call_is_refused_or_arrives_once_at_its_step_reduced_as_asked(driver, tmp_path):
    assert_conforms(
        Registry.preset(driver.PRESET),
        lambda probe: driver.run(probe, tmp_path),
        unreachable=getattr(driver, "UNREACHABLE", ()),
    )


def test_the_preset_has_every_hook_of_the_installed_framework(driver):
    hooks = set(driver.framework_hooks())
    assert hooks
    assert hooks - set(Registry.preset(driver.PRESET)) == set()


def test_training_is_unchanged_and_a_resume_counts_no_step_twice(driver):
    run_trials(driver)


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory):
    """The selected frameworks share one launch, since starting a process costs seconds."""
    folder = tmp_path_factory.mktemp("ranks")
    tests = [it for it in request.session.items if "launch" in it.fixturenames]
    selected = [it.callspec.params["framework"] for it in tests if it.module is request.module]
    command = [*TORCHRUN, "-m", "tests.adapters.test_conformance", folder, *selected]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=900)
    return folder, done.stderr


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_ranks_give_the_same_as_one(launch, framework):
    folder, errors = launch
    outcomes = [path.read_text() for path in folder.glob(f"{framework}.*")]
    assert outcomes == ["conforms"] * 2, "\n".join(outcomes) or errors


if __name__ == "__main__":
    import torch

    torch.distributed.init_process_group("gloo")
    for name in sys.argv[2:]:
        outcome = "conforms"
        try:
            module = driver_of(name)
            gc.freeze()  # some frameworks start each run with a full collection
            run_trials(module)
        except AssertionError:
            outcome = traceback.format_exc()
        Path(sys.argv[1], f"{name}.{torch.distributed.get_rank()}").write_text(outcome)
    torch.distributed.destroy_process_group()
