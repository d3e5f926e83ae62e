"""Runs first in each Python process of the user's command, and imports no framework."""

import itertools
import sys
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.reporter import Reporter
from hooklog._dry_run.files import libraries, programs
from hooklog._dry_run.files.overlay import Overlay
from hooklog._dry_run.patching import AfterImport, Function, wrap
from hooklog._dry_run.session import MAX_UNCUT_STEPS, Session

# Each patch is loaded only with its module, so that a process without a framework starts quickly.
_PATCHES = {
    "lightning.pytorch": "lightning:patch",
    "pytorch_lightning": "lightning:patch",
    "transformers.trainer": "transformers:patch",
    "keras": "keras:patch",
    "tf_keras": "keras:patch",  # Keras 2, which is refused
    "hooklog._logbook.book": "logbook:patch",
    "torch.utils.data.dataloader": "loaders:patch_torch",
    "ignite.engine.engine": "loaders:patch_ignite",
    "wandb": "trackers:disable_wandb",
    "mlflow.tracking.registry": "trackers:replace_mlflow_servers",
    "mlflow.store.artifact.artifact_repository_registry": "trackers:keep_mlflow_artifacts",
    "torch.optim.optimizer": "startup:stop_unknown_loops",
}


def install(overlay: Overlay, batches: int, epochs: int) -> None:
    """Arrange for each framework to be cut short and observed, if the script imports it."""
    session = Session(Path(overlay.root), batches, epochs)

    def patch(name: str, module: object) -> None:
        resolve_name(f"{__package__}.{name}")(session, module)

    programs.keep_python_path(overlay)
    finder = AfterImport()
    finder.add("subprocess", partial(programs.patch_subprocess, overlay))
    for module, redirect in libraries.patches(overlay):
        finder.add(module, redirect)
    for module, name in _PATCHES.items():
        finder.add(module, partial(patch, name))
    sys.meta_path.insert(0, finder)

    @wrap(Reporter, "report")
    def report(original: Function, reporter: Reporter, error: HookLogError, outcome: str) -> None:
        """In a script that uses hooklog itself, one fault must not hide the next."""
        if session.current() is None:
            original(reporter, error, outcome)
        else:
            session.observer.add_error(error, certain=reporter.on_violation == "raise")


def stop_unknown_loops(session: Session, optimizers: Any) -> None:
    """A hand-written torch loop cannot be cut short, and must not train in full."""
    steps = itertools.count(1)

    def count(*_: object) -> None:
        if session.is_in_own_loop():
            session.current().count_optimizer_step()
        elif not session.has_run and next(steps) > MAX_UNCUT_STEPS:
            raise SystemExit(
                f"hooklog: stopped the script after {MAX_UNCUT_STEPS} optimizer steps in a loop "
                "that the dry run cannot follow. Give the loop a hooklog.Logbook."
            )

    optimizers.register_optimizer_step_post_hook(count)
