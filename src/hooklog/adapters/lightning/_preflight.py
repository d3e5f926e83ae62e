"""The callback that checks a run before its first step."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hooklog._check.readers.live import Live
from hooklog._core.errors import HookLogError, HookLogWarning
from hooklog._core.extras import require
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._installed import OLDEST, PACKAGES, ROOTS, package_of
from hooklog.adapters.lightning._preflight_run import Problem, Run

if TYPE_CHECKING:
    _Callback = Any
else:
    _Callback = object


_OF_ONE_RUN = ("log", "log_dict", "_live", "_observed")


class PreflightError(HookLogError):
    """The run is certain to fail. `problems` has the code and the text of each fault."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = tuple((problem.code, problem.text) for problem in problems)
        count = f"{len(problems)} faults that are" if len(problems) > 1 else "a fault that is"
        texts = "\n\n".join(problem.text for problem in problems)
        super().__init__(f"Preflight found {count} certain to spoil this run.\n\n{texts}")


class Preflight(_Callback):  # type: ignore[misc]
    """Checks the model, the callbacks and the monitors before the first optimizer step.

    It raises one error for all that is certain to fail, and warns about the rest.
    """

    _live: Live | None = None  # the source, read once for the checks of one run
    _observed: frozenset[str] | None = None  # the keys of the sanity check, once it has run
    _in_training_mode = True

    def __new__(cls, *args: Any, **kwargs: Any) -> "Preflight":
        # A Trainer takes only callbacks of its own package, and there are two packages.
        names = [name for name in PACKAGES if name in sys.modules]
        names = names or [n for n, root in zip(PACKAGES, ROOTS, strict=True) if find_spec(root)]
        packages = tuple(require(name, "lightning", OLDEST) for name in names)
        callback: Preflight = object.__new__(_for_packages(_plain(cls), packages))
        return callback

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name not in _OF_ONE_RUN}
        return Preflight.__new__, (_plain(type(self)),), state

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.__class__ = _for_packages(_plain(type(self)), (package_of(type(trainer)),))
        self._live, self._observed, self._in_training_mode = Live(), None, pl_module.training
        self._check(trainer, pl_module, "start" if stage != "fit" else "setup")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            self._check(trainer, pl_module, "sanity check")

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        self._observed = frozenset(_private.monitored_keys(trainer))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._check(trainer, pl_module, "start")

    def _check(self, trainer: Any, module: Any, moment: str) -> None:
        """Most is known at the start, so it speaks earlier only if the run would not get there."""
        run = Run(trainer, module, self._live or Live(), self._in_training_mode)
        problems = run.hook_problems()
        if moment != "start" and not any(run.fails_before_start(p, moment) for p in problems):
            return
        self._live = None
        problems += run.monitor_problems(self._observed, loaders_are_ready=moment != "setup")
        for problem in problems if trainer.is_global_zero else ():
            if not problem.certain:
                warnings.warn_explicit(problem.text, HookLogWarning, *problem.place)
        if certain := [problem for problem in problems if problem.certain]:
            raise PreflightError(certain)


def _plain(cls: type) -> type:
    plain: type = vars(cls).get("_made_from", cls)
    return plain


@cache
def _for_packages(cls: type, packages: tuple[ModuleType, ...]) -> Any:
    names = {"_made_from": cls, "__module__": cls.__module__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls, *(package.Callback for package in packages)), names)
