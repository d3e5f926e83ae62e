import os
import signal
import subprocess
import sys
import time

import pytest

from tests.dry_run.kit import dry_run, files, write

# As under torchrun, the rank has a session of its own. It also ignores polite signals.
SCRIPT = """
import os, signal, subprocess, sys, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
open("best.pt", "w").close()
if len(sys.argv) == 1:
    subprocess.Popen([sys.executable, __file__, "rank"], start_new_session=True)
else:
    print("started", flush=True)
time.sleep(300)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_dry_run_leaves_no_process_and_no_trace(send, number, tmp_path_factory):
    project, scratch = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("scratch")
    write(project, {"train.py": SCRIPT, "best.pt": "a week's work"})
    before = files(project)
    process = subprocess.Popen(
        [sys.executable, "-m", "hooklog", "dry-run", "--allow-unguarded", "train.py"],
        cwd=project,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert b"started\n" in iter(process.stderr.readline, b"")
    send(process.pid, number)
    start = time.monotonic()
    process.communicate()  # the pipe ends when the last process that holds it does
    assert time.monotonic() - start < 250
    assert (files(project), os.listdir(scratch)) == (before, [])


def test_the_script_does_not_outlive_a_killed_warden(tmp_path):
    code = "import os, time; os.kill(os.getppid(), 9); time.sleep(60); print('lived on')"
    (tmp_path / "train.py").write_text(code)
    result = dry_run(tmp_path, "train.py")
    assert result.status == 2 and "lived on" not in result.errors
