"""The callback that checks a run before its first step."""

import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from hooklog import Registry
from hooklog._preflight import report
from hooklog._preflight.lightning import key_findings
from hooklog._preflight.lightning.monitors import visible_keys
from hooklog._preflight.lightning.run import LightningRun
from hooklog.adapters.lightning._installed import OLDEST, PACKAGES, ROOTS, package_of, preset_of
from hooklog.integration import require

if TYPE_CHECKING:
    _Callback = Any
else:

    class _Callback:
        """Stands for Lightning's `Callback`, until it is known which package is in use."""


_preset = cache(Registry.preset)  # a fit is checked three times
_FIRST_HOOKS = r"setup|configure_\w*(model|optimizers)|on_(fit|train|validation|sanity_check)_start"


class Preflight(_Callback):  # type: ignore[misc]
    """A callback that checks the module, the callbacks and the monitors before the first step.

    It takes no arguments. What may fail, or never runs, is a `HookLogWarning`.

    Raises:
        PreflightError: When the run starts, with all that is certain to fail.
    """

    _observed: list[str] | None = None  # the keys of the sanity check, once it has run
    _parsed: dict[str, Any] | None = None  # the source, parsed once for the checks of one run

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        installed = [name for name, root in zip(PACKAGES, ROOTS, strict=True) if find_spec(root)]
        become_callback_of(imported_packages() or installed)
        callback: Self = object.__new__(cls)
        return callback

    def __init__(self) -> None:
        """Refuse all arguments, which `object` would let pass beside a `__new__`."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Check a `validate`, `test` or `predict` run, or the hooks that a fit runs first."""
        # The hooks of the two packages differ, if their versions do.
        become_callback_of([getattr(package_of(type(trainer)), "__name__", "")])
        self._observed = None
        self._parsed = {}
        self._check(trainer, urgent=_FIRST_HOOKS if stage == "fit" else None)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Check the hooks of the sanity check."""
        if trainer.sanity_checking:
            self._check(trainer, urgent=".*")

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        """Note the keys that the sanity check gave."""
        self._observed = visible_keys(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Check the fit, now that its loaders and schedulers are known."""
        self._check(trainer)

    def _check(self, trainer: Any, urgent: str | None = None) -> None:
        """Report all faults. With `urgent`, wait unless a hook of that pattern is sure to fail."""
        package = package_of(type(trainer))
        rules = rules_of(trainer.lightning_module, package)
        run = LightningRun(trainer, package, rules, parsed=self._parsed)
        findings = run.hook_findings()
        failing = [finding.hook or "" for finding in findings if finding.certain]
        if urgent is None or any(re.fullmatch(urgent, hook) for hook in failing):
            self._parsed = None
            if run.stage == "fit":
                findings += key_findings(run, self._observed, has_loaders=urgent != _FIRST_HOOKS)
            report(findings, warn=trainer.is_global_zero)


def rules_of(module: Any, package: Any) -> Registry:
    """The rules of the mixin, if it has its own, or else those of the package's release."""
    rules: Registry | None = getattr(module, "hooklog_registry", None)
    return _preset(preset_of(package.__version__)) if rules is None else rules


def imported_packages() -> list[str]:
    """Those of Lightning's two packages that the program has imported."""
    return [name for name in PACKAGES if hasattr(sys.modules.get(name), "Callback")]


def become_callback_of(packages: Iterable[str]) -> None:
    """A Trainer, and LightningCLI, take only subclasses of their own package's `Callback`."""
    first = [require(name, "lightning", OLDEST).Callback for name in packages]
    bases = [it for it in dict.fromkeys((*first, *Preflight.__bases__)) if it is not _Callback]
    if bases:
        Preflight.__bases__ = tuple(bases)
