import json
from dataclasses import asdict

import pytest

from hooklog._cli.main import main
from hooklog._dry_run.report import as_text, make_report
from hooklog._dry_run.results import Fault, ObservedRun, SeenKey
from tests.dry_run.kit import dry_run

SHOW = """\
import json, sys
facts = [__name__, sys.argv[1:], sys.path[0], "torch" in sys.modules, hasattr(sys, "own")]
print(json.dumps(facts))
"""


@pytest.mark.parametrize("target", [["my train.py"], ["-m", "my train"], ["--", "my train.py"]])
def test_the_command_runs_as_under_python_itself(target, tmp_path):
    (tmp_path / "my train.py").write_text(SHOW)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.own = True")
    arguments = ["--format", "x", "-m", "a b", "--", "--help"]
    result = dry_run(tmp_path, *target, *arguments, path=tmp_path / "site")
    shown = json.loads(result.errors.splitlines()[-2])
    assert shown == ["__main__", arguments, str(tmp_path.resolve()), False, True]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("print('done')", "trained nothing"),
        ("1 / 0", "failed with exit status 1"),
        ("import os; os.abort()", "failed with exit status"),
    ],
)
def test_a_script_that_crashes_or_trains_nothing_is_never_a_pass(code, words, tmp_path):
    (tmp_path / "train.py").write_text(code)
    result = dry_run(tmp_path, "--format", "json", "train.py")
    report = result.report
    assert (result.status, report["status"], report["runs"]) == (2, 2, [])
    assert words in report["failure"] and words in result.errors


@pytest.mark.parametrize(
    ("words", "message"), [([], "name a script"), (["python", "x.py"], "no file `python`")]
)
def test_a_missing_script_is_named(words, message, capsys):
    assert main(["dry-run", *words]) == 2
    assert message in capsys.readouterr().err


def test_no_batches_at_all_are_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["dry-run", "--batches", "0", "train.py"])
    assert "at least 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("run", "status"),
    [
        ({}, 0),
        ({"faults": [Fault("HL007", "", "", "warning")]}, 0),
        ({"faults": [Fault("HL006", "", "")]}, 1),
        ({"finished": False}, 2),
        ({"steps": 0}, 2),
    ],
)
def test_the_status_of_a_script_that_exits_with_0(run, status):
    run = ObservedRun("Keras", "fit", "Net", **{"finished": True, "steps": 1, **run})
    assert make_report(0, [asdict(run)])["status"] == status


def test_a_key_stays_text_in_a_terminal():
    run = ObservedRun(
        "Keras", "fit", "Net", keys=[SeenKey("a\x1b[2J\n::error::b", "hook", "train", "step")]
    )
    assert r"a\x1b[2J\n::error::b  hook" in as_text(make_report(0, [asdict(run)]))
