"""Starts the script's children in the right folder, and keeps its Pythons in the dry run."""

import inspect
import os
import re
from typing import Any

from hooklog._dry_run.files.overlay import Overlay, file_type
from hooklog._dry_run.patching import Function, intercept

_GIT_READS = re.compile(r"(\S*/)?git (describe|diff|log|rev-parse|show|status)( [^;&|>`$\n]*)?")


def python_path(root: str, value: Any) -> str:
    """`value` as a PYTHONPATH that starts with the folder of the dry run's `sitecustomize`."""
    folders = os.fsdecode(value).split(os.pathsep) if value else []
    return os.pathsep.join(dict.fromkeys([f"{root}/site", *folders]))


def patch_os(overlay: Overlay, module: Any) -> None:
    """Keep our folder on PYTHONPATH when the script sets it, or ranks would escape the dry run."""

    @intercept(module, "putenv")
    def putenv(original: Function, name: Any, value: Any) -> None:
        is_path = os.fsdecode(name) == "PYTHONPATH"
        original(name, python_path(overlay.root, value) if is_path else value)

    @intercept(module, "unsetenv")
    def unsetenv(original: Function, name: Any) -> None:
        original(name)
        if os.fsdecode(name) == "PYTHONPATH":
            os.putenv(name, "")


def patch_subprocess(overlay: Overlay, module: Any) -> None:
    """Redirect the `cwd` of each child, and keep our folder on the PYTHONPATH of its `env`."""

    @intercept(module.Popen, "__init__")
    def start(original: Function, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        given = call.arguments
        place = overlay.find(given.get("cwd") or ".")
        words = given["args"] if isinstance(given["args"], list | tuple) else [given["args"]]
        if overlay.owns(place.path) and _GIT_READS.fullmatch(" ".join(map(str, words))):
            # Git looks upwards for its repository, which is not above the dry run's folders.
            given["cwd"] = overlay.as_seen(place.path)
            while not file_type(given["cwd"]):
                given["cwd"] = os.path.dirname(given["cwd"])
        elif place.moved:
            given["cwd"] = place.path
        if (environment := given.get("env")) is not None:
            path = python_path(overlay.root, environment.get("PYTHONPATH"))
            given["env"] = {**environment, "PYTHONPATH": path}
        original(*call.args, **call.kwargs)
