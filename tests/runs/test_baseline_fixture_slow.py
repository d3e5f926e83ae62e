import os
import subprocess
import sys

import pytest

SUITE = """
import os, pytest

@pytest.mark.parametrize("name", ["../x", "..:x", "A", "a"])
def test_training(hooklog_baseline, name):
    with hooklog_baseline(atol=0.1) as recorder:
        recorder.dump(0, {"name": name})
        recorder.dump(1, {"loss": float(os.environ["LOSS"])})
"""
FAULTY = """
def test_empty(hooklog_baseline):
    with hooklog_baseline("kept"):
        pass

def test_crash(hooklog_baseline):
    with hooklog_baseline("kept") as recorder:
        recorder.dump(0, {"x": 1})
        raise ZeroDivisionError

def test_twice(hooklog_baseline):
    for _ in range(2):
        with hooklog_baseline() as recorder:
            recorder.dump(0, {"x": 1})
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *arguments, loss="1"):
        (tmp_path / "test_it.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}/tmp", *arguments]
        command += ["--disable-plugin-autoload", "-p", "hooklog"]  # the others take seconds to load
        environment = os.environ | {"LOSS": loss}
        return subprocess.run(command, cwd=tmp_path, env=environment, text=True, stdout=-1).stdout

    return run


def test_a_training_test_is_held_to_its_baseline(run_pytest, tmp_path):
    missing = run_pytest(SUITE)
    assert (
        "4 failed" in missing and "is missing. Write it with `pytest --hooklog-update`" in missing
    )
    assert not (tmp_path / "baselines").exists()

    assert "4 passed" in run_pytest(SUITE, "--hooklog-update")
    assert len({path.name.lower() for path in tmp_path.glob("baselines/test_it/*")}) == 4
    assert "4 passed" in run_pytest(SUITE, loss="1.05")

    changed = run_pytest(SUITE, loss="2")
    assert "4 failed" in changed and "First divergence at step 1: dump `loss`" in changed
    assert len(list(tmp_path.glob("tmp/*[0-9]/diff.html"))) == 4

    assert "4 passed" in run_pytest(SUITE, "--hooklog-update", loss="2")
    assert all('"loss"],2.0' in log.read_text() for log in tmp_path.glob("baselines/*/*/*.jsonl"))


def test_an_empty_or_crashed_run_does_not_replace_a_baseline(run_pytest, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "rank-0.jsonl").write_text("old")
    report = run_pytest(FAULTY, "--hooklog-update")
    assert "3 failed" in report and "is empty" in report and "Give each of its runs a" in report
    assert (tmp_path / "kept" / "rank-0.jsonl").read_text() == "old"


def test_the_plugin_loads_nothing_in_a_suite_that_does_not_use_it(run_pytest):
    source = """
import sys

def test_it():
    assert "hooklog._pytest_plugin" in sys.modules
    assert not {"numpy", "pydantic", "safetensors", "hooklog.runs"} & set(sys.modules)
"""
    assert "1 passed" in run_pytest(source)
