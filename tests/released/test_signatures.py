"""The release's names, arguments, fields and flags are all still there."""

import re
import shutil
from pathlib import Path

import pytest

import hooklog
from hooklog._cli.main import main
from hooklog.runs import OptimizerError, RunError
from tests.released.signatures import breaks, dump

STORED = Path(__file__).with_name("signatures.txt").read_text()
# The logbook's default is None, to tell it from an explicit "raise". It does what it did.
RELEASED = STORED.replace("on_violation='raise', group", "on_violation=None, group").splitlines()
SOURCE = Path(hooklog.__file__).parents[1]
FLAGS = {
    "check": "--format --select --ignore --exclude --config --preset",
    "diff": "--atol --rtol --step --since --ignore --html --format",
    "rules": "--format --config --preset",
    "schema": "--help",
}
BASES = {
    hooklog.InvalidLogError: ValueError,
    hooklog.KeyConflictError: Exception,
    hooklog.LevelNotAllowedError: Exception,
    hooklog.LogbookStateError: RuntimeError,
    hooklog.LoggingForbiddenError: Exception,
    hooklog.NoActiveHookError: Exception,
    hooklog.RuleError: ValueError,
    hooklog.UnknownHookError: RuntimeError,
    hooklog.UnknownKeyError: KeyError,
    OptimizerError: ValueError,
    RunError: Exception,
}


def test_no_signature_is_broken():
    assert breaks(RELEASED, dump(SOURCE)) == []


def test_the_comparison_finds_a_removed_argument_and_a_removed_name(tmp_path):
    package = shutil.copytree(
        SOURCE / "hooklog", tmp_path / "hooklog", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "sinks" / "_console.py").write_text(
        "class ConsoleSink:\n    def __init__(self, *, file=None): ...\n"
    )
    assert breaks(RELEASED, dump(tmp_path)) == [
        "hooklog.sinks.ConsoleSink.__call__: Public object was removed",
        "hooklog.sinks.ConsoleSink.__init__: Parameter was removed",
    ]


def test_by_default_a_logbook_raises_unless_it_shares_a_validator_that_warns():
    rules = hooklog.Registry.preset("lightning")
    with pytest.raises(hooklog.LoggingForbiddenError):
        hooklog.Logbook(rules).log("x", 1, hook="on_train_end")
    with pytest.warns(hooklog.HookLogWarning):
        hooklog.Logbook(hooklog.Validator(rules, on_violation="warn")).log("x", 1, hook="setup")


def test_the_tuples_that_users_unpack_keep_their_fields():
    assert hooklog.Record._fields == ("level", "stage", "step", "stage_step", "epoch", "values")
    assert hooklog.Reading._fields == ("value", "level", "stage", "step", "epoch")
    assert hooklog.Levels._fields == ("on_step", "on_epoch")


@pytest.mark.parametrize("error", BASES)
def test_errors_are_caught_by_the_same_clauses(error):
    assert issubclass(error, hooklog.HookLogError)
    assert issubclass(error, BASES[error])


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
