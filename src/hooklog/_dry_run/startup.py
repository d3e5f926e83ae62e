"""Runs first in each Python process of the user's command, and imports no framework."""

import sys
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from hooklog._core.errors import HookLogError
from hooklog._core.reporter import Reporter
from hooklog._dry_run import trackers
from hooklog._dry_run.files import libraries, programs
from hooklog._dry_run.files.overlay import Overlay
from hooklog._dry_run.patching import AfterImport, Function, intercept
from hooklog._dry_run.session import Session

# Each patch is loaded only with its module, so that a process without a framework starts quickly.
_PATCHES = {
    "lightning.pytorch": "lightning:patch",
    "pytorch_lightning": "lightning:patch",
    "transformers.trainer": "transformers:patch",
    "keras": "keras:patch",
    "tf_keras": "keras:patch",  # Keras 2, which is refused
    "hooklog._logbook.book": "logbook:patch",
    "torch.utils.data.dataloader": "loaders:patch_torch",
    "torch.optim.optimizer": "loaders:stop_unknown_loops",
    "ignite.engine.engine": "loaders:patch_ignite",
    "mlflow.tracking.registry": "trackers:replace_mlflow_servers",
    "mlflow.store.artifact.artifact_repository_registry": "trackers:keep_mlflow_artifacts",
}


def install(overlay: Overlay, batches: int, epochs: int) -> None:
    """Arrange for each library to be redirected, and each framework to be cut and observed."""
    session = Session(Path(overlay.root), batches, epochs)

    def patch(name: str, module: object) -> None:
        resolve_name(f"{__package__}.{name}")(session, module)

    finder = AfterImport()
    finder.add("os", partial(programs.patch_os, overlay))
    finder.add("subprocess", partial(programs.patch_subprocess, overlay))
    finder.add("importlib.machinery", partial(libraries.patch_imports, overlay))
    finder.add("fsspec.spec", partial(libraries.patch_fsspec, overlay))
    for module, rows in libraries.FUNCTIONS.items():
        finder.add(module, partial(libraries.patch_functions, overlay, rows))
    for module in trackers.SWITCHES:
        finder.add(module, trackers.switch_off)
    for module, name in _PATCHES.items():
        finder.add(module, partial(patch, name))
    sys.meta_path.insert(0, finder)

    @intercept(Reporter, "report")
    def report(original: Function, reporter: Reporter, error: HookLogError, outcome: str) -> None:
        """In a script that uses hooklog itself, one fault must not hide the next."""
        if session.current() is None:
            original(reporter, error, outcome)
        else:
            session.observer.add_error(error, certain=reporter.on_violation == "raise")
