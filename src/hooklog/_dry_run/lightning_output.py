"""Keeps what Lightning writes inside the temporary folder."""

from importlib import import_module
from typing import Any

from hooklog._dry_run.patching import Function, rewrite, wrap
from hooklog._dry_run.session import Session

# These reach their service as soon as they are made, so they are never made.
_REMOTE_LOGGERS = ("CometLogger", "LitLogger", "NeptuneLogger")


def redirect(session: Session, package: Any) -> None:
    """Redirect the loggers, profilers and checkpoints of one of Lightning's two packages."""
    _patch_loggers(session, package.Trainer, import_module(f"{package.__name__}.loggers"))
    profilers = import_module(f"{package.__name__}.profilers")
    rewrite(profilers.Profiler, "__init__", dirpath=session.to_write)
    rewrite(package.Trainer, "save_checkpoint", filepath=session.to_write)
    # After a resume, a checkpoint callback may want to delete a file of the real run.
    rewrite(package.callbacks.ModelCheckpoint, "_remove_checkpoint", filepath=session.to_write)
    rewrite(package.core.saving, "pl_load", path_or_url=session.to_read)
    rewrite(package.Trainer, "_run", ckpt_path=session.to_read)

    # Not earlier, since `ckpt_path="last"` has to find the checkpoints of the real run.
    @wrap(package.callbacks.ModelCheckpoint, "setup")
    def setup(original: Function, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        original(checkpoint, *args, **kwargs)
        checkpoint.dirpath = session.to_write(checkpoint.dirpath)


def _patch_loggers(session: Session, trainer_class: type, loggers: Any) -> None:
    def unset(_: object) -> None:
        return None

    store = (session.folder / "mlruns").as_uri()
    redirected: dict[type, dict[str, Function]] = {
        loggers.CSVLogger: {"save_dir": session.to_write},
        loggers.TensorBoardLogger: {"save_dir": session.to_write},
        loggers.WandbLogger: {"save_dir": session.to_write, "dir": unset, "log_model": unset},
        loggers.MLFlowLogger: {
            "tracking_uri": lambda _: store,
            "artifact_location": unset,
            "run_id": unset,
            "log_model": unset,
        },
    }
    for logger_class, changes in redirected.items():
        rewrite(logger_class, "__init__", **changes)

    dummy = loggers.logger.DummyLogger
    dummy.save_dir = dummy.log_dir = str(session.folder / "logs")
    for name in set(_REMOTE_LOGGERS) & set(dir(loggers)):
        getattr(loggers, name).__new__ = lambda *_, **__: dummy()

    @wrap(trainer_class, "__init__")
    def init(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        trainer._default_root_dir = session.to_write(trainer.default_root_dir)
        known = tuple(redirected)
        trainer.loggers = [it if isinstance(it, known) else dummy() for it in trainer.loggers]
