import gc
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hooklog._check.run import PARALLEL_FROM
from hooklog._cli.main import main
from tests.check.harness import FAULT, HEAD, found, write

TWO_FAULTS = FAULT + "    def on_epoch_end(self): ...\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(files, *arguments):
        write(tmp_path, files)
        return main(["check", *arguments]), *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


def codes(result):
    return [finding["code"] for finding in json.loads(result[1])]


def test_text_shows_the_line_the_path_and_the_fix(run):
    code = FAULT.replace("self.log(", "self.write()\n    def write(self):\n        self.log(")
    thresholds = gc.get_threshold()
    status, out, err = run({"net.py": code})
    assert (status, gc.get_threshold()) == (1, thresholds)
    assert out.splitlines() == [
        "net.py:6:9: HL001 log() is not allowed in `on_train_end`: the last epoch has already "
        "been written.",
        "  6 | self.log('x', 1)",
        "  path: Net.on_train_end (line 3) -> write (line 4) -> log (line 6)",
        "  fix: Log it in `on_train_epoch_end` instead.",
    ]
    assert "lightning-2.6" in err


def test_json_is_all_that_stdout_holds(run):
    assert run({}, "--format", "json")[:2] == (0, "[]\n")
    (finding,) = json.loads(run({"net.py": FAULT}, "--format", "json")[1])
    assert "on_train_end" in finding.pop("message")
    assert finding == {
        "code": "HL001",
        "path": "net.py",
        "line": 4,
        "column": 9,
        "hook": "on_train_end",
        "fix": "Log it in `on_train_epoch_end` instead.",
    }


def test_github_gets_one_annotation_for_each_finding(run):
    out = run({"a,b:%.py": FAULT}, "--format", "github")[1]
    assert out.startswith("::error file=a%2Cb%3A%25.py,line=4,col=9,title=hooklog HL001::HL001 ")
    assert out.count("\n") == 1


@pytest.mark.parametrize("form", ["text", "json", "github"])
def test_names_and_keys_stay_text(form, run):
    key = repr("\x1b[2J\n::stop-commands::x\r##[error]\x9b")
    code = FAULT.replace("on_train_end", "training_step").replace("'x'", key)
    code += f"        self.log({key}, 1, True)  # \x1b[0m ##[group]"
    folder = "::warning::\x1b[31m\n::add-mask::x"
    files = {f"{folder}/net.py": code, f"{folder}/requirements.txt": "lightning==2.5"}
    status, out, err = run(files, "--format", form, "--ignore", "HL009", "--verbose")
    assert (status, "HL005" in out) == (1, True)
    assert (out + err).replace("\n", "").isprintable()
    assert "##[" not in out + err
    commands = re.findall(r"^\s*::(\S+)", out + err, re.MULTILINE)
    assert commands == ["error"] * (form == "github")


@pytest.mark.parametrize(
    ("settings", "arguments", "expected"),
    [
        ("", "", ["HL001", "HL004"]),
        ('select = ["HL004"]', "", ["HL004"]),
        ('ignore = ["hl004"]', "", ["HL001"]),
        ('ignore = ["HL004"]', "--select HL004,HL002", ["HL004"]),
        ("", "--ignore HL001", ["HL004"]),
        ('exclude = ["old"]', "", []),
        ('exclude = ["old/*.py"]', "old/net.py", []),
        ("", "--exclude net.py", []),
        ('ignore = ["HL001"]', "--preset lightning-1.7", []),
    ],
)
def test_settings_and_options_choose_what_is_reported(settings, arguments, expected, run):
    files = {"old/net.py": TWO_FAULTS, "hooklog.toml": f"[check]\n{settings}"}
    assert codes(run(files, "--format", "json", *arguments.split())) == expected


def test_a_preset_replaces_the_rules_found_and_lies_under_a_file_that_is_named(run):
    files = {"net.py": TWO_FAULTS, "hooklog.toml": '[hooks]\non_train_end = "epoch-only"'}
    assert codes(run(files, "--format", "json")) == ["HL004"]
    old = ("--format", "json", "--preset", "lightning-1.7")
    assert codes(run(files, *old)) == ["HL001"]
    assert codes(run(files, *old, "--config", "hooklog.toml")) == []


