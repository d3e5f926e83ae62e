"""The callback that checks a run before its first step."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from hooklog._check.readers.live import Live
from hooklog._preflight import conclude
from hooklog.adapters.lightning._installed import OLDEST, PACKAGES, ROOTS, package_of
from hooklog.adapters.lightning._preflight_keys import FitKeys
from hooklog.adapters.lightning._preflight_reads import read_findings
from hooklog.adapters.lightning._preflight_run import Run
from hooklog.adapters.lightning._schedule import visible_keys
from hooklog.integration import require

if TYPE_CHECKING:
    _Callback = Any
else:

    class _Callback:
        """Stands for Lightning's `Callback`, until it is known which package is in use."""


_OF_ONE_RUN = ("log", "log_dict", "_live", "_observed")


class Preflight(_Callback):  # type: ignore[misc]
    """A callback that checks the module, the callbacks and the monitors before the first step.

    It takes no arguments. What may fail, or never runs, is a `HookLogWarning`.

    Raises:
        PreflightError: When the run starts, with all that is certain to fail.
    """

    _live: Live | None = None  # the source, read once for the checks of one run
    _observed: frozenset[str] | None = None  # the keys of the sanity check, once it has run
    _is_training = True

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        installed = [name for name, root in zip(PACKAGES, ROOTS, strict=True) if find_spec(root)]
        become_callback_of(imported_packages() or installed)
        callback: Self = object.__new__(cls)
        return callback

    def __init__(self) -> None:
        """Refuses all arguments, which `object` would let pass beside a `__new__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name not in _OF_ONE_RUN}
        return Preflight.__new__, (type(self),), state

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Check a `validate`, `test` or `predict` run, or the hooks that a fit runs first."""
        # The hooks of the two packages differ, if their versions do.
        become_callback_of([getattr(package_of(type(trainer)), "__name__", "")])
        self._live, self._observed, self._is_training = Live(), None, pl_module.training
        self._check(trainer, pl_module, "start" if stage != "fit" else "setup")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Check the hooks of the sanity check."""
        if trainer.sanity_checking:
            self._check(trainer, pl_module, "sanity check")

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        """Note the keys that the sanity check gave."""
        self._observed = frozenset(visible_keys(trainer))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Check the fit, now that its loaders and schedulers are known."""
        self._check(trainer, pl_module, "start")

    def _check(self, trainer: Any, module: Any, moment: str) -> None:
        """Most is known at the start, so it speaks earlier only if the run would not get there."""
        run = Run(trainer, module, self._live, self._is_training)
        findings = run.hook_findings()
        if moment == "start" or any(run.fails_before_start(it, moment) for it in findings):
            self._live = None
            if run.stage == "fit":
                keys = FitKeys(run, self._observed, has_loaders=moment != "setup")
                findings += keys.findings() + read_findings(keys)
            conclude(findings, warn=trainer.is_global_zero)


def imported_packages() -> list[str]:
    """Those of Lightning's two packages that the program has imported."""
    return [name for name in PACKAGES if hasattr(sys.modules.get(name), "Callback")]


def become_callback_of(packages: Iterable[str]) -> None:
    """A Trainer, and LightningCLI, take only subclasses of their own package's `Callback`."""
    first = [require(name, "lightning", OLDEST).Callback for name in packages]
    bases = [
        base for base in dict.fromkeys((*first, *Preflight.__bases__)) if base is not _Callback
    ]
    if bases:
        Preflight.__bases__ = tuple(bases)
