"""Starts the user's command, and gathers what its processes observed."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

import hooklog
from hooklog._dry_run import warden
from hooklog._dry_run.files.overlay import make_stubs
from hooklog._dry_run.results import Run

_RUN = TypeAdapter(Run)

# Python imports `sitecustomize` at its start. So the command itself stays as the user typed it,
# and the processes that it starts, such as other ranks, are cut short too. This one
# first runs the `sitecustomize` that it hides, and leaves other environments' Pythons alone.
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, sys

sys.path.remove({site!a})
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

_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_LOG_MODEL": "false",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
}
# Compilers and other programs write to these, and cannot be led through the overlay.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "WANDB_CACHE_DIR")


def launch(arguments: Sequence[str], *, batches: int, epochs: int) -> tuple[int, list[Run]]:
    """Run Python with `arguments`. Return its exit status, and its runs in order."""
    folder = Path(tempfile.mkdtemp(prefix="hooklog-")).resolve()
    try:
        site = folder / "site"
        site.mkdir()
        _make_scratch_folders(folder)
        code = _SITECUSTOMIZE.format(
            site=str(site),
            prefix=sys.prefix,
            home=str(Path(hooklog.__file__).parent.parent),
            folder=str(folder),
            batches=batches,
            epochs=epochs,
        )
        (site / "sitecustomize.py").write_text(code, encoding="ascii")
        status = _run_with_warden([sys.executable, *arguments], folder, _environment(folder, site))
        files = sorted(folder.glob("run-*.json"))
        return status, [_RUN.validate_python(json.loads(file.read_bytes())) for file in files]
    finally:
        warden.remove(str(folder))


def _make_scratch_folders(folder: Path) -> None:
    """The script's TMPDIR starts with the entries of the user's, where clusters keep their data."""
    (folder / "cache").mkdir()
    (folder / "tmp").mkdir()
    if os.environ.get("TMPDIR"):
        with suppress(PermissionError):
            make_stubs(str(folder.parent), str(folder / "tmp"))
            (folder / "tmp" / folder.name).unlink()


def _run_with_warden(command: list[str], folder: Path, environment: dict[str, str]) -> int:
    lifeline, our_end = os.pipe()
    words = [sys.executable, "-I", "-S", "-B", warden.__file__, str(lifeline), str(folder)]
    # The script's output goes to standard error, which leaves standard output to the report.
    process = subprocess.Popen(
        words + command, env=environment, stdout=sys.__stderr__, pass_fds=[lifeline]
    )
    try:
        return process.wait()
    finally:
        os.close(lifeline)
        os.close(our_end)
        process.wait()


def _environment(folder: Path, site: Path) -> dict[str, str]:
    return {
        **os.environ,
        **_TRACKERS_OFF,
        **dict.fromkeys(_CACHES, str(folder / "cache")),
        "TMPDIR": str(folder / "tmp"),
        "HOOKLOG_DRY_RUN": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "1",
        "GIT_OPTIONAL_LOCKS": "0",  # or `git status` would write its index
        "HF_HUB_DISABLE_XET": "1",  # so that Python writes a download
        "TORCHDYNAMO_DISABLE": "1",  # compiling would take longer than the whole run
    }