def test_a_broken_pyproject_of_someone_elses_is_passed_over(run):
    files = {"template/pyproject.toml": "name = {{ x }}", "template/net.py": FAULT}
    assert codes(run(files, "--format", "json")) == ["HL001"]


def test_every_command_stops_at_a_broken_pyproject_only_if_it_has_our_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").touch()
    for text, status in (("name = {{ x }}", 0), ("[tool.hooklog]\nname = {{ x }}", 2)):
        (tmp_path / "pyproject.toml").write_text(text)
        assert (main(["check"]), main(["rules"])) == (status, status)


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ("", "net.py nowhere", "no file or folder `nowhere`"),
        ("", "--preset lightnin", "Did you mean `lightning`"),
        ("selct = []", "", "check.selct: unknown key. Did you mean `select`"),
        ('ignore = ["HL9"]', "", "there is no code 'HL9'"),
        ('exclude = "old"', "", "check.exclude"),
    ],
)
def test_a_job_that_cannot_be_done_exits_2(settings, arguments, words, run):
    files = {"net.py": FAULT, "hooklog.toml": f"[check]\n{settings}"}
    status, out, err = run(files, *arguments.split())
    assert (status, out) == (2, "")
    assert words in err


def test_the_pre_commit_hook_runs_the_checker(run):
    hooks = (Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text(encoding="utf-8")
    program, command, *options = shlex.split(re.search("entry: (.*)", hooks)[1])
    assert (program, command) == ("hooklog", "check")
    assert run({"net.py": FAULT}, *options, "net.py")[0] == 1
    assert "yaml" in re.search("types_or: (.*)", hooks)[1]


MIXED = (
    HEAD
    + """class Net(L.LightningModule):
    def training_step(self, batch):
        self.log("loss", 1, on_epoch=True)
        self.log("lr", 1, **self.options)
L.pytorch.callbacks.EarlyStopping("loss"), L.pytorch.callbacks.EarlyStopping(config.key)
"""
)


def test_the_last_line_counts_what_was_judged_and_what_was_skipped(run):
    status, out, err = run({"net.py": MIXED})
    assert (status, out) == (0, "")
    assert err.splitlines()[1:] == [
        "hooklog: no findings in 1 file; judged 1 class, 1 call, 1 monitor; "
        "skipped 1 call, 1 monitor (--verbose says why)"
    ]


@pytest.mark.parametrize(("flag", "expected"), [("--verbose", 0), ("--strict", 1)])
def test_the_reasons_go_to_stderr_and_only_strict_fails_for_them(flag, expected, run):
    status, out, err = run({"net.py": MIXED}, flag, "--format", "json")
    assert (status, out) == (expected, "[]\n")
    assert err.splitlines()[1:3] == [
        "hooklog: net.py:5: skipped this call: the value of `on_step` is not known",
        "hooklog: net.py:6: skipped this monitor: its key is only known at run time",
    ]


def test_strict_passes_if_everything_was_judged(run):
    assert run({"net.py": FAULT.replace("train_end", "train_start")}, "--strict")[0] == 0


@pytest.mark.parametrize(
    ("code", "words", "absent"),
    [
        ("x = 1  # import keras", "recognised no class", "Keras"),
        ("from tensorflow import keras", "this project uses Keras", "Transformers"),
        ("import os, transformers", "this project uses Transformers", "Keras"),
        ("import transformers\n" + FAULT, "judged 1 class", "Transformers"),
    ],
)
def test_it_says_what_kind_of_project_it_cannot_check(code, words, absent, run):
    err = run({"net.py": code})[2]
    assert (words in err, absent in err) == (True, False)


def test_many_projects_give_the_same_reports_on_several_cores(tmp_path):
    files = {f"{name}/{n}.py": "" for name in "ab" for n in range(PARALLEL_FROM // 2)}
    files |= {"a/setup.py": FAULT, "b/setup.py": TWO_FAULTS}
    write(tmp_path, files)
    command = [sys.executable, "-m", "hooklog", "check", "--format", "json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    said = [(it["path"], it["line"], it["code"]) for it in json.loads(done.stdout)]
    assert (done.returncode, said) == (1, found(tmp_path, {}, "a") + found(tmp_path, {}, "b"))
    assert len(said) == 3
