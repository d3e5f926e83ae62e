"""A program that stands between hooklog and the user's command, and outlives both.

Usage: warden.py LIFELINE FOLDER COMMAND...

It has the kernel refuse the command's writes outside FOLDER. LIFELINE is a pipe that closes when
hooklog ends, even by SIGKILL. The warden then kills every process that the command started, and
removes FOLDER. It imports the standard library alone.
"""

import ctypes
import os
import select
import shutil
import signal
import stat
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_GRACE_SECONDS = 10  # for ranks that end a little later than the script
_LIBC = ctypes.CDLL(None, use_errno=True)

# From <linux/prctl.h> and <linux/landlock.h>.
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 36, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in (4, 5, 6, 7, 8, 10, 11, 12, 13))  # all but making sockets
_LANDLOCK = _LIBC.syscall(_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0

CAN_FORBID_WRITES = _LANDLOCK >= 3  # version 2 lets a program truncate any file


def run(command: list[str], folder: str, environment: dict[str, str]) -> int:
    """Run `command` under a warden, and return its exit status."""
    lifeline, our_end = os.pipe()
    words = [sys.executable, "-I", "-S", "-B", __file__, str(lifeline), folder, *command]
    # The script's output goes to standard error, which leaves standard output to the report.
    warden = subprocess.Popen(words, env=environment, stdout=sys.__stderr__, pass_fds=[lifeline])
    try:
        return warden.wait()
    finally:
        os.close(lifeline)
        os.close(our_end)
        warden.wait()


def remove(folder: str) -> None:
    """Remove the temporary folder. `tempfile` would change permissions through its links."""
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _watch(lifeline: int, folder: str, command: list[str]) -> int:
    # We leave the terminal's process group, to outlive it. The command stays, for input and Ctrl-C.
    group = os.getpgrp()
    os.setpgid(0, 0)
    _set_option(_SET_CHILD_SUBREAPER, 1)  # orphans become our children

    def prepare() -> None:
        os.setpgid(0, group)
        _set_option(_SET_PDEATHSIG, signal.SIGKILL)  # if we are killed too
        if _LANDLOCK >= 2:  # version 1 forbids all renaming between folders
            _forbid_writes(folder)

    def hooklog_runs() -> bool:
        """Wait a moment, and return whether hooklog is still there."""
        return not select.select([lifeline], [], [], 0.02)[0]

    script = subprocess.Popen(command, preexec_fn=prepare)
    for number in (signal.SIGTERM, signal.SIGHUP):  # as when a scheduler ends all of a job
        signal.signal(number, lambda *_: script.kill())
    while script.poll() is None and hooklog_runs():
        pass
    deadline = time.monotonic() + _GRACE_SECONDS
    while script.poll() == 0 and time.monotonic() < deadline and _has_children() and hooklog_runs():
        pass
    script.kill()
    status = script.wait()
    _kill_children()
    if not hooklog_runs():
        remove(folder)
    return status if status >= 0 else 128 - status


def _forbid_writes(folder: str) -> None:
    """Have Landlock refuse each write outside `folder`, by this process and its children."""
    write = _WRITE_FILE | _TRUNCATE if CAN_FORBID_WRITES else _WRITE_FILE
    everything = write | _CHANGE_FOLDER
    ruleset = _call(_CREATE_RULESET, struct.pack("Q", everything), ctypes.c_size_t(8), 0)
    allowed = {folder: everything, "/dev": everything, "/proc": write}
    if stat.S_ISREG(os.fstat(2).st_mode):
        allowed["/proc/self/fd/2"] = write  # for a script that opens /dev/stdout
    for path, rights in allowed.items():
        _call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, os.open(path, os.O_PATH)), 0)
    _set_option(_SET_NO_NEW_PRIVS, 1)
    _call(_RESTRICT_SELF, ruleset, 0)


def _set_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, int(value), 0, 0, 0)


def _call(number: int, *args: object) -> int:
    result: int = _LIBC.syscall(number, *args)
    if result < 0:
        raise OSError(ctypes.get_errno(), "Landlock failed")
    return result


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _kill_children() -> None:
    """Kill all descendants. A killed child's children become ours, and go in the next round."""
    while _has_children():
        for file in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                parent = (file / "stat").read_bytes().rpartition(b")")[2].split()[1]
                if int(parent) == os.getpid():
                    os.kill(int(file.name), signal.SIGKILL)
        time.sleep(0.02)


if __name__ == "__main__":
    sys.exit(_watch(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
