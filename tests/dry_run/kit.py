"""Runs `hooklog dry-run` as a user would."""

import ctypes
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
_LIBC = ctypes.CDLL(None)


class Result:
    def __init__(self, done, folder, files_before):
        self.status, self.output, self.errors = done.returncode, done.stdout, done.stderr
        self.changed = sorted({name for name, _ in files(folder).items() ^ files_before.items()})

    def run(self, model, call=None):
        runs = json.loads(self.output)["runs"]
        found = [it for it in runs if it["model"] == model and call in (None, it["call"])]
        assert found, self.errors[-4000:]
        return found[0]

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


def dry_run(folder, *words, project=None, path=None, **variables):
    """Run the command in `folder`, after copying a file or folder of the tests there."""
    if project:
        source = HERE / project
        if source.is_dir():
            shutil.copytree(source, folder, dirs_exist_ok=True)
        else:
            shutil.copy(source, folder)
    paths = [str(it) for it in (path, os.environ.get("PYTHONPATH")) if it]
    variables |= {"PYTHONPATH": os.pathsep.join(paths)}
    before = files(folder)
    done = subprocess.run(
        [sys.executable, "-m", "hooklog", "dry-run", *words],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=900,
        preexec_fn=give_up_privileges,
    )
    return Result(done, folder, before)


def assert_faults(faults, *wanted):
    """Each wanted fault is the start of its line, and some words of it."""
    assert len(faults) == len(wanted), faults
    for start, words in wanted:
        assert any(it.startswith(start) and words in it for it in faults), (start, words, faults)
