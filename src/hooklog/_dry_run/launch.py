"""Starts the user's command, and gathers what its processes observed."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import hooklog
from hooklog._dry_run import trackers, warden
from hooklog._dry_run.files.overlay import make_stubs
from hooklog._dry_run.files.programs import python_path

# Python imports `sitecustomize` at its start. So the command itself stays as the user typed it,
# and the processes that it starts, such as other ranks, are cut short too. This one
# first runs the `sitecustomize` that it hides, and leaves other environments' Pythons alone.
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, sys

sys.path.remove({folder!a} + "/site")
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
try:
    if hidden:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
finally:
    if sys.prefix == {prefix!a}:
        sys.path.append({home!a})
        try:
            from hooklog._dry_run.files import overlay, python

            python.install(files := overlay.Overlay({folder!a}))
            from hooklog._dry_run import startup

            startup.install(files, {batches}, {epochs})
        except Exception as error:  # Python would print it, and run the script unguarded
            print("hooklog: the dry run cannot start:", repr(error), file=sys.stderr)
            os._exit(2)
"""

# Compilers and other programs write to these, and cannot be led through the overlay.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "WANDB_CACHE_DIR")


def launch(arguments: Sequence[str], *, batches: int, epochs: int) -> tuple[int, list[Any]]:
    """Run Python with `arguments`. Return its exit status, and each `ObservedRun` as a dict."""
    folder = Path(tempfile.mkdtemp(prefix="hooklog-")).resolve()
    try:
        for name in ("site", "cache", "tmp"):
            (folder / name).mkdir()
        if os.environ.get("TMPDIR"):  # clusters keep data there, which the script must still see
            with suppress(PermissionError):
                make_stubs(str(folder.parent), f"{folder}/tmp")
                (folder / "tmp" / folder.name).unlink()
        home = str(Path(hooklog.__file__).parent.parent)
        code = _SITECUSTOMIZE.format(
            folder=str(folder), prefix=sys.prefix, home=home, batches=batches, epochs=epochs
        )
        (folder / "site" / "sitecustomize.py").write_text(code, encoding="ascii")
        environment = {
            **os.environ,
            **trackers.VARIABLES,
            **dict.fromkeys(_CACHES, f"{folder}/cache"),
            "TMPDIR": f"{folder}/tmp",
            "HOOKLOG_DRY_RUN": str(folder),
            "PYTHONPATH": python_path(str(folder), os.environ.get("PYTHONPATH")),
            "PYTHONDONTWRITEBYTECODE": "1",
            "GIT_OPTIONAL_LOCKS": "0",  # or `git status` would write its index
            "HF_HUB_DISABLE_XET": "1",  # so that Python writes a download
            "TORCHDYNAMO_DISABLE": "1",  # compiling would take longer than the whole run
        }
        status = warden.run([sys.executable, *arguments], str(folder), environment)
        return status, [json.loads(run.read_bytes()) for run in sorted(folder.glob("run-*.json"))]
    finally:
        warden.remove(str(folder))
