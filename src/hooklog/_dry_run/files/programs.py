"""Starts the script's children in the right folder, and keeps its Pythons in the dry run."""

import inspect
import os
import re
from typing import Any

from hooklog._dry_run.files.overlay import Overlay, kind_of
from hooklog._dry_run.patching import Function, wrap

_GIT_READS = re.compile(r"(\S*/)?git (describe|diff|log|rev-parse|show|status)( [^;&|>`$\n]*)?")


def keep_python_path(overlay: Overlay) -> None:
    """A script may set its own PYTHONPATH. Ranks that lack our folder would be unguarded."""

    @wrap(os, "putenv")
    def putenv(original: Function, name: Any, value: Any) -> None:
        is_path = os.fsdecode(name) == "PYTHONPATH"
        original(name, _python_path(overlay, value) if is_path else value)

    @wrap(os, "unsetenv")
    def unsetenv(original: Function, name: Any) -> None:
        original(name)
        if os.fsdecode(name) == "PYTHONPATH":
            os.putenv(name, "")


def patch_subprocess(overlay: Overlay, subprocess: Any) -> None:
    """Mend the `cwd` and the `env` of each child."""

    @wrap(subprocess.Popen, "__init__")
    def start(original: Function, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        given = call.arguments
        place = overlay.find(os.fsdecode(given.get("cwd") or "."))
        if overlay.owns(place.path) and _only_reads_git(given["args"]):
            given["cwd"] = _nearest_real_folder(overlay.as_seen(place.path))
        elif place.moved:
            given["cwd"] = place.path
        if given.get("env") is not None:
            path = _python_path(overlay, given["env"].get("PYTHONPATH", ""))
            given["env"] = {**given["env"], "PYTHONPATH": path}
        original(*call.args, **call.kwargs)


def _python_path(overlay: Overlay, value: Any) -> str:
    site, folders = f"{overlay.root}/site", os.fsdecode(value).split(os.pathsep) if value else []
    return os.pathsep.join([site, *(it for it in folders if it != site)])


def _only_reads_git(command: Any) -> bool:
    """Any other command could change the real folder, so it stays in the dry run's."""
    words = command if isinstance(command, list | tuple) else [command]
    return bool(_GIT_READS.fullmatch(" ".join(map(str, words))))


def _nearest_real_folder(folder: str) -> str:
    """Git looks upwards for its repository, which is not above the folders that a dry run makes."""
    while not kind_of(folder):
        folder = os.path.dirname(folder)
    return folder
