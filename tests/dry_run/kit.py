"""Runs `hooklog dry-run` as a user would."""

import ctypes
import errno
import json
import os
import shutil
import stat
import struct
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
_LIBC = ctypes.CDLL(None)
# Runs each argument as a command of `python`, in a fork. Imports take most of a test's time, and
# collecting garbage or shutting down takes much of theirs.
_EACH = """
import gc, multiprocessing, os, runpy, sys

gc.disable()
import {imports}

def run(*words):
    is_module = words[0] == "-m"
    sys.argv = list(words[is_module:])
    if is_module:
        runpy.run_module(words[1], None, "__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], None, "__main__")

for command in sys.argv[1:]:
    fork = multiprocessing.get_context("fork").Process(target=run, args=command.split())
    fork.start()
    fork.join()
    print(command, "has status", fork.exitcode, flush=True)
os._exit(0)
"""


class Result:
    def __init__(self, done, folder, files_before):
        self.status, self.output, self.errors = done.returncode, done.stdout, done.stderr
        self.changed = sorted({name for name, _ in files(folder).items() ^ files_before.items()})

    @property
    def report(self):
        return json.loads(self.output)

    def run(self, model, call=None):
        runs = self.report["runs"]
        found = [it for it in runs if it["model"] == model and call in (None, it["call"])]
        assert found, self.errors[-4000:]
        return found[0]

    def has_status(self, command, status=0):
        return f"{command} has status {status}\n" in self.errors

    def faults(self, model, call=None):
        """Each fault as one line of text."""
        run = self.run(model, call)
        assert run["finished"], self.errors[-4000:]
        return ["{severity} {code} {message} {fix}".format(**fault) for fault in run["faults"]]

    def keys(self, model, call=None):
        return {tuple(key.values()) for key in self.run(model, call)["keys"]}

    def monitors(self, model):
        monitors = self.run(model)["monitors"]
        return {(it["watcher"], it["key"], it["fed_by"] and it["fed_by"]["key"]) for it in monitors}


def files(folder):
    """Each entry's content, and what else a write would change."""
    found = {}
    for path in folder.rglob("*"):
        facts = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(facts.st_mode) else None
        name = path.relative_to(folder).as_posix()
        found[name] = content, facts.st_mode, facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns
    return found


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def give_up_privileges():
    """Root loses its powers at the next `exec`, and is then like any user."""
    if sys.platform == "linux" and os.geteuid() == 0:
        drop_capability = 24
        for capability in range(64):
            _LIBC.prctl(drop_capability, capability, 0, 0, 0)


def lose_landlock():
    """From now on, this process and its children get an older kernel's answer: ENOSYS."""
    give_up_privileges()
    if sys.platform == "linux":
        load_call, if_equal, answer, create_ruleset = 0x20, 0x15, 0x06, 444
        steps = [(load_call, 0, 0, 0), (if_equal, 0, 1, create_ruleset)]
        steps += [(answer, 0, 0, 0x50000 | errno.ENOSYS), (answer, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
        no_new_privileges, seccomp, by_filter = 38, 22, 2
        _LIBC.prctl(no_new_privileges, 1, 0, 0, 0)
        _LIBC.prctl(seccomp, by_filter, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)


def copy(folder, *names):
    """Copy some of the tests' scripts, or the content of their projects, to `folder`."""
    for source in (HERE / name for name in names):
        if source.is_dir():
            shutil.copytree(source, folder, dirs_exist_ok=True)
        else:
            shutil.copy(source, folder)


def dry_run(folder, *words, path=None, prepare=give_up_privileges, **variables):
    """Run the command in `folder`, with `path` on PYTHONPATH."""
    paths = [str(it) for it in (path, os.environ.get("PYTHONPATH")) if it]
    variables |= {"PYTHONPATH": os.pathsep.join(paths)}
    before = files(folder)
    done = subprocess.run(
        [sys.executable, "-m", "hooklog", "dry-run", "--allow-unguarded", *words],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=900,
        preexec_fn=prepare,
    )
    return Result(done, folder, before)


def dry_run_each(folder, commands, imports="sys", **options):
    """One dry run of many commands, after the `imports` that they share. No file may change."""
    write(folder, {"each.py": _EACH.format(imports=imports)})
    result = dry_run(folder, "--format", "json", "--", "each.py", *commands, **options)
    assert result.changed == []
    return result


def assert_faults(faults, *wanted):
    """Each wanted fault is the start of its line, and some words of it."""
    assert len(faults) == len(wanted), faults
    for start, words in wanted:
        assert any(it.startswith(start) and words in it for it in faults), (start, words, faults)
