"""Runs `hooklog dry-run` as a user would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


class Result:
    def __init__(self, done, folder, files_before):
        self.status, self.output, self.errors = done.returncode, done.stdout, done.stderr
        self.new_files = sorted(name for name, _ in files(folder).items() - files_before.items())
        self.lost_files = sorted(files_before.keys() - files(folder).keys())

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
    return {
        path.relative_to(folder).as_posix(): path.stat().st_mtime_ns if path.is_file() else None
        for path in folder.rglob("*")
    }


def dry_run(folder, *words, project=None, path=None, **variables):
    """Run the command in `folder`, after copying a file or folder of the tests there."""
    if project:
        source = HERE / project
        if source.is_dir():
            shutil.copytree(source, folder, dirs_exist_ok=True)
        else:
            shutil.copy(source, folder)
    paths = [str(it) for it in (path, os.environ.get("PYTHONPATH")) if it]
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONDONTWRITEBYTECODE": "1"}
    before = files(folder)
    done = subprocess.run(
        [sys.executable, "-m", "hooklog", "dry-run", *words],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    return Result(done, folder, before)


def assert_faults(faults, *wanted):
    """Each wanted fault is the start of its line, and some words of it."""
    assert len(faults) == len(wanted), faults
    for start, words in wanted:
        assert any(it.startswith(start) and words in it for it in faults), (start, words, faults)
