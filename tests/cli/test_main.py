import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from importlib.metadata import version

import pytest

from hooklog._cli.main import main
from tests.runs.helpers import step, write

COMMANDS = [
    "--help",
    "--version",
    "rules",
    "schema",
    "check --format json",
    "diff run run",
    "dry-run --format json a.py",
]
NO_SPACE = "hooklog: cannot write the output: No space left on device.\n"


def call(command, output, folder, monkeypatch):
    """Run a command in this process. Closing `output` fails if it leaves text unwritten."""
    (folder / "a.py").touch()
    write(folder / "run", step(0, loss=1.0))
    monkeypatch.chdir(folder)
    with open(output, "w") as file, redirect_stdout(file):
        return main(command.split())


def shell(command, unbuffered=""):
    return subprocess.run(
        f'"{sys.executable}" -m hooklog {command}',
        shell=True,
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        capture_output=True,
        text=True,
    )


def test_the_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit) as caught:
        main(["--version"])
    assert (caught.value.code, capsys.readouterr().out) == (0, f"hooklog {version('hooklog')}\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_is_exit_status_2_and_one_line(command, tmp_path, monkeypatch, capfd):
    assert call(command, "/dev/full", tmp_path, monkeypatch) == 2
    assert capfd.readouterr().err.endswith(NO_SPACE)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_closed_pipe_is_exit_status_2_with_no_complaint(command, tmp_path, monkeypatch, capfd):
    reader, writer = os.pipe()
    os.close(reader)
    assert call(command, writer, tmp_path, monkeypatch) == 2
    assert "pipe" not in capfd.readouterr().err.lower()


@pytest.mark.parametrize(("command", "unbuffered"), [("--version", ""), ("--help", "1")])
def test_python_adds_nothing_to_that_as_it_exits(command, unbuffered):
    done = shell(f"{command} > /dev/full", unbuffered)
    assert (done.returncode, done.stderr) == (2, NO_SPACE)


@pytest.mark.parametrize(
    "command", ["schema >&-", "schema 1< /dev/null", "schema > /dev/full 2>&1", "typo 2> /dev/full"]
)
def test_an_output_that_is_closed_or_has_no_room_for_the_message_is_exit_status_2(command):
    done = shell(command)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)


def test_notes_stay_out_of_the_output_when_standard_error_is_closed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "training_step" in json.loads(shell("rules --format json 2>&-").stdout)["hooks"]
