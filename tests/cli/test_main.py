import os
import subprocess
import sys

import pytest

COMMANDS = ["--help", "rules", "schema", "check --format json", "dry-run --format json a.py"]


def hooklog(command, folder, **variables):
    (folder / "a.py").touch()
    return subprocess.run(
        f'"{sys.executable}" -m hooklog {command}',
        shell=True,
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("command", "unbuffered"), [*((it, "") for it in COMMANDS), ("--help", "1"), ("rules", "1")]
)
def test_a_full_disk_is_exit_status_2_and_one_line(command, unbuffered, tmp_path):
    done = hooklog(f"{command} > /dev/full", tmp_path, PYTHONUNBUFFERED=unbuffered)
    assert done.returncode == 2
    assert done.stderr.endswith("hooklog: cannot write the output: No space left on device.\n")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("redirection", [">&-", "> /dev/full 2>&1"])
def test_so_is_an_output_that_is_closed_or_has_no_room_for_the_message(redirection, tmp_path):
    done = hooklog(f"schema {redirection}", tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
