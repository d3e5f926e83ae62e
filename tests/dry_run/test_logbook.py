"""Loops around a logbook that need no framework."""

import re

import pytest

from tests.dry_run.kit import assert_faults, dry_run, dry_run_each, write

PLAIN = """
import itertools, math
from hooklog import Logbook
from hooklog.sinks import CsvSink

with Logbook(sinks=[CsvSink("metrics.csv")]) as book:
    best = book.monitor("loss", stage="val", patience=10**9)
    book.derive("ppl", math.exp, "loss")
    for epoch in range(10**9):
        for _ in book.steps(itertools.count(), timing=False):
            book.log("loss", 1.0, on_epoch=True)
        for _ in book.steps(range(10**9), "val", timing=False):
            book.log("loss", 1.0)
        if best.should_stop:
            break
    book.summary("best", best.best or 0)
"""
HOOKS = """
from hooklog import Logbook, Registry, Stage

stages = {
    "train": Stage(step="after_batch", end="after_epoch"),
    "val": Stage(step="eval_batch", end="after_eval"),
    "test": Stage(step="test_batch"),
}
book = Logbook(Registry.from_stages(stages, before="before_run", after="after_run"))
book.monitor("error", stage="val")
logged = {"after_batch": "loss", "eval_batch": "error"}

def call(*hooks):
    for hook in hooks:
        with book.hook(hook):
            if hook in logged:
                book.log(logged[hook], 1.0)

call("before_run")
for epoch in range(10**9):
    call("after_batch", "after_batch", "eval_batch", "after_eval", "after_epoch")
call("test_batch", "after_run")
"""


def run(folder, script, old="", new="", options=()):
    assert old in script
    write(folder, {"loop.py": script.replace(old, new, 1), "metrics.csv": ""})
    result = dry_run(folder, *options, "--format", "json", "loop.py")
    assert result.changed == []
    return result


def test_a_loop_with_steps_is_cut_and_ends_through_its_monitor(tmp_path):
    result = run(tmp_path, PLAIN, options=["--batches", "4", "--epochs", "3"])
    found = result.run("loop.py")
    assert (result.status, found["steps"], found["epochs"]) == (0, 12, 3)
    assert (found["stopped_at"], found["unreached"]) == (None, [])
    assert {(key, stage, level) for key, _, stage, level in result.keys("loop.py")} == {
        *((f"{key}_{it}", "train", it) for key in ("loss", "ppl") for it in ("step", "epoch")),
        ("loss", "val", "epoch"),
        ("ppl", "val", "epoch"),
        ("best", "train", "summary"),
    }
    assert result.monitors("loop.py") == {("The monitor in `val`", "loss", "loss")}


def test_a_loop_with_hooks_is_ended_and_what_it_never_reached_is_named(tmp_path):
    write(tmp_path, {"loop.py": HOOKS})
    result = dry_run(tmp_path, "loop.py")
    assert result.status == 0, result.errors
    assert "Logbook loop of loop.py, 4 steps in 2 epochs" in result.output
    assert "error from eval_batch" in result.output
    assert "ended the script at loop.py:15" in result.output
    assert "Never reached, and so not checked: test, after_run." in result.output


WARNS = PLAIN.replace("Logbook(", "Logbook(on_violation='warn', ")
OPPOSITE = "    book.monitor('loss', stage='val', mode='max')\n    book.derive"
FAULTS = [
    (PLAIN, '"loss", stage', '"los", stage', ("error HL006", "Did you mean `loss`")),
    (PLAIN, 'stage="val"', 'stage="vals"', ("warning HL006", "Did you mean `val`")),
    (PLAIN, '"loss", 1.0)', '"loss", 1.0) if epoch else 0', ("error HL006", "`loss`")),
    (PLAIN, "1.0, on_epoch", "'text', on_epoch", ("error HL010", "`loss`")),
    (WARNS, "1.0, on_epoch", "'text', on_epoch", ("warning HL010", "`loss`")),
    (PLAIN, "    book.derive", OPPOSITE, ("warning HL013", "mode='max'")),
    (HOOKS, 'monitor("error"', 'monitor("eror"', ("error HL006", "Did you mean `error`")),
    (HOOKS, 'monitor("error"', 'monitor("loss"', ("error HL006", "in stage `train`")),
    (HOOKS, '"error", stage="val"', '"loss", stage="train"', ("error HL006", "each step only")),
    (HOOKS, 'stage="val"', 'stage="test"', ("warning HL006", "never reached that stage")),
    (HOOKS, '"after_batch": "loss"', '"before_run": "x"', ("error HL001", "`before_run`")),
]
NO_END = """
from hooklog import Logbook

book = Logbook()
book.monitor("loss", stage="train")
while True:
    book.log("loss", 1.0, on_epoch=True)
    book.end_step()
"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    scripts = {f"{n}.py": text.replace(old, new, 1) for n, (text, old, new, _) in enumerate(FAULTS)}
    scripts["left.py"] = re.sub(r"( +)book\.log.*\n", r"\g<0>\1break\n", PLAIN)
    scripts["uncut.py"] = HOOKS.replace(', "after_epoch")\ncall', ")\ncall")
    scripts["no_end.py"] = NO_END
    scripts["two.py"] = PLAIN + PLAIN.replace("loss", "error")
    write(folder := tmp_path_factory.mktemp("loops"), scripts)
    return dry_run_each(folder, scripts, "hooklog._logbook.book")


@pytest.mark.parametrize("number", range(len(FAULTS)))
def test_a_fault_is_found_once(result, number):
    assert_faults(result.faults(f"{number}.py"), FAULTS[number][-1])
    assert result.has_status(f"{number}.py") and result.status == 1


def test_loops_that_are_left_early_count_and_feed_their_monitor(result):
    found = result.run("left.py")
    assert (found["steps"], found["epochs"], found["stopped_at"]) == (2, 2, None)
    assert result.monitors("left.py") == {("The monitor in `val`", "loss", "loss")}
    assert result.faults("left.py") == []


def test_an_epoch_that_cannot_be_cut_is_ended_after_100_steps(result):
    assert result.has_status("uncut.py") and result.faults("uncut.py") == []
    assert result.run("uncut.py")["steps"] == 100


def test_a_monitor_is_not_called_fed_if_no_epoch_has_ended(result):
    assert result.monitors("no_end.py") == {("The monitor in `train`", "loss", None)}
    assert result.faults("no_end.py") == []


def test_logbooks_that_follow_each_other_are_runs_of_their_own(result):
    runs = result.report["runs"]
    assert [it["steps"] for it in runs if it["model"] == "two.py"] == [6, 6]


def test_a_crash_that_the_script_catches_is_no_pass(tmp_path):
    script = PLAIN.replace("with Logbook", "with contextlib.suppress(ZeroDivisionError), Logbook")
    result = run(tmp_path, f"import contextlib{script}", '"loss", 1.0)', '"loss", 1 / 0)')
    assert (result.status, result.run("loop.py")["finished"]) == (2, False)


def test_a_loop_that_crashes_is_no_pass(tmp_path):
    result = run(tmp_path, HOOKS, "range(10**9)", "(1 / it for it in (1, 0))")
    assert (result.status, result.run("loop.py")["steps"]) == (2, 2)
    assert "ZeroDivisionError" in result.errors
