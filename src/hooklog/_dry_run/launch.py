"""Starts the user's command, and gathers what its processes observed."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

import hooklog
from hooklog._dry_run.results import Run

_RUN = TypeAdapter(Run)

# Python imports `sitecustomize` at its start. So the command itself stays as the user typed it,
# and the processes that it starts, such as other ranks, are cut short too. This one
# first runs the `sitecustomize` that it hides, and leaves other environments' Pythons alone.
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, sys

sys.path.remove({site!a})
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
try:
    if hidden:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
finally:
    if sys.prefix == {prefix!a}:
        sys.path.append({home!a})
        from hooklog._dry_run.startup import install

        install({folder!a}, {batches}, {epochs})
"""


def launch(arguments: Sequence[str], *, batches: int, epochs: int) -> tuple[int, list[Run]]:
    """Run Python with `arguments`. Return its exit status, and its runs in order."""
    with tempfile.TemporaryDirectory(prefix="hooklog-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        site = folder / "site"
        site.mkdir()
        code = _SITECUSTOMIZE.format(
            site=str(site),
            prefix=sys.prefix,
            home=str(Path(hooklog.__file__).parent.parent),
            folder=str(folder),
            batches=batches,
            epochs=epochs,
        )
        (site / "sitecustomize.py").write_text(code, encoding="ascii")
        # The script's output goes to standard error, which leaves standard output to the report.
        command = [sys.executable, *arguments]
        status = subprocess.call(command, env=_environment(folder, site), stdout=sys.__stderr__)
        files = sorted(folder.glob("run-*.json"))
        return status, [_RUN.validate_python(json.loads(file.read_bytes())) for file in files]


def _environment(folder: Path, site: Path) -> dict[str, str]:
    return {
        **os.environ,
        "HOOKLOG_DRY_RUN": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "TORCHDYNAMO_DISABLE": "1",  # compiling would take longer than the whole run
        "TENSORBOARD_LOGGING_DIR": str(folder / "tensorboard"),
        "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_RUN_ID": "",
        "WANDB_MODE": "disabled",
        "WANDB_LOG_MODEL": "false",
        **dict.fromkeys(("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"), str(folder)),
    }
