import json
import os
import subprocess
import sys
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


def hooklog(command, folder, stdout=subprocess.PIPE, unbuffered=""):
    (folder / "a.py").touch()
    write(folder / "run", step(0, loss=1.0))
    return subprocess.run(
        f'"{sys.executable}" -m hooklog {command}',
        shell=True,
        cwd=folder,
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_the_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit) as caught:
        main(["--version"])
    assert (caught.value.code, capsys.readouterr().out) == (0, f"hooklog {version('hooklog')}\n")


@pytest.mark.parametrize(
    ("command", "unbuffered"), [*((it, "") for it in COMMANDS), ("--help", "1"), ("rules", "1")]
)
def test_a_full_disk_is_exit_status_2_and_one_line(command, unbuffered, tmp_path):
    done = hooklog(f"{command} > /dev/full", tmp_path, unbuffered=unbuffered)
    assert done.returncode == 2
    assert done.stderr.endswith("hooklog: cannot write the output: No space left on device.\n")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_a_closed_pipe_is_exit_status_2_with_no_complaint(command, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        done = hooklog(command, tmp_path, stdout=pipe)
    assert (done.returncode, "pipe" in done.stderr.lower()) == (2, False)


@pytest.mark.parametrize(
    "command", ["schema >&-", "schema 1< a.py", "schema > /dev/full 2>&1", "typo 2> /dev/full"]
)
def test_so_is_an_output_that_is_closed_or_has_no_room_for_the_message(command, tmp_path):
    done = hooklog(command, tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)


def test_notes_stay_out_of_the_output_when_standard_error_is_closed(tmp_path):
    assert (
        "training_step" in json.loads(hooklog("rules --format json 2>&-", tmp_path).stdout)["hooks"]
    )
