"""Runs first in each Python process of the user's command, and imports no framework."""

import itertools
import os
import sys
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hooklog._core.errors import HookLogError
from hooklog._core.reporter import Reporter
from hooklog._dry_run.patching import AfterImport, Function, wrap
from hooklog._dry_run.session import Session

MAX_UNKNOWN_STEPS = 100

# Each patch is loaded only with its module, so that a process without a framework starts quickly.
_PATCHES = {
    "lightning.pytorch": "lightning:patch",
    "pytorch_lightning": "lightning:patch",
    "transformers.trainer": "transformers:patch",
    "transformers.modeling_utils": "transformers:patch_models",
    "transformers.models.auto.auto_factory": "transformers:patch_models",
    "keras": "keras:patch",
    "tf_keras": "keras:patch",  # Keras 2, which is refused
    "keras.src.saving.saving_api": "keras:patch_saving",
    "hydra._internal.hydra": "startup:redirect_hydra",
    "wandb": "startup:disable_wandb",
    "torch.optim.optimizer": "startup:stop_unknown_loops",
}


def install(folder: str, batches: int, epochs: int) -> None:
    """Arrange for each framework to be cut short and observed, if the script imports it."""
    session = Session(Path(folder), batches, epochs)

    def patch(name: str, module: object) -> None:
        resolve_name(f"{__package__}.{name}")(session, module)

    sys.meta_path.insert(0, AfterImport({it: partial(patch, _PATCHES[it]) for it in _PATCHES}))

    @wrap(Reporter, "report")
    def report(original: Function, reporter: Reporter, error: HookLogError, outcome: str) -> None:
        """In a script that uses hooklog itself, one fault must not hide the next."""
        if session.observer is None or reporter.on_violation != "raise":
            original(reporter, error, outcome)
        else:
            session.observer.add_error(error)


def redirect_hydra(session: Session, module: Any) -> None:
    """Move Hydra's output folder, unless it is one that exists, such as `.`, and may hold input."""

    @wrap(module.Hydra, "compose_config")
    def compose(original: Function, *args: Any, overrides: list[str], **kwargs: Any) -> Any:
        config = original(*args, overrides=overrides, **kwargs)
        for mode in ("run", "sweep"):
            if not os.path.isdir(module.OmegaConf.to_container(config.hydra[mode])["dir"]):
                overrides = [*overrides, f"hydra.{mode}.dir='{session.folder / 'hydra'}'"]
        return original(*args, overrides=overrides, **kwargs)


def disable_wandb(session: Session, wandb: Any) -> None:
    """A `mode` that the script passes would win over the environment's."""

    @wrap(wandb, "init")
    def init(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled", "dir": str(session.folder)})


def stop_unknown_loops(session: Session, optimizers: Any) -> None:
    """A hand-written torch loop cannot be cut short, and must not train in full."""
    steps = itertools.count(1)

    def count(*_: object) -> None:
        if not session.has_run and next(steps) > MAX_UNKNOWN_STEPS:
            raise SystemExit(
                f"hooklog: stopped the script after {MAX_UNKNOWN_STEPS} optimizer steps in a loop "
                "that the dry run cannot cut short. Check such a loop with hooklog.preflight()."
            )

    optimizers.register_optimizer_step_post_hook(count)
