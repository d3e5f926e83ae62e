"""The adapters' one promise, held against a real run of each framework.

A module in `drivers/` has:

PRESET              the name of the adapter's preset
framework_hooks()   the names of the hooks that the installed framework has
run(probe, folder)  trains for real, calls `probe(...)` in every hook, and returns the
                    (key, step, value) rows that the framework's own logger received
train(trial)        trains as the `Trial` says, on one rank or two, and returns the weights
UNREACHABLE         optional: {hook: why no local run can reach it}; such a hook must be forbidden

test_two_ranks.py runs `train` on two ranks.
"""

import importlib.util
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hooklog import Registry
from hooklog.testing import assert_conforms

FRAMEWORKS = sorted(path.stem for path in Path(__file__).with_name("drivers").glob("*.py"))


@pytest.fixture(scope="module", params=FRAMEWORKS)
def driver(request):
    return importlib.import_module(f"tests.adapters.drivers.{request.param}")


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
    assert_conforms(Registry.preset(driver.PRESET), train=driver.train)


@pytest.mark.parametrize("name", ["accelerate", "ignite", "keras", "transformers"])
@pytest.mark.parametrize(
    ("found", "named"),
    [(None, "cannot be imported"), (SimpleNamespace(__version__="0.1"), "found 0.1")],
    ids=["missing", "old"],
)
def test_a_framework_that_is_missing_or_too_old_names_the_extra(name, found, named, monkeypatch):
    monkeypatch.setitem(sys.modules, name, found)
    with pytest.raises(ImportError, match=rf"hooklog\[{name}\] needs .*{named}"):
        runpy.run_path(importlib.util.find_spec(f"hooklog.adapters.{name}").origin)
