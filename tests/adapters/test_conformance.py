"""The adapters' one promise, held against a real run of each framework.

A module in `drivers/` has:

PRESET              the name of the adapter's preset
framework_hooks()   the names of the hooks that the installed framework has
run(probe, folder)  trains for real, calls `probe(...)` in every hook, and returns the
                    (key, step, value) rows that the framework's own logger received
UNREACHABLE         optional: {hook: why no local run can reach it}; such a hook must be forbidden
"""

import importlib
import itertools
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest

from hooklog import HookLogError, LoggingForbiddenError, Registry

FRAMEWORKS = sorted(path.stem for path in Path(__file__).with_name("drivers").glob("*.py"))
PAIRS = list(itertools.product([None, False, True], repeat=2))


class Probe:
    def __init__(self, registry):
        self.registry = registry
        self.names = {}
        self.visited = set()
        self.wrong = []
        self.groups = defaultdict(list)
        self.values = itertools.count(1)

    def __call__(self, hook, log, *, step=None, epoch=None):
        """Call `log(name, value, on_step=, on_epoch=)` with each pair of options.

        `step` and `epoch` are (group, axis) pairs. Values of one group are reduced into one row,
        which the logger must receive at `axis`. The driver works both out from the framework's
        counters, never from hooklog's. Either may be left out where the hook forbids that level.
        """
        self.visited.add(hook)
        rule = self.registry[hook]
        for pair in PAIRS:
            name = self.names.setdefault((hook, pair), f"probe{len(self.names)}")
            value = float(next(self.values) ** 2 % 251)
            on_step, on_epoch = rule.fill(*pair)
            legal = on_step in rule.allowed_on_step and on_epoch in rule.allowed_on_epoch
            legal = legal and (on_step or on_epoch)
            try:
                log(name, value, on_step=pair[0], on_epoch=pair[1])
            except HookLogError as error:
                unexplained = isinstance(error, LoggingForbiddenError) and not error.reason
                if legal or unexplained or hook not in str(error):
                    self.wrong.append((hook, pair, error))
                continue
            if not legal:
                self.wrong.append((hook, pair, "accepted"))
                continue
            forked = on_step and on_epoch
            for level, is_on, place in (("step", on_step, step), ("epoch", on_epoch, epoch)):
                if is_on:
                    self.groups[f"{name}_{level}" if forked else name, place[0], place[1]].append(
                        value
                    )

    def describe(self, key):
        call = next(call for call, name in self.names.items() if name == key.partition("_")[0])
        return f"{key}: {call}"


@pytest.fixture(scope="module", params=FRAMEWORKS)
def driver(request):
    return importlib.import_module(f"tests.adapters.drivers.{request.param}")


def test_each_call_is_refused_or_arrives_once_at_its_step_reduced_as_asked(driver, tmp_path):
    registry = Registry.preset(driver.PRESET)
    probe = Probe(registry)
    rows = driver.run(probe, tmp_path)

    assert probe.wrong == []
    unreachable = getattr(driver, "UNREACHABLE", {})
    assert set(registry) - probe.visited == set(unreachable)
    assert not [hook for hook in unreachable if registry[hook].allowed_on_step]
    wanted, got = defaultdict(list), defaultdict(list)
    for (key, _, axis), values in probe.groups.items():
        wanted[key].append((axis, fmean(values)))
    for key, axis, value in rows:
        if ours := re.search(r"probe\d+(_step|_epoch)?", key):
            got[ours[0]].append((axis, float(value)))
    assert wanted
    assert got.keys() == wanted.keys()
    for key, expected in wanted.items():
        close = [pytest.approx(row, rel=1e-5) for row in sorted(expected)]
        assert sorted(got[key]) == close, probe.describe(key)


def test_the_preset_has_every_hook_of_the_installed_framework(driver):
    hooks = set(driver.framework_hooks())
    assert hooks
    assert hooks - set(Registry.preset(driver.PRESET)) == set()
