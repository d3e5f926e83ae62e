"""Runs first in each Python process of the user's command, and imports no framework."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.reporter import Reporter
from hooklog._dry_run import keras, lightning, lightning_output, transformers
from hooklog._dry_run.patching import Function, after_import, refuse_if_older, wrap
from hooklog._dry_run.session import Session

MAX_UNKNOWN_STEPS = 100


def install(folder: str, batches: int, epochs: int) -> None:
    """Arrange for each framework to be cut short and observed, if the script imports it."""
    session = Session(Path(folder), batches, epochs)
    patches = {
        "lightning.pytorch": _patch_lightning,
        "pytorch_lightning": _patch_lightning,
        "hooklog.adapters.lightning": lightning.patch_mixin,
        "hooklog.adapters.lightning._preflight": lightning.patch_preflight,
        "hooklog.adapters.transformers._bridge": transformers.patch_mixin,
        "transformers.trainer": transformers.patch,
        "transformers.modeling_utils": transformers.patch_models,
        "transformers.models.auto.auto_factory": transformers.patch_auto_models,
        "keras": keras.patch,
        "tf_keras": keras.patch,  # Keras 2, which is refused
        "keras.src.saving.saving_api": keras.patch_saving,
        "wandb": _disable_wandb,
        "torch.optim.optimizer": _stop_unknown_loops,
    }
    after_import({name: partial(patch, session) for name, patch in patches.items()})

    @wrap(Reporter, "report")
    def go_on(original: Function, reporter: Reporter, error: HookLogError, outcome: str) -> None:
        """In a script that uses hooklog itself, one fault must not hide the next."""
        if session.run is None or reporter.on_violation != "raise":
            original(reporter, error, outcome)
        else:
            session.run.add_error(error)


def _patch_lightning(session: Session, package: Any) -> None:
    if not refuse_if_older(package, "1.9.5", package.Trainer):
        lightning_output.patch(session, package)
        lightning.patch(session, package)


def _disable_wandb(session: Session, wandb: Any) -> None:
    @wrap(wandb, "init")
    def init(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled", "dir": str(session.folder)})


def _stop_unknown_loops(session: Session, optimizers: Any) -> None:
    """A hand-written torch loop cannot be cut short, and must not train in full."""
    steps = itertools.count(1)

    def count(*_: object) -> None:
        if not session.has_run and next(steps) > MAX_UNKNOWN_STEPS:
            raise SystemExit(
                f"hooklog: stopped the script after {MAX_UNKNOWN_STEPS} optimizer steps in a loop "
                "that is not Lightning's, Transformers' or Keras's."
            )

    optimizers.register_optimizer_step_post_hook(count)
